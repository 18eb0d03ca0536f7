from PIL import Image

from tests.reconstruction.helpers import assert_command_error, read_metrics, run_command


def test_demo_compares_sweep_with_local_evidence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, output_directory = run_command("demo", "--width", 64, "--refine-steps", 20), tmp_path / "demo-output"
    assert result.status == 0
    scores = read_metrics(output_directory)["comparison"]
    assert list(scores) == ["Colour agreement", "Best at the centre", "Best nearby", "Plane sweep"]
    page = (output_directory / "report.html").read_text("utf-8")
    assert all(name in result.stdout and name in page for name in scores)
    sweep = scores.pop("Plane sweep")
    for local in scores.values():
        assert sweep["audit"]["auroc_free"] > local["audit"]["auroc_free"]
        assert sweep["metrics"]["abs_rel"] < local["metrics"]["abs_rel"] / 2
    assert read_metrics(output_directory)["metrics"]["psnr"] > read_metrics(output_directory)["start_metrics"]["psnr"]
    assert len(Image.open(output_directory / "comparison.png").getcolors(2**24)) > 1000


def test_invalid_width_or_seed_is_rejected(tmp_path):
    assert_command_error(run_command("demo", "--out", tmp_path, "--width", 4), "width must be between")
    assert_command_error(run_command("demo", "--out", tmp_path, "--seed", -1), "seed")
