"""Packed samples: rays of different lengths, concatenated along one axis.

`rays` [R,2] holds the index of each ray's first sample and its sample count.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Assertion = Callable[[Tensor, str], None]


def assert_true(condition: Tensor, message: str) -> None:
    """Raise ValueError with `message` unless the scalar `condition` is true."""
    if not condition:
        raise ValueError(message)


def pack_info(ray_indices: Tensor, n_rays: int, *, assert_true: Assertion = assert_true) -> Tensor:
    """Return `rays` [n_rays,2] for the sorted `ray_indices` [S]."""
    queries = torch.arange(n_rays + 1, dtype=ray_indices.dtype, device=ray_indices.device)
    padded = torch.cat([queries[:1], ray_indices, queries[-1:] - 1])
    if len(ray_indices):
        assert_true((padded[1:] >= padded[:-1]).all(), "ray_indices must be sorted and lie in [0, n_rays)")
    edges = torch.searchsorted(padded[1:-1], queries, out_int32=ray_indices.dtype == torch.int32)
    return torch.stack([edges[:-1], edges.diff()], -1)


def validate_packed_info(packed_info: Tensor, sample_count: int, *, assert_true: Assertion = assert_true) -> Tensor:
    """Check that `packed_info` covers each sample once, in order. Returns it with the empty rays' starts normalized."""
    first, count = packed_info.long().unbind(-1)
    expected_first = count.cumsum(0) - count
    is_ordered = (count == 0) | ((count > 0) & (first == expected_first))
    assert_true(is_ordered.all() & (count.sum() == sample_count), "packed_info must cover each sample once, in order")
    return torch.stack([expected_first, count], -1)


def expand_ray_indices(rays: Tensor, sample_count: int) -> Tensor:
    """Return the ray index [S] of each sample."""
    return torch.repeat_interleave(rays[:, 1].long(), output_size=sample_count)


def compute_sample_offsets(rays: Tensor, ray_indices: Tensor) -> Tensor:
    """Return the index [S] of each sample within its ray."""
    return torch.arange(len(ray_indices), device=ray_indices.device) - rays[:, 0].index_select(0, ray_indices)
