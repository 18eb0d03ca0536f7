import math
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import evidence_transport as et
from evidence_transport.data.windows.scenes import select_single_window
from evidence_transport.evaluation.metrics import make_labels
from evidence_transport.models.architectures import build_gated_state
from evidence_transport.scene import Branches, Rendering
from evidence_transport.sweep import depth
from evidence_transport.training import preset, training_step
from evidence_transport.training.step import LOSS_WEIGHTS, Trainer, compute_loss_terms, make_example, should_compile
from tests.training.helpers import QUICK_CONFIG


@pytest.fixture(scope="module")
def example():
    window = select_single_window("room:0").load(QUICK_CONFIG.image_size)
    return make_example(window, QUICK_CONFIG.model("dual_evidence_transport"), QUICK_CONFIG)


def compute_named_terms(rendering, labels, example, state=None):
    priors = example.prepared.priors
    return dict(
        zip(
            LOSS_WEIGHTS, compute_loss_terms(rendering, labels, state or build_gated_state(priors), priors), strict=True
        )
    )


def test_loss_terms_match_known_values(example):
    labels, priors = example.labels, example.prepared.priors
    half = torch.full_like(labels.depth, 0.5)
    rendering = Rendering(labels.rgb + 0.1, 1.5 * labels.depth, -labels.normal, labels.point + 2, half, half)
    sigma = 1 + torch.arange(12.0).expand_as(priors.support)
    residuals = Branches(torch.full_like(sigma, -2), torch.full_like(priors.color, 3))
    state = replace(build_gated_state(priors, residuals), density_logits=sigma.expm1().log())
    expected = {
        "rgb": math.hypot(0.1, 1e-3),
        "depth": 0.5,
        "normal": 2,
        "point": 2 * 0.25,  # the cells are 1 m wide
        "visibility": math.log(2),
        "sparsity": 6.5,
        "smoothness": 1,
        "residual": float(2 * priors.support.mean() + 3 * priors.confidence.mean()),
    }
    assert compute_named_terms(rendering, labels, example, state) == pytest.approx(expected, rel=1e-5)


def test_unknown_depth_has_zero_loss_and_gradient(example):
    cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (1, 2))
    depth = torch.tensor([2, math.nan]).view(1, 1, 1, 1, 2)
    labels = make_labels(et.Capture(torch.zeros(1, 1, 3, 1, 2), cameras, ("a",), depth))
    predicted = torch.tensor([3.0, 7.0]).view_as(depth).requires_grad_()
    rendering = Rendering(labels.rgb, predicted, labels.normal, labels.point, torch.ones_like(depth), None)
    loss = compute_named_terms(rendering, labels, example)["depth"]
    assert loss == 0.5 and torch.autograd.grad(loss, predicted)[0].flatten().tolist() == [0.5, 0]


def test_surface_outside_box_affects_only_visibility_loss(example):
    labels = make_labels(example.targets, et.Grid(torch.tensor([[[-1.0, -1, 50], [1, 1, 51]]]), (2, 2, 2)))
    perturbed_maps = [field + 1 for field in labels[:4]]
    terms = compute_named_terms(Rendering(*perturbed_maps, torch.full_like(labels.depth, 0.75), None), labels, example)
    assert [terms[name] for name in list(LOSS_WEIGHTS)[:5]] == pytest.approx([0, 0, 0, 0, math.log(4)])


def test_state_is_independent_of_targets():
    config = replace(QUICK_CONFIG, box=None, image_size=(48, 64))
    window, model = select_single_window("room:0").load(config.image_size), config.model("dual_evidence_transport")
    torch.nn.init.normal_(model.network.density_head.weight)
    other = window._replace(
        context=replace(window.context, depth=None, normals=None),
        targets=select_single_window("room:1").load(config.image_size).targets,
    )
    expected, actual = (model.decode(make_example(w, model, config).prepared) for w in (window, other))
    assert torch.equal(expected.grid.bounds, actual.grid.bounds) and expected.residuals.density.any()
    assert torch.equal(expected.density_logits, actual.density_logits) and torch.equal(expected.color, actual.color)


def test_backends_produce_matching_losses(kernels, device):
    config = preset("tiny", image_size=(12, 16), grid_shape=(6, 4, 6), samples=8, box=(-3.1, -2, 1, 3, 2.1, 7.3))
    steps = [training_step(config, backend, device) for backend in ("reference", kernels)]
    reference, triton = ([step() for _ in range(3)] for step in steps)
    assert reference[-1]["loss"] < 0.98 * reference[0]["loss"]
    for actual, expected in zip(triton, reference, strict=True):
        assert actual == pytest.approx(expected, rel=1e-4 if device.type == "cpu" else 2e-2)  # a GPU trains in BF16


def test_compiled_network_matches_eager(example, monkeypatch):
    eager = Trainer(QUICK_CONFIG.model("dual_evidence_transport"), QUICK_CONFIG, torch.device("cpu"))
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr("evidence_transport.training.step.should_compile", lambda config, device: True)
    monkeypatch.setattr(torch, "compile", partial(torch.compile, fullgraph=True, backend=counter))
    compiled = Trainer(QUICK_CONFIG.model("dual_evidence_transport"), QUICK_CONFIG, torch.device("cpu"))
    for _ in range(3):
        assert compiled.step([example]) == pytest.approx(eager.step([example]), rel=1e-4)
    assert counter.frame_count == 1
    assert list(compiled.model.state_dict()) == list(eager.model.state_dict())


def test_should_compile_only_long_gpu_runs(monkeypatch):
    assert not should_compile(preset("full"), torch.device("cpu"))
    monkeypatch.setattr("evidence_transport.training.step.has_native_kernels", lambda device: True)
    assert [should_compile(preset(name), torch.device("cuda")) for name in ("small", "full")] == [False, True]


def test_non_finite_loss_preserves_weights(example):
    trainer = Trainer(QUICK_CONFIG.model("dual_evidence_transport"), QUICK_CONFIG, torch.device("cpu"))
    before = [parameter.clone() for parameter in trainer.parameters]
    corrupted = example._replace(labels=example.labels._replace(point=example.labels.point * math.inf))
    with pytest.raises(FloatingPointError, match=r"^the point loss is not finite at step 1$"):
        trainer.step([corrupted])
    assert all(map(torch.equal, before, trainer.parameters))


def test_full_preset_matches_design():
    full = preset("full")
    assert (full.image_size, full.grid_shape, full.samples, full.channels) == ((128, 160), (48, 32, 48), 64, 48)
    assert (full.steps, full.reference_step, full.seed, full.learning_rate) == (5000, 4500, 17, 2e-4)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"steps": 0}, "steps must be an integer"),
        ({"stepz": 1}, "unknown setting 'stepz'"),
        ({"learning_rate": math.nan}, "learning_rate must be a finite"),
        ({"box": (0, 0, 0, 1, 1, 0)}, "box must be"),
        ({"image_size": 5}, "image_size"),
        ({"grid_shape": (999, 999, 999)}, "lower grid_shape"),
    ],
)
def test_invalid_settings_raise(change, message):
    with pytest.raises(ValueError, match=message):
        preset("small", **change)


def test_fitted_box_and_sweep_evidence_share_one_sweep():
    config = preset("tiny", box=None, image_size=(48, 64))
    window, model = select_single_window("room:0").load(config.image_size), config.model("sweep_transport")
    with mock.patch.object(depth, "estimate_scene_depth", wraps=depth.estimate_scene_depth) as estimate:
        actual = make_example(window, model, config).prepared.priors
    assert estimate.call_count == 1

    expected = model.prepare(window.context.images, window.context.cameras, config.window_grid(window)).priors
    torch.testing.assert_close(
        (actual.grid.bounds, *actual.evidence), (expected.grid.bounds, *expected.evidence), rtol=0, atol=0
    )
