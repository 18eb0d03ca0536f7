"""The modules of tiny-cuda-nn's PyTorch binding."""

import gc
import warnings
from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...arguments import Activations, MLPShape
from ...geometry.validation import check_shape
from ...ops.mlp import apply_packed_mlp
from ...ops.validation import check_count, check_type
from .encodings import Config, Identity, create_encoding, get_count, get_option, round_up

ALIGNMENT = 16  # of a network's input and output widths
LOSS_SCALE = 128.0
BETA = 10.0  # of Softplus and Squareplus
NETWORKS = ("FullyFusedMLP", "CutlassMLP", "MegakernelMLP", "MLP")
ACTIVATIONS = {
    "None": None,
    "ReLU": "relu",
    "LeakyReLU": "leaky_relu",
    "SiLU": "silu",
    "Exponential": "exp",
    "Sigmoid": "sigmoid",
    "Sine": "sine",
    "Squareplus": "squareplus",
    "Softplus": "softplus",
    "Tanh": "tanh",
}


def free_temporary_memory() -> None:
    """Collect garbage, and release the unused memory of PyTorch's GPU allocator."""
    gc.collect()
    torch.cuda.empty_cache()


def supports_jit_fusion() -> bool:
    """Return False: an encoding and its network are separate kernels, whatever `jit_fusion` is set to."""
    return False


class Module(nn.Module):
    """The base class. Its only parameter is `params`: flat FP32, on the current GPU if there is one.

    Attributes:
        loss_scale: the factor by which a network's backward pass scales FP16 gradients, and then unscales them.
        jit_fusion: has no effect.
    """

    n_input_dims: int
    n_output_dims: int

    def __init__(self, n_input_dims: int, encoding_config: Config, seed: int, dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.n_input_dims, self.seed = check_count("n_input_dims", n_input_dims, 1), check_count("seed", seed, 0)
        self.jit_fusion, self.dtype = False, dtype
        self.loss_scale = 1.0 if dtype == torch.float32 else LOSS_SCALE
        self._encoding = create_encoding(self.n_input_dims, encoding_config)

    def _initialize_params(self, matrix_shapes: list[tuple[int, int]]) -> None:
        """Draw the network's matrices, Xavier uniform, and then the encoding's parameters."""
        generator = torch.Generator("cpu").manual_seed(self.seed)
        matrices = [torch.empty(shape, dtype=torch.float32, device="cpu") for shape in matrix_shapes]
        parts = [nn.init.xavier_uniform_(matrix, generator=generator).flatten() for matrix in matrices]
        self.params = nn.Parameter(torch.cat([*parts, self._encoding.draw_parameters(generator)]))
        self.to("cuda" if torch.cuda.is_available() else "cpu")

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the outputs: FP16 on a GPU and FP32 on a CPU, unless another is assigned."""
        return self._dtype or (torch.float16 if self.params.is_cuda else torch.float32)

    @dtype.setter
    def dtype(self, dtype: torch.dtype | None) -> None:
        if dtype not in (None, torch.float16, torch.float32):
            raise ValueError(f"dtype must be torch.float16, torch.float32 or None, not {dtype}")
        self._dtype = dtype

    def _prepare_inputs(self, x: Tensor) -> Tensor:
        check_shape("x", x, "N", self.n_input_dims)
        if x.device != self.params.device:
            warnings.warn(
                f"x is on {x.device} and is copied to {self.params.device}, the device of params", stacklevel=2
            )
            x = x.to(self.params.device)
        return x

    def extra_repr(self) -> str:
        sizes = f"n_input_dims={self.n_input_dims}, n_output_dims={self.n_output_dims}"
        return f"{sizes}, seed={self.seed}, dtype={self.dtype}"


class Encoding(Module):
    """An input encoding, which maps [N, `n_input_dims`] to [N, `n_output_dims`].

    Args:
        n_input_dims: the number of input columns.
        encoding_config: its `otype` is a grid, SphericalHarmonics, Frequency, Identity, OneBlob or Composite.
        seed: the random seed of the initial `params`.
        dtype: the dtype of the outputs, FP16 or FP32. None is FP16 on a GPU and FP32 on a CPU.

    Raises:
        ValueError: if `dtype` or a value in `encoding_config` is not supported.
    """

    def __init__(
        self, n_input_dims: int, encoding_config: Config, seed: int = 1337, dtype: torch.dtype | None = None
    ) -> None:
        super().__init__(n_input_dims, encoding_config, seed, dtype)
        self.encoding_config, self.n_output_dims = encoding_config, self._encoding.size
        self._initialize_params([])

    def forward(self, x: Tensor) -> Tensor:
        return self._encoding(self._prepare_inputs(x).float(), self.params.float(), self.n_output_dims, self.dtype)


class _EncodedNetwork(Module):
    def __init__(
        self, n_input_dims: int, n_output_dims: int, encoding_config: Config, network_config: Config, seed: int
    ) -> None:
        super().__init__(n_input_dims, encoding_config, seed)
        check_type("network_config", network_config, Mapping)
        get_option(network_config, "otype", "MLP", dict.fromkeys(NETWORKS))
        self.n_output_dims, self.network_config = check_count("n_output_dims", n_output_dims, 1), network_config
        self._shape = MLPShape(
            input_size=round_up(self._encoding.size, ALIGNMENT),
            width=get_count(network_config, "n_neurons", 128),
            output_size=round_up(self.n_output_dims, ALIGNMENT),
            hidden_count=get_count(network_config, "n_hidden_layers", 5, 0),
            has_biases=False,
        )
        hidden = get_option(network_config, "activation", "ReLU", ACTIVATIONS)
        output = get_option(network_config, "output_activation", "None", ACTIVATIONS)
        self._activations = Activations(hidden, output, BETA)
        self._initialize_params(self._shape.get_layer_shapes())

    def _apply_network(self, x: Tensor) -> Tensor:
        """Encode `x` and apply the MLP. Features keep the dtype of `x`, so FP32 gradients do not underflow."""
        weights, table_size = self.params.float(), self._encoding.parameter_count
        weights, table = (
            weights.split([len(weights) - table_size, table_size]) if table_size else (weights, weights[:0])
        )
        features = self._encoding(x, table, self._shape.input_size, x.dtype)
        settings = self._shape, self._activations, self.n_output_dims
        loss_scale = self.loss_scale if self.dtype == torch.float16 else 1.0
        return apply_packed_mlp(features, weights, *settings, dtype=self.dtype, loss_scale=loss_scale)


class NetworkWithInputEncoding(_EncodedNetwork):
    """An encoding and then a network. `params` holds the network's matrices first.

    Args:
        n_input_dims: the number of input columns.
        n_output_dims: the number of output columns.
        encoding_config: as for `Encoding`.
        network_config: as for `Network`.
        seed: the random seed of the initial `params`.

    Raises:
        ValueError: if a value in either config is not supported.
    """

    def __init__(
        self, n_input_dims: int, n_output_dims: int, encoding_config: Config, network_config: Config, seed: int = 1337
    ) -> None:
        super().__init__(n_input_dims, n_output_dims, encoding_config, network_config, seed)
        self.encoding_config = encoding_config

    def forward(self, x: Tensor) -> Tensor:
        return self._apply_network(self._prepare_inputs(x).float())


class Network(_EncodedNetwork):
    """An MLP without biases, which maps [N, `n_input_dims`] to [N, `n_output_dims`]. Its input is padded with ones.

    Args:
        n_input_dims: the number of input columns.
        n_output_dims: the number of output columns.
        network_config: `otype`, `n_neurons`, `n_hidden_layers`, `activation` and `output_activation`.
        seed: the random seed of the initial `params`.

    Raises:
        ValueError: if a value in `network_config` is not supported.
    """

    def __init__(self, n_input_dims: int, n_output_dims: int, network_config: Config, seed: int = 1337) -> None:
        super().__init__(n_input_dims, n_output_dims, {"otype": "Identity"}, network_config, seed)
        self._encoding = Identity(self.n_input_dims, {}, copies_inputs=False)  # only the MLP reads its result

    def forward(self, x: Tensor) -> Tensor:
        x = self._prepare_inputs(x)
        return self._apply_network(x if x.dtype == self.dtype else x.float())
