"""Output buffers and packed input volumes shared by the two renderers."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .device.grid import GridShape, compute_cell_aspect, count_cells, get_grid_extent, get_linear_indices, load_box
from .device.math import as_mask, cast3_fp32, clamp_infinite_logit, dot3, scale3, softplus
from .device.memory import StridedTensor, gather_channels, load4, scatter_channels, store4, zeros4
from .device.rays import RenderOutputs
from .runtime import launch
from .runtime.launch import TEXEL_CONFIG, kernel


def allocate_render_outputs(inputs: Any, color_channels: int, origins: Tensor | None = None) -> RenderOutputs:
    """Allocate the outputs that `inputs` requests: [B,V,C,h,w] if `origins` is None, and [B,N,C] otherwise."""
    logits, (views, height, width), buffers = inputs.logits, inputs.size, []
    leading_shape, trailing_shape = (
        ((len(logits), views), (height, width)) if origins is None else ((len(logits), width), ())
    )
    for channels, is_requested in zip((color_channels, 1, 3, 3, 1, 1, 1), inputs.output_mask, strict=True):
        buffers.append(
            logits.new_empty(*leading_shape, channels, *trailing_shape, dtype=torch.float32) if is_requested else None
        )
    outputs = RenderOutputs._make(buffers)
    if outputs.point is not None and torch.float64 in (
        inputs.bounds.dtype,
        (inputs.poses if origins is None else origins).dtype,
    ):
        return outputs._replace(point=torch.empty_like(outputs.point, dtype=torch.float64))
    return outputs


def _as_strided_image(field: Tensor | None) -> StridedTensor | None:
    if field is None:
        return None
    strides = field.stride()
    return StridedTensor(field, strides if len(strides) == 5 else (strides[0], 0, strides[2], 0, strides[1]))


def as_strided_gradients(grad_outputs: Sequence[Tensor | None]) -> RenderOutputs:
    """Wrap the gradients of the `RenderOutputs` with strides for (scene, view, channel, row, column)."""
    return RenderOutputs._make(map(_as_strided_image, grad_outputs[: len(RenderOutputs._fields)]))


# Packing of volumes into texels, and its backward pass.
#
# Each scene stores its geometry texels (logit, normal), followed by its colour texels (r, g, b, support).


class PackedVolumes(NamedTuple):
    texels: Any
    bounds: Any
    shape: GridShape
    color_cells: Any  # 0 if no colour is packed


@triton.jit
def _get_axis_position(cell: tensor, shape: GridShape, AXIS: constexpr) -> tl.tuple:
    """Return the index of `cell` along `AXIS` (x, y or z), and the size and stride of that axis."""
    sizes, stride = get_grid_extent(shape), 1
    for inner in tl.static_range(AXIS):
        stride *= sizes[inner]
    return cell // stride % sizes[AXIS], sizes[AXIS], stride


@triton.jit
def _get_difference_weight(position: tensor, size: tensor) -> tensor:
    """Return the finite-difference weight: 1/2 (central) in the interior, and 1 (one-sided) on the faces."""
    return tl.where((position > 0) & (position < size - 1), 0.5, 1.0)


@triton.jit
def _load_logits(pointers: tensor, mask: tensor) -> tensor:
    return clamp_infinite_logit(tl.load(pointers, mask=mask, other=0.0).to(tl.float32))


@kernel()
def _pack_volumes_kernel(
    packed: PackedVolumes,
    logits: tensor,
    color: tensor,
    support: tensor,
    factors: tensor,
    NORMAL: constexpr,
    LANES: constexpr,
) -> None:
    shape, color_cells, cells = packed.shape, packed.color_cells, count_cells(packed.shape)
    scene, cell, _ = get_linear_indices(tl.maximum(cells, color_cells), LANES)
    texels = packed.texels + scene * (cells + color_cells) * 4
    logit_pointers = logits + scene * cells + cell
    exists = cell < cells
    x, y, z, _ = zeros4(cell)
    if NORMAL:
        aspect, density_gradient = cast3_fp32(compute_cell_aspect(load_box(packed.bounds, scene, shape).cell)), ()
        for axis in tl.static_range(3):
            position, size, stride = _get_axis_position(cell, shape, axis)
            next_logit = _load_logits(logit_pointers + tl.where(position < size - 1, stride, 0), exists)
            previous_logit = _load_logits(logit_pointers - tl.where(position > 0, stride, 0), exists)
            difference = tl.where(next_logit == previous_logit, 0.0, softplus(next_logit) - softplus(previous_logit))
            density_gradient += (difference * _get_difference_weight(position, size) / aspect[axis],)
        factor = -tl.rsqrt(dot3(density_gradient, density_gradient) + 1e-8)
        x, y, z = scale3(density_gradient, factor)
        if factors is not None:
            tl.store(factors + scene * cells + cell, factor, mask=exists)
    store4(texels, cell, (_load_logits(logit_pointers, exists), x, y, z), exists)
    if color is not None:
        r, g, b, cell_support = gather_channels(
            color + scene * 3 * color_cells + cell, color_cells, 3, cell < color_cells
        )
        if support is not None:
            cell_support = tl.load(support + scene * cells + cell, mask=exists, other=0.0).to(tl.float32)
        store4(texels, cells + cell, (r, g, b, cell_support), cell < color_cells)


@triton.jit
def _backpropagate_normal(
    sums: tensor, texels: tensor, factors: tensor, cell: tensor, mask: tensor, AXIS: constexpr
) -> tensor:
    """Backpropagate the gradient of a cell's normal to component `AXIS` of its density gradient."""
    _, grad_x, grad_y, grad_z = load4(sums, cell, mask)
    _, x, y, z = load4(texels, cell, mask)
    grad, normal = (grad_x, grad_y, grad_z), (x, y, z)
    return (grad[AXIS] - normal[AXIS] * dot3(grad, normal)) * tl.load(factors + cell, mask=mask, other=0.0)


@kernel()
def _unpack_gradients_kernel(
    packed: PackedVolumes,
    sums: tensor,
    logits: tensor,
    factors: tensor,
    grad_logits: tensor,
    grad_color: tensor,
    LANES: constexpr,
) -> None:
    shape, color_cells, cells = packed.shape, packed.color_cells, count_cells(packed.shape)
    scene, cell, _ = get_linear_indices(tl.maximum(cells, color_cells), LANES)
    texels, exists = packed.texels + scene * (cells + color_cells) * 4, cell < cells
    sums += scene * (cells + color_cells) * 4
    if grad_logits is not None:
        total, logit = load4(sums, cell, exists)[0], tl.load(logits + scene * cells + cell, mask=exists).to(tl.float32)
        if factors is not None:
            aspect = cast3_fp32(compute_cell_aspect(load_box(packed.bounds, scene, shape).cell))
            sigmoid = 1 / (1 + tl.exp(-logit))
            for axis in tl.static_range(3):
                position, size, stride = _get_axis_position(cell, shape, axis)
                for side in tl.static_range(-1, 2, 2):
                    # This cell enters its neighbour's finite difference or, on a face, its own with the opposite sign.
                    has_neighbour = (position + side >= 0) & (position + side < size)
                    step, mask = tl.where(has_neighbour, side, 0), exists & as_mask(size > 1)
                    grad = _backpropagate_normal(
                        sums, texels, factors + scene * cells, cell + step * stride, mask, axis
                    )
                    weight = _get_difference_weight(position + step, size) * tl.where(has_neighbour, -side, side)
                    total += grad * weight * sigmoid / aspect[axis]
        tl.store(grad_logits + scene * cells + cell, tl.where(tl.abs(logit) == float("inf"), 0.0, total), mask=exists)
    if grad_color is not None:
        texel = load4(sums, cells + cell, cell < color_cells)
        scatter_channels(grad_color + scene * 3 * color_cells + cell, color_cells, 3, texel, cell < color_cells)


def _plan_launch(packed: PackedVolumes) -> tuple[int, int]:
    """Return the program count and the block size."""
    batch, texel_count, _ = packed.texels.shape
    max_cell_count = max(texel_count - packed.color_cells, packed.color_cells)
    block_size = launch.get_block_size(TEXEL_CONFIG, max_cell_count)
    return batch * launch.cdiv(max_cell_count, block_size), block_size


def pack_volumes(
    packed: PackedVolumes,
    logits: Tensor,
    color: Tensor | None,
    support: Tensor | None,
    factors: Tensor | None,
    with_normals: bool,
) -> None:
    """Fill `packed.texels` from contiguous volumes, and `factors` with the normals' normalization factors."""
    program_count, block_size = _plan_launch(packed)
    _pack_volumes_kernel(TEXEL_CONFIG, program_count, packed, logits, color, support, factors, with_normals, block_size)


def unpack_volume_gradients(
    packed: PackedVolumes,
    sums: Tensor,
    logits: Tensor,
    factors: Tensor | None,
    grad_logits: Tensor | None,
    grad_color: Tensor | None,
) -> None:
    """Backpropagate the texel gradients `sums` through `pack_volumes` into `grad_logits` and `grad_color`."""
    program_count, block_size = _plan_launch(packed)
    _unpack_gradients_kernel(
        TEXEL_CONFIG, program_count, packed, sums, logits, factors, grad_logits, grad_color, block_size
    )
