"""The sections of a reconstruction report."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from markupsafe import Markup

from ...data import Capture
from ...data.view_selection import sample_evenly
from ...geometry import Cameras, Grid
from ...scene import Rendering, SceneState
from ..meshing import Surface, decimate_mesh
from ..orbit import compute_upright_frame
from . import page
from .panels import (
    Panel,
    make_color_panel,
    make_depth_color_scale,
    make_map_panels,
    make_panel_gallery,
    make_scalar_panel,
)
from .slices import VolumeLayer, VolumeSlicer, make_ground_truth_layer, make_slice_browser, make_support_layer

# The interactive 3D viewer of points or a mesh, with cameras.

MAX_POINTS, MAX_FACES, MAX_CAMERAS = 60_000, 80_000, 200
LIGHTING = {
    "ambient": 0.85,
    "diffuse": 0.35,
    "specular": 0,
    "fresnel": 0,
    "facenormalsepsilon": 0,
    "vertexnormalsepsilon": 0,
}
CAMERA_COLORS = ("#60a5fa", "#fb923c")
FRUSTUM_PATH = (1, 2, 3, 4, 1, 0, 2, 3, 0, 4)  # vertex indices: 0 is the apex, 1 to 4 the image corners


def make_surface_viewer(
    surface: Surface, groups: Mapping[str, tuple[Cameras, Sequence[str]]], scene_size: float
) -> Markup:
    """Return a 3D chart of the decimated `surface` and each group's named cameras, upright for the first group."""
    reference_cameras = next(iter(groups.values()))[0]
    origin, frame = reference_cameras.centers[0, 0].double().numpy(), compute_upright_frame(reference_cameras).numpy()

    def make_trace(points: np.ndarray) -> dict[str, Any]:
        local = ((points - origin) @ frame.T / scene_size).round(4)
        return {"type": "scatter3d", "hoverinfo": "skip", **dict(zip("xyz", local.T.tolist(), strict=True))}

    if surface.faces is None:
        point_indices = np.random.default_rng(0).permutation(len(surface.positions))[:MAX_POINTS]
        # Plotly draws each marker as a mesh, and a square has the fewest triangles.
        marker = {"size": 2, "symbol": "square", "color": _format_hex_colors(surface.colors[point_indices])}
        traces = [
            make_trace(surface.positions[point_indices]) | {"mode": "markers", "marker": marker, "name": "Points"}
        ]
    else:
        mesh = decimate_mesh(surface, MAX_FACES)
        assert mesh.faces is not None
        corners = dict(zip("ijk", mesh.faces.T.tolist(), strict=True))
        style = {"type": "mesh3d", "vertexcolor": _format_hex_colors(mesh.colors), "lighting": LIGHTING, "name": "Mesh"}
        traces = [make_trace(mesh.positions) | corners | style]
    for (name, (cameras, names)), color in zip(groups.items(), CAMERA_COLORS, strict=False):
        camera_indices = sample_evenly(cameras.views, MAX_CAMERAS)
        lines = _make_frustum_lines(
            cameras[:, camera_indices], 0.04 * scene_size / max(len(camera_indices) / 8, 1) ** 0.25
        )
        labels = np.repeat([page.escape_chart_text(names[view]) for view in camera_indices], lines.shape[1]).tolist()
        style = {"mode": "lines", "line": {"color": color, "width": 3}, "hovertext": labels, "hoverinfo": "text"}
        traces.append(make_trace(lines.reshape(-1, 3)) | style | {"name": name})

    scene = {f"{axis}axis": {"visible": False, "showspikes": False} for axis in "xyz"}
    eye = {"eye": {"x": 0.55, "y": -1.25, "z": 0.6}, "center": {"x": 0, "y": 0, "z": -0.08}}
    layout = {
        "scene": {**scene, "aspectmode": "data", "camera": eye, "dragmode": "turntable", "bgcolor": "#131b29"},
        "margin": dict.fromkeys("lrtb", 0),
        "legend": {"x": 0.01, "y": 0.98, "itemsizing": "constant", "bgcolor": "#131b29", "font": {"color": "white"}},
    }
    return page.make_chart({"data": traces, "layout": layout}, height=620)


def _format_hex_colors(colors: np.ndarray) -> list[str]:
    return [f"#{color.tobytes().hex()}" for color in colors]


def _make_frustum_lines(cameras: Cameras, length: float) -> np.ndarray:
    """Return a polyline [V,11,3] over each camera's frustum, terminated by NaN to separate it from the next."""
    corners = cameras.to(torch.float64).resized((2, 2))
    pixels = np.array([[-0.5, 1.5, 1.5, -0.5], [-0.5, -0.5, 1.5, 1.5], [1, 1, 1, 1]])
    intrinsics, pixel_batch = corners.intrinsics[0].numpy(), pixels[None]
    directions = np.linalg.solve(intrinsics, pixel_batch)
    rays = corners.cam_to_world[0, :, :3, :3].numpy() @ directions
    points = corners.centers[0, :, None].numpy() + length * np.pad(rays.swapaxes(1, 2), ((0, 0), (1, 0), (0, 0)))
    return np.pad(points[:, FRUSTUM_PATH], ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)


# The sections of a reconstruction's page. `summary` is the content of metrics.json.


ViewGroups = Mapping[str, tuple[Capture, Sequence[int]]]  # for each role, a capture and the indices of its views

MAX_REPORT_VIEWS, MAX_TABLE_ROWS = 8, 32  # the maximum views with maps, and with metrics, on the page
MAX_THUMBNAILS, THUMBNAIL_SIDE = {"context": 12, "target": 6}, 200
COVISIBILITY_TITLE = "Fraction seen"
BASELINE_TITLES = {
    "gain_fitted_metrics": "With each scored view's gain fitted to its photo",
    "start_metrics": "Before refinement",
    "sweep_metrics": "The untrained sweep, from the same images",
}
HEADLINE_TITLES = {"psnr": "PSNR (dB)", "mean_psnr": "Mean PSNR of a view", "ssim": "SSIM", "abs_rel": "Depth AbsRel"}
AUDIT_TITLES = {
    "auroc_free": "AUROC, free",
    "auroc_behind": "AUROC, behind",
    "free": "Support in front",
    "surface": "Support at the surface",
    "behind": "Support behind",
}
COMPARISON_TITLES = (
    AUDIT_TITLES["auroc_free"],
    AUDIT_TITLES["auroc_behind"],
    HEADLINE_TITLES["abs_rel"],
    HEADLINE_TITLES["psnr"],
)


def get_primary_metrics(summary: Mapping[str, Any]) -> dict[str, float]:
    metrics = _select_primary_metrics(summary["metrics"])
    metrics["AbsRel where trusted"] = summary["trusted_metrics"]["abs_rel"]
    metrics[COVISIBILITY_TITLE] = summary["metrics"]["seen"]
    return {title: value for title, value in metrics.items() if value is not None}


def get_baseline_metrics(summary: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Return the primary metrics at a fitted gain, before refinement and, for a trained model, without training."""
    baselines = {
        label: _select_primary_metrics(summary[key]) for key, label in BASELINE_TITLES.items() if key in summary
    }
    return {label: metrics for label, metrics in baselines.items() if metrics}


def _select_primary_metrics(scores: Mapping[str, Any]) -> dict[str, float]:
    return {title: scores[name] for name, title in HEADLINE_TITLES.items() if scores.get(name) is not None}


def make_comparison_table_rows(scores: Mapping[str, Any]) -> list[list[Any]]:
    """Return a row for each kind of evidence: its name and the metrics of `COMPARISON_TITLES`."""
    return [
        [
            name,
            *(score["audit"][key] for key in ("auroc_free", "auroc_behind")),
            score["metrics"]["abs_rel"],
            score["metrics"]["psnr"],
        ]
        for name, score in scores.items()
    ]


def format_subtitle(summary: Mapping[str, Any]) -> str:
    context_count = sum(view["role"] == "context" for view in summary["views"])
    trained = "no training" if summary["checkpoint"] is None else f"trained model {summary['checkpoint']}"
    refined = f", then refined for {steps:,} steps" if (steps := get_refinement_steps(summary)) else ""
    return f"Reconstructed from {context_count:,} views with {summary['evidence']} evidence and {trained}{refined}"


def get_refinement_steps(summary: Mapping[str, Any]) -> int:
    return summary["refinement"]["steps"] if "refinement" in summary else 0


def make_overview_section(summary: Mapping[str, Any], groups: ViewGroups) -> page.Section:
    blocks = [page.make_banner(warning, good=False) for warning in summary["warnings"]]
    blocks.append(page.make_tiles(get_primary_metrics(summary)))
    for name, metrics in get_baseline_metrics(summary).items():
        blocks += [page.make_heading(name), page.make_tiles(metrics)]
    thumbnails = []
    for role, (views, view_indices) in groups.items():
        role_views = [view for view in summary["views"] if view["role"] == role]
        for index in sample_evenly(len(view_indices), MAX_THUMBNAILS[role]):
            view = views.select([view_indices[index]]).to("cpu")
            panel = make_color_panel(
                format_view_title(role_views[index]),
                view.images[0, 0],
                None if view.counted is None else view.counted[0, 0],
            )
            panel.image.thumbnail((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
            thumbnails.append(panel)
    view_count = len(summary["views"])
    blocks += [
        page.make_heading(
            "Inputs" if len(thumbnails) == view_count else f"{len(thumbnails)} of the {view_count:,} inputs"
        )
    ]
    blocks.append(make_panel_gallery(thumbnails, 6))
    description = (
        "The state is built from the context views alone. Metrics are computed over all pixels of the held-out target "
        "views. A pixel counts as seen if a context view shows its surface or, for sky, its direction. Trusted "
        "pixels have high opacity and low risk."
    )
    return page.Section(
        "Overview", [*blocks, page.make_paragraph(description)] if summary["scored"] == "target" else blocks
    )


def make_maps_section(galleries: Mapping[str, Markup]) -> page.Section:
    description = (
        "Depth is distance along the ray, in the capture's units. Visibility is the ray's opacity, and risk is 1 minus "
        "the maximum support on it. Normals are drawn in the camera's frame. Light grey pixels have no value."
    )
    return page.Section("Rendered maps", [page.make_tabs(galleries), page.make_paragraph(description)])


def make_evidence_section(
    summary: Mapping[str, Any], layers: Mapping[str, VolumeLayer], grid: Grid, cameras: Cameras
) -> page.Section:
    description = "Slices along the world's axes, named and oriented relative to the first context camera."
    blocks = [make_slice_browser(layers, grid, cameras), page.make_paragraph(description)]
    if audit := summary["audit"]:
        blocks += [
            page.make_heading("Against the true depth"),
            page.make_tiles({title: audit[key] for key, title in AUDIT_TITLES.items()}),
        ]
    return page.Section("Evidence", blocks)


def make_surfaces_section(
    summary: Mapping[str, Any], cloud: Surface, mesh: Surface, groups: ViewGroups, grid: Grid
) -> page.Section:
    cameras = {
        f"{role.capitalize()} cameras": (
            views.cameras[:, list(view_indices)].to("cpu"),
            [views.names[index] for index in view_indices],
        )
        for role, (views, view_indices) in groups.items()
        if view_indices
    }
    scene_size, export = float((grid.bounds[0, 1] - grid.bounds[0, 0]).norm()), summary["export"]
    surfaces = {"Mesh": mesh, "Points": cloud} if export["faces"] else {"Points": cloud}
    description = (
        f"Drag to rotate, scroll to zoom, right-drag to pan. mesh.ply has {export['faces']:,} faces and points.ply "
        f"{export['points']:,} points; large ones are decimated here. Both come from the "
        f"{export['share_of_pixels']:.0%} of the context pixels that are trusted, with visibility above "
        f"{export['min_visibility']:.3g} and risk at most {export['max_risk']:.3g}."
    )
    viewers = {name: make_surface_viewer(surface, cameras, scene_size) for name, surface in surfaces.items()}
    return page.Section("Surfaces and cameras", [page.make_tabs(viewers), page.make_paragraph(description)])


def make_metrics_section(summary: Mapping[str, Any], titles: Mapping[str, str]) -> page.Section:
    titles = {**titles, "seen": COVISIBILITY_TITLE}
    names = [name for name in titles if summary["metrics"][name] is not None]
    scored_views = [view for view in summary["views"] if view["metrics"]]
    table_views = [scored_views[index] for index in sample_evenly(len(scored_views), MAX_TABLE_ROWS)]
    rows = [[format_view_title(view), view["name"], *(view["metrics"][name] for name in names)] for view in table_views]
    role = f"{summary['scored'].capitalize()} views"
    for key, label in {"metrics": role, "trusted_metrics": role, **BASELINE_TITLES}.items():
        if key in summary:
            pixels = "trusted pixels" if key == "trusted_metrics" else "all pixels"
            rows.append([label, pixels, *(summary[key].get(name) for name in names)])
    low, high = (", ".join(f"{value:.2f}" for value in corner) for corner in summary["grid"]["bounds"])
    nested = summary["nested_grid"]
    settings = {
        "Evidence": summary["evidence"],
        "Checkpoint": summary["checkpoint"],
        "Backend and device": f"{summary['backend']}, {summary['device']}",
        "Images": "{1} by {0}".format(*summary["image_size"]),
        "Cells along x, y, z": "{2}, {1}, {0}".format(*summary["grid"]["shape"]),
        "Box": f"({low}) to ({high})",
        **({"Cells on the subject": "{2}, {1}, {0}".format(*nested["shape"])} if nested else {}),
        "Steps of refinement": get_refinement_steps(summary),
        **({"Samples on a ray": summary["samples"]} if summary["samples"] else {"Step on a ray": summary["step"]}),
        f"Unit of {summary['depth_files']['name']}": summary["depth_files"]["scale"],
    }
    seconds = [(stage, f"{value:.2f}") for stage, value in summary["seconds"].items()]
    tables = page.make_table(["Setting", ""], settings.items()), page.make_table(["Stage", "Seconds"], seconds)
    blocks = [page.make_table(["View", "Name", *(titles[name] for name in names)], rows)]
    if len(table_views) < len(scored_views):
        blocks.append(
            page.make_paragraph(
                f"{len(table_views)} of the {len(scored_views):,} views are listed; metrics.json has all."
            )
        )
    return page.Section("Metrics and timings", [*blocks, page.make_columns(*tables)])


def format_view_title(view: Mapping[str, Any]) -> str:
    return f"{view['role'].capitalize()} {view['index']}"


# Comparison of several states of one scene, on one grid, with the ground truth.


SHEET_SLICE_POSITION = 0.62  # the slice's position, as a fraction of the box's height from the top


class ComparisonEntry(NamedTuple):
    state: SceneState
    rendering: Rendering  # the rendering of one held-out view


def make_comparison_rows(entries: Mapping[str, ComparisonEntry], view: Capture) -> list[list[Panel]]:
    """Return a row of colour panels and a row of depth panels, each beginning with the ground truth."""
    assert view.depth is not None
    depth_scale = make_depth_color_scale(view.depth)
    color_panels = [make_color_panel("Held-out photograph", view.images[0, 0])]
    depth_panels = [make_scalar_panel("True depth", view.depth[0, 0, 0], depth_scale)]
    for name, (state, rendering) in entries.items():
        panels = make_map_panels(rendering, view.cameras, state.grid, depth_scale)
        color_panels.append(panels["rgb"]._replace(title=name))
        depth_panels.append(panels["depth"]._replace(title=f"{name}: depth"))
    return [color_panels, depth_panels]


def make_comparison_slices(entries: Mapping[str, ComparisonEntry], views: Capture) -> list[Panel]:
    """Return one horizontal slice of each support volume, each normalized to its own colour scale."""
    grid, layers = _make_support_layers(entries, views)
    slicer = VolumeSlicer(grid, views.cameras)
    return [slicer.make_panel(name, layer, SHEET_SLICE_POSITION)._replace(scale=None) for name, layer in layers.items()]


def make_comparison_section(
    entries: Mapping[str, ComparisonEntry], scores: Mapping[str, Any], rows: list[list[Panel]], views: Capture
) -> page.Section:
    grid, layers = _make_support_layers(entries, views)
    description = (
        "The plane sweep matches along whole rays. The three local kinds measure whether the views agree on a cell's "
        "colour, whether they agree best at its centre, or where near it they agree best. All four are unrefined and "
        f"use one coarse grid, with cells {float(grid.delta):.2f} wide. The AUROCs measure how well the support "
        "separates the true surface from the free space in front of it, and from the space behind it; 0.5 is chance. "
        "The local kinds are inputs for a trained model, and render as diffuse density without one."
    )
    blocks = [
        page.make_paragraph(description),
        page.make_table(["Evidence", *COMPARISON_TITLES], make_comparison_table_rows(scores)),
        make_panel_gallery([panel for row in rows for panel in row], len(rows[0])),
        make_slice_browser(layers, grid, views.cameras),
    ]
    return page.Section("Four kinds of evidence", blocks)


def _make_support_layers(entries: Mapping[str, ComparisonEntry], views: Capture) -> tuple[Grid, dict[str, VolumeLayer]]:
    assert views.depth is not None
    grid = next(iter(entries.values())).state.grid
    supports = {f"{name}: support": make_support_layer(entry.state) for name, entry in entries.items()}
    return grid, {"True surface, sliced": make_ground_truth_layer(grid, views.cameras, views.depth), **supports}
