"""Masks that exclude discontinuities and non-differentiable points from comparisons with the reference.

Visibility and box membership are discontinuous, so rounding can flip them, and a ratio or a direction is
ill-conditioned where its denominator is near 0. An output mask function takes the FP64 inputs and the reference's
outputs, and returns one mask per output, or None to compare every element. A gradient mask function returns masks
keyed by an input's name or by "output NAME".
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ..arguments import RENDER_OUTPUTS
from ..geometry import Cameras, Grid
from ..geometry.grid import get_grid_extent, locate_points
from ..geometry.projection import (
    generate_pixel_rays,
    intersect_box,
    normalize_pixel_coordinates,
    reshape_to_images,
    sample_bilinear,
)
from ..ops import importance_sampling, profile_points, sample_grid, splat
from ..ops.validation import DEFAULT_OFFSETS
from ..reference.mlp import ACTIVATIONS
from ..reference.render import INFINITE_LOGIT, compute_normal_volume
from ..scene import SceneState, render_rays
from ..scene.rendering import DEFAULT_OUTPUTS, DEFAULT_SAMPLES
from .inputs import OperatorInputs

DISCONTINUITY_MARGIN = 1e-3
CDF_ROUNDING_ERROR = 3e-7  # the absolute error of a probability in FP32
CELL_FACE_MARGIN = 1e-3  # in cells
ACTIVATION_MARGIN = 2**-6  # relative to the norm of a unit's terms; several times the error of BF16 operands
SAMPLING_OPTION_NAMES = ("samples", "step", "near", "far", "jitter", "occupancy")
Masks = list[Tensor | None]


def mask_mass_gradients(inputs: OperatorInputs) -> dict[str, Tensor]:
    """Exclude entries whose probability equals the uniform one, where the gradient is discontinuous."""
    scores, valid = inputs["scores"], inputs.get("valid")
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
    k = valid.sum(-1, keepdim=True)
    probability_ratio = k * (scores / inputs.get("temperature", 0.05)).masked_fill(~valid, -torch.inf).softmax(-1)
    return {"output mass": ~((probability_ratio - 1).abs() < DISCONTINUITY_MARGIN)}


def mask_point_gradients(inputs: OperatorInputs) -> dict[str, Tensor]:
    """Exclude point coordinates at a cell centre, where the gradient is discontinuous."""
    g = _get_grid_coordinates(inputs)
    return {"points": ~((g - g.round()).abs() < DISCONTINUITY_MARGIN)}


def mask_sample_grid_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    """With `mode="nearest"`, exclude points on a face between two cells, which may read either cell."""
    if inputs.get("mode") != "nearest":
        return [None]
    g = _get_grid_coordinates(inputs) + 0.5
    is_on_face = (
        ((g - g.round()).abs() < DISCONTINUITY_MARGIN)
        & (g > 0.5)
        & (g < get_grid_extent(inputs["grid"].shape, g) - 0.5)
    )
    return [~is_on_face.any(-1, keepdim=True)]


def mask_splat_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    """With `mode="nearest"`, exclude the cells next to a point on a face between two cells."""
    (is_stable,) = mask_sample_grid_outputs(inputs, outputs)
    if is_stable is None:
        return [None]
    g = torch.minimum(_get_grid_coordinates(inputs).clamp(min=0), get_grid_extent(inputs["grid"].shape, outputs[0]) - 1)
    return [splat(g, (~is_stable).double(), inputs["grid"], coordinates="grid", backend="reference") == 0]


def _get_grid_coordinates(inputs: OperatorInputs) -> Tensor:
    bounds = None if inputs.get("coordinates") == "grid" else inputs["grid"].bounds
    return locate_points(
        inputs["points"], bounds, inputs["grid"].shape, align_corners=inputs.get("align_corners", False)
    )[0]


def mask_appearance_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    return [~_is_near_image_edge(inputs["cameras"], inputs.get("masks"), inputs["grid"].centers())[:, None]] * 3


def mask_profile_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    return [~_find_unstable_profiles(inputs)[1][..., None]] * 2


def mask_center_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    return [~_find_unstable_profiles(inputs)[1].any(1, keepdim=True)] * 2


def mask_transport_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    points, unstable = _find_unstable_profiles(inputs)
    flags = unstable[..., None].expand(points.shape[:-1]).flatten(1)[..., None].double()
    grid: Grid = inputs["grid"]
    clamped_points = torch.minimum(points.clamp(min=-0.5), get_grid_extent(grid.shape, points) - 0.5).flatten(1, -2)
    stable = splat(clamped_points, flags, grid, coordinates="grid", backend="reference") == 0
    coverage, weighted_appearance = outputs[0], outputs[0] * outputs[1]
    coverage_mask, appearance_mask = (
        stable & ((total == 0) | (total > DISCONTINUITY_MARGIN)) for total in (coverage, weighted_appearance)
    )
    return [stable, coverage_mask, appearance_mask, coverage_mask]


def mask_cost_volume_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    masks, border, near_edge = inputs.get("masks"), float(inputs.get("padding") == "zeros"), []
    for source_views, points in _iterate_swept_points(inputs):
        view_masks = None if masks is None else masks[:, source_views]
        near_edge.append(_is_near_image_edge(inputs["cameras"][:, source_views], view_masks, points, border))
    is_stable = ~torch.stack(near_edge, 1)
    return [
        _broadcast_to_scores(inputs, is_stable),
        is_stable[:, :, None] if inputs.get("reduce") == "none" else is_stable,
    ]


def mask_cost_volume_gradients(inputs: OperatorInputs) -> dict[str, Tensor]:
    """Exclude points on a source view's row or column of pixel centres, where the depth gradient is discontinuous."""
    is_nondifferentiable = []
    for (source_views, points), (_, farther_points) in zip(
        _iterate_swept_points(inputs), _iterate_swept_points(inputs, 1.01), strict=True
    ):
        pixels, shifted_pixels = (inputs["cameras"][:, source_views].project(p)[0] for p in (points, farther_points))
        is_nondifferentiable.append(
            (((pixels - pixels.round()).abs() < DISCONTINUITY_MARGIN) & ((shifted_pixels - pixels).abs() > 1e-9))
            .any(-1)
            .any(1)
        )
    return {"output scores": _broadcast_to_scores(inputs, ~torch.stack(is_nondifferentiable, 1))}


def _iterate_swept_points(inputs: OperatorInputs, depth_scale: float = 1.0) -> Iterator[tuple[list[int], Tensor]]:
    """Yield the source view indices and the world points [B,P,h,w,3] of each reference view."""
    cameras, depths = inputs["cameras"], inputs["depths"] * depth_scale
    origins, directions = cameras.rays()
    planes = depths[..., None, None].expand(-1, -1, -1, *cameras.image_size) if depths.ndim == 3 else depths
    for index, view in enumerate(inputs.get("references") or range(cameras.views)):
        distances = cameras[:, view].ray_depth(planes[:, index, None])[:, 0, ..., None]
        source_views = [source for source in range(cameras.views) if source != view % cameras.views]
        yield source_views, origins[:, view, None] + directions[:, view, None] * distances


def _broadcast_to_scores(inputs: OperatorInputs, mask: Tensor) -> Tensor:
    for has_axis in (inputs.get("reduce") == "none", "groups" in inputs or inputs.get("reduce") == "variance"):
        mask = mask[:, :, None] if has_axis else mask
    return mask


def _is_near_image_edge(cameras: Cameras, masks: Tensor | None, points: Tensor, border: float = 0.0) -> Tensor:
    """Return whether world `points` [B,...,3] are within the margin of any view's visibility boundary."""
    pixels, z, _ = cameras.project(points)
    last_pixel = pixels.new_tensor(cameras.image_size[::-1]) - 1
    edge_distance = torch.minimum(pixels, last_pixel - pixels).amin(-1) + border
    near = ((edge_distance.abs() < DISCONTINUITY_MARGIN) & (z > 0)) | (
        (edge_distance > 0) & (z.abs() < DISCONTINUITY_MARGIN)
    )
    if masks is not None:
        position = normalize_pixel_coordinates(pixels[..., 0], pixels[..., 1], cameras.image_size)
        mask_values = sample_bilinear(masks[:, :, None].double(), position)[:, :, 0]
        near |= (edge_distance > 0) & (z > 0) & ((mask_values - 0.5).abs() < DISCONTINUITY_MARGIN)
    return near.any(1)


def _find_unstable_profiles(inputs: OperatorInputs) -> tuple[Tensor, Tensor]:
    """Return the candidates in grid coordinates, and which profiles [B,V,D,H,W] have one near a discontinuity."""
    grid = inputs["grid"]
    points = profile_points(inputs["cameras"], grid, inputs.get("offsets", DEFAULT_OFFSETS))
    edge_distance = torch.minimum(points + 0.5, get_grid_extent(grid.shape, points) - 0.5 - points).amin(-1)
    near = (edge_distance.abs() < DISCONTINUITY_MARGIN) | _is_near_image_edge(
        inputs["cameras"], inputs.get("masks"), grid.to_world(points)
    )
    return points, near.any(-1) | _is_near_image_edge(inputs["cameras"], inputs.get("masks"), grid.centers())[:, None]


# Renderer.


def list_rendered_outputs(inputs: OperatorInputs) -> list[str]:
    """Return the names of the outputs that the renderer computes for `inputs`."""
    requested = inputs.get("outputs", DEFAULT_OUTPUTS)
    return [name for name in RENDER_OUTPUTS if name in requested and (name != "risk" or "support" in inputs)]


def mask_render_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    """Exclude rays near a discontinuity in box intersection, sample count, occupancy or the `min_weight` test."""
    grid, (origins, directions, options) = inputs["grid"], _get_rays(inputs)
    logits = inputs["density_logits"].nan_to_num(torch.nan, INFINITE_LOGIT, -INFINITE_LOGIT)
    state = SceneState(grid, logits, compute_normal_volume(logits, grid.bounds), None, inputs.get("density_scale", 1.0))
    rendering = render_rays(state, origins, directions, outputs=["rgb", "visibility"], backend="reference", **options)
    margin = DISCONTINUITY_MARGIN * grid.bounds.new_tensor([[-1], [1]])
    points, is_valid, step, exit_offset = _compute_sample_points(inputs)
    hits_inner, hits_outer = (_intersect_rays(inputs, grid.bounds + side * margin).length > 0 for side in (-1, 1))
    is_unstable = (hits_inner != hits_outer) | ((exit_offset.abs() < DISCONTINUITY_MARGIN * step) & hits_outer).any(
        -1, keepdim=True
    )

    def sample_volume(volume: Tensor, mode: str = "trilinear") -> Tensor:
        volume_grid = grid.resized(volume.shape[2:])
        g = torch.minimum(volume_grid.to_grid(points).clamp(min=0), get_grid_extent(volume_grid.shape, points) - 1)
        return sample_grid(
            volume, g.flatten(1, 2), volume_grid, coordinates="grid", mode=mode, backend="reference"
        ).view(is_valid.shape)

    if "occupancy" in inputs:
        occupied = inputs["occupancy"].double()
        occupancy = sample_volume(occupied)  # fractional between an occupied and an empty cell
        g = grid.resized(occupied.shape[2:]).to_grid(points) + 0.5
        is_unstable |= (is_valid & (occupancy % 1 != 0) & ((g - g.round()).abs() < DISCONTINUITY_MARGIN).any(-1)).any(
            -1, keepdim=True
        )
        is_valid = is_valid & (sample_volume(occupied, mode="nearest") > 0)
    if inputs.get("min_weight"):
        scale = torch.as_tensor(state.density_scale, device=logits.device).view(-1, 1, 1)
        optical_depth = torch.nn.functional.softplus(sample_volume(logits)) * scale * step * is_valid
        weights = -torch.expm1(-optical_depth) * torch.exp(optical_depth - optical_depth.cumsum(-1))
        is_unstable |= ((weights / inputs["min_weight"] - 1).abs() < DISCONTINUITY_MARGIN).any(-1, keepdim=True)

    length, visibility = rendering.rgb.norm(dim=-1, keepdim=True), rendering.visibility
    has_stable_ratio = (visibility == 0) | (visibility > DISCONTINUITY_MARGIN)
    masks = {"depth": has_stable_ratio, "normal": (length > 0.1) | (length == 0), "point": has_stable_ratio}
    return [_reshape_mask(inputs, ~is_unstable & masks.get(name, True)) for name in list_rendered_outputs(inputs)]


def mask_render_gradients(inputs: OperatorInputs) -> dict[str, Tensor]:
    """Exclude the gradients of rays with a sample at a cell centre, where they are discontinuous."""
    if "origins" not in inputs:
        return {}
    points, is_valid, _, _ = _compute_sample_points(inputs)
    is_nondifferentiable = torch.zeros_like(is_valid)
    for volume in (inputs["density_logits"], inputs["color"]):
        g = inputs["grid"].resized(volume.shape[2:]).to_grid(points)
        is_nondifferentiable |= is_valid & ((g - g.round()).abs() < DISCONTINUITY_MARGIN).any(-1)
    return dict.fromkeys(("origins", "directions"), _reshape_mask(inputs, ~is_nondifferentiable.any(-1, keepdim=True)))


def _get_rays(inputs: OperatorInputs) -> tuple[Tensor, Tensor, dict[str, Any]]:
    """Return the origins and unit directions [B,N,3], and the sampling options."""
    if "cameras" in inputs:
        origins, directions = generate_pixel_rays(
            inputs["cameras"].intrinsics, inputs["cameras"].cam_to_world, inputs["cameras"].image_size
        )
    else:
        origins, directions = inputs["origins"], torch.nn.functional.normalize(inputs["directions"], dim=-1)
    options = {name: inputs[name] for name in SAMPLING_OPTION_NAMES if name in inputs}
    per_ray_options = {
        n: v.reshape(origins.shape[:2]) for n, v in options.items() if isinstance(v, Tensor) and n != "occupancy"
    }
    return origins, directions, options | per_ray_options


def _get_per_ray_option(options: dict[str, Any], name: str, default: float) -> Any:
    value = options.get(name, default)
    return value[..., None] if isinstance(value, Tensor) else value


def _intersect_rays(inputs: OperatorInputs, bounds: Tensor) -> Any:
    origins, directions, options = _get_rays(inputs)
    return intersect_box(
        origins,
        directions,
        bounds,
        _get_per_ray_option(options, "near", 0.0),
        _get_per_ray_option(options, "far", torch.inf),
    )


def _compute_sample_points(inputs: OperatorInputs) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return world points [B,N,S,3], their validity, the step, and with a fixed step their distance past the exit."""
    (origins, directions, options), segment = _get_rays(inputs), _intersect_rays(inputs, inputs["grid"].bounds)
    count = options.get("samples", DEFAULT_SAMPLES)
    step = segment.length / count
    if "step" in options:
        step, count = torch.full_like(step, options["step"]), int(inputs["grid"].diagonal / options["step"]) + 2
    distances = (torch.arange(count, device=step.device) + _get_per_ray_option(options, "jitter", 0.5)) * step
    points = origins[:, :, None] + (segment.near + distances)[..., None] * directions[:, :, None]
    exit_offset = distances - segment.length if "step" in options else torch.full_like(distances, -torch.inf)
    return points, (exit_offset < 0) & (segment.length > 0), step, exit_offset


def _reshape_mask(inputs: OperatorInputs, mask: Tensor) -> Any:
    cameras = inputs.get("cameras")
    return mask if cameras is None else reshape_to_images([mask], cameras.views, cameras.image_size)[0]


# Operators on ray samples.


def mask_stable_depths(outputs: Sequence[Tensor]) -> Masks:
    """Return masks for `render_samples`, whose depth divides the absolute error of the weights by the opacity."""
    opacity = outputs[4]
    return [*[None] * 5, (opacity == 0) | (opacity > DISCONTINUITY_MARGIN)]


def mask_importance_sampling_outputs(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> Masks:
    """Exclude samples where the CDF is nearly flat, so that its inverse amplifies rounding errors."""
    perturbation = CDF_ROUNDING_ERROR * max([1, *torch.as_tensor(inputs["count"]).flatten().tolist()])
    jitters = [inputs.get("jitter", 0.5) + offset for offset in (-perturbation, perturbation)]
    jitters = [jitter if isinstance(jitter, Tensor) else min(max(jitter, 0.0), 1.0) for jitter in jitters]
    low, high = (importance_sampling(**inputs | {"jitter": jitter}, backend="reference")[:3] for jitter in jitters)
    tolerance = 1e-5 * outputs[2].abs().max() if outputs[2].numel() else 0
    return [*((a - b).abs() <= tolerance for a, b in zip(low, high, strict=True)), *[None] * (len(outputs) - 3)]


# Neural field operators.


def mask_continuous_features(inputs: OperatorInputs, outputs: Sequence[Tensor]) -> list[Tensor | None]:
    """Return the features that are away from a discontinuity, which only nearest-vertex lookup has."""
    if inputs.get("interpolation") != "nearest":
        return [None]
    return [_mask_cell_interiors(inputs).repeat_interleave(inputs["table"].shape[1], -1)]


def mask_differentiable_points(inputs: OperatorInputs) -> dict[str, Tensor]:
    """Return the points, and their features, that are away from the faces of a cell on every level."""
    is_interior = _mask_cell_interiors(inputs).all(-1, keepdim=True)
    return {"points": is_interior, "output features": is_interior}


def _mask_cell_interiors(inputs: OperatorInputs) -> Tensor:
    """Return bool [...,L]."""
    positions = torch.stack([inputs["points"] * level.scale + 0.5 for level in inputs["levels"].layout], -2)
    return ((positions - positions.round()).abs() > CELL_FACE_MARGIN).all(-1)


def mask_differentiable_rows(inputs: OperatorInputs) -> dict[str, Tensor]:
    """Return the output rows in which no ReLU's argument is within rounding error of 0."""
    hidden, layer_count = inputs["inputs"], sum(name.startswith("weights") for name in inputs)
    names = [inputs.get("activation", "relu")] * (layer_count - 1) + [inputs.get("output_activation")]
    is_differentiable = torch.ones_like(hidden[..., :1], dtype=torch.bool)
    for index, name in enumerate(names):
        weights = inputs[f"weights[{index}]"]
        logits, norms = hidden @ weights.T + inputs.get(f"biases[{index}]", 0), (hidden**2 @ weights.T**2).sqrt()
        if name in ("relu", "leaky_relu"):  # the first layer's operands are exact
            margin = ACTIVATION_MARGIN if index else 1e-5
            is_differentiable &= (logits.abs() >= margin * norms).all(-1, keepdim=True)
        hidden = ACTIVATIONS[name](logits, inputs.get("beta", 1.0))
    return {"output outputs": is_differentiable, "the weights of outputs": is_differentiable}
