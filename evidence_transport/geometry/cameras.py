"""Calibrated pinhole cameras."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .projection import (
    apply_matrix,
    compute_ray_directions,
    invert_3x3,
    is_in_image,
    make_pixel_grid,
    make_projection_matrix,
    make_unprojection_matrix,
    multiply_matrices,
)
from .validation import (
    as_geometry_tensor,
    can_read_values,
    check_float,
    check_positive_sizes,
    check_same_device,
    check_shape,
    is_integer,
)

ROTATION_TOLERANCE = 1e-2  # the largest accepted entry of |R^T R - I|


class Projection(NamedTuple):
    """The result of `Cameras.project`.

    Attributes:
        pixels: [B,V,...,2], the pixel coordinates (u, v).
        z: [B,V,...], the depth along the optical axis, in world units.
        seen: bool [B,V,...], true for points in front of the camera and inside the image.
    """

    pixels: Tensor
    z: Tensor
    seen: Tensor


def _rescale_intrinsics(intrinsics: Tensor, scale_x: float, scale_y: float, shift: float) -> Tensor:
    """Return the intrinsics for the pixel map c' = (c + shift) * scale - 0.5."""
    intrinsics = as_geometry_tensor(intrinsics)
    check_shape("intrinsics", intrinsics, "B", "V", 3, 3)
    x, y, z = intrinsics.unbind(-2)
    return torch.stack([(x + shift * z) * scale_x - 0.5 * z, (y + shift * z) * scale_y - 0.5 * z, z], -2)


def _invert_pose(pose: Tensor) -> Tensor:
    rotation = invert_3x3(pose[..., :3, :3])
    translation = -apply_matrix(rotation, pose[..., :3, 3])
    return torch.cat([torch.cat([rotation, translation[..., None]], -1), pose[..., 3:, :]], -2)


def _check_camera_values(intrinsics: Tensor, poses: Tensor) -> None:
    rotation = poses[..., :3, :3]
    orthogonality_error = (multiply_matrices(rotation.mT, rotation) - torch.eye(3, device="cpu")).abs().amax((-2, -1))
    last_row = torch.eye(4, device="cpu")[3]
    violations = {
        "intrinsics are not finite": ~intrinsics.isfinite().all((-2, -1)),
        "cam_to_world is not finite": ~poses.isfinite().all((-2, -1)),
        "focal lengths must be positive": (intrinsics[..., 0, 0] <= 0) | (intrinsics[..., 1, 1] <= 0),
        "the last row of intrinsics must be (0, 0, 1); is the matrix transposed?": (
            (intrinsics[..., 2, :] - last_row[1:]).abs().amax(-1) > 1e-5
        ),
        "the last row of cam_to_world must be (0, 0, 0, 1); is the matrix transposed?": (
            (poses[..., 3, :] - last_row).abs().amax(-1) > 1e-5
        ),
        "cam_to_world does not hold a rotation: it is scaled or sheared": orthogonality_error > ROTATION_TOLERANCE,
        "cam_to_world is mirrored (left-handed); for OpenGL poses use Cameras.from_opengl": rotation.det() < 0,
    }
    for message, is_invalid in violations.items():
        if is_invalid.any():
            scene, view = is_invalid.nonzero()[0].tolist()
            raise ValueError(f"scene {scene}, view {view}: {message}")


class Cameras:
    """V pinhole cameras for each of B scenes, with OpenCV axes and pixel centres at integers.

    Args:
        intrinsics: [B,V,3,3], in pixels; skew is allowed.
        cam_to_world: [B,V,4,4]; x right, y down, z forward. Use FP64 for coordinates far from the origin.
        image_size: (h, w) in pixels.
        validate: whether to check the values once, which synchronizes with the GPU.

    Raises:
        TypeError: if `image_size` is not two integers.
        ValueError: if a shape is invalid or the devices differ; with `validate`, also if a value is not finite, a focal
            length is not positive, a matrix is transposed, or a pose is scaled, sheared or mirrored.

    Examples:
        >>> et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 6))
        Cameras(batch=1, views=1, image_size=(4, 6), device=cpu)
    """

    def __init__(
        self, intrinsics: Tensor, cam_to_world: Tensor, image_size: Sequence[int], *, validate: bool = True
    ) -> None:
        intrinsics, cam_to_world = as_geometry_tensor(intrinsics), as_geometry_tensor(cam_to_world)
        check_shape("intrinsics", intrinsics, "B", "V", 3, 3)
        check_shape("cam_to_world", cam_to_world, *intrinsics.shape[:2], 4, 4)
        check_same_device(intrinsics=intrinsics, cam_to_world=cam_to_world)
        height, width = check_positive_sizes("image_size", image_size, "hw")
        self.intrinsics = intrinsics.to(cam_to_world.dtype)
        self.cam_to_world = cam_to_world
        self.image_size = (height, width)
        if validate and can_read_values(cam_to_world):
            _check_camera_values(self.intrinsics.detach().cpu(), cam_to_world.detach().cpu())

    @classmethod
    def from_opengl(
        cls, intrinsics: Tensor, cam_to_world: Tensor, image_size: Sequence[int], *, validate: bool = True
    ) -> "Cameras":
        """Create cameras from OpenGL poses (Blender, NeRF).

        Args:
            intrinsics: [B,V,3,3], in pixels.
            cam_to_world: [B,V,4,4]; x right, y up, z backward.
            image_size: (h, w) in pixels.
            validate: whether to check the values, as in `Cameras`.

        Returns:
            The cameras, with OpenCV axes and pixel centres at integers.

        Raises:
            ValueError: if a shape or a value is invalid, as in `Cameras`.

        Examples:
            >>> intrinsics, poses = torch.eye(3)[None, None], torch.eye(4)[None, None]
            >>> et.Cameras.from_opengl(intrinsics, poses, (4, 6)).cam_to_world[0, 0].diag()
            tensor([ 1., -1., -1.,  1.])
        """
        poses = as_geometry_tensor(cam_to_world).clone()
        check_shape("cam_to_world", poses, "B", "V", 4, 4)
        poses[..., 1:3] *= -1
        return cls(intrinsics, poses, image_size, validate=validate)

    @classmethod
    def from_world_to_cam(
        cls, intrinsics: Tensor, world_to_cam: Tensor, image_size: Sequence[int], *, validate: bool = True
    ) -> "Cameras":
        """Create cameras from extrinsics (COLMAP, gsplat's `viewmats`).

        Args:
            intrinsics: [B,V,3,3], in pixels.
            world_to_cam: [B,V,4,4], with OpenCV axes.
            image_size: (h, w) in pixels.
            validate: whether to check the values, as in `Cameras`.

        Returns:
            The cameras, with OpenCV axes and pixel centres at integers.

        Raises:
            ValueError: if a shape or a value is invalid, as in `Cameras`.

        Examples:
            >>> intrinsics, poses = torch.eye(3)[None, None], torch.eye(4)[None, None]
            >>> poses[..., :3, 3] = 2
            >>> et.Cameras.from_world_to_cam(intrinsics, poses, (4, 6)).centers
            tensor([[[-2., -2., -2.]]])
        """
        world_to_cam = as_geometry_tensor(world_to_cam)
        check_shape("world_to_cam", world_to_cam, "B", "V", 4, 4)
        return cls(intrinsics, _invert_pose(world_to_cam), image_size, validate=validate)

    @classmethod
    def from_half_pixel(
        cls, intrinsics: Tensor, cam_to_world: Tensor, image_size: Sequence[int], *, validate: bool = True
    ) -> "Cameras":
        """Create cameras from intrinsics with pixel centres at +0.5 (COLMAP, nerfstudio, instant-ngp).

        Args:
            intrinsics: [B,V,3,3], in pixels.
            cam_to_world: [B,V,4,4], with OpenCV axes.
            image_size: (h, w) in pixels.
            validate: whether to check the values, as in `Cameras`.

        Returns:
            The cameras, with OpenCV axes and pixel centres at integers.

        Raises:
            ValueError: if a shape or a value is invalid, as in `Cameras`.

        Examples:
            >>> intrinsics, poses = torch.eye(3)[None, None], torch.eye(4)[None, None]
            >>> et.Cameras.from_half_pixel(intrinsics, poses, (4, 6)).intrinsics[0, 0, 0].tolist()
            [1.0, 0.0, -0.5]
        """
        return cls(_rescale_intrinsics(intrinsics, 1, 1, shift=0), cam_to_world, image_size, validate=validate)

    @classmethod
    def from_normalized(
        cls, intrinsics: Tensor, cam_to_world: Tensor, image_size: Sequence[int], *, validate: bool = True
    ) -> "Cameras":
        """Create cameras from normalized intrinsics (pixelSplat, MVSplat).

        Args:
            intrinsics: [B,V,3,3], in units in which the image spans [0,1] on each axis.
            cam_to_world: [B,V,4,4], with OpenCV axes.
            image_size: (h, w) in pixels.
            validate: whether to check the values, as in `Cameras`.

        Returns:
            The cameras, with OpenCV axes and pixel centres at integers.

        Raises:
            ValueError: if a shape or a value is invalid, as in `Cameras`.

        Examples:
            >>> intrinsics, poses = torch.eye(3)[None, None], torch.eye(4)[None, None]
            >>> et.Cameras.from_normalized(intrinsics, poses, (4, 6)).intrinsics[0, 0, 0].tolist()
            [6.0, 0.0, -0.5]
        """
        height, width = check_positive_sizes("image_size", image_size, "hw")
        return cls(_rescale_intrinsics(intrinsics, width, height, shift=0), cam_to_world, image_size, validate=validate)

    @property
    def batch(self) -> int:
        """The number of scenes, B."""
        return self.cam_to_world.shape[0]

    @property
    def views(self) -> int:
        """The number of cameras in each scene, V."""
        return self.cam_to_world.shape[1]

    @property
    def device(self) -> torch.device:
        """The device of the matrices."""
        return self.cam_to_world.device

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the matrices, FP32 or FP64."""
        return self.cam_to_world.dtype

    @property
    def centers(self) -> Tensor:
        """The camera positions in world coordinates, [B,V,3]."""
        return self.cam_to_world[..., :3, 3]

    def to(self, *args: Any, **kwargs: Any) -> "Cameras":
        """Move the cameras to another device, or convert them to FP32 or FP64.

        Args:
            *args: as for `Tensor.to`.
            **kwargs: as for `Tensor.to`.

        Returns:
            The converted cameras.

        Examples:
            >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 6))
            >>> cameras.to(torch.float64).dtype
            torch.float64
        """
        intrinsics, poses = self.intrinsics.to(*args, **kwargs), self.cam_to_world.to(*args, **kwargs)
        return Cameras(intrinsics, poses, self.image_size, validate=False)

    def __getitem__(self, index: Any) -> "Cameras":
        """Select scenes and views, as in `cameras[:, [0, 2]]`. An integer keeps its axis."""
        scenes, views = index if isinstance(index, tuple) else (index, slice(None))
        scenes, views = [i if isinstance(i, slice | list) or not is_integer(i) else [int(i)] for i in (scenes, views)]
        intrinsics, poses = self.intrinsics[scenes][:, views], self.cam_to_world[scenes][:, views]
        return Cameras(intrinsics, poses, self.image_size, validate=False)

    def __repr__(self) -> str:
        return f"Cameras(batch={self.batch}, views={self.views}, image_size={self.image_size}, device={self.device})"

    def resized(self, image_size: Sequence[int]) -> "Cameras":
        """Rescale the intrinsics for resampled images.

        Args:
            image_size: the new (h, w) in pixels.

        Returns:
            Cameras with the same poses and fields of view.

        Raises:
            ValueError: if a size is below 1.

        Examples:
            >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 6))
            >>> cameras.resized((8, 12)).intrinsics[0, 0, 0].tolist()
            [2.0, 0.0, 0.5]
        """
        height, width = check_positive_sizes("image_size", image_size, "hw")
        intrinsics = _rescale_intrinsics(
            self.intrinsics, width / self.image_size[1], height / self.image_size[0], shift=0.5
        )
        return Cameras(intrinsics, self.cam_to_world, image_size, validate=False)

    def relative_to(self, view: int) -> "Cameras":
        """Express the poses in the coordinate frame of one camera.

        Args:
            view: the index of that camera in each scene.

        Returns:
            Cameras in which the pose of `view` is the identity.

        Raises:
            IndexError: if `view` is out of range.

        Examples:
            >>> poses = torch.eye(4).repeat(1, 2, 1, 1)
            >>> poses[0, :, 0, 3] = torch.tensor([5.0, 7.0])
            >>> et.Cameras(torch.eye(3).repeat(1, 2, 1, 1), poses, (4, 6)).relative_to(0).centers[0, :, 0]
            tensor([0., 2.])
        """
        poses = self.cam_to_world.clone()
        poses[..., :3, 3] = self.centers - self.centers[:, view, None]
        rotation = invert_3x3(self.cam_to_world[:, view, None, :3, :3])
        poses = torch.cat([multiply_matrices(rotation, poses[..., :3, :]), poses[..., 3:, :]], -2)
        return Cameras(self.intrinsics, poses, self.image_size, validate=False)

    def rays(self) -> tuple[Tensor, Tensor]:
        """Generate the ray through every pixel centre.

        Returns:
            origins: [B,V,h,w,3], in world coordinates.
            directions: [B,V,h,w,3], of unit length.

        Examples:
            >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 6))
            >>> origins, directions = cameras.rays()
            >>> directions[0, 0, 0, 0]
            tensor([0., 0., 1.])
        """
        directions = compute_ray_directions(self.intrinsics, self.cam_to_world, self.image_size)
        return self.centers[:, :, None, None].expand_as(directions), directions

    def project(self, points: Tensor) -> Projection:
        """Project points into every view.

        Args:
            points: [B,...,3], in world coordinates.

        Returns:
            A `Projection` with `pixels` [B,V,...,2], `z` [B,V,...] and the visibility mask `seen` [B,V,...].

        Raises:
            TypeError: if `points` is not a floating-point tensor.
            ValueError: if `points` has an invalid shape.

        Examples:
            >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 6))
            >>> cameras.project(torch.tensor([[[4.0, 2.0, 2.0]]])).pixels
            tensor([[[[2., 1.]]]])
        """
        check_float("points", points, "...", 3)
        if points.ndim < 2 or len(points) != self.batch:
            raise ValueError(f"points must have shape [{self.batch},...,3], not {list(points.shape)}")
        broadcast_index = (slice(None), slice(None), *[None] * (points.ndim - 2))
        matrix = make_projection_matrix(self.intrinsics, self.cam_to_world)[broadcast_index]
        # One axis at a time, because CPU kernels vectorize poorly over a last axis of size 3.
        x, y, z = (points[:, None, ..., axis] - self.centers[broadcast_index][..., axis] for axis in range(3))
        uz, vz, z = ((row[..., 0] * x).addcmul(row[..., 1], y).addcmul(row[..., 2], z) for row in matrix.unbind(-2))
        divisor = z.masked_fill(z == 0, 1)
        u, v = uz / divisor, vz / divisor
        return Projection(torch.stack([u, v], -1), z, (z > 0) & is_in_image(u, v, self.image_size))

    def z_depth(self, depth: Tensor) -> Tensor:
        """Convert distance along the ray to depth along the optical axis.

        Args:
            depth: [B,V,C,h,w], distances from the camera centre in world units.

        Returns:
            The z-depths, with the shape and dtype of `depth`.

        Raises:
            ValueError: if the shape of `depth` does not match the cameras.

        Examples:
            >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 6))
            >>> cameras.z_depth(torch.ones(1, 1, 1, 4, 6))[0, 0, 0, 0, :2]
            tensor([1.0000, 0.7071])
        """
        return (depth / self._compute_ray_lengths(depth)).to(depth.dtype)

    def ray_depth(self, z_depth: Tensor) -> Tensor:
        """Convert depth along the optical axis to distance along the ray.

        Args:
            z_depth: [B,V,C,h,w], in world units.

        Returns:
            The distances from the camera centre, with the shape and dtype of `z_depth`.

        Raises:
            ValueError: if the shape of `z_depth` does not match the cameras.

        Examples:
            >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 6))
            >>> cameras.ray_depth(torch.ones(1, 1, 1, 4, 6))[0, 0, 0, 0, :2]
            tensor([1.0000, 1.4142])
        """
        return (z_depth * self._compute_ray_lengths(z_depth)).to(z_depth.dtype)

    def _compute_ray_lengths(self, depth: Tensor) -> Tensor:
        check_float("depth", depth, self.batch, self.views, "C", *self.image_size)
        matrix = make_unprojection_matrix(self.intrinsics, self.cam_to_world)
        rays = apply_matrix(matrix[:, :, None, None], make_pixel_grid(self.image_size, matrix))
        return torch.linalg.vector_norm(rays, dim=-1)[:, :, None]
