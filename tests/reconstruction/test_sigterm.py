"""SIGTERM acts as Ctrl-C, and the process's previous handler is restored."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from evidence_transport.data import procedural_room
from evidence_transport.interrupts import interrupt_on_sigterm
from evidence_transport.workflows.reconstruction import reconstruct_capture


def send_sigterm():
    assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL  # which would terminate pytest
    signal.raise_signal(signal.SIGTERM)


def test_repeated_sigterm_during_refinement_writes_best_state(tmp_path):
    def terminate_process(label, completed, total):
        if (label, completed) == ("Refining", 12) or label == "Extracting points and mesh":
            send_sigterm()

    options = {"refine_steps": 500, "resolution": 40, "check_cameras": False, "progress": terminate_process}
    summary = reconstruct_capture(procedural_room(size=(24, 32)), tmp_path, **options)
    assert summary["refinement"] == {"steps": 12, "planned_steps": 500, "interrupted": True}
    assert (tmp_path / "state.safetensors").exists() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_existing_handler_is_preserved():
    received = []
    previous = signal.signal(signal.SIGTERM, lambda *_: received.append(True))
    try:
        with interrupt_on_sigterm():
            send_sigterm()
        send_sigterm()
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert len(received) == 2


def test_worker_thread_installs_no_handler():
    def get_handler():
        with interrupt_on_sigterm():
            return signal.getsignal(signal.SIGTERM)

    with ThreadPoolExecutor(1) as executor:
        assert executor.submit(get_handler).result() == signal.SIG_DFL
    with pytest.raises(KeyboardInterrupt), interrupt_on_sigterm():
        send_sigterm()


FIRST_IMPORT_SCRIPT = """
import signal, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import evidence_transport.workflows.reconstruction
from evidence_transport.data import open_capture
from evidence_transport.interrupts import interrupt_on_sigterm

assert "pycolmap" not in sys.modules
path, case = Path(sys.argv[1]), sys.argv[2]
(path / "cameras.txt").write_text("1 PINHOLE 8 8 8 8 4 4\\n")
(path / "images.txt").write_text("1 1 0 0 0 0 0 0 1 0.png\\n\\n")
(path / "points3D.txt").touch()
if case != "reader":
    signal.signal(signal.SIGTERM, lambda *_: print("user handler"))
try:
    with interrupt_on_sigterm():
        if case == "reader":
            open_capture(path, images=False)
        elif case == "reader in a thread":
            ThreadPoolExecutor(1).submit(open_capture, path, images=False).result()
        else:
            import evidence_transport.data.pose_estimation.structure_from_motion
        assert "pycolmap" in sys.modules
        signal.raise_signal(signal.SIGTERM)
except KeyboardInterrupt:
    print("interrupted")
"""


@pytest.mark.parametrize("case", ["reader", "reader in a thread", "pose estimation"])
def test_first_pycolmap_import_preserves_handler(tmp_path, case):
    result = subprocess.run([sys.executable, "-c", FIRST_IMPORT_SCRIPT, tmp_path, case], capture_output=True, text=True)
    expected = "interrupted\n" if case == "reader" else "user handler\n"
    assert (result.returncode, result.stdout) == (0, expected), result.stderr
