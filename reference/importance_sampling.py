"""Intervals of equal probability along rays, by inverse transform sampling of a piecewise linear CDF."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from evidence_transport.precision import get_compute_dtype
from evidence_transport.reference.packing import compute_sample_offsets, expand_ray_indices

MIN_BIN_PROBABILITY = 1e-10  # a sample in a bin with less probability lies at the bin's midpoint


def make_row_packed_info(rows: Tensor) -> Tensor:
    """Return the first index and the length of each row of `rows` [...,K] in `rows.flatten()`."""
    first = torch.arange(rows.shape[:-1].numel(), device=rows.device) * rows.shape[-1]
    return torch.stack([first, torch.full_like(first, rows.shape[-1])], -1)


def search_dense_rows(keys: Tensor, queries: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices with keys[left] <= query < keys[right], clamped to the row, for sorted `keys` [R,...,K]."""
    right = torch.searchsorted(keys.contiguous(), queries.contiguous(), right=True).clamp(max=keys.shape[-1] - 1)
    return (right - 1).clamp(min=0), right


def search_packed_rows(
    keys: Tensor,
    queries: Tensor,
    first: Tensor,
    count: Tensor,
    max_count: int | None = None,
    *,
    take: Callable[..., Tensor] = torch.take,
) -> tuple[Tensor, Tensor]:
    """`search_dense_rows` for packed `keys`: each query bisects the `count` keys from index `first`.

    `max_count` is an upper bound on `count`, by default the number of keys.
    """
    low, high = (bound.expand_as(queries) for bound in (first, first + count - 1))
    remaining = len(keys) if max_count is None else max_count
    while remaining > 1:
        middle = (low + high) >> 1
        is_above = ~(take(keys, middle.clamp(0, len(keys) - 1)) > queries) & (low < high)
        low, high = low + is_above * (middle + 1 - low), middle + is_above * (high - middle)
        remaining = (remaining + 1) // 2
    return torch.maximum(low - 1, first), low.clone()


def importance_sampling(
    edges: Tensor,
    cdfs: Tensor,
    edge_ranges: Tensor | None,
    jitter: Tensor | float,
    count: int,
    rays: Tensor | None,
    *,
    search_packed_rows: Callable[..., tuple[Tensor, Tensor]] = search_packed_rows,
    take: Callable[..., Tensor] = torch.take,
) -> tuple[Tensor, ...]:
    """Sample the distribution `cdfs` at `edges`, both [R,K] or packed by `edge_ranges` [R,2].

    Returns:
        The interval starts, the interval ends and the samples, each [R,count], or [count] packed by `rays`.
    """
    dtype, compute_dtype, is_dense = edges.dtype, get_compute_dtype(edges, cdfs), edge_ranges is None and rays is None
    ranges = make_row_packed_info(edges) if edge_ranges is None else edge_ranges.long()
    if rays is None:
        ray, index = torch.arange(len(ranges), device=ranges.device)[:, None], torch.arange(count, device=ranges.device)
        counts = torch.full_like(ray, count)
    else:
        ray = expand_ray_indices(rays, count)
        index, counts = compute_sample_offsets(rays, ray), rays[ray, 1]
    first, length = ranges[ray].unbind(-1)
    first, length = first.masked_fill(length == 0, edges.numel()), length.clamp(min=1)  # an empty ray reads the padding
    last = first + length - 1
    t, p = pad(edges.flatten().to(compute_dtype), (0, 1)), pad(cdfs.flatten().to(compute_dtype), (0, 1))

    offset = jitter[ray].to(compute_dtype).clamp(0, 1) if isinstance(jitter, Tensor) else jitter
    u = p[first] + (index.to(compute_dtype) + offset) * ((p[last] - p[first]) / counts)
    if is_dense:
        left, right = [first + column for column in search_dense_rows(cdfs.to(compute_dtype), u)]
    else:
        left, right = search_packed_rows(p, u, first, length)
    t0, t1, p0, p1 = take(t, left), take(t, right), take(p, left), take(p, right)
    samples = torch.where(p1 - p0 < MIN_BIN_PROBABILITY, (t0 + t1) / 2, t0 + (u - p0) * ((t1 - t0) / (p1 - p0)))

    # Intervals meet halfway between samples. The outer two are symmetric about their samples, clamped to the edges.
    previous, following, is_single = samples.roll(1, -1), samples.roll(-1, -1), counts == 1
    first_start = torch.where(is_single, t[first], torch.maximum(samples - (following - samples) / 2, t[first]))
    last_end = torch.where(is_single, t[last], torch.minimum(samples + (samples - previous) / 2, t[last]))
    starts = torch.where(index == 0, first_start, (previous + samples) / 2)
    ends = torch.where(index == counts - 1, last_end, (samples + following) / 2)
    return starts.to(dtype), ends.to(dtype), samples.to(dtype)
