"""Decide with a small plane sweep whether images are paired with the right poses.

Low confidence alone is no error, because correct captures with little texture or overlap have it too. A capture is
mispaired only if another assignment of its poses gives a much higher confidence. Unverified SIFT matches, which are
too few for a verdict, rank the assignments, so that only the best ones are swept.
"""

from collections.abc import Sequence

import numpy as np
import torch

from ...geometry import Cameras
from ...geometry.sizing import fit_pixel_budget
from ...sweep import estimate_depth_maps
from ..resizing import CaptureSource, load_resized_views
from ..view_selection import ViewSelectionError, choose_views
from .hypotheses import CameraCheckInput
from .residuals import CameraArrays, EpipolarResiduals

POSE_POOL_SIZE = 48  # poses that an image may be assigned: the nearest by index to the checked views
BEAM_WIDTH = 24  # exhaustive for four views
PARTNER_COUNT = 3  # assigned views whose matches score the next view's pose
INLIER_TOLERANCE = 0.01  # a fraction of the image's longer side
IDENTITY_BONUS = 0.25  # inliers, for each image that keeps its pose
SCORE_SLACK = 1.0  # inliers that a proposal may lack; two swapped views often have the same epipolar lines
MAX_PROPOSALS = 3
SWEEP_VIEW_COUNT, SWEEP_PIXELS = 4, 60 * 80
MIN_FOREGROUND = 0.1  # the lower bound on the fraction of pixels that the mean confidence is divided by
CONFIDENCE_MARGIN, CONFIDENCE_RATIO = 0.04, 2.5  # a proposed assignment must exceed margin + ratio * given
CONFIRMING_CONFIDENCE = 0.12  # about twice the maximum that mispaired views reach

Assignment = dict[int, int]  # view index to pose index, both in the whole capture


class PairingSweep:
    """Plane sweeps of the views of `inputs` with original or reassigned poses, cached by assignment."""

    def __init__(self, source: CaptureSource, inputs: CameraCheckInput) -> None:
        self.source, self.inputs = source, inputs
        self._confidences: dict[frozenset[tuple[int, int]], float] = {}

    def find_mispairing(self, matches: EpipolarResiduals) -> str | None:
        """Describe an assignment, proposed from `matches`, with a much higher confidence than the original; or None."""
        for assignment in propose_assignments(self.inputs, matches):
            anchor = next(view for view, pose_index in assignment.items() if view != pose_index)
            views = self._select_views(assignment, anchor)
            original = self._measure_confidence({view: view for view in views})
            if original > CONFIRMING_CONFIDENCE:
                continue
            proposed = self._measure_confidence({view: assignment[view] for view in views})
            if proposed > CONFIDENCE_MARGIN + CONFIDENCE_RATIO * original:
                image_name, pose_name = (self.inputs.names[view] for view in (anchor, assignment[anchor]))
                return (
                    f"images and poses are mispaired: some images fit another's pose, as {image_name} fits that of "
                    f"{pose_name} (a plane sweep has a mean confidence of {original:.2f} as given, and "
                    f"{proposed:.2f} when corrected)"
                )
        return None

    def confirm_pairing(self, requested: Sequence[int]) -> str | None:
        """Describe the sweep of the `requested` views, if its confidence is too high for mispaired ones."""
        if len(requested) < 3:  # two swapped views can match well, with their depths reversed
            return None
        views = self._select_views({view: view for view in requested})
        confidence = self._measure_confidence({view: view for view in views})
        message = f"a plane sweep of {len(views)} views has a mean confidence of {confidence:.2f}"
        return message if confidence > CONFIRMING_CONFIDENCE else None

    def _select_views(self, assignment: Assignment, anchor: int | None = None) -> list[int]:
        """Select up to `SWEEP_VIEW_COUNT` views, including `anchor`, that overlap under `assignment`; [] on failure."""
        views = list(assignment)
        if len(views) <= SWEEP_VIEW_COUNT:
            return views
        cameras = self.source.cameras[:, list(assignment.values())]
        try:
            choice = choose_views(cameras, SWEEP_VIEW_COUNT, 0, anchor=None if anchor is None else views.index(anchor))
        except ViewSelectionError:
            return []
        selected = [views[index] for index in choice.context]
        # Three correct views mask one wrong view, so a swap is detectable only if both of its views are swept.
        if anchor is not None and assignment[anchor] in set(views) - set(selected):
            selected[-1] = assignment[anchor]
        return selected

    def _measure_confidence(self, assignment: Assignment) -> float:
        """Return the sweep's mean confidence over the usable foreground pixels; 0 for fewer than two views."""
        if len(assignment) < 2:
            return 0.0
        if (key := frozenset(assignment.items())) in self._confidences:
            return self._confidences[key]
        size = fit_pixel_budget(self.source.cameras.image_size, SWEEP_PIXELS)
        captures = [capture for _, capture in load_resized_views(self.source, list(assignment), size)]
        images = torch.cat([capture.images for capture in captures], 1)
        intrinsics = torch.cat([capture.cameras.intrinsics.double() for capture in captures], 1)
        poses = torch.from_numpy(self.inputs.poses[None, list(assignment.values())])
        unmasked = torch.ones_like(images[:, :1, 0], dtype=torch.bool)
        masks = torch.cat([unmasked if capture.counted is None else capture.counted for capture in captures], 1)
        cameras = Cameras(intrinsics, poses, size, validate=False)
        maps = estimate_depth_maps(
            images, cameras, masks=None if masks.all() else masks, validate=False, backend="reference"
        )
        foreground = (masks[:, :, None] * (1 - maps.background)).mean().clamp(min=MIN_FOREGROUND)
        self._confidences[key] = float(maps.confidence.mean() / foreground)
        return self._confidences[key]


def propose_assignments(inputs: CameraCheckInput, matches: EpipolarResiduals) -> list[Assignment]:
    """Find, by beam search, the assignments with about as many inliers as the given one or more, best first."""
    views, view_count = np.array(inputs.views), len(inputs.views)
    pool = abs(np.arange(len(inputs.poses))[:, None] - views).min(1).argsort(kind="stable")[:POSE_POOL_SIZE]
    # Camera v * len(pool) + n has the intrinsics of view v and the pose of pool[n].
    rig = CameraArrays(inputs.rig.intrinsics.repeat(len(pool), 0), np.tile(inputs.poses[pool], (view_count, 1, 1)))
    tolerance = INLIER_TOLERANCE * max(inputs.size)
    weights = np.zeros((view_count, view_count))
    weights[*matches.pairs.T] = weights[*matches.pairs.T[::-1]] = matches.inliers
    pair_indices = {frozenset(pair): index for index, pair in enumerate(matches.pairs.tolist())}

    def count_inliers(view: int, partner: int, partner_poses: np.ndarray) -> np.ndarray:
        """Return the soft inlier counts [len(partner_poses), len(pool)] for each candidate pose of `view`."""
        unique, inverse = np.unique(partner_poses, return_inverse=True)
        cameras = np.broadcast_arrays(view * len(pool) + np.arange(len(pool)), partner * len(pool) + unique[:, None])
        pairs = np.sort(np.stack(cameras, -1).reshape(-1, 2))
        distances = matches.repeat_pair(pair_indices[frozenset((view, partner))], pairs).compute_distances(rig)
        return np.nansum(np.exp(-np.square(distances / tolerance)), 1).reshape(-1, len(pool))[inverse]

    # Row 0 of the beam is the given assignment, which is the first `view_count` poses of the pool.
    order: list[int] = []
    beam, scores = np.empty((1, 0), np.intp), np.zeros(1)
    for _ in range(view_count):
        priority = weights[order].sum(0) + 1e-3 * weights.max(0)
        priority[order] = -1
        view = int(priority.argmax())
        extended = scores[:, None] + IDENTITY_BONUS * (np.arange(len(pool)) == view)
        for column in np.argsort(-weights[view, order], kind="stable")[:PARTNER_COUNT].tolist():
            if weights[view, order[column]]:
                extended += count_inliers(view, order[column], beam[:, column])
        np.put_along_axis(extended, beam, -np.inf, 1)
        best = np.argsort(-extended, axis=None, kind="stable")[: BEAM_WIDTH if order else len(pool)]
        parents, poses = np.divmod([view, *best[(best != view) & np.isfinite(extended.flat[best])]], len(pool))
        beam, scores = np.column_stack([beam[parents], poses]), extended[parents, poses]
        order.append(view)
    better = beam[1:][scores[1:] > max(scores[0] - SCORE_SLACK, IDENTITY_BONUS * view_count)][:MAX_PROPOSALS]
    return [dict(zip(views[order].tolist(), pool[row].tolist(), strict=True)) for row in better]
