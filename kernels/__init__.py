"""The operators in Triton, with the file names and entry points of `reference`."""

from . import (
    appearance,
    center,
    composite,
    cost_volume,
    harmonics,
    launch,
    mass,
    profiles,
    render,
    rmsprop,
    sample_grid,
    semi_global,
    splat,
    transport,
)

__all__ = [
    "appearance",
    "center",
    "composite",
    "cost_volume",
    "harmonics",
    "launch",
    "mass",
    "profiles",
    "render",
    "rmsprop",
    "sample_grid",
    "semi_global",
    "splat",
    "transport",
]
