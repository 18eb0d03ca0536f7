"""nerfstudio's camera-path files, and the normalized coordinate frame of their poses."""

import json
import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.formats.transforms import read_number
from ..data.validation import add_path_context, check_view_count
from ..data.view_selection import sample_evenly
from ..geometry import Cameras

DEFAULT_FRAME_RATE = 24.0
FRAME_RATE_RANGE = 0.01, 1000.0
PARALLEL_TOLERANCE = 1e-6  # nerfstudio's threshold on the cross product of two unit vectors
COMPARED_CAMERA_COUNT = 64
WORLD_DISTANCE_RATIO = 0.5  # a path is in the world frame if that reduces its distance to the photos by this factor

logger = logging.getLogger(__name__)


class CameraPath(NamedTuple):
    cameras: Cameras  # [1,V], FP64, in the file's coordinate frame
    frame_rate: float  # frames per second


class Normalization(NamedTuple):
    """The similarity transform from the world to nerfstudio's frame: `scale * (transform @ point)`."""

    transform: Tensor  # FP64 [4,4], rigid
    scale: float

    def restore_cameras(self, cameras: Cameras) -> Cameras:
        """Convert FP64 `cameras` from the normalized frame to the world frame."""
        poses = cameras.cam_to_world.clone()
        poses[..., :3, 3] /= self.scale
        return Cameras(cameras.intrinsics, self.transform.inverse() @ poses, cameras.image_size)


def parse_camera_path(document: Mapping[str, Any]) -> CameraPath:
    """Parse a camera path: row-major OpenGL poses, each with a vertical field of view in degrees."""
    if (camera_type := str(document.get("camera_type", "perspective"))).lower() != "perspective":
        raise ValueError(f'"camera_type" must be "perspective", not {camera_type!r}')
    records = document["camera_path"]
    if not isinstance(records, list) or not records or not all(isinstance(record, dict) for record in records):
        raise ValueError('"camera_path" must be a list of one or more cameras')
    check_view_count(len(records))
    height, width = (round(_read_positive_number(document, key)) for key in ("render_height", "render_width"))
    intrinsics = []
    for index, record in enumerate(records):
        if not 0 < (field_of_view := read_number(record, "fov", record["fov"])) < 180:
            raise ValueError(f'camera {index}: "fov" must be between 0 and 180 degrees, not {field_of_view:g}')
        focal_length = height / 2 / math.tan(math.radians(field_of_view) / 2)
        intrinsics.append([[focal_length, 0, (width - 1) / 2], [0, focal_length, (height - 1) / 2], [0, 0, 1]])
    poses = torch.stack([parse_rigid_transform(record, "camera_to_world") for record in records])
    cameras = Cameras.from_opengl(torch.tensor([intrinsics], dtype=torch.float64), poses[None], (height, width))

    if "seconds" in document:  # nerfstudio ignores "fps"
        frame_rate = len(records) / _read_positive_number(document, "seconds")
    else:
        frame_rate = read_number(dict(document), "fps", DEFAULT_FRAME_RATE)
    if not FRAME_RATE_RANGE[0] <= frame_rate <= FRAME_RATE_RANGE[1]:
        raise ValueError("the frame rate must be between {:g} and {:g}, not {:g}".format(*FRAME_RATE_RANGE, frame_rate))
    if document.get("crop"):
        logger.warning('the camera path\'s "crop" is ignored; the whole state is rendered')
    return CameraPath(cameras, frame_rate)


def parse_rigid_transform(record: Mapping[str, Any], key: str) -> Tensor:
    """Return `record[key]`, a row-major 3x4 or 4x4 matrix that may be flattened, as FP64 [4,4]."""
    try:
        rows = torch.tensor(record[key], dtype=torch.float64).reshape(-1, 4)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        rows = torch.empty(0)
    if len(rows) not in (3, 4):
        raise ValueError(f'"{key}" must be 4x4 or 3x4 numbers')
    return torch.cat([rows, torch.eye(4, dtype=torch.float64)[len(rows) :]])


def _read_positive_number(document: Mapping[str, Any], key: str) -> float:
    if (value := read_number(dict(document), key, document[key])) <= 0:
        raise ValueError(f'"{key}" must be positive, not {value:g}')
    return value


def compute_normalization(cameras: Cameras) -> Normalization:
    """Return the normalization that nerfstudio's default data parser applies to a data set with `cameras` [1,V].

    It takes the shortest rotation from their mean up vector to +z, moves their mean position to the origin, and scales
    the largest coordinate of a position to 1.
    """
    poses = cameras.cam_to_world[0].double()
    axes = torch.eye(3, dtype=torch.float64)
    up = torch.nn.functional.normalize(-poses[:, :3, 1].mean(0), dim=0)
    axis = torch.linalg.cross(up, axes[2])
    if axis.abs().sum() < PARALLEL_TOLERANCE:
        axis = torch.linalg.cross(up, axes[0 if up[0].abs() < PARALLEL_TOLERANCE else 1])
    rotation_vector = torch.nn.functional.normalize(axis, dim=0) * up[2].clamp(-1, 1).acos()
    rotation = torch.linalg.matrix_exp(torch.linalg.cross(axes, rotation_vector.expand(3, 3)))
    center = poses[:, :3, 3].mean(0)
    transform = torch.eye(4, dtype=torch.float64)
    transform[:3, :3], transform[:3, 3] = rotation, -rotation @ center
    return Normalization(transform, 1 / (float(((poses[:, :3, 3] - center) @ rotation.T).abs().max()) or 1.0))


def read_normalization(path: Path, applied_transform: Tensor) -> Normalization:
    """Read the dataparser_transforms.json of a nerfstudio run.

    The file's transform starts from the capture's original frame, which `applied_transform` [4,4] maps to the world.
    """
    with add_path_context(path, KeyError, TypeError, RecursionError):
        document = json.loads(path.read_bytes())
        transform = parse_rigid_transform(document, "transform")
        if not torch.allclose(transform[:3, :3] @ transform[:3, :3].T, torch.eye(3).double(), atol=1e-3):
            raise ValueError('"transform" must hold a rotation')
        return Normalization(transform @ applied_transform.inverse(), _read_positive_number(document, "scale"))


def detect_path_frame(path_cameras: Cameras, photo_cameras: Cameras) -> str:
    """Return "nerfstudio", unless `path_cameras` are much nearer to `photo_cameras` when read as "world" poses."""
    normalization, photo_poses = compute_normalization(photo_cameras), photo_cameras.cam_to_world[0].double()
    samples = path_cameras[:, sample_evenly(path_cameras.views, COMPARED_CAMERA_COUNT)]

    def measure_pose_distance(cameras: Cameras) -> Tensor:
        differences = cameras.cam_to_world[0, :, None, :3] - photo_poses[:, :3]
        distances = differences[..., 3].norm(dim=-1) * normalization.scale + differences[..., :3].norm(dim=(-2, -1))
        return distances.amin(1).median()

    normalized_distance = measure_pose_distance(normalization.restore_cameras(samples))
    return "world" if measure_pose_distance(samples) < WORLD_DISTANCE_RATIO * normalized_distance else "nerfstudio"
