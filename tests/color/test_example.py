"""Tests of examples/compare_color.py."""

import importlib
import json
from pathlib import Path

import pytest
import torch

pytest.importorskip("matplotlib")
Image = pytest.importorskip("PIL.Image")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("compare_color")


def run_example(example, monkeypatch, *arguments):
    monkeypatch.setattr("sys.argv", ["compare_color.py", "--quick", *map(str, arguments)])
    example.main()


def test_all_models_fit_densify_and_reduce_depth_error(example, monkeypatch, tmp_path, capsys):
    run_example(example, monkeypatch, "--output", tmp_path)
    results = json.loads((tmp_path / "comparison.json").read_text())
    models = {name: runs[0] for name, runs in results["models"].items()}
    assert list(models) == list(example.MODEL_FACTORIES)
    output = capsys.readouterr()
    for name, model in models.items():
        assert None not in model.values()
        assert model["depth_error"] < 0.9 * results["start_depth_error_percent"] / 100
        assert model["novel_psnr"] > 20
        assert 0 < model["information left, %"] < 100
        assert (model["direction_derivative"] > 0) == (name != "harmonics 0")
        assert f"| {name} | {model['training_psnr']:.2f} |" in output.out
    assert f"{models['harmonics 0']['parameters'] // 3} Gaussians" not in output.err, "no Gaussians were added"
    assert Image.open(tmp_path / "comparison.png").convert("L").entropy() > 3


def test_existing_output_file_is_not_overwritten(example, monkeypatch, tmp_path, capsys):
    (tmp_path / "comparison.md").write_text("user data")
    with pytest.raises(SystemExit, match="2"):
        run_example(example, monkeypatch, "--output", tmp_path)
    assert "comparison.md was not written by this command" in capsys.readouterr().err
    assert (tmp_path / "comparison.md").read_text() == "user data"


def test_rasteriser_matches_brute_force_blending(example):
    rasteriser = importlib.import_module("color_study.rasteriser")
    size, count = (9, 13), rasteriser.DEPTH
    projected = torch.rand(2, count, 5) * torch.tensor([17, 13, 2, 3, 4]) + torch.tensor([-2, -2, 0.4, 0, 1])
    values = torch.rand(2, count, 3)
    coverage = rasteriser.compute_coverage(projected, size)
    blended, opacity, _ = rasteriser.blend_gaussians(projected, values, coverage)
    for view in range(2):
        expected, transmittance = torch.zeros(9 * 13, 3), torch.ones(9 * 13)
        for index in projected[view, :, 4].argsort():
            center, width, optical_depth = projected[view, index, :2], *projected[view, index, 2:4]
            distance = (coverage.pixels[view] - center).norm(dim=-1) / width
            alpha = (distance < rasteriser.REACH) * (1 - (-optical_depth * (-distance.square() / 2).exp()).exp())
            expected, transmittance = (
                expected + (transmittance * alpha)[:, None] * values[view, index],
                transmittance * (1 - alpha),
            )
        assert expected.max() > 0.3
        torch.testing.assert_close((blended[view], opacity[view]), (expected, 1 - transmittance))
