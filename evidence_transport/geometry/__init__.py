"""Cameras and the voxel grid."""

from .cameras import Cameras, Projection
from .grid import Grid
from .hash_grid import HashGridLevels

__all__ = ["Cameras", "Grid", "HashGridLevels", "Projection"]
