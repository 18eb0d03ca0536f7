"""Atomic file writes, transactional directory updates and versioned safetensors files."""

import json
import math
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

# Atomic writes.


@contextmanager
def add_write_context(path: str | os.PathLike[str]) -> Iterator[None]:
    """Re-raise an OSError as "PATH: cannot be written: CAUSE", preserving its type and errno.

    The original error has no file name when the disk is full, and otherwise may name a temporary file.
    """
    try:
        yield
    except OSError as error:
        cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
        error_with_path = type(error)(f"{path}: cannot be written: {cause.strerror or cause}")
        error_with_path.errno = error.errno
        raise error_with_path from cause


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block exits without an exception."""
    target = Path(path).expanduser().resolve()
    if target.is_dir():
        raise IsADirectoryError(f"{path}: is a directory; expected a file path")
    temporary_path = target.with_name(f".partial-{secrets.token_hex(6)}{target.suffix}")
    try:
        with add_write_context(path):
            target.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            with temporary_path.open("rb+") as file:
                os.fsync(file.fileno())
            temporary_path.replace(target)
    finally:
        with suppress(OSError):  # on a read-only file system this also fails, and would mask the first error
            temporary_path.unlink()


def write_json(path: Path, value: Any) -> None:
    """Write strict JSON atomically; NaN and infinities become null."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(
            json.dumps(replace_nonfinite(value), indent=2, allow_nan=False) + "\n", encoding="utf-8"
        )


def replace_nonfinite(value: Any) -> Any:
    """Return `value` with each NaN or infinity replaced by None, recursively."""
    if isinstance(value, dict):
        return {key: replace_nonfinite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_nonfinite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


# Transactional replacement of a command's output files.
#
# A command rejects conflicting paths with `check_paths_available`, then writes inside `replace_files`. One file
# identifies the others as the command's output: the manifest of a result, or the checkpoint of a run. It is added first
# and removed last, so the files that a killed process leaves are still recognized.


def check_paths_available(directory: Path, names: Mapping[str, str]) -> None:
    """Raise if a path in `directory` conflicts with a key of `names`, whose value is the reason in the message."""
    if directory.exists() and not directory.is_dir():
        raise NotADirectoryError(f"{directory}: is a file; the output needs a directory")
    for name, reason in names.items():
        path = directory / name
        conflicting_parents = [directory / parent for parent in Path(name).parents if (directory / parent).is_file()]
        if conflicting_parents or path.exists() or path.is_symlink():
            raise FileExistsError(
                f"{[*conflicting_parents, path][0]} {reason}; move it or choose another output directory"
            )


@contextmanager
def replace_files(directory: Path, names: Sequence[str]) -> Iterator[None]:
    """Move the files `names` to a backup subdirectory `earlier-*`, and delete it if the block succeeds.

    If the block raises, the files are restored, unless it has already written one of `names`.
    """
    if not names:
        yield
        return
    backup_directory = make_temporary_directory(directory, "earlier-")
    try:
        move_files(names, directory, backup_directory)
        yield
    except BaseException:
        if not any((directory / name).exists() for name in names):
            move_files(names[::-1], backup_directory, directory)
        remove_empty_directories(backup_directory / parent for name in names for parent in Path(name).parents)
        raise
    shutil.rmtree(backup_directory, ignore_errors=True)
    remove_empty_directories(directory / parent for name in names for parent in Path(name).parents[:-1])


def make_temporary_directory(directory: Path, prefix: str) -> Path:
    with add_write_context(directory):
        directory.mkdir(parents=True, exist_ok=True)
        return directory / Path(tempfile.mkdtemp(prefix=prefix, dir=directory)).name


def move_files(names: Iterable[str], source: Path, target: Path) -> None:
    """Move `names` between a directory and its subdirectory, and roll back on an exception or an interrupt."""
    started_names = []
    try:
        for name in names:
            with add_write_context(min(source, target) / name):  # report the path in the parent directory
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                started_names.append(name)
                (source / name).rename(target / name)
    except BaseException:
        for name in reversed(started_names):
            if not (source / name).exists():
                (target / name).rename(source / name)
        raise


def remove_empty_directories(directories: Iterable[Path]) -> None:
    for directory in directories:
        with suppress(OSError):
            directory.rmdir()


# Versioned safetensors files, which require the `cli` extra.


class TensorFormat(NamedTuple):
    """A safetensors file format whose name and version are stored in the metadata."""

    name: str
    versions: tuple[str, ...]  # the readable versions; the last one is written
    noun: str  # the name of the format in error messages

    def write(self, path: str | PathLike[str], tensors: Mapping[str, Tensor], **metadata: str) -> None:
        """Write `tensors` and `metadata` to `path` atomically, with the latest version."""
        from safetensors.torch import save

        copies = {
            name: t.detach().to("cpu", copy=True).contiguous() for name, t in tensors.items()
        }  # no shared storage
        with write_atomically(path) as temporary_path:
            temporary_path.write_bytes(save(copies, {"format": self.name, "version": self.versions[-1], **metadata}))

    @contextmanager
    def open(self, path: str | PathLike[str]) -> Iterator[Any]:
        """Yield the file after checking its format and version. Invalid content raises a ValueError that names `path`.

        Tensors are memory-mapped, so clone those that outlive the block.
        """
        from safetensors import SafetensorError, safe_open

        path = Path(path).expanduser()
        path.open("rb").close()  # safetensors does not distinguish a missing file from an unreadable one
        try:
            with safe_open(path, framework="pt") as file:
                header = file.metadata() or {}
                if header.get("format") != self.name:
                    raise ValueError(f"this safetensors file is not a {self.noun}")
                if (version := header.get("version")) not in self.versions:
                    raise ValueError(
                        f"the file has format version {version}; the latest supported is {self.versions[-1]}"
                    )
                yield file
        except SafetensorError as error:
            raise ValueError(f"{path}: truncated, damaged or not a {self.noun} ({error})") from error
        except (ValueError, TypeError) as error:
            raise ValueError(f"{path}: {error}") from error
