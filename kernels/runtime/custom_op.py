"""Registration of kernel launchers as differentiable PyTorch custom operators."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, get_type_hints

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from ...derivatives import compute_second_derivative
from ..device.memory import StridedTensor

NONE_DTYPE = torch.int8  # a custom op returns only tensors, so an empty tensor of this dtype encodes None
_EAGER_TENSOR_TYPES = (Tensor, torch.nn.Parameter)


def as_strided_argument(tensor: Tensor | None) -> StridedTensor | None:
    return None if tensor is None else StridedTensor(tensor, tensor.stride())


def make_contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def empty_contiguous_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def is_traced(tensor: Tensor) -> bool:
    """Return whether a call on `tensor` is being traced, and so must go through the dispatcher."""
    return (
        torch.compiler.is_compiling()
        or type(tensor) not in _EAGER_TENSOR_TYPES
        or tensor.is_meta
        or is_in_torch_dispatch_mode()
    )


def run_on_device(launcher: Callable[..., None], inputs: Any, *arguments: Any) -> None:
    """Call `launcher` with the device of `inputs[0]` as the current CUDA device."""
    if inputs[0].is_cuda and inputs[0].get_device() != torch.cuda.current_device():
        with torch.cuda.device(inputs[0].device):
            return launcher(inputs, *arguments)
    return launcher(inputs, *arguments)


def register_custom_op(
    name: str,
    parameters: Mapping[str, Any],
    implementation: Callable[..., Any],
    fake_implementation: Callable[..., Any],
) -> Any:
    """Register `torch.ops.evidence_transport.<name>`, whose schema is inferred from the types in `parameters`."""

    def prototype() -> None: ...

    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameter_list = [inspect.Parameter(name, kind, annotation=hint) for name, hint in parameters.items()]
    prototype.__signature__ = inspect.Signature(parameter_list, return_annotation=list[Tensor])  # type: ignore[attr-defined]
    schema = torch.library.infer_schema(prototype, mutates_args=())
    op = torch.library.custom_op(f"evidence_transport::{name}", implementation, mutates_args=(), schema=schema)
    op.register_fake(fake_implementation)
    return op


def encode_optional_tensors(tensors: Sequence[Tensor | None], like: Tensor) -> list[Tensor]:
    return [like.new_empty(0, dtype=NONE_DTYPE) if tensor is None else tensor for tensor in tensors]


def decode_optional_tensors(tensors: Sequence[Tensor]) -> list[Tensor | None]:
    return [None if tensor.dtype == NONE_DTYPE else tensor for tensor in tensors]


# Autograd: saved tensors, gradient selection and double backward.


@dataclass(frozen=True)
class BackwardSpec:
    """The specification of an operator's backward pass.

    Attributes:
        launcher: `(inputs, saved, grad_outputs, grad_inputs)` fills the gradients in `grad_inputs` that are not None.
            `saved` and `grad_outputs` have the type of the outputs, with None for unsaved or unused entries. The fields
            of `grad_inputs` name the differentiable inputs.
        outputs: the names of the differentiable outputs.
        saved: the names of the outputs that `launcher` reads.
        output_dependencies: maps each input that affects only one output to that output.
        preserve_layout: the volumes whose gradient is channels-last if they are. Other gradients are contiguous.
        double_backward: `(inputs, grad_outputs, cotangents)` returns the gradients of the differentiable inputs and of
            `grad_outputs`, given those of `grad_inputs`. It need not be differentiable. If it is None, and for higher
            orders, the reference registered in `derivatives` is differentiated.
    """

    launcher: Callable[..., None]
    outputs: tuple[str, ...]
    saved: tuple[str, ...] = ()
    output_dependencies: Mapping[str, str] = field(default_factory=dict)
    preserve_layout: tuple[str, ...] = ()
    double_backward: Callable[..., tuple[Sequence[Any], Sequence[Any]]] | None = None


class AutogradRule:
    """An operator's autograd formula. Its backward pass is registered as the custom op `<name>_backward`."""

    def __init__(self, name: str, operator: Any, backward: BackwardSpec) -> None:
        self.inputs, self.outputs, self.launcher = operator.inputs, operator.outputs, backward.launcher
        self.grad_inputs = get_type_hints(backward.launcher)["grad_inputs"]
        hints, outputs = get_type_hints(self.inputs), self.outputs._fields
        self.tensor_indices = [index for index, kind in enumerate(hints.values()) if kind in (Tensor, Tensor | None)]
        self.differentiable_indices = [self.inputs._fields.index(name) for name in self.grad_inputs._fields]
        self.name, self.double_backward = name, backward.double_backward
        self.preserve_layout = [name in backward.preserve_layout for name in self.grad_inputs._fields]
        self.is_saved = [name in backward.saved for name in outputs]
        self.non_differentiable_indices = [index for index, name in enumerate(outputs) if name not in backward.outputs]
        dependent_outputs = (backward.output_dependencies.get(name) for name in self.grad_inputs._fields)
        self.dependent_output_indices = [None if name is None else outputs.index(name) for name in dependent_outputs]

        hints |= {f"{kind}_{name}": Tensor | None for kind in ("saved", "grad") for name in outputs}
        self.op = register_custom_op(
            f"{name}_backward", hints | {"needs_input_grad": Sequence[bool]}, self._run_traced, self._run_fake
        )
        self.op.register_autograd(self._run_double_backward, setup_context=self._setup_double_backward_context)
        operator.op.register_autograd(self.backward, setup_context=self._setup_traced_context)

    def save_context(self, ctx: Any, inputs: Sequence[Any], outputs: Sequence[Tensor | None]) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *[outputs[index] for index in self.non_differentiable_indices if outputs[index] is not None]
        )
        saved = [output if is_saved else None for output, is_saved in zip(outputs, self.is_saved, strict=True)]
        ctx.save_for_backward(*saved, *[inputs[index] for index in self.tensor_indices])
        ctx.non_tensor_inputs = list(inputs)
        for index in self.tensor_indices:
            ctx.non_tensor_inputs[index] = None

    def backward(self, ctx: Any, grad_outputs: Sequence[Tensor | None]) -> tuple[Tensor | None, ...]:
        tensors, inputs, needs_input_grad = ctx.saved_tensors, ctx.non_tensor_inputs.copy(), ctx.needs_input_grad
        saved, results = tensors[: len(self.is_saved)], [None] * len(needs_input_grad)
        for index, tensor in zip(self.tensor_indices, tensors[len(saved) :], strict=True):
            inputs[index] = tensor
        is_output_used = [grad is not None and grad.dtype != NONE_DTYPE for grad in grad_outputs]
        for index in self.non_differentiable_indices:
            is_output_used[index] = False
        pairs = zip(self.differentiable_indices, self.dependent_output_indices, strict=True)
        gradient_mask = [
            needs_input_grad[index] and (output is None or is_output_used[output]) for index, output in pairs
        ]
        if torch.is_grad_enabled() and gradient_mask.count(True) > 1:  # e.g. for an eikonal loss
            candidates = zip(self.differentiable_indices, gradient_mask, strict=True)
            gradient_mask = [
                is_needed and _is_gradient_requested(ctx, inputs, index) for index, is_needed in candidates
            ]
        if True in is_output_used and True in gradient_mask:
            grads = [grad if is_used else None for grad, is_used in zip(grad_outputs, is_output_used, strict=True)]
            grad_inputs = self.compute_gradients(inputs, saved, grads, gradient_mask)
            for index, grad in zip(self.differentiable_indices, grad_inputs, strict=True):
                results[index] = grad
        return tuple(results)

    def compute_gradients(
        self, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any], gradient_mask: Sequence[bool]
    ) -> Any:
        if torch.is_grad_enabled() or is_traced(inputs[0]):
            return decode_optional_tensors(self.op(*inputs, *saved, *grads, gradient_mask))
        return self._run_backward(inputs, saved, grads, gradient_mask)

    def _allocate_gradients(self, inputs: Sequence[Any], gradient_mask: Sequence[bool]) -> Any:
        entries = zip(self.differentiable_indices, self.preserve_layout, gradient_mask, strict=True)
        return self.grad_inputs._make(
            [_allocate_gradient(inputs[i], preserve) if is_required else None for i, preserve, is_required in entries]
        )

    def _run_backward(
        self, inputs: Sequence[Any], saved: Sequence[Any], grads: Sequence[Any], gradient_mask: Sequence[bool]
    ) -> Any:
        grad_inputs = self._allocate_gradients(inputs, gradient_mask)
        make_outputs = self.outputs._make
        run_on_device(self.launcher, self.inputs._make(inputs), make_outputs(saved), make_outputs(grads), grad_inputs)
        return grad_inputs

    def _setup_traced_context(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        self.save_context(ctx, inputs[:-1], decode_optional_tensors(output))

    def _run_traced(self, *arguments: Any) -> list[Tensor]:
        *tensors, gradient_mask = arguments
        count = len(self.is_saved)
        inputs, saved, grads = tensors[: -2 * count], tensors[-2 * count : -count], tensors[-count:]
        return encode_optional_tensors(self._run_backward(inputs, saved, grads, gradient_mask), inputs[0])

    def _run_fake(self, *arguments: Any) -> list[Tensor]:
        return encode_optional_tensors(self._allocate_gradients(arguments, gradient_mask=arguments[-1]), arguments[0])

    def _setup_double_backward_context(self, ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[value if isinstance(value, Tensor) else None for value in inputs])
        ctx.non_tensor_inputs = [None if isinstance(value, Tensor) else value for value in inputs]

    def _run_double_backward(self, ctx: Any, cotangents: Sequence[Tensor | None]) -> tuple[Any, ...]:
        *arguments, gradient_mask = [
            value if tensor is None else tensor
            for tensor, value in zip(ctx.saved_tensors, ctx.non_tensor_inputs, strict=True)
        ]
        first_grad_index = len(arguments) - len(self.is_saved)
        inputs = self.inputs._make(arguments[: first_grad_index - len(self.is_saved)])
        grad_outputs = arguments[first_grad_index:]
        grad_grad_inputs = self.grad_inputs._make(
            [grad if is_required else None for grad, is_required in zip(cotangents, gradient_mask, strict=True)]
        )
        if self.double_backward is None or torch.is_grad_enabled():
            input_gradients, grad_output_gradients = compute_second_derivative(
                self.name, inputs, grad_outputs, grad_grad_inputs._asdict()
            )
        else:
            input_gradients, grad_output_gradients = self.double_backward(
                inputs, self.outputs._make(grad_outputs), grad_grad_inputs
            )
        gradients_by_index = dict(zip(self.differentiable_indices, input_gradients, strict=True))
        gradients_by_index.update(enumerate(grad_output_gradients, first_grad_index))
        return *[gradients_by_index.get(index) for index in range(len(arguments))], None


class EagerFunction(torch.autograd.Function):
    """The autograd function of eager calls, which bypass the dispatcher. Its last argument is the operator."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor | None, ...]:
        *inputs, operator = arguments
        outputs = operator.run(inputs, True)
        ctx.autograd = operator.autograd
        ctx.autograd.save_context(ctx, inputs, outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.autograd.backward(ctx, grad_outputs)


def _is_gradient_requested(ctx: Any, inputs: Sequence[Any], index: int) -> bool:
    """Return whether this backward pass uses the gradient of `inputs[index]`, which `needs_input_grad` omits."""
    node, _ = ctx.next_functions[sum(isinstance(value, Tensor) for value in inputs[:index])]
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # raised for a leaf that is among the inputs of `torch.autograd.grad`
        return True


def _allocate_gradient(tensor: Tensor, preserve_layout: bool) -> Tensor:
    channels_last = preserve_layout and tensor.is_contiguous(memory_format=torch.channels_last_3d)
    return torch.empty_like(tensor, memory_format=torch.channels_last_3d if channels_last else torch.contiguous_format)


class CustomOperator:
    """Kernel launchers registered as `torch.ops.evidence_transport.<name>` for `torch.compile` and other tracers.

    Eager calls invoke the launchers directly, because the dispatcher's overhead exceeds that of the launches.

    Args:
        name: the operator's name.
        allocate: `(inputs, training)` returns the uninitialized outputs, with None for those not requested. `training`
            is true if a backward pass may follow. The schema is inferred from the named tuples that annotate `inputs`
            and the return value. The first input is a tensor on the target device.
        launcher: `(inputs, outputs)` fills the outputs.
        backward: the backward pass, or None for a non-differentiable operator.
    """

    def __init__(
        self,
        name: str,
        allocate: Callable[..., Any],
        launcher: Callable[..., None],
        backward: BackwardSpec | None = None,
    ) -> None:
        self.allocate, self.launcher, hints = allocate, launcher, get_type_hints(allocate)
        self.inputs, self.outputs = hints["inputs"], hints["return"]
        self.op = register_custom_op(
            name, get_type_hints(self.inputs) | {"training": bool}, self._run_traced, self._run_fake
        )
        self.differentiable_indices: list[int] = []
        if backward is not None:
            self.autograd = AutogradRule(name, self, backward)
            self.differentiable_indices = self.autograd.differentiable_indices

    def __call__(self, *inputs: Any) -> Any:
        training = False
        if torch.is_grad_enabled():
            for index in self.differentiable_indices:
                training = training or (inputs[index] is not None and inputs[index].requires_grad)
        if is_traced(inputs[0]):
            return self.outputs(*decode_optional_tensors(self.op(*inputs, training)))
        if training:
            return self.outputs._make(EagerFunction.apply(*inputs, self))
        return self.run(inputs, False)

    def compute_gradients(
        self, inputs: Sequence[Any], grad_outputs: Sequence[Any], gradient_mask: Sequence[bool]
    ) -> Sequence[Any]:
        """Run only the backward pass, for the inputs selected by `gradient_mask`. No output may be saved."""
        return self.autograd.compute_gradients(inputs, [None] * len(grad_outputs), grad_outputs, gradient_mask)

    def run(self, inputs: Sequence[Any], training: bool) -> Any:
        """Allocate and compute the outputs, without autograd or tracing."""
        named_inputs = self.inputs._make(inputs)
        outputs = self.allocate(named_inputs, training)
        run_on_device(self.launcher, named_inputs, outputs)
        return outputs

    def _run_traced(self, *arguments: Any) -> list[Tensor]:
        *inputs, training = arguments
        return encode_optional_tensors(self.run(inputs, training), inputs[0])

    def _run_fake(self, *arguments: Any) -> list[Tensor]:
        *inputs, training = arguments
        return encode_optional_tensors(self.allocate(self.inputs._make(inputs), training), inputs[0])
