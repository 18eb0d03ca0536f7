"""Fused multilayer perceptrons."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType

import torch
from torch import Tensor

from .. import reference
from ..arguments import Activations, MLPShape
from ..geometry.validation import check_float, check_same_device
from . import reference_backend
from .backend import select_backend
from .validation import check_positive

MAX_FUSED_WIDTH = 128


def apply_mlp(
    inputs: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor | None] | None = None,
    *,
    activation: str | None = "relu",
    output_activation: str | None = None,
    beta: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    """Apply a multilayer perceptron. Differentiable twice in the inputs, weights and biases.

    With hidden widths up to 128, each pass is one kernel that stores no activations. A wider network, or a single
    layer, runs on PyTorch's matrix products.

    Args:
        inputs: [...,I].
        weights: one [outputs, inputs] matrix for each layer, as in `nn.Linear`.
        biases: one [outputs] vector, or None, for each layer.
        activation: of the hidden layers: "relu", "leaky_relu" (slope 0.01), "silu", "softplus", "sigmoid", "tanh",
            "exp", "sine", "squareplus" ((x + sqrt(x^2 + 4))/2) or None.
        output_activation: of the last layer, from the same list.
        beta: softplus and squareplus are f(beta x)/beta, as in `nn.Softplus`.
        backend: "auto", "reference" or "triton".

    Returns:
        [...,O], in the dtype of `inputs`, or in autocast's. Products use that dtype and accumulate in FP32.

    Raises:
        TypeError: if an argument is not a floating-point tensor, or a sequence of them.
        ValueError: if shapes or devices do not match, or an activation is unknown.

    Examples:
        >>> et.apply_mlp(torch.tensor([1.0, -2.0]), [torch.eye(2), torch.ones(1, 2)], [None, torch.tensor([0.5])])
        tensor([1.5000])
    """
    weights, biases = check_layers(inputs, weights, biases)
    activations = check_activations(activation, output_activation, beta)
    width = max([weight.shape[1] for weight in weights[1:]] or [0])
    implementation = _select_implementation(backend, inputs, width)
    if not _is_autocast_enabled(inputs):
        return implementation.apply_mlp(inputs, weights, biases, activations, inputs.dtype)
    dtype = inputs.dtype if inputs.dtype == torch.float64 else torch.get_autocast_dtype(inputs.device.type)
    with _disable_autocast(inputs):
        return implementation.apply_mlp(inputs, weights, biases, activations, dtype)


def apply_packed_mlp(
    inputs: Tensor,
    parameters: Tensor,
    shape: MLPShape,
    activations: Activations,
    output_count: int | None = None,
    *,
    dtype: torch.dtype,
    loss_scale: float = 1.0,
    backend: str = "auto",
) -> Tensor:
    """`apply_mlp` for one flat tensor of parameters, which the kernels read without a copy.

    Args:
        inputs: [...,I].
        parameters: flat, in the order that `MLPShape` describes.
        output_count: the number of leading outputs to return. None returns all.
        dtype: of the products and the result, regardless of autocast.
        loss_scale: the backward kernel multiplies the gradient by this and divides its results by it, so that FP16
            intermediates do not underflow.

    Returns:
        [...,O].
    """
    check_float("inputs", inputs, "...", shape.input_size)
    check_float("parameters", parameters, shape.count_parameters())
    check_same_device(inputs=inputs, parameters=parameters)
    implementation = _select_implementation(backend, inputs, shape.width if shape.hidden_count else 0)
    if (
        output_count
        and output_count < shape.output_size
        and implementation is reference_backend.mlp
        and not shape.has_biases
    ):
        shape = shape._replace(output_size=output_count)  # the unused rows of the last matrix are the last parameters
        parameters = parameters[: shape.count_parameters()]
    with _disable_autocast(inputs):
        outputs = implementation.apply_packed_mlp(inputs, parameters, shape, activations, dtype, float(loss_scale))
    return outputs if output_count in (None, shape.output_size) else outputs[..., :output_count]


def check_layers(
    inputs: Tensor, weights: Sequence[Tensor], biases: Sequence[Tensor | None] | None
) -> tuple[list[Tensor], list[Tensor | None]]:
    """Require layers whose sizes chain from `inputs`, on its device. Returns the weights and biases as lists."""
    check_float("inputs", inputs, "...", "I")
    for name, layers in (("weights", weights), ("biases", biases)):
        if isinstance(layers, Tensor):
            raise TypeError(f"{name} must be a sequence with one tensor for each layer, not a tensor")
    weights = list(weights)
    biases = [None] * len(weights) if biases is None else list(biases)
    if not weights:
        raise ValueError("weights must hold at least one matrix")
    if len(biases) != len(weights):
        raise ValueError(f"biases has {len(biases)} entries but weights has {len(weights)}; use None for no bias")
    size, device = inputs.shape[-1], inputs.device
    for index, (weight, bias) in enumerate(zip(weights, biases, strict=True)):
        shape = weight.shape if isinstance(weight, Tensor) and weight.is_floating_point() else ()
        if len(shape) != 2 or shape[1] != size:  # the general check would take as long as a small layer
            check_float(f"weights[{index}]", weight, "outputs", size)
        if 0 in shape:
            raise ValueError(f"weights[{index}] must have at least one row and one column, not {list(shape)}")
        size = weight.shape[0]
        if bias is not None and not (isinstance(bias, Tensor) and bias.is_floating_point() and bias.shape == (size,)):
            check_float(f"biases[{index}]", bias, size)
        if weight.device != device or (bias is not None and bias.device != device):
            check_same_device(inputs=inputs, **{f"weights[{index}]": weight, f"biases[{index}]": bias})
    return weights, list(biases)


def check_activations(activation: str | None, output_activation: str | None, beta: float) -> Activations:
    """Require known activation names and a positive `beta`."""
    for name, value in (("activation", activation), ("output_activation", output_activation)):
        if value not in reference.mlp.ACTIVATIONS:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, reference.mlp.ACTIVATIONS))}, not {value!r}")
    return Activations(activation, output_activation, check_positive("beta", beta))


def _select_implementation(backend: str, inputs: Tensor, hidden_width: int) -> ModuleType:
    implementation = select_backend(backend, inputs).mlp
    return implementation if 0 < hidden_width <= MAX_FUSED_WIDTH else reference.mlp


def _is_autocast_enabled(inputs: Tensor) -> bool:
    return not inputs.is_meta and torch.is_autocast_enabled("cpu" if inputs.is_cpu else inputs.device.type)


def _disable_autocast(inputs: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(inputs.device.type, enabled=False) if _is_autocast_enabled(inputs) else nullcontext()
