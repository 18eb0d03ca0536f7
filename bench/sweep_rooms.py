"""Procedural rooms with textureless or glossy walls, thin structures, open backgrounds and camera defects."""

import math

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import grid_sample

from evidence_transport import Cameras, Capture
from evidence_transport.data.room import (
    CAMERA_OFFSETS,
    CYLINDER,
    WALL_COUNT,
    Room,
    ShadingOptions,
    Solids,
    cast_rays,
    generate_room,
    render_room_view,
)

ROOM_KINDS = ("textured", "blank", "glossy", "empty", "sky")
REMOVED_WALLS = {"empty": [0, 1, 2, 3, 4, 5], "sky": [0, 1, 2, 4, 5]}  # wall indices; 3 is the floor
POLE_COUNT = 4


def make_difficult_room(kind: str, seed: int, size: tuple[int, int] = (120, 160), defect_scale: float = 1.0) -> Capture:
    """Render four context views and two targets. Depth is 0 where a ray has no hit.

    Args:
        kind: one of `ROOM_KINDS`. "blank" removes the texture of the walls and of some furniture, and "glossy" also
            adds specular highlights. "empty" has a uniform background, and "sky" has a wide floor and a sky.
        seed: the random seed.
        size: the image size (h, w).
        defect_scale: scales the sensor noise, vignetting, exposure variation and pose errors.
    """
    rng = np.random.default_rng([seed, ROOM_KINDS.index(kind)])
    room = _add_poles(generate_room(rng), rng)
    if kind in ("blank", "glossy"):
        room = _reduce_contrast(room, rng)
    if kind == "sky":
        room = room._replace(bounds=room.bounds * torch.tensor([[4.0], [4], [2]]))
    cameras = _sample_cameras(rng, size)
    directions = cameras.rays()[1][0].movedim(-1, 1)
    images, depth, normals = _render_views(
        room, cameras, ShadingOptions(glossy=True, albedo=False), REMOVED_WALLS.get(kind, [])
    )
    if kind == "glossy":
        points = cameras.centers[0, ..., None, None] + depth * directions
        images = images + _render_highlights(rng, points, directions, normals)
    if kind in REMOVED_WALLS:
        white_room = room._replace(finishes=torch.cat([torch.ones_like(room.finishes[:6]), room.finishes[6:]]))
        coverage = _render_views(white_room, cameras, ShadingOptions(glossy=False, albedo=True), REMOVED_WALLS[kind])[0]
        colors = torch.tensor([[1.0, 1, 1], [0, 0, 0], [0.5, 0.5, 0.5], [0.3, 0.6, 0.4]])[:, :, None, None]
        images = images + (1 - coverage) * (
            _render_sky(rng, room, directions) if kind == "sky" else colors[seed % len(colors)]
        )
        for view, (center, rays) in enumerate(zip(cameras.centers[0], directions, strict=True)):
            surface = cast_rays(room.bounds, room.solids, center[:, None], rays.flatten(1)).surface
            depth[view, 0, torch.isin(surface, torch.tensor(REMOVED_WALLS[kind])).view(size)] = 0
    images, pose_noise_scale = _simulate_sensor(rng, images, defect_scale), defect_scale * rng.uniform()
    cameras = perturb_poses(cameras, rng, 0.15 * pose_noise_scale, 0.005 * pose_noise_scale)
    return Capture(images[None], cameras.relative_to(0), tuple(map(str, range(len(images)))), depth[None])


def make_courtyard(view_count: int = 24, size: tuple[int, int] = (120, 160)) -> Capture:
    """Render furniture from an arc of 100 degrees, with walls that are about four times as far from the cameras."""
    rng, center = np.random.default_rng(3), np.array([0, -0.6, 4.3])
    room = generate_room(rng)._replace(bounds=torch.tensor([[-12.0, 12], [-12, 0], [-8, 16]]))
    angles = np.radians(np.linspace(-50, 50, view_count))
    jitter = rng.uniform(-1, 1, (view_count, 4))
    positions = center + np.stack([3.6 * np.sin(angles), 0.25 * jitter[:, 0] - 1.3, -3.6 * np.cos(angles)], 1)
    cameras = _aim_cameras(positions, center + 0.15 * jitter[:, 1:] - positions, 64, size)
    images, depth, _ = _render_views(room, cameras, ShadingOptions(glossy=False, albedo=False), [])
    return Capture(images[None], cameras, tuple(map(str, range(view_count))), depth[None])


def _to_float_tensor(values: object) -> Tensor:
    return torch.tensor(np.array(values), dtype=torch.float32)


def _add_poles(room: Room, rng: np.random.Generator) -> Room:
    """Add cylinders one to three pixels wide, each with the material of a random piece of furniture."""
    x, z, radius, half_height = rng.uniform((-1.8, 2.2, 0.012, 0.4), (1.8, 4.2, 0.035, 0.9), (POLE_COUNT, 4)).T
    poles = (
        [x, -half_height, z],
        [radius, half_height, radius],
        [[1] * POLE_COUNT, [0] * POLE_COUNT],
        np.array([CYLINDER] * POLE_COUNT).T,
    )
    solids = Solids(*(torch.cat([old, _to_float_tensor(new)], 1) for old, new in zip(room.solids, poles, strict=True)))
    finishes = room.finishes[:, rng.integers(WALL_COUNT, room.finishes.shape[1], POLE_COUNT)]
    return room._replace(solids=solids, finishes=torch.cat([room.finishes, finishes], 1))


def _reduce_contrast(room: Room, rng: np.random.Generator) -> Room:
    """Reduce contrast to at most 5% on walls, on furniture with probability 1/3 and on the floor with 1/2."""
    is_textureless = rng.random(room.finishes.shape[1]) < 1 / 3
    is_textureless[:WALL_COUNT], is_textureless[3] = True, rng.random() < 0.5
    contrast = _to_float_tensor(np.where(is_textureless, rng.uniform(0, 0.05, len(is_textureless)), 1))
    dark, light, rest = room.finishes.split([3, 3, 5])
    mean_color = (dark + light) / 2
    return room._replace(finishes=torch.cat([mean_color.lerp(dark, contrast), mean_color.lerp(light, contrast), rest]))


def _sample_cameras(rng: np.random.Generator, size: tuple[int, int]) -> Cameras:
    """Sample cameras from `CAMERA_OFFSETS`, scaled by 0.33 to 1 and rotated, with jittered viewing directions."""
    origin, look_at = rng.uniform([(-0.6, -1.6, 0), (-1.2, -1.1, 4)], [(0.6, -1.1, 1.2), (1.2, -0.5, 4.6)])
    rotation = Rotation.from_euler("y", rng.uniform(-0.9, 0.9))
    centers = origin + rng.uniform(0.33, 1) * rotation.apply(CAMERA_OFFSETS)
    forward = look_at + rng.uniform(-0.35, 0.35, centers.shape) - centers
    return _aim_cameras(centers, forward, rng.uniform(55, 75), size)


def _aim_cameras(centers: np.ndarray, forward: np.ndarray, field_of_view: float, size: tuple[int, int]) -> Cameras:
    """Return upright cameras at `centers` [V,3] that look along `forward` [V,3]. `field_of_view` is in degrees."""
    right = np.cross((0, 1, 0), forward)
    axes = np.stack([right, np.cross(forward, right), forward], 2)
    poses = np.tile(np.eye(4), (len(centers), 1, 1))
    poses[:, :3, :3], poses[:, :3, 3] = axes / np.linalg.norm(axes, axis=1, keepdims=True), centers
    focal = max(size) / 2 / math.tan(math.radians(field_of_view) / 2)
    intrinsics = _to_float_tensor([[focal, 0, (size[1] - 1) / 2], [0, focal, (size[0] - 1) / 2], [0, 0, 1]])
    return Cameras(intrinsics.repeat(1, len(poses), 1, 1), _to_float_tensor(poses)[None], size)


def _render_views(room: Room, cameras: Cameras, shading: ShadingOptions, black_surfaces: list[int]) -> list[Tensor]:
    """Return colour, depth and normals, each [V,C,h,w], with the albedo of `black_surfaces` set to 0."""
    finishes = room.finishes.clone()
    finishes[:6, black_surfaces] = 0
    room, unprojection = room._replace(finishes=finishes), cameras.intrinsics[0, 0].inverse()
    views = [
        render_room_view(room, shading, pose[:3, 3:], pose[:3, :3] @ unprojection, cameras.image_size)
        for pose in cameras.cam_to_world[0]
    ]
    return [torch.stack(maps) for maps in zip(*views, strict=True)]


def _render_highlights(rng: np.random.Generator, points: Tensor, directions: Tensor, normals: Tensor) -> Tensor:
    """Return the view-dependent specular highlights [V,1,h,w] of six point lights."""
    reflected = directions - 2 * (directions * normals).sum(1, keepdim=True) * normals
    lights = _to_float_tensor(rng.uniform((-2, -2.6, 0), (2, -1, 5), (6, 3)))[:, None, :, None, None]
    light_directions = torch.nn.functional.normalize(lights - points, dim=2)
    return 0.25 * ((reflected * light_directions).sum(2, keepdim=True).clamp(min=0.5) ** rng.uniform(15, 100)).sum(0)


def _render_sky(rng: np.random.Generator, room: Room, directions: Tensor) -> Tensor:
    """Return a gradient from the horizon to the zenith, with clouds with probability 1/2."""
    horizon_color, zenith_color = _to_float_tensor([(0.8, 0.85, 0.9), (0.3, 0.5, 0.85)])[..., None, None]
    sky = horizon_color.lerp(zenith_color, (rng.uniform(0.5, 2) * -directions[:, 1:2]).clamp(0, 1))
    noise_coordinates = directions.movedim(1, -1)[None] * _to_float_tensor((1, 2, 1))
    clouds = sum(
        grid_sample(room.noise, noise_coordinates * k, "bilinear", "reflection", True)[0, 0] / (5 * k)
        for k in (0.3, 0.9)
    )
    return sky.lerp(torch.tensor(0.95), (clouds[:, None] * rng.integers(2)).clamp(0, 1))


def _simulate_sensor(rng: np.random.Generator, images: Tensor, defect_scale: float) -> Tensor:
    noise, vignetting, exposure = defect_scale * rng.uniform(0, (0.008, 0.15, 0.12))
    down, across = (torch.linspace(-1, 1, n) for n in images.shape[2:])
    gain = _to_float_tensor(rng.normal(0, exposure, (len(images), 1, 1, 1))).exp()
    images = images * gain * (1 - vignetting * (down[:, None].square() + across.square()) / 2)
    return ((images + _to_float_tensor(rng.normal(0, noise, images.shape))).clamp(0, 1) * 255).round() / 255


def perturb_poses(cameras: Cameras, rng: np.random.Generator, degrees: float, length: float = 0.0) -> Cameras:
    """Add Gaussian noise to each pose, with per-axis standard deviations `degrees` and `length` (world units)."""
    poses = cameras.cam_to_world.clone()
    rotations = Rotation.from_rotvec(rng.normal(0, degrees, (cameras.views, 3)), degrees=True)
    poses[0, :, :3, :3] @= _to_float_tensor(rotations.as_matrix())
    poses[0, :, :3, 3] += _to_float_tensor(rng.normal(0, length, (cameras.views, 3)))
    return Cameras(cameras.intrinsics, poses, cameras.image_size)
