"""Semi-global aggregation: dynamic programming along the rows and columns of a cost volume."""

import torch
from torch import Tensor

from evidence_transport.precision import upcast


def semi_global(costs: Tensor, jumps: Tensor, step: float, carry: float) -> Tensor:
    """Aggregate `costs` [N,h,w,P] with the penalties `jumps` [N,2,h,w] (downward, rightward). Returns [N,h,w,P]."""
    costs = upcast(costs)
    down, right = jumps.to(costs.dtype).unbind(1)

    def aggregate_columns(volume: Tensor) -> Tensor:
        return _compute_messages(volume.movedim(1, 0), down.movedim(1, 0), step).movedim(0, 1)

    def aggregate_rows(volume: Tensor) -> Tensor:
        return _compute_messages(volume.movedim(2, 0), right.movedim(2, 0), step).movedim(0, 2)

    columns, rows = aggregate_columns(costs).mul_(carry), aggregate_rows(costs).mul_(carry)
    total = aggregate_rows(costs + columns).add_(columns).add_(aggregate_columns(costs + rows)).add_(rows)
    return torch.add(costs, total, alpha=0.5)


def _compute_messages(costs: Tensor, jumps: Tensor, step: float) -> Tensor:
    """Sum the forward and backward min-sum messages along axis 0 of `costs` [L,...,P].

    `jumps[i]` is the jump penalty between positions i and i + 1.
    """
    total, length = torch.zeros_like(costs), len(costs)
    for indices, previous in ((range(1, length), -1), (range(length - 2, -1, -1), 1)):
        message = costs.new_zeros(())
        for i in indices:
            path = costs[i + previous] + message
            path -= path.amin(-1, keepdim=True)
            message = torch.minimum(path, jumps[min(i, i + previous), ..., None])
            path += step
            message[..., 1:].clamp_(max=path[..., :-1])
            message[..., :-1].clamp_(max=path[..., 1:])
            total[i] += message
    return total
