"""Ray intersection with boxes, and traversal of occupancy grids."""

import math

import torch
from torch import Tensor

from ... import ops
from ...geometry.validation import check_float, check_mask, check_same_device, check_shape
from ...precision import get_compute_dtype
from ...reference.packing import compute_sample_offsets
from ...reference.traverse_grids import intersect_boxes
from ._layout import make_interval_edges, scatter_values
from .data_specs import RayIntervals, RaySamples


@torch.no_grad()
def ray_aabb_intersect(
    rays_o: Tensor,
    rays_d: Tensor,
    aabbs: Tensor,
    near_plane: float = -math.inf,
    far_plane: float = math.inf,
    miss_value: float = math.inf,
) -> tuple[Tensor, Tensor, Tensor]:
    """Intersect rays with axis-aligned boxes.

    Args:
        rays_o: [R,3], the ray origins.
        rays_d: [R,3], the ray directions.
        aabbs: [L,6], each box's minimum and maximum corners.
        near_plane: the lower clamp on the entry distance. It does not change `hits`.
        far_plane: the upper clamp on the exit distance. It does not change `hits`.
        miss_value: the distance for a ray that misses a box.

    Returns:
        t_mins, t_maxs: [R,L], the entry and exit distances, or `miss_value`.
        hits: bool [R,L], whether the ray intersects the box in front of its origin.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> rays = torch.tensor([[-1.0, 0.5, 0.5]]), torch.tensor([[1.0, 0.0, 0.0]])
        >>> aabbs = torch.tensor([[0.0, 0, 0, 1, 1, 1]])
        >>> nerfacc.ray_aabb_intersect(*rays, aabbs)
        (tensor([[1.]]), tensor([[2.]]), tensor([[True]]))
    """
    check_float("rays_o", rays_o, "R", 3)
    check_float("rays_d", rays_d, len(rays_o), 3)
    check_float("aabbs", aabbs, "L", 6)
    check_same_device(rays_o=rays_o, rays_d=rays_d, aabbs=aabbs)
    dtype = get_compute_dtype(rays_o, rays_d, aabbs)
    t_mins, t_maxs, hits = (
        part.contiguous() for part in intersect_boxes(rays_o.to(dtype), rays_d.to(dtype), aabbs.to(dtype))
    )
    return (
        t_mins.clamp(min=near_plane).where(hits, miss_value),
        t_maxs.clamp(max=far_plane).where(hits, miss_value),
        hits,
    )


@torch.no_grad()
def traverse_grids(
    rays_o: Tensor,
    rays_d: Tensor,
    binaries: Tensor,
    aabbs: Tensor,
    near_planes: Tensor | None = None,
    far_planes: Tensor | None = None,
    step_size: float = 1e-3,
    cone_angle: float = 0.0,
    traverse_steps_limit: int | None = None,
    over_allocate: bool = False,
    rays_mask: Tensor | None = None,
    t_sorted: Tensor | None = None,
    t_indices: Tensor | None = None,
    hits: Tensor | None = None,
) -> tuple[RayIntervals, RaySamples, Tensor]:
    """Run `ops.traverse_grids`, and return its results in nerfacc's layout.

    With `over_allocate`, each ray in `rays_mask` is allocated `traverse_steps_limit` samples. `packed_info` describes
    the entries that `is_valid`, `is_left` and `is_right` select. As in nerfacc, `rays_mask` is otherwise ignored.

    Args:
        rays_o: [R,3], the ray origins.
        rays_d: [R,3], the ray directions.
        binaries: bool [L,X,Y,Z], the occupancy grid of each box.
        aabbs: [L,6], each box's minimum and maximum corners.
        near_planes: [R], each ray's minimum distance. By default 0.
        far_planes: [R], each ray's maximum distance. By default infinite.
        step_size: the interval length; 0 or less gives one sample per cell.
        cone_angle: the growth of the step size per unit of distance.
        traverse_steps_limit: if positive, the maximum sample count of a ray.
        over_allocate: whether to pad each ray to `traverse_steps_limit` samples.
        rays_mask: bool [R], the rays to traverse.
        t_sorted: [R,2L], the sorted entry and exit distances; used only with both `t_indices` and `hits`.
        t_indices: [R,2L], the indices that sort those distances.
        hits: bool [R,L], as `ray_aabb_intersect` returns it.

    Returns:
        The packed intervals, their midpoints, and the distance [R] at which each ray terminated.

    Raises:
        ValueError: if a shape is invalid, or `over_allocate` is set without a positive `traverse_steps_limit`.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> rays = torch.tensor([[-1.0, 0.5, 0.5]]), torch.tensor([[1.0, 0.0, 0.0]])
        >>> aabbs = torch.tensor([[0.0, 0, 0, 1, 1, 1]])
        >>> nerfacc.traverse_grids(*rays, torch.ones(1, 2, 2, 2, dtype=torch.bool), aabbs, step_size=0.5)[1].vals
        tensor([1.2500, 1.7500])
    """
    limit = traverse_steps_limit if traverse_steps_limit is not None and traverse_steps_limit > 0 else None
    if over_allocate and limit is None:
        raise ValueError(f"over_allocate requires a positive traverse_steps_limit, not {traverse_steps_limit}")
    near, far = 0.0 if near_planes is None else near_planes, math.inf if far_planes is None else far_planes
    _check_scene(rays_o, rays_d, binaries, aabbs)
    check_mask("rays_mask", rays_mask, len(rays_o))
    for name, planes in (("near_planes", near_planes), ("far_planes", far_planes)):
        if isinstance(planes, Tensor) and planes.ndim:
            check_float(name, planes, len(rays_o))
    if over_allocate and rays_mask is not None:
        far = torch.where(rays_mask, far, -math.inf)
    crossings = None
    if t_sorted is not None and t_indices is not None and hits is not None:
        crossings = t_sorted, t_indices, hits
        check_shape("t_sorted", t_sorted, len(rays_o), 2 * len(aabbs))
        check_shape("t_indices", t_indices, len(rays_o), 2 * len(aabbs))
    ray_indices, starts, ends, is_joined, packed_info, stops = ops.traverse_grids(
        rays_o,
        rays_d,
        binaries,
        aabbs,
        step=max(step_size, 0.0),
        cone_angle=cone_angle,
        near=near,
        far=far,
        limit=limit,
        crossings=crossings,
    )
    midpoints, valid = (starts + ends) / 2, torch.ones_like(is_joined)
    if limit is None or not over_allocate:
        return (
            make_interval_edges(starts, ends, is_joined, ray_indices, packed_info),
            RaySamples(midpoints, packed_info, ray_indices, valid),
            stops,
        )

    capacities = torch.full_like(packed_info[:, 0], limit) if rays_mask is None else limit * rays_mask
    first, size = capacities.cumsum(0) - capacities, int(capacities.sum())
    sample_indices = first[ray_indices] + compute_sample_offsets(packed_info, ray_indices)
    midpoints, padded_ray_indices, valid = (
        scatter_values(part, sample_indices, size) for part in (midpoints, ray_indices, valid)
    )
    intervals = make_interval_edges(starts, ends, is_joined, ray_indices, packed_info, capacity=(2 * first, 2 * size))
    return intervals, RaySamples(midpoints, packed_info, padded_ray_indices, valid), stops


def _check_scene(rays_o: Tensor, rays_d: Tensor, binaries: Tensor, aabbs: Tensor) -> None:
    """Check the shapes under nerfacc's argument names."""
    check_shape("rays_o", rays_o, "R", 3)
    check_shape("rays_d", rays_d, len(rays_o), 3)
    check_shape("binaries", binaries, "L", "X", "Y", "Z")
    check_shape("aabbs", aabbs, len(binaries), 6)


def _enlarge_aabb(aabb: Tensor, factor: float) -> Tensor:
    """Return `aabb` scaled by `factor` about its centre. Scripts import this function by nerfacc's name."""
    low, high = aabb.split(3)
    half_extent = (high - low) / 2 * factor
    return (low + high).repeat(2) / 2 + torch.cat([-half_extent, half_extent])
