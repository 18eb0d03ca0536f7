"""Validation of tensor shapes, dtypes and devices."""

import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

FP32_COORDINATE_LIMIT = 1e4  # above this magnitude, the FP32 spacing is about 1e-3 or more


def can_read_values(tensor: Tensor) -> bool:
    """Return whether the host can read `tensor`: false while compiling, during CUDA graph capture and on `meta`."""
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def check_shape(name: str, tensor: Tensor, *shape: int | str) -> None:
    """Raise unless `tensor` has `shape`. A string matches any size, and a leading "..." any leading axes."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    actual = tensor.shape
    has_ellipsis = shape and type(shape[0]) is str and shape[0] == "..."
    if len(actual) >= len(shape) - 1 if has_ellipsis else len(actual) == len(shape):
        axis = -len(shape)
        for expected_size in shape:
            if type(expected_size) is not str and expected_size != actual[axis]:
                break
            axis += 1
        else:
            return
    raise ValueError(f"{name} must have shape [{','.join(map(str, shape))}], not {list(tensor.shape)}")


def check_float(name: str, tensor: Tensor, *shape: int | str) -> None:
    """Raise unless `tensor` is floating point and has `shape`."""
    check_shape(name, tensor, *shape)
    if not tensor.is_floating_point():
        raise TypeError(f"{name} must be floating point, not {tensor.dtype}")


def check_mask(name: str, tensor: Tensor | None, *shape: int | str) -> None:
    """Raise unless `tensor` is None, or is bool and has `shape`."""
    if tensor is not None:
        check_shape(name, tensor, *shape)
        if tensor.dtype != torch.bool:
            raise TypeError(f"{name} must be bool, not {tensor.dtype}")


def check_same_device(**tensors: Tensor | None) -> None:
    """Raise unless all `tensors` that are not None are on one device."""
    first_name, device = "", None
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if device is None:
            first_name, device = name, tensor.device
        elif tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device} but {first_name} is on {device}; move one with .to(device)")


def as_geometry_tensor(values: object) -> Tensor:
    """Convert `values` to FP32, or to FP64 if they are FP64 or a list with values above `FP32_COORDINATE_LIMIT`."""
    if isinstance(values, list | tuple):
        values = np.array(values, np.float64)
        values = values if np.abs(values).max(initial=0) > FP32_COORDINATE_LIMIT else values.astype(np.float32)
    tensor = values if isinstance(values, Tensor) else torch.as_tensor(values)  # as_tensor would move a tensor
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def is_integer(value: object) -> bool:
    """Return whether `value` is a scalar Python, NumPy or PyTorch integer."""
    return isinstance(value, int) or (hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0)


def check_positive_sizes(name: str, sizes: Sequence[int], axes: str) -> tuple[int, ...]:
    """Return `sizes` as one positive Python integer for each letter of `axes`, or raise."""
    if not isinstance(sizes, Sequence) or len(sizes) != len(axes) or not all(map(is_integer, sizes)):
        raise TypeError(f"{name} must be the integers ({', '.join(axes)}), not {sizes!r}")
    if min(sizes) < 1:
        raise ValueError(f"{name} must be at least 1 on every axis, not {tuple(sizes)}")
    return tuple(n if isinstance(n, int) else operator.index(n) for n in sizes)
