"""The test kit detects tiling faults on every axis of every operator, and shrinks them to the block boundary."""

from functools import partial

import pytest
import torch

import evidence_transport as et
from evidence_transport.diagnostics.registry import OPERATORS
from evidence_transport.testing import PropertyError, check_operator, get_default_sizes
from evidence_transport.testing.runner import PropertyRunner


def get_grid_targets(target, first_dim=-3):
    return {name: (target, first_dim + i) for i, name in enumerate(("grid_depth", "grid_height", "grid_width"))}


def get_image_targets(target, first_dim=-2):
    return {"image_height": (target, first_dim), "image_width": (target, first_dim + 1)}


# For each axis, the tensor that a fault corrupts (an argument's name or an output's index), and the axis's dimension.
# An axis without one, such as the renderer's samples, has a fault of its own in LOOP_FAULTS.
EVIDENCE_TARGETS = get_grid_targets(0) | get_image_targets("images") | {"views": ("images", 1)}
STATE_TARGETS = get_grid_targets("color") | {"channels": ("color", 1)}
FAULT_TARGETS = {
    "profile_scores": EVIDENCE_TARGETS | get_grid_targets(0, first_dim=-4),
    "localization_mass": {"profiles": (0, 0), "candidates": ("scores", 1)},
    "splat": {"points": ("values", 1), "channels": (0, 1)} | get_grid_targets(0),
    "sample_grid": {"points": (0, 1), "channels": (0, 2)} | get_grid_targets("volume"),
    "encode_hash_grid": {"points": (0, 0), "levels": (0, 1)},
    "apply_mlp": {"rows": (0, 0), "input_size": ("inputs", 1), "output_size": (0, 1)},
    "composite": {"rays": (0, 0), "samples": ("density", 1), "channels": (0, 1)},
    "spherical_harmonics": {"points": (0, 0)},
    "cost_volume": {"planes": (0, -3), "channels": ("features", 2), "views": ("features", 1)} | get_image_targets(0),
    "semi_global": {"labels": ("costs", 3), "views": (0, 0)} | get_image_targets("costs", first_dim=1),
    "appearance_evidence": EVIDENCE_TARGETS,
    "center_evidence": EVIDENCE_TARGETS,
    "transport_evidence": EVIDENCE_TARGETS,
    "render": STATE_TARGETS | get_image_targets(0) | {"views": (0, 1)},
    "render_rays": STATE_TARGETS | {"rays": (0, 1)},
    "render_samples": {"rays": (3, 0), "samples": ("density", -1), "channels": (3, 1)},
    "scan": {"rays": (0, 0), "samples": ("values", -1)},
    "distortion": {"rays": (0, 0), "samples": ("weights", -1)},
    "importance_sampling": {"rays": (2, 0), "samples": (2, -1), "edges": ("edges", -1)},
    "traverse_grids": {"rays": ("directions", 0)} | get_grid_targets("grids"),
}


def keep_first_block(tensor, dim, block_size):
    return zero_from_index(tensor, dim, block_size)


def drop_tail(tensor, dim, block_size):
    return zero_from_index(tensor, dim, max(tensor.shape[dim] // block_size, 1) * block_size)


def lose_block_offset(tensor, dim, block_size):
    """The offset is not carried from block to block, so every block repeats the first."""
    return tensor.index_select(dim, torch.arange(tensor.shape[dim]) % block_size)


def zero_from_index(tensor, dim, start):
    return (tensor.movedim(dim, -1) * (torch.arange(tensor.shape[dim]) < start)).movedim(-1, dim)


def inject_fault(name, target, corrupt):
    """Return the reference of operator `name`, with `corrupt` applied to the tensor `target`."""
    spec = OPERATORS[name]

    def run_with_fault(*arguments, **options):
        inputs = dict(zip(spec.positional_names, arguments, strict=True)) | options
        if target == "color":
            state = inputs["state"]
            inputs["state"] = et.SceneState(state.grid, state.density_logits, corrupt(state.color), state.support)
        elif isinstance(target, str):
            inputs[target] = corrupt(inputs[target])
        result = spec.function(**inputs, backend="reference")
        outputs = [result] if torch.is_tensor(result) else result
        return [corrupt(output) if index == target else output for index, output in enumerate(outputs)]

    return run_with_fault


@pytest.fixture
def check_axis(monkeypatch):
    """Return a function that runs `check_operator` on one axis's boundary cases alone, and returns the failure."""
    monkeypatch.setattr(PropertyRunner, "check_random_examples", lambda *arguments: None)
    monkeypatch.setattr(PropertyRunner, "check_edge_cases", lambda *arguments: None)

    def check_fault(name, function, axis_name, block_size):
        sizes = dict.fromkeys(get_default_sizes(name), ())
        sizes[axis_name] = [size for size in get_default_sizes(name)[axis_name] if size > block_size]
        with pytest.raises(PropertyError, match=r"'values': .* differs by") as exception_info:
            check_operator(name, function, properties=["values"], sizes=sizes, device="cpu")
        return exception_info.value

    return check_fault


@pytest.mark.parametrize("name", OPERATORS)
def test_every_axis_has_an_injected_fault(name):
    covered_axes = {*FAULT_TARGETS[name], *(axis for operator, axis, _ in LOOP_FAULTS if operator == name)}
    assert covered_axes == set(get_default_sizes(name)) - {"grid_side", "image_side"}


@pytest.mark.parametrize("corrupt", [keep_first_block, drop_tail, lose_block_offset])
@pytest.mark.parametrize(
    ("name", "axis_name"), [(name, axis) for name in FAULT_TARGETS for axis in FAULT_TARGETS[name]]
)
def test_fault_at_largest_block_is_detected(name, axis_name, corrupt, check_axis):
    """The largest block size is the hardest case: one index of the longest axis is wrong."""
    (target, dim), block_size = FAULT_TARGETS[name][axis_name], get_default_sizes(name)[axis_name][-1] - 1
    check_axis(
        name, inject_fault(name, target, partial(corrupt, dim=dim, block_size=block_size)), axis_name, block_size
    )


@pytest.mark.parametrize(
    ("name", "axis_name", "first_dim"),
    [("splat", "grid_side", 2), ("appearance_evidence", "grid_side", 2), ("render", "image_side", 3)],
)
def test_fault_on_flattened_axes_is_detected(name, axis_name, first_dim, check_axis):
    def corrupt(tensor):
        return keep_first_block(tensor.flatten(first_dim), -1, 4096).view(tensor.shape)

    check_axis(name, inject_fault(name, 0, corrupt), axis_name, block_size=0)


BLOCK_SIZE = 64


def call_per_block(function, tensors, dim):
    """Return `function`'s result for each block of `tensors` along `dim`, with no state carried between blocks."""
    return [function(*block) for block in zip(*(tensor.split(BLOCK_SIZE, dim) for tensor in tensors), strict=True)]


def composite_without_carry(density, deltas, values):
    blended, weights, opacity = zip(*call_per_block(et.composite, (density, deltas, values), 1), strict=True)
    return sum(blended), torch.cat(weights, 1), sum(opacity)


def render_samples_without_carry(*tensors, **options):
    if "packed_info" in options or "ray_indices" in options:
        return et.ops.render_samples(*tensors, **options)
    blocks = call_per_block(partial(et.ops.render_samples, **options), tensors, 1)
    return torch.cat([block.weights for block in blocks], 1), *et.ops.render_samples(*tensors, **options)[1:]


def scan_packed_without_carry(values, packed_info=None, **options):
    if packed_info is not None:
        lengths = torch.tensor([len(block) for n in packed_info[:, 1] for block in torch.empty(n).split(BLOCK_SIZE)])
        packed_info = torch.stack([lengths.cumsum(0) - lengths, lengths], -1)
    return et.ops.scan(values, packed_info=packed_info, **options)


def compute_distortion_without_carry(*tensors, **options):
    return et.ops.distortion(*tensors, **options) if options else sum(call_per_block(et.ops.distortion, tensors, 1))


def compute_mass_without_carry(scores, valid=None):
    valid = torch.ones_like(scores, dtype=torch.bool) if valid is None else valid
    return torch.cat(call_per_block(et.localization_mass, (scores, valid), 1), 1)


def splat_without_carry(points, values, grid, **options):
    return call_per_block(partial(et.splat, grid=grid, **options), (points, values), 1)[-1]


def compute_cost_volume_without_carry(features, cameras, depths, **options):
    blocks = call_per_block(lambda block: et.cost_volume(block, cameras, depths), [features], 2)
    return et.cost_volume(features, cameras, depths, **options) if options else blocks[-1]


def aggregate_costs_without_carry(costs, jumps, **options):
    blocks = zip(costs.split(BLOCK_SIZE, 2), jumps.split(BLOCK_SIZE, 3), strict=True)
    return torch.cat([et.ops.semi_global(*block, **options) for block in blocks], 2)


def apply_first_block_of_units(inputs, weights, biases):
    return et.apply_mlp(inputs, [*weights[:-1], keep_first_block(weights[-1], 1, BLOCK_SIZE)], biases)


def traverse_first_block(*arguments, **options):
    return et.ops.traverse_grids(*arguments, **options, limit=BLOCK_SIZE)


def march_one_block(function, state, *rays, is_last, samples=None, **options):
    """Render only the first or the last BLOCK_SIZE samples of each ray; the latter simulates a lost carry."""
    if samples is None or samples <= BLOCK_SIZE:
        return function(state, *rays, samples=samples, **options)
    origins, directions = rays[0].rays() if function is et.render else rays
    distances = (state.grid.bounds[0] - origins[..., None, :]) / directions[..., None, :]
    distances = distances.detach()
    near, far = distances.amin(-2).amax(-1), distances.amax(-2).amin(-1)
    length = (far - near) * BLOCK_SIZE / samples
    limits = {"near": far - length} if is_last else {"far": near + length}
    return function(state, *rays, samples=BLOCK_SIZE, **limits, **options)


LOOP_FAULTS = [
    ("composite", "samples", composite_without_carry),
    ("render_samples", "samples", render_samples_without_carry),
    ("scan", "samples", scan_packed_without_carry),
    ("distortion", "samples", compute_distortion_without_carry),
    ("localization_mass", "candidates", compute_mass_without_carry),
    ("splat", "points", splat_without_carry),
    ("cost_volume", "channels", compute_cost_volume_without_carry),
    ("semi_global", "image_width", aggregate_costs_without_carry),
    ("apply_mlp", "width", apply_first_block_of_units),
    ("traverse_grids", "samples", traverse_first_block),
    *[
        (function.__name__, "samples", partial(march_one_block, function, is_last=is_last))
        for function in (et.render, et.render_rays)
        for is_last in (False, True)
    ],
]


@pytest.mark.parametrize(("name", "axis_name", "function"), LOOP_FAULTS)
def test_loop_fault_is_detected_and_shrunk(name, axis_name, function, check_axis):
    size = int(str(check_axis(name, function, axis_name, block_size=1)).rpartition(f"{axis_name}=")[2])
    # traverse_grids derives the sample count from the step, so its size is approximate.
    assert 33 < size <= BLOCK_SIZE + 1 if name == "traverse_grids" else size == BLOCK_SIZE + 1


def test_default_run_shrinks_fault_at_arbitrary_size():
    def ignore_late_samples(density, deltas, values):
        return et.composite(zero_from_index(density, -1, 1500), deltas, values)

    with pytest.raises(PropertyError, match="block boundary case samples=1501") as exception_info:
        check_operator("composite", ignore_late_samples, examples=3, device="cpu")
    assert exception_info.value.inputs["values"].shape == (1, 1501, 1)


def test_gradient_only_fault_is_detected():
    def drop_tail_gradient(volume, points, grid, **options):
        samples = et.sample_grid(volume, points, grid, **options)
        return samples.detach() + drop_tail(samples - samples.detach(), 1, 4096)

    with pytest.raises(PropertyError, match=r"(?s)gradient of volume differs by.*points=4097"):
        check_operator("sample_grid", drop_tail_gradient, examples=1, properties=["gradients"], device="cpu")
