"""Comparison of an implementation with the reference, on the same rounded inputs.

`ReferenceComparison` checks every element against the FP64 reference. `BenchmarkComparison` only verifies that a
timed call computes the same function, at sizes where FP64 gradients would not fit in memory.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from .inputs import OperatorInputs
from .registry import OperatorSpec, convert_inputs

MIN_COMPARED_FRACTION = 0.5  # a fraction of an output's elements; the others are near a discontinuity
DEFAULT_ATOL = 1e-5  # for user code, as in `torch.testing.assert_close`; FP32 `1 - exp(-x)` has an error up to 1e-7
MAX_OUTLIER_FRACTION = 0.01  # in a benchmark; rounding flips a discontinuity in a few elements
BENCHMARK_RTOL = 2e-2
MAX_MASKED_ELEMENTS = 2_000_000  # per output; the masks of a larger output take gigabytes

Implementation = Callable[[OperatorInputs], Sequence[Tensor]]


class ErrorMeasurement(NamedTuple):
    """The error of one output or gradient, and its tolerance."""

    name: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    def __str__(self) -> str:
        return f"{self.name} differs by {self.error:.3g} with a tolerance of {self.tolerance:.3g}"


@dataclass(frozen=True)
class Tolerance:
    """The allowed errors. The defaults are the bounds that both backends meet."""

    rtol: float | None = None  # replaces the bound on FP32 values; raises the bounds on 16-bit values and on gradients
    atol: float = 0.0  # an absolute error up to this is always allowed

    def __post_init__(self) -> None:
        for name, value in (("rtol", 0 if self.rtol is None else self.rtol), ("atol", self.atol)):
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
                raise ValueError(f"{name} must be a finite number that is at least 0, not {value!r}")

    def get_value_rtol(self, dtype: torch.dtype, unit_scale: bool = False) -> float:
        """Return the allowed error of an output of `dtype`, relative to its largest magnitude."""
        if dtype in (torch.bfloat16, torch.float16):
            return max(2**-7, self.rtol or 0)
        return (1e-4 if unit_scale else 1e-5) if self.rtol is None else self.rtol

    def get_value_bound(self, dtype: torch.dtype, max_magnitude: float, unit_scale: bool = False) -> float:
        """Return the allowed absolute error of an output of `dtype` whose largest magnitude is `max_magnitude`."""
        scale = max(max_magnitude, 1) if unit_scale and dtype not in (torch.bfloat16, torch.float16) else max_magnitude
        return max(self.get_value_rtol(dtype, unit_scale) * scale, self.atol)


STRICT_TOLERANCE = Tolerance()


class ReferenceComparison:
    """One call of an implementation and of the reference. Each result is computed on first access."""

    def __init__(
        self,
        spec: OperatorSpec,
        inputs: OperatorInputs,
        implementation: Implementation,
        tolerance: Tolerance = STRICT_TOLERANCE,
    ) -> None:
        self.tolerance = tolerance
        self.spec, self.implementation, self.names = spec, implementation, spec.get_output_names(inputs)
        reference_inputs = inputs if spec.has_dynamic_output_shape else convert_inputs(inputs, torch.float64)
        self.inputs, self.reference_inputs = spec.make_leaves(inputs), spec.make_leaves(reference_inputs)

    @cached_property
    def outputs(self) -> Sequence[Tensor]:
        return self.implementation(self.inputs)

    @cached_property
    def expected(self) -> Sequence[Tensor]:
        return self.spec(self.reference_inputs, "reference")

    @cached_property
    def masks(self) -> list[Tensor]:
        """For each output, the elements that are compared."""
        if not (self.tolerance.atol and self.spec.stable_ratios):
            return self._continuity_masks
        pairs = zip(self._continuity_masks, self.spec.stable_ratios(self.expected), strict=True)
        return [mask if is_stable is None else mask & is_stable for mask, is_stable in pairs]

    @cached_property
    def _continuity_masks(self) -> list[Tensor]:
        """For each output, the elements that are away from discontinuities."""
        expected = self.expected
        with torch.no_grad():
            masks = (
                self.spec.output_masks(self.reference_inputs, expected)
                if self.spec.output_masks
                else [None] * len(expected)
            )
        pairs = zip(masks, expected, strict=True)
        return [torch.ones_like(out, dtype=torch.bool) if mask is None else mask.expand_as(out) for mask, out in pairs]

    @property
    def is_conclusive(self) -> bool:
        """Whether enough elements of every output are away from discontinuities."""
        return all(mask.sum() >= MIN_COMPARED_FRACTION * mask.numel() for mask in self._continuity_masks)

    def measure_value_errors(self, outputs: Sequence[Tensor]) -> list[ErrorMeasurement]:
        """Return the maximum absolute error of each of `outputs`, away from discontinuities."""
        compared = zip(self.names, outputs, self.expected, self.masks, strict=False)
        return [_measure_value_error(*arguments, self.spec.unit_scale, self.tolerance) for arguments in compared]

    def measure_gradient_errors(self) -> list[ErrorMeasurement]:
        """Return the gradient errors for random output weights, away from non-differentiable points."""
        if not self.spec.get_differentiable_names(self.inputs):
            return []
        actual = compute_gradients(self.spec, self.inputs, self.outputs, self._make_output_weights())
        return self._compare_gradients(
            "gradient",
            actual,
            compute_gradients(self.spec, self.reference_inputs, self.expected, self._make_output_weights()),
        )

    def measure_second_derivative_errors(self) -> list[ErrorMeasurement]:
        """Return the errors of the gradients' derivatives with respect to the inputs and the output weights."""
        derivatives, names = [], self.spec.get_differentiable_names(self.inputs)
        for inputs, call in (
            (self.inputs, self.implementation),
            (self.reference_inputs, partial(self.spec, backend="reference")),
        ):
            leaves, outputs = [inputs[name] for name in names], call(inputs)
            weights = [
                w.to(out.dtype).requires_grad_() for w, out in zip(self._make_output_weights(), outputs, strict=True)
            ]
            first = torch.autograd.grad(outputs, leaves, weights, create_graph=True, materialize_grads=True)
            weighted = [
                (g * _make_random_like(g) * self._gradient_masks.get(n, True)).sum()
                for n, g in zip(names, first, strict=True)
            ]
            second = torch.autograd.grad(torch.stack(weighted).sum(), [*leaves, *weights], materialize_grads=True)
            derivatives.append([*second[: len(names)], *map(torch.mul, second[len(names) :], self.masks)])
        return self._compare_gradients(
            "second derivative",
            derivatives[0],
            derivatives[1],
            extra_names=[f"the weights of {name}" for name in self.names],
        )

    @cached_property
    def _gradient_masks(self) -> dict[str, Tensor]:
        with torch.no_grad():
            return self.spec.gradient_masks(self.reference_inputs) if self.spec.gradient_masks else {}

    def _make_output_weights(self) -> list[Tensor]:
        return [
            _make_random_like(mask, i) * mask * self._gradient_masks.get(f"output {name}", True)
            for i, (name, mask) in enumerate(zip(self.names, self.masks, strict=True))
        ]

    def _compare_gradients(
        self,
        label: str,
        actual_gradients: Sequence[Tensor],
        expected_gradients: Sequence[Tensor],
        extra_names: Sequence[str] = (),
    ) -> list[ErrorMeasurement]:
        has_16_bit_output, errors = any(output.dtype.itemsize == 2 for output in self.outputs), []
        names = [*self.spec.get_differentiable_names(self.inputs), *extra_names]
        for name, gradient, reference_gradient in zip(names, actual_gradients, expected_gradients, strict=True):
            is_differentiable = self._gradient_masks.get(name, True)
            actual, expected = gradient * is_differentiable, reference_gradient * is_differentiable
            errors.append(
                _measure_gradient_error(f"{label} of {name}", actual, expected, has_16_bit_output, self.tolerance)
            )
        return errors


class BenchmarkComparison:
    """Compares results with those of the reference, in the precision of the inputs.

    All but `MAX_OUTLIER_FRACTION` of the elements of each output and gradient must be within tolerance. Away from
    discontinuities, no outlier may exceed `BENCHMARK_RTOL` of the largest magnitude, which detects a dropped block.
    """

    def __init__(
        self, spec: OperatorSpec, inputs: OperatorInputs, expected: Sequence[Tensor], has_gradients: bool
    ) -> None:
        """`expected` holds the reference's outputs, followed by its gradients if `has_gradients`."""
        self.spec, self.inputs, self.expected = spec, inputs, expected
        gradient_names = (
            [f"gradient of {name}" for name in spec.get_differentiable_names(inputs)] if has_gradients else []
        )
        self.output_count = len(expected) - len(gradient_names)
        self.names = [*spec.get_output_names(inputs)[: self.output_count], *gradient_names]

    @torch.no_grad()
    def find_mismatch(self, results: Sequence[Tensor | None], tolerance: Tolerance) -> str | None:
        """Return a description of the first result that differs, or None. Results that are None are skipped."""
        if len(results) != len(self.expected):
            return f"there are {len(results)} results, not {len(self.expected)} ({', '.join(self.names)})"
        for index, (name, actual, expected) in enumerate(zip(self.names, results, self.expected, strict=True)):
            if actual is not None and actual.shape != expected.shape:
                return f"{name} has the shape {list(actual.shape)}, not {list(expected.shape)}"
            if actual is not None and actual.numel() and (mismatch := self._compare_result(index, actual, tolerance)):
                return mismatch
        return None

    def _compare_result(self, index: int, actual: Tensor, tolerance: Tolerance) -> str | None:
        dtype, actual, expected = actual.dtype, actual.float(), self.expected[index].float()
        error = torch.where(actual == expected, 0, (actual - expected).abs())
        magnitude, nonzero_count = expected.abs().nan_to_num_(0, 0), int(((actual != 0) | (expected != 0)).sum())
        max_magnitude = magnitude.max().item()
        if tolerance.rtol is None:
            bound = BENCHMARK_RTOL * magnitude + 1e-3 * magnitude.norm() / max(nonzero_count, 1) ** 0.5
            bound = bound.clamp_(min=tolerance.atol)
        else:
            bound = error.new_tensor(tolerance.get_value_bound(dtype, max_magnitude)).expand_as(error)
        is_mismatch = ~(error <= bound)
        if is_mismatch.sum() <= MAX_OUTLIER_FRACTION * nonzero_count:
            is_mismatch &= ~(error <= BENCHMARK_RTOL * max_magnitude)
            if not is_mismatch.any() or not (is_mismatch := is_mismatch & self._get_continuity_mask(index)).any():
                return None
        worst_index = torch.where(is_mismatch, error - bound, -1).argmax()
        position = tuple(map(int, torch.unravel_index(worst_index, error.shape)))
        summary = ErrorMeasurement(self.names[index], error[position].item(), bound[position].item())
        return f"{summary}, at index {list(position)}; {int(is_mismatch.sum())} of {error.numel()} elements differ"

    def _get_continuity_mask(self, index: int) -> Tensor | bool:
        """Return which elements of result `index` are known to be away from discontinuities."""
        spec = self.spec
        if not (spec.output_masks or spec.stable_ratios or spec.has_dynamic_output_shape):
            return index < self.output_count or not spec.gradient_masks
        is_too_large = any(output.numel() > MAX_MASKED_ELEMENTS for output in self.expected[: self.output_count])
        return index < self.output_count and not (is_too_large or spec.has_dynamic_output_shape) and self._masks[index]

    @cached_property
    def _masks(self) -> list[Tensor]:
        implementation = partial(self.spec, backend="reference")
        return ReferenceComparison(self.spec, self.inputs, implementation, Tolerance(atol=DEFAULT_ATOL)).masks


def measure_errors(spec: OperatorSpec, inputs: OperatorInputs, backend: str) -> list[ErrorMeasurement]:
    """Return the error of each output and gradient of `backend` on `inputs`."""
    comparison = ReferenceComparison(spec, inputs, partial(spec, backend=backend))
    if not comparison.is_conclusive:
        return [ErrorMeasurement("too few elements are away from discontinuities", float("inf"), 0)]
    return comparison.measure_value_errors(comparison.outputs) + comparison.measure_gradient_errors()


def compute_gradients(
    spec: OperatorSpec, leaves: OperatorInputs, outputs: Sequence[Tensor], weights: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """Return the gradients of sum(`weights` * `outputs`) with respect to the differentiable `leaves`."""
    pairs = [(out, weight.to(out.dtype)) for out, weight in zip(outputs, weights, strict=True) if out.requires_grad]
    inputs = [leaves[name] for name in spec.get_differentiable_names(leaves)]
    return torch.autograd.grad(
        [out for out, _ in pairs], inputs, [weight for _, weight in pairs], materialize_grads=True
    )


def _make_random_like(tensor: Tensor, seed: int = 0) -> Tensor:
    """Return normally distributed BF16 values that do not depend on the device."""
    values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return values.to(tensor.device, torch.bfloat16)


def _measure_value_error(
    name: str, output: Tensor, reference: Tensor, mask: Tensor, unit_scale: bool, tolerance: Tolerance
) -> ErrorMeasurement:
    if output.shape != reference.shape:
        return ErrorMeasurement(
            f"{name}, whose shape is {list(output.shape)} and not {list(reference.shape)}", float("inf"), 0
        )
    if not mask.any():
        return ErrorMeasurement(name, 0, 0)
    expected = reference.detach().double()
    error = (output.detach().double() - expected)[mask].abs().max().item()
    return ErrorMeasurement(
        name, error, tolerance.get_value_bound(output.dtype, expected.abs().max().item(), unit_scale)
    )


def _measure_gradient_error(
    name: str, gradient: Tensor, expected: Tensor, has_16_bit_output: bool, tolerance: Tolerance
) -> ErrorMeasurement:
    overflows = expected.abs() > torch.finfo(gradient.dtype).max  # FP16 cannot represent every correct gradient
    difference, expected = (gradient.double() - expected).masked_fill(overflows, 0), expected.masked_fill(overflows, 0)
    max_error = difference.abs().max().item() if expected.numel() else 0.0
    if expected.numel() and expected.abs().max() < 1e-6:
        return ErrorMeasurement(f"{name}, whose reference is nearly zero", max_error, max(1e-6, tolerance.atol))
    if max_error < tolerance.atol:
        return ErrorMeasurement(name, max_error, tolerance.atol)
    rtol = max(2e-2 if has_16_bit_output or gradient.dtype.itemsize == 2 else 1e-3, tolerance.rtol or 0)
    return ErrorMeasurement(name, difference.norm().item(), rtol * expected.norm().item())
