"""Reader for the cameras.npz of IDR, NeuS and VolSDF, whose projections correspond to the images in name order."""

import re
import zlib
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
from scipy.linalg import rq

from ..file_search import DirectoryCache, find_image_directories
from ..frames import NO_POSE_REASON, Frame, FrameListing, ReadOptions, is_invalid_pose
from ..image_sizes import make_matrix_lens
from ..validation import NoImagesError, add_path_context

OPTIONS = ("image_folder",)
CAMERA_FILES = ("cameras.npz", "cameras_sphere.npz")  # the second is NeuS's name


def find_sources(path: Path) -> list[Path]:
    if path.is_file():
        return [path] if path.match("cameras*.npz") else []
    return [path / name for name in CAMERA_FILES if (path / name).is_file()][:1]


def read_listing(source: Path, options: ReadOptions) -> FrameListing:
    """Decompose each world_mat_N = K [R | t]. scale_mat_N, which normalizes the world frame, is not applied."""
    projections, directories = _read_projections(source), DirectoryCache()
    candidates = [options.image_folder] if options.image_folder else find_image_directories(directories, source.parent)
    directory = next(filter(directories.list_images, candidates), options.image_folder or source.parent / "image")
    images, masks = (_list_sorted_images(directories, entry) for entry in (directory, source.parent / "mask"))
    if len(images) != len(projections) and options.images:
        raise NoImagesError(
            f"{source}: there are {len(projections)} cameras but {len(images)} images in {directory}, and they are "
            "paired by order"
        )
    if options.images and len(masks) not in (0, len(images)):
        raise ValueError(f"{masks[0].parent}: {len(masks)} masks cannot be paired by order with {len(images)} images")
    frames, skipped_frames = [], {}
    for index, projection in enumerate(projections):
        image, mask = (files[index] if len(files) == len(projections) else None for files in (images, masks))
        name = image.name if image else f"{index:06d}"
        if is_invalid_pose(projection):
            skipped_frames[name] = NO_POSE_REASON
            continue
        with add_path_context(source, location=f"world_mat_{index}"):
            intrinsics, pose = _decompose_projection(projection)
            frames.append(Frame(name, source, pose, make_matrix_lens(intrinsics, image, 0.5), image, mask=mask))
    return FrameListing(frames, skipped_frames)


def _list_sorted_images(directories: DirectoryCache, directory: Path) -> list[Path]:
    """Return the images in name order, with numbers compared by value so that 2.png precedes 10.png."""
    names = directories.list_images(directory)
    return [directory / name for name in sorted(names, key=lambda n: re.sub(r"\d+", lambda m: m[0].zfill(20), n))]


def _read_projections(source: Path) -> list[np.ndarray]:
    with add_path_context(source, BadZipFile, EOFError, zlib.error), source.open("rb") as file:
        archive = np.lib.npyio.NpzFile(file)
        camera_count = sum(re.fullmatch(r"world_mat_\d+", key) is not None for key in archive)
        projections = []
        for key in (f"world_mat_{index}" for index in range(max(camera_count, 1))):
            if key not in archive or archive[key].shape not in ((3, 4), (4, 4)):
                raise ValueError(f"{key} must be present, as a 3x4 or 4x4 projection matrix")
            projections.append(archive[key][:3].astype(np.float64))
        return projections


def _decompose_projection(projection: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the intrinsics [3,3] and the camera-to-world pose [4,4] of `projection` [3,4], which has any scale."""
    pose, matrix, translation = np.eye(4), projection[:, :3], projection[:, 3]
    pose[:3, 3] = -np.linalg.solve(matrix, translation)
    determinant = np.linalg.det(matrix)
    intrinsics, rotation = rq(matrix * np.sign(determinant))
    signs = np.sign(np.diag(intrinsics))
    pose[:3, :3] = rotation.T * signs
    return intrinsics * signs / abs(intrinsics[2, 2]), pose
