"""Appearance models: spherical harmonics, a neural decoder, and albedo times shading."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ..chunking import get_chunk_length, run_in_row_chunks
from ..geometry.projection import normalize_vectors
from ..geometry.validation import can_read_values, check_float, check_mask, check_same_device, check_shape
from ..ops import spherical_harmonics
from ..ops.harmonics import check_degree
from ..ops.mlp import apply_mlp
from ..ops.validation import broadcast_shapes, check_count, check_unit_range
from ..precision import upcast
from ..reference.harmonics import SH_DC_CONSTANT, evaluate_sh_basis

COLOR_EPSILON = 1e-4  # the minimum distance of an initial colour from 0 and, for a sigmoid, from 1
DEFAULT_COLOR = 0.5  # the colour of a primitive that is visible in no view
INITIAL_FEATURE_STD = 0.1  # random initial features let the network distinguish primitives
LAST_LAYER_GAIN = 0.01  # at exactly 0, no gradient would reach the features or the earlier layers

Decoder = Callable[[Tensor, Tensor], Tensor]  # codes [...,Z] and dirs [...,3], whose leading axes broadcast


# Argument validation for the colour package.


def check_broadcast_shapes(**tensors: tuple[Tensor, int | str]) -> tuple[int, ...]:
    """Validate float tensors given as (tensor, last axis) on one device, and return their broadcast batch shape."""
    batch_shape: list[int] = []
    for name, (tensor, width) in tensors.items():
        check_float(name, tensor, "...", width)
        batch_shape = [1] * (tensor.ndim - 1 - len(batch_shape)) + batch_shape
        for axis in range(-1, -tensor.ndim, -1):
            size = tensor.shape[axis - 1]
            if batch_shape[axis] == 1:
                batch_shape[axis] = size
            elif size != 1 and size != batch_shape[axis]:
                shapes = " and ".join(f"{key} {list(value.shape)}" for key, (value, _) in tensors.items())
                raise ValueError(f"the leading axes of {shapes} do not broadcast")
    check_same_device(**{name: tensor for name, (tensor, _) in tensors.items()})
    return tuple(batch_shape)


def check_view_tensor(name: str, tensor: Tensor) -> None:
    """Raise unless `tensor` is a float tensor [V,...,3]."""
    check_float(name, tensor, "...", 3)
    if tensor.ndim < 2:
        raise ValueError(f"{name} must have shape [V,...,3], not {list(tensor.shape)}")


def check_nonnegative(name: str, value: float) -> float:
    """Return `value`, or raise if it is negative or not finite."""
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and at least 0, not {value}")
    return value


# The base class, and initialization from observed colours.


class OutputActivation(NamedTuple):
    function: Callable[[Tensor], Tensor]
    inverse: Callable[[Tensor], Tensor]


OUTPUT_ACTIVATIONS = {
    "sigmoid": OutputActivation(torch.sigmoid, lambda color: torch.logit(color, COLOR_EPSILON)),
    "exp": OutputActivation(torch.exp, lambda color: color.clamp(min=COLOR_EPSILON).log()),
    "identity": OutputActivation(lambda value: value, lambda color: color),
}


class AppearanceModel(nn.Module, ABC):
    """Base class of interchangeable decoders: `model(codes [...,code_size], dirs [...,3]) -> [...,3]`.

    The module holds only the parameters that all primitives share. The caller owns the codes, as it owns positions
    and opacities.

    Examples:
        >>> model = et.color.HarmonicDecoder(1)
        >>> model(model.initial_codes(torch.rand(2, 5, 3)), torch.randn(5, 3)).shape
        torch.Size([5, 3])
    """

    code_size: int
    detail: slice  # the entries of a code other than its base colour

    @abstractmethod
    def initial_codes(self, colors: Tensor, visible: Tensor | None = None) -> Tensor:
        """Return codes that decode to approximately each primitive's mean observed colour.

        Args:
            colors: [V,...,3], the colour of each primitive in each view.
            visible: bool [V,...], the entries of `colors` to average; by default all.

        Returns:
            [...,code_size].

        Raises:
            ValueError: as for `initial_bias`.

        Examples:
            >>> et.color.ColorDecoder(8).initial_codes(torch.rand(2, 5, 3)).shape
            torch.Size([5, 11])
        """

    def parameter_count(self, primitives: int) -> int:
        """Count the appearance parameters of a scene.

        Args:
            primitives: the number of primitives.

        Returns:
            The number of code entries plus the number of shared parameters.

        Raises:
            ValueError: if `primitives` is negative.

        Examples:
            >>> et.color.HarmonicDecoder(3).parameter_count(1000)
            48000
        """
        shared_count = sum(parameter.numel() for parameter in self.parameters())
        return check_count("primitives", primitives, 0) * self.code_size + shared_count

    def perturbation(self, codes: Tensor, scale: float) -> Tensor:
        """Sample Gaussian noise for the `spread` argument of `clone` and `split`.

        Args:
            codes: [...,code_size]; sets the shape, dtype and device.
            scale: the standard deviation.

        Returns:
            [...,code_size], zero at the entries of the base colour.

        Raises:
            ValueError: if `scale` is negative or not finite.

        Examples:
            >>> et.color.HarmonicDecoder(1).perturbation(torch.ones(12), 0.1)[:3].tolist()
            [0.0, 0.0, 0.0]
        """
        noise = torch.zeros_like(codes)
        noise[..., self.detail].normal_(std=check_nonnegative("scale", scale))
        return noise


def initial_bias(colors: Tensor, visible: Tensor | None = None, *, output: str = "sigmoid") -> Tensor:
    """Return the bias at which a decoder outputs each primitive's mean observed colour.

    The mean includes shadows and exposure, so this is an initialization, not an estimate of the material. For
    "sigmoid" it is clamped to [1e-4, 1 - 1e-4], and for "exp" to at least 1e-4, so that the bias is finite. A
    primitive that is visible in no view gets the colour 0.5.

    Args:
        colors: [V,...,3], the colour of each primitive in each view, as `et.sample_views` returns it.
        visible: bool [V,...]; where False, the colour is ignored and may be NaN.
        output: the decoder's output activation, "sigmoid", "exp" or "identity".

    Returns:
        [...,3].

    Raises:
        ValueError: if `output` is unknown, or a visible colour is not finite or, for "sigmoid", outside [0,1].

    Examples:
        >>> et.color.initial_bias(torch.full((2, 3), 0.5)).tolist()
        [0.0, 0.0, 0.0]
    """
    inverse = get_output_activation(output).inverse
    check_view_tensor("colors", colors)
    check_mask("visible", visible, *colors.shape[:-1])
    check_same_device(colors=colors, visible=visible)
    mask = torch.ones_like(colors[..., :1], dtype=torch.bool) if visible is None else visible[..., None]
    observed, view_count = torch.where(mask, upcast(colors.detach()), 0), mask.sum(0)
    if can_read_values(observed) and not observed.isfinite().all():
        raise ValueError("colors has a visible entry that is not finite; set visible to False there")
    if output == "sigmoid":
        check_unit_range("colors", observed, '; divide 0..255 values by 255, or use output="exp" for HDR')
    return inverse(torch.where(view_count > 0, observed.sum(0) / view_count, DEFAULT_COLOR))


def get_output_activation(output: str) -> OutputActivation:
    if output not in OUTPUT_ACTIVATIONS:
        raise ValueError(f"output must be one of {', '.join(OUTPUT_ACTIVATIONS)}, not {output!r}")
    return OUTPUT_ACTIVATIONS[output]


# Spherical harmonics, and the identifiability of their coefficients.


class Identifiability(NamedTuple):
    """The rank and conditioning of the harmonic basis Y over each primitive's view directions."""

    rank: Tensor  # [...], the number of linear combinations of the K coefficients that the views determine
    condition: Tensor  # [...], of Y^T Y, in FP64; infinite where the rank is below K
    spectrum: Tensor  # [...,K], the eigenvalues of Y^T Y, largest first, in FP64


class HarmonicDecoder(AppearanceModel):
    """`spherical_harmonics` as a decoder. A code is the flattened coefficients [K,3], with no offset or clamping.

    Set `active_degree`, for example to `scheduled_degree(step, degree)`, to use only the lower bands.

    Args:
        degree: the maximum degree, from 0 to 4; K = (degree + 1)^2.

    Raises:
        ValueError: if `degree` is out of range.

    Examples:
        >>> et.color.HarmonicDecoder(2)(torch.zeros(5, 27), torch.ones(3)).shape
        torch.Size([5, 3])
    """

    detail = slice(3, None)

    def __init__(self, degree: int = 3) -> None:
        super().__init__()
        self.degree = self.active_degree = check_degree("degree", degree)
        self.code_size = 3 * (self.degree + 1) ** 2

    def forward(self, codes: Tensor, dirs: Tensor) -> Tensor:
        batch_shape = check_broadcast_shapes(codes=(codes, self.code_size), dirs=(dirs, 3))
        coeffs = torch.unflatten(codes, -1, (self.code_size // 3, 3)).expand(*batch_shape, -1, -1)
        return spherical_harmonics(self.active_degree, dirs.expand(*batch_shape, 3), coeffs)

    def initial_codes(self, colors: Tensor, visible: Tensor | None = None) -> Tensor:
        return pad(initial_bias(colors, visible, output="identity") / SH_DC_CONSTANT, (0, self.code_size - 3))

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.active_degree, device="cpu")

    def set_extra_state(self, state: Tensor) -> None:
        self.active_degree = int(state)

    def extra_repr(self) -> str:
        return f"degree={self.degree}, active_degree={self.active_degree}"


def scheduled_degree(step: int, degree: int = 3, interval: int = 1000) -> int:
    """Return the active harmonic degree at a training step.

    Args:
        step: the training step, from 0.
        degree: the maximum degree.
        interval: the number of steps between increments.

    Returns:
        `min(step // interval, degree)`.

    Raises:
        ValueError: if `step` is negative, `interval` is below 1, or `degree` is out of range.

    Examples:
        >>> et.color.scheduled_degree(2500)
        2
    """
    return min(check_count("step", step, 0) // check_count("interval", interval, 1), check_degree("degree", degree))


def harmonic_basis(degree: int, dirs: Tensor) -> Tensor:
    """Evaluate the basis functions of `spherical_harmonics`.

    Args:
        degree: the maximum degree, from 0 to 4.
        dirs: [...,3].

    Returns:
        [...,(degree+1)^2], in FP32 or FP64.

    Raises:
        ValueError: if `degree` is out of range or `dirs` has an invalid shape.

    Examples:
        >>> et.color.harmonic_basis(2, torch.ones(5, 3)).shape
        torch.Size([5, 9])
    """
    check_float("dirs", dirs, "...", 3)
    return evaluate_sh_basis(check_degree("degree", degree), upcast(dirs))


def identifiability(degree: int, dirs: Tensor, visible: Tensor | None = None) -> Identifiability:
    """Measure how well each primitive's views determine its coefficients, from the basis Y stacked over the views.

    Singular values of Y below the rounding error of `dirs` do not count towards the rank.

    Args:
        degree: the maximum degree, from 0 to 4.
        dirs: [V,...,3], from each camera to each primitive.
        visible: bool [V,...]; where False, the direction is ignored and may be NaN.

    Returns:
        The rank of Y, and the condition number and eigenvalues of Y^T Y, for each primitive.

    Raises:
        ValueError: if the shapes disagree, or a visible direction is not finite.

    Examples:
        >>> et.color.identifiability(1, torch.eye(3)).rank.item()
        3
    """
    basis_size = (check_degree("degree", degree) + 1) ** 2
    check_view_tensor("dirs", dirs)
    check_mask("visible", visible, *dirs.shape[:-1])
    check_same_device(dirs=dirs, visible=visible)
    view_count, batch_shape = len(dirs), dirs.shape[1:-1]
    mask = torch.ones_like(dirs[..., 0], dtype=torch.bool) if visible is None else visible
    flat = dirs.detach().reshape(view_count, batch_shape.numel(), 3), mask.reshape(view_count, batch_shape.numel(), 1)
    chunks = zip(
        *(part.transpose(0, 1).split(get_chunk_length(dirs, view_count * basis_size)) for part in flat), strict=True
    )
    singular_values = torch.cat([_compute_singular_values(degree, *chunk) for chunk in chunks]).view(
        *batch_shape, basis_size
    )

    rank = (singular_values > basis_size * torch.finfo(upcast(dirs[:0]).dtype).eps * singular_values[..., :1]).sum(-1)
    spectrum = singular_values.square()
    return Identifiability(
        rank, torch.where(rank == basis_size, spectrum[..., 0] / spectrum[..., -1], torch.inf), spectrum
    )


def _compute_singular_values(degree: int, dirs: Tensor, mask: Tensor) -> Tensor:
    basis = torch.where(mask, evaluate_sh_basis(degree, dirs.double()), 0)
    if not basis.isfinite().all():
        raise ValueError("dirs has a visible entry that is not finite; set visible to False there")
    values = torch.linalg.svdvals(basis)
    return pad(values, (0, basis.shape[-1] - values.shape[-1]))


# Neural decoder: a feature vector per primitive and one shared MLP.


def encode_directions(dirs: Tensor, frequencies: int) -> Tensor:
    """Compute the frequency encoding (d, sin(2^k pi d), cos(2^k pi d)) of normalised directions d.

    Args:
        dirs: [...,3], of any length.
        frequencies: the number of octaves; k runs from 0 to `frequencies` - 1.

    Returns:
        [...,3 + 6 * frequencies].

    Raises:
        ValueError: if `frequencies` is negative or `dirs` has an invalid shape.

    Examples:
        >>> et.color.encode_directions(torch.ones(5, 3), 2).shape
        torch.Size([5, 15])
    """
    check_float("dirs", dirs, "...", 3)
    d = normalize_vectors(torch.stack(upcast(dirs).unbind(-1)), 0)
    angles = [d * (math.pi * 2**k) for k in range(check_count("frequencies", frequencies, 0))]
    return torch.cat([d, *[angle.sin() for angle in angles], *[angle.cos() for angle in angles]]).movedim(0, -1)


class DecoderNetwork(nn.Module):
    """A SiLU MLP from features, and a direction unless `frequencies` is None, to 3 outputs initialized near 0."""

    def __init__(self, features: int, hidden: int, layers: int, frequencies: int | None) -> None:
        super().__init__()
        hidden, layers = check_count("hidden", hidden, 1), check_count("layers", layers, 1)
        self.frequencies = 0 if frequencies is None else check_count("frequencies", frequencies, 0)
        # These modules hold the parameters that `apply_mlp` reads. The first layer's columns are split over two.
        self.from_features = nn.Linear(check_count("features", features, 1), hidden)
        self.from_direction = None if frequencies is None else nn.Linear(3 + 6 * frequencies, hidden, bias=False)
        middle = [module for _ in range(layers - 1) for module in (nn.SiLU(), nn.Linear(hidden, hidden))]
        last = nn.Linear(hidden, 3)
        with torch.no_grad():
            last.weight.mul_(LAST_LAYER_GAIN)
            last.bias.zero_()
        self.rest = nn.Sequential(*middle, nn.SiLU(), last)

    def forward(self, features: Tensor, dirs: Tensor) -> Tensor:
        batch_shape = check_broadcast_shapes(features=(features, "D"), dirs=(dirs, 3))
        features, dirs = (part[(None,) * (len(batch_shape) + 1 - part.ndim)] for part in (features, dirs))
        if self.from_direction is None:
            batch_shape, dirs = features.shape[:-1], features
        samples_per_row = max(self.from_features.out_features // 4, 1)  # `apply_mlp` subdivides a CPU's chunks
        return run_in_row_chunks(self._apply_layers, batch_shape, samples_per_row, features, dirs)[0]

    def _apply_layers(self, features: Tensor, dirs: Tensor) -> list[Tensor]:
        layers = [self.from_features, *[module for module in self.rest if isinstance(module, nn.Linear)]]
        weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
        inputs = features.to(weights[0].dtype)
        if self.from_direction is not None:
            parts = inputs, encode_directions(dirs, self.frequencies).to(inputs.dtype)
            batch_shape = broadcast_shapes(features=features.shape[:-1], dirs=dirs.shape[:-1])
            inputs = torch.cat([part.expand(*batch_shape, -1) for part in parts], -1)
            weights[0] = torch.cat([weights[0], self.from_direction.weight], 1)
        if [type(module) for module in self.rest] != [nn.SiLU, nn.Linear] * (len(layers) - 1):  # edited by the user
            return [self.rest(nn.functional.linear(inputs, weights[0], biases[0]))]
        return [apply_mlp(inputs, weights, biases, activation="silu")]


class ColorDecoder(AppearanceModel):
    """A neural decoder c = g(F(f, gamma(d)) + b), with a shared MLP F initialized near 0. A code is f followed by b.

    Args:
        features: D, the length of f.
        hidden: the width of F.
        layers: the number of hidden layers of F. Their activation, SiLU, is smooth.
        frequencies: octaves of the direction encoding gamma; more allow sharper highlights, and more overfitting.
        output: g; "sigmoid" for LDR, "exp" for linear HDR, or "identity".
        bias: whether each primitive has its own b.

    Raises:
        ValueError: if `output` is unknown, `frequencies` is negative, or another count is below 1.

    Examples:
        >>> decoder = et.color.ColorDecoder(features=8)
        >>> codes = decoder.initial_codes(torch.full((1, 100, 3), 0.3))
        >>> round(decoder(codes, torch.randn(4, 100, 3)).mean().item(), 2)
        0.3
    """

    def __init__(
        self,
        features: int = 8,
        *,
        hidden: int = 32,
        layers: int = 2,
        frequencies: int = 2,
        output: str = "sigmoid",
        bias: bool = True,
    ) -> None:
        super().__init__()
        get_output_activation(output)
        self.network = DecoderNetwork(features, hidden, layers, check_count("frequencies", frequencies, 0))
        self.features, self.output, self.bias = features, output, bias
        self.code_size, self.detail = features + (3 if bias else 0), slice(0, features)

    def forward(self, codes: Tensor, dirs: Tensor) -> Tensor:
        check_broadcast_shapes(codes=(codes, self.code_size), dirs=(dirs, 3))
        value = upcast(self.network(codes[..., : self.features], dirs))
        if self.bias:
            value = value + codes[..., self.features :]
        return get_output_activation(self.output).function(value).to(codes.dtype)

    def initial_codes(self, colors: Tensor, visible: Tensor | None = None) -> Tensor:
        """Return small random features followed by `initial_bias`. With `bias=False`, only `colors`' shape is used."""
        bias = initial_bias(colors, visible, output=self.output)
        features = make_random_features(bias, self.features)
        return torch.cat([features, bias], -1) if self.bias else features

    def extra_repr(self) -> str:
        return f"output={self.output!r}, bias={self.bias}"


def make_random_features(like: Tensor, count: int) -> Tensor:
    return like.new_empty(*like.shape[:-1], count).normal_(std=INITIAL_FEATURE_STD)


# Colour as albedo times shading, and the loss that separates the two.


class AlbedoShading(NamedTuple):
    """The components of a colour, each [...,3]."""

    albedo: Tensor
    shading: Tensor
    bias: Tensor

    @property
    def color(self) -> Tensor:
        """The colour [...,3], `albedo * shading + bias`."""
        return self.albedo * self.shading + self.bias


class AlbedoShadingLoss(NamedTuple):
    """The weighted total loss and its unweighted terms, all scalars."""

    total: Tensor
    rgb: Tensor
    albedo: Tensor
    shading: Tensor
    bias: Tensor


class AlbedoShadingDecoder(AppearanceModel):
    """A decoder c = A * S + b, with A = sigmoid(F_A(f) + f[:3]) and S = exp(F_S(f, gamma(d))).

    A code is f followed by b. A lies in (0, 1) and is view-independent; S is positive, unbounded and initialized near
    1. An RGB loss alone cannot distinguish (A, S) from (kA, S/k), so train with `albedo_shading_loss`.

    Args:
        features: the length of f, at least 3.
        hidden: the width of F_A and F_S.
        layers: the number of hidden layers of each.
        frequencies: octaves of the direction encoding gamma.

    Raises:
        ValueError: if `features` is below 3, `hidden` or `layers` is below 1, or `frequencies` is negative.

    Examples:
        >>> et.color.AlbedoShadingDecoder(8)(torch.zeros(5, 11), torch.ones(3)).shape
        torch.Size([5, 3])
    """

    def __init__(self, features: int = 8, *, hidden: int = 32, layers: int = 2, frequencies: int = 2) -> None:
        super().__init__()
        self.features = check_count("features", features, 3)
        self.albedo_network = DecoderNetwork(features, hidden, layers, None)
        self.shading_network = DecoderNetwork(features, hidden, layers, check_count("frequencies", frequencies, 0))
        self.code_size, self.detail = features + 3, slice(3, features)

    def forward(self, codes: Tensor, dirs: Tensor) -> Tensor:
        return self.parts(codes, dirs).color

    def parts(self, codes: Tensor, dirs: Tensor) -> AlbedoShading:
        """Decode albedo, shading and bias separately.

        Args:
            codes: [...,code_size].
            dirs: [...,3].

        Returns:
            A, S and b, each [...,3].

        Raises:
            ValueError: if the shapes do not broadcast.

        Examples:
            >>> et.color.AlbedoShadingDecoder(8).parts(torch.zeros(5, 11), torch.ones(3)).shading.shape
            torch.Size([5, 3])
        """
        albedo = self.albedo(codes, dirs)
        shading = upcast(self.shading_network(codes[..., : self.features], dirs)).exp().to(codes.dtype)
        return AlbedoShading(albedo, shading, codes[..., self.features :].expand_as(albedo))

    def albedo(self, codes: Tensor, dirs: Tensor) -> Tensor:
        """Decode the albedo only. This method is itself a `Decoder`, so it can be rendered in either order.

        Args:
            codes: [...,code_size].
            dirs: [...,3]; only its shape is used.

        Returns:
            A, [...,3].

        Raises:
            ValueError: if the shapes do not broadcast.

        Examples:
            >>> et.color.AlbedoShadingDecoder(8).albedo(torch.zeros(5, 11), torch.ones(3)).shape
            torch.Size([5, 3])
        """
        batch_shape = check_broadcast_shapes(codes=(codes, self.code_size), dirs=(dirs, 3))
        logits = upcast(self.albedo_network(codes[..., : self.features], dirs)) + codes[..., :3]
        return logits.sigmoid().to(codes.dtype).expand(*batch_shape, 3)

    def initial_codes(self, colors: Tensor, visible: Tensor | None = None) -> Tensor:
        """Return codes with A at the mean colour clamped to [0.02, 0.98], and the remainder in b."""
        mean = initial_bias(colors, visible, output="identity")
        albedo = mean.clamp(0.02, 0.98)  # a saturated sigmoid would have no gradient
        return torch.cat([albedo.logit(), make_random_features(mean, self.features - 3), mean - albedo], -1)


def albedo_shading_loss(
    color: Tensor,
    target: Tensor,
    parts: AlbedoShading,
    labels: Tensor,
    quality: Tensor | None = None,
    *,
    smooth_axes: Sequence[int],
    albedo_weight: float = 1.0,
    shading_weight: float = 0.1,
    bias_weight: float = 1.0,
) -> AlbedoShadingLoss:
    """Compute RGB error + w_A (albedo error, weighted by quality) + w_S (variation of S) + w_b mean(b^2).

    Every term is a mean square. The variation is that of log S between neighbours, so it is invariant to the scale of
    S, which only the labels determine. Pairs with S = 0, as an empty ray gives, are skipped.

    Args:
        color: the rendered colour [...,3].
        target: the ground-truth colour, of the same shape.
        parts: albedo, shading and bias, each [...,3]; per pixel, rendered in either order, or per primitive.
        labels: albedo pseudo-labels, in the shape of `parts.albedo`.
        quality: [...], the weight of each label, such as 0 to 1. Where it is 0 the label may be NaN.
        smooth_axes: the axes of `parts.shading` along which entries are neighbours in space or time; for frames
            [T,h,w,3] from a fixed camera, (0, 1, 2).
        albedo_weight: w_A.
        shading_weight: w_S.
        bias_weight: w_b.

    Returns:
        The weighted total and the four unweighted terms.

    Raises:
        ValueError: if the shapes disagree, a weight is negative, or `smooth_axes` names the channel axis.

    Examples:
        >>> ones = torch.ones(4, 3)
        >>> parts = et.color.AlbedoShading(0.5 * ones, 2 * ones, 0 * ones)
        >>> et.color.albedo_shading_loss(parts.color, ones, parts, ones, smooth_axes=[0]).total.item()
        0.25
    """
    albedo, shading, bias = parts
    for name, tensor in {"color": color, **parts._asdict()}.items():
        check_float(name, tensor, "...", 3)
    check_float("target", target, *color.shape)
    check_float("labels", labels, *albedo.shape)
    check_same_device(color=color, target=target, labels=labels, quality=quality, **parts._asdict())
    error = upcast(albedo) - labels
    if quality is None:
        error = error.square()
    else:
        check_shape("quality", quality, *albedo.shape[:-1])
        error = quality[..., None] * torch.where(quality[..., None] > 0, error, 0).square()
    rgb_loss, albedo_loss = _compute_mean((upcast(color) - target).square()), _compute_mean(error)
    shading_loss, bias_loss = _compute_log_variation(upcast(shading), smooth_axes), _compute_mean(upcast(bias).square())
    total = (
        rgb_loss
        + check_nonnegative("albedo_weight", albedo_weight) * albedo_loss
        + check_nonnegative("shading_weight", shading_weight) * shading_loss
        + check_nonnegative("bias_weight", bias_weight) * bias_loss
    )
    return AlbedoShadingLoss(total, rgb_loss, albedo_loss, shading_loss, bias_loss)


def _compute_log_variation(shading: Tensor, axes: Sequence[int]) -> Tensor:
    empty = shading < torch.finfo(shading.dtype).tiny
    log, total = torch.where(empty, 1, shading).log(), shading.new_zeros(())
    for axis in axes:
        if not -shading.ndim <= axis < shading.ndim - 1 or axis == -1:
            raise ValueError(f"smooth_axes must name leading axes of shading {list(shading.shape)}, not {axis}")
        pair_count = max(shading.shape[axis] - 1, 0)
        skipped = empty.narrow(axis, 0, pair_count) | empty.narrow(axis, shading.shape[axis] - pair_count, pair_count)
        total = total + _compute_mean(torch.where(skipped, 0, log.diff(dim=axis)).square())
    return total


def _compute_mean(values: Tensor) -> Tensor:
    return values.sum() / max(values.numel(), 1)
