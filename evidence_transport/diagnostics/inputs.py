"""Realistic inputs for each operator and size, generated on the CPU in FP32 from a fixed seed."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from ..data import Capture, procedural_room
from ..geometry import Grid, HashGridLevels
from ..geometry.validation import check_positive_sizes
from ..ops import splat
from ..ops.validation import check_count

OperatorInputs = dict[str, Any]


class ProblemSize(NamedTuple):
    """The dimensions from which each operator's input shapes are derived."""

    views: int
    image: tuple[int, int]
    grid: tuple[int, int, int]
    samples: int  # per ray
    channels: int
    rays: int  # for the operators that take a flat batch
    points: int


SIZES = {
    "tiny": ProblemSize(views=4, image=(18, 23), grid=(7, 5, 6), samples=9, channels=3, rays=37, points=301),
    "small": ProblemSize(views=4, image=(48, 64), grid=(24, 16, 24), samples=32, channels=3, rays=4096, points=2**15),
    "awkward": ProblemSize(
        views=5, image=(101, 135), grid=(37, 29, 51), samples=63, channels=7, rays=20_011, points=300_007
    ),
    "full": ProblemSize(
        views=4, image=(128, 160), grid=(48, 32, 48), samples=64, channels=3, rays=40_960, points=1_474_560
    ),
    "large": ProblemSize(
        views=8, image=(480, 640), grid=(128, 128, 128), samples=128, channels=3, rays=2**18, points=2**23
    ),
}
MAX_LAYER_COUNT = 6
MLP_TENSORS = ("inputs", *[f"{name}[{index}]" for name in ("weights", "biases") for index in range(MAX_LAYER_COUNT)])
ROOM_BOUNDS = [[[-6.0, -4.0, 0.05], [6.0, 4.0, 12.05]]]


def check_sizes(sizes: Mapping[str, Any]) -> dict[str, Any]:
    """Validate `sizes` as fields of `ProblemSize` and return them as positive integers."""
    checked: dict[str, Any] = {}
    for name, value in sizes.items():
        if name not in ProblemSize._fields:
            raise ValueError(f"there is no size {name!r}; the sizes are {', '.join(ProblemSize._fields)}")
        axes = {"image": "hw", "grid": "DHW"}.get(name)
        checked[name] = check_count(name, value, 1) if axes is None else check_positive_sizes(name, value, axes)
    return checked


@functools.lru_cache(maxsize=2)
def make_room(size: ProblemSize) -> Capture:
    return procedural_room(views=size.views, size=size.image)


def _get_surface_points(size: ProblemSize) -> Tensor:
    capture = make_room(size)
    assert capture.depth is not None
    origins, directions = capture.cameras.rays()
    return (origins + capture.depth.movedim(2, -1) * directions).flatten(1, 3)


def make_evidence_inputs(size: ProblemSize) -> OperatorInputs:
    return {
        "images": make_room(size).images,
        "cameras": make_room(size).cameras,
        "grid": Grid(torch.tensor(ROOM_BOUNDS), size.grid),
    }


def make_profile_inputs(size: ProblemSize) -> OperatorInputs:
    return {"scores": 0.6 + 0.3 * torch.rand(size.points, 5), "valid": torch.rand(size.points, 5) < 0.85}


def make_splat_inputs(size: ProblemSize) -> OperatorInputs:
    """Return points near the room's surfaces, in pixel order."""
    surface = _get_surface_points(size)
    points = surface[:, torch.arange(size.points) * surface.shape[1] // size.points]
    grid = make_evidence_inputs(size)["grid"]
    g = grid.to_grid(points + 0.2 * torch.randn_like(points))
    g += 0.01 * ((2 * g - (2 * g).round()).abs() < 2e-3)  # avoids gradient discontinuities at cell centres and faces
    return {"points": grid.to_world(g), "values": torch.randn(1, size.points, size.channels), "grid": grid}


def make_sample_grid_inputs(size: ProblemSize) -> OperatorInputs:
    """Return the points of `make_splat_inputs` and a channels-last feature volume."""
    inputs = make_splat_inputs(size._replace(channels=1))
    volume = torch.randn(1, *size.grid, size.channels).movedim(-1, 1)
    return {"volume": volume, "points": inputs["points"], "grid": inputs["grid"]}


def make_composite_inputs(size: ProblemSize) -> OperatorInputs:
    """Return rays with a low background density and one Gaussian density peak each."""
    distance = torch.arange(size.samples) / size.samples - 1.2 * torch.rand(size.rays, 1)
    density = 0.3 * torch.rand_like(distance) + 30 * torch.exp(-(distance / 0.08).square().clamp(max=30))
    deltas = (0.5 + torch.rand_like(density)) / size.samples
    return {"density": density, "deltas": deltas, "values": torch.rand(size.rays, size.samples, size.channels)}


def make_harmonics_inputs(size: ProblemSize) -> OperatorInputs:
    """Return unmasked directions and coefficients of degree 3."""
    return {"degrees_to_use": 3, "dirs": 3 * torch.randn(size.points, 3), "coeffs": torch.randn(size.points, 16, 3)}


def get_cost_volume_size(size: ProblemSize) -> ProblemSize:
    """Return `size` at a quarter of the image resolution, as for the features of a stereo network."""
    height, width = (max(n // 4, min(n, 12)) for n in size.image)
    return size._replace(image=(height, width), channels=32 if size.samples >= 64 else size.channels + 2)


def make_cost_volume_inputs(size: ProblemSize) -> OperatorInputs:
    return {
        "features": torch.randn(1, size.views, size.channels, *size.image) / size.channels**0.5,
        "cameras": make_room(size).cameras,
        "depths": 1 / torch.linspace(0.05, 0.8, size.samples).repeat(1, size.views, 1),
    }


def make_semi_global_inputs(size: ProblemSize) -> OperatorInputs:
    costs = torch.rand(size.views, *size.image, size.samples)
    return {"costs": costs, "jumps": 0.2 + torch.rand(size.views, 2, *size.image), "step": 0.15}


def make_render_inputs(size: ProblemSize) -> OperatorInputs:
    """Return a state of the room that resembles a partly trained one, and the room's cameras."""
    grid, surface = make_evidence_inputs(size)["grid"], _get_surface_points(size)
    support = 1 - torch.exp(-splat(surface, torch.ones_like(surface[..., :1]), grid, backend="reference"))
    return {
        "density_logits": 7 * support - 4 + 0.5 * torch.randn_like(support),
        "color": torch.rand(1, 3, *size.grid),
        "support": support,
        "grid": grid,
        "cameras": make_room(size).cameras,
        "samples": size.samples,
    }


def get_render_rays_size(size: ProblemSize) -> ProblemSize:
    """Return `size` adapted to `render_rays`; "large" becomes 16,384 rays through 256^3 cells."""
    scale, (depth, height, width) = 2 if size.samples >= 64 else 1, size.grid
    grid = scale * depth, scale * height, scale * width
    return size._replace(grid=grid, rays=min(size.rays, 2**14), channels=27, samples=size.samples * scale**2)


def make_render_rays_inputs(size: ProblemSize) -> OperatorInputs:
    """Return incoherent rays through a smooth, channels-last random field with 10% of its cells occupied.

    With 3, 12, 27 or 48 channels, the colours are spherical harmonic coefficients.
    """
    coarse = torch.randn(1, 1, *[max(n // 16, 3) for n in size.grid])
    field = torch.nn.functional.interpolate(coarse, size.grid, mode="trilinear")
    threshold = field.flatten()[:: field.numel() // 10**5 + 1].quantile(0.9)
    origins = 3 * torch.nn.functional.normalize(torch.randn(1, size.rays, 3), dim=-1)
    inputs = {
        "density_logits": (8 * (field - threshold) - 2).clamp(-8, 4),
        "color": torch.randn(1, *size.grid, size.channels).mul_(0.5).movedim(-1, 1),
        "grid": Grid(torch.tensor([[[-1.0] * 3, [1.0] * 3]]), size.grid),
        "density_scale": 40.0,
        "origins": origins,
        "directions": 1.6 * torch.rand_like(origins) - 0.8 - origins,
        "samples": size.samples,
        "jitter": torch.rand(1, size.rays),
        "occupancy": field > threshold,
        "outputs": ("rgb", "depth", "visibility"),
    }
    degree = {3: 0, 12: 1, 27: 2, 48: 3}.get(size.channels)
    return inputs if degree is None else inputs | {"sh_degree": degree}


# Operators on ray samples.


def get_packed_ray_size(size: ProblemSize) -> ProblemSize:
    """Return `size` adapted to packed rays: 8,192 rays of 32 samples for "full", and 65,536 of 128 for "large"."""
    if size.samples == 64:
        return size._replace(rays=8192, samples=32)
    return size._replace(rays=min(size.rays, 2**16))


def make_render_samples_inputs(size: ProblemSize) -> OperatorInputs:
    """Return the densities of `make_composite_inputs` on packed rays of 0 to 2 * `size.samples` samples."""
    dense = make_composite_inputs(size._replace(samples=2 * size.samples))
    lengths = torch.randint(2 * size.samples + 1, (size.rays, 1))
    lengths[0] = 2 * size.samples
    is_valid, ends = torch.arange(2 * size.samples) < lengths, 2 + dense["deltas"].cumsum(-1)
    return {
        "density": dense["density"][is_valid],
        "t_starts": (ends - dense["deltas"])[is_valid],
        "t_ends": ends[is_valid],
        "values": dense["values"][is_valid],
        "background": torch.rand(size.channels),
        "ray_indices": is_valid.nonzero()[:, 0].contiguous(),
        "n_rays": size.rays,
    }


def make_scan_inputs(size: ProblemSize) -> OperatorInputs:
    """Return per-sample transmittances, whose cumulative product is the transmittance along the ray."""
    inputs = make_render_samples_inputs(size._replace(channels=1))
    transmittances = torch.exp(-inputs["density"] * (inputs["t_ends"] - inputs["t_starts"]))
    lengths = inputs["ray_indices"].bincount(minlength=size.rays)
    packed_info = torch.stack([lengths.cumsum(0) - lengths, lengths], -1)
    return {"values": transmittances.clamp(min=0.01), "product": True, "exclusive": True, "packed_info": packed_info}


def make_distortion_inputs(size: ProblemSize) -> OperatorInputs:
    inputs = make_render_samples_inputs(size._replace(channels=1))
    weights = torch.rand_like(inputs["density"]) / size.samples
    return {"weights": weights} | {name: inputs[name] for name in ("t_starts", "t_ends", "ray_indices", "n_rays")}


def make_importance_sampling_inputs(size: ProblemSize) -> OperatorInputs:
    """Return a proposal distribution over 2 * `size.samples` intervals, from which `size.samples` are drawn."""
    dense = make_composite_inputs(size._replace(samples=2 * size.samples + 1, channels=1))
    cdfs = (dense["density"] + 0.5).cumsum(-1)
    cdfs = (cdfs - cdfs[:, :1]) / (cdfs[:, -1:] - cdfs[:, :1])
    return {"edges": dense["deltas"].cumsum(-1), "cdfs": cdfs, "count": size.samples}


def make_traverse_grids_inputs(size: ProblemSize) -> OperatorInputs:
    """Return incoherent rays through a 10% occupied grid, with `size.samples` steps across half of its box."""
    field = make_render_rays_inputs(size._replace(channels=1))
    return {
        "origins": field["origins"][0],
        "directions": torch.nn.functional.normalize(field["directions"][0], dim=-1),
        "grids": field["occupancy"][0],
        "boxes": field["grid"].bounds.flatten(1),
        "step": 1 / size.samples,
        "near": field["jitter"][0] / size.samples,
    }


# Neural field operators.


def get_hash_grid_size(size: ProblemSize) -> ProblemSize:
    """Return `size` with at most 2^18 points, or 2^20 if it is "large", and `size.samples` of them on each ray."""
    point_count = min(size.points, 2**20 if size == SIZES["large"] else 2**18)
    return size._replace(points=point_count, rays=max(point_count // size.samples, 1))


def make_hash_grid_inputs(size: ProblemSize) -> OperatorInputs:
    """Return points in ray order; with as many `rays` as `points` they are incoherent. "full" is Instant-NGP's grid."""
    level_count = min(max(size.samples // 4, 3), 16)
    levels = HashGridLevels(3, level_count, level_count, 1.4472692, level_count + 3)
    sample_count = math.ceil(size.points / size.rays)
    step = math.sqrt(3) / 16 / max(size.samples, sample_count)
    origins, directions = 0.11 + 0.78 * torch.rand(size.rays, 1, 3), normalize(torch.randn(size.rays, 1, 3), dim=-1)
    points = origins + directions * step * torch.arange(sample_count)[:, None]
    table = make_hash_table(levels, feature_count=min(1 << size.channels.bit_length() - 1, 8))
    return {"points": points.flatten(0, 1)[: size.points], "table": table, "levels": levels}


def make_hash_table(levels: HashGridLevels, feature_count: int) -> Tensor:
    """Return a random table whose amplitude is inversely proportional to each level's resolution.

    The error of an FP32 position grows with the resolution, so this table gives every level the same error bound.
    """
    amplitudes = [levels.base_resolution / level.resolution for level in levels.layout]
    parts = [2 * torch.rand(level.size, feature_count) - 1 for level in levels.layout]
    return torch.cat([part * amplitude for part, amplitude in zip(parts, amplitudes, strict=True)])


def get_mlp_size(size: ProblemSize) -> ProblemSize:
    """Return `size` with the point count of `get_hash_grid_size`, and with at most 64 `samples`."""
    return size._replace(points=get_hash_grid_size(size).points, samples=min(size.samples, 64))


def make_mlp_inputs(size: ProblemSize) -> OperatorInputs:
    """Return `size.points` rows, and two hidden ReLU layers that are `size.samples` wide. "full" is 32-64-64-16."""
    width = max(size.samples, 8)
    return make_mlp_layers((size.points,), (width // 2, width, width, width // 4), has_biases=False)


def make_mlp_layers(leading_shape: Sequence[int], sizes: Sequence[int], has_biases: bool) -> OperatorInputs:
    """Return random inputs and layers that are well conditioned enough for BF16.

    The last layer's weights are not negative, so that its outputs do not cancel. They connect separate groups of units,
    since a dense positive matrix has nearly rank 1, and would let the whole gradient of a bias cancel.
    """
    arguments = {"inputs": torch.randn(*leading_shape, sizes[0])}
    for index, (column_count, row_count) in enumerate(itertools.pairwise(sizes)):
        weights = torch.randn(row_count, column_count) / math.sqrt(column_count)
        if index == len(sizes) - 2:
            group_count = min(row_count, column_count, 4)
            is_connected = (torch.arange(row_count)[:, None] - torch.arange(column_count)) % group_count == 0
            weights = weights.abs() * is_connected * group_count / math.sqrt(column_count)
        arguments[f"weights[{index}]"] = weights
        if has_biases:
            arguments[f"biases[{index}]"] = (1 + torch.rand(row_count)) / 4
    return arguments
