"""Axis-aligned slices of volumes, oriented relative to the first camera."""

import math
from collections.abc import Callable, Mapping
from itertools import permutations
from typing import NamedTuple

import torch
from markupsafe import Markup
from torch import Tensor
from torch.nn.functional import interpolate, softplus

from ...geometry import Cameras, Grid
from ...reference.harmonics import SH_DC_CONSTANT
from ...scene import SceneState
from ...scene.sparse import SparseVolume
from ..surfaces import compute_cell_keys, unproject_depth
from . import page
from .panels import ColorScale, Panel, encode_png, make_color_panel, make_legend, make_scalar_panel

MAX_SLICES = 32
SLICE_SIDE = 256
MAX_PERCENTILE_SAMPLES = 2**22
RIGHT, DOWN, FORWARD = range(3)
# For each direction: the camera axis normal to the slices, then the signed axes of the image's rows and columns.
SLICE_DIRECTIONS = {
    "From above": (DOWN, (FORWARD, -1), (RIGHT, 1)),
    "From the front": (FORWARD, (DOWN, 1), (RIGHT, 1)),
    "From the side": (RIGHT, (DOWN, 1), (FORWARD, 1)),
}


class LazyVolume(NamedTuple):
    """A volume that computes only the slices that are selected."""

    shape: torch.Size  # [C,D,H,W]
    select: Callable[[int, int], Tensor]  # as `Tensor.select`


class VolumeLayer(NamedTuple):
    volume: Tensor | LazyVolume  # [C,D,H,W] over the box, at any resolution
    scale: ColorScale | None  # None for colours


class VolumeSlicer:
    """Slices one scene's box along the world axes that are nearest to the first camera's axes."""

    def __init__(self, grid: Grid, cameras: Cameras, direction: str = "From above") -> None:
        rotation = cameras.cam_to_world[0, 0, :3, :3].cpu()
        world_axes = max(permutations(range(3)), key=lambda axes: float(rotation[axes, range(3)].abs().sum()))
        normal_axis, *image_axes = SLICE_DIRECTIONS[direction]
        order = [(normal_axis, 1), *image_axes]
        self.axes = [world_axes[axis] for axis, _ in order]
        self.flipped = [bool(rotation[world_axes[axis], axis] * sign < 0) for axis, sign in order]
        self.bounds = grid.bounds[0].double().cpu()
        self.cell_count = grid.shape[2 - self.axes[0]]

    def get_positions(self, count: int) -> list[float]:
        """Return up to `count` evenly spaced cell centres, as fractions of the box's extent."""
        count = min(count, self.cell_count)
        return [(int((i + 0.5) * self.cell_count / count) + 0.5) / self.cell_count for i in range(count)]

    def format_label(self, position: float) -> str:
        low, high = self.bounds[:, self.axes[0]].tolist()
        value = low + (high - low) * (1 - position if self.flipped[0] else position)
        decimals = max(1 - int(torch.tensor((high - low) / self.cell_count).log10().floor()), 0)
        return f"{'xyz'[self.axes[0]]} = {value:.{decimals}f}"

    def make_panel(self, title: str, layer: VolumeLayer, position: float) -> Panel:
        plane = self._extract_slice(layer.volume, position)
        edges = (self.bounds[1] - self.bounds[0])[self.axes[1:]]
        size = (edges / (edges / torch.tensor(plane.shape[1:])).min()).round().long().tolist()  # square pixels
        plane = interpolate(plane[None].float(), size, mode="nearest-exact")[0]
        return (
            make_color_panel(title, plane) if layer.scale is None else make_scalar_panel(title, plane[0], layer.scale)
        )

    def _extract_slice(self, volume: Tensor | LazyVolume, position: float) -> Tensor:
        dim = 3 - self.axes[0]
        plane = volume.select(dim, int(volume.shape[dim] * (1 - position if self.flipped[0] else position)))
        plane = plane.mT if self.axes[1] < self.axes[2] else plane
        return plane.flip([axis for axis in (1, 2) if self.flipped[axis]])


def make_support_layer(state: SceneState) -> VolumeLayer:
    """Return the support on a scale that ends near its 99.9th percentile, since its range depends on the evidence."""
    values = state.support[0].flatten()
    values = values[:: math.ceil(len(values) / MAX_PERCENTILE_SAMPLES) | 1]
    high = float(values.topk(max(len(values) // 1000, 1)).values[-1])
    return VolumeLayer(state.support[0], ColorScale("viridis", 0, min(float(f"{high:.1g}"), 1) or 1))


def make_state_layers(state: SceneState) -> dict[str, VolumeLayer]:
    """Return the support, opacity and colour. They allocate memory for one slice at a time."""
    logits, color = state.density_logits[0], state.stored_color
    cell_scale = float(torch.as_tensor(state.density_scale).flatten()[0]) * float(state.grid.delta[0])

    def select_opacity(dim: int, index: int) -> Tensor:
        return -torch.expm1(-softplus(logits.select(dim, index).float()) * cell_scale)

    def select_color(dim: int, index: int) -> Tensor:
        if isinstance(color, SparseVolume):
            plane = color.values[color.index[:1].select(dim, index)[0]].movedim(-1, 0)
        else:
            plane = color[0].select(dim, index)
        plane = plane if state.sh_degree is None else (SH_DC_CONSTANT * plane[:3].float()).sigmoid()
        opacity = select_opacity(dim, int((index + 0.5) * logits.shape[dim] / color.shape[1 + dim]))
        return plane * interpolate(opacity[None], plane.shape[1:], mode="nearest-exact")[0]

    return {
        "Support": make_support_layer(state),
        "Cell opacity": VolumeLayer(LazyVolume(logits.shape, select_opacity), ColorScale("gray", 0, 1)),
        "Colour": VolumeLayer(LazyVolume(color.shape[1:], select_color), None),
    }


def make_ground_truth_layer(grid: Grid, cameras: Cameras, depth: Tensor) -> VolumeLayer:
    """Return a volume that is 1 in the cells that contain a surface point of the `depth` maps."""
    volume = depth.new_zeros(1, *grid.shape, dtype=torch.bool)
    for view in range(cameras.views):
        points = unproject_depth(cameras[:, view], depth[0, view, 0])[None]
        volume.view(-1)[compute_cell_keys(grid.to_grid(points)[grid.contains(points)], grid)] = True
    return VolumeLayer(volume, ColorScale("viridis", 0, 1))


def make_slice_rows(layers: Mapping[str, VolumeLayer], grid: Grid, cameras: Cameras) -> list[list[Panel]]:
    """Return a row of five horizontal slices for each layer, for a contact sheet."""
    slicer = VolumeSlicer(grid, cameras)
    return [
        [
            slicer.make_panel(f"{name}, {slicer.format_label(position)}", layer, position)
            for position in slicer.get_positions(5)
        ]
        for name, layer in layers.items()
    ]


def make_slice_browser(layers: Mapping[str, VolumeLayer], grid: Grid, cameras: Cameras) -> Markup:
    """Return a tab for each direction, with one slider that selects the slice of all layers."""
    sliders = {}
    for direction in SLICE_DIRECTIONS:
        slicer = VolumeSlicer(grid, cameras, direction)
        positions = slicer.get_positions(MAX_SLICES)
        tracks = []
        for name, layer in layers.items():
            frames = [encode_png(slicer.make_panel(name, layer, position).image, SLICE_SIDE) for position in positions]
            tracks.append(page.SliderTrack(name, frames, make_legend(layer.scale)))
        sliders[direction] = page.make_slider(
            "Slice", list(map(slicer.format_label, positions)), tracks, len(positions) // 2
        )
    return page.make_tabs(sliders)
