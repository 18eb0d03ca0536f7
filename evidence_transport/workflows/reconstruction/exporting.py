"""The `export` command: meshes, points and a training data set from a saved result."""

import math
from collections.abc import Callable, Iterator
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...data import Capture, CaptureIndex, open_capture
from ...data.frames import ImageSize, compute_camera_extent, downcast_cameras
from ...data.loading import resolve_output_size
from ...data.pose_estimation.inputs import find_unposed_input
from ...data.validation import check_pixel_count
from ...export.dataset import (
    COLMAP_FILES,
    IMAGE_DIRECTORY,
    TRANSFORMS_FILE,
    make_file_names,
    write_colmap_model,
    write_photos,
    write_transforms,
)
from ...export.gltf import write_glb
from ...export.meshing import Surface, write_ply
from ...export.surfaces import (
    ConfidenceThresholds,
    RenderedDepthMaps,
    build_complete_mesh,
    extract_mesh,
    extract_points,
    find_point_tracks,
    merge_mesh_vertices,
    render_depth_maps,
)
from ...files import write_json
from ...geometry import Cameras
from ...jobs import Job
from ...scene import SceneState
from .inputs import ResultInputs, read_inputs, resolve_state_path
from .results import StageTimer, load_single_scene

EXPORT_FILE, EXPORT_VERSION = "export.json", 1
SURFACE_FILES = ("points.ply", "mesh.ply", "mesh.glb", "mesh_complete.ply", "mesh_complete.glb")
DATASET_POINTS_FILE = "sparse_pc.ply"  # the name that nerfstudio's converter uses
DATASET_FILES = (TRANSFORMS_FILE, DATASET_POINTS_FILE, *COLMAP_FILES)

MAX_DATASET_POINTS = 500_000  # half of the default limit on Gaussians in gsplat's MCMC strategy
MAX_DEFAULT_SIDE = 1600  # pixels; nerfstudio's limit before it looks for downscaled copies
LOAD_BATCH_PIXELS = 2**26
POSE_TOLERANCE = 1e-3  # for a rotation's entries, and for a position as a fraction of the cameras' extent

NO_CAMERAS_WARNING = "The state has no cameras, so no data set is written and the GLB files keep the world's axes."
NO_PHOTOS_WARNING = "The data set has no images, since {}. Pass --capture to include them."
EMPTY_MESH_WARNING = "The trusted mesh is empty; increase --max-risk, or use mesh_complete.glb."
OFFSET_WARNING = (
    "The data set is translated by ({:.12g}, {:.12g}, {:.12g}), because gsplat and nerfstudio compute in FP32. "
    "The PLY meshes and points.ply stay in the world frame."
)


# Finding the photos of a result's views.


class Photos(NamedTuple):
    source: Capture | CaptureIndex
    indices: list[int]  # into `source`, for each of the result's views
    size: ImageSize

    def iterate_views(self, context_count: int, report_progress: Callable[[int, int], None]) -> Iterator[Capture]:
        """Yield each view at `size`. Files are read in batches of at most `LOAD_BATCH_PIXELS`."""
        batch_size = max(LOAD_BATCH_PIXELS // math.prod(self.size), 1)
        for start in range(0, len(self.indices), batch_size):
            indices = self.indices[start : start + batch_size]
            if isinstance(self.source, Capture):
                batch = self.source.select(indices)
            else:
                context = self.indices[:context_count]
                batch = self.source.load(indices, size=self.size, context=context, dtype=torch.uint8, depth=False)
            for index in range(len(batch)):
                report_progress(start + index, len(self.indices))
                yield batch.select([index])


def open_photos(source: Capture | CaptureIndex, inputs: ResultInputs, width: int | None) -> Photos:
    indices = _match_views(source, inputs)
    if isinstance(source, Capture):
        if width is not None:
            raise ValueError("width applies to a capture on disk; resize one in memory before passing it")
        return Photos(source, indices, source.cameras.image_size)
    size, stored_size = source.cameras.image_size, source.stored_size(indices[0])
    if (size[0] > size[1]) == (stored_size[0] > stored_size[1]):  # the files may be downscaled, or of mixed orientation
        size = stored_size
    if width is None:
        width = round(size[1] * min(MAX_DEFAULT_SIDE, max(stored_size)) / max(size))
    check_pixel_count(1, size := resolve_output_size(width, None, size) or size)
    return Photos(source, indices, size)


def _match_views(source: Capture | CaptureIndex, inputs: ResultInputs) -> list[int]:
    """Return the index in `source` of each view of `inputs`: by name if the pose agrees, and otherwise by pose."""
    poses, saved_poses = (cameras.cam_to_world[0, :, :3].double().cpu() for cameras in (source.cameras, inputs.cameras))
    tolerance = POSE_TOLERANCE * poses.new_tensor([1, 1, 1, compute_camera_extent(source.cameras.centers) or 1])
    indices_by_name, indices = {name: index for index, name in enumerate(source.names)}, []
    for view_index, view in enumerate(inputs.views):
        index = indices_by_name.get(view.name)
        if view_index < len(saved_poses):
            errors = ((poses - saved_poses[view_index]).abs() / tolerance).amax((1, 2))
            if index is None or errors[index] > 1:
                index = int(errors.argmin()) if errors.min() <= 1 else None
        if index is None:
            name = "the capture" if isinstance(source, Capture) else source.path
            raise ValueError(f"{name} has no photo with the name and pose of the result's view {view.name!r}")
        indices.append(index)
    return indices


def _find_photos(
    capture: Capture | str | PathLike[str] | None, inputs: ResultInputs, width: int | None, job: Job
) -> Photos | str:
    """Open `capture` or, if it is None, the recorded capture. Return the reason if the recorded one is unavailable."""
    if capture is not None:
        if not isinstance(capture, Capture) and find_unposed_input(Path(capture).expanduser()):
            raise ValueError(f"{capture}: has no poses; the capture of such input is the result's poses directory")
        source = capture if isinstance(capture, Capture) else open_capture(capture, **job.capture_options)
        return open_photos(source, inputs, width)
    if inputs.location is None:
        return "the result does not record its capture"
    overrides = {name: value for name, value in job.capture_options.items() if value is not None}
    try:
        source = open_capture(inputs.location.path, **{**inputs.location.options, **overrides})
        _match_views(source, inputs)
    except (ValueError, OSError) as error:
        if overrides:
            raise
        return f"the recorded capture cannot be used ({error})"
    return open_photos(source, inputs, width)


# The data set.


def _write_dataset(
    directory: Path,
    state: SceneState,
    inputs: ResultInputs,
    photos: Photos | str,
    cloud: Surface,
    depth_maps: RenderedDepthMaps,
    report_progress: Callable[[int, int], None],
) -> dict[str, Any]:
    """Write `DATASET_FILES` and, if there are `photos`, the images. Return the "dataset" entry of export.json."""
    file_names = make_file_names([view.name for view in inputs.views])
    if isinstance(photos, Photos):
        views = photos.iterate_views(inputs.context_count, report_progress)
        cameras, has_masks = write_photos(directory, views, file_names)
    else:
        cameras, has_masks = inputs.cameras.to(torch.float64), False
        file_names = file_names[: cameras.views]

    if len(cloud.positions) > MAX_DATASET_POINTS:
        indices = np.sort(np.random.default_rng(0).choice(len(cloud.positions), MAX_DATASET_POINTS, replace=False))
        cloud = Surface(cloud.positions[indices], cloud.normals[indices], cloud.colors[indices])
    all_maps = [depth_maps]
    if cameras.views > inputs.context_count:  # gsplat's depth loss requires observations in every image
        target_cameras = cameras[:, inputs.context_count :].resized(depth_maps.cameras.image_size)
        all_maps.append(render_depth_maps(state, target_cameras, samples=inputs.samples))
    tracks = find_point_tracks(cloud, all_maps, state)

    world_from_dataset = torch.eye(4, dtype=torch.float64)
    if downcast_cameras(cameras, state.grid.diagonal).dtype == torch.float64:
        world_from_dataset[:3, 3] = _round_origin(cameras)
    dataset_from_world = world_from_dataset.inverse()
    cameras = Cameras(cameras.intrinsics, dataset_from_world @ cameras.cam_to_world, cameras.image_size, validate=False)
    cloud = cloud._replace(positions=cloud.positions - world_from_dataset[:3, 3].numpy())

    fields: dict[str, Any] = {"ply_file_path": DATASET_POINTS_FILE}
    applied_transform = dataset_from_world @ inputs.applied_transform
    if not torch.equal(applied_transform, torch.eye(4).double()):
        fields["applied_transform"] = applied_transform[:3].tolist()
    paths = [f"{IMAGE_DIRECTORY}/{name}" for name in file_names]
    if targets := paths[inputs.context_count :]:  # nerfstudio requires all three lists or none
        fields |= {
            "train_filenames": paths[: inputs.context_count],
            "val_filenames": targets,
            "test_filenames": targets,
        }
    write_transforms(directory, cameras, file_names, has_masks, fields)
    write_ply(directory / DATASET_POINTS_FILE, cloud)
    write_colmap_model(directory, cameras, file_names, cloud, tracks)
    return {
        "views": [view.to_dict() | {"file_path": path} for view, path in zip(inputs.views, paths, strict=False)],
        "image_size": list(cameras.image_size),
        "has_images": isinstance(photos, Photos),
        "points": len(cloud.positions),
        "world_from_dataset": world_from_dataset.tolist(),
    }


def _round_origin(cameras: Cameras) -> Tensor:
    """Return the mean camera position, rounded to the power of ten below the cameras' extent."""
    unit = 10.0 ** math.floor(math.log10(compute_camera_extent(cameras.centers) or 1))
    return (cameras.centers[0].mean(0) / unit).round() * unit


# The `export` command.


def export_result(
    result: str | PathLike[str],
    out: str | PathLike[str],
    *,
    min_visibility: float | None = None,
    max_risk: float | None = None,
    dataset: bool = True,
    capture: Capture | str | PathLike[str] | None = None,
    width: int | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Write the points and meshes of a saved state, and a data set from which gsplat or nerfstudio can train.

    Args:
        result: an output directory of `reconstruct_capture`, or a state file.
        out: the output directory.
        min_visibility: pixels are trusted only above this visibility. The default is the result's own, or 0.5.
        max_risk: pixels are trusted only up to this risk. The default is the result's own, or 0.5.
        dataset: whether to write the photos, transforms.json and the COLMAP model.
        capture: the capture that the result was built from; by default the one that the result records.
        width: the width of the data set's photos in pixels. By default they keep their size, up to 1,600 on a side.
        options: passed to `Job`, such as `device`, `overwrite` and `capture_options`.

    Returns:
        The content of export.json.

    Raises:
        ValueError: if the options are out of range or conflict, the state's batch size is not 1, or `capture` lacks
            one of the result's views.
        FileExistsError: if `out` holds a previous export and `overwrite` is not set, or a conflicting file.

    Examples:
        >>> export_result("result", "export", max_risk=0.8)["faces"]  # doctest: +SKIP
    """
    job, path = Job(**options), resolve_state_path(result)
    inputs = read_inputs(path)
    defaults = ConfidenceThresholds() if inputs is None else inputs.thresholds
    thresholds = ConfidenceThresholds(
        defaults.min_visibility if min_visibility is None else min_visibility,
        defaults.max_risk if max_risk is None else max_risk,
    )
    thresholds.validate()
    if (capture is not None or width is not None) and (not dataset or inputs is None):
        cause = "the state has no cameras" if dataset else "dataset is off"
        raise ValueError(f"capture and width apply to the data set, but {cause}")
    photos = _find_photos(capture, inputs, width, job) if dataset and inputs is not None else None

    stages = StageTimer(job, 3 + (inputs is not None) + (photos is not None))
    files = [EXPORT_FILE, *SURFACE_FILES, *(() if photos is None else DATASET_FILES)]
    with job.open_output(out, "export", files) as directory, torch.no_grad():
        with stages("Reading"):
            state = load_single_scene(path, job.device)
        cameras, depth_maps = None, None
        if inputs is not None:
            cameras = inputs.cameras[:, : inputs.context_count]
            with stages("Rendering the context views") as report_progress:
                depth_maps = render_depth_maps(state, cameras, inputs.load_masks(), inputs.samples, report_progress)
        origin = state.grid.bounds[0].double().mean(0).cpu().numpy()
        with stages("Extracting the trusted points and mesh"):
            mesh = extract_mesh(state, depth_maps, thresholds)
            cloud = (
                merge_mesh_vertices(state, mesh)
                if depth_maps is None
                else extract_points(state, depth_maps, thresholds)[0]
            )
            write_ply(directory / "points.ply", cloud)
            write_ply(directory / "mesh.ply", mesh)
            world_from_glb = write_glb(directory / "mesh.glb", mesh, cameras, origin=origin)
        with stages("Extracting the complete mesh"):
            complete_mesh, risk = build_complete_mesh(state, depth_maps)
            write_ply(directory / "mesh_complete.ply", complete_mesh, risk=risk)
            write_glb(directory / "mesh_complete.glb", complete_mesh, cameras, origin=origin, risk=risk)
        assert mesh.faces is not None and complete_mesh.faces is not None
        warnings = [NO_CAMERAS_WARNING] if inputs is None else []
        warnings += [EMPTY_MESH_WARNING] if len(complete_mesh.faces) and not len(mesh.faces) else []
        summary: dict[str, Any] = {
            "version": EXPORT_VERSION,
            **thresholds._asdict(),
            "points": len(cloud.positions),
            "faces": len(mesh.faces),
            "complete_faces": len(complete_mesh.faces),
            "world_from_glb": world_from_glb.tolist(),
            "dataset": None,
        }
        if photos is not None:
            assert inputs is not None and depth_maps is not None
            with stages("Writing the data set") as report_progress:
                summary["dataset"] = _write_dataset(
                    directory, state, inputs, photos, cloud, depth_maps, report_progress
                )
            warnings += [NO_PHOTOS_WARNING.format(photos)] if isinstance(photos, str) else []
            if any(offset := [0 - row[3] for row in summary["dataset"]["world_from_dataset"][:3]]):
                warnings.append(OFFSET_WARNING.format(*offset))
        summary |= {"warnings": warnings, "seconds": stages.seconds}
        write_json(directory / EXPORT_FILE, summary)
    return summary
