"""The compute dtype: FP64 for FP64 inputs, and FP32 otherwise."""

import torch
from torch import Tensor


def upcast(tensor: Tensor) -> Tensor:
    """Convert `tensor` to FP32, unless it is FP64."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def normalize_intensities(images: Tensor) -> Tensor:
    """Upcast `images`, dividing uint8 values by 255."""
    return images / 255 if images.dtype == torch.uint8 else upcast(images)


def quantize_uint8(values: Tensor, levels: int = 256) -> Tensor:
    """Quantize `values` in [0,1] to uint8. Ties round down, so a value of at most 0.5 stays at most 0.5."""
    return (values.detach().float().nan_to_num().clamp(0, 1) * (levels - 1) - 0.5).ceil().to(torch.uint8)


def get_compute_dtype(*tensors: Tensor) -> torch.dtype:
    """Return FP64 if any of `tensors` is FP64, and FP32 otherwise."""
    return torch.float64 if torch.float64 in [tensor.dtype for tensor in tensors] else torch.float32


def promote_dtypes(first: Tensor, *others: Tensor) -> torch.dtype:
    """Return the common dtype of the tensors under PyTorch's type promotion."""
    dtype = first.dtype
    for tensor in others:
        dtype = dtype if tensor.dtype is dtype else torch.promote_types(dtype, tensor.dtype)
    return dtype
