"""Reader for MVSNet's one-file-per-camera layout, used by BlendedMVS and preprocessed DTU and Tanks and Temples."""

import logging
import math
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..file_search import DirectoryCache, ImageSearch, find_unlisted_masks, warn_unlisted_images
from ..frames import (
    NO_IMAGE_REASON,
    NO_POSE_REASON,
    Frame,
    FrameListing,
    ImageRegion,
    ImageSize,
    Lens,
    ReadOptions,
    check_field_of_view,
    infer_calibration_scale,
    is_invalid_pose,
    is_rotated,
)
from ..image_io import read_image_size
from ..validation import NoImagesError, add_path_context

OPTIONS = ("depth_scale", "image_folder")
CAMERA_DIRECTORIES = ("cams", "cams_1")
CAMERA_SUFFIX = "_cam.txt"
DTU_IMAGE_PATTERN = re.compile(r"rect_(\d+)_(\w+?)(_r\d+)?\.\w+")  # groups: 1-based view index, lighting
DTU_LIGHTING = "3"
DTU_TRAINING_REGION = ImageRegion((1200, 1600), (88, 160), (1024, 1280))  # halved, then centre-cropped to 640x512
CAMERA_FILE_LAYOUT = "'extrinsic' and a 4x4 matrix, then 'intrinsic' and a 3x3 matrix"

logger = logging.getLogger(__name__)


class _CaptureFiles(NamedTuple):
    """The camera directory, and the other files keyed by the stem of their camera file."""

    cameras: Path
    images: dict[str, Path]
    depth: dict[str, Path]
    masks: dict[str, Path]
    region: ImageRegion | None = None


def find_sources(path: Path) -> list[Path]:
    """Return the camera directories at `path`, or `path` itself if it is a scan in DTU's training set."""
    if path.is_dir() and _find_dtu_cameras(path) and any(path.glob("rect_*")):
        return [path]
    return [
        directory
        for directory in (*(path / name for name in CAMERA_DIRECTORIES), path)
        if any(directory.glob(f"*{CAMERA_SUFFIX}"))
    ]


def read_listing(directory: Path, options: ReadOptions) -> FrameListing:
    cameras = _find_dtu_cameras(directory) if any(directory.glob("rect_*")) else None
    files = _find_dtu_files(directory, cameras, options) if cameras else _find_project_files(directory, options)
    frames, skipped_frames, scales = [], {}, {1.0}
    for stem in _list_stems(files.cameras):
        source, image = files.cameras / f"{stem}{CAMERA_SUFFIX}", files.images.get(stem)
        name = image.name if image else stem
        if image is None and options.images:
            skipped_frames[name] = NO_IMAGE_REASON
            continue
        with add_path_context(source):
            pose, intrinsics = _parse_camera_file(source)
            if is_invalid_pose(pose):
                skipped_frames[name] = NO_POSE_REASON
                continue
            lens = _make_lens(intrinsics, _read_image_size(image, intrinsics))
            scales.add(lens.fx / intrinsics[0, 0] if lens.fx else 1)
        frames.append(
            Frame(
                name,
                source,
                pose,
                lens,
                image,
                region=files.region,
                depth=files.depth.get(stem),
                depth_scale=options.depth_scale or 1.0,
                mask=files.masks.get(stem),
            )
        )
    if rescaled := sorted(scales - {1}):
        logger.warning("%s: the intrinsics are multiplied by %g, to fit the images", files.cameras, rescaled[0])
    return FrameListing(frames, skipped_frames)


def _read_image_size(image: Path | None, intrinsics: np.ndarray) -> ImageSize:
    """Return the image's size or, if it is missing or corrupt, the size that centres the principal point."""
    if image is not None:
        with suppress(ValueError, OSError):  # loading reports it
            return read_image_size(image)
    return round(2 * intrinsics[1, 2]), round(2 * intrinsics[0, 2])


def _list_stems(cameras: Path) -> list[str]:
    return sorted(path.name.removesuffix(CAMERA_SUFFIX) for path in cameras.glob(f"[!.]*{CAMERA_SUFFIX}"))


def _find_project_files(cameras: Path, options: ReadOptions) -> _CaptureFiles:
    project = cameras.absolute().parent if cameras.absolute().name.startswith("cam") else cameras
    stems, search = _list_stems(cameras), ImageSearch(cameras, project, [project], options.image_folder)
    if (matches := search.find_images(stems)) is None:
        if options.images:
            raise search.make_error(stems)
        return _CaptureFiles(cameras, {}, {}, {})
    warn_unlisted_images(cameras, search.directories, matches.files.values())
    depth_directory = project / "rendered_depth_maps"
    depth = {stem: depth_directory / f"{stem}.pfm" for stem in stems} if depth_directory.is_dir() else {}
    if ignored := [
        directory
        for directory in search.directories.list_subdirectories(project)
        if "depth" in directory.name.lower() and directory != depth_directory
    ]:
        logger.warning("%s: the depth is skipped; only %s is treated as ground truth", ignored[0], depth_directory.name)
    return _CaptureFiles(
        cameras, matches.files, depth, find_unlisted_masks(cameras, search.directories, matches, project)
    )


def _find_dtu_cameras(scan: Path) -> Path | None:
    """Return the camera directory common to all scans in Rectified/: cropped for scanN_train, full-size for scanN."""
    scan = scan.absolute()
    cameras = scan.parent.parent / "Cameras" / ("train" if scan.name.endswith("_train") else "")
    return cameras if any(cameras.glob(f"*{CAMERA_SUFFIX}")) else None


def _find_dtu_files(scan: Path, cameras: Path, options: ReadOptions) -> _CaptureFiles:
    """Find the files of a DTU `scan`, selecting one of its lighting conditions."""
    directory, scan = options.image_folder or scan, scan.absolute()
    matches = [
        match for name in DirectoryCache().list_images(directory) if (match := DTU_IMAGE_PATTERN.fullmatch(name))
    ]
    if not matches:
        raise NoImagesError(f"{directory}: there are no images such as rect_001_{DTU_LIGHTING}_r5000.png")
    lightings = sorted({match[2] for match in matches})
    lighting = DTU_LIGHTING if DTU_LIGHTING in lightings else lightings[0]
    if len(lightings) > 1:
        logger.warning("%s: reading lighting %s of %s", directory, lighting, ", ".join(lightings))
    views = {int(match[1]) - 1: directory / match[0] for match in matches if match[2] == lighting}
    scan_names = (scan.name.removesuffix("_train"), scan.name)  # the first has the full resolution
    candidates = (
        scan.parent.parent / name / scan_name for scan_name in scan_names for name in ("Depths", "Depths_raw")
    )
    depth_directory = next((candidate for candidate in candidates if candidate.is_dir()), None)
    depth = {f"{view:08d}": depth_directory / f"depth_map_{view:04d}.pfm" for view in views} if depth_directory else {}
    images = {f"{view:08d}": image for view, image in views.items()}
    return _CaptureFiles(cameras, images, depth, {}, DTU_TRAINING_REGION if scan.name.endswith("_train") else None)


def _parse_camera_file(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the camera-to-world pose [4,4] and the intrinsics [3,3]. The trailing depth range is ignored."""
    tokens = path.read_text("utf-8-sig").lower().split()
    if len(tokens) < 27 or (tokens[0], tokens[17]) != ("extrinsic", "intrinsic"):
        raise ValueError(f"expected {CAMERA_FILE_LAYOUT}; is the file truncated?")
    extrinsics, intrinsics = np.array(tokens[1:17], float).reshape(4, 4), np.array(tokens[18:27], float).reshape(3, 3)
    if is_invalid_pose(extrinsics):
        return extrinsics, intrinsics
    if not np.isfinite(intrinsics).all() or intrinsics[2].tolist() != [0, 0, 1]:
        raise ValueError("the intrinsics must be finite, with the last row (0, 0, 1)")
    return np.linalg.inv(extrinsics), intrinsics


def _make_lens(intrinsics: np.ndarray, size: ImageSize) -> Lens:
    """Return the lens for `size`. The file has no size, and often stores intrinsics downscaled by a power of two."""
    (fx, skew, cx), (_, fy, cy), _ = intrinsics.tolist()
    implied_scale = infer_calibration_scale(cx, cy, size)
    scale = 2.0 ** round(math.log2(implied_scale))
    if abs(implied_scale / scale - 1) > 0.1 or is_rotated(cx, cy, size):
        raise ValueError(
            f"the principal point ({cx:g}, {cy:g}) is far from the centre of the image, which is {size[1]}x{size[0]}; "
            "was it resized, cropped or rotated without updating the intrinsics?"
        )
    lens = Lens(size, fx / scale, fy / scale, cx / scale, cy / scale, skew / scale)
    check_field_of_view(lens)
    return lens
