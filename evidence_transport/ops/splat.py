"""Trilinear scatter into a voxel grid."""

from torch import Tensor

from ..geometry import Grid
from ..geometry.validation import check_float, check_same_device
from .backend import select_backend
from .validation import check_points


def splat(
    points: Tensor,
    values: Tensor,
    grid: Grid,
    *,
    valid: Tensor | None = None,
    coordinates: str = "world",
    mode: str = "trilinear",
    align_corners: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Add each point's values to its eight neighboring cells. Differentiable in `values` and `points`.

    Mass is conserved up to the faces of the box. Points that are outside it or not finite add nothing.

    Args:
        points: [B,N,3], as (x, y, z).
        values: [B,N,C].
        grid: the voxel grid, of shape (D,H,W).
        valid: bool [B,N]. Invalid points add nothing.
        coordinates: "world", or "grid" for coordinates in which cell centers are integers.
        mode: "trilinear", or "nearest" for the cell that contains the point, as in the pooling of Lift-Splat-Shoot.
        align_corners: as in `grid_sample`. False locates the values at cell centers, as everywhere in this package.
            True locates the outermost values on the faces of the box, as DVGO and TensoRF do.
        backend: "auto", "reference" or "triton".

    Returns:
        [B,C,D,H,W], in the dtype of `values`.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, an option is unknown, or `grid.bounds` requires a gradient.

    Examples:
        >>> grid = et.Grid([[[0, 0, 0], [2, 2, 2]]], (2, 2, 2))
        >>> et.splat(torch.ones(1, 1, 3), torch.full((1, 1, 1), 8.0), grid).flatten()
        tensor([1., 1., 1., 1., 1., 1., 1., 1.])
    """
    bounds, nearest = check_points("splat", points, grid, valid, coordinates, mode)
    check_float("values", values, grid.batch, points.shape[1], "C")
    check_same_device(values=values, points=points, valid=valid, grid=grid.bounds)
    return select_backend(backend, values).splat.splat(
        points, values, valid, bounds, grid.shape, nearest, bool(align_corners)
    )
