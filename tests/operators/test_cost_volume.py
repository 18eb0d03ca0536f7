"""`cost_volume` against explicit warping, with its options, edge cases and errors."""

import pytest
import torch

import evidence_transport as et
from evidence_transport.diagnostics.accuracy import measure_errors
from evidence_transport.diagnostics.inputs import SIZES
from evidence_transport.diagnostics.registry import OPERATORS
from examples.mvsplat_cost_volume import correlate_fused, correlate_warped, make_random_inputs
from tests.support.comparison import assert_accurate

IMAGE_SIZE = (7, 9)


def make_inputs(views=3, channels=5, planes=4):
    features, intrinsics, poses, depths = make_random_inputs(views, channels, planes, IMAGE_SIZE)
    intrinsics[..., 0, 1] = 0.02
    return features, et.Cameras.from_normalized(intrinsics, poses, IMAGE_SIZE), depths


def evaluate_with_gradient(function, features):
    features = features.detach().requires_grad_()
    scores = function(features)
    weights = torch.arange(scores.numel()).view(scores.shape).sin()
    return scores.detach(), torch.autograd.grad(scores, features, weights.to(scores.dtype))[0]


def assert_close(actual, expected):
    for actual_tensor, expected_tensor in zip(actual, expected, strict=True):
        assert expected_tensor.any()
        torch.testing.assert_close(
            actual_tensor.double(), expected_tensor.double(), rtol=0, atol=1e-4 * expected_tensor.abs().max().item()
        )


def correlate_by_sampling(features, cameras, depths, masks=None):
    """Return each pair's scores and visibility [B,V,V-1,P,h,w], from `sample_views` in FP64."""
    features, cameras = features.double(), cameras.to(torch.float64)
    origins, directions = cameras.rays()
    points = origins[:, :, None] + directions[:, :, None] * cameras.ray_depth(depths.double())[..., None]
    scores, visibility = [], []
    for view in range(cameras.views):
        others = [other for other in range(cameras.views) if other != view]
        samples, seen = et.sample_views(features, cameras, points[:, view].flatten(1, 3), masks=masks)
        seen = seen[:, others].unflatten(2, depths.shape[2:])
        visibility.append(seen if masks is None else seen & masks[:, view, None, None])
        reference_features = features[:, view].movedim(1, -1)[:, None, None]
        scores.append((samples[:, others].unflatten(2, depths.shape[2:]) * reference_features).sum(-1) * visibility[-1])
    return torch.stack(scores, 1), torch.stack(visibility, 1)


@pytest.mark.parametrize(("reduce", "masked", "channels"), [("mean", True, 1), ("sum", False, 8), ("none", True, 7)])
def test_matches_sample_views_at_per_pixel_depths(backend, small_chunks, reduce, masked, channels):
    features, cameras, _ = make_inputs(channels=channels)
    depths = 0.7 + 3 * torch.rand(2, 3, 4, *IMAGE_SIZE)
    masks = torch.rand(2, 3, *IMAGE_SIZE) < 0.7 if masked else None
    seen = correlate_by_sampling(features, cameras, depths, masks)[1]

    def compute_expected(features):
        scores = correlate_by_sampling(features, cameras, depths, masks)[0]
        return {"none": scores, "sum": scores.sum(2), "mean": scores.sum(2) / seen.sum(2).clamp(min=1)}[reduce]

    def run_operator(features):
        return et.cost_volume(features, cameras, depths, reduce=reduce, masks=masks, backend=backend)

    assert_close(
        evaluate_with_gradient(lambda f: run_operator(f).scores, features),
        evaluate_with_gradient(compute_expected, features),
    )
    assert torch.equal(run_operator(features).observers, seen if reduce == "none" else seen.sum(2).int())


@pytest.mark.parametrize("views", [2, 3])
def test_matches_mvsplat_correlation(backend, views):
    features, *geometry = make_random_inputs(views, 6, 12, IMAGE_SIZE)
    expected = evaluate_with_gradient(lambda f: correlate_warped(f, *(g.double() for g in geometry)), features.double())
    with et.use_backend(backend):
        assert_close(evaluate_with_gradient(lambda f: correlate_fused(f, *geometry), features), expected)


def test_groups_match_per_group_volumes(backend):
    features, cameras, depths = make_inputs(channels=12)
    grouped, observers = et.cost_volume(features, cameras, depths, groups=4, backend=backend)
    per_group = [et.cost_volume(part, cameras, depths, backend="reference") for part in features.chunk(4, 2)]
    assert_close([grouped], [torch.stack([scores for scores, _ in per_group], 2)])
    assert torch.equal(observers, per_group[0].observers)


@pytest.mark.parametrize("padding", ["unseen", "zeros"])
def test_variance_matches_warped_features(backend, padding):
    features, cameras, depths = make_inputs()
    features = features + 100  # an offset that causes cancellation in E[x^2] - E[x]^2
    options = {"padding": padding, "reduce": "none", "backend": "reference"}
    warped, seen = et.cost_volume(features.double(), cameras, depths, groups=5, **options)
    reference_features = features.double()[:, :, None, :, None].expand(-1, -1, -1, -1, 4, -1, -1)
    views = torch.cat([reference_features, warped / reference_features], 2)
    counts = torch.cat([torch.ones_like(seen[:, :, :1]), seen | (padding == "zeros")], 2)[:, :, :, None]
    mean = (views * counts).sum(2, keepdim=True) / counts.sum(2, keepdim=True)
    expected = ((views - mean).square() * counts).sum(2) / counts.sum(2)
    variance, observers = et.cost_volume(features, cameras, depths, reduce="variance", padding=padding, backend=backend)
    assert not seen.all()
    assert_close([variance], [expected])
    assert torch.equal(observers, counts.sum(2)[:, :, 0].int() - 1)


def test_depth_gradient_descent_converges(backend):
    intrinsics = torch.tensor([[8.0, 0, 4], [0, 8, 3], [0, 0, 1]]).expand(1, 2, 3, 3)
    poses = torch.eye(4).repeat(1, 2, 1, 1)
    poses[0, 1, 0, 3] = -0.5  # a plane at depth 2 has a disparity of 2 pixels
    ramps = torch.stack([torch.arange(9.0), torch.arange(9.0) - 2]).expand(1, 1, 7, 2, 9).permute(0, 3, 1, 2, 4)
    depths = torch.full((1, 1, 1, *IMAGE_SIZE), 2.6, requires_grad=True)
    for _ in range(12):
        options = {"references": [0], "reduce": "variance", "backend": backend}
        cost = et.cost_volume(ramps, et.Cameras(intrinsics, poses, IMAGE_SIZE), depths, **options).scores.sum()
        depths = (depths - 1.5 * torch.autograd.grad(cost, depths)[0]).detach().requires_grad_()
    torch.testing.assert_close(depths[..., 1:-1, :6], torch.full((1, 1, 1, 5, 6), 2.0), rtol=0, atol=1e-3)


def test_shifted_image_peaks_at_true_depth(backend):
    strip = torch.nn.functional.normalize(torch.randn(16, 4, 14), dim=0)
    poses = torch.eye(4).repeat(1, 2, 1, 1)
    poses[0, 1, 0, 3] = 1  # 8 / 4 = 2 pixels at depth 4
    cameras = et.Cameras(torch.diag(torch.tensor([8.0, 8, 1])).expand(1, 2, 3, 3), poses, (4, 12))
    features, depths = torch.stack([strip[..., :12], strip[..., 2:]])[None], torch.tensor([[[2.0, 4, 8]]])
    scores, observers = et.cost_volume(features, cameras, depths, references=[0], backend=backend)
    torch.testing.assert_close(scores[0, 0, 1, :, 2:], torch.ones(4, 10))
    assert scores[0, 0, ::2].max() < 0.9
    assert not scores[0, 0, 1, :, :2].any() and not observers[0, 0, 1, :, :2].any()


def test_references_and_sources_select_pairs(backend):
    features, cameras, depths = make_inputs(views=4)
    sources = torch.tensor(
        [[[0, -1], [3, 2]], [[3, 1], [9, 0]]], dtype=torch.int32
    )  # -1, 9 and the reference are skipped

    def compute_selected(features):
        options = {"references": [-1, 1], "sources": sources, "reduce": "sum", "backend": backend}
        return et.cost_volume(features, cameras, depths[:, :2], **options).scores

    def compute_expected(features):
        pairs = et.cost_volume(features, cameras, depths, reduce="none", backend="reference").scores
        volumes = [pairs[0, 3, 0], pairs[0, 1, 2] + pairs[0, 1, 1], pairs[1, 3, 1], pairs[1, 1, 0]]
        return torch.stack(volumes).unflatten(0, (2, 2))

    assert_close(evaluate_with_gradient(compute_selected, features), evaluate_with_gradient(compute_expected, features))


def test_unobserved_point_has_zero_gradient(backend):
    features, cameras, depths = make_inputs()

    def compute_mean(features):
        scores, observers = et.cost_volume(features, cameras, depths, reduce="sum", backend=backend)
        assert not observers.all()
        return torch.where(observers > 0, scores / observers, 0)  # its gradient is 0 / 0 without observers

    expected = evaluate_with_gradient(lambda f: et.cost_volume(f, cameras, depths, backend=backend).scores, features)
    assert_close(evaluate_with_gradient(compute_mean, features), expected)


def test_nonpositive_and_extreme_depths(backend):
    features, cameras, _ = make_inputs()
    depths = torch.tensor([0, -1, torch.nan, 1e-30, torch.inf, 1e12]).expand(2, 3, 6)
    scores, gradient = evaluate_with_gradient(
        lambda f: et.cost_volume(f, cameras, depths, backend=backend).scores, features
    )
    assert not scores[:, :, :3].any()
    assert scores.isfinite().all() and gradient.isfinite().all()
    assert_close([scores[:, :, 4]], [scores[:, :, 5]])


@pytest.mark.parametrize(("batch", "views", "planes"), [(0, 3, 4), (2, 1, 4), (2, 3, 0)])
def test_empty_inputs_give_zeros(backend, deterministic, batch, views, planes):
    features, cameras, depths = make_inputs(views, planes=planes)
    features, cameras, depths = features[:batch], cameras[:batch], depths[:batch]
    scores, gradient = evaluate_with_gradient(
        lambda f: et.cost_volume(f, cameras, depths, backend=backend).scores, features
    )
    assert scores.shape == (batch, views, planes, *IMAGE_SIZE)
    assert not scores.any() and not gradient.any()


def test_invariant_to_scale_and_translation(backend):
    features, cameras, depths = make_inputs()
    poses = cameras.cam_to_world.double()
    poses[..., :3, 3] = poses[..., :3, 3] * 1000 + 5e9
    transformed = et.cost_volume(
        features, et.Cameras(cameras.intrinsics, poses, IMAGE_SIZE), depths * 1000, backend=backend
    )
    assert_close(transformed, et.cost_volume(features, cameras, depths, backend=backend))


def test_many_depths_within_one_pixel(backend, device):
    spec = OPERATORS["cost_volume"]
    assert_accurate(
        measure_errors(spec, spec.make_inputs(SIZES["tiny"]._replace(views=2, samples=40), device=device), backend)
    )


def test_warped_features_are_not_saved(backend, request):
    features, cameras, depths = make_inputs(views=2, channels=32, planes=16)
    expected = evaluate_with_gradient(
        lambda f: et.cost_volume(f, cameras, depths, backend="reference").scores, features
    )
    request.getfixturevalue("small_chunks")
    saved_bytes = {}

    def record_saved_tensor(tensor):
        saved_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_saved_tensor, lambda tensor: tensor):
        actual = evaluate_with_gradient(lambda f: et.cost_volume(f, cameras, depths, backend=backend).scores, features)
    assert_close(actual, expected)
    assert 0 < sum(saved_bytes.values()) < 4 * features.nbytes


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"features": torch.zeros(2, 3, 5, 8, 8)}, "cameras.resized"),
        ({"features": torch.zeros(2, 3, 0, *IMAGE_SIZE)}, "one channel"),
        ({"depths": torch.ones(4)}, r"depths must have shape \[2,3,P\]"),
        ({"groups": 2}, "groups must divide the 5 channels"),
        ({"groups": 0}, "groups must be"),
        ({"references": [3]}, "references must name"),
        ({"references": 0}, r"list of views, as in \[0\]"),
        ({"sources": torch.zeros(2, 3, 1)}, "int32 or int64"),
        ({"reduce": "max"}, "reduce must be"),
        ({"padding": "border"}, "padding must be"),
    ],
)
def test_invalid_arguments_raise(overrides, message):
    with pytest.raises((ValueError, TypeError), match=message):
        et.cost_volume(**dict(zip(("features", "cameras", "depths"), make_inputs(), strict=True)) | overrides)


@pytest.mark.compilation
def test_options_compile_with_unit_sizes():
    compiler = pytest.importorskip("tests.support.compiler")
    cameras = et.Cameras(torch.eye(3).expand(1, 2, 3, 3), torch.eye(4).double().expand(1, 2, 4, 4), (1, 1))
    options = {"references": [1], "sources": torch.zeros(1, 1, 1).int(), "masks": torch.ones(1, 2, 1, 1).bool()}
    with compiler.compile_only() as compiled:
        for reduce in ("none", "sum"):
            features = torch.ones(1, 2, 1, 1, 1, requires_grad=True)
            kernel_options = {"reduce": reduce, "padding": "zeros", "backend": "triton"}
            et.cost_volume(features, cameras, torch.ones(1, 1, 1), **options, **kernel_options).scores.sum().backward()
    assert len(compiled) == 12


def test_mean_gradient_is_zero_if_saved_observer_count_is_zero(kernels, device):
    """On a GPU the two kernels may round a point on the border to different sides."""
    features, cameras, depths = (part.to(device) for part in make_inputs())

    def compute_gradient(observer_scale):
        scores, observers = et.cost_volume(features.requires_grad_(), cameras, depths, backend=kernels)
        observers.data.mul_(observer_scale)
        return torch.autograd.grad(scores.sum(), features)[0]

    assert compute_gradient(1).any()
    assert not compute_gradient(0).any()
