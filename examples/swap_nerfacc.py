"""Train a voxel radiance field with an occupancy grid. With `import nerfacc`, the same file runs on nerfacc itself.

python examples/swap_nerfacc.py            the procedural room
python examples/swap_nerfacc.py DIRECTORY  a NeRF-synthetic scene, such as lego
"""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample, mse_loss, softplus

import evidence_transport as et
from evidence_transport.compat import nerfacc  # was: import nerfacc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLES_PER_BATCH = 2**16  # the ray count adapts to this target


class RadianceField(nn.Module):
    """A dense voxel grid of densities and colours within `bounds`."""

    def __init__(self, bounds: list[float], resolution: int) -> None:
        super().__init__()
        self.bounds = torch.tensor(bounds, device=DEVICE)
        self.step = (bounds[3] - bounds[0]) / resolution
        self.voxels = nn.Parameter(torch.zeros(1, 4, resolution, resolution, resolution, device=DEVICE))

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        position = 2 * (points - self.bounds[:3]) / (self.bounds[3:] - self.bounds[:3]) - 1
        raw = grid_sample(self.voxels, position[None, None, None], align_corners=False).view(4, -1)
        return raw[:3].T.sigmoid(), softplus(3 * raw[3] - 6) / self.step


def render_rays(
    field: RadianceField, estimator: nerfacc.OccGridEstimator, origins: Tensor, directions: Tensor
) -> tuple[Tensor, int]:
    """Return the rays' colours over a white background, and the number of samples."""

    def rgb_sigma_fn(t_starts: Tensor, t_ends: Tensor, ray_indices: Tensor) -> tuple[Tensor, Tensor]:
        return field(origins[ray_indices] + directions[ray_indices] * (t_starts + t_ends)[:, None] / 2)

    ray_indices, t_starts, t_ends = estimator.sampling(
        origins,
        directions,
        sigma_fn=lambda *samples: rgb_sigma_fn(*samples)[1],
        near_plane=0.5,
        render_step_size=field.step,
        stratified=estimator.training,
    )
    white = torch.ones(3, device=DEVICE)
    colors = nerfacc.rendering(t_starts, t_ends, ray_indices, len(origins), rgb_sigma_fn, render_bkgd=white)[0]
    return colors, len(t_starts)


def flatten_capture(capture: et.Capture) -> list[Tensor]:
    """Return the ray origins, ray directions and colours of `capture`, each [views,pixels,3]."""
    return [part[0].flatten(1, 2).to(DEVICE) for part in (*capture.cameras.rays(), capture.images.movedim(2, -1))]


def load_scene(directory: Path | None) -> tuple[et.Capture, et.Capture, RadianceField]:
    """Return the training views, the test views, and an untrained field that bounds the scene."""
    if directory is None:
        room = et.data.procedural_room(views=12, size=(48, 64))
        return room.select(range(2, 12)), room.select([0, 1]), RadianceField([-4, -3, 0, 4, 3, 8], resolution=32)
    train, test = (et.load_capture(directory / f"transforms_{split}.json") for split in ("train", "test"))
    return train, test, RadianceField([-1.5] * 3 + [1.5] * 3, resolution=96)


def main(steps: int = 600, directory: Path | None = None) -> list[float]:
    """Train for `steps` steps, print the test PSNR, and return each step's loss."""
    torch.manual_seed(0)
    train, test, field = load_scene(directory)
    origins, directions, colors = (part.flatten(0, 1) for part in flatten_capture(train))
    estimator = nerfacc.OccGridEstimator(field.bounds, resolution=field.voxels.shape[-1] // 2).to(DEVICE)
    optimizer = torch.optim.Adam(field.parameters(), lr=0.2, eps=1e-12, fused=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.2 ** (1 / steps))

    losses, ray_count, start_time = [], 512, time.perf_counter()
    for step in range(steps):
        estimator.update_every_n_steps(step, lambda points: field(points)[1] * field.step, occ_thre=2e-3, ema_decay=0.8)
        ray_indices = torch.randint(len(colors), (ray_count,), device=DEVICE)
        predicted_colors, sample_count = render_rays(field, estimator, origins[ray_indices], directions[ray_indices])
        loss = mse_loss(predicted_colors, colors[ray_indices])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        ray_count = min(ray_count * SAMPLES_PER_BATCH // max(sample_count, 1), 8192)
    seconds = time.perf_counter() - start_time

    estimator.eval()
    with torch.no_grad():
        errors = [
            mse_loss(render_rays(field, estimator, *rays)[0], target)
            for *rays, target in zip(*flatten_capture(test), strict=True)
        ]
    psnr = -10 * torch.stack(errors).log10().mean()
    print(f"{psnr:.2f} dB on {len(test)} test views, after {steps} steps in {seconds:.0f} s")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=600)
    main(**vars(parser.parse_args()))
