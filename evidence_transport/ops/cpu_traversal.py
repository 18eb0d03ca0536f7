"""`reference.traverse_grids.traverse_rays` for a positive step, on a CPU.

All rays cross one cell per iteration, and take their steps within it at once, so no segments are stored. The loops are
sequential and the cost of each call dominates, so they run in NumPy, whose calls and comparisons cost a fraction of
PyTorch's. The results equal the reference's bit for bit.
"""

import numpy as np
import torch
from torch import Tensor

from ..arguments import TraversalInputs
from ..reference.traverse_grids import compute_spans, is_valid_ray, skip_steps, start_traversal
from .cpu_fast_paths import is_plain_cpu

MAX_STEPS_PER_CELL = 6  # without a cone angle; above it, the reference's runs of equal steps are faster
MAX_SINGLE_STEPS = 24  # through one empty segment; `skip_steps` takes the remaining steps

# Each sample's ray, index within that ray, start, end and `joined` flag.
type Samples = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def is_applicable(inputs: TraversalInputs) -> bool:
    """Return whether `traverse_rays` supports `inputs`, and is faster on them than the reference."""
    tensors = [value for value in (*inputs, *(inputs.crossings or ())) if isinstance(value, Tensor)]
    if inputs.step == 0 or not is_plain_cpu(*tensors):
        return False
    if inputs.cone_angle > 0:
        return True
    if not len(inputs.directions):
        return False
    cell_size = (inputs.boxes[:, 3:] - inputs.boxes[:, :3]) / inputs.boxes.new_tensor(inputs.grids.shape[1:])
    return bool(cell_size.max() <= MAX_STEPS_PER_CELL * inputs.step * inputs.directions.norm(dim=-1).min())


@np.errstate(all="ignore")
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
) -> tuple[Tensor, ...]:
    """Return the samples' starts, ends and `joined` flags [S], and the rays' sample counts and stop distances [R]."""
    enter, leave, level, inside = compute_spans(distances.to(near.dtype), order.long(), hits, near, far)
    inside &= is_valid_ray(origins, directions)[:, None]
    stops, counts, joined = near.numpy().copy(), np.zeros(len(near), np.int64), np.zeros(len(near), bool)
    occupancy, batches = inputs.grids.flatten().numpy(), list[Samples]()
    for span in range(inside.shape[1]):
        rays = torch.from_numpy(np.flatnonzero(inside[:, span].numpy() & (counts < inputs.limit)))
        if not len(rays):
            continue
        start, end, box = enter[rays, span], leave[rays, span], level[rays, span]
        traversal = start_traversal(
            origins[rays].T, directions[rays].T, start, end, boxes[box].T, inputs.grids.shape[1:]
        )
        traversal.cell.add_(box * inputs.grids[0].numel())
        lengths, by_length = traversal.remaining.sum(0).long().sort(descending=True)  # unfinished spans are a prefix
        ray, *span_state = (part.numpy().take(by_length.numpy(), -1) for part in (rays, start, end, *traversal))
        ray_state = stops[ray], counts[ray], joined[ray]
        active_counts = lengths.bincount().flip(0).cumsum(0).flip(0).tolist()
        batches += _march_span(ray, ray_state, span_state, active_counts, occupancy, inputs)
        stops[ray], counts[ray], joined[ray] = ray_state

    results, first = [np.empty(counts.sum(), part.dtype) for part in (stops, stops, joined)], counts.cumsum() - counts
    for ray, offsets, *fields in batches:
        indices = first[ray] + offsets
        for result, field in zip(results, fields, strict=True):
            result[indices] = field
    return tuple(map(torch.from_numpy, (*results, counts, stops)))


def _march_span(
    ray: np.ndarray,
    ray_state: tuple[np.ndarray, ...],
    span_state: list[np.ndarray],
    active_counts: list[int],
    occupancy: np.ndarray,
    inputs: TraversalInputs,
) -> list[Samples]:
    """March M rays through one span each, and update their distances, sample counts and `joined` flags in place."""
    (t, counts, joined), (enter, leave, cell, faces, remaining, spacing, strides) = ray_state, span_state
    strides, is_active, batches = strides.astype(np.int32), np.ones_like(joined), list[Samples]()
    _cross_empty_segments(t, _compute_step_size(t, inputs), enter, ~joined)
    for count in active_counts:
        t, joined, is_active, cell, leave = t[:count], joined[:count], is_active[:count], cell[:count], leave[:count]
        faces, remaining, spacing, strides = (part[:, :count] for part in (faces, remaining, spacing, strides))
        nearest = faces.min(0)
        end, dt = np.minimum(nearest, leave), _compute_step_size(t, inputs)
        is_occupied = occupancy.take(cell, mode="clip") & is_active
        is_empty = is_active ^ is_occupied
        _cross_empty_segments(t, dt, end, is_empty)
        joined &= ~is_empty

        lanes = np.flatnonzero(is_occupied & (t + dt / 2 < end))
        starts, dt = t[lanes], dt[lanes]
        while len(lanes):
            ends, offsets = starts + dt, counts[lanes]
            ends[ends <= starts] = np.nan  # the step is lost to rounding
            batches.append((ray[lanes], offsets, starts, ends, joined[lanes]))
            is_below_limit, dt = offsets + 1 < inputs.limit, _compute_step_size(ends, inputs)
            t[lanes], counts[lanes], joined[lanes], is_active[lanes] = ends, offsets + 1, True, is_below_limit
            repeats = np.flatnonzero(is_below_limit & (ends + dt / 2 < end[lanes]))
            lanes, starts, dt = lanes[repeats], ends[repeats], dt[repeats]

        crossed = x, y, z = faces == nearest  # ties select the later axis
        y &= ~z
        x &= ~(y | z)
        cell += (crossed * strides).sum(0, dtype=np.int32)
        increments = crossed.astype(faces.dtype)
        faces += increments * spacing
        remaining -= increments
        is_active &= remaining.min(0) >= 0
        if not is_active.any():
            break
    return batches


def _compute_step_size(t: np.ndarray, inputs: TraversalInputs) -> np.ndarray:
    return np.maximum(t * inputs.cone_angle, inputs.step)


def _cross_empty_segments(t: np.ndarray, dt: np.ndarray, end: np.ndarray, is_selected: np.ndarray) -> None:
    """Repeat `t += dt` in place where `is_selected`, while the step's midpoint lies before `end`."""
    half, advances = dt / 2, is_selected.copy()
    for _ in range(MAX_SINGLE_STEPS):
        advances &= t + half < end
        if not advances.any():
            return
        t += dt * advances
    while len(lanes := np.flatnonzero(advances & (t + half < end))):
        count, next_t, spacing = skip_steps(*(torch.from_numpy(part[lanes]) for part in (t, dt, end)))
        t[lanes] = (next_t + (count - 1) * spacing).numpy()
