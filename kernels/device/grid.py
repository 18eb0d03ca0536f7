"""Voxel-grid indexing and trilinear interpolation for kernels. `g` denotes grid coordinates (x, y, z)."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .math import cast3_fp32, divide3, load3, subtract3
from .memory import Accumulator, atomic_add, atomic_add4, fma4, load4, scale4, zeros4


class GridShape(NamedTuple):
    depth: Any
    height: Any
    width: Any


class Box(NamedTuple):
    low: Any
    high: Any
    cell: Any  # the edge lengths of a cell


class Neighbourhood(NamedTuple):
    """The eight cells around a point."""

    base_index: Any  # the flat index of the lowest corner
    index_strides: Any  # to the upper cell along each axis; 0 at the grid's last cell
    fractions: Any  # the weight of the upper cell along each axis


@triton.jit
def get_linear_indices(count: tensor, LANES: constexpr) -> tl.tuple:
    """Return this program's batch index, its lanes' indices, and the mask of indices below `count`."""
    tile_count = (count + LANES - 1) // LANES
    index = tl.program_id(0) % tile_count * LANES + tl.arange(0, LANES)
    return (tl.program_id(0) // tile_count).to(tl.int64), index, index < count


@triton.jit
def get_tile_indices(shape: GridShape, TILE: constexpr) -> tl.tuple:
    """Return this program's batch index, its lanes' (x, y, z) in a tile of `shape`, and the in-bounds mask."""
    lane, program = tl.arange(0, TILE[0] * TILE[1] * TILE[2]), tl.program_id(0)
    position, exists = (), lane >= 0
    for axis in tl.static_range(2, -1, -1):
        tile_count = (shape[axis] + TILE[axis] - 1) // TILE[axis]
        index = program % tile_count * TILE[axis] + lane % TILE[axis]
        position, exists = position + (index,), exists & (index < shape[axis])
        lane, program = lane // TILE[axis], program // tile_count
    return program.to(tl.int64), position, exists


@triton.jit
def get_grid_extent(shape: GridShape) -> tl.tuple:
    """Return the number of cells along x, y and z."""
    return shape.width, shape.height, shape.depth


@triton.jit
def count_cells(shape: GridShape) -> tensor:
    return shape.depth * shape.height * shape.width


@triton.jit
def flatten_index(position: tl.tuple, shape: GridShape) -> tensor:
    x, y, z = position
    return (z * shape.height + y) * shape.width + x


@triton.jit
def load_box(bounds: tensor, scene: tensor, shape: GridShape) -> Box:
    """Load the bounding box of `scene`, in the dtype of `bounds`."""
    low, high = load3(bounds + scene * 6, 1), load3(bounds + scene * 6 + 3, 1)
    return Box(low, high, divide3(subtract3(high, low), get_grid_extent(shape)))


@triton.jit
def compute_cell_aspect(cell: tl.tuple) -> tl.tuple:
    """Return the edge lengths `cell` divided by their minimum."""
    x, y, z = cell
    min_edge = tl.minimum(tl.minimum(x, y), z)
    return x / min_edge, y / min_edge, z / min_edge


@triton.jit
def offset_to_grid(offset: tl.tuple, cell: tl.tuple) -> tl.tuple:
    """Convert a world-space `offset` from the box's lowest corner to grid coordinates."""
    return subtract3(divide3(offset, cell), (0.5, 0.5, 0.5))


@triton.jit
def rescale_coordinates(g: tl.tuple, shape: GridShape, target_shape: GridShape) -> tl.tuple:
    """Convert `g` from a grid of `shape` to a grid of `target_shape` over the same box."""
    x, y, z = divide3(get_grid_extent(target_shape), get_grid_extent(shape))
    return (g[0] + 0.5) * x - 0.5, (g[1] + 0.5) * y - 0.5, (g[2] + 0.5) * z - 0.5


@triton.jit
def is_between(point: tl.tuple, low: tl.tuple, high: tl.tuple) -> tensor:
    is_above_low = (point[0] >= low[0]) & (point[1] >= low[1]) & (point[2] >= low[2])
    return is_above_low & (point[0] <= high[0]) & (point[1] <= high[1]) & (point[2] <= high[2])


@triton.jit
def is_inside_grid(g: tl.tuple, shape: GridShape) -> tensor:
    return is_between(g, (-0.5, -0.5, -0.5), subtract3(get_grid_extent(shape), (0.5, 0.5, 0.5)))


@triton.jit
def clamp_to_centers(coordinate: tensor, size: tensor) -> tensor:
    """Clamp `coordinate` to [0, size - 1]. NaN becomes 0."""
    return tl.where(coordinate > 0, tl.minimum(coordinate, size - 1.0), 0.0)


@triton.jit
def _split_coordinate(coordinate: tensor, size: tensor) -> tl.tuple:
    coordinate = clamp_to_centers(coordinate, size)
    low = coordinate.to(tl.int32)
    return low, (low < size - 1).to(tl.int32), coordinate - low


@triton.jit
def find_neighbourhood(g: tl.tuple, shape: GridShape) -> Neighbourhood:
    """Return the eight cells around `g`, clamped to the grid."""
    x, dx, fx = _split_coordinate(g[0], shape.width)
    y, dy, fy = _split_coordinate(g[1], shape.height)
    z, dz, fz = _split_coordinate(g[2], shape.depth)
    index_strides = dx, dy * shape.width, dz * (shape.height * shape.width)
    return Neighbourhood(flatten_index((x, y, z), shape), index_strides, (fx, fy, fz))


@triton.jit
def get_corner(neighbourhood: Neighbourhood, corner: tensor) -> tl.tuple:
    """Return the flat index of `corner` (0 to 7; bit 0 is x) and its interpolation weight along each axis."""
    index, weights = neighbourhood.base_index, ()
    for axis in tl.static_range(3):
        upper = (corner >> axis) & 1
        index += upper * neighbourhood.index_strides[axis]
        weights += (tl.where(upper == 1, neighbourhood.fractions[axis], 1 - neighbourhood.fractions[axis]),)
    return index, weights


@triton.jit
def get_corner_signs(corner: tensor) -> tl.tuple:
    """Return the derivative, 1 or -1, of the weight of `corner` along each axis."""
    return (corner & 1) * 2 - 1, (corner & 2) - 1, (corner & 4) // 2 - 1


@triton.jit
def compute_corner_gradient(weights: tl.tuple, corner: tensor) -> tl.tuple:
    """Return the gradient of the trilinear weight of `corner` with respect to the grid coordinates."""
    sx, sy, sz = get_corner_signs(corner)
    return weights[1] * weights[2] * sx, weights[0] * weights[2] * sy, weights[0] * weights[1] * sz


@triton.jit
def is_unclamped(g: tl.tuple, shape: GridShape) -> tl.tuple:
    """Return, for each axis, whether `g` is in the range where the interpolated value depends on it."""
    x, y, z = g
    return (x >= 0) & (x < shape.width - 1), (y >= 0) & (y < shape.height - 1), (z >= 0) & (z < shape.depth - 1)


@triton.jit
def interpolate_texels(texels: tensor, neighbourhood: Neighbourhood, mask: tensor) -> tl.tuple:
    total = zeros4(mask)
    for corner in range(8):
        index, weights = get_corner(neighbourhood, corner)
        total = fma4(total, load4(texels, index, mask), weights[0] * weights[1] * weights[2])
    return total


@triton.jit
def interpolate_scalars(values: tensor, neighbourhood: Neighbourhood, mask: tensor) -> tensor:
    """Like `interpolate_texels`, for a single-channel volume of any dtype."""
    total = tl.full(mask.shape, 0.0, tl.float32)
    for corner in range(8):
        index, weights = get_corner(neighbourhood, corner)
        total += tl.load(values + index, mask=mask, other=0.0).to(tl.float32) * (weights[0] * weights[1] * weights[2])
    return total


@triton.jit
def add_to_corner(
    sums: Accumulator,
    base_index: tensor,
    stride: tensor,
    neighbourhood: Neighbourhood,
    corner: tensor,
    texel: tl.tuple,
    mask: tensor,
) -> None:
    """Add `texel` times its trilinear weight to `corner`. Cell i is at texel `base_index + i * stride`."""
    index, weights = get_corner(neighbourhood, corner)
    weight = weights[0] * weights[1] * weights[2]
    atomic_add4(sums, base_index + index.to(tl.int64) * stride, scale4(texel, weight), mask & (weight > 0))


@triton.jit
def scatter_add_texels(
    sums: Accumulator, base_index: tensor, neighbourhood: Neighbourhood, texel: tl.tuple, mask: tensor
) -> None:
    """Add `texel` to eight cells of the grid at texel `base_index`. This is the adjoint of `interpolate_texels`."""
    for corner in range(8):
        add_to_corner(sums, base_index, 1, neighbourhood, corner, texel, mask)


# In-place access to volumes with any number of channels. The channels are the last axis of a tile.
#
# If `tangent` u is given, a corner's weight w is replaced by its directional derivative u . grad w, which suffices for
# second derivatives. If `row_index` is given, the volume is a table [N,C], and `row_index` holds the row of each cell.


class VolumeLayout(NamedTuple):
    """A compile-time layout, so that rows of a multiple of four channels use 128-bit accesses."""

    channels: int
    width: int  # the tile width: `channels` rounded up to a power of two
    channels_last: bool  # whether the channels are the last axis in memory, or the first
    corners: int  # 8, or 1 for the nearest cell


class SamplePoints(NamedTuple):
    """Points in a batch of volumes."""

    scene: Any
    shape: GridShape
    neighbourhood: Neighbourhood
    mask: Any


@triton.jit
def _compute_cell_offsets(points: SamplePoints, index: tensor, LAYOUT: constexpr, row_index: tensor) -> tl.tuple:
    channel, cells = tl.arange(0, LAYOUT.width), count_cells(points.shape)
    if row_index is not None:
        row = tl.load(row_index + points.scene * cells + index, mask=points.mask, other=0)
        offset = tl.expand_dims(row.to(tl.int64) * LAYOUT.channels, -1) + channel
    elif LAYOUT.channels_last:
        offset = tl.expand_dims((points.scene * cells + index) * LAYOUT.channels, -1) + channel
    else:
        offset = tl.expand_dims(points.scene * cells * LAYOUT.channels + index, -1) + channel.to(tl.int64) * cells
    return offset, tl.expand_dims(points.mask, -1) & (channel < LAYOUT.channels)


@triton.jit
def _compute_corner_weight(weights: tl.tuple, corner: tensor, tangent: tl.tuple) -> tensor:
    if tangent is None:
        weight = weights[0] * weights[1] * weights[2]
    else:
        x, y, z = compute_corner_gradient(weights, corner)
        weight = x * tangent[0] + y * tangent[1] + z * tangent[2]
    return weight


@triton.jit
def _compute_weight_gradient(weights: tl.tuple, corner: tensor, tangent: tl.tuple) -> tl.tuple:
    """Return the gradient of `_compute_corner_weight` with respect to the grid coordinates."""
    if tangent is None:
        gradient = compute_corner_gradient(weights, corner)
    else:
        sx, sy, sz = get_corner_signs(corner)
        xy, yz, zx = weights[2] * (sx * sy), weights[0] * (sy * sz), weights[1] * (sz * sx)
        ux, uy, uz = tangent
        gradient = xy * uy + zx * uz, xy * ux + yz * uz, zx * ux + yz * uy
    return gradient


@triton.jit
def _make_zero_rows(points: SamplePoints, LAYOUT: constexpr) -> tensor:
    return tl.expand_dims(tl.full(points.mask.shape, 0.0, tl.float32), -1) + tl.full((LAYOUT.width,), 0.0, tl.float32)


@triton.jit
def _zero_non_finite(row: tensor) -> tensor:
    """Replace non-finite values with 0, so that they do not contribute to position derivatives."""
    return tl.where(tl.abs(row) < float("inf"), row, 0.0)


@triton.jit
def gather_trilinear(
    volume: tensor, points: SamplePoints, tangent: tl.tuple, LAYOUT: constexpr, row_index: tensor = None
) -> tensor:
    """Return the channels of `volume` interpolated at `points`, in FP32; 0 where `points.mask` is false."""
    total = _make_zero_rows(points, LAYOUT)
    for corner in range(LAYOUT.corners):
        index, weights = get_corner(points.neighbourhood, corner)
        offset, mask = _compute_cell_offsets(points, index, LAYOUT, row_index)
        weight = tl.expand_dims(_compute_corner_weight(weights, corner, tangent), -1)
        row = tl.load(volume + offset, mask=mask & (weight != 0), other=0.0).to(tl.float32)  # 0 * inf would be NaN
        total += (row if tangent is None else _zero_non_finite(row)) * weight
    return total


@triton.jit
def scatter_add_trilinear(
    sums: Accumulator,
    points: SamplePoints,
    rows: tensor,
    tangent: tl.tuple,
    LAYOUT: constexpr,
    row_index: tensor = None,
) -> None:
    """Add `rows` to the cells around `points`. This is the adjoint of `gather_trilinear`."""
    for corner in range(LAYOUT.corners):
        index, weights = get_corner(points.neighbourhood, corner)
        offset, mask = _compute_cell_offsets(points, index, LAYOUT, row_index)
        weight = tl.expand_dims(_compute_corner_weight(weights, corner, tangent), -1)
        atomic_add(sums, offset, rows * weight, mask & (weight != 0))


@triton.jit
def compute_position_gradient(
    volume: tensor, points: SamplePoints, rows: tensor, tangent: tl.tuple, LAYOUT: constexpr, row_index: tensor = None
) -> tl.tuple:
    """Return the gradient of `rows . gather_trilinear(...)` in grid coordinates, ignoring clamping at the faces."""
    x = _make_zero_rows(points, LAYOUT)
    y, z = x, x
    for corner in range(LAYOUT.corners):
        index, weights = get_corner(points.neighbourhood, corner)
        offset, mask = _compute_cell_offsets(points, index, LAYOUT, row_index)
        row = _zero_non_finite(tl.load(volume + offset, mask=mask, other=0.0).to(tl.float32))
        dx, dy, dz = _compute_weight_gradient(weights, corner, tangent)
        x, y, z = x + row * tl.expand_dims(dx, -1), y + row * tl.expand_dims(dy, -1), z + row * tl.expand_dims(dz, -1)
    return tl.sum(x * rows, -1), tl.sum(y * rows, -1), tl.sum(z * rows, -1)


# Conversion of point clouds to grid coordinates.


class PointCloud(NamedTuple):
    points: Any
    valid: Any
    bounds: Any  # None for points in grid coordinates
    per_scene: Any  # the number of points per scene
    margin: Any  # from the outermost values to the faces of the box, in cells: 0.5, or 0 with `align_corners`


@triton.jit
def _divide_exactly(numerator: tensor, denominator: tensor) -> tensor:
    """Divide with IEEE rounding. Approximate FP32 division could assign a point on a cell face to the wrong cell."""
    return (
        numerator / denominator
        if numerator.dtype == tl.float64
        else tl.div_rn(numerator, tl.cast(denominator, tl.float32))
    )


@triton.jit
def locate_points(
    cloud: PointCloud, point: tensor, scene: tensor, exists: tensor, shape: GridShape, NEAREST: constexpr
) -> tl.tuple:
    """Return the points' grid coordinates, their validity mask, and the cell edge lengths in the points' units.

    With `NEAREST`, the coordinates are those of the nearest cell.
    """
    y = ()
    for axis in tl.static_range(3):
        coordinate = tl.load(cloud.points + point * 3 + axis, mask=exists, other=0.0)
        y += (coordinate if coordinate.dtype == tl.float64 else coordinate.to(tl.float32),)
    if cloud.valid is not None:
        exists &= tl.load(cloud.valid + point, mask=exists, other=0) != 0
    margins = cloud.margin, cloud.margin, cloud.margin
    sizes = subtract3(get_grid_extent(shape), (1 - 2 * cloud.margin, 1 - 2 * cloud.margin, 1 - 2 * cloud.margin))
    if cloud.bounds is None:
        g, cell = y, (1.0, 1.0, 1.0)
        is_inside = is_between(y, (-cloud.margin, -cloud.margin, -cloud.margin), subtract3(sizes, margins))
        if NEAREST:
            g = tl.floor(y[0] + 0.5), tl.floor(y[1] + 0.5), tl.floor(y[2] + 0.5)
    else:
        low, high = load3(cloud.bounds + scene * 6, 1), load3(cloud.bounds + scene * 6 + 3, 1)
        cell = divide3(subtract3(high, low), sizes)
        g, is_inside = subtract3(divide3(subtract3(y, low), cell), margins), is_between(y, low, high)
        if NEAREST:
            g = ()
            for axis in tl.static_range(3):
                edge = _divide_exactly(high[axis] - low[axis], sizes[axis])
                g += (tl.floor(_divide_exactly(y[axis] - low[axis], edge) + (0.5 - cloud.margin)),)
    return cast3_fp32(g), exists & is_inside, cell
