"""Evidence transport with a learned descriptor, trained to concentrate the support on the ground-truth surfaces."""

import torch
from torch import Tensor, nn

import evidence_transport as et
from evidence_transport.data import procedural_room


def compute_support(features: Tensor, cameras: et.Cameras, grid: et.Grid) -> Tensor:
    """Return the support [1,1,D,H,W] for one scene's `features` [1,V,C,h,w], differentiably."""
    points = et.profile_points(cameras, grid).flatten(2, 4)  # [1,V,N,K,3]
    reference_features, reference_visible = et.sample_views(features, cameras, grid.centers().flatten(1, 3))
    source_features, source_visible = et.sample_views(features, cameras, grid.to_world(points).flatten(1, 3))
    source_mask = (
        source_visible.unflatten(2, points.shape[1:4]) & ~torch.eye(cameras.views, dtype=torch.bool)[..., None, None]
    )
    pair_scores = torch.einsum(
        "binc,bjinkc->bjink", reference_features, source_features.unflatten(2, points.shape[1:4])
    )
    valid = reference_visible[..., None] & (source_mask.sum(1) >= 2) & grid.contains(grid.to_world(points))
    mass = et.localization_mass(
        (pair_scores * source_mask).sum(1) / source_mask.sum(1).clamp(min=1), valid, temperature=0.2
    )
    values = torch.stack([torch.ones_like(mass), mass], -1).flatten(1, 3)
    sums = et.splat(points.flatten(1, 3), values, grid, valid=valid.flatten(1), coordinates="grid")
    return sums[:, 1:] / sums[:, :1].clamp(min=1e-3)


def main(steps: int = 100) -> list[float]:
    """Train for `steps` steps, and return each step's loss."""
    torch.manual_seed(0)
    room = procedural_room(views=4, size=(48, 64))
    cameras = room.cameras
    grid = et.Grid([[[-3, -2, 1], [3, 2, 7]]], (12, 8, 12))
    origins, directions = cameras.rays()
    surface_points = (origins + directions * room.depth.movedim(2, -1)).flatten(1, 3)
    occupied = et.splat(surface_points, torch.ones_like(surface_points[..., :1]), grid) > 2

    encoder = nn.Sequential(nn.Conv2d(3, 16, 5, padding=2), nn.ReLU(), nn.Conv2d(16, 8, 5, padding=2))
    optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)
    losses = []
    for _ in range(steps):
        support = compute_support(nn.functional.normalize(encoder(room.images[0] - 0.5), dim=1)[None], cameras, grid)
        loss = 1 - support[occupied].sum() / support.sum()  # the fraction of the support that is off the surfaces
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    losses = main()
    print(f"fraction of the support off the surfaces {losses[0]:.2f} -> {losses[-1]:.2f}")
