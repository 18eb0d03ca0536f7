"""Replace the warp-and-correlate block of an MVSplat-style model with `et.cost_volume`.

Such a block warps each other view's features to every depth, a [B,C,depths,h,w] tensor for each pair of views, and
saves them all for the backward pass. `correlate_fused` computes the same result without these tensors.

    python examples/mvsplat_cost_volume.py
"""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

import evidence_transport as et


def correlate_warped(features: Tensor, intrinsics: Tensor, cam_to_world: Tensor, depths: Tensor) -> Tensor:
    """Return the cost volume [B,V,P,h,w] from `features` [B,V,C,h,w], normalized intrinsics and z-depths [B,V,P]."""
    batch, views, channels, height, width = features.shape
    size = features.new_tensor([width, height])
    pixel_intrinsics = intrinsics * features.new_tensor([[width], [height], [1]])
    v, u = torch.meshgrid(torch.arange(height).to(features), torch.arange(width).to(features), indexing="ij")
    pixels = torch.stack([u, v, torch.ones_like(u)]).flatten(1)
    volumes = []
    for view in range(views):
        points = (pixel_intrinsics[:, view].inverse() @ pixels)[:, None] * depths[:, view, :, None, None]
        total = features.new_zeros(batch, depths.shape[2], height, width)
        for source in (source for source in range(views) if source != view):
            pose = (cam_to_world[:, source].inverse() @ cam_to_world[:, view])[:, None]
            projected = pixel_intrinsics[:, source, None] @ (pose[..., :3, :3] @ points + pose[..., :3, 3:])
            position = (projected[:, :, :2] / projected[:, :, 2:].clamp(min=1e-3)).mT * 2 / (size - 1) - 1
            warped = grid_sample(features[:, source], position, padding_mode="zeros", align_corners=True)
            total = total + (features[:, view, :, None] * warped.unflatten(-1, (height, width))).sum(1)
        volumes.append(total / ((views - 1) * channels**0.5))
    return torch.stack(volumes, 1)


def correlate_fused(features: Tensor, intrinsics: Tensor, cam_to_world: Tensor, depths: Tensor) -> Tensor:
    """Compute the result of `correlate_warped` with `et.cost_volume`.

    `correlate_warped` scales the intrinsics without a half-pixel shift, and weights trained with it depend on that, so
    this function does the same. For a new model, `et.Cameras.from_normalized` is the exact conversion.
    """
    _, views, channels, height, width = features.shape
    x, y, z = intrinsics.unbind(-2)
    cameras = et.Cameras(torch.stack([x * width, y * height, z], -2), cam_to_world, (height, width), validate=False)
    scores, _ = et.cost_volume(features, cameras, depths, reduce="sum", padding="zeros")
    return scores / ((views - 1) * channels**0.5)


def make_random_inputs(views: int, channels: int, planes: int, size: tuple[int, int]) -> list[Tensor]:
    """Return random features, intrinsics, poses and depths for two scenes."""
    twists = torch.randn(2, views, 3, 3) * 0.05
    poses = torch.eye(4).repeat(2, views, 1, 1)
    poses[..., :3, :3], poses[..., :3, 3] = torch.matrix_exp(twists - twists.mT), torch.randn(2, views, 3) * 0.15
    intrinsics = torch.tensor([[0.9, 0, 0.5], [0, 0.9, 0.5], [0, 0, 1]]).repeat(2, views, 1, 1)
    depths = 1 / torch.linspace(0.01, 1, planes).repeat(2, views, 1)
    return [torch.randn(2, views, channels, *size), intrinsics, poses, depths]


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    features, *geometry = (tensor.to(device) for tensor in make_random_inputs(2, 64, 32, (32, 32)))
    results = []
    for correlate in (correlate_warped, correlate_fused):
        volume = correlate(features.requires_grad_(), *geometry)
        results.append((volume, *torch.autograd.grad(volume.square().sum(), features)))
    for name, expected, actual in zip(("volume", "gradient"), *results, strict=True):
        print(f"{name} {list(expected.shape)}: relative difference {(actual - expected).norm() / expected.norm():.1e}")


if __name__ == "__main__":
    main()
