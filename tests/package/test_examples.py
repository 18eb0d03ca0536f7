"""The example scripts, the docstring examples and the code blocks of the manual run."""

import doctest
import importlib
import inspect
import json
import pkgutil
import re
import runpy
import shlex
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import evidence_transport as et
from evidence_transport.cli import build_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
TUTORIALS = ROOT / "docs" / "tutorials"


def read_code_blocks(page, language="python"):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


KERNEL_TUTORIAL, PHOTO_TUTORIAL = TUTORIALS / "triton-kernel.md", TUTORIALS / "photos.md"  # each has its own test
PAGES_WITH_CODE = [page for page in PAGES if read_code_blocks(page) and page not in (KERNEL_TUTORIAL, PHOTO_TUTORIAL)]


def count_doctest_prompts():
    """Return the number of `>>>` lines in each module of the package that has any."""
    counts = {}
    for directory in ("evidence_transport", "reference", "kernels"):
        for path in sorted((ROOT / directory).rglob("*.py")):
            name = ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
            if prompts := re.findall(r"^ *>>> +[^#\s]", path.read_text(), re.MULTILINE):
                counts[name if directory == "evidence_transport" else f"evidence_transport.{name}"] = len(prompts)
    return counts


DOCTEST_COUNTS = count_doctest_prompts()


@pytest.mark.parametrize("name", ["swap_nerfacc", "splat_features", "fit_voxels", "feature_grid", "learned_descriptor"])
def test_example_reduces_loss(name):
    losses = importlib.import_module(f"examples.{name}").main(steps=30)
    assert 0 < losses[-1] < 0.7 * losses[0]


def test_refine_poses_recovers_perturbed_poses():
    errors = importlib.import_module("examples.refine_poses").main()
    assert errors[0] > 0.1 and errors[-1] < 0.002


@pytest.mark.parametrize("page", PAGES_WITH_CODE, ids=lambda page: page.name)
def test_manual_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for block in read_code_blocks(page):
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 1


def test_kernel_tutorial_fails_as_shown_and_then_passes(kernels, tmp_path, capsys):
    script = tmp_path / "my_mass.py"
    script.write_text("\n\n".join(read_code_blocks(KERNEL_TUTORIAL)))  # Triton reads a kernel's source from its file
    runpy.run_path(script)
    (expected_failure,) = read_code_blocks(KERNEL_TUTORIAL, "text")
    assert capsys.readouterr().out == f"{expected_failure}All properties hold.\n"


def test_photo_tutorial_writes_described_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_photos, render_result = read_code_blocks(PHOTO_TUTORIAL)
    namespace = {}
    exec(write_photos, namespace)
    for command in read_code_blocks(PHOTO_TUTORIAL, "sh"):
        result = CliRunner().invoke(build_app(), shlex.split(command)[1:], catch_exceptions=False)
        assert result.exit_code == 0, result.output
    exec(render_result, namespace)

    assert json.loads(Path("result/metrics.json").read_text())["metrics"]["psnr"] > 25
    assert namespace["trusted"].float().mean() > 0.4
    exported = ["mesh.glb", "mesh_complete.glb", "images", "transforms.json", "sparse/0"]
    paths = ["result/poses", "result/report.html", "result/points.ply", "orbit/orbit.mp4"]
    assert [path for path in [*paths, *(f"export/{name}" for name in exported)] if not Path(path).exists()] == []


def test_api_reference_covers_public_names():
    pages = [page.read_text() for page in ROOT.glob("docs/api/*.md")]
    documented = [
        pkgutil.resolve_name(name) for page in pages for name in re.findall(r"^::: (\S+)", page, re.MULTILINE)
    ]
    modules = [target for target in documented if inspect.ismodule(target) and hasattr(target, "__all__")]
    for module in modules:
        # mkdocstrings omits a function that has the name of a submodule, so such a function needs its own entry.
        submodule_names = {info.name for info in pkgutil.iter_modules(getattr(module, "__path__", []))}
        documented += [getattr(module, name) for name in module.__all__ if name not in submodule_names]
    documented_ids = set(map(id, documented))
    public = {f"{m.__name__}.{name}": getattr(m, name) for m in (et, et.ops, *modules) for name in m.__all__}
    assert len(public) > 150
    assert [name for name, value in public.items() if id(value) not in documented_ids] == []


@pytest.mark.parametrize("module_name", DOCTEST_COUNTS)
def test_docstring_examples(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(module_name)
    doctests = doctest.DocTestFinder().find(module, extraglobs={"et": et, "torch": torch})
    assert sum(len(test.examples) for test in doctests) >= DOCTEST_COUNTS[module_name], "doctest missed an example"
    runner = doctest.DocTestRunner(verbose=False)
    with torch.device("cpu"):
        assert [test.name for test in doctests if runner.run(test).failed] == []


def test_docstring_examples_are_collected():
    assert {"evidence_transport.nn", "evidence_transport.ops.hash_grid"} <= DOCTEST_COUNTS.keys()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
