import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import evidence_transport as et
from evidence_transport import color
from evidence_transport.color import AlbedoShading, albedo_shading_loss


def test_initial_codes_decode_to_mean_visible_color(initial_model):
    colors, visible = torch.rand(5, 40, 3), torch.rand(5, 40) < 0.6
    visible[0], visible[:, 0] = True, False
    colors[:, 1], colors[:, 2] = 0, 1
    mean = (colors * visible[..., None]).sum(0) / visible.sum(0)[:, None]
    mean[0] = 0.5
    codes = initial_model.initial_codes(colors.masked_fill(~visible[..., None], torch.nan), visible)
    assert codes.shape == (40, initial_model.code_size) and codes.isfinite().all()
    torch.testing.assert_close(initial_model(codes, torch.randn(6, 40, 3)), mean.expand(6, 40, 3), rtol=0, atol=5e-3)


@given(exponent=st.floats(-3, 30))
def test_hdr_bias_matches_unbounded_brightness(exponent):
    brightness = 10**exponent
    colors = brightness * torch.tensor([0.2, 1.8]).view(2, 1, 1).expand(2, 4, 3)  # the mean of logs would give 0.6
    decoder = color.ColorDecoder(output="exp")
    codes = decoder.initial_codes(colors)
    torch.testing.assert_close(codes[:, -3:], torch.full((4, 3), math.log(brightness)))
    torch.testing.assert_close(decoder(codes, torch.randn(4, 3)), torch.full((4, 3), brightness), rtol=5e-3, atol=0)


def test_initial_gradients_are_nonzero(initial_model):
    codes = initial_model.initial_codes(torch.rand(1, 9, 3)).requires_grad_()
    initial_model(codes, torch.randn(9, 3)).square().sum().backward()
    assert codes.grad.any(0).all()
    assert all(parameter.grad.any() for parameter in initial_model.parameters())


@pytest.mark.parametrize(
    ("output", "activation"), [("sigmoid", torch.sigmoid), ("exp", torch.exp), ("identity", lambda x: x)]
)
def test_color_decoder_matches_formula(output, activation):
    biased, unbiased = color.ColorDecoder(5, output=output), color.ColorDecoder(5, output="identity", bias=False)
    unbiased.load_state_dict(biased.state_dict())
    codes, dirs = torch.randn(7, 8), torch.randn(7, 3)
    torch.testing.assert_close(biased(codes, dirs), activation(unbiased(codes[:, :5], 9 * dirs) + codes[:, 5:]))
    assert unbiased.initial_codes(torch.rand(2, 7, 3)).shape == (7, 5)


@pytest.mark.parametrize("activation", [torch.nn.SiLU, torch.nn.GELU])
@pytest.mark.parametrize("blend", [color.decode_then_blend, color.blend_then_decode])
def test_both_orders_match_linear_layers(blend, activation, backend, device):
    def apply_layers(codes, dirs):
        hidden = network.from_features(codes[..., :4]) + network.from_direction(color.encode_directions(dirs, 2))
        return (network.rest(hidden) + codes[..., 4:]).sigmoid()

    decoder = color.ColorDecoder(4, hidden=8)
    network = decoder.network
    network.rest[0] = activation()
    for parameter in decoder.parameters():
        parameter.detach().normal_(std=0.4)
    inputs = [tensor.requires_grad_() for tensor in (torch.rand(6, 5) / 5, torch.randn(6, 5, 7), torch.randn(6, 3))]
    with et.use_backend(backend):
        actual, expected = blend(decoder, *inputs), blend(apply_layers, *inputs)
    torch.testing.assert_close(actual, expected)
    gradients = [
        torch.autograd.grad(out.square().sum(), [*inputs, *decoder.parameters()]) for out in (actual, expected)
    ]
    for gradient, expected_gradient in zip(*gradients, strict=True):
        assert (gradient - expected_gradient).norm() < 1e-3 * expected_gradient.norm()
    layers = [f"{layer}.{kind}" for layer in ("from_features", "rest.1", "rest.3") for kind in ("weight", "bias")]
    assert set(network.state_dict()) == {*layers, "from_direction.weight"}


def test_decoding_launches_one_kernel(kernels):
    from evidence_transport.kernels.runtime.launch import Kernel
    from tests.support.launch_counter import count_launches

    decoder = color.ColorDecoder(4)
    with et.use_backend(kernels), count_launches() as (launches, _):
        decoder(torch.randn(5, 7), torch.randn(3, 1, 3))
    assert sum(isinstance(launch, Kernel) for launch in launches) == 1


def test_direction_encoding():
    d = torch.tensor([0, 0.6, 0.8])
    angles = math.pi * torch.cat([d, 2 * d])
    torch.testing.assert_close(color.encode_directions(5 * d, 2), torch.cat([d, angles.sin(), angles.cos()]))
    torch.testing.assert_close(color.encode_directions(5 * d, 0), d)


def test_parameter_counts():
    network = (8 + 15) * 32 + 32 + 32 * 32 + 32 + 32 * 3 + 3
    assert color.ColorDecoder(8).parameter_count(1000) == 1000 * (8 + 3) + network
    assert color.ColorDecoder(8, bias=False).parameter_count(1000) == 1000 * 8 + network
    assert [color.HarmonicDecoder(degree).parameter_count(1000) for degree in (0, 3)] == [3000, 48_000]


def test_broadcast_matches_repeat(model):
    codes, dirs = torch.randn(5, model.code_size).double(), torch.randn(4, 1, 3).double()
    torch.testing.assert_close(model(codes, dirs), model(codes.repeat(4, 1, 1), dirs.repeat(1, 5, 1)))
    assert model(codes[:0], dirs).shape == (4, 0, 3)


def test_chunked_matches_unchunked(initial_model, request):
    def compute_results():
        colors, gap = (
            initial_model(codes, dirs),
            color.order_gap(initial_model, torch.ones(160, 3), codes[:, None] * scales, dirs[0]),
        )
        return colors, gap, torch.autograd.grad(colors.square().sum(), [codes, dirs, *initial_model.parameters()])

    codes, dirs = (
        torch.randn(160, initial_model.code_size, requires_grad=True),
        torch.randn(3, 160, 3, requires_grad=True),
    )
    scales = torch.rand(3, 1)
    unchunked = compute_results()
    request.getfixturevalue("small_chunks")
    torch.testing.assert_close(compute_results(), unchunked)


def test_fullgraph_compile_matches_eager(initial_model):
    def blend_in_both_orders(weights, codes, dirs):
        return color.decode_then_blend(initial_model, weights, codes, dirs) + color.blend_then_decode(
            initial_model, weights, codes, dirs
        )

    torch.compiler.reset()
    inputs = torch.rand(6, 2) / 2, torch.randn(6, 2, initial_model.code_size, requires_grad=True), torch.randn(6, 3)
    results = (
        blend_in_both_orders(*inputs),
        torch.compile(blend_in_both_orders, fullgraph=True, backend="aot_eager")(*inputs),
    )
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(result.sum(), inputs[1]) for result in results))


def test_bf16_codes_and_autocast(initial_model):
    codes, dirs = initial_model.initial_codes(torch.rand(1, 30, 3)), torch.randn(30, 3)
    expected = initial_model(codes, dirs)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(initial_model(codes, dirs), expected, rtol=0, atol=1e-3)
    torch.testing.assert_close(initial_model(codes.bfloat16(), dirs), expected.bfloat16(), rtol=0, atol=2**-7)


def test_degree_schedule_and_state_dict_roundtrip():
    assert [color.scheduled_degree(step) for step in (0, 999, 1000, 2999, 3000, 30_000)] == [0, 0, 1, 2, 3, 3]
    decoder, restored = color.HarmonicDecoder(3), color.HarmonicDecoder(3)
    decoder.active_degree = color.scheduled_degree(15, 3, interval=10)
    restored.load_state_dict(decoder.state_dict())
    codes, dirs = torch.randn(4, 48), torch.randn(4, 3)
    torch.testing.assert_close(restored(codes, dirs), color.HarmonicDecoder(1)(codes[:, :12], dirs))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: color.ColorDecoder(output="relu"), "output must be one of"),
        (lambda: color.ColorDecoder(0), "features must be at least 1"),
        (lambda: color.AlbedoShadingDecoder(2), "features must be at least 3"),
        (lambda: color.ColorDecoder(8)(torch.ones(5, 8), torch.ones(5, 3)), r"codes must have shape \[...,11\]"),
        (lambda: color.ColorDecoder(8)(torch.ones(5, 11), torch.ones(4, 3)), "do not broadcast"),
        (lambda: color.initial_bias(torch.full((2, 5, 3), 200.0)), "255"),
        (lambda: color.initial_bias(torch.full((2, 5, 3), torch.inf), output="exp"), "not finite"),
        (lambda: color.initial_bias(torch.ones(2, 5, 3), torch.ones(5, 2).bool()), "visible must have shape"),
        (lambda: color.initial_bias(torch.ones(3)), r"\[V,...,3\]"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()


CHANNEL_SCALES = st.tuples(*[st.floats(0.2, 5)] * 3).map(lambda k: torch.tensor(k, dtype=torch.float64))


def make_frames():
    torch.manual_seed(0)
    return AlbedoShading(*(0.1 + torch.rand(3, 2, 4, 5, 3, dtype=torch.float64)))


def compute_rescaled_loss(k, **options):
    ground_truth = make_frames()
    parts = AlbedoShading(k * ground_truth.albedo, ground_truth.shading / k, ground_truth.bias)
    return albedo_shading_loss(
        parts.color, ground_truth.color, parts, ground_truth.albedo, smooth_axes=(0, 1, 2), **options
    )


@given(k=CHANNEL_SCALES)
def test_loss_is_scale_invariant_without_labels(k):
    loss = compute_rescaled_loss(k, albedo_weight=0)
    assert loss.rgb < 1e-28
    torch.testing.assert_close(loss.total, compute_rescaled_loss(1, albedo_weight=0).total)


@given(k=CHANNEL_SCALES)
def test_labels_penalize_rescaling(k):
    increase = compute_rescaled_loss(k).total - compute_rescaled_loss(1).total
    torch.testing.assert_close(increase, ((k - 1) * make_frames().albedo).square().mean())


@pytest.mark.parametrize("order", [color.decode_then_blend, color.blend_then_decode])
def test_training_recovers_albedo_only_with_labels(order):
    albedo, weights, dirs = 0.3 + 0.6 * torch.rand(16, 3), torch.tensor([0.7, 0.3]).expand(16, 2), torch.randn(16, 3)
    target = 0.5 * albedo

    def train_and_measure_errors(albedo_weight):
        decoder = color.AlbedoShadingDecoder(4, hidden=8, layers=1, frequencies=0)
        codes = decoder.initial_codes(target[None, :, None].expand(1, 16, 2, 3)).requires_grad_()
        optimizer = torch.optim.Adam([codes, *decoder.parameters()], 0.03)
        for _ in range(150):
            parts = decoder.parts(codes, dirs[:, None])._replace(albedo=order(decoder.albedo, weights, codes, dirs))
            rendered = order(decoder, weights, codes, dirs)
            loss = albedo_shading_loss(rendered, target, parts, albedo, smooth_axes=[0], albedo_weight=albedo_weight)
            optimizer.zero_grad()
            loss.total.backward()
            optimizer.step()
        return loss.rgb.sqrt(), loss.albedo.sqrt()

    (unlabelled_rgb, unlabelled_albedo), (rgb, labelled_albedo) = (
        train_and_measure_errors(0),
        train_and_measure_errors(1),
    )
    assert max(unlabelled_rgb, rgb) < 0.02
    assert labelled_albedo < 0.02 and unlabelled_albedo > 0.15


def test_loss_terms_and_weights():
    ones = torch.ones(4, 3)
    shading = torch.tensor([1, math.e**2, 0, 5])[:, None] * ones  # the third is an empty ray
    parts = AlbedoShading(ones.clone().requires_grad_(), shading.requires_grad_(), 0.5 * ones)
    labels, quality = torch.tensor([0, 3, torch.nan, 1])[:, None] * ones, torch.tensor([1, 0.5, 0, 1])
    weights = {"albedo_weight": 2, "shading_weight": 3, "bias_weight": 4}
    loss = albedo_shading_loss(ones, 0.9 * ones, parts, labels, quality, smooth_axes=[-2], **weights)
    assert [term.item() for term in loss] == pytest.approx([0.01 + 1.5 + 4 + 1, 0.01, 3 / 4, 4 / 3, 0.25], rel=1e-5)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(loss.total, parts[:2]))


def test_shading_variation_over_smooth_axes():
    ones = torch.ones(2, 1, 3, 3)
    parts = AlbedoShading(ones, ones * torch.tensor([1, math.e]).view(2, 1, 1, 1), ones)
    spatial, spatiotemporal = (
        albedo_shading_loss(ones, ones, parts, ones, smooth_axes=axes) for axes in ((1, 2), (0, 1, 2))
    )
    assert [spatial.shading.item(), spatiotemporal.shading.item()] == pytest.approx([0, 1])
    with pytest.raises(ValueError, match="leading axes"):
        albedo_shading_loss(ones, ones, parts, ones, smooth_axes=[3])


def test_only_shading_is_view_dependent():
    decoder, codes, dirs = color.AlbedoShadingDecoder(), torch.randn(5, 11), torch.randn(2, 5, 3)
    parts = decoder.parts(codes, dirs)
    assert torch.equal(*parts.albedo) and not torch.equal(*parts.shading)
    torch.testing.assert_close(decoder(codes, dirs), parts.albedo * parts.shading + codes[:, 8:])
