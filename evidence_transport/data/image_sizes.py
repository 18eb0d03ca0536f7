"""Adaptation of a calibration to image files of another size, and detection of incorrectly scaled intrinsics."""

import logging
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from .frames import (
    MAX_CENTER_OFFSET_RATIO,
    Frame,
    ImageRegion,
    ImageSize,
    Lens,
    check_field_of_view,
    compute_aspect_error,
    find_crop_offset,
    has_same_aspect,
    infer_calibration_scale,
    is_rotated,
    is_similar_size,
    is_uniform_resize,
)
from .image_io import read_image_size

MAX_STRETCH = 1.1  # rounding the sides to a network's patch size changes the aspect ratio by less; 4:3 to 3:2 by more
MIN_CONFIRMED_STRETCH = 1.02  # below this, calibration noise in fx / fy is indistinguishable from a stretch
SQUARE_PIXEL_TOLERANCE = 0.005  # of fx / fy
MIN_SCALE_ERROR = 1.08  # real principal points lie within this ratio of the image centre on at least one axis
CENTER_TOLERANCE = 0.06  # of 2 * cx / width and 2 * cy / height, for a principal point that counts as centred

logger = logging.getLogger(__name__)


def fit_frame_to_image(frame: Frame, size: ImageSize) -> tuple[Frame, str | None]:
    """Return the frame with a lens for an image file of `size`, and a warning if the sizes are ambiguous.

    Raises:
        ValueError: if the aspect ratios differ too much to assume either a crop or a resize.
    """
    lens, calibrated = frame.lens, frame.lens.size
    if size == calibrated:
        return frame, None
    mismatch = f"{size[1]}x{size[0]} but its camera is calibrated for {calibrated[1]}x{calibrated[0]}"
    hint = f"specify the size {size[1]}x{size[0]} and the intrinsics for it"

    def format_warning(assumption: str) -> str:
        return f"an image is {mismatch}; a crop and a resize are both possible. {assumption}; otherwise {hint}"

    aspect_error, resized = compute_aspect_error(size, calibrated), lens.resize(size)
    stretched = replace(frame, lens=resized, region=frame.region or ImageRegion(calibrated, (0, 0), calibrated))
    if aspect_error > MIN_CONFIRMED_STRETCH and abs(resized.fx / resized.fy - 1) < SQUARE_PIXEL_TOLERANCE:
        return stretched, None
    if (offset := find_crop_offset(size, calibrated)) is not None:
        cropped = replace(lens, size=size, cx=lens.cx - offset[1], cy=lens.cy - offset[0])
        assumption = f"It is read as cropped or padded around its {'centre' if any(offset) else 'top-left corner'}"
        return replace(frame, lens=cropped, region=ImageRegion(calibrated, offset, size)), format_warning(assumption)
    if is_uniform_resize(size, calibrated):
        return frame, format_warning("It is read as resized") if is_similar_size(size, calibrated) else None
    is_transposed = has_same_aspect(size[::-1], calibrated) and not has_same_aspect(size, calibrated)
    if aspect_error > MAX_STRETCH or is_transposed:
        raise ValueError(f"the image is {mismatch}; was it cropped or rotated? If it was cropped or stretched, {hint}")
    return stretched, format_warning("It is read as resized, with one scale for each axis")


def make_matrix_lens(intrinsics: np.ndarray, image: Path | None, center_offset: float) -> Lens:
    """Return the lens of `intrinsics` [3,3], which state no size, for the size of the file `image`.

    `center_offset` is added to the principal point: 0.5 if the format has pixel centres at integers. If `image` is
    missing or corrupt, the size is the one that centres the principal point.
    """
    (fx, skew, cx), (_, fy, cy), last_row = intrinsics.tolist()
    if not np.isfinite(intrinsics).all() or not np.allclose(last_row, (0, 0, 1)):
        raise ValueError("the intrinsics must be finite, with the last row (0, 0, 1)")
    cx, cy = cx + center_offset, cy + center_offset
    size = round(2 * cy), round(2 * cx)
    if image is not None:
        with suppress(ValueError, OSError):  # loading reports it
            size = read_image_size(image)
    if is_rotated(cx, cy, size):
        raise ValueError(f"the principal point ({cx:g}, {cy:g}) implies that the {size[1]}x{size[0]} image was rotated")
    lens = Lens(size, fx, fy, cx, cy, skew)
    check_field_of_view(lens)
    return lens


def correct_intrinsics_scale(source: Path, frames: Sequence[Frame]) -> list[Frame]:
    """Correct intrinsics whose principal point implies a size other than the specified one, or log a warning.

    An off-centre crop also moves the principal point, so the intrinsics change only if it is off-centre in every frame
    and a correction centres it.
    """
    off_center_frame = next((frame for frame in frames if _is_off_center(frame.lens)), None)
    if off_center_frame is None:
        return list(frames)
    lens, (height, width) = off_center_frame.lens, off_center_frame.lens.size
    description = f"the principal point ({lens.cx:g}, {lens.cy:g}) is far from the centre of the {width}x{height} image"
    frame_by_lens = {frame.lens: frame for frame in reversed(frames)}
    corrected = {key: _correct_lens(frame) if _is_off_center(key) else None for key, frame in frame_by_lens.items()}
    if (corrected_lens := corrected[lens]) is not None and None not in corrected.values():
        factor = corrected_lens.fx / corrected_lens.size[1] / (lens.fx / width)
        logger.warning(
            "%s: %s; the intrinsics are multiplied by %.3g, to fit the images. This is wrong for an off-centre crop: "
            "in that case, pad the images to their uncropped size, mask the padding, and specify that size and the "
            "intrinsics for it",
            *(source, description, factor),
        )
        return [replace(frame, lens=corrected[frame.lens] or frame.lens) for frame in frames]
    logger.warning(
        "%s: frame %s: %s, as if the intrinsics were for %.0fx%.0f and not scaled with the images. They are used "
        "unchanged, which is correct for an off-centre crop; otherwise specify the calibrated size",
        *(source, off_center_frame.name, description, 2 * lens.cx, 2 * lens.cy),
    )
    return list(frames)


def _get_relative_center(lens: Lens) -> tuple[float, float]:
    """Return the principal point as (x, y), where the image centre is (1, 1)."""
    return 2 * lens.cx / lens.size[1], 2 * lens.cy / lens.size[0]


def _is_off_center(lens: Lens) -> bool:
    """Return whether the principal point is at the image's edge or beyond, or displaced along its diagonal."""
    low, high = sorted(_get_relative_center(lens))
    if low < 0.1 or high > 1.9:
        return True
    return (low > MIN_SCALE_ERROR or high < 1 / MIN_SCALE_ERROR) and high / low < MAX_CENTER_OFFSET_RATIO


def _correct_lens(frame: Frame) -> Lens | None:
    """Return the lens with a centred principal point, if the image file's size or a power of two explains it."""
    lens, candidates = frame.lens, []
    if frame.image is not None:
        with suppress(ValueError, OSError):  # loading reports a corrupt image
            candidates.append(replace(lens, size=read_image_size(frame.image)))  # the specified size is stale
    exponent = round(math.log2(infer_calibration_scale(lens.cx, lens.cy, lens.size)))
    if exponent > 0:  # the intrinsics are stale
        candidates.append(replace(lens, size=(lens.size[0] << exponent, lens.size[1] << exponent)).resize(lens.size))
    for candidate in candidates:
        if all(abs(value - 1) < CENTER_TOLERANCE for value in _get_relative_center(candidate)):
            return candidate
    return None
