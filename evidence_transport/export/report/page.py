"""Build self-contained HTML reports from blocks. All reports use these templates.

Plain strings are always escaped; only the blocks made by this module are treated as HTML.
"""

import base64
import html
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup

from ... import __version__
from ...extras import require_cli_extra
from ...files import write_atomically

COLORS = ("#2563eb", "#ea580c", "#0d9488", "#9333ea", "#db2777", "#65a30d")  # of a chart's series, in order
CHART_LAYOUT = {
    "colorway": COLORS,
    "font": {"family": "system-ui, sans-serif", "size": 13, "color": "#1c2430"},
    "margin": {"l": 56, "r": 16, "t": 40, "b": 48},
    "xaxis": {"gridcolor": "#e7eaef", "zeroline": False, "automargin": True},
    "yaxis": {"gridcolor": "#e7eaef", "zeroline": False, "automargin": True},
}


class Section(NamedTuple):
    title: str
    blocks: Sequence[Markup]


class SliderTrack(NamedTuple):
    """One image of a slider, with a PNG for each slider position."""

    title: str
    frames: Sequence[bytes]
    legend: Markup = Markup()


def write_page(path: Path, title: str, subtitle: str, sections: Sequence[Section]) -> None:
    """Write the page atomically. The plotting library is embedded only if a section holds a chart."""
    plotly_script = ""
    if any('<div class="chart"' in block for section in sections for block in section.blocks):
        from plotly.offline import get_plotlyjs

        plotly_script = get_plotlyjs()
    template = _load_templates().get_template("page.html")
    text = template.render(
        title=title, subtitle=subtitle, sections=sections, plotly=Markup(plotly_script), version=__version__
    )
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def make_paragraph(text: str) -> Markup:
    return _render_block("paragraph", text)


def make_heading(text: str) -> Markup:
    return _render_block("heading", text)


def make_banner(text: str, *, good: bool) -> Markup:
    """Return a banner for a verdict or a warning."""
    return _render_block("banner", text, good)


def make_badge(text: str, *, good: bool) -> Markup:
    """Return a short verdict for a table cell."""
    return _render_block("badge", text, good)


def make_tiles(metrics: Mapping[str, Any]) -> Markup:
    """Return one tile for each labelled value in `metrics`."""
    return _render_block("tiles", metrics)


def make_table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> Markup:
    """Return a table. The first cell of a row is its header, and cells pass through `format_value`."""
    return _render_block("table", header, rows)


def make_columns(*blocks: Markup) -> Markup:
    return _render_block("side_by_side", blocks)


def make_image(png: bytes, caption: str, legend: Markup | str = "") -> Markup:
    """Return a PNG with its caption and an optional `legend` from `make_color_bar`."""
    return _render_block("image", _make_data_url(png), caption, legend)


def make_gallery(images: Iterable[Markup], columns: int) -> Markup:
    return _render_block("gallery", images, columns)


def make_color_bar(png: bytes, low: str, high: str) -> Markup:
    return _render_block("color_bar", _make_data_url(png), low, high)


def make_slider(label: str, positions: Sequence[str], tracks: Sequence[SliderTrack], start: int) -> Markup:
    """Return a slider over `positions` that selects the frame of every track, initially at index `start`."""
    frames = [[_make_data_url(png) for png in track.frames] for track in tracks]
    return _render_block("slider", label, positions, tracks, frames, start)


def make_tabs(panels: Mapping[str, Markup]) -> Markup:
    """Return one tab for each named block in `panels`."""
    return _render_block("tabs", panels)


@require_cli_extra()
def make_chart(figure: Any, height: int = 360) -> Markup:
    """Embed a `plotly.graph_objects.Figure` or its dictionary. Escape user text in it with `escape_chart_text`."""
    from plotly.io import to_json

    content = json.loads(to_json(figure, validate=False))
    content.setdefault("layout", {})["template"] = {"layout": CHART_LAYOUT}
    return _render_block("chart", content, height)


def escape_chart_text(text: str) -> str:
    """Escape `text`, since Plotly interprets HTML tags in labels."""
    return html.escape(text, quote=False)


def format_value(value: Any) -> str:
    """Format a float to four significant digits, an integer with separators, and None or NaN as a dash."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e9 else f"{value:.4g}"
    if isinstance(value, int):
        return f"{value:,}"
    return value if isinstance(value, str) else str(value)


def _make_data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()


def _render_block(name: str, *arguments: Any) -> Markup:
    return Markup(getattr(_load_templates().get_template("blocks.html").module, name)(*arguments))


@cache
def _load_templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__)
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["value"] = format_value
    return environment
