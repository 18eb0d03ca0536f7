import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evidence_transport as et
from evidence_transport import color
from evidence_transport.nn import FusedMLP


def make_rays(size, samples=4, count=20, dtype=torch.float64):
    density = torch.rand(count, samples, dtype=dtype)
    weights = et.composite(density, 1.0, density[..., None]).weights
    return weights, 0.5 * torch.randn(count, samples, size, dtype=dtype), torch.randn(count, 3, dtype=dtype)


def decode_square(codes, dirs):
    return codes.square()


def test_known_values():
    inputs = torch.tensor([0.1, 0.3]), torch.tensor([[1.0], [5.0]]), torch.ones(3)
    assert color.decode_then_blend(decode_square, *inputs).item() == pytest.approx(7.6)
    assert color.blend_then_decode(decode_square, *inputs).item() == pytest.approx(0.4 * 4**2)
    assert color.blend_then_decode(decode_square, *inputs, normalize=False).item() == pytest.approx(1.6**2)
    assert [gap.item() for gap in color.order_gap(decode_square, *inputs)] == pytest.approx([3, 3])


@given(seed=st.integers(0, 10**6), samples=st.integers(1, 9), degree=st.integers(0, 4))
def test_orders_match_for_affine_decoder(seed, samples, degree):
    torch.manual_seed(seed)
    harmonics = color.HarmonicDecoder(degree)
    inputs = (lambda codes, dirs: harmonics(codes, dirs) + 0.5), *make_rays(harmonics.code_size, samples)
    expected = color.decode_then_blend(*inputs)
    torch.testing.assert_close(color.blend_then_decode(*inputs), expected)
    assert not torch.allclose(color.blend_then_decode(*inputs, normalize=False), expected)
    assert max(gap.abs().max() for gap in color.order_gap(*inputs)) < 1e-12


@pytest.mark.parametrize("surface", ["one weight", "one code"])
@given(seed=st.integers(0, 10**6))
def test_orders_match_for_single_surface(nonlinear_model, surface, seed):
    torch.manual_seed(seed)
    weights, codes, dirs = make_rays(nonlinear_model.code_size)
    orders = color.decode_then_blend, color.blend_then_decode
    assert not torch.allclose(*(order(nonlinear_model, weights, codes, dirs) for order in orders))
    if surface == "one weight":
        weights = weights * torch.eye(4)[torch.randint(4, (len(weights),))]
    else:
        codes = codes[:, :1].expand_as(codes)
    torch.testing.assert_close(*(order(nonlinear_model, weights, codes, dirs) for order in orders))


def test_exact_gap_equals_difference_of_orders(nonlinear_model):
    inputs = nonlinear_model, *make_rays(nonlinear_model.code_size)
    difference = color.decode_then_blend(*inputs) - color.blend_then_decode(*inputs)
    torch.testing.assert_close(color.order_gap(*inputs).exact * inputs[1].sum(-1, keepdim=True), difference)


def test_gap_estimate_matches_hessian_formula(nonlinear_model):
    weights, codes, dirs = (tensor[0] for tensor in make_rays(nonlinear_model.code_size))
    mean, covariance = weights @ codes / weights.sum(), codes.T.cov(correction=0, aweights=weights)
    hessians = [torch.autograd.functional.hessian(lambda z, c=c: nonlinear_model(z, dirs)[c], mean) for c in range(3)]
    expected = torch.stack([(hessian @ covariance).trace() / 2 for hessian in hessians])
    with torch.inference_mode():
        estimate = color.order_gap(nonlinear_model, weights.clone(), codes.clone(), dirs.clone()).estimate
    torch.testing.assert_close(estimate, expected)


@given(seed=st.integers(0, 10**6))
def test_gap_and_estimate_convergence_orders(nonlinear_model, seed):
    torch.manual_seed(seed)
    weights, codes, dirs = make_rays(nonlinear_model.code_size)
    wide, narrow = (
        color.order_gap(nonlinear_model, weights, codes[:, :1] + size * codes, dirs) for size in (0.004, 0.002)
    )
    assert (wide.exact.norm() / narrow.exact.norm()).log2().item() == pytest.approx(2, abs=0.05)
    errors = [(gap.exact - gap.estimate).norm() for gap in (wide, narrow)]
    assert (errors[0] / errors[1]).log2().item() == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize("weight", [0, 1e-44, 1e-19])
def test_empty_ray_has_zero_color_and_finite_gradients(initial_model, weight):
    _, codes, dirs = make_rays(initial_model.code_size, dtype=torch.float32)
    leaves = [tensor.requires_grad_() for tensor in (torch.full((20, 4), float(weight)), codes, dirs)]
    actual = color.blend_then_decode(initial_model, *leaves)
    assert actual.abs().max() <= 100 * weight
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(actual.sum(), leaves))
    assert all(gap.isfinite().all() and (weight or not gap.any()) for gap in color.order_gap(initial_model, *leaves))


def test_zero_rays_or_samples(initial_model):
    for count, samples in ((0, 3), (3, 0)):
        inputs = initial_model, *make_rays(initial_model.code_size, samples, count, torch.float32)
        for actual in (color.decode_then_blend(*inputs), color.blend_then_decode(*inputs), *color.order_gap(*inputs)):
            assert actual.shape == (count, 3) and not actual.any()


def test_decode_blended_matches_blend_then_decode(nonlinear_model):
    _, codes, dirs = make_rays(nonlinear_model.code_size)
    density = torch.rand(20, 4, dtype=torch.float64, requires_grad=True)
    blended, weights, opacity = et.composite(density, 1.0, codes)
    expected = color.blend_then_decode(nonlinear_model, weights, codes, dirs)
    torch.testing.assert_close(color.decode_blended(nonlinear_model, blended, opacity[:, None], dirs), expected)
    actual = color.decode_blended(nonlinear_model, blended, opacity, dirs)
    torch.testing.assert_close(*(torch.autograd.grad(o.sum(), density, retain_graph=True) for o in (actual, expected)))


def test_order_gap_with_kernel_backend(kernels):
    harmonics, inputs = color.HarmonicDecoder(1), make_rays(12, dtype=torch.float32)
    with et.use_backend(kernels):
        gap = color.order_gap(lambda codes, dirs: harmonics(codes, dirs).square(), *inputs)
    assert gap.exact.min() > 0
    torch.testing.assert_close(gap.estimate, gap.exact)


def test_piecewise_linear_activation_warns():
    decoder = color.ColorDecoder(4)
    decoder.network.rest[0] = torch.nn.ReLU()
    with pytest.warns(UserWarning, match="piecewise-linear"):
        color.order_gap(decoder, *make_rays(7, dtype=torch.float32))
    decoder.network.rest = torch.nn.Sequential(FusedMLP(32, 3, activation="relu"))
    with pytest.warns(UserWarning, match="piecewise-linear"):
        color.order_gap(decoder, *make_rays(7, dtype=torch.float32))


def test_invalid_shapes_raise():
    weights, codes, dirs = make_rays(2, samples=1)
    with pytest.raises(ValueError, match=r"codes must have shape \[20,1,Z\]"):
        color.decode_then_blend(decode_square, weights, codes[:, 0], dirs)
    with pytest.raises(ValueError, match="one direction per ray"):
        color.blend_then_decode(decode_square, weights, codes, dirs[:, None])
    with pytest.raises(ValueError, match="opacity must have shape"):
        color.decode_blended(decode_square, codes[:, 0], weights[:5], dirs)
