"""The softmax probability of each candidate in excess of the uniform distribution."""

import torch
from torch import Tensor
from torch.nn.functional import hardtanh

from evidence_transport.precision import upcast

MIN_EXPONENT = -40.0  # 1 + exp(MIN_EXPONENT) rounds to 1, even in FP64


def compute_excess_mass(scores: Tensor, valid: Tensor, temperature: float, min_candidates: int, dim: int) -> Tensor:
    """Return clamp((k p - 1) / (k - 1), 0, 1), for the softmax p over the k valid scores along `dim`."""
    k = valid.sum(dim, keepdim=True, dtype=scores.dtype)
    valid, k = valid & (k >= max(min_candidates, 2)), k.clamp(min=2)
    scores = torch.where(valid, scores, torch.finfo(scores.dtype).min)
    exponent = ((scores - scores.detach().amax(dim, keepdim=True)) / temperature).clamp(min=MIN_EXPONENT)
    # k p - 1 = (k e - sum e) / sum exp. With expm1 a nearly flat profile stays accurate, and a flat one gives 0.
    e = torch.expm1(exponent) * valid
    mass = (k * e - e.sum(dim, keepdim=True)) / (torch.exp(exponent).sum(dim, keepdim=True) * (k - 1))
    return hardtanh(mass, 0, 1) * valid


def localization_mass(scores: Tensor, valid: Tensor | None, temperature: float, min_candidates: int) -> Tensor:
    """Return `compute_excess_mass` along the last axis of `scores` [...,K], in their dtype."""
    if scores.numel() == 0:
        return scores.clone()
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
    return compute_excess_mass(upcast(scores), valid, temperature, min_candidates, dim=-1).to(scores.dtype)
