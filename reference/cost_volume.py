"""Plane-sweep cost volumes: each reference pixel's feature against the source views' features at P depths."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from evidence_transport.arguments import CostVolumeInputs
from evidence_transport.geometry.projection import apply_matrix, compute_pair_transforms, is_in_image, make_pixel_grid
from evidence_transport.precision import get_compute_dtype, upcast


class SourceViews(NamedTuple):
    features: Tensor  # [B*S,C,h,w]
    masks: Tensor | None  # [B*S,1,h,w]
    translation: Tensor  # [3,B,S]; NaN for an absent source


class ViewPair(NamedTuple):
    """A reference view and its S sources. Its pixel at z-depth d projects to `rays` + `sources.translation` / d."""

    features: Tensor  # [B,C,h,w]
    mask: Tensor | None  # [B,h,w]
    rays: Tensor  # [3,B,S,h,w], homogeneous source pixels
    sources: SourceViews


class WarpedFeatures(NamedTuple):
    features: Tensor  # [B,S,C,P,h,w]; arbitrary where `is_visible` is false
    is_visible: Tensor  # [B,S,P,h,w]
    is_outside: Tensor  # [B,S,P,h,w]: the source is present and the pixel unmasked, but the point is out of view


def iterate_view_pairs(
    inputs: CostVolumeInputs, *, contiguous: Callable[[Tensor], Tensor] = Tensor.contiguous
) -> Iterator[ViewPair]:
    """Yield each reference view with its sources."""
    features, masks, (batch, view_count, _, height, width) = (
        upcast(inputs.features),
        inputs.masks,
        inputs.features.shape,
    )
    views, scenes = torch.arange(view_count, device=features.device), torch.arange(batch, device=features.device)
    references = (views if inputs.references is None else inputs.references)[:, None].expand(batch, -1, -1)
    sources = views[:-1] + (views[:-1] >= references) if inputs.sources is None else inputs.sources
    is_present = (sources >= 0) & (sources < view_count) & (sources != references)
    sources = sources.clamp(0, view_count - 1)
    view_indices = torch.cat([references, sources], 2)
    rotation, translation = compute_pair_transforms(inputs.intrinsics, inputs.cam_to_world, view_indices)
    translation = translation.to(features.dtype).masked_fill(~is_present[..., None], torch.nan)
    pixels, source_features = make_pixel_grid((height, width), features), contiguous(features)
    for r in range(references.shape[1]):
        reference, source = (scenes, references[:, r, 0]), (scenes[:, None], sources[:, r])
        rays = apply_matrix(rotation[:, r, :, None, None].to(features.dtype), pixels).movedim(-1, 0).contiguous()
        source_masks = None if masks is None else masks[source].flatten(0, 1)[:, None].to(features.dtype)
        source_views = SourceViews(
            source_features[source].flatten(0, 1), source_masks, translation[:, r].movedim(-1, 0)
        )
        yield ViewPair(features[reference], None if masks is None else masks[reference], rays, source_views)


def warp_sources(
    depths: Tensor,
    mask: Tensor | None,
    rays: Tensor,
    sources: SourceViews,
    padding: str,
    *,
    needs_depth_gradient: bool = True,
    grid_sample: Callable[..., Tensor] = functional.grid_sample,
) -> WarpedFeatures:
    """Sample the source features at `depths` [B,P,h,w] or [B,P,1,1]. The other arguments are those of `ViewPair`."""
    height, width = sources.features.shape[-2:]

    def project_depths(depths: Tensor) -> tuple[Tensor, Tensor]:
        inverse_depths = torch.where(depths > 0, 1 / depths, torch.nan)
        uz, vz, z = rays[:, :, :, None] + sources.translation[..., None, None, None] * inverse_depths
        u, v = uz / z, vz / z
        if padding == "zeros":
            is_inside = (u > -1) & (u < width) & (v > -1) & (v < height)
        else:
            is_inside = is_in_image(u, v, (height, width))
        position = torch.stack([u * (2 / width) + (1 / width - 1), v * (2 / height) + (1 / height - 1)], -1)
        return position, is_inside & (z > 0)

    def sample_maps(maps: Tensor, position: Tensor, padding_mode: str) -> Tensor:
        samples = grid_sample(
            maps, position.flatten(2, 3).flatten(0, 1), padding_mode=padding_mode, align_corners=False
        )
        return samples.view(*is_inside.shape[:2], maps.shape[1], *is_inside.shape[2:])

    position, is_inside = project_depths(depths.detach()[:, None])
    position, is_visible = position.nan_to_num(-2, 2, -2), is_inside
    is_enabled = ~sources.translation[0, ..., None, None, None].isnan()
    if mask is not None and sources.masks is not None:
        is_enabled = is_enabled & mask[:, None, None]
        is_visible = is_inside & is_enabled & (sample_maps(sources.masks, position, "border").squeeze(2) > 0.5)
    if needs_depth_gradient:  # project again, so that no gradient passes through an invisible point
        position = project_depths(torch.where(is_visible, depths[:, None], 1))[0]
        position = torch.where(is_visible[..., None], position, -2)
    features = sample_maps(sources.features, position, "zeros" if padding == "zeros" else "border")
    return WarpedFeatures(features, is_visible, is_enabled & ~is_inside)


def compute_costs(
    depths: Tensor,
    features: Tensor,
    mask: Tensor | None,
    rays: Tensor,
    sources: SourceViews,
    groups: int,
    reduce: str,
    padding: str,
    *,
    warp_sources: Callable[..., WarpedFeatures] = warp_sources,
    vecdot: Callable[..., Tensor] = torch.linalg.vecdot,
) -> tuple[Tensor, Tensor]:
    """Return the scores and the observers of one reference view."""
    warped, is_visible, is_outside = warp_sources(depths, mask, rays, sources, padding)
    group_shape = groups, features.shape[1] // groups
    warped = torch.unflatten(warped, 2, group_shape)  # [B,S,G,C/G,P,h,w]
    features = torch.unflatten(features, 1, group_shape)[:, None, :, :, None]
    if reduce == "variance":  # computed from the differences from the reference, which is one of the samples
        is_observed = is_visible | is_outside if padding == "zeros" else is_visible
        differences = torch.where(is_visible[:, :, None, None], warped, 0) - features
        differences = torch.where(is_observed[:, :, None, None], differences, 0)
        observers = is_observed.sum(1, dtype=torch.int32)
        count = observers[:, None, None] + 1
        return (differences.square().sum(1) / count - (differences.sum(1) / count).square()).sum(2), observers
    scores = torch.where(is_visible[:, :, None], vecdot(warped, features, dim=3), 0)
    if reduce == "none":
        return scores, is_visible
    observers = is_visible.sum(1, dtype=torch.int32)
    return scores.sum(1) / observers.clamp(min=1)[:, None] if reduce == "mean" else scores.sum(1), observers


def cost_volume(
    inputs: CostVolumeInputs,
    depths: Tensor,
    groups: int | None,
    reduce: str,
    padding: str,
    *,
    iterate_view_pairs: Callable[..., Iterator[ViewPair]] = iterate_view_pairs,
    compute_costs: Callable[..., tuple[Tensor, Tensor]] = compute_costs,
) -> tuple[Tensor, ...]:
    """Return the scores [B,R,G,P,h,w], without G if `groups` is None, and the observer counts [B,R,P,h,w].

    With `reduce="none"`, both have a source axis after R, and the second is the visibility mask.
    """
    planes = (depths if depths.ndim == 5 else depths[..., None, None]).to(get_compute_dtype(inputs.features)).unbind(1)
    pairs = zip(planes, iterate_view_pairs(inputs), strict=True)
    volumes = [compute_costs(view_depths, *pair, groups or 1, reduce, padding) for view_depths, pair in pairs]
    scores, observers = [torch.stack(field, 1) for field in zip(*volumes, strict=True)]
    return scores.squeeze(-4) if groups is None else scores, observers
