"""The surface audit, which tests that support is high at ground-truth surfaces and low elsewhere along each ray."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from ..data import Capture
from ..extras import require_cli_extra
from ..geometry import Grid
from ..geometry.projection import intersect_box
from ..geometry.validation import check_float
from ..scene import Rendering
from .criteria import Check, Verdict
from .metrics import Labels, compute_relative_error, make_labels

SAMPLES_PER_RAY = 256
RAYS_PER_BATCH = 4096
DECILE_COUNT = 10
COVERAGE_THRESHOLD = 1e-3
AUROC_MARGIN = 0.05
MIN_COVERAGE = 0.25
MIN_SPEARMAN = 0.5
FREE_BIN, SURFACE_BIN, BEHIND_BIN = range(3)


class SurfaceAudit(NamedTuple):
    """The audit metrics of one window, or their mean over several. The metric of an empty bin is NaN.

    Attributes:
        auroc_free, auroc_behind: AUROC of the support at surface samples against samples in front of and behind the
            surface.
        free, surface, behind: mean support in each bin.
        coverage: fraction of surface samples whose support exceeds 0.001.
        error_by_risk: mean AbsRel in each decile of risk, in ascending order of risk.
        rays: number of audited rays.

    Examples:
        >>> round(SurfaceAudit(0.9, 0.8, 0.1, 0.6, 0.2, 1.0, tuple(range(10)), 100).spearman, 3)
        1.0
    """

    auroc_free: float
    auroc_behind: float
    free: float
    surface: float
    behind: float
    coverage: float
    error_by_risk: tuple[float, ...]
    rays: int

    @property
    @require_cli_extra()
    def spearman(self) -> float:
        """The rank correlation between risk decile and error; NaN if all errors are equal."""
        from scipy.stats import spearmanr

        errors = np.array(self.error_by_risk, np.float32)  # FP32, so that rounding errors do not rank equal deciles
        return float(spearmanr(range(DECILE_COUNT), errors).statistic) if np.ptp(errors) > 0 else math.nan


@torch.no_grad()
def audit_support(support: Tensor, grid: Grid, targets: Capture, rendering: Rendering | None = None) -> SurfaceAudit:
    """Audit one window's support along the target rays whose ground-truth surface is inside the grid.

    Args:
        support: [1,1,D,H,W], in [0,1].
        grid: the grid of `support`.
        targets: target views with depth.
        rendering: depth and risk rendered from the target cameras. If None, `error_by_risk` is NaN.

    Returns:
        The window's `SurfaceAudit`.

    Raises:
        ValueError: if `support` has an invalid shape or `targets` has no depth.

    Examples:
        >>> room = et.data.procedural_room(0, size=(12, 16))
        >>> grid = et.Grid(torch.tensor([[[-6.0, -4, 0], [6, 4, 12]]]), (4, 4, 4))
        >>> audit_support(torch.zeros(1, 1, 4, 4, 4), grid, room).auroc_free
        0.5
    """
    check_float("support", support, 1, 1, *grid.shape)
    if targets.depth is None:
        raise ValueError("the audit needs target views with depth")
    labels = make_labels(targets, grid)
    free, surface, behind = _sample_binned_support(support, grid, targets, labels)
    by_risk = (math.nan,) * DECILE_COUNT
    if rendering is not None:
        by_risk = compute_error_by_risk(
            rendering.risk[labels.in_box_mask], compute_relative_error(rendering.depth, labels)[labels.in_box_mask]
        )
    means = [_compute_mean(values) for values in (free, surface, behind, surface > COVERAGE_THRESHOLD)]
    aurocs = compute_auroc(surface, free), compute_auroc(surface, behind)
    return SurfaceAudit._make([*aurocs, *means, by_risk, int(labels.in_box_mask.sum())])


def mean_audit(audits: Sequence[SurfaceAudit]) -> SurfaceAudit:
    """Average several audits.

    Args:
        audits: at least one `SurfaceAudit`.

    Returns:
        The mean of each metric, ignoring NaN, and the sum of `rays`.

    Examples:
        >>> audit = SurfaceAudit(0.9, 0.8, 0.1, 0.6, 0.2, 1.0, tuple(range(10)), 100)
        >>> mean_audit([audit, audit]).rays
        200
    """
    table = torch.tensor([[*audit[:6], *audit.error_by_risk] for audit in audits], dtype=torch.float64, device="cpu")
    means = table.nanmean(0).tolist()
    return SurfaceAudit._make([*means[:6], tuple(means[6:]), sum(audit.rays for audit in audits)])


def audit_verdict(candidate: SurfaceAudit, baseline: SurfaceAudit, ranked: bool = True) -> Verdict:
    """Apply the audit's fixed thresholds to a candidate.

    Args:
        candidate, baseline: the audits of the candidate and of V5.
        ranked: whether depth errors were ranked by risk. If false, the risk correlation is not measured.

    Returns:
        A `Verdict` with six checks.

    Examples:
        >>> baseline = SurfaceAudit(0.6, 0.6, 0.3, 0.4, 0.3, 1.0, tuple(range(10)), 100)
        >>> audit_verdict(baseline._replace(auroc_free=0.7, auroc_behind=0.7, free=0.2), baseline).failures
        ['behind mean']
    """
    checks = (
        Check("AUROC against free", candidate.auroc_free, "at least", baseline.auroc_free + AUROC_MARGIN),
        Check("AUROC against behind", candidate.auroc_behind, "at least", baseline.auroc_behind + AUROC_MARGIN),
        Check("free mean", candidate.free, "below", baseline.free),
        Check("behind mean", candidate.behind, "below", baseline.behind),
        Check("coverage", candidate.coverage, "at least", MIN_COVERAGE),
        Check("risk correlation", candidate.spearman, "at least", MIN_SPEARMAN, ranked),
    )
    return Verdict(checks)


def classify_samples(distance: Tensor, depth: Tensor | float, surface_tolerance: Tensor | float) -> Tensor:
    """Return `FREE_BIN`, `SURFACE_BIN` or `BEHIND_BIN` for each `distance` along a ray with this `depth`."""
    offset = distance - depth
    return (offset >= -surface_tolerance).to(torch.uint8) + (offset > surface_tolerance)


def compute_auroc(positive: np.ndarray, negative: np.ndarray) -> float:
    """Return the probability that a positive score exceeds a negative score, counting ties as one half."""
    if len(positive) == 0 or len(negative) == 0:
        return math.nan
    positive, negative = np.sort(positive), np.sort(negative)
    below, below_or_equal = negative.searchsorted(positive, "left"), negative.searchsorted(positive, "right")
    return float((below + below_or_equal).mean() / (2 * len(negative)))


def compute_error_by_risk(risk: Tensor, error: Tensor) -> tuple[float, ...]:
    """Return the mean `error` per decile of `risk`. Ties are averaged, so pixel order has no effect."""
    _, group, counts = np.unique(risk.cpu().numpy(), return_inverse=True, return_counts=True)
    group_means = np.bincount(group, error.cpu().numpy()) / counts
    return tuple(_compute_mean(decile) for decile in np.array_split(np.repeat(group_means, counts), DECILE_COUNT))


def _sample_binned_support(support: Tensor, grid: Grid, targets: Capture, labels: Labels) -> list[np.ndarray]:
    """Return the support values of the samples in front of, at and behind the surface."""
    origins, directions = (part[labels.in_box_mask[:, :, 0]] for part in targets.cameras.rays())
    intersections = intersect_box(origins[None], directions[None], grid.bounds)
    rays = (
        part.float().split(RAYS_PER_BATCH)
        for part in (*(c[0] for c in intersections), labels.depth[labels.in_box_mask])
    )
    fraction = (torch.arange(SAMPLES_PER_RAY, device=support.device) + 0.5) / SAMPLES_PER_RAY
    surface_tolerance = float(grid.cell.max()) / 2
    chunks_by_bin: list[list[np.ndarray]] = [[], [], []]
    for near, length, entry, velocity, depth in zip(*rays, strict=True):
        points = entry[:, None].addcmul((velocity * length)[:, None], fraction[:, None])
        batched_support = support.float().expand(len(points), -1, -1, -1, -1)  # the CPU parallelizes over the batch
        values = grid_sample(batched_support, points[:, None, None], padding_mode="border", align_corners=False)
        samples = values[:, 0, 0, 0].cpu().numpy()
        bins = classify_samples(near.addcmul(length, fraction), depth[:, None], surface_tolerance).cpu().numpy()
        for bin_index in (FREE_BIN, SURFACE_BIN, BEHIND_BIN):
            chunks_by_bin[bin_index].append(samples[bins == bin_index])
    return [np.concatenate(chunks) for chunks in chunks_by_bin]


def _compute_mean(values: np.ndarray) -> float:
    return float(values.mean(dtype=np.float64)) if len(values) else math.nan
