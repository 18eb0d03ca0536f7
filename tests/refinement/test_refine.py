"""Tests that `refine` improves a state and never returns a worse one."""

from dataclasses import replace

import pytest
import torch

import evidence_transport as et
from evidence_transport.refinement import Interrupted, fitting, hyperparameters, schedule
from evidence_transport.refinement.consistency import compute_refined_support
from evidence_transport.refinement.rays import RayDataset, render_maps

SIZE = 36, 48


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(schedule, "CPU_BUDGET", schedule.CPU_BUDGET._replace(batch=1024))


@pytest.fixture(scope="module")
def room():
    return et.data.procedural_room(3, 10, SIZE)


@pytest.fixture(scope="module")
def context(room):
    return room.select([0, 1, 2, 3, 6, 7, 8, 9])


@pytest.fixture(scope="module")
def initial_state(context):
    return et.reconstruct(context.images, context.cameras, resolution=40)


def compute_psnr(state, capture):
    rgb = et.render(state, capture.cameras, step=state.step or float(state.grid.delta) / 2, outputs="rgb").rgb
    return float(-10 * (rgb - capture.images).square().mean().log10())


def make_sphere_scene(view_count=12, size=24):
    """Return a capture of a two-colour sphere on white, its alphas, and an empty initial state."""
    angles = torch.arange(view_count) * (2 * torch.pi / view_count)
    cos, sin, poses = angles.cos(), angles.sin(), torch.eye(4).repeat(1, view_count, 1, 1)
    poses[0, :, 0, 0], poses[0, :, 0, 2], poses[0, :, 2, 0], poses[0, :, 2, 2] = cos, sin, -sin, cos
    poses[..., :3, 3] = -3 * poses[..., :3, 2]
    intrinsics = torch.tensor([[1.5 * size, 0, size / 2 - 0.5], [0, 1.5 * size, size / 2 - 0.5], [0, 0, 1]])
    cameras = et.Cameras(intrinsics.expand(1, view_count, 3, 3), poses, (size, size))
    grid = et.Grid([[[-1] * 3, [1] * 3]], (16,) * 3)
    centers = grid.centers().movedim(-1, 1)
    ground_truth = et.SceneState(
        grid, 100 * (0.6 - centers.norm(dim=1, keepdim=True)), 0.2 + 0.5 * (centers > 0), None, 8.0
    )
    view = et.render(ground_truth, cameras, background=1.0)
    alphas = (view.visibility[:, :, 0] * 255).round().byte()
    empty = et.SceneState(
        grid, torch.full_like(ground_truth.density_logits, -torch.inf), torch.full_like(ground_truth.color, 0.5)
    )
    return et.Capture((view.rgb * 255).round() / 255, cameras, ("",) * view_count), alphas, empty


def test_refine_improves_novel_views_and_keeps_risk_calibrated(room, context, initial_state):
    before, calls = [part.clone() for part in (initial_state.density_logits, initial_state.color)], []
    state = et.refine(
        initial_state,
        context.images,
        context.cameras,
        steps=60,
        progress=lambda *arguments: calls.append(arguments[1:]),
    )
    targets = room.select([4, 5])
    assert (
        compute_psnr(state, targets)
        > compute_psnr(et.refine(initial_state, context.images, context.cameras, steps=0), targets) + 1
    )
    assert calls == [(step_count, 60) for step_count in range(1, 61)] and state.sh_degree == 1
    assert torch.equal(before[0], initial_state.density_logits) and torch.equal(before[1], initial_state.color)
    view = et.render(state, targets.cameras)
    errors, low_risk = (view.depth / targets.depth - 1).abs(), view.risk < 0.5
    assert 0.1 < low_risk.float().mean() < 1 and errors[low_risk].mean() < 0.7 * errors[~low_risk].mean()


@pytest.mark.parametrize("with_alphas", [True, False])
def test_object_from_empty_grid_with_transparent_backdrop(with_alphas):
    capture, alphas, empty = make_sphere_scene()
    state = et.refine(empty, capture.images, capture.cameras, alphas=alphas if with_alphas else None, steps=50)
    view = et.render(state, capture.cameras)
    assert compute_psnr(state, capture) > 25 and view.risk is None
    assert view.visibility[:, :, 0][alphas == 0].mean() < 0.01 and view.visibility[:, :, 0][alphas == 255].mean() > 0.95


@pytest.mark.parametrize(
    ("logit", "has_silhouettes", "low_risk"), [(20, True, True), (20, False, False), (-1, True, False)]
)
def test_support_of_sharp_object_with_silhouettes(logit, has_silhouettes, low_risk):
    capture, alphas, empty = make_sphere_scene(view_count=16)
    grid = empty.grid.resized((32, 32, 32))
    state = et.SceneState(
        grid, torch.where(grid.centers().norm(dim=-1) < 0.6, logit, -14.0)[None], empty.color, None, 16.0
    )
    maps = render_maps(state, RayDataset(capture.images[0], capture.cameras, None, alphas[0], torch.zeros(3)), "auto")
    risk = et.render(
        replace(state, support=compute_refined_support(state, maps, maps, has_silhouettes, "auto")), capture.cameras
    ).risk
    assert (risk[:, :, 0][alphas == 255] < 0.5).float().mean().item() == pytest.approx(float(low_risk), abs=0.1)


def test_diverged_fit_returns_initial_state(context, initial_state, monkeypatch):
    monkeypatch.setattr(hyperparameters, "COLOR_LEARNING_RATE", -5.0)
    subset = context.select(range(4))
    state = et.refine(initial_state, subset.images, subset.cameras, steps=5)
    assert (
        state.color is initial_state.color
        and state.density_logits is initial_state.density_logits
        and state.background is not None
    )


def test_interrupt_keeps_partial_fit(context, initial_state):
    def interrupt(label, step_count, total):
        if step_count == 20:
            raise KeyboardInterrupt

    with pytest.warns(Interrupted, match=f"step 20 of {schedule.CPU_BUDGET.min_steps:,}") as caught:
        state = et.refine(initial_state, context.images, context.cameras, progress=interrupt, resolution=80)
    assert caught[0].filename == __file__ and compute_psnr(state, context) > compute_psnr(initial_state, context) + 1


def test_interrupt_after_last_step_keeps_fit(context, initial_state, monkeypatch):
    def interrupt(*arguments):
        monkeypatch.setattr(fitting, "compute_refined_support", original)
        raise KeyboardInterrupt

    original = fitting.compute_refined_support
    monkeypatch.setattr(fitting, "compute_refined_support", interrupt)
    with pytest.warns(Interrupted, match="step 8 of 8"):
        state = et.refine(initial_state, context.images, context.cameras, steps=8)
    assert state.support.max() > 0.5 and compute_psnr(state, context) > compute_psnr(initial_state, context) + 1


def test_black_bars_are_masked(context, initial_state):
    masks = torch.zeros(1, 8, *SIZE, dtype=torch.bool)
    masks[..., 4:-4, :] = True
    images = context.images * masks[:, :, None]
    actual, expected = (
        et.refine(initial_state, images, context.cameras, masks=mask_option, steps=8) for mask_option in (None, masks)
    )
    assert (
        actual.step
        and torch.equal(actual.color, expected.color)
        and torch.equal(actual.background, expected.background)
    )


def test_unobserved_box_raises(context, initial_state):
    unobserved = replace(
        initial_state, grid=et.Grid(initial_state.grid.bounds + torch.tensor([0, 1000, 0]), initial_state.grid.shape)
    )
    with pytest.raises(ValueError, match="no camera sees the state's box"):
        et.refine(unobserved, context.images, context.cameras)


def test_masked_pixels_are_ignored(context, initial_state):
    masks = torch.ones(1, 8, *SIZE, dtype=torch.bool)
    masks[..., 10:25, 5:30] = False
    corrupted = torch.where(masks[:, :, None], context.images, 1 - context.images)
    expected, actual = (
        et.refine(initial_state, images, context.cameras, masks=masks, steps=8)
        for images in (context.images, corrupted)
    )
    assert (
        expected.step
        and torch.equal(expected.color, actual.color)
        and torch.equal(expected.background, actual.background)
    )


def test_sky_is_fitted_to_background(context, initial_state):
    empty = replace(initial_state, density_logits=torch.full_like(initial_state.density_logits, -torch.inf))
    sky = context.cameras.rays()[1].movedim(-1, 2) * 0.4 + 0.5
    state = et.refine(empty, sky, context.cameras, steps=0)
    assert (et.render(state, context.cameras).rgb - sky).abs().mean() < 0.005


def test_fixed_box_resolution_and_distant_origin(context, initial_state):
    poses = context.cameras.cam_to_world.double().clone()
    poses[..., :3, 3] += 5e6
    far = replace(context, cameras=et.Cameras(context.cameras.intrinsics.double(), poses, SIZE))
    moved = replace(initial_state, grid=et.Grid(initial_state.grid.bounds.double() + 5e6, initial_state.grid.shape))
    with torch.inference_mode():
        state = et.refine(moved, far.images, far.cameras, steps=20, resolution=50, sh_degree=2, fixed_box=True)
    assert torch.equal(state.grid.bounds, moved.grid.bounds) and max(state.grid.shape) in (30, 50)
    assert state.color.shape[1] == 27 and compute_psnr(state, far) > compute_psnr(initial_state, context) + 1


def test_backends_agree(kernels, device, monkeypatch):
    for budget_name in ("CPU_BUDGET", "GPU_BUDGET"):
        monkeypatch.setattr(schedule, budget_name, schedule.CPU_BUDGET._replace(batch=64))
    capture, alphas, empty = make_sphere_scene(view_count=4, size=8)
    options = {"alphas": alphas, "steps": 4, "resolution": 6, "sh_degree": 1}
    expected, actual = (
        et.refine(empty, capture.images, capture.cameras, backend=name, **options) for name in ("reference", kernels)
    )
    assert expected.step and expected.color.abs().max() > 0.5
    torch.testing.assert_close(
        (actual.color, actual.density_logits), (expected.color, expected.density_logits), atol=2e-3, rtol=1e-3
    )


def test_sample_indices_cover_all_pixels_and_validation_rays(context):
    dataset = RayDataset(context.images[0], context.cameras, None, None, torch.zeros(3))
    indices = dataset.sample_indices(7, dataset.count)
    assert torch.equal(indices.sort().values, torch.arange(dataset.count))
    assert (
        dataset.get_validation_rays().is_validation.all()
        and len(dataset.get_validation_rays().view) == dataset[indices].is_validation.sum() > 100
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"steps": -1}, "steps"),
        ({"resolution": 5000}, "resolution must be at most"),
        ({"sh_degree": 4}, "sh_degree must be at most 3"),
        ({"alphas": torch.full((1, 8, *SIZE), 255.0)}, "alphas must be floats in"),
        ({"masks": torch.zeros(1, 8, *SIZE, dtype=torch.bool)}, "no usable pixel"),
    ],
)
def test_invalid_arguments_raise(context, initial_state, arguments, message):
    with pytest.raises(ValueError, match=message):
        et.refine(initial_state, context.images, context.cameras, **arguments)
