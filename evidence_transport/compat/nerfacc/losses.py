"""Regularization losses."""

from torch import Tensor

from ... import ops


def distortion(weights: Tensor, t_starts: Tensor, t_ends: Tensor, ray_indices: Tensor, n_rays: int) -> Tensor:
    """Compute the distortion loss of each ray, for packed samples.

    Args:
        weights: [S].
        t_starts: [S], the distance at which each interval starts.
        t_ends: the distance at which each interval ends, in the shape of `t_starts`.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.

    Returns:
        [n_rays,1], in the unit of the distances.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> weights, starts = torch.tensor([1.0]), torch.tensor([0.0])
        >>> nerfacc.distortion(weights, starts, starts + 3, torch.tensor([0]), 1)
        tensor([[1.]])
    """
    return ops.distortion(weights, t_starts, t_ends, ray_indices=ray_indices, n_rays=n_rays).unsqueeze(-1)
