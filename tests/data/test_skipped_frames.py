"""Invalid or unused parts of a capture are skipped with a warning, and the remainder loads."""

import json

import numpy as np
import pytest

from evidence_transport.data import load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import assert_shows_plane, write_transforms


def update_frame(view, **changes):
    return lambda document: document["frames"][view].update(changes)


@pytest.mark.parametrize(
    "edit",
    [
        update_frame(2, transform_matrix=np.full((4, 4), -np.inf).tolist()),
        update_frame(2, transform_matrix=np.zeros((4, 4)).tolist()),
        update_frame(2, transform_matrix=[["nan"] * 4] * 4),
        update_frame(2, transform_matrix=None, fl_x=None),
        lambda document: document["frames"][2].pop("transform_matrix"),
    ],
)
def test_invalid_pose_is_skipped(tmp_path, caplog, edit):
    index = open_capture(write_transforms(tmp_path, edit=edit))
    assert (index.left_out, index.skipped, len(index)) == ({"images/2.png": "no pose"}, 1, 3)
    assert "skipped 1 of 4 frames: no pose (images/2.png)" in caplog.text
    assert open_capture(tmp_path, images=False).names == index.names
    assert_shows_plane(index.load())


def test_conflicting_poses_are_skipped(tmp_path):
    index = open_capture(write_transforms(tmp_path, edit=update_frame(2, file_path="images/1.png")))
    assert index.names == ("images/0.png", "images/3.png")
    assert index.left_out == {"images/1.png": "listed twice, with different poses"}


@pytest.mark.parametrize(
    ("content", "message_pattern"),
    [(np.ones((48, 64), "u1"), "not a preview"), (np.ones((48, 48), "u2"), "cropped"), (None, "corrupt")],
)
def test_unreadable_depth_is_skipped(tmp_path, caplog, content, message_pattern):
    file = write_transforms(tmp_path) / "depth/1.png"
    file.write_bytes(b"") if content is None else plane_capture.save_image(file, content)
    index = open_capture(tmp_path)
    capture = index.load()
    assert_shows_plane(capture.select([0, 2, 3]))
    assert not index.load().depth[0, 1].any()
    (message,) = caplog.messages
    assert message.startswith(str(file)) and message_pattern in message and message.endswith("is unknown: images/1.png")
    assert index.load([1]).depth is None


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: [frame.update(depth_path=frame.pop("depth_file_path")) for frame in document["frames"]],
        lambda document: document.update(depth_scale=4000),
    ],
)
def test_depth_with_unknown_unit_is_skipped(tmp_path, caplog, edit):
    assert load_capture(write_transforms(tmp_path, edit=edit)).depth is None
    assert "the depth is skipped" in caplog.text
    assert_shows_plane(load_capture(tmp_path, depth_scale=0.001))


def test_missing_and_empty_masks_warn(tmp_path, caplog):
    assert load_capture(write_transforms(tmp_path, edit=update_frame(1, mask_path="masks/1.png"))).masks is None
    assert "masks/1.png: no such file; the mask of 1 of 4 views is skipped" in caplog.text
    plane_capture.save_image(tmp_path / "masks/1.png", np.zeros((48, 64), np.uint8))
    assert not load_capture(tmp_path, views=[1]).masks.any()
    assert "leave only 0.0% of the pixels" in caplog.text


def test_extra_transforms_files_are_skipped(tmp_path, caplog):
    document = json.loads((write_transforms(tmp_path) / "transforms.json").read_text())
    (tmp_path / "transforms_train.json").write_text(json.dumps(document | {"frames": document["frames"][:3]}))
    document["frames"][0]["transform_matrix"] = np.eye(4).tolist()
    (tmp_path / "transforms_old.json").write_text(json.dumps(document))
    (tmp_path / "transforms_video.json").write_text('{"path": []}')
    assert len(open_capture(tmp_path)) == 4
    assert "reading transforms.json and ignoring transforms_*.json" in caplog.text
    (tmp_path / "transforms.json").unlink()
    capture = load_capture(tmp_path)
    assert len(capture) == 3
    assert_shows_plane(capture)
    assert "transforms_old.json: its poses conflict" in caplog.text and "transforms_video.json: not a" in caplog.text
