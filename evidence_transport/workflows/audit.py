"""The surface audit of an architecture against V5, on held-out scenes."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from markupsafe import Markup

from ..data.view_validation import ValidationOptions
from ..data.windows.fingerprints import SceneFingerprints
from ..data.windows.scenes import SceneSources, UnusableWindowError, Window, serialize_windows
from ..data.windows.selection import AUDIT_SCENE_COUNT, WINDOWS_PER_SCENE, HeldOutWindows, select_held_out_windows
from ..evaluation import SurfaceAudit, audit_support, audit_verdict, mean_audit
from ..evaluation.criteria import compute_bootstrap_interval, compute_paired_intervals
from ..evaluation.metrics import make_window_labels
from ..export.report import page
from ..export.report.page import write_page
from ..files import write_json
from ..geometry import Grid
from ..jobs import Job
from ..models import EvidenceModel, reconstruct
from ..models.architectures import (
    DEFAULT_ARCHITECTURE,
    SWEEP_ARCHITECTURE,
    Architecture,
    ArchitectureLike,
    build_gated_state,
    compute_priors,
    resolve_architecture,
)
from ..ops.evidence import appearance_evidence
from ..scene import SceneState, render
from ..training import Config, load_trained, preset
from ..training.checkpoint import read_fingerprints
from ..training.step import enable_mixed_precision
from .tables import Table, format_settings, make_checks_block, make_intervals_table

AUDIT_METRIC_TITLES = {
    "auroc_free": "AUROC against free",
    "auroc_behind": "AUROC against behind",
    "free": "Mean support, free",
    "surface": "Mean support, surface",
    "behind": "Mean support, behind",
    "coverage": "Coverage",
}
BINS = ("free", "surface", "behind")
DEPTH_SOURCE_DESCRIPTIONS = {
    "checkpoint": "The depth ranked by risk is from the trained checkpoint.",
    "reconstruct": "The depth ranked by risk is from reconstruct, with no training.",
    None: "The risk correlation is not measured: this evidence needs a checkpoint to render surfaces.",
}

RESULT_FILE, REPORT_FILE, WINDOW_LIST_FILE = "audit.json", "audit.html", "audit_windows.json"

AuditPair = tuple[SurfaceAudit, SurfaceAudit]  # (candidate, V5)


def make_audit_sections(audit: Mapping[str, Any]) -> list[page.Section]:
    charts = [
        _make_bins_chart(audit["figures"]),
        *([_make_risk_chart(audit["error_by_risk"])] if audit["depth_from"] else []),
    ]
    blocks = [
        page.make_banner(f"The audit {audit['verdict']['text']}.", good=audit["verdict"]["passed"]),
        page.make_paragraph(f"{format_audit_scope(audit)} {format_settings(audit['config'])}"),
        make_checks_block(audit["verdict"]),
        page.make_columns(*charts),
        page.make_paragraph(
            "Windows are averaged within a scene, then scenes. Intervals are 95% bootstraps over scenes."
        ),
        page.make_table(*make_audit_table(audit)),
    ]
    scenes = [page.make_table(*_make_entries_table("Scene", audit["scenes"]))]
    windows = [window for scene in audit["scenes"] for window in scene["windows"]]
    scenes += [page.make_heading("Windows"), page.make_table(*_make_entries_table("Window", windows))]
    if audit["left_out"]:
        scenes += [page.make_heading("Skipped"), *map(page.make_paragraph, audit["left_out"])]
    return [page.Section("Surface audit", blocks), page.Section("Audited scenes", scenes)]


def format_audit_scope(audit: Mapping[str, Any]) -> str:
    windows = sum(len(scene["windows"]) for scene in audit["scenes"])
    return (
        f"Held-out scenes: {len(audit['scenes'])}; windows: {windows}. {DEPTH_SOURCE_DESCRIPTIONS[audit['depth_from']]}"
    )


def make_audit_table(audit: Mapping[str, Any]) -> Table:
    return make_intervals_table(audit["figures"], AUDIT_METRIC_TITLES)


def _make_entries_table(label: str, entries: Sequence[Mapping[str, Any]]) -> Table:
    header = [label, "AUROC, free", "V5", "AUROC, behind", "V5", "Coverage", "Risk correlation", "Rays"]
    rows = []
    for entry in entries:
        aurocs = (entry[role][name] for name in ("auroc_free", "auroc_behind") for role in ("candidate", "baseline"))
        rows.append([entry["name"], *aurocs, *(entry["candidate"][n] for n in ("coverage", "spearman", "rays"))])
    return Table(header, rows)


def _make_bins_chart(intervals: Mapping[str, Any]) -> Markup:
    bars = [
        {"type": "bar", "name": title, "x": BINS, **_make_error_bars([intervals[name][role] for name in BINS])}
        for role, title in (("baseline", "V5"), ("candidate", "Candidate"))
    ]
    return page.make_chart({"data": bars, "layout": {"title": {"text": "Mean support along target rays"}}})


def _make_risk_chart(deciles: Sequence[Mapping[str, float]]) -> Markup:
    style = {"mode": "lines+markers", "line": {"color": page.COLORS[1]}}
    line = {"x": list(range(1, len(deciles) + 1)), **style, **_make_error_bars(deciles)}
    layout = {
        "title": {"text": "The candidate's depth error by risk"},
        "xaxis": {"title": {"text": "decile of risk"}, "dtick": 1},
        "yaxis": {"title": {"text": "AbsRel"}, "rangemode": "tozero"},
    }
    return page.make_chart({"data": [line], "layout": layout})


def _make_error_bars(intervals: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    above, below = [i["high"] - i["mean"] for i in intervals], [i["mean"] - i["low"] for i in intervals]
    errors = {"array": above, "arrayminus": below, "symmetric": False, "thickness": 1, "color": "#555"}
    return {"y": [interval["mean"] for interval in intervals], "error_y": errors}


def audit(
    sources: SceneSources,
    out: str | PathLike[str],
    *,
    architecture: ArchitectureLike | None = None,
    checkpoint: str | PathLike[str] | None = None,
    config: Config | str | None = None,
    scenes: int = AUDIT_SCENE_COUNT,
    windows: int = WINDOWS_PER_SCENE,
    window_list: str | PathLike[str] | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Audit an architecture against V5, and write audit.json, audit.html and audit_windows.json.

    Args:
        sources: captures with depth, directories of captures, Hypersim roots (their validation split) or rooms.
        out: the output directory.
        architecture: as for `EvidenceModel`. Default: that of `checkpoint`, or else "sweep_transport".
        checkpoint: the model whose rendered depth is ranked by risk. Without it only the sweep renders surfaces; for
            other architectures the risk correlation is not measured, so the audit cannot pass.
        config: sets the image size, grid and samples per ray. Default: that of `checkpoint`, or else "full".
        scenes, windows: number of scenes, and of windows per scene. Explicit scenes are always included.
        window_list: an audit_windows.json to use instead of `sources`.
        **options: as for `Job`.

    Returns:
        The content of audit.json. `["verdict"]["passed"]` is the verdict.

    Raises:
        ValueError: if an explicit scene was used for training or has no depth, or no window is usable.
        FileExistsError: if `out` contains a result and `overwrite` is not set.

    Examples:
        >>> audit("room:1-8", "audit", checkpoint="run")["verdict"]["passed"]  # doctest: +SKIP
    """
    job = Job(**options)
    if checkpoint is None:
        candidate: Architecture | EvidenceModel = resolve_architecture(architecture or DEFAULT_ARCHITECTURE)
        settings, training_fingerprints = preset(config or "full"), SceneFingerprints()
    else:
        candidate, saved_config = load_trained(checkpoint, architecture, job.device)
        settings, training_fingerprints = preset(config or saved_config), read_fingerprints(checkpoint)
    checks = ValidationOptions(job.check_cameras)
    held_out = select_held_out_windows(
        sources, training_fingerprints, scenes, windows, window_list, job.capture_options, checks
    )
    with job.open_output(out, "audit", (RESULT_FILE, REPORT_FILE, WINDOW_LIST_FILE)) as directory:
        summary = run_audit(held_out, directory / WINDOW_LIST_FILE, candidate, settings, job)
        write_json(directory / RESULT_FILE, summary)
        write_page(
            directory / REPORT_FILE, "Surface audit", f"{summary['candidate']} against V5", make_audit_sections(summary)
        )
    return summary


def run_audit(
    held_out: HeldOutWindows, window_list_path: Path, candidate: Architecture | EvidenceModel, config: Config, job: Job
) -> dict[str, Any]:
    """Audit the `held_out` windows, write their list to `window_list_path` and return the summary."""
    all_specs = [window for scene in held_out.scenes for window in scene]
    skipped, scenes, completed_count = list(held_out.skipped), [], 0
    for specs in held_out.scenes:
        pairs = []
        for spec in specs:
            job.progress(f"Auditing {spec.scene.name}", completed_count, len(all_specs))
            completed_count += 1
            try:
                window = spec.load(config.image_size).to(job.device)
                pairs.append((window.name, _audit_window(window, candidate, config)))
            except UnusableWindowError as error:
                skipped.append(str(error))
        if pairs:
            scenes.append((specs[0].scene.name, pairs))
    if not scenes:
        raise ValueError(f"no window can be audited; last error: {skipped[-1]}")
    write_json(window_list_path, serialize_windows(all_specs))
    name = candidate.architecture if isinstance(candidate, EvidenceModel) else candidate.name
    depth_from = _get_depth_source(candidate)
    metadata = {"candidate": name, "depth_from": depth_from, "config": asdict(config)}
    return {**metadata, **_aggregate_audits(scenes, depth_from is not None), "left_out": skipped}


def _get_depth_source(candidate: Architecture | EvidenceModel) -> str | None:
    """Return the source of the depth that is ranked by risk, or None if `candidate` renders no surfaces."""
    if isinstance(candidate, EvidenceModel):
        return "checkpoint"
    return "reconstruct" if candidate.name == SWEEP_ARCHITECTURE else None


@torch.no_grad()
def _audit_window(window: Window, candidate: Architecture | EvidenceModel, config: Config) -> AuditPair:
    context, targets = window.context, window.targets
    if targets.depth is None or not targets.depth.any():
        raise UnusableWindowError(f"{window.name}: the targets have no depth")
    grid = config.window_grid(window)
    make_window_labels(window, grid)  # raises if the box contains no surface
    state = _build_state(window, grid, candidate)
    rendering = None
    if _get_depth_source(candidate):
        rendering = render(state, targets.cameras, samples=config.samples, outputs=("depth", "risk"))
    baseline = appearance_evidence(context.images, context.cameras, grid, masks=context.masks).confidence
    return audit_support(state.support, grid, targets, rendering), audit_support(baseline, grid, targets)


def _build_state(window: Window, grid: Grid, candidate: Architecture | EvidenceModel) -> SceneState:
    images, cameras, masks = window.context.images, window.context.cameras, window.context.masks
    if isinstance(candidate, EvidenceModel):
        prepared = candidate.prepare(images, cameras, grid, masks=masks)
        with enable_mixed_precision(images.device):
            return candidate.decode(prepared)
    if candidate.name == SWEEP_ARCHITECTURE:  # validate=False: a window without surfaces is still audited
        return reconstruct(images, cameras, grid, evidence="sweep", masks=masks, validate=False)
    return build_gated_state(compute_priors(candidate, images, cameras, grid, masks=masks))


def _aggregate_audits(scenes: list[tuple[str, list[tuple[str, AuditPair]]]], ranked: bool) -> dict[str, Any]:
    """Average over the windows of each scene and then over scenes, and compute the verdict."""
    means = [_average_pairs([pair for _, pair in windows]) for _, windows in scenes]
    intervals = {}
    for name in AUDIT_METRIC_TITLES:
        candidate_values, baseline_values = ([getattr(pair[side], name) for pair in means] for side in (0, 1))
        intervals[name] = compute_paired_intervals(candidate_values, baseline_values, compute_bootstrap_interval)
    deciles = zip(*(candidate_audit.error_by_risk for candidate_audit, _ in means), strict=True)
    return {
        "verdict": audit_verdict(*_average_pairs(means), ranked).summary(),
        "figures": intervals,
        "error_by_risk": [compute_bootstrap_interval(values)._asdict() for values in deciles],
        "scenes": [
            _serialize_entry(name, mean) | {"windows": [_serialize_entry(*window) for window in windows]}
            for (name, windows), mean in zip(scenes, means, strict=True)
        ],
    }


def _average_pairs(pairs: Sequence[AuditPair]) -> AuditPair:
    return mean_audit([pair[0] for pair in pairs]), mean_audit([pair[1] for pair in pairs])


def _serialize_entry(name: str, pair: AuditPair) -> dict[str, Any]:
    baseline = {metric: getattr(pair[1], metric) for metric in AUDIT_METRIC_TITLES}
    return {"name": name, "candidate": pair[0]._asdict() | {"spearman": pair[0].spearman}, "baseline": baseline}
