"""`refine`: its stages, and the selection of the result."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..chunking import use_sparse_chunks
from ..geometry import Cameras, Grid
from ..geometry.projection import intersect_box
from ..geometry.validation import check_same_device, check_shape
from ..interrupts import interrupt_on_sigterm
from ..ops.validation import check_count, check_geometry, check_images, check_type
from ..scene import SceneState
from ..scene.sparse import SparseVolume, get_values
from ..scene.state import MAX_SH_DEGREE
from . import hyperparameters
from .color_table import compute_cell_weights, get_sparse_color, prune_color_table, select_trained_cells
from .consistency import (
    add_faint_surfaces,
    cap_cut_faces,
    compute_refined_support,
    measure_depth_drift,
    solidify_faint_surfaces,
)
from .initialization import (
    FINE_HULL_RESOLUTION,
    carve_visual_hull,
    clear_unoccupied_cells,
    compute_occupied_bounds,
    crop_state,
    extend_field,
    find_enclosing_box,
    fit_background,
    make_trainable_state,
    resample_mask,
    resample_state,
)
from .optimizer import StageOptimizer
from .rays import (
    RayDataset,
    RenderedMaps,
    compute_squared_error,
    estimate_gains,
    render_maps,
)
from .schedule import Schedule, make_schedule
from .subject import find_subject_box, render_pixel_backgrounds, restrict_prior

MAX_RESOLUTION = 1024
ROUNDED_FIELDS = "density_logits", "support", "background"
VISIBILITY_TEST_RAYS = 2**16  # the rays that `_check_box_visible` tests
DRIFT_SCALE = 0.1  # the depth drift that multiplies the cost by e, as much as 4.3 dB of color error

Progress = Callable[[str, int, int], None]


class Interrupted(UserWarning):
    """The warning that `refine` was interrupted, and returned its best state so far."""


class FitResult(NamedTuple):
    state: SceneState
    gains: Tensor  # [V,3], the ratio of each image's colors to the state's; the mean is 1
    steps: int
    planned_steps: int
    interrupted: bool


def refine(
    state: SceneState,
    images: Tensor,
    cameras: Cameras,
    *,
    masks: Tensor | None = None,
    alphas: Tensor | None = None,
    steps: int | None = None,
    resolution: int | None = None,
    sh_degree: int | None = None,
    fixed_box: bool = False,
    progress: Progress | None = None,
    backend: str = "auto",
) -> SceneState:
    """Fit the density, color and background of one scene's state to its images. The arguments are not modified.

    Each view's gain and white balance are also fitted, and the result has their mean exposure. One pixel in 61 is held
    out for validation. Ctrl-C or SIGTERM ends the fit with the best state so far, and an `Interrupted` warning.

    Args:
        state: the initial state, usually from `reconstruct`. If it has no support, the result has none.
        images: [1,V,3,h,w], floats in [0,1] or uint8.
        cameras: the V cameras, in the world frame of `state`.
        masks: bool [1,V,h,w], true for usable pixels.
        alphas: [1,V,h,w], floats in [0,1] or uint8. `images` must then be composited over white.
        steps: by default 600 to 1,200 on a CPU and 1,200 to 10,000 on a GPU, depending on the pixel count, and fewer
            for under 8 views or more for an object. 0 fits only the background.
        resolution: the cells along the longest edge of the last stage's grid. By default a cell is about a pixel wide
            at the median depth, within the device's budget.
        sh_degree: the degree of the harmonics. By default 0 under 8 views, otherwise 1, or 2 on a GPU from 64 views.
        fixed_box: whether to keep the state's box instead of shrinking it to the surfaces.
        progress: called after each step with a label, the completed step count and the total.
        backend: "auto", "reference" or "triton".

    Returns:
        The state with the lowest validation error, penalized by its depth drift from `state`, and with a sparse
        color. That may instead be `state` with a fitted background. If distant scenery would at least double the
        width of the cells, and neither `resolution` nor `fixed_box` is set, the subject has a finer `nested` state.

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match, a value is out of range, `state` is not one finite RGB scene,
            `masks` is all false, or no camera sees the box.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (8, 8))
        >>> grid = et.Grid([[[-1, -1, 1], [1, 1, 3]]], (2, 2, 2))
        >>> state = et.SceneState(grid, torch.zeros(1, 1, 2, 2, 2), torch.zeros(1, 3, 2, 2, 2))
        >>> et.refine(state, torch.ones(1, 1, 3, 8, 8), cameras, steps=0).background is not None
        True
    """
    fit = fit_state(
        state,
        images,
        cameras,
        masks=masks,
        alphas=alphas,
        steps=steps,
        resolution=resolution,
        sh_degree=sh_degree,
        fixed_box=fixed_box,
        progress=progress,
        backend=backend,
    )
    if fit.interrupted:
        message = f"refinement was interrupted at step {fit.steps:,} of {fit.planned_steps:,}"
        warnings.warn(message, Interrupted, stacklevel=2)
    return fit.state


@torch.inference_mode(False)
@torch.no_grad()
def fit_state(
    state: SceneState,
    images: Tensor,
    cameras: Cameras,
    *,
    masks: Tensor | None = None,
    alphas: Tensor | None = None,
    steps: int | None = None,
    resolution: int | None = None,
    sh_degree: int | None = None,
    fixed_box: bool = False,
    progress: Progress | None = None,
    backend: str = "auto",
) -> FitResult:
    """Run `refine`, and return a `FitResult` instead of warning about an interruption."""
    _check_arguments(state, images, cameras, masks, alphas)
    steps = None if steps is None else check_count("steps", steps, 0)
    if resolution is not None and check_count("resolution", resolution, 2) > MAX_RESOLUTION:
        raise ValueError(f"resolution must be at most {MAX_RESOLUTION:,}, not {resolution:,}")
    if sh_degree is not None and check_count("sh_degree", sh_degree, 0) > MAX_SH_DEGREE:
        raise ValueError(f"sh_degree must be at most {MAX_SH_DEGREE}, not {sh_degree}")

    with torch.autocast(images.device.type, enabled=False), use_sparse_chunks(), interrupt_on_sigterm():
        bounds = state.grid.bounds.detach()
        origin = bounds[0].double().mean(0)
        masks, alphas = (None if tensor is None else tensor[0].detach() for tensor in (masks, alphas))
        dataset = RayDataset(images[0].detach(), cameras, masks, alphas, origin, backend)
        initial_state = _translate_state(state, -origin, torch.float32)
        _check_box_visible(initial_state.grid, dataset)
        maps = render_maps(initial_state, dataset, backend)
        if dataset.has_flat_wall and steps != 0:
            initial_state = solidify_faint_surfaces(initial_state, maps)
            maps = render_maps(initial_state, dataset, backend)
        dataset.gains.copy_(estimate_gains(dataset, maps))
        initial_state = initial_state.replace(background=fit_background(dataset, maps, backend))
        schedule = make_schedule(dataset, maps, steps, sh_degree, state.sh_degree or 0, resolution, backend)
        may_nest = schedule.steps > 1 and not fixed_box and resolution is None and dataset.backdrop is None
        subject_box = find_subject_box(maps, initial_state.grid.bounds, schedule) if may_nest else None
        if subject_box is not None and steps is None:
            schedule = schedule._replace(steps=round(hyperparameters.NESTED_STEP_FACTOR * schedule.steps))
        runner = _FitRunner(initial_state, maps, dataset, schedule, progress, backend)
        best = runner.run(fixed_box, subject_box) if schedule.steps else initial_state
    if best is initial_state:
        best = state.replace(density_logits=initial_state.density_logits, background=initial_state.background)
    else:
        best = _translate_state(best, origin, bounds.dtype)
        best = best.replace(grid=Grid(bounds, best.grid.shape)) if fixed_box else best
    return FitResult(best, dataset.gains, runner.step_count, schedule.steps, runner.interrupted)


class _FitRunner:
    """Runs the stages, and retains the state with the lowest `_compute_cost`."""

    def __init__(
        self,
        initial_state: SceneState,
        maps: RenderedMaps,
        dataset: RayDataset,
        schedule: Schedule,
        progress: Progress | None,
        backend: str,
    ) -> None:
        self.initial_state, self.initial_maps, self.dataset, self.backend = initial_state, maps, dataset, backend
        self.best, self.best_maps, self.best_cost = initial_state, maps, math.inf
        self.schedule, self.progress = schedule, progress
        self.current, self.step_count, self.interrupted = initial_state, 0, False  # `current` is trained in place

    def run(self, fixed_box: bool, subject_box: Tensor | None) -> SceneState:
        """Fit the whole scene, and then a nested grid over `subject_box` unless that is None."""
        dataset, schedule, box = self.dataset, self.schedule, self.initial_state.grid.bounds
        self.best_cost = self._compute_cost(self.initial_state, self.initial_maps)
        field, final_grid = make_trainable_state(self.initial_state, schedule.degree), schedule.make_grid(box, 1)
        # Fit a box that encloses the object, or its parts outside `box` would produce spurious surfaces inside it.
        enclosing_box = (
            find_enclosing_box(dataset, box, self.backend) if fixed_box and dataset.has_silhouettes else None
        )
        if enclosing_box is not None:
            schedule = schedule._replace(min_edge=float(final_grid.cell.max()), resolution=None)
            field = extend_field(field, schedule.make_grid(enclosing_box, hyperparameters.STAGES[0][0]))
        field = field if dataset.backdrop is None else carve_visual_hull(field, dataset)
        crop_grid = None if enclosing_box is None else final_grid
        nested_steps = 0 if subject_box is None else int(hyperparameters.NESTED_STEP_FRACTION * schedule.steps)
        try:
            outer_schedule = schedule._replace(steps=schedule.steps - nested_steps)
            field = self._run_stages(field, outer_schedule, field.grid.bounds if fixed_box else None)
            if subject_box is not None:
                field = field.replace(background=fit_background(dataset, self.best_maps, self.backend))
                # The same logits give a thinner surface at the density scale of the smaller cells.
                density_scale = hyperparameters.STAGES[0][0] / schedule.get_cell_edge(subject_box)
                nested = field.replace(background=None, density_scale=max(density_scale, float(field.density_scale)))
                self._run_stages(nested, schedule._replace(steps=nested_steps), subject_box, outer=field)
            return self._finalize_best(crop_grid)
        except KeyboardInterrupt:
            self.interrupted = True
            if self.step_count:
                self._update_best(clear_unoccupied_cells(self.current))
            return self._finalize_best(crop_grid)

    def _run_stages(
        self, field: SceneState, schedule: Schedule, box: Tensor | None, outer: SceneState | None = None
    ) -> SceneState:
        """Fit `field` on grids over `box` or, if None, over its occupied cells. Returns the last stage's field.

        If `outer` is given, `field` is fitted as its nested state.
        """
        dataset, prior, previous_steps = self.dataset, self.initial_maps, self.step_count
        if outer is not None:
            assert box is not None
            dataset, prior = render_pixel_backgrounds(outer, box, dataset, self.backend), restrict_prior(prior, box)
        for scale, first, end in schedule.list_stages():
            field, trained = self._start_stage(field, schedule, scale, first == 0, box)
            optimizer = StageOptimizer(field, trained, dataset, prior, schedule, first, self.backend)
            self.current = field if outer is None else outer.replace(nested=field)
            for self.step_count in range(previous_steps + first + 1, previous_steps + end + 1):
                optimizer.step(self.step_count - previous_steps)
                if self.progress is not None:
                    self.progress("Refining", self.step_count, self.schedule.steps)
            del optimizer, trained
            self.current = clear_unoccupied_cells(self.current)
            field, maps = self.current.nested or self.current, self._update_best(self.current)
            if self.step_count < self.schedule.steps:
                dataset.gains.copy_(estimate_gains(self.dataset, maps))
        return field

    def _start_stage(
        self, field: SceneState, schedule: Schedule, scale: float, is_first: bool, box: Tensor | None
    ) -> tuple[SceneState, Tensor]:
        """Return `field` on the stage's grid, and the mask of the cells to train.

        The first stage trains every cell, and a later one those around the cells that the rays weigh.
        """
        grid = schedule.make_grid(compute_occupied_bounds(field) if box is None else box, scale, is_first)
        if is_first:
            field = resample_state(field, grid)
            if self.dataset.has_silhouettes:  # on this grid, the hull also resolves the object's gaps
                field = carve_visual_hull(field, self.dataset, min(max(grid.shape), FINE_HULL_RESOLUTION))
            return field, torch.ones_like(field.density_logits, dtype=torch.bool)
        max_count = int(schedule.budget.max_trained_cells * float((grid.cell / field.grid.cell).prod()))
        trained = select_trained_cells(compute_cell_weights(field, self.dataset), max_count)
        trained = resample_mask(trained, field.grid, grid)
        return resample_state(field, grid, trained), trained

    def _finalize_best(self, crop_grid: Grid | None) -> SceneState:
        """Return the best state with a refitted background, its faint surfaces, its support and a pruned colour."""
        if self.best is self.initial_state:
            return self.initial_state
        dataset, maps, backend = self.dataset, self.best_maps, self.backend
        refitted = self.best.replace(background=fit_background(dataset, maps, backend))
        state = self._add_support(min(self.best, refitted, key=lambda candidate: self._compute_cost(candidate, maps)))
        state = add_faint_surfaces(state, self.initial_maps, maps, backend) if dataset.backdrop is None else state
        return self._compress_state(state if crop_grid is None else cap_cut_faces(crop_state(state, crop_grid), maps))

    def _add_support(self, state: SceneState) -> SceneState:
        if self.initial_state.support is None:
            return state
        maps = self.initial_maps, self.best_maps
        return state.replace(
            support=compute_refined_support(state, *maps, self.dataset.has_silhouettes, self.backend),
            nested=None if state.nested is None else self._add_support(state.nested),
        )

    def _compress_state(self, state: SceneState) -> SceneState:
        nested = None if state.nested is None else self._compress_state(state.nested)
        state = prune_color_table(state, self.dataset, self.schedule.budget.max_stored_cells)
        return _round_to_fp16(state).replace(nested=nested)

    def _update_best(self, state: SceneState) -> RenderedMaps:
        """Retain `state` if it has the lowest cost so far. Returns its rendered maps."""
        maps = render_maps(state, self.dataset, self.backend, is_trainable=True)
        if (cost := self._compute_cost(state, maps)) < self.best_cost:
            self.best, self.best_maps, self.best_cost = state, maps, cost
        return maps

    def _compute_cost(self, state: SceneState, maps: RenderedMaps) -> float:
        """Return the color error on the validation pixels, times a penalty for depth drift from the initial state.

        With a backdrop there is no penalty, because the silhouettes correct the initial depth.
        """
        drift = 0.0 if self.dataset.backdrop is not None else measure_depth_drift(self.initial_maps, maps)
        error = compute_squared_error(state, self.dataset.get_validation_rays(), self.backend)
        return error * math.exp((drift / DRIFT_SCALE) ** 2)


def _translate_state(state: SceneState, offset: Tensor, dtype: torch.dtype) -> SceneState:
    """Return `state` with the FP64 `offset` [3] added to its bounds, which then have `dtype`."""
    nested = None if state.nested is None else _translate_state(state.nested, offset, dtype)
    return state.replace(grid=Grid((state.grid.bounds.detach() + offset).to(dtype), state.grid.shape), nested=nested)


def _round_to_fp16(state: SceneState) -> SceneState:
    """Round the volumes and the background to FP32 values that FP16 represents, which halves the state's file."""
    color, tensors = get_sparse_color(state), {name: getattr(state, name) for name in ROUNDED_FIELDS}
    rounded = {name: tensor.half().float() for name, tensor in tensors.items() if tensor is not None}
    return state.replace(color=SparseVolume(color.index, color.values.half().float()), **rounded)


def _check_box_visible(grid: Grid, dataset: RayDataset) -> None:
    pixels = dataset[dataset.sample_indices(0, min(dataset.count, VISIBILITY_TEST_RAYS))]
    if not intersect_box(pixels.origins[None], pixels.directions[None], grid.bounds).length.any():
        raise ValueError("no camera sees the state's box; the two must have the same world frame and units")


def _check_arguments(
    state: SceneState, images: Tensor, cameras: Cameras, masks: Tensor | None, alphas: Tensor | None
) -> None:
    check_type("state", state, SceneState)
    check_images(images, cameras, masks, True)
    check_geometry(cameras, state.grid)
    if state.grid.batch != 1:
        raise ValueError(f"refine takes one scene at a time, not {state.grid.batch}")
    if state.channels != 3:
        raise ValueError(f"refine fits RGB, but state.color has {state.channels} channels")
    for part in filter(None, (state, state.nested)):
        if part.density_logits.isnan().any() or not get_values(part.stored_color).isfinite().all():
            raise ValueError("the state has NaN logits, or colors that are not finite")
    if alphas is not None:
        check_shape("alphas", alphas, 1, cameras.views, *cameras.image_size)
        if alphas.dtype != torch.uint8 and not (alphas.is_floating_point() and 0 <= alphas.min() <= alphas.max() <= 1):
            raise ValueError("alphas must be floats in [0,1], or uint8")
    if masks is not None and not masks.any():
        raise ValueError("the masks leave no usable pixel")
    check_same_device(state=state.density_logits, images=images, alphas=alphas)
