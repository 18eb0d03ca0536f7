"""Selection of context and target views from the camera poses."""

import math
import operator
from collections.abc import Collection, Sequence
from numbers import Integral
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry import Cameras
from ..geometry.projection import make_projection_matrix, make_unprojection_matrix
from .capture import resolve_view_indices
from .validation import check_selection_count

# Detection of stationary views from the poses.


PROBE_VIEW_COUNT, MAX_DEDUPLICATION_PASSES = 128, 8
STATIONARY_COSINE = math.cos(math.radians(3))
GAP_RATIO, PANNING_GAP_RATIO = 10, 100  # radius ratios, for a fixed direction and for panning on a tripod
OUTLIER_DIVISOR, MAX_OUTLIERS = 5, 32  # one pose in five may be an outlier, which would create a radius gap
MIN_CLUSTER_SIZE, MIN_OTHER_VIEWS = 3, 4  # views in a stationary cluster, and outside it


def deduplicate_stationary_views(centers: Tensor, axes: Tensor) -> Tensor:
    """Return view indices with one view per stationary cluster, for camera `centers` and optical `axes` [V,3].

    Poses jitter and the world scale is unknown, so no distance threshold applies. Along a path, twice as many
    neighbours lie within about twice the radius; around a stationary cluster, they require a far larger radius.
    """
    views = torch.arange(len(centers), device="cpu")
    for _ in range(MAX_DEDUPLICATION_PASSES):
        keep = torch.ones(len(views), dtype=torch.bool, device="cpu")
        for probe, cluster in _find_stationary_clusters(centers[views], axes[views]).items():
            if keep[probe] and keep.sum() - keep[cluster].sum() >= MIN_OTHER_VIEWS:
                keep[cluster] = False
                keep[probe] = True
        if keep.all():
            break
        views = views[keep]
    return views


def sample_evenly(total: int, count: int) -> list[int]:
    """Return up to `count` evenly spaced indices in `range(total)`."""
    count = min(count, total)
    return [(2 * i + 1) * total // (2 * count) for i in range(count)]


def _find_stationary_clusters(centers: Tensor, axes: Tensor) -> dict[int, Tensor]:
    """Map each stationary view in an even sample to the indices of the largest stationary cluster around it."""
    probes, total = sample_evenly(len(centers), PROBE_VIEW_COUNT), len(centers)
    radii, order = torch.cdist(centers[probes], centers, compute_mode="donot_use_mm_for_euclid_dist").sort()
    counts = torch.arange(1, total + 1, device="cpu")
    # The clamp prevents a few outlier poses from creating a gap.
    doubled_radii = radii[:, (2 * counts).clamp(max=max(total - MIN_OTHER_VIEWS + 1, 1)) - 1]
    same_direction = (axes[probes] @ axes.T).gather(1, order).cummin(1).values > STATIONARY_COSINE
    inlier_radius = radii[:, total - 1 - min(total // OUTLIER_DIVISOR, MAX_OUTLIERS), None]
    panning = (doubled_radii > PANNING_GAP_RATIO * radii) & (inlier_radius > GAP_RATIO * radii)
    is_cluster = panning | (same_direction & (doubled_radii > GAP_RATIO * radii))
    sizes = (counts * is_cluster).amax(1).tolist()
    return {
        probe: neighbours[:size]
        for probe, neighbours, size in zip(probes, order, sizes, strict=True)
        if size >= MIN_CLUSTER_SIZE
    }


# Estimation of view overlap from the cameras.


TARGET_PARALLAX = math.radians(15)
HALF_OVERLAP_PARALLAX = 4  # at this multiple of TARGET_PARALLAX, the overlap of two views is halved
PROBES_PER_SIDE = 4
PROBE_DEPTHS = (0.6, 1.0, 1.6)  # multiples of the scene distance, which is only an estimate
BORDER_FRACTION = 0.1  # the fraction of the image over which a probe's visibility decays
SAMPLED_VIEWS = 128  # for the estimate of the scene distance
NEIGHBOUR_COUNT = 32
DISTANCE_PER_RADIUS = 3.3  # the scene distance divided by the neighbourhood radius
CONVERGING_FRACTION = 0.7
DUPLICATE_DISTANCE = 0.003  # in scene distances: about a pixel of parallax at an image width of 320
DUPLICATE_ANGLE = math.radians(2)


class ViewSelectionError(ValueError):
    """Raised when the request is valid, but the cameras cannot satisfy it."""


class ViewRelation(NamedTuple):
    """The relation of one view to every view. Each field is [V]."""

    overlap: Tensor  # the fraction of the scene that is visible in both views
    parallax: Tensor  # the mean angle between their rays, as a multiple of TARGET_PARALLAX
    stereo: Tensor  # the stereo pair score; high for a large overlap and a parallax near 1


class OverlapModel:
    """Estimates view overlap from a lattice of probe points in each frustum, a proxy for the unknown scene."""

    def __init__(self, cameras: Cameras, distance: float | None) -> None:
        cameras = cameras.to("cpu", torch.float64)
        intrinsics, poses = cameras.intrinsics[0].detach(), cameras.cam_to_world[0].detach()
        centers = poses[:, :3, 3] - poses[0, :3, 3]
        if not centers.any():
            raise ViewSelectionError("all camera centres coincide, so no two views have a baseline")
        self.distinct_views = deduplicate_stationary_views(centers, poses[:, :3, 2])
        self.centers = centers / (
            distance or estimate_scene_distance(centers[self.distinct_views], poses[self.distinct_views, :3, 2])
        )
        height, width = cameras.image_size
        to_unit_square = poses.new_tensor([[1 / width, 0, 0.5 / width], [0, 1 / height, 0.5 / height], [0, 0, 1]])
        self.projections = make_projection_matrix(to_unit_square @ intrinsics, poses).float()
        side = (torch.arange(PROBES_PER_SIDE, device="cpu").double() + 0.5) / PROBES_PER_SIDE
        lattice = torch.cartesian_prod(side, side, side.new_ones(1))
        lattice = torch.cat([lattice * depth for depth in PROBE_DEPTHS])
        self.offsets = (make_unprojection_matrix(to_unit_square @ intrinsics, poses) @ lattice.T).float()  # [V,3,P]
        self._relations: dict[int, ViewRelation] = {}

    def get_relation(self, view: int) -> ViewRelation:
        if view not in self._relations:
            with torch.autocast("cpu", enabled=False):
                self._relations[view] = self._compute_relation(view)
        return self._relations[view]

    def find_duplicates(self, view: int) -> Tensor:
        """Return bool [V], true for the views with the same position and frustum as `view`, including itself."""
        same_position = (self.centers - self.centers[view]).norm(dim=-1) < DUPLICATE_DISTANCE
        angle = (
            (_normalize_columns(self.offsets[same_position]) - _normalize_columns(self.offsets[view]))
            .norm(dim=1)
            .amax(1)
        )
        return same_position.masked_scatter(same_position, angle < DUPLICATE_ANGLE)

    def _compute_relation(self, view: int) -> ViewRelation:
        baselines = (self.centers[view] - self.centers).float()[:, :, None]
        rays = self.offsets[view] + baselines
        forward_visibility = _compute_visible_fraction(self.projections @ rays)
        backward_visibility = _compute_visible_fraction(self.projections[view] @ (self.offsets - baselines))
        chords = (_normalize_columns(rays) - _normalize_columns(self.offsets[view])).square().sum(1).sqrt()
        parallax = 2 * (chords / 2).clamp(max=1).asin().mean(-1) / TARGET_PARALLAX
        parallax = parallax.masked_fill(~baselines.any(1)[:, 0], 0)
        overlap = (forward_visibility * backward_visibility).sqrt() / (1 + (parallax / HALF_OVERLAP_PARALLAX) ** 4)
        return ViewRelation(overlap, parallax, (overlap * 2 * parallax / (1 + parallax**2)) ** 2)


def estimate_scene_distance(centers: Tensor, axes: Tensor) -> float:
    """Estimate the distance to the scene from camera `centers` and optical `axes` [V,3].

    If most axes converge, this is the distance to their intersections. Otherwise it follows from the view spacing.
    """
    sample = sample_evenly(len(centers), SAMPLED_VIEWS)
    return (
        _estimate_convergence_distance(centers[sample], axes[sample])
        or _estimate_neighbourhood_radius(centers) * DISTANCE_PER_RADIUS
    )


def _normalize_columns(vectors: Tensor) -> Tensor:
    return vectors * vectors.square().sum(-2, keepdim=True).clamp(min=1e-30).rsqrt()


def _compute_visible_fraction(homogeneous: Tensor) -> Tensor:
    """Return the fraction of points [V,3,P] in the unit square. The soft border makes it robust to rounding errors."""
    x, y, z = homogeneous.unbind(1)
    margin = torch.minimum(torch.minimum(x, z - x), torch.minimum(y, z - y))
    return (margin / (BORDER_FRACTION * z.clamp(min=1e-9)) + 0.5).clamp(0, 1).mean(-1)


def _estimate_convergence_distance(centers: Tensor, axes: Tensor) -> float | None:
    first, second = torch.triu_indices(len(centers), len(centers), 1, device="cpu")
    a, b, baseline = axes[first], axes[second], centers[second] - centers[first]
    cosine, along_a, along_b = (a * b).sum(-1), (a * baseline).sum(-1), (b * baseline).sum(-1)
    non_parallel = cosine.abs() < math.cos(math.radians(2.2))
    s, t = (along_a - cosine * along_b) / (1 - cosine**2), (cosine * along_a - along_b) / (1 - cosine**2)
    gap = (s[:, None] * a - baseline - t[:, None] * b).norm(dim=-1)
    converges = non_parallel & (gap < 0.3 * torch.minimum(s, t))
    if converges.sum() <= CONVERGING_FRACTION * max(int(non_parallel.sum()), len(non_parallel) / 2):
        return None
    return float(((s + t) / 2)[converges].median())


def _estimate_neighbourhood_radius(centers: Tensor) -> float:
    """Return the median radius that contains a view's neighbours. Consecutive views at one position count once."""
    positions = centers[torch.cat([centers.new_ones(1, dtype=torch.bool), centers.diff(dim=0).any(-1)])]
    distances = (positions[sample_evenly(len(positions), SAMPLED_VIEWS), None] - positions).norm(dim=-1)
    rank = min(NEIGHBOUR_COUNT, (len(positions) + 1) // 2) + 1
    return float(distances.kthvalue(rank).values.median()) or float(distances.max())


# Greedy selection of context and target views.


ANCHOR_CANDIDATES = 12
NOVELTY_PARALLAX = 0.1  # a view with less than this relative parallax to a selected view is penalized
SCORE_FLOOR = 1e-3  # preserves the ranking of views that have no overlap with one selected view
TIE_TOLERANCE = 1e-3


class ViewChoice(NamedTuple):
    """The result of `choose_views`.

    Attributes:
        context: the indices of the input views.
        targets: the indices of the held-out views.
    """

    context: list[int]
    targets: list[int]


def choose_views(
    cameras: Cameras,
    context: int | Sequence[int] = 4,
    targets: int | Sequence[int] = 2,
    *,
    anchor: int | None = None,
    distance: float | None = None,
    exclude: Collection[int] = (),
) -> ViewChoice:
    """Select context views with overlap and baseline, and target views that they cover.

    The selection is invariant to the world's scale, origin and orientation. An automatically selected target never
    has the viewpoint of a context view, nor the reverse.

    Args:
        cameras: [1,V].
        context: the number of context views to select, or their indices.
        targets: the number of target views to select, or their indices.
        anchor: the first context view. By default, the one with the best stereo scores or coverage of `targets`.
        distance: the typical depth of the scene in world units. By default it is estimated.
        exclude: the indices of views that must not be selected.

    Returns:
        A `ViewChoice` of indices into `cameras`.

    Raises:
        ValueError: if a count or index is invalid, or the cameras have too few distinct, overlapping viewpoints.

    Examples:
        >>> cameras = et.data.procedural_room(size=(24, 32)).cameras
        >>> context, targets = choose_views(cameras, context=3, targets=[5])
        >>> len(context), targets
        (3, [5])
    """
    if cameras.batch != 1:
        raise ValueError(f"choose_views requires one scene, but cameras.batch is {cameras.batch}")
    if distance is not None and not 0 < distance < math.inf:
        raise ValueError(f"distance must be positive and finite, not {distance}")
    sources, source_count = _parse_request(context, cameras)
    held_out, target_count = _parse_request(targets, cameras)
    if anchor is not None:
        if sources:
            raise ValueError(f"pass anchor or context indices, not both; got anchor={anchor} and context={context}")
        sources = _parse_request([anchor], cameras)[0]
    views = sorted(set(range(cameras.views)) - set(_parse_request(list(exclude), cameras)[0]) | {*sources, *held_out})
    _check_counts(sources + held_out, source_count, target_count, len(views))
    if len(sources) == source_count and len(held_out) == target_count:
        return ViewChoice(sources, held_out)

    check_selection_count(source_count + target_count - len(sources) - len(held_out))
    model = OverlapModel(cameras[:, views], distance)
    sources, held_out = ([views.index(view) for view in indices] for indices in (sources, held_out))
    if not sources and not held_out:
        sources.append(_select_anchor(model, source_count + target_count - 1))
        viewpoint_count = count_viewpoints(model, source_count + target_count)
        extra_count = max(min(target_count, source_count - 2, viewpoint_count - source_count), 0)
        _add_context(model, sources, held_out, source_count + extra_count)
        _hold_out_targets(model, sources, held_out, extra_count)
    _add_context(model, sources, held_out, source_count)
    _add_targets(model, sources, held_out, target_count)
    return ViewChoice([views[index] for index in sources], [views[index] for index in held_out])


def select_diverse_views(cameras: Cameras, count: int) -> list[int]:
    """Select up to `count` views by farthest point sampling on position and direction, in ascending order."""
    if cameras.views <= count:
        return list(range(cameras.views))
    poses = cameras.cam_to_world[0].detach().cpu().double()
    positions = poses[:, :3, 3] - poses[:, :3, 3].median(0).values
    features = torch.cat([positions / (float(positions.norm(dim=1).median()) or 1), poses[:, :3, 2]], 1)
    selected = [int((features - features.mean(0)).norm(dim=1).argmin())]
    nearest = torch.full_like(features[:, 0], math.inf)
    while len(selected) < count:
        nearest = torch.minimum(nearest, (features - features[selected[-1]]).norm(dim=1))
        nearest[selected[-1]] = -1
        selected.append(int(nearest.argmax()))
    return sorted(selected)


def count_viewpoints(
    model: OverlapModel, max_count: int, given: Sequence[int] = (), exclude: Collection[int] = ()
) -> int:
    """Count the views, up to `max_count`, that duplicate neither each other nor a view in `given`."""
    available = ~_find_duplicates(model, given)
    available[list(exclude)] = False
    for count in range(max_count):
        if not available.any():
            return count
        available &= ~model.find_duplicates(int(available.nonzero()[0]))
    return max_count


def _parse_request(views: int | Sequence[int], cameras: Cameras) -> tuple[list[int], int]:
    """Return the explicit view indices of a request, and its total view count."""
    if isinstance(views, int | Integral):
        return [], operator.index(views)
    indices = resolve_view_indices(views, [""] * cameras.views) if len(views) else []
    return indices, len(indices)


def _check_counts(given: list[int], context: int, targets: int, total: int) -> None:
    if context < 1 or targets < 0:
        raise ValueError(f"context must be at least 1 and targets at least 0, not {context} and {targets}")
    if context + targets > total:
        raise ValueError(f"{context} context and {targets} target views were requested, but there are only {total}")
    if len(set(given)) < len(given):
        raise ValueError(f"view {max(given, key=given.count)} is given twice")


def _select_anchor(model: OverlapModel, partner_count: int) -> int:
    total = len(model.distinct_views)
    indices = sorted(sample_evenly(total, ANCHOR_CANDIDATES), key=lambda index: abs(index - total // 2))
    candidates = model.distinct_views[indices].tolist()
    stereo = torch.stack([model.get_relation(view).stereo[model.distinct_views] for view in candidates])
    return candidates[_select_best(stereo.topk(min(partner_count, total)).values.sum(1))]


def _add_context(model: OverlapModel, context: list[int], targets: list[int], count: int) -> None:
    """Extend `context` to `count` views with the best stereo partners, favouring the least covered of `targets`."""
    while len(context) < count:
        scores = relevance = model.offsets.new_ones(len(model.centers))
        if targets:
            overlap = torch.stack([model.get_relation(view).overlap for view in targets])
            relevance = overlap[_select_best(1 / (1 + overlap[:, context].sum(1)))]
            scores = relevance**2 + SCORE_FLOOR**2
        if context:
            stereo = torch.stack([model.get_relation(view).stereo for view in context])
            if len(context) == 1 and not targets and not stereo.any():
                raise ViewSelectionError("no view both overlaps the first context view and has a baseline to it")
            weights = relevance[context] / relevance[context].sum().clamp(min=1)
            scores = (
                scores
                * (weights[:, None] * (stereo + SCORE_FLOOR).log()).sum(0).exp()
                * _compute_novelty(model, context)
            )
        excluded = _find_duplicates(model, context + targets)
        if excluded.all():  # a duplicate within the context is redundant but valid
            excluded = _find_duplicates(model, targets)
            excluded[context] = True
        context.append(_select_best(scores, excluded))


def _hold_out_targets(model: OverlapModel, context: list[int], targets: list[int], count: int) -> None:
    """Move to `targets` the context views best covered by their two closest partners, which lie among the others."""
    while len(targets) < count:
        overlap = torch.stack([model.get_relation(view).overlap[context] for view in context]).fill_diagonal_(0)
        targets.append(context.pop(_select_best(overlap.topk(2).values.sum(1))))


def _add_targets(model: OverlapModel, context: list[int], targets: list[int], count: int) -> None:
    """Extend `targets` to `count` views that `context` covers best and that differ from all selected views."""
    while len(targets) < count:
        coverage = torch.stack([model.get_relation(view).overlap for view in context]).mean(0)
        excluded = _find_duplicates(model, context)
        excluded[targets] = True
        targets.append(
            _select_best((coverage**3 + SCORE_FLOOR**3) * _compute_novelty(model, context + targets), excluded)
        )


def _find_duplicates(model: OverlapModel, views: Sequence[int]) -> Tensor:
    duplicates = torch.zeros(len(model.centers), dtype=torch.bool, device="cpu")
    for view in views:
        duplicates |= model.find_duplicates(view)
    return duplicates


def _compute_novelty(model: OverlapModel, selected: list[int]) -> Tensor:
    parallax = torch.stack([model.get_relation(view).parallax for view in selected]).amin(0)
    return (parallax / NOVELTY_PARALLAX).tanh()


def _select_best(scores: Tensor, excluded: Tensor | None = None) -> int:
    """Return the first index within `TIE_TOLERANCE` of the best score, so that rounding errors do not break ties."""
    if excluded is not None:
        if excluded.all():
            raise ViewSelectionError(
                "too few viewpoints: every remaining view duplicates a selected one, so a target would not be held out"
            )
        scores = scores.masked_fill(excluded, -1)
    return int((scores >= scores.max() * (1 - TIE_TOLERANCE)).nonzero()[0])
