"""Reader for COLMAP sparse models, in text or binary form, and their project directories."""

import logging
import mmap
import os
import re
import shutil
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from ...interrupts import import_pycolmap
from ..file_search import WORKSPACE_PATTERN, DirectoryCache, ImageSearch, find_unlisted_masks, warn_unlisted_images
from ..frames import Frame, FrameListing, Lens, ReadOptions
from ..validation import NONFINITE_PATTERN, add_path_context, read_columns

OPTIONS = ("image_folder",)
SEARCH_DEPTH = 4
SUFFIXES = (".bin", ".txt")  # binary takes precedence, as in COLMAP
EXCLUDED_PREFIXES = ("images", "masks", "stereo")  # large directories that contain no model
MODEL_DIRECTORY_PATTERN = re.compile(r"(sparse|colmap|models?|sfm|distorted|te?xt|bin|binary)([_-].*)?", re.IGNORECASE)
INVALID_POSE = ["0"] * 7  # pycolmap cannot parse "nan"
POINT_RECORD = struct.Struct("<Q3d11xQ")  # ID, position, colour and error (skipped), and track length

Lines = Iterator[tuple[int, list[str], str]]  # the line number, fields and text of each non-comment line

_unpack_uint64 = struct.Struct("<Q").unpack_from
logger = logging.getLogger(__name__)


# Model and image discovery


def find_sources(path: Path) -> list[Path]:
    """Return the images files of the shallowest models under `path`, largest first, then those one level deeper."""
    if path.is_file():
        is_model_file = path.stem in ("cameras", "images", "points3D") and path.suffix in SUFFIXES
        return [path.with_stem("images")] if is_model_file else []
    directories, level = DirectoryCache(), [path]
    sources: list[Path] = []
    incomplete: list[Path] = []
    for _ in range(SEARCH_DEPTH + 1):
        files = [directory / f"images{suffix}" for directory in level for suffix in SUFFIXES]
        counts = {file: _count_images(file) for file in files if _is_file(file) and _is_file(file.with_stem("cameras"))}
        incomplete += [
            file for file in files if not counts.get(file) and (file in counts or _is_incomplete_model(file))
        ]
        ranked = _rank_models(path, {file: count for file, count in counts.items() if count})
        if sources:
            return sources + ranked
        sources = ranked
        level = [
            subdirectory
            for directory in level
            for subdirectory in directories.list_subdirectories(directory)
            if not subdirectory.name.startswith(EXCLUDED_PREFIXES)
        ]
    return sources or incomplete[:1]


def find_project_directory(model: Path) -> Path:
    """Return the project directory above a `model` such as sparse/0 or colmap/sparse."""
    directory = (
        model.parent if model.name.isdecimal() and MODEL_DIRECTORY_PATTERN.fullmatch(model.parent.name) else model
    )
    while MODEL_DIRECTORY_PATTERN.fullmatch(directory.name) and not (directory / "images").is_dir():
        directory = directory.parent
    return directory


def make_image_search(source: Path, lenses: dict[str, Lens], explicit_directory: Path | None) -> ImageSearch:
    """Configure a search next to and above the model that excludes images with a different distortion state.

    COLMAP's undistorter writes images/ and sparse/ into a workspace, usually dense/. In a 3DGS project the workspace is
    the project itself, and the model in distorted/ corresponds to input/.
    """
    model = Path(os.path.abspath(source.parent))  # noqa: PTH100, to preserve symlinks
    project = find_project_directory(model)
    bases = [model, *model.parents[:SEARCH_DEPTH], *model.resolve().parents[:SEARCH_DEPTH]]
    distorted = any(lens.has_distortion for lens in lenses.values())
    is_raw_model = "distorted" in model.relative_to(project).parts
    root = project.parent if project.name.isdecimal() else project
    is_workspace = WORKSPACE_PATTERN.match(root.name) is not None
    has_undistortion_marker = "undist" in model.name.lower() or any(
        (project / name).is_dir() for name in ("distorted", "stereo")
    )
    return ImageSearch(
        source,
        project,
        list(dict.fromkeys(bases)),
        explicit_directory,
        get_calibrated_size=lambda name: lenses[name].size,
        distorted=distorted,
        undistorted=(is_workspace or has_undistortion_marker) and not (distorted or is_raw_model),
        is_excluded=lambda directory: (
            is_raw_model and directory.name.startswith("images") and (directory.parent / "sparse").is_dir()
        ),
        requires_calibrated_size=lambda directory: (
            is_workspace and not directory.resolve().is_relative_to(project.resolve())
        ),
    )


def _is_file(file: Path) -> bool:
    with suppress(OSError):
        return file.is_file()
    return False


def _is_incomplete_model(file: Path) -> bool:
    """Return whether a model directory has an images or a cameras file. Other data sets also use these names."""
    is_model_location = file.suffix == ".bin" or find_project_directory(file.parent) != file.parent
    return is_model_location and (_is_file(file) or _is_file(file.with_stem("cameras")))


def _count_images(file: Path) -> int:
    """Return the image count from the header of `file`, or else by counting its lines."""
    with suppress(OSError), file.open("rb") as stream:
        prefix = stream.read(1024)
        if file.suffix == ".bin":
            return int.from_bytes(prefix[:8], "little")
        if header := re.search(rb"# Number of images: ([1-9]\d*)", prefix):
            return int(header[1])
        stream.seek(0)
        return sum(not line.startswith(b"#") and line.rstrip()[-1:].isalpha() for line in stream)
    return 0


def _rank_models(path: Path, counts: dict[Path, int]) -> list[Path]:
    """Sort by image count, then prefer the project at `path` and sparse/. A directory's two forms stay adjacent."""
    directory_counts = {file.parent: count for file, count in reversed(counts.items())}
    return sorted(
        counts,
        key=lambda file: (
            -directory_counts[file.parent],
            find_project_directory(file.parent) != path,
            "sparse" not in file.parts[-3:],
        ),
    )


# Conversion of pycolmap cameras and poses


def convert_lens(camera: Any) -> Lens:
    model = camera.model.name
    if not camera.focal_length_idxs():
        raise ValueError(f"unsupported camera model {model}; use a perspective or a fisheye model")
    if not np.isfinite(camera.params).all():
        raise ValueError("the camera's parameters are not finite")
    coefficients = tuple(camera.params[camera.extra_params_idxs()].tolist())
    return Lens(
        (camera.height, camera.width),
        camera.focal_length_x,
        camera.focal_length_y,
        camera.principal_point_x,
        camera.principal_point_y,
        distortion=_CameraModel(model, coefficients) if "FISHEYE" in model or any(coefficients) else None,
    )


@dataclass(frozen=True)
class _CameraModel:
    """The distortion of one of COLMAP's camera models."""

    name: str
    coefficients: tuple[float, ...]

    def __call__(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        camera = import_pycolmap().Camera(model=self.name)
        camera.params = [*[1] * len(camera.focal_length_idxs()), 0, 0, *self.coefficients]
        distorted = camera.img_from_cam(np.stack([x, y, np.ones_like(x)], -1).reshape(-1, 3))
        return distorted[:, 0].reshape(x.shape), distorted[:, 1].reshape(x.shape)


def convert_pose(image: Any) -> np.ndarray:
    """Return camera-to-world [4,4], or NaN for a zero quaternion, which pycolmap would treat as the identity."""
    cam_from_world = image.cam_from_world()
    quaternion = cam_from_world.rotation.quat
    if not 0 < (length := np.linalg.norm(quaternion)) < np.inf:
        return np.full((4, 4), np.nan)
    cam_from_world.rotation.quat = quaternion / length
    return np.vstack([cam_from_world.inverse().matrix(), (0, 0, 0, 1)])


# Model parsing. pycolmap reads a validated copy, because it hangs or returns invalid data on a truncated binary file,
# drops a text image that has no points line, and truncates names at a space. The copy omits points, rigs and frames:
# the images file stores every pose, and pycolmap rejects a model whose other files are inconsistent with it.


def read_model(images_file: Path) -> Any:
    """Return a `pycolmap.Reconstruction`. The cameras are parsed first and alone, so that an error names its file."""
    pycolmap = import_pycolmap()
    suffix, parts = (
        images_file.suffix,
        {"cameras": (_find_camera_end, _normalize_camera_lines), "images": (_find_image_end, _normalize_image_lines)},
    )
    with TemporaryDirectory() as copy_directory:
        for part in (*parts, "points3D"):
            Path(copy_directory, part + suffix).write_bytes(bytes(8 if suffix == ".bin" else 0))
        for part, (find_record_end, normalize_lines) in parts.items():
            path = images_file.with_stem(part)
            with add_path_context(path):
                if suffix == ".bin":
                    check_records(path, find_record_end)
                    shutil.copyfile(path, Path(copy_directory, path.name))
                else:
                    _copy_text(path, Path(copy_directory, path.name), normalize_lines)
            cause = (
                "the file is corrupt" if part == "cameras" else "the file is corrupt or inconsistent with the cameras"
            )
            with add_path_context(path, IndexError, RuntimeError, location=cause):
                model = pycolmap.Reconstruction(copy_directory)
    if suffix == ".txt":
        for image in model.images.values():
            image.name = unquote(image.name)
    return model


def check_records(path: Path, find_record_end: Callable[[mmap.mmap, int], int]) -> None:
    """Raise unless the records of the binary file at `path` end exactly at the end of the file."""
    if path.stat().st_size >= 8:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            offset = 8
            with suppress(struct.error, OverflowError):
                for _ in range(_unpack_uint64(data, 0)[0]):
                    offset = find_record_end(data, offset)
                if offset == len(data):
                    return
    raise ValueError("the file is truncated or corrupt: its record sizes do not sum to the file size")


def _find_camera_end(data: mmap.mmap, offset: int) -> int:
    return offset + 24 + 8 * _count_parameters(struct.unpack_from("<I", data, offset + 4)[0])


def _find_image_end(data: mmap.mmap, offset: int) -> int:
    name_end = data.find(b"\0", offset + 64) + 1 or len(data)
    return name_end + 8 + 24 * _unpack_uint64(data, name_end)[0]


def _count_parameters(model: int | str) -> int:
    pycolmap = import_pycolmap()
    for name, model_id in pycolmap.CameraModelId.__members__.items():
        if model in (name, int(model_id)) and name != "INVALID":
            return len(pycolmap.Camera(model=name).params_info.split(","))
    raise ValueError(f"unsupported camera model {model}")


def _copy_text(path: Path, destination: Path, normalize_lines: Callable[[Lines], Iterator[str]]) -> None:
    header_count, ends_with_newline = 0, True

    def iterate_lines(file: Iterator[str]) -> Lines:
        nonlocal header_count, ends_with_newline
        for line_number, line in enumerate(file, 1):
            ends_with_newline = line.endswith("\n")
            if header := re.match(r"# Number of \w+: (\d+)", line):
                header_count = int(header[1])
            elif not line.lstrip().startswith("#"):
                yield line_number, line.split(), line

    with path.open(encoding="utf-8-sig") as file, destination.open("w", encoding="utf-8") as output:
        record_count = len([output.write(record + "\n") for record in normalize_lines(iterate_lines(file))])
    if record_count == 0:
        raise ValueError("the file has no entries")
    if record_count < header_count:
        if not ends_with_newline:
            raise ValueError(f"its header counts {header_count} entries but there are {record_count}; is it truncated?")
        logger.warning("%s: its header counts %d entries; reading the %d present", path, header_count, record_count)


def _check_line(condition: bool, line_number: int, layout: str) -> None:
    if not condition:
        raise ValueError(f"line {line_number}: expected {layout}; is the file truncated?")


def _normalize_camera_lines(lines: Lines) -> Iterator[str]:
    for line_number, fields, line in lines:
        if fields:
            _check_line(len(fields) > 4, line_number, "CAMERA_ID MODEL WIDTH HEIGHT PARAMS[]")
            parameter_count = _count_parameters(fields[1])
            _check_line(
                len(fields) == 4 + parameter_count, line_number, f"{parameter_count} parameters for {fields[1]}"
            )
            if fields[1].endswith("PINHOLE") and not line.endswith("\n"):  # detect a cy truncated by a digit
                _check_line(float(fields[-1]) > float(fields[3]) / 10, line_number, "a complete cy or a newline")
            yield " ".join(field.removesuffix(".0") for field in fields)


def _normalize_image_lines(lines: Lines) -> Iterator[str]:
    """Yield two-line image records. An image line ends in a name; its optional points line ends in a number."""
    pending_image, has_points, line_number = None, False, 0
    for line_number, fields, line in lines:
        if pending_image and (not fields or re.fullmatch(r"-?\d+\.?\d*(e[-+]?\d+)?", fields[-1])):
            _check_line(len(fields) % 3 == 0, line_number, "X Y POINT3D_ID for each point")
            yield f"{pending_image}\n{' '.join(fields)}"
            pending_image, has_points = None, has_points or bool(fields)
        elif fields:
            if pending_image:
                yield f"{pending_image}\n"
            _check_line(len(fields) >= 10, line_number, "IMAGE_ID QW QX QY QZ TX TY TZ CAMERA_ID NAME")
            pose = INVALID_POSE if NONFINITE_PATTERN.search("".join(fields[1:8])) else fields[1:8]
            pending_image = " ".join([str(line_number), *pose, fields[8], quote(line.strip().split(maxsplit=9)[9])])
    if pending_image:
        _check_line(not has_points, line_number + 1, "the last image's points line")
        yield f"{pending_image}\n"


# 3D points. They are loaded lazily, and a read error produces only a warning.


class PointLoader:
    """A callable that maps image names to the points [N,3] that those images observe."""

    def __init__(self, path: Path, model: Any, image_ids: Mapping[str, int]) -> None:
        self.path, self.model, self.image_ids = path, model, image_ids
        self.has_warned = False

    def __call__(self, names: Sequence[str]) -> np.ndarray:
        images = (self.model.images[self.image_ids[name]] for name in names)
        observed_ids = {point.point3D_id for image in images for point in image.get_observation_points2D()}
        if not observed_ids:
            return np.empty((0, 3))
        points = self._table[np.isin(self._table[:, 0], np.fromiter(observed_ids, float)), 1:]
        if len(points) < len(observed_ids):
            missing_count = len(observed_ids) - len(points)
            self._warn_once(f"{self.path}: {missing_count} of the {len(observed_ids)} observed points are missing")
        return points

    @cached_property
    def _table(self) -> np.ndarray:
        """The ID and position [N,4] of each finite point, sorted by ID."""
        try:
            with add_path_context(self.path):
                table = _read_binary_points(self.path) if self.path.suffix == ".bin" else _read_text_points(self.path)
        except (ValueError, OSError) as error:
            self._warn_once(f"{error}; the 3D points are skipped")
            return np.empty((0, 4))
        table = table[np.isfinite(table).all(-1)]
        return table[table[:, 0].argsort()]

    def _warn_once(self, message: str) -> None:
        if not self.has_warned:
            logger.warning("%s", message)
        self.has_warned = True


def _read_binary_points(path: Path) -> np.ndarray:
    values: list[float] = []

    def read_point(data: mmap.mmap, offset: int) -> int:
        *point, track_length = POINT_RECORD.unpack_from(data, offset)
        values.extend(point)
        return offset + POINT_RECORD.size + 8 * track_length

    check_records(path, read_point)
    return np.array(values, float).reshape(-1, 4)


def _read_text_points(path: Path) -> np.ndarray:
    """Read IDs and positions [N,4]. One colour column is also parsed, to detect a line truncated in the position."""
    return read_columns(path, range(5))[:, :4]


# Frame listing


def read_listing(source: Path, options: ReadOptions) -> FrameListing:
    model = read_model(source)
    with add_path_context(source, location="an image's name is not UTF-8"):
        images = [(image.name.replace("\\", "/"), image) for _, image in sorted(model.images.items())]
    if not images:
        raise ValueError(f"{source}: the model has no registered images")
    lenses, errors = _convert_lenses(source.with_stem("cameras"), model)
    skipped_frames = {name: errors[image.camera_id] for name, image in images if image.camera_id in errors}
    lens_by_name = {name: lenses[image.camera_id] for name, image in images if image.camera_id in lenses}

    search, names = make_image_search(source, lens_by_name, options.image_folder), list(lens_by_name)
    files: dict[str, Path] = {}
    masks: dict[str, Path] = {}
    if matches := search.find_images(names):
        files, masks = matches.files, find_unlisted_masks(source, search.directories, matches, search.project)
        warn_unlisted_images(
            source, search.directories, [*files.values(), *(matches.directory / name for name in skipped_frames)]
        )
    elif options.images:
        raise search.make_error(names)
    frames = [
        Frame(name, source, convert_pose(image), lens_by_name[name], files.get(name), mask=masks.get(name))
        for name, image in images
        if name in lens_by_name
    ]
    _warn_stale_frames(source, model)
    return FrameListing(
        frames,
        skipped_frames,
        PointLoader(source.with_stem("points3D"), model, {name: image.image_id for name, image in images}),
    )


def _convert_lenses(path: Path, model: Any) -> tuple[dict[int, Lens], dict[int, str]]:
    """Return the lenses and the conversion errors of the cameras in use, both keyed by camera ID."""
    lenses, errors = {}, {}
    for camera_id in sorted({image.camera_id for image in model.images.values()}):
        try:
            lenses[camera_id] = convert_lens(model.cameras[camera_id])
        except ValueError as error:
            errors[camera_id] = str(error)
    if not lenses:
        raise ValueError(f"{path}: {next(iter(errors.values()))}")
    return lenses, errors


def _warn_stale_frames(source: Path, model: Any) -> None:
    """Warn if frames.txt, which COLMAP 3.12 reads, disagrees with images.txt, which other tools read and users edit."""
    path = source.with_stem("frames")
    if source.suffix != ".txt" or not path.is_file():
        return
    with suppress(ValueError, OSError):
        frame_poses = {tuple(row) for row in read_columns(path, (3, 4, 5, 2, 6, 7, 8)).round(4).tolist()}
        poses = (image.cam_from_world() for image in model.images.values())
        image_poses = {tuple(np.append(pose.rotation.quat, pose.translation).round(4).tolist()) for pose in poses}
        if not (frame_poses <= image_poses or image_poses <= frame_poses):
            logger.warning("%s: its poses differ from those in %s, which take precedence", path, source.name)
