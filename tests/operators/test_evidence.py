"""Appearance, center and transport evidence."""

import math

import pytest
import torch

import evidence_transport as et
from evidence_transport.diagnostics.accuracy import ReferenceComparison
from evidence_transport.diagnostics.inputs import SIZES
from evidence_transport.diagnostics.registry import OPERATORS
from evidence_transport.models.architectures import compute_priors
from tests.support.comparison import assert_accurate

EVIDENCE_OPERATORS = [et.appearance_evidence, et.center_evidence, et.transport_evidence]
each_operator = pytest.mark.parametrize("operator", EVIDENCE_OPERATORS, ids=lambda operator: operator.__name__)


@pytest.fixture
def context(device):
    return tuple(OPERATORS["transport_evidence"].make_inputs(SIZES["tiny"], device=device).values())


def assert_matches_reference(name, context, outputs):
    """Assert that `outputs` match the FP64 reference of operator `name` on `context`, away from discontinuities."""
    comparison = ReferenceComparison(
        OPERATORS[name], dict(zip(("images", "cameras", "grid"), context, strict=True)), None
    )
    assert comparison.is_conclusive and all(expected.any() for expected in comparison.expected)
    assert_accurate(comparison.measure_value_errors(outputs))


def assert_rebuilds_transport(context, scores, valid):
    _, cameras, grid = context
    confidence = et.appearance_evidence(*context).confidence
    mass = et.localization_mass(scores, valid)
    candidate_confidence = confidence[..., None].expand_as(mass)
    values = torch.stack([torch.ones_like(mass), candidate_confidence, candidate_confidence * mass], -1).flatten(1, -2)
    contributes = (valid & (valid.sum(-1, keepdim=True) >= 3)).flatten(1)
    points = et.profile_points(cameras, grid).flatten(1, -2)
    r, a, m = et.splat(points, values, grid, valid=contributes, coordinates="grid").split(1, 1)
    assert r.sum().item() == pytest.approx(contributes.sum().item(), rel=1e-5)
    assert_matches_reference("transport_evidence", context, [f.nan_to_num(0) for f in (r, a / r, m / a, m / r)])


def render_textured_plane(distance):
    """Return the images and cameras of four views, 0.5 m apart, of a plane of random 0.15 m texels."""
    poses = torch.eye(4).repeat(1, 4, 1, 1)
    poses[0, :, :2, 3] = torch.tensor([[0, 0], [0.5, 0], [-0.5, 0], [0, 0.5]])
    cameras = et.Cameras(torch.tensor([[110, 0, 63.5], [0, 110, 47.5], [0, 0, 1]]).repeat(1, 4, 1, 1), poses, (96, 128))
    origins, directions = cameras.rays()
    x, y = ((origins + directions * distance / directions[..., 2:])[..., :2] / 0.15).floor().long().unbind(-1)
    return torch.rand(64, 64, 3)[y, x].movedim(-1, 2), cameras


def test_support_peaks_at_textured_plane(backend):
    grid = et.Grid([[[-0.5, -0.5, 2], [0.5, 0.5, 5]]], (12, 4, 4))
    support = et.transport_evidence(*render_textured_plane(3.6), grid, backend=backend).support
    assert support[0, 0].mean((1, 2)).argmax() == 6
    assert (support[0, 0, :, 1:3, 1:3].argmax(0) == 6).all()


def test_off_centre_peak_transports_support(backend):
    grid = et.Grid([[[-0.375, -0.375, 2], [0.375, 0.375, 5]]], (12, 3, 3))
    confidence = torch.zeros(1, 1, *grid.shape)
    confidence[0, 0, 4, 1, 1] = 1  # two cells in front of the plane
    support = et.transport_evidence(*render_textured_plane(3.625), grid, confidence, backend=backend).support[
        0, 0, :, 1, 1
    ]
    assert support.argmax() == 6
    assert support[6] > 10 * support[4]


def test_transport_matches_composed_operators(backend, context):
    with et.use_backend(backend):
        assert_rebuilds_transport(context, *et.profile_scores(*context))


def test_transport_matches_public_primitives(backend, context):
    images, cameras, grid = context
    levels = [torch.nn.functional.avg_pool2d(images[0], size)[None] for size in (1, 2, 4)]

    def compute_descriptors(points):
        level_samples = [et.sample_views(level, cameras, points.flatten(1, -2)) for level in levels]
        features = torch.cat([sampled.samples for sampled in level_samples], -1)[0].unflatten(1, points.shape[1:-1])
        seen = level_samples[0].seen[0].unflatten(1, points.shape[1:-1])
        return torch.nn.functional.normalize(features, dim=-1, eps=1e-6), features[..., :3], seen

    points = grid.to_world(et.profile_points(cameras, grid))
    unit, rgb, centre_seen = (part[:, :, :, :, None] for part in compute_descriptors(grid.centers()))  # [V,D,H,W,1,...]
    source_unit, source_rgb, seen = compute_descriptors(points)  # [observer,V,D,H,W,K,...]
    pair_scores = (1 + (unit * source_unit).sum(-1)) / 2 * torch.exp(-(rgb - source_rgb).square().mean(-1) / 0.1)
    is_reference = torch.eye(cameras.views).bool()[..., None, None, None, None]
    observers = seen & ~is_reference
    valid = grid.contains(points) & centre_seen & (seen & is_reference).any(0) & (observers.sum(0) >= 2)
    scores = (pair_scores * observers).sum(0) / observers.sum(0).clamp(min=1) * valid

    assert_matches_reference("profile_scores", context, [scores, valid])
    with et.use_backend(backend):
        assert_rebuilds_transport(context, scores, valid)


def test_center_evidence_is_mean_centre_mass(backend, context):
    images, cameras, grid = context
    two_views = images[:, :2], cameras[:, :2], grid  # with one other view, a sum over V - 1 is the mean
    with et.use_backend(backend):
        scores, valid = et.profile_scores(*two_views, min_observers=1)
        is_valid = valid[..., 2] & (valid.sum(-1) >= 3)
        peak = (et.localization_mass(scores, valid)[..., 2] * is_valid).sum(1) / is_valid.sum(1).clamp(min=1)
        support = peak[:, None] * et.appearance_evidence(*two_views).confidence
    assert_matches_reference("center_evidence", two_views, [peak[:, None], support])


@each_operator
def test_evidence_is_detached(backend, context, operator):
    images, cameras, grid = context
    evidence = operator(images[:, :2].requires_grad_(), cameras[:, :2], grid, backend=backend)
    assert not any(field.requires_grad for field in evidence)


@pytest.mark.parametrize("views", [1, 2])
def test_transport_is_zero_below_three_views(backend, context, views):
    subset = context[0][:, :views], context[1][:, :views], context[2]
    assert not any(field.any() for field in et.transport_evidence(*subset, backend=backend))
    appearance = et.appearance_evidence(*subset, backend=backend)
    assert all(field.isfinite().all() for field in appearance)
    assert appearance.provenance.any() and appearance.confidence.any() == (views == 2)


@pytest.mark.parametrize("grey", [0.0, 0.37])
def test_constant_images_give_zero_support(backend, context, grey):
    constant_context = torch.full_like(context[0], grey), *context[1:]
    appearance, center, transport = (operator(*constant_context, backend=backend) for operator in EVIDENCE_OPERATORS)
    assert transport.support.max() <= 1e-5 and transport.coverage.any()
    assert all(field.isfinite().all() for field in (*appearance, *center))


def test_voxels_behind_or_at_camera_are_unobserved(backend):
    images, cameras = render_textured_plane(3.6)
    grid = et.Grid([[[-1.5, -1.5, -3.5], [1.5, 1.5, 3.5]]], (7, 3, 3))
    appearance, center, transport = (
        operator(images, cameras, grid, backend=backend) for operator in EVIDENCE_OPERATORS
    )
    assert not appearance.provenance[:, :, :4].any() and appearance.provenance[:, :, 6, 1, 1].all()
    assert (appearance.color[:, :, :4] == 0.5).all()
    assert all(field.isfinite().all() for field in (*appearance, *center, *transport))


@each_operator
def test_fully_masked_view_is_ignored(backend, context, operator):
    images, cameras, grid = context
    masks = torch.ones_like(images[:, :, 0], dtype=torch.bool)
    masks[:, 3] = False
    expected = operator(*context, masks=masks, backend=backend)
    corrupted = torch.where(masks[:, :, None], images, torch.rand_like(images))
    torch.testing.assert_close(operator(corrupted, cameras, grid, masks=masks, backend=backend), expected)
    assert not torch.allclose(operator(*context, backend=backend)[0], expected[0], atol=1e-2)


@each_operator
@pytest.mark.parametrize(("scale", "shift", "dtype"), [(1000, 0, torch.float32), (1, 5e6, torch.float64)])
def test_invariant_to_scale_and_translation(backend, context, operator, scale, shift, dtype):
    images, cameras, grid = context
    poses = cameras.cam_to_world.to(dtype, copy=True)
    poses[..., :3, 3] = poses[..., :3, 3] * scale + shift
    transformed_cameras = et.Cameras(cameras.intrinsics, poses, cameras.image_size)
    transformed_grid = et.Grid(grid.bounds.to(dtype) * scale + shift, grid.shape)
    assert_matches_reference(
        operator.__name__, context, operator(images, transformed_cameras, transformed_grid, backend=backend)
    )


@each_operator
@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda images: images * 255, "divide 0..255 values by 255"),
        (lambda images: images * math.nan, "NaN"),
        (lambda images: images.movedim(2, -1), "channels-last"),
        (lambda images: images[..., ::2, ::2], "cameras.resized"),
        (lambda images: images[:, :2], "cameras hold 1 x 4"),
        (lambda images: images[0], r"shape \[B,V,3,h,w\]"),
    ],
)
def test_invalid_images_raise(context, operator, corrupt, message):
    with pytest.raises(ValueError, match=message):
        operator(corrupt(context[0]), *context[1:])


# Regression values: the evidence of V5, V6a and V6a.1 must not change. The scene is analytic, so that it depends on no
# other code. Each entry is the support's mean, its mean square, and its mean under nonuniform weights.
EXPECTED_SUPPORT_STATISTICS = {
    "evidence_residual": (0.6992093, 0.580516, 0.6958655),
    "dual_evidence": (0.06418806, 0.02869893, 0.06432078),
    "dual_evidence_transport": (0.1050576, 0.03397467, 0.1062305),
}


def make_sinusoidal_plane():
    intrinsics = torch.tensor([[30.0, 0, 15.3], [0, 31, 11.6], [0, 0, 1]]).repeat(1, 4, 1, 1)
    poses = torch.eye(4).repeat(1, 4, 1, 1)
    poses[0, :, :3, 3] = torch.tensor([[0, 0, 0], [0.53, 0.07, -0.11], [-0.47, 0.13, 0.05], [0.09, -0.41, 0.17]])
    cameras = et.Cameras(intrinsics, poses, (24, 32))
    origins, directions = cameras.rays()
    points = origins + directions * (3.1 - origins[..., 2:]) / directions[..., 2:]
    frequencies = torch.tensor([[7.0, -3.0, 2.0], [2.0, 6.0, -5.0]])
    images = 0.5 + 0.45 * (points[..., :2, None] * frequencies).sum(-2).sin()
    grid = et.Grid(torch.tensor([[[-1.31, -1.02, 1.83], [1.42, 0.97, 4.21]]]), (8, 6, 7))
    return images.movedim(-1, 2), cameras, grid


@pytest.mark.parametrize("architecture", EXPECTED_SUPPORT_STATISTICS)
def test_support_matches_regression_values(architecture, backend):
    support = compute_priors(architecture, *make_sinusoidal_plane(), backend=backend).support.flatten().double()
    weights = 1 + torch.arange(len(support)).sin()
    actual = [float(values.mean()) for values in (support, support.square(), support * weights)]
    assert actual == pytest.approx(EXPECTED_SUPPORT_STATISTICS[architecture], rel=1e-4)
