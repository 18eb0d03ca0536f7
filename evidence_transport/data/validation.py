"""Size limits, field parsing and error context for capture loading."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

MAX_VIEWS = 10_000  # per load
MAX_PIXELS = 2**27  # over all loaded views, after resizing: 1.5 GiB of FP32 colour
MAX_BYTE_PIXELS = 2**32  # the corresponding limit for uint8 images: 12 GiB
MAX_FILE_PIXELS = 80_000_000
MIN_SIDE, MAX_SIDE = 4, 16_000
MAX_SELECTED_VIEWS = 256
MAX_LISTED_NAMES = 10  # per message
NONFINITE_PATTERN = re.compile("nan|inf", re.IGNORECASE)


# Error reporting


@contextmanager
def add_path_context(path: Path, *error_types: type[Exception], location: str = "") -> Iterator[None]:
    """Re-raise a ValueError, an OSError or one of `error_types` with a one-line message prefixed by `path`."""
    handled_types: tuple[type[Exception], ...] = (ValueError, OSError, *error_types)
    try:
        yield
    except handled_types as error:
        if str(error).startswith(str(path)):
            raise
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(f"{error.filename or path}: no such file") from None
        cause = f"{error} is missing" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise ValueError(": ".join(filter(None, [str(path), location, cause]))) from error


class NoImagesError(ValueError):
    """The images of a camera source were not found. Another source in the same directory may have images."""


def format_name_list(names: Iterable[object]) -> str:
    """Join the first `MAX_LISTED_NAMES` of `names` with commas, and append the count of the remainder."""
    items = list(names)
    suffix = f" and {len(items) - MAX_LISTED_NAMES:,} more" if len(items) > MAX_LISTED_NAMES else ""
    return ", ".join(map(str, items[:MAX_LISTED_NAMES])) + suffix


# Size limits, checked before allocation


def check_view_count(view_count: int) -> None:
    if view_count > MAX_VIEWS:
        raise ValueError(f"{view_count:,} views are over the limit of {MAX_VIEWS:,}; select fewer")


def check_selection_count(view_count: int) -> None:
    if view_count > MAX_SELECTED_VIEWS:
        raise ValueError(
            f"selecting {view_count:,} views is over the limit of {MAX_SELECTED_VIEWS}; list their indices"
        )


def check_pixel_count(view_count: int, size: tuple[int, int], uint8: bool = False) -> None:
    (height, width), max_pixels = size, MAX_BYTE_PIXELS if uint8 else MAX_PIXELS
    if min(size) < MIN_SIDE:
        raise ValueError(f"images must be at least {MIN_SIDE} pixels on each side, not {width}x{height}")
    if view_count * height * width > max_pixels:
        raise ValueError(
            f"{view_count:,} views of {width}x{height} are over the limit of {max_pixels:,} pixels; "
            "select fewer views or a smaller width"
        )
    if max(size) > MAX_SIDE:
        raise ValueError(f"{width}x{height} is over the limit of {MAX_SIDE:,} pixels on a side")


def check_file_pixel_count(path: Path, size: tuple[int, ...]) -> None:
    if size[0] * size[1] > MAX_FILE_PIXELS:
        raise ValueError(f"{path}: {size[1]}x{size[0]} is over the limit of {MAX_FILE_PIXELS:,} pixels for one file")


# Text parsing


def read_columns(path: Path, columns: Sequence[int]) -> np.ndarray:
    """Return `columns` [N,C] of the numeric table at `path`, which may have # comments. N may be 0."""
    with path.open(encoding="utf-8-sig") as file:
        if not any(line.partition("#")[0].strip() for line in file):  # np.loadtxt would warn
            return np.empty((0, len(columns)))
        file.seek(0)
        return np.loadtxt(file, usecols=columns, ndmin=2)


def read_matrix(path: Path, column_count: int) -> np.ndarray:
    """Read a 4x4 matrix, or 3 rows of `column_count` columns, which the identity extends to [4,4]."""
    with add_path_context(path):
        values = np.array(path.read_text("utf-8-sig").split(), float)
        if (shape := {16: (4, 4), 3 * column_count: (3, column_count)}.get(len(values))) is None:
            raise ValueError(f"expected a 4x4 or 3x{column_count} matrix, not {len(values)} numbers; is it truncated?")
    matrix = np.eye(4)
    matrix[: shape[0], : shape[1]] = values.reshape(shape)
    return matrix


def parse_finite_numbers(line_number: int, fields: list[str]) -> list[float]:
    with suppress(ValueError):
        values = list(map(float, fields))
        if all(map(math.isfinite, values)):
            return values
    raise ValueError(f"line {line_number}: expected finite numbers, not {' '.join(fields)[:200]!r}")
