"""Tensors and rendered maps as images, for PNG files and report pages."""

import io
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from markupsafe import Markup
from matplotlib import colormaps, get_data_path
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from ...data import Capture, normals_from_depth
from ...files import add_write_context
from ...geometry import Cameras, Grid
from ...precision import normalize_intensities, quantize_uint8
from ...scene import Rendering
from ...scene.rendering import OPACITY_THRESHOLD
from ..depth import choose_depth_unit, write_depth
from ..surfaces import convert_to_rgb
from . import page

UNKNOWN_COLOR = (200, 204, 210)  # the colour of pixels that have no value
COLORMAP_LEVELS = 255  # entries per colour map; the palette's last entry is `UNKNOWN_COLOR`
MAX_PAGE_IMAGE_SIDE = 512  # larger images are downscaled for the page
SHEET_SIDE, SHEET_GAP, SHEET_TITLE_HEIGHT, SHEET_BAR_WIDTH = 240, 8, 28, 66  # pixels
TEXT_COLOR = "#1c2430"
FONT_PATH = Path(get_data_path()) / "fonts/ttf/DejaVuSans.ttf"


class ColorScale(NamedTuple):
    colormap: str  # one of Matplotlib's
    low: float
    high: float
    unit: str = ""

    def format_label(self, value: float) -> str:
        return f"{np.format_float_positional(value, 3, fractional=False, trim='-')}{self.unit}"


class Panel(NamedTuple):
    title: str
    image: Image.Image
    scale: ColorScale | None = None


def make_color_panel(title: str, rgb: Tensor, valid: Tensor | None = None) -> Panel:
    """Return a panel of `rgb` [3,h,w], in [0,1] or uint8. Pixels are grey where `valid` [h,w] is false."""
    pixels = to_uint8_array(normalize_intensities(rgb).permute(1, 2, 0))
    return Panel(title, Image.fromarray(_fill_unknown(pixels, valid, UNKNOWN_COLOR)))


def make_scalar_panel(title: str, values: Tensor, scale: ColorScale, valid: Tensor | None = None) -> Panel:
    """Return a colour-mapped panel of `values` [h,w], clamped to the range of `scale`."""
    levels = to_uint8_array((values - scale.low) / (scale.high - scale.low), COLORMAP_LEVELS)
    image = Image.fromarray(_fill_unknown(levels, valid, COLORMAP_LEVELS))
    image.putpalette(_get_palette(scale.colormap))
    return Panel(title, image, scale)


def to_uint8_array(values: Tensor, levels: int = 256) -> np.ndarray:
    """Quantize `values` in [0,1] to a uint8 array."""
    return quantize_uint8(values, levels).cpu().contiguous().numpy()


def encode_png(image: Image.Image, max_side: int | None = None) -> bytes:
    buffer = io.BytesIO()
    if max_side is not None and max(image.size) > max_side:
        image = image.copy()
        image.thumbnail((max_side, max_side))
    image.save(buffer, "PNG", compress_level=3)
    return buffer.getvalue()


def make_legend(scale: ColorScale | None) -> Markup:
    if scale is None:
        return Markup()
    return page.make_color_bar(
        encode_png(_make_color_ramp(scale)), scale.format_label(scale.low), scale.format_label(scale.high)
    )


def make_panel_gallery(panels: Sequence[Panel], columns: int, max_side: int = MAX_PAGE_IMAGE_SIDE) -> Markup:
    return page.make_gallery(
        [page.make_image(encode_png(panel.image, max_side), panel.title, make_legend(panel.scale)) for panel in panels],
        columns,
    )


def write_contact_sheet(path: Path, rows: Sequence[Sequence[Panel]]) -> None:
    """Write rows of titled panels as one PNG. A row's colour bar is that of its last panel."""
    heights = [round(SHEET_SIDE * min(max(p.image.height / p.image.width for p in row), 1.5)) for row in rows]
    pitch, bar_width = SHEET_SIDE + SHEET_GAP, SHEET_BAR_WIDTH if any(row[-1].scale for row in rows) else 0
    size = (
        SHEET_GAP + max(map(len, rows)) * pitch + bar_width,
        sum(heights) + len(rows) * SHEET_TITLE_HEIGHT + SHEET_GAP,
    )
    sheet, top = Image.new("RGB", size, "white"), 0
    draw_text = partial(ImageDraw.Draw(sheet).text, fill=TEXT_COLOR, font=ImageFont.truetype(FONT_PATH, 13))
    for row, height in zip(rows, heights, strict=True):
        top += SHEET_TITLE_HEIGHT
        for column, panel in enumerate(row):
            left = SHEET_GAP + column * pitch
            method = Image.Resampling.NEAREST if panel.image.width <= SHEET_SIDE else Image.Resampling.BICUBIC
            sheet.paste(ImageOps.pad(panel.image.convert("RGB"), (SHEET_SIDE, height), method, "white"), (left, top))
            draw_text((left + SHEET_SIDE / 2, top - 6), panel.title, anchor="ms")
        if scale := row[-1].scale:
            left = SHEET_GAP + len(row) * pitch
            sheet.paste(_make_color_ramp(scale).transpose(Image.Transpose.ROTATE_90).resize((10, height)), (left, top))
            draw_text((left + 14, top), scale.format_label(scale.high), anchor="lt")
            draw_text((left + 14, top + height), scale.format_label(scale.low), anchor="ls")
        top += height
    with add_write_context(path):
        sheet.save(path, "PNG")


def _make_color_ramp(scale: ColorScale) -> Image.Image:
    return make_scalar_panel("", torch.linspace(scale.low, scale.high, COLORMAP_LEVELS)[None], scale).image


@cache
def _get_palette(colormap: str) -> bytes:
    return colormaps[colormap](np.linspace(0, 1, COLORMAP_LEVELS), bytes=True)[:, :3].tobytes() + bytes(UNKNOWN_COLOR)


def _fill_unknown(pixels: np.ndarray, valid: Tensor | None, value: int | tuple[int, ...]) -> np.ndarray:
    if valid is not None:
        pixels[~valid.cpu().numpy()] = value
    return pixels


# Images and files of rendered maps. Each function takes one view of one scene.


MAPS_FILE, DEPTH_FILE = "maps.npz", "depth16.png"
GALLERY_SIDE = 320
MIN_DISPLAY_VISIBILITY = 0.02  # below this visibility, a ray's depth, normal and point are not displayed
VISIBILITY_SCALE = ColorScale("gray", 0, 1)
RISK_SCALE = ColorScale("magma", 0, 1)
COLOR_ERROR_SCALE = ColorScale("inferno", 0, 0.25)
DEPTH_ERROR_SCALE = ColorScale("inferno", 0, 25, "%")
NORMAL_ERROR_SCALE = ColorScale("inferno", 0, 90, "°")


def get_view_directory(index: int) -> str:
    return f"views/{index:04d}"


def make_depth_color_scale(depth: Tensor) -> ColorScale:
    """Return a scale from the 0.5th to the 98th percentile of the positive finite depths."""
    valid_depths = depth[(depth > 0) & depth.isfinite()].detach().float().cpu().numpy()
    low, high = np.quantile(valid_depths, (0.005, 0.98)).tolist() if valid_depths.size else (0.0, 1.0)
    return ColorScale("turbo_r", low, max(high, 1.01 * low))


def make_map_panels(rendering: Rendering, camera: Cameras, grid: Grid, depth_scale: ColorScale) -> dict[str, Panel]:
    """Return a panel for each map of `rendering`, by name. A state without support has no "risk"."""
    rgb, depth, normal, point, visibility = (field[0, 0] for field in rendering[:5])
    has_surface = visibility[0] > MIN_DISPLAY_VISIBILITY
    low, high = grid.bounds[0, :, :, None, None].to(point.device)
    panels = {
        "rgb": make_color_panel("Rendered colour", convert_to_rgb(rgb, 0)),
        "depth": make_scalar_panel("Rendered depth", depth[0], depth_scale, has_surface),
        "normal": _make_normal_panel("Rendered normal", normal, camera, has_surface),
        "point": make_color_panel("Point (x, y, z in the box)", (point - low) / (high - low), has_surface),
        "visibility": make_scalar_panel("Visibility", visibility[0], VISIBILITY_SCALE),
    }
    if rendering.risk is not None:
        panels["risk"] = make_scalar_panel("Risk", rendering.risk[0, 0, 0], RISK_SCALE)
    return panels


class MapWriter:
    """Writes one directory per view under `root`, all with the same depth colour scale and depth unit.

    Args:
        root: the output directory.
        grid: the state's grid.
        cameras: all cameras that will be rendered.
        depths: a sample of rendered depths, which sets the range of the colour scale.
    """

    def __init__(self, root: Path, grid: Grid, cameras: Cameras, depths: Tensor) -> None:
        self.root, self.grid, self.depth_scale = root, grid, make_depth_color_scale(depths)
        offsets = grid.bounds[0].double().cpu() - cameras.centers[0, :, None].double().cpu()
        max_depth = float(offsets.abs().amax(1).norm(dim=-1).max())  # the distance to the box's farthest corner
        self.depth_unit = choose_depth_unit(max_depth)
        self.depth_files = {"name": DEPTH_FILE, "kind": "z", "scale": self.depth_unit}

    def write(self, index: int, rendering: Rendering, camera: Cameras) -> dict[str, Panel]:
        """Write a PNG of each map, their values (channels last) in maps.npz, and 16-bit depth. Return the panels."""
        directory = self.root / get_view_directory(index)
        panels = make_map_panels(rendering, camera, self.grid, self.depth_scale)
        with add_write_context(directory):
            directory.mkdir(parents=True)
        for name, panel in panels.items():
            with add_write_context(path := directory / f"{name}.png"):
                path.write_bytes(encode_png(panel.image))
        maps = {name: getattr(rendering, name)[0, 0].permute(1, 2, 0).squeeze(-1).numpy() for name in panels}
        with add_write_context(directory / MAPS_FILE):
            np.savez(directory / MAPS_FILE, **maps)
        write_depth(
            directory / DEPTH_FILE,
            rendering.depth * (rendering.visibility > OPACITY_THRESHOLD),
            camera,
            scale=self.depth_unit,
        )
        return panels


def make_view_gallery(rendering: Rendering, ground_truth: Capture, grid: Grid) -> Markup:
    """Return a gallery of the six rendered maps, the available ground truth and the error maps."""
    depth_scale = make_depth_color_scale(rendering.depth if ground_truth.depth is None else ground_truth.depth)
    maps = make_map_panels(rendering, ground_truth.cameras, grid, depth_scale)
    image = normalize_intensities(ground_truth.images[0, 0])
    usable = None if (counted := ground_truth.counted) is None else counted[0, 0]
    error = make_scalar_panel("Colour error", (rendering.rgb[0, 0] - image).abs().mean(0), COLOR_ERROR_SCALE, usable)
    panels = [make_color_panel("Photograph", image, usable), maps["rgb"], error, maps["visibility"]]
    if ground_truth.depth is None:
        return make_panel_gallery(
            [*panels, maps["depth"], maps["normal"], maps["point"], maps["risk"]], 4, GALLERY_SIDE
        )

    depth, has_surface = ground_truth.depth[0, 0, 0], rendering.visibility[0, 0, 0] > MIN_DISPLAY_VISIBILITY
    relative_error = 100 * (rendering.depth[0, 0, 0] / depth - 1).abs()
    error = make_scalar_panel("Relative depth error", relative_error, DEPTH_ERROR_SCALE, has_surface & (depth > 0))
    panels += [make_scalar_panel("True depth", depth, depth_scale, depth > 0), maps["depth"], error, maps["risk"]]

    normal = (
        normals_from_depth(ground_truth.depth, ground_truth.cameras)
        if ground_truth.normals is None
        else ground_truth.normals
    )[0, 0]
    valid = (normal != 0).any(0)
    angle = (normal * rendering.normal[0, 0]).sum(0).clamp(-1, 1).acos().rad2deg()
    title = "Normal of the true depth" if ground_truth.normals is None else "True normal"
    error = make_scalar_panel("Normal error", angle, NORMAL_ERROR_SCALE, has_surface & valid)
    panels += [_make_normal_panel(title, normal, ground_truth.cameras, valid), maps["normal"], error, maps["point"]]
    return make_panel_gallery(panels, 4, GALLERY_SIDE)


def _make_normal_panel(title: str, normal: Tensor, camera: Cameras, valid: Tensor) -> Panel:
    """Return a normal map in the camera's frame: red is right, green is up and blue faces the camera."""
    rotation = camera.cam_to_world[0, 0, :3, :3].to(normal) * normal.new_tensor([1, -1, -1])
    return make_color_panel(title, torch.einsum("ji,jhw->ihw", rotation, normal) / 2 + 0.5, valid)
