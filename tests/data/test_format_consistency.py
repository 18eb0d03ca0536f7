import shutil

import numpy as np
import pytest
import torch

from evidence_transport.data import Capture, load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane

WRITERS = {
    "transforms": plane_capture.write_transforms,
    "colmap": plane_capture.write_colmap,
    "colmap text": lambda directory, rig: plane_capture.write_colmap(directory, rig, binary=False),
    "hypersim": plane_capture.write_hypersim,
    "idr": plane_capture.write_idr,
    "nsvf": plane_capture.write_nsvf,
    "scannet": plane_capture.write_scannet,
    "mvsnet": plane_capture.write_mvsnet,
    "tum": plane_capture.write_tum,
}


def write_and_open(format_name, directory, rig):
    options = {"intrinsics": plane_capture.get_tum_intrinsics(rig)} if format_name == "tum" else {}
    return open_capture(WRITERS[format_name](directory, rig), **options)


@pytest.mark.parametrize("format_name", WRITERS)
def test_rays_match_across_formats(tmp_path, format_name):
    rig = PlaneRig()
    index = write_and_open(format_name, tmp_path, rig)
    capture = index.load()
    origins, directions = capture.cameras.rays()
    expected = np.einsum("vij,hwj->vhwi", rig.poses[:, :3, :3], rig.compute_camera_rays())
    assert index.format == format_name.split()[0]
    assert capture.cameras.dtype == index.cameras.dtype == torch.float32
    np.testing.assert_allclose(directions[0], expected / np.linalg.norm(expected, axis=-1, keepdims=True), atol=1e-6)
    np.testing.assert_allclose(origins[0, :, 0, 0], rig.poses[:, :3, 3], atol=1e-6)
    torch.testing.assert_close(index.cameras.resized(rig.size).rays()[1], directions)


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize("size", [None, (48, 64), (41, 50), (30, 200)])
def test_color_and_depth_match_rays_at_any_size(tmp_path, format_name, size):
    capture = write_and_open(format_name, tmp_path, PlaneRig().scale_intrinsics(2)).load([2, 0], size=size)
    assert capture.cameras.image_size == (size or (96, 128))
    assert_shows_plane(
        capture,
        color_atol=None if format_name == "hypersim" else 0.005,
        depth_atol=None if format_name in ("colmap", "colmap text", "idr", "nsvf") else 0.001,
    )


@pytest.mark.parametrize("format_name", ["transforms", "colmap", "tum"])
def test_open_without_images(tmp_path, format_name):
    expected = write_and_open(format_name, tmp_path, PlaneRig())
    shutil.rmtree(tmp_path / "images")
    options = {"intrinsics": plane_capture.get_tum_intrinsics(PlaneRig())} if format_name == "tum" else {}
    index = open_capture(tmp_path, images=False, **options)
    assert index.names == expected.names
    assert torch.equal(index.cameras.cam_to_world, expected.cameras.cam_to_world)


def test_arrays_match_files(tmp_path):
    rig = PlaneRig()
    colors, depths = zip(*map(rig.render_view, range(4)), strict=True)
    capture = Capture.from_arrays(
        [plane_capture.quantize_uint8(color) for color in colors],
        [[60, 0, 33], [0, 57, 23.5], [0, 0, 1]],
        (rig.poses @ plane_capture.OPENGL_FLIP)[:, :3],
        axes="opengl",
        half_pixel=True,
        z_depth=np.round(depths, 3),
    )
    plane_capture.assert_captures_equal(capture, load_capture(plane_capture.write_transforms(tmp_path)))


@pytest.mark.parametrize("write", [plane_capture.write_transforms, plane_capture.write_colmap])
def test_survey_coordinates_stay_in_fp64(tmp_path, write):
    rig, origin = PlaneRig(), np.array([5e6, -4e5, 100])
    offset_rig = PlaneRig(poses=rig.poses.copy())
    offset_rig.poses[:, :3, 3] += origin
    offset_rig.render_view = rig.render_view
    index = open_capture(write(tmp_path, offset_rig))
    assert index.cameras.dtype == index.load([1]).cameras.dtype == torch.float64
    np.testing.assert_allclose(index.load().cameras.centers[0].numpy() - origin, rig.poses[:, :3, 3], atol=1e-7)


def test_non_capture_path_raises(tmp_path):
    assert_load_error(tmp_path, tmp_path.name, "the directory is empty")
    assert_load_error(tmp_path / "absent", "absent", "no such file or directory")
    (tmp_path / "notes.txt").write_text("hello")
    assert_load_error(tmp_path, tmp_path.name, "not a capture")
    assert_load_error(tmp_path / "notes.txt", "notes.txt", "not a capture")


def test_inapplicable_option_raises(tmp_path):
    assert_load_error(plane_capture.write_transforms(tmp_path), tmp_path.name, "'camera' does not apply", camera=1)
