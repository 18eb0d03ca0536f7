"""Input variants that cover the kernel branches which the registry's default inputs do not reach."""

import torch

from evidence_transport.arguments import RENDER_OUTPUTS
from evidence_transport.diagnostics.inputs import SIZES
from evidence_transport.diagnostics.registry import OPERATORS, convert_inputs
from evidence_transport.testing.cases import add_random_mask, add_second_scene, translate_far_from_origin


def flatten_grid_axis(inputs):
    """Reduce the grid's height to one cell."""
    volumes = {name: inputs[name][..., 2:3, :] for name in ("density_logits", "support") if name in inputs}
    if volumes:  # otherwise every ray crosses a support of 1, and the risk is 0
        volumes["support"] = 0.8 * volumes["support"]
    return inputs | volumes | {"grid": inputs["grid"].resized((7, 1, 6))}


def use_custom_offsets(inputs):
    return inputs | {"offsets": (-1.5, 0.0, 0.5, 1.0), "min_observers": 1}


def add_confidence(inputs):
    return inputs | {"confidence": torch.rand(inputs["grid"].batch, 1, *inputs["grid"].shape)}


def cast_to_fp16(inputs):
    return {
        name: value.half() if name in ("images", "values", "scores", "density_logits") else value
        for name, value in inputs.items()
    }


def use_finer_color_grid(inputs):
    batch = inputs["grid"].batch
    return inputs | {"color": torch.rand(batch, 3, 9, 11, 4), "density_scale": 0.5 + torch.rand(batch)}


def use_grid_coordinates(inputs):
    points = inputs["grid"].to_grid(inputs["points"])
    return inputs | {"points": points, "coordinates": "grid", "valid": torch.rand_like(points[..., 0]) < 0.8}


def use_many_channels(inputs):
    return inputs | {"values": torch.randn(*inputs["values"].shape[:-1], 18)}


def use_long_rows(inputs):
    if "scores" in inputs:
        return {"scores": torch.rand(3, 5000)}
    return {"density": torch.rand(3, 600), "deltas": torch.tensor(0.005), "values": torch.rand(3, 600, 2)}


def use_six_groups(inputs):
    maps = torch.randn(*inputs["features"].shape[:2], 18, *inputs["cameras"].image_size)
    return inputs | {"features": maps, "groups": 6}


def use_variance_reduction(inputs):
    return inputs | {"reduce": "variance", "padding": "zeros"}


def disable_reduction(inputs):
    return inputs | {"reduce": "none"}


def set_all_options(inputs):
    ray_shape = inputs["origins"].shape[:2]
    base_inputs = {name: value for name, value in inputs.items() if name != "samples"}
    options = {
        "step": 0.11,
        "near": 2 * torch.rand(ray_shape),
        "far": 3.5,
        "min_weight": 1e-3,
        "outputs": RENDER_OUTPUTS,
    }
    scales = 5 + torch.rand(ray_shape[0])
    return base_inputs | options | {"support": torch.rand_like(inputs["density_logits"]), "density_scale": scales}


def use_feature_channels(inputs):
    color = torch.randn(inputs["grid"].batch, 4, 5, 3, 32).movedim(-1, 1)
    return {name: value for name, value in inputs.items() if name != "sh_degree"} | {"color": color}


def use_nearest_mode(inputs):
    return inputs | {"mode": "nearest"}


VARIANTS = {
    f"{name}-{'-'.join(transform.__name__ for transform in transforms)}": (name, transforms)
    for name, *transforms in [
        ("localization_mass", use_long_rows, cast_to_fp16),
        ("splat", add_second_scene, translate_far_from_origin, use_many_channels),
        ("splat", flatten_grid_axis, use_grid_coordinates, cast_to_fp16),
        ("composite", use_long_rows, use_many_channels, cast_to_fp16),
        ("profile_scores", add_second_scene, add_random_mask, use_custom_offsets),
        ("appearance_evidence", add_second_scene, add_random_mask, translate_far_from_origin, cast_to_fp16),
        ("center_evidence", add_second_scene, add_random_mask, add_confidence),
        ("transport_evidence", add_second_scene, add_random_mask, use_custom_offsets, add_confidence),
        ("transport_evidence", flatten_grid_axis, translate_far_from_origin),
        ("render", add_second_scene, use_finer_color_grid),
        ("render", flatten_grid_axis, translate_far_from_origin, cast_to_fp16),
        ("render", use_feature_channels),
        ("render_rays", add_second_scene, set_all_options),
        ("splat", use_nearest_mode),
        ("sample_grid", add_second_scene, use_nearest_mode, use_grid_coordinates),
        ("cost_volume", add_second_scene, add_random_mask, use_variance_reduction),
        ("cost_volume", use_six_groups, disable_reduction),
    ]
}


def make_variant(key, device="cpu"):
    """Return the `OperatorSpec` and the transformed inputs of `VARIANTS[key]`."""
    name, transforms = VARIANTS[key]
    inputs = OPERATORS[name].make_inputs(SIZES["tiny"])
    with torch.device("cpu"):  # a GPU generator would produce different values
        for transform in transforms:
            inputs = transform(inputs)
    return OPERATORS[name], convert_inputs(inputs, device)
