"""The `check` and `bench` commands."""

import ast
import dataclasses
import re
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .options import (
    DeviceOption,
    ImplementationOption,
    OperatorsOption,
    check_choices,
    load_implementation,
    resolve_device,
)

if TYPE_CHECKING:
    from ..diagnostics import Result

DTYPE_HELP = "A dtype of the implementation's data; may be repeated. Default: float32 and bfloat16."
CHECK_RTOL_HELP = "The implementation's allowed error, relative to the largest magnitude. Default: the kernels' bounds."
ATOL_HELP = "The implementation's allowed absolute error. Default: 1e-5."
CHECK_SIZES_HELP = (
    "The implementation's sizes on one axis, as samples=65,10000; may be repeated. Default: past each block size."
)

TRAINING_STEP = "training_step"

BENCH_SIZES_HELP = (
    "Your own size, as rays=5000, image=480x640 or grid=64x64x64; also views, samples, channels and points."
)
OPTION_HELP = "An argument of the one --operator, as mode=nearest or temperature=0.1; may be repeated."
BENCH_RTOL_HELP = "The implementation's allowed error, relative to the largest magnitude of each output and gradient."


def check(
    operators: OperatorsOption = None,
    implementation: ImplementationOption = None,
    examples: Annotated[
        int | None, typer.Option(min=1, help="Number of examples to generate for an implementation. Default: 50.")
    ] = None,
    size: Annotated[
        str | None, typer.Option(help="tiny, small, awkward or full. Default: small on a GPU, tiny on the CPU.")
    ] = None,
    dtypes: Annotated[list[str] | None, typer.Option("--dtype", metavar="NAME", help=DTYPE_HELP)] = None,
    rtol: Annotated[float | None, typer.Option(min=0, help=CHECK_RTOL_HELP)] = None,
    atol: Annotated[float | None, typer.Option(min=0, help=ATOL_HELP)] = None,
    axis_sizes: Annotated[list[str] | None, typer.Option("--set", metavar="AXIS=SIZES", help=CHECK_SIZES_HELP)] = None,
    device: DeviceOption = None,
) -> None:
    """Compare the kernels with the reference in FP64, or run the property tests on your own function.

    The exit status is 1 if a check fails.
    """
    flags = {"--examples": examples, "--dtype": dtypes, "--rtol": rtol, "--atol": atol, "--set": axis_sizes}
    for flag, value in flags.items():
        if implementation is None and value is not None:
            raise ValueError(f"{flag} goes with --implementation")
    if implementation is not None and size is not None:
        raise ValueError(f"--size={size} cannot be combined with --implementation; use --set AXIS=SIZES")
    if implementation is None:
        raise typer.Exit(_check_kernels(operators, size, device))
    import torch

    dtype_names = check_choices("dtype", dtypes, ["float32", "bfloat16", "float16", "float64", "uint8"])
    settings = {
        "examples": examples,
        "dtypes": [getattr(torch, name) for name in dtype_names] if dtypes else None,
        "rtol": rtol,
        "atol": atol,
        "sizes": dict(map(_parse_axis_sizes, axis_sizes or ())),
    }
    given_settings = {name: value for name, value in settings.items() if value is not None}
    raise typer.Exit(_check_implementation(operators, implementation, device, given_settings))


def _parse_axis_sizes(assignment: str) -> tuple[str, list[int]]:
    if not re.fullmatch(r"\w+=(\d+(,\d+)*)?", assignment):
        raise ValueError(f"--set takes an axis and integers, as samples=65,10000, not {assignment!r}")
    axis_name, _, sizes = assignment.partition("=")
    return axis_name, [int(size) for size in sizes.split(",") if size]


def _check_implementation(
    operators: list[str] | None, implementation: str, device: str | None, settings: dict[str, Any]
) -> int:
    resolved_device = resolve_device(device)
    name, function = load_implementation(operators, implementation)
    from ..testing import PropertyError, check_operator, property_names

    try:
        check_operator(name, function, device=resolved_device, **settings)
    except PropertyError as error:
        if error.__cause__ is not None:
            traceback.print_exception(error.__cause__)
        print(error)
        return 1
    print(f"{implementation} has every property of {name} on {resolved_device}: {', '.join(property_names(name))}.")
    return 0


def _check_kernels(operators: list[str] | None, size: str | None, device: str | None) -> int:
    resolved_device = resolve_device(device, "triton")
    import torch
    from rich import print as rich_print
    from rich.table import Table

    from ..diagnostics.accuracy import measure_errors
    from ..diagnostics.inputs import SIZES
    from ..diagnostics.registry import OPERATORS
    from .progress import show_progress

    (size,) = check_choices(
        "size", [size or ("tiny" if resolved_device.type == "cpu" else "small")], ["tiny", "small", "awkward", "full"]
    )
    cases = [(n, dtype) for n in check_choices("operator", operators, OPERATORS) for dtype in ("float32", "bfloat16")]
    table, failure_count = (
        Table("operator", "dtype", "worst", "error", "allowed", "", title=f"{resolved_device}, {size} size"),
        0,
    )
    with show_progress() as progress:
        for index, (name, dtype) in enumerate(cases):
            progress("Checking", index, len(cases))
            spec = OPERATORS[name]
            errors = measure_errors(
                spec, spec.make_inputs(SIZES[size], getattr(torch, dtype), resolved_device), "triton"
            )
            worst = max(errors, key=lambda error: (not error.passed, error.error / (error.tolerance or 1)))
            failure_count += not worst.passed
            cells = f"{worst.error:.1e}", f"{worst.tolerance:.1e}"
            table.add_row(name, dtype, worst.name, *cells, "[green]ok" if worst.passed else "[red]FAIL")
    rich_print(table)
    print(f"{len(cases) - failure_count} of {len(cases)} agree.")
    return 1 if failure_count else 0


def bench(
    operators: OperatorsOption = None,
    implementation: ImplementationOption = None,
    size: Annotated[str, typer.Option(help="tiny, small, awkward, full or large.")] = "full",
    changes: Annotated[list[str] | None, typer.Option("--set", metavar="NAME=VALUE", help=BENCH_SIZES_HELP)] = None,
    arguments: Annotated[list[str] | None, typer.Option("--option", metavar="NAME=VALUE", help=OPTION_HELP)] = None,
    rtol: Annotated[float | None, typer.Option(min=0, help=BENCH_RTOL_HELP)] = None,
    atol: Annotated[float | None, typer.Option(min=0, help="The implementation's allowed absolute error.")] = None,
    dtype: Annotated[str, typer.Option(help="float32 or bfloat16.")] = "float32",
    device: DeviceOption = None,
    out: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the results here too.")] = None,
) -> None:
    """Time the reference against the kernels and your own function, forward and backward, and a training step."""
    import torch

    from ..diagnostics import OPERATORS, bench_operator, benchmark
    from ..diagnostics.inputs import SIZES, check_sizes
    from ..files import write_json
    from .progress import show_progress

    check_choices("size", [size], SIZES)
    check_choices("dtype", [dtype], ["float32", "bfloat16"])
    sizes = check_sizes(dict(map(_parse_size_override, changes or ())))
    options = dict(map(_parse_option, arguments or ()))
    if options and len(operators or ()) != 1:
        raise ValueError(f"--option {', '.join(options)} requires exactly one --operator")
    if implementation is None and (rtol is not None or atol is not None):
        raise ValueError("--rtol and --atol require --implementation")
    has_preset = size in ("tiny", "small", "full") and not sizes and not options
    names = check_choices("operator", operators, [*OPERATORS, *[TRAINING_STEP] * has_preset])
    resolved_device = resolve_device(device)
    function = None if implementation is None else load_implementation(operators, implementation)[1]
    if out is not None:
        out.touch()  # detect an unwritable path before the benchmark runs
    machine, results = benchmark.describe_machine(resolved_device), list[benchmark.Result]()
    with show_progress() as progress:
        for index, name in enumerate(names):
            progress("Timing", index, len(names))
            if name == TRAINING_STEP:
                results += benchmark.prepare_training_benchmark(size, resolved_device).run()
            else:
                results += bench_operator(
                    name,
                    function,
                    size=size,
                    dtype=getattr(torch, dtype),
                    device=resolved_device,
                    options=options,
                    rtol=rtol,
                    atol=atol or 0.0,
                    **sizes,
                )

    print(f"{machine['device']}; {dtype}; size {results[0].size}")
    _print_results(results, is_gpu=resolved_device.type == "cuda")
    if not machine["kernels_timed"]:
        print("The Triton kernels were not timed: that needs Triton and a GPU.")
    if out is not None:
        write_json(out, {"machine": machine, "results": [dataclasses.asdict(result) for result in results]})


def _parse_size_override(change: str) -> tuple[str, Any]:
    if not re.fullmatch(r"\w+=\d+([x,]\d+)*", change):
        raise ValueError(f"--set takes a name and integers, as rays=5000 or image=480x640, not {change!r}")
    name, *numbers = change.split("=")[0], *map(int, re.split("[x,]", change.split("=")[1]))
    return name, numbers[0] if len(numbers) == 1 else tuple(numbers)


def _parse_option(assignment: str) -> tuple[str, Any]:
    """Parse NAME=VALUE. The value is a Python literal, true, false, or else a string."""
    name, _, text = assignment.partition("=")
    if not name or not text:
        raise ValueError(f"--option takes NAME=VALUE, as mode=nearest, not {assignment!r}")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(text, text))
    except (ValueError, SyntaxError):
        return name, text


def _print_results(results: list["Result"], is_gpu: bool) -> None:
    from rich import print as rich_print
    from rich.table import Table

    headings = "operator", "pass", "code", "ms", "10% to 90%", "peak MB", "speed-up", *("loop", "replay") * is_gpu
    table = Table(*headings, box=None, pad_edge=False)
    table.columns[0].no_wrap = True
    baseline = {
        (result.operator, result.backward): result.median_ms for result in results if result.contender == "reference"
    }
    for result in results:
        cells = f"{result.median_ms:.3f}", f"{result.low_ms:.2f}-{result.high_ms:.2f}", f"{result.peak_bytes / 1e6:.1f}"
        speedup = (
            ""
            if result.contender == "reference"
            else f"{baseline[result.operator, result.backward] / result.median_ms:.1f}x"
        )
        steady_state_cells = [f"{ms:.3f}" if ms else "" for ms in (result.loop_ms, result.replay_ms) * is_gpu]
        table.add_row(
            result.operator,
            "fwd+bwd" if result.backward else "fwd",
            result.contender,
            *cells,
            speedup,
            *steady_state_cells,
        )
    rich_print(table)
