"""Terminal output of the commands."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..evaluation import METRIC_TITLES, Metric
from ..export.report.page import format_value
from ..export.report.reconstruction import (
    COMPARISON_TITLES,
    get_baseline_metrics,
    get_primary_metrics,
    get_refinement_steps,
    make_comparison_table_rows,
)
from ..training import Record
from ..workflows.tables import Table, make_checks_table

MAX_LISTED_VIEWS = 20


def print_summary(summary: Mapping[str, Any], output_directory: Path) -> None:
    """Print the result of `demo` or `reconstruct`."""
    _print_warnings(summary)
    if "comparison" in summary:
        print("Untrained, on one coarse grid:")
        for name, *cells in [["", *COMPARISON_TITLES], *make_comparison_table_rows(summary["comparison"])]:
            print(f"  {name:<16}" + "".join(f"{format_value(cell):>17}" for cell in cells))
    for role in ("context", "target"):
        indices = [view["index"] for view in summary["views"] if view["role"] == role]
        print(f"{role.capitalize()} views: {_format_view_indices(indices)}")
    (height, width), grid_text = summary["image_size"], "{2}x{1}x{0} cells".format(*summary["grid"]["shape"])
    if summary["nested_grid"]:
        grid_text += " and {2}x{1}x{0} on the subject".format(*summary["nested_grid"]["shape"])
    print(f"Images of {width}x{height}, {grid_text}, {get_refinement_steps(summary):,} steps of refinement")
    print(
        f"On the {summary['scored']} views: "
        f"{_format_metrics(get_primary_metrics(summary)) or 'no usable pixel to score'}"
    )
    for label, metrics in get_baseline_metrics(summary).items():
        print(f"{label}: {_format_metrics(metrics)}")
    export = summary["export"]
    print(f"{export['points']:,} points, {export['faces']:,} faces. Open {output_directory / 'report.html'}")


def print_export(summary: Mapping[str, Any], output_directory: Path) -> None:
    """Print the result of `export`."""
    _print_warnings(summary)
    print(
        f"Trusted, up to a risk of {summary['max_risk']:.3g}: {summary['points']:,} points in points.ply, "
        f"{summary['faces']:,} faces in mesh.glb and mesh.ply"
    )
    print(f"Complete, with each vertex's risk: {summary['complete_faces']:,} faces in mesh_complete.glb and .ply")
    if dataset := summary["dataset"]:
        height, width = dataset["image_size"]
        print(
            f"Data set: {len(dataset['views']):,} views of {width}x{height} and {dataset['points']:,} points "
            "in transforms.json and sparse/0"
        )
    print(f"See {output_directory}")


def _print_warnings(summary: Mapping[str, Any]) -> None:
    for warning in summary["warnings"]:
        print(f"warning: {warning}", file=sys.stderr)


def _format_view_indices(indices: list[int]) -> str:
    """Format `indices` in the syntax of --context, or as a count if there are too many."""
    if len(indices) <= MAX_LISTED_VIEWS:
        return ",".join(map(str, indices)) or "none"
    return f"{len(indices):,} of {min(indices)}-{max(indices)}, listed in metrics.json"


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return ", ".join(f"{name} {format_value(value)}" for name, value in metrics.items())


def print_table(title: str, table: Table) -> None:
    lines = [[format_value(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    print(title)
    for line in lines:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())
    print()


def print_run(record: Record) -> None:
    print_table(
        "On the first window's targets, which were trained on", _make_scores_table(record.metrics, record.sweep)
    )
    if record.validation:
        print_table("On the validation scenes", _make_scores_table(record.validation, record.validation_sweep))
    else:
        print("These scores do not measure generalization; --validate-on SCENES does.")


def _make_scores_table(by_step: Mapping[int, Mapping[str, Metric]], sweep: Mapping[str, Metric]) -> Table:
    steps = sorted({min(by_step), max(by_step)})
    last = by_step[steps[-1]]
    rows = [
        [title, *(by_step[step][name].value for step in steps), sweep[name].value, last[name].pixels]
        for name, title in METRIC_TITLES.items()
        if last[name].pixels
    ]
    return Table(
        ["", *(f"Step {step}" if step else "Untrained" for step in steps), "Sweep, no training", "Pixels"], rows
    )


def print_gate(gate: Mapping[str, Any]) -> None:
    from ..workflows.gate import make_matched_table, make_runs_table

    print_table(f"{gate['candidate']} against V5 on {gate['window']}", make_runs_table(gate))
    print_table(f"Both at the last step; seeds: {len(gate['seeds'])}", make_matched_table(gate))
    print_table(f"Frozen verdict: the gate {gate['verdict']['text']}", make_checks_table(gate["verdict"]))


def print_audit(audit: Mapping[str, Any]) -> None:
    from ..workflows.audit import format_audit_scope, make_audit_table

    print_skipped(audit)
    print_table(f"{audit['candidate']} against V5. {format_audit_scope(audit)}", make_audit_table(audit))
    print_table(f"The audit {audit['verdict']['text']}", make_checks_table(audit["verdict"]))


def print_skipped(summary: Mapping[str, Any]) -> None:
    for reason in summary["left_out"]:
        print(f"skipped {reason}", file=sys.stderr)
