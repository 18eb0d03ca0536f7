"""A multilayer perceptron."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from evidence_transport.arguments import Activations, MLPShape
from evidence_transport.precision import upcast

ACTIVATIONS: dict[str | None, Callable[[Tensor, float], Tensor]] = {
    "relu": lambda x, beta: x.relu_(),
    "leaky_relu": lambda x, beta: functional.leaky_relu(x),
    "silu": lambda x, beta: functional.silu(x),
    "softplus": functional.softplus,
    "sigmoid": lambda x, beta: torch.sigmoid(x),
    "tanh": lambda x, beta: torch.tanh(x),
    "exp": lambda x, beta: torch.exp(x),
    "sine": lambda x, beta: torch.sin(x),
    # exp(asinh(y / 2)) is (y + sqrt(y^2 + 4)) / 2, and does not cancel for negative y.
    "squareplus": lambda x, beta: torch.exp(torch.asinh(upcast(x) * (beta / 2))) / beta,
    None: lambda x, beta: x,
}


def apply_mlp(
    inputs: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None],
    activations: Activations,
    dtype: torch.dtype,
) -> Tensor:
    """Apply the layers to `inputs` [...,I] with products in `dtype`. Returns [...,O]."""
    names = [activations.hidden] * (len(weights) - 1) + [activations.output]
    hidden = _convert(inputs, dtype).contiguous()  # on other strides, `linear` rounds before it adds the bias
    for weight, bias, name in zip(weights, biases, names, strict=True):
        hidden = functional.linear(
            hidden, _convert(weight, dtype), None if bias is None else _convert(bias, dtype).contiguous()
        )
        hidden = _convert(ACTIVATIONS[name](hidden, activations.beta), dtype)
    return hidden


def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def apply_packed_mlp(
    inputs: Tensor,
    parameters: Tensor,
    shape: MLPShape,
    activations: Activations,
    dtype: torch.dtype,
    loss_scale: float,
    *,
    apply_mlp: Callable[..., Tensor] = apply_mlp,
) -> Tensor:
    """`apply_mlp` for flat `parameters`. A `loss_scale` requests gradients that do not underflow, which FP32 gives."""
    layers = shape.get_layer_shapes()
    bias_sizes = [rows for rows, _ in layers] if shape.has_biases else []
    parts = parameters.split([rows * columns for rows, columns in layers] + bias_sizes)
    weights = [part.reshape(layer) for part, layer in zip(parts, layers, strict=False)]
    biases = parts[len(layers) :] or [None] * len(layers)
    product_dtype = dtype if loss_scale == 1 else torch.promote_types(dtype, torch.float32)
    return apply_mlp(inputs, weights, biases, activations, product_dtype).to(dtype)
