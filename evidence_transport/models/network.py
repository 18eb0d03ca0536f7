"""The network that all architectures share, which maps context images to bounded residuals."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import conv3d, interpolate, normalize, pad, silu

from ..geometry import Cameras
from ..geometry.projection import normalize_pixel_coordinates, sample_bilinear
from ..ops import sample_views
from ..precision import normalize_intensities, upcast
from ..scene import Branches
from .architectures import Priors

VOXEL_CHANNELS = 17  # mean and variance of RGB, view direction and z; the fraction of valid views; c; 1 - c

COLOR_CHANNELS = 5  # base colour, c, 1 - c
RESIDUAL_LIMIT = 4.0


class VolumeConv(nn.Conv3d):
    """A size-preserving 3x3x3 convolution, with faster paths for cuDNN and for a batch size of 1 on the CPU."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 3, padding=1, bias=False)

    def forward(self, volume: Tensor) -> Tensor:
        if not volume.is_cpu:
            return self.forward_padded_channels(volume)
        return self.forward_split_depth(volume) if len(volume) == 1 else super().forward(volume)

    def forward_padded_channels(self, volume: Tensor) -> Tensor:
        """Convolve with the input channels padded to a multiple of 8, as cuDNN's tensor-core kernels require."""
        channel_padding = -self.in_channels % 8
        if not channel_padding:
            return super().forward(volume)
        padded = pad(volume.movedim(1, -1), (0, channel_padding)).movedim(-1, 1)
        return conv3d(padded, pad(self.weight, (0, 0, 0, 0, 0, 0, 0, channel_padding)), padding=1)

    def forward_split_depth(self, volume: Tensor) -> Tensor:
        """Convolve two overlapping halves as a batch; PyTorch's fast CPU path excludes a single small volume."""
        depth = volume.shape[2]
        half = (depth + 1) // 2
        padded = pad(volume.movedim(1, -1), (0, 0, 0, 0, 0, 0, 1, 1 + depth % 2))
        halves = torch.cat([padded[:, : half + 2], padded[:, half:]]).movedim(-1, 1)
        joined = conv3d(halves, self.weight, padding=(0, 1, 1)).movedim(1, -1).flatten(0, 1)[None]
        return (joined[:, :depth] if depth % 2 else joined).movedim(-1, 1)


class VolumeGroupNorm(nn.GroupNorm):
    """GroupNorm with up to 8 groups."""

    def __init__(self, channels: int) -> None:
        super().__init__(math.gcd(8, channels // 4, channels), channels)

    def forward(self, values: Tensor) -> Tensor:
        return super().forward(values) if values.is_cpu else self.forward_from_moments(values)

    def forward_from_moments(self, values: Tensor) -> Tensor:
        """Normalize in at least FP32, preserving the dtype and the memory format of `values`.

        PyTorch's GPU kernel uses only one thread block per group, and does not support channels-last inputs.
        """
        upcast_values, groups = upcast(values), (len(values), self.num_groups, -1)
        variance, mean = (
            part.view(groups) for part in torch.var_mean(upcast_values, [*range(2, upcast_values.ndim)], correction=0)
        )
        group_mean = mean.mean(2, keepdim=True)
        group_variance = (variance + (mean - group_mean).square()).mean(2, keepdim=True)
        scale = self.weight.view(self.num_groups, -1) * torch.rsqrt(group_variance + self.eps)
        shift = self.bias.view(self.num_groups, -1) - group_mean * scale
        shape = *values.shape[:2], *[1] * (values.ndim - 2)
        return torch.addcmul(shift.view(shape), upcast_values, scale.view(shape)).to(values.dtype)


class ResidualBlock(nn.Module):
    """A residual block of two convolutions, over images or volumes."""

    def __init__(self, channels: int, dimensions: int) -> None:
        super().__init__()
        first, second = (
            VolumeConv(channels, channels) if dimensions == 3 else nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
            for _ in range(2)
        )
        self.layers = nn.Sequential(first, VolumeGroupNorm(channels), nn.SiLU(), second, VolumeGroupNorm(channels))

    def forward(self, values: Tensor) -> Tensor:
        return silu(values + self.layers(values))


class Trunk(nn.Module):
    """A convolution over learned and fixed channels, without concatenating them, followed by residual blocks."""

    def __init__(self, learned: int, fixed: int, channels: int, blocks: int) -> None:
        super().__init__()
        self.learned, self.fixed = VolumeConv(learned, channels), VolumeConv(fixed, channels)
        self.blocks = nn.Sequential(
            VolumeGroupNorm(channels), nn.SiLU(), *(ResidualBlock(channels, 3) for _ in range(blocks))
        )

    def forward(self, learned: Tensor, fixed: Tensor) -> Tensor:
        return self.blocks(self.learned(learned) + self.fixed(fixed.to(learned.dtype)))


def upsample_nearest(volume: Tensor, scale: int) -> Tensor:
    """Repeat each cell `scale` times per axis. Unlike `interpolate`, the backward pass is a sum on any device."""
    expanded = volume.movedim(1, -1)[:, :, None, :, None, :, None].expand(-1, -1, scale, -1, scale, -1, scale, -1)
    batch, channels, *shape = volume.shape
    return expanded.reshape(batch, *[scale * n for n in shape], channels).movedim(-1, 1)


class NetworkInputs(NamedTuple):
    """Weight-independent inputs, equal for all architectures: c_loc affects only `build_gated_state`."""

    images: Tensor  # [B,V,3,h,w], in [-1,1]; 0 where masked
    position: Tensor  # [B,V,N,2], the projection of each voxel into each image, normalized to [-1,1]
    provenance: Tensor  # [B,V,D,H,W]
    voxels: Tensor  # [B,17,D,H,W], channels last
    colors: Tensor  # [B,5,D',H',W'], channels last


@torch.no_grad()
def make_network_inputs(images: Tensor, cameras: Cameras, priors: Priors, masks: Tensor | None) -> NetworkInputs:
    images = normalize_intensities(images)
    grid, (confidence, _, provenance) = priors.grid, priors.appearance
    centers = grid.centers().flatten(1, 3)
    rgb, valid = sample_views(images, cameras, centers, masks=masks)
    pixels, z, _ = cameras.project(centers)
    position = normalize_pixel_coordinates(pixels[..., 0], pixels[..., 1], cameras.image_size)

    diagonal = (grid.bounds[:, 1] - grid.bounds[:, 0]).norm(dim=-1)[:, None, None]
    direction = normalize(centers[:, None] - cameras.centers[:, :, None], dim=-1)
    features = torch.cat([part.to(rgb.dtype) for part in (rgb, direction, (z / diagonal)[..., None])], -1)
    valid_fraction = valid.to(rgb.dtype).mean(1).view(grid.batch, 1, *grid.shape)
    voxels = torch.cat([pool_views(features.mT, provenance), valid_fraction, confidence, 1 - confidence], 1)
    colors = torch.cat([priors.color, priors.confidence, 1 - priors.confidence], 1)
    return NetworkInputs(
        2 * images - 1 if masks is None else torch.where(masks[:, :, None], 2 * images - 1, 0),
        torch.where(valid[..., None], position, 0).to(rgb.dtype),
        provenance,
        *(volume.contiguous(memory_format=torch.channels_last_3d) for volume in (voxels, colors)),
    )


def lift_features(features: Tensor, inputs: NetworkInputs) -> Tensor:
    """Sample `features` [B,V,C,h',w'] at each voxel and pool the views to [B,2C,D,H,W], in at least FP32."""
    pooled = pool_views(sample_bilinear(features.to(inputs.position.dtype), inputs.position), inputs.provenance)
    return pooled.to(features.dtype, memory_format=torch.channels_last_3d)


def pool_views(samples: Tensor, provenance: Tensor) -> Tensor:
    """Return the weighted mean and variance of `samples` [B,V,C,N] over the views, as [B,2C,D,H,W]."""
    weighted = samples * provenance.flatten(2)[:, :, None]
    mean = weighted.sum(1)
    variance = (weighted * samples).sum(1).addcmul(mean, mean, value=-1)
    return torch.unflatten(torch.cat([mean, variance], 1), 2, provenance.shape[2:])


class Encoder(nn.Module):
    """Residual features at strides 2 and 4, fused at stride 2."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.half_size = _make_downsampling_block(3, channels)
        self.quarter_size = _make_downsampling_block(channels, channels)
        self.fuse = nn.Conv2d(2 * channels, channels, 1)

    def forward(self, images: Tensor) -> Tensor:
        half = self.half_size(images.to(self.fuse.weight.dtype, memory_format=torch.channels_last))
        quarter = interpolate(self.quarter_size(half), half.shape[2:]).to(half.dtype)
        return self.fuse(torch.cat([half, quarter], 1))


class ResidualNetwork(nn.Module):
    def __init__(self, channels: int, blocks: int, color_blocks: int, appearance_scale: int) -> None:
        super().__init__()
        self.appearance_scale = appearance_scale
        self.encoder = Encoder(channels)
        self.trunk = Trunk(2 * channels, VOXEL_CHANNELS, 2 * channels, blocks)
        self.fine = Trunk(2 * channels, COLOR_CHANNELS, channels, color_blocks) if appearance_scale > 1 else None
        self.density_head = _make_head(2 * channels, 1)
        self.color_head = _make_head(2 * channels if self.fine is None else channels, 3)

    def forward(self, inputs: NetworkInputs) -> Branches:
        features = torch.unflatten(self.encoder(inputs.images.flatten(0, 1)), 0, inputs.images.shape[:2])
        hidden = self.trunk(lift_features(features, inputs), inputs.voxels)
        fine = (
            hidden if self.fine is None else self.fine(upsample_nearest(hidden, self.appearance_scale), inputs.colors)
        )
        return Branches(_predict_residual(self.density_head, hidden), _predict_residual(self.color_head, fine))


def _make_downsampling_block(in_channels: int, channels: int) -> nn.Module:
    convolution = nn.Conv2d(in_channels, channels, 3, stride=2, padding=1, bias=False)
    return nn.Sequential(convolution, VolumeGroupNorm(channels), nn.SiLU(), ResidualBlock(channels, 2))


def _make_head(in_channels: int, out_channels: int) -> nn.Module:
    """Create a zero-initialized linear layer, applied per voxel."""
    head = nn.Linear(in_channels, out_channels)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


def _predict_residual(head: nn.Module, hidden: Tensor) -> Tensor:
    return RESIDUAL_LIMIT * upcast(head(hidden.movedim(1, -1))).movedim(-1, 1).tanh()
