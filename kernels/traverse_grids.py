"""Occupancy grid traversal, with one ray per lane. Points and directions are tuples (x, y, z).

The first pass counts the samples, the host reads the total, and the second pass writes them. The arithmetic rounds as
the reference's does, also on a GPU, so both backends produce the same samples.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..arguments import STALLED_RAY_MESSAGE, TraversalInputs
from .device.math import any_lane, clamp
from .device.memory import PerRayArgument, load_per_ray, make_per_ray_argument
from .runtime import launch
from .runtime.custom_op import CustomOperator
from .runtime.launch import TRAVERSAL_CONFIG, kernel

SPAN_EPSILON = constexpr(1e-6)  # the inset from each end of a span at which its first and last cells are located
INFINITY = constexpr(float("inf"))
MAX_SKIPPED_STEPS = constexpr(2**20)  # per iteration of `_skip_steps`
FP32_EXPONENT_MASK = constexpr(0x7F800000)
STALLED_COUNT = constexpr(-(2**36))  # the count of a ray that cannot advance, which makes the total negative


class Grids(NamedTuple):
    occupied: Any
    boxes: Any
    levels: Any
    shape: Any  # (X, Y, Z)


class Crossings(NamedTuple):
    """Ray-box intersections, sorted by the caller."""

    distances: Any
    order: Any
    hits: Any


class Ray(NamedTuple):
    index: Any
    is_valid: Any
    origin: Any
    direction: Any
    inverse: Any


class Crossing(NamedTuple):
    distance: Any
    event: Any  # l for entering box l, and L + l for leaving it
    hit: Any


class TraversalState(NamedTuple):
    """The state of a voxel traversal. Each field except `cell` has one entry per axis."""

    cell: Any  # as a flat index
    faces: Any  # the distance to the next cell face
    remaining: Any  # the number of faces still to cross
    spacing: Any
    strides: Any


class Inputs(NamedTuple):
    origins: Tensor
    directions: Tensor
    grids: Tensor
    boxes: Tensor
    near: float
    nears: Tensor | None
    far: float
    fars: Tensor | None
    distances: Tensor | None
    order: Tensor | None
    hits: Tensor | None
    step: float
    cone_angle: float
    limit: int
    ends: Tensor | None  # the running sum of the counts, in the second pass
    total: int


class Outputs(NamedTuple):
    ray_indices: Any
    starts: Any
    ends: Any
    joined: Any
    rays: Any
    stops: Any
    counts: Any  # the only output of the first pass


class _StepOptions(NamedTuple):
    near: PerRayArgument
    far: PerRayArgument
    min_step: Any  # None for one sample per cell
    cone_angle: Any
    limit: Any


class _RayState(NamedTuple):
    t: Any  # NaN once a step is too small to change t
    joined: Any  # whether the next sample is contiguous with the previous one
    sample_count: Any


@triton.jit
def load_ray(origins: tensor, directions: tensor, index: tensor, exists: tensor) -> Ray:
    origin, direction, inverse, is_valid, is_nonzero = (), (), (), exists, index < 0
    for axis in tl.static_range(3):
        o = tl.load(origins + index * 3 + axis).to(tl.float32)
        d = tl.load(directions + index * 3 + axis).to(tl.float32)
        origin, direction, inverse = origin + (o,), direction + (d,), inverse + (_divide_exactly(1.0, d),)
        is_valid, is_nonzero = is_valid & (tl.abs(o) < INFINITY) & (tl.abs(d) < INFINITY), is_nonzero | (d != 0)
    return Ray(index, is_valid & is_nonzero, origin, direction, inverse)


@triton.jit
def _divide_exactly(a: tensor, b: tensor) -> tensor:
    return tl.div_rn(tl.full(b.shape, 1.0, tl.float32) * a, b)


@triton.jit
def _fused_multiply_add(a: tensor, b: tensor, c: tensor) -> tensor:
    """Compute a * b + c with a single rounding, also in the interpreter."""
    return (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)


@triton.jit
def _intersect_box(ray: Ray, box: tensor) -> tl.tuple:
    enter, leave = tl.full(ray.index.shape, -INFINITY, tl.float32), tl.full(ray.index.shape, INFINITY, tl.float32)
    for axis in tl.static_range(3):
        low = (tl.load(box + axis).to(tl.float32) - ray.origin[axis]) * ray.inverse[axis]
        high = (tl.load(box + axis + 3).to(tl.float32) - ray.origin[axis]) * ray.inverse[axis]
        crosses = (low == low) & (high == high)  # a ray in a face plane gives 0 * inf = NaN
        enter = tl.where(crosses, tl.maximum(enter, tl.minimum(low, high)), enter)
        leave = tl.where(crosses, tl.minimum(leave, tl.maximum(low, high)), leave)
    return enter, leave, (enter <= leave) & (leave > 0)


@triton.jit
def _precedes(a: Crossing, b: Crossing) -> tensor:
    return (a.distance < b.distance) | ((a.distance == b.distance) & (a.event < b.event))


@triton.jit
def _select_earlier(earliest: Crossing, other: Crossing, after: Crossing) -> Crossing:
    is_earlier = other.hit & _precedes(after, other) & _precedes(other, earliest)
    return Crossing(
        tl.where(is_earlier, other.distance, earliest.distance),
        tl.where(is_earlier, other.event, earliest.event),
        earliest.hit | is_earlier,
    )


@triton.jit
def make_empty_crossing(ray: Ray, distance: constexpr) -> Crossing:
    return Crossing(
        tl.full(ray.index.shape, distance, tl.float32), tl.full(ray.index.shape, -1, tl.int32), ray.index < 0
    )


@triton.jit
def find_next_crossing(ray: Ray, grids: Grids, sorted_crossings: Crossings, after: Crossing, rank: tensor) -> Crossing:
    """Return the crossing with index `rank`, which follows `after`. With few boxes, selection sort is cheapest."""
    if sorted_crossings is None:
        crossing, level = make_empty_crossing(ray, INFINITY), 0
        while level < grids.levels:
            enter, leave, hit = _intersect_box(ray, grids.boxes + level * 6)
            crossing = _select_earlier(crossing, Crossing(enter, level, hit), after)
            crossing = _select_earlier(crossing, Crossing(leave, level + grids.levels, hit), after)
            level += 1
    else:
        flat_index = ray.index * 2 * grids.levels + rank
        event = tl.minimum(tl.maximum(tl.load(sorted_crossings.order + flat_index), 0), 2 * grids.levels - 1).to(
            tl.int32
        )
        hit = tl.load(sorted_crossings.hits + ray.index * grids.levels + event % grids.levels) != 0
        crossing = Crossing(tl.load(sorted_crossings.distances + flat_index).to(tl.float32), event, hit)
    return crossing


@triton.jit
def _get_cell_index(fraction: tensor, count: tensor) -> tensor:
    scaled = fraction * count
    return tl.floor(tl.where(scaled > 0, tl.minimum(scaled, count - 1), 0.0))


@triton.jit
def start_traversal(ray: Ray, grids: Grids, level: tensor, enter: tensor, leave: tensor) -> TraversalState:
    cell, faces, remaining, spacing, strides = level.to(tl.int64), (), (), (), ()
    steps = tl.cast(grids.shape[1], tl.int64) * grids.shape[2], tl.cast(grids.shape[2], tl.int64), 1
    for axis in tl.static_range(3):
        low = tl.load(grids.boxes + level * 6 + axis).to(tl.float32)
        size, direction = tl.load(grids.boxes + level * 6 + axis + 3).to(tl.float32) - low, ray.direction[axis]
        count = tl.full(low.shape, 0.0, tl.float32) + grids.shape[axis]
        start = _fused_multiply_add(direction, enter + SPAN_EPSILON, ray.origin[axis])
        first = _get_cell_index(_divide_exactly(start - low, size), count)
        last = _get_cell_index(
            _divide_exactly(_fused_multiply_add(direction, leave - SPAN_EPSILON, ray.origin[axis]) - low, size), count
        )
        sign = tl.where(direction > 0, 1, tl.where(direction < 0, -1, 0))
        # A tiny direction component amplifies rounding errors, so clamp the next face to the start of the span, and
        # ignore the faces of an axis without crossings.
        crossings = tl.maximum((last - first).to(tl.int32) * sign, 0)
        edge, no_crossing = _divide_exactly(size, count), (crossings == 0) | (tl.abs(ray.inverse[axis]) == INFINITY)
        face = _fused_multiply_add(
            low + _fused_multiply_add(first + tl.maximum(sign, 0), edge, -start), ray.inverse[axis], enter
        )
        cell = cell * grids.shape[axis] + first.to(tl.int64)
        faces += (tl.where(no_crossing, leave, tl.maximum(face, enter)),)
        remaining += (crossings,)
        spacing += (tl.where(no_crossing, 0.0, edge * tl.abs(ray.inverse[axis])),)
        strides += (sign.to(tl.int64) * steps[axis],)
    return TraversalState(cell, faces, remaining, spacing, strides)


@triton.jit
def get_nearest_face(state: TraversalState) -> tensor:
    return tl.minimum(tl.minimum(state.faces[0], state.faces[1]), state.faces[2])


@triton.jit
def advance_cell(state: TraversalState) -> tl.tuple:
    """Cross the nearest face; return the new state and whether it is in the span. Ties select the later axis."""
    z = state.faces[2] == get_nearest_face(state)
    y = (state.faces[1] == get_nearest_face(state)) & ~z
    crossed, cell, faces, remaining = (~(y | z), y, z), state.cell, (), ()
    for axis in tl.static_range(3):
        cell += tl.where(crossed[axis], state.strides[axis], 0)
        faces += (state.faces[axis] + tl.where(crossed[axis], state.spacing[axis], 0.0),)
        remaining += (state.remaining[axis] - crossed[axis].to(tl.int32),)
    return TraversalState(cell, faces, remaining, state.spacing, state.strides), (
        remaining[0] | remaining[1] | remaining[2]
    ) >= 0


@triton.jit
def _compute_step_size(t: tensor, step_options: _StepOptions) -> tensor:
    return tl.maximum(t * step_options.cone_angle, step_options.min_step)


@triton.jit
def _skip_steps(t: tensor, end: tensor, should_skip: tensor, step_options: _StepOptions) -> tensor:
    """Evaluate `while t + dt / 2 < end: t += dt` in batches: between two powers of two, all steps round equally."""
    if step_options.min_step is None:
        t = tl.where(should_skip, end, t)
    else:
        dt = _compute_step_size(t, step_options)
        while any_lane(should_skip & (t + dt * 0.5 < end)):
            t_next, power = t + dt, (t.to(tl.int32, bitcast=True) & FP32_EXPONENT_MASK).to(tl.float32, bitcast=True)
            spacing, binade_end = t_next - t, tl.where(t > 0, 2 * power, -power)
            count = clamp(tl.ceil(tl.minimum(binade_end - t, end - dt * 0.5 - t) / spacing), 1.0, MAX_SKIPPED_STEPS)
            final = t + (count - 1) * spacing
            count -= tl.where((final + dt * 0.5 >= end) | (final + spacing >= binade_end), 1.0, 0.0)
            extra_distance = tl.where((t_next + dt - t_next == spacing) & (count > 1), (count - 1) * spacing, 0.0)
            t = tl.where(
                should_skip & (t + dt * 0.5 < end), tl.where(spacing > 0, t_next + extra_distance, float("nan")), t
            )
    return t


@triton.jit
def _record_sample(
    ray_state: _RayState, t_next: tensor, active: tensor, ray: tensor, first: tensor, outputs: Outputs
) -> _RayState:
    if outputs.counts is None:
        tl.store(outputs.ray_indices + first + ray_state.sample_count, ray, mask=active)
        tl.store(outputs.starts + first + ray_state.sample_count, ray_state.t, mask=active)
        tl.store(outputs.ends + first + ray_state.sample_count, t_next, mask=active)
        tl.store(outputs.joined + first + ray_state.sample_count, ray_state.joined, mask=active)
    return _RayState(
        tl.where(active, t_next, ray_state.t), ray_state.joined | active, ray_state.sample_count + active.to(tl.int32)
    )


@triton.jit
def _record_cell_samples(
    ray_state: _RayState,
    end: tensor,
    active: tensor,
    ray: tensor,
    first: tensor,
    outputs: Outputs,
    step_options: _StepOptions,
) -> _RayState:
    """Record the samples whose midpoints lie before `end`."""
    if step_options.min_step is None:
        ray_state = _record_sample(ray_state, end, active, ray, first, outputs)
    else:
        active &= ray_state.t + _compute_step_size(ray_state.t, step_options) * 0.5 < end
        while any_lane(active):
            t_next = ray_state.t + _compute_step_size(ray_state.t, step_options)
            ray_state = _record_sample(
                ray_state, tl.where(t_next > ray_state.t, t_next, float("nan")), active, ray, first, outputs
            )
            active &= (ray_state.t + _compute_step_size(ray_state.t, step_options) * 0.5 < end) & (
                ray_state.sample_count < step_options.limit
            )
    return ray_state


@kernel()
def _traverse_kernel(
    origins: tensor,
    directions: tensor,
    grids: Grids,
    sorted_crossings: Crossings,
    step_options: _StepOptions,
    ends: tensor,
    outputs: Outputs,
    count: tensor,
    LANES: constexpr,
) -> None:
    lane = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    exists, index = lane < count, tl.minimum(lane, count - 1)
    ray, zero = load_ray(origins, directions, index, exists), tl.full((LANES,), 0.0, tl.float32)
    near, far = zero + load_per_ray(step_options.near, index), zero + load_per_ray(step_options.far, index)
    first = 0 if ends is None else tl.load(ends + index - 1, mask=index > 0, other=0)
    ray_state, span_start, rank = (
        _RayState(near, lane < 0, tl.full((LANES,), 0, tl.int32)),
        make_empty_crossing(ray, -INFINITY),
        0,
    )
    while rank < 2 * grids.levels:
        # A span belongs to the box that it has just entered, or else to the one that it is about to leave.
        span_end = find_next_crossing(ray, grids, sorted_crossings, span_start, rank)
        entered = span_start.event < grids.levels
        enter, leave = tl.maximum(span_start.distance, near), tl.minimum(span_end.distance, far)
        inside = ray.is_valid & span_start.hit & (entered | ((span_end.event >= grids.levels) & span_end.hit))
        inside &= (enter < leave) & (near < far) & (ray_state.sample_count < step_options.limit)
        if any_lane(inside):
            level = tl.where(inside, tl.where(entered, span_start.event, span_end.event - grids.levels), 0)
            state = start_traversal(ray, grids, level, enter, leave)
            end, should_skip = enter, inside & ~ray_state.joined
            t = _skip_steps(ray_state.t, end, should_skip, step_options)
            ray_state = _RayState(t, ray_state.joined, ray_state.sample_count)
            while any_lane(inside):
                end = tl.minimum(get_nearest_face(state), leave)
                occupied = tl.load(grids.occupied + state.cell, mask=inside, other=0) != 0
                should_skip = inside & ~occupied
                ray_state = _RayState(
                    _skip_steps(ray_state.t, end, should_skip, step_options),
                    ray_state.joined & ~should_skip,
                    ray_state.sample_count,
                )
                ray_state = _record_cell_samples(ray_state, end, occupied, index, first, outputs, step_options)
                state, is_in_span = advance_cell(state)
                inside &= is_in_span & (ray_state.sample_count < step_options.limit)
        span_start = span_end
        rank += 1
    if outputs.counts is None:
        tl.store(outputs.rays + 2 * index, first, mask=exists)
        tl.store(outputs.rays + 2 * index + 1, ray_state.sample_count, mask=exists)
        tl.store(outputs.stops + index, ray_state.t, mask=exists)
    else:
        sample_count = tl.where(ray_state.t == ray_state.t, ray_state.sample_count.to(tl.int64), STALLED_COUNT)
        tl.store(outputs.counts + index, sample_count, mask=exists & (sample_count != 0))


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    like, count, total = inputs.origins, inputs.origins.shape[0], inputs.total
    if inputs.ends is None:
        return Outputs(None, None, None, None, None, None, like.new_zeros(count, dtype=torch.int64))
    starts, ends, stops = (like.new_empty(size, dtype=torch.float32) for size in (total, total, count))
    indices, joined = inputs.ends.new_empty(total), inputs.grids.new_empty(total)
    return Outputs(indices, starts, ends, joined, inputs.ends.new_empty(count, 2), stops, None)


def _launch_kernel(inputs: Inputs, outputs: Outputs) -> None:
    (
        origins,
        directions,
        occupied,
        boxes,
        near,
        nears,
        far,
        fars,
        *crossing_tensors,
        step,
        cone_angle,
        limit,
        ends,
        _,
    ) = inputs
    grids = Grids(occupied, boxes, occupied.shape[0], tuple(occupied.shape[1:]))
    step_options = _StepOptions(PerRayArgument(near, nears), PerRayArgument(far, fars), step or None, cone_angle, limit)
    count, crossings = origins.shape[0], None if inputs.hits is None else Crossings(*crossing_tensors)
    lanes = launch.get_block_size(TRAVERSAL_CONFIG, count)
    arguments = origins, directions, grids, crossings, step_options, ends, outputs, count, lanes
    _traverse_kernel(TRAVERSAL_CONFIG, launch.cdiv(count, lanes), *arguments)


_operator = CustomOperator("traverse_grids", _allocate_outputs, _launch_kernel)


def traverse_grids(traversal: TraversalInputs) -> tuple[Tensor, ...]:
    crossings = [None] * 3 if traversal.crossings is None else [part.contiguous() for part in traversal.crossings]
    tensors = [part.contiguous() for part in traversal[:4]]
    inputs = (
        *tensors,
        *make_per_ray_argument(traversal.near),
        *make_per_ray_argument(traversal.far),
        *crossings,
        traversal.step,
        traversal.cone_angle,
        traversal.limit,
    )
    ends = _operator(*inputs, None, 0).counts.cumsum(0)
    total = int(ends[-1]) if len(ends) else 0
    if total < 0:
        raise ValueError(STALLED_RAY_MESSAGE)
    return _operator(*inputs, ends, total)[:6]
