"""Real spherical harmonics, in the order and with the signs of Gaussian splatting."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from evidence_transport.geometry.projection import normalize_vectors
from evidence_transport.precision import get_compute_dtype

MAX_DEGREE = 4
SH_NORMALIZATION = {
    (n, m): (-1) ** m * math.sqrt((2 if m else 1) * (2 * n + 1) / (4 * math.pi * math.perm(n + m, 2 * m)))
    for n in range(MAX_DEGREE + 1)
    for m in range(n + 1)
}
SH_DC_CONSTANT = SH_NORMALIZATION[0, 0]


def evaluate_sh_basis(degree: int, dirs: Tensor) -> Tensor:
    """Return the basis Y [...,(degree+1)^2] at `dirs` [...,3].

    Entry n(n+1) +- m is a constant, times d^m P_n/dz^m, times the real (+) or imaginary (-) part of (x + iy)^m.
    """
    x, y, z = normalize_vectors(torch.stack(dirs.unbind(-1)), 0)
    terms, real, imaginary = {}, [z**0, x], [torch.zeros_like(z), y]
    for m in range(1, degree):
        real.append(x * real[m] - y * imaginary[m])
        imaginary.append(x * imaginary[m] + y * real[m])
    for m in range(degree + 1):
        previous, legendre = 0.0, float(math.prod(range(1, 2 * m, 2)))
        for n in range(m, degree + 1):
            factor = SH_NORMALIZATION[n, m] * legendre
            terms[n * (n + 1) + m] = factor * real[m]
            if m > 0:
                terms[n * (n + 1) - m] = factor * imaginary[m]
            if n < degree:
                a, b = (2 * n + 1) / (n + 1 - m), (n + m) / (n + 1 - m)
                previous, legendre = legendre, a * legendre * z - b * previous
    return torch.stack([terms[k] for k in range(len(terms))]).movedim(0, -1)


def sum_weighted_rows(basis: Tensor, coeffs: Tensor) -> Tensor:
    return (basis[..., None] * coeffs).sum(-2)


def spherical_harmonics(
    degree: int,
    dirs: Tensor,
    coeffs: Tensor,
    masks: Tensor | None,
    *,
    sum_weighted_rows: Callable[..., Tensor] = sum_weighted_rows,
) -> Tensor:
    """Return sum_k coeffs_k Y_k(dirs), [...,3], for `dirs` [...,3] and `coeffs` [...,K,3]; 0 where `masks` is false."""
    dirs = dirs if masks is None else torch.where(masks[..., None], dirs, 0)
    basis = evaluate_sh_basis(degree, dirs.to(get_compute_dtype(coeffs)))
    color = sum_weighted_rows(basis, coeffs[..., : basis.shape[-1], :]).to(coeffs.dtype)
    return color if masks is None else torch.where(masks[..., None], color, 0)
