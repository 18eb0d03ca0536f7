"""Compile kernel launches for a GPU target without a GPU, and read the machine code. Uses Triton's internals."""

import re
import subprocess
import tempfile
from contextlib import contextmanager
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from evidence_transport.kernels.runtime import launch

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


class MachineCode(NamedTuple):
    registers: int
    spilled_bytes: int  # bytes of stack
    shared_bytes: int
    instructions: list[str]


LAUNCH_CALLBACKS = []  # a stack, with one entry per active `compile_only`


class Launch(NamedTuple):
    kernel: CompiledKernel
    grid: tuple[int, int, int]
    arguments: tuple


def record_launch(x, y, z, stream, kernel, packed_metadata, launch_metadata, enter_hook, exit_hook, *arguments):
    for hook in filter(None, (enter_hook, exit_hook)):
        hook(launch_metadata)
    LAUNCH_CALLBACKS[-1](Launch(kernel, (x, y, z), arguments))


def load_kernel_stub(kernel):
    """Replace the loading of the machine code. `kernel` serves as its own function handle."""
    kernel.function, kernel._run = kernel, record_launch


@contextmanager
def compile_only(target="sm_90", launched=None):
    """Specialize and compile each launch for `target` without running it. Yield the list of launched kernels.

    Args:
        target: a key of `TARGETS`.
        launched: a callback that receives each `Launch`. If it is given, the yielded list stays empty.
    """
    compiled = []
    driver = SimpleNamespace(
        get_current_target=lambda: TARGETS[target],
        get_current_device=lambda: target,
        get_current_stream=lambda device=None: 0,
    )
    properties = launch.DeviceProperties(TARGETS[target].warp_size, cache_bytes=50 * 2**20)
    with (
        mock.patch.multiple(
            launch,
            INTERPRETING=False,
            get_unsupported_reason=lambda tensor: None,
            get_device_properties=lambda: properties,
        ),
        mock.patch.object(launch, "USES_BUFFER_LOADS", TARGETS[target].backend == "hip"),
        mock.patch.object(triton.runtime.driver, "_active", driver),
        mock.patch.object(CompiledKernel, "_init_handles", load_kernel_stub),
    ):
        LAUNCH_CALLBACKS.append(launched or (lambda recorded_launch: compiled.append(recorded_launch.kernel)))
        try:
            yield compiled
        finally:
            LAUNCH_CALLBACKS.pop()


def read_machine_code(kernel):
    """Return the resource usage and the SASS opcodes of a kernel compiled for an NVIDIA target."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        listing = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    registers, stack = re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()
    instructions = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@!?\w+\s+)?([A-Z][\w.]*)", listing)
    return MachineCode(int(registers), int(stack), kernel.metadata.shared, instructions)
