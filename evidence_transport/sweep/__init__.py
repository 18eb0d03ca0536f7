"""Surface reconstruction from calibrated images by plane sweep, without training.

`fusion.reconstruct_surfaces` runs the whole pipeline. It estimates a depth map for each view (`depth`), rejects
captures that yield no surface (`validation`), fits a grid around the surfaces and fuses the maps on it (`fusion`).
"""

from .depth import DepthMaps, estimate_depth_maps
from .fusion import SweepEvidence, sweep_evidence

__all__ = ["DepthMaps", "SweepEvidence", "estimate_depth_maps", "sweep_evidence"]
