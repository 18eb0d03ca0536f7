"""The gradients of one step of `refine` in four launches: the ray batch, the march, the loss, and the backward march.

`refinement.fitting.StageOptimizer` has the same step in PyTorch. Ray i of a batch belongs to pixel
(first + i stride) mod pixel_count, where pixel indices run through views, rows and columns.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from ..arguments import (
    JITTER_BITS,
    JITTER_STRIDE,
    GradientBuffers,
    LossWeights,
    PixelSequence,
    SamplingOptions,
    VoxelField,
)
from . import render_rays
from .device.math import PI, apply_matrix, atan2, dot3, load3, load_matrix, scale3
from .device.rays import RenderOutputs
from .runtime import launch
from .runtime.custom_op import as_strided_argument, run_on_device
from .runtime.launch import TEXEL_CONFIG, kernel

JITTER_PERIOD, JITTER_INCREMENT = constexpr(2**JITTER_BITS), constexpr(JITTER_STRIDE)


class TrainingViews(NamedTuple):
    """The training views. In a kernel, `images` and `alphas` are `StridedTensor`."""

    images: Any  # [V,3,h,w]
    alphas: Any  # [V,h,w], or None
    is_trained: Any  # contiguous bool [V,h,w]; false for masked pixels and validation pixels
    gains: Any  # [V,3], which divide the colors
    backdrop: Any  # [3], the color of pixels whose alpha is 0; None without `alphas`
    unprojection: Any  # [V,3,3], from (column, row, 1) to a world direction
    centers: Any  # [V,3]
    size: Any  # (h, w)


class DepthPrior(NamedTuple):
    """The initial state's maps, and the factor on the prior's weight, each contiguous [V,h,w] at its own `size`."""

    visibility: Any
    depth: Any
    weight: Any
    size: Any


class Background(NamedTuple):
    """Either a map with its size, or `pixel_colors`; the other fields are None."""

    colors: Any  # contiguous [3,h,w], equirectangular
    size: Any
    pixel_colors: Any  # contiguous [V,h,w,3], one for each pixel of the training views


class RayBatch(NamedTuple):
    origins: Any
    directions: Any  # zero for a ray that is not trained on, so that it misses the box
    jitter: Any


@triton.jit
def _locate_pixels(views: TrainingViews, sequence: PixelSequence, LANES: constexpr) -> tl.tuple:
    """Return this program's ray indices, which of them exist, and their (view, row, column)."""
    ray = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    height, width = views.size
    index = (sequence.first + ray * sequence.stride) % sequence.pixel_count
    return ray, ray < sequence.length, (index // width // height, index // width % height, index % width)


@triton.jit
def _load_intensity(pointer: tensor) -> tensor:
    value = tl.load(pointer).to(tl.float32)
    return tl.div_rn(value, 255.0) if pointer.dtype.element_ty == tl.uint8 else value


@triton.jit
def _load_alpha(views: TrainingViews, pixel: tl.tuple) -> tensor:
    if views.alphas is None:
        alpha = tl.full(pixel[0].shape, 1.0, tl.float32)
    else:
        alpha = _load_intensity(views.alphas.pointer + dot3(pixel, views.alphas.strides))
    return alpha


@kernel()
def _sample_rays_kernel(batch: RayBatch, views: TrainingViews, sequence: PixelSequence, LANES: constexpr) -> None:
    ray, exists, pixel = _locate_pixels(views, sequence, LANES)
    view, row, column = pixel
    is_trained = tl.load(views.is_trained + (view * views.size[0] + row) * views.size[1] + column) != 0
    direction = apply_matrix(
        load_matrix(views.unprojection + view * 9, 3), (column.to(tl.float32), row.to(tl.float32), 1.0)
    )
    direction = scale3(direction, tl.where(is_trained, 1 / tl.sqrt_rn(dot3(direction, direction)), 0.0))
    origin = load3(views.centers + view * 3, 1)
    for axis in tl.static_range(3):
        tl.store(batch.origins + ray * 3 + axis, origin[axis], mask=exists)
        tl.store(batch.directions + ray * 3 + axis, direction[axis], mask=exists)
    jitter = (sequence.jitter_offset + ray * JITTER_INCREMENT) % JITTER_PERIOD
    tl.store(batch.jitter + ray, jitter.to(tl.float32) * (1 / JITTER_PERIOD), mask=exists)


@triton.jit
def _sample_background(background: Background, direction: tl.tuple) -> tl.tuple:
    """Interpolate the map bilinearly, as `scene.rendering.sample_background` does."""
    height, width = background.size
    x, y, z = direction
    column = (atan2(x, z) / (2 * PI) + 0.5) * width + 0.5  # offset by 1, so that it is positive
    row = tl.clamp((atan2(y, tl.sqrt(x * x + z * z)) / PI + 0.5) * height - 0.5, 0.0, height - 1.0)
    right, top = column.to(tl.int32), row.to(tl.int32)
    column_weight, row_weight = column - right, row - top
    left, right, bottom = (right + width - 1) % width, right % width, tl.minimum(top + 1, height - 1)
    color = ()
    for channel in tl.static_range(3):
        upper, lower = background.colors + (channel * height + top) * width, (bottom - top) * width
        left_color = tl.load(upper + left) * (1 - row_weight) + tl.load(upper + lower + left) * row_weight
        right_color = tl.load(upper + right) * (1 - row_weight) + tl.load(upper + lower + right) * row_weight
        color += (left_color * (1 - column_weight) + right_color * column_weight,)
    return color


@kernel()
def _loss_gradient_kernel(
    fields: RenderOutputs,
    directions: tensor,
    views: TrainingViews,
    sequence: PixelSequence,
    prior: DepthPrior,
    background: Background,
    weights: LossWeights,
    LANES: constexpr,
) -> None:
    """Replace each rendered field by the loss's gradient with respect to it."""
    ray, exists, pixel = _locate_pixels(views, sequence, LANES)
    view, row, column = pixel
    ray = tl.minimum(ray, sequence.length - 1)
    visibility, depth = tl.load(fields.visibility + ray), tl.load(fields.depth + ray)
    alpha = _load_alpha(views, pixel)
    if background.pixel_colors is None:
        background_color = _sample_background(background, load3(directions + ray * 3, 1))
    else:
        background_color = load3(
            background.pixel_colors + ((view * views.size[0] + row) * views.size[1] + column) * 3, 1
        )

    view_stride, channel_stride, row_stride, column_stride = views.images.strides
    image = views.images.pointer + view * view_stride + row * row_stride + column * column_stride
    grad_visibility, errors = tl.full(ray.shape, 0.0, tl.float32), ()
    for channel in tl.static_range(3):
        target = _load_intensity(image) / tl.load(views.gains + view * 3 + channel)
        if views.backdrop is not None:
            target = tl.where(alpha == 0, tl.load(views.backdrop + channel), target)
        errors += (tl.load(fields.rgb + ray * 3 + channel) + (1 - visibility) * background_color[channel] - target,)
        grad_visibility -= errors[channel] * background_color[channel]
        image += channel_stride

    prior_row = (2 * row + 1) * prior.size[0] // (2 * views.size[0])
    prior_column = (2 * column + 1) * prior.size[1] // (2 * views.size[1])
    index = (view * prior.size[0] + prior_row) * prior.size[1] + prior_column
    was_opaque, prior_depth = tl.load(prior.visibility + index) > weights.opaque, tl.load(prior.depth + index)
    prior_scale = tl.load(prior.weight + index)
    grad_opacity = 2 * weights.opacity * (visibility - alpha)
    if views.alphas is None:
        grad_opacity *= tl.where(was_opaque, tl.minimum(prior_scale, 1.0), 0.0)
    grad_visibility += grad_opacity

    depth_unit = tl.maximum(prior_depth, weights.min_depth)
    shift = (depth - prior_depth) / depth_unit / weights.depth_prior_width
    has_prior = was_opaque & (alpha > weights.opaque) & (visibility > weights.opaque)
    prior_weight = tl.where(has_prior, weights.depth_prior * prior_scale, 0.0)

    tl.debug_barrier()  # lanes past the batch's end read its last ray
    for channel in tl.static_range(3):
        tl.store(fields.rgb + ray * 3 + channel, errors[channel], mask=exists)
    tl.store(fields.visibility + ray, grad_visibility, mask=exists)
    tl.store(fields.depth + ray, prior_weight * shift / tl.sqrt(1 + shift * shift) / depth_unit, mask=exists)
    tl.store(fields.distortion + ray, weights.distortion / tl.maximum(depth, weights.min_depth), mask=exists)


class GradientAccumulator:
    """Adds the gradients of a batch's loss to `gradient_buffers`. Its scratch buffers are allocated once.

    Args:
        gradient_buffers: for the logits and the color table of `field`.
        sampling: the renderer's options; its `jitter` is replaced by the batch's.
    """

    def __init__(
        self,
        field: VoxelField,
        gradient_buffers: GradientBuffers,
        sampling: SamplingOptions,
        views: TrainingViews,
        prior: DepthPrior,
        background: Background,
        weights: LossWeights,
        ray_count: int,
    ) -> None:
        self.batch = RayBatch(*(field.logits.new_empty(1, ray_count, *shape) for shape in ((3,), (3,), ())))
        rays, sampling = (None, None, *self.batch[:2]), sampling._replace(jitter=self.batch.jitter)
        self.inputs = render_rays.build_inputs(field, rays, (1, 1, ray_count), sampling)
        self.outputs = render_rays.allocate_ray_outputs(self.inputs, training=True)
        self.buffers = gradient_buffers
        self.gradients = render_rays.GradInputs._make((*gradient_buffers, None, None, None))
        self.views = TrainingViews._make((*map(as_strided_argument, views[:2]), *views[2:]))
        self.loss_arguments = prior, background, weights

    def add_gradients(self, sequence: PixelSequence) -> GradientBuffers:
        run_on_device(self._launch_kernels, self.inputs, sequence)
        return self.buffers

    def _launch_kernels(self, inputs: render_rays.Inputs, sequence: PixelSequence) -> None:
        lanes, outputs = launch.get_block_size(TEXEL_CONFIG, sequence.length), self.outputs
        programs = launch.cdiv(sequence.length, lanes)
        fields = RenderOutputs._make(outputs[: len(RenderOutputs._fields)])
        _sample_rays_kernel(TEXEL_CONFIG, programs, self.batch, self.views, sequence, lanes)
        render_rays.launch_ray_forward(inputs, outputs)
        arguments = fields, self.batch.directions, self.views, sequence, *self.loss_arguments
        _loss_gradient_kernel(TEXEL_CONFIG, programs, *arguments, lanes)
        render_rays.accumulate_gradients(inputs, outputs, outputs, self.gradients)
