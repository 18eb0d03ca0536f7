"""Photo-consistency evidence on the voxel grid: appearance, profile scores, center and transport."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from evidence_transport.arguments import EvidenceInputs
from evidence_transport.geometry.grid import (
    GridShape,
    compute_cell_aspect,
    is_inside_grid,
    make_flat_cell_coordinates,
    world_to_grid,
)
from evidence_transport.geometry.projection import (
    is_in_image,
    make_projection_matrix,
    normalize_pixel_coordinates,
    sample_bilinear,
)
from evidence_transport.precision import get_compute_dtype, normalize_intensities
from evidence_transport.reference.mass import compute_excess_mass
from evidence_transport.reference.splat import scatter_add_trilinear

PYRAMID_STRIDES = (1, 2, 4)
COLOR_TEMPERATURE = 0.1
NEAR_PLANE = 1e-4  # in cells; a smaller depth is indistinguishable from 0 after rounding

ProfileScorer = Callable[[Tensor], tuple[Tensor, Tensor, Tensor, Tensor]]  # `score_profile` with only `voxels` unbound


class GridView(NamedTuple):
    levels: list[Tensor]  # the image and its average-pooled copies, each [B,1,3,h/s,w/s]
    mask: Tensor | None  # [B,1,1,h,w]
    projection: Tensor  # [B,3,3], from a grid offset to the homogeneous pixel, with z in smallest cell edges
    center: Tensor  # [B,3], in grid coordinates
    aspect: Tensor  # [B,3], the cell's edge lengths divided by the smallest


def prepare_grid_views(inputs: EvidenceInputs) -> list[GridView]:
    """Pool the images, and express the cameras in grid coordinates."""
    images, masks, intrinsics, cam_to_world, bounds, shape = inputs
    images, dtype = normalize_intensities(images), get_compute_dtype(images, cam_to_world, bounds)
    poses, bounds, aspect = cam_to_world.to(dtype), bounds.to(dtype), compute_cell_aspect(bounds.to(dtype), shape)
    projections = make_projection_matrix(intrinsics.to(dtype), poses) * aspect[:, None, None]
    centers = world_to_grid(poses[..., :3, 3], bounds[:, None], shape)
    return [
        GridView(
            [avg_pool2d(images[:, v], size)[:, None] for size in PYRAMID_STRIDES],
            None if masks is None else masks[:, v, None, None].to(images.dtype),
            *[part.to(images.dtype) for part in (projections[:, v], centers[:, v], aspect)],
        )
        for v in range(images.shape[1])
    ]


def project_to_view(view: GridView, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the image positions [B,1,K,N,2] and the visibility [B,K,N] of `points` [B,K,N,3] in grid coordinates."""
    x, y, z = [points[..., axis] - view.center[:, axis, None, None] for axis in range(3)]
    uz, vz, depth = [row[0] * x + row[1] * y + row[2] * z for row in view.projection.movedim(0, -1)[..., None, None]]
    u, v, size = uz / depth.clamp(min=NEAR_PLANE), vz / depth.clamp(min=NEAR_PLANE), view.levels[0].shape[-2:]
    position = normalize_pixel_coordinates(u, v, size)[:, None]
    is_visible = (depth > NEAR_PLANE) & is_in_image(u, v, size)
    if view.mask is not None:
        is_visible = is_visible & (sample_bilinear(view.mask, position)[:, 0, 0] > 0.5)
    return position, is_visible


def compute_descriptors(view: GridView, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the unit descriptors [B,9,K,N], the colors [B,3,K,N] and the visibility [B,K,N] of `points`."""
    position, is_visible = project_to_view(view, points)
    f = torch.cat([sample_bilinear(level, position)[:, 0] for level in view.levels], 1)
    return f / f.square().sum(1, keepdim=True).sqrt().clamp(min=1e-6), f[:, :3], is_visible


def place_candidates(voxels: Tensor, center: Tensor, aspect: Tensor, offsets: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Return the candidates x + r delta d, [...,K,N,3], and which are in front of the camera at `center` [...,3].

    x are the `voxels` [N,3], r the `offsets`, delta the smallest cell edge and d the unit direction from the camera.
    They stay in grid coordinates: a round trip through world coordinates would move offset 0 off its cell center.
    """
    r = torch.stack([voxels.new_full((1,), offset) for offset in offsets])
    ray = [voxels[:, axis] - center[..., axis, None, None] for axis in range(3)]
    x, y, z = [ray[axis] * aspect[..., axis, None, None] for axis in range(3)]
    distance = (x * x + y * y + z * z).sqrt().clamp(min=NEAR_PLANE)
    points = [voxels[:, axis] + r * (ray[axis] / distance) for axis in range(3)]
    return torch.stack(points).movedim(0, -1), distance + r > NEAR_PLANE


def score_profile(
    view: GridView,
    sources: list[GridView],
    shape: GridShape,
    offsets: Sequence[float],
    min_observers: int,
    voxels: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Score the candidates of `view` at `voxels` [N,3] against `sources`.

    Returns:
        The candidates [B,K,N,3]; and their summed pair scores, observer counts and validity, each [B,K,N].
    """
    points, is_in_front = place_candidates(voxels, view.center, view.aspect, offsets)
    f, rgb, is_voxel_visible = compute_descriptors(view, voxels[None, None])
    total = observers = torch.zeros_like(points[..., 0])
    for source in sources:
        source_f, source_rgb, is_visible = compute_descriptors(source, points)
        similarity = (1 + (f * source_f).sum(1)) / 2
        pair_score = similarity * torch.exp(-(rgb - source_rgb).square().mean(1) / COLOR_TEMPERATURE)
        total, observers = total + pair_score * is_visible, observers + is_visible
    valid = is_voxel_visible & is_in_front & is_inside_grid(points, shape) & (observers >= min_observers)
    return points, total, observers, valid


def compute_view_agreement(voxels: Tensor, views: list[GridView]) -> tuple[Tensor, Tensor, Tensor]:
    """Return the confidence, color and provenance [B,C,N] at `voxels` [N,3]; all 0 where no view observes it."""
    f, rgb, is_visible = [
        torch.cat(part, -2) for part in zip(*[compute_descriptors(v, voxels[None, None]) for v in views], strict=True)
    ]
    f, rgb, is_visible = f * is_visible[:, None], rgb * is_visible[:, None], is_visible[:, None]  # [B,C,V,N]
    n = is_visible.sum(2, keepdim=True, dtype=f.dtype)
    total = f.sum(2, keepdim=True)
    energy = total.square().sum(1, keepdim=True)
    error = (rgb - rgb.sum(2, keepdim=True) / n.clamp(min=1)).square().mean(1, keepdim=True) * is_visible

    correlation = ((energy - n) / (n * (n - 1)).clamp(min=1)).clamp(-1, 1)
    view_fraction = (n - 1).clamp(min=0) / max(len(views) - 1, 1)
    variance = error.sum(2, keepdim=True) / n.clamp(min=1)
    confidence = view_fraction * (1 + correlation) / 2 * torch.exp(-variance / COLOR_TEMPERATURE)

    view_score = (f * total).sum(1, keepdim=True) / energy.sqrt().clamp(min=1e-6) - error
    provenance = torch.where(is_visible, view_score / COLOR_TEMPERATURE, -1e30).softmax(2) * is_visible
    return confidence[:, :, 0], (provenance * rgb).sum(2), provenance[:, 0]


def compute_mean_scores(voxels: Tensor, view: GridView, score_voxels: ProfileScorer) -> tuple[Tensor, Tensor]:
    """Return the mean pair score and the validity, each [B,N,K], of the candidates of `view` at `voxels` [N,3]."""
    _, total, observers, valid = score_voxels(voxels)
    return (total / observers.clamp(min=1) * valid).mT, valid.mT


def compute_center_mass(
    voxels: Tensor,
    view: GridView,
    sources: list[GridView],
    shape: GridShape,
    offsets: tuple[float, ...],
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """Return the mass [B,1,N] of the candidate at offset 0, and whether it is one of at least 3 valid candidates."""
    _, total, _, valid = score_profile(view, sources, shape, offsets, 1, voxels)
    mass, center = compute_excess_mass(total / max(len(sources), 1), valid, temperature, 3, dim=1), offsets.index(0)
    return mass[:, center, None], valid[:, center, None] & (valid.sum(1, keepdim=True) >= 3)


def transport_view(
    voxels: Tensor,
    view: GridView,
    a: Tensor,
    score_voxels: ProfileScorer,
    temperature: float,
    sums: Tensor,
    shape: GridShape,
    *,
    scatter_add_trilinear: Callable[..., None] = scatter_add_trilinear,
) -> None:
    """Splat (1, a, a * mass) at each valid candidate into `sums` (R, A, M), for the confidence `a` [B,1,N].

    Profiles with fewer than 3 valid candidates add nothing.
    """
    points, total, observers, valid = score_voxels(voxels)
    mass = compute_excess_mass(total / observers.clamp(min=1), valid, temperature, 3, dim=1)
    terms = torch.stack([torch.ones_like(mass), a.expand_as(mass), a * mass], 1)
    is_transported = valid & (valid.sum(1, keepdim=True) >= 3)
    scatter_add_trilinear(points.flatten(1, 2), terms.flatten(2).mT, is_transported.flatten(1), sums, None, shape)


def _divide_clamped(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator == 0, 0, numerator / denominator).clamp(0, 1)


def appearance_evidence(
    inputs: EvidenceInputs, *, compute_view_agreement: Callable[..., tuple[Tensor, ...]] = compute_view_agreement
) -> tuple[Tensor, ...]:
    """Return the confidence [B,1,D,H,W], the color [B,3,D,H,W] and the provenance [B,V,D,H,W]."""
    views, shape = prepare_grid_views(inputs), inputs.shape
    confidence, color, provenance = compute_view_agreement(make_flat_cell_coordinates(shape, views[0].center), views)
    color = torch.where(provenance.sum(1, keepdim=True) > 0, color, 0.5)
    return tuple([torch.unflatten(field, 2, shape) for field in (confidence, color, provenance)])


def profile_scores(
    inputs: EvidenceInputs,
    offsets: Sequence[float],
    min_observers: int,
    *,
    compute_mean_scores: Callable[..., tuple[Tensor, ...]] = compute_mean_scores,
) -> tuple[Tensor, ...]:
    """Return each candidate's mean pair score and its validity, each [B,V,D,H,W,K]."""
    views, shape, profiles = prepare_grid_views(inputs), inputs.shape, []
    voxels = make_flat_cell_coordinates(shape, views[0].center)
    for i, view in enumerate(views):
        score_voxels = partial(score_profile, view, views[:i] + views[i + 1 :], shape, offsets, min_observers)
        profiles.append(compute_mean_scores(voxels, view, score_voxels))
    return tuple([torch.unflatten(torch.stack(field, 1), 2, shape) for field in zip(*profiles, strict=True)])


def center_evidence(
    inputs: EvidenceInputs,
    confidence: Tensor | None,
    offsets: tuple[float, ...],
    temperature: float,
    *,
    compute_view_agreement: Callable[..., tuple[Tensor, ...]] = compute_view_agreement,
    compute_center_mass: Callable[..., tuple[Tensor, ...]] = compute_center_mass,
) -> tuple[Tensor, Tensor]:
    """Return the peak, which is the center candidate's mean mass over the views, and the support, each [B,1,D,H,W]."""
    views, shape = prepare_grid_views(inputs), inputs.shape
    voxels = make_flat_cell_coordinates(shape, views[0].center)
    confidence = compute_view_agreement(voxels, views)[0] if confidence is None else confidence.flatten(2)
    confidence = confidence.to(voxels.dtype)
    total = count = torch.zeros_like(confidence)
    for i, view in enumerate(views):
        mass, valid = compute_center_mass(voxels, view, views[:i] + views[i + 1 :], shape, offsets, temperature)
        total, count = total + mass, count + valid
    peak = total / count.clamp(min=1)
    return torch.unflatten(peak, 2, shape), torch.unflatten(confidence * peak, 2, shape)


def transport_evidence(
    inputs: EvidenceInputs,
    confidence: Tensor | None,
    offsets: tuple[float, ...],
    temperature: float,
    min_observers: int,
    *,
    compute_view_agreement: Callable[..., tuple[Tensor, ...]] = compute_view_agreement,
    transport_view: Callable[..., None] = transport_view,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the coverage R, the appearance A/R, the peak M/A and the support M/R, each [B,1,D,H,W]."""
    views, shape = prepare_grid_views(inputs), inputs.shape
    voxels = make_flat_cell_coordinates(shape, views[0].center)
    confidence = compute_view_agreement(voxels, views)[0] if confidence is None else confidence.flatten(2)
    confidence = confidence.to(voxels.dtype)
    sums = confidence.new_zeros(len(confidence), 3, len(voxels))
    for i, view in enumerate(views):
        score_voxels = partial(score_profile, view, views[:i] + views[i + 1 :], shape, offsets, min_observers)
        transport_view(voxels, view, confidence, score_voxels, temperature, sums, shape)
    r, a, m = torch.unflatten(sums, 2, shape).chunk(3, 1)
    return r.clone(), _divide_clamped(a, r), _divide_clamped(m, a), _divide_clamped(m, r)
