"""Conversion between the descriptions of packed rays."""

from torch import Tensor

from ... import ops


def pack_info(ray_indices: Tensor, n_rays: int | None = None) -> Tensor:
    """Convert `ray_indices` to `packed_info`.

    Args:
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count. By default, the last index plus 1.

    Returns:
        [n_rays,2], each ray's first sample index and sample count.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.pack_info(torch.tensor([0, 0, 1]), 2).tolist()
        [[0, 2], [2, 1]]
    """
    return ops.pack_info(ray_indices, n_rays)
