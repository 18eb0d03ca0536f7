"""A directory with one camera-to-world matrix per image, in OpenCV axes, as NSVF and ScanNet store poses."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from ..file_search import ImageSearch, find_unlisted_masks, warn_unlisted_images
from ..frames import Frame, ReadOptions
from ..image_io import read_first_image_size
from ..image_sizes import make_matrix_lens
from ..validation import add_path_context, read_matrix

POSE_GLOB = "[!.]*.txt"


def has_pose_files(directory: Path) -> bool:
    return any(directory.glob(POSE_GLOB))


def read_pose_directory(
    directory: Path, intrinsics_path: Path, intrinsics: np.ndarray, center_offset: float, options: ReadOptions
) -> list[Frame]:
    """Pair each pose file with the image of the same stem. The other arguments are those of `make_matrix_lens`."""
    files, project = sorted(directory.glob(POSE_GLOB)), directory.parent
    stems, search = [file.stem for file in files], ImageSearch(directory, project, [project], options.image_folder)
    images: dict[str, Path] = {}
    masks: dict[str, Path] = {}
    first_image = None
    if matches := search.find_images(stems):
        images, masks = matches.files, find_unlisted_masks(directory, search.directories, matches, project)
        warn_unlisted_images(directory, search.directories, images.values())
        with suppress(ValueError, OSError):  # loading reports it
            first_image = read_first_image_size(images.values())[0]
    elif options.images:
        raise search.make_error(stems)
    with add_path_context(intrinsics_path):
        lens = make_matrix_lens(intrinsics, first_image, center_offset)
    return [
        Frame(
            images[stem].name if stem in images else stem,
            file,
            read_matrix(file, 4),
            lens,
            images.get(stem),
            mask=masks.get(stem),
        )
        for stem, file in zip(stems, files, strict=True)
    ]
