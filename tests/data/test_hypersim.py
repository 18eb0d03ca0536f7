import shutil

import numpy as np
import pytest
import torch

from evidence_transport.data import hypersim_scenes, is_hypersim_root, load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane, write_hdf5, write_hypersim

COLOR_PATH = "images/scene_cam_00_final_hdf5/frame.{:04d}.color.hdf5"
CAMERA_TABLE = "metadata_camera_parameters.csv"


def test_tilted_camera(tmp_path):
    tilt = np.array([[1, 0, 0], [0, 1, 0.1], [0.08, -0.15, 1]])
    capture = load_capture(write_hypersim(tmp_path, tilt=tilt))
    assert capture.cameras.intrinsics[0, 0, 0, 1].abs() > 0.1
    assert_shows_plane(capture, color_atol=None, depth_atol=1e-5)


def test_normals_are_world_space_and_camera_facing(tmp_path):
    normals = load_capture(write_hypersim(tmp_path), width=20).normals.movedim(2, -1)
    np.testing.assert_allclose(normals, np.broadcast_to(plane_capture.PLANE_NORMAL, normals.shape), atol=1e-6)


def test_frame_numbering_and_camera_selection(tmp_path, caplog):
    scene = write_hypersim(tmp_path)
    write_hypersim(tmp_path, PlaneRig(poses=plane_capture.make_poses(2)), camera="cam_02")
    (scene / COLOR_PATH.format(1)).unlink()
    capture = load_capture(scene)
    assert capture.names == ("frame.0000", "frame.0002", "frame.0003")
    assert_shows_plane(capture, color_atol=None)
    assert open_capture(scene).left_out == {"frame.0001": "no image"}
    assert "reading cam_00 and ignoring cam_02" in caplog.text
    assert len(open_capture(scene, camera=2)) == len(open_capture(scene, camera="cam_02")) == 2
    assert_load_error(scene, scene.name, "there are cam_00, cam_02", camera=1)


def test_frame_names_with_numeric_suffix_resolve(tmp_path):
    assert open_capture(write_hypersim(tmp_path)).indices(["frame.0002", "frame.0000"]) == [2, 0]


def test_exposure_depends_only_on_context(tmp_path):
    scene = write_hypersim(tmp_path)
    for view, radiance in enumerate([5.0, 2.5, 1000.0]):
        write_hdf5(scene / COLOR_PATH.format(view), np.full((48, 64, 3), radiance, "f2"))
    images = load_capture(scene, views=[0, 1, 2], context=[0, 1]).images
    torch.testing.assert_close(images[0, :, 0, 0, 0], torch.tensor([0.8, 0.8 * 0.5 ** (1 / 2.2), 1]))
    assert torch.equal(load_capture(scene, views=[1], context=[0, 1]).images, images[:, 1:2])
    uint8_images = load_capture(scene, views=[0, 1, 2], context=[0, 1], dtype=torch.uint8, depth=False).images
    assert uint8_images[0, :, 0, 0, 0].tolist() == [204, 149, 255]


@pytest.mark.parametrize(("kind", "background_value"), [("depth_meters", np.nan), ("render_entity_id", -1)])
def test_exposure_excludes_background(tmp_path, kind, background_value):
    scene, sky = write_hypersim(tmp_path), np.indices((48, 64))[0] < 24
    write_hdf5(scene / COLOR_PATH.format(0), np.where(sky[..., None], 50, np.full((48, 64, 3), 2.0)))
    write_hdf5(scene / f"images/scene_cam_00_geometry_hdf5/frame.0000.{kind}.hdf5", np.where(sky, background_value, 3))
    column = load_capture(scene, views=[0], width=16).images[0, 0, 0, :, 0]
    assert column.tolist() == pytest.approx([1] * 6 + [0.8] * 6)


def test_tone_mapped_views_are_photo_consistent(tmp_path):
    capture = load_capture(write_hypersim(tmp_path, gain=40))
    exposure_ratio = torch.tensor(PlaneRig().render_view(0)[0][24, 32, 0]) / capture.images[0, 0, 0, 24, 32]
    capture.images.mul_(exposure_ratio)
    assert_shows_plane(capture, color_atol=0.001)


def test_nonfinite_values(tmp_path):
    scene = write_hypersim(tmp_path)
    values = np.ones((48, 64, 3), "f2")
    values[0, :3] = np.array([np.nan, np.inf, -1])[:, None]
    write_hdf5(scene / COLOR_PATH.format(0), values)
    write_hdf5(scene / "images/scene_cam_00_geometry_hdf5/frame.0000.depth_meters.hdf5", values[..., 0])
    capture = load_capture(scene, views=[0])
    assert capture.images[0, 0, 0, 0, :4].tolist() == pytest.approx([0, 1, 0, 0.8])
    assert capture.depth[0, 0, 0, 0, :4].tolist() == [0, 0, 0, 1]


def test_preview_fallback(tmp_path, caplog):
    scene = write_hypersim(tmp_path)
    shutil.rmtree(scene / "images/scene_cam_00_final_hdf5")
    assert_load_error(scene, "images", "no colour frames")
    preview = scene / "images/scene_cam_00_final_preview/frame.0002.tonemap.jpg"
    plane_capture.save_image(
        preview, plane_capture.quantize_uint8(PlaneRig().render_view(2)[0]), quality=100, subsampling=0
    )
    assert_shows_plane(load_capture(scene), color_atol=0.02)
    assert "exposure may differ" in caplog.text


def test_scale_requires_metadata(tmp_path):
    rig = PlaneRig(poses=np.eye(4)[None])
    rig.poses[0, 0, 3] = 2.54
    scene = write_hypersim(tmp_path, rig)
    assert open_capture(scene).cameras.centers[0, 0].tolist() == pytest.approx([2.54, 0, 0])
    (tmp_path / CAMERA_TABLE).write_text((tmp_path / CAMERA_TABLE).read_text().replace("0.0254", ""))
    assert_load_error(scene, CAMERA_TABLE, "meters_scale")
    (scene / "_detail/metadata_scene.csv").write_text("parameter_name,parameter_value\nmeters_per_asset_unit,0.01\n")
    assert open_capture(scene).cameras.centers[0, 0].tolist() == pytest.approx([1, 0, 0])


@pytest.mark.parametrize(
    "name", [COLOR_PATH.format(0), "_detail/cam_00/camera_keyframe_positions.hdf5", f"../{CAMERA_TABLE}"]
)
def test_truncated_file_raises(tmp_path, name):
    file = write_hypersim(tmp_path) / name
    file.write_bytes(file.read_bytes()[:-40])
    assert_load_error(tmp_path, file.name, "truncated")


def test_invalid_metadata_raises(tmp_path):
    scene = write_hypersim(tmp_path)
    positions = scene / "_detail/cam_00/camera_keyframe_positions.hdf5"
    write_hdf5(positions, np.full((4, 3), np.nan))
    assert_load_error(scene, scene.name, "no frames can be used: no pose")
    write_hdf5(positions, np.zeros((2, 3)))
    assert_load_error(scene, positions.name, "2 poses, but an image of frame 3")
    scene = scene.rename(tmp_path / "ai_009_009")
    assert_load_error(scene, CAMERA_TABLE, "no row for the scene ai_009_009")
    (tmp_path / CAMERA_TABLE).unlink()
    assert_load_error(scene, scene.name, f"{CAMERA_TABLE} is missing")


def test_scene_listing_and_splits(tmp_path):
    for name in ("ai_001_003", "ai_001_001", "ai_001_002"):
        write_hypersim(tmp_path, name=name)
    assert is_hypersim_root(tmp_path)
    assert not is_hypersim_root(tmp_path / "ai_001_001")
    assert_load_error(tmp_path, tmp_path.name, "root of 3 scenes")
    assert [scene.split for scene in hypersim_scenes(tmp_path)] == [None] * 3
    with pytest.raises(ValueError, match=r"metadata_images_split_scene_v1\.csv is missing"):
        hypersim_scenes(tmp_path, "val")
    rows = ["scene_name,split_partition_name", "ai_001_001,train", "ai_001_002,val", "ai_001_002,", "ai_002_001,val"]
    (tmp_path / "metadata_images_split_scene_v1.csv").write_text("\n".join(rows))
    assert hypersim_scenes(tmp_path, "val") == [("ai_001_002", tmp_path / "ai_001_002", ("cam_00",), "val")]
    assert [scene.split for scene in hypersim_scenes(tmp_path)] == ["train", "val", None]
