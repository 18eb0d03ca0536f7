"""Trilinear scatter that conserves mass."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from evidence_transport.geometry.grid import GridShape, compute_trilinear_corners, locate_points
from evidence_transport.precision import get_compute_dtype, upcast

DISCARD_ROW_COUNT = 256  # rows that receive the invalid points; with one, atomic additions would serialize


def scatter_add_trilinear(
    points: Tensor,
    values: Tensor,
    valid: Tensor | None,
    volume: Tensor,
    bounds: Tensor | None,
    shape: GridShape,
    align_corners: bool = False,
    *,
    where: Callable[..., Tensor] = torch.where,
) -> None:
    """Add the `values` of each valid point inside the box to its eight neighboring cells of `volume` [B,C,D*H*W]."""
    points = points.to(get_compute_dtype(points, values))
    coordinates, is_inside = locate_points(points, bounds, shape, False, align_corners)
    values = where((is_inside if valid is None else is_inside & valid)[:, None], values.mT, 0)
    is_finite = (values.detach() * 0).sum(1) == 0
    for cell, weight in compute_trilinear_corners(coordinates.to(values.dtype), shape):
        terms = weight[:, None] * where((is_finite | (weight > 0))[:, None], values, 0)  # 0 * inf would be NaN
        volume.scatter_add_(2, cell[:, None].expand_as(terms), terms)


def scatter_add_nearest(
    points: Tensor,
    values: Tensor,
    valid: Tensor | None,
    table: Tensor,
    bounds: Tensor | None,
    shape: GridShape,
    align_corners: bool,
) -> None:
    """Add the `values` of each valid point inside the box to its cell's row of `table` [B*D*H*W + discard rows,C]."""
    points = points.detach().to(get_compute_dtype(points, values))
    coordinates, is_inside = locate_points(points, bounds, shape, True, align_corners)
    ((cell, _),) = compute_trilinear_corners(coordinates, shape, True)
    batch_offsets = torch.arange(len(points), device=points.device)[:, None] * math.prod(shape)
    discard_rows = len(table) - 1 - cell % DISCARD_ROW_COUNT
    rows = torch.where(is_inside if valid is None else is_inside & valid, batch_offsets + cell, discard_rows)
    table.index_add_(0, rows.flatten(), values.flatten(0, 1))


def splat(
    points: Tensor,
    values: Tensor,
    valid: Tensor | None,
    bounds: Tensor | None,
    shape: GridShape,
    nearest: bool = False,
    align_corners: bool = False,
    *,
    scatter_add_trilinear: Callable[..., None] = scatter_add_trilinear,
    scatter_add_nearest: Callable[..., None] = scatter_add_nearest,
) -> Tensor:
    """Scatter `values` [B,N,C] at `points` [B,N,3], grid coordinates if `bounds` is None. Returns [B,C,D,H,W]."""
    (batch, _, channels), cell_count = values.shape, math.prod(shape)
    # An empty tensor that depends on both inputs, so that both are in the autograd graph.
    empty = upcast(values[:, :0, :1]) + points[:, :0, :1].to(get_compute_dtype(values))
    if nearest:
        table = empty.new_zeros(batch * cell_count + DISCARD_ROW_COUNT, channels)
        scatter_add_nearest(points, upcast(values), valid, table, bounds, shape, align_corners)
        volume = table[: batch * cell_count].view(batch, cell_count, channels).mT.contiguous() + empty.sum()
    else:
        volume = empty.new_zeros(batch, channels, cell_count)
        scatter_add_trilinear(points, upcast(values), valid, volume, bounds, shape, align_corners)
    return volume.view(batch, channels, *shape).to(values.dtype)
