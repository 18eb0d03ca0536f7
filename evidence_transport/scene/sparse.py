"""Volumes that store their values in a table, with a row index for each cell."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from ..geometry.validation import can_read_values, check_float, check_same_device, check_shape
from ..ops.validation import assert_on_device


@dataclass(frozen=True, eq=False)
class SparseVolume:
    """A volume [B,C,D,H,W] in which each cell indexes a table row. Any number of cells may share a row.

    As the `color` of a `SceneState`, it renders like its dense volume, and gradients reach `values`.

    Args:
        index: int32 [B,D,H,W], the row of each cell. Its range is checked, which synchronizes with a GPU.
        values: [N,C].

    Raises:
        TypeError: if `index` is not int32, or `values` is not floating point.
        ValueError: if the shapes or devices are inconsistent, or an index is outside [0, N).

    Examples:
        >>> index = torch.tensor([[[[0, 1, 0]]]], dtype=torch.int32)
        >>> et.SparseVolume(index, torch.tensor([[0.0], [5.0]])).to_dense()
        tensor([[[[[0., 5., 0.]]]]])
    """

    index: Tensor
    values: Tensor
    _checked_version: ClassVar[tuple[int, int] | None] = None  # set on an instance by each range check

    def __post_init__(self) -> None:
        check_shape("index", self.index, "B", "D", "H", "W")
        if self.index.dtype != torch.int32:
            raise TypeError(f"index must be int32, not {self.index.dtype}")
        check_float("values", self.values, "N", "C")
        check_same_device(index=self.index, values=self.values)
        if self.index.numel() and can_read_values(self.index):
            low, high = map(int, self.index.aminmax())
            if low < 0 or high >= len(self.values):
                raise ValueError(f"index must lie in [0, {len(self.values)}), but ranges from {low} to {high}")
            object.__setattr__(self, "_checked_version", self._get_version())

    def _get_version(self) -> tuple[int, int] | None:
        """Return the version counter of `index` and the row count, or None if in-place edits cannot be detected."""
        if not can_read_values(self.index) or self.index.is_inference():
            return None
        return self.index._version, len(self.values)

    def _get_checked_index(self) -> Tensor:
        """Return `index`, which the kernels read unchecked. Assert its range on the device if it may have changed."""
        version = self._get_version()
        if self.index.numel() and (version is None or version != self._checked_version):
            low, high = self.index.aminmax()
            assert_on_device((low >= 0) & (high < len(self.values)), "color.index must lie in [0, len(color.values))")
            if version is not None:
                object.__setattr__(self, "_checked_version", version)
        return self.index

    @property
    def shape(self) -> torch.Size:
        """The shape of the dense volume, [B,C,D,H,W]."""
        return torch.Size((len(self.index), self.values.shape[1], *self.index.shape[1:]))

    def to_dense(self) -> Tensor:
        """Gather every cell's row.

        Returns:
            [B,C,D,H,W], in the memory format `torch.channels_last_3d`.

        Examples:
            >>> et.SparseVolume(torch.zeros(1, 4, 5, 6, dtype=torch.int32), torch.rand(1, 3)).to_dense().shape
            torch.Size([1, 3, 4, 5, 6])
        """
        return self.values.index_select(0, self.index.flatten()).unflatten(0, self.index.shape).movedim(-1, 1)

    def to(self, device: torch.device | str) -> "SparseVolume":
        """Move the index and the table to a device.

        Args:
            device: the target device.

        Returns:
            A volume on `device`.

        Examples:
            >>> et.SparseVolume(torch.zeros(1, 1, 1, 1, dtype=torch.int32), torch.rand(1, 3)).to("cpu").values.device
            device(type='cpu')
        """
        values = self.values.to(device)
        return SparseVolume(self.index.to(values.device), values)


def get_values(volume: Tensor | SparseVolume) -> Tensor:
    """Return the floating-point tensor that stores `volume`: itself, or its table."""
    return volume.values if isinstance(volume, SparseVolume) else volume
