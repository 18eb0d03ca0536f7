"""`sample_grid` and `splat` in both conventions of `grid_sample`, and on volumes with infinite values."""

import pytest
import torch
from torch.nn.functional import grid_sample

import evidence_transport as et

BOUNDS = [[[-1.0, 0, 2], [3, 1, 5]]]


@pytest.mark.parametrize("shape", [(3, 4, 6), (1, 2, 5)], ids=str)
@pytest.mark.parametrize("mode", ["trilinear", "nearest"])
@pytest.mark.parametrize("align_corners", [False, True])
def test_sample_grid_and_splat_match_grid_sample(align_corners, mode, shape, backend):
    grid = et.Grid(BOUNDS, shape)
    low, high = grid.bounds[0]
    volume, values = torch.randn(1, 3, *shape, requires_grad=True), torch.randn(1, 200, 3)
    points = (low + (high - low) * torch.rand(1, 200, 3)).requires_grad_()
    normalized = (2 * (points - low) / (high - low) - 1)[:, None, None]
    torch_mode = "bilinear" if mode == "trilinear" else mode
    expected = grid_sample(volume, normalized, torch_mode, "border", align_corners).flatten(2).mT
    expected_gradients = torch.autograd.grad(expected, (volume, points), values)

    options = {"mode": mode, "align_corners": align_corners, "backend": backend}
    samples = et.sample_grid(volume, points, grid, **options)
    gradients = torch.autograd.grad(samples, (volume, points), values, materialize_grads=True)
    splatted = et.splat(points, values, grid, **options)
    (point_gradient,) = torch.autograd.grad(splatted, points, volume.detach())
    actual = samples, *gradients, splatted, point_gradient
    for actual_tensor, expected_tensor in zip(
        actual, (expected, *expected_gradients, *expected_gradients), strict=True
    ):
        torch.testing.assert_close(
            actual_tensor, expected_tensor, rtol=0, atol=1e-5 * expected_tensor.abs().max().item()
        )


@pytest.mark.parametrize("coordinates", ["world", "grid"])
def test_aligned_box_ends_at_the_outermost_values(coordinates, backend):
    grid, volume = et.Grid([[[0, 0, 0], [2, 1, 1]]], (2, 2, 3)), torch.arange(1.0, 13).view(1, 1, 2, 2, 3)
    points = torch.tensor([[[0, 0, 0], [2, 1, 1], [0.5, 0, 0], [-0.1, 0, 0], [2.1, 1, 1]]])
    options = {"coordinates": coordinates, "align_corners": True, "backend": backend}
    assert et.sample_grid(volume, points, grid, **options).flatten().tolist() == [1, 12, 1.5, 0, 0]
    assert et.splat(points, torch.ones(1, 5, 1), grid, **options).flatten().tolist() == [1.5, 0.5, *[0] * 9, 1]


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("value", [-torch.inf, torch.inf])
def test_infinite_volume_gives_no_nan(value, align_corners, backend):
    grid, volume = et.Grid(BOUNDS, (2, 3, 4)), torch.full((1, 2, 2, 3, 4), value, requires_grad=True)
    points = torch.tensor([[*BOUNDS[0], [0.3, 0.4, 3.1], [9, 9, 9]]], requires_grad=True)
    samples = et.sample_grid(volume, points, grid, align_corners=align_corners, backend=backend)
    assert samples[0].tolist() == [[value] * 2] * 3 + [[0, 0]]
    samples.backward(torch.ones_like(samples))
    assert volume.grad.sum().item() == pytest.approx(6)
    assert not points.grad.any()


def test_cell_centre_ignores_infinite_neighbours(backend):
    grid, volume = et.Grid(BOUNDS, (3, 3, 3)), torch.full((1, 1, 3, 3, 3), -torch.inf)
    volume[..., 1, 1, 1] = 7
    assert et.sample_grid(volume, torch.ones(1, 1, 3), grid, coordinates="grid", backend=backend).item() == 7


@pytest.mark.parametrize("create_graph", [False, True])
def test_point_gradient_at_first_cell_centre(backend, create_graph):
    grid, points = et.Grid([[[0, 0, 0], [2, 1, 1]]], (1, 1, 2)), torch.zeros(1, 1, 3, requires_grad=True)
    volume = torch.tensor([1.0, 4.0]).view(1, 1, 1, 1, 2)
    samples = et.sample_grid(volume, points, grid, coordinates="grid", backend=backend)
    assert torch.autograd.grad(samples.sum(), points, create_graph=create_graph)[0].flatten().tolist() == [3, 0, 0]
