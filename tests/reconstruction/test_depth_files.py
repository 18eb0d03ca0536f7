import json

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import evidence_transport as et
from tests.reconstruction.helpers import read_metrics, run_command

CAMERA = et.Cameras(torch.tensor([[[[4.0, 0, 0], [0, 4, 0], [0, 0, 1]]]]), torch.eye(4)[None, None], (2, 4))
DEPTH = torch.tensor([[2, 0, torch.nan, 10], [1e-9, -1, torch.inf, 0]])


@pytest.mark.parametrize(("name", "read"), [("d.png", lambda path: cv2.imread(path, -1)), ("d.TIFF", tifffile.imread)])
def test_depth_write_read_roundtrip(tmp_path, name, read):
    path = str(tmp_path / name)
    assert et.export.write_depth(path, DEPTH[None, None, None], CAMERA) == 0.001
    assert read(path).dtype == np.uint16 and read(path).tolist() == [[2000, 0, 0, 8000], [1, 0, 0, 0]]
    depth, kind, scale = et.export.read_depth(path)
    assert (depth[0].tolist(), kind, scale) == ([2, 0, 0, 8], "z", 0.001)
    et.export.write_depth(path, DEPTH, scale=0.5)
    depth, kind, scale = et.export.read_depth(path)
    assert (depth[0].tolist(), kind, scale) == ([2, 0, 0, 10], "ray", 0.5)


def test_invalid_depth_arguments_and_files_raise(tmp_path):
    for name, depth, scale, message in [
        ("d.jpg", DEPTH, None, "must end in"),
        ("d.png", DEPTH, 1e-4, "does not fit 16 bits"),
        ("d.png", DEPTH, 0, "must be positive"),
        ("d.png", DEPTH.expand(2, 2, 4), None, "one map"),
    ]:
        with pytest.raises(ValueError, match=message):
            et.export.write_depth(tmp_path / name, depth, scale=scale)
    assert not list(tmp_path.iterdir())
    Image.new("I;16", (4, 4)).save(tmp_path / "other.png")
    with pytest.raises(ValueError, match=r"other\.png: the file has no depth metadata"):
        et.export.read_depth(tmp_path / "other.png")


def test_command_depth_files_match_saved_maps(room_scene, result_directory, tmp_path):
    assert (
        run_command("render", result_directory, "--out", tmp_path, "--cameras", room_scene.path, "--views", 4).status
        == 0
    )
    camera = et.load_capture(room_scene.path, views=[4]).cameras
    for directory, record in (
        (result_directory, read_metrics(result_directory)),
        (tmp_path, json.loads((tmp_path / "cameras.json").read_text())),
    ):
        maps, depth_file = np.load(directory / "views/0004/maps.npz"), record["depth_files"]
        depth, kind, scale = et.export.read_depth(directory / "views/0004" / depth_file["name"])
        assert (kind, scale) == (depth_file["kind"], depth_file["scale"]) and depth.median() > 1000 * scale
        ray_depth = camera.ray_depth(depth[None, None, None])[0, 0, 0]
        np.testing.assert_allclose(ray_depth, maps["depth"] * (maps["visibility"] > 0.5), rtol=0, atol=scale)
