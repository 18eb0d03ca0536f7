"""Time the public functions outside the operator registry, at a typical size and at 10x the pixels, cells and rows.

A function that replaces plain PyTorch code is timed beside that code, also on very few rows.
"""

import argparse
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import evidence_transport as et
from evidence_transport import color, data, evaluation
from evidence_transport.compat import nerfacc, tinycudann
from evidence_transport.diagnostics import benchmark
from evidence_transport.ops.cpu_fast_paths import HAS_GRID_SAMPLE_SECOND_DERIVATIVE

from .baselines import fields, neural
from .formatting import format_number
from .timing import add_timing_options, use_timing_options

Calls = Iterator[tuple[str, benchmark.TimedFunction]]
IMAGE_SIZES, GRID_SHAPES, ROW_COUNT = {1: (97, 131), 10: (307, 414)}, {1: (41, 27, 45), 10: (88, 58, 98)}, 100_003
SAMPLE_COUNT = 41  # per ray; the mean for packed rays
MIN_SINGLE_RUN_MS = 600  # on a CPU, a call that takes longer is timed once
COMPARISON_ROW_COUNTS = 61, 10_007, 100_070
ORDER_LABELS = "", " + backward", " + second derivative"
MAX_RELATIVE_ERROR = 2e-2  # in norm; rounding moves a few points across discontinuities of the gradient


class Comparison(NamedTuple):
    """A public function and the plain code that it replaces. Both map `inputs` to one tensor."""

    name: str
    function: Callable[..., Tensor]
    plain: Callable[..., Tensor]
    inputs: tuple[Tensor, ...]
    parameters: tuple[Tensor, ...] = ()  # leaves that both functions read
    max_order: int = 1  # of the derivatives that are timed


def make_room(scale: int) -> et.Capture:
    with torch.device("cpu"):
        return data.procedural_room(seed=11, size=IMAGE_SIZES[scale])


@cache
def reconstruct_room(scale: int) -> tuple[et.Capture, tuple[Tensor, et.Cameras], et.Capture, et.SceneState, et.Grid]:
    """Return a room, its context images and cameras, its target views, its reconstructed state and a coarser grid."""
    room = make_room(scale).to(torch.get_default_device())
    views = room.images[:, :4], room.cameras[:, :4]
    state = et.reconstruct(*views)
    return room, views, room.select([4, 5]), state, state.grid.resized(GRID_SHAPES[scale])


def generate_scene_calls(scale: int) -> Calls:
    room, views, targets, state, grid = reconstruct_room(scale)
    points = grid.centers().flatten(1, 3)
    pixel_indices = torch.randint(targets.depth.numel(), (ROW_COUNT * scale // 4,))
    origins, directions = (part.flatten(0, 3)[pixel_indices] for part in targets.cameras.rays())
    yield "reconstruct", partial(et.reconstruct, *views)
    yield "sweep_evidence", partial(et.sweep_evidence, *views, grid)
    model = et.EvidenceModel(channels=8, blocks=2, color_blocks=1)
    yield "EvidenceModel", partial(torch.no_grad()(model.forward), *views, grid)
    yield "render_rays", partial(et.render_rays, state, origins, directions)
    yield "sample_views", partial(et.sample_views, *views, points)
    yield "profile_points", partial(et.profile_points, views[1], grid)
    yield "Cameras.rays", room.cameras.rays
    yield "Cameras.project", partial(room.cameras.project, points)
    yield "data.procedural_room", partial(make_room, scale)
    yield "data.normals_from_depth", partial(data.normals_from_depth, room.depth, room.cameras)


def generate_evaluation_calls(scale: int) -> Calls:
    """Yield the refinement, export and evaluation calls, which require the `cli` extra."""
    _, views, targets, state, grid = reconstruct_room(scale)
    rendering = et.render(state, targets.cameras)
    yield "refine, 20 steps", partial(et.refine, state, *views, steps=20)
    yield "export.point_cloud", partial(et.export.point_cloud, state, views[1])
    yield "export.mesh", partial(et.export.mesh, state, views[1])
    yield "evaluation.score", partial(evaluation.score, rendering, targets, grid)
    yield "evaluation.audit_support", partial(evaluation.audit_support, state.support, state.grid, targets, rendering)
    yield "evaluation.profile_telemetry", partial(evaluation.profile_telemetry, *views, grid)
    with tempfile.TemporaryDirectory() as directory:
        state.save(Path(directory, "state"))  # so that loading can be timed alone
        yield "SceneState.save", partial(state.save, Path(directory, "state"))
        yield "SceneState.load", partial(et.SceneState.load, Path(directory, "state"))


def generate_ray_calls(scale: int) -> Calls:
    count = ROW_COUNT * scale // 10
    indices = torch.randint(count, (count * SAMPLE_COUNT,)).sort().values
    sigmas, starts = torch.rand(2, len(indices))
    rgbs, ends = torch.rand(len(indices), 3), starts + 0.05

    def make_renderer(shape: tuple[int, ...], *packing: object) -> Callable[..., Tensor]:
        def render_colors(sigmas: Tensor, rgbs: Tensor) -> Tensor:
            field = rgbs.view(*shape, 3), sigmas.view(shape)
            return nerfacc.rendering(starts.view(shape), ends.view(shape), *packing, rgb_sigma_fn=lambda *_: field)[0]

        return render_colors

    yield (
        "nerfacc.rendering, dense + backward",
        make_forward_backward(make_renderer((count, SAMPLE_COUNT)), sigmas, rgbs),
    )
    yield (
        "nerfacc.rendering, packed + backward",
        make_forward_backward(make_renderer((-1,), indices, count), sigmas, rgbs),
    )
    yield (
        "nerfacc.render_weight_from_density, packed",
        partial(nerfacc.render_weight_from_density, starts, ends, sigmas, None, indices, count),
    )
    yield (
        "nerfacc.render_visibility_from_alpha, packed",
        partial(nerfacc.render_visibility_from_alpha, sigmas, None, indices, count),
    )
    yield "nerfacc.accumulate_along_rays, packed", partial(nerfacc.accumulate_along_rays, sigmas, rgbs, indices, count)
    yield "nerfacc.pack_info", partial(nerfacc.pack_info, indices, count)
    packed_info, transmittances = nerfacc.pack_info(indices, count), 1 - sigmas / 10
    for scan in nerfacc.inclusive_sum, nerfacc.exclusive_prod:
        yield (
            f"nerfacc.{scan.__name__}, packed + backward",
            make_forward_backward(partial(scan, packed_info=packed_info), transmittances),
        )
    distortion = partial(nerfacc.distortion, t_starts=starts, t_ends=ends, ray_indices=indices, n_rays=count)
    yield "nerfacc.distortion + backward", make_forward_backward(distortion, sigmas)
    yield from generate_sampler_calls(count)


def generate_sampler_calls(count: int) -> Calls:
    """Yield the sampler calls. The grid has 96^3 cells per level, and a sphere occupies 10% of the innermost level."""
    edges, cdfs = torch.rand(2, count, SAMPLE_COUNT + 1).cumsum(-1)
    dense = nerfacc.RayIntervals(edges)
    packed = nerfacc.RayIntervals(edges.flatten(), ray_indices=torch.arange(count).repeat_interleave(SAMPLE_COUNT + 1))
    for name, intervals in ("dense", dense), ("packed", packed):
        distribution = intervals, cdfs.view_as(intervals.vals)
        yield f"nerfacc.importance_sampling, {name}", partial(nerfacc.importance_sampling, *distribution, SAMPLE_COUNT)
        yield f"nerfacc.searchsorted, {name}", partial(nerfacc.searchsorted, intervals, intervals)
    proposals = (
        [lambda starts, ends: starts.sin().square()] * 2,
        [2 * SAMPLE_COUNT, SAMPLE_COUNT],
        SAMPLE_COUNT,
        count,
        0.2,
        9.0,
    )
    yield "nerfacc.PropNetEstimator.sampling", partial(nerfacc.PropNetEstimator().sampling, *proposals)

    origins = 3 * torch.nn.functional.normalize(torch.randn(count, 3), dim=-1)
    rays = origins, torch.nn.functional.normalize(torch.rand(count, 3) - 0.5 - origins, dim=-1)
    for name, levels, cone_angle in ("one level", 1, 0.0), ("three levels and a cone", 3, 0.004):
        grid = nerfacc.OccGridEstimator([-1, -1, -1, 1, 1, 1], 96, levels)
        grid.update_every_n_steps(0, lambda points: (points.norm(dim=-1) < 0.58).float())
        sampling = partial(grid.sampling, *rays, render_step_size=0.01, cone_angle=cone_angle)
        yield f"nerfacc.OccGridEstimator.sampling, {name}", sampling
    innermost = *rays, grid.binaries[:1], grid.aabbs[:1]
    yield "nerfacc.traverse_grids", partial(nerfacc.traverse_grids, *innermost, step_size=0.01)
    yield "nerfacc.ray_aabb_intersect", partial(nerfacc.ray_aabb_intersect, *rays, grid.aabbs)


def generate_color_calls(scale: int) -> Calls:
    count = ROW_COUNT * scale
    dirs, origins = torch.randn(count, 3), 5 * torch.randn(20, 1, 3)
    model = color.ColorDecoder()
    codes = torch.randn(count, model.code_size)
    samples = torch.rand(count // SAMPLE_COUNT, SAMPLE_COUNT) / SAMPLE_COUNT
    ray_arguments = samples, codes[: samples.numel()].unflatten(0, samples.shape), dirs[: len(samples)]
    for function in color.decode_then_blend, color.blend_then_decode, color.order_gap:
        yield f"color.{function.__name__}", partial(function, model, *ray_arguments)
    yield "color.position_derivative", partial(color.position_derivative, model, codes, dirs, origins[0])
    view_directions = color.view_directions(dirs[: count // 20], origins)
    yield "color.view_directions", partial(color.view_directions, dirs[: count // 20], origins)
    yield "color.harmonic_basis", partial(color.harmonic_basis, 3, dirs)
    yield "color.identifiability", partial(color.identifiability, 3, view_directions)
    yield "color.initial_bias", partial(color.initial_bias, view_directions.abs())
    jacobians = torch.randn(count // 20, 20, 19).split([3, 16], -1)
    yield "color.geometry_information", partial(color.geometry_information, *jacobians)
    yield "color.split", lambda: color.split({"codes": codes, "means": dirs}, [], dirs[:, 0] > 1)


def generate_check_calls(scale: int) -> Calls:
    """Yield `check_operator` on the public operators themselves, with 5 or 50 random examples."""
    for name in "composite", "apply_mlp":
        options = {"examples": 5 * scale, "device": torch.get_default_device()}
        yield f"testing.check_operator, {name}", partial(et.testing.check_operator, name, getattr(et, name), **options)


def generate_comparisons(count: int) -> Iterator[Comparison]:
    yield from generate_volume_comparisons(count)
    yield from generate_neural_comparisons(count)
    yield from generate_tinycudann_comparisons(count)
    dirs = torch.randn(count, 3)
    yield Comparison(
        "color.HarmonicDecoder", color.HarmonicDecoder(), neural.decode_harmonics, (torch.randn(count, 48), dirs)
    )
    for model, plain in (
        (color.ColorDecoder(), neural.decode_color),
        (color.AlbedoShadingDecoder(), neural.decode_albedo_shading),
    ):
        inputs = torch.randn(count, model.code_size), dirs
        yield Comparison(f"color.{type(model).__name__}", model, partial(plain, model), inputs, (*model.parameters(),))


def generate_volume_comparisons(count: int) -> Iterator[Comparison]:
    """Yield the options that `bench.operators` omits, on unordered points of which a tenth are outside the box."""
    grid = et.Grid([[[-1, -2, 0], [2, 1, 4]]], GRID_SHAPES[1])
    points = torch.lerp(*grid.bounds[0], 1.035 * torch.rand(1, count, 3))
    for label, channels, options, max_order in (
        ("1 channel", 1, {}, 2 if HAS_GRID_SAMPLE_SECOND_DERIVATIVE else 1),
        ("12 channels, align_corners", 12, {"align_corners": True}, 1),
        ("3 channels, nearest", 3, {"mode": "nearest"}, 1),
    ):
        volume = torch.randn(1, channels, *grid.shape, requires_grad=True)
        functions = (partial(f, volume, grid=grid, **options) for f in (et.sample_grid, fields.sample_grid))
        yield Comparison(f"sample_grid, {label}", *functions, (points,), (volume,), max_order)
    for label, channels, mode in (
        ("1 channel", 1, "nearest"),
        ("3 channels", 3, "nearest"),
        ("12 channels", 12, "trilinear"),
    ):
        functions = (partial(function, points, grid=grid, mode=mode) for function in (et.splat, fields.splat))
        yield Comparison(f"splat, {label}, {mode}", *functions, (torch.randn(1, count, channels),))
    samples = torch.rand(count, SAMPLE_COUNT), torch.rand(count, SAMPLE_COUNT) / 9, torch.rand(count, SAMPLE_COUNT, 3)
    yield Comparison(
        "composite",
        lambda *inputs: et.composite(*inputs)[0],
        lambda *inputs: fields.composite(*inputs)[0],
        samples,
        (),
        2,
    )


def generate_neural_comparisons(count: int) -> Iterator[Comparison]:
    points, levels = torch.rand(count, 3), et.HashGridLevels(3, 11, 13, 1.39, 17)
    encoding = et.nn.HashGridEncoding(levels)
    plain = partial(neural.encode_hash_grid, table=encoding.table, levels=levels)
    function = partial(et.encode_hash_grid, table=encoding.table, levels=levels)
    yield Comparison("encode_hash_grid", function, plain, (points,), (encoding.table,), 2)
    yield Comparison(
        "nn.HashGridEncoding, fixed points", partial(encoding, points), partial(plain, points), (), (encoding.table,)
    )
    features, sequential = torch.randn(count, 27), neural.make_sequential(27, 48, 48, 5)
    weights, biases = ([getattr(layer, name) for layer in sequential[::2]] for name in ("weight", "bias"))
    function = partial(et.apply_mlp, weights=weights, biases=biases)
    yield Comparison("apply_mlp", function, sequential, (features,), (*weights, *biases))
    sequential = neural.make_sequential(27, 48, 48, 5, activation=torch.nn.Softplus)
    fused = et.nn.FusedMLP.from_sequential(sequential)
    yield Comparison("nn.FusedMLP, softplus", fused, sequential, (features,), (*fused.parameters(),), 2)


def generate_tinycudann_comparisons(count: int) -> Iterator[Comparison]:
    points, device = (torch.nn.functional.normalize(torch.randn(count, 3), dim=-1) + 1) / 2, torch.get_default_device()
    for name, plain in (
        ("SphericalHarmonics", lambda points: neural.encode_harmonics(2 * points - 1)),
        ("Frequency", partial(neural.encode_frequencies, frequency_count=12)),
        ("OneBlob", partial(neural.encode_one_blob, bin_count=16)),
    ):
        encoding = tinycudann.Encoding(3, {"otype": name}, dtype=torch.float32).to(device)
        yield Comparison(f"tinycudann.Encoding, {name}", encoding, plain, (points,))

    def apply_layers(parameters: Tensor, features: Tensor) -> Tensor:
        first, last = parameters.view(2, -1)
        return neural.apply_mlp(features, [first.view(64, 16), last.view(16, 64)[:3]])

    network_config = {"n_neurons": 64, "n_hidden_layers": 1}
    network = tinycudann.Network(16, 3, network_config).to(device)
    network.dtype = torch.float32
    plain = partial(apply_layers, network.params)
    yield Comparison("tinycudann.Network", network, plain, (torch.randn(count, 16),), (network.params,))

    def encode_and_apply_layers() -> Tensor:
        weights, table = model.params.split([2048, 2 * levels.entry_count])
        return apply_layers(weights, neural.encode_hash_grid(points, table.view(-1, 2), levels))

    levels = et.HashGridLevels(3, 8, 16, 1.5, 15)
    grid_config = {"otype": "HashGrid", "n_levels": 8, "per_level_scale": 1.5, "log2_hashmap_size": 15}
    model = tinycudann.NetworkWithInputEncoding(3, 3, grid_config, network_config).to(device)
    model.dtype = torch.float32
    name = "tinycudann.NetworkWithInputEncoding, HashGrid"
    yield Comparison(name, partial(model, points), encode_and_apply_layers, (), (model.params,))


def differentiate(function: Callable[..., Tensor], comparison: Comparison, order: int) -> Sequence[Tensor]:
    """Return the result, its gradients, or the gradients of a penalty on the first input's gradient."""
    if order == 0:
        with torch.no_grad():
            return [function(*comparison.inputs)]
    inputs = [tensor.detach().requires_grad_() for tensor in comparison.inputs]
    result = function(*inputs)
    grad_result = make_output_gradient(result.shape, result.device)
    if order == 2:  # as in an eikonal loss
        (result,) = torch.autograd.grad(result, inputs[0], grad_result, create_graph=True)
        grad_result = result.detach()
    return torch.autograd.grad(result, [*inputs, *comparison.parameters], grad_result, materialize_grads=True)


@lru_cache(maxsize=1)
def make_output_gradient(shape: torch.Size, device: torch.device) -> Tensor:
    return torch.randn(shape, device=device)


def make_forward_backward(function: Callable[..., Tensor], *inputs: Tensor) -> benchmark.TimedFunction:
    return lambda: function(*[tensor.detach().requires_grad_() for tensor in inputs]).square().sum().backward()


def generate_on_device[Call](device: torch.device, calls: Iterator[Call]) -> Iterator[Call]:
    """Yield `calls` with inputs created on `device`. Timing is outside the device context, which slows PyTorch."""

    def get_next_call() -> Call | None:
        with device:
            return next(calls, None)

    return iter(get_next_call, None)


def measure_milliseconds(call: benchmark.TimedFunction, device: torch.device) -> str:
    _, first_ms = benchmark.time_once(call, device)
    needs_warmup = device.type != "cpu" or first_ms < MIN_SINGLE_RUN_MS
    return format_number(benchmark.time_call(call, device).median_ms if needs_warmup else first_ms)


def print_timings(generate_calls: Callable[[int], Calls], device: torch.device, pattern: str) -> None:
    for (name, baseline), (_, tenfold) in zip(
        *(generate_on_device(device, generate_calls(scale)) for scale in IMAGE_SIZES), strict=True
    ):
        if re.search(pattern, name):
            baseline()  # a first call includes lazy imports
            times = [measure_milliseconds(call, device) for call in (baseline, tenfold)]
            print(f"| `{name}` |", " | ".join(times), "|", flush=True)


def measure_comparison(comparison: Comparison, order: int, device: torch.device) -> str:
    """Return our time and the speedup over the plain code, after checking that their results agree."""
    calls = [partial(differentiate, function, comparison, order) for function in comparison[1:3]]
    for actual, expected in zip(*(call() for call in calls), strict=True):
        if not (actual - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm():
            raise FloatingPointError(f"{comparison.name} disagrees with the plain code at derivative order {order}")
    ours, plain = (timing.median_ms for timing in benchmark.time_calls(calls, device))
    return f"{format_number(ours)} ({plain / ours:.1f}x)"


def print_comparisons(device: torch.device, pattern: str) -> None:
    print("\n| ms (speed against plain code) |", " | ".join(f"{count:,} rows" for count in COMPARISON_ROW_COUNTS), "|")
    print("|---" * (1 + len(COMPARISON_ROW_COUNTS)) + "|")
    generators = (generate_on_device(device, generate_comparisons(count)) for count in COMPARISON_ROW_COUNTS)
    for comparisons in zip(*generators, strict=True):
        for order in range(comparisons[0].max_order + 1) if re.search(pattern, comparisons[0].name) else ():
            cells = [measure_comparison(comparison, order, device) for comparison in comparisons]
            print(f"| `{comparisons[0].name}`{ORDER_LABELS[order]} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    groups = {
        "scenes": generate_scene_calls,
        "rays": generate_ray_calls,
        "colors": generate_color_calls,
        "scores": generate_evaluation_calls,
        "checks": generate_check_calls,
    }
    names = [*groups, "comparisons"]
    parser = argparse.ArgumentParser(description=__doc__)
    add_timing_options(parser)
    parser.add_argument("--groups", nargs="+", default=names, choices=names)
    parser.add_argument("--match", default="", help="a regular expression that selects rows by name")
    options = parser.parse_args()
    torch.manual_seed(0)
    with use_timing_options(options):
        if selected := [groups[name] for name in options.groups if name in groups]:
            print("| function | base size, ms | 10x size, ms |\n|---|---|---|")
        for generate_calls in selected:
            print_timings(generate_calls, options.device, options.match)
        if "comparisons" in options.groups:
            print_comparisons(options.device, options.match)


if __name__ == "__main__":
    main()
