import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from evidence_transport.data import choose_views
from evidence_transport.data.view_selection import select_diverse_views
from evidence_transport.geometry import Cameras


def make_cameras(centers, yaws):
    poses = np.tile(np.eye(4), (len(centers), 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(np.outer(yaws, [0, 1, 0])).as_matrix()
    poses[:, :3, 3] = centers
    intrinsics = torch.tensor([[140.0, 0, 79.5], [0, 140, 59.5], [0, 0, 1]]).expand(1, len(centers), 3, 3)
    return Cameras(intrinsics, torch.tensor(poses)[None], (120, 160))


def make_ring(count, inward=True):
    angles = np.arange(count) * 2 * np.pi / count
    return make_cameras(np.stack([np.sin(angles), 0 * angles, np.cos(angles)], -1), angles + np.pi * inward)


def make_line(positions, axis=0):
    return make_cameras(np.outer(positions, np.eye(3)[axis]), np.zeros(len(positions)))


def compute_separation_degrees(views, others, count):
    steps = np.abs(np.subtract.outer(views, others))
    return np.minimum(steps, count - steps) * 360 / count


@pytest.mark.parametrize("count", [36, 5000])
def test_orbit_selects_distinct_views_on_short_arc(count):
    context, targets = choose_views(make_ring(count))
    separation = compute_separation_degrees(context, context, count)[np.triu_indices(4, 1)]
    assert len({*context, *targets}) == 6
    assert 4 < separation.min() < separation.max() < 60
    assert 1 < compute_separation_degrees(targets, context, count).min(1).min() < 15


@pytest.mark.parametrize("axis", [0, 2])
def test_long_path_selects_nearby_nonconsecutive_views(axis):
    context, targets = choose_views(make_line(np.arange(5000) * 0.02, axis))
    assert np.diff(sorted(context)).min() >= 3
    assert np.ptp(context + targets) * 0.02 < 2


@pytest.mark.parametrize("count", [6, 7, 12, 20, 200])
def test_targets_lie_between_context_views(count):
    context, targets = choose_views(make_line(np.arange(count)))
    assert min(context) < min(targets) < max(targets) < max(context)


def test_outward_views_overlap():
    context, targets = choose_views(make_ring(120, inward=False))
    assert compute_separation_degrees(context + targets, context, 120).max() < 40


@pytest.mark.parametrize("cameras", [make_ring(40), make_line(np.arange(50.0)), make_ring(60, inward=False)])
@pytest.mark.parametrize("scale", [1e-4, 1e3])
def test_invariant_to_scale_origin_and_orientation(cameras, scale):
    world = torch.eye(4, dtype=torch.float64)
    world[:3, :3] = torch.tensor(Rotation.from_rotvec([0.3, -1, 2]).as_matrix())
    poses = world @ cameras.cam_to_world
    poses[..., :3, 3] = (poses[..., :3, 3] + 5e6) * scale
    assert choose_views(Cameras(cameras.intrinsics, poses, (120, 160))) == choose_views(cameras)


def test_stationary_segment_yields_at_most_one_view():
    positions = np.concatenate([np.linspace(-1, 0, 20), np.zeros(300), np.linspace(0, 1, 20)])
    context, targets = choose_views(make_line(positions))
    assert len(set(positions[context + targets])) == 6


def test_context_covers_given_targets():
    context, targets = choose_views(make_ring(72), 4, [10, 46])
    assert targets == [10, 46]
    assert not set(context) & set(targets)
    assert (compute_separation_degrees(targets, context, 72) <= 30).sum(1).tolist() == [2, 2]


def test_targets_lie_within_given_context():
    context, targets = choose_views(make_ring(72), [20, 12, 16, 24], 2)
    assert context == [20, 12, 16, 24]
    assert all(12 < view < 24 and view not in context for view in targets)


def test_anchor_and_distance():
    cameras = make_line(np.arange(1000) * 0.1)
    near, far = (choose_views(cameras, 2, 0, anchor=700, distance=distance) for distance in (2, 20))
    assert near.context[0] == far.context[0] == 700
    assert 2 <= abs(near.context[1] - 700) <= 6
    assert 20 <= abs(far.context[1] - 700) <= 60


@pytest.mark.parametrize("count", [2, 3, 6])
def test_all_views_can_be_selected(count):
    assert sorted(choose_views(make_line(np.arange(count)), count, 0).context) == list(range(count))


@pytest.mark.parametrize(
    ("cameras", "request_", "message"),
    [
        (make_ring(400), (300, 2), "over the limit of 256"),
        (make_ring(5), (4, 2), "only 5"),
        (make_ring(9), (0, 2), "at least 1"),
        (make_ring(9), ([1, 2], [2]), "view 2 is given twice"),
        (make_ring(9), ([1, 9], 1), "no view 9"),
        (make_cameras(np.ones((9, 3)), np.arange(9) / 9), (4, 2), "all camera centres coincide"),
        (make_ring(3, inward=False), (2, 0), "no view both overlaps"),
    ],
)
def test_invalid_requests_raise(cameras, request_, message):
    with pytest.raises(ValueError, match=message):
        choose_views(cameras, *request_)


@pytest.mark.parametrize(("stationary_count", "moving_count"), [(10, 10), (30, 14), (2000, 60), (300, 1000)])
@pytest.mark.parametrize(("jitter", "pan"), [(2e-4, 0), (2e-3, 0), (1e-5, 0.3)])
def test_stationary_start_selects_moving_views(stationary_count, moving_count, jitter, pan):
    centers = np.outer(np.r_[np.zeros(stationary_count), np.arange(1, moving_count + 1) * 0.05], [1, 0, 0])
    centers += np.random.default_rng(0).normal(0, jitter, centers.shape)
    context, targets = choose_views(
        make_cameras(centers, np.r_[np.linspace(-pan, 0, stationary_count), np.zeros(moving_count)])
    )
    assert sum(view < stationary_count for view in context + targets) <= 1
    assert np.ptp(centers[context, 0]) > 0.19


def test_distant_outliers_do_not_create_stationary_cluster():
    context, targets = choose_views(make_line(np.r_[np.arange(30), 1e4, 2e4]))
    assert max(context + targets) < 30
    orbit = make_ring(60)
    orbit.cam_to_world[0, ::10, :3, 3] *= 1e4
    assert all(view % 10 for part in choose_views(orbit) for view in part)


@pytest.mark.parametrize("request_", [(4, 2), (4, [0, 6]), ([0, 2, 4, 6], 2)])
def test_targets_do_not_duplicate_context(request_):
    positions = np.arange(6).repeat(2) + np.random.default_rng(0).normal(0, 1e-4, 12)
    context, targets = choose_views(make_line(positions), *request_)
    assert len({view // 2 for view in context}) == 4 and {v // 2 for v in context}.isdisjoint(v // 2 for v in targets)
    with pytest.raises(ValueError, match="a target would not be held out"):
        choose_views(make_line(positions[:8]), [0, 2, 4, 6], 2)


def test_excluded_views_are_not_selected():
    context, targets = choose_views(make_ring(72), anchor=20)
    others = choose_views(make_ring(72), anchor=20, exclude=[*context[1:], *targets])
    assert others.context[0] == 20 and {*others.context, *others.targets} & {*context, *targets} == {20}
    assert compute_separation_degrees(others.context + others.targets, [20], 72).max() < 60


def test_diverse_views_cover_ring_with_stationary_start():
    cameras = make_ring(60)[:, [*[0] * 100, *range(60)]]
    selected = [max(view - 100, 0) for view in select_diverse_views(cameras, 8)]
    assert len(set(selected)) == 8 and compute_separation_degrees(range(60), selected, 60).min(1).max() <= 24
    assert select_diverse_views(make_ring(5), 8) == [0, 1, 2, 3, 4]
