"""Progress on standard error: a bar in a terminal, and occasional plain lines in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL_SECONDS = 10

ProgressCallback = Callable[[str, int, int], None]


@contextmanager
def show_progress() -> Iterator[ProgressCallback]:
    """Yield a callback `progress(label, completed, total)`. `label` names the stage and should rarely change."""
    if not sys.stderr.isatty():
        yield _LineReporter()
        return
    from rich import progress
    from rich.console import Console

    label_column = progress.TextColumn("{task.description}", markup=False)
    counts = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeElapsedColumn()
    display = progress.Progress(
        progress.SpinnerColumn(), label_column, *counts, console=Console(stderr=True), transient=True
    )
    with display:
        task = display.add_task("Starting", total=None)
        yield lambda label, completed, total: display.update(task, description=label, completed=completed, total=total)


class _LineReporter:
    def __init__(self) -> None:
        self.label, self.last_print_time = "", 0.0

    def __call__(self, label: str, completed: int, total: int) -> None:
        if label != self.label or time.monotonic() - self.last_print_time >= LOG_INTERVAL_SECONDS:
            self.label, self.last_print_time = label, time.monotonic()
            print(f"[{completed}/{total}] {label}", file=sys.stderr, flush=True)
