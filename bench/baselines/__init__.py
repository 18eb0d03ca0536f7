"""Baselines for the benchmark: conventional PyTorch implementations and other libraries' functions."""

from functools import partial
from importlib.util import find_spec

import torch

from evidence_transport.diagnostics.accuracy import Implementation
from evidence_transport.diagnostics.inputs import OperatorInputs
from evidence_transport.diagnostics.registry import collect_sequences

from . import evidence, extensions, fields, libraries, neural, volumes

_PYTORCH_FUNCTIONS = evidence.localization_mass, evidence.transport_evidence, volumes.render, volumes.cost_volume
_PYTORCH_FUNCTIONS += fields.sample_grid, fields.splat, fields.composite, fields.render_rays
_PYTORCH_FUNCTIONS += neural.encode_hash_grid, neural.apply_mlp
PYTORCH_BASELINES = {function.__name__: function for function in _PYTORCH_FUNCTIONS}
TINYCUDANN = {"encode_hash_grid": neural.encode_with_tinycudann, "apply_mlp": neural.apply_tinycudann_mlp}
LIBRARIES = {
    "composite": ("nerfacc", libraries.composite),
    "spherical_harmonics": ("gsplat", libraries.evaluate_torch_harmonics),
}
EXTENSIONS = dict.fromkeys(("render_samples", "scan", "distortion", "importance_sampling", "traverse_grids"), "nerfacc")
EXTENSIONS["spherical_harmonics"] = "gsplat"


def get_baselines(operator: str, device: torch.device) -> dict[str, Implementation]:
    """Return the baselines of `operator` by name. A library must be installed, and its CUDA extension must be built."""
    baselines = {"plain": PYTORCH_BASELINES[operator]} if operator in PYTORCH_BASELINES else {}
    if operator == "render_rays":
        baselines["packed"] = partial(fields.render_rays, packed=True)
    if operator in LIBRARIES and find_spec(LIBRARIES[operator][0]):
        baselines.update([LIBRARIES[operator]])
    if device.type == "cuda" and operator in TINYCUDANN and neural.has_tinycudann():
        baselines["tiny-cuda-nn"] = TINYCUDANN[operator]
    library = EXTENSIONS.get(operator)
    if device.type == "cuda" and library and find_spec(library) and extensions.load_extension(library):
        baselines[f"{library} CUDA"] = getattr(libraries, operator)
    return {name: partial(_call_with_inputs, function) for name, function in baselines.items()}


def _call_with_inputs(function, inputs: OperatorInputs):
    result = function(**collect_sequences(inputs))
    return result if isinstance(result, tuple) else (result,)
