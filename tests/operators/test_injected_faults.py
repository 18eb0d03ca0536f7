"""`check_operator` detects injected faults and reports a shrunk example."""

import sys
from dataclasses import replace

import pytest
import torch
from typer.testing import CliRunner

import evidence_transport as et
from evidence_transport.cli import build_app
from evidence_transport.diagnostics.registry import OPERATORS
from evidence_transport.testing import PropertyError, check_operator


def return_nan_at_infinite_density(density, deltas, values):
    optical_depth = density.float() * deltas
    weights = -torch.expm1(-optical_depth) * torch.exp(optical_depth - optical_depth.cumsum(-1))
    return (weights[..., None] * values).sum(-2).to(values.dtype), *et.composite(density, deltas, values)[1:]


def ignore_masks(*arguments, masks=None, **options):
    return et.appearance_evidence(*arguments, **options)


def ignore_batch_offset(points, values, grid, **options):
    return et.splat(points, values[:1].expand_as(values), grid, **options)


def detach_deltas(density, deltas, values):
    return et.composite(density, deltas.detach() if torch.is_tensor(deltas) else deltas, values)


def detach_scores(scores, **options):
    return et.localization_mass(scores.detach(), **options)


def detach_empty_volume(points, values, grid, **options):
    volume = et.splat(points, values, grid, **options)
    return volume if points.numel() else volume.detach()


def return_nan_at_max_support(*arguments, **options):
    *others, support = et.transport_evidence(*arguments, **options)
    return *others, torch.where((support > 0) & (support >= support.amax((2, 3, 4), True)), torch.nan, support)


def ignore_strides(scores, **options):
    return et.localization_mass(scores.as_strided(scores.shape, scores.contiguous().stride(), 0), **options)


def upcast_scores(scores, **options):
    return et.localization_mass(scores.float(), **options)


def modify_images(images, cameras, grid, **options):
    evidence = et.appearance_evidence(images, cameras, grid, **options)
    images.zero_()
    return evidence


def sort_provenance(images, cameras, grid, **options):
    confidence, color, provenance = et.appearance_evidence(images, cameras, grid, **options)
    return confidence, color, provenance.sort(1, descending=True).values


def ignore_step(state, origins, directions, step=None, **options):
    return et.render_rays(state, origins, directions, **options)


def ignore_state_background(state, *rays, **options):
    return et.render_rays(replace(state, background=None), *rays, **options)


def detach_poses(state, cameras, **options):
    return et.render(
        state, et.Cameras(cameras.intrinsics, cameras.cam_to_world.detach(), cameras.image_size), **options
    )


FAULTS = [
    ("composite", return_nan_at_infinite_density, None, "values is not finite|values differs"),
    ("appearance_evidence", ignore_masks, None, "(?s)differs by.*masks = "),
    ("splat", ignore_batch_offset, ["mass_conservation"], r"(?s)sum of the volume differs.*of shape \[[23], 1, 3\]"),
    ("composite", detach_deltas, None, "gradient of deltas differs"),
    ("localization_mass", detach_scores, None, "mass has no gradient"),
    ("splat", detach_empty_volume, None, "volume has no gradient"),
    ("transport_evidence", return_nan_at_max_support, None, "support is not finite"),
    ("localization_mass", ignore_strides, None, "with strides|storage offset"),
    ("localization_mass", upcast_scores, None, "is torch.float32 .* not torch.bfloat16"),
    ("appearance_evidence", modify_images, None, "modifies its argument images"),
    ("appearance_evidence", sort_provenance, ["view_order"], "'view_order': provenance differs"),
    ("render_rays", ignore_step, ["values"], "(?s)differs by.*step = "),
    ("render_rays", ignore_state_background, ["values"], "(?s)rgb differs by.*in_state = "),
    ("render", detach_poses, ["gradients"], "gradient of cam_to_world differs"),
    ("splat", lambda *arguments, **options: 1 / 0, None, "it raises ZeroDivisionError"),
]


@pytest.mark.parametrize(("name", "function", "properties", "message"), FAULTS, ids=[f[1].__name__ for f in FAULTS])
def test_injected_fault_is_detected(name, function, properties, message):
    with pytest.raises(AssertionError, match=message):
        check_operator(name, function, examples=25, properties=properties, device="cpu")


@pytest.mark.parametrize("name", OPERATORS)
def test_zero_outputs_fail(name):
    def return_zeros(*arguments, **options):
        result = OPERATORS[name].function(*arguments, **options)
        return [field * False for field in ([result] if torch.is_tensor(result) else result) if field is not None]

    with pytest.raises(PropertyError, match="'values'"):
        check_operator(name, return_zeros, examples=1, properties=["values"], device="cpu")


def test_error_holds_shrunk_example():
    with pytest.raises(PropertyError) as exception_info:
        check_operator("composite", detach_deltas, device="cpu")
    assert exception_info.value.property == "gradients" and exception_info.value.inputs["values"].shape == (2, 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "splt"}, "operator must be one of"),
        ({"properties": ["fast"]}, "properties must be a non-empty subset of results, values"),
        ({"examples": 0}, "examples must be at least 1"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(ValueError, match=message):
        check_operator(**{"name": "splat", "function": et.splat} | options)


def test_commands_import_from_working_directory(tmp_path, monkeypatch):
    source = "import evidence_transport as et\ncorrect = et.splat\nscaled = lambda *a, **k: 1.1 * et.splat(*a, **k)\n"
    (tmp_path / "my_splat.py").write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [entry for entry in sys.path if entry])
    monkeypatch.setattr("evidence_transport.diagnostics.benchmark.MAX_RUNS", 3)

    def run_command(command, function, *flags):
        arguments = [
            command,
            "--operator",
            "splat",
            "--implementation",
            f"my_splat:{function}",
            "--device",
            "cpu",
            *flags,
        ]
        return CliRunner().invoke(build_app(), arguments)

    passing, failing = run_command("check", "correct", "--examples", "5"), run_command("check", "scaled")
    assert (passing.exit_code, failing.exit_code) == (0, 1)
    assert "mass_conservation" in passing.stdout and "fails the property 'values'" in failing.stdout
    benchmark = run_command("bench", "correct", "--size", "tiny", "--set", "points=77", "--set", "grid=3x4x5")
    assert benchmark.exit_code == 0 and "yours" in benchmark.stdout and "points=77" in benchmark.stdout
    assert "yours disagrees" in str(run_command("bench", "scaled", "--size", "tiny").exception)
    assert "cannot import" in str(run_command("check", "absent").exception)
