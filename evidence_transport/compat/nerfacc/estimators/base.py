"""The base class of the estimators."""

from typing import Any

import torch
from torch import Tensor, nn


class AbstractEstimator(nn.Module):
    """The base class of nerfacc's estimators and of user-defined ones."""

    _dummy: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_dummy", torch.empty(0), persistent=False)  # tracks `.to(device)`

    @property
    def device(self) -> torch.device:
        return self._dummy.device

    def sampling(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not implement sampling")

    def update_every_n_steps(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError(f"{type(self).__name__} does not implement update_every_n_steps")
