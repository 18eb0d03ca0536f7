"""View selection that rejects wrong cameras and skips outlier and duplicate views."""

from collections.abc import Sequence
from typing import NamedTuple

from .camera_check import CameraChecker, WrongCameras
from .resizing import CaptureSource
from .view_selection import OverlapModel, ViewChoice, ViewSelectionError, choose_views, count_viewpoints

MAX_SELECTION_ATTEMPTS = 6
OVERRIDE_HINT = "If you know the capture to be right, pass --no-camera-check"

ViewCountOrIndices = int | Sequence[int]  # a number of views, or their indices


class ValidationOptions(NamedTuple):
    cameras: bool = True
    depth: bool = True  # also check the depth unit, for jobs that use depth


class ViewSelector:
    """Selects context and target views from one capture, caching camera checks between calls.

    Attributes:
        skipped: the name of each skipped view, with the reason.
        warning: a message if the cameras are inaccurate but not wrong, and otherwise empty.
    """

    def __init__(self, source: CaptureSource, name: str, checks: ValidationOptions) -> None:
        self.source, self.name, self.warning = source, name, ""
        self.skipped: list[str] = []
        self._outliers: set[int] = set()
        # Without a baseline, skip the camera check, so that the error names the missing baseline.
        self._has_baseline = bool(source.cameras.centers.diff(dim=1).any())
        self._checker = CameraChecker(source, checks.depth) if checks.cameras and self._has_baseline else None
        self._model: OverlapModel | None = None

    def select_views(
        self,
        context: ViewCountOrIndices,
        targets: ViewCountOrIndices,
        anchor: int | None = None,
        min_targets: int = 0,
    ) -> ViewChoice:
        """Like `choose_views`. A skipped view is replaced if it was selected by count, and dropped if given by index.

        If too few viewpoints remain, the target count is reduced first, down to `min_targets`, then the context's.
        """
        repeated: set[int] = set()
        for _ in range(MAX_SELECTION_ATTEMPTS):
            choice = self._choose_views(context, targets, anchor, min_targets, self._outliers | repeated)
            self._check_cameras([*choice.context, *choice.targets])
            if self._outliers.isdisjoint([*choice.context, *choice.targets]):
                if not (duplicates := self._find_duplicate_targets(choice)):
                    return choice
                repeated |= duplicates
        raise ViewSelectionError(f"too many views were skipped, such as {self.skipped[0]}")

    def get_distinct_views(self) -> list[int]:
        """Return the view indices, with one view for each position at which the camera was stationary."""
        return self._get_overlap_model().distinct_views.tolist() if self._has_baseline else [0]

    def _choose_views(
        self,
        context: ViewCountOrIndices,
        targets: ViewCountOrIndices,
        anchor: int | None,
        min_targets: int,
        excluded: set[int],
    ) -> ViewChoice:
        cameras, requested = self.source.cameras, (_count_views(context), _count_views(targets))
        context, targets = (
            request if isinstance(request, int) else [v for v in request if v not in excluded]
            for request in (context, targets)
        )
        fixed_views = [view for request in (context, targets) if not isinstance(request, int) for view in request]
        select_count = _count_views(context) + _count_views(targets) - len(fixed_views)
        if select_count > 0 and sum(requested) <= cameras.views and self._has_baseline:
            missing = select_count - count_viewpoints(self._get_overlap_model(), select_count, fixed_views, excluded)
            if isinstance(targets, int):
                reduction = max(min(missing, targets - min_targets), 0)
                targets, missing = targets - reduction, missing - reduction
            context = context - missing if isinstance(context, int) else context
        if _count_views(context) < min(requested[0], 2) or _count_views(targets) < min(requested[1], min_targets):
            cause = (
                f"after leaving out {self.skipped[-1]}" if excluded else "because most have the same camera position"
            )
            raise ViewSelectionError(f"too few views are left {cause}")
        try:
            return choose_views(
                cameras, context, targets, anchor=None if anchor in excluded else anchor, exclude=excluded
            )
        except ViewSelectionError:  # for example, the cameras face away from the scene
            self._check_cameras(range(cameras.views)[max(cameras.views // 2 - 3, 0) :][:6])
            raise
        except ValueError as error:
            raise ValueError(f"{self.name}: {error}") from error

    def _get_overlap_model(self) -> OverlapModel:
        self._model = self._model or OverlapModel(self.source.cameras, None)
        return self._model

    def _check_cameras(self, views: Sequence[int]) -> None:
        if self._checker is None:
            return
        result = self._checker.check(views)
        if result.verdict == "wrong":
            raise WrongCameras(f"{self.name}: {result.message}. {OVERRIDE_HINT}")
        if result.is_loose:
            self.warning = f"{self.name}: the poses are loose: {result.message}, so fine detail will be inaccurate."
        for view in sorted(result.bad_views.keys() - self._outliers):
            self._outliers.add(view)
            self.skipped.append(f"{self.source.names[view]}: {result.bad_views[view]}")

    def _find_duplicate_targets(self, choice: ViewChoice) -> set[int]:
        """Return the targets that duplicate a context view, and so would not be held out."""
        if not self._has_baseline:
            return set()
        duplicates = {} if self._checker is None else self._checker.find_duplicate_views(choice.targets, choice.context)
        for target in choice.targets:
            if (same_pose := self._get_overlap_model().find_duplicates(target)[choice.context]).any():
                duplicates[target] = choice.context[int(same_pose.nonzero()[0])]
        names = self.source.names
        for target, view in sorted(duplicates.items()):
            self.skipped.append(f"{names[target]}: as a target it would repeat the context view {names[view]}")
        return set(duplicates)


def _count_views(request: ViewCountOrIndices) -> int:
    return request if isinstance(request, int) else len(request)
