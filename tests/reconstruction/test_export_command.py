import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pycolmap
import pytest
import torch
import trimesh
from PIL import Image

import evidence_transport as et
from evidence_transport.data import open_capture, procedural_room
from evidence_transport.export.dataset import make_file_names, write_photos
from evidence_transport.workflows.reconstruction import export_result, reconstruct_capture
from tests.reconstruction.helpers import (
    ROTATION,
    assert_command_error,
    read_glb,
    read_metrics,
    run_command,
)

STORED_RESULT = Path(__file__).parents[1] / "training/stored-0.1.0/result"
FAST_OPTIONS = {"context": "0-3", "targets": [4], "resolution": 16, "refine_steps": 0, "check_cameras": False}


@pytest.fixture(scope="module")
def export_directory(result_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("export")
    result = run_command("export", result_directory, "--out", output_directory)
    assert result.status == 0, result.stderr
    assert "The data set is translated" in result.stderr and "6 views of 80x60" in result.stdout
    return output_directory


def read_summary(directory):
    return json.loads((directory / "export.json").read_text())


def read_ply(path):
    return trimesh.load(path, process=False)


def test_default_thresholds_reproduce_result_files(result_directory, export_directory):
    for name in ("points.ply", "mesh.ply"):
        assert (export_directory / name).read_bytes() == (result_directory / name).read_bytes()


def test_max_risk_selects_faces_without_new_fit(result_directory, export_directory, tmp_path):
    assert run_command("export", result_directory, "--out", tmp_path, "--max-risk", 0.3, "--no-dataset").status == 0
    strict, default = read_summary(tmp_path), read_summary(export_directory)
    assert 0 < strict["faces"] < 0.95 * default["faces"] and default["faces"] < default["complete_faces"]
    assert strict["faces"] == len(read_ply(tmp_path / "mesh.ply").faces) and strict["points"] < default["points"]
    assert strict["dataset"] is None and not (tmp_path / "images").exists()


@pytest.mark.parametrize("name", ["mesh", "mesh_complete"])
def test_glb_is_upright_and_maps_back_to_world(room_scene, export_directory, name):
    document, arrays = read_glb(export_directory / f"{name}.glb")
    expected = read_ply(export_directory / f"{name}.ply")
    transform = np.array(document["scenes"][0]["extras"]["world_from_glb"])
    assert transform.tolist() == read_summary(export_directory)["world_from_glb"]
    rotation = transform[:3, :3]
    np.testing.assert_allclose(arrays["POSITION"] @ rotation.T + transform[:3, 3], expected.vertices, rtol=0, atol=1e-4)
    np.testing.assert_allclose(arrays["NORMAL"] @ rotation.T, expected.vertex_normals, atol=1e-5)
    np.testing.assert_array_equal(arrays["indices"].reshape(-1, 3), expected.faces)
    np.testing.assert_allclose(arrays["COLOR_0"] ** (1 / 2.2) * 255, expected.visual.vertex_colors[:, :3], atol=9)
    assert np.linalg.det(rotation) == pytest.approx(1) and rotation[:, 1] @ ROTATION @ [0, -1, 0] > 0.99
    assert len(trimesh.load_mesh(export_directory / f"{name}.glb", process=False).faces) == len(expected.faces)


def test_vertex_risk_separates_accurate_vertices(room_scene, export_directory):
    mesh = read_ply(export_directory / "mesh_complete.ply")
    risk = mesh.metadata["_ply_raw"]["vertex"]["data"]["risk"]
    np.testing.assert_array_equal(read_glb(export_directory / "mesh_complete.glb")[1]["_RISK"][:, 0], risk)
    distance = room_scene.find_nearest(mesh.vertices)[0]
    assert np.median(distance[risk <= 0.5]) < 0.06 and np.median(distance[risk > 0.5]) > 0.12


@pytest.mark.parametrize(("source", "format"), [(".", "transforms"), ("sparse/0", "colmap")])
def test_dataset_roundtrip_through_readers(room_scene, export_directory, source, format):
    index, expected = open_capture(export_directory / source), et.load_capture(room_scene.path)
    actual, transform = index.load(), read_summary(export_directory)["dataset"]["world_from_dataset"]
    assert index.format == format and actual.cameras.dtype == torch.float32
    assert torch.equal(actual.images, expected.images)
    poses = torch.tensor(transform, dtype=torch.float64) @ actual.cameras.cam_to_world.double()
    torch.testing.assert_close(poses, expected.cameras.cam_to_world, rtol=0, atol=1e-4)
    torch.testing.assert_close(actual.cameras.intrinsics.double(), expected.cameras.intrinsics, rtol=0, atol=1e-4)
    if format == "transforms":
        assert tuple(index.split) == ([0, 1, 2, 3], [4, 5])
    else:
        assert actual.points.shape[1] > 0.95 * read_summary(export_directory)["points"]


def test_pycolmap_reads_points_with_consistent_tracks(export_directory):
    model = pycolmap.Reconstruction(export_directory / "sparse/0")
    points, expected = [point for _, point in sorted(model.points3D.items())], read_ply(export_directory / "points.ply")
    origin = np.array(read_summary(export_directory)["dataset"]["world_from_dataset"])[:3, 3]
    positions = np.array([point.xyz for point in points])
    np.testing.assert_allclose(positions + origin, expected.vertices, rtol=0, atol=1e-6)
    np.testing.assert_array_equal([point.color for point in points], expected.colors[:, :3])
    ply_name = json.loads((export_directory / "transforms.json").read_text())["ply_file_path"]
    np.testing.assert_array_equal(read_ply(export_directory / ply_name).vertices, positions)
    assert (model.num_reg_images(), model.num_cameras()) == (6, 1) and model.compute_mean_track_length() > 2.5
    for image in model.images.values():
        observations = image.get_observation_points2D()
        pixels = np.array([observation.xy for observation in observations])
        observed_points = [model.points3D[observation.point3D_id] for observation in observations]
        np.testing.assert_allclose([image.project_point(point.xyz) for point in observed_points], pixels, atol=1e-6)
        photo = np.asarray(Image.open(export_directory / "images" / image.name), float)
        colors = photo[pixels[:, 1].astype(int), pixels[:, 0].astype(int)]
        assert len(pixels) > 500 and np.abs(colors - [point.color for point in observed_points]).mean() < 15


def test_dataset_options_for_size_and_point_limit(result_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("evidence_transport.workflows.reconstruction.exporting.MAX_DATASET_POINTS", 100)
    monkeypatch.setattr("evidence_transport.workflows.reconstruction.exporting.LOAD_BATCH_PIXELS", 5000)
    export_result(result_directory, tmp_path, width=40)
    model = pycolmap.Reconstruction(tmp_path / "sparse/0")
    assert model.num_points3D() == 100 and model.cameras[1].params[2:].tolist() == [20, 15]
    assert [Image.open(path).size for path in (tmp_path / "images").iterdir()] == [(40, 30)] * 6


def test_moved_capture_warns_and_capture_option_restores_images(room_scene, tmp_path):
    capture = shutil.copytree(room_scene.path, tmp_path / "capture")
    reconstruct_capture(capture, tmp_path / "result", width=40, **FAST_OPTIONS)
    moved_capture = capture.rename(tmp_path / "moved")
    command = "export", tmp_path / "result", "--out", tmp_path / "out", "--overwrite"
    result = run_command(*command)
    assert result.status == 0 and "has no images" in result.stderr and "capture: no such file" in result.stderr
    assert open_capture(tmp_path / "out", images=False).cameras.views == 5
    assert run_command(*command, "--capture", moved_capture).status == 0
    assert et.load_capture(tmp_path / "out").images.shape == (1, 5, 3, 60, 80)

    document = json.loads((moved_capture / "transforms.json").read_text())
    document["frames"][2]["transform_matrix"][0][3] += 1
    (moved_capture / "transforms.json").write_text(json.dumps(document))
    assert_command_error(run_command(*command, "--capture", moved_capture), "pose of the result's view '2.png'")


def test_masked_capture_in_memory_roundtrip(tmp_path):
    room = procedural_room(size=(36, 48))
    masks, intrinsics = torch.ones(1, 6, 36, 48, dtype=torch.bool), room.cameras.intrinsics.clone()
    masks[0, :3, :, :21], intrinsics[0, 1, 0, 0] = False, intrinsics[0, 1, 0, 0] + 0.1
    room = replace(room, masks=masks, cameras=et.Cameras(intrinsics, room.cameras.cam_to_world, (36, 48)))
    reconstruct_capture(room, tmp_path / "original", max_risk=0.7, **FAST_OPTIONS)
    result = (tmp_path / "original").rename(tmp_path / "result")
    summary = export_result(result, tmp_path / "out")
    assert summary["warnings"] == [] and summary["max_risk"] == 0.7 and summary["faces"] > 0
    assert (tmp_path / "out/points.ply").read_bytes() == (result / "points.ply").read_bytes()
    for source in ("transforms.json", "sparse/0"):
        actual = et.load_capture(tmp_path / "out" / source)
        assert torch.equal(actual.masks, masks[:, :5])
        torch.testing.assert_close(actual.cameras.intrinsics, intrinsics[:, :5])
        torch.testing.assert_close(actual.cameras.cam_to_world, room.cameras.cam_to_world[:, :5])
        assert ((actual.images - room.images[:, :5]) * masks[:, :5, None]).abs().max() < 0.6 / 255


def test_photos_keep_straight_alpha(tmp_path):
    pixels = np.tile(np.array([[200, 40, 0, 255], [200, 40, 0, 128], [9, 9, 9, 0]], np.uint8), (1, 4, 2, 1))
    view = et.Capture.from_arrays(pixels, np.eye(3), np.eye(4)[None])
    assert write_photos(tmp_path, [view], ["a.png"])[1] is False
    pixels[..., 2::3, :3] = 255
    np.testing.assert_array_equal(Image.open(tmp_path / "images/a.png"), pixels[0])


def test_skewed_photos_are_resampled_to_pinhole(tmp_path):
    def make_view(skew):
        cameras = et.Cameras(
            torch.tensor([[[[30, skew, 15.5], [0, 30, 11.5], [0, 0, 1]]]]), torch.eye(4)[None, None], (24, 32)
        )
        return et.Capture(cameras.rays()[1].movedim(-1, 2) / 2 + 0.5, cameras, ["a"])

    assert write_photos(tmp_path, [make_view(9.0)], ["a.png"])[1] is True
    image, mask = (np.asarray(Image.open(tmp_path / name / "a.png")) for name in ("images", "masks"))
    errors = np.abs(image - make_view(0.0).images[0, 0].permute(1, 2, 0).numpy() * 255)
    assert 0.9 < (mask > 0).mean() < 0.97 and errors[mask > 0].max() < 3


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["rgb/café 1.JPG", "1305031.25", "../b.tif"], ["café 1.png", "1305031.25.png", "b.png"]),
        (["train/r_0.png", "test\\R_0.png"], ["00000_r_0.png", "00001_R_0.png"]),
    ],
)
def test_file_names_are_unique_and_stay_in_directory(names, expected):
    assert make_file_names(names) == expected


def test_result_of_release_0_1_0(tmp_path):
    summary = export_result(STORED_RESULT, tmp_path / "a")
    assert summary["faces"] > 50 and "does not record its capture" in summary["warnings"][0]
    index = open_capture(tmp_path / "a/sparse/0", images=False)
    assert index.names == tuple(f"view_000{view}.png" for view in range(4))
    expected = et.export.saved_cameras(STORED_RESULT / "state.safetensors")
    torch.testing.assert_close(index.cameras.cam_to_world, expected.cam_to_world)

    room = procedural_room(size=tuple(read_metrics(STORED_RESULT)["image_size"]))
    assert export_result(STORED_RESULT, tmp_path / "b", capture=room)["warnings"] == []
    torch.testing.assert_close(et.load_capture(tmp_path / "b").images, room.images[:, :5], rtol=0, atol=0.6 / 255)


def test_replaced_state_ignores_records_of_result(result_directory, tmp_path):
    for name in ("metrics.json", "inputs.json"):
        shutil.copy(result_directory / name, tmp_path)
    shutil.copy(STORED_RESULT / "state.safetensors", tmp_path)
    dataset = export_result(tmp_path, tmp_path / "out")["dataset"]
    assert [view["name"] for view in dataset["views"]] == ["0000", "0001", "0002", "0003"]


def test_state_without_cameras_exports_only_surfaces(tmp_path):
    logits = torch.linspace(30, -30, 6).expand(1, 1, 6, 6, 6)
    et.SceneState(et.Grid([[[0, 0, 0], [1, 1, 1]]], (6, 6, 6)), logits, torch.ones(1, 3, 1, 1, 1)).save(tmp_path / "s")
    summary = export_result(tmp_path / "s", tmp_path / "out")
    assert (summary["points"], summary["faces"], summary["complete_faces"], summary["dataset"]) == (36, 50, 50, None)
    assert "has no cameras" in summary["warnings"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--max-risk", 2], "max_risk must be between 0 and 1"),
        (["--min-visibility", -1], "min_visibility must be between 0 and 1"),
        (["--width", 0], "at least 4 pixels"),
        (["--width", 10**5], "limit"),
        (["--capture", "absent"], "absent: no such file"),
        (["--no-dataset", "--width", 40], "dataset is off"),
    ],
)
def test_invalid_arguments_print_one_error_and_write_nothing(result_directory, tmp_path, arguments, message):
    assert_command_error(run_command("export", result_directory, "--out", tmp_path / "out", *arguments), message)
    assert not list(tmp_path.iterdir())


def test_invalid_result_or_output_directory_is_rejected(result_directory, export_directory, tmp_path):
    assert_command_error(run_command("export", tmp_path, "--out", tmp_path / "out"), "state.safetensors")
    assert_command_error(run_command("export", result_directory, "--out", export_directory), "--overwrite")
    assert_command_error(run_command("export", result_directory, "--out", result_directory), "mesh.ply was not written")
    shutil.copy(result_directory / "state.safetensors", tmp_path)
    (tmp_path / "inputs.json").write_text("{}")
    assert_command_error(
        run_command("export", tmp_path, "--out", tmp_path / "out"), "inputs.json: 'capture' is missing"
    )


def test_undistortion_border_is_masked_and_filled(tmp_path):
    pixels = np.full((60, 80, 3), 200, np.uint8)
    pixels[:, :40], pixels[20:30, :20] = 100, 0
    Image.fromarray(pixels).save(tmp_path / "a.png")
    frames = [{"file_path": "a.png", "transform_matrix": np.eye(4).tolist()}]
    (tmp_path / "transforms.json").write_text(json.dumps({"camera_angle_x": 1.0, "k1": 0.1, "frames": frames}))
    view = et.data.load_capture(tmp_path, dtype=torch.uint8)
    write_photos(tmp_path / "export", [view], ["a.png"])
    image, mask = (np.asarray(Image.open(tmp_path / "export" / name / "a.png")) for name in ("images", "masks"))
    assert not mask[0, [0, -1]].any() and image[0, [0, -1], 0].tolist() == [100, 200]
    np.testing.assert_array_equal(image[mask > 0], view.images[0, 0].permute(1, 2, 0).numpy()[mask > 0])
