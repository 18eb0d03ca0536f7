"""Loading and resizing of a capture's views at a reduced size."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from ..precision import normalize_intensities
from .capture import Capture
from .frames import ImageSize
from .index import CaptureIndex

CaptureSource = Capture | CaptureIndex


def load_resized_views(
    source: CaptureSource, views: Sequence[int], size: ImageSize, required: bool = True
) -> Iterator[tuple[int, Capture]]:
    """Yield each of `views` with its capture at `size`, on the CPU. Unreadable views are skipped unless `required`."""
    for view in views:
        if isinstance(source, Capture):
            yield view, resize_capture(source.select([view]).to("cpu"), size)
            continue
        resized = None
        with suppress(*(() if required else (ValueError, OSError))):
            resized = source.load([view], size=size, quiet=True)
        if resized is not None:
            yield view, resized


def resize_capture(capture: Capture, size: ImageSize) -> Capture:
    """Resize an in-memory `capture` to `size`, with FP32 images and FP64 cameras."""

    def resize(values: Tensor, mode: str) -> Tensor:
        return interpolate(values[0].detach().float(), size, mode=mode, antialias=mode == "bilinear")[None]

    depth = None if capture.depth is None else resize(capture.depth, "nearest-exact")
    masks = None if capture.masks is None else resize_masks(capture.masks, size)
    images = resize(normalize_intensities(capture.images), "bilinear")
    cameras = capture.cameras.to(torch.float64).resized(size)
    return replace(capture, images=images, cameras=cameras, depth=depth, masks=masks, normals=None, alphas=None)


def resize_masks(masks: Tensor, size: ImageSize) -> Tensor:
    """Resize `masks` [1,V,h,w] to `size`. A partly masked pixel becomes unusable."""
    return torch.cat([interpolate((~mask).float(), size, mode="area") == 0 for mask in masks.split(1, 1)], 1)
