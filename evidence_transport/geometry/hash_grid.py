"""The levels of a multiresolution hash grid, and their layout in the feature table."""

import functools
import math
import struct
from dataclasses import dataclass, field
from typing import NamedTuple

from .validation import is_integer

GRID_KINDS = ("hash", "dense", "tiled")
HASH_PRIMES = (1, 2654435761, 805459861, 3674653429)  # the multiplier of each axis on a hashed level
MAX_LEVEL_COUNT = 128
MAX_INDEX = 2**31 - 1  # the largest index of a table entry, and of a vertex along one axis


class HashGridLevel(NamedTuple):
    """One level of a hash grid."""

    scale: float  # cells per unit length, an FP32 value
    resolution: int  # vertices along each axis
    size: int  # table entries; a power of two if is_hashed
    offset: int  # index of its first table entry
    is_hashed: bool


@dataclass(frozen=True)
class HashGridLevels:
    """The levels of a multiresolution hash grid, in tiny-cuda-nn's table layout.

    Args:
        dimensions: coordinates of a point; 2, 3 or 4.
        level_count: 1 to 128.
        base_resolution: vertices along each axis of level 0.
        per_level_scale: the ratio of the resolutions of successive levels; at least 1.
        log2_table_size: with kind "hash", a level has at most 2**log2_table_size entries.
        kind: "hash" hashes the levels that exceed that size. "dense" stores every vertex. "tiled" wraps the index of
            each level at base_resolution**dimensions entries.

    Attributes:
        entry_count: the number of rows that the table must have.
        layout: each level's `scale`, `resolution`, `size`, `offset` and `is_hashed`.

    Raises:
        TypeError: if a count is not an integer.
        ValueError: if a value is out of range, or a resolution or `entry_count` would reach 2**31.

    Examples:
        >>> et.HashGridLevels(per_level_scale=1.38191).entry_count
        6098120
    """

    dimensions: int = 3
    level_count: int = 16
    base_resolution: int = 16
    per_level_scale: float = 2.0
    log2_table_size: int = 19
    kind: str = "hash"
    entry_count: int = field(init=False, repr=False, compare=False)
    layout: tuple[HashGridLevel, ...] = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        ranges = {
            "dimensions": (2, len(HASH_PRIMES)),
            "level_count": (1, MAX_LEVEL_COUNT),
            "base_resolution": (1, MAX_INDEX),
            "log2_table_size": (0, 31),
        }
        for name, (minimum, maximum) in ranges.items():
            value = getattr(self, name)
            if not is_integer(value):
                raise TypeError(f"{name} must be an integer, not {value!r}")
            if not minimum <= value <= maximum:
                raise ValueError(f"{name} must be from {minimum} to {maximum}, not {value}")
            object.__setattr__(self, name, int(value))
        if not 1 <= self.per_level_scale <= MAX_INDEX:
            raise ValueError(f"per_level_scale must be from 1 to {MAX_INDEX}, not {self.per_level_scale}")
        if self.kind not in GRID_KINDS:
            raise ValueError(f"kind must be one of {', '.join(GRID_KINDS)}, not {self.kind!r}")
        object.__setattr__(self, "per_level_scale", float(self.per_level_scale))
        layout = compute_layout(
            self.dimensions,
            self.level_count,
            self.base_resolution,
            self.per_level_scale,
            self.log2_table_size,
            self.kind,
        )
        object.__setattr__(self, "layout", layout)
        object.__setattr__(self, "entry_count", layout[-1].offset + layout[-1].size)


@functools.lru_cache(maxsize=256)
def compute_layout(
    dimensions: int, level_count: int, base_resolution: int, per_level_scale: float, log2_table_size: int, kind: str
) -> tuple[HashGridLevel, ...]:
    """Return the levels for the fields of a `HashGridLevels`.

    Each step of a scale is rounded to FP32, because its last bit can decide the resolution, and so the table's size.
    """
    max_size = {"hash": 2**log2_table_size, "dense": MAX_INDEX + 1, "tiled": base_resolution**dimensions}[kind]
    log2_scale = _round_to_fp32(math.log2(_round_to_fp32(per_level_scale)))
    levels, offset = [], 0
    for index in range(level_count):
        growth = _round_to_fp32(math.exp2(_round_to_fp32(index * log2_scale)))
        scale = _round_to_fp32(_round_to_fp32(growth * base_resolution) - 1)
        resolution = math.ceil(scale) + 1
        size = min((resolution**dimensions + 7) // 8 * 8, max_size)
        if max(resolution, offset + size) > MAX_INDEX:
            raise ValueError(
                f"level {index} of a {kind} grid has resolution {resolution:,}, and the resolution or the entry count "
                f"exceeds {MAX_INDEX:,}; reduce level_count={level_count} or per_level_scale={per_level_scale}"
            )
        levels.append(HashGridLevel(scale, resolution, size, offset, kind == "hash" and resolution**dimensions > size))
        offset += size
    return tuple(levels)


def _round_to_fp32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]
