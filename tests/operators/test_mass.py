"""`localization_mass`: known values, invalid candidates, shapes and its formula."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evidence_transport as et
from evidence_transport.diagnostics.accuracy import measure_errors
from evidence_transport.diagnostics.registry import OPERATORS
from tests.support.comparison import assert_accurate


def test_off_centre_peak_has_all_mass(backend):
    mass = et.localization_mass(torch.tensor([0.0, 0, 0, 1, 0]), backend=backend)
    assert mass[3] > 0.99
    assert mass.count_nonzero() == 1


@pytest.mark.parametrize("valid", [[0, 0, 0, 0, 0], [0, 1, 0, 1, 0]])
def test_too_few_candidates_give_zero_mass_and_gradient(backend, valid):
    scores = torch.rand(5, requires_grad=True)
    mass = et.localization_mass(scores, torch.tensor(valid).bool(), backend=backend)
    mass.sum().backward()
    assert mass.tolist() == scores.grad.tolist() == [0] * 5
    assert et.localization_mass(scores, torch.tensor(valid).bool(), min_candidates=2, backend=backend).any() == any(
        valid
    )


def test_invalid_nan_score_is_ignored(backend):
    scores = torch.tensor([0, math.nan, 0.05 * math.log(3), 0], requires_grad=True)
    mass = et.localization_mass(scores, torch.tensor([True, False, True, True]), backend=backend)
    mass.sum().backward()
    assert mass.tolist() == pytest.approx([0, 0, 0.4, 0], abs=1e-6)
    assert scores.grad.tolist() == pytest.approx([-3.6, 0, 7.2, -3.6], abs=1e-4)


@pytest.mark.parametrize("shape", [(3, 1), (2, 3, 5), (7, 33), (2, 70_000), (70_000, 3), (0, 5), (4, 0)], ids=str)
def test_shapes_match_reference(backend, shape):
    inputs = {"scores": torch.rand(shape), "valid": torch.rand(shape) < 0.9}
    assert_accurate(measure_errors(OPERATORS["localization_mass"], inputs, backend))


@given(seed=st.integers(0, 999), temperature=st.floats(1e-3, 10), count=st.integers(3, 40))
def test_mass_is_bounded_and_matches_formula(backend, seed, temperature, count):
    torch.manual_seed(seed)
    scores = torch.randn(6, count) * temperature
    mass = et.localization_mass(scores, temperature=temperature, backend=backend)
    expected = ((count * (scores.double() / temperature).softmax(-1) - 1) / (count - 1)).clamp(0, 1)
    torch.testing.assert_close(mass.double(), expected, rtol=0, atol=1e-5 * expected.max().item())
    assert mass.min() >= 0 and mass.sum(-1).max() <= 1 + 1e-6
