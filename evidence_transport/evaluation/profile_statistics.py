"""Statistics of the depth profiles of V6a.1. They require no labels."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Cameras, Grid
from ..geometry.validation import check_float, check_mask
from ..ops import localization_mass, profile_scores
from ..ops.evidence import DEFAULT_TEMPERATURE, appearance_evidence

MIN_CANDIDATES = 3


class ProfileStatistics(NamedTuple):
    """Statistics of the eligible profiles: those with a valid centre and k >= 3 valid candidates.

    Attributes:
        profiles: number of eligible profiles. If it is 0, the statistics over them are NaN.
        counted: fraction of all profiles that are eligible.
        contributing: fraction of eligible profiles with nonzero mass.
        center_rate: fraction in which the centre has the highest score. Ties are split equally.
        chance: mean of 1/k, the expected `center_rate` for random scores.
        off_center: fraction of the total mass on candidates other than the centre.
        entropy: mean entropy of the softmax, divided by log k.
        winners: for each candidate, the fraction in which it has the highest score.

    Examples:
        >>> profile_statistics(torch.tensor([[0.0, 0.0, 1.0]])).winners
        (0.0, 0.0, 1.0)
    """

    profiles: int
    counted: float
    contributing: float
    center_rate: float
    chance: float
    off_center: float
    entropy: float
    winners: tuple[float, ...]


class Telemetry(NamedTuple):
    """The result of `profile_telemetry`.

    Attributes:
        all: statistics of all eligible profiles.
        confident: statistics of the eligible profiles in the top decile of V5 confidence, including ties.
    """

    all: ProfileStatistics
    confident: ProfileStatistics


@torch.no_grad()
def profile_telemetry(
    images: Tensor, cameras: Cameras, grid: Grid, *, masks: Tensor | None = None, backend: str = "auto"
) -> Telemetry:
    """Compute the statistics of the depth profiles of every view through every voxel.

    Args:
        images: [B,V,3,h,w], floats in [0,1] or uint8.
        cameras: [B,V].
        grid: the voxel grid.
        masks: bool [B,V,h,w], true for valid pixels.
        backend: "auto", "reference" or "triton".

    Returns:
        The statistics of all profiles and of the most confident decile.

    Examples:
        >>> room = et.data.procedural_room(0, views=4, size=(24, 32))
        >>> grid = et.Grid(torch.tensor([[[-2.0, -2, 2], [2, 2, 6]]]), (6, 6, 6))
        >>> len(profile_telemetry(room.images, room.cameras, grid).all.winners)
        5
    """
    scores, valid = profile_scores(images, cameras, grid, masks=masks, backend=backend)
    confidence = appearance_evidence(images, cameras, grid, masks=masks, validate=False, backend=backend).confidence
    sorted_confidence = confidence.expand(valid.shape[:-1])[_is_counted_profile(valid)].sort(descending=True).values
    min_confidence = sorted_confidence[(len(sorted_confidence) - 1) // 10] if len(sorted_confidence) else 0
    confident = valid & (confidence >= min_confidence)[..., None]
    return Telemetry(*(profile_statistics(scores, mask, backend=backend) for mask in (valid, confident)))


@torch.no_grad()
def profile_statistics(scores: Tensor, valid: Tensor | None = None, *, backend: str = "auto") -> ProfileStatistics:
    """Compute the statistics of arbitrary depth profiles.

    Args:
        scores: [...,K], with K odd. The centre is candidate K // 2.
        valid: bool [...,K]. Default: all true.
        backend: "auto", "reference" or "triton".

    Returns:
        The `ProfileStatistics` of the eligible profiles.

    Raises:
        ValueError: if K is even or the shapes differ.

    Examples:
        >>> profile_statistics(torch.tensor([[0.0, 1.0, 0.0]])).center_rate
        1.0
    """
    check_float("scores", scores, "...", "K")
    check_mask("valid", valid, *scores.shape)
    if scores.shape[-1] % 2 == 0:
        raise ValueError(f"scores must have an odd number of candidates on its last axis, not {scores.shape[-1]}")
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
    is_counted, center = _is_counted_profile(valid), scores.shape[-1] // 2
    scores, valid = scores[is_counted], valid[is_counted]
    mass = localization_mass(scores, valid, temperature=DEFAULT_TEMPERATURE, backend=backend).double()

    scores, k = scores.double().masked_fill(~valid, -math.inf), valid.sum(-1).double()
    is_best = (scores == scores.amax(-1, keepdim=True)).double()
    winners = (is_best / is_best.sum(-1, keepdim=True)).mean(0).tolist()
    entropy = torch.special.entr((scores / DEFAULT_TEMPERATURE).softmax(-1)).sum(-1) / k.log()
    return ProfileStatistics(
        profiles=len(scores),
        counted=float(is_counted.double().mean()),
        contributing=float((mass > 0).any(-1).double().mean()),
        center_rate=winners[center],
        chance=float((1 / k).mean()),
        off_center=float(1 - mass[:, center].sum() / mass.sum()),
        entropy=float(entropy.mean()),
        winners=tuple(winners),
    )


def _is_counted_profile(valid: Tensor) -> Tensor:
    return valid[..., valid.shape[-1] // 2] & (valid.sum(-1) >= MIN_CANDIDATES)
