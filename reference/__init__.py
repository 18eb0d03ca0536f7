"""The operators as formulas in plain PyTorch: tensors in and out, with autograd and no argument checks.

Each file runs as it is when copied into a notebook. Nothing here depends on the device or bounds its memory.
A keyword-only parameter that is named after a function defaults to that function. Through these parameters,
`ops.reference_backend` substitutes chunked or faster equivalents.
"""

from . import (
    composite,
    cost_volume,
    distortion,
    evidence,
    harmonics,
    hash_grid,
    importance_sampling,
    mass,
    mlp,
    packing,
    render,
    sample_grid,
    scan,
    semi_global,
    splat,
    traverse_grids,
)

__all__ = [
    "composite",
    "cost_volume",
    "distortion",
    "evidence",
    "harmonics",
    "hash_grid",
    "importance_sampling",
    "mass",
    "mlp",
    "packing",
    "render",
    "sample_grid",
    "scan",
    "semi_global",
    "splat",
    "traverse_grids",
]
