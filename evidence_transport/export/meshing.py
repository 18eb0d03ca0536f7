"""Triangle meshes: level-set extraction, cleaning, decimation and PLY output."""

from os import PathLike
from typing import NamedTuple

import numpy as np

from ..files import write_atomically

MIN_FACES = 100  # per connected component, unless it exceeds `LARGE_COMPONENT_FRACTION` of the mesh
SMALL_COMPONENT_FRACTION, LARGE_COMPONENT_FRACTION = 0.002, 0.1  # fractions of all faces
MAX_HOLE_VERTICES = 30  # a hole with at most this many vertices is closed

# Positions are FP64, to keep their precision far from the origin. trimesh writes only FP32 positions, and plyfile is
# under the GPL, so `write_ply` uses neither.
PLY_DTYPES = {"double": "<f8", "float": "<f4", "uchar": "u1"}
PLY_PROPERTIES = (("double", "x y z"), ("float", "nx ny nz"), ("uchar", "red green blue"), ("float", "risk"))
PLY_FACE_DTYPE = np.dtype([("count", "u1"), ("corners", "<i4", 3)])


class Surface(NamedTuple):
    """A point cloud or, if `faces` is not None, a triangle mesh."""

    positions: np.ndarray  # [N,3], FP64
    normals: np.ndarray  # [N,3]
    colors: np.ndarray  # [N,3], uint8
    faces: np.ndarray | None = None  # [F,3], anticlockwise from outside


def write_ply(path: str | PathLike[str], surface: Surface, *, risk: np.ndarray | None = None) -> None:
    """Write a point cloud or mesh atomically as binary PLY, with FP64 positions, FP32 normals and uint8 colours.

    Args:
        path: the output file.
        surface: the result of `point_cloud` or `mesh`.
        risk: [N], stored as the FP32 vertex property `risk`.

    Raises:
        OSError: if the file cannot be written.

    Examples:
        >>> et.export.write_ply("mesh.ply", et.export.mesh(state))  # doctest: +SKIP
    """
    columns = [*surface[:3], *([] if risk is None else [np.asarray(risk)[:, None]])]
    properties = PLY_PROPERTIES[: len(columns)]
    vertex_dtype = [(names, PLY_DTYPES[ply_type], (len(names.split()),)) for ply_type, names in properties]
    vertices = np.empty(len(surface.positions), vertex_dtype)
    for (_, names), values in zip(properties, columns, strict=True):
        vertices[names] = values
    header = ["ply", "format binary_little_endian 1.0", f"element vertex {len(vertices)}"]
    header += [f"property {ply_type} {name}" for ply_type, names in properties for name in names.split()]
    faces = np.empty(0 if surface.faces is None else len(surface.faces), PLY_FACE_DTYPE)
    if surface.faces is not None:
        faces["count"], faces["corners"] = 3, surface.faces
        header += [f"element face {len(faces)}", "property list uchar int vertex_indices"]
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(["\n".join([*header, "end_header\n"]).encode(), vertices.tobytes(), faces.tobytes()])


def extract_level_set(volume: np.ndarray, level: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return vertices in grid coordinates (x, y, z), their normals towards lower values, and the faces."""
    from skimage.measure import marching_cubes

    if min(volume.shape) < 2 or not volume.min() < level < volume.max():  # the level may be NaN
        return np.empty((0, 3)), np.empty((0, 3)), np.empty((0, 3), np.int32)
    vertices, faces, normals, _ = marching_cubes(volume, level, allow_degenerate=False)
    return vertices[:, ::-1].astype(np.float64), normals[:, ::-1].astype(np.float64), faces


def filter_faces(faces: np.ndarray, selected: np.ndarray) -> np.ndarray:
    """Return the faces of the `selected` vertices, with small holes closed and small components removed."""
    if len(faces) == 0:
        return faces
    hole = label_components(faces, ~selected)
    faces = faces[(selected | (np.bincount(hole)[hole] <= MAX_HOLE_VERTICES))[faces].all(1)]
    return remove_small_components(faces, len(selected), SMALL_COMPONENT_FRACTION)


def remove_small_components(faces: np.ndarray, vertex_count: int, min_fraction: float) -> np.ndarray:
    """Return the faces of the connected components that have at least `MIN_FACES` and `min_fraction` of all faces."""
    if len(faces) == 0:
        return faces
    component = label_components(faces, np.ones(vertex_count, bool))[faces[:, 0]]
    min_faces = min(max(MIN_FACES, min_fraction * len(faces)), LARGE_COMPONENT_FRACTION * len(faces))
    return faces[np.bincount(component)[component] >= min_faces]


def label_components(faces: np.ndarray, vertex_mask: np.ndarray) -> np.ndarray:
    """Return each vertex's connected-component label, over the edges with both endpoints in `vertex_mask`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    endpoints = np.stack([faces.ravel(), np.roll(faces, 1, 1).ravel()])
    endpoints = endpoints[:, vertex_mask[endpoints].all(0)]
    edges = coo_array((np.ones(endpoints.shape[1], bool), tuple(endpoints)), (len(vertex_mask), len(vertex_mask)))
    return connected_components(edges, directed=False)[1]


def decimate_mesh(mesh: Surface, max_faces: int) -> Surface:
    """Cluster the vertices in cubes of increasing size until the mesh has at most `max_faces` faces."""
    assert mesh.faces is not None
    result, face_count = mesh, len(mesh.faces)
    if face_count <= max_faces:
        return mesh
    offsets = mesh.positions - mesh.positions.min(0)
    cube_size = float(np.linalg.norm(offsets[mesh.faces[:, 0]] - offsets[mesh.faces[:, 1]], axis=1).mean())
    while face_count > max_faces:
        cube_size *= max(np.sqrt(face_count / max_faces), 1.05)
        cubes = (offsets // cube_size).astype(np.int64)
        _, cluster, sizes = np.unique(np.ravel_multi_index(cubes.T, cubes.max(0) + 1), False, True, True)
        faces = cluster[mesh.faces]
        faces = faces[(faces != np.roll(faces, 1, 1)).all(1)]
        faces = faces[np.unique(np.sort(faces, 1), True, axis=0)[1]]
        means = [np.stack([np.bincount(cluster, axis) / sizes for axis in values.T], 1) for values in mesh[:3]]
        result, face_count = Surface(means[0], means[1], means[2].round().astype(np.uint8), faces), len(faces)
    return result
