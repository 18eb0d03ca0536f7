"""Feature matching, and the residuals of cameras against matches and depth maps."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple, Protocol

import numpy as np

# Feature matching between two images, independent of their cameras.


MAX_FEATURES = 800  # per view
SIFT_CONTRAST_THRESHOLD = 0.01  # a quarter of SIFT's default, for dim and weakly textured surfaces
LOWE_RATIO = 0.8  # Lowe's test: the nearest descriptor against the second nearest
UNVERIFIED_RATIO = 0.9
MIN_DISPLACEMENT = 1.0  # pixels
INLIER_PIXELS = 1.0
MIN_INLIERS = 15  # any seven matches fit a fundamental matrix
MIN_INLIER_FRACTION = 0.4
CELLS_PER_SIDE = 16  # across the image


class Features(NamedTuple):
    pixels: np.ndarray  # [N,2]
    descriptors: np.ndarray  # [N,128], uint8
    cell_size: float  # pixels; matches are thinned to one per cell


class PairMatches(NamedTuple):
    pixels: np.ndarray  # [M,2,2], positions in both views; one match per cell of the first
    thinned_inliers: int  # the number of those matches that fit one fundamental matrix
    inliers: int  # the number of inliers before thinning


def detect_features(grey: np.ndarray, usable: np.ndarray | None) -> Features:
    """Detect SIFT features in the uint8 image `grey` [h,w], where `usable` is true."""
    import cv2

    sift = cv2.SIFT.create(MAX_FEATURES, contrastThreshold=SIFT_CONTRAST_THRESHOLD, enable_precise_upscale=True)
    keypoints, descriptors = sift.detectAndCompute(grey, None if usable is None else usable.astype(np.uint8))
    pixels = np.array([point.pt for point in keypoints]).reshape(-1, 2)
    return Features(
        pixels,
        np.asarray(descriptors if keypoints else (), np.uint8).reshape(-1, 128),
        max(grey.shape) / CELLS_PER_SIDE,
    )


def match_features(first: Features, second: Features) -> PairMatches | None:
    """Return the distinctive matches of two views, or None if too few fit one fundamental matrix.

    Stationary points are dropped, since a watermark, a car's bonnet or the wall behind a turntable would otherwise
    dominate. Matches are thinned to one per cell, since a small, highly textured moving object would do the same.
    """
    import cv2

    if min(len(first.pixels), len(second.pixels)) < MIN_INLIERS:
        return None
    pixels = _find_mutual_matches(first, second, LOWE_RATIO)
    if len(pixels) < MIN_INLIERS:
        return None
    matrix, inlier_mask = cv2.findFundamentalMat(pixels[:, 0], pixels[:, 1], cv2.FM_RANSAC, INLIER_PIXELS, 0.99, 500)
    inliers = 0 if matrix is None else int(np.count_nonzero(inlier_mask))
    if inliers < max(MIN_INLIERS, MIN_INLIER_FRACTION * len(pixels)):
        return None
    selected = _select_first_per_cell(pixels, first.cell_size)
    return PairMatches(pixels[selected], int(np.count_nonzero(inlier_mask[selected])), inliers)


def match_unverified(first: Features, second: Features) -> PairMatches | None:
    """Return the matches of two views without geometric verification or a minimum count. Many may be outliers."""
    if min(len(first.pixels), len(second.pixels)) < 2:
        return None
    pixels = _find_mutual_matches(first, second, UNVERIFIED_RATIO)
    pixels = pixels[_select_first_per_cell(pixels, first.cell_size)]
    return PairMatches(pixels, len(pixels), len(pixels)) if len(pixels) else None


def _find_mutual_matches(first: Features, second: Features, max_ratio: float) -> np.ndarray:
    """Return the pixels [M,2,2] of displaced mutual nearest neighbours that pass Lowe's test, best ratio first."""
    cosine = _to_root_sift(first.descriptors) @ _to_root_sift(second.descriptors).T
    rows, nearest = np.arange(len(cosine)), cosine.argmax(1)
    best = cosine[rows, nearest]
    mutual = cosine.max(0)[nearest] == best
    cosine[rows, nearest] = -1
    pixels = np.stack([first.pixels, second.pixels[nearest]], 1)
    displacements = pixels[:, 0] - pixels[:, 1]
    is_displaced = np.linalg.norm(displacements, axis=1) > MIN_DISPLACEMENT
    ratio = np.sqrt((1 - best).clip(min=1e-9) / (1 - cosine.max(1)).clip(min=1e-9))
    order = ratio.argsort(kind="stable")
    pixels = pixels[order][(mutual & is_displaced & (ratio < max_ratio))[order]]
    return pixels[_select_first_per_cell(pixels, 1)]  # SIFT repeats a point for each of its orientations


def _select_first_per_cell(matches: np.ndarray, cell_size: float) -> np.ndarray:
    column, row = (matches[:, 0] // cell_size).T
    return np.sort(np.unique(column + 2**16 * row, return_index=True)[1])


def _to_root_sift(descriptors: np.ndarray) -> np.ndarray:
    """Convert to RootSIFT: unit vectors whose Euclidean distance is the Hellinger distance."""
    values = descriptors.astype(np.float32)
    return np.sqrt(values / values.sum(1, keepdims=True).clip(min=1))


# Cameras as NumPy arrays, and the interface of residual functions.


class CameraArrays(NamedTuple):
    """One hypothesis for the cameras of the checked views."""

    intrinsics: np.ndarray  # [V,3,3]
    poses: np.ndarray  # [V,4,4], camera to world; NaN where the hypothesis assigns no pose
    depth_scale: float = 1.0  # multiplies the depth maps
    zoom: float = 1.0  # the focal length divided by the input focal length

    def compute_transfer(self, source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return H [...,3,3] and e [...,3,1], such that pixel x of `source` at z-depth z is z H x + e in `target`."""
        projection = self.intrinsics[target] @ self.poses[target, :3, :3].swapaxes(-1, -2)
        homography = projection @ self.poses[source, :3, :3] @ np.linalg.inv(self.intrinsics)[source]
        return homography, projection @ (self.poses[source, :3, 3:] - self.poses[target, :3, 3:])


class ResidualFunction(Protocol):
    """Observations in P pairs of views, against which cameras are scored."""

    @property
    def pairs(self) -> np.ndarray:
        """The view indices [P,2]."""

    def compute_errors(self, rig: CameraArrays) -> np.ndarray:
        """Return the error [P] of `rig` on each pair; NaN where a pose is NaN."""

    def format_error(self, error: float) -> str:
        """Format `error` with its unit, as in "3 pixels"."""


def select_by_rank(values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the order statistic of each row of `values` [P,M] at `ranks` [P], ascending with NaN last."""
    return np.sort(values)[np.arange(len(values)), ranks.astype(np.intp)]


# Residual functions: on matched points, on their depths, and on whole depth maps.


ViewPair = tuple[int, int]

MAX_MATCHES = 64  # per pair
# A pair's error is the residual at rank ERROR_QUANTILE * inliers among all its matches. The cameras thus need not
# explain the largest group of matches, which may lie on a moving object or on the wrong period of a pattern.
ERROR_QUANTILE = 0.4
MIN_DEPTHS = 8
BEHIND_CAMERA_PIXEL = 1e3  # the coordinate assigned to a point behind the camera
PROBE_COUNT = 256  # sampled pixels per depth map
MIN_OVERLAP = 0.25
DEPTH_ERROR_QUANTILE = 0.7  # among the probes that project onto known depth; the rest may be occluded
NO_OVERLAP_ERROR = 30.0  # per cent; the error of depth maps that do not overlap


class EpipolarResiduals:
    """The distance of each point from the epipolar segment of its match, in pixels."""

    def __init__(self, matched: Mapping[ViewPair, "PairMatches"]) -> None:
        self.pairs = np.array(list(matched), np.intp).reshape(-1, 2)
        self.points = np.full((len(matched), 2, 3, MAX_MATCHES), np.nan)  # homogeneous, in each view of the pair
        self.points[:, :, 2] = 1
        self.inliers = np.zeros(len(matched))  # among the subsampled matches
        for pair_index, (pixels, thinned_inliers, _) in enumerate(matched.values()):
            selected = _subsample_evenly(pixels, MAX_MATCHES)
            self.points[pair_index, :, :2, : len(selected)] = selected.transpose(1, 2, 0)
            self.inliers[pair_index] = thinned_inliers * len(selected) / len(pixels)

    def compute_errors(self, rig: CameraArrays) -> np.ndarray:
        errors = select_by_rank(self.compute_distances(rig), ERROR_QUANTILE * self.inliers)
        return errors / min(rig.zoom, 1)  # otherwise a shorter focal length would shrink the errors of noisy poses

    def compute_distances(self, rig: CameraArrays) -> np.ndarray:
        """Return each point's distance [P,M] in pixels to the segment from the epipole to the point at infinity.

        The full epipolar line would also accept cameras that face away from the scene.
        """
        homography, epipole = rig.compute_transfer(self.pairs, self.pairs[:, ::-1])
        infinity, observed = homography @ self.points, self.points[:, ::-1]
        line = np.cross(infinity, epipole, axis=2)
        with np.errstate(divide="ignore", invalid="ignore"):
            line /= np.hypot(line[:, :, :1], line[:, :, 1:2])
            offset = (line * observed).sum(2, keepdims=True)
            closest = observed - offset * line * np.array([[1], [1], [0]])
            on_segment = (np.cross(infinity, closest, axis=2) * line).sum(2) > 0
            on_segment &= (np.cross(closest, epipole, axis=2) * line).sum(2) > 0
        endpoint_distance = np.minimum(
            _compute_pixel_distance(infinity, observed), _compute_pixel_distance(epipole, observed)
        )
        return np.where(on_segment, abs(offset[:, :, 0]), endpoint_distance).mean(1)

    def format_error(self, error: float) -> str:
        return f"{_format_number(error)} pixels"

    def repeat_pair(self, pair_index: int, pairs: np.ndarray) -> "EpipolarResiduals":
        """Return residuals that assign the matches of `pair_index` to each of `pairs` [P,2]."""
        repeated, indices = copy(self), np.full(len(pairs), pair_index)
        repeated.pairs, repeated.points, repeated.inliers = pairs, self.points[indices], self.inliers[indices]
        return repeated


class ReprojectionResiduals:
    """The reprojection error of each matched point at its depth, in pixels."""

    def __init__(self, matches: EpipolarResiduals, depths: Sequence[np.ndarray]) -> None:
        """`depths` are the views' z-depths [h,w], NaN where unknown."""
        z = np.full((len(matches.pairs), 2, 1, MAX_MATCHES), np.nan)
        for index, view in np.ndenumerate(matches.pairs):
            z[index] = _sample_nearest(depths[int(view)], *matches.points[index][:2])
        depth_counts = np.isfinite(z).any(1).sum((1, 2))
        ranks = ERROR_QUANTILE * matches.inliers * depth_counts / np.isfinite(matches.points[:, 0, 0]).sum(1)
        has_depth = depth_counts >= MIN_DEPTHS
        self.pairs, self.points, self.z, self.ranks = (v[has_depth] for v in (matches.pairs, matches.points, z, ranks))

    def compute_errors(self, rig: CameraArrays) -> np.ndarray:
        homography, epipole = rig.compute_transfer(self.pairs, self.pairs[:, ::-1])
        residuals = _compute_pixel_distance(
            rig.depth_scale * self.z * (homography @ self.points) + epipole, self.points[:, ::-1]
        )
        forward, backward = residuals[:, 0], residuals[:, 1]
        return select_by_rank(np.fmax(forward, backward), self.ranks)

    def format_error(self, error: float) -> str:
        return f"{_format_number(error)} pixels"


class DepthMapResiduals:
    """The depth difference between the surfaces of two views, in per cent. This requires no texture."""

    def __init__(self, pairs: Sequence[ViewPair], depths: Sequence[np.ndarray]) -> None:
        self.depths = depths
        self.probes = np.full((len(depths), 3, PROBE_COUNT), np.nan)  # pixels times their z-depth
        for view, depth in enumerate(depths):
            if len(known := np.argwhere(np.isfinite(depth))) >= PROBE_COUNT:
                rows, columns = np.random.default_rng(0).choice(known, PROBE_COUNT, replace=False).T
                self.probes[view] = np.stack([columns, rows, np.ones(PROBE_COUNT)]) * depth[rows, columns]
        candidates = np.array(pairs, np.intp).reshape(-1, 2)
        self.pairs = candidates[np.isfinite(self.probes[candidates, 0, 0]).all(1)]

    def compute_errors(self, rig: CameraArrays) -> np.ndarray:
        source, target = self.pairs.T
        homography, epipole = rig.compute_transfer(source, target)
        x, y, z = (homography @ self.probes[source] + epipole / rig.depth_scale).swapaxes(0, 1)
        z = np.where(z > 0, z, np.nan)
        target_depth = np.empty_like(z)
        for view in np.unique(target):
            is_target = target == view
            target_depth[is_target] = _sample_nearest(
                self.depths[view], x[is_target] / z[is_target], y[is_target] / z[is_target]
            )
        residuals = 100 * abs(np.log(z / target_depth))
        overlap_counts = np.isfinite(residuals).sum(1)
        errors = np.where(
            overlap_counts < MIN_OVERLAP * PROBE_COUNT,
            NO_OVERLAP_ERROR,
            select_by_rank(residuals, DEPTH_ERROR_QUANTILE * overlap_counts).clip(max=NO_OVERLAP_ERROR),
        )
        return np.where(np.isnan(epipole).any((1, 2)), np.nan, errors)

    def format_error(self, error: float) -> str:
        return f"{'over ' if error >= NO_OVERLAP_ERROR else ''}{_format_number(error)}% of their depth"


def _subsample_evenly(values: np.ndarray, max_count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(len(values), max_count)).astype(np.intp)]


def _sample_nearest(values: np.ndarray, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Sample `values` [h,w] at the nearest pixels; NaN outside the image."""
    inside = (x > -0.5) & (x < values.shape[1] - 0.5) & (y > -0.5) & (y < values.shape[0] - 0.5)
    rows, columns = (np.where(inside, axis, 0).round().astype(np.intp) for axis in (y, x))
    return np.where(inside, values[rows, columns], np.nan)


def _compute_pixel_distance(homogeneous: np.ndarray, observed: np.ndarray) -> np.ndarray:
    """Return the distances [P,2,M] in pixels between two sets of homogeneous points [P,2,3,M]."""
    z = homogeneous[:, :, 2:]
    with np.errstate(divide="ignore", invalid="ignore"):
        offset = np.where(z <= 0, BEHIND_CAMERA_PIXEL, homogeneous[:, :, :2] / z) - observed[:, :, :2]
    return np.hypot(offset[:, :, 0], offset[:, :, 1])


def _format_number(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}"
