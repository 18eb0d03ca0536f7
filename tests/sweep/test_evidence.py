import math

import pytest
import torch

import evidence_transport as et
from evidence_transport.data.room import procedural_room
from evidence_transport.evaluation import audit_support
from evidence_transport.sweep import depth as sweep_depth
from evidence_transport.sweep import estimate_depth_maps, matching
from tests.sweep.scenes import compute_depth_error, compute_fraction, make_disc_scene, transform_cameras

CROSS_CAMERA_CENTERS = [(0, 0, 0), (-0.05, 0.01, 0), (0.05, -0.02, 0), (0.01, 0.04, 0)]


def assert_evidence_close(actual, expected, unit=1.0):
    """Depth selection is discontinuous, so rounding errors may change a few pixels."""
    assert compute_fraction(compute_depth_error(actual.depth / unit, expected.depth) < 1e-3) > 0.98
    assert (actual.support - expected.support).abs().mean() < 0.01 * expected.support.mean()


def test_support_separates_surfaces_from_free_and_occluded_space(evidence, grid, targets):
    audit = audit_support(evidence.support, grid, targets)
    assert audit.auroc_free > 0.93 and audit.auroc_behind > 0.93
    assert audit.surface > 10 * audit.free


def test_output_shapes_and_ranges(evidence, context, grid):
    assert evidence.support.shape == (1, 1, *grid.shape)
    assert evidence.depth.shape == evidence.confidence.shape == context.depth.shape
    for field in (evidence.support, evidence.confidence):
        assert field.dtype == torch.float32 and field.min() >= 0 and 0.8 < field.max() <= 1


def test_confident_depths_have_lower_error(evidence, context):
    errors, confident = compute_depth_error(evidence.depth, context.depth), evidence.confidence > 0.5
    assert compute_fraction(confident) > 0.5
    assert errors[confident].mean() < min(0.03, errors[~confident].mean() / 2)


def test_outputs_are_detached_and_inputs_unchanged(evidence, context, grid):
    images, poses = context.images.clone().requires_grad_(), context.cameras.cam_to_world.clone().requires_grad_()
    actual = et.sweep_evidence(images, et.Cameras(context.cameras.intrinsics, poses, context.cameras.image_size), grid)
    assert not any(field.requires_grad for field in actual)
    assert torch.equal(images, context.images) and torch.equal(poses, context.cameras.cam_to_world)
    assert all(map(torch.equal, actual, evidence))


def test_invariant_to_view_order(evidence, context, grid):
    order = [2, 0, 3, 1]
    actual = et.sweep_evidence(context.images[:, order], context.cameras[:, order], grid)
    torch.testing.assert_close(actual.depth, evidence.depth[:, order])
    torch.testing.assert_close(actual.confidence, evidence.confidence[:, order])
    torch.testing.assert_close(actual.support, evidence.support)


@pytest.mark.parametrize(("unit", "origin"), [(1e-3, 0), (1e3, 0), (1, 5e6)])
def test_invariant_to_unit_and_origin(evidence, context, grid, unit, origin):
    cameras = transform_cameras(context.cameras.to(torch.float64), unit, origin)
    actual = et.sweep_evidence(context.images, cameras, et.Grid(grid.bounds.double() * unit + origin, grid.shape))
    assert_evidence_close(actual, evidence, unit)


def test_stable_under_rounding_in_textureless_regions(context, grid):
    clipped = context.images.clamp(max=0.5)
    noisy = clipped + 1e-6 * torch.rand_like(clipped)
    assert_evidence_close(*(et.sweep_evidence(images, context.cameras, grid) for images in (noisy, clipped)))


def test_invariant_to_autocast(evidence, context, grid):
    with torch.autocast("cpu", torch.bfloat16):
        assert all(map(torch.equal, et.sweep_evidence(context.images, context.cameras, grid), evidence))


def test_invariant_to_default_dtype(evidence, context, grid):
    torch.set_default_dtype(torch.float64)
    try:
        actual = et.sweep_evidence(context.images, context.cameras, grid)
    finally:
        torch.set_default_dtype(torch.float32)
    assert {field.dtype for field in actual} == {torch.float32}
    assert_evidence_close(actual, evidence)


def test_invariant_to_default_device():
    pair = procedural_room(3, 2, (24, 32))
    with torch.device("meta"):  # a tensor created without an explicit device would raise
        state = et.reconstruct(pair.images, pair.cameras, resolution=16)
    assert state.support.is_cpu and state.support.max() > 0.3


def test_invariant_to_view_batching(evidence, context, grid, monkeypatch):
    monkeypatch.setattr(matching, "MAX_BATCH_COSTS", 1)
    assert_evidence_close(et.sweep_evidence(context.images, context.cameras, grid), evidence)


def test_batched_matches_unbatched(room, grid):
    pairs = room.select([0, 1]), room.select([2, 3])
    geometry = (torch.cat([getattr(pair.cameras, name) for pair in pairs]) for name in ("intrinsics", "cam_to_world"))
    cameras, grids = et.Cameras(*geometry, room.cameras.image_size), et.Grid(grid.bounds.repeat(2, 1, 1), grid.shape)
    batched = et.sweep_evidence(torch.cat([pair.images for pair in pairs]), cameras, grids)
    for batched_field, single_field in zip(
        batched, et.sweep_evidence(pairs[1].images, pairs[1].cameras, grid), strict=True
    ):
        torch.testing.assert_close(batched_field[1:], single_field)


@pytest.mark.parametrize("views", [2, 3, 8, 16])
def test_depth_accuracy_across_view_counts(room, views):
    subset = room.select(range(views))
    maps = estimate_depth_maps(subset.images, subset.cameras)
    assert compute_fraction(compute_depth_error(maps.depth, subset.depth) < 0.1) > 0.8


def test_single_view_returns_zeros(room, grid):
    assert not any(field.any() for field in et.sweep_evidence(room.images[:, :1], room.cameras[:, :1], grid))


@pytest.mark.parametrize("kind", ["flat", "noise"])
def test_unrelated_views_have_low_support(context, grid, kind):
    images = torch.full_like(context.images, 0.5) if kind == "flat" else torch.rand_like(context.images)
    evidence = et.sweep_evidence(images, context.cameras, grid)
    assert evidence.confidence.mean() < 0.02 and evidence.support.max() < 0.5 and evidence.depth.isfinite().all()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
def test_image_dtypes(context, evidence, dtype):
    images = (context.images * 255).round().to(dtype) if dtype == torch.uint8 else context.images.to(dtype)
    assert compute_depth_error(estimate_depth_maps(images, context.cameras).depth, evidence.depth).median() < 0.005


def test_robust_to_exposure_changes(context, evidence):
    gains = torch.tensor([1, 0.5, 0.75, 0.6])[:, None, None, None]
    depth = estimate_depth_maps(context.images * gains, context.cameras).depth
    assert (
        compute_depth_error(depth, context.depth).mean()
        < 1.1 * compute_depth_error(evidence.depth, context.depth).mean()
    )


@pytest.mark.parametrize(
    ("disc_depth", "radius", "wall_depth"), [(0.25, 0.05, 1.5), (0.12, 0.04, 0.4), (0.3, 0.03, 2.0)]
)
def test_close_object_depth(disc_depth, radius, wall_depth):
    views = make_disc_scene(CROSS_CAMERA_CENTERS, disc_depth, radius, wall_depth)
    errors = compute_depth_error(estimate_depth_maps(views.images, views.cameras).depth, views.depth)[:, 0]
    on_disc = views.depth[:, 0] < wall_depth
    assert compute_fraction(errors[on_disc] < 0.05) > 0.7
    # The disparity error is below half a pixel.
    assert errors[~on_disc].median() * 60 * 0.05 / wall_depth < 0.5


@pytest.mark.parametrize("roll", [math.pi / 2, math.pi])
def test_robust_to_camera_roll(roll):
    pairs = (make_disc_scene([(0, 0, 0), (0.15, 0, 0)], roll=angle) for angle in (0, roll))
    upright, rolled = (
        compute_depth_error(estimate_depth_maps(pair.images, pair.cameras).depth, pair.depth).median() for pair in pairs
    )
    assert rolled < 1.2 * upright < 0.1


def test_masked_pixels_are_ignored(context, evidence, grid):
    masks = torch.ones_like(context.images[:, :, 0], dtype=torch.bool)
    masks[:, 1, 10:30, 20:45] = False
    usable = masks[:, :, None]
    first, second = (
        et.sweep_evidence(images, context.cameras, grid, masks=masks)
        for images in (context.images, torch.where(usable, context.images, torch.rand_like(context.images)))
    )
    assert all(map(torch.equal, first, second))
    assert not first.depth[~usable].any() and not first.confidence[~usable].any()
    assert compute_depth_error(first.depth, evidence.depth)[usable].median() < 0.005


def test_coarse_to_fine_for_large_images(grid, monkeypatch):
    monkeypatch.setattr(sweep_depth, "SEARCH_PIXELS", 36 * 48)
    monkeypatch.setattr(sweep_depth, "DETAIL_PIXELS", 90 * 120)
    views = procedural_room(3, 3, (105, 141))
    evidence = et.sweep_evidence(views.images, views.cameras, grid)
    assert evidence.depth.shape == views.depth.shape
    small = procedural_room(3, 3, (36, 48))
    coarse = compute_depth_error(estimate_depth_maps(small.images, small.cameras).depth, small.depth).median()
    assert compute_depth_error(evidence.depth, views.depth).median() < 0.6 * coarse


def test_kernels_match_reference(kernels, device, grid):
    views, grid = procedural_room(3, 2, (18, 24)).to(device), grid.to(device)
    actual, expected = (
        et.sweep_evidence(views.images, views.cameras, grid, backend=backend) for backend in (kernels, "reference")
    )
    assert expected.confidence.max() > 0.3
    assert_evidence_close(actual, expected)


def test_out_of_range_images_raise(context, grid):
    with pytest.raises(ValueError, match="images"):
        et.sweep_evidence(context.images * 255, context.cameras, grid)
