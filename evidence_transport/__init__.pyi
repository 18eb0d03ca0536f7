# `lazy_loader` parses this stub at run time and imports each name on first access.

from . import color as color
from . import compat as compat
from . import data as data
from . import diagnostics as diagnostics
from . import evaluation as evaluation
from . import export as export
from . import nn as nn
from . import ops as ops
from . import refinement as refinement
from . import testing as testing
from . import training as training
from .data import Capture as Capture
from .data import load_capture as load_capture
from .geometry import Cameras as Cameras
from .geometry import Grid as Grid
from .geometry import HashGridLevels as HashGridLevels
from .models import EvidenceModel as EvidenceModel
from .models.model import reconstruct as reconstruct
from .ops import localization_mass as localization_mass
from .ops import profile_points as profile_points
from .ops import profile_scores as profile_scores
from .ops import sample_views as sample_views
from .ops import use_backend as use_backend
from .ops.composite import composite as composite
from .ops.cost_volume import cost_volume as cost_volume
from .ops.evidence import AppearanceEvidence as AppearanceEvidence
from .ops.evidence import DualEvidence as DualEvidence
from .ops.evidence import TransportEvidence as TransportEvidence
from .ops.evidence import appearance_evidence as appearance_evidence
from .ops.evidence import center_evidence as center_evidence
from .ops.evidence import transport_evidence as transport_evidence
from .ops.hash_grid import encode_hash_grid as encode_hash_grid
from .ops.mlp import apply_mlp as apply_mlp
from .ops.sample_grid import sample_grid as sample_grid
from .ops.splat import splat as splat
from .refinement import refine as refine
from .scene import SceneState as SceneState
from .scene import SparseVolume as SparseVolume
from .scene import render as render
from .scene import render_rays as render_rays
from .sweep import sweep_evidence as sweep_evidence

__version__: str
