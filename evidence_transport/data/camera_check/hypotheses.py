"""Hypotheses about camera errors, and their scoring against the residuals."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import permutations, product
from typing import NamedTuple

import numpy as np

from ..frames import ImageSize
from .residuals import CameraArrays, ResidualFunction

# Common camera errors, each as a correction to test.


OPENGL = np.diag([1.0, -1.0, -1.0, 1.0])
# The camera axes that each format stores. Other formats store OpenCV axes.
STORED_AXES = {"transforms": OPENGL, "hypersim": OPENGL, "llff": np.eye(4)[[1, 0, 2, 3]] * (1, 1, -1, 1)}
DIRECTIONS = (("right", "left"), ("down", "up"), ("forward", "backward"))
CONVENTIONS = {"x right, y down, z forward": "OpenCV", "x right, y up, z backward": "OpenGL"}
FRAME_SHIFTS = (1, -1, 2, -2, 3, -3, 4, -4, 5, -5)  # frames
MIN_SHIFTED_VIEWS = 3  # fewer shifted views are reported as outlier views, not as a capture error
MAX_FOCAL_FACTOR, MAX_DEPTH_FACTOR = 64.0, 1e4  # the largest factors that are searched
MIN_FOCAL_FACTOR, MIN_DEPTH_FACTOR = 1.07, 1.1  # a smaller factor counts as calibration noise
COARSE_STEP, BISECTION_STEPS = 0.35, 7  # the step is in the factor's logarithm

CostFunction = Callable[[CameraArrays], float]


class Hypothesis(NamedTuple):
    cause: str  # one of `CameraCheck.cause`
    text: str  # the diagnosis and the suggested correction
    corrected: CameraArrays


class CameraCheckInput(NamedTuple):
    """The cameras of a whole capture, and the subset of its views that is checked."""

    rig: CameraArrays  # the cameras of the checked views
    size: ImageSize  # the image size of the intrinsics in `rig`
    views: Sequence[int]  # ascending
    poses: np.ndarray  # the poses of all views
    names: Sequence[str]
    format: str


def propose_convention_fixes(rig: CameraArrays, format: str) -> Iterator[Hypothesis]:
    """Yield corrections for other axis conventions and for inverted poses, the likeliest first."""
    stored = STORED_AXES.get(format, np.eye(4))
    poses, expected = rig.poses, _describe_axes(stored)

    def make_axes_hypothesis(change: np.ndarray) -> Hypothesis:
        message = f"the poses have {_describe_axes(change.T @ stored)}, but are read as having {expected}; convert them"
        return Hypothesis("axes", message, rig._replace(poses=poses @ change))

    def make_inverse_hypothesis(corrected: np.ndarray, message: str) -> Hypothesis:
        return Hypothesis("inverted", message, rig._replace(poses=corrected))

    yield make_axes_hypothesis(OPENGL)
    direction = "the poses are inverted: world-to-camera and camera-to-world are swapped"
    combined = f"{direction}, and they have {_describe_axes(OPENGL @ stored)} in place of {expected}"
    yield make_inverse_hypothesis(np.linalg.inv(poses @ stored) @ stored, direction)
    yield make_inverse_hypothesis(np.linalg.inv(poses @ stored) @ stored @ OPENGL, combined)
    for frame in (np.eye(4), OPENGL):
        forward, inverse = poses @ frame, np.linalg.inv(poses @ frame)
        for rotation, position, part in ((inverse, forward, "rotations"), (forward, inverse, "translations")):
            mixed = np.concatenate([rotation[..., :3], position[..., 3:]], -1) @ frame
            yield make_inverse_hypothesis(
                mixed, f"the poses' {part} are inverted: they are those of world-to-camera matrices"
            )
    for order, signs in product(permutations(range(3)), product((1, -1), repeat=3)):
        yield make_axes_hypothesis(np.eye(4)[:, [*order, 3]] * (*signs, 1))


def propose_pairing_fixes(inputs: CameraCheckInput) -> Iterator[Hypothesis]:
    """Yield corrections for images that are paired with the poses of other images."""
    views, names, view_count = np.array(inputs.views), inputs.names, len(inputs.names)

    def make_hypothesis(pose_indices: np.ndarray, description: str) -> Hypothesis:
        in_range = (pose_indices >= 0) & (pose_indices < view_count)
        poses = np.where(in_range[:, None, None], inputs.poses[pose_indices % view_count], np.nan)
        return Hypothesis(
            "mispaired", f"images and poses are mispaired: {description}", inputs.rig._replace(poses=poses)
        )

    def describe_shift(shift: int) -> str:
        frames = "1 frame" if abs(shift) == 1 else f"{abs(shift)} frames"
        return f"each image fits the pose that is listed {frames} {'later' if shift > 0 else 'earlier'}"

    for shift in FRAME_SHIFTS:
        yield make_hypothesis(views + shift, describe_shift(shift))
    yield make_hypothesis(view_count - 1 - views, "the poses are in reverse order")
    numeric = np.array(sorted(range(view_count), key=lambda view: _get_natural_sort_key(names[view])))
    for order in (numeric, numeric.argsort()):
        yield make_hypothesis(order[views], "one list is sorted as text (10 before 2) and the other by number")
    for first, shift in product(views[1 : len(views) + 1 - MIN_SHIFTED_VIEWS], FRAME_SHIFTS[:2]):
        description = f"from about {names[first]} on, {describe_shift(shift)}; is a frame missing from one list?"
        yield make_hypothesis(views + shift * (views >= first), description)


def propose_intrinsics_fixes(inputs: CameraCheckInput, cost: CostFunction) -> Iterator[Hypothesis]:
    """Yield corrections of the intrinsics, each with the scale factor that minimizes `cost`."""
    rig, (height, width) = inputs.rig, inputs.size
    original = rig.intrinsics
    half_pixel_shift = np.array([[1, 0, 0.5], [0, 1, 0.5], [0, 0, 1]])  # to pixel centres at +0.5
    centered, square = original.copy(), original.copy()
    centered[:, :2, 2] = (width - 1) / 2, (height - 1) / 2
    square[:, 1, 1] = original[:, 0, 0]

    def search_focal_length(intrinsics: np.ndarray) -> tuple[float, CameraArrays]:
        return _search_factor(
            lambda scale: rig._replace(intrinsics=intrinsics * (scale, scale, 1), zoom=scale), cost, MAX_FOCAL_FACTOR
        )

    def scale_intrinsics(scale: float) -> CameraArrays:
        return rig._replace(
            intrinsics=np.linalg.inv(half_pixel_shift) @ np.diag([scale, scale, 1]) @ half_pixel_shift @ original,
            zoom=scale,
        )

    factor, corrected = search_focal_length(original)
    if _differs_from_one(factor, MIN_FOCAL_FACTOR):
        message = f"the focal length is wrong: the images fit one {factor:.3g} times as long"
        yield Hypothesis("focal length", f"{message}; is it in pixels, and for this image size?", corrected)
    factor, corrected = _search_factor(scale_intrinsics, cost, MAX_FOCAL_FACTOR)
    if _differs_from_one(factor, MIN_FOCAL_FACTOR):
        message = (
            "the intrinsics are for another image size: the focal length and the principal point fit when multiplied"
        )
        yield Hypothesis(
            "image size", f"{message} by {factor:.3g}; state the size that they were calibrated for", corrected
        )
    if abs(centered - original).max() > (MIN_FOCAL_FACTOR - 1) * min(height, width):
        factor, corrected = search_focal_length(centered)
        message = "the principal point is wrong: the images fit one at their centre"
        message += (
            f", with a focal length {factor:.3g} times as long" if _differs_from_one(factor, MIN_FOCAL_FACTOR) else ""
        )
        yield Hypothesis("image size", f"{message}; are the intrinsics for this image size?", corrected)
    if _differs_from_one(original[0, 1, 1] / original[0, 0, 0], MIN_FOCAL_FACTOR):
        message = (
            "the focal length is wrong on one axis: the images fit equal ones; is the image size the calibrated one?"
        )
        yield Hypothesis("focal length", message, search_focal_length(square)[1])


def propose_depth_scale_fixes(
    rig: CameraArrays, cost: CostFunction, stored_scale: float | None
) -> Iterator[Hypothesis]:
    """Yield a correction of the depth unit. `stored_scale` is the scale that the depth files were read with."""
    factor, corrected = _search_factor(lambda s: rig._replace(depth_scale=s), cost, MAX_DEPTH_FACTOR)
    # If the errors are insensitive to the camera positions, every large factor fits.
    has_minimum = all(cost(rig._replace(depth_scale=factor * offset)) > 1.5 * cost(corrected) for offset in (0.5, 2))
    if has_minimum and _differs_from_one(factor, MIN_DEPTH_FACTOR):
        message = f"the depth is in another unit than the poses: it fits when multiplied by {_format_factor(factor)}"
        hint = "" if stored_scale is None else f"; pass --depth-scale {_format_factor(stored_scale * factor)}"
        yield Hypothesis("depth unit", message + hint, corrected)


def _search_factor(
    apply_factor: Callable[[float], CameraArrays], cost: CostFunction, max_factor: float
) -> tuple[float, CameraArrays]:
    """Minimize `cost` over factors from 1 / `max_factor` to `max_factor`, by grid search and then step halving."""

    def find_minimum(log_factors: np.ndarray) -> float:
        return min(log_factors, key=lambda log_factor: cost(apply_factor(math.exp(log_factor))))

    steps = math.ceil(math.log(max_factor) / COARSE_STEP)
    best = find_minimum(COARSE_STEP * np.array(sorted(range(-steps, steps + 1), key=abs)))
    for halvings in range(1, BISECTION_STEPS + 1):
        best = find_minimum(best + np.array([0, -COARSE_STEP, COARSE_STEP]) / 2**halvings)
    return math.exp(best), apply_factor(math.exp(best))


def _format_factor(factor: float) -> str:
    """Format `factor` with the fewest significant digits that its accuracy allows, so that 0.4993 becomes 0.5."""
    roundings = (float(f"{factor:.{digits}g}") for digits in (1, 2, 3))
    return f"{next(value for value in roundings if abs(value / factor - 1) < 0.006):g}"


def _differs_from_one(factor: float, min_ratio: float) -> bool:
    return max(factor, 1 / factor) >= min_ratio


def _describe_axes(frame: np.ndarray) -> str:
    """Describe the camera `frame`, whose columns are its axes in OpenCV coordinates."""
    rows = abs(frame[:3, :3]).argmax(0)
    description = ", ".join(f"{'xyz'[n]} {DIRECTIONS[row][int(frame[row, n] < 0)]}" for n, row in enumerate(rows))
    return f"{CONVENTIONS.get(description, 'the')} axes ({description})"


def _get_natural_sort_key(name: str) -> list[str | int]:
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))]


# Scoring of hypotheses against the residuals.
#
# A hypothesis is accepted only if its correction reduces the errors far more than chance would. Noisy poses also have
# errors, but no single correction reduces them. Errors are in the residual function's unit: pixels, or per cent of the
# depth. A gain is the ratio of the errors before and after a correction.


ERROR_FLOOR = 0.05  # the error of correct cameras; added to each error before comparison
MAX_CORRECTED_ERROR = 2.5  # a correction must reach this error, or else DECISIVE_GAIN
MAX_ERROR = 8.0  # cameras with a larger error are wrong, whatever the cause
MIN_GAIN, DECISIVE_GAIN = 1.8, 6.0
MIN_JOINT_GAIN = 200.0  # for gain ** (views - 1), since few views fit by chance more easily
SUFFICIENT_GAIN = 40.0  # conclusive for any residual function and view count
MAX_LAG_ERROR, MIN_LAG_GAIN = 2.0, 3.0  # video poses may lag; below this error, a frame shift needs this gain
TIE_RATIO = 1.1  # a less likely hypothesis must fit better by this factor to replace a likelier one
OUTLIER_MARGIN, OUTLIER_RATIO = 1.5, 5.0  # an outlier view's error exceeds margin + ratio * the others' error


class ScoredHypothesis(NamedTuple):
    hypothesis: Hypothesis
    residual_function: ResidualFunction
    before: float  # median errors
    after: float
    is_conclusive: bool  # if false, more views are needed


def make_cost_function(residual_function: ResidualFunction) -> CostFunction:
    """Return a cost function: the geometric mean of the pair errors, which is robust to a few false pairs."""
    return lambda rig: _compute_geometric_mean(residual_function.compute_errors(rig))


def select_best_hypothesis(
    residual_function: ResidualFunction,
    original: CameraArrays,
    hypotheses: Iterable[Hypothesis],
    min_gain: float = MIN_GAIN,
) -> ScoredHypothesis | None:
    """Return the hypothesis that explains the errors, or None. `hypotheses` are ordered likeliest first."""
    before, best, best_rank = residual_function.compute_errors(original), None, (True, np.inf)
    for hypothesis in hypotheses:
        after = residual_function.compute_errors(hypothesis.corrected)
        # A hypothesis that changes only some views is scored on their pairs, and on all pairs with a gross error.
        affected = np.isfinite(after) & ((after != before) | (before > MAX_ERROR))
        if not affected.any() or np.isnan(after).mean() > 0.5:
            continue
        unzoomed = (
            after
            if hypothesis.corrected.zoom >= 1
            else residual_function.compute_errors(hypothesis.corrected._replace(zoom=1))
        )
        gain = _compute_geometric_mean(before[affected]) / _compute_geometric_mean(after[affected])
        view_count = len(np.unique(residual_function.pairs[affected]))
        is_conclusive = gain >= min(MIN_JOINT_GAIN ** (1 / (view_count - 1)), SUFFICIENT_GAIN)
        scored = ScoredHypothesis(
            hypothesis,
            residual_function,
            float(np.median(before[affected])),
            float(np.median(unzoomed[affected])),
            is_conclusive,
        )
        fits = scored.after <= MAX_CORRECTED_ERROR or (gain >= DECISIVE_GAIN and scored.after <= MAX_ERROR)
        is_significant = hypothesis.cause != "mispaired" or scored.before > MAX_LAG_ERROR or gain >= MIN_LAG_GAIN
        rank = (not is_conclusive, _compute_geometric_mean(after[np.isfinite(after)]))
        if gain >= min_gain and fits and is_significant and rank < best_rank:
            best, best_rank = scored, (rank[0], rank[1] / TIE_RATIO)
    return best


def find_outlier_views(pairs: np.ndarray, errors: np.ndarray) -> dict[int, float]:
    """Return the median error of each view that has large errors in nearly all its pairs while the others agree."""
    outliers: dict[int, float] = {}
    while len(pairs):
        view_errors = _group_errors_by_view(pairs, errors)
        # Require two pairs, since one may be a false match and cannot identify which of its views is wrong.
        lower_quartiles = {
            view: np.quantile(values, 0.25, method="lower") for view, values in view_errors.items() if len(values) > 1
        }
        candidates = [view for view in lower_quartiles if lower_quartiles[view] > OUTLIER_MARGIN]
        if not candidates:
            break
        worst = max(candidates, key=lambda view: len(view_errors[view]) * np.log(lower_quartiles[view]))
        remaining = (pairs != worst).all(1)
        if not remaining.any() or lower_quartiles[worst] <= OUTLIER_MARGIN + OUTLIER_RATIO * np.quantile(
            errors[remaining], 1 / 3
        ):
            break
        outliers[worst] = float(np.median(view_errors[worst]))
        pairs, errors = pairs[remaining], errors[remaining]
    return outliers


def has_outlier_pairs(errors: np.ndarray) -> bool:
    """Return whether any pair has an error as large as those of an outlier view."""
    return bool(errors.max() > OUTLIER_MARGIN + OUTLIER_RATIO * errors.min())


def find_unmatched_views(
    inliers: Mapping[tuple[int, int], int], feature_counts: Sequence[int], poses: np.ndarray
) -> list[int]:
    """Return the views with no matches, although they have many features and lie between well-matched views."""
    strong_pairs = [pair for pair, count in inliers.items() if count >= 50]
    if not strong_pairs:
        return []
    first, second = np.concatenate([strong_pairs, np.flip(strong_pairs, 1)]).T

    def compute_pose_distance(a: np.ndarray, b: np.ndarray | int) -> np.ndarray:
        change = poses[a] - poses[b]
        return np.stack([np.linalg.norm(change[:, :3, 3], axis=1), np.linalg.norm(change[:, :3, :3], axis=(1, 2))])

    unmatched = []
    for view in sorted(set(range(len(feature_counts))) - {view for pair in inliers for view in pair}):
        is_nearer = (compute_pose_distance(first, view) <= compute_pose_distance(first, second) + 1e-6).all(0) & (
            2 * feature_counts[view] >= np.array(feature_counts)[first]
        )
        if len(set(first[is_nearer])) > 1:
            unmatched.append(view)
    return unmatched


def _group_errors_by_view(pairs: np.ndarray, errors: np.ndarray) -> dict[int, list[float]]:
    view_errors: dict[int, list[float]] = {}
    for pair, error in zip(pairs.tolist(), errors.tolist(), strict=True):
        for view in pair:
            view_errors.setdefault(view, []).append(error)
    return view_errors


def _compute_geometric_mean(errors: np.ndarray) -> float:
    return float(np.exp(np.log(errors + ERROR_FLOOR).mean()))
