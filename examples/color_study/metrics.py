"""Image, depth and information metrics of a fitted model."""

import statistics
from typing import NamedTuple

import torch
from torch import Tensor

from evidence_transport import color

from . import rasteriser
from .fitting import GaussianTrainer, RenderedImage, render_gaussians
from .scene import Views

PATCH_COUNT, PATCH_GAUSSIANS, PATCH_PIXELS = 6, 4, 49


class EvaluationResult(NamedTuple):
    assessment: color.Assessment
    details: dict[str, float]
    image: RenderedImage  # the rendering of the novel views


def compute_covisibility_mask(training: Views, novel: Views) -> Tensor:
    """Return the mask [V,h,w] of novel pixels whose surface point is visible in at least two training views."""
    return (training.sample_colors(novel.compute_surface_points().flatten(0, 2))[1].sum(0) >= 2).view(novel.depth.shape)


def compute_depth_error(image: RenderedImage, target: Views, mask: Tensor) -> float:
    """Return the mean absolute relative depth error within `mask`, in percent."""
    return 100 * (image.depth / target.depth - 1)[mask].abs().mean().item()


@torch.no_grad()
def evaluate_model(trainer: GaussianTrainer, novel: Views, mask: Tensor) -> EvaluationResult:
    """Evaluate `trainer` on its training views and on the pixels of `novel` within `mask`."""
    training_image, novel_image = (
        render_gaussians(trainer.config, trainer.gaussians, views.cameras) for views in (trainer.views, novel)
    )
    assessment = color.assess(
        trainer.config.model,
        trainer.gaussians["codes"],
        trainer.compute_view_directions(),
        training=(training_image.rgb, trainer.views.rgb),
        novel=(novel_image.rgb, novel.rgb),
        depth=(novel_image.depth, novel.depth),
        loss=trainer.compute_loss,
        mask=mask,
    )
    details = {
        "novel PSNR, ball": -10 * (novel_image.rgb - novel.rgb)[mask & novel.glossy].square().mean().log10().item(),
        "depth error, ball, %": compute_depth_error(novel_image, novel, mask & novel.glossy),
        "depth error, matte, %": compute_depth_error(novel_image, novel, mask & ~novel.glossy),
        "information left, %": 100 * compute_information_fraction(trainer),
        "colour jump, of 255": 255 * torch.cat(trainer.color_jumps).mean().item(),
    }
    return EvaluationResult(assessment, details, novel_image)


def compute_information_fraction(trainer: GaussianTrainer) -> float:
    """Return the mean information fraction over `PATCH_COUNT` patches on the ball, chosen with a fixed seed."""
    cameras, ball_points = trainer.views.cameras, trainer.views.compute_surface_points()[0][trainer.views.glossy[0]]
    centers = ball_points[torch.randperm(len(ball_points), generator=torch.Generator().manual_seed(0))[:PATCH_COUNT]]
    coverage = rasteriser.compute_coverage(rasteriser.project_gaussians(trainer.gaussians, cameras), cameras.image_size)
    return statistics.mean(compute_patch_information_fraction(trainer, coverage, center) for center in centers)


def compute_patch_information_fraction(
    trainer: GaussianTrainer, full_coverage: rasteriser.Coverage, center: Tensor
) -> float:
    """Return the fraction of position information that the Gaussians nearest `center` retain with free codes."""
    cameras, (pixels, index, valid) = trainer.views.cameras, full_coverage
    pixel_distances = (pixels - cameras.project(center[None]).pixels[0, :, None]).norm(dim=-1)
    nearest_pixels = torch.arange(cameras.views)[:, None], pixel_distances.topk(PATCH_PIXELS, largest=False).indices
    gaussian_indices, index = index[nearest_pixels].unique(return_inverse=True)
    coverage = rasteriser.Coverage(pixels[nearest_pixels], index, valid[nearest_pixels])
    patch = {name: tensor.detach()[gaussian_indices] for name, tensor in trainer.gaussians.items()}
    free_indices = (patch["means"] - center).norm(dim=-1).topk(PATCH_GAUSSIANS, largest=False).indices

    def compute_residual(means: Tensor, codes: Tensor) -> Tensor:  # the constant target is omitted
        updated = {
            "means": patch["means"].index_put((free_indices,), means),
            "codes": patch["codes"].index_put((free_indices,), codes),
        }
        return render_gaussians(trainer.config, patch | updated, cameras, coverage).rgb

    return color.residual_information(
        compute_residual, patch["means"][free_indices], patch["codes"][free_indices]
    ).share.item()
