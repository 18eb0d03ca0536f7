"""Operator benchmarks: wall-clock time, including host overhead, and peak memory.

An implementation is timed only after its results match those of the reference.
"""

import importlib
import inspect
import itertools
import os
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import __version__
from ..ops.backend import HAS_TRITON, has_native_kernels
from .accuracy import STRICT_TOLERANCE, BenchmarkComparison, Implementation, Tolerance, compute_gradients
from .inputs import SIZES, OperatorInputs, check_sizes
from .registry import OperatorSpec, convert_inputs, get_operator_spec

TimedFunction = Callable[[], object]
MAX_RUNS = 200
LOOP_MS = 50  # the target duration of one loop in `time_loop`


class TimingMethod(NamedTuple):
    clock: Callable[[], float]  # in seconds
    min_runs: int
    target_total_ms: float  # timing stops after this total, once there are `min_runs` runs
    max_total_ms: float  # timing stops after this total, even with fewer runs


WALL_TIME = TimingMethod(time.perf_counter, min_runs=9, target_total_ms=300, max_total_ms=5000)
PROCESS_TIME = TimingMethod(time.process_time, min_runs=5, target_total_ms=50, max_total_ms=600)
_method = ContextVar("timing_method", default=WALL_TIME)


@contextmanager
def use_process_time() -> Iterator[None]:
    """Time calls on one thread by process time, which excludes the time that other processes hold the CPU."""
    thread_count, token = torch.get_num_threads(), _method.set(PROCESS_TIME)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(thread_count)
        _method.reset(token)


class Timing(NamedTuple):
    median_ms: float
    low_ms: float  # the 10th percentile
    high_ms: float  # the 90th percentile
    runs: int


def time_once[T](call: Callable[[], T], device: torch.device) -> tuple[T, float]:
    """Return the result of `call`, and its duration in milliseconds between two device synchronizations."""
    clock = _method.get().clock
    _synchronize(device)
    start = clock()
    result = call()
    _synchronize(device)
    return result, 1e3 * (clock() - start)


def time_calls(calls: Sequence[TimedFunction], device: torch.device) -> list[Timing]:
    """Time warmed-up `calls`. Their runs are interleaved, so that changes in machine load affect all equally."""
    times: list[list[float]] = [[] for _ in calls]
    while pending := [(call, ms) for call, ms in zip(calls, times, strict=True) if _needs_more_runs(ms)]:
        for call, ms in pending:
            ms.append(time_once(call, device)[1])
    return [Timing._make([*np.quantile(ms, [0.5, 0.1, 0.9]).tolist(), len(ms)]) for ms in times]


def time_call(call: TimedFunction, device: torch.device) -> Timing:
    return time_calls([call], device)[0]


def time_loop(call: TimedFunction, device: torch.device, estimated_ms: float) -> float:
    """Return the milliseconds per call in a loop that synchronizes only at its end."""
    call_count = min(max(int(LOOP_MS / estimated_ms), 1), MAX_RUNS)

    def run_loop() -> None:
        for _ in range(call_count):
            call()

    repeat_count = 3 if estimated_ms < WALL_TIME.target_total_ms else 1
    return statistics.median(time_once(run_loop, device)[1] for _ in range(repeat_count)) / call_count


def time_replay(call: TimedFunction, device: torch.device, estimated_ms: float) -> float | None:
    """Return the milliseconds per CUDA graph replay, which excludes host time; None if `call` synchronizes."""
    stream, graph, mode = torch.cuda.Stream(device), torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode()
    _synchronize(device)
    try:
        torch.cuda.set_sync_debug_mode("error")  # a failed capture can leave the device unusable, so test first
        with torch.cuda.stream(stream):
            call()
    except RuntimeError:
        return None
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    with torch.cuda.graph(graph, stream=stream):
        call()
    return time_loop(graph.replay, device, estimated_ms)


def measure_peak_bytes(call: TimedFunction, device: torch.device) -> int:
    """Return the peak tensor memory of `call` in bytes, including its results."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    with _silence_profiler(), torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    changes = sorted((e.start_ns(), e.nbytes()) for e in profile.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(change for _, change in changes), default=0)


def measure_copy_bandwidth(device: torch.device) -> float:
    """Return the bytes read plus written per second, for a copy that is much larger than the caches."""
    source = torch.ones(2**27, device=device)
    target = source.clone()
    return 2 * source.nbytes / (time_call(lambda: target.copy_(source), device).median_ms / 1e3)


@contextmanager
def _silence_profiler() -> Iterator[None]:
    """Keep the profiler from logging each start and stop, unless the user has set its log level."""
    was_set = "KINETO_LOG_LEVEL" in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("KINETO_LOG_LEVEL", None)


def _needs_more_runs(times: list[float]) -> bool:
    method = _method.get()
    total_ms = method.max_total_ms if len(times) < method.min_runs else method.target_total_ms
    return len(times) < MAX_RUNS and sum(times) < total_ms


def _synchronize(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


@dataclass(frozen=True)
class Result:
    """The timings of one implementation on one benchmark case, in milliseconds. `bench_operator` returns these.

    Examples:
        >>> result = et.diagnostics.bench_operator("scan", size="tiny")[0]
        >>> result.low_ms <= result.median_ms <= result.high_ms
        True
    """

    operator: str
    size: str
    dtype: str
    backward: bool  # whether the backward pass is timed too
    contender: str  # the name of the implementation: "reference", "triton" or "yours"
    median_ms: float  # of one call, between two device synchronizations
    low_ms: float  # the 10th percentile
    high_ms: float  # the 90th percentile
    runs: int
    first_ms: float  # the first call of this case, including compilation
    peak_bytes: int
    least_bytes: int = 0  # the minimum memory traffic: each input, output and gradient is transferred once
    replay_ms: float | None = None  # on a GPU, per CUDA graph replay, which excludes host time
    loop_ms: float | None = None  # on a GPU, per call in a loop, where host and device time overlap


class BenchmarkCase(NamedTuple):
    """Warmed-up calls whose results match the reference's."""

    case: tuple[str, str, str, bool]
    calls: dict[str, TimedFunction]
    first_ms: dict[str, float]
    least_bytes: int
    device: torch.device
    capturable: bool = True

    def run(self) -> Iterator[Result]:
        is_gpu, times = self.device.type == "cuda", time_calls([*self.calls.values()], self.device)
        for (name, call), timing in zip(self.calls.items(), times, strict=True):
            loop_ms = time_loop(call, self.device, timing.median_ms) if is_gpu else None
            replay_ms = time_replay(call, self.device, timing.median_ms) if is_gpu and self.capturable else None
            memory = measure_peak_bytes(call, self.device), self.least_bytes
            yield Result(*self.case, name, *timing, self.first_ms[name], *memory, replay_ms, loop_ms)


def bench_operator(
    name: str,
    implementation: Callable[..., Any] | None = None,
    *,
    size: str = "full",
    dtype: torch.dtype = torch.float32,
    device: torch.device | str | None = None,
    options: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float = 0.0,
    **sizes: Any,
) -> list[Result]:
    """Time an operator's backends and an optional implementation, forward and with the backward pass.

    Args:
        name: the public operator, such as "composite".
        implementation: a function with the operator's signature. Its results have `contender="yours"`.
        size: "tiny", "small", "awkward", "full" or "large".
        dtype: the dtype of the data inputs.
        device: by default a GPU, if one is available.
        options: operator arguments for every implementation, such as `{"mode": "nearest"}`.
        rtol: the tolerance for each output and gradient of `implementation`, relative to its largest magnitude. By
            default each element may differ by 2% of its magnitude plus 0.1% of the root mean square.
        atol: an absolute error that is always accepted from `implementation`.
        **sizes: overrides of `size`: views, image (h, w), grid (D, H, W), samples, channels, rays or points.

    Returns:
        One `Result` for each implementation and pass.

    Raises:
        FloatingPointError: if an implementation differs from the reference. It names the tensor and the error.
        ValueError: if `name`, a size or an option is unknown, or a tolerance is negative.

    Examples:
        >>> et.diagnostics.bench_operator("splat", size="tiny", options={"mode": "nearest"})[0].size
        'tiny, mode=nearest'
    """
    spec = get_operator_spec(name)
    target_device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    implementations = get_backend_implementations(spec, target_device)
    if implementation is not None:
        validation_options = (
            spec.no_validation_options if "validate" in inspect.signature(implementation).parameters else {}
        )
        implementations["yours"] = lambda inputs: spec.call(implementation, inputs | validation_options)
    tolerances = {"yours": Tolerance(rtol, atol)}
    cases = prepare_benchmarks(
        spec, implementations, size, dtype, target_device, options=options, tolerances=tolerances, **sizes
    )
    return [result for case in cases for result in case.run()]


def describe_machine(device: torch.device) -> dict[str, Any]:
    """Return the hardware description and software versions to store with benchmark results."""
    return {
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else _get_processor_name(),
        "threads": torch.get_num_threads(),
        "process_time": _method.get() is PROCESS_TIME,
        "kernels_timed": has_native_kernels(device),
        "copy_bytes_per_second": measure_copy_bandwidth(device),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": importlib.import_module("triton").__version__ if HAS_TRITON else None,
        "evidence_transport": __version__,
    }


def list_timed_backends(device: torch.device) -> list[str]:
    """Return the backends that run natively on `device`, which excludes interpreted kernels."""
    return ["reference", "triton"] if has_native_kernels(device) else ["reference"]


def get_backend_implementations(spec: OperatorSpec, device: torch.device) -> dict[str, Implementation]:
    return {backend: partial(spec, backend=backend) for backend in list_timed_backends(device)}


def prepare_benchmarks(
    spec: OperatorSpec,
    implementations: Mapping[str, Implementation],
    size: str,
    dtype: torch.dtype,
    device: torch.device,
    on_failure: Callable[[str, Exception], None] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    tolerances: Mapping[str, Tolerance] | None = None,
    **sizes: Any,
) -> Iterator[BenchmarkCase]:
    """Yield a verified case for the forward pass and, if the operator has gradients, one with the backward pass.

    Args:
        on_failure: receives the name and exception of an implementation that mismatches or fails, which is then
            skipped. If None, the exception propagates.
        options: operator arguments that override the generated ones.
        tolerances: the tolerance of each implementation, by name; `STRICT_TOLERANCE` if absent.
    """
    if size not in SIZES:
        raise ValueError(f"size must be one of {', '.join(SIZES)}, not {size!r}")
    spec = spec if spec.timed_gradients is None else replace(spec, gradients=spec.timed_gradients)
    inputs, weights = spec.make_inputs(SIZES[size], dtype, device, **check_sizes(sizes)), None
    options, tolerances = options or {}, tolerances or {}
    inputs = _apply_options(spec, inputs, options, device)
    changes = {name: list(v.shape) if isinstance(v, Tensor) else v for name, v in {**sizes, **options}.items()}
    label = ", ".join([size, *(f"{name}={value}" for name, value in changes.items())])
    for backward in (False, True) if spec.gradients else (False,):
        arguments = spec.make_leaves(inputs) if backward else inputs
        calls = {
            name: partial(_run_implementation, spec, implementation, arguments, weights)
            for name, implementation in implementations.items()
        }
        reference = calls.get(
            "reference", partial(_run_implementation, spec, partial(spec, backend="reference"), arguments, weights)
        )
        expected, reference_ms = time_once(reference, device)
        comparison, first_ms = BenchmarkComparison(spec, inputs, expected, backward), {}
        for name, call in calls.items():
            try:
                actual, ms = (expected, reference_ms) if call is reference else time_once(call, device)
                if mismatch := comparison.find_mismatch(actual, tolerances.get(name, STRICT_TOLERANCE)):
                    context = f"{spec.name} ({label}, {dtype})"
                    raise FloatingPointError(f"{name} disagrees with the reference on {context}: {mismatch}")
                first_ms[name] = ms
            except (RuntimeError, FloatingPointError) as error:
                if on_failure is None:
                    raise
                on_failure(name, error)
        min_bytes = sum(t.nbytes for t in (*inputs.values(), *expected, *(weights or ())) if isinstance(t, Tensor))
        case = spec.name, label, str(dtype).removeprefix("torch."), backward
        if spec.gradients and not backward:
            weights = [torch.randn(output.shape, device=device).to(output.dtype) for output in expected]
        # A live autograd graph would tie the leaves to the default stream, and a CUDA graph could not be captured.
        actual = expected = ()
        del comparison
        yield BenchmarkCase(case, {name: calls[name] for name in first_ms}, first_ms, min_bytes, device)


def prepare_training_benchmark(preset: str, device: torch.device) -> BenchmarkCase:
    """Return a case for one training step per backend: network, renderer, losses, backward pass and optimizer."""
    from ..training import training_step

    calls: dict[str, TimedFunction] = {}
    first_ms, expected = {}, dict[str, float]()
    for backend in list_timed_backends(device):
        calls[backend] = step = training_step(preset, backend, device)
        losses, first_ms[backend] = time_once(step, device)
        expected = expected or losses
        if any(abs(losses[term] - loss) > 2e-2 * abs(loss) for term, loss in expected.items()):
            raise FloatingPointError(f"{backend} disagrees with the reference on the losses: {losses} and {expected}")
    case = "training_step", preset, "bfloat16" if device.type == "cuda" else "float32", True
    return BenchmarkCase(case, calls, first_ms, 0, device, capturable=False)


def _apply_options(
    spec: OperatorSpec, inputs: OperatorInputs, options: Mapping[str, Any], device: torch.device
) -> OperatorInputs:
    """Return `inputs` with `options` overriding the generated arguments. None selects the operator's default."""
    option_names = [
        name for name in inspect.signature(spec.function).parameters if name not in ("state", "validate", "backend")
    ]
    for name in options:
        if name not in option_names:
            raise ValueError(f"{spec.name} has no option {name!r}; its options are {', '.join(option_names)}")
    if options.get("step") is not None:  # the renderer takes either a step or a sample count
        inputs = inputs | {"samples": None}
    return {
        name: value for name, value in (inputs | convert_inputs(dict(options), device)).items() if value is not None
    }


def _run_implementation(
    spec: OperatorSpec, implementation: Implementation, inputs: OperatorInputs, weights: Sequence[Tensor] | None
) -> Sequence[Tensor]:
    outputs = implementation(inputs)
    return outputs if weights is None else [*outputs, *compute_gradients(spec, inputs, outputs, weights)]


def _get_processor_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())
