"""The stand-alone operators. Each validates its arguments, and then dispatches to one of the two backends."""

from . import second_derivatives  # noqa: F401  (registers the references)
from .backend import use_backend
from .composite import composite, render_samples
from .cost_volume import cost_volume
from .distortion import distortion
from .evidence import profile_points, profile_scores
from .harmonics import spherical_harmonics
from .hash_grid import encode_hash_grid
from .importance_sampling import importance_sampling
from .mass import localization_mass
from .mlp import apply_mlp
from .packing import pack_info
from .sample_grid import sample_grid
from .scan import scan
from .semi_global import semi_global
from .splat import splat
from .traverse_grids import traverse_grids
from .view_sampling import sample_views

__all__ = [
    "apply_mlp",
    "composite",
    "cost_volume",
    "distortion",
    "encode_hash_grid",
    "importance_sampling",
    "localization_mass",
    "pack_info",
    "profile_points",
    "profile_scores",
    "render_samples",
    "sample_grid",
    "sample_views",
    "scan",
    "semi_global",
    "spherical_harmonics",
    "splat",
    "traverse_grids",
    "use_backend",
]
