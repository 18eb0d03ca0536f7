"""Output directories: files are staged, listed in a manifest, and published once all are complete."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from os import PathLike
from pathlib import Path

from ..files import (
    add_write_context,
    check_paths_available,
    make_temporary_directory,
    move_files,
    remove_empty_directories,
    replace_files,
    write_json,
)

MANIFEST_VERSION = 1


@contextmanager
def stage_output(
    directory: str | PathLike[str], kind: str, *, overwrite: bool = False, names: Iterable[str] = ()
) -> Iterator[Path]:
    """Yield an empty staging directory, whose files move to `directory` if the block ends without an error.

    A hidden manifest in `directory` records each file's hash. Files that it does not list, or that have changed since,
    are never replaced or removed.

    Args:
        directory: the output directory.
        kind: the command's name. Outputs of different kinds can be in the same directory.
        overwrite: replace a previous output of this kind, which otherwise raises `FileExistsError` on entry.
        names: files that the block will write, so that a conflict raises on entry and not after the work.
    """
    directory = Path(directory).expanduser()
    manifest = _get_manifest_path(directory, kind)
    _list_replaceable_files(manifest, names, overwrite)
    created = [path for path in (directory, *directory.parents) if not path.exists()]
    with ExitStack() as cleanup:
        cleanup.callback(remove_empty_directories, created)
        temporary_directory = make_temporary_directory(directory, ".partial-")
        cleanup.callback(shutil.rmtree, temporary_directory, ignore_errors=True)
        with add_write_context(directory):
            (
                staging_directory := temporary_directory / "new"
            ).mkdir()  # unlike its parent, it has the user's default permissions
        try:
            yield staging_directory
            _publish_files(staging_directory, manifest, overwrite)
        except OSError as error:
            if str(error).startswith(str(staging_directory)):  # report the final path, not the staging path
                error.args = (str(error).replace(str(staging_directory), str(directory), 1),)
            raise


def check_output(directory: Path, kind: str, *, overwrite: bool = False, names: Iterable[str] = ()) -> None:
    """Raise the error that `stage_output` would raise on entry, without writing anything."""
    _list_replaceable_files(_get_manifest_path(directory, kind), names, overwrite)


def is_output_intact(directory: Path, kind: str) -> bool:
    """Return whether `directory` has an output of `kind` whose files are all present and unmodified."""
    digests = _read_manifest(_get_manifest_path(directory, kind))
    return bool(digests) and all(_hash_output_file(directory / name) == digest for name, digest in digests.items())


def _get_manifest_path(directory: Path, kind: str) -> Path:
    return directory / f".evidence-transport-{kind}.json"


def _publish_files(staging_directory: Path, manifest: Path, overwrite: bool) -> None:
    directory = manifest.parent
    digests = {
        path.relative_to(staging_directory).as_posix(): _hash_output_file(path)
        for path in sorted(staging_directory.rglob("*"))
        if path.is_file()
    }
    try:
        previous_files = _list_replaceable_files(manifest, digests, overwrite)
    except FileExistsError as error:
        recovery_directory = staging_directory.rename(
            directory / staging_directory.parent.name.replace(".partial", "result")
        )
        raise FileExistsError(f"{error}. This run's files are in {recovery_directory}") from None
    write_json(staging_directory / manifest.name, {"version": MANIFEST_VERSION, "files": digests})
    with replace_files(directory, [*previous_files, manifest.name] if manifest.exists() else []):
        move_files([manifest.name, *digests], staging_directory, directory)


def _list_replaceable_files(manifest: Path, names: Iterable[str], overwrite: bool) -> list[str]:
    """Return the previous output's unmodified files. Raise if they need `overwrite`, or another file conflicts."""
    directory, digests = manifest.parent, _read_manifest(manifest)
    previous_files = [name for name, digest in digests.items() if _hash_output_file(directory / name) == digest]
    changed_reason, unlisted_reason = "has changed since it was written", "was not written by this command"
    check_paths_available(
        directory,
        {
            name: changed_reason if name in digests else unlisted_reason
            for name in sorted(set(names) - set(previous_files))
        },
    )
    if previous_files and not overwrite:
        raise FileExistsError(f"{directory} holds an earlier result; pass --overwrite or choose another directory")
    return previous_files


def _read_manifest(path: Path) -> dict[str, str]:
    if not path.exists():
        return {}
    try:
        content = json.loads(path.read_bytes())
        if content["version"] != MANIFEST_VERSION:
            raise ValueError(f"it has version {content['version']}, not {MANIFEST_VERSION}")
        files = dict(content["files"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path}: cannot read the manifest ({error}); choose another directory") from error
    return {name: digest for name, digest in files.items() if not Path(name).anchor and ".." not in Path(name).parts}


def _hash_output_file(path: Path) -> str:
    return "not a file" if path.is_symlink() or not path.is_file() else hash_file(path)


def hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
