"""The record of a result's inputs: its views, their masks and the location of their photos."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple
from zipfile import BadZipFile

import numpy as np
import torch
from torch import Tensor

from ...data import Capture
from ...data.formats import transforms
from ...data.validation import add_path_context
from ...export.camera_path import parse_rigid_transform
from ...export.cameras_file import parse_cameras, serialize_cameras
from ...export.dataset import concatenate_cameras, make_file_names, write_photos, write_transforms
from ...export.surfaces import ConfidenceThresholds
from ...files import add_write_context, write_json
from ...geometry import Cameras
from ...scene.storage import load_cameras
from .views import ViewInfo, ViewSelection

STATE_FILE, METRICS_FILE, INPUTS_FILE, MASKS_FILE = "state.safetensors", "metrics.json", "inputs.json", "masks.npz"
PHOTOS_DIRECTORY = "photos"  # a copy of a capture that has no location


class CaptureLocation(NamedTuple):
    """The arguments of `open_capture` that give a result's views."""

    path: Path
    options: Mapping[str, Any]


@dataclass(frozen=True)
class ResultInputs:
    """The recorded views, cameras and export settings of a state file."""

    views: list[ViewInfo]  # the context, then the targets
    cameras: Cameras  # of the first `cameras.views` views; without inputs.json, the targets have no cameras
    thresholds: ConfidenceThresholds = field(default_factory=ConfidenceThresholds)
    samples: int | None = None  # per ray
    location: CaptureLocation | None = None
    masks_path: Path | None = None
    # [4,4], from the frame of the capture's original poses to the world; see `_read_applied_transform`
    applied_transform: Tensor = field(default_factory=lambda: torch.eye(4, dtype=torch.float64))

    @property
    def context_count(self) -> int:
        return sum(view.role == "context" for view in self.views)

    def load_masks(self) -> Tensor | None:
        """Return the masks [1,V,h,w] of the context views, or None if none were recorded."""
        if self.masks_path is None:
            return None
        shape = 1, self.context_count, *self.cameras.image_size
        with add_path_context(self.masks_path, KeyError, EOFError, BadZipFile), np.load(self.masks_path) as file:
            return torch.from_numpy(np.unpackbits(file["masks"], -1, shape[-1]).view(bool).reshape(shape))


def write_inputs(directory: Path, selection: ViewSelection, capture_entry: Mapping[str, Any] | None) -> None:
    """Write inputs.json, masks.npz if the context has masks, and a copy of the photos if `capture_entry` is None."""
    context = selection.context
    targets = list(selection.iterate_scored_views()) if selection.scored_role == "target" else []
    cameras = concatenate_cameras([context.cameras, *(target.cameras for target in targets)])
    document = serialize_cameras(cameras, {view.capture_index: view.name for view in selection.views})
    for entry, view in zip(document["views"], selection.views, strict=True):
        entry["role"] = view.role

    if capture_entry is None:
        photos_directory = directory / PHOTOS_DIRECTORY
        file_names = make_file_names([view.name for view in selection.views])
        views = (part.select([index]) for part in (context, *targets) for index in range(len(part)))
        photo_cameras, has_masks = write_photos(photos_directory, views, file_names)
        write_transforms(photos_directory, photo_cameras, file_names, has_masks, {})
        capture_entry = describe_capture(photos_directory, {}, directory)
    if context.masks is not None:
        with add_write_context(directory / MASKS_FILE):
            np.savez_compressed(directory / MASKS_FILE, masks=np.packbits(context.masks.cpu().numpy(), -1))
    write_json(directory / INPUTS_FILE, {"capture": capture_entry, "masks": context.masks is not None, **document})


def describe_capture(
    capture: Capture | str | PathLike[str], options: Mapping[str, Any], out: str | PathLike[str]
) -> dict[str, Any] | None:
    """Return the "capture" entry of inputs.json, or None for a capture in memory.

    Its paths are absolute or, inside the result's directory `out`, relative to it.
    """
    if isinstance(capture, Capture):
        return None

    def serialize_path(path: Path) -> str:
        path, root = path.absolute(), Path(out).expanduser().absolute()
        return path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)

    path, options = Path(capture).expanduser(), dict(options)
    if options.get("image_folder") is not None:
        image_directory = Path(options["image_folder"]).expanduser()
        capture_relative = (path if path.is_dir() else path.parent) / image_directory
        options["image_folder"] = serialize_path(capture_relative if capture_relative.is_dir() else image_directory)
    options = {name: np.asarray(value).tolist() for name, value in options.items() if value is not None}
    return {"path": serialize_path(path), "options": options, "applied_transform": _read_applied_transform(path)}


def _read_applied_transform(capture_path: Path) -> list[list[float]]:
    """Return the transform that nerfstudio's converter applied to the poses of a transforms.json, or the identity."""
    with suppress(ValueError, OSError, LookupError):  # another format, or no such key
        document = transforms.read_entries(transforms.find_sources(capture_path)[0], False)[0].document
        transform = parse_rigid_transform(document, "applied_transform")
        if transform.det().abs() > 0:
            return transform.tolist()
    return np.eye(4).tolist()


def resolve_state_path(result: str | PathLike[str]) -> Path:
    """Return the state file in the directory `result`, or `result` itself if it is not a directory."""
    path = Path(result).expanduser()
    return path / STATE_FILE if path.is_dir() else path


def read_inputs(state_path: Path) -> ResultInputs | None:
    """Read the cameras of a state file and, if the state is a result's, its metrics.json and inputs.json.

    Returns:
        None if the state was saved without cameras.
    """
    if (cameras := load_cameras(state_path)) is None:
        return None
    directory = state_path.parent
    inputs = fallback_inputs = ResultInputs([ViewInfo(i, f"{i:04d}", "context") for i in range(cameras.views)], cameras)
    if state_path.name != STATE_FILE:
        return inputs
    if (path := directory / METRICS_FILE).is_file():
        with add_path_context(path, KeyError, TypeError):
            metrics = json.loads(path.read_bytes())
            if "export" in metrics:
                thresholds = ConfidenceThresholds._make(
                    float(metrics["export"][n]) for n in ConfidenceThresholds._fields
                )
                inputs = ResultInputs(_parse_views(metrics), cameras, thresholds, metrics["samples"])
    if (path := directory / INPUTS_FILE).is_file():
        with add_path_context(path, KeyError, TypeError):
            document = json.loads(path.read_bytes())
            options = dict(document["capture"]["options"])
            if "image_folder" in options:
                options["image_folder"] = directory.absolute() / options["image_folder"]
            inputs = replace(
                inputs,
                views=_parse_views(document),
                cameras=parse_cameras(document)[0],
                location=CaptureLocation(directory / document["capture"]["path"], options),
                masks_path=directory / MASKS_FILE if document["masks"] else None,
                applied_transform=parse_rigid_transform(document["capture"], "applied_transform"),
            )
    is_same_context = (
        inputs.context_count == cameras.views
        and inputs.cameras.image_size == cameras.image_size
        and torch.equal(inputs.cameras.cam_to_world[:, : cameras.views].double(), cameras.cam_to_world.double())
    )
    return inputs if is_same_context else fallback_inputs  # the state file may have been replaced


def _parse_views(document: Mapping[str, Any]) -> list[ViewInfo]:
    return [ViewInfo(view["index"], str(view["name"]), view["role"]) for view in document["views"]]
