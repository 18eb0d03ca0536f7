"""Hypothesis strategies for the operators' arguments.

Sizes and choices are drawn individually, so that they shrink. Tensor values are generated on the CPU from a drawn seed.
Strategies are named for what they generate, as in Hypothesis.
"""

from collections.abc import Callable, Sequence

import torch
from hypothesis import strategies as st
from torch import Tensor

from ..geometry import Cameras, Grid

Layout = Callable[[Tensor], Tensor]  # returns the same values in another memory layout


def batches(most: int = 3) -> st.SearchStrategy[int]:
    """Generate batch sizes.

    Args:
        most: the maximum batch size.

    Returns:
        A strategy for integers from 0 to `most`, which shrinks to 1.

    Examples:
        >>> from hypothesis import find
        >>> find(batches(), lambda size: size > 1)
        2
    """
    return st.sampled_from([1, 1, 1, *range(2, most + 1), 0])


def shapes(axes: int, least: int = 1, most: int = 5) -> st.SearchStrategy[tuple[int, ...]]:
    """Generate tensor shapes.

    Args:
        axes: the number of axes.
        least: the minimum size of an axis.
        most: the maximum size of an axis.

    Returns:
        A strategy for tuples of `axes` integers.

    Examples:
        >>> from hypothesis import find
        >>> find(shapes(2, least=3), bool)
        (3, 3)
    """
    return st.tuples(*[st.integers(least, most)] * axes)


def dtypes() -> st.SearchStrategy[torch.dtype]:
    """Generate the dtypes of operator data.

    Returns:
        A strategy for FP32 and BF16, which shrinks to FP32.

    Examples:
        >>> from hypothesis import find
        >>> find(dtypes(), bool)
        torch.float32
    """
    return st.sampled_from([torch.float32, torch.bfloat16])


@st.composite
def tensors(draw: st.DrawFn, shape: Sequence[int], low: float = 0.0, high: float = 1.0) -> Tensor:
    """Generate uniformly distributed FP32 tensors.

    Args:
        shape: the shape of each tensor.
        low: the lower bound of the values.
        high: the upper bound of the values.

    Returns:
        A strategy for CPU tensors.

    Examples:
        >>> from hypothesis import find
        >>> find(tensors((2, 3)), torch.is_tensor).shape
        torch.Size([2, 3])
    """
    generator = torch.Generator().manual_seed(draw(st.integers(0, 2**16)) + abs(hash((len(shape), low, high))) % 2**16)
    return low + (high - low) * torch.rand(tuple(shape), generator=generator, dtype=torch.float32, device="cpu")


@st.composite
def masks(draw: st.DrawFn, shape: Sequence[int]) -> Tensor:
    """Generate bool tensors whose elements are true with a probability of 0.9, 0.5 or 0.

    Args:
        shape: the shape of each tensor.

    Returns:
        A strategy for CPU tensors.

    Examples:
        >>> from hypothesis import find
        >>> find(masks((2, 3)), torch.is_tensor).dtype
        torch.bool
    """
    return draw(tensors(shape)) < draw(st.sampled_from([0.9, 0.9, 0.9, 0.5, 0.0]))


@st.composite
def images(draw: st.DrawFn, batch: int, views: int, size: Sequence[int]) -> Tensor:
    """Generate images that are uniform noise around mid-grey, constant grey, or black.

    Args:
        batch: the batch size B.
        views: the view count V.
        size: (h, w), in pixels.

    Returns:
        A strategy for CPU tensors [B,V,3,h,w] in FP32, BF16 or uint8.

    Examples:
        >>> from hypothesis import find
        >>> find(images(1, 2, (4, 5)), torch.is_tensor).shape
        torch.Size([1, 2, 3, 4, 5])
    """
    contrast = draw(st.sampled_from([0.5, 0.5, 0.2, 0.0]))
    colors = draw(tensors((batch, views, 3, *size), 0.5 - contrast, 0.5 + contrast)) * draw(
        st.sampled_from([1, 1, 1, 0])
    )
    dtype = draw(dtypes() | st.just(torch.uint8))
    return (colors * 255).to(dtype) if dtype == torch.uint8 else colors.to(dtype)


@st.composite
def grids(draw: st.DrawFn, batch: int, most: int = 5) -> Grid:
    """Generate grids whose boxes contain the origin and are 1.2 to 3 world units wide on each axis.

    Args:
        batch: the batch size. Each scene has its own box.
        most: the maximum cell count along an axis.

    Returns:
        A strategy for `Grid` objects on the CPU.

    Examples:
        >>> from hypothesis import find
        >>> find(grids(1), lambda grid: True).shape
        (1, 1, 1)
    """
    extents = draw(tensors((batch, 2, 3), 0.6, 1.5))
    return Grid(torch.stack([-extents[:, 0], extents[:, 1]], 1), draw(shapes(3, most=most)))


@st.composite
def cameras(draw: st.DrawFn, batch: int, views: int, size: Sequence[int]) -> Cameras:
    """Generate cameras that approximately face the origin, with roll, skew and unequal focal lengths.

    The cameras are about 0.8, 2.5 or 4 world units from the origin, so they may be inside a box of `grids`.

    Args:
        batch: the batch size.
        views: the view count.
        size: the image size (h, w), in pixels.

    Returns:
        A strategy for `Cameras` objects on the CPU.

    Examples:
        >>> from hypothesis import find
        >>> find(cameras(1, 2, (4, 5)), lambda drawn: True).views
        2
    """
    distance, max_angle = draw(st.sampled_from([4.0, 2.5, 0.8])), draw(st.sampled_from([0.3, 1.0]))
    x, y, z = draw(tensors((3, batch, views), -max_angle, max_angle))
    zero, noise = torch.zeros_like(x), draw(tensors((batch, views, 8), -1, 1))
    rotation = torch.linalg.matrix_exp(torch.stack([zero, -z, y, z, zero, -x, -y, x, zero], -1).view(*x.shape, 3, 3))
    poses = torch.eye(4, device="cpu").repeat(batch, views, 1, 1)
    poses[..., :3, :3], poses[..., :3, 3] = rotation, 0.2 * noise[..., :3] - distance * rotation[..., 2]
    height, width = size
    fx, fy, cx, cy, skew = (1 + 0.1 * noise[..., 3:]).unbind(-1)
    rows = fx * width, skew - 1, cx * (width - 1) / 2, zero, fy * height, cy * (height - 1) / 2, zero, zero, zero + 1
    return Cameras(torch.stack(rows, -1).view(*x.shape, 3, 3), poses, (height, width))


def contiguous(tensor: Tensor) -> Tensor:
    """Return `tensor` unchanged. This is the identity layout, to which `strides` shrinks.

    Examples:
        >>> contiguous(torch.zeros(2, 3)).stride()
        (3, 1)
    """
    return tensor


def transposed(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` whose axes are stored in reverse order.

    Examples:
        >>> transposed(torch.zeros(2, 3)).stride()
        (1, 2)
    """
    return tensor.new_empty(tensor.shape[::-1]).permute([*reversed(range(tensor.ndim))]).copy_(tensor)


def sliced(tensor: Tensor) -> Tensor:
    """Return a copy of `tensor` that occupies every second element of its storage.

    Examples:
        >>> sliced(torch.zeros(2, 3)).stride()
        (6, 2)
    """
    return tensor.new_zeros(*tensor.shape, 2)[..., 1].copy_(tensor)


def misaligned(tensor: Tensor) -> Tensor:
    """Return a contiguous copy of `tensor` with a storage offset of 1.

    Examples:
        >>> misaligned(torch.zeros(2, 3)).storage_offset()
        1
    """
    return tensor.new_zeros(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def strides() -> st.SearchStrategy[Layout]:
    """Generate memory layouts.

    Returns:
        A strategy for the functions `contiguous`, `transposed`, `sliced` and `misaligned`. Each preserves a tensor's
        values, shape, dtype and device.

    Examples:
        >>> from hypothesis import find
        >>> find(strides(), callable) is contiguous
        True
    """
    return st.sampled_from([contiguous, transposed, sliced, misaligned])
