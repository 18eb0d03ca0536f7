"""Sparse RMSprop for `refine`, in PyTorch. Cells without a gradient keep their values and their mean squares."""

import torch
from torch import Tensor

from ..arguments import RMSPROP_ALPHA, RMSpropState, RowGradients


def apply_rmsprop(state: RMSpropState, gradients: RowGradients) -> None:
    """Update the logits and the colors of the trained cells whose logits have a gradient."""
    rows, grad_logits, grad_color = gradients
    rows = rows.long() - (len(state.color) - len(state.cells))
    active = ((rows >= 0) & (grad_logits != 0)).nonzero()[:, 0]
    rows, grad_logits, grad_color = (part.index_select(0, active) for part in (rows, grad_logits, grad_color))
    cells = state.cells.index_select(0, rows)
    logits = state.logits.view(-1).index_select(0, cells)
    grad_logits += state.smoothness * _compute_smoothness_gradient(state.logits, cells, logits)

    channel_weights = torch.full_like(state.learning_rates[1:], 1 / grad_color.shape[1])
    squares, scales = (grad_logits.square(), grad_color.square() @ channel_weights), []
    for table, square, epsilon in zip(state.square_avg, squares, state.epsilons, strict=True):
        square_avg = table.index_select(0, rows)
        square_avg = square.lerp_(square_avg, RMSPROP_ALPHA * square_avg.sign())  # a first gradient is its own mean
        table.index_copy_(0, rows, square_avg)
        scales.append(square_avg.sqrt_().add_(epsilon).reciprocal_())
    state.logits.view(-1).index_copy_(0, cells.long(), logits - state.learning_rates[0] * grad_logits * scales[0])
    table = state.color[len(state.color) - len(state.cells) :]
    color = table.index_select(0, rows).sub_(grad_color.mul_(scales[1][:, None] @ state.learning_rates[None, 1:]))
    if table.shape[1] % 4 == 0 and table.is_cpu:  # `index_copy_` moves one element at a time, so widen the elements
        table, color = table.view(torch.complex128), color.view(torch.complex128)
    table.index_copy_(0, rows, color)


def _compute_smoothness_gradient(volume: Tensor, cells: Tensor, centers: Tensor) -> Tensor:
    """Return the Huber loss's gradient at `cells`, from their six neighbors, with replicate padding at the faces."""
    values, total, remainder = volume.flatten(), torch.zeros_like(centers), cells
    for stride, size in zip(volume.stride(), volume.shape, strict=True):
        position = (remainder.double() / stride).int()  # unlike integer division, this is vectorized
        remainder = torch.sub(remainder, position, alpha=stride)
        for side, has_neighbor in ((-1, position.clamp(max=1)), (1, (size - 1 - position).clamp_(max=1))):
            neighbors = torch.add(cells, has_neighbor, alpha=side * stride)
            total -= values.index_select(0, neighbors).sub_(centers).clamp_(-1, 1)
    return total
