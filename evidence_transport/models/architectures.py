"""The architectures, which share one network and differ only in their localization evidence, c_loc."""

import inspect
import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..geometry import Cameras, Grid
from ..geometry.validation import check_float
from ..ops.evidence import AppearanceEvidence, appearance_evidence, center_evidence, transport_evidence
from ..ops.validation import check_count, check_unit_range
from ..scene import Branches, SceneState
from ..sweep import DepthMaps, sweep_evidence
from ..sweep.fusion import fuse_depth_maps, make_sweep_evidence

GATE_FLOOR = 0.1
COLOR_LOGIT_EPSILON = 1e-4
UNIT_CELL_SIZE = 0.25  # cell edge length, in world units, at which the density scale is 1

# (images, cameras, grid[, masks=]) -> support [B,1,D,H,W] in [0,1], or an object with a `support` attribute.
EvidenceFunction = Callable[..., Any]


class EvidenceSpec(NamedTuple):
    """The specification of a built-in evidence function."""

    architecture: str  # name of the architecture that uses this evidence
    function: EvidenceFunction
    takes_confidence: bool = False  # whether `function` takes the confidence from `appearance_evidence`
    field: str = "support"  # the attribute of the result that is c_loc


EVIDENCE_SPECS = {  # keyed by the `evidence` argument of `reconstruct`
    "appearance": EvidenceSpec("evidence_residual", appearance_evidence, field="confidence"),
    "center": EvidenceSpec("dual_evidence", center_evidence, takes_confidence=True),
    "transport": EvidenceSpec("dual_evidence_transport", transport_evidence, takes_confidence=True),
    "sweep": EvidenceSpec("sweep_transport", sweep_evidence),
}
SPECS_BY_ARCHITECTURE = {spec.architecture: spec for spec in EVIDENCE_SPECS.values()}
ARCHITECTURES = tuple(SPECS_BY_ARCHITECTURE)
BASELINE_ARCHITECTURE = EVIDENCE_SPECS["appearance"].architecture
CANDIDATE_ARCHITECTURE = EVIDENCE_SPECS["transport"].architecture  # what the original design's gate tests
SWEEP_ARCHITECTURE = EVIDENCE_SPECS["sweep"].architecture
DEFAULT_ARCHITECTURE = SWEEP_ARCHITECTURE


class Architecture(NamedTuple):
    name: str
    function: EvidenceFunction | None = None  # custom evidence function; None for a built-in architecture


ArchitectureLike = str | EvidenceFunction | Architecture


class Priors(NamedTuple):
    """The evidence computed from one set of context views. It is independent of the model's weights."""

    grid: Grid
    evidence: Any  # the result of the architecture's evidence function
    support: Tensor  # [B,1,D,H,W], c_loc
    appearance: AppearanceEvidence  # at the resolution of `grid`
    confidence: Tensor  # [B,1,D',H',W'], c on the colour grid
    color: Tensor  # [B,3,D',H',W'], the base colour


def resolve_architecture(architecture: ArchitectureLike) -> Architecture:
    """Resolve a built-in name, an evidence function, or a "module:function" string, which is imported."""
    if isinstance(architecture, Architecture):
        return architecture
    if callable(architecture):
        named_callable: Any = architecture.func if isinstance(architecture, partial) else architecture
        named_callable = named_callable if hasattr(named_callable, "__qualname__") else type(named_callable)
        return Architecture(f"{named_callable.__module__}:{named_callable.__qualname__}", architecture)
    if architecture in ARCHITECTURES:
        return Architecture(architecture)
    if not isinstance(architecture, str) or ":" not in architecture:
        choices = ", ".join(ARCHITECTURES)
        raise ValueError(f"architecture must be one of {choices}, a function or module:function, not {architecture!r}")
    try:
        function = pkgutil.resolve_name(architecture)
    except (ImportError, AttributeError, ValueError) as error:
        raise ValueError(f"cannot import the architecture {architecture!r} ({error}); is it on PYTHONPATH?") from error
    if not callable(function):
        raise ValueError(f"the architecture {architecture!r} is not a function")
    return Architecture(architecture, function)


@torch.no_grad()
def compute_priors(
    architecture: ArchitectureLike,
    images: Tensor,
    cameras: Cameras,
    grid: Grid,
    *,
    appearance_scale: int = 1,
    masks: Tensor | None = None,
    depth_maps: DepthMaps | None = None,
    validate: bool = True,
    backend: str = "auto",
) -> Priors:
    """Compute the evidence of `architecture`, with colour on a grid `appearance_scale` times finer.

    Given the `depth_maps` of these views, "sweep_transport" does not estimate them again.
    """
    architecture = resolve_architecture(architecture)
    scale = check_count("appearance_scale", appearance_scale, 1)
    appearance = appearance_evidence(images, cameras, grid, masks=masks, validate=validate, backend=backend)
    options: dict[str, Any] = {"masks": masks, "validate": False, "backend": backend}
    fine_grid = grid.resized([scale * n for n in grid.shape])
    fine_appearance = appearance if scale == 1 else appearance_evidence(images, cameras, fine_grid, **options)

    if architecture.function is not None:
        evidence, support = _run_custom_evidence(architecture, images, cameras, grid, masks, validate)
    elif architecture.name == SWEEP_ARCHITECTURE and depth_maps is not None:
        support = fuse_depth_maps(depth_maps, grid).support
        evidence = make_sweep_evidence(depth_maps, support, cameras.image_size, masks)
    else:
        spec = SPECS_BY_ARCHITECTURE[architecture.name]
        options |= {"confidence": appearance.confidence} if spec.takes_confidence else {}
        is_appearance = spec.function is appearance_evidence
        evidence = appearance if is_appearance else spec.function(images, cameras, grid, **options)
        support = getattr(evidence, spec.field)
    return Priors(grid, evidence, support, appearance, fine_appearance.confidence, fine_appearance.color)


def _run_custom_evidence(
    architecture: Architecture, images: Tensor, cameras: Cameras, grid: Grid, masks: Tensor | None, validate: bool
) -> tuple[Any, Tensor]:
    name, function = architecture
    assert function is not None
    options = {} if masks is None else {"masks": masks}
    try:
        inspect.signature(function).bind(images, cameras, grid, **options)
    except TypeError:
        masks_requirement = " and, because the views have masks, a `masks` argument" if options else ""
        raise ValueError(f"{name} must take (images, cameras, grid){masks_requirement}") from None
    evidence = function(images, cameras, grid, **options)
    support: Any = getattr(evidence, "support", evidence)
    check_float(f"the support from {name}", support, grid.batch, 1, *grid.shape)
    if validate:
        check_unit_range(f"the support from {name}", support)
    return evidence, support.detach().to(torch.promote_types(support.dtype, torch.float32))


def compute_gate(evidence: Tensor) -> Tensor:
    """Return the residual's weight, which falls linearly from 1 to `GATE_FLOOR` as `evidence` rises to 1."""
    return GATE_FLOOR + (1 - GATE_FLOOR) * (1 - evidence)


def build_gated_state(priors: Priors, residuals: Branches | None = None) -> SceneState:
    """Add the gated `residuals` to `priors`. None means zero residuals, as in an untrained model."""
    if residuals is None:
        residuals = Branches(torch.zeros_like(priors.support), torch.zeros_like(priors.color))
    gates = Branches(compute_gate(priors.support), compute_gate(priors.confidence))
    logits = (4 * priors.support - 2).addcmul(gates.density, residuals.density)
    color = priors.color.logit(COLOR_LOGIT_EPSILON).addcmul(gates.color, residuals.color).sigmoid()
    scale = (UNIT_CELL_SIZE / priors.grid.delta.detach()).to(logits.dtype)
    return SceneState(priors.grid, logits, color, priors.support, scale, priors.evidence, gates, residuals)
