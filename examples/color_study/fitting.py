"""Fit Gaussians under one appearance model, with densification by cloning and splitting."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

import evidence_transport as et
from evidence_transport import color

from . import rasteriser, scene

LEARNING_RATES = {"means": 6e-3, "log_scales": 1e-2, "log_densities": 5e-2}
NETWORK_LEARNING_RATE = 3e-3
FINAL_LEARNING_RATE_FACTOR = 0.1  # multiplies each learning rate at the last step
DENSIFY_AT = (0.3, 0.55)  # fractions of the step count
DENSIFY_FRACTION = 0.1  # the fraction of the Gaussians that is cloned or split
CODE_PERTURBATION = 0.01  # the perturbation that separates the codes of two children


class ModelConfig(NamedTuple):
    model: color.AppearanceModel
    code_learning_rate: float
    blend_first: bool = False


class RenderedImage(NamedTuple):
    rgb: Tensor
    depth: Tensor
    opacity: Tensor
    parts: color.AlbedoShading | None


def render_gaussians(
    config: ModelConfig,
    gaussians: Mapping[str, Tensor],
    cameras: et.Cameras,
    coverage: rasteriser.Coverage | None = None,
) -> RenderedImage:
    """Render `gaussians` to images [V,h,w,...], or to [V,P,...] at the pixels of `coverage` if it is given."""
    model, codes, projected = config.model, gaussians["codes"], rasteriser.project_gaussians(gaussians, cameras)
    shape = cameras.image_size if coverage is None else (-1,)
    coverage = coverage or rasteriser.compute_coverage(projected, cameras.image_size)
    if config.blend_first:
        values = codes.expand(cameras.views, -1, -1)
    else:
        directions = color.view_directions(gaussians["means"], cameras.centers[0, :, None])
        if isinstance(model, color.AlbedoShadingDecoder):
            parts = model.parts(codes, directions)
            values = torch.cat([parts.color, *parts], -1)
        else:
            values = model(codes, directions)
    values, opacity, depth = rasteriser.blend_gaussians(projected, values, coverage)
    if config.blend_first:
        u, v = coverage.pixels.long().unbind(-1)
        rays = cameras.rays()[1][0, torch.arange(cameras.views)[:, None], v, u]
        values = color.decode_blended(model, values, opacity, rays)
    rgb, *components = values.unflatten(1, shape).split(3, -1)
    parts = color.AlbedoShading(*components) if components else None
    return RenderedImage(rgb, depth.unflatten(1, shape), opacity.unflatten(1, shape), parts)


class GaussianTrainer:
    """The Gaussians, appearance model and optimizer of one fit to `views`."""

    def __init__(self, config: ModelConfig, views: scene.Views, initial_gaussians: Mapping[str, Tensor]) -> None:
        self.config, self.views = config, views
        self.labels, self.label_quality = scene.make_pseudo_labels(views)
        codes = config.model.initial_codes(
            *views.sample_colors(initial_gaussians["means"], tolerance=2 * scene.DEPTH_DISTORTION)
        )
        self.gaussians = nn.ParameterDict(
            {name: value.clone() for name, value in {**initial_gaussians, "codes": codes}.items()}
        )
        learning_rates = LEARNING_RATES | {"codes": config.code_learning_rate}
        groups = [
            {"params": [self.gaussians[name]], "lr": learning_rate} for name, learning_rate in learning_rates.items()
        ]
        self.optimizer = torch.optim.Adam(
            [*groups, {"params": config.model.parameters()}], NETWORK_LEARNING_RATE, eps=1e-15
        )
        self.color_jumps: list[Tensor] = []

    def compute_view_directions(self) -> Tensor:
        return color.view_directions(self.gaussians["means"], self.views.cameras.centers[0, :, None], detach=True)

    def compute_loss(self, view: int = 0) -> Tensor:
        image = render_gaussians(self.config, self.gaussians, self.views.cameras[:, view])
        target = self.views.rgb[view, None]
        if image.parts is None:
            return (image.rgb - target).square().mean()
        labels = self.labels[view, None], self.label_quality[view, None]
        return color.albedo_shading_loss(image.rgb, target, image.parts, *labels, smooth_axes=(1, 2)).total

    def train(self, steps: int) -> None:
        model = self.config.model
        scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, FINAL_LEARNING_RATE_FACTOR ** (1 / steps))
        for step in range(steps):
            if isinstance(model, color.HarmonicDecoder):
                model.active_degree = color.scheduled_degree(step, model.degree, interval=max(steps // 10, 1))
            self.optimizer.zero_grad()
            self.compute_loss(step % self.views.cameras.views).backward()
            self.optimizer.step()
            scheduler.step()
            if step in [int(fraction * steps) for fraction in DENSIFY_AT]:
                self.densify()

    @torch.no_grad()
    def densify(self) -> None:
        """Select the Gaussians with the largest position gradients; clone the smaller half and split the larger."""
        gaussians, model = self.gaussians, self.config.model
        squared_gradient = self.optimizer.state[gaussians["means"]]["exp_avg_sq"].sum(-1)
        selected = squared_gradient > squared_gradient.quantile(1 - DENSIFY_FRACTION)
        is_large = selected & (gaussians["log_scales"] > gaussians["log_scales"][selected].median())

        previous_codes, directions = gaussians["codes"], self.compute_view_directions()
        perturbations = {"codes": model.perturbation(previous_codes[selected & ~is_large], CODE_PERTURBATION)}
        lineage = color.clone(gaussians, self.optimizer, selected & ~is_large, spread=perturbations)
        self.color_jumps.append(
            color.color_jump(model, previous_codes, gaussians["codes"], lineage, directions).flatten()
        )

        is_large = is_large[lineage.source]
        previous_codes = gaussians["codes"]
        directions = self.compute_view_directions()
        scales = gaussians["log_scales"][is_large, None].exp()
        perturbations = {
            "codes": model.perturbation(previous_codes[is_large], CODE_PERTURBATION),
            "means": scales / 2 * torch.randn(len(scales), 3),
        }
        lineage = color.split(
            gaussians, self.optimizer, is_large, shift={"log_scales": -math.log(1.4)}, spread=perturbations
        )
        self.color_jumps.append(
            color.color_jump(model, previous_codes, gaussians["codes"], lineage, directions).flatten()
        )
