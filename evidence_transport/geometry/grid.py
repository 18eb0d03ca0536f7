"""The voxel grid and its coordinate transforms.

In grid coordinates, cell centres are at integers and (x, y, z) run along (W, H, D).
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .validation import as_geometry_tensor, can_read_values, check_float, check_positive_sizes, check_shape

MAX_CELLS = 2**28  # per scene; the kernels index the cells of one scene with 32 bits

GridShape = tuple[int, int, int]


def get_grid_extent(shape: GridShape, like: Tensor) -> Tensor:
    """Return (W, H, D) as a tensor, built on the device so that a CUDA graph can capture it."""
    return torch.stack([like.new_full((), n) for n in reversed(shape)])


def compute_cell_size(bounds: Tensor, shape: GridShape) -> Tensor:
    """Return the cell edge lengths [...,3] of the boxes `bounds` [...,2,3]."""
    return (bounds[..., 1, :] - bounds[..., 0, :]) / get_grid_extent(shape, bounds)


def read_diagonal(bounds: Tensor) -> float:
    """Return the longest diagonal of the boxes `bounds` [B,2,3], read on the host."""
    return max([math.dist(low, high) for low, high in bounds.tolist()], default=0.0)


def compute_cell_aspect(bounds: Tensor, shape: GridShape) -> Tensor:
    """Return the cell edge lengths [...,3] divided by the smallest of the three."""
    cell = compute_cell_size(bounds, shape)
    return cell / cell.amin(-1, keepdim=True)


def make_cell_coordinates(shape: GridShape, like: Tensor) -> Tensor:
    """Return the grid coordinates of every cell centre, [D,H,W,3]."""
    z, y, x = torch.meshgrid(*(torch.arange(n, dtype=like.dtype, device=like.device) for n in shape), indexing="ij")
    return torch.stack([x, y, z]).movedim(0, -1)


def make_flat_cell_coordinates(shape: GridShape, like: Tensor) -> Tensor:
    """Return the grid coordinates of every cell centre, [D*H*W,3]."""
    return make_cell_coordinates(shape, like).flatten(0, 2)


def world_to_grid(points: Tensor, bounds: Tensor, shape: GridShape) -> Tensor:
    """Convert world `points` [...,3] to grid coordinates; `bounds` [...,2,3] broadcasts."""
    return (points - bounds[..., 0, :]) / compute_cell_size(bounds, shape) - 0.5


def is_inside_grid(coordinates: Tensor, shape: GridShape) -> Tensor:
    """Return whether the grid `coordinates` [...,3] lie in the closed box."""
    return _is_between(coordinates, coordinates.new_full((3,), -0.5), get_grid_extent(shape, coordinates) - 0.5)


def locate_points(
    points: Tensor, bounds: Tensor | None, shape: GridShape, nearest: bool = False, align_corners: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the grid coordinates of `points` [B,N,3], and a mask of the points inside the box.

    If `bounds` is None, `points` are already grid coordinates. With `nearest`, they are rounded to the containing cell.
    With `align_corners`, the outermost values lie on the faces of the box instead of half a cell inside.
    """
    margin = 0.0 if align_corners else 0.5
    if bounds is None:
        in_box = _is_between(points, points.new_full((3,), -margin), get_grid_extent(shape, points) - (1 - margin))
        return (points + 0.5).floor() if nearest else points, in_box
    box = bounds[:, None].to(torch.promote_types(bounds.dtype, points.dtype))
    low, high = box.unbind(-2)
    cells = (points - low) / ((high - low) / (get_grid_extent(shape, box) - int(align_corners)))
    return (cells + (0.5 - margin)).floor() if nearest else cells - margin, _is_between(points, low, high)


def compute_trilinear_corners(
    coordinates: Tensor, shape: GridShape, nearest: bool = False
) -> list[tuple[Tensor, Tensor]]:
    """Return the flat index and the trilinear weight of each of the eight cells around `coordinates` [...,3].

    The coordinates are clamped to the outermost centres, which is equivalent to dropping the cells outside the grid and
    renormalizing the weights. With `nearest` they are integers, so only the first cell, of weight 1, is returned.
    """
    corners: list[tuple[Any, Any]] = [(0, 1)]
    for coordinate, size in zip(reversed(coordinates.unbind(-1)), shape, strict=True):
        clamped = torch.where(coordinate >= 0, coordinate, 0)  # the gradient of `clamp` at 0 depends on the version
        clamped = torch.where(coordinate < size - 1, clamped, size - 1)  # also maps NaN
        low = clamped.detach().long()
        sides = [(low, 1 - (clamped - low))] + ([] if nearest else [((low + 1).clamp(max=size - 1), clamped - low)])
        corners = [
            (cell * size + index, weight * axis_weight) for cell, weight in corners for index, axis_weight in sides
        ]
    return corners


def _is_between(points: Tensor, low: Tensor, high: Tensor) -> Tensor:
    x, y, z = ((points[..., i] >= low[..., i]) & (points[..., i] <= high[..., i]) for i in range(3))
    return x & y & z


class Grid:
    """An axis-aligned box for each of B scenes, divided into D x H x W cells with values at their centres.

    Args:
        bounds: [B,2,3], the minimum and maximum corners as (x, y, z) in world units. Use FP64 far from the origin.
        shape: (D, H, W); W runs along x, H along y and D along z.
        validate: whether to check the values once, which synchronizes with the GPU.

    Raises:
        TypeError: if `shape` is not three integers.
        ValueError: if `bounds` has an invalid shape, a size is below 1, or there are more than 2**28 cells; with
            `validate`, also if `bounds` is not finite or a box is empty.

    Examples:
        >>> et.Grid([[[0, 0, 0], [4, 2, 1]]], (1, 1, 2)).cell
        tensor([[2., 2., 1.]])
    """

    def __init__(self, bounds: Tensor, shape: Sequence[int], *, validate: bool = True) -> None:
        self.bounds = as_geometry_tensor(bounds)
        check_shape("bounds", self.bounds, "B", 2, 3)
        depth, height, width = check_positive_sizes("shape", shape, "DHW")
        self.shape = (depth, height, width)
        if math.prod(self.shape) > MAX_CELLS:
            raise ValueError(f"shape={self.shape} exceeds the limit of {MAX_CELLS:,} cells")
        # Sets the reference renderer's static shapes when the host cannot read `bounds`; it is then checked on device.
        self.initial_diagonal: float | None = None
        if validate and can_read_values(self.bounds):
            values = self.bounds.detach().cpu()
            if not values.isfinite().all():
                raise ValueError("bounds are not finite")
            if not (values[:, 1] > values[:, 0]).all():
                raise ValueError(f"bounds must have max > min on every axis, not {values.tolist()}")
            self.initial_diagonal = read_diagonal(values)

    @property
    def batch(self) -> int:
        """The number of scenes, B."""
        return self.bounds.shape[0]

    @property
    def cell(self) -> Tensor:
        """The cell edge lengths along (x, y, z) in world units, [B,3]."""
        return compute_cell_size(self.bounds, self.shape)

    @property
    def delta(self) -> Tensor:
        """The smallest cell edge length in world units, [B]."""
        return self.cell.amin(-1)

    @property
    def diagonal(self) -> float:
        """The length of the longest box diagonal. Reading it synchronizes with the GPU."""
        return read_diagonal(self.bounds)

    def to(self, *args: Any, **kwargs: Any) -> "Grid":
        """Move the grid to another device, or convert it to FP32 or FP64.

        Args:
            *args: as for `Tensor.to`.
            **kwargs: as for `Tensor.to`.

        Returns:
            The converted grid.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [4, 2, 1]]], (1, 1, 2))
            >>> grid.to(torch.float64).bounds.dtype
            torch.float64
        """
        return self._replace_geometry(self.bounds.to(*args, **kwargs), self.shape)

    def resized(self, shape: Sequence[int]) -> "Grid":
        """Change the resolution.

        Args:
            shape: the new (D, H, W).

        Returns:
            A grid with the same bounds.

        Raises:
            ValueError: if a size is below 1, or there are more than 2**28 cells.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [4, 2, 1]]], (1, 1, 2))
            >>> grid.resized((1, 2, 4)).cell
            tensor([[1., 1., 1.]])
        """
        return self._replace_geometry(self.bounds, shape)

    def __repr__(self) -> str:
        return f"Grid(batch={self.batch}, shape={self.shape}, device={self.bounds.device})"

    def centers(self) -> Tensor:
        """Compute the cell centres.

        Returns:
            [B,D,H,W,3], in world coordinates.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [4, 2, 1]]], (1, 1, 2))
            >>> grid.centers()[0, 0, 0].tolist()
            [[1.0, 1.0, 0.5], [3.0, 1.0, 0.5]]
        """
        indices = make_cell_coordinates(self.shape, self.bounds).contiguous()
        return self.to_world(indices.expand(self.batch, -1, -1, -1, -1))

    def to_world(self, coordinates: Tensor) -> Tensor:
        """Convert grid coordinates to world coordinates.

        Args:
            coordinates: [B,...,3], as (x, y, z) with cell centres at integers.

        Returns:
            The world points, [B,...,3].

        Raises:
            ValueError: if `coordinates` has an invalid shape.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [4, 2, 1]]], (1, 1, 2))
            >>> grid.to_world(torch.zeros(1, 3)).tolist()
            [[1.0, 1.0, 0.5]]
        """
        bounds = self._broadcast_bounds(coordinates)
        return bounds[..., 0, :] + (coordinates + 0.5) * compute_cell_size(bounds, self.shape)

    def to_grid(self, points: Tensor) -> Tensor:
        """Convert world coordinates to grid coordinates.

        Args:
            points: [B,...,3], in world coordinates.

        Returns:
            [B,...,3], as (x, y, z) with cell centres at integers.

        Raises:
            ValueError: if `points` has an invalid shape.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [4, 2, 1]]], (1, 1, 2))
            >>> grid.to_grid(torch.tensor([[3.0, 1.0, 0.5]]))
            tensor([[1., 0., 0.]])
        """
        return world_to_grid(points, self._broadcast_bounds(points), self.shape)

    def contains(self, points: Tensor) -> Tensor:
        """Test whether points lie in the box, including its faces.

        Args:
            points: [B,...,3], in world coordinates.

        Returns:
            A bool mask, [B,...].

        Raises:
            ValueError: if `points` has an invalid shape.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [4, 2, 1]]], (1, 1, 2))
            >>> grid.contains(torch.tensor([[[4.0, 2.0, 1.0], [5.0, 0.0, 0.0]]]))
            tensor([[ True, False]])
        """
        low, high = self._broadcast_bounds(points).unbind(-2)
        return ((points >= low) & (points <= high)).all(-1)

    def _replace_geometry(self, bounds: Tensor, shape: Sequence[int]) -> "Grid":
        grid = Grid(bounds, shape, validate=False)
        grid.initial_diagonal = self.initial_diagonal
        return grid

    def _broadcast_bounds(self, points: Tensor) -> Tensor:
        check_float("points", points, "...", 3)
        if points.ndim < 2 or len(points) != self.batch:
            raise ValueError(f"points must have shape [{self.batch},...,3], not {list(points.shape)}")
        return self.bounds.reshape(self.batch, *[1] * (points.ndim - 2), 2, 3)
