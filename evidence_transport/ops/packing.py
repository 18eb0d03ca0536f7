"""Packed samples: rays of different lengths, concatenated along one axis."""

import math
from types import ModuleType

import torch
from torch import Tensor

from ..geometry.validation import check_same_device, check_shape
from .backend import select_backend
from .validation import assert_on_device, check_count


def pack_info(ray_indices: Tensor, n_rays: int | None = None, *, backend: str = "auto") -> Tensor:
    """Convert the ray index of each sample to the first index and the sample count of each ray.

    Args:
        ray_indices: sorted integers [S].
        n_rays: the ray count. By default the largest index plus 1, which synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        [n_rays,2], in the dtype of `ray_indices`.

    Raises:
        TypeError: if `ray_indices` is not int32 or int64.
        ValueError: if `ray_indices` is unsorted or outside [0, n_rays). On a GPU, this is a device-side assertion.

    Examples:
        >>> et.ops.pack_info(torch.tensor([0, 0, 2]), 3).tolist()
        [[0, 2], [2, 0], [2, 1]]
    """
    check_integers("ray_indices", ray_indices, "S")
    return select_backend(backend, ray_indices).packing.pack_info(ray_indices, _get_ray_count(ray_indices, n_rays))


def resolve_packed_info(
    implementation: ModuleType,
    samples: Tensor,
    packed_info: Tensor | None,
    ray_indices: Tensor | None,
    n_rays: int | None,
) -> Tensor | None:
    """Return the validated `packed_info` for either form of packing, or None for dense samples."""
    if packed_info is None and ray_indices is None:
        return None
    check_shape("packed samples", samples, "S")
    if packed_info is not None:
        check_integers("packed_info", packed_info, "n_rays", 2)
        check_same_device(samples=samples, packed_info=packed_info)
        return implementation.packing.validate_packed_info(packed_info, samples.shape[0])
    assert ray_indices is not None
    check_integers("ray_indices", ray_indices, samples.shape[0])
    check_same_device(samples=samples, ray_indices=ray_indices)
    return implementation.packing.pack_info(ray_indices, _get_ray_count(ray_indices, n_rays))


def check_packed_ranges(packed_info: Tensor, values: Tensor) -> Tensor:
    """Validate the `packed_info` of read-only `values`, whose ranges may overlap or omit values."""
    check_shape("packed values", values, "S")
    check_integers("packed_info", packed_info, "n_rays", 2)
    check_same_device(values=values, packed_info=packed_info)
    is_in_range = (packed_info >= 0).all() & (packed_info.sum(-1) <= len(values)).all()
    assert_on_device(is_in_range, "packed_info must lie within the values")
    return packed_info.long().contiguous()


def check_integers(name: str, tensor: Tensor, *shape: int | str) -> None:
    check_shape(name, tensor, *shape)
    if tensor.dtype is not torch.int64 and tensor.dtype is not torch.int32:
        raise TypeError(f"{name} must be int32 or int64, not {tensor.dtype}")


def flatten_rays(tensor: Tensor, trailing_dims: int = 1) -> Tensor:
    """Flatten all axes of `tensor` except the last `trailing_dims` into one ray axis."""
    return tensor.reshape(math.prod(tensor.shape[:-trailing_dims]), *tensor.shape[-trailing_dims:])


def _get_ray_count(ray_indices: Tensor, n_rays: int | None) -> int:
    if n_rays is None:
        return max(int(ray_indices.max()) + 1, 0) if len(ray_indices) else 0
    return n_rays if isinstance(n_rays, torch.SymInt) else check_count("n_rays", n_rays, 0)
