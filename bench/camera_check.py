"""Measure how often the camera check rejects correct captures, and diagnoses perturbed ones.

    python -m bench.camera_check [--windows 3] [--width 160] [--views 4] [--faults NAME ...]

It runs on procedural rooms and on every capture under EVIDENCE_TRANSPORT_SAMPLES, loaded into memory.
"""

import argparse
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import torch
from scipy.spatial.transform import Rotation

from evidence_transport import Cameras, Capture
from evidence_transport.data import check_cameras, choose_views, open_capture, procedural_room

SAMPLE_PATTERNS = "scenes/*", "lego", "formats/tum_rgbd"
OPENGL_FLIP = np.diag([1.0, -1.0, -1.0, 1.0])

Perturbation = Callable[[Capture, np.random.Generator], Capture]


def make_pose_perturbation(transform_poses: Callable[[np.ndarray, np.random.Generator], np.ndarray]) -> Perturbation:
    def perturb_capture(capture: Capture, rng: np.random.Generator) -> Capture:
        cameras = capture.cameras.to(torch.float64)
        poses = torch.from_numpy(transform_poses(cameras.cam_to_world[0].numpy().copy(), rng).copy())
        return replace(capture, cameras=Cameras(cameras.intrinsics, poses[None], cameras.image_size))

    return perturb_capture


def make_intrinsics_perturbation(focal_scale: float, center_scale: float = 1.0) -> Perturbation:
    def perturb_capture(capture: Capture, rng: np.random.Generator) -> Capture:
        cameras = capture.cameras
        intrinsics = cameras.intrinsics * torch.tensor(
            [[focal_scale, 1, center_scale], [1, focal_scale, center_scale], [1, 1, 1]]
        )
        perturbed = Cameras(intrinsics, cameras.cam_to_world, cameras.image_size)
        # Depth files store z-depth, so the ray distance changes with the intrinsics.
        depth = None if capture.depth is None else perturbed.ray_depth(cameras.z_depth(capture.depth))
        return replace(capture, cameras=perturbed, depth=depth)

    return perturb_capture


def make_rotation_noise(pixel_std: float) -> Perturbation:
    """Return a perturbation that rotates each camera by `pixel_std` per axis, in pixels at image width 320."""

    def perturb_capture(capture: Capture, rng: np.random.Generator) -> Capture:
        focal = float(capture.cameras.intrinsics[0, 0, 0, 0]) * 320 / capture.cameras.image_size[1]
        rotations = np.tile(np.eye(4), (len(capture), 1, 1))
        rotations[:, :3, :3] = Rotation.from_rotvec(rng.normal(0, pixel_std / focal, (len(capture), 3))).as_matrix()
        return make_pose_perturbation(lambda poses, _: poses @ rotations)(capture, rng)

    return perturb_capture


def make_depth_scaling(factor: float) -> Perturbation:
    return lambda capture, _: replace(capture, depth=capture.depth * factor)


def compose_perturbations(first: Perturbation, second: Perturbation) -> Perturbation:
    return lambda capture, rng: second(first(capture, rng), rng)


def shuffle_poses(poses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    while np.array_equal(shuffled := rng.permutation(poses), poses):
        pass
    return shuffled


def swap_two_poses(poses: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    pair = rng.choice(len(poses), 2, replace=False)
    poses[pair] = poses[pair[::-1]]
    return poses


def select_window(capture: Capture, view_count: int, anchor: int) -> Capture:
    """Return `view_count` overlapping views of `capture`, without depth."""
    return replace(capture.select(choose_views(capture.cameras, view_count, 0, anchor=anchor).context), depth=None)


# Name -> (expected `CameraCheck.cause`, perturbation). The cause is None if the cameras should pass.
PERTURBATIONS: dict[str, tuple[str | None, Perturbation]] = {
    "as published": (None, lambda capture, _: capture),
    "poses 1 px off": (None, make_rotation_noise(1)),
    "poses 2 px off": (None, make_rotation_noise(2)),
    "poses 4 px off": (None, make_rotation_noise(4)),
    "focal 3% off": (None, make_intrinsics_perturbation(1.03)),
    "other axes": ("axes", make_pose_perturbation(lambda poses, _: poses @ OPENGL_FLIP)),
    "inverted": ("inverted", make_pose_perturbation(lambda poses, _: np.linalg.inv(poses))),
    "next frame's pose": ("mispaired", make_pose_perturbation(lambda poses, _: np.roll(poses, -1, 0))),
    "shuffled": ("mispaired", make_pose_perturbation(shuffle_poses)),
    "two swapped": ("mispaired", make_pose_perturbation(swap_two_poses)),
    "focal x0.5": ("focal length", make_intrinsics_perturbation(0.5)),
    "focal x1.25": ("focal length", make_intrinsics_perturbation(1.25)),
    "focal x2": ("focal length", make_intrinsics_perturbation(2)),
    "intrinsics x2": ("image size", make_intrinsics_perturbation(2, 2)),
    "depth x0.5": ("depth unit", make_depth_scaling(0.5)),
    "depth x1000": ("depth unit", make_depth_scaling(1000)),
    "other axes, 2 px off": (
        "axes",
        compose_perturbations(make_rotation_noise(2), make_pose_perturbation(lambda poses, _: poses @ OPENGL_FLIP)),
    ),
    "focal x2, 2 px off": (
        "focal length",
        compose_perturbations(make_rotation_noise(2), make_intrinsics_perturbation(2)),
    ),
}


def load_captures(width: int) -> Iterator[tuple[str, Capture]]:
    for seed in range(3):
        yield f"room:{seed}", procedural_room(seed, 12, (round(0.75 * min(width, 160)), min(width, 160)))
    root = os.environ.get("EVIDENCE_TRANSPORT_SAMPLES")
    for path in sorted(path for pattern in SAMPLE_PATTERNS for path in Path(root).glob(pattern)) if root else ():
        index = open_capture(path)
        yield path.name, index.load(width=min(width, index.cameras.image_size[1]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--windows", type=int, default=3)
    parser.add_argument("--width", type=int, default=320)
    parser.add_argument("--views", type=int, help="reduce each capture to this many views, without depth")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", nargs="*", default=list(PERTURBATIONS), choices=list(PERTURBATIONS))
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    rng, counts, seconds = np.random.default_rng(arguments.seed), defaultdict(Counter), defaultdict(list)
    for name, capture in load_captures(arguments.width):
        for fault in arguments.faults:
            cause, perturb_capture = PERTURBATIONS[fault]
            if cause == "depth unit" and (capture.depth is None or arguments.views):
                continue
            for anchor in rng.permutation(len(capture))[: arguments.windows].tolist():
                perturbed = perturb_capture(
                    select_window(capture, arguments.views, anchor) if arguments.views else capture, rng
                )
                views = list(range(arguments.views or 6))
                if not arguments.views:
                    with suppress(ValueError):
                        views = [view for part in choose_views(perturbed.cameras, anchor=anchor) for view in part]
                start = time.process_time()
                result = check_cameras(perturbed, views)
                seconds[fault].append(time.process_time() - start)
                diagnosis = "with the expected cause" if result.cause == cause else "with another cause"
                outcome = f"rejected {diagnosis}" if result.verdict == "wrong" else result.verdict
                outcome += ", a view skipped" if result.bad_views.keys() & views else ""
                counts[fault][outcome] += 1
                if outcome != ("rejected with the expected cause" if cause else "right"):
                    print(f"  {name}, {fault}, views {views}: {outcome}: {result.message} {result.bad_views or ''}")
    for fault, outcomes in counts.items():
        print(f"{fault:22} {np.median(seconds[fault]):.2f} s  {dict(outcomes)}")


if __name__ == "__main__":
    main()
