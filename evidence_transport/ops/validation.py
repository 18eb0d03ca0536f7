"""Argument validation for the operators."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..arguments import EvidenceInputs
from ..geometry import Cameras, Grid
from ..geometry.validation import can_read_values, check_float, check_mask, check_same_device, check_shape, is_integer

MAX_PIXELS = 2**27  # per view; the kernels index one view's texels with 32 bits
MAX_CHANNELS = 1024  # per volume that is read in place; the kernels hold a cell's channels in registers
MAX_OFFSETS = 64  # the kernels hold a profile in registers
DEFAULT_OFFSETS = (-2.0, -1.0, 0.0, 1.0, 2.0)


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raise ValueError on a CPU unless `condition` is true. A GPU asserts it on the device, without synchronizing."""
    if not (condition.is_cpu and can_read_values(condition)):
        torch._assert_async(condition, message)
    elif not condition:
        raise ValueError(message)


def check_evidence_inputs(
    images: Tensor, cameras: Cameras, grid: Grid, masks: Tensor | None, validate: bool
) -> EvidenceInputs:
    """Check the arguments of an evidence function, and return them detached, as both backends take them."""
    check_images(images, cameras, masks, validate)
    check_geometry(cameras, grid)
    intrinsics, poses = detach_if_needed(cameras.intrinsics), detach_if_needed(cameras.cam_to_world)
    return EvidenceInputs(detach_if_needed(images), masks, intrinsics, poses, detach_if_needed(grid.bounds), grid.shape)


def check_images(images: Tensor, cameras: Cameras, masks: Tensor | None, validate: bool) -> None:
    """Require `images` [B,V,3,h,w] that match `cameras` and, with `validate`, lie in [0,1]."""
    check_type("cameras", cameras, Cameras)
    check_shape("images", images, "B", "V", "3", "h", "w")
    batch, views, channels, height, width = images.shape
    if width == 3 and height != 3:
        raise ValueError(f"images {list(images.shape)} look channels-last; pass images.permute(0, 1, 4, 2, 3)")
    if channels != 3:
        raise ValueError(f"images must have 3 channels, [B,V,3,h,w], not {list(images.shape)}")
    if (batch, views) != (cameras.batch, cameras.views):
        raise ValueError(f"images hold {batch} x {views} views but cameras hold {cameras.batch} x {cameras.views}")
    if (height, width) != cameras.image_size:
        raise ValueError(
            f"the image size is {(height, width)} but the cameras' image_size is {cameras.image_size}; "
            "if the images were resized, use cameras.resized((h, w))"
        )
    if views == 0 or min(height, width) < 4:
        raise ValueError(f"images need at least one view of 4 x 4 pixels, not {list(images.shape)}")
    if height * width > MAX_PIXELS:
        raise ValueError(f"images of {height} x {width} are over the limit of {MAX_PIXELS:,} pixels")
    if not images.is_floating_point() and images.dtype != torch.uint8:
        raise TypeError(f"images must be floating point or uint8, not {images.dtype}")
    check_mask("masks", masks, batch, views, height, width)
    check_same_device(images=images, cameras=cameras.cam_to_world, masks=masks)
    if validate and images.is_floating_point():
        check_unit_range("images", images, "; divide 0..255 values by 255, or pass uint8")


def check_unit_range(name: str, tensor: Tensor, hint: str = "") -> None:
    """Require values in [0,1], to 1e-3. This synchronizes, so it is skipped where values cannot be read."""
    if can_read_values(tensor) and tensor.numel():
        low, high = torch.stack(tensor.detach().aminmax()).tolist()
        if math.isnan(low) or math.isnan(high):
            raise ValueError(f"NaN found in {name}")
        if low < -1e-3 or high > 1 + 1e-3:
            raise ValueError(f"{name} must lie in [0, 1], but the range is [{low:g}, {high:g}]{hint}")


def check_geometry(cameras: Cameras, grid: Grid) -> None:
    """Require cameras and a grid for the same scenes, on one device."""
    check_type("cameras", cameras, Cameras)
    check_type("grid", grid, Grid)
    if cameras.batch != grid.batch:
        raise ValueError(f"cameras hold {cameras.batch} scenes but the grid holds {grid.batch}")
    check_same_device(cameras=cameras.cam_to_world, grid=grid.bounds)


def check_points(
    operator: str, points: Tensor, grid: Grid, valid: Tensor | None, coordinates: str, mode: str
) -> tuple[Tensor | None, bool]:
    """Validate `points` in `grid`. Returns the bounds, or None for grid coordinates, and whether `mode` is nearest."""
    check_type("grid", grid, Grid)
    check_float("points", points, grid.batch, "N", 3)
    check_mask("valid", valid, grid.batch, points.shape[1])
    if coordinates not in ("world", "grid"):
        raise ValueError(f"coordinates must be 'world' or 'grid', not {coordinates!r}")
    if mode not in ("trilinear", "nearest"):
        raise ValueError(f"mode must be 'trilinear' or 'nearest', not {mode!r}")
    if coordinates == "world":
        check_no_gradient(operator, bounds=grid.bounds)
    return grid.bounds if coordinates == "world" else None, mode == "nearest"


def check_type(name: str, value: object, expected_type: type) -> None:
    if not isinstance(value, expected_type):
        raise TypeError(f"{name} must be a {expected_type.__name__}, not {type(value).__name__}")


def check_offsets(offsets: Sequence[float]) -> tuple[float, ...]:
    """Return `offsets`, which must be 1 to `MAX_OFFSETS` finite numbers, as a tuple of floats."""
    if offsets is DEFAULT_OFFSETS:
        return DEFAULT_OFFSETS
    if not 1 <= len(offsets) <= MAX_OFFSETS:
        raise ValueError(f"offsets must hold 1 to {MAX_OFFSETS} numbers, not {len(offsets)}")
    offsets = tuple([float(offset) for offset in offsets])
    if not all([-math.inf < offset < math.inf for offset in offsets]):
        raise ValueError(f"offsets must be finite, not {offsets}")
    return offsets


def check_positive(name: str, value: float) -> float:
    """Return `value`, which must be positive and finite, as a float."""
    if type(value) is not float and isinstance(value, Tensor):
        raise TypeError(f"{name} must be a Python number, not a tensor; it gets no gradient")
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")
    return float(value)


def check_count(name: str, value: int, minimum: int) -> int:
    """Return `value`, which must be an integer of at least `minimum`."""
    if not is_integer(value):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    return int(value)


def check_no_gradient(operator: str, **tensors: Tensor) -> None:
    """Raise ValueError if one of `tensors` requires a gradient, which `operator` does not compute."""
    for name, tensor in tensors.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{operator} gives no gradient for {name}, which requires one; detach it")


def broadcast_argument(name: str, tensor: Tensor, shape: Sequence[int], target: str) -> Tensor:
    """Return `tensor` expanded to `shape`, which is that of the argument named `target`."""
    if tensor.shape == shape:
        return tensor
    sizes = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.ndim > len(shape) or any([size != 1 and size != expected for size, expected in sizes]):
        raise ValueError(f"{name} {list(tensor.shape)} cannot broadcast to {target} {list(shape)}")
    return tensor.expand(*shape)


def broadcast_shapes(**shapes: Sequence[int]) -> list[int]:
    """Return the shape to which all `shapes` broadcast. The error names each argument."""
    result = [1] * max([len(shape) for shape in shapes.values()])
    for shape in shapes.values():
        for axis in range(-len(shape), 0):
            if result[axis] == 1:
                result[axis] = shape[axis]
            elif shape[axis] != 1 and shape[axis] != result[axis]:
                description = ", ".join([f"{name} {list(sizes)}" for name, sizes in shapes.items()])
                raise ValueError(f"these shapes must broadcast together: {description}")
    return result


def check_per_ray_argument(name: str, value: Tensor | float, *ray_shape: int) -> Tensor | float:
    """Return `value` as a float, or as a flat, detached tensor with one entry per ray."""
    if not isinstance(value, Tensor):
        return float(value)
    value = value if value.ndim else value.expand(ray_shape)
    check_float(name, value, *ray_shape)
    return detach_if_needed(value).flatten()


def detach_if_needed(tensor: Tensor) -> Tensor:
    """Return `tensor.detach()`, without its overhead if `tensor` requires no gradient."""
    return tensor.detach() if tensor.requires_grad else tensor
