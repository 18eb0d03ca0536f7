"""Trilinear gather, the adjoint of `splat`."""

from collections.abc import Callable

import torch
from torch import Tensor

from evidence_transport.geometry.grid import GridShape, compute_trilinear_corners, locate_points
from evidence_transport.precision import get_compute_dtype, upcast


def apply_weights(weights: Tensor, values: Tensor) -> Tensor:
    """Return `weights * values`. A non-finite value gives 0 at weight 0, and gives its weight no gradient."""
    is_finite = values.isfinite()
    return torch.where(is_finite, weights, weights.detach()) * torch.where(is_finite | (weights != 0), values, 0)


def sum_weighted_corners(weights: Tensor, values: Tensor) -> Tensor:
    """Return the sum of `values` [corners,B,N,C] with `weights` [corners,B,N,1]."""
    return apply_weights(weights, values).sum(0)


def gather_trilinear(
    points: Tensor,
    valid: Tensor | None,
    table: Tensor,
    bounds: Tensor | None,
    shape: GridShape,
    nearest: bool,
    align_corners: bool,
    *,
    sum_weighted_corners: Callable[..., Tensor] = sum_weighted_corners,
    where: Callable[..., Tensor] = torch.where,
) -> Tensor:
    """Interpolate `table` [B*D*H*W,C] at `points` [B,N,3]. Invalid points and those outside the box give 0."""
    points = points.to(get_compute_dtype(points, table))
    coordinates, is_inside = locate_points(points, bounds, shape, nearest, align_corners)
    corners = compute_trilinear_corners(coordinates.to(table.dtype), shape, nearest)
    cells, weights = [torch.stack(part) for part in zip(*corners, strict=True)]  # each [corners,B,N]
    batch_offsets = torch.arange(len(points), device=points.device)[:, None] * (shape[0] * shape[1] * shape[2])
    values = table.index_select(0, (batch_offsets + cells).flatten()).view(*cells.shape, table.shape[1])
    samples = sum_weighted_corners(weights[..., None], values)
    return where((is_inside if valid is None else is_inside & valid)[..., None], samples, 0)


def sample_grid(
    volume: Tensor,
    points: Tensor,
    valid: Tensor | None,
    bounds: Tensor | None,
    nearest: bool,
    align_corners: bool,
    *,
    gather_trilinear: Callable[..., Tensor] = gather_trilinear,
) -> Tensor:
    """Sample `volume` [B,C,D,H,W] at `points` [B,N,3], grid coordinates if `bounds` is None. Returns [B,N,C]."""
    _, _, depth, height, width = volume.shape
    table = upcast(volume).movedim(1, -1).flatten(0, 3)  # one row per cell
    samples = gather_trilinear(points, valid, table, bounds, (depth, height, width), nearest, align_corners)
    return samples.to(volume.dtype)
