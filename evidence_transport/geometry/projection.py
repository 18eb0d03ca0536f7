"""Pinhole projection, pixel rays and ray-box intersection, on plain tensors."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

# 3x3 linear algebra from elementwise operations: global settings can reduce `matmul` to TF32 or BF16, and
# `linalg.inv` synchronizes with the GPU.


def apply_matrix(matrix: Tensor, vector: Tensor) -> Tensor:
    """Multiply `matrix` [...,M,3] by `vector` [...,3], with broadcasting."""
    x, y, z = torch.split(vector, 1, -1)
    return matrix[..., 0] * x + matrix[..., 1] * y + matrix[..., 2] * z


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Multiply `left` [...,M,K] by `right` [...,K,N], with broadcasting."""
    return (left[..., :, :, None] * right[..., None, :, :]).sum(-2)


def invert_3x3(matrix: Tensor) -> Tensor:
    """Invert `matrix` [...,3,3] using its adjugate."""
    cofactors = torch.linalg.cross(matrix.roll(-1, -2), matrix.roll(-2, -2))
    determinant = (matrix[..., :1, :] * cofactors[..., :1, :]).sum(-1, keepdim=True)
    return cofactors.mT / determinant


def normalize_vectors(vectors: Tensor, dim: int = -1) -> Tensor:
    """Scale `vectors` of any magnitude to unit length. A zero vector stays zero and has a zero gradient."""
    max_magnitude = vectors.detach().abs().amax(dim, keepdim=True)
    scaled = vectors / torch.where(max_magnitude < torch.finfo(vectors.dtype).tiny, torch.inf, max_magnitude)
    return scaled * (scaled * scaled).sum(dim, keepdim=True).clamp(min=0.5).rsqrt()


# The pinhole camera, with OpenCV axes and pixel centres at integers.


def make_projection_matrix(intrinsics: Tensor, cam_to_world: Tensor) -> Tensor:
    """Return the matrix [...,3,3] from a world offset from the camera centre to the homogeneous pixel (uz, vz, z)."""
    return multiply_matrices(intrinsics, invert_3x3(cam_to_world[..., :3, :3]))


def make_unprojection_matrix(intrinsics: Tensor, cam_to_world: Tensor) -> Tensor:
    """Return the matrix [...,3,3] from (u, v, 1) to the world offset of that pixel at z = 1."""
    return multiply_matrices(cam_to_world[..., :3, :3], invert_3x3(intrinsics))


def make_pixel_grid(size: tuple[int, int], like: Tensor) -> Tensor:
    """Return (u, v, 1) for every pixel, [h,w,3]."""
    v, u = torch.meshgrid(*(torch.arange(n, dtype=like.dtype, device=like.device) for n in size), indexing="ij")
    return torch.stack([u, v, torch.ones_like(u)], -1)


def compute_ray_directions(intrinsics: Tensor, cam_to_world: Tensor, size: tuple[int, int]) -> Tensor:
    """Return the unit world direction through every pixel, [...,h,w,3]."""
    matrix = make_unprojection_matrix(intrinsics, cam_to_world)
    directions = apply_matrix(matrix[..., None, None, :, :], make_pixel_grid(size, matrix))
    return directions / torch.linalg.vector_norm(directions, dim=-1, keepdim=True)


def is_in_image(u: Tensor, v: Tensor, size: Sequence[int]) -> Tensor:
    """Return whether pixel (u, v) lies between the outermost pixel centres."""
    return (u >= 0) & (u <= size[1] - 1) & (v >= 0) & (v <= size[0] - 1)


def compute_pair_transforms(intrinsics: Tensor, cam_to_world: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rotation [B,R,S,3,3] and translation [B,R,S,3] between views, including both intrinsics.

    `pairs` [B,R,1+S] lists each reference view, followed by its sources. Pixel p of a reference view at z-depth d maps
    to the homogeneous source pixel `rotation @ p + translation / d`.
    """
    scenes = torch.arange(len(pairs), device=pairs.device)[:, None, None]
    reference, source = (scenes, pairs[..., :1]), (scenes, pairs[..., 1:])
    projection, centers = make_projection_matrix(intrinsics, cam_to_world)[source], cam_to_world[..., :3, 3]
    rotation = multiply_matrices(projection, make_unprojection_matrix(intrinsics, cam_to_world)[reference])
    return rotation, apply_matrix(projection, centers[reference] - centers[source])


def normalize_pixel_coordinates(u: Tensor, v: Tensor, size: Sequence[int]) -> Tensor:
    """Convert pixel coordinates to positions [...,2] in which the corner pixels are at -1 and 1."""
    return torch.stack([u * (2 / max(size[1] - 1, 1)) - 1, v * (2 / max(size[0] - 1, 1)) - 1], -1)


def sample_bilinear(maps: Tensor, position: Tensor) -> Tensor:
    """Sample `maps` [B,V,C,h,w] at the normalized `position` [B,V,...,2]; return [B,V,C,...]."""
    sampling_grid = position.flatten(2, -2).flatten(0, 1)[:, None]
    samples = grid_sample(maps.flatten(0, 1), sampling_grid, padding_mode="border", align_corners=True)
    return samples.view(*maps.shape[:3], *position.shape[2:-1])


# Ray generation and ray-box intersection.


class BoxIntersection(NamedTuple):
    """The segment of each ray inside a box. All fields are zero for a ray that misses."""

    near: Tensor  # [B,N,1], the distance at which the ray enters
    length: Tensor  # [B,N,1], the length of the segment inside the box
    entry: Tensor  # [B,N,3], the entry point, with the box normalized to [-1,1]
    velocity: Tensor  # [B,N,3], the change of the normalized position per unit of distance


def intersect_box(
    origins: Tensor, directions: Tensor, bounds: Tensor, start: Tensor | float = 0.0, end: Tensor | float = torch.inf
) -> BoxIntersection:
    """Clip rays [B,N,3] with unit `directions` to the boxes `bounds` [B,2,3] and to distances [`start`, `end`]."""
    low, high, parallel = bounds[:, None, 0] - origins, bounds[:, None, 1] - origins, directions == 0
    to_low, to_high = low / torch.where(parallel, 1, directions), high / torch.where(parallel, 1, directions)
    parallel_far = torch.where((low <= 0) & (high >= 0), torch.inf, -torch.inf)  # for a ray parallel to two faces
    near = torch.where(parallel, -parallel_far, torch.minimum(to_low, to_high)).amax(-1, keepdim=True).clamp(min=0)
    far = torch.where(parallel, parallel_far, torch.maximum(to_low, to_high)).amin(-1, keepdim=True)
    near, far, has_exit = near.clamp(min=start), far.clamp(max=end), far.isfinite()
    hit = (far > near) & has_exit
    near, length = torch.where(hit, near, 0), torch.where(hit, far - near, 0)
    half_extent = (bounds[:, None, 1] - bounds[:, None, 0]) / 2
    entry = torch.where(hit, (near * directions - low) / half_extent - 1, 0)
    return BoxIntersection(near, length, entry, torch.where(hit, directions / half_extent, 0))


def generate_pixel_rays(intrinsics: Tensor, poses: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return the origins and unit directions through every pixel of cameras [B,V], each [B,V*h*w,3]."""
    directions = compute_ray_directions(intrinsics.to(poses.dtype), poses, size)
    return poses[:, :, None, None, :3, 3].expand_as(directions).flatten(1, 3), directions.flatten(1, 3)


def reshape_to_images(fields: Sequence[Tensor | None], views: int, size: tuple[int, int]) -> list[Tensor | None]:
    """Reshape per-ray `fields` [B,V*h*w,C], in the order of `generate_pixel_rays`, to [B,V,C,h,w]."""
    return [f if f is None else torch.unflatten(f, 1, (views, *size)).movedim(-1, 2).contiguous() for f in fields]
