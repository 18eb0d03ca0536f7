"""Plane-sweep cost volumes: kernels, launchers and autograd."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..arguments import CostVolumeInputs
from .device.grid import GridShape, get_tile_indices
from .device.math import apply_matrix, as_mask, fma3, load3, load_matrix, multiply_by_inverse, subtract3
from .device.memory import (
    Accumulator,
    StridedTensor,
    atomic_add,
    atomic_add4,
    dot4,
    fma4,
    lerp4,
    load4,
    multiply4,
    scale4,
    store4,
    zeros4,
)
from .runtime import launch
from .runtime.buffers import (
    copy_accumulated_gradient,
    launch_accumulation,
    make_gradient_accumulator,
    pack_texels,
    unpack_texels,
)
from .runtime.custom_op import BackwardSpec, CustomOperator, make_contiguous
from .runtime.launch import PROFILE_CONFIG, TEXEL_CONFIG, kernel

# The table of view pairs: reference pixel p at depth z maps to the source pixel rotation @ p + translation / z.

# The layout of one row, in floats. It starts with the rotation, which includes the intrinsics of both cameras.
PAIR_ROW_SIZE = constexpr(16)
TRANSLATION_OFFSET = constexpr(9)
SOURCE_OFFSET = constexpr(12)
REFERENCE_OFFSET = constexpr(13)


class PairTable(NamedTuple):
    table: Any  # [B,R,S,ROW]; an absent source has a translation of NaN
    views: Any
    references: Any
    sources: Any


@kernel()
def _pair_kernel(pairs: PairTable, intrinsics: tensor, poses: tensor, references: tensor, sources: tensor) -> None:
    pair = tl.program_id(0).to(tl.int64)
    source_slot, reference_view = pair % pairs.sources, pair // pairs.sources % pairs.references
    if references is not None:
        reference_view = tl.load(references + reference_view)
    source_view = (
        source_slot + (source_slot >= reference_view).to(tl.int64)
        if sources is None
        else tl.load(sources + pair).to(tl.int64)
    )
    is_present = (source_view >= 0) & (source_view < pairs.views) & (source_view != reference_view)
    source_view = tl.where(is_present, source_view, reference_view)
    first = pair // pairs.sources // pairs.references * pairs.views
    pose, source_pose = poses + (first + reference_view) * 16, poses + (first + source_view) * 16
    unprojection = multiply_by_inverse(load_matrix(pose, 4), load_matrix(intrinsics + (first + reference_view) * 9, 3))
    projection = multiply_by_inverse(
        load_matrix(intrinsics + (first + source_view) * 9, 3), load_matrix(source_pose, 4)
    )
    translation = apply_matrix(projection, subtract3(load3(pose + 3, 4), load3(source_pose + 3, 4)))
    row = pairs.table + pair * PAIR_ROW_SIZE
    for j in tl.static_range(3):
        column = apply_matrix(projection, (unprojection[0][j], unprojection[1][j], unprojection[2][j]))
        for i in tl.static_range(3):
            tl.store(row + i * 3 + j, column[i])
        tl.store(row + TRANSLATION_OFFSET + j, tl.where(is_present, translation[j], float("nan")))
    tl.store(row + SOURCE_OFFSET, source_view.to(tl.float32))
    tl.store(row + REFERENCE_OFFSET, reference_view.to(tl.float32))
    tl.store(row + REFERENCE_OFFSET + 1 + tl.arange(0, 2), 0.0)


@triton.jit
def load_reference_view(pairs: PairTable, reference_slot: tensor) -> tensor:
    """Return the view index of `reference_slot`. Both indices are flattened over the batch."""
    pointer = pairs.table + reference_slot * pairs.sources * PAIR_ROW_SIZE + REFERENCE_OFFSET
    reference_view = tl.load(pointer).to(tl.int64)
    return reference_slot // pairs.references * pairs.views + reference_view


@triton.jit
def load_source_ray(pairs: PairTable, reference_slot: tensor, source_slot: tensor, x: tensor, y: tensor) -> tl.tuple:
    """Return a source's view index, the homogeneous pixel of (x, y) at infinity, and its derivative in 1 / depth."""
    row = pairs.table + (reference_slot * pairs.sources + source_slot) * PAIR_ROW_SIZE
    view = reference_slot // pairs.references * pairs.views + tl.load(row + SOURCE_OFFSET).to(tl.int64)
    return view, apply_matrix(load_matrix(row, 3), (x, y, 1.0)), load3(row + TRANSLATION_OFFSET, 1)


def fill_pair_table(
    pairs: PairTable, intrinsics: Tensor, poses: Tensor, references: Tensor | None, sources: Tensor | None
) -> None:
    """Write `pairs.table`. `references` [R] and `sources` [B,R,S] are view indices; None selects all views."""
    programs = poses.shape[0] * pairs.references * pairs.sources
    _pair_kernel(
        PROFILE_CONFIG,
        programs,
        pairs,
        intrinsics.contiguous(),
        poses.contiguous(),
        make_contiguous(references),
        make_contiguous(sources),
    )


# Projection of a reference pixel at a given depth into a source feature map.


class FeatureMaps(NamedTuple):
    texels: Any  # in planar layout
    masks: Any
    height: Any
    width: Any


class BilinearSample(NamedTuple):
    """A position between four pixels, and its interpolation weights."""

    is_visible: Any
    masked: Any  # inside the image, but on a masked pixel
    column: Any  # the column of the top-left pixel
    row: Any
    x_fraction: Any  # the offset from that pixel, in [0,1)
    y_fraction: Any
    weights: Any


@triton.jit
def load_inverse_depth(depths: tensor, exists: tensor) -> tensor:
    depth = tl.load(depths, mask=exists, other=0.0).to(tl.float32)
    return tl.where(depth > 0, 1 / depth, float("nan"))


@triton.jit
def get_pixel_corner(maps: FeatureMaps, column: tensor, row: tensor, CORNER: constexpr) -> tl.tuple:
    """Return the clamped index of `CORNER` of the 2 x 2 block at (column, row), and whether it is in the image."""
    x, y = column + CORNER % 2, row + CORNER // 2
    column, row = tl.minimum(tl.maximum(x, 0), maps.width - 1), tl.minimum(tl.maximum(y, 0), maps.height - 1)
    return row * maps.width + column, (column == x) & (row == y)


@triton.jit
def project_to_source(
    maps: FeatureMaps, view: tensor, point: tl.tuple, active: tensor, ZERO_PADDING: constexpr
) -> BilinearSample:
    """Dehomogenize `point`, and compute its visibility and bilinear weights in `view`."""
    uz, vz, z = point
    u, v = uz / z, vz / z
    if ZERO_PADDING:
        inside = (u > -1) & (u < maps.width) & (v > -1) & (v < maps.height)
    else:
        inside = (u >= 0) & (u <= maps.width - 1) & (v >= 0) & (v <= maps.height - 1)
    inside &= active & (z > 0)
    u, v = tl.where(inside, u, 0.0), tl.where(inside, v, 0.0)
    x_fraction, y_fraction = u - tl.floor(u), v - tl.floor(v)
    column, row = tl.floor(u).to(tl.int32), tl.floor(v).to(tl.int32)
    weights = (
        (1 - y_fraction) * (1 - x_fraction),
        (1 - y_fraction) * x_fraction,
        y_fraction * (1 - x_fraction),
        y_fraction * x_fraction,
    )
    is_visible = inside
    if maps.masks is not None:
        mask_value = 0.0
        for c in tl.static_range(4):
            index, _ = get_pixel_corner(maps, column, row, c)
            index += view * (maps.height * maps.width)
            mask_value += weights[c] * tl.load(maps.masks + index, mask=inside, other=0).to(tl.float32)
        is_visible &= mask_value > 0.5
    return BilinearSample(is_visible, inside & ~is_visible, column, row, x_fraction, y_fraction, weights)


@triton.jit
def load_pixel_mask(maps: FeatureMaps, view: tensor, pixel: tensor, exists: tensor) -> tensor:
    if maps.masks is not None:
        exists &= tl.load(maps.masks + view * (maps.height * maps.width) + pixel, mask=exists, other=0) != 0
    return exists


@triton.jit
def get_pixel_column(volume: StridedTensor, pairs: PairTable, reference_slot: tensor, x: tensor, y: tensor) -> tl.tuple:
    """Return pointers to each pixel's first entry in `volume` [B,R,...,h,w], and the strides of the middle axes."""
    strides = volume.strides
    pointer = (
        volume.pointer
        + reference_slot // pairs.references * strides[0]
        + reference_slot % pairs.references * strides[1]
    )
    row_axis: constexpr = len(strides) - 2
    return pointer + y.to(tl.int64) * strides[row_axis] + x.to(tl.int64) * strides[row_axis + 1], strides[2:row_axis]


# Correlation of whole feature vectors, without materializing the warped features.
#
# In the forward pass, a lane is one pixel at one depth. In the backward pass, a lane is one texel (four channels) of a
# pixel and iterates over the depths. It merges consecutive depths that project among the same four source pixels into
# one set of atomics.


@kernel()
def correlate_forward_kernel(
    scores: tensor,
    observers: tensor,
    maps: FeatureMaps,
    pairs: PairTable,
    depths: StridedTensor,
    planes: tensor,
    TEXELS: constexpr,
    REDUCE: constexpr,
    ZERO_PADDING: constexpr,
    TILE: constexpr,
) -> None:
    reference_slot, position, exists = get_tile_indices(GridShape(planes, maps.height, maps.width), TILE)
    x, y, plane = position[0], position[1], position[2].to(tl.int64)
    pixels, pixel = tl.cast(maps.height * maps.width, tl.int64), y * maps.width + x
    first_depth, depth_strides = get_pixel_column(depths, pairs, reference_slot, x, y)
    inverse_depth = load_inverse_depth(first_depth + plane * depth_strides[0], exists)
    reference_view = load_reference_view(pairs, reference_slot)
    active = load_pixel_mask(maps, reference_view, pixel, exists)

    total, count = tl.full(x.shape, 0.0, tl.float32), tl.full(x.shape, 0, tl.int32)
    source_slot = tl.cast(0, tl.int64)
    while source_slot < pairs.sources:
        source_view, ray, translation = load_source_ray(pairs, reference_slot, source_slot, x, y)
        sample = project_to_source(maps, source_view, fma3(ray, translation, inverse_depth), active, ZERO_PADDING)
        is_visible, column, row, weights = sample.is_visible, sample.column, sample.row, sample.weights
        score = tl.full(x.shape, 0.0, tl.float32)
        for texel in range(TEXELS):
            warped = zeros4(x)
            for c in tl.static_range(4):
                index, inside = get_pixel_corner(maps, column, row, c)
                corner = load4(maps.texels + (source_view * TEXELS + texel) * pixels * 4, index, is_visible & inside)
                warped = fma4(warped, corner, weights[c])
            score += dot4(
                warped, load4(maps.texels + (reference_view * TEXELS + texel) * pixels * 4, pixel, is_visible)
            )
        if REDUCE == "none":
            output_index = ((reference_slot * pairs.sources + source_slot) * planes + plane) * pixels + pixel
            tl.store(scores + output_index, score, mask=exists)
            tl.store(observers + output_index, is_visible, mask=exists)
        total += score
        count += is_visible.to(tl.int32)
        source_slot += 1
    if REDUCE != "none":
        output_index = (reference_slot * planes + plane) * pixels + pixel
        tl.store(scores + output_index, total / tl.maximum(count, 1) if REDUCE == "mean" else total, mask=exists)
        tl.store(observers + output_index, count, mask=exists)


@kernel()
def correlate_backward_kernel(
    sums: Accumulator,
    grad_scores: StridedTensor,
    observers: tensor,
    maps: FeatureMaps,
    pairs: PairTable,
    depths: StridedTensor,
    planes: tensor,
    texels: tensor,
    ZERO_PADDING: constexpr,
    TILE: constexpr,
) -> None:
    """`observers` is None unless the scores are means."""
    reference_slot, position, exists = get_tile_indices(GridShape(texels, maps.height, maps.width), TILE)
    x, y, texel = position
    pixels, pixel = tl.cast(maps.height * maps.width, tl.int64), y * maps.width + x
    first_depth, depth_strides = get_pixel_column(depths, pairs, reference_slot, x, y)
    grads, strides = get_pixel_column(grad_scores, pairs, reference_slot, x, y)
    source_stride, plane_stride = strides[0], strides[2]
    reference_view = load_reference_view(pairs, reference_slot)
    exists = load_pixel_mask(maps, reference_view, pixel, exists)
    reference_index = (reference_view * texels + texel) * pixels + pixel
    feature, grad_feature = load4(maps.texels, reference_index, exists), zeros4(x)

    source_slot = tl.cast(0, tl.int64)
    while source_slot < pairs.sources:
        source_view, ray, translation = load_source_ray(pairs, reference_slot, source_slot, x, y)
        pending, pending_column, pending_row, has_pending = zeros4(x), x, y, x < 0
        plane = tl.cast(0, tl.int64)
        while plane <= planes:  # the extra iteration flushes the pending sums
            inverse_depth = load_inverse_depth(first_depth + plane * depth_strides[0], exists & as_mask(plane < planes))
            sample = project_to_source(maps, source_view, fma3(ray, translation, inverse_depth), exists, ZERO_PADDING)
            is_visible, column, row, weights = sample.is_visible, sample.column, sample.row, sample.weights
            same_corners = is_visible & (column == pending_column) & (row == pending_row)
            for c in tl.static_range(4):
                index, inside = get_pixel_corner(maps, pending_column, pending_row, c)
                index = (source_view * texels + texel) * pixels + index
                should_flush = has_pending & ~same_corners & inside
                grad_feature = fma4(grad_feature, load4(maps.texels, index, should_flush), pending[c])
                atomic_add4(sums, index, scale4(feature, pending[c]), should_flush)
            grad = tl.load(grads + source_slot * source_stride + plane * plane_stride, mask=is_visible, other=0.0)
            if observers is not None:  # the forward kernel may round a border point differently
                count = tl.load(
                    observers + (reference_slot * planes + plane) * pixels + pixel, mask=is_visible, other=0
                )
                grad = tl.where(count > 0, grad / tl.maximum(count, 1), 0.0)
            pending = fma4(scale4(pending, same_corners.to(tl.float32)), weights, grad)
            pending_column, pending_row, has_pending = column, row, is_visible
            plane += 1
        source_slot += 1
    atomic_add4(sums, reference_index, grad_feature, exists)


# Per-channel costs (group-wise correlation and variance), and the depth gradient.
#
# Lanes are assigned as in the correlation kernels. To avoid cancellation, the variance is computed from each view's
# difference from the reference, which is itself one of the samples. The mean difference is saved for the backward pass.


class CostConfig(NamedTuple):
    """Compile-time options of the per-channel kernels."""

    channels: int
    group_size: int  # the number of channels summed into one score
    reduce: str
    zero_padding: bool


@triton.jit
def _load_corners(maps: FeatureMaps, texel: tensor, sample: BilinearSample, COST: constexpr) -> tl.tuple:
    """Load the four pixels around `sample` from the texel plane with index `texel`."""
    corners = ()
    for c in tl.static_range(4):
        index, inside = get_pixel_corner(maps, sample.column, sample.row, c)
        index += texel * (maps.height * maps.width)
        corners += (load4(maps.texels, index, sample.is_visible & inside if COST.zero_padding else sample.is_visible),)
    return corners


@triton.jit
def _interpolate_corners(corners: tl.tuple, sample: BilinearSample) -> tl.tuple:
    return lerp4(
        lerp4(corners[0], corners[1], sample.x_fraction),
        lerp4(corners[2], corners[3], sample.x_fraction),
        sample.y_fraction,
    )


@triton.jit
def _is_observed(sample: BilinearSample, active: tensor, translation: tl.tuple, COST: constexpr) -> tensor:
    """Return whether a source contributes. A zero-padded variance includes present sources that are out of view."""
    is_observed = sample.is_visible
    if COST.reduce == "variance" and COST.zero_padding:
        is_observed = active & ~sample.masked & as_mask(translation[0] == translation[0])
    return is_observed


@kernel()
def costs_forward_kernel(
    scores: tensor,
    observers: tensor,
    means: tensor,
    maps: FeatureMaps,
    pairs: PairTable,
    depths: StridedTensor,
    planes: tensor,
    COST: constexpr,
    TILE: constexpr,
) -> None:
    """With reduce="none", separate programs process each source."""
    TEXELS: constexpr = (COST.channels + 3) // 4
    volume, position, exists = get_tile_indices(GridShape(planes, maps.height, maps.width), TILE)
    reference_slot, first, last = volume, volume * 0, volume * 0 + pairs.sources
    if COST.reduce == "none":
        reference_slot, first, last = volume // pairs.sources, volume % pairs.sources, volume % pairs.sources + 1
    x, y, plane = position[0], position[1], position[2].to(tl.int64)
    pixels, pixel = tl.cast(maps.height * maps.width, tl.int64), y * maps.width + x
    first_depth, depth_strides = get_pixel_column(depths, pairs, reference_slot, x, y)
    inverse_depth = load_inverse_depth(first_depth + plane * depth_strides[0], exists)
    reference_view = load_reference_view(pairs, reference_slot)
    active, output_index = load_pixel_mask(maps, reference_view, pixel, exists), plane * pixels + pixel

    score = tl.full(x.shape, 0.0, tl.float32)
    for texel in range(TEXELS):
        feature = load4(maps.texels, (reference_view * TEXELS + texel) * pixels + pixel, active)
        total, squares, count, source_slot = zeros4(x), zeros4(x), tl.full(x.shape, 0, tl.int32), first
        while source_slot < last:
            source_view, ray, translation = load_source_ray(pairs, reference_slot, source_slot, x, y)
            sample = project_to_source(
                maps, source_view, fma3(ray, translation, inverse_depth), active, COST.zero_padding
            )
            term = _interpolate_corners(_load_corners(maps, source_view * TEXELS + texel, sample, COST), sample)
            is_observed = _is_observed(sample, active, translation, COST)
            if COST.reduce == "variance":
                term = fma4(term, feature, -is_observed.to(tl.float32))
                squares = fma4(squares, multiply4(term, term), 1.0)
            total, count, source_slot = fma4(total, term, 1.0), count + is_observed.to(tl.int32), source_slot + 1
        if COST.reduce == "variance":
            mean = scale4(total, 1 / (count + 1))
            terms = fma4(scale4(squares, 1 / (count + 1)), multiply4(mean, mean), -1.0)
            if means is not None:
                store4(means, (volume * TEXELS + texel) * planes * pixels + output_index, mean, exists)
        else:
            terms = scale4(multiply4(total, feature), 1 / tl.maximum(count, 1) if COST.reduce == "mean" else 1.0)
        for c in tl.static_range(4):
            score += tl.where(count > 0, terms[c], 0.0)
            channel = texel * 4 + c
            if (channel < COST.channels) & ((channel + 1) % COST.group_size == 0):
                group = volume * (COST.channels // COST.group_size) + channel // COST.group_size
                tl.store(scores + group * planes * pixels + output_index, score, mask=exists)
                score = tl.full(x.shape, 0.0, tl.float32)
        if texel == 0:
            tl.store(observers + volume * planes * pixels + output_index, count, mask=exists)


@triton.jit
def _load_score_gradients(
    grads: tensor, group_stride: tensor, texel: tensor, mask: tensor, COST: constexpr
) -> tl.tuple:
    """Load, for each channel of `texel`, the gradient of its group's score."""
    if COST.group_size % 4 == 0:
        grad = tl.load(grads + (texel // (COST.group_size // 4)).to(tl.int64) * group_stride, mask=mask, other=0.0)
        channel_grads = grad, grad, grad, grad
    else:
        channel_grads = ()
        for c in tl.static_range(4):
            pointers = grads + ((texel * 4 + c) // COST.group_size).to(tl.int64) * group_stride
            channel_grads += (tl.load(pointers, mask=mask & (texel * 4 + c < COST.channels), other=0.0),)
    return channel_grads


@triton.jit
def _compute_depth_gradient(
    grad: tl.tuple, corners: tl.tuple, sample: BilinearSample, point: tl.tuple, translation: tl.tuple
) -> tensor:
    """Return the gradient of the inverse depth, given the gradient `grad` of the warped texel."""
    a, b, c, d = dot4(grad, corners[0]), dot4(grad, corners[1]), dot4(grad, corners[2]), dot4(grad, corners[3])
    grad_u, grad_v = b - a + sample.y_fraction * (d - c - b + a), c - a + sample.x_fraction * (d - c - b + a)
    du = translation[0] - point[0] / point[2] * translation[2]
    dv = translation[1] - point[1] / point[2] * translation[2]
    return (grad_u * du + grad_v * dv) / point[2]


@kernel()
def costs_backward_kernel(
    sums: Accumulator,
    depth_sums: Accumulator,
    grad_scores: StridedTensor,
    observers: tensor,
    means: tensor,
    maps: FeatureMaps,
    pairs: PairTable,
    depths: StridedTensor,
    planes: tensor,
    COST: constexpr,
    TILE: constexpr,
) -> None:
    """`depth_sums` is [B,R,P,h,w]. An accumulator is None if its gradient is not required."""
    TEXELS: constexpr = (COST.channels + 3) // 4
    reference_slot, position, exists = get_tile_indices(GridShape(TEXELS, maps.height, maps.width), TILE)
    x, y, texel = position
    pixels, pixel = tl.cast(maps.height * maps.width, tl.int64), y * maps.width + x
    first_depth, depth_strides = get_pixel_column(depths, pairs, reference_slot, x, y)
    grads, strides = get_pixel_column(grad_scores, pairs, reference_slot, x, y)
    source_stride, group_stride, plane_stride = strides
    reference_view = load_reference_view(pairs, reference_slot)
    exists = load_pixel_mask(maps, reference_view, pixel, exists)
    reference_index = (reference_view * TEXELS + texel) * pixels + pixel
    feature, grad_feature = load4(maps.texels, reference_index, exists), zeros4(x)

    source_slot = tl.cast(0, tl.int64)
    while source_slot < pairs.sources:
        source_view, ray, translation = load_source_ray(pairs, reference_slot, source_slot, x, y)
        pending, pending_column, pending_row, has_pending = (zeros4(x), zeros4(x), zeros4(x), zeros4(x)), x, y, x < 0
        plane = tl.cast(0, tl.int64)
        while plane <= planes:  # the extra iteration flushes the pending sums
            active, output_index = exists & as_mask(plane < planes), (reference_slot * planes + plane) * pixels + pixel
            inverse_depth = load_inverse_depth(first_depth + plane * depth_strides[0], active)
            point = fma3(ray, translation, inverse_depth)
            sample = project_to_source(maps, source_view, point, active, COST.zero_padding)
            is_observed, normalization = _is_observed(sample, active, translation, COST), 1.0
            if COST.reduce == "mean" or COST.reduce == "variance":
                count = tl.load(observers + output_index, mask=is_observed, other=0)
                is_observed &= count > 0  # the forward kernel may round a border point differently
                normalization = 1 / tl.maximum(count, 1) if COST.reduce == "mean" else 2 / (count + 1)
            grad = _load_score_gradients(
                grads + source_slot * source_stride + plane * plane_stride, group_stride, texel, is_observed, COST
            )
            grad, corners = scale4(grad, normalization), _load_corners(maps, source_view * TEXELS + texel, sample, COST)
            if COST.reduce == "variance":
                mean = load4(means, ((reference_slot * TEXELS + texel) * planes + plane) * pixels + pixel, is_observed)
                grad_warped = multiply4(
                    grad, fma4(fma4(_interpolate_corners(corners, sample), feature, -1.0), mean, -1.0)
                )
                grad_feature = fma4(grad_feature, grad_warped, -1.0)  # the variance is shift-invariant
            else:
                grad_warped = multiply4(grad, feature)
                grad_feature = fma4(grad_feature, multiply4(grad, _interpolate_corners(corners, sample)), 1.0)
            if depth_sums is not None:
                grad_inverse_depth = _compute_depth_gradient(grad_warped, corners, sample, point, translation)
                atomic_add(
                    depth_sums, output_index, -inverse_depth * inverse_depth * grad_inverse_depth, sample.is_visible
                )
            if sums is not None:
                same_corners = (
                    has_pending & sample.is_visible & (sample.column == pending_column) & (sample.row == pending_row)
                )
                merged = ()
                for c in tl.static_range(4):
                    index, inside = get_pixel_corner(maps, pending_column, pending_row, c)
                    atomic_add4(
                        sums,
                        (source_view * TEXELS + texel) * pixels + index,
                        pending[c],
                        has_pending & ~same_corners & inside,
                    )
                    merged += (fma4(scale4(pending[c], same_corners.to(tl.float32)), grad_warped, sample.weights[c]),)
                pending, pending_column, pending_row, has_pending = merged, sample.column, sample.row, sample.is_visible
            plane += 1
        source_slot += 1
    if sums is not None:
        atomic_add4(sums, reference_index, grad_feature, exists)


# Launchers and autograd. The `correlate_*` kernels run if `groups` is None, and the `costs_*` kernels otherwise and for
# the depth gradient.


class Inputs(NamedTuple):
    features: Tensor
    masks: Tensor | None
    intrinsics: Tensor
    cam_to_world: Tensor
    references: Tensor | None
    sources: Tensor | None
    depths: Tensor  # [B,R,P] or [B,R,P,h,w]
    groups: int | None
    reduce: str
    padding: str


class Outputs(NamedTuple):
    scores: Tensor
    observers: Tensor
    pairs: Tensor
    means: Any  # for the variance's backward pass


class GradInputs(NamedTuple):
    features: Any
    depths: Any


def _pack_feature_maps(inputs: Inputs) -> FeatureMaps:
    batch, views, channels, height, width = inputs.features.shape
    texels = pack_texels(inputs.features, batch * views, channels, height * width, interleaved=False)
    return FeatureMaps(texels, make_contiguous(inputs.masks), height, width)


def _as_strided_depths(depths: Tensor) -> StridedTensor:
    return StridedTensor(depths, depths.stride() if depths.ndim == 5 else (*depths.stride(), 0, 0))


def _make_cost_config(inputs: Inputs) -> CostConfig:
    channels = inputs.features.shape[2]
    return CostConfig(channels, channels // (inputs.groups or 1), inputs.reduce, inputs.padding == "zeros")


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    features, (batch, references, planes, *_) = inputs.features, inputs.depths.shape
    _, views, channels, height, width = features.shape
    sources, per_source = views - 1 if inputs.sources is None else inputs.sources.shape[2], inputs.reduce == "none"
    leading, groups = (batch, references, *[sources] * per_source), () if inputs.groups is None else (inputs.groups,)
    scores = features.new_empty(*leading, *groups, planes, height, width, dtype=torch.float32)
    observers = features.new_empty(*leading, planes, height, width, dtype=torch.bool if per_source else torch.int32)
    means = None
    if training and inputs.reduce == "variance":
        means = scores.new_empty(batch, references, launch.cdiv(channels, 4), planes, height, width, 4)
    return Outputs(scores, observers, scores.new_empty(batch, references, sources, PAIR_ROW_SIZE.value), means)


def _launch_forward(inputs: Inputs, outputs: Outputs) -> None:
    batch, references, sources, _ = outputs.pairs.shape
    if sources == 0:
        for output in (outputs.scores, outputs.observers, *[outputs.means] * (outputs.means is not None)):
            output.zero_()
        return
    _, views, channels, height, width = inputs.features.shape
    table, planes = PairTable(outputs.pairs, views, references, sources), inputs.depths.shape[2]
    fill_pair_table(table, inputs.intrinsics, inputs.cam_to_world, inputs.references, inputs.sources)
    tile, tiles = launch.choose_tile(TEXEL_CONFIG, (planes, height, width), fitted_axes=1)
    common_arguments = (_pack_feature_maps(inputs), table, _as_strided_depths(inputs.depths), planes)
    programs = batch * references * tiles
    if inputs.groups is None:
        options = launch.cdiv(channels, 4), inputs.reduce, inputs.padding == "zeros", tile
        correlate_forward_kernel(TEXEL_CONFIG, programs, outputs.scores, outputs.observers, *common_arguments, *options)
    else:
        arguments = outputs.scores, outputs.observers, outputs.means, *common_arguments, _make_cost_config(inputs), tile
        costs_forward_kernel(TEXEL_CONFIG, programs * (sources if inputs.reduce == "none" else 1), *arguments)


def _launch_backward(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    _, references, sources, _ = saved.pairs.shape
    if sources == 0:
        for gradient in grad_inputs:
            copy_accumulated_gradient(gradient, make_gradient_accumulator(gradient))
        return
    batch, views, channels, height, width = inputs.features.shape
    maps, planes, texels = _pack_feature_maps(inputs), inputs.depths.shape[2], launch.cdiv(channels, 4)
    strides = grad_outputs.scores.stride()  # as [B,R,S,G,P,h,w]
    source_stride = strides[2] if inputs.reduce == "none" else 0
    group_stride = 0 if inputs.groups is None else strides[-4]
    grad_scores = StridedTensor(grad_outputs.scores, (*strides[:2], source_stride, group_stride, *strides[-3:]))
    tile, tiles = launch.choose_tile(TEXEL_CONFIG, (texels, height, width), fitted_axes=1)
    common_arguments = (
        maps,
        PairTable(saved.pairs, views, references, sources),
        _as_strided_depths(inputs.depths),
        planes,
    )
    terms, programs = references * (sources * planes * height * width + 1) * texels, batch * references * tiles

    sums = None if grad_inputs.features is None else torch.zeros_like(maps.texels)
    if sums is not None and inputs.groups is None:
        observers = saved.observers if inputs.reduce == "mean" else None
        arguments = grad_scores, observers, *common_arguments, texels, inputs.padding == "zeros", tile
        launch_accumulation([sums], terms, correlate_backward_kernel, TEXEL_CONFIG, programs, *arguments)
    if grad_inputs.depths is not None or inputs.groups is not None:
        depth_sums = (
            None if grad_inputs.depths is None else maps.texels.new_zeros(batch, references, planes, height, width)
        )
        arguments = grad_scores, saved.observers, saved.means, *common_arguments, _make_cost_config(inputs), tile
        buffers = None if inputs.groups is None else sums, depth_sums
        launch_accumulation(buffers, terms, costs_backward_kernel, TEXEL_CONFIG, programs, *arguments)
        if depth_sums is not None:
            grad_inputs.depths.copy_(depth_sums if inputs.depths.ndim == 5 else depth_sums.sum((3, 4)))
    if sums is not None:
        unpack_texels(sums, grad_inputs.features, batch * views, channels, height * width, interleaved=False)


_operator = CustomOperator(
    "cost_volume",
    _allocate_outputs,
    _launch_forward,
    BackwardSpec(_launch_backward, outputs=("scores",), saved=("observers", "pairs", "means")),
)


def cost_volume(
    sweep: CostVolumeInputs, depths: Tensor, groups: int | None, reduce: str, padding: str
) -> tuple[Tensor, Tensor]:
    scores, observers, _, _ = _operator(*sweep, depths, groups, reduce, padding)
    return scores, observers
