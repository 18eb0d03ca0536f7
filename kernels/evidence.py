"""Photo-consistency evidence: appearance, profile scores, center and transport."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..arguments import EvidenceInputs
from .device.evidence import (
    CAMERA_TEXELS,
    COLOR_TEMPERATURE,
    INVALID_SCORE,
    PackedViews,
    compute_candidate_mass,
    compute_color_error,
    dot9,
    get_candidate_offset,
    get_level_offset,
    get_view_pointer,
    make_reference_ray,
    observe_points,
    score_candidate,
    score_profile,
    select_tuple_element,
)
from .device.grid import (
    GridShape,
    compute_cell_aspect,
    count_cells,
    find_neighbourhood,
    flatten_index,
    get_linear_indices,
    get_tile_indices,
    load_box,
    offset_to_grid,
    scatter_add_texels,
)
from .device.math import (
    any_lane,
    cast3_fp32,
    clamp,
    dot3,
    fma3,
    load3,
    load_matrix,
    multiply3,
    multiply_by_inverse,
    scale3,
    subtract3,
)
from .device.memory import Accumulator, atomic_add4, fma4, gather_channels, load4, scale4, store4, zeros4
from .runtime import launch
from .runtime.buffers import launch_accumulation
from .runtime.custom_op import CustomOperator, make_contiguous
from .runtime.launch import PROFILE_CONFIG, TEXEL_CONFIG, TRANSPORT_CONFIG, LaunchConfig, kernel

# View packing: one launch converts the cameras to grid coordinates, builds the image pyramids and zeroes a buffer.


_OperatorInputs = Any  # an operator's inputs, which start with the fields of `EvidenceInputs`


class _Geometry(NamedTuple):
    intrinsics: Any
    poses: Any
    bounds: Any


@triton.jit
def _write_camera(views: PackedViews, view: tensor, geometry: _Geometry, shape: GridShape) -> None:
    box, pose = load_box(geometry.bounds, view // views.per_scene, shape), geometry.poses + view * 16
    matrix = multiply_by_inverse(load_matrix(geometry.intrinsics + view * 9, 3), load_matrix(pose, 4))
    center, aspect = offset_to_grid(subtract3(load3(pose + 3, 4), box.low), box.cell), compute_cell_aspect(box.cell)
    row = get_view_pointer(views, view)
    for i in tl.static_range(3):
        scaled = multiply3(matrix[i], aspect)
        for j in tl.static_range(3):
            tl.store(row + i * 4 + j, scaled[j])
        tl.store(row + i * 4 + 3, center[i])
        tl.store(row + 12 + i, aspect[i])


@kernel()
def _prepare_kernel(
    images: tensor,
    strides: tl.tuple,
    masks: tensor,
    geometry: _Geometry,
    views: PackedViews,
    shape: GridShape,
    image_programs: tensor,
    zeros: tensor,
    zero_count: tensor,
    LANES: constexpr,
) -> None:
    """The first `image_programs` programs pack the views, and the remaining ones clear `zeros`."""
    if tl.program_id(0) >= image_programs:
        if zeros is not None:
            cell = (tl.program_id(0) - image_programs).to(tl.int64) * LANES + tl.arange(0, LANES)
            store4(zeros, cell, zeros4(cell), cell < zero_count)
    else:
        height, width = views.height, views.width
        texels = get_level_offset(height, width, 3)
        view, index, exists = get_linear_indices(texels, LANES)
        if tl.program_id(0) % ((texels + LANES - 1) // LANES) == 0:
            _write_camera(views, view, geometry, shape)

        level1_offset, level2_offset = get_level_offset(height, width, 1), get_level_offset(height, width, 2)
        level = (index >= level1_offset).to(tl.int32) + (index >= level2_offset).to(tl.int32)
        level_index = index - tl.where(level == 2, level2_offset, level * level1_offset)
        y, x, side = level_index // (width >> level) << level, level_index % (width >> level) << level, 1 << level
        scene_stride, view_stride, channel_stride, row_stride, column_stride = strides
        image = images + view // views.per_scene * scene_stride + view % views.per_scene * view_stride
        total, term_count, term = zeros4(index), tl.max(side * side), 0
        while term < term_count:
            pixel = (y + (term >> level)).to(tl.int64) * row_stride + (x + term % side).to(tl.int64) * column_stride
            total = fma4(total, gather_channels(image + pixel, channel_stride, 3, exists & (term < side * side)), 1.0)
            term += 1
        r, coordinates, b, mask_value = scale4(
            total, (1 / 255 if images.dtype.element_ty == tl.uint8 else 1.0) / (side * side)
        )
        if masks is not None:
            mask_value = tl.load(masks + view * level1_offset + index, mask=index < level1_offset, other=0).to(
                tl.float32
            )
        store4(get_view_pointer(views, view), index + CAMERA_TEXELS, (r, coordinates, b, mask_value), exists)


def pack_views(context: _OperatorInputs, shape: GridShape, zeros: Tensor | None = None) -> PackedViews:
    """Pack the views, and clear the texels `zeros` [N,4] in the same launch."""
    images, zero_count = context.images, 0 if zeros is None else zeros.shape[0]
    batch, view_count, _, height, width = images.shape
    texels = height * width + (height >> 1) * (width >> 1) + (height >> 2) * (width >> 2)
    packed = images.new_empty(batch * view_count, CAMERA_TEXELS.value + texels, 4, dtype=torch.float32)
    views = PackedViews(packed, view_count, height, width)
    lanes = launch.get_block_size(TEXEL_CONFIG, max(texels, zero_count))
    geometry = _Geometry(
        context.intrinsics.contiguous(), context.cam_to_world.contiguous(), context.bounds.contiguous()
    )
    programs = batch * view_count * launch.cdiv(texels, lanes)
    arguments = (
        images,
        images.stride(),
        make_contiguous(context.masks),
        geometry,
        views,
        shape,
        programs,
        zeros,
        zero_count,
    )
    _prepare_kernel(TEXEL_CONFIG, programs + launch.cdiv(zero_count, lanes), *arguments, lanes)
    return views


def allocate_volume(context: _OperatorInputs, channels: int = 1) -> Tensor:
    """Allocate an uninitialized FP32 volume [B,channels,D,H,W] on the grid of `context`."""
    return context.images.new_empty(context.images.shape[0], channels, *context.shape, dtype=torch.float32)


# Appearance evidence: one lane per voxel. It reads each view twice instead of storing the samples.


class AppearanceInputs(NamedTuple):
    images: Tensor
    masks: Tensor | None
    intrinsics: Tensor
    cam_to_world: Tensor
    bounds: Tensor
    shape: Sequence[int]


class AppearanceOutputs(NamedTuple):
    confidence: Tensor
    color: Tensor
    provenance: Tensor


@kernel()
def _appearance_kernel(
    views: PackedViews,
    confidence: tensor,
    color: tensor,
    provenance: tensor,
    shape: GridShape,
    MASKED: constexpr,
    TILE: constexpr,
) -> None:
    """Write only `confidence` if `color` is None."""
    scene, position, exists = get_tile_indices(shape, TILE)
    coordinates, cell, cells = cast3_fp32(position), flatten_index(position, shape), count_cells(shape)
    first, end = scene * views.per_scene, (scene + 1) * views.per_scene
    zero = tl.full(exists.shape, 0.0, tl.float32)
    origin = zero, zero, zero

    observer_count, scatter, mean, total, view = zero, zero, origin, (origin, origin, origin), first
    while view < end:
        is_visible, descriptor, inverse_norm, _ = observe_points(views, view, coordinates, exists, MASKED)
        total = (
            fma3(total[0], descriptor[0], inverse_norm),
            fma3(total[1], descriptor[1], inverse_norm),
            fma3(total[2], descriptor[2], inverse_norm),
        )
        observer_count += is_visible.to(tl.float32)
        deviation = subtract3(descriptor[0], mean)  # Welford's running mean and scatter of the colour
        mean = fma3(mean, deviation, tl.where(is_visible, 1 / observer_count, 0.0))
        scatter += tl.where(is_visible, dot3(deviation, subtract3(descriptor[0], mean)), 0.0)
        view += 1
    energy = dot9(total, total)
    correlation = clamp((energy - observer_count) / tl.maximum(observer_count * (observer_count - 1), 1.0), -1.0, 1.0)
    observer_fraction = tl.maximum(observer_count - 1, 0.0) / tl.maximum(views.per_scene - 1.0, 1.0)
    agreement = (1 + correlation) / 2 * tl.exp(-scatter / (3 * COLOR_TEMPERATURE * tl.maximum(observer_count, 1.0)))
    tl.store(confidence + scene * cells + cell, clamp(observer_fraction * agreement, 0.0, 1.0), mask=exists)

    if color is not None:
        # No max subtraction is needed: for colours in [0,1], the softmax exponents lie in [-20, 10].
        weights, blend, view = zero, origin, first
        while view < end:
            is_visible, descriptor, inverse_norm, _ = observe_points(views, view, coordinates, exists, MASKED)
            similarity = dot9(descriptor, total) * inverse_norm * tl.rsqrt(
                tl.maximum(energy, 1e-12)
            ) - compute_color_error(descriptor[0], mean)
            weight = tl.where(is_visible, tl.exp(similarity / COLOR_TEMPERATURE), 0.0)
            weights, blend = weights + weight, fma3(blend, descriptor[0], weight)
            tl.store(provenance + view * cells + cell, weight, mask=exists)
            view += 1
        weights = tl.maximum(weights, 1e-30)
        blend = scale3(blend, 1 / weights)
        for c in tl.static_range(3):
            tl.store(color + (scene * 3 + c) * cells + cell, tl.where(observer_count > 0, blend[c], 0.5), mask=exists)
        tl.debug_barrier()
        view = first
        while view < end:
            pointers = provenance + view * cells + cell
            tl.store(pointers, clamp(tl.load(pointers, mask=exists) / weights, 0.0, 1.0), mask=exists)
            view += 1


def launch_appearance(
    config: LaunchConfig,
    views: PackedViews,
    shape: GridShape,
    masked: bool,
    confidence: Tensor,
    color: Tensor | None = None,
    provenance: Tensor | None = None,
) -> Tensor:
    """Write `confidence`, and `color` and `provenance` unless they are None. Return `confidence`."""
    tile, tiles = launch.choose_tile(config, shape)
    _appearance_kernel(config, confidence.shape[0] * tiles, views, confidence, color, provenance, shape, masked, tile)
    return confidence


def _allocate_appearance_outputs(inputs: AppearanceInputs, training: bool) -> AppearanceOutputs:
    return AppearanceOutputs(
        allocate_volume(inputs), allocate_volume(inputs, 3), allocate_volume(inputs, inputs.images.shape[1])
    )


def _run_appearance(inputs: AppearanceInputs, outputs: AppearanceOutputs) -> None:
    shape = GridShape(*inputs.shape)
    launch_appearance(PROFILE_CONFIG, pack_views(inputs, shape), shape, inputs.masks is not None, *outputs)


_appearance_operator = CustomOperator("appearance_evidence", _allocate_appearance_outputs, _run_appearance)


def appearance_evidence(context: EvidenceInputs) -> AppearanceOutputs:
    return _appearance_operator(*context)


# Profile scores: one lane per pair of voxel and reference view.


class ProfileInputs(NamedTuple):
    images: Tensor
    masks: Tensor | None
    intrinsics: Tensor
    cam_to_world: Tensor
    bounds: Tensor
    shape: Sequence[int]
    offsets: Sequence[float]
    min_observers: int


class ProfileOutputs(NamedTuple):
    scores: Tensor
    valid: Tensor


@kernel()
def _profile_kernel(
    views: PackedViews,
    outputs: ProfileOutputs,
    shape: GridShape,
    min_observers: tensor,
    OFFSETS: constexpr,
    MASKED: constexpr,
    TILE: constexpr,
) -> None:
    view, position, exists = get_tile_indices(shape, TILE)
    ray = make_reference_ray(views, view, cast3_fp32(position), exists, MASKED)
    first = (view * count_cells(shape) + flatten_index(position, shape)) * len(OFFSETS)
    index = 0
    while index < len(OFFSETS):
        score = score_candidate(
            views, ray, get_candidate_offset(index, OFFSETS), shape, min_observers, MASKED, MEAN=True
        )
        tl.store(outputs.scores + first + index, tl.where(score != INVALID_SCORE, score, 0.0), mask=exists)
        tl.store(outputs.valid + first + index, score != INVALID_SCORE, mask=exists)
        index += 1


def _allocate_profile_outputs(inputs: ProfileInputs, training: bool) -> ProfileOutputs:
    batch, views, *_ = inputs.images.shape
    scores = inputs.images.new_empty(batch, views, *inputs.shape, len(inputs.offsets), dtype=torch.float32)
    return ProfileOutputs(scores, torch.empty_like(scores, dtype=torch.bool))


def _run_profile_scores(inputs: ProfileInputs, outputs: ProfileOutputs) -> None:
    shape = GridShape(*inputs.shape)
    views, (tile, tiles) = pack_views(inputs, shape), launch.choose_tile(PROFILE_CONFIG, shape)
    options = inputs.min_observers, tuple(inputs.offsets), inputs.masks is not None, tile
    _profile_kernel(PROFILE_CONFIG, inputs.images.shape[0] * views.per_scene * tiles, views, outputs, shape, *options)


_profiles_operator = CustomOperator("profile_scores", _allocate_profile_outputs, _run_profile_scores)


def profile_scores(context: EvidenceInputs, offsets: Sequence[float], min_observers: int) -> ProfileOutputs:
    return _profiles_operator(*context, offsets, min_observers)


# Centre evidence: one lane per voxel. It loops over the reference views, so no atomics are needed.


class CenterInputs(NamedTuple):
    images: Tensor
    masks: Tensor | None
    intrinsics: Tensor
    cam_to_world: Tensor
    bounds: Tensor
    shape: Sequence[int]
    confidence: Tensor | None
    offsets: Sequence[float]
    temperature: float


class CenterOutputs(NamedTuple):
    peak: Tensor
    support: Tensor


@kernel()
def _center_kernel(
    views: PackedViews,
    confidence: tensor,
    outputs: CenterOutputs,
    shape: GridShape,
    temperature: tensor,
    OFFSETS: constexpr,
    CENTER: constexpr,
    MASKED: constexpr,
    TILE: constexpr,
) -> None:
    scene, position, exists = get_tile_indices(shape, TILE)
    total = tl.full(exists.shape, 0.0, tl.float32)
    profile_count, view = total, scene * views.per_scene
    while view < (scene + 1) * views.per_scene:
        ray = make_reference_ray(views, view, cast3_fp32(position), exists, MASKED)
        if any_lane(ray.observation.is_visible):
            scores, softmax = score_profile(views, ray, shape, 1, temperature, OFFSETS, MASKED, MEAN=False)
            mass, is_valid = compute_candidate_mass(scores[CENTER], softmax)
            total, profile_count = total + mass, profile_count + is_valid.to(tl.float32)
        view += 1
    cell = scene * count_cells(shape) + flatten_index(position, shape)
    peak = clamp(total / tl.maximum(profile_count, 1.0), 0.0, 1.0)
    tl.store(outputs.support + cell, tl.load(confidence + cell, mask=exists).to(tl.float32) * peak, mask=exists)
    tl.store(outputs.peak + cell, peak, mask=exists)


def _allocate_center_outputs(inputs: CenterInputs, training: bool) -> CenterOutputs:
    peak = allocate_volume(inputs)
    return CenterOutputs(peak, torch.empty_like(peak))


def _run_center(inputs: CenterInputs, outputs: CenterOutputs) -> None:
    shape, masked, confidence = GridShape(*inputs.shape), inputs.masks is not None, make_contiguous(inputs.confidence)
    views, (tile, tiles) = pack_views(inputs, shape), launch.choose_tile(PROFILE_CONFIG, shape)
    if confidence is None:  # use an output buffer as temporary storage
        confidence = launch_appearance(PROFILE_CONFIG, views, shape, masked, outputs.support)
    options = inputs.temperature, tuple(inputs.offsets), inputs.offsets.index(0), masked, tile
    _center_kernel(PROFILE_CONFIG, inputs.images.shape[0] * tiles, views, confidence, outputs, shape, *options)


_center_operator = CustomOperator("center_evidence", _allocate_center_outputs, _run_center)


def center_evidence(
    context: EvidenceInputs, confidence: Tensor | None, offsets: Sequence[float], temperature: float
) -> CenterOutputs:
    return _center_operator(*context, confidence, offsets, temperature)


# Transport evidence: a lane scores one profile, and splats it from registers as (R, A, M) texels.


class TransportInputs(NamedTuple):
    images: Tensor
    masks: Tensor | None
    intrinsics: Tensor
    cam_to_world: Tensor
    bounds: Tensor
    shape: Sequence[int]
    confidence: Tensor | None
    offsets: Sequence[float]
    temperature: float
    min_observers: int


class TransportOutputs(NamedTuple):
    coverage: Tensor
    appearance: Tensor
    peak: Tensor
    support: Tensor


@kernel()
def _transport_kernel(
    sums: Accumulator,
    views: PackedViews,
    confidence: tensor,
    shape: GridShape,
    min_observers: tensor,
    temperature: tensor,
    OFFSETS: constexpr,
    MASKED: constexpr,
    TILE: constexpr,
) -> None:
    view, position, exists = get_tile_indices(shape, TILE)
    ray = make_reference_ray(views, view, cast3_fp32(position), exists, MASKED)
    if any_lane(ray.observation.is_visible):
        scores, softmax = score_profile(views, ray, shape, min_observers, temperature, OFFSETS, MASKED, MEAN=True)
        first = view // views.per_scene * count_cells(shape)
        cell = first + flatten_index(position, shape)
        a = tl.load(confidence + cell, mask=ray.observation.is_visible, other=0.0).to(tl.float32)
        one = tl.full(a.shape, 1.0, tl.float32)
        index = 0
        while index < len(OFFSETS):
            mass, is_valid = compute_candidate_mass(select_tuple_element(scores, index), softmax)
            offset, texel = get_candidate_offset(index, OFFSETS), (one, a, a * mass, one * 0)
            if offset == 0:
                atomic_add4(sums, cell, texel, is_valid)
            else:
                scatter_add_texels(
                    sums, first, find_neighbourhood(fma3(ray.voxel, ray.step, offset), shape), texel, is_valid
                )
            index += 1


@triton.jit
def _divide_clamped(numerator: tensor, denominator: tensor) -> tensor:
    return tl.where(denominator == 0, 0.0, clamp(tl.div_rn(numerator, denominator), 0.0, 1.0))


@kernel()
def _ratios_kernel(sums: tensor, outputs: TransportOutputs, count: tensor, LANES: constexpr) -> None:
    cell = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    exists = cell < count
    r, a, m, _ = load4(sums, cell, exists)
    tl.store(outputs.coverage + cell, r, mask=exists)
    tl.store(outputs.appearance + cell, _divide_clamped(a, r), mask=exists)
    tl.store(outputs.peak + cell, _divide_clamped(m, a), mask=exists)
    tl.store(outputs.support + cell, _divide_clamped(m, r), mask=exists)


def _allocate_transport_outputs(inputs: TransportInputs, training: bool) -> TransportOutputs:
    volume = allocate_volume(inputs)
    return TransportOutputs(volume, torch.empty_like(volume), torch.empty_like(volume), torch.empty_like(volume))


def _run_transport(inputs: TransportInputs, outputs: TransportOutputs) -> None:
    shape, masked, confidence = GridShape(*inputs.shape), inputs.masks is not None, make_contiguous(inputs.confidence)
    batch, count = inputs.images.shape[0], outputs.coverage.numel()
    sums = outputs.coverage.new_empty(count, 4)
    views = pack_views(inputs, shape, zeros=sums)
    if confidence is None:  # use an output buffer as temporary storage
        confidence = launch_appearance(TRANSPORT_CONFIG, views, shape, masked, outputs.coverage)

    offsets, (tile, tiles) = tuple(inputs.offsets), launch.choose_tile(TRANSPORT_CONFIG, shape)
    arguments = views, confidence, shape, inputs.min_observers, inputs.temperature, offsets, masked, tile
    terms = views.per_scene * shape.depth * shape.height * shape.width * len(offsets)
    launch_accumulation([sums], terms, _transport_kernel, TRANSPORT_CONFIG, batch * views.per_scene * tiles, *arguments)
    lanes = launch.get_block_size(TEXEL_CONFIG, count)
    _ratios_kernel(TEXEL_CONFIG, launch.cdiv(count, lanes), sums, outputs, count, lanes)


_transport_operator = CustomOperator("transport_evidence", _allocate_transport_outputs, _run_transport)


def transport_evidence(
    context: EvidenceInputs, confidence: Tensor | None, offsets: Sequence[float], temperature: float, min_observers: int
) -> TransportOutputs:
    return _transport_operator(*context, confidence, offsets, temperature, min_observers)
