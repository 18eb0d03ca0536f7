"""Plots of a run: loss curves, and renderings beside the ground truth."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from ..evaluation.metrics import Labels
from ..export.report.page import COLORS
from ..export.report.panels import ColorScale, Panel, make_color_panel, make_scalar_panel, write_contact_sheet
from ..files import write_atomically
from ..scene import Rendering
from .step import GEOMETRY_TERMS, Example

MAX_CURVE_POINTS = 500


def compute_loss_curve(entries: Sequence[Mapping[str, float]], term: str) -> tuple[list[float], list[float]]:
    """Return the steps and values of `term`, averaged over at most `MAX_CURVE_POINTS` equal chunks."""
    points = np.array([(entry["step"], entry[term]) for entry in entries if term in entry])
    means = [chunk.mean(0) for chunk in np.array_split(points, MAX_CURVE_POINTS) if len(chunk)]
    return [float(step) for step, _ in means], [float(value) for _, value in means]


def write_curves(path: Path, entries: Sequence[Mapping[str, float]], title: str) -> None:
    figure = Figure((8, 4.5), dpi=100)
    axes = figure.add_axes((0.1, 0.11, 0.74, 0.81), xlabel="step", ylabel="loss; terms unweighted", yscale="log")
    for term, color in zip(("loss", "rgb", *GEOMETRY_TERMS), COLORS, strict=True):
        if (points := compute_loss_curve(entries, term))[0]:
            axes.plot(*points, label=term, color=color, linewidth=1.2)
    axes.set_title(title, parse_math=False)
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="center right", frameon=False)
    with write_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", metadata={"Software": None})


def write_fit(path: Path, example: Example, renderings: Mapping[str, Rendering]) -> None:
    """Write the colour, depth and normals of the first target view: ground truth, then each of `renderings`."""
    labels = example.labels
    depth_mask, normal_mask = labels.in_box_mask[0, 0, 0], labels.normal_mask[0, 0, 0]
    depths = labels.depth[0, 0, 0][depth_mask] if depth_mask.any() else [*renderings.values()][-1].depth[0, 0, 0]
    scale = ColorScale("turbo", float(depths.min()), max(float(depths.max()), 1.01 * float(depths.min()), 1e-9))
    rows: list[list[Panel]] = [[], [], []]
    columns: dict[str, Labels | Rendering] = {"truth": labels, **renderings}
    for name, maps in columns.items():
        is_ground_truth = maps is labels
        rows[0].append(make_color_panel(f"Colour: {name}", maps.rgb[0, 0]))
        rows[1].append(
            make_scalar_panel(f"Depth: {name}", maps.depth[0, 0, 0], scale, depth_mask if is_ground_truth else None)
        )
        rows[2].append(
            make_color_panel(f"Normal: {name}", (1 - maps.normal[0, 0]) / 2, normal_mask if is_ground_truth else None)
        )
    with write_atomically(path) as temporary_path:
        write_contact_sheet(temporary_path, rows)
