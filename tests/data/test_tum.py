import pytest

from evidence_transport.data import load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane, write_tum

INTRINSICS = plane_capture.get_tum_intrinsics(PlaneRig())


def edit_lines(file, edit):
    file.write_text("\n".join(edit(file.read_text().splitlines())))


def test_sensor_is_inferred_from_directory_name(tmp_path):
    directory = write_tum(tmp_path / "sequence")
    assert_load_error(directory, "rgb.txt", "calibration is unknown")
    intrinsics = open_capture(directory.rename(tmp_path / "rgbd_dataset_freiburg3_cabinet")).cameras.intrinsics[0, 0]
    assert intrinsics[:2].flatten().tolist() == pytest.approx([535.4, 0, 320.1, 0, 539.2, 247.6])


@pytest.mark.parametrize("sensor", [1, 2])
def test_freiburg1_and_2_use_ros_default_calibration(tmp_path, sensor):
    rig = PlaneRig(focal=(52.5, 52.5), center=(32, 24))
    assert_shows_plane(load_capture(write_tum(tmp_path / f"rgbd_dataset_freiburg{sensor}_desk", rig)))


@pytest.mark.parametrize("rig", [PlaneRig(), PlaneRig((36, 64), center=(33, 17))])
def test_custom_intrinsics(tmp_path, rig):
    intrinsics = (*rig.focal, rig.center[0] - 0.5, rig.center[1] - 0.5)
    assert_shows_plane(load_capture(write_tum(tmp_path, rig), intrinsics=intrinsics))
    assert_load_error(tmp_path, tmp_path.name, "far from the centre", intrinsics=[2 * value for value in intrinsics])
    (tmp_path / "calibration.txt").write_text(" ".join(map(str, intrinsics)))
    assert_shows_plane(load_capture(tmp_path))


@pytest.mark.parametrize("invalid_pose", ["nan " * 7, "0 " * 7])
def test_invalid_poses_are_skipped(tmp_path, caplog, invalid_pose):
    file = write_tum(tmp_path) / "groundtruth.txt"
    edit_lines(
        file,
        lambda lines: [
            f"{line.split()[0]} {invalid_pose}" if index in (3, 4) else line for index, line in enumerate(lines)
        ],
    )
    assert open_capture(tmp_path, intrinsics=INTRINSICS).left_out == {"images/1.png": "no pose"}
    assert "on lines 4, 5" in caplog.text


def test_trajectory_and_depth_gaps(tmp_path):
    write_tum(tmp_path)
    edit_lines(tmp_path / "groundtruth.txt", lambda lines: lines[:3] + lines[5:])
    edit_lines(tmp_path / "depth.txt", lambda lines: lines[:3])
    index = open_capture(tmp_path, intrinsics=INTRINSICS)
    assert (index.names, index.skipped) == (("images/0.png", "images/2.png", "images/3.png"), 1)
    assert_shows_plane(index.load([0, 1]))
    assert not index.load().depth[0, 2].any()


def test_list_separators_and_encodings(tmp_path):
    expected = load_capture(write_tum(tmp_path), intrinsics=INTRINSICS)
    for name, separator in {"rgb.txt": "\t", "depth.txt": ", ", "groundtruth.txt": ","}.items():
        lines = (tmp_path / name).read_text().replace(" ", separator).replace("/", "\\").splitlines()
        (tmp_path / name).write_text("\n\n".join(lines[::-1] * 2), "utf-8-sig", newline="\r\n")
    plane_capture.assert_captures_equal(load_capture(tmp_path, intrinsics=INTRINSICS), expected)


@pytest.mark.parametrize(
    ("name", "last_line", "message_pattern"),
    [
        ("groundtruth.txt", "5 1 2", "line 10: expected 'timestamp tx"),
        ("groundtruth.txt", "5 1 x 3 0 0 0 1", "line 10: expected finite numbers"),
        ("groundtruth.txt", "5 1 2 3 0 0 0 2", "not a unit quaternion"),
        ("rgb.txt", "13050", "truncated"),
    ],
)
def test_invalid_line_raises(tmp_path, name, last_line, message_pattern):
    edit_lines(write_tum(tmp_path) / name, lambda lines: [*lines, last_line])
    assert_load_error(tmp_path, name, message_pattern, intrinsics=INTRINSICS)


def test_missing_poses_raise(tmp_path):
    (write_tum(tmp_path) / "groundtruth.txt").write_text("5 0 0 0 0 0 0 1")
    assert_load_error(tmp_path, "groundtruth.txt", "no pose is within", intrinsics=INTRINSICS)
    (tmp_path / "groundtruth.txt").unlink()
    assert_load_error(tmp_path, "groundtruth.txt", "no such file", intrinsics=INTRINSICS)
