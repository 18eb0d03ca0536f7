"""Sampling, scattering and rendering of one voxel field in plain PyTorch, in the style of DVGO."""

import itertools

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, normalize, softplus

from evidence_transport import Grid
from evidence_transport.geometry.grid import get_grid_extent
from evidence_transport.reference.harmonics import evaluate_sh_basis


def sample_volume(volume: Tensor, position: Tensor, mode: str = "bilinear", align_corners: bool = False) -> Tensor:
    """Sample `volume` at `position` [N,3], with the box normalized to [-1,1]; return [N,C]."""
    return grid_sample(volume, position[None, None, None], mode, "border", align_corners)[0, :, 0, 0].T


def sample_grid(
    volume: Tensor, points: Tensor, grid: Grid, mode: str = "trilinear", align_corners: bool = False
) -> Tensor:
    low, high = grid.bounds[0]
    position = 2 * (points[0] - low) / (high - low) - 1
    samples = sample_volume(volume.float(), position, mode.replace("tri", "bi"), align_corners)
    return (samples * (position.abs() <= 1).all(-1, keepdim=True))[None].to(volume.dtype)


def splat(points: Tensor, values: Tensor, grid: Grid, mode: str = "trilinear") -> Tensor:
    """Scatter with one `index_add_` for each corner. The result is channels last."""
    (low, high), (depth, height, width) = grid.bounds[0], grid.shape
    extent = get_grid_extent(grid.shape, points)
    position = (points[0] - low) / (high - low) * extent
    terms = values[0].float() * ((position >= 0) & (position <= extent)).all(-1, keepdim=True)
    table = terms.new_zeros(depth * height * width, terms.shape[1])
    if mode == "nearest":
        x, y, z = position.clamp(min=0).minimum(extent - 1).long().unbind(-1)
        table.index_add_(0, (z * height + y) * width + x, terms)
    else:
        position = (position - 0.5).clamp(min=0).minimum(extent - 1)
        lower = position.detach().floor()
        cells = torch.stack([lower, (lower + 1).minimum(extent - 1)]).long().permute(2, 0, 1)
        weights = torch.stack([1 + lower - position, position - lower]).permute(2, 0, 1)
        for (x, x_weight), (y, y_weight), (z, z_weight) in itertools.product(*map(zip, cells, weights)):
            table.index_add_(0, (z * height + y) * width + x, (x_weight * y_weight * z_weight)[:, None] * terms)
    return table.T.view(1, -1, depth, height, width).to(values.dtype)


def composite(density: Tensor, deltas: Tensor, values: Tensor) -> tuple[Tensor, ...]:
    optical_depth = density.float() * deltas
    weights = (1 - torch.exp(-optical_depth)) * torch.exp(optical_depth - optical_depth.cumsum(-1))
    results = (weights[..., None] * values).sum(-2), weights, weights.sum(-1)
    return tuple(result.to(values.dtype) for result in results)


def render_rays(
    density_logits: Tensor,
    color: Tensor,
    grid: Grid,
    density_scale: float,
    origins: Tensor,
    directions: Tensor,
    samples: int,
    jitter: Tensor,
    occupancy: Tensor,
    outputs: tuple[str, ...],
    sh_degree: int,
    packed: bool = False,
) -> tuple[Tensor, ...]:
    """Return RGB, depth and visibility. `packed` samples only occupied cells, which synchronizes with the GPU."""
    origins, directions, (low, high) = origins[0], normalize(directions[0], dim=-1), grid.bounds[0]
    to_low, to_high = (low - origins) / directions, (high - origins) / directions
    near = torch.minimum(to_low, to_high).amax(-1, keepdim=True).clamp(min=0)
    step = (torch.maximum(to_low, to_high).amin(-1, keepdim=True) - near).clamp(min=0) / samples
    t = near + step * (torch.arange(samples, device=near.device) + jitter[0, :, None])
    position = 2 * (origins[:, None] + t[..., None] * directions[:, None] - low) / (high - low) - 1
    occupied = sample_volume(occupancy.float(), position.flatten(0, 1), "nearest").view(t.shape) > 0
    harmonics, channels = evaluate_sh_basis(sh_degree, directions), ((sh_degree + 1) ** 2, 3)
    if packed:
        ray, sample = occupied.nonzero(as_tuple=True)
        position = position[ray, sample]
        density = torch.zeros_like(t).index_put(
            (ray, sample), softplus(sample_volume(density_logits.float(), position)[:, 0])
        )
    else:
        position = position.flatten(0, 1)
        density = softplus(sample_volume(density_logits.float(), position).view(t.shape)) * occupied
    optical_depth = density * (density_scale * step)
    weights = -torch.expm1(-optical_depth) * torch.exp(optical_depth - optical_depth.cumsum(-1))
    coefficients = sample_volume(color.float(), position)
    if packed:
        shaded = (coefficients.reshape(-1, *channels) * harmonics[ray, :, None]).sum(1).sigmoid()
        rgb = torch.zeros_like(origins).index_add(0, ray, weights[ray, sample, None] * shaded)
    else:
        shaded = (coefficients.reshape(*t.shape, *channels) * harmonics[:, None, :, None]).sum(2).sigmoid()
        rgb = (weights[..., None] * shaded).sum(1)
    visibility = weights.sum(-1, keepdim=True)
    return rgb[None], ((weights * t).sum(-1, keepdim=True) / visibility.clamp(min=1e-6))[None], visibility[None]
