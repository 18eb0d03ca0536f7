"""`compat.tinycudann`: parameter layout, encodings, networks and import aliases."""

import copy
import math
import os
import pickle
import subprocess
import sys
import types
from unittest import mock

import pytest
import torch
from torch.nn import functional

import evidence_transport as et
from evidence_transport.compat import tinycudann as tcnn

GRID = {"otype": "HashGrid", "n_levels": 3, "log2_hashmap_size": 8, "base_resolution": 4, "per_level_scale": 1.5}
LEVELS = et.HashGridLevels(3, 3, 4, 1.5, 8)
NETWORK = {"otype": "FullyFusedMLP", "n_neurons": 32, "n_hidden_layers": 2}
ACTIVATIONS = {
    "ReLU": torch.relu,
    "LeakyReLU": lambda x: torch.maximum(x, x / 100),
    "Softplus": lambda x: (10 * x).exp().log1p() / 10,
    "squareplus": lambda x: (10 * x + (100 * x * x + 4).sqrt()) / 20,
    "Exponential": torch.exp,
    "Sigmoid": torch.sigmoid,
    "Sine": torch.sin,
    "Tanh": torch.tanh,
    "None": lambda x: x,
}


def encode_inputs(config, inputs):
    return tcnn.Encoding(inputs.shape[1], config, dtype=torch.float32)(inputs)


def assert_matches(actual, expected):
    tolerance = 1e-5 if actual.dtype == torch.float32 else 2**-7
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * expected.abs().max().item())


def apply_matrices(features, params, activation=torch.relu):
    """Apply `NETWORK` to padded `features`, with the leading matrices of `params`."""
    size = features.shape[1]
    first, middle, last = params.double()[: 32 * (size + 48)].split([32 * size, 32 * 32, 16 * 32])
    hidden = activation(activation(features.double() @ first.view(32, size).T) @ middle.view(32, 32).T)
    return hidden @ last.view(16, 32).T


@pytest.mark.parametrize(("scale", "count"), [(1.38191, 12_196_240), (1.4472692, 12_599_920), (2, 14_229_504)])
def test_hash_grid_parameter_counts(scale, count):
    encoding = tcnn.Encoding(3, {"otype": "hashgrid", "per_level_scale": scale, "unused_key": 1})
    assert (encoding.params.shape, encoding.params.dtype, encoding.n_output_dims) == ((count,), torch.float32, 32)
    assert -1e-4 <= encoding.params.min() < -0.99e-4 and 0.99e-4 < encoding.params.max() <= 1e-4


@pytest.mark.parametrize(
    ("config", "levels"),
    [
        ({"otype": "DenseGrid", "n_levels": 3, "base_resolution": 64}, (3, 64, 2, 19, "dense")),
        ({"otype": "Grid", "type": "tiled", "n_features": 8}, (4, 16, 2, 19, "tiled")),
        ({"otype": "TiledGrid", "n_levels": 2, "type": "Hash", "log2_hashmap_size": 6.0}, (2, 16, 2, 6, "hash")),
    ],
)
def test_grid_types_and_defaults(config, levels, device):
    encoding, points = tcnn.Encoding(2, config | {"interpolation": "SmoothStep"}), torch.rand(9, 2)
    table = encoding.params.detach().normal_().view(-1, 2)
    expected = et.encode_hash_grid(points, table, et.HashGridLevels(2, *levels), interpolation="smoothstep")
    torch.testing.assert_close(encoding(points).float(), expected, rtol=0, atol=5e-3)


@pytest.mark.parametrize(("dimensions", "max_resolution"), [(2, 65535), (3, 1625), (4, 255)])
def test_tiled_levels_above_index_limit_are_constant(dimensions, max_resolution, each_backend):
    scale = (max_resolution + 0.5) / 2
    config = {"otype": "TiledGrid", "n_levels": 2, "base_resolution": 2}
    below = tcnn.Encoding(dimensions, config | {"per_level_scale": scale - 0.5}, dtype=torch.float32)
    with pytest.warns(UserWarning, match="last 1 of 2 levels"):
        above = tcnn.Encoding(dimensions, config | {"per_level_scale": scale}, dtype=torch.float32)
    resolutions = [module._encoding.levels.layout[1].resolution for module in (below, above)]
    assert resolutions == [max_resolution, max_resolution + 1]
    table, points = above.params.detach().normal_().view(2, -1, 2), torch.rand(9, dimensions)
    below.load_state_dict(above.state_dict())

    actual, indexed = above(points), below(points)
    assert_matches(indexed, et.encode_hash_grid(points, table.view(-1, 2), below._encoding.levels))
    assert torch.equal(actual, torch.cat([indexed[:, :2], table[1, :1].expand(9, 2)], 1))
    actual.sum().backward()
    gradient = above.params.grad.view_as(table)[1]
    assert gradient[0].tolist() == [9, 9] and not gradient[1:].any()


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_network_layout_and_activations(activation, each_backend):
    network = tcnn.Network(5, 3, NETWORK | {"activation": activation, "output_activation": "Softplus"})
    network.params.detach().div_(2)
    inputs = torch.rand(20, 5)
    logits = apply_matrices(functional.pad(inputs, (0, 11), value=1), network.params, ACTIVATIONS[activation])
    assert_matches(network(inputs), ACTIVATIONS["Softplus"](logits[:, :3]))


def test_params_save_load_roundtrip(each_backend):
    params = (torch.randn(32 * 64 + 2 * LEVELS.entry_count) / 4).requires_grad_()
    model = tcnn.NetworkWithInputEncoding(3, 4, GRID, NETWORK | {"activation": "Tanh"})
    model.load_state_dict({"params": params})
    points = torch.rand(30, 3)
    features = et.encode_hash_grid(points, params[32 * 64 :].view(-1, 2), LEVELS, backend="reference")
    expected = apply_matrices(functional.pad(features, (0, 10)), params, torch.tanh)[:, :4]
    assert list(model.state_dict()) == ["params"]
    for module in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_matches(module(points), expected)
    (model(points).sum() + expected.sum()).backward()
    assert_matches(model.params.grad.to(model.dtype), params.grad)


def test_fp16_keeps_small_gradients(each_backend):
    model, points = tcnn.NetworkWithInputEncoding(3, 1, GRID, NETWORK | {"activation": "Tanh"}), torch.rand(30, 3)
    model._dtype, model.loss_scale = torch.float16, 128.0  # as on a GPU
    small, large = (torch.autograd.grad(model(points).float().sum() * scale, model.params)[0] for scale in (2**-23, 1))
    assert (small * 2**23 - large)[2048:].norm() < 0.02 * large[2048:].norm()


def test_initialization_is_seeded_xavier():
    state = torch.get_rng_state()
    first, second, other = (tcnn.Network(20, 1, {"otype": "CutlassMLP"}, seed=seed).params for seed in (1, 1, 2))
    assert torch.equal(first, second) and not torch.equal(first, other) and torch.equal(state, torch.get_rng_state())
    for matrix, size in zip(first.split([128 * 32, 4 * 128 * 128, 16 * 128]), (32, 128, 16), strict=True):
        assert 0.99 < matrix.abs().max() / math.sqrt(6 / (128 + size)) <= 1


def test_spherical_harmonics_known_values(device):
    inputs = torch.rand(40, 3)
    x, y, z = (2 * inputs - 1).T  # not unit vectors
    expected = {
        0: 0.28209479 * z**0,
        1: -0.48860251 * y,
        6: 0.31539157 * (3 * z**2 - 1),
        9: 0.59004359 * y * (y**2 - 3 * x**2),
        22: 0.47308735 * (x**2 - y**2) * (7 * z**2 - 1),
        56: 0.068284277 * z * (429 * z**6 - 693 * z**4 + 315 * z**2 - 35),
        63: 0.70716273 * x * (7 * y**6 - 35 * x**2 * y**4 + 21 * x**4 * y**2 - x**6),
    }
    actual = encode_inputs({"otype": "SphericalHarmonics", "degree": 8}, inputs)
    for column, values in expected.items():
        assert_matches(actual[:, column], values)
    for degree in (1, 2, 4):
        module = tcnn.Encoding(3, {"otype": "SphericalHarmonics", "degree": degree}, dtype=torch.float32).half()
        torch.testing.assert_close(module(inputs), actual[:, : degree**2])


def test_frequency_identity_and_one_blob_known_values(device):
    inputs = torch.tensor([[0.25, 0.0]])
    root = math.sqrt(0.5)
    frequencies = encode_inputs({"otype": "Frequency", "n_frequencies": 2}, inputs)
    assert_matches(frequencies, torch.tensor([[root, root, 1, 0, 0, 1, 0, 1]]))
    assert_matches(encode_inputs({"otype": "Identity", "scale": 2, "offset": -1}, inputs), torch.tensor([[-0.5, -1]]))
    blobs = encode_inputs({"n_bins": 4}, torch.tensor([[0.375, 0.0]]))  # the default otype
    assert_matches(blobs, torch.tensor([[53 / 512, 406 / 512, 53 / 512, 0, 0.5, 0, 0, 0.5]]))


def test_composite_alignment_and_padding(each_backend):
    harmonics = {"otype": "SphericalHarmonics", "degree": 2, "n_dims_to_encode": 3}
    config = {"otype": "Composite", "nested": [{"otype": "Identity"}, GRID | {"n_dims_to_encode": 3}, harmonics]}
    model, inputs = tcnn.NetworkWithInputEncoding(7, 16, config, NETWORK), torch.rand(10, 7)
    table = model.params.detach()[2048:].normal_().view(-1, 2)
    grid, ones = et.encode_hash_grid(inputs[:, 1:4], table, LEVELS), torch.ones(10, 1)
    features = torch.cat([inputs[:, :1], ones, grid, *[ones] * 4, encode_inputs(harmonics, inputs[:, 4:])], 1)
    assert_matches(model(inputs), apply_matrices(features, model.params))
    assert tcnn.Encoding(7, config).n_output_dims == 12


@pytest.mark.parametrize(("reduction", "combine"), [("Sum", torch.add), ("Product", torch.mul)])
def test_composite_reductions_with_overlapping_columns(reduction, combine, device):
    nested = [{"otype": "Identity", "n_dims_to_encode": 2, "dims_to_encode_begin": start} for start in (0, 1)]
    inputs = torch.rand(6, 3)
    actual = encode_inputs({"otype": "Composite", "nested": nested, "reduction": reduction}, inputs)
    assert_matches(actual, combine(inputs[:, :2], inputs[:, 1:]))


@pytest.mark.parametrize("otype", ["HashGrid", "SphericalHarmonics", "Frequency", "OneBlob", "Identity"])
def test_empty_batch_compilation_and_second_derivative(otype, device):
    model = tcnn.NetworkWithInputEncoding(3, 2, GRID | {"otype": otype}, NETWORK | {"activation": "Softplus"})
    points = torch.rand(8, 3, requires_grad=True)
    assert model(points[:0]).shape == (0, 2)
    torch.compiler.reset()
    assert_matches(torch.compile(model, fullgraph=True, backend="eager")(points), model(points))
    torch.autograd.grad(model(points).sum(), points, create_graph=True)[0].abs().sum().backward()
    assert model.params.grad.any() and model.params.grad.isfinite().all()


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: tcnn.Encoding(3, {"otype": "Permuto"}), "otype='Permuto' is not supported; use one of HashGrid, "),
        (lambda: tcnn.Network(3, 1, {"otype": "ResNet"}), "use one of FullyFusedMLP, CutlassMLP"),
        (lambda: tcnn.Network(3, 1, {"activation": "GELU"}), "activation='GELU' is not supported"),
        (lambda: tcnn.Encoding(3, GRID | {"hash": "Prime"}), "hash='Prime' is not supported"),
        (lambda: tcnn.Encoding(3, GRID | {"stochastic_interpolation": True}), "stochastic_interpolation"),
        (lambda: tcnn.Encoding(3, GRID | {"n_features": 4}), "excludes n_levels"),
        (lambda: tcnn.Encoding(3, GRID | {"n_features_per_level": 3}), "n_features_per_level must be"),
        (lambda: tcnn.Encoding(3, GRID, dtype=torch.float64), "dtype must be"),
        (lambda: tcnn.Encoding(2, {"otype": "SphericalHarmonics"}), "needs 3 input dimensions"),
        (lambda: tcnn.Encoding(3, {"otype": "Composite", "nested": [{}, {}]}), "only one nested encoding"),
        (lambda: tcnn.Encoding(3, {"otype": "Composite", "nested": [{"n_dims_to_encode": 4}]}), "read 4 dimensions"),
        (lambda: tcnn.Encoding(3, GRID)(torch.ones(5, 2)), r"x must have shape \[N,3\]"),
    ],
)
def test_invalid_configs_raise(create, message):
    with pytest.raises(ValueError, match=message):
        create()


def test_assigned_half_dtype_uses_the_loss_scale(kernels):
    with mock.patch("torch.cuda.is_available", return_value=False):  # constructed on the CPU, where the dtype is FP32
        model = tcnn.Network(3, 1, NETWORK | {"activation": "Tanh"})
    inputs, gradients = torch.rand(20, 3), []
    model.to(inputs.device).params.detach()[-16 * 32 :] /= 64
    for dtype in (torch.float16, torch.float32):
        model.dtype = dtype
        with et.use_backend(kernels):
            outputs = model(inputs)
        assert outputs.dtype == dtype
        cotangent = torch.full_like(outputs, 2**-17)  # unscaled, FP16 rounds the hidden gradients to 0
        gradients.append(torch.autograd.grad(outputs, model.params, cotangent)[0][: 32 * 16])
    actual, expected = gradients
    assert (actual - expected).norm() < 0.05 * expected.norm()
    assert model.loss_scale == 128 and tcnn.Encoding(3, GRID, dtype=torch.float32).loss_scale == 1
    with pytest.raises(ValueError, match="dtype must be"):
        model.dtype = torch.float64


@pytest.mark.parametrize("otype", ["Identity", "Composite"])
def test_identity_output_does_not_share_memory_with_input(otype, device):
    inputs = torch.ones(4, 3)
    outputs = encode_inputs({"otype": otype, "nested": [{"otype": "Identity"}]}, inputs).mul_(2)
    assert (inputs == 1).all() and (outputs == 2).all()


def test_install_aliases_replaces_an_imported_library():
    et.compat.tinycudann, et.compat.nerfacc  # noqa: B018 (imported outside the patch, which would unload them)
    with mock.patch.dict(sys.modules, {name: types.ModuleType(name) for name in ("nerfacc", "nerfacc.cuda")}):
        with pytest.warns(UserWarning, match="nerfacc was imported before"):
            et.compat.install_aliases()
        import tinycudann.modules
        from nerfacc.estimators.occ_grid import OccGridEstimator

        assert tinycudann is tcnn and OccGridEstimator is et.compat.nerfacc.OccGridEstimator
        assert "nerfacc.cuda" not in sys.modules


def test_command_runs_a_script_with_aliases(tmp_path):
    (tmp_path / "sibling.py").write_text("import nerfacc, tinycudann")
    script = tmp_path / "train.py"
    script.write_text("import sys, sibling; print(__name__, sibling.tinycudann.__name__, *sys.argv); sys.exit(3)")
    command = [sys.executable, "-m", "evidence_transport.compat", str(script), "--help", "--", "-x"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (3, f"__main__ {tcnn.__name__} {script} --help -- -x\n")


CHILD_PROCESS_SCRIPT = """
import subprocess, sys, torch
from nerfacc.estimators.occ_grid import OccGridEstimator
import tinycudann

if __name__ == "__main__":
    print(*torch.utils.data.DataLoader([7], num_workers=1, timeout=120, multiprocessing_context="spawn"), flush=True)
    source = "import tinycudann, nerfacc, sibling; print(tinycudann.__name__, nerfacc.__name__)"
    subprocess.run([sys.executable, "-W", "error:tinycudann was imported", "-c", source], check=True)
"""


def test_command_passes_aliases_to_child_processes(tmp_path, monkeypatch):
    script = tmp_path / "train.py"
    script.write_text(CHILD_PROCESS_SCRIPT)
    (tmp_path / "sibling.py").touch()  # the subprocess finds it only if the existing PYTHONPATH is kept
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    result = subprocess.run([sys.executable, "-m", "evidence_transport.compat", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["tensor([7])", tcnn.__name__, et.compat.nerfacc.__name__]
