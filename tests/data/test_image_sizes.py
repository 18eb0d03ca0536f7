"""Images that were cropped or resized after calibration, and intrinsics that were not scaled with them."""

import json
from dataclasses import replace

import numpy as np
import pytest

from evidence_transport.data import load_capture, open_capture
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane

RIG = PlaneRig((96, 128), (120.0, 120.0), (64.0, 48.0))
WRITERS = {
    "transforms": plane_capture.write_transforms,
    "colmap": plane_capture.write_colmap,
    "llff": plane_capture.write_llff,
}


def crop_rig(rig, offset, size):
    return replace(rig, size=size, center=(rig.center[0] - offset[1], rig.center[1] - offset[0]))


def resize_rig(rig, size):
    scale = np.divide(size, rig.size)[::-1]
    return replace(rig, size=size, focal=tuple(scale * rig.focal), center=tuple(scale * rig.center))


def replace_images(directory, rig):
    """Overwrite the images, and leave the depth at the calibrated size."""
    for view in range(4):
        plane_capture.save_image(
            directory / f"images/{view}.png", plane_capture.quantize_uint8(rig.render_view(view)[0])
        )


def assert_intrinsics(cameras, rig):
    actual = cameras.resized(rig.size).intrinsics[0, :, [0, 1, 0, 1], [0, 1, 2, 2]]
    np.testing.assert_allclose(actual, [[*rig.focal, *np.subtract(rig.center, 0.5)]] * 4, atol=1e-3)


@pytest.mark.parametrize("format_name", WRITERS)
@pytest.mark.parametrize(
    ("stored_rig", "assumption"),
    [
        (crop_rig(RIG, (0, 0), (93, 125)), "top-left corner"),
        (crop_rig(RIG, (0, 0), (95, 127)), "top-left corner"),
        (crop_rig(RIG, (2, 2), (92, 124)), "around its centre"),
        (crop_rig(RIG, (2, 0), (92, 128)), "around its centre"),
        (resize_rig(RIG, (93, 124)), "read as resized;"),
        (resize_rig(RIG, (140, 196)), "one scale for each axis"),
        (resize_rig(RIG, (101, 135)), None),
        (resize_rig(RIG, (128, 170)), None),
    ],
)
def test_cropped_and_resized_images_match_rays(tmp_path, caplog, format_name, stored_rig, assumption):
    replace_images(WRITERS[format_name](tmp_path, RIG), stored_rig)
    capture = load_capture(tmp_path)
    assert_intrinsics(capture.cameras, stored_rig)
    assert_shows_plane(capture, depth_atol=0.001 if format_name == "transforms" else None)
    assert len(caplog.messages) == (assumption is not None)
    assert all(f"{stored_rig.size[1]}x{stored_rig.size[0]}" in text and assumption in text for text in caplog.messages)


@pytest.mark.parametrize("has_cropped_maps", [False, True])
def test_masks_and_depth_are_cropped_with_image(tmp_path, has_cropped_maps):
    cropped = crop_rig(RIG, (2, 2), (92, 124))
    plane_capture.write_transforms(tmp_path, RIG, lambda document: document["frames"][0].update(mask_path="mask.png"))
    (plane_capture.write_images if has_cropped_maps else replace_images)(tmp_path, cropped)
    mask = np.indices(RIG.size)[1] >= 10
    plane_capture.save_image(tmp_path / "mask.png", np.uint8(mask[2:-2, 2:-2] if has_cropped_maps else mask) * 255)
    capture = load_capture(tmp_path)
    np.testing.assert_array_equal(capture.masks[0, 0], mask[2:-2, 2:-2])
    assert_shows_plane(capture)


def test_padding_has_unknown_depth(tmp_path):
    padded = crop_rig(RIG, (-2, -2), (100, 132))
    replace_images(plane_capture.write_transforms(tmp_path, RIG), padded)
    capture = load_capture(tmp_path)
    assert_intrinsics(capture.cameras, padded)
    np.testing.assert_array_equal(capture.depth[0, 0, 0] > 0, np.pad(np.ones(RIG.size, bool), 2))


def test_cropped_depth_with_uncropped_image_is_skipped(tmp_path, caplog):
    plane_capture.write_images(plane_capture.write_transforms(tmp_path, RIG), crop_rig(RIG, (0, 0), (93, 125)))
    replace_images(tmp_path, RIG)
    assert load_capture(tmp_path).depth is None
    assert "125x93 but its camera is calibrated for 128x96" in caplog.text


def test_tum_cropped_border(tmp_path):
    cropped = crop_rig(PlaneRig((480, 640), (525, 525), (320, 240)), (10, 10), (460, 620))
    directory = plane_capture.write_tum(tmp_path / "freiburg1", cropped)
    for options in ({}, {"intrinsics": (525, 525, 319.5, 239.5)}, {"intrinsics": (525, 525, 309.5, 229.5)}):
        assert_intrinsics(load_capture(directory, width=62, **options).cameras, cropped)


def test_stretch_is_inferred_from_focal_lengths(tmp_path, caplog):
    replace_images(plane_capture.write_transforms(tmp_path, resize_rig(RIG, (112, 112))), RIG)
    capture = load_capture(tmp_path)
    assert_intrinsics(capture.cameras, RIG)
    assert_shows_plane(capture)
    assert not caplog.messages


def test_rotated_near_square_image_raises(tmp_path):
    replace_images(plane_capture.write_transforms(tmp_path, crop_rig(RIG, (0, 15), (96, 98))), PlaneRig((98, 96)))
    assert_load_error(tmp_path, "0.png", "cropped or rotated")


@pytest.mark.parametrize("format_name", ["transforms", "colmap"])
@pytest.mark.parametrize(
    "specified_rig",
    [
        replace(RIG.scale_intrinsics(2), size=RIG.size),
        replace(RIG.scale_intrinsics(4), size=RIG.size),
        replace(RIG, size=(144, 192)),
        replace(RIG, size=(192, 256)),
    ],
)
def test_incorrectly_scaled_intrinsics_are_corrected(tmp_path, caplog, format_name, specified_rig):
    plane_capture.write_images(WRITERS[format_name](tmp_path, specified_rig), RIG)
    index = open_capture(tmp_path)
    assert_intrinsics(index.cameras, RIG)
    assert_intrinsics(index.load().cameras, RIG)
    assert "the intrinsics are multiplied by" in caplog.text
    assert "wrong for an off-centre crop: in that case, pad the images to their uncropped size" in caplog.text


@pytest.mark.parametrize("format_name", ["transforms", "colmap"])
@pytest.mark.parametrize(
    ("center", "is_ambiguous"),
    [((96, 72), True), ((72, 54), True), ((32, 24), True), ((130, 48), True), ((67, 50), False), ((90, 40), False)],
)
def test_off_center_principal_point_is_preserved(tmp_path, caplog, format_name, center, is_ambiguous):
    rig = replace(RIG, center=center)
    assert_intrinsics(load_capture(WRITERS[format_name](tmp_path, rig)).cameras, rig)
    assert (f"as if the intrinsics were for {2 * center[0]}x{2 * center[1]}" in caplog.text) == is_ambiguous


def test_single_off_center_frame_is_not_rescaled(tmp_path):
    plane_capture.write_transforms(tmp_path, RIG, lambda document: document["frames"][0].update(cx=128, cy=96))
    assert open_capture(tmp_path).cameras.intrinsics[0, :, 0, 0].tolist() == [120] * 4


def test_per_frame_intrinsics_without_calibrated_size(tmp_path):
    portrait = PlaneRig((150, 100), (130.0, 130.0), (50.0, 75.0))
    file = plane_capture.write_transforms(tmp_path, RIG) / "transforms.json"
    frames = json.loads(file.read_text())["frames"]
    for frame, rig in zip(frames, [RIG, portrait, RIG, RIG], strict=True):
        frame.update(fl_x=rig.focal[0], cx=rig.center[0], cy=rig.center[1], depth_file_path=None)
    file.write_text(json.dumps({"frames": frames}))
    plane_capture.save_image(tmp_path / "images/1.png", plane_capture.quantize_uint8(portrait.render_view(1)[0]))
    index = open_capture(tmp_path)
    capture = index.load()
    assert_shows_plane(capture, color_atol=0.005, depth_atol=None)
    np.testing.assert_allclose(index.cameras.intrinsics, capture.cameras.intrinsics)
