"""Detection of photos and videos that have no camera poses."""

from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ..discovery import check_raw_export, contains_capture, resolve_image_directory
from ..file_search import IMAGE_SUFFIXES, DirectoryCache, find_image_directories
from ..image_io import UNSUPPORTED_SUFFIXES

HEIF_SUFFIXES = (".heic", ".heif")
PHOTO_SUFFIXES = IMAGE_SUFFIXES + HEIF_SUFFIXES
VIDEO_SUFFIXES = (".mp4", ".mov", ".m4v", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".3gp", ".mpg")
MIN_IMAGES, MAX_PHOTOS = 3, 1000
MAX_DIRECTORY_DEPTH = 3  # as in export/DCIM/100APPLE


class UnposedInput(NamedTuple):
    files: list[Path]  # the photos in name order, or one video
    is_video: bool


def find_unposed_input(path: Path, image_directory: Path | None = None) -> UnposedInput | None:
    """Return the photos or the video at `path`, or None if it is a capture or has neither.

    Raises:
        ValueError: if there are too few or too many photos, several videos, or only files that need conversion.
    """
    if path.is_file() and path.suffix.lower() in VIDEO_SUFFIXES:
        return UnposedInput([path], is_video=True)
    if path.is_file() and path.suffix.lower() in PHOTO_SUFFIXES:
        raise ValueError(f"{path}: is a single photo; pass a directory of at least {MIN_IMAGES} photos")
    if not path.is_dir() or contains_capture(path):
        return None
    check_raw_export(path)
    directory = (
        _find_photo_directory(path) if image_directory is None else resolve_image_directory(path, image_directory)
    )
    photos, videos = _list_photos(directory), _list_files(directory, VIDEO_SUFFIXES)
    if len(photos) > MAX_PHOTOS:
        raise ValueError(f"{directory}: {len(photos):,} photos without poses are over the limit of {MAX_PHOTOS:,}")
    if len(photos) >= MIN_IMAGES:
        return UnposedInput(photos, is_video=False)
    if len(videos) > 1:
        raise ValueError(f"{directory}: contains {len(videos)} videos, such as {videos[0].name}; pass the path of one")
    if videos:
        return UnposedInput(videos, is_video=True)
    if photos:
        raise ValueError(f"{directory}: pose estimation needs at least {MIN_IMAGES} photos, not {len(photos)}")
    if unsupported := [file for file in _list_files(directory, UNSUPPORTED_SUFFIXES) if file.suffix != ".npz"]:
        raise ValueError(f"{unsupported[0]}: {unsupported[0].suffix} files are unsupported; convert the photos to JPEG")
    return None


def _find_photo_directory(path: Path) -> Path:
    """Return `path` or its conventional image directory, whichever has more photos, or else its only subdirectory."""
    directories = DirectoryCache()
    for _ in range(MAX_DIRECTORY_DEPTH):
        conventional = islice(filter(_list_photos, find_image_directories(directories, path)), 1)
        directory = max([path, *conventional], key=lambda candidate: len(_list_photos(candidate)))
        subdirectories = directories.list_subdirectories(path)
        if _list_files(directory, PHOTO_SUFFIXES + VIDEO_SUFFIXES) or len(subdirectories) != 1:
            return directory
        path = subdirectories[0]
    return path


def _list_photos(directory: Path) -> list[Path]:
    """Return the photos in `directory`, without those that have a converted copy: a.jpg of a.heic, a.tif.png."""
    files = _list_files(directory, PHOTO_SUFFIXES)
    converted = {file.stem.lower() for file in files if file.suffix.lower() not in HEIF_SUFFIXES}
    return [
        file
        for file in files
        if file.name.lower() not in converted
        and not (file.suffix.lower() in HEIF_SUFFIXES and file.stem.lower() in converted)
    ]


def _list_files(directory: Path, suffixes: tuple[str, ...]) -> list[Path]:
    return sorted(file for file in directory.glob("[!.]*") if file.suffix.lower() in suffixes and file.is_file())
