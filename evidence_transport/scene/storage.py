"""The file format of a scene state.

Versions 1 and 2 store each field as one tensor. Version 3 does so for a dense state. For a sparse state, it stores the
colour as "color_index" and "color_values", and each tensor of `COMPRESSED_TENSORS` as a zlib stream. The tensors of
a nested state are stored in the same way, with `NESTED_PREFIX` before their names.
"""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from os import PathLike
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..files import TensorFormat
from ..geometry import Cameras, Grid
from .sparse import SparseVolume

STATE_FORMAT = TensorFormat("evidence-transport-state", ("1", "2", "3"), "scene state")
# The fields stored with the grid and the colour, each a tensor or a number. An optional field is omitted if it is None.
REQUIRED_FIELDS = ("density_logits", "density_scale")
OPTIONAL_FIELDS = ("support", "sh_degree", "background", "step")  # version 1 always has support, and never the others
COMPRESSED_TENSORS = ("density_logits", "support", "background", "color_index", "color_values")
NESTED_PREFIX = "nested."
COMPRESSION_LEVEL = 1
MAX_COMPRESSION_RATIO = 1032  # of the deflate algorithm
DTYPES = {str(dtype): dtype for dtype in (torch.int32, torch.float16, torch.bfloat16, torch.float32, torch.float64)}


def save_state(path: str | PathLike[str], fields: Mapping[str, Any], cameras: Cameras | None) -> None:
    """Write the `fields` of a state, and `cameras` unless it is None, as one safetensors file. No value changes."""
    tensors, layouts = _encode_fields(fields, "")
    if cameras is not None:
        size = torch.tensor(cameras.image_size)
        tensors |= {"intrinsics": cameras.intrinsics, "cam_to_world": cameras.cam_to_world, "image_size": size}
    STATE_FORMAT.write(path, tensors, compressed=json.dumps(layouts))


def load_state[State](path: str | PathLike[str], build: Callable[..., State]) -> State:
    """Return `build(grid, **fields)` on the CPU. Its validation errors are re-raised with `path`."""
    with STATE_FORMAT.open(path) as file:
        return _decode_fields(file, "", build)


def _encode_fields(fields: Mapping[str, Any], prefix: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors to store and the layouts of the compressed ones, both with `prefix` before their names."""
    tensors = {
        name: _as_tensor(fields[name]) for name in (*REQUIRED_FIELDS, *OPTIONAL_FIELDS) if fields[name] is not None
    }
    color = fields["color"]
    is_sparse = isinstance(color, SparseVolume)
    tensors |= {"color_index": color.index, "color_values": color.values} if is_sparse else {"color": color}
    tensors["bounds"] = fields["grid"].bounds
    _check_stored_values(tensors)
    encoded, layouts = ({}, {}) if fields["nested"] is None else _encode_fields(fields["nested"], NESTED_PREFIX)
    for name, tensor in tensors.items():
        if is_sparse and name in COMPRESSED_TENSORS:
            tensor, layouts[prefix + name] = _compress_tensor(tensor.detach().cpu())
        encoded[prefix + name] = tensor
    return encoded, layouts


def _decode_fields[State](file: Any, prefix: str, build: Callable[..., State]) -> State:
    """Build the state whose tensors in the open safetensors `file` have `prefix` before their names."""
    stored_names = {name.removeprefix(prefix) for name in set(file.keys()) if name.startswith(prefix)}
    color_names = ("color_index", "color_values") if "color_index" in stored_names else ("color",)
    names = ("bounds", *REQUIRED_FIELDS, *color_names, *stored_names.intersection(OPTIONAL_FIELDS))
    tensors = {name: file.get_tensor(prefix + name).clone() for name in names}
    try:
        layouts = json.loads(file.metadata().get("compressed", "{}"))
        for name in names:
            if (layout := layouts.get(prefix + name)) is not None:
                tensors[name] = _decompress_tensor(tensors[name], **layout)
    except (AttributeError, KeyError, zlib.error) as error:
        raise ValueError(f"a compressed tensor is damaged ({error})") from error
    _check_stored_values(tensors)
    grid = Grid(tensors.pop("bounds"), tensors["density_logits"].shape[2:])
    fields: dict[str, Any] = {name: tensor if tensor.ndim else tensor.item() for name, tensor in tensors.items()}
    if "color_index" in fields:
        fields["color"] = SparseVolume(fields.pop("color_index"), fields.pop("color_values"))
    elif tensors["color"].ndim == 5 and tensors["color"].shape[1] > 4:  # the renderer's memory layout
        fields["color"] = tensors["color"].contiguous(memory_format=torch.channels_last_3d)
    if any(name.startswith(NESTED_PREFIX) for name in stored_names):
        fields["nested"] = _decode_fields(file, prefix + NESTED_PREFIX, build)
    return build(grid, **fields)


def load_cameras(path: str | PathLike[str]) -> Cameras | None:
    """Return the cameras stored with the state at `path`, or None."""
    with STATE_FORMAT.open(path) as file:
        if "cam_to_world" not in set(file.keys()):
            return None
        intrinsics, poses, size = (file.get_tensor(n).clone() for n in ("intrinsics", "cam_to_world", "image_size"))
        return Cameras(intrinsics, poses, size.tolist())


def _compress_tensor(tensor: Tensor) -> tuple[Tensor, dict[str, Any]]:
    """Return a zlib stream of the byte planes of `tensor`, and the keyword arguments of `_decompress_tensor`.

    Integers are stored as successive differences, and floats as FP16 if that represents all of them exactly.
    """
    elements = tensor.flatten().contiguous()
    if not elements.is_floating_point():
        elements = elements.diff(prepend=elements.new_zeros(1))
    elif torch.equal(elements.half().to(elements.dtype), elements):
        elements = elements.half()
    planes = elements.view(torch.uint8).numpy().reshape(len(elements), -1).T
    stream = np.frombuffer(zlib.compress(planes.tobytes(), COMPRESSION_LEVEL), np.uint8)
    layout = {"shape": list(tensor.shape), "dtype": str(tensor.dtype), "stored_dtype": str(elements.dtype)}
    return torch.from_numpy(stream.copy()), layout


def _decompress_tensor(stream: Tensor, shape: list[int], dtype: str, stored_dtype: str) -> Tensor:
    element_size, decompressor = DTYPES[stored_dtype].itemsize, zlib.decompressobj()
    byte_count = math.prod(shape) * element_size
    if min(shape) < 1 or byte_count > MAX_COMPRESSION_RATIO * stream.numel():
        raise ValueError(f"a compressed tensor of {stream.numel():,} bytes cannot have the shape {shape}")
    data = decompressor.decompress(stream.numpy().tobytes(), byte_count + 1)
    if len(data) != byte_count or not decompressor.eof:
        raise ValueError(f"a compressed tensor does not hold the {byte_count:,} bytes of its shape {shape}")
    planes = np.frombuffer(data, np.uint8).reshape(element_size, -1)
    elements = torch.from_numpy(np.stack(list(planes), -1)).view(DTYPES[stored_dtype]).flatten()
    return (elements if elements.is_floating_point() else elements.cumsum_(0)).to(DTYPES[dtype]).view(shape)


def _as_tensor(value: Tensor | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    return torch.tensor(value, dtype=torch.int64 if isinstance(value, int) else torch.float64)


def _check_stored_values(tensors: Mapping[str, Tensor]) -> None:
    for name, tensor in tensors.items():
        if tensor.isnan().any():
            raise ValueError(f"the state's {name} holds NaN")
    if not (tensors["density_scale"] > 0).all():
        raise ValueError("the state's density_scale must be positive")
