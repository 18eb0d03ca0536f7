"""Volume rendering of samples that are dense, [...,S], or packed in one axis with `ray_indices` or `packed_info`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...geometry.validation import check_float, check_shape
from ...ops.composite import composite_samples, get_min_opacity, render_samples
from ...ops.packing import check_integers
from ...ops.validation import broadcast_argument, broadcast_shapes
from ...precision import promote_dtypes

Field = Callable[[Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]


def rendering(
    t_starts: Tensor,
    t_ends: Tensor,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    rgb_sigma_fn: Field | None = None,
    rgb_alpha_fn: Field | None = None,
    render_bkgd: Tensor | None = None,
    expected_depths: bool = True,
) -> tuple[Tensor, Tensor, Tensor, dict[str, Tensor]]:
    """Evaluate `rgb_sigma_fn` or `rgb_alpha_fn` on the intervals, and composite the samples in one pass.

    Args:
        t_starts: [...,S], or packed [S]; the distance at which each interval starts.
        t_ends: the distance at which each interval ends, in the shape of `t_starts`.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.
        rgb_sigma_fn: maps (t_starts, t_ends, ray_indices) to colours [...,S,C] and densities [...,S].
        rgb_alpha_fn: returns alphas instead of densities; used if `rgb_sigma_fn` is None.
        render_bkgd: the background colour, which is weighted by 1 - opacity.
        expected_depths: whether to normalize the depths.

    Returns:
        Colours [...,C], opacities [...,1], depths [...,1] and a dictionary of per-sample terms, in nerfacc's dtypes.
        The depths are divided by the opacities only if `expected_depths` is true.

    Raises:
        ValueError: if both functions are None, or a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> starts, field = torch.zeros(5, 1), lambda *_: (torch.ones(5, 1, 3), torch.ones(5, 1))
        >>> nerfacc.rendering(starts, starts + 1, rgb_sigma_fn=field)[0].shape
        torch.Size([5, 3])
    """
    from_alphas = rgb_sigma_fn is None
    field = rgb_alpha_fn if from_alphas else rgb_sigma_fn
    if field is None:
        raise ValueError("rendering requires rgb_sigma_fn or rgb_alpha_fn, but both are None")
    check_float("t_starts", t_starts, *(("...", "S") if ray_indices is None else ("S",)))
    check_float("t_ends", t_ends, *t_starts.shape)
    if t_starts.shape[0]:
        rgbs, density = field(t_starts, t_ends, ray_indices)
    else:
        rgbs, density = _evaluate_empty_field(field, t_starts, ray_indices, n_rays, render_bkgd)
    check_float("alphas" if from_alphas else "sigmas", density, *t_starts.shape)
    check_float("rgbs", rgbs, *t_starts.shape, "C")
    weight_dtype = density.dtype if from_alphas else promote_dtypes(density, t_starts, t_ends)
    color_dtype = promote_dtypes(density, rgbs) if from_alphas else promote_dtypes(density, t_starts, t_ends, rgbs)
    ray_shape = t_starts.shape[:-1] if ray_indices is None else (n_rays,)
    is_fused = _can_fuse_background(render_bkgd, (*ray_shape, rgbs.shape[-1]), color_dtype)
    min_opacity = max(torch.finfo(rgbs.dtype).eps, get_min_opacity(density, t_starts, t_ends))
    weights, trans, alphas, colors, opacities, depths = render_samples(
        density,
        t_starts,
        t_ends,
        rgbs,
        background=render_bkgd if is_fused else None,
        from_alphas=from_alphas,
        min_opacity=min_opacity if expected_depths else 1.0,
        ray_indices=ray_indices,
        n_rays=n_rays,
    )
    if weights.dtype is not weight_dtype:
        weights, trans, alphas, opacities = (result.to(weight_dtype) for result in (weights, trans, alphas, opacities))
        colors, depths = colors.to(color_dtype), depths.to(torch.promote_types(weight_dtype, t_starts.dtype))
    if render_bkgd is not None and not is_fused:  # a number, or a tensor that may change the colours' dtype or axes
        broadcast_shapes(colors=colors.shape, render_bkgd=getattr(render_bkgd, "shape", ()))
        colors = colors + render_bkgd * (1 - opacities)
    extras = {"weights": weights, "alphas": alphas, "trans": trans, "rgbs": rgbs}
    if not from_alphas:
        extras["sigmas"] = density
    return colors, opacities, depths, extras


def render_weight_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the compositing weights, alpha times transmittance.

    Args:
        alphas: [...,S], or packed [S]; the opacity of each sample.
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.
        prefix_trans: a factor on the transmittance, which broadcasts to the samples' shape.

    Returns:
        The weights and the transmittance, each in the shape of `alphas`.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.render_weight_from_alpha(torch.tensor([0.5, 0.5]))[0]
        tensor([0.5000, 0.2500])
    """
    return _compute_sample_terms(alphas, None, prefix_trans, packed_info, ray_indices, n_rays)[:2]


def render_weight_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Compute the compositing weights, with alpha = 1 - exp(-sigmas * (t_ends - t_starts)).

    Args:
        t_starts: [...,S], or packed [S]; the distance at which each interval starts.
        t_ends: the distance at which each interval ends, in the shape of `t_starts`.
        sigmas: the density per unit length; broadcasts with `t_starts`.
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.
        prefix_trans: a factor on the transmittance, which broadcasts to the samples' shape.

    Returns:
        The weights, transmittance and alphas, in the broadcast shape of `t_starts`, `t_ends` and `sigmas`.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> starts, sigmas = torch.arange(2.0), torch.full((2,), 2.0).log()
        >>> nerfacc.render_weight_from_density(starts, starts + 1, sigmas)[0]
        tensor([0.5000, 0.2500])
    """
    is_packed = packed_info is not None or ray_indices is not None
    for name, tensor in (("t_starts", t_starts), ("t_ends", t_ends), ("sigmas", sigmas)):
        check_shape(name, tensor, "S" if is_packed and tensor.ndim else "...")
    shape = broadcast_shapes(t_starts=t_starts.shape, t_ends=t_ends.shape, sigmas=sigmas.shape)
    deltas = t_ends - t_starts
    sigmas = broadcast_argument(
        "sigmas", sigmas.to(torch.result_type(sigmas, deltas)), torch.Size(shape), "the intervals"
    )
    return _compute_sample_terms(sigmas, deltas, prefix_trans, packed_info, ray_indices, n_rays)


def render_transmittance_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """Compute the transmittance in front of each sample.

    Args:
        alphas: [...,S], or packed [S]; the opacity of each sample.
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.
        prefix_trans: a factor on the transmittance, which broadcasts to the samples' shape.

    Returns:
        A tensor in the shape of `alphas`.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.render_transmittance_from_alpha(torch.tensor([0.5, 0.5]))
        tensor([1.0000, 0.5000])
    """
    return render_weight_from_alpha(alphas, packed_info, ray_indices, n_rays, prefix_trans)[1]


def render_transmittance_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    prefix_trans: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Compute the transmittance in front of each sample.

    Args:
        t_starts: [...,S], or packed [S]; the distance at which each interval starts.
        t_ends: the distance at which each interval ends, in the shape of `t_starts`.
        sigmas: the density per unit length; broadcasts with `t_starts`.
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.
        prefix_trans: a factor on the transmittance, which broadcasts to the samples' shape.

    Returns:
        The transmittance and the alphas, in the broadcast shape of `t_starts`, `t_ends` and `sigmas`.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> starts, sigmas = torch.arange(2.0), torch.full((2,), 2.0).log()
        >>> nerfacc.render_transmittance_from_density(starts, starts + 1, sigmas)[0]
        tensor([1.0000, 0.5000])
    """
    return render_weight_from_density(t_starts, t_ends, sigmas, packed_info, ray_indices, n_rays, prefix_trans)[1:]


@torch.no_grad()
def render_visibility_from_alpha(
    alphas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """Return a mask of the samples with transmittance >= `early_stop_eps` and alpha >= `alpha_thre`.

    Args:
        alphas: [...,S], or packed [S]; the opacity of each sample.
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.
        early_stop_eps: the minimum transmittance.
        alpha_thre: the minimum alpha.
        prefix_trans: a factor on the transmittance, which broadcasts to the samples' shape.

    Returns:
        A bool tensor in the shape of `alphas`.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.render_visibility_from_alpha(torch.tensor([0.5, 0.5]), early_stop_eps=0.6).tolist()
        [True, False]
    """
    trans = render_transmittance_from_alpha(alphas, packed_info, ray_indices, n_rays, prefix_trans)
    return _is_visible(trans, alphas, early_stop_eps, alpha_thre)


@torch.no_grad()
def render_visibility_from_density(
    t_starts: Tensor,
    t_ends: Tensor,
    sigmas: Tensor,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    early_stop_eps: float = 1e-4,
    alpha_thre: float = 0.0,
    prefix_trans: Tensor | None = None,
) -> Tensor:
    """Return a mask of the samples with transmittance >= `early_stop_eps` and alpha >= `alpha_thre`.

    Args:
        t_starts: [...,S], or packed [S]; the distance at which each interval starts.
        t_ends: the distance at which each interval ends, in the shape of `t_starts`.
        sigmas: the density per unit length; broadcasts with `t_starts`.
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.
        early_stop_eps: the minimum transmittance.
        alpha_thre: the minimum alpha.
        prefix_trans: a factor on the transmittance, which broadcasts to the samples' shape.

    Returns:
        A bool tensor in the broadcast shape of `t_starts`, `t_ends` and `sigmas`.

    Raises:
        ValueError: if a shape is invalid.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> starts, sigmas = torch.arange(2.0), torch.full((2,), 2.0).log()
        >>> nerfacc.render_visibility_from_density(starts, starts + 1, sigmas, early_stop_eps=0.6).tolist()
        [True, False]
    """
    terms = render_transmittance_from_density(t_starts, t_ends, sigmas, packed_info, ray_indices, n_rays, prefix_trans)
    return _is_visible(*terms, early_stop_eps, alpha_thre)


def accumulate_along_rays(
    weights: Tensor, values: Tensor | None = None, ray_indices: Tensor | None = None, n_rays: int | None = None
) -> Tensor:
    """Sum `weights` * `values` along each ray, or `weights` if `values` is None.

    Args:
        weights: [...,S], or packed [S].
        values: [...,S,C], or None.
        ray_indices: sorted integers [S], the ray of each packed sample.
        n_rays: the ray count for `ray_indices`.

    Returns:
        [...,C], or [n_rays,C] for packed samples. C is 1 if `values` is None.

    Raises:
        ValueError: if a shape is invalid, or `ray_indices` is given without `n_rays`.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.accumulate_along_rays(torch.tensor([0.5, 0.25]))
        tensor([0.7500])
    """
    terms = _apply_weights(weights, values)
    if ray_indices is None:
        return terms.sum(-2)
    if n_rays is None:
        raise ValueError("accumulate_along_rays requires n_rays with ray_indices, but n_rays is None")
    check_float("packed weights", weights, "S")
    check_integers("ray_indices", ray_indices, len(weights))
    return terms.new_zeros(n_rays, terms.shape[-1]).index_add_(0, ray_indices, terms)


def accumulate_along_rays_(
    weights: Tensor, values: Tensor | None = None, ray_indices: Tensor | None = None, outputs: Tensor | None = None
) -> None:
    """Add `accumulate_along_rays` to `outputs`.

    Args:
        weights: [...,S], or packed [S].
        values: [...,S,C], or None.
        ray_indices: sorted integers [S], the ray of each packed sample.
        outputs: [...,C], or [n_rays,C] for packed samples. It is modified in place.

    Raises:
        ValueError: if a shape is invalid, or `outputs` is None.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> outputs = torch.ones(1)
        >>> nerfacc.accumulate_along_rays_(torch.tensor([0.5, 0.25]), outputs=outputs)
        >>> outputs
        tensor([1.7500])
    """
    if outputs is None:
        raise ValueError("accumulate_along_rays_ requires outputs, but outputs is None")
    check_shape("outputs", outputs, "..." if ray_indices is None else "n_rays", "C")
    sums = accumulate_along_rays(weights, values, ray_indices, len(outputs))
    outputs.add_(broadcast_argument("the accumulated values", sums, outputs.shape, "outputs"))


def _can_fuse_background(background: Tensor | None, shape: tuple[int | None, ...], dtype: torch.dtype) -> bool:
    """Whether adding `background` leaves the colours' shape and dtype unchanged. A size of None is unknown."""
    if not isinstance(background, Tensor) or background.dtype is not dtype or not 0 < background.ndim <= len(shape):
        return False
    return all([background.shape[axis] in (1, shape[axis]) for axis in range(-background.ndim, 0)])


def _evaluate_empty_field(
    field: Field, empty: Tensor, ray_indices: Tensor | None, n_rays: int | None, background: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return empty colours and densities that are attached to the graph of `field`, so a backward pass can run."""
    if not torch.is_grad_enabled() and isinstance(background, Tensor) and background.shape[-1:].numel() > 1:
        return empty.new_empty(*empty.shape, background.shape[-1]), empty
    if ray_indices is None or not n_rays:
        return field(empty, empty, ray_indices)
    rgbs, density = field(
        empty.new_zeros(1), empty.new_ones(1), ray_indices.new_zeros(1)
    )  # a field may require one sample
    return rgbs[:0], density[:0]


def _compute_sample_terms(
    density: Tensor, deltas: Tensor | None, prefix: Tensor | None, *packing: Any
) -> tuple[Tensor, Tensor, Tensor]:
    weights, trans, alphas, _, _ = composite_samples(density, deltas, None, *packing, return_terms=True)
    if prefix is None:
        return weights, trans, alphas
    if isinstance(prefix, Tensor):
        prefix = broadcast_argument("prefix_trans", prefix.to(trans.dtype), trans.shape, "the samples")
    return weights * prefix, trans * prefix, alphas


def _is_visible(trans: Tensor, alphas: Tensor, min_trans: float, min_alpha: float) -> Tensor:
    return (trans >= min_trans) & (alphas >= min_alpha) if min_alpha > 0 else trans >= min_trans


def _apply_weights(weights: Tensor, values: Tensor | None) -> Tensor:
    check_shape("weights", weights, "...", "S")
    if values is None:
        return weights[..., None]
    if values.shape[:-1] != weights.shape:
        raise ValueError(f"values must have shape {[*weights.shape, 'C']}, not {list(values.shape)}")
    return weights[..., None] * values
