"""Depth consistency between the initial and the refined state, and the refined support."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..geometry import Grid
from ..geometry.projection import generate_pixel_rays, intersect_box
from ..ops import splat
from ..ops.masks import dilate_mask
from ..reference.harmonics import SH_DC_CONSTANT
from ..scene import SceneState
from ..scene.rendering import OPACITY_THRESHOLD, sample_background
from ..sweep.fusion import FAINT_LOGIT
from . import hyperparameters
from .color_table import assign_block_colors, get_sparse_color, index_every_cell, list_cells, make_color_sampler
from .initialization import resample_volume
from .rays import RenderedMaps

# The support of a refined state.


DEPTH_CHANGE_SCALE = 0.03  # the relative depth change, or depth spread, that halves a surface's confidence
CELL_PIXELS = 1.5  # the edge of the cells that average confidence, in pixels of the rendered maps
FULL_ANGULAR_SPREAD = 0.06  # 1 minus the length of the mean direction, for views 40 degrees apart
EMPTY_PRIOR_WEIGHT = 0.05  # the prior weight for the absence of a surface, in pixels


def make_coarse_grid(maps: RenderedMaps, grid: Grid) -> Grid:
    """Return a grid over the same box, no finer than `grid`, whose surface cells the rays of `maps` fully cover."""
    edge = CELL_PIXELS * maps.typical_depth / float(maps.cameras.intrinsics[..., 0, 0].mean())
    scale = min(float(grid.cell.max()) / edge, 1)
    return Grid(grid.bounds, [max(round(size * scale), 1) for size in grid.shape])


def compute_refined_support(
    field: SceneState, initial: RenderedMaps, fitted: RenderedMaps, has_silhouettes: bool, backend: str
) -> Tensor:
    """Return the support [1,1,D,H,W]: at each surface, the mean confidence of the pixels that observe it.

    A pixel retains its `initial` confidence to the extent that its `fitted` depth is unchanged. A surface that only
    the photometric loss created, such as a floater, therefore has none. With `has_silhouettes`, the silhouettes
    remove floaters, so a sharp surface is also confirmed by observations from widely separated directions.
    """
    cameras, grid = fitted.cameras, field.grid
    depth_change = (fitted.depth - initial.depth) / initial.depth.clamp(min=1e-30) / DEPTH_CHANGE_SCALE
    weight = (fitted.visibility > OPACITY_THRESHOLD).float()
    retained = initial.confidence * fitted.visibility / (1 + depth_change**4)
    origins, directions = generate_pixel_rays(cameras.intrinsics, cameras.cam_to_world, cameras.image_size)
    sharpness = fitted.visibility**4 / (
        1 + (fitted.distortion / fitted.depth.clamp(min=1e-30) / DEPTH_CHANGE_SCALE) ** 4
    )
    terms = torch.cat(
        [torch.stack([torch.ones_like(retained), retained, sharpness], -1).view(1, -1, 3), directions], -1
    )
    coarse = make_coarse_grid(fitted, grid)
    sums = splat(
        origins + directions * fitted.depth.reshape(1, -1, 1), terms * weight.reshape(1, -1, 1), coarse, backend=backend
    )
    pixel_counts, confidence = sums[:, :1], sums[:, 1:2]
    if has_silhouettes:  # the sum of unit directions shortens as they diverge
        spread = 1 - sums[:, 3:].norm(dim=1, keepdim=True) / pixel_counts.clamp(min=1e-30)
        confidence = confidence.maximum(sums[:, 2:3] * (spread / FULL_ANGULAR_SPREAD).clamp(max=1))
    return (
        resample_volume(confidence / (pixel_counts + EMPTY_PRIOR_WEIGHT), coarse, grid)
        .clamp_(0, 1)
        .mul_(field.occupancy(0.1))
        .contiguous()
    )


# Consistency with the initial depth, including where the image colours do not constrain depth.


MIN_FAINT_VISIBILITY = 0.005  # above this, a transparent ray's depth is the sweep's estimate
FAINT_LOGIT_TOLERANCE = 0.25  # around the sweep's FAINT_LOGIT
SHELL_MARGIN = 3.0  # cells; the maximum distance from a faint shell's front to its rendered depth
VOTING_VIEWS, MAX_FREE_SPACE_FRACTION = 32, 0.5  # the fraction of those views in which a wall's cell is free space
CAP_CELLS = 2  # the thickness of the cap where the box cuts an object
MIN_COVERAGE = 0.1  # the splatted ray weight above which a cell joins a faint shell
DRIFT_RANGE = 0.05, 0.25  # relative depth changes: an acceptable correction, and a different surface
UNCONFIRMED_WEIGHT = 0.25  # the weight of an initial depth with zero confidence


def solidify_faint_surfaces(state: SceneState, maps: RenderedMaps) -> SceneState:
    """Make opaque the faint shells that the sweep creates where it misclassifies a uniform wall as a backdrop.

    Some shells are a single view's wrong estimate, so a cell stays faint if it is in front of the depths in `maps`.
    """
    logits, grid = state.density_logits, state.grid
    is_interior = ~dilate_mask(logits < FAINT_LOGIT - FAINT_LOGIT_TOLERANCE)
    is_wall = (is_interior & dilate_mask(is_interior & ((logits - FAINT_LOGIT).abs() < FAINT_LOGIT_TOLERANCE)))[:, 0]
    fraction = _measure_free_space_fraction(grid.centers()[is_wall], maps, SHELL_MARGIN * float(grid.cell.max()))
    is_wall[is_wall.clone()] = fraction < MAX_FREE_SPACE_FRACTION
    return state.replace(density_logits=torch.where(is_wall[:, None], hyperparameters.MAX_INITIAL_LOGIT, logits))


def cap_cut_faces(state: SceneState, maps: RenderedMaps) -> SceneState:
    """Make the box's faces opaque, with zero support, where they lie inside the object that `maps` shows uncropped.

    A ray that enters through the cut would otherwise terminate inside the object's shell, close to its support.
    """
    grid, opaque_depth = state.grid, maps.depth.where(maps.visibility > OPACITY_THRESHOLD, torch.inf)
    is_cap = torch.ones_like(state.density_logits[:, 0], dtype=torch.bool)
    is_cap[:, CAP_CELLS:-CAP_CELLS, CAP_CELLS:-CAP_CELLS, CAP_CELLS:-CAP_CELLS] = False
    fraction = _measure_free_space_fraction(
        grid.centers()[is_cap], maps._replace(depth=opaque_depth), -float(grid.cell.max()) / 2
    )
    is_cap[is_cap.clone()] = fraction == 0
    support = None if state.support is None else state.support * ~is_cap[:, None]
    logits = torch.where(is_cap[:, None], hyperparameters.MAX_INITIAL_LOGIT, state.density_logits)
    return state.replace(density_logits=logits, support=support)


def add_faint_surfaces(field: SceneState, initial: RenderedMaps, fitted: RenderedMaps, backend: str) -> SceneState:
    """Give each transparent ray a depth, using a faint shell in the background colour that absorbs about 2%.

    The shell lies at the `initial` estimate or, without one, where the ray exits the box, which is a lower bound on
    the true distance. The ray's depth would otherwise be 0, or that of the nearest residual density.
    """
    assert field.background is not None
    transparent, cameras, grid = (fitted.visibility < OPACITY_THRESHOLD).view(1, -1), fitted.cameras, field.grid
    if not transparent.any():
        return field
    rays = generate_pixel_rays(cameras.intrinsics, cameras.cam_to_world, cameras.image_size)
    origins, directions = (part[transparent][None] for part in rays)
    visibility, depth = (
        maps.reshape(1, -1)[transparent].view(1, -1, 1) for maps in (initial.visibility, initial.depth)
    )
    path = intersect_box(origins, directions, grid.bounds)
    far = path.near + path.length - grid.cell.min() / 2
    has_estimate = (visibility > MIN_FAINT_VISIBILITY) & (visibility < OPACITY_THRESHOLD)
    points = origins + directions * torch.where(has_estimate, depth.minimum(far), far)
    colors = sample_background(field.background, directions, backend)
    terms = torch.cat([colors, torch.ones_like(depth)], -1) * (path.length > 0)
    nested = None if field.nested is None else _add_faint_shell(field.nested, points, terms, fitted, backend)
    return _add_faint_shell(field, points, terms, fitted, backend).replace(nested=nested)


def _add_faint_shell(field: SceneState, points: Tensor, terms: Tensor, maps: RenderedMaps, backend: str) -> SceneState:
    """Add faint density at `points` [1,N,3], whose `terms` [1,N,4] are a weighted colour and its weight."""
    grid, coarse = field.grid, make_coarse_grid(maps, field.grid)
    sums = splat(points, terms, coarse, backend=backend)
    is_faint = (resample_volume(sums[:, 3:], coarse, grid) > MIN_COVERAGE) & (field.density_logits < FAINT_LOGIT)
    sample_sums = make_color_sampler(index_every_cell(sums), coarse, grid)

    def get_colors(cells: Tensor) -> Tensor:
        color_sums, weights = sample_sums(cells).split(3, 1)
        constant_terms = (color_sums / weights).clamp(0.005, 0.995).logit() / SH_DC_CONSTANT
        return pad(constant_terms, (0, field.stored_color.shape[1] - 3))

    cells = list_cells(is_faint & ~field.occupancy(hyperparameters.MIN_OPTICAL_THICKNESS))
    color = assign_block_colors(get_sparse_color(field), cells, get_colors)
    return field.replace(density_logits=torch.where(is_faint, FAINT_LOGIT, field.density_logits), color=color)


def compute_prior_strength(confidence: Tensor, view_count: int) -> Tensor:
    """Return the relative weight of the prior on an initial depth, from 0 to 1. More views lower it if unconfirmed."""
    view_ratio = min(hyperparameters.UNCONFIRMED_PRIOR_VIEW_COUNT / view_count, 1)
    unconfirmed_strength = view_ratio**hyperparameters.UNCONFIRMED_PRIOR_EXPONENT
    return unconfirmed_strength + (1 - unconfirmed_strength) * confidence**4


def measure_depth_drift(initial: RenderedMaps, fitted: RenderedMaps) -> float:
    """Return the confidence-weighted fraction of the `initial` surfaces that are absent or displaced in `fitted`."""
    weights = (initial.visibility > OPACITY_THRESHOLD) * (initial.confidence + UNCONFIRMED_WEIGHT)
    change = (fitted.depth / initial.depth.clamp(min=1e-30) - 1).abs().where(fitted.visibility > OPACITY_THRESHOLD, 1)
    drift = ((change - DRIFT_RANGE[0]) / (DRIFT_RANGE[1] - DRIFT_RANGE[0])).clamp(0, 1)
    drift = drift * compute_prior_strength(initial.confidence, initial.cameras.views)
    return float((weights * drift).sum() / weights.sum().clamp(min=1))


def _measure_free_space_fraction(points: Tensor, maps: RenderedMaps, margin: float) -> Tensor:
    """Return the fraction of observing views with each point [N,3] over `margin` in front of their depth, or NaN."""
    height, width = maps.cameras.image_size
    in_frame_count, in_front_count = points.new_zeros(2, len(points))
    for view in range(0, maps.cameras.views, -(-maps.cameras.views // VOTING_VIEWS)):
        camera = maps.cameras[:, view]
        pixels, _, in_frame = (part[0, 0] for part in camera.project(points[None]))
        column, row = pixels.where(in_frame[:, None], 0).round().long().unbind(-1)
        depth = maps.depth[view, row.clamp(0, height - 1), column.clamp(0, width - 1)]
        in_frame_count += in_frame
        in_front_count += in_frame & ((points - camera.centers[0]).norm(dim=-1) < depth - margin)
    return in_front_count / in_frame_count
