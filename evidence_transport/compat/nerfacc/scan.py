"""Scans along the last axis, or along packed rays that either `packed_info` or `indices` defines.

With `indices`, each run of equal values is a ray. Counting the runs synchronizes once.
"""

from torch import Tensor
from torch.nn.functional import pad

from ... import ops
from ...geometry.validation import can_read_values, check_shape
from ...ops.packing import check_integers
from ...reference.scan import scan_rays


def inclusive_sum(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    """Return the cumulative sum along each ray, including the current sample.

    Args:
        inputs: [...,S], or packed [S].
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        indices: integers [S], in which each run of equal values is a ray.

    Returns:
        A tensor in the shape of `inputs`.

    Raises:
        ValueError: if a shape is invalid, or both `packed_info` and `indices` are given.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.inclusive_sum(torch.tensor([2.0, 3.0, 4.0]), indices=torch.tensor([0, 0, 1]))
        tensor([2., 5., 4.])
    """
    return _run_scan(inputs, packed_info, indices, product=False, exclusive=False)


def exclusive_sum(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    """Return the cumulative sum along each ray, excluding the current sample.

    Args:
        inputs: [...,S], or packed [S].
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        indices: integers [S], in which each run of equal values is a ray.

    Returns:
        A tensor in the shape of `inputs`.

    Raises:
        ValueError: if a shape is invalid, or both `packed_info` and `indices` are given.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.exclusive_sum(torch.tensor([2.0, 3.0, 4.0]), indices=torch.tensor([0, 0, 1]))
        tensor([0., 2., 0.])
    """
    return _run_scan(inputs, packed_info, indices, product=False, exclusive=True)


def inclusive_prod(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    """Return the cumulative product along each ray, including the current sample.

    Args:
        inputs: [...,S], or packed [S].
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        indices: integers [S], in which each run of equal values is a ray.

    Returns:
        A tensor in the shape of `inputs`.

    Raises:
        ValueError: if a shape is invalid, or both `packed_info` and `indices` are given.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.inclusive_prod(torch.tensor([2.0, 3.0, 4.0]), indices=torch.tensor([0, 0, 1]))
        tensor([2., 6., 4.])
    """
    return _run_scan(inputs, packed_info, indices, product=True, exclusive=False)


def exclusive_prod(inputs: Tensor, packed_info: Tensor | None = None, indices: Tensor | None = None) -> Tensor:
    """Return the cumulative product along each ray, excluding the current sample.

    Args:
        inputs: [...,S], or packed [S].
        packed_info: integers [n_rays,2], each ray's first sample index and sample count.
        indices: integers [S], in which each run of equal values is a ray.

    Returns:
        A tensor in the shape of `inputs`.

    Raises:
        ValueError: if a shape is invalid, or both `packed_info` and `indices` are given.

    Examples:
        >>> from evidence_transport.compat import nerfacc
        >>> nerfacc.exclusive_prod(torch.tensor([2.0, 3.0, 4.0]), indices=torch.tensor([0, 0, 1]))
        tensor([1., 2., 1.])
    """
    return _run_scan(inputs, packed_info, indices, product=True, exclusive=True)


def _run_scan(
    inputs: Tensor, packed_info: Tensor | None, indices: Tensor | None, product: bool, exclusive: bool
) -> Tensor:
    is_dense = packed_info is None and indices is None
    check_shape("inputs", inputs, *(("...", "S") if is_dense else ("S",)))
    if indices is None:
        if is_dense and not inputs.is_floating_point():  # nerfacc's dense scans use PyTorch, so they accept integers
            return scan_rays(inputs, None, product, exclusive)
        return ops.scan(inputs, product=product, exclusive=exclusive, packed_info=packed_info)
    if packed_info is not None:
        raise ValueError("pass either packed_info or indices, not both")
    check_integers("indices", indices, inputs.numel())
    ray_indices = pad((indices[1:] != indices[:-1]).cumsum(0), (1, 0))[: len(indices)]
    ray_count = int(ray_indices[-1]) + 1 if len(ray_indices) and can_read_values(ray_indices) else len(ray_indices)
    return ops.scan(inputs, product=product, exclusive=exclusive, ray_indices=ray_indices, n_rays=ray_count)
