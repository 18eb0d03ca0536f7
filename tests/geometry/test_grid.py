"""`Grid`: coordinate conventions, precision and validation."""

import math

import pytest
import torch

import evidence_transport as et


def test_cell_centres_and_axis_order():
    grid = et.Grid([[[0, 10, 20], [6, 12, 24]]], (1, 2, 3))
    assert grid.cell.tolist() == [[2, 1, 4]] and grid.delta.tolist() == [1]
    assert grid.centers()[0, 0, 1, 2].tolist() == [5, 11.5, 22]
    assert grid.to_grid(grid.bounds).tolist() == [[[-0.5, -0.5, -0.5], [2.5, 1.5, 0.5]]]
    assert grid.contains(torch.tensor([[[6, 10, 24], [6.001, 10, 24]]])).tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("high", "shape", "message"),
    [
        (0, (2, 2, 2), "max > min"),
        (math.inf, (2, 2, 2), "finite"),
        (1, (2, 0, 2), "at least 1"),
        (1, (999,) * 3, "limit"),
    ],
)
def test_invalid_grid_raises(high, shape, message):
    with pytest.raises(ValueError, match=message):
        et.Grid([[[0, 0, 0], [1, high, 1]]], shape)


def test_large_list_coordinates_keep_fp64_precision():
    assert et.Grid([[[5e6 + 0.1, 0, 0], [5e6 + 3.3, 1, 1]]], (1, 1, 1)).cell[0, 0].item() == pytest.approx(3.2)


def test_default_device_does_not_move_bounds():
    bounds = torch.tensor([[[0.0, 0, 0], [1, 1, 1]]])
    with torch.device("meta"):
        assert et.Grid(bounds, (1, 1, 1)).bounds.is_cpu
