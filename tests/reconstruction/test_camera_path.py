"""`render` along nerfstudio's camera paths, and its videos."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

import evidence_transport as et
from evidence_transport.export.animation import AnimationWriter
from evidence_transport.export.camera_path import compute_normalization
from evidence_transport.workflows.reconstruction import render_state
from evidence_transport.workflows.reconstruction.inputs import describe_capture
from tests.reconstruction.helpers import assert_command_error, run_command


@pytest.fixture(scope="module")
def transforms(room_scene):
    return json.loads((room_scene.path / "transforms.json").read_text())


def get_poses(transforms):
    return np.array([frame["transform_matrix"] for frame in transforms["frames"]])


def normalize_poses(poses):
    """Orient, centre and scale OpenGL `poses` as nerfstudio's data parser does by default."""
    transform = np.eye(4)
    transform[:3, :3] = Rotation.align_vectors([0, 0, 1], poses[:, :3, 1].mean(0))[0].as_matrix()
    transform[:3, 3] = -transform[:3, :3] @ poses[:, :3, 3].mean(0)
    poses = transform @ poses
    poses[:, :3, 3] /= np.abs(poses[:, :3, 3]).max()
    return poses


def write_camera_path(directory, transforms, poses, **fields):
    fov = np.degrees(2 * np.arctan(transforms["h"] / 2 / transforms["fl_x"]))
    cameras = [{"camera_to_world": pose.flatten().tolist(), "fov": fov, "aspect": 4 / 3} for pose in poses]
    document = {"camera_type": "perspective", "render_height": 60, "render_width": 80, "fps": 30, "seconds": 0.25}
    (path := directory / "camera_path.json").write_text(json.dumps({**document, "camera_path": cameras, **fields}))
    return path


def read_video(path):
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
        return np.array(frames, float), container.streams.video[0].average_rate


def test_normalized_path_renders_target_views(transforms, result_directory, tmp_path):
    path = write_camera_path(tmp_path, transforms, normalize_poses(get_poses(transforms))[4:])
    assert run_command("render", result_directory, "--out", tmp_path, "--cameras", path).status == 0
    frames, frame_rate = read_video(tmp_path / "path.mp4")
    assert frames.shape == (2, 60, 80, 3) and frame_rate == 8
    for position, view in enumerate((4, 5)):
        expected = np.load(result_directory / f"views/000{view}/maps.npz")["rgb"]
        np.testing.assert_allclose(np.load(tmp_path / f"views/000{position}/maps.npz")["rgb"], expected, atol=1e-3)
        assert np.abs(frames[position] - expected * 255).mean() < 5
    with Image.open(tmp_path / "path.gif") as animation:
        assert (animation.n_frames, animation.size) == (2, (80, 60))


@pytest.mark.parametrize("path_frame", [None, "world"])
def test_world_frame_path(room_scene, transforms, result_directory, tmp_path, caplog, path_frame):
    path = write_camera_path(tmp_path, transforms, get_poses(transforms)[:2])
    cameras = render_state(result_directory, tmp_path / "out", cameras=path, path_frame=path_frame, width=8, maps=False)
    expected = et.load_capture(room_scene.path, views=[0, 1], width=8).cameras
    torch.testing.assert_close(cameras.cam_to_world, expected.cam_to_world, rtol=0, atol=1e-6)
    torch.testing.assert_close(cameras.intrinsics, expected.intrinsics)
    assert ("read in the world frame" in caplog.text) == (path_frame is None)
    assert not (tmp_path / "out/views").exists()
    assert render_state(result_directory, tmp_path / "maps", cameras=tmp_path / "out", views=[1]).views == 1


def test_dataparser_transform_includes_applied_transform(room_scene, transforms, result_directory, tmp_path):
    applied_transform, transform = np.eye(4)[[0, 2, 1, 3]] * [1, -1, 1, 1], np.eye(4)
    transform[:3, :3], transform[:3, 3] = Rotation.from_rotvec([0.3, 1, -2]).as_matrix(), (4, 5, 6)
    (tmp_path / "transforms.json").write_text(
        json.dumps(transforms | {"applied_transform": applied_transform[:3].tolist()})
    )
    inputs = json.loads((result_directory / "inputs.json").read_text())
    (tmp_path / "inputs.json").write_text(json.dumps(inputs | {"capture": describe_capture(tmp_path, {}, tmp_path)}))
    shutil.copy(result_directory / "state.safetensors", tmp_path)
    run_file = tmp_path / "dataparser_transforms.json"
    run_file.write_text(json.dumps({"transform": (transform @ applied_transform)[:3].tolist(), "scale": 0.02}))
    poses = transform @ get_poses(transforms)[:1]
    poses[:, :3, 3] *= 0.02
    path = write_camera_path(tmp_path, transforms, poses)
    cameras = render_state(tmp_path, tmp_path / "out", cameras=path, path_frame=run_file, width=8)
    expected = et.load_capture(room_scene.path, views=[0]).cameras
    torch.testing.assert_close(cameras.cam_to_world, expected.cam_to_world, rtol=0, atol=1e-6)


@pytest.mark.parametrize(("sign", "expected_diagonal"), [(1, [1, 1, 1]), (-1, [-1, 1, -1])])
def test_normalization_of_vertical_up_vector(sign, expected_diagonal):
    pose = torch.tensor([[1.0, 0, 0, 0], [0, 0, sign, 0], [0, -sign, 0, 0], [0, 0, 0, 1]])
    normalization = compute_normalization(et.Cameras(torch.eye(3)[None, None], pose[None, None], (4, 4)))
    np.testing.assert_allclose(normalization.transform[:3, :3], np.diag(expected_diagonal), atol=1e-12)


def test_long_path_writes_only_videos(transforms, result_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("evidence_transport.workflows.reconstruction.render.MAX_PATH_MAP_PIXELS", 100)
    path = write_camera_path(tmp_path, transforms, normalize_poses(get_poses(transforms)))
    render_state(result_directory, tmp_path / "out", cameras=path, width=8)
    assert sorted(file.name for file in (tmp_path / "out").glob("[!.]*")) == ["cameras.json", "path.gif", "path.mp4"]


@pytest.mark.parametrize(
    ("fields", "arguments", "message"),
    [
        ({"camera_type": "equirectangular"}, [], 'camera_path.json: "camera_type" must be "perspective"'),
        ({"camera_path": []}, [], "one or more cameras"),
        ({"camera_path": [{"fov": 50, "camera_to_world": [1, 2]}]}, [], "must be 4x4 or 3x4"),
        ({"camera_path": [{"fov": 50, "camera_to_world": [1] * 12}]}, [], "does not hold a rotation"),
        ({"camera_path": [{"fov": 180}]}, [], '"fov" must be between 0 and 180'),
        ({"camera_path": [{}]}, [], "'fov' is missing"),
        ({"render_width": 0}, [], '"render_width" must be positive'),
        ({"render_width": 10**5}, [], "limit"),
        ({"seconds": 1e-9}, [], "frame rate"),
        ({}, ["--path-frame", "colmap"], "path_frame must be nerfstudio, world or"),
        ({}, ["--path-frame", "world"], "no camera sees the state"),
    ],
)
def test_invalid_path_prints_one_error(transforms, result_directory, tmp_path, fields, arguments, message):
    path = write_camera_path(tmp_path, transforms, normalize_poses(get_poses(transforms)), **fields)
    result = run_command("render", result_directory, "--out", tmp_path / "out", "--cameras", path, *arguments)
    assert_command_error(result, message)
    assert not (tmp_path / "out").exists()


def test_path_options_require_camera_path(room_scene, result_directory, tmp_path):
    command, cameras = ("render", result_directory, "--out", tmp_path), ("--cameras", result_directory / "inputs.json")
    assert_command_error(run_command(*command, "--path-frame", "world"), "requires cameras")
    assert_command_error(run_command(*command, *cameras, "--path-frame", "world"), "a nerfstudio camera path")
    assert_command_error(run_command(*command, *cameras, "--no-maps"), "only for an orbit or a camera path")


@pytest.mark.parametrize(("frame_rate", "gif_frame_count"), [(24, 12), (60, 6)])
def test_animation_pads_odd_size_and_keeps_colors_and_duration(tmp_path, frame_rate, gif_frame_count):
    colors = np.array([(255 - 20 * frame, 20 * frame, 30) for frame in range(12)])
    writer = AnimationWriter(frame_rate, 16)
    for color in colors.tolist():
        writer.add_frame(Image.new("RGB", (33, 17), tuple(color)))
    writer.write_files(tmp_path / "video")
    frames, actual_rate = read_video(tmp_path / "video.mp4")
    assert frames.shape == (12, 18, 34, 3) and actual_rate == frame_rate
    assert np.abs(frames - colors[:, None, None]).max() <= 4
    with Image.open(tmp_path / "video.gif") as animation:
        delays = [animation.seek(frame) or animation.info["duration"] for frame in range(animation.n_frames)]
        assert (len(delays), sum(delays), animation.size) == (gif_frame_count, 12_000 / frame_rate, (16, 8))
