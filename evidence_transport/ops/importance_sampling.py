"""Inverse transform sampling along rays."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry.validation import check_float, check_same_device
from .backend import select_backend
from .packing import check_integers, check_packed_ranges, flatten_rays
from .validation import check_count, check_per_ray_argument, detach_if_needed


class Resampled(NamedTuple):
    """The result of `importance_sampling`."""

    t_starts: Tensor  # [...,count], or packed
    t_ends: Tensor  # likewise
    samples: Tensor  # likewise
    packed_info: Tensor | None  # [n_rays,2] for packed results


def importance_sampling(
    edges: Tensor,
    cdfs: Tensor,
    count: int | Tensor,
    *,
    jitter: Tensor | float = 0.5,
    packed_info: Tensor | None = None,
    backend: str = "auto",
) -> Resampled:
    """Draw samples along each ray from a piecewise linear CDF, with an interval around each. No gradient.

    Sample i lies at the fraction (i + jitter) / count of the CDF's range. Intervals meet halfway between samples. The
    outer two are symmetric about their samples and clamped to the edges, and a single interval spans the edges. A ray
    with no edges gives zeros.

    Args:
        edges: non-decreasing distances, dense [...,K] or packed [K].
        cdfs: the non-decreasing CDF at `edges`, with their shape.
        count: the samples per ray: a number, or integers [...], which give packed results and synchronize once.
        jitter: a number in [0,1], or a tensor [...], which is clamped to that range.
        packed_info: integers [n_rays,2], each ray's first index and edge count, for packed `edges`.
        backend: "auto", "reference" or "triton".

    Returns:
        `t_starts`, `t_ends` and `samples`, each [...,count] or packed, and their `packed_info`, or None if dense.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, or `count`, `jitter` or `packed_info` is out of range.

    Examples:
        >>> et.ops.importance_sampling(torch.tensor([0.0, 1, 5]), torch.tensor([0, 0.5, 1]), 2).samples
        tensor([0.5000, 3.0000])
    """
    check_float("edges", edges, "...", "K")
    check_float("cdfs", cdfs, *edges.shape)
    edge_ranges = None if packed_info is None else check_packed_ranges(packed_info, edges)
    ray_shape = edges.shape[:-1] if edge_ranges is None else edge_ranges.shape[:1]
    if edge_ranges is None and not edges.shape[-1]:
        raise ValueError(f"edges must hold at least one value for each ray, not {list(edges.shape)}")
    jitter = check_per_ray_argument("jitter", jitter, *ray_shape)
    if not isinstance(jitter, Tensor) and not 0 <= jitter <= 1:
        raise ValueError(f"jitter must lie in [0, 1], not {jitter}")
    tensors = {name: value for name, value in (("count", count), ("jitter", jitter)) if isinstance(value, Tensor)}
    check_same_device(edges=edges, cdfs=cdfs, **tensors)
    sample_count, rays = (
        _pack_counts(count, ray_shape) if isinstance(count, Tensor) else (check_count("count", count, 0), None)
    )

    edges, cdfs = detach_if_needed(edges), detach_if_needed(cdfs)
    if len(ray_shape) != 1:
        edges, cdfs = flatten_rays(edges), flatten_rays(cdfs)
    implementation = select_backend(backend, edges, cdfs).importance_sampling.importance_sampling
    results = implementation(edges, cdfs, edge_ranges, jitter, sample_count, rays)
    if len(ray_shape) != 1 and rays is None:
        results = [result.view(*ray_shape, sample_count) for result in results]
    return Resampled._make([*results, rays])


def _pack_counts(counts: Tensor, ray_shape: torch.Size) -> tuple[int, Tensor]:
    """Return the total sample count and the `packed_info` for the per-ray `counts`."""
    check_integers("count", counts, *ray_shape)
    counts = counts.flatten().long()
    sample_count, negative_count = torch.stack([counts.sum(), (counts < 0).sum()]).tolist()
    if negative_count:
        raise ValueError(f"count must not be negative, but {negative_count} of its entries are")
    return sample_count, torch.stack([counts.cumsum(0) - counts, counts], -1)
