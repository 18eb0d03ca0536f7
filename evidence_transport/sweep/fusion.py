"""Grid fitting, and fusion of depth maps into evidence and a scene state."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, pad

from ..chunking import get_chunk_length
from ..geometry import Cameras, Grid
from ..geometry.grid import compute_cell_size, make_cell_coordinates, world_to_grid
from ..geometry.projection import apply_matrix, make_pixel_grid, make_projection_matrix, make_unprojection_matrix
from ..ops.validation import check_count, check_geometry
from ..scene import SceneState
from .depth import DepthMaps, estimate_depth_maps
from .validation import MIN_AGREEMENT, check_pose_direction, check_surfaces_found

# Fusion of depth maps on the voxel grid.


SOLID_THICKNESS = 4.0  # cells behind a surface that a view treats as solid
TRUNCATION_DISTANCE = 2.0  # cells; signed distances in front of a surface are truncated to this
UNCONFIRMED_WEIGHT = 0.4  # the weight of a depth that no other view confirms
EXTRAPOLATION_WEIGHT = 0.5  # the relative weight of a border pixel for cells outside the image
MIN_SUPPORT_WIDTH = 0.3  # cells; the half-width of the support of an exact depth
# Added to that half-width at confidence 1 and at confidence 0, relative to the depth.
CONFIDENT_DEPTH_ERROR, UNCONFIRMED_DEPTH_ERROR = 0.012, 0.06
EMPTY_PRIOR_WEIGHT = 0.1  # the prior weight for the absence of a surface
OCCLUDED_VOTE_WEIGHT = 0.1  # a view's vote against a surface that is occluded in it
MAX_UNCONFIRMED_SUPPORT = 0.4  # the support limit from any number of unconfirmed depths


class FusedVolumes(NamedTuple):
    support: Tensor  # [B,1,D,H,W], in [0,1]
    distance: Tensor  # [B,1,D,H,W], truncated signed distance in longest cell edges; negative inside
    weight: Tensor  # [B,1,D,H,W], the total weight of the views in `distance`
    color: Tensor  # [B,3,D,H,W]
    presence: Tensor  # [B,1,D,H,W], in [0,1]; near 0 where the background is visible through the cell


def fuse_depth_maps(maps: DepthMaps, grid: Grid) -> FusedVolumes:
    """Fuse `maps` on `grid` by weighted voting.

    Each view votes for a surface near its depth and for free space in front of it, and abstains far behind it.
    A background pixel votes against any surface on its ray.
    """
    cameras, bounds = maps.cameras.to(torch.float64), grid.bounds.detach().double()
    height, width = cameras.image_size
    cell = compute_cell_size(bounds, grid.shape)
    unit = cell.amax(-1)[:, None]
    centers = world_to_grid(cameras.centers, bounds[:, None], grid.shape).float()
    projection = make_projection_matrix(cameras.intrinsics, cameras.cam_to_world) * (cell / unit)[:, None, None]
    rows = [projection[:, :, axis] * (2 / (n - 1)) - projection[:, :, 2] for axis, n in enumerate((width, height))]
    projection = torch.stack([*rows, projection[:, :, 2]], 2).float()
    texels = _pack_depth_texels(maps, unit.float())

    cells = make_cell_coordinates(grid.shape, centers).flatten(0, 2).T.contiguous()
    chunks = []
    for chunk in cells.split(get_chunk_length(cells, 4 * cameras.batch * cameras.views), 1):
        offsets = (chunk - centers[..., None]).split(1, 2)
        columns = projection[..., None].unbind(3)
        chunks.append(
            _accumulate_votes(
                texels, (columns[0] * offsets[0]).addcmul_(columns[1], offsets[1]).addcmul_(columns[2], offsets[2])
            )
        )
    return FusedVolumes(*(torch.cat(field, -1).unflatten(-1, grid.shape) for field in zip(*chunks, strict=True)))


def _pack_depth_texels(maps: DepthMaps, unit: Tensor) -> Tensor:
    """Pack [B,V,8,h,w]: z-depth in cells, surface distance per unit z, weight, support width, background, RGB."""
    cameras = maps.cameras
    unproject = make_unprojection_matrix(cameras.intrinsics, cameras.cam_to_world).float()[:, :, None, None]
    lengths = apply_matrix(unproject, make_pixel_grid(cameras.image_size, unproject)).norm(dim=-1)[:, :, None]
    has_depth = maps.depth > 0
    z = torch.where(has_depth, maps.depth / unit[..., None, None, None] / lengths, 1)
    slopes = [_compute_min_slope(-z.log(), axis) for axis in (4, 3)]
    pixels = make_pixel_grid(cameras.image_size, z).movedim(-1, 0)
    plane = torch.cat([*slopes, 1 - slopes[0] * pixels[0] - slopes[1] * pixels[1]], 2).movedim(2, -1)
    normal = apply_matrix(cameras.intrinsics.float().mT[:, :, None, None], plane)
    distance_per_z = torch.maximum(1 / normal.norm(dim=-1)[:, :, None], 0.3 * lengths)
    support_width = (
        MIN_SUPPORT_WIDTH**2
        + (
            (UNCONFIRMED_DEPTH_ERROR + (CONFIDENT_DEPTH_ERROR - UNCONFIRMED_DEPTH_ERROR) * maps.confidence)
            * z
            * distance_per_z
        ).square()
    ).sqrt()
    return torch.cat(
        [
            z,
            distance_per_z,
            (maps.confidence + UNCONFIRMED_WEIGHT) * has_depth,
            support_width,
            maps.background,
            maps.color,
        ],
        2,
    )


def _compute_min_slope(maps: Tensor, axis: int) -> Tensor:
    """Return the one-sided difference of smaller magnitude along `axis`, which avoids depth discontinuities."""
    steps = maps.diff(dim=axis)
    steps = pad(steps, (1, 1, 0, 0, 0, 0) if axis == 4 else (0, 0, 1, 1, 0, 0), "replicate")
    before, after = steps.narrow(axis, 0, maps.shape[axis]), steps.narrow(axis, 1, maps.shape[axis])
    return torch.where(before.abs() < after.abs(), before, after)


def _accumulate_votes(texels: Tensor, homogeneous: Tensor) -> FusedVolumes:
    """Return the volumes, each [B,C,N], for the cells with image positions `homogeneous` [B,V,3,N]."""
    z = homogeneous[:, :, 2:]
    position = homogeneous[:, :, :2] / z.clamp(min=1e-6)
    samples = grid_sample(texels.flatten(0, 1), position.flatten(0, 1).mT[:, None], "nearest", "border", True)
    surface_z, distance_per_z, weight, support_width, background, color = samples.view(*z.shape[:2], 8, -1).split(
        [1] * 5 + [3], 2
    )
    outside = (position.abs().amax(2, keepdim=True) - 1).relu_()
    confidence = (weight - UNCONFIRMED_WEIGHT) * (1 - 50 * outside).relu_()
    weight = (
        weight * z.sign().relu_() * ((1 - 50 * outside).clamp_(min=EXTRAPOLATION_WEIGHT) / (1 + 25 * outside.square()))
    )
    distance = (surface_z - z) * distance_per_z

    proximity = (1 + (distance / support_width).square() / 2).square().reciprocal()
    surface_votes = (weight * proximity * torch.lerp(confidence, confidence.new_ones(()), MAX_UNCONFIRMED_SUPPORT)).sum(
        1
    )
    votes = (weight * torch.maximum(proximity, distance.sign().clamp_(min=OCCLUDED_VOTE_WEIGHT))).sum(1)
    distance_weight = weight * (distance + SOLID_THICKNESS + 1).clamp_(0, 1)
    total_weight = distance_weight.sum(1)
    mean_distance = (
        (distance_weight * distance.clamp(max=TRUNCATION_DISTANCE)).sum(1) + 1e-9 * TRUNCATION_DISTANCE
    ) / (total_weight + 1e-9)
    color_weight = weight * distance_per_z / (1 + distance.square() / 4).square() + 1e-20
    background_votes = (weight * background).sum(1)
    presence = 1 - background_votes / (background_votes + (distance_weight * (1 - background)).sum(1) + 1e-4)
    return FusedVolumes(
        presence * surface_votes / (votes + EMPTY_PRIOR_WEIGHT),
        mean_distance,
        total_weight,
        (color_weight * color).sum(1) / color_weight.sum(1),
        presence,
    )


# Fitting a grid to the depth maps.


MAX_RELATIVE_DEPTH = 5.0  # in median depths; farther points are background, to preserve resolution
BOX_MARGIN = 0.09  # a fraction of the longest edge, on every side
CELL_BUDGET = 128**3  # the cell count of a default grid for small images; up to twice this for large images
MIN_CELL_PIXELS = 1.0  # in pixels at the median depth
SAMPLED_PIXELS = 2**18


def fit_grid(
    images: Tensor,
    cameras: Cameras,
    *,
    resolution: int | None = None,
    shape: Sequence[int] | None = None,
    masks: Tensor | None = None,
    validate: bool = True,
    backend: str = "auto",
) -> Grid:
    """Fit an axis-aligned grid around the surfaces that the plane sweep finds in `images`.

    Args:
        resolution: the number of cubic cells along the longest edge. By default a cell is about a pixel wide, within
            a budget of 128^3 cells (twice that for large images).
        shape: (D, H, W), as an alternative to `resolution`; the cells need not be cubes.

    Raises:
        ValueError: if the views have too little baseline or overlap to locate a surface, or the poses are inverted.
    """
    if resolution is not None and shape is not None:
        raise ValueError(f"pass resolution or shape, not both; got resolution={resolution} and shape={shape}")
    maps = estimate_depth_maps(images, cameras, masks=masks, validate=validate, backend=backend)
    check_pose_direction(maps, backend)
    return fit_grid_to_depth(maps, resolution, shape)


def fit_grid_to_depth(maps: DepthMaps, resolution: int | None = None, shape: Sequence[int] | None = None) -> Grid:
    """Like `fit_grid`, for precomputed depth `maps`."""
    check_surfaces_found(maps)
    boxes, footprints = zip(*(_fit_box(maps, scene) for scene in range(maps.cameras.batch)), strict=True)
    bounds = torch.stack(boxes)
    if shape is not None:
        return Grid(bounds.to(maps.cameras.dtype), shape)

    edges = bounds[:, 1] - bounds[:, 0]
    proportions = (edges / edges.amax(1, keepdim=True)).amax(0)
    if resolution is None:
        budget = CELL_BUDGET * min(max(math.prod(maps.cameras.image_size) / 160**2, 1), 2)
        pixel_resolution = (edges.amax(1) / torch.stack(footprints)).max() / MIN_CELL_PIXELS
        resolution = max(int(min((budget / proportions.prod()) ** (1 / 3), pixel_resolution)), 32)
    counts = (proportions * check_count("resolution", resolution, 1)).ceil()
    half_size = (edges / counts).amax(1, keepdim=True) * counts / 2
    bounds = torch.stack([bounds.mean(1) - half_size, bounds.mean(1) + half_size], 1)
    return Grid(bounds.to(maps.cameras.dtype), counts.flip(0).long().tolist())


def _fit_box(maps: DepthMaps, scene: int) -> tuple[Tensor, Tensor]:
    """Return one scene's bounds [2,3] in FP64, and the footprint of a pixel at its median depth."""
    cameras = maps.cameras[scene].to(torch.float64)
    stride = math.ceil(math.sqrt(maps.depth[scene].numel() / SAMPLED_PIXELS))
    depth, agreement = (field[scene, :, 0, ::stride, ::stride] for field in (maps.depth, maps.agreement))
    directions = torch.stack([cameras[:, v].rays()[1][0, 0, ::stride, ::stride] for v in range(cameras.views)])
    points = cameras.centers[0, :, None, None] + directions * depth[..., None]
    median = maps.depth[scene][maps.agreement[scene] > MIN_AGREEMENT].median().double()
    in_range = (depth > 0) & (depth < MAX_RELATIVE_DEPTH * median)
    quantiles = points.new_tensor([0.002, 0.998]), points.new_tensor([0.02, 0.98])
    confirmed_bounds = points[in_range & (agreement > MIN_AGREEMENT)].quantile(quantiles[0], 0)
    overall_bounds = points[in_range].quantile(quantiles[1], 0)
    low = torch.minimum(confirmed_bounds[0], overall_bounds[0])
    high = torch.maximum(confirmed_bounds[1], overall_bounds[1])
    margin = BOX_MARGIN * (high - low).max()
    return torch.stack([low - margin, high + margin]), median / cameras.intrinsics[0, :, 0, 0].mean()


class SweepEvidence(NamedTuple):
    """The result of `sweep_evidence`."""

    support: Tensor  # [B,1,D,H,W], in [0,1]
    depth: Tensor  # [B,V,1,h,w], along the ray; 0 where masked
    confidence: Tensor  # [B,V,1,h,w], in [0,1]; near 0 where the depth is unconfirmed


def sweep_evidence(
    images: Tensor,
    cameras: Cameras,
    grid: Grid,
    *,
    masks: Tensor | None = None,
    validate: bool = True,
    backend: str = "auto",
) -> SweepEvidence:
    """Estimate depth maps by plane sweep, and fuse them into surface support on `grid`.

    The depth maps do not depend on `grid`. Views without overlap give a confidence near 0, and one view gives zeros.

    Args:
        images: [B,V,3,h,w], floats in [0,1] or uint8.
        cameras: [B,V].
        grid: B boxes of (D, H, W) cells.
        masks: bool [B,V,h,w]; true is usable.
        validate: check the value range of `images`, which synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        support: [B,1,D,H,W], in [0,1].
        depth: [B,V,1,h,w], the distance along the ray in world units; 0 where masked.
        confidence: [B,V,1,h,w], in [0,1].

    Raises:
        ValueError: if the shapes of the arguments disagree, or `images` is out of range.

    Examples:
        >>> room = et.data.procedural_room(views=2, size=(24, 32))
        >>> grid = et.Grid([[[-4.0, -3.0, 0.5], [4.0, 3.0, 8.5]]], (8, 6, 8))
        >>> et.sweep_evidence(room.images, room.cameras, grid).support.shape
        torch.Size([1, 1, 8, 6, 8])
    """
    check_geometry(cameras, grid)
    maps = estimate_depth_maps(images, cameras, masks=masks, validate=validate, backend=backend)
    return make_sweep_evidence(maps, fuse_depth_maps(maps, grid).support, cameras.image_size, masks)


def make_sweep_evidence(maps: DepthMaps, support: Tensor, size: tuple[int, int], masks: Tensor | None) -> SweepEvidence:
    """Build the evidence, with depth and confidence resized to the input image `size`."""
    fields = [maps.depth, maps.confidence]
    if size != maps.cameras.image_size:
        fields = [interpolate(field, (1, *size), mode="nearest-exact") for field in fields]
        fields = [field if masks is None else field * masks[:, :, None] for field in fields]
    return SweepEvidence(support, *fields)


# The pipeline from images to a state with opaque surfaces.


LOGIT_SLOPE = 10.0  # per cell of signed distance
SURFACE_OFFSET = 0.5  # cells; density starts in front of the surface, since rays terminate inside it
EMPTY_LOGIT = -14.0  # the logit of free space
# A surface classified as background absorbs about 2% of the light. If it is actually a textureless wall, the rendered
# depth is then still the estimate.
FAINT_LOGIT, PRESENCE_LOGIT_SLOPE = -6.0, 3.0  # the logit there, and its slope in the odds of `presence`
MIN_SURFACE_WEIGHT = 0.05  # surfaces with a lower fusion weight fade out


def reconstruct_surfaces(
    images: Tensor,
    cameras: Cameras,
    grid: Grid | None,
    resolution: int | None,
    *,
    masks: Tensor | None,
    validate: bool,
    backend: str,
) -> SceneState:
    """Implement `reconstruct` for `evidence="sweep"`."""
    maps = estimate_depth_maps(images, cameras, masks=masks, validate=validate, backend=backend)
    if grid is None or validate:
        check_pose_direction(maps, backend)
    if grid is None:
        grid = fit_grid_to_depth(maps, resolution)
    elif validate:
        check_surfaces_found(maps)
    return build_sweep_state(maps, grid, cameras.image_size, masks)


def build_sweep_state(maps: DepthMaps, grid: Grid, size: tuple[int, int], masks: Tensor | None) -> SceneState:
    """Build a state with an opaque shell behind each surface. Logits rise linearly inward, so normals are gradients."""
    volumes = fuse_depth_maps(maps, grid)
    logits = LOGIT_SLOPE * (SURFACE_OFFSET - volumes.distance)
    log_weight = (volumes.weight / MIN_SURFACE_WEIGHT).clamp(1e-12, 1).log()
    logits = torch.where(log_weight < 0, torch.minimum(logits, 2 * log_weight), logits).clamp(min=EMPTY_LOGIT)
    logits = torch.minimum(logits, FAINT_LOGIT + PRESENCE_LOGIT_SLOPE * volumes.presence / (1.001 - volumes.presence))
    evidence = make_sweep_evidence(maps, volumes.support, size, masks)
    return SceneState(grid, logits, volumes.color, volumes.support, 1 / grid.cell.detach().amax(-1).float(), evidence)
