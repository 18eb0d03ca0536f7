import pytest
import torch
from torch.nn.functional import avg_pool2d

import evidence_transport as et
from evidence_transport.data import normals_from_depth
from evidence_transport.data.room import BALL, BOX, CYLINDER, WALL_COUNT, Solids, cast_rays, procedural_room


def compute_surface_points(room):
    origins, directions = room.cameras.rays()
    return origins + directions * room.depth[:, :, 0, ..., None]


@pytest.mark.parametrize(
    ("curved_axes", "heading", "distance", "normal"),
    [
        (BALL, (1.0, 0.0), 4.2, (0.6, 0, -0.8)),
        (CYLINDER, (0.8, 0.6), 4.2, (0.6, 0, -0.8)),
        (BOX, (1.0, 0.0), 4.0, (0, 0, -1)),
        (BOX, (0.8, 0.6), 5 - 0.52 / 0.6, (0.8, 0, -0.6)),
    ],
)
def test_ray_solid_intersection(curved_axes, heading, distance, normal):
    solids = Solids(*(torch.tensor([row]).T for row in ((0.0, 0.0, 5.0), (1.0, 1.0, 1.0), heading, curved_axes)))
    rays = torch.tensor([[0.0, 0, 1], [0, 0, -1]]).T
    hits = cast_rays(torch.tensor([[-9.0, 9.0]] * 3), solids, torch.tensor([[0.6], [0], [0]]), rays)
    assert hits.surface.tolist() == [WALL_COUNT, 4]
    assert hits.distance[0] == pytest.approx(distance, abs=1e-5)
    assert hits.distance[1] == 9
    torch.testing.assert_close(hits.normal.T, torch.tensor([normal, (0, 0, 1.0)]), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_room_bounds_and_view_overlap(seed):
    room = procedural_room(seed, views=8, size=(24, 32))
    torch.testing.assert_close(room.cameras.cam_to_world[0, 0], torch.eye(4))
    points = compute_surface_points(room)
    assert et.Grid(torch.tensor([[[-6, -4, 0.05], [6, 4, 12.05]]]), (1, 1, 1)).contains(points).all()
    assert room.cameras[:, :4].project(points[:, 4:6]).seen.sum(1).ge(2).float().mean() > 0.85
    assert torch.pdist(room.cameras.centers[0, :4]).min() > 0.25
    assert room.images.min() >= 0 and room.images.max() <= 1


@pytest.mark.parametrize("albedo", [False, True])
def test_multi_view_depth_and_color_consistency(albedo):
    room = procedural_room(3, views=2, albedo=albedo)
    points = compute_surface_points(room)[:, 0].flatten(1, 2)
    samples, visible = et.sample_views(torch.cat([room.images, room.depth], 2), room.cameras, points)
    depth_error = (samples[0, 1, :, 3] - (points[0] - room.cameras.centers[0, 1]).norm(dim=-1)).abs()
    assert depth_error[visible[0, 1]].median() < 1e-3
    difference = (samples[0, 0, :, :3] - samples[0, 1, :, :3]).abs()[visible[0, 1] & (depth_error < 0.01)]
    assert difference.mean() < 0.012
    assert difference.quantile(0.99) < 0.08
    assert room.images.diff(dim=-1).abs().mean() > 0.015


def test_normals_match_depth():
    room = procedural_room(1, views=2)
    torch.testing.assert_close(room.normals.norm(dim=2), torch.ones(1, 2, 128, 160))
    cosine = (normals_from_depth(room.depth, room.cameras) * room.normals).sum(2)[0]
    depth, normals = room.depth[0], room.normals[0]
    # Finite differences are invalid at depth edges.
    smooth = (avg_pool2d(depth, 3, 1, 1) / depth - 1).abs()[:, 0] < 5e-4
    curved = smooth & ((avg_pool2d(normals, 3, 1, 1) - normals).abs().amax(1) > 1e-4)
    assert smooth.float().mean() > 0.7 and curved.sum() > 500
    assert cosine[smooth].quantile(0.02) > 0.9999
    assert cosine[curved].median() > 0.9999


def test_color_matches_supersampled_image():
    small, large = (procedural_room(2, views=1, size=(48 * n, 64 * n)).images[0] for n in (1, 4))
    error = (small - avg_pool2d(large, 4)).abs().mean()
    assert error < 0.7 * (large[..., 2::4, 2::4] - avg_pool2d(large, 4)).abs().mean()


def test_seed_determines_room():
    before = torch.get_rng_state()
    two_views, seven_views, other_seed = (
        procedural_room(seed, views, (16, 16)) for seed, views in ((4, 2), (4, 7), (5, 2))
    )
    assert torch.equal(two_views.images, seven_views.images[:, :2])
    assert (two_views.images - other_seed.images).abs().mean() > 0.05
    assert torch.equal(before, torch.get_rng_state())


def test_gloss_changes_only_one_object():
    matte, glossy = (procedural_room(1, 1, (48, 64), glossy) for glossy in (False, True))
    assert torch.equal(matte.depth, glossy.depth)
    assert 0.01 < (matte.images != glossy.images).any(2).float().mean() < 0.2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"views": 0}, "views"),
        ({"seed": -1}, "seed"),
        ({"size": (2, 9)}, "at least 4"),
        ({"size": (10**5,) * 2}, "limit"),
    ],
)
def test_invalid_arguments_raise(arguments, message):
    with pytest.raises(ValueError, match=message):
        procedural_room(**arguments)
