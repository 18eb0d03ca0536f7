"""Tests of points and meshes on a ball with known position, radius and colour."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import trimesh

import evidence_transport as et
from evidence_transport.export.meshing import decimate_mesh
from evidence_transport.export.orbit import compute_angular_span, make_orbit_cameras, make_overview_camera
from evidence_transport.export.report.slices import SLICE_DIRECTIONS, VolumeLayer, VolumeSlicer, make_state_layers
from tests.reconstruction.helpers import read_glb

WORLD_OFFSET = torch.tensor([4.5e5, 5.4e6, 300.0], dtype=torch.float64)
CENTER, RADIUS = WORLD_OFFSET + torch.tensor([0.1, -0.2, 0.15]), 0.6


@pytest.fixture(scope="module")
def ball():
    """A ball in anisotropic cells, far from the origin. Only the half at larger x has support."""
    grid = et.Grid(WORLD_OFFSET + torch.tensor([[[-1, -1, -1], [1, 1, 1.0]]]), (40, 48, 56))
    offset = (grid.centers() - CENTER).float()
    logits = (200 * (RADIUS - offset.norm(dim=-1)))[:, None]
    color = torch.tensor([1, 0.2, 0]).view(1, 3, 1, 1, 1)
    state = et.SceneState(grid, logits, color, (offset[:, None, ..., 0] > 0).float(), 50.0, step=0.01)
    cameras = make_orbit_cameras(make_overview_camera(grid), CENTER, 1, 1e-3).resized((120, 160))
    return state, cameras


def compute_radial_coordinates(positions):
    offset = np.asarray(positions) - CENTER.numpy()
    distance = np.linalg.norm(offset, axis=1)
    return offset, distance, offset / distance[:, None]


def test_point_cloud_lies_on_supported_hemisphere(ball, tmp_path):
    et.export.write_ply(str(tmp_path / "p.ply"), et.export.point_cloud(*ball))
    cloud = trimesh.load(tmp_path / "p.ply")
    offset, distance, outward = compute_radial_coordinates(cloud.vertices)
    stored = cloud.metadata["_ply_raw"]["vertex"]["data"]
    assert len(offset) > 300 and offset[:, 0].min() > -0.03
    assert np.abs(distance - RADIUS).max() < 0.02
    assert (np.stack([stored["nx"], stored["ny"], stored["nz"]], 1) * outward).sum(1).min() > 0.97
    assert (cloud.colors[:, :3] == (255, 51, 0)).all()


def test_point_cloud_has_at_most_one_point_per_cell(ball, monkeypatch):
    state, camera = ball
    single_view = et.export.point_cloud(state, camera)
    monkeypatch.setattr("evidence_transport.export.surfaces.MERGE_BATCH_SIZE", 10)
    repeated_views = et.export.point_cloud(state, camera[:, [0, 0, 0]])
    np.testing.assert_allclose(repeated_views.positions, single_view.positions, rtol=0, atol=1e-6)
    cells = state.grid.to_grid(torch.from_numpy(single_view.positions)[None])[0].round()
    assert len(cells.unique(dim=0)) == len(cells)


def test_masked_and_low_visibility_pixels_are_skipped(ball):
    state, camera = ball
    masks = (torch.arange(120) < 60).view(1, 1, 120, 1).expand(1, 1, 120, 160)
    offset = compute_radial_coordinates(et.export.point_cloud(state, camera, masks=masks, max_risk=1).positions)[0]
    assert len(offset) > 300 and offset[:, 1].max() < 0.05 and offset[:, 0].min() < -0.5
    assert len(et.export.point_cloud(replace(state, density_scale=1e-3), camera).positions) == 0


def test_mesh_covers_visible_side_and_faces_outward(ball, tmp_path):
    et.export.write_ply(tmp_path / "m.ply", et.export.mesh(*ball))
    mesh = trimesh.load(tmp_path / "m.ply", process=False)
    offset, distance, outward = compute_radial_coordinates(mesh.vertices)
    assert np.abs(distance - RADIUS).max() < 0.02
    assert offset[:, 0].min() > -0.03 and offset[:, 2].max() < 0.1
    assert 0.6 < mesh.area / (np.pi * RADIUS**2) < 1
    assert (mesh.vertex_normals * outward).sum(1).min() > 0.97
    assert np.quantile((mesh.face_normals * compute_radial_coordinates(mesh.triangles_center)[2]).sum(1), 0.02) > 0.97
    assert (mesh.visual.vertex_colors[:, :3] == (255, 51, 0)).all()


def test_mesh_without_cameras_is_watertight_with_harmonic_colors(ball):
    logits = ball[0].density_logits.masked_fill(ball[0].density_logits < -50, -torch.inf)
    logits[..., 2:6:2, 2:40:4, 2:50:4] = 30
    color = torch.zeros(1, 12, 1, 1, 1)
    color[:, 0], color[:, 7] = 5, 5  # view-independent red; green for rays along +z
    state = et.SceneState(ball[0].grid, logits, color, density_scale=50.0, sh_degree=1)
    surface = et.export.mesh(state)
    mesh = trimesh.Trimesh(surface.positions - CENTER.numpy(), surface.faces, process=False)
    assert mesh.is_watertight and mesh.body_count == 1
    radius = RADIUS - np.log(np.expm1(np.log(2) / (50 * 0.05))) / 200  # where a cell's opacity is 0.5
    assert mesh.volume == pytest.approx(4 / 3 * np.pi * radius**3, rel=0.01)
    z = torch.from_numpy(-surface.normals[:, 2])
    expected = torch.stack([0 * z + 5 * 0.28209, 5 * 0.48860 * z, 0 * z], 1).sigmoid() * 255
    np.testing.assert_allclose(surface.colors, expected, atol=1)
    assert 0.4 < len(et.export.point_cloud(state).positions) / len(surface.positions) < 1

    decimated = decimate_mesh(surface, 500)
    assert (
        250 < len(decimated.faces) <= 500
        and np.abs(compute_radial_coordinates(decimated.positions)[1] - RADIUS).max() < 0.02
    )
    assert trimesh.Trimesh(decimated.positions - CENTER.numpy(), decimated.faces).volume == pytest.approx(
        mesh.volume, rel=0.1
    )


def test_support_selects_faces_without_cameras(ball):
    offset = compute_radial_coordinates(et.export.mesh(ball[0]).positions)[0]
    assert offset[:, 0].min() > -0.03 and offset[:, 2].max() > 0.5 and offset[:, 2].min() < -0.5


def test_complete_mesh_is_closed_and_stores_risk(ball, tmp_path):
    surface, risk = et.export.extract_complete_mesh(*ball)
    et.export.write_ply(tmp_path / "m.ply", surface, risk=risk)
    mesh = trimesh.load(tmp_path / "m.ply", process=False)
    np.testing.assert_array_equal(mesh.metadata["_ply_raw"]["vertex"]["data"]["risk"], risk)
    offset, distance, _ = compute_radial_coordinates(mesh.vertices)
    assert mesh.is_watertight and np.abs(distance - RADIUS).max() < 0.02
    is_front, is_hidden = offset[:, 2] < -0.3, offset[:, 2] > 0.1
    assert risk[is_front & (offset[:, 0] > 0.1)].max() < 0.01 and risk[is_front & (offset[:, 0] < -0.1)].min() > 0.99
    assert (risk[is_hidden] == 1).all()


def test_glb_colors_are_linear(tmp_path):
    colors = np.array([[0, 1, 10], [64, 128, 188], [255, 255, 255]], np.uint8)
    surface = et.export.Surface(np.eye(3), np.eye(3) * [1, 1, 0], colors, np.array([[0, 1, 2]]))
    world_from_glb = et.export.write_glb(tmp_path / "m.glb", surface)
    document, arrays = read_glb(tmp_path / "m.glb")
    expected = [[0, 0.000303527, 0.00303527], [0.0512695, 0.2158605, 0.5028865], [1, 1, 1]]
    np.testing.assert_allclose(arrays["COLOR_0"], expected, rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(arrays["NORMAL"], axis=1), 1)
    np.testing.assert_array_equal(arrays["POSITION"] + world_from_glb[:3, 3], np.eye(3))
    assert "KHR_materials_unlit" in document["materials"][0]["extensions"]
    with pytest.raises(ValueError, match="must be a mesh"):
        et.export.write_glb(tmp_path / "p.glb", surface._replace(faces=None))


def test_no_confident_pixels_gives_valid_empty_files(ball, tmp_path):
    for export in (et.export.point_cloud, et.export.mesh):
        et.export.write_ply(tmp_path / "e.ply", export(*ball, min_visibility=1))
        assert trimesh.load(tmp_path / "e.ply").is_empty
    et.export.write_glb(tmp_path / "e.glb", et.export.mesh(*ball, min_visibility=1), ball[1])
    assert read_glb(tmp_path / "e.glb")[1] == {}


@pytest.mark.parametrize("degrees", [40, 360])
def test_orbit_faces_pivot_upright_and_spans_angle(ball, degrees):
    path = make_orbit_cameras(ball[1], CENTER, 12, degrees)
    pixels, z, _ = path.project(torch.stack([CENTER, CENTER - torch.tensor([0, 0.1, 0])])[None])
    torch.testing.assert_close(pixels[0, :, 0], torch.tensor([79.5, 59.5]).double().expand(12, 2), atol=1e-4, rtol=0)
    assert (pixels[0, :, 1, 1] < 58).all() and z[0, :, 0].std() < 1e-6
    assert compute_angular_span(path, CENTER) == pytest.approx(degrees, abs=0.5)


def test_sparse_color_is_exported_without_expansion(monkeypatch):
    grid, logits = et.Grid([[[0, 0, 0], [7, 6, 5]]], (5, 6, 7)), torch.randn(1, 1, 5, 6, 7) * 5
    color = et.SparseVolume(torch.randint(9, (1, 5, 6, 7), dtype=torch.int32), torch.randn(9, 12) * 5)
    dense_color, camera = color.to_dense(), make_overview_camera(grid).resized((12, 16))
    sparse, dense = (et.SceneState(grid, logits, c, logits.sigmoid(), sh_degree=1) for c in (color, dense_color))
    monkeypatch.delattr(et.SparseVolume, "to_dense")
    expected = VolumeLayer((0.28209479 * dense_color[0, :3]).sigmoid() * logits[0].sigmoid(), None)
    for direction in SLICE_DIRECTIONS:
        slicer = VolumeSlicer(grid, camera, direction)
        for state in (sparse, dense):
            images = (
                slicer.make_panel("", layer, 0.7).image for layer in (make_state_layers(state)["Colour"], expected)
            )
            np.testing.assert_allclose(*(np.asarray(image, int) for image in images), atol=1)
    actual, expected = (et.export.extract_complete_mesh(state, camera)[0].colors for state in (sparse, dense))
    assert expected.std() > 20
    np.testing.assert_allclose(actual.astype(int), expected, atol=1)


def test_slices_are_upright_in_z_up_world():
    grid = et.Grid(torch.tensor([[[0, 0, 0], [4, 6, 2.0]]]), (2, 6, 4))
    looking_along_minus_x = torch.tensor([[0, 0, -1, 9], [1, 0, 0, 3], [0, -1, 0, 1], [0, 0, 0, 1.0]])
    cameras = et.Cameras(torch.eye(3)[None, None], looking_along_minus_x[None, None], (4, 4))
    volume = torch.zeros(3, 2, 6, 4)
    volume[:, 1, 5, 0] = 1  # high, to the right, far away
    expected = [(0, "z = 1.5", (4, 6), (0, 5)), (-1, "x = 0.5", (2, 6), (0, 5)), (-1, "y = 5.5", (2, 4), (0, 3))]
    for direction, (index, label, shape, pixel) in zip(SLICE_DIRECTIONS, expected, strict=True):
        slicer = VolumeSlicer(grid, cameras, direction)
        position = slicer.get_positions(99)[index]
        image = np.array(slicer.make_panel("", VolumeLayer(volume, None), position).image)[..., 0]
        assert (slicer.format_label(position), image.shape, np.argwhere(image).tolist()) == (
            label,
            shape,
            [list(pixel)],
        )


def make_nested_walls(outer_support):
    """Return an empty, coarse state whose nested state has supported walls at z = 3.25 and 4.25, and a camera."""
    grid = et.Grid([[[-1, -1, 3], [1, 1, 5]]], (16, 16, 16))
    is_wall = (grid.centers()[:, None, ..., 2] - 3.25) % 1 < 0.375
    nested = et.SceneState(grid, 60.0 * is_wall - 30, torch.ones(1, 3, 1, 1, 1), is_wall.float(), step=0.03)
    ones = torch.ones(1, 1, 4, 4, 4)
    state = et.SceneState(
        et.Grid([[[-4, -4, 0], [4, 4, 8]]], (4, 4, 4)), -30 * ones, nested.color, outer_support * ones, step=2.0
    )
    intrinsics = torch.tensor([[[[60.0, 0, 15.5], [0, 60, 15.5], [0, 0, 1]]]])
    return state.replace(nested=nested), et.Cameras(intrinsics, torch.eye(4)[None, None], (32, 32))


def test_nested_surface_is_trusted_by_nested_support():
    assert len(et.export.point_cloud(*make_nested_walls(outer_support=0)).positions) > 100


def test_nested_mesh_excludes_hidden_wall_within_one_outer_cell():
    mesh = et.export.mesh(*make_nested_walls(outer_support=1))
    assert len(mesh.faces) > 100 and mesh.positions[:, 2].max() < 3.5


def test_nested_state_without_support_has_no_risk():
    state, cameras = make_nested_walls(outer_support=0)
    state = state.replace(nested=state.nested.replace(support=None))
    assert len(et.export.point_cloud(state, cameras, max_risk=0).positions) > 100
