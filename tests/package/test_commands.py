"""The CLI's startup and errors, `check` and `bench`, and the benchmark's baselines."""

import json
import subprocess
import sys

import pytest
import torch
from typer.testing import CliRunner

import evidence_transport as et
from bench.baselines import EXTENSIONS, extensions, get_baselines
from evidence_transport import cli
from evidence_transport.cli import build_app
from evidence_transport.compat import nerfacc
from evidence_transport.diagnostics import benchmark
from evidence_transport.diagnostics.registry import OPERATORS

CPU = torch.device("cpu")


def run_cli(*arguments):
    return subprocess.run([sys.executable, "-m", "evidence_transport", *arguments], capture_output=True, text=True)


def test_check_passes_in_unpatched_interpreter():
    pytest.importorskip("triton")
    result = run_cli("check")
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{2 * len(OPERATORS)} of {2 * len(OPERATORS)} agree" in result.stdout


def test_check_fails_on_incorrect_kernel(kernels, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr("evidence_transport.kernels.mass.localization_mass", lambda scores, *rest: scores * 0)
    result = CliRunner().invoke(build_app(), ["check", "--operator", "localization_mass"])
    assert result.exit_code == 1
    assert "FAIL" in result.stdout and "0 of 2 agree" in result.stdout


def test_cpu_bench_times_only_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(benchmark, "MAX_RUNS", 3)
    result = CliRunner().invoke(build_app(), ["bench", "--size", "tiny", "--device", "cpu", "--json", tmp_path / "r"])
    assert "kernels were not timed" in result.stdout
    results = json.loads((tmp_path / "r").read_text())["results"]
    assert {(r["operator"], r["contender"]) for r in results} == {
        (n, "reference") for n in [*OPERATORS, "training_step"]
    }
    assert all(0 < r["low_ms"] <= r["median_ms"] <= r["high_ms"] and r["peak_bytes"] > 0 for r in results)


@pytest.mark.parametrize("name", [name for name in OPERATORS if get_baselines(name, CPU)])
def test_baselines_match_reference(name):
    for case in benchmark.prepare_benchmarks(OPERATORS[name], get_baselines(name, CPU), "small", torch.float32, CPU):
        assert set(case.calls) == set(get_baselines(name, CPU))


@pytest.mark.parametrize("name", [name for name, library in EXTENSIONS.items() if library == "nerfacc"])
def test_nerfacc_baselines_match_reference_through_compat(name, monkeypatch):
    monkeypatch.setitem(sys.modules, "nerfacc", nerfacc)
    monkeypatch.setattr(extensions, "load_extension", lambda library: True)
    for case in benchmark.prepare_benchmarks(
        OPERATORS[name], get_baselines(name, torch.device("cuda")), "tiny", torch.float32, CPU
    ):
        assert list(case.calls) == ["nerfacc CUDA"]


def test_incorrect_implementation_is_not_timed():
    spec = OPERATORS["splat"]
    incorrect = {"wrong": lambda inputs: [1.05 * spec(inputs, "reference")[0]]}
    with pytest.raises(FloatingPointError, match="wrong disagrees"):
        list(benchmark.prepare_benchmarks(spec, incorrect, "tiny", torch.float32, CPU))
    implementations, failures = incorrect | benchmark.get_backend_implementations(spec, CPU), []
    cases = benchmark.prepare_benchmarks(
        spec, implementations, "tiny", torch.float32, CPU, lambda name, _: failures.append(name)
    )
    assert [list(case.calls) for case in cases] == [["reference"]] * 2 and set(failures) == set(incorrect)


def test_bench_passes_custom_sizes_to_implementation(monkeypatch):
    def custom_cost_volume(features, cameras, depths):
        shapes.add((features.shape, depths.shape))
        return et.cost_volume(features, cameras, depths)

    monkeypatch.setattr(benchmark, "MAX_RUNS", 3)
    shapes, sizes = set(), {"views": 2, "image": (9, 7), "channels": 6, "samples": 70}
    results = et.diagnostics.bench_operator("cost_volume", custom_cost_volume, size="tiny", device="cpu", **sizes)
    assert shapes == {((1, 2, 6, 9, 7), (1, 2, 70))}
    assert [(r.contender, r.backward) for r in results] == [
        (c, b) for b in (False, True) for c in ("reference", "yours")
    ]
    with pytest.raises(ValueError, match="no size 'planes'; the sizes are views"):
        et.diagnostics.bench_operator("cost_volume", planes=3)


def test_benchmark_script_runs_cases_in_subprocesses(tmp_path):
    arguments = [
        "--operators",
        "composite",
        "--sizes",
        "small",
        "--dtypes",
        "float32",
        "--no-compile",
        "--device",
        "cpu",
    ]
    subprocess.run(
        [sys.executable, "-m", "bench.operators", *arguments, "--out", tmp_path, "--commit", "abc"], check=True
    )
    saved = json.loads(next(tmp_path.glob("operators-*.json")).read_text())
    assert saved["machine"]["commit"] == "abc"
    assert [r["backward"] for r in saved["results"] if r["contender"] == "reference"] == [False, True]


def test_peak_memory_counts_live_tensors():
    def allocate_tensors():
        torch.ones(1000).exp()
        return torch.ones(1000)

    assert benchmark.measure_peak_bytes(allocate_tensors, CPU) == 8000


def test_unknown_operator_prints_one_line_error():
    result = run_cli("bench", "--operator", "splt")
    assert result.returncode == 2
    assert result.stderr.startswith("error: --operator must be one of") and result.stderr.count("\n") == 1


def test_help_does_not_import_torch():
    program = "import sys; sys.modules['torch'] = None; from evidence_transport.cli import main; main()"
    result = subprocess.run([sys.executable, "-c", program, "--help"], capture_output=True, text=True)
    assert result.returncode == 0 and "reconstruct" in result.stdout


def test_entry_points_print_install_instructions():
    program = """
import sys
sys.modules.update(dict.fromkeys(["typer", "safetensors", "cv2", "PIL"]))
import evidence_transport as et
from evidence_transport.cli import main
for call in sys.argv[1:]:
    try:
        exec(call)
    except ModuleNotFoundError as error:
        print(error, file=sys.stderr)
main()
"""
    state = "et.SceneState(et.Grid([[[0, 0, 0], [1, 1, 1]]], (1, 1, 1)), *torch.zeros(2, 1, 1, 1, 1, 1))"
    calls = [f"import torch; {state}.save('s')", "et.SceneState.load('s')", "et.load_capture('.')"]
    calls.append("import evidence_transport.workflows.reconstruction")
    result = subprocess.run([sys.executable, "-c", program, *calls], capture_output=True, text=True)
    assert result.returncode == 2
    assert ["pip install '.[cli]'" in line for line in result.stderr.splitlines()] == [True] * 5, result.stderr


def test_unexpected_exception_exits_with_status_2(monkeypatch, capsys):
    monkeypatch.setattr(cli, "build_app", lambda: 1 / 0)
    with pytest.raises(SystemExit) as exit_info:
        cli.main()
    assert exit_info.value.code == 2 and "ZeroDivisionError" in capsys.readouterr().err
