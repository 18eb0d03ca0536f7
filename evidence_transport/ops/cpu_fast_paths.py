"""Equivalents of functions that on a CPU are slow, or whose rounding depends on an element's position in memory.

On other devices, and under `torch.compile`, each calls the function that it replaces.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn import functional

from .. import reference
from ..chunking import is_eager_cpu, is_functorch_active
from ..precision import promote_dtypes

HAS_GRID_SAMPLE_SECOND_DERIVATIVE = torch.__version__ >= "2.13"
MAX_UNROLLED_CHANNELS = 8  # up to here, a loop over channels is faster than broadcasting along so short a last axis
MIN_CHANNELS_LAST_WIDTH = 12  # the channel count from which copying whole cells is faster than copying channels


def is_plain_cpu(*tensors: Tensor) -> bool:
    """Return whether NumPy may read `tensors`: they are on a CPU, with no active tracer, transform or subclass."""
    if not is_eager_cpu(tensors[0]) or is_functorch_active() or torch.jit.is_tracing():
        return False
    return not torch._C._len_torch_dispatch_stack() and all(
        [type(t) in (Tensor, nn.Parameter) and not torch._C._functorch.is_legacy_batchedtensor(t) for t in tensors]
    )


def make_contiguous(tensor: Tensor) -> Tensor:
    """`tensor.contiguous()`, with `channel_shuffle` for a transposition of the last two axes, which is faster."""
    if tensor.ndim < 2 or tensor.is_contiguous() or not tensor.mT.is_contiguous() or not is_eager_cpu(tensor):
        return tensor.contiguous()
    if tensor.dtype == torch.int32:  # `channel_shuffle` is vectorized only for floats
        return make_contiguous(tensor.view(torch.float32)).view(torch.int32)
    pixels = tensor.mT.view(-1, 1, 1, tensor.shape[-2] * tensor.shape[-1]).permute(0, 3, 1, 2)
    return functional.channel_shuffle(pixels, tensor.shape[-1]).permute(0, 2, 3, 1).view(tensor.shape)


def take(values: Tensor, indices: Tensor) -> Tensor:
    """`torch.take` through `index_select`, which is several times faster."""
    return values.flatten().index_select(0, indices.flatten()).view(indices.shape)


def where(condition: Tensor, values: Tensor, other: float) -> Tensor:
    """`torch.where` for `values` of the result's shape. It is not vectorized, so an all-true `condition` skips it."""
    if is_eager_cpu(values) and not is_functorch_active() and condition.all():
        return values
    return torch.where(condition, values, other)


def nan_to_num(values: Tensor, nan: float, posinf: float, neginf: float) -> Tensor:
    """`torch.nan_to_num`, which is skipped in both passes if all `values` are finite."""
    if is_eager_cpu(values) and not is_functorch_active() and values.detach().sum().isfinite():
        return values
    return torch.nan_to_num(values, nan, posinf, neginf)


def sum_weighted_corners(weights: Tensor, values: Tensor) -> Tensor:
    """`reference.sample_grid.sum_weighted_corners`, without its masking if all `values` are finite."""
    if is_eager_cpu(values) and not is_functorch_active() and values.detach().sum().isfinite():
        return sum_sequentially(weights * values, 0)
    return sum_sequentially(reference.sample_grid.apply_weights(weights, values), 0)


def grid_sample(maps: Tensor, grid: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
    """Bilinear `torch.nn.functional.grid_sample`, vectorized over the channels of channels-last `maps`."""
    # PyTorch has no forward mode for the grid, and torch 2.11 cannot batch a backward pass for the grid alone.
    if is_functorch_active() and (grid.requires_grad or forward_ad.unpack_dual(grid).tangent is not None):
        return _gather_corners(maps, grid, padding_mode, align_corners)
    # With few channels, the 2D kernels of PyTorch are faster. They have no forward mode.
    prefers_native = maps.ndim == 4 and maps.shape[1] < MIN_CHANNELS_LAST_WIDTH and not is_functorch_active()
    if not grid.requires_grad and is_eager_cpu(maps) and grid.numel() and not prefers_native:
        return _GridSample.apply(maps, grid, padding_mode, align_corners)
    if HAS_GRID_SAMPLE_SECOND_DERIVATIVE or torch.compiler.is_compiling() or is_functorch_active():
        return functional.grid_sample(maps, grid, padding_mode=padding_mode, align_corners=align_corners)
    return _TwiceDifferentiableGridSample.apply(maps, grid, padding_mode, align_corners)


def vecdot(a: Tensor, b: Tensor, dim: int) -> Tensor:
    """`torch.linalg.vecdot` without autocast. It makes `dim` contiguous unless the last axis is long and unreduced."""
    if not is_eager_cpu(a):
        return (a * b).sum(dim)
    if a.stride(dim) == 1 or a.shape[-1] <= 4:
        return (a.movedim(dim, -1).contiguous() * b.movedim(dim, -1).contiguous()).sum(-1)
    # The gradient of `b` is then summed over the axes after `dim` and before it separately, which is faster.
    return (a * b.expand(*a.shape[:dim], *b.shape[dim:])).sum(dim)


def sum_sequentially(terms: Tensor, dim: int) -> Tensor:
    """`terms.sum(dim)`, with a rounding that does not depend on trailing zeros or on the other rows."""
    if not is_eager_cpu(terms) or terms.shape[dim] <= 1:
        return terms.sum(dim)
    is_differentiated = terms.requires_grad or is_functorch_active()
    return _SequentialSum.apply(terms, dim) if is_differentiated else _SequentialSum.forward(terms, dim)


def sum_weighted_rows(weights: Tensor, values: Tensor) -> Tensor:
    """Return the sum over S of `weights` [...,S] times `values` [...,S,C], in order and in one pass."""
    if not is_plain_cpu(weights, values) or not values.numel():
        return (weights[..., None] * values).sum(-2)
    if weights.dtype != values.dtype:
        dtype = promote_dtypes(weights, values)
        weights, values = weights.to(dtype), values.to(dtype)
    is_differentiated = torch.is_grad_enabled() and (weights.requires_grad or values.requires_grad)
    return _WeightedRowSum.apply(weights, values) if is_differentiated else _sum_bags(weights, values)


def softplus(x: Tensor) -> Tensor:
    """`functional.softplus`, with the same rounding for the last elements of a buffer as for the others."""
    return _Softplus.apply(x) if is_eager_cpu(x) else functional.softplus(x)


def sigmoid(x: Tensor) -> Tensor:
    """`torch.sigmoid`, with the same rounding for every element."""
    return (1 + x.clamp(min=-80).neg().exp()).reciprocal() if is_eager_cpu(x) else x.sigmoid()


def atan2(y: Tensor, x: Tensor) -> Tensor:
    """`torch.atan2` away from the origin, with the same rounding for every element."""
    if not is_eager_cpu(x):
        return torch.atan2(y, x)
    is_steep, signed_pi = y.abs() > x.abs(), torch.full_like(y, math.pi).copysign(y.detach())
    angle = (torch.where(is_steep, x, y) / torch.where(is_steep, y, x)).atan()
    return torch.where(is_steep, signed_pi / 2 - angle, torch.where(x < 0, signed_pi + angle, angle))


def scan_rays(samples: Tensor, rays: Tensor | None, product: bool, exclusive: bool) -> Tensor:
    """`reference.scan.scan_rays`, with packed rays scanned as padded dense rows in linear time."""
    if rays is None or not len(samples) or not is_eager_cpu(samples) or is_functorch_active():
        return reference.scan.scan_rays(samples, rays, product, exclusive)
    return _apply_to_padded_rows(lambda rows: reference.scan.scan_rays(rows, None, product, exclusive), samples, rays)


def sum_along_rays(weights: Tensor, rays: Tensor | None, values: Tensor | None = None) -> Tensor:
    """`reference.scan.sum_along_rays`, with `sum_sequentially`, `sum_weighted_rows` and contiguous channels."""
    if rays is None:
        return sum_sequentially(weights, -1) if values is None else sum_weighted_rows(weights, values)
    return reference.scan.sum_along_rays(weights, rays, None if values is None else make_contiguous(values.T).T)


def _apply_to_padded_rows(function: Callable[[Tensor], Tensor], samples: Tensor, rays: Tensor) -> Tensor:
    """Apply a row-wise `function` to packed `samples`. Each ray is padded with ones to the next power of two."""
    first, count = rays.long().unbind(-1)
    widths, order = (2 ** count.double().log2().ceil()).long().sort()
    padded_first = torch.empty_like(first).scatter_(0, order, widths.cumsum(0) - widths)
    indices = torch.arange(len(samples), device=first.device) + (padded_first - first).repeat_interleave(count)
    widths, heights = widths.unique_consecutive(return_counts=True)
    sizes = (widths * heights).tolist()
    blocks = samples.new_ones(sum(sizes)).scatter(0, indices, samples).split(sizes)
    rows = [function(block.view(height, -1)) for block, height in zip(blocks, heights.tolist(), strict=True)]
    return torch.cat([block.flatten() for block in rows]).gather(0, indices)


def _sum_bags(weights: Tensor, values: Tensor) -> Tensor:
    """`sum_weighted_rows` as `embedding_bag`, in which each row of `weights` is a bag of consecutive indices."""
    count, channels = weights.numel(), values.shape[-1]
    options: dict[str, Any] = {"dtype": torch.int32 if count < 2**31 else torch.int64, "device": "cpu"}
    indices, offsets = torch.arange(count, **options), torch.arange(0, count, weights.shape[-1], **options)
    table, factors = values.detach().reshape(count, channels), make_contiguous(weights.detach()).view(count)
    sums = torch.embedding_bag(table.contiguous(), indices, offsets, per_sample_weights=factors)[0]
    return sums if weights.ndim == 2 else sums.view(*weights.shape[:-1], channels).detach()


class _WeightedRowSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, values: Tensor) -> Tensor:
        ctx.save_for_backward(weights, values)
        return _sum_bags(weights, values)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        (weights, values), grad = ctx.saved_tensors, grad_output.unsqueeze(-2)
        is_unrolled, grad_weights, grad_values = values.shape[-1] <= MAX_UNROLLED_CHANNELS, None, None
        if ctx.needs_input_grad[0]:
            if is_unrolled:
                grad_weights = functools.reduce(torch.add, map(torch.mul, values.unbind(-1), grad.unbind(-1)))
            else:
                grad_weights = (values * grad).sum(-1)
        if ctx.needs_input_grad[1]:
            if is_unrolled and not torch.is_grad_enabled() and is_plain_cpu(grad):
                grad_values, weights = values.new_empty(values.shape), make_contiguous(weights)
                for channel, grad_channel in zip(grad_values.unbind(-1), grad.unbind(-1), strict=True):
                    torch.mul(weights, grad_channel, out=channel)
            else:
                grad_values = weights[..., None] * grad
        return grad_weights, grad_values


class _SequentialSum(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(terms: Tensor, dim: int) -> Tensor:
        if dim == -1:
            return terms.cumsum(-1)[..., -1].clone()
        first, second, *others = terms.unbind(dim)
        return functools.reduce(Tensor.add_, others, first + second)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, int], output: Tensor) -> None:
        ctx.shape, ctx.dim = inputs[0].shape, inputs[1]

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        return grad_output.unsqueeze(ctx.dim).expand(ctx.shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        return tangent.sum(ctx.dim)


class _Softplus(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return torch.maximum(x.clamp(max=40).exp_().log1p_(), x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        ctx.save_for_backward(*inputs)
        ctx.save_for_forward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Tensor:
        return grad_output * ctx.saved_tensors[0].sigmoid()

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor) -> Tensor:
        return tangent * ctx.saved_tensors[0].sigmoid()


def compute_corners(grid: Tensor, shape: torch.Size, padding_mode: str, align_corners: bool) -> tuple[Tensor, Tensor]:
    """Return the flat indices and the weights of the cells around each position of `grid`, each [corners,B*N]."""
    index_dtype = torch.int32 if len(grid) * shape.numel() < 2**31 else torch.int64
    base_index = torch.arange(len(grid), dtype=index_dtype, device=grid.device)[:, None] * shape.numel()
    axis_weights, offsets, stride = [], [0], 1
    for position, size in zip(grid.flatten(1, -2).unbind(-1), reversed(shape), strict=True):
        x = position.mul((size - align_corners) / 2).add_((size - 1) / 2).nan_to_num_(0)
        low = x.detach().clamp(0, max(size - 2, 0)).floor_()
        if padding_mode == "border":
            upper = x.clamp_(0, size - 1).sub_(low)
            axis_weights.append(torch.stack([1 - upper, upper]))
        else:
            distances = torch.stack([x - low, x - low - 1 if size > 1 else torch.ones_like(x)])
            axis_weights.append(1 - distances.abs_().clamp_(max=1))
        base_index = torch.add(base_index, low.to(index_dtype), alpha=stride)
        offsets, stride = offsets + [offset + stride * (size > 1) for offset in offsets], stride * size
    weights = functools.reduce(lambda inner, pair: (pair[:, None] * inner).flatten(0, 1), axis_weights)
    return base_index.flatten() + torch.tensor(offsets, dtype=index_dtype, device=grid.device)[
        :, None
    ], weights.flatten(1)


def _gather_corners(maps: Tensor, grid: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
    """`grid_sample` by indexing, which autograd differentiates to any order."""
    cells, weights = compute_corners(grid, maps.shape[2:], padding_mode, align_corners)
    rows = (maps.movedim(1, -1).flatten(0, -2)[cells] * weights[..., None]).sum(0)
    return rows.view(*grid.shape[:-1], maps.shape[1]).movedim(-1, 1)


class _TwiceDifferentiableGridSample(torch.autograd.Function):
    """PyTorch's `grid_sample` kernels, except in a backward pass that is itself differentiated."""

    @staticmethod
    def forward(ctx: Any, maps: Tensor, grid: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
        ctx.save_for_backward(maps, grid)
        ctx.options = padding_mode, align_corners
        return functional.grid_sample(maps, grid, padding_mode=padding_mode, align_corners=align_corners)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (maps, grid), (padding_mode, align_corners) = ctx.saved_tensors, ctx.options
        needs_grad = ctx.needs_input_grad[:2]
        if torch.is_grad_enabled():
            maps, grid = maps.view_as(maps), grid.view_as(grid)  # so that neither gets a gradient through the other
            samples = _gather_corners(maps, grid, padding_mode, align_corners)
            inputs = list(itertools.compress((maps, grid), needs_grad))
            grads = iter(torch.autograd.grad(samples, inputs, grad_output, create_graph=True))
            return *[next(grads) if is_needed else None for is_needed in needs_grad], None, None
        function = getattr(torch.ops.aten, f"grid_sampler_{maps.ndim - 2}d_backward")
        modes = 0, ("zeros", "border").index(padding_mode)  # bilinear interpolation, and the padding
        return *function(grad_output, maps, grid, *modes, align_corners, needs_grad), None, None


class _GridSample(torch.autograd.Function):
    """`grid_sample` as `embedding_bag`: each sample is a weighted sum of rows of a channels-last table."""

    generate_vmap_rule = True

    @staticmethod
    def forward(maps: Tensor, grid: Tensor, padding_mode: str, align_corners: bool) -> Tensor:
        batch, channels = maps.shape[:2]
        cells, weights = (
            make_contiguous(part.T) for part in compute_corners(grid, maps.shape[2:], padding_mode, align_corners)
        )
        table = maps.movedim(1, -1).reshape(-1, channels)
        rows = functional.embedding_bag(cells, table, per_sample_weights=weights, mode="sum")
        samples = rows.view(batch, -1, channels).mT
        return (make_contiguous(samples) if channels < MIN_CHANNELS_LAST_WIDTH else samples).view(
            batch, channels, *grid.shape[1:-1]
        )

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        maps, grid, *ctx.options = inputs
        ctx.shape = maps.shape
        ctx.save_for_backward(grid)
        ctx.save_for_forward(grid)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        batch, channels, *shape = ctx.shape
        cells, weights = compute_corners(ctx.saved_tensors[0], ctx.shape[2:], *ctx.options)
        grads = grad_output.reshape(batch, channels, -1)
        if channels < MIN_CHANNELS_LAST_WIDTH:
            total = grads.new_zeros(channels, batch * math.prod(shape))
            grads = grads.transpose(0, 1).reshape(channels, -1)
            for cell, weight in zip(cells.long(), weights, strict=True):
                total.scatter_add_(1, cell.expand_as(grads), weight * grads)
            return total.view(channels, batch, *shape).transpose(0, 1), None, None, None
        grads, total = make_contiguous(grads.mT).view(-1, channels), grads.new_zeros(batch * math.prod(shape), channels)
        for cell, weight in zip(cells.long(), weights, strict=True):
            total.index_add_(0, cell, weight[:, None] * grads)
        return total.view(batch, *shape, channels).movedim(-1, 1), None, None, None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, *_: Any) -> Tensor:
        return _GridSample.apply(tangent, *ctx.saved_tensors, *ctx.options)
