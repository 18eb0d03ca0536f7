"""The training losses and the optimizer step."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel

from ..data import Capture
from ..data.windows.scenes import UnusableWindowError, Window, select_single_window
from ..evaluation.metrics import Labels, compute_relative_error, make_window_labels
from ..geometry import Grid
from ..models import EvidenceModel
from ..models.architectures import CANDIDATE_ARCHITECTURE, ArchitectureLike, Priors, build_gated_state
from ..models.model import PreparedInputs
from ..ops import use_backend
from ..ops.backend import has_native_kernels
from ..scene import Rendering, SceneState, render
from ..sweep import DepthMaps, estimate_depth_maps
from ..sweep.fusion import fit_grid_to_depth
from ..sweep.validation import check_pose_direction
from .config import Config, preset

LOSS_WEIGHTS = {
    "rgb": 1.0,
    "depth": 1.0,
    "normal": 0.5,
    "point": 0.25,
    "visibility": 0.5,
    "sparsity": 1e-4,
    "smoothness": 1e-5,
    "residual": 1e-3,
}
GEOMETRY_TERMS = ("depth", "normal", "point", "visibility")
CHARBONNIER_EPSILON = 1e-3
MIN_PROBABILITY = 1e-6

MAX_GRADIENT_NORM = 1.0

MIN_WINDOWS_TO_COMPILE = 2000  # compiling the network takes about a minute


class Example(NamedTuple):
    """A window with its precomputed, weight-independent inputs and labels."""

    name: str
    prepared: PreparedInputs
    targets: Capture
    labels: Labels


def compute_loss_terms(rendering: Rendering, labels: Labels, state: SceneState, priors: Priors) -> Tensor:
    """Return the unweighted terms in the order of `LOSS_WEIGHTS`, without synchronizing the GPU.

    The geometry terms are zero if `rendering.depth` is None.
    """
    rgb = _compute_masked_mean(
        ((rendering.rgb - labels.rgb).square() + CHARBONNIER_EPSILON**2).sqrt(), labels.color_mask
    )
    geometry = (
        [torch.zeros_like(rgb)] * 4 if rendering.depth is None else _compute_geometry_losses(rendering, labels, state)
    )
    return torch.stack([rgb, *geometry, *_compute_regularizers(state, priors)])


def _compute_geometry_losses(rendering: Rendering, labels: Labels, state: SceneState) -> list[Tensor]:
    # density_scale is 1 for 0.25 m cells, and makes the point loss independent of the unit of length.
    scale = torch.as_tensor(state.density_scale, device=labels.point.device).view(-1, 1, 1, 1, 1)
    likelihood = torch.where(labels.in_box_mask, rendering.visibility, 1 - rendering.visibility)
    return [
        _compute_masked_mean(compute_relative_error(rendering.depth, labels), labels.in_box_mask),
        _compute_masked_mean(1 - (rendering.normal * labels.normal).sum(2, keepdim=True), labels.normal_mask),
        _compute_masked_mean((rendering.point - labels.point).abs() * scale, labels.in_box_mask),
        _compute_masked_mean(-likelihood.clamp(min=MIN_PROBABILITY).log(), labels.depth_mask),
    ]


def _compute_regularizers(state: SceneState, priors: Priors) -> list[Tensor]:
    assert state.residuals is not None
    sigma, (density, color) = softplus(state.density_logits), state.residuals
    variations = (sigma.diff(dim=axis).abs().mean() for axis in (2, 3, 4) if sigma.shape[axis] > 1)
    residual = (priors.support * density.abs()).mean() + (priors.confidence * color.abs()).mean()
    return [sigma.mean(), sum(variations, sigma.new_zeros(())), residual]


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """Return the mean over the channels and the pixels in `mask`, or 0 if `mask` is empty."""
    return torch.where(mask, values, 0).sum() / (mask.sum().clamp(min=1) * values.shape[2])


def make_example(window: Window, model: EvidenceModel, config: Config) -> Example:
    context = window.context
    grid, depth_maps = _fit_window_grid(window, config) if config.box is None else (config.window_grid(window), None)
    labels = make_window_labels(window, grid)
    prepared = model.prepare(context.images, context.cameras, grid, masks=context.masks, depth_maps=depth_maps)
    return Example(window.name, prepared, window.targets, labels)


def _fit_window_grid(window: Window, config: Config) -> tuple[Grid, DepthMaps]:
    """Return the fitted grid of `config.window_grid` and its depth maps, which the sweep's evidence also needs."""
    context = window.context
    try:
        depth_maps = estimate_depth_maps(context.images, context.cameras, masks=context.masks)
        check_pose_direction(depth_maps, "auto")
        return fit_grid_to_depth(depth_maps, shape=config.grid_shape), depth_maps
    except ValueError as error:
        raise UnusableWindowError(f"{window.name}: {error}") from error


def enable_mixed_precision(device: torch.device) -> AbstractContextManager:
    """Return a BF16 autocast context if `device` supports it, or else a null context."""
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.autocast("cuda", torch.bfloat16)
    return nullcontext()


def should_compile(config: Config, device: torch.device) -> bool:
    """Return whether the run is long enough to amortize `torch.compile`, and `device` supports Triton."""
    return config.steps * config.batch >= MIN_WINDOWS_TO_COMPILE and has_native_kernels(device)


class Trainer:
    """A model and its optimizer. If `process_count` > 1, gradients are averaged over the process group."""

    def __init__(self, model: EvidenceModel, config: Config, device: torch.device, process_count: int = 1) -> None:
        self.model, self.config, self.device, self.process_count = model.to(device), config, device, process_count
        self.parameters = list(model.parameters())
        self.optimizer = torch.optim.AdamW(
            self.parameters, lr=config.learning_rate, weight_decay=config.weight_decay, fused=True
        )
        # torch.compile wraps the network without renaming its parameters, so checkpoints are unaffected.
        self.network: Any = torch.compile(model.network) if should_compile(config, device) else model.network
        self.distributed_network = DistributedDataParallel(self.network) if process_count > 1 else None
        self.loss_weights = torch.tensor(list(LOSS_WEIGHTS.values()), device=device)
        self.step_count = 0
        self.is_updating = False  # true while the weights and the optimizer state may belong to different steps

    def step(self, examples: Sequence[Example]) -> dict[str, float]:
        """Take one optimizer step on the mean loss of `examples`, and return the loss terms.

        Reading the terms is the only GPU synchronization. A non-finite term raises before any weight is updated.
        """
        values = self.compute_gradients(examples).tolist()
        scalars = dict(zip(("loss", *LOSS_WEIGHTS, "gradient_norm"), values, strict=True))
        _check_finite(scalars, f"at step {self.step_count + 1}")
        self.is_updating = True
        self.optimizer.step()
        self.step_count += 1
        self.is_updating = False
        return {name: value for name, value in scalars.items() if value or name not in GEOMETRY_TERMS}

    def compute_gradients(self, examples: Sequence[Example]) -> Tensor:
        """Compute the clipped gradients. Return the loss, its terms and the unclipped gradient norm."""
        self.optimizer.zero_grad()
        mean_terms = torch.zeros_like(self.loss_weights)
        for example_number, example in enumerate(examples, 1):
            with (
                self.distributed_network.no_sync()
                if self.distributed_network and example_number < len(examples)
                else nullcontext()
            ):
                state = self._predict_state(self.distributed_network or self.network, example)
                outputs = ("rgb",) if example.targets.depth is None else ("rgb", *GEOMETRY_TERMS)
                rendering = render(state, example.targets.cameras, samples=self.config.samples, outputs=outputs)
                terms = compute_loss_terms(rendering, example.labels, state, example.prepared.priors) / len(examples)
                (terms * self.loss_weights).sum().backward()
            mean_terms += terms.detach()
        if self.distributed_network:
            torch.distributed.all_reduce(mean_terms)
            mean_terms /= self.process_count
        norm = torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        return torch.cat([(mean_terms * self.loss_weights).sum()[None], mean_terms, norm[None]])

    @torch.no_grad()
    def render_preview(self, example: Example) -> Rendering:
        """Render the target views with the current weights. Raise FloatingPointError on a non-finite loss."""
        state = self._predict_state(self.model.network, example)
        rendering = render(state, example.targets.cameras, samples=self.config.samples)
        terms = compute_loss_terms(rendering, example.labels, state, example.prepared.priors)
        _check_finite(dict(zip(LOSS_WEIGHTS, terms.tolist(), strict=True)), f"after step {self.step_count}")
        return rendering

    def _predict_state(self, network: torch.nn.Module, example: Example) -> SceneState:
        with enable_mixed_precision(self.device):
            residuals = network(example.prepared.inputs)
        return build_gated_state(example.prepared.priors, residuals)


def _check_finite(scalars: dict[str, float], step_description: str) -> None:
    if non_finite_names := [name for name, value in scalars.items() if not math.isfinite(value)]:
        terms = [name for name in non_finite_names if name in LOSS_WEIGHTS]
        quantity_name = f"the {terms[0]} loss" if terms else "the gradient"
        suffix = f" (nor are {', '.join(terms[1:])})" if terms[1:] else ""
        raise FloatingPointError(f"{quantity_name} is not finite {step_description}{suffix}")


def training_step(
    config: Config | str = "full",
    backend: str = "auto",
    device: torch.device | str = "cpu",
    *,
    architecture: ArchitectureLike = CANDIDATE_ARCHITECTURE,
    fresh_evidence: bool = False,
) -> Callable[[], dict[str, float]]:
    """Create a function that runs one training step on a procedural room, for benchmarking.

    Args:
        config: a `Config` or the name of a preset.
        backend: "auto", "reference" or "triton".
        device: the device to train on.
        architecture: as for `EvidenceModel`.
        fresh_evidence: recompute the evidence in every step, as for an uncached window.

    Returns:
        A function that runs the network, the renderer, the losses and the optimizer, and returns the loss terms.

    Examples:
        >>> training_step("tiny")()["loss"] > 0
        True
    """
    settings, device = preset(config), torch.device(device)
    trainer = Trainer(settings.model(architecture), settings, device)
    window = select_single_window("room:0").load(settings.image_size).to(device)
    with use_backend(backend):
        example = make_example(window, trainer.model, settings)

    def run_step() -> dict[str, float]:
        with use_backend(backend):
            return trainer.step([make_example(window, trainer.model, settings) if fresh_evidence else example])

    return run_step
