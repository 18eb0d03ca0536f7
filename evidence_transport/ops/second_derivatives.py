"""The reference of each differentiable kernel operator, as a function of that operator's `Inputs`."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

from torch import Tensor

from ..arguments import RENDER_OUTPUTS, Activations, CostVolumeInputs, MLPShape, SamplingOptions, VoxelField
from ..derivatives import register_reference
from ..geometry import HashGridLevels
from . import reference_backend


def _render_images(inputs: Any) -> Sequence[Tensor | None]:
    outputs = tuple(compress(RENDER_OUTPUTS, inputs.output_mask))
    sampling = SamplingOptions(
        inputs.samples, None, 0.0, float("inf"), 0.5, None, 0.0, tuple(inputs.background), outputs
    )
    field = _build_field(inputs, sh_degree=None, color_index=None)
    return reference_backend.render.render(field, inputs.intrinsics, inputs.poses, tuple(inputs.size[1:]), sampling)


def _render_rays(inputs: Any) -> Sequence[Tensor | None]:
    pairs = zip(inputs.per_ray_scalars, (inputs.near, inputs.far, inputs.jitter), strict=True)
    near, far, jitter = (number if tensor is None else tensor for number, tensor in pairs)
    options = (
        inputs.occupancy,
        inputs.min_weight,
        tuple(inputs.background),
        tuple(compress(RENDER_OUTPUTS, inputs.output_mask)),
    )
    sampling = SamplingOptions(inputs.samples, inputs.step, near, far, jitter, *options)
    field = _build_field(inputs, inputs.sh_degree, inputs.color_index)
    if inputs.origins is None:
        return reference_backend.render.render(field, inputs.intrinsics, inputs.poses, tuple(inputs.size[1:]), sampling)
    return reference_backend.render.render_rays(field, inputs.origins, inputs.directions, sampling)


def _build_field(inputs: Any, sh_degree: int | None, color_index: Tensor | None) -> VoxelField:
    scale = inputs.density_scale if inputs.density_scales is None else inputs.density_scales
    return VoxelField(inputs.logits, inputs.color, inputs.support, inputs.bounds, scale, sh_degree, color_index)


def _apply_mlp(inputs: Any) -> Tensor:
    shape = MLPShape(*inputs.shape)
    activations = Activations(inputs.activation, inputs.output_activation, inputs.beta)
    settings = shape, activations, inputs.dtype, inputs.loss_scale
    return reference_backend.mlp.apply_packed_mlp(inputs.inputs, inputs.parameters, *settings)


def _compute_cost_volume(inputs: Any) -> Sequence[Tensor]:
    return reference_backend.cost_volume.cost_volume(CostVolumeInputs(*inputs[:6]), *inputs[6:])


def _encode_hash_grid(inputs: Any) -> Tensor:
    points, table, _, *layout, interpolation, active_levels, dtype = inputs
    levels = HashGridLevels(points.shape[1], *layout)
    return reference_backend.hash_grid.encode_hash_grid(points, table, levels, interpolation, active_levels, dtype)


def _evaluate_harmonics(inputs: Any) -> Tensor:
    return reference_backend.harmonics.spherical_harmonics(inputs.degree, inputs.dirs, inputs.coeffs, inputs.masks)


register_reference("apply_mlp", _apply_mlp)
register_reference("composite", lambda inputs: reference_backend.composite.composite(*inputs))
register_reference("cost_volume", _compute_cost_volume)
register_reference("distortion", lambda inputs: reference_backend.distortion.compute_interval_distortion(*inputs))
register_reference("encode_hash_grid", _encode_hash_grid)
register_reference("localization_mass", lambda inputs: reference_backend.mass.localization_mass(*inputs))
register_reference("render", _render_images)
register_reference("render_rays", _render_rays)
register_reference("render_samples", lambda inputs: reference_backend.composite.render_samples(*inputs))
register_reference("running_product", lambda inputs: reference_backend.scan.scan(*inputs))
register_reference("running_sum", lambda inputs: reference_backend.scan.scan(*inputs))
register_reference("sample_grid", lambda inputs: reference_backend.sample_grid.sample_grid(*inputs[:-1]))
register_reference("spherical_harmonics", _evaluate_harmonics)
register_reference("splat", lambda inputs: reference_backend.splat.splat(*inputs))
