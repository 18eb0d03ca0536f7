"""Camera paths around a state."""

import math

import torch
from torch import Tensor

from ..geometry import Cameras, Grid

MIN_ANGULAR_SPAN = 24.0  # degrees
ELEVATION_RATIO = 0.15  # relative to the azimuth amplitude, so that the path is a flat ellipse


def compute_upright_frame(cameras: Cameras) -> Tensor:
    """Return an FP64 matrix with rows right, forward and up, for approximately level `cameras` [1,V].

    Up is the cameras' mean up vector, biased towards the direction orthogonal to all their x axes.
    """
    right, down, _ = cameras.cam_to_world[0, :, :3, :3].double().cpu().unbind(-1)
    second_moment = right.mT @ right / len(right) + 0.02 * torch.eye(3)
    up = torch.linalg.solve(second_moment, -down.mean(0) - 1e-3 * down[0])
    up = up / up.norm()
    forward = max((torch.linalg.cross(up, axis) for axis in (right[0], 1e-3 * down[0])), key=lambda v: float(v.norm()))
    forward = forward / forward.norm()
    return torch.stack([torch.linalg.cross(forward, up), forward, up])


def make_overview_camera(grid: Grid) -> Cameras:
    """Return a 320x240 camera that views the whole box along +z with y down, the first camera's convention."""
    bounds = grid.bounds[0].double().cpu()
    pose = torch.eye(4, dtype=torch.float64)
    pose[:3, 3] = bounds.mean(0)
    pose[2, 3] -= 1.2 * (bounds[1] - bounds[0]).norm()
    return Cameras(torch.tensor([[[[280.0, 0, 159.5], [0, 280, 119.5], [0, 0, 1]]]]), pose[None, None], (240, 320))


def compute_angular_span(cameras: Cameras, pivot: Tensor) -> float:
    """Return the azimuth range of `cameras` around `pivot` [3] in degrees; 360 if they surround it."""
    right, forward, _ = compute_upright_frame(cameras) @ (pivot - cameras.centers[0].double()).mT
    angles = torch.atan2(right, forward).rad2deg().sort().values
    span = 360 - float(angles.diff(append=angles[:1] + 360).max())
    return 360.0 if span >= 180 else max(span, MIN_ANGULAR_SPAN)


def make_orbit_cameras(cameras: Cameras, pivot: Tensor, frames: int, degrees: float) -> Cameras:
    """Return a closed path [1,frames] of cameras that face `pivot` [3], with the first camera's intrinsics.

    `degrees=360` is a full revolution about the up axis. A smaller value is the azimuth range of an oscillation about
    the mean direction of `cameras`.
    """
    frame = compute_upright_frame(cameras)
    offsets = (cameras.centers[0].double() - pivot) @ frame.mT
    radii = offsets.norm(dim=1)
    heading = offsets[0] if degrees >= 360 else (offsets / radii[:, None]).mean(0)
    phase = torch.arange(frames, dtype=torch.float64) * (2 * math.pi / frames)
    amplitude = math.radians(degrees) / 2
    azimuth_offset, elevation_offset = (
        (phase, 0 * phase) if degrees >= 360 else (amplitude * phase.sin(), ELEVATION_RATIO * amplitude * phase.cos())
    )
    azimuth = torch.atan2(heading[1], heading[0]) + azimuth_offset
    elevation = (offsets[:, 2] / radii).clamp(-1, 1).asin().mean() + elevation_offset

    back = torch.stack([azimuth.cos() * elevation.cos(), azimuth.sin() * elevation.cos(), elevation.sin()], 1) @ frame
    right = torch.stack([-azimuth.sin(), azimuth.cos(), 0 * azimuth], 1) @ frame
    poses = torch.eye(4, dtype=torch.float64).repeat(frames, 1, 1)
    poses[:, :3] = torch.stack([right, torch.linalg.cross(right, back), -back, pivot + radii.mean() * back], -1)
    return Cameras(cameras.intrinsics[:, :1].expand(-1, frames, -1, -1), poses[None], cameras.image_size)
