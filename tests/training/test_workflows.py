import html
import json
import shutil
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from evidence_transport.data.room import procedural_room
from evidence_transport.data.windows.fingerprints import SceneFingerprints
from evidence_transport.data.windows.selection import select_held_out_windows
from evidence_transport.evaluation import Check, Verdict
from evidence_transport.ops.backend import BACKEND_ENVIRONMENT_VARIABLE
from evidence_transport.training import read_record, train
from evidence_transport.workflows.audit import audit
from evidence_transport.workflows.experiment import experiment
from evidence_transport.workflows.gate import gate
from evidence_transport.workflows.telemetry import telemetry
from tests.data import plane_capture
from tests.training.helpers import (
    QUICK_CONFIG,
    QUICK_OPTIONS,
    make_rig,
    read_directory,
    write_captures,
    write_hypersim_root,
)

pytest.importorskip("plotly")
pytestmark = pytest.mark.usefixtures("skip_plots")

TWO_STEP_CONFIG = replace(QUICK_CONFIG, steps=2)


def read_json(path):
    return json.loads(path.read_text())


def get_scene_names(summary):
    return [scene["name"] for scene in summary["scenes"]]


def test_gate_compares_expected_steps_and_seeds(tmp_path, run_command):
    status, output, _ = run_command("gate", "room:0", "--out", tmp_path, "--seeds", 2, *QUICK_OPTIONS)
    summary = read_json(tmp_path / "gate.json")
    baseline, candidate = (
        [read_record(tmp_path / f"runs/{name}-seed-{seed}").metrics for seed in (17, 18)]
        for name in ("evidence_residual", "dual_evidence_transport")
    )
    psnr = summary["verdict"]["checks"][0]
    assert (psnr["value"], psnr["limit"]) == (candidate[0][6]["psnr"].value, baseline[0][5]["psnr"].value - 0.2)
    differences = [a[6]["abs_rel"].value - b[6]["abs_rel"].value for a, b in zip(candidate, baseline, strict=True)]
    mean, half_width = np.mean(differences), 12.7062 * abs(differences[0] - differences[1]) / 2
    assert half_width > 0
    assert list(summary["matched"]["abs_rel"]["difference"].values()) == pytest.approx(
        [mean, mean - half_width, mean + half_width], rel=1e-4
    )
    assert status == (not summary["verdict"]["passed"]) and f"the gate {summary['verdict']['text']}" in output


def test_gate_reuses_baseline_runs(tmp_path):
    run_gate = partial(gate, "room:0", config=TWO_STEP_CONFIG, seeds=1)
    first = run_gate(tmp_path / "a")
    before = read_directory(tmp_path / "a")
    second = run_gate(tmp_path / "b", architecture="evidence_transport:center_evidence", baseline=tmp_path / "a")
    assert second["seeds"][0]["baseline"] == first["seeds"][0]["baseline"] != second["seeds"][0]["candidate"]
    assert [path.name for path in (tmp_path / "b/runs").iterdir()] == ["evidence_transport-center_evidence-seed-17"]
    with pytest.raises(FileExistsError, match="holds an earlier result"):
        run_gate(tmp_path / "a")
    with pytest.raises(ValueError, match="its candidate is dual_evidence_transport"):
        run_gate(tmp_path / "a", architecture="dual_evidence", resume=True)
    with pytest.raises(ValueError, match="is at step 2, not 6"):
        run_gate(tmp_path / "c", config=QUICK_CONFIG, baseline=tmp_path / "a")
    with pytest.raises(ValueError, match="as the baseline: it was trained on other windows"):
        gate("room:1", tmp_path / "c", config=TWO_STEP_CONFIG, seeds=1, baseline=tmp_path / "a")
    with pytest.raises(ValueError, match="contains several runs; specify one"):
        read_record(tmp_path / "a")
    assert read_directory(tmp_path / "a") == before
    assert run_gate(tmp_path / "a", resume=True) == first


def test_invalid_comparison_rejected_before_training(tmp_path):
    capture_without_depth = replace(procedural_room(0, size=(24, 32)), depth=None, normals=None)
    with pytest.raises(ValueError, match="its targets need depth"):
        gate(capture_without_depth, tmp_path / "out", config=TWO_STEP_CONFIG)
    with pytest.raises(ValueError, match="the support from"):
        gate("room:0", tmp_path / "out", config=TWO_STEP_CONFIG, architecture=lambda images, cameras, grid: images)
    with pytest.raises(ValueError, match=r"must take \(images, cameras, grid\)"):
        gate("room:0", tmp_path / "out", config=TWO_STEP_CONFIG, architecture="math:sqrt")
    with pytest.raises(ValueError, match="the audit needs target views with depth"):
        experiment("room:1", tmp_path / "out", config=TWO_STEP_CONFIG, audit_on=capture_without_depth)
    assert not (tmp_path / "out").exists()


def test_audit_averages_windows_then_scenes(tmp_path, run_command):
    sources = write_captures(tmp_path / "scenes", "<b>a", "b"), "room:1"
    options = "--architecture", "dual_evidence_transport", "--preset", "tiny", "--windows", 3
    status, output, _ = run_command("audit", *sources, "--out", tmp_path, *options)
    summary = read_json(tmp_path / "audit.json")
    windows = [[window["candidate"]["auroc_free"] for window in scene["windows"]] for scene in summary["scenes"]]
    assert get_scene_names(summary) == ["<b>a", "b", "room:1"] and list(map(len, windows)) == [3, 3, 1]
    mean, low, high = summary["figures"]["auroc_free"]["candidate"].values()
    assert low < mean < high and mean == pytest.approx(np.mean([np.mean(scene) for scene in windows]))
    assert status == 1 and "The risk correlation is not measured" in output
    page = (tmp_path / "audit.html").read_text()
    assert "&lt;b&gt;a" in page and "<b>a" not in page and page.count('<div class="chart"') == 1

    window_list = tmp_path / "audit_windows.json"
    repeated = audit([], tmp_path / "again", architecture=summary["candidate"], config="tiny", window_list=window_list)
    assert repeated["figures"] == summary["figures"]


def test_oracle_evidence_outperforms_baseline(tmp_path):
    views = plane_capture.write_transforms(tmp_path / "scene", make_rig(0))
    window = select_held_out_windows(views, SceneFingerprints(), windows=1).scenes[0][0]
    pose = window.scene.index.cameras.cam_to_world[0, window.context[0]].float()

    def compute_oracle_support(images, cameras, grid):
        height = (grid.centers() @ pose[:3, :3].T + pose[:3, 3]) @ torch.tensor(
            plane_capture.PLANE_NORMAL
        ).float() - plane_capture.PLANE_OFFSET
        return (1 - height.abs()).clamp(min=0)[:, None]

    summary = audit(views, tmp_path / "out", architecture=compute_oracle_support, config="tiny", windows=1)
    assert all(check["passed"] for check in summary["verdict"]["checks"][:5])
    assert summary["figures"]["auroc_free"]["candidate"]["mean"] > 0.97


def test_checkpoint_affects_audit_depth_only(trained_run, tmp_path):
    trained = audit("room:0-2", tmp_path / "a", checkpoint=trained_run)
    untrained = audit("room:1-2", tmp_path / "b", config=QUICK_CONFIG)
    assert get_scene_names(trained) == ["room:1", "room:2"] and trained["left_out"] == ["room:0: it was trained on"]
    assert (trained["depth_from"], untrained["depth_from"]) == ("checkpoint", "reconstruct")
    assert trained["figures"] == untrained["figures"] and trained["error_by_risk"] != untrained["error_by_risk"]


def test_audit_rejects_training_scenes(tmp_path):
    scenes = write_captures(tmp_path / "scenes", "a")
    train([scenes / "a", "room:endless"], tmp_path / "run", config=TWO_STEP_CONFIG)
    run_audit = partial(audit, out=tmp_path / "out", checkpoint=tmp_path / "run")
    for source in (scenes / "a", shutil.copytree(scenes / "a", tmp_path / "renamed"), "room:2000000000"):
        with pytest.raises(ValueError, match="the audit must be held out"):
            run_audit(source)
    with pytest.raises(ValueError, match="the audit must be held out"):
        run_audit([], window_list=tmp_path / "run/windows.json")
    with pytest.raises(ValueError, match="no scene is left"):
        run_audit(scenes)


def test_standard_audit_selection_is_deterministic(tmp_path):
    root = write_hypersim_root(tmp_path, **{f"ai_001_{n:03d}": "val" for n in range(10)})
    scenes = [[str(window) for window in scene] for scene in select_held_out_windows(root, SceneFingerprints()).scenes]
    assert len(scenes) == 8 and {len(set(scene)) for scene in scenes} == {4}
    unused = next(path for path in root.glob("ai_*") if path.name not in str(scenes))
    shutil.rmtree(unused)
    assert [
        [str(window) for window in scene] for scene in select_held_out_windows(root, SceneFingerprints()).scenes
    ] == scenes


@pytest.mark.parametrize(
    ("gate_passes", "audit_passes", "request_audit", "status", "audited"),
    [
        (False, True, False, 1, False),
        (False, True, True, 1, True),
        (True, False, False, 1, True),
        (True, True, False, 0, True),
    ],
)
def test_experiment_stopping_rule(
    tmp_path, monkeypatch, run_command, gate_passes, audit_passes, request_audit, status, audited
):
    for name, passes in (("gate", gate_passes), ("audit", audit_passes)):
        verdict = Verdict((Check("stub check", float(passes), "at least", 1),))
        monkeypatch.setattr(f"evidence_transport.workflows.{name}.{name}_verdict", lambda *_, v=verdict: v)
    arguments = ["room:0", "--audit-on", "room:1", "--out", tmp_path, "--preset", "tiny", "--steps", 1, "--seeds", 1]
    actual_status, output, _ = run_command("experiment", *arguments, *["--always-audit"] * request_audit)
    summary, page = read_json(tmp_path / "experiment.json"), (tmp_path / "report.html").read_text()
    assert (actual_status, summary["audit"] is not None, "<h2>Surface audit" in page) == (status, audited, audited)
    assert ("is not cleared" in output) == bool(status) and summary["conclusion"] in html.unescape(page)
    assert not summary["cleared"] and "is cleared" not in output


def test_experiment_on_hypersim_root(tmp_path):
    root = write_hypersim_root(tmp_path / "root", ai_001_001="train", ai_001_002="val", ai_002_001="test")
    summary = experiment(
        root,
        tmp_path / "out",
        architecture="sweep_transport",
        config=TWO_STEP_CONFIG,
        seeds=1,
        windows=2,
        always_audit=True,
    )
    assert summary["gate"]["window"] == "ai_001_001 (context 0,1,2,3; targets 4,5)"
    assert get_scene_names(summary["audit"]) == ["ai_001_002"] and summary["audit"]["depth_from"] == "checkpoint"
    untrained = audit(root, tmp_path / "out", architecture="sweep_transport", config=TWO_STEP_CONFIG, windows=2)
    untrained_mean, trained_mean = (
        result["figures"]["surface"]["candidate"]["mean"] for result in (untrained, summary["audit"])
    )
    assert untrained_mean == trained_mean > 0


def test_telemetry_requires_only_four_images(tmp_path, run_command):
    status, output, _ = run_command("telemetry", "room:0", "--preset", "tiny", "--out", tmp_path)
    capture = replace(procedural_room(0, views=4, size=QUICK_CONFIG.image_size), depth=None, normals=None)
    statistics = telemetry(capture, config="tiny", context=[0, 1, 2, 3])["all"]
    assert status == 0 and "Wins at offset -2" in output
    assert read_json(tmp_path / "telemetry.json")["all"]["winners"] == pytest.approx(statistics["winners"])
    assert sum(statistics["winners"]) == pytest.approx(1) and 0.2 <= statistics["chance"] <= 1 / 3


def test_telemetry_fits_box_on_requested_backend(monkeypatch):
    monkeypatch.setenv(BACKEND_ENVIRONMENT_VARIABLE, "none")  # makes any operator with backend="auto" raise
    summary = telemetry("room:0", config=replace(QUICK_CONFIG, box=None, image_size=(48, 64)), backend="reference")
    assert summary["all"]["profiles"] > 1000


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train", "pass a capture"),
        ("train nowhere", "nowhere: no such file or directory"),
        ("train room:0 --preset huge", "preset must be one of"),
        ("train room:0 --set batch", "--set takes"),
        ("train room:0 --architecture v9", "architecture must be one of"),
        ("train room:0-3 --context 0,1,2", "require exactly one scene"),
        ("train room:0 --context 0,1,9", "there is no view 9"),
        ("gate room:0-3", "contains 4 scenes"),
        ("gate room:0 --architecture evidence_residual", "the candidate must differ"),
        ("gate room:0 --baseline nowhere", "contains no run of V5"),
        ("audit room:1 --checkpoint nowhere", "nowhere: no such file"),
        ("audit room:endless", "or, for training only"),
        ("experiment room:0", "must specify the held-out scenes"),
        ("experiment room:0 --audit-on room:0", "must be held out"),
        ("telemetry room:endless", "for training only"),
    ],
)
def test_invalid_input_prints_one_line_and_writes_nothing(tmp_path, run_command, arguments, message):
    status, _, errors = run_command(*arguments.split(), "--out", tmp_path / "out")
    assert status == 2 and message in errors and errors.count("\n") == 1
    assert not (tmp_path / "out").exists()
