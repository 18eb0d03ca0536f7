"""Depth maps from OpenCV's semi-global matcher, the baseline of `sweep_quality.py`."""

import math

import cv2
import numpy as np
import torch
from torch import Tensor

from evidence_transport import Capture

BLOCK_SIZE = 5
MAX_TANGENT = 1.5  # the tangent of the rectified image's maximum half-angle


def estimate_opencv_depth(views: Capture) -> Tensor:
    """Return depth along the ray [1,V,1,h,w]: the per-pixel median over matched pairs, or 0 if there is none.

    The matcher requires a disparity range, which is derived from the minimum ground-truth depth.
    """
    cv2.setNumThreads(torch.get_num_threads())
    images = (views.images[0].movedim(1, -1) * 255).round().byte().contiguous().numpy()
    intrinsics, poses = views.cameras.intrinsics[0].double().numpy(), views.cameras.cam_to_world[0].double().numpy()
    min_depth = 0.8 * float(views.depth[views.depth > 0].quantile(0.005))
    depth_maps = []
    for reference in range(len(views)):
        pairs = ([reference, other] for other in range(len(views)) if other != reference)
        pair_depths = [_estimate_pair_depth(images[pair], intrinsics[pair], poses[pair], min_depth) for pair in pairs]
        depth_maps.append(torch.from_numpy(np.stack(pair_depths)).nanquantile(0.5, 0).nan_to_num(0))
    return torch.stack(depth_maps)[None, :, None].float()


def _estimate_pair_depth(images: np.ndarray, intrinsics: np.ndarray, poses: np.ndarray, min_depth: float) -> np.ndarray:
    """Return the first view's depth [h,w], NaN where unmatched. Rectification makes it the left view."""
    height, width = images.shape[1:3]
    right = poses[1, :3, 3] - poses[0, :3, 3]
    down = np.cross(poses[0, :3, 2], right)
    axes = np.stack([right, down, np.cross(right, down)])
    rectifications = axes / np.linalg.norm(axes, axis=1, keepdims=True) @ poses[:, :3, :3] @ np.linalg.inv(intrinsics)
    rays = (
        np.stack([*np.meshgrid(np.arange(width), np.arange(height)), np.ones((height, width))], -1)
        @ rectifications[0].T
    )
    tangents = rays[..., :2] / rays[..., 2:].clip(1e-9)
    low, high = tangents.min((0, 1)).clip(-MAX_TANGENT), tangents.max((0, 1)).clip(max=MAX_TANGENT)
    if (high - low).min() < 0.1:  # the camera looks along the baseline
        return np.full((height, width), np.nan)

    focal, baseline = intrinsics[0, 0, 0], np.linalg.norm(right)
    disparity_count = 16 * math.ceil(focal * baseline / min_depth / 16)
    corner = focal * low - (disparity_count, 0)  # the matcher skips disparity_count columns on the left
    warps = np.array([[focal, 0, -corner[0]], [0, focal, -corner[1]], [0, 0, 1]]) @ rectifications
    size = np.ceil(focal * high - corner).astype(int).tolist()
    matcher = cv2.StereoSGBM.create(
        numDisparities=disparity_count,
        blockSize=BLOCK_SIZE,
        P1=24 * BLOCK_SIZE**2,
        P2=96 * BLOCK_SIZE**2,
        disp12MaxDiff=1,
        preFilterCap=63,
        uniquenessRatio=10,
        speckleWindowSize=100,
        speckleRange=2,
        mode=cv2.StereoSGBM_MODE_HH,
    )
    rectified = [
        cv2.warpPerspective(*view, size, borderMode=cv2.BORDER_REPLICATE) for view in zip(images, warps, strict=True)
    ]
    inverse_warp_flags = cv2.INTER_NEAREST | cv2.WARP_INVERSE_MAP
    disparity = (
        cv2.warpPerspective(matcher.compute(*rectified), warps[0], (width, height), flags=inverse_warp_flags) / 16
    )

    matched_pixels = (rays - (disparity / focal * rays[..., 2])[..., None] * (1, 0, 0)) @ np.linalg.inv(
        rectifications[1]
    ).T
    inside = (
        (matched_pixels[..., :2] >= 0) & (matched_pixels[..., :2] <= matched_pixels[..., 2:] * (width - 1, height - 1))
    ).all(-1)
    inverse_depth = disparity * rays[..., 2] / (focal * baseline * np.linalg.norm(rays, axis=-1))
    return 1 / np.where(inside & (disparity > 0) & (rays[..., 2] > 0), inverse_depth, np.nan)
