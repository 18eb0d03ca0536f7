"""The operator registry. An entry adds an operator to the property tests, the contract tests, `check` and `bench`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from torch import Tensor

from .. import ops
from ..arguments import RENDER_OUTPUTS
from ..geometry import Cameras, Grid
from ..ops import evidence
from ..scene import SceneState, render, render_rays
from ..seeding import use_seed
from .comparison_masks import (
    Masks,
    list_rendered_outputs,
    mask_appearance_outputs,
    mask_center_outputs,
    mask_continuous_features,
    mask_cost_volume_gradients,
    mask_cost_volume_outputs,
    mask_differentiable_points,
    mask_differentiable_rows,
    mask_importance_sampling_outputs,
    mask_mass_gradients,
    mask_point_gradients,
    mask_profile_outputs,
    mask_render_gradients,
    mask_render_outputs,
    mask_sample_grid_outputs,
    mask_splat_outputs,
    mask_stable_depths,
    mask_transport_outputs,
)
from .inputs import (
    MLP_TENSORS,
    SIZES,
    OperatorInputs,
    ProblemSize,
    get_cost_volume_size,
    get_hash_grid_size,
    get_mlp_size,
    get_packed_ray_size,
    get_render_rays_size,
    make_composite_inputs,
    make_cost_volume_inputs,
    make_distortion_inputs,
    make_evidence_inputs,
    make_harmonics_inputs,
    make_hash_grid_inputs,
    make_importance_sampling_inputs,
    make_mlp_inputs,
    make_profile_inputs,
    make_render_inputs,
    make_render_rays_inputs,
    make_render_samples_inputs,
    make_sample_grid_inputs,
    make_scan_inputs,
    make_semi_global_inputs,
    make_splat_inputs,
    make_traverse_grids_inputs,
)

# `background` and `step` are both state fields and call options. The input `in_state` lists those in the state.
STATE_FIELDS = [part.name for part in fields(SceneState) if part.name not in ("background", "step")]
CAMERA_FIELDS = ("intrinsics", "cam_to_world")  # inputs that override the fields of `cameras`, to receive gradients


@dataclass(frozen=True)
class OperatorSpec:
    """An operator with its input factory and the metadata for testing and timing it."""

    function: Callable[..., Any]  # the public operator
    input_factory: Callable[[ProblemSize], OperatorInputs]  # returns arguments by name, with a state as its fields
    outputs: tuple[str, ...]
    data: tuple[str, ...]  # the inputs that may be FP32 or BF16
    gradients: tuple[str, ...] = ()  # the differentiable inputs
    unit_scale: bool = False  # whether the bound is 1e-4 on a scale of 1, instead of 1e-5 of the largest magnitude
    # For each output, the elements that are away from discontinuities.
    output_masks: Callable[[OperatorInputs, Sequence[Tensor]], Masks] | None = None
    # For an input's name or "output NAME", the elements that are away from non-differentiable points.
    gradient_masks: Callable[[OperatorInputs], dict[str, Tensor]] | None = None
    # From the reference's outputs, the elements whose denominator is large enough under an absolute tolerance.
    stable_ratios: Callable[[Sequence[Tensor]], Masks] | None = None
    preset: Callable[[ProblemSize], ProblemSize] = lambda size: size  # adapts a named size to this operator
    timed_gradients: tuple[str, ...] | None = None  # the gradients that the benchmark computes; None means all
    # Whether the output shapes depend on the input values. Such an operator synchronizes, so no single graph captures
    # it. Rounding affects those shapes, so it is compared with the reference in the precision of the inputs.
    has_dynamic_output_shape: bool = False
    name: str = field(init=False)
    positional_names: tuple[str, ...] = field(init=False)  # the parameters that are passed by position
    no_validation_options: dict[str, bool] = field(init=False)  # disables the validation that synchronizes

    def __post_init__(self) -> None:
        parameters = inspect.signature(self.function).parameters
        object.__setattr__(self, "name", self.function.__name__)
        required = [name for name, p in parameters.items() if p.default is p.empty and p.kind is not p.KEYWORD_ONLY]
        object.__setattr__(self, "positional_names", tuple(required))
        object.__setattr__(self, "no_validation_options", {"validate": False} if "validate" in parameters else {})

    def make_inputs(
        self, size: ProblemSize, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", **sizes: Any
    ) -> OperatorInputs:
        """Return realistic inputs. `sizes` override fields of `size` after `preset` is applied."""
        with use_seed(0):
            inputs = self.input_factory(self.preset(size)._replace(**sizes))
        cast_inputs = {name: value.to(dtype) if name in self.data else value for name, value in inputs.items()}
        return convert_inputs(cast_inputs, device)

    def __call__(self, inputs: OperatorInputs, backend: str) -> tuple[Tensor, ...]:
        return self.call(self.function, inputs | self.no_validation_options | {"backend": backend})

    def call(self, function: Callable[..., Any], inputs: OperatorInputs) -> tuple[Tensor, ...]:
        """Call `function`, which has the operator's signature, on `inputs` and return its tensors."""
        positional, options = self.split_arguments(inputs)
        result = function(*positional, **options)
        return (result,) if isinstance(result, Tensor) else tuple([part for part in result if part is not None])

    def split_arguments(self, inputs: OperatorInputs) -> tuple[list[Any], OperatorInputs]:
        """Return the positional and keyword arguments for `inputs`, with a state built from its fields."""
        if "state" in self.positional_names:
            inputs = dict(inputs)
            field_names = [name for name in (*STATE_FIELDS, *inputs.pop("in_state", ())) if name in inputs]
            inputs["state"] = SceneState(**{name: inputs.pop(name) for name in field_names})
            if "cam_to_world" in inputs:
                intrinsics, poses = (inputs.pop(name) for name in CAMERA_FIELDS)
                inputs["cameras"] = Cameras(intrinsics, poses, inputs["cameras"].image_size, validate=False)
        inputs = collect_sequences(inputs)
        options = {name: value for name, value in inputs.items() if name not in self.positional_names}
        return [inputs[name] for name in self.positional_names], options

    def get_output_names(self, inputs: OperatorInputs) -> Sequence[str]:
        return list_rendered_outputs(inputs) if "state" in self.positional_names else self.outputs

    def get_differentiable_names(self, inputs: OperatorInputs) -> list[str]:
        return [name for name in self.gradients if isinstance(inputs.get(name), Tensor)]

    def make_leaves(self, inputs: OperatorInputs) -> OperatorInputs:
        """Return `inputs` with each differentiable input replaced by a new leaf that requires a gradient."""
        return inputs | {name: inputs[name].detach().requires_grad_() for name in self.get_differentiable_names(inputs)}


def collect_sequences(inputs: OperatorInputs) -> OperatorInputs:
    """Return `inputs` with the entries "name[0]", "name[1]" and so on, which are in that order, as one list "name"."""
    collected: OperatorInputs = {}
    for key, value in inputs.items():
        name, bracket, _ = key.partition("[")
        collected[name] = [*collected.get(name, []), value] if bracket else value
    return collected


def convert_inputs(inputs: OperatorInputs, target: torch.dtype | torch.device | str) -> OperatorInputs:
    """Return `inputs` on the device `target`, or with their floating-point tensors in the dtype `target`."""

    def convert_value(name: str, value: Any) -> Any:
        if isinstance(value, Tensor) and isinstance(target, torch.dtype) and not value.is_floating_point():
            return value.to(target) / 255 if name == "images" else value
        return value.to(target) if isinstance(value, Tensor | Cameras | Grid) else value

    return {name: convert_value(name, value) for name, value in inputs.items()}


def get_operator_spec(name: str) -> OperatorSpec:
    """Return the registry entry of operator `name`, or raise ValueError."""
    if name not in OPERATORS:
        raise ValueError(f"the operator must be one of {', '.join(OPERATORS)}, not {name!r}")
    return OPERATORS[name]


def _make_evidence_spec(
    function: Callable[..., Any], outputs: tuple[str, ...], output_masks: Callable[..., Masks]
) -> OperatorSpec:
    return OperatorSpec(
        function, make_evidence_inputs, outputs, ("images",), unit_scale=True, output_masks=output_masks
    )


_SPECS = [
    _make_evidence_spec(ops.profile_scores, ("scores", "valid"), mask_profile_outputs),
    OperatorSpec(
        ops.localization_mass,
        make_profile_inputs,
        ("mass",),
        ("scores",),
        ("scores",),
        gradient_masks=mask_mass_gradients,
    ),
    OperatorSpec(
        ops.splat,
        make_splat_inputs,
        outputs=("volume",),
        data=("values",),
        gradients=("values", "points"),
        output_masks=mask_splat_outputs,
        gradient_masks=mask_point_gradients,
    ),
    OperatorSpec(
        ops.sample_grid,
        make_sample_grid_inputs,
        outputs=("samples",),
        data=("volume",),
        gradients=("volume", "points"),
        output_masks=mask_sample_grid_outputs,
        gradient_masks=mask_point_gradients,
        preset=lambda size: size._replace(channels=4 * size.channels),
    ),
    OperatorSpec(
        ops.encode_hash_grid,
        make_hash_grid_inputs,
        outputs=("features",),
        data=("table",),
        gradients=("table", "points"),
        output_masks=mask_continuous_features,
        gradient_masks=mask_differentiable_points,
        preset=get_hash_grid_size,
        timed_gradients=("table",),
    ),
    OperatorSpec(
        ops.apply_mlp,
        make_mlp_inputs,
        outputs=("outputs",),
        data=MLP_TENSORS,
        gradients=MLP_TENSORS,
        gradient_masks=mask_differentiable_rows,
        preset=get_mlp_size,
    ),
    OperatorSpec(
        ops.composite,
        make_composite_inputs,
        outputs=("values", "weights", "opacity"),
        data=("density", "values"),
        gradients=("density", "deltas", "values"),
    ),
    OperatorSpec(
        ops.spherical_harmonics,
        make_harmonics_inputs,
        outputs=("color",),
        data=("coeffs",),
        gradients=("coeffs", "dirs"),
        preset=lambda size: size._replace(points=min(size.points, 10**6)),
    ),
    OperatorSpec(
        ops.cost_volume,
        make_cost_volume_inputs,
        outputs=("scores", "observers"),
        data=("features",),
        gradients=("features", "depths"),
        unit_scale=True,
        output_masks=mask_cost_volume_outputs,
        gradient_masks=mask_cost_volume_gradients,
        timed_gradients=("features",),
        preset=get_cost_volume_size,
    ),
    OperatorSpec(
        ops.semi_global,
        make_semi_global_inputs,
        outputs=("costs",),
        data=("costs",),
        preset=lambda size: size._replace(image=(min(size.image[0], 128), min(size.image[1], 160))),
    ),
    _make_evidence_spec(evidence.appearance_evidence, evidence.AppearanceEvidence._fields, mask_appearance_outputs),
    _make_evidence_spec(evidence.center_evidence, evidence.DualEvidence._fields, mask_center_outputs),
    _make_evidence_spec(evidence.transport_evidence, evidence.TransportEvidence._fields, mask_transport_outputs),
    OperatorSpec(
        render,
        make_render_inputs,
        outputs=RENDER_OUTPUTS,
        data=("density_logits", "color"),
        gradients=("density_logits", "color", "density_scale", "background", *CAMERA_FIELDS),
        unit_scale=True,
        output_masks=mask_render_outputs,
        preset=lambda size: size._replace(views=size.views if size == SIZES["large"] else min(size.views, 2)),
    ),
    OperatorSpec(
        render_rays,
        make_render_rays_inputs,
        outputs=RENDER_OUTPUTS,
        data=("density_logits", "color"),
        gradients=("density_logits", "color", "density_scale", "background", "origins", "directions"),
        unit_scale=True,
        output_masks=mask_render_outputs,
        gradient_masks=mask_render_gradients,
        preset=get_render_rays_size,
        timed_gradients=("density_logits", "color"),
    ),
    OperatorSpec(
        ops.render_samples,
        make_render_samples_inputs,
        outputs=("weights", "transmittance", "alphas", "values", "opacity", "depth"),
        data=("density", "values"),
        gradients=("density", "values", "background", "t_starts", "t_ends"),
        stable_ratios=mask_stable_depths,
        preset=get_packed_ray_size,
        timed_gradients=("density", "values"),
    ),
    OperatorSpec(
        ops.scan,
        make_scan_inputs,
        ("values",),
        ("values",),
        ("values",),
        preset=get_packed_ray_size,
    ),
    OperatorSpec(
        ops.distortion,
        make_distortion_inputs,
        outputs=("loss",),
        data=("weights",),
        gradients=("weights", "t_starts", "t_ends"),
        preset=get_packed_ray_size,
        timed_gradients=("weights",),
    ),
    OperatorSpec(
        ops.importance_sampling,
        make_importance_sampling_inputs,
        outputs=("t_starts", "t_ends", "samples", "packed_info"),
        data=("cdfs",),
        output_masks=mask_importance_sampling_outputs,
        preset=get_packed_ray_size,
    ),
    OperatorSpec(
        ops.traverse_grids,
        make_traverse_grids_inputs,
        outputs=("ray_indices", "t_starts", "t_ends", "joined", "packed_info", "stops"),
        data=(),
        preset=lambda size: size._replace(rays=get_packed_ray_size(size).rays),
        has_dynamic_output_shape=True,
    ),
]
OPERATORS = {spec.name: spec for spec in _SPECS}
