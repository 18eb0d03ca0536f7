"""Close-ups of the procedural room's glossy ball with ground-truth depth and albedo, and perturbed Gaussians."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

import evidence_transport as et
from evidence_transport.data.room import procedural_room

TRAINING_VIEWS, NOVEL_VIEWS = [0, 1, 2, 3, 6, 7, 8, 9], [4, 5, 10, 11]
ZOOM = 2.5  # the ratio of the full frame's width to a close-up's
DEPTH_DISTORTION, POSITION_NOISE = 0.15, 0.03  # metres: smooth and independent errors of the initial positions
LABEL_NOISE = 0.1  # the maximum standard deviation of the albedo labels' noise


class Views(NamedTuple):
    cameras: et.Cameras
    rgb: Tensor  # [V,h,w,3]
    albedo: Tensor  # [V,h,w,3]
    depth: Tensor  # [V,h,w]
    glossy: Tensor  # [V,h,w], true on the ball

    def select(self, views: list[int]) -> "Views":
        return Views(self.cameras[:, views], *(field[views] for field in self[1:]))

    def compute_surface_points(self) -> Tensor:
        """Return the ground-truth surface point at each pixel, [V,h,w,3]."""
        origins, directions = self.cameras.rays()
        return origins[0] + directions[0] * self.depth[..., None]

    def sample_colors(self, points: Tensor, tolerance: float = 0.1) -> tuple[Tensor, Tensor]:
        """Return the colours [V,N,3] at the projections of `points` [N,3], and their visibility mask [V,N]."""
        maps = torch.cat([self.rgb, self.depth[..., None]], -1).movedim(-1, 1)
        samples, is_visible = et.sample_views(maps[None], self.cameras, points[None])
        distance = (points - self.cameras.centers[0, :, None]).norm(dim=-1)
        return samples[0, ..., :3], is_visible[0] & (distance < samples[0, ..., 3] + tolerance)


def make_close_up_views(room_seed: int, size: tuple[int, int]) -> tuple[Views, Views]:
    """Return the training views and the novel views, each cropped to `size` around the ball."""
    frame_size = tuple(round(ZOOM * side) for side in size)
    materials = {"glossy": True}, {}, {"albedo": True}
    specular, matte, unlit = (
        procedural_room(room_seed, len(TRAINING_VIEWS + NOVEL_VIEWS), frame_size, **material) for material in materials
    )
    glossy = (specular.images != matte.images).any(2)[0]
    maps = specular.images[0].movedim(1, -1), unlit.images[0].movedim(1, -1), specular.depth[0, :, 0], glossy
    intrinsics, crops = specular.cameras.intrinsics.clone(), []
    for view, ball_mask in enumerate(glossy):
        corner = ball_mask.nonzero().float().mean(0).long() - torch.tensor(size) // 2
        top, left = corner.clamp(min=0).minimum(torch.tensor(frame_size) - torch.tensor(size)).tolist()
        intrinsics[0, view, :2, 2] -= torch.tensor([left, top])
        crops.append([image[view, top : top + size[0], left : left + size[1]] for image in maps])
    views = Views(
        et.Cameras(intrinsics, specular.cameras.cam_to_world, size), *map(torch.stack, zip(*crops, strict=True))
    )
    return views.select(TRAINING_VIEWS), views.select(NOVEL_VIEWS)


def make_pseudo_labels(views: Views) -> tuple[Tensor, Tensor]:
    """Return noisy albedo labels [V,h,w,3], and a quality [V,h,w] that decreases with the noise amplitude."""
    quality = torch.rand_like(views.depth)
    return views.albedo + LABEL_NOISE * (1 - quality[..., None]) * torch.randn_like(views.albedo), quality


def initialize_gaussians(views: Views, spacing: float = 2.5) -> dict[str, Tensor]:
    """Return Gaussians about `spacing` pixels apart on the ground-truth surfaces, perturbed mainly in depth."""
    points = views.compute_surface_points().flatten(0, 2)
    points = points[torch.randperm(len(points))]
    camera, focal = views.cameras.centers[0].mean(0), views.cameras.intrinsics[0, 0, 0, 0]
    distance = (points - camera).norm(dim=-1, keepdim=True)
    cells = torch.cat([(points - camera) / distance * focal / spacing, distance.log() * 8], -1).floor()
    cell = cells.unique(dim=0, return_inverse=True)[1]
    selected_indices = torch.zeros(int(cell.max()) + 1, dtype=torch.long).scatter_reduce(
        0, cell, torch.arange(len(cell)), "amax"
    )
    points, distance = points[selected_indices], distance[selected_indices, 0]
    smooth_noise = (points @ torch.randn(3, 3) + math.tau * torch.rand(3)).sin()
    return {
        "means": points
        + DEPTH_DISTORTION * smooth_noise * torch.tensor([0.2, 0.2, 1])
        + POSITION_NOISE * torch.randn_like(points),
        "log_scales": (0.45 * spacing * distance / focal).log(),
        "log_densities": torch.zeros(len(points)),
    }
