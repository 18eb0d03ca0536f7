import numpy as np
import pytest
import torch

import evidence_transport as et
from evidence_transport.training import load_trained, preset, train
from tests.reconstruction.helpers import assert_command_error, read_metrics, run_command


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs") / "run"
    train("room:0", output_directory, config=preset("tiny", box=None))
    return output_directory


def test_model_state_is_resampled_to_capture_frame(room_scene, run_directory, tmp_path):
    """The expected maps are the model's own rendering in the first camera's frame."""
    result = run_command(
        "reconstruct", room_scene.path, "--out", tmp_path, "--checkpoint", run_directory, "--context", "0,1,2,3"
    )
    assert result.status == 0, result.stderr
    model, config = load_trained(run_directory)
    summary = read_metrics(tmp_path)
    assert (summary["evidence"], summary["checkpoint"]) == (model.architecture, "run")

    views = et.load_capture(room_scene.path, size=config.image_size)
    cameras = views.cameras.relative_to(0).to(torch.float32)
    context = views.images[:, :4], cameras[:, :4]
    with torch.no_grad():
        expected = et.render(model(*context, config.grid(*context)), cameras[:, 4], samples=256)
    maps = np.load(tmp_path / "views/0004/maps.npz")
    assert expected.visibility.mean() > 0.5
    assert np.abs(maps["depth"] / expected.depth[0, 0, 0].numpy() - 1).mean() < 0.02
    assert np.abs(maps["rgb"] - expected.rgb[0, 0].movedim(0, -1).numpy()).mean() < 0.01
    assert abs(maps["visibility"].mean() - float(expected.visibility.mean())) < 0.01
    assert summary["export"]["points"] > 500


def test_fixed_box_model_rejects_capture_in_other_units(room_scene, tmp_path):
    train("room:0", tmp_path / "run", config=preset("tiny", steps=1))
    result = run_command("reconstruct", room_scene.path, "--out", tmp_path / "out", "--checkpoint", tmp_path / "run")
    assert_command_error(result, "unit of length")


def test_state_file_is_rejected_as_checkpoint(room_scene, result_directory, tmp_path):
    result = run_command(
        "reconstruct", room_scene.path, "--out", tmp_path, "--checkpoint", result_directory / "state.safetensors"
    )
    assert_command_error(result, "state.safetensors: this safetensors file is not a checkpoint")
