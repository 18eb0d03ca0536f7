"""Multi-view surface evidence, voxel transport and volume rendering, in PyTorch and Triton.

Names are imported on first use, so the command line starts without loading torch. `__init__.pyi` declares them, both
for `lazy_loader` and for type checkers.
"""

import lazy_loader

__getattr__, __dir__, _ = lazy_loader.attach_stub(__name__, __file__)

__version__ = "0.3.0"
# The subpackages are omitted, because `import *` would otherwise require the optional dependencies.
__all__ = [
    "AppearanceEvidence",
    "Cameras",
    "Capture",
    "DualEvidence",
    "EvidenceModel",
    "Grid",
    "HashGridLevels",
    "SceneState",
    "SparseVolume",
    "TransportEvidence",
    "appearance_evidence",
    "apply_mlp",
    "center_evidence",
    "composite",
    "cost_volume",
    "encode_hash_grid",
    "load_capture",
    "localization_mass",
    "profile_points",
    "profile_scores",
    "reconstruct",
    "refine",
    "render",
    "render_rays",
    "sample_grid",
    "sample_views",
    "splat",
    "sweep_evidence",
    "transport_evidence",
    "use_backend",
]
