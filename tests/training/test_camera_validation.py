import json
from dataclasses import replace

import numpy as np
import pytest

from evidence_transport.data import WrongCameras, choose_views
from evidence_transport.data.windows import selection
from evidence_transport.training import train
from evidence_transport.workflows.audit import audit
from evidence_transport.workflows.reconstruction import reconstruct_capture, render_state
from evidence_transport.workflows.telemetry import telemetry
from tests.data.room_capture import OPENGL_FLIP, corrupt_view_pose, make_room, write_capture
from tests.training.helpers import QUICK_CONFIG

pytestmark = pytest.mark.usefixtures("skip_plots")

TWO_STEP_CONFIG = replace(QUICK_CONFIG, steps=2)
LOW_RESOLUTION_OPTIONS = {"width": 48, "resolution": 16, "refine_steps": 0}
CONTEXT, TARGETS = choose_views(make_room().cameras)


@pytest.fixture(scope="module")
def scenes(tmp_path_factory):
    directory = tmp_path_factory.mktemp("scenes")
    write_capture(directory / "right", make_room(1))
    write_capture(directory / "axes", matrices=lambda stored: stored @ OPENGL_FLIP)
    return directory


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    out = tmp_path_factory.mktemp("state")
    reconstruct_capture(write_capture(out / "room"), out, **LOW_RESOLUTION_OPTIONS)
    return out


@pytest.mark.parametrize(
    "arguments",
    [
        "reconstruct",
        "train --preset tiny",
        "gate --preset tiny",
        "audit --preset tiny",
        "experiment --preset tiny --audit-on room:1",
        "experiment --preset tiny room:1 --audit-on",
        "train --preset tiny room:1 --validate-on",
        "telemetry --preset tiny",
        "render STATE --cameras",
    ],
)
def test_commands_reject_wrong_cameras(scenes, state, tmp_path, run_command, arguments):
    arguments = [state if argument == "STATE" else argument for argument in arguments.split()]
    status, _, errors = run_command(*arguments, scenes / "axes", "--out", tmp_path / "out")
    (line,) = (line for line in errors.splitlines() if not line.startswith("["))
    assert status == 2 and "axes: the poses have OpenCV axes" in line and not (tmp_path / "out").exists()


def test_no_camera_check_option(scenes, tmp_path, run_command):
    assert run_command("telemetry", scenes / "axes", "--preset", "tiny", "--no-camera-check")[0] == 0


def test_suggested_depth_scale_fixes_capture(tmp_path):
    directory = write_capture(tmp_path / "room", depth_unit_scale_factor=0.004)
    with pytest.raises(WrongCameras, match=r"pass --depth-scale 0\.001 "):
        train(directory, tmp_path / "run", config=TWO_STEP_CONFIG)
    record = train(directory, tmp_path / "run", config=TWO_STEP_CONFIG, capture_options={"depth_scale": 0.001})
    assert record.metrics[2]["abs_rel"].pixels == 2 * 24 * 32
    assert telemetry(directory, config=TWO_STEP_CONFIG)["left_out"] == []  # telemetry does not read depth


def test_discovered_scene_with_wrong_cameras_is_skipped(scenes, tmp_path, caplog):
    summary = audit(scenes, tmp_path / "audit", config=TWO_STEP_CONFIG, windows=1)
    assert [scene["name"] for scene in summary["scenes"]] == ["right"] and "OpenCV axes" in summary["left_out"][0]
    train(scenes, tmp_path / "run", config=TWO_STEP_CONFIG, windows=1)
    assert [w["scene"] for w in json.loads((tmp_path / "run/windows.json").read_text())["windows"]] == ["right"]
    assert "skipped axes: the poses have OpenCV axes" in caplog.text


@pytest.mark.parametrize("workers", [0, 1])
def test_large_selection_is_validated_lazily(tmp_path, monkeypatch, caplog, workers):
    write_capture(tmp_path / "scenes/a")
    write_capture(tmp_path / "scenes/b", make_room(1), matrices=np.linalg.inv)
    monkeypatch.setattr(selection, "MAX_EAGERLY_VALIDATED_WINDOWS", 0)
    record = train(tmp_path / "scenes", tmp_path / "both", config=TWO_STEP_CONFIG, windows=1, workers=workers)
    assert "skipped b: the poses are inverted" in caplog.text
    assert record.metrics == train(tmp_path / "scenes/a", tmp_path / "one", config=TWO_STEP_CONFIG, windows=1).metrics


def test_invalid_view_replaced_if_automatic_and_dropped_if_explicit(tmp_path, caplog):
    invalid_view = CONTEXT[1]
    directory = write_capture(tmp_path / "room", corrupt_view_pose(make_room(), invalid_view))
    explicit = reconstruct_capture(
        directory, tmp_path / "given", context=CONTEXT, targets=TARGETS, **LOW_RESOLUTION_OPTIONS
    )
    assert [view["index"] for view in explicit["views"]] == [view for view in CONTEXT + TARGETS if view != invalid_view]
    automatic = reconstruct_capture(directory, tmp_path / "chosen", context=6, **LOW_RESOLUTION_OPTIONS)
    assert len({view["index"] for view in automatic["views"]} - {invalid_view}) == 8
    assert all(
        summary["warnings"][0].startswith(f"Left out {invalid_view}.png: its epipolar error")
        for summary in (explicit, automatic)
    )

    train(directory, tmp_path / "run", config=TWO_STEP_CONFIG, context=CONTEXT, targets=TARGETS)
    assert (
        f'"{invalid_view}.png"' not in (tmp_path / "run/windows.json").read_text()
        and f"room: {invalid_view}.png" in caplog.text
    )
    with pytest.raises(ValueError, match=rf"too few views are left after leaving out {invalid_view}\.png"):
        train(directory, tmp_path / "none", config=TWO_STEP_CONFIG, context=TARGETS, targets=[invalid_view])


def test_cameras_without_images_checked_against_state(state, tmp_path):
    def write_cameras(name, matrices):
        directory = write_capture(tmp_path / name, make_room().select([4, 5]), matrices=matrices)
        for image in directory.glob("*.png"):
            image.unlink()
        return directory

    with pytest.raises(WrongCameras, match="no camera sees the state; the poses have OpenCV axes"):
        render_state(
            state, tmp_path / "out", cameras=write_cameras("axes", lambda stored: stored @ OPENGL_FLIP), width=16
        )
    looking_away = write_cameras("away", lambda stored: stored * [-1, 1, -1, 1])
    assert render_state(state, tmp_path / "out", cameras=looking_away, width=16).views == 2
