"""Render a saved state from given cameras, or along an orbit or a camera path."""

import json
import logging
import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from ...data import CaptureIndex, WrongCameras, open_capture
from ...data.camera_check import CameraChecker
from ...data.camera_check.hypotheses import propose_convention_fixes
from ...data.camera_check.residuals import CameraArrays
from ...data.capture import ViewSpec, expand_view_spec, resolve_view_indices
from ...data.loading import resolve_output_size
from ...data.validation import add_path_context, check_pixel_count, check_view_count
from ...data.view_selection import sample_evenly
from ...data.view_validation import OVERRIDE_HINT
from ...export.animation import ANIMATION_SUFFIXES, AnimationWriter
from ...export.camera_path import compute_normalization, detect_path_frame, parse_camera_path, read_normalization
from ...export.cameras_file import ViewNames, parse_cameras, serialize_cameras
from ...export.orbit import compute_angular_span, make_orbit_cameras, make_overview_camera
from ...export.report.panels import (
    MAPS_FILE,
    MIN_DISPLAY_VISIBILITY,
    MapWriter,
    get_view_directory,
    make_color_panel,
    make_map_panels,
)
from ...export.surfaces import convert_to_rgb
from ...files import write_json
from ...geometry import Cameras
from ...jobs import Job
from ...ops import use_backend
from ...scene import Rendering, SceneState
from ...scene.rendering import check_background_color, get_sampling_options, render_views
from ...scene.storage import load_cameras
from .inputs import read_inputs, resolve_state_path
from .results import check_samples, load_single_scene

CHECKED_VIEW_COUNT = 6  # views that are checked against their images
SAMPLED_CAMERA_COUNT = 64  # cameras that are checked against the state
CONVENTION_FIX_COUNT = 3  # other axes, an inverted pose, and both
MIN_VISIBLE_FRACTION = 0.1  # a camera sees the state if more than this fraction of its surface points is in view
MIN_CAMERA_FRACTION = 0.8  # more than this fraction of the cameras must agree with a convention

CAMERAS_FILE = "cameras.json"

ORBIT_FRAMES = 24
ORBIT_OUTPUTS = "rgb", "depth", "normal"
ORBIT_FRAME_RATE = 12.5  # frames per second
PREVIEW_SIZE = (24, 32)
PREVIEW_VIEWS = 8

MAX_PATH_GIF_SIDE = 480  # pixels
MAX_PATH_MAP_PIXELS = 2**25  # over all frames, about 2 GB of maps; by default a larger camera path gets only videos
PATH_FRAME_CHOICES = "nerfstudio, world or the path of a dataparser_transforms.json"
WORLD_FRAME_WARNING = (
    "the camera path is read in the world frame, where it is near the photos; --path-frame nerfstudio overrides this"
)
APPROXIMATE_FRAME_WARNING = (
    "the result does not record its target cameras, so nerfstudio's frame is estimated from the context cameras; "
    "for the exact frame, pass the run's dataparser_transforms.json as --path-frame"
)

PathFrame = str | PathLike[str]

logger = logging.getLogger(__name__)


# Camera validation: against the capture's images if it has any, and otherwise against the state.


def check_cameras_against_images(index: CaptureIndex, views: list[int]) -> bool:
    """Raise `WrongCameras` if the cameras near `views[0]` contradict their images. Return whether they are verified."""
    start = max(min(views[0] - CHECKED_VIEW_COUNT // 2, len(index) - CHECKED_VIEW_COUNT), 0)
    result = CameraChecker(index, depth=False).check(
        range(len(index))[start : start + CHECKED_VIEW_COUNT], required=False
    )
    if result.verdict == "wrong":
        raise WrongCameras(f"{index.path}: {result.message}. {OVERRIDE_HINT}")
    return result.verdict == "right"


def check_cameras_face_state(name: str, format: str, cameras: Cameras, state_cameras: Cameras, surface: Tensor) -> None:
    """Raise `WrongCameras` if no camera sees `surface` [N,3], but most would in another convention.

    Cameras that only face away pass, since their up direction agrees with `state_cameras`.
    """
    cameras = cameras[:, sample_evenly(cameras.views, SAMPLED_CAMERA_COUNT)].to(torch.float64)
    down = state_cameras.cam_to_world[0, :, :3, 1].double().mean(0).numpy()

    def is_upright(poses: np.ndarray) -> np.ndarray:
        return poses[:, :3, 1] @ down > 0

    def is_surface_visible(poses: np.ndarray) -> np.ndarray:
        candidates = Cameras(cameras.intrinsics, torch.from_numpy(poses)[None], cameras.image_size, validate=False)
        return (candidates.project(surface[None].double()).seen[0].double().mean(1) > MIN_VISIBLE_FRACTION).numpy()

    arrays = CameraArrays(cameras.intrinsics[0].numpy(), cameras.cam_to_world[0].numpy())
    if is_surface_visible(arrays.poses).any() or is_upright(arrays.poses).mean() > MIN_CAMERA_FRACTION:
        return
    for fix in islice(propose_convention_fixes(arrays, format), CONVENTION_FIX_COUNT):
        if (is_surface_visible(fix.corrected.poses) & is_upright(fix.corrected.poses)).mean() > MIN_CAMERA_FRACTION:
            raise WrongCameras(f"{name}: no camera sees the state; {fix.text}. {OVERRIDE_HINT}")


def check_path_faces_state(name: str, cameras: Cameras, surface: Tensor) -> None:
    """Raise `WrongCameras` if no camera of a path sees any of `surface` [N,3], as in the wrong coordinate frame."""
    cameras = cameras[:, sample_evenly(cameras.views, SAMPLED_CAMERA_COUNT)]
    if len(surface) and not cameras.project(surface[None].double()).seen.any():
        raise WrongCameras(
            f"{name}: no camera sees the state; set --path-frame to {PATH_FRAME_CHOICES}. {OVERRIDE_HINT}"
        )


# Loading the cameras to render.


class CameraSequence(NamedTuple):
    cameras: Cameras  # [1,V], on the CPU
    names: ViewNames
    animation: str | None = None  # the name of the video files, if the cameras are the frames of one
    frame_rate: float = ORBIT_FRAME_RATE


def load_render_cameras(
    source: Cameras | str | PathLike[str],
    views: ViewSpec | None,
    options: Mapping[str, Any],
    state_path: Path,
    path_frame: PathFrame | None = None,
    load_state_geometry: Callable[[], tuple[Cameras, Tensor] | None] | None = None,
) -> CameraSequence:
    """Return the selected cameras in the state's world frame.

    Args:
        source: a `Cameras`, or the path of a capture, a cameras.json or a camera path.
        views: the views to select; by default all.
        options: passed to `open_capture`.
        state_path: the state file, whose cameras define nerfstudio's frame.
        path_frame: as in `render_state`.
        load_state_geometry: returns the state's cameras and surface points, or None if it has no cameras. If given,
            cameras from a file are validated.
    """
    index, camera_path = None, None
    if isinstance(source, Cameras):
        cameras, names = source, {view: str(view) for view in range(source.views)}
    elif document := _read_cameras_document(path := _resolve_cameras_file(Path(source).expanduser())):
        with add_path_context(path, KeyError, TypeError):
            if given := [option for option, value in options.items() if value is not None]:
                raise ValueError(f"the option {given[0]!r} does not apply to a {CAMERAS_FILE} or a camera path")
            if "camera_path" in document:
                camera_path = parse_camera_path(document)
            else:
                cameras, names = parse_cameras(document)
        if camera_path is not None:
            cameras = _convert_path_to_world(camera_path.cameras, path_frame, state_path)
            names = {view: f"path {view}" for view in range(cameras.views)}
    else:
        index = open_capture(path, images=False, **options)
        cameras, names = index.cameras, dict(enumerate(index.names))
    if path_frame is not None and camera_path is None:
        raise ValueError(f"path_frame={str(path_frame)!r} requires cameras to be a nerfstudio camera path")
    positions = list(range(len(names))) if views is None else _resolve_positions(views, names)
    check_view_count(len(positions))
    if load_state_geometry is not None and not isinstance(source, Cameras):
        is_verified = index is not None and check_cameras_against_images(index, positions)
        if not is_verified and (geometry := load_state_geometry()):
            check_cameras_face_state(str(source), "" if index is None else index.format, cameras, *geometry)
            if camera_path is not None:
                check_path_faces_state(str(source), cameras, geometry[1])
    entries = list(names.items())
    sequence = CameraSequence(cameras[:, positions].to("cpu"), dict(entries[position] for position in positions))
    return sequence if camera_path is None else sequence._replace(animation="path", frame_rate=camera_path.frame_rate)


def _resolve_cameras_file(path: Path) -> Path:
    """Return the cameras.json in `path` if that is an output directory of `render`, and otherwise `path`."""
    is_render_output = (path / "views").is_dir() or any((path / f"{name}.mp4").is_file() for name in ("orbit", "path"))
    return path / CAMERAS_FILE if is_render_output and _read_cameras_document(path / CAMERAS_FILE) else path


def _read_cameras_document(path: Path) -> dict[str, Any] | None:
    """Parse a cameras.json, under any name, or a camera path. Return None for what `open_capture` should handle."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    try:
        document = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        return None
    is_cameras_document = (
        isinstance(document, dict)
        and document.keys() & {"views", "camera_path"}
        and not document.keys() & {"frames", "metrics"}
    )
    return document if is_cameras_document else None


def _convert_path_to_world(cameras: Cameras, path_frame: PathFrame | None, state_path: Path) -> Cameras:
    """Convert the `cameras` of a camera path from `path_frame`, which is detected if None, to the state's frame."""
    if path_frame == "world":
        return cameras
    inputs = read_inputs(state_path)
    if path_frame is not None and path_frame != "nerfstudio":
        if not (path := Path(path_frame).expanduser()).is_file():
            raise ValueError(f"path_frame must be {PATH_FRAME_CHOICES}, not {str(path_frame)!r}")
        applied_transform = torch.eye(4).double() if inputs is None else inputs.applied_transform
        return read_normalization(path, applied_transform).restore_cameras(cameras)
    if inputs is None:
        raise ValueError(f"{state_path} has no cameras, so path_frame must be world or a dataparser_transforms.json")
    if path_frame is None and detect_path_frame(cameras, inputs.cameras) == "world":
        logger.warning(WORLD_FRAME_WARNING)
        return cameras
    if inputs.cameras.views < len(inputs.views):
        logger.warning(APPROXIMATE_FRAME_WARNING)
    return compute_normalization(inputs.cameras).restore_cameras(cameras)


def _resolve_positions(views: ViewSpec, names: ViewNames) -> list[int]:
    """Return the distinct positions of `views` in `names`. A cameras.json may hold a subset of a capture's indices."""
    indices, name_list = list(names), list(names.values())
    if indices != list(range(len(indices))):
        positions = {index: position for position, index in enumerate(indices)}
        requested = expand_view_spec(views, name_list, indices)
        if missing := [view for view in requested if not isinstance(view, str) and view not in positions]:
            raise ValueError(f"there is no view {missing[0]}; these cameras are views {reprlib.repr(indices)}")
        views = [view if isinstance(view, str) else positions[view] for view in requested]
    return list(dict.fromkeys(resolve_view_indices(views, name_list)))


# The `render` command.


def render_state(
    state: str | PathLike[str],
    out: str | PathLike[str],
    *,
    cameras: Cameras | str | PathLike[str] | None = None,
    views: ViewSpec | None = None,
    frames: int | None = None,
    degrees: float | None = None,
    width: int | None = None,
    samples: int | None = None,
    background: float | Sequence[float] | None = None,
    path_frame: PathFrame | None = None,
    maps: bool | None = None,
    **options: Any,
) -> Cameras:
    """Render a saved state and write the maps of each camera and, for an orbit or a camera path, an MP4 and a GIF.

    Args:
        state: a state file, or an output directory of `reconstruct_capture`.
        out: the output directory.
        cameras: cameras in the state's world frame, or the path of a capture, a cameras.json or a nerfstudio camera
            path. If None, the cameras follow an orbit.
        views: which of `cameras` to render, by index or name; by default all. Frames need no image.
        frames: the number of frames of the orbit; by default 24.
        degrees: the orbit's azimuth range; 360 is a full revolution. By default it is the range of the views that the
            state was built from.
        width: the image width in pixels; by default that of the cameras.
        samples: samples per ray. By default the state's own step size is used, if it has one.
        background: a grey level or a colour, from 0 to 1. By default the state's own, or black if it has none.
        path_frame: the coordinate frame of a camera path: "nerfstudio" for that tool's default normalization of the
            result's cameras, "world", or the path of a run's dataparser_transforms.json. The default is "nerfstudio",
            unless the path is much nearer to the photos in the world frame.
        maps: whether to write the maps of a video's frames; by default, unless a camera path exceeds 2^25 pixels.
        options: passed to `Job`, such as `device`, `overwrite` and `check_cameras`.

    Returns:
        The rendered cameras [1,V].

    Raises:
        ValueError: if the options are out of range or conflict, or the state's batch size is not 1.
        WrongCameras: if cameras from a file contradict their images, or are in another convention.
        FileExistsError: if `out` holds a previous result and `overwrite` is not set, or a conflicting file.

    Examples:
        >>> render_state("result", "orbit", frames=12).views  # doctest: +SKIP
        12
    """
    _check_request(cameras, views, frames, degrees, path_frame)
    check_samples(samples)
    job, path = Job(**options), resolve_state_path(state)
    scene = load_single_scene(path, job.device)
    if background is not None and not all(
        0 <= value <= 1 for value in check_background_color(background, scene.channels)
    ):
        raise ValueError(f"background values must be between 0 and 1, not {background}")
    sampling = get_sampling_options(scene, samples)

    def load_state_geometry() -> tuple[Cameras, Tensor] | None:
        state_cameras = load_cameras(path)
        with use_backend(job.backend):
            return (
                None
                if state_cameras is None
                else (state_cameras, _sample_surface_points(scene, state_cameras, sampling))
            )

    if cameras is None:
        orbit = _make_orbit(scene, load_state_geometry(), frames or ORBIT_FRAMES, degrees)
        sequence = CameraSequence(orbit, {view: f"orbit {view}" for view in range(orbit.views)}, "orbit")
    else:
        sequence = load_render_cameras(
            cameras, views, job.capture_options, path, path_frame, load_state_geometry if job.check_cameras else None
        )
    render_cameras, names, animation, frame_rate = sequence
    size = resolve_output_size(width, None, render_cameras.image_size) or render_cameras.image_size
    check_pixel_count(render_cameras.views if cameras is None else 1, size)  # only an orbit's GIF has full-size frames
    render_cameras = render_cameras.resized(size)
    if maps is None:
        maps = animation != "path" or render_cameras.views * math.prod(size) <= MAX_PATH_MAP_PIXELS
    if not maps and animation is None:
        raise ValueError("maps can be off only for an orbit or a camera path, which are written as videos")

    files = [CAMERAS_FILE, *(f"{get_view_directory(view)}/{MAPS_FILE}" for view in names if maps)]
    files += [f"{animation}{suffix}" for suffix in ANIMATION_SUFFIXES if animation]
    with job.open_output(out, "render", files) as directory:
        job.progress("Rendering", 0, render_cameras.views)
        depths = torch.cat(
            [
                view.depth[view.visibility > MIN_DISPLAY_VISIBILITY]
                for view in _render_previews(scene, render_cameras, sampling)
            ]
        )
        writer = MapWriter(directory, scene.grid, render_cameras, depths)
        video = AnimationWriter(frame_rate, MAX_PATH_GIF_SIDE if animation == "path" else None)
        outputs = Rendering._fields if maps or animation == "orbit" else ("rgb",)
        renderings = render_views(scene, render_cameras, sampling, outputs, background)
        for position, (view, rendering) in enumerate(zip(names, renderings, strict=True)):
            camera = render_cameras[:, position]
            panels = writer.write(view, rendering, camera) if maps else None
            if animation == "orbit":
                panels = panels or make_map_panels(rendering, camera, scene.grid, writer.depth_scale)
                images = [np.asarray(panels[name].image.convert("RGB")) for name in ORBIT_OUTPUTS]
                video.add_frame(Image.fromarray(np.hstack(images)))
            elif animation == "path":
                video.add_frame(make_color_panel("", convert_to_rgb(rendering.rgb[0, 0], 0)).image)
            job.progress("Rendering", position + 1, render_cameras.views)
        if animation is not None:
            video.write_files(directory / animation)
        document = {"depth_files": writer.depth_files if maps else None, **serialize_cameras(render_cameras, names)}
        write_json(directory / CAMERAS_FILE, document)
    return render_cameras


def _check_request(
    cameras: object, views: ViewSpec | None, frames: int | None, degrees: float | None, path_frame: PathFrame | None
) -> None:
    if cameras is not None and (frames is not None or degrees is not None):
        raise ValueError("give cameras or an orbit (frames, degrees), not both")
    if cameras is None and views is not None:
        raise ValueError(f"views={views!r} requires cameras, but cameras is None")
    if cameras is None and path_frame is not None:
        raise ValueError(f"path_frame={str(path_frame)!r} requires cameras, but cameras is None")
    if frames is not None:
        check_view_count(frames)
        if frames < 1:
            raise ValueError(f"an orbit needs at least 1 frame, but frames={frames}")
    if degrees is not None and not 0 < degrees <= 360:
        raise ValueError(f"degrees must be above 0 and at most 360, not {degrees}")


def _make_orbit(
    state: SceneState, state_geometry: tuple[Cameras, Tensor] | None, frames: int, degrees: float | None
) -> Cameras:
    """Return an orbit around the median surface point or, if `state_geometry` is None, around the box's centre."""
    pivot = state.grid.bounds[0].double().mean(0).cpu()
    if state_geometry is None:
        return make_orbit_cameras(make_overview_camera(state.grid), pivot, frames, degrees or 360)
    state_cameras, points = state_geometry
    pivot = points.double().median(0).values if points.numel() else pivot
    return make_orbit_cameras(state_cameras, pivot, frames, degrees or compute_angular_span(state_cameras, pivot))


def _sample_surface_points(state: SceneState, cameras: Cameras, sampling: dict[str, Any]) -> Tensor:
    """Return surface points [N,3] from low-resolution renderings of `cameras`."""
    previews = _render_previews(state, cameras, sampling)
    return torch.cat([view.point[0, 0][:, view.visibility[0, 0, 0] > MIN_DISPLAY_VISIBILITY] for view in previews], 1).T


def _render_previews(state: SceneState, cameras: Cameras, sampling: dict[str, Any]) -> Iterator[Rendering]:
    preview_cameras = cameras[:, :: max(cameras.views // PREVIEW_VIEWS, 1)].resized(PREVIEW_SIZE)
    return render_views(state, preview_cameras, sampling, ("depth", "point", "visibility"))
