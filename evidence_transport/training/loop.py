"""The training loop, with validation, checkpointing and distributed setup."""

import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import asdict, dataclass
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import distributed

from ..data.view_validation import ValidationOptions
from ..data.windows.fingerprints import SceneFingerprints
from ..data.windows.scenes import (
    SceneSources,
    UnusableWindowError,
    ViewList,
    Window,
    WindowSpec,
    as_source_list,
    serialize_windows,
)
from ..data.windows.selection import (
    HeldOutWindows,
    WindowSelection,
    select_held_out_windows,
    select_windows,
    warn_skipped,
)
from ..evaluation import Metric, score
from ..evaluation.metrics import Metrics, make_window_labels, render_sweep_baseline
from ..files import write_json
from ..interrupts import interrupt_on_sigterm
from ..jobs import Job, ProgressCallback
from ..models.architectures import ArchitectureLike
from ..ops import use_backend
from ..ops.validation import check_count
from . import checkpoint
from .checkpoint import Record, read_record, restore_trainer, write_checkpoint
from .config import Config, preset
from .dataset import ExampleCache
from .resume import (
    check_resumable,
    compute_signature,
    get_default_architecture,
    get_resume_validation,
    restore_window_selection,
)
from .run_directory import (
    CURVES_FILE,
    FIT_FILE,
    METRICS_FILE,
    WINDOWS_FILE,
    TrainingLog,
    check_run_directory,
    lock_run_directory,
    read_log,
)
from .step import Example, Trainer, make_example

VALIDATION_SCENE_COUNT = 8  # maximum number of scenes taken from a directory of scenes
VALIDATION_WINDOWS_PER_SCENE = 2

logger = logging.getLogger(__name__)


class ProcessGroupInfo(NamedTuple):
    rank: int
    size: int
    device: torch.device

    def synchronize(self) -> None:
        if self.size > 1:
            distributed.barrier()


def is_distributed() -> bool:
    """Return whether this process belongs to a process group or was launched by torchrun."""
    return distributed.is_available() and (distributed.is_initialized() or distributed.is_torchelastic_launched())


@contextmanager
def join_process_group(device: torch.device) -> Iterator[ProcessGroupInfo]:
    """Initialize torchrun's process group with one GPU per process, or reuse an initialized group."""
    if not is_distributed():
        yield ProcessGroupInfo(0, 1, device)
    elif distributed.is_initialized():
        yield ProcessGroupInfo(distributed.get_rank(), distributed.get_world_size(), device)
    else:
        if device.type == "cuda":
            device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(device)
        distributed.init_process_group(distributed.get_default_backend_for_device(device))
        try:
            yield ProcessGroupInfo(distributed.get_rank(), distributed.get_world_size(), device)
        finally:
            distributed.destroy_process_group()


class ValidationSet:
    """Held-out windows by scene. Evidence is recomputed for each evaluation to save device memory."""

    def __init__(self, scenes: Sequence[Sequence[WindowSpec]], trainer: Trainer) -> None:
        self.trainer = trainer
        self.scenes: list[list[Window]] = []
        sweep, errors = [], []
        for specs in scenes:
            windows, scores = [], []
            for spec in specs:
                window = spec.load(trainer.config.image_size)
                try:
                    scores.append(score_sweep_baseline(window, trainer))
                    windows.append(window)
                except UnusableWindowError as error:
                    errors.append(error)
            if windows:
                self.scenes.append(windows)
                sweep.append(_average_metrics(scores))
        if not self.scenes:
            raise ValueError(f"no validation window is usable; first error: {errors[0]}")
        for skip_error in errors:
            logger.warning("skipped %s", skip_error)
        self.sweep = _average_metrics(sweep)

    def compute_scores(self) -> Metrics:
        """Score the current weights, averaging over the windows of each scene and then over scenes."""
        return _average_metrics(
            [_average_metrics([self._score_window(window) for window in windows]) for windows in self.scenes]
        )

    def _score_window(self, window: Window) -> Metrics:
        trainer = self.trainer
        example = make_example(window.to(trainer.device), trainer.model, trainer.config)
        return score(trainer.render_preview(example), example.targets, example.prepared.priors.grid)


def score_sweep_baseline(window: Window, trainer: Trainer) -> Metrics:
    """Score the untrained plane sweep with the same input views and pixels as the model."""
    window = window.to(trainer.device)
    grid = trainer.config.window_grid(window)
    make_window_labels(window, grid)  # raises if the box contains no surface
    return score(render_sweep_baseline(window.context, window.targets.cameras, grid), window.targets, grid)


def _average_metrics(scores: Sequence[Metrics]) -> Metrics:
    means = {}
    for name in scores[0]:
        values = [metrics[name].value for metrics in scores if not math.isnan(metrics[name].value)]
        means[name] = Metric(
            sum(values) / len(values) if values else math.nan, sum(metrics[name].pixels for metrics in scores)
        )
    return means


@dataclass
class Checkpointer:
    """Evaluates the model and writes the checkpoint and metrics.json."""

    output_directory: Path
    record: Record
    trainer: Trainer
    first_example: Example
    fingerprints: SceneFingerprints
    validation: ValidationSet | None

    def save(self) -> None:
        """Score the first window, which raises on non-finite weights, then write the checkpoint and metrics."""
        record, step, first_example = self.record, self.trainer.step_count, self.first_example
        record.metrics[step] = score(
            self.trainer.render_preview(first_example), first_example.targets, first_example.prepared.priors.grid
        )
        if self.validation:
            record.validation[step] = self.validation.compute_scores()
        record.step = step
        write_checkpoint(self.output_directory / checkpoint.CHECKPOINT_FILE, record, self.trainer, self.fingerprints)
        self._write_metrics()

    def restore_metrics(self, saved: Record) -> None:
        """Copy the metrics of the restored checkpoint `saved` into the current record."""
        record = self.record
        record.metrics, record.validation = saved.metrics, saved.validation
        if self.validation is None:
            record.validation_sweep, record.validation_windows = saved.validation_sweep, saved.validation_windows
        if self.validation and saved.step not in saved.validation:
            self.save()
        else:
            self._write_metrics()  # the process may have been killed between the checkpoint and metrics.json

    def _write_metrics(self) -> None:
        record = self.record
        metadata = {
            "architecture": record.architecture,
            "config": asdict(record.config),
            "window": self.first_example.name,
        }
        content: dict[str, Any] = metadata | _serialize_section(record.metrics, record.sweep)
        content["validation"] = (
            _serialize_section(record.validation, record.validation_sweep) if record.validation else None
        )
        write_json(self.output_directory / METRICS_FILE, content)


def _serialize_section(by_step: dict[int, Metrics], sweep: Metrics) -> dict[str, Any]:
    return {
        "metrics": {step: _serialize_metrics(scores) for step, scores in by_step.items()},
        "sweep": _serialize_metrics(sweep) or None,
    }


def _serialize_metrics(scores: Metrics) -> dict[str, Any]:
    return {name: metric._asdict() for name, metric in scores.items()}


def train(
    sources: SceneSources,
    out: str | PathLike[str],
    *,
    architecture: ArchitectureLike | None = None,
    config: Config | str = "small",
    context: ViewList = None,
    targets: ViewList = None,
    windows: int | None = None,
    window_list: str | PathLike[str] | None = None,
    validate_on: SceneSources = (),
    workers: int = 0,
    resume: bool = False,
    **options: Any,
) -> Record:
    """Train a model, and write its checkpoint, log, plots and metrics.

    Under torchrun every process calls this function; only rank 0 writes files and returns metrics.

    Args:
        sources: captures, directories of captures, Hypersim roots (their train split), "room:SEED", "room:FIRST-LAST"
            or "room:endless".
        out: the output directory.
        architecture: as for `EvidenceModel`. Default: "sweep_transport", or that of the resumed checkpoint.
        config: a `Config` or the name of a preset.
        context, targets: view indices or names for a single scene's window. Default: selected automatically.
        windows: windows per scene. Default: 1 for a single scene, otherwise 4.
        window_list: a windows.json to use instead of `sources`.
        validate_on: held-out scenes in the form of `sources`, scored at each checkpoint. A Hypersim root contributes
            its validation split.
        workers: number of processes that prefetch windows.
        resume: continue from the checkpoint in `out`, if any. Only `steps` and `checkpoint_every` may differ.
        **options: as for `Job`.

    Returns:
        The `Record` of the last checkpoint.

    Raises:
        ValueError: if the input is invalid, or the checkpoint does not match the requested run.
        FileExistsError: if `out` is locked, or contains a run and neither `resume` nor `overwrite` is set.
        FloatingPointError: if a loss is not finite. The last valid checkpoint is preserved.
        KeyboardInterrupt: on SIGINT or SIGTERM, after the last complete step is saved.

    Examples:
        >>> record = train("room:0", "run", config="tiny")  # doctest: +SKIP
    """
    job, settings, out = Job(**options), preset(config), Path(out).expanduser()
    check_count("workers", workers, 0)
    architecture = get_default_architecture(out, resume) if architecture is None else architecture
    checks = get_resume_validation(out, resume, job.check_cameras)
    selection = select_windows(sources, context, targets, windows, window_list, job.capture_options, checks)
    selection = restore_window_selection(selection, out, context, targets) if resume else selection
    with interrupt_on_sigterm(), join_process_group(job.device) as process_group, use_backend(job.backend):
        fingerprints, held_out = SceneFingerprints(), HeldOutWindows([], [])
        if process_group.rank == 0:
            check_run_directory(out, resume, job.overwrite)
            fingerprints = selection.compute_fingerprints()
            if sources := as_source_list(validate_on):
                counts = VALIDATION_SCENE_COUNT, VALIDATION_WINDOWS_PER_SCENE
                checks = ValidationOptions(job.check_cameras)
                held_out = select_held_out_windows(
                    sources, fingerprints, *counts, None, job.capture_options, checks, "validation"
                )
            warn_skipped([*selection.skipped, *held_out.skipped])
        return run_training(
            selection,
            fingerprints,
            out,
            architecture,
            settings,
            process_group,
            job.progress,
            held_out=held_out.scenes,
            workers=workers,
            resume=resume,
            overwrite=job.overwrite,
        )


def run_training(
    selection: WindowSelection,
    fingerprints: SceneFingerprints,
    output_directory: Path,
    architecture: ArchitectureLike,
    config: Config,
    process_group: ProcessGroupInfo,
    progress: ProgressCallback,
    *,
    held_out: Sequence[Sequence[WindowSpec]] | None = None,
    matched: bool = False,
    workers: int = 0,
    resume: bool = False,
    overwrite: bool = False,
) -> Record:
    """Run `train` on an existing window selection.

    Args:
        held_out: the validation windows of each scene. None also disables scoring of the plane sweep baseline.
        matched: as for `check_resumable`.
    """
    is_main_process = process_group.rank == 0
    if is_main_process:
        check_run_directory(output_directory, resume, overwrite)
    trainer = Trainer(config.model(architecture), config, process_group.device, process_group.size)
    example_cache = ExampleCache(selection, trainer.model, config, process_group.device)
    first_example, name = example_cache.first_example, trainer.model.architecture
    record = Record(
        name, config, process_group.size, selection.keys, selection.digest, compute_signature(first_example)
    )
    record.cameras_checked, initial_rendering = selection.checks.cameras, trainer.render_preview(first_example)
    checkpointer = Checkpointer(
        output_directory,
        record,
        trainer,
        first_example,
        fingerprints,
        ValidationSet(held_out, trainer) if held_out else None,
    )
    if is_main_process and held_out is not None:
        record.sweep = score_sweep_baseline(example_cache.load_first_window(), trainer)
    if held_out and checkpointer.validation:
        record.validation_sweep = checkpointer.validation.sweep
        record.validation_windows = WindowSelection([window for scene in held_out for window in scene]).digest

    with lock_run_directory(output_directory, resume, overwrite) if is_main_process else nullcontext():
        if is_main_process and not (output_directory / checkpoint.CHECKPOINT_FILE).exists():
            checkpointer.save()
        process_group.synchronize()
        saved = read_record(output_directory)
        check_resumable(output_directory, saved, record, matched=matched)
        restore_trainer(output_directory, trainer, saved.step)
        record.step = saved.step
        steps = _run_steps(trainer, example_cache, process_group, workers)
        if is_main_process:
            checkpointer.restore_metrics(saved)
            write_json(output_directory / WINDOWS_FILE, serialize_windows(selection.windows))
            _log_and_checkpoint(steps, checkpointer, progress)
            _write_plots(
                output_directory,
                record,
                first_example,
                {"untrained": initial_rendering, f"step {record.step}": trainer.render_preview(first_example)},
            )
        else:
            record.step += sum(1 for _ in steps)
    return record


def _run_steps(
    trainer: Trainer, example_cache: ExampleCache, process_group: ProcessGroupInfo, workers: int
) -> Iterator[dict[str, float]]:
    """Run the remaining steps and yield their log entries. Each rank takes a contiguous slice of each batch."""
    batch, remaining = trainer.config.batch, range(trainer.step_count, trainer.config.steps)
    sample_indices = (
        (step * process_group.size + process_group.rank) * batch + offset
        for step in remaining
        for offset in range(batch)
    )
    examples = example_cache.iterate_examples(sample_indices, workers)
    for _ in remaining:
        start = time.perf_counter()
        terms = trainer.step(list(islice(examples, batch)))
        yield {"step": trainer.step_count, **terms, "seconds": round(time.perf_counter() - start, 5)}


def _log_and_checkpoint(
    steps: Iterator[dict[str, float]], checkpointer: Checkpointer, progress: ProgressCallback
) -> None:
    """Log each step and write the scheduled checkpoints. On an interrupt, save the last complete step."""
    output_directory, record, config = checkpointer.output_directory, checkpointer.record, checkpointer.record.config
    step = saved_step = record.step
    with closing(TrainingLog(output_directory, record.step)) as log:
        try:
            for entry in steps:
                log.write(entry)
                step = checkpointer.trainer.step_count
                if step % config.checkpoint_every == 0 or step in (config.reference_step, config.steps):
                    log.sync()
                    checkpointer.save()
                    saved_step = step
                psnr = record.metrics[record.step]["psnr"].value
                progress(f"Training ({psnr:.2f} dB at step {record.step})", step, config.steps)
        except KeyboardInterrupt:
            if saved_step < step == checkpointer.trainer.step_count and not checkpointer.trainer.is_updating:
                log.sync()
                checkpointer.save()
            raise
        except FloatingPointError as error:
            message = f"{error}; {output_directory} contains the checkpoint of step {record.step}"
            raise FloatingPointError(message) from None


def _write_plots(output_directory: Path, record: Record, first_example: Example, renderings: Mapping[str, Any]) -> None:
    from .plots import write_curves, write_fit

    write_curves(output_directory / CURVES_FILE, read_log(output_directory), record.architecture)
    write_fit(output_directory / FIT_FILE, first_example, renderings)
