"""A minimal rasteriser of isotropic Gaussians, built on `et.composite`."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

import evidence_transport as et

DEPTH = 16  # the maximum number of Gaussians per pixel, nearest first
REACH = 2.8  # the cutoff radius, in standard deviations
MAX_STD_PIXELS = 2.5


class Coverage(NamedTuple):
    """The indices of the Gaussians that overlap each of P pixels per view. `valid` is false for padding."""

    pixels: Tensor  # [V,P,2]
    index: Tensor  # [V,P,DEPTH]
    valid: Tensor  # [V,P,DEPTH]


def project_gaussians(gaussians: Mapping[str, Tensor], cameras: et.Cameras) -> Tensor:
    """Return [V,N,5]: pixel u and v, standard deviation in pixels, peak optical thickness, and camera distance."""
    means = gaussians["means"]
    pixels, z, _ = cameras.project(means[None])
    width = gaussians["log_scales"].exp() * cameras.intrinsics[0, :, :1, 0] / z[0]
    distance = (means - cameras.centers[0, :, None]).norm(dim=-1)
    optical_thickness = gaussians["log_densities"].exp().expand_as(width)
    return torch.cat([pixels[0], torch.stack([width.clamp(0.4, MAX_STD_PIXELS), optical_thickness, distance], -1)], -1)


@torch.no_grad()
def compute_coverage(projected: Tensor, size: tuple[int, int]) -> Coverage:
    """Return the coverage of every pixel of an image of `size`, given the result of `project_gaussians`."""
    pixels = torch.cartesian_prod(*map(torch.arange, size)).flip(-1).float()
    index = torch.stack([_compute_view_coverage(view, *size) for view in projected])
    return Coverage(pixels.expand(len(index), -1, -1), index.clamp(min=0), index >= 0)


def _compute_view_coverage(projected: Tensor, height: int, width: int) -> Tensor:
    order = projected[:, 4].argsort()
    center, cutoff = projected[order, :2, None], REACH * projected[order, 2, None, None]
    radius = math.ceil(REACH * MAX_STD_PIXELS)
    coordinates = center.round() + torch.arange(-radius, radius + 1)
    inside = (coordinates >= 0) & (coordinates < torch.tensor([[width], [height]]))
    squared_dx, squared_dy = torch.where(inside, (coordinates - center).square(), torch.inf).unbind(1)
    rank, row, column = (squared_dy[:, :, None] + squared_dx[:, None] < cutoff.square()).nonzero().unbind(1)
    pixel, pixel_order = (coordinates[rank, 1, row] * width + coordinates[rank, 0, column]).long().sort(stable=True)
    counts = pixel.bincount(minlength=height * width)
    slot = torch.arange(len(pixel)) - (counts.cumsum(0) - counts)[pixel]
    index = torch.full((height * width, DEPTH + 1), -1)
    index[pixel, slot.clamp(max=DEPTH)] = order[rank[pixel_order]]
    return index[:, :DEPTH]


def blend_gaussians(projected: Tensor, values: Tensor, coverage: Coverage) -> tuple[Tensor, Tensor, Tensor]:
    """Composite `values` [V,N,C]. Return the blended values [V,P,C], the opacity [V,P] and the depth [V,P]."""
    flat_indices = (coverage.index + projected.shape[1] * torch.arange(len(projected))[:, None, None]).flatten()
    fields = projected.flatten(0, 1).T.contiguous().unbind()
    u, v, width, optical_thickness, distance = (
        field.index_select(0, flat_indices).view(coverage.index.shape) for field in fields
    )
    squared_distance = (u - coverage.pixels[..., :1]).square() + (v - coverage.pixels[..., 1:]).square()
    density = coverage.valid * optical_thickness * (-0.5 * squared_distance / width.square()).clamp(min=-30).exp()
    samples = values.flatten(0, 1).index_select(0, flat_indices).view(*density.shape, -1)
    blended, weights, opacity = et.composite(density, 1.0, samples)
    return blended, opacity, (weights * distance).sum(-1) / opacity.clamp(min=1e-6)
