"""For each operator, a Hypothesis strategy for its arguments by name, and its deterministic edge cases.

Each strategy has the name of its operator, by which `check_operator` looks it up. A state is given as its fields.

Examples:
    >>> import hypothesis
    >>> sorted(hypothesis.find(et.testing.cases.composite(), bool))
    ['deltas', 'density', 'values']
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from ..arguments import RENDER_OUTPUTS
from ..diagnostics.inputs import OperatorInputs, ProblemSize, make_mlp_layers
from ..diagnostics.registry import OperatorSpec
from ..geometry import Cameras, Grid
from ..geometry.hash_grid import GRID_KINDS, HashGridLevels
from ..ops.hash_grid import FEATURE_COUNTS, INTERPOLATIONS
from ..reference.mlp import ACTIVATIONS
from ..seeding import use_seed
from .strategies import batches, cameras, dtypes, grids, images, masks, shapes, tensors

PACKED_OPERATORS = ("scan", "distortion", "render_samples", "importance_sampling", "traverse_grids")
FAR_OFFSET = 5e6  # the magnitude of georeferenced coordinates, which need FP64 geometry
EDGE_CASE_SIZE = ProblemSize(views=3, image=(10, 13), grid=(5, 4, 5), samples=4, channels=3, rays=5, points=60)


def _draw_options(draw: st.DrawFn, **options: st.SearchStrategy[Any]) -> OperatorInputs:
    """Draw each option from its strategy, or omit it to select its default."""
    return {name: draw(strategy) for name, strategy in options.items() if draw(st.booleans())}


def _inject_special_values(draw: st.DrawFn, values: Tensor, *special_values: float) -> Tensor:
    """Return `values` with random elements replaced by up to two of `special_values`."""
    for number in draw(st.lists(st.sampled_from(special_values), max_size=2)):
        values = values.masked_fill(draw(tensors(values.shape)) < 0.15, number)
    return values


def translate_far_from_origin(inputs: OperatorInputs) -> OperatorInputs:
    """Return `inputs` with FP64 geometry that is translated by `FAR_OFFSET`."""
    translated: OperatorInputs = {
        name: inputs[name].double() + FAR_OFFSET for name in ("points", "origins") if name in inputs
    }
    translated |= {"directions": inputs["directions"].double()} if "directions" in inputs else {}
    if "grid" in inputs:
        translated["grid"] = Grid(inputs["grid"].bounds.double() + FAR_OFFSET, inputs["grid"].shape)
    if "cameras" in inputs:
        intrinsics, poses = inputs["cameras"].intrinsics, inputs["cameras"].cam_to_world.to(torch.float64, copy=True)
        poses[..., :3, 3] += FAR_OFFSET
        translated["cameras"] = Cameras(intrinsics, poses, inputs["cameras"].image_size)
    return inputs | translated


def _draw_translation(draw: st.DrawFn, inputs: OperatorInputs) -> OperatorInputs:
    return translate_far_from_origin(inputs) if draw(st.integers(0, 4)) == 4 else inputs


def get_point_bounds(grid: Grid, options: OperatorInputs) -> Tensor:
    """Return the box [B,2,3] of `grid` in the coordinates that `options` of `splat` or `sample_grid` select."""
    if options.get("coordinates") != "grid":
        return grid.bounds
    margin = 0.0 if options.get("align_corners") else 0.5
    corners = [[-margin] * 3, [side - 1 + margin for side in reversed(grid.shape)]]
    return grid.bounds.new_tensor(corners).expand_as(grid.bounds)


def _make_packed_info(lengths: list[int]) -> Tensor:
    counts = torch.tensor(lengths, dtype=torch.int64)
    return torch.stack([counts.cumsum(0) - counts, counts], -1)


@st.composite
def _make_layout_strategy(draw: st.DrawFn) -> tuple[tuple[int, ...], tuple[int, ...], OperatorInputs]:
    """Draw a dense or packed layout: the sample shape, the ray shape and the packing options."""
    lengths, kind = st.sampled_from([2, 1, 7, 33, 70, 0]), draw(st.sampled_from(["ray_indices", "packed_info", ""]))
    if not kind:
        rays = tuple(draw(st.lists(st.integers(0, 3), max_size=2)))
        return (*rays, draw(lengths)), rays, {}
    counts = draw(st.lists(lengths, max_size=4))
    info, dtype = _make_packed_info(counts), draw(st.sampled_from([torch.int64, torch.int32]))
    indices = {"ray_indices": torch.repeat_interleave(info[:, 1]).to(dtype), "n_rays": len(counts)}
    return (sum(counts),), (len(counts),), indices if kind == "ray_indices" else {"packed_info": info.to(dtype)}


@st.composite
def _make_interval_strategy(draw: st.DrawFn, shape: tuple[int, ...]) -> OperatorInputs:
    """Draw sorted intervals with gaps, near the origin or far from it."""
    widths, gaps = draw(tensors((2, *shape), 0.01, 0.05))
    ends = (widths + gaps).cumsum(-1) + draw(st.sampled_from([0.0, 50.0]))
    return {"t_starts": ends - widths, "t_ends": ends}


@st.composite
def _make_point_strategy(draw: st.DrawFn) -> OperatorInputs:
    """Draw points in and around a grid, including points on its faces and non-finite points."""
    grid, count = draw(grids(draw(batches()))), draw(st.sampled_from([1, 7, 40, 0]))
    fractions = _inject_special_values(draw, draw(tensors((grid.batch, count, 3), -0.1, 1.1)), 0.0, 1.0, 0.5)
    options = _draw_options(
        draw, valid=masks(fractions.shape[:2]), coordinates=st.just("grid"), mode=st.just("nearest")
    )
    options |= _draw_options(draw, align_corners=st.just(True))
    box = get_point_bounds(grid, options)
    points = _inject_special_values(draw, torch.lerp(box[:, :1], box[:, 1:], fractions), math.nan, math.inf, 3e38)
    inputs = {"points": points, "grid": grid} | options
    return inputs if "coordinates" in options else _draw_translation(draw, inputs)


@st.composite
def _make_volume_strategy(
    draw: st.DrawFn, batch: int, channels: int, shape: tuple[int, ...], low: float = 0.0
) -> Tensor:
    """Draw a channels-first or channels-last volume."""
    volume = draw(tensors((batch, channels, *shape), low, 1))
    return volume.contiguous(memory_format=torch.channels_last_3d) if draw(st.booleans()) else volume


def _draw_profile_options(draw: st.DrawFn) -> OperatorInputs:
    offsets = st.sampled_from([(-1.0, 0.0, 1.0), (-1.25, 0.0, 0.25, 0.75), (0.0,)])
    return _draw_options(draw, offsets=offsets, min_observers=st.integers(1, 3))


def _draw_confidence(draw: st.DrawFn, grid: Grid) -> OperatorInputs:
    return _draw_options(draw, confidence=tensors((grid.batch, 1, *grid.shape)))


@st.composite
def _make_state_strategy(draw: st.DrawFn, is_basic: bool) -> OperatorInputs:
    grid, dtype = draw(grids(draw(batches(2)))), draw(dtypes())
    logits = draw(tensors((grid.batch, 1, *grid.shape), -3, 3)) + draw(st.sampled_from([0.0, -4.0, 5.0]))
    options = _draw_options(draw, density_scale=st.floats(0.2, 3), support=tensors(logits.shape))
    channels = 3
    if not is_basic:
        options |= _draw_options(draw, density_scale=tensors((grid.batch,), 0.2, 3), sh_degree=st.integers(0, 3))
        degree = options.get("sh_degree")
        channels = draw(st.sampled_from([3, 1, 6, 35])) if degree is None else 3 * (degree + 1) ** 2
    color = draw(_make_volume_strategy(grid.batch, channels, draw(st.just(grid.shape) | shapes(3, most=7))))
    return {"grid": grid, "density_logits": logits.to(dtype), "color": color.to(dtype)} | options


def _draw_sampling_options(draw: st.DrawFn, ray_shape: tuple[int, ...]) -> OperatorInputs:
    """Draw the renderer's options for rays of shape `ray_shape`."""
    options = _draw_options(
        draw,
        near=st.floats(0, 3.5) | tensors(ray_shape, 0, 3.5),
        far=st.floats(3, 6) | tensors(ray_shape, 3, 6),
        jitter=st.floats(0.125, 0.875) | tensors(ray_shape),
        occupancy=shapes(3).flatmap(lambda shape: masks((ray_shape[0], 1, *shape))),
        min_weight=st.sampled_from([0.01, 0.1]),
        background=st.just(1.0),
        outputs=st.sampled_from([RENDER_OUTPUTS, ("rgb",), ("depth", "distortion")]),
    )
    count = {"samples": draw(st.sampled_from([3, 1, 40]))}
    return options | (_draw_options(draw, step=st.sampled_from([0.7, 0.09])) or count)


@st.composite
def encode_hash_grid(draw: st.DrawFn) -> OperatorInputs:
    """Draw small grids of every kind, and points in and around the unit cube."""
    levels = HashGridLevels(
        dimensions=draw(st.sampled_from([3, 2, 4])),
        level_count=draw(st.integers(1, 3)),
        base_resolution=draw(st.integers(2, 4)),
        per_level_scale=draw(st.sampled_from([2.0, 1.38191, 1.0])),
        log2_table_size=draw(st.integers(3, 7)),
        kind=draw(st.sampled_from(GRID_KINDS)),
    )
    leading_shape = draw(st.sampled_from([(7,), (1,), (2, 20), (0,)]))
    table = draw(tensors((levels.entry_count, draw(st.sampled_from(FEATURE_COUNTS))), 0.25, 1))
    return {
        "points": draw(tensors((*leading_shape, levels.dimensions), -0.2, 1.2)),
        "table": table.to(draw(dtypes())),
        "levels": levels,
        "interpolation": draw(st.sampled_from(INTERPOLATIONS)),
        "active_levels": draw(st.none() | st.integers(0, levels.level_count)),
    }


@st.composite
def apply_mlp(draw: st.DrawFn) -> OperatorInputs:
    """Draw up to three hidden layers of unequal widths, with every activation."""
    dtype, names = draw(dtypes()), st.sampled_from(list(ACTIVATIONS))
    max_depth = 3 if dtype == torch.float32 else 1  # each BF16 layer rounds by up to half of the bound on the outputs
    widths = draw(st.lists(st.sampled_from([16, 12, 21]), min_size=1, max_size=max_depth))
    sizes = draw(st.sampled_from([5, 16, 140])), *widths, draw(st.sampled_from([13, 16]))
    leading_shape = draw(st.sampled_from([(19,), (2, 35), (0,)]))
    with use_seed(draw(st.integers(0, 2**16))):
        inputs = make_mlp_layers(leading_shape, sizes, has_biases=draw(st.booleans()))
    # exp and sine amplify the rounding error of their arguments, so every layer is a contraction.
    inputs = {name: (tensor / 2).to(dtype) for name, tensor in inputs.items()}
    return inputs | {"activation": draw(names), "output_activation": draw(st.none() | names)}


@st.composite
def scan(draw: st.DrawFn) -> OperatorInputs:
    """Draw dense or packed values, including zeros and sign changes, for every scan mode."""
    (shape, _, packing), product = draw(_make_layout_strategy()), draw(st.booleans())
    values = draw(tensors(shape, 0.7, 1.3) if product else tensors(shape, -0.5, 1))
    values = torch.where(draw(tensors(shape)) < 0.1, values * draw(st.sampled_from([1, 0, -1])), values)
    return {"values": values.to(draw(dtypes())), "product": product, "exclusive": draw(st.booleans())} | packing


@st.composite
def distortion(draw: st.DrawFn) -> OperatorInputs:
    """Draw dense or packed weights and intervals."""
    shape, _, packing = draw(_make_layout_strategy())
    weights = draw(tensors(shape, 0.1, 1)) ** draw(st.sampled_from([1, 4]))
    return {"weights": weights.to(draw(dtypes()))} | draw(_make_interval_strategy(shape)) | packing


@st.composite
def render_samples(draw: st.DrawFn) -> OperatorInputs:
    """Draw dense or packed samples, with densities or alphas and an optional background."""
    (shape, rays, packing), channels, dtype = (
        draw(_make_layout_strategy()),
        draw(st.sampled_from([3, 1, 18])),
        draw(dtypes()),
    )
    optional: dict[str, st.SearchStrategy[object]] = {
        "background": st.sampled_from([(channels,), (*rays, channels), ()]).flatmap(tensors),
        "from_alphas": st.just(True),
        "min_opacity": st.sampled_from([1.0, 2**-7]),
    }
    options = draw(st.fixed_dictionaries({}, optional=optional))
    density = draw(tensors(shape, 0.1, 1)) * (0.3 if "from_alphas" in options else draw(st.sampled_from([5, 30])))
    values = draw(tensors((*shape, channels), -1, 1))
    return (
        {"density": density.to(dtype), "values": values.to(dtype)}
        | draw(_make_interval_strategy(shape))
        | options
        | packing
    )


@st.composite
def importance_sampling(draw: st.DrawFn) -> OperatorInputs:
    """Draw dense or packed CDFs with flat segments, and a scalar or per-ray sample count."""
    sizes, inputs = st.sampled_from([3, 2, 9, 40, 1]), {}
    rays: tuple[int, ...]
    shape: tuple[int, ...]
    if draw(st.booleans()):
        lengths = draw(st.lists(sizes | st.just(0), max_size=4))
        rays, shape, inputs = (len(lengths),), (len(lengths), 40), {"packed_info": _make_packed_info(lengths)}
    else:
        rays = tuple(draw(st.lists(st.integers(0, 3), max_size=2)))
        shape = (*rays, draw(sizes))
    edges = draw(tensors(shape, 0.1, 1)).cumsum(-1)
    cdfs = (draw(tensors(shape, 0.1, 1)) * draw(masks(shape))).cumsum(-1)
    cdfs = (cdfs / cdfs[..., -1:].clamp(min=1)).to(draw(dtypes()))
    if inputs:
        is_valid = torch.arange(40) < inputs["packed_info"][:, 1:]
        edges, cdfs = edges[is_valid], cdfs[is_valid]
    count = draw(st.sampled_from([2, 1, 5, 37]) | tensors(rays, -3, 40).map(lambda values: values.long().relu()))
    jitter = draw(st.fixed_dictionaries({}, optional={"jitter": st.floats(0.125, 0.875) | tensors(rays, 0.01, 0.99)}))
    return inputs | {"edges": edges, "cdfs": cdfs, "count": count} | jitter


@st.composite
def traverse_grids(draw: st.DrawFn) -> OperatorInputs:
    """Draw rays through one or two nested occupancy grids."""
    count, levels = draw(st.sampled_from([3, 1, 12, 0])), draw(st.sampled_from([1, 1, 2]))
    origins = draw(tensors((count, 3), -1, 1)) * draw(st.sampled_from([3.0, 0.5]))
    directions = torch.nn.functional.normalize(draw(tensors((count, 3), -0.9, 0.9)) - origins, dim=-1)
    boxes = (draw(tensors((2, 3), 0.6, 1.2)) * torch.tensor([[-1], [1]])).flatten() * 2 ** torch.arange(levels)[:, None]
    optional: dict[str, st.SearchStrategy[object]] = {
        "cone_angle": st.just(0.1),
        "near": st.floats(0, 2) | tensors((count,), 0, 2),
        "far": st.floats(2, 5) | tensors((count,), 1, 5),
        "limit": st.integers(1, 6),
    }
    grids, step = draw(masks((levels, *draw(shapes(3, most=4))))), draw(st.sampled_from([0.3, 0.13, 0.0]))
    inputs = {"origins": origins, "directions": directions, "grids": grids, "boxes": boxes, "step": step}
    return inputs | draw(st.fixed_dictionaries({}, optional=optional))


@st.composite
def localization_mass(draw: st.DrawFn) -> OperatorInputs:
    """Draw score profiles, with non-finite scores at invalid entries."""
    shape = (*draw(st.lists(st.integers(0, 4), max_size=2)), draw(st.sampled_from([5, 3, 2, 1, 8, 9, 33])))
    options = _draw_options(draw, valid=masks(shape), temperature=st.floats(0.01, 2), min_candidates=st.integers(0, 4))
    half_range = draw(st.sampled_from([3.0, 10.0, 0.1, 0.0])) * options.get("temperature", 0.05)
    scores = draw(tensors(shape, 0.5 - half_range, 0.5 + half_range))
    if "valid" in options:
        scores = torch.where(options["valid"], scores, _inject_special_values(draw, scores, math.nan, math.inf))
    return {"scores": scores.to(draw(dtypes()))} | options


@st.composite
def splat(draw: st.DrawFn) -> OperatorInputs:
    """Draw points and values, with NaN values at invalid points."""
    inputs = draw(_make_point_strategy())
    values = draw(tensors((*inputs["points"].shape[:2], draw(st.sampled_from([1, 3, 4, 6]))), -1, 2))
    if "valid" in inputs:
        values = torch.where(inputs["valid"][..., None], values, _inject_special_values(draw, values, math.nan))
    return inputs | {"values": values.to(draw(dtypes()))}


@st.composite
def sample_grid(draw: st.DrawFn) -> OperatorInputs:
    """Draw points and a volume in either memory format."""
    inputs, channels = draw(_make_point_strategy()), draw(st.sampled_from([1, 3, 4, 12, 27]))
    return inputs | {
        "volume": draw(_make_volume_strategy(inputs["grid"].batch, channels, inputs["grid"].shape, -1)).to(
            draw(dtypes())
        )
    }


@st.composite
def composite(draw: st.DrawFn) -> OperatorInputs:
    """Draw dense samples, including zero and infinite densities and broadcast `deltas`."""
    shape = (*draw(st.lists(st.integers(0, 4), max_size=2)), draw(st.sampled_from([2, 1, 7, 33, 0])))
    density = draw(tensors(shape)) * draw(st.sampled_from([2.0, 20.0, 1e-7]))
    deltas = draw(tensors(draw(st.sampled_from([shape, shape[-1:], ()])), 0.02, 0.3) | st.just(0.125))
    values, dtype = draw(tensors((*shape, draw(st.sampled_from([1, 3, 4, 18]))), -1, 1)), draw(dtypes())
    density = _inject_special_values(draw, density, 0.0, 1e30, math.inf)
    return {"density": density.to(dtype), "deltas": deltas, "values": values.to(dtype)}


@st.composite
def spherical_harmonics(draw: st.DrawFn) -> OperatorInputs:
    """Draw unnormalized directions and coefficients of degree 0 to 4."""
    degree, rows = draw(st.integers(0, 4)), draw(st.lists(st.integers(0, 5), max_size=2))
    dirs = draw(tensors((*rows, 3), -1, 1)) * draw(st.sampled_from([1.0, 1e-3, 1e3]))
    coeffs = draw(tensors((*rows, (degree + 1) ** 2 + draw(st.integers(0, 2)), 3), -1, 1)).to(draw(dtypes()))
    options = _draw_options(draw, masks=masks(rows))
    if options:
        dirs = torch.where(options["masks"][..., None], dirs, _inject_special_values(draw, dirs, math.nan))
    return {"degrees_to_use": degree, "dirs": dirs, "coeffs": coeffs} | options


@st.composite
def cost_volume(draw: st.DrawFn) -> OperatorInputs:
    """Draw features, cameras and depths, including non-positive and NaN depths."""
    batch, views, size = draw(batches(2)), draw(st.sampled_from([2, 3, 1])), draw(shapes(2, 2, 7))
    options = _draw_options(
        draw,
        references=st.lists(st.integers(0, views - 1), min_size=1, max_size=2),
        reduce=st.sampled_from(["sum", "none", "variance"]),
        padding=st.just("zeros"),
        masks=masks((batch, views, *size)),
    )
    leading = batch, len(options.get("references", range(views)))
    options |= _draw_options(draw, sources=tensors((*leading, 2), -1, views).map(lambda values: values.floor().long()))
    channels = draw(st.sampled_from([1, 4, 7, 13, 6, 16]))
    options |= _draw_options(draw, groups=st.sampled_from([g for g in range(1, channels + 1) if channels % g == 0]))
    features = draw(tensors((batch, views, channels, *size), -0.5, 0.5))
    depths = draw(tensors((*leading, draw(st.integers(1, 3)), *draw(st.sampled_from([(), size]))), 1, 5))
    inputs = {"features": features.to(draw(dtypes())), "cameras": draw(cameras(batch, views, size))}
    return _draw_translation(
        draw, inputs | {"depths": _inject_special_values(draw, depths, 0.0, -1.0, math.nan)} | options
    )


@st.composite
def semi_global(draw: st.DrawFn) -> OperatorInputs:
    """Draw matching costs and penalties."""
    count, size, labels = draw(batches(2)), draw(shapes(2)), draw(st.sampled_from([3, 1, 2, 9, 16]))
    costs, jumps = draw(tensors((count, *size, labels), -1, 1)), draw(tensors((count, 2, *size), 0.2, 1.2))
    options = _draw_options(draw, carry=st.floats(0, 1))
    return {"costs": costs.to(draw(dtypes())), "jumps": jumps, "step": draw(st.floats(0.05, 0.5))} | options


@st.composite
def appearance_evidence(draw: st.DrawFn) -> OperatorInputs:
    """Draw images, cameras, a grid and optional masks."""
    batch, views, size = draw(batches(2)), draw(st.sampled_from([3, 3, 3, 2, 1])), draw(shapes(2, 4, 11))
    inputs = {"images": draw(images(batch, views, size)), "cameras": draw(cameras(batch, views, size))}
    return _draw_translation(
        draw, inputs | {"grid": draw(grids(batch))} | _draw_options(draw, masks=masks((batch, views, *size)))
    )


@st.composite
def profile_scores(draw: st.DrawFn) -> OperatorInputs:
    """Draw the arguments of `appearance_evidence`, and profile options."""
    return draw(appearance_evidence()) | _draw_profile_options(draw)


@st.composite
def center_evidence(draw: st.DrawFn) -> OperatorInputs:
    """Draw the arguments of `appearance_evidence`, and an optional confidence volume."""
    inputs = draw(appearance_evidence())
    return inputs | _draw_confidence(draw, inputs["grid"])


@st.composite
def transport_evidence(draw: st.DrawFn) -> OperatorInputs:
    """Draw the arguments of `center_evidence`, profile options and a temperature."""
    return draw(center_evidence()) | _draw_profile_options(draw) | _draw_options(draw, temperature=st.floats(0.05, 1))


@st.composite
def render(draw: st.DrawFn) -> OperatorInputs:
    """Draw a state and cameras, with either basic or all sampling options."""
    is_basic = draw(st.sampled_from([True, True, False]))
    state, views, size = draw(_make_state_strategy(is_basic)), draw(st.integers(1, 2)), draw(shapes(2, most=6))
    inputs = state | {"cameras": draw(cameras(state["grid"].batch, views, size))}
    if is_basic:
        options = {"samples": draw(st.integers(1, 5))} | _draw_options(draw, background=st.just((0.2, 0.5, 0.9)))
        return _draw_translation(draw, inputs | options)
    return _draw_translation(draw, inputs | _draw_sampling_options(draw, (state["grid"].batch, views, *size)))


@st.composite
def render_rays(draw: st.DrawFn) -> OperatorInputs:
    """Draw a state, rays with unnormalized directions, and sampling options."""
    state = draw(_make_state_strategy(is_basic=False))
    views = draw(cameras(state["grid"].batch, 2, draw(shapes(2, most=3))))
    origins, directions = (part.flatten(1, 3) for part in views.rays())
    rays = {"origins": origins, "directions": directions * draw(tensors((*directions.shape[:2], 1), 0.2, 3))}
    return _draw_translation(draw, state | rays | _draw_sampling_options(draw, origins.shape[:2]))


# Deterministic edge cases: all options on a batch of two scenes, and extreme values.


def add_second_scene(inputs: OperatorInputs) -> OperatorInputs:
    """Return `inputs` with a second batch entry, which has reversed data and views and a scaled box."""

    def duplicate_value(value: object) -> object:
        if isinstance(value, Cameras):
            intrinsics, poses = (torch.cat([part, part.flip(1)]) for part in (value.intrinsics, value.cam_to_world))
            return Cameras(intrinsics, poses, value.image_size)
        if isinstance(value, Grid):
            return Grid(torch.cat([value.bounds, 0.83 * value.bounds]), value.shape)
        return torch.cat([value, value.flip(1)]) if isinstance(value, torch.Tensor) else value

    return {name: duplicate_value(value) for name, value in inputs.items()}


def make_empty_batch(inputs: OperatorInputs) -> OperatorInputs:
    """Return `inputs` with a batch size of 0."""

    def slice_to_empty(value: object) -> object:
        if isinstance(value, Grid):
            return Grid(value.bounds[:0], value.shape)
        return value[:0] if isinstance(value, Cameras | torch.Tensor) else value

    return {name: slice_to_empty(value) for name, value in inputs.items()}


def add_random_mask(inputs: OperatorInputs) -> OperatorInputs:
    """Return `inputs` with a random mask, if the operator takes one."""
    for data_name, mask_name in (("images", "masks"), ("features", "masks"), ("dirs", "masks"), ("points", "valid")):
        if data_name in inputs:
            template = inputs[data_name][:, :, 0] if inputs[data_name].ndim == 5 else inputs[data_name][..., 0]
            return inputs | {mask_name: torch.rand(template.shape) < 0.9}
    return inputs


def _generate_extreme_cases(name: str, inputs: OperatorInputs) -> Iterator[OperatorInputs]:
    if name == "localization_mass":
        yield {"scores": torch.tensor([[0.7] * 5, [0, 0, 0, 1, 0]])}
        yield {"scores": torch.tensor([0, math.nan, 0.055, 0]), "valid": torch.tensor([True, False, True, True])}
    if name == "composite":
        for high_density in (1e30, math.inf):
            deltas = torch.tensor([1, 1, 1e10])
            yield {
                "density": torch.tensor([1, high_density, 1]),
                "deltas": deltas,
                "values": torch.tensor([[1.0], [2], [8]]),
            }
        yield {"density": torch.tensor([1e-8]), "deltas": 1.0, "values": torch.ones(1, 1)}
    if "points" in inputs:
        corners = torch.cartesian_prod(*inputs["grid"].bounds[0].T)
        yield add_random_mask(add_second_scene(inputs)) | {"mode": "nearest"}
        yield add_random_mask(add_second_scene(inputs)) | {"align_corners": True}
        outside = torch.tensor([[math.nan, 0, 1], [0, 3e38, 1], [0, 0, -math.inf]])
        yield inputs | {"points": torch.cat([corners, outside, inputs["points"][0, 11:]])[None]}
    if name == "render_rays":
        options = {"outputs": RENDER_OUTPUTS, "support": torch.rand_like(inputs["density_logits"]), "min_weight": 0.01}
        inputs = inputs | {"density_scale": 1.0}
        yield add_second_scene(inputs | options) | {
            "density_scale": torch.tensor([9.0, 5.0]),
            "near": 2.4,
            "samples": 40,
        }
    if "images" in inputs:
        yield inputs | {"images": torch.zeros_like(inputs["images"])}
        yield inputs | {"images": inputs["images"][:, :1], "cameras": inputs["cameras"][:, :1]}
    if "density_logits" in inputs:
        yield _add_background_and_step(inputs)
        for empty_logit in (-20, -math.inf):  # an opaque region next to an empty one
            logits = torch.full_like(inputs["density_logits"], 100)
            logits[:, :, :3] = empty_logit
            yield {name: value for name, value in inputs.items() if name != "occupancy"} | {"density_logits": logits}


def _add_background_and_step(inputs: OperatorInputs) -> OperatorInputs:
    """Return `inputs` with `background` and `step` in the state, and with differentiable cameras."""
    case = {name: value for name, value in inputs.items() if name not in ("samples", "occupancy")}
    case |= {
        "background": torch.rand(1, 3, 3, 5),
        "step": inputs["grid"].diagonal / 9,
        "in_state": ("background", "step"),
    }
    if "cameras" in inputs:
        cameras = inputs["cameras"].resized((2, 4))  # a middle column would follow non-differentiable cell centres
        case |= {"cameras": cameras, "intrinsics": cameras.intrinsics, "cam_to_world": cameras.cam_to_world}
    return case


def make_hash_grid_edge_cases(inputs: OperatorInputs) -> list[OperatorInputs]:
    """Return `inputs` with no points, with the cube's corners, with equal points, and with every option."""
    points, corners = inputs["points"], torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
    return [
        inputs | {"points": points[:0]},
        inputs | {"points": torch.cat([corners, -corners, points])},
        inputs | {"points": points[:1].expand(40, 3)},
        inputs | {"points": points.view(2, -1, 3), "interpolation": "smoothstep", "active_levels": 2},
        inputs | {"table": inputs["table"].bfloat16()},
    ]


def make_mlp_edge_cases(inputs: OperatorInputs) -> list[OperatorInputs]:
    """Return `inputs` with no rows, with no leading axis and in BF16; a single layer; and a deep, wide network."""
    return [
        inputs | {"inputs": inputs["inputs"][:0]},
        inputs | {"inputs": inputs["inputs"][0], "activation": "softplus", "beta": 2.0},
        {name: tensor.bfloat16() for name, tensor in inputs.items()},
        make_mlp_layers((9,), (5, 3), has_biases=True),
        make_mlp_layers((9,), (16, *[128] * 5, 16), has_biases=True) | {"activation": "silu"},
    ]


def generate_packed_edge_cases(name: str, inputs: OperatorInputs) -> Iterator[OperatorInputs]:
    """Yield the registry's `inputs`, and then extreme values for the packed operator `name`."""
    yield inputs
    if name == "scan":
        for exclusive in (False, True):
            yield {"values": torch.tensor([2.0, 0, 3, 0, -1]), "product": True, "exclusive": exclusive}
    if name == "distortion":  # a thin surface far behind the first sample
        starts = torch.tensor([0, 1000, 1000.01, 1000.02])
        yield {"weights": torch.tensor([0, 0.3, 0.4, 0.3]), "t_starts": starts, "t_ends": starts + 0.01}
    if name == "render_samples":
        ends, values = torch.tensor([1.0, 2, 3]), torch.tensor([[1.0], [2], [8]])
        intervals = {"t_starts": ends - 1, "t_ends": ends, "values": values, "background": torch.ones(1)}
        for density in ([1, math.inf, 1], [1e-5, 2e-5, 1e-5], [1e-8, 0, 0], [0.0, 0, 0]):
            yield intervals | {"density": torch.tensor(density)}
        yield intervals | {"density": torch.tensor([0.5, 1, 0.5]), "from_alphas": True}
    if name == "importance_sampling":
        yield {"edges": torch.arange(4.0), "cdfs": torch.zeros(4), "count": 3}
    if name == "traverse_grids":  # along an axis, from inside, away from the box, not finite, and with no direction
        origins = torch.tensor([[-2, 0.1, 0.2], [0.1, 0.2, 0.3], [0, 2, 0], [math.nan, 0, 0], [0, 0, 0]])
        directions = torch.tensor([[1.0, 0, 0], [0, 0, -1], [0, 1, 0], [1, 0, 0], [0, 0, 0]])
        yield inputs | {"origins": origins, "directions": directions, "grids": ~inputs["grids"]}


def generate_edge_cases(spec: OperatorSpec) -> Iterator[OperatorInputs]:
    """Return the edge cases of operator `spec`, generated on the CPU from a fixed seed."""
    with use_seed(0):
        inputs = spec.make_inputs(EDGE_CASE_SIZE)
        if spec.name == "encode_hash_grid":
            return iter(make_hash_grid_edge_cases(inputs))
        if spec.name == "apply_mlp":
            return iter(make_mlp_edge_cases(inputs))
        if spec.name in PACKED_OPERATORS:
            return iter(
                [*generate_packed_edge_cases(spec.name, inputs), spec.make_inputs(EDGE_CASE_SIZE, torch.bfloat16)]
            )
        edge_cases = [
            add_random_mask(add_second_scene(inputs)),
            make_empty_batch(inputs),
            *_generate_extreme_cases(spec.name, inputs),
        ]
        edge_cases.append(edge_cases[0] | {name: edge_cases[0][name].bfloat16() for name in spec.data})
    return iter(edge_cases)
