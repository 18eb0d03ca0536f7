import re
import shutil

import numpy as np
import pytest
import torch

from evidence_transport.data import load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane, write_colmap

pycolmap = pytest.importorskip("pycolmap")


def write_legacy_text_model(directory):
    """Write the three-file text model that COLMAP used before it supported rigs."""
    model = write_colmap(directory, binary=False) / "sparse/0"
    (model / "rigs.txt").unlink()
    (model / "frames.txt").unlink()
    return model


def replace_in_file(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


@pytest.mark.parametrize("model_directory", [".", "sparse", "sparse/1", "colmap/sparse/0", "dense/0/sparse"])
def test_model_directory_discovery(tmp_path, model_directory):
    write_colmap(tmp_path, model_directory=model_directory)
    for path in (tmp_path, tmp_path / model_directory, tmp_path / model_directory / "images.bin"):
        assert_shows_plane(load_capture(path), depth_atol=None)


def test_largest_model_is_selected(tmp_path):
    write_colmap(tmp_path, PlaneRig(poses=plane_capture.make_poses(2)))
    write_colmap(tmp_path, model_directory="sparse/1", binary=False)
    assert len(open_capture(tmp_path)) == 4
    assert len(open_capture(tmp_path / "sparse/0")) == 2


def test_multiple_projects_raise(tmp_path):
    write_colmap(tmp_path / "garden")
    write_colmap(tmp_path / "kitchen")
    assert_load_error(tmp_path, tmp_path.name, "several captures")


def test_downscaled_images_masks_and_missing_images(tmp_path):
    write_colmap(tmp_path, PlaneRig().scale_intrinsics(2))
    shutil.rmtree(tmp_path / "images")
    assert_load_error(tmp_path, "sparse", "none of the 4 images")
    plane_capture.write_images(tmp_path, PlaneRig())
    (tmp_path / "images/3.png").unlink()
    (tmp_path / "images").rename(tmp_path / "images_2")
    plane_capture.save_image(tmp_path / "masks/1.png.png", np.zeros((96, 128), np.uint8))
    index = open_capture(tmp_path)
    assert index.skipped == 1
    assert index.load().masks[0].flatten(1).all(1).tolist() == [True, False, True]
    assert_shows_plane(index.load(), depth_atol=None)


def test_points_are_filtered_by_context(tmp_path):
    index = open_capture(write_colmap(tmp_path))
    torch.testing.assert_close(index.load().points[0], torch.tensor(plane_capture.POINTS).float())
    torch.testing.assert_close(index.load(context=[1, 3]).points[0], torch.tensor(plane_capture.POINTS[[1, 3]]).float())


@pytest.mark.parametrize(
    ("model", "coefficients", "lens"),
    [
        ("SIMPLE_PINHOLE", [], {}),
        ("SIMPLE_RADIAL", [0.1], {"distortion": (0.1, 0, 0, 0)}),
        ("RADIAL", [-0.1, 0.03], {"distortion": (-0.1, 0.03, 0, 0)}),
        ("SIMPLE_RADIAL_FISHEYE", [0.05], {"distortion": (0.05, 0, 0, 0), "fisheye": True}),
    ],
)
def test_camera_models(tmp_path, model, coefficients, lens):
    rig = PlaneRig(focal=(60, 60), **lens).scale_intrinsics(2)
    write_colmap(tmp_path, rig, model=model, params=[120, *rig.center, *coefficients])
    assert_shows_plane(load_capture(tmp_path, width=64), color_atol=0.005, depth_atol=None)


@pytest.mark.parametrize("binary", [True, False])
def test_multi_camera_rig(tmp_path, binary):
    options = pycolmap.SyntheticDatasetOptions(num_rigs=2, num_cameras_per_rig=2, num_frames_per_rig=2, num_points3D=9)
    model = pycolmap.synthesize_dataset(options)
    (model.write_binary if binary else model.write_text)(tmp_path)
    for image in model.images.values():
        (tmp_path / image.name).touch()
    index = open_capture(tmp_path)
    expected = [model.find_image_with_name(name).projection_center() for name in index.names]
    assert len(index) == 8
    np.testing.assert_allclose(index.cameras.centers[0], expected, atol=1e-5)


@pytest.mark.parametrize("points_line", ["", "\n"])
def test_text_model_without_points(tmp_path, points_line):
    model = write_legacy_text_model(tmp_path)
    (model / "points3D.txt").unlink()
    lines = [line for line in (model / "images.txt").read_text().splitlines() if line.endswith(".png")]
    text = f"\n{points_line}".join(lines).replace("2.png", "2 copy é.png")
    (model / "images.txt").write_text(text, "utf-8-sig", newline="\r\n")
    (tmp_path / "images/2.png").rename(tmp_path / "images/2 copy é.png")
    capture = load_capture(tmp_path)
    assert capture.names == ("0.png", "1.png", "2 copy é.png", "3.png")
    assert capture.points is None
    assert_shows_plane(capture, depth_atol=None)


@pytest.mark.parametrize("name", ["cameras", "images"])
def test_truncated_binary_file_raises(tmp_path, name):
    file = write_colmap(tmp_path) / f"sparse/0/{name}.bin"
    content = file.read_bytes()
    for length in range(len(content)):
        file.write_bytes(content[:length])
        assert_load_error(tmp_path, file.name, "truncated")


@pytest.mark.parametrize("name", ["cameras", "images"])
def test_truncated_text_file_raises_or_preserves_cameras(tmp_path, capfd, caplog, name):
    file = write_colmap(tmp_path, binary=False) / f"sparse/0/{name}.txt"
    content, expected = file.read_text(), open_capture(tmp_path).cameras
    error_messages = []
    for length in range(len(content) - 1, 0, -7):
        file.write_text(content[:length])
        caplog.clear()
        try:
            index = open_capture(tmp_path)
        except ValueError as error:
            error_messages.append(str(error))
        else:
            assert len(index) == 4 or f"{file}: its header counts 4" in caplog.text
            expected_subset = expected[:, [int(name[0]) for name in index.names]]
            assert torch.equal(index.cameras.cam_to_world, expected_subset.cam_to_world)
            assert torch.equal(index.cameras.intrinsics, expected_subset.intrinsics)
    assert error_messages
    assert all(message.startswith(str(file)) for message in error_messages)
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("suffix", ["bin", "txt"])
@pytest.mark.parametrize("name", ["points3D", "rigs", "frames"])
@pytest.mark.parametrize("slice_end", [None, 0, -30])
def test_optional_files_may_be_missing_or_truncated(tmp_path, caplog, name, suffix, slice_end):
    file = write_colmap(tmp_path, binary=suffix == "bin") / f"sparse/0/{name}.{suffix}"
    file.unlink() if slice_end is None else file.write_bytes(file.read_bytes()[:slice_end])
    capture = load_capture(tmp_path)
    assert len(capture) == 4
    assert_shows_plane(capture, depth_atol=None)
    points = [] if capture.points is None else capture.points[0].numpy()
    np.testing.assert_allclose(np.reshape(points, (-1, 3)), plane_capture.POINTS[: len(points)], atol=1e-6)
    assert len(points) == 4 or (name == "points3D" and str(file) in caplog.text)


def test_deleted_images_and_points_warn(tmp_path, caplog):
    model = write_colmap(tmp_path, binary=False) / "sparse/0"
    (model / "images.txt").write_text(re.sub(r".* 1\.png\n.*\n", "", (model / "images.txt").read_text()))
    (model / "points3D.txt").write_text(re.sub(r"\n3 .*", "", (model / "points3D.txt").read_text()))
    capture = load_capture(tmp_path)
    assert capture.names == ("0.png", "2.png", "3.png")
    assert_shows_plane(capture, depth_atol=None)
    np.testing.assert_allclose(capture.points[0], plane_capture.POINTS[[0, 3]], atol=1e-6)
    assert "header counts 4 entries; reading the 3" in caplog.text
    assert "1 of the 3 observed points are missing" in caplog.text


def test_cameras_file_without_final_newline(tmp_path):
    file = write_colmap(tmp_path, binary=False) / "sparse/0/cameras.txt"
    file.write_text(file.read_text().rstrip())
    assert_shows_plane(load_capture(tmp_path), depth_atol=None)
    replace_in_file(file, " 23.5", " 2")
    assert_load_error(tmp_path, "cameras.txt", "truncated")


def test_absolute_image_paths(tmp_path):
    model = write_legacy_text_model(tmp_path / "scene")
    image_directory = (tmp_path / "scene/images").rename(tmp_path / "shoot")
    (model / "images.txt").write_text(
        re.sub(r"(\d\.png)", rf"{image_directory}/\1", (model / "images.txt").read_text())
    )
    assert_shows_plane(load_capture(model), depth_atol=None)


def test_invalid_text_model_raises(tmp_path):
    model = write_legacy_text_model(tmp_path)
    replace_in_file(model / "images.txt", " 1 2.png", " 7 2.png")
    assert_load_error(tmp_path, "sparse", "inconsistent with the cameras")
    replace_in_file(model / "images.txt", " 7 2.png", " 2.png")
    assert_load_error(tmp_path, "images.txt", r"line \d+: expected IMAGE_ID")
    replace_in_file(model / "cameras.txt", "PINHOLE", "CYLINDER")
    assert_load_error(tmp_path, "cameras.txt", "unsupported camera model CYLINDER")


def test_nan_pose_in_binary_model_is_skipped(tmp_path):
    file = write_colmap(tmp_path) / "sparse/0/images.bin"
    content = file.read_bytes()
    file.write_bytes(content[:44] + np.float64("nan").tobytes() + content[52:])
    index = open_capture(tmp_path)
    assert (len(index), list(index.left_out.values())) == (3, ["no pose"])
    assert_shows_plane(index.load(), depth_atol=None)


@pytest.mark.parametrize("invalid_value", ["nan", "-inf", "0"])
def test_invalid_pose_in_text_model_is_skipped(tmp_path, invalid_value):
    file = write_colmap(tmp_path, binary=False) / "sparse/0/images.txt"
    file.write_text(re.sub(r".* 1\.png", f"8 {f'{invalid_value} ' * 7}1 1.png", file.read_text()))
    assert open_capture(tmp_path).left_out == {"1.png": "no pose"}
    assert_shows_plane(load_capture(tmp_path), depth_atol=None)


@pytest.mark.parametrize("suffix", ["bin", "txt"])
def test_stale_frames_file_is_ignored(tmp_path, caplog, suffix):
    stale = write_colmap(tmp_path / "old", PlaneRig(poses=plane_capture.make_poses(8)[4:]), binary=suffix == "bin")
    open_capture(write_colmap(tmp_path / "new", binary=suffix == "bin"))
    assert not caplog.messages
    shutil.copy(stale / f"sparse/0/frames.{suffix}", tmp_path / "new/sparse/0")
    assert_shows_plane(load_capture(tmp_path / "new"), depth_atol=None)
    assert ("frames.txt: its poses differ" in caplog.text) == (suffix == "txt")


def test_binary_takes_precedence_over_text(tmp_path, caplog):
    write_colmap(tmp_path, PlaneRig(poses=plane_capture.make_poses(2)))
    write_colmap(tmp_path, binary=False)
    assert len(open_capture(tmp_path)) == 2
    assert "reading sparse/0/images.bin and ignoring sparse/0/images.txt" in caplog.text
    assert "2 images have no camera and are skipped: 2.png, 3.png" in caplog.text
    assert len(open_capture(tmp_path / "sparse/0/images.txt")) == 4


def test_unrelated_subdirectories_are_ignored(tmp_path):
    write_colmap(tmp_path)
    (tmp_path / "images").rename(tmp_path / "DCIM")
    for workspace in ("dense", "undistorted"):
        write_colmap(tmp_path / workspace, PlaneRig().scale_intrinsics(2), model_directory="sparse")
    for unrelated_file in ("sparse/1/cameras.bin", "backup/cameras.txt", "manual/cameras.txt", "manual/images.txt"):
        (tmp_path / unrelated_file).parent.mkdir(exist_ok=True)
        (tmp_path / unrelated_file).touch()
    capture = load_capture(tmp_path)
    assert capture.cameras.image_size == (48, 64)
    assert_shows_plane(capture, depth_atol=None)


@pytest.mark.parametrize("name", ["cameras", "images"])
def test_incomplete_model_reports_missing_file(tmp_path, name):
    (write_colmap(tmp_path) / f"sparse/0/{name}.bin").unlink()
    assert_load_error(tmp_path, f"{name}.bin", "no such file")


@pytest.mark.parametrize(
    "mask_template",
    ["masks/{}.png", "mask/{}.jpg", "masks_2/{}.png", "masks/{}_mask.png", "masks/{}.PNG", "images/{}.png.mask.png"],
)
def test_mask_naming_conventions(tmp_path, mask_template):
    write_colmap(tmp_path)
    mask = np.uint8(np.indices((48, 64))[1] >= 32) * 255
    plane_capture.save_image(tmp_path / mask_template.format(1), mask)
    masks = load_capture(tmp_path).masks[0]
    assert np.array_equal(masks[1], mask > 0)
    assert masks[[0, 2, 3]].all()


@pytest.mark.parametrize(("name", "scale"), [("masks/001.png", 1), ("sky_masks/1.png", 1), ("masks/1.png", 1.0625)])
def test_unused_masks_warn(tmp_path, caplog, name, scale):
    plane_capture.save_image(write_colmap(tmp_path) / name, np.zeros((int(48 * scale), int(64 * scale)), np.uint8))
    assert load_capture(tmp_path).masks is None
    assert str((tmp_path / name).parent) in caplog.text


@pytest.mark.skipif(not hasattr(pycolmap.CameraModelId, "EQUIRECTANGULAR"), reason="pycolmap has no panoramic model")
def test_panoramic_camera_is_rejected(tmp_path):
    write_colmap(tmp_path, model="EQUIRECTANGULAR", params=[64, 48])
    assert_load_error(tmp_path, "cameras.bin", "unsupported camera model EQUIRECTANGULAR")
    model = write_legacy_text_model(tmp_path / "mixed")
    replace_in_file(model / "cameras.txt", "1 PINHOLE", "2 EQUIRECTANGULAR 64 32 64 32\n1 PINHOLE")
    replace_in_file(model / "images.txt", " 1 2.png", " 2 2.png")
    index = open_capture(model)
    assert len(index) == 3
    assert "EQUIRECTANGULAR" in index.left_out["2.png"]
