"""Bilinear sampling of views at world points."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Cameras
from ..geometry.projection import normalize_pixel_coordinates, sample_bilinear
from ..geometry.validation import check_float, check_mask, check_same_device, check_shape
from ..precision import normalize_intensities
from .validation import check_type


class ViewSamples(NamedTuple):
    """The result of `sample_views`."""

    samples: Tensor  # [B,V,N,C], 0 where `seen` is false
    seen: Tensor  # bool [B,V,N]


def sample_views(features: Tensor, cameras: Cameras, points: Tensor, *, masks: Tensor | None = None) -> ViewSamples:
    """Project world points into every view, and interpolate its features bilinearly, in differentiable PyTorch.

    Args:
        features: [B,V,C,h',w'] at any resolution, with their corner pixels aligned to the image's. uint8 is divided
            by 255.
        cameras: the V cameras of each scene.
        points: [B,N,3], in world coordinates.
        masks: bool [B,V,h,w] at the cameras' resolution, true for usable pixels.

    Returns:
        `samples` [B,V,N,C], which are 0 for invisible points, and the visibility mask `seen` [B,V,N].

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (2, 2))
        >>> et.ops.sample_views(torch.arange(4.0).view(1, 1, 1, 2, 2), cameras, torch.tensor([[[1.0, 1, 2]]])).samples
        tensor([[[[1.5000]]]])
    """
    check_type("cameras", cameras, Cameras)
    check_shape("features", features, cameras.batch, cameras.views, "C", "h", "w")
    check_float("points", points, cameras.batch, "N", 3)
    check_mask("masks", masks, cameras.batch, cameras.views, *cameras.image_size)
    check_same_device(features=features, cameras=cameras.cam_to_world, points=points, masks=masks)
    features = normalize_intensities(features)

    pixels, _, seen = cameras.project(points)
    u, v = torch.where(seen[..., None], pixels, 0).to(features.dtype).unbind(-1)
    position = normalize_pixel_coordinates(u, v, cameras.image_size)
    if masks is not None:
        seen = seen & (sample_bilinear(masks[:, :, None].to(features.dtype), position)[:, :, 0] > 0.5)
    return ViewSamples(torch.where(seen[:, :, None], sample_bilinear(features, position), 0).mT, seen)
