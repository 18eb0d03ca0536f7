"""Export a state as point clouds, meshes and depth files.

Everything except `write_ply`, and `point_cloud` with cameras, needs the `cli` extra.
"""

from .depth import StoredDepth, read_depth, write_depth
from .gltf import write_glb
from .meshing import Surface, write_ply
from .surfaces import extract_complete_mesh, mesh, point_cloud, saved_cameras

__all__ = [
    "StoredDepth",
    "Surface",
    "extract_complete_mesh",
    "mesh",
    "point_cloud",
    "read_depth",
    "saved_cameras",
    "write_depth",
    "write_glb",
    "write_ply",
]
