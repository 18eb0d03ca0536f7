"""Migrations of checkpoints that an earlier release wrote.

Format versions 1 (release 0.1.0) and 2 (release 0.2.0) were trained with earlier implementations of the plane sweep.
In version 1, the record also ends at the field `metrics`, and there are no fingerprint tensors.
"""

from typing import Any

from ..data.windows.fingerprints import SceneFingerprints
from ..models.architectures import SWEEP_ARCHITECTURE
from .config import Config


def migrate_record(content: dict[str, Any], version: str) -> dict[str, Any]:
    """Return the JSON record `content` with empty values for the metrics that format `version` does not store."""
    return {"sweep": {}, "validation": {}, "validation_sweep": {}} | content if version == "1" else content


def get_stored_fingerprint_names(version: str) -> list[str]:
    """Return the keys of `SceneFingerprints.tensors` that format `version` stores."""
    return [] if version == "1" else list(SceneFingerprints().tensors)


def depends_on_earlier_sweep(version: str, architecture: str, config: Config) -> bool:
    """Return whether a run's box or evidence came from a plane sweep that this release does not reproduce."""
    return version in ("1", "2") and (config.box is None or architecture == SWEEP_ARCHITECTURE)
