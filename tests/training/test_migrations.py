"""Tests that files written by releases 0.1.0 and 0.2.0 still load. The stored files come from procedural rooms."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from evidence_transport.training import preset, read_record, train
from evidence_transport.workflows.audit import audit
from evidence_transport.workflows.reconstruction import reconstruct_capture, render_state
from tests.data.room_capture import corrupt_view_pose, make_room, write_capture

pytestmark = pytest.mark.usefixtures("skip_plots")

STORED_DIRECTORY = Path(__file__).with_name("stored-0.1.0")
TINY_CONFIG = preset("tiny", steps=3)


def downgrade_to_version_1(run, **changes):
    """Remove the fields and tensors that release 0.1.0 did not write from the checkpoint in `run`."""
    path = run / "checkpoint.safetensors"
    with safe_open(path, "pt") as current_file, safe_open(STORED_DIRECTORY / "run" / path.name, "pt") as stored_file:
        header, record = stored_file.metadata(), json.loads(current_file.metadata()["record"])
    record = {name: record[name] for name in json.loads(header["record"])} | changes
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items() if not name.startswith("seen/")}
    save_file(tensors, path, header | {"record": json.dumps(record)})


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_stored_run_resumes(tmp_path, release):
    stored_run = Path(__file__).with_name(f"stored-{release}") / "run"
    run = shutil.copytree(stored_run, tmp_path / "run")
    record = train("room:0", run, config=TINY_CONFIG, resume=True)
    assert record.metrics[3]["psnr"].value == pytest.approx(10.958, abs=1e-3)
    assert record.metrics[2] == read_record(stored_run).metrics[2] and read_record(run) == record


def test_stored_run_with_fitted_box_resumes(tmp_path, caplog, run_command):
    run = shutil.copytree(Path(__file__).with_name("stored-0.2.0") / "fitted-run", tmp_path / "run")
    settings = "--preset", "tiny", "--set", "box=none", "--set", "image_size=48,64"
    status, _, errors = run_command("train", "room:2", "--out", run, "--resume", "--steps", 3, *settings)
    record = read_record(run)
    assert status == 0 and "an earlier sweep" in errors + caplog.text
    assert (record.architecture, record.step, record.version) == ("dual_evidence_transport", 3, "3")


def test_version_1_checkpoint_identifies_training_scene(tmp_path):
    summary = audit("room:0-1", tmp_path, checkpoint=STORED_DIRECTORY / "run")
    assert summary["left_out"] == ["room:0: it was trained on"] and summary["verdict"]["checks"][-1]["measured"]


def test_stored_window_list_reproduces_audit(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "audit", tmp_path / "audit")
    expected = json.loads((directory / "audit.json").read_text())
    options = {"architecture": expected["candidate"], "config": preset("full", **expected["config"]), "overwrite": True}
    actual = audit([], directory, window_list=directory / "audit_windows.json", **options)
    for name, intervals in expected["figures"].items():
        assert actual["figures"][name]["baseline"]["mean"] == pytest.approx(intervals["baseline"]["mean"], abs=1e-4)


def test_stored_result_renders_and_overwrites(tmp_path):
    directory = shutil.copytree(STORED_DIRECTORY / "result", tmp_path / "result")
    assert render_state(directory, tmp_path / "orbit", frames=2).views == 2
    reconstruct_capture(
        write_capture(tmp_path / "room"), directory, width=48, resolution=16, refine_steps=0, overwrite=True
    )
    assert json.loads((directory / "metrics.json").read_text())["image_size"] == [36, 48]


def test_version_1_run_keeps_views_and_identifies_renamed_copy(tmp_path):
    scene, run_directory = write_capture(tmp_path / "room", corrupt_view_pose(make_room(), 8)), tmp_path / "run"
    train(
        scene,
        run_directory,
        config=replace(TINY_CONFIG, steps=2),
        context=[8, 7, 6, 5],
        targets=[1, 2],
        check_cameras=False,
    )
    downgrade_to_version_1(run_directory)
    window_list = (run_directory / "windows.json").read_text()
    with pytest.raises(ValueError, match="the audit must be held out"):
        audit(shutil.copytree(scene, tmp_path / "renamed"), tmp_path / "out", checkpoint=run_directory)
    for request in ({"context": [0, 1, 2, 3]}, {"windows": 2}):
        with pytest.raises(ValueError, match="trained on other windows"):
            train(scene, run_directory, config=TINY_CONFIG, resume=True, **request)
    for steps in (3, 4):
        assert train(scene, run_directory, config=replace(TINY_CONFIG, steps=steps), resume=True).step == steps
    assert (run_directory / "windows.json").read_text() == window_list


def test_version_1_run_resumes_with_changed_sweep(tmp_path, caplog):
    config = replace(TINY_CONFIG, box=None, image_size=(48, 64))
    signature = train("room:0", tmp_path, config=replace(config, steps=1)).signature
    downgrade_to_version_1(tmp_path, signature=[*signature[:4], signature[4] * 1.1])
    with pytest.raises(ValueError, match="first window have changed"):
        train("room:0", tmp_path, config=config, resume=True)
    downgrade_to_version_1(tmp_path, signature=[signature[0] * 1.1, *signature[1:]])
    assert train("room:0", tmp_path, config=config, resume=True).step == 3 and "an earlier sweep" in caplog.text
