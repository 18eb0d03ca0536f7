import gc
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis.internal.conjecture import providers

from evidence_transport.ops.backend import HAS_TRITON
from tests.support.cpu_random import CpuRandomMode

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=25, suppress_health_check=list(HealthCheck)
)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=500)  # --hypothesis-profile long
settings.load_profile("seeded")
# Hypothesis also draws constants found in imported modules, which would make examples depend on test order.
providers.is_local_module_file = lambda path: False

gc.set_threshold(50_000)  # the interpreter and the tracers allocate millions of short-lived objects


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_setupnodes():
    """Limit each worker to one thread, since there is one per core. Libraries read these variables at import."""
    os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENCV_FOR_THREADS_NUM="1")


@pytest.fixture(scope="session")
def sample_data():
    if "EVIDENCE_TRANSPORT_SAMPLES" not in os.environ:
        pytest.skip("EVIDENCE_TRANSPORT_SAMPLES is not set to a directory of sample captures")
    return Path(os.environ["EVIDENCE_TRANSPORT_SAMPLES"])


@pytest.fixture(autouse=True)
def seed_rng():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """The GPU if available, else the CPU. It is the default device, and random tensors use the CPU's generator."""
    has_gpu = torch.cuda.is_available()
    with torch.device("cuda") if has_gpu else nullcontext(), CpuRandomMode() if has_gpu else nullcontext():
        yield torch.device("cuda" if has_gpu else "cpu")


@pytest.fixture
def kernels(device):
    """The backend name "triton". Kernels run on the GPU if available, else in the bounds-checked interpreter."""
    if not HAS_TRITON:
        pytest.skip("Triton is not installed")
    from tests.support.interpreter import use_interpreter

    with use_interpreter() if device.type == "cpu" else nullcontext():
        yield "triton"


@pytest.fixture(params=["reference", "triton"])
def backend(request, device):
    """Parametrize a test over the backend names."""
    return request.getfixturevalue("kernels") if request.param == "triton" else "reference"


@pytest.fixture
def small_chunks(monkeypatch):
    """Lower the chunk sizes, so that test inputs are chunked and recomputed in the reference's backward pass."""
    monkeypatch.setattr("evidence_transport.chunking.CPU_CHUNK_SIZE", 300)
    monkeypatch.setattr("evidence_transport.chunking.GPU_CHUNK_SIZE", 300)
    monkeypatch.setattr("evidence_transport.chunking.MAX_SAVED_SAMPLES", 600)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
