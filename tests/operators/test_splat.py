"""`splat`: known weights, non-finite inputs, large batches and deterministic accumulation."""

import math

import pytest
import torch

import evidence_transport as et


@pytest.fixture
def cube(device):
    return et.Grid([[[0, 0, 0], [2, 2, 2]]], (2, 2, 2))


@pytest.mark.parametrize(
    ("point", "expected"),
    [
        ((1, 1, 1), [0.125] * 8),
        ((0, 0, 0), [1, 0, 0, 0, 0, 0, 0, 0]),
        ((0.25, 0.5, 0.5), [1, 0, 0, 0, 0, 0, 0, 0]),
        ((0.75, 0.5, 2), [0, 0, 0, 0, 0.75, 0.25, 0, 0]),
        ((0.5, 1.5, 0.5), [0, 0, 1, 0, 0, 0, 0, 0]),
    ],
)
def test_known_weights(backend, cube, point, expected):
    volume = et.splat(torch.tensor([[point]]).float(), torch.full((1, 1, 1), 3.0), cube, backend=backend)
    assert (volume.flatten() / 3).tolist() == expected


def test_outside_and_invalid_points_are_ignored(backend, cube):
    positions = [[3e38, 1, 1], [1, math.nan, 1], [1, 1, -math.inf], [2.001, 1, 1], [1, -1e-3, 1], [1, 1, 1], [1, 1, 1]]
    points = torch.tensor([positions], requires_grad=True)
    values = torch.tensor([[1, 1, 1, 1, 1, math.nan, 8]])[..., None].requires_grad_()
    volume = et.splat(points, values, cube, valid=~values[..., 0].isnan(), backend=backend)
    volume.flatten()[0].backward()
    assert volume.flatten().tolist() == [1] * 8
    assert values.grad.flatten().tolist() == [0] * 6 + [0.125]
    assert points.grad[0].tolist() == [[0] * 3] * 6 + [[-2] * 3]


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
def test_nonfinite_value_affects_only_cells_with_nonzero_weight(backend, cube, value):
    points, values = torch.tensor([[[0.5, 0.5, 0.5], [1, 1.5, 1.5]]]), torch.tensor([[[value, 2], [value, 2]]])
    expected = torch.tensor([[value, 0, 0, 0, 0, 0, value, value], [2, 0, 0, 0, 0, 0, 1, 1]])
    volume = et.splat(points, values, cube, backend=backend)
    torch.testing.assert_close(volume[0].flatten(1), expected, rtol=0, atol=0, equal_nan=True)


def test_bf16_values_are_summed_in_fp32(backend, cube):
    ones = torch.ones(1, 4096, 1, dtype=torch.bfloat16)
    assert et.splat(torch.full((1, 4096, 3), 0.5), ones, cube, backend=backend).flatten()[0] == 4096


def test_empty_points(backend, cube):
    points, values = torch.zeros(1, 0, 3, requires_grad=True), torch.zeros(1, 0, 2, requires_grad=True)
    volume = et.splat(points, values, cube, backend=backend)
    volume.sum().backward()
    assert torch.equal(volume, torch.zeros(1, 2, 2, 2, 2))
    assert values.grad.shape == values.shape


def test_batch_exceeds_launch_grid_axis_limit(backend, cube, device):
    if backend == "triton" and device.type == "cpu":
        pytest.skip("too many programs to interpret")
    grid = et.Grid(cube.bounds.expand(66_000, 2, 3), (1, 1, 2))
    values = torch.rand(66_000, 1, 1, requires_grad=True)
    volume = et.splat(torch.full((66_000, 1, 3), 0.75), values, grid, backend=backend)
    volume[..., 0].sum().backward()
    torch.testing.assert_close(volume.flatten(1), values[:, 0] * torch.tensor([0.75, 0.25]))
    assert (values.grad == 0.75).all()


def test_deterministic_sum_is_order_independent(kernels, cube, deterministic):
    points, values = torch.rand(1, 500, 3), torch.randn(1, 500, 2) * torch.tensor([1e-20, 1e20])
    actual = et.splat(points, values, cube, coordinates="grid", backend=kernels)
    expected, magnitude = (
        et.splat(points.double(), v.double(), cube, coordinates="grid") for v in (values, values.abs())
    )
    # The integer sum is exact. A term is rounded six times, and the sum once, each by at most 2^-24.
    assert ((actual - expected).abs() <= 7 * 2**-24 * magnitude).all() and magnitude.all()
    for order in (torch.randperm(500) for _ in range(20)):
        assert torch.equal(
            et.splat(points[:, order], values[:, order], cube, coordinates="grid", backend=kernels), actual
        )


def test_deterministic_sum_propagates_nonfinite_values(kernels, cube, deterministic):
    volume = et.splat(torch.ones(1, 1, 3), torch.tensor([[[math.inf, 8.0]]]), cube, backend=kernels)
    assert not volume[0, 0].isfinite().any()
    assert (volume[0, 1] == 1).all()


@pytest.mark.parametrize("channels", [3, 6])
def test_replicated_accumulator_matches_reference(kernels, cube, channels):
    from tests.support.interpreter import use_gpu_block_sizes

    grid = et.Grid(cube.bounds.expand(2, 2, 3), (2, 1, 3))
    points, values = 2 * torch.rand(2, 400, 3), torch.rand(2, 400, channels)
    with use_gpu_block_sizes():
        volume = et.splat(points, values, grid, backend=kernels)
    torch.testing.assert_close(volume.double(), et.splat(points.double(), values.double(), grid), rtol=1e-5, atol=0)
