import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image

import evidence_transport as et
from evidence_transport.data.room import procedural_room
from evidence_transport.workflows.reconstruction import reconstruct_capture
from tests.reconstruction.helpers import IMAGE_SIZE, assert_command_error, read_directory, read_metrics, run_command

FAST_ARGUMENTS = ("--width", 48, "--resolution", 24, "--refine-steps", 0)
MAP_NAMES = ("rgb", "depth", "normal", "point", "visibility", "risk")


@pytest.fixture
def capture(room_scene, tmp_path):
    """A copy of the capture that a test may modify."""
    return shutil.copytree(room_scene.path, tmp_path / "capture")


def edit_frames(capture, edit):
    document = json.loads((capture / "transforms.json").read_text())
    for frame in document["frames"]:
        edit(frame)
    (capture / "transforms.json").write_text(json.dumps(document))


def test_saved_state_renders_saved_maps(room_scene, result_directory):
    cameras = et.load_capture(room_scene.path, views=[4]).cameras
    state = et.SceneState.load(result_directory / "state.safetensors")
    rendering = et.render(state, cameras, occupancy=state.occupancy(), min_weight=1e-4)
    assert (read_metrics(result_directory)["samples"], read_metrics(result_directory)["step"]) == (None, state.step)
    saved = np.load(result_directory / "views/0004/maps.npz")
    for name in MAP_NAMES:
        expected = getattr(rendering, name)[0, 0].permute(1, 2, 0).squeeze(-1)
        np.testing.assert_allclose(saved[name], expected, rtol=0, atol=1e-4)
        assert Image.open(result_directory / f"views/0004/{name}.png").size == IMAGE_SIZE[::-1]
    assert len(Image.open(result_directory / "evidence.png").getcolors(2**24)) > 100


def test_metrics_match_saved_target_maps(room_scene, result_directory):
    summary, ground_truth = read_metrics(result_directory), et.load_capture(room_scene.path, views=[4, 5])
    maps = [np.load(result_directory / f"views/000{view}/maps.npz") for view in (4, 5)]
    depth, rgb = (np.stack([view[name] for view in maps]) for name in ("depth", "rgb"))
    abs_rel = np.abs(depth / ground_truth.depth[0, :, 0].numpy() - 1).mean()
    psnr = -10 * np.log10(np.square(rgb - ground_truth.images[0].movedim(1, -1).numpy()).mean())
    assert (summary["metrics"]["abs_rel"], summary["metrics"]["psnr"]) == pytest.approx((abs_rel, psnr), rel=1e-4)
    assert summary["metrics"]["mean_psnr"] == pytest.approx(
        np.mean([v["metrics"]["psnr"] for v in summary["views"][4:]])
    )
    assert summary["warnings"] == []
    assert summary["trusted_metrics"]["abs_rel"] < abs_rel < 0.08
    assert [view["role"] for view in summary["views"]] == ["context"] * 4 + ["target"] * 2


@pytest.mark.parametrize("name", ["points.ply", "mesh.ply"])
def test_ply_files_match_ground_truth_in_capture_frame(room_scene, result_directory, name):
    with (result_directory / name).open("rb") as file:
        ply = trimesh.exchange.ply.load_ply(file)
    distance, nearest = room_scene.find_nearest(ply["vertices"])
    assert len(distance) > 4000
    assert np.median(distance) < 0.06  # a pixel is 0.07 m wide at the median depth
    assert np.median((ply["vertex_normals"] * room_scene.normals[nearest]).sum(1)) > 0.8
    assert np.abs(ply["vertex_colors"][:, :3] / 255 - room_scene.colors[nearest]).mean() < 0.08
    count, key = (len(ply["faces"]), "faces") if name == "mesh.ply" else (len(distance), "points")
    assert count == read_metrics(result_directory)["export"][key]


def test_state_is_independent_of_targets(tmp_path):
    room = procedural_room(size=(36, 48))
    images, depth = room.images.clone(), room.depth.clone()
    images[:, 4:], depth[:] = 0, 1
    for name, views in (("a", room), ("b", replace(room, images=images, depth=depth))):
        reconstruct_capture(views, tmp_path / name, context=[0, 1, 2, 3], targets=[4, 5], resolution=24, refine_steps=3)
    first, second = (et.SceneState.load(tmp_path / name / "state.safetensors") for name in "ab")
    assert torch.equal(first.density_logits, second.density_logits)
    assert (tmp_path / "a/points.ply").read_bytes() == (tmp_path / "b/points.ply").read_bytes()


def test_capture_without_depth_or_targets(capture, tmp_path):
    edit_frames(capture, lambda frame: frame.pop("depth_file_path"))
    result = run_command("reconstruct", capture, "--out", tmp_path / "out", "--context-count", 6, *FAST_ARGUMENTS)
    summary = read_metrics(tmp_path / "out")
    assert "No view was held out" in result.stderr
    assert (summary["scored"], summary["audit"], summary["metrics"]["abs_rel"]) == ("context", None, None)
    assert summary["metrics"]["psnr"] > 14


def test_fully_masked_targets_report_no_pixels(capture, tmp_path):
    Image.new("L", (80, 60)).save(capture / "black.png")
    edit_frames(capture, lambda frame: frame["file_path"] == "4.png" and frame.update(mask_path="black.png"))
    views = ["--context", "0,1,2,3", "--targets", "4", *FAST_ARGUMENTS]
    result = run_command("reconstruct", capture, "--out", tmp_path / "out", *views)
    assert "On the target views: no usable pixel to score" in result.stdout


def test_untrained_local_evidence_warns(room_scene, tmp_path):
    result = run_command(
        "reconstruct", room_scene.path, "--out", tmp_path, "--evidence", "transport", *FAST_ARGUMENTS[:4]
    )
    assert "renders as diffuse density" in result.stderr
    summary = read_metrics(tmp_path)
    assert summary["audit"]["auroc_behind"] > 0.5
    assert [view["role"] for view in summary["views"]] == ["context"] * 4 + ["target"] * 2
    assert "refinement" not in summary and et.SceneState.load(tmp_path / "state.safetensors").background is None


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--context", "0,1,99"], "99"),
        (["--context", "0,1,nowhere.png"], "nowhere.png"),
        (["--context", "0,1,2", "--targets", "2"], "2"),
        (["--context", "0"], "at least 2 views"),
        (["--context", "0,1", "--context-count", 2], "not both"),
        (["--context-count", 100], "there are only 6"),
        (["--context-count", 100, "--evidence", "center"], "which is 64 views"),
        (["--context", "0-6"], "passes the last view, which is 5"),
        (["--context", "all", "--targets", "all"], "only one of"),
        (["--width", 10**6], "width must be between"),
        (["--bounds", "0,0,0,1,1"], "bounds must be six numbers"),
        (["--bounds", "0,1,0,1,0,1"], "the minimum x, y and z and then the maximum"),
        (["--bounds", "-1,-1,-1,1,1,1", *FAST_ARGUMENTS], "no surface lies within the bounds"),
        (["--refine-steps", -1], "0 or more"),
        (["--resolution", 5000], "resolution must be between"),
        (["--samples", 0], "samples must be between"),
        (["--max-risk", "nan"], "max_risk must be between"),
        (["--evidence", "magic"], "evidence must be one of"),
        (["--checkpoint", "absent.safetensors"], "absent.safetensors"),
        (["--checkpoint", "any", "--evidence", "sweep"], "a checkpoint sets the evidence"),
        (["--camera", "cam_01"], "does not apply"),
        (["--intrinsics", "a,b"], "four numbers"),
    ],
)
def test_invalid_arguments_print_one_error_and_write_nothing(room_scene, tmp_path, arguments, message):
    assert_command_error(run_command("reconstruct", room_scene.path, "--out", tmp_path / "out", *arguments), message)
    assert not list(tmp_path.iterdir())


def test_invalid_capture_preserves_previous_result(capture, result_directory, tmp_path):
    output_directory = shutil.copytree(result_directory, tmp_path / "out")
    assert_command_error(run_command("reconstruct", capture, "--out", output_directory), "--overwrite")
    command = "reconstruct", capture, "--out", output_directory, "--overwrite", "--context", "0,1,2", *FAST_ARGUMENTS

    def zero_translation(frame):
        for row in frame["transform_matrix"][:3]:
            row[3] = 0

    edit_frames(capture, zero_translation)
    assert_command_error(run_command(*command, "--targets", "none"), "too little baseline")
    (capture / "1.png").write_bytes((capture / "1.png").read_bytes()[:300])
    assert_command_error(run_command(*command, "--targets", "none"), "1.png")
    (capture / "transforms.json").write_text('{"frames": [')
    assert_command_error(run_command(*command), "transforms.json: truncated")
    assert read_directory(output_directory) == read_directory(result_directory)


def test_rotation_only_capture_reports_small_baseline(sample_data, tmp_path):
    result = run_command(
        "reconstruct", sample_data / "formats/tum_rgbd", "--out", tmp_path, "--width", 96, "--context-count", 4
    )
    assert "too little baseline" in result.stderr


def test_interrupt_while_writing_preserves_previous_result(room_scene, result_directory, tmp_path):
    def raise_interrupt(label, completed, total):
        if label.startswith("Writing"):
            raise KeyboardInterrupt

    output_directory = shutil.copytree(result_directory, tmp_path / "out")
    with pytest.raises(KeyboardInterrupt):
        reconstruct_capture(
            room_scene.path,
            output_directory,
            width=48,
            resolution=24,
            refine_steps=0,
            overwrite=True,
            progress=raise_interrupt,
        )
    assert read_directory(output_directory) == read_directory(result_directory)


def test_killed_run_preserves_previous_result_and_rerun_succeeds(room_scene, result_directory, tmp_path):
    output_directory = shutil.copytree(result_directory, tmp_path / "out")
    arguments = [
        str(argument)
        for argument in ("reconstruct", room_scene.path, "--out", output_directory, "--overwrite", *FAST_ARGUMENTS)
    ]
    with subprocess.Popen([sys.executable, "-m", "evidence_transport", *arguments], stderr=subprocess.PIPE) as process:
        assert any(b"Writing" in line for line in process.stderr)
        process.kill()
    assert read_directory(result_directory).items() <= read_directory(output_directory).items()
    assert run_command(*arguments).status == 0
    assert read_metrics(output_directory)["image_size"] == [36, 48]


def test_images_beyond_memory_raise(room_scene, tmp_path, monkeypatch):
    monkeypatch.setattr("evidence_transport.workflows.reconstruction.views.get_total_memory", lambda device: 2**30)
    with pytest.raises(ValueError, match=r"GiB, and there are 1\.0"):
        reconstruct_capture(room_scene.path, tmp_path / "result", width=4000)
