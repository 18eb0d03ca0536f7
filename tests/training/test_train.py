import json
import math
import shutil
from dataclasses import replace

import pytest
import torch
from PIL import Image

import evidence_transport as et
from evidence_transport.data.room import procedural_room
from evidence_transport.data.windows.selection import select_windows
from evidence_transport.training import dataset, load_trained, read_log, read_record, train
from tests.data import plane_capture
from tests.training.helpers import QUICK_CONFIG, assert_runs_identical, make_rig, write_captures, write_hypersim_root

pytestmark = pytest.mark.usefixtures("skip_plots")


def test_train_writes_log_metrics_and_plots(trained_run):
    log, record = read_log(trained_run), read_record(trained_run)
    assert [entry["step"] for entry in log] == [1, 2, 3, 4, 5, 6]
    assert {"loss", "rgb", "depth", "normal", "point", "visibility", "gradient_norm", "seconds"} < set(log[0])
    assert (record.architecture, record.config, record.step) == ("sweep_transport", QUICK_CONFIG, 6)
    assert list(json.loads((trained_run / "metrics.json").read_text())["metrics"]) == ["0", "2", "4", "5", "6"]
    for name in ("curves.png", "fit.png"):
        assert len(Image.open(trained_run / name).getcolors(2**24)) > 100


def test_training_improves_metrics_and_checkpoint_reproduces_them(tmp_path):
    calls = []
    config = replace(QUICK_CONFIG, steps=40, checkpoint_every=100)
    record = train("room:0", tmp_path, config=config, progress=lambda *call: calls.append(call[1:]))
    before, after = record.metrics[0], record.metrics[40]
    assert after["psnr"].value > before["psnr"].value + 2 and after["abs_rel"].value < 0.7 * before["abs_rel"].value
    assert calls == [(step, 40) for step in range(1, 41)]

    (model, config), room = load_trained(tmp_path), procedural_room(0, size=QUICK_CONFIG.image_size)
    state = model(room.images[:, :4], room.cameras[:, :4], config.grid(room.images, room.cameras))
    depth = et.render(state, room.cameras[:, 4:], samples=config.samples).depth.detach()
    assert float((depth / room.depth[:, 4:] - 1).abs().mean()) == pytest.approx(after["abs_rel"].value, rel=1e-3)


def test_train_without_depth_uses_color_loss(tmp_path):
    room = replace(procedural_room(0, size=(24, 32)), depth=None, normals=None)
    record = train(room, tmp_path, config=QUICK_CONFIG, context=[0, 1, 2, 3], targets=[4, 5])
    log = read_log(tmp_path)
    assert "depth" not in log[0] and log[-1]["rgb"] < log[0]["rgb"] and math.isnan(record.metrics[6]["abs_rel"].value)


@pytest.mark.parametrize(("cache_bytes", "expected_call_count"), [(2**31, 2), (0, 4)])
def test_evidence_cache_respects_capacity(tmp_path, monkeypatch, cache_bytes, expected_call_count):
    calls = []

    def record_evidence_call(images, cameras, grid):
        calls.append(1)
        return et.appearance_evidence(images, cameras, grid).confidence

    monkeypatch.setattr(dataset, "CACHE_BYTES", cache_bytes)
    train("room:0-1", tmp_path, architecture=record_evidence_call, config=QUICK_CONFIG)
    assert len(calls) == expected_call_count


def test_epochs_cover_all_windows_and_endless_seeds_are_unique():
    selection = select_windows(["room:0-4", "room:endless"])
    cache = dataset.ExampleCache(selection, QUICK_CONFIG.model("evidence_residual"), QUICK_CONFIG, torch.device("cpu"))
    keys = [cache.get_key(index) for index in range(2000)]
    first, second = keys[0:10:2], keys[10:20:2]
    assert sorted(first) == sorted(second) == [0, 1, 2, 3, 4] and first != second
    assert len(set(keys[1::2])) == 1000 and min(keys[1::2]) >= 10**9


def test_prefetching_preserves_results(tmp_path):
    sources = [write_captures(tmp_path / "scenes", "a", "b"), "room:endless"]
    for workers in (0, 1):
        train(sources, tmp_path / str(workers), config=replace(QUICK_CONFIG, steps=4), windows=2, workers=workers)
    assert_runs_identical(tmp_path / "0", tmp_path / "1")
    listed = json.loads((tmp_path / "0/windows.json").read_text())["windows"]
    assert [window["scene"] for window in listed] == ["a", "a", "b", "b"]


def test_worker_read_error_has_one_line_message(tmp_path):
    scenes = write_captures(tmp_path / "scenes", "a", "b")
    for path in (scenes / "b/images").glob("[1-9].png"):
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ValueError, match=r"\A[^\n]*b/images/\d\.png[^\n]*\Z"):
        train(scenes, tmp_path / "out", config=QUICK_CONFIG, windows=1, workers=1)


def test_saved_window_list_reproduces_run(trained_run, tmp_path):
    train([], tmp_path, config=QUICK_CONFIG, window_list=trained_run / "windows.json")
    assert_runs_identical(tmp_path, trained_run)


def test_unusable_window_skipped_unless_only_window(tmp_path, caplog):
    room = procedural_room(0, size=(24, 32))
    poses = room.cameras.cam_to_world.clone()
    poses[..., :3, 3] *= 100
    scaled_room = replace(room, depth=room.depth * 100, cameras=et.Cameras(room.cameras.intrinsics, poses, (24, 32)))
    train([scaled_room, room], tmp_path / "two", config=QUICK_CONFIG, windows=1)
    assert [entry.message[:17] for entry in caplog.records] == ["skipped capture 0"]
    with pytest.raises(ValueError, match="no surface lies in the box; check the unit of length"):
        train(scaled_room, tmp_path / "one", config=QUICK_CONFIG)
    assert not (tmp_path / "one").exists()


def test_hypersim_root_uses_train_split(tmp_path):
    root = write_hypersim_root(tmp_path / "root", ai_001_001="train", ai_001_002="val", ai_002_001="train")
    record = train(root, tmp_path / "out", config=QUICK_CONFIG, windows=2)
    listed = json.loads((tmp_path / "out/windows.json").read_text())["windows"]
    assert [window["scene"] for window in listed] == ["ai_001_001"] * 2 + ["ai_002_001"] * 2
    for window in listed:
        frames = [int(name[-4:]) for name in window["context"] + window["targets"]]
        assert frames == list(range(frames[0], frames[0] + 6))
    assert record.metrics[6]["normal_angle"].value < record.metrics[0]["normal_angle"].value


def test_camera_option_filters_hypersim_trajectories(tmp_path):
    root = write_hypersim_root(tmp_path, ai_001_001="train", ai_001_002="train")
    plane_capture.write_hypersim(root, make_rig(5), "ai_001_002", camera="cam_01")

    def list_trajectories(**options):
        windows = select_windows(root, windows=1, options=options).windows
        return [f"{window.scene.name[-1]} {window.scene.options['camera']}" for window in windows]

    assert list_trajectories() == ["1 cam_00", "2 cam_00", "2 cam_01"] and list_trajectories(camera=1) == ["2 cam_01"]
    with pytest.raises(ValueError, match="no scene of the train split has colour frames from cam_07"):
        list_trajectories(camera=7)


def test_reconstruct_uses_checkpoint(trained_run, tmp_path, run_command):
    scene = write_captures(tmp_path, "scene") / "scene"
    run = shutil.copytree(trained_run, tmp_path / "run")
    status, _, errors = run_command(
        "reconstruct", scene, "--checkpoint", run, "--out", tmp_path / "out", "--samples", 16
    )
    assert status == 0, errors
    assert json.loads((tmp_path / "out/metrics.json").read_text())["evidence"] == "sweep_transport"
