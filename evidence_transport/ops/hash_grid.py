"""The multiresolution hash encoding of Instant-NGP."""

import torch
from torch import Tensor

from ..geometry.hash_grid import HashGridLevels
from ..geometry.validation import check_float, check_same_device
from .backend import select_backend
from .validation import check_count, check_type

FEATURE_COUNTS = (1, 2, 4, 8)
INTERPOLATIONS = ("linear", "smoothstep", "nearest")


def encode_hash_grid(
    points: Tensor,
    table: Tensor,
    levels: HashGridLevels,
    *,
    interpolation: str = "linear",
    active_levels: int | None = None,
    dtype: torch.dtype | None = None,
    backend: str = "auto",
) -> Tensor:
    """Interpolate a multiresolution hash grid at points. Twice differentiable in `points` and `table`.

    Args:
        points: [...,D], expected in [0,1]. They are not clamped: indices wrap, so no point reads outside `table`. The
            backward pass is fastest when consecutive points are close together, as the samples of a ray are.
        table: [levels.entry_count,F], with F = 1, 2, 4 or 8 features on each level.
        levels: the L levels, and their layout in `table`.
        interpolation: "linear"; "smoothstep", whose first derivative is continuous; or "nearest".
        active_levels: levels from this index on give 0, for coarse-to-fine training. None uses all levels.
        dtype: of the result. None is autocast's dtype where autocast applies, and otherwise that of `table`.
        backend: "auto", "reference" or "triton".

    Returns:
        [...,L*F], with feature f of level l in column l*F + f.

    Raises:
        TypeError: if `levels` is not a `HashGridLevels`, or a tensor or `dtype` is not floating point.
        ValueError: if a shape does not match `levels`, the devices differ, or an option is out of range.

    Examples:
        >>> levels = et.HashGridLevels(dimensions=2, level_count=1, base_resolution=4)
        >>> et.encode_hash_grid(torch.tensor([[0.25, 0.5]]), torch.arange(16.0)[:, None], levels)
        tensor([[9.2500]])
    """
    check_type("levels", levels, HashGridLevels)
    check_float("points", points, "...", levels.dimensions)
    check_float("table", table, levels.entry_count, "F")
    check_hash_grid_options(table.shape[1], interpolation)
    check_same_device(table=table, points=points)
    if active_levels is None:
        active_levels = levels.level_count
    active_levels = min(check_count("active_levels", active_levels, 0), levels.level_count)
    if dtype is None:
        device_type = table.device.type
        uses_autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
        dtype = torch.get_autocast_dtype(device_type) if uses_autocast and table.dtype != torch.float64 else table.dtype
    elif not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
        raise TypeError(f"dtype must be a floating-point torch.dtype, not {dtype!r}")
    encode = select_backend(backend, table, points).hash_grid.encode_hash_grid
    if points.ndim == 2:  # a view would add an autograd node, and its host time
        return encode(points, table, levels, interpolation, active_levels, dtype)
    features = encode(points.reshape(-1, levels.dimensions), table, levels, interpolation, active_levels, dtype)
    return features.view(*points.shape[:-1], features.shape[1])


def check_hash_grid_options(feature_count: int, interpolation: str) -> None:
    """Raise ValueError unless both backends support `feature_count` and `interpolation`."""
    if feature_count not in FEATURE_COUNTS:
        raise ValueError(f"table must have 1, 2, 4 or 8 features per level, not {feature_count}")
    if interpolation not in INTERPOLATIONS:
        raise ValueError(f"interpolation must be one of {', '.join(INTERPOLATIONS)}, not {interpolation!r}")
