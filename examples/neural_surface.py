"""Fit a NeuS-style signed distance field to images of an object, with an eikonal loss, and write its mesh.

python examples/neural_surface.py          a synthetic ellipsoid
python examples/neural_surface.py lego     a NeRF-synthetic scene: an object in [-1.5, 1.5]^3, in RGBA images
"""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from skimage.measure import marching_cubes
from torch import Tensor, nn
from torch.nn.functional import mse_loss, normalize

import evidence_transport as et
from evidence_transport.compat import nerfacc

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SAMPLES_PER_BATCH, LOG2_TABLE_SIZE, STEP_SIZE = (2**18, 19, 0.005) if DEVICE == "cuda" else (2**13, 16, 0.015)
RADIUS, LEVEL_COUNT = 1.5, 10


class SurfaceField(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        levels = et.HashGridLevels(3, LEVEL_COUNT, 12, 1.45, LOG2_TABLE_SIZE)
        self.encoding, self.active_levels = et.nn.HashGridEncoding(levels), LEVEL_COUNT
        self.geometry = et.nn.FusedMLP(self.encoding.out_features + 3, 13, [64], activation="softplus", beta=100)
        self.color = et.nn.FusedMLP(13 + 3 + 3, 3, [64, 64], output_activation="sigmoid")
        self.log_sharpness = nn.Parameter(torch.tensor(3.0))

    def forward(self, points: Tensor) -> tuple[Tensor, Tensor]:
        """Return the signed distances [N], initialized to a sphere, and the features [N,13] at `points` [N,3]."""
        features = self.geometry(torch.cat([self.encoding(points / (2 * RADIUS) + 0.5, self.active_levels), points], 1))
        return points.norm(dim=1) - RADIUS / 2 + 0.2 * features[:, 0], features

    def compute_alphas(self, distances: Tensor, slopes: Tensor | float = 1.0) -> Tensor:
        """Return NeuS's opacity of a step along which the distance decreases by `slopes` per unit length."""
        half_step, sharpness = slopes * STEP_SIZE / 2, self.log_sharpness.exp()
        before, after = (torch.sigmoid((distances + offset) * sharpness) for offset in (half_step, -half_step))
        return (before - after) / (before + 1e-5)


def render_rays(field: SurfaceField, estimator: nerfacc.OccGridEstimator, rays: Tensor) -> tuple[Tensor, Tensor]:
    """Return the colour over white and the opacity [N,4] of `rays` [N,6+], and the distance gradients [samples,3]."""
    origins, directions, is_training = rays[:, :3], rays[:, 3:6], estimator.training
    indices, starts, ends = estimator.sampling(origins, directions, render_step_size=STEP_SIZE, stratified=is_training)
    points = (origins[indices] + directions[indices] * (starts + ends)[:, None] / 2).requires_grad_()
    with torch.enable_grad():
        distances, features = field(points)
        (gradients,) = torch.autograd.grad(distances.sum(), points, create_graph=is_training)
    normals = normalize(gradients, dim=1)
    alphas = field.compute_alphas(distances, (-normals * directions[indices]).sum(1).relu())
    colors = field.color(torch.cat([features, normals, directions[indices]], 1))
    weights, _ = nerfacc.render_weight_from_alpha(alphas, ray_indices=indices, n_rays=len(rays))
    color, opacity = (nerfacc.accumulate_along_rays(weights, values, indices, len(rays)) for values in (colors, None))
    return torch.cat([color + 1 - opacity, opacity], 1), gradients


def load_rays(path: Path | None, split: str) -> Tensor:
    """Return [views,pixels,10]: each ray's origin, direction, colour over white, and opacity."""
    if path is not None:
        capture = et.load_capture(path / f"transforms_{split}.json")
        if capture.alphas is None:
            raise ValueError(f"the images in {path} must have a transparent background")
        parts = *capture.cameras.rays(), capture.images.movedim(2, -1), capture.alphas[..., None]
        return torch.cat(parts, -1)[0].flatten(1, 2).float().to(DEVICE)
    origins = 4 * normalize(torch.randn(20 if split == "train" else 1, 1024, 3), dim=-1)
    directions, radii = normalize(0.6 * torch.randn_like(origins) - origins, dim=-1), torch.tensor([1.0, 0.7, 0.4])
    axes = normalize(directions / radii, dim=-1)  # in the coordinates in which the ellipsoid is the unit sphere
    closest = origins / radii - axes * (origins / radii * axes).sum(-1, keepdim=True)
    margin = 1 - closest.square().sum(-1, keepdim=True)
    colors = torch.where(margin > 0, 0.5 + 0.4 * (closest - axes * margin.sqrt()), 1)
    return torch.cat([origins, directions, colors, margin > 0], -1).to(DEVICE)


@torch.no_grad()
def write_mesh(field: SurfaceField, mesh_path: Path, resolution: int) -> None:
    """Write the zero level set as a Wavefront OBJ file."""
    axis = torch.linspace(-RADIUS, RADIUS, resolution, device=DEVICE)
    volume = torch.stack([field(torch.cartesian_prod(x[None], axis, axis))[0].view(resolution, -1) for x in axis])
    vertices, faces, _, _ = marching_cubes(volume.cpu().numpy(), 0, spacing=[2 * RADIUS / (resolution - 1)] * 3)
    with mesh_path.open("w") as file:
        np.savetxt(file, vertices - RADIUS, "v %.5f %.5f %.5f")
        np.savetxt(file, faces + 1, "f %d %d %d")


def main(
    mesh_path: Path,
    steps: int = 1000,
    path: Path | None = None,
    cpu_seconds: float | None = None,
    resolution: int = 192,
) -> list[float]:
    """Train for `steps` steps, or for `cpu_seconds` of process time if that is given. Return each step's loss."""
    torch.manual_seed(0)
    train_rays, test_views = load_rays(path, "train").flatten(0, 1), load_rays(path, "test")
    field = SurfaceField().to(DEVICE)
    estimator = nerfacc.OccGridEstimator([-RADIUS] * 3 + [RADIUS] * 3, resolution=64).to(DEVICE)
    optimizer = torch.optim.Adam(field.parameters(), betas=(0.9, 0.99), eps=1e-15, fused=True)

    losses, ray_count, progress, start_time = [], 256, 0.0, time.process_time()
    while progress < 1:
        field.active_levels = int(4 + 2 * LEVEL_COUNT * progress)  # coarse to fine
        estimator.update_every_n_steps(  # a shell around the surface, dilated by half a cell
            len(losses), lambda x: field.compute_alphas((field(x)[0].abs() - RADIUS / 64).relu()), 1e-3, 0.5, 16
        )
        rays = train_rays[torch.randint(len(train_rays), (ray_count,), device=DEVICE)]
        pixels, gradients = render_rays(field, estimator, rays)
        eikonal_loss = (gradients.norm(dim=1) - 1).square().sum() / max(len(gradients), 1)
        loss = mse_loss(pixels, rays[:, 6:]) + 0.01 * eikonal_loss
        optimizer.param_groups[0]["lr"] = 1e-2 * 0.05 ** (progress**2)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        ray_count = min(ray_count * SAMPLES_PER_BATCH // max(len(gradients), 1) + 1, SAMPLES_PER_BATCH // 8)
        elapsed_time = time.process_time() - start_time
        progress = len(losses) / steps if cpu_seconds is None else elapsed_time / cpu_seconds

    estimator.eval()
    with torch.no_grad():
        images = [torch.cat([render_rays(field, estimator, rays)[0] for rays in v.split(1024)]) for v in test_views]
    psnr = -10 * (torch.stack(images) - test_views[..., 6:])[..., :3].square().mean((1, 2)).log10().mean()
    print(f"{psnr:.2f} dB on {len(images)} test views, after {len(losses)} steps in {elapsed_time:.0f} CPU seconds")
    write_mesh(field, mesh_path, resolution)
    print(f"eikonal loss {eikonal_loss.item():.4f}; wrote {mesh_path}")
    return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", nargs="?", type=Path)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--cpu-seconds", type=float, help="train for this much process time, instead of --steps")
    parser.add_argument("--mesh-path", type=Path, default=Path("surface.obj"))
    parser.add_argument("--resolution", type=int, default=192, help="the resolution of the marching cubes grid")
    main(**vars(parser.parse_args()))
