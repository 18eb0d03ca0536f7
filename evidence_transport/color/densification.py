"""Clone and split primitives during training, keeping gradients and optimizer state consistent."""

from collections.abc import Iterable, Mapping, MutableMapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ..geometry.validation import check_mask, check_shape
from .decoders import Decoder, check_broadcast_shapes

Parameters = MutableMapping[str, Tensor] | nn.ParameterDict
Optimizers = Optimizer | Iterable[Optimizer] | Mapping[str, Optimizer]
Offsets = Mapping[str, Tensor | float]


class Lineage(NamedTuple):
    """The mapping between the N old and N + n new primitives, where n were selected."""

    source: Tensor  # [N + n], the old index of each new row; index any other per-primitive tensor with it
    children: Tensor  # [2,n], the new indices of each parent's children; the first child reuses the parent's


def clone(params: Parameters, optimizers: Optimizers, selected: Tensor, *, spread: Offsets | None = None) -> Lineage:
    """Append a copy of each selected primitive. This is `split` with no `shift`.

    Args:
        params: every per-primitive tensor, each [N,...], by name. It is modified in place.
        optimizers: as for `split`.
        selected: bool [N].
        spread: by name, an offset added to the parent and subtracted from its copy.

    Returns:
        The mapping between old and new rows.

    Raises:
        ValueError: as for `split`.
        TypeError: if an optimizer is LBFGS.

    Examples:
        >>> et.color.clone({"x": torch.zeros(3)}, [], torch.tensor([False, True, False])).source.tolist()
        [0, 1, 2, 1]
    """
    return split(params, optimizers, selected, spread=spread)


def split(
    params: Parameters,
    optimizers: Optimizers,
    selected: Tensor,
    *,
    shift: Offsets | None = None,
    spread: Offsets | None = None,
) -> Lineage:
    """Replace each selected primitive by two children, parent + shift + spread and parent + shift - spread.

    The tensors are replaced in `params` and in the optimizers. Each child inherits its parent's gradient and
    optimizer state. Every other primitive keeps its index. If an error is raised, nothing is modified.

    Args:
        params: every per-primitive tensor, each [N,...], by name; a dict or an `nn.ParameterDict`.
        optimizers: an optimizer, or a list or dict of them, which together hold every tensor that requires a gradient.
        selected: bool [N], with n true entries.
        shift: by name, an offset added to both children, such as a decrease of log scale; a number, or [n,...] in
            which any axis may be 1.
        spread: by name, an offset added to one child and subtracted from the other, such as
            `decoder.perturbation(...)`.

    Returns:
        The mapping between old and new rows.

    Raises:
        ValueError: if shapes disagree, `shift` or `spread` has a key that `params` lacks, or optimizers are given
            and a tensor that requires a gradient is in none of them.
        TypeError: if an optimizer is LBFGS.

    Examples:
        >>> params = {"x": torch.tensor([0.0, 10.0])}
        >>> lineage = et.color.split(params, [], torch.tensor([False, True]), spread={"x": 1.0})
        >>> params["x"].tolist()
        [0.0, 11.0, 9.0]
    """
    if isinstance(optimizers, Optimizer):
        optimizers = [optimizers]
    optimizers = list(optimizers.values() if isinstance(optimizers, Mapping) else optimizers)
    shift, spread = shift or {}, spread or {}
    _check_arguments(params, optimizers, selected, [*shift, *spread])
    count, parents = len(selected), selected.nonzero()[:, 0]
    indices = torch.arange(count + len(parents), device=selected.device)
    lineage = Lineage(torch.cat([indices[:count], parents]), torch.stack([parents, indices[count:]]))

    new_params = {
        name: _grow_parameter(name, old, lineage, shift.get(name), spread.get(name)) for name, old in params.items()
    }
    states = [
        (optimizer, old, new_params[name], _grow_state(optimizer.state.get(old, {}), old, lineage.source))
        for name, old in params.items()
        for optimizer in optimizers
        if _has_parameter(optimizer, old)
    ]
    for optimizer, old, new, state in states:
        for group in optimizer.param_groups:
            group["params"][:] = [new if parameter is old else parameter for parameter in group["params"]]
        if optimizer.state.pop(old, None):
            optimizer.state[new] = state
    params.update(new_params)
    return lineage


@torch.no_grad()
def color_jump(decoder: Decoder, before: Tensor, after: Tensor, lineage: Lineage, dirs: Tensor) -> Tensor:
    """Measure the colour change that `clone` or `split` caused.

    Args:
        decoder: maps codes and directions to colours.
        before: the old codes [N,Z].
        after: the new codes [N + n,Z].
        lineage: the result of `clone` or `split`.
        dirs: [V,N,3], the old primitives' view directions; or [V,1,3] to use the same directions for all.

    Returns:
        [2,n], the maximum absolute difference between each child and its parent, over channels and directions.

    Raises:
        ValueError: if the shapes disagree with `lineage`.

    Examples:
        >>> before = torch.zeros(1, 3)
        >>> params = {"codes": before}
        >>> lineage = et.color.clone(params, [], torch.tensor([True]), spread={"codes": 0.5})
        >>> et.color.color_jump(lambda z, d: z * d, before, params["codes"], lineage, torch.ones(1, 1, 3)).tolist()
        [[0.5], [0.5]]
    """
    check_shape("after", after, len(lineage.source), "Z")
    check_shape("before", before, len(after) - lineage.children.shape[1], after.shape[1])
    check_shape("dirs", dirs, "V", "N", 3)
    parents = lineage.children[0]
    dirs = dirs.expand(*check_broadcast_shapes(before=(before, "Z"), dirs=(dirs, 3)), 3)[:, parents]
    parent_colors = decoder(before[parents], dirs)
    return torch.stack(
        [(decoder(after[indices], dirs) - parent_colors).abs().amax((0, 2)) for indices in lineage.children]
    )


def _check_arguments(
    params: Parameters, optimizers: list[Optimizer], selected: Tensor, offset_names: list[str]
) -> None:
    check_shape("selected", selected, "N")
    check_mask("selected", selected, "N")
    for name in offset_names:
        if name not in params:
            raise ValueError(f"shift or spread has the key {name!r}, but the keys of params are {', '.join(params)}")
    if any(isinstance(optimizer, torch.optim.LBFGS) for optimizer in optimizers):
        raise TypeError("optimizers contains LBFGS, whose flat history cannot be indexed by primitive")
    for name, tensor in params.items():
        if tensor.shape[:1] != selected.shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, but selected has {len(selected)} primitives")
        if (
            optimizers
            and tensor.requires_grad
            and not any(_has_parameter(optimizer, tensor) for optimizer in optimizers)
        ):
            raise ValueError(f"{name} requires a gradient but is in none of the optimizers, so it would not be updated")


def _has_parameter(optimizer: Optimizer, tensor: Tensor) -> bool:
    return any(parameter is tensor for group in optimizer.param_groups for parameter in group["params"])


@torch.no_grad()
def _grow_parameter(
    name: str, old: Tensor, lineage: Lineage, shift: Tensor | float | None, spread: Tensor | float | None
) -> Tensor:
    source, children = (index.to(old.device) for index in lineage)
    new = old[source]
    for offset, signs in ((shift, (1, 1)), (spread, (1, -1))):
        if offset is not None:
            shape = (children.shape[1], *old.shape[1:])
            offset = torch.as_tensor(offset, dtype=old.dtype, device=old.device)
            if offset.ndim not in (0, len(shape)) or any(
                size not in (1, expected) for size, expected in zip(offset.shape, shape, strict=False)
            ):
                raise ValueError(
                    f"shift or spread of {name} must be a number or broadcast to {list(shape)}, "
                    f"not {list(offset.shape)}"
                )
            for indices, sign in zip(children, signs, strict=True):
                new[indices] += sign * offset
    new = (
        nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new.requires_grad_(old.requires_grad)
    )
    if old.grad is not None:
        new.grad = old.grad.index_select(0, source)
    return new


def _grow_state(state: Mapping[str, object], old: Tensor, source: Tensor) -> dict[str, object]:
    """Index the per-primitive entries of `state` with `source`; keep counters and global statistics unchanged."""
    return {
        key: value.index_select(0, source.to(value.device))
        if isinstance(value, Tensor) and value.shape[:1] == old.shape[:1]
        else value
        for key, value in state.items()
    }
