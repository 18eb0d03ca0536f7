"""A textured plane, rendered independently of the package's geometry code and written in every capture format."""

import csv
import json
from dataclasses import dataclass, field

import h5py
import numpy as np
import pytest
import torch
from PIL import Image
from scipy.spatial.transform import Rotation

from evidence_transport.data import load_capture

PLANE_NORMAL = np.array([0.3, -0.2, -1.0]) / np.linalg.norm([0.3, -0.2, -1.0])
PLANE_OFFSET = -3.0  # the plane is PLANE_NORMAL . x = PLANE_OFFSET
OPENGL_FLIP = np.diag([1.0, -1.0, -1.0, 1.0])
CENTERED_INTRINSICS = {"focal": (60.0, 60.0), "center": (32.0, 24.0)}
POINTS = np.array([[0.0, 0.1, 3.0], [0.4, -0.2, 3.2], [-0.3, 0.2, 2.9], [0.1, 0.3, 3.1]])


def compute_plane_color(points):
    return 0.5 + 0.4 * np.sin(points @ np.array([[2.0, 0.5, -1.5], [0.7, -2.2, 1.4], [0.3, 0.4, 0.5]]))


def intersect_plane(origin, directions):
    """Return the ray parameter t at which `origin + t * directions` intersects the plane."""
    return (PLANE_OFFSET - origin @ PLANE_NORMAL) / (directions @ PLANE_NORMAL)


def make_poses(pose_count=4):
    rng = np.random.default_rng(0)
    poses = np.tile(np.eye(4), (pose_count, 1, 1))
    poses[:, :3, :3] = Rotation.from_rotvec(rng.normal(0, 0.08, (pose_count, 3))).as_matrix()
    poses[:, :3, 3] = rng.normal(0, 0.3, (pose_count, 3))
    return poses


@dataclass
class PlaneRig:
    size: tuple = (48, 64)
    focal: tuple = (60.0, 57.0)
    center: tuple = (33.0, 23.5)  # pixel centres at +0.5
    distortion: tuple = ()  # in OpenCV's order
    fisheye: bool = False
    poses: np.ndarray = field(default_factory=make_poses)

    def compute_camera_rays(self):
        (fx, fy), (cx, cy) = self.focal, self.center
        pixels = np.stack(np.meshgrid(np.arange(self.size[1]), np.arange(self.size[0])), -1) + 0.5
        xy = (pixels - (cx, cy)) / (fx, fy)
        if self.distortion:
            cv2 = pytest.importorskip("cv2")
            undistort = cv2.fisheye.undistortPoints if self.fisheye else cv2.undistortPoints
            xy = undistort(xy.reshape(-1, 1, 2), np.eye(3), np.array(self.distortion)).reshape(xy.shape)
        return np.dstack([xy, np.ones(self.size)])

    def render_view(self, view):
        """Return the colour [h,w,3] and z-depth [h,w] of `view`."""
        origin, rays = self.poses[view, :3, 3], self.compute_camera_rays() @ self.poses[view, :3, :3].T
        z = intersect_plane(origin, rays)
        return compute_plane_color(origin + z[..., None] * rays), z

    def scale_intrinsics(self, factor):
        size, focal, center = (tuple(n * factor for n in pair) for pair in (self.size, self.focal, self.center))
        return PlaneRig(size, focal, center, self.distortion, self.fisheye, self.poses)


def save_image(path, values, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path, **options)


def write_pfm(path, values):
    """Write `values` [h,w] as a little-endian PFM, bottom row first."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"Pf\n%d %d\n-1.000000\n" % values.shape[::-1] + values[::-1].astype("<f4").tobytes())


def quantize_uint8(color):
    return np.round(color * 255).astype(np.uint8)


def write_images(directory, rig, depth_units=1000):
    for view in range(len(rig.poses)):
        color, z = rig.render_view(view)
        save_image(directory / f"images/{view}.png", quantize_uint8(color))
        save_image(directory / f"depth/{view}.png", np.round(z * depth_units).astype(np.uint16))


def make_lens_settings(rig):
    keys = ("h", "w", "fl_x", "fl_y", "cx", "cy")
    coefficients = ("k1", "k2", "k3", "k4") if rig.fisheye else ("k1", "k2", "p1", "p2", "k3")
    return dict(zip(keys + coefficients, (*rig.size, *rig.focal, *rig.center, *rig.distortion), strict=False))


def write_transforms(directory, rig=None, edit=None):
    """Write a transforms.json capture. `edit` mutates the document before it is saved."""
    rig = rig or PlaneRig()
    write_images(directory, rig)
    frames = [
        {
            "file_path": f"images/{view}.png",
            "depth_file_path": f"depth/{view}.png",
            "transform_matrix": (pose @ OPENGL_FLIP).tolist(),
        }
        for view, pose in enumerate(rig.poses)
    ]
    document = {
        "camera_model": "OPENCV_FISHEYE" if rig.fisheye else "OPENCV",
        **make_lens_settings(rig),
        "frames": frames,
    }
    if edit:
        edit(document)
    (directory / "transforms.json").write_text(json.dumps(document, indent=1))
    return directory


def write_colmap(directory, rig=None, binary=True, model_directory="sparse/0", model="PINHOLE", params=None):
    """Write a COLMAP project in which image i observes only `POINTS[i]`."""
    pycolmap = pytest.importorskip("pycolmap")
    rig = rig or PlaneRig()
    write_images(directory, rig)
    reconstruction = pycolmap.Reconstruction()
    params = params or [*rig.focal, *rig.center, *rig.distortion]
    camera = pycolmap.Camera(camera_id=1, model=model, height=rig.size[0], width=rig.size[1], params=params)
    reconstruction.add_camera_with_trivial_rig(camera)
    for view, pose in enumerate(rig.poses):
        image = pycolmap.Image(name=f"{view}.png", keypoints=np.ones((1, 2)), camera_id=1, image_id=9 - view)
        reconstruction.add_image_with_trivial_frame(image, pycolmap.Rigid3d(np.linalg.inv(pose)[:3]))
        reconstruction.add_point3D(POINTS[view], pycolmap.Track([pycolmap.TrackElement(9 - view, 0)]))
    (directory / model_directory).mkdir(parents=True, exist_ok=True)
    (reconstruction.write_binary if binary else reconstruction.write_text)(directory / model_directory)
    return directory


def write_tum(directory, rig=None):
    """Write a TUM sequence with poses 8 ms before and 23 ms after each image that interpolate to its true pose."""
    rig = rig or PlaneRig()
    write_images(directory, rig, depth_units=5000)
    views = range(len(rig.poses))
    (directory / "rgb.txt").write_text(
        "# color\n" + "".join(f"{1305031230 + view} images/{view}.png\n" for view in views)
    )
    (directory / "depth.txt").write_text("".join(f"{1305031230.01 + view} depth/{view}.png\n" for view in views))
    rows = []
    for view, pose in enumerate(rig.poses):
        for time_offset in (-1 / 128, 3 / 128):
            rotation = Rotation.from_matrix(pose[:3, :3]) * Rotation.from_rotvec([time_offset, 0, 0])
            rows.append(
                [
                    1305031230 + view + time_offset,
                    *(pose[:3, 3] + time_offset),
                    *rotation.as_quat() * np.sign(time_offset),
                ]
            )
    np.savetxt(directory / "groundtruth.txt", rows, fmt="%.9f", header="timestamp tx ty tz qx qy qz qw")
    return directory


def write_llff(directory, rig=None):
    """Write an LLFF capture. The format requires one focal length and a centred principal point."""
    rig = rig or PlaneRig(**CENTERED_INTRINSICS)
    write_images(directory, rig)
    right, down, forward, position = np.moveaxis(rig.poses[:, :3], 2, 0)
    matrices = np.stack([down, right, -forward, position, np.tile([*rig.size, rig.focal[0]], (len(down), 1))], -1)
    np.save(directory / "poses_bounds.npy", [[*matrix.flat, 1, 9] for matrix in matrices])
    return directory


def write_mvsnet_cameras(directory, rig):
    directory.mkdir(parents=True)
    (fx, fy), (cx, cy) = rig.focal, rig.center
    for view, pose in enumerate(rig.poses):
        rows = "\n".join(" ".join(map(str, row)) for row in np.linalg.inv(pose))
        text = f"extrinsic\n{rows}\n\nintrinsic\n{fx} 0 {cx}\n0 {fy} {cy}\n0 0 1\n\n1.0 0.05\n"
        (directory / f"{view:08d}_cam.txt").write_text(text)


def write_mvsnet(directory, rig=None, images="images"):
    rig = rig or PlaneRig()
    write_mvsnet_cameras(directory / "cams", rig)
    for view in range(len(rig.poses)):
        color, z = rig.render_view(view)
        save_image(directory / f"{images}/{view:08d}.png", quantize_uint8(color))
        write_pfm(directory / f"rendered_depth_maps/{view:08d}.pfm", z)
    return directory


def make_intrinsic_matrix(rig, center_offset=0.0):
    (fx, fy), (cx, cy) = rig.focal, rig.center
    return np.array([[fx, 0, cx - center_offset, 0], [0, fy, cy - center_offset, 0], [0, 0, 1, 0], [0, 0, 0, 1]])


def write_idr(directory, rig=None, scale=1.0):
    """Write an IDR capture whose projections are multiplied by `scale`."""
    rig, matrices = rig or PlaneRig(), {}
    for view, pose in enumerate(rig.poses):
        save_image(directory / f"image/{view:06d}.png", quantize_uint8(rig.render_view(view)[0]))
        matrices[f"world_mat_{view}"] = scale * make_intrinsic_matrix(rig, 0.5) @ np.linalg.inv(pose)
        matrices[f"world_mat_inv_{view}"] = np.linalg.inv(matrices[f"world_mat_{view}"])
        matrices[f"scale_mat_{view}"] = np.diag([300.0, 300.0, 300.0, 1.0])
    np.savez(directory / "cameras.npz", **matrices)
    return directory


def write_nsvf(directory, rig=None, prefixes="0001"):
    rig = rig or PlaneRig()
    (directory / "pose").mkdir(parents=True)
    np.savetxt(directory / "intrinsics.txt", make_intrinsic_matrix(rig))
    for view, (pose, prefix) in enumerate(zip(rig.poses, prefixes, strict=True)):
        save_image(directory / f"rgb/{prefix}_{view:04d}.png", quantize_uint8(rig.render_view(view)[0]))
        np.savetxt(directory / f"pose/{prefix}_{view:04d}.txt", pose)
    return directory


def write_scannet(directory, rig=None):
    rig = rig or PlaneRig()
    write_images(directory, rig)
    (directory / "images").rename(directory / "color")
    for name in ("pose", "intrinsic"):
        (directory / name).mkdir()
    np.savetxt(directory / "intrinsic/intrinsic_color.txt", make_intrinsic_matrix(rig, 0.5))
    for view, pose in enumerate(rig.poses):
        np.savetxt(directory / f"pose/{view}.txt", pose)
    return directory


def get_tum_intrinsics(rig):
    scale = 640 / rig.size[1]
    return [*(f * scale for f in rig.focal), *(c * scale - 0.5 for c in rig.center)]


def write_hdf5(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["dataset"] = values


def write_hypersim(root, rig=None, name="ai_001_001", camera="cam_00", tilt=None, gain=1.0):
    """Write a Hypersim scene. `tilt` [3,3] transforms the camera rays, to model a tilt-shift lens."""
    rig, scene, tilt = rig or PlaneRig(), root / name, np.eye(3) if tilt is None else tilt
    (height, width), (fx, fy), (cx, cy) = rig.size, rig.focal, rig.center
    matrix = tilt @ [
        [width / 2 / fx, 0, (width / 2 - cx) / fx],
        [0, height / 2 / fy, (cy - height / 2) / fy],
        [0, 0, -1],
    ]
    u, v = np.meshgrid((2 * np.arange(width) + 1) / width - 1, 1 - (2 * np.arange(height) + 1) / height)
    poses = rig.poses @ OPENGL_FLIP
    write_hdf5(scene / f"_detail/{camera}/camera_keyframe_positions.hdf5", poses[:, :3, 3] / 0.0254)
    write_hdf5(scene / f"_detail/{camera}/camera_keyframe_orientations.hdf5", poses[:, :3, :3])
    for view, pose in enumerate(poses):
        rays = np.dstack([u, v, np.ones_like(u)]) @ (pose[:3, :3] @ matrix).T
        rays /= np.linalg.norm(rays, axis=-1, keepdims=True)
        distance = intersect_plane(pose[:3, 3], rays)
        radiance = gain * compute_plane_color(pose[:3, 3] + distance[..., None] * rays) ** 2.2
        write_hdf5(scene / f"images/scene_{camera}_final_hdf5/frame.{view:04d}.color.hdf5", radiance.astype("f2"))
        geometry = f"images/scene_{camera}_geometry_hdf5/frame.{view:04d}"
        write_hdf5(scene / f"{geometry}.depth_meters.hdf5", distance.astype("f4"))
        write_hdf5(scene / f"{geometry}.normal_world.hdf5", np.broadcast_to(PLANE_NORMAL * (-1) ** view, rays.shape))
    row = {"scene_name": name, "settings_output_img_height": height, "settings_output_img_width": width}
    row |= {"settings_units_info_meters_scale": 0.0254}
    row |= {f"M_cam_from_uv_{i}{j}": value for (i, j), value in np.ndenumerate(matrix)}
    with (root / "metadata_camera_parameters.csv").open("a", newline="") as file:
        csv.writer(file).writerows([row.values()] if file.tell() else [row, row.values()])
    return scene


def assert_shows_plane(capture, color_atol=0.004, depth_atol=0.001):
    """Assert that each valid pixel has the colour and depth of the plane along its ray.

    A half-pixel shift changes the colour by 0.02. A tolerance of None skips that comparison.
    """
    origins, directions = (part[0].double().numpy() for part in capture.cameras.rays())
    distance = intersect_plane(origins, directions)
    valid = np.ones(distance.shape, bool) if capture.masks is None else capture.masks[0].numpy().copy()
    valid[:, [0, -1]] = valid[:, :, [0, -1]] = False
    assert valid.mean() > 0.3
    if color_atol is not None:
        expected = compute_plane_color(origins + distance[..., None] * directions)
        assert np.abs(capture.images[0].movedim(1, -1).numpy() - expected)[valid].max() < color_atol
    if depth_atol is not None:
        assert np.abs(capture.depth[0, :, 0].numpy() - distance)[valid].max() < depth_atol


def assert_captures_equal(capture, other):
    torch.testing.assert_close(capture.cameras.rays(), other.cameras.rays())
    torch.testing.assert_close((capture.images, capture.depth), (other.images, other.depth))


def assert_load_error(path, file_name, message_pattern, **options):
    """Assert that loading `path` raises a one-line error that names `file_name` and matches `message_pattern`."""
    with pytest.raises((ValueError, OSError), match=message_pattern) as error:
        load_capture(path, **options)
    assert file_name in str(error.value).split(": ")[0]
    assert "\n" not in str(error.value)
