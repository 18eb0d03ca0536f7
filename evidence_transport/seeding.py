"""Seeded random number generation that does not modify PyTorch's process-wide generator."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import init
from torch.overrides import TorchFunctionMode

_FACTORIES = {torch.rand, torch.randn, torch.randint, torch.randperm, torch.normal, torch.multinomial, torch.bernoulli}
_METHODS = {Tensor.uniform_, Tensor.normal_, Tensor.random_, Tensor.bernoulli_, Tensor.exponential_, Tensor.multinomial}
_INITIALIZERS = {init.uniform_, init.normal_, init.kaiming_uniform_}  # a mode does not intercept their inner calls
_FUNCTIONS_WITH_GENERATOR = _FACTORIES | _METHODS | _INITIALIZERS


class _GeneratorMode(TorchFunctionMode):
    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self.generator = generator

    def __torch_function__(
        self,
        function: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = dict(kwargs or {})
        if function is torch.rand_like:
            return torch.empty_like(*args, **options).uniform_(generator=self.generator)
        if function is torch.randn_like:
            return torch.empty_like(*args, **options).normal_(generator=self.generator)
        if function in _FUNCTIONS_WITH_GENERATOR and options.get("generator") is None:
            options["generator"] = self.generator
        return function(*args, **options)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """In this thread, create tensors on the CPU, with the random numbers that `torch.manual_seed(seed)` would give."""
    with torch.device("cpu"), _GeneratorMode(torch.Generator().manual_seed(seed)):
        yield
