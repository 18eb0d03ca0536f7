"""The ray marcher of `refine` on the reference backend. Its time follows the samples that contribute, not the grid.

It has the samples and the formulas of `reference.render`, for one scene with sparse harmonics on the grid of its finite
logits. Samples are packed ray by ray, empty space is skipped a segment at a time, and a ray ends once it is opaque.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, grid_sample, softplus

from ..arguments import RowGradients, VoxelField
from ..geometry.grid import compute_cell_size, get_grid_extent
from ..geometry.projection import intersect_box
from ..reference.distortion import compute_distortion
from ..reference.harmonics import evaluate_sh_basis
from . import cpu_fast_paths as fast
from .masks import dilate_mask, pool_mask
from .reference_render import locate_corners

SAMPLES_PER_RAY = 256  # for the length of a chunk of rays
SEGMENT_LENGTH = 8  # samples that one lookup in the coarse occupancy can skip
BLOCK_SIZE = 4  # cells along the edge of a cell of the coarse occupancy
SEGMENT_ROUNDS = 0, 3, 5, 8, 14, 2**30  # ranges of a ray's occupied segments; opaque rays leave between rounds
MAX_OPTICAL_DEPTH = 9.0  # a ray ends here, where its transmittance is about 1e-4


class PackedSamples(NamedTuple):
    """The M occupied samples of R rays, sorted by ray and then by distance."""

    ray: Tensor  # [M]
    offsets: Tensor  # [M], the distance from the ray's entry point in steps
    position: Tensor  # [M,3], with the box as [-1,1]
    logits: Tensor  # [M]
    first: Tensor  # [M], the index of the first sample of the same ray
    near: Tensor  # [R], the distance to the entry point

    def sum(self, values: Tensor) -> Tensor:
        """Return the sum [R] of `values` [M] over each ray."""
        return torch.zeros_like(self.near).index_add(0, self.ray, values)


class PackedRendering(NamedTuple):
    """The outputs of R rays over black, each [R,C]."""

    rgb: Tensor
    depth: Tensor
    visibility: Tensor
    distortion: Tensor


class PackedMarcher:
    """Marches rays through `field`, whose tensors may change between calls.

    Args:
        occupancy: bool [1,1,D,H,W], on the grid of the logits.
        step: the distance between samples, in world units.
        min_weight: samples of a smaller weight contribute no color and get no gradient.
    """

    def __init__(self, field: VoxelField, occupancy: Tensor, step: float, min_weight: float) -> None:
        self.field, self.occupancy, self.step, self.min_weight = field, occupancy[0, 0], step, min_weight
        self.thickness_scale = float(field.density_scale) * step
        depth, height, width = self.occupancy.shape
        self.half_extent = get_grid_extent((depth, height, width), field.logits) / 2
        self.coarse_occupancy = pool_mask(self.occupancy, BLOCK_SIZE)
        cells_per_step = step / float(compute_cell_size(field.bounds, (depth, height, width)).min())
        for _ in range(math.ceil(((SEGMENT_LENGTH - 1) / 2 * cells_per_step + 0.01) / BLOCK_SIZE)):
            self.coarse_occupancy = dilate_mask(self.coarse_occupancy)

    def find_samples(self, origins: Tensor, directions: Tensor, jitter: Tensor) -> PackedSamples:
        """Return the occupied samples of rays [R,3] with unit or zero `directions`, and `jitter` [R]."""
        near, length, entry, velocity = (
            part[0] for part in intersect_box(origins[None], directions[None], self.field.bounds)
        )
        # A row holds the first sample's position and the stride, in cells from the box's corner, and the sample count.
        stride, jitter = velocity * self.step, jitter[:, None]
        start, counts = entry + stride * jitter, length / self.step - jitter
        lines = torch.cat([(start + 1) * self.half_extent, stride * self.half_extent, counts], 1)
        segment_ray, segment_start, segment_rank = self._find_segments(lines)

        rounds, optical_depth = [], torch.zeros_like(near[:, 0])
        lanes = torch.arange(SEGMENT_LENGTH, device=near.device, dtype=near.dtype)[:, None]
        for first_rank, end_rank in itertools.pairwise(SEGMENT_ROUNDS):
            is_transparent = fast.take(optical_depth < MAX_OPTICAL_DEPTH, segment_ray)
            segments = ((segment_rank >= first_rank) & (segment_rank < end_rank) & is_transparent).nonzero()[:, 0]
            ray, steps = fast.take(segment_ray, segments), fast.take(segment_start, segments) + lanes
            columns = lines.index_select(0, ray).T.contiguous()
            is_active = _lookup_mask(self.occupancy, columns[:3], columns[3:6], steps) & (steps < columns[6])
            segment, lane = is_active.T.nonzero().unbind(1)
            ray, steps = fast.take(ray, segment), fast.take(segment_start, fast.take(segments, segment)) + lane
            position = start.index_select(0, ray).addcmul_(stride.index_select(0, ray), steps[:, None])
            logits = grid_sample(self.field.logits, position[None, None, None], "bilinear", "border", False).flatten()
            thickness = softplus(logits) * self.thickness_scale
            depth_in_front = fast.take(optical_depth, ray) + _scan_rays(thickness, _find_first_samples(ray, len(near)))
            optical_depth.index_add_(0, ray, thickness)
            reached = (depth_in_front < MAX_OPTICAL_DEPTH).nonzero()[:, 0]
            rounds.append([part.index_select(0, reached) for part in (ray, steps, position, logits)])

        ray, steps, position, logits = (torch.cat(parts) for parts in zip(*rounds, strict=True))
        order = ray.int().argsort(stable=True)
        ray, steps, position, logits = (part.index_select(0, order) for part in (ray, steps, position, logits))
        first = _find_first_samples(ray, len(near))
        return PackedSamples(ray, steps + fast.take(jitter, ray), position, logits, first, near[:, 0])

    def _find_segments(self, lines: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the ray, the first step and the rank within its ray of each segment that may be occupied."""
        columns = lines.T[..., None]
        starts = torch.arange(0, max(float(columns[6].max()), 1), SEGMENT_LENGTH, device=lines.device)
        midpoints = starts + (SEGMENT_LENGTH - 1) / 2
        is_occupied = _lookup_mask(
            self.coarse_occupancy, columns[:3] / BLOCK_SIZE, columns[3:6] / BLOCK_SIZE, midpoints
        )
        ray, segment = (is_occupied & (starts < columns[6])).nonzero().T.contiguous()
        rank = torch.arange(len(ray), device=ray.device) - _find_first_samples(ray, len(lines))
        return ray, fast.take(starts, segment), rank

    def compute_weights(self, samples: PackedSamples) -> Tensor:
        """Return alpha times transmittance, [M]."""
        thickness = softplus(samples.logits) * self.thickness_scale
        return -torch.expm1(-thickness) * torch.exp(-_scan_rays(thickness, samples.first))

    def accumulate_weights(self, samples: PackedSamples, sums: Tensor) -> None:
        """Add the weights of `samples` to their eight cells in the contiguous `sums` [1,1,D,H,W]."""
        weights = self.compute_weights(samples)
        shaded = (weights >= self.min_weight).nonzero()[:, 0]
        cells, corner_weights = locate_corners(samples.position.index_select(0, shaded)[None], sums.shape[2:])
        sums.view(-1).index_add_(0, cells.flatten(), (corner_weights * fast.take(weights, shaded)[:, None]).flatten())

    def integrate_geometry(self, samples: PackedSamples, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the depth, the visibility and the distortion, each [R,1]."""
        visibility, moment = samples.sum(weights), samples.sum(weights * samples.offsets)
        depth = (samples.near * visibility + self.step * moment) / visibility.clamp(min=1e-6)
        distortion = self.step * compute_distortion(
            weights,
            samples.offsets - fast.take(samples.offsets, samples.first),
            1,
            scan_rays=lambda values, *_, **__: _scan_rays(values, samples.first),
            sum_along_rays=lambda values, _: samples.sum(values),
        )
        return depth[:, None], visibility[:, None], distortion[:, None]

    @torch.enable_grad()
    def compute_gradients(
        self, samples: PackedSamples, directions: Tensor, compute_loss: Callable[[PackedRendering], Tensor]
    ) -> RowGradients:
        """Return the gradients of `compute_loss(rendering)`, summed for each row of the color table that it reads."""
        field, logits = self.field, samples.logits.detach().requires_grad_()
        assert field.color_index is not None and field.sh_degree is not None
        weights = self.compute_weights(samples._replace(logits=logits))
        shaded = (weights >= self.min_weight).nonzero()[:, 0]
        ray, position = fast.take(samples.ray, shaded), samples.position.index_select(0, shaded)
        cells, corner_weights = locate_corners(position[None], field.color_index.shape[1:])
        rows = fast.take(field.color_index, cells)
        coefficients = embedding_bag(rows, field.color, per_sample_weights=corner_weights, mode="sum").requires_grad_()

        basis = evaluate_sh_basis(field.sh_degree, directions)
        channel_sums = torch.eye(3, device=basis.device).repeat(1, basis.shape[1])  # faster than a strided sum
        colors = (channel_sums @ (coefficients * basis.repeat_interleave(3, 1).index_select(0, ray)).T).sigmoid()
        rgb = colors.new_zeros(3, len(directions)).scatter_add(
            1, ray.expand(3, -1), colors * fast.take(weights, shaded)
        )
        loss = compute_loss(PackedRendering(rgb.T, *self.integrate_geometry(samples, weights)))
        grad_logits, grad_coefficients = torch.autograd.grad(loss, (logits, coefficients))

        # The adjoint of the interpolation is another weighted sum, over the samples around each row.
        rows, order = rows.flatten().sort(stable=True)
        rows, counts = rows.unique_consecutive(return_counts=True)
        sample, offsets, corner_weights = order >> 3, counts.cumsum(0) - counts, fast.take(corner_weights, order)
        grad_logits, grad_coefficients = (
            embedding_bag(sample, grad, offsets, per_sample_weights=corner_weights, mode="sum")
            for grad in (fast.take(grad_logits, shaded)[:, None], grad_coefficients.contiguous())
        )
        return RowGradients(rows, grad_logits[:, 0], grad_coefficients)


def _find_first_samples(ray: Tensor, ray_count: int) -> Tensor:
    """Return, for each entry of the sorted `ray` indices, the position of the first entry of the same ray."""
    counts = torch.bincount(ray, minlength=ray_count)
    return fast.take(counts.cumsum(0) - counts, ray)


def _scan_rays(values: Tensor, first: Tensor) -> Tensor:
    """Return the sum of `values` [M] over the earlier samples of each ray."""
    sums = values.cumsum(0, dtype=torch.float64) - values
    return (sums - sums.index_select(0, first)).to(values.dtype)


def _lookup_mask(mask: Tensor, start: Tensor, stride: Tensor, steps: Tensor) -> Tensor:
    """Return `mask` [D,H,W] at `start` + `stride` * `steps`, for x, y and z [3,...] in cells from the box's corner."""
    cell = torch.zeros((), dtype=torch.int32, device=mask.device)
    for axis, size in zip((2, 1, 0), mask.shape, strict=True):
        cell = (stride[axis] * steps).add_(start[axis]).clamp_(0, size - 1).int().add_(cell, alpha=size)
    return fast.take(mask, cell)
