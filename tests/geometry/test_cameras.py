"""`Cameras`: conventions, projection, depth conversion and validation."""

import math

import pytest
import torch

import evidence_transport as et

IDENTITY = torch.eye(4)[None, None]


def make_intrinsics(f, cx, cy, skew=0.0):
    return torch.tensor([[[[f, skew, cx], [0, f, cy], [0, 0, 1.0]]]])


def make_random_cameras(views=3):
    generator = torch.randn(1, views, 3, 3)
    poses = IDENTITY.repeat(1, views, 1, 1)
    poses[..., :3, :3], poses[..., :3, 3] = torch.matrix_exp(generator - generator.mT), torch.randn(1, views, 3)
    poses[..., :3, :3] *= 1.003  # mimics rounding in files, so the transpose is not the inverse
    return et.Cameras(make_intrinsics(20, 7, 5, skew=2).repeat(1, views, 1, 1), poses, (9, 13))


def test_from_opengl():
    cameras = et.Cameras.from_opengl(make_intrinsics(100, 50, 50), IDENTITY, (101, 101))
    pixels, z, seen = cameras.project(torch.tensor([[[0.1, 0.2, -1], [0.1, 0.2, 1]]]))
    assert pixels[0, 0, 0].tolist() == pytest.approx([60, 30])
    assert seen.flatten().tolist() == [True, False] and z.flatten().tolist() == [1, -1]


def test_resized_preserves_image_edges():
    matrix = et.Cameras(make_intrinsics(886.81, 511.5, 383.5), IDENTITY, (768, 1024)).resized((128, 160)).intrinsics
    assert matrix[0, 0, :2].flatten().tolist() == pytest.approx([138.564, 0, 79.5, 0, 147.802, 63.5], abs=1e-3)


def test_from_half_pixel_and_from_normalized():
    half = et.Cameras.from_half_pixel(make_intrinsics(500, 320, 240), IDENTITY, (480, 640))
    normalized = et.Cameras.from_normalized(make_intrinsics(1, 0.5, 0.5), IDENTITY, (480, 640))
    assert half.intrinsics[0, 0, :2].tolist() == [[500, 0, 319.5], [0, 500, 239.5]]
    assert normalized.intrinsics[0, 0, :2].tolist() == [[640, 0, 319.5], [0, 480, 239.5]]


def test_from_world_to_cam():
    cameras = make_random_cameras()
    inverted = et.Cameras.from_world_to_cam(cameras.intrinsics, cameras.cam_to_world.inverse(), (9, 13))
    torch.testing.assert_close(inverted.cam_to_world, cameras.cam_to_world)


def test_rays_project_roundtrip():
    cameras = make_random_cameras()[:, 1]
    origins, directions = cameras.rays()
    pixel_grid = torch.stack(torch.meshgrid(torch.arange(13.0), torch.arange(9.0), indexing="xy"), -1)
    torch.testing.assert_close(
        cameras.project((origins + 2 * directions)[:, 0]).pixels[0, 0], pixel_grid, rtol=0, atol=1e-4
    )
    torch.testing.assert_close(directions.norm(dim=-1), torch.ones(1, 1, 9, 13))


def test_relative_to():
    cameras = make_random_cameras()
    expected = cameras.cam_to_world[:, 1:2].inverse() @ cameras.cam_to_world
    torch.testing.assert_close(cameras.relative_to(1).cam_to_world, expected)


def test_z_depth_ray_depth_roundtrip():
    cameras = et.Cameras(make_intrinsics(4, 0, 0), IDENTITY, (1, 4))
    z = cameras.z_depth(torch.full((1, 1, 1, 1, 4), 5.0))
    assert z.flatten()[[0, 3]].tolist() == [5, 4]
    assert cameras.ray_depth(z).flatten().tolist() == pytest.approx([5] * 4)


@pytest.mark.parametrize(
    ("matrix", "pose", "message"),
    [
        (make_intrinsics(-1, 0, 0), IDENTITY, "focal lengths"),
        (make_intrinsics(math.nan, 0, 0), IDENTITY, "not finite"),
        (make_intrinsics(9, 4, 4).mT, IDENTITY, "transposed"),
        (make_intrinsics(9, 4, 4), IDENTITY * torch.tensor([1, -1, 1, 1]), "mirrored"),
        (make_intrinsics(9, 4, 4), IDENTITY * torch.tensor([2, 2, 2, 1]), "scaled"),
        (make_intrinsics(9, 4, 4)[0], IDENTITY, r"shape \[B,V,3,3\]"),
    ],
)
def test_invalid_cameras_raise(matrix, pose, message):
    with pytest.raises(ValueError, match=message):
        et.Cameras(matrix, pose, (8, 8))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("index", [(slice(None), slice(1, None)), (slice(None), [0, 2]), (0, -1), slice(1), 0], ids=str)
def test_slicing_compiles_to_one_graph(index, dynamic):
    poses = torch.eye(4).repeat(2, 3, 1, 1)
    poses[..., :3, 3] = torch.rand(2, 3, 3)
    cameras = et.Cameras(torch.eye(3).expand(2, 3, 3, 3), poses, (6, 8))
    torch.compiler.reset()
    compiled = torch.compile(lambda c: c[index].centers + 1, fullgraph=True, dynamic=dynamic, backend="eager")
    assert torch.equal(compiled(cameras), cameras[index].centers + 1)
