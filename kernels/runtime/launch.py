"""Launch configurations, block shapes and the compiled-kernel cache."""

import functools
import inspect
import math
import os
import shutil
import sysconfig
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.compiler.compiler import max_shared_mem
from triton.runtime import driver
from triton.runtime.errors import InterpreterError

from ..device.grid import GridShape
from ..device.rays import ScanTile

INTERPRETING = bool(triton.knobs.runtime.interpret)
# The interpreter's cost is per operation and program, so it runs few, large programs. 0 selects the GPU block sizes.
INTERPRETER_BLOCK_SIZE = 2**16


class LaunchConfig(NamedTuple):
    """The warps per program, the lanes (tile elements) per thread, and the register limit per thread."""

    warps: int
    per_thread: int = 1  # a texel is one 128-bit access only while each thread holds one lane
    max_registers: int | None = None


TEXEL_CONFIG = LaunchConfig(warps=4)
PROFILE_CONFIG = LaunchConfig(warps=1)  # a single warp skips invisible tiles without a barrier
TRANSPORT_CONFIG = LaunchConfig(warps=4, max_registers=128)
PIXEL_CONFIG = LaunchConfig(warps=2)
WINDOW_CONFIG = LaunchConfig(warps=1, max_registers=128)  # a smaller pixel tile has more rays inside its cell window
DENSE_SAMPLE_CONFIG = LaunchConfig(warps=1, per_thread=8)  # a ray is reduced by warp shuffles, without a barrier
SCANLINE_CONFIG = LaunchConfig(warps=1, per_thread=4)  # a scanline's labels are reduced by warp shuffles
ROW_CONFIG = LaunchConfig(warps=4, per_thread=8)
CELL_CONFIG = LaunchConfig(warps=4, per_thread=4)  # a thread holds four channels of a cell
RAY_MARCH_CONFIG = LaunchConfig(warps=1, max_registers=168)  # one ray per warp, one sample per lane
SPARSE_UPDATE_CONFIG = LaunchConfig(warps=2, per_thread=8)  # 32 cells of up to 16 channels, which are skipped together
PRIMITIVE_CONFIG = LaunchConfig(warps=2)
PACKED_SAMPLE_CONFIG = LaunchConfig(warps=1, per_thread=4)  # one sample of a packed ray per thread, up to 4 channels
SCAN_CONFIG = LaunchConfig(warps=1, per_thread=2)  # each thread holds one sample from each of two rays
HASH_GATHER_CONFIG = LaunchConfig(warps=4)
HASH_SCATTER_CONFIG = LaunchConfig(warps=2)
SEARCH_CONFIG = LaunchConfig(warps=4)
TRAVERSAL_CONFIG = LaunchConfig(warps=1)  # one ray per lane; a single warp tests for termination without a barrier


class DeviceProperties(NamedTuple):
    warp_size: int
    cache_bytes: int
    multiprocessor_count: int = 2  # for persistent programs
    shared_bytes: int = 99 * 1024  # the shared memory limit per program


@functools.cache
def get_device_properties() -> DeviceProperties:
    """Return the properties of the first GPU used. They select block sizes, which are valid on any GPU."""
    if INTERPRETING:
        return DeviceProperties(warp_size=32, cache_bytes=2**25)
    properties = torch.cuda.get_device_properties(torch.cuda.current_device())
    shared_bytes = max_shared_mem(torch.cuda.current_device())
    return DeviceProperties(
        properties.warp_size, properties.L2_cache_size, properties.multi_processor_count, shared_bytes
    )


def get_unsupported_reason(tensor: torch.Tensor) -> str | None:
    """Return the reason why kernels cannot run on the device of `tensor`, or None if they can."""
    if tensor.is_cuda:
        return None if INTERPRETING else _get_unsupported_gpu_reason(tensor.get_device())
    if tensor.is_meta or (INTERPRETING and tensor.is_cpu):
        return None
    return f"the tensors are on {tensor.device}; use a GPU, or set TRITON_INTERPRET=1 before starting Python"


@torch.compiler.assume_constant_result
def _get_unsupported_gpu_reason(index: int) -> str | None:
    if not torch.version.hip and (capability := _get_capability(index)) < (8, 0):
        return f"GPU {index} has compute capability {capability[0]}.{capability[1]}, and Triton needs 8.0 or later"
    return _find_missing_build_tool()


@functools.cache
def _find_missing_build_tool() -> str | None:
    """Return a message naming the compiler or header missing from Triton's search paths, or None."""
    if triton.knobs.build.impl:
        return None
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler at its first launch; install gcc or clang, or name one in CC"
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # Debian's scheme has no headers
    python_directory = sysconfig.get_paths(scheme)["include"]
    user_directories = [d for name in ("CPATH", "C_INCLUDE_PATH") for d in os.environ.get(name, "").split(os.pathsep)]
    if not any(Path(directory, "Python.h").is_file() for directory in (python_directory, *user_directories)):
        package = f"python{sysconfig.get_python_version()}-dev"
        return f"Triton needs Python.h, which is not in {python_directory}; on Debian or Ubuntu, install {package}"
    return None


_get_capability = functools.cache(torch.cuda.get_device_capability)


def cdiv(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def next_power_of_two(count: int) -> int:
    """Return the smallest power of two that is at least `count`."""
    return 1 << (count - 1).bit_length() if count else 1


def get_block_size(config: LaunchConfig, total_lanes: int) -> int:
    """Return the number of lanes per program, for a problem of `total_lanes` lanes."""
    if INTERPRETING and INTERPRETER_BLOCK_SIZE:
        # With one lane, the interpreter's atomics misread a mask that is broadcast over a texel. `tl.dot` needs 16.
        return min(next_power_of_two(max(total_lanes, 16)), INTERPRETER_BLOCK_SIZE)
    return config.warps * config.per_thread * get_device_properties().warp_size


def choose_tile(config: LaunchConfig, shape: tuple[int, ...], fitted_axes: int = 0) -> tuple[tuple[int, ...], int]:
    """Return a near-cubic tile shape for one program over `shape`, and the number of tiles that cover `shape`.

    A kernel is compiled per tile shape, so only the first `fitted_axes` sizes, which may be small, affect it.
    """
    if INTERPRETING and INTERPRETER_BLOCK_SIZE:
        return _compute_tile(get_block_size(config, math.prod(map(next_power_of_two, shape))), shape, len(shape))
    return _compute_tile(config.warps * config.per_thread * get_device_properties().warp_size, shape, fitted_axes)


@functools.lru_cache(maxsize=256)
def _compute_tile(lane_count: int, shape: tuple[int, ...], fitted_axes: int) -> tuple[tuple[int, ...], int]:
    tile_shape = [1] * len(shape)

    def get_priority(axis: int) -> tuple[bool, int]:
        return axis < fitted_axes and tile_shape[axis] >= shape[axis], tile_shape[axis]

    while math.prod(tile_shape) < lane_count:
        tile_shape[min(reversed(range(len(shape))), key=get_priority)] *= 2
    return tuple(tile_shape), math.prod(map(cdiv, shape, tile_shape))


# Kernel launches. Each kernel is compiled once for all sizes, and cached.
#
# Triton recompiles a kernel whenever an integer argument changes between 1, a multiple of 16 and neither, and
# `do_not_specialize` has no effect inside a tuple. Kernels are therefore compiled with placeholder integers that are
# neither, and launched with the actual values. The cache also avoids most of the Python overhead of
# `kernel[grid](...)`.


ALIGNMENT = 16  # the divisor on which Triton specializes pointers (in bytes) and integers
INT32_LIMIT = 2**31
USES_BUFFER_LOADS = bool(torch.version.hip)  # on AMD GPUs, Triton specializes on whether a storage is under 2 GiB
# The direct launch uses Triton's internals, so later versions fall back to `kernel[grid](...)`.
IS_TESTED_TRITON = tuple(map(int, triton.__version__.split(".")[:2])) <= (3, 9)
_RUNTIME_KNOBS = triton.knobs.runtime
_NUMERIC_TYPES = frozenset({int, float, tuple, GridShape})


class Kernel:
    """A Triton kernel, called as `kernel(config, program_count, *arguments)` on a one-dimensional launch grid.

    An argument is a tensor, None, a number, a plain tuple of numbers, or a named tuple of arguments. `constexpr`
    arguments come last. No field may be named `values` or `type`, which are attributes of Triton's tuples.
    No parameter may be named `options`, which Triton's argument binder uses.

    Args:
        function: the kernel's Python function.
        specialize: the parameters on whose integer values Triton may specialize, to vectorize memory accesses.
        asserts: whether `assert` statements are enabled on a GPU. In the interpreter, a failure raises ValueError.
    """

    def __init__(self, function: Callable[..., None], specialize: Collection[str] = (), asserts: bool = False) -> None:
        self.function, self.asserts = triton.jit(function), asserts
        parameters = inspect.signature(function).parameters.values()
        self.specialized = [p.name in specialize for p in parameters if p.annotation is not tl.constexpr]
        self.cache: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def __call__(self, config: LaunchConfig, program_count: int, *arguments: Any) -> None:
        if not program_count:
            return
        if INTERPRETING:
            self._interpret(program_count, arguments)
            return
        if not IS_TESTED_TRITON:
            self.function[(program_count,)](*arguments, **self._get_options(config))
            return
        active_driver, count = driver.active, len(self.specialized)
        device = active_driver.get_current_device()
        key_parts = [device, config, arguments[count:]]
        _add_specialization_keys(key_parts.append, arguments[:count])
        key = tuple(key_parts)
        run, function, metadata, compiled = self.cache.get(key) or self._compile(key, config, arguments)
        enter_hook, exit_hook = _RUNTIME_KNOBS.launch_enter_hook, _RUNTIME_KNOBS.launch_exit_hook
        if getattr(enter_hook, "calls", enter_hook) or getattr(exit_hook, "calls", exit_hook):  # HookChain or callable
            compiled[program_count, 1, 1](*arguments)
        else:  # the same launch, without building the hooks' metadata
            run(
                program_count,
                1,
                1,
                active_driver.get_current_stream(device),
                function,
                metadata,
                None,
                None,
                None,
                *arguments,
            )

    def _interpret(self, program_count: int, arguments: tuple[Any, ...]) -> None:
        try:
            self.function[(program_count,)](*arguments)
        except InterpreterError as error:
            if self.asserts and isinstance(error.__cause__, AssertionError):
                raise ValueError(*error.__cause__.args) from None
            raise

    def _get_options(self, config: LaunchConfig) -> dict[str, Any]:
        options: dict[str, Any] = {"num_warps": config.warps, "enable_fp_fusion": True}
        if self.asserts:
            options |= {"debug": True, "sanitize_overflow": False}
        if config.max_registers and driver.active.get_current_target().backend == "cuda":
            options["maxnreg"] = config.max_registers
        return options

    def _compile(self, key: tuple[Any, ...], config: LaunchConfig, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        values = [
            a if is_specialized else _make_placeholder(a)
            for a, is_specialized in zip(arguments, self.specialized, strict=False)
        ]
        compiled = self.function.warmup(*values, *arguments[len(values) :], grid=(1,), **self._get_options(config))
        self.cache[key] = compiled.run, compiled.function, compiled.packed_metadata, compiled  # `run` loads the binary
        return self.cache[key]


def kernel(*, specialize: Collection[str] = (), asserts: bool = False) -> Callable[[Callable[..., None]], Kernel]:
    """Return a decorator that replaces `triton.jit` for functions launched from the host. See `Kernel`."""
    return functools.partial(Kernel, specialize=specialize, asserts=asserts)


def _add_specialization_keys(append_key: Callable[[Any], None], arguments: tuple[Any, ...]) -> None:
    """Call `append_key` with every property of `arguments` on which Triton can specialize."""
    for argument in arguments:
        argument_type = type(argument)
        if argument is None:
            append_key(None)
        elif argument_type is Tensor or not (argument_type in _NUMERIC_TYPES or isinstance(argument, tuple)):
            append_key(argument.dtype)
            append_key(argument.data_ptr() & (ALIGNMENT - 1))
            if USES_BUFFER_LOADS:
                append_key(argument.untyped_storage().size() < INT32_LIMIT)
        elif argument_type in _NUMERIC_TYPES:
            append_key(_get_number_key(argument))
        else:
            _add_specialization_keys(append_key, argument)


@functools.lru_cache(maxsize=4096, typed=True)
def _get_number_key(numbers: float | tuple[float, ...]) -> str:
    """Return the specialization key of `numbers` as a string, whose hash Python caches.

    Inside a tuple `lru_cache` does not distinguish 1.0 from 1, so floats are classified like integers.
    """
    values = numbers if isinstance(numbers, tuple) else (numbers,)
    return f"{type(numbers)} {[(n == 1, n % ALIGNMENT == 0, -INT32_LIMIT <= n < INT32_LIMIT) for n in values]}"


def _make_placeholder(argument: Any) -> Any:
    """Replace each integer in `argument` with one of the same width that triggers no specialization."""
    if type(argument) is int:
        return 3 if -INT32_LIMIT <= argument < INT32_LIMIT else 2**32 + 3
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(map(_make_placeholder, argument))
    return argument


# Launch shapes for kernels that scan along rays.


SCAN_CHUNK_SIZE = 32  # samples; one per lane of a warp, so that one shuffle exchanges neighbours


def plan_scan(samples: Tensor, packed_info: Tensor | None) -> tuple[int, tuple[Tensor | None, int, int], ScanTile]:
    """Return the program count, the leading arguments of `load_ray_block`, and the tile.

    `samples` is [R,S] if `packed_info` is None, and packed otherwise.
    """
    ray_count, samples_per_ray = samples.shape if packed_info is None else (packed_info.shape[0], 0)
    tile = _make_scan_tile(get_block_size(SCAN_CONFIG, ray_count * SCAN_CHUNK_SIZE))
    return cdiv(ray_count, tile.rays), (packed_info, samples_per_ray, ray_count), tile


@functools.cache
def _make_scan_tile(block_size: int) -> ScanTile:
    return ScanTile(max(block_size // SCAN_CHUNK_SIZE, 1), SCAN_CHUNK_SIZE)
