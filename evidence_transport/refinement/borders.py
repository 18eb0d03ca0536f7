"""Classification of a uniform colour along the edges of images [V,3,h,w] as a border, a backdrop or a wall.

Colour only proposes a region; multi-view geometry classifies it. A border is fixed in the image and occludes surfaces.
A wall has a consistent depth where it meets other surfaces. A backdrop has neither property.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Cameras
from ..geometry.sizing import fit_pixel_budget
from ..precision import normalize_intensities
from ..sweep import DepthMaps, estimate_depth_maps
from ..sweep.filters import compute_local_max, get_border, get_edges
from ..sweep.matching import downsample_images

SAMPLED_VIEWS, SWEEP_PIXELS = 16, 48 * 64  # of the low-resolution plane sweep that provides the geometry

BORDER_TOLERANCE = 0.04  # the colour variation from compression artifacts inside a border
BORDER_TOLERANCE_RATIO = 0.25  # limits the tolerance in dark images, relative to their standard deviation
MAX_STATIC_COLORS = 3  # the number of colour clusters that are tested; a clipped wall can be larger than the border
MIN_BORDER_FRACTION = 0.03  # of the pixels on the image's edge
RIM_WIDTH = 0.005  # of the image's longer side, and at least 2 pixels
# Thresholds on the fraction of the pixels adjacent to a static region that have its colour.
STATIONARY_RIM_FRACTION, MOVING_RIM_FRACTION = 0.1, 0.4
# The minimum fraction of surface points that a border occludes in another view: for a small content region, and for a
# large one, which fewer points exit and which an object rarely fills.
MIN_CROSSING, LARGE_CONTENT_FRACTION = (0.03, 0.003), 0.55
MAX_OBJECT_FRACTION = math.pi / 4  # of the image: the area of the largest uncropped ellipse
FEATHERING_RATIO = 0.9  # a ring is part of a feathered border if its contrast is below this times the next ring's

MIN_BACKDROP_TOLERANCE, MAX_BACKDROP_TOLERANCE = 1.5 / 255, 13 / 255
NOISE_TOLERANCE_RATIO = 4.2  # 4 standard deviations of Gaussian noise, over the median difference of two samples
MAX_NOISE_RATIO = 1.5  # of the differences between distant and between adjacent pixels; texture and shading exceed it
EXPOSURE_TOLERANCE = 0.25  # the largest difference between one view's flat colour and the scene's
MODE_CANDIDATES = 32
# The flat colour's minimum fraction of the image edges: for a wall, a backdrop, a cropped object and a whole object.
WALL_FRACTION, BACKDROP_FRACTION, CROPPED_FRACTION, ENCLOSING_FRACTION = 0.3, 0.5, 0.75, 0.97
MAX_OUTSIDE_FRACTION = 0.15  # of an object's surface points, outside another view's image
MIN_PERSISTENCE = 0.8  # the fraction of a wall's boundary points that have its colour in other views
MIN_WALL_AGREEMENT = 0.2  # the sweep's mean agreement at those points


class FlatRegion(NamedTuple):
    """The classification of a uniform region. At most one field is set; a uniform sky sets neither."""

    backdrop: Tensor | None = None  # [V,3], the backdrop colour in each view
    is_wall: bool = False


def find_content_mask(images: Tensor, cameras: Cameras, masks: Tensor | None, backend: str = "auto") -> Tensor | None:
    """Return a bool mask [h,w] that is false on an unmasked border of any shape, or None if there is no border."""
    if len(images) < 2:
        return None
    images, cameras, masks = _sample_views(images, cameras, masks)
    tolerance = _estimate_border_tolerance(images, masks)
    for color in _iterate_static_colors(images, masks, tolerance):
        if (content := _find_content_for_color(images, cameras, masks, color, tolerance, backend)) is not None:
            return content
    return None


def _find_content_for_color(
    images: Tensor, cameras: Cameras, masks: Tensor | None, color: Tensor, tolerance: float, backend: str
) -> Tensor | None:
    """Return a bool mask [h,w] that is false on a border within `tolerance` of `color` [3], or None."""
    usable = torch.ones_like(images[:, 0], dtype=torch.bool) if masks is None else masks
    contrast, flat_count = color.new_zeros(2, *images.shape[2:])
    for image, mask in zip(images, usable, strict=True):
        distance = _compute_color_distance(image, color).where(mask, 0)
        contrast += distance
        flat_count += (distance < tolerance) & mask
    view_count = usable.sum(0)
    contrast /= view_count.clamp(min=1)
    region = _connect_to_edges(contrast < tolerance)
    width = max(round(RIM_WIDTH * max(region.shape)), 2)
    rim = _dilate(region & (view_count > 0), width) & ~region
    if not rim.any() or (rim_fraction := flat_count[rim].sum() / view_count[rim].sum()) > MOVING_RIM_FRACTION:
        return None
    if contrast[region & (view_count > 0)].mean() > tolerance / 2:  # a surface with little texture, not a constant fill
        return None
    for _ in range(2 * width):
        grown = _dilate(region, 1)
        if not contrast[grown & ~region].mean() < FEATHERING_RATIO * contrast[_dilate(grown, 1) & ~grown].mean():
            break
        region = grown
    # The silhouette of a solid of revolution is also stationary, but it neither spans the image nor occludes surfaces.
    content = ~region
    left, right, top, bottom = (side.float().mean() > MIN_BORDER_FRACTION for side in get_edges(content))
    content_fraction = float(content.float().mean())
    spans_image = (left and right) or (top and bottom) or content_fraction > MAX_OBJECT_FRACTION
    if rim_fraction < STATIONARY_RIM_FRACTION and spans_image:
        return content
    is_large = content_fraction > LARGE_CONTENT_FRACTION
    if not is_large and (left or right or top or bottom):  # a cropped object
        return None
    maps = _estimate_coarse_depth(images, cameras, usable & content, backend)
    crossing = _measure_crossing(maps, region & (view_count > 0))  # already masked pixels are no evidence of a border
    return content if crossing > MIN_CROSSING[is_large] else None


def classify_flat_region(images: Tensor, cameras: Cameras, masks: Tensor | None, backend: str = "auto") -> FlatRegion:
    """Classify the uniform colour that covers much of the edges of `images`, if there is one."""
    tolerance = _estimate_backdrop_tolerance(images, masks)
    colors, edge_fraction = _find_edge_colors(images, masks, tolerance)
    if edge_fraction >= ENCLOSING_FRACTION or (edge_fraction > BACKDROP_FRACTION and len(images) < 2):
        return FlatRegion(colors)
    if edge_fraction < WALL_FRACTION:
        return FlatRegion()
    maps = _estimate_coarse_depth(*_sample_views(images, cameras, masks), backend)
    distances = _compute_color_distance(maps.color[0], colors[:: _get_view_stride(len(images))])
    flat, usable = distances <= tolerance, maps.depth[0, :, 0] > 0
    near_boundary = flat & usable & _dilate(~flat & usable, 3)
    inside, is_flat, weights = _reproject_pixels(maps, near_boundary.float(), _dilate(flat, 1))
    persistence = _compute_weighted_mean(is_flat, weights * inside, default=1.0)
    inside, _, weights = _reproject_pixels(maps, ~flat * maps.confidence[0, :, 0], flat)
    is_object = (
        edge_fraction > CROPPED_FRACTION
        and _compute_weighted_mean(~inside, weights, default=0.0) < MAX_OUTSIDE_FRACTION
    )
    if edge_fraction > BACKDROP_FRACTION and (is_object or persistence < MIN_PERSISTENCE):
        return FlatRegion(colors)
    return FlatRegion(
        is_wall=_compute_weighted_mean(maps.agreement[0, :, 0], near_boundary, default=0.0) > MIN_WALL_AGREEMENT
    )


def compute_alphas(images: Tensor, masks: Tensor | None, backdrop: Tensor) -> Tensor:
    """Return uint8 [V,h,w]: 0 where a usable pixel has its view's `backdrop` colour [V,3], and 255 elsewhere."""
    views, tolerance = zip(images, backdrop, strict=True), _estimate_backdrop_tolerance(images, masks)
    opaque = torch.stack([_compute_color_distance(image, color) > tolerance for image, color in views])
    return (opaque if masks is None else opaque | ~masks).to(torch.uint8).mul_(255)


def _estimate_border_tolerance(images: Tensor, masks: Tensor | None) -> float:
    """Return `BORDER_TOLERANCE`, or less if the usable pixels of `images` have a low standard deviation."""
    stride = max(math.isqrt(math.prod(images.shape[2:]) // SWEEP_PIXELS), 1)
    colors = normalize_intensities(images[..., ::stride, ::stride]).float().movedim(1, -1)
    colors = colors.flatten(0, 2) if masks is None else colors[masks[:, ::stride, ::stride]]
    if len(colors) < 2:
        return BORDER_TOLERANCE
    return min(BORDER_TOLERANCE, BORDER_TOLERANCE_RATIO * float(colors.std(0).mean()))


def _iterate_static_colors(images: Tensor, masks: Tensor | None, tolerance: float) -> Iterator[Tensor]:
    """Yield the colours [3] of the largest clusters of edge pixels that are equal in all views."""
    colors = normalize_intensities(get_border(images)).float()
    colors = colors if masks is None else colors.where(get_border(masks)[:, None], torch.nan)
    median = colors.nanquantile(0.5, dim=0)
    static_colors = median.T[(colors - median).abs().amax(1).nanmean(0) < tolerance / 2]
    for _ in range(MAX_STATIC_COLORS):
        if not len(static_colors):
            return
        color = _find_mode(static_colors, tolerance)
        in_cluster = (static_colors - color).abs().amax(1) <= tolerance
        if in_cluster.sum() <= MIN_BORDER_FRACTION * colors.shape[2]:
            return
        yield color
        static_colors = static_colors[~in_cluster]


def _find_content_edge(images: Tensor, masks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return the rows [N] and columns [N] of the outermost pixels that are usable in any view."""
    height, width = images.shape[2:]
    content = torch.ones_like(images[0, 0], dtype=torch.bool) if masks is None else masks.any(0)
    edge = content & _dilate(_connect_to_edges(~content), 1)
    edge[:: height - 1 or 1], edge[:, :: width - 1 or 1] = content[:: height - 1 or 1], content[:, :: width - 1 or 1]
    rows, columns = edge.nonzero().unbind(1)
    return rows, columns


def _gather_colors(images: Tensor, masks: Tensor | None, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the colours [V,N,3] at `rows` and `columns` [N], with NaN for masked pixels."""
    colors = normalize_intensities(images[:, :, rows, columns]).float().mT
    return colors if masks is None else colors.where(masks[:, rows, columns, None], torch.nan)


def _estimate_backdrop_tolerance(images: Tensor, masks: Tensor | None) -> float:
    """Return the colour tolerance that covers the sensor noise on the content's edge, if that edge is uniform."""
    stride, width = _get_view_stride(len(images)), images.shape[3]
    rows, columns = _find_content_edge(images, masks)
    if not len(rows):
        return MIN_BACKDROP_TOLERANCE
    images, masks = images[::stride], None if masks is None else masks[::stride]
    inner_columns = torch.where(columns < width // 2, columns + 1, columns - 1).clamp(min=0)
    colors, inner_colors = (_gather_colors(images, masks, rows, part) for part in (columns, inner_columns))
    adjacent, distant = (
        float((colors - other).abs().nanquantile(0.5)) for other in (inner_colors, colors.roll(len(rows) // 3, 1))
    )
    tolerance = NOISE_TOLERANCE_RATIO * adjacent
    is_noise = distant <= MAX_NOISE_RATIO * adjacent and tolerance <= MAX_BACKDROP_TOLERANCE
    return max(tolerance, MIN_BACKDROP_TOLERANCE) if is_noise else MIN_BACKDROP_TOLERANCE


def _find_edge_colors(images: Tensor, masks: Tensor | None, tolerance: float) -> tuple[Tensor, float]:
    """Return each view's modal colour [V,3] on the content's edge, and the fraction of that edge with this colour."""
    colors = _gather_colors(images, masks, *_find_content_edge(images, masks))
    modes = torch.stack([_find_mode(view, tolerance) for view in colors])
    global_mode = _find_mode(modes, tolerance)
    fractions = ((colors - modes[:, None]).abs().amax(-1) <= tolerance).float().mean(1)
    use_view_mode = ((modes - global_mode).abs().amax(1) < EXPOSURE_TOLERANCE) & (fractions > WALL_FRACTION)
    modes = torch.where(use_view_mode[:, None], modes, global_mode)
    return modes, float(((colors - modes[:, None]).abs().amax(-1) <= tolerance).float().mean())


def _find_mode(colors: Tensor, tolerance: float) -> Tensor:
    """Return the median [3] of the largest cluster in `colors` [N,3], ignoring NaN rows."""
    candidates = colors[:: max(len(colors) // MODE_CANDIDATES, 1)]
    matches = (colors - candidates[:, None]).abs().amax(-1) <= tolerance
    return colors.where(matches[matches.sum(1).argmax(), :, None], torch.nan).nanquantile(0.5, dim=0)


def _connect_to_edges(region: Tensor) -> Tensor:
    """Return the pixels of `region` [h,w] that a contiguous run along a row or column connects to the image edge."""
    runs = [region.cumprod(axis) | region.flip(axis).cumprod(axis).flip(axis) for axis in (0, 1)]
    return (runs[0] | runs[1]).bool()


def _estimate_coarse_depth(images: Tensor, cameras: Cameras, masks: Tensor | None, backend: str) -> DepthMaps:
    size = fit_pixel_budget(cameras.image_size, SWEEP_PIXELS, round_to_nearest=True)
    views = [
        downsample_images(image[None], None if masks is None else masks[v, None], size)
        for v, image in enumerate(images)
    ]
    colors, usable = (torch.cat(parts)[None] for parts in zip(*views, strict=True))
    masks = None if masks is None else usable[:, :, 0] > 0.5
    return estimate_depth_maps(colors, cameras.resized(size), masks=masks, validate=False, backend=backend)


def _measure_crossing(maps: DepthMaps, region: Tensor) -> float:
    """Return the fraction of confident surface points that project over a pixel into `region` [h,w] in another view."""
    coarse = downsample_images(region.expand(1, 3, -1, -1).float(), None, maps.cameras.image_size)[0][0, 0]
    covered = ~_dilate(coarse < 0.5, 1).expand(maps.cameras.views, -1, -1)
    inside, is_covered, weights = _reproject_pixels(maps, maps.confidence[0, :, 0], covered)
    surrounds_content = get_border(~region).float().mean() < MIN_BORDER_FRACTION
    return _compute_weighted_mean(torch.where(inside, is_covered, surrounds_content), weights, default=0.0)


def _reproject_pixels(maps: DepthMaps, weights: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Project the surface point of each pixel with positive `weights` [V,h,w] into every view.

    Returns:
        inside: bool [V,N], whether the point projects into the image.
        sampled: [V,N], `values` [V,h,w] at the nearest pixel.
        weights: [V,N], the point's weight, or 0 in its own view.
    """
    cameras, (height, width), selected = maps.cameras, maps.cameras.image_size, weights > 0
    origins, directions = cameras.rays()
    points = (origins + directions * maps.depth[:, :, 0, ..., None])[:, selected]
    pixels, _, inside = (part[0] for part in cameras.project(points))
    column, row = pixels.nan_to_num().clamp(0, max(height, width)).round().long().unbind(-1)
    views = torch.arange(cameras.views, device=values.device)[:, None]
    sampled = values[views, row.clamp(max=height - 1), column.clamp(max=width - 1)]
    return inside, sampled, weights[selected] * (views != selected.nonzero()[:, 0])


def _sample_views(images: Tensor, cameras: Cameras, masks: Tensor | None) -> tuple[Tensor, Cameras, Tensor | None]:
    stride = _get_view_stride(len(images))
    return images[::stride], cameras[:, ::stride], None if masks is None else masks[::stride]


def _get_view_stride(view_count: int) -> int:
    return -(-view_count // SAMPLED_VIEWS)


def _compute_color_distance(images: Tensor, colors: Tensor) -> Tensor:
    """Return the largest channel difference [...,h,w] between `images` [...,3,h,w] and `colors` [...,3]."""
    return (normalize_intensities(images).float() - colors[..., None, None]).abs().amax(-3)


def _compute_weighted_mean(values: Tensor, weights: Tensor, default: float) -> float:
    total = float(weights.sum())
    return float((values * weights).sum()) / total if total > 0 else default


def _dilate(mask: Tensor, radius: int) -> Tensor:
    return compute_local_max(mask[..., None, :, :].float(), radius)[..., 0, :, :] > 0
