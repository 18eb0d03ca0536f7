"""Trilinear gather from a voxel grid."""

from torch import Tensor

from ..geometry import Grid
from ..geometry.validation import check_float, check_same_device
from .backend import select_backend
from .validation import MAX_CHANNELS, check_points


def sample_grid(
    volume: Tensor,
    points: Tensor,
    grid: Grid,
    *,
    valid: Tensor | None = None,
    coordinates: str = "world",
    mode: str = "trilinear",
    align_corners: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Interpolate a volume at points: the adjoint of `splat`. Twice differentiable in `volume` and `points`.

    Between the outermost cell centers and the faces the value is constant, and outside the box it is 0. Cells of
    weight 0 do not contribute, so `volume` may hold infinities.

    Args:
        volume: [B,C,D,H,W]. The memory format `torch.channels_last_3d` is fastest.
        points: [B,N,3], as (x, y, z).
        grid: the voxel grid, of shape (D,H,W).
        valid: bool [B,N]. Invalid points give 0.
        coordinates: "world", or "grid" for coordinates in which cell centers are integers.
        mode: "trilinear", or "nearest" for the cell that contains the point.
        align_corners: as in `grid_sample`. False locates the values at cell centers, as everywhere in this package.
            True locates the outermost values on the faces of the box, as DVGO and TensoRF do.
        backend: "auto", "reference" or "triton".

    Returns:
        [B,N,C], in the dtype of `volume`.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, C is not 1 to 1,024, an option is unknown, or
            `grid.bounds` requires a gradient.

    Examples:
        >>> grid = et.Grid([[[0, 0, 0], [2, 1, 1]]], (1, 1, 2))
        >>> et.sample_grid(torch.tensor([2.0, 6.0]).view(1, 1, 1, 1, 2), torch.tensor([[[0.75, 0.5, 0.5]]]), grid)
        tensor([[[3.]]])
    """
    bounds, nearest = check_points("sample_grid", points, grid, valid, coordinates, mode)
    check_float("volume", volume, grid.batch, "C", *grid.shape)
    if not 1 <= volume.shape[1] <= MAX_CHANNELS:
        raise ValueError(f"volume must have 1 to {MAX_CHANNELS} channels, not {volume.shape[1]}")
    check_same_device(volume=volume, points=points, valid=valid, grid=grid.bounds)
    implementation = select_backend(backend, volume).sample_grid.sample_grid
    return implementation(volume, points, valid, bounds, nearest, bool(align_corners))
