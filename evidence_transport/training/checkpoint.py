"""Checkpoints: one safetensors file, with the non-tensor fields as JSON in its header."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from ..data.validation import add_path_context
from ..data.windows.fingerprints import SceneFingerprints
from ..evaluation import Metric
from ..files import TensorFormat
from ..models import ARCHITECTURES, EvidenceModel
from ..models.architectures import Architecture, ArchitectureLike, resolve_architecture
from .config import Config
from .migrations import get_stored_fingerprint_names, migrate_record
from .step import Trainer

CHECKPOINT_FORMAT = TensorFormat("evidence-transport-checkpoint", ("1", "2", "3"), "checkpoint")
CHECKPOINT_FILE = "checkpoint.safetensors"
OPTIMIZER_STATE_KEYS = ("step", "exp_avg", "exp_avg_sq")


@dataclass
class Record:
    """The metadata of a training run, as stored in its checkpoint.

    Attributes:
        architecture: name of the model's architecture.
        config: the run's configuration.
        processes: number of training processes.
        scenes: identity keys of the training scenes.
        windows: digest of the training window list.
        signature: mean values of the first window's evidence and labels, which detect changed data on resume.
        step: number of completed optimizer steps.
        metrics: metrics on the first window, by step.
        sweep: metrics of the untrained plane sweep on the first window.
        validation: metrics on the validation windows, by step.
        validation_sweep: metrics of the untrained plane sweep on the validation windows.
        validation_windows: digest of the validation window list, or None.
        cameras_checked: whether the run started with the camera check enabled.
        version: format version of the file that the record was read from.

    Examples:
        >>> read_record("run").metrics[0]["psnr"].value  # doctest: +SKIP
    """

    architecture: str
    config: Config
    processes: int
    scenes: list[str]
    windows: str
    signature: list[float]
    step: int = 0
    metrics: dict[int, dict[str, Metric]] = field(default_factory=dict)
    sweep: dict[str, Metric] = field(default_factory=dict)
    validation: dict[int, dict[str, Metric]] = field(default_factory=dict)
    validation_sweep: dict[str, Metric] = field(default_factory=dict)
    validation_windows: str | None = None
    cameras_checked: bool = False
    version: str = CHECKPOINT_FORMAT.versions[-1]


def get_checkpoint_path(path: str | PathLike[str]) -> Path:
    """Return `path`, or the checkpoint file inside it if it is a run directory."""
    path = Path(path).expanduser()
    return path / CHECKPOINT_FILE if path.is_dir() else path


def write_checkpoint(path: Path, record: Record, trainer: Trainer, fingerprints: SceneFingerprints) -> None:
    """Write `record`, the weights, the optimizer state and `fingerprints` to `path`."""
    tensors = {f"seen/{name}": tensor for name, tensor in fingerprints.tensors.items()}
    for name, parameter in trainer.model.named_parameters():
        tensors[f"model/{name}"] = parameter
        tensors |= {f"{key}/{name}": value for key, value in trainer.optimizer.state.get(parameter, {}).items()}
    content = json.dumps({name: value for name, value in asdict(record).items() if name != "version"})
    CHECKPOINT_FORMAT.write(path, tensors, record=content)


def read_record(path: str | PathLike[str]) -> Record:
    """Read the metadata of a checkpoint without loading its weights.

    Args:
        path: a checkpoint file or a run directory.

    Returns:
        The stored `Record`.

    Raises:
        ValueError: if the file is corrupt, is not a checkpoint or has an unsupported format version.

    Examples:
        >>> read_record("run").step  # doctest: +SKIP
    """
    with _open_checkpoint(path) as file:
        version = file.metadata()["version"]
        content = migrate_record(json.loads(file.metadata()["record"]), version)
        for name in ("metrics", "validation"):
            content[name] = {int(step): _parse_metrics(scores) for step, scores in dict(content[name]).items()}
        for name in ("sweep", "validation_sweep"):
            content[name] = _parse_metrics(content[name])
        content.update(config=Config(**content["config"]), version=version)
        return Record(**content)


def read_fingerprints(path: str | PathLike[str]) -> SceneFingerprints:
    """Read the fingerprints of the training scenes from the checkpoint at `path`."""
    record = read_record(path)
    with _open_checkpoint(path) as file:
        names = get_stored_fingerprint_names(record.version)
        return SceneFingerprints(frozenset(record.scenes), *(file.get_tensor(f"seen/{name}").clone() for name in names))


def load_trained(
    path: str | PathLike[str], architecture: ArchitectureLike | None = None, device: torch.device | str = "cpu"
) -> tuple[EvidenceModel, Config]:
    """Load the model and the configuration from a checkpoint. No code from the file is executed.

    Args:
        path: a checkpoint file or a run directory.
        architecture: required only for a custom evidence function, which a checkpoint names but never imports.
        device: the device to load the model onto.

    Returns:
        The model in evaluation mode, and its `Config`.

    Raises:
        ValueError: if the checkpoint is invalid, or `architecture` is missing or differs from the stored name.

    Examples:
        >>> model, config = load_trained("run")  # doctest: +SKIP
    """
    record = read_record(path)
    if architecture is None and record.architecture not in ARCHITECTURES:
        raise ValueError(f"{path}: trained on the evidence function {record.architecture}; pass it as the architecture")
    resolved = Architecture(record.architecture) if architecture is None else resolve_architecture(architecture)
    if resolved.name != record.architecture:
        raise ValueError(f"{path}: its architecture is {record.architecture}, not {resolved.name}")
    model = record.config.model(resolved)
    _read_weights(path, model)
    return model.to(device).eval(), record.config


def restore_trainer(path: Path, trainer: Trainer, step: int) -> None:
    """Load the weights and the optimizer state of `step` from `path` into `trainer`."""
    _read_weights(path, trainer.model)
    names = [name for name, _ in trainer.model.named_parameters()] if step else []
    with _open_checkpoint(path) as file:
        state = {
            i: {key: file.get_tensor(f"{key}/{n}").clone() for key in OPTIMIZER_STATE_KEYS} for i, n in enumerate(names)
        }
    trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": state})
    trainer.step_count = step


def _parse_metrics(scores: dict[str, Any]) -> dict[str, Metric]:
    return {name: Metric(*metric) for name, metric in dict(scores).items()}


def _read_weights(path: str | PathLike[str], model: EvidenceModel) -> None:
    with _open_checkpoint(path) as file:
        weights = {name: file.get_tensor(f"model/{name}") for name in model.state_dict()}
        for name, expected in model.state_dict().items():
            if weights[name].shape != expected.shape or not weights[name].isfinite().all():
                raise ValueError(f"the weight {name} is not finite or does not have shape {tuple(expected.shape)}")
        model.load_state_dict(weights)


@contextmanager
def _open_checkpoint(path: str | PathLike[str]) -> Iterator[Any]:
    path = get_checkpoint_path(path)
    if not path.exists() and (run_checkpoints := sorted(path.parent.glob(f"runs/*/{CHECKPOINT_FILE}"))):
        raise ValueError(f"{path.parent} contains several runs; specify one, such as {run_checkpoints[0].parent}")
    with add_path_context(path, KeyError), CHECKPOINT_FORMAT.open(path) as file:
        yield file
