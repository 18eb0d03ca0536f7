"""Splat point features into a volume, and learn both the features and the points' positions through it."""

import torch

import evidence_transport as et


def main(steps: int = 200) -> list[float]:
    """Train for `steps` steps, and return each step's loss."""
    torch.manual_seed(0)
    grid = et.Grid([[[-1, -1, -1], [1, 1, 1]]], (12, 12, 12))
    centers = grid.centers().movedim(-1, 1)
    target = centers * torch.exp(-(((centers.norm(dim=1, keepdim=True) - 0.6) / 0.15) ** 2))  # a spherical shell

    points = (1.8 * torch.rand(1, 1000, 3) - 0.9).requires_grad_()
    features = torch.zeros(1, 1000, 3, requires_grad=True)
    optimizer = torch.optim.Adam([{"params": [points], "lr": 5e-3}, {"params": [features], "lr": 3e-2}])
    losses = []
    for _ in range(steps):
        loss = (et.splat(points, features, grid) - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    losses = main()
    print(f"squared error {losses[0]:.5f} -> {losses[-1]:.5f}")
