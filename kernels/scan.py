"""Cumulative sums and products along rays. The product's gradient uses no division, so it is correct at zeros."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .device.math import shift_columns
from .device.rays import count_chunks, extract_column, get_chunk_indices, load_ray_block
from .runtime.custom_op import BackwardSpec, CustomOperator, empty_contiguous_like
from .runtime.launch import SCAN_CONFIG, kernel, plan_scan


class Inputs(NamedTuple):
    samples: Tensor
    rays: Tensor | None
    product: bool
    exclusive: bool


class Outputs(NamedTuple):
    results: Tensor


class GradInputs(NamedTuple):
    samples: Any


@kernel()
def _scan_forward_kernel(
    samples: tensor,
    out: tensor,
    packed_info: tensor,
    row_length: tensor,
    ray_count: tensor,
    lag: tensor,
    PRODUCT: constexpr,
    TILE: constexpr,
) -> None:
    """`lag` is 1 for an exclusive scan, and 0 for an inclusive one."""
    rays, start = load_ray_block(packed_info, row_length, ray_count, tl.program_id(0), TILE), tl.cast(0, tl.int64)
    IDENTITY: constexpr = 1.0 if PRODUCT else 0.0
    carried = tl.full((TILE.rays, 1), IDENTITY, tl.float32)
    while start < rays.longest:
        sample, flat_index, mask = get_chunk_indices(rays, start, TILE)
        terms = tl.load(samples + flat_index - lag, mask=mask & (sample >= lag), other=IDENTITY).to(tl.float32)
        result = carried * tl.cumprod(terms, 1) if PRODUCT else carried + tl.cumsum(terms, 1)
        tl.store(out + flat_index, result, mask=mask)
        carried = extract_column(result, TILE.samples - 1)
        start += TILE.samples


@triton.jit
def _scan_linear_recurrence(terms: tensor, factors: tensor, carried_suffix: tensor) -> tensor:
    """Solve s_i = terms_i + factors_i s_{i+1} by recursive doubling, with s = `carried_suffix` after the chunk."""
    for power in tl.static_range(terms.shape[1].value.bit_length() - 1):
        terms += factors * shift_columns(terms, 1 << power, 0.0)
        factors *= shift_columns(factors, 1 << power, 1.0)
    return terms + factors * carried_suffix


@kernel()
def _scan_backward_kernel(
    samples: tensor,
    products: tensor,
    grad_out: tensor,
    grad_samples: tensor,
    packed_info: tensor,
    row_length: tensor,
    ray_count: tensor,
    lag: tensor,
    TILE: constexpr,
) -> None:
    """The gradient of sample i is its prefix product times s_i = g_{i+lag} + x_{i+1} s_{i+1}. For a sum, x = 1."""
    rays = load_ray_block(packed_info, row_length, ray_count, tl.program_id(0), TILE)
    start, carried_suffix = (count_chunks(rays, TILE) - 1) * TILE.samples, tl.full((TILE.rays, 1), 0.0, tl.float32)
    while start >= 0:
        sample, flat_index, mask = get_chunk_indices(rays, start, TILE)
        grad = tl.load(grad_out + flat_index + lag, mask=mask & (sample + lag < rays.length), other=0.0).to(tl.float32)
        if products is None:
            suffix, prefix = carried_suffix + tl.cumsum(grad, 1, reverse=True), 1.0
        else:
            factors = tl.load(samples + flat_index + 1, mask=mask & (sample + lag + 1 < rays.length), other=0.0)
            suffix = _scan_linear_recurrence(grad, factors.to(tl.float32), carried_suffix)
            prefix = tl.load(products + flat_index + lag - 1, mask=mask & (sample > 0), other=1.0).to(tl.float32)
        tl.store(grad_samples + flat_index, prefix * suffix, mask=mask)
        carried_suffix = extract_column(suffix, 0)
        start -= TILE.samples


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    return Outputs(empty_contiguous_like(inputs.samples))


def _launch_forward(inputs: Inputs, outputs: Outputs) -> None:
    samples, rays, product, exclusive = inputs
    programs, ray_arguments, tile = plan_scan(samples, rays)
    _scan_forward_kernel(
        SCAN_CONFIG, programs, samples.contiguous(), outputs.results, *ray_arguments, int(exclusive), product, tile
    )


def _launch_backward(inputs: Inputs, saved: Outputs, grad_outputs: Outputs, grad_inputs: GradInputs) -> None:
    samples, rays, product, exclusive = inputs
    programs, ray_arguments, tile = plan_scan(samples, rays)
    tensors = samples.contiguous() if product else None, saved.results, grad_outputs.results.contiguous()
    _scan_backward_kernel(SCAN_CONFIG, programs, *tensors, grad_inputs.samples, *ray_arguments, int(exclusive), tile)


_sum_operator = CustomOperator(
    "running_sum", _allocate_outputs, _launch_forward, BackwardSpec(_launch_backward, ("results",))
)
_product_operator = CustomOperator(
    "running_product",
    _allocate_outputs,
    _launch_forward,
    BackwardSpec(_launch_backward, ("results",), saved=("results",)),
)


def scan(samples: Tensor, rays: Tensor | None, product: bool, exclusive: bool) -> Tensor:
    return (_product_operator if product else _sum_operator)(samples, rays, product, exclusive).results
