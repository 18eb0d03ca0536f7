"""The distortion loss of Mip-NeRF 360."""

from torch import Tensor

from ..geometry.validation import check_float, check_same_device
from .backend import select_backend
from .packing import flatten_rays, resolve_packed_info


def distortion(
    weights: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    *,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute each ray's distortion loss, from Mip-NeRF 360. Differentiable in all three inputs.

    For the interval midpoints m, it is sum_ij w_i w_j |m_i - m_j| + sum_i w_i^2 (t_end_i - t_start_i) / 3.

    Args:
        weights: dense [...,S] or packed [S], sorted by distance along each ray.
        t_starts: the distance of each interval's start, with the shape of `weights`.
        t_ends: the distance of each interval's end, with the shape of `weights`.
        packed_info: integers [n_rays,2], each ray's first index and sample count, for packed samples.
        ray_indices: sorted integers [S], as an alternative to `packed_info`.
        n_rays: the ray count for `ray_indices`. Without it, the call synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        [...], or [n_rays] for packed samples, in the unit of the distances.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, or the packing is invalid.

    Examples:
        >>> et.ops.distortion(torch.tensor([0.5, 0.5]), torch.tensor([0.0, 3]), torch.tensor([3.0, 6]))
        tensor(2.)
    """
    check_float("weights", weights, "...", "S")
    check_float("t_starts", t_starts, *weights.shape)
    check_float("t_ends", t_ends, *weights.shape)
    check_same_device(weights=weights, t_starts=t_starts, t_ends=t_ends)
    implementation = select_backend(backend, weights, t_starts, t_ends)
    rays = resolve_packed_info(implementation, weights, packed_info, ray_indices, n_rays)
    if weights.ndim == 2 or rays is not None:
        return implementation.distortion.compute_interval_distortion(weights, t_starts, t_ends, rays)[0]
    samples = flatten_rays(weights), flatten_rays(t_starts), flatten_rays(t_ends)
    return implementation.distortion.compute_interval_distortion(*samples, None)[0].view(weights.shape[:-1])
