"""Per-view depth estimation by coarse-to-fine plane sweep."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..geometry import Cameras
from ..geometry.sizing import fit_pixel_budget
from ..ops.backend import select_backend
from ..ops.validation import check_images
from .cameras import normalize_cameras
from .confidence import compute_confidence, detect_distant_scenery, estimate_background_probability, filter_confidence
from .filters import apply_ramp
from .matching import (
    MIN_INVERSE_DEPTH,
    Exposure,
    PyramidLevel,
    build_pyramid_level,
    downsample_images,
    estimate_exposure,
    sweep_planes,
)
from .plane_fitting import blend_unconfirmed, fill_depth, find_planes, snap_to_planes
from .pose_alignment import estimate_rotation_corrections, rotate_cameras

SEARCH_PIXELS = 160 * 160  # the pixel budget per image for the search over the full depth range
DETAIL_PIXELS = 640 * 480  # the pixel budget per image for the subsequent refinement
COARSE_PLANE_COUNT = 64
MAX_PARALLAX = math.radians(74)  # subtended by one baseline at the nearest plane, 0.29 baselines away
PLANES_PER_PIXEL, MAX_PLANES = 0.6, 96  # per pixel of the longer image side
# In pixels of parallax at one baseline. Smoothness penalties count planes, so closer planes would flatten slopes.
MIN_PLANE_SPACING = 0.5
DETAIL_PLANE_COUNT = 9
DETAIL_PLANE_SPACING = 0.6  # pixels of parallax at one baseline
NOISE_SHARPNESS, TEXTURE_SHARPNESS = 0.2, 0.6  # the cost minimum's sharpness for noise and for clear texture
TEXTURELESS_AGREEMENT = 0.5  # the factor on the agreement where nearby depths match equally well


class DepthMaps(NamedTuple):
    """The per-view results of `estimate_depth_maps`."""

    cameras: Cameras  # at the maps' size
    depth: Tensor  # [B,V,1,h,w], along the ray; 0 where masked
    confidence: Tensor  # [B,V,1,h,w], in [0,1]
    color: Tensor  # [B,V,3,h,w], the resized images
    background: Tensor  # [B,V,1,h,w], the probability that a pixel shows no surface
    agreement: Tensor  # [B,V,1,h,w], in [0,1]; multi-view consistency, a weaker criterion than `confidence`
    correction: Tensor  # [B], radians; the largest relative rotation correction between two cameras


def estimate_depth_maps(
    images: Tensor, cameras: Cameras, *, masks: Tensor | None = None, validate: bool = True, backend: str = "auto"
) -> DepthMaps:
    """Estimate the depth maps of `sweep_evidence`, without a grid.

    Args:
        images: [B,V,3,h,w], floats in [0,1] or uint8.
        cameras: [B,V].
        masks: bool [B,V,h,w]; true is usable.
        validate: check the value range of `images`, which synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        `DepthMaps` at the size of `images`, or at about 640 x 480 pixels if they are larger.

    Raises:
        ValueError: if the shapes of `images`, `cameras` and `masks` disagree, or `images` is out of range.

    Examples:
        >>> room = et.data.procedural_room(views=2, size=(24, 32))
        >>> estimate_depth_maps(room.images, room.cameras).depth.shape
        torch.Size([1, 2, 1, 24, 32])
    """
    check_images(images, cameras, masks, validate)
    select_backend(backend, images)
    cameras = Cameras(cameras.intrinsics.detach(), cameras.cam_to_world.detach(), cameras.image_size, validate=False)
    size = fit_pixel_budget(cameras.image_size, DETAIL_PIXELS, round_to_nearest=True)
    maps = images.new_empty(cameras.batch, cameras.views, 7, *size, dtype=torch.float32)
    correction = maps.new_empty(cameras.batch)
    for index, scene in enumerate(images.detach()):
        *fields, correction[index] = estimate_scene_depth(
            scene, None if masks is None else masks[index], cameras[index], backend
        )
        maps[index] = torch.cat(fields, 1)
    depth, confidence, color, background, agreement = (part.contiguous() for part in maps.split([1, 1, 3, 1, 1], 2))
    return DepthMaps(cameras.resized(size), depth, confidence, color, background, agreement, correction)


def estimate_scene_depth(images: Tensor, masks: Tensor | None, cameras: Cameras, backend: str) -> tuple[Tensor, ...]:
    """Return the tensor fields of `DepthMaps` for one scene's `images` [V,3,h,w], within `DETAIL_PIXELS`."""
    size = fit_pixel_budget(cameras.image_size, DETAIL_PIXELS, round_to_nearest=True)
    views = [
        downsample_images(image[None], None if masks is None else masks[v, None], size)
        for v, image in enumerate(images)
    ]
    colors, coverage = (torch.cat(parts) for parts in zip(*views, strict=True))
    if cameras.views < 2:
        zeros = torch.zeros_like(coverage)
        return zeros, zeros, colors, zeros, zeros, coverage.new_zeros(())

    def build_level(size: tuple[int, int], exposure: Exposure | None) -> PyramidLevel:
        resized = downsample_images(
            colors[frame.order], None if masks is None else coverage[frame.order, 0] > 0.5, size
        )
        return build_pyramid_level(*resized, normalized, neighbours, masks is not None, exposure)

    search_size = fit_pixel_budget(size, SEARCH_PIXELS, round_to_nearest=True)
    normalized, frame, neighbours = normalize_cameras(cameras)
    level = build_level(fit_pixel_budget(search_size, SEARCH_PIXELS // 4, round_to_nearest=True), None)
    depth_ranges, inverse_depth = _estimate_depth_range(level, backend)
    exposure = estimate_exposure(level.rig, level.image, level.usable, inverse_depth)
    rotations = estimate_rotation_corrections(level, inverse_depth)
    depth_ranges = depth_ranges.double() / frame.baseline
    normalized, frame, neighbours = normalize_cameras(cameras, 1 / depth_ranges[:, 1].mean())
    normalized = rotate_cameras(normalized, rotations)
    level = build_level(search_size, exposure)
    planes = _make_sweep_planes(level, (depth_ranges * frame.baseline).float())
    inverse_depth, sharpness = _refine_depth(level, _search_depth(level, planes, backend), backend)
    agreement, confidence = compute_confidence(level, inverse_depth, backend)
    background = torch.maximum(
        estimate_background_probability(level, inverse_depth, confidence),
        detect_distant_scenery(level, inverse_depth, agreement, backend),
    )
    agreement = agreement * (TEXTURELESS_AGREEMENT + (1 - TEXTURELESS_AGREEMENT) * sharpness)
    confidence = confidence * (1 - background)
    # Views agree on a textureless region at its nearest edge's depth, so only confident depths are extrapolated.
    fitted = fill_depth(level, inverse_depth, confidence)
    confidence = filter_confidence(inverse_depth, confidence, fitted)
    inverse_depth = blend_unconfirmed(level, inverse_depth, fitted, torch.maximum(agreement, background))
    if size != search_size:
        for level_size in _list_pyramid_sizes(search_size, size):
            level = build_level(level_size, exposure)
            inverse_depth, _ = _refine_depth(level, inverse_depth, backend)
        scores = interpolate(torch.cat([agreement, confidence, background], 1), size, mode="bilinear")
        agreement, confidence = (scores[:, :2] * level.rig.compute_agreement(inverse_depth, level.usable)).split(1, 1)
        background = scores[:, 2:] * level.usable

    depth = level.rig.rays.norm(dim=-1)[:, None] / inverse_depth * frame.baseline.float() * level.usable
    inverse_order = frame.order.argsort()
    correction = (rotations[:, None] - rotations).norm(dim=-1).max()
    return (
        depth[inverse_order],
        confidence[inverse_order],
        colors,
        background[inverse_order],
        agreement[inverse_order],
        correction,
    )


def _list_pyramid_sizes(start: tuple[int, int], end: tuple[int, int]) -> list[tuple[int, int]]:
    """List the image sizes after `start` up to `end`, each at most twice as wide as the previous one."""
    steps = max(math.ceil(math.log2(end[1] / start[1])), 1)
    return [
        fit_pixel_budget(end, math.prod(end) // 4**halvings, round_to_nearest=True)
        for halvings in reversed(range(steps))
    ]


def _estimate_depth_range(level: PyramidLevel, backend: str) -> tuple[Tensor, Tensor]:
    """Run a coarse sweep; return each view's far, median and near inverse depth [V,3], and the map [V,1,h,w]."""
    rig = level.rig
    angles = torch.linspace(0, MAX_PARALLAX, COARSE_PLANE_COUNT, dtype=torch.float32, device=rig.centers.device)
    inverse_depth, sharpness = sweep_planes(level, angles.tan().expand(len(rig.centers), -1), backend)
    weight = (rig.compute_agreement(inverse_depth, level.usable).square() * (sharpness + 0.1)).flatten()
    stride = max(len(weight) // 8192, 1) | 1
    _, z, visible = rig.cameras.project(rig.unproject_depth(inverse_depth).flatten(0, 2)[None, ::stride])
    values, order = (1 / z[0].clamp(min=1 / math.tan(MAX_PARALLAX))).sort(1)
    cumulative_weight = (weight[::stride] * (visible[0] + 1e-3) + 1e-9).gather(1, order).double().cumsum(1)
    quantiles = torch.linspace(0.01, 0.99, 3, dtype=torch.float32, device=cumulative_weight.device)
    return values.gather(1, torch.searchsorted(cumulative_weight, quantiles * cumulative_weight[:, -1:])), inverse_depth


def _make_sweep_planes(level: PyramidLevel, depth_ranges: Tensor) -> Tensor:
    """Return evenly spaced inverse depths [V,P] that cover `depth_ranges` [V,3] with a margin."""
    count = min(max(round(PLANES_PER_PIXEL * max(level.rig.cameras.image_size)), 16), MAX_PLANES)
    margin = MAX_PARALLAX / COARSE_PLANE_COUNT
    # Quantize, so that rounding errors in the coarse sweep rarely move the planes.
    depth_ranges = (depth_ranges / margin).round() * margin
    far = (0.6 * depth_ranges[:, :1] - margin).clamp(min=0)
    near = torch.maximum(
        1.35 * depth_ranges[:, 2:] + margin, far + count * MIN_PLANE_SPACING / level.rig.focal[:, 0, 0]
    )
    return torch.lerp(far, near, torch.linspace(0, 1, count, dtype=far.dtype, device=far.device))


def _search_depth(level: PyramidLevel, planes: Tensor, backend: str) -> Tensor:
    """Sweep `planes`, then replace inconsistent depths using local plane fits and the scene's dominant planes."""
    inverse_depth, sharpness = sweep_planes(level, planes, backend)
    agreement = level.rig.compute_agreement(inverse_depth, level.usable)
    texture = apply_ramp(sharpness, NOISE_SHARPNESS, TEXTURE_SHARPNESS)
    scene_planes = find_planes(level.rig, inverse_depth, agreement.square() * (texture + 0.02))
    inverse_depth = snap_to_planes(
        level, scene_planes, fill_depth(level, inverse_depth, agreement), agreement, texture, backend
    )
    return inverse_depth.clamp(
        planes[:, :1, None, None].clamp(min=MIN_INVERSE_DEPTH) / 2, planes[:, -1:, None, None] * 1.5
    )


def _refine_depth(level: PyramidLevel, inverse_depth: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Sweep a narrow band around `inverse_depth`, so that windows and smoothness follow the surface's slant."""
    inverse_depth = interpolate(inverse_depth, level.rig.cameras.image_size, mode="bilinear")
    steps = torch.arange(DETAIL_PLANE_COUNT, device=inverse_depth.device)[:, None, None] - DETAIL_PLANE_COUNT // 2
    spacing = DETAIL_PLANE_SPACING / level.rig.focal
    return sweep_planes(level, (inverse_depth + steps * spacing).clamp(min=MIN_INVERSE_DEPTH), backend)
