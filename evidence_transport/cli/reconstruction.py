"""The `demo`, `reconstruct`, `render` and `export` commands."""

from pathlib import Path
from typing import Annotated, Any

import typer

from .options import (
    CONTEXT_HELP,
    OutOption,
    SamplesOption,
    add_option_groups,
    parse_capture_options,
    parse_color,
    parse_numbers,
    parse_views,
)
from .progress import show_progress

VIEWS_PANEL, POINTS_PANEL, DATASET_PANEL = "Views", "Point cloud and mesh", "Data set"

RECONSTRUCT_CONTEXT_HELP = f"{CONTEXT_HELP} Default: all but the targets."
CAMERAS_HELP = "A capture, a nerfstudio camera path, or a cameras.json that render wrote. Default: an orbit."
PATH_FRAME_HELP = (
    "A camera path's coordinate frame: nerfstudio, world, or a run's dataparser_transforms.json. Default: detected."
)
MAPS_HELP = "Write each view's maps. Default: on, except for a long camera path."
TARGETS_HELP = "Views held out to score, as 4,15, 0-:6 (every sixth), all (the rest) or none. Default: every eighth."


@add_option_groups()
def demo(
    out: OutOption = Path("demo-output"),
    seed: Annotated[int, typer.Option(help="Each seed gives another room.")] = 0,
    width: Annotated[int, typer.Option(help="Image width.")] = 160,
    refine_steps: Annotated[int | None, typer.Option(help="Steps of refinement. Default: a short fit.")] = None,
    **options: Any,
) -> None:
    """Reconstruct and refine a built-in room, and compare four kinds of evidence on it."""
    from ..workflows.reconstruction import run_demo
    from .output import print_summary

    with show_progress() as progress:
        summary = run_demo(out, seed=seed, width=width, refine_steps=refine_steps, progress=progress, **options)
    print_summary(summary, out)


@add_option_groups(parse_capture_options)
def reconstruct(
    capture: Annotated[
        Path, typer.Argument(help="A directory of photos, a video, or a capture: transforms.json, COLMAP and others.")
    ],
    out: OutOption,
    context: Annotated[str | None, typer.Option(help=RECONSTRUCT_CONTEXT_HELP, rich_help_panel=VIEWS_PANEL)] = None,
    targets: Annotated[str | None, typer.Option(help=TARGETS_HELP, rich_help_panel=VIEWS_PANEL)] = None,
    context_count: Annotated[
        int | None, typer.Option(help="Select this many context views.", rich_help_panel=VIEWS_PANEL)
    ] = None,
    target_count: Annotated[
        int | None, typer.Option(help="Select this many target views.", rich_help_panel=VIEWS_PANEL)
    ] = None,
    all_maps: Annotated[
        bool, typer.Option("--all-maps", help="Write the maps of every context view.", rich_help_panel=VIEWS_PANEL)
    ] = False,
    evidence: Annotated[
        str | None, typer.Option(metavar="NAME", help="sweep (the default), appearance, center or transport.")
    ] = None,
    checkpoint: Annotated[Path | None, typer.Option(help="Use a trained model: its run directory or its file.")] = None,
    width: Annotated[int | None, typer.Option(help="Image width. Default: based on the device or model.")] = None,
    resolution: Annotated[int | None, typer.Option(help="Cells on the grid's longest edge. Default: fitted.")] = None,
    bounds: Annotated[
        str | None, typer.Option(metavar="X,Y,Z,X,Y,Z", help="The box's minimum and maximum corners. Default: fitted.")
    ] = None,
    refine_steps: Annotated[
        int | None, typer.Option(help="Steps of refinement; 0 skips it. Default: based on the images and device.")
    ] = None,
    samples: SamplesOption = None,
    min_visibility: Annotated[
        float, typer.Option(help="Exclude pixels with lower visibility.", rich_help_panel=POINTS_PANEL)
    ] = 0.5,
    max_risk: Annotated[
        float | None,
        typer.Option(help="Exclude pixels with higher risk. Default: 0.5 for sweep.", rich_help_panel=POINTS_PANEL),
    ] = None,
    **options: Any,
) -> None:
    """Reconstruct photos or a video, and write a state, a point cloud, a mesh and a report."""
    from ..workflows.reconstruction import reconstruct_capture
    from .output import print_summary

    with show_progress() as progress:
        summary = reconstruct_capture(
            capture,
            out,
            context=_parse_view_request("--context", context, "--context-count", context_count),
            targets=_parse_view_request("--targets", targets, "--target-count", target_count),
            evidence=evidence,
            checkpoint=checkpoint,
            width=width,
            resolution=resolution,
            bounds=parse_numbers(bounds, "--bounds must be six numbers, as -1,-1,0,1,1,2"),
            refine_steps=refine_steps,
            samples=samples,
            min_visibility=min_visibility,
            max_risk=max_risk,
            all_maps=all_maps,
            progress=progress,
            **options,
        )
    print_summary(summary, out)


def _parse_view_request(
    option: str, views: str | None, count_option: str, count: int | None
) -> int | list[int | str] | None:
    if views is not None and count is not None:
        raise ValueError(f"pass {option} or {count_option}, not both")
    return count if views is None else parse_views(views)


@add_option_groups(parse_capture_options)
def render(
    state: Annotated[Path, typer.Argument(help="A state.safetensors, or the directory that contains it.")],
    out: OutOption,
    cameras: Annotated[Path | None, typer.Option(help=CAMERAS_HELP)] = None,
    path_frame: Annotated[str | None, typer.Option(metavar="FRAME", help=PATH_FRAME_HELP)] = None,
    views: Annotated[str | None, typer.Option(help="Which of those cameras, as 4,15 or 0-40:2. Default: all.")] = None,
    orbit: Annotated[int | None, typer.Option(metavar="FRAMES", help="Frames in the orbit. Default: 24.")] = None,
    degrees: Annotated[
        float | None, typer.Option(help="Angular range of the orbit, up to 360. Default: that of the photos.")
    ] = None,
    width: Annotated[int | None, typer.Option(help="Image width. Default: that of the cameras.")] = None,
    samples: SamplesOption = None,
    background: Annotated[
        str | None,
        typer.Option(metavar="COLOUR", help="As white, '#87ceeb' or 0.5,0.8,0.9. Default: stored in the state."),
    ] = None,
    maps: Annotated[bool | None, typer.Option("--maps/--no-maps", help=MAPS_HELP, show_default=False)] = None,
    **options: Any,
) -> None:
    """Render a saved state from new cameras, or as a video along an orbit or a camera path."""
    from ..workflows.reconstruction import render_state

    with show_progress() as progress:
        rendered_cameras = render_state(
            state,
            out,
            cameras=cameras,
            views=parse_views(views),
            frames=orbit,
            degrees=degrees,
            width=width,
            samples=samples,
            background=parse_color(background),
            path_frame=path_frame,
            maps=maps,
            progress=progress,
            **options,
        )
    print(f"Views rendered: {rendered_cameras.views}. See {out}")


@add_option_groups(parse_capture_options)
def export(
    result: Annotated[Path, typer.Argument(help="An output directory of reconstruct or demo, or a state file.")],
    out: OutOption,
    min_visibility: Annotated[
        float | None,
        typer.Option(help="Exclude pixels with lower visibility. Default: the result's.", rich_help_panel=POINTS_PANEL),
    ] = None,
    max_risk: Annotated[
        float | None,
        typer.Option(help="Exclude pixels with higher risk. Default: the result's.", rich_help_panel=POINTS_PANEL),
    ] = None,
    dataset: Annotated[
        bool, typer.Option(help="Write the photos, transforms.json and a COLMAP model.", rich_help_panel=DATASET_PANEL)
    ] = True,
    capture: Annotated[
        Path | None,
        typer.Option(help="The result's capture. Default: the recorded path.", rich_help_panel=DATASET_PANEL),
    ] = None,
    width: Annotated[
        int | None,
        typer.Option(help="Photo width. Default: the original, up to 1,600 on a side.", rich_help_panel=DATASET_PANEL),
    ] = None,
    **options: Any,
) -> None:
    """Export a result as GLB and PLY meshes, and as a data set for gsplat and nerfstudio."""
    from ..workflows.reconstruction import export_result
    from .output import print_export

    with show_progress() as progress:
        summary = export_result(
            result,
            out,
            min_visibility=min_visibility,
            max_risk=max_risk,
            dataset=dataset,
            capture=capture,
            width=width,
            progress=progress,
            **options,
        )
    print_export(summary, out)
