"""Correction of wrong poses, and removal of images whose scale the 3D points do not determine."""

from pathlib import Path

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from evidence_transport.data import open_capture
from evidence_transport.data.pose_estimation.structure_from_motion import finalize_model, pycolmap
from evidence_transport.data.pose_estimation.verification import correct_poses, find_rigid_images
from evidence_transport.jobs import Job
from evidence_transport.workflows.reconstruction.poses import resolve_poses

POINTS_PER_GROUP = 40


def make_pose(image_id, offset=(0, 0, 0), angle=0):
    rotation = Rotation.from_rotvec([angle, 0, 0])
    center = np.add([0.3 * image_id, 0.1 * (image_id % 2), 0], offset)
    return pycolmap.Rigid3d(pycolmap.Rotation3d(rotation.as_quat()), -rotation.apply(center))


def make_model(groups):
    """Return an exact model in which the image IDs of each group observe `POINTS_PER_GROUP` common points."""
    model, camera = pycolmap.Reconstruction(), pycolmap.Camera.create_from_model_name(1, "PINHOLE", 300, 640, 480)
    model.add_camera_with_trivial_rig(camera)
    points = np.random.default_rng(0).uniform([0, -1, 3], [2, 1, 5], (len(groups) * POINTS_PER_GROUP, 3))
    for image_id in sorted(set().union(*groups)):
        image = pycolmap.Image(f"{image_id}.png", camera.img_from_cam(make_pose(image_id) * points), 1, image_id)
        model.add_image_with_trivial_frame(image, make_pose(image_id))
    for index, point in enumerate(points):
        elements = [pycolmap.TrackElement(image_id, index) for image_id in groups[index // POINTS_PER_GROUP]]
        model.add_point3D(point, pycolmap.Track(elements))
    model.update_point_3d_errors()
    return model


@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([(1, 2, 3), (2, 3, 4), (3, 4, 5), (4, 5, 6)], {1, 2, 3, 4, 5, 6}),
        ([(1, 2, 3), (1, 2, 3), (3, 4, 5, 6)], {3, 4, 5, 6}),  # one common image; the best pair is in the smaller part
        ([(1, 2, 3), (3, 4), (4, 5, 6, 7)], {4, 5, 6, 7}),  # two-view points only
        ([(1, 2), (2, 3), (3, 4)], set()),
    ],
)
def test_only_largest_rigid_part_is_kept(groups, expected, tmp_path):
    model = make_model(groups)
    assert finalize_model(model, 1.5) == set().union(*groups) - expected
    model.write(tmp_path)
    assert set(pycolmap.Reconstruction(tmp_path).reg_image_ids()) == expected
    assert not expected or find_rigid_images(model) == expected


def test_wrong_pose_is_corrected_and_others_are_unchanged():
    model = make_model([range(1, 7)])
    assert correct_poses(model, 1.5) == []
    model.image(3).frame.set_cam_from_world(1, make_pose(3, offset=(0, 0.8, 0.3), angle=0.2))
    assert correct_poses(model, 1.5) == [3]
    for image_id in range(1, 7):
        actual = model.image(image_id).cam_from_world().matrix()
        np.testing.assert_allclose(actual, make_pose(image_id).matrix(), atol=1e-4)


@pytest.mark.parametrize(
    ("scene", "min_count", "max_error"), [("office_hall", 15, 0.04), ("livingroom", 20, 0.01), ("rooftop", 10, 0.01)]
)
def test_sample_positions_match_ground_truth(sample_data, tmp_path, scene, min_count, max_error):
    """Without the correction, the first image of office_hall is wrong by 12 degrees, and the error is 0.24."""
    given = open_capture(sample_data / "scenes" / scene)
    estimated = open_capture(resolve_poses(sample_data / "scenes" / scene / "images", tmp_path, Job())[0])
    indices = [[Path(name).name for name in given.names].index(name) for name in estimated.names]
    actual, expected = estimated.cameras.centers[0].double().numpy(), given.cameras.centers[0, indices].double().numpy()
    residuals = pycolmap.estimate_sim3d(actual, expected) * actual - expected
    assert len(indices) >= min_count
    assert np.linalg.norm(residuals) < max_error * np.linalg.norm(expected - expected.mean(0))
