"""Where distant scenery would enlarge the cells, the subject gets a nested grid."""

import numpy as np
import pytest
import torch

import evidence_transport as et
from bench.sweep_rooms import make_courtyard
from evidence_transport.refinement import Interrupted, schedule

STEPS = 60


@pytest.fixture(scope="module", autouse=True)
def use_small_budget():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "CPU_BUDGET", schedule.CPU_BUDGET._replace(batch=1024, max_resolution=64))
        yield


@pytest.fixture(scope="module")
def capture():
    return make_courtyard(9, (36, 48))


@pytest.fixture(scope="module")
def initial_state(capture):
    return et.reconstruct(capture.images, capture.cameras, resolution=64)


@pytest.fixture(scope="module")
def state(capture, initial_state):
    return et.refine(initial_state, capture.images, capture.cameras, steps=STEPS)


def compute_errors(state, capture, mask):
    """Return the mean squared colour error and the mean relative depth error over `mask`."""
    rendering = et.render(state, capture.cameras, occupancy=state.occupancy(), outputs=["rgb", "depth"])
    color_error = (rendering.rgb - capture.images).square().mean(2, keepdim=True)
    return color_error[mask].mean(), (rendering.depth / capture.depth - 1).abs()[mask].mean()


def test_subject_has_finer_cells_and_scenery_remains(capture, initial_state, state):
    uniform = et.refine(initial_state, capture.images, capture.cameras, steps=STEPS, resolution=64)
    assert uniform.nested is None and state.nested.grid.cell.max() < 0.5 * uniform.grid.cell.max()
    is_subject = capture.depth < 6
    assert compute_errors(state, capture, is_subject)[0] < 0.7 * compute_errors(uniform, capture, is_subject)[0]
    for mask in (is_subject, ~is_subject):
        actual, initial = (compute_errors(candidate, capture, mask) for candidate in (state, initial_state))
        assert actual[0] < initial[0] and actual[1] < 1.02 * initial[1]


def test_fixed_box_and_near_walls_get_no_nested_state(capture, initial_state):
    assert et.refine(initial_state, capture.images, capture.cameras, steps=4, fixed_box=True).nested is None
    room = et.data.procedural_room(3, 8, (36, 48))
    refined = et.refine(et.reconstruct(room.images, room.cameras, resolution=40), room.images, room.cameras, steps=12)
    assert refined.step is not None and refined.nested is None


def test_nested_state_save_load_roundtrip(capture, state, tmp_path):
    state.save(tmp_path / "state")
    loaded = et.SceneState.load(tmp_path / "state")
    assert isinstance(loaded.nested.stored_color, et.SparseVolume)
    actual, expected = (et.render(candidate, capture.cameras[:, :2]) for candidate in (loaded, state))
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert expected.risk.min() < 0.5


def test_nested_state_can_be_refined_again(capture, state):
    again = et.refine(state, capture.images, capture.cameras, steps=4)
    everywhere = capture.depth > 0
    assert compute_errors(again, capture, everywhere)[0] < 1.05 * compute_errors(state, capture, everywhere)[0]


def test_nan_in_nested_state_raises(capture, state):
    nested = state.nested.replace(density_logits=torch.full_like(state.nested.density_logits, torch.nan))
    with pytest.raises(ValueError, match="NaN logits"):
        et.refine(state.replace(nested=nested), capture.images, capture.cameras, steps=0)


def test_interrupt_keeps_partial_nested_fit(capture, initial_state):
    def interrupt(label, step_count, total):
        if step_count == total - 1:
            raise KeyboardInterrupt

    with pytest.warns(Interrupted, match="step 29 of 30"):
        state = et.refine(initial_state, capture.images, capture.cameras, steps=30, progress=interrupt)
    assert state.nested.support.max() > 0.5


@pytest.mark.parametrize("uses_cameras", [True, False])
def test_exports_use_nested_cells_on_subject(capture, state, uses_cameras):
    cameras = capture.cameras if uses_cameras else None
    mesh, _ = et.export.extract_complete_mesh(state, cameras)
    corners = mesh.positions[mesh.faces]
    is_inside = state.nested.grid.contains(torch.from_numpy(corners).float().view(1, -1, 3)).view(-1, 3).all(1).numpy()
    edge_lengths = np.linalg.norm(corners[:, 0] - corners[:, 1], axis=1)
    assert edge_lengths[is_inside].max() < 1.75 * state.nested.grid.cell.max() < np.median(edge_lengths[~is_inside]) * 2
    assert is_inside.sum() > 1000 < (~is_inside).sum()
    clouds = [et.export.point_cloud(candidate, cameras) for candidate in (state, state.replace(nested=None))]
    assert len(clouds[0].positions) > 2 * len(clouds[1].positions) > 0
