"""Depth maps as 16-bit PNG or TIFF files, with their scale and kind in the metadata."""

import json
import math
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..data.validation import add_path_context
from ..extras import require_cli_extra
from ..files import write_atomically
from ..geometry import Cameras

MAX_STORED_DEPTH = 65534  # readers interpret 65,535 as saturated
DEPTH_SUFFIXES = (".png", ".tif", ".tiff")
DEPTH_KINDS = ("z", "ray")
TIFF_DESCRIPTION_TAG = 270


class StoredDepth(NamedTuple):
    """The content of a depth file."""

    depth: Tensor  # [h,w], in world units; 0 is unknown
    kind: str  # "z" is along the optical axis, and "ray" along each pixel's ray
    scale: float  # world units per stored unit


def choose_depth_unit(max_depth: float) -> float:
    """Return the smallest power of ten at which `max_depth` fits in 16 bits."""
    return float(f"1e{math.ceil(math.log10(max_depth / MAX_STORED_DEPTH))}") if max_depth > 0 else 1.0


@require_cli_extra()
def write_depth(
    path: str | PathLike[str], depth: Tensor, camera: Cameras | None = None, *, scale: float | None = None
) -> float:
    """Write one depth map atomically as a 16-bit PNG or TIFF.

    Args:
        path: the output file. Its extension, .png, .tif or .tiff, selects the format.
        depth: [h,w], with any leading axes of size 1; ray depth in world units, as `render` returns it. A value that
            is not positive and finite is stored as 0, which means unknown.
        camera: [1,1], the view's camera. If given, the file holds z-depth, which most tools expect.
        scale: world units per stored unit. The default is the smallest power of ten at which the map fits.

    Returns:
        The scale.

    Raises:
        ValueError: if the extension or shape is unsupported, or `scale` is not positive or is too small.

    Examples:
        >>> et.export.write_depth("depth.png", torch.full((4, 6), 2.5))  # doctest: +SKIP
        0.0001
    """
    from PIL import Image, PngImagePlugin

    if (suffix := Path(path).suffix.lower()) not in DEPTH_SUFFIXES:
        raise ValueError(f"{path}: a depth file must end in one of {', '.join(DEPTH_SUFFIXES)}")
    values = torch.as_tensor(depth).detach().cpu().double()
    if values.ndim < 2 or values.shape[:-2].numel() != 1 or not values.numel():
        raise ValueError(f"depth must be one map, with shape [h,w] or [1,...,1,h,w], not {list(values.shape)}")
    values = values.nan_to_num(0, 0, 0).clamp(min=0).reshape(1, 1, 1, *values.shape[-2:])
    values = (values if camera is None else camera.to("cpu").z_depth(values))[0, 0, 0]
    scale = choose_depth_unit(float(values.max())) if scale is None else float(scale)
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")
    stored = torch.maximum((values / scale).round(), values.sign())
    if stored.max() > MAX_STORED_DEPTH:
        raise ValueError(f"depth {values.max():g} does not fit 16 bits at scale={scale:g}; increase scale")

    metadata = json.dumps({"kind": "ray" if camera is None else "z", "scale": scale})
    image, png_info = Image.fromarray(stored.numpy().astype(np.uint16)), PngImagePlugin.PngInfo()
    png_info.add_text("Description", metadata)
    with write_atomically(path) as temporary_path:
        if suffix == ".png":
            image.save(temporary_path, pnginfo=png_info, compress_level=3)
        else:
            image.save(temporary_path, description=metadata)
    return scale


@require_cli_extra()
def read_depth(path: str | PathLike[str]) -> StoredDepth:
    """Read a depth file that `write_depth` or a command wrote.

    Args:
        path: a PNG or TIFF file.

    Returns:
        The depth [h,w] in FP32 and world units, its kind and its scale.

    Raises:
        ValueError: if the file has no depth metadata, or is not one 16-bit channel.

    Examples:
        >>> et.export.read_depth("depth.png").kind  # doctest: +SKIP
        'ray'
    """
    from PIL import Image

    path = Path(path).expanduser()
    with add_path_context(path, SyntaxError), Image.open(path) as image:
        stored = np.asarray(image)
        try:
            metadata = json.loads(image.info.get("Description") or image.getexif()[TIFF_DESCRIPTION_TAG])
            kind, scale = DEPTH_KINDS[DEPTH_KINDS.index(metadata["kind"])], float(metadata["scale"])
        except (ValueError, KeyError, TypeError):
            raise ValueError("the file has no depth metadata (scale and kind), which write_depth stores") from None
        if stored.ndim != 2 or stored.itemsize < 2:
            raise ValueError(f"expected one 16-bit channel, not shape {list(stored.shape)} of {stored.dtype}")
    return StoredDepth(torch.from_numpy(stored * scale).float(), kind, scale)
