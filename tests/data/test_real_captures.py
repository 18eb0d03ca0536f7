import csv
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from evidence_transport.data import choose_views, hypersim_scenes, load_capture, open_capture
from evidence_transport.data.formats.hypersim import _read_lens
from tests.data.plane_capture import write_hdf5

SCENES = ["livingroom", "office_hall", "office_sofa", "cabinet", "rooftop"]


def unproject_depth(capture, view):
    origins, directions = capture.cameras[:, view].rays()
    depth = capture.depth[0, view, 0]
    return (origins + directions * depth[..., None])[0, 0][depth > 0]


def compute_reprojection_error(capture):
    """Return the median relative error between each view's depth and the reprojected points of the next view."""
    errors = []
    for view in range(len(capture) - 1):
        points, camera = unproject_depth(capture, view + 1), capture.cameras[:, view]
        pixels, _, visible = camera.project(points[None])
        grid = (pixels + 0.5) / torch.tensor(camera.image_size[::-1]) * 2 - 1
        depth = F.grid_sample(capture.depth[:, view], grid, mode="nearest", align_corners=False).flatten()
        errors.append(((points - camera.centers[0]).norm(dim=-1) / depth - 1)[visible.flatten() & (depth > 0)])
    assert sum(map(len, errors)) > 5000
    return float(torch.cat(errors).abs().median())


@pytest.mark.parametrize("path", [*(f"scenes/{scene}" for scene in SCENES), "formats/tum_rgbd"])
def test_real_depth_reprojects_between_views(sample_data, path):
    error = compute_reprojection_error(load_capture(sample_data / path, width=160, views=range(8)))
    print(f"{path}: {error:.2%}")
    assert error < 0.02


@pytest.mark.parametrize("scene", SCENES)
def test_selected_views_have_coverage_and_parallax(sample_data, scene):
    index = open_capture(sample_data / "scenes" / scene)
    context, targets = choose_views(index.cameras)
    capture = index.load(context + targets, width=40)
    observer_counts = [
        capture.cameras[:, :4].project(unproject_depth(capture, view)[None]).seen[0].sum(0) for view in (4, 5)
    ]
    coverage = float((torch.cat(observer_counts) >= 2).float().mean())
    rays = F.normalize(unproject_depth(capture, 0) - capture.cameras.centers[0, :4, None], dim=-1)
    parallax = float((rays[0] * rays[1:]).sum(-1).acos().rad2deg().median())
    print(f"{scene}: coverage {coverage:.0%}, parallax {parallax:.0f} degrees")
    assert coverage > 0.65
    assert parallax > 5


@pytest.fixture
def hypersim_root(sample_data, tmp_path):
    """A copy of the Hypersim sample, with a constant colour frame added because the sample has none."""
    root = shutil.copytree(sample_data / "formats/hypersim", tmp_path / "root", copy_function=shutil.copyfile)
    (root / "ai_037_002/images").chmod(0o755)
    write_hdf5(root / "ai_037_002/images/scene_cam_00_final_hdf5/frame.0000.color.hdf5", np.ones((768, 1024, 3), "f2"))
    return root


def test_tilted_hypersim_floor_is_planar(hypersim_root):
    capture = load_capture(hypersim_root / "ai_037_002")
    intrinsics = capture.cameras.intrinsics[0, 0]
    assert intrinsics[[0, 0, 1], [0, 2, 2]].tolist() == pytest.approx([887.535, 572.94, 457.14], abs=0.005)
    heights = unproject_depth(capture, 0)[:, 2].sort().values
    slab_counts = torch.searchsorted(heights, heights + 0.01) - torch.arange(len(heights))
    assert slab_counts.max() / (768 * 1024) == pytest.approx(0.19, abs=0.01)
    assert heights[slab_counts.argmax()].abs() < 0.02
    assert [scene.name for scene in hypersim_scenes(hypersim_root, hypersim_scenes(hypersim_root)[0].split)] == [
        "ai_037_002"
    ]


def test_published_hypersim_calibrations_match_rays(sample_data):
    root = sample_data / "formats/hypersim"
    with (root / "metadata_camera_parameters.csv").open() as file:
        rows = list(csv.DictReader(file))
    corners = np.array([[-0.5, -0.5, 1], [1023.5, -0.5, 1], [1023.5, 767.5, 1]]).T
    for row in rows:
        lens, tilt = _read_lens(root / row["scene_name"])
        matrix = np.array([[float(row[f"M_cam_from_uv_{i}{j}"]) for j in range(3)] for i in range(3)])
        expected = np.diag([1, -1, -1]) @ matrix @ np.array([[-1, 1, 1], [1, 1, 1], [1, -1, 1]]).T
        rays = tilt.T @ np.linalg.solve(lens.get_intrinsics(lens.size), corners)
        assert np.linalg.det(tilt) == pytest.approx(1)
        np.testing.assert_allclose(*(r / np.linalg.norm(r, axis=0) for r in (rays, expected)), atol=1e-9)
