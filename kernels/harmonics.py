"""Spherical harmonics, with one lane per primitive. Coefficients are loaded and stored in coalesced tiles."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .device.harmonics import backpropagate_sh_basis, evaluate_sh_basis, normalize_direction
from .device.math import dot3, fma3, scale3
from .device.memory import StridedTensor, gather_channels, load_rows, store_rows
from .runtime import launch
from .runtime.custom_op import BackwardSpec, CustomOperator, make_contiguous
from .runtime.launch import PRIMITIVE_CONFIG, Kernel, kernel


class Inputs(NamedTuple):
    dirs: Tensor
    coeffs: Tensor
    masks: Tensor | None
    degree: int


class Outputs(NamedTuple):
    color: Tensor


class GradInputs(NamedTuple):
    dirs: Any
    coeffs: Any


class _Primitives(NamedTuple):
    coeffs: Any
    period: Any  # the row count after which broadcast coefficients repeat, or None
    masks: Any
    rows: Any


@triton.jit
def _get_row_indices(primitives: _Primitives, LANES: constexpr) -> tl.tuple:
    """Return the row indices, the in-bounds mask, and that mask combined with `primitives.masks`."""
    row = tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)
    exists = row < primitives.rows
    return (
        row,
        exists,
        exists if primitives.masks is None else tl.load(primitives.masks + row, mask=exists, other=0) != 0,
    )


@triton.jit
def _load_vectors(vectors: StridedTensor, row: tensor, mask: tensor) -> tl.tuple:
    row_stride, axis_stride = vectors.strides
    return gather_channels(vectors.pointer + row * row_stride, axis_stride, 3, mask)


@triton.jit
def _load_coeffs(primitives: _Primitives, row: tensor, mask: tensor, DEGREE: constexpr, K: constexpr) -> tl.tuple:
    """Load the coefficients up to `DEGREE`, as one RGB tuple each."""
    row = row if primitives.period is None else row % primitives.period
    components, coeffs = load_rows(primitives.coeffs, row, mask, 3 * K, 3 * (DEGREE + 1) * (DEGREE + 1)), ()
    for k in tl.static_range((DEGREE + 1) * (DEGREE + 1)):
        coeffs += ((components[3 * k], components[3 * k + 1], components[3 * k + 2]),)
    return coeffs


@kernel(specialize=["dirs"])
def _harmonics_forward_kernel(
    dirs: StridedTensor, primitives: _Primitives, out: tensor, DEGREE: constexpr, K: constexpr, LANES: constexpr
) -> None:
    row, exists, active = _get_row_indices(primitives, LANES)
    vector, coeffs = _load_vectors(dirs, row, active), _load_coeffs(primitives, row, active, DEGREE, K)
    direction, _ = normalize_direction(vector)
    basis = evaluate_sh_basis(direction, DEGREE)
    color = scale3(coeffs[0], basis[0])
    for k in tl.static_range(1, len(basis)):
        color = fma3(color, coeffs[k], basis[k])
    store_rows(out, row, exists, color, 3)


@kernel(specialize=["dirs", "grad_color"])
def _harmonics_backward_kernel(
    dirs: StridedTensor,
    primitives: _Primitives,
    grad_color: StridedTensor,
    grad_inputs: GradInputs,
    DEGREE: constexpr,
    K: constexpr,
    LANES: constexpr,
) -> None:
    row, exists, active = _get_row_indices(primitives, LANES)
    vector, grad = _load_vectors(dirs, row, active), _load_vectors(grad_color, row, active)
    direction, inverse_length = normalize_direction(vector)
    if grad_inputs.dirs is not None:
        coeffs, grad_basis = _load_coeffs(primitives, row, active, DEGREE, K), ()
        for k in tl.static_range(len(coeffs)):
            grad_basis += (dot3(grad, coeffs[k]),)
        grad_direction = backpropagate_sh_basis(direction, grad_basis, DEGREE)
        grad_tangential = fma3(grad_direction, direction, -dot3(grad_direction, direction))
        store_rows(grad_inputs.dirs, row, exists, scale3(grad_tangential, inverse_length), 3)
    if grad_inputs.coeffs is not None:
        basis, products = evaluate_sh_basis(direction, DEGREE), ()
        for k in tl.static_range(len(basis)):
            products += scale3(grad, basis[k])
        store_rows(grad_inputs.coeffs, row, exists, products, 3 * K)


def _launch_kernel(kernel: Kernel, inputs: Inputs, *pointers: Any) -> None:
    coeffs, rows = inputs.coeffs, inputs.dirs.numel() // 3
    while rows and coeffs.ndim > 2 and coeffs.stride(0) == 0:
        coeffs = coeffs[0]  # an expanded axis: its rows repeat
    coefficient_count, lanes = coeffs.shape[-2], launch.get_block_size(PRIMITIVE_CONFIG, rows)
    period = coeffs.numel() // (3 * coefficient_count)
    primitives = _Primitives(
        coeffs.contiguous(), None if period == rows else period, make_contiguous(inputs.masks), rows
    )
    kernel(
        PRIMITIVE_CONFIG,
        launch.cdiv(rows, lanes),
        _as_strided_rows(inputs.dirs),
        primitives,
        *pointers,
        inputs.degree,
        coefficient_count,
        lanes,
    )


def _as_strided_rows(vectors: Tensor) -> StridedTensor:
    rows = vectors if vectors.ndim == 2 else vectors.reshape(-1, 3)
    return StridedTensor(rows, rows.stride())


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    return Outputs(inputs.coeffs.new_empty(*inputs.dirs.shape))


def _launch_forward(inputs: Inputs, outputs: Outputs) -> None:
    _launch_kernel(_harmonics_forward_kernel, inputs, outputs.color)


def _launch_backward(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    _launch_kernel(_harmonics_backward_kernel, inputs, _as_strided_rows(grad_outputs.color), grad_inputs)


_operator = CustomOperator(
    "spherical_harmonics", _allocate_outputs, _launch_forward, BackwardSpec(_launch_backward, outputs=("color",))
)


def spherical_harmonics(degree: int, dirs: Tensor, coeffs: Tensor, masks: Tensor | None) -> Tensor:
    return _operator(dirs, coeffs, masks, degree).color
