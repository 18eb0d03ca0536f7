"""The in-memory `Capture`, conversion of arrays to its layout, and view specifications."""

import operator
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..geometry import Cameras
from ..geometry.validation import as_geometry_tensor, check_float, check_mask, check_shape
from .frames import downcast_cameras

ALL_VIEWS = "all"
RANGE_PATTERN = re.compile(r"(\d+)\s*[-\u2013]\s*(\d*)(?:\s*:\s*(\d+))?")  # FIRST-LAST:STEP

ViewSpec = int | str | slice | Iterable[int | str]

# Array conversion


def convert_images(images: Any) -> Tensor:
    """Convert `images` [V,h,w], [V,h,w,C] or [V,C,h,w] to FP32 [1,V,C,h,w] in [0,1]; C is 3, or 4 with alpha."""
    values = convert_to_tensor("images", images)
    values = values[0] if values.ndim == 5 and len(values) == 1 else values
    values = values[:, None] if values.ndim == 3 else values
    if values.ndim == 4 and values.shape[1] not in (1, 3) and values.shape[3] in (1, 3, 4):
        values = values.movedim(3, 1)
    if values.ndim != 4 or values.shape[1] not in (1, 3, 4) or values.numel() == 0:
        raise ValueError(f"images must be [V,h,w,3], [V,3,h,w] or grayscale [V,h,w], not {list(values.shape)}")
    if values.dtype in (torch.uint8, torch.uint16):
        values = values.float() / torch.iinfo(values.dtype).max
    elif not values.is_floating_point():
        raise TypeError(f"images must be uint8, uint16 or floating point, not {values.dtype}")
    elif not -1e-3 <= values.min() <= values.max() <= 1 + 1e-3:
        raise ValueError(f"float images must lie in [0,1], not from {values.min():g} to {values.max():g}")
    return values.float().expand(1, -1, max(values.shape[1], 3), -1, -1).contiguous()


def convert_cameras(intrinsics: Any, cam_to_world: Any, images: Tensor, axes: str, half_pixel: bool) -> Cameras:
    """Build the `Cameras` of `images` [1,V,C,h,w] from the arguments of `Capture.from_arrays`."""
    if axes not in ("opencv", "opengl"):
        raise ValueError(f'axes must be "opencv" or "opengl", not {axes!r}')
    view_count, size = images.shape[1], images.shape[3:]
    matrices = as_geometry_tensor(convert_to_tensor("intrinsics", intrinsics)).to(images.device)
    poses = as_geometry_tensor(convert_to_tensor("cam_to_world", cam_to_world)).to(images.device)
    matrices = (
        matrices.expand(view_count, -1, -1)
        if matrices.ndim == 2
        else matrices.squeeze(0)
        if matrices.ndim > 3
        else matrices
    )
    poses = poses.squeeze(0) if poses.ndim > 3 else poses
    if poses.shape[1:] == (3, 4):
        poses = torch.cat([poses, poses.new_tensor([0, 0, 0, 1]).expand(len(poses), 1, 4)], 1)
    check_shape("intrinsics", matrices, view_count, 3, 3)
    check_shape("cam_to_world", poses, view_count, 4, 4)
    cameras = (Cameras.from_opengl if axes == "opengl" else Cameras)(matrices[None], poses[None], size)
    if half_pixel:
        cameras = Cameras.from_half_pixel(cameras.intrinsics, cameras.cam_to_world, size, validate=False)
    return downcast_cameras(cameras)


def convert_map(name: str, values: Any, cameras: Cameras) -> Tensor:
    """Reshape per-pixel `values`, which may have extra singleton axes, to [1,V,h,w]."""
    tensor, shape = convert_to_tensor(name, values), (cameras.views, *cameras.image_size)
    if tensor.squeeze().shape != tuple(n for n in shape if n > 1):
        raise ValueError(f"{name} must have shape {list(shape)} to match images, not {list(tensor.shape)}")
    return tensor.reshape(1, *shape).to(cameras.device)


def convert_depth(depth: Any, z_depth: Any, cameras: Cameras) -> Tensor | None:
    """Convert `depth` or `z_depth` to FP32 ray distance [1,V,1,h,w], with 0 for invalid values."""
    if depth is None and z_depth is None:
        return None
    if depth is not None and z_depth is not None:
        raise ValueError("pass either depth or z_depth, not both")
    name, array = ("depth", depth) if z_depth is None else ("z_depth", z_depth)
    values = convert_map(name, array, cameras)[:, :, None]
    if not values.is_floating_point():
        raise TypeError(f"{name} must be floating point, in the units of the poses, not {values.dtype}")
    values = torch.where(values.isfinite() & (values > 0), values, 0).float()
    return values if z_depth is None else cameras.ray_depth(values)


def convert_to_tensor(name: str, values: Any) -> Tensor:
    """Convert a tensor, array, PIL image or list of them to a tensor. `name` labels errors."""
    if isinstance(values, Tensor):
        return values
    if not isinstance(values, list | tuple) or not values or np.isscalar(values[0]):
        return torch.from_numpy(np.array(values, order="C"))
    tensors = [convert_to_tensor(name, item) for item in values]
    if len({item.shape for item in tensors}) > 1:
        raise ValueError(f"{name} must all have one shape, not {sorted({tuple(item.shape) for item in tensors})}")
    if name == "images" and len({item.dtype for item in tensors}) > 1:
        raise TypeError(f"{name} must all have one dtype, not {sorted({str(item.dtype) for item in tensors})}")
    return torch.stack(tensors)


# View specifications: indices, names and ranges


def resolve_view_indices(views: ViewSpec, names: Sequence[str]) -> list[int]:
    """Return the indices of `views` in `names`. A name may omit its directory and extension if it stays unique."""
    requested = expand_view_spec(views, names)
    if not requested:
        raise ValueError("no views were selected")
    aliases = _index_name_aliases(names) if any(isinstance(view, str) for view in requested) else {}
    return [
        _resolve_name(view, names, aliases) if isinstance(view, str) else _resolve_index(view, len(names))
        for view in requested
    ]


def expand_view_spec(views: ViewSpec, names: Sequence[str], indices: Sequence[int] | None = None) -> list[int | str]:
    """Expand the slices, ranges and "all" in `views` to members of `indices`, by default `range(len(names))`."""
    indices = range(len(names)) if indices is None else indices
    if isinstance(views, slice):
        return list(indices[views])
    views = views.tolist() if hasattr(views, "tolist") else views
    items = [views] if isinstance(views, int | str) else list(views)
    ranges = find_view_ranges(items, names)
    return [
        expanded
        for view in items
        for expanded in (_expand_range(str(view), names, indices) if view in ranges else [view])
    ]


def find_view_ranges(views: Iterable[object], names: Sequence[str]) -> list[str]:
    """Return the items of `views` that are ranges or "all", except those that match one of `names`."""
    tokens = [
        view for view in views if isinstance(view, str) and (view.lower() == ALL_VIEWS or RANGE_PATTERN.fullmatch(view))
    ]
    aliases = _index_name_aliases(names) if tokens else {}
    return [token for token in tokens if token not in aliases]


def _expand_range(token: str, names: Sequence[str], indices: Sequence[int]) -> list[int]:
    """Expand the inclusive range `token`. Bounds with leading zeros are view names, not indices."""
    if (match := RANGE_PATTERN.fullmatch(token)) is None:
        return list(indices)
    bounds, step = [bound for bound in match.groups()[:2] if bound], int(match[3] or 1)
    if any(re.fullmatch(r"0\d+", bound) for bound in bounds):
        first, *rest = (indices[_resolve_name(bound, names, _index_name_aliases(names))] for bound in bounds)
    else:
        first, *rest = map(int, bounds)
    last = rest[0] if rest else max(indices)
    if max(first, last) > max(indices):
        raise ValueError(
            f"the range {token} passes the last view, which is {max(indices)}; use {first}- for an open range"
        )
    if last < first or step == 0:
        raise ValueError(f"the range {token} is empty; expected FIRST-LAST:STEP, such as 0-40 or 0-40:2")
    return [index for index in indices if first <= index <= last and (index - first) % step == 0]


def _index_name_aliases(names: Sequence[str]) -> dict[str, list[int]]:
    """Map each name, with and without its directory and extension, to the matching indices."""
    aliases = defaultdict(list)
    for index, name in enumerate(names):
        path = PurePosixPath(name)
        for alias in {path.name, path.stem, name.removesuffix(path.suffix)}:
            aliases[alias].append(index)
    return {**aliases, **{name: [index] for index, name in enumerate(names)}}


def _resolve_name(name: str, names: Sequence[str], aliases: dict[str, list[int]]) -> int:
    matches = aliases.get(name.replace("\\", "/").removeprefix("./"), [])
    if not matches:
        raise ValueError(f"no view is named {name!r}; the names range from {names[0]!r} to {names[-1]!r}")
    if len(matches) > 1:
        raise ValueError(f"view {name!r} is ambiguous: it matches {names[matches[0]]!r} and {names[matches[1]]!r}")
    return matches[0]


def _resolve_index(view: int, view_count: int) -> int:
    if isinstance(view, bool) or not hasattr(view, "__index__"):
        raise TypeError(f"a view must be an index or a name, not {view!r}")
    if not -view_count <= view < view_count:
        raise ValueError(f"there is no view {view}: valid indices are 0 to {view_count - 1}")
    return operator.index(view) % view_count


@dataclass(frozen=True, eq=False, repr=False)
class Capture:
    """V calibrated views of one scene. Use `load_capture` for files and `Capture.from_arrays` for arrays.

    Args:
        images: [1,V,3,h,w], floats in [0,1] or uint8.
        cameras: [1,V], with `image_size` (h, w).
        names: the V view names.
        depth: [1,V,1,h,w], distance along the ray in world units; 0 is unknown.
        normals: [1,V,3,h,w], unit vectors in the world frame that face the camera; 0 is unknown.
        masks: bool [1,V,h,w], true for valid pixels.
        points: [1,N,3], sparse points in the world frame.
        alphas: [1,V,h,w], the opacity of images composited over white; 1 where an explicit mask excludes the pixel.

    Raises:
        ValueError: if `len(names)` or the shape of a tensor does not match `cameras`.

    Examples:
        >>> cameras = et.Cameras(torch.eye(3)[None, None], torch.eye(4)[None, None], (4, 4))
        >>> Capture(torch.zeros(1, 1, 3, 4, 4), cameras, ("a.png",))
        Capture(views=1, image_size=(4, 4), fields=['images'])
    """

    images: Tensor
    cameras: Cameras
    names: tuple[str, ...]
    depth: Tensor | None = None
    normals: Tensor | None = None
    masks: Tensor | None = None
    points: Tensor | None = None
    alphas: Tensor | None = None

    def __post_init__(self) -> None:
        batch_size, view_count, size = self.cameras.batch, self.cameras.views, self.cameras.image_size
        object.__setattr__(self, "names", tuple(self.names))
        if len(self.names) != view_count:
            raise ValueError(f"there are {len(self.names)} names for {view_count} cameras")
        check_shape("images", self.images, batch_size, view_count, 3, *size)
        check_mask("masks", self.masks, batch_size, view_count, *size)
        if self.alphas is not None:
            check_shape("alphas", self.alphas, batch_size, view_count, *size)
        if self.depth is not None:
            check_float("depth", self.depth, batch_size, view_count, 1, *size)
        if self.normals is not None:
            check_float("normals", self.normals, batch_size, view_count, 3, *size)
        if self.points is not None:
            check_float("points", self.points, batch_size, "N", 3)

    @classmethod
    def from_arrays(
        cls,
        images: Any,
        intrinsics: Any,
        cam_to_world: Any,
        *,
        axes: str = "opencv",
        half_pixel: bool = False,
        depth: Any = None,
        z_depth: Any = None,
        masks: Any = None,
        names: Sequence[str] | None = None,
    ) -> "Capture":
        """Create a capture from NumPy arrays, tensors or lists of them.

        Args:
            images: [V,h,w,3], [V,3,h,w], grayscale or RGBA; uint8, uint16 or floats in [0,1].
            intrinsics: [3,3] or [V,3,3], in pixels.
            cam_to_world: [V,4,4] or [V,3,4].
            axes: "opencv" (y down, z forward) or "opengl" (y up, z backward).
            half_pixel: whether `intrinsics` has pixel centres at +0.5, as in COLMAP and nerfstudio.
            depth: [V,h,w], distance along the ray in world units; 0, NaN and infinity are unknown.
            z_depth: the alternative to `depth`, measured along the optical axis.
            masks: [V,h,w], nonzero for valid pixels.
            names: the V view names; by default "0000", "0001" and so on.

        Returns:
            A capture on the device of `images`, with the views in input order.

        Raises:
            ValueError: if a shape, value range or camera is invalid, or both `depth` and `z_depth` are passed.
            TypeError: if the dtype of `images` or the depth is unsupported.

        Examples:
            >>> Capture.from_arrays(torch.zeros(2, 6, 8, 3), torch.eye(3), torch.eye(4).repeat(2, 1, 1)).names
            ('0000', '0001')
        """
        colors = convert_images(images)
        cameras = convert_cameras(intrinsics, cam_to_world, colors, axes, half_pixel)
        valid = None if masks is None else convert_map("masks", masks, cameras) != 0
        alphas = None
        if colors.shape[2] == 4:
            colors, opacity = colors.split(3, 2)
            colors = colors * opacity + (1 - opacity)
            alphas = opacity[:, :, 0].clamp(0, 1) if valid is None else opacity[:, :, 0].clamp(0, 1).where(valid, 1)
            valid = (alphas > 0.5) & (True if valid is None else valid)
            alphas = None if (alphas == 1).all() else alphas
        names = [f"{view:04d}" for view in range(cameras.views)] if names is None else names
        return cls(colors, cameras, tuple(names), convert_depth(depth, z_depth, cameras), masks=valid, alphas=alphas)

    @property
    def counted(self) -> Tensor | None:
        """The bool mask [1,V,h,w] of pixels with a known colour: `masks` plus the transparent pixels, or None."""
        if self.alphas is None or self.masks is None:
            return self.masks
        return self.masks | (self.alphas <= (127 if self.alphas.dtype == torch.uint8 else 0.5))

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Capture(views={len(self)}, image_size={self.cameras.image_size}, fields={list(self._get_maps())})"

    def select(self, views: ViewSpec) -> "Capture":
        """Select a subset of the views.

        Args:
            views: indices, names, ranges such as "0-40:2", or a slice.

        Returns:
            A capture of those views, in the order of `views`.

        Raises:
            ValueError: if `views` is empty, or an item is out of range, unknown or ambiguous.

        Examples:
            >>> capture = Capture.from_arrays(torch.zeros(2, 6, 8, 3), torch.eye(3), torch.eye(4).repeat(2, 1, 1))
            >>> capture.select([1, "0000"]).names
            ('0001', '0000')
        """
        indices = resolve_view_indices(views, self.names)
        maps: dict[str, Any] = {name: values[:, indices] for name, values in self._get_maps().items()}
        return replace(self, cameras=self.cameras[:, indices], names=tuple(self.names[i] for i in indices), **maps)

    def to(self, device: torch.device | str) -> "Capture":
        """Move the tensors and cameras to a device.

        Args:
            device: the target device.

        Returns:
            A new capture on `device`.

        Examples:
            >>> capture = Capture.from_arrays(torch.zeros(1, 6, 8, 3), torch.eye(3), torch.eye(4)[None])
            >>> capture.to("meta").images.is_meta
            True
        """
        maps: dict[str, Any] = {name: values.to(device) for name, values in self._get_maps().items()}
        points = None if self.points is None else self.points.to(device)
        return replace(self, cameras=self.cameras.to(device), points=points, **maps)

    def _get_maps(self) -> dict[str, Tensor]:
        names = "images", "depth", "normals", "masks", "alphas"
        return {name: values for name in names if (values := getattr(self, name)) is not None}
