"""`encode_hash_grid` against a scalar implementation of its formula, and its kernels against its reference."""

import itertools
import math
from unittest import mock

import pytest
import torch

import evidence_transport as et

PRIMES = (1, 2654435761, 805459861, 3674653429)
SMALL_LEVELS = et.HashGridLevels(3, 5, 3, 1.6, 8)  # two dense levels, then three hashed ones
CONFIGURATIONS = {
    "3d": (SMALL_LEVELS, 2, "linear"),
    "3d_nearest": (SMALL_LEVELS, 4, "nearest"),
    "3d_tiled_smoothstep": (et.HashGridLevels(3, 3, 3, 2.0, kind="tiled"), 1, "smoothstep"),
    "2d_dense": (et.HashGridLevels(2, 3, 3, 1.5, 2, "dense"), 8, "linear"),
    "4d_smoothstep": (et.HashGridLevels(4, 2, 3, 2.0, 7), 2, "smoothstep"),
}
each_configuration = pytest.mark.parametrize(
    ("levels", "feature_count", "interpolation"), CONFIGURATIONS.values(), ids=CONFIGURATIONS
)


def encode_point(point, table, levels, interpolation):
    """Encode one point with Python integers and floats."""
    features = []
    for scale, resolution, size, offset, _ in levels.layout:
        cell = [math.floor(scale * x + 0.5) for x in point]
        fractions = [(scale * x + 0.5) % 1 for x in point]
        weight_functions = {"linear": lambda f: f, "smoothstep": lambda f: f * f * (3 - 2 * f), "nearest": lambda f: 0}
        weights, total = [weight_functions[interpolation](f) for f in fractions], 0
        for corner in itertools.product((0, 1), repeat=len(point)):
            index = 0
            for axis, step in enumerate(corner):
                if levels.kind == "hash" and resolution ** len(point) > size:
                    index ^= (cell[axis] + step) * PRIMES[axis]
                else:
                    index += (cell[axis] + step) * resolution**axis
            weight = math.prod(w if step else 1 - w for w, step in zip(weights, corner, strict=True))
            total = total + weight * table[offset + index % 2**32 % size].double()
        features.append(total)
    return torch.cat(features)


def make_ray_points(point_count, dimensions=3):
    """Return points along rays of 24 samples, some of them outside the unit cube."""
    ray_count = -(-point_count // 24)
    starts, ends = torch.rand(2, ray_count, 1, dimensions) * 1.2 - 0.1
    return starts.lerp(ends, torch.linspace(0, 1, 24)[:, None]).flatten(0, 1)[:point_count]


def compute_derivatives(points, table, levels, backend, order=2, **options):
    """Return the features, both gradients and, for order 2, the gradients of a function of those."""
    points, table = points.detach().requires_grad_(), table.detach().requires_grad_()
    features = et.encode_hash_grid(points, table, levels, backend=backend, **options)
    grad_features = make_weights(features).requires_grad_()
    gradients = torch.autograd.grad(features, (points, table), grad_features, create_graph=order == 2)
    if order == 1:
        return [features, *gradients]
    loss = sum((gradient * make_weights(gradient)).sum() for gradient in gradients)
    return [features, *gradients, *torch.autograd.grad(loss, (points, table, grad_features), materialize_grads=True)]


def make_weights(like):
    return torch.arange(1, like.numel() + 1, device=like.device).sin().view(like.shape).to(like.dtype)


def assert_all_close(actual, expected, tolerance=1e-5):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        limit = tolerance * expected_tensor.abs().max().item()
        torch.testing.assert_close(actual_tensor.double(), expected_tensor.double(), rtol=0, atol=limit)


@pytest.mark.parametrize(
    ("per_level_scale", "parameter_count"), [(1.38191, 12_196_240), (1.4472692, 12_599_920), (2, 14_229_504)]
)
def test_parameter_count_matches_tiny_cuda_nn(per_level_scale, parameter_count):
    assert 2 * et.HashGridLevels(per_level_scale=per_level_scale).entry_count == parameter_count


@pytest.mark.parametrize(("kind", "sizes"), [("hash", [32, 128]), ("dense", [32, 216]), ("tiled", [27, 27])])
def test_level_sizes(kind, sizes):
    layout = et.HashGridLevels(3, 2, 3, 2.0, 7, kind).layout
    assert [level[:4] for level in layout] == [(2, 3, sizes[0], 0), (5, 6, sizes[1], sizes[0])]


@each_configuration
def test_features_match_scalar_formula(backend, levels, feature_count, interpolation):
    points, table = torch.rand(12, levels.dimensions) * 3 - 1, torch.randn(levels.entry_count, feature_count)
    points[0], points[1] = 0, 1
    expected = torch.stack([encode_point(point, table, levels, interpolation) for point in points.tolist()])
    actual = et.encode_hash_grid(points, table, levels, interpolation=interpolation, backend=backend)
    assert_all_close([actual], [expected])


@pytest.mark.parametrize("kind", ["hash", "tiled"])
def test_indices_wrap_as_uint32(backend, kind):
    levels = et.HashGridLevels(3, 2, 5, 2.0**14, 9, kind)  # resolution**2 exceeds 2**32
    points = torch.tensor([[0.25, 0.5, 1.0], [-0.5, 0.75, -2.0], [0.0, 0.125, 0.0]])
    table = torch.randn(levels.entry_count, 2)
    expected = torch.stack([encode_point(point, table, levels, "linear") for point in points.tolist()])
    assert_all_close([et.encode_hash_grid(points, table, levels, backend=backend)], [expected])
    distant_point = [2.0**29 + 2**8, -(2.0**30) - 2**9, 2.0**31 + 2**10]  # its cell is outside the range of int32
    actual = et.encode_hash_grid(torch.tensor(distant_point), table, levels, interpolation="nearest", backend=backend)
    assert_all_close([actual[:2]], [encode_point(distant_point, table, levels, "nearest")[:2]])


@each_configuration
def test_kernel_derivatives_match_reference(kernels, levels, feature_count, interpolation):
    points, table = make_ray_points(63, levels.dimensions), torch.randn(levels.entry_count, feature_count)
    expected = compute_derivatives(points.double(), table.double(), levels, "reference", interpolation=interpolation)
    assert_all_close(compute_derivatives(points, table, levels, kernels, interpolation=interpolation), expected)


def test_kernels_match_reference_with_gpu_block_sizes(kernels):
    from tests.support.interpreter import use_gpu_block_sizes

    points, table = make_ray_points(133), torch.randn(SMALL_LEVELS.entry_count, 2)
    with use_gpu_block_sizes():
        actual = compute_derivatives(points, table, SMALL_LEVELS, kernels, order=1)
    assert_all_close(actual, compute_derivatives(points.double(), table.double(), SMALL_LEVELS, "reference", order=1))


@pytest.mark.parametrize("interpolation", ["linear", "smoothstep"])
def test_reference_passes_gradgradcheck(interpolation):
    def encode_points(points, table):
        return et.encode_hash_grid(points, table, SMALL_LEVELS, interpolation=interpolation)

    inputs = [torch.rand(shape).double().requires_grad_() for shape in ((4, 3), (SMALL_LEVELS.entry_count, 2))]
    assert torch.autograd.gradcheck(encode_points, inputs, fast_mode=True)
    assert torch.autograd.gradgradcheck(encode_points, inputs, fast_mode=True)


@pytest.mark.parametrize("active_levels", [0, 3, 9])
def test_inactive_levels_give_zero_features_and_gradients(backend, active_levels):
    points, table = make_ray_points(20), torch.randn(SMALL_LEVELS.entry_count, 2)
    is_active = torch.arange(len(table))[:, None] < sum(level.size for level in SMALL_LEVELS.layout[:active_levels])
    expected = compute_derivatives(points, table * is_active, SMALL_LEVELS, "reference", order=1)
    actual = compute_derivatives(points, table, SMALL_LEVELS, backend, order=1, active_levels=active_levels)
    assert_all_close(actual, [*expected[:2], expected[2] * is_active])


def test_non_finite_points_do_not_affect_other_points(backend):
    points, table = make_ray_points(16), torch.randn(SMALL_LEVELS.entry_count, 2)
    expected = compute_derivatives(points, table, SMALL_LEVELS, "reference", order=1)
    points[4], points[5, 1], points[6, 2], points[7, 0] = math.nan, math.inf, -math.inf, 3e38
    features, grad_points, grad_table = compute_derivatives(points, table, SMALL_LEVELS, backend, order=1)
    assert features[4:7].isnan().all() and 0 < grad_table[:, 0].isnan().sum() <= 4 * 8 * SMALL_LEVELS.level_count
    assert_all_close([features[8:], grad_points[8:]], [expected[0][8:], expected[1][8:]])


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)])
def test_leading_axes_and_strides(backend, shape):
    points, table = torch.rand(3, *shape).movedim(0, -1), torch.randn(2, SMALL_LEVELS.entry_count).T
    actual = compute_derivatives(points, table, SMALL_LEVELS, backend, order=1)
    expected = compute_derivatives(points.reshape(-1, 3), table.contiguous(), SMALL_LEVELS, "reference", order=1)
    assert actual[0].shape == (*shape, 10)
    torch.testing.assert_close([t.flatten() for t in actual], [t.flatten() for t in expected], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_result_dtype_follows_table_autocast_or_argument(backend, device, dtype):
    points, table = make_ray_points(30), torch.randn(SMALL_LEVELS.entry_count, 2).to(dtype)
    expected = compute_derivatives(points, table.float(), SMALL_LEVELS, "reference", order=1)
    from_table = compute_derivatives(points, table, SMALL_LEVELS, backend, order=1)
    from_argument = compute_derivatives(points, table.float(), SMALL_LEVELS, backend, order=1, dtype=dtype)
    with torch.autocast(device.type, dtype):
        from_autocast = compute_derivatives(points, table.float(), SMALL_LEVELS, backend, order=1)
    for actual, table_dtype in ((from_table, dtype), (from_argument, torch.float32), (from_autocast, torch.float32)):
        assert [tensor.dtype for tensor in actual] == [dtype, torch.float32, table_dtype]
        assert_all_close(actual, expected, tolerance=2**-7)


def test_deterministic_mode_is_accurate_and_repeatable(kernels, deterministic):
    points, table = make_ray_points(50), torch.randn(SMALL_LEVELS.entry_count, 2)
    first, second = (compute_derivatives(points, table, SMALL_LEVELS, kernels, order=1) for _ in range(2))
    assert all(map(torch.equal, first, second))
    assert_all_close(first, compute_derivatives(points, table, SMALL_LEVELS, "reference", order=1))


def test_normals_do_not_launch_the_table_gradient_kernel(kernels):
    from evidence_transport.kernels import hash_grid

    points, encoding = make_ray_points(9).requires_grad_(), et.nn.HashGridEncoding(SMALL_LEVELS, backend=kernels)
    with mock.patch.object(hash_grid, "_hash_grid_table_gradient_kernel", side_effect=AssertionError("launched")):
        (normals,) = torch.autograd.grad(encoding(points).sum(), points, create_graph=True)
    normals.square().sum().backward()
    assert encoding.table.grad.any()


def test_module_compiles_with_dynamic_shapes(backend):
    encoding = et.nn.HashGridEncoding(SMALL_LEVELS, backend=backend)
    compiled = torch.compile(encoding, backend="aot_eager", fullgraph=True, dynamic=True)
    for point_count in (7, 12):
        points = make_ray_points(point_count).clone()
        actual, expected = compiled(points, 4), encoding(points, 4)
        gradients = [torch.autograd.grad(features.square().sum(), encoding.table)[0] for features in (actual, expected)]
        assert_all_close([actual, gradients[0]], [expected, gradients[1]])


def test_module_initializes_table_and_forwards_options():
    encoding, points = et.nn.HashGridEncoding(SMALL_LEVELS, 4, interpolation="smoothstep"), torch.rand(5, 3)
    assert list(encoding.state_dict()) == ["table"] and encoding.out_features == 20
    assert 0.9e-4 < encoding.table.max() <= 1e-4 and -1e-4 <= encoding.table.min() < -0.9e-4
    expected = et.encode_hash_grid(points, encoding.table, SMALL_LEVELS, interpolation="smoothstep", active_levels=2)
    assert torch.equal(encoding(points, active_levels=2), expected)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"dimensions": 5}, ValueError, "dimensions must be from 2 to 4"),
        ({"level_count": 2.0}, TypeError, "level_count must be an integer"),
        ({"per_level_scale": math.nan}, ValueError, "per_level_scale"),
        ({"kind": "sparse"}, ValueError, "hash, dense, tiled"),
        ({"kind": "dense"}, ValueError, "level 7 of a dense grid"),
        ({"level_count": 40}, ValueError, "reduce level_count=40"),
    ],
)
def test_invalid_levels_raise(arguments, error, message):
    with pytest.raises(error, match=message):
        et.HashGridLevels(**arguments)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"points": torch.zeros(4, 2)}, ValueError, r"points must have shape \[...,3\]"),
        ({"table": torch.zeros(7, 2)}, ValueError, f"table must have shape .{SMALL_LEVELS.entry_count},F"),
        ({"table": torch.zeros(SMALL_LEVELS.entry_count, 3)}, ValueError, "1, 2, 4 or 8"),
        ({"points": torch.zeros(4, 3, device="meta")}, ValueError, "points is on meta"),
        ({"levels": 16}, TypeError, "HashGridLevels"),
        ({"interpolation": "cubic"}, ValueError, "linear, smoothstep, nearest"),
        ({"active_levels": -1}, ValueError, "active_levels"),
        ({"dtype": torch.int32}, TypeError, "dtype"),
    ],
)
def test_invalid_arguments_raise(arguments, error, message):
    valid = {"points": torch.zeros(4, 3), "table": torch.zeros(SMALL_LEVELS.entry_count, 2), "levels": SMALL_LEVELS}
    with pytest.raises(error, match=message):
        et.encode_hash_grid(**valid | arguments)


@pytest.mark.compilation
@pytest.mark.machine_code
def test_sm_90_code_has_vector_accesses_and_no_spills_for_any_batch_size():
    pytest.importorskip("triton")
    from tests.support.compiler import compile_only, read_machine_code

    levels = et.HashGridLevels(log2_table_size=10)
    table = torch.zeros(levels.entry_count, 2)
    with compile_only("sm_90") as launched:
        for point_count, active_levels in ((100, 16), (1, 1), (4096, 7)):
            compute_derivatives(torch.zeros(point_count, 3), table, levels, "triton", active_levels=active_levels)
    compiled = {id(kernel): kernel for kernel in launched}
    assert len(compiled) == 6  # three kernels, with and without tangents
    for kernel in compiled.values():
        code = read_machine_code(kernel)
        atomics = [name for name in code.instructions if name.startswith(("REDG", "ATOMG"))]
        assert code.spilled_bytes == code.shared_bytes == 0 and code.registers <= 96
        if "table_gradient" in kernel.name:
            assert atomics and all("F32x2" in name for name in atomics)
        else:
            assert sum(name.startswith("LDG.E.64") for name in code.instructions) >= 4


@pytest.mark.compilation
@pytest.mark.parametrize(
    ("name", "order"), [("3d_nearest", 2), ("3d_tiled_smoothstep", 2), ("2d_dense", 1), ("4d_smoothstep", 1)]
)
def test_other_configurations_compile_without_spills(name, order):
    pytest.importorskip("triton")
    from tests.support.compiler import compile_only, read_machine_code

    levels, feature_count, interpolation = CONFIGURATIONS[name]
    points, table = torch.zeros(9, levels.dimensions), torch.zeros(levels.entry_count, feature_count)
    with compile_only("sm_90") as launched:
        compute_derivatives(points, table, levels, "triton", order, interpolation=interpolation)
    assert {
        read_machine_code(kernel).spilled_bytes for kernel in {id(kernel): kernel for kernel in launched}.values()
    } == {0}
