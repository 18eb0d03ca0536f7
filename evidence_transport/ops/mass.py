"""The softmax probability of each candidate in excess of the uniform distribution."""

from torch import Tensor

from ..geometry.validation import check_float, check_mask, check_same_device
from .backend import select_backend
from .validation import check_count, check_positive


def localization_mass(
    scores: Tensor,
    valid: Tensor | None = None,
    *,
    temperature: float = 0.05,
    min_candidates: int = 3,
    backend: str = "auto",
) -> Tensor:
    """Compute each entry's softmax probability in excess of uniform: clamp((k p - 1)/(k - 1), 0, 1).

    p is the softmax over the k valid entries. Equal scores give exactly 0. Differentiable in `scores`.

    Args:
        scores: [...,K].
        valid: bool [...,K]. An invalid entry gives 0, whatever its score is.
        temperature: the softmax temperature.
        min_candidates: a profile with fewer valid entries gives 0.
        backend: "auto", "reference" or "triton".

    Returns:
        [...,K] in [0,1], in the dtype of `scores`.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, `temperature` is not positive, or `min_candidates` is negative.

    Examples:
        >>> et.localization_mass(torch.tensor([0.0, 0.0, 1.0])).round()
        tensor([0., 0., 1.])
    """
    check_float("scores", scores, "...", "K")
    check_mask("valid", valid, *scores.shape)
    check_same_device(scores=scores, valid=valid)
    settings = check_positive("temperature", temperature), check_count("min_candidates", min_candidates, 0)
    return select_backend(backend, scores).mass.localization_mass(scores, valid, *settings)
