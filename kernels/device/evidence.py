"""Descriptors, profile scores and localization mass for the evidence kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .grid import GridShape, is_inside_grid
from .math import any_lane, apply_matrix, clamp, dot3, expm1, fma3, multiply3, scale3, subtract3
from .memory import load4, sample_bilinear

# Localization mass. With e = expm1((score - max_score) / T), it is (k e - sum e) / ((k - 1) sum exp), clamped to [0,1].


INVALID_SCORE = tl.constexpr(float("-inf"))


class SoftmaxStats(NamedTuple):
    """Sums over the valid entries of a profile."""

    max_score: Any
    sum_expm1: Any
    sum_exp: Any
    k: Any  # the number of valid entries
    has_enough_candidates: Any  # whether k >= min_candidates; otherwise the mass is 0
    temperature: Any


@triton.jit
def compute_softmax_terms(score: tensor, max_score: tensor, valid: tensor, temperature: tensor) -> tl.tuple:
    """Return expm1 and exp of (score - max_score) / temperature, or 0 where `valid` is false.

    Subtracting before scaling makes the exponent of the maximum exactly 0.
    """
    exponent = tl.where(valid, score - max_score, 0.0) * (1 / temperature)
    return expm1(exponent), tl.where(valid, tl.exp(exponent), 0.0)


@triton.jit
def compute_softmax_stats(
    scores: tl.tuple, valid: tl.tuple, temperature: tensor, min_candidates: tensor
) -> SoftmaxStats:
    """Return each lane's softmax statistics over the tuple `scores`."""
    zero = tl.full(scores[0].shape, 0.0, tl.float32)
    max_score, sum_expm1, sum_exp, count = zero + INVALID_SCORE, zero, zero, zero
    for i in tl.static_range(len(scores)):
        max_score = tl.maximum(max_score, tl.where(valid[i], scores[i], INVALID_SCORE))
    for i in tl.static_range(len(scores)):
        e, exp = compute_softmax_terms(scores[i], max_score, valid[i], temperature)
        sum_expm1, sum_exp, count = sum_expm1 + e, sum_exp + exp, count + valid[i].to(tl.float32)
    return SoftmaxStats(max_score, sum_expm1, sum_exp, count, count >= min_candidates, temperature)


@triton.jit
def compute_mass(score: tensor, valid: tensor, softmax: SoftmaxStats) -> tensor:
    e, _ = compute_softmax_terms(score, softmax.max_score, valid, softmax.temperature)
    excess = (softmax.k * e - softmax.sum_expm1) * (1 / (softmax.sum_exp * (softmax.k - 1)))
    return tl.where(valid & softmax.has_enough_candidates, clamp(excess, 0.0, 1.0), 0.0)


@triton.jit
def compute_probability(score: tensor, valid: tensor, softmax: SoftmaxStats) -> tensor:
    _, exp = compute_softmax_terms(score, softmax.max_score, valid, softmax.temperature)
    return exp * (1 / softmax.sum_exp)


# Sampling of the context views, as packed by `kernels.evidence`.


COLOR_TEMPERATURE = constexpr(0.1)
NEAR_PLANE = constexpr(1e-4)
# The header of a view: three projection rows, each with one coordinate of the camera centre as its fourth element, then
# the cell aspect.
CAMERA_TEXELS = constexpr(4)


class PackedViews(NamedTuple):
    texels: Any  # per scene and view: the camera header, then the three pyramid levels of the image
    per_scene: Any  # the number of views per scene
    height: Any
    width: Any


class Observation(NamedTuple):
    """The projection of grid points into one view."""

    is_visible: Any
    levels: Any  # the descriptor: the colour at full, half and quarter resolution; 0 where not visible
    inverse_norm: Any  # 1 / the norm of the descriptor
    offset: Any  # from the camera, in grid coordinates


@triton.jit
def get_level_offset(height: tensor, width: tensor, LEVEL: constexpr) -> tensor:
    """Return the offset in texels of pyramid level `LEVEL`. `LEVEL=3` gives the pyramid's total size."""
    start = 0
    for level in tl.static_range(LEVEL):
        start += (height >> level) * (width >> level)
    return start


@triton.jit
def get_view_pointer(views: PackedViews, view: tensor) -> tensor:
    """Return the pointer to the header of `view`, which is a flat index over scenes and views."""
    return views.texels + view * (get_level_offset(views.height, views.width, 3) + CAMERA_TEXELS) * 4


@triton.jit
def load_camera_row(views: PackedViews, view: tensor, ROW: constexpr, like: tensor) -> tl.tuple:
    zero = tl.full(like.shape, 0, tl.int32)
    return load4(get_view_pointer(views, view), zero + ROW, zero == 0)


@triton.jit
def observe_points(views: PackedViews, view: tensor, g: tl.tuple, mask: tensor, MASKED: constexpr) -> Observation:
    """Project the grid points `g` into `view` and sample their descriptors. `MASKED` applies the pixel mask."""
    height, width = views.height, views.width
    rows = (
        load_camera_row(views, view, 0, mask),
        load_camera_row(views, view, 1, mask),
        load_camera_row(views, view, 2, mask),
    )
    offset = subtract3(g, (rows[0][3], rows[1][3], rows[2][3]))
    uz, vz, z = apply_matrix(rows, offset)
    u, v = uz / z, vz / z
    is_visible = mask & (z > NEAR_PLANE) & (u >= 0) & (u <= width - 1) & (v >= 0) & (v <= height - 1)
    u, v = tl.where(is_visible, u, 0.0), tl.where(is_visible, v, 0.0)

    pyramid = get_view_pointer(views, view) + CAMERA_TEXELS * 4
    levels, squared_norm = (), 0.0
    for level in tl.static_range(3):
        h, w = height >> level, width >> level
        x, y = u, v
        if level > 0:
            x, y = u * ((w - 1) / (width - 1)), v * ((h - 1) / (height - 1))
        red, green, blue, pixel_mask = sample_bilinear(
            pyramid + get_level_offset(height, width, level) * 4, x, y, h, w, is_visible
        )
        if MASKED and level == 0:
            is_visible &= pixel_mask > 0.5
            red = tl.where(is_visible, red, 0.0)
            green = tl.where(is_visible, green, 0.0)
            blue = tl.where(is_visible, blue, 0.0)
        levels += ((red, green, blue),)
        squared_norm += red * red + green * green + blue * blue
    return Observation(is_visible, levels, tl.rsqrt(tl.maximum(squared_norm, 1e-12)), offset)


@triton.jit
def dot9(a: tl.tuple, b: tl.tuple) -> tensor:
    return dot3(a[0], b[0]) + dot3(a[1], b[1]) + dot3(a[2], b[2])


@triton.jit
def compute_color_error(a: tl.tuple, b: tl.tuple) -> tensor:
    difference = subtract3(a, b)
    return dot3(difference, difference) * (1 / 3)


@triton.jit
def score_pair(a: Observation, b: Observation) -> tensor:
    """Return the descriptor similarity of `a` and `b`, in [0,1], attenuated by their colour error."""
    cosine = dot9(a.levels, b.levels) * a.inverse_norm * b.inverse_norm
    return (0.5 + 0.5 * cosine) * tl.exp(compute_color_error(a.levels[0], b.levels[0]) * (-1 / COLOR_TEMPERATURE))


# Profiles. Each lane is a (voxel, reference view) pair, and its candidates' scores are a tuple.
#
# The loop over views is nested in the loop over candidates. Neither is unrolled, to limit register usage.


MIN_CANDIDATES = constexpr(3)


class ReferenceRay(NamedTuple):
    """The ray from a reference view through each lane's voxel."""

    view: Any  # a flat index over scenes and views
    voxel: Any  # in grid coordinates
    observation: Observation
    step: Any  # the displacement per unit offset, in grid coordinates
    distance: Any  # from the camera to the voxel, in steps


@triton.jit
def select_tuple_element(elements: tl.tuple, index: tensor) -> tensor:
    """Return `elements[index]` for a run-time `index`."""
    result = elements[0]
    for i in tl.static_range(1, len(elements)):
        result = tl.where(index == i, elements[i], result)
    return result


@triton.jit
def get_candidate_offset(index: tensor, OFFSETS: constexpr) -> tensor:
    result = tl.cast(OFFSETS[0], tl.float32)
    for i in tl.static_range(1, len(OFFSETS)):
        result = tl.where(index == i, OFFSETS[i], result)
    return result


@triton.jit
def make_reference_ray(
    views: PackedViews, view: tensor, voxel: tl.tuple, exists: tensor, MASKED: constexpr
) -> ReferenceRay:
    observation = observe_points(views, view, voxel, exists, MASKED)
    scaled_offset = multiply3(observation.offset, load_camera_row(views, view, 3, exists))
    distance = tl.maximum(tl.sqrt_rn(dot3(scaled_offset, scaled_offset)), NEAR_PLANE)
    return ReferenceRay(view, voxel, observation, scale3(observation.offset, 1 / distance), distance)


@triton.jit
def score_candidate(
    views: PackedViews,
    ray: ReferenceRay,
    offset: tensor,
    shape: GridShape,
    min_observers: tensor,
    MASKED: constexpr,
    MEAN: constexpr,
) -> tensor:
    """Return the score of the candidate at `offset` along `ray`, or `INVALID_SCORE`.

    The pair scores are summed over the observing views, and divided by their count if `MEAN`, or else by the number of
    other views.
    """
    point = fma3(ray.voxel, ray.step, offset)
    valid = ray.observation.is_visible & (ray.distance + offset > NEAR_PLANE) & is_inside_grid(point, shape)
    total = tl.full(valid.shape, 0.0, tl.float32)
    observer_count = total
    if any_lane(valid):
        first_view, other_index = ray.view - ray.view % views.per_scene, 0
        while other_index < views.per_scene - 1:
            observer = first_view + other_index
            observation = observe_points(views, observer + (observer >= ray.view).to(tl.int64), point, valid, MASKED)
            total += tl.where(observation.is_visible, score_pair(ray.observation, observation), 0.0)
            observer_count += observation.is_visible.to(tl.float32)
            other_index += 1
    return tl.where(
        valid & (observer_count >= min_observers),
        total / (observer_count if MEAN else views.per_scene - 1),
        INVALID_SCORE,
    )


@triton.jit
def score_profile(
    views: PackedViews,
    ray: ReferenceRay,
    shape: GridShape,
    min_observers: tensor,
    temperature: tensor,
    OFFSETS: constexpr,
    MASKED: constexpr,
    MEAN: constexpr,
) -> tl.tuple:
    """Return the scores of the candidates at `OFFSETS`, and their `SoftmaxStats`."""
    scores = ()
    for _ in tl.static_range(len(OFFSETS)):
        scores += (tl.full(ray.distance.shape, 0.0, tl.float32),)
    index = 0
    while index < len(OFFSETS):
        score = score_candidate(views, ray, get_candidate_offset(index, OFFSETS), shape, min_observers, MASKED, MEAN)
        shifted = ()
        for i in tl.static_range(1, len(OFFSETS)):
            shifted += (scores[i],)
        scores = shifted + (score,)
        index += 1
    valid = ()
    for i in tl.static_range(len(OFFSETS)):
        valid += (scores[i] != INVALID_SCORE,)
    return scores, compute_softmax_stats(scores, valid, temperature, MIN_CANDIDATES)


@triton.jit
def compute_candidate_mass(score: tensor, softmax: SoftmaxStats) -> tl.tuple:
    """Return a candidate's mass, and whether it is valid and in a profile with enough valid candidates."""
    mass = compute_mass(score, score != INVALID_SCORE, softmax)
    return mass, (score != INVALID_SCORE) & softmax.has_enough_candidates
