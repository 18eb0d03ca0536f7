"""Depth completion in textureless regions, from local and global plane fits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..geometry.projection import apply_matrix, invert_3x3
from .cameras import CameraRig, evaluate_gaussian
from .filters import EdgeAwareFilter, blur_binomial
from .matching import (
    MIN_INVERSE_DEPTH,
    TIE_BREAK_COST,
    PyramidLevel,
    aggregate_costs,
    compute_matching_costs,
    iterate_view_batches,
)

# Local plane fits, which propagate confirmed depths into ambiguous regions, up to image edges.


FILL_RADIUS = 25.0  # pixels over which a depth's weight decays by a factor of e in a uniform region
FILL_CONTRAST = 0.15  # the log colour change that causes the same decay
SLOPE_RIDGE = 2e-4  # added to the variance of the pixel positions, to limit slopes fitted to few pixels
OUTLIER_SCALE = 0.05  # the relative residual of the first fit that halves a weight in the second
MAX_REFIT_RATIO = 1.6  # between a refitted depth and the matched one; a distant plane can extrapolate to any depth
EDGE_REFIT_WEIGHT = 0.4  # at a strong edge, which constrains the matched depth; 1 in uniform regions


def fill_depth(level: PyramidLevel, inverse_depth: Tensor, confidence: Tensor) -> Tensor:
    """Replace `inverse_depth` [V,1,h,w] by a local plane fit where `confidence` is low."""
    smooth = EdgeAwareFilter(blur_binomial(level.color), FILL_RADIUS, FILL_CONTRAST).sum
    position = (level.rig.pixels[..., :2].movedim(-1, 0) / max(inverse_depth.shape[2:])).expand(
        len(confidence), -1, -1, -1
    )
    terms = torch.cat([torch.ones_like(confidence), position, inverse_depth], 1).double()
    moments = torch.cat([terms, terms[:, 1:] * terms[:, 1:2], terms[:, 2:] * terms[:, 2:3]], 1)
    weight = confidence.square() + 1e-5 * level.usable + 1e-12
    fitted = _solve_local_plane(smooth(moments * weight), position)
    fitted = _solve_local_plane(
        smooth(moments * (weight / (1 + ((fitted / inverse_depth - 1) / OUTLIER_SCALE).square()))), position
    )
    return torch.lerp(fitted, inverse_depth, (2 * confidence - 0.5).clamp(0, 1)).clamp(min=MIN_INVERSE_DEPTH)


def blend_unconfirmed(level: PyramidLevel, inverse_depth: Tensor, fitted: Tensor, agreement: Tensor) -> Tensor:
    """Move inverse depth [V,1,h,w] towards `fitted`, from `fill_depth`, in proportion to 1 - `agreement`."""
    bounded = fitted.clamp(inverse_depth / MAX_REFIT_RATIO, inverse_depth * MAX_REFIT_RATIO)
    weight = (1 - agreement) * (EDGE_REFIT_WEIGHT + (1 - EDGE_REFIT_WEIGHT) * level.interior)
    return torch.lerp(inverse_depth, bounded, weight)


def _solve_local_plane(sums: Tensor, position: Tensor) -> Tensor:
    """Evaluate the least-squares plane at each pixel, from weighted `sums` of (1, x, y, q, xx, xy, xq, yy, yq)."""
    x, y, q, xx, xy, xq, yy, yq = (sums[:, 1:] / sums[:, :1]).split(1, 1)
    xx, yy, xy, xq, yq = xx - x * x + SLOPE_RIDGE, yy - y * y + SLOPE_RIDGE, xy - x * y, xq - x * q, yq - y * q
    offset = (yy * xq - xy * yq) * (position[:, :1] - x) + (xx * yq - xy * xq) * (position[:, 1:] - y)
    return (q + offset / (xx * yy - xy * xy)).float()


# The scene's dominant planes. They are fitted to edges and texture, and supply depth to their textureless parts.


PLANE_COUNT = 12
POINT_COUNT = 2048
PROPOSAL_COUNT = 1024
DRAW_COUNT = 8  # candidates for each point of a proposal
PLANE_THICKNESS = 0.012  # the inlier tolerance, relative to the plane's distance from the cameras
BEHIND_PLANE_MARGIN = 0.03  # relative to plane distance; a plane with points farther behind it is not bounding
BOUNDING_PREFERENCE = 12.0  # for planes with no points behind them, such as floors and walls
PLANE_BONUS = 0.04  # the margin by which a plane's matching cost may exceed the unconstrained depth's
TEXTURELESS_BONUS = 0.1  # the additional margin for a bounding plane in textureless regions
PLANE_SWITCH_PENALTY = 10.0  # for changing planes where the image is uniform
DEPTH_DEVIATION_COST = 0.15  # per unit of log ratio between a plane's depth and the unconstrained depth
CONFIRMED_DEPTH_COST = 0.2  # for replacing a depth on which the views agree


class Planes(NamedTuple):
    normals: Tensor  # [PLANE_COUNT,3], the n of n . x = 1
    bounding: Tensor  # [PLANE_COUNT], in [0,1]; 1 if no point lies behind the plane


def find_planes(rig: CameraRig, inverse_depth: Tensor, weight: Tensor) -> Planes:
    """Find the planes with the highest inlier `weight` [V,1,h,w] among the unprojected pixels."""
    points, point_weights = _sample_points(rig.unproject_depth(inverse_depth).flatten(0, 2), weight.flatten())
    normals = _propose_planes(points, point_weights, len(weight))
    outer_products = (points[:, :, None] * points[:, None]).flatten(1)
    ridge = 1e-9 * torch.eye(3, device=points.device)
    for width in (2.0, 1.5, 1.0, 1.0):
        inlier_weights = evaluate_gaussian((normals @ points.T - 1) / (width * PLANE_THICKNESS)) * point_weights
        normals = apply_matrix(
            invert_3x3((inlier_weights @ outer_products).view(-1, 3, 3) + ridge), inlier_weights @ points
        ).nan_to_num(0, 0, 0)

    offsets = ((normals @ points.T - 1) / PLANE_THICKNESS).float()
    point_weights = point_weights.float()
    unexplained = evaluate_gaussian(offsets) * point_weights
    bounding_score = torch.exp(-BOUNDING_PREFERENCE * (offsets.sub(2).clamp(0, 2) * point_weights).sum(1) / 2)
    selected = []
    for _ in range(PLANE_COUNT):
        selected.append((unexplained.sum(1) * bounding_score).argmax(0, keepdim=True))
        unexplained = (unexplained - unexplained[selected[-1]]).relu_()
    best = torch.cat(selected)
    return Planes(
        normals[best].float(),
        torch.exp(-20 * ((offsets[best] > BEHIND_PLANE_MARGIN / PLANE_THICKNESS) * point_weights).sum(1)),
    )


def _sample_points(points: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return the highest-weight point of each pixel segment and the segment's fraction of `weight`, in FP64.

    The segments are fixed, so a change of one pixel's weight does not affect the point of any other segment.
    """
    length = math.ceil(len(weight) / POINT_COUNT)
    segments = pad(weight, (0, -len(weight) % length)).view(-1, length)
    best = (segments * (1 + _make_quasirandom(length, 1, segments)[:, 0])).argmax(1)  # the factor breaks ties
    point_weights = segments.sum(1).double() + 1e-9
    return points[
        best + length * torch.arange(len(segments), device=segments.device)
    ].double(), point_weights / point_weights.sum()


def _propose_planes(points: Tensor, point_weights: Tensor, view_count: int) -> Tensor:
    """Propose planes through triples of high-weight `points`, whose image order makes close indices close in space."""
    positions, variates = (
        _make_quasirandom(PROPOSAL_COUNT * DRAW_COUNT, 6, point_weights)
        .view(PROPOSAL_COUNT, DRAW_COUNT, 2, 3)
        .unbind(2)
    )

    def sample_index(fractions: Tensor, variates: Tensor) -> Tensor:
        index = (fractions * len(points)).long() % len(points)
        return index.gather(1, (point_weights[index] / -variates.log()).argmax(1, keepdim=True))

    first = sample_index(positions[..., :1], variates[..., :1])
    others = sample_index(first / len(points) + (positions[..., 1:] - 0.5) / min(view_count, 8) / 2, variates[..., 1:])
    return invert_3x3(points[torch.cat([first, others], 2)[:, 0]]).sum(-1).nan_to_num(0, 0, 0)


def _make_quasirandom(count: int, dimensions: int, like: Tensor) -> Tensor:
    """Return a Kronecker sequence [count,dimensions] in (0,1): fractional parts of multiples of roots of primes."""
    primes = torch.arange(dimensions, dtype=torch.float64, device=like.device)
    roots = (primes.square() + primes + 11).sqrt()  # n^2 + n + 11 is prime below n = 10
    return (torch.arange(1, count + 1, device=like.device)[:, None] * roots).frac()


def snap_to_planes(
    level: PyramidLevel, scene_planes: Planes, inverse_depth: Tensor, agreement: Tensor, texture: Tensor, backend: str
) -> Tensor:
    """Return inverse depth [V,1,h,w] in which each region takes one of `scene_planes` or keeps `inverse_depth`."""
    rig, normals, selected = level.rig, scene_planes.normals, []
    for views in iterate_view_batches(level, PLANE_COUNT + 1):
        current = inverse_depth[views]
        planes = apply_matrix(normals, rig.rays[views]) / (1 - apply_matrix(normals, rig.centers[views]))[:, None, None]
        planes = planes.movedim(-1, 1).nan_to_num(0, 0, 0)
        candidates = torch.cat([current, planes.clamp(min=MIN_INVERSE_DEPTH)], 1)
        costs = compute_matching_costs(level, views, candidates, backend)
        displacement = 1 - evaluate_gaussian((planes / current - 1) / (3 * PLANE_THICKNESS))
        bonus = PLANE_BONUS + TEXTURELESS_BONUS * scene_planes.bounding[:, None, None] * (1 - texture[views])
        prior = (
            CONFIRMED_DEPTH_COST * agreement[views].square() * texture[views] * displacement
            + (planes < -MIN_INVERSE_DEPTH)
            - bonus
        )
        prior = prior + DEPTH_DEVIATION_COST * (planes / current).clamp(min=0.1).log().abs()
        prior = prior + TIE_BREAK_COST * torch.arange(PLANE_COUNT, device=prior.device)[:, None, None]
        costs[..., 1:] += prior.movedim(1, -1)
        selected.append(
            candidates.gather(
                1,
                aggregate_costs(level, views, costs, PLANE_SWITCH_PENALTY, PLANE_SWITCH_PENALTY, backend).argmin(-1)[
                    :, None
                ],
            )
        )
    return torch.cat(selected)
