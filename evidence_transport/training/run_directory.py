"""The output directory of a run: file names, locking and the JSON Lines log."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path

from filelock import FileLock, Timeout

from ..data.validation import add_path_context
from ..files import add_write_context, check_paths_available, replace_files
from . import checkpoint

LOG_FILE = "log.jsonl"
WINDOWS_FILE, METRICS_FILE, CURVES_FILE, FIT_FILE = "windows.json", "metrics.json", "curves.png", "fit.png"
# The checkpoint is written first and removed last.
RUN_FILES = (LOG_FILE, WINDOWS_FILE, METRICS_FILE, CURVES_FILE, FIT_FILE, checkpoint.CHECKPOINT_FILE)


class TrainingLog:
    """Appends one JSON line per step. Existing lines after `step_count` have no checkpoint and are truncated."""

    def __init__(self, directory: Path, step_count: int) -> None:
        self.path = path = directory / LOG_FILE
        with add_write_context(path):
            self.file = path.open("ab")
        with add_path_context(path, KeyError, TypeError), path.open("rb") as existing_log:
            complete_lines = (line for line in islice(existing_log, step_count) if line.endswith(b"\n"))
            self.file.truncate(sum(len(line) for line in complete_lines if json.loads(line)["step"] <= step_count))

    def write(self, entry: dict[str, float]) -> None:
        with add_write_context(self.path):
            self.file.write(json.dumps(entry).encode() + b"\n")
            self.file.flush()

    def sync(self) -> None:
        with add_write_context(self.path):
            os.fsync(self.file.fileno())

    def close(self) -> None:
        with add_write_context(self.path):
            self.file.close()


def read_log(folder: str | os.PathLike[str]) -> list[dict[str, float]]:
    """Read the training log of a run.

    Args:
        folder: the run directory.

    Returns:
        One dictionary per step: "step", "loss", the unweighted loss terms, "gradient_norm" and "seconds".

    Raises:
        ValueError: if a complete line is not valid JSON.

    Examples:
        >>> losses = [entry["loss"] for entry in read_log("run")]  # doctest: +SKIP
    """
    path = Path(folder).expanduser() / LOG_FILE
    with add_path_context(path), path.open("rb") as file:
        return [json.loads(line) for line in file if line.endswith(b"\n")]


def check_run_directory(directory: Path, resume: bool, overwrite: bool) -> None:
    """Raise if writing a run to `directory` would replace files without `resume` or `overwrite`."""
    if resume and overwrite:
        raise ValueError("pass resume or overwrite, not both")
    existing_files = _list_existing_files(directory)
    check_paths_available(
        directory,
        {}
        if checkpoint.CHECKPOINT_FILE in existing_files
        else dict.fromkeys(existing_files, "belongs to no run's checkpoint"),
    )
    if existing_files:
        checkpoint.read_record(directory)
        if not (resume or overwrite):
            raise FileExistsError(f"{directory} contains an earlier run; pass --resume, --overwrite or another --out")


@contextmanager
def lock_run_directory(directory: Path, resume: bool, overwrite: bool) -> Iterator[None]:
    """Lock `directory`. A run writes in place, so an overwritten run is backed up until the block exits."""
    lock = FileLock(directory / ".lock")
    with add_write_context(directory), suppress(Timeout):
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=0)
    if not lock.is_locked:
        raise FileExistsError(f"{directory}: locked by another run")
    try:
        check_run_directory(directory, resume, overwrite)
        with replace_files(directory, _list_existing_files(directory) if overwrite else []):
            yield
    finally:
        lock.release()


def _list_existing_files(directory: Path) -> list[str]:
    return [name for name in RUN_FILES if (directory / name).exists()]
