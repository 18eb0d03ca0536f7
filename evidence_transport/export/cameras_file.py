"""The cameras.json format: indexed and named cameras in the package's conventions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..geometry import Cameras

CAMERAS_VERSION = 1

ViewNames = dict[int, str]  # by view index, in the cameras' order


def serialize_cameras(cameras: Cameras, names: ViewNames) -> dict[str, Any]:
    entries = zip(names, cameras.intrinsics[0].tolist(), cameras.cam_to_world[0].tolist(), strict=True)
    views = [{"index": i, "name": names[i], "intrinsics": matrix, "cam_to_world": pose} for i, matrix, pose in entries]
    return {"version": CAMERAS_VERSION, "image_size": cameras.image_size, "views": views}


def parse_cameras(document: Mapping[str, Any]) -> tuple[Cameras, ViewNames]:
    """Return the FP64 cameras and the names in the result of `serialize_cameras`."""
    if document["version"] != CAMERAS_VERSION:
        raise ValueError(f"the cameras have format version {document['version']!r}, not {CAMERAS_VERSION}")
    views = document["views"]
    names = {view["index"]: str(view["name"]) for view in views}
    if not 0 < len(names) == len(views) or not all(type(index) is int and index >= 0 for index in names):
        raise ValueError('expected one or more views, each with its own "index", a non-negative integer')
    intrinsics, poses = _parse_matrices(views, "intrinsics"), _parse_matrices(views, "cam_to_world")
    return Cameras(intrinsics, poses, document["image_size"]), names


def _parse_matrices(views: list[dict[str, Any]], key: str) -> Tensor:
    try:
        return torch.tensor([[view[key] for view in views]], dtype=torch.float64)
    except (TypeError, ValueError):
        raise ValueError(f'"{key}" must be a matrix of numbers, of the same shape in every view') from None
