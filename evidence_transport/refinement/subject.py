"""The box of a scene's subject, which gets a nested grid where distant scenery would otherwise enlarge its cells."""

from functools import partial

import torch
from torch import Tensor

from ..geometry import Grid
from ..geometry.projection import generate_pixel_rays, intersect_box
from ..scene import SceneState, render_rays
from ..scene.rendering import MIN_WEIGHT, OPACITY_THRESHOLD
from .rays import BATCH_SIZE, RayDataset, RenderedMaps
from .schedule import Schedule

MAX_SUBJECT_DEPTH = 1.6  # in median depths
OUTLIER_FRACTION = 0.005  # of the surface points, which may lie beyond each face of a box
BOX_MARGIN = 0.03  # a fraction of the longest edge, on every side
SAMPLED_POINTS = 2**18
MIN_CELL_RATIO = 2.0  # of the cell edge for all surfaces to that for the subject, from which the subject is nested
MAX_OCCLUSION = 0.1  # the opacity in front of the nested box above which a pixel is not trained on


def find_subject_box(maps: RenderedMaps, box: Tensor, schedule: Schedule) -> Tensor | None:
    """Return the bounds [1,2,3] of the near surfaces in `maps`, or None if the others hardly enlarge the cells."""
    points, is_opaque = _unproject_maps(maps)[0], maps.visibility.flatten() > OPACITY_THRESHOLD
    is_subject = is_opaque & (maps.depth.flatten() < MAX_SUBJECT_DEPTH * maps.typical_depth)
    if not is_subject.any():
        return None
    boxes = [_enclose_points(points[mask], box) for mask in (is_opaque, is_subject)]
    scene_edge, subject_edge = (schedule.get_cell_edge(bounds) for bounds in boxes)
    return boxes[1] if scene_edge >= MIN_CELL_RATIO * subject_edge else None


def restrict_prior(maps: RenderedMaps, box: Tensor) -> RenderedMaps:
    """Return `maps` with a visibility of 0 where the surface lies outside `box` [1,2,3]."""
    is_inside = Grid(box, (1, 1, 1)).contains(_unproject_maps(maps))
    return maps._replace(visibility=maps.visibility * is_inside.view_as(maps.depth))


def render_pixel_backgrounds(state: SceneState, box: Tensor, dataset: RayDataset, backend: str) -> RayDataset:
    """Return `dataset` with what `state` shows behind `box` as each pixel's background, for fitting a grid over `box`.

    The pixels at which `state` occludes `box` are masked.
    """
    shape = dataset.cameras.views, *dataset.cameras.image_size
    backgrounds = dataset.unprojection.new_empty(dataset.count, 3, dtype=torch.float16)
    usable = torch.empty(dataset.count, dtype=torch.bool, device=backgrounds.device)
    render = partial(render_rays, state, occupancy=state.occupancy(), min_weight=MIN_WEIGHT, backend=backend)
    for first in range(0, dataset.count, BATCH_SIZE):
        indices = torch.arange(first, min(first + BATCH_SIZE, dataset.count), device=backgrounds.device)
        pixels = dataset[indices]
        near, length = (part[0, :, 0] for part in intersect_box(pixels.origins[None], pixels.directions[None], box)[:2])
        backgrounds[indices] = render(pixels.origins, pixels.directions, near=near + length, outputs="rgb").rgb.half()
        occlusion = render(pixels.origins, pixels.directions, far=near, outputs="visibility").visibility
        usable[indices] = (pixels.usable & (occlusion <= MAX_OCCLUSION))[:, 0]
    return dataset.copy_with_backgrounds(backgrounds.view(*shape, 3), usable.view(shape))


def _unproject_maps(maps: RenderedMaps) -> Tensor:
    """Return the point [1,N,3] of every pixel of `maps`."""
    cameras = maps.cameras
    origins, directions = generate_pixel_rays(cameras.intrinsics, cameras.cam_to_world, cameras.image_size)
    return origins + directions * maps.depth.reshape(1, -1, 1)


def _enclose_points(points: Tensor, box: Tensor) -> Tensor:
    """Return bounds [1,2,3] within `box` around `points` [N,3], without their outliers."""
    points = points[:: -(-len(points) // SAMPLED_POINTS)]
    low, high = points.quantile(points.new_tensor([OUTLIER_FRACTION, 1 - OUTLIER_FRACTION]), 0)
    margin = BOX_MARGIN * (high - low).max()
    return torch.stack([low - margin, high + margin])[None].clamp(box[:, :1], box[:, 1:])
