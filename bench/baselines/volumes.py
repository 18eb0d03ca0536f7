"""The renderer and the cost volume in conventional PyTorch with `grid_sample`, for one scene and without chunking.

No function synchronizes with the GPU, so a CUDA graph can capture them.
"""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize, softplus

from evidence_transport import Cameras, Grid
from evidence_transport.geometry.projection import invert_3x3


def invert_pose(pose: Tensor) -> Tensor:
    return torch.cat([pose[:3, :3].T, -pose[:3, :3].T @ pose[:3, 3:]], 1)


def normalize_pixels(projected: Tensor, size: tuple[int, int]) -> Tensor:
    """Convert homogeneous pixels [...,3] to the normalized coordinates of `grid_sample`."""
    max_pixel = torch.stack([projected.new_full((), n - 1) for n in reversed(size)])
    return projected[..., :2] / projected[..., 2:] * 2 / max_pixel - 1


def render(
    density_logits: Tensor, color: Tensor, support: Tensor, grid: Grid, cameras: Cameras, samples: int
) -> tuple[Tensor, ...]:
    origins, directions = (part[0] for part in cameras.rays())
    low, high = grid.bounds[0]
    to_low, to_high = (low - origins) / directions, (high - origins) / directions
    near = torch.minimum(to_low, to_high).amax(-1, keepdim=True).clamp(min=0)
    length = (torch.maximum(to_low, to_high).amin(-1, keepdim=True) - near).clamp(min=0)
    t = near + length * (torch.arange(samples, device=near.device) + 0.5) / samples
    position = 2 * (origins[..., None, :] + t[..., None] * directions[..., None, :] - low) / (high - low) - 1

    logits = density_logits.float()
    density_gradient = torch.cat(torch.gradient(softplus(logits), dim=(4, 3, 2)), 1)
    density_gradient = density_gradient * (grid.delta / grid.cell)[..., None, None, None]
    normals = -density_gradient / (density_gradient.square().sum(1, keepdim=True) + 1e-8).sqrt()
    volumes = torch.cat([logits, color.float(), normals, support], 1)
    sampled = grid_sample(volumes, position.flatten(0, 1)[None], padding_mode="border", align_corners=False)
    logit, rgb, normal, support_samples = torch.unflatten(sampled[0], 1, t.shape[:2]).split([1, 3, 3, 1])

    optical_depth = softplus(logit) * length / samples
    weights = -torch.expm1(-optical_depth) * torch.exp(optical_depth - optical_depth.cumsum(-1))
    visibility = weights.sum(-1)
    depth = (weights * t).sum(-1) / visibility.clamp(min=1e-6)
    point = origins.movedim(-1, 0) + depth * directions.movedim(-1, 0)
    risk = 1 - support_samples.detach().amax(-1) * (length[..., 0] > 0)
    fields = (weights * rgb).sum(-1), depth, normalize((weights * normal).sum(-1), dim=0, eps=1e-6), point
    return tuple(field.transpose(0, 1)[None] for field in (*fields, visibility, risk))


def cost_volume(features: Tensor, cameras: Cameras, depths: Tensor) -> tuple[Tensor, ...]:
    features, (height, width) = features[0].float(), cameras.image_size
    intrinsics, poses = cameras.intrinsics[0], cameras.cam_to_world[0]
    v, u = torch.meshgrid(*(torch.arange(n, device=features.device).float() for n in (height, width)), indexing="ij")
    pixels = torch.stack([u, v, torch.ones_like(u)]).flatten(1)
    scores, observers = [], []
    for view in range(cameras.views):
        points = (invert_3x3(intrinsics[view]) @ pixels) * depths[0, view, :, None, None]
        total = count = 0
        for source in (source for source in range(cameras.views) if source != view):
            pose = invert_pose(poses[source]) @ poses[view]
            projected = (intrinsics[source] @ (pose[:3, :3] @ points + pose[:3, 3:])).mT
            position = normalize_pixels(projected, (height, width))
            is_visible = (projected[..., 2] > 0) & (position.abs() <= 1).all(-1)
            warped = grid_sample(features[source, None], position[None], align_corners=True)[0]
            total, count = (
                total + (features[view].flatten(1)[:, None] * warped).sum(0) * is_visible,
                count + is_visible.int(),
            )
        scores.append(total / count.clamp(min=1))
        observers.append(count)
    return tuple(torch.stack(field).view(*depths.shape, height, width) for field in (scores, observers))
