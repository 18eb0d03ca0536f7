"""Selection between the reference backend and the Triton kernels."""

import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from types import ModuleType

import torch
from torch import Tensor

from ..chunking import is_functorch_active
from . import reference_backend

BACKENDS = ("auto", "reference", "triton")
BACKEND_ENVIRONMENT_VARIABLE = "EVIDENCE_TRANSPORT_BACKEND"
HAS_TRITON = find_spec("triton") is not None


class BackendError(RuntimeError, ValueError):
    """The requested backend cannot run this call."""


class _ThreadState(threading.local):
    backend = "auto"  # of the thread's innermost `use_backend` block


_thread_state = _ThreadState()
_reported_reasons: set[str] = set()


@contextmanager
def use_backend(backend: str) -> Iterator[None]:
    """Select the backend of operators called with `backend="auto"`, within a block and in this thread.

    A `backward()` inside the block runs in the calling thread, so checkpointed code is recomputed on the same backend.

    Args:
        backend: "reference" or "triton"; "auto" keeps the current selection.

    Raises:
        ValueError: if `backend` is none of these.

    Examples:
        >>> with et.use_backend("reference"):
        ...     et.localization_mass(torch.zeros(3))
        tensor([0., 0., 0.])
    """
    _check_backend_name("backend", backend)
    previous = _thread_state.backend
    _thread_state.backend = previous if backend == "auto" else backend
    try:
        is_unchanged = backend == "auto" or torch.compiler.is_compiling()
        with nullcontext() if is_unchanged else torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        _thread_state.backend = previous


def select_backend(backend: str, data: Tensor, *others: Tensor | None) -> ModuleType:
    """Return the module, `reference_backend` or `kernels`, for these data tensors (not cameras or bounds)."""
    if backend == "auto":
        backend = _thread_state.backend
    if backend == "auto":
        backend = os.environ.get(BACKEND_ENVIRONMENT_VARIABLE) or "auto"
        _check_backend_name(BACKEND_ENVIRONMENT_VARIABLE, backend)
    if backend == "reference" or (backend == "auto" and not data.is_cuda):
        return reference_backend
    _check_backend_name("backend", backend)

    has_fp64 = data.dtype is torch.float64
    for tensor in others:
        has_fp64 = has_fp64 or (tensor is not None and tensor.dtype is torch.float64)
    if has_fp64:
        reason: str | None = "the kernels compute in FP32, and the data is FP64"
    elif is_functorch_active():
        reason = "the kernels have no rule for torch.func or forward-mode derivatives"
    else:
        reason = "Triton is not installed; the extra [triton] adds it"
        if HAS_TRITON:
            import evidence_transport.kernels as kernels  # a relative import would take a microsecond each time

            reason = kernels.launch.get_unsupported_reason(data)
            if reason is None:
                return kernels
        if backend == "auto":
            _warn_once(reason)
    if backend == "triton":
        raise BackendError(f"the triton backend cannot run: {reason}")
    return reference_backend


@torch.compiler.assume_constant_result
def _warn_once(reason: str) -> None:
    if reason not in _reported_reasons:
        _reported_reasons.add(reason)
        warnings.warn(f"evidence_transport is using its slower reference backend: {reason}", stacklevel=4)


def uses_native_kernels(data: Tensor, backend: str = "auto") -> bool:
    """Return whether operators on `data` with this `backend` run Triton kernels as machine code."""
    return select_backend(backend, data) is not reference_backend and has_native_kernels(data.device)


def has_native_kernels(device: torch.device) -> bool:
    """Return whether Triton kernels run on `device` as machine code, and not in the interpreter."""
    if device.type != "cuda" or not HAS_TRITON:
        return False
    from ..kernels.runtime import launch

    return not launch.INTERPRETING and launch.get_unsupported_reason(torch.empty(0, device=device)) is None


def _check_backend_name(source: str, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"{source} must be one of {', '.join(BACKENDS)}, not {backend!r}")
