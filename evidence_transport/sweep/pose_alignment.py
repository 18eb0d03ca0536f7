"""Small rotation corrections that align the images, since real poses are often off by a pixel or two.

This is photometric bundle adjustment by Gauss-Newton steps. Each block of pixels has its own depth, which a Schur
complement eliminates, so only residuals that no depth explains rotate a camera. Some rotations are nearly equivalent
to a change of all depths, and are sensitive to noise. A prior constrains them, and weakens as the other rotations
show the poses to be inaccurate. Rotations are axis-angle vectors [V,3] in FP64.
"""

import math

import torch
from torch import Tensor
from torch.linalg import cross
from torch.nn.functional import avg_pool2d, interpolate

from ..geometry import Cameras
from ..geometry.projection import apply_matrix, make_projection_matrix, multiply_matrices
from .cameras import CameraRig
from .filters import compute_local_mean
from .matching import PyramidLevel

ITERATION_COUNT = 10
MAX_ROTATION = math.radians(1)  # a larger limit would mask incorrect poses
BLOCK_SIZE = 4  # pixels along each side
MIN_CONTRAST = 0.01  # in log colour; detail with less contrast is attenuated
ROBUST_LOSS_SCALE = 0.1  # the squared residual at which a block's weight is 1/4
ROTATION_PRIOR_WEIGHT = 0.03  # divided by the mean squared rotation, so accurate poses are constrained more
INITIAL_POSE_ERROR = 0.03  # pixels


def estimate_rotation_corrections(level: PyramidLevel, inverse_depth: Tensor) -> Tensor:
    """Estimate each camera's rotation correction [V,3] from an approximate `inverse_depth` [V,1,h,w]."""
    grey = level.color.mean(1, keepdim=True)
    detail = grey - compute_local_mean(grey)
    detail = detail * (compute_local_mean(detail.square()) + MIN_CONTRAST**2).rsqrt()
    maps = torch.cat([detail, *torch.gradient(detail, dim=(3, 2)), level.usable], 1)
    height, width = maps.shape[2:]
    focal = level.rig.focal.mean()
    rotations = torch.zeros_like(level.rig.centers, dtype=torch.float64)
    for _ in range(ITERATION_COUNT):
        rig = CameraRig(rotate_cameras(level.rig.cameras, rotations), level.rig.neighbours)
        moments = _compute_moments(rig, inverse_depth, maps)
        jacobians = _compute_flow_jacobians(rig, inverse_depth) / focal
        step, depth_step = _solve_gauss_newton_step(rig, moments, jacobians, rotations * focal)
        rotations = rotations + step / focal
        rotations = rotations / (rotations.norm(dim=-1, keepdim=True) / MAX_ROTATION).clamp(min=1)
        depth_step = depth_step.clamp(-1, 1).float().view(len(maps), 1, -(-height // BLOCK_SIZE), -1) / focal
        inverse_depth = inverse_depth + interpolate(depth_step, scale_factor=BLOCK_SIZE)[..., :height, :width]
    return rotations


def rotate_cameras(cameras: Cameras, rotations: Tensor) -> Cameras:
    """Rotate one scene's cameras about their centres, with a second-order series for small angles."""
    poses = cameras.cam_to_world.clone()
    axes = poses[0, :, :3, :3].mT.double()
    first_order = cross(rotations[:, None], axes)
    poses[0, :, :3, :3] = (axes + first_order + cross(rotations[:, None], first_order) / 2).mT
    return Cameras(cameras.intrinsics, poses, cameras.image_size, validate=False)


def _average_blocks(maps: Tensor) -> Tensor:
    """Average `maps` [...,C,h,w] over each block of pixels, to [...,N,C] in FP64."""
    means = avg_pool2d(maps.flatten(0, -4), BLOCK_SIZE, ceil_mode=True)
    return means.unflatten(0, maps.shape[:-3]).flatten(-2).mT.double()


def _compute_moments(rig: CameraRig, inverse_depth: Tensor, maps: Tensor) -> Tensor:
    """Return the block means [V,S,N,3,3] of the outer product of (x gradient, y gradient, residual)."""
    warped, _, inside = rig.warp_neighbours(inverse_depth, maps)
    source, gradient_x, gradient_y, usable = warped.unbind(2)
    terms = (
        torch.stack([gradient_x, gradient_y, source - maps[:, :1]], 2)
        * (inside * (usable > 0.99) * maps[:, 3:])[:, :, None]
    )
    return _average_blocks((terms[:, :, None] * terms[:, :, :, None]).flatten(2, 3)).unflatten(-1, (3, 3))


def _compute_flow_jacobians(rig: CameraRig, inverse_depth: Tensor) -> Tensor:
    """Return the Jacobians [V,S,N,2,7] of a block's source position in both rotations and its inverse depth."""
    rays = _average_blocks(rig.rays.movedim(-1, 1))[:, None, :, None]
    baselines = (rig.centers[:, None] - rig.centers[rig.neighbours])[:, :, None, None].double()
    source_rays = rays + _average_blocks(inverse_depth)[:, None, :, None] * baselines
    projection = make_projection_matrix(rig.cameras.intrinsics, rig.cameras.cam_to_world)[
        0, rig.neighbours, None
    ].double()
    pixel = (projection * source_rays).sum(-1, keepdim=True)
    z = pixel[..., 2:, :].clamp(min=0.1)
    flow = (projection[..., :2, :] - pixel[..., :2, :] / z * projection[..., 2:, :]) / z
    return torch.cat(
        [cross(rays, flow), cross(flow, source_rays), apply_matrix(flow, baselines[..., 0, :])[..., None]], -1
    )


def _solve_gauss_newton_step(
    rig: CameraRig, moments: Tensor, jacobians: Tensor, rotations: Tensor
) -> tuple[Tensor, Tensor]:
    """Solve for one update of `rotations` [V,3] and of the blocks' inverse depths [V,N], all in pixels."""
    view_count, source_count = jacobians.shape[:2]
    weighted = multiply_matrices(moments[..., :2], jacobians)  # [V,S,N,3,7]
    curvature, slope = (weighted[..., :2, 6] * jacobians[..., 6]).sum(-1), weighted[..., 2, 6]
    residual = moments[..., 2, 2] - slope.square() / (curvature + 0.06)  # the residual at the optimal depth
    weighted = weighted / (1 + residual / ROBUST_LOSS_SCALE).square()[..., None, None]

    # A view's equations involve its own rotation and its neighbours'. `selection` picks those of each pair.
    eye = torch.eye(3 + 3 * source_count, dtype=jacobians.dtype, device=jacobians.device)
    selection = torch.cat([eye[:3].expand(source_count, -1, -1), eye[3:].view(source_count, 3, -1)], 1)
    pair_hessians = jacobians[..., :6].flatten(2, 3).mT @ weighted[..., :2, :6].flatten(2, 3)
    coupling = ((weighted[..., :2, :6] * jacobians[..., 6:]).sum(-2) @ selection).sum(1)
    curvature, slope = (weighted[..., :2, 6] * jacobians[..., 6]).sum((1, 3)) + 1e-3, weighted[..., 2, 6].sum(1)
    hessian = (selection.mT @ pair_hessians @ selection).sum(1) - coupling.mT @ (coupling / curvature[..., None])
    gradient = (weighted[..., 2, :6].sum(2)[:, :, None] @ selection).sum(1) - (slope / curvature)[:, None] @ coupling

    view_indices = torch.arange(3 * view_count, device=jacobians.device).view(view_count, 3)
    indices = torch.cat([view_indices, view_indices[rig.neighbours].flatten(1)], 1)  # [V,3+3S]
    prior_weight = ROTATION_PRIOR_WEIGHT / (rotations.square().mean() + INITIAL_POSE_ERROR**2)
    hessian = (
        prior_weight.expand(3 * view_count).diag().index_put((indices[..., None], indices[:, None]), hessian, True)
    )
    gradient = (prior_weight * rotations.flatten()).index_put((indices,), gradient[:, 0], True)
    step = -torch.linalg.solve_ex(hessian, gradient).result
    return step.view(-1, 3), -(slope + (coupling @ step[indices, None])[..., 0]) / curvature
