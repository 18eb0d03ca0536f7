import json
import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from evidence_transport.data import load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import (
    CENTERED_INTRINSICS,
    PlaneRig,
    assert_captures_equal,
    assert_load_error,
    assert_shows_plane,
    write_transforms,
)

INTRINSICS = [[60, 0, 33], [0, 57, 23.5], [0, 0, 1]]


def update_frames(**changes):
    """Return an edit that sets each key of every frame to a function of the view index; None removes the key."""

    def edit_document(document):
        for view, frame in enumerate(document["frames"]):
            for key, compute_value in changes.items():
                frame.pop(key) if compute_value is None else frame.update({key: compute_value(view)})

    return edit_document


def replace_lens_settings(**settings):
    def edit_document(document):
        for key in set(document) - {"frames"}:
            del document[key]
        document.update(settings)

    return edit_document


@pytest.mark.parametrize(
    "edit",
    [
        lambda document: document.update(w=64.0, h=48.0, fl_x="60"),
        lambda document: document.update(applied_transform=[[0, 1, 0, 0], [1, 0, 0, 0], [0, 0, -1, 0]]),
        lambda document: document.update(camera_angle_x=1.0, scale=0.33, offset=[0.5] * 3, k1=0, k4=None),
        lambda document: document["frames"].reverse(),
        lambda document: (document.pop("w"), document.pop("h")),
        lambda document: (
            document.update(fl_x=1, cx=2),
            update_frames(**{k: lambda _, v=v: v for k, v in plane_capture.make_lens_settings(PlaneRig()).items()})(
                document
            ),
        ),
        update_frames(file_path=lambda view: f"./images/{view}"),
        update_frames(
            file_path=lambda view: f".\\images\\{view}.png", depth_file_path=lambda view: f"depth\\{view}.png"
        ),
        update_frames(transform_matrix=lambda view: (PlaneRig().poses[view] @ plane_capture.OPENGL_FLIP)[:3].tolist()),
        update_frames(transform_matrix=lambda view: (PlaneRig().poses[view] @ np.diag([0.1, -0.1, -0.1, 1])).tolist()),
        update_frames(
            transform_matrix=lambda view: (PlaneRig().poses[view] @ plane_capture.OPENGL_FLIP / (view + 2)).tolist()
        ),
        update_frames(
            transform_matrix=lambda view: (
                np.diag([1, 1, 1, 0]) @ PlaneRig().poses[view] @ plane_capture.OPENGL_FLIP
            ).tolist()
        ),
        update_frames(
            transform_matrix_start=lambda view: (PlaneRig().poses[view] @ plane_capture.OPENGL_FLIP).tolist(),
            transform_matrix=None,
        ),
        update_frames(height=lambda view: 120.5),
        lambda document: (
            document.update(camera_convention="opencv"),
            update_frames(transform_matrix=lambda view: PlaneRig().poses[view].tolist())(document),
        ),
        lambda document: document.update(frames=document["frames"][:1], test_frames=document["frames"][1:]),
        replace_lens_settings(fx=120, fy=114, cx=66, cy=47, width=128, height=96),
        replace_lens_settings(K=INTRINSICS),
        replace_lens_settings(K=np.transpose(INTRINSICS).ravel().tolist(), dist_coeffs=[0] * 5),
        replace_lens_settings(intrinsics={"fx": 60, "fy": 57, "cx": 33, "cy": 23.5}),
        lambda document: (
            replace_lens_settings(camera_angle_x=1.0)(document),
            update_frames(K=lambda view: INTRINSICS)(document),
        ),
        lambda document: (document.pop("fl_x"), update_frames(fl_x=lambda view: 60)(document)),
        lambda document: (
            document.update(plane_capture.make_lens_settings(PlaneRig().scale_intrinsics(2))),
            update_frames(w=lambda view: 64, h=lambda view: 48)(document),
        ),
    ],
)
def test_equivalent_documents_load_equally(tmp_path, edit):
    capture = load_capture(write_transforms(tmp_path / "other", edit=edit))
    assert capture.names == tuple(f"images/{view}.png" for view in range(4))
    assert capture.cameras.intrinsics[0, 0, 0, 2] == 32.5
    assert_captures_equal(capture, load_capture(write_transforms(tmp_path / "plain")))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings(tmp_path, encoding):
    file = write_transforms(tmp_path) / "transforms.json"
    file.write_text(file.read_text(), encoding, newline="\r\n")
    assert_shows_plane(load_capture(file))


@pytest.mark.parametrize(
    "settings",
    [
        {"camera_angle_x": 2 * math.atan(32 / 60)},
        {"camera_angle_y": 2 * math.atan(24 / 60)},
        {"x_fov": math.degrees(2 * math.atan(32 / 60))},
        {"fl_x": 60},
    ],
)
def test_focal_length_only(tmp_path, settings):
    assert_shows_plane(
        load_capture(write_transforms(tmp_path, PlaneRig(**CENTERED_INTRINSICS), replace_lens_settings(**settings)))
    )


def test_field_of_view_uses_each_image_size(tmp_path):
    write_transforms(
        tmp_path, PlaneRig(**CENTERED_INTRINSICS), replace_lens_settings(camera_angle_x=2 * math.atan(32 / 60))
    )
    color, _ = PlaneRig((128, 128), (120, 120), (64, 64)).render_view(2)
    plane_capture.save_image(tmp_path / "images/2.png", plane_capture.quantize_uint8(color))
    (tmp_path / "depth/2.png").unlink()
    assert_shows_plane(load_capture(tmp_path), color_atol=0.005, depth_atol=None)


def test_split_files_merge_or_open_individually(tmp_path):
    file = write_transforms(tmp_path) / "transforms.json"
    document = json.loads(file.read_text())
    file.unlink()
    for split, views in {"train": [3, 0], "val": [1], "test": [1, 2]}.items():
        split_document = document | {"frames": [document["frames"][view] for view in views]}
        (tmp_path / f"transforms_{split}.json").write_text(json.dumps(split_document))
    assert len(load_capture(tmp_path)) == 4
    assert_shows_plane(load_capture(tmp_path))
    assert load_capture(tmp_path / "transforms_train.json").names == ("images/0.png", "images/3.png")
    assert open_capture(tmp_path).split == ([0, 3], [1, 2])
    assert open_capture(tmp_path / "transforms_train.json").split is None


@pytest.mark.parametrize(
    ("split_lists", "split"),
    [
        ({"train_filenames": [0, 1], "val_filenames": [2]}, ([0, 1], [2])),
        ({"test_filenames": [1]}, ([0, 2, 3], [1])),
        ({"test_frames": [3]}, ([0, 1, 2], [3])),
        ({"train_filenames": [0, 1, 2, 3], "test_filenames": [0, 1, 2, 3]}, None),
    ],
)
def test_split_lists_in_one_file(tmp_path, split_lists, split):
    def edit_document(document):
        for key, views in split_lists.items():
            frames = [document["frames"][view] for view in views]
            document[key] = frames if key.endswith("frames") else [f"./{frame['file_path']}" for frame in frames]

    assert open_capture(write_transforms(tmp_path, edit=edit_document)).split == split


def test_frames_without_images_are_skipped(tmp_path, caplog):
    write_transforms(tmp_path)
    (tmp_path / "images/1.png").unlink()
    (tmp_path / "depth/3.png").unlink()
    index = open_capture(tmp_path)
    assert (len(index), index.skipped) == (3, 1)
    assert_shows_plane(index.load([0, 1]))
    assert not index.load().depth[0, 2].any()
    assert "skipped 1 of 4 frames: no image (images/1.png)" in caplog.text
    assert "the depth of 1 of 3 views is unknown" in caplog.text


def test_camera_path_requires_size_but_no_file_paths(tmp_path):
    write_transforms(tmp_path, edit=update_frames(file_path=None, depth_file_path=None))
    np.testing.assert_allclose(
        open_capture(tmp_path, images=False).cameras.cam_to_world[0], PlaneRig().poses, atol=1e-6
    )
    write_transforms(tmp_path, edit=lambda document: (update_frames(file_path=None)(document), document.pop("w")))
    assert_load_error(tmp_path, "transforms.json", 'specify "w" and "h"', images=False)


def test_instant_ngp_depth(tmp_path):
    def edit_document(document):
        update_frames(depth_file_path=None, depth_path=lambda view: f"depth/{view}.png")(document)
        document["integer_depth_scale"] = 1 / 4000

    write_transforms(tmp_path, edit=edit_document)
    plane_capture.write_images(tmp_path, PlaneRig(), depth_units=4000)
    assert_shows_plane(load_capture(tmp_path))


@pytest.mark.parametrize(
    ("units", "dtype", "options"),
    [(1, "f4", {}), (1, ">f8", {}), (1000, "u2", {}), (1000, "f4", {}), (10, "f4", {"depth_scale": 0.1})],
)
def test_depth_arrays(tmp_path, caplog, units, dtype, options):
    write_transforms(tmp_path, edit=update_frames(depth_file_path=lambda view: f"depth/{view}.npy"))
    for view in range(4):
        z = np.round(PlaneRig().render_view(view)[1] * 1000) * units / 1000
        np.save(tmp_path / f"depth/{view}.npy", z[..., None].astype(dtype))
    assert_shows_plane(load_capture(tmp_path, **options))
    assert ("millimetres" in caplog.text) == ((units, dtype) == (1000, "f4"))


@pytest.mark.parametrize("mask_value", [1, 255])
def test_mask_polarity(tmp_path, mask_value):
    write_transforms(tmp_path, edit=lambda document: document["frames"][0].update(mask_path="masks/0.png"))
    mask = np.zeros((48, 64), np.uint8)
    mask[:, 21:] = mask_value
    plane_capture.save_image(tmp_path / "masks/0.png", mask)
    plane_capture.save_image(tmp_path / "images/dynamic_mask_1.png", mask)
    masks, columns = load_capture(tmp_path, width=32).masks[0], torch.arange(32)
    assert (masks[0] == (columns > 10)).all()
    assert (masks[1] == (columns < 10)).all()
    assert masks[2:].all()
    assert load_capture(tmp_path, views=[2]).masks is None


def test_comments_and_lowercase_nonfinite_values(tmp_path):
    file = write_transforms(tmp_path, edit=set_third_pose("PLACEHOLDER")) / "transforms.json"
    text = file.read_text().replace('"PLACEHOLDER"', f"[{', '.join(['-inf', 'nan'] * 8)}] /* untracked */")
    file.write_text("// made by hand\n" + text.replace("images/", "images//"))
    assert open_capture(tmp_path).left_out == {"images/2.png": "no pose"}


@pytest.mark.parametrize(("shutter", "fraction"), [(None, 0), ([0, 0, 1], 0.5), ([0.25, 0, 0, 0], 0.25)])
def test_rolling_shutter_pose_interpolation(tmp_path, caplog, shutter, fraction):
    def make_pose_function(time):
        def compute_pose(view):
            step = np.eye(4)
            step[:3, :3] = Rotation.from_rotvec([0, 0.2 * (time - fraction), 0]).as_matrix()
            moved = PlaneRig().poses[view] @ step @ plane_capture.OPENGL_FLIP
            moved[0, 3] += time - fraction
            return moved.tolist()

        return compute_pose

    edit = update_frames(
        transform_matrix=make_pose_function(9),
        transform_matrix_start=make_pose_function(0),
        transform_matrix_end=make_pose_function(1),
    )
    write_transforms(tmp_path, edit=lambda document: (edit(document), document.update(rolling_shutter=shutter)))
    assert_shows_plane(load_capture(tmp_path))
    assert ("rolling shutter is ignored" in caplog.text) == (fraction == 0.5)


def test_distortion_list_in_opencv_order(tmp_path):
    rig = PlaneRig(distortion=(-0.12, 0.02, 0.004, -0.003, 0.01))
    listed = write_transforms(
        tmp_path / "listed", rig, replace_lens_settings(K=INTRINSICS, dist_coeffs=[rig.distortion])
    )
    assert_captures_equal(load_capture(listed), load_capture(write_transforms(tmp_path / "named", rig)))


@pytest.mark.parametrize(
    ("edit", "warning"),
    [
        (lambda document: None, None),
        (update_frames(fl_x=lambda view: 60.0, fl_y=lambda view: 57), None),
        (
            lambda document: (document.update(cx=30), update_frames(cx=lambda view: 33)(document)),
            "nerfstudio would use",
        ),
        (lambda document: document.update(camera_angle_x=0.69), '"fl_x" overrides'),
        (update_frames(sky_mask_path=lambda view: "sky.png"), "sky_mask_path are skipped"),
    ],
)
def test_conflicting_settings_and_ignored_files_warn(tmp_path, caplog, edit, warning):
    assert_shows_plane(load_capture(write_transforms(tmp_path, edit=edit)))
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


@pytest.mark.parametrize("edit", [lambda document: document.update(white_transparent=True), None])
def test_instant_ngp_transparency(tmp_path, edit):
    image = np.full((48, 64, 3), 255, np.uint8)
    image[:, 20:] = 0, 0, 255
    plane_capture.save_image(write_transforms(tmp_path, edit=edit) / "images/0.png", image)
    if edit is None:
        plane_capture.save_image(tmp_path / "images/0.png.alpha.png", 255 - image[..., 0])
    assert (load_capture(tmp_path).masks[0, 0] == (torch.arange(64) >= 20)).all()


def set_third_pose(values):
    return lambda document: document["frames"][2].update(transform_matrix=values)


@pytest.mark.parametrize(
    ("edit", "message_pattern"),
    [
        (
            update_frames(transform_matrix=lambda view: [[None] * 4] * 4),
            r"no frames can be used: no pose \(images/0.png",
        ),
        (set_third_pose(np.diag([1, 1, -1, 1]).tolist()), "images/2.png: the pose is mirrored"),
        (set_third_pose(np.diag([1, 2, 3, 1]).tolist()), "does not hold a rotation"),
        (set_third_pose(PlaneRig().poses[2].T.tolist()), "transposed"),
        (set_third_pose([[1, 0], [0]]), "must be 4x4"),
        (update_frames(transform_matrix=None), "'transform_matrix' is missing"),
        (update_frames(file_path=None), 'frame 0 has no "file_path"'),
        (update_frames(file_path=lambda view: f"images/gone{view}.png"), "none of the 4 images exists"),
        (update_frames(file_path=lambda view: "images/0.png"), "listed twice"),
        (lambda document: document.update(fl_x=3.5, fl_y=3.5), "not in millimetres"),
        (lambda document: document.update(distortion_params=[0.1] * 5), "5 distortion coefficients"),
        (replace_lens_settings(K=[[0.9, 0, 0.5], [0, 1.2, 0.5], [0, 0, 1]]), "must be in pixels"),
        (replace_lens_settings(K=[1, 2]), '"K" must be a 3x3 matrix'),
        (replace_lens_settings(fl_x=120, cx=66, cy=47), "principal point .* far from the centre"),
        (replace_lens_settings(fl_x=30, cx=16, cy=12), "principal point .* far from the centre"),
        (replace_lens_settings(fl_x=60, cx=24, cy=32), "principal point .* far from the centre"),
        (replace_lens_settings(fl_x=120, camera_angle_x=1.0), "do not agree on the width"),
        (lambda document: document.update(camera_model="EQUIRECTANGULAR"), "unsupported camera model 'EQUIRECT"),
        (lambda document: document.update(latlong=True), "unsupported camera model"),
        (lambda document: document.update(fl_x=-60), "focal lengths must be positive"),
        (lambda document: document.update(cx="left"), '"cx" must be a finite number'),
        (lambda document: document.update(fl_x=None), '"fl_x" must be a finite number'),
        (lambda document: document.update(w=0), "size must be positive"),
        (lambda document: document.update(frames=[]), "no frames"),
        (lambda document: document.pop("frames"), "not a transforms file"),
        (replace_lens_settings(), "no focal length"),
        (replace_lens_settings(camera_angle_x=50), "radians"),
    ],
)
def test_invalid_document_raises(tmp_path, edit, message_pattern):
    assert_load_error(write_transforms(tmp_path, edit=edit), "transforms.json", message_pattern)


@pytest.mark.parametrize("name", ["transforms.json", "images/1.png"])
@pytest.mark.parametrize("fraction", [0, 0.5])
def test_truncated_file_raises(tmp_path, capfd, name, fraction):
    file = write_transforms(tmp_path) / name
    file.write_bytes(file.read_bytes()[: int(file.stat().st_size * fraction)])
    assert_load_error(tmp_path, name, "truncated|corrupt")
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize(
    ("times", "time_count"), [([0, 0.5, 0.5, 1], 3), (["a", "b", "a", "b"], 2), ([0, 0.0, 0, 0], 1)]
)
def test_multiple_time_values_warn(tmp_path, caplog, times, time_count):
    assert_shows_plane(load_capture(write_transforms(tmp_path, edit=update_frames(time=lambda view: times[view]))))
    assert [f'{time_count} different values of "time"' in message for message in caplog.messages] == [True] * (
        time_count > 1
    )
