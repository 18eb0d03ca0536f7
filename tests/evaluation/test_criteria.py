import math

import pytest

from evidence_transport.evaluation import SurfaceAudit, audit_verdict, gate_verdict
from evidence_transport.evaluation.criteria import compute_bootstrap_interval, compute_t_interval

BASELINE_AUDIT = SurfaceAudit(0.6, 0.6, 0.3, 0.4, 0.3, 1.0, (math.nan,) * 10, 100)
BORDERLINE_AUDIT = SurfaceAudit(0.65, 0.65, 0.29, 0.4, 0.29, 0.25, tuple(range(10)), 100)


def make_metrics(psnr, abs_rel, normal_angle):
    return {"psnr": psnr, "abs_rel": abs_rel, "normal_angle": normal_angle}


@pytest.mark.parametrize(
    ("candidate", "failures"),
    [
        (make_metrics(21.0658, 0.008898, 6.499), []),
        (make_metrics(21.0185, 0.009599, 6.186), ["depth"]),
        (make_metrics(20.9752, 0.009883, 6.955), ["depth", "normal"]),
        (make_metrics(20.6371, 0.009664, 7.046), ["PSNR", "depth", "normal"]),
        (make_metrics(20.8658, 0.0093429, 6.82395), []),
        (make_metrics(20.8657, 0.0093430, 6.82396), ["PSNR", "depth", "normal"]),
        (make_metrics(math.nan, 0.001, 1), ["PSNR"]),
    ],
)
def test_gate_verdict_thresholds(candidate, failures):
    verdict = gate_verdict(candidate, make_metrics(21.0658, 0.008898, 6.499))
    assert verdict.failures == failures and verdict.passed == (not failures)


@pytest.mark.parametrize(
    ("change", "failures"),
    [
        ({}, []),
        ({"auroc_free": 0.649}, ["AUROC against free"]),
        ({"auroc_behind": 0.649}, ["AUROC against behind"]),
        ({"free": 0.3}, ["free mean"]),
        ({"behind": 0.3}, ["behind mean"]),
        ({"coverage": 0.249}, ["coverage"]),
        ({"error_by_risk": (9, 1, 2, 3, 4, 5, 6, 7, 8, 0)}, ["risk correlation"]),
        ({"error_by_risk": (0.1,) * 10}, ["risk correlation"]),
    ],
)
def test_audit_verdict_thresholds(change, failures):
    assert audit_verdict(BORDERLINE_AUDIT._replace(**change), BASELINE_AUDIT).failures == failures


def test_confidence_intervals():
    assert compute_t_interval([1, 2, 3, math.nan]) == pytest.approx((2, 2 - 2.4841, 2 + 2.4841), abs=1e-4)
    mean, low, high = compute_bootstrap_interval(range(100))
    assert (mean, low, high) == pytest.approx((49.5, 49.5 - 1.96 * 2.887, 49.5 + 1.96 * 2.887), abs=0.3)
    for compute_interval in (compute_t_interval, compute_bootstrap_interval):
        assert compute_interval([4.0]) == pytest.approx((4, math.nan, math.nan), nan_ok=True)
        assert compute_interval([4.0, 4.0]) == (4, 4, 4)
