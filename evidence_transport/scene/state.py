"""The scene state and its occupancy grid."""

import math
from dataclasses import dataclass, field, fields
from os import PathLike
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..extras import require_cli_extra
from ..geometry import Cameras, Grid
from ..geometry.grid import MAX_CELLS
from ..geometry.validation import can_read_values, check_float, check_same_device, check_shape
from ..ops.masks import dilate_mask
from ..ops.validation import MAX_CHANNELS, check_count, check_positive, check_type
from .sparse import SparseVolume, get_values
from .storage import load_state, save_state

MAX_SH_DEGREE = 3


class Branches(NamedTuple):
    """One volume for each of the two branches of a model.

    Attributes:
        density: [B,C,D,H,W], from the density branch.
        color: [B,C,D,H,W], from the colour branch.
    """

    density: Tensor
    color: Tensor


@dataclass(frozen=True, eq=False)
class SceneState:
    """Density, colour and support volumes over a box, independent of any target view.

    The density is `density_scale * softplus(density_logits)`, per world unit.

    Args:
        grid: the B boxes and the resolution (D, H, W).
        density_logits: [B,1,D,H,W].
        color: [B,C,D',H',W'], at any resolution over the same box, as a tensor or a `SparseVolume`. The attribute is
            always a tensor: a sparse colour is expanded when it is first read, and the state then renders that tensor.
        support: [B,1,D,H,W]. If None, a rendering has no `risk`.
        density_scale: a positive number, or [B].
        evidence: the evidence from which a model built the state.
        gates: the gates of that model.
        residuals: the residuals of that model.
        sh_degree: 0 to 3. If set, channel 3k + c of `color` is spherical harmonic coefficient k of colour channel c.
        background: [B,C,h,w], an equirectangular map over world directions.
        step: the sample spacing used in fitting, in world units; the renderer's default if set.
        nested: a finer state over a smaller box, which the renderer uses instead of these volumes inside that box.

    Raises:
        TypeError: if `grid` is not a `Grid`, or a volume is not a floating-point tensor.
        ValueError: if the shapes or devices are inconsistent, or a number is out of range.

    Examples:
        >>> grid = et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2))
        >>> state = et.SceneState(grid, torch.zeros(1, 1, 2, 2, 2), torch.rand(1, 3, 2, 2, 2))
        >>> state.channels
        3
    """

    grid: Grid
    density_logits: Tensor
    color: Any = field(repr=False)
    support: Any = None
    density_scale: float | Tensor = 1.0
    evidence: Any = None
    gates: Branches | None = None
    residuals: Branches | None = None
    sh_degree: int | None = None
    background: Tensor | None = None
    step: float | None = None
    nested: "SceneState | None" = None
    _sparse_color: ClassVar[SparseVolume | None] = None  # set on an instance, which then has no `color` until read

    @property
    def stored_color(self) -> Tensor | SparseVolume:
        """The colour that is rendered, without expanding it: a `SparseVolume` until `color` is read, or a tensor."""
        return self.color if self._sparse_color is None or "color" in self.__dict__ else self._sparse_color

    @property
    def channels(self) -> int:
        """The number of rendered colour channels."""
        return self.stored_color.shape[1] if self.sh_degree is None else 3

    def __post_init__(self) -> None:
        check_type("grid", self.grid, Grid)
        batch, color = self.grid.batch, self.color
        check_float("density_logits", self.density_logits, batch, 1, *self.grid.shape)
        if isinstance(color, SparseVolume):
            check_shape("color.index", color.index, batch, "D", "H", "W")
            object.__setattr__(self, "_sparse_color", color)
            object.__delattr__(self, "color")
        else:
            check_float("color", color, batch, "C", "D", "H", "W")
        if self.support is not None:
            check_float("support", self.support, batch, 1, *self.grid.shape)
        self._check_channels()
        if self.step is not None:
            check_positive("step", self.step)
        if not 0 < math.prod(color.shape[2:]) <= MAX_CELLS:
            raise ValueError(f"color needs at least one cell, and at most {MAX_CELLS:,}, not {list(color.shape)}")
        scale = self.density_scale if isinstance(self.density_scale, Tensor) else None
        if scale is None:
            check_positive("density_scale", float(self.density_scale))
        else:
            check_float("density_scale", scale, batch)
            if scale.is_cpu and can_read_values(scale) and not (scale.isfinite() & (scale > 0)).all():
                raise ValueError(f"density_scale must be positive and finite, not {scale.tolist()}")
        volumes = {"density_logits": self.density_logits, "color": get_values(color), "support": self.support}
        check_same_device(**volumes, grid=self.grid.bounds, density_scale=scale, background=self.background)
        if self.nested is not None:
            self._check_nested(self.nested)

    if not TYPE_CHECKING:  # a type checker would accept any attribute name

        def __getattr__(self, name: str) -> Tensor:
            if name != "color" or self._sparse_color is None:
                raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")
            with torch.inference_mode(False), torch.set_grad_enabled(self._sparse_color.values.requires_grad):
                color = self._sparse_color.to_dense()
            if not color.requires_grad:  # a table that is being trained stays the source of the colour
                object.__setattr__(self, "color", color)
            return color

    def _check_channels(self) -> None:
        shape = self.stored_color.shape
        channels = shape[1]
        if not 1 <= channels <= MAX_CHANNELS:
            raise ValueError(f"color must have 1 to {MAX_CHANNELS} channels, [B,C,D,H,W], not {list(shape)}")
        if self.sh_degree is not None:
            object.__setattr__(self, "sh_degree", check_count("sh_degree", self.sh_degree, 0))
            if self.sh_degree > MAX_SH_DEGREE:
                raise ValueError(f"sh_degree must be at most {MAX_SH_DEGREE}, not {self.sh_degree}")
            expected = 3 * (self.sh_degree + 1) ** 2
            if channels != expected:
                raise ValueError(
                    f"with sh_degree={self.sh_degree}, color must have {expected} channels, not {channels}"
                )
        if self.background is not None:
            check_float("background", self.background, self.grid.batch, self.channels, "h", "w")
            if 0 in self.background.shape[2:]:
                raise ValueError(f"background needs at least one pixel, not {list(self.background.shape)}")

    def _check_nested(self, nested: "SceneState") -> None:
        check_type("nested", nested, SceneState)
        check_same_device(density_logits=self.density_logits, nested=nested.density_logits)
        if (nested.grid.batch, nested.channels) != (self.grid.batch, self.channels):
            raise ValueError(
                f"nested must have the state's {self.grid.batch} scenes and {self.channels} channels, not "
                f"{nested.grid.batch} and {nested.channels}; pass nested=None to remove it"
            )
        if nested.nested is not None or nested.background is not None:
            raise ValueError("nested must have neither a background nor a nested state of its own")

    def _get_fields(self) -> dict[str, Any]:
        return {
            part.name: self.stored_color if part.name == "color" else getattr(self, part.name) for part in fields(self)
        }

    def replace(self, **changes: Any) -> "SceneState":
        """Copy the state with some fields changed. Unlike `dataclasses.replace`, it leaves a sparse colour sparse.

        Args:
            changes: the new values, by field name.

        Returns:
            A state that shares the other fields with this one.

        Raises:
            TypeError: if a name is not a field, or a value has the wrong type.
            ValueError: if the new fields are inconsistent.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2))
            >>> state = et.SceneState(grid, torch.zeros(1, 1, 2, 2, 2), torch.rand(1, 3, 2, 2, 2))
            >>> state.replace(step=0.25).step
            0.25
        """
        return type(self)(**self._get_fields() | changes)

    def occupancy(self, least: float = 1e-4) -> Tensor:
        """Compute the occupancy mask with which `render` skips empty space.

        Args:
            least: the optical depth across one cell, about the fraction of light absorbed, up to which it is empty.

        Returns:
            Bool [B,1,D,H,W], true for non-empty cells and their neighbours.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2))
            >>> state = et.SceneState(grid, torch.zeros(1, 1, 2, 2, 2), torch.rand(1, 3, 2, 2, 2))
            >>> state.occupancy().all()
            tensor(True)
        """
        return compute_occupancy(self.density_logits.detach(), self.density_scale * self.grid.cell.amax(-1), least)

    def to(self, device: torch.device | str) -> "SceneState":
        """Move the state, including its evidence, gates and residuals, to a device.

        Args:
            device: the target device.

        Returns:
            A state on `device`.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2))
            >>> state = et.SceneState(grid, torch.zeros(1, 1, 2, 2, 2), torch.rand(1, 3, 2, 2, 2))
            >>> state.to("cpu").color.device
            device(type='cpu')
        """
        return SceneState(**{name: _move_to_device(value, device) for name, value in self._get_fields().items()})

    @require_cli_extra()
    def save(self, path: str | PathLike[str], cameras: Cameras | None = None) -> None:
        """Write the fields that rendering uses to a versioned safetensors file, atomically. Requires the `cli` extra.

        Args:
            path: the output file.
            cameras: the input views, from which the path of an orbit is derived.

        Raises:
            ValueError: if a tensor contains NaN.
            OSError: if `path` cannot be written.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2))
            >>> state = et.SceneState(grid, torch.zeros(1, 1, 2, 2, 2), torch.rand(1, 3, 2, 2, 2))
            >>> state.save("state.safetensors")
        """
        save_state(path, self._get_stored_fields(), cameras)

    def _get_stored_fields(self) -> dict[str, Any]:
        stored, sparse = self._get_fields(), self._sparse_color
        if sparse is not None and stored["color"] is not sparse and torch.equal(self.color, sparse.to_dense()):
            stored["color"] = sparse  # `color` was read, but not modified
        return stored | {"nested": None if self.nested is None else self.nested._get_stored_fields()}

    @staticmethod
    @require_cli_extra()
    def load(path: str | PathLike[str], device: torch.device | str = "cpu") -> "SceneState":
        """Read a state written by `save`. Requires the `cli` extra.

        Args:
            path: the safetensors file.
            device: the device to load onto.

        Returns:
            The state, without evidence, gates or residuals.

        Raises:
            ValueError: if the file is corrupt, is not a scene state, or has an unsupported version.
            OSError: if `path` cannot be read.

        Examples:
            >>> grid = et.Grid([[[0, 0, 0], [1, 1, 1]]], (2, 2, 2))
            >>> state = et.SceneState(grid, torch.zeros(1, 1, 2, 2, 2), torch.rand(1, 3, 2, 2, 2))
            >>> state.save("state.safetensors")
            >>> et.SceneState.load("state.safetensors").grid.shape
            (2, 2, 2)
        """
        return load_state(path, SceneState).to(device)


def compute_occupancy(logits: Tensor, cell_scale: Tensor, min_optical_depth: float) -> Tensor:
    """Mark the cells whose optical depth exceeds `min_optical_depth`, dilated by one cell because samples interpolate.

    `cell_scale` [B] is the density scale times the cell edge length.
    """
    logit_threshold = torch.expm1(min_optical_depth / cell_scale).log().to(logits.dtype)
    return dilate_mask(~(logits <= logit_threshold.view(-1, 1, 1, 1, 1)))


def _move_to_device(value: Any, device: torch.device | str) -> Any:
    if isinstance(value, Tensor | Grid | SparseVolume | SceneState):
        return value.to(device)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(_move_to_device(part, device) for part in value))
    return value
