"""Reader for TUM RGB-D sequences, whose colour, depth and poses have separate timestamps."""

import logging
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from ..file_search import ImageSearch
from ..frames import (
    Frame,
    FrameListing,
    Lens,
    ReadOptions,
    check_field_of_view,
    has_same_aspect,
    infer_calibration_scale,
    interpolate_poses,
    is_similar_size,
)
from ..image_io import read_first_image_size
from ..validation import NONFINITE_PATTERN, add_path_context, format_name_list, parse_finite_numbers

OPTIONS = ("intrinsics", "depth_scale", "image_folder")
SENSOR_SIZE = (480, 640)
DEPTH_SCALE = 1 / 5000
MAX_TIME_OFFSET = 0.02  # seconds from a colour frame to its depth frame, or to a pose that is not interpolated
MAX_POSE_GAP = 0.1  # seconds between two poses that are interpolated

# (fx, fy, cx, cy) with pixel centres at integers. The benchmark advises the ROS default and no undistortion, since
# its depth is already registered to the colour. The calibration of freiburg3 has no distortion either.
ROS_DEFAULT = (525.0, 525.0, 319.5, 239.5)
SENSOR_INTRINSICS = {"1": ROS_DEFAULT, "2": ROS_DEFAULT, "3": (535.4, 539.2, 320.1, 247.6)}

logger = logging.getLogger(__name__)


def find_sources(path: Path) -> list[Path]:
    directory = path.parent if path.name in ("rgb.txt", "depth.txt", "groundtruth.txt") else path
    return [directory / "rgb.txt"] if (directory / "rgb.txt").is_file() else []


def read_listing(list_file: Path, options: ReadOptions) -> FrameListing:
    directory, source = list_file.parent, list_file.with_name("groundtruth.txt")
    color_times = _read_file_list(list_file)
    names, times = list(color_times), np.array(list(color_times.values()))
    poses = _sample_trajectory(times, _read_trajectory(source))
    if np.isnan(poses).all():
        raise ValueError(f"{source}: no pose is within {MAX_TIME_OFFSET} s of a frame of rgb.txt")
    search = ImageSearch(list_file, directory, [directory], options.image_folder)
    files = search.resolve_paths(names)
    if not files and options.images:
        raise search.make_error(names)
    lens, scale = _read_lens(directory, options, list(files.values())), options.depth_scale or DEPTH_SCALE
    frames = [
        Frame(name, source, pose, lens, files.get(name), depth=depth, depth_scale=scale)
        for name, pose, depth in zip(names, poses, _match_depth_files(names, times, directory), strict=True)
    ]
    return FrameListing(frames)


def _read_lens(directory: Path, options: ReadOptions, images: list[Path]) -> Lens:
    """Use `options.intrinsics`, else calibration.txt, else the sensor named in rgb.txt's header or `directory`."""
    if options.intrinsics is not None:
        if np.shape(options.intrinsics) != (4,):
            raise ValueError(f"intrinsics must be (fx, fy, cx, cy), not {options.intrinsics}")
        with add_path_context(directory, location="intrinsics"):
            return _fit_lens(*map(float, options.intrinsics), images=images)
    header = (directory / "rgb.txt").read_text("utf-8-sig")[:1000]
    sensor = re.search(r"(?:freiburg|\bfr)([123])(?!\d)", f"{header} {directory.resolve().name}")
    if (path := directory / "calibration.txt").is_file():
        with add_path_context(path):
            rows = [parse_finite_numbers(line_number, fields) for line_number, fields in _read_rows(path, -1)]
            if np.shape(rows[0]) != (4,) or len(rows) > 1:
                raise ValueError("expected one line, 'fx fy cx cy'; alternatively pass intrinsics")
            return _fit_lens(*rows[0], images=images)
    if sensor is None:
        raise ValueError(
            f"{directory / 'rgb.txt'}: neither its header nor the directory name contains freiburg1, 2 or 3, so the "
            "calibration is unknown; rename the directory, or pass intrinsics=(fx, fy, cx, cy)"
        )
    return _fit_lens(*SENSOR_INTRINSICS[sensor[1]], images=[])


def _fit_lens(*intrinsics: float, images: list[Path]) -> Lens:
    """Return a lens for the stored image size or for 640x480, whichever has its centre nearer the principal point."""
    fx, fy, cx, cy = np.add(intrinsics, (0, 0, 0.5, 0.5)).tolist()
    sizes = [read_first_image_size(images)[1] if images else SENSOR_SIZE]
    sizes += [SENSOR_SIZE] if has_same_aspect(sizes[0], SENSOR_SIZE) or is_similar_size(sizes[0], SENSOR_SIZE) else []
    size = min(sizes, key=lambda size: math.hypot(cx / size[1] - 0.5, cy / size[0] - 0.5))
    if infer_calibration_scale(cx, cy, size) != 1:
        if images:
            raise ValueError(
                f"the principal point ({cx - 0.5:g}, {cy - 0.5:g}) is far from the centre of the images, which are "
                f"{sizes[0][1]}x{sizes[0][0]}; pass the intrinsics for that size"
            )
        size = round(2 * cy), round(2 * cx)
    lens = Lens(size, fx, fy, cx, cy)
    check_field_of_view(lens)
    return lens


def _read_rows(path: Path, max_splits: int) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the space- or comma-separated fields of each non-comment line."""
    lines = map(str.strip, path.read_text("utf-8-sig").splitlines())
    numbered = [(line_number, line) for line_number, line in enumerate(lines, 1) if line and not line.startswith("#")]
    if not numbered:
        raise ValueError("the file has no entries")
    return ((line_number, line.replace(",", " ").split(maxsplit=max_splits)) for line_number, line in numbered)


def _read_file_list(path: Path) -> dict[str, float]:
    """Map each file name listed in `path` to its timestamp in seconds."""
    files = {}
    with add_path_context(path):
        for line_number, fields in _read_rows(path, 1):
            if len(fields) != 2:
                raise ValueError(f"line {line_number}: expected 'timestamp filename'; is the file truncated?")
            files[fields[1].replace("\\", "/").removeprefix("./")] = parse_finite_numbers(line_number, fields[:1])[0]
    return files


def _read_trajectory(path: Path) -> np.ndarray:
    """Return the valid rows [N,8] (timestamp, position, quaternion), sorted by unique timestamp."""
    rows, invalid_lines = [], []
    with add_path_context(path):
        for line_number, fields in _read_rows(path, -1):
            if len(fields) != 8:
                raise ValueError(
                    f"line {line_number}: expected 'timestamp tx ty tz qx qy qz qw', not {len(fields)} values"
                )
            if NONFINITE_PATTERN.search("".join(fields[1:])) or not any(
                (row := parse_finite_numbers(line_number, fields))[4:]
            ):
                invalid_lines.append(line_number)
            elif abs(math.hypot(*row[4:]) - 1) > 0.01:
                raise ValueError(f"line {line_number}: 'qx qy qz qw' is not a unit quaternion")
            else:
                rows.append(row)
        if not rows:
            raise ValueError("every pose is invalid")
    if invalid_lines:
        logger.warning("%s: skipped invalid poses on lines %s", path, format_name_list(invalid_lines))
    trajectory = np.array(rows)
    return trajectory[np.unique(trajectory[:, 0], return_index=True)[1]]


def _find_adjacent_times(times: np.ndarray, timestamps: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each of `times`, return the indices of the previous, following and nearest of the sorted `timestamps`."""
    following = np.searchsorted(timestamps, times)
    previous, following = (following - 1).clip(min=0), following.clip(max=len(timestamps) - 1)
    return (
        previous,
        following,
        np.where(times - timestamps[previous] < timestamps[following] - times, previous, following),
    )


def _sample_trajectory(times: np.ndarray, trajectory: np.ndarray) -> np.ndarray:
    """Interpolate poses [N,4,4] at `times` [N]; NaN where `trajectory` does not cover the time."""
    from scipy.spatial.transform import Rotation

    timestamps, key_poses = trajectory[:, 0], np.tile(np.eye(4), (len(trajectory), 1, 1))
    key_poses[:, :3, :3], key_poses[:, :3, 3] = Rotation.from_quat(trajectory[:, 4:]).as_matrix(), trajectory[:, 1:4]
    previous, following, nearest = _find_adjacent_times(times, timestamps)
    gap = timestamps[following] - timestamps[previous]
    interpolated = (gap > 0) & (gap <= MAX_POSE_GAP)
    fraction = np.divide(times - timestamps[previous], gap, out=np.zeros_like(gap), where=interpolated)
    poses = interpolate_poses(key_poses[np.where(interpolated, previous, nearest)], key_poses[following], fraction)
    poses[~interpolated & (abs(timestamps[nearest] - times) > MAX_TIME_OFFSET)] = np.nan
    return poses


def _match_depth_files(color_names: list[str], times: np.ndarray, directory: Path) -> list[Path | None]:
    path = directory / "depth.txt"
    if not path.is_file():
        if (directory / "depth").is_dir():
            logger.warning("%s: no such file; the depth is skipped", path)
        return [None] * len(times)
    try:
        files = _read_file_list(path)
    except ValueError as error:
        logger.warning("%s; the depth is skipped", error)
        return [None] * len(times)
    names = sorted(files, key=files.__getitem__)
    timestamps = np.array([files[name] for name in names])
    nearest = _find_adjacent_times(times, timestamps)[2]
    is_matched = abs(timestamps[nearest] - times) <= MAX_TIME_OFFSET
    if unmatched := [name for name, matched in zip(color_names, is_matched, strict=True) if not matched]:
        logger.warning(
            "%s: no depth is within %g s of %d frames: %s",
            path,
            MAX_TIME_OFFSET,
            len(unmatched),
            format_name_list(unmatched),
        )
    return [directory / names[i] if matched else None for i, matched in zip(nearest, is_matched, strict=True)]
