"""Write the comparison as Markdown, JSON and a contact sheet."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from evidence_transport import color
from evidence_transport.export.report.panels import (
    ColorScale,
    Panel,
    make_color_panel,
    make_scalar_panel,
    write_contact_sheet,
)
from evidence_transport.files import write_json

from .fitting import RenderedImage
from .metrics import EvaluationResult
from .scene import Views

OUTPUT_FILES = MARKDOWN_FILE, JSON_FILE, CONTACT_SHEET_FILE = "comparison.md", "comparison.json", "comparison.png"
COLOR_ERROR_SCALE, DEPTH_ERROR_SCALE = ColorScale("magma", 0, 0.2), ColorScale("RdBu_r", -10, 10, "%")

ResultsByModel = Mapping[str, Sequence[EvaluationResult]]


def _format_mean_std(values: list[float]) -> str:
    return f"{statistics.mean(values):.2f}" + (f" ± {statistics.stdev(values):.2f}" if len(values) > 1 else "")


def write_tables(directory: Path, results: ResultsByModel, initial_depth_error: float) -> str:
    """Write the Markdown and JSON files to `directory`, and return the tables as Markdown."""
    titles = list(next(iter(results.values()))[0].details)
    rows = [["model", *titles], ["---"] * (len(titles) + 1)]
    rows += [
        [name, *(_format_mean_std([run.details[title] for run in runs]) for title in titles)]
        for name, runs in results.items()
    ]
    blocks = [
        color.comparison_table({name: [run.assessment for run in runs] for name, runs in results.items()}),
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        f"Depth error before fitting: {initial_depth_error:.2f}%.",
    ]
    text = "\n\n".join(blocks)
    (directory / MARKDOWN_FILE).write_text(
        f"{text}\n\n![A novel view under each model]({CONTACT_SHEET_FILE})\n", encoding="utf-8"
    )
    models = {name: [run.assessment._asdict() | run.details for run in runs] for name, runs in results.items()}
    write_json(
        directory / JSON_FILE, {"version": 1, "start_depth_error_percent": initial_depth_error, "models": models}
    )
    return text


def write_images(directory: Path, renderings: Mapping[str, RenderedImage], novel: Views, mask: Tensor) -> None:
    """Write a contact sheet of the first novel view to `directory`, with one column per model."""

    def make_rgb_panel(title: str, images: Tensor) -> Panel:
        return make_color_panel(title, images[0].movedim(-1, 0), mask[0])

    def make_error_panel(title: str, maps: Tensor, scale: ColorScale) -> Panel:
        return make_scalar_panel(title, maps[0], scale, mask[0])

    parts = next(image.parts for image in renderings.values() if image.parts is not None)
    rows = [
        [make_rgb_panel(name, image.rgb) for name, image in renderings.items()],
        [
            make_error_panel("colour error", (image.rgb - novel.rgb).abs().mean(-1), COLOR_ERROR_SCALE)
            for image in renderings.values()
        ],
        [
            make_error_panel("depth error", 100 * (image.depth / novel.depth - 1), DEPTH_ERROR_SCALE)
            for image in renderings.values()
        ],
        [
            make_rgb_panel("true novel view", novel.rgb),
            make_rgb_panel("true albedo", novel.albedo),
            make_rgb_panel("fitted albedo", parts.albedo),
            make_rgb_panel("fitted shading / 2", parts.shading / 2),
            make_rgb_panel("fitted bias + 0.5", parts.bias + 0.5),
        ],
    ]
    write_contact_sheet(directory / CONTACT_SHEET_FILE, rows)
