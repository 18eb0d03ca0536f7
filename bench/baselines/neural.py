"""Baselines for the operators of neural fields: plain PyTorch, and tiny-cuda-nn 2.0."""

import functools
import itertools
import math
from importlib.metadata import distributions

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from evidence_transport import HashGridLevels
from evidence_transport.color.decoders import AlbedoShadingDecoder, ColorDecoder, DecoderNetwork


def has_tinycudann() -> bool:
    """Return whether tiny-cuda-nn itself is installed. The alias of the compatibility layer is not a distribution."""
    return any(distributions(name="tinycudann"))


def encode_hash_grid(points: Tensor, table: Tensor, levels: HashGridLevels) -> Tensor:
    """Encode `points` [N,3] in the unit cube by linear interpolation, with one indexing expression on each level."""
    corners, features = torch.cartesian_prod(*[torch.arange(2, device=points.device)] * 3), []
    for level, level_table in zip(levels.layout, table.split([level.size for level in levels.layout]), strict=True):
        position = points[:, None] * level.scale + 0.5
        x, y, z = (position.floor().long() + corners).unbind(-1)
        index = (
            x ^ y * 2654435761 ^ z * 805459861 if level.is_hashed else x + level.resolution * (y + level.resolution * z)
        )
        fraction = position - position.floor()
        x_weight, y_weight, z_weight = torch.where(corners == 1, fraction, 1 - fraction).split(1, -1)
        features.append((level_table[index % level.size] * (x_weight * y_weight * z_weight)).sum(1))
    return torch.cat(features, 1).to(table.dtype)


def encode_with_tinycudann(points: Tensor, table: Tensor, levels: HashGridLevels) -> Tensor:
    """Run tiny-cuda-nn's `Encoding`, in its default FP16, with `table` as its parameters."""
    encoding = _create_tinycudann_encoding(levels, table.shape[1])
    return torch.func.functional_call(encoding, {"params": table.flatten()}, points)


@functools.cache
def _create_tinycudann_encoding(levels: HashGridLevels, feature_count: int) -> torch.nn.Module:
    import tinycudann

    config = {
        "otype": "Grid",
        "type": levels.kind,
        "n_levels": levels.level_count,
        "n_features_per_level": feature_count,
        "log2_hashmap_size": levels.log2_table_size,
        "base_resolution": levels.base_resolution,
        "per_level_scale": levels.per_level_scale,
    }
    return tinycudann.Encoding(levels.dimensions, config)


def apply_mlp(inputs: Tensor, weights: list[Tensor]) -> Tensor:
    """Apply linear layers without biases and with ReLUs between them, as `nn.Sequential` does."""
    for weight in weights[:-1]:
        inputs = torch.nn.functional.linear(inputs, weight).relu()
    return torch.nn.functional.linear(inputs, weights[-1])


def apply_tinycudann_mlp(inputs: Tensor, weights: list[Tensor]) -> Tensor:
    """Run tiny-cuda-nn's `FullyFusedMLP`, in FP16, with `weights` as its parameters; sizes are multiples of 16."""
    network = _create_tinycudann_network(inputs.shape[1], len(weights[0]), len(weights[-1]), len(weights) - 1)
    parameters = torch.cat([weight.flatten() for weight in weights])
    if parameters.shape != network.params.shape:
        raise ValueError(f"tiny-cuda-nn pads the {len(parameters)} weights to {len(network.params)}")
    return torch.func.functional_call(network, {"params": parameters}, inputs)


@functools.cache
def _create_tinycudann_network(input_size: int, width: int, output_size: int, hidden_count: int) -> torch.nn.Module:
    import tinycudann

    config = {"otype": "FullyFusedMLP", "n_neurons": width, "n_hidden_layers": hidden_count}
    return tinycudann.Network(input_size, output_size, config)


def make_sequential(*sizes: int, bias: bool = True, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [(nn.Linear(*pair, bias=bias), activation()) for pair in itertools.pairwise(sizes)]
    return nn.Sequential(*[module for layer in layers for module in layer][:-1])


def encode_frequencies(inputs: Tensor, frequency_count: int) -> Tensor:
    angles = inputs[..., None] * (math.pi * 2.0 ** torch.arange(frequency_count, device=inputs.device))
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)


def encode_one_blob(inputs: Tensor, bin_count: int) -> Tensor:
    """Integrate a quartic kernel, which wraps around [0,1], over each bin."""
    edges = torch.arange(bin_count + 1, device=inputs.device) - inputs[..., None] * bin_count
    limits = [(edges + shift).clamp(-1, 1) for shift in (-bin_count, 0, bin_count)]
    return sum(15 / 16 * u * (1 - 2 / 3 * u**2 + (u**2) ** 2 / 5) for u in limits).diff().flatten(1)


def encode_harmonics(directions: Tensor) -> Tensor:
    """Return the 16 spherical harmonics up to degree 3 of unit `directions`, as explicit polynomials."""
    x, y, z = directions.unbind(-1)
    xx, yy, zz = x * x, y * y, z * z
    terms = [torch.full_like(x, 0.28209479), -0.48860251 * y, 0.48860251 * z, -0.48860251 * x]
    terms += [1.09254843 * x * y, -1.09254843 * y * z, 0.9461747 * zz - 0.31539157, -1.09254843 * x * z]
    terms += [0.54627422 * (xx - yy), 0.59004359 * y * (yy - 3 * xx), 2.89061144 * x * y * z]
    terms += [0.4570458 * y * (1 - 5 * zz), 0.37317633 * z * (5 * zz - 3), 0.4570458 * x * (1 - 5 * zz)]
    terms += [1.44530572 * z * (xx - yy), 0.59004359 * x * (3 * yy - xx)]
    return torch.stack(terms, -1)


def decode_harmonics(codes: Tensor, dirs: Tensor) -> Tensor:
    return (encode_harmonics(normalize(dirs, dim=-1))[..., None] * codes.view(-1, 16, 3)).sum(1)


def apply_decoder_network(network: DecoderNetwork, features: Tensor, dirs: Tensor) -> Tensor:
    """Call the `nn.Linear` layers of a colour decoder's network one at a time."""
    hidden = network.from_features(features)
    if network.from_direction is not None:
        dirs = normalize(dirs, dim=-1)
        angles = torch.cat([dirs * (math.pi * 2**octave) for octave in range(network.frequencies)], -1)
        hidden = hidden + network.from_direction(torch.cat([dirs, angles.sin(), angles.cos()], -1))
    return network.rest(hidden)


def decode_color(decoder: ColorDecoder, codes: Tensor, dirs: Tensor) -> Tensor:
    return (apply_decoder_network(decoder.network, codes[:, :-3], dirs) + codes[:, -3:]).sigmoid()


def decode_albedo_shading(decoder: AlbedoShadingDecoder, codes: Tensor, dirs: Tensor) -> Tensor:
    albedo = (apply_decoder_network(decoder.albedo_network, codes[:, :-3], dirs) + codes[:, :3]).sigmoid()
    return albedo * apply_decoder_network(decoder.shading_network, codes[:, :-3], dirs).exp() + codes[:, -3:]
