"""Ray tiles, ray-box intersection and per-ray outputs for kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .grid import Box, GridShape, get_tile_indices, offset_to_grid
from .math import (
    apply_matrix,
    cast3_fp32,
    divide3,
    dot3,
    expm1,
    fma3,
    load3,
    load_matrix,
    mask3,
    multiply_by_inverse,
    scale3,
    subtract3,
)
from .memory import StridedTensor

# Blocks of dense or packed rays, processed one chunk of samples at a time. Tiles are [rays,samples].


class ScanTile(NamedTuple):
    rays: int
    samples: int
    channels: int = 1


class RayBlock(NamedTuple):
    """The rays of one program. Each per-ray field is [rays,1]."""

    ray: Any
    exists: Any
    first: Any  # the index of the ray's first sample within its row; packed rays are all in one row
    base: Any  # the flat index of that sample in a contiguous tensor
    length: Any
    longest: Any  # the maximum of `length` over the block


@triton.jit
def load_ray_block(
    packed_info: tensor, samples_per_ray: tensor, ray_count: tensor, block: tensor, TILE: constexpr
) -> RayBlock:
    """Load block `block` of `ray_count` rays. If `packed_info` is None, each has `samples_per_ray` samples."""
    ray = block.to(tl.int64) * TILE.rays + tl.arange(0, TILE.rays)[:, None]
    if packed_info is None:
        first, base, length, max_length = 0, ray * samples_per_ray, samples_per_ray, samples_per_ray
    else:
        first = tl.load(packed_info + ray * 2, mask=ray < ray_count, other=0).to(tl.int64)
        length = tl.load(packed_info + ray * 2 + 1, mask=ray < ray_count, other=0).to(tl.int32)
        base, max_length = first, tl.max(length)
    return RayBlock(ray, ray < ray_count, first, base, length, max_length)


@triton.jit
def get_chunk_indices(rays: RayBlock, start: tensor, TILE: constexpr) -> tl.tuple:
    """Return the per-ray and the flat indices of the chunk of samples at `start`, and their in-bounds mask."""
    sample = start + tl.arange(0, TILE.samples)[None, :]
    return sample, rays.base + sample, rays.exists & (sample < rays.length)


@triton.jit
def count_chunks(rays: RayBlock, TILE: constexpr) -> tensor:
    return (tl.cast(rays.longest, tl.int64) + TILE.samples - 1) // TILE.samples


@triton.jit
def extract_column(terms: tensor, COLUMN: constexpr) -> tensor:
    """Return column `COLUMN` of `terms` [rays,samples] as [rays,1]."""
    return tl.sum(tl.where(tl.arange(0, terms.shape[1])[None, :] == COLUMN, terms, 0.0), 1, keep_dims=True)


# Ray-box intersection, and loads and stores of per-ray outputs.


INFINITY = constexpr(float("inf"))


class RayInputs(NamedTuple):
    """Either cameras (`intrinsics`, `poses`) or a ray batch (`origins`, `directions`); the other pair is None.

    A ray batch is indexed as one view with one row.
    """

    intrinsics: Any
    poses: Any
    origins: Any
    directions: Any
    views: Any
    height: Any
    width: Any


class PixelIndices(NamedTuple):
    scene: Any
    view: Any
    u: Any
    v: Any
    exists: Any


class RayPath(NamedTuple):
    """A ray's evenly spaced samples inside the box. Distances and grid coordinates are 0 where `hit` is false."""

    origin: Any  # in the input dtype
    direction: Any  # unit length, in the input dtype
    inverse_length: Any  # 1 / the length of the unnormalized direction
    hit: Any
    near: Any
    far: Any
    step: Any
    entry: Any  # in grid coordinates
    stride: Any  # the step in grid coordinates
    entry_axis: Any  # the axis of the face that sets `near`; -1 where none does
    exit_axis: Any  # the axis of the face that sets `far`


@triton.jit
def get_pixel_indices(rays: RayInputs, TILE: constexpr) -> PixelIndices:
    image, position, exists = get_tile_indices(GridShape(1, rays.height, rays.width), TILE)
    return PixelIndices(image // rays.views, image % rays.views, position[0], position[1], exists)


@triton.jit
def get_ray_index(rays: RayInputs, pixels: PixelIndices) -> tensor:
    return ((pixels.scene * rays.views + pixels.view) * rays.height + pixels.v) * rays.width + pixels.u


@triton.jit
def _load_ray(rays: RayInputs, pixels: PixelIndices) -> tl.tuple:
    """Return the origins and the unnormalized directions, in the input dtype."""
    if rays.poses is not None:
        camera = pixels.scene * rays.views + pixels.view
        pose = rays.poses + camera * 16
        matrix = multiply_by_inverse(load_matrix(pose, 4), load_matrix(rays.intrinsics + camera * 9, 3))
        origin, direction = load3(pose + 3, 4), apply_matrix(matrix, (pixels.u, pixels.v, 1.0))
    else:
        ray = (pixels.scene * rays.width + tl.where(pixels.exists, pixels.u, 0)) * 3
        origin, direction = load3(rays.origins + ray, 1), load3(rays.directions + ray, 1)
    return origin, direction


@triton.jit
def intersect_box(
    rays: RayInputs, pixels: PixelIndices, box: Box, samples: tensor, step: tensor, start: tensor, end: tensor
) -> RayPath:
    """Clip the rays to `box` and to the distances [start, end]. If `step` is None, take `samples` equal steps."""
    origin, raw_direction = _load_ray(rays, pixels)
    inverse_length = 1 / tl.maximum(tl.sqrt(dot3(raw_direction, raw_direction)), 1e-30)
    direction, exists = scale3(raw_direction, inverse_length), pixels.exists
    low = cast3_fp32(subtract3(box.low, origin))
    high = cast3_fp32(subtract3(box.high, origin))
    cell = cast3_fp32(box.cell)
    d, zero = cast3_fp32(direction), tl.full(exists.shape, 0.0, tl.float32)
    near, far = zero, zero + INFINITY
    entry_axis = tl.full(exists.shape, -1, tl.int32)
    exit_axis = entry_axis
    for axis in tl.static_range(3):
        a, b = low[axis] / d[axis], high[axis] / d[axis]
        is_parallel = d[axis] == 0
        exists &= tl.where(is_parallel, (low[axis] <= zero) & (high[axis] >= zero), (a == a) & (b == b))
        is_entry, is_exit = ~is_parallel & (tl.minimum(a, b) > near), ~is_parallel & (tl.maximum(a, b) < far)
        near = tl.where(is_parallel, near, tl.maximum(near, tl.minimum(a, b)))
        far = tl.where(is_parallel, far, tl.minimum(far, tl.maximum(a, b)))
        entry_axis, exit_axis = tl.where(is_entry, axis, entry_axis), tl.where(is_exit, axis, exit_axis)
    hit = exists & (far < INFINITY)
    if start is not None:
        hit &= (zero + start < INFINITY) & (zero + end > 0)  # also false if either is NaN
        entry_axis, exit_axis = tl.where(near < start, -1, entry_axis), tl.where(far > end, -1, exit_axis)
        near, far = tl.maximum(near, start), tl.minimum(far, end)
    hit &= far > near
    step_length = tl.where(hit, (far - near) / samples if step is None else step, 0.0)
    near, far = tl.where(hit, near, 0.0), tl.where(hit, far, 0.0)
    entry = mask3(offset_to_grid(fma3(scale3(low, -1.0), d, near), cell), hit)
    stride = mask3(divide3(scale3(d, step_length), cell), hit)
    return RayPath(origin, direction, inverse_length, hit, near, far, step_length, entry, stride, entry_axis, exit_axis)


@triton.jit
def get_channel_pointers(field: tensor, rays: RayInputs, pixels: PixelIndices, CHANNELS: constexpr) -> tl.tuple:
    """Return the pointers to channel 0 of the contiguous `field`, and the channel stride."""
    if rays.poses is not None:
        stride = rays.height * rays.width
        index = (pixels.scene * rays.views + pixels.view) * CHANNELS * stride + (pixels.v * rays.width + pixels.u)
    else:
        index, stride = (pixels.scene * rays.width + pixels.u) * CHANNELS, 1
    return field + index, stride


@triton.jit
def store_field(field: tensor, values: tl.tuple, rays: RayInputs, pixels: PixelIndices) -> None:
    """Store `values` to the contiguous `field`: [B,V,C,h,w] for cameras, [B,N,C] for ray batches."""
    pointers, stride = get_channel_pointers(field, rays, pixels, len(values))
    for c in tl.static_range(len(values)):
        tl.store(pointers, values[c], mask=pixels.exists)
        pointers += stride


@triton.jit
def get_pixel_pointers(field: StridedTensor, pixels: PixelIndices) -> tl.tuple:
    """Return the pointers to channel 0 of the strided `field`, and the channel stride."""
    scene_stride, view_stride, channel_stride, row_stride, column_stride = field.strides
    pointer = field.pointer + pixels.scene * scene_stride + pixels.view * view_stride
    return pointer + (pixels.v.to(tl.int64) * row_stride + pixels.u.to(tl.int64) * column_stride), channel_stride


@triton.jit
def load_field(field: StridedTensor, pixels: PixelIndices, mask: tensor, CHANNELS: constexpr) -> tl.tuple:
    pointer, channel_stride = get_pixel_pointers(field, pixels)
    values = ()
    for _ in tl.static_range(CHANNELS):
        values += (tl.load(pointer, mask=mask, other=0.0).to(tl.float32),)
        pointer += channel_stride
    return values


# Geometry outputs and their gradients, shared by both renderers.


MAX_OPTICAL_DEPTH = constexpr(30.0)  # beyond this optical depth, a sample's weight is below 1e-13


class RenderOutputs(NamedTuple):
    rgb: Any
    depth: Any
    normal: Any
    point: Any
    visibility: Any
    risk: Any
    distortion: Any


class RaySums(NamedTuple):
    optical_depth: Any  # accumulated over the whole ray
    steps: Any  # the sum of weight times distance from the entry point, in steps
    normal: Any  # the sum of weight times normal


@triton.jit
def load_density_scale(scale: tensor, scales: tensor, scene: tensor) -> tensor:
    return scale if scales is None else tl.load(scales + scene).to(tl.float32)


@triton.jit
def compute_expected_depth(path: RayPath, sums: RaySums) -> tensor:
    opacity = -expm1(-sums.optical_depth)
    return (path.near * opacity + path.step * sums.steps) / tl.maximum(opacity, 1e-6)


@triton.jit
def store_geometry(
    outputs: RenderOutputs, rays: RayInputs, pixels: PixelIndices, path: RayPath, sums: RaySums, max_support: tensor
) -> None:
    """Store every requested output except rgb and distortion. `max_support` is the maximum along the ray."""
    depth = compute_expected_depth(path, sums)
    if outputs.depth is not None:
        store_field(outputs.depth, (depth,), rays, pixels)
    if outputs.normal is not None:
        normal = scale3(sums.normal, tl.rsqrt(tl.maximum(dot3(sums.normal, sums.normal), 1e-12)))
        store_field(outputs.normal, normal, rays, pixels)
    if outputs.point is not None:
        store_field(outputs.point, fma3(path.origin, path.direction, depth), rays, pixels)
    if outputs.visibility is not None:
        store_field(outputs.visibility, (-expm1(-sums.optical_depth),), rays, pixels)
    if outputs.risk is not None:
        store_field(
            outputs.risk, (tl.where(path.hit, tl.where(max_support > 1, 0.0, 1 - max_support), 1.0),), rays, pixels
        )


@triton.jit
def load_geometry_gradients(grads: RenderOutputs, pixels: PixelIndices, path: RayPath, sums: RaySums) -> tl.tuple:
    """Return grad_normal, grad_depth, grad_opacity, and t - depth at the entry point.

    The gradient of a sample's weight is dL/dw = grad_normal . n + grad_depth (t - depth) + grad_opacity.
    """
    zero = tl.full(path.hit.shape, 0.0, tl.float32)
    grad_normal, grad_depth, grad_opacity = (zero, zero, zero), zero, zero
    if grads.visibility is not None:
        grad_opacity += load_field(grads.visibility, pixels, path.hit, 1)[0]
    if grads.depth is not None:
        grad_depth += load_field(grads.depth, pixels, path.hit, 1)[0]
    if grads.point is not None:
        grad_along_ray = dot3(load_field(grads.point, pixels, path.hit, 3), cast3_fp32(path.direction))
        grad_depth += tl.where(path.hit, grad_along_ray, 0.0)
    if grads.normal is not None:
        grad, squared_norm = load_field(grads.normal, pixels, path.hit, 3), dot3(sums.normal, sums.normal)
        grad_tangential = fma3(
            grad, sums.normal, -tl.where(squared_norm > 1e-12, dot3(grad, sums.normal) / squared_norm, 0.0)
        )
        grad_normal = scale3(grad_tangential, tl.rsqrt(tl.maximum(squared_norm, 1e-12)))
    opacity = -expm1(-sums.optical_depth)
    entry_offset = tl.where(opacity > 1e-6, -path.step * sums.steps / opacity, path.near)
    return grad_normal, grad_depth / tl.maximum(opacity, 1e-6), grad_opacity, entry_offset
