"""Diagnostics of appearance models: direction derivatives, geometry information and model comparison."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from ..geometry.projection import normalize_vectors
from ..geometry.validation import check_float, check_mask, check_same_device
from ..ops import use_backend
from ..ops.validation import check_count
from ..precision import upcast
from .decoders import AppearanceModel, Decoder, check_broadcast_shapes, check_nonnegative

MAX_MATRIX_ENTRIES = 2**26  # the size limit of the dense matrices; 0.5 GB for each copy in FP64

Pair = tuple[Tensor, Tensor]  # (rendered, ground truth)


# Derivatives of colour with respect to view direction and position.


def view_directions(means: Tensor, origins: Tensor, *, detach: bool = False) -> Tensor:
    """Return the unit directions from camera centres to primitives.

    Args:
        means: [...,3], the primitives' positions.
        origins: [...,3], the camera centres, broadcast against `means`; [V,1,3] for V cameras.
        detach: stop the gradient from colour to position, so that positions are optimized by projection alone.

    Returns:
        [...,3], in FP32 or FP64.

    Raises:
        ValueError: if the shapes do not broadcast.

    Examples:
        >>> et.color.view_directions(torch.tensor([0.0, 0, 2]), torch.zeros(3)).tolist()
        [0.0, 0.0, 1.0]
    """
    check_broadcast_shapes(means=(means, 3), origins=(origins, 3))
    offset = upcast(means) - origins
    return normalize_vectors(offset.detach() if detach else offset)


def direction_derivative(decoder: Decoder, codes: Tensor, dirs: Tensor) -> Tensor:
    """Compute dc/dd, the derivative of colour with respect to the view direction on the unit sphere.

    Args:
        decoder: maps codes and directions to colours [...,C].
        codes: [...,Z].
        dirs: [...,3], of any length.

    Returns:
        [...,C,3], detached, in colour per radian. Each row is orthogonal to its direction.

    Raises:
        ValueError: if the shapes do not broadcast.

    Examples:
        >>> et.color.direction_derivative(et.color.HarmonicDecoder(1), torch.ones(5, 12), torch.ones(3)).shape
        torch.Size([5, 3, 3])
    """
    batch_shape = check_broadcast_shapes(codes=(codes, "Z"), dirs=(dirs, 3))
    with enable_autograd():
        d = normalize_vectors(upcast(dirs.detach())).expand(*batch_shape, 3).clone().requires_grad_()
        color = decoder(detach_for_autograd(codes), d)
        jacobian = torch.stack([compute_gradient(channel, d) for channel in color.unbind(-1)], -2)
    d = d.detach()[..., None, :]
    return jacobian - d * (jacobian * d).sum(-1, keepdim=True)


def position_derivative(decoder: Decoder, codes: Tensor, means: Tensor, origins: Tensor) -> Tensor:
    """Compute dc/dmu = dc/dd (I - d d^T)/r, the derivative of colour with respect to a primitive's position.

    It covers the change of view direction only, not the change of projection.

    Args:
        decoder: maps codes and directions to colours [...,C].
        codes: [...,Z].
        means: [...,3], the primitives' positions.
        origins: [...,3], the camera centres.

    Returns:
        [...,C,3], detached, in colour per world unit; 0 for a primitive at the camera centre.

    Raises:
        ValueError: if the shapes do not broadcast.

    Examples:
        >>> decoder = et.color.HarmonicDecoder(1)
        >>> et.color.position_derivative(decoder, torch.ones(5, 12), torch.ones(5, 3), torch.zeros(3)).shape
        torch.Size([5, 3, 3])
    """
    check_broadcast_shapes(codes=(codes, "Z"), means=(means, 3), origins=(origins, 3))
    offset = (upcast(means) - origins).detach()
    distance = offset.norm(dim=-1)[..., None, None]
    return torch.where(distance == 0, 0, direction_derivative(decoder, codes, offset) / distance)


@contextmanager
def enable_autograd() -> Iterator[None]:
    """Enable autograd, even inside `torch.no_grad` or `torch.inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def detach_for_autograd(tensor: Tensor) -> Tensor:
    """Detach `tensor`. An inference tensor is cloned, since autograd cannot save it."""
    return tensor.clone() if tensor.is_inference() else tensor.detach()


def compute_gradient(values: Tensor, leaf: Tensor, *, create_graph: bool = False) -> Tensor:
    """Return the gradient of `values.sum()` with respect to `leaf`, or zeros if it does not depend on `leaf`."""
    if not values.requires_grad:
        return torch.zeros_like(leaf)
    return torch.autograd.grad(
        values.sum(), leaf, retain_graph=True, create_graph=create_graph, materialize_grads=True
    )[0]


# The information about geometry that remains after appearance is marginalized out.


class GeometryInformation(NamedTuple):
    """The information matrix of the geometry parameters and its summaries, in FP64."""

    matrix: Tensor  # [...,G,G], H
    spectrum: Tensor  # [...,G], its eigenvalues, largest first
    share: Tensor  # [...], tr(H) / tr(J_g^T J_g), from 0 to 1; 0 where J_g is 0


def geometry_information(geometry: Tensor, appearance: Tensor, penalty: float = 0.0) -> GeometryInformation:
    """Compute H = J_g^T [I - J_a (J_a^T J_a + penalty I)^+ J_a^T] J_g, the Schur complement for geometry.

    Args:
        geometry: J_g [...,M,G], the Jacobian of M residuals with respect to G geometry parameters.
        appearance: J_a [...,M,A]. Its columns may be linearly dependent.
        penalty: the weight of |change of appearance|^2 relative to the sum of squared residuals.

    Returns:
        H, its eigenvalues, and the fraction of the information that remains. All are detached.

    Raises:
        ValueError: if a Jacobian is not finite, `penalty` is negative, or the matrices exceed 2^26 entries.

    Examples:
        >>> edge = et.color.geometry_information(torch.tensor([[2.0]]), torch.tensor([[1.0]]), penalty=1.0)
        >>> round(edge.matrix.item(), 6), round(edge.share.item(), 6)
        (2.0, 0.5)
    """
    check_float("geometry", geometry, "...", "M", "G")
    check_float("appearance", appearance, *geometry.shape[:-1], "A")
    check_same_device(geometry=geometry, appearance=appearance)
    _check_matrix_size(
        geometry.shape[-2], geometry.shape[-1], appearance.shape[-1], check_nonnegative("penalty", penalty)
    )
    if not (geometry.isfinite().all() and appearance.isfinite().all()):
        raise ValueError("the Jacobians geometry and appearance must be finite")
    input_eps = torch.finfo(upcast(appearance[..., :0]).dtype).eps
    geometry, appearance = geometry.detach().double(), appearance.detach().double()
    projected = _project_out_appearance(geometry, appearance, penalty, input_eps)
    matrix = projected.mT @ projected
    total = geometry.square().sum((-2, -1))
    fraction = torch.where(total > 0, projected.square().sum((-2, -1)) / total, 0).clamp(max=1)
    return GeometryInformation(matrix, torch.linalg.eigvalsh(matrix).flip(-1).clamp(min=0), fraction)


def residual_information(
    residual: Callable[[Tensor, Tensor], Tensor],
    geometry: Tensor,
    appearance: Tensor,
    penalty: float = 0.0,
    *,
    vectorize: bool = True,
) -> GeometryInformation:
    """Compute the `geometry_information` of a residual function from its Jacobians at the given parameters.

    The Jacobians are dense, so use one patch of a scene. To count a network's weights as appearance, put them in
    `appearance` and call the network through `torch.func.functional_call`.

    Args:
        residual: maps `(geometry, appearance)` to residuals of any shape.
        geometry: the geometry parameters, of any shape.
        appearance: the appearance parameters, of any shape.
        penalty: as for `geometry_information`.
        vectorize: use batched forward-mode autograd. Pass False for an external rasteriser that has only a backward
            pass, which then runs once per residual.

    Returns:
        The result of `geometry_information`, with G = `geometry.numel()`.

    Raises:
        ValueError: as for `geometry_information`.

    Examples:
        >>> result = et.color.residual_information(lambda u, b: 2 * u + b, torch.zeros(1), torch.zeros(1), 1.0)
        >>> round(result.share.item(), 6)
        0.5
    """
    check_float("geometry", geometry, "...")
    check_float("appearance", appearance, "...")
    with enable_autograd(), use_backend("reference"):
        inputs = detach_for_autograd(geometry), detach_for_autograd(appearance)
        with torch.no_grad():
            residual_count = residual(*inputs).numel()
        _check_matrix_size(residual_count, geometry.numel(), appearance.numel(), check_nonnegative("penalty", penalty))
        if vectorize:
            jacobians = [
                _compute_jacobian(lambda value: residual(value, inputs[1]), inputs[0]),
                _compute_jacobian(lambda value: residual(inputs[0], value), inputs[1]),
            ]
        else:
            jacobians = list(torch.autograd.functional.jacobian(residual, inputs))
    return geometry_information(
        jacobians[0].reshape(residual_count, geometry.numel()),
        jacobians[1].reshape(residual_count, appearance.numel()),
        penalty,
    )


def _compute_jacobian(function: Callable[[Tensor], Tensor], point: Tensor) -> Tensor:
    """Return the Jacobian at `point`, with the input axis last. Columns are chunked to bound memory."""

    def compute_column(index: Tensor) -> Tensor:
        tangent = (torch.arange(point.numel(), device=point.device) == index).to(point.dtype).view(point.shape)
        return torch.func.jvp(function, (point.contiguous(),), (tangent,))[1].detach()

    if point.numel() == 0:
        return point
    return torch.vmap(compute_column, out_dims=-1, chunk_size=32)(torch.arange(point.numel(), device=point.device))


def _project_out_appearance(geometry: Tensor, appearance: Tensor, penalty: float, input_eps: float) -> Tensor:
    """Return the least-squares residual of J_g on J_a, with `penalty` as extra rows. H is its Gram matrix."""
    column_count = appearance.shape[-1]
    if penalty > 0:
        prior = penalty**0.5 * torch.eye(column_count, dtype=appearance.dtype, device=appearance.device)
        appearance = torch.cat([appearance, prior.expand(*appearance.shape[:-2], -1, -1)], -2)
        geometry = torch.nn.functional.pad(geometry, (0, 0, 0, column_count))
    # Normalizing the columns makes the rank threshold independent of the parameters' units.
    norms = appearance.norm(dim=-2, keepdim=True)
    basis, singular_values, _ = torch.linalg.svd(appearance / torch.where(norms > 0, norms, 1), full_matrices=False)
    rank_threshold = column_count**0.5 * (4 * input_eps + max(appearance.shape[-2:]) * torch.finfo(torch.float64).eps)
    basis = basis * (singular_values > rank_threshold)[..., None, :]
    return geometry - basis @ (basis.mT @ geometry)


def _check_matrix_size(residual_count: int, geometry_count: int, appearance_count: int, penalty: float) -> None:
    entry_count = (residual_count + (appearance_count if penalty else 0)) * (
        geometry_count + appearance_count
    ) + geometry_count**2
    if entry_count > MAX_MATRIX_ENTRIES:
        raise ValueError(
            f"{residual_count:,} residuals and {geometry_count + appearance_count:,} parameters need "
            f"{entry_count:,} matrix entries, over the limit of {MAX_MATRIX_ENTRIES:,}; use a smaller patch"
        )


# Model comparison. Geometry error is reported with PSNR, since a flexible model can fit wrong geometry.


class Assessment(NamedTuple):
    """The metrics that `assess` measures for one fitted appearance model."""

    training_psnr: float  # dB, over the training views
    novel_psnr: float  # dB, over the held-out views
    worst_novel_psnr: float  # dB, the minimum over the held-out views
    direction_derivative: float  # root mean square of |dc/dd|, in colour per radian
    depth_error: float  # mean of |depth - ground truth| / ground truth
    step_seconds: float  # median wall time of a forward and backward pass
    saved_bytes: float  # size of the tensors that one step saves for its backward pass
    parameters: float  # number of appearance parameters


TABLE_COLUMNS = (  # (title, scale factor, decimals) of each field of `Assessment`
    ("training PSNR", 1, 2),
    ("novel PSNR", 1, 2),
    ("worst novel view", 1, 2),
    ("dc/dd", 1, 3),
    ("depth error, %", 100, 2),
    ("step, ms", 1e3, 1),
    ("saved, MB", 1e-6, 1),
    ("parameters", 1, 0),
)


def assess(
    model: AppearanceModel,
    codes: Tensor,
    dirs: Tensor,
    *,
    training: Pair,
    novel: Pair,
    depth: Pair,
    loss: Callable[[], Tensor],
    mask: Tensor | None = None,
    repeats: int = 5,
) -> Assessment:
    """Measure a fitted model's PSNR, direction derivative, depth error and cost.

    Args:
        model: the fitted appearance model.
        codes: [N,Z].
        dirs: [...,N,3], where to evaluate the direction derivative, such as the training views' directions.
        training: rendered and ground-truth colours [V,...,3] of the training views, with a peak value of 1.
        novel: the same for held-out views.
        depth: rendered and ground-truth depths [V,...] of the held-out views. Ground truth of 0 or NaN is unknown.
        loss: renders one training batch and returns its loss. Its forward and backward wall time is measured, and
            no `.grad` is modified.
        mask: bool [V,...], the held-out pixels to include.
        repeats: the time is the median of this many runs, after one warm-up run.

    Returns:
        The metrics, as Python numbers.

    Raises:
        ValueError: if shapes disagree, no pixel in `mask` has a known depth, or `loss()` has no autograd graph.

    Examples:
        >>> codes, black = torch.ones(4, 3, requires_grad=True), torch.zeros(1, 4, 3)
        >>> colors, depths = (black + 0.1, black), (torch.ones(1, 4), torch.ones(1, 4))
        >>> model, dirs = et.color.HarmonicDecoder(0), torch.ones(3)
        >>> result = et.color.assess(model, codes, dirs, training=colors, novel=colors, depth=depths, loss=codes.sum)
        >>> round(result.novel_psnr), result.depth_error
        (20, 0.0)
    """
    for name, (rendered, ground_truth) in {"training": training, "novel": novel}.items():
        check_float(f"rendered {name} colours", rendered, "...", 3)
        check_float(f"ground-truth {name} colours", ground_truth, *rendered.shape)
    pixel_shape = novel[0].shape[:-1]
    check_float("rendered depth", depth[0], *pixel_shape)
    check_float("ground-truth depth", depth[1], *pixel_shape)
    check_mask("mask", mask, *pixel_shape)
    mask = torch.ones_like(depth[1], dtype=torch.bool) if mask is None else mask
    has_depth = mask & (depth[1] > 0) & depth[1].isfinite()
    if not has_depth.any():
        raise ValueError("the ground-truth depth has no positive finite value in mask, so geometry cannot be assessed")
    errors = _compute_squared_error(novel)
    view_psnrs = [
        compute_psnr(error[valid].mean().item()) for error, valid in zip(errors, mask, strict=True) if valid.any()
    ]
    derivative_rms = direction_derivative(model, codes, dirs).square().sum(-1).mean().sqrt().item()
    depth_error = (depth[0].detach()[has_depth].double() / depth[1][has_depth] - 1).abs().mean().item()
    cost = _measure_step_cost(loss, check_count("repeats", repeats, 1))
    training_psnr = compute_psnr(_compute_squared_error(training).mean().item())
    psnrs = training_psnr, compute_psnr(errors[mask].mean().item()), min(view_psnrs)
    return Assessment(*psnrs, derivative_rms, depth_error, *cost, model.parameter_count(codes.shape[:-1].numel()))


def comparison_table(results: Mapping[str, Assessment | Sequence[Assessment]]) -> str:
    """Format assessments as a Markdown table.

    Args:
        results: for each model's name, one assessment or a sequence of runs.

    Returns:
        A table with one row per model. Several runs are shown as mean ± standard deviation.

    Raises:
        ValueError: if a model has no runs.

    Examples:
        >>> run = et.color.Assessment(30, 25, 24, 0.5, 0.01, 0.02, 3e6, 1200)
        >>> et.color.comparison_table({"mlp": run}).splitlines()[2]
        '| mlp | 30.00 | 25.00 | 24.00 | 0.500 | 1.00 | 20.0 | 3.0 | 1,200 |'
    """
    rows = [["model", *(title for title, _, _ in TABLE_COLUMNS)], ["---"] * (len(TABLE_COLUMNS) + 1)]
    for name, runs in results.items():
        if not runs:
            raise ValueError(f"results[{name!r}] must contain at least one Assessment")
        fields = torch.tensor([runs] if isinstance(runs, Assessment) else runs, dtype=torch.float64).T
        cells = [
            _format_cell(values * factor, digits)
            for values, (_, factor, digits) in zip(fields, TABLE_COLUMNS, strict=True)
        ]
        rows.append([" ".join(name.split()).replace("|", "\\|"), *cells])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _format_cell(values: Tensor, digits: int) -> str:
    mean = f"{values.mean():,.{digits}f}"
    return mean if (values == values[0]).all() else f"{mean} ± {values.std():,.{digits}f}"


def _compute_squared_error(pair: Pair) -> Tensor:
    return (pair[0].detach().double() - pair[1]).square().mean(-1)


def compute_psnr(mean_squared_error: float) -> float:
    """Return the PSNR in dB for a peak value of 1; infinite if `mean_squared_error` is 0."""
    return -10 * math.log10(mean_squared_error) if mean_squared_error != 0 else math.inf


def _measure_step_cost(loss: Callable[[], Tensor], repeats: int) -> tuple[float, int]:
    """Return the median seconds of a forward and backward pass, and the bytes saved for the backward pass."""
    storage_bytes: dict[int, int] = {}

    def record_storage(tensor: Tensor) -> Tensor:
        storage_bytes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with enable_autograd():
        with torch.autograd.graph.saved_tensors_hooks(record_storage, lambda tensor: tensor):
            value = loss()
        leaves = _find_graph_leaves(value)
        timestamps = []
        for run in range(repeats + 1):
            torch.autograd.grad(loss() if run else value, leaves, allow_unused=True)
            if value.is_cuda:
                torch.cuda.synchronize(value.device)
            timestamps.append(time.perf_counter())
    return statistics.median(b - a for a, b in pairwise(timestamps)), sum(storage_bytes.values())


def _find_graph_leaves(value: Tensor) -> list[Tensor]:
    """Return the tensors whose `.grad` a backward pass from `value` would fill."""
    if value.grad_fn is None:
        raise ValueError("loss() must return a tensor that depends on the parameters")
    visited, stack = {value.grad_fn}, [value.grad_fn]
    while stack:
        new_nodes = {node for node, _ in stack.pop().next_functions if node is not None} - visited
        visited |= new_nodes
        stack += new_nodes
    return [node.variable for node in visited if hasattr(node, "variable")]
