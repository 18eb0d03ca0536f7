"""The renderer of the "reference" backend: `reference.render`, with bounded memory and with the CPU fast paths.

Volumes of one resolution are interpolated together, and a CPU skips the inactive samples.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from .. import chunking, reference
from ..arguments import MAX_SAMPLES, SamplingOptions, VoxelField, count_steps
from ..chunking import chunked, get_upper_bound, is_eager_cpu, is_functorch_active
from ..geometry.grid import read_diagonal
from ..geometry.validation import can_read_values
from ..reference.render import Outputs, Rays
from . import cpu_fast_paths as fast
from .validation import assert_on_device


class _VolumeStack(NamedTuple):
    """Volumes of one resolution, concatenated along the channel axis."""

    volume: Tensor  # [B,C,D,H,W], channels last
    channel_counts: dict[str, int]
    row_index: Tensor | None = None  # [B,D,H,W]; if given, `volume` is a table [N,C] of which each cell has one row


def _stack_volumes(volumes: dict[str, Tensor]) -> _VolumeStack:
    parts = [volume.movedim(1, -1) for volume in volumes.values()]
    stacked = torch.cat(parts, -1) if len(parts) > 1 else parts[0].contiguous()
    channel_counts = {name: volume.shape[1] for name, volume in volumes.items()}
    return _VolumeStack(stacked.movedim(-1, 1), channel_counts)


def _stack_field(field: VoxelField, outputs: tuple[str, ...]) -> tuple[_VolumeStack, _VolumeStack | None]:
    """Return the geometry stack, and the color stack unless the color is unused or is part of the geometry stack."""
    volumes = reference.render.build_geometry_volumes(field, outputs, nan_to_num=fast.nan_to_num)
    if "rgb" not in outputs:
        return _stack_volumes(volumes), None
    color = field.color.to(volumes["logit"].dtype)
    if field.color_index is not None:
        table = _VolumeStack(color.contiguous(), {"color": color.shape[1]}, field.color_index.contiguous())
        return _stack_volumes(volumes), table
    is_plain_rgb = field.sh_degree is None and color.shape[1] <= 3 and color.is_contiguous()
    if is_plain_rgb and color.shape[2:] == field.logits.shape[2:]:
        return _stack_volumes(volumes | {"color": color}), None  # each sample's cells are located once
    return _stack_volumes(volumes), _stack_volumes({"color": color})


def locate_corners(position: Tensor, shape: torch.Size) -> tuple[Tensor, Tensor]:
    """Return the flat indices and the weights, each [B*M,8], of the cells around `position` [B,M,3] in [-1,1]."""
    cells, weights = fast.compute_corners(position, shape, "border", False)
    return fast.make_contiguous(cells.T), fast.make_contiguous(weights.T)


def interpolate_table(table: Tensor, index: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
    """`reference.render.sample_table`. Without derivatives, a CPU sums the rows without materializing them."""
    needs_gradient = torch.is_grad_enabled() and (table.requires_grad or position.requires_grad)
    if needs_gradient or is_functorch_active() or not is_eager_cpu(table) or not position.numel():
        return reference.render.sample_table(table, index, position, mask)
    cells, weights = locate_corners(position, index.shape[1:])
    rows = embedding_bag(fast.take(index, cells), table, per_sample_weights=weights, mode="sum")
    samples = rows.view(*position.shape[:2], -1).mT
    return samples if mask is None else fast.where(mask[:, None], samples, 0)


def _interpolate_stack(position: Tensor, mask: Tensor | None, stack: _VolumeStack) -> Tensor:
    """`reference.render.sample_volume` for `position` [B,M,3]. Returns [B,C,M]."""
    if stack.row_index is not None:
        return interpolate_table(stack.volume, stack.row_index, position, mask)
    samples = fast.grid_sample(stack.volume, position[:, None, None], "border", align_corners=False).flatten(2)
    return samples if mask is None else fast.where(mask[:, None], samples, 0)


_interpolate_active = chunked(
    in_dims=(1, 1),
    out_dim=2,
    samples_per_item=lambda position, _, stack: len(position) * (stack.volume.shape[1] // 8 + 1),
    active_mask=lambda _, mask, __: mask,
)(_interpolate_stack)


@chunked(
    in_dims=(1, 1, 1),
    out_dim=2,
    samples_per_item=lambda position, _, __, ___, degree: len(position) * (degree + 1),
    active_mask=lambda _, mask, *__: mask,
)
def _shade_active(
    position: Tensor, mask: Tensor | None, directions: Tensor, stack: _VolumeStack, degree: int
) -> Tensor:
    coefficients = _interpolate_stack(position, mask, stack)
    return reference.render.compute_sh_color(
        coefficients, directions, degree, sum=fast.sum_sequentially, sigmoid=fast.sigmoid
    )


def _sample_stack(stack: _VolumeStack, position: Tensor, mask: Tensor | None) -> dict[str, Tensor]:
    """Return each volume of `stack` at `position` [B,N,S,3], as [B,C,N,S]."""
    samples = _interpolate_active(position.flatten(1, 2), None if mask is None else mask.flatten(1), stack)
    parts = torch.split(torch.unflatten(samples, 2, position.shape[1:3]), [*stack.channel_counts.values()], 1)
    return dict(zip(stack.channel_counts, parts, strict=True))


def _sample_color(
    stack: _VolumeStack, position: Tensor, mask: Tensor | None, directions: Tensor, degree: int | None
) -> Tensor:
    if degree is None:
        return _sample_stack(stack, position, mask)["color"]
    directions = directions[:, :, None].expand_as(position).flatten(1, 2)
    color = _shade_active(position.flatten(1, 2), None if mask is None else mask.flatten(1), directions, stack, degree)
    return torch.unflatten(color, 2, position.shape[1:3])


_compute_distortion = partial(reference.distortion.compute_distortion, sum_along_rays=fast.sum_along_rays)


@chunked(
    in_dims=(1, 1, 1),
    out_dim=1,
    samples_per_item=lambda origins, *arguments: len(origins) * arguments[-1].samples,
    max_saved_samples=lambda: chunking.MAX_SAVED_SAMPLES,
)
def _march_rays(
    origins: Tensor,
    directions: Tensor,
    parameters: Tensor,
    field: VoxelField,
    geometry: _VolumeStack,
    color: _VolumeStack | None,
    options: SamplingOptions,
) -> Outputs:
    """Apply the stages of `reference.render.render_rays` to a chunk of rays."""
    rays = Rays(origins, directions, parameters)
    path, jitter = reference.render.clip_rays(rays, field)
    if options.step is not None:  # a CPU takes only the samples of the longest ray
        counts = (path.length / torch.full_like(path.length, options.step)).ceil()
        options = options._replace(samples=max(get_upper_bound(counts, options.samples), 1))
    samples = reference.render.place_samples(path, jitter, options, select_samples=chunking.compact_mask_indices)
    values = _sample_stack(geometry, samples.position, samples.is_active)
    logits = values["logit"].squeeze(1)
    weights = reference.render.compute_sample_weights(
        logits, field.density_scale, samples, options.min_weight, sum=fast.sum_sequentially, softplus=fast.softplus
    )
    if color is not None:
        values["color"] = _sample_color(color, samples.position, weights.is_shaded, directions, field.sh_degree)
    return reference.render.integrate_samples(
        rays, samples, weights, values, options, sum=fast.sum_sequentially, compute_distortion=_compute_distortion
    )


def _count_diagonal_samples(bounds: Tensor, step: float, capacity: int) -> int:
    """Return an upper bound on a ray's samples. This synchronizes; traced code asserts that `capacity` suffices."""
    if can_read_values(bounds):
        return count_steps(read_diagonal(bounds), step)
    if capacity == MAX_SAMPLES:
        raise ValueError("step requires grid.bounds' diagonal; build the Grid with validate=True, outside traced code")
    is_within_capacity = ((bounds[:, 1] - bounds[:, 0]).norm(dim=-1) <= capacity * step).all()
    message = "the grid's bounds grew after it was built; build a new Grid for compiled or captured code"
    assert_on_device(is_within_capacity, message)
    return capacity


def render_rays(field: VoxelField, origins: Tensor, directions: Tensor, options: SamplingOptions) -> Outputs:
    """`reference.render.render_rays`, in chunks."""
    if options.step is not None:
        options = options._replace(samples=_count_diagonal_samples(field.bounds, options.step, options.samples))
    rays = reference.render.prepare_rays(field, origins, directions, options)
    return _march_rays(*rays, field, *_stack_field(field, options.outputs), options)


render = partial(reference.render.render, render_rays=render_rays)
