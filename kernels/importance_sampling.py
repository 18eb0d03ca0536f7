"""Inverse transform sampling.

Each lane finds one sample by binary search in its ray's CDF. Interval edges are the midpoints of adjacent samples.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from .device.math import as_mask, shift_columns
from .device.memory import PerRayArgument, load_jitter, make_per_ray_argument
from .device.rays import RayBlock, extract_column, get_chunk_indices, load_ray_block
from .runtime.custom_op import CustomOperator, empty_contiguous_like
from .runtime.launch import SCAN_CONFIG, kernel, plan_scan

MIN_BIN_PROBABILITY = constexpr(1e-10)  # a bin of lower probability yields its midpoint


class Inputs(NamedTuple):
    edges: Tensor
    cdfs: Tensor
    keys: Tensor | None  # the packed info of edges and cdfs
    jitter: float
    jitters: Tensor | None
    sample_count: int  # per ray, or in total if the outputs are packed
    rays: Tensor | None  # the packed info of the outputs


class Outputs(NamedTuple):
    starts: Any
    ends: Any
    samples: Any


@triton.jit
def _load_entry(table: tensor, keys: RayBlock, index: tensor) -> tensor:
    """Load entry `index` of each ray, or 0 for an empty ray."""
    return tl.load(table + keys.base + index, mask=keys.exists & as_mask(keys.length > 0), other=0.0).to(tl.float32)


@triton.jit
def _invert_cdf(edges: tensor, cdfs: tensor, keys: RayBlock, u: tensor) -> tensor:
    low = tl.full(u.shape, 0, tl.int32)
    high, search_width = low + keys.length - 1, keys.longest
    while search_width > 1:
        middle = tl.maximum((low + high) >> 1, 0)
        search_right = ~(_load_entry(cdfs, keys, middle) > u) & (low < high)
        low = tl.where(search_right, middle + 1, low)
        high = tl.where(search_right, high, middle)
        search_width = (search_width + 1) >> 1
    left = tl.maximum(low - 1, 0)
    t0 = _load_entry(edges, keys, left)
    t1 = _load_entry(edges, keys, low)
    p0 = _load_entry(cdfs, keys, left)
    p1 = _load_entry(cdfs, keys, low)
    return tl.where(p1 - p0 < MIN_BIN_PROBABILITY, (t0 + t1) / 2, t0 + (u - p0) * ((t1 - t0) / (p1 - p0)))


@kernel()
def _importance_sampling_kernel(
    edges: tensor,
    cdfs: tensor,
    key_info: tensor,
    key_row_length: tensor,
    jitter: PerRayArgument,
    outputs: Outputs,
    packed_info: tensor,
    row_length: tensor,
    ray_count: tensor,
    TILE: constexpr,
) -> None:
    keys = load_ray_block(key_info, key_row_length, ray_count, tl.program_id(0), TILE)
    rays, start = load_ray_block(packed_info, row_length, ray_count, tl.program_id(0), TILE), tl.cast(0, tl.int64)
    zero = tl.full((TILE.rays, 1), 0.0, tl.float32)
    first_edge, last_edge = _load_entry(edges, keys, 0), _load_entry(edges, keys, keys.length - 1)
    first_cdf, offset = _load_entry(cdfs, keys, 0), load_jitter(jitter, tl.minimum(rays.ray, ray_count - 1))
    cdf_step = tl.div_rn(_load_entry(cdfs, keys, keys.length - 1) - first_cdf, zero + rays.length)
    carried = zero
    while start < rays.longest:
        sample, flat_index, mask = get_chunk_indices(rays, start, TILE)
        t = _invert_cdf(edges, cdfs, keys, first_cdf + (sample.to(tl.float32) + offset) * cdf_step)
        previous = shift_columns(t, -1, carried)
        midpoint, half_gap, is_single = (previous + t) / 2, (t - previous) / 2, as_mask(rays.length == 1)
        tl.store(outputs.samples + flat_index, t, mask=mask)
        tl.store(
            outputs.starts + flat_index,
            tl.where(is_single, first_edge, midpoint),
            mask=mask & ((sample > 0) | is_single),
        )
        tl.store(
            outputs.starts + flat_index - 1, tl.maximum(previous - half_gap, first_edge), mask=mask & (sample == 1)
        )
        tl.store(outputs.ends + flat_index - 1, midpoint, mask=mask & (sample > 0))
        last_end = tl.where(is_single, last_edge, tl.minimum(t + half_gap, last_edge))
        tl.store(outputs.ends + flat_index, last_end, mask=mask & (sample == rays.length - 1))
        carried = extract_column(t, TILE.samples - 1)
        start += TILE.samples


def _allocate_outputs(inputs: Inputs, training: bool) -> Outputs:
    edges, _, keys, _, _, sample_count, rays = inputs
    samples = edges.new_empty(
        ((edges if keys is None else keys).shape[0], sample_count) if rays is None else (sample_count,)
    )
    return Outputs(empty_contiguous_like(samples), empty_contiguous_like(samples), samples)


def _launch_kernel(inputs: Inputs, outputs: Outputs) -> None:
    edges, cdfs, keys, jitter, jitters, _, rays = inputs
    programs, ray_arguments, tile = plan_scan(outputs.samples, rays)
    distribution = edges.contiguous(), cdfs.contiguous(), keys, edges.shape[1] if keys is None else 0
    _importance_sampling_kernel(
        SCAN_CONFIG, programs, *distribution, PerRayArgument(jitter, jitters), outputs, *ray_arguments, tile
    )


_operator = CustomOperator("importance_sampling", _allocate_outputs, _launch_kernel)


def importance_sampling(
    edges: Tensor, cdfs: Tensor, keys: Tensor | None, jitter: Tensor | float, count: int, rays: Tensor | None
) -> tuple[Tensor, ...]:
    return _operator(edges, cdfs, keys, *make_per_ray_argument(jitter), count, rays)
