"""Fingerprints that identify a training scene after a change of directory, format, size or world frame."""

import zlib
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from ..resizing import load_resized_views
from ..view_selection import sample_evenly
from .scenes import THUMBNAIL_SIZE, Scene, WindowSpec

WINDOW_VIEW_COUNT = 8  # fingerprinted views per scene, sampled from its windows
SCENE_VIEW_COUNT = 4  # additional fingerprinted views, sampled evenly from the whole scene
# Views of a query scene to compare. An odd multiple of SCENE_VIEW_COUNT includes the fingerprinted views of a copy.
SAMPLED_VIEWS = 25 * SCENE_VIEW_COUNT
MAX_CANDIDATE_VIEWS = 200  # additional query views, matched by camera position or file name
POOLING_FACTOR = 8
MIN_MEAN_GRADIENT = 0.01  # minimum mean gradient; uniform images would match every scene
MATCH_TOLERANCE = 0.6  # maximum difference between normalized thumbnails, in units of their mean gradient


class SceneFingerprints(NamedTuple):
    """The keys of a set of scenes, and the thumbnails, camera centres and name hashes of sampled views.

    Only a thumbnail identifies a view, because scenes from one rig or renderer often have the same poses and file
    names. Centres and names only select the views to compare in a long capture.
    """

    keys: frozenset[str] = frozenset()
    thumbnails: Tensor = torch.empty(0, 3, *THUMBNAIL_SIZE, dtype=torch.uint8, device="cpu")
    centers: Tensor = torch.empty(0, 3, dtype=torch.float64, device="cpu")
    names: Tensor = torch.empty(0, dtype=torch.int64, device="cpu")  # CRC-32 of the file stems

    @classmethod
    def from_windows(cls, windows: Iterable[WindowSpec], keys: Iterable[str]) -> "SceneFingerprints":
        views_by_scene: dict[str, tuple[Scene, set[int]]] = {}
        for window in windows:
            if _needs_fingerprints(window.scene):
                views_by_scene.setdefault(window.scene.identity, (window.scene, set()))[1].update(
                    window.context, window.targets
                )
        parts = [cls(frozenset(keys))]
        for scene, views in views_by_scene.values():
            window_views = [sorted(views)[index] for index in sample_evenly(len(views), WINDOW_VIEW_COUNT)]
            loaded_views, thumbnails = _load_thumbnails(
                scene, sorted({*window_views, *sample_evenly(len(scene.index), SCENE_VIEW_COUNT)})
            )
            parts.append(
                cls(
                    frozenset(),
                    thumbnails,
                    _get_camera_centers(scene)[loaded_views],
                    _hash_view_names(scene)[loaded_views],
                )
            )
        return cls.concatenate(parts)

    @classmethod
    def concatenate(cls, parts: Sequence["SceneFingerprints"]) -> "SceneFingerprints":
        tensors = (torch.cat([part.tensors[name] for part in parts]) for name in parts[0].tensors)
        return cls(frozenset().union(*(part.keys for part in parts)), *tensors)

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The tensor fields in declaration order, by their key in a checkpoint."""
        return {"glimpses": self.thumbnails, "centers": self.centers, "names": self.names}

    def contains_scene(self, scene: Scene) -> bool:
        """Return whether `scene` has a key or an image in common with the fingerprinted scenes."""
        if not self.keys.isdisjoint(scene.keys):
            return True
        if not len(self.thumbnails) or not _needs_fingerprints(scene):
            return False
        views = sorted({*sample_evenly(len(scene.index), SAMPLED_VIEWS), *self._find_candidate_views(scene)})
        stored, mean_gradient = _normalize_thumbnails(self.thumbnails)
        query, _ = _normalize_thumbnails(_load_thumbnails(scene, views)[1])
        return bool((torch.cdist(query, stored, p=torch.inf) < MATCH_TOLERANCE * mean_gradient).any())

    def _find_candidate_views(self, scene: Scene) -> list[int]:
        from scipy.spatial import KDTree

        distances, nearest = KDTree(_get_camera_centers(scene)).query(self.centers)
        nearest_views = nearest[distances.argsort(kind="stable")[: MAX_CANDIDATE_VIEWS // 2]].tolist()
        return (
            nearest_views
            + torch.isin(_hash_view_names(scene), self.names).nonzero()[: MAX_CANDIDATE_VIEWS // 2, 0].tolist()
        )


def _needs_fingerprints(scene: Scene) -> bool:
    """Return false for rooms and Hypersim scenes, which their seed or name identifies."""
    return not isinstance(scene.source, int) and not scene.is_hypersim


def _load_thumbnails(scene: Scene, views: Sequence[int]) -> tuple[list[int], Tensor]:
    """Return the indices of the readable, non-uniform `views`, and their uint8 thumbnails [N,3,h,w]."""
    size = THUMBNAIL_SIZE[0] * POOLING_FACTOR, THUMBNAIL_SIZE[1] * POOLING_FACTOR
    loaded_views, thumbnails = [], [SceneFingerprints().thumbnails]
    for view, resized in load_resized_views(scene.index, views, size, required=False):
        if (
            _compute_mean_gradient(thumbnail := avg_pool2d(resized.images[0], POOLING_FACTOR).clamp(0, 1))
            > MIN_MEAN_GRADIENT
        ):
            loaded_views.append(view)
            thumbnails.append((255 * thumbnail).round().byte())
    return loaded_views, torch.cat(thumbnails)


def _normalize_thumbnails(thumbnails: Tensor) -> tuple[Tensor, Tensor]:
    """Return brightness- and contrast-invariant vectors [N,3hw], and their mean gradients [N]."""
    values = thumbnails.float() - thumbnails.float().mean((1, 2, 3), keepdim=True)
    values = values / values.square().mean((1, 2, 3), keepdim=True).sqrt()
    return values.flatten(1), _compute_mean_gradient(values)


def _compute_mean_gradient(thumbnails: Tensor) -> Tensor:
    return (thumbnails.diff(dim=-1).abs().mean((1, 2, 3)) + thumbnails.diff(dim=-2).abs().mean((1, 2, 3))) / 2


def _get_camera_centers(scene: Scene) -> Tensor:
    return scene.index.cameras.centers[0].detach().cpu().double()


def _hash_view_names(scene: Scene) -> Tensor:
    stems = (PurePosixPath(name).stem.encode(errors="surrogateescape") for name in scene.index.names)
    return torch.tensor([zlib.crc32(stem) for stem in stems], device="cpu")
