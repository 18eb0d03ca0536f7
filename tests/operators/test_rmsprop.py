"""The sparse RMSprop optimizer of `refine`."""

import pytest
import torch

from evidence_transport.arguments import GradientBuffers, RMSpropState, RowGradients
from evidence_transport.ops import reference_backend
from evidence_transport.ops.backend import select_backend

SHARED_ROW_COUNT = 2


def make_state(is_trained, channels, smoothness=0.0):
    """Return an optimizer state of zeros for the cells of the mask `is_trained`, and zero gradients."""
    cells = is_trained.flatten().nonzero()[:, 0].int()
    volumes = torch.zeros(is_trained.shape), torch.zeros(SHARED_ROW_COUNT + len(cells), channels)
    learning_rates = torch.cat([torch.tensor([0.5]), torch.linspace(0.5, 1, channels)])
    state = RMSpropState(*volumes, cells, torch.zeros(2, len(cells)), learning_rates, (0.01, 0.02), smoothness)
    return state, GradientBuffers(*map(torch.zeros_like, volumes))


def apply_step(backend, state, gradients):
    module = select_backend(backend, state.color)
    if module is reference_backend:
        logit_gradients = torch.cat([torch.ones(SHARED_ROW_COUNT), gradients.logits.flatten()[state.cells]])
        gradients = RowGradients(torch.arange(len(state.color)), logit_gradients, gradients.color.clone())
    module.rmsprop.apply_rmsprop(state, gradients)


def test_first_two_updates_match_known_values(backend):
    state, gradients = make_state(torch.ones(1, 1, 2, dtype=torch.bool), 3)
    gradients.logits[0, 0, 0], gradients.color[2] = 0.09, torch.tensor([-0.1, 0.02, 0.02])  # an RMS of 0.06
    apply_step(backend, state, gradients)
    assert state.logits.flatten().tolist() == pytest.approx([-0.45, 0])
    assert state.color[2:].flatten().tolist() == pytest.approx([0.625, -0.1875, -0.25, 0, 0, 0])
    gradients.logits[0, 0, 0] = -0.9
    apply_step(backend, state, gradients)
    assert state.logits[0, 0, 0].item() == pytest.approx(-0.45 + 0.45 / (0.016119**0.5 + 0.01))


def test_smoothness_gradient_at_active_cell(backend):
    state, gradients = make_state(torch.ones(1, 1, 3, dtype=torch.bool), 3, smoothness=0.02)
    state.logits[0, 0], gradients.logits[0, 0, 1] = torch.tensor([5, 0, 0.5]), -0.01
    apply_step(backend, state, gradients)  # the gradient is -0.01 - 0.02 * (1 + 0.5)
    assert state.logits.flatten().tolist() == pytest.approx([5, 0.4, 0.5])


@pytest.mark.parametrize(("shape", "channels"), [((5, 4, 7), 3), ((1, 9, 2), 12), ((3, 3, 3), 27)])
def test_backends_match_and_update_only_active_trained_cells(kernels, shape, channels):
    is_trained, has_gradient, results = torch.rand(shape) < 0.8, torch.rand(shape) < 0.5, []
    is_active = has_gradient[is_trained]
    for backend in ("reference", kernels):
        torch.manual_seed(1)
        state, gradients = make_state(is_trained, channels, smoothness=0.1)
        parts = state.logits, state.color, state.square_avg
        for part in (*parts, *gradients):
            part.copy_(torch.rand(part.shape) if part is state.square_avg else torch.randn(part.shape))
        gradients.logits.mul_(has_gradient)
        gradients.color[SHARED_ROW_COUNT:] *= is_active[:, None]
        logits, color, square_avg = (part.clone() for part in parts)
        apply_step(backend, state, gradients)
        results.append(parts)
        assert torch.equal(logits != state.logits, is_trained & has_gradient)
        assert (color != state.color).any(-1).tolist() == [False] * SHARED_ROW_COUNT + is_active.tolist()
        assert torch.equal(square_avg != state.square_avg, is_active.expand(2, -1))
    assert not gradients.logits[is_trained].any() and not gradients.color[SHARED_ROW_COUNT:].any()
    torch.testing.assert_close(*results)


@pytest.mark.compilation
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_kernels_compile_without_spills(target):
    pytest.importorskip("triton")
    from tests.support.compiler import compile_only, read_machine_code

    with compile_only(target) as compiled:
        apply_step("triton", *make_state(torch.ones(1, 1, 1, dtype=torch.bool), 12))
    assert len(compiled) == 2
    assert target != "sm_90" or [read_machine_code(kernel).spilled_bytes for kernel in compiled] == [0, 0]
