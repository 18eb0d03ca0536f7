"""`sample_grid` and `splat` on a CPU in eager mode, with explicit first derivatives.

The two operators are adjoint, so one gather, one scatter and one point gradient serve both passes of both. The cells
are located in NumPy, whose calls and comparisons cost a fraction of PyTorch's. The reference computes everything else:
results that are not finite, higher derivatives and batched gradients.
"""

import functools
import math
from collections.abc import Callable, Iterator
from itertools import compress, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..chunking import get_chunk_length
from ..geometry.grid import GridShape
from ..precision import get_compute_dtype, upcast
from .cpu_fast_paths import is_plain_cpu, make_contiguous

# The channel counts from which whole cells are read and written, instead of one channel at a time.
MIN_GATHER_ROW_WIDTH, MIN_SCATTER_ROW_WIDTH = 8, 32
MIN_CHUNK_LENGTH = 256  # points per scene; shorter inner loops are not vectorized


class _Locations(NamedTuple):
    """The arguments that determine each point's cells and weights."""

    points: Tensor  # [B,N,3]
    valid: Tensor | None
    bounds: Tensor | None
    shape: GridShape
    nearest: bool
    align_corners: bool


class _Corners(NamedTuple):
    """The K = 1 or 8 cells around a chunk of n points. x varies fastest along K."""

    chunk: slice
    cells: np.ndarray  # [B,K,n], flat indices within a scene
    weights: np.ndarray  # [B,K,n]; 0 for a point that is invalid or outside the box
    axis_weights: np.ndarray  # [B,3,2,n], of the lower and the upper cell along x, y and z
    slopes: np.ndarray  # [B,3,n], the derivative of each upper weight with respect to the point


def sample_grid(
    volume: Tensor, points: Tensor, valid: Tensor | None, bounds: Tensor | None, *modes: bool, reference: Callable
) -> Tensor:
    """`reference.sample_grid.sample_grid`. `reference` computes it where the fast path does not apply."""

    def run_reference(volume: Tensor, points: Tensor) -> Tensor:
        return reference(volume, points, valid, bounds, *modes)

    _, _, depth, height, width = volume.shape
    locations = _Locations(points, valid, bounds, (depth, height, width), *modes)
    return _run_operator(volume, locations, False, run_reference)


def splat(
    points: Tensor,
    values: Tensor,
    valid: Tensor | None,
    bounds: Tensor | None,
    shape: GridShape,
    nearest: bool = False,
    align_corners: bool = False,
    *,
    reference: Callable,
) -> Tensor:
    """`reference.splat.splat`. `reference` computes it where the fast path does not apply."""

    def run_reference(values: Tensor, points: Tensor) -> Tensor:
        return reference(points, values, valid, bounds, shape, nearest, align_corners)

    return _run_operator(values, _Locations(points, valid, bounds, shape, nearest, align_corners), True, run_reference)


def _run_operator(data: Tensor, locations: _Locations, is_splat: bool, run_reference: Callable) -> Tensor:
    """Splat or sample `data`, which holds the values or the volume."""
    points = locations.points
    if is_plain_cpu(data, points) and data.numel() and points.numel():
        volume, values = (None, data) if is_splat else (data, None)
        results = _compute_passes(locations, volume, values, not is_splat, is_splat)
        if results is not None:
            if torch.is_grad_enabled() and (data.requires_grad or points.requires_grad):
                return _AttachGradient.apply(data, points, results, locations, is_splat, run_reference)
            return results[0]
    return run_reference(data, points)


class _AttachGradient(torch.autograd.Function):
    """Returns a precomputed result. It arrives in a list, because autograd forbids editing a returned input."""

    @staticmethod
    def forward(
        ctx: Any, data: Tensor, points: Tensor, results: list[Tensor], locations: _Locations, *others: Any
    ) -> Tensor:
        ctx.options, (ctx.is_splat, ctx.run_reference) = locations[3:], others
        ctx.save_for_backward(data, points, locations.valid, locations.bounds)
        return results[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        data, points, valid, bounds = ctx.saved_tensors
        needs_data, needs_points = needs_grad = ctx.needs_input_grad[:2]
        create_graph, grads = torch.is_grad_enabled(), None
        if not create_graph and is_plain_cpu(grad):
            locations = _Locations(points, valid, bounds, *ctx.options)
            if ctx.is_splat:
                grads = _compute_passes(locations, grad, data, needs_data, False, needs_points)
            else:
                grads = _compute_passes(locations, data, grad, False, needs_data, needs_points)
        if grads is None:
            with torch.enable_grad():
                inputs = data.view_as(data), points.view_as(points)  # so that neither gets a gradient through the other
                result, variables = ctx.run_reference(*inputs), list(compress(inputs, needs_grad))
                grads = list(torch.autograd.grad(result, variables, grad, create_graph=create_graph))
        return grads[0] if needs_data else None, grads[-1] if needs_points else None, None, None, None, None


def _compute_passes(
    locations: _Locations, volume: Any, values: Any, gathers: bool, scatters: bool, needs_point_gradient: bool = False
) -> list[Tensor] | None:
    """Run the requested passes, locating each point once.

    Args:
        volume: [B,C,D,H,W], or None if no pass reads it.
        values: [B,N,C], or None if no pass reads them.
        gathers: whether to return the samples of `volume`, [B,N,C].
        scatters: whether to return the splat of `values`, [B,C,D,H,W], which is channels last if `volume` is.
        needs_point_gradient: whether to return, last, the gradient [B,N,3] of sum(samples * `values`).

    Returns:
        The results, or None if one of them may be wrong because 0 * inf is NaN.
    """
    data, channels = (values, values.shape[2]) if volume is None else (volume, volume.shape[1])
    needs_slopes = needs_point_gradient and not locations.nearest
    source = _arrange_volume(volume.detach(), locations) if gathers or needs_slopes else None
    values = None if values is None else upcast(values.detach())
    if scatters:
        is_channels_last = volume is not None and volume.stride(1) == 1
        total = _allocate_planes(values, math.prod(locations.shape), is_channels_last)
    samples, point_gradients = [], []
    with np.errstate(all="ignore"):
        if scatters and not math.isfinite(values.sum()):
            return None
        for corners in _iterate_corners(locations, data, channels, needs_slopes):
            if gathers:
                samples.append(_gather(source, corners))
            if scatters:
                _scatter(total, values[:, corners.chunk], corners)
            if needs_slopes:
                point_gradients.append(_compute_point_gradient(source, values[:, corners.chunk], corners))
        arrays = [
            np.concatenate(parts, 1) if len(parts) > 1 else parts[0] for parts in (samples, point_gradients) if parts
        ]
        if not all([math.isfinite(array.sum()) for array in arrays]):
            return None
    results = [torch.from_numpy(arrays[0]).to(data.dtype)] if gathers else []
    if scatters:
        total = total if is_channels_last else make_contiguous(total)
        results.append(total.view(len(total), channels, *locations.shape).to(data.dtype))
    if needs_point_gradient:
        points = locations.points
        results.append(torch.from_numpy(arrays[-1]).to(points.dtype) if needs_slopes else torch.zeros_like(points))
    return results


@functools.lru_cache(maxsize=64)
def _get_grid_constants(shape: GridShape, dtype: np.dtype) -> tuple[np.ndarray, ...]:
    """Return the extent, the last cell and the last lower corner, each [3,1], and the corners' offsets [8,1]."""
    depth, height, width = shape
    extent = np.array([[width], [height], [depth]], dtype)
    x, y, z = [(0, stride * (size > 1)) for stride, size in ((1, width), (width, height), (width * height, depth))]
    return extent, extent - 1, np.maximum(extent - 2, 0), np.array([[sum(steps)] for steps in product(z, y, x)])


def _iterate_corners(locations: _Locations, data: Tensor, channels: int, needs_slopes: bool) -> Iterator[_Corners]:
    """Apply `locate_points` and `compute_trilinear_corners` to chunks of points, with the same rounding."""
    points, valid, bounds, (_, height, width), nearest, align_corners = locations
    positions = points.detach().to(get_compute_dtype(points, data)).numpy().transpose(0, 2, 1)
    dtype, margin = np.float64 if data.dtype == torch.float64 else np.float32, 0.0 if align_corners else 0.5
    extent = _get_grid_constants(tuple(locations.shape), positions.dtype)[0]
    _, last, last_lower, offsets = _get_grid_constants(tuple(locations.shape), dtype)
    low: Any
    high: Any
    if bounds is None:
        low, high, cell_size, shift = -margin, extent - (1 - margin), 1, 0.5 * nearest
    else:
        box = bounds.detach().numpy().transpose(1, 0, 2)[..., None]
        low, high = box.astype(np.result_type(box, positions))
        cell_size, shift = (high - low) / (extent - 1 if align_corners else extent), 0.5 * nearest - margin
    batch, _, point_count = positions.shape
    samples_per_point = batch * (1 if nearest else 4) * (min(channels, MIN_SCATTER_ROW_WIDTH) + 4)
    length = max(get_chunk_length(points, samples_per_point), MIN_CHUNK_LENGTH)

    for start in range(0, point_count, length):
        chunk = slice(start, start + length)
        coordinates = np.ascontiguousarray(positions[..., chunk])
        is_inside = ((coordinates >= low) & (coordinates <= high)).all(1, keepdims=True)
        if valid is not None:
            is_inside &= valid.numpy()[:, None, chunk]
        coordinates = (coordinates if bounds is None else (coordinates - low) / cell_size) + shift
        coordinates = (np.floor(coordinates) if nearest else coordinates).astype(dtype, copy=False)
        clamped = np.fmax(coordinates, 0)  # also maps NaN
        clamped = np.fmin(clamped, last)
        lower = clamped if nearest else np.minimum(np.floor(clamped), last_lower)
        indices = lower.astype(np.int32)
        cells = ((indices[:, 2:] * height + indices[:, 1:2]) * width + indices[:, :1]).astype(np.int64)
        weights = axis_weights = slopes = is_inside.astype(dtype)
        if not nearest:
            if needs_slopes:
                slopes = ((coordinates >= 0) & (coordinates < last) & is_inside) / np.asarray(cell_size, dtype)
            axis_weights = np.empty((batch, 3, 2, cells.shape[-1]), dtype)
            lower_weights, upper_weights = axis_weights[:, :, 0], axis_weights[:, :, 1]
            np.subtract(clamped, lower, out=upper_weights)  # not nested: mypy takes minutes on nested ufuncs
            np.subtract(1, upper_weights, out=lower_weights)
            for axis in 2, 1, 0:
                weights = (weights[:, :, None] * axis_weights[:, axis, None]).reshape(batch, -1, cells.shape[-1])
            cells = cells + offsets
        yield _Corners(chunk, cells, weights, axis_weights, slopes)


def _arrange_volume(volume: Tensor, locations: _Locations) -> Tensor:
    """Return `volume` as rows [B*D*H*W,C], or as planes [B,C,D*H*W] if reading single channels costs less."""
    planes = volume.flatten(2)
    if planes.shape[1] >= MIN_GATHER_ROW_WIDTH and (
        planes.stride(1) == 1 or 8 * locations.points.shape[1] >= planes.shape[2]
    ):
        return upcast(make_contiguous(planes.mT)).flatten(0, 1)
    return planes


def _allocate_planes(values: Tensor, cell_count: int, is_channels_last: bool) -> Tensor:
    """Return zeros [B,C,D*H*W] in the layout in which `values` [B,N,C] are fastest to accumulate and return."""
    batch, point_count, channels = values.shape
    if is_channels_last or (channels >= MIN_SCATTER_ROW_WIDTH and 8 * point_count >= cell_count):
        return values.new_zeros(batch, cell_count, channels).mT
    return values.new_zeros(batch, channels, cell_count)


def _get_row_indices(corners: _Corners, row_count: int) -> Tensor:
    """Return the cells as indices [B,K,n] into the `row_count` rows of all scenes."""
    return torch.from_numpy(corners.cells + np.arange(0, row_count, row_count // len(corners.cells))[:, None, None])


def _get_plane_indices(corners: _Corners, planes: Tensor) -> Tensor:
    """Return the cells as indices [B,C,K*n] into `planes`."""
    return torch.from_numpy(corners.cells.reshape(len(corners.cells), 1, -1)).expand(-1, planes.shape[1], -1)


def _read_planes(planes: Tensor, corners: _Corners) -> np.ndarray:
    """Return the values [B,C,K,n] of `planes` at the corners."""
    values = upcast(planes.gather(2, _get_plane_indices(corners, planes))).numpy()
    return values.reshape(*values.shape[:2], *corners.cells.shape[1:])


def _make_planar(values: Tensor) -> np.ndarray:
    """Convert `values` [B,n,C] to a contiguous [B,C,1,n]."""
    return np.ascontiguousarray(values.numpy().transpose(0, 2, 1))[:, :, None]


def _interleave(planar: np.ndarray) -> np.ndarray:
    """Convert [B,C,n] to a contiguous [B,n,C]. One copy per channel avoids a short inner loop."""
    if 1 < planar.shape[1] < MIN_GATHER_ROW_WIDTH:
        return np.concatenate(planar.transpose(1, 0, 2)[..., None], -1)
    return np.ascontiguousarray(planar.transpose(0, 2, 1))


def _gather(source: Any, corners: _Corners) -> np.ndarray:
    """Interpolate the result of `_arrange_volume`. Returns [B,n,C]."""
    if source.ndim == 2:
        bags = _get_row_indices(corners, len(source)), torch.from_numpy(corners.weights)
        rows, weights = (make_contiguous(part.mT).flatten(0, 1) for part in bags)
        samples = functional.embedding_bag(rows, source, per_sample_weights=weights, mode="sum")
        return samples.numpy().reshape(len(corners.cells), -1, source.shape[1])
    terms = _read_planes(source, corners)
    terms *= corners.weights[:, None]
    while half := terms.shape[2] // 2:  # in a fixed order, so that the rounding does not depend on n
        terms = terms[:, :, :half] + terms[:, :, half:]
    return _interleave(terms[:, :, 0])


def _scatter(planes: Tensor, values: Tensor, corners: _Corners) -> None:
    """Add the adjoint of `_gather` for `values` [B,n,C] to `planes`."""
    batch, channels, _ = planes.shape
    if channels >= MIN_SCATTER_ROW_WIDTH and planes.stride(1) == 1:
        table = planes.mT.view(-1, channels)
        pairs = _get_row_indices(corners, len(table)).unbind(1), torch.from_numpy(corners.weights).unbind(1)
        for rows, weights in zip(*pairs, strict=True):
            table.index_add_(0, rows.flatten(), (weights[..., None] * values).flatten(0, 1))
    else:
        terms = (_make_planar(values) * corners.weights[:, None]).reshape(batch, channels, -1)
        planes.scatter_add_(2, _get_plane_indices(corners, planes), torch.from_numpy(terms))


def _compute_point_gradient(source: Any, values: Tensor, corners: _Corners) -> np.ndarray:
    """Return the gradient [B,n,3] of the sum of `_gather(source, corners)` times `values` [B,n,C]."""
    if source.ndim == 2:
        rows = [source.index_select(0, part.flatten()) for part in _get_row_indices(corners, len(source)).unbind(1)]
        products = torch.stack([part.view_as(values).mul_(values).sum(-1) for part in rows], 1).numpy()
    else:
        terms = _read_planes(source, corners)
        terms *= _make_planar(values)
        products = terms.sum(1)
    cube = products.reshape(len(products), 2, 2, 2, -1)  # [B,z,y,x,n]
    x, y, z = corners.axis_weights.transpose(1, 0, 2, 3)
    gradient = np.empty_like(corners.slopes)
    differences = cube[:, :, :, 1] - cube[:, :, :, 0], cube[:, :, 1] - cube[:, :, 0], cube[:, 1] - cube[:, 0]
    for axis, (difference, outer, inner) in enumerate(zip(differences, (z, z, y), (y, x, x), strict=True)):
        ((difference * inner[:, None]).sum(2) * outer).sum(1, out=gradient[:, axis])
    return _interleave(gradient * corners.slopes)
