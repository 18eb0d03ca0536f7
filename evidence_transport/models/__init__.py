"""Reconstruction of a scene state from context views, with or without a trained network."""

from .architectures import ARCHITECTURES
from .model import EvidenceModel, reconstruct

__all__ = ["ARCHITECTURES", "EvidenceModel", "reconstruct"]
