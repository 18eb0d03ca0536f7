"""Per-pixel depth confidence and background probability."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..ops.cost_volume import cost_volume
from .filters import (
    EdgeAwareFilter,
    apply_ramp,
    blur_binomial,
    compute_local_max,
    compute_local_mean,
    get_border,
    get_edges,
)
from .matching import LOG_OFFSET, MIN_INVERSE_DEPTH, PATCH_CHANNELS, PyramidLevel, iterate_view_batches

# Depth confidence. Each `*_RAMP` holds the arguments of `apply_ramp`: the values that map to 0 and to 1.


MATCH_DEFICIT_RAMP = (0.9, 0.5)  # the matching score's deficit from a perfect match
STRICT_MATCH_DEFICIT_RAMP = (0.75, 0.35)  # the score deficit for `agreement`; must reject unrelated images
# The edge-aware filter that pools votes, in pixels and in log colour.
POOLING_RADIUS = 25.0
POOLING_CONTRAST = 0.1
CONSENSUS_RAMP = (0.42, 0.72)  # the fraction of the views observing a region that confirm its depth
DEPTH_PERTURBATION = 0.12  # the relative depth change that the texture must discriminate
DISTINCTIVENESS_RAMP = (0.0, 0.04)  # the drop of the matching score under that change
EDGE_TEXTURE_WEIGHT = 0.05  # texture near a strong edge may belong to the surface on its other side
CURVATURE_RAMP = (0.05, 0.02)  # the relative deviation of a depth from its 5x5 mean
DISCONTINUITY_RADIUS = 2  # pixels; reduced in small images, where it would cover most pixels
MIN_RESOLVED_DISPARITY = 3.0  # pixels at one baseline; a smaller disparity barely constrains the depth
PLANE_DEVIATION_RAMP = (0.06, 0.01)  # the relative deviation of a depth from its local plane
FILTER_SIDE_RAMP = (96, 160)  # the longer image side in pixels; small images are mostly boundaries
EROSION_RADIUS = 2  # pixels
EROSION_GAIN = 1.25  # compensates for erosion in the interior of a confident region


def compute_confidence(level: PyramidLevel, inverse_depth: Tensor, backend: str) -> tuple[Tensor, Tensor]:
    """Return the multi-view agreement and the confidence of `inverse_depth`, both [V,1,h,w] in [0,1].

    The smoothness prior can make views agree on a wrong depth, so per-pixel votes are insufficient. Confidence also
    requires that most views confirm the surrounding region, that its texture discriminates between depths, and that
    no depth discontinuity is near.
    """
    rig, pooling = level.rig, EdgeAwareFilter(level.color, POOLING_RADIUS, POOLING_CONTRAST)
    parts = [
        _count_neighbour_votes(level, views, inverse_depth, backend)
        for views in iterate_view_batches(level, 16 * rig.neighbours.shape[1])
    ]
    strict_matches, matches, observers, depth_votes, score_drops = (
        torch.cat(field) for field in zip(*parts, strict=True)
    )
    consensus = apply_ramp(pooling.mean(matches, observers), *CONSENSUS_RAMP)
    weight = level.interior + EDGE_TEXTURE_WEIGHT
    distinctiveness = apply_ramp(
        pooling.mean(weight * score_drops, weight * depth_votes).amin(1, keepdim=True), *DISTINCTIVENESS_RAMP
    )
    resolved = 1 - torch.exp(-(inverse_depth * rig.focal / MIN_RESOLVED_DISPARITY).square())
    confidence = rig.combine_votes(matches) * consensus * distinctiveness * _compute_continuity(inverse_depth)
    return rig.combine_votes(strict_matches) * resolved, confidence * resolved


def filter_confidence(inverse_depth: Tensor, confidence: Tensor, fitted: Tensor) -> Tensor:
    """Lower `confidence` [V,1,h,w] where the surrounding pixels do not support it.

    False matches are isolated, lie at the boundary of a confident region, or deviate from `fitted`, the inverse depth
    of the local plane through the confident pixels.
    """
    eroded = compute_local_mean(-compute_local_max(-confidence, EROSION_RADIUS), 2 * EROSION_RADIUS + 1)
    filtered = (EROSION_GAIN * (confidence * eroded).sqrt()).clamp(max=1)
    filtered = filtered * apply_ramp((fitted / inverse_depth - 1).abs(), *PLANE_DEVIATION_RAMP)
    return torch.lerp(
        confidence, filtered, apply_ramp(confidence.new_full((), max(confidence.shape[2:])), *FILTER_SIDE_RAMP)
    )


def _compute_continuity(inverse_depth: Tensor) -> Tensor:
    """Return 0 near depth discontinuities, where patches span two surfaces, and 1 on planes of any slope."""
    curvature = (compute_local_mean(inverse_depth) / inverse_depth - 1).abs()
    # A window that the image border truncates would mistake a slope for curvature.
    curvature = pad(curvature[..., 2:-2, 2:-2], (2, 2, 2, 2))
    return apply_ramp(
        compute_local_max(curvature, min(DISCONTINUITY_RADIUS, max(curvature.shape[2:]) // 48)), *CURVATURE_RAMP
    )


def _count_neighbour_votes(
    level: PyramidLevel, views: slice, inverse_depth: Tensor, backend: str
) -> tuple[Tensor, ...]:
    """Sum the votes of the neighbours of the reference `views`.

    Returns:
        strict_matches: [R,1,h,w], the neighbours that match closely in depth and appearance.
        matches: [R,1,h,w], the neighbours that match well enough to confirm the depth.
        observers: [R,1,h,w], the neighbours whose image contains the point.
        depth_votes: [R,1,h,w], the neighbours with a consistent depth.
        score_drops: [R,2,h,w], the drop of those neighbours' patch scores at a nearer and at a farther depth.
    """
    rig, reference_depth = level.rig, inverse_depth[views]
    votes, _ = rig.compare_depths(inverse_depth, level.usable, views=views)
    scores, visible = _score_neighbours(level, level.features, views, reference_depth, backend)
    deficit = level.features[views].square().sum(1, keepdim=True) - scores[:, :, 0]
    deficit = compute_local_mean(deficit.clamp(max=1))
    strict_matches = votes.square() * apply_ramp(deficit, *STRICT_MATCH_DEFICIT_RAMP)
    matches = votes * apply_ramp(deficit, *MATCH_DEFICIT_RAMP)
    observers = rig.vote_weights[views] * visible[:, :, 0]

    candidates = torch.cat(
        [reference_depth, reference_depth * (1 + DEPTH_PERTURBATION), reference_depth * (1 - DEPTH_PERTURBATION)], 1
    )
    scores, visible = _score_neighbours(level, level.features[:, :PATCH_CHANNELS], views, candidates, backend)
    score_drops = (scores[:, :, :1] - scores[:, :, 1:]) * (votes * visible.all(2))[:, :, None]
    return *(count.sum(1, keepdim=True) for count in (strict_matches, matches, observers, votes)), score_drops.sum(1)


def _score_neighbours(
    level: PyramidLevel, features: Tensor, views: slice, inverse_depths: Tensor, backend: str
) -> tuple[Tensor, ...]:
    """Return each neighbour's score and visibility, both [R,S,P,h,w], at `inverse_depths` [R,P,h,w]."""
    scores, visible = cost_volume(
        features[None],
        level.rig.cameras,
        1 / inverse_depths[None],
        references=range(len(features))[views],
        sources=level.rig.neighbours[None, views],
        reduce="none",
        masks=level.masks,
        backend=backend,
    )
    return scores[0], visible[0]


# Background detection: a uniform backdrop, the sky, or scenery beyond the sweep's planes.
#
# Matching cannot detect the first two. They match at every depth, and so receive the depth of the nearest edge.


BACKDROP_DISTANCE_RAMP = (0.025, 0.01)  # the distance from the median colour of the image border
BACKDROP_BORDER_RAMP = (0.4, 0.5)  # the fraction of the border pixels that are backdrop
SKY_BRIGHTNESS_RAMP = (0.9, 1.1)  # relative to the image's mean
SKY_RESIDUAL_RAMP = (1.3, 1.1)  # the colour residual at infinity divided by that at the estimated depth
SKY_OVERLAP_RAMP = (0.05, 0.3)  # the mean number of neighbours in that comparison
SKY_FRACTION_RAMP = (0.3, 0.7)  # a fraction of the bright, textureless pixels
SKY_CONFIDENCE_RAMP = (0.3, 0.1)  # the mean over the sky; a faintly textured floor has more
SKY_COLOR_CHANGE_RAMP = (0.03, 0.02)  # the mean difference between views; a glossy floor has more
# The bright, textureless fraction of the image edge that has the least. A floor reaches all four edges.
SKY_SURROUND_RAMP = (0.16, 0.08)
SKY_BORDER_RAMP = (0.06, 0.1)  # the fraction of the border pixels that are sky
COLOR_DISTANCE_RAMP = (0.08, 0.04)
NEARBY_BACKGROUND_RAMP = (0.005, 0.02)  # the local background fraction for a pixel of similar colour to join
# The edge-aware filter that pools the sky test, in pixels and in colour.
SKY_FILTER_RADIUS = 40.0
SKY_FILTER_CONTRAST = 0.06
BACKGROUND_GROWTH_RADIUS = 4.0  # pixels
COLOR_NOISE = 0.003  # the noise floor of colour differences
UNCONFIRMED_RAMP = (0.6, 0.3)  # the local mean of the agreement
SCENERY_DEFICIT_RAMP = (0.6, 0.45)  # the score deficit of a pixel's best neighbour
SCENERY_MARGIN_RAMP = (0.1, 0.3)  # the difference between that deficit at the estimated depth and at infinity
SCENERY_FRACTION_RAMP = (0.05, 0.15)  # the net fraction of an unconfirmed region that matches better at infinity
# The edge-aware filter that pools that fraction: its radius in pixels, its contrast, and the weight of the region's
# boundary relative to a change of log colour.
SCENERY_FILTER_RADIUS, SCENERY_FILTER_CONTRAST, SCENERY_BOUNDARY_WEIGHT = 10.0, 0.5, 3.0
SCENERY_PRIOR_WEIGHT = 0.05  # of every confirmed pixel, so that a few isolated matches are not enough


def estimate_background_probability(level: PyramidLevel, inverse_depth: Tensor, confidence: Tensor) -> Tensor:
    """Return the probability [V,1,h,w] of background: detected away from edges, then grown over similar colours."""
    colors = level.color.exp() - LOG_OFFSET
    seeds = torch.maximum(_detect_backdrop(level), _detect_sky(level, colors, inverse_depth, confidence))
    smoothing = EdgeAwareFilter(torch.zeros_like(seeds), BACKGROUND_GROWTH_RADIUS, 1)
    difference = (colors - smoothing.mean(seeds * colors, seeds)).abs().amax(1, keepdim=True)
    return (
        apply_ramp(difference, *COLOR_DISTANCE_RAMP)
        * apply_ramp(smoothing.mean(seeds, torch.ones_like(seeds)), *NEARBY_BACKGROUND_RAMP)
        * level.usable
    )


def detect_distant_scenery(level: PyramidLevel, inverse_depth: Tensor, agreement: Tensor, backend: str) -> Tensor:
    """Return the probability [V,1,h,w] that a pixel shows scenery at infinity, such as the view through a window.

    The planes do not reach scenery that fills little of the images, so its depths are unconfirmed and match poorly.
    Occluded pixels are also unconfirmed, but at infinity they match no unconfirmed pixel of a neighbour.
    """
    unconfirmed, votes = apply_ramp(compute_local_mean(agreement, 3), *UNCONFIRMED_RAMP) * level.usable, []
    for views in iterate_view_batches(level, 16 * level.rig.neighbours.shape[1]):
        infinity = torch.full_like(inverse_depth[views], MIN_INVERSE_DEPTH)
        candidates = torch.cat([infinity, inverse_depth[views]], 1)
        scores, visible = _score_neighbours(level, level.features, views, candidates, backend)
        deficit = level.features[views].square().sum(1)[:, None, None] - scores
        deficit = compute_local_mean(deficit.clamp(max=1).flatten(1, 2)).view_as(scores).where(visible, 1)
        is_neighbour_unconfirmed = level.rig.warp_neighbours(infinity, unconfirmed, views).maps[:, :, 0] > 0.5
        at_infinity = deficit[:, :, 0].where(is_neighbour_unconfirmed, 1).amin(1, keepdim=True)
        at_estimate = deficit[:, :, 1].amin(1, keepdim=True)
        margin = at_estimate - at_infinity
        vote = margin.sign() * apply_ramp(margin.abs(), *SCENERY_MARGIN_RAMP)
        vote = vote * apply_ramp(torch.minimum(at_infinity, at_estimate), *SCENERY_DEFICIT_RAMP)
        votes.append(vote * visible[:, :, 1].any(1, keepdim=True) * (1 - level.interior[views]))
    guide = torch.cat([SCENERY_BOUNDARY_WEIGHT * unconfirmed, blur_binomial(level.color)], 1)
    pooling = EdgeAwareFilter(guide, SCENERY_FILTER_RADIUS, SCENERY_FILTER_CONTRAST)
    fraction = pooling.mean(unconfirmed * torch.cat(votes), unconfirmed + SCENERY_PRIOR_WEIGHT * (1 - unconfirmed))
    return unconfirmed * apply_ramp(fraction, *SCENERY_FRACTION_RAMP)


def _detect_backdrop(level: PyramidLevel) -> Tensor:
    """Detect a uniform colour that surrounds the scene. Unlike for the sky, view directions need not overlap."""
    colors = blur_binomial(level.image)
    median = get_border(colors).sort(-1).values
    difference = (colors - median[..., median.shape[-1] // 2, None, None]).abs().amax(1, keepdim=True)
    surrounds_scene = apply_ramp(
        get_border(apply_ramp(difference, *BACKDROP_DISTANCE_RAMP) * level.usable).mean(), *BACKDROP_BORDER_RAMP
    )
    return apply_ramp(difference, *COLOR_DISTANCE_RAMP) * level.interior * surrounds_scene


def _detect_sky(level: PyramidLevel, colors: Tensor, inverse_depth: Tensor, confidence: Tensor) -> Tensor:
    """Detect a bright region at the border whose colour depends only on direction, unlike the shading of a wall."""
    interior, colors = level.interior, blur_binomial(colors)
    maps = torch.cat([compute_local_mean(colors), interior], 1)
    residuals, weight = [], interior
    for depth in (torch.zeros_like(inverse_depth), inverse_depth):
        warped, _, inside = level.rig.warp_neighbours(depth, maps)
        residuals.append((warped[:, :, :3] - maps[:, None, :3]).abs().mean(2))
        # A larger residual indicates an occluder.
        weight = weight * inside * warped[:, :, 3] * (residuals[-1] < SKY_FILTER_CONTRAST)
    totals = torch.stack([(weight * residual).sum(1) for residual in residuals] + [weight.sum(1)], 1)
    at_infinity, at_estimate, overlap = (
        EdgeAwareFilter(colors, SKY_FILTER_RADIUS, SKY_FILTER_CONTRAST).mean(totals, interior).split(1, 1)
    )
    is_distant = apply_ramp(
        (at_infinity + COLOR_NOISE * overlap) / (at_estimate + COLOR_NOISE * overlap + 1e-9), *SKY_RESIDUAL_RAMP
    )
    grey = colors.mean(1, keepdim=True)
    bright = interior * apply_ramp(grey / (grey.mean((2, 3), keepdim=True) + 1e-3), *SKY_BRIGHTNESS_RAMP)
    sky = bright * is_distant * apply_ramp(overlap, *SKY_OVERLAP_RAMP)

    # Parts of a textureless wall or floor pass these tests by chance, so scene-level tests must also pass.
    area = sky.sum() + 1
    scene_score = apply_ramp(area / (bright.sum() + 1), *SKY_FRACTION_RAMP) * apply_ramp(
        (sky * confidence).sum() / area, *SKY_CONFIDENCE_RAMP
    )
    scene_score = scene_score * apply_ramp(
        (sky * at_infinity).sum() / ((sky * overlap).sum() + 1), *SKY_COLOR_CHANGE_RAMP
    )
    min_edge_fraction = torch.stack([side.mean(-1) for side in get_edges(bright)]).amin(0).mean()
    return sky * apply_ramp(
        scene_score * apply_ramp(min_edge_fraction, *SKY_SURROUND_RAMP) * get_border(sky).mean(), *SKY_BORDER_RAMP
    )
