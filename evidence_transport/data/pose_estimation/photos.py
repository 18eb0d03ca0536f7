"""Upright, size-limited copies of photos, with the focal length from their EXIF metadata."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pillow_heif
import torch
from PIL import Image, ImageOps
from PIL.ExifTags import IFD, Base

from ..frames import ImageSize
from ..image_io import open_with_pillow
from ..loading import MAX_THREADS
from ..validation import check_file_pixel_count

LOSSY_SUFFIXES = (".jpg", ".jpeg", ".heic", ".heif")  # copied as JPEG; all others as PNG
SAVE_OPTIONS: dict[str, dict[str, Any]] = {"JPEG": {"quality": 97, "subsampling": 0}, "PNG": {"compress_level": 1}}
FULL_FRAME_DIAGONAL = math.hypot(36, 24)  # millimetres
MILLIMETERS_PER_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}  # keyed by FocalPlaneResolutionUnit
FOCAL_RATIO_RANGE = 0.2, 50  # focal length over image diagonal; EXIF values outside it are placeholders

ProgressCallback = Callable[[str, int, int], None]  # label, completed, total


class CameraKey(NamedTuple):
    """Images with equal keys share one calibration."""

    size: ImageSize
    focal_length: float | None = None  # in pixels, if the metadata determines it
    lens: str = ""  # the device and its focal length in millimetres


class PreparedImage(NamedTuple):
    name: str  # the file name in the result
    path: Path  # has an ASCII name without spaces, as COLMAP's pair list requires
    camera: CameraKey


def prepare_photos(
    paths: Sequence[Path], directory: Path, max_side: int, progress: ProgressCallback
) -> tuple[list[PreparedImage], dict[str, str]]:
    """Write upright copies of `paths` to `directory`. Return them, and the error for each unreadable file by name."""
    pillow_heif.register_heif_opener()

    def prepare_photo(index: int) -> PreparedImage | str:
        name = _get_display_name(paths[index])
        try:
            image, exif = _read_upright_photo(paths[index], max_side)
        except (ValueError, OSError, SyntaxError, EOFError, RuntimeError) as error:
            return "unreadable: " + " ".join(str(error).removeprefix(f"{paths[index]}: ").split())
        suffix = paths[index].suffix.lower()
        if suffix not in (".jpg", ".jpeg", ".png"):
            name += ".jpg" if suffix in LOSSY_SUFFIXES else ".png"
        lens = " ".join(str(exif.get(tag)) for tag in (Base.Make, Base.Model, Base.FocalLength))
        camera = CameraKey((image.height, image.width), compute_focal_length(exif, image.size), lens)
        return save_image(image, name, directory / f"{index:06d}", camera)

    images, errors = [], {}
    pool = ThreadPoolExecutor(min(MAX_THREADS, torch.get_num_threads()))
    try:
        for index, result in enumerate(pool.map(prepare_photo, range(len(paths)))):
            progress("Reading the photos", index + 1, len(paths))
            if isinstance(result, str):
                errors[_get_display_name(paths[index])] = result
            else:
                images.append(result)
    finally:
        pool.shutdown(cancel_futures=True)
    return images, errors


def save_image(image: Image.Image, name: str, path: Path, camera: CameraKey) -> PreparedImage:
    """Write the pixels of `image`, without metadata such as the location, in the format that `name` implies."""
    file_format = "PNG" if name.lower().endswith(".png") else "JPEG"
    path = path.with_suffix(f".{file_format.lower()}")
    Image.fromarray(np.asarray(image if file_format == "PNG" else image.convert("RGB"))).save(
        path, file_format, **SAVE_OPTIONS[file_format]
    )
    return PreparedImage(name, path, camera)


def fit_max_side(width: float, height: float, max_side: int) -> tuple[int, int]:
    """Return (width, height), scaled down uniformly if the longer side exceeds `max_side`."""
    scale = min(max_side / max(width, height), 1)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def compute_focal_length(exif: Mapping[int, Any], size: tuple[int, int]) -> float | None:
    """Return the focal length in pixels for the photo resized to `size`, or None if `exif` does not determine it."""
    with suppress(KeyError, TypeError, ValueError, ZeroDivisionError):
        if exif.get(Base.FocalLengthIn35mmFilm):
            ratio = float(exif[Base.FocalLengthIn35mmFilm]) / FULL_FRAME_DIAGONAL
        else:
            unit = MILLIMETERS_PER_UNIT[exif.get(Base.FocalPlaneResolutionUnit, 2)]
            focal_pixels = float(exif[Base.FocalLength]) * float(exif[Base.FocalPlaneXResolution]) / unit
            ratio = focal_pixels / math.hypot(exif[Base.ExifImageWidth], exif[Base.ExifImageHeight])
        if FOCAL_RATIO_RANGE[0] < ratio < FOCAL_RATIO_RANGE[1]:
            return ratio * math.hypot(*size)
    return None


def _get_display_name(path: Path) -> str:
    """Return the file name, with bytes that are not UTF-8 percent-escaped, since COLMAP stores names as UTF-8."""
    return os.fsencode(path.name).decode(errors="backslashreplace").replace("\\", "%")


def _read_upright_photo(path: Path, max_side: int) -> tuple[Image.Image, dict[int, Any]]:
    with open_with_pillow(path) as stored:
        check_file_pixel_count(path, stored.size[::-1])
        exif, size = {**stored.getexif(), **stored.getexif().get_ifd(IFD.Exif)}, fit_max_side(*stored.size, max_side)
        extent = stored.draft(None, size) if stored.format in ("JPEG", "MPO") else None  # decodes at a reduced size
        stored.load()
        image: Image.Image = stored
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
        if stored.format == "TIFF":  # Pillow applies its orientation on loading
            size = fit_max_side(*image.size, max_side)
        return ImageOps.exif_transpose(image.resize(size, Image.Resampling.LANCZOS, extent and extent[1])), exif
