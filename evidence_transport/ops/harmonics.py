"""Real spherical harmonics."""

from torch import Tensor

from ..geometry.validation import check_float, check_mask, check_same_device
from ..reference.harmonics import MAX_DEGREE
from .backend import select_backend
from .validation import check_count


def spherical_harmonics(
    degrees_to_use: int, dirs: Tensor, coeffs: Tensor, masks: Tensor | None = None, *, backend: str = "auto"
) -> Tensor:
    """Evaluate spherical harmonics as gsplat's function of this name does. Differentiable in `dirs` and `coeffs`.

    Args:
        degrees_to_use: the degree, from 0 to 4.
        dirs: [...,3], of any length; the function normalizes them.
        coeffs: [...,K,3]; those from index (degrees_to_use + 1)^2 are ignored. To use one [N,K,3] for several cameras,
            pass `coeffs.expand(C, N, K, 3)`, which is not copied.
        masks: bool [...]. A false entry gives 0 and gets a zero gradient, whatever its inputs are.
        backend: "auto", "reference" or "triton".

    Returns:
        The color [...,3], in the dtype of `coeffs`, with no offset or clamping.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, the degree is out of range, or K is too small for it.

    Examples:
        >>> et.color.spherical_harmonics(1, torch.tensor([0.0, 3.0, 4.0]), torch.eye(4, 3))
        tensor([ 0.2821, -0.2932,  0.3909])
    """
    degree = check_degree("degrees_to_use", degrees_to_use)
    check_float("dirs", dirs, "...", 3)
    leading_shape = dirs.shape[:-1]
    check_float("coeffs", coeffs, *leading_shape, "K", 3)
    if coeffs.shape[-2] < (degree + 1) ** 2:
        raise ValueError(f"degree {degree} needs {(degree + 1) ** 2} coefficients, but coeffs hold {coeffs.shape[-2]}")
    check_mask("masks", masks, *leading_shape)
    check_same_device(dirs=dirs, coeffs=coeffs, masks=masks)
    return select_backend(backend, coeffs).harmonics.spherical_harmonics(degree, dirs, coeffs, masks)


def check_degree(name: str, degree: int) -> int:
    """Return `degree`, which must be an integer from 0 to `MAX_DEGREE`."""
    degree = check_count(name, degree, 0)
    if degree > MAX_DEGREE:
        raise ValueError(f"{name} must be at most {MAX_DEGREE}, not {degree}")
    return degree
