"""Compute or validate each packed ray's first sample and sample count, without synchronizing with the GPU."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .device.math import as_mask
from .runtime import launch
from .runtime.custom_op import CustomOperator
from .runtime.launch import SEARCH_CONFIG, kernel

SAMPLES_PER_LANE = constexpr(8)  # the samples whose order each lane checks


class Inputs(NamedTuple):
    packing: Tensor  # ray indices [S], or packed info [n,2]
    other_size: int  # the ray count for ray indices, or the sample count for packed info


class Outputs(NamedTuple):
    rays: Tensor


@triton.jit
def _count_samples_before(indices: tensor, sample_count: tensor, ray: tensor) -> tl.tuple:
    """Count the sorted `indices` below `ray` and below `ray + 1`. The two binary searches overlap their loads."""
    first, end, search_width = ray * 0, ray * 0, sample_count.to(tl.int64)
    while search_width > 0:
        half = (search_width + 1) // 2
        is_below = tl.load(indices + first + half - 1, mask=first + half <= sample_count, other=0) < ray
        is_at_most = tl.load(indices + end + half - 1, mask=end + half <= sample_count, other=0) <= ray
        first += tl.where(is_below & (first + half <= sample_count), half, 0)
        end += tl.where(is_at_most & (end + half <= sample_count), half, 0)
        search_width -= half
    return first, end


@kernel(asserts=True)
def _pack_kernel(indices: tensor, rays: tensor, sample_count: tensor, ray_count: tensor, LANES: constexpr) -> None:
    """Each lane searches for one ray, and checks the order of `SAMPLES_PER_LANE` samples."""
    block = tl.program_id(0).to(tl.int64)
    sample = block * (LANES * SAMPLES_PER_LANE) + tl.arange(0, LANES * SAMPLES_PER_LANE)
    index = tl.load(indices + sample, mask=sample < sample_count, other=0)
    previous = tl.load(indices + sample - 1, mask=(sample > 0) & (sample < sample_count), other=0)
    is_invalid = (sample < sample_count) & ((index < previous) | (index >= ray_count))
    assert tl.max(is_invalid.to(tl.int32)) == 0, "ray_indices must be sorted and lie in [0, n_rays)"
    if block * LANES < ray_count:
        ray = block * LANES + tl.arange(0, LANES)
        first, end = _count_samples_before(indices, sample_count, ray)
        tl.store(rays + 2 * ray, first, mask=ray < ray_count)
        tl.store(rays + 2 * ray + 1, end - first, mask=ray < ray_count)


@kernel(asserts=True)
def _check_kernel(
    packed_info: tensor, ends: tensor, rays: tensor, sample_count: tensor, ray_count: tensor, LANES: constexpr
) -> None:
    ray = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    first = tl.load(packed_info + 2 * ray, mask=ray < ray_count, other=0)
    length = tl.load(packed_info + 2 * ray + 1, mask=ray < ray_count, other=0)
    end = tl.load(ends + ray, mask=ray < ray_count, other=0)
    is_invalid = (length < 0) | ((length > 0) & (first != end - length))
    is_invalid |= ((ray == ray_count - 1) | as_mask(ray_count == 0)) & (end != sample_count)
    assert tl.max(is_invalid.to(tl.int32)) == 0, "packed_info must cover each sample once, in order"
    tl.store(rays + 2 * ray, end - length, mask=ray < ray_count)
    tl.store(rays + 2 * ray + 1, length, mask=ray < ray_count)


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    packing, other_size = inputs
    if packing.ndim == 1:
        return Outputs(packing.new_empty(other_size, 2))
    return Outputs(packing.new_empty(packing.shape, dtype=torch.int64))


def _launch_kernel(inputs: Inputs, outputs: Outputs) -> None:
    packing, other_size, size = inputs.packing.contiguous(), inputs.other_size, inputs.packing.shape[0]
    if packing.ndim == 1:
        lane_count = max(other_size, launch.cdiv(size, SAMPLES_PER_LANE.value))
        lanes = launch.get_block_size(SEARCH_CONFIG, lane_count)
        _pack_kernel(SEARCH_CONFIG, launch.cdiv(lane_count, lanes), packing, outputs.rays, size, other_size, lanes)
    else:
        lanes, ends = launch.get_block_size(SEARCH_CONFIG, size), packing[:, 1].cumsum(0)
        _check_kernel(
            SEARCH_CONFIG, launch.cdiv(size, lanes) or 1, packing, ends, outputs.rays, other_size, size, lanes
        )


_operator = CustomOperator("pack_rays", _allocate_outputs, _launch_kernel)


def pack_info(ray_indices: Tensor, n_rays: int) -> Tensor:
    return _operator(ray_indices, n_rays).rays


def validate_packed_info(packed_info: Tensor, sample_count: int) -> Tensor:
    return _operator(packed_info, sample_count).rays
