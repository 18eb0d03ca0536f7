"""The experiment: the capacity gate, followed by the surface audit if the gate passes."""

from collections.abc import Mapping
from dataclasses import asdict
from os import PathLike
from pathlib import Path
from typing import Any

from ..data import Capture, is_hypersim_root
from ..data.view_validation import ValidationOptions
from ..data.windows.scenes import (
    CONTEXT_VIEW_COUNT,
    TARGET_VIEW_COUNT,
    SceneSource,
    SceneSources,
    ViewList,
    as_source_list,
)
from ..data.windows.selection import AUDIT_SCENE_COUNT, WINDOWS_PER_SCENE, select_held_out_windows
from ..export.report import page
from ..files import write_json
from ..jobs import Job
from ..models.architectures import CANDIDATE_ARCHITECTURE, ArchitectureLike, resolve_architecture
from ..training import Config, load_trained, preset
from .audit import make_audit_sections, run_audit
from .gate import (
    DEFAULT_SEED_COUNT,
    check_same_candidate,
    get_run_directory,
    make_gate_sections,
    run_gate,
    select_gate_window,
)

RESULT_FILE, REPORT_FILE, WINDOW_LIST_FILE = "experiment.json", "report.html", "held_out_windows.json"


def experiment(
    source: SceneSource,
    out: str | PathLike[str],
    *,
    audit_on: SceneSources = (),
    architecture: ArchitectureLike = CANDIDATE_ARCHITECTURE,
    config: Config | str = "small",
    seeds: int = DEFAULT_SEED_COUNT,
    context: ViewList = None,
    targets: ViewList = None,
    baseline: str | PathLike[str] | None = None,
    always_audit: bool = False,
    scenes: int = AUDIT_SCENE_COUNT,
    windows: int = WINDOWS_PER_SCENE,
    window_list: str | PathLike[str] | None = None,
    resume: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Run `gate` on `source` and, if it passes, `audit` with the candidate's checkpoint.

    Args:
        source, architecture, config, seeds, context, targets, baseline, resume: as for `gate`.
        out: the output directory for the runs, experiment.json, report.html and held_out_windows.json.
        audit_on: the held-out scenes. For a Hypersim root the default is its validation split.
        always_audit: run the audit even if the gate fails.
        scenes, windows, window_list: as for `audit`.
        **options: as for `Job`.

    Returns:
        The content of experiment.json. `["passed"]` is true if both stages passed. `["cleared"]` is true if they also
        followed the design's protocol, which is the prerequisite for long or multi-scene training.

    Raises:
        ValueError: if no held-out scenes are specified, or as for `gate` and `audit`.

    Examples:
        >>> experiment("room:0", "experiment", audit_on="room:1-8")["passed"]  # doctest: +SKIP
    """
    out, candidate, settings = Path(out).expanduser(), resolve_architecture(architecture), preset(config)
    job, audit_sources = Job(**options), as_source_list(audit_on)
    selection = select_gate_window(source, context, targets, out, baseline, settings, resume, job)
    if not audit_sources and window_list is None:
        if isinstance(source, Capture) or not is_hypersim_root(source):
            raise ValueError("audit_on must specify the held-out scenes, such as a directory of captures or room:1-8")
        audit_sources = [source]
    checks = ValidationOptions(job.check_cameras)
    held_out = select_held_out_windows(
        audit_sources, selection.compute_fingerprints(), scenes, windows, window_list, job.capture_options, checks
    )

    check_same_candidate(out / RESULT_FILE, candidate, resume)
    with job.open_output(out, "experiment", (RESULT_FILE, REPORT_FILE, WINDOW_LIST_FILE), resume) as directory:
        gate = run_gate(selection, out, candidate, settings, seeds, baseline, resume, job)
        audit = None
        if gate["verdict"]["passed"] or always_audit:
            model, _ = load_trained(get_run_directory(out, candidate.name, settings.seed), candidate, job.device)
            audit = run_audit(held_out, directory / WINDOW_LIST_FILE, model, settings, job)
        summary = {"candidate": candidate.name, **make_conclusion(gate, audit), "gate": gate, "audit": audit}
        write_json(directory / RESULT_FILE, summary)
        verdict_section = page.Section("Verdict", [page.make_banner(summary["conclusion"], good=summary["passed"])])
        sections = [verdict_section, *make_gate_sections(gate, out), *(make_audit_sections(audit) if audit else [])]
        page.write_page(directory / REPORT_FILE, "Experiment", f"{candidate.name} against V5", sections)
    return summary


def make_conclusion(gate: Mapping[str, Any], audit: Mapping[str, Any] | None) -> dict[str, Any]:
    passed = gate["verdict"]["passed"] and audit is not None and audit["verdict"]["passed"]
    deviations = _list_protocol_deviations(gate, audit)
    audit_text = (
        "A failed gate ends the experiment, so the audit was not run"
        if audit is None
        else f"The audit {audit['verdict']['text']}"
    )
    outcome = f"{gate['candidate']} is {'' if passed else 'not '}cleared for long or multi-scene training"
    if passed and deviations:
        outcome = (
            f"This run does not qualify the architecture for long or multi-scene training, which requires the full "
            f"protocol; it had {'; '.join(deviations)}"
        )
    text = f"The gate {gate['verdict']['text']}. {audit_text}. {outcome}."
    return {"passed": passed, "cleared": passed and not deviations, "departures": deviations, "conclusion": text}


def _list_protocol_deviations(gate: Mapping[str, Any], audit: Mapping[str, Any] | None) -> list[str]:
    """List the deviations from the protocol: the unmodified full preset, a full window, the standard audit."""
    full, config, deviations = asdict(preset("full")), asdict(Config(**gate["config"])), []
    if changed := [name for name in full if name not in ("steps", "checkpoint_every") and config[name] != full[name]]:
        deviations.append(f"other settings than the full preset ({', '.join(changed)})")
    if config["steps"] != full["steps"]:
        deviations.append(f"{config['steps']:,} steps, not {full['steps']:,}")
    if (view_counts := tuple(gate["views"].values())) != (CONTEXT_VIEW_COUNT, TARGET_VIEW_COUNT):
        deviations.append(
            f"{view_counts[0]} context and {view_counts[1]} target views, "
            f"not {CONTEXT_VIEW_COUNT} and {TARGET_VIEW_COUNT}"
        )
    if audit is not None:
        scene_count = sum(len(scene["windows"]) >= WINDOWS_PER_SCENE for scene in audit["scenes"])
        if scene_count < AUDIT_SCENE_COUNT:
            deviations.append(f"{scene_count} audited scenes of {WINDOWS_PER_SCENE} windows, not {AUDIT_SCENE_COUNT}")
    return deviations
