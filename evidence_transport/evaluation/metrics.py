"""Ground-truth labels, and metrics of a rendering against them."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from ..color.analysis import compute_psnr
from ..data import Capture, normals_from_depth
from ..data.windows.scenes import UnusableWindowError, Window
from ..extras import require_cli_extra
from ..geometry import Cameras, Grid
from ..geometry.validation import check_shape
from ..models import reconstruct
from ..ops.validation import check_positive
from ..precision import normalize_intensities, upcast
from ..scene import Rendering, SceneState, render
from ..scene.rendering import get_default_sample_count

METRIC_TITLES = {
    "psnr": "PSNR (dB)",
    "ssim": "SSIM",
    "abs_rel": "Depth AbsRel",
    "rmse": "Depth RMSE",
    "delta_1_25": "Depth within a factor of 1.25",
    "normal_angle": "Normal angle (degrees)",
    "chamfer": "Point Chamfer distance",
    "f_score": "Point F-score",
    "visibility_iou": "Visibility IoU",
}

SSIM_WINDOW = 11
MAX_POINTS = 2**17  # larger point clouds are subsampled before the nearest-neighbour search
OCCLUSION_TOLERANCE = 0.05  # a surface occludes a point if it is nearer by this fraction of the point's distance
VIEWS_PER_BATCH = 8


class Metric(NamedTuple):
    """The value of a metric and its sample size.

    Attributes:
        value: the value; NaN if `pixels` is 0.
        pixels: number of pixels that contributed.

    Examples:
        >>> Metric(21.5, 768).value
        21.5
    """

    value: float
    pixels: int


Metrics = dict[str, Metric]


class Labels(NamedTuple):
    """Finite ground-truth maps [B,V,C,h,w] and masks [B,V,1,h,w], shared by the losses, metrics and audit."""

    rgb: Tensor
    depth: Tensor  # 1 where unknown
    normal: Tensor
    point: Tensor
    color_mask: Tensor  # valid, and not known to show a surface outside the box
    depth_mask: Tensor  # valid, with a depth
    in_box_mask: Tensor  # in depth_mask, with the surface inside the box
    normal_mask: Tensor  # in in_box_mask, with a normal

    def apply_mask(self, mask: Tensor) -> "Labels":
        """Return the labels with every mask intersected with `mask`."""
        return self._replace(**{name: getattr(self, name) & mask for name in self._fields[4:]})


def make_labels(capture: Capture, grid: Grid | None = None, transparent: bool = False) -> Labels:
    """Return the labels of `capture`. Missing normals are derived from the depth.

    Args:
        grid: the box of `in_box_mask`. None means an unbounded box.
        transparent: include transparent pixels in `color_mask`.
    """
    rgb = normalize_intensities(capture.images)
    valid = torch.ones_like(rgb[:, :, :1], dtype=torch.bool) if capture.masks is None else capture.masks[:, :, None]
    depth = torch.zeros_like(rgb[:, :, :1]) if capture.depth is None else upcast(capture.depth)
    depth_mask = valid & depth.isfinite() & (depth > 0)
    if capture.normals is not None:
        normal = upcast(capture.normals)
        normal = torch.where(normal.isfinite().all(2, keepdim=True), normal, 0)
    else:
        normal = (
            torch.zeros_like(rgb) if capture.depth is None else normals_from_depth(depth * depth_mask, capture.cameras)
        )
    depth = torch.where(depth_mask, depth, 1)

    origins, directions = capture.cameras.rays()
    points = origins + depth.movedim(2, -1) * directions
    in_box_mask = depth_mask if grid is None else depth_mask & grid.contains(points)[:, :, None]
    if transparent and (scored_mask := capture.counted) is not None:
        valid = scored_mask[:, :, None]
    color_mask, normal_mask = valid & (in_box_mask | ~depth_mask), in_box_mask & (normal != 0).any(2, keepdim=True)
    return Labels(
        rgb, depth, normal, points.movedim(-1, 2).contiguous(), color_mask, depth_mask, in_box_mask, normal_mask
    )


def make_window_labels(window: Window, grid: Grid) -> Labels:
    """Return the labels of the target views. Raise `UnusableWindowError` if `grid` contains no surface."""
    labels = make_labels(window.targets, grid)
    if labels.depth_mask.any() and not labels.in_box_mask.any():
        raise UnusableWindowError(
            f"{window.name}: no surface lies in the box; check the unit of length, or fit the box with box=None"
        )
    return labels


def compute_relative_error(depth: Tensor, labels: Labels) -> Tensor:
    """Return |depth - labels.depth| / labels.depth per pixel."""
    return (depth - labels.depth).abs() / labels.depth


@torch.no_grad()
@require_cli_extra()
def score(
    rendering: Rendering,
    truth: Capture,
    grid: Grid | None = None,
    *,
    threshold: float = 0.05,
    transparent: bool = False,
) -> Metrics:
    """Compute every metric in `METRIC_TITLES`, pooled over the views of one scene.

    Masked pixels are excluded, and pixels of unknown depth contribute only to the colour metrics. A ray that hits
    nothing is scored with its rendered depth and normal, so an empty state scores poorly.

    Args:
        rendering: maps [1,V,C,h,w] from the cameras of `truth`. Every field except `risk` is required.
        truth: the ground-truth views.
        grid: if given, a surface known to be outside its box contributes only to visibility, with a target of 0.
        threshold: the F-score's distance threshold, in world units.
        transparent: also score the colour of transparent ground-truth pixels, which is white.

    Returns:
        A `Metric` for each key of `METRIC_TITLES`.

    Raises:
        ValueError: if the shapes differ or `threshold` is not positive.

    Examples:
        >>> room = et.data.procedural_room(0, views=4, size=(24, 32))
        >>> grid = et.Grid(torch.tensor([[[-3.0, -2, 1], [3, 2, 7]]]), (6, 4, 6))
        >>> state = et.reconstruct(room.images, room.cameras, grid, evidence="appearance")
        >>> score(et.render(state, room.cameras, samples=8), room)["psnr"].pixels
        3072
    """
    check_shape("the rendering's rgb", rendering.rgb, 1, *truth.images.shape[1:])
    check_positive("threshold", threshold)
    labels = make_labels(truth.to("cpu"), None if grid is None else grid.to("cpu"), transparent)
    metrics = compute_pixel_metrics(rendering, labels, compute_ssim_map(rendering, labels))
    metrics |= compute_point_metrics(gather_point_pairs(rendering, labels), threshold)
    return {name: metrics[name] for name in METRIC_TITLES}


def compute_pixel_metrics(rendering: Rendering, labels: Labels, ssim_map: Tensor) -> Metrics:
    """Compute the metrics that are means over pixels. `ssim_map` is the result of `compute_ssim_map`."""
    from scipy.ndimage import minimum_filter

    def select_pixels(mask: Tensor, *maps: Tensor) -> list[Tensor]:
        return [values.cpu().movedim(2, -1)[mask[:, :, 0]].double() for values in maps]

    color_mse = _compute_mean_metric(
        (rendering.rgb.cpu().double() - labels.rgb).square().mean(2, keepdim=True)[labels.color_mask]
    )
    window_mask = minimum_filter(labels.color_mask[0, :, 0].numpy(), (1, SSIM_WINDOW, SSIM_WINDOW), mode="constant")
    depth, true_depth = select_pixels(labels.in_box_mask, rendering.depth, labels.depth)
    normal, true_normal = select_pixels(labels.normal_mask, rendering.normal, labels.normal)
    depth_mse = _compute_mean_metric((depth - true_depth).square())
    opaque = (rendering.visibility.cpu() > 0.5) & labels.depth_mask
    return {
        "psnr": Metric(compute_psnr(color_mse.value), color_mse.pixels),
        "ssim": _compute_mean_metric(ssim_map[torch.from_numpy(window_mask)]),  # pixels whose entire window is valid
        "abs_rel": _compute_mean_metric(
            compute_relative_error(rendering.depth.cpu().double(), labels)[labels.in_box_mask]
        ),
        "rmse": Metric(math.sqrt(depth_mse.value), depth_mse.pixels),
        "delta_1_25": _compute_mean_metric(torch.maximum(depth / true_depth, true_depth / depth) < 1.25),
        "normal_angle": _compute_mean_metric(
            torch.cosine_similarity(normal, true_normal).clamp(-1, 1).acos().rad2deg()
        ),
        "visibility_iou": _compute_mean_metric((opaque & labels.in_box_mask)[opaque | labels.in_box_mask]),
    }


def compute_ssim_map(rendering: Rendering, labels: Labels) -> Tensor:
    """Return the per-pixel SSIM [V,h,w] with a Gaussian window."""
    from skimage.metrics import structural_similarity

    if min(labels.rgb.shape[3:]) < SSIM_WINDOW:
        return torch.full_like(labels.rgb[0, :, 0], math.nan)
    options = {"data_range": 1, "channel_axis": 0, "gaussian_weights": True, "use_sample_covariance": False}
    pairs = zip(rendering.rgb[0].cpu().double().numpy(), labels.rgb[0].double().numpy(), strict=True)
    return torch.from_numpy(np.stack([structural_similarity(a, b, full=True, **options)[1].mean(0) for a, b in pairs]))


def gather_point_pairs(rendering: Rendering, labels: Labels) -> np.ndarray:
    """Return the rendered and ground-truth points [N,2,3] of the pixels in `labels.in_box_mask`."""
    points = (
        maps.cpu().movedim(2, -1)[labels.in_box_mask[:, :, 0]].double() for maps in (rendering.point, labels.point)
    )
    return torch.stack(list(points), 1).numpy()


def compute_point_metrics(pairs: np.ndarray, threshold: float) -> Metrics:
    """Compute the symmetric Chamfer distance and the F-score at `threshold` from `pairs` [N,2,3]."""
    from scipy.spatial import KDTree

    predicted, expected = pairs[:: max(math.ceil(len(pairs) / MAX_POINTS), 1)].swapaxes(0, 1)
    count = len(predicted)
    if count == 0 or not np.isfinite(predicted).all():
        return {"chamfer": Metric(math.nan, count), "f_score": Metric(math.nan, count)}
    # Sliding-midpoint trees remain fast when the two point clouds are far apart.
    trees = (KDTree(cloud, compact_nodes=False, balanced_tree=False) for cloud in (expected, predicted))
    distances = [
        t.query(b, workers=torch.get_num_threads())[0] for t, b in zip(trees, (predicted, expected), strict=True)
    ]
    precision, recall = (float((d < threshold).mean()) for d in distances)
    f_score = 2 * precision * recall / (precision + recall) if precision + recall else 0.0
    return {"chamfer": Metric(float(np.mean(distances)), count), "f_score": Metric(f_score, count)}


def _compute_mean_metric(values: Tensor) -> Metric:
    return Metric(float(values.double().mean()), len(values))


class MetricAccumulator:
    """Accumulates the metrics of `score` one view at a time, in bounded memory."""

    def __init__(self, threshold: float) -> None:
        self.threshold = threshold
        self._sums: dict[str, float] = defaultdict(float)
        self._pixels: dict[str, int] = defaultdict(int)
        self._psnrs: list[float] = []
        self._pairs, self._stride, self._total_pair_count = np.empty((0, 2, 3)), 1, 0

    def add(self, metrics: Metrics, pairs: np.ndarray) -> None:
        """Add the results of `compute_pixel_metrics` and `gather_point_pairs` for one view."""
        for name, (value, pixels) in metrics.items():
            mean = 10 ** (-value / 10) if name == "psnr" else value**2 if name == "rmse" else value
            self._sums[name] += mean * pixels if pixels else 0
            self._pixels[name] += pixels
        if metrics["psnr"].pixels:
            self._psnrs.append(metrics["psnr"].value)
        self._pairs = np.concatenate([self._pairs, pairs[-self._total_pair_count % self._stride :: self._stride]])
        self._total_pair_count += len(pairs)
        while len(self._pairs) > MAX_POINTS:
            self._pairs, self._stride = self._pairs[::2], 2 * self._stride

    def compute_metrics(self) -> Metrics:
        """Return the pooled metrics, including any extra keys, and "mean_psnr", the mean of the per-view PSNRs."""
        metrics = compute_point_metrics(self._pairs, self.threshold)
        for name, pixels in self._pixels.items():
            mean = self._sums[name] / pixels if pixels else math.nan
            metrics[name] = Metric(
                compute_psnr(mean) if name == "psnr" else math.sqrt(mean) if name == "rmse" else mean, pixels
            )
        mean = sum(self._psnrs) / len(self._psnrs) if self._psnrs else math.nan
        return (
            {name: metrics[name] for name in METRIC_TITLES}
            | metrics
            | {"mean_psnr": Metric(mean, metrics["psnr"].pixels)}
        )


def compute_covisibility_mask(
    depth: Tensor, camera: Cameras, depths: Tensor, valid: Tensor, cameras: Cameras
) -> Tensor:
    """Return a bool mask [h,w] of the pixels of `camera` that are visible from at least one of `cameras`.

    A point is visible if it projects to a valid pixel and is not occluded there. Any surface occludes a point at
    infinity.

    Args:
        depth: [h,w], rendered from `camera`; infinite where the ray hits no surface.
        depths, valid: [V,h',w'], the rendered depths and validity masks of the context `cameras` [1,V].
    """
    camera, cameras = camera.to(torch.float64), cameras.to(torch.float64)
    origins, directions = (part.flatten(0, 3) for part in camera.rays())
    far = 1e6 * max(float((cameras.centers - origins[0]).norm(dim=-1).max()), float(depth.nan_to_num(posinf=1).max()))
    points = origins + directions * depth.flatten()[:, None].double().clamp(max=far)
    unseen_indices = torch.arange(len(points), device=points.device)
    for start in range(0, cameras.views, VIEWS_PER_BATCH):
        view_slice = slice(start, start + VIEWS_PER_BATCH)
        pixels, z, _ = (part[0] for part in cameras[:, view_slice].project(points[None, unseen_indices]))
        pixels = pixels.round()
        inside = (z > 0) & ((pixels >= 0) & (pixels < pixels.new_tensor(cameras.image_size[::-1]))).all(-1)
        u, v = torch.where(inside[..., None], pixels, 0).long().unbind(-1)
        views = torch.arange(len(u), device=u.device)[:, None]
        # Depth varies within a coarse pixel on a slanted surface, so use the maximum of each 3x3 neighbourhood.
        max_depth = max_pool2d(depths[view_slice], 3, 1, 1)[views, v, u]
        distance = (points[unseen_indices] - cameras.centers[0, view_slice, None]).norm(dim=-1)
        unseen_indices = unseen_indices[
            ~(inside & valid[view_slice][views, v, u] & (max_depth >= (1 - OCCLUSION_TOLERANCE) * distance)).any(0)
        ]
        if len(unseen_indices) == 0:
            break
    return torch.ones_like(depth, dtype=torch.bool).flatten().index_fill(0, unseen_indices, False).view(depth.shape)


def render_sweep_baseline(context: Capture, cameras: Cameras, fallback_grid: Grid) -> Rendering:
    """Render the state from `build_sweep_baseline` with `cameras`."""
    state = build_sweep_baseline(context, fallback_grid)
    return render(state, cameras, samples=get_default_sample_count(state.grid))


def build_sweep_baseline(context: Capture, fallback_grid: Grid) -> SceneState:
    """Reconstruct `context` with the untrained plane sweep, on `fallback_grid` if no grid can be fitted."""
    images, masks = context.images, context.masks
    try:
        return reconstruct(images, context.cameras, masks=masks)
    except ValueError:
        return reconstruct(images, context.cameras, fallback_grid, masks=masks, validate=False)
