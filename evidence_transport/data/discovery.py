"""Format detection, and the entry points that open and load a capture."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..extras import require_cli_extra
from .capture import Capture, ViewSpec
from .formats import scannetpp
from .frames import FrameListing, ImageSize, ReadOptions, filter_valid_frames
from .index import CaptureIndex
from .validation import NoImagesError, format_name_list

# Reader modules in `formats`, in priority order. Each defines `find_sources(path) -> list[Path]` (camera sources,
# preferred first), `read_listing(source, options) -> FrameListing` and the supported `OPTIONS`. The first source whose
# images exist is read.
FORMATS = ("transforms", "hypersim", "tum", "colmap", "llff", "mvsnet", "idr", "nsvf", "scannet")
FORMAT_DESCRIPTION = (
    "a transforms.json, a COLMAP model, a poses_bounds.npy, a cameras.npz, MVSNet's cams, an NSVF, ScanNet or Hypersim "
    "scene or a TUM RGB-D sequence. For photos or a video without poses, the reconstruct command estimates them"
)

logger = logging.getLogger(__name__)


class _Source(NamedTuple):
    format: str
    path: Path
    alternatives: Sequence[Path]  # lower-priority sources in the same format


@require_cli_extra()
def open_capture(
    path: str | PathLike[str],
    *,
    camera: str | int | None = None,
    intrinsics: Sequence[float] | None = None,
    depth_scale: float | None = None,
    image_folder: str | PathLike[str] | None = None,
    images: bool = True,
) -> CaptureIndex:
    """Read the cameras and view names of a capture without decoding its images.

    Args:
        path: the capture's directory, or the file or directory that stores its cameras.
        camera: for Hypersim, the trajectory, such as "cam_01" or 1. The default is the first that has images.
        intrinsics: for TUM RGB-D, (fx, fy, cx, cy) with pixel centres at integers, for the image size or for 640x480.
        depth_scale: for transforms.json, ScanNet, ScanNet++, MVSNet and TUM RGB-D, world units per stored unit.
        image_folder: the only directory to search for images. It may be relative to the capture's directory.
        images: if False, also include the frames that have no image, after the others, as cameras for rendering.

    Returns:
        A `CaptureIndex`, whose `load` method decodes selected views.

    Raises:
        FileNotFoundError: if `path`, `image_folder` or a required file does not exist.
        ValueError: if `path` is not exactly one valid capture, or an option is invalid for its format.

    Examples:
        >>> index = open_capture("garden", image_folder="images_4")  # doctest: +SKIP
        >>> capture = index.load("0-5", width=160)  # doctest: +SKIP
    """
    from .image_sizes import correct_intrinsics_scale

    path = Path(path).expanduser()
    if not path.exists():
        raise FileNotFoundError(f"{path}: no such file or directory")
    if depth_scale is not None and not 0 < depth_scale < math.inf:
        raise ValueError(f"depth_scale must be positive, not {depth_scale}")
    directory = None if image_folder is None else resolve_image_directory(path, Path(image_folder).expanduser())
    source, listing = _read_first_source(path, ReadOptions(camera, intrinsics, depth_scale, directory, images))
    alternatives = [alternative.relative_to(path) for alternative in source.alternatives]
    # distorted/ contains the same views before undistortion.
    if alternatives := [entry for entry in alternatives if entry.parts[0] != "distorted"]:
        logger.warning(
            "%s: reading %s and ignoring %s", path, source.path.relative_to(path), format_name_list(alternatives)
        )
    listing = scannetpp.add_split_and_depth(source.path, filter_valid_frames(source.path, listing, images), depth_scale)
    if source.format != "hypersim":  # its calibration is independent of the image size, and may be shifted
        listing = replace(listing, frames=correct_intrinsics_scale(source.path, listing.frames))
    return CaptureIndex(path, source.format, listing)


def load_capture(
    path: str | PathLike[str],
    *,
    width: int | None = None,
    size: ImageSize | None = None,
    views: ViewSpec | None = None,
    context: ViewSpec | None = None,
    dtype: torch.dtype = torch.float32,
    depth: bool = True,
    **options: Any,
) -> Capture:
    """Load the undistorted views of a capture, with poses in the file's world frame.

    Args:
        path: as in `open_capture`.
        width: the output width in pixels; the aspect ratio is preserved.
        size: the output size (h, w). Without `width` or `size`, it is the most common stored size.
        views: indices into the sorted names, names, or ranges such as "0-40:2". The default is all views.
        context: the views that determine the exposure of linear images and select the sparse points, so that held-out
            views affect neither. The default is `views`.
        dtype: `torch.float32` or `torch.uint8`, for the images and alphas; uint8 uses a quarter of the memory.
        depth: if False, do not read depth or normals.
        **options: passed to `open_capture`.

    Returns:
        A CPU `Capture` with images [1,V,3,h,w], in the order of `views`.

    Raises:
        FileNotFoundError: if `path` or a required file does not exist.
        ValueError: if a file or an argument is invalid, or the request exceeds a size limit.

    Examples:
        >>> capture = load_capture("garden", width=160, views="0-40:2")  # doctest: +SKIP
    """
    return open_capture(path, **options).load(views, width=width, size=size, context=context, dtype=dtype, depth=depth)


def is_capture(path: Path) -> bool:
    """Return whether a reader detects exactly one capture at `path`. Its contents are not validated."""
    try:
        return any(_find_sources(path))
    except (ValueError, PermissionError):
        return False


def contains_capture(path: Path) -> bool:
    """Return whether `open_capture` finds cameras in the directory `path`, valid or not."""
    from .file_search import DirectoryCache

    return any(_find_sources(path)) or any(map(is_capture, DirectoryCache().list_subdirectories(path)))


def check_raw_export(path: Path) -> None:
    """Raise an error that names the converter if `path` is a raw Polycam or Record3D export."""
    is_polycam = any((path / "keyframes" / name).is_dir() for name in ("cameras", "corrected_cameras"))
    is_record3d = (path / "metadata.json").is_file() and (path / "rgb").is_dir()
    is_r3d = path.suffix.lower() == ".r3d" or ((path / "metadata").is_file() and (path / "rgbd").is_dir())
    if is_polycam or is_record3d or is_r3d:
        application = "Polycam" if is_polycam else "Record3D"
        preparation = 'export it as "EXR + JPG sequence", then ' if is_r3d else ""
        raise ValueError(
            f"{path}: a raw {application} export is not read; {preparation}convert it with nerfstudio's "
            f"`ns-process-data {application.lower()} --data EXPORT --output-dir CAPTURE`"
        )


def _import_reader(name: str) -> Any:
    return import_module(f"{__package__}.formats.{name}")


def resolve_image_directory(capture_path: Path, directory: Path) -> Path:
    capture_relative = (capture_path if capture_path.is_dir() else capture_path.parent) / directory
    candidates = [candidate for candidate in (capture_relative, directory) if candidate.is_dir()]
    if not candidates:
        raise FileNotFoundError(f"{directory}: no such image directory")
    if not candidates[0].samefile(candidates[-1]):
        raise ValueError(
            f"{directory}: image_folder is ambiguous between {capture_relative} and {directory.resolve()}; "
            "pass an absolute path"
        )
    return candidates[0]


def _find_sources(path: Path) -> Iterator[_Source]:
    """Yield each camera source at `path`. ScanNet++ stores them in dslr/, with transforms.json in nerfstudio/."""
    is_scannetpp = any((path / "dslr" / name).is_dir() for name in ("colmap", "nerfstudio"))
    directory = path / "dslr" if is_scannetpp else path
    iphone_paths = [path / "iphone"] if is_scannetpp and (path / "iphone").is_dir() else []
    locations = [("transforms", path)] if is_scannetpp else []
    for name, location in [
        *locations,
        *((name, directory) for name in FORMATS),
        ("transforms", directory / "nerfstudio"),
    ]:
        paths = _import_reader(name).find_sources(location)
        if paths and name == "colmap":
            _check_single_project(directory, _import_reader(name).find_project_directory(paths[0].parent))
        yield from (_Source(name, source, paths[index + 1 :] + iphone_paths) for index, source in enumerate(paths))


def _check_single_project(path: Path, project: Path) -> None:
    """Raise if a directory between `path` and the nested `project` has a sibling that is also a capture."""
    from .file_search import DirectoryCache, find_image_directories

    directories = DirectoryCache()
    if find_image_directories(directories, path) or (
        directories.list_images(path) and not find_image_directories(directories, project)
    ):
        return
    while path in project.parents and not find_image_directories(directories, project.parent):
        siblings = (directory for directory in directories.list_subdirectories(project.parent) if directory != project)
        if other := next(filter(is_capture, siblings), None):
            raise _make_ambiguity_error(path, project, other)
        project = project.parent


def _make_ambiguity_error(path: Path, *captures: Path) -> ValueError:
    names = " and ".join(sorted(str(capture.relative_to(path)) for capture in captures))
    return ValueError(f"{path}: contains several captures, such as {names}; pass the path of one")


def _read_first_source(path: Path, options: ReadOptions) -> tuple[_Source, FrameListing]:
    """Read the first source whose images exist. `images=False` selects the same source, and so the same world frame."""
    sources = _find_sources(path)
    if (first := next(sources, None)) is None:
        sources = _find_sources(_find_nested_capture(path))
        first = next(sources)
    result = _read_source(path, first, options)
    if not _has_images(result):
        with suppress(ValueError, OSError):
            for source in sources:
                if isinstance(other := _read_source(path, source, options), FrameListing) and _has_images(other):
                    logger.warning("%s: its images are not found; reading %s instead", first.path, source.path)
                    return source, other
    if isinstance(result, NoImagesError):
        raise result
    return first, result


def _has_images(result: FrameListing | NoImagesError) -> bool:
    return isinstance(result, FrameListing) and any(frame.image for frame in result.frames)


def _find_nested_capture(path: Path) -> Path:
    """Return the only capture among the subdirectories of `path`, as after extracting an archive."""
    from .file_search import DirectoryCache

    captures = list(islice(filter(is_capture, DirectoryCache().list_subdirectories(path)), 2))
    if len(captures) > 1:
        raise _make_ambiguity_error(path, *captures)
    if not captures:
        check_raw_export(path)
        cause = "the directory is empty" if path.is_dir() and not any(path.iterdir()) else "not a capture"
        raise ValueError(f"{path}: {cause}; expected {FORMAT_DESCRIPTION}")
    return captures[0]


def _read_source(path: Path, source: _Source, options: ReadOptions) -> FrameListing | NoImagesError:
    reader = _import_reader(source.format)
    accepted = ["images", *reader.OPTIONS, *(["depth_scale"] if scannetpp.find_iphone_directory(source.path) else [])]
    for option, value in vars(options).items():
        if value is not None and option not in accepted:
            raise ValueError(f"{path}: the option {option!r} does not apply to the {source.format} format")
    try:
        return reader.read_listing(source.path, options)
    except NoImagesError as error:
        return error
