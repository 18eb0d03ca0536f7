"""The options common to the Python functions of all commands."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from .export.output_directory import stage_output
from .interrupts import interrupt_on_sigterm
from .ops import use_backend

ProgressCallback = Callable[[str, int, int], None]  # label, completed, total


class Job:
    """Options for loading captures, selecting the device and writing the output.

    Args:
        capture_options: keyword arguments for `open_capture`.
        check_cameras: whether to reject cameras that are inconsistent with their images, and to skip invalid views.
        device: the device to compute on.
        backend: "auto", "reference" or "triton".
        overwrite: whether to replace earlier output of the same command, which otherwise raises `FileExistsError`.
        progress: called with a label, the completed count and the total count.

    Examples:
        >>> from evidence_transport.jobs import Job
        >>> Job(overwrite=True).device
        device(type='cpu')
    """

    def __init__(
        self,
        *,
        capture_options: Mapping[str, Any] | None = None,
        check_cameras: bool = True,
        device: torch.device | str = "cpu",
        backend: str = "auto",
        overwrite: bool = False,
        progress: ProgressCallback | None = None,
    ) -> None:
        self.capture_options, self.check_cameras = capture_options or {}, check_cameras
        self.device, self.backend, self.overwrite = torch.device(device), backend, overwrite
        self.progress: ProgressCallback = progress or (lambda label, completed, total: None)

    @contextmanager
    def open_output(
        self, out: str | PathLike[str], kind: str, names: Iterable[str], resume: bool = False
    ) -> Iterator[Path]:
        """Enter `stage_output`, `use_backend` and `interrupt_on_sigterm`. `resume` implies `overwrite`."""
        overwrite = self.overwrite or resume
        with (
            interrupt_on_sigterm(),
            stage_output(out, kind, overwrite=overwrite, names=names) as directory,
            use_backend(self.backend),
        ):
            yield directory
