"""Scalar functions, 3-vectors and 3x3 matrices for kernels."""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

# The elementary functions are implemented here because libdevice is unavailable in the interpreter.


INFINITE_LOGIT = constexpr(1e4)
PI = constexpr(math.pi)


@triton.jit
def expm1(x: tensor) -> tensor:
    series = 1 / 24 + x * (1 / 120 + x * (1 / 720 + x * (1 / 5040)))
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * series))
    return tl.where(tl.abs(x) < 0.35, series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tensor) -> tensor:
    z = x / (2 + x)  # log1p(x) = 2 atanh(z)
    series = 2 * z * (1 + z * z * (1 / 3 + z * z * (1 / 5 + z * z * (1 / 7 + z * z * (1 / 9)))))
    return tl.where(tl.abs(z) < 0.2, series, tl.log(1 + x))


@triton.jit
def softplus(x: tensor) -> tensor:
    return tl.where(x < 0, 0.0, x) + log1p(tl.exp(-tl.abs(x)))


@triton.jit
def atan2(y: tensor, x: tensor) -> tensor:
    """Return the angle of (x, y) in [-pi, pi], with an error of at most 3e-7; 0 at the origin."""
    ratio = tl.minimum(tl.abs(x), tl.abs(y)) / tl.maximum(tl.maximum(tl.abs(x), tl.abs(y)), 1e-30)
    is_shifted = ratio > 0.4142  # tan(pi / 8)
    z, series = tl.where(is_shifted, (ratio - 1) / (ratio + 1), ratio), 0.0
    for denominator in tl.static_range(15, 0, -2):
        series = 1 / denominator - z * z * series
    angle = z * series + tl.where(is_shifted, PI / 4, 0.0)
    angle = tl.where(tl.abs(y) > tl.abs(x), PI / 2 - angle, angle)
    return tl.where(x < 0, PI - angle, angle) * tl.where(y < 0, -1.0, 1.0)


@triton.jit
def clamp_infinite_logit(x: tensor) -> tensor:
    """Replace an infinite logit with +-`INFINITE_LOGIT`, because interpolation would compute 0 * inf = NaN."""
    return tl.where(tl.abs(x) == float("inf"), tl.where(x > 0, INFINITE_LOGIT, -INFINITE_LOGIT), x)


@triton.jit
def clamp(x: tensor, low: tensor, high: tensor) -> tensor:
    """Clamp `x` to [low, high]. Unlike `tl.minimum` and `tl.maximum`, this propagates NaN."""
    return tl.where(x < low, low, tl.where(x > high, high, x))


@triton.jit
def as_mask(condition: tensor) -> tensor:
    """Convert a scalar comparison to a boolean mask. Triton 3.9's interpreter would upcast it and reject the mask."""
    return tl.where(condition, True, False)


@triton.jit
def any_lane(mask: tensor) -> tensor:
    return tl.max(mask.to(tl.int32)) > 0


@triton.jit
def shift_columns(terms: tensor, SHIFT: constexpr, fill_value: tensor) -> tensor:
    """Return `terms[:, j + SHIFT]` for each column j, or `fill_value` where that index is out of range."""
    neighbour = tl.arange(0, terms.shape[1])[None, :] + SHIFT
    exists = (neighbour >= 0) & (neighbour < terms.shape[1])
    return tl.where(
        exists, tl.gather(terms, tl.broadcast_to(tl.where(exists, neighbour, 0), terms.shape), 1), fill_value
    )


@triton.jit
def exclusive_cumsum(terms: tensor, REVERSE: constexpr) -> tensor:
    """Return the exclusive cumulative sum of each row. Subtracting `terms` from the inclusive sum would cancel."""
    return tl.cumsum(shift_columns(terms, 1 if REVERSE else -1, 0.0), 1, reverse=REVERSE)


# Vectors as tuples of three, and matrices as tuples of three rows.


@triton.jit
def load3(pointer: tensor, stride: tensor) -> tl.tuple:
    return tl.load(pointer), tl.load(pointer + stride), tl.load(pointer + 2 * stride)


@triton.jit
def load_matrix(pointer: tensor, row_stride: tensor) -> tl.tuple:
    return load3(pointer, 1), load3(pointer + row_stride, 1), load3(pointer + 2 * row_stride, 1)


@triton.jit
def cast3_fp32(a: tl.tuple) -> tl.tuple:
    return a[0].to(tl.float32), a[1].to(tl.float32), a[2].to(tl.float32)


@triton.jit
def subtract3(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@triton.jit
def multiply3(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@triton.jit
def divide3(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[0] / b[0], a[1] / b[1], a[2] / b[2]


@triton.jit
def scale3(a: tl.tuple, factor: tensor) -> tl.tuple:
    return a[0] * factor, a[1] * factor, a[2] * factor


@triton.jit
def fma3(a: tl.tuple, direction: tl.tuple, t: tensor) -> tl.tuple:
    return a[0] + direction[0] * t, a[1] + direction[1] * t, a[2] + direction[2] * t


@triton.jit
def mask3(a: tl.tuple, mask: tensor) -> tl.tuple:
    """Return `a` where `mask` is true and 0 elsewhere, even if `a` is non-finite there."""
    return tl.where(mask, a[0], 0.0), tl.where(mask, a[1], 0.0), tl.where(mask, a[2], 0.0)


@triton.jit
def dot3(a: tl.tuple, b: tl.tuple) -> tensor:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@triton.jit
def cross3(a: tl.tuple, b: tl.tuple) -> tl.tuple:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@triton.jit
def apply_matrix(matrix: tl.tuple, a: tl.tuple) -> tl.tuple:
    return dot3(matrix[0], a), dot3(matrix[1], a), dot3(matrix[2], a)


@triton.jit
def multiply_by_inverse(left: tl.tuple, right: tl.tuple) -> tl.tuple:
    """Return `left @ inverse(right)`, computed from the adjugate of `right`."""
    columns = cross3(right[1], right[2]), cross3(right[2], right[0]), cross3(right[0], right[1])
    factor = 1 / dot3(right[0], columns[0])
    rows = apply_matrix(columns, left[0]), apply_matrix(columns, left[1]), apply_matrix(columns, left[2])
    return scale3(rows[0], factor), scale3(rows[1], factor), scale3(rows[2], factor)
