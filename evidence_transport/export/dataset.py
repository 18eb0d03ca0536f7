"""A data set for other trainers: pinhole photos, with their cameras as transforms.json and as a COLMAP model."""

import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import distance_transform_edt
from scipy.spatial.transform import Rotation
from torch import Tensor

from ..data import Capture
from ..data.formats.colmap import POINT_RECORD
from ..files import add_write_context, write_json
from ..geometry import Cameras
from ..interrupts import import_pycolmap
from ..precision import normalize_intensities, quantize_uint8
from .meshing import Surface

IMAGE_DIRECTORY, MASK_DIRECTORY, COLMAP_DIRECTORY = "images", "masks", "sparse/0"
TRANSFORMS_FILE = "transforms.json"
COLMAP_FILES = tuple(f"{COLMAP_DIRECTORY}/{part}.bin" for part in ("cameras", "images", "points3D"))
EXTENSION_PATTERN = re.compile(r"\.[a-zA-Z]\w*$")  # not the fraction of a timestamp
MAX_SKEW_SHIFT = 0.01  # pixels; an image whose skew moves a row by more than this is resampled
BORDER_FRACTION = 0.05  # of the longer side; the width of the border in which missing pixels are filled


# Photos and masks.


def make_file_names(names: Sequence[str]) -> list[str]:
    """Return a PNG file name for each view: its name's stem, prefixed by its index if the stems are not unique."""
    stems = [EXTENSION_PATTERN.sub("", re.split(r"[/\\]", name)[-1]).lstrip(".") for name in names]
    if all(stems) and len({stem.casefold() for stem in stems}) == len(stems):
        return [f"{stem}.png" for stem in stems]
    return [f"{index:05d}_{stem}.png" for index, stem in enumerate(stems)]


def write_photos(directory: Path, views: Iterable[Capture], file_names: Sequence[str]) -> tuple[Cameras, bool]:
    """Write single-view captures of one size as PNG files, without skew. If any has a mask, write a mask for each.

    Returns:
        The views' FP64 cameras [1,V], and whether masks were written.
    """
    cameras, unmasked_names = [], []
    for view, name in zip(views, file_names, strict=True):
        cameras.append(camera := view.cameras.to("cpu", torch.float64))
        image, mask = _remove_skew(*_convert_to_images(view.to("cpu")), camera.intrinsics[0, 0])
        _write_png(directory / IMAGE_DIRECTORY / name, _fill_border(image, mask))
        if np.asarray(mask).all():
            unmasked_names.append(name)
        else:
            _write_png(directory / MASK_DIRECTORY / name, mask)
    if has_masks := len(unmasked_names) < len(file_names):  # nerfstudio requires a mask for every frame or for none
        for name in unmasked_names:
            _write_png(directory / MASK_DIRECTORY / name, Image.new("L", mask.size, 255))
    return concatenate_cameras(cameras), has_masks


def concatenate_cameras(parts: Sequence[Cameras]) -> Cameras:
    """Concatenate the views of cameras with one image size, in FP64 on the CPU."""
    parts = [part.to("cpu", torch.float64) for part in parts]
    intrinsics, poses = torch.cat([p.intrinsics for p in parts], 1), torch.cat([p.cam_to_world for p in parts], 1)
    return Cameras(intrinsics, poses, parts[0].image_size, validate=False)


def _convert_to_images(view: Capture) -> tuple[Image.Image, Image.Image]:
    """Return the photo, as RGBA with straight alpha if `view` has alphas, and the mask of its known pixels."""
    channels = normalize_intensities(view.images[0, 0])
    if view.alphas is not None:  # invert the compositing over white; transparent pixels stay white
        alpha = normalize_intensities(view.alphas[0])
        channels = torch.cat([1 - (1 - channels) / alpha.where(alpha > 0, 1), alpha])
    mask = torch.ones(view.cameras.image_size) if view.counted is None else view.counted[0, 0]
    image = Image.fromarray(quantize_uint8(channels).permute(1, 2, 0).contiguous().numpy())
    return image, Image.fromarray(quantize_uint8(mask).numpy())


def _remove_skew(image: Image.Image, mask: Image.Image, intrinsics: Tensor) -> tuple[Image.Image, Image.Image]:
    """Shear the rows so that `intrinsics` [3,3] applies with a skew of 0, since neither format can store one."""
    shear, center_row = float(intrinsics[0, 1] / intrinsics[1, 1]), float(intrinsics[1, 2]) + 0.5
    if abs(shear) * image.height <= MAX_SKEW_SHIFT:
        return image, mask
    transform = image.size, Image.Transform.AFFINE, (1, shear, -shear * center_row, 0, 1, 0)
    return image.transform(*transform, Image.Resampling.BICUBIC), mask.transform(*transform, Image.Resampling.NEAREST)


def _fill_border(image: Image.Image, mask: Image.Image) -> Image.Image:
    """Replace the black, masked pixels near the border, which undistortion leaves, with the nearest other pixel.

    gsplat ignores masks, and would fit Gaussians to a black border.
    """
    pixels, border = np.asarray(image), int(BORDER_FRACTION * max(image.size)) + 1
    is_missing = (np.asarray(mask) == 0) & ~pixels[..., :3].any(-1)
    is_missing[border:-border, border:-border] = False
    if not is_missing.any() or is_missing.all():
        return image
    rows, columns = distance_transform_edt(is_missing, return_distances=False, return_indices=True)
    return Image.fromarray(pixels[rows, columns])


def _write_png(path: Path, image: Image.Image) -> None:
    with add_write_context(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path, compress_level=3)


# Cameras and points. Both formats have pixel centres at +0.5, and ignore the skew of `cameras`.


def write_transforms(
    directory: Path, cameras: Cameras, file_names: Sequence[str], has_masks: bool, fields: Mapping[str, Any]
) -> None:
    """Write nerfstudio's transforms.json, with the additional top-level `fields`."""
    lenses = [dict(zip(("fl_x", "fl_y", "cx", "cy"), row, strict=True)) for row in _list_pinhole_parameters(cameras)]
    is_shared = all(lens == lenses[0] for lens in lenses)  # nerfstudio prefers top-level values to a frame's own
    opengl_poses = cameras.cam_to_world[0] * torch.tensor([1, -1, -1, 1]) + 0.0  # the sum removes negative zeros
    frames = [
        {"file_path": f"{IMAGE_DIRECTORY}/{name}"}
        | ({"mask_path": f"{MASK_DIRECTORY}/{name}"} if has_masks else {})
        | ({} if is_shared else lens)
        | {"transform_matrix": pose}
        for name, lens, pose in zip(file_names, lenses, opengl_poses.tolist(), strict=True)
    ]
    header = {"camera_model": "OPENCV", "h": cameras.image_size[0], "w": cameras.image_size[1]}
    write_json(directory / TRANSFORMS_FILE, {**header, **(lenses[0] if is_shared else {}), **fields, "frames": frames})


def write_colmap_model(
    directory: Path, cameras: Cameras, file_names: Sequence[str], cloud: Surface, tracks: np.ndarray
) -> None:
    """Write a binary COLMAP model. `tracks` [N,K] lists the views that observe each point of `cloud`; -1 is padding."""
    pycolmap = import_pycolmap()
    model, (height, width) = pycolmap.Reconstruction(), cameras.image_size
    camera_ids: dict[tuple[float, ...], int] = {}
    keypoint_indices = np.zeros_like(tracks)
    for view, (name, parameters) in enumerate(zip(file_names, _list_pinhole_parameters(cameras), strict=True)):
        if parameters not in camera_ids:
            camera_ids[parameters] = len(camera_ids) + 1
            model.add_camera_with_trivial_rig(
                pycolmap.Camera(
                    camera_id=camera_ids[parameters], model="PINHOLE", width=width, height=height, params=parameters
                )
            )
        pose = cameras.cam_to_world[0, view].numpy()
        rotation = Rotation.from_matrix(pose[:3, :3].T)
        cam_from_world = pycolmap.Rigid3d(pycolmap.Rotation3d(rotation.as_quat()), -rotation.as_matrix() @ pose[:3, 3])
        point_indices, slots = np.nonzero(tracks == view)
        keypoint_indices[point_indices, slots] = np.arange(len(point_indices))
        points = rotation.apply(cloud.positions[point_indices] - pose[:3, 3])
        keypoints = points[:, :2] / points[:, 2:] * parameters[:2] + parameters[2:]
        image = pycolmap.Image(name, keypoints, camera_ids[parameters], view + 1)
        model.add_image_with_trivial_frame(image, cam_from_world)
    for position, color, views, indices in zip(
        cloud.positions, cloud.colors, tracks.tolist(), keypoint_indices.tolist(), strict=True
    ):
        elements = [pycolmap.TrackElement(view + 1, i) for view, i in zip(views, indices, strict=True) if view >= 0]
        model.add_point3D(position, pycolmap.Track(elements), color)
    model.update_point_3d_errors()
    with add_write_context(model_directory := directory / COLMAP_DIRECTORY):
        model_directory.mkdir(parents=True)
        model.write_binary(model_directory)
        _check_model_size(model_directory, len(tracks), int((tracks >= 0).sum()))


def _check_model_size(directory: Path, point_count: int, observation_count: int) -> None:
    """Raise if the last file of a model is truncated. COLMAP does not report write errors, such as a full disk."""
    if (directory / "points3D.bin").stat().st_size != 8 + POINT_RECORD.size * point_count + 8 * observation_count:
        raise OSError("points3D.bin is truncated; is the disk full?")


def _list_pinhole_parameters(cameras: Cameras) -> list[tuple[float, ...]]:
    """Return (fx, fy, cx, cy) of each view."""
    return [(x[0], y[1], x[2] + 0.5, y[2] + 0.5) for x, y, _ in cameras.intrinsics[0].tolist()]
