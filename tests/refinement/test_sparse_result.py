"""The refined colour follows the visible surface, and the grids follow the pixels within the device's budget."""

import math

import pytest
import torch

import evidence_transport as et
from evidence_transport.refinement import schedule
from evidence_transport.refinement.color_table import compute_cell_weights, prune_color_table, select_trained_cells
from evidence_transport.refinement.initialization import make_trainable_state, resample_state
from evidence_transport.refinement.rays import RayDataset
from tests.refinement.scenes import render_sphere


@pytest.fixture(scope="module")
def capture():
    return render_sphere(view_count=8)


@pytest.fixture(scope="module")
def dataset(capture):
    return RayDataset(capture.images[0], capture.cameras, None, (capture.depth[0, :, 0] > 0).float(), torch.zeros(3))


@pytest.fixture(scope="module")
def solid_sphere():
    """A solid sphere with a textured colour, and a row for every cell."""
    grid = et.Grid([[[-1.5] * 3, [1.5] * 3]], (48,) * 3)
    logits, color = 100 * (1 - grid.centers().norm(dim=-1))[:, None], 0.5 + 0.4 * (9 * grid.centers()).sin()
    return resample_state(make_trainable_state(et.SceneState(grid, logits, color.movedim(-1, 1), None, 16.0), 1), grid)


def test_cell_weights_match_color_gradient(solid_sphere, dataset):
    color = torch.zeros_like(solid_sphere.density_logits, requires_grad=True)
    options = {"occupancy": solid_sphere.occupancy(0.01), "min_weight": 1e-3, "outputs": "rgb"}
    et.render(solid_sphere.replace(color=color, sh_degree=None), dataset.cameras, **options).rgb.sum().backward()
    assert color.grad.sum() > 1000
    torch.testing.assert_close(compute_cell_weights(solid_sphere, dataset), color.grad, atol=2e-3, rtol=1e-3)


def test_pruning_keeps_rows_of_visible_cells_only(solid_sphere, dataset):
    pruned, limited = (prune_color_table(solid_sphere, dataset, max_rows) for max_rows in (10**6, 1000))
    before, after = (et.render(state, dataset.cameras, outputs="rgb").rgb for state in (solid_sphere, pruned))
    assert (after - before).square().mean() < 1e-5 < 1e-3 * before.var()
    assert len(limited.stored_color.values) < 2000 < len(pruned.stored_color.values) < 0.1 * 48**3
    center = pruned.stored_color.index[0, 24:28, 24:28, 24:28]
    expected = solid_sphere.stored_color.to_dense()[0, :, 24:28, 24:28, 24:28].mean((1, 2, 3))
    assert len(center.unique()) == 1
    torch.testing.assert_close(pruned.stored_color.values[center[0, 0, 0]], expected)


def test_budget_excludes_distant_cells_first():
    weights = torch.zeros(1, 1, 20, 10, 10)
    weights[:, :, 3], weights[:, :, 15] = 1.0, 1 / 5**2  # a subject, and scenery at five times its distance
    assert select_trained_cells(4 * weights, 600)[0, 0].all((1, 2)).nonzero().flatten().tolist() == [
        2,
        3,
        4,
        14,
        15,
        16,
    ]
    assert select_trained_cells(4 * weights, 599)[0, 0].any((1, 2)).nonzero().flatten().tolist() == [2, 3, 4]


@pytest.mark.parametrize(
    ("budget", "pixel_size", "expected"),
    [(schedule.CPU_BUDGET, 1e-4, 512), (schedule.GPU_BUDGET, 1e-4, 1024), (schedule.GPU_BUDGET, 0.01, 200)],
)
def test_final_resolution_follows_pixels_within_budget(budget, pixel_size, expected):
    plan, box = schedule.Schedule(10, 1, budget, pixel_size, None), torch.tensor([[[0, 0, 0], [2, 1, 0.8]]])
    assert max(plan.make_grid(box, 1).shape) == expected
    assert math.prod(plan.make_grid(box, 0.9, trains_every_cell=True).shape) < 1.02 * budget.max_trained_cells


def test_refined_state_is_small_and_can_be_refined_again(capture, solid_sphere, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "CPU_BUDGET", schedule.CPU_BUDGET._replace(batch=1024))
    options = {"alphas": (capture.depth[:, :, 0] > 0).float(), "steps": 12, "resolution": 48}
    state = et.refine(solid_sphere, capture.images, capture.cameras, **options)
    state.save(tmp_path / "state")
    loaded = et.SceneState.load(tmp_path / "state")
    before, after = (et.render(scene, capture.cameras, outputs="rgb").rgb for scene in (state, loaded))
    assert torch.equal(before, after)
    assert (tmp_path / "state").stat().st_size < 0.2 * 4 * math.prod(state.stored_color.shape)
    again = et.render(et.refine(loaded, capture.images, capture.cameras, **options), capture.cameras, outputs="rgb").rgb
    assert (again - capture.images).square().mean() < (after - capture.images).square().mean()
