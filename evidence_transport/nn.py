"""Modules for neural fields."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Self

import torch
from torch import Tensor, nn

from .geometry.hash_grid import HashGridLevels
from .ops.hash_grid import check_hash_grid_options, encode_hash_grid
from .ops.mlp import apply_mlp, check_activations
from .ops.validation import check_count, check_type

__all__ = ["FusedMLP", "HashGridEncoding"]

INITIAL_TABLE_RANGE = 1e-4
ACTIVATION_NAMES: dict[type[nn.Module], str] = {
    nn.ReLU: "relu",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Softplus: "softplus",
    nn.Sigmoid: "sigmoid",
    nn.Tanh: "tanh",
}


class HashGridEncoding(nn.Module):
    """`et.encode_hash_grid` with a trainable table, initialized uniformly in [-1e-4, 1e-4].

    Args:
        levels: the L levels. None is `HashGridLevels()`.
        features_per_level: F; 1, 2, 4 or 8.
        interpolation: "linear", "smoothstep" or "nearest".
        backend: "auto", "reference" or "triton".
        device: the device of the table.
        dtype: the dtype of the table.

    Attributes:
        table: the parameter, [levels.entry_count,F].
        out_features: L*F.

    Raises:
        TypeError: if `levels` is not a `HashGridLevels`.
        ValueError: if `features_per_level` or `interpolation` is not supported.

    Examples:
        >>> encoding = et.nn.HashGridEncoding(et.HashGridLevels(level_count=8, log2_table_size=12))
        >>> encoding(torch.rand(5, 3)).shape
        torch.Size([5, 16])
    """

    def __init__(
        self,
        levels: HashGridLevels | None = None,
        features_per_level: int = 2,
        *,
        interpolation: str = "linear",
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.levels = HashGridLevels() if levels is None else levels
        check_type("levels", self.levels, HashGridLevels)
        check_hash_grid_options(check_count("features_per_level", features_per_level, 1), interpolation)
        self.interpolation, self.backend = interpolation, backend
        self.out_features = self.levels.level_count * features_per_level
        self.table = nn.Parameter(torch.empty(self.levels.entry_count, features_per_level, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Reinitialize the table uniformly in [-1e-4, 1e-4]."""
        nn.init.uniform_(self.table, -INITIAL_TABLE_RANGE, INITIAL_TABLE_RANGE)

    def forward(self, points: Tensor, active_levels: int | None = None) -> Tensor:
        """Encode points.

        Args:
            points: [...,D], in the unit cube.
            active_levels: the number of levels to evaluate; the remaining levels output 0. None evaluates all.

        Returns:
            The features, [...,L*F].
        """
        return encode_hash_grid(
            points,
            self.table,
            self.levels,
            interpolation=self.interpolation,
            active_levels=active_levels,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"{self.levels}, features_per_level={self.table.shape[1]}, interpolation={self.interpolation!r}"


class FusedMLP(nn.Module):
    """`et.apply_mlp` with `nn.Linear` layers, whose parameter names are those of the equivalent `nn.Sequential`.

    Args:
        in_features: the input width, I.
        out_features: the output width, O.
        hidden_features: the width of each hidden layer.
        activation: the activation of the hidden layers; `et.apply_mlp` lists the names.
        output_activation: the activation of the last layer.
        beta: the sharpness of softplus and squareplus.
        bias: whether the layers have biases.
        backend: "auto", "reference" or "triton".
        device: the device of the parameters.
        dtype: the dtype of the parameters. Products use the dtype of the inputs, or autocast's.

    Raises:
        ValueError: if a size is below 1, or an activation is unknown.

    Examples:
        >>> et.nn.FusedMLP(32, 3, [64, 64], output_activation="sigmoid")(torch.rand(5, 32)).shape
        torch.Size([5, 3])
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden_features: Sequence[int] = (64, 64),
        *,
        activation: str | None = "relu",
        output_activation: str | None = None,
        beta: float = 1.0,
        bias: bool = True,
        backend: str = "auto",
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_type("hidden_features", hidden_features, Sequence)
        self.in_features = check_count("in_features", in_features, 1)
        self.out_features = check_count("out_features", out_features, 1)
        widths = [check_count("hidden_features", width, 1) for width in hidden_features]
        self.activation, self.output_activation, self.beta = check_activations(activation, output_activation, beta)
        self.backend = backend
        for index, sizes in enumerate(pairwise([self.in_features, *widths, self.out_features])):
            self.add_module(str(2 * index), nn.Linear(*sizes, bias=bias, device=device, dtype=dtype))

    @classmethod
    def from_sequential(cls, sequential: nn.Sequential, *, backend: str = "auto") -> Self:
        """Fuse linear layers and their activations. The result shares the layers, and has the same state dict.

        Parametrizations of the layers apply, but their hooks do not run.

        Args:
            sequential: `nn.Linear` layers, each followed by at most one `nn.ReLU`, `nn.LeakyReLU` (slope 0.01),
                `nn.SiLU`, `nn.Softplus`, `nn.Sigmoid` or `nn.Tanh`. All hidden layers need the same activation.
            backend: "auto", "reference" or "triton".

        Returns:
            A `FusedMLP` that computes the same function.

        Raises:
            ValueError: if `sequential` contains an unsupported module, or its modules are in an unsupported order.

        Examples:
            >>> layers = torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2)
            >>> list(et.nn.FusedMLP.from_sequential(torch.nn.Sequential(*layers)).state_dict())
            ['0.weight', '0.bias', '2.weight', '2.bias']
        """
        check_type("sequential", sequential, nn.Sequential)
        layers: dict[str, nn.Linear] = {}
        activations: list[str | None] = []
        for key, module in sequential._modules.items():  # `named_children` would skip a repeated activation
            if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
                if module._forward_pre_hooks:
                    raise ValueError(f"sequential[{key}] has a forward pre-hook; use nn.utils.parametrizations instead")
                layers[key] = module
                activations.append(None)
            elif type(module) in ACTIVATION_NAMES and _has_supported_options(module):
                if not activations or activations[-1] is not None:
                    raise ValueError(f"sequential[{key}] = {module} does not follow an nn.Linear")
                activations[-1] = ACTIVATION_NAMES[type(module)]
            elif type(module) is not nn.Identity:
                raise ValueError(f"sequential[{key}] = {module} is not supported; see FusedMLP.from_sequential")
        betas = {module.beta for module in sequential if isinstance(module, nn.Softplus)} or {1.0}
        if not layers:
            raise ValueError("sequential must hold at least one nn.Linear")
        if len(set(activations[:-1])) > 1:
            raise ValueError(f"the hidden layers must share one activation, not {activations[:-1]}")
        if len(betas) > 1:
            raise ValueError(f"the nn.Softplus modules must share one beta, not {sorted(betas)}")
        linears = list(layers.values())
        sizes = linears[0].in_features, linears[-1].out_features, ()
        fused = cls(
            *sizes, activation=activations[0], output_activation=activations[-1], beta=betas.pop(), device="meta"
        )
        fused.backend = backend
        fused._modules.clear()
        for key, layer in layers.items():
            fused.add_module(key, layer)
        return fused

    def forward(self, inputs: Tensor) -> Tensor:
        """Apply the network.

        Args:
            inputs: [...,I].

        Returns:
            The outputs, [...,O].
        """
        layers = [layer for layer in self._modules.values() if isinstance(layer, nn.Linear)]
        return apply_mlp(
            inputs,
            [layer.weight for layer in layers],
            [layer.bias for layer in layers],
            activation=self.activation,
            output_activation=self.output_activation,
            beta=self.beta,
            backend=self.backend,
        )

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, output_activation={self.output_activation!r}, beta={self.beta}"


def _has_supported_options(module: nn.Module | None) -> bool:
    """Return whether an activation's options keep it within rounding of the function that `apply_mlp` computes."""
    return getattr(module, "negative_slope", 0.01) == 0.01 and getattr(module, "threshold", 20) >= 20
