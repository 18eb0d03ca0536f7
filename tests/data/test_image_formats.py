"""Decoding of image, depth and mask files in each supported encoding."""

import numpy as np
import pytest
from PIL import Image

from evidence_transport.data import load_capture
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig, assert_load_error, assert_shows_plane, write_transforms

tifffile = pytest.importorskip("tifffile")

COLOR, Z_DEPTH = PlaneRig().render_view(0)
COLOR_UINT8, COLOR_UINT16 = plane_capture.quantize_uint8(COLOR), np.round(COLOR * 65535).astype(np.uint16)
INVERSE_TRANSPOSES = {1: None, 3: None, 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE", 8: "ROTATE_270"}


def write_single_view(directory, **paths):
    """Write a one-view capture whose frame lists `paths`."""
    return write_transforms(
        directory, PlaneRig(poses=PlaneRig().poses[:1]), lambda document: document["frames"][0].update(paths)
    )


def load_first_image(directory):
    return load_capture(directory).images[0, 0].movedim(0, -1).numpy()


def make_orientation_tag(orientation):
    return {"extratags": [(274, "H", 1, orientation)]}


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize(("orientation", "inverse_transpose"), [*INVERSE_TRANSPOSES.items(), (6, None), (2, None)])
def test_orientation_applies_only_to_match_calibration(tmp_path, suffix, orientation, inverse_transpose):
    exif, image = Image.Exif(), Image.fromarray(COLOR_UINT8)
    exif[274] = orientation
    image = image.transpose(Image.Transpose[inverse_transpose]) if inverse_transpose else image
    image.save(write_single_view(tmp_path, file_path=f"a.{suffix}") / f"a.{suffix}", exif=exif, compression="tiff_lzw")
    np.testing.assert_allclose(load_first_image(tmp_path), COLOR_UINT8 / 255, atol=1e-6)


@pytest.mark.parametrize("values", [COLOR_UINT8, COLOR_UINT16, COLOR.astype("f4"), COLOR])
@pytest.mark.parametrize(
    "options",
    [
        {},
        make_orientation_tag(3),
        make_orientation_tag(6),
        {"compression": "zlib"},
        {"byteorder": ">"},
        {"tile": (16, 16)},
    ],
)
@pytest.mark.parametrize("planar_config", ["contig", "separate"])
def test_tiff_layouts(tmp_path, values, options, planar_config):
    stored = np.moveaxis(values, 2, 0) if planar_config == "separate" else values
    file = write_single_view(tmp_path, file_path="a.tif") / "a.tif"
    tifffile.imwrite(file, stored, photometric="rgb", planarconfig=planar_config, **options)
    np.testing.assert_allclose(
        load_first_image(tmp_path), COLOR_UINT8 / 255 if values is COLOR_UINT8 else COLOR, atol=1e-5
    )


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_tiff_with_premultiplied_alpha(tmp_path, dtype):
    rgba = np.round(np.dstack([COLOR, np.ones_like(Z_DEPTH)]) * 0.8 * np.iinfo(dtype).max).astype(dtype)
    tifffile.imwrite(
        write_single_view(tmp_path, file_path="a.tif") / "a.tif", rgba, photometric="rgb", extrasamples=[1]
    )
    np.testing.assert_allclose(load_first_image(tmp_path), 0.8 * COLOR + 0.2, atol=2 / np.iinfo(dtype).max)


@pytest.mark.parametrize(
    "values",
    [
        COLOR_UINT8.astype(int),
        COLOR_UINT8.astype("i2"),
        COLOR_UINT8.astype("u4"),
        COLOR_UINT16,
        np.moveaxis(COLOR, 2, 0),
    ],
)
def test_npy_images(tmp_path, values):
    np.save(write_single_view(tmp_path, file_path="a.npy") / "a.npy", values)
    np.testing.assert_allclose(load_first_image(tmp_path), COLOR, atol=0.002)


@pytest.mark.parametrize(
    ("name", "write", "message_pattern"),
    [
        ("a.npy", lambda path: np.save(path, COLOR_UINT16.astype(int)), r"int64 colours must lie in \[0,255\]"),
        ("a.npy", lambda path: np.save(path, COLOR_UINT8.astype(float)), r"must lie in \[0,1\]"),
        ("a.npy", lambda path: np.save(path, COLOR_UINT8.astype("u2")), "save 8-bit values as uint8"),
        ("a.npy", lambda path: np.save(path, COLOR_UINT8.astype(str)), "expected numbers"),
        (
            "a.tif",
            lambda path: tifffile.imwrite(path, [*np.moveaxis(COLOR_UINT8, 2, 0)], photometric="minisblack"),
            "3 pages",
        ),
        (
            "a.tif",
            lambda path: tifffile.imwrite(path, COLOR_UINT16[..., 0], photometric="miniswhite"),
            "must be min-is-black grayscale",
        ),
        ("a.exr", lambda path: path.touch(), ".exr files are unsupported"),
    ],
)
def test_unsupported_encoding_raises(tmp_path, name, write, message_pattern):
    write(write_single_view(tmp_path, file_path=name) / name)
    assert_load_error(tmp_path, name, message_pattern)


@pytest.mark.parametrize("values", [COLOR_UINT8, COLOR_UINT16])
@pytest.mark.parametrize("compression", [None, "zlib"])
@pytest.mark.parametrize("length", [5, 8, 60, 1000])
def test_truncated_tiff_raises(tmp_path, values, compression, length):
    file = write_single_view(tmp_path, file_path="a.tif") / "a.tif"
    tifffile.imwrite(file, values, compression=compression)
    file.write_bytes(file.read_bytes()[:length])
    assert_load_error(tmp_path, "a.tif", None)


@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("z.pfm", lambda path: plane_capture.write_pfm(path, Z_DEPTH)),
        ("z.tif", lambda path: tifffile.imwrite(path, Z_DEPTH, **make_orientation_tag(3))),
        (
            "z.tif",
            lambda path: Image.fromarray(Z_DEPTH.astype("f4")).save(path, compression="tiff_lzw", tiffinfo={274: 3}),
        ),
        ("z.npy", lambda path: np.save(path, Z_DEPTH[None])),
        ("z.pgm", lambda path: plane_capture.save_image(path, np.round(Z_DEPTH * 1000).astype("u2"))),
    ],
)
def test_depth_encodings(tmp_path, name, write):
    write(write_single_view(tmp_path, depth_file_path=name) / name)
    assert_shows_plane(load_capture(tmp_path))


def test_saturated_depth_is_unknown(tmp_path):
    plane_capture.save_image(
        write_single_view(tmp_path) / "depth/0.png", np.tile(np.array([65535, 65534], "u2"), (48, 32))
    )
    assert (load_capture(tmp_path).depth[0, 0, 0] > 0).tolist() == [[False, True] * 32] * 48


def test_alpha_only_mask(tmp_path):
    mask = np.zeros((48, 64, 4), np.uint8)
    mask[:, 16:, 3] = 255
    plane_capture.save_image(write_single_view(tmp_path, mask_path="mask.png") / "mask.png", mask)
    assert np.array_equal(load_capture(tmp_path).masks[0, 0], mask[..., 3] > 0)
