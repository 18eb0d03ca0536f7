"""Extract the point cloud and mesh of a state, where its views or its support give enough confidence."""

import math
from collections.abc import Callable, Iterable, Iterator
from os import PathLike
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..data import normals_from_depth
from ..data.resizing import resize_masks
from ..extras import require_cli_extra
from ..geometry import Cameras, Grid
from ..geometry.sizing import fit_pixel_budget
from ..geometry.validation import check_mask
from ..ops import sample_grid
from ..ops.validation import check_type
from ..precision import quantize_uint8
from ..scene import Rendering, SceneState, render_rays
from ..scene.rendering import OPACITY_THRESHOLD, get_sampling_options, render_views
from .meshing import Surface, extract_level_set, filter_faces, remove_small_components

MIN_VISIBILITY = 0.5
MAX_RISK = 0.5
MERGE_BATCH_SIZE = 2**19  # points buffered before a merge, or the number of occupied cells if that is larger

RAYS_PER_CELL = 16  # over all views, per cell of a grid cross-section; surfaces cover about three cross-sections
MIN_RAYS = 2**19  # over all views
MIN_PIXELS = 48 * 64  # per view
SUPPORT_OFFSETS = -1.0, 0.0, 1.0  # in cells along a ray from its depth; the surface's support is sampled there
MIN_SUPPORT_FRACTION = 0.5  # the risk is at least 1 - (support at the surface) / this

# The fraction of the rays that terminate outside a mesh. A lower level also encloses surfaces of low density.
TRUSTED_LEVEL_QUANTILE, COMPLETE_LEVEL_QUANTILE = 0.5, 0.25
TRACK_LENGTH = 3  # views per point; COLMAP's viewer hides points with fewer
MESH_TOLERANCE = 1.5  # the maximum distance, in cells along the normal, from a vertex to a view's rendered surface
MIN_COSINE = 0.2  # the lower clamp on the incidence cosine that projects a depth difference onto the normal
MAX_ABS_LOGIT = 1e4  # an infinite logit cannot be interpolated
COLOR_RAY_HALF_LENGTH, COLOR_SAMPLES = 2.0, 12  # a vertex's colour ray extends this many cells to each side of it


# Voxel downsampling of points.


def unproject_depth(camera: Cameras, depth: Tensor) -> Tensor:
    """Return the world points [N,3] of the positive entries of one view's `depth` [h,w]."""
    origins, directions = (part[0, 0] for part in camera.rays())
    return (origins + depth[..., None] * directions)[depth > 0]


def merge_in_cells(state: SceneState, batches: Iterable[Tensor]) -> tuple[Tensor, int]:
    """Average FP64 rows [N,C], whose first three columns are a position, per cell. Also return the input row count.

    Inside the box of a nested state, the cells are those of its grid.
    """
    grid, nested_grid = _get_cpu_grid(state), None if state.nested is None else _get_cpu_grid(state.nested)
    pending: list[tuple[Tensor, Tensor]] = []
    cell_count = pending_count = 0
    for rows in batches:
        positions = rows[None, :, :3]
        keys = compute_cell_keys(grid.to_grid(positions)[0], grid)
        if nested_grid is not None:
            nested_keys = compute_cell_keys(nested_grid.to_grid(positions)[0], nested_grid)
            keys = torch.where(nested_grid.contains(positions)[0], math.prod(grid.shape) + nested_keys, keys)
        pending.append((keys, torch.cat([rows, rows.new_ones(len(rows), 1)], 1)))
        if (pending_count := pending_count + len(rows)) > max(cell_count, MERGE_BATCH_SIZE):
            pending = [_sum_by_key(pending)]
            cell_count, pending_count = len(pending[0][0]), 0
    sums = _sum_by_key(pending)[1]
    return sums[:, :-1] / sums[:, -1:], int(sums[:, -1].sum())


def compute_cell_keys(coordinates: Tensor, grid: Grid) -> Tensor:
    """Return the flat index of the cell nearest to each of the grid `coordinates` [N,3]."""
    sizes = grid.shape[::-1]
    x, y, z = (axis.round().long().clamp(0, size - 1) for axis, size in zip(coordinates.T, sizes, strict=True))
    return (z * sizes[1] + y) * sizes[0] + x


def _sum_by_key(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    keys, rows = (torch.cat(column) for column in zip(*parts, strict=True))
    keys, inverse = keys.unique(return_inverse=True)
    return keys, rows.new_zeros(len(keys), rows.shape[1]).index_add_(0, inverse, rows)


# Low-resolution depth maps of the context views, on the CPU.


class ConfidenceThresholds(NamedTuple):
    """A pixel is confident if its visibility exceeds `min_visibility` and its risk is at most `max_risk`."""

    min_visibility: float = MIN_VISIBILITY
    max_risk: float = MAX_RISK

    def validate(self) -> None:
        for name, value in self._asdict().items():
            if not 0 <= value <= 1:
                raise ValueError(f"{name} must be between 0 and 1, not {value}")

    def compute_confident_normals(
        self, depth: Tensor, visibility: Tensor, risk: Tensor | None, usable: Tensor, camera: Cameras
    ) -> Tensor:
        """Return normals [h,w,3] for maps [h,w]; 0 where a pixel is not confident or is at a depth discontinuity."""
        confident = usable & (visibility > self.min_visibility) & (True if risk is None else risk <= self.max_risk)
        return normals_from_depth((depth * confident)[None, None, None], camera)[0, 0].movedim(0, -1)


class RenderedDepthMaps(NamedTuple):
    """The maps [V,h,w] of a state's context views."""

    cameras: Cameras  # FP64
    depth: Tensor
    visibility: Tensor
    risk: Tensor  # 0 for a state without support
    usable: Tensor

    def iterate_confident_views(self, thresholds: ConfidenceThresholds) -> Iterator[tuple[Cameras, Tensor, Tensor]]:
        """Yield each view's camera, its depth [h,w], which is 0 where not confident, and its normals [h,w,3]."""
        for view, (depth, visibility, risk, usable) in enumerate(zip(*self[1:], strict=True)):
            normals = thresholds.compute_confident_normals(depth, visibility, risk, usable, self.cameras[:, view])
            yield self.cameras[:, view], depth * normals.any(-1), normals

    def iterate_opaque_views(self) -> Iterator[tuple[Cameras, Tensor]]:
        """Yield each view's camera and its depth [h,w], which is 0 where masked or not opaque, whatever the risk."""
        for view, (depth, visibility, _, usable) in enumerate(zip(*self[1:], strict=True)):
            yield self.cameras[:, view], depth * (usable & (visibility > OPACITY_THRESHOLD))


def compute_surface_risk(state: SceneState, rendering: Rendering, camera: Cameras) -> Tensor:
    """Return one view's risk [h,w] on the CPU, increased where the support at the rendered depth is low.

    Rendered risk includes the support of occluded surfaces, so it is too low where the box cuts through an object.
    A state without support has a risk of 0.
    """
    depth = rendering.depth[0, 0, 0]
    if rendering.risk is None:
        return torch.zeros_like(depth)
    device = state.support.device
    origins, directions = (rays[0, 0].flatten(0, 1) for rays in camera.to(device).rays())
    support = _sample_surface_support(state, origins + directions * depth.to(device).reshape(-1, 1), directions)
    return rendering.risk[0, 0, 0].maximum(1 - support.view(depth.shape).cpu().to(depth.dtype) / MIN_SUPPORT_FRACTION)


def _sample_surface_support(state: SceneState, points: Tensor, directions: Tensor) -> Tensor:
    """Return the largest support [N] at `SUPPORT_OFFSETS` from `points` [N,3] along the unit `directions`."""
    offsets = directions.new_tensor(SUPPORT_OFFSETS) * state.grid.cell.max()
    samples = (points + directions * offsets[:, None, None]).reshape(1, -1, 3)
    support = sample_grid(state.support.detach(), samples, state.grid).view(len(offsets), -1).amax(0)
    if (nested := state.nested) is None:
        return support
    is_nested = nested.grid.contains(points[None])[0]
    return torch.where(is_nested, _sample_surface_support(nested, points, directions), support)


def render_depth_maps(
    state: SceneState,
    cameras: Cameras,
    masks: Tensor | None = None,
    samples: int | None = None,
    progress: Callable[[int, int], None] = lambda completed, total: None,
) -> RenderedDepthMaps:
    """Render every view at a size that gives several rays per surface cell. `progress` receives (completed, total)."""
    section_cells = sum(math.prod(part.grid.shape) ** (2 / 3) for part in (state, state.nested) if part is not None)
    ray_count = max(RAYS_PER_CELL * section_cells, MIN_RAYS)
    size = fit_pixel_budget(cameras.image_size, max(ray_count / cameras.views, MIN_PIXELS))
    cameras, sampling = cameras.to("cpu", torch.float64).resized(size), get_sampling_options(state, samples)
    if "step" in sampling:
        sampling["step"] = max(sampling["step"], float(state.grid.delta))
    maps = torch.zeros(3, cameras.views, *size, device="cpu")
    render_cameras = cameras.to(state.grid.bounds.dtype)
    for view, rendering in enumerate(render_views(state, render_cameras, sampling, ("depth", "visibility", "risk"))):
        maps[0, view], maps[1, view] = rendering.depth[0, 0, 0], rendering.visibility[0, 0, 0]
        maps[2, view] = compute_surface_risk(state, rendering, render_cameras[:, view])
        progress(view + 1, cameras.views)
    usable = torch.ones_like(maps[0], dtype=torch.bool) if masks is None else resize_masks(masks, size)[0].cpu()
    return RenderedDepthMaps(cameras, maps[0], maps[1], maps[2], usable)


# Point cloud and mesh extraction.


def point_cloud(
    state: SceneState,
    cameras: Cameras | None = None,
    *,
    masks: Tensor | None = None,
    min_visibility: float = MIN_VISIBILITY,
    max_risk: float = MAX_RISK,
) -> Surface:
    """Extract one coloured point for each cell in which confident rays terminate.

    Args:
        state: a state with batch size 1.
        cameras: [1,V], the views that it was built from. If None, the points are those of `mesh`, merged per cell.
        masks: bool [1,V,h,w]; true is usable.
        min_visibility: a ray is confident only if its visibility exceeds this, from 0 to 1.
        max_risk: a ray is confident only if its risk is at most this, from 0 to 1.

    Returns:
        Positions in world units, normals that point into free space, and colours. `faces` is None.

    Raises:
        ValueError: if the batch size is not 1, a threshold is out of range, or `masks` is given without `cameras`.

    Examples:
        >>> logits = torch.linspace(30, -30, 6).expand(1, 1, 6, 6, 6)
        >>> state = et.SceneState(et.Grid([[[0, 0, 0], [1, 1, 1]]], (6, 6, 6)), logits, torch.ones(1, 3, 1, 1, 1))
        >>> et.export.point_cloud(state).positions.shape
        (36, 3)
    """
    thresholds = ConfidenceThresholds(min_visibility, max_risk)
    if (depth_maps := _render_checked_views(state, cameras, masks, thresholds)) is not None:
        return extract_points(state, depth_maps, thresholds)[0]
    return merge_mesh_vertices(state, extract_mesh(state, None, thresholds))


def mesh(
    state: SceneState,
    cameras: Cameras | None = None,
    *,
    masks: Tensor | None = None,
    min_visibility: float = MIN_VISIBILITY,
    max_risk: float = MAX_RISK,
) -> Surface:
    """Extract the density level set at which confident rays terminate, without small disconnected components.

    Args:
        state: a state with batch size 1.
        cameras: [1,V], the views that it was built from; only faces visible in them remain. If None, the level is
            that at which a cell has an opacity of 0.5, and the support, if the state has one, selects the faces.
        masks: bool [1,V,h,w]; true is usable.
        min_visibility: a ray is confident only if its visibility exceeds this, from 0 to 1.
        max_risk: a ray is confident only if its risk is at most this, from 0 to 1.

    Returns:
        Vertex positions in world units, normals that point into free space, colours and faces.

    Raises:
        ValueError: if the batch size is not 1, a threshold is out of range, or `masks` is given without `cameras`.

    Examples:
        >>> logits = torch.linspace(30, -30, 6).expand(1, 1, 6, 6, 6)
        >>> state = et.SceneState(et.Grid([[[0, 0, 0], [1, 1, 1]]], (6, 6, 6)), logits, torch.ones(1, 3, 1, 1, 1))
        >>> et.export.mesh(state).faces.shape
        (50, 3)
    """
    thresholds = ConfidenceThresholds(min_visibility, max_risk)
    return extract_mesh(state, _render_checked_views(state, cameras, masks, thresholds), thresholds)


def extract_complete_mesh(
    state: SceneState, cameras: Cameras | None = None, *, masks: Tensor | None = None
) -> tuple[Surface, np.ndarray]:
    """Extract a whole level set of the density, including its uncertain and hidden parts, and each vertex's risk.

    Args:
        state: a state with batch size 1.
        cameras: [1,V], the views that it was built from. Three quarters of their opaque rays terminate inside the
            mesh. If None, the level is that at which a cell has an opacity of 0.5.
        masks: bool [1,V,h,w]; true is usable.

    Returns:
        surface: as from `mesh`.
        risk: FP32 [N], the lowest risk of a pixel that shows the vertex, or 1 if none does. Without `cameras`, it is
            1 minus the support at the vertex, or 0 for a state without support.

    Raises:
        ValueError: if the batch size is not 1, or `masks` is given without `cameras`.

    Examples:
        >>> logits = torch.linspace(30, -30, 6).expand(1, 1, 6, 6, 6)
        >>> grid, support = et.Grid([[[0, 0, 0], [1, 1, 1]]], (6, 6, 6)), torch.full((1, 1, 6, 6, 6), 0.25)
        >>> surface, risk = et.export.extract_complete_mesh(et.SceneState(grid, logits, logits.sigmoid(), support))
        >>> len(surface.faces), round(float(risk.mean()), 2)
        (50, 0.75)
    """
    return build_complete_mesh(state, _render_checked_views(state, cameras, masks, ConfidenceThresholds()))


@require_cli_extra()
def saved_cameras(path: str | PathLike[str]) -> Cameras | None:
    """Load the cameras stored in a state file.

    Args:
        path: a file that `SceneState.save` or a command wrote.

    Returns:
        The cameras, or None if the state was saved without them.

    Raises:
        FileNotFoundError: if the file does not exist.
        ValueError: if it is not a valid state file.

    Examples:
        >>> cameras = et.export.saved_cameras("result/state.safetensors")  # doctest: +SKIP
    """
    from ..scene.storage import load_cameras

    return load_cameras(path)


def extract_points(
    state: SceneState, depth_maps: RenderedDepthMaps, thresholds: ConfidenceThresholds
) -> tuple[Surface, int]:
    """Return the `point_cloud` of `depth_maps`, and the number of pixels that were merged into it."""

    def iterate_point_batches() -> Iterator[Tensor]:
        for camera, depth, normals in depth_maps.iterate_confident_views(thresholds):
            points = unproject_depth(camera, depth)
            yield torch.cat([points, normals[depth > 0], normalize(points - camera.centers[0], dim=1)], 1)

    merged, pixel_count = merge_in_cells(state, iterate_point_batches())
    return _make_colored_surface(state, *merged.split(3, 1)), pixel_count


def merge_mesh_vertices(state: SceneState, surface: Surface) -> Surface:
    """Return a point cloud with the mean of the vertices of `surface` in each cell."""
    rows = torch.from_numpy(np.hstack([surface.positions, surface.normals, -surface.normals]))
    return _make_colored_surface(state, *merge_in_cells(state, [rows])[0].split(3, 1))


@require_cli_extra()
def extract_mesh(state: SceneState, depth_maps: RenderedDepthMaps | None, thresholds: ConfidenceThresholds) -> Surface:
    """Implement `mesh`. Filtering by `depth_maps` removes back faces and surfaces that no view observed."""
    views = None if depth_maps is None else [view[:2] for view in depth_maps.iterate_confident_views(thresholds)]
    positions, normals, faces = _extract_density_level_set(state, views, TRUSTED_LEVEL_QUANTILE)
    view_directions, cell_edges = torch.zeros_like(positions), _get_cell_edges(state, positions)
    if views is not None:
        for camera, depth in views:
            indices, _, directions = find_visible_points(positions, normals, camera, depth, cell_edges)
            view_directions.index_add_(0, indices, directions)
        is_selected = view_directions.any(1)
    else:
        is_selected = _sample_support(state, positions) >= 1 - thresholds.max_risk
    faces = filter_faces(faces, is_selected.numpy())
    return _make_colored_mesh(state, positions, normals, view_directions, faces)[0]


@require_cli_extra()
def build_complete_mesh(state: SceneState, depth_maps: RenderedDepthMaps | None) -> tuple[Surface, np.ndarray]:
    """Implement `extract_complete_mesh`."""
    views = None if depth_maps is None else list(depth_maps.iterate_opaque_views())
    positions, normals, faces = _extract_density_level_set(state, views, COMPLETE_LEVEL_QUANTILE)
    view_directions, cell_edges = torch.zeros_like(positions), _get_cell_edges(state, positions)
    if views is not None and depth_maps is not None:
        risk = torch.ones(len(positions), device="cpu")
        for (camera, depth), risk_map in zip(views, depth_maps.risk, strict=True):
            indices, pixels, directions = find_visible_points(positions, normals, camera, depth, cell_edges)
            view_directions.index_add_(0, indices, directions)
            risk[indices] = risk[indices].minimum(risk_map.flatten()[pixels])
    else:
        risk = 1 - _sample_support(state, positions)
    faces = remove_small_components(faces, len(positions), min_fraction=0)
    surface, vertex_indices = _make_colored_mesh(state, positions, normals, view_directions, faces)
    return surface, risk[vertex_indices].float().clamp(0, 1).numpy()


def find_point_tracks(cloud: Surface, depth_maps: Iterable[RenderedDepthMaps], state: SceneState) -> np.ndarray:
    """Return [N,`TRACK_LENGTH`], a random subset of the views that show each point of `cloud`; -1 is padding."""
    positions, normals = torch.from_numpy(cloud.positions), torch.from_numpy(cloud.normals)
    tracks, generator = np.full((len(positions), TRACK_LENGTH), -1), np.random.default_rng(0)
    view_counts, cell_edges = np.zeros(len(positions), np.int64), _get_cell_edges(state, positions)
    for view, (camera, depth) in enumerate(view for maps in depth_maps for view in maps.iterate_opaque_views()):
        indices = find_visible_points(positions, normals, camera, depth, cell_edges)[0].numpy()
        counts = view_counts[indices]
        slots = np.where(counts < TRACK_LENGTH, counts, generator.integers(counts + 1))  # reservoir sampling
        tracks[indices[slots < TRACK_LENGTH], slots[slots < TRACK_LENGTH]] = view
        view_counts[indices] += 1
    return tracks


def find_visible_points(
    positions: Tensor, normals: Tensor, camera: Cameras, depth: Tensor, cell_edges: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Find the points [N,3] that face `camera` and agree with its `depth` [h,w], in which 0 is unknown.

    The tolerance is `MESH_TOLERANCE` times each point's entry of `cell_edges` [N].

    Returns:
        Their indices [M], their flat pixel indices [M], and the unit directions [M,3] from the camera to them.
    """
    coordinates, _, inside = (part[0, 0] for part in camera.project(positions[None]))
    indices = inside.nonzero()[:, 0]
    u, v = coordinates[indices].round().long().unbind(-1)
    pixels, offset = v * depth.shape[1] + u, positions[indices] - camera.centers[0, 0]
    rendered_depth, distance = depth.flatten()[pixels], offset.norm(dim=-1)
    cosine = -(offset * normals[indices]).sum(-1) / distance
    half_pixel = distance / camera.intrinsics[0, 0, 0, 0] / 2  # pixels may be wider than cells
    max_distance = half_pixel.clamp(min=MESH_TOLERANCE * cell_edges[indices])
    is_consistent = (rendered_depth - distance).abs() * cosine.clamp(min=MIN_COSINE) < max_distance
    visible = ((rendered_depth > 0) & (cosine > -MIN_COSINE) & is_consistent).nonzero()[:, 0]
    return indices[visible], pixels[visible], offset[visible] / distance[visible, None]


def convert_to_rgb(colors: Tensor, axis: int) -> Tensor:
    """Return three channels along `axis`: the first three, repeating the last if there are fewer."""
    return colors.index_select(axis, torch.arange(3, device=colors.device).clamp(max=colors.shape[axis] - 1))


def _render_checked_views(
    state: SceneState, cameras: Cameras | None, masks: Tensor | None, thresholds: ConfidenceThresholds
) -> RenderedDepthMaps | None:
    """Validate the arguments, and return the depth maps of `cameras`, or None if `cameras` is None."""
    check_type("state", state, SceneState)
    if state.grid.batch != 1:
        raise ValueError(f"state must have batch size 1, not {state.grid.batch}")
    thresholds.validate()
    if cameras is None:
        if masks is not None:
            raise ValueError("masks requires cameras, but cameras is None")
        return None
    check_type("cameras", cameras, Cameras)
    check_mask("masks", masks, 1, cameras.views, *cameras.image_size)
    with torch.no_grad():
        return render_depth_maps(state, cameras, masks)


def _get_cpu_grid(state: SceneState) -> Grid:
    return state.grid.to("cpu", torch.float64)


def _is_in_box(state: SceneState, points: Tensor) -> Tensor:
    return _get_cpu_grid(state).contains(points[None])[0]


def _get_cell_edges(state: SceneState, points: Tensor) -> Tensor:
    """Return the longest cell edge [N] of the grid that is rendered at each of `points` [N,3]."""
    cell_edges = torch.full_like(points[:, 0], float(state.grid.cell.max()))
    if state.nested is not None:
        cell_edges[_is_in_box(state.nested, points)] = float(state.nested.grid.cell.max())
    return cell_edges


def _sample_volume(volume: Tensor, points: Tensor, grid: Grid) -> Tensor:
    return sample_grid(volume, points[None], grid, backend="reference")[0]


def _sample_support(state: SceneState, points: Tensor) -> Tensor:
    """Return the support at `points` [N,3], or ones if `state` has none."""
    if state.support is None:
        return torch.ones_like(points[:, 0])
    support = _sample_volume(state.support.detach().cpu().float(), points, _get_cpu_grid(state))[:, 0]
    if state.nested is None:
        return support
    return torch.where(_is_in_box(state.nested, points), _sample_support(state.nested, points), support)


def _extract_density_level_set(
    state: SceneState, views: list[tuple[Cameras, Tensor]] | None, quantile: float
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Return the FP64 world positions, the unit normals and the faces of a level set of the density.

    The level is the `quantile` of the logits at the depth maps of `views` or, if None, gives a cell an opacity of 0.5.
    A nested state has a level of its own, and its faces replace those inside its box.
    """
    points = None if views is None else [unproject_depth(*view) for view in views]
    if (nested := state.nested) is None:
        return _extract_grid_level_set(state, points, quantile)
    outer_points = points and [part[~_is_in_box(nested, part)] for part in points]
    nested_points = points and [part[_is_in_box(nested, part)] for part in points]
    positions, normals, faces = _extract_grid_level_set(state, outer_points, quantile)
    faces = faces[~_is_in_box(nested, positions).numpy()[faces].all(1)]
    nested_positions, nested_normals, nested_faces = _extract_grid_level_set(nested, nested_points, quantile)
    faces = np.concatenate([faces, nested_faces + len(positions)])
    return torch.cat([positions, nested_positions]), torch.cat([normals, nested_normals]), faces


def _extract_grid_level_set(
    state: SceneState, points: list[Tensor] | None, quantile: float
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Like `_extract_density_level_set`, for the grid of `state` alone, and each view's surface `points` [N,3]."""
    grid = _get_cpu_grid(state)
    logits = state.density_logits.detach().cpu().float().clamp(-MAX_ABS_LOGIT, MAX_ABS_LOGIT)
    if points is None:
        cell_scale = torch.tensor(float(state.density_scale) * float(grid.cell.max()))
        level = float(torch.expm1(math.log(2) / cell_scale).log())
    else:
        values = torch.cat([_sample_volume(logits, part, grid) for part in points]).flatten()
        level = float(values.kthvalue(math.ceil(quantile * len(values))).values) if len(values) else math.nan
    vertices, grid_normals, faces = extract_level_set(logits[0, 0].numpy(), level)
    normals = normalize(torch.from_numpy(grid_normals) / grid.cell, dim=-1)
    return grid.to_world(torch.from_numpy(vertices)[None])[0], normals, faces


def _make_colored_mesh(
    state: SceneState, positions: Tensor, normals: Tensor, view_directions: Tensor, faces: np.ndarray
) -> tuple[Surface, Tensor]:
    """Build the mesh of the vertices that `faces` uses, and also return their indices.

    A vertex whose view direction is zero is coloured as seen along its normal.
    """
    is_used = np.zeros(len(positions), bool)
    is_used[faces] = True
    indices = torch.from_numpy(is_used.nonzero()[0])
    positions, normals, view_directions = positions[indices], normals[indices], view_directions[indices]
    view_directions = torch.where(view_directions.any(1, keepdim=True), view_directions, -normals)
    surface = _make_colored_surface(state, positions, normals, view_directions)
    return surface._replace(faces=(is_used.cumsum() - 1)[faces]), indices


@torch.no_grad()
def _make_colored_surface(state: SceneState, positions: Tensor, normals: Tensor, view_directions: Tensor) -> Surface:
    """Build a `Surface` whose colours are rendered with a short ray through each point along `view_directions`."""
    device, cell_edges = state.density_logits.device, _get_cell_edges(state, positions)
    view_directions, half_lengths = normalize(view_directions, dim=-1), COLOR_RAY_HALF_LENGTH * cell_edges
    rays = ((positions - half_lengths[:, None] * view_directions).to(device), view_directions.to(device))
    far = 2 * half_lengths.to(device)
    options = {"far": far, "samples": COLOR_SAMPLES, "background": 0.0, "outputs": ("rgb", "visibility")}
    rendering = render_rays(state, *rays, **options)  # type: ignore[arg-type]
    colors = convert_to_rgb(rendering.rgb / rendering.visibility.clamp(min=1e-12), 1).cpu()
    return Surface(positions.numpy(), normalize(normals, dim=-1).numpy(), quantize_uint8(colors).numpy())
