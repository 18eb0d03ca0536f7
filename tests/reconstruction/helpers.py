"""A capture with ground-truth surfaces, and an in-process runner for the command line."""

import io
import json
import struct
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
from PIL import Image
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from evidence_transport.cli import main
from evidence_transport.data.room import procedural_room

IMAGE_SIZE = (60, 80)
UNITS_PER_METRE = 10.0  # world units per metre
ROTATION = Rotation.from_rotvec([0.9, -0.5, 0.3]).as_matrix()
ORIGIN = np.array([5e6, -3e6, 200.0])


@dataclass
class RoomScene:
    NAME = "café & 'room' {{1}}"
    path: Path
    points: np.ndarray  # dense samples of the true surfaces, in the capture's frame
    normals: np.ndarray
    colors: np.ndarray

    def find_nearest(self, points):
        """Return each point's distance in metres to the nearest sample, and that sample's index."""
        distance, index = KDTree(self.points).query(points)
        return distance / UNITS_PER_METRE, index


def write_room(directory):
    room = procedural_room(size=IMAGE_SIZE)
    directory.mkdir()
    poses = room.cameras.cam_to_world[0].double().numpy()
    poses[:, :3] = ROTATION @ poses[:, :3]
    poses[:, :3, 3] = poses[:, :3, 3] * UNITS_PER_METRE + ORIGIN
    frames = []
    for view, (image, z) in enumerate(zip(room.images[0], room.cameras.z_depth(room.depth)[0, :, 0], strict=True)):
        Image.fromarray((image.permute(1, 2, 0) * 255).round().byte().numpy()).save(directory / f"{view}.png")
        np.save(directory / f"{view}.npy", z.numpy() * UNITS_PER_METRE)
        pose = (poses[view] * [1, -1, -1, 1]).tolist()
        frames.append({"file_path": f"{view}.png", "depth_file_path": f"{view}.npy", "transform_matrix": pose})
    focal = float(room.cameras.intrinsics[0, 0, 0, 0])
    (directory / "transforms.json").write_text(
        json.dumps({"fl_x": focal, "h": IMAGE_SIZE[0], "w": IMAGE_SIZE[1], "frames": frames})
    )

    origins, directions = room.cameras.rays()
    points = (origins + directions * room.depth[:, :, 0, ..., None]).reshape(-1, 3).double().numpy()
    normals, colors = (maps.movedim(2, -1).reshape(-1, 3).numpy() for maps in (room.normals, room.images))
    return RoomScene(directory, points @ ROTATION.T * UNITS_PER_METRE + ORIGIN, normals @ ROTATION.T, colors)


class CommandResult(NamedTuple):
    status: int
    stdout: str
    stderr: str


def run_command(*arguments):
    argv = ["evidence-transport", *map(str, arguments), "--device", "cpu"]
    stdout, stderr = io.StringIO(), io.StringIO()
    streams = redirect_stdout(stdout), redirect_stderr(stderr)
    with mock.patch.object(sys, "argv", argv), streams[0], streams[1], pytest.raises(SystemExit) as exit_info:
        main()
    return CommandResult(exit_info.value.code, stdout.getvalue(), stderr.getvalue())


def assert_command_error(result, message):
    """Assert exit status 2 and, apart from progress lines, one error line that contains `message`."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith("[")]
    assert (result.status, len(lines)) == (2, 1), result.stderr
    assert lines[0].startswith("error: ")
    assert message in lines[0]


def read_glb(path):
    """Return the JSON document of a GLB file, and its vertex attributes and "indices" as arrays, without trimesh."""
    content = path.read_bytes()
    magic, version, file_size, json_size = struct.unpack_from("<4s3I", content)
    assert (magic, version, file_size) == (b"glTF", 2, len(content))
    document, buffer = json.loads(content[20 : 20 + json_size]), content[28 + json_size :]
    arrays = {}
    for primitive in (mesh["primitives"][0] for mesh in document.get("meshes", [])):
        for name, index in {**primitive["attributes"], "indices": primitive["indices"]}.items():
            accessor = document["accessors"][index]
            start = document["bufferViews"][accessor["bufferView"]]["byteOffset"]
            dtype, width = {5125: "<u4", 5126: "<f4"}[accessor["componentType"]], 3 if accessor["type"] == "VEC3" else 1
            arrays[name] = np.frombuffer(buffer, dtype, width * accessor["count"], start).reshape(-1, width)
    return document, arrays


def read_metrics(directory):
    return json.loads((directory / "metrics.json").read_text())


def read_directory(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("*") if path.is_file()}
