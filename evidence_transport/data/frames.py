"""Lens models, pose utilities and the frame records that format readers return."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial.polynomial import polyval
from torch import Tensor

from ..geometry import Cameras
from .validation import format_name_list

ASPECT_TOLERANCE = 0.01  # ScanNet's 1296x968 is commonly stored as 640x480
MAX_CROP = 0.05  # the largest fraction of a side that is interpreted as a cropped margin
MAX_CENTER_OFFSET_RATIO = 1.2
MAX_FIELD_OF_VIEW = 160  # degrees
# At this many times the camera extent from the origin, FP32 rounds positions by up to 6e-5 of the extent.
FP32_OFFSET_LIMIT = 1000
NO_IMAGE_REASON, NO_POSE_REASON = "no image", "no pose"

ImageSize = tuple[int, int]  # (h, w)

# A hashable map from rays (x, y, 1) to distorted coordinates, in focal lengths from the principal point.
Distortion = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]

logger = logging.getLogger(__name__)


# Calibration


@dataclass(frozen=True)
class Lens:
    """A calibration for images of `size`, with pixel centres at +0.5."""

    size: ImageSize
    fx: float
    fy: float
    cx: float
    cy: float
    skew: float = 0.0
    distortion: Distortion | None = None

    def __post_init__(self) -> None:
        if min(self.size) < 1:
            raise ValueError(f"the image size must be positive, not {self.size[1]}x{self.size[0]}")

    @property
    def has_distortion(self) -> bool:
        return self.distortion is not None

    def resize(self, size: ImageSize) -> "Lens":
        """Return the calibration for images resampled to `size`."""
        x, y = size[1] / self.size[1], size[0] / self.size[0]
        return Lens(size, self.fx * x, self.fy * y, self.cx * x, self.cy * y, self.skew * x, self.distortion)

    def get_intrinsics(self, size: ImageSize) -> list[list[float]]:
        """Return the pinhole matrix for images resampled to `size`, with pixel centres at integers."""
        lens = self.resize(size)
        return [[lens.fx, lens.skew, lens.cx - 0.5], [0, lens.fy, lens.cy - 0.5], [0, 0, 1]]


@dataclass(frozen=True)
class BrownConrady:
    """Radial and tangential distortion, as OpenCV and nerfstudio define it."""

    radial: tuple[float, ...]  # the coefficients of r^2, r^4, ...
    tangential: tuple[float, float] = (0.0, 0.0)
    divisor: tuple[float, ...] = ()  # the denominator coefficients of the rational model
    fisheye: bool = False  # r is the angle from the axis

    def __call__(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.fisheye:
            radius = np.hypot(x, y).clip(min=1e-12)
            scale = np.arctan(radius) / radius
            x, y = x * scale, y * scale
        (p1, p2), r2 = self.tangential, x * x + y * y
        gain = polyval(r2, (1, *self.radial)) / polyval(r2, (1, *self.divisor)) + 2 * p1 * y + 2 * p2 * x
        return x * gain + p2 * r2, y * gain + p1 * r2


def has_same_aspect(size: ImageSize, calibrated: ImageSize) -> bool:
    """Return whether one scale maps `calibrated` to `size`, up to `ASPECT_TOLERANCE` or the rounding of each side."""
    scales = [side / calibrated_side for side, calibrated_side in zip(size, calibrated, strict=True)]
    return abs(scales[0] - scales[1]) <= max(ASPECT_TOLERANCE * max(scales), 1 / min(calibrated))


def compute_aspect_error(size: ImageSize, other: ImageSize) -> float:
    """Return the larger of the two aspect ratios divided by the smaller."""
    low, high = sorted((size[0] * other[1], size[1] * other[0]))
    return high / low


def is_uniform_resize(size: ImageSize, other: ImageSize) -> bool:
    """Return whether one scale maps the larger size to the smaller, with each side rounded up or down."""
    small, large = sorted((size, other))
    return abs(small[0] * large[1] - small[1] * large[0]) < max(large)


def is_similar_size(size: ImageSize, other: ImageSize) -> bool:
    """Return whether each side differs by at most `MAX_CROP`."""
    return all(abs(a - b) <= MAX_CROP * max(a, b) for a, b in zip(size, other, strict=True))


def find_crop_offset(size: ImageSize, calibrated: ImageSize) -> tuple[int, int] | None:
    """Return the (row, column) offset of a crop of `size` within `calibrated`, or None if a resize is more likely.

    Even margins are split between opposite edges; an odd margin implies offset (0, 0). Padding has a negative offset.
    """
    row_margin, column_margin = calibrated[0] - size[0], calibrated[1] - size[1]
    is_equal_border = row_margin == column_margin and size[0] != size[1]
    if not is_similar_size(size, calibrated) or row_margin * column_margin < 0 or size == calibrated:
        return None
    if is_uniform_resize(size, calibrated) and not is_equal_border:
        return None
    return (0, 0) if row_margin % 2 or column_margin % 2 else (row_margin // 2, column_margin // 2)


def infer_calibration_scale(cx: float, cy: float, size: ImageSize) -> float:
    """Infer from the principal point (`cx`, `cy`) the ratio of an unspecified calibrated size to `size`.

    Resizing moves the principal point along the image diagonal. Return 1 if it is near the centre, or off the diagonal
    as after a crop.
    """
    x, y = 2 * cx / size[1], 2 * cy / size[0]
    if (
        min(x, y) > 0
        and 1 / MAX_CENTER_OFFSET_RATIO < x / y < MAX_CENTER_OFFSET_RATIO
        and not 1 / MAX_CENTER_OFFSET_RATIO < (x + y) / 2 < MAX_CENTER_OFFSET_RATIO
    ):
        return (x + y) / 2
    return 1.0


def is_rotated(cx: float, cy: float, size: ImageSize) -> bool:
    """Return whether (`cx`, `cy`) is the centre of an image of `size` only after a 90-degree rotation."""
    return (
        max(size) > MAX_CENTER_OFFSET_RATIO * min(size) and math.hypot(2 * cx / size[0] - 1, 2 * cy / size[1] - 1) < 0.1
    )


def check_field_of_view(lens: Lens) -> None:
    """Raise if a non-fisheye `lens` exceeds `MAX_FIELD_OF_VIEW`, which implies that `fx` is not in pixels."""
    if lens.fx > 0 and not getattr(lens.distortion, "fisheye", False):
        degrees = math.degrees(2 * math.atan(lens.size[1] / 2 / lens.fx))
        if degrees > MAX_FIELD_OF_VIEW:
            raise ValueError(
                f"a focal length of {lens.fx:g} spans {degrees:.0f} degrees at image width {lens.size[1]}; "
                "it must be in pixels, not in millimetres or image widths"
            )


# Frame records: cameras and file paths, without pixel data


class ImageRegion(NamedTuple):
    """The region of an original frame that an image covers. Depth, normals and masks may cover the whole frame."""

    frame_size: ImageSize
    offset: tuple[int, int]  # (row, column) in the frame
    size: ImageSize  # in the frame's pixels


@dataclass(frozen=True, eq=False)
class Frame:
    """The camera and file paths of one view."""

    name: str
    source: Path  # the file that stores the pose
    pose: np.ndarray  # [4,4] camera-to-world in FP64, with OpenCV axes
    lens: Lens
    image: Path | None  # None if it was not found
    lens_factory: Callable[[ImageSize], Lens] | None = None  # set if the calibration depends on the stored image size
    region: ImageRegion | None = None  # set if the image was cropped or stretched
    linear: bool = False  # whether the image stores linear radiance, which requires tone mapping
    entities: Path | None = None  # for linear images, the per-pixel object ID; -1 is background
    transparent: tuple[float, ...] = ()  # gray levels that encode transparency
    depth: Path | None = None
    depth_scale: float = 1.0  # world units per stored depth unit
    depth_along_ray: bool = False  # otherwise along the optical axis
    normals: Path | None = None
    mask: Path | None = None
    mask_marks_unusable: bool = False

    @property
    def image_file(self) -> Path:
        if self.image is None:
            raise FileNotFoundError(2, "no such file", self.name)
        return self.image


@dataclass(frozen=True)
class FrameListing:
    """The output of a reader. Before `filter_valid_frames`, a frame may lack an image or a pose, or repeat a name."""

    frames: list[Frame]
    skipped_frames: dict[str, str] = field(default_factory=dict)  # frame name -> reason
    load_observed_points: Callable[[Sequence[str]], np.ndarray] | None = None  # names -> [N,3]
    splits: dict[str, set[str]] = field(default_factory=dict)  # the names in each of "train", "val" and "test"


@dataclass(frozen=True)
class ReadOptions:
    """The options of `open_capture` that are passed to format readers."""

    camera: str | int | None = None
    intrinsics: Sequence[float] | None = None
    depth_scale: float | None = None
    image_folder: Path | None = None
    images: bool = True  # whether to skip frames that have no image


def opengl_to_opencv(opengl_pose: np.ndarray) -> np.ndarray:
    """Convert poses [...,4,4] from OpenGL axes (y up, z backward) to OpenCV axes (y down, z forward)."""
    return opengl_pose * np.array([1.0, -1.0, -1.0, 1.0])


def is_invalid_pose(pose: np.ndarray) -> bool:
    """Return whether `pose` is non-finite or has a zero rotation, as trackers write on tracking failure."""
    return not (np.isfinite(pose).all() and pose[:3, :3].any())


# Conversion to `Cameras`


def make_frame_cameras(frames: Sequence[Frame], size: ImageSize) -> Cameras:
    """Return validated FP64 cameras for the images of `frames` resampled to `size`."""
    intrinsics = np.array([frame.lens.get_intrinsics(size) for frame in frames], dtype=np.float64)
    poses = np.array([frame.pose for frame in frames])
    try:
        return Cameras(torch.from_numpy(intrinsics)[None], torch.from_numpy(poses)[None], size)
    except ValueError as error:
        match = re.match(r"scene 0, view (\d+): (.*?)(; for OpenGL.*)?$", str(error))
        if match is None:
            raise
        frame = frames[int(match[1])]
        raise ValueError(
            f"{frame.source}: frame {frame.name}: {match[2].replace('cam_to_world', 'the pose')}"
        ) from None


def compute_camera_extent(centers: Tensor) -> float:
    """Return the longest side of the bounding box of `centers` [1,V,3]."""
    return float((centers.amax(1) - centers.amin(1)).max())


def downcast_cameras(cameras: Cameras, scale: float = 0.0) -> Cameras:
    """Cast `cameras` to FP32 unless their offset exceeds `FP32_OFFSET_LIMIT`. `scale` replaces an extent of zero."""
    needs_fp64 = cameras.centers.abs().max() > FP32_OFFSET_LIMIT * (
        compute_camera_extent(cameras.centers) or scale or 1.0
    )
    return cameras if needs_fp64 else cameras.to(torch.float32)


def interpolate_poses(start: np.ndarray, end: np.ndarray, fraction: np.ndarray) -> np.ndarray:
    """Interpolate from `start` to `end` [N,4,4] by `fraction` [N]: linear in position, spherical in rotation."""
    from scipy.spatial.transform import Rotation

    start_rotation, end_rotation = Rotation.from_matrix(start[:, :3, :3]), Rotation.from_matrix(end[:, :3, :3])
    poses = start + fraction[:, None, None] * (end - start)
    poses[:, :3, :3] = (
        start_rotation * Rotation.from_rotvec(fraction[:, None] * (start_rotation.inv() * end_rotation).as_rotvec())
    ).as_matrix()
    return poses


# Frame filtering


def filter_valid_frames(source: Path, listing: FrameListing, require_images: bool) -> FrameListing:
    """Keep the frames with one valid pose and, if `require_images`, an image. Duplicates with equal poses merge."""
    valid_frames: dict[str, Frame] = {}
    skipped_frames, conflicting = dict(listing.skipped_frames), set()
    for frame in listing.frames:
        if is_invalid_pose(frame.pose):
            skipped_frames[frame.name] = NO_POSE_REASON
        elif require_images and frame.image is None:
            skipped_frames[frame.name] = NO_IMAGE_REASON
        elif not has_same_pose(valid_frames.setdefault(frame.name, frame), frame):
            conflicting.add(frame.name)
    frames = [frame for name, frame in valid_frames.items() if name not in conflicting]
    skipped_frames = {name: reason for name, reason in skipped_frames.items() if name not in valid_frames}
    skipped_frames = dict(
        sorted((skipped_frames | dict.fromkeys(conflicting, "listed twice, with different poses")).items())
    )

    names_by_reason = defaultdict(list)
    for name, reason in skipped_frames.items():
        names_by_reason[reason].append(name)
    summary = "; ".join(f"{reason} ({format_name_list(names)})" for reason, names in names_by_reason.items())
    if not frames:
        raise ValueError(f"{source}: no frames" + (f" can be used: {summary}" if summary else ""))
    if skipped_frames:
        logger.warning(
            "%s: skipped %d of %d frames: %s", source, len(skipped_frames), len(skipped_frames) + len(frames), summary
        )
    return replace(listing, frames=frames, skipped_frames=skipped_frames)


def has_same_pose(frame: Frame, other: Frame) -> bool:
    return frame is other or np.allclose(frame.pose, other.pose, rtol=0, atol=1e-5)
