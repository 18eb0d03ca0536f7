"""Plane-sweep cost volumes."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..arguments import CostVolumeInputs
from ..geometry import Cameras
from ..geometry.validation import check_float, check_mask, check_same_device, check_shape, is_integer
from .backend import select_backend
from .validation import MAX_PIXELS, check_count, check_no_gradient, check_type


class CostVolume(NamedTuple):
    """The result of `cost_volume`."""

    scores: Tensor  # [B,R,P,h,w], 0 with no observer; before P come S with reduce="none", and then G with groups
    observers: Tensor  # the same without G: int32 counts of the observing sources; bool with reduce="none"


def cost_volume(
    features: Tensor,
    cameras: Cameras,
    depths: Tensor,
    *,
    references: Sequence[int] | None = None,
    sources: Tensor | None = None,
    groups: int | None = None,
    reduce: str = "mean",
    padding: str = "unseen",
    masks: Tensor | None = None,
    backend: str = "auto",
) -> CostVolume:
    """Unproject each pixel to P depths, and correlate its feature with the source views' features at those points.

    The warped features are never stored. The scores are differentiable in `features` and `depths`.

    Args:
        features: [B,V,C,h,w], at the cameras' image size.
        cameras: the V cameras of each scene.
        depths: z-depths [B,R,P] or [B,R,P,h,w] in world units, for the R reference views. They may be infinite. A
            depth that is not positive has no observers.
        references: the indices of the reference views; by default all views.
        sources: integers [B,R,S], the source views of each reference, with -1 for an unused entry. By default the
            other V - 1 views, in order.
        groups: G, which divides C. Each group of C / G consecutive channels gets its own score, [B,R,G,P,h,w], and
            these sum to the ungrouped score. Divide by C / G for the group-wise correlation of GwcNet.
        reduce: "mean" or "sum" over the sources that see the point, or "none" to keep a source axis. "variance"
            replaces the dot product by the cost of MVSNet: each channel's variance over the reference and those
            sources, [B,R,C,P,h,w], or its sum over each group.
        padding: "unseen" excludes a point beyond the outermost pixel centers; "zeros" interpolates it to zero over one
            pixel, as `grid_sample` does. In a variance, a source then observes zeros wherever the point is out of view.
        masks: bool [B,V,h,w], true for usable pixels. A masked reference pixel has no observers.
        backend: "auto", "reference" or "triton".

    Returns:
        `scores` [B,R,P,h,w] in FP32 (FP64 for FP64 features), 0 without an observer, and the int32 counts `observers`
        [B,R,P,h,w]. With `reduce="none"`, both have an axis S after R, and `observers` is bool.

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match, an option is out of range, or `cameras` requires a gradient.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3).expand(1, 2, 3, 3), torch.eye(4).expand(1, 2, 4, 4), (4, 4))
        >>> et.cost_volume(torch.ones(1, 2, 8, 4, 4), cameras, torch.ones(1, 2, 5)).scores[0, 0, :, 1, 1]
        tensor([8., 8., 8., 8., 8.])
    """
    _check_features(features, cameras, masks)
    if reduce not in ("mean", "sum", "none", "variance"):
        raise ValueError(f"reduce must be 'mean', 'sum', 'none' or 'variance', not {reduce!r}")
    if groups is None:
        groups = features.shape[2] if reduce == "variance" else None
    elif features.shape[2] % (groups := check_count("groups", groups, 1)):
        raise ValueError(f"groups must divide the {features.shape[2]} channels, which {groups} does not")
    if padding not in ("unseen", "zeros"):
        raise ValueError(f"padding must be 'unseen' or 'zeros', not {padding!r}")
    reference_indices = None if references is None else _make_reference_indices(cameras, references)
    leading_shape = cameras.batch, cameras.views if references is None else len(references)
    if sources is not None:
        check_shape("sources", sources, *leading_shape, "S")
        if sources.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"sources must be int32 or int64, not {sources.dtype}")
    check_float("depths", depths, "...", "P")
    if depths.ndim == 5:
        check_shape("depths", depths, *leading_shape, "P", *cameras.image_size)
    else:
        check_shape("depths", depths, *leading_shape, "P")
    check_same_device(features=features, cameras=cameras.cam_to_world, depths=depths, sources=sources, masks=masks)
    check_no_gradient("cost_volume", intrinsics=cameras.intrinsics, cam_to_world=cameras.cam_to_world)
    implementation = select_backend(backend, features).cost_volume.cost_volume
    inputs = CostVolumeInputs(features, masks, cameras.intrinsics, cameras.cam_to_world, reference_indices, sources)
    return CostVolume(*implementation(inputs, depths, groups, reduce, padding))


def _check_features(features: Tensor, cameras: Cameras, masks: Tensor | None) -> None:
    check_type("cameras", cameras, Cameras)
    check_float("features", features, cameras.batch, cameras.views, "C", "h", "w")
    height, width = features.shape[3:]
    if (height, width) != cameras.image_size:
        raise ValueError(
            f"features are {(height, width)} but the cameras' image_size is {cameras.image_size}; "
            f"use cameras.resized({(height, width)})"
        )
    if cameras.views == 0 or features.shape[2] == 0:
        raise ValueError(f"features need at least one view and one channel, not {list(features.shape)}")
    if height * width > MAX_PIXELS:
        raise ValueError(f"features of {height} x {width} are over the limit of {MAX_PIXELS:,} pixels")
    check_mask("masks", masks, cameras.batch, cameras.views, height, width)


def _make_reference_indices(cameras: Cameras, references: Sequence[int]) -> Tensor:
    """Return `references` as a tensor, built on the device so that a CUDA graph can capture it."""
    if is_integer(references):
        raise TypeError(f"references must be a list of views, as in [{references}]")
    if len(references) == 0 or not all([-cameras.views <= view < cameras.views for view in references]):
        raise ValueError(f"references must name some of the {cameras.views} views, not {list(references)}")
    views = torch.arange(cameras.views, device=cameras.device)
    return torch.stack([views[view] for view in references])
