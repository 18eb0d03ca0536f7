"""SIGTERM, which job schedulers send, as a `KeyboardInterrupt`, and an import that preserves its handler."""

import ctypes
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType, ModuleType

# Unlike the `signal` module, these access the native handler, and work in any thread.
_get_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))
_set_native_handler = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)(
    ("PyOS_setsig", ctypes.pythonapi)
)
_import_lock = threading.Lock()


@contextmanager
def interrupt_on_sigterm() -> Iterator[None]:
    """Raise `KeyboardInterrupt` on the first SIGTERM inside the block, and restore the default handler after it.

    Later signals are ignored until the block exits: a launcher such as torchrun forwards the signal that its workers
    have already received, and the duplicate must not abort the saving. The block changes nothing outside the main
    thread, which alone receives signals, or if the program has installed its own handler.
    """
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    was_received = False

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        nonlocal was_received
        if not was_received:
            was_received = True
            raise KeyboardInterrupt("SIGTERM")

    try:
        signal.signal(signal.SIGTERM, raise_interrupt)
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def import_pycolmap() -> ModuleType:
    """Import pycolmap, and restore the SIGTERM handler, which the import replaces with one that ends the process."""
    with _import_lock:
        handler = _get_native_handler(signal.SIGTERM)
        try:
            import pycolmap
        finally:
            if _get_native_handler(signal.SIGTERM) != handler:
                _set_native_handler(signal.SIGTERM, handler)
    return pycolmap
