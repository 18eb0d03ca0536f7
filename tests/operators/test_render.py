"""The renderer and its options, compared with closed-form results."""

import dataclasses
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.functional import grid_sample, normalize, softplus

import evidence_transport as et
from evidence_transport.arguments import RENDER_OUTPUTS
from evidence_transport.diagnostics.accuracy import measure_errors
from evidence_transport.diagnostics.inputs import SIZES
from evidence_transport.diagnostics.registry import OPERATORS
from evidence_transport.ops.cpu_fast_paths import atan2
from evidence_transport.scene import Rendering
from tests.support.comparison import assert_accurate

RENDER_SPEC = OPERATORS["render"]
ZERO_LOGIT_DENSITY = math.log(2)  # softplus(0)


@pytest.fixture
def inputs(device):
    return RENDER_SPEC.make_inputs(SIZES["tiny"], device=device)


@pytest.fixture
def room(inputs):
    return et.SceneState(*(inputs[name] for name in ("grid", "density_logits", "color", "support"))), inputs["cameras"]


def make_cube_state(logits, dtype=torch.float32):
    """Return a state over [0,4]^3 with cells of 1 m, whose logits require a gradient."""
    logits = (torch.zeros(1, 1, 4, 4, 4) + logits).to(dtype).requires_grad_()
    grid = et.Grid([[[0, 0, 0], [4, 4, 4]]], (4, 4, 4))
    return et.SceneState(grid, logits, torch.rand(1, 3, 4, 4, 4).to(dtype), torch.full_like(logits, 0.25))


def approx_opacity(length):
    """Return the expected opacity of a path of `length` through logits of 0, as a `pytest.approx`."""
    return pytest.approx(-math.expm1(-ZERO_LOGIT_DENSITY * length), rel=1e-5)


def render_single_ray(state, origin=(1.7, 2.1, -1), direction=(0, 0, 1), **options):
    return et.render_rays(state, torch.tensor([origin]).float(), torch.tensor([direction]).float(), **options)


@given(logit=st.floats(-16, 30), samples=st.integers(1, 20))
def test_uniform_density_follows_beer_lambert(backend, logit, samples):
    result = render_single_ray(make_cube_state(logit), samples=samples, backend=backend)
    assert result.visibility.item() == pytest.approx(-math.expm1(-4 * math.log1p(math.exp(logit))), rel=1e-4)
    assert result.visibility <= 1
    assert result.risk.item() == pytest.approx(0.75)


def test_normal_is_negative_density_gradient(backend):
    x, y, z = make_cube_state(0).grid.centers().unbind(-1)
    normal = render_single_ray(make_cube_state(20 + 0.1 * (x + 2 * y + 3 * z)), backend=backend).normal
    assert normal[0].tolist() == pytest.approx([-n / math.sqrt(14) for n in (1, 2, 3)], abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_constant_logits_have_no_normal_and_finite_gradients(backend, dtype):
    state = make_cube_state(0.3, dtype)
    result = render_single_ray(state, direction=(0.1, 0.2, 1), backend=backend)
    sum(field.sum() for field in result).backward()
    assert not result.normal.any()
    assert state.density_logits.grad.isfinite().all() and state.density_logits.grad.any()


def test_depth_accuracy_at_low_density(backend):
    expected = render_single_ray(make_cube_state(-16, torch.float64), backend="reference").depth.item()
    assert (
        render_single_ray(make_cube_state(-16), backend=backend).depth.item() == pytest.approx(expected, abs=1e-4)
        and expected > 1
    )


def test_gradients_at_opaque_surface(backend, inputs):
    inputs["density_logits"].fill_(-20)[:, :, 4:] = 100
    assert_accurate(measure_errors(RENDER_SPEC, inputs | {"samples": 24}, backend))
    assert 0.999 < RENDER_SPEC(inputs, backend)[4].max() <= 1


@pytest.mark.parametrize("direction", [(0, 0, -1), (1, 0, 0), (0, 0, 0)], ids=["away", "beside", "zero"])
def test_missed_ray_has_background_and_zero_gradient(backend, direction):
    state = make_cube_state(1)
    result = render_single_ray(state, (2, 2, -1), direction, background=(0.25, 0.5, 1), backend=backend)
    sum(field.sum() for field in result).backward()
    assert [field[0].tolist() for field in result] == [[0.25, 0.5, 1], [0], [0, 0, 0], [2, 2, -1], [0], [1]]
    assert not state.density_logits.grad.any()


@pytest.mark.parametrize(("origin", "length"), [((0, 2, -1), 4), ((4, 4, -1), 4), ((2, 2, 3), 1)], ids=str)
def test_ray_on_box_face_or_inside_box(backend, origin, length):
    assert render_single_ray(make_cube_state(0), origin, backend=backend).visibility.item() == pytest.approx(
        1 - 0.5**length
    )


def test_render_matches_grid_sample_and_composite(backend, room):
    state, cameras = room
    origins, directions = cameras.rays()
    entries, exits = ((state.grid.bounds[0, :, None, None, None, None] - origins) / directions).aminmax(dim=0)
    near, far = entries.amax(-1, keepdim=True).clamp(min=0), exits.amin(-1, keepdim=True)
    t = near + (far - near) * (torch.arange(9) + 0.5) / 9
    points = origins[..., None, :] + t[..., None] * directions[..., None, :]
    position = 2 * (points - state.grid.bounds[0, 0]) / state.grid.bounds[0].diff(dim=0) - 1
    volumes = torch.cat([state.density_logits, state.color, state.support], 1)
    sampled = grid_sample(volumes, position.flatten(1, 2), padding_mode="border", align_corners=False)
    sampled = sampled.movedim(1, -1).unflatten(1, position.shape[1:3])
    values = torch.cat([sampled[..., 1:4], t[..., None]], -1)
    blended, _, opacity = et.composite(softplus(sampled[..., 0]), (far - near) / 9, values, backend=backend)

    result = et.render(state, cameras, samples=9, backend=backend)
    expected = (
        blended[..., :3],
        blended[..., 3:] / opacity[..., None],
        opacity[..., None],
        1 - sampled[..., 4:].amax(-2),
    )
    for field, expected_field in zip((result.rgb, result.depth, result.visibility, result.risk), expected, strict=True):
        torch.testing.assert_close(field.movedim(2, -1), expected_field, rtol=0, atol=1e-4)


def test_render_rays_matches_render(backend, room):
    state, cameras = room
    origins, directions = cameras.rays()
    rays = et.render_rays(state, origins[0], 3 * directions[0], samples=9, backend=backend)
    for field, image in zip(rays, et.render(state, cameras, samples=9, backend=backend), strict=True):
        torch.testing.assert_close(field, image[0].movedim(1, -1), rtol=0, atol=1e-4)


def test_empty_ray_batch(backend):
    state = make_cube_state(0)
    result = et.render_rays(state, torch.zeros(0, 3), torch.zeros(0, 3), backend=backend)
    result.rgb.sum().backward()
    assert [field.shape for field in result] == [(0, n) for n in (3, 1, 3, 3, 1, 1)]
    assert not state.density_logits.grad.any()


@pytest.mark.parametrize("name", Rendering._fields)
def test_single_output_matches_all_outputs(backend, room, name):
    all_outputs, single_output = (
        et.render(*room, samples=3, backend=backend, **options) for options in ({}, {"outputs": [name]})
    )
    torch.testing.assert_close(getattr(single_output, name), getattr(all_outputs, name))
    assert sum(field is not None for field in single_output) == 1


@pytest.mark.parametrize("name", Rendering._fields[:5])
def test_single_output_gradient_at_low_density(kernels, inputs, name):
    low_density_inputs = inputs | {"samples": 3, "density_scale": 0.2, "outputs": [name], "background": (0.2, 0.5, 0.9)}
    assert_accurate(measure_errors(RENDER_SPEC, low_density_inputs, kernels))


def test_tensor_background_gradient(backend, room):
    background = torch.tensor([0.25, 0.5, 1], requires_grad=True)
    result = et.render(*room, samples=3, background=background, backend=backend)
    result.rgb.sum().backward()
    torch.testing.assert_close(result.rgb, et.render(*room, samples=3, background=(0.25, 0.5, 1), backend=backend).rgb)
    torch.testing.assert_close(background.grad, (1 - result.visibility).sum().expand(3))


def test_deterministic_gradients_independent_of_ray_order(kernels, room, deterministic):
    state, cameras = room
    leaves = [state.density_logits.requires_grad_(), state.color.requires_grad_()]
    origins, directions = (part.reshape(-1, 3) for part in cameras.rays())

    def compute_gradients(order):
        result = et.render_rays(state, origins[order], directions[order], samples=3, backend=kernels)
        return torch.autograd.grad(sum(field.sum() for field in result[:5]), leaves)

    expected = compute_gradients(torch.arange(len(origins)))
    assert all(gradient.any() for gradient in expected)
    for _ in range(20 if origins.is_cuda else 2):
        assert all(map(torch.equal, compute_gradients(torch.randperm(len(origins))), expected))


def test_bounds_or_near_requiring_grad_raises(room):
    state, cameras = room
    with pytest.raises(ValueError, match="no gradient for bounds"):
        grid_with_grad = et.Grid(state.grid.bounds.clone().requires_grad_(), state.grid.shape)
        et.render(dataclasses.replace(state, grid=grid_with_grad), cameras)
    with pytest.raises(ValueError, match="no gradient for near"):
        et.render(state, cameras, near=torch.ones((), device=cameras.intrinsics.device, requires_grad=True))


@pytest.mark.parametrize("empty", [-math.inf, -1e4])
def test_infinite_logits_are_empty_or_opaque(backend, empty):
    logits = torch.tensor([empty, empty, 10, -empty]).view(1, 1, 4, 1, 1).repeat(1, 1, 1, 2, 2).requires_grad_()
    grid = et.Grid([[[-1, -1, 1], [1, 1, 5]]], (4, 2, 2))
    state = et.SceneState(grid, logits, torch.ones(1, 3, 4, 2, 2), torch.ones(1, 1, 4, 2, 2))
    ray = et.render_rays(state, torch.zeros(1, 3), torch.tensor([[0.0, 0, 1]]), samples=4, backend=backend)
    sum(field.sum() for field in ray[:5]).backward()
    transmittance = math.exp(-10)
    assert ray.depth.item() == pytest.approx(3.5 + transmittance, abs=1e-5) and ray.visibility.item() == 1
    assert ray.normal.flatten().tolist() == pytest.approx([0, 0, -1], abs=1e-6)
    assert logits.grad[0, 0, 2].sum().item() == pytest.approx(-2 * transmittance, rel=1e-2)
    assert logits.grad.isfinite().all() and not logits.grad[logits.isinf()].any()


# Sampling and shading options.


def test_near_and_far_clip_ray(backend):
    origins, directions = torch.tensor([[2.0, 2, -1]]).expand(3, 3), torch.tensor([[0.0, 0, 2]]).expand(3, 3)
    near = torch.tensor([0, 2.5, 9])
    result = et.render_rays(make_cube_state(0), origins, directions, near=near, far=4.0, backend=backend)
    assert result.visibility[:, 0].tolist() == [approx_opacity(3), approx_opacity(1.5), 0]


@pytest.mark.parametrize("jitter", [0.0, 0.25, 0.875])
def test_jitter_offsets_first_sample(backend, jitter):
    result = render_single_ray(make_cube_state(1e3), samples=8, jitter=torch.tensor([jitter]), backend=backend)
    assert result.depth.item() == pytest.approx(1 + jitter * 0.5)


def test_fixed_step_sample_count(backend):
    assert render_single_ray(make_cube_state(0), step=0.9, backend=backend).visibility.item() == approx_opacity(4 * 0.9)
    assert render_single_ray(
        make_cube_state(0), step=0.9, jitter=0.1, backend=backend
    ).visibility.item() == approx_opacity(5 * 0.9)
    assert render_single_ray(make_cube_state(0), step=0.05, backend=backend).visibility.item() == approx_opacity(4)


@pytest.mark.parametrize(("jitter", "depth"), [(-9.0, 1), (1.5, 1.5)])
def test_jitter_tensor_is_clamped(backend, jitter, depth):
    result = render_single_ray(make_cube_state(1e3), samples=8, jitter=torch.tensor([jitter]), backend=backend)
    assert result.depth.item() == pytest.approx(depth)
    edges = torch.tensor([[0.0, 4]])
    resampled = et.ops.importance_sampling(edges, edges / 4, 2, jitter=torch.tensor([jitter]), backend=backend)
    assert resampled.samples[0].tolist() == ([0, 2] if jitter < 0 else [2, 4])
    with pytest.raises(ValueError, match="jitter must lie in"):
        et.ops.importance_sampling(edges, edges / 4, 2, jitter=jitter, backend=backend)


@pytest.mark.parametrize("initial_scale", [0.25, 1e6])
def test_bounds_edited_in_place_take_effect(backend, initial_scale):
    bounds = make_cube_state(0).grid.bounds
    grid = et.Grid(bounds * initial_scale, make_cube_state(0).grid.shape)
    state = dataclasses.replace(make_cube_state(0), grid=grid.resized(grid.shape))
    grid.bounds.data.copy_(bounds)
    assert grid.diagonal == pytest.approx(4 * math.sqrt(3))
    assert render_single_ray(state, step=0.05, backend=backend).visibility.item() == approx_opacity(4)


def test_compiled_reference_rejects_enlarged_bounds():
    def render_visibility():
        return et.render_rays(state, *rays, step=0.5, outputs=["visibility"], backend="reference").visibility

    state, rays = make_cube_state(0), torch.tensor([[[2.0, 2, -1]], [[0, 0, 1]]]).unbind()
    compiled = torch.compile(render_visibility, fullgraph=True, backend="eager")
    assert compiled().item() == approx_opacity(4)
    state.grid.bounds.mul_(4)
    with pytest.raises(RuntimeError, match="bounds grew"):
        compiled()


@pytest.mark.parametrize("sh_degree", [None, 2])
@pytest.mark.parametrize("sampling", ["samples", "step", "skipping"])
def test_ray_outputs_bitwise_independent_of_batch(sampling, sh_degree):
    grid = et.Grid([[[-1, -1, -1], [1, 1, 1]]], (7, 8, 9))
    volumes = torch.randn(1, 1, *grid.shape), torch.randn(1, 27 if sh_degree else 3, *grid.shape)
    background = torch.rand(1, 3, 4, 8)
    state = et.SceneState(grid, *volumes, torch.rand(1, 1, *grid.shape), sh_degree=sh_degree, background=background)
    options = {"samples": 37} if sampling == "samples" else {"step": 0.02}
    if sampling == "skipping":
        options |= {"occupancy": torch.rand(1, 1, 5, 5, 5) < 0.6, "min_weight": 1e-4}
    origins, directions = torch.randn(100, 3) * 0.7, torch.randn(100, 3)
    expected = et.render_rays(state, origins, directions, outputs=RENDER_OUTPUTS, **options)
    assert (expected.visibility > 0).sum() > 50
    for indices in torch.randperm(100).split([1] * 10 + [2, 3, 7, 18, 60]):
        actual = et.render_rays(state, origins[indices], directions[indices], outputs=RENDER_OUTPUTS, **options)
        for name in RENDER_OUTPUTS:
            assert torch.equal(getattr(actual, name), getattr(expected, name)[indices]), name


def test_step_defaults_to_state_step():
    state = dataclasses.replace(make_cube_state(0), step=0.9)
    assert render_single_ray(state).visibility.item() == approx_opacity(4 * 0.9)
    assert render_single_ray(state, samples=3).visibility.item() == approx_opacity(4)


def test_state_occupancy_skips_only_empty_space():
    logits = torch.full((4, 4, 4), -30.0)
    logits[0, 3, 1] = 40
    state, origins = make_cube_state(logits), 4 * torch.rand(200, 3)
    assert state.occupancy().sum() == 2 * 2 * 3
    expected, actual = (
        et.render_rays(state, origins, 2 - origins.flip(0), occupancy=mask).rgb for mask in (None, state.occupancy())
    )
    assert expected.max() > 0.1
    torch.testing.assert_close(actual, expected)


def test_unoccupied_cells_are_empty_and_are_not_read(backend):
    state, occupancy = make_cube_state(0), torch.tensor([True] * 3 + [False] * 5).view(1, 1, 8, 1, 1)
    with torch.no_grad():
        state.density_logits[:, :, 3], state.color[:, :, 3] = torch.nan, torch.nan
    result = render_single_ray(state, samples=80, occupancy=occupancy, outputs=["rgb", "visibility"], backend=backend)
    (gradient,) = torch.autograd.grad(result.rgb.sum(), state.density_logits)
    assert result.visibility.item() == approx_opacity(1.5)
    assert gradient[:, :, :2].any() and not gradient[:, :, 2:].any()


def test_samples_below_min_weight_have_no_color_or_gradient(backend):
    state = dataclasses.replace(make_cube_state(0), color=torch.ones(1, 1, 4, 4, 4, requires_grad=True))
    result = render_single_ray(
        state, samples=4, min_weight=0.2, backend=backend
    )  # the weights are 1/2, 1/4, 1/8 and 1/16
    assert (result.rgb.item(), result.visibility.item()) == pytest.approx((3 / 4, 15 / 16))
    for gradient in torch.autograd.grad(result.rgb + result.visibility, (state.density_logits, state.color)):
        assert gradient.abs().sum((0, 1, 3, 4)).bool().tolist() == [True, True, False, False]


def test_distortion_matches_pairwise_sum(backend):
    result = render_single_ray(make_cube_state(-2), samples=40, outputs=["distortion"], backend=backend)
    optical_thickness, t = 0.1 * math.log1p(math.exp(-2)), 0.1 * torch.arange(40, dtype=torch.float64)
    weights = -math.expm1(-optical_thickness) * torch.exp(-10 * optical_thickness * t)
    expected = weights @ (t[:, None] - t).abs() @ weights + weights @ weights * 0.1 / 3
    assert result.distortion.item() == pytest.approx(expected.item(), rel=1e-5)
    assert (
        len(render_single_ray(make_cube_state(0), backend=backend)) == 6
        and render_single_ray(make_cube_state(0), backend=backend).distortion is None
    )


@pytest.mark.parametrize("degree", range(4))
def test_sh_color_uses_ray_direction(backend, degree):
    coefficients, directions = torch.randn((degree + 1) ** 2, 3), torch.randn(9, 3)
    color = coefficients.view(1, -1, 1, 1, 1)
    state = dataclasses.replace(make_cube_state(1e3), color=color, sh_degree=degree, support=None)
    result = et.render_rays(state, torch.full((9, 3), 2.0), directions, backend=backend)
    expected = et.ops.spherical_harmonics(
        degree, normalize(directions), coefficients.expand(9, -1, -1), backend="reference"
    )
    torch.testing.assert_close(result.rgb, expected.sigmoid())
    assert result.risk is None


def test_background_defaults_to_state_background(backend):
    environment_map = torch.tensor([[0.0, 1, 2, 3], [4, 5, 6, 7]]).expand(1, 3, 2, 4).clone().requires_grad_()
    state = dataclasses.replace(make_cube_state(-math.inf), background=environment_map)
    directions = torch.tensor([[1, -math.sqrt(2), 1], [-1, math.sqrt(2), -1], [0, 0, -1]])
    rgb = et.render_rays(state, torch.ones(3, 3), directions, backend=backend).rgb
    assert rgb[:, 0].tolist() == pytest.approx([2, 4, 3.5], abs=1e-5)
    assert torch.autograd.grad(rgb[0, 0], environment_map)[0][0, 0, 0, 2].item() == pytest.approx(1)
    assert render_single_ray(state, background=0.25, backend=backend).rgb.tolist() == [[0.25] * 3]


def test_camera_gradients_match_finite_differences(backend):
    logits = torch.linspace(-2, 1, 4)[:, None, None] + torch.linspace(
        0, 1, 4
    )  # linear, so differentiable between the outer cell centres
    state, poses = make_cube_state(logits), torch.eye(4)[None, None].clone()
    poses[..., :3, 3] = torch.tensor([2.1, 1.8, -1])
    intrinsics = torch.tensor([[[[9.0, 0, 1.2], [0, 8, 0.9], [0, 0, 1]]]])
    fp64_state = dataclasses.replace(state, density_logits=state.density_logits.double())

    def compute_loss(state, intrinsics, poses, backend):
        cameras = et.Cameras(intrinsics, poses, (3, 3), validate=False)
        return et.render(state, cameras, samples=7, outputs=["depth"], backend=backend).depth.sum()

    leaves = [intrinsics.clone().requires_grad_(), poses.clone().requires_grad_()]
    gradients = torch.autograd.grad(compute_loss(state, *leaves, backend), leaves)
    for input_index, entry in [(0, (0, 0)), (0, (0, 2)), (1, (0, 3)), (1, (2, 3)), (1, (0, 2))]:
        losses = []
        for shift in (1e-6, -1e-6):
            perturbed = [intrinsics.double(), poses.double()]
            perturbed[input_index][(0, 0, *entry)] += shift
            losses.append(compute_loss(fp64_state, *perturbed, "reference").item())
        assert gradients[input_index][(0, 0, *entry)].item() == pytest.approx((losses[0] - losses[1]) / 2e-6, rel=1e-3)


def test_gradient_accuracy_in_front_of_opaque_surface(backend):
    """These gradients are far smaller than the surface's, so a suffix sum computed as total - prefix would cancel."""
    logits = torch.full((64,), -9.0)
    logits[20:] = 8
    grid, color = et.Grid([[[0, 0, 0], [1, 1, 64]]], (64, 1, 1)), torch.rand(1, 3, 64, 1, 1)
    gradients = []
    for dtype, name in ((torch.float32, backend), (torch.float64, "reference")):
        leaf = logits.to(dtype).view(1, 1, 64, 1, 1).requires_grad_()
        rgb = render_single_ray(et.SceneState(grid, leaf, color), (0.5, 0.5, -1), backend=name, background=1.0).rgb
        gradients.append(torch.autograd.grad(rgb.sum(), leaf)[0].flatten()[:23].double())
    assert gradients[1][22].abs() < 1e-9 < gradients[1][:21].abs().min()
    torch.testing.assert_close(*gradients, rtol=2e-3, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"samples": 4, "step": 0.1}, "samples or step, not both"),
        ({"step": 0.0}, "step must be positive"),
        ({"step": 1e-9}, "takes over"),
        ({"jitter": 1.0}, r"jitter must lie in \[0, 1\)"),
        ({"near": math.nan}, "near is NaN"),
        ({"far": torch.ones(2)}, "one value for each ray"),
        ({"min_weight": -0.1}, "min_weight must lie"),
        ({"occupancy": torch.ones(4, 4, 4, dtype=torch.bool)}, "occupancy must have shape"),
        ({"occupancy": torch.ones(1, 1, 4, 4, 4)}, "bool"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        render_single_ray(make_cube_state(0), **options)


def test_state_validates_color_and_background_channels():
    with pytest.raises(ValueError, match="sh_degree=1, color must have 12 channels"):
        dataclasses.replace(make_cube_state(0), sh_degree=1)
    with pytest.raises(ValueError, match="background must have shape"):
        dataclasses.replace(make_cube_state(0), background=torch.zeros(1, 4, 2, 2))


def test_background_angles_match_torch():
    y, x = torch.cat([torch.randn(200, 2), torch.tensor([[0, 1], [0, -1], [-0.0, -1], [1, 0], [-1, 0], [1, -1]])]).T
    torch.testing.assert_close(atan2(y, x), torch.atan2(y, x), rtol=0, atol=5e-7)
