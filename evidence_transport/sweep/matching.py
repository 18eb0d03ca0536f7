"""Exposure compensation, matching features and cost aggregation for the plane sweep."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate, pad

from ..geometry import Cameras
from ..geometry.projection import apply_matrix, multiply_matrices
from ..ops.cost_volume import cost_volume
from ..ops.semi_global import semi_global
from ..precision import normalize_intensities
from .cameras import CameraRig
from .filters import apply_ramp, blur_binomial, compute_local_max, compute_local_mean

# Exposure: per-view gain and shared vignetting.


SATURATION_THRESHOLD = 0.97  # a higher intensity may be clipped, and does not constrain the gain
EXPOSURE_LOG_OFFSET = 0.01  # added before the logarithm, since darker intensities are mostly noise
EXPOSURE_OUTLIER_SCALE = 0.3  # the log colour residual at which a match's weight is halved
VIGNETTING_RIDGE = 5e-4  # added to the variance of the radius change; a lower variance gives no vignetting
GAIN_RIDGE = 1.0  # in matched pixels; gives a view without matches a log gain of 0


class Exposure(NamedTuple):
    gain: Tensor  # [V,3,1,1], logarithmic
    vignetting: Tensor  # [3,1,1], the log attenuation at the image corners, shared by all views


def estimate_exposure(rig: CameraRig, colors: Tensor, usable: Tensor, inverse_depth: Tensor) -> Exposure:
    """Estimate the exposure from the pixels of `colors` [V,3,h,w] whose depth is consistent between two views.

    The gains equalize neighbouring views. For a drift along the whole capture, use `solve_log_gains`.
    """
    ratio, weight, vignetting = _measure_log_ratios(rig, colors, usable, inverse_depth)
    pair_weight = weight.sum((3, 4)) / (weight.sum((1, 3, 4))[:, None] + 10)
    offset, gain = (pair_weight * ratio).sum(1), torch.zeros_like(ratio[:, 0])
    for _ in range(6):
        gain = torch.lerp(gain, offset + (pair_weight * gain[rig.neighbours]).sum(1), 0.7)
    return Exposure((gain - gain.mean(0))[..., None, None], vignetting)


def solve_log_gains(rig: CameraRig, colors: Tensor, usable: Tensor, inverse_depth: Tensor) -> Tensor:
    """Return the zero-mean log gains [V,3] that fit the colour ratios of all neighbouring views by least squares."""
    ratio, weight, _ = _measure_log_ratios(rig, colors, usable, inverse_depth)
    ratio, weight = ratio.permute(2, 0, 1).double(), weight.sum((3, 4)).permute(2, 0, 1).double()
    zeros, neighbours = ratio.new_zeros(3, len(colors), len(colors)), rig.neighbours.expand(3, -1, -1)
    adjacency, weighted_ratio = (zeros.scatter(2, neighbours, values) for values in (weight, weight * ratio))
    adjacency = adjacency + adjacency.mT
    laplacian = torch.diag_embed(adjacency.sum(2) + GAIN_RIDGE) - adjacency
    offset = weighted_ratio.sum(2) - weighted_ratio.sum(1)
    return torch.stack([torch.linalg.solve(*system) for system in zip(laplacian, offset, strict=True)], 1).float()


def _measure_log_ratios(
    rig: CameraRig, colors: Tensor, usable: Tensor, inverse_depth: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each view's log colour ratio to its neighbours [V,S,3], the weights [V,S,3,h,w], and the vignetting."""
    radius = _compute_squared_radius(colors).expand_as(usable)
    votes, source = rig.compare_depths(inverse_depth, usable, colors, radius)
    reference, source, radius_change = colors[:, None], source[:, :, :3], source[:, :, 3:] - radius[:, None]
    weight = votes[:, :, None] * (torch.maximum(source, reference) < SATURATION_THRESHOLD)
    vignetting = _fit_slope(
        radius_change, ((reference + EXPOSURE_LOG_OFFSET) / (source + EXPOSURE_LOG_OFFSET)).log(), weight
    ).clamp(min=0)[:, None, None]

    source = source * (vignetting * radius_change).exp()
    ratio = (((weight * reference).sum((3, 4)) + 1) / ((weight * source).sum((3, 4)) + 1)).log()
    return ratio, weight, vignetting


def remove_vignetting(colors: Tensor, exposure: Exposure) -> Tensor:
    """Undo vignetting, which would otherwise be matched on textureless surfaces. Clipped pixels stay at 1."""
    return (colors * (exposure.vignetting * _compute_squared_radius(colors)).exp()).clamp(max=1)


def _compute_squared_radius(maps: Tensor) -> Tensor:
    """Return the squared radius [h,w], from 0 at the image centre to 1 at the corners."""
    height, width = maps.shape[2:]
    y, x = (torch.arange(n, dtype=maps.dtype, device=maps.device) - (n - 1) / 2 for n in (height, width))
    return (y[:, None].square() + x.square()) * (4 / (height**2 + width**2))


def _fit_slope(x: Tensor, y: Tensor, weight: Tensor) -> Tensor:
    """Fit the per-channel slope [3] of `y` [V,S,3,h,w] against `x`, with a separate intercept for each view pair."""

    def subtract_mean(values: Tensor, weight: Tensor) -> Tensor:
        return values - (weight * values).sum((3, 4), keepdim=True) / (weight.sum((3, 4), keepdim=True) + 1e-3)

    weight = weight / (1 + (subtract_mean(y, weight) / EXPOSURE_OUTLIER_SCALE) ** 4)
    x, y, axes = subtract_mean(x, weight), subtract_mean(y, weight), (0, 1, 3, 4)
    return (weight * x * y).sum(axes) / ((weight * (x.square() + VIGNETTING_RIDGE)).sum(axes) + 1)


# Matching features: fixed descriptors whose dot product is high where two pixels show the same surface.


LOG_OFFSET = 0.05  # added before the logarithm, to limit the amplification of noise in shadows
MIN_PATCH_CONTRAST = 0.007  # the features of a patch with less contrast are attenuated
EDGE_CONTRAST = 0.03  # differences saturate here, so that an edge does not dominate nearby texture
PATCH_WEIGHTS = (0.55, 0.45)  # of the 3x3 patches at dilation 1 and 2
PATCH_CHANNELS = 16  # the leading feature channels
TONE_WEIGHT = 0.23  # of the brightness and of each of two chroma channels


class PyramidLevel(NamedTuple):
    """One scene's views at one resolution."""

    rig: CameraRig
    image: Tensor  # [V,3,h,w], without exposure compensation
    color: Tensor  # [V,3,h,w], logarithmic and exposure-compensated
    interior: Tensor  # [V,1,h,w], in [0,1]; 1 where a usable pixel's patches contain no strong edge
    usable: Tensor  # [V,1,h,w], 0 or 1
    masks: Tensor | None  # [1,V,h,w]
    features: Tensor  # [V,C,h,w]
    textureless_score: float  # the score of two flat patches of one colour


def downsample_images(images: Tensor, masks: Tensor | None, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Resize `images` [V,3,h,w] to `size` in FP32, ignoring masked pixels; also return the coverage [V,1,h,w]."""
    colors = normalize_intensities(images).float().clamp(0, 1)
    usable = torch.ones_like(colors[:, :1]) if masks is None else masks[:, None].float()
    stacked = torch.cat([torch.where(usable > 0, colors, 0), usable], 1)
    if stacked.shape[2:] != size:
        stacked = interpolate(stacked, size, mode="bilinear", antialias=True)
    return stacked[:, :3] / stacked[:, 3:].clamp(min=1e-6), stacked[:, 3:]


def build_pyramid_level(
    colors: Tensor, coverage: Tensor, cameras: Cameras, neighbours: Tensor, masked: bool, exposure: Exposure | None
) -> PyramidLevel:
    """Build a level from the output of `downsample_images`. Tone features get less weight if `exposure` is None."""
    cameras = cameras.resized(colors.shape[2:])
    usable = (coverage > 0.5).float()
    if masked:  # extrapolate into the masked region, whose boundary would otherwise be matched
        pooled = avg_pool2d(torch.cat([colors * usable, usable], 1), 9, 1, 4)
        colors = torch.lerp(pooled[:, :3] / pooled[:, 3:].clamp(min=1e-6), colors, usable)
    devignetted = colors if exposure is None else remove_vignetting(colors, exposure)
    compensated = colors if exposure is None else devignetted / exposure.gain.exp()
    color = (compensated + LOG_OFFSET).log()
    grey, roll = devignetted.mean(1, keepdim=True), _compute_roll(cameras)
    patches = [
        _compute_census_features(image, roll, dilation) for image, dilation in ((grey, 1), (blur_binomial(grey), 2))
    ]
    weighted = [patch * weight**0.5 for patch, weight in zip(patches, PATCH_WEIGHTS, strict=True)]
    weight = TONE_WEIGHT / 3 if exposure is None else TONE_WEIGHT
    features = torch.cat([*weighted, _compute_tone_features(color) * weight**0.5], 1)
    masks = usable[None, :, 0] > 0 if masked else None
    rig = CameraRig(cameras, neighbours)
    return PyramidLevel(
        rig, colors, color, _compute_interior_mask(compensated) * usable, usable, masks, features, 3 * weight
    )


def _compute_interior_mask(colors: Tensor) -> Tensor:
    slope = torch.hypot(*torch.gradient(blur_binomial(colors), dim=(2, 3))).amax(1, keepdim=True)
    return apply_ramp(compute_local_max(slope, 2), EDGE_CONTRAST, EDGE_CONTRAST / 2)


def _compute_roll(cameras: Cameras) -> Tensor:
    """Return the unit image direction [V,2] of a common world axis. Patches align with it, for roll invariance."""
    axes = cameras.cam_to_world[0, :, :3, :2]
    moment = (multiply_matrices(axes, axes.mT) + multiply_matrices(axes[..., 1:], axes[..., 1:].mT)).mean(0) / 2
    for _ in range(3):
        moment = multiply_matrices(moment, moment)
    direction = apply_matrix(axes.mT, apply_matrix(moment, axes[0, :, 1]))
    return direction / direction.norm(dim=-1, keepdim=True).clamp(min=1e-12)


def _compute_census_features(grey: Tensor, roll: Tensor, dilation: int) -> Tensor:
    """Return a soft census transform [V,8,h,w]: each pixel's normalized differences to its eight neighbours."""
    height, width = grey.shape[2:]
    steps = torch.arange(-dilation, dilation + 1, dilation, dtype=grey.dtype, device=grey.device)
    offset_x, offset_y = steps.repeat(3)[:, None, None], steps.repeat_interleave(3)[:, None, None]
    sine, cosine = roll[:, :, None, None, None].unbind(1)
    u = torch.arange(width, device=grey.device) + (cosine * offset_x + sine * offset_y)
    v = torch.arange(height, device=grey.device)[:, None] + (cosine * offset_y - sine * offset_x)
    position = torch.stack(torch.broadcast_tensors(u * (2 / (width - 1)) - 1, v * (2 / (height - 1)) - 1), -1)
    patch = grid_sample(grey, position.flatten(1, 2), padding_mode="border", align_corners=True)
    patch = patch.view(-1, 9, height, width)
    patch = torch.cat([patch[:, :4], patch[:, 5:]], 1) - patch[:, 4:5]
    patch = patch / (1 + patch.abs() / EDGE_CONTRAST)
    return patch * (patch.square().sum(1, keepdim=True) + MIN_PATCH_CONTRAST**2).rsqrt()


def _compute_tone_features(color: Tensor) -> Tensor:
    """Encode brightness and chroma as angles [V,6,h,w], so that dot products sum the cosines of their differences."""
    angles = torch.cat([2 * color.mean(1, keepdim=True), 6 * (color[:, ::2] - color[:, 1:2])], 1)
    return torch.cat([angles.cos(), angles.sin()], 1)


# Selection of one depth per pixel from a set of candidates.


MAX_BATCH_COSTS = 2**23  # cost volume entries in memory at once
CHANCE_SCORE = 0.15  # an observation with a lower score counts against a depth
STEP_PENALTY = 0.1  # for a change of one plane between adjacent pixels
JUMP_PENALTY = 4.0  # for a larger change, where the image is uniform
JUMP_PENALTY_CONTRAST = 0.08  # the log colour change over which the jump penalty decays
MIN_JUMP_PENALTY = 0.4  # at the strongest edges
TIE_BREAK_COST = 2e-4  # per plane from the middle candidate, so that rounding errors do not break ties
MIN_INVERSE_DEPTH = 1e-4  # in 1 / baselines


def iterate_view_batches(level: PyramidLevel, candidate_count: int) -> Iterator[slice]:
    """Yield slices of views whose cost volumes fit `MAX_BATCH_COSTS`, to bound memory."""
    batch_size = max(MAX_BATCH_COSTS // (candidate_count * level.usable[0].numel()), 1)
    return (slice(start, start + batch_size) for start in range(0, len(level.usable), batch_size))


def compute_matching_costs(level: PyramidLevel, views: slice, inverse_depths: Tensor, backend: str) -> Tensor:
    """Return the costs [R,h,w,P] of `inverse_depths` [R,P] or [R,P,h,w]: negative for a match, 0 if unobserved."""
    scores, observers = cost_volume(
        level.features[None],
        level.rig.cameras,
        1 / inverse_depths[None],
        references=range(len(level.features))[views],
        sources=level.rig.neighbours[None, views],
        reduce="sum",
        masks=level.masks,
        backend=backend,
    )
    count = observers[0].float()
    costs = scores[0].sub_(count, alpha=level.textureless_score + CHANCE_SCORE).div_(count.add_(1)).neg_()
    return costs.movedim(1, -1).contiguous()


def aggregate_costs(level: PyramidLevel, views: slice, costs: Tensor, step: float, jump: float, backend: str) -> Tensor:
    """Aggregate `costs` [R,h,w,P] by semi-global matching, with a lower `jump` penalty across image edges."""
    color = level.color[views]
    change = torch.stack([pad(color.diff(dim=2), (0, 0, 0, 1)), pad(color.diff(dim=3), (0, 1))], 1).abs().mean(2)
    jump_penalties = torch.exp(change / -JUMP_PENALTY_CONTRAST) * (jump - MIN_JUMP_PENALTY) + MIN_JUMP_PENALTY
    return semi_global(costs, jump_penalties, step=step, backend=backend)


def sweep_planes(level: PyramidLevel, inverse_depths: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Return the best of the ordered `inverse_depths` [V,P] or [V,P,h,w] and its sharpness, both [V,1,h,w]."""
    best_depths, sharpness = [], []
    last = inverse_depths.shape[1] - 1
    index_offsets = torch.arange(-1, 2, device=inverse_depths.device)
    tie_break = TIE_BREAK_COST * (torch.arange(last + 1, device=index_offsets.device) - last // 2).abs()
    for views in iterate_view_batches(level, last + 1):
        candidates = inverse_depths[views]
        costs = compute_matching_costs(level, views, candidates, backend)
        aggregated = aggregate_costs(level, views, costs.add_(tie_break), STEP_PENALTY, JUMP_PENALTY, backend)
        best = aggregated.argmin(-1, keepdim=True).clamp(1, last - 1)
        before, center, after = aggregated.gather(-1, best + index_offsets).unbind(-1)
        offset = ((before - after) / (2 * (before + after - 2 * center)).clamp(min=1e-6)).clamp(-1, 1)
        candidates = candidates[:, None, None] if candidates.ndim == 2 else candidates.movedim(1, -1)
        before, center, after = candidates.expand_as(aggregated).gather(-1, best + index_offsets).unbind(-1)
        best_depths.append(center + offset * (after - before) / 2)
        before, center, after = costs.gather(-1, (best + 3 * index_offsets).clamp(0, last)).unbind(-1)
        sharpness.append((before + after) / 2 - center)
    mean_sharpness = compute_local_mean(torch.cat(sharpness)[:, None])
    return torch.cat(best_depths)[:, None].clamp(min=MIN_INVERSE_DEPTH), (4 * mean_sharpness).clamp(0, 1)
