"""One optimization step: the fused kernels against PyTorch's autograd, and the number of launches."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import normalize

import evidence_transport as et
from evidence_transport.ops.packed_marching import PackedMarcher
from evidence_transport.refinement import hyperparameters, schedule
from evidence_transport.refinement.initialization import make_trainable_state, resample_state
from evidence_transport.refinement.optimizer import StageOptimizer
from evidence_transport.refinement.rays import RayDataset, render_maps
from evidence_transport.scene.rendering import make_voxel_field
from tests.support.launch_counter import count_launches

VIEW_COUNT, IMAGE_SIZE, RAY_COUNT = 10, (12, 18), 300
OPTIONS = {
    "plain": {},
    "uint8-masks": {"use_uint8": True, "use_masks": True},
    "alphas-masks": {"use_alphas": True, "use_masks": True},
    "pixel-backgrounds": {"use_masks": True, "use_backgrounds": True},
}


def make_optimizer(backend, device, use_uint8=False, use_masks=False, use_alphas=False, use_backgrounds=False):
    """Use a semi-transparent random field that differs from its depth prior, so that each loss term has a gradient."""
    torch.manual_seed(0)
    with torch.device("cpu"):
        room = et.data.procedural_room(3, VIEW_COUNT, IMAGE_SIZE)
    room = room.to(device)
    images = (room.images[0] * 255).byte() if use_uint8 else room.images[0]
    masks = torch.rand(VIEW_COUNT, *IMAGE_SIZE) < 0.8 if use_masks else None
    alphas = (3 * torch.rand(VIEW_COUNT, *IMAGE_SIZE) - 1).clamp(0, 1) if use_alphas else None
    origin = room.cameras.centers[0].mean(0)
    dataset = RayDataset(images.contiguous(memory_format=torch.channels_last), room.cameras, masks, alphas, origin)
    dataset.gains += 0.2 * torch.rand(VIEW_COUNT, 3)
    if use_backgrounds:
        dataset = dataset.copy_with_backgrounds(torch.rand(VIEW_COUNT, *IMAGE_SIZE, 3).half(), masks)
    grid = et.Grid(torch.tensor([[[-3.0, -3, -3], [3, 3, 3]]]), (6, 7, 8))
    volumes = torch.randn(1, 1, *grid.shape) - 1.5, torch.rand(1, 3, *grid.shape), torch.rand(1, 1, *grid.shape)
    initial_state = et.SceneState(grid, *volumes, background=torch.rand(1, 3, 8, 16))
    prior = render_maps(initial_state, dataset, "reference")
    prior = prior._replace(
        **{name: getattr(prior, name)[:, ::2, ::2] for name in ("visibility", "depth", "confidence")}
    )
    trained = torch.rand(1, 1, *grid.shape) < 0.8
    perturbed = replace(initial_state, density_logits=volumes[0] + 0.3 * torch.randn(grid.shape))
    field = resample_state(make_trainable_state(perturbed, 1), grid, trained)
    plan = schedule.Schedule(10, 1, schedule.CPU_BUDGET._replace(batch=RAY_COUNT), 0.1, None)
    return StageOptimizer(field, trained, dataset, prior, plan, 0, backend)


def compute_autograd_gradients(optimizer, batch):
    """Differentiate the loss through `render_rays`, with respect to the logits and the colour table."""
    field, (pixels, jitter) = optimizer.field, optimizer.load_batch(batch)
    logits, values = (part.clone().requires_grad_() for part in (field.density_logits, field.stored_color.values))
    rendering = et.render_rays(
        field.replace(density_logits=logits, color=et.SparseVolume(field.stored_color.index, values)),
        pixels.origins,
        pixels.directions,
        jitter=jitter,
        occupancy=optimizer.occupancy,
        min_weight=hyperparameters.MIN_WEIGHT,
        background=0.0,
        outputs=["rgb", "depth", "visibility", "distortion"],
        backend="reference",
    )
    grad_logits, grad_color = torch.autograd.grad(optimizer.compute_loss(pixels, rendering), (logits, values))
    return grad_logits[0, 0], grad_color


def assert_gradients_close(actual, expected):
    for actual_gradient, expected_gradient in zip(actual, expected, strict=True):
        assert expected_gradient.abs().max() > 1e-2
        assert (actual_gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.smoke
def test_fused_gradients_match_autograd(kernels, device, options):
    optimizer = make_optimizer(kernels, device, **options)
    batches = optimizer.get_batch(3), optimizer.get_batch(4)
    for batch in batches:
        actual = optimizer.compute_gradients(batch)
    assert_gradients_close(actual, map(torch.add, *[compute_autograd_gradients(optimizer, batch) for batch in batches]))


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
@pytest.mark.smoke
def test_packed_gradients_match_autograd(device, options):
    optimizer = make_optimizer("reference", device, **options)
    rows, *actual = optimizer.compute_gradients(optimizer.get_batch(3))
    grad_logits, grad_color = compute_autograd_gradients(optimizer, optimizer.get_batch(3))
    index = optimizer.field.stored_color.index.flatten()
    row_sums = torch.zeros(len(grad_color)).index_add(0, index, grad_logits.flatten())
    assert_gradients_close(actual, (row_sums[rows], grad_color[rows]))
    assert not grad_color.index_fill(0, rows.long(), 0).any()


@pytest.mark.parametrize("shape", [(61, 50, 70), (5, 90, 33)])
def test_packed_marcher_skips_no_occupied_sample(device, shape):
    """Scattered cells, an opaque plane and anisotropic cells cover each round and the coarse occupancy's margin."""
    grid, ray_count = et.Grid(torch.tensor([[[-1.0, -1, -1], [1, 1, 1]]]), shape), 500
    logits = torch.where(torch.rand(1, 1, *shape) < 0.002, 3.0, -8.0)
    logits[..., 20:26, :] = 9
    state = et.SceneState(grid, logits, torch.zeros(1, 3, 1, 1, 1), None, 30.0)
    origins, jitter, occupancy = 0.8 * torch.randn(ray_count, 3), torch.rand(ray_count), state.occupancy(0.01)
    directions = normalize(torch.randn(ray_count, 3) - origins, dim=-1)
    directions[:5], directions[5:8] = 0, torch.eye(3)
    outputs = ["depth", "visibility", "distortion"]
    expected = et.render_rays(
        state, origins, directions, step=0.03, jitter=jitter, occupancy=occupancy, outputs=outputs, backend="reference"
    )
    marcher = PackedMarcher(make_voxel_field(state), occupancy, 0.03, 0.0)
    samples = marcher.find_samples(origins, directions, jitter)
    actual = marcher.integrate_geometry(samples, marcher.compute_weights(samples))
    assert 0.2 < (expected.visibility > 0.99).float().mean() < 0.8
    torch.testing.assert_close(actual, tuple(getattr(expected, name) for name in outputs), atol=3e-4, rtol=1e-3)


def test_step_has_seven_launches_and_no_synchronization(kernels, device):
    optimizer = make_optimizer(kernels, device)
    with count_launches() as (launches, host_reads):
        optimizer.step(1)
    assert (len(launches), host_reads) == (7, [])


def test_step_runs_under_anomaly_detection(backend, device):
    optimizer = make_optimizer(backend, device)
    initial_logits = optimizer.field.density_logits.clone()
    with torch.autograd.set_detect_anomaly(True):
        optimizer.step(1)
        optimizer.step(2)
    assert 0.1 < (optimizer.field.density_logits - initial_logits).abs().max() < 10


@pytest.mark.parametrize(("block", "keyword"), [("reference", "auto"), ("auto", "reference"), ("auto", "triton")])
def test_schedule_uses_backend_budget(kernels, device, monkeypatch, block, keyword):
    optimizer = make_optimizer("reference", device)
    monkeypatch.setattr("evidence_transport.ops.backend.has_native_kernels", lambda device: True)
    with et.use_backend(block):
        actual = schedule.make_schedule(optimizer.dataset, optimizer.prior, None, None, 0, None, keyword)
    expected = schedule.GPU_BUDGET if keyword == "triton" else schedule.CPU_BUDGET
    assert (actual.budget.batch, actual.steps) == (expected.batch, expected.min_steps)


@pytest.mark.compilation
@pytest.mark.parametrize(
    ("target", "variant"),
    [("sm_80", "alphas-masks"), ("sm_90", "alphas-masks"), ("gfx942", "alphas-masks"), ("sm_90", "pixel-backgrounds")],
)
def test_step_compiles_once(target, variant):
    pytest.importorskip("triton")
    from tests.support.compiler import compile_only, read_machine_code

    with compile_only(target) as compiled:
        optimizer = make_optimizer("triton", "cpu", **OPTIONS[variant])
        optimizer.step(1)
        optimizer.step(2)
    assert len(compiled) == 12 and compiled[:6] == compiled[6:]
    if target == "sm_90":
        usage = [(code.spilled_bytes, code.registers <= 168) for code in map(read_machine_code, compiled[:6])]
        assert usage == [(0, True)] * 6
