"""Box intersection, grid traversal and `OccGridEstimator`."""

import math

import pytest
import torch

from evidence_transport.compat import nerfacc

on_each_backend = pytest.mark.usefixtures("each_backend")
CUBE = [-1, -1, -1, 1, 1, 1]


def make_row_scene():
    """Return three rays along x and a grid. Ray 0 is occupied over [1,2] and [3,5], ray 1 misses, ray 2 is reversed."""
    origins = torch.tensor([[-1.0, 0, 0], [-1, 5, 0], [1.5, 0, 0]])
    directions = torch.tensor([[1.0, 0, 0], [1, 0, 0], [-1, 0, 0]])
    binaries = torch.tensor([True, False, True, True]).view(1, 4, 1, 1)
    return origins, directions, binaries, torch.tensor([[0.0, -1, -1, 4, 1, 1]])


def get_interval_bounds(intervals, ray_index=0):
    """Return the interval starts and ends of ray `ray_index`."""
    sides = intervals.is_left, intervals.is_right
    return [intervals.vals[side & (intervals.ray_indices == ray_index)].tolist() for side in sides]


def compute_sphere_density(points):
    return (0.8 - points.norm(dim=-1, keepdim=True)).relu()


def test_ray_aabb_intersect():
    origins, directions, _, box = make_row_scene()
    actual = nerfacc.ray_aabb_intersect(origins, directions, box)
    assert [part[:, 0].tolist() for part in actual] == [[1, math.inf, -2.5], [5, math.inf, 1.5], [True, False, True]]
    actual = nerfacc.ray_aabb_intersect(origins, directions, box, near_plane=0, far_plane=4, miss_value=-1)
    assert [part[:, 0].tolist() for part in actual[:2]] == [[1, -1, 0], [4, -1, 1.5]]


@on_each_backend
def test_contiguous_intervals_share_edges():
    intervals, samples, stops = nerfacc.traverse_grids(*make_row_scene(), step_size=0.5)
    assert intervals.vals.tolist() == [1, 1.5, 2, 3, 3.5, 4, 4.5, 5, 0.5, 1, 1.5]
    assert intervals.is_left.tolist() == [1, 1, 0, 1, 1, 1, 1, 0, 1, 1, 0]
    assert intervals.is_right.tolist() == [0, 1, 1, 0, 1, 1, 1, 1, 0, 1, 1]
    assert intervals.packed_info.tolist() == [[0, 8], [8, 0], [8, 3]]
    assert samples.vals.tolist() == [1.25, 1.75, 3.25, 3.75, 4.25, 4.75, 0.75, 1.25]
    assert samples.packed_info.tolist() == [[0, 6], [6, 0], [6, 2]]
    assert samples.ray_indices.tolist() == [0] * 6 + [2] * 2 and samples.is_valid.all()
    assert stops.tolist() == [5, 0, 1.5]


@on_each_backend
@pytest.mark.parametrize(
    ("options", "starts", "ends"),
    [
        ({"step_size": 0.0}, [1, 3, 4], [2, 4, 5]),
        ({"step_size": 1.0, "near_planes": [0.25] * 3, "far_planes": [4.5] * 3}, [1.25, 3.25], [2.25, 4.25]),
        ({"step_size": 0.5, "traverse_steps_limit": 3}, [1, 1.5, 3], [1.5, 2, 3.5]),
        ({"step_size": 0.25, "cone_angle": 0.25, "near_planes": [3.0] * 3}, [3, 3.75], [3.75, 4.6875]),
    ],
    ids=["cells", "planes", "limit", "cone"],
)
def test_traversal_options(options, starts, ends):
    options = {name: torch.tensor(value) if "planes" in name else value for name, value in options.items()}
    actual = get_interval_bounds(nerfacc.traverse_grids(*make_row_scene(), **options)[0])
    assert actual == [pytest.approx(starts), pytest.approx(ends)]  # as in nerfacc, face distances are 1e-6 short


@on_each_backend
def test_innermost_level_has_priority_with_and_without_crossings():
    rays = torch.tensor([[-3, 0.1, 0.1]]), torch.eye(3)[:1]
    boxes, binaries = torch.tensor([[1.0], [2]]) * torch.tensor(CUBE), torch.tensor([0, 1, 1, 1]).bool()
    t_mins, t_maxs, hits = nerfacc.ray_aabb_intersect(*rays, boxes)
    distances, order = torch.cat([t_mins, t_maxs], -1).sort()
    for crossings in {}, {"t_sorted": distances, "t_indices": order, "hits": hits}:
        actual = nerfacc.traverse_grids(*rays, binaries.view(2, 2, 1, 1), boxes, step_size=1.0, **crossings)
        assert get_interval_bounds(actual[0]) == [[1, 3, 4], [2, 4, 5]]


@on_each_backend
def test_traversal_resumes_from_termination_planes():
    options = {"step_size": 0.5, "traverse_steps_limit": 4, "over_allocate": True}
    mask = torch.tensor([True, True, False])
    first, samples, stops = nerfacc.traverse_grids(*make_row_scene(), rays_mask=mask, **options)
    assert samples.is_valid.tolist() == [True] * 4 + [False] * 4 and len(first.vals) == 16
    second, _, _ = nerfacc.traverse_grids(*make_row_scene(), near_planes=stops, rays_mask=mask, **options)
    assert get_interval_bounds(first)[0] + get_interval_bounds(second)[0] == [1, 1.5, 3, 3.5, 4, 4.5]


@on_each_backend
def test_step_below_rounding_error_raises():
    with pytest.raises(ValueError, match="step"):
        nerfacc.traverse_grids(*make_row_scene(), near_planes=torch.ones(3), step_size=1e-9)


@on_each_backend
def test_sampling_drops_occluded_and_transparent_samples():
    *rays, binaries, box = make_row_scene()
    grid = nerfacc.OccGridEstimator(box[0], [4, 1, 1])
    grid.binaries, grid.occs = binaries, torch.full((4,), 0.1)

    def sample_starts(**options):
        indices, starts, ends = grid.sampling(*(part[:1] for part in rays), render_step_size=1.0, **options)
        assert indices.tolist() == [0] * len(starts) and torch.allclose(ends, starts + 1)
        return starts.tolist()

    assert sample_starts(sigma_fn=lambda starts, *_: 0 * starts + 5) == [1, 3]
    assert sample_starts(alpha_fn=lambda *_: torch.tensor([0.05, 0.2, 0.9]), alpha_thre=0.5) == [
        3,
        4,
    ]  # the mean is lower
    assert sample_starts(t_min=torch.tensor([2.0]), t_max=torch.tensor([9.0]), far_plane=4.0) == [3]
    assert sample_starts(near_plane=torch.tensor(2.0), far_plane=torch.tensor(4.0)) == [3]
    assert sample_starts(sigma_fn=pytest.fail, far_plane=0.5) == []
    jittered = torch.tensor(sample_starts(stratified=True)) % 1
    assert len(jittered) == 3 and 0 < jittered.min() > jittered.max() - 1e-6


def test_occupancy_update():
    grid = nerfacc.OccGridEstimator(CUBE, 2)
    grid.update_every_n_steps(0, lambda points: (points[:, 0] > 0) * 0.03)
    assert grid.binaries[0].flatten(1).tolist() == [[False] * 4, [True] * 4]
    grid.update_every_n_steps(1, pytest.fail)
    grid.update_every_n_steps(16, lambda points: (points[:, 0] < 0) * 0.5, ema_decay=0.1)
    assert grid.occs.tolist() == pytest.approx([0.5] * 4 + [0.003] * 4)
    assert grid.binaries[0].flatten(1).tolist() == [[True] * 4, [False] * 4]
    with pytest.raises(RuntimeError, match="requires training mode"):
        grid.eval().update_every_n_steps(0, compute_sphere_density)


def test_seeded_training_matches_upstream(upstream_nerfacc):
    def train_grid(library):
        torch.manual_seed(0)
        grid, pose = library.OccGridEstimator(CUBE, [6, 5, 4], levels=2), torch.eye(4)[None]
        pose[0, 2, 3] = -3
        grid.mark_invisible_cells(torch.tensor([[[20.0, 0, 8], [0, 20, 8], [0, 0, 1]]]), pose, 16, 16, near_plane=2.1)
        for step in 0, 256, 272:
            grid.update_every_n_steps(step, compute_sphere_density)
        return grid.state_dict()

    state = train_grid(nerfacc)
    torch.testing.assert_close(state, train_grid(upstream_nerfacc))
    assert (state["occs"] == -1).any() and state["binaries"].any()


@pytest.mark.parametrize("to_upstream", [False, True])
def test_state_dict_compatible_with_upstream(to_upstream, upstream_nerfacc, tmp_path):
    saver, loader = (nerfacc, upstream_nerfacc) if to_upstream else (upstream_nerfacc, nerfacc)
    saved = saver.OccGridEstimator(CUBE, [6, 5, 4], 2)
    loaded = loader.OccGridEstimator([0, 0, 0, 1, 1, 1], [6, 5, 4], 2)
    saved.update_every_n_steps(0, compute_sphere_density)
    torch.save(saved.state_dict(), tmp_path / "grid.pt")
    loaded.load_state_dict(torch.load(tmp_path / "grid.pt"))
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict(), rtol=0, atol=0)
    assert loaded.binaries.any() and torch.equal(loaded.grid_coords, saved.grid_coords)
    loader.PropNetEstimator().load_state_dict(saver.PropNetEstimator().state_dict())


@pytest.mark.parametrize(
    ("options", "message"),
    [({"roi_aabb": [1] * 6}, "volume"), ({"resolution": 0}, "resolution"), ({"contraction_type": 1}, "levels")],
)
def test_invalid_grid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        nerfacc.OccGridEstimator(**{"roi_aabb": CUBE} | options)


@on_each_backend
@pytest.mark.parametrize("step_size", [0.05, 0.0])
@pytest.mark.parametrize("resolution", [8, 10])
def test_tiny_direction_components_on_cell_boundaries_lose_no_samples(resolution, step_size):
    components = torch.tensor([0, 1e-40, 1e-30, 1e-16, 1e-9, 1e-7, 1e-6])
    components, boundaries = torch.cat([components, -components]), torch.linspace(-1, 1, resolution + 1)[1:-1]
    boundary, component = torch.cartesian_prod(boundaries, components).T
    origins = torch.stack([torch.full_like(boundary, 4), boundary, boundary.flip(0)], -1)
    directions = torch.stack([-torch.ones_like(component), component, component], -1)
    origins, directions = (torch.cat([rays.roll(axis, -1) for axis in range(3)]) for rays in (origins, directions))
    binaries, aabbs = torch.ones(1, *[resolution] * 3, dtype=torch.bool), torch.tensor([CUBE]).float()
    intervals, _, _ = nerfacc.traverse_grids(origins, directions, binaries, aabbs, step_size=step_size)
    lengths = intervals.vals[intervals.is_right] - intervals.vals[intervals.is_left]
    totals = torch.zeros(len(origins)).index_add(0, intervals.ray_indices[intervals.is_left], lengths)
    assert (lengths >= 0).all()
    torch.testing.assert_close(totals, torch.full_like(totals, 2), rtol=0, atol=1e-4)
