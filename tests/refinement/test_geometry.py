"""Tests that refinement preserves geometry with uniform walls, borders, exposure changes and tight bounds."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh

import evidence_transport as et
from evidence_transport.refinement import fitting, schedule
from evidence_transport.refinement.rays import RayDataset, RenderedMaps, estimate_gains, fit_gain
from evidence_transport.workflows.reconstruction import reconstruct_capture
from evidence_transport.workflows.reconstruction.views import ViewSelection, _mask_border
from tests.refinement.scenes import make_content_mask, paint_walls, render_sphere

SIZE = 36, 48
FAST_OPTIONS = {
    "context": [0, 1, 2, 4, 5],
    "targets": [3],
    "refine_steps": 30,
    "resolution": 40,
    "check_cameras": False,
}


@pytest.fixture(autouse=True)
def use_small_batches(monkeypatch):
    monkeypatch.setattr(schedule, "CPU_BUDGET", schedule.CPU_BUDGET._replace(batch=1024))


@pytest.fixture(scope="module")
def room():
    return et.data.procedural_room(0, 6, SIZE)


@pytest.fixture(scope="module")
def initial_state(room):
    return et.reconstruct(room.images, room.cameras, resolution=40)


def test_white_walls_keep_opacity_and_depth(room):
    painted = paint_walls(room, 1.0)
    initial_state = et.reconstruct(painted.images, room.cameras, resolution=48)
    state = et.refine(initial_state, painted.images, room.cameras, steps=30)
    before, after = (
        et.render(scene, room.cameras, step=float(scene.grid.delta) / 2) for scene in (initial_state, state)
    )
    errors = [float((view.depth / room.depth - 1).abs().mean()) for view in (before, after)]
    assert errors[1] < 1.02 * errors[0] and (after.visibility > 0.5).float().mean() > 0.97


def test_overexposed_room_keeps_depth(sample_data):
    """The sweep's wall depths are inconsistent between views, so only some of them may become opaque."""
    room = et.data.open_capture(sample_data / "scenes/livingroom").load(range(0, 20, 2), width=64)
    images = (3 * room.images).clamp(max=1)
    initial_state = et.reconstruct(images, room.cameras, resolution=64)
    state = et.refine(initial_state, images, room.cameras, steps=10, resolution=64)
    before, after = (et.render(scene, room.cameras, samples=96) for scene in (initial_state, state))
    errors = [float((view.depth / room.depth - 1)[room.depth > 0].abs().mean()) for view in (before, after)]
    assert errors[1] < 1.02 * errors[0] and (after.visibility > 0.5).float().mean() > 0.9


def test_unmasked_border_matches_masked_border(room, tmp_path):
    masks = make_content_mask("pincushion", SIZE).repeat(1, len(room), 1, 1)
    bordered, options = replace(room, images=room.images * masks[:, :, None]), FAST_OPTIONS | {"refine_steps": 8}
    expected = reconstruct_capture(replace(bordered, masks=masks), tmp_path / "masked", **options)
    actual = reconstruct_capture(bordered, tmp_path / "unmasked", **options)
    assert actual["metrics"] == expected["metrics"] and actual["metrics"]["psnr"] > 22
    (warning,) = set(actual["warnings"]) - set(expected["warnings"])
    assert "have a border" in warning


def test_border_masking_ignores_selected_backend(room, monkeypatch):
    """The images are on the CPU, where the Triton backend raises an error without its interpreter."""
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    expected = make_content_mask("fisheye", SIZE)
    capture = replace(room, images=room.images * expected)
    with et.use_backend("triton"):
        selection = _mask_border(ViewSelection.from_capture("room", capture, list(range(len(room))), [], [0]))
    assert torch.equal(selection.context.masks[0, 0], expected)


def test_gain_estimation_recovers_exposure_drift():
    """Cameras move along a textured plane, so each view overlaps only the nearest of the others."""
    view_count, size, shift = 40, 24, 3
    texture = 0.2 + 0.5 * torch.rand(3, size, size + shift * view_count, generator=torch.Generator().manual_seed(0))
    expected = torch.linspace(0.85, 1.15, view_count)[:, None].expand(-1, 3)
    images = texture.unfold(2, size, shift).permute(2, 0, 1, 3)[:view_count] * expected[..., None, None]
    poses = torch.eye(4).repeat(1, view_count, 1, 1)
    poses[0, :, 0, 3] = torch.arange(view_count) * shift / size
    intrinsics = torch.tensor([[size, 0, (size - 1) / 2], [0, size, (size - 1) / 2], [0, 0, 1]])
    cameras = et.Cameras(intrinsics.repeat(1, view_count, 1, 1), poses, (size, size))
    depth = 1 / cameras.z_depth(torch.ones(1, view_count, 1, size, size))[0, :, 0]
    ones, dataset = torch.ones_like(depth), RayDataset(images, cameras, None, None, torch.zeros(3))
    actual = estimate_gains(dataset, RenderedMaps(ones, depth, ones, 0 * ones, dataset.cameras, 1.0))
    torch.testing.assert_close(actual, expected, atol=0.015, rtol=0)


def test_gain_recovery_and_gain_fitted_metrics(room, tmp_path):
    gains = torch.tensor([[1, 0.85, 1.15, 0.8, 0.9, 1.1], [1, 0.9, 1.1, 0.8, 0.85, 1.15], [0.9, 1, 1.1, 0.9, 1, 1]]).T
    images = 0.85 * room.images
    expected = reconstruct_capture(replace(room, images=images), tmp_path / "constant", **FAST_OPTIONS)
    actual = reconstruct_capture(
        replace(room, images=images * gains[..., None, None]), tmp_path / "varying", **FAST_OPTIONS
    )
    torch.testing.assert_close(torch.tensor(expected["context_gains"]), torch.ones(5, 3), atol=0.005, rtol=0)
    torch.testing.assert_close(
        torch.tensor(actual["context_gains"]), gains[FAST_OPTIONS["context"]], atol=0.015, rtol=0
    )
    assert actual["gain_fitted_metrics"]["psnr"] > expected["metrics"]["psnr"] - 0.5 > actual["metrics"]["psnr"] + 3
    constant, varying = (np.load(tmp_path / name / "views/0003/maps.npz")["rgb"] for name in ("constant", "varying"))
    assert abs(varying.mean() / constant.mean() - 1) < 0.01


def test_fit_gain_ignores_clipped_pixels_and_outliers():
    rendered, expected = torch.rand(1000, 3, generator=torch.Generator().manual_seed(0)), torch.tensor([1.3, 1, 0.7])
    observed = (rendered * expected).clamp(max=1)
    observed[:100] = 0
    torch.testing.assert_close(fit_gain(rendered, observed), expected, atol=0.01, rtol=0)


def test_depth_drift_rejects_fit_with_lower_color_error(room, initial_state, monkeypatch):
    def move_surfaces(field):
        offset = 0.25 * room.depth.mean() * room.cameras.cam_to_world[0, :, :3, 2].mean(0)
        return field.replace(grid=et.Grid(field.grid.bounds - offset, field.grid.shape))

    monkeypatch.setattr(fitting, "compute_squared_error", lambda state, *_: 1.0 if state.sh_degree is None else 0.5)
    assert et.refine(initial_state, room.images, room.cameras, steps=1).color is not initial_state.color
    monkeypatch.setattr(fitting, "clear_unoccupied_cells", move_surfaces)
    assert et.refine(initial_state, room.images, room.cameras, steps=1).color is initial_state.color


def test_transparent_ray_depth_is_box_exit(room, initial_state):
    """Simulates distant content, whose true surface lies beyond the box."""
    depth = initial_state.grid.centers() - room.cameras.centers.mean(1)
    is_near = (depth.norm(dim=-1) < room.depth.median())[:, None]
    foreground = replace(initial_state, density_logits=initial_state.density_logits.where(is_near, -torch.inf))
    state = et.refine(foreground, room.images, room.cameras, steps=10, fixed_box=True)
    view = et.render(state, room.cameras, occupancy=state.occupancy())
    transparent = view.visibility < 0.05
    assert transparent.float().mean() > 0.2 and (view.depth / room.depth)[transparent].quantile(0.1) > 0.8


def test_bounds_through_object_export_only_its_surface(tmp_path):
    bounds = [-1.2, -1.2, -1.2, 0.0, 1.2, 1.2]
    options = {"bounds": bounds, "targets": [4], "refine_steps": 80, "resolution": 28, "check_cameras": False}
    summary = reconstruct_capture(render_sphere(17), tmp_path, **options)
    radii = np.linalg.norm(trimesh.load(tmp_path / "points.ply").vertices, axis=1)
    assert len(radii) > 300 and (abs(radii - 1) > 0.15).mean() < 0.05
    assert np.allclose(np.ravel(summary["grid"]["bounds"]), bounds) and max(summary["grid"]["shape"]) == 28
