"""Distances along rays: dense, [...,S], or packed in one axis with `packed_info` or `ray_indices`."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Distances:
    vals: Tensor
    packed_info: Tensor | None = None
    ray_indices: Tensor | None = None

    @property
    def device(self) -> torch.device:
        return self.vals.device


@dataclass
class RaySamples(_Distances):
    """Points along rays. `is_valid` marks those that are not padding."""

    is_valid: Tensor | None = None


@dataclass
class RayIntervals(_Distances):
    """Interval edges along rays. If packed, `is_left` marks the interval starts and `is_right` the ends."""

    is_left: Tensor | None = None
    is_right: Tensor | None = None
