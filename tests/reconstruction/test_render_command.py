import json
import shutil

import av
import numpy as np
import pytest
import torch
from PIL import Image

import evidence_transport as et
from evidence_transport.data import open_capture
from tests.reconstruction.helpers import assert_command_error, read_directory, run_command


def test_render_matches_reconstruction_maps(room_scene, result_directory, tmp_path):
    cameras = shutil.copy(room_scene.path / "transforms.json", tmp_path)  # with no images beside it
    result = run_command("render", result_directory, "--out", tmp_path, "--cameras", cameras, "--views", "5.png")
    assert result.status == 0
    assert [path.name for path in (tmp_path / "views").iterdir()] == ["0005"]
    actual, expected = (np.load(directory / "views/0005/maps.npz") for directory in (tmp_path, result_directory))
    for name in expected:
        np.testing.assert_allclose(actual[name], expected[name], rtol=0, atol=1e-4)


def test_view_indices_match_reconstruct_with_missing_images(room_scene, result_directory, tmp_path):
    capture = shutil.copytree(room_scene.path, tmp_path / "capture")
    (capture / "1.png").unlink()
    arguments = ["--cameras", capture, "--views", "1,5", "--width", 8]
    assert run_command("render", result_directory, "--out", tmp_path / "out", *arguments).status == 0
    views = json.loads((tmp_path / "out/cameras.json").read_text())["views"]
    assert [view["name"] for view in views] == [open_capture(capture).names[1], "1.png"] == ["2.png", "1.png"]


@pytest.mark.parametrize(("views", "names"), [("002,100", ["002", "100"]), ("2,0", ["003", "001"])])
def test_numbers_with_leading_zeros_are_names(room_scene, result_directory, tmp_path, views, names):
    document = json.loads((room_scene.path / "transforms.json").read_text())
    for frame, name in zip(document["frames"], ["001", "002", "003", "004", "099", "100"], strict=True):
        frame["file_path"] = name
    (tmp_path / "transforms.json").write_text(json.dumps(document))
    assert (
        run_command(
            "render", result_directory, "--out", tmp_path, "--cameras", tmp_path, "--views", views, "--width", 8
        ).status
        == 0
    )
    assert [view["name"] for view in json.loads((tmp_path / "cameras.json").read_text())["views"]] == names


def test_output_conflict_is_rejected_before_rendering(result_directory, tmp_path):
    directory = shutil.copytree(result_directory, tmp_path / "result")
    assert_command_error(run_command("render", directory, "--out", directory, "--orbit", 2, "--width", 8), "views/0000")
    assert read_directory(directory) == read_directory(result_directory)


def test_orbit_moves_and_matches_ground_truth(room_scene, result_directory, tmp_path):
    assert (
        run_command(
            "render", result_directory / "state.safetensors", "--out", tmp_path, "--orbit", 4, "--width", 40
        ).status
        == 0
    )
    with Image.open(tmp_path / "orbit.gif") as animation:
        assert (animation.n_frames, animation.size) == (4, (120, 30))
    with av.open(tmp_path / "orbit.mp4") as container:
        assert [(frame.width, frame.height) for frame in container.decode(video=0)] == [(120, 30)] * 4
    views = json.loads((tmp_path / "cameras.json").read_text())["views"]
    centers = np.array([view["cam_to_world"] for view in views])[:, :3, 3]
    assert np.linalg.norm(np.diff(centers, axis=0), axis=1).min() > 1
    for view in range(4):
        maps = np.load(tmp_path / f"views/{view:04d}/maps.npz")
        opaque = maps["visibility"] > 0.5
        assert opaque.mean() > 0.6
        assert np.median(room_scene.find_nearest(maps["point"][opaque])[0]) < 0.08


@pytest.fixture(scope="module")
def render_directory(room_scene, result_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("render")
    assert (
        run_command(
            "render",
            result_directory,
            "--out",
            output_directory,
            "--cameras",
            room_scene.path,
            "--views",
            "5,1",
            "--width",
            8,
        ).status
        == 0
    )
    return output_directory


@pytest.mark.parametrize(
    ("views", "view_directories"),
    [
        ([], ["0001", "0005"]),
        (["--views", "0-3"], ["0001"]),
        (["--views", "1"], ["0001"]),
        (["--views", "5,5.png"], ["0005"]),
    ],
)
def test_cameras_file_roundtrip(result_directory, render_directory, tmp_path, views, view_directories):
    assert run_command("render", result_directory, "--out", tmp_path, "--cameras", render_directory, *views).status == 0
    assert sorted(path.name for path in (tmp_path / "views").iterdir()) == view_directories
    for directory in view_directories:
        actual, expected = (
            np.load(output_directory / f"views/{directory}/maps.npz")["depth"]
            for output_directory in (tmp_path, render_directory)
        )
        assert expected.max() > 0
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("edit", "arguments", "message"),
    [
        (lambda file: file.update(version=2), [], "path.json: the cameras have format version 2"),
        (lambda file: file.update(views=[]), [], "path.json: expected one or more views"),
        (lambda file: file["views"][0].update(index=1), [], 'its own "index"'),
        (lambda file: file["views"][0].pop("intrinsics"), [], "path.json: 'intrinsics' is missing"),
        (lambda file: file["views"][0]["cam_to_world"].pop(), [], "must be a matrix of numbers"),
        (lambda file: file["views"][0]["cam_to_world"].reverse(), [], "last row of cam_to_world"),
        (lambda file: None, ["--views", "0"], "no view 0"),
        (lambda file: None, ["--camera", "1"], "does not apply"),
    ],
)
def test_invalid_cameras_file_prints_one_error(result_directory, render_directory, tmp_path, edit, arguments, message):
    document, path = json.loads((render_directory / "cameras.json").read_text()), tmp_path / "path.json"
    edit(document)
    path.write_text(json.dumps(document))
    assert_command_error(
        run_command("render", result_directory, "--out", tmp_path / "out", "--cameras", path, *arguments), message
    )


def test_image_folder_option_supplies_image_size(room_scene, result_directory, tmp_path):
    document = json.loads((room_scene.path / "transforms.json").read_text())
    (tmp_path / "transforms.json").write_text(json.dumps({key: document[key] for key in document.keys() - {"w"}}))
    command = "render", result_directory, "--out", tmp_path / "out", "--cameras", tmp_path, "--views", 0, "--width", 8
    assert_command_error(run_command(*command), "no image to take the size from")
    assert run_command(*command, "--image-folder", room_scene.path).status == 0


def test_state_without_cameras_gets_full_orbit(result_directory, tmp_path):
    et.SceneState.load(result_directory / "state.safetensors").save(tmp_path / "state_without_cameras")
    assert (
        run_command(
            "render", tmp_path / "state_without_cameras", "--out", tmp_path / "out", "--orbit", 2, "--width", 40
        ).status
        == 0
    )
    for view in range(2):
        assert 0.02 < (np.load(tmp_path / f"out/views/000{view}/maps.npz")["visibility"] > 0.5).mean() < 0.9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--orbit", 0], "at least 1 frame"),
        (["--orbit", 10**6], "limit"),
        (["--degrees", 400], "at most 360"),
        (["--views", "1"], "requires cameras"),
        (["--cameras", "absent"], "absent: no such file"),
        (["--cameras", "any", "--orbit", 3], "not both"),
        (["--width", 15000], "limit"),
        (["--background", "skyish"], "--background must be a colour"),
        (["--background", "255,0,0"], "between 0 and 1"),
    ],
)
def test_invalid_arguments_print_one_error_and_write_nothing(result_directory, tmp_path, arguments, message):
    assert_command_error(run_command("render", result_directory, "--out", tmp_path / "out", *arguments), message)
    assert not list(tmp_path.iterdir())


def test_invalid_state_error_names_file(result_directory, tmp_path):
    assert_command_error(run_command("render", tmp_path, "--out", tmp_path / "out"), "state.safetensors")
    (tmp_path / "truncated_state").write_bytes((result_directory / "state.safetensors").read_bytes()[:-1])
    assert_command_error(
        run_command("render", tmp_path / "truncated_state", "--out", tmp_path / "out"), "truncated_state: truncated"
    )


def save_uniform_state(path, channels, **fields):
    """Save a uniform box with an opacity of about 0.5, no support and no cameras. Return the command to render it."""
    grid = et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2))
    et.SceneState(grid, torch.zeros(1, 1, 2, 2, 2), torch.zeros(1, channels, 1, 1, 1), **fields).save(path)
    return "render", path, "--out", path.parent / "out", "--orbit", 1, "--width", 16


@pytest.mark.parametrize(
    ("option", "expected_background"),
    [
        ([], (0, 0, 1)),
        (["white"], (1, 1, 1)),
        (["#ff3300"], (1, 0.2, 0)),
        (["0.5, 1, 0"], (0.5, 1, 0)),
        ([0], (0, 0, 0)),
    ],
)
def test_harmonic_state_background_options(tmp_path, option, expected_background):
    command = save_uniform_state(
        tmp_path / "state", 12, sh_degree=1, background=torch.eye(3)[2].view(1, 3, 1, 1), step=0.1
    )
    assert run_command(*command, *(["--background", *option] if option else [])).status == 0
    maps = np.load(tmp_path / "out/views/0000/maps.npz")
    opacity = maps["visibility"][..., None]
    assert opacity.max() > 0.4 and "risk" not in maps
    np.testing.assert_allclose(maps["rgb"], opacity / 2 + (1 - opacity) * expected_background, atol=1e-5)


@pytest.mark.parametrize("channels", [1, 8])
def test_non_rgb_channels_are_preserved(tmp_path, channels):
    command = save_uniform_state(tmp_path / "state", channels)
    assert_command_error(run_command(*command, "--background", "red"), "background must be one number or")
    assert run_command(*command, "--background", "white").status == 0
    maps = np.load(tmp_path / "out/views/0000/maps.npz")
    np.testing.assert_allclose(maps["rgb"].reshape(12, 16, channels)[..., -1], 1 - maps["visibility"], atol=1e-5)
    assert Image.open(tmp_path / "out/views/0000/rgb.png").getpixel((0, 0)) == (255, 255, 255)
