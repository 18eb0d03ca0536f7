"""The properties of the operators. Each takes a `ReferenceComparison` and raises AssertionError on a violation.

A property's function name is its public name, which `property_names` lists and `check_operator` accepts.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..diagnostics.accuracy import ErrorMeasurement, ReferenceComparison
from ..diagnostics.comparison_masks import DISCONTINUITY_MARGIN
from ..ops import splat
from .cases import get_point_bounds

PAIR_CHUNK_SIZE = 256  # samples whose pairs are in memory at once


PER_VIEW_NAMES = ("images", "features", "cameras", "masks", "depths", "scores", "valid", "observers", "provenance")
UNIT_INTERVAL_OUTPUTS = {
    "profile_scores": ("scores",),
    "localization_mass": ("mass",),
    "composite": ("weights", "opacity"),
    "appearance_evidence": ("confidence", "provenance"),
    "center_evidence": ("peak", "support"),
    "transport_evidence": ("appearance", "peak", "support"),
    "render": ("visibility", "risk"),
    "render_rays": ("visibility", "risk"),
    "render_samples": ("weights", "transmittance", "alphas", "opacity"),
}
Property = Callable[[ReferenceComparison], None]


def _assert_true(condition: Tensor | bool, message: str) -> None:
    if not condition:
        raise AssertionError(message)


def _assert_within_tolerance(errors: Iterable[ErrorMeasurement]) -> None:
    for error in errors:
        _assert_true(error.passed, str(error))


def _assert_close(
    comparison: ReferenceComparison,
    actual: Tensor,
    expected: Tensor,
    label: str,
    output: Tensor,
    scale: float | None = None,
) -> None:
    if expected.numel():
        error = (actual.detach() - expected.detach()).abs().max().item()
        tolerance = comparison.tolerance.get_value_bound(output.dtype, scale or expected.abs().max().item())
        _assert_within_tolerance([ErrorMeasurement(label, error, tolerance)])


def _assert_sums_close(
    comparison: ReferenceComparison,
    terms: Tensor,
    expected: Tensor,
    magnitude: Tensor,
    label: str,
    dtype: torch.dtype | None = None,
) -> None:
    """Assert that `terms` [...,N,C] sum to `expected` [...,C], within a tolerance relative to `magnitude`."""
    tolerance = (comparison.tolerance.get_value_rtol(dtype or terms.dtype) * magnitude).clamp(
        min=comparison.tolerance.atol
    )
    error = (terms.detach().double().sum(-2) - expected).abs()
    _assert_true(
        (error <= tolerance).all(), f"the sum of {label} differs by {error.max().item() if error.numel() else 0:.3g}"
    )


def _expand_ray_indices(samples: Tensor, packed_info: Tensor | None) -> Tensor:
    """Return the ray index of each element of the flattened `samples`."""
    if packed_info is None:
        return torch.arange(samples.numel(), device=samples.device) // max(samples.shape[-1], 1)
    return torch.repeat_interleave(packed_info[:, 1].long())


def _get_ray_indices(comparison: ReferenceComparison, name: str) -> Tensor:
    indices = comparison.reference_inputs.get("ray_indices")
    return (
        _expand_ray_indices(comparison.reference_inputs[name], comparison.reference_inputs.get("packed_info"))
        if indices is None
        else indices.long()
    )


def results(comparison: ReferenceComparison) -> None:
    """The outputs are finite and match the reference's shapes, dtypes, devices and `requires_grad`."""
    expected = comparison.spec(comparison.inputs, "reference")
    _assert_true(
        len(comparison.outputs) == len(expected), f"there are {len(comparison.outputs)} outputs, not {len(expected)}"
    )
    for name, actual_output, expected_output in zip(comparison.names, comparison.outputs, expected, strict=False):
        actual_type, expected_type = (
            f"{tensor.dtype} {list(tensor.shape)} on {tensor.device}" for tensor in (actual_output, expected_output)
        )
        _assert_true(actual_type == expected_type, f"{name} is {actual_type}, not {expected_type}")
        _assert_true(actual_output.isfinite().all(), f"{name} is not finite")
        _assert_true(actual_output.requires_grad or not expected_output.requires_grad, f"{name} has no gradient")


def values(comparison: ReferenceComparison) -> None:
    """Away from discontinuities, the outputs match the FP64 reference."""
    _assert_within_tolerance(comparison.measure_value_errors(comparison.outputs))


def gradients(comparison: ReferenceComparison) -> None:
    """Away from non-differentiable points, the gradients match the FP64 reference, also for an empty batch."""
    _assert_true(any(output.requires_grad for output in comparison.outputs), "no output has a gradient")
    _assert_within_tolerance(comparison.measure_gradient_errors())


def ranges(comparison: ReferenceComparison) -> None:
    """Fractions are in [0,1], and the coverage is non-negative."""
    outputs, atol = dict(zip(comparison.names, comparison.outputs, strict=False)), comparison.tolerance.atol
    for name in set(UNIT_INTERVAL_OUTPUTS[comparison.spec.name]) & set(outputs):
        _assert_true(((outputs[name] >= -atol) & (outputs[name] <= 1 + atol)).all(), f"{name} is outside [0, 1]")
    if "coverage" in outputs:
        _assert_true((outputs["coverage"] >= -atol).all(), "coverage is negative")


def exact_zeros(comparison: ReferenceComparison) -> None:
    """The mass is exactly 0 for invalid entries and for profiles of equal scores."""
    scores, (mass,) = comparison.inputs["scores"].detach(), comparison.outputs
    valid = comparison.inputs.get("valid", torch.ones_like(scores, dtype=torch.bool))
    highest, lowest = scores.masked_fill(~valid, -torch.inf), scores.masked_fill(~valid, torch.inf)
    is_flat = highest.amax(-1, keepdim=True) <= lowest.amin(-1, keepdim=True)
    _assert_true(not mass[is_flat | ~valid].any(), "an invalid entry or a flat profile has mass")


def mass_conservation(comparison: ReferenceComparison) -> None:
    """A volume sums to the values of the valid points inside its box."""
    points = comparison.reference_inputs["points"].detach()
    grid = comparison.reference_inputs["grid"]
    (volume,) = comparison.outputs
    bounds = get_point_bounds(grid, comparison.reference_inputs)
    inside = ((points >= bounds[:, :1]) & (points <= bounds[:, 1:])).all(-1) & comparison.reference_inputs.get(
        "valid", True
    )
    valid_values = torch.where(inside[..., None], comparison.reference_inputs["values"].detach(), 0)
    _assert_sums_close(comparison, volume.flatten(2).mT, valid_values.sum(1), valid_values.abs().sum(1), "the volume")


def adjoint_of_splat(comparison: ReferenceComparison) -> None:
    """For any values, sum(samples * values) equals sum(volume * splat(values))."""
    options = {name: value for name, value in comparison.reference_inputs.items() if name != "volume"}
    (samples,), volume = comparison.outputs, comparison.reference_inputs["volume"].detach()
    values = torch.arange(samples.numel(), dtype=torch.float64, device=samples.device).view(samples.shape).cos()
    values = values * comparison.masks[0]
    splatted, magnitude = (splat(values=v, **options, backend="reference").detach() for v in (values, values.abs()))
    expected = (splatted * volume).sum((2, 3, 4))
    scale = (magnitude * volume.abs().amax((2, 3, 4), True)).sum((2, 3, 4))
    _assert_sums_close(comparison, samples * values, expected, scale, "the samples times the values", samples.dtype)


def second_derivatives(comparison: ReferenceComparison) -> None:
    """Away from non-differentiable points, second derivatives match the FP64 reference, as an eikonal loss needs."""
    _assert_within_tolerance(comparison.measure_second_derivative_errors())


def weights_sum_to_opacity(comparison: ReferenceComparison) -> None:
    """Each ray's opacity is the sum of its weights."""
    _, weights, opacity = comparison.outputs
    _assert_sums_close(
        comparison, weights[..., None], opacity[..., None].double(), opacity[..., None].double(), "the weights"
    )


def candidates_are_conserved(comparison: ReferenceComparison) -> None:
    """Each transported candidate adds 1 to the coverage, so the coverage sums to an integer."""
    coverage = comparison.outputs[0].flatten(2).mT
    count = coverage.double().sum(1).round()
    _assert_sums_close(comparison, coverage, count, count, "the coverage")


def support_identity(comparison: ReferenceComparison) -> None:
    """The support, c_loc, is the appearance confidence times the peak."""
    outputs = dict(zip(comparison.names, comparison.outputs, strict=True))
    confidence = outputs.get("appearance", comparison.inputs.get("confidence"))
    if confidence is not None and confidence.numel():
        error = (outputs["support"] - confidence * outputs["peak"]).abs().max().item()
        tolerance = max(1e-6, comparison.tolerance.atol, comparison.tolerance.rtol or 0)
        _assert_within_tolerance([ErrorMeasurement("support - confidence * peak", error, tolerance)])


def view_order(comparison: ReferenceComparison) -> None:
    """Permuting the views permutes the per-view outputs and leaves the other outputs unchanged."""
    views = comparison.inputs["cameras"].views
    if views < 2 or {"references", "sources"} & set(comparison.inputs) or comparison.inputs.get("reduce") == "none":
        return
    order, inverse_order = [*range(1, views), 0], [views - 1, *range(views - 1)]
    permuted = {name: comparison.inputs[name][:, order] for name in PER_VIEW_NAMES if name in comparison.inputs}
    with torch.no_grad():
        outputs = zip(comparison.names, comparison.implementation(comparison.inputs | permuted), strict=True)
    _assert_within_tolerance(
        comparison.measure_value_errors(
            [out[:, inverse_order] if name in PER_VIEW_NAMES else out for name, out in outputs]
        )
    )


def scan_recurrence(comparison: ReferenceComparison) -> None:
    """Each result equals the previous result plus, or times, one sample."""
    (results,), values = comparison.outputs, comparison.reference_inputs["values"].flatten()
    product, ray_indices = comparison.reference_inputs.get("product", False), _get_ray_indices(comparison, "values")
    y, terms = results.double().flatten(), values[:-1] if comparison.reference_inputs.get("exclusive") else values[1:]
    is_same_ray = ray_indices[1:] == ray_indices[:-1]
    expected = y[:-1] * terms if product else y[:-1] + terms
    _assert_close(
        comparison,
        y[1:][is_same_ray],
        expected[is_same_ray],
        "a result",
        results,
        scale=3 * y.abs().max().item() if len(y) else 0,
    )


def pairwise_sum(comparison: ReferenceComparison) -> None:
    """The loss is the sum over all pairs of a ray's samples."""
    w, starts, ends = (comparison.reference_inputs[name].flatten() for name in ("weights", "t_starts", "t_ends"))
    ray_indices, midpoints, (loss,) = _get_ray_indices(comparison, "weights"), (starts + ends) / 2, comparison.outputs
    pairs = torch.empty_like(w)
    with torch.no_grad():
        for start in range(0, len(w), PAIR_CHUNK_SIZE):
            rows = slice(start, start + PAIR_CHUNK_SIZE)
            columns = (ray_indices >= ray_indices[rows][0]) & (ray_indices <= ray_indices[rows][-1])
            distances = (
                (midpoints[rows, None] - midpoints[columns])
                .abs_()
                .mul_(ray_indices[rows, None] == ray_indices[columns])
            )
            pairs[rows] = w[rows] * (distances @ w[columns])
    expected = w.new_zeros(loss.numel()).index_add(0, ray_indices, pairs + w * w * (ends - starts) / 3)
    _assert_close(comparison, loss.flatten(), expected, "the loss", loss)


def opacity_identity(comparison: ReferenceComparison) -> None:
    """Each ray's opacity is the sum of its weights."""
    weights, opacity = comparison.outputs[0].double().flatten(), comparison.outputs[4]
    expected = weights.new_zeros(opacity.numel()).index_add(0, _get_ray_indices(comparison, "density"), weights)
    _assert_close(comparison, opacity.flatten(), expected, "the opacity", opacity)


def interval_contiguity(comparison: ReferenceComparison) -> None:
    """Each interval contains its sample, and ends exactly where the next interval of its ray starts."""
    starts, ends, samples = (output.flatten() for output in comparison.outputs[:3])
    ray_indices = _expand_ray_indices(
        comparison.outputs[2], comparison.outputs[3] if len(comparison.outputs) > 3 else None
    )
    _assert_close(
        comparison, samples.clamp(starts, ends), samples.double(), "a sample clamped to its interval", samples
    )
    if ((ends[:-1] != starts[1:]) & (ray_indices[1:] == ray_indices[:-1])).any():
        raise AssertionError("t_ends of an interval differs from t_starts of the next interval on its ray")


def midpoint_occupancy(comparison: ReferenceComparison) -> None:
    """Away from cell faces, each midpoint is between `near` and `far`, in an occupied cell of the innermost box."""
    (ray_indices, starts, ends, *_), inputs = comparison.outputs, comparison.reference_inputs
    t, grids = (starts.double() + ends) / 2, inputs["grids"]
    points = inputs["origins"][ray_indices] + t[:, None] * inputs["directions"][ray_indices]
    (low, high), shape = inputs["boxes"][:, None].split(3, -1), t.new_tensor(grids.shape[1:])
    g = (points - low) / (high - low) * shape
    inside, is_off_face = ((g > 0) & (g < shape)).all(-1), ((g - g.round()).abs() > DISCONTINUITY_MARGIN).all(-1).all(0)
    level = inside.byte().argmax(0)
    cell = g[level, torch.arange(len(t), device=t.device)].clamp(min=0).minimum(shape - 1).long()
    near, far = (torch.as_tensor(inputs.get(n, d), device=t.device) for n, d in (("near", 0), ("far", torch.inf)))
    is_in_range = (t > (near[ray_indices] if near.ndim else near) - DISCONTINUITY_MARGIN) & (
        t < (far[ray_indices] if far.ndim else far) + DISCONTINUITY_MARGIN
    )
    if (is_off_face & ~(inside.any(0) & grids[level, *cell.T] & is_in_range)).any():
        raise AssertionError("a sample's midpoint is in an empty cell, outside the boxes, or outside [near, far]")


_OPERATOR_PROPERTIES: dict[str, tuple[Property, ...]] = {
    "profile_scores": (view_order,),
    "localization_mass": (exact_zeros,),
    "splat": (mass_conservation,),
    "sample_grid": (adjoint_of_splat, second_derivatives),
    "apply_mlp": (second_derivatives,),
    "encode_hash_grid": (second_derivatives,),
    "composite": (weights_sum_to_opacity,),
    "cost_volume": (view_order,),
    "appearance_evidence": (view_order,),
    "center_evidence": (support_identity, view_order),
    "transport_evidence": (candidates_are_conserved, support_identity, view_order),
    "scan": (scan_recurrence,),
    "distortion": (pairwise_sum,),
    "render_samples": (opacity_identity,),
    "importance_sampling": (interval_contiguity,),
    "traverse_grids": (midpoint_occupancy,),
}


def get_properties(name: str, differentiable: bool) -> list[Property]:
    """Return the properties of operator `name`, in the order in which they are checked."""
    common = [results, *[ranges] * (name in UNIT_INTERVAL_OUTPUTS), values, *[gradients] * differentiable]
    return [*common, *_OPERATOR_PROPERTIES.get(name, ())]
