"""Surface normals from depth maps."""

import torch
from torch import Tensor

from ..geometry import Cameras
from ..geometry.validation import check_float
from ..precision import upcast

MAX_SLOPE = 20  # in pixel footprints (87 degrees); a larger depth difference is a discontinuity


def normals_from_depth(depth: Tensor, cameras: Cameras) -> Tensor:
    """Estimate surface normals from depth maps by finite differences.

    Differences are central within a surface, and one-sided next to a discontinuity or an unknown pixel.

    Args:
        depth: [B,V,1,h,w], distance along the ray in world units; 0 and non-finite values are unknown.
        cameras: [B,V], with `image_size` (h, w).

    Returns:
        [B,V,3,h,w] unit normals in the world frame that face the camera. A normal is 0 where `depth` is unknown, or
            where the pixel has no neighbour on the same surface along its row or its column.

    Raises:
        ValueError: if the shape of `depth` does not match `cameras`.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 4))
        >>> normals = normals_from_depth(cameras.ray_depth(torch.ones(1, 1, 1, 4, 4)), cameras)
        >>> round(float(normals[0, 0, 2, 1, 1]), 3)
        -1.0
    """
    check_float("depth", depth, cameras.batch, cameras.views, 1, *cameras.image_size)
    distance = upcast(depth)[:, :, 0, :, :, None]
    distance = torch.where(distance.isfinite() & (distance > 0), distance, 0)
    directions = cameras.rays()[1].to(distance.dtype)
    normals = torch.linalg.cross(_compute_tangent(distance, directions, -2), _compute_tangent(distance, directions, -3))
    normals = torch.nn.functional.normalize(normals, dim=-1, eps=1e-20)
    return orient_normals(normals, directions).movedim(-1, 2).contiguous()


def orient_normals(normals: Tensor, directions: Tensor) -> Tensor:
    """Flip each of `normals` [...,3] that has a positive dot product with its ray in `directions` [...,3]."""
    return torch.where((normals * directions).sum(-1, keepdim=True) > 0, -normals, normals)


def _compute_tangent(distance: Tensor, directions: Tensor, axis: int) -> Tensor:
    """Return the surface tangent along the image axis `axis`, divided by the pixel's `distance`."""
    scale = torch.where(distance > 0, distance, 1)
    differences, slopes = [], []
    for shift in (-1, 1):
        neighbor_distance, neighbor_direction = distance.roll(shift, axis), directions.roll(shift, axis)
        neighbor_distance.select(axis, min(shift, 0)).zero_()  # wrapped around from the opposite border
        ratio = neighbor_distance / scale
        slope = (ratio - 1).abs() / (ratio.clamp(max=1) * (neighbor_direction - directions).norm(dim=-1, keepdim=True))
        differences.append((directions - ratio * neighbor_direction) * shift)
        slopes.append(torch.where((distance > 0) & (neighbor_distance > 0), slope, torch.inf))
    max_slope = (2 * torch.minimum(*slopes) + 1).clamp(max=MAX_SLOPE)
    return torch.where(slopes[0] <= max_slope, differences[0], 0) + torch.where(
        slopes[1] <= max_slope, differences[1], 0
    )
