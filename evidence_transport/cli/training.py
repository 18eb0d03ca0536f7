"""The `train`, `gate`, `audit`, `experiment` and `telemetry` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .options import (
    ARCHITECTURES_HELP,
    MODEL_PANEL,
    SOURCES_HELP,
    ContextOption,
    OutOption,
    PresetOption,
    SetOption,
    SourceArgument,
    SourcesArgument,
    add_option_groups,
    make_config,
    parse_audit_options,
    parse_capture_options,
    parse_comparison_options,
    parse_training_options,
    parse_views,
    parse_window_options,
)
from .progress import show_progress

ArchitectureOption = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help=f"{ARCHITECTURES_HELP} Default: the checkpoint's, or sweep_transport.",
        rich_help_panel=MODEL_PANEL,
    ),
]


@add_option_groups(parse_training_options, parse_window_options, parse_capture_options)
def train(
    sources: Annotated[
        list[str] | None,
        typer.Argument(help=f"{SOURCES_HELP} room:endless gives a new room each time.", show_default=False),
    ] = None,
    *,
    out: OutOption,
    architecture: ArchitectureOption = None,
    validate_on: Annotated[
        list[str] | None,
        typer.Option(metavar="SCENES", help="Held-out scenes to score at each checkpoint; may be repeated."),
    ] = None,
    workers: Annotated[int, typer.Option(help="Processes that prefetch windows, for a GPU.")] = 0,
    **options: Any,
) -> None:
    """Train a model on one window or on many. Runs under torchrun too."""
    from .. import training
    from .output import print_run

    with show_progress() as progress:
        record = training.train(
            sources or [],
            out,
            architecture=architecture,
            validate_on=validate_on or [],
            workers=workers,
            progress=progress,
            **options,
        )
    if record.metrics:
        print_run(record)
        print(f"The checkpoint, log and curves are in {out}")


@add_option_groups(parse_training_options, parse_comparison_options, parse_capture_options)
def gate(source: SourceArgument, out: OutOption, **options: Any) -> None:
    """Train V5 and a candidate on one window, and compare them. The exit status is 1 if the gate fails."""
    from ..workflows import gate as workflow
    from .output import print_gate

    with show_progress() as progress:
        summary = workflow.gate(source, out, progress=progress, **options)
    print_gate(summary)
    print(f"Open {out / workflow.REPORT_FILE}")
    raise typer.Exit(0 if summary["verdict"]["passed"] else 1)


@add_option_groups(parse_audit_options, parse_capture_options)
def audit(
    sources: SourcesArgument = None,
    *,
    out: OutOption,
    checkpoint: Annotated[
        Path | None,
        typer.Option(help="The trained model whose depth is ranked by risk.", rich_help_panel=MODEL_PANEL),
    ] = None,
    architecture: ArchitectureOption = None,
    preset: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Default: the checkpoint's settings, or full.", rich_help_panel=MODEL_PANEL),
    ] = None,
    changes: SetOption = None,
    **options: Any,
) -> None:
    """Test on held-out scenes whether the support locates true surfaces. The exit status is 1 if the audit fails."""
    from ..training import read_record
    from ..workflows import audit as workflow
    from .output import print_audit

    base_config = preset or ("full" if checkpoint is None else read_record(checkpoint).config)
    with show_progress() as progress:
        summary = workflow.audit(
            sources or [],
            out,
            architecture=architecture,
            checkpoint=checkpoint,
            config=make_config(base_config, changes),
            progress=progress,
            **options,
        )
    print_audit(summary)
    print(f"Open {out / workflow.REPORT_FILE}")
    raise typer.Exit(0 if summary["verdict"]["passed"] else 1)


@add_option_groups(parse_training_options, parse_comparison_options, parse_audit_options, parse_capture_options)
def experiment(
    source: SourceArgument,
    out: OutOption,
    audit_on: Annotated[
        list[str] | None,
        typer.Option(metavar="SCENES", help="Held-out scenes; may be repeated. Default: Hypersim's validation split."),
    ] = None,
    always_audit: Annotated[bool, typer.Option("--always-audit", help="Audit after a failed gate too.")] = False,
    **options: Any,
) -> None:
    """Run the gate and, if it passes, the audit. The exit status is 0 only if both pass."""
    from ..workflows import experiment as workflow
    from .output import print_audit, print_gate

    with show_progress() as progress:
        summary = workflow.experiment(
            source, out, audit_on=audit_on or [], always_audit=always_audit, progress=progress, **options
        )
    print_gate(summary["gate"])
    if summary["audit"] is not None:
        print_audit(summary["audit"])
    print(f"{summary['conclusion']}\nOpen {out / workflow.REPORT_FILE}")
    raise typer.Exit(0 if summary["passed"] else 1)


@add_option_groups(parse_window_options, parse_capture_options)
def telemetry(
    sources: SourcesArgument = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Also write telemetry.json here.")] = None,
    preset: PresetOption = "full",
    changes: SetOption = None,
    context: ContextOption = None,
    **options: Any,
) -> None:
    """Print statistics of the depth profiles. No depth or checkpoint is needed."""
    from ..workflows import telemetry as workflow
    from .output import print_skipped, print_table

    with show_progress() as progress:
        summary = workflow.telemetry(
            sources or [],
            out,
            config=make_config(preset, changes),
            context=parse_views(context),
            progress=progress,
            **options,
        )
    print_skipped(summary)
    names = [window["name"] for window in summary["windows"]]
    print_table(
        names[0] if len(names) == 1 else f"Means over {len(names)} windows", workflow.make_telemetry_table(summary)
    )
