import subprocess
import sys

import numpy as np
import pytest
import torch

from evidence_transport.data import Capture, normals_from_depth
from evidence_transport.data.capture import resolve_view_indices
from tests.data import plane_capture
from tests.data.plane_capture import PlaneRig

INTRINSICS = np.array([[60, 0, 32.5], [0, 57, 23], [0, 0, 1]])
COLORS, Z_DEPTH = map(np.array, zip(*map(PlaneRig().render_view, range(4)), strict=True))


def make_capture(images=COLORS, intrinsics=INTRINSICS, **options):
    return Capture.from_arrays(images, intrinsics, PlaneRig().poses, **options)


@pytest.mark.parametrize(
    "images",
    [
        COLORS,
        list(plane_capture.quantize_uint8(COLORS)),
        np.round(COLORS * 65535).astype(np.uint16),
        COLORS[..., ::-1].copy()[..., ::-1],
        torch.tensor(COLORS).movedim(-1, 1),
        torch.tensor(COLORS).movedim(-1, 1)[None],
        np.concatenate([COLORS, np.ones_like(COLORS[..., :1])], -1),
    ],
)
def test_image_layouts(images):
    plane_capture.assert_shows_plane(make_capture(images, z_depth=Z_DEPTH))


def test_grayscale_images_masks_and_unknown_depth():
    depth = np.where(Z_DEPTH > 3, np.nan, Z_DEPTH)
    capture = make_capture(COLORS[..., 0], depth=depth[..., None], masks=(Z_DEPTH > 3).astype(np.uint8) * 255)
    np.testing.assert_allclose(capture.images[0, :, 2], COLORS[..., 0], atol=1e-7)
    np.testing.assert_allclose(capture.depth[0, :, 0], np.nan_to_num(depth), atol=1e-6)
    np.testing.assert_array_equal(capture.masks[0], Z_DEPTH > 3)


@pytest.mark.parametrize(
    ("options", "message_pattern"),
    [
        ({"images": COLORS * 255}, r"must lie in \[0,1\]"),
        ({"images": COLORS * np.nan}, r"must lie in \[0,1\]"),
        ({"images": COLORS[:3]}, r"cam_to_world must have shape \[3,4,4\]"),
        ({"images": [COLORS[0], COLORS[1, 1:]]}, "one shape"),
        ({"intrinsics": INTRINSICS.T}, "transposed"),
        ({"depth": Z_DEPTH[:, 1:]}, "depth must have shape"),
        ({"z_depth": Z_DEPTH.astype(np.uint16)}, "units of the poses"),
        ({"depth": Z_DEPTH, "z_depth": Z_DEPTH}, "not both"),
        ({"axes": "blender"}, "opengl"),
        ({"names": ["a"]}, "1 names for 4"),
    ],
)
def test_invalid_arrays_raise(options, message_pattern):
    with pytest.raises((ValueError, TypeError), match=message_pattern):
        make_capture(**options)


def test_select_and_to():
    capture = make_capture(z_depth=Z_DEPTH, masks=Z_DEPTH > 2.8, names=["a/x.png", "b/x.png", "b/y.png", "z.png"])
    for views in ([3, 1], ["z", "b/x"], torch.tensor([-1, 1]), slice(3, 0, -2)):
        subset = capture.select(views)
        assert subset.names == ("z.png", "b/x.png")
        assert torch.equal(subset.masks, capture.masks[:, [3, 1]])
        plane_capture.assert_shows_plane(subset)
    with pytest.raises(ValueError, match="is ambiguous"):
        capture.select("x")
    moved = capture.to("meta")
    assert all(tensor.is_meta for tensor in (moved.images, moved.depth, moved.masks, moved.cameras.intrinsics))


NAMES = ["001.png", "002.png", "004.png", "1-2.png", "all.png", "cam-3.png"]


@pytest.mark.parametrize(
    ("views", "expected"),
    [("0-2", [0, 1, 2]), (["1-:2", 0], [1, 3, 5, 0]), ("002-004", [1, 2]), (["1-2", "cam-3", "all"], [3, 5, 4])],
)
def test_view_names_take_precedence_over_ranges(views, expected):
    assert resolve_view_indices(views, NAMES) == expected


@pytest.mark.parametrize(
    ("views", "message_pattern"), [("3-1", "empty"), ("0-3:0", "empty"), ("2-6", "passes"), ("a-b", "named")]
)
def test_invalid_range_raises(views, message_pattern):
    with pytest.raises(ValueError, match=message_pattern):
        resolve_view_indices(views, NAMES)


def test_alpha_is_preserved_outside_masked_pixels():
    alpha = np.broadcast_to(np.linspace(0, 1, 64), Z_DEPTH.shape)
    masks = np.broadcast_to(np.arange(48)[:, None] < 24, Z_DEPTH.shape)
    capture = make_capture(np.concatenate([COLORS, alpha[..., None]], -1), masks=masks).select([0, 1, 2, 3])
    np.testing.assert_allclose(capture.alphas[0], np.where(masks, alpha, 1), atol=1e-7)
    np.testing.assert_array_equal(capture.masks[0], masks & (alpha > 0.5))
    np.testing.assert_array_equal(capture.counted[0], masks)
    assert make_capture(np.concatenate([COLORS, np.ones_like(COLORS[..., :1])], -1)).alphas is None


def test_import_does_not_load_reader_libraries():
    code = "import sys, evidence_transport.data; print({'cv2', 'PIL', 'h5py', 'pycolmap', 'scipy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_normals_are_exact_near_discontinuities(scale):
    z = Z_DEPTH * scale
    z[:, :, 30:] *= 1.2  # scaling about the camera gives a parallel plane
    z[:, 10:14, 10:14] = 0
    capture = make_capture(z_depth=z)
    depth = capture.depth.clone()
    depth[..., 10, 10] = torch.nan
    normals = normals_from_depth(depth, capture.cameras)[0].movedim(1, -1)
    np.testing.assert_allclose(normals, plane_capture.PLANE_NORMAL * (z > 0)[..., None], atol=1e-4)


def test_isolated_pixels_and_lines_have_no_normal():
    z = Z_DEPTH.copy()
    z[:, 20, 20] = z[:, :, 40] = 1
    capture = make_capture(z_depth=z)
    np.testing.assert_allclose(normals_from_depth(capture.depth, capture.cameras)[0].norm(dim=1), z != 1, atol=1e-6)
