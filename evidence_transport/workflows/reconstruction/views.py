"""Select and load the views that a reconstruction uses."""

import math
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from typing import Any, NamedTuple

import torch

from ...data import Capture, CaptureIndex, ViewChoice, open_capture
from ...data.capture import ALL_VIEWS, ViewSpec, expand_view_spec, find_view_ranges, resolve_view_indices
from ...data.frames import ImageSize
from ...data.loading import resolve_output_size
from ...data.validation import MAX_BYTE_PIXELS, MAX_LISTED_NAMES, MAX_SIDE, MIN_SIDE, check_pixel_count
from ...data.view_selection import sample_evenly, select_diverse_views
from ...data.view_validation import ValidationOptions, ViewSelector
from ...data.windows.scenes import CONTEXT_VIEW_COUNT, TARGET_VIEW_COUNT
from ...geometry.sizing import fit_pixel_budget
from ...jobs import Job
from ...refinement.borders import find_content_mask
from .poses import read_pose_record

CPU_IMAGE_SIDE, GPU_IMAGE_SIDE = 320, 1600  # the default longer side of the images
PIXEL_BYTES = 10  # colour, mask and alpha, including one copy
VIEW_PIXEL_BYTES = 600  # per pixel of the one view that is being rendered and scored
CELL_BYTES = 72  # the dense volumes of refinement, or of rendering with normals
IMAGE_MEMORY_FRACTION = 0.25  # of the total memory, for the images at their default size
RESOLUTION_LIMIT_RANGE = 512, 1024  # clamps the memory-based limit
DEFAULT_MEMORY_BYTES = 2**34  # if the operating system does not report it

TARGET_STRIDE, FIRST_TARGET = 8, 4  # the default targets are `range(FIRST_TARGET, view_count, TARGET_STRIDE)`
MAX_EVIDENCE_VIEWS, MAX_EVIDENCE_PIXELS = 64, 2**23  # the input limits of any evidence
MAX_RENDERED_CONTEXT_VIEWS = 12  # up to this many, all context views are rendered
SAMPLED_CONTEXT_VIEW_COUNT = 2  # the number rendered of a larger context, if there are targets
BORDER_WARNING = "The images have a border over {:.0%} of their pixels. It is masked in every view, and is not scored."

RequestedViews = ViewSpec | None  # an integer is a count, and None is the default
ResolvedViews = int | list[int]  # a count, or view indices


# Image size and grid resolution limits from the available memory.


def get_total_memory(device: torch.device) -> int:
    """Return the total memory of `device` in bytes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else DEFAULT_MEMORY_BYTES


def choose_image_size(
    index: CaptureIndex, view_count: int, width: int | None, device: torch.device, max_side: int
) -> ImageSize:
    """Return the size at `width` or, by default, within `max_side` and `IMAGE_MEMORY_FRACTION`. Never upscales."""
    calibrated_size, memory = (
        index.cameras.image_size,
        min(get_total_memory(device), get_total_memory(torch.device("cpu"))),
    )
    if width is None:
        max_pixels = min(IMAGE_MEMORY_FRACTION * memory / PIXEL_BYTES, MAX_BYTE_PIXELS) / view_count
        width = min(
            round(calibrated_size[1] * max_side / max(calibrated_size)),
            fit_pixel_budget(calibrated_size, max_pixels)[1],
        )
    size = resolve_output_size(width, None, calibrated_size) or calibrated_size
    if (required_bytes := math.prod(size) * (view_count * PIXEL_BYTES + VIEW_PIXEL_BYTES)) > memory:
        raise ValueError(
            f"{view_count:,} views of {size[1]}x{size[0]} need about {required_bytes / 2**30:,.1f} GiB, and there are "
            f"{memory / 2**30:.1f}; use fewer views or a smaller width"
        )
    check_pixel_count(view_count, size, uint8=True)
    return size


def check_width(width: int | None) -> None:
    if width is not None and not MIN_SIDE <= width <= MAX_SIDE:
        raise ValueError(f"width must be between {MIN_SIDE} and {MAX_SIDE:,} pixels, not {width:,}")


def check_resolution(resolution: int | None, device: torch.device) -> None:
    max_resolution = min(
        max(int((get_total_memory(device) / CELL_BYTES) ** (1 / 3)), RESOLUTION_LIMIT_RANGE[0]),
        RESOLUTION_LIMIT_RANGE[1],
    )
    if resolution is not None and not 2 <= resolution <= max_resolution:
        raise ValueError(f"resolution must be between 2 and {max_resolution} on this device, not {resolution}")


# Resolving the `context` and `targets` arguments to counts or lists of view indices.


def resolve_views(
    context: RequestedViews,
    targets: RequestedViews,
    names: Sequence[str],
    split: ViewChoice | None,
    use_all_views: bool,
) -> tuple[ResolvedViews, ResolvedViews, bool]:
    """Return the context, the targets, and whether the targets are all views outside the context.

    Args:
        context: the requested context views.
        targets: the requested target views.
        names: the names of all views of the capture.
        split: the capture's own train/test split, if any.
        use_all_views: by default use every view, instead of `CONTEXT_VIEW_COUNT`.
    """
    all_views = list(range(len(names)))
    all_context, all_targets = _is_all(context, names), _is_all(targets, names)
    if all_context and all_targets:
        raise ValueError(f'only one of the context and the targets can be "{ALL_VIEWS}"')
    held_out = None if all_targets else _resolve_request(targets, names)
    explicit_targets = held_out if isinstance(held_out, list) else []

    if all_context or (context is None and use_all_views and not all_targets):
        if split is None or all_context or held_out in ([], 0):
            split = ViewChoice(all_views, [] if all_context else _list_default_targets(len(names)))
        if isinstance(held_out, int):
            held_out = _sample_targets(held_out, split, len(names))
        held_out = split.targets if held_out is None else held_out
        return sorted(set(split.context) - set(held_out)), held_out, False

    context_views = _resolve_request(context, names, skip=explicit_targets)
    if context_views is None:
        context_views = min(CONTEXT_VIEW_COUNT, len(names) - _count_views(held_out))
    if held_out is None:
        held_out = 0 if all_targets else max(min(TARGET_VIEW_COUNT, len(names) - _count_views(context_views)), 0)
    return context_views, held_out, all_targets


def _is_all(request: RequestedViews, names: Sequence[str]) -> bool:
    tokens = _list_tokens(request)
    return [token.lower() for token in find_view_ranges(tokens, names)] == [ALL_VIEWS] and len(tokens) == 1


def _list_tokens(request: RequestedViews) -> list[int | str]:
    return [request] if isinstance(request, str) else list(request) if isinstance(request, list | tuple) else []


def _resolve_request(request: RequestedViews, names: Sequence[str], skip: Sequence[int] = ()) -> ResolvedViews | None:
    """Resolve names and ranges to indices. A range excludes the views in `skip`."""
    if request is None or isinstance(request, int):
        return request
    ranges = find_view_ranges(_list_tokens(request), names)
    skipped = set(expand_view_spec(ranges, names)).intersection(skip)
    expanded = expand_view_spec(request, names)
    return [view for view in resolve_view_indices(expanded, names) if view not in skipped] if expanded else []


def _count_views(request: ResolvedViews | None) -> int:
    return len(request) if isinstance(request, list) else request or 0


def _list_default_targets(view_count: int) -> list[int]:
    return list(range(FIRST_TARGET, view_count, TARGET_STRIDE))


def _sample_targets(count: int, split: ViewChoice, view_count: int) -> list[int]:
    """Sample `count` targets evenly from `split.targets` or, if that has too few, from all views."""
    if not 0 <= count <= max(view_count - 2, 0):
        raise ValueError(f"targets={count} is out of range: 2 of the {view_count} views are needed as context")
    use_split = len(split.context) < view_count and count <= len(split.targets)
    candidates = split.targets if use_split else range(view_count)
    return [candidates[index] for index in sample_evenly(len(candidates), count)]


# Selecting, validating and loading the views.


class ViewInfo(NamedTuple):
    capture_index: int  # the view's index in the whole capture
    name: str
    role: str  # "context" or "target"

    def to_dict(self) -> dict[str, Any]:
        return {"index": self.capture_index, "name": self.name, "role": self.role}


@dataclass(frozen=True)
class ViewSelection:
    """The views of one job."""

    source: str
    context: Capture  # the input of the reconstruction, without depth
    views: list[ViewInfo]  # the context, then the targets
    ground_truth: Capture  # of `rendered_views`
    rendered_views: list[ViewInfo]  # a subset of the context, then the targets
    warnings: Sequence[str] = ()  # from pose estimation, camera validation and border detection

    @classmethod
    def from_capture(
        cls, source: str, capture: Capture, context: list[int], targets: list[int], rendered_context: list[int]
    ) -> "ViewSelection":
        """Select views of a capture in memory. `rendered_context` lists the context views to render."""
        views, rendered_views = (
            _make_view_infos(capture.names, context_views, targets) for context_views in (context, rendered_context)
        )
        context_capture = replace(capture, depth=None, normals=None).select(context)
        return cls(source, context_capture, views, capture.select(rendered_context + targets).to("cpu"), rendered_views)

    @property
    def scored_role(self) -> str:
        """The role of the scored views: "target", or "context" if there are no targets."""
        return self.views[-1].role

    @property
    def scored(self) -> list[int]:
        """The indices of the scored views in `rendered_views`."""
        return [index for index, view in enumerate(self.rendered_views) if view.role == self.scored_role]

    def iterate_scored_views(self) -> Iterator[Capture]:
        return (self.ground_truth.select([index]) for index in self.scored)


class ViewRequest(NamedTuple):
    context: RequestedViews = None
    targets: RequestedViews = None
    width: int | None = None
    use_all_views: bool = True  # the evidence accepts any number of views, and by default all are used
    all_maps: bool = False


def select_views(capture: Capture | str | PathLike[str], request: ViewRequest, job: Job) -> ViewSelection:
    """Select, validate and load the views of `request`."""
    source = capture if isinstance(capture, Capture) else open_capture(capture, **job.capture_options)
    split = None if isinstance(source, Capture) else source.split
    context, targets, targets_are_remainder = resolve_views(
        request.context, request.targets, source.names, split, request.use_all_views
    )
    pose_record = None if isinstance(source, Capture) else read_pose_record(source.path)
    counts = [len(views) if isinstance(views, list) else views for views in (context, targets)]
    if isinstance(source, Capture):
        if request.width is not None:
            raise ValueError("width applies to a capture on disk; resize one in memory before passing it")
        name, size = "A capture in memory", source.cameras.image_size
    else:
        max_side = GPU_IMAGE_SIDE if request.use_all_views and job.device.type == "cuda" else CPU_IMAGE_SIDE
        max_side = min(max_side, max(source.stored_size(0))) if max_side > CPU_IMAGE_SIDE else max_side
        view_count = len(source) if targets_are_remainder else min(max(sum(counts), 1), len(source))
        name = pose_record["input"] if pose_record else source.path.resolve().name
        size = choose_image_size(source, view_count, request.width, job.device, max_side)
    if not request.use_all_views:
        _check_evidence_limits(counts[0], size)

    selector = ViewSelector(source, name, ValidationOptions(job.check_cameras))
    min_targets = targets if isinstance(targets, int) and isinstance(request.targets, int) else 0
    context_views, held_out = selector.select_views(context, targets, min_targets=min_targets)
    if targets_are_remainder:
        context_views, held_out = selector.select_views(
            context_views, sorted(set(range(len(source))) - set(context_views))
        )
    render_all_context = request.all_maps or len(context_views) <= MAX_RENDERED_CONTEXT_VIEWS
    subset_count = SAMPLED_CONTEXT_VIEW_COUNT if held_out else MAX_RENDERED_CONTEXT_VIEWS
    rendered_count = len(context_views) if render_all_context else subset_count
    rendered_context = [
        context_views[index] for index in select_diverse_views(source.cameras[:, context_views], rendered_count)
    ]
    warnings = [*(pose_record["warnings"] if pose_record else []), *_format_skipped_views(selector.skipped)]
    warnings += filter(None, [selector.warning])
    if isinstance(source, Capture):
        selection = ViewSelection.from_capture(name, source, context_views, held_out, rendered_context)
        return _mask_border(replace(selection, warnings=warnings))
    ground_truth = source.load(rendered_context + held_out, size=size, context=context_views, dtype=torch.uint8)
    if render_all_context:
        context_capture = replace(ground_truth, depth=None, normals=None).select(range(len(context_views)))
    else:
        context_capture = source.load(context_views, size=size, dtype=torch.uint8, depth=False)
    views, rendered_views = (
        _make_view_infos(source.names, part, held_out) for part in (context_views, rendered_context)
    )
    return _mask_border(ViewSelection(name, context_capture, views, ground_truth, rendered_views, warnings))


def _mask_border(selection: ViewSelection) -> ViewSelection:
    """Mask a border common to the context views in all views, so that the sweep does not match its outline."""
    context = selection.context
    if context.alphas is not None:
        return selection
    masks = None if context.masks is None else context.masks[0]
    # The images can be on the CPU, where the job's backend may not run.
    content_mask = find_content_mask(context.images[0], context.cameras, masks, backend="reference")
    if content_mask is None:
        return selection

    def apply_mask(capture: Capture) -> Capture:
        inside = content_mask.to(capture.images.device).repeat(1, len(capture), 1, 1)
        return replace(capture, masks=inside if capture.masks is None else inside & capture.masks)

    warnings = [*selection.warnings, BORDER_WARNING.format(float((~content_mask).float().mean()))]
    return replace(
        selection, context=apply_mask(context), ground_truth=apply_mask(selection.ground_truth), warnings=warnings
    )


def _make_view_infos(names: Sequence[str], context: list[int], targets: list[int]) -> list[ViewInfo]:
    return [
        ViewInfo(index, names[index], role)
        for role, views in (("context", context), ("target", targets))
        for index in views
    ]


def _format_skipped_views(reasons: list[str]) -> list[str]:
    """Return warnings for the first `MAX_LISTED_NAMES` skipped views, and a count of the rest."""
    remainder = [f"Left out {len(reasons) - MAX_LISTED_NAMES:,} more views."] if len(reasons) > MAX_LISTED_NAMES else []
    return [*(f"Left out {reason}." for reason in reasons[:MAX_LISTED_NAMES]), *remainder]


def _check_evidence_limits(view_count: int, size: tuple[int, int]) -> None:
    if view_count > MAX_EVIDENCE_VIEWS or view_count * math.prod(size) > MAX_EVIDENCE_PIXELS:
        raise ValueError(
            f"{view_count:,} context views of {size[1]}x{size[0]} are over the limit for a model or a diagnostic, "
            f"which is {MAX_EVIDENCE_VIEWS} views and {MAX_EVIDENCE_PIXELS:,} pixels; "
            "use fewer views or a smaller width"
        )
