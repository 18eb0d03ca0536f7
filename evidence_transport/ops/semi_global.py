"""Semi-global cost aggregation."""

from torch import Tensor

from ..geometry.validation import check_float, check_same_device
from .backend import select_backend
from .validation import check_positive, detach_if_needed

MAX_LABELS = 1024  # the kernel holds a pixel's labels in registers


def semi_global(costs: Tensor, jumps: Tensor, *, step: float, carry: float = 0.3, backend: str = "auto") -> Tensor:
    """Aggregate matching costs along rows and columns, as in semi-global matching. No gradient.

    Between neighboring pixels, equal labels cost 0, adjacent labels cost `step`, and any others cost the jump penalty.
    Let X(c) and Y(c) be the exact minimum costs of the rest of a pixel's row and column, with each side's minimum over
    the labels subtracted. Then:

        result = c + (X(c + carry Y(c)) + Y(c + carry X(c)) + carry (X(c) + Y(c))) / 2

    Args:
        costs: [N,h,w,P], finite; lower is better.
        jumps: [N,2,h,w], the penalties between a pixel and its lower neighbor, then its right neighbor.
        step: the positive penalty between adjacent labels.
        carry: the weight, in [0,1], of the other rows and columns. 0 is four-path semi-global matching.
        backend: "auto", "reference" or "triton".

    Returns:
        The aggregated costs [N,h,w,P].

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, P is not 1 to 1,024, or `step` or `carry` is out of range.

    Examples:
        >>> costs = torch.tensor([[0.0, 1.0], [0.6, 0.4], [0.0, 1.0]])[None, None]
        >>> et.ops.semi_global(costs, torch.ones(1, 2, 1, 3), step=1.0).argmin(-1)
        tensor([[[0, 0, 0]]])
    """
    check_float("costs", costs, "N", "h", "w", "P")
    check_float("jumps", jumps, len(costs), 2, *costs.shape[1:3])
    check_same_device(costs=costs, jumps=jumps)
    if not 1 <= costs.shape[3] <= MAX_LABELS:
        raise ValueError(f"costs must hold 1 to {MAX_LABELS} labels on the last axis, not {costs.shape[3]}")
    if not 0 <= carry <= 1:
        raise ValueError(f"carry must lie in [0, 1], not {carry}")
    implementation = select_backend(backend, costs).semi_global.semi_global
    return implementation(detach_if_needed(costs), detach_if_needed(jumps), check_positive("step", step), float(carry))
