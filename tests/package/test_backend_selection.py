"""The scope of `use_backend`, and the fallback of `auto` on a GPU that cannot run the kernels."""

import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import evidence_transport as et
from evidence_transport.ops import backend as selection
from evidence_transport.ops import reference_backend
from evidence_transport.ops.backend import select_backend

GPU_TENSOR = mock.Mock(is_cuda=True, dtype=torch.float32, device=torch.device("cuda", 0), get_device=lambda: 0)
CPU_TENSOR = torch.zeros(1, device="cpu")


@pytest.fixture
def launch(monkeypatch):
    """The launch module, with a mocked supported GPU and no cached results."""
    pytest.importorskip("triton")
    from evidence_transport.kernels.runtime import launch

    monkeypatch.setattr(launch, "_get_capability", lambda index: (9, 0))
    monkeypatch.setattr(launch, "_find_missing_build_tool", launch._find_missing_build_tool.__wrapped__)
    monkeypatch.setattr(selection, "_reported_reasons", set())
    return launch


def assert_falls_back(reason):
    with pytest.warns(UserWarning, match=f"reference backend.*{reason}") as caught:
        assert select_backend("auto", GPU_TENSOR) is select_backend("auto", GPU_TENSOR) is reference_backend
        assert not selection.uses_native_kernels(GPU_TENSOR)
    assert len(caught) == 1
    with pytest.raises(RuntimeError, match=reason):
        select_backend("triton", GPU_TENSOR)


def test_auto_falls_back_without_c_compiler(launch, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert_falls_back("C compiler")
    monkeypatch.setenv("CC", "cc")
    assert select_backend("auto", GPU_TENSOR).__name__.endswith("kernels")


def test_auto_falls_back_without_python_headers(launch, monkeypatch, tmp_path):
    monkeypatch.setattr(launch.sysconfig, "get_paths", lambda scheme: {"include": str(tmp_path)})
    monkeypatch.delenv("CPATH", raising=False)
    monkeypatch.delenv("C_INCLUDE_PATH", raising=False)
    assert_falls_back(r"Python\.h.*install python3\.\d+-dev")
    (tmp_path / "Python.h").touch()
    assert select_backend("auto", GPU_TENSOR).__name__.endswith("kernels")


def test_auto_falls_back_before_sm_80(launch, monkeypatch):
    monkeypatch.setattr(launch, "_get_capability", lambda index: (7, 5))
    assert_falls_back("compute capability 7.5")


def test_auto_falls_back_without_triton(monkeypatch):
    monkeypatch.setattr(selection, "HAS_TRITON", False)
    monkeypatch.setattr(selection, "_reported_reasons", set())
    assert_falls_back("Triton is not installed")


def test_overlapping_blocks_in_two_threads_are_independent():
    barrier = threading.Barrier(2, timeout=30)

    def run_block(backend):
        with et.use_backend(backend):
            barrier.wait()
            try:
                return select_backend("auto", CPU_TENSOR.double())
            except selection.BackendError:
                return "raised"
            finally:
                barrier.wait()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(run_block, ["triton", "reference"])) == ["raised", reference_backend]
        assert pool.submit(select_backend, "auto", CPU_TENSOR.double()).result() is reference_backend
    assert select_backend("auto", CPU_TENSOR.double()) is reference_backend


def test_checkpoint_recomputes_on_backend_of_block(backend):
    def compute_mass(scores):
        selected.append(select_backend("auto", scores))
        return et.localization_mass(scores)

    selected = []
    with et.use_backend(backend):
        checkpoint(compute_mass, torch.rand(4, 5, requires_grad=True), use_reentrant=False).square().sum().backward()
    assert selected == [select_backend(backend, torch.zeros(1))] * 2
    assert torch.autograd.is_multithreading_enabled()


def test_compiled_function_follows_block():
    @torch.compile(backend="eager")
    def compute_mass(scores):
        return et.localization_mass(scores)

    @torch.compile(backend="eager", fullgraph=True)
    def compute_reference_mass(scores):
        with et.use_backend("reference"):
            return et.localization_mass(scores)

    scores = torch.tensor([0.0, 0, 1]).double()
    assert compute_mass(scores)[2] > 0.99
    with et.use_backend("triton"):
        assert compute_reference_mass(scores)[2] > 0.99
        with pytest.raises(RuntimeError, match="FP64"):
            compute_mass(scores)
