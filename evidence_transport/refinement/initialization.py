"""Initialization and resampling of the volumes and the background that refinement optimizes."""

import math

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad, softplus

from ..geometry import Grid
from ..geometry.sizing import make_near_cubic_grid
from ..ops import splat
from ..ops.masks import dilate_mask
from ..reference.harmonics import SH_DC_CONSTANT
from ..scene import SceneState, SparseVolume, render_rays
from ..scene.rendering import OPACITY_THRESHOLD, directions_to_equirectangular
from ..sweep.filters import compute_local_max, compute_local_mean
from ..sweep.fusion import EMPTY_LOGIT
from . import hyperparameters
from .color_table import build_color_table, get_sparse_color, index_every_cell, make_color_sampler
from .rays import RayDataset, RenderedMaps

# The visual hull: the cells that project onto the backdrop in no image.


HULL_RESOLUTION, FINE_HULL_RESOLUTION = 96, 160
MAX_HULL_VIEWS = 100
MIN_OBSERVED_FRACTION = 0.5  # the fraction of the views whose image must contain a cell inside the hull
SAMPLED_RAYS = 2**14
MAX_MISSED_FRACTION = 0.005  # the fraction of an object's rays that may miss the hull in a box that encloses it


def compute_visual_hull(
    dataset: RayDataset, box: Tensor, resolution: int = HULL_RESOLUTION
) -> tuple[Grid, Tensor, Tensor]:
    """Carve the visual hull of `dataset` in `box` [1,2,3].

    Returns:
        grid: a grid over `box`.
        uncarved: bool [1,1,D,H,W], the cells that no view shows as backdrop.
        inside: bool [1,1,D,H,W], the uncarved cells that at least `MIN_OBSERVED_FRACTION` of the views observe.
    """
    grid = make_near_cubic_grid(box, resolution, min_cells=2)
    centers, (height, width) = grid.centers().flatten(1, 3), dataset.cameras.image_size
    uncarved, observer_counts = torch.ones_like(centers[0, :, 0], dtype=torch.bool), torch.zeros_like(centers[0, :, 0])
    views = range(0, dataset.cameras.views, -(-dataset.cameras.views // MAX_HULL_VIEWS))
    for view in views:
        cells, camera = uncarved.nonzero()[:, 0], dataset.cameras[:, view : view + 1]
        pixels, depth, in_frustum = (part[0, 0] for part in camera.project(centers[:, cells]))
        if not in_frustum.any():
            continue
        radius = int(camera.intrinsics[0, 0, 0, 0] * grid.cell.max() / 2 / depth[in_frustum].median() + 0.5)
        silhouette = compute_local_max(dataset.get_silhouette(view)[None, None].float(), radius)[0]
        column, row = pixels.nan_to_num().round().long().unbind(-1)
        uncarved[cells] = ~in_frustum | (silhouette[0, row.clamp(0, height - 1), column.clamp(0, width - 1)] > 0)
        observer_counts[cells] += in_frustum
    inside = uncarved & (observer_counts >= MIN_OBSERVED_FRACTION * len(views))
    return grid, uncarved.view(1, 1, *grid.shape), inside.view(1, 1, *grid.shape)


def find_enclosing_box(dataset: RayDataset, box: Tensor, backend: str) -> Tensor | None:
    """Return bounds around `box` [1,2,3] and the silhouetted object if `box` cuts through it, and otherwise None."""
    grid, uncarved, _ = compute_visual_hull(dataset, box)
    logits = torch.where(uncarved, 20.0, -20.0)
    hull = SceneState(grid, logits, torch.zeros_like(logits), None, 1 / float(grid.cell.max()))
    rays = dataset[dataset.sample_indices(0, min(dataset.count, SAMPLED_RAYS))]
    rendering = render_rays(
        hull, rays.origins, rays.directions, samples=HULL_RESOLUTION, outputs="visibility", backend=backend
    )
    is_object = rays.usable & (rays.alpha > OPACITY_THRESHOLD)
    if (is_object & (rendering.visibility < OPACITY_THRESHOLD)).sum() <= MAX_MISSED_FRACTION * is_object.sum():
        return None
    centers = dataset.cameras.centers[0]
    radius = (centers - box[0].mean(0)).norm(dim=-1).mean()
    grid, _, inside = compute_visual_hull(
        dataset, box.mean(1, keepdim=True) + torch.stack([-radius, radius]).view(1, 2, 1)
    )
    cells = grid.centers()[inside[:, 0]]
    corners = torch.cat([cells - 2 * grid.cell, cells + 2 * grid.cell, box[0]])
    return torch.stack([corners.amin(0), corners.amax(0)])[None]


# Conversion and resampling of the state that is optimized.


def make_trainable_state(state: SceneState, degree: int) -> SceneState:
    """Convert `state` to harmonics of `degree` and finite FP32 logits, with a density scale near 1 / cell size."""
    logits, color = state.density_logits.detach().float(), state.stored_color
    color = color if isinstance(color, SparseVolume) else index_every_cell(color.detach())
    values = color.values.detach().float()
    scale, edge = float(state.density_scale), float(state.grid.cell.max())
    if not 0.25 <= scale * edge <= 4:
        density = (softplus(logits) * (scale * edge)).clamp(1e-12, hyperparameters.MAX_INITIAL_LOGIT)
        logits, scale = density + (-torch.expm1(-density)).log(), 1 / edge
    if state.sh_degree is None:
        values = values.clamp(0.005, 0.995).logit() / SH_DC_CONSTANT
    color = SparseVolume(color.index, pad(values, (0, 3 * (degree + 1) ** 2 - values.shape[1])).contiguous())
    logits = logits.clamp(
        hyperparameters.MIN_INITIAL_LOGIT
        if logits.max() > hyperparameters.INITIAL_DENSITY_LOGIT
        else hyperparameters.INITIAL_DENSITY_LOGIT,
        hyperparameters.MAX_INITIAL_LOGIT,
    )
    return SceneState(state.grid, logits, color, None, scale, sh_degree=degree, background=state.background, step=edge)


def carve_visual_hull(field: SceneState, dataset: RayDataset, resolution: int = HULL_RESOLUTION) -> SceneState:
    """Return `field` with its density logits set to `MIN_INITIAL_LOGIT` outside the visual hull of `dataset`.

    Inside a tight hull, clamp the logits to `HULL_LOGIT_RANGE` so that thin structures receive gradients.
    """
    grid, uncarved, inside = compute_visual_hull(dataset, field.grid.bounds, resolution)
    uncarved, inside = (resample_volume(cells.float(), grid, field.grid) > 0.25 for cells in (uncarved, inside))
    logits = field.density_logits
    if dataset.has_silhouettes:
        logits = torch.where(inside, logits.clamp(*hyperparameters.HULL_LOGIT_RANGE), logits)
    return field.replace(density_logits=torch.where(uncarved, logits, hyperparameters.MIN_INITIAL_LOGIT))


def resample_state(field: SceneState, grid: Grid, detailed: Tensor | None = None) -> SceneState:
    """Resample `field` on `grid`, with a step of one cell.

    The cells that are true in `detailed` [1,1,D,H,W], by default all, own the last rows of the colour table.
    """
    logits = resample_volume(field.density_logits, field.grid, grid)
    resampled = field.replace(grid=grid, density_logits=logits, step=float(grid.cell.max()))
    detailed = torch.ones_like(logits, dtype=torch.bool) if detailed is None else detailed
    get_colors = make_color_sampler(get_sparse_color(field), field.grid, grid)
    return resampled.replace(color=build_color_table(resampled, detailed, get_colors))


def resample_mask(mask: Tensor, source: Grid, target: Grid) -> Tensor:
    """Resample `mask` [1,1,...] from `source` to `target`, taking the nearest cell."""
    for axis in (4, 3, 2):
        mask = mask.index_select(axis, _locate_centers(source, target, axis - 2).round().long())
    return mask


def _locate_centers(source: Grid, target: Grid, axis: int) -> Tensor:
    """Return the centres of `target` along `axis` of its shape, in the clamped grid coordinates of `source`."""
    low, high = ((target.bounds[0] - source.bounds[0, 0]) / (source.bounds[0, 1] - source.bounds[0, 0]))[:, 2 - axis]
    fraction = (torch.arange(target.shape[axis], device=low.device) + 0.5) / target.shape[axis]
    return ((low + fraction * (high - low)) * source.shape[axis] - 0.5).clamp(0, source.shape[axis] - 1)


def extend_field(field: SceneState, grid: Grid) -> SceneState:
    """Resample `field` on a `grid` with a larger box, with free space outside the original box."""
    extended = resample_state(field, grid)
    is_inside = field.grid.contains(grid.centers())[:, None]
    return extended.replace(
        density_logits=torch.where(is_inside, extended.density_logits, hyperparameters.MIN_INITIAL_LOGIT)
    )


def crop_state(state: SceneState, grid: Grid) -> SceneState:
    """Resample `state`, including its support, on a `grid` with a smaller box."""
    support = None if state.support is None else resample_volume(state.support, state.grid, grid).contiguous()
    occupancy = resample_mask(dilate_mask(compute_training_occupancy(state)), state.grid, grid)
    return resample_state(state.replace(support=None), grid, occupancy).replace(support=support)


def resample_volume(volume: Tensor, source: Grid, target: Grid) -> Tensor:
    """Resample `volume` [1,C,...] from `source` to `target` by separable linear interpolation, channels last."""
    cells = volume[0].movedim(0, -1)
    for axis in (2, 1, 0):
        size, position = cells.shape[axis], _locate_centers(source, target, axis)
        lower, weight = position.long(), position.frac().float().view(-1, *[1] * (3 - axis))
        cells = cells.index_select(axis, lower).lerp_(cells.index_select(axis, (lower + 1).clamp(max=size - 1)), weight)
    return cells.contiguous()[None].movedim(-1, 1)


def compute_training_occupancy(field: SceneState) -> Tensor:
    """Return the occupancy that refinement uses to skip empty cells."""
    return field.occupancy(hyperparameters.MIN_OPTICAL_THICKNESS)


def compute_occupied_bounds(field: SceneState) -> Tensor:
    """Return the bounds [1,2,3] of the occupied cells, or the whole box if there are none."""
    occupancy = compute_training_occupancy(field)[0, 0]
    spans = [occupancy.any(others).nonzero()[:, 0] for others in ((0, 1), (0, 2), (1, 2))]
    if len(spans[0]) == 0:
        return field.grid.bounds
    return field.grid.to_world(torch.stack([torch.stack([span[0] - 0.5, span[-1] + 0.5]) for span in spans], -1)[None])


def clear_unoccupied_cells(field: SceneState) -> SceneState:
    """Empty the cells that no occupied cell interpolates, so that `field` renders the same without its occupancy."""
    return field.replace(
        density_logits=torch.where(dilate_mask(compute_training_occupancy(field)), field.density_logits, EMPTY_LOGIT),
        nested=None if field.nested is None else clear_unoccupied_cells(field.nested),
    )


# The background map, fitted to the pixels that show content beyond the box.


MAX_BACKGROUND_HEIGHT = 512
CPU_PIXELS, GPU_PIXELS, BATCH_SIZE = 2**21, 2**24, 2**20
# The weight of a pixel that shows a surface. It matters only away from the background pixels: where their mean weight
# in a texel, within INPAINTING_DEGREES, is below MIN_COVERAGE.
SURFACE_PIXEL_WEIGHT = 0.1
INPAINTING_DEGREES, MIN_COVERAGE = 6.0, 0.01
COARSE_LEVEL_WEIGHT = 0.1  # a texel with this relative weight takes half its colour from the coarser level


def fit_background(dataset: RayDataset, maps: RenderedMaps, backend: str) -> Tensor:
    """Fit an equirectangular map [1,3,h,2h] with about one texel per pixel, inpainting unobserved directions."""
    if dataset.backdrop is not None:
        return dataset.backdrop.view(1, 3, 1, 1).clone()
    focal = float(dataset.cameras.intrinsics[..., 0, 0].mean())
    count = min(dataset.count, CPU_PIXELS if dataset.images.is_cpu else GPU_PIXELS)
    height = min(
        2 ** round(math.log2(max(math.pi * focal * math.sqrt(count / dataset.count), 4))), MAX_BACKGROUND_HEIGHT
    )
    grid = Grid(dataset.unprojection.new_zeros(1, 2, 3), (1, height, 2 * height + 2), validate=False)
    sums = dataset.unprojection.new_zeros(1, 8, *grid.shape)  # of the transparent pixels, then of the surfaces
    max_depth = maps.depth.max().clamp(min=1e-30)
    for indices in dataset.sample_indices(0, count).split(BATCH_SIZE):
        rays = dataset[indices]
        visibility, depth, _ = maps.sample_at(rays)
        weights = (1 - visibility) ** 4, SURFACE_PIXEL_WEIGHT * (depth / max_depth).clamp(min=0.05) ** 6
        points = directions_to_equirectangular(rays.directions, height, 2 * height)
        colors = pad(rays.color, (0, 1), value=1) * (rays.usable & ~rays.is_validation)
        terms = torch.cat([colors * weight for weight in weights], 1)
        sums += splat(points[None], terms[None], grid, coordinates="grid", backend=backend)
    sums = sums[:, :, 0]
    sums[..., 1] += sums[..., -1]
    sums[..., -2] += sums[..., 0]
    transparent, surfaces = sums[..., 1:-1].split(4, 1)
    coverage = compute_local_mean(transparent[:, 3:], 2 * round(height * INPAINTING_DEGREES / 180) + 1)
    return _fill_holes(transparent + surfaces / (1 + (coverage / MIN_COVERAGE).square()))


def _fill_holes(sums: Tensor) -> Tensor:
    """Normalize weighted `sums` [1,4,h,2h] to colours, filling low-weight texels from coarser levels (push-pull)."""
    if sums.shape[2] == 1:
        return (sums[:, :3] + sums[:, :3].flip(3) * COARSE_LEVEL_WEIGHT + 0.5e-30) / (
            sums[:, 3:] + sums[:, 3:].flip(3) * COARSE_LEVEL_WEIGHT + 1e-30
        )
    coarser = avg_pool2d(sums, 2)
    coarser = torch.cat([_fill_holes(coarser), coarser[:, 3:]], 1)
    wrapped = torch.cat([coarser[..., -1:], coarser, coarser[..., :1]], -1)
    coarse_color, weight = interpolate(wrapped, scale_factor=2, mode="bilinear")[..., 2:-2].split(3, 1)
    weight = COARSE_LEVEL_WEIGHT * weight + 1e-30
    return (sums[:, :3] + weight * coarse_color) / (sums[:, 3:] + weight)
