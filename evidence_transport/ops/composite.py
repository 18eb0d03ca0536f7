"""Alpha compositing along rays: `composite` and `render_samples`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..chunking import is_functorch_active
from ..geometry.validation import check_float, check_same_device
from .backend import select_backend
from .packing import flatten_rays, resolve_packed_info
from .validation import broadcast_argument, check_positive


class Composite(NamedTuple):
    """The result of `composite`."""

    values: Tensor  # [...,C]
    weights: Tensor  # [...,S]
    opacity: Tensor  # [...]


class RenderedSamples(NamedTuple):
    """The result of `render_samples`."""

    weights: Tensor  # [...,S]
    transmittance: Tensor  # [...,S]
    alphas: Tensor  # [...,S]
    values: Tensor  # [...,C]
    opacity: Tensor  # [...,1]
    depth: Tensor  # [...,1]


def composite(density: Tensor, deltas: Tensor | float, values: Tensor, *, backend: str = "auto") -> Composite:
    """Composite samples front to back, with alpha = 1 - exp(-density * deltas).

    All three outputs are differentiable in all three inputs.

    Args:
        density: [...,S], per unit length. It may be infinite.
        deltas: the step lengths: a number, or a tensor that broadcasts to [...,S].
        values: [...,S,C].
        backend: "auto", "reference" or "triton".

    Returns:
        The weighted sum `values` [...,C], the `weights` [...,S] and the `opacity` [...], in the dtype of `values`.

    Raises:
        TypeError: if `deltas` or `values` is None, or a tensor is not floating point.
        ValueError: if shapes or devices do not match.

    Examples:
        >>> et.composite(torch.tensor([2.0, 2.0]).log(), 1.0, torch.ones(2, 3)).weights
        tensor([0.5000, 0.2500])
    """
    if deltas is None or values is None:
        raise TypeError("composite needs both deltas and values; `compat.nerfacc` takes alphas, or gives weights alone")
    weights, _, _, blended, opacity = composite_samples(density, deltas, values, return_terms=False, backend=backend)
    return Composite(blended, weights, opacity)


def composite_samples(
    density: Tensor,
    deltas: Tensor | float | None,
    values: Tensor | None,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    *,
    return_terms: bool,
    backend: str = "auto",
) -> Sequence[Any]:
    """Composite dense or packed samples, for `composite` and `compat.nerfacc`.

    Args:
        density: [...,S]; the alphas if `deltas` is None.
        values: [...,S,C], or None.
        packed_info: with `ray_indices` and `n_rays`, the packing of the samples, as in `scan`.

    Returns:
        The weights; the transmittance and the alphas, or None without `return_terms`; and the weighted sum and the
        opacity, or None without `values`.
    """
    check_float("alphas" if deltas is None else "density", density, "...", "S")
    if values is not None:
        check_float("values", values, *density.shape, "C")
    if packed_info is not None or ray_indices is not None:
        check_float("packed alphas" if deltas is None else "packed density", density, "S")
    step_lengths = None if deltas is None else _broadcast_deltas(deltas, density)
    check_same_device(density=density, deltas=step_lengths, values=values)
    implementation = select_backend(backend, density, step_lengths, values)
    rays = resolve_packed_info(implementation, density, packed_info, ray_indices, n_rays)
    if density.ndim == 2 or rays is not None:
        return implementation.composite.composite(density, step_lengths, values, rays, return_terms)[:5]

    step_lengths = None if step_lengths is None else flatten_rays(step_lengths)
    flat_values = None if values is None else flatten_rays(values, trailing_dims=2)
    results = implementation.composite.composite(flatten_rays(density), step_lengths, flat_values, None, return_terms)
    *per_sample, blended, opacity = results[:5]
    per_sample = [None if result is None else result.view_as(density) for result in per_sample]
    if values is not None:
        blended, opacity = blended.view(*density.shape[:-1], values.shape[-1]), opacity.view(density.shape[:-1])
    return *per_sample, blended, opacity


def _broadcast_deltas(deltas: Tensor | float, density: Tensor) -> Tensor:
    if not isinstance(deltas, Tensor):
        dtype = density.dtype if density.dtype.itemsize > 2 else torch.float32
        return density.new_full((), deltas, dtype=dtype).expand(density.shape)
    return broadcast_argument("deltas", deltas, density.shape, "density")


def render_samples(
    density: Tensor,
    t_starts: Tensor,
    t_ends: Tensor,
    values: Tensor,
    *,
    background: Tensor | None = None,
    from_alphas: bool = False,
    min_opacity: float | None = None,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    backend: str = "auto",
) -> RenderedSamples:
    """Composite intervals along rays, with a depth and a background. Differentiable in every floating-point tensor.

    Args:
        density: dense [...,S] or packed [S], per unit length.
        t_starts: the distance of each interval's start, with the shape of `density`.
        t_ends: the distance of each interval's end, with the shape of `density`.
        values: [...,S,C].
        background: broadcasts to [...,C], or to [n_rays,C]. It is weighted by 1 - opacity.
        from_alphas: whether `density` holds the alphas. An alpha above 1 is clamped to 1, and gets no gradient.
        min_opacity: the depth is sum(weights * midpoints) / max(opacity, min_opacity), so 1 disables the division.
            The default is 2^-23, or 2^-10 if the density or the distances are FP16, whose gradients would overflow.
        packed_info: integers [n_rays,2], each ray's first index and sample count, for packed samples.
        ray_indices: sorted integers [S], as an alternative to `packed_info`.
        n_rays: the ray count for `ray_indices`. Without it, the call synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        `weights`, `transmittance` and `alphas` [...,S], `values` [...,C], and `opacity` and `depth` [...,1], in the
        promoted dtype of the density, the distances and the values.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, the packing is invalid, or `min_opacity` is not positive.

    Examples:
        >>> ends = torch.tensor([1.0, 2.0])
        >>> et.ops.render_samples(torch.tensor([0.5, 1.0]), ends - 1, ends, torch.ones(2, 3), from_alphas=True).depth
        tensor([1.])
    """
    check_float("density", density, "...", "S")
    shape = density.shape
    check_float("t_starts", t_starts, *shape)
    check_float("t_ends", t_ends, *shape)
    check_float("values", values, *shape, "C")
    check_same_device(density=density, t_starts=t_starts, t_ends=t_ends, values=values, background=background)
    if min_opacity is None:
        min_opacity = get_min_opacity(density, t_starts, t_ends)
    if density.dtype == torch.float16 and density.requires_grad and not is_functorch_active():
        density = _SaturateGradient.apply(density)
    implementation = select_backend(backend, density, t_starts, values)
    options = bool(from_alphas), check_positive("min_opacity", min_opacity)
    rays = resolve_packed_info(implementation, density, packed_info, ray_indices, n_rays)
    ray_shape = shape[:-1] if rays is None else rays.shape[:1]
    if background is not None:
        check_float("background", background, "...")
        background = broadcast_argument("background", background, (*ray_shape, values.shape[-1]), "the rays' values")
    if len(ray_shape) == 1:
        results = implementation.composite.render_samples(density, t_starts, t_ends, values, rays, background, *options)
        return RenderedSamples._make(results[:6])

    samples = *map(flatten_rays, (density, t_starts, t_ends)), flatten_rays(values, trailing_dims=2)
    flat_background = None if background is None else flatten_rays(background)
    results = implementation.composite.render_samples(*samples, None, flat_background, *options)
    return RenderedSamples._make([result.view(*ray_shape, result.shape[1]) for result in results[:6]])


def get_min_opacity(density: Tensor, t_starts: Tensor, t_ends: Tensor) -> float:
    """Return the default `min_opacity`. The depth's gradient for an empty ray is t * delta / min_opacity."""
    return 2**-10 if torch.float16 in (density.dtype, t_starts.dtype, t_ends.dtype) else 2**-23


class _SaturateGradient(torch.autograd.Function):
    """The identity, with a gradient that is clamped to the finite range of its dtype."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        limit = torch.finfo(grad.dtype).max
        return grad.clamp(-limit, limit)
