"""The training configuration and its presets."""

import math
from dataclasses import dataclass, fields, replace
from typing import Any

import torch
from torch import Tensor

from ..data.windows.scenes import UnusableWindowError, Window
from ..geometry import Cameras, Grid
from ..geometry.validation import check_positive_sizes
from ..models import EvidenceModel
from ..models.architectures import ArchitectureLike
from ..seeding import use_seed
from ..sweep.fusion import fit_grid

INTEGER_RANGES = {
    "samples": (1, 4096),
    "channels": (2, 256),
    "blocks": (0, 32),
    "color_blocks": (0, 32),
    "appearance_scale": (1, 4),
    "steps": (1, 10**8),
    "seed": (0, 2**31),
    "batch": (1, 4096),
    "checkpoint_every": (1, 10**8),
}
MAX_ACTIVATION_ELEMENTS = 2**28  # in the network's largest layer; the full preset uses a tenth of this
MAX_RAY_SAMPLES = 2**28  # per target view


@dataclass(frozen=True)
class Config:
    """Hyperparameters of a model and its training run. The defaults are the `full` preset.

    Args:
        image_size: (h, w) in pixels.
        grid_shape: (D, H, W) in cells.
        box: minimum x, y, z, then maximum x, y, z, in world units in the first context camera's frame. None fits the
            box to the context views.
        samples: samples per ray.
        channels, blocks, color_blocks, appearance_scale: as for `EvidenceModel`.
        steps: number of optimizer steps.
        seed: seed of the initial weights and the window order.
        learning_rate, weight_decay: AdamW hyperparameters.
        batch: windows per step and process.
        checkpoint_every: checkpoint interval in steps.

    Raises:
        ValueError: if a value is out of range, or a layer or a view would exceed the size limits.

    Examples:
        >>> Config(steps=1000).reference_step
        900
    """

    image_size: tuple[int, int] = (128, 160)
    grid_shape: tuple[int, int, int] = (48, 32, 48)
    box: tuple[float, ...] | None = (-6.0, -4.0, 0.05, 6.0, 4.0, 12.05)
    samples: int = 64
    channels: int = 48
    blocks: int = 4
    color_blocks: int = 2
    appearance_scale: int = 2
    steps: int = 5000
    seed: int = 17
    learning_rate: float = 2e-4
    weight_decay: float = 1e-4
    batch: int = 1
    checkpoint_every: int = 500

    def __post_init__(self) -> None:
        try:
            object.__setattr__(self, "image_size", check_positive_sizes("image_size", self.image_size, "hw"))
            object.__setattr__(self, "grid_shape", check_positive_sizes("grid_shape", self.grid_shape, "DHW"))
        except TypeError as error:
            raise ValueError(str(error)) from None
        object.__setattr__(self, "box", _check_box(self.box))
        for name, (minimum, maximum) in INTEGER_RANGES.items():
            if type(value := getattr(self, name)) is not int or not minimum <= value <= maximum:
                raise ValueError(f"{name} must be an integer from {minimum} to {maximum:,}, not {value!r}")
        for name in ("learning_rate", "weight_decay"):
            if not isinstance(value := getattr(self, name), int | float) or not 0 <= value < math.inf:
                raise ValueError(f"{name} must be a finite non-negative number, not {value!r}")
        self._check_size()

    def _check_size(self) -> None:
        cell_count, pixel_count = math.prod(self.grid_shape), math.prod(self.image_size)
        if (
            max(cell_count * max(self.appearance_scale**3, 4), pixel_count) * max(self.channels, 8)
            > MAX_ACTIVATION_ELEMENTS
        ):
            raise ValueError(
                f"a layer would exceed {MAX_ACTIVATION_ELEMENTS:,} elements; lower grid_shape, image_size or channels"
            )
        if pixel_count * self.samples > MAX_RAY_SAMPLES:
            raise ValueError(f"a view would exceed {MAX_RAY_SAMPLES:,} samples; lower image_size or samples")

    @property
    def reference_step(self) -> int:
        """The step at which the capacity gate evaluates V5: 90% of `steps`."""
        return self.steps * 9 // 10

    def grid(self, images: Tensor, cameras: Cameras, masks: Tensor | None = None) -> Grid:
        """Return the grid for context views whose poses are in the first view's frame.

        Args:
            images: [1,V,3,h,w], floats in [0,1] or uint8.
            cameras: [1,V].
            masks: bool [1,V,h,w], true for valid pixels.

        Returns:
            A grid of `grid_shape` cells over `box`, or over a fitted box if `box` is None.

        Raises:
            ValueError: if no box can be fitted to the views.

        Examples:
            >>> room = et.data.procedural_room(0, size=(24, 32))
            >>> Config().grid(room.images, room.cameras).shape
            (48, 32, 48)
        """
        if self.box is None:
            return fit_grid(images, cameras, shape=self.grid_shape, masks=masks)
        return Grid(torch.tensor(self.box, device=cameras.device).view(1, 2, 3), self.grid_shape, validate=False)

    def window_grid(self, window: Window) -> Grid:
        """Fit a grid to the context views of `window`.

        Args:
            window: the loaded context and target views.

        Returns:
            The `Grid` that `grid` returns for those views.

        Raises:
            UnusableWindowError: if fitting fails.
        """
        try:
            return self.grid(window.context.images, window.context.cameras, window.context.masks)
        except ValueError as error:
            raise UnusableWindowError(f"{window.name}: {error}") from error

    def model(self, architecture: ArchitectureLike) -> EvidenceModel:
        """Create a model on the CPU, initialized from `seed`. The global random state is preserved.

        Args:
            architecture: as for `EvidenceModel`.

        Returns:
            An untrained `EvidenceModel`.

        Examples:
            >>> preset("tiny").model("dual_evidence").architecture
            'dual_evidence'
        """
        with use_seed(self.seed):
            sizes = {name: getattr(self, name) for name in ("channels", "blocks", "color_blocks", "appearance_scale")}
            return EvidenceModel(architecture, **sizes)


def _check_box(box: Any) -> tuple[float, ...] | None:
    if box is None:
        return None
    has_six_numbers = isinstance(box, tuple | list) and len(box) == 6 and all(isinstance(n, int | float) for n in box)
    if not has_six_numbers or not all(
        -math.inf < low < high < math.inf for low, high in zip(box[:3], box[3:], strict=True)
    ):
        raise ValueError(f"box must be None or (x_min, y_min, z_min, x_max, y_max, z_max) with min < max, not {box!r}")
    return tuple(float(n) for n in box)


_SMALL = Config(
    image_size=(48, 64),
    grid_shape=(20, 16, 20),
    box=None,
    samples=24,
    channels=8,
    blocks=2,
    color_blocks=1,
    steps=300,
    checkpoint_every=100,
)
PRESETS = {
    "full": Config(),
    "small": _SMALL,
    "tiny": replace(
        _SMALL,
        image_size=(24, 32),
        grid_shape=(12, 8, 12),
        box=Config.box,
        samples=16,
        channels=4,
        blocks=1,
        steps=20,
        learning_rate=5e-3,
        checkpoint_every=10,
    ),
}


def preset(name: str | Config, /, **changes: Any) -> Config:
    """Return a preset configuration with optional overrides.

    Args:
        name: "full", "small", "tiny", or a `Config` to start from.
        **changes: new values for fields of `Config`.

    Returns:
        A new `Config`.

    Raises:
        ValueError: if the preset or a field is unknown, or a value is out of range.

    Examples:
        >>> preset("tiny", steps=5).steps
        5
    """
    if not isinstance(name, Config) and name not in PRESETS:
        raise ValueError(f"preset must be one of {', '.join(PRESETS)}, not {name!r}")
    setting_names = [field.name for field in fields(Config)]
    if unknown := sorted(set(changes) - set(setting_names)):
        raise ValueError(f"unknown setting {unknown[0]!r}; the settings are {', '.join(setting_names)}")
    return replace(name if isinstance(name, Config) else PRESETS[name], **changes)
