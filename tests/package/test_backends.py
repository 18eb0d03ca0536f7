"""Backend precedence, optional dependencies, and the first calls of a new process."""

import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.autograd import forward_ad

import evidence_transport as et
from evidence_transport import extras
from evidence_transport.ops import backend as selection

SCORES = torch.tensor([0.0, 0, 1], device="cpu")


def run_python(program, **environment):
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(program)], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result.stdout.split()


def test_backend_precedence_is_argument_block_environment(kernels, monkeypatch):
    def get_backend_name(backend="auto"):
        return selection.select_backend(backend, torch.zeros(1)).__name__.split(".")[-1].removesuffix("_backend")

    assert get_backend_name() == ("kernels" if torch.cuda.is_available() else "reference")
    monkeypatch.setenv(selection.BACKEND_ENVIRONMENT_VARIABLE, "triton")
    with et.use_backend("reference"):
        assert (get_backend_name(), get_backend_name("triton")) == ("reference", "kernels")
        with et.use_backend("auto"):
            assert get_backend_name() == "reference"
    assert get_backend_name() == "kernels"


@pytest.mark.skipif(not selection.HAS_TRITON, reason="Triton is not installed")
def test_triton_never_falls_back():
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET"):
        et.localization_mass(SCORES, backend="triton")
    with pytest.raises(RuntimeError, match="FP64"):
        et.localization_mass(SCORES.double(), backend="triton")


def test_forward_mode_and_functorch_raise_on_triton(kernels):
    scores = torch.tensor([0, 0.02, 0.05])
    with pytest.raises(RuntimeError, match="forward-mode"), forward_ad.dual_level():
        et.localization_mass(forward_ad.make_dual(scores, scores), backend=kernels)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.vmap(lambda row: et.localization_mass(row, backend=kernels))(scores[None])
    assert torch.func.jvp(et.localization_mass, (scores,), (scores,))[1][2] > 0


def test_dynamic_sizes_recompile_once(backend):
    def render_and_composite(density, samples):
        rendered = et.render_rays(state, origins, origins, samples=samples, backend=backend).visibility
        return et.composite(density, 0.1, density[..., None], backend=backend).opacity.sum() + rendered.sum()

    volume, origins = torch.rand(1, 3, 2, 2, 2), torch.rand(2, 3)
    state = et.SceneState(et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2)), volume[:, :1], volume, volume[:, :1])
    torch.compiler.reset()
    counter = CompileCounter()
    compiled = torch.compile(render_and_composite, fullgraph=True, backend=counter)
    for size in range(4, 8):
        density = torch.rand(size + 5, 3)
        torch.testing.assert_close(compiled(density, size), render_and_composite(density, size))
    assert counter.frame_count == 2


def test_unknown_backend_raises(monkeypatch):
    monkeypatch.setenv(selection.BACKEND_ENVIRONMENT_VARIABLE, "cuda")
    with pytest.raises(
        ValueError, match=f"{selection.BACKEND_ENVIRONMENT_VARIABLE} must be one of auto, reference, triton"
    ):
        et.localization_mass(SCORES)


def test_core_runs_without_triton_or_extras():
    assert run_python("""
        import sys
        for name in "triton typer rich PIL cv2 scipy matplotlib safetensors h5py skimage jinja2".split():
            sys.modules[name] = None
        import torch, evidence_transport as et
        from evidence_transport.compat import nerfacc
        [getattr(et, name) for name in [*et.__all__, "color"]]
        room = et.data.procedural_room(views=4, size=(48, 64))
        state = et.reconstruct(room.images, room.cameras)
        print(et.render(state, room.cameras).visibility.max().round().item())
        try:
            et.render(state, room.cameras, backend="triton")
        except RuntimeError as error:
            print("Triton is not installed" in str(error))
    """) == ["1.0", "True"]


def test_entry_points_report_missing_extra():
    program = """
        import sys
        from evidence_transport.extras import EXTRA_MODULES
        sys.modules.update(dict.fromkeys(EXTRA_MODULES["cli"]))
        import evidence_transport as et
        from evidence_transport.cli import main
        room = et.data.procedural_room(views=3, size=(24, 32))
        state = et.reconstruct(room.images, room.cameras, resolution=8)
        workflows = ["audit", "experiment", "gate", "reconstruction", "telemetry"]
        for statement in [
            "et.testing",
            "et.training",
            "et.load_capture('.')",
            "et.data.check_cameras(room)",
            "state.save('state')",
            "et.SceneState.load('state')",
            "et.export.mesh(state)",
            "et.export.read_depth('depth.png')",
            "et.evaluation.score(et.render(state, room.cameras), room, state.grid)",
            *(f"import evidence_transport.workflows.{name}" for name in workflows),
        ]:
            try:
                exec(statement)
            except ModuleNotFoundError as error:
                print(str(error).split()[-1])
        sys.stderr = sys.stdout
        try:
            main()
        except SystemExit as error:
            print(error.code)
    """
    tokens = run_python(program)
    assert tokens[:14] == ["'.[testing]'"] + ["'.[cli]'"] * 13
    assert tokens[14:16] == ["error:", "typer"] and tokens[-2:] == ["'.[cli]'", "2"]


@pytest.mark.parametrize(
    ("extra", "version", "mentions_versions"),
    [("cli", (3, 14), False), ("cli", (3, 15), True), ("testing", (3, 15), False)],
)
def test_missing_extra_message_lists_supported_python_versions(extra, version, mentions_versions):
    with (
        mock.patch.object(extras, "sys", version_info=(*version, 1)),
        pytest.raises(ModuleNotFoundError, match=rf"^hypothesis is not installed.*'.\[{extra}\]'$") as error,
        extras.require_extra(extra),
    ):
        raise ModuleNotFoundError(name="hypothesis.strategies")
    assert ("needs Python 3.12 to 3.14, and this is 3.15" in str(error.value)) == mentions_versions


def test_unrelated_import_error_is_unchanged():
    with pytest.raises(ModuleNotFoundError, match=r"^No module named 'user_kernels'$"), extras.require_cli_extra():
        import user_kernels  # noqa: F401


@pytest.mark.skipif(not selection.HAS_TRITON, reason="Triton is not installed")
def test_first_calls_in_unpatched_interpreter():
    program = """
        import torch, evidence_transport as et
        grid = et.Grid([[[0, 0, 0], [2, 2, 2]]], (2, 2, 2))
        print(et.splat(2 * torch.rand(1, 120, 3), torch.ones(1, 120, 1), grid).sum().round(decimals=3).item())
        print(et.splat(torch.ones(1, 1, 3), torch.ones(1, 1, 4), grid).sum().item())
    """
    assert run_python(program, TRITON_INTERPRET="1", EVIDENCE_TRANSPORT_BACKEND="triton") == ["120.0", "4.0"]


def test_lazy_import_under_torch_compile():
    assert run_python("""
        import torch, evidence_transport as et
        mass = torch.compile(lambda scores: et.localization_mass(scores), fullgraph=True, backend="eager")
        print(mass(torch.tensor([0.0, 0, 1])).argmax().item())
    """) == ["2"]
