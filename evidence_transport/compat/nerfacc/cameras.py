"""OpenCV's lens models, inverted by Newton's method. Points are in focal lengths from the principal point."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...geometry.validation import check_float, check_shape
from ...ops.validation import broadcast_shapes
from ...precision import upcast


@torch.no_grad()
def opencv_lens_undistortion(uv: Tensor, params: Tensor, eps: float = 1e-6, iters: int = 10) -> Tensor:
    """Return the undistorted `uv` [...,2]. `params` holds the first 0, 1, 2, 4 or 8 of (k1 k2 p1 p2 k3 k4 k5 k6)."""
    check_float("uv", uv, "...", 2)
    _check_params(uv, params)
    if params.shape[-1] not in (0, 1, 2, 4, 8):
        raise ValueError(f"params must hold 0, 1, 2, 4 or 8 coefficients on the last axis, not {params.shape[-1]}")
    k1, k2, p1, p2, k3, k4, k5, k6 = pad(upcast(params), (0, 8 - params.shape[-1])).unbind(-1)
    x, y = u, v = upcast(uv).unbind(-1)
    for _ in range(iters):
        r2 = x * x + y * y
        numerator, d_numerator = _evaluate_polynomial(r2, k1, k2, k3)
        denominator, d_denominator = _evaluate_polynomial(r2, k4, k5, k6)
        gain = numerator / denominator + 2 * (p2 * x + p1 * y)
        slope = 2 * (d_numerator - numerator / denominator * d_denominator) / denominator
        residual_x, residual_y = gain * x + p2 * r2 - u, gain * y + p1 * r2 - v
        xx, yy = gain + x * (slope * x + 4 * p2), gain + y * (slope * y + 4 * p1)  # the Jacobian, which is symmetric
        xy = slope * x * y + 2 * (p1 * x + p2 * y)
        determinant = xx * yy - xy * xy
        inverse = torch.where(determinant.abs() < eps, 0, 1 / determinant)
        x = x - (yy * residual_x - xy * residual_y) * inverse
        y = y - (xx * residual_y - xy * residual_x) * inverse
    return torch.stack([x, y], -1).to(uv.dtype)


@torch.no_grad()
def opencv_lens_undistortion_fisheye(uv: Tensor, params: Tensor, eps: float = 1e-6, iters: int = 10) -> Tensor:
    """Return the undistorted `uv` [...,2] for fisheye `params` (k1 k2 k3 k4), up to 90 degrees from the axis."""
    check_float("uv", uv, "...", 2)
    check_float("params", params, "...", 4)
    _check_params(uv, params)
    angle = distorted_angle = upcast(uv).norm(dim=-1).clamp(max=math.pi / 2)
    for _ in range(iters):
        gain, slope = _evaluate_polynomial(angle * angle, *upcast(params).unbind(-1))
        angle = angle - (angle * gain - distorted_angle) / (gain + 2 * angle * angle * slope)
    return (uv * torch.where(distorted_angle > eps, angle.tan() / distorted_angle, 1)[..., None]).to(uv.dtype)


def _check_params(uv: Tensor, params: Tensor) -> None:
    check_shape("params", params, "...", "K")
    broadcast_shapes(**{"uv's leading axes": uv.shape[:-1], "params' leading axes": params.shape[:-1]})


def _evaluate_polynomial(x: Tensor, *coefficients: Tensor) -> tuple[Tensor, Tensor]:
    """Return 1 + c1 x + c2 x^2 + ..., and its derivative."""
    value = slope = torch.zeros_like(x)
    for coefficient in (*reversed(coefficients), x.new_ones(())):
        value, slope = value * x + coefficient, slope * x + value
    return value, slope
