"""Detection and diagnosis of captures from which no surface can be reconstructed."""

import math
from collections.abc import Iterator

from torch import Tensor

from ..geometry import Cameras
from ..geometry.sizing import fit_pixel_budget
from .depth import DepthMaps, estimate_depth_maps
from .matching import downsample_images

# At least MIN_CONFIDENT_FRACTION of the usable pixels must exceed MIN_AGREEMENT.
MIN_AGREEMENT = 0.3
MIN_CONFIDENT_FRACTION = 0.04
HIGH_AGREEMENT, MIN_HIGH_FRACTION = 0.6, 0.005  # chance matches between unrelated images stay below this
MIN_PARALLAX = 1.0  # degrees, between the two farthest cameras at the median depth
# A panning camera has pose errors and blur as large as its parallax, so it requires a higher agreement.
MAX_PANNING_PARALLAX = 10.0  # degrees
MIN_PANNING_RATIO = 2.0  # the rotation divided by the parallax
STRICT_AGREEMENT, MIN_STRICT_FRACTION = 0.8, 0.1
MAX_CORRECTION = 0.1  # the pose correction divided by the parallax; above this, views agree on wrong depths
# Inverted poses of parallel views still match in some regions, well enough to pass the thresholds above.
INVERSION_TEST_FRACTION = 0.15  # the inverses are tested if fewer pixels exceed HIGH_AGREEMENT
INVERSION_TEST_PIXELS = 48 * 64
MIN_INVERSION_GAIN = 0.1  # the increase of that fraction at which the poses count as inverted
AXES_TEST_FRACTION = 0.05  # OpenGL axes are also tested if fewer pixels exceed HIGH_AGREEMENT


def check_pose_direction(maps: DepthMaps, backend: str) -> None:
    """Raise ValueError if the views of a scene match poorly, and significantly better in another pose convention."""
    for scene, poses in enumerate(maps.cameras.cam_to_world):
        high_fraction = _compute_fraction_above(maps.agreement[scene][maps.depth[scene] > 0], HIGH_AGREEMENT)
        for convention, remedy, converted_poses in _convert_pose_conventions(poses, high_fraction):
            if (converted := _measure_agreement(maps, scene, converted_poses, backend)) <= MIN_INVERSION_GAIN:
                continue
            # Measure at the same size, since small images match more easily.
            original = _measure_agreement(maps, scene, poses, backend)
            if converted > original + MIN_INVERSION_GAIN:
                message = (
                    f"the poses look {convention}: the views clearly agree on the depth of {original:.0%} of their "
                    f"pixels, and of {converted:.0%} with each pose converted; {remedy}"
                )
                raise _make_scene_error(maps, scene, message)


def _convert_pose_conventions(poses: Tensor, high_fraction: float) -> Iterator[tuple[str, str, Tensor]]:
    """Yield the name, the remedy and the converted `poses` [V,4,4] of each convention to test at `high_fraction`."""
    if high_fraction < INVERSION_TEST_FRACTION:
        yield "world-to-camera", "Cameras takes cam_to_world", poses.inverse()
    if high_fraction < AXES_TEST_FRACTION:
        signs = poses.new_tensor([1, -1, -1, 1])
        yield "like OpenGL's (y up, z backward)", "use Cameras.from_opengl", poses * signs
        yield "world-to-camera, with OpenGL's axes", "invert them for Cameras.from_opengl", poses.inverse() * signs


def _measure_agreement(maps: DepthMaps, scene: int, poses: Tensor, backend: str) -> float:
    """Return the fraction of pixels above `HIGH_AGREEMENT` in a low-resolution sweep with `poses` [V,4,4]."""
    size = fit_pixel_budget(maps.cameras.image_size, INVERSION_TEST_PIXELS, round_to_nearest=True)
    colors, usable = downsample_images(maps.color[scene], maps.depth[scene, :, 0] > 0, size)
    cameras = Cameras(maps.cameras[scene].resized(size).intrinsics, poses[None], size, validate=False)
    small_maps = estimate_depth_maps(
        colors[None], cameras, masks=usable[None, :, 0] > 0.5, validate=False, backend=backend
    )
    return _compute_fraction_above(small_maps.agreement[small_maps.depth > 0], HIGH_AGREEMENT)


def check_surfaces_found(maps: DepthMaps) -> None:
    """Raise ValueError with the likely cause if the views of a scene agree on almost no depth."""
    cameras = maps.cameras
    if cameras.batch == 0:
        raise ValueError("there is no scene to reconstruct: the batch is empty (cameras.batch is 0)")
    if cameras.views < 2:
        raise ValueError("too little baseline: reconstruction needs at least 2 views, from different positions")
    for scene, (depth, agreement) in enumerate(zip(maps.depth, maps.agreement, strict=True)):
        if message := _diagnose_scene(cameras[scene], depth[depth > 0], agreement[depth > 0], maps.correction[scene]):
            raise _make_scene_error(maps, scene, message)


def _make_scene_error(maps: DepthMaps, scene: int, message: str) -> ValueError:
    return ValueError(f"scene {scene}: {message}" if maps.cameras.batch > 1 else message)


def _compute_fraction_above(agreement: Tensor, threshold: float) -> float:
    """Return the fraction of `agreement` above `threshold`, or NaN if it is empty."""
    return float((agreement > threshold).float().mean())


def _diagnose_scene(cameras: Cameras, depth: Tensor, agreement: Tensor, correction: Tensor) -> str | None:
    """Return an error message for one scene, or None, from the `depth` and `agreement` of its usable pixels."""
    if len(depth) == 0:
        return "the masks leave no usable pixel"
    centers, axes = cameras.centers[0], cameras.cam_to_world[0, :, :3, 2]
    max_baseline = float((centers[:, None] - centers).norm(dim=-1).max())
    rotation = math.degrees((axes[:, None] * axes).sum(-1).min().clamp(-1, 1).acos())
    fraction, high_fraction, strict_fraction = (
        _compute_fraction_above(agreement, threshold) for threshold in (MIN_AGREEMENT, HIGH_AGREEMENT, STRICT_AGREEMENT)
    )
    has_overlap = fraction >= MIN_CONFIDENT_FRACTION
    parallax = math.degrees(max_baseline / float((depth[agreement > MIN_AGREEMENT] if has_overlap else depth).median()))

    if max_baseline == 0:
        return "too little baseline: all camera centres coincide; use views from different positions"
    if not has_overlap or high_fraction < MIN_HIGH_FRACTION:
        return (
            f"too little baseline or overlap: the views clearly agree on the depth of {high_fraction:.1%} of their "
            "pixels; use views that show the same textured surfaces from different positions, and check the poses"
        )
    if parallax < MIN_PARALLAX:
        return (
            f"too little baseline: the cameras are at most {max_baseline:.3g} apart, which gives {parallax:.2f} "
            "degrees of parallax; use views from positions farther apart"
        )
    if parallax < min(MAX_PANNING_PARALLAX, rotation / MIN_PANNING_RATIO):
        cause = f"the camera mostly turns ({rotation:.0f} degrees, against {parallax:.1f} of parallax)"
        hint = "use a wider baseline"
        if strict_fraction < MIN_STRICT_FRACTION:
            detail = f"only {strict_fraction:.0%} of the pixels have an agreement above {STRICT_AGREEMENT}"
            return f"too little baseline: {cause} and {detail}; {hint}"
        if (degrees := math.degrees(correction)) > MAX_CORRECTION * parallax:
            return f"too little baseline: {cause} and its poses are off by about {degrees:.1f} degrees; {hint}"
    return None
