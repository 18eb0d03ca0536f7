"""Training of `EvidenceModel`: configurations, the training loop and checkpoints. Requires the `cli` extra."""

from ..extras import require_cli_extra

with require_cli_extra():
    from .checkpoint import Record, load_trained, read_record
    from .config import PRESETS, Config, preset
    from .loop import train
    from .run_directory import read_log
    from .step import training_step

__all__ = ["PRESETS", "Config", "Record", "load_trained", "preset", "read_log", "read_record", "train", "training_step"]
