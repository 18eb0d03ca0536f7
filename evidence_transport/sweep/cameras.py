"""Camera normalization for invariance to view order, origin and scale, and warping between neighbouring views."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ..geometry import Cameras
from ..geometry.projection import apply_matrix, compute_pair_transforms, make_pixel_grid, make_unprojection_matrix

MAX_NEIGHBOURS = 6  # source views per reference view
TARGET_PARALLAX = 0.2  # radians, between a view and its neighbours
DEPTH_TOLERANCE = 0.03  # relative; two depths agree within this plus PIXEL_TOLERANCE
PIXEL_TOLERANCE = 0.15  # pixels of parallax at one baseline
FULL_VOTE_BASELINE = 0.2  # in baselines; the vote of a closer neighbour is weighted down
FULL_AGREEMENT_VOTES = 1.5  # the number of consistent neighbours for an agreement of 1


class NormalizationFrame(NamedTuple):
    order: Tensor  # [V], the input view indices in canonical order
    origin: Tensor  # [3], FP64: the mean camera position
    baseline: Tensor  # FP64: the typical distance between neighbouring cameras


class WarpedMaps(NamedTuple):
    maps: Tensor  # [R,S,C,h,w]
    z: Tensor  # [R,S,h,w], the z-depth in the neighbour divided by that in the reference view
    inside: Tensor  # bool [R,S,h,w], whether the point projects into the neighbour's image


def normalize_cameras(cameras: Cameras, depth: Tensor | None = None) -> tuple[Cameras, NormalizationFrame, Tensor]:
    """Sort one scene's cameras canonically, centre them, and scale them to a baseline of 1.

    Args:
        cameras: [1,V].
        depth: the scene's typical depth in world units, if known. It sets the preferred distance between neighbours.

    Returns:
        The normalized cameras, the frame that maps back to the input, and each view's neighbour indices [V,S].
    """
    poses, intrinsics = cameras.cam_to_world[0].double(), cameras.intrinsics[0].double()
    # Irrational coefficients, so that only identical views have equal sort keys.
    coefficients = torch.arange(2, 20, dtype=poses.dtype, device=poses.device).sqrt().sin()
    order = (torch.cat([poses[:, :3, :3], intrinsics], 1).flatten(1) * coefficients).sum(1).argsort(stable=True)
    order = order[(poses[order, :3, 3] * coefficients[:3]).sum(1).argsort(stable=True)]
    poses, intrinsics = poses[order], intrinsics[order]

    origin = poses[:, :3, 3].mean(0)
    centers = poses[:, :3, 3] - origin
    distances = (centers[:, None] - centers).norm(dim=-1)
    target_distance = distances.mean() / 2 if depth is None else TARGET_PARALLAX * depth
    neighbours = _select_neighbours(distances, poses[:, :3, 2], target_distance)
    baseline = distances.gather(1, neighbours[:, :3]).mean().nan_to_num(0)
    baseline = torch.where(baseline > 0, baseline, 1)
    poses[:, :3, 3] = centers / baseline
    normalized = Cameras(intrinsics[None].float(), poses[None].float(), cameras.image_size, validate=False)
    return normalized, NormalizationFrame(order, origin, baseline), neighbours


def _select_neighbours(distances: Tensor, axes: Tensor, target_distance: Tensor) -> Tensor:
    """Return each view's neighbours [V,S], ranked by similar optical axis and closeness to `target_distance`."""
    view_count = len(distances)
    distance_cost = (distances / target_distance.clamp(min=1e-30) + 1e-3).log().abs()
    cost = 0.3 * distance_cost + (axes[:, None] - axes).norm(dim=-1)
    # Break ties by index, so that rounding errors do not determine the order in a symmetric rig.
    cost = cost + 1e-4 * torch.arange(view_count, device=cost.device)
    return cost.fill_diagonal_(torch.inf).argsort(dim=1)[:, : min(MAX_NEIGHBOURS, view_count - 1)]


class CameraRig:
    """Normalized cameras at one image size. Depth maps are inverse z-depths [V,1,h,w], in which planes are linear."""

    def __init__(self, cameras: Cameras, neighbours: Tensor) -> None:
        self.cameras, self.neighbours = cameras, neighbours
        self.centers = cameras.centers[0]
        intrinsics, poses = cameras.intrinsics, cameras.cam_to_world
        self.focal = (intrinsics[0, :, 0, 0] * intrinsics[0, :, 1, 1]).sqrt()[:, None, None, None]
        self.pixels = make_pixel_grid(cameras.image_size, poses)
        # The rays are [V,h,w,3], at a z-depth of 1.
        self.rays = apply_matrix(make_unprojection_matrix(intrinsics, poses)[0, :, None, None], self.pixels)
        references = torch.arange(cameras.views, device=cameras.device)[:, None]
        homographies, epipoles = compute_pair_transforms(
            intrinsics, poses, torch.cat([references, neighbours], 1)[None]
        )
        self._homographies, self._epipoles = homographies[0, :, :, None, None], epipoles[0, :, :, None, None]
        baselines = (self.centers[neighbours] - self.centers[:, None]).norm(dim=-1)[..., None, None]
        self.vote_weights = (baselines / FULL_VOTE_BASELINE).clamp(max=1)  # [V,S,1,1]

    def unproject_depth(self, inverse_depth: Tensor) -> Tensor:
        """Return the 3D point [V,h,w,3] of each pixel at `inverse_depth`."""
        return self.centers[:, None, None] + self.rays / inverse_depth[:, 0, ..., None]

    def warp_neighbours(self, inverse_depth: Tensor, maps: Tensor, views: slice = slice(None)) -> WarpedMaps:
        """Warp the neighbours' `maps` [V,C,h,w] into the reference `views`, using their `inverse_depth` [R,1,h,w]."""
        height, width = self.cameras.image_size
        neighbours = self.neighbours[views]
        x, y, z = (
            apply_matrix(self._homographies[views], self.pixels)
            .addcmul(self._epipoles[views], inverse_depth[..., None])
            .unbind(-1)
        )
        position = torch.stack([x * (2 / (width - 1)), y * (2 / (height - 1))], -1) / z.clamp(min=1e-6)[..., None] - 1
        warped = grid_sample(maps[neighbours.flatten()], position.flatten(0, 1), "bilinear", "border", True)
        return WarpedMaps(warped.unflatten(0, neighbours.shape), z, (z > 0) & (position.abs().amax(-1) <= 1))

    def compare_depths(
        self, inverse_depth: Tensor, usable: Tensor, *extra_maps: Tensor, views: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """Return each neighbour's depth consistency vote [R,S,h,w] and its warped `extra_maps` [R,S,C,h,w]."""
        reference_depth = inverse_depth[views]
        warped, z, inside = self.warp_neighbours(
            reference_depth, torch.cat([inverse_depth, usable, *extra_maps], 1), views
        )
        source_depth, source_usable = warped[:, :, :2].unbind(2)
        tolerance = DEPTH_TOLERANCE * reference_depth + PIXEL_TOLERANCE / self.focal[views]
        votes = (
            evaluate_gaussian((source_depth * z - reference_depth) / tolerance)
            * (inside & (source_usable > 0.99))
            * usable[views]
        )
        return votes * self.vote_weights[views], warped[:, :, 2:]

    def compute_agreement(self, inverse_depth: Tensor, usable: Tensor) -> Tensor:
        """Return the multi-view depth consistency [V,1,h,w] of each pixel, in [0,1]."""
        return self.combine_votes(self.compare_depths(inverse_depth, usable)[0])

    def combine_votes(self, votes: Tensor) -> Tensor:
        """Reduce the neighbours' `votes` [V,S,h,w] to an agreement [V,1,h,w] in [0,1]."""
        return (votes.sum(1, keepdim=True) / min(FULL_AGREEMENT_VOTES, self.neighbours.shape[1])).clamp(max=1)


def evaluate_gaussian(x: Tensor) -> Tensor:
    """Return exp(-x^2), with the exponent clamped to avoid denormal numbers, which are slow on a CPU."""
    return x.square().clamp_(max=30).neg_().exp_()
