"""The CPU fast paths against the plain reference, on the layouts and options that select each of their branches."""

import math
from functools import partial

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import evidence_transport as et
from evidence_transport import reference
from evidence_transport.ops import reference_backend

BOUNDS = [[[-1, -2, 0], [2, 1, 4]], [[-1, -1, 0.5], [1, 1, 3]]]


@pytest.fixture
def run_both(monkeypatch):
    """Return a function that calls its argument with the fast paths, and then with the plain reference."""

    def run(function):
        actual = function()
        with monkeypatch.context() as patch:
            patch.setattr("evidence_transport.ops.backend.reference_backend", reference)
            return actual, function()

    return run


def compute_values_and_gradients(function, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    grad_result = torch.arange(result.numel()).sin().view(result.shape).to(result.dtype)
    return result, *torch.autograd.grad(result, leaves, grad_result)


@pytest.mark.parametrize("mode", ["trilinear", "nearest"])
@pytest.mark.parametrize("channels", [1, 3, 9, 33])
@pytest.mark.parametrize(
    ("shape", "point_count", "is_channels_last", "options"),
    [
        ((4, 3, 5), 601, False, {}),
        ((4, 1, 2), 601, True, {"align_corners": True}),
        ((7, 9, 8), 31, False, {"coordinates": "grid"}),
        ((7, 9, 8), 31, True, {"coordinates": "grid", "align_corners": True}),
    ],
)
def test_trilinear_matches_reference(
    shape, point_count, is_channels_last, options, channels, mode, run_both, small_chunks
):
    grid = et.Grid(BOUNDS, shape)
    points = torch.lerp(*grid.bounds.split(1, 1), 1.2 * torch.rand(2, point_count, 3) - 0.1).double()
    points = grid.to_grid(points) if "coordinates" in options else points
    points[0, :3, 0] = torch.tensor([math.nan, math.inf, -1e300], dtype=torch.float64)
    options = options | {"grid": grid, "mode": mode, "valid": torch.rand(2, point_count) < 0.9}
    volume, values = (
        torch.randn(2, *shape, channels).double().movedim(-1, 1),
        torch.randn(2, point_count, channels).double(),
    )
    for operator, inputs in (
        (et.sample_grid, (volume if is_channels_last else volume.contiguous(), points)),
        (et.splat, (points, values)),
    ):
        actual, expected = run_both(partial(compute_values_and_gradients, partial(operator, **options), *inputs))
        assert expected[0].any() and actual[0].is_contiguous()
        torch.testing.assert_close(actual, expected, rtol=0, atol=1e-11)


def test_nonfinite_gradient_of_outside_point_is_ignored():
    grid, volume = et.Grid(BOUNDS[:1], (2, 2, 2)), torch.ones(1, 1, 2, 2, 2, requires_grad=True)
    points = torch.tensor([[[0.5, -0.5, 2], [9, 9, 9]]], requires_grad=True)
    et.sample_grid(volume, points, grid).backward(torch.tensor([[[8], [math.inf]]]))
    assert volume.grad.flatten().tolist() == [1] * 8 and not points.grad.any()


def test_results_can_be_edited_in_place():
    grid, volume = et.Grid(BOUNDS[:1], (2, 2, 2)), torch.ones(1, 1, 2, 2, 2, requires_grad=True)
    points = torch.tensor([[[0.5, -0.5, 2]]])
    et.splat(points, et.sample_grid(volume, points, grid).mul_(2), grid).mul_(4).sum().backward()
    assert volume.grad.flatten().tolist() == [1] * 8
    coeffs = torch.ones(2, 2, 1, 3, requires_grad=True)
    et.color.spherical_harmonics(0, torch.ones(2, 2, 3), coeffs).mul_(2).sum().backward()
    torch.testing.assert_close(coeffs.grad, torch.full_like(coeffs, 1 / math.sqrt(math.pi)))


def test_traced_graph_depends_on_points():
    grid, volume = et.Grid(BOUNDS[:1], (2, 3, 4)), torch.randn(1, 2, 2, 3, 4)
    points, other_points = torch.rand(2, 1, 5, 3)

    def sample_points(points):
        return reference_backend.cpu_trilinear.sample_grid(
            volume, points, None, grid.bounds, False, False, reference=reference.sample_grid.sample_grid
        )

    torch.testing.assert_close(make_fx(sample_points)(points)(other_points), et.sample_grid(volume, other_points, grid))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"step": 0.01, "cone_angle": 0.02},
        {"step": 0.002, "cone_angle": 0.001, "limit": 70},  # long empty segments, and rays that stop early
        {"step": 0.2},
        {"step": 0.05, "cone_angle": 0.01, "near": -1.0, "far": 5.0},
    ],
    ids=str,
)
def test_traversal_equals_reference(options, dtype, run_both, monkeypatch):
    origins, directions = 3 * torch.randn(40, 3, dtype=dtype), torch.randn(40, 3, dtype=dtype)
    directions = torch.nn.functional.normalize(directions - origins, dim=-1)
    origins[:2], directions[:2] = 0, torch.tensor([[1.0, 0, 0], [1, 1, 1]])  # along cell faces, and through corners
    grids, boxes = torch.rand(3, 8, 9, 10) < 0.3, torch.tensor([[1], [2], [4]]) * torch.tensor([-1.0] * 3 + [1] * 3)
    monkeypatch.setattr(reference_backend, "_traverse_rays", pytest.fail)
    actual, expected = run_both(partial(et.ops.traverse_grids, origins, directions, grids, boxes, **options))
    assert len(expected.t_starts) > 100
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_occupied", [False, True])
def test_cone_step_below_rounding_error_raises(is_occupied):
    scene = torch.full((1, 1, 1, 1), is_occupied), torch.tensor([[0.0, -1, -1, 2, 1, 1]])
    with pytest.raises(ValueError, match="step"):
        et.ops.traverse_grids(torch.zeros(1, 3), torch.eye(3)[:1], *scene, step=1e-9, cone_angle=1e-9, near=1.0)


@pytest.mark.parametrize("channels", [3, 11])
def test_composite_of_ray_is_independent_of_other_rays(channels, run_both):
    inputs = 3 * torch.rand(37, 21), torch.rand(37, 21), torch.randn(37, 21, channels)
    values = et.composite(*inputs).values
    assert torch.equal(values[5:6], et.composite(*[part[5:6] for part in inputs]).values)
    compute = partial(compute_values_and_gradients, lambda *leaves: et.composite(*leaves).values)
    torch.testing.assert_close(*run_both(partial(compute, *[part.double() for part in inputs])), rtol=0, atol=1e-12)


def test_chunked_mlp_matches_reference(run_both, monkeypatch):
    monkeypatch.setattr(reference_backend, "MLP_CHUNK_LENGTH", 16)
    monkeypatch.setattr(reference_backend, "MAX_UNCHUNKED_MLP_ROWS", 16)
    inputs = [torch.randn(shape).double() for shape in ((3, 13, 5), (7, 5), (2, 7), (7,))]

    def apply_layers(rows, first, last, bias):
        return et.apply_mlp(rows, [first, last], [bias, None])

    actual, expected = run_both(partial(compute_values_and_gradients, apply_layers, *inputs))
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)
