"""Pass criteria, the capacity gate's thresholds and confidence intervals."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ..extras import require_cli_extra

LIMIT_TOLERANCE = 1e-9  # relative; a value this close to its limit is treated as equal to it

GATE_METRICS = ("psnr", "abs_rel", "normal_angle")

MAX_PSNR_DROP = 0.20  # dB
MAX_ERROR_RATIO = 1.05
CONFIDENCE_LEVEL = 0.95
RESAMPLE_COUNT = 10_000


class Check(NamedTuple):
    """A comparison of one value with a limit.

    Attributes:
        name: the label in reports.
        value: the measured value.
        relation: the required relation of `value` to `limit`.
        limit: the threshold.
        measured: false if `value` is unavailable.

    Examples:
        >>> Check("PSNR", 21.0, "at least", 20.0).passed
        True
    """

    name: str
    value: float
    relation: Literal["at least", "at most", "below"]
    limit: float
    measured: bool = True

    @property
    def passed(self) -> bool:
        """Whether the relation holds. False if `value` is NaN or was not measured."""
        if not self.measured:
            return False
        if math.isclose(self.value, self.limit, rel_tol=LIMIT_TOLERANCE):
            return self.relation != "below"
        return self.value > self.limit if self.relation == "at least" else self.value < self.limit


class Verdict(NamedTuple):
    """A set of checks, all of which must pass.

    Attributes:
        checks: the individual comparisons.

    Examples:
        >>> str(Verdict((Check("PSNR", 19.0, "at least", 20.0),)))
        'fails on PSNR'
    """

    checks: tuple[Check, ...]

    @property
    def passed(self) -> bool:
        """Whether every check passed."""
        return all(check.passed for check in self.checks)

    @property
    def failures(self) -> list[str]:
        """The names of the checks that were measured and failed."""
        return [check.name for check in self.checks if check.measured and not check.passed]

    def __str__(self) -> str:
        if self.passed:
            return "passes"
        unmeasured = ", ".join(check.name for check in self.checks if not check.measured)
        outcome = f"fails on {', '.join(self.failures)}" if self.failures else "is incomplete"
        return f"{outcome} ({unmeasured} not measured)" if unmeasured else outcome

    def summary(self) -> dict[str, Any]:
        """Return a JSON-serializable dictionary with the keys "passed", "text" and "checks"."""
        checks = [check._asdict() | {"passed": check.passed} for check in self.checks]
        return {"passed": self.passed, "text": str(self), "checks": checks}


class Interval(NamedTuple):
    """A mean with its 95% confidence interval. `low` and `high` are NaN for fewer than two finite values."""

    mean: float
    low: float
    high: float


def gate_verdict(candidate: Mapping[str, float], reference: Mapping[str, float]) -> Verdict:
    """Apply the capacity gate's fixed thresholds, which test that a candidate fits one window as well as V5.

    Args:
        candidate: values of "psnr" (dB), "abs_rel" and "normal_angle" (degrees).
        reference: the same metrics for V5 at 90% of the steps.

    Returns:
        A `Verdict` that passes if PSNR drops by at most 0.2 dB and each error grows by at most 5%.

    Examples:
        >>> reference = {"psnr": 21.0, "abs_rel": 0.01, "normal_angle": 6.5}
        >>> gate_verdict(reference | {"abs_rel": 0.02}, reference).failures
        ['depth']
    """
    checks = (
        Check("PSNR", candidate["psnr"], "at least", reference["psnr"] - MAX_PSNR_DROP),
        Check("depth", candidate["abs_rel"], "at most", reference["abs_rel"] * MAX_ERROR_RATIO),
        Check("normal", candidate["normal_angle"], "at most", reference["normal_angle"] * MAX_ERROR_RATIO),
    )
    return Verdict(checks)


@require_cli_extra()
def compute_t_interval(values: Iterable[float]) -> Interval:
    """Return Student's t interval for the mean of the finite `values`."""
    from scipy.stats import t

    sample = _filter_finite(values)
    if len(sample) < 2:
        return _make_point_estimate(sample)
    half_width = t.ppf((1 + CONFIDENCE_LEVEL) / 2, len(sample) - 1) * sample.std(ddof=1) / math.sqrt(len(sample))
    return Interval(float(sample.mean()), float(sample.mean() - half_width), float(sample.mean() + half_width))


@require_cli_extra()
def compute_bootstrap_interval(values: Iterable[float]) -> Interval:
    """Return the percentile bootstrap interval for the mean of the finite `values`, with a fixed seed."""
    from scipy.stats import bootstrap

    sample = np.sort(_filter_finite(values))
    if len(sample) < 2:
        return _make_point_estimate(sample)
    options = {"n_resamples": RESAMPLE_COUNT, "confidence_level": CONFIDENCE_LEVEL, "method": "percentile"}
    low, high = bootstrap([sample], np.mean, random_state=np.random.default_rng(0), **options).confidence_interval
    return Interval(float(sample.mean()), float(low), float(high))


def compute_paired_intervals(
    candidate: Sequence[float], baseline: Sequence[float], compute_interval: Callable[[Iterable[float]], Interval]
) -> dict[str, dict[str, float]]:
    """Return the intervals of `candidate`, `baseline` and their paired differences, as dictionaries."""
    difference = [
        candidate_value - baseline_value for candidate_value, baseline_value in zip(candidate, baseline, strict=True)
    ]
    columns = {"candidate": candidate, "baseline": baseline, "difference": difference}
    return {role: compute_interval(values)._asdict() for role, values in columns.items()}


def _filter_finite(values: Iterable[float]) -> np.ndarray:
    return np.array([value for value in values if math.isfinite(value)], dtype=np.float64)


def _make_point_estimate(sample: np.ndarray) -> Interval:
    return Interval(float(sample[0]) if len(sample) else math.nan, math.nan, math.nan)
