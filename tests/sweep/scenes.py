"""Scenes with known depth, and metrics shared by the sweep tests."""

import math

import torch

import evidence_transport as et

IMAGE_SIZE = (48, 64)


def make_disc_scene(centers, disc_depth=1.0, radius=0.25, wall_depth=3.0, roll=0.0):
    """Render a textured red disc in front of a green wall, from cameras along +z. `roll` rotates the last camera."""
    poses = torch.eye(4).repeat(1, len(centers), 1, 1)
    poses[0, :, :3, 3] = torch.tensor(centers)
    poses[0, -1, :2, :2] = torch.tensor([[math.cos(roll), -math.sin(roll)], [math.sin(roll), math.cos(roll)]])
    intrinsics = torch.tensor([[60.0, 0, 31.5], [0, 60, 23.5], [0, 0, 1]]).repeat(1, len(centers), 1, 1)
    cameras = et.Cameras(intrinsics, poses, IMAGE_SIZE)
    origins, directions = cameras.rays()
    near, far = ((z - origins[..., 2:]) / directions[..., 2:] for z in (disc_depth, wall_depth))
    on_disc = (origins + near * directions)[..., :2].norm(dim=-1, keepdim=True) < radius
    depth = torch.where(on_disc, near, far)
    points = origins + depth * directions
    frequencies = 35 * torch.randn(2, 40, generator=torch.Generator().manual_seed(0))
    grey = 0.6 + 0.04 * (
        (points[..., :2] / points[..., 2:] + 5 * on_disc) @ frequencies + torch.arange(40) ** 2
    ).sin().sum(-1, keepdim=True)
    images = grey.clamp(0, 1) * torch.where(on_disc, torch.tensor([1, 0.3, 0.3]), torch.tensor([0.3, 1, 0.3]))
    return et.Capture(images.movedim(-1, 2), cameras, tuple(map(str, range(len(centers)))), depth.movedim(-1, 2))


def transform_cameras(cameras, scale=1.0, shift=0.0):
    poses = cameras.cam_to_world.clone()
    poses[..., :3, 3] = poses[..., :3, 3] * scale + shift
    return et.Cameras(cameras.intrinsics, poses, cameras.image_size)


def compute_depth_error(depth, expected):
    return (depth / expected - 1).abs()


def compute_fraction(mask):
    return float(mask.float().mean())
