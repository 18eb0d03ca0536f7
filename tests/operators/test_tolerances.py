"""The tolerances, dtypes, sizes and options of `check_operator` and `bench_operator`, and of their commands."""

import sys
from functools import partial
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

import evidence_transport as et
from bench.baselines import fields
from evidence_transport.cli import build_app
from evidence_transport.diagnostics import OPERATORS, bench_operator
from evidence_transport.testing import PropertyError, check_operator, get_default_sizes


@pytest.fixture(autouse=True)
def limit_timed_runs(monkeypatch):
    monkeypatch.setattr("evidence_transport.diagnostics.benchmark.MAX_RUNS", 1)


def get_empty_sizes(name):
    return dict.fromkeys(get_default_sizes(name), ())


def composite_with_cumprod(density, deltas, values):
    alpha = 1 - torch.exp(-density.float().clamp(max=1e30) * deltas)
    weights = alpha * torch.nn.functional.pad(1 - alpha, (1, 0), value=1.0).cumprod(-1)[..., :-1]
    outputs = (weights[..., None] * values.float()).sum(-2), weights, weights.sum(-1)
    return tuple(output.to(values.dtype) for output in outputs)


def composite_approximately(density, deltas, values):
    return et.composite(density * 1.01, deltas, values)


def composite_in_float32(density, deltas, values):
    assert values.dtype == torch.float32
    return et.composite(density, deltas, values)


def test_documented_formula_passes_only_with_absolute_tolerance():
    check_operator("composite", composite_with_cumprod, device="cpu")
    with pytest.raises(PropertyError, match="differs by"):
        check_operator("composite", composite_with_cumprod, properties=["values"], atol=0, device="cpu")


@pytest.mark.parametrize("name", ["render_samples", "render", "render_rays"])
def test_exp_instead_of_expm1_passes(name):
    def call_without_expm1(*arguments, **options):
        with mock.patch("torch.expm1", side_effect=lambda x: x.exp() - 1) as expm1:
            outputs = OPERATORS[name].function(*arguments, **options, backend="reference")
        call_counts.append(expm1.call_count)
        return outputs

    call_counts = []
    check_operator(name, call_without_expm1, examples=15, device="cpu")
    assert any(call_counts)


def test_grid_sample_passes_at_boundary_sizes():
    def sample_with_grid_sample(volume, points, grid, **options):
        is_supported = not options and grid.batch == 1 and points.dtype == torch.float32 and (points.abs() < 99).all()
        return (fields.sample_grid if is_supported else et.sample_grid)(volume, points, grid, **options)

    check_operator("sample_grid", sample_with_grid_sample, examples=1, properties=["values", "gradients"], device="cpu")


def test_user_tolerance_accepts_an_approximation_and_rejects_a_larger_error():
    check = partial(check_operator, "composite", composite_approximately, examples=10, device="cpu")
    check(rtol=0.1)
    check(atol=0.05, properties=["values"])
    for tolerance in ({}, {"rtol": 1e-3}, {"atol": 1e-4}):
        with pytest.raises(PropertyError, match="differs by"):
            check(**tolerance)


@pytest.mark.parametrize("name", OPERATORS)
def test_float32_only_function_gets_no_other_dtype(name):
    def record_dtypes(inputs):
        tensors = [getattr(value, "bounds", getattr(value, "cam_to_world", value)) for value in inputs.values()]
        recorded_dtypes.update(
            t.dtype for t in tensors if torch.is_tensor(t) and (t.is_floating_point() or t.dtype == torch.uint8)
        )

    def call_operator(*arguments, **options):
        named_arguments = dict(enumerate(arguments)) | options
        record_dtypes(named_arguments | (vars(arguments[0]) if isinstance(arguments[0], et.SceneState) else {}))
        return OPERATORS[name].function(*arguments, **options)

    recorded_dtypes, sizes = set(), get_empty_sizes(name) | {next(iter(get_default_sizes(name))): 9}
    check_operator(
        name, call_operator, examples=15, properties=["values"], dtypes=[torch.float32], sizes=sizes, device="cpu"
    )
    assert recorded_dtypes == {torch.float32}


def test_each_listed_dtype_and_size_is_tested():
    def record_call(density, deltas, values):
        calls.add((values.dtype, values.shape[-2]))
        return et.composite(density, deltas, values)

    calls, dtypes = set(), [torch.float16, torch.bfloat16]
    check_operator("composite", record_call, examples=10, dtypes=dtypes, sizes={"samples": [100, 50]}, device="cpu")
    assert {dtype for dtype, _ in calls} == set(dtypes)
    large_calls = {(dtype, count) for dtype, count in calls if count > 33}
    assert large_calls == {(torch.float16, 50), (torch.float16, 100), (torch.bfloat16, 100)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": []}, "dtypes must be a non-empty subset of"),
        ({"dtypes": torch.float32}, "dtypes must be a non-empty subset of"),
        ({"dtypes": [torch.uint8]}, "dtypes must be a non-empty subset of"),
        ({"rtol": -1}, "rtol must be a finite number"),
        ({"atol": float("nan")}, "atol must be a finite number"),
        ({"sizes": {"rays": 5}}, "the axes of splat are points, channels"),
        ({"sizes": {"points": [0]}}, r"sizes\['points'\] must be at least 1"),
        ({"sizes": [65]}, "sizes must map axis names"),
    ],
)
def test_check_rejects_invalid_settings(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        check_operator("splat", et.splat, **options)


def scale_output(index, density, deltas, values):
    return [output * (1.1 if i == index else 1) for i, output in enumerate(et.composite(density, deltas, values))]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (partial(scale_output, 1), r"weights differs by 0\.0\d+ with a tolerance of 0\.0\d+, at index \[\d+, \d+\]"),
        (partial(scale_output, 2), r"opacity differs by 0\.\d+ with .* 37 of 37 elements differ"),
        (lambda density, deltas, values: et.composite(density, deltas.detach(), values), "gradient of deltas differs"),
        (lambda *inputs: [output * torch.nan for output in et.composite(*inputs)], "values differs by nan"),
        (lambda *inputs: [output[1:] for output in et.composite(*inputs)], r"values has the shape \[36, 3\], not"),
        (lambda *inputs: et.composite(*inputs)[0], r"there are 1 results, not 3 \(values, weights, opacity\)"),
    ],
)
def test_benchmark_mismatch_names_result_and_error(function, message):
    with pytest.raises(FloatingPointError, match=message):
        bench_operator("composite", function, size="tiny", device="cpu")


@pytest.mark.parametrize(
    ("name", "sizes"), [("spherical_harmonics", {"points": 1025}), ("sample_grid", {"points": 1025})]
)
def test_benchmark_rejects_one_wrong_row(name, sizes):
    def corrupt_last_row(*arguments):
        output = OPERATORS[name].function(*arguments)
        return output + (torch.arange(1025) == 1024)[:, None]

    with pytest.raises(FloatingPointError, match=r"differs by 1 with .* at index \[(0, )?1024, "):
        bench_operator(name, corrupt_last_row, size="tiny", device="cpu", **sizes)


def test_benchmark_times_an_approximation_within_user_tolerance():
    bench = partial(bench_operator, "composite", composite_approximately, rays=64, samples=32, device="cpu")
    for tolerance in ({"rtol": 0.05}, {"atol": 1.0}):
        assert [result.backward for result in bench(**tolerance) if result.contender == "yours"] == [False, True]
    for tolerance in ({}, {"rtol": 1e-4}):
        with pytest.raises(FloatingPointError, match="differs by"):
            bench(**tolerance)


def test_benchmark_options_apply_to_every_implementation():
    def splat_nearest(points, values, grid, mode):
        assert mode == "nearest"
        return et.splat(points, values, grid, mode="nearest")

    results = bench_operator("splat", splat_nearest, size="tiny", options={"mode": "nearest"}, device="cpu")
    assert [(r.contender, r.size) for r in results] == [(c, "tiny, mode=nearest") for c in ("reference", "yours")] * 2
    assert len(bench_operator("render", size="tiny", options={"step": 0.5, "outputs": ["rgb"]}, device="cpu")) == 2
    with pytest.raises(ValueError, match=r"splat has no option 'mod'; its options are .*mode"):
        bench_operator("splat", size="tiny", options={"mod": "nearest"})


def test_commands_forward_their_settings(monkeypatch):
    def run_command(command, function, *flags):
        implementation = ["--operator", "composite", "--implementation", f"{__name__}:{function.__name__}"]
        return CliRunner().invoke(build_app(), [command, *implementation, "--device", "cpu", *flags])

    monkeypatch.setattr(sys, "path", [*sys.path])
    check, bench = partial(run_command, "check"), partial(run_command, "bench")
    assert check(composite_in_float32, "--examples=3", "--dtype=float32").exit_code == 0
    assert "fails the property" in check(composite_in_float32, "--examples=3").stdout
    assert (
        check(composite_approximately, "--examples=3", "--rtol=0.1", "--set=samples=40,70", "--set=rays=").exit_code
        == 0
    )
    assert "differs by" in check(composite_with_cumprod, "--examples=3", "--atol=0").stdout
    assert "the axes of composite are" in str(check(composite_in_float32, "--set=points=5").exception)
    assert "yours" in bench(composite_approximately, "--size=tiny", "--rtol=0.05").stdout
    assert "differs by" in str(bench(composite_approximately, "--size=tiny", "--rtol=1e-4", "--atol=1e-4").exception)
    flags = ["bench", "--operator=scan", "--size=tiny", "--device=cpu", "--option=product=false"]
    assert "tiny, product=False" in CliRunner().invoke(build_app(), flags).stdout
    assert "goes with --implementation" in str(CliRunner().invoke(build_app(), ["check", "--atol=0"]).exception)
