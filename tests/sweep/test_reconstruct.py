import pytest
import torch

import evidence_transport as et
from evidence_transport.data.room import procedural_room
from evidence_transport.evaluation import audit_support, score
from evidence_transport.sweep import estimate_depth_maps
from evidence_transport.sweep.fusion import fit_grid
from evidence_transport.sweep.validation import check_pose_direction
from tests.sweep.scenes import IMAGE_SIZE, compute_depth_error, compute_fraction, make_disc_scene, transform_cameras


@pytest.fixture(scope="module")
def rendering(state, targets):
    return et.render(state, targets.cameras, samples=128)


def test_novel_view_depth_color_and_normals(rendering, targets):
    metrics = score(rendering, targets)
    assert metrics["abs_rel"].value < 0.06
    assert metrics["psnr"].value > 20
    assert metrics["normal_angle"].value < 30


def test_surfaces_are_opaque_and_free_space_is_empty(state, rendering, targets):
    assert compute_fraction(rendering.visibility > 0.99) > 0.95
    origins, directions = targets.cameras.rays()
    points = (origins + 0.7 * targets.depth.movedim(2, -1) * directions).flatten(1, 3)
    x, y, z = state.grid.to_grid(points)[state.grid.contains(points)].round().long().unbind(-1)
    assert len(x) > 1000 and compute_fraction(state.density_logits[0, 0, z, y, x] < -10) > 0.95


def test_surfaces_are_sharp(state, rendering, targets):
    """If surfaces were diffuse, a higher density scale would terminate rays much earlier."""
    denser = et.SceneState(state.grid, state.density_logits, state.color, state.support, 4 * state.density_scale)
    shift = rendering.depth - et.render(denser, targets.cameras, samples=128, outputs=["depth"]).depth
    assert shift.abs().median() < 0.5 * state.grid.delta


def test_risk_correlates_with_error(state, rendering, targets):
    assert audit_support(state.support, state.grid, targets, rendering).spearman > 0.5
    low_risk, errors = rendering.risk <= 0.5, compute_depth_error(rendering.depth, targets.depth)
    assert compute_fraction(low_risk) > 0.7 and errors[low_risk].mean() < errors[~low_risk].mean() / 2


def test_single_view_regions_have_high_risk():
    views = make_disc_scene(
        [(0, 0, 0), (0.8, 0, 0)], radius=0
    )  # its 16 leftmost columns are visible only in the first view
    risk = et.render(et.reconstruct(views.images, views.cameras), views.cameras[:, :1], samples=128).risk
    assert risk[..., :12].min() > 0.5 and compute_fraction(risk[..., 20:] < 0.5) > 0.9


def test_colors_ignore_occluded_views():
    views = make_disc_scene([(0, 0, 0), (-0.2, 0, 0), (0.2, 0, 0), (0.1, 0.15, 0)], radius=0.15, wall_depth=2.0)
    state = et.reconstruct(views.images, views.cameras)
    rgb, wall = et.render(state, views.cameras[:, :1], samples=128).rgb[0, 0], views.depth[0, 0, 0] >= 2
    origins, directions = (part[0, 0] for part in views.cameras.rays())
    points = (origins + views.depth[0, 0, 0, ..., None] * directions)[..., :2]
    crossings = (points + views.cameras.centers[0, 1:, None, None, :2]) / 2
    occluded = wall & (crossings.norm(dim=-1) < 0.15).any(0)  # by the red disc, in another view
    assert occluded.sum() > 100 and (rgb[0] / rgb[1])[occluded].median() < 0.33


def test_grid_has_cubic_cells_and_fits_scene(state, context):
    origins, directions = context.cameras.rays()
    points = (origins + context.depth.movedim(2, -1) * directions).flatten(1, 3)
    assert compute_fraction(state.grid.contains(points)) > 0.98
    assert (state.grid.bounds.diff(dim=1)[:, 0] < 1.5 * (points.amax(1) - points.amin(1))).all()
    torch.testing.assert_close(state.grid.cell, state.grid.delta[:, None].expand(1, 3))


def test_resolution_and_shape_arguments(room):
    pair = room.select([0, 1])
    assert max(et.reconstruct(pair.images, pair.cameras, resolution=20).grid.shape) == 20
    assert fit_grid(pair.images, pair.cameras, shape=(5, 6, 7)).shape == (5, 6, 7)


@pytest.mark.parametrize(("unit", "origin"), [(1e-3, 0), (1e3, 5e8)])
def test_rendering_invariant_to_unit_and_origin(rendering, context, targets, unit, origin):
    sources, cameras = (
        transform_cameras(views.cameras.to(torch.float64), unit, origin) for views in (context, targets)
    )
    actual = et.render(et.reconstruct(context.images, sources), cameras, samples=128)
    assert compute_fraction(compute_depth_error(actual.depth / unit, rendering.depth) < 0.01) > 0.97


@pytest.mark.parametrize(
    ("kind", "architecture"),
    [("appearance", "evidence_residual"), ("center", "dual_evidence"), ("transport", "dual_evidence_transport")],
)
def test_diagnostic_evidence_matches_untrained_model(context, grid, kind, architecture):
    state = et.reconstruct(context.images, context.cameras, grid, evidence=kind)
    model = et.EvidenceModel(architecture, channels=4, blocks=0, appearance_scale=1)
    untrained = model(context.images, context.cameras, grid)
    assert state.support.max() > 0.05
    torch.testing.assert_close(state.density_logits, untrained.density_logits)
    torch.testing.assert_close(state.color, untrained.color)


def test_diagnostic_evidence_uses_coarse_grid(room):
    pair = room.select([0, 1])
    assert max(et.reconstruct(pair.images, pair.cameras, evidence="appearance").grid.shape) == 48


@pytest.mark.parametrize(
    ("scale", "views", "message"),
    [(1, [0], "at least 2 views"), (0, [0, 1], "too little baseline: all camera centres coincide")],
)
def test_single_camera_position_raises(room, grid, scale, views, message):
    with pytest.raises(ValueError, match=message):
        et.reconstruct(room.images[:, views], transform_cameras(room.cameras[:, views], scale), grid)


def test_tiny_baseline_raises():
    views = make_disc_scene([(0, 0, 0), (0.003, 0, 0)])
    with pytest.raises(ValueError, match="too little baseline"):
        et.reconstruct(views.images, views.cameras)


def test_non_overlapping_views_raise(room):
    poses = room.cameras.cam_to_world[:, :2].clone()
    poses[0, 1, :3, [0, 2]] *= -1
    with pytest.raises(ValueError, match="overlap"):
        et.reconstruct(room.images[:, :2], et.Cameras(room.cameras.intrinsics[:, :2], poses, IMAGE_SIZE))


def test_views_of_different_scenes_raise(room):
    images = torch.cat([room.images[:, :1], procedural_room(4, 1, IMAGE_SIZE).images], 1)
    with pytest.raises(ValueError, match="overlap"):
        et.reconstruct(images, room.cameras[:, :2])


@pytest.mark.parametrize("function", [et.reconstruct, fit_grid])
def test_world_to_camera_poses_raise(function):
    views = procedural_room(311, size=(48, 64)).select(range(4))
    cameras = et.Cameras(views.cameras.intrinsics, views.cameras.cam_to_world.inverse(), (48, 64))
    with pytest.raises(ValueError, match="poses look world-to-camera"):
        function(views.images, cameras)


@pytest.mark.parametrize(("inverted", "message"), [(False, "look like OpenGL's"), (True, "with OpenGL's axes")])
def test_opengl_poses_raise(inverted, message):
    views = procedural_room(5, size=(48, 64)).select(range(4))
    poses = views.cameras.cam_to_world * torch.tensor([1, -1, -1, 1])
    cameras = et.Cameras(views.cameras.intrinsics, poses.inverse() if inverted else poses, (48, 64))
    with pytest.raises(ValueError, match=message):
        et.reconstruct(views.images, cameras)


def test_pose_direction_check_compares_at_equal_size():
    poses = torch.eye(4).repeat(1, 2, 1, 1)  # looking down and moving along y, so each pose is its own inverse
    poses[0, :, 1, 1] = poses[0, :, 2, 2] = -1
    poses[0, 1, 1, 3] = -0.4
    assert torch.equal(poses.inverse(), poses)
    strip = torch.rand(3, 54, 64)
    cameras = et.Cameras(torch.tensor([[50, 0, 31.5], [0, 50, 23.5], [0, 0, 1]]).expand(1, 2, 3, 3), poses, (48, 64))
    maps = estimate_depth_maps(torch.stack([strip[:, :48], strip[:, 6:]])[None], cameras)
    assert (maps.agreement > 0.6).float().mean() > 0.3
    check_pose_direction(maps._replace(agreement=torch.zeros_like(maps.agreement)), "auto")


def test_empty_masks_raise(room):
    with pytest.raises(ValueError, match="no usable pixel"):
        et.reconstruct(room.images[:, :2], room.cameras[:, :2], masks=torch.zeros(1, 2, *IMAGE_SIZE, dtype=torch.bool))


def test_invalid_arguments_raise(context, grid):
    with pytest.raises(ValueError, match="evidence must be one of appearance, center, transport, sweep"):
        et.reconstruct(context.images, context.cameras, evidence="swept")
    with pytest.raises(ValueError, match="not both"):
        et.reconstruct(context.images, context.cameras, grid, resolution=8)
    with pytest.raises(ValueError, match="resolution"):
        et.reconstruct(context.images, context.cameras, resolution=0)
