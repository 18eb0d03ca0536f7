"""Procedural room captures in memory and on disk, with optional camera errors."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from evidence_transport import Cameras
from evidence_transport.data import procedural_room

OPENGL_FLIP = np.diag([1.0, -1.0, -1.0, 1.0])


@cache
def make_room(seed=0):
    return procedural_room(seed, views=9, size=(96, 128))


def transform_poses(capture, transform):
    """Return `capture` with its poses [V,4,4] replaced by `transform(poses)`."""
    cameras = capture.cameras.to(torch.float64)
    poses = torch.tensor(np.array(transform(cameras.cam_to_world[0].numpy().copy())))
    return replace(capture, cameras=Cameras(cameras.intrinsics, poses[None], cameras.image_size))


def rotate_poses(poses, rotation_vectors):
    poses[:, :3, :3] = poses[:, :3, :3] @ Rotation.from_rotvec(rotation_vectors).as_matrix()
    return poses


def corrupt_view_pose(capture, view):
    return transform_poses(
        capture, lambda poses: rotate_poses(poses, np.outer(np.arange(len(poses)) == view, [0.06, 0.02, 0.06]))
    )


def write_capture(directory, capture=None, *, matrices=lambda stored: stored, suffix=".png", **overrides):
    """Write a transforms.json capture. `matrices` transforms the stored poses; `overrides` replace top-level keys."""
    capture = capture or make_room()
    directory.mkdir(parents=True)
    z = capture.cameras.z_depth(capture.depth)[0, :, 0].numpy()
    frames = []
    for view, matrix in enumerate(matrices(capture.cameras.cam_to_world[0].double().numpy() @ OPENGL_FLIP)):
        paths = {"file_path": f"{view}{suffix}", "depth_file_path": f"depth-{view}.png"}
        Image.fromarray((capture.images[0, view].permute(1, 2, 0) * 255).round().byte().numpy()).save(
            directory / paths["file_path"]
        )
        Image.fromarray((z[view] * 1000).round().astype(np.uint16)).save(directory / paths["depth_file_path"])
        frames.append(paths | {"transform_matrix": matrix.tolist()})
    (height, width), focal = capture.cameras.image_size, float(capture.cameras.intrinsics[0, 0, 0, 0])
    intrinsics = {"w": width, "h": height, "fl_x": focal, "fl_y": focal, "cx": width / 2, "cy": height / 2}
    (directory / "transforms.json").write_text(json.dumps(intrinsics | overrides | {"frames": frames}))
    return directory
