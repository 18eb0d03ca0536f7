"""Packed intervals in nerfacc's layout, in which contiguous intervals share an edge."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from .data_specs import RayIntervals


def make_interval_edges(
    starts: Tensor,
    ends: Tensor,
    is_joined: Tensor,
    ray_indices: Tensor,
    interval_ranges: Tensor,
    capacity: tuple[Tensor, int] | None = None,
) -> RayIntervals:
    """Return the edges of packed intervals; `is_joined` marks those that start at the previous interval's end.

    `capacity` holds each ray's first index and the total size of an over-allocated buffer, whose padding is 0.
    """
    edge_offsets = pad((2 - is_joined.long()).cumsum(0), (1, 0))  # the number of edges that precede each interval
    first, right = edge_offsets[interval_ranges[:, 0]], edge_offsets[1:] - 1
    packed_info = torch.stack([first, edge_offsets[interval_ranges.sum(-1)] - first], -1)
    if capacity is not None:
        right = right + (capacity[0] - first)[ray_indices]
    size, left = int(edge_offsets[-1]) if capacity is None else capacity[1], right - 1
    vals, indices = (
        scatter_values(a, left, size).index_copy_(0, right, b) for a, b in ((starts, ends), (ray_indices, ray_indices))
    )
    is_left, is_right = (is_joined.new_zeros(size).index_fill_(0, side, True) for side in (left, right))
    return RayIntervals(vals, packed_info, indices, is_left, is_right)


def scatter_values(values: Tensor, indices: Tensor, size: int) -> Tensor:
    """Return a zero tensor [`size`] with `values` at `indices`."""
    return values.new_zeros(size).index_copy_(0, indices, values)
