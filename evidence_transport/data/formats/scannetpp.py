"""ScanNet++'s auxiliary files next to its COLMAP model and transforms.json: the split and the iPhone depth."""

import json
import logging
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from ..frames import FrameListing
from ..validation import add_path_context

SPLIT_FILE = "train_test_lists.json"
IPHONE_FILES = ("depth.bin", "pose_intrinsic_imu.json")
DEPTH_SCALE = 1e-3  # the depth is in millimetres, and the poses are in metres

logger = logging.getLogger(__name__)


def find_iphone_directory(source: Path) -> Path | None:
    """Return the iphone/ directory whose depth is aligned with the cameras in the file `source`, if there is one."""
    directory = _find_sensor_directory(source)
    is_iphone = directory.name == "iphone" or any((directory / name).is_file() for name in IPHONE_FILES)
    relative = source.absolute().relative_to(directory)
    is_original = relative.parent.as_posix() in ("colmap", "nerfstudio") and "undist" not in relative.name
    return directory if is_iphone and is_original else None


def add_split_and_depth(source: Path, listing: FrameListing, depth_scale: float | None) -> FrameListing:
    """Add the split and depth stored next to `source` to a `listing` that lacks them. Images are matched by stem."""
    if not any(listing.splits.values()) and (split_file := _find_sensor_directory(source) / SPLIT_FILE).is_file():
        split_stems, names = _read_split_stems(split_file), [frame.name for frame in listing.frames]
        splits = {split: {name for name in names if _get_stem(name) in stems} for split, stems in split_stems.items()}
        if not any(splits.values()):
            logger.warning("%s: it lists no image of %s, so there is no split", split_file, source.name)
        listing = replace(listing, splits=splits)

    directory = find_iphone_directory(source)
    if directory is None or any(frame.depth for frame in listing.frames):
        return listing
    if not (directory / "depth").is_dir():
        if (directory / "depth.bin").is_file():
            logger.warning("%s: depth.bin is not read; extract it to depth/ with the ScanNet++ toolbox", directory)
        return listing
    scale = depth_scale or DEPTH_SCALE
    frames = [
        replace(frame, depth=directory / "depth" / f"{_get_stem(frame.name)}.png", depth_scale=scale)
        for frame in listing.frames
    ]
    return replace(listing, frames=frames)


def _find_sensor_directory(source: Path) -> Path:
    """Return the directory above colmap/ or nerfstudio/, which is dslr/ or iphone/; otherwise that of `source`."""
    parents = source.absolute().parents[:3]
    return next((path.parent for path in parents if path.name.startswith(("colmap", "nerfstudio"))), parents[0])


def _get_stem(name: str) -> str:
    """Return the file name without its extension. Either slash separates directories."""
    return PureWindowsPath(name).stem


def _read_split_stems(path: Path) -> dict[str, set[str]]:
    with add_path_context(path, RecursionError):
        document = json.loads(path.read_bytes())
        splits = {}
        for split in ("train", "test"):
            names = document.get(split) if isinstance(document, dict) else None
            if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
                raise ValueError(f'"{split}" must be a list of image names')
            splits[split] = set(map(_get_stem, names))
        return splits
