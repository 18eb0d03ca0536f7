"""Selection of training windows, and of held-out windows for an audit or for validation."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from ...ops.validation import check_count
from ..view_validation import ValidationOptions
from .fingerprints import SceneFingerprints
from .scenes import (
    ENDLESS_SOURCE,
    NO_VALIDATION,
    SKIPPABLE_ERRORS,
    THUMBNAIL_SIZE,
    Scene,
    SceneSources,
    ViewList,
    WindowSpec,
    as_source_list,
    compute_digest,
    find_scenes,
    hash_name,
    read_window_list,
    select_hashed_windows,
    select_scene_window,
    validate_window,
)

AUDIT_SCENE_COUNT, WINDOWS_PER_SCENE = 8, 4  # the standard audit
MAX_EAGERLY_VALIDATED_WINDOWS = 64  # larger selections are validated on first use, to reduce startup time

logger = logging.getLogger(__name__)


class WindowSelection(NamedTuple):
    windows: list[WindowSpec]
    endless: bool = False  # whether to add an unbounded stream of procedural rooms
    checks: ValidationOptions = NO_VALIDATION
    pending: bool = False  # whether validation is deferred to `get_validated_window`
    skipped: Sequence[str] = ()  # scenes and views, each with its reason

    @property
    def keys(self) -> list[str]:
        """The sorted keys of the training scenes, which held-out scenes must not have."""
        keys = {key for window in self.windows for key in window.scene.keys}
        return sorted(keys | {ENDLESS_SOURCE} if self.endless else keys)

    @property
    def digest(self) -> str:
        """A digest of the selected views that is independent of their file paths."""
        return compute_digest(
            repr([self.endless, *((w.scene.identity, w.context, w.targets) for w in self.windows)]).encode()
        )

    def compute_fingerprints(self) -> SceneFingerprints:
        return SceneFingerprints.from_windows(self.windows, self.keys)

    def get_validated_window(self, index: int) -> WindowSpec:
        """Return the validated window at `index`. Raise one of `SKIPPABLE_ERRORS` if it is unusable."""
        window = self.windows[index]
        return (
            validate_window(window, self.checks)
            if self.pending and not isinstance(window.scene.source, int)
            else window
        )


class HeldOutWindows(NamedTuple):
    scenes: list[list[WindowSpec]]
    skipped: list[str]  # each with its reason


def select_windows(
    sources: SceneSources,
    context: ViewList = None,
    targets: ViewList = None,
    windows: int | None = None,
    window_list: str | PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    checks: ValidationOptions = NO_VALIDATION,
) -> WindowSelection:
    """Select one window of a single scene, `windows` (default 4) per scene, or those of `window_list`."""
    source_list, has_explicit_views = as_source_list(sources), context is not None or bool(targets)
    if window_list is not None:
        if source_list or has_explicit_views or windows is not None:
            raise ValueError("window_list cannot be combined with sources, context, targets or windows")
        listed = read_window_list(Path(window_list).expanduser())
        if len(listed) > MAX_EAGERLY_VALIDATED_WINDOWS:
            return WindowSelection(listed, False, checks, pending=True)
        listed = [validate_window(window, checks) for window in listed]
        return WindowSelection(listed, False, checks, skipped=_list_skipped_views(listed))
    if not source_list:
        raise ValueError("pass a capture, a directory of captures, a Hypersim root, room:SEED or a window list")
    finite_sources = [source for source in source_list if str(source) != ENDLESS_SOURCE]
    scenes, endless = find_scenes(finite_sources, "train", options), len(finite_sources) < len(source_list)
    if len(scenes) == 1 and windows is None:
        window = select_scene_window(scenes[0], context, targets, checks)
        return WindowSelection([window], endless, checks, skipped=window.skipped)
    if has_explicit_views:
        raise ValueError("context and targets require exactly one scene, and cannot be combined with windows")
    count = WINDOWS_PER_SCENE if windows is None else check_count("windows", windows, 1)
    pending = count * sum(not isinstance(scene.source, int) for scene in scenes) > MAX_EAGERLY_VALIDATED_WINDOWS
    skipped: list[str] = []
    selected = [
        w
        for scene in scenes
        for w in _select_scene_windows(scene, count, NO_VALIDATION if pending else checks, skipped)
    ]
    selected = selected if targets is None else [window._replace(targets=()) for window in selected]
    if scenes and not selected:
        raise ValueError(f"none of the scenes has a window; first error: {skipped[0]}")
    return WindowSelection(
        selected, endless, checks, pending and checks.cameras, skipped + _list_skipped_views(selected)
    )


def select_held_out_windows(
    sources: SceneSources,
    training_fingerprints: SceneFingerprints,
    scenes: int = AUDIT_SCENE_COUNT,
    windows: int = WINDOWS_PER_SCENE,
    window_list: str | PathLike[str] | None = None,
    options: Mapping[str, Any] | None = None,
    checks: ValidationOptions = NO_VALIDATION,
    purpose: str = "audit",
) -> HeldOutWindows:
    """Select `windows` windows from each of the `scenes` scenes with the lowest name hashes.

    `window_list` replaces this selection. A training scene or a scene with invalid cameras raises ValueError if it was
    specified explicitly, and is skipped if it was discovered in a directory. Depth is required only if `purpose` is
    "audit".
    """
    check_count("scenes", scenes, 1)
    check_count("windows", windows, 1)
    selected: dict[str, list[WindowSpec]] = {}
    if window_list is not None or not as_source_list(sources):
        selection = select_windows(sources, window_list=window_list, checks=checks)
        for window in map(selection.get_validated_window, range(len(selection.windows))):
            if window.scene.identity not in selected or not training_fingerprints.keys.isdisjoint(window.scene.keys):
                _is_training_scene(window.scene, training_fingerprints, purpose)
            selected.setdefault(window.scene.identity, []).append(window)
        return HeldOutWindows(
            list(selected.values()),
            _list_skipped_views(w for scene_windows in selected.values() for w in scene_windows),
        )

    candidates, selected_fingerprints = find_scenes(sources, "val", options), SceneFingerprints()
    skipped: list[str] = []
    for scene in sorted(candidates, key=lambda scene: (not scene.is_explicit, hash_name(scene.name))):
        if len(selected) >= scenes and not scene.is_explicit:
            break
        if _is_training_scene(scene, training_fingerprints, purpose):
            skipped.append(f"{scene.name}: it was trained on")
        elif selected_fingerprints.contains_scene(scene):
            skipped.append(f"{scene.name}: it is a copy of a scene that is already selected")
        elif not (scene_windows := _select_scene_windows(scene, windows, checks, skipped)):
            continue
        elif purpose != "audit" or _has_depth(scene_windows):
            selected[scene.identity] = scene_windows
            selected_fingerprints = SceneFingerprints.concatenate(
                [selected_fingerprints, SceneFingerprints.from_windows(scene_windows, [scene.identity])]
            )
            skipped += _list_skipped_views(scene_windows)
        elif scene.is_explicit:
            raise ValueError(f"{scene.name}: the audit needs target views with depth")
        else:
            skipped.append(f"{scene.name}: it has no window with depth")
    if not selected:
        raise ValueError(f"no scene is left for the {purpose} ({'; '.join(skipped[:3])})")
    return HeldOutWindows(sorted(selected.values(), key=lambda scene_windows: scene_windows[0].scene.name), skipped)


def warn_skipped(reasons: Iterable[str]) -> None:
    for reason in reasons:
        logger.warning("skipped %s", reason)


def _list_skipped_views(windows: Iterable[WindowSpec]) -> list[str]:
    return list(dict.fromkeys(view for window in windows for view in window.skipped))


def _select_scene_windows(scene: Scene, count: int, checks: ValidationOptions, skipped: list[str]) -> list[WindowSpec]:
    """Select the windows of `scene`. On failure, raise if it is explicit, or else append to `skipped`."""
    try:
        return select_hashed_windows(scene, count, checks)
    except SKIPPABLE_ERRORS as error:
        if scene.is_explicit:
            raise
        skipped.append(str(error))
        return []


def _has_depth(windows: list[WindowSpec]) -> bool:
    return any(window.load(THUMBNAIL_SIZE).targets.depth is not None for window in windows)


def _is_training_scene(scene: Scene, training_fingerprints: SceneFingerprints, purpose: str) -> bool:
    is_match = training_fingerprints.contains_scene(scene)
    if is_match and scene.is_explicit:
        raise ValueError(f"{scene.name}: the model trains on this scene, and the {purpose} must be held out")
    return is_match
