"""Small captures with flat colours along the edges of their images."""

import math
from dataclasses import replace

import torch
from torch.nn.functional import normalize

import evidence_transport as et


def paint_walls(room, color):
    """Return `room` with the walls and ceiling that are visible in its first view set to a uniform `color`."""
    height, width = room.cameras.image_size
    origins, directions = room.cameras.rays()
    points = origins + directions * room.depth[:, :, 0, ..., None]
    is_wall = torch.zeros_like(points[..., 0], dtype=torch.bool)
    for row, column in ((height // 3, 0), (height // 3, width - 1), (0, width // 2), (height // 4, width // 2)):
        is_wall |= ((points - points[0, 0, row, column]) @ room.normals[0, 0, :, row, column]).abs() < 0.01
    return replace(room, images=torch.where(is_wall[:, :, None], color, room.images))


def render_sphere(view_count=16, size=32, arc=2 * math.pi, backdrop=1.0, look_at_height=0.0):
    """Render a textured unit sphere at the origin against a uniform `backdrop`, from cameras on an `arc` around it."""
    angles = torch.arange(view_count) * arc / view_count
    centers = 3.5 * normalize(torch.stack([angles.sin(), 0.3 * (3 * angles).sin(), angles.cos()], -1), dim=-1)
    forward = normalize(torch.tensor([0, look_at_height, 0]) - centers, dim=-1)
    right = normalize(torch.linalg.cross(torch.tensor([[0.0, 1, 0]]), forward), dim=-1)
    poses = torch.eye(4).repeat(view_count, 1, 1)
    poses[:, :3] = torch.stack([right, torch.linalg.cross(forward, right), forward, centers], -1)
    intrinsics = torch.tensor([[1.25 * size, 0, (size - 1) / 2], [0, 1.25 * size, (size - 1) / 2], [0, 0, 1]])
    cameras = et.Cameras(intrinsics.repeat(1, view_count, 1, 1), poses[None], (size, size))
    origins, directions = cameras.rays()
    projection = -(origins * directions).sum(-1)
    discriminant = projection**2 - origins.square().sum(-1) + 1
    is_hit, depth = discriminant > 0, projection - discriminant.clamp(min=0).sqrt()
    points = (origins + directions * depth[..., None]).reshape(1, -1, 3)
    texture = 0.1 + 0.8 * torch.rand(1, 3, 12, 12, 12, generator=torch.Generator().manual_seed(0))
    colors = et.sample_grid(texture, points, et.Grid([[[-1.1] * 3, [1.1] * 3]], (12, 12, 12))).view_as(origins)
    images = torch.where(is_hit[..., None], colors, backdrop).permute(0, 1, 4, 2, 3)
    return et.Capture(images, cameras, [f"{view:02d}" for view in range(view_count)], (depth * is_hit)[:, :, None])


def make_content_mask(shape, size):
    """Return a bool mask [h,w] that is false on a border of the named `shape`."""
    y, x = torch.meshgrid(*(torch.linspace(-1, 1, length) for length in size), indexing="ij")
    return {
        "pincushion": (x.abs() < 0.85 + 0.15 * y**2) & (y.abs() < 0.85 + 0.15 * x**2),
        "fisheye": x**2 + y**2 < 0.8,
        "corners": x**2 + y**2 < 1.4,
        "rotated": ((x + 0.1 * y).abs() < 0.92) & ((y - 0.1 * x).abs() < 0.92),
        "one bar": x < 0.8,
    }[shape]
