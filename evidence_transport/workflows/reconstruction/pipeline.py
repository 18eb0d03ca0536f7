"""The `reconstruct` and `demo` pipelines: from a capture to an output directory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ...data import Capture
from ...data.resizing import resize_capture
from ...data.room import procedural_room
from ...data.view_selection import select_diverse_views
from ...data.windows.scenes import find_scenes
from ...evaluation.metrics import build_sweep_baseline
from ...export.report.page import Section
from ...export.report.panels import write_contact_sheet
from ...export.report.reconstruction import (
    ComparisonEntry,
    make_comparison_rows,
    make_comparison_section,
    make_comparison_slices,
)
from ...export.surfaces import MAX_RISK, MIN_VISIBILITY, ConfidenceThresholds
from ...geometry import Cameras, Grid
from ...geometry.sizing import fit_pixel_budget, get_box_edges, make_near_cubic_grid
from ...jobs import Job
from ...models import EvidenceModel
from ...models.architectures import EVIDENCE_SPECS, SWEEP_ARCHITECTURE
from ...models.model import DIAGNOSTIC_RESOLUTION, check_evidence, reconstruct
from ...precision import normalize_intensities, quantize_uint8
from ...refinement import refine
from ...refinement.fitting import FitResult, fit_state
from ...scene import SceneState
from ...scene.rendering import get_sampling_options, render_views
from ...sweep import estimate_depth_maps
from ...sweep.fusion import build_sweep_state, fit_grid_to_depth
from ...sweep.validation import MIN_AGREEMENT
from ...training import Config, load_trained
from ...training.checkpoint import read_fingerprints
from .inputs import describe_capture
from .poses import resolve_poses
from .results import (
    RESULT_FILES,
    RESULT_STAGE_COUNT,
    AuditAccumulator,
    ExportOptions,
    StageTimer,
    check_samples,
    get_backend_name,
    score_state,
    score_views,
    write_results,
)
from .views import (
    MAX_EVIDENCE_PIXELS,
    MAX_EVIDENCE_VIEWS,
    RequestedViews,
    ViewRequest,
    ViewSelection,
    check_resolution,
    check_width,
    select_views,
)

# The initial state from the context views, and its refinement.

MAX_INITIAL_RESOLUTION = 128  # above this, the sweep uses its default grid and refinement upsamples it
CPU_INITIAL_VIEW_COUNT = 20  # for an initial state that is then refined with all views
INITIAL_CELL_COUNT = 128**3  # in a box that the user gives
INTERRUPTED_WARNING = (
    "Refinement was interrupted after {steps:,} of {planned_steps:,} steps; this is the best state until then."
)
UNCHANGED_WARNING = (
    "Refinement did not improve the colour while keeping the depth consistent, so this is the unrefined state."
)


def check_steps(steps: int | None) -> None:
    if steps is not None and steps < 0:
        raise ValueError(f"refine_steps must be 0 or more, not {steps}")


def check_bounds(bounds: Sequence[float] | Tensor) -> Tensor:
    """Validate six numbers or two corners, and return them as an FP64 box [1,2,3]."""
    box = torch.as_tensor(bounds, dtype=torch.float64, device="cpu")
    if box.numel() != 6 or not (box := box.reshape(1, 2, 3)).isfinite().all() or (box[:, 1] <= box[:, 0]).any():
        formatted = ",".join(f"{value:g}" for value in box.flatten().tolist())
        raise ValueError(f"bounds must be six numbers, the minimum x, y and z and then the maximum, not {formatted}")
    return box


def build_initial_state(
    context: Capture, evidence: str, resolution: int | None, box: Tensor | None, refined: bool
) -> tuple[SceneState, dict[str, Any]]:
    """Build the untrained state from as many views as the evidence allows. Also return metrics.json's "start"."""
    if evidence == "sweep":  # the sweep keeps a detected backdrop empty, but extrapolates behind a mask
        context = replace(context, masks=context.counted, alphas=None)
    use_fewer_views = evidence == "sweep" and context.images.is_cpu and refined
    view_indices = select_diverse_views(
        context.cameras, CPU_INITIAL_VIEW_COUNT if use_fewer_views else MAX_EVIDENCE_VIEWS
    )
    size = fit_pixel_budget(context.cameras.image_size, MAX_EVIDENCE_PIXELS / len(view_indices))
    if size == context.cameras.image_size:
        views = context.select(view_indices)
        images, masks = views.images, views.masks
    else:
        resized_views = (
            (quantize_uint8(view.images), view.masks)
            for view in (resize_capture(context.select([index]), size) for index in view_indices)
        )
        colors, view_masks = zip(*resized_views, strict=True)
        images, masks = torch.cat(colors, 1), None if context.masks is None else torch.cat(view_masks, 1)
    cameras = context.cameras[:, view_indices]
    cameras = cameras if size == cameras.image_size else cameras.resized(size)
    if box is None:
        state = reconstruct(images, cameras, evidence=evidence, resolution=resolution, masks=masks)
    else:
        resolution = resolution or (_choose_resolution(box) if evidence == "sweep" else DIAGNOSTIC_RESOLUTION)
        grid = make_near_cubic_grid(box, resolution)
        state = reconstruct(images, cameras, grid.to(cameras.device, cameras.dtype), evidence=evidence, masks=masks)
        if evidence == "sweep" and not (state.density_logits > 0).any():
            raise ValueError("no surface lies within the bounds; give them in the capture's own frame and units")
    return state, {"views": len(view_indices), "image_size": list(size), "shape": list(state.grid.shape)}


def refine_and_score(
    initial_state: SceneState,
    selection: ViewSelection,
    context_views: Capture,
    stages: StageTimer,
    metadata: dict[str, Any],
    samples: int | None = None,
    **options: Any,
) -> SceneState:
    """Refine `initial_state` or, with `steps=0`, only fit its background.

    Args:
        initial_state: the state to refine.
        selection: the job's views.
        context_views: `selection.context`, on the device.
        stages: times the stages and reports progress.
        metadata: updated in place with the initial metrics, the step counts and any warnings.
        samples: samples per ray for the initial metrics.
        options: passed to `fit_state`.
    """
    fit_context = partial(
        fit_state,
        initial_state,
        context_views.images,
        context_views.cameras,
        masks=context_views.masks,
        alphas=context_views.alphas,
    )
    with stages("Fitting the background" if options["steps"] == 0 else "Scoring the start"):
        fit = fit_context(steps=0)
        if options["steps"] == 0:
            metadata |= _describe_fit(fit)
            return fit.state
        metadata["start_metrics"] = score_state(fit.state, selection, samples)
        del fit
    with stages("Refining") as report_progress:
        fit = fit_context(progress=lambda label, completed, total: report_progress(completed, total), **options)
    metadata |= _describe_fit(fit)
    if fit.interrupted:
        metadata["warnings"] = [*metadata.get("warnings", ()), INTERRUPTED_WARNING.format(**metadata["refinement"])]
    if fit.state.stored_color is initial_state.stored_color:
        metadata["warnings"] = [*metadata.get("warnings", ()), UNCHANGED_WARNING]
    return fit.state


def _describe_fit(fit: FitResult) -> dict[str, Any]:
    """Return the entries of metrics.json that describe `fit`."""
    refinement = {"steps": fit.steps, "planned_steps": fit.planned_steps, "interrupted": fit.interrupted}
    return {"refinement": refinement, "context_gains": fit.gains.tolist()}


def _choose_resolution(box: Tensor) -> int:
    """Return the cells along the longest edge at which `box` has about `INITIAL_CELL_COUNT` cells; at most 384."""
    edges = get_box_edges(box)
    return min(int((INITIAL_CELL_COUNT / math.prod((edges / edges.max()).tolist())) ** (1 / 3)), 384)


# Run a trained model on a capture, and resample its state into the capture's world frame.


UPSAMPLING_FACTOR = 3  # world cells per model cell, along each axis
MAX_RESAMPLED_CELLS = 160**3
MIN_INSIDE_FRACTION = 0.1  # the fraction of the surface points that a fixed box must contain
OUTSIDE_LOGIT = -16.0  # the logit outside the model's box


def predict_in_world(model: EvidenceModel, config: Config, context: Capture) -> SceneState:
    """Run `model` in the first camera's frame on its training grid type, and return the state in the world frame."""
    context = replace(context, images=normalize_intensities(context.images).float())
    cameras = context.cameras.relative_to(0).to(torch.float32)
    grid = config.grid(context.images, cameras, context.masks)
    if config.box is not None:
        _check_surfaces_inside(context, cameras, grid)
    return resample_to_world(
        model(context.images, cameras, grid, masks=context.masks), context.cameras.cam_to_world[0, 0]
    )


def _check_surfaces_inside(context: Capture, cameras: Cameras, grid: Grid) -> None:
    """Raise if a fixed box misses the scene, as with wrong units. Uses sweep depth, never ground truth."""
    maps = estimate_depth_maps(context.images, cameras, masks=context.masks)
    origins, directions = maps.cameras.rays()
    points = (origins + directions * maps.depth[:, :, 0, ..., None])[maps.agreement[:, :, 0] > MIN_AGREEMENT]
    if len(points) and (fraction := float(grid.contains(points[None]).float().mean())) < MIN_INSIDE_FRACTION:
        raise ValueError(
            f"the model's fixed box contains {fraction:.0%} of this capture's surfaces, which are about "
            f"{float(points.norm(dim=-1).median()):.3g} from the first camera; give the capture in the unit of length "
            "that the model was trained in, or use a model that fits its box, as the small preset does"
        )


def resample_to_world(state: SceneState, pose: Tensor) -> SceneState:
    """Resample one scene's `state` from the frame `pose` [4,4] onto a finer grid aligned with the world axes."""
    rotation, origin, bounds = pose[:3, :3].double(), pose[:3, 3].double(), state.grid.bounds[0].double()
    corners = bounds.new_tensor(list(product(*bounds.T.tolist()))) @ rotation.mT
    box = torch.stack([corners.amin(0), corners.amax(0)])
    edges = box[1] - box[0]
    cell_size = max(float(state.grid.delta) / UPSAMPLING_FACTOR, float(edges.prod() / MAX_RESAMPLED_CELLS) ** (1 / 3))
    shape = (edges / cell_size).round().clamp(min=1).long().flip(0).tolist()

    local = Grid(box[None], shape).centers() @ rotation.inverse().mT
    coordinates = (2 * (local - bounds[0]) / (bounds[1] - bounds[0]) - 1).float()
    # Interpolating towards `OUTSIDE_LOGIT` erodes about half a cell of density, so the box is dilated by that much.
    outside = (coordinates.abs() > 1 + cell_size / (bounds[1] - bounds[0])).any(-1)[:, None]
    logits, color, support = (
        grid_sample(volume.float(), coordinates, padding_mode="border", align_corners=False)
        for volume in (state.density_logits, state.color, state.support)
    )
    grid = Grid((box + origin)[None].to(pose.dtype), shape)
    return SceneState(
        grid, logits.masked_fill(outside, OUTSIDE_LOGIT), color, support.masked_fill(outside, 0), state.density_scale
    )


# The `reconstruct` command.


UNTRAINED_EVIDENCE_WARNING = (
    "Untrained {} evidence is a diagnostic: it renders as diffuse density. Use sweep evidence to find surfaces."
)
TRAINING_SCENE_WARNING = "The model was trained on this scene, so its scores are optimistic."


def reconstruct_capture(
    capture: Capture | str | PathLike[str],
    out: str | PathLike[str],
    *,
    context: RequestedViews = None,
    targets: RequestedViews = None,
    evidence: str | None = None,
    checkpoint: str | PathLike[str] | None = None,
    width: int | None = None,
    resolution: int | None = None,
    bounds: Sequence[float] | Tensor | None = None,
    refine_steps: int | None = None,
    samples: int | None = None,
    min_visibility: float = MIN_VISIBILITY,
    max_risk: float | None = None,
    all_maps: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Build a state from views of a capture, score it on held-out views, and write the results.

    Args:
        capture: a `Capture`, or the path of one on disk; or a directory of photos or a video, whose poses are
            estimated and saved in `out`/poses.
        out: the output directory.
        context: the views to build the state from. A count; or indices, names and ranges such as "0-40:2"; or "all"
            views that are not targets. By default all others, or 4 with a checkpoint or a diagnostic evidence.
        targets: the held-out views, in the same forms. By default every eighth view or the capture's test split, or
            2 with a checkpoint or a diagnostic evidence.
        evidence: as for `reconstruct`; the default is "sweep". With a checkpoint it is needed only for a model
            trained on your own evidence function, as "module:function".
        checkpoint: a trained model's file, or its run directory.
        width: the image width in pixels. By default the longer side is at most 320 on a CPU and 1,600 on a GPU, or
            the width is the one that the model was trained at.
        resolution: cells along the longest edge of the final grid.
        bounds: the box in world units, as its minimum x, y and z and then its maximum.
        refine_steps: the steps of `refine`. By default `refine` chooses them for sweep evidence, and a model's or a
            diagnostic's state is not refined.
        samples: samples per rendered ray. By default the state's own step size is used, if it has one.
        min_visibility: context pixels become points only above this visibility.
        max_risk: context pixels become points only up to this risk. The default is 0.5, except for a model trained on
            an evidence other than sweep, where it is the 75th percentile of the risk.
        all_maps: write the maps of every context view, regardless of their number.
        options: passed to `Job`, such as `device`, `overwrite` and `progress`.

    Returns:
        The content of metrics.json.

    Raises:
        ValueError: if the options are out of range or conflict, or the capture is invalid.
        FileExistsError: if `out` holds a previous result and `overwrite` is not set, or a conflicting file.

    Examples:
        >>> reconstruct_capture("captures/room", "result", width=320)["metrics"]["psnr"]  # doctest: +SKIP
    """
    job, box = Job(**options), None if bounds is None else check_bounds(bounds)
    _check_request(evidence, checkpoint, resolution is not None or box is not None)
    check_steps(refine_steps)
    check_resolution(resolution, job.device)
    check_samples(samples)
    check_width(width)
    ConfidenceThresholds(min_visibility, MAX_RISK if max_risk is None else max_risk).validate()
    capture, job = resolve_poses(capture, out, job, width)
    is_untrained_sweep = checkpoint is None and evidence in (None, "sweep")
    steps = refine_steps if is_untrained_sweep else refine_steps or 0
    stages = StageTimer(
        job, 2 + (checkpoint is not None) + (2 if steps != 0 else is_untrained_sweep) + RESULT_STAGE_COUNT
    )
    with job.open_output(out, "reconstruct", RESULT_FILES) as directory, torch.no_grad():
        with stages("Reading"):
            trained = None if checkpoint is None else load_trained(checkpoint, evidence, job.device)
            if trained is not None and width is None and not isinstance(capture, Capture):
                width = trained[1].image_size[1]
            selection = select_views(capture, ViewRequest(context, targets, width, is_untrained_sweep, all_maps), job)
            context_views = selection.context.to(job.device)
        is_diagnostic = trained is None and not is_untrained_sweep and steps == 0
        metadata: dict[str, Any] = {
            "evidence": (evidence or "sweep") if trained is None else trained[0].architecture,
            "checkpoint": None if checkpoint is None else Path(checkpoint).resolve().name,
            "backend": get_backend_name(context_views.images),
            "warnings": [UNTRAINED_EVIDENCE_WARNING.format(evidence)] if is_diagnostic else [],
        }
        with stages(
            "Building the state",
            "from {} views of {}x{}".format(len(context_views), *context_views.images.shape[:2:-1]),
        ):
            if trained is None:
                initial_resolution = resolution if steps == 0 or (resolution or 0) <= MAX_INITIAL_RESOLUTION else None
                state, metadata["start"] = build_initial_state(
                    context_views, metadata["evidence"], initial_resolution, box, steps != 0
                )
            else:
                state = predict_in_world(*trained, context_views)
        if checkpoint is not None:
            with stages("Scoring the untrained sweep"):
                baseline = build_sweep_baseline(context_views, state.grid)
                if steps != 0:  # for a fair comparison, fit a background to the baseline too
                    baseline = refine(
                        baseline, context_views.images, context_views.cameras, masks=context_views.masks, steps=0
                    )
                metadata["sweep_metrics"] = score_state(baseline, selection)
                metadata["warnings"] = (
                    [TRAINING_SCENE_WARNING] if _is_trained_on(checkpoint, capture, job.capture_options) else []
                )
        if is_untrained_sweep or steps != 0:
            fit_options = {"steps": steps, "resolution": resolution, "fixed_box": box is not None}
            state = refine_and_score(state, selection, context_views, stages, metadata, samples, **fit_options)
        if max_risk is None and (trained is None or metadata["evidence"] == SWEEP_ARCHITECTURE):
            max_risk = MAX_RISK
        settings = ExportOptions(samples, min_visibility, max_risk)
        capture_entry = describe_capture(capture, job.capture_options, out)
        return write_results(directory, selection, state, settings, stages, metadata, capture_entry=capture_entry)


def _is_trained_on(
    checkpoint: str | PathLike[str], capture: Capture | str | PathLike[str], options: Mapping[str, Any]
) -> bool:
    return any(map(read_fingerprints(checkpoint).contains_scene, find_scenes(capture, "val", options)))


def _check_request(evidence: str | None, checkpoint: object, has_grid: bool) -> None:
    if checkpoint is not None and (evidence in EVIDENCE_SPECS or has_grid):
        raise ValueError("a checkpoint sets the evidence, the resolution and the bounds; omit those options")
    if checkpoint is None and evidence is not None:
        check_evidence(evidence)


# The demo: a refined reconstruction of a procedural room, with the four kinds of evidence side by side.


LOCAL_EVIDENCE = {"Colour agreement": "appearance", "Best at the centre": "center", "Best nearby": "transport"}
SWEEP_TITLE = "Plane sweep"
DEMO_WIDTHS = range(32, 1025)
DEMO_TARGETS, DEMO_VIEW_COUNT = [4, 5], 7
DEMO_STEPS = 40


def run_demo(
    out: str | PathLike[str], *, seed: int = 0, width: int = 160, refine_steps: int | None = None, **options: Any
) -> dict[str, Any]:
    """Reconstruct a procedural room, and write the files of `reconstruct_capture` and comparison.png.

    Args:
        out: the output directory.
        seed: selects the room.
        width: the image width in pixels, from 32 to 1,024.
        refine_steps: the steps of `refine`; by default 40.
        options: passed to `Job`, such as `device`, `overwrite` and `progress`.

    Returns:
        The content of metrics.json.

    Raises:
        ValueError: if `seed`, `width` or `refine_steps` is out of range.
        FileExistsError: if `out` holds a previous result and `overwrite` is not set, or a conflicting file.

    Examples:
        >>> run_demo("demo-output", width=64)["metrics"]["psnr"]  # doctest: +SKIP
    """
    if width not in DEMO_WIDTHS:
        raise ValueError(f"width must be between {DEMO_WIDTHS[0]} and {DEMO_WIDTHS[-1]}, not {width}")
    check_steps(refine_steps)
    job, steps = Job(**options), DEMO_STEPS if refine_steps is None else refine_steps
    stages = StageTimer(job, 4 + (steps != 0) + RESULT_STAGE_COUNT)
    with job.open_output(out, "demo", [*RESULT_FILES, "comparison.png"]) as directory, torch.no_grad():
        with stages("Ray-casting the room"):
            room = procedural_room(seed, DEMO_VIEW_COUNT, (round(0.75 * width), width))
            context_indices = [view for view in range(DEMO_VIEW_COUNT) if view not in DEMO_TARGETS]
            selection = ViewSelection.from_capture(
                f"Procedural room {seed}", room, context_indices, DEMO_TARGETS, context_indices[:4]
            )
            context = selection.context.to(job.device)
        with stages("Building the state"):
            maps = estimate_depth_maps(context.images, context.cameras)
            state = build_sweep_state(maps, fit_grid_to_depth(maps), room.cameras.image_size, None)
        with stages("Comparing the kinds of evidence"):
            grid = fit_grid_to_depth(maps, DIAGNOSTIC_RESOLUTION)
            states = {
                name: reconstruct(context.images, context.cameras, grid, evidence=kind)
                for name, kind in LOCAL_EVIDENCE.items()
            }
            states[SWEEP_TITLE] = build_sweep_state(maps, grid, room.cameras.image_size, None)
            scores, section = _compare_evidence(directory, selection, states)
        metadata = {
            "evidence": "sweep",
            "checkpoint": None,
            "backend": get_backend_name(context.images),
            "comparison": scores,
        }
        state = refine_and_score(state, selection, context, stages, metadata, steps=steps)
        return write_results(directory, selection, state, ExportOptions(), stages, metadata, [section])


def _compare_evidence(
    directory: Path, selection: ViewSelection, states: dict[str, SceneState]
) -> tuple[dict[str, Any], Section]:
    targets = list(selection.iterate_scored_views())
    scores, entries = {}, {}
    for name, state in states.items():
        renderings = list(
            render_views(state, selection.ground_truth.cameras[:, selection.scored], get_sampling_options(state))
        )
        audit, state = AuditAccumulator(len(targets)), state.to("cpu")
        for rendering, ground_truth in zip(renderings, targets, strict=True):
            audit.add(rendering, ground_truth)
        scores[name] = {"metrics": score_views(renderings, selection), "audit": audit.compute_audit(state)}
        entries[name] = ComparisonEntry(state, renderings[0])
    rows = make_comparison_rows(entries, targets[0])
    write_contact_sheet(directory / "comparison.png", [*rows, make_comparison_slices(entries, selection.ground_truth)])
    return scores, make_comparison_section(entries, scores, rows, selection.ground_truth)
