"""Volume rendering of ray batches, one warp per ray: kernels, launchers and autograd."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..arguments import MAX_SAMPLES, RENDER_OUTPUTS, SamplingOptions, VoxelField
from ..precision import upcast
from .device.grid import (
    Box,
    GridShape,
    SamplePoints,
    VolumeLayout,
    compute_position_gradient,
    count_cells,
    gather_trilinear,
    get_grid_extent,
    interpolate_scalars,
    is_unclamped,
    load_box,
    scatter_add_trilinear,
)
from .device.math import any_lane, cast3_fp32, divide3, dot3, exclusive_cumsum, expm1, fma3, mask3, scale3, subtract3
from .device.memory import Accumulator, PerRayArgument
from .device.ray_marching import (
    ColorVolume,
    DensityVolume,
    MarchOptions,
    MarchTile,
    compute_basis_row,
    compute_direction_gradient,
    compute_logit_position_gradient,
    compute_sample_weights,
    find_next_contributing,
    gather_sample_group,
    get_background_row,
    get_channel_indices,
    load_color_gradient,
    load_segment,
    locate_samples,
    sample_density,
    scatter_group_to_lanes,
    scatter_logit_gradients,
    shade_samples,
    start_march,
    sum_along_ray,
)
from .device.rays import (
    INFINITY,
    MAX_OPTICAL_DEPTH,
    RayInputs,
    RayPath,
    RaySums,
    RenderOutputs,
    compute_expected_depth,
    get_channel_pointers,
    load_field,
    load_geometry_gradients,
    store_field,
    store_geometry,
)
from .render_buffers import (
    PackedVolumes,
    allocate_render_outputs,
    as_strided_gradients,
    pack_volumes,
    unpack_volume_gradients,
)
from .runtime import launch
from .runtime.buffers import (
    choose_read_layout,
    copy_accumulated_gradient,
    get_volume_layout,
    launch_accumulation,
    make_gradient_accumulator,
)
from .runtime.custom_op import BackwardSpec, CustomOperator, make_contiguous
from .runtime.launch import RAY_MARCH_CONFIG, kernel

# Gradients of a ray's origin and direction, including their effect on its entry and exit distances.


class PositionGradientSums(NamedTuple):
    """Sums of the position gradients of a ray's samples, in units of the box's edge lengths."""

    unweighted: Any
    step_weighted: Any  # each multiplied by its distance from the entry point, in steps


@triton.jit
def accumulate_position_gradients(
    total: PositionGradientSums, gradient: tl.tuple, steps: tensor, g: tl.tuple, shape: GridShape, mask: tensor
) -> PositionGradientSums:
    """Add `gradient`, taken with respect to the coordinates `g` in a grid of `shape`, to `total`."""
    unclamped, sizes, unweighted, step_weighted = is_unclamped(g, shape), get_grid_extent(shape), (), ()
    for axis in tl.static_range(3):
        component = tl.where(mask & unclamped[axis], gradient[axis] * sizes[axis], 0.0)
        unweighted += (total.unweighted[axis] + sum_along_ray(component),)
        step_weighted += (total.step_weighted[axis] + sum_along_ray(component * steps),)
    return PositionGradientSums(unweighted, step_weighted)


@triton.jit
def compute_ray_gradients(
    path: RayPath, box: Box, position_sums: PositionGradientSums, grad_near: tensor, grad_step: tensor, samples: tensor
) -> tl.tuple:
    """Return the gradients of the origin and the unit direction, for samples at t = near + steps * step.

    `samples` is the number of equal steps that divide the path, or None for a fixed step.
    """
    edges, d = cast3_fp32(subtract3(box.high, box.low)), mask3(cast3_fp32(path.direction), path.hit)
    grad_origin, step_weighted = divide3(position_sums.unweighted, edges), divide3(position_sums.step_weighted, edges)
    grad_direction = fma3(scale3(grad_origin, path.near), step_weighted, path.step)
    grad_near += dot3(grad_origin, d)
    grad_far = tl.full(grad_near.shape, 0.0, tl.float32)
    if samples is not None:
        grad_far = (grad_step + dot3(step_weighted, d)) / samples
    origin, direction = (), ()
    for axis in tl.static_range(3):  # on a face, the distance is (face - origin) / direction along one axis
        entry_term = tl.where(path.hit & (path.entry_axis == axis), (grad_near - grad_far) / d[axis], 0.0)
        exit_term = tl.where(path.hit & (path.exit_axis == axis), grad_far / d[axis], 0.0)
        origin += (grad_origin[axis] - entry_term - exit_term,)
        direction += (grad_direction[axis] - entry_term * path.near - exit_term * path.far,)
    return origin, direction


# Ray marching kernels for ray batches and any channel count. A warp holds one ray, and its lanes are consecutive
# samples.
#
# The volumes are read in place. No per-sample values are stored: the backward kernel marches again, back to front, so
# each suffix sum is accumulated directly and never computed as a difference.


RECORD_SIZE = constexpr(8)  # floats that the forward pass saves per ray


class RayGradients(NamedTuple):
    origins: Any
    directions: Any
    scales: Any  # the gradient of the density scale, per ray


@triton.jit
def _make_normal_row(vector: tl.tuple) -> tensor:
    """Return the three components [rays,1] of `vector` as channels 1 to 3 of a texel [rays,1,4]."""
    channel = tl.arange(0, 4)[None, None, :]
    x, y, z = vector[0][:, :, None], vector[1][:, :, None], vector[2][:, :, None]
    return tl.where(channel == 0, 0.0, tl.where(channel == 1, x, tl.where(channel == 2, y, z)))


@kernel()
def march_forward_kernel(
    density: DensityVolume,
    color: ColorVolume,
    normals: tensor,
    support: tensor,
    rays: RayInputs,
    ray_count: tensor,
    march_options: MarchOptions,
    outputs: RenderOutputs,
    record: tensor,
    DEGREE: constexpr,
    LAYOUT: constexpr,
    NORMALS_LAYOUT: constexpr,
    TILE: constexpr,
) -> None:
    """Composite each ray front to back, one segment at a time."""
    state = start_march(density, rays, ray_count, march_options, TILE)
    basis, zero = compute_basis_row(state, DEGREE, LAYOUT), tl.full((TILE.rays, 1), 0.0, tl.float32)
    blended = tl.full((TILE.rays, TILE.group, LAYOUT.width), 0.0, tl.float32)
    summed_normals = tl.full((TILE.rays, TILE.samples, 4), 0.0, tl.float32)
    optical_depth, steps, distortion, last_optical_depth = zero, zero, zero, zero
    last_segment = tl.full((TILE.rays, 1), -1, tl.int32)
    max_support = tl.full((TILE.rays, TILE.samples), -INFINITY, tl.float32)
    sample, ray_mask = 0, state.count > 0
    while any_lane(ray_mask):
        segment = load_segment(density, state, march_options, sample, ray_mask, TILE)
        sample_support = tl.full((TILE.rays, TILE.samples), 0.0, tl.float32)
        if any_lane(segment.active):
            points = locate_samples(density, state, segment)
            if outputs.risk is not None:
                sample_support = interpolate_scalars(
                    support + points.scene * count_cells(points.shape), points.neighbourhood, points.mask
                )
            active_points = SamplePoints(
                points.scene, points.shape, points.neighbourhood, points.mask & (optical_depth < MAX_OPTICAL_DEPTH)
            )
            logit, optical_thickness, _ = sample_density(density, state, active_points)
            weights = compute_sample_weights(logit, optical_thickness, active_points.mask, optical_depth, march_options)
            has_active_sample = tl.max(active_points.mask.to(tl.int32), 1, keep_dims=True) > 0
            last_segment = tl.where(has_active_sample, sample, last_segment)
            last_optical_depth = tl.where(has_active_sample, optical_depth, last_optical_depth)
            if outputs.normal is not None:
                summed_normals += weights.weight[:, :, None] * gather_trilinear(
                    normals, active_points, None, NORMALS_LAYOUT
                )
            if outputs.distortion is not None:
                prefix_steps = steps + tl.cumsum(weights.weight * segment.steps, 1)
                pair_distance = segment.steps * -expm1(-weights.optical_depth - optical_thickness) - prefix_steps
                distortion += sum_along_ray(weights.weight * (2 * pair_distance + weights.weight / 3))
            optical_depth = optical_depth + sum_along_ray(optical_thickness)
            steps = steps + sum_along_ray(weights.weight * segment.steps)
            if outputs.rgb is not None:
                first_lane = find_next_contributing(weights, 0, TILE)
                while first_lane < TILE.samples:
                    group = gather_sample_group(color, density.shape, state, weights, sample, first_lane, TILE)
                    rows = gather_trilinear(color.volume, group.points, None, LAYOUT, color.row_index)
                    blended += group.weight[:, :, None] * shade_samples(rows, basis, DEGREE, LAYOUT)
                    first_lane = find_next_contributing(weights, first_lane + TILE.group, TILE)
        if outputs.risk is not None:
            is_on_path = ray_mask & (sample + tl.arange(0, TILE.samples)[None, :] < state.count)
            max_support = tl.maximum(
                max_support, tl.where(is_on_path, sample_support, -INFINITY), propagate_nan=tl.PropagateNan.ALL
            )
        sample += TILE.samples
        ray_mask = sample < state.count
        if outputs.risk is None:
            ray_mask &= optical_depth < MAX_OPTICAL_DEPTH

    normal, texel = (), tl.sum(summed_normals, 1, keep_dims=True)
    for axis in tl.static_range(3):
        normal += (tl.sum(tl.where(get_channel_indices(NORMALS_LAYOUT) == axis + 1, texel, 0.0), 2),)
    ray_max_support = tl.max(max_support, 1, keep_dims=True)
    ray_max_support += sum_along_ray(tl.where(max_support == max_support, 0.0, max_support))  # `max` may drop a NaN
    store_geometry(outputs, rays, state.pixels, state.path, RaySums(optical_depth, steps, normal), ray_max_support)
    if outputs.rgb is not None:
        COUNT: constexpr = LAYOUT.channels if DEGREE is None else 3
        rgb = tl.sum(blended, 1, keep_dims=True) + (1 + expm1(-optical_depth))[:, :, None] * get_background_row(
            color, LAYOUT
        )
        pointer, stride = get_channel_pointers(outputs.rgb, rays, state.pixels, COUNT)
        channel = get_channel_indices(LAYOUT).to(tl.int64)
        tl.store(pointer[:, :, None] + channel * stride, rgb, mask=state.pixels.exists[:, :, None] & (channel < COUNT))
    if outputs.distortion is not None:
        store_field(outputs.distortion, (state.path.step * distortion,), rays, state.pixels)
    if record is not None:
        record_values = normal + (optical_depth, steps, distortion, last_optical_depth, last_segment.to(tl.float32))
        for i in tl.static_range(RECORD_SIZE):
            tl.store(record + state.index * RECORD_SIZE + i, record_values[i], mask=state.pixels.exists)


@kernel()
def march_backward_kernel(
    logit_sums: Accumulator,
    color_sums: Accumulator,
    normal_sums: Accumulator,
    density: DensityVolume,
    color: ColorVolume,
    normals: tensor,
    rays: RayInputs,
    ray_count: tensor,
    march_options: MarchOptions,
    record: tensor,
    grads: RenderOutputs,
    grad_rays: RayGradients,
    DEGREE: constexpr,
    LAYOUT: constexpr,
    NORMALS_LAYOUT: constexpr,
    TILE: constexpr,
) -> None:
    """Accumulate the gradients whose buffers are not None.

    With q = dL/dw, dL/d(optical_thickness_s) = q_s T_{s+1} - sum_{j>s} q_j w_j.
    """
    NEEDS_RAY_GRAD: constexpr = grad_rays.origins is not None
    state = start_march(density, rays, ray_count, march_options, TILE)
    pixels, path, record_values = state.pixels, state.path, ()
    for i in tl.static_range(RECORD_SIZE):
        record_values += (tl.load(record + state.index * RECORD_SIZE + i),)
    nx, ny, nz, total_optical_depth, steps, distortion, optical_depth, saved_last_segment = record_values
    sums = RaySums(total_optical_depth, steps, (nx, ny, nz))
    last_segment = tl.where(pixels.exists, saved_last_segment, -1.0).to(tl.int32)
    grad_normal, grad_depth, grad_opacity, entry_offset = load_geometry_gradients(grads, pixels, path, sums)
    basis, zero = compute_basis_row(state, DEGREE, LAYOUT), tl.full((TILE.rays, 1), 0.0, tl.float32)
    opacity, grad_distortion = -expm1(-total_optical_depth), zero
    if grads.distortion is not None:
        grad_distortion = load_field(grads.distortion, pixels, path.hit, 1)[0]
    if grads.rgb is not None:
        channel_mask = get_channel_indices(LAYOUT) < (LAYOUT.channels if DEGREE is None else 3)
        grad_color = load_color_gradient(grads.rgb, state, DEGREE, LAYOUT)
        grad_opacity -= tl.sum(tl.where(channel_mask, grad_color * get_background_row(color, LAYOUT), 0.0), 2)

    # The constant term of dL/dw sums to grad_opacity * T at the ray's end; starting from it avoids cancellation.
    suffix_sum = -grad_opacity * tl.exp(-total_optical_depth)
    suffix_weight, suffix_moment, grad_log_scale = zero, zero, zero
    position_sums = PositionGradientSums((zero, zero, zero), (zero, zero, zero))
    grad_basis = tl.full((TILE.rays, 1, LAYOUT.width), 0.0, tl.float32)
    sample = tl.max(last_segment)
    while sample >= 0:
        segment = load_segment(density, state, march_options, sample, sample <= last_segment, TILE)
        if any_lane(segment.active):
            points = locate_samples(density, state, segment)
            logit, optical_thickness, infinite_corners = sample_density(density, state, points)
            optical_depth -= tl.where(sample < last_segment, sum_along_ray(optical_thickness), 0.0)
            weights = compute_sample_weights(logit, optical_thickness, segment.active, optical_depth, march_options)
            weight = weights.weight
            contributing_points = SamplePoints(
                points.scene, points.shape, points.neighbourhood, weights.above_weight_threshold
            )

            grad_weight = grad_depth * (entry_offset + path.step * segment.steps)
            if grads.normal is not None:
                grad_weight += tl.sum(
                    _make_normal_row(grad_normal) * gather_trilinear(normals, points, None, NORMALS_LAYOUT), 2
                )
                grad_texels = weight[:, :, None] * _make_normal_row(grad_normal)
                if normal_sums is not None:
                    scatter_add_trilinear(normal_sums, contributing_points, grad_texels, None, NORMALS_LAYOUT)
                if NEEDS_RAY_GRAD:
                    normal_position_grad = compute_position_gradient(
                        normals, contributing_points, grad_texels, None, NORMALS_LAYOUT
                    )
                    position_sums = accumulate_position_gradients(
                        position_sums,
                        normal_position_grad,
                        segment.steps,
                        segment.g,
                        points.shape,
                        weights.above_weight_threshold,
                    )
            if grads.distortion is not None:  # sum_j w_j |s - s_j|, with s relative to its weighted mean
                s = segment.steps - steps / tl.maximum(opacity, 1e-30)
                moments = suffix_moment + tl.cumsum(weight * s, 1, reverse=True)
                suffix_distance = moments - s * (suffix_weight + tl.cumsum(weight, 1, reverse=True))
                grad_weight += (
                    grad_distortion * path.step * (2 * (2 * suffix_distance + s * opacity) + weight * (2 / 3))
                )
                suffix_weight = suffix_weight + sum_along_ray(weight)
                suffix_moment = suffix_moment + sum_along_ray(weight * s)
            if grads.rgb is not None:
                first_lane = find_next_contributing(weights, 0, TILE)
                while first_lane < TILE.samples:
                    group = gather_sample_group(color, density.shape, state, weights, sample, first_lane, TILE)
                    rows = gather_trilinear(color.volume, group.points, None, LAYOUT, color.row_index)
                    shaded = shade_samples(rows, basis, DEGREE, LAYOUT)
                    dots = tl.sum(tl.where(channel_mask, grad_color * shaded, 0.0), 2)
                    grad_weight += scatter_group_to_lanes(tl.where(group.points.mask, dots, 0.0), first_lane, TILE)
                    grad_rows = group.weight[:, :, None] * grad_color
                    if DEGREE is not None:
                        grad_rows *= shaded * (1 - shaded)
                        grad_basis += tl.sum(grad_rows * rows, 1, keep_dims=True)
                    if NEEDS_RAY_GRAD:
                        color_position_grad = compute_position_gradient(
                            color.volume, group.points, grad_rows * basis, None, LAYOUT, color.row_index
                        )
                        position_sums = accumulate_position_gradients(
                            position_sums, color_position_grad, group.steps, group.g, color.shape, group.points.mask
                        )
                    if color_sums is not None:
                        scatter_add_trilinear(
                            color_sums, group.points, grad_rows * basis, None, LAYOUT, color.row_index
                        )
                    first_lane = find_next_contributing(weights, first_lane + TILE.group, TILE)

            sample_suffix_sum = suffix_sum + exclusive_cumsum(grad_weight * weight, REVERSE=True)
            grad_optical_thickness = tl.where(
                weights.above_weight_threshold,
                grad_weight * tl.exp(-weights.optical_depth - optical_thickness) - sample_suffix_sum,
                0.0,
            )
            suffix_sum += sum_along_ray(grad_weight * weight)
            grad_log_scale += sum_along_ray(
                tl.where(grad_optical_thickness == 0, 0.0, grad_optical_thickness * optical_thickness)
            )
            grad_logit = grad_optical_thickness * (path.step * state.scale) / (1 + tl.exp(-logit))
            if NEEDS_RAY_GRAD:
                logit_position_grad = compute_logit_position_gradient(density, contributing_points, grad_logit)
                position_sums = accumulate_position_gradients(
                    position_sums,
                    logit_position_grad,
                    segment.steps,
                    segment.g,
                    points.shape,
                    weights.above_weight_threshold,
                )
            if logit_sums is not None:
                scatter_logit_gradients(logit_sums, contributing_points, grad_logit, infinite_corners)
        sample -= TILE.samples

    if grad_rays.scales is not None:
        tl.store(grad_rays.scales + state.index, grad_log_scale / state.scale, mask=pixels.exists)
    if NEEDS_RAY_GRAD:
        grad_step = (
            tl.where(path.hit, grad_log_scale / path.step, 0.0) + grad_depth * steps + grad_distortion * distortion
        )
        box = load_box(density.bounds, pixels.scene, density.shape)
        sample_count = march_options.samples if march_options.step is None else None
        grad_origin, grad_unit = compute_ray_gradients(
            path, box, position_sums, grad_depth * opacity, grad_step, sample_count
        )
        if DEGREE is not None and grads.rgb is not None:
            grad_sh_direction = mask3(compute_direction_gradient(state, grad_basis, DEGREE, LAYOUT), path.hit)
            grad_unit = fma3(grad_unit, grad_sh_direction, 1.0)
        if grads.point is not None:
            grad_point = load_field(grads.point, pixels, pixels.exists, 3)
            grad_origin = fma3(grad_origin, grad_point, 1.0)
            grad_unit = fma3(grad_unit, grad_point, compute_expected_depth(path, sums))
        unit = cast3_fp32(path.direction)
        grad_direction = mask3(scale3(fma3(grad_unit, unit, -dot3(grad_unit, unit)), path.inverse_length), path.hit)
        store_field(grad_rays.origins, grad_origin, rays, pixels)
        store_field(grad_rays.directions, grad_direction, rays, pixels)


# Launchers and the custom operator.


MAX_TILE_SIZE = 2**20  # elements; Triton's limit
NORMAL_LAYOUT = VolumeLayout(channels=4, width=4, channels_last=True, corners=8)  # the packed geometry texels


class Inputs(NamedTuple):
    logits: Tensor
    color: Tensor
    color_index: Tensor | None
    support: Tensor | None
    bounds: Tensor
    density_scales: Tensor | None
    density_scale: float
    sh_degree: int | None
    intrinsics: Tensor | None
    poses: Tensor | None
    origins: Tensor | None  # `origins` and `directions` are given instead of `intrinsics` and `poses`
    directions: Tensor | None
    size: Sequence[int]  # (V, h, w), or (1, 1, N) for a ray batch
    samples: int
    step: float | None
    per_ray_scalars: Sequence[float]  # near, far and jitter
    near: Tensor | None  # each of these three overrides its scalar unless None
    far: Tensor | None
    jitter: Tensor | None
    occupancy: Tensor | None
    min_weight: float
    background: Sequence[float]
    output_mask: Sequence[bool]  # whether each field of `RenderOutputs` is requested


class Outputs(NamedTuple):
    rgb: Any
    depth: Any
    normal: Any
    point: Any
    visibility: Any
    risk: Any
    distortion: Any
    normals: Any  # the geometry texels, if the normal is requested
    factors: Any  # the normalization factors of `normals`
    record: Any  # per-ray values saved for the backward pass


class GradInputs(NamedTuple):
    logits: Any
    color: Any
    density_scales: Any
    origins: Any
    directions: Any


def allocate_ray_outputs(inputs: Inputs, training: bool) -> Outputs:
    logits, (views, height, width) = inputs.logits, inputs.size
    batch, _, depth, rows, columns = logits.shape
    render_outputs = allocate_render_outputs(
        inputs, inputs.color.shape[1] if inputs.sh_degree is None else 3, inputs.origins
    )
    normals = factors = record = None
    if render_outputs.normal is not None:
        normals = render_outputs.normal.new_empty(batch, depth * rows * columns, 4)
        factors = normals.new_empty(batch * depth * rows * columns) if training else None
    if training:
        record = logits.new_empty(batch * views * height * width, RECORD_SIZE.value, dtype=torch.float32)
    return Outputs._make((*render_outputs, normals, factors, record))


class _LaunchPlan(NamedTuple):
    program_count: int
    density: DensityVolume
    color: ColorVolume
    rays: RayInputs
    ray_count: int
    options: MarchOptions
    constants: tuple[Any, ...]


def _plan_launch(inputs: Inputs, has_ray_gradients: bool = False) -> _LaunchPlan:
    if inputs.color_index is None:
        (color, layout), color_shape = get_volume_layout(inputs.color), inputs.color.shape[2:]
    else:
        color, color_shape, channels = inputs.color.contiguous(), inputs.color_index.shape[1:], inputs.color.shape[1]
        layout = VolumeLayout(channels, launch.next_power_of_two(channels), channels_last=True, corners=8)
    occupancy = make_contiguous(inputs.occupancy)
    shape = GridShape(*inputs.logits.shape[2:])
    density = DensityVolume(
        inputs.logits.contiguous(),
        inputs.bounds.contiguous(),
        shape,
        inputs.density_scale,
        make_contiguous(inputs.density_scales),
        occupancy,
        shape if occupancy is None else GridShape(*occupancy.shape[2:]),
    )
    rays = RayInputs(
        make_contiguous(inputs.intrinsics),
        make_contiguous(inputs.poses),
        make_contiguous(inputs.origins),
        make_contiguous(inputs.directions),
        *inputs.size,
    )
    per_ray = map(
        PerRayArgument, inputs.per_ray_scalars, map(make_contiguous, (inputs.near, inputs.far, inputs.jitter))
    )
    options = MarchOptions._make((inputs.samples, inputs.step, *per_ray, inputs.min_weight))
    ray_count = len(inputs.logits) * rays.views * rays.height * rays.width
    warp_size = launch.get_device_properties().warp_size
    rays_per_program = max(
        min(launch.get_block_size(RAY_MARCH_CONFIG, ray_count * warp_size), MAX_TILE_SIZE // max(layout.width, 4))
        // warp_size,
        1,
    )
    # Four contiguous channels are one 128-bit access. Ray gradients leave registers for half as many channels.
    channels_per_thread = (4 if layout.channels_last and layout.channels % 4 == 0 else 2) // (1 + has_ray_gradients)
    tile = MarchTile(
        rays_per_program,
        warp_size,
        warp_size if rays_per_program > 1 else min(max(channels_per_thread * warp_size // layout.width, 1), warp_size),
    )
    colors = ColorVolume(
        color,
        make_contiguous(inputs.color_index),
        GridShape(*color_shape),
        (*inputs.background, *inputs.background, *inputs.background)[:3],
    )
    return _LaunchPlan(
        launch.cdiv(ray_count, rays_per_program),
        density,
        colors,
        rays,
        ray_count,
        options,
        (inputs.sh_degree, layout, NORMAL_LAYOUT, tile),
    )


def launch_ray_forward(inputs: Inputs, outputs: Outputs) -> None:
    program_count, density, color, rays, ray_count, options, constants = _plan_launch(inputs)
    if outputs.normals is not None:
        packed = PackedVolumes(outputs.normals, density.bounds, density.shape, 0)
        pack_volumes(packed, density.logits, None, None, outputs.factors, with_normals=True)
    render_outputs = RenderOutputs._make(outputs[: len(RENDER_OUTPUTS)])
    support = None if outputs.risk is None else make_contiguous(inputs.support)
    arguments = density, color, outputs.normals, support, rays, ray_count, options, render_outputs, outputs.record
    march_forward_kernel(RAY_MARCH_CONFIG, program_count, *arguments, *constants)


def _launch_backward(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    logit_sums, color_sums = make_gradient_accumulator(grad_inputs.logits), make_gradient_accumulator(grad_inputs.color)
    accumulate_gradients(inputs, saved, grad_outputs, grad_inputs._replace(logits=logit_sums, color=color_sums))
    copy_accumulated_gradient(grad_inputs.logits, logit_sums)
    copy_accumulated_gradient(grad_inputs.color, color_sums)


def accumulate_gradients(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    """Add to the FP32 buffers `grad_inputs.logits` and `grad_inputs.color`, and overwrite the other gradients."""
    has_ray_gradients = grad_inputs.origins is not None or grad_inputs.directions is not None
    program_count, density, color, rays, ray_count, options, constants = _plan_launch(inputs, has_ray_gradients)
    grads, logit_sums, color_sums = as_strided_gradients(grad_outputs), grad_inputs.logits, grad_inputs.color
    normal_sums = None if grads.normal is None or logit_sums is None else torch.zeros_like(saved.normals)
    scales = None if grad_inputs.density_scales is None else saved.record.new_empty(ray_count)
    grad_rays = RayGradients(grad_inputs.origins, grad_inputs.directions, scales)
    if (grad_rays.origins is None) != (grad_rays.directions is None):  # the kernel writes both or neither
        unused_gradient = torch.empty_like(rays.origins, memory_format=torch.contiguous_format)
        grad_rays = grad_rays._replace(**{"origins" if grad_rays.origins is None else "directions": unused_gradient})
    arguments = density, color, saved.normals, rays, ray_count, options, saved.record, grads, grad_rays, *constants
    buffers = [logit_sums, None if grads.rgb is None else color_sums, normal_sums]
    max_term_count = ray_count * inputs.samples
    launch_accumulation(buffers, max_term_count, march_backward_kernel, RAY_MARCH_CONFIG, program_count, *arguments)

    if normal_sums is not None and logit_sums is not None:
        packed = PackedVolumes(saved.normals, density.bounds, density.shape, 0)
        grad_logits_from_normals = torch.empty_like(logit_sums)
        unpack_volume_gradients(packed, normal_sums, density.logits, saved.factors, grad_logits_from_normals, None)
        logit_sums += grad_logits_from_normals
    if scales is not None:
        grad_inputs.density_scales.copy_(scales.view(len(inputs.logits), rays.views * rays.height * rays.width).sum(1))


_operator = CustomOperator(
    "render_rays",
    allocate_ray_outputs,
    launch_ray_forward,
    BackwardSpec(
        _launch_backward,
        outputs=("rgb", "depth", "normal", "point", "visibility", "distortion"),
        saved=("normals", "factors", "record"),
        output_dependencies={"color": "rgb"},
        preserve_layout=("color",),
    ),
)


def build_inputs(
    field: VoxelField, rays: Sequence[Tensor | None], size: tuple[int, int, int], sampling_options: SamplingOptions
) -> Inputs:
    """Flatten the arguments into `Inputs`. `rays` is (intrinsics, poses, origins, directions), with one pair None."""
    color, scale = field.color, field.density_scale
    if "rgb" in sampling_options.outputs and field.color_index is None:
        color = choose_read_layout(color, 32 * len(color) * size[0] * size[1] * size[2])
    scales = (scale, 1.0) if isinstance(scale, Tensor) else (None, float(scale))
    per_ray = sampling_options.near, sampling_options.far, sampling_options.jitter
    numbers = [0.0 if isinstance(value, Tensor) else value for value in per_ray]
    # With a fixed step, the kernel derives each ray's sample count from the bounds.
    samples = sampling_options.samples if sampling_options.step is None else MAX_SAMPLES
    sampling = (
        samples,
        sampling_options.step,
        numbers,
        *[value if isinstance(value, Tensor) else None for value in per_ray],
    )
    options = (
        sampling_options.occupancy,
        sampling_options.min_weight,
        sampling_options.background,
        [name in sampling_options.outputs for name in RENDER_OUTPUTS],
    )
    volumes = field.logits, color, field.color_index, field.support, field.bounds
    return Inputs._make((*volumes, *scales, field.sh_degree, *rays, size, *sampling, *options))


def march_rays(
    field: VoxelField, rays: Sequence[Tensor | None], size: tuple[int, int, int], sampling_options: SamplingOptions
) -> Sequence[Any]:
    """Render cameras or a ray batch, given as in `build_inputs`. Return the `RENDER_OUTPUTS`."""
    return _operator(*build_inputs(field, rays, size, sampling_options))[: len(RENDER_OUTPUTS)]


def render_rays(
    field: VoxelField, origins: Tensor, directions: Tensor, sampling_options: SamplingOptions
) -> Sequence[Any]:
    """Render the rays `origins` and `directions` [B,N,3]. Return the `RENDER_OUTPUTS`, each [B,N,C] or None."""
    return march_rays(
        field, (None, None, upcast(origins), upcast(directions)), (1, 1, origins.shape[1]), sampling_options
    )
