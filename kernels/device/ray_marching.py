"""Density and colour sampling along a ray, one warp-sized segment at a time."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .grid import (
    GridShape,
    SamplePoints,
    clamp_to_centers,
    compute_corner_gradient,
    count_cells,
    find_neighbourhood,
    flatten_index,
    get_corner,
    get_grid_extent,
    load_box,
    rescale_coordinates,
)
from .harmonics import backpropagate_sh_basis, evaluate_sh_basis
from .math import as_mask, cast3_fp32, clamp_infinite_logit, divide3, exclusive_cumsum, expm1, fma3, mask3, softplus
from .memory import Accumulator, PerRayArgument, StridedTensor, atomic_add, load_jitter, load_per_ray
from .rays import (
    MAX_OPTICAL_DEPTH,
    PixelIndices,
    RayInputs,
    RayPath,
    get_pixel_pointers,
    intersect_box,
    load_density_scale,
)

# Tiles are [rays,samples], and per-ray values are [rays,1]. A program holds one ray on a GPU, and many in the
# interpreter.


class MarchTile(NamedTuple):
    rays: int
    samples: int
    group: int  # the number of samples whose colours are loaded together


class DensityVolume(NamedTuple):
    logits: Any
    bounds: Any
    shape: GridShape
    scale: Any
    scales: Any  # per scene; overrides `scale` unless None
    occupancy: Any
    occupancy_shape: GridShape


class MarchOptions(NamedTuple):
    samples: Any  # per ray; an upper bound if `step` is given
    step: Any  # None divides each path into `samples` equal steps
    near: PerRayArgument
    far: PerRayArgument
    jitter: PerRayArgument
    min_weight: Any


class MarchState(NamedTuple):
    """The per-ray state of one program."""

    index: Any
    pixels: PixelIndices
    path: RayPath
    jitter: Any
    scale: Any  # the density scale
    count: Any  # an upper bound on the number of samples on the path


class Segment(NamedTuple):
    """Consecutive samples of each ray. `active` is false outside the path and in unoccupied cells."""

    steps: Any  # the distance from the entry point, in steps
    g: Any  # grid coordinates
    active: Any


class SampleWeights(NamedTuple):
    logit: Any
    optical_thickness: Any
    optical_depth: Any  # in front of the sample
    weight: Any
    above_weight_threshold: Any  # whether the sample contributes a colour and receives a gradient


@triton.jit
def start_march(
    density: DensityVolume, rays: RayInputs, ray_count: tensor, options: MarchOptions, TILE: constexpr
) -> MarchState:
    """Intersect this program's rays with the box, and return their state."""
    index = tl.program_id(0).to(tl.int64)
    if TILE.rays > 1:  # a single ray is set up in scalars, or the work would be repeated for each tile layout
        index = index * TILE.rays + tl.arange(0, TILE.rays)[:, None]
    exists, index = as_mask(index < ray_count), tl.minimum(index, ray_count - 1)
    row, image = index // rays.width, index // rays.width // rays.height
    u, v = (index % rays.width).to(tl.int32), (row % rays.height).to(tl.int32)
    pixels = PixelIndices(image // rays.views, image % rays.views, u, v, exists)
    box = load_box(density.bounds, pixels.scene, density.shape)
    path = intersect_box(
        rays,
        pixels,
        box,
        options.samples,
        options.step,
        load_per_ray(options.near, index),
        load_per_ray(options.far, index),
    )
    count = tl.where(path.hit, options.samples, 0)
    if options.step is not None:
        count = tl.minimum(count, tl.minimum(tl.ceil((path.far - path.near) / options.step), 1e9).to(tl.int32))
    jitter = load_jitter(options.jitter, index)
    scale = load_density_scale(density.scale, density.scales, pixels.scene)
    zero_column = tl.full((TILE.rays, 1), 0, tl.int32)
    pixels = PixelIndices(pixels.scene, pixels.view, u + zero_column, v, exists & (zero_column == 0))
    direction = path.direction[0] + zero_column, path.direction[1] + zero_column, path.direction[2] + zero_column
    path = RayPath(
        path.origin,
        direction,
        path.inverse_length,
        as_mask(path.hit) & (zero_column == 0),
        path.near,
        path.far,
        path.step,
        path.entry,
        path.stride,
        path.entry_axis,
        path.exit_axis,
    )
    return MarchState(index + zero_column, pixels, path, jitter, scale, count + zero_column)


@triton.jit
def load_segment(
    density: DensityVolume,
    state: MarchState,
    options: MarchOptions,
    first_sample: tensor,
    ray_mask: tensor,
    TILE: constexpr,
) -> Segment:
    """Return the segment that starts at `first_sample`, for the rays in `ray_mask`."""
    sample = first_sample + tl.arange(0, TILE.samples)[None, :]
    steps, active = sample.to(tl.float32) + state.jitter, ray_mask & (sample < state.count)
    if options.step is not None:
        active &= steps * options.step < state.path.far - state.path.near
    g = fma3(state.path.entry, state.path.stride, steps)
    if density.occupancy is not None:
        sizes, cell = get_grid_extent(density.occupancy_shape), ()
        ratios = divide3(sizes, get_grid_extent(density.shape))
        for axis in tl.static_range(3):
            cell += (clamp_to_centers((g[axis] + 0.5) * ratios[axis], sizes[axis]).to(tl.int32),)
        index = state.pixels.scene * count_cells(density.occupancy_shape)
        index += flatten_index(cell, density.occupancy_shape)
        active &= tl.load(density.occupancy + index, mask=active, other=0) != 0
    return Segment(steps, g, active)


@triton.jit
def locate_samples(density: DensityVolume, state: MarchState, segment: Segment) -> SamplePoints:
    return SamplePoints(state.pixels.scene, density.shape, find_neighbourhood(segment.g, density.shape), segment.active)


@triton.jit
def sample_density(density: DensityVolume, state: MarchState, points: SamplePoints) -> tl.tuple:
    """Return the logits and optical thicknesses at `points`, and a bitmask of the corners with infinite logits."""
    logit = tl.full(points.mask.shape, 0.0, tl.float32)
    logits = density.logits + points.scene * count_cells(points.shape)
    infinite_corners = tl.full(points.mask.shape, 0, tl.int32)
    for corner in range(8):
        index, weights = get_corner(points.neighbourhood, corner)
        value = tl.load(logits + index, mask=points.mask, other=0.0).to(tl.float32)
        infinite_corners |= (tl.abs(value) == float("inf")).to(tl.int32) << corner
        logit += clamp_infinite_logit(value) * (weights[0] * weights[1] * weights[2])
    return logit, tl.where(points.mask, softplus(logit) * (state.path.step * state.scale), 0.0), infinite_corners


@triton.jit
def compute_sample_weights(
    logit: tensor, optical_thickness: tensor, active: tensor, initial_optical_depth: tensor, options: MarchOptions
) -> SampleWeights:
    """Return the compositing weights of a segment, given the optical depth in front of its first sample."""
    optical_depth = initial_optical_depth + exclusive_cumsum(optical_thickness, REVERSE=False)
    weight = -expm1(-optical_thickness) * tl.exp(-optical_depth)
    return SampleWeights(
        logit,
        optical_thickness,
        optical_depth,
        weight,
        active & (optical_depth < MAX_OPTICAL_DEPTH) & (weight >= options.min_weight) & (weight > 0),
    )


@triton.jit
def scatter_logit_gradients(sums: Accumulator, points: SamplePoints, grad: tensor, infinite_corners: tensor) -> None:
    """Add the samples' gradients to the finite logits around them."""
    for corner in range(8):
        index, weights = get_corner(points.neighbourhood, corner)
        weight = weights[0] * weights[1] * weights[2]
        mask = points.mask & (weight > 0) & ((infinite_corners >> corner) & 1 == 0)
        atomic_add(sums, points.scene * count_cells(points.shape) + index, grad * weight, mask)


@triton.jit
def compute_logit_position_gradient(density: DensityVolume, points: SamplePoints, grad: tensor) -> tl.tuple:
    """Return `grad` times the gradient of the interpolated logit in grid coordinates."""
    zero = tl.full(points.mask.shape, 0.0, tl.float32)
    logits = density.logits + points.scene * count_cells(points.shape)
    gradient = zero, zero, zero
    for corner in range(8):
        index, weights = get_corner(points.neighbourhood, corner)
        value = tl.load(logits + index, mask=points.mask, other=0.0).to(tl.float32)
        gradient = fma3(gradient, compute_corner_gradient(weights, corner), clamp_infinite_logit(value) * grad)
    return gradient


@triton.jit
def sum_along_ray(terms: tensor) -> tensor:
    return tl.sum(terms, 1, keep_dims=True)


# Colours of a segment's contributing samples, one group at a time. Tiles are [rays,group,channels].
#
# The group size keeps the elements per thread constant, so register usage is independent of the channel count, and
# samples below the weight threshold are skipped. With spherical harmonics, channel j holds colour j % 3.


class ColorVolume(NamedTuple):
    volume: Any
    row_index: Any  # each cell's row, if `volume` is a table; otherwise None
    shape: GridShape
    background: Any  # three values; further channels use the last


class SampleGroup(NamedTuple):
    steps: Any
    weight: Any
    g: Any  # coordinates in the colour grid
    points: SamplePoints


@triton.jit
def find_next_contributing(weights: SampleWeights, first_lane: tensor, TILE: constexpr) -> tensor:
    """Return the first lane >= `first_lane` that is above the weight threshold in any ray, or `TILE.samples`."""
    lane = tl.arange(0, TILE.samples)[None, :]
    return tl.min(tl.where(weights.above_weight_threshold & (lane >= first_lane), lane, TILE.samples))


@triton.jit
def gather_sample_group(
    colors: ColorVolume,
    shape: GridShape,
    state: MarchState,
    weights: SampleWeights,
    first_sample: tensor,
    first_lane: tensor,
    TILE: constexpr,
) -> SampleGroup:
    """Return the group at `first_lane` of the segment at `first_sample`. Lane l is element l % `TILE.group`."""
    offset = (tl.arange(0, TILE.group)[None, :] - first_lane) & (TILE.group - 1)
    lane = first_lane + offset + tl.full((TILE.rays, 1), 0, tl.int32)
    weight = tl.gather(
        tl.where(weights.above_weight_threshold, weights.weight, -1.0), tl.minimum(lane, TILE.samples - 1), 1
    )
    is_contributing, steps = (weight >= 0) & (lane < TILE.samples), (first_sample + lane).to(tl.float32) + state.jitter
    g = rescale_coordinates(fma3(state.path.entry, state.path.stride, steps), shape, colors.shape)
    points = SamplePoints(state.pixels.scene, colors.shape, find_neighbourhood(g, colors.shape), is_contributing)
    return SampleGroup(steps, tl.where(is_contributing, weight, 0.0), g, points)


@triton.jit
def scatter_group_to_lanes(values: tensor, first_lane: tensor, TILE: constexpr) -> tensor:
    """Return a group's `values` in their lanes of the segment, and zeros in the other lanes.

    `tl.gather` is avoided: with an output larger than its source, it gets a layout of up to 32 lanes per thread.
    """
    repeated = tl.broadcast_to(values[:, None, :], (TILE.rays, TILE.samples // TILE.group, TILE.group))
    offset = tl.arange(0, TILE.samples)[None, :] - first_lane
    return tl.where((offset >= 0) & (offset < TILE.group), tl.reshape(repeated, (TILE.rays, TILE.samples)), 0.0)


@triton.jit
def get_channel_indices(LAYOUT: constexpr) -> tensor:
    return tl.arange(0, LAYOUT.width)[None, None, :]


@triton.jit
def compute_basis_row(state: MarchState, DEGREE: constexpr, LAYOUT: constexpr) -> tensor:
    """Return each channel's spherical harmonic at the ray direction, or ones if `DEGREE` is None."""
    row = tl.full((1, 1, LAYOUT.width), 1.0, tl.float32)
    if DEGREE is not None:
        terms = evaluate_sh_basis(mask3(cast3_fp32(state.path.direction), state.path.hit), DEGREE)
        for k in tl.static_range(len(terms)):
            row = tl.where(get_channel_indices(LAYOUT) // 3 == k, terms[k][:, :, None], row)
    return row


@triton.jit
def shade_samples(rows: tensor, basis: tensor, DEGREE: constexpr, LAYOUT: constexpr) -> tensor:
    """Return sigmoid(sum of coefficients times `basis`) per colour, or `rows` unchanged if `DEGREE` is None."""
    if DEGREE is not None:
        terms, color_index = rows * basis, get_channel_indices(LAYOUT) % 3
        for c in tl.static_range(3):
            rows = tl.where(color_index == c, tl.sum(tl.where(color_index == c, terms, 0.0), 2, keep_dims=True), rows)
        rows = 1 / (1 + tl.exp(-rows))
    return rows


@triton.jit
def get_background_row(colors: ColorVolume, LAYOUT: constexpr) -> tensor:
    red, green, blue = colors.background
    return tl.where(get_channel_indices(LAYOUT) == 0, red, tl.where(get_channel_indices(LAYOUT) == 1, green, blue))


@triton.jit
def load_color_gradient(field: StridedTensor, state: MarchState, DEGREE: constexpr, LAYOUT: constexpr) -> tensor:
    """Load the gradient of each channel's output colour; 0 for padding channels."""
    pointers, stride = get_pixel_pointers(field, state.pixels)
    channel = (get_channel_indices(LAYOUT) if DEGREE is None else get_channel_indices(LAYOUT) % 3).to(tl.int64)
    mask = state.path.hit[:, :, None] & (get_channel_indices(LAYOUT) < LAYOUT.channels)
    return tl.load(pointers[:, :, None] + channel * stride, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def compute_direction_gradient(state: MarchState, grad_basis: tensor, DEGREE: constexpr, LAYOUT: constexpr) -> tl.tuple:
    """Backpropagate `grad_basis` [rays,1,channels] through `compute_basis_row` to the ray direction."""
    grads = ()
    for k in tl.static_range((DEGREE + 1) * (DEGREE + 1)):
        grads += (tl.sum(tl.where(get_channel_indices(LAYOUT) // 3 == k, grad_basis, 0.0), 2),)
    return backpropagate_sh_basis(cast3_fp32(state.path.direction), grads, DEGREE)
