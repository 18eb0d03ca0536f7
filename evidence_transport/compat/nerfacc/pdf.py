"""Resampling and searching along rays."""

import torch
from torch import Tensor

from ... import ops
from ...geometry.validation import check_float, check_same_device
from ...ops.packing import check_integers, check_packed_ranges
from ...ops.reference_backend import packing, search_dense_rows, search_packed_rows
from ...ops.validation import assert_on_device
from ...reference.importance_sampling import make_row_packed_info
from ...reference.packing import compute_sample_offsets, expand_ray_indices
from ._layout import make_interval_edges
from .data_specs import RayIntervals, RaySamples


def importance_sampling(
    intervals: RayIntervals, cdfs: Tensor, n_intervals_per_ray: Tensor | int, stratified: bool = False
) -> tuple[RayIntervals, RaySamples]:
    """Run `ops.importance_sampling`, and return the new intervals and samples in nerfacc's layout.

    The results are dense if `n_intervals_per_ray` is an integer, and packed if it is a tensor. With `stratified`, all
    samples of a ray have the same random offset.

    Args:
        intervals: the edges, dense [...,K] or packed [K].
        cdfs: the CDF at each edge, in the shape of `intervals.vals`.
        n_intervals_per_ray: the sample count of all rays, or of each ray.
        stratified: whether to jitter the samples.

    Returns:
        The new intervals, and one sample in each.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> edges = torch.tensor([[0.0, 1.0]])
        >>> nerfacc.importance_sampling(nerfacc.RayIntervals(edges), edges, 2)[1].vals
        tensor([[0.2500, 0.7500]])
    """
    check_float("intervals.vals", intervals.vals, "...", "K")
    input_packed_info = _get_packed_info(intervals)
    ray_shape = intervals.vals.shape[:-1] if input_packed_info is None else input_packed_info.shape[:1]
    if isinstance(n_intervals_per_ray, Tensor):
        check_integers("n_intervals_per_ray", n_intervals_per_ray, *ray_shape)
    jitter = torch.rand(ray_shape, device=intervals.device) if stratified else 0.5
    starts, ends, samples, packed_info = ops.importance_sampling(
        intervals.vals, cdfs, n_intervals_per_ray, jitter=jitter, packed_info=input_packed_info
    )
    if packed_info is None:
        return RayIntervals(torch.cat([starts, ends[..., -1:]], -1)), RaySamples(samples)
    ray_indices = expand_ray_indices(packed_info, len(samples))
    edges = make_interval_edges(
        starts, ends, compute_sample_offsets(packed_info, ray_indices) > 0, ray_indices, packed_info
    )
    return edges, RaySamples(samples, packed_info, ray_indices)


@torch.no_grad()
def searchsorted(
    sorted_sequence: RayIntervals | RaySamples, values: RayIntervals | RaySamples
) -> tuple[Tensor, Tensor]:
    """Return for each value the indices (left, right) with sequence[left] <= value < sequence[right] on its ray.

    Both are clamped to the ray's range. They are relative to the ray for dense `values`, and absolute for packed ones.

    Args:
        sorted_sequence: distances that ascend along each ray, dense [...,K] or packed [K].
        values: the distances to locate, dense [...,S] or packed [S].

    Returns:
        The left and the right indices, each in the shape of `values.vals`.

    Raises:
        ValueError: if a shape is invalid, or packed `vals` have neither `packed_info` nor `ray_indices`.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> edges = nerfacc.RayIntervals(torch.tensor([[0.0, 1.0, 2.0]]))
        >>> nerfacc.searchsorted(edges, nerfacc.RaySamples(torch.tensor([[1.5]])))
        (tensor([[1]]), tensor([[2]]))
    """
    keys, queries = sorted_sequence.vals, values.vals
    check_float("sorted_sequence.vals", keys, "...", "K")
    check_float("values.vals", queries, "...", "S")
    check_same_device(sorted_sequence=keys, values=queries)
    if keys.ndim > 1 and keys.shape[:-1] == queries.shape[:-1] and keys.shape[-1]:
        return search_dense_rows(keys, queries)

    packed_info = _get_packed_info(sorted_sequence)
    ray_ranges = make_row_packed_info(keys) if packed_info is None else check_packed_ranges(packed_info, keys)
    first, count = ray_ranges[_get_ray_indices(values, len(ray_ranges))].unbind(-1)
    left, right = search_packed_rows(keys.flatten(), queries, first, count)
    return (left - first, right - first) if queries.ndim > 1 else (left, right)


def _get_packed_info(distances: RayIntervals | RaySamples) -> Tensor | None:
    """Return the `packed_info` of `distances`, or None if they are dense."""
    if distances.vals.ndim > 1 or distances.packed_info is not None:
        return None if distances.vals.ndim > 1 else distances.packed_info
    if distances.ray_indices is None:
        raise ValueError("one-dimensional vals require packed_info or ray_indices, but both are None")
    return ops.pack_info(distances.ray_indices)


def _get_ray_indices(values: RayIntervals | RaySamples, n_rays: int) -> Tensor:
    """Return the ray index of each value, in a shape that broadcasts to that of `values.vals`."""
    *leading, size = values.vals.shape
    if leading:
        ray_indices = torch.arange(values.vals.shape[:-1].numel(), device=values.device).view(*leading, 1)
    elif values.ray_indices is not None:
        check_integers("values.ray_indices", ray_indices := values.ray_indices, size)
    elif values.packed_info is not None:
        check_integers("values.packed_info", values.packed_info, "n_rays", 2)
        ray_indices = expand_ray_indices(packing.validate_packed_info(values.packed_info, size), size)
    else:
        raise ValueError("one-dimensional vals require packed_info or ray_indices, but both are None")
    assert_on_device(
        ((ray_indices >= 0) & (ray_indices < n_rays)).all(),
        "values has a ray index that is out of range for sorted_sequence",
    )
    return ray_indices
