"""Reader for NSVF's layout, which its copies of Tanks and Temples and BlendedMVS also have."""

from pathlib import Path

import numpy as np

from ..frames import FrameListing, ReadOptions
from ..validation import add_path_context, parse_finite_numbers, read_matrix
from .pose_directory import has_pose_files, read_pose_directory

OPTIONS = ("image_folder",)
INTRINSICS_FILE = "intrinsics.txt"
SPLIT_PREFIXES = {"train": "0_", "val": "1_", "test": "2_"}


def find_sources(path: Path) -> list[Path]:
    return [path / "pose"] if (path / INTRINSICS_FILE).is_file() and has_pose_files(path / "pose") else []


def read_listing(source: Path, options: ReadOptions) -> FrameListing:
    path = source.parent / INTRINSICS_FILE
    frames = read_pose_directory(source, path, _read_intrinsics(path), 0.0, options)
    names = [frame.name for frame in frames]
    splits = {split: {name for name in names if name.startswith(prefix)} for split, prefix in SPLIT_PREFIXES.items()}
    return FrameListing(frames, splits=splits if splits["train"] else {})


def _read_intrinsics(path: Path) -> np.ndarray:
    """Read a matrix, or the form of the synthetic scenes, whose first line is "f cx cy 0" and whose rows are ragged."""
    with add_path_context(path):
        rows = [fields for line in path.read_text("utf-8-sig").splitlines() if (fields := line.split())]
        if rows and len(rows[0]) == 4 and (len(rows) == 1 or len(rows[1]) != 4):
            focal, cx, cy, _ = parse_finite_numbers(1, rows[0])
            return np.array([[focal, 0, cx], [0, focal, cy], [0, 0, 1]])
    return read_matrix(path, 3)[:3, :3]
