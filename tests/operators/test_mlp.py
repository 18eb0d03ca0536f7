import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

import evidence_transport as et
from evidence_transport.arguments import Activations, MLPShape
from evidence_transport.ops.mlp import apply_packed_mlp

FORMULAS = {
    "relu": lambda x: x.clamp(min=0),
    "leaky_relu": lambda x: torch.where(x > 0, x, x / 100),
    "silu": lambda x: x / (1 + (-x).exp()),
    "softplus": lambda x: x.exp().log1p(),
    "sigmoid": lambda x: 1 / (1 + (-x).exp()),
    "tanh": torch.tanh,
    "exp": torch.exp,
    "sine": torch.sin,
    "squareplus": lambda x: (x + (x * x + 4).sqrt()) / 2,
    None: lambda x: x,
}
CONSUMER_SHARED_BYTES = 99 * 1024
RESIDENT_SIZES = (7, 12, 12, 3)
STREAMING_SIZES = (70, 100, 100, 70)


def make_network(sizes, row_count=37, dtype=torch.float32, has_biases=True):
    """Leaf tensors: the inputs, the weights and the biases."""
    weights = [torch.randn(rows, columns) / columns**0.5 for columns, rows in itertools.pairwise(sizes)]
    biases = [torch.randn(rows) / 4 for rows in sizes[1:]] if has_biases else []
    inputs = torch.randn(row_count, sizes[0]).to(dtype).requires_grad_()
    weights, biases = ([part.to(dtype).float().requires_grad_() for part in parts] for parts in (weights, biases))
    return inputs, weights, biases or None


def apply_formula(inputs, weights, biases, activation="relu", output_activation=None):
    hidden = inputs.double()
    for index, weight in enumerate(weights):
        hidden = hidden @ weight.double().T + (0 if not biases or biases[index] is None else biases[index].double())
        hidden = FORMULAS[activation if index < len(weights) - 1 else output_activation](hidden)
    return hidden


def list_leaves(network):
    inputs, weights, biases = network
    return [leaf for leaf in (inputs, *weights, *(biases or ())) if leaf is not None and leaf.requires_grad]


def compute_gradients(outputs, network, **options):
    cotangent = torch.arange(outputs.numel()).sin().bfloat16().view(outputs.shape).to(outputs.dtype)
    return torch.autograd.grad(outputs, list_leaves(network), cotangent, **options)


def assert_gradients_close(actual, expected, tolerance=1e-3):
    for gradient, expected_gradient in zip(actual, expected, strict=True):
        assert expected_gradient.any() and gradient.dtype == expected_gradient.dtype
        assert (gradient.double() - expected_gradient).norm() <= tolerance * expected_gradient.double().norm()


def assert_matches_formula(network, backend, **activations):
    actual, expected = et.apply_mlp(*network, **activations, backend=backend), apply_formula(*network, **activations)
    value_tolerance, gradient_tolerance = (1e-5, 1e-3) if actual.dtype == torch.float32 else (2**-7, 2e-2)
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=value_tolerance * expected.abs().max().item())
    assert_gradients_close(compute_gradients(actual, network), compute_gradients(expected, network), gradient_tolerance)
    return actual


@pytest.mark.parametrize(("sizes", "is_resident"), [(RESIDENT_SIZES, True), (STREAMING_SIZES, False)], ids=str)
def test_sizes_select_the_expected_kernel(sizes, is_resident):
    pytest.importorskip("triton")
    from evidence_transport.kernels.mlp import choose_plan

    shape = MLPShape(sizes[0], sizes[1], sizes[-1], len(sizes) - 2, True)
    for dtype, backward in itertools.product([torch.float32, torch.float16], [False, True]):
        assert choose_plan(shape, "silu", dtype, backward, CONSUMER_SHARED_BYTES).resident == is_resident


@pytest.mark.parametrize("sizes", [RESIDENT_SIZES, STREAMING_SIZES], ids=str)
@pytest.mark.parametrize("activation", FORMULAS)
def test_activations_match_formula(activation, sizes, backend):
    hidden_only = make_network(sizes[:2] + sizes[-1:] if activation == "exp" else sizes)
    assert_matches_formula(hidden_only, backend, activation=activation)
    assert_matches_formula(make_network(sizes), backend, activation="tanh", output_activation=activation)


@pytest.mark.parametrize("has_biases", [False, True])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1),
        (7, 24, 24, 3),
        (32, 64, 16),
        (32, 64, 64, 16),
        (5, 40, 9, 17, 2),
        (16, *[128] * 5, 16),
        (9, 129, 4),
        (9, 4),
    ],
    ids=str,
)
def test_sizes_match_formula(sizes, has_biases, backend):
    assert_matches_formula(make_network(sizes, has_biases=has_biases), backend, activation="softplus")


@pytest.mark.parametrize("sizes", [RESIDENT_SIZES, STREAMING_SIZES], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_precision_and_autocast(dtype, sizes, backend, device):
    inputs, weights, biases = make_network(sizes, dtype=dtype)
    expected = assert_matches_formula((inputs, weights, biases), backend, activation="silu")
    with torch.autocast(device.type, dtype):
        network = inputs.detach().float().requires_grad_(), weights, biases
        actual = assert_matches_formula(network, backend, activation="silu")
    assert actual.dtype == expected.dtype == dtype and torch.equal(actual, expected)


@pytest.mark.parametrize("sizes", [RESIDENT_SIZES, STREAMING_SIZES], ids=str)
@pytest.mark.parametrize("is_deterministic", [False, True])
def test_programs_loop_over_several_tiles(sizes, is_deterministic, kernels, device, request):
    from tests.support.interpreter import use_gpu_block_sizes

    cpu_row_count = 601 if sizes == RESIDENT_SIZES else 277  # the interpreter has 2 multiprocessors
    network = make_network(sizes, row_count=100_001 if device.type == "cuda" else cpu_row_count)
    if is_deterministic:
        request.getfixturevalue("deterministic")
    with use_gpu_block_sizes():
        assert_matches_formula(network, kernels, activation="silu")
        if is_deterministic and device.type == "cuda":
            first, second = (compute_gradients(et.apply_mlp(*network, backend=kernels), network) for _ in range(2))
            assert all(map(torch.equal, first, second))


@pytest.mark.parametrize("sizes", [RESIDENT_SIZES, STREAMING_SIZES], ids=str)
def test_frozen_tensors_and_missing_biases(sizes, backend):
    inputs, weights, biases = make_network(sizes)
    assert_matches_formula((inputs.detach(), weights, [None, biases[1], None]), backend)
    assert_matches_formula((inputs, [weight.detach() for weight in weights], None), backend)


@pytest.mark.parametrize("leading_shape", [(), (0,), (2, 0), (2, 1, 3)], ids=str)
def test_leading_axes(leading_shape, backend):
    _, weights, biases = make_network(RESIDENT_SIZES)
    network = torch.randn(*leading_shape, 14)[..., ::2].requires_grad_(), weights, biases
    actual, expected = et.apply_mlp(*network, backend=backend), apply_formula(*network).float()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        compute_gradients(actual, network), compute_gradients(expected, network), rtol=0, atol=1e-3
    )


def test_nan_stays_in_its_row(backend):
    inputs, weights, biases = make_network(RESIDENT_SIZES)
    inputs.detach()[5, 2] = torch.nan
    is_nan = et.apply_mlp(inputs, weights, biases, backend=backend).isnan()
    assert is_nan[5].all() and is_nan.sum() == 3


@pytest.mark.parametrize("activation", ["silu", "softplus", "sigmoid", "tanh", "squareplus"])
def test_large_arguments_are_accurate(activation, backend):
    inputs = torch.tensor([[-1e4], [-200.0], [-1e-4], [0.0], [200.0], [1e4]], requires_grad=True)
    actual = et.apply_mlp(inputs, [torch.ones(1, 1)] * 2, activation=activation, backend=backend)
    expected = (functional.softplus if activation == "softplus" else FORMULAS[activation])(inputs.double())
    torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-30)
    assert torch.autograd.grad(actual.sum(), inputs)[0].isfinite().all()


def test_loss_scale_keeps_small_gradients(backend):
    inputs, weights, _ = make_network((16, 16, 16), dtype=torch.float16, has_biases=False)
    weights = [weights[0], weights[1] / 256]
    parameters = torch.cat([weight.flatten() for weight in weights])
    settings = {"activations": Activations("tanh", None), "dtype": torch.float16, "backend": backend}
    actual = apply_packed_mlp(inputs, parameters, MLPShape(16, 16, 16, 1, False), loss_scale=128, **settings)
    expected = apply_formula(inputs, weights, None, "tanh")
    cotangent = torch.full_like(actual, 2**-17)  # the hidden gradient is about 2^-25, which FP16 rounds to 0
    gradients = (torch.autograd.grad(out, weights[0], cotangent.to(out.dtype)) for out in (actual, expected))
    assert_gradients_close(*gradients, 2e-2)


@pytest.mark.parametrize("sizes", [RESIDENT_SIZES, STREAMING_SIZES], ids=str)
def test_backward_saves_only_inputs_and_parameters(sizes, kernels):
    network, saved_sizes = make_network(sizes), []
    with torch.autograd.graph.saved_tensors_hooks(lambda saved: saved_sizes.append(saved.numel()), lambda _: None):
        et.apply_mlp(*network, backend=kernels)
    assert sum(saved_sizes) == sum(leaf.numel() for leaf in list_leaves(network))


@pytest.mark.parametrize("activation", ["softplus", "squareplus"])
def test_beta_sharpens_the_activation(activation, backend):
    network = inputs, weights, _ = make_network((7, 24, 3), has_biases=False)
    actual = et.apply_mlp(*network, activation=activation, beta=10, backend=backend)
    expected = apply_formula(inputs, [weights[0] * 10, weights[1] / 10], None, activation)
    torch.testing.assert_close(actual, expected.float())
    assert_gradients_close(compute_gradients(actual, network), compute_gradients(expected, network))


def test_eikonal_loss_matches_formula(backend):
    network, gradients = make_network((3, 20, 12, 1)), []
    for distances in (
        et.apply_mlp(*network, activation="softplus", backend=backend),
        apply_formula(*network, "softplus"),
    ):
        normals = torch.autograd.grad(distances.sum(), network[0], create_graph=True)[0]
        loss = (normals.norm(dim=-1) - 1).square().sum() + distances.square().sum()
        gradients.append(torch.autograd.grad(loss, list_leaves(network)))
    assert_gradients_close(*gradients)


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.Linear(5, 9), nn.ReLU(), nn.Linear(9, 7, bias=False), nn.ReLU(True), nn.Linear(7, 2), nn.Sigmoid()],
        lambda: [nn.Linear(5, 9), nn.Softplus(beta=100), nn.Linear(9, 2), nn.Identity()],
        lambda: [nn.utils.parametrizations.weight_norm(nn.Linear(5, 9)), nn.LeakyReLU(), nn.Linear(9, 2)],
        lambda: [nn.Linear(5, 2), nn.Tanh()],
    ],
)
def test_from_sequential_shares_parameters(layers, backend):
    sequential, inputs = nn.Sequential(*layers()), torch.randn(11, 5)
    fused = et.nn.FusedMLP.from_sequential(sequential, backend=backend)
    assert list(map(id, fused.parameters())) == list(map(id, sequential.parameters()))
    assert list(fused.state_dict()) == list(sequential.state_dict())
    before = sequential(inputs)
    fused(inputs).sum().backward()
    torch.optim.SGD(fused.parameters(), lr=0.1).step()
    assert (sequential(inputs) - before).abs().max() > 0.01
    torch.testing.assert_close(fused(inputs), sequential(inputs))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([nn.ReLU(), nn.Linear(2, 2)], "does not follow an nn.Linear"),
        ([nn.Linear(2, 2), nn.ReLU(), nn.Tanh()], "does not follow an nn.Linear"),
        ([nn.Linear(2, 2), nn.GELU()], "GELU.* is not supported"),
        ([nn.Linear(2, 2), nn.LeakyReLU(0.2)], "negative_slope=0.2.* is not supported"),
        ([nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.Linear(2, 2)], "one activation"),
        ([nn.Linear(2, 2), nn.Softplus(2), nn.Linear(2, 2), nn.Softplus(3)], "one beta"),
        ([], "at least one nn.Linear"),
    ],
)
def test_from_sequential_rejects_other_modules(layers, message):
    with pytest.raises(ValueError, match=message):
        et.nn.FusedMLP.from_sequential(nn.Sequential(*layers))


def test_module_matches_formula(backend):
    module = et.nn.FusedMLP(7, 3, [24, 10], activation="sine", output_activation="exp", backend=backend)
    parameters, inputs = list(module.parameters()), torch.randn(11, 7)
    assert [tuple(weight.shape) for weight in parameters[::2]] == [(24, 7), (10, 24), (3, 10)]
    expected = apply_formula(inputs, parameters[::2], parameters[1::2], "sine", "exp")
    torch.testing.assert_close(module(inputs), expected.float())


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"weights": []}, ValueError, "at least one matrix"),
        ({"weights": torch.ones(4, 3)}, TypeError, "weights must be a sequence"),
        ({"weights": [torch.ones(4, 3), torch.ones(4, 2)]}, ValueError, r"weights\[1\] must have shape \[outputs,4\]"),
        ({"weights": [torch.ones(0, 3)]}, ValueError, "at least one row"),
        ({"weights": [torch.ones(4, 3, device="meta")]}, ValueError, r"weights\[0\] is on meta"),
        ({"biases": [None, None]}, ValueError, "biases has 2 entries but weights has 1"),
        ({"biases": [torch.ones(3)]}, ValueError, r"biases\[0\] must have shape \[4\]"),
        ({"inputs": torch.ones(5, 3).long()}, TypeError, "inputs must be floating point"),
        ({"activation": "gelu"}, ValueError, "activation must be one of 'relu'"),
        ({"output_activation": "ReLU"}, ValueError, "output_activation must be one of"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        et.apply_mlp(**{"inputs": torch.ones(5, 3), "weights": [torch.ones(4, 3)]} | arguments)


def compile_passes(sizes, dtype, target, has_biases=False, activation="relu"):
    """The forward and the backward kernel of a network with FP32 weights."""
    pytest.importorskip("triton")
    from tests.support.compiler import compile_only

    network = make_network(sizes, dtype=dtype, has_biases=has_biases)
    with compile_only(target) as compiled:
        compute_gradients(et.apply_mlp(*network, activation=activation, backend="triton"), network)
    assert len(compiled) == 2
    return compiled


@pytest.mark.compilation
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((32, 64, 64, 16), torch.float16), ((32, 64, 16), torch.float32), ((32, *[128] * 5, 16), torch.bfloat16)],
    ids=str,
)
@pytest.mark.machine_code
def test_sm_90_code_has_matrix_instructions_and_no_spills(sizes, dtype):
    compiled = compile_passes(sizes, dtype, "sm_90")
    from tests.support.compiler import read_machine_code

    forward, backward = map(read_machine_code, compiled)
    for code in (forward, backward):
        assert code.spilled_bytes == 0 and code.shared_bytes <= CONSUMER_SHARED_BYTES
        assert any(instruction.startswith("HGMMA") for instruction in code.instructions)
    atomics = [instruction for instruction in backward.instructions if instruction.startswith(("REDG", "ATOMG"))]
    assert atomics and all("F32x4" in instruction for instruction in atomics)


@pytest.mark.compilation
@pytest.mark.parametrize(
    ("sizes", "dtype", "activation"),
    [
        ((19, 64, 64, 3), torch.float32, "relu"),
        ((23, 32, 32, 3), torch.float32, "silu"),
        ((19, 64, 64, 3), torch.bfloat16, "relu"),
        ((23, 64, 13), torch.float32, "softplus"),
    ],
    ids=str,
)
def test_sm_90_code_with_biases_has_vector_atomics_and_no_spills(sizes, dtype, activation):
    compiled = compile_passes(sizes, dtype, "sm_90", has_biases=True, activation=activation)
    from tests.support.compiler import read_machine_code

    forward, backward = map(read_machine_code, compiled)
    for code in (forward, backward):
        assert code.spilled_bytes == 0 and code.shared_bytes <= CONSUMER_SHARED_BYTES
    # The rows of the first matrix are not aligned, so its atomics are scalar.
    assert any(instruction.startswith("REDG") and "F32x4" in instruction for instruction in backward.instructions)


@pytest.mark.compilation
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [((32, 64, 32), torch.float32), ((32, 64, 64, 16), torch.float32), ((32, 64, 64, 64, 32), torch.float16)],
    ids=str,
)
def test_kernels_fit_consumer_shared_memory(sizes, dtype):
    for kernel in compile_passes(sizes, dtype, "sm_80"):  # whose layouts are those of sm_86 and sm_89
        assert kernel.metadata.shared <= CONSUMER_SHARED_BYTES
