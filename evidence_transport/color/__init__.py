"""View-dependent colour models, and diagnostics of their effect on geometry.

A primitive is a Gaussian, a point or a ray sample. A decoder maps codes [...,Z] and dirs [...,3] to colours [...,C].
"""

from ..ops import spherical_harmonics
from .analysis import (
    Assessment,
    GeometryInformation,
    assess,
    comparison_table,
    direction_derivative,
    geometry_information,
    position_derivative,
    residual_information,
    view_directions,
)
from .blending import OrderGap, blend_then_decode, decode_blended, decode_then_blend, order_gap
from .decoders import (
    AlbedoShading,
    AlbedoShadingDecoder,
    AlbedoShadingLoss,
    AppearanceModel,
    ColorDecoder,
    Decoder,
    HarmonicDecoder,
    Identifiability,
    albedo_shading_loss,
    encode_directions,
    harmonic_basis,
    identifiability,
    initial_bias,
    scheduled_degree,
)
from .densification import Lineage, clone, color_jump, split

__all__ = [
    "AlbedoShading",
    "AlbedoShadingDecoder",
    "AlbedoShadingLoss",
    "AppearanceModel",
    "Assessment",
    "ColorDecoder",
    "Decoder",
    "GeometryInformation",
    "HarmonicDecoder",
    "Identifiability",
    "Lineage",
    "OrderGap",
    "albedo_shading_loss",
    "assess",
    "blend_then_decode",
    "clone",
    "color_jump",
    "comparison_table",
    "decode_blended",
    "decode_then_blend",
    "direction_derivative",
    "encode_directions",
    "geometry_information",
    "harmonic_basis",
    "identifiability",
    "initial_bias",
    "order_gap",
    "position_derivative",
    "residual_information",
    "scheduled_degree",
    "spherical_harmonics",
    "split",
    "view_directions",
]
