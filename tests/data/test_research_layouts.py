"""The IDR, NSVF and ScanNet readers. test_format_consistency.py checks their rays, colours and depth."""

import shutil

import numpy as np
import pytest
from PIL import Image

from evidence_transport.data import load_capture, open_capture
from tests.data.plane_capture import (
    CENTERED_INTRINSICS,
    PlaneRig,
    assert_load_error,
    assert_shows_plane,
    make_poses,
    save_image,
    write_idr,
    write_nsvf,
    write_scannet,
)


@pytest.mark.parametrize("scale", [-1.0, 0.003])
def test_idr_projection_scale_is_irrelevant(tmp_path, scale):
    capture = load_capture(write_idr(tmp_path, scale=scale))
    np.testing.assert_allclose(capture.cameras.cam_to_world[0], make_poses(), atol=1e-6)
    assert_shows_plane(capture, depth_atol=None)


def test_idr_pairs_unpadded_images_and_masks_by_number(tmp_path):
    write_idr(tmp_path, PlaneRig(poses=make_poses(11)))
    (tmp_path / "cameras.npz").rename(tmp_path / "cameras_sphere.npz")
    for view in range(11):
        (tmp_path / f"image/{view:06d}.png").rename(tmp_path / f"image/{view}.png")
        save_image(tmp_path / f"mask/{view:03d}.png", np.tile(np.arange(64) >= view, (48, 1)))
    capture = load_capture(tmp_path, views=["2.png", "10.png"])
    assert (~capture.masks[0, :, 0]).sum(-1).tolist() == [2, 10]
    assert_shows_plane(capture, depth_atol=None)


@pytest.mark.parametrize(
    ("corrupt", "file_name", "message"),
    [
        (lambda root: (root / "image/000001.png").unlink(), "cameras.npz", "4 cameras but 3 images"),
        (lambda root: (root / "cameras.npz").write_text("text"), "cameras.npz", "not a zip file"),
        (lambda root: np.savez(root / "cameras.npz", poses=np.eye(4)), "cameras.npz", "world_mat_0 must be present"),
        (lambda root: save_image(root / "mask/0.png", np.ones((48, 64), bool)), "mask", "1 masks cannot be paired"),
    ],
)
def test_invalid_idr_capture_raises(tmp_path, corrupt, file_name, message):
    corrupt(write_idr(tmp_path))
    assert_load_error(tmp_path, file_name, message)


@pytest.mark.parametrize(("prefixes", "targets"), [("0011", [2, 3]), ("0012", [3])])
def test_nsvf_split_follows_prefixes(tmp_path, prefixes, targets):
    assert tuple(open_capture(write_nsvf(tmp_path, prefixes=prefixes)).split) == ([0, 1], targets)


@pytest.mark.parametrize(
    "text", ["60 32 24 0.\n0. 0. 0.\n0.\n1.\n48 64\n", "\ufeff60 0 32\r\n0 60 24\r\n0 0 1\r\n\r\n"]
)
def test_nsvf_intrinsics_forms(tmp_path, text):
    write_nsvf(tmp_path, PlaneRig(**CENTERED_INTRINSICS))
    (tmp_path / "intrinsics.txt").write_text(text, encoding="utf-8")
    assert_shows_plane(load_capture(tmp_path), depth_atol=None)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("intrinsics.txt", "60 0 32 0\n0 60 24 0\n", "not 8 numbers"),
        ("intrinsics.txt", "60 0 0\n0 60 0\n32 24 1\n", r"last row \(0, 0, 1\)"),
        ("pose/0_0001.txt", "", "not 0 numbers"),
        ("pose/0_0001.txt", "1,0,0,0", "could not convert"),
    ],
)
def test_invalid_matrix_file_raises(tmp_path, name, text, message):
    (write_nsvf(tmp_path) / name).write_text(text)
    assert_load_error(tmp_path, name, message)


def test_scannet_skips_lost_poses_and_missing_images(tmp_path):
    write_scannet(tmp_path)
    np.savetxt(tmp_path / "pose/1.txt", np.full((4, 4), -np.inf))
    (tmp_path / "color/2.png").unlink()
    index = open_capture(tmp_path)
    assert index.left_out == {"1.png": "no pose", "2": "no image"}
    assert_shows_plane(index.load())


def test_scannet_images_resized_on_export(tmp_path):
    """SensReader can resize the 1296x968 images to 640x480, and does not scale intrinsic_color.txt with them."""
    rig = PlaneRig(size=(968, 1296), focal=(1170.0, 1170.0), center=(646.8, 490.4), poses=make_poses(1))
    path = write_scannet(tmp_path, rig) / "color/0.png"
    with Image.open(path) as image:
        image.resize((640, 480)).save(path)
    assert_shows_plane(load_capture(tmp_path, width=64))


@pytest.mark.parametrize("write", [write_idr, write_nsvf, write_scannet])
def test_cameras_open_without_images(tmp_path, write):
    write(tmp_path, PlaneRig(**CENTERED_INTRINSICS))
    for name in ("image", "rgb", "color"):
        shutil.rmtree(tmp_path / name, ignore_errors=True)
    cameras = open_capture(tmp_path, images=False).cameras
    assert cameras.image_size == (48, 64)
    np.testing.assert_allclose(cameras.cam_to_world[0], make_poses(), atol=1e-6)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (["keyframes/cameras/1.json", "keyframes/images/1.jpg"], "ns-process-data polycam"),
        (["metadata.json", "rgb/0.jpg"], "ns-process-data record3d"),
        (["metadata", "rgbd/0.jpg"], "JPG sequence.*ns-process-data record3d"),
    ],
)
def test_raw_export_error_names_converter(tmp_path, files, message):
    for name in files:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    assert_load_error(tmp_path, tmp_path.name, message)
