"""Image sizes within a pixel budget, and grids of near-cubic cells over a box."""

import math

from torch import Tensor

from .grid import Grid

MIN_IMAGE_SIDE = 4  # pixels


def fit_pixel_budget(size: tuple[int, int], pixels: float, *, round_to_nearest: bool = False) -> tuple[int, int]:
    """Scale `size` (h, w) down to at most `pixels` pixels, preserving its aspect ratio.

    By default the sides are rounded down, but not below `MIN_IMAGE_SIDE`, and are never enlarged. With
    `round_to_nearest` the result may slightly exceed the budget, and every side is at least `MIN_IMAGE_SIDE`.
    """
    scale = min(math.sqrt(pixels / math.prod(size)), 1)
    if round_to_nearest:
        height, width = (max(round(side * scale), MIN_IMAGE_SIDE) for side in size)
    else:
        height, width = (max(int(side * scale), min(side, MIN_IMAGE_SIDE)) for side in size)
    return height, width


def get_box_edges(box: Tensor) -> Tensor:
    """Return the edge lengths [3] of `box` [1,2,3], in the (D, H, W) order of a grid's shape."""
    return (box[0, 1] - box[0, 0]).flip(0)


def make_near_cubic_grid(
    box: Tensor,
    resolution: int | None = None,
    *,
    cell_size: float | None = None,
    scale: float = 1.0,
    min_cells: int = 1,
) -> Grid:
    """Divide exactly `box` into cells that are as close to cubes as integer cell counts allow.

    Args:
        box: [1,2,3], the lower and upper corners.
        resolution: the number of cells along the longest edge.
        cell_size: the cell edge in world units, as an alternative to `resolution`.
        scale: multiplies the cell counts before they are rounded.
        min_cells: the minimum number of cells along each axis.
    """
    edges = get_box_edges(box)
    if resolution is not None and cell_size is None:
        counts = edges / edges.max() * (resolution * scale)
    elif cell_size is not None and resolution is None:
        counts = edges.cpu().double() * scale / cell_size
    else:
        raise ValueError(f"exactly one of resolution={resolution} and cell_size={cell_size} must be given")
    return Grid(box, counts.round().clamp(min=min_cells).long().tolist())
