"""Meshes as binary glTF: upright, centred, and with linear vertex colours."""

from os import PathLike
from typing import Any

import numpy as np

from ..extras import require_cli_extra
from ..files import write_atomically
from ..geometry import Cameras
from .meshing import Surface
from .orbit import compute_upright_frame

# The colours already include the scene's lighting, and glTF's default material is a metal.
UNLIT_EXTENSION = "KHR_materials_unlit"
MATERIAL = {
    "name": "Vertex colours",
    "pbrMetallicRoughness": {"metallicFactor": 0, "roughnessFactor": 1},
    "doubleSided": True,
    "extensions": {UNLIT_EXTENSION: {}},
}


@require_cli_extra()
def write_glb(
    path: str | PathLike[str],
    surface: Surface,
    cameras: Cameras | None = None,
    *,
    origin: np.ndarray | None = None,
    risk: np.ndarray | None = None,
) -> np.ndarray:
    """Write a mesh atomically as binary glTF, in world units, with an unlit material and linear vertex colours.

    glTF stores FP32 positions, so the mesh is centred first, in FP64.

    Args:
        path: the output file.
        surface: a mesh with sRGB colours, such as the result of `mesh`.
        cameras: [1,V]. If given, their mean up direction becomes +y and the first camera's heading becomes -z.
        origin: [3], the world point that becomes the file's origin; by default the centre of the mesh's bounding box.
        risk: [N], stored as the vertex attribute `_RISK`.

    Returns:
        The rigid FP64 transform [4,4] from the file's coordinates to the world's. The file stores it in its scene's
            extras, as `world_from_glb`.

    Raises:
        ValueError: if `surface` is a point cloud.
        OSError: if the file cannot be written.

    Examples:
        >>> world_from_glb = et.export.write_glb("mesh.glb", et.export.mesh(state, cameras), cameras)  # doctest: +SKIP
    """
    import trimesh

    if surface.faces is None:
        raise ValueError("surface must be a mesh, but surface.faces is None; write a point cloud with write_ply")
    world_from_glb = np.eye(4)
    if cameras is not None:
        right, forward, up = compute_upright_frame(cameras).numpy()
        world_from_glb[:3, :3] = np.stack([right, up, -forward], 1)
    if origin is not None:
        world_from_glb[:3, 3] = origin
    elif len(surface.positions):
        world_from_glb[:3, 3] = (surface.positions.min(0) + surface.positions.max(0)) / 2

    rotation = world_from_glb[:3, :3]
    normals = np.where(surface.normals.any(1, keepdims=True), surface.normals @ rotation, (0, 1, 0))  # unit length
    # trimesh writes its own colours in 8 bits, too few for linear values, so they are passed as a custom attribute.
    attributes: dict[str, Any] = {"_COLOR_0": convert_srgb_to_linear(surface.colors)}
    if risk is not None:
        attributes["_RISK"] = np.asarray(risk, np.float32)
    geometry: Any = trimesh.Trimesh(
        (surface.positions - world_from_glb[:3, 3]) @ rotation,
        surface.faces,
        vertex_normals=normals if len(normals) else None,
        vertex_attributes=attributes,
        process=False,
    )
    scene = trimesh.Scene({"mesh": geometry}, metadata={"world_from_glb": world_from_glb.tolist()})
    content = trimesh.exchange.gltf.export_glb(scene, include_normals=True, tree_postprocessor=_assign_vertex_colors)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
    return world_from_glb


def convert_srgb_to_linear(colors: np.ndarray) -> np.ndarray:
    """Convert uint8 sRGB `colors` to linear FP32 values in [0,1]."""
    encoded = np.arange(256) / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return linear.astype(np.float32)[colors]


def _assign_vertex_colors(document: dict[str, Any]) -> None:
    """Rename the attribute `_COLOR_0` to glTF's `COLOR_0`, and assign `MATERIAL`."""
    for mesh in document.get("meshes", ()):
        (primitive,) = mesh["primitives"]
        primitive["attributes"]["COLOR_0"], primitive["material"] = primitive["attributes"].pop("_COLOR_0"), 0
        document |= {"materials": [MATERIAL], "extensionsUsed": [UNLIT_EXTENSION]}
