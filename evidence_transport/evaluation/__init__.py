"""Metrics, the capacity gate's thresholds, the surface audit and profile statistics, as functions of tensors."""

from .audit import SurfaceAudit, audit_support, audit_verdict, mean_audit
from .criteria import Check, Verdict, gate_verdict
from .metrics import METRIC_TITLES, Metric, score
from .profile_statistics import ProfileStatistics, Telemetry, profile_statistics, profile_telemetry

__all__ = [
    "METRIC_TITLES",
    "Check",
    "Metric",
    "ProfileStatistics",
    "SurfaceAudit",
    "Telemetry",
    "Verdict",
    "audit_support",
    "audit_verdict",
    "gate_verdict",
    "mean_audit",
    "profile_statistics",
    "profile_telemetry",
    "score",
]
