"""tiny-cuda-nn's input encodings, built from its configuration dictionaries."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ...chunking import run_in_chunks
from ...geometry.hash_grid import HashGridLevels
from ...nn import INITIAL_TABLE_RANGE
from ...ops.cpu_fast_paths import make_contiguous
from ...ops.hash_grid import FEATURE_COUNTS, encode_hash_grid
from ...ops.validation import check_count, check_type

Config = Mapping[str, Any]
MAX_HARMONICS_DEGREE = 8


def get_option[Value](config: Config, key: str, default: str, options: Mapping[str, Value]) -> Value:
    """Look up `config[key]` in `options`, ignoring case."""
    name = config.get(key, default)
    for option, value in options.items():
        if isinstance(name, str) and option.lower() == name.lower():
            return value
    raise ValueError(f"{key}={name!r} is not supported; use one of {', '.join(options)}")


def get_count(config: Config, key: str, default: int, minimum: int = 1) -> int:
    """Read an integer. tiny-cuda-nn's JSON reader truncates a float."""
    value = config.get(key, default)
    return check_count(key, int(value) if isinstance(value, float) and math.isfinite(value) else value, minimum)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


class InputEncoding(nn.Module):
    """Maps FP32 inputs [N,D] and its slice of the flat parameters to [N, `size`]. It owns no parameters."""

    size: int
    parameter_count = 0
    alignment = 1  # in a composite, its first column is a multiple of this
    padding_value = 1.0
    pads_before = False

    def forward(self, inputs: Tensor, parameters: Tensor, padded_size: int, dtype: torch.dtype) -> Tensor:
        """Return the encoding in `dtype`, padded to [N, `padded_size`]."""
        features, padding = self.encode(inputs, parameters, dtype).to(dtype), padded_size - self.size
        if not padding:
            return features
        return functional.pad(features, (padding, 0) if self.pads_before else (0, padding), value=self.padding_value)

    def encode(self, inputs: Tensor, parameters: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError

    def draw_parameters(self, generator: torch.Generator) -> Tensor:
        """Return the initial parameters, on the CPU. Only grid encodings have parameters."""
        parameters = torch.empty(self.parameter_count, dtype=torch.float32, device="cpu")
        return parameters.uniform_(-INITIAL_TABLE_RANGE, INITIAL_TABLE_RANGE, generator=generator)


class FormulaEncoding(InputEncoding):
    """An encoding without parameters, whose intermediates are as large as its output. It runs on chunks of rows."""

    def encode(self, inputs: Tensor, parameters: Tensor, dtype: torch.dtype) -> Tensor:
        return run_in_chunks(self.encode_rows, (inputs, dtype), (0, None), 0, self.size)

    def encode_rows(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        raise NotImplementedError


class Grid(InputEncoding):
    """A multiresolution grid.

    Where resolution^D exceeds a uint32, tiny-cuda-nn 2.0 gives every vertex of a tiled level the index 0. Such a level
    is constant: its features are its first table entry.
    """

    padding_value = 0.0

    def __init__(self, dimensions: int, config: Config) -> None:
        super().__init__()
        get_option(config, "hash", "CoherentPrime", {"CoherentPrime": None})
        for key in ("stochastic_interpolation", "fixed_point_pos"):
            if config.get(key):
                raise ValueError(f"{key}={config[key]!r} is not supported")
        self.feature_count = self.alignment = get_count(config, "n_features_per_level", 2)
        if self.feature_count not in FEATURE_COUNTS:
            raise ValueError(f"n_features_per_level must be 1, 2, 4 or 8, not {self.feature_count}")
        level_count = get_count(config, "n_levels", 16)
        if total_key := next((key for key in ("n_features", "n_grid_features") if key in config), None):
            level_count, remainder = divmod(get_count(config, total_key, 0), self.feature_count)
            if "n_levels" in config or remainder:
                raise ValueError(f"{total_key} must be a multiple of n_features_per_level, and excludes n_levels")
        default_kind = config["otype"].lower().removesuffix("grid") or "hash"
        kind = get_option(config, "type", default_kind, {name: name.lower() for name in ("Hash", "Dense", "Tiled")})
        interpolations = {name: name.lower() for name in ("Linear", "Smoothstep", "Nearest")}
        self.interpolation = get_option(config, "interpolation", "Linear", interpolations)
        base_resolution = get_count(config, "base_resolution", 16)
        scale = config.get("per_level_scale", _get_dense_scale(base_resolution, level_count) if kind == "dense" else 2)
        log2_size = get_count(config, "log2_hashmap_size", 19, 0)
        self.levels = HashGridLevels(dimensions, level_count, base_resolution, scale, log2_size, kind)
        self.size = level_count * self.feature_count
        self.parameter_count = self.levels.entry_count * self.feature_count
        self.constant_offsets = [
            level.offset for level in self.levels.layout if kind == "tiled" and level.resolution**dimensions >= 2**32
        ]
        if self.constant_offsets:
            warnings.warn(
                f"the last {len(self.constant_offsets)} of {level_count} levels of this tiled grid have 2^32 or more "
                "vertices, so they are constant, as in tiny-cuda-nn 2.0; reduce n_levels or per_level_scale",
                stacklevel=5,
            )

    def encode(self, inputs: Tensor, parameters: Tensor, dtype: torch.dtype) -> Tensor:
        table = parameters.view(-1, self.feature_count)
        indexed_count = self.levels.level_count - len(self.constant_offsets)
        features = encode_hash_grid(
            inputs, table, self.levels, interpolation=self.interpolation, active_levels=indexed_count, dtype=dtype
        )
        if not self.constant_offsets:
            return features
        constants = torch.cat([table[offset] for offset in self.constant_offsets])
        return (features + functional.pad(constants, (indexed_count * self.feature_count, 0))).to(dtype)


def _get_dense_scale(base_resolution: int, level_count: int) -> float:
    """Return (256 / N)^(1 / (L - 1)), with each step rounded to FP32, since the last bit can change the table size."""
    logarithm = np.float32(math.log(np.float32(256 / base_resolution)))
    return float(np.float32(math.exp(logarithm / np.float32(level_count - 1)))) if level_count > 1 else 1.0


def _register_fp32_buffer(module: nn.Module, name: str, values: np.ndarray) -> None:
    """Store the bits of `values` as integers, which follow `Module.to(device)` and ignore `Module.half()`."""
    module.register_buffer(name, torch.from_numpy(values.view(np.int32)), persistent=False)


class SphericalHarmonics(FormulaEncoding):
    """Column n(n+1) +- m is a polynomial in z^2, times the real (+) or imaginary (-) part of (x + iy)^m.

    Where n - m is odd, it has one more factor z.
    """

    pads_before = True
    coefficients: Tensor

    def __init__(self, dimensions: int, config: Config) -> None:
        super().__init__()
        self.degree = get_count(config, "degree", 4)
        if dimensions != 3 or self.degree > MAX_HARMONICS_DEGREE:
            raise ValueError(
                f"SphericalHarmonics needs 3 input dimensions and a degree of at most {MAX_HARMONICS_DEGREE}, "
                f"not {dimensions} and {self.degree}"
            )
        self.size = self.degree**2
        self.factor_keys = [(m, (n - m) % 2) for n in range(self.degree) for m in range(-n, n + 1)]  # order, parity
        coefficients = np.zeros(((self.degree + 1) // 2, self.size, 1), np.float32)  # of each power of z^2
        for column, (order, parity) in enumerate(self.factor_keys):
            n, m = math.isqrt(column), abs(order)
            norm = (-1) ** m * math.sqrt((2 if m else 1) * (2 * n + 1) / (4 * math.pi * math.perm(n + m, 2 * m)))
            legendre = np.polynomial.Legendre.basis(n).deriv(m).convert(kind=np.polynomial.Polynomial)
            coefficients[: (n - m) // 2 + 1, column, 0] = norm * legendre.coef[parity::2]
        _register_fp32_buffer(self, "coefficients", coefficients)

    def encode_rows(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        x, y, z = (torch.stack(inputs.unbind(1)) * 2 - 1).unbind()
        parts = {0: torch.ones_like(x), 1: x, -1: y}
        for m in range(2, self.degree):
            real, imaginary = parts[m - 1], parts[1 - m]
            parts[m], parts[-m] = torch.addcmul(x * real, y, imaginary, value=-1), torch.addcmul(y * real, x, imaginary)
        factors = parts, {0: z} | {order: parts[order] * z for order in parts if 0 < abs(order) < self.degree - 1}
        (*lower, polynomials), z_squared = self.coefficients.view(torch.float32), z * z
        for coefficient in reversed(lower):
            polynomials = torch.addcmul(coefficient, polynomials, z_squared)
        harmonics = torch.stack([factors[parity][order] for order, parity in self.factor_keys]).mul_(polynomials)
        return make_contiguous(harmonics.to(dtype).T)


class Frequency(FormulaEncoding):
    """Each cosine is a sine with a phase of pi/2, which interleaves the two without a copy."""

    waves: Tensor

    def __init__(self, dimensions: int, config: Config) -> None:
        super().__init__()
        self.frequency_count = get_count(config, "n_frequencies", 12)
        self.size = 2 * dimensions * self.frequency_count
        waves = [(2.0 ** (octave - 1), phase) for octave in range(self.frequency_count) for phase in (0, math.pi / 2)]
        _register_fp32_buffer(self, "waves", np.array(waves, np.float32).T.copy())

    def encode_rows(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        frequencies, phases = self.waves.view(torch.float32).unbind()
        turns = (inputs[..., None] * frequencies).frac_()  # exact, unlike a product with pi
        return torch.add(phases, turns, alpha=math.tau).sin().flatten(1)


class Identity(InputEncoding):
    """`scale` * inputs + `offset`. Unless `copies_inputs` is true, the result may share memory with the inputs."""

    def __init__(self, dimensions: int, config: Config, copies_inputs: bool = True) -> None:
        super().__init__()
        self.copies_inputs = copies_inputs
        self.size, self.scale, self.offset = dimensions, float(config.get("scale", 1)), float(config.get("offset", 0))

    def encode(self, inputs: Tensor, parameters: Tensor, dtype: torch.dtype) -> Tensor:
        if (self.scale, self.offset) == (1, 0):
            return inputs.to(dtype, copy=self.copies_inputs)
        return inputs * self.scale + self.offset


class OneBlob(FormulaEncoding):
    """The integral over each bin of a quartic kernel, whose radius is one bin and which wraps around [0,1]."""

    def __init__(self, dimensions: int, config: Config) -> None:
        super().__init__()
        self.bin_count = get_count(config, "n_bins", 16)
        self.size = dimensions * self.bin_count

    def encode_rows(self, inputs: Tensor, dtype: torch.dtype) -> Tensor:
        edges = torch.arange(self.bin_count, device=inputs.device) - inputs[..., None] * self.bin_count
        left = _integrate_quartic(edges)
        for shift in (-self.bin_count, self.bin_count):
            left = left + _integrate_quartic(edges + shift)
        return left.diff(append=left[..., :1] + 1).flatten(1)


def _integrate_quartic(limit: Tensor) -> Tensor:
    """Return the integral of (15/16)(1 - u^2)^2 from -1 to `limit`."""
    u = limit.clamp(-1, 1)
    return 0.5 + u * (15 / 16 + u * u * (-5 / 8 + u * u * (3 / 16)))


class Composite(InputEncoding):
    """Nested encodings of ranges of the input's columns, concatenated, summed or multiplied."""

    def __init__(self, dimensions: int, config: Config) -> None:
        super().__init__()
        reductions = {name: name.lower() for name in ("Concatenation", "Sum", "Product")}
        self.reduction = get_option(config, "reduction", "Concatenation", reductions)
        ranges = _assign_columns(dimensions, config)
        parts = [create_encoding(stop - start, nested) for start, stop, nested in ranges]
        self.columns, self.nested = [(start, stop) for start, stop, _ in ranges], nn.ModuleList(parts)
        self.parameter_counts = [part.parameter_count for part in parts]
        self.parameter_count = sum(self.parameter_counts)
        self.alignment = math.lcm(*[part.alignment for part in parts])
        if self.reduction == "concatenation":
            self.sizes: list[int] = []
            for part, alignment in zip(parts, [part.alignment for part in parts[1:]] + [1], strict=True):
                self.sizes.append(round_up(sum(self.sizes) + part.size, alignment) - sum(self.sizes))
            self.size = sum(self.sizes)
        else:
            self.sizes = [round_up(part.size, self.alignment) for part in parts]
            self.size = self.sizes[0]
            if len(set(self.sizes)) > 1:
                raise ValueError(f"a {self.reduction} needs nested encodings of one output size, not {self.sizes}")

    def forward(self, inputs: Tensor, parameters: Tensor, padded_size: int, dtype: torch.dtype) -> Tensor:
        sizes = [padded_size] * len(self.sizes)
        if self.reduction == "concatenation":
            sizes = [*self.sizes[:-1], self.sizes[-1] + padded_size - self.size]
        encodings = zip(self.nested, self.columns, parameters.split(self.parameter_counts), sizes, strict=True)
        features = [
            part(inputs[:, start:stop], weights, size, dtype) for part, (start, stop), weights, size in encodings
        ]
        if len(features) == 1:
            return features[0]
        if self.reduction == "concatenation":
            return torch.cat(features, 1)
        return sum(features[1:], features[0]) if self.reduction == "sum" else math.prod(features[1:], start=features[0])


def _assign_columns(dimensions: int, config: Config) -> list[tuple[int, int, Config]]:
    """Return the start and stop of each nested encoding's input columns, and its config. Empty ranges are dropped."""
    nested = config.get("nested")
    if not isinstance(nested, list | tuple) or not all(isinstance(part, Mapping) for part in nested):
        raise ValueError(f"a Composite encoding needs nested, a list of encoding configs, not {nested!r}")
    has_explicit_start = any("dims_to_encode_begin" in part for part in nested)
    if sum("n_dims_to_encode" not in part for part in nested) > (0 if has_explicit_start else 1):
        raise ValueError("only one nested encoding may omit n_dims_to_encode, and none with dims_to_encode_begin")
    remaining_count = dimensions - sum(get_count(part, "n_dims_to_encode", 0, 0) for part in nested)
    ranges, stop = [], 0
    for part in nested:
        start = get_count(part, "dims_to_encode_begin", stop, 0)
        stop = start + get_count(part, "n_dims_to_encode", max(remaining_count, 0), 0)
        if stop > dimensions:
            raise ValueError(f"the nested encodings read {stop} dimensions, but n_input_dims is {dimensions}")
        if stop > start:
            ranges.append((start, stop, part))
    if not ranges:
        raise ValueError("the nested encodings of a Composite must read at least one dimension")
    return ranges


ENCODINGS: dict[str, Callable[[int, Config], InputEncoding]] = {
    **dict.fromkeys(("HashGrid", "DenseGrid", "TiledGrid", "Grid"), Grid),
    **{kind.__name__: kind for kind in (SphericalHarmonics, Frequency, Identity, OneBlob, Composite)},
}


def create_encoding(dimensions: int, config: Config) -> InputEncoding:
    check_type("encoding_config", config, Mapping)
    return get_option(config, "otype", "OneBlob", ENCODINGS)(dimensions, config)
