"""Volume rendering of a voxel grid. `render_rays`, at the end of the file, applies the stages in order."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from evidence_transport.arguments import RENDER_OUTPUTS, SamplingOptions, VoxelField, count_steps
from evidence_transport.geometry.grid import (
    compute_cell_aspect,
    compute_trilinear_corners,
    get_grid_extent,
    read_diagonal,
)
from evidence_transport.geometry.projection import (
    BoxIntersection,
    generate_pixel_rays,
    intersect_box,
    reshape_to_images,
)
from evidence_transport.precision import get_compute_dtype, upcast
from evidence_transport.reference.composite import compute_alpha_transmittance
from evidence_transport.reference.distortion import compute_distortion
from evidence_transport.reference.harmonics import evaluate_sh_basis

INFINITE_LOGIT = 1e4  # replaces an infinite logit, whose interpolation would be NaN

Outputs = Sequence[Tensor | None]  # in the order of `RENDER_OUTPUTS`; None for those not requested


class Rays(NamedTuple):
    origins: Tensor  # [B,N,3]
    directions: Tensor  # [B,N,3], of unit length
    parameters: Tensor  # broadcasts to [B,N,3]: near, far and jitter


class RaySamples(NamedTuple):
    path: BoxIntersection
    step: Tensor  # [B,N,1], in world units
    offsets: Tensor  # broadcasts to [B,N,S]: sample s lies s + jitter steps from the entry point
    position: Tensor  # [B,N,S,3], with the box as [-1,1]
    is_active: Tensor | None  # [B,N,S]: on the path and in an occupied cell; None if all are


class SampleWeights(NamedTuple):
    weights: Tensor  # [B,N,S]
    visibility: Tensor  # [B,N,1], their sum
    is_shaded: Tensor | None  # [B,N,S]: active and of at least `min_weight`; None if all are


def prepare_rays(field: VoxelField, origins: Tensor, directions: Tensor, options: SamplingOptions) -> Rays:
    """Convert the rays to the compute dtype, and normalize `directions`."""
    dtype = get_compute_dtype(field.logits, origins, field.bounds)
    origins, directions = origins.to(dtype), directions.to(dtype)
    directions = directions / torch.linalg.vector_norm(directions, dim=-1, keepdim=True).clamp(min=1e-30)
    parameters = [
        value.to(dtype) if isinstance(value, Tensor) else origins.new_full((1, 1), value)
        for value in (options.near, options.far, options.jitter)
    ]
    return Rays(origins, directions, torch.stack(torch.broadcast_tensors(*parameters), -1))


def clip_rays(rays: Rays, field: VoxelField) -> tuple[BoxIntersection, Tensor]:
    """Return each ray's path through the box between its near and far distances, and its jitter [B,N,1]."""
    (near, far, jitter), dtype = rays.parameters.chunk(3, -1), get_compute_dtype(field.logits)
    path = intersect_box(rays.origins, rays.directions, field.bounds.to(rays.origins.dtype), near, far)
    return BoxIntersection(*[part.to(dtype) for part in path]), jitter.to(dtype).clamp(0, 1)


def compute_sample_coordinates(path: BoxIntersection, step: Tensor, offsets: Tensor) -> list[Tensor]:
    """Return the x, y and z [B,N,S] of the points `offsets` steps along `path`, with the box as [-1,1]."""
    stride = path.velocity * step
    return [path.entry[..., axis, None].addcmul(stride[..., axis, None], offsets) for axis in range(3)]


def lookup_occupancy(occupancy: Tensor, coordinates: list[Tensor]) -> Tensor:
    """Return the value of `occupancy` [B,1,d,h,w] in the cell that contains each point."""
    cell = torch.zeros((), dtype=torch.int32, device=occupancy.device)
    for coordinate, size in zip(reversed(coordinates), occupancy.shape[2:], strict=True):
        cell = torch.add((coordinate + 1).mul_(size / 2).clamp_(0, size - 1).int(), cell, alpha=size)
    return occupancy.flatten(1).gather(1, cell.flatten(1).long()).view(cell.shape)


def select_samples(is_active: Tensor) -> tuple[Tensor, Tensor]:
    """Return the indices of the samples to evaluate, which are all of them, and `is_active` at those indices."""
    return torch.arange(is_active.shape[-1], device=is_active.device), is_active


def place_samples(
    path: BoxIntersection,
    jitter: Tensor,
    options: SamplingOptions,
    *,
    select_samples: Callable[[Tensor], tuple[Tensor, Tensor]] = select_samples,
) -> RaySamples:
    """Place `options.samples` samples on each ray: `options.step` apart, or evenly over `path` if that is None."""
    step = path.length / options.samples if options.step is None else torch.full_like(path.length, options.step)
    offsets = torch.arange(options.samples, dtype=step.dtype, device=step.device) + jitter
    is_active = None if options.step is None else offsets * step < path.length
    if options.occupancy is not None:
        with torch.no_grad():
            is_occupied = lookup_occupancy(options.occupancy, compute_sample_coordinates(path, step, offsets))
        indices, is_active = select_samples(is_occupied if is_active is None else is_occupied & is_active)
        offsets = indices + jitter
    return RaySamples(path, step, offsets, torch.stack(compute_sample_coordinates(path, step, offsets), -1), is_active)


def compute_normal_volume(logits: Tensor, bounds: Tensor) -> Tensor:
    """Return -G / sqrt(|G|^2 + 1e-8), [B,3,D,H,W], for the gradient G of softplus(logits) per smallest cell edge."""
    sigma = functional.softplus(logits)
    slopes = [torch.gradient(sigma, dim=axis)[0] if sigma.shape[axis] > 1 else sigma * 0 for axis in (4, 3, 2)]
    aspect = compute_cell_aspect(bounds, (logits.shape[2], logits.shape[3], logits.shape[4])).to(logits.dtype)
    slope = torch.cat(slopes, 1) / aspect[..., None, None, None]
    return -slope * torch.rsqrt(slope.square().sum(1, keepdim=True) + 1e-8)


def build_geometry_volumes(
    field: VoxelField, outputs: tuple[str, ...], *, nan_to_num: Callable[..., Tensor] = torch.nan_to_num
) -> dict[str, Tensor]:
    """Return the volume "logit", and "normal" and "support" if `outputs` needs them, each [B,C,D,H,W]."""
    logits = nan_to_num(upcast(field.logits), math.nan, INFINITE_LOGIT, -INFINITE_LOGIT)
    volumes = {"logit": logits}
    if "normal" in outputs:
        volumes["normal"] = compute_normal_volume(logits, field.bounds)
    if "risk" in outputs and field.support is not None:
        volumes["support"] = field.support.to(logits.dtype)
    return volumes


def sample_volume(volume: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
    """Interpolate `volume` at `position` [B,N,S,3], clamped at the faces. Returns [B,C,N,S], 0 outside `mask`."""
    samples = functional.grid_sample(volume, position[:, None], padding_mode="border", align_corners=False).squeeze(2)
    return samples if mask is None else torch.where(mask[:, None], samples, 0)


def sample_table(table: Tensor, index: Tensor, position: Tensor, mask: Tensor | None) -> Tensor:
    """`sample_volume` for the volume whose cells are the rows `index` [B,D,H,W] of `table` [rows,C]."""
    shape = index.shape[1], index.shape[2], index.shape[3]
    corners = compute_trilinear_corners((position + 1) * get_grid_extent(shape, position) / 2 - 0.5, shape)
    cells, weights = (torch.stack(part, -1) for part in zip(*corners, strict=True))
    rows = index.flatten(1).gather(1, cells.flatten(1)).view(cells.shape)
    samples = (functional.embedding(rows, table) * weights[..., None]).sum(-2).movedim(-1, 1)
    return samples if mask is None else torch.where(mask[:, None], samples, 0)


def compute_sh_color(
    coefficients: Tensor,
    directions: Tensor,
    degree: int,
    *,
    sum: Callable[..., Tensor] = torch.sum,
    sigmoid: Callable[[Tensor], Tensor] = torch.sigmoid,
) -> Tensor:
    """Return sigmoid(sum_k coefficients_k Y_k(directions)), [B,3,...], for [B,K*3,...] and [B,...,3]."""
    coefficients = torch.unflatten(coefficients, 1, ((degree + 1) ** 2, 3))
    basis = evaluate_sh_basis(degree, directions.to(coefficients.dtype)).movedim(-1, 1)[:, :, None]
    return sigmoid(sum(coefficients * basis, 1))


def compute_sample_weights(
    logits: Tensor,
    density_scale: Tensor | float,
    samples: RaySamples,
    min_weight: float,
    *,
    sum: Callable[..., Tensor] = torch.sum,
    softplus: Callable[[Tensor], Tensor] = functional.softplus,
) -> SampleWeights:
    """Compute alpha * transmittance for the density `density_scale` * softplus(`logits`), with `logits` [B,N,S].

    A sample whose weight is below `min_weight` still attenuates the samples behind it, but gets no gradient.
    """
    scale = density_scale.to(logits.dtype)[:, None, None] if isinstance(density_scale, Tensor) else density_scale
    optical_depth, is_shaded = softplus(logits) * (scale * samples.step), samples.is_active
    if samples.is_active is not None:
        optical_depth = optical_depth * samples.is_active
    if min_weight:
        is_shaded = torch.mul(*compute_alpha_transmittance(optical_depth.detach())) >= min_weight
        optical_depth = torch.where(is_shaded, optical_depth, optical_depth.detach())
    alphas, transmittance = compute_alpha_transmittance(optical_depth)
    weights = alphas * transmittance
    visibility = -torch.expm1(-sum(optical_depth, -1)[..., None])  # unlike the sum of the weights, never above 1
    return SampleWeights(weights, visibility, is_shaded)


def integrate_samples(
    rays: Rays,
    samples: RaySamples,
    sample_weights: SampleWeights,
    values: dict[str, Tensor],
    options: SamplingOptions,
    *,
    sum: Callable[..., Tensor] = torch.sum,
    compute_distortion: Callable[..., Tensor] = compute_distortion,
) -> Outputs:
    """Reduce the samples' `values` "color", "normal" and "support", each [B,C,N,S], to the outputs [B,N,C]."""
    (path, step, offsets, _, _), (weights, visibility, is_shaded) = samples, sample_weights
    depth = (path.near * visibility + step * sum(weights * offsets, -1)[..., None]) / visibility.clamp(min=1e-6)
    outputs = {"depth": depth, "point": rays.origins + depth * rays.directions, "visibility": visibility}
    if "rgb" in options.outputs:
        color = sum((weights if is_shaded is None else weights * is_shaded)[:, None] * values["color"], -1).mT
        background = torch.stack([depth.new_full((), value) for value in options.background])
        outputs["rgb"] = color + (1 - visibility) * background
    if "normal" in options.outputs:
        normals = values["normal"]
        if options.min_weight and is_shaded is not None:
            normals = torch.where(is_shaded[:, None], normals, normals.detach())
        normal = sum(weights[:, None] * normals, -1).mT
        outputs["normal"] = normal / normal.square().sum(-1, keepdim=True).clamp(min=1e-12).sqrt()
    if "risk" in options.outputs:
        outputs["risk"] = torch.where(path.length > 0, 1 - values["support"].detach().amax(-1).mT, 1).clamp(min=0)
    if "distortion" in options.outputs:
        outputs["distortion"] = step * compute_distortion(weights, offsets, 1)[..., None]
    return tuple([outputs[name] if name in options.outputs else None for name in RENDER_OUTPUTS])


def render_rays(field: VoxelField, origins: Tensor, directions: Tensor, options: SamplingOptions) -> Outputs:
    """Render the rays with `origins` and `directions` [B,N,3]. Each output is [B,N,C]."""
    if options.step is not None:
        options = options._replace(samples=count_steps(read_diagonal(field.bounds), options.step))
    rays = prepare_rays(field, origins, directions, options)
    samples = place_samples(*clip_rays(rays, field), options)
    volumes = build_geometry_volumes(field, options.outputs)
    values = {name: sample_volume(volume, samples.position, samples.is_active) for name, volume in volumes.items()}
    weights = compute_sample_weights(values["logit"].squeeze(1), field.density_scale, samples, options.min_weight)
    if "rgb" in options.outputs:
        color = field.color.to(samples.position.dtype)
        if field.color_index is None:
            values["color"] = sample_volume(color, samples.position, weights.is_shaded)
        else:
            values["color"] = sample_table(color, field.color_index, samples.position, weights.is_shaded)
        if field.sh_degree is not None:
            values["color"] = compute_sh_color(values["color"], rays.directions[:, :, None], field.sh_degree)
    return integrate_samples(rays, samples, weights, values, options)


def render(
    field: VoxelField,
    intrinsics: Tensor,
    poses: Tensor,
    size: tuple[int, int],
    options: SamplingOptions,
    *,
    render_rays: Callable[..., Outputs] = render_rays,
) -> Outputs:
    """Render one ray through each pixel of images of `size` (h, w). Each output is [B,V,C,h,w]."""
    origins, directions = generate_pixel_rays(intrinsics, poses.to(get_compute_dtype(poses, field.logits)), size)
    return reshape_to_images(render_rays(field, origins, directions, options), poses.shape[1], size)
