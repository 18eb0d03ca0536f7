"""The proposal networks of Mip-NeRF 360."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from ....geometry.validation import check_shape
from ....ops.validation import broadcast_argument
from ..data_specs import RayIntervals
from ..pdf import importance_sampling, searchsorted
from ..volrend import render_transmittance_from_density
from .base import AbstractEstimator


class PropNetEstimator(AbstractEstimator):
    """Samples rays with a sequence of proposal networks, and trains them to bound the main field's weights.

    Args:
        optimizer: the optimizer of the proposal networks; required by `update_every_n_steps` to train them.
        scheduler: an optional learning rate scheduler for `optimizer`.
    """

    def __init__(self, optimizer: torch.optim.Optimizer | None = None, scheduler: Any = None) -> None:
        super().__init__()
        self.optimizer, self.scheduler = optimizer, scheduler
        # The intervals and CDFs of each proposal network, followed by the final intervals.
        self.prop_cache: list[tuple[RayIntervals, Any]] = []

    @torch.no_grad()
    def sampling(
        self,
        prop_sigma_fns: Sequence[Callable[[Tensor, Tensor], Tensor]],
        prop_samples: Sequence[int],
        num_samples: int,
        n_rays: int,
        near_plane: float,
        far_plane: float,
        sampling_type: Literal["uniform", "lindisp"] = "lindisp",
        stratified: bool = False,
        requires_grad: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Sample intervals by importance sampling from each proposal network in sequence.

        Args:
            prop_sigma_fns: the proposal networks, which map (t_starts, t_ends) to densities.
            prop_samples: the samples per ray of each proposal network.
            num_samples: the final samples per ray.
            n_rays: the ray count.
            near_plane: the minimum distance.
            far_plane: the maximum distance.
            sampling_type: "uniform" in distance, or "lindisp" for uniform in inverse distance.
            stratified: whether to jitter the samples.
            requires_grad: whether to cache the proposal distributions for `compute_loss` and `update_every_n_steps`.

        Returns:
            The starts and ends of the intervals, each [n_rays,num_samples].

        Raises:
            ValueError: if `prop_sigma_fns` and `prop_samples` differ in length, or a shape is invalid.
        """
        if len(prop_sigma_fns) != len(prop_samples):
            raise ValueError(f"there are {len(prop_sigma_fns)} prop_sigma_fns but {len(prop_samples)} prop_samples")
        for name, plane in (("near_plane", near_plane), ("far_plane", far_plane)):
            if isinstance(plane, Tensor):
                broadcast_argument(name, plane, (n_rays, 1), "the rays")
        cdfs = torch.arange(2.0, device=self.device).repeat(n_rays, 1)
        intervals = RayIntervals(cdfs)
        for network, count in zip([*prop_sigma_fns, None], [*prop_samples, num_samples], strict=True):
            intervals, _ = importance_sampling(intervals, cdfs, count, stratified)
            edges = _transform_stot(sampling_type, intervals.vals, near_plane, far_plane)
            starts, ends = edges[:, :-1], edges[:, 1:]
            if network is not None:
                with torch.set_grad_enabled(requires_grad):
                    sigmas = broadcast_argument(
                        "the sigmas of prop_sigma_fns", network(starts, ends), starts.shape, "t_starts"
                    )
                    cdfs = _compute_cdfs(render_transmittance_from_density(starts, ends, sigmas)[0])
            if requires_grad:
                self.prop_cache.append((intervals, None if network is None else cdfs))
        return starts, ends

    @torch.enable_grad()
    def compute_loss(self, trans: Tensor, loss_scaler: float = 1.0) -> Tensor:
        """Compute the proposal loss, and clear the cache that `sampling` filled.

        Args:
            trans: [n_rays,num_samples], the main field's transmittance.
            loss_scaler: the factor on the loss.

        Returns:
            A scalar, which is 0 if the cache is empty.
        """
        loss = torch.zeros((), device=self.device)
        if self.prop_cache:
            *proposals, (intervals, _) = self.prop_cache
            check_shape("trans", trans, *intervals.vals[:, 1:].shape)
            cdfs = _compute_cdfs(trans.detach())
            loss = sum((_pdf_loss(intervals, cdfs, *proposal).mean() for proposal in reversed(proposals)), loss)
            self.prop_cache.clear()
        return loss * loss_scaler

    def update_every_n_steps(self, trans: Tensor, requires_grad: bool = False, loss_scaler: float = 1.0) -> float:
        """Step the optimizer if `requires_grad`, and then the scheduler.

        Args:
            trans: [n_rays,num_samples], the main field's transmittance.
            requires_grad: whether to step the optimizer; the value that was passed to `sampling`.
            loss_scaler: the factor on the loss.

        Returns:
            The loss, or 0 without an optimizer step.

        Raises:
            ValueError: if a step is requested and `optimizer` is None.
            RuntimeError: if a step is requested and the cache is empty.
        """
        if requires_grad:
            return self._update(trans, loss_scaler)
        if self.scheduler is not None:
            self.scheduler.step()
        return 0.0

    def _update(self, trans: Tensor, loss_scaler: float = 1.0) -> float:
        if self.optimizer is None:
            raise ValueError("optimizer is None; pass one to PropNetEstimator, or add compute_loss to your loss")
        if not self.prop_cache:
            raise RuntimeError("prop_cache is empty; call sampling with requires_grad=True first")
        loss = self.compute_loss(trans, loss_scaler)
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        if self.scheduler is not None:
            self.scheduler.step()
        return loss.item()


def get_proposal_requires_grad_fn(target: float = 5.0, num_steps: int = 1000) -> Callable[[int], bool]:
    """Return a predicate of the step for when to train the proposals; the interval reaches `target` at `num_steps`."""
    steps_since_update = 0

    def should_update(step: int) -> bool:
        nonlocal steps_since_update
        is_due = steps_since_update > min(step / num_steps, 1.0) * target
        steps_since_update = 1 if is_due else steps_since_update + 1
        return is_due

    return should_update


def _compute_cdfs(trans: Tensor) -> Tensor:
    """Return the CDF at the interval edges, with the last interval treated as opaque."""
    return 1 - pad(trans, (0, 1))


def _transform_stot(transform_type: str, s_vals: Tensor, t_min: Any, t_max: Any) -> Tensor:
    """Map fractions `s_vals` to distances from `t_min` to `t_max`, linearly in distance or in disparity."""
    if transform_type == "uniform":
        return s_vals * t_max + (1 - s_vals) * t_min
    if transform_type != "lindisp":
        raise ValueError(f"sampling_type must be 'uniform' or 'lindisp', not {transform_type!r}")
    if not isinstance(t_min, Tensor) and t_min <= 0:
        raise ValueError(f"sampling_type 'lindisp' requires a positive near_plane, not {t_min}")
    return 1 / (s_vals * (1 / t_max) + (1 - s_vals) * (1 / t_min))


def _pdf_loss(
    segments_query: RayIntervals, cdfs_query: Tensor, segments_key: RayIntervals, cdfs_key: Tensor, eps: float = 1e-7
) -> Tensor:
    """Return the loss for each dense query interval's weight in excess of that of the overlapping key intervals."""
    left, right = searchsorted(segments_key, segments_query)
    weights, bound = cdfs_query.diff(), cdfs_key.gather(-1, right[..., 1:]) - cdfs_key.gather(-1, left[..., :-1])
    return (weights - bound).relu().square() / (weights + eps)
