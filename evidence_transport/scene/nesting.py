"""Rendering of a state with a nested state: each ray is split at the nested box, and its segments are composited."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..arguments import RENDER_OUTPUTS, SamplingOptions
from ..geometry.projection import intersect_box, normalize_vectors
from ..precision import get_compute_dtype
from ..reference.composite import clamp_opacity
from .state import SceneState

MIN_VISIBILITY = 1e-6  # the renderer's lower limit on the divisor of the depth

# From a state, whose nested state is ignored, and options, to the outputs [B,N,C] in the order of `RENDER_OUTPUTS`.
SegmentRenderer = Callable[[SceneState, SamplingOptions], Sequence[Any]]


def render_nested_rays(
    state: SceneState,
    origins: Tensor,
    directions: Tensor,
    options: SamplingOptions,
    nested_options: SamplingOptions,
    render_segment: SegmentRenderer,
) -> list[Tensor | None]:
    """Render rays [B,N,3] through `state.nested` inside its box, and through `state` in front of and behind that."""
    assert state.nested is not None
    dtype = get_compute_dtype(state.density_logits, origins, state.grid.bounds)
    origins, directions = origins.to(dtype), normalize_vectors(directions.to(dtype))
    path = intersect_box(origins.detach(), directions.detach(), state.nested.grid.bounds.to(dtype))
    box_entry, box_exit = path.near[..., 0], (path.near + path.length)[..., 0]  # both 0 for a ray that misses
    names = {*options.outputs, "visibility"} | ({"depth"} if {"point", "distortion"} & {*options.outputs} else set())
    overrides: dict[str, Any] = {
        "background": (0.0,),
        "outputs": tuple([name for name in RENDER_OUTPUTS if name in names and name != "point"]),
    }
    segments = [
        dict(zip(RENDER_OUTPUTS, render_segment(segment_state, segment_options._replace(**overrides)), strict=True))
        for segment_state, segment_options in (
            (state, options._replace(far=box_entry.clamp(max=options.far))),
            (state.nested, nested_options),
            (state, options._replace(near=box_exit.clamp(min=options.near))),
        )
    ]
    outputs = _composite_segments(segments)
    visibility = outputs["visibility"]
    if "rgb" in names:
        background = torch.stack([visibility.new_full((), value) for value in options.background])
        outputs["rgb"] = outputs["rgb"] + (1 - visibility) * background
    if "point" in names:
        outputs["point"] = origins + outputs["depth"] * directions
    return [outputs[name] if name in options.outputs else None for name in RENDER_OUTPUTS]


def _composite_segments(segments: list[dict[str, Any]]) -> dict[str, Tensor]:
    """Composite the outputs of consecutive ray segments, each rendered over black, from front to back."""
    transmittance = [torch.ones_like(segments[0]["visibility"])]
    for segment in segments[:-1]:
        transmittance.append(transmittance[-1] * (1 - segment["visibility"]))
    weights = [factor * segment["visibility"] for factor, segment in zip(transmittance, segments, strict=True)]

    def sum_segments(name: str, factors: list[Tensor]) -> Any:
        return sum([factor * segment[name] for factor, segment in zip(factors, segments, strict=True)])

    outputs = {"visibility": clamp_opacity(sum_segments("visibility", transmittance))}
    if segments[0]["rgb"] is not None:
        outputs["rgb"] = sum_segments("rgb", transmittance)
    if segments[0]["depth"] is not None:
        outputs["depth"] = sum_segments("depth", weights) / outputs["visibility"].clamp(min=MIN_VISIBILITY)
    if segments[0]["normal"] is not None:
        outputs["normal"] = normalize(sum_segments("normal", weights), dim=-1, eps=MIN_VISIBILITY)
    if segments[0]["risk"] is not None:
        outputs["risk"] = torch.stack([segment["risk"] for segment in segments]).amin(0)
    if segments[0]["distortion"] is not None:
        # The segments are disjoint, so the terms between two of them depend only on their mean depths.
        outputs["distortion"] = sum_segments("distortion", [factor.square() for factor in transmittance])
        for front, back in ((0, 1), (0, 2), (1, 2)):
            distance = segments[back]["depth"] - segments[front]["depth"]
            outputs["distortion"] = outputs["distortion"] + 2 * weights[front] * weights[back] * distance
    return outputs
