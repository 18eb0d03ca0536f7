"""Reader for transforms.json, as written by nerfstudio, instant-ngp, ScanNet++ and the Blender scenes."""

import json
import logging
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..file_search import (
    DEPTH_DIRECTORY_PATTERN,
    MASK_DIRECTORY_PATTERN,
    ImageSearch,
    find_moved_files,
    get_downscale_factor,
)
from ..frames import (
    NO_IMAGE_REASON,
    NO_POSE_REASON,
    BrownConrady,
    Frame,
    FrameListing,
    ImageSize,
    Lens,
    ReadOptions,
    check_field_of_view,
    find_crop_offset,
    has_same_aspect,
    infer_calibration_scale,
    interpolate_poses,
    is_invalid_pose,
    is_rotated,
    opengl_to_opencv,
)
from ..image_io import read_first_image_size, read_image, read_image_size
from ..validation import add_path_context, format_name_list

OPTIONS = ("depth_scale", "image_folder")
SPLIT_FILE_GLOB = "transforms_*.json"
FRAME_LISTS = ("frames", "train_frames", "val_frames", "eval_frames", "test_frames")
SPLIT_ALIASES = {"train": "train", "test": "test"} | dict.fromkeys(("val", "valid", "validation", "eval"), "val")
SPLIT_FILE_PATTERN = re.compile(rf"transforms_({'|'.join(SPLIT_ALIASES)})\.json")
# Matches the comments that instant-ngp accepts and the lower-case nan and inf that C prints. Group 1 preserves strings.
JSON_EXTENSION_PATTERN = re.compile(r'("(?:[^"\\]|\\.)*")|//.*|/\*[\s\S]*?\*/|(-?\b(?:nan|inf)\b)')

# Key template -> (unit, 180 degrees in that unit).
FIELD_OF_VIEW_KEYS = {"camera_angle_{}": ("radians", math.pi), "{}_fov": ("degrees", 180)}
FOCAL_KEYS = {axis: {f"fl_{axis}", *(key.format(axis) for key in FIELD_OF_VIEW_KEYS)} for axis in "xy"}
COEFFICIENTS = ("k1", "k2", "k3", "k4", "p1", "p2", "k5", "k6")  # the first six in the order of "distortion_params"
OPENCV_ORDER = ("k1", "k2", "p1", "p2", "k3", "k4", "k5", "k6")
PANORAMIC_FLAGS = ("latlong", "equirectangular", "orthographic", "ftheta_p0")
CAMERA_KEYS = {"w", "h", "cx", "cy", "skew", "camera_model", "is_fisheye", "distortion_params", "opencv_distortion"}
CAMERA_KEYS |= {*FOCAL_KEYS["x"], *FOCAL_KEYS["y"], *COEFFICIENTS, *PANORAMIC_FLAGS}
SIZE_ALIASES = {"width": "height", "W": "H", "image_width": "image_height"}  # paired: "height" may be an altitude
KEY_ALIASES = {"fx": "fl_x", "fy": "fl_y"}
KEY_ALIASES |= dict.fromkeys(("dist_coeffs", "distortion", "distortion_coefficients", "D"), "opencv_distortion")
MATRIX_KEYS = ("K", "intrinsics", "intrinsic_matrix", "camera_matrix")
ALL_CAMERA_KEYS = frozenset({*CAMERA_KEYS, *KEY_ALIASES, *SIZE_ALIASES, *SIZE_ALIASES.values(), *MATRIX_KEYS})
PERSPECTIVE_MODELS = ("OPENCV", "PINHOLE", "SIMPLE_PINHOLE", "SIMPLE_RADIAL", "RADIAL", "FULL_OPENCV")
FISHEYE_MODELS = ("OPENCV_FISHEYE", "SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE")
FOCAL_TOLERANCE = 0.05  # the maximum relative difference between "fl_x" and the field of view's focal length

DEPTH_KEYS = ("depth_file_path", "depth_path")
SCALE_KEYS = ("integer_depth_scale", "depth_unit_scale_factor")
MILLIMETER_SCALE = 1e-3

MASK_KEYS = ("mask_path", "mask_file_path")
TRANSPARENT_LEVELS = {"black_transparent": 0.0, "white_transparent": 1.0}

Settings = dict[str, Any]

logger = logging.getLogger(__name__)


# Document parsing and poses


class FrameEntry(NamedTuple):
    name: str  # the image's path
    file: Path
    document: dict[str, Any]  # the top-level JSON object
    record: dict[str, Any]  # the frame's JSON object
    pose: np.ndarray


def read_entries(file: Path, require_paths: bool) -> list[FrameEntry]:
    """Parse the frames of `file`. Unless `require_paths`, a frame without "file_path" is named by its index."""
    with add_path_context(file, RecursionError):
        document = _parse_document(file)
        entries, lists = [], (document[key] for key in FRAME_LISTS if isinstance(document.get(key), list))
        for index, record in enumerate(frame for frames in lists for frame in frames):
            name = (
                record.get("file_path", None if require_paths else f"{index:05d}") if isinstance(record, dict) else None
            )
            if not isinstance(name, str):
                raise ValueError(f'frame {index} has no "file_path"')
            with add_path_context(file, TypeError, OverflowError, location=f"frame {normalize_path(name)}"):
                entries.append(FrameEntry(normalize_path(name), file, document, record, _read_pose(document, record)))
        if entries and not any(
            entry.record.keys() & {"transform_matrix", "transform_matrix_start"} for entry in entries
        ):
            raise ValueError(f"frame {entries[0].name}: 'transform_matrix' is missing")
    if any(_has_shutter_motion(document, entry.record) for entry in entries):
        logger.warning("%s: the rolling shutter is ignored; each pose is evaluated at its image's centre", file)
    return entries


def read_splits(file: Path, document: dict[str, Any]) -> dict[str, set[str]]:
    """Return each split's paths, from nerfstudio's `test_filenames`, ScanNet++'s `test_frames` or the file name."""
    splits = defaultdict(set)
    file_match = SPLIT_FILE_PATTERN.fullmatch(file.name)
    for alias, split in SPLIT_ALIASES.items():
        keys = f"{alias}_filenames", f"{alias}_frames", *(["frames"] if file_match and file_match[1] == alias else [])
        for item in (item for key in keys if isinstance(document.get(key), list) for item in document[key]):
            if isinstance(path := item.get("file_path") if isinstance(item, dict) else item, str):
                splits[split].add(normalize_path(path))
    return splits


def normalize_path(path: Any) -> str:
    if not isinstance(path, str):
        raise ValueError(f"a path must be a string, not {path!r}")
    return posixpath.normpath(path.replace("\\", "/"))


def _parse_document(file: Path) -> dict[str, Any]:
    content = file.read_bytes()
    text = content.decode(json.detect_encoding(content))
    if re.search(r"//|/\*|nan|inf", text):
        text = JSON_EXTENSION_PATTERN.sub(lambda match: match[1] or ("NaN" if match[2] else ""), text)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise ValueError(f"truncated or invalid JSON: {error}") from None
    if not isinstance(document, dict) or not any(isinstance(document.get(key), list) for key in FRAME_LISTS):
        raise ValueError('not a transforms file: it has no list of "frames"')
    return document


def _read_pose(document: dict[str, Any], record: dict[str, Any]) -> np.ndarray:
    """Return the pose at the image centre. As in instant-ngp, rolling-shutter start and end poses take precedence."""
    pose = _read_matrix(record, "transform_matrix_start" if "transform_matrix_start" in record else "transform_matrix")
    if "transform_matrix_end" in record and not is_invalid_pose(pose):
        offset, *slopes = _read_rolling_shutter(document, record)
        if fraction := offset + sum(slopes) / 2:
            end = _read_matrix(record, "transform_matrix_end")
            pose = end if is_invalid_pose(end) else interpolate_poses(pose[None], end[None], np.array([fraction]))[0]
    return pose if str(document.get("camera_convention")).lower() == "opencv" else opengl_to_opencv(pose)


def _read_rolling_shutter(document: dict[str, Any], record: dict[str, Any]) -> list[float]:
    """Return the offset and the slopes of a pixel's time with respect to its column, row and exposure time."""
    return [float(value) for value in record.get("rolling_shutter") or document.get("rolling_shutter") or [0]]


def _has_shutter_motion(document: dict[str, Any], record: dict[str, Any]) -> bool:
    start = record.get("transform_matrix_start", record.get("transform_matrix"))
    return record.get("transform_matrix_end", start) != start and any(_read_rolling_shutter(document, record)[1:])


def _read_matrix(record: dict[str, Any], key: str) -> np.ndarray:
    """Parse `record[key]` as [4,4], removing a uniform scale of the rotation (as from Blender) or the whole matrix."""
    if record.get(key) in (None, []):
        return np.full((4, 4), np.nan)
    try:
        pose = np.array(record[key], dtype=np.float64)
    except (TypeError, ValueError):
        pose = np.empty(0)
    if pose.shape not in ((4, 4), (3, 4), (16,), (12,)):
        raise ValueError(f'"{key}" must be 4x4 or 3x4 numbers')
    pose = np.append(pose, (0, 0, 0, 1))[:16].reshape(4, 4)
    scale = math.hypot(*pose[:3, :3].flat) / math.sqrt(3)
    if 1e-4 < abs(scale - 1) < math.inf and scale > 0:
        pose[:3, : 4 if math.isclose(pose[3, 3], scale, rel_tol=1e-3) else 3] /= scale
    if pose[3, 3] != 1 and not pose[3, :3].any():  # nerfstudio and instant-ngp read only the top three rows
        pose[3, 3] = 1
    return pose


# Camera settings


@dataclass(frozen=True)
class Calibration:
    """The parsed settings of one camera. If `size` is None, it is taken from the image."""

    settings: Settings
    size: ImageSize | None
    distortion: BrownConrady | None
    overridden: list[str]  # the top-level keys whose values the frame overrides

    def make_lens(self, size: ImageSize) -> Lens:
        settings, (height, width) = self.settings, size
        fx, fy = _read_focal_length(settings, "x", width), _read_focal_length(settings, "y", height)
        if fx is None and fy is None:
            raise ValueError('no focal length: expected "fl_x" or "camera_angle_x"')
        fx, fy = (fy if fx is None else fx), (fx if fy is None else fy)
        assert fx is not None and fy is not None
        cx, cy = read_number(settings, "cx", width / 2), read_number(settings, "cy", height / 2)
        lens = Lens(size, fx, fy, cx, cy, read_number(settings, "skew"), self.distortion)
        check_field_of_view(lens)
        if self.size is None:
            hint = f'the image, which is {width}x{height}; specify the calibrated size as "w" and "h"'
            if (
                infer_calibration_scale(cx, cy, size) != 1
                or is_rotated(cx, cy, size)
                or not (0 < cx < width and 0 < cy < height)
            ):
                raise ValueError(f"the principal point ({cx:g}, {cy:g}) is far from the centre of {hint}")
            if "cx" not in settings and self._has_conflicting_focal_length(width):
                raise ValueError(f'"fl_x" and the field of view do not agree on the width of {hint}')
        return lens

    def list_warnings(self, size: ImageSize) -> list[str]:
        """Return a warning for each conflict between settings, naming the one that is used."""
        warnings = []
        if self.overridden:
            warnings.append(
                "the per-frame intrinsics are used, as in instant-ngp; nerfstudio would use the top-level ones"
            )
        if self._has_conflicting_focal_length(size[1]):
            warnings.append('"fl_x" overrides the field of view, which implies a different focal length')
        return warnings

    def _has_conflicting_focal_length(self, width: int) -> bool:
        if "fl_x" not in self.settings:
            return False
        try:
            from_angle = _read_focal_length(
                {key: value for key, value in self.settings.items() if key != "fl_x"}, "x", width
            )
        except ValueError:
            return False
        return from_angle is not None and abs(read_number(self.settings, "fl_x") / from_angle - 1) > FOCAL_TOLERANCE


def get_lens_key(entry: Settings) -> str:
    """Return a cache key that is equal for frames with equal per-frame camera settings."""
    return repr([item for item in entry.items() if item[0] in ALL_CAMERA_KEYS])


def read_calibration(document: Settings, entry: Settings) -> Calibration:
    """Merge the camera settings of the frame `entry` over those of the top-level `document`."""
    shared_settings, frame_settings = _normalize_settings(document), _normalize_settings(entry)
    overridden = [
        key
        for key in sorted(shared_settings.keys() & frame_settings.keys())
        if _values_differ(shared_settings[key], frame_settings[key])
    ]
    if (
        (shared_size := _read_size(shared_settings))
        and (frame_size := _read_size(frame_settings))
        and min(shared_size) > 0
    ):
        # A rotation or a crop keeps the focal length.
        resized = has_same_aspect(frame_size, shared_size) and find_crop_offset(frame_size, shared_size) is None
        for key, axis in {"cx": 1, "cy": 0, **({"fl_x": 1, "fl_y": 0} if resized else {})}.items():
            if key in shared_settings and key not in frame_settings:
                shared_settings[key] = read_number(shared_settings, key) * frame_size[axis] / shared_size[axis]
    replaced = [keys for keys in FOCAL_KEYS.values() if not keys.isdisjoint(frame_settings)]
    # A per-frame focal key overrides all top-level ones.
    if any(not keys.isdisjoint(shared_settings) for keys in replaced):
        shared_settings = {
            key: value for key, value in shared_settings.items() if key not in FOCAL_KEYS["x"] | FOCAL_KEYS["y"]
        }
    settings = shared_settings | frame_settings
    return Calibration(settings, _read_size(settings), _read_distortion(settings), overridden)


def read_number(settings: Settings, key: str, default: float = 0.0) -> float:
    value = settings.get(key, default)
    try:
        if math.isfinite(float(value)):
            return float(value)
    except (TypeError, ValueError):
        pass
    raise ValueError(f'"{key}" must be a finite number, not {value!r}')


def _normalize_settings(record: Settings) -> Settings:
    """Return the camera settings of `record` under nerfstudio's keys, which take precedence over aliases."""
    settings = {key: record[key] for key in CAMERA_KEYS & record.keys()}
    settings = {
        key: value for key, value in settings.items() if value is not None or key in ("fl_x", "fl_y", "cx", "cy")
    }
    for alias, key in KEY_ALIASES.items():
        if record.get(alias) is not None:
            settings.setdefault(key, record[alias])
    for width, height in SIZE_ALIASES.items():
        if record.get(width) and record.get(height):
            settings = {"w": record[width], "h": record[height]} | settings
    matrices = [key for key in MATRIX_KEYS if isinstance(record.get(key), list | dict) and record[key]]
    if matrices and "fl_x" not in settings:
        settings = _parse_intrinsics_matrix(matrices[0], record[matrices[0]]) | settings
    return settings


def _parse_intrinsics_matrix(key: str, values: Any) -> Settings:
    if isinstance(values, dict):
        return _normalize_settings(values)
    matrix = np.array(values, np.float64)
    matrix = matrix.reshape(3, 3) if matrix.shape == (9,) else matrix
    if matrix.shape == (3, 3) and matrix[2, :2].any():  # ARKit is column-major
        matrix = matrix.T
    if matrix.shape not in ((3, 3), (3, 4), (4, 4)) or matrix[2, :3].tolist() != [0, 0, 1]:
        raise ValueError(f'"{key}" must be a 3x3 matrix whose last row is (0, 0, 1)')
    (fx, skew, cx), (_, fy, cy) = matrix[:2, :3].tolist()
    return {"fl_x": fx, "fl_y": fy, "cx": cx, "cy": cy, "skew": skew}


def _values_differ(value: Any, other: Any) -> bool:
    are_numbers = isinstance(value, int | float) and isinstance(other, int | float)
    return not math.isclose(value, other, rel_tol=1e-4) if are_numbers else value != other


def _read_size(settings: Settings) -> ImageSize | None:
    if "w" not in settings or "h" not in settings:
        return None
    return round(read_number(settings, "h")), round(read_number(settings, "w"))


def _read_focal_length(settings: Settings, axis: str, side_length: int) -> float | None:
    if f"fl_{axis}" in settings:
        return read_number(settings, f"fl_{axis}")
    for template, (unit, max_angle) in FIELD_OF_VIEW_KEYS.items():
        if (key := template.format(axis)) in settings:
            angle = read_number(settings, key)
            if not 0 < angle < max_angle:
                raise ValueError(f'"{key}" must be in {unit}, between 0 and {max_angle:g}, not {angle:g}')
            return side_length / 2 / math.tan(angle / max_angle * math.pi / 2)
    return None


def _read_distortion(settings: Settings) -> BrownConrady | None:
    """Parse the distortion model. k4 is the r^8 term, as in nerfstudio, except in OpenCV's rational model."""
    model = next((flag for flag in PANORAMIC_FLAGS if settings.get(flag)), settings.get("camera_model", "OPENCV"))
    name = str(model).strip().upper()
    if name not in PERSPECTIVE_MODELS + FISHEYE_MODELS:
        raise ValueError(f"unsupported camera model {model!r}; use a perspective or an OpenCV fisheye model")
    fisheye = name in FISHEYE_MODELS or bool(settings.get("is_fisheye"))
    if settings.keys().isdisjoint(COEFFICIENTS):
        orders = {4: COEFFICIENTS} if fisheye else dict.fromkeys((4, 5, 8), OPENCV_ORDER)
        settings = settings | _parse_coefficients(settings.get("opencv_distortion"), orders, "OpenCV's order")
    orders = dict.fromkeys((1, 2, 3, 4, 6) if fisheye else (1, 2, 3, 6), COEFFICIENTS)
    settings = settings | _parse_coefficients(
        settings.get("distortion_params"), orders, "the order k1, k2, k3, k4, p1, p2"
    )
    k1, k2, k3, k4, p1, p2, k5, k6 = (read_number(settings, key) for key in COEFFICIENTS)
    if not fisheye and not any((k1, k2, k3, k4, p1, p2, k5, k6)):
        return None
    if not fisheye and (name == "FULL_OPENCV" or "k5" in settings):
        return BrownConrady((k1, k2, k3), (p1, p2), divisor=(k4, k5, k6))
    return BrownConrady((k1, k2, k3, k4), (p1, p2), fisheye=fisheye)


def _parse_coefficients(values: Any, orders: Mapping[int, tuple[str, ...]], order_name: str) -> Settings:
    """Map coefficient names to `values`. `orders` gives the names for each unambiguous list length."""
    if isinstance(values, dict):
        return {key: values[key] for key in COEFFICIENTS if key in values}
    coefficients = np.array(values, np.float64).ravel().tolist() if isinstance(values, list) else []
    if any(coefficients) and len(coefficients) not in orders:
        raise ValueError(
            f"a list of {len(coefficients)} distortion coefficients is not in {order_name}; use keys such as k1 and p1"
        )
    return dict(zip(orders.get(len(coefficients), ()), coefficients, strict=False))


# Depth units


def get_depth_scale(entry: FrameEntry, name: str) -> float | str:
    """Return world units per unit of the depth file `name`, NaN to infer it from values, or why it is unknown."""
    if key := next((key for key in SCALE_KEYS if key in entry.document), None):
        if (scale := read_number(entry.document, key)) <= 0:
            raise ValueError(f'"{key}" must be positive, not {scale}')
        return scale
    if not name.lower().endswith((".png", ".pgm")):
        return math.nan
    if entry.document.get("depth_scale", 1000) not in (1000, MILLIMETER_SCALE):
        return '"depth_scale" may be a factor or a divisor'
    if entry.record.get("depth_file_path") or "depth_scale" in entry.document:
        return MILLIMETER_SCALE
    return '"depth_path" has no "integer_depth_scale"'


def resolve_depth_units(frames: Sequence[Frame]) -> list[Frame]:
    """Infer the unit of depth arrays, which nerfstudio reads as millimetres and most scripts write in world units.

    The unit is millimetres if the dtype is an integer, or the median exceeds both 100 and 50 times the camera extent.
    """
    scale = 1.0
    for path in (frame.depth for frame in frames if frame.depth and math.isnan(frame.depth_scale)):
        with suppress(ValueError, OSError):  # loading reports it
            depth = read_image(path)
            if not (valid_depth := depth[np.isfinite(depth) & (depth > 0)]).size:
                continue
            if depth.dtype.kind in "iu":
                scale = MILLIMETER_SCALE
            elif np.median(valid_depth) > max(100, 50 * np.ptp([frame.pose[:3, 3] for frame in frames], axis=0).max()):
                logger.warning(
                    "%s: reading depth as millimetres, based on its magnitude; pass depth_scale to override", path
                )
                scale = MILLIMETER_SCALE
            break
    return [replace(frame, depth_scale=scale) if math.isnan(frame.depth_scale) else frame for frame in frames]


# Frame listing: split files, and the paths of images, masks and depth


def find_sources(path: Path) -> list[Path]:
    """Return transforms.json, then the split files; several form one source, named by `SPLIT_FILE_GLOB`."""
    if path.is_file():
        return [path] if path.suffix.lower() == ".json" else []
    main_file, split_files = path / "transforms.json", list(path.glob(SPLIT_FILE_GLOB))
    return [main_file] * main_file.is_file() + (split_files if len(split_files) < 2 else [path / SPLIT_FILE_GLOB])


def read_listing(source: Path, options: ReadOptions) -> FrameListing:
    entries = (
        _merge_split_files(source.parent, options)
        if source.name == SPLIT_FILE_GLOB
        else read_entries(source, options.images)
    )
    reader = _FrameReader(source, entries, options)
    if entries and not reader.images and options.images:
        raise reader.search.make_error([entry.name for entry in entries])
    frames, skipped_frames = [], {}
    for entry in entries:
        if is_invalid_pose(entry.pose):
            skipped_frames[reader.get_name(entry)] = NO_POSE_REASON
        elif options.images and entry.name not in reader.images:
            skipped_frames[entry.name] = NO_IMAGE_REASON
        else:
            with add_path_context(entry.file, TypeError, OverflowError, location=f"frame {entry.name}"):
                frames.append(reader.make_frame(entry))
    for warning in reader.collect_warnings():
        logger.warning("%s: %s", source, warning)
    return FrameListing(resolve_depth_units(frames), skipped_frames, splits=reader.collect_splits())


def _merge_split_files(directory: Path, options: ReadOptions) -> list[FrameEntry]:
    """Merge the standard split files, and any other matching file that parses and has no conflicting pose."""
    files = sorted(directory.glob(SPLIT_FILE_GLOB))
    standard_files = [file for file in files if SPLIT_FILE_PATTERN.fullmatch(file.name)] or files
    entries = [entry for file in standard_files for entry in read_entries(file, options.images)]
    poses = {entry.name: entry.pose for entry in entries}
    for file in (file for file in files if file not in standard_files):
        try:
            extra_entries = read_entries(file, options.images)
            if any(
                not np.allclose(poses.get(entry.name, entry.pose), entry.pose, rtol=0, atol=1e-5, equal_nan=True)
                for entry in extra_entries
            ):
                raise ValueError(f"{file}: its poses conflict with those of the split files")
            entries += extra_entries
        except ValueError as error:
            logger.warning("%s; the file is skipped", error)
    return entries


def _get_listed_path(entry: FrameEntry, keys: Sequence[str]) -> str | None:
    with add_path_context(entry.file, location=f"frame {entry.name}"):
        return next((normalize_path(entry.record[key]) for key in keys if entry.record.get(key)), None)


class _FrameReader:
    """Converts entries to frames, caching their calibrations and file searches."""

    def __init__(self, source: Path, entries: Sequence[FrameEntry], options: ReadOptions) -> None:
        self.directory, self.entries, self.options = source.parent, entries, options
        self.calibrations: dict[tuple[Path, str], Calibration] = {}
        self.lenses: dict[int, Lens] = {}
        self.warnings: dict[str, str] = {}  # message -> name of the first affected frame

        by_name = {entry.name: entry for entry in entries}
        masks, depth = (
            {name for entry in entries if (name := _get_listed_path(entry, keys))} for keys in (MASK_KEYS, DEPTH_KEYS)
        )
        first_valid_entry = next((entry for entry in entries if not is_invalid_pose(entry.pose)), None)
        self.search = ImageSearch(
            source,
            self.directory,
            [self.directory, self.directory.resolve().parent],
            options.image_folder,
            get_calibrated_size=lambda name: (
                None if is_invalid_pose(by_name[name].pose) else self._get_calibration(by_name[name]).size
            ),
            distorted=first_valid_entry is not None and self._get_calibration(first_valid_entry).distortion is not None,
            undistorted="undistorted" in source.name,
        )
        self.images = self.search.resolve_paths(
            list(by_name),
            {self.directory / name for name in masks | depth} - {self.directory / name for name in by_name},
        )
        self.masks = find_moved_files(
            masks, MASK_DIRECTORY_PATTERN, self.search.directories, self.directory, self.images.values()
        )
        self.depth = find_moved_files(
            depth, DEPTH_DIRECTORY_PATTERN, self.search.directories, self.directory, self.images.values()
        )

    def get_name(self, entry: FrameEntry) -> str:
        """Return the listed name, with the image's extension appended if it is omitted."""
        image = self.images.get(entry.name)
        return entry.name + image.suffix if image and entry.name.rpartition("/")[2] == image.stem else entry.name

    def make_frame(self, entry: FrameEntry) -> Frame:
        image = self.images.get(entry.name)
        return Frame(
            self.get_name(entry),
            entry.file,
            entry.pose,
            image=image,
            transparent=tuple(gray_level for key, gray_level in TRANSPARENT_LEVELS.items() if entry.document.get(key)),
            **self._get_lens_fields(entry, image),
            **self._get_depth_fields(entry),
            **self._get_mask_fields(entry, image),
        )

    def collect_splits(self) -> dict[str, set[str]]:
        """Return the frame names in each split that the files define."""
        names = {entry.name: self.get_name(entry) for entry in self.entries}
        splits: dict[str, set[str]] = {}
        for file, document in {entry.file: entry.document for entry in self.entries}.items():
            for split, paths in read_splits(file, document).items():
                splits.setdefault(split, set()).update(names.get(path, path) for path in paths)
        return splits

    def collect_warnings(self) -> list[str]:
        """Return the warnings about ambiguous settings, and about mask and depth files that are ignored."""
        warnings = [f"frame {name}: {warning}" for warning, name in self.warnings.items()]
        string_keys = {key for entry in self.entries for key, value in entry.record.items() if isinstance(value, str)}
        if ignored_keys := sorted(
            key for key in string_keys - {*MASK_KEYS, *DEPTH_KEYS} if re.search("(mask|depth).*(path|file)", key)
        ):
            warnings.append(
                f"the files under {format_name_list(ignored_keys)} are skipped; "
                'only "mask_path" and "depth_file_path" are supported'
            )
        unlisted = [
            directory.name
            for directory in self.search.directories.list_subdirectories(self.directory)
            if MASK_DIRECTORY_PATTERN.fullmatch(directory.name)
        ]
        if unlisted and not ignored_keys and string_keys.isdisjoint(MASK_KEYS):
            warnings.append(f'the directory {unlisted[0]} is skipped, since no frame has a "mask_path"')
        times = {str(entry.record["time"]).removesuffix(".0") for entry in self.entries if "time" in entry.record}
        if len(times) > 1:
            warnings.append(
                f'the frames have {len(times)} different values of "time", which is ignored, so moving objects are '
                "reconstructed incorrectly; unless the scene is static, select the views of one time or mask them"
            )
        return warnings

    def _get_calibration(self, entry: FrameEntry) -> Calibration:
        key = entry.file, get_lens_key(entry.record)
        if key not in self.calibrations:
            with add_path_context(entry.file, TypeError, OverflowError, location=f"frame {entry.name}"):
                self.calibrations[key] = read_calibration(entry.document, entry.record)
        return self.calibrations[key]

    @cached_property
    def _first_size(self) -> ImageSize:
        """The size of the first readable image, scaled to the listed resolution if the file is a downscaled copy."""
        if not self.images:
            raise ValueError('there is no image to take the size from; specify "w" and "h"')
        names = {image: name for name, image in self.images.items()}
        image, size = read_first_image_size(names)
        return _scale_size(size, get_downscale_factor(names[image], image))

    def _read_image_size(self, entry: FrameEntry, image: Path | None) -> ImageSize:
        """Return the size of the entry's image as listed or, if it is missing or corrupt, that of the first image."""
        if image is not None:
            with suppress(ValueError, OSError):  # loading reports it
                return _scale_size(read_image_size(image), get_downscale_factor(entry.name, image))
        return self._first_size

    def _get_lens_fields(self, entry: FrameEntry, image: Path | None) -> dict[str, Any]:
        """Return the lens fields of `Frame`. Without "w" and "h", the first image's size applies until loading."""
        calibration = self._get_calibration(entry)
        key = id(calibration)
        if key not in self.lenses:
            size = calibration.size or self._read_image_size(entry, image)
            self.lenses[key] = calibration.make_lens(size)
            for warning in calibration.list_warnings(size):
                self.warnings.setdefault(warning, entry.name)
        if calibration.size or image is None:
            return {"lens": self.lenses[key]}
        return {
            "lens": self.lenses[key],
            "lens_factory": partial(_make_lens, calibration, get_downscale_factor(entry.name, image)),
        }

    def _get_depth_fields(self, entry: FrameEntry) -> dict[str, Any]:
        if (name := _get_listed_path(entry, DEPTH_KEYS)) is None:
            return {}
        scale = self.options.depth_scale or get_depth_scale(entry, name)
        if isinstance(scale, str):
            self.warnings.setdefault(f"the depth is skipped, since {scale}; pass depth_scale", entry.name)
            return {}
        return {"depth": self.depth.get(name) or self.directory / name, "depth_scale": scale}

    def _get_mask_fields(self, entry: FrameEntry, image: Path | None) -> dict[str, Any]:
        """Return the mask fields of `Frame`: the listed mask, or one of instant-ngp's two files next to `image`."""
        if name := _get_listed_path(entry, MASK_KEYS):
            return {"mask": self.masks.get(name) or self.directory / name}
        if image is not None:
            alpha_name = f"{entry.name.rpartition('/')[2]}.alpha{image.suffix}"
            for name, marks_unusable in ((f"dynamic_mask_{image.stem}.png", True), (alpha_name, False)):
                if name in self.search.directories.find_same_stem(image.with_name(name)):
                    return {"mask": image.with_name(name), "mask_marks_unusable": marks_unusable}
        return {}


def _scale_size(size: ImageSize, factor: float) -> ImageSize:
    return round(size[0] * factor), round(size[1] * factor)


def _make_lens(calibration: Calibration, factor: float, stored: ImageSize) -> Lens:
    return calibration.make_lens(_scale_size(stored, factor))
