"""Loads, stores and atomic accumulation for kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .math import as_mask, clamp


class StridedTensor(NamedTuple):
    """A tensor that a kernel reads in place, without packing or a contiguous copy."""

    pointer: Any
    strides: Any


class PerRayArgument(NamedTuple):
    """An option that is either a scalar or a tensor with one value per ray."""

    scalar: Any
    pointer: Any  # overrides `scalar` unless None


def make_per_ray_argument(value: Tensor | float) -> PerRayArgument:
    return PerRayArgument(0.0, value.contiguous()) if isinstance(value, Tensor) else PerRayArgument(value, None)


@triton.jit
def load_per_ray(value: PerRayArgument, index: tensor) -> tensor:
    return value.scalar if value.pointer is None else tl.load(value.pointer + index).to(tl.float32)


@triton.jit
def load_jitter(value: PerRayArgument, index: tensor) -> tensor:
    """Load the jitter. A tensor is clamped to [0,1], because validating it on the host would synchronize."""
    return value.scalar if value.pointer is None else clamp(load_per_ray(value, index), 0.0, 1.0)


# A texel is four floats, loaded or stored in one 128-bit access. Indices are in units of texels.


@triton.jit
def load4(pointer: tensor, index: tensor, mask: tensor) -> tl.tuple:
    tile = tl.load(pointer + index[:, None] * 4 + tl.arange(0, 4)[None, :], mask=mask[:, None], other=0.0)
    even, odd = tl.split(tl.reshape(tile, (index.shape[0], 2, 2)))
    a, c = tl.split(even)
    b, d = tl.split(odd)
    return a, b, c, d


@triton.jit
def join4(texel: tl.tuple) -> tensor:
    return tl.reshape(tl.join(tl.join(texel[0], texel[2]), tl.join(texel[1], texel[3])), (texel[0].shape[0], 4))


@triton.jit
def store4(pointer: tensor, index: tensor, texel: tl.tuple, mask: tensor) -> None:
    tl.store(pointer + index[:, None] * 4 + tl.arange(0, 4)[None, :], join4(texel), mask=mask[:, None])


@triton.jit
def zeros4(like: tensor) -> tl.tuple:
    zero = tl.full(like.shape, 0.0, tl.float32)
    return zero, zero, zero, zero


@triton.jit
def scale4(a: tl.tuple, weight: tensor) -> tl.tuple:
    return a[0] * weight, a[1] * weight, a[2] * weight, a[3] * weight


@triton.jit
def fma4(total: tl.tuple, a: tl.tuple, weight: tensor) -> tl.tuple:
    return total[0] + a[0] * weight, total[1] + a[1] * weight, total[2] + a[2] * weight, total[3] + a[3] * weight


@triton.jit
def multiply4(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2], a[3] * b[3]


@triton.jit
def lerp4(a: tl.tuple, b: tl.tuple, t: tensor) -> tl.tuple:
    return a[0] + t * (b[0] - a[0]), a[1] + t * (b[1] - a[1]), a[2] + t * (b[2] - a[2]), a[3] + t * (b[3] - a[3])


@triton.jit
def dot4(a: tl.tuple, b: tl.tuple) -> tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2] + a[3] * b[3]


@triton.jit
def gather_channels(pointers: tensor, stride: tensor, count: tensor, mask: tensor) -> tl.tuple:
    """Load the first four of `count` strided channels, of any dtype, as an FP32 texel padded with zeros."""
    texel = ()
    for c in tl.static_range(4):
        texel += (tl.load(pointers, mask=mask & as_mask(c < count), other=0).to(tl.float32),)
        pointers += stride
    return texel


@triton.jit
def scatter_channels(pointers: tensor, stride: tensor, count: tensor, texel: tl.tuple, mask: tensor) -> None:
    """Store `texel` to the first four of `count` strided channels."""
    for c in tl.static_range(4):
        tl.store(pointers, texel[c], mask=mask & as_mask(c < count))
        pointers += stride


@triton.jit
def sample_bilinear(pointer: tensor, x: tensor, y: tensor, height: tensor, width: tensor, mask: tensor) -> tl.tuple:
    """Interpolate an image of texels at (x, y), which must lie within the pixel centres where `mask` is true."""
    column, row = x.to(tl.int32), y.to(tl.int32)
    top = row * width + column
    bottom = tl.where(row < height - 1, top + width, top)
    right = (column < width - 1).to(tl.int32)
    upper = lerp4(load4(pointer, top, mask), load4(pointer, top + right, mask), x - column)
    lower = lerp4(load4(pointer, bottom, mask), load4(pointer, bottom + right, mask), x - column)
    return lerp4(upper, lower, y - row)


# Matrices with one row per lane, represented as tuples of columns.
#
# Memory is accessed in tiles so that accesses are coalesced; the compiler transposes the tiles.


ROW_TILE_WIDTH = constexpr(16)  # columns


@triton.jit
def _split_columns(tile: tensor) -> tl.tuple:
    if tile.shape[1] == 2:
        columns = tl.split(tile)
    else:
        even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        evens, odds, columns = _split_columns(even), _split_columns(odd), ()
        for j in tl.static_range(tile.shape[1] // 2):
            columns += (evens[j], odds[j])
    return columns


@triton.jit
def _join_strided_columns(columns: tl.tuple, FIRST: constexpr, STEP: constexpr, WIDTH: constexpr) -> tensor:
    """Stack `columns[FIRST::STEP]` into a tile [lanes,WIDTH], padded with zeros."""
    if len(columns) <= FIRST:
        tile = tl.full((columns[0].shape[0], WIDTH), 0.0, tl.float32)
    elif WIDTH == 1:
        tile = tl.reshape(columns[FIRST], (columns[0].shape[0], 1))
    else:
        even = _join_strided_columns(columns, FIRST, 2 * STEP, WIDTH // 2)
        odd = _join_strided_columns(columns, FIRST + STEP, 2 * STEP, WIDTH // 2)
        tile = tl.reshape(tl.join(even, odd), (columns[0].shape[0], WIDTH))
    return tile


@triton.jit
def join_columns(columns: tl.tuple, WIDTH: constexpr) -> tensor:
    """Stack `columns` into a tile [lanes,WIDTH], without communication between threads."""
    return _join_strided_columns(columns, 0, 1, WIDTH)


@triton.jit
def load_rows(pointer: tensor, row: tensor, mask: tensor, LENGTH: constexpr, COUNT: constexpr) -> tl.tuple:
    """Load at least the first `COUNT` columns of contiguous rows of `LENGTH` elements, in FP32; 0 where masked."""
    WIDTH: constexpr = ROW_TILE_WIDTH if COUNT > 4 else 4
    END: constexpr = min((COUNT + 7) // 8 * 8, LENGTH)  # masking part of a 128-bit load would prevent vectorization
    tiles, columns = (), ()
    for start in tl.static_range(0, COUNT, WIDTH):
        column = start + tl.arange(0, WIDTH)[None, :]
        tiles += (tl.load(pointer + row[:, None] * LENGTH + column, mask=mask[:, None] & (column < END), other=0.0),)
    for index in tl.static_range(len(tiles)):  # issue all loads before the first transposition blocks
        columns += _split_columns(tiles[index].to(tl.float32))
    return columns


@triton.jit
def store_rows(pointer: tensor, row: tensor, mask: tensor, columns: tl.tuple, LENGTH: constexpr) -> None:
    """Store `columns` to contiguous rows of `LENGTH` elements, padded with zeros."""
    WIDTH: constexpr = ROW_TILE_WIDTH if LENGTH > 4 else 4
    for start in tl.static_range(0, LENGTH, WIDTH):
        column = start + tl.arange(0, WIDTH)[None, :]
        tile = _join_strided_columns(columns, start, 1, WIDTH)
        tl.store(pointer + row[:, None] * LENGTH + column, tile, mask=mask[:, None] & (column < LENGTH))


# Atomic accumulation. `runtime.buffers.launch_accumulation` is the host side.


class Accumulator(NamedTuple):
    pointer: Any  # to FP32 sums; in deterministic mode, to an int64 (exponent, total) pair per sum
    bits: Any  # deterministic mode: 0 in the exponent pass, then the fixed-point width of the largest term


@triton.jit
def atomic_add4(sums: Accumulator, index: tensor, texel: tl.tuple, mask: tensor) -> None:
    """Add `texel` to `sums` at `index`, which is in units of texels."""
    atomic_add_rows(sums, index, join4(texel), mask)


@triton.jit
def atomic_add_rows(sums: Accumulator, index: tensor, terms: tensor, mask: tensor) -> None:
    """Like `atomic_add4`, for a tile `terms` [lanes,4] whose rows are texels."""
    atomic_add(sums, index[:, None] * 4 + tl.arange(0, 4)[None, :], terms, mask[:, None])


@triton.jit
def atomic_add(sums: Accumulator, offset: tensor, terms: tensor, mask: tensor) -> None:
    """Add `terms` to `sums` at `offset`, which is in units of elements."""
    if sums.pointer.dtype.element_ty == tl.float32:
        tl.atomic_add(sums.pointer + offset, terms, mask=mask, sem="relaxed")
    elif sums.bits == 0:
        exponent = (terms.to(tl.int32, bitcast=True) >> 23) & 255
        tl.atomic_max(sums.pointer + offset * 2, exponent.to(tl.int64), mask=mask, sem="relaxed")
    else:
        max_exponent = tl.load(sums.pointer + offset * 2, mask=mask, other=255)
        fixed_point = (terms.to(tl.float64) * exp2_fp64(sums.bits + 126 - max_exponent)).to(tl.int64)
        tl.atomic_add(sums.pointer + offset * 2 + 1, fixed_point, mask=mask & (max_exponent < 255), sem="relaxed")


@triton.jit
def exp2_fp64(exponent: tensor) -> tensor:
    return ((exponent + 1023) << 52).to(tl.float64, bitcast=True)
