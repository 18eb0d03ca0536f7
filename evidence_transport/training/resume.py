"""Checks that a checkpoint belongs to the requested run, and restores that run's window selection."""

import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from ..data.capture import resolve_view_indices
from ..data.view_validation import ValidationOptions
from ..data.windows.scenes import ViewList, deserialize_window, serialize_windows
from ..data.windows.selection import WindowSelection
from ..models.architectures import ARCHITECTURES, DEFAULT_ARCHITECTURE
from .checkpoint import CHECKPOINT_FILE, Record, read_record
from .migrations import depends_on_earlier_sweep
from .run_directory import WINDOWS_FILE
from .step import Example

SIGNATURE_TOLERANCE = 1e-2  # relative; rounding differs between devices and backends
SIGNATURE_LABEL_SLICE = slice(3, None)  # the entries of a signature that do not depend on the evidence

logger = logging.getLogger(__name__)


def compute_signature(example: Example) -> list[float]:
    """Return five means that change with the pixels, labels or evidence of `example`."""
    priors, labels = example.prepared.priors, example.labels
    fields = priors.support, priors.support.square(), priors.confidence, labels.rgb, labels.depth
    return [float(field.double().mean()) for field in fields]


def get_default_architecture(directory: Path, resume: bool) -> str:
    """Return the architecture of the checkpoint that is resumed, or `DEFAULT_ARCHITECTURE` for a new run.

    Raises:
        ValueError: if the checkpoint has a custom architecture. A name that is read from a file is never imported.
    """
    if not (resume and (directory / CHECKPOINT_FILE).is_file()):
        return DEFAULT_ARCHITECTURE
    if (name := read_record(directory).architecture) not in ARCHITECTURES:
        raise ValueError(f"{directory}: cannot resume this run: it uses {name}; pass it as the architecture")
    return name


def get_resume_validation(directory: Path, resume: bool, check_cameras: bool) -> ValidationOptions:
    """Return the validation options of a new or resumed run.

    A run that started without the camera check resumes without it, because the check could change its windows.
    """
    has_checkpoint = resume and (directory / CHECKPOINT_FILE).is_file()
    return ValidationOptions(check_cameras and (not has_checkpoint or read_record(directory).cameras_checked))


def restore_window_selection(
    selection: WindowSelection, directory: Path, context: ViewList, targets: ViewList
) -> WindowSelection:
    """Return `selection` with the views saved in `directory`, if the request matches that run.

    Automatic view selection can differ between releases and between OpenCV versions.
    """
    if not (directory / CHECKPOINT_FILE).is_file() or selection.digest == (
        saved_digest := read_record(directory).windows
    ):
        return selection
    with suppress(ValueError, OSError, LookupError, TypeError):  # `check_resumable` reports the mismatch
        saved_entries = json.loads((directory / WINDOWS_FILE).read_bytes())["windows"]
        saved_groups, current_groups = (
            _group_by_scene(saved_entries),
            _group_by_scene(serialize_windows(selection.windows)["windows"]),
        )
        windows = [
            deserialize_window(selection.windows[current_indices[0]].scene, saved_entries[index])
            for saved_indices, current_indices in zip(saved_groups, current_groups, strict=True)
            for index in saved_indices
        ]
        view_pairs, names = zip((context, targets), windows[0][1:3], strict=True), windows[0].scene.index.names
        matches_request = all(
            views is None or list(saved_views) == (resolve_view_indices(views, names) if views else [])
            for views, saved_views in view_pairs
        )
        restored = selection._replace(windows=windows, skipped=())
        if (
            matches_request
            and max(map(len, saved_groups)) == max(map(len, current_groups))
            and restored.digest == saved_digest
        ):
            return restored
    return selection


def check_resumable(
    directory: Path, saved: Record, requested: Record, purpose: str = "resume this run", *, matched: bool = True
) -> None:
    """Raise ValueError unless the `saved` run can continue as the `requested` run.

    Args:
        purpose: the action that the error message names.
        matched: whether the run must stay comparable with other runs. If false, a run that used an earlier plane sweep
            may continue with the current one.
    """
    saved_settings, requested_settings = _get_run_settings(saved), _get_run_settings(requested)
    mismatches = [
        f"its {name} is {saved_settings[name]}, not {requested_settings[name]}"
        for name in saved_settings
        if saved_settings[name] != requested_settings[name]
    ]
    if saved.step > requested.config.steps:
        mismatches.append(f"it is at step {saved.step}, beyond the requested steps={requested.config.steps}")
    if saved.windows != requested.windows:
        mismatches.append("it was trained on other windows")
    if len({saved.validation_windows, requested.validation_windows} - {None}) > 1:
        mismatches.append("it was validated on other windows")
    pairs = zip(saved.signature, requested.signature, strict=True)
    is_close = [math.isclose(a, b, rel_tol=SIGNATURE_TOLERANCE, abs_tol=1e-6) for a, b in pairs]
    labels_only = not matched and depends_on_earlier_sweep(saved.version, saved.architecture, saved.config)
    if not all(is_close[SIGNATURE_LABEL_SLICE] if labels_only else is_close):
        mismatches.append("the images, depth or evidence of its first window have changed")
    if mismatches:
        raise ValueError(f"{directory}: cannot {purpose}: {mismatches[0]}")
    if not all(is_close):
        logger.warning(
            "%s: this run started with an earlier sweep; it resumes with the current boxes and evidence", directory
        )


def _group_by_scene(records: Sequence[Mapping[str, Any]]) -> list[list[int]]:
    """Return the indices of `records`, grouped by consecutive scene."""
    scenes = groupby(range(len(records)), lambda index: (records[index]["source"], records[index].get("options")))
    return [list(indices) for _, indices in scenes]


def _get_run_settings(record: Record) -> dict[str, Any]:
    """Return the settings that determine the weights at a given step."""
    settings = {name: v for name, v in asdict(record.config).items() if name not in ("steps", "checkpoint_every")}
    global_batch = settings.pop("batch") * record.processes
    return {"architecture": record.architecture, **settings, "batch over all processes": global_batch}
