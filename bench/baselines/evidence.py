"""Transport evidence in conventional PyTorch: world coordinates, all voxels at once, matrix products and a softmax."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, normalize

from evidence_transport import Cameras, Grid
from evidence_transport.ops import reference_backend

from .volumes import invert_pose, normalize_pixels


def compute_descriptors(
    images: Tensor, cameras: Cameras, views: list[int], points: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the unit descriptors [V,9,N,K], colours [V,3,N,K] and visibility [V,N,K] of world `points` [N,K,3]."""
    images = torch.stack([images[0, view] for view in views]).float()
    matrix = torch.stack([cameras.intrinsics[0, view] @ invert_pose(cameras.cam_to_world[0, view]) for view in views])
    projected = (points.flatten(0, 1) @ matrix[..., :3].mT + matrix[:, None, :, 3]).view(len(views), *points.shape)
    position = normalize_pixels(projected, cameras.image_size)
    is_visible = (projected[..., 2] > 0) & (position.abs() <= 1).all(-1)
    features = torch.cat([grid_sample(avg_pool2d(images, s), position, align_corners=True) for s in (1, 2, 4)], 1)
    return features / features.square().sum(1, keepdim=True).sqrt().clamp(min=1e-6), features[:, :3], is_visible


def compute_appearance(images: Tensor, cameras: Cameras, grid: Grid) -> Tensor:
    unit, rgb, is_visible = compute_descriptors(
        images, cameras, list(range(cameras.views)), grid.centers().reshape(-1, 1, 3)
    )
    is_visible = is_visible[:, None]
    n, total = is_visible.sum(0), (unit * is_visible).sum(0)
    error = (rgb - (rgb * is_visible).sum(0) / n.clamp(min=1)).square().mean(1, keepdim=True) * is_visible
    correlation = ((total.square().sum(0) - n) / (n * (n - 1)).clamp(min=1)).clamp(-1, 1)
    observer_fraction = (n - 1).clamp(min=0) / max(cameras.views - 1, 1)
    return observer_fraction * (1 + correlation) / 2 * torch.exp(-error.sum(0) / n.clamp(min=1) / 0.1)


def score_profile(images: Tensor, cameras: Cameras, grid: Grid, view: int) -> tuple[Tensor, ...]:
    """Return the candidates' grid coordinates [N,K,3], and their score sums, observer counts and eligibility [N,K]."""
    centers = grid.centers().reshape(-1, 1, 3)
    offsets = torch.arange(-2, 3, device=centers.device)[:, None] * grid.delta
    steps = offsets * normalize(centers - cameras.centers[0, view], dim=-1)
    unit, rgb, is_reference_visible = compute_descriptors(images, cameras, [view], centers)
    sources = [source for source in range(cameras.views) if source != view]
    source_unit, source_rgb, is_visible = compute_descriptors(images, cameras, sources, centers + steps)
    pair_scores = (1 + (unit * source_unit).sum(1)) / 2 * torch.exp(-(rgb - source_rgb).square().mean(1) / 0.1)
    is_in_front = (centers - cameras.centers[0, view]).norm(dim=-1) + offsets[:, 0] > 0
    is_eligible = is_reference_visible[0] & is_in_front & grid.contains((centers + steps)[None])[0]
    return (
        grid.to_grid(centers[None])[0].round() + steps / grid.cell,
        (pair_scores * is_visible).sum(0),
        is_visible.sum(0),
        is_eligible,
    )


def localization_mass(scores: Tensor, valid: Tensor) -> Tensor:
    k = valid.sum(-1, keepdim=True)
    p = (scores.float() / 0.05).masked_fill(~valid, -1e9).softmax(-1)
    return (((k * p - 1) / (k - 1).clamp(min=1)).relu() * (valid & (k >= 3))).to(scores.dtype)


def transport_evidence(images: Tensor, cameras: Cameras, grid: Grid) -> tuple[Tensor, ...]:
    confidence, sums = compute_appearance(images, cameras, grid).view(-1, 1), 0
    for view in range(cameras.views):
        coordinates, total, observers, is_eligible = score_profile(images, cameras, grid, view)
        valid = is_eligible & (observers >= 2)
        mass = localization_mass(total / observers.clamp(min=1), valid)
        contributes = valid & (valid.sum(-1, keepdim=True) >= 3)
        values = torch.stack([torch.ones_like(mass), confidence.expand_as(mass), confidence * mass], -1)
        sums = sums + reference_backend.splat.splat(
            coordinates.reshape(1, -1, 3), values.view(1, -1, 3), contributes.view(1, -1), None, grid.shape
        )
    r, a, m = sums.split(1, 1)
    return r, *(
        (numerator / denominator).nan_to_num(0).clamp(0, 1) for numerator, denominator in ((a, r), (m, a), (m, r))
    )
