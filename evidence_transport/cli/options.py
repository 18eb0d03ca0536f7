"""Command-line options shared by the commands, and their parsers."""

import inspect
import json
import os
import pkgutil
import re
import sys
import warnings
from collections.abc import Callable, Collection, Sequence
from enum import StrEnum
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

if TYPE_CHECKING:
    import torch

    from ..training import Config


MODEL_PANEL, WINDOWS_PANEL, FILES_PANEL = "Model and settings", "Windows", "Capture format"  # sections of --help

ARCHITECTURES_HELP = (
    "sweep_transport, evidence_residual (V5), dual_evidence (V6a), dual_evidence_transport (V6a.1), "
    "or your own module:function."
)
SOURCES_HELP = "Captures, directories of captures, a Hypersim root, room:SEED or room:FIRST-LAST."
CONTEXT_HELP = "Views to build from: indices, names or ranges, as 8,0,11,19 or 0-40:2."
SET_HELP = "Change a setting, as batch=2 or grid_shape=32,24,32."


class Backend(StrEnum):
    auto = "auto"
    reference = "reference"
    triton = "triton"


BackendOption = Annotated[Backend, typer.Option(help="auto takes Triton on a GPU and the reference elsewhere.")]
DeviceOption = Annotated[str | None, typer.Option(help="A torch device, such as cpu or cuda:1. Default: a GPU if any.")]
CameraCheckOption = Annotated[
    bool, typer.Option("--camera-check/--no-camera-check", help="Test the cameras against the images first.")
]
OperatorsOption = Annotated[
    list[str] | None, typer.Option("--operator", metavar="NAME", help="Only this one; may be repeated. Default: all.")
]
ImplementationOption = Annotated[
    str | None,
    typer.Option(metavar="MODULE:FUNCTION", help="Your own function, with the signature of the one --operator."),
]

SourcesArgument = Annotated[list[str] | None, Argument(help=SOURCES_HELP, show_default=False)]

SourceArgument = Annotated[str, Argument(help="A capture with depth, a Hypersim root or room:SEED.")]
OutOption = Annotated[Path, Option(metavar="DIR", help="The output directory.")]
SamplesOption = Annotated[int | None, Option(help="Samples along each ray. Default: based on the state.")]
PresetOption = Annotated[str, Option(metavar="NAME", help="full, small or tiny.", rich_help_panel=MODEL_PANEL)]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="NAME=VALUE", help=SET_HELP, rich_help_panel=MODEL_PANEL)
]
ContextOption = Annotated[str | None, Option(help=CONTEXT_HELP, rich_help_panel=WINDOWS_PANEL)]
WindowListOption = Annotated[
    Path | None,
    Option(metavar="FILE", help="A saved list of windows, instead of scenes.", rich_help_panel=WINDOWS_PANEL),
]
KeywordArguments = dict[str, Any]


def load_implementation(operators: Sequence[str] | None, implementation: str) -> tuple[str, Callable[..., Any]]:
    """Return the operator's name and the imported `implementation`, searching the working directory too."""
    if operators is None or len(operators) != 1:
        raise ValueError("--implementation needs one --operator, to say what it implements")
    from ..diagnostics import OPERATORS

    (name,) = check_choices("operator", operators, OPERATORS)
    sys.path.insert(0, str(Path.cwd()))
    try:
        function = pkgutil.resolve_name(implementation)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import {implementation!r} ({error}); expected module:function") from error
    if not callable(function):
        raise ValueError(f"{implementation!r} is not a function; expected module:function")
    return name, function


def check_choices(option: str, values: Sequence[str] | None, choices: Collection[str]) -> list[str]:
    """Validate and return `values`, or all `choices` if empty. For choices that require importing torch."""
    for name in values or ():
        if name not in choices:
            raise ValueError(f"--{option} must be one of {', '.join(choices)}, not {name!r}")
    return list(values or choices)


def resolve_device(name: str | None, backend: str = Backend.auto) -> "torch.device":
    """Return the device for `--device` after checking that it is usable, and configure it for `backend`."""
    import torch

    name = name or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"device {name!r} cannot be used: {str(error).splitlines()[0]}") from error
    if backend == Backend.triton and device.type == "cpu":
        os.environ.setdefault("TRITON_INTERPRET", "1")  # Triton reads this when it is first imported
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")  # arithmetic in masked lanes
        print("note: on the CPU the Triton kernels are interpreted, which is slow", file=sys.stderr)
    return device


# Parsers of option values.


def parse_views(text: str | None) -> list[int | str] | None:
    """Parse comma-separated indices, names or ranges, or "none". Leading zeros, as in 008,120, denote names."""
    if text is None:
        return None
    tokens = [] if text.strip().lower() == "none" else [token.strip() for token in text.split(",") if token.strip()]
    has_leading_zeros = any(re.fullmatch(r"0\d+", token) for token in tokens)
    return [int(token) if token.removeprefix("-").isdecimal() and not has_leading_zeros else token for token in tokens]


def parse_numbers(text: str | None, error_prefix: str) -> list[float] | None:
    """Parse comma- or space-separated numbers. An error message starts with `error_prefix`."""
    try:
        return None if text is None else [float(token) for token in re.split(r"\s*,\s*|\s+", text.strip())]
    except ValueError:
        raise ValueError(f"{error_prefix}, not {text!r}") from None


def parse_color(text: str | None) -> list[float] | None:
    """Parse a colour name, a hex code, or 1 or 3 numbers. Grey becomes one number, which broadcasts."""
    from PIL import ImageColor

    if text is None:
        return None
    try:
        color = [value / 255 for value in ImageColor.getrgb(text.strip())[:3]]
    except ValueError:
        color = parse_numbers(text, "--background must be a colour, as white, '#87ceeb' or 0.5,0.8,0.9") or []
    return color[:1] if len(color) == 3 and len(set(color)) == 1 else color


def make_config(
    base: "str | Config", changes: list[str] | None, steps: int | None = None, seed: int | None = None
) -> "Config":
    """Return the preset `base` with the overrides from --set, --steps and --seed."""
    from ..training import preset

    settings = {name: value for name, value in (("steps", steps), ("seed", seed)) if value is not None}
    for change in changes or []:
        name, _, text = change.partition("=")
        try:
            settings[name] = json.loads("null" if text.lower() == "none" else f"[{text}]" if "," in text else text)
        except ValueError:
            raise ValueError(f"--set takes a name and a number, several or none, as batch=2, not {change!r}") from None
    return preset(base, **settings)


# Option groups. Each function's parameters are options, and it returns keyword arguments for the command.


def parse_job_options(
    backend: BackendOption = Backend.auto,
    device: DeviceOption = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace this command's earlier result in --out.")] = False,
) -> KeywordArguments:
    return {"device": resolve_device(device, backend), "backend": backend.value, "overwrite": overwrite}


def parse_capture_options(
    check_cameras: CameraCheckOption = True,
    camera: Annotated[
        str | None, Option(help="Hypersim: the trajectory, as cam_01.", rich_help_panel=FILES_PANEL)
    ] = None,
    intrinsics: Annotated[
        str | None, Option(metavar="FX,FY,CX,CY", help="TUM RGB-D: the calibration.", rich_help_panel=FILES_PANEL)
    ] = None,
    depth_scale: Annotated[
        float | None, Option(help="World units for each unit in the depth files.", rich_help_panel=FILES_PANEL)
    ] = None,
    image_folder: Annotated[
        str | None,
        Option(
            metavar="DIR", help="Image directory, absolute or relative to the capture.", rich_help_panel=FILES_PANEL
        ),
    ] = None,
) -> KeywordArguments:
    numbers = parse_numbers(intrinsics, "--intrinsics must be four numbers, as 525,525,319.5,239.5")
    options = {"camera": camera, "intrinsics": numbers, "depth_scale": depth_scale, "image_folder": image_folder}
    return {"check_cameras": check_cameras, "capture_options": options}


def parse_training_options(
    preset: PresetOption = "small",
    steps: Annotated[int | None, Option(help="Default: the preset's.", rich_help_panel=MODEL_PANEL)] = None,
    seed: Annotated[int | None, Option(help="Default: 17.", rich_help_panel=MODEL_PANEL)] = None,
    changes: SetOption = None,
    context: ContextOption = None,
    targets: Annotated[str | None, Option(help="Views to learn from, as 4,15.", rich_help_panel=WINDOWS_PANEL)] = None,
    resume: Annotated[bool, Option("--resume", help="Resume from the checkpoints in --out, if any.")] = False,
) -> KeywordArguments:
    views = {"context": parse_views(context), "targets": parse_views(targets)}
    return {"config": make_config(preset, changes, steps, seed), "resume": resume} | views


def parse_comparison_options(
    architecture: Annotated[
        str, Option(metavar="NAME", help=f"The candidate: {ARCHITECTURES_HELP}", rich_help_panel=MODEL_PANEL)
    ] = "dual_evidence_transport",
    seeds: Annotated[int, Option(help="Number of seeds to compare.", rich_help_panel=MODEL_PANEL)] = 3,
    baseline: Annotated[
        Path | None, Option(metavar="DIR", help="Reuse the V5 runs of this earlier gate or experiment.")
    ] = None,
) -> KeywordArguments:
    return {"architecture": architecture, "seeds": seeds, "baseline": baseline}


def parse_window_options(
    windows: Annotated[
        int | None,
        Option(help="Windows from each scene. Default: 1 from a single scene, else 4.", rich_help_panel=WINDOWS_PANEL),
    ] = None,
    window_list: WindowListOption = None,
) -> KeywordArguments:
    return {"windows": windows, "window_list": window_list}


def parse_audit_options(
    scenes: Annotated[int, Option(help="Scenes to audit.", rich_help_panel=WINDOWS_PANEL)] = 8,
    windows: Annotated[int, Option(help="Windows to audit in each scene.", rich_help_panel=WINDOWS_PANEL)] = 4,
    window_list: WindowListOption = None,
) -> KeywordArguments:
    return {"scenes": scenes, "windows": windows, "window_list": window_list}


def add_option_groups(*groups: Callable[..., KeywordArguments]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options of `groups` and `parse_job_options` to a command, which receives them as `**options`."""

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def run_command(**arguments: Any) -> None:
            options: KeywordArguments = {}
            # `parse_job_options` runs first, because it sets TRITON_INTERPRET before Triton is imported.
            for group in (parse_job_options, *groups):
                options |= group(
                    **{option.name: arguments.pop(option.name) for option in _get_option_parameters(group)}
                )
            command(**arguments, **options)

        signature = inspect.Signature(
            [option for part in (command, *groups, parse_job_options) for option in _get_option_parameters(part)]
        )
        run_command.__signature__ = signature  # type: ignore[attr-defined]
        return run_command

    return decorate_command


def _get_option_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [p.replace(kind=p.KEYWORD_ONLY) for p in parameters if p.kind != p.VAR_KEYWORD]
