"""The step counts and the grids of `refine`, within the budget of a device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Grid
from ..geometry.grid import MAX_CELLS
from ..geometry.sizing import get_box_edges, make_near_cubic_grid
from ..ops.backend import uses_native_kernels
from . import hyperparameters
from .initialization import SAMPLED_RAYS
from .rays import FEW_VIEWS_THRESHOLD, RayDataset, RenderedMaps

MEMORY_FRACTION = 0.5  # of a GPU's free memory, half for the dense volumes and half for the colour tables
CELL_BYTES = 48  # logits, index, gradient, weights and masks, with those of the best state
MAX_GRID_CELLS = MAX_CELLS * 63 // 64  # with a margin for rounding the shape
TABLE_COPY_COUNT = 3  # the values, their gradient, and the previous stage or the best state


class DeviceBudget(NamedTuple):
    batch: int  # rays per step
    epochs: float  # passes over the pixels
    min_steps: int
    max_steps: int
    max_resolution: int  # cells along the longest edge
    max_cells: int  # of the grid
    max_trained_cells: int
    max_stored_cells: int  # with a colour of their own in the result


CPU_BUDGET = DeviceBudget(4096, 1.2, 600, 1200, 512, 2**25, 2**22, 700_000)  # also for the reference backend on a GPU
GPU_BUDGET = DeviceBudget(16384, 4.0, 1200, 10000, 1024, MAX_GRID_CELLS, 2**26, 2**24)  # for the Triton kernels
CELLS_PER_PIXEL, MIN_CELL_LIMIT = 12, 200**3  # the pixels of all views do not constrain a finer grid
MANY_VIEWS_THRESHOLD = 64  # the view count from which a GPU fits harmonics of degree 2


class Schedule(NamedTuple):
    steps: int
    degree: int
    budget: DeviceBudget
    min_edge: float  # of a cell of the last stage, in world units
    resolution: int | None  # cells along the longest edge; overrides `min_edge` and the budget

    def list_stages(self) -> list[tuple[float, int, int]]:
        """Return each stage's fraction of the final resolution, its first step, and the step after its last."""
        ends = [
            round(self.steps * sum(fraction for _, fraction in hyperparameters.STAGES[: n + 1]))
            for n in range(len(hyperparameters.STAGES))
        ]
        spans = zip(hyperparameters.STAGES, [0, *ends], ends, strict=False)
        return [(scale, first, end) for (scale, _), first, end in spans if end > first]

    def get_cell_edge(self, box: Tensor) -> float:
        """Return the edge of a cell of the last stage's grid over `box` [1,2,3]."""
        edges, budget = get_box_edges(box).tolist(), self.budget
        volume = math.prod(edges)
        if self.resolution is None:
            return max(self.min_edge, (volume / budget.max_cells) ** (1 / 3), max(edges) / budget.max_resolution)
        return max(max(edges) / self.resolution, (volume / MAX_GRID_CELLS) ** (1 / 3))

    def make_grid(self, box: Tensor, scale: float, trains_every_cell: bool = False) -> Grid:
        """Return a grid of nearly cubic cells over `box` [1,2,3], at `scale` times the final resolution."""
        edge = self.get_cell_edge(box)
        if trains_every_cell:
            volume = math.prod(get_box_edges(box).tolist())
            edge = max(edge, scale * (volume / self.budget.max_trained_cells) ** (1 / 3))
        return make_near_cubic_grid(box, cell_size=edge, scale=scale, min_cells=2)


def make_schedule(
    dataset: RayDataset,
    prior: RenderedMaps,
    steps: int | None,
    degree: int | None,
    min_degree: int,
    resolution: int | None,
    backend: str,
) -> Schedule:
    """Choose the steps and grids. A final cell spans about a pixel at the median depth, within the device budget."""
    device, views = dataset.images.device, dataset.cameras.views
    budget = GPU_BUDGET if uses_native_kernels(dataset.unprojection, backend) else CPU_BUDGET
    if steps is None:
        # With few views, more steps would overfit.
        min_steps = budget.min_steps * min(views, FEW_VIEWS_THRESHOLD) // FEW_VIEWS_THRESHOLD
        steps = min(max(round(budget.epochs * dataset.count / budget.batch), min_steps), budget.max_steps)
        if dataset.has_silhouettes:  # a ray that misses the object costs about half
            rays = dataset[dataset.sample_indices(0, min(dataset.count, SAMPLED_RAYS))]
            steps = round(2 * steps / (1 + float(rays.alpha.mean())))
    if degree is None:
        degree = max(
            (views >= FEW_VIEWS_THRESHOLD) + (budget is GPU_BUDGET and views >= MANY_VIEWS_THRESHOLD), min_degree
        )
    budget = budget._replace(max_cells=min(budget.max_cells, max(CELLS_PER_PIXEL * dataset.count, MIN_CELL_LIMIT)))
    if device.type == "cuda":
        cached_bytes = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        byte_count = int(MEMORY_FRACTION * (torch.cuda.mem_get_info(device)[0] + cached_bytes) / 2)
        row_bytes = 4 * TABLE_COPY_COUNT * (1 + 3 * (degree + 1) ** 2)
        budget = budget._replace(
            max_cells=min(budget.max_cells, byte_count // CELL_BYTES),
            max_trained_cells=min(budget.max_trained_cells, byte_count // row_bytes),
        )
    edge = hyperparameters.CELL_PIXELS * prior.typical_depth / float(dataset.cameras.intrinsics[..., 0, 0].mean())
    return Schedule(steps, degree, budget, edge, resolution)
