import json
import shutil
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from torch.nn.functional import avg_pool2d

import evidence_transport as et
from evidence_transport.data import load_capture, procedural_room
from evidence_transport.data.windows import fingerprints
from evidence_transport.data.windows.scenes import find_scenes
from evidence_transport.evaluation import Check, Verdict, score
from evidence_transport.evaluation.metrics import render_sweep_baseline
from evidence_transport.training import load_trained, preset, read_record, train
from evidence_transport.training.checkpoint import read_fingerprints
from evidence_transport.workflows.audit import audit
from evidence_transport.workflows.experiment import make_conclusion
from evidence_transport.workflows.reconstruction import reconstruct_capture
from tests.data.room_capture import make_room, rotate_poses, transform_poses, write_capture
from tests.training.helpers import QUICK_CONFIG, QUICK_OPTIONS, assert_runs_identical

pytestmark = pytest.mark.usefixtures("skip_plots")

TWO_STEP_CONFIG = replace(QUICK_CONFIG, steps=2)
WORLD_TRANSFORM = rotate_poses(np.eye(4)[None], [[0.3, -1, 2]])[0] + 7 * np.eye(4, k=3)


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(write_capture(out / "room"), out, config=TWO_STEP_CONFIG)
    return out


def downsample_capture(capture):
    images, depth = (avg_pool2d(maps[0], 2)[None] for maps in (capture.images, capture.depth))
    return replace(capture, images=images, depth=depth, normals=None, cameras=capture.cameras.resized((48, 64)))


@pytest.mark.parametrize(
    "make_copy",
    [
        lambda path: write_capture(path, make_room().select(slice(1, None))),
        lambda path: write_capture(path, suffix=".jpg"),
        lambda path: write_capture(path, matrices=lambda stored: stored.round(3)),
        lambda path: write_capture(
            path,
            downsample_capture(make_room()).select(slice(None, None, -1)),
            matrices=lambda stored: WORLD_TRANSFORM @ stored,
        ),
        lambda path: replace(make_room(), images=make_room().images * 0.8),
    ],
    ids=["one image deleted", "as JPEG", "rounded poses", "resized, renamed and in another frame", "darker, in memory"],
)
def test_audit_rejects_edited_copy_of_training_scene(run_directory, tmp_path, make_copy):
    with pytest.raises(ValueError, match="the audit must be held out"):
        audit(make_copy(tmp_path / "copy"), tmp_path / "out", checkpoint=run_directory)


def test_matching_poses_and_names_do_not_identify_scene(run_directory, tmp_path):
    others = (
        write_capture(tmp_path / "a", replace(make_room(1), cameras=make_room().cameras)),
        replace(make_room(), images=make_room().images * 0),
    )
    assert not any(map(read_fingerprints(run_directory).contains_scene, find_scenes(others, "val")))


def test_candidate_views_found_by_pose_or_name(run_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprints, "SAMPLED_VIEWS", 0)
    moved = transform_poses(make_room(), lambda poses: WORLD_TRANSFORM @ poses)
    assert all(
        map(
            read_fingerprints(run_directory).contains_scene,
            find_scenes([make_room(), write_capture(tmp_path / "moved", moved)], "val"),
        )
    )


def test_audit_skips_duplicate_scene(tmp_path):
    write_capture(tmp_path / "scenes/a")
    write_capture(tmp_path / "scenes/b", suffix=".jpg")
    summary = audit(tmp_path / "scenes", tmp_path / "out", config=TWO_STEP_CONFIG, windows=1)
    assert len(summary["scenes"]) == 1 and "it is a copy" in summary["left_out"][0]


def test_target_duplicating_context_is_skipped(tmp_path):
    duplicated = make_room().select([0, 1, 2, 3, 4, 1, 2])
    duplicated = transform_poses(
        duplicated, lambda poses: poses + np.eye(4, k=3) * np.c_[[0, 0, 0, 0, 0, 1e-4, 0.03]][:, None]
    )
    summary = reconstruct_capture(
        duplicated, tmp_path, context=[0, 1, 2, 3], targets=[4, 5, 6], resolution=16, refine_steps=0
    )
    assert [view["index"] for view in summary["views"] if view["role"] == "target"] == [4]
    assert sum("would repeat the context view" in warning for warning in summary["warnings"]) == 2


def test_duplicate_poses_are_not_held_out(tmp_path):
    duplicated = downsample_capture(make_room()).select([0, 0, 1, 1, 2, 2, 3, 3])
    summary = reconstruct_capture(duplicated, tmp_path / "result", context=4, resolution=16, refine_steps=0)
    assert sorted(view["index"] // 2 for view in summary["views"]) == [0, 1, 2, 3] and summary["scored"] == "context"
    train(duplicated, tmp_path / "run", config=TWO_STEP_CONFIG)
    (window,) = json.loads((tmp_path / "run/windows.json").read_text())["windows"]
    assert (len(window["context"]), len({*window["context"], *window["targets"]})) == (3, 4)


def test_risk_correlation_requires_checkpoint_or_sweep(tmp_path):
    untrained, sweep = (
        audit("room:1", tmp_path / a, architecture=a, config=TWO_STEP_CONFIG)
        for a in ("dual_evidence", "sweep_transport")
    )
    risk_check = json.loads((tmp_path / "dual_evidence/audit.json").read_text())["verdict"]["checks"][-1]
    assert (risk_check["value"], risk_check["measured"], untrained["depth_from"], untrained["verdict"]["passed"]) == (
        None,
        False,
        None,
        False,
    )
    assert "risk correlation not measured" in untrained["verdict"]["text"]
    assert sweep["depth_from"] == "reconstruct" and sweep["verdict"]["checks"][-1]["value"] > 0
    incomplete = Verdict((Check("one", 1, "at least", 0), Check("two", 1, "at least", 0, measured=False)))
    assert (str(incomplete), incomplete.passed) == ("is incomplete (two not measured)", False)


@pytest.mark.parametrize(
    ("config", "targets", "windows", "deviation"),
    [
        (preset("full", checkpoint_every=50), 2, [4] * 8, None),
        (preset("small"), 2, [4] * 8, "300 steps, not 5,000"),
        (preset("small", steps=5000), 2, [4] * 8, "other settings than the full preset (image_size"),
        (preset("full", seed=3), 2, [4] * 8, "(seed)"),
        (preset("full"), 0, [4] * 8, "0 target views"),
        (preset("full"), 2, [4] * 7 + [3], "7 audited scenes"),
        (preset("full"), 2, [32], "1 audited scenes"),
    ],
)
def test_clearance_requires_design_protocol(config, targets, windows, deviation):
    verdict = {"verdict": {"passed": True, "text": "passes"}}
    gate = verdict | {"candidate": "custom", "config": asdict(config), "views": {"context": 4, "targets": targets}}
    actual = make_conclusion(gate, verdict | {"scenes": [{"windows": [None] * count} for count in windows]})
    assert actual["passed"] and actual["cleared"] == ("cleared for" in actual["conclusion"]) == (deviation is None)
    assert (deviation or "custom is cleared for long or multi-scene training") in actual["conclusion"]


def test_validation_scores_without_affecting_training(trained_run, tmp_path, run_command):
    status, output, _ = run_command("train", "room:0", "--validate-on", "room:0-2", "--out", tmp_path, *QUICK_OPTIONS)
    assert status == 0 and "On the validation scenes" in output and output.count("Sweep, no training") == 2
    assert_runs_identical(tmp_path, trained_run)

    (model, config), errors = load_trained(tmp_path), []
    for scene in (procedural_room(seed, size=QUICK_CONFIG.image_size) for seed in (1, 2)):
        context = scene.images[:, :4], scene.cameras[:, :4]
        states = (model(*context, config.grid(*context)), config.samples), (et.reconstruct(*context), 64)
        depths = [et.render(state, scene.cameras[:, 4:], samples=samples).depth.detach() for state, samples in states]
        errors.append([float((depth / scene.depth[:, 4:] - 1).abs().mean()) for depth in depths])
    saved = json.loads((tmp_path / "metrics.json").read_text())["validation"]
    assert list(saved["metrics"]) == ["0", "2", "4", "5", "6"]
    actual = [scores["abs_rel"]["value"] for scores in (saved["metrics"]["6"], saved["sweep"])]
    assert actual == pytest.approx(np.mean(errors, 0), rel=0.01)


def test_validation_scenes_must_be_held_out_and_unchanged(trained_run, tmp_path):
    with pytest.raises(ValueError, match="the validation must be held out"):
        train("room:0", tmp_path / "none", config=QUICK_CONFIG, validate_on="room:0")
    run_directory = shutil.copytree(trained_run, tmp_path / "run")
    first = train("room:0", run_directory, config=QUICK_CONFIG, validate_on="room:1", resume=True).validation
    with pytest.raises(ValueError, match="validated on other windows"):
        train("room:0", run_directory, config=QUICK_CONFIG, validate_on="room:2", resume=True)
    train("room:0", run_directory, config=replace(QUICK_CONFIG, steps=7), resume=True)
    assert list(first) == [6] and read_record(run_directory).validation == first


def test_reconstruct_reports_sweep_baseline(run_directory, tmp_path, run_command):
    new_scene = write_capture(tmp_path / "new", make_room(1))
    _, output, errors = run_command(
        "reconstruct", new_scene, "--checkpoint", run_directory, "--out", tmp_path / "model", "--samples", 16
    )
    summary = json.loads((tmp_path / "model/metrics.json").read_text())
    views = load_capture(new_scene, width=32, views=[view["index"] for view in summary["views"]], dtype=torch.uint8)
    sweep_scores = score(
        render_sweep_baseline(views.select(range(4)), views.cameras[:, 4:], None), views.select([4, 5])
    )
    assert summary["sweep_metrics"]["abs_rel"] == pytest.approx(sweep_scores["abs_rel"].value, rel=1e-4)
    assert "The untrained sweep" in output and "worse here than no training" in errors and "trained on" not in errors
    training_scene_summary = reconstruct_capture(
        run_directory / "room", tmp_path / "again", checkpoint=run_directory, samples=16
    )
    assert "was trained on this scene" in training_scene_summary["warnings"][0]
