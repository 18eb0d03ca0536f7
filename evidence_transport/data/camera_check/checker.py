"""`check_cameras`: match views, test the hypotheses and report a verdict."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, combinations
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from ...extras import require_cli_extra
from ...geometry.sizing import fit_pixel_budget
from ..capture import Capture, ViewSpec, resolve_view_indices
from ..discovery import open_capture
from ..index import CaptureIndex
from ..resizing import CaptureSource, load_resized_views
from .hypotheses import (
    DECISIVE_GAIN,
    MAX_ERROR,
    MIN_GAIN,
    SUFFICIENT_GAIN,
    CameraCheckInput,
    ScoredHypothesis,
    find_outlier_views,
    find_unmatched_views,
    has_outlier_pairs,
    make_cost_function,
    propose_convention_fixes,
    propose_depth_scale_fixes,
    propose_intrinsics_fixes,
    propose_pairing_fixes,
    select_best_hypothesis,
)
from .pairing import POSE_POOL_SIZE, PairingSweep
from .residuals import (
    CameraArrays,
    DepthMapResiduals,
    EpipolarResiduals,
    ReprojectionResiduals,
    ResidualFunction,
    ViewPair,
)

if TYPE_CHECKING:
    from .residuals import Features, PairMatches


# Diagnosis of the cameras from matches and depth maps.


MAX_PAIRS = 48  # on which hypotheses are scored
MIN_VIEWS, MIN_INLIERS = 3, 100  # in total; fewer may be false matches, and are inconclusive without a cause
MAX_OUTLIER_FRACTION = 1 / 3  # a fraction of the views
NEGLIGIBLE_ERROR = 0.2  # pixels; below this, no correction can reach the required gain
CONFIRMED_ERROR = 1.0  # pixels; a larger error triggers a search over pose assignments
WARNING_ERROR = 3.0  # pixels; a larger error causes a warning
MIN_DEPTH_GAIN = 3.0  # higher than for matches, since depth maps of a floor or a wall can agree by chance
MAX_DEPTH_ERROR = 2.0  # per cent
UNKNOWN_CAUSE_HINT = (
    "no change of convention corrects this; images and poses may be mispaired or from different captures"
)


@dataclass(frozen=True)
class CameraCheck:
    """The result of `check_cameras`.

    Attributes:
        verdict: "right", "wrong", or "cannot tell" if the views have too little texture or overlap and no depth.
        message: a one-line diagnosis, with the suggested correction.
        cause: for wrong cameras, "axes", "inverted", "mispaired", "focal length", "image size", "depth unit" or
            "unknown".
        error: the median epipolar error over the view pairs, in pixels at the checked size; NaN without matches.
        bad_views: the reason for each outlier view, by index, if the other views are correct.

    Examples:
        >>> CameraCheck("cannot tell", "the median epipolar error is 5.0 pixels", error=5.0).is_loose
        True
    """

    verdict: Literal["right", "wrong", "cannot tell"]
    message: str
    cause: str | None = None
    error: float = math.nan
    bad_views: dict[int, str] = field(default_factory=dict)

    @property
    def is_loose(self) -> bool:
        """Whether `verdict` is not "wrong", but `error` is large enough to degrade fine detail."""
        return self.verdict != "wrong" and self.error > WARNING_ERROR


@dataclass
class CameraDiagnosis:
    """The observations on a set of views. View indices are positions in `inputs.views`."""

    inputs: CameraCheckInput
    pairs: Sequence[ViewPair]  # the pairs on which matching was attempted
    matched: Mapping[ViewPair, "PairMatches"]
    feature_counts: Sequence[int]  # per view
    depths: Sequence[np.ndarray]
    uses_depth: bool  # whether to check the depth unit
    depth_scale: float | None  # the scale that the depth files were read with
    accepted: ScoredHypothesis | None = None  # the hypothesis that `compute_verdict` accepted from the matches
    confirmed: set[int] | None = None  # capture indices of the views with a median error within CONFIRMED_ERROR

    def compute_verdict(self) -> tuple[CameraCheck, bool]:
        """Return the verdict, and whether more views could change it."""
        rig, views = self.inputs.rig, self.inputs.views
        matches = EpipolarResiduals(self.matched)
        sample = EpipolarResiduals({pair: self.matched[pair] for pair in _sample_pairs([*self.matched])})
        errors, matched_view_count = matches.compute_errors(rig), len(np.unique(matches.pairs))
        error = float(np.median(errors)) if self.matched else math.nan
        inliers = {pair: pair_matches.inliers for pair, pair_matches in self.matched.items()}
        has_enough_matches = matched_view_count >= min(MIN_VIEWS, len(views)) and sum(inliers.values()) >= MIN_INLIERS
        if not has_enough_matches and (result := self._check_depth_maps()):
            return result, result.verdict == "wrong"

        gain = MIN_GAIN if has_enough_matches else SUFFICIENT_GAIN
        # The depth scale comes last, because no scale fits wrong cameras.
        candidates = (
            self._find_camera_error(sample, gain),
            self._find_depth_scale_error(ReprojectionResiduals(sample, self.depths), gain),
        )
        for scored in candidates:
            if scored and scored.is_conclusive:
                self.accepted = scored
                return _make_wrong_verdict(scored, error), True
        if not has_enough_matches:
            return CameraCheck("cannot tell", "the views have too few feature matches to check their cameras"), True

        outliers = find_outlier_views(matches.pairs, errors)
        inlier_error = float(np.median(errors[~np.isin(matches.pairs, list(outliers)).any(1)]))
        if matched_view_count >= MIN_VIEWS and (
            inlier_error > MAX_ERROR or len(outliers) > MAX_OUTLIER_FRACTION * matched_view_count
        ):
            formatted_error = matches.format_error(
                float(np.median([*outliers.values()])) if inlier_error <= MAX_ERROR else inlier_error
            )
            message = (
                f"the cameras do not fit the images: the epipolar error is {formatted_error}, and {UNKNOWN_CAUSE_HINT}"
            )
            return self._check_depth_maps() or CameraCheck("wrong", message, "unknown", error), True

        comparison = f"against {inlier_error:.1f} for the other views"
        reasons = {
            views[index]: f"its epipolar error is {matches.format_error(view_error)}, {comparison}"
            for index, view_error in outliers.items()
        }
        for index in find_unmatched_views(inliers, self.feature_counts, rig.poses):
            reasons[views[index]] = "its image has no feature matches with the neighbouring views"
        message = f"the median epipolar error is {matches.format_error(inlier_error)}"
        result = CameraCheck(
            "right" if inlier_error <= WARNING_ERROR else "cannot tell", message, None, inlier_error, reasons
        )
        self.confirmed = {
            views[index]
            for index in np.unique(matches.pairs).tolist()
            if np.median(errors[(matches.pairs == index).any(1)]) <= CONFIRMED_ERROR
        }
        is_partial = len(np.unique(matches.pairs[errors <= WARNING_ERROR])) < len(views)
        has_anomaly = any(candidates) or bool(reasons) or inlier_error > WARNING_ERROR or has_outlier_pairs(errors)
        return result, has_anomaly or is_partial

    def needs_sweep(self, result: CameraCheck, requested: Sequence[int]) -> bool:
        """Return whether `result`, from `compute_verdict`, is consistent with an arbitrary permutation of the poses."""
        if self.accepted:
            return result.cause == "mispaired" and self.accepted.after > max(
                CONFIRMED_ERROR, self.accepted.before / DECISIVE_GAIN
            )
        if result.verdict == "right":
            return not result.bad_views and self.confirmed is not None and not self.confirmed.issuperset(requested)
        return result.cause in (None, "unknown")

    def _check_depth_maps(self) -> CameraCheck | None:
        """Check the depth maps if matches are inconclusive. An unexplained error gives None, as depth may be noisy."""
        maps = DepthMapResiduals(_sample_pairs(self.pairs), self.depths)
        if len(np.unique(maps.pairs)) < MIN_VIEWS:
            return None
        candidates = self._find_camera_error(maps, MIN_DEPTH_GAIN), self._find_depth_scale_error(maps, MIN_DEPTH_GAIN)
        if scored := min(
            (item for item in candidates if item and item.is_conclusive), key=lambda item: item.after, default=None
        ):
            return _make_wrong_verdict(scored, math.nan)
        error = float(np.median(maps.compute_errors(self.inputs.rig)))
        return (
            CameraCheck("right", f"the views agree to {maps.format_error(error)}") if error <= MAX_DEPTH_ERROR else None
        )

    def _find_camera_error(self, residual_function: ResidualFunction, min_gain: float) -> ScoredHypothesis | None:
        inputs, cost = self.inputs, make_cost_function(residual_function)
        if not len(residual_function.pairs) or cost(inputs.rig) < NEGLIGIBLE_ERROR:
            return None
        conventions = propose_convention_fixes(inputs.rig, inputs.format)
        hypotheses = chain(conventions, propose_pairing_fixes(inputs), propose_intrinsics_fixes(inputs, cost))
        return select_best_hypothesis(residual_function, inputs.rig, hypotheses, min_gain)

    def _find_depth_scale_error(self, residual_function: ResidualFunction, min_gain: float) -> ScoredHypothesis | None:
        rig, cost = self.inputs.rig, make_cost_function(residual_function)
        if not self.uses_depth or not len(residual_function.pairs) or cost(rig) < NEGLIGIBLE_ERROR:
            return None
        return select_best_hypothesis(
            residual_function, rig, propose_depth_scale_fixes(rig, cost, self.depth_scale), min_gain
        )


def _make_wrong_verdict(scored: ScoredHypothesis, error: float) -> CameraCheck:
    before, after = map(scored.residual_function.format_error, (scored.before, scored.after))
    message = f"{scored.hypothesis.text} (the views disagree by {before} as given, and by {after} when corrected)"
    return CameraCheck("wrong", message, scored.hypothesis.cause, error)


def _sample_pairs(pairs: Sequence[ViewPair]) -> list[ViewPair]:
    order = np.random.default_rng(0).permutation(len(pairs))
    return [pairs[index] for index in sorted(order[:MAX_PAIRS].tolist())]


# Loading and matching of the views to check.


MAX_PIXELS = 240 * 320  # per checked image
MAX_VIEWS = 18  # matched exhaustively; an inconclusive check is extended to this many views
PARTNER_COUNT = 3  # with more views, each is matched with this many successors and its nearest cameras
SIGNATURE_LENGTH = 1024  # pixel segments whose sums form an image's signature


class WrongCameras(ValueError):
    """Raised when the cameras are inconsistent with the images or their depth maps."""


def check_cameras(
    capture: Capture | CaptureIndex | str | PathLike[str], views: ViewSpec | None = None, **options: Any
) -> CameraCheck:
    """Check the cameras against feature matches between the images, and diagnose the cause of a large error.

    Args:
        capture: a `Capture`, a `CaptureIndex`, or a path.
        views: indices or names; by default all. If they are inconclusive, neighbouring views are also loaded.
        **options: passed to `open_capture` if `capture` is a path.

    Returns:
        A `CameraCheck`. Wrong cameras are reported in its `verdict`, and do not raise.

    Raises:
        ValueError: if `capture` has more than one scene, or one of `views` does not exist or cannot be decoded.

    Examples:
        >>> check_cameras(et.data.procedural_room(views=4, size=(96, 128))).verdict
        'right'
    """
    source = capture if isinstance(capture, Capture | CaptureIndex) else open_capture(capture, **options)
    return CameraChecker(source).check(
        range(len(source)) if views is None else resolve_view_indices(views, source.names)
    )


class CheckedView(NamedTuple):
    grey: np.ndarray  # [h,w], uint8
    features: "Features"
    intrinsics: np.ndarray
    depth: np.ndarray  # [h,w], along the optical axis; NaN is unknown


class CameraChecker:
    """Checks subsets of one capture's views, caching features and matches.

    Args:
        source: a `Capture` or `CaptureIndex` of one scene.
        depth: whether to check the unit of the depth maps.

    Raises:
        ValueError: if `source` has more than one scene.

    Examples:
        >>> CameraChecker(et.data.procedural_room(views=1, size=(24, 32))).check([0]).verdict
        'cannot tell'
    """

    def __init__(self, source: CaptureSource, depth: bool = True) -> None:
        if source.cameras.batch != 1:
            raise ValueError(f"the camera check requires one scene, but cameras.batch is {source.cameras.batch}")
        self.source, self.uses_depth = source, depth
        self.poses = source.cameras.cam_to_world[0].detach().cpu().double().numpy()
        self.size = fit_pixel_budget(source.cameras.image_size, MAX_PIXELS, round_to_nearest=True)
        self.views: dict[int, CheckedView] = {}
        self.matched: dict[ViewPair, PairMatches | None] = {}

    @require_cli_extra()
    def check(self, views: Iterable[int], required: bool = True) -> CameraCheck:
        """Check the cameras of `views`. Unless they clearly agree, neighbouring views are added, as few can mislead.

        Args:
            views: view indices in the capture.
            required: if false, unreadable views are skipped instead of raising.

        Returns:
            The `CameraCheck`, as from `check_cameras`.
        """
        loaded = self._load_views(sorted(set(views)), required)
        if not loaded:
            return CameraCheck("cannot tell", "there are no images to check the cameras against")
        diagnosis = self._build_diagnosis(loaded)
        result, needs_more_views = diagnosis.compute_verdict()
        if needs_more_views and (neighbours := self._load_views(self._select_neighbours(loaded), required=False)):
            diagnosis = self._build_diagnosis(sorted(loaded + neighbours))
            result, _ = diagnosis.compute_verdict()
        if diagnosis.needs_sweep(result, loaded):
            return self._check_pairing(result, loaded, list(diagnosis.inputs.views))
        return result

    def find_duplicate_views(self, views: Sequence[int], originals: Sequence[int]) -> dict[int, int]:
        """Map each of `views` to one of `originals` whose image differs by less than a shift of a third of a pixel.

        All views must have been checked. Views without such an original are omitted.
        """

        def get_grey(view: int) -> np.ndarray:
            return self.views[view].grey.astype(np.float32)

        # The signature distance is a lower bound on the mean pixel difference, and rejects most pairs cheaply.
        def compute_signature(view: int) -> np.ndarray:
            return self.views[view].grey.ravel()[: SIGNATURE_LENGTH * segment_length].reshape(
                SIGNATURE_LENGTH, segment_length
            ).sum(1) / math.prod(self.size)

        segment_length, duplicates = math.prod(self.size) // SIGNATURE_LENGTH, {}
        signatures = np.stack([compute_signature(view) for view in originals])
        thresholds = np.array([abs(np.diff(get_grey(view))).mean() / 3 for view in originals])
        for view in views:
            close = np.flatnonzero(abs(signatures - compute_signature(view)).sum(1) < thresholds).tolist()
            matching = (
                originals[index]
                for index in close
                if abs(get_grey(originals[index]) - get_grey(view)).mean() < thresholds[index]
            )
            if (original := next(matching, None)) is not None:
                duplicates[view] = original
        return duplicates

    def _load_views(self, views: Sequence[int], required: bool) -> list[int]:
        from .residuals import detect_features

        for view, resized in load_resized_views(
            self.source, [v for v in views if v not in self.views], self.size, required
        ):
            usable = None if resized.masks is None else resized.masks[0, 0].numpy()
            depth = np.broadcast_to(np.float32(np.nan), self.size)
            if resized.depth is not None:
                depth = resized.cameras.z_depth(resized.depth)[0, 0, 0].numpy()
                depth = np.where((depth > 0) & (depth < np.inf) & (True if usable is None else usable), depth, np.nan)
            intrinsics = resized.cameras.intrinsics[0, 0].detach().double().numpy()
            grey = (resized.images[0, 0].mean(0).clamp(0, 1) * 255).round().byte().numpy()
            self.views[view] = CheckedView(grey, detect_features(grey, usable), intrinsics, depth)
        return [view for view in views if view in self.views]

    def _select_neighbours(self, views: list[int]) -> list[int]:
        """Select the nearest other views, alternately by index and by position, since the poses may be wrong."""
        if len(views) >= MAX_VIEWS:
            return []
        centers, frames = self.poses[:, :3, 3], np.arange(len(self.poses))
        offsets = centers[:, None] - centers[views]
        index_distances = abs(frames[:, None] - views).min(1)
        distances = index_distances, np.linalg.norm(offsets, axis=2).min(1)
        interleaved = np.stack([distance.argsort(kind="stable") for distance in distances], 1).flatten().tolist()
        return [view for view in dict.fromkeys(interleaved) if view not in views][: MAX_VIEWS - len(views)]

    def _select_pairs(self, views: list[int]) -> list[ViewPair]:
        """Select the pairs to match, as positions in `views`."""
        from scipy.spatial import KDTree

        if len(views) <= MAX_VIEWS:
            return list(combinations(range(len(views)), 2))
        centers = self.poses[views, :3, 3]
        nearest = KDTree(centers).query(centers, 2 * PARTNER_COUNT + 1)[1].tolist()
        partners = (
            (a, b) for a, neighbours in enumerate(nearest) for b in (*neighbours, *range(a + 1, a + 1 + PARTNER_COUNT))
        )
        return sorted({(min(a, b), max(a, b)) for a, b in partners if a != b and b < len(views)})

    def _match_views(self, first: int, second: int) -> "PairMatches | None":
        from .residuals import match_features

        if (first, second) not in self.matched:
            self.matched[first, second] = match_features(self.views[first].features, self.views[second].features)
        return self.matched[first, second]

    def _build_inputs(self, views: list[int]) -> CameraCheckInput:
        rig = CameraArrays(np.stack([self.views[view].intrinsics for view in views]), self.poses[views])
        return CameraCheckInput(
            rig, self.size, views, self.poses, self.source.names, getattr(self.source, "format", "")
        )

    def _check_pairing(self, result: CameraCheck, requested: list[int], views: list[int]) -> CameraCheck:
        """Replace `result` by the plane sweep's verdict on `views`, if it has one."""
        from .residuals import match_unverified

        views = views[:POSE_POOL_SIZE]
        features = [self.views[view].features for view in views]
        matched = {
            (a, b): matches
            for a, b in self._select_pairs(views)
            if (matches := match_unverified(features[a], features[b]))
        }
        sweep = PairingSweep(self.source, self._build_inputs(views))
        if message := sweep.find_mispairing(EpipolarResiduals(matched)):
            return CameraCheck("wrong", message, "mispaired", result.error)
        # A sweep cannot measure the error, so it does not override matches that show one.
        if math.isnan(result.error) and (message := sweep.confirm_pairing(requested)):
            return CameraCheck("right", message)
        return result

    def _build_diagnosis(self, views: list[int]) -> CameraDiagnosis:
        loaded, pairs = [self.views[view] for view in views], self._select_pairs(views)
        matched = {(a, b): matches for a, b in pairs if (matches := self._match_views(views[a], views[b]))}
        feature_counts, depths = [len(view.features.pixels) for view in loaded], [view.depth for view in loaded]
        scale = self.source.depth_scale(views) if isinstance(self.source, CaptureIndex) else None
        return CameraDiagnosis(
            self._build_inputs(views), pairs, matched, feature_counts, depths, self.uses_depth, scale
        )
