"""Multiresolution hash encoding: a forward kernel, and one kernel for each of the two gradients.

A lane is (point, level, corner along x). The multiplier of x is 1, so neighbouring lanes mostly access one memory
sector. A program covers a group of adjacent levels, and all programs of a group are launched before those of the next,
so that the part of the table in use fits in the L2 cache.

Corners are numbered by the parity of their vertex coordinates, not by their position in the cell. A vertex that two
adjacent cells share then has one number in both, and its gradient stays in a register while a ray crosses them.

With `tangents`, each kernel uses the directional derivative of the weights in place of the weights. That gives the
second derivatives.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..geometry.hash_grid import HASH_PRIMES, HashGridLevels, compute_layout
from .device.memory import Accumulator, atomic_add
from .runtime import launch
from .runtime.buffers import copy_accumulated_gradient, launch_accumulation, make_gradient_accumulator
from .runtime.custom_op import BackwardSpec, CustomOperator, make_contiguous
from .runtime.launch import HASH_GATHER_CONFIG, HASH_SCATTER_CONFIG, LaunchConfig, kernel

PRIMES = tl.constexpr(HASH_PRIMES)


class Tiling(NamedTuple):
    """How a kernel's work is divided among its programs."""

    setting: LaunchConfig
    column_count: int  # output columns of a group of levels
    step_count: int  # points that a lane processes sequentially
    side_count: int = 2  # lanes that share a point and a level; 1 gives a lane all corners


FORWARD_TILING = Tiling(HASH_GATHER_CONFIG, column_count=8, step_count=8)
TABLE_GRADIENT_TILING = Tiling(HASH_SCATTER_CONFIG, column_count=8, step_count=16)
POINT_GRADIENT_TILING = Tiling(HASH_GATHER_CONFIG, column_count=8, step_count=8)
INTERPRETER_STEP_COUNT = 2


class Inputs(NamedTuple):
    points: Tensor  # [N,D]
    table: Tensor  # [entries,F]
    tangents: Tensor | None  # [N,D]; with these, the result is the derivative along them
    level_count: int
    base_resolution: int
    per_level_scale: float
    log2_table_size: int
    kind: str
    interpolation: str
    active_levels: int
    dtype: torch.dtype


class Outputs(NamedTuple):
    features: Tensor


class GradInputs(NamedTuple):
    points: Any
    table: Any


class Batch(NamedTuple):
    """The run-time arguments that the kernels share."""

    points: Any
    tangents: Any
    point_count: Any
    active_levels: Any
    step_count: Any
    programs_per_group: Any


class Config(NamedTuple):
    """The compile-time arguments that the kernels share."""

    dimensions: int
    feature_count: int
    level_count: int
    interpolation: str
    lane_count: int
    group_size: int  # levels of a program
    side_count: int  # lanes that share a point and a level
    corner_count: int  # corners of one lane


@triton.jit
def _assign_lanes(batch: Batch, CONFIG: constexpr) -> tl.tuple:
    """Return the program's first point, and each lane's row within the program, level index and x parity."""
    lane = tl.arange(0, CONFIG.lane_count)
    lanes_per_point: constexpr = CONFIG.group_size * CONFIG.side_count
    group, block = tl.program_id(0) // batch.programs_per_group, tl.program_id(0) % batch.programs_per_group
    first_point = block.to(tl.int64) * batch.step_count * (CONFIG.lane_count // lanes_per_point)
    level_index = group * CONFIG.group_size + lane // CONFIG.side_count % CONFIG.group_size
    return first_point, lane // lanes_per_point, level_index, (lane % CONFIG.side_count).to(tl.uint32)


@triton.jit
def _select_level(level_index: tensor, LEVELS: constexpr, CONFIG: constexpr) -> tl.tuple:
    """Return each lane's row of `LEVELS`, decoded. As constants, the levels need no tensor on the device."""
    zero = tl.zeros(level_index.shape, tl.uint32)
    scale, size, reciprocal, offset_and_flag = zero.to(tl.float32), zero, zero, zero
    for index in tl.static_range(CONFIG.level_count):
        is_selected = level_index == index
        scale = tl.where(is_selected, tl.full((), LEVELS[4 * index], tl.float32), scale)
        size = tl.where(is_selected, tl.full((), LEVELS[4 * index + 1], tl.uint32), size)
        reciprocal = tl.where(is_selected, tl.full((), LEVELS[4 * index + 2], tl.uint32), reciprocal)
        offset_and_flag = tl.where(is_selected, tl.full((), LEVELS[4 * index + 3], tl.uint32), offset_and_flag)
    is_hashed, resolution = (offset_and_flag & 1) != 0, tl.ceil(scale).to(tl.uint32) + 1
    multipliers, stride = (), zero + 1
    for axis in tl.static_range(CONFIG.dimensions):
        multipliers += (tl.where(is_hashed, tl.full((), PRIMES[axis], tl.uint32), stride),)
        stride *= resolution
    return scale, multipliers, is_hashed, size, reciprocal, offset_and_flag >> 1


@triton.jit
def _locate_point(batch: Batch, point: tensor, mask: tensor, side: tensor, level: tl.tuple, CONFIG: constexpr) -> Any:
    """Return, for each axis and vertex parity, (index term, weight, first derivative, second derivative, tangent)."""
    scale, multipliers, axes = level[0], level[1], ()
    for axis in tl.static_range(CONFIG.dimensions):
        offset = point * CONFIG.dimensions + axis
        position = tl.load(batch.points + offset, mask=mask, other=0.0).to(tl.float32) * scale + 0.5
        floor = tl.floor(position)
        # Beyond 2^62 the low 32 bits are 0, and the conversion is undefined, as it is for NaN.
        cell = tl.where(tl.abs(floor) < 2.0**62, floor, 0.0).to(tl.int64).to(tl.uint32)
        fraction, tangent = position - floor, 0.0
        if batch.tangents is not None:
            tangent = tl.load(batch.tangents + offset, mask=mask, other=0.0).to(tl.float32)
        if CONFIG.interpolation == "smoothstep":
            weight = fraction * fraction * (3 - 2 * fraction)
            slope, curvature = 6 * scale * fraction * (1 - fraction), scale * scale * (6 - 12 * fraction)
        else:
            weight, slope, curvature = fraction, scale, 0.0
        vertices = ()
        for parity in tl.static_range(2):
            if CONFIG.interpolation == "nearest":
                vertices += ((cell * multipliers[axis], tl.full(cell.shape, 1.0, tl.float32), 0.0, 0.0, 0.0),)
            else:
                step = ((cell ^ side if axis == 0 else cell) ^ parity) & 1
                sign = tl.where(step != 0, 1.0, -1.0)
                own_weight = tl.where(step != 0, weight, 1 - weight)
                vertices += (((cell + step) * multipliers[axis], own_weight, sign * slope, sign * curvature, tangent),)
        axes += (vertices,)
    return axes


@triton.jit
def _compute_entry(axes: tl.tuple, level: tl.tuple, CORNER: constexpr) -> tensor:
    """Return the table entry of a corner. The last axis has the lowest bit of `CORNER`."""
    _, _, is_hashed, size, reciprocal, offset = level
    hashed_index, dense_index = tl.zeros(size.shape, tl.uint32), tl.zeros(size.shape, tl.uint32)
    for axis in tl.static_range(len(axes)):
        term = axes[axis][(CORNER >> (len(axes) - 1 - axis)) & 1][0]
        hashed_index, dense_index = hashed_index ^ term, dense_index + term
    index = tl.where(is_hashed, hashed_index, dense_index)
    remainder = index - tl.umulhi(index, reciprocal) * size  # Barrett reduction: the quotient is at most 1 too small
    return offset + tl.minimum(remainder, remainder - size)


@triton.jit
def _compute_weight(axes: tl.tuple, CORNER: constexpr, DERIVATIVE_AXIS: constexpr, HAS_TANGENT: constexpr) -> tensor:
    """Return a corner's weight, differentiated along `DERIVATIVE_AXIS` unless it is -1, and along the tangent."""
    product, derivative = 1.0, 0.0
    for axis in tl.static_range(len(axes)):
        vertex = axes[axis][(CORNER >> (len(axes) - 1 - axis)) & 1]
        factor = vertex[2 if axis == DERIVATIVE_AXIS else 1]
        if HAS_TANGENT:
            derivative = derivative * factor + product * vertex[3 if axis == DERIVATIVE_AXIS else 2] * vertex[4]
        product *= factor
    return derivative if HAS_TANGENT else product


@triton.jit
def _get_row_offsets(row: tensor, CONFIG: constexpr) -> tensor:
    """Return the offsets [lanes,F] of rows of F features."""
    return row.to(tl.int64)[:, None] * CONFIG.feature_count + tl.arange(0, CONFIG.feature_count)[None, :]


@triton.jit
def _load_rows(pointer: tensor, row: tensor, mask: tensor, CONFIG: constexpr) -> tensor:
    return tl.load(pointer + _get_row_offsets(row, CONFIG), mask=mask[:, None], other=0.0).to(tl.float32)


@triton.jit
def _sum_adjacent_lanes(terms: tensor, COUNT: constexpr) -> tensor:
    """Sum `terms` [lanes,columns] over each `COUNT` adjacent lanes, and return the sum in all of them."""
    grouped = tl.reshape(terms, (terms.shape[0] // COUNT, COUNT, terms.shape[1]))
    return tl.reshape(tl.broadcast_to(tl.sum(grouped, 1, keep_dims=True), grouped.shape), terms.shape)


@triton.jit
def _flush_sum(sums: Accumulator, entry: tensor, total: tensor, mask: tensor, CONFIG: constexpr) -> None:
    """Add `total` [lanes,F] to the table gradient. A total of zeros needs no atomic."""
    is_nonzero = tl.sum(tl.abs(total), 1) != 0
    atomic_add(sums, _get_row_offsets(entry, CONFIG), total, tl.broadcast_to((mask & is_nonzero)[:, None], total.shape))


@kernel()
def _hash_grid_forward_kernel(
    table: tensor, features: tensor, batch: Batch, LEVELS: constexpr, CONFIG: constexpr
) -> None:
    first_point, row, level_index, side = _assign_lanes(batch, CONFIG)
    level, step = _select_level(level_index, LEVELS, CONFIG), 0
    while step < batch.step_count:
        point = first_point + step * (CONFIG.lane_count // (CONFIG.group_size * CONFIG.side_count)) + row
        mask = (point < batch.point_count) & (level_index < batch.active_levels)
        axes = _locate_point(batch, point, mask, side, level, CONFIG)
        total = tl.zeros((CONFIG.lane_count, CONFIG.feature_count), tl.float32)
        for corner in tl.static_range(CONFIG.corner_count):
            weight = _compute_weight(axes, corner, -1, batch.tangents is not None)
            total += weight[:, None] * _load_rows(table, _compute_entry(axes, level, corner), mask, CONFIG)
        is_writer = (point < batch.point_count) & (level_index < CONFIG.level_count) & (side == 0)
        pointers = features + _get_row_offsets(point * CONFIG.level_count + level_index, CONFIG)
        tl.store(pointers, _sum_adjacent_lanes(total, CONFIG.side_count), mask=is_writer[:, None])
        step += 1


@kernel()
def _hash_grid_table_gradient_kernel(
    sums: Accumulator, grad_features: tensor, batch: Batch, LEVELS: constexpr, CONFIG: constexpr
) -> None:
    """A lane follows consecutive points, and sums each corner's gradient in registers until its entry changes."""
    first_point, row, level_index, side = _assign_lanes(batch, CONFIG)
    level, step = _select_level(level_index, LEVELS, CONFIG), 0
    is_active = level_index < batch.active_levels
    entries, totals = (), ()
    for _ in tl.static_range(CONFIG.corner_count):
        entries += (tl.zeros((CONFIG.lane_count,), tl.uint32),)
        totals += (tl.zeros((CONFIG.lane_count, CONFIG.feature_count), tl.float32),)
    while step < batch.step_count:
        point = first_point + row * batch.step_count + step
        mask = (point < batch.point_count) & is_active
        grad = _load_rows(grad_features, point * CONFIG.level_count + level_index, mask, CONFIG)
        axes = _locate_point(batch, point, mask, side, level, CONFIG)
        next_entries, next_totals = (), ()
        for corner in tl.static_range(CONFIG.corner_count):
            entry = _compute_entry(axes, level, corner)
            has_changed = entry != entries[corner]
            _flush_sum(sums, entries[corner], totals[corner], has_changed, CONFIG)
            term = _compute_weight(axes, corner, -1, batch.tangents is not None)[:, None] * grad
            next_entries += (entry,)
            next_totals += (tl.where(has_changed[:, None], 0.0, totals[corner]) + term,)
        entries, totals = next_entries, next_totals
        step += 1
    for corner in tl.static_range(CONFIG.corner_count):
        _flush_sum(sums, entries[corner], totals[corner], is_active, CONFIG)


@kernel()
def _hash_grid_point_gradient_kernel(
    sums: Accumulator, table: tensor, grad_features: tensor, batch: Batch, LEVELS: constexpr, CONFIG: constexpr
) -> None:
    first_point, row, level_index, side = _assign_lanes(batch, CONFIG)
    level, step = _select_level(level_index, LEVELS, CONFIG), 0
    lanes_per_point: constexpr = CONFIG.group_size * CONFIG.side_count
    while step < batch.step_count:
        point = first_point + step * (CONFIG.lane_count // lanes_per_point) + row
        mask = (point < batch.point_count) & (level_index < batch.active_levels)
        grad = _load_rows(grad_features, point * CONFIG.level_count + level_index, mask, CONFIG)
        axes = _locate_point(batch, point, mask, side, level, CONFIG)
        grad_weights = ()
        for corner in tl.static_range(CONFIG.corner_count):
            grad_weights += (tl.sum(grad * _load_rows(table, _compute_entry(axes, level, corner), mask, CONFIG), 1),)
        is_writer = mask & (level_index % CONFIG.group_size == 0) & (side == 0)
        for axis in tl.static_range(CONFIG.dimensions):
            total = tl.zeros((CONFIG.lane_count,), tl.float32)
            for corner in tl.static_range(CONFIG.corner_count):
                total += grad_weights[corner] * _compute_weight(axes, corner, axis, batch.tangents is not None)
            total = tl.reshape(_sum_adjacent_lanes(total[:, None], lanes_per_point), total.shape)
            atomic_add(sums, point * CONFIG.dimensions + axis, total, is_writer)
        step += 1


@functools.lru_cache(maxsize=256)
def _pack_levels(*level_arguments: Any) -> tuple[float, ...]:
    """Return four numbers for each level: scale, size, floor((2^32 - 1) / size), and 2 * offset + is_hashed."""
    return tuple(
        number
        for level in compute_layout(*level_arguments)
        for number in (level.scale, level.size, (2**32 - 1) // level.size, 2 * level.offset + level.is_hashed)
    )


@functools.lru_cache(maxsize=256)
def _make_config(*fields: Any) -> Config:
    """Return a `Config` of `constexpr` fields, since Triton 3.6 accepts no plain integer in a shape."""
    return Config._make(map(constexpr, fields))


def _plan_launch(inputs: Inputs, tiling: Tiling, covered_levels: int) -> tuple[Any, ...]:
    """Return the program count for the first `covered_levels` levels, and the last three arguments of a kernel."""
    (point_count, dimensions), feature_count = inputs.points.shape, inputs.table.shape[1]
    is_nearest = inputs.interpolation == "nearest"
    side_count, step_count = 1 if is_nearest else tiling.side_count, tiling.step_count
    group_size = launch.next_power_of_two(inputs.level_count)
    if launch.INTERPRETING and launch.INTERPRETER_BLOCK_SIZE:
        step_count = INTERPRETER_STEP_COUNT
    else:
        group_size = min(group_size, max(tiling.column_count // feature_count, 1))
    lanes_per_point = group_size * side_count
    lane_count = launch.get_block_size(tiling.setting, max(launch.cdiv(point_count, step_count), 1) * lanes_per_point)
    programs_per_group = launch.cdiv(point_count, lane_count // lanes_per_point * step_count)
    corner_count = 1 if is_nearest else 2**dimensions // side_count
    points, tangents = inputs.points.contiguous(), make_contiguous(inputs.tangents)
    return (
        programs_per_group * launch.cdiv(covered_levels, group_size),
        Batch(points, tangents, point_count, inputs.active_levels, step_count, programs_per_group),
        _pack_levels(
            dimensions,
            inputs.level_count,
            inputs.base_resolution,
            inputs.per_level_scale,
            inputs.log2_table_size,
            inputs.kind,
        ),
        _make_config(
            dimensions,
            feature_count,
            inputs.level_count,
            inputs.interpolation,
            lane_count,
            group_size,
            side_count,
            corner_count,
        ),
    )


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    shape = inputs.points.shape[0], inputs.level_count * inputs.table.shape[1]
    return Outputs(inputs.table.new_empty(shape, dtype=inputs.dtype))


def _launch_forward(inputs: Inputs, outputs: Outputs) -> None:
    program_count, *arguments = _plan_launch(inputs, FORWARD_TILING, inputs.level_count)
    table = inputs.table.contiguous()
    _hash_grid_forward_kernel(FORWARD_TILING.setting, program_count, table, outputs.features, *arguments)


def _launch_backward(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    grad_features = grad_outputs.features.contiguous()
    if grad_inputs.points is not None:
        sums, tiling = make_gradient_accumulator(grad_inputs.points), POINT_GRADIENT_TILING
        if inputs.interpolation != "nearest":
            program_count, *arguments = _plan_launch(inputs, tiling, inputs.active_levels)
            arguments = [program_count, inputs.table.contiguous(), grad_features, *arguments]
            launch_accumulation(
                [sums], inputs.level_count, _hash_grid_point_gradient_kernel, tiling.setting, *arguments
            )
        copy_accumulated_gradient(grad_inputs.points, sums)
    if grad_inputs.table is not None:
        sums, tiling = make_gradient_accumulator(grad_inputs.table), TABLE_GRADIENT_TILING
        program_count, *arguments = _plan_launch(inputs, tiling, inputs.active_levels)
        max_term_count = inputs.points.shape[0] << inputs.points.shape[1]
        arguments = [program_count, grad_features, *arguments]
        launch_accumulation([sums], max_term_count, _hash_grid_table_gradient_kernel, tiling.setting, *arguments)
        copy_accumulated_gradient(grad_inputs.table, sums)


def _compute_second_derivative(
    inputs: Inputs, grad_outputs: Outputs, cotangents: GradInputs
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The features are linear in the table, so each cotangent takes one more forward and backward call."""
    grad_points = grad_table = grad_grad_features = None
    if cotangents.points is not None and inputs.interpolation != "nearest":
        directional = inputs._replace(tangents=cotangents.points)
        needs_input_grad = inputs.points.requires_grad, inputs.table.requires_grad
        grad_points, grad_table = _operator.compute_gradients(directional, grad_outputs, needs_input_grad)
        grad_grad_features = _operator(*directional).features
    if cotangents.table is not None:
        substituted = inputs._replace(table=cotangents.table)
        points_term, _ = _operator.compute_gradients(substituted, grad_outputs, (inputs.points.requires_grad, False))
        features_term = _operator(*substituted).features
        grad_points = points_term if grad_points is None else grad_points + points_term
        grad_grad_features = features_term if grad_grad_features is None else grad_grad_features + features_term
    return (grad_points, grad_table), (grad_grad_features,)


_operator = CustomOperator(
    "encode_hash_grid",
    _allocate_outputs,
    _launch_forward,
    BackwardSpec(_launch_backward, outputs=("features",), double_backward=_compute_second_derivative),
)


def encode_hash_grid(
    points: Tensor, table: Tensor, levels: HashGridLevels, interpolation: str, active_levels: int, dtype: torch.dtype
) -> Tensor:
    """Encode `points` [N,D] with `table` [entries,F]. Returns [N,L*F] of `dtype`."""
    layout = levels.level_count, levels.base_resolution, levels.per_level_scale, levels.log2_table_size, levels.kind
    return _operator(points, table, None, *layout, interpolation, active_levels, dtype).features
