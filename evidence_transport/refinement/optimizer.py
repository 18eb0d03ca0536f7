"""The optimization steps of one stage of `refine`."""

import itertools
import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..arguments import (
    JITTER_BITS,
    JITTER_STRIDE,
    GradientBuffers,
    LossWeights,
    PixelSequence,
    RMSpropState,
    RowGradients,
)
from ..ops import reference_backend
from ..ops.backend import select_backend
from ..ops.packed_marching import PackedMarcher, PackedRendering
from ..scene import SceneState
from ..scene.rendering import OPACITY_THRESHOLD, RenderOptions, check_sampling, make_voxel_field, sample_background
from . import hyperparameters
from .color_table import get_sparse_color, list_cells
from .consistency import compute_prior_strength
from .initialization import compute_training_occupancy
from .rays import RayBatch, RayDataset, RenderedMaps
from .schedule import Schedule

OUTPUTS = "rgb", "depth", "visibility", "distortion"
CHUNK_PIXELS = 2**21
JITTER_STEP_STRIDE = 12281775  # about (sqrt(3) - 1) 2^24: the change of every ray's jitter between two steps
OCCUPANCY_CELLS_PER_STEP = 2**17  # a larger grid updates its occupancy less often, so that a step's cost is bounded


class StageOptimizer:
    """Optimizes the volumes of `field` in place. With the kernels, a step is seven launches and never synchronizes.

    Args:
        trained: bool [1,1,D,H,W], the cells to optimize, which own the last rows of the colour table.
        prior: the initial state's rendered maps, which give the depth prior.
        first_step: the number of steps in earlier stages.
    """

    def __init__(
        self,
        field: SceneState,
        trained: Tensor,
        dataset: RayDataset,
        prior: RenderedMaps,
        schedule: Schedule,
        first_step: int,
        backend: str,
    ) -> None:
        self.field, self.dataset, self.prior, self.batch = field, dataset, prior, schedule.budget.batch
        logits, color = field.density_logits, get_sparse_color(field).values
        assert field.step is not None
        self.rate_decay = (
            hyperparameters.LEARNING_RATE_DECAY * min(math.sqrt(hyperparameters.DECAY_STEPS / schedule.steps), 1)
        ) ** (1 / schedule.steps)
        learning_rates = (
            [hyperparameters.LOGIT_LEARNING_RATE]
            + [hyperparameters.COLOR_LEARNING_RATE] * 3
            + [hyperparameters.HARMONICS_LEARNING_RATE] * (color.shape[1] - 3)
        )
        self.learning_rates = logits.new_tensor(learning_rates) * self.rate_decay**first_step
        regularization = min(hyperparameters.REGULARIZATION_VIEW_COUNT / dataset.cameras.views, 1)
        epsilons = regularization * hyperparameters.LOGIT_EPSILON, regularization * hyperparameters.COLOR_EPSILON
        cells, smoothness = list_cells(trained).int(), regularization * hyperparameters.SMOOTHNESS_WEIGHT
        square_avg = logits.new_zeros(2, len(cells))
        self.state = RMSpropState(logits[0, 0], color, cells, square_avg, self.learning_rates, epsilons, smoothness)
        depth_prior = (
            hyperparameters.DEPTH_PRIOR_WEIGHT
            * min(hyperparameters.DEPTH_PRIOR_VIEW_COUNT / dataset.cameras.views, 1) ** 2
        )
        self.weights = LossWeights(
            hyperparameters.OPACITY_WEIGHT,
            regularization * hyperparameters.DISTORTION_WEIGHT,
            depth_prior,
            hyperparameters.DEPTH_PRIOR_HUBER_DELTA,
            field.step,
            OPACITY_THRESHOLD,
        )
        self.occupancy, self.pixel_stride = compute_training_occupancy(field), int(dataset.sample_indices(0, 2)[1])
        self.occupancy_interval = max(
            hyperparameters.OCCUPANCY_UPDATE_INTERVAL, logits.numel() // OCCUPANCY_CELLS_PER_STEP
        )
        self.backend = select_backend(backend, color)
        self.marcher: PackedMarcher | None = None
        self.compute_gradients = (
            self._compute_gradients if self.backend is reference_backend else self._build_fused_gradients()
        )

    def step(self, step_number: int) -> None:
        """Run the optimization step `step_number`, counted from 1."""
        if step_number % self.occupancy_interval == 0:
            self.occupancy.copy_(compute_training_occupancy(self.field))
            self.marcher = None
        if len(self.state.cells):
            self.backend.rmsprop.apply_rmsprop(self.state, self.compute_gradients(self.get_batch(step_number)))
        self.learning_rates.mul_(self.rate_decay)

    def get_batch(self, step_number: int) -> PixelSequence:
        stride, count = self.pixel_stride, self.dataset.count
        first = (step_number - 1) * self.batch * stride % count
        jitter_offset = step_number * JITTER_STEP_STRIDE % 2**JITTER_BITS
        return PixelSequence(first, stride, count, self.batch, jitter_offset)

    def load_batch(self, batch: PixelSequence) -> tuple[RayBatch, Tensor]:
        """Return the pixels of `batch`, and their jitter [N]."""
        rays = torch.arange(batch.length, device=self.learning_rates.device)
        indices, rays = ((batch.first + rays * batch.stride) % batch.pixel_count).sort()  # for cache locality
        return self.dataset[indices], (batch.jitter_offset + rays * JITTER_STRIDE) % 2**JITTER_BITS / 2**JITTER_BITS

    def _compute_gradients(self, batch: PixelSequence) -> RowGradients:
        """Return the gradients of the batch's loss. `kernels.refinement` computes the same in Triton."""
        field, (pixels, jitter) = self.field, self.load_batch(batch)
        assert field.step is not None
        if self.marcher is None:
            self.marcher = PackedMarcher(
                make_voxel_field(field), self.occupancy, field.step, hyperparameters.MIN_WEIGHT
            )
        samples = self.marcher.find_samples(pixels.origins, pixels.directions * _get_trained_mask(pixels), jitter)
        return self.marcher.compute_gradients(samples, pixels.directions, partial(self.compute_loss, pixels))

    def compute_loss(self, pixels: RayBatch, rendering: PackedRendering) -> Tensor:
        """Return the loss, summed over the trained `pixels`, of their `rendering` over black."""
        field, weights, is_trained = self.field, self.weights, _get_trained_mask(pixels)
        if (background := pixels.background) is None:
            assert field.background is not None
            background = sample_background(field.background, pixels.directions[None], "reference")[0]
        error = rendering.rgb + (1 - rendering.visibility) * background - pixels.color
        loss = error.square().sum(-1, keepdim=True) / 2

        prior_visibility, prior_depth, confidence = self.prior.sample_at(pixels)
        prior_scale, was_opaque = self._compute_prior_scale(confidence), prior_visibility > OPACITY_THRESHOLD
        opacity_scale = was_opaque * prior_scale.clamp(max=1) if self.dataset.alphas is None else 1
        loss = loss + weights.opacity * opacity_scale * (rendering.visibility - pixels.alpha).square()
        loss = loss + weights.distortion * rendering.distortion / rendering.depth.detach().clamp(min=weights.min_depth)

        has_prior = was_opaque & (pixels.alpha > OPACITY_THRESHOLD) & (rendering.visibility > OPACITY_THRESHOLD)
        shift = (rendering.depth - prior_depth) / prior_depth.clamp(min=weights.min_depth) / weights.depth_prior_width
        prior_weight = has_prior * weights.depth_prior * prior_scale
        loss = loss + prior_weight * weights.depth_prior_width * (1 + shift.square()).sqrt()
        return (loss * is_trained).sum()

    def _compute_prior_scale(self, confidence: Tensor) -> Tensor:
        """Return the factor on the depth prior's weight, for an initial depth with `confidence`."""
        return (1 + confidence / 2) * compute_prior_strength(confidence, self.dataset.cameras.views)

    def _build_fused_gradients(self) -> Callable[[PixelSequence], GradientBuffers]:
        kernels, state, dataset, prior = self.backend.refinement, self.field, self.dataset, self.prior
        field, buffers = make_voxel_field(state), GradientBuffers(*map(torch.zeros_like, self.state[:2]))
        options = RenderOptions(occupancy=self.occupancy, min_weight=hyperparameters.MIN_WEIGHT)
        ranges = itertools.pairwise([*range(0, dataset.count, CHUNK_PIXELS), dataset.count])
        chunks = (torch.arange(first, end, device=self.learning_rates.device) for first, end in ranges)
        views = kernels.TrainingViews(
            dataset.images,
            dataset.alphas,
            torch.cat([_get_trained_mask(dataset[chunk])[:, 0] for chunk in chunks]),
            dataset.gains,
            dataset.backdrop,
            dataset.unprojection.contiguous(),
            dataset.cameras.centers[0].contiguous(),
            tuple(dataset.cameras.image_size),
        )
        maps = [
            tensor.contiguous()
            for tensor in (prior.visibility, prior.depth, self._compute_prior_scale(prior.confidence))
        ]
        depth_prior = kernels.DepthPrior(*maps, tuple(prior.depth.shape[1:]))
        if dataset.backgrounds is None:
            assert state.background is not None
            colors = state.background[0].float().contiguous()
            background = kernels.Background(colors, tuple(colors.shape[1:]), None)
        else:
            background = kernels.Background(None, None, dataset.backgrounds)
        sampling = check_sampling(state, (self.batch,), options, (0.0,), OUTPUTS)
        accumulator = kernels.GradientAccumulator(
            field, buffers, sampling, views, depth_prior, background, self.weights, self.batch
        )
        return accumulator.add_gradients


def _get_trained_mask(pixels: RayBatch) -> Tensor:
    return pixels.usable & ~pixels.is_validation
