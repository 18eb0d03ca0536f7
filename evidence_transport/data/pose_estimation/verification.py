"""Detection of the poses in a `pycolmap.Reconstruction` that are wrong although their reprojection error is small."""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, triu

from ...interrupts import import_pycolmap

pycolmap = import_pycolmap()

MIN_SHARED_POINTS = 12  # the number of points, triangulated without an image, that determines its pose
MIN_TRIANGULATION_ANGLE = math.radians(1.5)  # COLMAP's default
MIN_INLIER_GAIN = 2  # a pose is replaced by one that has this many times its inliers


class Observations(NamedTuple):
    point_ids: np.ndarray  # [K], distinct
    keypoints: np.ndarray  # [K,2], in pixels


def _read_observations(model: Any) -> dict[int, Observations]:
    """Return the observations of each registered image by ID, with one keypoint per 3D point."""
    observations = {}
    for image_id in sorted(model.reg_image_ids()):
        keypoints = {point.point3D_id: point.xy for point in model.image(image_id).get_observation_points2D()}
        observations[image_id] = Observations(np.array([*keypoints], int), np.reshape([*keypoints.values()], (-1, 2)))
    return observations


def correct_poses(model: Any, max_error: float) -> list[int]:
    """Replace each pose that contradicts the points that the other images triangulate, and return the image IDs.

    Bundle adjustment can end in a local minimum, in which the points have moved along the other images' rays to fit one
    wrong pose. The points of a corrected image are triangulated again; the caller must then run a bundle adjustment.

    Args:
        model: a `pycolmap.Reconstruction`, modified in place.
        max_error: the largest reprojection error of an inlier, in pixels.
    """
    observations = _read_observations(model)
    equations = np.zeros((max(model.point3D_ids(), default=0) + 1, 3, 4))  # indexed by point ID
    for image_id, (point_ids, keypoints) in observations.items():
        equations[point_ids] += _compute_ray_equations(model.image(image_id), keypoints)
    options = pycolmap.AbsolutePoseEstimationOptions()
    options.ransac.max_error, options.ransac.random_seed = max_error, 0

    def estimate_better_pose(image_id: int) -> tuple[float, Any]:
        """Return the gain in the inlier count and the pose, or (0, None) if the gain is below `MIN_INLIER_GAIN`."""
        image, (point_ids, keypoints) = model.image(image_id), observations[image_id]
        is_valid, points = _triangulate_points(equations[point_ids] - _compute_ray_equations(image, keypoints))
        if len(points) < MIN_SHARED_POINTS:
            return 0, None
        errors = np.linalg.norm(
            image.camera.img_from_cam(image.cam_from_world() * points) - keypoints[is_valid], axis=1
        )
        inlier_count = max(int((errors <= max_error).sum()), 1)
        if len(points) < (required_count := max(MIN_INLIER_GAIN * inlier_count, MIN_SHARED_POINTS)):
            return 0, None
        result = pycolmap.estimate_and_refine_absolute_pose(keypoints[is_valid], points, image.camera, options)
        if result is None or result["num_inliers"] < required_count:
            return 0, None
        return result["num_inliers"] / inlier_count, result["cam_from_world"]

    # A wrong pose also displaces its neighbours' points, so each candidate is tested again after the worse ones.
    gains = {image_id: gain for image_id in observations if (gain := estimate_better_pose(image_id)[0])}
    corrected_ids = []
    for image_id in sorted(gains, key=lambda image_id: -gains[image_id]):
        if (pose := estimate_better_pose(image_id)[1]) is None:
            continue
        image, (point_ids, keypoints) = model.image(image_id), observations[image_id]
        equations[point_ids] -= _compute_ray_equations(image, keypoints)
        image.frame.set_cam_from_world(image.camera_id, pose)
        equations[point_ids] += _compute_ray_equations(image, keypoints)
        is_valid, points = _triangulate_points(equations[point_ids])
        for point_id, position in zip(point_ids[is_valid], points, strict=True):
            model.point3D(point_id).xyz = position
        corrected_ids.append(image_id)
    return corrected_ids


def _compute_ray_equations(image: Any, keypoints: np.ndarray) -> np.ndarray:
    """Return the normal equations [K,3,4], as (A | b), of a point's squared distance to each keypoint's ray."""
    directions = np.c_[image.camera.cam_from_img(keypoints), np.ones(len(keypoints))]
    directions = directions @ image.cam_from_world().rotation.matrix() / np.linalg.norm(directions, axis=1)[:, None]
    projections = np.nan_to_num(np.eye(3) - directions[:, :, None] * directions[:, None])
    return np.dstack([projections, projections @ image.projection_center()])


def _triangulate_points(equations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask [K] of the summed `equations` [K,3,4] that have enough parallax, and their solutions [N,3]."""
    is_valid = np.linalg.eigvalsh(equations[..., :3])[:, 0] > 1 - math.cos(MIN_TRIANGULATION_ANGLE)
    return is_valid, np.linalg.solve(equations[is_valid, :, :3], equations[is_valid, :, 3:])[..., 0]


def find_rigid_images(model: Any) -> set[int]:
    """Return the IDs of the largest set of images whose poses the 3D points determine up to one similarity transform.

    A set grows from an image pair by each image that observes `MIN_SHARED_POINTS` points that two members observe. Two
    sets that share only one image, or only two-view points, have an arbitrary relative scale and stay separate.
    """
    observations = _read_observations(model)
    image_ids, point_ids = np.array([*observations]), [entry.point_ids for entry in observations.values()]
    offsets = np.cumsum([0, *map(len, point_ids)])
    visibility = csr_array((np.ones(offsets[-1], np.int32), np.concatenate(point_ids), offsets))  # [images, points]
    shared_counts = triu(visibility @ visibility.T, 1).toarray()
    largest = np.zeros(len(image_ids), bool)
    while shared_counts.max() >= MIN_SHARED_POINTS:
        members = np.zeros_like(largest)
        members[list(np.unravel_index(shared_counts.argmax(), shared_counts.shape))] = True
        while (added := (visibility @ (members @ visibility >= 2) >= MIN_SHARED_POINTS) & ~members).any():
            members |= added
        shared_counts[np.ix_(members, members)] = 0
        largest = max(largest, members, key=np.sum)
    return set(image_ids[largest].tolist())
