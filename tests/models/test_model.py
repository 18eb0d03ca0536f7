import inspect
from dataclasses import replace

import pytest
import torch

import evidence_transport as et
from evidence_transport.models import ARCHITECTURES
from evidence_transport.sweep import SweepEvidence

EVIDENCE_TYPES = {
    "evidence_residual": et.AppearanceEvidence,
    "dual_evidence": et.DualEvidence,
    "dual_evidence_transport": et.TransportEvidence,
    "sweep_transport": SweepEvidence,
}


def make_model(architecture="dual_evidence_transport", randomize_heads=True, **sizes):
    """Create a small seeded model. `randomize_heads` replaces the zero initialization of the output layers."""
    torch.manual_seed(1)
    model = et.EvidenceModel(architecture, **{"channels": 4, "blocks": 1, "color_blocks": 1} | sizes)
    for head in (model.network.density_head, model.network.color_head) if randomize_heads else ():
        torch.nn.init.normal_(head.weight, std=0.3)
    return model


def test_architectures_share_initial_parameters():
    def make_state_dict(architecture):
        torch.manual_seed(17)
        return et.EvidenceModel(architecture).state_dict()

    first, *others = map(make_state_dict, [*ARCHITECTURES, lambda images, cameras, grid: None])
    assert sum(value.numel() for value in first.values()) > 2_000_000
    for other in others:
        assert list(other) == list(first)
        assert all(torch.equal(other[name], first[name]) for name in first)


@pytest.mark.parametrize("scale", [1, 2])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_density_and_color_formulas(context, architecture, scale):
    images, cameras, grid = context
    state = make_model(architecture, appearance_scale=scale)(*context)
    support = {
        "evidence_residual": lambda: et.appearance_evidence(*context).confidence,
        "dual_evidence": lambda: et.center_evidence(*context).support,
        "dual_evidence_transport": lambda: et.transport_evidence(*context).support,
        "sweep_transport": lambda: et.sweep_evidence(*context).support,
    }[architecture]()
    confidence, base, _ = et.appearance_evidence(images, cameras, grid.resized([scale * n for n in grid.shape]))
    density, color = state.residuals

    assert type(state.evidence) is EVIDENCE_TYPES[architecture]
    assert support.max() > 0.02 and not state.support.requires_grad
    assert 0.5 < density.abs().max() <= 4 and 0.5 < color.abs().max() <= 4
    torch.testing.assert_close(state.support, support)
    torch.testing.assert_close(state.gates.density, 0.1 + 0.9 * (1 - support))
    torch.testing.assert_close(state.density_logits, 4 * support - 2 + (0.1 + 0.9 * (1 - support)) * density)
    expected = (base.clamp(1e-4, 1 - 1e-4).logit() + (0.1 + 0.9 * (1 - confidence)) * color).sigmoid()
    torch.testing.assert_close(state.color, expected)
    torch.testing.assert_close(state.density_scale, torch.tensor([0.25 / 0.8]))


def test_untrained_model_matches_diagnostic_state(context):
    state = make_model(randomize_heads=False, appearance_scale=1)(*context)
    diagnostic = et.reconstruct(*context, evidence="transport")
    assert not state.residuals.density.any() and not state.residuals.color.any()
    torch.testing.assert_close(state.density_logits, diagnostic.density_logits)
    torch.testing.assert_close(state.color, diagnostic.color)


def test_render_is_parameter_free_and_preserves_state(context, room, device):
    model = make_model()
    state = model(*context)
    assert list(inspect.signature(model.forward).parameters)[:3] == ["images", "cameras", "grid"]
    detached_state = replace(
        state, density_logits=state.density_logits.detach().clone(), color=state.color.detach().clone()
    )
    rendering = et.render(detached_state, room.cameras[:, 4:].to(device), samples=8)
    assert not any(field.requires_grad for field in rendering)
    assert torch.equal(detached_state.density_logits, state.density_logits) and torch.equal(
        detached_state.color, state.color
    )


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES[:3])
def test_all_parameters_receive_finite_gradients(context, room, device, architecture, bf16):
    model = make_model(architecture)
    with torch.autocast(device.type, torch.bfloat16, enabled=bf16):
        rendering = et.render(model(*context), room.cameras[:, 4:].to(device), samples=8)
    sum(field.square().mean() for field in rendering).backward()
    assert all(field.dtype == torch.float32 and field.isfinite().all() for field in rendering)
    assert [name for name, p in model.named_parameters() if not (p.grad.isfinite().all() and p.grad.any())] == []


def test_invariance_to_view_order_batching_and_scale(context):
    images, cameras, grid = context
    model, order = make_model().double(), [2, 0, 3, 1]
    images, cameras, grid = images.double(), cameras.to(torch.float64), grid.to(torch.float64)
    single = model(images, cameras, grid)
    poses = cameras.cam_to_world[:, order].clone()
    poses[..., :3, 3] *= 1000
    batched = model(
        torch.cat([images, images[:, order]]),
        et.Cameras(
            torch.cat([cameras.intrinsics, cameras.intrinsics[:, order]]),
            torch.cat([cameras.cam_to_world, poses]),
            cameras.image_size,
        ),
        et.Grid(torch.cat([grid.bounds, 1000 * grid.bounds]), grid.shape),
    )
    for name in ("density_logits", "color"):
        torch.testing.assert_close(getattr(batched, name), torch.cat([getattr(single, name)] * 2))
    torch.testing.assert_close(batched.density_scale[0], 1000 * batched.density_scale[1])


def test_masked_pixels_do_not_affect_output(context):
    images, cameras, grid = context
    masks = torch.ones(1, 4, 24, 32, dtype=torch.bool)
    masks[:, 1] = False
    corrupted_images = torch.where(masks[:, :, None], images, torch.rand_like(images))
    model = make_model()
    expected, actual = (model(pixels, cameras, grid, masks=masks) for pixels in (images, corrupted_images))
    torch.testing.assert_close(actual.density_logits, expected.density_logits)
    assert not torch.allclose(expected.density_logits, model(*context).density_logits)


def test_custom_evidence_function(context):
    def compute_doubled_support(images, cameras, grid):
        return (2 * et.transport_evidence(images, cameras, grid, offsets=(-1, 0, 1)).support).clamp(max=1)

    model = make_model(compute_doubled_support)
    assert model.architecture.endswith("compute_doubled_support")
    torch.testing.assert_close(model(*context).support, compute_doubled_support(*context))
    by_name = make_model("evidence_transport:center_evidence")(*context)
    torch.testing.assert_close(by_name.density_logits, make_model("dual_evidence")(*context).density_logits)


@pytest.mark.parametrize(
    ("architecture", "message"),
    [
        ("v7", "must be one of evidence_residual"),
        ("evidence_transport:absent", "cannot import"),
        (lambda images, cameras, grid: torch.zeros(1, 1, 2, 2, 2), "the support from .* must have shape"),
        (lambda images, cameras, grid: torch.full((1, 1, *grid.shape), 2.0), r"the support from .*\[0, ?1\]"),
    ],
)
def test_invalid_architecture_raises(context, architecture, message):
    with pytest.raises(ValueError, match=message):
        make_model(architecture)(*context)
