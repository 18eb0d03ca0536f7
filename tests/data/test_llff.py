import shutil

import numpy as np

from evidence_transport.data import load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import CENTERED_INTRINSICS, PlaneRig, assert_load_error, assert_shows_plane, write_llff


def write_downscaled_images(directory):
    """Write images_2/ with new file names, as LLFF does."""
    for view in range(4):
        plane_capture.save_image(
            directory / f"images_2/image{view:03d}.png",
            plane_capture.quantize_uint8(PlaneRig(**CENTERED_INTRINSICS).render_view(view)[0]),
        )


def test_rows_match_sorted_images(tmp_path):
    (write_llff(tmp_path) / "images/._0.png").touch()
    (tmp_path / "images/Thumbs.db").touch()
    for path in (tmp_path, tmp_path / "poses_bounds.npy"):
        index = open_capture(path)
        assert (index.format, index.names) == ("llff", ("0.png", "1.png", "2.png", "3.png"))
        np.testing.assert_allclose(index.cameras.cam_to_world[0], PlaneRig().poses, atol=1e-6)
        assert_shows_plane(index.load(), depth_atol=None)


def test_image_count_mismatch_raises(tmp_path):
    (write_llff(tmp_path, PlaneRig(**CENTERED_INTRINSICS).scale_intrinsics(2)) / "images/1.png").unlink()
    assert_load_error(tmp_path, "poses_bounds.npy", "4 poses but 3 images in images")
    assert len(open_capture(tmp_path, images=False)) == 4
    write_downscaled_images(tmp_path)
    assert_shows_plane(load_capture(tmp_path), depth_atol=None)


def test_colmap_takes_precedence_if_its_images_exist(tmp_path):
    plane_capture.write_colmap(write_llff(tmp_path), PlaneRig(**CENTERED_INTRINSICS))
    write_downscaled_images(tmp_path)
    assert open_capture(tmp_path).format == "colmap"
    shutil.rmtree(tmp_path / "images")
    assert open_capture(tmp_path).format == open_capture(tmp_path, images=False).format == "llff"


def test_invalid_pose_and_corrupt_file(tmp_path):
    file = write_llff(tmp_path) / "poses_bounds.npy"
    rows = np.load(file)
    rows[2] = np.nan
    np.save(file, rows)
    assert open_capture(tmp_path).left_out == {"2.png": "no pose"}
    assert_shows_plane(load_capture(tmp_path), depth_atol=None)
    file.write_bytes(file.read_bytes()[:-9])
    assert_load_error(tmp_path, file.name, "truncated")
    np.save(file, rows[:, :14])
    assert_load_error(tmp_path, file.name, r"\[N,17\]")
