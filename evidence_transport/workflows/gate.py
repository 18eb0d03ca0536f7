"""The capacity gate: V5 and a candidate, trained on one window from several seeds."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from markupsafe import Markup

from ..data.validation import add_path_context
from ..data.windows.scenes import SceneSource, ViewList, WindowSpec, select_single_window
from ..data.windows.selection import WindowSelection, warn_skipped
from ..evaluation import METRIC_TITLES, gate_verdict
from ..evaluation.criteria import GATE_METRICS, compute_paired_intervals, compute_t_interval
from ..evaluation.metrics import make_labels
from ..export.report import page
from ..export.report.page import write_page
from ..files import write_json
from ..jobs import Job, ProgressCallback
from ..models.architectures import (
    BASELINE_ARCHITECTURE,
    CANDIDATE_ARCHITECTURE,
    Architecture,
    ArchitectureLike,
    resolve_architecture,
)
from ..ops.validation import check_count
from ..training import Config, Record, preset, read_log, read_record
from ..training.checkpoint import get_checkpoint_path
from ..training.dataset import ExampleCache
from ..training.loop import ProcessGroupInfo, is_distributed, run_training
from ..training.plots import compute_loss_curve
from ..training.resume import check_resumable, compute_signature, get_resume_validation, restore_window_selection
from ..training.run_directory import FIT_FILE, check_run_directory
from ..training.step import make_example
from .tables import Table, format_settings, make_checks_block, make_intervals_table

DEFAULT_SEED_COUNT = 3

RESULT_FILE, REPORT_FILE = "gate.json", "gate.html"
ROLE_TITLES = {"baseline": "V5", "candidate": "Candidate"}
CURVE_TITLES = {"loss": "Total loss", "rgb": "Colour loss", "depth": "Depth loss", "normal": "Normal loss"}


def make_gate_sections(gate: Mapping[str, Any], output_directory: Path) -> list[page.Section]:
    """Create the report sections. The run directories in `gate` are relative to `output_directory`."""
    first_seed, verdict, steps = gate["seeds"][0], gate["verdict"], gate["config"]["steps"]
    verdict_blocks = [
        page.make_banner(f"The gate {verdict['text']}.", good=verdict["passed"]),
        page.make_paragraph(
            f"The window is {gate['window']}. {format_settings(gate['config'])} The frozen verdict compares the "
            f"candidate at step {steps:,} with V5 at step {gate['reference_step']:,}, "
            f"both from seed {first_seed['seed']}."
        ),
        *(page.make_paragraph(f"Skipped {reason}.") for reason in gate["left_out"]),
        make_checks_block(verdict),
        page.make_heading(f"Both at step {steps:,}"),
        page.make_paragraph(
            f"A single run is noisy. These are means over the seeds ({len(gate['seeds'])}), with Student's interval "
            "for the difference between runs from the same seed."
        ),
        page.make_table(*make_matched_table(gate)),
        page.make_heading("Each run"),
        page.make_table(*make_runs_table(gate)),
    ]
    logs = {
        role: [read_log(output_directory / seed["folders"][role]) for seed in gate["seeds"]] for role in ROLE_TITLES
    }
    charts = [_make_loss_chart(logs, term) for term in CURVE_TITLES]
    fit_images = {
        title: page.make_image(
            (output_directory / first_seed["folders"][role] / FIT_FILE).read_bytes(),
            f"The first target, seed {first_seed['seed']}",
        )
        for role, title in reversed(ROLE_TITLES.items())
    }
    training_blocks = [page.make_columns(*charts[:2]), page.make_columns(*charts[2:]), page.make_tabs(fit_images)]
    return [page.Section("Capacity gate", verdict_blocks), page.Section("Training", training_blocks)]


def make_matched_table(gate: Mapping[str, Any]) -> Table:
    return make_intervals_table(gate["matched"], METRIC_TITLES)


def make_runs_table(gate: Mapping[str, Any]) -> Table:
    rows, steps = [], gate["config"]["steps"]
    for seed in gate["seeds"]:
        for name, step, role, verdict in (
            ("V5", gate["reference_step"], "reference", "reference"),
            ("V5", steps, "baseline", seed["baseline_verdict"]["text"]),
            ("Candidate", steps, "candidate", seed["verdict"]["text"]),
        ):
            rows.append([name, str(seed["seed"]), step, *(seed[role][metric] for metric in GATE_METRICS), verdict])
    return Table(["Run", "Seed", "Step", "PSNR", "AbsRel", "Normal", "Gate"], rows)


def _make_loss_chart(logs: Mapping[str, list[list[dict[str, float]]]], term: str) -> Markup:
    lines = []
    for (role, title), color in zip(ROLE_TITLES.items(), page.COLORS, strict=False):
        for run_index, log in enumerate(logs[role]):
            steps, values = compute_loss_curve(log, term)
            style = {"mode": "lines", "line": {"color": color, "width": 1.2}, "showlegend": run_index == 0}
            lines.append({"x": steps, "y": values, "name": title, "legendgroup": role, **style})
    logarithmic = {"type": "log", "dtick": "D2", "minorloglabels": "complete"}
    layout = {"title": {"text": f"{CURVE_TITLES[term]} by step"}, "yaxis": logarithmic}
    return page.make_chart({"data": lines, "layout": layout}, 300)


def gate(
    source: SceneSource,
    out: str | PathLike[str],
    *,
    architecture: ArchitectureLike = CANDIDATE_ARCHITECTURE,
    config: Config | str = "small",
    seeds: int = DEFAULT_SEED_COUNT,
    context: ViewList = None,
    targets: ViewList = None,
    baseline: str | PathLike[str] | None = None,
    resume: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Train V5 and a candidate on one window, and write their runs, gate.json and gate.html.

    Args:
        source: a capture with depth, "room:SEED", or a Hypersim root, whose window is frames 0-5 of ai_001_001.
        out: the output directory.
        architecture: the candidate, as for `EvidenceModel`.
        config, context, targets: as for `train`.
        seeds: number of consecutive seeds, starting at `config.seed`. The first determines the verdict.
        baseline: the directory of an earlier gate with the same window and settings, whose V5 runs are reused.
        resume: reuse the finished runs and continue the others.
        **options: as for `Job`.

    Returns:
        The content of gate.json. `["verdict"]["passed"]` is the verdict.

    Raises:
        ValueError: if the targets have no depth, the candidate is V5, or an existing run does not match.
        FileExistsError: if `out` contains a result and neither `resume` nor `overwrite` is set.

    Examples:
        >>> gate("room:0", "gate", config="tiny", seeds=1)["verdict"]["passed"]  # doctest: +SKIP
    """
    out, candidate, settings = Path(out).expanduser(), resolve_architecture(architecture), preset(config)
    job = Job(**options)
    window = select_gate_window(source, context, targets, out, baseline, settings, resume, job)
    check_same_candidate(out / RESULT_FILE, candidate, resume)
    with job.open_output(out, "gate", (RESULT_FILE, REPORT_FILE), resume) as directory:
        summary = run_gate(window, out, candidate, settings, seeds, baseline, resume, job)
        write_json(directory / RESULT_FILE, summary)
        write_page(
            directory / REPORT_FILE, "Capacity gate", f"{candidate.name} against V5", make_gate_sections(summary, out)
        )
    return summary


def select_gate_window(
    source: SceneSource,
    context: ViewList,
    targets: ViewList,
    output_directory: Path,
    baseline: str | PathLike[str] | None,
    config: Config,
    resume: bool,
    job: Job,
) -> WindowSelection:
    """Select the gate's window, reusing the views of an existing V5 run."""
    baseline_directory = get_run_directory(
        output_directory if baseline is None else Path(baseline).expanduser(), BASELINE_ARCHITECTURE, config.seed
    )
    checks = get_resume_validation(baseline_directory, resume and baseline is None, job.check_cameras)
    window = select_single_window(source, context, targets, job.capture_options, checks)
    selection = WindowSelection([window], checks=checks, skipped=window.skipped)
    return (
        restore_window_selection(selection, baseline_directory, context, targets)
        if resume or baseline is not None
        else selection
    )


def check_same_candidate(result_path: Path, candidate: Architecture, resume: bool) -> None:
    """Raise ValueError if resuming would replace the result of a different candidate."""
    if resume and result_path.is_file():
        with add_path_context(result_path, KeyError, TypeError):
            if (saved_candidate := json.loads(result_path.read_bytes())["candidate"]) != candidate.name:
                raise ValueError(f"its candidate is {saved_candidate}; pass another --out, and this one as --baseline")


def run_gate(
    selection: WindowSelection,
    output_directory: Path,
    candidate: Architecture,
    config: Config,
    seeds: int,
    baseline: str | PathLike[str] | None,
    resume: bool,
    job: Job,
) -> dict[str, Any]:
    """Train the runs under `output_directory`, and return their comparison."""
    (window,) = selection.windows
    configs = [replace(config, seed=config.seed + n) for n in range(check_count("seeds", seeds, 1))]
    baseline_root = output_directory if baseline is None else Path(baseline).expanduser()
    plan = [
        (architecture, settings, get_run_directory(root, architecture.name, settings.seed))
        for settings in configs
        for architecture, root in ((Architecture(BASELINE_ARCHITECTURE), baseline_root), (candidate, output_directory))
    ]
    reused_directories = [] if baseline is None else [directory for *_, directory in plan[::2]]
    for _, settings, directory in plan:
        if directory not in reused_directories:
            check_run_directory(directory, resume, job.overwrite)
        if resume and get_checkpoint_path(directory).is_file():
            _check_can_score(directory, settings)
    _check_can_run(window, candidate, config, job.device)
    records_by_directory = {
        directory: _load_baseline_run(directory, window, settings, job.device)
        for _, settings, directory in plan
        if directory in reused_directories
    }

    warn_skipped(selection.skipped)
    # If all runs are at the same step, a change of the sweep affects them equally, so they stay comparable.
    steps = {read_record(path).step if resume and get_checkpoint_path(path).is_file() else None for *_, path in plan}
    matched = len(steps) > 1 or bool(reused_directories)
    options: dict[str, Any] = {"resume": resume, "overwrite": job.overwrite, "matched": matched}
    fingerprints, process_group = selection.compute_fingerprints(), ProcessGroupInfo(0, 1, job.device)
    for run_index, (architecture, settings, directory) in enumerate(plan):
        if directory not in records_by_directory:
            progress = _make_run_progress(
                job.progress, f"{architecture.name}, seed {settings.seed}", run_index, len(plan)
            )
            records_by_directory[directory] = run_training(
                selection, fingerprints, directory, architecture, settings, process_group, progress, **options
            )
    records = [records_by_directory[directory] for *_, directory in plan]
    directories = [
        directory.resolve().relative_to(output_directory.resolve())
        if baseline_root == output_directory
        else directory.resolve()
        for *_, directory in plan
    ]
    metadata = {"candidate": candidate.name, "window": str(window), "config": asdict(config)}
    views = {"context": len(window.context), "targets": len(window.targets)}
    return metadata | {"views": views, "left_out": list(selection.skipped)} | _compare_runs(records, directories)


def get_run_directory(output_directory: Path, architecture: str, seed: int) -> Path:
    return output_directory / "runs" / f"{re.sub(r'[^A-Za-z0-9_]+', '-', architecture)}-seed-{seed}"


def _load_baseline_run(directory: Path, window: WindowSpec, config: Config, device: torch.device) -> Record:
    """Read and validate a finished V5 run of another gate, without modifying it."""
    if not directory.is_dir():
        raise ValueError(f"{directory.parents[1]}: contains no run of V5 from seed {config.seed}")
    saved, selection = read_record(directory), WindowSelection([window])
    if saved.step != config.steps:
        raise ValueError(f"{directory}: this run of V5 is at step {saved.step}, not {config.steps}")
    first_example = ExampleCache(selection, config.model(BASELINE_ARCHITECTURE), config, device).first_example
    requested = Record(
        BASELINE_ARCHITECTURE, config, 1, selection.keys, selection.digest, compute_signature(first_example)
    )
    check_resumable(directory, saved, requested, "use this run as the baseline")
    _check_can_score(directory, config)
    return saved


def _check_can_score(directory: Path, config: Config) -> None:
    saved = read_record(directory)
    if saved.step >= config.reference_step and config.reference_step not in saved.metrics:
        raise ValueError(f"{directory}: this run has no metrics for step {config.reference_step}; increase steps")


def _check_can_run(window: WindowSpec, candidate: Architecture, config: Config, device: torch.device) -> None:
    """Raise ValueError before training if the comparison would be invalid."""
    if candidate.name == BASELINE_ARCHITECTURE:
        raise ValueError(
            f"the candidate must differ from {BASELINE_ARCHITECTURE}; every gate already compares it with itself"
        )
    if is_distributed():
        raise ValueError("the gate trains on one window, in one process; run it without torchrun")
    views = window.load(config.image_size).to(device)
    if not make_labels(views.targets).normal_mask.any():
        raise ValueError(f"{window}: the gate compares depth and normals, so its targets need depth")
    make_example(views, config.model(candidate), config)


def _make_run_progress(progress: ProgressCallback, name: str, run_index: int, run_count: int) -> ProgressCallback:
    return lambda label, completed, total: progress(
        f"{name}: {label}", run_index * total + completed, run_count * total
    )


def _compare_runs(records: list[Record], directories: list[Path]) -> dict[str, Any]:
    """Compare `records`, which alternate between V5 and the candidate, one pair per seed."""
    config = records[0].config
    seeds: list[dict[str, Any]] = []
    for n in range(0, len(records), 2):
        reference = _get_metric_values(records[n], config.reference_step)
        baseline, candidate = (_get_metric_values(record, config.steps) for record in records[n : n + 2])
        seeds.append(
            {
                "seed": records[n].config.seed,
                "folders": {"baseline": directories[n].as_posix(), "candidate": directories[n + 1].as_posix()},
                "reference": reference,
                "baseline": baseline,
                "candidate": candidate,
                "verdict": gate_verdict(candidate, reference).summary(),
                "baseline_verdict": gate_verdict(baseline, reference).summary(),
            }
        )
    matched = {}
    for metric in GATE_METRICS:
        candidate_values, baseline_values = (
            [seed[role][metric] for seed in seeds] for role in ("candidate", "baseline")
        )
        matched[metric] = compute_paired_intervals(candidate_values, baseline_values, compute_t_interval)
    return {"reference_step": config.reference_step, "verdict": seeds[0]["verdict"], "matched": matched, "seeds": seeds}


def _get_metric_values(record: Record, step: int) -> dict[str, float]:
    return {name: metric.value for name, metric in record.metrics[step].items()}
