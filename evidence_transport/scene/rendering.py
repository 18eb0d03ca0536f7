"""Differentiable volume rendering of a `SceneState`. The renderer has no learned parameters."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..arguments import MAX_SAMPLES, RENDER_OUTPUTS, SamplingOptions, VoxelField, count_steps
from ..geometry import Cameras, Grid
from ..geometry.projection import generate_pixel_rays, normalize_vectors, reshape_to_images
from ..geometry.validation import can_read_values, check_float, check_mask, check_same_device
from ..ops.backend import select_backend
from ..ops.cpu_fast_paths import atan2
from ..ops.sample_grid import sample_grid
from ..ops.validation import (
    MAX_PIXELS,
    broadcast_argument,
    check_count,
    check_geometry,
    check_no_gradient,
    check_positive,
    check_type,
    detach_if_needed,
)
from ..precision import upcast
from .nesting import render_nested_rays
from .sparse import SparseVolume, get_values
from .state import SceneState

DEFAULT_SAMPLES = 64
DEFAULT_OUTPUTS = RENDER_OUTPUTS[:6]
CPU_BATCH_PIXELS = 2**19  # per call in `render_views`; large, because each call preprocesses the whole volume
GPU_BATCH_PIXELS = 2**22
MIN_WEIGHT = 1e-4
OPACITY_THRESHOLD = 0.5  # the visibility above which a ray counts as hitting a surface
_VALID_OUTPUTS = frozenset(RENDER_OUTPUTS)

PerRay = float | Tensor
Background = float | Sequence[float] | Tensor | None


class RenderOptions(NamedTuple):
    """The keyword arguments of `render` that position and skip samples."""

    samples: int | None = None
    step: float | None = None
    near: PerRay = 0.0
    far: PerRay = math.inf
    jitter: PerRay = 0.5
    occupancy: Tensor | None = None
    min_weight: float = 0.0


class Rendering(NamedTuple):
    """The outputs: [B,V,C,h,w] from `render` and [...,C] from `render_rays`, or None if not in `outputs`."""

    rgb: Tensor
    depth: Tensor  # distance along the unit ray
    normal: Tensor  # in the world frame
    point: Tensor  # in the world frame
    visibility: Tensor  # the ray's opacity
    risk: Tensor  # 1 - the largest support on the ray; None for a state without support

    @property
    def distortion(self) -> Any:
        """None. If `outputs` includes "distortion", the result is a `RenderingWithDistortion`."""
        return None


class RenderingWithDistortion(NamedTuple):
    """A `Rendering` with a seventh field."""

    rgb: Tensor
    depth: Tensor
    normal: Tensor
    point: Tensor
    visibility: Tensor
    risk: Tensor
    distortion: Tensor  # the distortion loss of Mip-NeRF 360, in world units


def sample_background(background: Tensor, directions: Tensor, backend: str = "auto") -> Tensor:
    """Interpolate the equirectangular `background` [B,C,h,w] in `directions` [B,N,3] of any length. Returns [B,N,C].

    Rows run from -y to +y. Columns run by atan2(x, z) from -pi to pi, so +z is in the middle, and wrap around.
    """
    wrapped = torch.cat([background[..., -1:], background, background[..., :1]], -1)[:, :, None]
    grid = Grid(wrapped.new_zeros(len(wrapped), 2, 3, dtype=torch.float32), wrapped.shape[2:], validate=False)
    points = directions_to_equirectangular(directions, *background.shape[2:])
    return sample_grid(upcast(wrapped), points, grid, coordinates="grid", backend=backend)


def directions_to_equirectangular(directions: Tensor, height: int, width: int) -> Tensor:
    """Return (column, row, 0) for `directions` [...,3], in a map that is padded by one column on each side."""
    x, y, z = normalize_vectors(upcast(directions)).unbind(-1)
    is_pole = (x == 0) & (z == 0)  # the angles are not differentiable there
    z = torch.where(is_pole, 1, z)
    column = (atan2(x, z) / (2 * math.pi) + 0.5) * width + 0.5
    row = (atan2(y, torch.where(is_pole, 1e-9, torch.hypot(x, z))) / math.pi + 0.5) * height - 0.5
    return torch.stack([column, row.clamp(0, height - 1), torch.zeros_like(row)], -1)


def check_outputs(state: SceneState, outputs: Sequence[str]) -> tuple[str, ...]:
    """Return the validated `outputs`, without "risk" if `state` has no support."""
    names = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    if not names or not _VALID_OUTPUTS.issuperset(names):
        raise ValueError(f"outputs must name some of {', '.join(RENDER_OUTPUTS)}, not {outputs!r}")
    has_support = state.support is not None and (state.nested is None or state.nested.support is not None)
    return names if has_support else tuple([name for name in names if name != "risk"])


def check_background_color(background: float | Sequence[float], channels: int) -> tuple[float, ...]:
    """Return a constant `background` as a tuple of one number, or of one per channel."""
    color = tuple([float(c) for c in background]) if isinstance(background, Iterable) else (float(background),)
    if len(color) not in (1, channels):
        raise ValueError(f"background must be one number or {channels}, one for each channel, not {background!r}")
    return color


def check_sampling(
    state: SceneState,
    ray_shape: tuple[int, ...],
    options: RenderOptions,
    background: tuple[float, ...],
    outputs: tuple[str, ...],
) -> SamplingOptions:
    """Validate `options` for rays of `ray_shape`, and return them in the form that both backends accept."""
    samples, step, near, far, jitter, occupancy, min_weight = options
    if step is None and samples is None:
        step = state.step
    if step is None:
        count = DEFAULT_SAMPLES if samples is None else check_count("samples", samples, 1)
        if count > MAX_SAMPLES:
            raise ValueError(f"samples must be at most {MAX_SAMPLES:,}, not {count:,}")
    elif samples is not None:
        raise ValueError("give samples or step, not both")
    else:
        step = check_positive("step", step)
        count = _count_max_samples(state, step)
    if not (type(near) is type(far) is type(jitter) is float and 0 <= jitter < 1 and near < math.inf and far > 0):
        near, far = _check_per_ray("near", near, state, ray_shape), _check_per_ray("far", far, state, ray_shape)
        jitter = _check_per_ray("jitter", jitter, state, ray_shape)
        if not isinstance(jitter, Tensor) and not 0 <= jitter < 1:
            raise ValueError(f"jitter must lie in [0, 1), not {jitter}")
    if occupancy is not None:
        check_mask("occupancy", occupancy, state.grid.batch, 1, "d", "h", "w")
        check_same_device(state=state.density_logits, occupancy=occupancy)
        if not 0 < math.prod(occupancy.shape[2:]) < 2**31:
            raise ValueError(f"occupancy needs 1 to 2^31 cells for each scene, not {list(occupancy.shape)}")
    if not 0 <= min_weight < 1:
        raise ValueError(f"min_weight must lie in [0, 1), not {min_weight}")
    return SamplingOptions(count, step, near, far, jitter, occupancy, float(min_weight), background, outputs)


def _count_max_samples(state: SceneState, step: float) -> int:
    """Return `SamplingOptions.samples` for `step`. It synchronizes only to confirm that `step` is too small."""
    grid, diagonal = state.grid, state.grid.initial_diagonal
    exceeds_limit = diagonal is not None and diagonal / step >= MAX_SAMPLES
    if (grid.bounds.is_cpu or exceeds_limit) and can_read_values(grid.bounds):
        diagonal = grid.diagonal
    return MAX_SAMPLES if diagonal is None else count_steps(diagonal, step)


def _check_per_ray(name: str, value: PerRay, state: SceneState, ray_shape: tuple[int, ...]) -> PerRay:
    """Return `value` as a float, or as a tensor [B,N]."""
    if not isinstance(value, Tensor):
        if math.isnan(value):
            raise ValueError(f"{name} is NaN")
        return float(value)
    check_float(name, value, "...")
    check_same_device(state=state.density_logits, **{name: value})
    check_no_gradient("render", **{name: value})
    if value.ndim and [n for n in value.shape if n != 1] != [n for n in ray_shape if n != 1]:
        raise ValueError(
            f"{name} must be a number, or have one value for each ray, {list(ray_shape)}, not {list(value.shape)}"
        )
    batch = state.grid.batch
    return (value.reshape(ray_shape) if value.ndim else value.expand(ray_shape)).reshape(
        batch, math.prod(ray_shape if batch == 1 else ray_shape[1:])
    )


def make_voxel_field(state: SceneState) -> VoxelField:
    check_no_gradient("render", bounds=state.grid.bounds)
    support = None if state.support is None else detach_if_needed(state.support)
    color = state.stored_color
    index = color._get_checked_index() if isinstance(color, SparseVolume) else None
    return VoxelField(
        state.density_logits, get_values(color), support, state.grid.bounds, state.density_scale, state.sh_degree, index
    )


def _resolve_background(
    state: SceneState, background: Background, names: Sequence[str], rgb_shape: tuple[int, ...]
) -> tuple[tuple[float, ...], Tensor | None]:
    """Return the constant background that the backend blends, and the tensor that is blended afterward."""
    if "rgb" not in names:
        return (0.0,), None
    if background is None:
        return (0.0,), state.background
    if isinstance(background, Tensor):
        if background.ndim == 1 and background.shape[0] not in (1, state.channels):
            raise ValueError(f"background must be one number or {state.channels}, not {background.shape[0]}")
        if background.ndim > 1:
            broadcast_argument("background", background, rgb_shape, "rgb")
        return (0.0,), background
    color = check_background_color(background, state.channels)
    if len(color) in (1, 3):
        return color, None
    return (0.0,), torch.stack([state.density_logits.new_full((), value, dtype=torch.float64) for value in color])


def _march_rays(state: SceneState, origins: Tensor, directions: Tensor, options: SamplingOptions, backend: str) -> Any:
    """Return the outputs [B,N,C] of rays [B,N,3], in the order of `RENDER_OUTPUTS`."""
    implementation = select_backend(backend, state.density_logits, get_values(state.stored_color)).render.render_rays
    if state.nested is None:
        return implementation(make_voxel_field(state), origins, directions, options)
    nested, nested_options = state.nested, options
    if options.step is not None:
        step = options.step * nested.step / state.step if nested.step and state.step else options.step
        nested_options = nested_options._replace(samples=_count_max_samples(nested, step), step=step)
    if options.occupancy is not None:
        nested_options = nested_options._replace(occupancy=nested.occupancy())
    return render_nested_rays(
        state,
        origins,
        directions,
        options,
        nested_options,
        lambda part, part_options: implementation(make_voxel_field(part), origins, directions, part_options),
    )


def _assemble_rendering(fields: Sequence[Any], background_tensor: Tensor | None, names: Sequence[str]) -> Any:
    if background_tensor is not None:
        by_name = dict(zip(RENDER_OUTPUTS, fields, strict=True))
        by_name["rgb"] = by_name["rgb"] + (1 - by_name["visibility"]) * background_tensor.to(by_name["rgb"].dtype)
        fields = [by_name[name] if name in names else None for name in RENDER_OUTPUTS]
    return RenderingWithDistortion._make(fields) if "distortion" in names else Rendering._make(fields[:-1])


def render(
    state: SceneState,
    cameras: Cameras,
    *,
    samples: int | None = None,
    background: Background = None,
    outputs: Sequence[str] = DEFAULT_OUTPUTS,
    step: float | None = None,
    near: PerRay = 0.0,
    far: PerRay = math.inf,
    jitter: PerRay = 0.5,
    occupancy: Tensor | None = None,
    min_weight: float = 0.0,
    backend: str = "auto",
) -> Rendering:
    """Render a state from cameras.

    Differentiable in the state's logits, color, density scale and background, and the cameras' poses and intrinsics.

    Args:
        state: B scenes.
        cameras: the V cameras of each scene, with the image size (h, w).
        samples: the sample count, evenly spaced over each ray's path through the box. By default `state.step` is used,
            or 64 samples if that is None.
        background: a number, one per channel, or a tensor that is [C] or broadcasts to `rgb`. By default
            `state.background`, or black.
        outputs: the fields to compute, which may include "distortion". The others are None, and cost nothing.
        step: a fixed distance between samples, in world units, instead of `samples`.
        near: the distance at which each ray starts: a number, or [B,V,h,w].
        far: the distance at which each ray ends: a number, or [B,V,h,w].
        jitter: u in [0,1), or a tensor [B,V,h,w], which is clamped to [0,1]. Sample s lies s + u steps from the entry.
        occupancy: bool [B,1,d,h,w] over the same box, at any resolution. Samples in false cells are skipped.
        min_weight: samples of a smaller weight contribute no color and get no gradient. 0 is exact.
        backend: "auto", "reference" or "triton".

    Returns:
        A `Rendering` whose fields are [B,V,C,h,w].

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match, an option is out of range, both `samples` and `step` are
            given, or the bounds or a per-ray option require a gradient.

    Examples:
        >>> state = et.SceneState(et.Grid([[[-1, -1, 1], [1, 1, 3]]], (1, 1, 1)), *torch.zeros(2, 1, 1, 1, 1, 1))
        >>> et.render(state, et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (1, 1))).visibility
        tensor([[[[[0.7500]]]]])
    """
    check_type("state", state, SceneState)
    check_geometry(cameras, state.grid)
    intrinsics, poses, size = cameras.intrinsics, cameras.cam_to_world, cameras.image_size
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"images of {size} are over the limit of {MAX_PIXELS:,} pixels")
    names, (batch, views, _, _) = check_outputs(state, outputs), poses.shape
    color, background_tensor = _resolve_background(state, background, names, (batch, views, state.channels, *size))
    options = RenderOptions(samples, step, near, far, jitter, occupancy, min_weight)
    required_outputs = names if background_tensor is None else (*names, "visibility")
    sampling_options = check_sampling(state, (batch, views, *size), options, color, required_outputs)
    if state.nested is None:
        implementation = select_backend(backend, state.density_logits, get_values(state.stored_color)).render.render
        fields = implementation(make_voxel_field(state), intrinsics, poses, size, sampling_options)
    else:
        fields = _march_rays(state, *generate_pixel_rays(intrinsics, poses, size), sampling_options, backend)
        fields = reshape_to_images(fields, views, size)
    if background_tensor is not None and background is None:
        (background_tensor,) = reshape_to_images(
            [sample_background(background_tensor, generate_pixel_rays(intrinsics, poses, size)[1], backend)],
            views,
            size,
        )
    elif background_tensor is not None and background_tensor.ndim == 1:
        background_tensor = background_tensor[:, None, None]
    return _assemble_rendering(fields, background_tensor, names)


def render_rays(
    state: SceneState,
    origins: Tensor,
    directions: Tensor,
    *,
    samples: int | None = None,
    background: Background = None,
    outputs: Sequence[str] = DEFAULT_OUTPUTS,
    step: float | None = None,
    near: PerRay = 0.0,
    far: PerRay = math.inf,
    jitter: PerRay = 0.5,
    occupancy: Tensor | None = None,
    min_weight: float = 0.0,
    backend: str = "auto",
) -> Rendering:
    """Render a state along a batch of rays. Differentiable in the state, as `render` is, and in the rays.

    A color in the memory format `torch.channels_last_3d` is not copied. For speed, request only the `outputs` that you
    use: the normals take a pass over the whole grid.

    Args:
        state: B scenes.
        origins: [B,...,3]. If B is 1, the first axis may have any size, as in [N,3].
        directions: with the shape of `origins`, and of any length. A ray with a zero direction misses the box.
        samples: the sample count, evenly spaced over each ray's path through the box. By default `state.step` is used,
            or 64 samples if that is None.
        background: a number, one per channel, or a tensor that is [C] or broadcasts to `rgb`. By default
            `state.background`, or black.
        outputs: the fields to compute, which may include "distortion". The others are None, and cost nothing.
        step: a fixed distance between samples, in world units, instead of `samples`.
        near: the distance at which each ray starts: a number, or [B,...].
        far: the distance at which each ray ends: a number, or [B,...].
        jitter: u in [0,1), or a tensor [B,...], which is clamped to [0,1]. Sample s lies s + u steps from the entry.
        occupancy: bool [B,1,d,h,w] over the same box, at any resolution. Samples in false cells are skipped.
        min_weight: samples of a smaller weight contribute no color and get no gradient. 0 is exact.
        backend: "auto", "reference" or "triton".

    Returns:
        A `Rendering` whose fields are [B,...,C].

    Raises:
        TypeError: if an argument has an unsupported type or dtype.
        ValueError: if shapes or devices do not match, an option is out of range, both `samples` and `step` are
            given, or the bounds or a per-ray option require a gradient.

    Examples:
        >>> state = et.SceneState(et.Grid([[[-1, -1, 1], [1, 1, 3]]], (1, 1, 1)), *torch.zeros(2, 1, 1, 1, 1, 1))
        >>> et.render_rays(state, torch.zeros(1, 3), torch.tensor([[0.0, 0, 1]])).visibility
        tensor([[0.7500]])
    """
    options = RenderOptions(samples, step, near, far, jitter, occupancy, min_weight)
    check_type("state", state, SceneState)
    check_float("origins", origins, "...", 3)
    check_float("directions", directions, *origins.shape)
    check_same_device(state=state.density_logits, origins=origins, directions=directions)
    batch, shape, names = state.grid.batch, origins.shape[:-1], check_outputs(state, outputs)
    if batch != 1 and shape[:1] != (batch,):
        raise ValueError(f"origins must have shape [{batch},...,3] for {batch} scenes, not {list(origins.shape)}")
    flat_shape = batch, math.prod(shape if batch == 1 else shape[1:]), 3
    if flat_shape[1] >= 2**31:
        raise ValueError(f"{flat_shape[1]:,} rays for a scene are over the limit of 2^31")
    origins, directions = (
        part if part.shape == flat_shape else part.reshape(flat_shape) for part in (origins, directions)
    )
    color, background_tensor = _resolve_background(state, background, names, (*shape, state.channels))
    sampling_options = check_sampling(
        state, shape, options, color, names if background_tensor is None else (*names, "visibility")
    )
    fields = _march_rays(state, origins, directions, sampling_options, backend)
    if background_tensor is not None and background is None:
        background_tensor = sample_background(background_tensor, directions, backend).reshape(*shape, state.channels)
    if shape != flat_shape[:2]:
        fields = [field if field is None else field.reshape(*shape, field.shape[-1]) for field in fields]
    return _assemble_rendering(fields, background_tensor, names)


def get_default_sample_count(grid: Grid) -> int:
    """Return a sample count for the longest ray: one per cell in a small grid, one per three cells in a large one."""
    diagonal = math.ceil(math.hypot(*grid.shape))
    return max(64, min(diagonal, 96), diagonal // 3)


def get_sampling_options(state: SceneState, samples: int | None = None) -> dict[str, Any]:
    """Return keyword arguments of `render`: `samples`, or else the state's step and occupancy, or else the default."""
    if samples is not None or state.step is None:
        return {"samples": samples or get_default_sample_count(state.grid)}
    return {"step": state.step, "occupancy": state.occupancy(), "min_weight": MIN_WEIGHT}


def render_views(
    state: SceneState,
    cameras: Cameras,
    sampling: dict[str, Any],
    outputs: Sequence[str] = Rendering._fields,
    background: Background = None,
) -> Iterator[Rendering]:
    """Render the views of one scene in batches of bounded size, and yield each view on the CPU."""
    device = state.density_logits.device
    budget = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    count = max(budget // math.prod(cameras.image_size), 1)
    for start in range(0, cameras.views, count):
        camera_batch = cameras[:, start : start + count].to(device)
        fields = render(state, camera_batch, outputs=outputs, background=background, **sampling)
        for view in range(camera_batch.views):
            yield Rendering._make(None if field is None else field[:, view, None].detach().cpu() for field in fields)
