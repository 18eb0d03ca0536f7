"""Sums and products along rays. Samples are dense, [R,S], or packed, [S], with `rays` as in `packing`."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from evidence_transport.precision import upcast
from evidence_transport.reference.packing import compute_sample_offsets, expand_ray_indices


def scan_rays(samples: Tensor, rays: Tensor | None, product: bool, exclusive: bool) -> Tensor:
    """Return the cumulative sum or product along each ray. With `exclusive`, a sample's own value is omitted."""
    combine, identity = (torch.mul, 1) if product else (torch.add, 0)
    if rays is None or not len(samples):
        terms = _shift_right(samples, identity) if exclusive else samples
        return terms.cumprod(-1) if product else terms.cumsum(-1)

    # A segmented Hillis-Steele scan: each iteration doubles the number of preceding samples that are combined.
    offsets, stride = compute_sample_offsets(rays, expand_ray_indices(rays, len(samples))), 1
    result = torch.where(offsets > 0, _shift_right(samples, identity), identity) if exclusive else samples.clone()
    while stride < len(samples):
        result = combine(result, torch.where(offsets >= stride, result.roll(stride), identity))
        stride *= 2
    return result


def _shift_right(samples: Tensor, fill_value: int) -> Tensor:
    return pad(samples, (1, 0), value=fill_value)[..., :-1]


def sum_along_rays(weights: Tensor, rays: Tensor | None, values: Tensor | None = None) -> Tensor:
    """Return each ray's sum of `weights`, [R], or of `weights` times `values` [...,C], [R,C]."""
    if rays is None:
        return weights.sum(-1) if values is None else (values * weights[..., None]).sum(1)
    terms = weights if values is None else weights * values.T
    ray_indices = expand_ray_indices(rays, len(weights)).expand_as(terms)
    sums = terms.new_zeros(*terms.shape[:-1], len(rays)).scatter_add(-1, ray_indices, terms)
    return sums.movedim(-1, 0).contiguous()


def scan(
    samples: Tensor,
    rays: Tensor | None,
    product: bool,
    exclusive: bool,
    *,
    scan_rays: Callable[..., Tensor] = scan_rays,
) -> Tensor:
    """Compute `scan_rays` in at least FP32, and return it in the dtype of `samples`."""
    return scan_rays(upcast(samples), rays, product, exclusive).to(samples.dtype)
