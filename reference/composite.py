"""Front-to-back alpha compositing along rays. Samples are dense, [R,S], or packed, [S], with `rays`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from evidence_transport.precision import get_compute_dtype, promote_dtypes, upcast
from evidence_transport.reference.scan import scan_rays, sum_along_rays

FP32_MAX = torch.finfo(torch.float32).max


def compute_alpha_transmittance(
    optical_depth: Tensor, rays: Tensor | None = None, *, scan_rays: Callable[..., Tensor] = scan_rays
) -> tuple[Tensor, Tensor]:
    """Return each sample's alpha = 1 - exp(-optical_depth), and its transmittance prod_{j<s} (1 - alpha_j)."""
    exponent = -optical_depth
    return -torch.expm1(exponent), torch.exp(scan_rays(exponent, rays, product=False, exclusive=True))


def clamp_opacity(opacity: Tensor) -> Tensor:
    """Clamp a sum of weights that rounding increased above 1, without changing its gradient."""
    return opacity - (opacity.detach() - 1).relu()


def _clamp_to_finite(factor: Tensor) -> Tensor:
    """Replace +inf by `FP32_MAX`, so that neither the optical depth nor its gradient is 0 * inf."""
    return hardtanh(upcast(factor), -torch.inf, FP32_MAX)


def composite(
    density: Tensor,
    deltas: Tensor | None,
    values: Tensor | None,
    rays: Tensor | None,
    return_terms: bool,
    *,
    scan_rays: Callable[..., Tensor] = scan_rays,
    sum_along_rays: Callable[..., Tensor] = sum_along_rays,
) -> tuple[Tensor | None, ...]:
    """Composite `values` [R,S,C]. If `deltas` is None, `density` holds the alphas, which are clamped to at most 1.

    Returns:
        The weights [R,S]; the transmittance and the alphas [R,S], or None without `return_terms`; and the weighted
        sum [R,C] and the opacity [R], or None without `values`.
    """
    if deltas is None:
        alphas = upcast(density).masked_fill(density > 1, 1)  # `clamp` would drop the gradient at exactly 1
        transmittance = scan_rays(1 - alphas, rays, product=True, exclusive=True)
    else:
        optical_depth = _clamp_to_finite(density) * _clamp_to_finite(deltas)
        alphas, transmittance = compute_alpha_transmittance(optical_depth, rays, scan_rays=scan_rays)
    weights, blended, opacity = alphas * transmittance, None, None
    if values is not None:
        blended, opacity = sum_along_rays(weights, rays, values), clamp_opacity(sum_along_rays(weights, rays))
    results = weights, transmittance if return_terms else None, alphas if return_terms else None, blended, opacity
    dtype = (density if values is None else values).dtype
    return tuple([None if result is None else result.to(dtype) for result in results])


def render_samples(
    density: Tensor,
    starts: Tensor,
    ends: Tensor,
    values: Tensor,
    rays: Tensor | None,
    background: Tensor | None,
    from_alphas: bool,
    min_opacity: float,
    *,
    composite: Callable[..., Any] = composite,
    sum_along_rays: Callable[..., Tensor] = sum_along_rays,
) -> tuple[Tensor, ...]:
    """Composite the intervals from `starts` to `ends` over `background`.

    Returns:
        The weights, the transmittance and the alphas [R,S]; the values [R,C]; and the opacity and the depth [R,1].
    """
    dtype, compute_dtype = promote_dtypes(density, starts, values), get_compute_dtype(density, starts, values)
    density, starts, ends, values = (tensor.to(compute_dtype) for tensor in (density, starts, ends, values))
    deltas = None if from_alphas else ends - starts
    weights, transmittance, alphas, blended, opacity = composite(density, deltas, values, rays, True)

    opacity, distance = opacity[:, None], sum_along_rays(weights * (starts + ends), rays)[:, None] / 2
    depth = distance / torch.where(opacity > min_opacity, opacity, min_opacity)
    if background is not None:
        blended = blended + background * (1 - opacity)
    return tuple([result.to(dtype) for result in (weights, transmittance, alphas, blended, opacity, depth)])
