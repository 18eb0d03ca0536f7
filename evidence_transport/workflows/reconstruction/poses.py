"""Estimate the poses of photos or a video, save them in the result as a COLMAP project, and reuse them."""

import copy
import hashlib
import json
import os
import shutil
import time
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path
from typing import Any

from ...data import Capture
from ...data.pose_estimation.inputs import MIN_IMAGES, UnposedInput, find_unposed_input
from ...data.validation import format_name_list
from ...export.output_directory import check_output, hash_file, is_output_intact
from ...extras import require_cli_extra
from ...files import add_write_context, write_json
from ...jobs import Job

POSES_DIRECTORY, POSES_KIND, RECORD_FILE = "poses", "poses", "poses.json"
MODEL_FILES = tuple(f"sparse/0/{name}.bin" for name in ("cameras", "images", "points3D"))
RECORD_VERSION = 1
DEFAULT_IMAGE_SIDE = 1600  # the longer side of the saved images, unless `width` needs more
SCALE_WARNING = (
    "The poses of {} of {} images were estimated, so the scale is arbitrary: lengths and depths are not in metres."
)

CaptureArgument = Capture | str | PathLike[str]


@require_cli_extra()
def resolve_poses(
    capture: CaptureArgument, out: str | PathLike[str], job: Job, width: int | None = None
) -> tuple[CaptureArgument, Job]:
    """Return a capture with poses, and the job whose `capture_options` open it.

    For photos or a video, that is the COLMAP project `out`/poses. It is written before the fit, so that an interruption
    keeps it, and is reused while the input's fingerprint is equal. Any other `capture` is returned unchanged.
    """
    if isinstance(capture, Capture):
        return capture, job
    path, output_directory = Path(capture).expanduser(), Path(out).expanduser()
    options = {name: value for name, value in job.capture_options.items() if value is not None}
    image_directory = options.pop("image_folder", None)
    source = find_unposed_input(path, None if image_directory is None else Path(image_directory).expanduser())
    if source is None:
        return capture, job
    if options:
        raise ValueError(f"{path}: the option {next(iter(options))!r} does not apply to input without poses")
    for directory in (path, source.files[0].parent) if path.is_dir() else ():
        if output_directory.resolve().is_relative_to(directory.resolve()):
            raise ValueError(f"out={output_directory} is inside the input {directory}; choose a directory outside it")
    project, max_side = output_directory / POSES_DIRECTORY, max(DEFAULT_IMAGE_SIDE, 2 * (width or 0))
    if source.files[0].resolve().is_relative_to(project.resolve()):
        raise ValueError(f"{path}: is inside {project}, which would be replaced; pass {project} to reuse its poses")
    check_output(output_directory, "reconstruct", overwrite=job.overwrite)

    fingerprint, record = _compute_fingerprint(source), read_pose_record(project)
    is_current = record and record["fingerprint"] == fingerprint and record["max_side"] >= max_side
    if is_current and is_output_intact(project, POSES_KIND):
        job.progress(f"Reusing the poses in {project}", 1, 1)
    else:
        with job.open_output(project, POSES_KIND, (RECORD_FILE, *MODEL_FILES)) as directory:
            header = {"version": RECORD_VERSION, "fingerprint": fingerprint, "max_side": max_side}
            write_json(directory / RECORD_FILE, header | _write_project(path, source, directory, max_side, job))
    job = copy.copy(job)
    job.capture_options = {}
    return project, job


def read_pose_record(project: Path) -> dict[str, Any] | None:
    """Return the content of poses.json if `project` was written by `resolve_poses`, and otherwise None."""
    with suppress(OSError, ValueError, TypeError, KeyError):
        record = json.loads((project / RECORD_FILE).read_bytes())
        if record["version"] == RECORD_VERSION and {"fingerprint", "max_side", "input", "warnings"} <= record.keys():
            return record
    return None


def _compute_fingerprint(source: UnposedInput) -> str:
    entries = (os.fsencode(file.name) + b"\0" + hash_file(file).encode() for file in source.files)
    return hashlib.sha256(b"".join(entries)).hexdigest()


def _write_project(path: Path, source: UnposedInput, directory: Path, max_side: int, job: Job) -> dict[str, Any]:
    """Write images/ and sparse/0 to `directory`, and return the fields of poses.json that describe them."""
    from ...data.pose_estimation.photos import prepare_photos
    from ...data.pose_estimation.structure_from_motion import estimate_poses

    start_time, image_directory, model_directory = time.perf_counter(), directory / "images", directory / "sparse" / "0"
    work_directory = directory / "prepared"  # its numbered file names can equal the final names of other images
    for subdirectory in (work_directory, image_directory, model_directory):
        subdirectory.mkdir(parents=True)
    unregistered: dict[str, str] = {}
    if source.is_video:
        from ...data.pose_estimation.video import prepare_video_frames

        images = prepare_video_frames(source.files[0], work_directory, max_side, job.progress)
    else:
        images, unregistered = prepare_photos(source.files, work_directory, max_side, job.progress)
    image_count = len(images) + len(unregistered)
    if len(images) < MIN_IMAGES:
        causes = "".join(f"; {cause}" for cause in _format_causes(unregistered))
        raise ValueError(f"{path}: pose estimation needs {MIN_IMAGES} usable images, not {len(images)}{causes}")
    model, reasons = estimate_poses(images, job.progress)
    unregistered = dict(sorted((unregistered | reasons).items()))
    if model is None:
        causes = "; ".join(_format_causes(unregistered))
        raise ValueError(f"{path}: fewer than {MIN_IMAGES} of the {image_count} images could be registered; {causes}")

    with add_write_context(directory):
        final_names = {image.path.name: image.name for image in images}
        for entry in map(model.image, model.reg_image_ids()):
            (work_directory / entry.name).rename(image_directory / final_names[entry.name])
            entry.name = final_names[entry.name]
        shutil.rmtree(work_directory)
        model.write(model_directory)
    registered_count = image_count - len(unregistered)
    job.progress(f"Registered {registered_count} of {image_count} images", registered_count, image_count)
    return {
        "input": path.resolve().name,
        "registered": registered_count,
        "unregistered": unregistered,
        "reprojection_error": model.compute_mean_reprojection_error(),
        "seconds": time.perf_counter() - start_time,
        "warnings": [
            SCALE_WARNING.format(registered_count, image_count),
            *(f"Not registered: {cause}." for cause in _format_causes(unregistered)),
        ],
    }


def _format_causes(reasons: Mapping[str, str]) -> list[str]:
    """Return "NAMES (REASON)" for each reason, most frequent first."""
    names_by_reason = defaultdict(list)
    for name, reason in reasons.items():
        names_by_reason[reason].append(name)
    ranked = sorted(names_by_reason.items(), key=lambda item: -len(item[1]))
    return [f"{format_name_list(names)} ({reason})" for reason, names in ranked]
