"""Decoding, resizing and undistortion of images, masks, depth maps and normal maps."""

import io
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from .frames import Distortion, Frame, ImageSize, Lens, compute_aspect_error, find_crop_offset, has_same_aspect
from .validation import MAX_FILE_PIXELS, add_path_context, check_file_pixel_count

ARRAY_SUFFIXES = (".npy", ".hdf5")
UNSUPPORTED_SUFFIXES = (".exr", ".hdr", ".npz", ".heic", ".heif", ".dng", ".cr2", ".cr3", ".nef", ".arw")
TIFF_ORIENTATION_TAG = 274
# The EXIF orientations that swap the axes, mapped to the row and column steps in the transposed image.
TRANSPOSED_ORIENTATIONS = {5: (1, 1), 6: (1, -1), 7: (-1, -1), 8: (-1, 1)}

MAX_DEPTH_RATIO = 1.03  # a larger ratio between neighbouring depths is a discontinuity
BLOCK_ROWS = 256
BORDER_TOLERANCE = 0.1  # the distance in pixels that a sample may lie beyond the outermost pixel centres
OVERSAMPLING = 2  # undistortion and JPEG decoding run at this multiple of the output size
MAX_STRIDE = 1.5  # the maximum spacing of bilinear samples, in stored pixels
MAX_RADIANCE = 65504.0  # the largest FP16 value, which replaces infinity
FULL_COVERAGE = 0.999  # a resampled mask or alpha above this value covers the whole pixel

PositionFunction = Callable[[Lens, ImageSize], np.ndarray]  # `compute_undistortion_map`, possibly cached

# TIFF decoding. Pillow and OpenCV both apply the orientation tag and misread planar 16-bit colour.


@contextmanager
def open_tiff(path: Path) -> Iterator[Any]:
    """Yield the only full-resolution page of the TIFF at `path`, without decoding it."""
    with tifffile.TiffFile(path) as file:
        if not file.pages:
            raise ValueError("the file is truncated or corrupt")
        page = file.pages.first
        if (page_count := sum(other.shape == page.shape for other in file.pages)) > 1:
            raise ValueError(f"a TIFF of {page_count} pages is unsupported; save one page with interleaved channels")
        yield page


def read_tiff_orientation(page: Any) -> int:
    return int(page.tags.valueof(TIFF_ORIENTATION_TAG, 1))


def strip_tiff_orientation(path: Path) -> io.BytesIO:
    """Return an in-memory copy of the TIFF at `path` with its orientation tag set to the identity."""
    buffer = io.BytesIO(path.read_bytes())
    with tifffile.TiffFile(buffer) as file:
        if tag := file.pages.first.tags.get(TIFF_ORIENTATION_TAG):
            tag.overwrite(1)
    buffer.seek(0)
    return buffer


def read_high_bit_depth_tiff(path: Path, page: Any, fallback: Callable[[bytes], np.ndarray]) -> np.ndarray:
    """Decode a `page` with more than 8 bits per sample. tifffile has no LZW decoder, so `fallback` handles those."""
    is_gray_or_rgb = page.photometric in (tifffile.PHOTOMETRIC.MINISBLACK, tifffile.PHOTOMETRIC.RGB)
    if not is_gray_or_rgb or page.bitspersample not in (16, 32, 64) or page.samplesperpixel > 4:
        raise ValueError(f"a {page.bitspersample}-bit TIFF must be min-is-black grayscale or RGB; convert it to PNG")
    is_planar = page.samplesperpixel > 1 and page.planarconfig == tifffile.PLANARCONFIG.SEPARATE
    if page.compression in tifffile.TIFF.DECOMPRESSORS and page.predictor < tifffile.PREDICTOR.FLOATINGPOINT:
        pixels = np.moveaxis(page.asarray(), 0, -1) if is_planar else page.asarray()
    elif is_planar or page.samplesperpixel == 2:
        raise ValueError("this compression is unsupported for planar or grayscale-alpha TIFF; convert it to PNG")
    else:
        pixels = fallback(strip_tiff_orientation(path).getvalue())
    if page.extrasamples == (tifffile.EXTRASAMPLE.ASSOCALPHA,):
        max_value = np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1
        pixels[..., :-1] = (pixels[..., :-1] / (pixels[..., -1:] / max_value).clip(min=1e-6)).clip(max=max_value)
    return pixels


# Decoding of image and array files to NumPy arrays [h,w] or [h,w,C]


class _ImageHandle(NamedTuple):
    """An open image file whose pixels are not yet decoded."""

    size: ImageSize
    read_orientation: Callable[[], Any]
    decode: Callable[[ImageSize | None], np.ndarray]  # may downscale, to no less than its argument


def read_image_size(path: Path, calibrated: ImageSize | None = None) -> ImageSize:
    """Read the (h, w) of an image from its header, with the same rotation as `read_image`."""
    with _open_image(path) as handle:
        check_file_pixel_count(path, handle.size)
        return handle.size[::-1] if _get_exif_rotation(handle, calibrated) else handle.size


def read_first_image_size(paths: Iterable[Path]) -> tuple[Path, ImageSize]:
    """Return the first readable image in the non-empty `paths`, and its size."""
    *others, last = paths
    for path in others:
        with suppress(ValueError, OSError):
            return path, read_image_size(path)
    return last, read_image_size(last)


def read_image(path: Path, calibrated: ImageSize | None = None, min_size: ImageSize | None = None) -> np.ndarray:
    """Decode the stored values. A JPEG may be downscaled by an integer factor, to no less than `min_size`."""
    with _open_image(path) as handle:
        check_file_pixel_count(path, handle.size)
        if steps := _get_exif_rotation(handle, calibrated):
            return np.ascontiguousarray(handle.decode(None).swapaxes(0, 1)[:: steps[0], :: steps[1]])
        return handle.decode(min_size)


@contextmanager
def open_array(path: Path) -> Iterator[Any]:
    """Yield the lazily read array of a .npy file or a Hypersim HDF5 file."""
    with add_path_context(path, KeyError, EOFError):
        if path.suffix.lower() == ".npy":
            with path.open("rb") as file:
                np.lib.format.read_magic(file)  # np.load would parse any other file as an archive or a pickle
            with add_path_context(path, location="the array is truncated or is not numeric"):
                array = np.load(path, mmap_mode="r")
            yield array
        else:
            import h5py

            with h5py.File(path, "r") as file:
                yield file["dataset"]


@contextmanager
def _open_image(path: Path) -> Iterator[_ImageHandle]:
    suffix = path.suffix.lower()
    with add_path_context(path, SyntaxError, struct.error, zlib.error):
        if suffix in UNSUPPORTED_SUFFIXES:
            raise ValueError(f"{suffix} files are unsupported; convert the file to PNG, TIFF or .npy")
        if suffix in ARRAY_SUFFIXES:
            with open_array(path) as array:
                yield _wrap_array(array)
        elif _is_tiff(path):

            def decode(_: ImageSize | None) -> np.ndarray:
                if np.max(page.bitspersample) > 8:
                    return read_high_bit_depth_tiff(path, page, _decode_with_opencv)
                return _convert_to_array(open_with_pillow(strip_tiff_orientation(path)))

            with add_path_context(path, TypeError), open_tiff(path) as page:
                yield _ImageHandle((page.imagelength, page.imagewidth), partial(read_tiff_orientation, page), decode)
        else:
            with open_with_pillow(path) as image:
                size, decoder = (image.height, image.width), partial(_decode_image, path, image)
                yield _ImageHandle(size, lambda: image.getexif().get(ExifTags.Base.Orientation), decoder)


def _is_tiff(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) in (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")


def open_with_pillow(file: Any) -> ImageFile.ImageFile:
    try:
        return Image.open(file)
    except UnidentifiedImageError:
        raise ValueError("the file is corrupt, or is not a PNG, JPEG, TIFF, WebP, BMP or one-channel PFM") from None
    except Image.DecompressionBombError:
        raise ValueError(f"the image is over the limit of {MAX_FILE_PIXELS:,} pixels for one file") from None


def _wrap_array(array: Any) -> _ImageHandle:
    shape, channel_shapes = array.shape, ((1,), (3,), (4,))
    channels_first = len(shape) == 3 and shape[:1] in channel_shapes and shape[2:] not in channel_shapes
    if (
        array.dtype.kind not in "biuf"
        or len(shape) < 2
        or 0 in shape
        or not (channels_first or shape[2:] in ((), *channel_shapes))
    ):
        raise ValueError(f"expected numbers of shape [h,w], [h,w,C] or [C,h,w], not {array.dtype} of {list(shape)}")
    if channels_first:
        return _ImageHandle(shape[1:], lambda: None, lambda _: np.moveaxis(array, 0, -1).copy())
    return _ImageHandle(shape[:2], lambda: None, lambda _: np.array(array))


def _get_exif_rotation(handle: _ImageHandle, calibrated: ImageSize | None) -> tuple[int, int] | None:
    """Return the EXIF row and column steps only if `calibrated` requires them: calibration tools ignore the tag."""
    if calibrated is None or has_same_aspect(handle.size, calibrated):
        return None
    if compute_aspect_error(handle.size[::-1], calibrated) < compute_aspect_error(handle.size, calibrated):
        return TRANSPOSED_ORIENTATIONS.get(handle.read_orientation())
    return None


def _decode_image(path: Path, image: ImageFile.ImageFile, min_size: ImageSize | None) -> np.ndarray:
    if image.mode in ("RGB", "RGBA") and any(";16" in str(tile[3]) for tile in image.tile):
        image.load()  # Pillow detects a corrupt file, but keeps only 8 bits per channel
        return _decode_with_opencv(path.read_bytes())
    if min_size is not None:
        _set_jpeg_downscale(image, min_size)
    return _convert_to_array(image)


def _decode_with_opencv(content: bytes) -> np.ndarray:
    """Decode `content` to grayscale, RGB or RGBA at its full bit depth."""
    import cv2

    pixels: Any = None
    with suppress(cv2.error):
        pixels = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_UNCHANGED)
    if pixels is None:
        raise ValueError("the file is truncated or corrupt")
    return pixels if pixels.ndim == 2 else pixels[..., [2, 1, 0, 3][: pixels.shape[-1]]]


def _set_jpeg_downscale(image: Image.Image, min_size: ImageSize) -> None:
    """Configure the JPEG decoder to downscale by a factor that divides both sides, which preserves the image extent."""
    for factor in (8, 4, 2):
        (height, row_remainder), (width, column_remainder) = divmod(image.height, factor), divmod(image.width, factor)
        if not row_remainder and not column_remainder and height >= min_size[0] and width >= min_size[1]:
            image.draft(None, (width, height))
            return


def _convert_to_array(image: Image.Image) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        return np.asarray(image, np.float32 if image.mode == "F" else np.uint16)
    mode = "RGBA" if image.has_transparency_data else "L" if image.mode in ("1", "L") else "RGB"
    return np.asarray(image if image.mode == mode else image.convert(mode))


# Resizing and undistortion. A position is (x, y), normalized so that the image spans [0,1] on each axis.


def resize_image(values: np.ndarray, size: ImageSize) -> np.ndarray:
    """Resize FP32 `values` [h,w] or [h,w,3] to `size`: area averaging to downscale, bilinear to upscale."""
    import cv2

    height, width = values.shape[:2]
    reduced_size = (min(height, size[0]), min(width, size[1]))
    if reduced_size != (height, width):
        values = cv2.resize(values, reduced_size[::-1], interpolation=cv2.INTER_AREA)
    return values if reduced_size == size else cv2.resize(values, size[::-1], interpolation=cv2.INTER_LINEAR)


def compute_undistortion_map(lens: Lens, size: ImageSize) -> np.ndarray:
    """Return the stored-image position [h,w,2] of each pixel of the undistorted image of `size`, or NaN if none."""
    x, y = ((np.arange(n) + 0.5) / n for n in size[::-1])
    if lens.distortion is None:
        return np.stack(np.meshgrid(x.astype(np.float32), y.astype(np.float32)), -1)
    x, y = (x * lens.size[1] - lens.cx) / lens.fx, (y * lens.size[0] - lens.cy) / lens.fy
    positions = np.concatenate(
        [
            _distort_positions(lens, lens.distortion, x, y[row : row + BLOCK_ROWS])
            for row in range(0, len(y), BLOCK_ROWS)
        ]
    )
    radius = np.hypot(x.astype(np.float32), y.astype(np.float32)[:, None])
    margin = (0.5 - BORDER_TOLERANCE) / np.array(size[::-1], np.float32)
    outside = ~((positions >= margin) & (positions <= 1 - margin)).all(-1)
    positions[outside | (radius >= radius[_find_folds(positions)].min(initial=np.inf))] = np.nan
    return positions


def remap_bilinear(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Sample FP32 `values` [h,w] or [h,w,3] bilinearly at `positions`; 0 where a position is NaN."""
    import cv2

    x, y = _to_pixel_coordinates(positions, values.shape)
    warped = cv2.remap(values, x, y, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    warped[np.isnan(positions[..., 0])] = 0
    return warped


def remap_nearest(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Sample the nearest of `values` at `positions`; 0 where a position is NaN."""
    # The offset 0.501 rounds all ties up.
    x, y = (np.floor(axis + 0.501).astype(np.intp) for axis in _to_pixel_coordinates(positions, values.shape))
    sampled = values[y, x]
    sampled[np.isnan(positions[..., 0])] = 0
    return sampled


def sample_depth(depth: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Sample `depth` [h,w] at `positions` without blending across discontinuities or with unknown (0) pixels.

    Within a surface, interpolate inverse depth, which is exact for a plane. Elsewhere, use the nearest pixel.
    """
    x, y = _to_pixel_coordinates(positions, depth.shape)
    columns, rows = ([np.floor(axis).astype(np.intp), np.ceil(axis).astype(np.intp)] for axis in (x, y))
    corners = np.stack([depth[row, column] for row in rows for column in columns])
    is_continuous = (corners.max(0) < MAX_DEPTH_RATIO * corners.min(0)) & ~np.isnan(positions[..., 0])
    x, y = x % 1, y % 1
    weights = np.stack([(1 - y) * (1 - x), (1 - y) * x, y * (1 - x), y * x])
    return np.where(
        is_continuous, 1 / (weights / np.where(is_continuous, corners, 1)).sum(0), remap_nearest(depth, positions)
    )


def _to_pixel_coordinates(positions: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Convert `positions` to columns and rows, clamped to the outermost pixel centres."""
    height, width = shape[:2]
    x, y = positions[..., 0] * width - 0.5, positions[..., 1] * height - 0.5
    x, y = np.fmax(x, 0), np.fmax(y, 0)
    return np.fmin(x, width - 1), np.fmin(y, height - 1)


def _distort_positions(lens: Lens, distortion: Distortion, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the distorted positions [len(y),len(x),2] of the grid `x`, `y`, in focal lengths from (cx, cy)."""
    x, y = np.meshgrid(x, y)
    x, y = distortion(x - y * (lens.skew / lens.fx), y)
    u, v = (lens.fx * x + lens.skew * y + lens.cx) / lens.size[1], (lens.fy * y + lens.cy) / lens.size[0]
    return np.stack([u, v], -1, dtype=np.float32)


def _find_folds(positions: np.ndarray) -> np.ndarray:
    """Return where the Jacobian determinant of `positions` is not positive; rays beyond would repeat the image."""
    d_row, d_column = np.gradient(positions, axis=(0, 1))
    return d_column[..., 0] * d_row[..., 1] - d_column[..., 1] * d_row[..., 0] <= 0


# Loading of one frame's files as undistorted maps


class LoadedImage(NamedTuple):
    color: np.ndarray  # [h,w,3]
    valid: np.ndarray  # [h,w]
    alpha: np.ndarray | None  # [h,w], or None without an alpha channel; 1 at invalid pixels, whose opacity is unknown


def read_color_image(
    frame: Frame, mask: np.ndarray | None, size: ImageSize, get_positions: PositionFunction
) -> LoadedImage:
    """Read the image of `frame` at `size`, composited over white.

    A pixel is invalid if it is masked, transparent or undefined after undistortion.
    """
    oversampled_size = (size[0] * OVERSAMPLING, size[1] * OVERSAMPLING)
    color, opacity = _convert_color(frame, read_image(frame.image_file, frame.lens.size, oversampled_size))
    working_size = oversampled_size if color.shape[0] > size[0] or color.shape[1] > size[1] else size

    def resample(values: np.ndarray) -> np.ndarray:
        if frame.lens.has_distortion:
            would_alias = (
                values.shape[0] > MAX_STRIDE * working_size[0] or values.shape[1] > MAX_STRIDE * working_size[1]
            )
            values = remap_bilinear(
                resize_image(values, working_size) if would_alias else values, get_positions(frame.lens, working_size)
            )
        return resize_image(values, size)

    valid = np.ones(size, bool)
    if mask is not None:
        valid &= resample(mask) > FULL_COVERAGE
    if frame.lens.has_distortion:
        valid &= resample(np.ones(working_size, np.float32)) > FULL_COVERAGE
    if opacity is None:
        return LoadedImage(resample(color), valid, None)
    alpha = resample(opacity)
    alpha = np.where(valid & (alpha <= FULL_COVERAGE), alpha, np.float32(1))
    return LoadedImage(resample(color), valid & (alpha > 0.5), alpha)


def read_mask(path: Path, frame: Frame) -> np.ndarray:
    """Read an FP32 mask that is 1 at valid pixels. Nonzero values are marked; for JPEG, which is noisy, over 127."""
    stored = np.atleast_3d(read_aligned_map(path, frame))
    marked = stored[..., :3].max(-1) > (127 if path.suffix.lower() in (".jpg", ".jpeg") else 0)
    if stored.shape[2] == 4:
        opaque = stored[..., 3] > 0
        # If the colour channels are all black, the alpha channel alone defines the mask.
        marked = marked & opaque if marked.any() or opaque.all() else opaque
    return (marked != frame.mask_marks_unusable).astype(np.float32)


def read_depth(path: Path, frame: Frame, size: ImageSize, get_positions: PositionFunction) -> np.ndarray:
    """Read depth [h,w] in the file's unit. Non-positive, non-finite and saturated 16-bit values become 0."""
    stored, lens = read_aligned_map(path, frame), frame.lens
    if stored.dtype == np.uint8 or stored.shape[2:] not in ((), (1,)):
        raise ValueError(f"{path}: depth must be one channel of 16-bit or floating-point values, not a preview")
    depth = stored.reshape(stored.shape[:2]).astype(np.float32)
    saturation_value = 65535 if stored.dtype.kind == "u" and stored.itemsize == 2 else np.inf
    depth[~((depth > 0) & (depth < saturation_value))] = 0
    return depth if depth.shape == size and not lens.has_distortion else sample_depth(depth, get_positions(lens, size))


def read_normals(path: Path, frame: Frame, size: ImageSize, get_positions: PositionFunction) -> np.ndarray:
    """Read unit normals [h,w,3], with 0 for unknown values."""
    stored = read_aligned_map(path, frame)
    if stored.shape[2:] != (3,):
        raise ValueError(f"{path}: normals must have shape [h,w,3], not {list(stored.shape)}")
    normals = remap_nearest(stored, get_positions(frame.lens, size)).astype(np.float32)
    length = np.linalg.norm(normals, axis=-1, keepdims=True)
    return np.divide(normals, length, out=np.zeros_like(normals), where=(length > 0) & (length < np.inf))


def read_aligned_map(path: Path, frame: Frame) -> np.ndarray:
    """Read the part of a mask, depth map or normal map that the image of `frame` covers; 0 outside the file."""
    values, image_size = read_image(path, frame.lens.size), frame.lens.size
    size = values.shape[0], values.shape[1]
    if frame.region is not None:
        frame_size, offset, region_size = frame.region
        is_closer = compute_aspect_error(size, frame_size) < compute_aspect_error(size, image_size)
        if is_closer and has_same_aspect(size, frame_size):
            scale, end = np.divide(size, frame_size), np.add(offset, region_size)
            corners = [scale * offset, scale * end]
            start, stop = np.rint(corners).astype(int)
            padding = int(max(0, *-start, *(stop - size)))
            values = np.pad(values, [(padding, padding)] * 2 + [(0, 0)] * (values.ndim - 2))
            return values[start[0] + padding : stop[0] + padding, start[1] + padding : stop[1] + padding]
    is_cropped = find_crop_offset(size, image_size) is not None and np.abs(np.subtract(size, image_size)).max() > 1
    if is_cropped or not has_same_aspect(size, image_size):
        raise ValueError(
            f"{path}: the file is {size[1]}x{size[0]} but its camera is calibrated for "
            f"{image_size[1]}x{image_size[0]}; was it cropped or rotated?"
        )
    return values


def _convert_color(frame: Frame, stored: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Convert `stored` to FP32 RGB [h,w,3], and opacity [h,w] or None."""
    values = np.atleast_3d(stored).astype(np.float32)
    if frame.linear:
        np.fmax(values, 0, out=values)
        np.fmin(values, MAX_RADIANCE, out=values)
    else:
        values /= _get_white_level(frame.image_file, stored)
    if frame.transparent:
        is_opaque = ~np.any(
            [(values[..., :3] == gray_level).all(-1, keepdims=True) for gray_level in frame.transparent], 0
        )
        values = np.dstack(
            [values[..., :-1], values[..., -1:] * is_opaque] if values.shape[2] in (2, 4) else [values, is_opaque]
        )
    if values.shape[2] in (2, 4):
        opacity = values[..., -1:]
        color = values[..., :-1] * opacity + (1 - opacity)
        return np.broadcast_to(color, (*color.shape[:2], 3)).copy(), np.ascontiguousarray(opacity[..., 0])
    return (values if values.shape[2] == 3 else values.repeat(3, 2)), None


def _get_white_level(path: Path, stored: np.ndarray) -> int:
    """Return the value of full brightness. Integer dtypes other than uint16, such as int64, store 8-bit values."""
    if stored.dtype == np.uint8:
        return 255
    is_uint16 = stored.dtype.kind == "u" and stored.itemsize == 2
    white_level, low, high = 65535 if is_uint16 else 255 if stored.dtype.kind in "iu" else 1, stored.min(), stored.max()
    if not 0 <= low <= high <= white_level * 1.001:
        raise ValueError(
            f"{path}: {stored.dtype.name} colours must lie in [0,{white_level}], not from {low:g} to {high:g}"
        )
    if is_uint16 and 0 < high <= 255:
        raise ValueError(f"{path}: this 16-bit image has no value over {high}; save 8-bit values as uint8")
    return white_level
