"""Images as a dataset of rays, the maps that a state renders for them, and per-view gains."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, normalize

from ..chunking import get_chunk_length
from ..geometry import Cameras
from ..geometry.projection import generate_pixel_rays, make_unprojection_matrix
from ..geometry.sizing import fit_pixel_budget
from ..ops.backend import uses_native_kernels
from ..ops.packed_marching import SAMPLES_PER_RAY, PackedMarcher
from ..precision import normalize_intensities
from ..reference.harmonics import evaluate_sh_basis
from ..scene import SceneState, render, render_rays
from ..scene.rendering import MIN_WEIGHT, OPACITY_THRESHOLD, make_voxel_field
from ..sweep.cameras import CameraRig, normalize_cameras
from ..sweep.matching import SATURATION_THRESHOLD, downsample_images, solve_log_gains
from .borders import classify_flat_region, compute_alphas, find_content_mask

# The ray dataset. Pixel indices are row-major over (view, row, column).


VALIDATION_BLOCK_SIZE = 4  # pixels along the side of a block that is held out as a whole
FEW_VIEWS_THRESHOLD, MIN_HULL_VIEWS = 8, 16
VALIDATION_PERIOD = 61  # one block in this many is held out
MAX_VALIDATION_RAYS = 2**16


class RayBatch(NamedTuple):
    """A batch of N rays. Each field except `view` is [N,C]."""

    origins: Tensor  # relative to `RayDataset.origin`
    directions: Tensor  # unit length
    color: Tensor  # divided by the view's gain
    alpha: Tensor  # 1 if the dataset has no alphas
    usable: Tensor  # bool
    is_validation: Tensor  # bool
    view: Tensor  # [N]
    position: Tensor  # row and column, as fractions of the image's height and width
    background: Tensor | None  # the colour behind the box, if the dataset has one for each pixel


class RayDataset:
    """The rays of one scene's `images` [V,3,h,w], which are not copied. Positions are relative to `origin`, for FP32.

    If `alphas` is None, a detected border is added to `masks`, and a detected backdrop sets `alphas` and `backdrop`.
    """

    def __init__(
        self,
        images: Tensor,
        cameras: Cameras,
        masks: Tensor | None,
        alphas: Tensor | None,
        origin: Tensor,
        backend: str = "auto",
    ) -> None:
        self.images, self.masks, self.alphas, self.origin = images, masks, alphas, origin.double()
        poses = cameras.cam_to_world.detach().double().clone()
        poses[..., :3, 3] -= self.origin
        self.cameras = Cameras(cameras.intrinsics.detach().float(), poses.float(), cameras.image_size, validate=False)
        self.unprojection = make_unprojection_matrix(cameras.intrinsics.detach().double(), poses)[0].float()
        self.count = cameras.views * math.prod(cameras.image_size)
        self.gains = self.unprojection.new_ones(cameras.views, 3)  # updated in place: the fused step holds this tensor
        self.backgrounds: Tensor | None = None  # [V,h,w,3]; if set, it replaces the state's background map
        self.backdrop, self.has_flat_wall = None if alphas is None else self.unprojection.new_ones(3), False
        if alphas is None:
            if (content := find_content_mask(images, self.cameras, masks, backend)) is not None:
                self.masks = content.repeat(len(images), 1, 1) if masks is None else masks & content
            colors, self.has_flat_wall = classify_flat_region(images, self.cameras, self.masks, backend)
            if colors is not None:
                self.backdrop, self.alphas = colors.mean(0), compute_alphas(images, self.masks, colors)

    @property
    def has_silhouettes(self) -> bool:
        """Whether enough views show an object's silhouette for a tight visual hull."""
        return self.backdrop is not None and self.cameras.views >= MIN_HULL_VIEWS

    def copy_with_backgrounds(self, backgrounds: Tensor, masks: Tensor) -> "RayDataset":
        """Return a copy with `backgrounds` and `masks` [V,h,w], which shares its gains with this dataset."""
        dataset = copy.copy(self)
        dataset.backgrounds, dataset.masks = backgrounds, masks
        return dataset

    def __getitem__(self, indices: Tensor) -> RayBatch:
        (height, width), (view, row, column) = self.cameras.image_size, self._unravel_indices(indices)
        homogeneous = torch.stack([column, row, torch.ones_like(row)], -1)
        directions = normalize((self.unprojection[view] * homogeneous[:, None]).sum(-1), dim=-1)
        usable = torch.ones_like(row, dtype=torch.bool) if self.masks is None else self.masks[view, row, column]
        color = normalize_intensities(self.images[view, :, row, column]).float() / self.gains[view]
        if self.alphas is not None and self.backdrop is not None:
            alpha = normalize_intensities(self.alphas[view, row, column]).float()
            usable, color = usable | (alpha <= 0.5), torch.where(alpha[:, None] == 0, self.backdrop, color)
        else:
            alpha = torch.ones_like(color[:, 0])
        is_validation = self._is_validation(view, row, column)
        origins, color = self.cameras.centers[0, view], torch.where(usable[:, None], color, 0)
        position = torch.stack([(row + 0.5) / height, (column + 0.5) / width], -1)
        background = None if self.backgrounds is None else self.backgrounds[view, row, column].float()
        flags = usable[:, None], is_validation[:, None]
        return RayBatch(origins, directions, color, alpha[:, None], *flags, view, position, background)

    def sample_indices(self, first: Tensor | int, count: int) -> Tensor:
        """Return `count` pixel indices from a low-discrepancy sequence that visits each pixel once per period."""
        stride = round(self.count * (math.sqrt(5) - 1) / 2)
        while math.gcd(stride, self.count) != 1:
            stride += 1
        return (first + torch.arange(count, device=self.images.device) * stride) % self.count

    def get_validation_rays(self) -> RayBatch:
        """Return the held-out rays, evenly subsampled to about `MAX_VALIDATION_RAYS`."""
        indices = self.sample_indices(0, min(self.count, VALIDATION_PERIOD * MAX_VALIDATION_RAYS))
        return self[indices[self._is_validation(*self._unravel_indices(indices))].sort().values]

    def get_silhouette(self, view: int) -> Tensor:
        """Return bool [h,w], false where `view` is known to show the backdrop."""
        pixel_count = math.prod(self.cameras.image_size)
        rays = self[torch.arange(view * pixel_count, (view + 1) * pixel_count, device=self.images.device)]
        return ((rays.alpha > 0) | ~rays.usable).view(self.cameras.image_size)

    def get_surface_mask(self, view: int) -> Tensor:
        """Return bool [h,w], true for the usable, fully opaque pixels of `view`."""
        mask = torch.ones_like(self.images[view, 0], dtype=torch.bool) if self.masks is None else self.masks[view]
        return mask if self.alphas is None else mask & (normalize_intensities(self.alphas[view]) == 1)

    def _unravel_indices(self, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        height, width = self.cameras.image_size
        return indices // (height * width), indices // width % height, indices % width

    def _is_validation(self, view: Tensor, row: Tensor, column: Tensor) -> Tensor:
        """Mark held-out pixels. Few views hold out single pixels, as they cannot cover each other's missing blocks."""
        block_size = VALIDATION_BLOCK_SIZE if self.cameras.views >= FEW_VIEWS_THRESHOLD else 1
        return (view * 17 + row // block_size * 23 + column // block_size) % VALIDATION_PERIOD == 0


# Low-resolution renderings of a state in every view.


CPU_RAYS, GPU_RAYS = 2**18, 2**23  # over all views
MIN_PIXELS = 32 * 32  # of one view
BATCH_SIZE = 2**20


class RenderedMaps(NamedTuple):
    """Renderings [V,h,w] of every view at a reduced size."""

    visibility: Tensor
    depth: Tensor
    confidence: Tensor
    distortion: Tensor
    cameras: Cameras
    typical_depth: float  # the median surface depth or, without surfaces, the distance to the box's centre

    def sample_at(self, rays: RayBatch) -> tuple[Tensor, ...]:
        """Return the visibility, depth and confidence, each [N,1], at the map pixels nearest to `rays`."""
        row, column = ((rays.position[:, axis] * self.depth.shape[1 + axis]).long() for axis in (0, 1))
        return tuple(field[rays.view, row, column, None] for field in (self.visibility, self.depth, self.confidence))


def render_maps(state: SceneState, dataset: RayDataset, backend: str, is_trainable: bool = False) -> RenderedMaps:
    """Render `state` in every view of `dataset`, within the device's ray budget.

    If `is_trainable`, `state` has finite FP32 logits and no support, so rays can end once they are opaque.
    """
    cameras, budget = dataset.cameras, CPU_RAYS if dataset.images.is_cpu else GPU_RAYS
    cameras = cameras.resized(
        fit_pixel_budget(cameras.image_size, max(budget // cameras.views, MIN_PIXELS), round_to_nearest=True)
    )
    step = float(state.grid.cell.max())
    occupancy, is_trainable = state.occupancy(), is_trainable and state.nested is None
    outputs = ["visibility", "depth", "risk", "distortion"]
    batch_size, parts = max(BATCH_SIZE // math.prod(cameras.image_size), 1), []
    for first in range(0, cameras.views, batch_size):
        batch = cameras[:, first : first + batch_size]
        if is_trainable and not uses_native_kernels(state.density_logits, backend):
            parts.append(_march_maps(PackedMarcher(make_voxel_field(state), occupancy, step, 0.0), batch))
            continue
        rendering = render(state, batch, step=step, occupancy=occupancy, outputs=outputs, backend=backend)
        confidence = torch.zeros_like(rendering.depth) if rendering.risk is None else 1 - rendering.risk
        parts.append(torch.cat([rendering.visibility, rendering.depth, confidence, rendering.distortion], 2)[0].float())
    visibility, depth, confidence, distortion = torch.cat(parts).unbind(1)
    depths = depth[visibility > OPACITY_THRESHOLD]
    depths = depths if len(depths) else (cameras.centers[0] - state.grid.bounds[0].mean(0)).norm(dim=-1)
    return RenderedMaps(
        visibility, depth, confidence, distortion, cameras, max(float(depths.sort().values[len(depths) // 2]), step)
    )


def _march_maps(marcher: PackedMarcher, cameras: Cameras) -> Tensor:
    """Return [V,4,h,w]: the visibility, the depth, a confidence of 0 and the distortion."""
    rays = [part[0] for part in generate_pixel_rays(cameras.intrinsics, cameras.cam_to_world, cameras.image_size)]
    chunk_length, parts = get_chunk_length(rays[0], SAMPLES_PER_RAY), []
    for origins, directions in zip(*(part.split(chunk_length) for part in rays), strict=True):
        samples = marcher.find_samples(origins, directions, torch.full_like(origins[:, 0], 0.5))
        depth, visibility, distortion = marcher.integrate_geometry(samples, marcher.compute_weights(samples))
        parts.append(torch.cat([visibility, depth, torch.zeros_like(depth), distortion], 1))
    return torch.cat(parts).view(cameras.views, *cameras.image_size, 4).movedim(-1, 1)


def compute_squared_error(state: SceneState, batch: RayBatch, backend: str) -> float:
    """Return the squared colour error of `state`, summed over the usable rays of `batch`."""
    step = state.step or float(state.grid.cell.max()) / 2
    rays, occupancy = (batch.origins, batch.directions), state.occupancy()
    rendering = render_rays(
        state, *rays, step=step, occupancy=occupancy, min_weight=MIN_WEIGHT, outputs="rgb", backend=backend
    )
    return float(((rendering.rgb - batch.color).square() * batch.usable).sum())


# Per-view gain and white balance: the ratio [3] of an image's colours to the scene's.


GAIN_ESTIMATION_PIXELS = 48 * 64  # of one view
# The RMS log gain that gloss and matching errors produce at a constant exposure; an object's views are farther apart.
SCENE_NOISE, OBJECT_NOISE = 0.01, 0.035
OUTLIER_SCALE = 0.1  # the colour residual at which a pixel's weight is halved
REWEIGHTING_ITERATIONS = 3
MIN_QUADRATIC_VIEWS, RIDGE_WEIGHT = 36, 0.01  # four views for each harmonic of degree 2


def estimate_gains(dataset: RayDataset, rendered: RenderedMaps) -> Tensor:
    """Estimate gains [V,3] with a mean of 1, from the surface points in `rendered` that neighbouring views share.

    Images are compared with each other and not with a rendering, whose harmonics can absorb a change of exposure.
    """
    if dataset.cameras.views < 2:
        return torch.ones_like(dataset.gains)
    size = fit_pixel_budget(rendered.cameras.image_size, GAIN_ESTIMATION_PIXELS, round_to_nearest=True)
    views = [
        downsample_images(image[None], dataset.get_surface_mask(view)[None], size)
        for view, image in enumerate(dataset.images)
    ]
    colors, coverage = (torch.cat(parts) for parts in zip(*views, strict=True))
    maps = torch.stack([rendered.depth, rendered.visibility], 1)
    depth, visibility = interpolate(maps, size, mode="nearest-exact").split(1, 1)
    cameras = rendered.cameras.resized(size)
    normalized, frame, neighbours = normalize_cameras(cameras, depth.new_tensor(rendered.typical_depth))
    usable = (coverage > 0.99) & (visibility > OPACITY_THRESHOLD) & (depth > 0)
    inverse_depth = frame.baseline.float() / cameras.z_depth(depth.where(usable, rendered.typical_depth)[None])[0]
    inputs = (part[frame.order] for part in (colors, usable.float(), inverse_depth))
    log_gains = solve_log_gains(CameraRig(normalized, neighbours), *inputs)[frame.order.argsort()]
    if dataset.has_silhouettes:
        log_gains = _remove_view_dependence(log_gains, cameras)
    noise_variance = (SCENE_NOISE if dataset.backdrop is None else OBJECT_NOISE) ** 2
    gains = (log_gains * (1 - noise_variance / log_gains.square().mean().clamp(min=noise_variance))).exp()
    return gains / gains.mean(0)


def _remove_view_dependence(log_gains: Tensor, cameras: Cameras) -> Tensor:
    """Subtract from `log_gains` [V,3] their ridge regression on harmonics of the viewing direction.

    Around an object, that part is mostly gloss. It belongs in the state's harmonics, where novel views get it too.
    """
    degree = 2 if cameras.views >= MIN_QUADRATIC_VIEWS else 1
    basis = evaluate_sh_basis(degree, cameras.cam_to_world[0, :, :3, 2]).to(log_gains.dtype)
    gram = basis.T @ basis + RIDGE_WEIGHT * torch.eye(basis.shape[1], device=basis.device)
    return log_gains - basis @ torch.linalg.solve(gram, basis.T @ log_gains)


def fit_gain(rendered: Tensor, observed: Tensor) -> Tensor:
    """Fit the robust least-squares gain [3] from `rendered` to `observed` [N,3]; 1 if every pixel is clipped."""
    weights = unclipped = (observed < SATURATION_THRESHOLD).to(rendered.dtype)
    for _ in range(REWEIGHTING_ITERATIONS):
        gain = ((weights * rendered * observed).sum(0) + 1e-3) / ((weights * rendered.square()).sum(0) + 1e-3)
        weights = unclipped / (1 + ((gain * rendered - observed) / OUTLIER_SCALE).square())
    return gain
