"""Real spherical harmonics for kernels.

Basis function n(n+1) + m is a constant times d^|m| P_n/dz^|m| times the real (m >= 0) or imaginary (m < 0) part of (x +
iy)^|m|.
"""

import math

import triton
import triton.language as tl
from triton.language import constexpr, tensor

from .math import dot3, scale3

FP32_MIN_NORMAL = constexpr(2.0**-126)


@triton.constexpr_function
def _compute_legendre_coefficient(n: int, m: int, derivative_order: int, power: int) -> float:
    """Return the coefficient of z^power in a derivative of P_n, times the normalization of harmonic (n, m)."""
    j = (n - derivative_order - power) // 2
    legendre = (-1) ** j * math.comb(n, j) * math.comb(2 * n - 2 * j, n) / 2**n
    norm = (-1) ** m * math.sqrt((2 if m else 1) * (2 * n + 1) / (4 * math.pi * math.perm(n + m, 2 * m)))
    return norm * legendre * math.perm(n - 2 * j, derivative_order)


@triton.jit
def _evaluate_legendre(z: tensor, N: constexpr, M: constexpr, ORDER: constexpr) -> tensor:
    """Evaluate derivative `ORDER` of P_N, normalized for harmonic (N, M), by Horner's rule in z^2."""
    value = tl.full(z.shape, _compute_legendre_coefficient(N, M, ORDER, N - ORDER), tl.float32)
    for j in tl.static_range(1, (N - ORDER) // 2 + 1):
        value = value * (z * z) + _compute_legendre_coefficient(N, M, ORDER, N - ORDER - 2 * j)
    return value * z if (N - ORDER) % 2 == 1 else value


@triton.jit
def _compute_complex_powers(direction: tl.tuple, DEGREE: constexpr) -> tl.tuple:
    """Return the real and the imaginary parts of (x + iy)^m, for m from 0 to `DEGREE`."""
    real = (tl.full(direction[0].shape, 1.0, tl.float32), direction[0])
    imaginary = (tl.full(direction[0].shape, 0.0, tl.float32), direction[1])
    for m in tl.static_range(1, DEGREE):
        real += (direction[0] * real[m] - direction[1] * imaginary[m],)
        imaginary += (direction[0] * imaginary[m] + direction[1] * real[m],)
    return real, imaginary


@triton.jit
def normalize_direction(vector: tl.tuple) -> tl.tuple:
    """Return `vector` scaled to unit length without overflow, and its inverse length. Both are 0 for a zero vector."""
    max_component = tl.maximum(tl.maximum(tl.abs(vector[0]), tl.abs(vector[1])), tl.abs(vector[2]))
    prescale = tl.where(max_component < FP32_MIN_NORMAL, 0.0, 1 / max_component)
    scaled = scale3(vector, prescale)
    inverse_norm = tl.rsqrt(tl.where(prescale == 0, 1.0, dot3(scaled, scaled)))
    return scale3(scaled, inverse_norm), prescale * inverse_norm


@triton.jit
def evaluate_sh_basis(direction: tl.tuple, DEGREE: constexpr) -> tl.tuple:
    """Return the (DEGREE + 1)^2 basis functions at the unit vector `direction`."""
    real, imaginary = _compute_complex_powers(direction, DEGREE)
    terms = ()
    for n in tl.static_range(DEGREE + 1):
        for j in tl.static_range(n):
            terms += (_evaluate_legendre(direction[2], n, n - j, n - j) * imaginary[n - j],)
        for m in tl.static_range(n + 1):
            terms += (_evaluate_legendre(direction[2], n, m, m) * real[m],)
    return terms


@triton.jit
def backpropagate_sh_basis(direction: tl.tuple, grad_basis: tl.tuple, DEGREE: constexpr) -> tl.tuple:
    """Return the gradient with respect to `direction`, treating x, y and z as independent, given `grad_basis`."""
    real, imaginary = _compute_complex_powers(direction, DEGREE)
    x = tl.full(direction[0].shape, 0.0, tl.float32)
    y, z = x, x
    for n in tl.static_range(1, DEGREE + 1):
        z += grad_basis[n * (n + 1)] * _evaluate_legendre(direction[2], n, 0, 1)
        for m in tl.static_range(1, n + 1):
            a, b = grad_basis[n * (n + 1) + m], grad_basis[n * (n + 1) - m]
            polar_factor = m * _evaluate_legendre(direction[2], n, m, m)
            x += polar_factor * (a * real[m - 1] + b * imaginary[m - 1])
            y += polar_factor * (b * real[m - 1] - a * imaginary[m - 1])
            if m < n:
                z += _evaluate_legendre(direction[2], n, m, m + 1) * (a * real[m] + b * imaginary[m])
    return x, y, z
