"""Reader for ScanNet scenes as its SensReader exports them: color/, depth/, pose/ and intrinsic/."""

from dataclasses import replace
from pathlib import Path

from ..frames import FrameListing, Lens, ReadOptions, infer_calibration_scale
from ..validation import read_matrix
from .pose_directory import has_pose_files, read_pose_directory

OPTIONS = ("depth_scale", "image_folder")
INTRINSICS_FILE = "intrinsic/intrinsic_color.txt"
COLOR_SIZE = 968, 1296  # as recorded
DEPTH_SCALE = 1e-3  # the depth is in millimetres, and the poses are in metres


def find_sources(path: Path) -> list[Path]:
    return [path / "pose"] if (path / INTRINSICS_FILE).is_file() and has_pose_files(path / "pose") else []


def read_listing(source: Path, options: ReadOptions) -> FrameListing:
    path, depth_directory = source.parent / INTRINSICS_FILE, source.parent / "depth"
    frames = read_pose_directory(source, path, read_matrix(path, 3)[:3, :3], 0.5, options)
    lens = _fit_lens_to_export(frames[0].lens)
    frames = [replace(frame, lens=lens) for frame in frames]
    if depth_directory.is_dir():
        scale = options.depth_scale or DEPTH_SCALE
        frames = [
            replace(frame, depth=depth_directory / f"{frame.source.stem}.png", depth_scale=scale) for frame in frames
        ]
    return FrameListing(frames)


def _fit_lens_to_export(lens: Lens) -> Lens:
    """Scale intrinsics that are for `COLOR_SIZE`: SensReader resizes the images on request, but not the intrinsics."""
    fits_export, fits_recording = (infer_calibration_scale(lens.cx, lens.cy, s) == 1 for s in (lens.size, COLOR_SIZE))
    return replace(lens, size=COLOR_SIZE).resize(lens.size) if fits_recording and not fits_export else lens
