"""Accumulation buffers, texel packing and volume memory layouts."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..device.grid import VolumeLayout, get_linear_indices
from ..device.memory import (
    Accumulator,
    StridedTensor,
    exp2_fp64,
    fma4,
    gather_channels,
    load4,
    scatter_channels,
    store4,
)
from . import launch
from .launch import TEXEL_CONFIG, Kernel, LaunchConfig, kernel

# Atomic accumulation.
#
# Float atomics round in arrival order. Under `torch.use_deterministic_algorithms(True)` the kernel runs twice instead:
# once to find the exponent of each sum's largest term, and once to add the terms as int64 scaled by that exponent. A
# maximum and an integer sum are independent of order, and each sum has the precision of its own terms. A sum with a
# non-finite term becomes NaN.


CHANNELS_LAST = torch.channels_last_3d
MAX_COUNT_BITS = 37  # no launch adds 2^37 terms to one address, so a looser bound would only cost precision


@kernel()
def _fixed_point_to_float_kernel(fixed_point: Accumulator, sums: tensor, count: tensor, LANES: constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    exponent = tl.load(fixed_point.pointer + index * 2, mask=index < count, other=0)
    total = tl.load(fixed_point.pointer + index * 2 + 1, mask=index < count, other=0).to(tl.float64)
    total = (total * exp2_fp64(exponent - 126 - fixed_point.bits)).to(tl.float32)
    total = tl.where(exponent < 255, total, float("nan")) + tl.load(sums + index, mask=index < count)
    tl.store(sums + index, total, mask=index < count)


def launch_accumulation(
    buffers: Sequence[Tensor | None],
    max_term_count: int,
    scatter_kernel: Kernel,
    config: LaunchConfig,
    program_count: int,
    *arguments: Any,
) -> None:
    """Launch `scatter_kernel` to accumulate into `buffers`, deterministically if PyTorch is in that mode.

    Args:
        buffers: dense FP32 tensors, or None.
        max_term_count: an upper bound on the number of terms added to one element.
        scatter_kernel: takes an `Accumulator` or None for each buffer, followed by `arguments`.
    """
    if not torch.are_deterministic_algorithms_enabled():
        scatter_kernel(
            config,
            program_count,
            *[None if buffer is None else Accumulator(buffer, 0) for buffer in buffers],
            *arguments,
        )
        return
    fixed_point_buffers = [
        None if buffer is None else buffer.new_zeros(buffer.numel(), 2, dtype=torch.int64) for buffer in buffers
    ]
    for bits in (0, 61 - min(max(max_term_count.bit_length(), 24), MAX_COUNT_BITS)):
        scatter_kernel(
            config,
            program_count,
            *[None if fixed_point is None else Accumulator(fixed_point, bits) for fixed_point in fixed_point_buffers],
            *arguments,
        )
    for buffer, fixed_point in zip(buffers, fixed_point_buffers, strict=True):
        if fixed_point is not None:
            block_size = launch.get_block_size(TEXEL_CONFIG, len(fixed_point))
            _fixed_point_to_float_kernel(
                TEXEL_CONFIG,
                launch.cdiv(len(fixed_point), block_size),
                Accumulator(fixed_point, bits),
                buffer,
                len(fixed_point),
                block_size,
            )


# Conversion between channels-first maps [N,C,cells] and texels (groups of four channels).
#
# Planar texels [N,groups,cells,4] suit kernels whose lanes index cells. Interleaved texels [N,cells,groups,4] suit
# kernels whose lanes index channels.


class _TexelIndices(NamedTuple):
    map: Any
    channel: Any  # the texel's first channel
    cell: Any
    texel: Any
    exists: Any


@triton.jit
def _get_texel_indices(channels: tensor, cells: tensor, INTERLEAVED: constexpr, LANES: constexpr) -> _TexelIndices:
    item, cell, exists = get_linear_indices(cells, LANES)
    groups = (channels + 3) // 4
    n, group = item // groups, item % groups
    texel = (n * cells + cell) * groups + group if INTERLEAVED else item * cells + cell
    return _TexelIndices(n, group * 4, cell.to(item.dtype), texel, exists)


@kernel()
def _pack_kernel(
    maps: StridedTensor, texels: tensor, channels: tensor, cells: tensor, INTERLEAVED: constexpr, LANES: constexpr
) -> None:
    indices = _get_texel_indices(channels, cells, INTERLEAVED, LANES)
    map_stride, channel_stride, cell_stride = maps.strides
    pointers = maps.pointer + indices.map * map_stride + indices.channel * channel_stride + indices.cell * cell_stride
    store4(
        texels,
        indices.texel,
        gather_channels(pointers, channel_stride, channels - indices.channel, indices.exists),
        indices.exists,
    )


@kernel()
def _unpack_kernel(
    texels: tensor,
    copies: tensor,
    texels_per_copy: tensor,
    maps: tensor,
    channels: tensor,
    cells: tensor,
    INTERLEAVED: constexpr,
    LANES: constexpr,
) -> None:
    indices = _get_texel_indices(channels, cells, INTERLEAVED, LANES)
    total, index, copy = load4(texels, indices.texel, indices.exists), indices.texel, 1
    while copy < copies:
        index += texels_per_copy
        total = fma4(total, load4(texels, index, indices.exists), 1.0)
        copy += 1
    pointers = maps + (indices.map * channels + indices.channel) * cells + indices.cell
    scatter_channels(pointers, cells, channels - indices.channel, total, indices.exists)


def pack_texels(maps: Tensor, count: int, channels: int, cells: int, interleaved: bool) -> Tensor:
    """Return FP32 texels for `maps`, which may have any dtype and strides and reshape to [count,channels,cells]."""
    if maps.is_contiguous():
        strides: tuple[int, ...] = channels * cells, cells, 1
    else:
        maps = maps.reshape(count, channels, cells)
        strides = maps.stride()
    group_count, block_size = count * launch.cdiv(channels, 4), launch.get_block_size(TEXEL_CONFIG, cells)
    texels = maps.new_empty(group_count * cells, 4, dtype=torch.float32)
    program_count = group_count * launch.cdiv(cells, block_size)
    _pack_kernel(
        TEXEL_CONFIG, program_count, StridedTensor(maps, strides), texels, channels, cells, interleaved, block_size
    )
    return texels


def unpack_texels(
    texels: Tensor, maps: Tensor, count: int, channels: int, cells: int, interleaved: bool, copies: int = 1
) -> None:
    """Write the sum of `copies` consecutive copies of `texels` into contiguous `maps` [count,channels,cells]."""
    group_count, block_size = count * launch.cdiv(channels, 4), launch.get_block_size(TEXEL_CONFIG, cells)
    program_count = group_count * launch.cdiv(cells, block_size)
    _unpack_kernel(
        TEXEL_CONFIG, program_count, texels, copies, group_count * cells, maps, channels, cells, interleaved, block_size
    )


# Memory layouts of volumes [B,C,D,H,W] that kernels read and accumulate into in place.


def choose_read_layout(volume: Tensor, read_count: int) -> Tensor:
    """Return `volume`, or a channels-last copy if it is not dense or `read_count` reads amortize the copy."""
    if volume.is_contiguous(memory_format=CHANNELS_LAST):
        return volume
    batch, channels, depth, height, width = volume.shape
    if volume.is_contiguous() and (channels <= 4 or 16 * read_count < batch * depth * height * width):
        return volume
    return volume.contiguous(memory_format=CHANNELS_LAST)


def get_volume_layout(volume: Tensor, corners: int = 8) -> tuple[Tensor, VolumeLayout]:
    """Return `volume` in channels-last or contiguous memory format, and the matching `VolumeLayout`."""
    channels, is_channels_last = volume.shape[1], volume.is_contiguous(memory_format=CHANNELS_LAST)
    layout = VolumeLayout(channels, launch.next_power_of_two(channels), is_channels_last, corners)
    return volume if is_channels_last else volume.contiguous(), layout


def make_gradient_accumulator(gradient: Tensor | None) -> Tensor | None:
    """Return a zeroed FP32 accumulation buffer for `gradient`, which is `gradient` itself if that is FP32."""
    if gradient is None:
        return None
    return gradient.zero_() if gradient.dtype == torch.float32 else torch.zeros_like(gradient, dtype=torch.float32)


def copy_accumulated_gradient(gradient: Tensor | None, sums: Tensor | None) -> None:
    """Copy `sums`, from `make_gradient_accumulator`, into `gradient` unless they are the same tensor."""
    if gradient is not None and sums is not None and sums is not gradient:
        gradient.copy_(sums)
