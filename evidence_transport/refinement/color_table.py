"""The sparse colour of a refined state: a row for each visible cell, and one for each block of the other cells."""

from collections.abc import Callable

import torch
from torch import Tensor

from ..chunking import get_chunk_length
from ..geometry import Grid
from ..ops.masks import dilate_mask
from ..ops.packed_marching import SAMPLES_PER_RAY, PackedMarcher
from ..ops.reference_render import interpolate_table
from ..scene import SceneState, SparseVolume
from ..scene.rendering import make_voxel_field
from . import hyperparameters
from .rays import RayDataset

BLOCK_SIZE = 4  # cells along the edge of a block that shares a row
MIN_VISIBLE_WEIGHT = 0.05  # the summed weight of all training rays from which a cell is visible
MIN_COLORED_LOGIT = -7.0  # between free space and a faint shell
THRESHOLD_GROWTH = 1.5
CPU_RAYS, GPU_RAYS = 2**20, 2**25  # the rays that `compute_cell_weights` samples

ColorFunction = Callable[[Tensor], Tensor]  # from flat cell indices [M] to their colours [M,C]


def get_sparse_color(field: SceneState) -> SparseVolume:
    assert isinstance(field.stored_color, SparseVolume)
    return field.stored_color


def index_every_cell(volume: Tensor) -> SparseVolume:
    """Return `volume` [1,C,D,H,W] as a table with a row for each cell."""
    values = volume[0].flatten(1).T.contiguous()
    index = torch.arange(len(values), dtype=torch.int32, device=values.device)
    return SparseVolume(index.view(1, *volume.shape[2:]), values)


def list_cells(mask: Tensor) -> Tensor:
    """Return the flat indices of the true cells of `mask`, in ascending order."""
    return mask.flatten().nonzero()[:, 0]


def compute_cell_weights(field: SceneState, dataset: RayDataset) -> Tensor:
    """Return the sum [1,1,D,H,W] of the weights that the rays of `dataset` give to each cell's colour."""
    assert field.step is not None
    occupancy = field.occupancy(hyperparameters.MIN_OPTICAL_THICKNESS)
    marcher = PackedMarcher(make_voxel_field(field), occupancy, field.step, hyperparameters.MIN_WEIGHT)
    sums = field.density_logits.new_zeros(occupancy.shape)
    ray_count = min(dataset.count, CPU_RAYS if sums.is_cpu else GPU_RAYS)
    for indices in dataset.sample_indices(0, ray_count).sort().values.split(get_chunk_length(sums, SAMPLES_PER_RAY)):
        rays = dataset[indices]
        jitter = torch.full_like(rays.alpha[:, 0], 0.5)
        marcher.accumulate_weights(marcher.find_samples(rays.origins, rays.directions * rays.usable, jitter), sums)
    return sums.mul_(dataset.count / ray_count)


def select_trained_cells(weights: Tensor, max_count: int) -> Tensor:
    """Return the mask of the visible cells and their neighbours, without the lowest `weights` beyond `max_count`.

    A cell's weight falls with the square of its distance, so distant scenery is excluded before the subject.
    """
    threshold = hyperparameters.MIN_TRAINED_WEIGHT
    while (trained := dilate_mask(weights > threshold)).count_nonzero() > max_count:
        threshold *= THRESHOLD_GROWTH
    return trained


def make_color_sampler(color: SparseVolume, source: Grid, target: Grid) -> ColorFunction:
    """Return a function that interpolates `color`, over the box of `source`, at the centres of cells of `target`."""
    scale = 2 / (source.bounds[0, 1] - source.bounds[0, 0])
    stride, start = target.cell[0] * scale, (target.bounds[0, 0] - source.bounds[0, 0]) * scale - 1

    def sample_color(cells: Tensor) -> Tensor:
        position = start + (torch.stack(_unravel_cells(cells, target.shape)[::-1], -1) + 0.5) * stride
        return interpolate_table(color.values, color.index, position[None].float(), None)[0].T

    return sample_color


def build_color_table(field: SceneState, detailed: Tensor, get_colors: ColorFunction) -> SparseVolume:
    """Return a colour on the grid of `field` whose last rows belong to the `detailed` cells, in their order.

    The other cells that a sample with density can interpolate share a row for each block. The rest share row 0.
    """
    index = torch.zeros(detailed.shape[1:], dtype=torch.int32, device=detailed.device)
    color = SparseVolume(index, field.density_logits.new_zeros(1, field.stored_color.shape[1]))
    is_needed = dilate_mask(dilate_mask(field.density_logits > MIN_COLORED_LOGIT))
    color = assign_block_colors(color, list_cells(is_needed & ~detailed), get_colors)
    cells, first_row = list_cells(detailed), len(color.values)
    values = color.values.new_empty(first_row + len(cells), color.values.shape[1])
    values[:first_row] = color.values
    chunk_length = get_chunk_length(values, values.shape[1])
    for rows, chunk in zip(values[first_row:].split(chunk_length), cells.split(chunk_length), strict=True):
        rows.copy_(get_colors(chunk))
    color.index.view(-1)[cells] = torch.arange(first_row, len(values), dtype=torch.int32, device=cells.device)
    return SparseVolume(color.index, values)


def assign_block_colors(color: SparseVolume, cells: Tensor, get_colors: ColorFunction) -> SparseVolume:
    """Return a copy of `color` with a new row for each block of `cells`, which holds the mean of their colours."""
    shape = color.index.shape[1:]
    z, y, x = (position // BLOCK_SIZE for position in _unravel_cells(cells.int(), shape))
    _, blocks, counts = ((z * shape[1] + y) * shape[2] + x).unique(return_inverse=True, return_counts=True)
    sums = color.values.new_zeros(color.values.shape[1], len(counts))
    chunk_length = get_chunk_length(sums, len(sums))
    for chunk, chunk_blocks in zip(cells.split(chunk_length), blocks.split(chunk_length), strict=True):
        sums.scatter_add_(1, chunk_blocks.expand(len(sums), -1), get_colors(chunk).T)
    index = color.index.clone()
    index.view(-1)[cells] = blocks.int() + len(color.values)
    return SparseVolume(index, torch.cat([color.values, (sums / counts).T]))


def prune_color_table(state: SceneState, dataset: RayDataset, max_rows: int) -> SceneState:
    """Return `state` with a separate row only for each visible cell, up to the `max_rows` of the largest weight.

    The logits away from those cells are rounded to integers, which compress well.
    """
    color, weights = get_sparse_color(state), compute_cell_weights(state, dataset)
    is_visible = weights >= MIN_VISIBLE_WEIGHT
    if (excess := int(is_visible.count_nonzero()) - max_rows) > 0:
        is_visible = weights > weights[is_visible].sort().values[excess - 1]
    logits = torch.where(dilate_mask(is_visible), state.density_logits, state.density_logits.round())
    state, index = state.replace(density_logits=logits), color.index.flatten()
    return state.replace(
        color=build_color_table(state, is_visible, lambda cells: color.values.index_select(0, index[cells]))
    )


def _unravel_cells(cells: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the z, y and x of flat indices."""
    lines = cells // shape[2]
    z = lines // shape[1]
    return z, lines - z * shape[1], cells - lines * shape[2]
