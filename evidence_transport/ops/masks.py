"""Morphological operations on boolean volumes."""

from torch import Tensor


def dilate_mask(mask: Tensor) -> Tensor:
    """Dilate `mask` [...,D,H,W] with a 3 x 3 x 3 kernel."""
    for axis in (-3, -2, -1):
        length, dilated = mask.shape[axis] - 1, mask.clone()
        dilated.narrow(axis, 1, length).logical_or_(mask.narrow(axis, 0, length))
        dilated.narrow(axis, 0, length).logical_or_(mask.narrow(axis, 1, length))
        mask = dilated
    return mask


def pool_mask(mask: Tensor, size: int) -> Tensor:
    """Return whether each block of `size`^3 cells of `mask` [...,D,H,W] has a true cell. Last blocks may be partial."""
    for axis in (-3, -2, -1):
        planes = mask.movedim(axis, 0)
        mask = planes[::size].clone()
        for first in range(1, size):
            mask[: len(planes[first::size])] |= planes[first::size]
        mask = mask.movedim(0, axis)
    return mask.contiguous()
