"""Trilinear gather. A program holds a tile of points by channels, so a channels-last cell is one memory access."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .device.grid import (
    GridShape,
    PointCloud,
    SamplePoints,
    VolumeLayout,
    compute_position_gradient,
    find_neighbourhood,
    gather_trilinear,
    get_linear_indices,
    is_unclamped,
    locate_points,
    scatter_add_trilinear,
)
from .device.memory import Accumulator, StridedTensor
from .runtime import launch
from .runtime.buffers import (
    choose_read_layout,
    copy_accumulated_gradient,
    get_volume_layout,
    launch_accumulation,
    make_gradient_accumulator,
)
from .runtime.custom_op import BackwardSpec, CustomOperator, make_contiguous
from .runtime.launch import CELL_CONFIG, kernel


class Inputs(NamedTuple):
    volume: Tensor
    points: Tensor
    valid: Tensor | None
    bounds: Tensor | None  # None for points in grid coordinates
    nearest: bool
    align_corners: bool
    tangents: Tensor | None  # [B,N,3]; if set, the result is the directional derivative along them


class Outputs(NamedTuple):
    samples: Tensor


class GradInputs(NamedTuple):
    volume: Any
    points: Any


@triton.jit
def _locate_block(cloud: PointCloud, shape: GridShape, LAYOUT: constexpr, POINTS: constexpr) -> tl.tuple:
    """Return the point indices, in-bounds mask, `SamplePoints` and grid units per input unit (0 if clamped)."""
    scene, lane, exists = get_linear_indices(tl.cast(cloud.per_scene, tl.int64), POINTS)
    point = scene * cloud.per_scene + lane
    coordinates, is_valid, cell = locate_points(cloud, point, scene, exists, shape, LAYOUT.corners == 1)
    unclamped, axis_scales = is_unclamped(coordinates, shape), ()
    for axis in tl.static_range(3):
        axis_scales += (tl.where(is_valid & unclamped[axis], 1 / cell[axis], 0.0).to(tl.float32),)
    return point, exists, SamplePoints(scene, shape, find_neighbourhood(coordinates, shape), is_valid), axis_scales


@triton.jit
def _load_tangent(tangents: tensor, point: tensor, axis_scales: tl.tuple) -> tl.tuple:
    tangent = ()
    for axis in tl.static_range(3):
        tangent += (
            tl.load(tangents + point * 3 + axis, mask=axis_scales[axis] != 0, other=0.0).to(tl.float32)
            * axis_scales[axis],
        )
    return tangent


@kernel()
def _sample_forward_kernel(
    volume: tensor,
    cloud: PointCloud,
    tangents: tensor,
    shape: GridShape,
    out: tensor,
    LAYOUT: constexpr,
    POINTS: constexpr,
) -> None:
    point, exists, sample_points, axis_scales = _locate_block(cloud, shape, LAYOUT, POINTS)
    rows = gather_trilinear(
        volume, sample_points, None if tangents is None else _load_tangent(tangents, point, axis_scales), LAYOUT
    )
    channel = tl.arange(0, LAYOUT.width)[None, :]
    tl.store(out + point[:, None] * LAYOUT.channels + channel, rows, mask=exists[:, None] & (channel < LAYOUT.channels))


@kernel(specialize=["grad_samples"])
def _sample_backward_kernel(
    sums: Accumulator,
    volume: tensor,
    cloud: PointCloud,
    tangents: tensor,
    shape: GridShape,
    grad_samples: StridedTensor,
    grad_points: tensor,
    LAYOUT: constexpr,
    POINTS: constexpr,
) -> None:
    point, exists, sample_points, axis_scales = _locate_block(cloud, shape, LAYOUT, POINTS)
    channel = tl.arange(0, LAYOUT.width)[None, :]
    point_stride, channel_stride = grad_samples.strides
    pointers = grad_samples.pointer + point[:, None] * point_stride + channel.to(tl.int64) * channel_stride
    grad = tl.load(pointers, mask=sample_points.mask[:, None] & (channel < LAYOUT.channels), other=0.0).to(tl.float32)
    if sums is not None:
        scatter_add_trilinear(
            sums, sample_points, grad, None if tangents is None else _load_tangent(tangents, point, axis_scales), LAYOUT
        )
    if grad_points is not None:
        grad_coordinates = compute_position_gradient(
            volume,
            sample_points,
            grad,
            None if tangents is None else _load_tangent(tangents, point, axis_scales),
            LAYOUT,
        )
        for axis in tl.static_range(3):
            has_gradient = (axis_scales[axis] != 0) & (LAYOUT.corners > 1)
            tl.store(
                grad_points + point * 3 + axis,
                tl.where(has_gradient, grad_coordinates[axis] * axis_scales[axis], 0.0),
                mask=exists,
            )


def _plan_launch(inputs: Inputs) -> tuple[int, tuple[Any, ...], VolumeLayout, int]:
    """Return the program count, the kernels' leading arguments, the volume layout and the points per program."""
    batch, point_count, _ = inputs.points.shape
    volume, layout = get_volume_layout(inputs.volume, 1 if inputs.nearest else 8)
    margin = 0.0 if inputs.align_corners else 0.5
    cloud = PointCloud(
        inputs.points.contiguous(), make_contiguous(inputs.valid), make_contiguous(inputs.bounds), point_count, margin
    )
    points_per_program = max(launch.get_block_size(CELL_CONFIG, point_count * layout.width) // layout.width, 1)
    common_arguments = volume, cloud, make_contiguous(inputs.tangents), GridShape(*volume.shape[2:])
    return batch * launch.cdiv(point_count, points_per_program), common_arguments, layout, points_per_program


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    batch, count, _ = inputs.points.shape
    return Outputs(inputs.volume.new_empty(batch, count, inputs.volume.shape[1]))


def _launch_forward(inputs: Inputs, outputs: Outputs) -> None:
    programs, common_arguments, layout, points_per_program = _plan_launch(inputs)
    _sample_forward_kernel(CELL_CONFIG, programs, *common_arguments, outputs.samples, layout, points_per_program)


def _launch_backward(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    programs, common_arguments, layout, points_per_program = _plan_launch(inputs)
    sums, rows = make_gradient_accumulator(grad_inputs.volume), grad_outputs.samples.flatten(0, 1)
    arguments = *common_arguments, StridedTensor(rows, rows.stride()), grad_inputs.points, layout, points_per_program
    launch_accumulation([sums], 8 * inputs.points.shape[1], _sample_backward_kernel, CELL_CONFIG, programs, *arguments)
    copy_accumulated_gradient(grad_inputs.volume, sums)


def _compute_double_backward(
    inputs: Inputs, grad_outputs: Outputs, cotangents: GradInputs
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The gradients are linear in the volume, so each cotangent is one more call, forward and backward."""
    terms = []
    if cotangents.volume is not None:
        terms.append((inputs._replace(volume=cotangents.volume), (False, True)))
    if cotangents.points is not None and not inputs.nearest:
        terms.append((inputs._replace(tangents=cotangents.points), (True, True)))
    results = [
        (*_operator.compute_gradients(term, grad_outputs, needs_input_grad), _operator(*term).samples)
        for term, needs_input_grad in terms
    ]
    volume, points, samples = (_sum_optional([term[i] for term in results]) for i in range(3))
    return (volume, points), (samples,)


def _sum_optional(terms: list[Tensor | None]) -> Tensor | None:
    present = [term for term in terms if term is not None]
    return sum(present[1:], present[0]) if present else None


_operator = CustomOperator(
    "sample_grid",
    _allocate_outputs,
    _launch_forward,
    BackwardSpec(
        _launch_backward, outputs=("samples",), preserve_layout=("volume",), double_backward=_compute_double_backward
    ),
)


def sample_grid(
    volume: Tensor, points: Tensor, valid: Tensor | None, bounds: Tensor | None, nearest: bool, align_corners: bool
) -> Tensor:
    volume = choose_read_layout(volume, points.numel() // 3)
    return _operator(volume, points, valid, bounds, nearest, align_corners, None).samples
