"""Decoding of frames into a `Capture`, with tone mapping for linear images."""

import math
import operator
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..geometry.validation import check_positive_sizes
from ..precision import quantize_uint8
from .capture import Capture
from .frames import Frame, ImageSize, make_frame_cameras
from .image_io import (
    PositionFunction,
    compute_undistortion_map,
    read_aligned_map,
    read_color_image,
    read_depth,
    read_image_size,
    read_mask,
    read_normals,
    remap_nearest,
)
from .image_sizes import fit_frame_to_image
from .normals import orient_normals
from .validation import MAX_FILE_PIXELS, MAX_LISTED_NAMES, add_path_context, check_pixel_count, format_name_list
from .view_selection import sample_evenly

MAX_THREADS = 8
METERED_PIXELS = 2**23  # the pixel budget for exposure metering
MIN_VALID_FRACTION = 0.02  # a smaller fraction of valid pixels produces a warning
SKIPPED_MESSAGES = {
    "mask": "the mask of {} of {} views is skipped",
    "depth": "the depth of {} of {} views is unknown",
    "normals": "the normals of {} of {} views are unknown",
}

# Hypersim's published tone map, with one scale for all views so that they stay photo-consistent.
GAMMA = 2.2
PERCENTILE = 0.9
PERCENTILE_VALUE = 0.8
MIN_BRIGHTNESS = 1e-4


def compute_surface_mask(frames: Sequence[Frame], capture: Capture) -> Tensor:
    """Return a bool mask [1,V,h,w] that is false for background pixels, from render_entity_id or else from depth."""
    size = capture.cameras.image_size
    surface = torch.ones_like(capture.images[:, :, 0], dtype=torch.bool)
    for view, frame in enumerate(frames):
        if capture.depth is not None and capture.depth[0, view].any():
            surface[0, view] = capture.depth[0, view, 0] > 0
        if frame.entities is not None:
            with suppress(ValueError, OSError):
                entities = np.atleast_3d(read_aligned_map(frame.entities, frame))[..., 0]
                surface[0, view] = torch.from_numpy(
                    remap_nearest(entities != -1, compute_undistortion_map(frame.lens, size))
                )
    return surface


def compute_exposure_scale(radiance: Tensor, surface: Tensor) -> float:
    """Return the scale that maps the 90th brightness percentile of `radiance` on `surface` to 0.8 after gamma."""
    if not surface.any():
        return 1.0
    red, green, blue = radiance.unbind(-3)
    brightness = (0.3 * red + 0.59 * green + 0.11 * blue)[surface]
    level = float(brightness.kthvalue(math.ceil(PERCENTILE * len(brightness))).values)
    return PERCENTILE_VALUE**GAMMA / max(level, MIN_BRIGHTNESS)


def apply_tone_map_(radiance: Tensor, scale: float) -> None:
    radiance.mul_(scale).pow_(1 / GAMMA)


def resolve_output_size(width: int | None, size: ImageSize | None, calibrated: ImageSize) -> ImageSize | None:
    """Return the (h, w) requested by `width` or `size`, or None. `width` keeps the aspect ratio of `calibrated`."""
    if width is not None and size is not None:
        raise ValueError("pass either width or size, not both")
    if width is not None:
        return round(operator.index(width) * calibrated[0] / calibrated[1]), operator.index(width)
    if size is not None:
        height, width = check_positive_sizes("size", size, "hw")
        return height, width
    return None


def load_frames(
    frames: Sequence[Frame], size: ImageSize | None, context: Sequence[Frame], dtype: torch.dtype, depth: bool
) -> tuple[Capture, list[str]]:
    """Load `frames` at `size`, or else their most common stored size. `context` determines the exposure.

    Returns:
        The capture, with FP64 cameras, and the warnings to log.
    """
    if dtype not in (torch.float32, torch.uint8):
        raise ValueError(f"dtype must be torch.float32 or torch.uint8, not {dtype}")
    frames = frames if depth else [replace(frame, depth=None, normals=None) for frame in frames]
    if frames[0].linear and dtype == torch.uint8:  # uint8 cannot store radiance, so meter the exposure first
        size = size or frames[0].lens.size
        capture, warnings = _load_capture(frames, size, dtype, _meter_exposure(context, size))
    else:
        capture, warnings = _load_capture(frames, size, dtype)
    if dtype == torch.float32:
        if frames[0].linear:
            apply_tone_map_(
                capture.images, _meter_exposure(context, capture.cameras.image_size, capture if depth else None)
            )
        capture.images.clamp_(0, 1)
    if (
        capture.masks is not None
        and (valid_fraction := int(capture.masks.count_nonzero()) / capture.masks.numel()) < MIN_VALID_FRACTION
    ):
        warnings.append(
            f"{frames[0].source}: masks, transparency and undistortion leave only {valid_fraction:.1%} of the pixels"
        )
    return capture, warnings


def _meter_exposure(context: Sequence[Frame], size: ImageSize, loaded: Capture | None = None) -> float:
    """Return the exposure scale of a subsample of `context`, reusing the radiance in `loaded` where possible."""
    context = [context[index] for index in sample_evenly(len(context), max(METERED_PIXELS // (size[0] * size[1]), 1))]
    names = [frame.name for frame in context]
    metered = (
        loaded.select(names)
        if loaded is not None and set(names) <= set(loaded.names)
        else _load_capture(context, size)[0]
    )
    return compute_exposure_scale(metered.images, compute_surface_mask(context, metered))


def _load_capture(
    frames: Sequence[Frame], size: ImageSize | None, dtype: torch.dtype = torch.float32, scale: float | None = None
) -> tuple[Capture, list[str]]:
    """Decode `frames` in a thread pool. If `scale` is set, radiance is tone-mapped during decoding."""
    if size is not None:
        check_pixel_count(len(frames), size, dtype == torch.uint8)
    frames, stored_sizes, size_warnings = zip(*map(measure_frame, frames), strict=True)
    size = size or Counter(sorted(stored_sizes)).most_common(1)[0][0]
    check_pixel_count(len(frames), size, dtype == torch.uint8)
    capture = _allocate_capture(frames, size, dtype)
    get_positions = lru_cache(maxsize=4)(compute_undistortion_map)
    thread_count = min(MAX_THREADS, torch.get_num_threads(), MAX_FILE_PIXELS // max(h * w for h, w in stored_sizes))
    with ThreadPoolExecutor(thread_count) as pool:
        inference_mode = torch.is_inference_mode_enabled()
        errors = list(
            pool.map(
                lambda view: _load_view(capture, view, frames[view], get_positions, scale, inference_mode),
                range(len(frames)),
            )
        )

    warnings = list(dict.fromkeys(filter(None, size_warnings)))[:MAX_LISTED_NAMES]
    empty_fields: dict[str, Any] = {"masks": None} if capture.masks is not None and capture.masks.all() else {}
    if capture.alphas is not None and capture.alphas.min() == _get_opaque_value(dtype):
        empty_fields["alphas"] = None
    for kind, template in SKIPPED_MESSAGES.items():
        failures = {
            frame.name: view_errors[kind]
            for frame, view_errors in zip(frames, errors, strict=True)
            if kind in view_errors
        }
        if failures:
            summary = template.format(len(failures), len(frames))
            warnings.append(f"{next(iter(failures.values()))}; {summary}: {format_name_list(failures)}")
        if kind != "mask" and all(getattr(frame, kind) is None or frame.name in failures for frame in frames):
            empty_fields[kind] = None
    return replace(capture, **empty_fields), warnings


def measure_frame(frame: Frame) -> tuple[Frame, ImageSize, str | None]:
    """Return `frame` with its final lens, the size of its image file, and a warning if that size is ambiguous."""
    if frame.lens_factory is None:
        size = read_image_size(frame.image_file, frame.lens.size)
        with add_path_context(frame.image_file):
            frame, warning = fit_frame_to_image(frame, size)
        return frame, size, warning and f"{frame.image_file.parent}: {warning}"
    size = read_image_size(frame.image_file)
    with add_path_context(frame.source, location=f"frame {frame.name}"):
        return replace(frame, lens=frame.lens_factory(size)), size, None


def _get_opaque_value(dtype: torch.dtype) -> int:
    return 255 if dtype == torch.uint8 else 1


def _allocate_capture(frames: Sequence[Frame], size: ImageSize, dtype: torch.dtype) -> Capture:
    def allocate_zeros(*channels: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(1, len(frames), *channels, *size, dtype=dtype, device="cpu")

    return Capture(
        images=allocate_zeros(3, dtype=dtype),
        cameras=make_frame_cameras(frames, size),
        names=tuple(frame.name for frame in frames),
        depth=allocate_zeros(1) if any(frame.depth for frame in frames) else None,
        normals=allocate_zeros(3) if any(frame.normals for frame in frames) else None,
        masks=allocate_zeros(dtype=torch.bool),
        alphas=allocate_zeros(dtype=dtype).fill_(_get_opaque_value(dtype)),
    )


def _load_view(
    capture: Capture,
    view: int,
    frame: Frame,
    get_positions: PositionFunction,
    scale: float | None,
    inference_mode: bool,
) -> dict[str, str]:
    """Decode `frame` into index `view` of `capture`, and return the errors for its mask, depth and normals.

    Inference mode is thread-local, so the caller passes its own as `inference_mode`.
    """
    camera = capture.cameras[:, view].to(torch.float32)
    size, errors = camera.image_size, {}

    def to_output_dtype(values: Tensor) -> Tensor:
        return quantize_uint8(values) if capture.images.dtype == torch.uint8 else values

    @contextmanager
    def record_error(kind: str) -> Iterator[None]:
        try:
            yield
        except (ValueError, OSError) as error:
            errors[kind] = str(error)

    with torch.inference_mode(inference_mode):
        mask = None
        if frame.mask is not None:
            with record_error("mask"):
                mask = read_mask(frame.mask, frame)
        image = read_color_image(frame, mask, size, get_positions)
        color = torch.from_numpy(image.color)
        if scale is not None:
            apply_tone_map_(color, scale)
        capture.images[0, view] = to_output_dtype(color).permute(2, 0, 1)
        if capture.alphas is not None and image.alpha is not None:
            capture.alphas[0, view] = to_output_dtype(torch.from_numpy(image.alpha))
        if capture.masks is not None:
            capture.masks[0, view] = torch.from_numpy(image.valid)
        if capture.depth is not None and frame.depth is not None:
            with record_error("depth"):
                depth = torch.from_numpy(read_depth(frame.depth, frame, size, get_positions))[None, None, None]
                depth = depth if frame.depth_along_ray else camera.ray_depth(depth)
                capture.depth[:, view] = depth[0] * frame.depth_scale
        if capture.normals is not None and frame.normals is not None:
            with record_error("normals"):
                normals = torch.from_numpy(read_normals(frame.normals, frame, size, get_positions))
                capture.normals[0, view] = orient_normals(normals, camera.rays()[1][0, 0]).permute(2, 0, 1)
    return errors
