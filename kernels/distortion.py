"""The distortion loss, with one pass forward and one backward.

Distances are accumulated from the gaps between adjacent samples, which avoids cancellation between large distances.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..precision import promote_dtypes
from .device.math import exclusive_cumsum
from .device.rays import RayBlock, extract_column, get_chunk_indices, load_ray_block
from .runtime.custom_op import BackwardSpec, CustomOperator
from .runtime.launch import SCAN_CONFIG, kernel, plan_scan


class Inputs(NamedTuple):
    weights: Tensor
    starts: Tensor
    ends: Tensor
    rays: Tensor | None


class Outputs(NamedTuple):
    loss: Any
    totals: Any  # [R,2], the total weight and its moment about the first sample


class GradInputs(NamedTuple):
    weights: Any
    starts: Any
    ends: Any


class _PrefixSums(NamedTuple):
    """For each sample i, sums over the preceding samples j; t are the interval midpoints."""

    weight: Any  # sum w_j
    weighted_distance: Any  # sum w_j (t_i - t_j)
    distance: Any  # t_i - t_0


@triton.jit
def _load_chunk(inputs: Inputs, rays: RayBlock, start: tensor, carried: _PrefixSums, TILE: constexpr) -> tl.tuple:
    """Return the weights, widths and prefix sums of the chunk at `start`, and the sums carried to the next chunk."""
    sample, flat_index, mask = get_chunk_indices(rays, start, TILE)
    weight = tl.load(inputs.weights + flat_index, mask=mask, other=0.0).to(tl.float32)
    near = tl.load(inputs.starts + flat_index, mask=mask, other=0.0).to(tl.float32)
    far = tl.load(inputs.ends + flat_index, mask=mask, other=0.0).to(tl.float32)
    has_previous = mask & (sample > 0)
    previous_near = tl.load(inputs.starts + flat_index - 1, mask=has_previous, other=0.0).to(tl.float32)
    previous_far = tl.load(inputs.ends + flat_index - 1, mask=has_previous, other=0.0).to(tl.float32)
    gap = tl.where(has_previous, ((near - previous_near) + (far - previous_far)) / 2, 0.0)
    prefix_weight = carried.weight + exclusive_cumsum(weight, REVERSE=False)
    sums = _PrefixSums(
        prefix_weight,
        carried.weighted_distance + tl.cumsum(prefix_weight * gap, 1),
        carried.distance + tl.cumsum(gap, 1),
    )
    LAST: constexpr = TILE.samples - 1
    next_carried = _PrefixSums(
        extract_column(prefix_weight + weight, LAST),
        extract_column(sums.weighted_distance, LAST),
        extract_column(sums.distance, LAST),
    )
    return weight, far - near, sums, next_carried


@kernel()
def _distortion_forward_kernel(
    inputs: Inputs, outputs: Outputs, row_length: tensor, ray_count: tensor, TILE: constexpr
) -> None:
    rays, start = load_ray_block(inputs.rays, row_length, ray_count, tl.program_id(0), TILE), tl.cast(0, tl.int64)
    zero, loss = tl.full((TILE.rays, 1), 0.0, tl.float32), tl.full((TILE.rays, TILE.samples), 0.0, tl.float32)
    carried = _PrefixSums(zero, zero, zero)
    while start < rays.longest:
        weight, width, sums, carried = _load_chunk(inputs, rays, start, carried, TILE)
        loss += weight * (2 * sums.weighted_distance + weight * width * (1 / 3))
        start += TILE.samples
    tl.store(outputs.loss + rays.ray, tl.sum(loss, 1, keep_dims=True), mask=rays.exists)
    if outputs.totals is not None:
        tl.store(outputs.totals + 2 * rays.ray, carried.weight, mask=rays.exists)
        tl.store(
            outputs.totals + 2 * rays.ray + 1,
            carried.weight * carried.distance - carried.weighted_distance,
            mask=rays.exists,
        )


@kernel()
def _distortion_backward_kernel(
    inputs: Inputs,
    totals: tensor,
    grad_loss: tensor,
    grad_stride: tensor,
    grad_inputs: GradInputs,
    row_length: tensor,
    ray_count: tensor,
    TILE: constexpr,
) -> None:
    rays, start = load_ray_block(inputs.rays, row_length, ray_count, tl.program_id(0), TILE), tl.cast(0, tl.int64)
    grad = tl.load(grad_loss + rays.ray * grad_stride, mask=rays.exists, other=0.0).to(tl.float32)
    total = tl.load(totals + 2 * rays.ray, mask=rays.exists, other=0.0)
    moment = tl.load(totals + 2 * rays.ray + 1, mask=rays.exists, other=0.0)
    zero = tl.full((TILE.rays, 1), 0.0, tl.float32)
    carried = _PrefixSums(zero, zero, zero)
    while start < rays.longest:
        weight, width, sums, carried = _load_chunk(inputs, rays, start, carried, TILE)
        _, flat_index, mask = get_chunk_indices(rays, start, TILE)
        if grad_inputs.weights is not None:
            total_distance = 2 * sums.weighted_distance + moment - total * sums.distance  # sum_j w_j |t_i - t_j|
            tl.store(
                grad_inputs.weights + flat_index, 2 * grad * (total_distance + weight * width * (1 / 3)), mask=mask
            )
        grad_midpoint, grad_width = grad * weight * (2 * sums.weight + weight - total), grad * weight * weight * (1 / 3)
        if grad_inputs.starts is not None:
            tl.store(grad_inputs.starts + flat_index, grad_midpoint - grad_width, mask=mask)
        if grad_inputs.ends is not None:
            tl.store(grad_inputs.ends + flat_index, grad_midpoint + grad_width, mask=mask)
        start += TILE.samples


def _make_inputs_contiguous(inputs: Inputs) -> Inputs:
    return Inputs(inputs.weights.contiguous(), inputs.starts.contiguous(), inputs.ends.contiguous(), inputs.rays)


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    weights, starts, _, rays = inputs
    ray_count = (weights if rays is None else rays).shape[0]
    loss = weights.new_empty(ray_count, dtype=promote_dtypes(weights, starts))
    return Outputs(loss, weights.new_empty(ray_count, 2, dtype=torch.float32) if training else None)


def _launch_forward(inputs: Inputs, outputs: Outputs) -> None:
    programs, (_, row_length, ray_count), tile = plan_scan(inputs.weights, inputs.rays)
    _distortion_forward_kernel(
        SCAN_CONFIG, programs, _make_inputs_contiguous(inputs), outputs, row_length, ray_count, tile
    )


def _launch_backward(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    programs, (_, row_length, ray_count), tile = plan_scan(inputs.weights, inputs.rays)
    grads = grad_outputs.loss, grad_outputs.loss.stride(0), grad_inputs
    _distortion_backward_kernel(
        SCAN_CONFIG, programs, _make_inputs_contiguous(inputs), saved.totals, *grads, row_length, ray_count, tile
    )


compute_interval_distortion = CustomOperator(
    "distortion",
    _allocate_outputs,
    _launch_forward,
    BackwardSpec(_launch_backward, outputs=("loss",), saved=("totals",)),
)
