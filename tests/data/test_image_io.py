import sys

import numpy as np
import pytest
import torch
from PIL import Image

from evidence_transport.data import load_capture, open_capture, validation
from evidence_transport.data.frames import BrownConrady
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane, write_transforms


def load_first_view(directory, **options):
    return load_capture(directory, views=[0], **options)


def set_first_image_path(name):
    return lambda document: document["frames"][0].update(file_path=name)


def test_stored_size_differs_from_calibration(tmp_path):
    write_transforms(
        tmp_path,
        edit=lambda document: document.update(plane_capture.make_lens_settings(PlaneRig().scale_intrinsics(8))),
    )
    capture = load_capture(tmp_path)
    assert capture.cameras.image_size == (48, 64)
    assert_shows_plane(capture)


def test_large_crop_raises(tmp_path):
    plane_capture.save_image(write_transforms(tmp_path) / "images/0.png", np.zeros((48, 48, 3), np.uint8))
    assert_load_error(tmp_path, "images/0.png", "48x48 but its camera is calibrated for 64x48")


def test_mixed_sizes_and_orientations(tmp_path):
    portrait = PlaneRig((128, 96), (120, 120), (47, 66))
    write_transforms(
        tmp_path, edit=lambda document: document["frames"][1].update(plane_capture.make_lens_settings(portrait))
    )
    color, z = portrait.render_view(1)
    plane_capture.save_image(tmp_path / "images/1.png", plane_capture.quantize_uint8(color))
    plane_capture.save_image(tmp_path / "depth/1.png", np.round(z * 1000).astype(np.uint16))
    assert load_capture(tmp_path).cameras.image_size == (48, 64)
    assert_shows_plane(load_capture(tmp_path), color_atol=0.005)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_grayscale_and_16_bit_images_are_lossless(tmp_path, channels, dtype, suffix):
    write_transforms(tmp_path, edit=set_first_image_path(f"a.{suffix}"))
    max_value = np.iinfo(dtype).max
    values = np.random.default_rng(0).integers(0, max_value, (48, 64, channels), dtype)
    pytest.importorskip("cv2").imwrite(str(tmp_path / f"a.{suffix}"), values[..., ::-1])
    expected = np.broadcast_to(values / max_value, (48, 64, 3))
    np.testing.assert_allclose(load_first_view(tmp_path).images[0, 0].movedim(0, -1), expected, atol=1e-6)


def test_alpha_compositing_and_masking(tmp_path):
    rgba = np.zeros((48, 64, 4), np.uint8)
    rgba[:, :32], rgba[:, 32:] = (255, 0, 0, 255), (0, 255, 0, 0)
    plane_capture.save_image(write_transforms(tmp_path) / "images/0.png", rgba)
    capture = load_first_view(tmp_path, width=16)
    assert capture.images[0, 0, :, 0, 7:9].T.tolist() == [[1, 0, 0], [1, 1, 1]]
    assert (capture.masks[0, 0] == (torch.arange(16) < 8)).all()
    assert torch.equal(capture.alphas, capture.masks.float()) and capture.counted.all()
    assert load_capture(tmp_path, views=[1]).alphas is None


def test_uint8_matches_float_with_mask_and_alpha(tmp_path):
    def add_mask(document):
        document["frames"][0]["mask_path"] = "mask.png"

    rgba = np.random.default_rng(0).integers(0, 256, (48, 64, 4), np.uint8)
    plane_capture.save_image(write_transforms(tmp_path, edit=add_mask) / "images/0.png", rgba)
    plane_capture.save_image(tmp_path / "mask.png", np.uint8(np.indices((48, 64))[0] < 24) * 255)
    float_capture, uint8_capture = (
        load_capture(tmp_path, width=32, dtype=dtype, depth=False) for dtype in (torch.float32, torch.uint8)
    )
    assert uint8_capture.images.dtype == uint8_capture.alphas.dtype == torch.uint8 and uint8_capture.depth is None
    assert (
        max(
            (uint8_capture.images - 255 * float_capture.images).abs().max(),
            (uint8_capture.alphas - 255 * float_capture.alphas).abs().max(),
        )
        < 0.501
    )
    assert (
        uint8_capture.counted[0, 0, :12].all()
        and not uint8_capture.counted[0, 0, 12:].any()
        and not uint8_capture.masks[0, 0, :12].all()
    )


@pytest.mark.parametrize(("orientation", "rotation_count"), [(6, 1), (8, -1), (6, 0), (3, 0)])
def test_jpeg_orientation_applies_only_to_match_calibration(tmp_path, orientation, rotation_count):
    write_transforms(tmp_path, edit=set_first_image_path("a.jpg"))
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(plane_capture.quantize_uint8(PlaneRig().render_view(0)[0]), rotation_count)
    plane_capture.save_image(tmp_path / "a.jpg", stored, exif=exif, quality=100, subsampling=0)
    assert_shows_plane(load_first_view(tmp_path), color_atol=0.02)


@pytest.mark.parametrize("factor", [5, 16])
def test_downscaled_jpeg_matches_rays(tmp_path, factor):
    write_transforms(tmp_path, edit=set_first_image_path("a.jpg"))
    plane_capture.save_image(
        tmp_path / "a.jpg",
        plane_capture.quantize_uint8(PlaneRig().scale_intrinsics(factor).render_view(0)[0]),
        quality=100,
        subsampling=0,
    )
    assert_shows_plane(load_first_view(tmp_path, width=64), color_atol=0.01)
    (tmp_path / "a.jpg").write_bytes((tmp_path / "a.jpg").read_bytes()[:5000])
    assert_load_error(tmp_path, "a.jpg", "truncated", width=64)


@pytest.mark.parametrize("size", [(12, 16), (9, 13), (96, 16)])
def test_downscaling_does_not_alias(tmp_path, size):
    stripes = np.tile(np.array([0, 255], np.uint8), (48, 32))
    plane_capture.save_image(write_transforms(tmp_path) / "images/0.png", stripes)
    assert (load_first_view(tmp_path, size=size).images - 0.5).abs().max() < 0.11


@pytest.mark.parametrize("size", [(24, 32), (17, 23), (100, 130)])
@pytest.mark.parametrize("distortion", [(), (0.1, 0.0, 0.0, 0.0)])
def test_depth_is_not_blended_across_edges_or_holes(tmp_path, size, distortion):
    z = np.random.default_rng(0).choice(np.array([0, 1000, 1100, 5000], np.uint16), (16, 22))
    plane_capture.save_image(
        write_transforms(tmp_path, PlaneRig(distortion=distortion)) / "depth/0.png", z.repeat(3, 0).repeat(3, 1)[:, :64]
    )
    capture = load_first_view(tmp_path, size=size)
    assert (capture.cameras.z_depth(capture.depth) * 1000).round().unique().tolist() == [0, 1000, 1100, 5000]


@pytest.mark.parametrize("width", [None, 48])
@pytest.mark.parametrize(
    "lens",
    [
        {"distortion": (-0.12, 0.02, 0.004, -0.003)},
        {"distortion": (0.15, 0.0, 0.004, 0.002, 0.03)},
        {"distortion": (0.05, -0.02, 0.01, 0.0), "fisheye": True},
        {"distortion": (0.0, 0.0, 0.0, 0.0), "fisheye": True},
    ],
)
def test_undistortion(tmp_path, lens, width):
    capture = load_capture(write_transforms(tmp_path, PlaneRig(**lens).scale_intrinsics(2)), width=width)
    assert_shows_plane(capture, color_atol=0.006, depth_atol=0.01)
    if lens["distortion"][0] == 0.15:
        assert not capture.masks[0, :, 0, 0].any()
        assert not capture.depth[0, :, 0, 0, 0].any()
        assert capture.masks.float().mean() > 0.8
    else:
        assert capture.masks is None


def test_noninvertible_distortion_region_is_masked(tmp_path):
    capture = load_first_view(write_transforms(tmp_path, edit=lambda document: document.update(k1=-3.0)))
    radius = torch.from_numpy(np.linalg.norm(PlaneRig().compute_camera_rays()[..., :2], axis=-1))
    assert capture.masks[0, 0][radius < 0.31].all()
    assert not capture.masks[0, 0][radius > 0.35].any()


def test_only_selected_views_are_read(tmp_path):
    write_transforms(tmp_path)
    for name in ("images/0.png", "depth/0.png", "images/2.png"):
        (tmp_path / name).write_bytes(b"")
    capture = load_capture(tmp_path, views=["3", 1])
    assert capture.names == ("images/3.png", "images/1.png")
    assert_shows_plane(capture)


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"width": 100_000}, "over the limit of 134,217,728 pixels"),
        ({"views": [0] * 10_001, "width": 8}, "over the limit of 10,000"),
        ({"size": (4, 40_000)}, "pixels on a side"),
        ({"width": 2}, "at least 4 pixels"),
        ({"width": -8}, "at least 4 pixels"),
        ({"width": 8, "size": (6, 8)}, "not both"),
        ({"views": [4]}, "valid indices are 0 to 3"),
        ({"views": ["x"]}, "no view is named 'x'"),
        ({"views": []}, "no views"),
    ],
)
def test_invalid_request_raises_before_decoding(tmp_path, options, message_pattern):
    (write_transforms(tmp_path) / "images/0.png").write_bytes(b"")
    assert_load_error(tmp_path, tmp_path.name, message_pattern, **options)


def test_pixel_limits(tmp_path, monkeypatch):
    index = open_capture(write_transforms(tmp_path))
    monkeypatch.setattr(validation, "MAX_PIXELS", 3 * 48 * 64)
    assert len(index.load([0, 1, 2])) == 3
    assert_load_error(tmp_path, tmp_path.name, "4 views of 64x48 are over the limit")
    monkeypatch.setattr(validation, "MAX_FILE_PIXELS", 1000)
    assert_load_error(tmp_path, "images/0.png", "for one file", width=8)


def test_multithreaded_load_in_inference_mode(tmp_path, monkeypatch):
    expected = load_capture(write_transforms(tmp_path, PlaneRig(distortion=(0.1, 0, 0, 0))))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    with torch.inference_mode():
        plane_capture.assert_captures_equal(load_capture(tmp_path), expected)


@pytest.mark.parametrize(
    ("distortion", "model", "coefficients"),
    [
        (
            BrownConrady((0.1, -0.2, 0.3), (0.01, -0.02), (0.4, 0.5, 0.6)),
            "FULL_OPENCV",
            (0.1, -0.2, 0.01, -0.02, 0.3, 0.4, 0.5, 0.6),
        ),
        (
            BrownConrady((0.1, -0.2, 0.3, 0.4), (0.01, -0.02), fisheye=True),
            "THIN_PRISM_FISHEYE",
            (0.1, -0.2, 0.01, -0.02, 0.3, 0.4, 0, 0),
        ),
    ],
)
def test_distortion_matches_colmap(distortion, model, coefficients):
    camera = pytest.importorskip("pycolmap").Camera(model=model, params=[1, 1, 0, 0, *coefficients])
    x, y = np.mgrid[-1:1:5j, -1:1:7j].reshape(2, -1)
    expected = camera.img_from_cam(np.stack([x, y, np.ones_like(x)], -1))
    np.testing.assert_allclose(np.stack(distortion(x, y), -1), expected, atol=1e-12)


def test_k4_without_k5_is_the_r8_term(tmp_path):
    rig = PlaneRig()
    distorted = rays = rig.compute_camera_rays()
    for _ in range(50):
        r2 = (rays[..., :2] ** 2).sum(-1, keepdims=True)
        rays = np.dstack([distorted[..., :2] / (1 + 0.05 * r2 + r2**4), distorted[..., 2]])
    rig.compute_camera_rays = lambda: rays
    plane_capture.write_transforms(tmp_path, rig, lambda document: document.update(k1=0.05, k4=1.0))
    assert_shows_plane(load_capture(tmp_path), color_atol=0.005, depth_atol=0.01)


def test_pycolmap_is_optional_for_other_formats(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pycolmap", None)
    plane_capture.write_transforms(tmp_path, PlaneRig(distortion=(0.1, 0.0, 0.004, 0.002)).scale_intrinsics(2))
    assert_shows_plane(load_capture(tmp_path), color_atol=0.006, depth_atol=0.01)
