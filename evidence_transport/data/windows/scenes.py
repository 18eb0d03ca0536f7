"""Scenes, their windows of context and target views, and saved window lists."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...geometry.projection import apply_matrix, invert_3x3
from ...precision import normalize_intensities
from ..camera_check import WrongCameras
from ..capture import Capture, resolve_view_indices
from ..discovery import is_capture, open_capture
from ..formats.hypersim import find_scene_directories, hypersim_scenes, is_hypersim_root, normalize_camera_name
from ..index import CaptureIndex
from ..room import procedural_room
from ..validation import add_path_context
from ..view_selection import ViewSelectionError
from ..view_validation import ValidationOptions, ViewCountOrIndices, ViewSelector

SceneSource = str | PathLike[str] | Capture
SceneSources = SceneSource | Iterable[SceneSource]

ViewList = Sequence[int | str] | None

ENDLESS_SOURCE = "room:endless"
FIRST_ENDLESS_SEED = 10**9  # lower bound of the seeds of room:endless
ROOM_PATTERN = re.compile(r"room:(\d+)(?:-(\d+))?")
MAX_ROOMS = 100_000
THUMBNAIL_SIZE = (8, 10)

CONTEXT_VIEW_COUNT, TARGET_VIEW_COUNT = 4, 2

MAX_WINDOW_VIEWS = 32
HYPERSIM_GATE_SCENE = "ai_001_001"
NO_VALIDATION = ValidationOptions(cameras=False)
WINDOW_LIST_VERSION = 1

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Scene:
    """A capture on disk or in memory, or a procedural room."""

    name: str
    source: Path | Capture | int  # an integer is a room's seed
    options: Mapping[str, Any] = field(default_factory=dict)  # keyword arguments of `open_capture`
    is_explicit: bool = True  # false if discovered in a directory of scenes

    @cached_property
    def index(self) -> CaptureIndex | Capture:
        """The capture's index or the capture itself; both provide `names` and `cameras`."""
        if isinstance(self.source, Path):
            return open_capture(self.source, **self.options)
        return procedural_room(self.source, size=THUMBNAIL_SIZE) if isinstance(self.source, int) else self.source

    def __getstate__(self) -> dict[str, Any]:
        """Exclude the cached `index` from pickling; each loader process reopens the capture."""
        return {name: value for name, value in vars(self).items() if name != "index"}

    @property
    def is_hypersim(self) -> bool:
        return isinstance(self.source, Path) and getattr(self.index, "format", None) == "hypersim"

    def load(self, views: Sequence[int], context: Sequence[int], size: tuple[int, int]) -> Capture:
        """Load `views` at `size` (h, w). An in-memory capture is not resized."""
        if isinstance(self.source, int):
            return procedural_room(self.source, size=size).select(views)
        if isinstance(self.index, Capture):
            return self.index.select(views)
        return self.index.load(views, size=size, context=context)

    def make_view_selector(self, checks: ValidationOptions) -> ViewSelector:
        """Create a view selector. Rooms and Hypersim splits have exact cameras, so they skip the camera check."""
        is_synthetic = isinstance(self.source, int) or (self.is_hypersim and not self.is_explicit)
        return ViewSelector(self.index, self.name, ValidationOptions(cameras=False) if is_synthetic else checks)

    @cached_property
    def identity(self) -> str:
        """A key that is invariant to moving or renaming: a digest of the poses and the first thumbnail."""
        if isinstance(self.source, int):
            return f"room:{self.source}"
        if self.is_hypersim:
            return f"hypersim:{self.name}"
        thumbnail = self.load([0], [0], THUMBNAIL_SIZE).images
        parts = self.index.cameras.cam_to_world.float(), (thumbnail * 16).to(torch.uint8)
        return "capture:" + compute_digest(b"".join(part.cpu().numpy().tobytes() for part in parts))

    @property
    def keys(self) -> set[str]:
        """Scenes with a common key are the same scene. The directory key links the split files of one capture."""
        if isinstance(self.source, int) and self.source >= FIRST_ENDLESS_SEED:
            return {self.identity, ENDLESS_SOURCE}
        if not isinstance(self.source, Path):
            return {self.identity}
        return {self.identity, "folder:" + compute_digest(bytes(_get_capture_directory(self.source)))}


def compute_digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def as_source_list(sources: SceneSources) -> list[SceneSource]:
    return [sources] if isinstance(sources, str | PathLike | Capture) else list(sources)


def find_scenes(sources: SceneSources, split: str, options: Mapping[str, Any] | None = None) -> list[Scene]:
    """Expand `sources` into scenes.

    Args:
        sources: captures, directories of captures, Hypersim roots, "room:SEED" or "room:FIRST-LAST".
        split: the official split to use from a Hypersim root.
        options: keyword arguments of `open_capture`.
    """
    scenes = []
    for index, source in enumerate(as_source_list(sources)):
        if isinstance(source, Capture):
            scenes.append(Scene(f"capture {index}", source))
        elif str(source).startswith("room:"):
            scenes += _parse_rooms(str(source))
        elif is_hypersim_root(source):
            scenes += _find_hypersim_scenes(Path(source), split, options or {})
        else:
            scenes += _find_capture_scenes(Path(source).expanduser(), options or {})
    return scenes


def make_room_scene(seed: int, is_explicit: bool = True) -> Scene:
    return Scene(f"room:{seed}", seed, is_explicit=is_explicit)


def _parse_rooms(text: str) -> list[Scene]:
    match = ROOM_PATTERN.fullmatch(text)
    seeds = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
    if not seeds or seeds[MAX_ROOMS:]:
        raise ValueError(
            f"{text}: expected room:SEED, room:FIRST-LAST for up to {MAX_ROOMS:,} rooms "
            f"or, for training only, {ENDLESS_SOURCE}"
        )
    return [make_room_scene(seed, len(seeds) == 1) for seed in seeds]


def _find_hypersim_scenes(root: Path, split: str, options: Mapping[str, Any]) -> list[Scene]:
    """Return every trajectory of the train split, or the first per scene otherwise, filtered by `options`."""
    scenes, requested_camera = [], options.get("camera")
    for scene in hypersim_scenes(root, split):
        cameras = [
            name
            for name in scene.cameras
            if requested_camera is None or name == normalize_camera_name(requested_camera)
        ]
        cameras = cameras if split == "train" else cameras[:1]
        scenes += [
            Scene(scene.name, scene.path, {**options, "camera": camera}, is_explicit=False) for camera in cameras
        ]
    if not scenes:
        frames = (
            "colour frames"
            if requested_camera is None
            else f"colour frames from {normalize_camera_name(requested_camera)}"
        )
        raise ValueError(f"{root}: no scene of the {split} split has {frames}; pass a scene directory instead")
    return scenes


def _find_capture_scenes(path: Path, options: Mapping[str, Any]) -> list[Scene]:
    """Return the capture at `path` or, if there is none, the captures in its subdirectories."""
    directories = sorted(filter(is_capture, path.iterdir())) if path.is_dir() and not is_capture(path) else []
    scenes = [
        Scene(directory.name, directory, options, is_explicit=False) for directory in directories if directory.is_dir()
    ]
    return scenes or [Scene(_get_capture_directory(path).name, path, options)]


def _get_capture_directory(path: Path) -> Path:
    return path.resolve().parent if path.is_file() else path.resolve()


class UnusableWindowError(ValueError):
    """A window has no usable data for training or evaluation."""


SKIPPABLE_ERRORS = (UnusableWindowError, WrongCameras)  # errors that skip one window or scene instead of the job


class Window(NamedTuple):
    """Loaded context and target views, in the frame of the first context camera."""

    name: str
    context: Capture
    targets: Capture

    def to(self, device: torch.device) -> "Window":
        return Window(self.name, self.context.to(device), self.targets.to(device))


class WindowSpec(NamedTuple):
    """The view indices of a window, before loading."""

    scene: Scene
    context: tuple[int, ...]
    targets: tuple[int, ...]  # if empty, the context views are scored
    skipped: tuple[str, ...] = ()  # skipped views of the scene, each with the reason

    def __str__(self) -> str:
        context, targets = (",".join(map(str, views)) or "none" for views in (self.context, self.targets))
        return f"{self.scene.name} (context {context}; targets {targets})"

    def load(self, size: tuple[int, int]) -> Window:
        views = _transform_to_first_camera(self.scene.load([*self.context, *self.targets], self.context, size))
        context = views.select(slice(len(self.context)))
        return Window(str(self), context, views.select(slice(len(context), None)) if self.targets else context)


def check_window_size(view_count: int) -> None:
    if view_count > MAX_WINDOW_VIEWS:
        raise ValueError(f"a window can have at most {MAX_WINDOW_VIEWS} views, not {view_count}")


def _transform_to_first_camera(views: Capture) -> Capture:
    normals = views.normals
    if normals is not None:
        rotation = invert_3x3(views.cameras.cam_to_world[0, 0, :3, :3]).to(normals.dtype)
        normals = apply_matrix(rotation, normals.movedim(2, -1)).movedim(-1, 2).contiguous()
    images = normalize_intensities(views.images).float()
    depth = None if views.depth is None else views.depth.float()
    cameras = views.cameras.relative_to(0).to(torch.float32)
    return replace(views, images=images, cameras=cameras, depth=depth, normals=normals, points=None)


# Window selection.


def select_single_window(
    source: SceneSource,
    context: ViewList = None,
    targets: ViewList = None,
    options: Mapping[str, Any] | None = None,
    checks: ValidationOptions = NO_VALIDATION,
) -> WindowSpec:
    """Select the window of one capture. For a Hypersim root it is frames 0-5 of ai_001_001."""
    return select_scene_window(resolve_single_scene(source, options), context, targets, checks)


def resolve_single_scene(source: SceneSource, options: Mapping[str, Any] | None) -> Scene:
    if not isinstance(source, Capture) and is_hypersim_root(source):
        source = find_scene_directories(Path(source).expanduser())[0].with_name(HYPERSIM_GATE_SCENE)
        if not source.is_dir():
            raise ValueError(f"{source}: the gate's scene is missing; pass another scene directory instead")
    scenes = find_scenes(source, "train", options)
    if len(scenes) > 1:
        raise ValueError(f"{source}: contains {len(scenes)} scenes; specify one, such as {scenes[0].name}")
    return scenes[0]


def select_scene_window(
    scene: Scene, context: ViewList = None, targets: ViewList = None, checks: ValidationOptions = NO_VALIDATION
) -> WindowSpec:
    """Select a window, choosing unspecified views from the poses. Rooms and Hypersim default to views 0-5."""
    context_views: ViewCountOrIndices
    target_views: ViewCountOrIndices
    if context is None and not targets and (isinstance(scene.source, int) or scene.is_hypersim):
        window = _make_consecutive_window(scene, 0)
        context_views, target_views = window.context, window.targets if targets is None else ()
        if isinstance(scene.source, int):
            return WindowSpec(scene, context_views, target_views)
    else:
        names = scene.index.names
        with add_path_context(Path(scene.name)):
            context_views = CONTEXT_VIEW_COUNT if context is None else resolve_view_indices(context, names)
            target_views = (
                TARGET_VIEW_COUNT if targets is None else resolve_view_indices(targets, names) if targets else []
            )
            check_window_size(
                sum(views if isinstance(views, int) else len(views) for views in (context_views, target_views))
            )
    selector = scene.make_view_selector(checks)
    try:
        return _select_window(scene, selector, context_views, target_views)
    except ViewSelectionError as error:
        raise ValueError(f"{scene.name}: {error}") from error


def select_hashed_windows(scene: Scene, count: int, checks: ValidationOptions = NO_VALIDATION) -> list[WindowSpec]:
    """Select up to `count` distinct windows, ordered by the hash of the scene name and start frame.

    A Hypersim window is six consecutive frames; other windows are selected around the start frame. A room has one
    window.

    Raises:
        UnusableWindowError: if the scene has no window.
        WrongCameras: if the camera check fails.
    """
    if isinstance(scene.source, int):
        return [_make_consecutive_window(scene, 0)]
    names, selector = scene.index.names, scene.make_view_selector(checks)
    if len(names) < CONTEXT_VIEW_COUNT + TARGET_VIEW_COUNT:
        raise UnusableWindowError(
            f"{scene.name}: a window needs {CONTEXT_VIEW_COUNT + TARGET_VIEW_COUNT} views, and there are {len(names)}"
        )
    starts = (
        range(len(names) - (CONTEXT_VIEW_COUNT + TARGET_VIEW_COUNT - 1))
        if scene.is_hypersim
        else selector.get_distinct_views()
    )
    windows: dict[frozenset[int], WindowSpec] = {}
    for start in sorted(starts, key=lambda start: hash_name(f"{scene.name}:{names[start]}"))[: 4 * count]:
        try:
            if scene.is_hypersim:
                window = _select_window(scene, selector, *_make_consecutive_window(scene, start)[1:3])
            else:
                window = _select_window(scene, selector, CONTEXT_VIEW_COUNT, TARGET_VIEW_COUNT, start)
        except ViewSelectionError as error:
            last_error = str(error)
            continue
        windows.setdefault(frozenset(window.context), window)
        if len(windows) == count:
            break
    if not windows:
        raise UnusableWindowError(f"{scene.name}: {last_error}")
    return list(windows.values())


def validate_window(window: WindowSpec, checks: ValidationOptions) -> WindowSpec:
    """Return `window` without its invalid views. Raise one of `SKIPPABLE_ERRORS` if it is unusable."""
    try:
        return _select_window(window.scene, window.scene.make_view_selector(checks), window.context, window.targets)
    except ViewSelectionError as error:
        raise UnusableWindowError(f"{window}: {error}") from error


def hash_name(name: str) -> str:
    return compute_digest(name.encode(errors="surrogateescape"))


def _make_consecutive_window(scene: Scene, start: int) -> WindowSpec:
    views = tuple(range(start, start + CONTEXT_VIEW_COUNT + TARGET_VIEW_COUNT))
    if scene.is_hypersim and views[-1] >= len(scene.index):
        raise ValueError(f"{scene.name}: a window needs {len(views)} views, and there are {len(scene.index)}")
    return WindowSpec(scene, views[:CONTEXT_VIEW_COUNT], views[CONTEXT_VIEW_COUNT:])


def _select_window(
    scene: Scene,
    selector: ViewSelector,
    context: ViewCountOrIndices,
    targets: ViewCountOrIndices,
    anchor: int | None = None,
) -> WindowSpec:
    previous_warning = selector.warning
    selected = selector.select_views(context, targets, anchor, min_targets=1)
    if selector.warning and not previous_warning:
        logger.warning("%s", selector.warning)
    skipped = tuple(f"{scene.name}: {view}" for view in selector.skipped)
    return WindowSpec(scene, tuple(selected.context), tuple(selected.targets), skipped)


# Serialization of window lists, such as a run's windows.json.


def serialize_windows(windows: Sequence[WindowSpec]) -> dict[str, Any]:
    """Return `windows` as a JSON-serializable dictionary that identifies views by name."""
    return {"version": WINDOW_LIST_VERSION, "windows": [_serialize_window(window) for window in windows]}


def read_window_list(path: Path) -> list[WindowSpec]:
    with add_path_context(path, KeyError, TypeError):
        content = json.loads(path.read_bytes())
        if content["version"] != WINDOW_LIST_VERSION:
            raise ValueError(f"the window list has version {content['version']!r}; expected {WINDOW_LIST_VERSION}")
        if not content["windows"]:
            raise ValueError("the window list is empty")
        return [deserialize_window(resolve_single_scene(w["source"], w.get("options")), w) for w in content["windows"]]


def deserialize_window(scene: Scene, record: Mapping[str, Any]) -> WindowSpec:
    """Return the window that `record` describes, without validating its views."""
    names = scene.index.names
    with add_path_context(Path(scene.name)):
        context = resolve_view_indices(record["context"], names)
        targets = resolve_view_indices(record["targets"], names) if record["targets"] else []
        check_window_size(len(context + targets))
    return WindowSpec(scene, tuple(context), tuple(targets))


def _serialize_window(window: WindowSpec) -> dict[str, Any]:
    scene, names = window.scene, window.scene.index.names
    source = str(scene.source.resolve()) if isinstance(scene.source, Path) else scene.name
    views = {"context": [names[i] for i in window.context], "targets": [names[i] for i in window.targets]}
    given_options = {name: value for name, value in scene.options.items() if value is not None}
    options = {name: str(value) if isinstance(value, Path) else value for name, value in given_options.items()}
    return {"scene": scene.name, "source": source, "options": options, **views}
