"""Sampling of rays in the occupied cells of nested grids. A box is (x0, y0, z0, x1, y1, z1)."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from evidence_transport.arguments import STALLED_RAY_MESSAGE, TraversalInputs
from evidence_transport.precision import get_compute_dtype
from evidence_transport.reference.packing import compute_sample_offsets, expand_ray_indices

SPAN_EPSILON = 1e-6  # the inset of a span's ends at which its first and last cells are located
MAX_SKIPPED_STEPS = 2**20  # per call of `skip_steps`
GAP, EMPTY, OCCUPIED = 0, 1, 2  # the kinds of segment: the gap before a span, and its empty and occupied cells


class TraversalState(NamedTuple):
    """The voxel traversal (Amanatides and Woo) of M spans. Each field except `cell` is [3,M], one row per axis."""

    cell: Tensor  # [M], the flat index of the current cell
    faces: Tensor  # the distance to the next face
    remaining: Tensor  # the number of faces to cross; negative after the span's end
    spacing: Tensor  # the distance between faces
    strides: Tensor  # the change of `cell` at a face


def intersect_boxes(origins: Tensor, directions: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each ray's entry and exit distances for each closed box, and whether it hits at t > 0, all [R,L]."""
    inverse = 1 / directions.T[:, None]
    low, high = ((corner.T[..., None] - origins.T[:, None]) * inverse for corner in boxes.split(3, -1))
    is_on_face = low.isnan() | high.isnan()  # 0 * inf
    enter = torch.minimum(low, high).masked_fill(is_on_face, -torch.inf).amax(0).T
    leave = torch.maximum(low, high).masked_fill(is_on_face, torch.inf).amin(0).T
    return enter, leave, (enter <= leave) & (leave > 0) & is_valid_ray(origins, directions)[:, None]


def is_valid_ray(origins: Tensor, directions: Tensor) -> Tensor:
    return (origins.isfinite() & directions.isfinite()).all(-1) & (directions != 0).any(-1)


def sort_box_crossings(origins: Tensor, directions: Tensor, boxes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the sorted distances [R,2L], their indices (l enters box l, and L + l exits it) and the hits [R,L]."""
    enter, leave, hits = intersect_boxes(origins, directions, boxes)
    distances, order = torch.cat([enter, leave], -1).masked_fill(~hits.repeat(1, 2), torch.inf).sort(stable=True)
    return distances, order, hits


def compute_spans(distances: Tensor, order: Tensor, hits: Tensor, near: Tensor, far: Tensor) -> tuple[Tensor, ...]:
    """Return the start, end, box index and validity, each [R,2L-1], of the spans between consecutive crossings.

    A span belongs to the box that the ray enters at its start, or else to the box that it exits at its end.
    """
    box, entering = order % hits.shape[1], order < hits.shape[1]
    hit = hits.gather(1, box)
    inside = hit[:, :-1] & (entering[:, :-1] | (~entering[:, 1:] & hit[:, 1:]))
    enter, leave = torch.maximum(distances[:, :-1], near[:, None]), torch.minimum(distances[:, 1:], far[:, None])
    return enter, leave, torch.where(entering[:, :-1], box[:, :-1], box[:, 1:]), inside & (enter < leave)


def start_traversal(
    origins: Tensor, directions: Tensor, enter: Tensor, leave: Tensor, box: Tensor, shape: torch.Size
) -> TraversalState:
    """Initialize the traversal of rays [3,M] from `enter` to `leave`, each in its `box` [6,M]."""
    low, size, counts = box[:3], box[3:] - box[:3], enter.new_tensor(shape)[:, None]
    start, end = (
        _fused_multiply_add(directions, enter + SPAN_EPSILON, origins),
        _fused_multiply_add(directions, leave - SPAN_EPSILON, origins),
    )
    first, last = (((p - low) / size * counts).nan_to_num(0).relu().minimum(counts - 1).floor() for p in (start, end))
    sign, inverse, edge = directions.sign(), 1 / directions, size / counts
    faces = _fused_multiply_add(low + _fused_multiply_add(first + (sign > 0), edge, -start), inverse, enter)
    # Dividing by a tiny direction magnifies rounding: clamp each face to the span's start, and move it to
    # the span's end on an axis with no faces to cross.
    remaining = ((last - first) * sign).relu()
    is_constant = (remaining == 0) | inverse.isinf()
    faces, spacing = (
        torch.where(is_constant, leave, faces.maximum(enter)),
        torch.where(is_constant, 0, edge * inverse.abs()),
    )
    strides = torch.tensor([[shape[1] * shape[2]], [shape[2]], [1]], device=box.device)
    return TraversalState((first.long() * strides).sum(0), faces, remaining, spacing, sign.long() * strides)


def advance_cell(traversal: TraversalState) -> Tensor:
    """Cross the nearest face, updating `traversal` in place, and return its distance. Ties select the later axis."""
    nearest = traversal.faces.amin(0)
    crossed = x, y, z = torch.eq(traversal.faces, nearest, out=torch.empty_like(traversal.faces))
    y -= y * z
    x -= x * (y + z)
    traversal.cell.add_((crossed.long() * traversal.strides).sum(0))
    traversal.faces.addcmul_(crossed, traversal.spacing)
    traversal.remaining.sub_(crossed)
    return nearest


def _fused_multiply_add(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Return a * b + c with one rounding, as a GPU computes it."""
    return (a.double() * b + c).to(c.dtype)


def find_occupancy_segments(
    origins: Tensor,
    directions: Tensor,
    enter: Tensor,
    leave: Tensor,
    level: Tensor,
    grids: Tensor,
    boxes: Tensor,
    merge: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Split M spans into segments: a `GAP`, then one for each cell. `merge` joins consecutive cells of one kind.

    Returns:
        The packed end distances and kinds of the segments, and the segment count [M] of each span.
    """
    traversal = start_traversal(origins.T, directions.T, enter, leave, boxes[level].T, grids.shape[1:])
    traversal.cell.add_(level * grids[0].numel())
    occupied = grids.flatten().view(torch.int8)
    lengths, order = (
        traversal.remaining.sum(0).long().sort(descending=True)
    )  # so that the unfinished spans are a prefix
    traversal = TraversalState._make([part[..., order].contiguous() for part in traversal])
    active_counts = lengths.bincount().flip(0).cumsum(0).flip(0).tolist()

    exits = enter[order].repeat(len(active_counts) + 1, 1)
    kinds = torch.full_like(exits, GAP, dtype=torch.int8)  # also after a span's end
    for row, count in enumerate(active_counts, 1):
        traversal = TraversalState._make([part[..., :count] for part in traversal])
        inside = traversal.remaining.amin(0) >= 0
        kinds[row, :count] = (occupied.index_select(0, traversal.cell * inside) + EMPTY) * inside
        exits[row, :count] = advance_cell(traversal)

    is_boundary = kinds != GAP
    if merge:
        is_boundary[:-1] &= kinds[:-1] != kinds[1:]
    is_boundary[0], column = True, order.argsort()
    span, row = is_boundary.T[column].nonzero().T
    flat_index = row * len(enter) + column.index_select(0, span)
    ends = exits.flatten().index_select(0, flat_index).minimum(leave.index_select(0, span))
    return ends, kinds.flatten().index_select(0, flat_index), span.bincount(minlength=len(enter))


def skip_steps(t: Tensor, dt: Tensor, end: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Count the repetitions of `t += dt` that can be applied at once with identical rounding.

    Between two powers of two, every repetition adds the same spacing.

    Returns:
        The number of steps, at least 1, whose midpoints lie before `end`; `t` after the first step, or NaN if `dt`
        is lost to rounding; and the spacing.
    """
    next_t, power = t + dt, (t / torch.frexp(t).mantissa).nan_to_num(0)
    spacing, edge = next_t - t, torch.where(t > 0, power, -power / 2)
    count = (torch.minimum(edge - t, end - dt / 2 - t) / spacing).ceil().nan_to_num(1).clamp(1, MAX_SKIPPED_STEPS)
    final = t + (count - 1) * spacing
    count = (count.long() - ((final + dt / 2 >= end) | (final + spacing >= edge)).long()).clamp(min=1)
    return torch.where(next_t + dt - next_t == spacing, count, 1), torch.where(spacing > 0, next_t, torch.nan), spacing


def march_segments(
    exits: Tensor, kinds: Tensor, counts: Tensor, near: Tensor, step: float, cone_angle: float, limit: int
) -> tuple[list[Tensor], Tensor]:
    """Step through each ray's segments. A sample belongs to the segment that contains its midpoint.

    Returns:
        The runs of equally spaced samples, as (ray, count, first start, first end, spacing, joined), and the
        distance [R] at which each ray stops.
    """
    ray, stops, last = counts.nonzero()[:, 0], near.clone(), counts.cumsum(0)
    segment, t, remaining = (last - counts)[ray], near[ray], torch.full_like(ray, limit)
    dt = _compute_step_size(t, step, cone_angle)
    joined = torch.zeros_like(ray, dtype=torch.bool)
    runs = [[part[:0] for part in (ray, remaining, t, t, t, joined)]]
    while len(ray):
        end, kind = exits.index_select(0, segment), kinds.index_select(0, segment)
        occupied, advances = kind == OCCUPIED, ~(joined & (kind == GAP))
        if step > 0:
            advances &= t + dt / 2 < end
            count, next_t, spacing = skip_steps(t, dt, end)
            count = torch.where(occupied, count.minimum(remaining) if cone_angle == 0 else 1, count)
        else:
            count, next_t, spacing = torch.ones_like(ray), end, dt
        emits = advances & occupied
        if len(emitting := emits.nonzero()[:, 0]):
            runs.append([part.index_select(0, emitting) for part in (ray, count, t, next_t, spacing, joined)])
        t = torch.where(advances, next_t + (count - 1) * spacing, t)
        stops.scatter_(0, ray, t)
        joined, remaining = emits | (joined & (kind != EMPTY)), remaining - count * emits
        next_dt = _compute_step_size(t, step, cone_angle)
        repeats = advances & (t + torch.where(occupied, next_dt, dt) / 2 < end) & (step > 0)
        # The step size stays constant within an empty segment.
        segment, dt = segment + ~repeats, torch.where(repeats & ~occupied, dt, next_dt)
        active = ((segment < last.index_select(0, ray)) & (remaining > 0)).nonzero()[:, 0]
        if len(active) < len(ray):
            state = ray, segment, t, dt, remaining, joined
            ray, segment, t, dt, remaining, joined = (part.index_select(0, active) for part in state)
    return [torch.cat(parts) for parts in zip(*runs, strict=True)], stops


def _compute_step_size(t: Tensor, step: float, cone_angle: float) -> Tensor:
    return (t * cone_angle).clamp(min=max(step, 0))


def traverse_rays(
    origins: Tensor,
    directions: Tensor,
    near: Tensor,
    far: Tensor,
    distances: Tensor,
    order: Tensor,
    hits: Tensor,
    boxes: Tensor,
    inputs: TraversalInputs,
    *,
    find_occupancy_segments: Callable[..., tuple[Tensor, ...]] = find_occupancy_segments,
) -> tuple[Tensor, ...]:
    """Return the samples' starts, ends and `joined` flags [S], and the rays' sample counts and stop distances [R]."""
    enter, leave, level, inside = compute_spans(distances.to(near.dtype), order.long(), hits, near, far)
    ray, span = (inside & is_valid_ray(origins, directions)[:, None]).nonzero().T
    exits, kinds, span_sizes = near[:0], ray.char(), ray
    if len(ray):
        spans = origins[ray], directions[ray], enter[ray, span], leave[ray, span], level[ray, span]
        merge = inputs.step > 0 and inputs.cone_angle == 0
        exits, kinds, span_sizes = find_occupancy_segments(*spans, inputs.grids, boxes, merge)
    zeros = ray.new_zeros(len(origins))
    segment_counts = zeros.index_add(0, ray, span_sizes)
    runs, stops = march_segments(exits, kinds, segment_counts, near, inputs.step, inputs.cone_angle, inputs.limit)

    run_order = runs[0].argsort(stable=True)
    ray, count, *runs = (part[run_order] for part in runs)
    run_indices = torch.repeat_interleave(count)
    offsets = compute_sample_offsets((count.cumsum(0) - count)[:, None], run_indices)
    start, end, spacing, joined = (part.index_select(0, run_indices) for part in runs)
    shift = offsets * spacing
    return start + shift, end + shift, joined | (offsets > 0), zeros.index_add(0, ray, count), stops


def traverse_grids(
    inputs: TraversalInputs, *, traverse_rays: Callable[..., tuple[Tensor, ...]] = traverse_rays
) -> tuple[Tensor, ...]:
    """Return the samples' ray indices, starts, ends and `joined` flags [S], `rays` [R,2], and the stops [R]."""
    dtype = get_compute_dtype(inputs.origins, inputs.directions, inputs.boxes)
    origins, directions, boxes = inputs.origins.to(dtype), inputs.directions.to(dtype), inputs.boxes.to(dtype)
    near, far = (
        torch.as_tensor(t, dtype=dtype, device=boxes.device).expand(len(origins)) for t in (inputs.near, inputs.far)
    )
    crossings = inputs.crossings or sort_box_crossings(origins, directions, boxes)
    *samples, counts, stops = traverse_rays(origins, directions, near, far, *crossings, boxes, inputs)
    if stops.isnan().any():
        raise ValueError(STALLED_RAY_MESSAGE)
    rays = torch.stack([counts.cumsum(0) - counts, counts], -1)
    return expand_ray_indices(rays, len(samples[0])), *samples, rays, stops
