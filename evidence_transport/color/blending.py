"""The two orders of decoding and blending ray samples, and the difference between them."""

import warnings
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ..chunking import run_in_row_chunks
from ..geometry.validation import check_float, check_same_device
from ..nn import FusedMLP
from ..ops import use_backend
from ..precision import upcast
from .analysis import compute_gradient, detach_for_autograd, enable_autograd
from .decoders import Decoder, check_broadcast_shapes

MIN_OPACITY = 1e-20  # a lower opacity is treated as 0, so that the gradient of the division stays finite
NONSMOOTH_ACTIVATIONS = (nn.ReLU, nn.LeakyReLU, nn.PReLU, nn.RReLU, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish)


class OrderGap(NamedTuple):
    """The difference between the two orders, and its second-order estimate. Each is [...,C]."""

    exact: Tensor
    estimate: Tensor


def decode_then_blend(decoder: Decoder, weights: Tensor, codes: Tensor, dirs: Tensor) -> Tensor:
    """Compute sum_i w_i C(z_i). The decoder runs once per sample.

    Args:
        decoder: C, which maps codes and directions to colours.
        weights: [...,S], from `et.composite` or any rasteriser.
        codes: [...,S,Z].
        dirs: [...,3], each ray's direction.

    Returns:
        The colours [...,C].

    Raises:
        ValueError: if the shapes disagree.

    Examples:
        >>> weights, codes = torch.tensor([0.25, 0.25]), torch.tensor([[1.0], [3.0]])
        >>> et.color.decode_then_blend(lambda z, d: z.square(), weights, codes, torch.ones(3)).item()
        2.5
    """
    _check_samples(weights, codes, dirs)
    colors = decoder(codes, dirs[..., None, :])
    return _blend_samples(weights, colors).to(colors.dtype)


def blend_then_decode(
    decoder: Decoder, weights: Tensor, codes: Tensor, dirs: Tensor, *, normalize: bool = True
) -> Tensor:
    """Compute opacity * C(sum_i w_i z_i / opacity), where opacity = sum_i w_i. The decoder runs once per ray.

    Args:
        decoder: C, which maps codes and directions to colours.
        weights: [...,S], from `et.composite` or any rasteriser.
        codes: [...,S,Z].
        dirs: [...,3], each ray's direction.
        normalize: if False, compute C(sum_i w_i z_i) instead.

    Returns:
        The colours [...,C]. An empty ray gives 0, or C(0) with `normalize=False`.

    Raises:
        ValueError: if the shapes disagree.

    Examples:
        >>> weights, codes = torch.tensor([0.25, 0.25]), torch.tensor([[1.0], [3.0]])
        >>> et.color.blend_then_decode(lambda z, d: z.square(), weights, codes, torch.ones(3)).item()
        2.0
    """
    _check_samples(weights, codes, dirs)
    if not normalize:
        return decoder(_blend_samples(weights, codes).to(codes.dtype), dirs)
    return _decode_mean(
        decoder, _blend_samples(weights, codes), upcast(weights).sum(-1, keepdim=True), dirs, codes.dtype
    )


def decode_blended(decoder: Decoder, blended: Tensor, opacity: Tensor, dirs: Tensor) -> Tensor:
    """Compute `blend_then_decode` from codes that a rasteriser has already blended, with no background.

    Args:
        decoder: maps codes and directions to colours.
        blended: [...,Z], sum_i w_i z_i.
        opacity: [...] or [...,1], sum_i w_i.
        dirs: [...,3], each ray's direction.

    Returns:
        The colours [...,C].

    Raises:
        ValueError: if the shapes disagree.

    Examples:
        >>> et.color.decode_blended(lambda z, d: z.square(), torch.ones(1), torch.tensor(0.5), torch.ones(3)).item()
        2.0
    """
    check_broadcast_shapes(blended=(blended, "Z"), dirs=(dirs, 3))
    if isinstance(opacity, Tensor) and opacity.shape == blended.shape[:-1]:
        opacity = opacity[..., None]
    check_float("opacity", opacity, *blended.shape[:-1], 1)
    check_same_device(blended=blended, opacity=opacity)
    return _decode_mean(decoder, blended, upcast(opacity), dirs, blended.dtype)


def order_gap(decoder: Decoder, weights: Tensor, codes: Tensor, dirs: Tensor) -> OrderGap:
    """Compute sum_i w_i C(z_i) - C(mean z) with normalised weights, and its estimate tr(Hessian_C(mean z) Cov(z))/2.

    The gap times the opacity equals `decode_then_blend` minus `blend_then_decode`.

    Args:
        decoder: C. The estimate requires a smooth decoder; a piecewise-linear activation causes a warning.
        weights: [...,S].
        codes: [...,S,Z].
        dirs: [...,3], each ray's direction.

    Returns:
        The exact gap and its estimate, each [...,C] and detached. An empty ray gives 0.

    Raises:
        ValueError: if the shapes disagree.

    Examples:
        >>> weights, codes = torch.tensor([0.25, 0.25]), torch.tensor([[1.0], [3.0]])
        >>> [gap.item() for gap in et.color.order_gap(lambda z, d: z.square(), weights, codes, torch.ones(3))]
        [1.0, 1.0]
    """
    ray_shape = _check_samples(weights, codes, dirs)
    if isinstance(decoder, nn.Module) and any(map(_has_piecewise_linear_activation, decoder.modules())):
        warnings.warn(
            "decoder has a piecewise-linear activation; the estimate omits its contribution to the gap", stacklevel=2
        )
    with enable_autograd(), use_backend("reference"):  # kernels use the reference for second derivatives anyway
        inputs = (
            upcast(detach_for_autograd(weights)),
            detach_for_autograd(codes),
            detach_for_autograd(dirs).expand(*ray_shape, 3)[..., None, :],
        )
        return OrderGap(
            *run_in_row_chunks(partial(_compute_order_gap, decoder), ray_shape, 64 * weights.shape[-1], *inputs)
        )


def _has_piecewise_linear_activation(module: nn.Module) -> bool:
    if isinstance(module, FusedMLP):
        return bool({module.activation, module.output_activation} & {"relu", "leaky_relu"})
    return isinstance(module, NONSMOOTH_ACTIVATIONS)


def _compute_order_gap(decoder: Decoder, weights: Tensor, codes: Tensor, dirs: Tensor) -> OrderGap:
    normalized_weights = _divide_by_opacity(weights, weights.sum(-1, keepdim=True))
    mean = _blend_samples(normalized_weights, codes)[..., None, :]
    # The trace is the weighted sum of second derivatives along each sample's own offset from the mean.
    step = mean.new_zeros(*weights.shape, 1, requires_grad=True)
    mean_color = decoder((mean + step * (codes - mean)).to(codes.dtype), dirs)
    curvature = torch.cat(
        [
            compute_gradient(compute_gradient(channel, step, create_graph=True), step)
            for channel in mean_color.unbind(-1)
        ],
        -1,
    )
    with torch.no_grad():
        return OrderGap(
            _blend_samples(normalized_weights, upcast(decoder(codes, dirs)) - mean_color),
            _blend_samples(normalized_weights, curvature) / 2,
        )


def _check_samples(weights: Tensor, codes: Tensor, dirs: Tensor) -> tuple[int, ...]:
    """Validate the shapes and devices, and return the rays' batch shape."""
    check_float("weights", weights, "...", "S")
    check_float("codes", codes, *weights.shape, "Z")
    check_same_device(weights=weights, codes=codes)
    ray_shape = check_broadcast_shapes(weights=(weights, "S"), dirs=(dirs, 3))
    if ray_shape != weights.shape[:-1]:
        raise ValueError(f"dirs {list(dirs.shape)} must have one direction per ray of weights {list(weights.shape)}")
    return ray_shape


def _blend_samples(weights: Tensor, values: Tensor) -> Tensor:
    return (upcast(weights)[..., None] * values).sum(-2)


def _divide_by_opacity(values: Tensor, opacity: Tensor) -> Tensor:
    return values / torch.where(opacity < MIN_OPACITY, torch.inf, opacity)


def _decode_mean(decoder: Decoder, blended: Tensor, opacity: Tensor, dirs: Tensor, dtype: torch.dtype) -> Tensor:
    color = decoder(_divide_by_opacity(blended, opacity).to(dtype), dirs)
    return (opacity * color).to(color.dtype)
