import json
import shutil

import numpy as np
import pytest

from evidence_transport.data import load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane


def write_sensor(directory, image_directory, rig):
    """Write dslr/ or iphone/ with both forms of the cameras, which list bare file names."""

    def remove_directories(document):
        for view, frame in enumerate(document["frames"]):
            frame.update(file_path=f"{view}.png", depth_file_path=None)

    plane_capture.write_colmap(directory, rig, binary=False, model_directory="colmap")
    plane_capture.write_transforms(directory, rig, remove_directories)
    (directory / "nerfstudio").mkdir()
    (directory / "transforms.json").rename(directory / "nerfstudio/transforms.json")
    (directory / "images").rename(directory / image_directory)
    return directory


def test_split_applies_to_all_camera_sources(tmp_path, monkeypatch):
    dslr = write_sensor(tmp_path / "dslr", "resized_images", PlaneRig())
    splits = {"train": ["3.JPG", "0.JPG", "unregistered.JPG"], "test": ["1.JPG"], "has_masks": True}
    (dslr / "train_test_lists.json").write_text(json.dumps(splits))
    monkeypatch.chdir(dslr / "colmap")
    for path in (tmp_path, dslr, dslr / "colmap", "images.txt", dslr / "nerfstudio/transforms.json"):
        assert open_capture(path).split == ([0, 3], [1])
    assert load_capture(dslr).depth is None
    assert_load_error(dslr, "dslr", "'depth_scale' does not apply", depth_scale=1)


@pytest.mark.parametrize("content", ['{"train": ["0.png"', '{"train": ["0.png"]}', '{"train": [0], "test": []}', "[]"])
def test_corrupt_split_file_raises(tmp_path, content):
    (write_sensor(tmp_path / "dslr", "resized_images", PlaneRig()) / "train_test_lists.json").write_text(content)
    assert_load_error(tmp_path, "train_test_lists.json", "line 1|must be a list of image names")


def test_iphone_depth_scale_and_resolution(tmp_path, caplog):
    iphone = write_sensor(tmp_path / "iphone", "rgb", PlaneRig().scale_intrinsics(2))
    for view in range(4):
        plane_capture.save_image(
            iphone / f"depth/{view}.png", np.round(PlaneRig().render_view(view)[1] * 1000).astype(np.uint16)
        )
    for path in (tmp_path, iphone, iphone / "nerfstudio/transforms.json"):
        assert_shows_plane(load_capture(path))
    np.testing.assert_allclose(load_capture(iphone, depth_scale=0.002).depth, 2 * load_capture(iphone).depth)
    shutil.rmtree(iphone / "depth")
    (iphone / "depth.bin").touch()
    assert load_capture(iphone).depth is None
    assert "depth.bin is not read" in caplog.text


def test_unrelated_iphone_directory_has_no_depth(tmp_path):
    assert (
        load_capture(plane_capture.write_colmap(tmp_path / "iphone", model_directory="colmap/sparse/0")).depth is None
    )
