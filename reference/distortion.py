"""The distortion loss of Mip-NeRF 360. Samples are dense, [R,S], or packed, [S], and sorted along each ray."""

from collections.abc import Callable

import torch
from torch import Tensor

from evidence_transport.precision import get_compute_dtype, promote_dtypes
from evidence_transport.reference.packing import expand_ray_indices
from evidence_transport.reference.scan import scan_rays, sum_along_rays


def compute_distortion(
    weights: Tensor,
    midpoints: Tensor,
    widths: Tensor | float,
    rays: Tensor | None = None,
    *,
    scan_rays: Callable[..., Tensor] = scan_rays,
    sum_along_rays: Callable[..., Tensor] = sum_along_rays,
) -> Tensor:
    """Return sum_ij w_i w_j |m_i - m_j| + sum_i w_i^2 width_i / 3, [R], for `weights` w and `midpoints` m."""
    # sum_{j<i} w_j (m_i - m_j)
    distances = midpoints * scan_rays(weights, rays, product=False, exclusive=True)
    distances = distances - scan_rays(weights * midpoints, rays, product=False, exclusive=True)
    return sum_along_rays(weights * (2 * distances + weights * widths / 3), rays)


def compute_interval_distortion(
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    rays: Tensor | None,
    *,
    scan_rays: Callable[..., Tensor] = scan_rays,
    sum_along_rays: Callable[..., Tensor] = sum_along_rays,
) -> tuple[Tensor]:
    """Return the distortion [R] of the intervals from `starts` to `ends`.

    Distances are relative to each ray's weighted centroid, which avoids cancellation for a distant, thin surface.
    """
    dtype, compute_dtype = promote_dtypes(weights, starts), get_compute_dtype(weights, starts)
    weights, starts, ends = weights.to(compute_dtype), starts.to(compute_dtype), ends.to(compute_dtype)
    magnitudes, epsilon = weights.detach().abs(), torch.finfo(compute_dtype).tiny
    center = sum_along_rays(magnitudes * starts.detach(), rays) / sum_along_rays(magnitudes, rays).clamp(min=epsilon)
    center = center[:, None] if rays is None else center.index_select(0, expand_ray_indices(rays, len(weights)))
    midpoints = ((starts - center) + (ends - center)) / 2
    loss = compute_distortion(
        weights, midpoints, ends - starts, rays, scan_rays=scan_rays, sum_along_rays=sum_along_rays
    )
    return (loss.to(dtype),)
