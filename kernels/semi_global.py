"""Semi-global aggregation. A program traverses several scanlines in one of four directions, with costs in registers."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .device.grid import get_linear_indices
from .device.math import as_mask
from .runtime import launch
from .runtime.custom_op import CustomOperator
from .runtime.launch import ROW_CONFIG, SCANLINE_CONFIG, kernel

PADDING_COST = constexpr(1e37)  # the cost of the labels that pad a tile


class Inputs(NamedTuple):
    costs: Tensor
    jumps: Tensor
    step: float
    carry: float


class Outputs(NamedTuple):
    total: Tensor


class _Images(NamedTuple):
    batch: Any
    height: Any
    width: Any


@triton.jit
def _load_costs(
    costs: tensor, orthogonal_messages: tensor, index: tensor, count: tensor, carry: tensor, mask: tensor
) -> tensor:
    cost = tl.load(costs + index, mask=mask, other=PADDING_COST).to(tl.float32)
    if orthogonal_messages is not None:
        message_sum = tl.load(orthogonal_messages + index, mask=mask, other=0.0) + tl.load(
            orthogonal_messages + count + index, mask=mask, other=0.0
        )
        cost += carry * message_sum
    return cost


@kernel(specialize=["labels"])
def _scanline_kernel(
    messages: tensor,
    previous_messages: tensor,
    inputs: Inputs,
    images: _Images,
    labels: tensor,
    LINES: constexpr,
    LABELS: constexpr,
) -> None:
    """`messages` and `previous_messages` are [4,N,h,w,P]: downward, upward, rightward and leftward."""
    costs, jumps, step, carry = inputs
    height, width = images.height, images.width
    direction, line, _ = get_linear_indices(images.batch * tl.maximum(height, width), LINES)
    axis, backward, pixels = direction // 2, direction % 2, tl.cast(height * width, tl.int64)
    length, lines_per_image = tl.where(axis == 0, height, width), tl.where(axis == 0, width, height)
    stride, count = tl.where(axis == 0, width, 1).to(tl.int64), images.batch * pixels * labels
    image, label = line // lines_per_image, tl.arange(0, LABELS)[None, :]
    exists = image < images.batch
    mask = exists[:, None] & (label < labels)
    pixel = line % lines_per_image * tl.where(axis == 0, 1, width) + backward * (length - 1) * stride
    index = (image * pixels + pixel)[:, None] * labels + label
    jumps += (image * 2 + axis) * pixels + pixel - backward * stride
    stride *= 1 - 2 * backward
    orthogonal_messages = None if previous_messages is None else previous_messages + (1 - axis) * 2 * count
    lower = tl.broadcast_to(tl.maximum(label - 1, 0), (LINES, LABELS))
    upper = tl.broadcast_to(tl.minimum(label + 1, LABELS - 1), (LINES, LABELS))

    message = tl.full((LINES, LABELS), 0.0, tl.float32)
    cost = _load_costs(costs, orthogonal_messages, index, count, carry, mask)
    while length > 0:
        length -= 1
        tl.store(messages + direction * count + index, message, mask=mask)
        index += stride * labels
        # Prefetch the next cost to hide the load latency.
        next_cost = _load_costs(costs, orthogonal_messages, index, count, carry, mask & as_mask(length > 0))
        jump = tl.load(jumps, mask=exists & as_mask(length > 0), other=0.0).to(tl.float32)
        path = cost + message
        path -= tl.min(path, 1)[:, None]
        adjacent_cost = tl.minimum(tl.gather(path, lower, 1), tl.gather(path, upper, 1)) + step
        message, cost = tl.minimum(tl.minimum(path, adjacent_cost), jump[:, None]), next_cost
        jumps += stride


@kernel(specialize=["labels"])
def _sum_kernel(
    total: tensor,
    inputs: Inputs,
    first_messages: tensor,
    second_messages: tensor,
    pixels: tensor,
    labels: tensor,
    LANES: constexpr,
) -> None:
    index, count = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES), tl.cast(pixels, tl.int64) * labels
    exists, message = index < count, index
    result = tl.load(inputs.costs + index, mask=exists).to(tl.float32)
    for _ in tl.static_range(4):
        result += 0.5 * (
            inputs.carry * tl.load(first_messages + message, mask=exists)
            + tl.load(second_messages + message, mask=exists)
        )
        message += count
    tl.store(total + index, result, mask=exists)


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    return Outputs(inputs.costs.new_empty(*inputs.costs.shape, dtype=torch.float32))


def _launch_forward(inputs: Inputs, outputs: Outputs) -> None:
    count, height, width, labels = inputs.costs.shape
    images, pixels, lines = _Images(count, height, width), count * height * width, count * max(height, width)
    if pixels == 0:
        return
    inputs = Inputs(inputs.costs.contiguous(), inputs.jumps.contiguous(), inputs.step, inputs.carry)
    first_messages = outputs.total.new_empty(4, pixels, labels)
    second_messages, padded_labels = torch.empty_like(first_messages), launch.next_power_of_two(max(labels, 2))
    lines_per_program = max(launch.get_block_size(SCANLINE_CONFIG, lines * padded_labels) // padded_labels, 1)
    for messages, previous_messages in ((first_messages, None), (second_messages, first_messages)):
        _scanline_kernel(
            SCANLINE_CONFIG,
            4 * launch.cdiv(lines, lines_per_program),
            messages,
            previous_messages,
            inputs,
            images,
            labels,
            lines_per_program,
            padded_labels,
        )
    lanes = launch.get_block_size(ROW_CONFIG, pixels * labels)
    _sum_kernel(
        ROW_CONFIG,
        launch.cdiv(pixels * labels, lanes),
        outputs.total,
        inputs,
        first_messages,
        second_messages,
        pixels,
        labels,
        lanes,
    )


_operator = CustomOperator("semi_global", _allocate_outputs, _launch_forward)


def semi_global(costs: Tensor, jumps: Tensor, step: float, carry: float) -> Tensor:
    return _operator(costs, jumps, step, carry).total
