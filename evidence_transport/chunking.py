"""Chunked execution, which bounds the memory of a function of independent items, such as rays or voxels."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

# Sizes are in samples. One sample needs a few dozen floats of intermediates.
CPU_CHUNK_SIZE = 2**18  # the intermediates fit in the cache
SPARSE_CHUNK_SIZE = 2**21  # replaces `CPU_CHUNK_SIZE` within `use_sparse_chunks`
GPU_CHUNK_SIZE = 2**25  # the launch overhead is negligible
MAX_SAVED_SAMPLES = 2**23  # above this, the backward pass recomputes each chunk instead of saving its intermediates

Function = TypeVar("Function", bound=Callable[..., Any])

_is_sparse = ContextVar("is_sparse", default=False)


def is_eager_cpu(like: Tensor) -> bool:
    """Return whether shapes may depend on values, which would synchronize a GPU and break a compiled graph."""
    return like.is_cpu and not torch.compiler.is_compiling()


def is_functorch_active() -> bool:
    """Return whether the caller runs under `torch.func` or forward-mode differentiation."""
    if torch.compiler.is_compiling():
        return False
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def get_chunk_length(like: Tensor, samples_per_item: int) -> int:
    """Return the number of items per chunk on the device of `like`."""
    budget = (SPARSE_CHUNK_SIZE if _is_sparse.get() else CPU_CHUNK_SIZE) if is_eager_cpu(like) else GPU_CHUNK_SIZE
    return max(budget // max(samples_per_item, 1), 1)


@contextmanager
def use_sparse_chunks() -> Iterator[None]:
    """Use `SPARSE_CHUNK_SIZE` on a CPU within the block and this thread, for callers that skip most samples."""
    token = _is_sparse.set(True)
    try:
        yield
    finally:
        _is_sparse.reset(token)


def get_upper_bound(values: Tensor, limit: int) -> int:
    """Return the maximum of the integer `values` on a CPU in eager mode, and otherwise their known `limit`."""
    return int(values.detach().max()) if _is_host_readable(values) else limit


def compact_mask_indices(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Compact the true entries of `mask` [...,S] along the last axis.

    On a CPU in eager mode, K is the largest count of true entries in a row. Elsewhere K = S, and nothing is moved.

    Returns:
        indices: broadcasts to [...,K]; includes the indices of the true entries in ascending order.
        valid: bool [...,K], false for the other indices.
    """
    indices = torch.arange(mask.shape[-1], device=mask.device)
    if not _is_host_readable(mask):
        return indices, mask
    rank = mask.cumsum(-1)
    counts = rank[..., -1:].clone()
    width = max(int(counts.max()), 1)
    compacted_indices = rank.new_zeros(*mask.shape[:-1], width + 1).scatter_(
        -1, rank.mul_(mask), indices.expand_as(mask)
    )
    return compacted_indices[..., 1:], indices[:width] < counts


def chunked(
    in_dims: Sequence[int | None],
    out_dim: int | None,
    samples_per_item: Callable[..., int],
    active_mask: Callable[..., Tensor | None] | None = None,
    max_saved_samples: Callable[[], int] | None = None,
) -> Callable[[Function], Function]:
    """Return a decorator that runs a function on chunks of its items, and concatenates the results.

    Args:
        in_dims: the item axis of each leading argument, or None for one that is not split, as in `torch.vmap`.
        out_dim: the item axis of the result, which is a tensor or a tuple of tensors and None. None if the function
            returns nothing.
        samples_per_item: maps the arguments to the number of samples that one item needs.
        active_mask: maps the arguments to a mask [...,items] outside which all results are 0. A CPU skips those items.
        max_saved_samples: returns the number of samples above which chunks are checkpointed. None never checkpoints.
    """

    def decorate_function(function: Function) -> Any:
        @functools.wraps(function)
        def run_chunked(*arguments: Any) -> Any:
            dims = [*in_dims, *[None] * (len(arguments) - len(in_dims))]
            settings = dims, out_dim, samples_per_item(*arguments), max_saved_samples and max_saved_samples()
            mask = None
            if active_mask is not None and is_eager_cpu(_find_chunked_argument(arguments, dims)[0]):
                mask = None if is_functorch_active() else active_mask(*arguments)
            if mask is None:
                return run_in_chunks(function, arguments, *settings)
            indices = mask.reshape(mask.shape[:-1].numel(), mask.shape[-1]).any(0).nonzero()[:, 0]
            active_arguments = [
                argument if dim is None or argument is None else _select_items(argument, dim, indices)
                for argument, dim in zip(arguments, dims, strict=True)
            ]
            results = run_in_chunks(function, active_arguments, *settings)
            if out_dim is None:
                return None
            if isinstance(results, Tensor):
                return _scatter_items(results, out_dim, indices, mask.shape[-1])
            return tuple([_scatter_items(result, out_dim, indices, mask.shape[-1]) for result in results])

        return run_chunked

    return decorate_function


def chunked_rays(sample_argument_count: int) -> Callable[[Function], Function]:
    """Return a decorator that runs a function of dense or packed samples on chunks of whole rays.

    The first axis of each result is that of the rays or of the packed samples.

    Args:
        sample_argument_count: the number of leading arguments that hold samples or are None. The next one is `rays`.
    """

    def decorate_function(function: Function) -> Any:
        @functools.wraps(function)
        def run_chunked(*arguments: Any) -> Any:
            samples, (rays, *others) = arguments[:sample_argument_count], arguments[sample_argument_count:]
            if rays is None:
                dims = [0] * sample_argument_count + [None] * (len(others) + 1)
                return run_in_chunks(function, arguments, dims, 0, samples[0].shape[1])
            if not is_eager_cpu(rays) or is_functorch_active() or len(samples[0]) <= CPU_CHUNK_SIZE:
                return function(*arguments)
            groups = rays.split((rays[:, 0] // CPU_CHUNK_SIZE).unique_consecutive(return_counts=True)[1].tolist())
            sizes = [int(group[:, 1].sum()) for group in groups]
            parts = [[None] * len(sizes) if tensor is None else tensor.split(sizes) for tensor in samples]
            rebased = [group - group[0] * group.new_tensor([1, 0]) for group in groups]
            return _concatenate_results([function(*part, *others) for part in zip(*parts, rebased, strict=True)], 0)

        return run_chunked

    return decorate_function


def run_in_chunks(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    in_dims: Sequence[int | None],
    out_dim: int | None,
    samples_per_item: int,
    max_saved_samples: int | None = None,
) -> Any:
    """Call `function` in chunks, as `chunked` describes. An axis of length 1 is not split, so it broadcasts."""
    first, count = _find_chunked_argument(arguments, in_dims)
    length = get_chunk_length(first, samples_per_item)
    if count > length:
        unsplit = [argument for argument, dim in zip(arguments, in_dims, strict=True) if dim is None]
        for tensor in _flatten_leaves(unsplit):
            if _requires_grad(tensor):  # every chunk computes a dense gradient of this tensor, so use fewer chunks
                length = max(length, tensor.numel() // (8 * max(samples_per_item, 1)))
    if count <= length:
        return function(*arguments)

    needs_gradient = any([_requires_grad(leaf) for leaf in _flatten_leaves(arguments)]) and not is_functorch_active()
    if needs_gradient and max_saved_samples is not None and count * samples_per_item > max_saved_samples:
        inner_function = function
        length = max(length, max_saved_samples // max(samples_per_item, 1))  # small checkpoints would fragment the heap

        def function(*part: Any) -> Any:
            settings = in_dims, out_dim, samples_per_item
            return checkpoint(lambda *part: run_in_chunks(inner_function, part, *settings), *part, use_reentrant=False)

    chunk_count = -(-count // length)
    parts = [
        [argument] * chunk_count if _get_axis_length(argument, dim) == 1 else torch.split(argument, length, dim or 0)
        for argument, dim in zip(arguments, in_dims, strict=True)
    ]
    results = [function(*part) for part in zip(*parts, strict=True)]
    return None if out_dim is None else _concatenate_results(results, out_dim)


def run_in_row_chunks(
    function: Callable[..., Any], leading_shape: Sequence[int], samples_per_item: int, *tensors: Tensor | None
) -> Any:
    """Apply `run_in_chunks` along the longest axis of `leading_shape`, to which the `tensors` broadcast."""
    if not leading_shape or 0 in leading_shape:
        return function(*tensors)
    axis = leading_shape.index(max(leading_shape))
    return run_in_chunks(
        function,
        tensors,
        [axis] * len(tensors),
        axis,
        samples_per_item * math.prod(leading_shape) // leading_shape[axis],
    )


def _concatenate_results(results: Sequence[Any], dim: int) -> Any:
    if isinstance(results[0], Tensor):
        return torch.cat([*results], dim)
    return tuple([None if field[0] is None else torch.cat(field, dim) for field in zip(*results, strict=True)])


def _is_host_readable(values: Tensor) -> bool:
    return is_eager_cpu(values) and values.numel() > 0 and not is_functorch_active()


def _requires_grad(argument: Any) -> bool:
    return isinstance(argument, Tensor) and argument.requires_grad and torch.is_grad_enabled()


def _flatten_leaves(value: Any) -> list[Any]:
    return [leaf for part in value for leaf in _flatten_leaves(part)] if isinstance(value, list | tuple) else [value]


def _get_axis_length(argument: Any, dim: int | None) -> int:
    return 1 if dim is None or argument is None else argument.shape[dim]


def _find_chunked_argument(arguments: Sequence[Any], dims: Sequence[int | None]) -> tuple[Tensor, int]:
    """Return the first argument that is split, and the number of items."""
    split_arguments = [
        (a, a.shape[dim]) for a, dim in zip(arguments, dims, strict=True) if dim is not None and a is not None
    ]
    return split_arguments[0][0], max([count for _, count in split_arguments])


def _select_items(tensor: Tensor, dim: int, indices: Tensor) -> Tensor:
    return (
        tensor.index_select(dim, indices)
        if tensor.is_contiguous()
        else tensor.movedim(dim, -1)[..., indices].movedim(-1, dim)
    )


def _scatter_items(result: Tensor, dim: int, indices: Tensor, count: int) -> Tensor:
    shape = list(result.shape)
    shape[dim] = count
    return result.new_zeros(shape).index_copy_(dim, indices, result)
