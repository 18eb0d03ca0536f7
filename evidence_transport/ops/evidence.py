"""Photo-consistency evidence on the voxel grid: profile scores, and appearance, center and transport evidence.

With the default offsets, the evidence compares candidates up to two cells from each voxel.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Cameras, Grid
from ..geometry.grid import compute_cell_aspect, make_flat_cell_coordinates, world_to_grid
from ..geometry.validation import check_float, check_same_device
from ..reference.evidence import place_candidates
from .backend import select_backend
from .validation import (
    DEFAULT_OFFSETS,
    check_count,
    check_evidence_inputs,
    check_geometry,
    check_offsets,
    check_positive,
    check_unit_range,
    detach_if_needed,
)

__all__ = [
    "AppearanceEvidence",
    "DualEvidence",
    "TransportEvidence",
    "appearance_evidence",
    "center_evidence",
    "transport_evidence",
]

DEFAULT_TEMPERATURE = 0.05


class AppearanceEvidence(NamedTuple):
    """The result of `appearance_evidence`."""

    confidence: Tensor  # [B,1,D,H,W]
    color: Tensor  # [B,3,D,H,W]
    provenance: Tensor  # [B,V,D,H,W], each view's weight in the color


class DualEvidence(NamedTuple):
    """The result of `center_evidence`."""

    peak: Tensor  # [B,1,D,H,W], the center candidate's mean mass
    support: Tensor  # [B,1,D,H,W], confidence * peak


class TransportEvidence(NamedTuple):
    """The result of `transport_evidence`."""

    coverage: Tensor  # [B,1,D,H,W], R: the summed trilinear weights of the candidates
    appearance: Tensor  # [B,1,D,H,W], A/R
    peak: Tensor  # [B,1,D,H,W], M/A
    support: Tensor  # [B,1,D,H,W], M/R = appearance * peak


class ProfileScores(NamedTuple):
    """The result of `profile_scores`."""

    scores: Tensor  # [B,V,D,H,W,K], 0 where invalid
    valid: Tensor  # [B,V,D,H,W,K]


def appearance_evidence(
    images: Tensor,
    cameras: Cameras,
    grid: Grid,
    *,
    masks: Tensor | None = None,
    validate: bool = True,
    backend: str = "auto",
) -> AppearanceEvidence:
    """Measure the agreement of the views at each voxel center, and their consensus color (V5). No gradient.

    Args:
        images: [B,V,3,h,w], floats in [0,1] or uint8.
        cameras: the V cameras of each scene.
        grid: the voxel grid, of shape (D,H,W).
        masks: bool [B,V,h,w], true for usable pixels.
        validate: whether to check the range of the input values, which synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        `confidence` [B,1,D,H,W], `color` [B,3,D,H,W], and `provenance` [B,V,D,H,W], each view's weight in the color.

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match, or a value is out of range.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3).expand(1, 3, 3, 3), torch.eye(4).expand(1, 3, 4, 4), (4, 4))
        >>> grid = et.Grid([[[0, 0, 1], [1, 1, 2]]], (2, 2, 2))
        >>> et.appearance_evidence(torch.ones(1, 3, 3, 4, 4), cameras, grid).color.shape
        torch.Size([1, 3, 2, 2, 2])
    """
    inputs = check_evidence_inputs(images, cameras, grid, masks, validate)
    return AppearanceEvidence(*select_backend(backend, images).evidence.appearance_evidence(inputs))


def center_evidence(
    images: Tensor,
    cameras: Cameras,
    grid: Grid,
    confidence: Tensor | None = None,
    *,
    masks: Tensor | None = None,
    validate: bool = True,
    backend: str = "auto",
) -> DualEvidence:
    """Measure the localization mass of each voxel center among the candidates on its rays (V6a). No gradient.

    Args:
        images: [B,V,3,h,w], floats in [0,1] or uint8.
        cameras: the V cameras of each scene.
        grid: the voxel grid, of shape (D,H,W).
        confidence: [B,1,D,H,W] in [0,1]; by default that of `appearance_evidence`.
        masks: bool [B,V,h,w], true for usable pixels.
        validate: whether to check the range of the input values, which synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        `peak`, the center candidate's mean mass over the views, and `support` = confidence * peak, each [B,1,D,H,W].

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match, or a value is out of range.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3).expand(1, 3, 3, 3), torch.eye(4).expand(1, 3, 4, 4), (4, 4))
        >>> grid = et.Grid([[[0, 0, 1], [1, 1, 2]]], (2, 2, 2))
        >>> et.center_evidence(torch.ones(1, 3, 3, 4, 4), cameras, grid).support.shape
        torch.Size([1, 1, 2, 2, 2])
    """
    inputs = check_evidence_inputs(images, cameras, grid, masks, validate)
    confidence = _check_confidence(confidence, grid, validate)
    return DualEvidence(
        *select_backend(backend, images).evidence.center_evidence(
            inputs, confidence, DEFAULT_OFFSETS, DEFAULT_TEMPERATURE
        )
    )


def transport_evidence(
    images: Tensor,
    cameras: Cameras,
    grid: Grid,
    confidence: Tensor | None = None,
    *,
    offsets: Sequence[float] = DEFAULT_OFFSETS,
    temperature: float = DEFAULT_TEMPERATURE,
    min_observers: int = 2,
    masks: Tensor | None = None,
    validate: bool = True,
    backend: str = "auto",
) -> TransportEvidence:
    """Splat each candidate's localization mass into the cells around that candidate (V6a.1). No gradient.

    This fuses `profile_scores`, `localization_mass` and `splat`. Fewer than `min_observers` + 1 views give zeros.

    Args:
        images: [B,V,3,h,w], floats in [0,1] or uint8.
        cameras: the V cameras of each scene.
        grid: the voxel grid, of shape (D,H,W).
        confidence: [B,1,D,H,W] in [0,1]; by default that of `appearance_evidence`.
        offsets: the K candidates' distances from the voxel center along the ray, in smallest cell edges.
        temperature: the softmax temperature.
        min_observers: the number of other views that must see a candidate for it to be valid.
        masks: bool [B,V,h,w], true for usable pixels.
        validate: whether to check the range of the input values, which synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        `coverage` R, `appearance` A/R, `peak` M/A and `support` M/R, each [B,1,D,H,W], where R, A and M are the
        splatted sums of 1, confidence and confidence * mass.

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match, or a value is out of range.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3).expand(1, 3, 3, 3), torch.eye(4).expand(1, 3, 4, 4), (4, 4))
        >>> grid = et.Grid([[[0, 0, 1], [1, 1, 2]]], (2, 2, 2))
        >>> et.transport_evidence(torch.ones(1, 3, 3, 4, 4), cameras, grid).support.shape
        torch.Size([1, 1, 2, 2, 2])
    """
    inputs = check_evidence_inputs(images, cameras, grid, masks, validate)
    confidence = _check_confidence(confidence, grid, validate)
    settings = (
        check_offsets(offsets),
        check_positive("temperature", temperature),
        check_count("min_observers", min_observers, 1),
    )
    return TransportEvidence(
        *select_backend(backend, images).evidence.transport_evidence(inputs, confidence, *settings)
    )


def _check_confidence(confidence: Tensor | None, grid: Grid, validate: bool) -> Tensor | None:
    if confidence is None:
        return None
    check_float("confidence", confidence, grid.batch, 1, *grid.shape)
    check_same_device(grid=grid.bounds, confidence=confidence)
    if validate:
        check_unit_range("confidence", confidence)
    return detach_if_needed(confidence)


def profile_scores(
    images: Tensor,
    cameras: Cameras,
    grid: Grid,
    *,
    offsets: Sequence[float] = DEFAULT_OFFSETS,
    min_observers: int = 2,
    masks: Tensor | None = None,
    validate: bool = True,
    backend: str = "auto",
) -> ProfileScores:
    """Score K candidates on each view's ray through each voxel by their agreement with the other views. No gradient.

    Args:
        images: [B,V,3,h,w], floats in [0,1] or uint8.
        cameras: the V cameras of each scene.
        grid: the voxel grid, of shape (D,H,W).
        offsets: the K candidates' distances from the voxel center along the ray, in smallest cell edges.
        min_observers: the number of other views that must see a candidate for it to be valid.
        masks: bool [B,V,h,w], true for usable pixels.
        validate: whether to check the range of the input values, which synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        `scores`, which are 0 for invalid candidates, and the bool mask `valid`, each [B,V,D,H,W,K].

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match, or a value is out of range.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3).expand(1, 3, 3, 3), torch.eye(4).expand(1, 3, 4, 4), (4, 4))
        >>> grid = et.Grid([[[0, 0, 1], [1, 1, 2]]], (2, 2, 2))
        >>> et.ops.profile_scores(torch.ones(1, 3, 3, 4, 4), cameras, grid).scores.shape
        torch.Size([1, 3, 2, 2, 2, 5])
    """
    inputs = check_evidence_inputs(images, cameras, grid, masks, validate)
    settings = check_offsets(offsets), check_count("min_observers", min_observers, 1)
    return ProfileScores(*select_backend(backend, images).evidence.profile_scores(inputs, *settings))


def profile_points(cameras: Cameras, grid: Grid, offsets: Sequence[float] = DEFAULT_OFFSETS) -> Tensor:
    """Compute the positions of the candidates of `profile_scores`, in differentiable PyTorch.

    Convert them with `grid.to_world` for `sample_views`, or pass them to `splat` with `coordinates="grid"`.

    Args:
        cameras: the V cameras of each scene.
        grid: the voxel grid, of shape (D,H,W).
        offsets: the K candidates' distances from the voxel center along the ray, in smallest cell edges.

    Returns:
        [B,V,D,H,W,K,3], in grid coordinates.

    Raises:
        TypeError: if `cameras` or `grid` has an invalid type.
        ValueError: if their batch sizes or devices differ, or `offsets` is not 1 to 64 finite numbers.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3).expand(1, 3, 3, 3), torch.eye(4).expand(1, 3, 4, 4), (4, 4))
        >>> grid = et.Grid([[[0, 0, 1], [1, 1, 2]]], (2, 2, 2))
        >>> et.ops.profile_points(cameras, grid).shape
        torch.Size([1, 3, 2, 2, 2, 5, 3])
    """
    check_geometry(cameras, grid)
    bounds = grid.bounds[:, None].to(torch.promote_types(grid.bounds.dtype, cameras.dtype))
    center = world_to_grid(cameras.centers, bounds, grid.shape)
    voxels = make_flat_cell_coordinates(grid.shape, bounds)
    points, _ = place_candidates(voxels, center, compute_cell_aspect(bounds, grid.shape), check_offsets(offsets))
    return points.transpose(2, 3).contiguous().view(*points.shape[:2], *grid.shape, len(offsets), 3)
