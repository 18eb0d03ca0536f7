"""Train Instant-NGP on a capture: a hash grid, two small networks, and an occupancy grid that skips empty space.

python examples/instant_ngp.py                                  the procedural room
python examples/instant_ngp.py lego                             a NeRF-synthetic scene
python examples/instant_ngp.py CAPTURE --bounds X0 Y0 Z0 X1 Y1 Z1   any other capture; every 8th view is held out
"""

import argparse
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss

import evidence_transport as et
from evidence_transport.compat import nerfacc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLES_PER_BATCH, LOG2_TABLE_SIZE, STEPS_PER_DIAGONAL = (2**18, 19, 1024) if DEVICE == "cuda" else (2**14, 16, 300)
ROOM_BOUNDS, SYNTHETIC_BOUNDS = [-4.0, -3.0, 0.0, 4.0, 3.0, 8.0], [-1.5] * 3 + [1.5] * 3


class RadianceField(nn.Module):
    def __init__(self, bounds: list[float]) -> None:
        super().__init__()
        self.bounds = torch.tensor(bounds, device=DEVICE).view(2, 3)
        self.step_size = torch.dist(*self.bounds).item() / STEPS_PER_DIAGONAL
        finest_resolution = 2 * STEPS_PER_DIAGONAL
        levels = et.HashGridLevels(3, 16, 16, (finest_resolution / 16) ** (1 / 15), LOG2_TABLE_SIZE)
        self.encoding = et.nn.HashGridEncoding(levels)
        self.density_network = et.nn.FusedMLP(self.encoding.out_features, 16, [64])
        self.color_network = et.nn.FusedMLP(16 + 3, 3, [64, 64], output_activation="sigmoid")

    @torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")
    def forward(self, points: Tensor, directions: Tensor | None = None) -> tuple[Tensor | None, Tensor]:
        """Return the colours [N,3], or None without `directions`, and the densities [N] at `points` [N,3]."""
        low, high = self.bounds
        features = self.density_network(self.encoding((points - low) / (high - low)))
        densities = (features[:, 0].float() - 6).clamp(max=8).exp() / self.step_size
        if directions is None:
            return None, densities
        return self.color_network(torch.cat([features, directions], -1)).float(), densities


def render_rays(field: RadianceField, estimator: nerfacc.OccGridEstimator, rays: Tensor) -> tuple[Tensor, int]:
    """Return the colours of `rays` [N,6+] over white, and the number of samples."""

    def query_field(starts: Tensor, ends: Tensor, ray_indices: Tensor, with_color: bool = True) -> tuple:
        origins, directions = rays[ray_indices, :6].split(3, -1)
        return field(origins + directions * (starts + ends)[:, None] / 2, directions if with_color else None)

    ray_indices, starts, ends = estimator.sampling(
        rays[:, :3],
        rays[:, 3:6],
        sigma_fn=lambda *samples: query_field(*samples, with_color=False)[1],
        near_plane=10 * field.step_size,
        render_step_size=field.step_size,
        stratified=estimator.training,
    )
    white = torch.ones(3, device=DEVICE)
    return nerfacc.rendering(starts, ends, ray_indices, len(rays), query_field, render_bkgd=white)[0], len(starts)


def load_rays(path: Path | None) -> list[list[Tensor]]:
    """Return the training and the test views, each as [pixels,9]: origin, direction and colour."""
    if path is not None and (path / "transforms_test.json").exists():
        captures = [et.load_capture(path / f"transforms_{split}.json") for split in ("train", "test")]
    else:
        capture = et.data.procedural_room(views=12, size=(24, 32)) if path is None else et.load_capture(path)
        captures = [capture.select([i for i in range(len(capture)) if (i % 8 == 4) == test]) for test in (False, True)]
    splits = []
    for capture in captures:
        views = torch.cat([*capture.cameras.rays(), capture.images.movedim(2, -1)], -1)[0].float()
        masks = torch.ones_like(views[..., 0]).bool() if capture.counted is None else capture.counted[0]
        splits.append([view[mask].to(DEVICE) for view, mask in zip(views, masks, strict=True)])
    return splits


def main(
    steps: int = 2000, path: Path | None = None, bounds: list[float] | None = None, cpu_seconds: float | None = None
) -> list[float]:
    """Train for `steps` steps, or for `cpu_seconds` of process time if that is given. Return each step's loss."""
    torch.manual_seed(0)
    train_views, test_views = load_rays(path)
    train_rays = torch.cat(train_views)
    field = RadianceField(bounds or (ROOM_BOUNDS if path is None else SYNTHETIC_BOUNDS)).to(DEVICE)
    estimator = nerfacc.OccGridEstimator(field.bounds.flatten(), 128 if DEVICE == "cuda" else 64).to(DEVICE)
    optimizer = torch.optim.Adam(field.parameters(), betas=(0.9, 0.99), eps=1e-15, fused=True)

    losses, ray_count, progress, start_time = [], 256, 0.0, time.process_time()
    while progress < 1:
        estimator.update_every_n_steps(
            len(losses), lambda points: field(points)[1] * field.step_size, 0.01, ema_decay=0.8, warmup_steps=64
        )
        rays = train_rays[torch.randint(len(train_rays), (ray_count,), device=DEVICE)]
        colors, sample_count = render_rays(field, estimator, rays)
        loss = mse_loss(colors, rays[:, 6:])
        optimizer.param_groups[0]["lr"] = 1e-2 * 0.05 ** (progress**2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        ray_count = min(ray_count * SAMPLES_PER_BATCH // max(sample_count, 1) + 1, SAMPLES_PER_BATCH // 8)
        elapsed_time = time.process_time() - start_time
        progress = len(losses) / steps if cpu_seconds is None else elapsed_time / cpu_seconds

    estimator.eval()
    with torch.no_grad():
        images = [torch.cat([render_rays(field, estimator, rays)[0] for rays in v.split(2048)]) for v in test_views]
    errors = torch.stack([mse_loss(image, view[:, 6:]) for image, view in zip(images, test_views, strict=True)])
    psnr = -10 * errors.log10().mean()
    print(f"{psnr:.2f} dB on {len(errors)} test views, after {len(losses)} steps in {elapsed_time:.0f} CPU seconds")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--cpu-seconds", type=float, help="train for this much process time, instead of --steps")
    parser.add_argument("--bounds", type=float, nargs=6, help="the scene's bounding box; the default is -1.5 to 1.5")
    main(**vars(parser.parse_args()))
