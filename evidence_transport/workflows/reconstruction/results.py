"""Render and score a state, and write the files of a reconstruction."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from markupsafe import Markup
from torch import Tensor
from torch.nn.functional import interpolate

from ...data import Capture
from ...data.resizing import resize_masks
from ...data.view_selection import sample_evenly
from ...evaluation import METRIC_TITLES, Metric, audit_support
from ...evaluation.metrics import (
    Labels,
    MetricAccumulator,
    Metrics,
    compute_covisibility_mask,
    compute_pixel_metrics,
    compute_point_metrics,
    compute_ssim_map,
    gather_point_pairs,
    make_labels,
)
from ...export.meshing import Surface, write_ply
from ...export.report import page
from ...export.report.panels import MapWriter, make_view_gallery, write_contact_sheet
from ...export.report.reconstruction import (
    MAX_REPORT_VIEWS,
    format_subtitle,
    format_view_title,
    make_evidence_section,
    make_maps_section,
    make_metrics_section,
    make_overview_section,
    make_surfaces_section,
)
from ...export.report.slices import VolumeLayer, make_ground_truth_layer, make_slice_rows, make_state_layers
from ...export.surfaces import (
    MAX_RISK,
    MIN_VISIBILITY,
    ConfidenceThresholds,
    RenderedDepthMaps,
    compute_surface_risk,
    extract_mesh,
    extract_points,
    render_depth_maps,
)
from ...files import replace_nonfinite, write_json
from ...geometry import Cameras, Grid
from ...geometry.sizing import fit_pixel_budget
from ...jobs import Job
from ...ops import reference_backend
from ...ops.backend import select_backend
from ...refinement.rays import fit_gain
from ...scene import Rendering, SceneState
from ...scene.rendering import OPACITY_THRESHOLD, get_sampling_options, render_views
from .inputs import INPUTS_FILE, METRICS_FILE, STATE_FILE, write_inputs
from .views import ViewInfo, ViewSelection

RESULT_FILES = (STATE_FILE, "points.ply", "mesh.ply", "evidence.png", METRICS_FILE, INPUTS_FILE, "report.html")
RESULT_STAGE_COUNT = 4  # the stages that `write_results` runs
METRICS_VERSION = 1
MAX_SAMPLES = 8192

F_SCORE_FRACTION = 0.02  # a fraction of the median ground-truth depth, since a capture's unit of length is arbitrary
MAX_DEPTH_SAMPLES = 2**22  # the sample limit for the median ground-truth depth
MAX_AUDIT_VIEWS, MAX_AUDIT_PIXELS = 8, 160_000  # the pixel limit is over all audited views
COLOR_METRICS = "psnr", "mean_psnr", "ssim"
COVISIBILITY_PIXELS = 2**13  # per view, at which covisibility with the context is measured

RISK_QUANTILE = 0.75
MIN_CONFIDENT_FRACTION = 1 / 3  # a fraction of the context pixels; a smaller one causes a warning
LOW_CONFIDENCE_HINT = (
    "Unless the rest is sky, the likely cause is too little baseline, overlap or texture, or poor poses."
)


# Stage timing and option validation for all reconstruction workflows.


class StageTimer:
    """Reports each stage of a job to its progress callback, and records the stage's wall time."""

    def __init__(self, job: Job, total: int) -> None:
        self.progress, self.total, self.device = job.progress, total, job.device
        self.seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, label: str, detail: str = "") -> Iterator[Callable[[int, int], None]]:
        """Time one stage. Yields a callback that reports progress within the stage as (completed, total)."""
        description = f"{label} {detail}".strip()
        self.progress(description, len(self.seconds), self.total)
        start = time.perf_counter()
        yield lambda completed, total: self.progress(description, completed, total)
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        self.seconds[label] = time.perf_counter() - start


def get_backend_name(data: Tensor) -> str:
    """Return the backend that operators with `backend="auto"` use for `data`."""
    return "reference" if select_backend("auto", data) is reference_backend else "triton"


def load_single_scene(path: Path, device: torch.device) -> SceneState:
    state = SceneState.load(path, device)
    if state.grid.batch != 1:
        raise ValueError(f"{path}: the state must have batch size 1, not {state.grid.batch}")
    return state


def check_samples(samples: int | None) -> None:
    if samples is not None and not 1 <= samples <= MAX_SAMPLES:
        raise ValueError(f"samples must be between 1 and {MAX_SAMPLES:,}, not {samples}")


# Metrics for metrics.json, accumulated view by view. A metric that cannot be measured is None.


class ViewScorer:
    """Accumulates the metrics of rendered views: over all pixels, over confident pixels, and at a fitted gain."""

    def __init__(
        self,
        state: SceneState,
        selection: ViewSelection,
        depth_maps: RenderedDepthMaps,
        thresholds: ConfidenceThresholds,
    ) -> None:
        self.state = state
        self.f_score_threshold = compute_f_score_threshold(selection)
        self.thresholds, self.cameras = thresholds, depth_maps.cameras
        self.depths = _get_surface_depth(depth_maps.depth, depth_maps.visibility)
        counted = selection.context.counted
        self.usable = (
            depth_maps.usable if counted is None else resize_masks(counted, depth_maps.cameras.image_size)[0].cpu()
        )
        self.all_pixel_metrics = MetricAccumulator(self.f_score_threshold)
        self.confident_metrics = MetricAccumulator(self.f_score_threshold)
        self.gain_fitted_metrics = MetricAccumulator(self.f_score_threshold)
        self.audit = AuditAccumulator(len(selection.scored))
        self.view_metrics: list[dict[str, Any]] = []

    def add(self, rendering: Rendering, ground_truth: Capture) -> None:
        labels = make_labels(ground_truth, transparent=True)
        ssim_map, pairs = compute_ssim_map(rendering, labels), gather_point_pairs(rendering, labels)
        metrics = compute_pixel_metrics(rendering, labels, ssim_map) | {
            "seen": self._measure_covisibility(rendering, ground_truth, labels.color_mask)
        }
        self.all_pixel_metrics.add(metrics, pairs)
        self.view_metrics.append(serialize_metrics(metrics | compute_point_metrics(pairs, self.f_score_threshold)))

        gain_fitted = rendering._replace(rgb=self._match_exposure(rendering, labels))
        self.gain_fitted_metrics.add(
            compute_pixel_metrics(gain_fitted, labels, compute_ssim_map(gain_fitted, labels)), pairs[:0]
        )

        depth, visibility = rendering.depth[0, 0, 0], rendering.visibility[0, 0, 0]
        risk = compute_surface_risk(self.state, rendering, ground_truth.cameras)
        usable = labels.color_mask[0, 0, 0] if ground_truth.masks is None else ground_truth.masks[0, 0]
        labels = labels.apply_mask(
            self.thresholds.compute_confident_normals(depth, visibility, risk, usable, ground_truth.cameras).any(-1)
        )
        self.confident_metrics.add(
            compute_pixel_metrics(rendering, labels, ssim_map), gather_point_pairs(rendering, labels)
        )
        self.audit.add(rendering, ground_truth)

    def compute_results(self, state: SceneState) -> dict[str, Any]:
        gain_fitted = self.gain_fitted_metrics.compute_metrics()
        return {
            "metrics": serialize_metrics(self.all_pixel_metrics.compute_metrics()),
            "gain_fitted_metrics": serialize_metrics({name: gain_fitted[name] for name in COLOR_METRICS}),
            "trusted_metrics": serialize_metrics(self.confident_metrics.compute_metrics()),
            "f_score_threshold": self.f_score_threshold,
            "audit": self.audit.compute_audit(state),
        }

    def _match_exposure(self, rendering: Rendering, labels: Labels) -> Tensor:
        """Return the rendered colours at the gain and white balance that fit `labels`. A backdrop is not scaled."""
        rgb, background, backdrop = rendering.rgb.float(), self.state.background, torch.zeros(())
        mask = labels.color_mask[:, :, 0]
        if background is not None and background.shape[2:] == (1, 1):
            backdrop = (1 - rendering.visibility) * background.cpu()
            mask = mask & (rendering.visibility[:, :, 0] > OPACITY_THRESHOLD)
        gain = fit_gain(*(maps.float().movedim(2, -1)[mask] for maps in (rgb, labels.rgb)))
        return ((rgb - backdrop) * gain[:, None, None] + backdrop).clamp(0, 1)

    def _measure_covisibility(self, rendering: Rendering, ground_truth: Capture, mask: Tensor) -> Metric:
        size = fit_pixel_budget(ground_truth.cameras.image_size, COVISIBILITY_PIXELS)
        depth = _resize_nearest(_get_surface_depth(rendering.depth, rendering.visibility), size)[0, 0, 0]
        covisible = compute_covisibility_mask(
            depth, ground_truth.cameras.resized(size), self.depths, self.usable, self.cameras
        )
        sampled = covisible[_resize_nearest(mask, size)[0, 0, 0]]
        return Metric(float(sampled.double().mean()), int(mask.sum()) if len(sampled) else 0)


class AuditAccumulator:
    """Collects a bounded sample of the rays of `view_count` views for the surface audit."""

    def __init__(self, view_count: int) -> None:
        self.audited_indices, self.view_count = sample_evenly(view_count, MAX_AUDIT_VIEWS), 0
        self.samples: list[tuple[Tensor, ...]] = []

    def add(self, rendering: Rendering, ground_truth: Capture) -> None:
        if self.view_count in self.audited_indices and ground_truth.depth is not None:
            size = fit_pixel_budget(ground_truth.cameras.image_size, MAX_AUDIT_PIXELS / len(self.audited_indices))
            true_depth = (
                ground_truth.depth
                if ground_truth.masks is None
                else ground_truth.depth * ground_truth.masks[:, :, None]
            )
            cameras = ground_truth.cameras.resized(size)
            maps = (_resize_nearest(field, size) for field in (true_depth, rendering.depth, rendering.risk))
            self.samples.append((cameras.intrinsics, cameras.cam_to_world, *maps))
        self.view_count += 1

    def compute_audit(self, state: SceneState) -> dict[str, Any] | None:
        """Audit `state`, which must be on the CPU, in its own grid. Return None if no view had ground-truth depth."""
        if not self.samples:
            return None
        intrinsics, poses, true_depth, depth, risk = (torch.cat(parts, 1) for parts in zip(*self.samples, strict=True))
        cameras = Cameras(intrinsics, poses, true_depth.shape[3:], validate=False)
        ground_truth = Capture(
            true_depth.expand(-1, -1, 3, -1, -1), cameras, ("",) * cameras.views, true_depth
        )  # colour is not audited
        rendering = Rendering._make([None] * 6)._replace(depth=depth, risk=risk)
        return replace_nonfinite(audit_support(state.support, state.grid, ground_truth, rendering)._asdict())


def score_state(state: SceneState, selection: ViewSelection, samples: int | None = None) -> dict[str, Any]:
    """Render the scored views and return their metrics, for a baseline or initial state."""
    cameras = selection.ground_truth.cameras[:, selection.scored]
    return score_views(
        render_views(state, cameras, get_sampling_options(state, samples), Rendering._fields[:5]), selection
    )


def score_views(renderings: Iterable[Rendering], selection: ViewSelection) -> dict[str, Any]:
    """Return the metrics over all usable pixels of the scored views, including surfaces outside the box."""
    accumulator = MetricAccumulator(compute_f_score_threshold(selection))
    for rendering, ground_truth in zip(renderings, selection.iterate_scored_views(), strict=True):
        labels = make_labels(ground_truth, transparent=True)
        accumulator.add(
            compute_pixel_metrics(rendering, labels, compute_ssim_map(rendering, labels)),
            gather_point_pairs(rendering, labels),
        )
    return serialize_metrics(accumulator.compute_metrics())


def compute_f_score_threshold(selection: ViewSelection) -> float:
    if selection.ground_truth.depth is None:
        return 1.0  # unused: there is no F-score without depth
    depth = selection.ground_truth.depth[0, selection.scored[0] :].flatten()
    depth = depth[:: math.ceil(len(depth) / MAX_DEPTH_SAMPLES) | 1]
    return F_SCORE_FRACTION * float(depth[depth > 0].median()) if (depth > 0).any() else 1.0


def serialize_metrics(metrics: Metrics) -> dict[str, Any]:
    values = {name: replace_nonfinite(metric.value) for name, metric in metrics.items()}
    return {**values, "pixels": {name: metric.pixels for name, metric in metrics.items()}}


def _get_surface_depth(depth: Tensor, visibility: Tensor) -> Tensor:
    return torch.where(visibility > OPACITY_THRESHOLD, depth, math.inf)


def _resize_nearest(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize `maps` [1,1,C,h,w] to `size` by nearest-neighbour sampling."""
    return interpolate(maps[0].float(), size, mode="nearest-exact")[None].to(maps.dtype)


# Writing the result files.


@dataclass(frozen=True)
class ExportOptions:
    """The samples per ray, and the confidence thresholds for points and meshes."""

    samples: int | None = None
    min_visibility: float = MIN_VISIBILITY
    max_risk: float | None = MAX_RISK  # None uses the `RISK_QUANTILE` of the visible pixels' risk


def write_results(
    directory: Path,
    selection: ViewSelection,
    state: SceneState,
    settings: ExportOptions,
    stages: StageTimer,
    metadata: Mapping[str, Any],
    extra_sections: Sequence[page.Section] = (),
    capture_entry: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """Write `RESULT_FILES` and the maps, and return the content of metrics.json, which includes `metadata`.

    `capture_entry`, from `describe_capture`, lets `export` find the photos. If None, the result gets a copy of them.
    """
    context, sampling = selection.context, get_sampling_options(state, settings.samples)
    with stages("Finding what the context views show") as report_progress:
        depth_maps = render_depth_maps(state, context.cameras, context.masks, settings.samples, report_progress)
        thresholds = _make_thresholds(depth_maps, settings)
    with stages("Rendering and scoring") as report_progress:
        writer = MapWriter(
            directory,
            state.grid,
            selection.ground_truth.cameras,
            depth_maps.depth[depth_maps.visibility > OPACITY_THRESHOLD],
        )
        scorer = ViewScorer(state, selection, depth_maps, thresholds)
        galleries = _render_and_score_views(state, selection, sampling, writer, scorer, report_progress)
        cpu_state = state.to("cpu")
        scores = scorer.compute_results(cpu_state)
    with stages("Extracting points and mesh"):
        cloud, mesh, export = _write_surfaces(directory, state, depth_maps, thresholds)
    view_metrics = dict(
        zip((selection.rendered_views[index] for index in selection.scored), scorer.view_metrics, strict=True)
    )
    rendered_views = set(selection.rendered_views)
    summary = {
        "version": METRICS_VERSION,
        "capture": selection.source,
        **metadata,
        "device": str(stages.device),
        "image_size": list(context.cameras.image_size),
        "grid": _describe_grid(state.grid),
        "nested_grid": None if state.nested is None else _describe_grid(state.nested.grid),
        "samples": sampling.get("samples"),
        "step": sampling.get("step"),
        "depth_files": writer.depth_files,
        "scored": selection.scored_role,
        **scores,
        "views": [
            view.to_dict() | {"drawn": view in rendered_views, "metrics": view_metrics.get(view)}
            for view in selection.views
        ],
        "export": export,
        "warnings": [
            *metadata.get("warnings", ()),
            *_collect_warnings(selection, export, metadata["evidence"]),
            *_compare_with_sweep(scores["metrics"], metadata.get("sweep_metrics")),
        ],
        "seconds": stages.seconds,
    }
    with stages("Writing pictures and state"):
        cpu_state.save(directory / STATE_FILE, context.cameras)
        grid, cameras = cpu_state.grid, context.cameras.to("cpu")
        layers = make_state_layers(cpu_state) | _make_ground_truth_layers(selection, cpu_state)
        write_contact_sheet(directory / "evidence.png", make_slice_rows(layers, grid, cameras))
        targets = [index for index, view in enumerate(selection.rendered_views) if view.role == "target"]
        groups = {"context": (context, range(len(context))), "target": (selection.ground_truth, targets)}
        sections = [
            make_overview_section(summary, groups),
            *extra_sections,
            make_maps_section(galleries),
            make_surfaces_section(summary, cloud, mesh, groups, grid),
            make_evidence_section(summary, layers, grid, cameras),
        ]
    write_json(directory / METRICS_FILE, summary)
    write_inputs(directory, selection, capture_entry)
    page.write_page(
        directory / "report.html",
        selection.source,
        format_subtitle(summary),
        [*sections, make_metrics_section(summary, METRIC_TITLES)],
    )
    return summary


def _render_and_score_views(
    state: SceneState,
    selection: ViewSelection,
    sampling: dict[str, Any],
    writer: MapWriter,
    scorer: ViewScorer,
    report_progress: Callable[[int, int], None],
) -> dict[str, Markup]:
    """Render, score and write each view, and return the report's galleries for a subset, targets first."""
    targets, context = (
        [view for view in selection.rendered_views if view.role == role] for role in ("target", "context")
    )
    gallery_views: list[ViewInfo] = []
    for views in (targets, context):
        gallery_views += [views[index] for index in sample_evenly(len(views), MAX_REPORT_VIEWS - len(gallery_views))]
    galleries = {}
    for index, rendering in enumerate(render_views(state, selection.ground_truth.cameras, sampling)):
        view, ground_truth = selection.rendered_views[index], selection.ground_truth.select([index])
        writer.write(view.capture_index, rendering, ground_truth.cameras)
        if view.role == selection.scored_role:
            scorer.add(rendering, ground_truth)
        if view in gallery_views:
            galleries[view] = make_view_gallery(rendering, ground_truth, state.grid)
        report_progress(index + 1, len(selection.rendered_views))
    return {format_view_title(view.to_dict()): galleries[view] for view in gallery_views}


def _describe_grid(grid: Grid) -> dict[str, list[Any]]:
    return {"bounds": grid.bounds[0].tolist(), "shape": list(grid.shape)}


def _make_ground_truth_layers(selection: ViewSelection, state: SceneState) -> dict[str, VolumeLayer]:
    views = selection.ground_truth
    return (
        {} if views.depth is None else {"True surface": make_ground_truth_layer(state.grid, views.cameras, views.depth)}
    )


def _make_thresholds(depth_maps: RenderedDepthMaps, settings: ExportOptions) -> ConfidenceThresholds:
    if settings.max_risk is not None:
        return ConfidenceThresholds(settings.min_visibility, settings.max_risk)
    risks = depth_maps.risk[depth_maps.visibility > settings.min_visibility]
    return ConfidenceThresholds(
        settings.min_visibility, float(risks.quantile(RISK_QUANTILE)) if len(risks) else MAX_RISK
    )


def _write_surfaces(
    directory: Path, state: SceneState, depth_maps: RenderedDepthMaps, thresholds: ConfidenceThresholds
) -> tuple[Surface, Surface, dict[str, Any]]:
    (cloud, pixel_count), mesh = (
        extract_points(state, depth_maps, thresholds),
        extract_mesh(state, depth_maps, thresholds),
    )
    write_ply(directory / "points.ply", cloud)
    write_ply(directory / "mesh.ply", mesh)
    counts = {
        "points": len(cloud.positions),
        "share_of_pixels": pixel_count / max(int(torch.count_nonzero(depth_maps.usable)), 1),
        "faces": 0 if mesh.faces is None else len(mesh.faces),
    }
    return cloud, mesh, counts | thresholds._asdict()


def _collect_warnings(selection: ViewSelection, export: Mapping[str, Any], evidence: str) -> list[str]:
    warnings = list(selection.warnings)
    if selection.scored_role == "context":
        warnings.append("No view was held out, so the scores are those of the context views and are optimistic.")
    if export["share_of_pixels"] < MIN_CONFIDENT_FRACTION:
        message = f"Only {export['share_of_pixels']:.0%} of the context pixels are confident enough to become points."
        warnings.append(f"{message} {LOW_CONFIDENCE_HINT}" if evidence == "sweep" else message)
    return warnings


def _compare_with_sweep(model: Mapping[str, Any], sweep: Mapping[str, Any] | None) -> list[str]:
    """Return a warning if `model` scores worse than `sweep`: by depth if it is known, and otherwise by colour."""
    for name, sign in (("abs_rel", 1), ("psnr", -1)):
        if sweep is not None and model[name] is not None and sweep[name] is not None:
            message = f"The model scores worse here than no training: {METRIC_TITLES[name]} {model[name]:.3g}, against"
            return [f"{message} {sweep[name]:.3g} for the sweep."] if sign * (model[name] - sweep[name]) > 0 else []
    return []
