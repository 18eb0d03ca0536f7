"""`CaptureIndex`: the cameras and view names of a capture on disk, with images loaded on demand."""

import logging
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import torch

from ..extras import require_cli_extra
from .capture import Capture, ViewSpec, resolve_view_indices
from .frames import FrameListing, ImageSize, compute_camera_extent, downcast_cameras, make_frame_cameras
from .validation import add_path_context, check_view_count
from .view_selection import ViewChoice

logger = logging.getLogger(__name__)


class CaptureIndex:
    """The views of a capture on disk, sorted by name. Create one with `open_capture`.

    Frames without an image come last, so `images=False` does not change the indices of the others.

    Attributes:
        path: the path passed to `open_capture`.
        format: "transforms", "colmap", "llff", "mvsnet", "idr", "nsvf", "scannet", "hypersim" or "tum".
        names: the V view names.
        cameras: [1,V] undistorted cameras, at the most common calibrated size.
        left_out: maps the name of each skipped frame to the reason.
        skipped: the number of skipped frames.
        split: the indices of the training and test views, or None if the capture defines no split.

    Examples:
        >>> index = et.data.open_capture("garden")  # doctest: +SKIP
        >>> capture = index.load(index.split.context, width=160)  # doctest: +SKIP
    """

    def __init__(self, path: Path, format: str, listing: FrameListing) -> None:
        self.path, self.format = path, format
        self.left_out, self.skipped = listing.skipped_frames, len(listing.skipped_frames)
        self._logged_warnings: set[str] = set()
        self._frames = sorted(listing.frames, key=lambda frame: (frame.image is None, frame.name))
        self._load_observed_points = listing.load_observed_points
        self.names = tuple(frame.name for frame in self._frames)
        self.split = _resolve_split(self.names, listing.splits)
        size = Counter(frame.lens.size for frame in self._frames).most_common(1)[0][0]
        self.cameras = downcast_cameras(make_frame_cameras(self._frames, size))

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"CaptureIndex({str(self.path)!r}, format={self.format!r}, views={len(self)})"

    def indices(self, views: ViewSpec) -> list[int]:
        """Resolve a view specification to indices into `names`.

        Args:
            views: indices, names, ranges such as "0-40:2", or a slice.

        Returns:
            Non-negative indices, in the order of `views`.

        Raises:
            ValueError: if `views` is empty, or an item is out of range, unknown or ambiguous.

        Examples:
            >>> index.indices(["0-2", "frame_0007"])  # doctest: +SKIP
            [0, 1, 2, 7]
        """
        with add_path_context(self.path):
            return resolve_view_indices(views, self.names)

    def depth_scale(self, views: ViewSpec) -> float | None:
        """Return the scale of the first depth file among `views`.

        Args:
            views: as in `indices`.

        Returns:
            World units per stored depth unit, or None if no view has a depth file.

        Raises:
            ValueError: if `views` is invalid.

        Examples:
            >>> index.depth_scale("all")  # doctest: +SKIP
            0.001
        """
        return next((self._frames[i].depth_scale for i in self.indices(views) if self._frames[i].depth), None)

    @require_cli_extra()
    def stored_size(self, view: int | str) -> ImageSize:
        """Read the size of one view's image from its file header.

        Args:
            view: an index or a name.

        Returns:
            (h, w) in pixels.

        Raises:
            FileNotFoundError: if the view has no image file.
            ValueError: if `view` is invalid, or the file is corrupt or does not match the calibration.

        Examples:
            >>> index.stored_size(0)  # doctest: +SKIP
            (1080, 1920)
        """
        from .loading import measure_frame

        return measure_frame(self._frames[self.indices(view)[0]])[1]

    @require_cli_extra()
    def load(
        self,
        views: ViewSpec | None = None,
        *,
        width: int | None = None,
        size: ImageSize | None = None,
        context: ViewSpec | None = None,
        dtype: torch.dtype = torch.float32,
        depth: bool = True,
        quiet: bool = False,
    ) -> Capture:
        """Load the selected views without reading the files of the others.

        Args:
            views, width, size, context, dtype, depth: as in `load_capture`.
            quiet: if True, do not log warnings about the loaded views.

        Returns:
            A CPU `Capture` with images [1,V,3,h,w], in the order of `views`.

        Raises:
            FileNotFoundError: if a selected view has no image file.
            ValueError: if an image or an argument is invalid, or the request exceeds a size limit.

        Examples:
            >>> capture = index.load([0, 4, 8], width=160)  # doctest: +SKIP
        """
        from .loading import load_frames, resolve_output_size

        frames = self._frames if views is None else [self._frames[i] for i in self.indices(views)]
        context_frames = frames if context is None else [self._frames[i] for i in self.indices(context)]
        with add_path_context(self.path):
            check_view_count(len(frames))
            size = resolve_output_size(width, size, self.cameras.image_size)
            capture, warnings = load_frames(frames, size, context_frames, dtype, depth)
        warnings = [] if quiet else warnings
        for warning in warnings:
            if warning not in self._logged_warnings:
                logger.warning("%s", warning)
        self._logged_warnings.update(warnings)
        cameras = downcast_cameras(capture.cameras, compute_camera_extent(self.cameras.centers))
        points = (
            None
            if self._load_observed_points is None
            else self._load_observed_points([frame.name for frame in context_frames])
        )
        if points is None or len(points) == 0:
            return replace(capture, cameras=cameras)
        return replace(capture, cameras=cameras, points=torch.from_numpy(points)[None].to(cameras.dtype))


def _resolve_split(names: Sequence[str], splits: Mapping[str, Collection[str]]) -> ViewChoice | None:
    """Hold out the test split, or else the validation split. The training split defaults to the unlisted views."""
    listed = {name for members in splits.values() for name in members}
    train = splits.get("train") or set(names) - listed
    for held_out in (splits.get("test", ()), splits.get("val", ())):
        targets = [index for index, name in enumerate(names) if name in held_out]
        context = [index for index, name in enumerate(names) if name in train and name not in held_out]
        if targets and len(context) > 1:
            return ViewChoice(context, targets)
    return None
