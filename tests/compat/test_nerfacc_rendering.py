"""Volume rendering in `compat.nerfacc` against upstream nerfacc 0.5.3, whose dense path runs on the CPU."""

from itertools import product

import pytest
import torch

import evidence_transport as et
from evidence_transport.compat import nerfacc
from tests.support.launch_counter import count_launches

FROM_ALPHA = ["render_weight_from_alpha", "render_transmittance_from_alpha", "render_visibility_from_alpha"]
FROM_DENSITY = [name.replace("alpha", "density") for name in FROM_ALPHA]
LENGTHS = [3, 0, 70, 1, 0, 150, 9, 0]  # 70 and 150 exceed the block size of the packed kernel


@pytest.fixture(params=["reference-fp64", "reference", "reference-chunked", "triton"])
def precision(request, device):
    """Run the test under each backend, and yield the dtype and the tolerance."""
    if request.param == "triton":
        request.getfixturevalue("kernels")
    if request.param.endswith("chunked"):
        request.getfixturevalue("small_chunks")
    with et.use_backend(request.param.split("-")[0]):
        yield (torch.float64, 1e-12) if "fp64" in request.param else (torch.float32, 1e-5)


def make_samples(packed):
    """Return dense FP64 samples and their validity mask. If `packed`, density is 0 past each ray's length."""
    shape = len(LENGTHS), max(LENGTHS)
    is_valid = torch.arange(shape[1]) < torch.tensor(LENGTHS if packed else [shape[1]] * shape[0])[:, None]
    edges = (0.02 * torch.rand(shape[0], shape[1] + 1)).cumsum(-1)
    tensors = {"t_starts": edges[:, :-1], "t_ends": edges[:, 1:], "rgbs": torch.rand(*shape, 3)}
    tensors |= {"sigmas": 20 * torch.rand(shape) * is_valid, "alphas": 0.2 * torch.rand(shape) * is_valid}
    tensors["prefix_trans"] = torch.rand(shape)
    return {name: value.double().requires_grad_() for name, value in tensors.items()}, is_valid


def assert_values_and_gradients_close(results, expected, leaves, tolerance):
    total = [0, 0]
    for result, reference in zip(results, expected, strict=True):
        if reference.dtype == torch.bool:
            assert torch.equal(result, reference) and reference.any() and not reference.all()
            continue
        torch.testing.assert_close(result.double(), reference, rtol=0, atol=tolerance * reference.abs().max().item())
        weight = torch.randn(reference.shape)
        total = [total[0] + (result * weight).sum(), total[1] + (reference * weight).sum()]
    if torch.is_tensor(total[0]):
        for gradient, reference in zip(
            *(torch.autograd.grad(t, leaves, materialize_grads=True) for t in total), strict=True
        ):
            assert (gradient - reference).norm() <= 100 * tolerance * reference.norm()


@pytest.mark.parametrize("layout", ["dense", "ray_indices", "packed_info"])
@pytest.mark.parametrize("name", FROM_ALPHA + FROM_DENSITY)
def test_per_sample_terms(name, layout, precision, upstream_nerfacc):
    dtype, tolerance = precision
    tensors, is_valid = make_samples(layout != "dense")
    names = ["alphas"] if name in FROM_ALPHA else ["t_starts", "t_ends", "sigmas"]
    inputs = {key: tensors[key] for key in [*names, *["prefix_trans"] * (layout != "packed_info")]}
    options = {"alpha_thre": 0.05, "early_stop_eps": 0.01} if "visibility" in name else {}
    indices = is_valid.nonzero()[:, 0]
    packing = {"ray_indices": {"ray_indices": indices}, "packed_info": {"packed_info": nerfacc.pack_info(indices, 8)}}

    def as_list(result):
        return [result] if torch.is_tensor(result) else list(result)

    def apply_layout(tensor):
        return tensor if layout == "dense" else tensor[is_valid]

    arguments = {key: apply_layout(value).to(dtype) for key, value in inputs.items()} | packing.get(layout, {})
    results = getattr(nerfacc, name)(**arguments, **options)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):  # nerfacc applies the prefix in place
        expected = getattr(upstream_nerfacc, name)(**inputs, **options)
    if layout != "dense":  # padding samples receive no gradient
        for leaf in inputs.values():
            leaf.register_hook(lambda gradient: None if gradient is None else gradient * is_valid)
    assert_values_and_gradients_close(
        as_list(results), [apply_layout(e) for e in as_list(expected)], list(inputs.values()), tolerance
    )


@pytest.mark.parametrize("packed", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("kind", ["sigma", "alpha"])
def test_rendering(kind, packed, precision, upstream_nerfacc):
    dtype, tolerance = precision
    tensors, is_valid = make_samples(packed)
    leaves = [tensors[name] for name in ("t_starts", "t_ends", "rgbs", f"{kind}s")]
    background = torch.rand(3)

    def run_rendering(module, starts, ends, rgbs, density, *packing):
        field = {f"rgb_{kind}_fn": lambda *intervals: (rgbs, density)}
        return module.rendering(starts, ends, *packing, render_bkgd=background, **field)

    def apply_layout(tensor):
        return tensor[is_valid] if packed else tensor

    packing = (is_valid.nonzero()[:, 0], len(LENGTHS)) if packed else ()
    *results, extras = run_rendering(nerfacc, *(apply_layout(leaf).to(dtype) for leaf in leaves), *packing)
    *expected, expected_extras = run_rendering(upstream_nerfacc, *leaves[:3], leaves[3] * is_valid)
    assert extras.keys() == expected_extras.keys()
    results, expected = (
        [*results, *extras.values()],
        [*expected, *(apply_layout(expected_extras[key]) for key in extras)],
    )
    assert_values_and_gradients_close(results, expected, leaves, tolerance)


@pytest.mark.parametrize("channels", [1, 20])
@pytest.mark.parametrize(("expected_depths", "depth"), [(True, 2.0), (False, 1.5)])
def test_channel_counts_and_unnormalized_depths(channels, expected_depths, depth, each_backend):
    starts, color = torch.tensor([0.5, 3.5]), torch.arange(float(channels))
    field = {"rgb_alpha_fn": lambda *_: (color.expand(2, -1), torch.full((2,), 0.5))}
    options = {"render_bkgd": torch.full_like(color, 8), "expected_depths": expected_depths}
    colors, opacities, depths, _ = nerfacc.rendering(starts, starts + 1, torch.tensor([1, 1]), 2, **field, **options)
    torch.testing.assert_close(colors, torch.stack([0 * color + 8, 0.75 * color + 2]))
    torch.testing.assert_close(torch.cat([opacities, depths], -1), torch.tensor([[0, 0], [0.75, depth]]))


def test_packed_rendering_launch_counts(kernels):
    starts, ends, sigmas = torch.rand(3, 6).cumsum(0)
    field = torch.rand(6, 3, requires_grad=True), sigmas.requires_grad_()
    indices, background = torch.tensor([0, 0, 1, 3, 3, 3]), torch.ones(3)
    with et.use_backend(kernels), count_launches() as (launches, reads):
        outputs = nerfacc.rendering(starts, ends, indices, 4, lambda *_: field, None, background)[:3]
        assert len(launches) == 2, launches
        torch.autograd.grad(outputs, field, outputs)
        assert len(launches) == 3 and not reads, launches


def test_accumulate_along_rays(upstream_nerfacc):
    tensors, is_valid = make_samples(packed=True)
    weights, values, indices = tensors["alphas"], tensors["rgbs"], is_valid.nonzero()[:, 0]
    for arguments in [(weights, values), (weights,), (weights[is_valid], values[is_valid], indices, len(LENGTHS))]:
        expected = upstream_nerfacc.accumulate_along_rays(*arguments)
        assert torch.equal(nerfacc.accumulate_along_rays(*arguments), expected)
        outputs = torch.ones_like(expected)
        nerfacc.accumulate_along_rays_(*arguments[:3], outputs=outputs)
        torch.testing.assert_close(outputs, expected + 1)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_pack_info(dtype):
    packed = nerfacc.pack_info(torch.tensor([0, 0, 1, 1, 1, 3], dtype=dtype), 5)
    assert packed.dtype == dtype
    assert packed.tolist() == [[0, 2], [2, 3], [5, 0], [5, 1], [6, 0]]


def test_opaque_alpha_gradient(backend):
    alphas = torch.tensor([0.5, 1, 0.5], requires_grad=True)
    with et.use_backend(backend):
        weights, _ = nerfacc.render_weight_from_alpha(alphas)
    color = nerfacc.accumulate_along_rays(weights, torch.tensor([[1.0], [2], [8]]))
    color.backward()
    assert color.item() == pytest.approx(1.5)
    assert weights[2] == 0
    assert alphas.grad.tolist() == pytest.approx([-1, -1, 0], abs=1e-5)


@pytest.mark.parametrize("n_rays", [0, 3])
def test_empty_input_returns_background_and_zero_gradient(n_rays, backend):
    empty, indices, layer = torch.zeros(0), torch.zeros(0, dtype=torch.long), torch.nn.Linear(1, 4)

    def evaluate_field(t_starts, t_ends, ray_indices):
        assert len(t_starts) or not n_rays
        output = layer(t_starts[:, None])
        return output[:, :3], output[:, 3]

    with et.use_backend(backend):
        colors, opacities, depths, _ = nerfacc.rendering(
            empty, empty, indices, n_rays, evaluate_field, None, torch.ones(3)
        )
        (colors.sum() + opacities.sum() + depths.sum()).backward()
        with torch.no_grad():
            assert torch.equal(
                nerfacc.rendering(empty, empty, indices, n_rays, pytest.fail, None, torch.ones(3))[0], colors
            )
    assert torch.equal(colors, torch.ones(n_rays, 3))
    assert opacities.tolist() == depths.tolist() == [[0]] * n_rays
    assert layer.bias.grad.tolist() == [0] * 4


def test_packed_rendering_compiles_to_one_graph(backend):
    def render_colors(sigmas):
        return nerfacc.rendering(starts, starts + 0.1, indices, 3, lambda *intervals: (rgbs, sigmas))[0]

    starts, rgbs, indices = torch.rand(6), torch.rand(6, 3), torch.tensor([0, 0, 0, 2, 2, 2])
    sigmas = 9 * torch.rand(6)
    with et.use_backend(backend):
        torch.testing.assert_close(
            torch.compile(render_colors, fullgraph=True, backend="aot_eager")(sigmas), render_colors(sigmas)
        )


@pytest.mark.parametrize(
    ("packing", "message"),
    [
        ({"ray_indices": torch.tensor([0, 1, 0])}, "sorted"),
        ({"ray_indices": torch.tensor([0, 1, 2]), "n_rays": 2}, "n_rays"),
        ({"ray_indices": torch.tensor([-1, 0, 0])}, "n_rays"),
        ({"ray_indices": torch.tensor([0, 0])}, "ray_indices must have shape"),
        ({"packed_info": torch.tensor([[0, 2], [1, 1]])}, "each sample once"),
        ({"packed_info": torch.tensor([[0, 2], [2, 5]])}, "each sample once"),
    ],
)
def test_invalid_packing_raises(packing, message):
    with pytest.raises(ValueError, match=message):
        nerfacc.render_weight_from_alpha(torch.full((3,), 0.5), **packing)


@pytest.mark.parametrize(
    ("sigma_shape", "edge_shape"), [((4, 1), (4, 7)), ((6,), (4, 7)), ((), (4, 7)), ((4, 1), (7,))], ids=str
)
def test_sigmas_broadcast_against_intervals(sigma_shape, edge_shape, each_backend, upstream_nerfacc):
    sigmas, edges = torch.rand(sigma_shape, requires_grad=True), torch.rand(edge_shape).cumsum(-1).requires_grad_()
    arguments = edges[..., :-1], edges[..., 1:], sigmas
    actual, expected = (module.render_weight_from_density(*arguments) for module in (nerfacc, upstream_nerfacc))
    assert_values_and_gradients_close(actual, [reference.double() for reference in expected], [sigmas], 1e-5)


@pytest.mark.parametrize("kind", ["sigma", "alpha"])
def test_rendering_returns_nerfacc_dtypes(kind, each_backend, upstream_nerfacc):
    edges, rgbs, density = torch.rand(2, 5).cumsum(-1), torch.rand(2, 4, 3), torch.rand(2, 4)
    dtypes = torch.float16, torch.float32
    for edge_dtype, rgb_dtype, density_dtype, background_dtype in product(dtypes, dtypes, dtypes, (None, *dtypes)):
        field = rgbs.to(rgb_dtype), density.to(density_dtype)
        options = {f"rgb_{kind}_fn": lambda *_, field=field: field}
        options["render_bkgd"] = None if background_dtype is None else torch.ones(3, dtype=background_dtype)
        intervals = edges[:, :-1].to(edge_dtype), edges[:, 1:].to(edge_dtype)
        actual, expected = (module.rendering(*intervals, **options) for module in (nerfacc, upstream_nerfacc))
        torch.testing.assert_close(actual, expected, rtol=2**-8, atol=2**-8)  # nerfacc rounds each step to FP16


@pytest.mark.parametrize("kind", ["sigma", "alpha"])
def test_dense_rendering_has_nerfacc_second_derivatives(kind, each_backend, upstream_nerfacc):
    edges = torch.rand(3, 6).cumsum(-1)
    field = torch.rand(3, 5, 3, requires_grad=True), torch.rand(3, 5, requires_grad=True)

    def differentiate_twice(module):
        outputs = module.rendering(edges[:, :-1], edges[:, 1:], **{f"rgb_{kind}_fn": lambda *_: field})[:3]
        first = torch.autograd.grad(sum(output.square().sum() for output in outputs), field, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), field)

    for actual, expected in zip(differentiate_twice(nerfacc), differentiate_twice(upstream_nerfacc), strict=True):
        assert (actual - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("packing", [(), (torch.zeros(4, dtype=torch.long), 1)], ids=["dense", "packed"])
@pytest.mark.parametrize("alpha", [1.001, 3.0, torch.inf])
def test_alpha_above_one_is_clamped(alpha, packing, each_backend):
    alphas, starts = torch.tensor([0.5, alpha, 0.5, alpha], requires_grad=True), torch.arange(4.0)
    field = torch.tensor([[1.0], [2], [8], [9]]), alphas
    color, opacity, depth, extras = nerfacc.rendering(starts, starts + 1, *packing, rgb_alpha_fn=lambda *_: field)
    assert [color.item(), opacity.item(), depth.item()] == pytest.approx([1.5, 1, 1])
    assert extras["weights"].tolist() == pytest.approx([0.5, 0.5, 0, 0])
    assert extras["trans"].tolist() == pytest.approx([1, 0.5, 0, 0])
    color.sum().backward()
    assert alphas.grad.tolist() == pytest.approx([-1, 0, 0, 0], abs=1e-5)


@pytest.mark.parametrize("other_dtype", [torch.float16, torch.float32], ids=str)
def test_fp16_gradients_are_finite_at_zero_density(other_dtype, each_backend):
    sigmas, starts = torch.zeros(1, 8, dtype=torch.float16, requires_grad=True), torch.arange(8, dtype=other_dtype)
    intervals, rgbs = (starts[None], starts[None] + 1), torch.ones(1, 8, 3, dtype=other_dtype)
    depths = (
        et.ops.render_samples(sigmas, *intervals, rgbs).depth,
        nerfacc.rendering(*intervals, rgb_sigma_fn=lambda *_: (rgbs, sigmas))[2],
    )
    for depth in depths:
        assert torch.autograd.grad(depth.sum(), sigmas)[0][0].tolist() == [1024 * (t + 0.5) for t in range(8)]
