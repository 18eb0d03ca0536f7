"""Reader for Hypersim (Roberts et al.): scenes, metadata tables and camera trajectories."""

import csv
import logging
import math
import re
from collections.abc import Iterator
from operator import itemgetter
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..frames import NO_IMAGE_REASON, Frame, FrameListing, ImageSize, Lens, ReadOptions, opengl_to_opencv
from ..validation import add_path_context

OPTIONS = ("camera",)
SPLITS = ("train", "val", "test")
CAMERA_TABLE = "metadata_camera_parameters.csv"
SPLIT_TABLE = "metadata_images_split_scene_v1.csv"
TABLE_DIRECTORIES = {  # relative to the ml-hypersim repository
    CAMERA_TABLE: "contrib/mikeroberts3000",
    SPLIT_TABLE: "evermotion_dataset/analysis",
}
MAX_PARENT_LEVELS = 3  # a scene in ml-hypersim/evermotion_dataset/scenes is this many levels below the repository
SCENE_DIRECTORIES = (".", "scenes", "evermotion_dataset/scenes")
COLOR_FILES = (("final_hdf5", "color.hdf5"), ("final_preview", "tonemap.jpg"), ("final_preview", "color.jpg"))
GEOMETRY_KINDS = ("depth_meters", "normal_world", "render_entity_id")

logger = logging.getLogger(__name__)


# Metadata tables: calibration, scale and the official split


def find_table(directory: Path, name: str) -> Path | None:
    """Find the table `name` in `directory` or its parents, directly or at its path in an ml-hypersim clone."""
    bases = (
        base
        for start in (directory.absolute(), directory.resolve())
        for base in (start, *start.parents[:MAX_PARENT_LEVELS])
    )
    return next(
        (path for base in bases for path in (base / name, base / TABLE_DIRECTORIES[name] / name) if path.is_file()),
        None,
    )


def read_calibration(scene: Path) -> tuple[ImageSize, np.ndarray]:
    """Return the image size, and the [3,3] matrix from (u, v, 1), with u and v in [-1,1], to a camera-space ray."""
    matrix_columns = [f"M_cam_from_uv_{row}{column}" for row in range(3) for column in range(3)]
    height, width, *values = _read_scene_values(
        scene, "settings_output_img_height", "settings_output_img_width", *matrix_columns
    )
    cam_from_uv = np.reshape(values, (3, 3))
    if min(height, width) < 1 or np.linalg.det(cam_from_uv) == 0:
        raise ValueError(f"{_require_table(scene, CAMERA_TABLE)}: the camera of {_get_scene_name(scene)} is degenerate")
    return (round(height), round(width)), cam_from_uv


def read_meters_per_unit(scene: Path) -> float:
    """Read the metres per asset unit from the metadata of `scene`, or else from the camera table."""
    path = scene / "_detail" / "metadata_scene.csv"
    parameters = (
        {row[0]: row[1] for row in _read_rows(path, "parameter_name", "parameter_value")} if path.is_file() else {}
    )
    if "meters_per_asset_unit" in parameters:
        scale = _parse_number(path, "meters_per_asset_unit", parameters["meters_per_asset_unit"])
    else:
        path, scale = (
            _require_table(scene, CAMERA_TABLE),
            _read_scene_values(scene, "settings_units_info_meters_scale")[0],
        )
    if scale <= 0:
        raise ValueError(f"{path}: the metres per asset unit must be positive, not {scale}")
    return scale


def read_official_splits(root: Path) -> dict[str, str]:
    """Map the name of each scene in the public release to "train", "val" or "test"."""
    path = _require_table(root, SPLIT_TABLE)
    splits = {scene: split for scene, split in _read_rows(path, "scene_name", "split_partition_name") if split}
    split_names = sorted(set(splits.values()))
    if not split_names or not set(split_names) <= set(SPLITS):
        raise ValueError(f"{path}: split_partition_name must be one of {', '.join(SPLITS)}, not {split_names[:5]}")
    return splits


def _get_scene_name(scene: Path) -> str:
    return scene.name if scene.name.startswith("ai_") else scene.resolve().name


def _require_table(directory: Path, name: str) -> Path:
    path = find_table(directory, name)
    if path is None:
        raise ValueError(
            f"{directory}: {name} is missing; copy it from ml-hypersim/{TABLE_DIRECTORIES[name]} to the data set's root"
        )
    return path


def _read_scene_values(scene: Path, *columns: str) -> list[float]:
    path, name = _require_table(scene, CAMERA_TABLE), _get_scene_name(scene)
    for row in _read_rows(path, "scene_name", *columns):
        if row[0] == name:
            return [
                _parse_number(path, f"{column} of {name}", text) for column, text in zip(columns, row[1:], strict=True)
            ]
    raise ValueError(f"{path}: no row for the scene {name}")


def _read_rows(path: Path, *columns: str) -> Iterator[tuple[str, ...]]:
    """Yield the two or more named `columns` of each non-empty row of the CSV file at `path`."""
    with add_path_context(path, csv.Error), path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(file)
        rows = (row for row in reader if "".join(row).strip())
        header = [name.strip().lower() for name in next(rows, [])]
        if missing := [column for column in columns if column.lower() not in header]:
            raise ValueError(f"the first row has no comma-separated column {missing[0]!r}")
        select_columns = itemgetter(*(header.index(column.lower()) for column in columns))
        for row in rows:
            if len(row) != len(header):
                raise ValueError(f"line {reader.line_num} has {len(row)} of {len(header)} columns; is it truncated?")
            yield tuple(map(str.strip, select_columns(row)))


def _parse_number(path: Path, name: str, text: str) -> float:
    with add_path_context(path, location=name):
        if not text or not math.isfinite(float(text)):
            raise ValueError(f"expected a number, not {text!r}")
        return float(text)


# Scene and camera discovery


class HypersimScene(NamedTuple):
    """One Hypersim scene on disk, as returned by `hypersim_scenes`.

    Attributes:
        name: the scene name, such as "ai_001_001".
        path: the scene directory.
        cameras: the trajectories that have colour frames, such as "cam_00".
        split: "train", "val" or "test"; None if the split table is absent or does not list the scene.

    Examples:
        >>> HypersimScene("ai_001_001", Path("ai_001_001"), ("cam_00",), "train").cameras
        ('cam_00',)
    """

    name: str
    path: Path
    cameras: tuple[str, ...]
    split: str | None


def is_hypersim_root(path: str | PathLike[str]) -> bool:
    """Return whether a directory contains Hypersim scenes.

    Args:
        path: the directory to test.

    Returns:
        True if `path`, its scenes/ or its evermotion_dataset/scenes/ contains a scene such as ai_001_001.

    Examples:
        >>> is_hypersim_root("missing_directory")
        False
    """
    return bool(find_scene_directories(Path(path).expanduser()))


def hypersim_scenes(root: str | PathLike[str], split: str | None = None) -> list[HypersimScene]:
    """List the Hypersim scenes on disk that have colour frames.

    Args:
        root: the data set's root directory.
        split: "train", "val" or "test" for one official split, or None for all scenes.

    Returns:
        The scenes, sorted by name.

    Raises:
        ValueError: if `root` contains no scenes, `split` is invalid, or a required split table is missing or invalid.

    Examples:
        >>> scene = hypersim_scenes("hypersim", split="val")[0]  # doctest: +SKIP
        >>> index = et.data.open_capture(scene.path, camera=scene.cameras[0])  # doctest: +SKIP
    """
    root = Path(root).expanduser()
    if split not in (None, *SPLITS):
        raise ValueError(f"split must be one of {', '.join(SPLITS)}, not {split!r}")
    directories = find_scene_directories(root)
    if not directories:
        raise ValueError(
            f"{root}: no Hypersim scenes, which are directories such as ai_001_001 with _detail and images"
        )
    splits = (
        read_official_splits(directories[0].parent) if split or find_table(directories[0].parent, SPLIT_TABLE) else {}
    )
    selected = (directory for directory in directories if split is None or splits.get(directory.name) == split)
    scenes = (
        HypersimScene(directory.name, directory, list_scene_cameras(directory), splits.get(directory.name))
        for directory in selected
    )
    return [scene for scene in scenes if scene.cameras]


def is_scene(path: Path) -> bool:
    return (path / "_detail").is_dir()


def find_scene_directories(root: Path) -> list[Path]:
    candidates = (sorted(filter(is_scene, (root / subdirectory).glob("ai_*"))) for subdirectory in SCENE_DIRECTORIES)
    return next(filter(None, candidates), [])


def normalize_camera_name(camera: str | int) -> str:
    """Convert 1, "01" or "cam_01" to the trajectory's directory name, "cam_01"."""
    return f"cam_{str(camera).removeprefix('cam_'):0>2}"


def list_scene_cameras(scene: Path) -> tuple[str, ...]:
    cameras = sorted(path.name for path in (scene / "_detail").glob("cam_*"))
    return tuple(camera for camera in cameras if find_color_files(scene, camera))


def find_color_files(scene: Path, camera: str) -> dict[int, Path]:
    """Map frame numbers to colour files of the first kind in `COLOR_FILES` that exists."""
    for directory, suffix in COLOR_FILES:
        paths = (scene / "images" / f"scene_{camera}_{directory}").glob(f"frame.*.{suffix}")
        if files := {int(match[1]): path for path in paths if (match := re.match(r"frame\.(\d+)\.", path.name))}:
            return files
    return {}


# Frame listing for one camera trajectory


def find_sources(path: Path) -> list[Path]:
    if is_scene(path):
        return [path]
    if not is_hypersim_root(path):
        return []
    scenes = find_scene_directories(path)
    if len(scenes) > 1:
        raise ValueError(f"{path}: a Hypersim root of {len(scenes)} scenes; pass one, such as {scenes[0]}")
    return scenes


def read_listing(scene: Path, options: ReadOptions) -> FrameListing:
    camera = _select_camera(scene, options.camera)
    color_files = find_color_files(scene, camera)
    linear = next(iter(color_files.values())).suffix == ".hdf5"
    if not linear:
        logger.warning("%s: no color.hdf5 frames; reading the previews, whose exposure may differ between views", scene)
    lens, tilt = _read_lens(scene)
    source = scene / "_detail" / camera
    poses = _read_poses(source, read_meters_per_unit(scene), max(color_files))
    poses[:, :3, :3] = poses[:, :3, :3] @ tilt.T
    geometry = {path.name: path for path in (scene / "images" / f"scene_{camera}_geometry_hdf5").glob("frame.*")}
    frames = []
    for frame_number, image in color_files.items():
        name = f"frame.{frame_number:04d}"
        depth, normals, entities = (geometry.get(f"{name}.{kind}.hdf5") for kind in GEOMETRY_KINDS)
        frames.append(
            Frame(
                name,
                source,
                poses[frame_number],
                lens,
                image,
                linear=linear,
                entities=entities,
                depth=depth,
                depth_along_ray=True,
                normals=normals,
            )
        )
    stored_names = {path.name[: len("frame.0000")] for path in (scene / "images").glob(f"scene_{camera}_*/frame.*")}
    return FrameListing(frames, dict.fromkeys(stored_names - {frame.name for frame in frames}, NO_IMAGE_REASON))


def _select_camera(scene: Path, requested: str | int | None) -> str:
    cameras = list_scene_cameras(scene)
    if not cameras:
        raise ValueError(f"{scene / 'images'}: no colour frames, such as scene_cam_00_final_hdf5/frame.0000.color.hdf5")
    camera = cameras[0] if requested is None else normalize_camera_name(requested)
    if camera not in cameras:
        raise ValueError(f"{scene}: no camera {camera} with colour frames; there are {', '.join(cameras)}")
    if requested is None and len(cameras) > 1:
        logger.warning(
            "%s: reading %s and ignoring %s; pass camera to select another", scene, camera, ", ".join(cameras[1:])
        )
    return camera


def _read_lens(scene: Path) -> tuple[Lens, np.ndarray]:
    """Factor a tilt-shift camera into a pinhole lens with skew, and the rotation [3,3] into that pinhole's axes."""
    from scipy.linalg import rq

    (height, width), cam_from_uv = read_calibration(scene)
    uv_from_pixel = np.array([[2 / width, 0, -1], [0, -2 / height, 1], [0, 0, 1]])
    intrinsics, tilt = rq(np.linalg.inv(np.diag([1, -1, -1]) @ cam_from_uv @ uv_from_pixel))
    signs = np.sign(intrinsics.diagonal())
    (fx, skew, cx), (_, fy, cy), _ = (intrinsics * signs / abs(intrinsics[2, 2])).tolist()
    return Lens((height, width), fx, fy, cx, cy, skew), signs[:, None] * tilt


def _read_poses(directory: Path, scale: float, last_frame: int) -> np.ndarray:
    """Return camera-to-world poses [N,4,4] in metres, indexed by frame number."""
    positions = _read_keyframes(directory / "camera_keyframe_positions.hdf5", (3,), last_frame)
    rotations = _read_keyframes(directory / "camera_keyframe_orientations.hdf5", (3, 3), last_frame)
    if len(positions) != len(rotations):
        raise ValueError(f"{directory}: {len(positions)} positions but {len(rotations)} orientations")
    poses = np.tile(np.eye(4), (len(positions), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = rotations, positions * scale
    return opengl_to_opencv(poses)


def _read_keyframes(path: Path, shape: tuple[int, ...], last_frame: int) -> np.ndarray:
    from ..image_io import open_array  # needs the cli extra, which listing the scenes does not

    with open_array(path) as array:
        if array.shape[1:] != shape:
            raise ValueError(f"expected an array of shape {['N', *shape]}, not {list(array.shape)}")
        if last_frame >= len(array):
            raise ValueError(f"there are {len(array)} poses, but an image of frame {last_frame}")
        return np.array(array, dtype=np.float64)
