"""A fused multilayer perceptron. Persistent programs loop over tiles of rows, and no activation outlives its tile.

The backward pass recomputes a tile's activations. There are two kernels, each for both passes:

- `_resident_kernel` loads all weights once, and keeps the weight gradients in registers until its last tile.
- `_streaming_kernel` loads one layer at a time, so its registers and shared memory do not depend on the depth or on the
  input and output sizes. Its backward pass keeps the current tile's activations in a scratch buffer of the program.

An FP32 product is six BF16 products of three terms of each operand, or in a gradient three products of two terms.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..arguments import Activations, MLPShape
from .device.math import expm1, softplus
from .runtime import launch
from .runtime.custom_op import BackwardSpec, CustomOperator
from .runtime.launch import Kernel, LaunchConfig, kernel

LEAKY_SLOPE = constexpr(0.01)
MIN_BLOCK = 16  # of each dimension of `tl.dot`
SUM_ALIGNMENT = 16  # of a row of gradient sums, in elements; vector atomics need an alignment known at compile time
MAX_RESIDENT_STEPS = 256  # matrix instructions truncate their sums, so a longer accumulation would drift
# Hexadecimal digit p is the index of each operand's term in product p, from the largest product to the smallest.
A_TERMS, B_TERMS = constexpr(0x012010), constexpr(0x210100)


@triton.constexpr_function
def is_piecewise_linear(name: str) -> bool:
    """Whether the sign of the activation's value determines its derivative."""
    return name in ("relu", "leaky_relu", "none")


@triton.jit
def _downcast(x: tensor, DTYPE: constexpr, NET: constexpr) -> tensor:
    """Round FP32 `x` to nearest even. The interpreter's own cast to BF16 truncates, and that bias grows with depth."""
    if NET.interpreting and tl.bfloat16 == DTYPE:
        bits = x.to(tl.int32, bitcast=True)
        x = tl.where(x == x, ((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000).to(tl.float32, bitcast=True), x)
    return x.to(DTYPE)


@triton.jit
def _compute_sigmoid(x: tensor) -> tensor:
    return 1 / (1 + tl.exp(-x))


@triton.jit
def apply_activation(x: tensor, NAME: constexpr, NET: constexpr, DTYPE: constexpr) -> tl.tuple:
    """Return the value at FP32 `x`, and for the backward pass the derivative or, if piecewise linear, the value."""
    BETA: constexpr = NET.beta
    if NAME == "relu":
        value = tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)
    elif NAME == "leaky_relu":
        value = tl.where(x > 0, x, x * LEAKY_SLOPE)
    elif NAME == "silu":
        gate = _compute_sigmoid(x)
        value, saved = x * gate, gate * (1 + x * (1 - gate))
    elif NAME == "softplus":
        value, saved = softplus(x * BETA) * (1 / BETA), _compute_sigmoid(x * BETA)
    elif NAME == "sigmoid":
        value = _compute_sigmoid(x)
        saved = value * (1 - value)
    elif NAME == "tanh":
        decay = expm1(-2 * tl.abs(x))
        value = tl.where(x < 0, decay, -decay) / (2 + decay)
        saved = 1 - value * value
    elif NAME == "exp":
        value = tl.exp(x)
        saved = value
    elif NAME == "sine":
        value, saved = tl.sin(x), tl.cos(x)
    elif NAME == "squareplus":
        root = tl.sqrt(x * x + 4 / BETA**2)
        value = tl.where(x < 0, 2 / BETA**2 / (root - x), (root + x) / 2)
        saved = value / root
    else:
        value = x
    if is_piecewise_linear(NAME):
        saved = value
    return _downcast(value, DTYPE, NET), _downcast(saved, DTYPE, NET)


@triton.jit
def backpropagate_activation(grad: tensor, saved: tensor, NAME: constexpr) -> tensor:
    """Return the FP32 gradient of an activation's argument. `saved` is the second result of `apply_activation`."""
    if NAME == "relu":
        grad = tl.where(saved.to(tl.float32) <= 0, 0.0, grad)
    elif NAME == "leaky_relu":
        grad = tl.where(saved.to(tl.float32) > 0, grad, grad * LEAKY_SLOPE)
    elif NAME != "none":
        grad *= saved.to(tl.float32)
    return grad


class Inputs(NamedTuple):
    inputs: Tensor
    parameters: Tensor
    shape: Sequence[int]
    activation: str | None
    output_activation: str | None
    beta: float
    dtype: torch.dtype
    loss_scale: float


class Outputs(NamedTuple):
    outputs: Tensor


class GradInputs(NamedTuple):
    inputs: Tensor
    parameters: Tensor


@dataclass(frozen=True, eq=False)  # hashing by identity keeps a launch cheap
class _Network:
    """The compile-time constants. A block is a size padded to a power of two, or the part that is loaded at once."""

    input_size: constexpr
    width: constexpr
    output_size: constexpr
    hidden_count: constexpr
    has_biases: constexpr
    input_block: constexpr
    width_block: constexpr
    output_block: constexpr
    activation: constexpr
    output_activation: constexpr
    beta: constexpr
    term_count: constexpr  # of an operand of a forward product, also where the backward pass recomputes it
    grad_term_count: constexpr
    interpreting: constexpr
    resident: constexpr
    middle_offset: constexpr  # in the flat parameters
    last_offset: constexpr
    bias_offset: constexpr
    padded_parameter_count: constexpr  # the length of a row of gradient sums


@triton.jit
def _locate_rows(pointer: tensor, rows: tl.tuple, first: tensor, SIZE: constexpr, BLOCK: constexpr) -> tl.tuple:
    """The pointers and mask of BLOCK columns from `first` on, in a row-major matrix. `rows` is (indices, count)."""
    row, column = rows[0][:, None], first + tl.arange(0, BLOCK)[None, :]
    return pointer + row * SIZE + column, (row < rows[1]) & (column < SIZE)


@triton.jit
def _locate_first_weights(parameters: tensor, first_column: tensor, NET: constexpr) -> tl.tuple:
    rows = tl.arange(0, NET.width_block), NET.width
    return _locate_rows(parameters, rows, first_column, NET.input_size, NET.input_block)


@triton.jit
def _locate_middle_weights(parameters: tensor, layer: tensor, NET: constexpr) -> tl.tuple:
    matrix = parameters + NET.middle_offset + (layer - 1) * NET.width * NET.width
    return _locate_rows(matrix, (tl.arange(0, NET.width_block), NET.width), 0, NET.width, NET.width_block)


@triton.jit
def _locate_last_weights(parameters: tensor, first_row: tensor, NET: constexpr) -> tl.tuple:
    rows = first_row + tl.arange(0, NET.output_block), NET.output_size
    return _locate_rows(parameters + NET.last_offset, rows, 0, NET.width, NET.width_block)


@triton.jit
def _locate_hidden_biases(parameters: tensor, layer: tensor, NET: constexpr) -> tl.tuple:
    column = tl.arange(0, NET.width_block)
    return parameters + NET.bias_offset + layer * NET.width + column, column < NET.width


@triton.jit
def _locate_last_biases(parameters: tensor, first: tensor, NET: constexpr) -> tl.tuple:
    column = first + tl.arange(0, NET.output_block)
    return parameters + NET.bias_offset + NET.hidden_count * NET.width + column, column < NET.output_size


@triton.jit
def _load_tile(tile: tl.tuple, DTYPE: constexpr) -> tensor:
    return tl.load(tile[0], mask=tile[1], other=0.0).to(DTYPE)


@triton.jit
def _store_tile(tile: tl.tuple, terms: tensor) -> None:
    tl.store(tile[0], terms.to(tile[0].dtype.element_ty), mask=tile[1])


@triton.jit
def _add_to_tile(tile: tl.tuple, terms: tensor) -> None:
    tl.atomic_add(tile[0], terms, mask=tile[1], sem="relaxed")


@triton.jit
def _add_biases(products: tensor, biases: tl.tuple, NET: constexpr) -> tensor:
    if NET.has_biases:
        products += _load_tile(biases, tl.float32)[None, :]
    return products


@triton.jit
def _split_operand(operand: tensor, COUNT: constexpr, NET: constexpr) -> tl.tuple:
    """COUNT BF16 terms of 8 bits each, whose sum is the FP32 `operand`; or for COUNT = 1, `operand` itself."""
    terms = ()
    for i in tl.static_range(COUNT):
        term = operand
        if i < COUNT - 1:
            # Integer rounding is faster than a conversion and its inverse. A NaN stays in the remainder.
            term = ((operand.to(tl.int32, bitcast=True) + 0x8000) & -0x10000).to(tl.float32, bitcast=True)
            operand -= term
        if COUNT > 1:
            term = term.to(tl.bfloat16)
        terms += (term.to(tl.float32) if NET.interpreting else term,)  # the interpreter has no BF16 arithmetic
    return terms


@triton.jit
def _multiply_terms(a: tensor, b: tensor, total: tensor | None, TRANSPOSE: constexpr) -> tensor:
    left, right = tl.trans(a) if TRANSPOSE == "a" else a, tl.trans(b) if TRANSPOSE == "b" else b
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def _select_term(terms: tl.tuple, index: tensor) -> tensor:
    term = terms[0]
    for i in tl.static_range(1, len(terms)):
        term = tl.where(index == i, terms[i], term)
    return term


@triton.jit
def _multiply(
    a: tensor, b: tensor, total: tensor | None, NET: constexpr, TRANSPOSE: constexpr, COUNT: constexpr
) -> tensor:
    """total + a @ b in FP32, after transposing the operand that TRANSPOSE names. Small terms are added first."""
    a_terms, b_terms = _split_operand(a, COUNT, NET), _split_operand(b, COUNT, NET)
    PAIRS: constexpr = COUNT * (COUNT + 1) // 2
    if NET.resident or COUNT == 1:
        for pair in tl.static_range(PAIRS - 1, -1, -1):
            total = _multiply_terms(
                a_terms[A_TERMS >> 4 * pair & 3], b_terms[B_TERMS >> 4 * pair & 3], total, TRANSPOSE
            )
    else:
        # Unrolled products give each sm_80 warp a whole matrix; at width 128 that spills and compiles for minutes.
        if total is None:
            total = tl.zeros((a.shape[1 if TRANSPOSE == "a" else 0], b.shape[0 if TRANSPOSE == "b" else 1]), tl.float32)
        for pair in tl.range(PAIRS - 1, -1, -1, num_stages=1):
            a_term = _select_term(a_terms, A_TERMS >> 4 * pair & 3)
            total = _multiply_terms(a_term, _select_term(b_terms, B_TERMS >> 4 * pair & 3), total, TRANSPOSE)
    return total


@triton.jit
def _apply_weights(hidden: tensor, weights: tensor, total: tensor | None, NET: constexpr) -> tensor:
    return _multiply(hidden, weights, total, NET, "b", NET.term_count)


@triton.jit
def _apply_transposed_weights(delta: tensor, weights: tensor, total: tensor | None, NET: constexpr) -> tensor:
    return _multiply(delta, weights, total, NET, "", NET.grad_term_count)


@triton.jit
def _sum_outer_products(a: tensor, b: tensor, total: tensor | None, NET: constexpr) -> tensor:
    return _multiply(a, b, total, NET, "a", NET.grad_term_count)


@triton.jit
def _add_column_sums(delta: tensor, total: tensor, NET: constexpr) -> tensor:
    """Add the column sums of `delta` to each column of `total`. A product needs no shuffles, unlike `tl.sum`."""
    ones = tl.full((delta.shape[0], total.shape[1]), 1.0, tl.float32).to(delta.dtype)
    return _sum_outer_products(delta, ones, total, NET)


@triton.jit
def _get_tile_rows(step: tensor, row_count: tensor, ROWS: constexpr) -> tl.tuple:
    return (step * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * ROWS + tl.arange(0, ROWS), row_count


@triton.jit
def _load_output_delta(
    grad_outputs: tl.tuple, logits: tensor, loss_scale: tensor, NET: constexpr, DTYPE: constexpr
) -> tensor:
    """The scaled gradient before the output activation. With no activation, the compiler drops the `logits`."""
    grad = _load_tile(grad_outputs, tl.float32) * loss_scale
    _value, saved = apply_activation(logits, NET.output_activation, NET, tl.float32)
    return _downcast(backpropagate_activation(grad, saved, NET.output_activation), DTYPE, NET)


@kernel()
def _resident_kernel(
    inputs: tensor,
    parameters: tensor,
    outputs: tensor,
    grad_inputs: tensor | None,
    grad_parameters: tensor | None,
    scratch: None,
    row_count: tensor,
    step_count: tensor,
    grad_stride: tensor,
    loss_scale: tensor,
    NET: constexpr,
    ROWS: constexpr,
    STAGES: constexpr,
    BACKWARD: constexpr,
) -> None:
    """With BACKWARD, `outputs` holds their gradients. Program p adds to row p * `grad_stride` of `grad_parameters`."""
    DTYPE: constexpr = outputs.dtype.element_ty
    LAST: constexpr = NET.hidden_count
    weights = (_load_tile(_locate_first_weights(parameters, 0, NET), DTYPE),)
    for layer in tl.static_range(1, LAST):
        weights += (_load_tile(_locate_middle_weights(parameters, layer, NET), DTYPE),)
    weights += (_load_tile(_locate_last_weights(parameters, 0, NET), DTYPE),)
    # The last weight gradient is transposed, since Hopper's matrix instructions need 64 rows.
    grad_weights, grad_biases = (), ()
    for layer in tl.static_range(LAST + 1):
        grad_weights += (tl.zeros((tl.trans(weights[layer]) if layer == LAST else weights[layer]).shape, tl.float32),)
        grad_biases += (tl.zeros((weights[layer].shape[0], 16), tl.float32),)

    for step in tl.range(step_count, num_stages=STAGES):
        rows = _get_tile_rows(step, row_count, ROWS)
        hidden, saved = (_load_tile(_locate_rows(inputs, rows, 0, NET.input_size, NET.input_block), DTYPE),), ()
        for layer in tl.static_range(LAST):
            products = _apply_weights(hidden[layer], weights[layer], None, NET)
            products = _add_biases(products, _locate_hidden_biases(parameters, layer, NET), NET)
            activated = apply_activation(products, NET.activation, NET, DTYPE)
            hidden, saved = hidden + (activated[0],), saved + (activated[1],)
        logits = _apply_weights(hidden[LAST], weights[LAST], None, NET)
        logits = _add_biases(logits, _locate_last_biases(parameters, 0, NET), NET)
        output_tile = _locate_rows(outputs, rows, 0, NET.output_size, NET.output_block)
        if not BACKWARD:
            _store_tile(output_tile, apply_activation(logits, NET.output_activation, NET, DTYPE)[0])
        else:
            delta = _load_output_delta(output_tile, logits, loss_scale, NET, DTYPE)
            weight_sums = (_sum_outer_products(hidden[LAST], delta, grad_weights[LAST], NET),)
            bias_sums = (_add_column_sums(delta, grad_biases[LAST], NET),)
            for layer in tl.static_range(LAST - 1, -1, -1):
                grad = _apply_transposed_weights(delta, weights[layer + 1], None, NET)
                delta = _downcast(backpropagate_activation(grad, saved[layer], NET.activation), DTYPE, NET)
                weight_sum = _sum_outer_products(delta, hidden[layer], grad_weights[layer], NET)
                weight_sums = (weight_sum,) + weight_sums
                bias_sums = (_add_column_sums(delta, grad_biases[layer], NET),) + bias_sums
            if grad_inputs is not None:
                grad = _apply_transposed_weights(delta, weights[0], None, NET) * (1 / loss_scale)
                _store_tile(_locate_rows(grad_inputs, rows, 0, NET.input_size, NET.input_block), grad)
            if grad_parameters is not None:
                grad_weights = weight_sums
                if NET.has_biases:
                    grad_biases = bias_sums

    if grad_parameters is not None:
        sums, scale = (
            grad_parameters + tl.program_id(0).to(tl.int64) * grad_stride * NET.padded_parameter_count,
            1 / loss_scale,
        )
        _add_to_tile(_locate_first_weights(sums, 0, NET), grad_weights[0] * scale)
        for layer in tl.static_range(1, LAST):
            _add_to_tile(_locate_middle_weights(sums, layer, NET), grad_weights[layer] * scale)
        _add_to_tile(_locate_last_weights(sums, 0, NET), tl.trans(grad_weights[LAST]) * scale)
        if NET.has_biases:
            for layer in tl.static_range(LAST):
                _add_to_tile(_locate_hidden_biases(sums, layer, NET), tl.sum(grad_biases[layer], 1) * (scale / 16))
            _add_to_tile(_locate_last_biases(sums, 0, NET), tl.sum(grad_biases[LAST], 1) * (scale / 16))


@triton.jit
def _locate_scratch(scratch: tensor, layer: tensor, NET: constexpr, ROWS: constexpr) -> tl.tuple:
    """The pointers to a hidden layer's values, and to what `backpropagate_activation` reads, which may be the same."""
    SLOTS: constexpr = 1 if is_piecewise_linear(NET.activation) else 2
    index = tl.arange(0, ROWS)[:, None] * NET.width_block + tl.arange(0, NET.width_block)[None, :]
    slot = (tl.program_id(0).to(tl.int64) * NET.hidden_count + layer) * SLOTS
    pointers = scratch + slot * ROWS * NET.width_block + index
    return pointers, pointers + (SLOTS - 1) * ROWS * NET.width_block


@triton.jit
def _finish_hidden_layer(
    products: tensor, parameters: tensor, scratch: tensor | None, layer: tensor, NET: constexpr, DTYPE: constexpr
) -> tensor:
    products = _add_biases(products, _locate_hidden_biases(parameters, layer, NET), NET)
    hidden, saved = apply_activation(products, NET.activation, NET, DTYPE)
    if scratch is not None:
        pointers = _locate_scratch(scratch, layer, NET, products.shape[0])
        tl.store(pointers[0], hidden)
        if not is_piecewise_linear(NET.activation):
            tl.store(pointers[1], saved)
    return hidden


@triton.jit
def _compute_hidden_delta(
    grad: tensor, scratch: tensor, sums: tensor | None, layer: tensor, scale: tensor, NET: constexpr
) -> tensor:
    """The gradient before a hidden layer's activation, whose column sums are added to the gradient of its biases."""
    delta = backpropagate_activation(
        grad, tl.load(_locate_scratch(scratch, layer, NET, grad.shape[0])[1]), NET.activation
    )
    if sums is not None:
        if NET.has_biases:
            _add_to_tile(_locate_hidden_biases(sums, layer, NET), tl.sum(delta, 0) * scale)
    return _downcast(delta, scratch.dtype.element_ty, NET)


@kernel()
def _streaming_kernel(
    inputs: tensor,
    parameters: tensor,
    outputs: tensor,
    grad_inputs: tensor | None,
    grad_parameters: tensor | None,
    scratch: tensor | None,
    row_count: tensor,
    step_count: tensor,
    grad_stride: tensor,
    loss_scale: tensor,
    NET: constexpr,
    ROWS: constexpr,
    STAGES: constexpr,
    BACKWARD: constexpr,
) -> None:
    """The arguments are those of `_resident_kernel`."""
    DTYPE: constexpr = outputs.dtype.element_ty
    sums, scale = grad_parameters, 1 / loss_scale
    if grad_parameters is not None:
        sums += tl.program_id(0).to(tl.int64) * grad_stride * NET.padded_parameter_count
    for step in tl.range(step_count, num_stages=1):
        rows = _get_tile_rows(step, row_count, ROWS)
        products = tl.zeros((ROWS, NET.width_block), tl.float32)
        for first in tl.range(0, NET.input_size, NET.input_block, num_stages=1):
            block = _load_tile(_locate_rows(inputs, rows, first, NET.input_size, NET.input_block), DTYPE)
            first_weights = _load_tile(_locate_first_weights(parameters, first, NET), DTYPE)
            products = _apply_weights(block, first_weights, products, NET)
        hidden = _finish_hidden_layer(products, parameters, scratch, 0, NET, DTYPE)
        for layer in tl.range(1, NET.hidden_count, num_stages=STAGES):
            weights = _load_tile(_locate_middle_weights(parameters, layer, NET), DTYPE)
            products = _apply_weights(hidden, weights, None, NET)
            hidden = _finish_hidden_layer(products, parameters, scratch, layer, NET, DTYPE)

        grad = tl.zeros((ROWS, NET.width_block), tl.float32)
        for first in tl.range(0, NET.output_size, NET.output_block, num_stages=1):
            last_weights = _load_tile(_locate_last_weights(parameters, first, NET), DTYPE)
            logits = _apply_weights(hidden, last_weights, None, NET)
            logits = _add_biases(logits, _locate_last_biases(parameters, first, NET), NET)
            output_tile = _locate_rows(outputs, rows, first, NET.output_size, NET.output_block)
            if not BACKWARD:
                _store_tile(output_tile, apply_activation(logits, NET.output_activation, NET, DTYPE)[0])
            else:
                output_delta = _load_output_delta(output_tile, logits, loss_scale, NET, DTYPE)
                if grad_parameters is not None:
                    terms = _sum_outer_products(hidden, output_delta, None, NET)
                    _add_to_tile(_locate_last_weights(sums, first, NET), tl.trans(terms) * scale)
                    if NET.has_biases:
                        column_sums = tl.sum(output_delta.to(tl.float32), 0)
                        _add_to_tile(_locate_last_biases(sums, first, NET), column_sums * scale)
                grad = _apply_transposed_weights(output_delta, last_weights, grad, NET)

        if BACKWARD:
            tl.debug_barrier()  # a thread loads scratch entries that other threads have stored
            delta = _compute_hidden_delta(grad, scratch, sums, NET.hidden_count - 1, scale, NET)
            for layer in tl.range(NET.hidden_count - 1, 0, -1, num_stages=1):
                if grad_parameters is not None:
                    below = tl.load(_locate_scratch(scratch, layer - 1, NET, ROWS)[0])
                    middle_terms = _sum_outer_products(delta, below, None, NET)
                    _add_to_tile(_locate_middle_weights(sums, layer, NET), middle_terms * scale)
                weights = _load_tile(_locate_middle_weights(parameters, layer, NET), DTYPE)
                grad = _apply_transposed_weights(delta, weights, None, NET)
                delta = _compute_hidden_delta(grad, scratch, sums, layer - 1, scale, NET)
            for first in tl.range(0, NET.input_size, NET.input_block, num_stages=1):
                if grad_parameters is not None:
                    block = _load_tile(_locate_rows(inputs, rows, first, NET.input_size, NET.input_block), DTYPE)
                    first_terms = _sum_outer_products(delta, block, None, NET)
                    _add_to_tile(_locate_first_weights(sums, first, NET), first_terms * scale)
                if grad_inputs is not None:
                    first_weights = _load_tile(_locate_first_weights(parameters, first, NET), DTYPE)
                    grad_block = _apply_transposed_weights(delta, first_weights, None, NET) * scale
                    _store_tile(_locate_rows(grad_inputs, rows, first, NET.input_size, NET.input_block), grad_block)
            tl.debug_barrier()  # the next tile overwrites the scratch buffer


class LaunchPlan(NamedTuple):
    resident: bool
    warps: int
    rows: int  # of a tile
    stages: int  # of the software pipeline
    programs_per_multiprocessor: int
    max_block: int = 128  # of the inputs and the outputs
    max_registers: int | None = None


def _pad_size(size: int) -> int:
    return max(launch.next_power_of_two(size), MIN_BLOCK)


def _count_extra_columns(shape: MLPShape, activation: str) -> int:
    """The columns of derivatives and of bias gradients that the resident backward pass also keeps in registers."""
    derivative_count = 0 if is_piecewise_linear(activation) else shape.hidden_count * _pad_size(shape.width)
    return derivative_count + (MIN_BLOCK * (shape.hidden_count + 1) if shape.has_biases else 0)


def choose_plan(shape: MLPShape, activation: str, dtype: torch.dtype, backward: bool, shared_bytes: int) -> LaunchPlan:
    """The kernel and its launch settings. The limits keep a program within `shared_bytes`, which is 99 KB on sm_86."""
    input_block, width, output_block = map(_pad_size, shape[:3])
    weight_count = width * (input_block + (shape.hidden_count - 1) * width + output_block)
    column_count = input_block + shape.hidden_count * width + output_block
    extra_count = _count_extra_columns(shape, activation) if backward else 0
    fits_registers = column_count + extra_count <= 176
    if dtype == torch.float32:
        max_weight_count = 7168 if shared_bytes > 128 * 1024 else 4096
        if weight_count <= max_weight_count and fits_registers and max(input_block, output_block) <= 64:
            return LaunchPlan(True, warps=4, rows=64, stages=1, programs_per_multiprocessor=2 if backward else 3)
        spills_with_4_warps = width > 64 or (width == 64 and backward and shape.has_biases)
        warps, program_count = (8, 1) if spills_with_4_warps else (4, 2)
        return LaunchPlan(False, warps, rows=64, stages=1, programs_per_multiprocessor=program_count, max_block=32)
    if weight_count <= 12288 and column_count <= 256:
        # Each stage buffers a tile of inputs and gradients, and keeps its addresses in registers.
        stages = 3 if max(input_block, output_block) <= 32 and (fits_registers or not extra_count) else 1
        return LaunchPlan(True, warps=4, rows=64, stages=stages, programs_per_multiprocessor=2 if backward else 4)
    warps, program_count = (8, 1) if backward and width > 64 else (4, 3)
    return LaunchPlan(False, warps, rows=64, stages=1, programs_per_multiprocessor=program_count, max_block=64)


@functools.cache
def _configure(
    sizes: tuple[int, ...],
    activation: str | None,
    output_activation: str | None,
    beta: float,
    dtype: torch.dtype,
    backward: bool,
    interpreting: bool,
    hardware: launch.DeviceProperties,
) -> tuple[Kernel, LaunchConfig, LaunchPlan, _Network]:
    shape = MLPShape._make([*sizes[:4], bool(sizes[4])])
    plan = choose_plan(shape, activation or "none", dtype, backward, hardware.shared_bytes)
    input_block, width_block, output_block = map(_pad_size, shape[:3])
    blocks = min(input_block, plan.max_block), width_block, min(output_block, plan.max_block)
    middle_offset = shape.width * shape.input_size
    last_offset = middle_offset + (shape.hidden_count - 1) * shape.width**2
    padded_count = launch.cdiv(shape.count_parameters(), SUM_ALIGNMENT) * SUM_ALIGNMENT
    offsets = middle_offset, last_offset, last_offset + shape.output_size * shape.width, padded_count
    splits_operands = dtype == torch.float32 and hardware.warp_size == 32  # CDNA multiplies FP32 natively
    term_counts = (3, 2) if splits_operands else (1, 1)
    activations = activation or "none", output_activation or "none", beta
    network = _Network(
        *map(constexpr, (*shape, *blocks, *activations, *term_counts, interpreting, plan.resident, *offsets))
    )
    return (
        _resident_kernel if plan.resident else _streaming_kernel,
        LaunchConfig(plan.warps, max_registers=plan.max_registers),
        plan,
        network,
    )


def _launch_kernel(inputs: Inputs, outputs: Tensor, grads: GradInputs | None) -> None:
    """Fill `outputs`; or fill `grads`, given the gradient of the outputs in `outputs`."""
    backward, row_count, hardware = grads is not None, len(outputs), launch.get_device_properties()
    settings = tuple(inputs.shape), inputs.activation, inputs.output_activation, inputs.beta, inputs.dtype
    function, setting, plan, network = _configure(*settings, backward, launch.INTERPRETING, hardware)
    rows = plan.rows
    if launch.INTERPRETING and launch.INTERPRETER_BLOCK_SIZE:
        rows = min(_pad_size(row_count), 4096)
    tile_count = launch.cdiv(row_count, rows)
    step_count = launch.cdiv(tile_count, hardware.multiprocessor_count * plan.programs_per_multiprocessor)
    step_count = min(step_count, MAX_RESIDENT_STEPS) if plan.resident else step_count
    program_count = launch.cdiv(tile_count, step_count or 1)

    grad_inputs, grad_parameters = grads or (None, None)
    parameters, scratch, sums = inputs.parameters.contiguous(), None, None
    if not plan.resident:
        parameters = parameters.to(inputs.dtype)
        if backward:
            slot_count = network.hidden_count.value * (1 if is_piecewise_linear(network.activation.value) else 2)
            scratch = outputs.new_empty(program_count, slot_count, rows, network.width_block.value)
    # With a row of sums for each program, one thread adds to each address, in a fixed order.
    deterministic = torch.are_deterministic_algorithms_enabled()
    if grad_parameters is not None:
        if deterministic or grad_parameters.dtype != torch.float32:
            sums_shape = program_count if deterministic else 1, network.padded_parameter_count.value
            sums = parameters.new_zeros(sums_shape, dtype=torch.float32)
        else:
            sums = grad_parameters.zero_()
    # Triton 3.6's interpreter fails on a `range` with a run-time bound, and a `while` loop is not pipelined.
    steps = constexpr(step_count) if launch.INTERPRETING else step_count
    pointers = inputs.inputs.contiguous(), parameters, outputs, grad_inputs, sums, scratch
    numbers = row_count, steps, int(deterministic), inputs.loss_scale
    function(setting, program_count, *pointers, *numbers, network, rows, plan.stages, backward)
    if grad_parameters is not None and sums is not None and sums is not grad_parameters:
        grad_parameters.copy_((sums.sum(0) if deterministic else sums[0])[: len(parameters)])


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    return Outputs(inputs.inputs.new_empty(inputs.inputs.shape[0], inputs.shape[2], dtype=inputs.dtype))


def _launch_forward(inputs: Inputs, outputs: Outputs) -> None:
    _launch_kernel(inputs, outputs.outputs, None)


def _launch_backward(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    _launch_kernel(inputs, grad_outputs.outputs.contiguous(), grad_inputs)


_operator = CustomOperator(
    "apply_mlp", _allocate_outputs, _launch_forward, BackwardSpec(_launch_backward, outputs=("outputs",))
)


def apply_packed_mlp(
    inputs: Tensor,
    parameters: Tensor,
    shape: MLPShape,
    activations: Activations,
    dtype: torch.dtype,
    loss_scale: float,
) -> Tensor:
    settings = [*shape[:4], int(shape.has_biases)], *activations, dtype, loss_scale
    if inputs.ndim == 2:  # each view would add a node to the autograd graph
        return _operator(inputs, parameters, *settings).outputs
    outputs = _operator(inputs.reshape(-1, shape.input_size), parameters, *settings).outputs
    return outputs.view(*inputs.shape[:-1], shape.output_size)


def apply_mlp(
    inputs: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activations: Activations,
    dtype: torch.dtype,
) -> Tensor:
    """Pack the layers, padding each hidden layer to the widest with zeros, and apply them."""
    width, has_biases = max([weight.shape[1] for weight in weights[1:]]), any([bias is not None for bias in biases])
    shape = MLPShape(weights[0].shape[1], width, weights[-1].shape[0], len(weights) - 1, has_biases)
    layers = shape.get_layer_shapes()
    parts = [_pad_to(weight, layer).flatten() for weight, layer in zip(weights, layers, strict=True)]
    if has_biases:
        for bias, (size, _) in zip(biases, layers, strict=True):
            parts.append(parts[0].new_zeros(size) if bias is None else _pad_to(bias, (size,)))
    return apply_packed_mlp(inputs, torch.cat(parts), shape, activations, dtype, 1.0)


def _pad_to(parameter: Tensor, shape: tuple[int, ...]) -> Tensor:
    if parameter.shape == shape:
        return parameter
    padding = [end for axis in reversed(range(len(shape))) for end in (0, shape[axis] - parameter.shape[axis])]
    return torch.nn.functional.pad(parameter, padding)
