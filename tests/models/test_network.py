"""Tests that each custom layer implementation matches its PyTorch equivalent."""

import pytest
import torch
from torch.nn import functional

import evidence_transport as et
from evidence_transport.models.architectures import compute_priors
from evidence_transport.models.network import (
    VolumeConv,
    VolumeGroupNorm,
    lift_features,
    make_network_inputs,
    upsample_nearest,
)


def assert_outputs_and_gradients_close(compute_actual, compute_expected, *leaves):
    results = []
    for function in (compute_actual, compute_expected):
        output = function()
        weights = torch.arange(output.numel(), dtype=output.dtype).view(output.shape).sin()
        results.append([output, *torch.autograd.grad(output, leaves, weights)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("depth", [1, 2, 5, 6])
def test_split_depth_convolution_matches_conv3d(depth):
    layer, volume = VolumeConv(3, 4).double(), torch.randn(1, 3, depth, 4, 5).double().requires_grad_()
    assert_outputs_and_gradients_close(
        lambda: layer(volume), lambda: functional.conv3d(volume, layer.weight, padding=1), volume, layer.weight
    )


@pytest.mark.parametrize("shape", [(2, 48, 3, 4, 5), (3, 6, 7, 5)])
def test_group_norm_from_moments_matches_group_norm(shape):
    layer, values = VolumeGroupNorm(shape[1]).double(), (torch.randn(shape).double() + 3).requires_grad_()
    for parameter in layer.parameters():
        torch.nn.init.normal_(parameter)
    assert_outputs_and_gradients_close(
        lambda: layer.forward_from_moments(values), lambda: layer(values), values, *layer.parameters()
    )


def test_group_norm_from_moments_bf16_accuracy():
    layer, values = VolumeGroupNorm(48), (torch.randn(1, 48, 6, 5, 7) + 3).bfloat16()
    actual, expected = layer.forward_from_moments(values), layer.double()(values.double())
    assert actual.dtype == torch.bfloat16
    torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=1e-6)


@pytest.mark.parametrize("channels", [5, 8, 17])
def test_padded_channel_convolution_matches_conv3d(channels):
    layer, volume = VolumeConv(channels, 4).double(), torch.randn(2, channels, 3, 4, 5).double().requires_grad_()
    assert_outputs_and_gradients_close(
        lambda: layer.forward_padded_channels(volume),
        lambda: functional.conv3d(volume, layer.weight, padding=1),
        volume,
        layer.weight,
    )


def test_upsample_nearest_matches_interpolate():
    volume = torch.randn(2, 3, 2, 3, 4, requires_grad=True)
    assert_outputs_and_gradients_close(
        lambda: upsample_nearest(volume, 2), lambda: functional.interpolate(volume, scale_factor=2), volume
    )


def test_lift_features_computes_weighted_mean_and_variance(context):
    images, cameras, grid = context
    priors = compute_priors("evidence_residual", *context)
    features = torch.randn(1, 4, 5, 12, 16)
    samples, _ = et.sample_views(features, cameras, grid.centers().flatten(1, 3))
    weights = priors.appearance.provenance.flatten(2)[..., None]
    mean = (weights * samples).sum(1)
    variance = (weights * (samples - mean[:, None]).square()).sum(1)
    lifted = lift_features(features, make_network_inputs(images, cameras, priors, None))
    assert variance.max() > 0.1
    torch.testing.assert_close(lifted.flatten(2).mT, torch.cat([mean, variance], -1))
