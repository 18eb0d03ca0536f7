import math
import re
import subprocess
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

from evidence_transport.data import check_cameras, choose_views, load_capture, open_capture, procedural_room
from evidence_transport.data.camera_check import CameraChecker, residuals
from evidence_transport.sweep import estimate_depth_maps
from tests.data import plane_capture
from tests.data.room_capture import (
    OPENGL_FLIP,
    corrupt_view_pose,
    make_room,
    rotate_poses,
    transform_poses,
    write_capture,
)

FOCAL = float(make_room().cameras.intrinsics[0, 0, 0, 0])
SCENES = [f"scenes/{name}" for name in ("livingroom", "office_hall", "office_sofa", "cabinet", "rooftop")]


def transpose_rotations(matrices):
    matrices[:, :3, :3] = matrices[:, :3, :3].transpose(0, 2, 1)
    return matrices


def remove_texture(capture):
    return replace(capture, images=torch.full_like(capture.images, 0.5))


def test_correct_cameras_have_subpixel_error(tmp_path):
    for capture in (
        make_room(),
        write_capture(tmp_path / "room"),
        replace(make_room(), images=(make_room().images * 255).byte()),
    ):
        result = check_cameras(capture, range(6))
        assert (result.verdict, result.cause, result.bad_views) == ("right", None, {}) and 0.01 < result.error < 0.15


@pytest.mark.parametrize(
    ("overrides", "cause", "pattern"),
    [
        ({"matrices": lambda m: m @ OPENGL_FLIP}, "axes", r"have OpenCV axes .* read as having OpenGL axes"),
        ({"matrices": lambda m: m[..., [1, 0, 2, 3]] * [-1, 1, 1, 1]}, "axes", r"\(x down, y right, z backward\)"),
        ({"matrices": np.linalg.inv}, "inverted", r"are swapped \(the views"),
        ({"matrices": lambda m: np.linalg.inv(m @ OPENGL_FLIP)}, "inverted", "are swapped, and they have OpenCV axes"),
        ({"matrices": transpose_rotations}, "inverted", "rotations are inverted"),
        ({"matrices": lambda m: m[1:]}, "mispaired", "listed 1 frame earlier"),
        ({"matrices": lambda m: m[::-1]}, "mispaired", "in reverse order"),
        ({"matrices": lambda m: np.delete(m, 3, 0)}, "mispaired", r"from about [34]\.png on"),
        ({"matrices": lambda m: m[[4, 7, 0, 8, 2, 1, 3, 5, 6]]}, "mispaired", r"as 0\.png fits that of 2\.png"),
        ({"fl_x": FOCAL * 2, "fl_y": FOCAL * 2}, "focal length", r"one 0\.(49|5)\d* times as long"),
        ({"fl_x": 35, "fl_y": 35}, "focal length", r"one (2\.9|3)\S* times as long"),
        ({"fl_x": FOCAL / 2, "fl_y": FOCAL / 2, "cx": 32, "cy": 24}, "image size", r"multiplied by (1\.9|2)"),
        ({"depth_unit_scale_factor": 0.002}, "depth unit", r"--depth-scale 0\.001 "),
        ({"depth_unit_scale_factor": 1.0}, "depth unit", r"--depth-scale 0\.001 "),
    ],
)
def test_camera_error_diagnosis(tmp_path, overrides, cause, pattern):
    result = check_cameras(write_capture(tmp_path / "room", **overrides), range(6))
    assert (result.verdict, result.cause) == ("wrong", cause) and re.search(pattern, result.message), result.message


def test_random_rotations_have_unknown_cause():
    other = transform_poses(
        make_room(), lambda poses: rotate_poses(poses, np.random.default_rng(0).normal(0, 0.3, (len(poses), 3)))
    )
    assert check_cameras(other).cause == "unknown"


@pytest.mark.parametrize("views", [2, 3, 4, 9])
def test_small_pose_noise_is_accepted(views):
    for seed in range(3):
        rotations = np.random.default_rng(seed).normal(0, 1.5 / FOCAL, (views, 3))
        result = check_cameras(
            transform_poses(
                make_room().select(range(views)), lambda poses, rotations=rotations: rotate_poses(poses, rotations)
            )
        )
        assert result.verdict != "wrong" and not result.error < 0.15


@pytest.mark.parametrize("is_moving", [False, True])
def test_robust_to_watermark_and_moving_object(is_moving):
    images, patch = make_room().images.clone(), interpolate(torch.rand(1, 3, 10, 13), (32, 42), mode="bilinear")[0]
    for image, (y, x) in zip(images[0], np.random.default_rng(0).integers(0, 60, (9, 2)) * is_moving, strict=True):
        image[:, y : y + 32, x : x + 42] = patch
    result = check_cameras(replace(make_room(), images=images, depth=None))
    assert (result.verdict, result.bad_views) == ("right", {}) and result.error < 0.3


def test_textureless_capture_uses_depth():
    flipped = remove_texture(transform_poses(make_room(), lambda poses: poses @ OPENGL_FLIP))
    assert check_cameras(remove_texture(make_room())).verdict == "right" and check_cameras(flipped).cause == "axes"
    assert check_cameras(replace(remove_texture(make_room()), depth=make_room().depth * 3)).cause == "depth unit"
    result = check_cameras(replace(flipped, depth=None))
    assert result.verdict == "cannot tell" and math.isnan(result.error)
    assert check_cameras(make_room().select([0])).verdict == "cannot tell"


@cache
def make_small_room(contrast=1.0):
    """Return a room without depth, at a size too small for verified SIFT matches."""
    capture = procedural_room(0, views=6, size=(39, 52))
    return replace(capture, images=0.5 + contrast * (capture.images - 0.5), depth=None)


@pytest.mark.parametrize("order", [[1, 0], [1, 2, 0], [1, 2, 3, 0], [2, 1, 0, 3], [0, 4, 2, 3, 1, 5]], ids=str)
def test_sweep_detects_mispairing_without_sift(order):
    capture = make_small_room().select(range(len(order)))
    correct, mispaired = check_cameras(capture), check_cameras(transform_poses(capture, lambda poses: poses[order]))
    assert correct.verdict == ("right" if len(order) > 2 else "cannot tell")
    assert (mispaired.verdict, mispaired.cause) == ("wrong", "mispaired") and "plane sweep" in mispaired.message
    image, pose_index = map(capture.names.index, re.search(r"as (\S+) fits that of (\S+) ", mispaired.message).groups())
    assert order[pose_index] == image


@pytest.mark.parametrize("view_count", [2, 3, 4])
@pytest.mark.parametrize("defect", ["low contrast", "narrow baseline"])
def test_low_sweep_confidence_is_not_rejected(view_count, defect):
    if defect == "low contrast":
        capture = make_small_room(0.03).select(range(view_count))
        capture = replace(capture, images=(capture.images + 0.01 * torch.randn_like(capture.images)).clamp(0, 1))
    else:
        capture = make_small_room().select([0] * view_count)
        capture = transform_poses(
            capture, lambda poses: poses + 1e-3 * np.eye(4, k=3) * np.arange(view_count)[:, None, None]
        )
    assert estimate_depth_maps(capture.images, capture.cameras).confidence.mean() < 0.04
    assert check_cameras(capture).verdict == "cannot tell"


def test_swapped_views_with_partial_sift_matches():
    capture = replace(procedural_room(2, views=6, size=(48, 64)), depth=None)
    assert check_cameras(transform_poses(capture, lambda poses: poses[[0, 4, 2, 3, 1, 5]])).cause == "mispaired"


def test_masked_object_on_white_background():
    capture = make_small_room().select(range(4))
    masks = torch.zeros_like(capture.images[:, :, 0], dtype=torch.bool)
    masks[..., 6:33, 8:44] = True
    capture = replace(capture, images=torch.where(masks[:, :, None], capture.images, 1), masks=masks)
    assert check_cameras(capture).verdict == "right"
    assert check_cameras(transform_poses(capture, lambda poses: np.roll(poses, 1, 0))).cause == "mispaired"


@pytest.mark.parametrize(("name", "views"), [("cabinet", [5, 0, 8, 13]), ("office_hall", [6, 0, 9, 15])])
def test_real_views_rejected_only_when_mispaired(sample_data, name, views):
    capture = replace(load_capture(sample_data / "scenes" / name, width=160, views=views), depth=None)
    assert check_cameras(capture).verdict != "wrong"
    assert check_cameras(transform_poses(capture, lambda poses: poses[[2, 1, 0, 3]])).cause == "mispaired"


def test_non_overlapping_views_report_no_depth_unit_error(tmp_path):
    poses = np.tile(np.eye(4), (6, 1, 1))
    poses[:, :3, 3] = np.outer(np.arange(6) * 6, np.cross(plane_capture.PLANE_NORMAL, [0, 1, 0]))
    assert (
        check_cameras(
            remove_texture(load_capture(plane_capture.write_transforms(tmp_path, plane_capture.PlaneRig(poses=poses))))
        ).cause
        is None
    )


def test_single_outlier_view_is_reported():
    images = make_room().images.clone()
    images[0, 4] = make_room(1).images[0, 0]
    for capture, pattern in (
        (corrupt_view_pose(make_room(), 4), "its epipolar error is"),
        (replace(make_room(), images=images), "no feature matches"),
    ):
        result = check_cameras(capture, range(6))
        assert (result.verdict, list(result.bad_views)) == ("right", [4]) and pattern in result.bad_views[4]


def test_unreadable_neighbour_is_skipped(tmp_path):
    directory = write_capture(tmp_path / "room", matrices=np.linalg.inv)
    (directory / "7.png").write_bytes(b"damaged")
    assert check_cameras(directory, range(6)).cause == "inverted"
    with pytest.raises(ValueError, match=r"7\.png"):
        check_cameras(directory)


def test_only_camera_check_requires_opencv():
    program = """
import sys
sys.modules.update(dict.fromkeys(["cv2", "scipy", "PIL"]))
import evidence_transport as et
room = et.data.procedural_room(size=(36, 48))
et.data.choose_views(room.cameras)
print(et.reconstruct(room.images, room.cameras, resolution=16).support.any().item())
et.data.check_cameras(room)
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout == "True\n" and "cv2 is not installed. It comes with the cli extra" in result.stderr


def test_pair_count_is_linear_in_view_count(monkeypatch):
    monkeypatch.setattr(residuals, "match_features", lambda *_: None)
    for views in (40, 160):
        capture = transform_poses(
            remove_texture(make_room()).select([0] * views),
            lambda poses: poses + np.eye(4, k=3) * np.c_[: len(poses)][:, None],
        )
        checker = CameraChecker(replace(capture, depth=None))
        checker.check(range(views))
        assert views < len(checker.matched) <= 9 * views
        checker = CameraChecker(replace(capture, depth=None))
        checker.check(range(6))
        assert len(checker.views) == 18


@pytest.mark.parametrize("path", [*SCENES, "lego", "formats/tum_rgbd"])
def test_real_captures_with_correct_and_corrupted_poses(sample_data, path):
    index = open_capture(sample_data / path)
    views = [view for part in choose_views(index.cameras) for view in part]
    assert check_cameras(index, views).verdict == "right"
    capture = index.load(width=160)
    assert check_cameras(transform_poses(capture, lambda poses: poses @ OPENGL_FLIP), views).cause == "axes"
    assert check_cameras(transform_poses(capture, lambda poses: np.roll(poses, -1, 0)), views).cause == "mispaired"
