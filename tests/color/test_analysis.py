import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evidence_transport as et
from evidence_transport import color


@given(seed=st.integers(0, 10**6))
def test_position_derivative_matches_autograd(model, seed):
    torch.manual_seed(seed)
    codes, origins = torch.randn(3, model.code_size).double(), torch.randn(2, 1, 3).double()
    means = 4 * torch.randn(3, 3).double()
    jacobian = torch.autograd.functional.jacobian(lambda mu: model(codes, color.view_directions(mu, origins)), means)
    assert jacobian.abs().max() > 1e-4
    torch.testing.assert_close(color.position_derivative(model, codes, means, origins), jacobian.sum(-2))


def test_direction_derivative_matches_finite_differences(model):
    codes, dirs = torch.randn(6, model.code_size).double(), 5 * torch.randn(6, 3).double()
    tangent = torch.nn.functional.normalize(torch.linalg.cross(dirs, torch.randn_like(dirs)), dim=-1)
    offset = 1e-6 * tangent * dirs.norm(dim=-1, keepdim=True)
    expected = (model(codes, dirs + offset) - model(codes, dirs - offset)) / 2e-6
    with torch.inference_mode():
        derivative = color.direction_derivative(model, codes.clone(), dirs.clone())
    torch.testing.assert_close((derivative * tangent[:, None]).sum(-1), expected, rtol=1e-6, atol=1e-6)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_direction_derivative_known_values(backend):
    codes, up = torch.zeros(12), torch.tensor([0.0, 0, 2])
    codes[9] = 1
    with et.use_backend(backend):
        derivative = color.direction_derivative(color.HarmonicDecoder(1), codes, up)
        assert not color.direction_derivative(color.HarmonicDecoder(0), torch.ones(3), up).any()
    assert derivative.flatten().tolist() == pytest.approx([-0.488603] + [0] * 8, abs=1e-6)


def test_direction_derivative_of_plain_functions():
    codes, up = torch.ones(3), torch.tensor([0.0, 0, 2])
    assert torch.equal(color.direction_derivative(lambda z, d: z * d, codes, up), torch.tensor([1.0, 1, 0]).diag())
    assert not color.direction_derivative(lambda z, d: z, codes, up).any()


def test_view_directions_detach(model):
    codes, origin = torch.randn(5, model.code_size).double(), torch.zeros(3).double()
    means = torch.randn(5, 3).double().requires_grad_()

    def compute_gradient(detach):
        loss = model(codes, color.view_directions(means, origin, detach=detach)).sum() + means.sum()
        return torch.autograd.grad(loss, means)[0]

    assert (compute_gradient(True) == 1).all()
    torch.testing.assert_close(
        compute_gradient(False) - 1, color.position_derivative(model, codes, means, origin).sum(-2)
    )


def test_position_derivative_is_zero_at_camera_center(initial_model):
    assert not color.position_derivative(
        initial_model, torch.ones(initial_model.code_size), torch.ones(3), torch.ones(3)
    ).any()


def sample_cone_directions(half_angle, views=60):
    """Sample directions [views,8,3] in a cone around z."""
    polar = half_angle * torch.rand(views, 8, dtype=torch.float64).sqrt()
    azimuth = torch.rand_like(polar) * 2 * torch.pi
    return torch.stack([polar.sin() * azimuth.cos(), polar.sin() * azimuth.sin(), polar.cos()], -1)


@given(seed=st.integers(0, 10**6), degree=st.integers(1, 3))
def test_narrow_cones_are_ill_conditioned(seed, degree):
    torch.manual_seed(seed)
    sphere = color.identifiability(degree, torch.randn(200, 8, 3))
    assert (sphere.rank == (degree + 1) ** 2).all() and sphere.condition.max() < 10
    wide, middle, narrow = (
        color.identifiability(degree, sample_cone_directions(angle)).condition for angle in (1, 0.3, 0.1)
    )
    assert (wide > 10).all() and (middle > 10 * wide).all() and (narrow > 10 * middle).all()
    assert (narrow > 10 ** (4 * degree)).all()


def test_identifiability_ignores_invisible_views():
    dirs, visible = torch.randn(12, 2, 7, 3).double(), torch.rand(12, 2, 7) < 0.7
    visible[:, 0, 0], visible[:, 0, 1] = False, True
    basis = color.harmonic_basis(2, dirs) * visible[..., None]
    gram = torch.einsum("v...i,v...j->...ij", basis, basis)
    rank, condition, spectrum = color.identifiability(2, dirs.masked_fill(~visible[..., None], torch.nan), visible)
    assert torch.equal(rank, visible.sum(0).clamp(max=9))
    torch.testing.assert_close(spectrum, torch.linalg.eigvalsh(gram).flip(-1))
    torch.testing.assert_close(condition[rank == 9], torch.linalg.cond(gram[rank == 9]))
    assert condition[rank < 9].isinf().all()


def test_camera_ring_has_rank_2l_plus_1():
    angle, axes = torch.linspace(0, 6, 50), torch.linalg.qr(torch.randn(3, 3)).Q
    ring = torch.stack([angle.cos(), angle.sin(), torch.full_like(angle, 0.4)], -1) @ axes
    assert [color.identifiability(degree, ring).rank.item() for degree in range(5)] == [1, 3, 5, 7, 9]


def test_identifiability_with_few_views_or_no_primitives():
    assert [color.identifiability(3, torch.randn(views, 1, 3)).rank.item() for views in (0, 1, 3)] == [0, 1, 3]
    assert color.identifiability(3, torch.randn(4, 0, 3)).spectrum.shape == (0, 16)
    with pytest.raises(ValueError, match="not finite"):
        color.identifiability(1, torch.full((4, 3), torch.nan))


PENALTIES = st.sampled_from([0, 1e-3, 1, 100])


@given(slope=st.floats(0.01, 100), penalty=st.one_of(st.just(0), st.floats(1e-6, 1e6)))
def test_residual_information_scalar_closed_form(slope, penalty):
    zero = torch.zeros((), dtype=torch.float64)
    matrix, spectrum, fraction = color.residual_information(lambda u, b: slope * u + b, zero, zero, penalty)
    expected_fraction = penalty / (1 + penalty)
    assert [matrix.item(), spectrum.item(), fraction.item()] == pytest.approx(
        [slope**2 * expected_fraction] * 2 + [expected_fraction], rel=1e-9
    )


@given(seed=st.integers(0, 10**6), penalty=PENALTIES, count=st.integers(0, 12))
def test_geometry_information_matches_formula_with_dependent_columns(seed, penalty, count):
    torch.manual_seed(seed)
    geometry, appearance = torch.randn(2, 9, 4).double(), torch.randn(2, 9, count).double()
    appearance = torch.cat([appearance, 2 * appearance[..., :1], 0 * appearance[..., :1]], -1)
    inverse = torch.linalg.pinv(appearance.mT @ appearance + penalty * torch.eye(appearance.shape[-1]).double(), 1e-12)
    expected = geometry.mT @ (torch.eye(9) - appearance @ inverse @ appearance.mT) @ geometry
    matrix, spectrum, fraction = color.geometry_information(geometry, appearance, penalty)
    torch.testing.assert_close(matrix, expected)
    torch.testing.assert_close(spectrum, torch.linalg.eigvalsh(expected).flip(-1))
    torch.testing.assert_close(fraction, expected.diagonal(dim1=-2, dim2=-1).sum(-1) / geometry.square().sum((-2, -1)))


@given(seed=st.integers(0, 10**6), penalty=PENALTIES)
def test_information_is_monotonic_in_appearance_parameters(seed, penalty):
    torch.manual_seed(seed)
    geometry, appearance = torch.randn(10, 4), torch.randn(10, 12) * 10 ** (3 * torch.randn(12))
    results = [color.geometry_information(geometry, appearance[:, :count], penalty) for count in range(13)]
    results.append(color.geometry_information(geometry, appearance, penalty / 10))
    matrices = torch.stack([result.matrix for result in results])
    assert torch.linalg.eigvalsh(matrices.diff(dim=0)).max() < 1e-9
    assert results[0].share.item() == pytest.approx(1) and results[-1].share < 0.99


def test_rank_threshold_ignores_rounding_error():
    geometry, independent = torch.randn(50, 3), torch.randn(50, 4)
    mixed = color.geometry_information(geometry, independent @ torch.randn(4, 30))
    assert mixed.share.item() == pytest.approx(color.geometry_information(geometry, independent).share.item(), 1e-5)


def test_information_decreases_with_harmonic_degree():
    origins, means = 3 * torch.randn(20, 3).double(), torch.zeros(3).double()
    gradient = torch.randn(20, 3, 3).double()  # of each view's image at the primitive's projection

    def compute_fraction(degree, **options):
        decoder = color.HarmonicDecoder(degree)

        def compute_residual(means, codes):
            return decoder(codes, color.view_directions(means, origins)) - gradient @ means

        with torch.no_grad():
            codes = decoder.initial_codes(torch.ones(1, 3).double())
            return color.residual_information(compute_residual, means, codes, **options).share.item()

    fractions = [compute_fraction(degree) for degree in range(5)]
    assert (
        fractions == sorted(fractions, reverse=True)
        and fractions[0] > 0.8
        and fractions[3] > 0.01
        and fractions[4] < 1e-12
    )
    assert compute_fraction(2, vectorize=False) == pytest.approx(fractions[2])


def test_residual_information_matches_explicit_jacobians(model):
    origins, means = 3 * torch.randn(30, 1, 3).double(), torch.randn(2, 3).double()
    codes = torch.randn(2, model.code_size).double()

    def compute_residual(means, codes):
        return model(codes, color.view_directions(means, origins))

    jacobians = torch.autograd.functional.jacobian(compute_residual, (means, codes), vectorize=True)
    expected = color.geometry_information(*(jacobian.reshape(180, -1) for jacobian in jacobians), 0.1)
    torch.testing.assert_close(color.residual_information(compute_residual, means, codes, 0.1), expected)


def test_information_with_zero_or_empty_jacobian():
    assert color.geometry_information(torch.zeros(4, 2), torch.ones(4, 1)).share == 0
    assert color.residual_information(lambda u, b: 2 * u, torch.ones(3), torch.ones(0)).share == 1


def test_invalid_arguments_raise():
    with pytest.raises(ValueError, match="penalty"):
        color.geometry_information(torch.ones(4, 2), torch.ones(4, 1), -1)
    with pytest.raises(ValueError, match=r"appearance must have shape \[4,A\]"):
        color.geometry_information(torch.ones(4, 2), torch.ones(5, 1))
    with pytest.raises(ValueError, match="finite"):
        color.geometry_information(torch.ones(4, 2) / 0, torch.ones(4, 1))
    with pytest.raises(ValueError, match="smaller patch"):
        color.residual_information(torch.add, torch.ones(10**5), torch.ones(10**5))


def run_assessment(**overrides):
    model, codes, dirs = color.HarmonicDecoder(1), torch.zeros(10, 12), torch.tensor([0.0, 0, 1])
    codes[:, 9:] = 1
    codes.requires_grad_()
    black, novel = torch.zeros(2, 2, 3), torch.tensor([[0.1, 9], [0.01, 0.01]])[..., None].expand(2, 2, 3)
    arguments = {
        "training": (black + 0.01, black),
        "novel": (novel, black),
        "depth": (torch.tensor([[3.0, 50], [7, 7]]), torch.tensor([[2, 1], [0, torch.nan]])),
        "mask": torch.tensor([[True, False], [True, True]]),
        "loss": lambda: (codes * codes).sum(),
    }
    with torch.no_grad():
        result = color.assess(model, codes, dirs, **arguments | overrides)
    assert codes.grad is None
    return result


def test_assess_known_values():
    result = run_assessment()
    assert result.step_seconds > 0
    expected = (40, -10 * math.log10(0.0102 / 3), 20, 0.488603, 0.5, 0, 10 * 12 * 4, 120)
    assert result._replace(step_seconds=0) == pytest.approx(expected, rel=1e-5)


def test_assess_requires_ground_truth_depth():
    with pytest.raises(ValueError, match="geometry cannot be assessed"):
        run_assessment(depth=(torch.ones(2, 2), torch.zeros(2, 2)))


def test_comparison_table_shows_mean_and_std():
    run = color.Assessment(30, 25, 24, 0.5, 0.0123, 0.02, 3e6, 1200)
    lines = color.comparison_table({"a|b": run, "c": [run, run._replace(training_psnr=32)]}).splitlines()
    assert lines[2] == r"| a\|b | 30.00 | 25.00 | 24.00 | 0.500 | 1.23 | 20.0 | 3.0 | 1,200 |"
    assert lines[3].startswith("| c | 31.00 ± 1.41 | 25.00 |")
