"""Train a DVGO-like field: a density grid, a feature grid, and a small network that decodes features to colour."""

import torch
from torch.nn.functional import max_pool3d, mse_loss, normalize

import evidence_transport as et
from evidence_transport import color
from evidence_transport.data import procedural_room

RAYS_PER_BATCH = 1024


def main(steps: int = 400) -> list[float]:
    """Train for `steps` steps, and return each step's loss."""
    torch.manual_seed(0)
    room = procedural_room(views=8, size=(24, 32))
    origins, directions = (part.reshape(-1, 3) for part in room.cameras.rays())
    target_colors = room.images.movedim(2, -1).reshape(-1, 3)

    grid, decoder = et.Grid([[[-4, -3, 0], [4, 3, 8]]], (32, 24, 32)), color.ColorDecoder(features=9)
    logits = torch.full((1, 1, *grid.shape), -2.0, requires_grad=True)
    codes = torch.zeros(1, decoder.code_size, *grid.shape).to(memory_format=torch.channels_last_3d).requires_grad_()
    state, occupancy = et.SceneState(grid, logits, codes), None
    optimizer = torch.optim.Adam([{"params": [logits, codes]}, {"params": decoder.parameters(), "lr": 3e-3}], lr=0.2)

    losses = []
    for step in range(steps):
        if step % 20 == 19:  # update the occupancy grid, to skip empty cells
            occupancy = max_pool3d(logits.detach(), 3, stride=1, padding=1) > -4
        ray_indices = torch.randint(len(target_colors), (RAYS_PER_BATCH,))
        rendering = et.render_rays(
            state,
            origins[ray_indices],
            directions[ray_indices],
            step=0.2,
            near=0.3,
            jitter=torch.rand(RAYS_PER_BATCH),
            occupancy=occupancy,
            min_weight=1e-4,
            outputs=["rgb", "visibility", "distortion"],
        )
        predicted_colors = color.decode_blended(
            decoder, rendering.rgb, rendering.visibility, normalize(directions[ray_indices], dim=-1)
        )
        loss = mse_loss(predicted_colors, target_colors[ray_indices])
        optimizer.zero_grad()
        (loss + 1e-3 * rendering.distortion.mean()).backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    losses = main()
    print(f"mean squared error {losses[0]:.4f} -> {losses[-1]:.4f}")
