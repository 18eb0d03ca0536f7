"""Sparse RMSprop for `refine`, over the trained cells. A program exits early if none of its logits has a gradient.

The smoothness loss has a separate launch, so that no program reads a value that another is updating.
"""

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..arguments import RMSPROP_ALPHA, GradientBuffers, RMSpropState
from .device.grid import GridShape
from .device.math import any_lane
from .runtime import launch
from .runtime.custom_op import run_on_device
from .runtime.launch import SPARSE_UPDATE_CONFIG, TEXEL_CONFIG, kernel

ONE_MINUS_ALPHA = constexpr(1 - RMSPROP_ALPHA)


@triton.jit
def _find_active_cells(state: RMSpropState, gradients: GradientBuffers, count: tensor, CELLS: constexpr) -> tl.tuple:
    """Return this program's indices into `state.cells`, those cells, and their logits' gradients."""
    index = tl.program_id(0) * CELLS + tl.arange(0, CELLS)
    cell = tl.load(state.cells + index, mask=index < count, other=0)
    return index, cell, tl.load(gradients.logits + cell, mask=index < count, other=0.0)


@kernel()
def _smooth_kernel(
    state: RMSpropState, gradients: GradientBuffers, count: tensor, shape: GridShape, CELLS: constexpr
) -> None:
    _, cell, grad = _find_active_cells(state, gradients, count, CELLS)
    is_active = grad != 0
    if any_lane(is_active):
        value, total = tl.load(state.logits + cell, mask=is_active), tl.full(cell.shape, 0.0, tl.float32)
        strides, sizes = (1, shape.width, shape.height * shape.width), (shape.width, shape.height, shape.depth)
        for axis in tl.static_range(3):
            position = cell // strides[axis] % sizes[axis]
            for side in tl.static_range(-1, 2, 2):
                inside = is_active & (position + side >= 0) & (position + side < sizes[axis])
                neighbor = tl.load(state.logits + cell + side * strides[axis], mask=inside)
                total += tl.where(inside, tl.clamp(value - neighbor, -1.0, 1.0), 0.0)
        tl.store(gradients.logits + cell, grad + state.smoothness * total, mask=is_active)


@triton.jit
def _update_mean_square(pointers: tensor, square: tensor, mask: tensor) -> tensor:
    square_avg = tl.load(pointers, mask=mask, other=0.0)
    return tl.where(square_avg == 0, square, square_avg + ONE_MINUS_ALPHA * (square - square_avg))


@kernel()
def _update_kernel(
    state: RMSpropState,
    gradients: GradientBuffers,
    count: tensor,
    first_row: tensor,
    CHANNELS: constexpr,
    WIDTH: constexpr,
    CELLS: constexpr,
) -> None:
    index, cell, grad_logit = _find_active_cells(state, gradients, count, CELLS)
    is_active = grad_logit != 0
    if any_lane(is_active):
        channel = tl.arange(0, WIDTH)[None, :]
        offset = (first_row + index)[:, None].to(tl.int64) * CHANNELS + channel
        mask = is_active[:, None] & (channel < CHANNELS)
        grad_color = tl.load(gradients.color + offset, mask=mask, other=0.0)
        logit_averages, color_averages = state.square_avg + index, state.square_avg + count + index
        logit_square = _update_mean_square(logit_averages, grad_logit * grad_logit, is_active)
        color_square = _update_mean_square(color_averages, tl.sum(grad_color * grad_color, 1) / CHANNELS, is_active)

        logit_step = tl.load(state.learning_rates) * grad_logit / (tl.sqrt(logit_square) + state.epsilons[0])
        color_rates = tl.load(state.learning_rates + 1 + channel, mask=channel < CHANNELS)
        color_step = color_rates * grad_color / (tl.sqrt(color_square) + state.epsilons[1])[:, None]
        logit = tl.load(state.logits + cell, mask=is_active) - logit_step
        color = tl.load(state.color + offset, mask=mask) - color_step
        tl.debug_barrier()  # a small tile is replicated across warps, and all must read it before one writes
        tl.store(state.logits + cell, logit, mask=is_active)
        tl.store(state.color + offset, color, mask=mask)
        tl.store(logit_averages, logit_square, mask=is_active)
        tl.store(color_averages, color_square, mask=is_active)
        tl.store(gradients.logits + cell, 0.0, mask=is_active)
        tl.store(gradients.color + offset, 0.0, mask=mask)


def _launch_kernels(state: RMSpropState, gradients: GradientBuffers) -> None:
    (row_count, channels), count = state.color.shape, len(state.cells)
    width, shape = launch.next_power_of_two(channels), GridShape(*state.logits.shape)
    cells = launch.get_block_size(TEXEL_CONFIG, count)  # one for each thread
    _smooth_kernel(TEXEL_CONFIG, launch.cdiv(count, cells), state, gradients, count, shape, cells)
    cells = max(launch.get_block_size(SPARSE_UPDATE_CONFIG, count * width) // max(width, 16), 1)
    arguments = state, gradients, count, row_count - count, channels, width, cells
    _update_kernel(SPARSE_UPDATE_CONFIG, launch.cdiv(count, cells), *arguments)


def apply_rmsprop(state: RMSpropState, gradients: GradientBuffers) -> None:
    """Update the trained cells whose logits have a gradient, and clear their `gradients`."""
    run_on_device(_launch_kernels, state, gradients)
