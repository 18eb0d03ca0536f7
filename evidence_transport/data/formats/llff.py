"""Reader for LLFF's poses_bounds.npy, whose rows correspond to the images in sorted name order."""

import logging
from pathlib import Path

import numpy as np

from ..file_search import DirectoryCache, ImageMatches, find_image_directories, find_unlisted_masks
from ..frames import NO_POSE_REASON, Frame, FrameListing, Lens, ReadOptions, check_field_of_view, is_invalid_pose
from ..image_io import open_array
from ..validation import NoImagesError, add_path_context

OPTIONS = ("image_folder",)
POSES_FILE = "poses_bounds.npy"

logger = logging.getLogger(__name__)


def find_sources(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.match("poses_bounds*.npy") else []
    return [path / POSES_FILE] if (path / POSES_FILE).is_file() else []


def read_listing(source: Path, options: ReadOptions) -> FrameListing:
    """Parse each row as a 3x5 matrix (down, right, backward, position, (height, width, focal)) and two depth bounds."""
    with open_array(source) as array:
        if array.shape[1:] != (17,) or len(array) == 0:
            raise ValueError(f"expected an array of shape [N,17], not {list(array.shape)}")
        rows = np.array(array[:, :15], np.float64).reshape(-1, 3, 5)
    poses = np.tile(np.eye(4), (len(rows), 1, 1))
    poses[:, :3] = rows[..., [1, 0, 2, 3]] * (1, 1, -1, 1)

    directories = DirectoryCache()
    matches = _find_images(source, len(rows), directories, options)
    files = matches.files if matches else {}
    masks = find_unlisted_masks(source, directories, matches, source.parent) if matches else {}
    frames, skipped_frames = [], {}
    for name, pose, row in zip(files or [f"{i:05d}" for i in range(len(rows))], poses, rows, strict=True):
        if is_invalid_pose(pose):
            skipped_frames[name] = NO_POSE_REASON
            continue
        with add_path_context(source, OverflowError, location=f"the row of {name}"):
            height, width, focal = row[:, 4].tolist()
            lens = Lens((round(height), round(width)), focal, focal, width / 2, height / 2)
            check_field_of_view(lens)
        frames.append(Frame(name, source, pose, lens, files.get(name), mask=masks.get(name)))
    return FrameListing(frames, skipped_frames)


def _find_images(
    source: Path, pose_count: int, directories: DirectoryCache, options: ReadOptions
) -> ImageMatches | None:
    """Return the first directory with exactly `pose_count` images. Any other count makes the pairing ambiguous."""
    candidates = [options.image_folder] if options.image_folder else find_image_directories(directories, source.parent)
    names_by_directory = {directory: names for directory in candidates if (names := directories.list_images(directory))}
    for directory, names in names_by_directory.items():
        if len(names) == pose_count:
            if directory.name != "images" and not options.image_folder:
                logger.warning("%s: reading the images from %s", source, directory)
            return ImageMatches(directory, {name: directory / name for name in names})
    if not options.images:
        return None
    if names_by_directory:
        directory, names = next(iter(names_by_directory.items()))
        raise NoImagesError(
            f"{source}: there are {pose_count} poses but {len(names)} images in {directory.name}, and they are "
            "paired by order; keep exactly the images that COLMAP registered"
        )
    location = options.image_folder or "images/ or a similar directory; pass image_folder (--image-folder)"
    raise NoImagesError(f"{source}: there are no images in {location}")
