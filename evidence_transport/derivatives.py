"""Higher derivatives of a kernel, computed by differentiating its reference.

The backends do not import each other, so `ops` registers each reference here under its kernel operator's name. The
registry is read only during a second backward pass.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

Reference = Callable[[Any], Tensor | Sequence[Tensor | None]]

_references: dict[str, Reference] = {}


def register_reference(name: str, reference: Reference) -> None:
    """Provide the higher derivatives of the kernel operator `name`.

    Args:
        reference: maps the operator's `Inputs` named tuple to its leading outputs, in order, or to its first output.
    """
    _references[name] = reference


def compute_second_derivative(
    name: str, inputs: Any, grad_outputs: Sequence[Tensor | None], cotangents: Mapping[str, Tensor | None]
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """The backward pass of an operator's backward pass. In grad mode the results are differentiable.

    Args:
        inputs: the operator's `Inputs` named tuple.
        grad_outputs: the gradients that the first backward pass received; None for an unused output.
        cotangents: for each differentiable input's name, the gradient of that input's gradient, or None.

    Returns:
        The gradients of the inputs that `cotangents` names, and those of `grad_outputs`.
    """
    if name not in _references:
        raise NotImplementedError(f"{name} has no second derivative, because no reference is registered for it")
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Aliases make these partial derivatives, even where one argument was computed from another.
        variables = {field: _create_alias(getattr(inputs, field)) for field in cotangents}
        weights = [_create_alias(grad) for grad in grad_outputs]
        outputs = _references[name](inputs._replace(**variables))
        outputs = [outputs] if isinstance(outputs, Tensor) else outputs
        selected = [None if cotangent is None else variables[field] for field, cotangent in cotangents.items()]
        first = _compute_vjp(outputs, weights, selected, create_graph=True)
        second = _compute_vjp(first, [*cotangents.values()], [*variables.values(), *weights], create_graph)
    return second[: len(variables)], second[len(variables) :]


def _create_alias(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.view_as(tensor)


def _compute_vjp(
    outputs: Sequence[Tensor | None],
    weights: Sequence[Tensor | None],
    variables: Sequence[Tensor | None],
    create_graph: bool,
) -> list[Tensor | None]:
    """`torch.autograd.grad`, skipping every tensor that is None or does not require a gradient."""
    pairs = zip(outputs, weights, strict=False)
    terms = [(out, weight) for out, weight in pairs if out is not None and out.requires_grad and weight is not None]
    active = {index: value for index, value in enumerate(variables) if value is not None and value.requires_grad}
    if not terms or not active:
        return [None] * len(variables)
    roots, grad_roots = zip(*terms, strict=True)
    grads = torch.autograd.grad(roots, [*active.values()], grad_roots, create_graph=create_graph, allow_unused=True)
    by_index = dict(zip(active, grads, strict=True))
    return [by_index.get(index) for index in range(len(variables))]
