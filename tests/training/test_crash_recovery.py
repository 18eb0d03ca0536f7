import json
import math
import pickle
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from evidence_transport.data.room import procedural_room
from evidence_transport.training import checkpoint, load_trained, read_log, read_record, step, train
from tests.training.helpers import (
    QUICK_CONFIG,
    assert_runs_identical,
    make_child_environment,
    read_directory,
    read_tensors,
)

pytestmark = pytest.mark.usefixtures("skip_plots")

SOURCES = ["room:0-1", "room:endless"]
PAUSING_SCRIPT = f"""
import sys
from evidence_transport.training import Config, train

def pause(label, completed, total):
    if completed == 3:
        print("paused", flush=True)
        sys.stdin.read()

train({SOURCES}, sys.argv[1], config={QUICK_CONFIG}, progress=pause)
"""


@pytest.fixture
def run_directory(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def test_resume_after_sigkill_is_bitwise_identical(tmp_path):
    killed, uninterrupted = tmp_path / "killed", tmp_path / "whole"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [sys.executable, "-c", PAUSING_SCRIPT, killed], env=make_child_environment(), **pipes
    ) as process:
        assert process.stdout.readline() == "paused\n"
        with pytest.raises(FileExistsError, match="locked by another run"):
            train(SOURCES, killed, config=QUICK_CONFIG, resume=True)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert (read_record(killed).step, len(read_log(killed))) == (2, 3)
    scores = json.loads((killed / "metrics.json").read_text())["metrics"]
    assert list(scores) == ["0", "2"] and scores["2"]["psnr"]["value"] == read_record(killed).metrics[2]["psnr"].value
    with (killed / "log.jsonl").open("a") as log:
        log.write('{"step": 4, "lo')

    assert train(SOURCES, killed, config=QUICK_CONFIG, resume=True) == train(
        SOURCES, uninterrupted, config=QUICK_CONFIG
    )
    assert_runs_identical(killed, uninterrupted)


def test_resume_after_sigterm_is_bitwise_identical(trained_run, tmp_path):
    def send_signal(label, completed, total):
        if completed == 3:
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # which would terminate pytest
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(KeyboardInterrupt):
        train("room:0", tmp_path, config=QUICK_CONFIG, progress=send_signal)
    assert read_record(tmp_path).step == 3 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    train("room:0", tmp_path, config=QUICK_CONFIG, resume=True)
    assert_runs_identical(tmp_path, trained_run)


def test_resume_restores_missing_metrics_file(run_directory, trained_run):
    (run_directory / "metrics.json").unlink()
    train("room:0", run_directory, config=QUICK_CONFIG, resume=True)
    assert (run_directory / "metrics.json").read_bytes() == (trained_run / "metrics.json").read_bytes()


def test_resume_requires_custom_architecture(tmp_path):
    def compute_support(images, cameras, grid):
        return torch.zeros(1, 1, *grid.shape)

    train("room:0", tmp_path, architecture=compute_support, config=replace(QUICK_CONFIG, steps=1))
    with pytest.raises(ValueError, match="compute_support; pass it as the architecture"):
        train("room:0", tmp_path, config=QUICK_CONFIG, resume=True)
    assert train("room:0", tmp_path, architecture=compute_support, config=QUICK_CONFIG, resume=True).step == 6


def test_resume_extends_finished_run(trained_run, tmp_path):
    train("room:0", tmp_path, config=replace(QUICK_CONFIG, steps=3), resume=True)
    train("room:0", tmp_path, config=QUICK_CONFIG, resume=True)
    assert_runs_identical(tmp_path, trained_run)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "contains an earlier run; pass --resume, --overwrite"),
        ({"resume": True, "overwrite": True}, "not both"),
        ({"resume": True, "architecture": "dual_evidence"}, "architecture is sweep_transport, not dual_evidence"),
        ({"resume": True, "config": replace(QUICK_CONFIG, seed=3)}, "its seed is 17, not 3"),
        ({"resume": True, "config": replace(QUICK_CONFIG, steps=4)}, "it is at step 6"),
        ({"resume": True, "sources": "room:1"}, "other windows"),
        ({"overwrite": True, "sources": "room:x"}, "expected room:SEED"),
    ],
)
def test_rejected_request_preserves_existing_run(run_directory, change, message):
    before = read_directory(run_directory)
    with pytest.raises((ValueError, FileExistsError), match=message):
        train(**{"sources": "room:0", "out": run_directory, "config": QUICK_CONFIG} | change)
    assert read_directory(run_directory) == before


def test_resume_rejects_changed_data(tmp_path):
    room = procedural_room(0, size=(24, 32))
    train(room, tmp_path, config=replace(QUICK_CONFIG, steps=1))
    with pytest.raises(ValueError, match="first window have changed"):
        train(replace(room, depth=room.depth * 0.9), tmp_path, config=QUICK_CONFIG, resume=True)


def test_foreign_files_are_not_overwritten(tmp_path):
    (tmp_path / "metrics.json").write_text("user data")
    with pytest.raises(FileExistsError, match=r"metrics\.json belongs to no run"):
        train("room:0", tmp_path, config=QUICK_CONFIG, overwrite=True)
    assert read_directory(tmp_path) == {Path("metrics.json"): b"user data"}


def test_overwrite_keeps_backup_until_completion(run_directory, trained_run):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("room:1", run_directory, config=QUICK_CONFIG, overwrite=True, progress=raise_interrupt)
    (backup,) = run_directory.glob("earlier-*")
    assert read_directory(backup) == read_directory(trained_run)
    (run_directory / "notes.txt").write_text("user data")
    train("room:1", run_directory, config=replace(QUICK_CONFIG, steps=2), overwrite=True)
    assert (
        len(read_log(run_directory)) == 2
        and list(run_directory.glob("earlier-*")) == [backup]
        and (run_directory / "notes.txt").exists()
    )


def test_failed_overwrite_restores_backup(run_directory, trained_run, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(Path, "write_bytes", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        train("room:1", run_directory, config=QUICK_CONFIG, overwrite=True)
    assert read_directory(run_directory) == read_directory(trained_run) and not list(run_directory.glob("earlier-*"))


def test_non_finite_loss_preserves_last_checkpoint(tmp_path, trained_run, monkeypatch):
    render = step.render

    def render_nan_normals(*args, **kwargs):
        rendering = render(*args, **kwargs)
        return rendering._replace(normal=rendering.normal * math.nan)

    def inject_nan_after_step_three(label, completed, total):
        if completed == 3:
            monkeypatch.setattr(step, "render", render_nan_normals)

    with pytest.raises(FloatingPointError, match=r"the normal loss is not finite at step 4; .* checkpoint of step 2"):
        train("room:0", tmp_path, config=QUICK_CONFIG, progress=inject_nan_after_step_three)
    monkeypatch.setattr(step, "render", render)
    train("room:0", tmp_path, config=QUICK_CONFIG, resume=True)
    assert_runs_identical(tmp_path, trained_run)


def test_partial_write_preserves_checkpoint(run_directory, monkeypatch):
    def write_partially(path, content):
        with path.open("wb") as file:
            file.write(content[:100])
        raise OSError("No space left on device")

    before = (run_directory / checkpoint.CHECKPOINT_FILE).read_bytes()
    monkeypatch.setattr(Path, "write_bytes", write_partially)
    with pytest.raises(OSError, match="No space"):
        train("room:0", run_directory, config=replace(QUICK_CONFIG, steps=8), resume=True)
    assert (run_directory / checkpoint.CHECKPOINT_FILE).read_bytes() == before and not list(
        run_directory.glob(".partial*")
    )


def test_load_trained_rejects_invalid_files(run_directory):
    path = run_directory / checkpoint.CHECKPOINT_FILE
    content, weights = path.read_bytes(), {name: value.clone() for name, value in read_tensors(run_directory).items()}
    with safe_open(path, "pt") as file:
        header = file.metadata()
    custom_architecture_header = header | {"record": header["record"].replace("sweep_transport", "my_module:evidence")}
    for write, message in [
        (lambda: path.write_bytes(content[:-50]), "truncated, damaged or not a checkpoint"),
        (lambda: path.write_bytes(pickle.dumps({"step": 1})), "truncated, damaged or not a checkpoint"),
        (lambda: save_file(weights, path), "not a checkpoint"),
        (lambda: save_file(weights, path, header | {"version": "4"}), "format version 4"),
        (
            lambda: save_file(weights, path, custom_architecture_header),
            "my_module:evidence; pass it as the architecture",
        ),
    ]:
        write()
        with pytest.raises(ValueError, match=message):
            load_trained(run_directory)
