"""Fit a voxel grid to the images and depth maps of the procedural room."""

import torch

import evidence_transport as et
from evidence_transport.data import procedural_room


def main(steps: int = 200) -> list[float]:
    """Train for `steps` steps, and return each step's loss."""
    room = procedural_room(views=4, size=(24, 32))
    cameras = room.cameras
    grid = et.Grid([[[-4, -3, 0], [4, 3, 8]]], (24, 18, 24))
    logits = torch.full((1, 1, *grid.shape), -2.0, requires_grad=True)
    colors = torch.zeros(1, 3, *grid.shape, requires_grad=True)
    optimizer = torch.optim.Adam([logits, colors], 0.2)
    losses = []
    for _ in range(steps):
        state = et.SceneState(grid, logits, colors.sigmoid())
        rendering = et.render(state, cameras, samples=32, outputs=["rgb", "depth"])
        loss = (rendering.rgb - room.images).abs().mean() + 0.1 * (rendering.depth - room.depth).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    losses = main()
    print(f"loss {losses[0]:.4f} -> {losses[-1]:.4f}")
