import shutil

import numpy as np
import pytest

from evidence_transport.data import load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane, write_mvsnet


def test_blended_mvs(tmp_path, caplog):
    write_mvsnet(tmp_path, images="blended_images")
    plane_capture.save_image(tmp_path / "blended_images/00000001_masked.jpg", np.zeros((48, 64), np.uint8))
    for path in (tmp_path, tmp_path / "cams"):
        capture = load_capture(path)
        assert capture.names == tuple(f"{view:08d}.png" for view in range(4))
        assert_shows_plane(capture)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("scan", "cameras", "scale"), [("scan1_train", "Cameras/train", 0.25), ("scan1", "Cameras", 1)]
)
def test_dtu_training_set(tmp_path, caplog, scan, cameras, scale):
    plane_capture.write_mvsnet_cameras(tmp_path / cameras, PlaneRig().scale_intrinsics(scale))
    for view in range(4):
        color, z = PlaneRig().render_view(view)
        for lighting, gain in ((0, 0.5), (3, 1)):
            plane_capture.save_image(
                tmp_path / f"Rectified/{scan}/rect_{view + 1:03d}_{lighting}_r5000.png",
                plane_capture.quantize_uint8(gain * color),
            )
        plane_capture.write_pfm(tmp_path / f"Depths/{scan}/depth_map_{view:04d}.pfm", z)
    assert_shows_plane(load_capture(tmp_path / "Rectified" / scan))
    assert "reading lighting 3 of 0, 3" in caplog.text
    assert ("multiplied by 4" in caplog.text) == (scale != 1)


def test_intrinsics_scale_mismatch(tmp_path):
    shutil.rmtree(write_mvsnet(tmp_path) / "cams")
    plane_capture.write_mvsnet_cameras(tmp_path / "cams", PlaneRig().scale_intrinsics(2))
    assert_shows_plane(load_capture(tmp_path))
    shutil.rmtree(tmp_path / "cams")
    plane_capture.write_mvsnet_cameras(tmp_path / "cams", PlaneRig().scale_intrinsics(1.5))
    assert_load_error(tmp_path, "00000000_cam.txt", "far from the centre")


def test_missing_files_are_skipped(tmp_path, caplog):
    (write_mvsnet(tmp_path) / "images/00000000.png").unlink()
    (tmp_path / "cams/00000001_cam.txt").unlink()
    (tmp_path / "cams/00000002_cam.txt").write_text(f"extrinsic {'nan ' * 16} intrinsic {'nan ' * 9}")
    index = open_capture(tmp_path)
    assert index.left_out == {"00000000": "no image", "00000002.png": "no pose"}
    assert "have no camera and are skipped: 00000001.png" in caplog.text
    assert_shows_plane(index.load())


def test_truncated_camera_file(tmp_path):
    file = write_mvsnet(tmp_path) / "cams/00000001_cam.txt"
    content = file.read_text()
    for length in range(0, content.index("\n\n1.0 0.05"), 5):
        file.write_text(content[:length])
        assert_load_error(tmp_path, file.name, "truncated")
    file.write_text(content.removesuffix("\n\n1.0 0.05\n"))
    assert_shows_plane(load_capture(tmp_path))


@pytest.mark.parametrize("depth_directory", ["Depths_raw/scan1", "Depths_raw/scan1_train", "Depths/scan1"])
def test_dtu_raw_depth_is_halved_and_center_cropped(tmp_path, depth_directory):
    poses = PlaneRig().poses[:1]
    raw = PlaneRig((1200, 1600), (2892.0, 2884.0), (824.0, 620.0), poses=poses)
    cropped = PlaneRig((512, 640), (1446.0, 1442.0), (824 / 2 - 80, 620 / 2 - 44), poses=poses)
    plane_capture.write_mvsnet_cameras(tmp_path / "Cameras/train", cropped.scale_intrinsics(0.25))
    plane_capture.save_image(
        tmp_path / "Rectified/scan1_train/rect_001_3_r5000.png", plane_capture.quantize_uint8(cropped.render_view(0)[0])
    )
    plane_capture.write_pfm(
        tmp_path / depth_directory / "depth_map_0000.pfm",
        plane_capture.intersect_plane(poses[0, :3, 3], raw.compute_camera_rays() @ poses[0, :3, :3].T),
    )
    assert_shows_plane(load_capture(tmp_path / "Rectified/scan1_train", width=160), depth_atol=2e-5)


def test_mixed_image_sizes(tmp_path):
    write_mvsnet(tmp_path / "scene")
    for view, rig in ((1, PlaneRig((128, 96), (120, 120), (47, 66))), (2, PlaneRig().scale_intrinsics(3))):
        other = write_mvsnet(tmp_path / f"other{view}", rig)
        for file in other.glob(f"*/{view:08d}*"):
            file.replace(tmp_path / "scene" / file.relative_to(other))
    index = open_capture(tmp_path / "scene")
    capture = index.load()
    assert_shows_plane(capture, color_atol=0.005)
    np.testing.assert_allclose(index.cameras.intrinsics, capture.cameras.intrinsics)
