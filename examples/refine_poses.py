"""Recover perturbed camera poses by gradient descent on the photometric error in a known scene."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate, mse_loss

import evidence_transport as et
from evidence_transport.data import procedural_room


def exponentiate_twists(twists: Tensor) -> Tensor:
    """Return the rigid transforms [...,4,4] of `twists` [...,6]: a rotation vector, then a linear velocity."""
    a, b, c, x, y, z = twists.unbind(-1)
    zero = torch.zeros_like(a)
    generators = torch.stack([zero, -c, b, x, c, zero, -a, y, -b, a, zero, z, zero, zero, zero, zero], -1)
    return torch.linalg.matrix_exp(generators.unflatten(-1, (4, 4)))


def main(steps: int = 150) -> list[float]:
    """Optimize for `steps` steps, and return each step's maximum absolute error in the pose matrices."""
    torch.manual_seed(0)
    cameras = procedural_room(views=2, size=(24, 32)).cameras
    grid = et.Grid([[[-4, -3, 1], [4, 3, 7]]], (24, 24, 24))
    smooth_noise = interpolate(torch.randn(1, 4, 7, 7, 7), grid.shape, mode="trilinear")
    state = et.SceneState(grid, 6 * smooth_noise[:, :1] - 3, (2 * smooth_noise[:, 1:]).sigmoid())
    target_images = et.render(state, cameras, samples=32, outputs=["rgb"]).rgb

    perturbed = cameras.cam_to_world @ exponentiate_twists(torch.randn(1, 2, 6) * torch.tensor([0.03] * 3 + [0.1] * 3))
    twists = torch.zeros(1, 2, 6, requires_grad=True)
    optimizer, errors = torch.optim.Adam([twists], lr=0.02, betas=(0.8, 0.9)), []
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        poses = perturbed @ exponentiate_twists(twists)
        estimated_cameras = et.Cameras(cameras.intrinsics, poses, cameras.image_size)
        optimizer.zero_grad()
        mse_loss(et.render(state, estimated_cameras, samples=32, outputs=["rgb"]).rgb, target_images).backward()
        optimizer.step()
        scheduler.step()
        errors.append((poses.detach() - cameras.cam_to_world).abs().max().item())
    return errors


if __name__ == "__main__":
    errors = main()
    print(f"maximum pose error {errors[0]:.4f} -> {errors[-1]:.4f}")
