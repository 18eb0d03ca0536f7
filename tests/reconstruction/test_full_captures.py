"""Tests of `reconstruct_capture` with many views, refinement, transparency and a background."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import evidence_transport as et
from evidence_transport.data import procedural_room
from evidence_transport.refinement import hyperparameters
from evidence_transport.refinement.fitting import fit_state
from evidence_transport.workflows.reconstruction import pipeline, reconstruct_capture
from tests.data.room_capture import write_capture
from tests.reconstruction.helpers import read_metrics, run_command

FAST_OPTIONS = {"resolution": 24, "check_cameras": False}


@pytest.fixture(scope="module")
def room():
    return procedural_room(size=(36, 48))


def test_sweep_uses_view_subset_and_refinement_uses_all(tmp_path, monkeypatch):
    def record_fit(state, images, cameras, **options):
        fit_inputs.append((images.dtype, *images.shape[1:]))
        return fit_state(state, images, cameras, **options)

    fit_inputs, directory = [], write_capture(tmp_path / "room", procedural_room(views=16, size=(48, 64)))
    monkeypatch.setattr(pipeline, "fit_state", record_fit)
    monkeypatch.setattr(pipeline, "CPU_INITIAL_VIEW_COUNT", 5)
    monkeypatch.setattr(pipeline, "MAX_EVIDENCE_PIXELS", 5 * 36 * 48)
    result = run_command("reconstruct", directory, "--out", tmp_path / "out", "--resolution", 24, "--refine-steps", 3)
    summary = read_metrics(tmp_path / "out")
    assert (summary["start"]["views"], summary["start"]["image_size"]) == (5, [36, 48])
    assert set(fit_inputs) == {(torch.uint8, 14, 3, 48, 64)}
    assert [view["index"] for view in summary["views"] if view["metrics"]] == [4, 12]
    rendered_views = sorted(f"{view['index']:04d}" for view in summary["views"] if view["drawn"])
    assert (
        sorted(path.name for path in (tmp_path / "out/views").iterdir()) == rendered_views and len(rendered_views) == 4
    )
    assert "Target views: 4,12\nImages of 64x48, " in result.stdout and " 3 steps of refinement" in result.stdout


def test_refinement_improves_psnr_and_targets_are_covisible(result_directory):
    summary = read_metrics(result_directory)
    assert summary["refinement"] == {"steps": 20, "planned_steps": 20, "interrupted": False}
    assert summary["metrics"]["psnr"] > summary["start_metrics"]["psnr"] > 20
    assert 0.9 < summary["metrics"]["seen"] <= 1


def test_interrupted_refinement_writes_complete_result(room, tmp_path):
    def raise_interrupt(label, completed, total):
        if label == "Refining" and total == 500 and completed >= 2:
            raise KeyboardInterrupt

    summary = reconstruct_capture(room, tmp_path, refine_steps=500, progress=raise_interrupt, **FAST_OPTIONS)
    assert summary["refinement"]["interrupted"] and 2 <= summary["refinement"]["steps"] < 500
    assert summary["warnings"][0].startswith("Refinement was interrupted after")
    assert summary["metrics"]["psnr"] > 15 and "was interrupted" in (tmp_path / "report.html").read_text("utf-8")


def test_refinement_without_improvement_warns(room, tmp_path, monkeypatch):
    monkeypatch.setattr(hyperparameters, "COLOR_LEARNING_RATE", -5.0)
    summary = reconstruct_capture(room, tmp_path, context="0-3", refine_steps=2, **FAST_OPTIONS)
    assert pipeline.UNCHANGED_WARNING in summary["warnings"] and summary["step"] is None


def test_bounds_fix_box_and_background_covers_outside(room, tmp_path):
    bounds = [[-1, -1, 2], [1, 1.5, 5]]
    summary = reconstruct_capture(
        room, tmp_path, context="0-3", targets="all", bounds=bounds, refine_steps=3, **FAST_OPTIONS
    )
    np.testing.assert_allclose(summary["grid"]["bounds"], bounds, atol=1e-5)
    assert max(summary["grid"]["shape"]) == 24 and [view["index"] for view in summary["views"][4:]] == [4, 5]
    maps = np.load(tmp_path / "views/0004/maps.npz")
    empty = maps["visibility"] < 0.01
    assert empty.mean() > 0.3
    assert np.abs(maps["rgb"] - room.images[0, 4].permute(1, 2, 0).numpy())[empty].mean() < 0.15


def test_transparent_pixels_are_scored_over_white(room, tmp_path):
    alpha = (room.depth < room.depth.quantile(0.6)).float()
    rgba = torch.cat([room.images, alpha], 2)
    capture = et.Capture.from_arrays(rgba, room.cameras.intrinsics, room.cameras.cam_to_world)
    summary = reconstruct_capture(replace(capture, depth=room.depth), tmp_path, refine_steps=0, **FAST_OPTIONS)
    maps, scores = np.load(tmp_path / "views/0004/maps.npz"), summary["metrics"]
    assert (scores["pixels"]["psnr"], scores["pixels"]["abs_rel"]) == (36 * 48, alpha[0, 4].sum())
    error = np.square(maps["rgb"] - capture.images[0, 4].permute(1, 2, 0).numpy()).mean()
    assert scores["psnr"] == pytest.approx(-10 * np.log10(error), rel=1e-4)
    assert (maps["rgb"].min(-1) > 0.999 - maps["visibility"]).all()  # composited over white
    assert (maps["visibility"][alpha[0, 4, 0] == 0] > 0.5).mean() < 0.15
