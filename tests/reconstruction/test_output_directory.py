"""Tests of staged output directories, and of the paths in write errors."""

import builtins
import errno
import io
import json
import os
import re
import shutil
from pathlib import Path

import pytest

import evidence_transport as et
from evidence_transport.export.output_directory import stage_output
from evidence_transport.files import write_json
from evidence_transport.training import preset, train
from evidence_transport.workflows.reconstruction import reconstruct_capture, render_state


def write_output(directory, files, kind="test", **options):
    with stage_output(directory, kind, **options) as staged:
        for name, text in files.items():
            (staged / name).parent.mkdir(parents=True, exist_ok=True)
            (staged / name).write_text(text)


def read_files(directory, include_hidden=False):
    files = (
        path for path in directory.rglob("*") if path.is_file() and (include_hidden or not path.name.startswith("."))
    )
    return {path.relative_to(directory).as_posix(): path.read_text() for path in files}


def test_existing_result_raises_on_entry(tmp_path):
    write_output(tmp_path, {"a": "1"})
    with pytest.raises(FileExistsError, match="--overwrite"), stage_output(tmp_path, "test"):
        pytest.fail("the block must not run")
    assert read_files(tmp_path) == {"a": "1"}


def test_overwrite_removes_only_stale_files(tmp_path):
    write_output(tmp_path, {"a": "1", "old/b": "1", "shared/c": "1", "edited": "1"})
    write_output(tmp_path, {"other": "kind"}, kind="other")
    (tmp_path / "shared/notes").write_text("user data")
    (tmp_path / "edited").write_text("user data")
    write_output(tmp_path, {"a": "2"}, overwrite=True)
    assert read_files(tmp_path) == {"a": "2", "shared/notes": "user data", "edited": "user data", "other": "kind"}
    assert not (tmp_path / "old").exists()


@pytest.mark.parametrize(("previous_files", "message"), [({}, "was not written"), ({"a": "1"}, "has changed")])
def test_user_file_is_never_replaced(tmp_path, previous_files, message):
    write_output(tmp_path, previous_files)
    (tmp_path / "a").write_text("user data")
    with pytest.raises(FileExistsError, match=message):
        write_output(tmp_path, {"a": "2"}, overwrite=True, names=["a"])
    assert read_files(tmp_path) == {"a": "user data"}


def test_late_conflict_preserves_both_outputs(tmp_path):
    (tmp_path / "views").write_text("user data")
    with pytest.raises(FileExistsError, match="This run's files are in") as error:
        write_output(tmp_path, {"views/a": "new"})
    assert (tmp_path / "views").read_text() == "user data"
    assert read_files(Path(str(error.value).split(" are in ")[1])) == {"views/a": "new"}


def test_failed_first_run_leaves_no_files(tmp_path):
    with pytest.raises(KeyboardInterrupt), stage_output(tmp_path / "deep" / "out", "test") as staged:
        (staged / "a").write_text("1")
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("move_index", range(6))
def test_interrupt_during_publish_restores_previous_result(tmp_path, monkeypatch, move_index):
    write_output(tmp_path, {"a": "1", "d/b": "1"})
    before, rename, calls = read_files(tmp_path, include_hidden=True), Path.rename, iter(range(99))

    def rename_then_interrupt(source, target):
        rename(source, target)
        if next(calls) == move_index:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", rename_then_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_output(tmp_path, {"a": "2", "c": "2"}, overwrite=True)
    assert read_files(tmp_path, include_hidden=True) == before and not list(tmp_path.glob("earlier-*"))


@pytest.mark.parametrize("move_index", range(6))
def test_kill_during_publish_preserves_previous_files(tmp_path, monkeypatch, move_index):
    output_directory, snapshot, rename, calls = tmp_path / "out", tmp_path / "killed", Path.rename, iter(range(99))
    write_output(output_directory, {"a": "old a", "d/b": "old b"})

    def rename_then_snapshot(source, target):
        rename(source, target)
        if next(calls) == move_index:
            shutil.copytree(
                output_directory, snapshot, ignore=shutil.ignore_patterns(".partial-*")
            )  # the manual says to delete these

    monkeypatch.setattr(Path, "rename", rename_then_snapshot)
    write_output(output_directory, {"a": "2", "c": "2"}, overwrite=True)
    assert read_files(output_directory) == {"a": "2", "c": "2"}
    assert {"old a", "old b"} <= set(read_files(snapshot).values())
    write_output(snapshot, {"a": "3", "c": "3"}, overwrite=True)
    assert (snapshot / "a").read_text() == (snapshot / "c").read_text() == "3"


def test_invalid_directory_or_manifest_raises(tmp_path):
    write_output(tmp_path, {"a": "1"})
    with pytest.raises(NotADirectoryError, match="needs a directory"):
        write_output(tmp_path / "a", {})
    (tmp_path / ".evidence-transport-test.json").write_text("{")
    with pytest.raises(ValueError, match=r"test\.json: cannot read"):
        write_output(tmp_path, {"a": "2"}, overwrite=True)


def test_write_json_replaces_nonfinite_values(tmp_path):
    write_json(tmp_path / "a.json", {"a": [float("nan"), (float("inf"), 1.5)]})
    assert json.loads((tmp_path / "a.json").read_text()) == {"a": [None, [None, 1.5]]}


class FullDiskFile(io.FileIO):
    def write(self, content):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def fileno(self):
        raise io.UnsupportedOperation  # otherwise Pillow writes to the descriptor directly


def simulate_full_disk(monkeypatch, name):
    """Simulate a full disk for the file `name`. Atomic writes use a temporary name, matched by its suffix."""
    original_open = io.open

    def open_with_full_disk(file, mode="r", *args, **options):
        file_name = Path(file).name if isinstance(file, str | Path) else ""
        is_target = file_name == Path(name).name or (
            file_name.startswith(".partial") and Path(file_name).suffix == Path(name).suffix
        )
        is_target = is_target and ("views" in Path(file).parts) == name.startswith("views/")
        if not is_target or mode[0] not in "wa":
            return original_open(file, mode, *args, **options)
        buffered = io.BufferedWriter(FullDiskFile(file, "a"))
        return buffered if "b" in mode else io.TextIOWrapper(buffered, "utf-8")

    monkeypatch.setattr(io, "open", open_with_full_disk)
    monkeypatch.setattr(builtins, "open", open_with_full_disk)


def expect_write_error(path, reason="No space left on device"):
    return pytest.raises(OSError, match=rf"\A{re.escape(str(path))}: cannot be written: {reason}\Z")


@pytest.mark.parametrize("name", ["points.ply", "state.safetensors", "evidence.png", "metrics.json", "report.html"])
def test_full_disk_in_reconstruct(room_scene, tmp_path, monkeypatch, name):
    simulate_full_disk(monkeypatch, name)
    with expect_write_error(tmp_path / "out" / name) as error_info:
        reconstruct_capture(
            room_scene.path, tmp_path / "out", width=40, resolution=8, refine_steps=0, check_cameras=False
        )
    assert error_info.value.errno == errno.ENOSPC and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "name",
    ["views/0000/rgb.png", "views/0000/maps.npz", "views/0000/depth16.png", "orbit.gif", "orbit.mp4", "cameras.json"],
)
def test_full_disk_in_render(result_directory, tmp_path, monkeypatch, name):
    simulate_full_disk(monkeypatch, name)
    with expect_write_error(tmp_path / name):
        render_state(result_directory, tmp_path, frames=1, width=8, samples=8)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "metrics.json", "log.jsonl", "curves.png"])
def test_full_disk_in_training(tmp_path, monkeypatch, name):
    simulate_full_disk(monkeypatch, name)
    with expect_write_error(tmp_path / name):
        train("room:0", tmp_path, config=preset("tiny", steps=1))


@pytest.mark.parametrize("code", [errno.EACCES, errno.EROFS])
def test_read_only_directory_error_names_path(result_directory, tmp_path, monkeypatch, code):
    """File permissions do not apply to root, so the error is injected into `os.mkdir` and `os.unlink`."""
    state, output_directory = et.SceneState.load(result_directory / "state.safetensors"), tmp_path / "out"

    def raise_os_error(path, *_, **__):
        raise OSError(code, os.strerror(code), str(path))

    for function_name in ("mkdir", "unlink"):
        monkeypatch.setattr(os, function_name, raise_os_error)
    for path, write_file in [
        (output_directory / "state", lambda: state.save(output_directory / "state")),
        (output_directory / "a.json", lambda: write_json(output_directory / "a.json", 1)),
        (tmp_path, stage_output(tmp_path, "test").__enter__),
        (output_directory, lambda: train("room:0", output_directory, config=preset("tiny", steps=1))),
    ]:
        with expect_write_error(path, os.strerror(code)) as error_info:
            write_file()
        assert isinstance(error_info.value, PermissionError) == (code == errno.EACCES)
