"""`reconstruct` on photos and videos without poses."""

import json
import shutil

import cv2
import numpy as np
import pycolmap
import pytest
from PIL import Image
from PIL.ExifTags import IFD, Base
from scipy.spatial.transform import Rotation

from evidence_transport.data import open_capture, procedural_room
from evidence_transport.data.pose_estimation import structure_from_motion
from evidence_transport.jobs import Job
from evidence_transport.workflows.reconstruction import export_result, reconstruct_capture
from evidence_transport.workflows.reconstruction.poses import resolve_poses
from tests.data.unposed_input import make_texture, write_video

VIEW_COUNT, HEIGHT, WIDTH = 6, 192, 256
NAMES = [f"IMG {view}é.JPG" for view in range(VIEW_COUNT)]


@pytest.fixture(scope="module")
def room():
    return procedural_room(0, VIEW_COUNT, (HEIGHT, WIDTH))


@pytest.fixture(scope="module")
def frames(room):
    return list((room.images[0].permute(0, 2, 3, 1) * 255).round().byte().numpy())


@pytest.fixture(scope="module")
def project(tmp_path_factory, room, frames):
    """A directory with photos/, of which two cannot register, and result/ with their estimated poses."""
    root = tmp_path_factory.mktemp("été 1")
    (root / "photos").mkdir()
    focal_35mm = round(float(room.cameras.intrinsics[0, 0, 0, 0]) * np.hypot(36, 24) / np.hypot(HEIGHT, WIDTH))
    for view, frame in enumerate(frames):
        exif = Image.Exif()
        exif[Base.Orientation], exif[IFD.Exif] = (1, 8, 3, 6)[view % 4], {Base.FocalLengthIn35mmFilm: focal_35mm}
        Image.fromarray(np.rot90(frame, -view)).save(root / "photos" / NAMES[view], exif=exif, quality=95)
    Image.new("RGB", (WIDTH, HEIGHT), "gray").save(root / "photos/wall.jpg")
    (root / "photos/empty.jpg").touch()
    resolve_poses(root / "photos", root / "result", Job())
    return root


def assert_matches_room(path, room):
    cameras, expected = open_capture(path).cameras, room.cameras.cam_to_world[0].double().numpy()
    actual = cameras.cam_to_world[0].double().numpy()
    similarity = pycolmap.estimate_sim3d(actual[:, :3, 3], expected[:, :3, 3])
    np.testing.assert_allclose(similarity * actual[:, :3, 3], expected[:, :3, 3], atol=0.05)
    np.testing.assert_allclose(actual[0, :3, :3].T @ actual[:, :3, :3], expected[:, :3, :3], atol=0.02)


def test_estimated_poses_match_ground_truth(project, room):
    assert open_capture(project / "result/poses").names == tuple(NAMES)
    assert_matches_room(project / "result/poses", room)
    unregistered = json.loads((project / "result/poses/poses.json").read_text())["unregistered"]
    assert unregistered.keys() == {"empty.jpg", "wall.jpg"}
    assert "unreadable" in unregistered["empty.jpg"] and "too few features" in unregistered["wall.jpg"]
    assert sorted(path.name for path in (project / "photos").iterdir()) == [*NAMES, "empty.jpg", "wall.jpg"]


def test_reconstruct_reuses_poses_after_moving(project, tmp_path, monkeypatch):
    root = shutil.copytree(project, tmp_path / "moved")
    monkeypatch.delattr(structure_from_motion, "estimate_poses")
    summary = reconstruct_capture(root / "photos", root / "result", width=48, resolution=24, refine_steps=0)
    assert summary["capture"] == "photos" and summary["metrics"]["psnr"] > 17
    assert "6 of 8" in summary["warnings"][0] and "scale is arbitrary" in summary["warnings"][0]
    assert "Not registered: wall.jpg (too few features" in " ".join(summary["warnings"])
    with pytest.raises(FileExistsError, match="--overwrite"):
        reconstruct_capture(root / "photos", root / "result")
    with pytest.raises(ValueError, match=r"has no poses; .* poses directory"):
        export_result(root / "result", root / "export", capture=root / "photos")


@pytest.mark.parametrize("change", ["content", "removed photo", "removed copy", "width"])
def test_change_invalidates_poses(project, tmp_path, monkeypatch, change):
    root = shutil.copytree(project, tmp_path / "copy")
    if change == "content":
        shutil.copyfile(root / "photos" / NAMES[0], root / "photos" / NAMES[1])
    elif change != "width":
        (root / ("photos" if change == "removed photo" else "result/poses/images") / NAMES[0]).unlink()
    monkeypatch.setattr(structure_from_motion, "estimate_poses", lambda images, progress: (None, {}))
    with pytest.raises(ValueError, match="could be registered"):
        resolve_poses(root / "photos", root / "result", Job(overwrite=True), 2000 if change == "width" else None)
    assert (root / "result/poses/sparse/0/images.bin").is_file()


def test_numbered_photos_keep_their_pixels(tmp_path, frames):
    (tmp_path / "photos").mkdir()
    for view, frame in enumerate(frames[:4], 1):
        Image.fromarray(frame).save(tmp_path / f"photos/{view:06d}.png")
    index = open_capture(resolve_poses(tmp_path / "photos", tmp_path / "result", Job())[0])
    assert index.names == ("000001.png", "000002.png", "000003.png", "000004.png")
    for name, frame in zip(index.names, frames, strict=False):
        with Image.open(index.path / "images" / name) as image:
            np.testing.assert_array_equal(image, frame)


def test_video_replaces_earlier_poses(project, tmp_path, room, frames):
    out, labels = shutil.copytree(project / "result", tmp_path / "result"), set()
    path = write_video(tmp_path / "clip.mp4", frames, rotation=-90)
    poses, _ = resolve_poses(path, out, Job(overwrite=True, progress=lambda label, *_: labels.add(label)))
    assert {file.name for file in (poses / "images").iterdir()} == {f"frame_{i:06d}.jpg" for i in range(VIEW_COUNT)}
    assert {"Extracting frames", "Matching image pairs", "Estimating poses"} <= labels
    assert_matches_room(poses, room)


@pytest.mark.parametrize("cause", ["no parallax", "too few matches"])
def test_failure_names_cause(tmp_path, cause):
    (tmp_path / "photos").mkdir()
    texture, intrinsics = make_texture(480, 200), np.array([[128, 0, 80], [0, 128, 60], [0, 0, 1]])
    for view in range(4):
        homography = intrinsics @ Rotation.from_rotvec([0, -0.05 * view, 0]).as_matrix() @ np.linalg.inv(intrinsics)
        rotated = cv2.warpPerspective(texture, homography, (160, 120))
        pixels = rotated if cause == "no parallax" else texture[120 * view :][:120]
        Image.fromarray(pixels).save(tmp_path / f"photos/{view}.png")
    with pytest.raises(ValueError, match=rf"fewer than 3 of the 4 images .*0.png, 1.png.* \({cause}"):
        reconstruct_capture(tmp_path / "photos", tmp_path / "result")
    assert not (tmp_path / "result").exists()


def test_invalid_request_raises_before_writing(project, tmp_path):
    with pytest.raises(ValueError, match="is inside the input"):
        reconstruct_capture(project / "photos", project / "photos/result")
    with pytest.raises(ValueError, match="'depth_scale' does not apply"):
        reconstruct_capture(project / "photos", tmp_path / "result", capture_options={"depth_scale": 1.0})
    with pytest.raises(ValueError, match="would be replaced"):
        reconstruct_capture(project / "result/poses/images", project / "result", overwrite=True)
    with pytest.raises(ValueError, match="is a single photo; pass a directory"):
        reconstruct_capture(project / "photos" / NAMES[0], tmp_path / "result")
    assert not (project / "photos/result").exists() and not (tmp_path / "result").exists()


def test_invalid_width_raises_before_pose_estimation(project, tmp_path):
    with pytest.raises(ValueError, match="width must be between"):
        reconstruct_capture(project / "photos", tmp_path / "result", width=0)
    assert not (tmp_path / "result").exists()
