"""The occupancy grid of Instant NGP."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .... import ops
from ....geometry.validation import as_geometry_tensor, check_float, check_positive_sizes, check_shape, is_integer
from ....ops.validation import broadcast_argument, check_count
from ..grid import _check_scene, _enlarge_aabb
from ..volrend import render_visibility_from_alpha, render_visibility_from_density
from .base import AbstractEstimator

Field = Callable[[Tensor, Tensor, Tensor], Tensor]
INVISIBLE_OCCUPANCY = -1.0  # the occupancy of a cell that is excluded from updates


class OccGridEstimator(AbstractEstimator):
    """Nested occupancy grids for skipping empty space. The state dict is compatible with nerfacc's.

    Args:
        roi_aabb: the innermost box, (x0, y0, z0, x1, y1, z1), in world units.
        resolution: the cell count along each axis of a level; an integer or (X, Y, Z).
        levels: the number of grids. Each is twice as wide as the previous one.

    Raises:
        ValueError: if `roi_aabb` has no finite volume, a count is not positive, or `contraction_type` is passed.
    """

    DIM = 3
    resolution: Tensor
    aabbs: Tensor
    occs: Tensor
    binaries: Tensor

    def __init__(
        self, roi_aabb: Sequence[float] | Tensor, resolution: Any = 128, levels: int = 1, **kwargs: Any
    ) -> None:
        super().__init__()
        if "contraction_type" in kwargs:
            raise ValueError("contraction_type was removed in nerfacc 0.4.0; use levels for an unbounded scene")
        sizes = resolution.tolist() if hasattr(resolution, "tolist") else resolution
        shape = check_positive_sizes("resolution", [sizes] * 3 if is_integer(sizes) else sizes, "XYZ")
        box = (
            as_geometry_tensor(roi_aabb)
            if isinstance(roi_aabb, Tensor)
            else torch.tensor(roi_aabb, dtype=torch.float32)
        )
        check_shape("roi_aabb", box, 6)
        if not (box.isfinite().all() and (box[:3] < box[3:]).all()):
            raise ValueError(f"roi_aabb must be a finite (x0, y0, z0, x1, y1, z1) with a volume, not {box.tolist()}")
        self.levels, self.cells_per_lvl = check_count("levels", levels, 1), torch.Size(shape).numel()
        self.register_buffer("resolution", torch.tensor(shape, dtype=torch.int32))
        self.register_buffer("aabbs", torch.stack([_enlarge_aabb(box, 2**level) for level in range(levels)]))
        self.register_buffer("occs", torch.zeros(levels * self.cells_per_lvl))
        self.register_buffer("binaries", torch.zeros(levels, *shape, dtype=torch.bool))

    @property
    def grid_indices(self) -> Tensor:
        return torch.arange(self.cells_per_lvl, device=self.occs.device)

    @property
    def grid_coords(self) -> Tensor:
        return self._get_cell_coordinates(self.grid_indices)

    @torch.no_grad()
    def sampling(
        self,
        rays_o: Tensor,
        rays_d: Tensor,
        sigma_fn: Field | None = None,
        alpha_fn: Field | None = None,
        near_plane: float = 0.0,
        far_plane: float = 1e10,
        t_min: Tensor | None = None,
        t_max: Tensor | None = None,
        render_step_size: float = 1e-3,
        early_stop_eps: float = 1e-4,
        alpha_thre: float = 0.0,
        stratified: bool = False,
        cone_angle: float = 0.0,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Sample intervals in occupied cells.

        With `sigma_fn` or `alpha_fn`, the samples below `early_stop_eps` or `alpha_thre` are dropped.

        Args:
            rays_o: [R,3], the ray origins.
            rays_d: [R,3], the ray directions.
            sigma_fn: maps (t_starts, t_ends, ray_indices) to densities [S].
            alpha_fn: returns alphas instead of densities; used if `sigma_fn` is None.
            near_plane: the minimum distance of all rays.
            far_plane: the maximum distance of all rays.
            t_min: [R], each ray's minimum distance.
            t_max: [R], each ray's maximum distance.
            render_step_size: the interval length.
            early_stop_eps: the minimum transmittance.
            alpha_thre: the minimum alpha; the mean occupancy replaces it if that is lower.
            stratified: whether to jitter each ray's start by up to `render_step_size`.
            cone_angle: the growth of the step size per unit of distance.

        Returns:
            The ray indices, starts and ends of the intervals, each [S].

        Raises:
            ValueError: if a shape is invalid.
        """
        _check_scene(rays_o, rays_d, self.binaries, self.aabbs)
        near = _clamp_ray_limits("t_min", t_min, rays_o, min=near_plane)
        far = _clamp_ray_limits("t_max", t_max, rays_o, max=far_plane)
        if stratified:
            near = near + torch.rand(len(rays_o), device=rays_o.device) * render_step_size
        step = max(render_step_size, 0.0)
        indices, starts, ends, _, packed_info, _ = ops.traverse_grids(
            rays_o, rays_d, self.binaries, self.aabbs, step=step, cone_angle=cone_angle, near=near, far=far
        )
        field = alpha_fn if sigma_fn is None else sigma_fn
        if field is None or not len(indices) or max(alpha_thre, early_stop_eps) <= 0:
            return indices, starts, ends

        density = field(starts, ends, indices)
        check_float("alphas" if sigma_fn is None else "sigmas", density, len(indices))
        thresholds = early_stop_eps, min(alpha_thre, self.occs.mean().item()) if alpha_thre > 0 else 0.0
        if sigma_fn is None:
            visible = render_visibility_from_alpha(density, packed_info, None, None, *thresholds)
        else:
            visible = render_visibility_from_density(starts, ends, density, packed_info, None, None, *thresholds)
        visible_indices = visible.nonzero()[:, 0]
        return (
            indices.index_select(0, visible_indices),
            starts.index_select(0, visible_indices),
            ends.index_select(0, visible_indices),
        )

    def update_every_n_steps(
        self,
        step: int,
        occ_eval_fn: Callable[[Tensor], Tensor],
        occ_thre: float = 1e-2,
        ema_decay: float = 0.95,
        warmup_steps: int = 256,
        n: int = 16,
    ) -> None:
        """Every `n` steps, set the occupancy of selected cells to max(`ema_decay` * occupancy, `occ_eval_fn`).

        `occ_eval_fn` is evaluated at a random point in each cell. All cells are selected during `warmup_steps`, and
        afterwards a random quarter plus up to as many occupied cells. A cell is occupied if its occupancy exceeds the
        lower of `occ_thre` and the mean.

        Args:
            step: the training step.
            occ_eval_fn: maps points [N,3] to their occupancies.
            occ_thre: the occupancy threshold.
            ema_decay: the decay factor per update.
            warmup_steps: the number of initial steps in which all cells are selected.
            n: the update interval, in steps.

        Raises:
            RuntimeError: in eval mode.
        """
        if not self.training:
            raise RuntimeError("update_every_n_steps requires training mode; in eval mode, call _update")
        if step % n == 0:
            self._update(step, occ_eval_fn, occ_thre, ema_decay, warmup_steps)

    @torch.no_grad()
    def mark_invisible_cells(
        self, K: Tensor, c2w: Tensor, width: int, height: int, near_plane: float = 0.0, chunk: int = 32**3
    ) -> None:
        """Before training, exclude the cells that no camera sees, or that one sees nearer than `near_plane`.

        Args:
            K: intrinsics, [V,3,3] or [1,3,3].
            c2w: camera-to-world poses with OpenCV's axes, [V,4,4] or [V,3,4].
            width: the image width in pixels.
            height: the image height in pixels.
            near_plane: the minimum depth, in world units.
            chunk: the number of cells that are projected at once.
        """
        check_float("c2w", c2w, "V", 3 if c2w.shape[-2:] == (3, 4) else 4, 4)
        check_float("K", K, 1 if K.shape[:1] == (1,) else len(c2w), 3, 3)
        to_camera, size = c2w[:, :3, :3].mT, K.new_tensor([[width], [height]])
        for level, cells in enumerate(self._get_all_cells()):
            for cell_chunk in cells.split(chunk):
                points = self._transform_to_world(
                    level, self._get_cell_coordinates(cell_chunk) / (self.resolution - 1).clamp(min=1)
                )
                homogeneous_pixels, z = (K @ (to_camera @ (points.T - c2w[:, :3, 3:]))).split(2, 1)
                is_in_frustum = ((z >= 0) & (homogeneous_pixels / z >= 0) & (homogeneous_pixels / z < size)).all(1)
                is_visible = is_in_frustum.any(0) & ~(is_in_frustum & (z[:, 0] < near_plane)).any(0)
                self._get_level_occupancy()[level, cell_chunk] = torch.where(is_visible, 0.0, INVISIBLE_OCCUPANCY)

    @torch.no_grad()
    def _update(
        self,
        step: int,
        occ_eval_fn: Callable[[Tensor], Tensor],
        occ_thre: float = 0.01,
        ema_decay: float = 0.95,
        warmup_steps: int = 256,
    ) -> None:
        is_warmed_up = step >= warmup_steps
        selected_cells = (
            self._sample_uniform_and_occupied_cells(self.cells_per_lvl // 4) if is_warmed_up else self._get_all_cells()
        )
        for level, (occupancy, cells) in enumerate(zip(self._get_level_occupancy(), selected_cells, strict=True)):
            offsets = torch.rand(len(cells), 3, device=cells.device)
            values = occ_eval_fn(
                self._transform_to_world(level, (self._get_cell_coordinates(cells) + offsets) / self.resolution)
            )
            if values.shape not in (cells.shape, (len(cells), 1)):
                raise ValueError(
                    f"occ_eval_fn must return shape [N,1] or [N] with N={len(cells)}, not {list(values.shape)}"
                )
            occupancy[cells] = torch.maximum(occupancy[cells] * ema_decay, values.flatten().to(occupancy.dtype))
        threshold = self.occs[self.occs >= 0].mean().clamp(max=occ_thre)
        self.binaries = (self.occs > threshold).view_as(self.binaries)

    def _get_all_cells(self) -> list[Tensor]:
        """Return for each level the indices of the cells that `mark_invisible_cells` has not excluded."""
        return [(occupancy >= 0).nonzero()[:, 0] for occupancy in self._get_level_occupancy()]

    def _sample_uniform_and_occupied_cells(self, n: int) -> list[Tensor]:
        """Return for each level up to `n` uniformly sampled cell indices and up to `n` occupied ones."""
        selected_cells = []
        for occupancy, binaries in zip(self._get_level_occupancy(), self.binaries, strict=True):
            uniform = torch.randint(len(occupancy), (n,), device=occupancy.device)
            occupied = binaries.flatten().nonzero()[:, 0]
            if len(occupied) > n:
                occupied = occupied[torch.randint(len(occupied), (n,), device=occupied.device)]
            selected_cells.append(torch.cat([uniform[occupancy[uniform] >= 0], occupied]))
        return selected_cells

    def _get_level_occupancy(self) -> Tensor:
        return self.occs.view(self.levels, self.cells_per_lvl)

    def _get_cell_coordinates(self, cells: Tensor) -> Tensor:
        _, _, rows, columns = self.binaries.shape
        return torch.stack([cells // (rows * columns), cells // columns % rows, cells % columns], -1)

    def _transform_to_world(self, level: int, fractions: Tensor) -> Tensor:
        low, high = self.aabbs[level].split(3)
        return low + fractions * (high - low)


def _clamp_ray_limits(name: str, limits: Tensor | float | None, rays: Tensor, **plane: Any) -> Any:
    """Return the per-ray `limits` clamped to `plane`, or the plane's distance if `limits` is None."""
    if limits is None:
        return next(iter(plane.values()))
    return broadcast_argument(
        name, torch.as_tensor(limits, device=rays.device).clamp(**plane), rays.shape[:1], "the rays"
    )
