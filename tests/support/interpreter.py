"""Run the kernels on the CPU, bounds-checking every memory access. Uses Triton's internals."""

import dataclasses
import functools
from contextlib import ExitStack, contextmanager
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from evidence_transport.kernels.runtime import launch

Builder = interpreter.InterpreterBuilder
get_interpreted_function = functools.cache(interpreter.InterpretedFunction)
# For each builder method that accesses memory, the argument indices of its pointers and its mask.
ACCESS_ARGUMENT_INDICES = {"create_masked_load": (0, 1), "create_masked_store": (0, 2), "create_atomic_rmw": (1, 3)}


def get_address_ranges(arguments):
    for argument in arguments:
        if isinstance(argument, tuple):
            yield from get_address_ranges(argument)
        elif isinstance(argument, torch.Tensor) and argument.numel():
            max_offset = sum(
                (size - 1) * stride for size, stride in zip(argument.shape, argument.stride(), strict=True)
            )
            yield argument.data_ptr(), argument.data_ptr() + (max_offset + 1) * argument.element_size()


def add_bounds_check(name, ranges):
    access, (pointer_index, mask_index) = getattr(Builder, name), ACCESS_ARGUMENT_INDICES[name]

    def check_memory_access(builder, *args, **kwargs):
        addresses = args[pointer_index].data
        assert args[mask_index].data.dtype == bool, "Triton 3.9 rejects non-boolean masks; use `as_mask`"
        active_addresses = addresses[np.broadcast_to(args[mask_index].data, addresses.shape)]
        if active_addresses.size:
            low = int(active_addresses.min())
            high = int(active_addresses.max()) + args[pointer_index].get_element_ty().primitive_bitwidth // 8
            if not any(start <= low and high <= end for start, end in ranges):
                raise IndexError(f"{name} is out of bounds of its tensor in program {builder.grid_idx}")
        return access(builder, *args, **kwargs)

    return check_memory_access


def memoize_initializer(initialize, get_key):
    """Return an `__init__` that copies the attributes of the first object with the same key.

    Constructing types otherwise takes half of the interpreter's run time.
    """
    cache = {}

    def initialize_from_cache(self, *args):
        cache_key, instance_attributes = get_key(*args)
        if cache_key not in cache:
            initialize(self, *args)
            cache[cache_key] = dict(vars(self))
        vars(self).update(cache[cache_key], **instance_attributes)

    return initialize_from_cache


def broadcast_operands(semantic, left, right, fallback=TritonSemantic.broadcast_impl_value):
    same = left.handle.data.shape == right.handle.data.shape
    return (left, right) if same and left.type.is_block() == right.type.is_block() else fallback(semantic, left, right)


def get_numpy_dtype(triton_type, lookup=interpreter._get_np_dtype, cache={}):  # noqa: B006
    return (
        cache[triton_type.name]
        if triton_type.name in cache
        else cache.setdefault(triton_type.name, lookup(triton_type))
    )


def get_block_key(triton_type, shape):
    return (triton_type.name, *map(int, shape)), {}


def make_fast_arithmetic(name, operation):
    """Return a patch that calls NumPy directly if no operand needs a cast and one has the result's shape.

    This reduces the interpreter's run time by a quarter.
    """
    fallback = getattr(TritonSemantic, name)

    def apply_operation(semantic, left, right, *options, **kwargs):
        tensor_operand, other = (left, right) if type(left) is tl.tensor else (right, left)
        if type(tensor_operand) is not tl.tensor or tensor_operand.dtype.name not in ("fp32", "int32", "int64"):
            return fallback(semantic, left, right, *options, **kwargs)
        if type(other) is tl.tensor and other.dtype.name == tensor_operand.dtype.name:
            result, tensor_operands = operation(left.handle.data, right.handle.data), (left, right)
        elif (type(other) is int and abs(other) < 2**31) or (
            type(other) is float and tensor_operand.dtype.name == "fp32"
        ):
            data, number = tensor_operand.handle.data, tensor_operand.handle.data.dtype.type(other)
            result = operation(data, number) if tensor_operand is left else operation(number, data)
            tensor_operands = (tensor_operand,)
        else:
            return fallback(semantic, left, right, *options, **kwargs)
        largest_operand = max(tensor_operands, key=lambda tensor: (tensor.handle.data.size, len(tensor.shape)))
        if result.shape != largest_operand.handle.data.shape or result.dtype != largest_operand.handle.data.dtype:
            return fallback(semantic, left, right, *options, **kwargs)
        return tl.tensor(interpreter.TensorHandle(result, largest_operand.dtype), largest_operand.type)

    return TritonSemantic, name, apply_operation


FAST_PATH_PATCHES = [
    *map(make_fast_arithmetic, ("add", "sub", "mul", "ashr"), (np.add, np.subtract, np.multiply, np.right_shift)),
    (interpreter, "_get_np_dtype", get_numpy_dtype),
    (
        tl.tensor,
        "__init__",
        memoize_initializer(tl.tensor.__init__, lambda handle, triton_type: (triton_type.name, {"handle": handle})),
    ),
    (tl.block_type, "__init__", memoize_initializer(tl.block_type.__init__, get_block_key)),
    (TritonSemantic, "broadcast_impl_value", broadcast_operands),
]


@contextmanager
def use_interpreter():
    """Run launches on the CPU, raising IndexError on any access outside their tensor arguments."""
    ranges, patch_tensor, cast = [], interpreter._patch_lang_tensor, Builder.cast_impl

    def run_kernel(kernel, *args, grid, warmup, **kwargs):
        ranges[:] = get_address_ranges((*args, *kwargs.values()))
        scope = interpreter._patch_lang(tl.sum.fn)  # once per launch instead of once per helper call
        try:
            with np.errstate(all="ignore"):
                return get_interpreted_function(kernel.fn).run(*args, grid=grid, warmup=warmup, **kwargs)
        finally:
            scope.restore()

    def call_helper(helper, *args, **kwargs):
        return get_interpreted_function(helper.fn).rewrite()(*args, **kwargs)

    def bind_helper(helper, instance, owner=None):
        return helper if instance is None else functools.partial(helper, instance)

    def patch_index(tensor, scope):  # NumPy 2.4 no longer converts a one-element array to an index
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))

    def cast_with_rounding(builder, source, target):  # the interpreter truncates to BF16, but a GPU rounds
        if target.scalar == tl.bfloat16 and source.dtype.scalar in (tl.float32, tl.float64):
            bits = torch.tensor(source.data).bfloat16().view(torch.uint16)
            return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)
        return cast(builder, source, target)

    # Overflow checks take a third of the run time, and their assertions are dropped outside debug mode.
    options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
    patches = [
        (interpreter.interpreter_builder, "options", options),
        (JITFunction, "run", run_kernel),
        (JITFunction, "__call__", call_helper),
        (JITFunction, "__get__", bind_helper),
        (interpreter, "_patch_lang_tensor", patch_index),
        (Builder, "cast_impl", cast_with_rounding),
        (launch, "INTERPRETING", True),
        *FAST_PATH_PATCHES,
        *((Builder, name, add_bounds_check(name, ranges)) for name in ACCESS_ARGUMENT_INDICES),
    ]
    with ExitStack() as stack:
        for owner, name, value in patches:
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        yield


def use_gpu_block_sizes():
    """Return a context manager in which the interpreter uses the GPU block sizes."""
    return mock.patch.object(launch, "INTERPRETER_BLOCK_SIZE", 0)
