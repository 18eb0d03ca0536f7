"""Ray marching through occupancy grids."""

import math
from typing import NamedTuple

from torch import Tensor

from ..arguments import TraversalInputs
from ..geometry.validation import check_float, check_mask, check_same_device, check_shape
from .backend import select_backend
from .packing import check_integers
from .validation import check_count, check_per_ray_argument, detach_if_needed

NO_LIMIT = 2**31 - 1


class Traversed(NamedTuple):
    """The result of `traverse_grids`."""

    ray_indices: Tensor  # [S], sorted
    t_starts: Tensor  # [S]
    t_ends: Tensor  # [S]
    joined: Tensor  # [S], whether no empty cell lies between a sample and the previous one
    packed_info: Tensor  # [R,2]
    stops: Tensor  # [R], the distance at which each ray stopped; pass it as `near` to resume


def traverse_grids(
    origins: Tensor,
    directions: Tensor,
    grids: Tensor,
    boxes: Tensor,
    *,
    step: float,
    cone_angle: float = 0.0,
    near: Tensor | float = 0.0,
    far: Tensor | float = math.inf,
    limit: int | None = None,
    crossings: tuple[Tensor, Tensor, Tensor] | None = None,
    backend: str = "auto",
) -> Traversed:
    """March rays through occupancy grids, and return the steps whose midpoints lie in occupied cells. No gradient.

    The sample count depends on the values, so this synchronizes once with the GPU, and breaks a compiled graph. A ray
    that is not finite, or whose direction is zero, gets no samples.

    Args:
        origins: [R,3].
        directions: [R,3]. Distances are in multiples of their length.
        grids: bool [L,X,Y,Z], indexed by x first. Where boxes are nested, the innermost applies.
        boxes: [L,6], each (x0, y0, z0, x1, y1, z1).
        step: the minimum step length. 0 gives one sample for each occupied cell.
        cone_angle: the step from the distance t has the length max(step, t * cone_angle).
        near: the distance at which the steps start: a number, or [R].
        far: the distance at which they end: a number, or [R].
        limit: the maximum sample count of a ray.
        crossings: precomputed box crossings: the sorted distances [R,2L]; their indices [R,2L], where l enters box l
            and L + l exits it; and whether each box is hit, [R,L].
        backend: "auto", "reference" or "triton".

    Returns:
        The packed samples, as `Traversed`. Distances are FP32, or FP64 for FP64 rays or boxes.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, an option is out of range, or a step is lost to rounding.

    Examples:
        >>> grids, boxes = torch.tensor([False, True]).view(1, 2, 1, 1), torch.tensor([[0.0, -1, -1, 2, 1, 1]])
        >>> et.ops.traverse_grids(torch.zeros(1, 3), torch.eye(3)[:1], grids, boxes, step=0.5).t_starts
        tensor([1.0000, 1.5000])
    """
    check_float("origins", origins, "R", 3)
    ray_count = origins.shape[0]
    check_float("directions", directions, ray_count, 3)
    check_shape("grids", grids, "L", "X", "Y", "Z")
    check_mask("grids", grids, *grids.shape)
    check_float("boxes", boxes, grids.shape[0], 6)
    if not grids.numel():
        raise ValueError(f"grids must have a cell, but their shape is {list(grids.shape)}")
    for name, value in (("step", step), ("cone_angle", cone_angle)):
        if not 0 <= value < math.inf:
            raise ValueError(f"{name} must be finite and not negative, not {value}")
    near, far = check_per_ray_argument("near", near, ray_count), check_per_ray_argument("far", far, ray_count)
    optional_tensors = {name: value for name, value in (("near", near), ("far", far)) if isinstance(value, Tensor)}
    if crossings is not None:
        distances, order, hits = crossings = detach_if_needed(crossings[0]), crossings[1], crossings[2]
        check_float("the crossings' distances", distances, ray_count, 2 * len(grids))
        check_integers("the crossings' order", order, ray_count, 2 * len(grids))
        check_mask("the crossings' hits", hits, ray_count, len(grids))
        optional_tensors |= {"distances": distances, "order": order, "hits": hits}
    check_same_device(origins=origins, directions=directions, grids=grids, boxes=boxes, **optional_tensors)

    max_samples = NO_LIMIT if limit is None else min(check_count("limit", limit, 1), NO_LIMIT)
    geometry = detach_if_needed(origins), detach_if_needed(directions), grids, detach_if_needed(boxes)
    inputs = TraversalInputs(*geometry, near, far, crossings, float(step), float(cone_angle), max_samples)
    return Traversed._make(select_backend(backend, origins, directions, boxes).traverse_grids.traverse_grids(inputs))
