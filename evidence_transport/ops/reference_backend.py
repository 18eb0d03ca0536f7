"""The "reference" backend: the formulas of `reference`, with bounded memory and with the CPU fast paths.

Each namespace has the name and the entry points of a module of `reference` and of `kernels`. Chunk sizes are counted
in samples, as in `chunking`.
"""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from .. import chunking, reference
from ..arguments import Activations, TraversalInputs
from ..chunking import chunked, chunked_rays, get_upper_bound, is_functorch_active, run_in_chunks, run_in_row_chunks
from ..precision import upcast
from ..reference.cost_volume import WarpedFeatures
from ..reference.evidence import project_to_view
from . import cpu_fast_paths as fast
from . import cpu_traversal, cpu_trilinear, rmsprop
from . import reference_render as render
from .validation import assert_on_device

__all__ = [
    "composite",
    "cost_volume",
    "distortion",
    "evidence",
    "harmonics",
    "hash_grid",
    "importance_sampling",
    "mass",
    "mlp",
    "packing",
    "render",
    "rmsprop",
    "sample_grid",
    "scan",
    "search_dense_rows",
    "search_packed_rows",
    "semi_global",
    "splat",
    "traverse_grids",
]

hash_grid, semi_global = reference.hash_grid, reference.semi_global

# packing, scan, composite and distortion

packing = SimpleNamespace(
    pack_info=partial(reference.packing.pack_info, assert_true=assert_on_device),
    validate_packed_info=partial(reference.packing.validate_packed_info, assert_true=assert_on_device),
)

scan = SimpleNamespace(scan=chunked_rays(1)(partial(reference.scan.scan, scan_rays=fast.scan_rays)))

_composite = chunked_rays(3)(
    partial(reference.composite.composite, scan_rays=fast.scan_rays, sum_along_rays=fast.sum_along_rays)
)
composite = SimpleNamespace(
    composite=_composite,
    render_samples=partial(
        reference.composite.render_samples, composite=_composite, sum_along_rays=fast.sum_along_rays
    ),
)

_compute_interval_distortion = partial(
    reference.distortion.compute_interval_distortion, scan_rays=fast.scan_rays, sum_along_rays=fast.sum_along_rays
)
distortion = SimpleNamespace(compute_interval_distortion=chunked_rays(3)(_compute_interval_distortion))

# importance_sampling

search_dense_rows = chunked((0, 0), 0, lambda _, queries: queries.shape[1:].numel())(
    reference.importance_sampling.search_dense_rows
)


@chunked(in_dims=(None, 0, 0, 0), out_dim=0, samples_per_item=lambda _, queries, *__: queries.shape[1:].numel())
def search_packed_rows(keys: Tensor, queries: Tensor, first: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
    max_count = get_upper_bound(count, len(keys))
    return reference.importance_sampling.search_packed_rows(keys, queries, first, count, max_count, take=fast.take)


_sample_intervals = partial(
    reference.importance_sampling.importance_sampling, search_packed_rows=search_packed_rows, take=fast.take
)


def _sample_intervals_in_chunks(
    edges: Tensor, cdfs: Tensor, edge_ranges: Tensor | None, jitter: Tensor | float, count: int, rays: Tensor | None
) -> tuple[Tensor, ...]:
    arguments = edges, cdfs, edge_ranges, jitter, count, rays
    if edge_ranges is not None or rays is not None:
        return _sample_intervals(*arguments)
    in_dims = [0, 0, None, 0 if isinstance(jitter, Tensor) else None, None, None]
    return run_in_chunks(_sample_intervals, arguments, in_dims, 0, count)


importance_sampling = SimpleNamespace(importance_sampling=_sample_intervals_in_chunks)

# traverse_grids

_find_occupancy_segments = chunked((0,) * 5, 0, lambda *arguments: sum(arguments[5].shape[1:]) // 8)(
    reference.traverse_grids.find_occupancy_segments
)
_traverse_rays = chunked((0,) * 7, 0, lambda *_: 8)(
    partial(reference.traverse_grids.traverse_rays, find_occupancy_segments=_find_occupancy_segments)
)
_traverse_cell_by_cell = chunked((0,) * 7, 0, lambda *_: 16)(cpu_traversal.traverse_rays)


def _traverse_grids(inputs: TraversalInputs) -> tuple[Tensor, ...]:
    traverse_rays = _traverse_cell_by_cell if cpu_traversal.is_applicable(inputs) else _traverse_rays
    return reference.traverse_grids.traverse_grids(inputs, traverse_rays=traverse_rays)


traverse_grids = SimpleNamespace(traverse_grids=_traverse_grids)

# mlp

MLP_CHUNK_LENGTH = 4096  # rows
MAX_UNCHUNKED_MLP_ROWS = 16384  # up to here, splitting and concatenating cost more than the cache saves


def _apply_mlp(
    inputs: Tensor, weights: Sequence[Tensor], biases: Any, activations: Activations, dtype: torch.dtype
) -> Tensor:
    """A CPU keeps a chunk's activations in its cache, except in 16 bits, where summing chunks would round gradients."""
    if (
        not chunking.is_eager_cpu(inputs)
        or inputs.numel() <= MAX_UNCHUNKED_MLP_ROWS * inputs.shape[-1]
        or any([tensor is not None and tensor.dtype.itemsize < 4 for tensor in (*weights, *biases)])
        or dtype.itemsize < 4
    ):
        return reference.mlp.apply_mlp(inputs, weights, biases, activations, dtype)
    chunks = inputs.flatten(0, -2).split(MLP_CHUNK_LENGTH)
    outputs = torch.cat([reference.mlp.apply_mlp(chunk, weights, biases, activations, dtype) for chunk in chunks])
    return outputs.view(*inputs.shape[:-1], -1)


mlp = SimpleNamespace(
    apply_mlp=_apply_mlp, apply_packed_mlp=partial(reference.mlp.apply_packed_mlp, apply_mlp=_apply_mlp)
)

# harmonics


def _evaluate_harmonics(degree: int, dirs: Tensor, coeffs: Tensor, masks: Tensor | None) -> Tensor:
    evaluate_rows = partial(reference.harmonics.spherical_harmonics, degree, sum_weighted_rows=fast.sum_weighted_rows)
    return run_in_row_chunks(evaluate_rows, dirs.shape[:-1], (degree + 1) ** 2, dirs, coeffs, masks)


harmonics = SimpleNamespace(spherical_harmonics=_evaluate_harmonics)

# mass


@chunked(in_dims=(0, 0), out_dim=0, samples_per_item=lambda scores, *_: scores.shape[1])
def _compute_row_mass(scores: Tensor, valid: Tensor, temperature: float, min_candidates: int) -> Tensor:
    """Transpose `scores` [N,K], because a CPU reduces slowly along a short last axis."""
    columns = fast.make_contiguous(upcast(scores).T), fast.make_contiguous(valid.T)
    excess = reference.mass.compute_excess_mass(*columns, temperature, min_candidates, dim=0)
    return fast.make_contiguous(excess.T).to(scores.dtype)


def _compute_mass(scores: Tensor, valid: Tensor | None, temperature: float, min_candidates: int) -> Tensor:
    if scores.numel() == 0:
        return scores.clone()
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
    shape = -1, scores.shape[-1]
    return _compute_row_mass(scores.reshape(shape), valid.reshape(shape), temperature, min_candidates).reshape_as(
        scores
    )


mass = SimpleNamespace(localization_mass=_compute_mass)

# sample_grid and splat


def _make_planar(tensor: Tensor) -> Tensor:
    """Return `tensor` [B,N,C] with each channel contiguous in memory."""
    return fast.make_contiguous(tensor.mT).mT


@chunked(in_dims=(1, 1), out_dim=1, samples_per_item=lambda points, _, table, *__: len(points) * (table.shape[1] + 2))
def _gather_trilinear(points: Tensor, *arguments: Any) -> Tensor:
    return reference.sample_grid.gather_trilinear(
        _make_planar(points), *arguments, sum_weighted_corners=fast.sum_weighted_corners, where=fast.where
    )


@chunked(in_dims=(1, 1, 1), out_dim=None, samples_per_item=lambda points, *_: 2 * len(points))
def _scatter_add_trilinear(points: Tensor, values: Tensor, *arguments: Any) -> None:
    reference.splat.scatter_add_trilinear(_make_planar(points), _make_planar(values), *arguments, where=fast.where)


@chunked(in_dims=(1, 1, 1), out_dim=None, samples_per_item=lambda points, *_: len(points))
def _scatter_add_nearest(points: Tensor, *arguments: Any) -> None:
    reference.splat.scatter_add_nearest(_make_planar(points.detach()), *arguments)


_sample_grid = partial(reference.sample_grid.sample_grid, gather_trilinear=_gather_trilinear)
_splat = partial(
    reference.splat.splat, scatter_add_trilinear=_scatter_add_trilinear, scatter_add_nearest=_scatter_add_nearest
)
sample_grid = SimpleNamespace(sample_grid=partial(cpu_trilinear.sample_grid, reference=_sample_grid))
splat = SimpleNamespace(splat=partial(cpu_trilinear.splat, reference=_splat))

# evidence

# Decorates a function of (voxels [N,3], view, ...) whose results are 0 at the voxels not visible in `view`.
_chunked_over_visible_voxels = partial(
    chunked,
    samples_per_item=lambda voxels, view, *_: 8 * len(view.center),
    active_mask=lambda voxels, view, *_: project_to_view(view, voxels[None, None])[1],
)
_compute_view_agreement = chunked(
    in_dims=(0,),
    out_dim=2,
    samples_per_item=lambda voxels, views: len(views) * len(views[0].center),
    active_mask=lambda voxels, views: torch.stack([project_to_view(view, voxels[None, None])[1] for view in views]),
)(reference.evidence.compute_view_agreement)
_compute_mean_scores = _chunked_over_visible_voxels((0,), 1)(reference.evidence.compute_mean_scores)
_compute_center_mass = _chunked_over_visible_voxels((0,), 2)(reference.evidence.compute_center_mass)
_transport_view = _chunked_over_visible_voxels((0, None, 2), None)(
    partial(reference.evidence.transport_view, scatter_add_trilinear=_scatter_add_trilinear)
)

evidence = SimpleNamespace(
    appearance_evidence=partial(reference.evidence.appearance_evidence, compute_view_agreement=_compute_view_agreement),
    profile_scores=partial(reference.evidence.profile_scores, compute_mean_scores=_compute_mean_scores),
    center_evidence=partial(
        reference.evidence.center_evidence,
        compute_view_agreement=_compute_view_agreement,
        compute_center_mass=_compute_center_mass,
    ),
    transport_evidence=partial(
        reference.evidence.transport_evidence,
        compute_view_agreement=_compute_view_agreement,
        transport_view=_transport_view,
    ),
)

# cost_volume


def _warp_sources(depths: Tensor, *arguments: Any) -> WarpedFeatures:
    needs_gradient = depths.requires_grad or is_functorch_active()
    return reference.cost_volume.warp_sources(
        depths, *arguments, needs_depth_gradient=needs_gradient, grid_sample=fast.grid_sample
    )


def _count_row_samples(depths: Tensor, features: Tensor, mask: Tensor | None, rays: Tensor, *_: object) -> int:
    return depths.shape[1] * rays[0, ..., 0, :].numel() * ((features.shape[1] + 7) // 8)


_compute_costs = chunked((-2,) * 4, -2, _count_row_samples, None, lambda: chunking.MAX_SAVED_SAMPLES // 8)(
    partial(reference.cost_volume.compute_costs, warp_sources=_warp_sources, vecdot=fast.vecdot)
)


def _make_channels_last(features: Tensor) -> Tensor:
    """Return `features` [...,C,h,w] with each pixel's channels contiguous in memory."""
    return features.movedim(-3, -1).contiguous().movedim(-1, -3)


_iterate_view_pairs = partial(reference.cost_volume.iterate_view_pairs, contiguous=_make_channels_last)
cost_volume = SimpleNamespace(
    cost_volume=partial(
        reference.cost_volume.cost_volume, iterate_view_pairs=_iterate_view_pairs, compute_costs=_compute_costs
    )
)
