"""Runs an operator's properties on an implementation, and shrinks the failing inputs."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import hypothesis
import torch
from torch import Tensor

from ..diagnostics.accuracy import DEFAULT_ATOL, ReferenceComparison, Tolerance
from ..diagnostics.inputs import OperatorInputs
from ..diagnostics.registry import OperatorSpec, convert_inputs, get_operator_spec
from ..geometry import Cameras, Grid
from ..ops.validation import check_count
from . import cases, strategies
from .boundaries import BOUNDARY_SPECS, resolve_sizes
from .cases import generate_edge_cases
from .properties import Property, get_properties

MAX_PRINTED_ELEMENTS = 24  # a failure message omits the values of a larger tensor


class PropertyError(AssertionError):
    """An AssertionError that reports a violated property.

    Args:
        operator: the name of the operator.
        name: the name of the property, stored as the attribute `property`.
        fault: a description of the violation.
        inputs: the arguments, by name, of the smallest failing example; stored as the attribute `inputs`.

    Examples:
        >>> et.testing.PropertyError("scan", "values", "values differs by 1", {}).property
        'values'
    """

    def __init__(self, operator: str, name: str, fault: str, inputs: OperatorInputs) -> None:
        argument_lines = "".join(f"\n  {key} = {_describe_value(value)}" for key, value in inputs.items())
        super().__init__(f"{operator} fails the property {name!r}: {fault}\nfor the arguments{argument_lines}")
        self.property, self.inputs = name, inputs


def property_names(name: str) -> list[str]:
    """Return the names of the properties that `check_operator` checks for an operator.

    Args:
        name: the public operator, such as "composite".

    Returns:
        The property names, in the order in which they are checked.

    Raises:
        ValueError: if `name` is not an operator.

    Examples:
        >>> et.testing.property_names("splat")
        ['results', 'values', 'gradients', 'mass_conservation']
    """
    return [check.__name__ for check in get_properties(name, bool(get_operator_spec(name).gradients))]


def check_operator(
    name: str,
    function: Callable[..., Any],
    *,
    examples: int = 50,
    properties: Collection[str] | None = None,
    dtypes: Collection[torch.dtype] | None = None,
    rtol: float | None = None,
    atol: float = DEFAULT_ATOL,
    sizes: Mapping[str, int | Iterable[int]] | None = None,
    device: torch.device | str | None = None,
    seed: int = 0,
) -> None:
    """Run an operator's properties on any function that has its signature.

    The inputs are random examples, fixed edge cases, and sizes just past each usual block size, one axis at a time.

    Args:
        name: the public operator, such as "composite" or "transport_evidence".
        function: receives the required arguments by position and a subset of the options by name, but never `backend`
            or `validate`. It must not modify its arguments.
        examples: the number of random examples. Every property is checked on each.
        properties: a subset of `property_names(name)`, for a variant that differs intentionally. By default all.
        dtypes: the dtypes of the data: any of float32, bfloat16, float16, float64, and uint8 for images. Geometry is
            FP32, and also FP64 if that is listed. By default FP32 and BF16 data, uint8 images, and both geometries.
        rtol: the allowed error of an FP32 output relative to its largest magnitude, instead of the backends' bound.
            It also applies to 16-bit outputs and to the relative L2 error of gradients, where it exceeds their bounds.
        atol: an absolute error that is always allowed, in outputs and gradients. The backends are tested with 0.
        sizes: by axis name, the sizes to test instead of the defaults, as in `{"samples": [65, 10_000]}`. An empty
            list skips the axis. `get_default_sizes(name)` lists the axes.
        device: by default a GPU, if one is available.
        seed: the same seed draws the same examples, in a program that has imported the same modules.

    Raises:
        PropertyError: an AssertionError that names the property and shows a shrunk example.
        ValueError: if `name`, `properties`, `dtypes` or `sizes` has an unknown entry, or a tolerance is negative.
        TypeError: if `function` is not callable, or `sizes` is not a mapping.

    Examples:
        >>> et.testing.check_operator("composite", et.composite, examples=2, sizes={"rays": 100})
    """
    spec, known_names = get_operator_spec(name), property_names(name)
    if properties is not None and (isinstance(properties, str) or not properties or set(properties) - set(known_names)):
        raise ValueError(f"properties must be a non-empty subset of {', '.join(known_names)}, not {properties!r}")
    if not callable(function):
        raise TypeError(f"function must be callable, not {type(function).__name__}")
    checks = [c for c in get_properties(name, bool(spec.gradients)) if properties is None or c.__name__ in properties]
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    runner = PropertyRunner(spec, function, checks, Tolerance(rtol, atol), _validate_dtypes(spec, dtypes), device)
    axis_sizes = resolve_sizes(name, sizes)
    runner.check_random_examples(check_count("examples", examples, 1), seed)
    runner.check_edge_cases()
    runner.check_block_boundaries(axis_sizes)


def get_default_sizes(name: str) -> dict[str, list[int]]:
    """Return the sizes that `check_operator` tests on each axis of an operator.

    Args:
        name: the public operator.

    Returns:
        For each axis name, the sizes in ascending order.

    Raises:
        ValueError: if `name` is not an operator.

    Examples:
        >>> et.testing.get_default_sizes("composite")["channels"]
        [9, 17, 33, 65, 129]
    """
    return resolve_sizes(get_operator_spec(name).name, None)


@dataclass(frozen=True)
class PropertyRunner:
    """Checks one function's properties on each kind of input. Each `check_` method raises `PropertyError`."""

    spec: OperatorSpec
    function: Callable[..., Any]
    checks: list[Property]
    tolerance: Tolerance
    dtypes: list[torch.dtype] | None  # from the widest to the narrowest; None keeps each example's own
    device: torch.device | str

    def check_random_examples(self, example_count: int, seed: int) -> None:
        @hypothesis.seed(seed)
        @hypothesis.settings(
            max_examples=example_count,
            database=None,
            deadline=None,
            report_multiple_bugs=False,
            phases=[hypothesis.Phase.generate, hypothesis.Phase.shrink],
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(hypothesis.strategies.data())
        def check_example(data: Any) -> None:
            with torch.device("cpu"):
                inputs, layout = data.draw(getattr(cases, self.spec.name)()), data.draw(strategies.strides())
            if self.dtypes is not None:
                inputs = self._cast_data(inputs, data.draw(hypothesis.strategies.sampled_from(self.dtypes)))
                hypothesis.assume(torch.float64 in self.dtypes or not _has_float64(inputs))
            hypothesis.assume(self._check_inputs(_apply_layout(convert_inputs(inputs, self.device), layout)))

        try:
            check_example()
        except PropertyError as error:
            error.__notes__ = []  # Hypothesis lists its draws here, which duplicates the message
            raise error from error.__cause__

    def check_edge_cases(self) -> None:
        for inputs in generate_edge_cases(self.spec):
            for cast_inputs in [inputs] if self.dtypes is None else [self._cast_data(inputs, d) for d in self.dtypes]:
                if not self._check_inputs(convert_inputs(cast_inputs, self.device)):
                    raise RuntimeError(
                        f"an edge case of {self.spec.name} has too few elements away from discontinuities"
                    )

    def check_block_boundaries(self, axis_sizes: Mapping[str, Sequence[int]]) -> None:
        """Check each size in the widest dtype, and each axis's largest size in the other dtypes too."""
        dtypes = (self.dtypes or [torch.float32, torch.bfloat16])[: None if self.spec.data else 1]
        for axis_name, sizes in axis_sizes.items():
            for size in sizes:
                for dtype in dtypes if size == sizes[-1] else dtypes[:1]:
                    if error := self._find_failure({axis_name: size}, dtype):
                        raise self._shrink_failure(error, axis_name, size, dtype)

    def _find_failure(self, sizes: dict[str, int], dtype: torch.dtype) -> PropertyError | None:
        """Return the first failure on the boundary inputs with these `sizes`, or None."""
        for inputs in BOUNDARY_SPECS[self.spec.name].make_inputs(sizes):
            try:
                self._check_inputs(convert_inputs(self._cast_data(inputs, dtype), self.device), must_compare=True)
            except PropertyError as error:
                return error
        return None

    def _shrink_failure(self, error: PropertyError, axis_name: str, size: int, dtype: torch.dtype) -> PropertyError:
        """Return the failure at a size whose predecessor passes, with the other axes minimal if it persists there."""
        axes = BOUNDARY_SPECS[self.spec.name].axes
        passing_size, candidate = axes[axis_name].min_size - 1, size - 1  # a block size is the likeliest to pass
        while candidate > passing_size:
            if failure := self._find_failure({axis_name: candidate}, dtype):
                error, size = failure, candidate
            else:
                passing_size = candidate
            candidate = (passing_size + size) // 2
        sizes = {axis_name: size}
        for other_name, axis in axes.items():
            is_reducible = other_name != axis_name and axis.min_size < axis.base_size
            if is_reducible and (failure := self._find_failure(sizes | {other_name: axis.min_size}, dtype)):
                error, sizes[other_name] = failure, axis.min_size
        error.args = (f"{error}\nin the block boundary case {axis_name}={size}",)
        return error

    def _cast_data(self, inputs: OperatorInputs, dtype: torch.dtype) -> OperatorInputs:
        """Return `inputs` with the operator's data in `dtype`. uint8 images span 0 to 255."""
        data = {name: inputs[name] for name in self.spec.data if name in inputs}
        if dtype == torch.uint8:
            return inputs | {"images": (255 * convert_inputs(data, torch.float32)["images"]).round().to(dtype)}
        return inputs | convert_inputs(data, dtype)

    def _check_inputs(self, inputs: OperatorInputs, must_compare: bool = False) -> bool:
        """Check every property. Without `must_compare`, skip inputs that are mostly at discontinuities.

        Returns:
            Whether the properties were checked.
        """
        spec = self.spec
        comparison = ReferenceComparison(spec, inputs, partial(spec.call, self.function), self.tolerance)
        if not (must_compare or comparison.is_conclusive):
            return False
        original_inputs = {name: value.clone() for name, value in inputs.items() if isinstance(value, Tensor)}
        for check in self.checks:
            try:
                check(comparison)
            except AssertionError as error:
                raise PropertyError(spec.name, check.__name__, str(error), inputs | original_inputs) from None
            except Exception as error:
                raise PropertyError(
                    spec.name, check.__name__, f"it raises {error!r}", inputs | original_inputs
                ) from error
            for name, value in original_inputs.items():
                if not ((inputs[name] == value) | (inputs[name].isnan() & value.isnan())).all():
                    raise PropertyError(
                        spec.name, check.__name__, f"it modifies its argument {name}", inputs | original_inputs
                    )
        return True


def _validate_dtypes(spec: OperatorSpec, dtypes: Collection[torch.dtype] | None) -> list[torch.dtype] | None:
    """Return `dtypes` from the widest to the narrowest."""
    if dtypes is None:
        return None
    supported = [torch.float64, torch.float32, torch.float16, torch.bfloat16, *[torch.uint8] * ("images" in spec.data)]
    if not isinstance(dtypes, Collection) or not dtypes or any(dtype not in supported for dtype in dtypes):
        raise ValueError(f"dtypes must be a non-empty subset of {supported} for {spec.name}, not {dtypes!r}")
    return [dtype for dtype in supported if dtype in dtypes]


def _has_float64(inputs: OperatorInputs) -> bool:
    tensors = [value.bounds if isinstance(value, Grid) else value for value in inputs.values()]
    tensors += [value.cam_to_world for value in inputs.values() if isinstance(value, Cameras)]
    return any(isinstance(tensor, Tensor) and tensor.dtype == torch.float64 for tensor in tensors)


def _apply_layout(inputs: OperatorInputs, layout: strategies.Layout) -> OperatorInputs:
    def convert_value(value: Any) -> Any:
        if isinstance(value, Cameras):
            return Cameras(layout(value.intrinsics), layout(value.cam_to_world), value.image_size, validate=False)
        if isinstance(value, Grid):
            return Grid(layout(value.bounds), value.shape)
        return layout(value) if isinstance(value, Tensor) else value

    return {name: convert_value(value) for name, value in inputs.items()}


def _describe_value(value: Any) -> str:
    if isinstance(value, Grid):
        return f"Grid({_describe_value(value.bounds)}, {value.shape})"
    if not isinstance(value, Tensor):
        return repr(value)
    layout = "" if value.is_contiguous() else f" with strides {value.stride()}"
    layout += f" at storage offset {value.storage_offset()}" if value.storage_offset() else ""
    contents = (
        " ".join(str(value.detach().cpu()).split()) if value.numel() <= MAX_PRINTED_ELEMENTS else str(value.dtype)
    )
    return f"{contents} of shape {list(value.shape)}{layout}"
