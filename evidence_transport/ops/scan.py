"""Cumulative sums and products along rays."""

from torch import Tensor

from ..geometry.validation import check_float
from .backend import select_backend
from .packing import flatten_rays, resolve_packed_info


def scan(
    values: Tensor,
    *,
    product: bool = False,
    exclusive: bool = False,
    packed_info: Tensor | None = None,
    ray_indices: Tensor | None = None,
    n_rays: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Compute the cumulative sum or product along each ray. Differentiable, also at zeros.

    Args:
        values: dense [...,S], or packed [S] with either `packed_info` or `ray_indices`.
        product: whether to multiply instead of adding.
        exclusive: whether to omit each sample's own value, so that a ray starts with 0, or with 1 for a product.
        packed_info: integers [n_rays,2], each ray's first index and sample count, for packed samples.
        ray_indices: sorted integers [S], as an alternative to `packed_info`.
        n_rays: the ray count for `ray_indices`. Without it, the call synchronizes with the GPU.
        backend: "auto", "reference" or "triton".

    Returns:
        A tensor with the shape and dtype of `values`.

    Raises:
        TypeError: if a tensor has an unsupported dtype.
        ValueError: if shapes or devices do not match, or the packing does not cover each sample once, in order.

    Examples:
        >>> et.ops.scan(torch.tensor([2.0, 3, 4, 5]), product=True, ray_indices=torch.tensor([0, 0, 1, 1]), n_rays=2)
        tensor([ 2.,  6.,  4., 20.])
    """
    check_float("values", values, "...", "S")
    implementation, options = select_backend(backend, values), (bool(product), bool(exclusive))
    rays = resolve_packed_info(implementation, values, packed_info, ray_indices, n_rays)
    if values.ndim == 2 or rays is not None:
        return implementation.scan.scan(values, rays, *options)
    return implementation.scan.scan(flatten_rays(values), None, *options).view_as(values)
