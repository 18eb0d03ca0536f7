"""Multiresolution hash encoding: on each level, interpolate the table entries at the corners of a point's cell."""

import torch
from torch import Tensor
from torch.nn import functional

from evidence_transport.geometry.hash_grid import HASH_PRIMES, HashGridLevel, HashGridLevels
from evidence_transport.precision import upcast

UINT32_MASK = 2**32 - 1


def encode_hash_grid(
    points: Tensor, table: Tensor, levels: HashGridLevels, interpolation: str, active_levels: int, dtype: torch.dtype
) -> Tensor:
    """Encode `points` [N,D] with `table` [entries,F]. Returns [N,L*F] of `dtype`."""
    coordinates, feature_count = upcast(points).T.contiguous(), table.shape[1]
    level_tables = upcast(table).flatten().split([level.size * feature_count for level in levels.layout])
    feature_indices = torch.arange(feature_count, device=table.device)[:, None, None]
    columns = []
    for level_index in range(max(active_levels, 1)):  # with no active level, the gradients are still defined
        level = levels.layout[level_index]
        position = coordinates * level.scale + 0.5  # [D,N]
        cell = position.detach().floor()
        indices = compute_corner_indices(cell.long(), level, 1 if interpolation == "nearest" else 2)
        weights = compute_corner_weights(position - cell, interpolation)
        offsets = indices * feature_count + feature_indices  # [F,corners,N]
        values = level_tables[level_index].index_select(0, offsets.flatten()).view(offsets.shape)
        columns.append((values * weights).sum(1))
    features = torch.cat(columns)[: active_levels * feature_count].T
    return functional.pad(features, (0, (levels.level_count - active_levels) * feature_count)).to(dtype).contiguous()


def compute_corner_indices(cell: Tensor, level: HashGridLevel, corners_per_axis: int) -> Tensor:
    """Return the indices [corners,N], within `level`, of the corners of `cell` [D,N]. Arithmetic wraps as uint32."""
    vertices = cell[:, None] + torch.arange(corners_per_axis, device=cell.device)[:, None]  # [D,corners_per_axis,N]
    indices = vertices[0]
    for axis in range(1, len(cell)):
        if level.is_hashed:
            indices = (indices ^ (vertices[axis, :, None] * HASH_PRIMES[axis])).flatten(0, 1)
        else:
            indices = (indices + vertices[axis, :, None] * (level.resolution**axis & UINT32_MASK)).flatten(0, 1)
    return indices & (level.size - 1) if level.is_hashed else (indices & UINT32_MASK) % level.size


def compute_corner_weights(fraction: Tensor, interpolation: str) -> Tensor:
    """Return the weights [corners,N] of the corners, for the position `fraction` [D,N] within the cell."""
    if interpolation == "nearest":
        return fraction[:1] ** 0  # 1, with a zero gradient
    if interpolation == "smoothstep":
        fraction = fraction * fraction * (3 - 2 * fraction)
    weights, *other_axes = torch.stack([1 - fraction, fraction], 1).unbind()
    for axis_weights in other_axes:
        weights = (weights * axis_weights[:, None]).flatten(0, 1)
    return weights
