"""Deterministic inputs with one axis just past a block size, for every axis that a kernel would tile.

An input factory takes one size per axis and returns one set of arguments per code path (dense, packed, ...).
Every index of every axis, the last one included, must affect the outputs: rays are translucent, points are inside the
grid, and every cell is visible. The inputs must also be well conditioned enough for FP32 to meet the accuracy bounds.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..diagnostics.inputs import OperatorInputs, make_hash_table, make_mlp_layers
from ..geometry import Cameras, Grid, HashGridLevels
from ..ops.validation import check_count
from ..seeding import use_seed

SMALLEST_BLOCK = 8


class Axis(NamedTuple):
    base_size: int  # the size while another axis is tested
    largest_block: int  # the default sizes are 1 past each power of two up to this one
    min_size: int = 1


class BoundarySpec(NamedTuple):
    input_factory: Callable[..., list[OperatorInputs]]  # takes each axis's size by name; returns FP32 arguments
    axes: dict[str, Axis]

    def make_inputs(self, sizes: Mapping[str, int]) -> list[OperatorInputs]:
        """Return the arguments for each code path, on the CPU and from a fixed seed. Other axes get `base_size`."""
        with use_seed(0):
            return self.input_factory(**{name: sizes.get(name, axis.base_size) for name, axis in self.axes.items()})


def resolve_sizes(name: str, sizes: Mapping[str, int | Iterable[int]] | None) -> dict[str, list[int]]:
    """Return the ascending sizes to test on each axis of operator `name`: those in `sizes`, or else the defaults."""
    axes = BOUNDARY_SPECS[name].axes
    if sizes is not None and not isinstance(sizes, Mapping):
        raise TypeError(
            f"sizes must map axis names to sizes, as in {{{next(iter(axes))!r}: [65, 1000]}}, not {sizes!r}"
        )
    resolved = {
        axis_name: [2**power + 1 for power in range(axis.largest_block.bit_length()) if 2**power >= SMALLEST_BLOCK]
        for axis_name, axis in axes.items()
    }
    for axis_name, requested in (sizes or {}).items():
        if axis_name not in axes:
            raise ValueError(f"sizes has the axis {axis_name!r}, but the axes of {name} are {', '.join(axes)}")
        requested_sizes = requested if isinstance(requested, Iterable) else [requested]
        label, min_size = f"sizes[{axis_name!r}]", axes[axis_name].min_size
        resolved[axis_name] = sorted({check_count(label, size, min_size) for size in requested_sizes})
    return resolved


def _draw_uniform(low: float, high: float, *shape: int) -> Tensor:
    return low + (high - low) * torch.rand(shape)


def _get_grid_shape(sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(max(sizes[name], sizes["grid_side"]) for name in ("grid_depth", "grid_height", "grid_width"))


def _get_image_size(sizes: Mapping[str, int]) -> tuple[int, int]:
    return max(sizes["image_height"], sizes["image_side"]), max(sizes["image_width"], sizes["image_side"])


def _make_cube_grid(shape: tuple[int, ...]) -> Grid:
    return Grid(torch.tensor([[[-1.0] * 3, [1.0] * 3]]), shape)


def _make_poses(forward: Tensor, distance: float) -> Tensor:
    """Return poses [1,V,4,4] that look at the origin from `distance`, along the directions `forward` [V,3]."""
    forward = normalize(forward, dim=-1)
    up = torch.tensor([0.0, 1.0, 0.0]) + _draw_uniform(-0.05, 0.05, len(forward), 3)
    right = normalize(torch.linalg.cross(up, forward), dim=-1)
    poses = torch.eye(4).repeat(1, len(forward), 1, 1)
    poses[0, :, :3] = torch.stack([right, torch.linalg.cross(forward, right), forward, -distance * forward], -1)
    return poses


def _make_cameras(poses: Tensor, low: Tensor, high: Tensor, image_size: tuple[int, int]) -> Cameras:
    """Return cameras whose images cover the normalized coordinates (x/z, y/z) from `low` to `high` [V,2].

    Both limits project 0.4 pixels inside the outermost pixel centres, so that reading there uses the border pixels.
    """
    focal = (torch.tensor(image_size[::-1]) - 1.8).clamp(min=0.2) / (high - low).clamp(min=1e-2)
    intrinsics = torch.diag_embed(torch.cat([focal, torch.ones(len(focal), 1)], -1))
    intrinsics[:, :2, 2] = 0.4 - focal * low
    return Cameras(intrinsics[None], poses, image_size)


def _make_diagonal_rays(ray_count: int) -> tuple[Tensor, Tensor]:
    """Return origins and unit directions [N,3] of rays that exit the cube by its +x, +y and +z faces, cyclically."""
    origins = _draw_uniform(-1.4, -1.2, ray_count, 3)
    exits = _draw_uniform(0.5, 0.9, ray_count, 3).scatter(1, torch.arange(ray_count)[:, None] % 3, 1.0)
    return origins, normalize(exits - origins, dim=-1)


def _make_packing(ray_count: int, sample_count: int) -> tuple[Tensor, Tensor]:
    """Return a mask [R,S] of uneven rays, of which the first and the last are full, and their `packed_info` [R,2]."""
    lengths = torch.randint(sample_count + 1, (ray_count,))
    lengths[[0, -1]] = sample_count
    return torch.arange(sample_count) < lengths[:, None], torch.stack([lengths.cumsum(0) - lengths, lengths], -1)


def _make_layouts(per_sample: dict[str, Tensor], **options: object) -> list[OperatorInputs]:
    """Return the tensors [R,S,...] dense, packed with `packed_info`, and packed with `ray_indices`."""
    mask, packed_info = _make_packing(*next(iter(per_sample.values())).shape[:2])
    packed = {name: tensor[mask] for name, tensor in per_sample.items()}
    indices = {"ray_indices": torch.repeat_interleave(packed_info[:, 1]), "n_rays": len(mask)}
    return [per_sample | options, packed | options | {"packed_info": packed_info}, packed | options | indices]


def _make_intervals(ray_count: int, sample_count: int) -> dict[str, Tensor]:
    edges = _draw_uniform(0.05, 0.15, ray_count, sample_count + 1).cumsum(-1)
    return {"t_starts": edges[:, :-1].contiguous(), "t_ends": edges[:, 1:].contiguous()}


def _make_density(ray_count: int, sample_count: int) -> Tensor:
    """Return densities [R,S] that give each ray an optical depth near 1, on intervals about 0.1 long."""
    return _draw_uniform(7, 13, ray_count, sample_count) / sample_count


def _make_point_inputs(sizes: Mapping[str, int]) -> OperatorInputs:
    """Return a grid and points that cover each of its axes. The last point is next to the last cell's centre.

    The cell size and the points are dyadic fractions, so that FP32 represents the grid coordinates exactly.
    """
    shape = _get_grid_shape(sizes)
    point_count, extent = max(sizes["points"], *shape), torch.tensor(shape[::-1])
    cells = torch.stack([torch.randperm(point_count) % max(side - 1, 1) for side in shape[::-1]], -1)
    coordinates = cells + (2 * torch.randint(1, 15, (point_count, 3)) + 1) / 32
    coordinates[-1] = extent - 1.25
    points = (coordinates.minimum(extent - 0.75) + 0.5 - extent / 2) / 4
    return {"points": points[None], "grid": Grid(torch.stack([-extent / 8, extent / 8])[None], shape)}


def _make_mass_inputs(profiles: int, candidates: int) -> list[OperatorInputs]:
    scores = _draw_uniform(0.4, 0.5, profiles, candidates)
    scores[:, [0, -1]] += 0.05 * math.log(candidates)  # concentrates the softmax in the first and the last block
    valid = torch.rand(profiles, candidates) < 0.9
    valid[:, [0, -1]] = valid[-1] = True
    return [{"scores": scores}, {"scores": scores, "valid": valid}]


def _make_splat_inputs(**sizes: int) -> list[OperatorInputs]:
    inputs = _make_point_inputs(sizes)
    inputs["values"] = _draw_uniform(0.5, 1, *inputs["points"].shape[:2], sizes["channels"])
    return [inputs, inputs | {"mode": "nearest"}]


def _make_sample_grid_inputs(**sizes: int) -> list[OperatorInputs]:
    inputs = _make_point_inputs(sizes)
    volume = _draw_uniform(0.5, 1, 1, sizes["channels"], *inputs["grid"].shape)
    channels_last = volume.contiguous(memory_format=torch.channels_last_3d)
    return [
        inputs | {"volume": volume},
        inputs | {"volume": channels_last},
        inputs | {"volume": volume, "mode": "nearest"},
    ]


def _make_composite_inputs(rays: int, samples: int, channels: int) -> list[OperatorInputs]:
    deltas, values = _draw_uniform(0.05, 0.15, rays, samples), _draw_uniform(0.5, 1, rays, samples, channels)
    return [{"density": _make_density(rays, samples), "deltas": deltas, "values": values}]


def _make_harmonics_inputs(points: int) -> list[OperatorInputs]:
    return [{"degrees_to_use": 3, "dirs": torch.randn(points, 3), "coeffs": _draw_uniform(-1, 1, points, 16, 3)}]


def _make_cost_volume_inputs(**sizes: int) -> list[OperatorInputs]:
    view_count, channel_count, image_size = sizes["views"], sizes["channels"], _get_image_size(sizes)
    poses = _make_poses(torch.tensor([0.0, 0.0, 1.0]) + _draw_uniform(-0.03, 0.03, view_count, 3), distance=3)
    half_width = torch.linspace(0.3, 0.4, view_count)[:, None].expand(
        -1, 2
    )  # the last view's frustum covers the first's
    inputs = {
        "features": _draw_uniform(0.2, 1, 1, view_count, channel_count, *image_size) / channel_count**0.5,
        "cameras": _make_cameras(poses, -half_width, half_width, image_size),
        "depths": _draw_uniform(2, 4, 1, view_count, sizes["planes"]),
    }
    return [inputs, inputs | {"reduce": "variance"}]


def _make_semi_global_inputs(**sizes: int) -> list[OperatorInputs]:
    image_size = _get_image_size(sizes)
    costs = _draw_uniform(0.2, 1, sizes["views"], *image_size, sizes["labels"])
    return [{"costs": costs, "jumps": _draw_uniform(0.2, 1.2, sizes["views"], 2, *image_size), "step": 0.15}]


def _make_evidence_inputs(**sizes: int) -> list[OperatorInputs]:
    view_count, image_size, grid = sizes["views"], _get_image_size(sizes), _make_cube_grid(_get_grid_shape(sizes))
    poses = _make_poses(torch.tensor([0.0, 0.0, 1.0]) + _draw_uniform(-0.15, 0.15, view_count, 3), distance=4)
    in_camera = (grid.centers().reshape(1, -1, 3) - poses[0, :, None, :3, 3]) @ poses[0, :, :3, :3]
    projected = in_camera[..., :2] / in_camera[..., 2:]
    cameras = _make_cameras(poses, projected.amin(1), projected.amax(1), image_size)
    return [{"images": _draw_uniform(0.4, 0.6, 1, view_count, 3, *image_size), "cameras": cameras, "grid": grid}]


def _make_render_variants(sizes: Mapping[str, int], rays: OperatorInputs) -> list[OperatorInputs]:
    """Return a translucent state along `rays`, with a sample count and with a step. Samples skip no layer of cells."""
    grid = _make_cube_grid(_get_grid_shape(sizes))
    sample_count = max(sizes["samples"], *grid.shape)
    # A ramp keeps the normals along a ray aligned; normals that cancel are not compared.
    logits = 0.5 * grid.centers().sum(-1)[:, None] - 1 + torch.rand(1, 1, *grid.shape) / max(grid.shape) / 2
    color, support = _draw_uniform(0.3, 1, 1, sizes["channels"], *grid.shape), torch.rand_like(logits)
    inputs = rays | {"grid": grid, "density_logits": logits, "color": color, "support": support}
    return [inputs | {"samples": sample_count}, inputs | {"step": 2.7 / sample_count}]


def _make_render_inputs(**sizes: int) -> list[OperatorInputs]:
    poses = _make_poses(_draw_uniform(0.95, 1.05, sizes["views"], 3), distance=4)
    half_width = torch.full((sizes["views"], 2), 0.05)
    return _make_render_variants(
        sizes, {"cameras": _make_cameras(poses, -half_width, half_width, _get_image_size(sizes))}
    )


def _make_render_rays_inputs(**sizes: int) -> list[OperatorInputs]:
    origins, directions = _make_diagonal_rays(sizes["rays"])
    return _make_render_variants(sizes, {"origins": origins[None], "directions": directions[None]})


def _make_render_samples_inputs(rays: int, samples: int, channels: int) -> list[OperatorInputs]:
    per_sample = {"density": _make_density(rays, samples), "values": _draw_uniform(0.5, 1, rays, samples, channels)}
    per_sample |= _make_intervals(rays, samples)
    from_alphas = per_sample | {"density": per_sample["density"] / 15, "from_alphas": True}
    return [*_make_layouts(per_sample, background=torch.rand(channels)), from_alphas]


def _make_scan_inputs(rays: int, samples: int) -> list[OperatorInputs]:
    terms = _draw_uniform(0.5, 1, rays, samples)
    # The running product decays to about 1/2, through factors that are not all close to 1.
    factors = torch.exp(terms.diff(prepend=terms[:, :1]) - terms / samples)
    return [
        inputs
        for product, values in ((False, terms), (True, factors))
        for exclusive in (False, True)
        for inputs in _make_layouts({"values": values}, product=product, exclusive=exclusive)
    ]


def _make_distortion_inputs(rays: int, samples: int) -> list[OperatorInputs]:
    return _make_layouts({"weights": _draw_uniform(0.5, 1, rays, samples) / samples} | _make_intervals(rays, samples))


def _make_importance_sampling_inputs(rays: int, samples: int, edges: int) -> list[OperatorInputs]:
    increments = _draw_uniform(0.5, 1, 2, rays, edges)
    increments[..., -1] *= max(edges / 2, 1)  # the last bin gets a sample at every size
    positions, cdfs = increments.cumsum(-1) / increments.sum(-1, keepdim=True)
    (mask, packed_info), counts = _make_packing(rays, edges), _make_packing(rays, samples)[1][:, 1]
    return [
        {"edges": positions, "cdfs": cdfs, "count": samples},
        {"edges": positions[mask], "cdfs": cdfs[mask], "count": counts, "packed_info": packed_info},
    ]


def _make_traverse_grids_inputs(**sizes: int) -> list[OperatorInputs]:
    shape, (origins, directions) = _get_grid_shape(sizes), _make_diagonal_rays(sizes["rays"])
    grids = torch.rand(1, *shape) < 0.8
    grids[:, -1] = grids[:, :, -1] = grids[..., -1] = True
    for dim, side in enumerate(shape, 1):
        if side > SMALLEST_BLOCK:  # the first layer differs from the last, which is occupied
            grids.select(dim, 0).fill_(False)
    step = math.ceil(2**21 / max(sizes["samples"], *shape)) / 2**20  # FP32 represents its multiples exactly
    inputs = {"origins": origins, "directions": directions, "grids": grids}
    inputs["boxes"] = _make_cube_grid(shape).bounds.flatten(1)
    return [inputs | {"step": step}, inputs | {"step": 0.0}]


def _make_hash_grid_inputs(points: int, levels: int) -> list[OperatorInputs]:
    """Return one case with `points` points and `levels` levels, of resolutions from 3 to at most 12."""
    layout = HashGridLevels(3, levels, 3, 4 ** (1 / levels), 6)
    return [{"points": torch.rand(points, 3), "table": make_hash_table(layout, 2), "levels": layout}]


def _make_mlp_inputs(rows: int, input_size: int, width: int, output_size: int) -> list[OperatorInputs]:
    """Return one network with two hidden layers. Its terms are positive, so that the last one of each sum matters."""
    inputs = make_mlp_layers((rows,), (input_size, width, width, output_size), has_biases=True)
    inputs["inputs"] = 0.5 + torch.rand(rows, input_size)
    for index in range(3):
        weights = inputs[f"weights[{index}]"]
        inputs[f"weights[{index}]"] = (0.5 + torch.rand_like(weights)) / weights.shape[1]
    return [inputs]


LONG_AXIS = Axis(base_size=3, largest_block=4096)  # rays, samples and points
CHANNEL_AXIS = Axis(base_size=3, largest_block=128)
# `grid_side` and `image_side` set all sides at once, for kernels that tile the flattened cells or pixels.
GRID_AXES = {
    "grid_depth": Axis(4, 128),
    "grid_height": Axis(3, 128),
    "grid_width": Axis(4, 128),
    "grid_side": Axis(1, 16),
}
IMAGE_AXES = {"image_height": Axis(4, 128, 2), "image_width": Axis(4, 128, 2), "image_side": Axis(2, 64, 2)}

_POINT_AXES = {"points": LONG_AXIS, "channels": CHANNEL_AXIS} | GRID_AXES
_SAMPLE_AXES = {"rays": LONG_AXIS, "samples": LONG_AXIS}
_EVIDENCE_SPEC = BoundarySpec(
    _make_evidence_inputs,
    GRID_AXES | IMAGE_AXES | {"image_height": Axis(8, 128, 4), "image_width": Axis(9, 128, 4), "views": Axis(3, 16)},
)
BOUNDARY_SPECS = {
    "profile_scores": _EVIDENCE_SPEC,
    "localization_mass": BoundarySpec(_make_mass_inputs, {"profiles": LONG_AXIS, "candidates": Axis(5, 4096)}),
    "splat": BoundarySpec(_make_splat_inputs, _POINT_AXES),
    "sample_grid": BoundarySpec(_make_sample_grid_inputs, _POINT_AXES),
    "encode_hash_grid": BoundarySpec(_make_hash_grid_inputs, {"points": LONG_AXIS, "levels": Axis(2, 16)}),
    "apply_mlp": BoundarySpec(
        _make_mlp_inputs,
        {"rows": LONG_AXIS, "input_size": Axis(5, 128), "width": Axis(12, 128), "output_size": Axis(3, 128)},
    ),
    "composite": BoundarySpec(_make_composite_inputs, _SAMPLE_AXES | {"channels": CHANNEL_AXIS}),
    "spherical_harmonics": BoundarySpec(_make_harmonics_inputs, {"points": LONG_AXIS}),
    "cost_volume": BoundarySpec(
        _make_cost_volume_inputs, {"planes": Axis(2, 256), "channels": CHANNEL_AXIS, "views": Axis(2, 16)} | IMAGE_AXES
    ),
    "semi_global": BoundarySpec(_make_semi_global_inputs, {"labels": Axis(3, 256), "views": Axis(1, 16)} | IMAGE_AXES),
    "appearance_evidence": _EVIDENCE_SPEC,
    "center_evidence": _EVIDENCE_SPEC,
    "transport_evidence": _EVIDENCE_SPEC,
    "render": BoundarySpec(
        _make_render_inputs,
        {"samples": LONG_AXIS, "channels": CHANNEL_AXIS, "views": Axis(1, 16)} | IMAGE_AXES | GRID_AXES,
    ),
    "render_rays": BoundarySpec(_make_render_rays_inputs, _SAMPLE_AXES | {"channels": CHANNEL_AXIS} | GRID_AXES),
    "render_samples": BoundarySpec(_make_render_samples_inputs, _SAMPLE_AXES | {"channels": CHANNEL_AXIS}),
    "scan": BoundarySpec(_make_scan_inputs, _SAMPLE_AXES),
    "distortion": BoundarySpec(_make_distortion_inputs, _SAMPLE_AXES),
    "importance_sampling": BoundarySpec(_make_importance_sampling_inputs, _SAMPLE_AXES | {"edges": Axis(4, 4096)}),
    "traverse_grids": BoundarySpec(_make_traverse_grids_inputs, _SAMPLE_AXES | GRID_AXES),
}
