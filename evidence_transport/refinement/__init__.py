"""Optimization of a scene state against its images, through the differentiable renderer."""

from .fitting import Interrupted, refine

__all__ = ["Interrupted", "refine"]
