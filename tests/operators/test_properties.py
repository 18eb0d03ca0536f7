"""Both backends satisfy every property of `evidence_transport.testing`, with no absolute tolerance."""

from functools import partial

import pytest
import torch
from hypothesis import settings

from evidence_transport.diagnostics.registry import OPERATORS
from evidence_transport.testing import check_operator, get_default_sizes
from evidence_transport.testing.runner import PropertyRunner

# The interpreter takes up to a second per program with GPU block sizes, so the default profile runs one size on each
# axis: the largest up to its limit, which is past the kernel's own block. 0 skips an axis that is not tiled.
DEFAULT_MAX_SIZES = {"rays": 65, "points": 257, "samples": 65, "channels": 33}
DEFAULT_MAX_SIZES |= dict.fromkeys(("views", "grid_side", "image_side"), 0)
DEFAULT_MAX_SIZE = 9
GRID_SIDES = dict.fromkeys(("grid_depth", "grid_height", "grid_width"), 129)
IMAGE_SIDES = dict.fromkeys(("image_height", "image_width"), 129)
MAX_INTERPRETED_SIZES = {
    "profile_scores": IMAGE_SIDES,
    "localization_mass": {"profiles": 4097, "candidates": 4097},
    "splat": GRID_SIDES | {"points": 4097, "channels": 129, "grid_side": 17},
    "sample_grid": GRID_SIDES | {"points": 4097, "channels": 129, "grid_side": 17},
    "apply_mlp": {"rows": 513, "input_size": 129, "width": 65, "output_size": 129},
    "composite": {"rays": 4097, "samples": 4097, "channels": 129},
    "spherical_harmonics": {"points": 4097},
    "cost_volume": {"image_height": 33, "image_width": 33, "channels": 33},
    "semi_global": IMAGE_SIDES | {"labels": 257, "views": 17},
    "appearance_evidence": IMAGE_SIDES | dict.fromkeys(GRID_SIDES, 33),
    "center_evidence": IMAGE_SIDES,
    "transport_evidence": IMAGE_SIDES,
    "render": {"samples": 9, "channels": 9},
    "render_rays": {"rays": 9, "channels": 17},
    "render_samples": {"samples": 1025, "channels": 129},
    "scan": {"rays": 33, "samples": 257},
    "distortion": {"rays": 129, "samples": 1025},
    "importance_sampling": {"rays": 129, "samples": 4097, "edges": 4097},
    "traverse_grids": dict.fromkeys(GRID_SIDES, 33) | {"rays": 129},
}


def get_empty_sizes(name):
    return dict.fromkeys(get_default_sizes(name), ())


@pytest.mark.parametrize("name", OPERATORS)
def test_properties(name, backend, device):
    function = partial(OPERATORS[name].function, backend=backend)
    sizes = get_empty_sizes(name) if backend == "triton" else None  # the next test covers the kernels' sizes
    check_operator(name, function, examples=settings().max_examples, atol=0, sizes=sizes, device=device)


@pytest.mark.parametrize(
    ("name", "axis_name"), [(name, axis) for name in OPERATORS for axis in get_default_sizes(name)]
)
def test_kernels_at_block_boundaries(name, axis_name, kernels, device, monkeypatch):
    from tests.support.interpreter import use_gpu_block_sizes

    sizes, options = get_default_sizes(name)[axis_name], {}
    if device.type == "cpu" and settings().max_examples <= 25:
        max_size = (DEFAULT_MAX_SIZES | MAX_INTERPRETED_SIZES.get(name, {})).get(axis_name, DEFAULT_MAX_SIZE)
        if not max_size:
            pytest.skip("this axis runs on a GPU and with --hypothesis-profile long")
        sizes = [max(size for size in sizes if size <= max_size)]
        options = {
            "dtypes": [torch.float32],
            "properties": ["values", *["gradients"] * bool(OPERATORS[name].gradients)],
        }
    monkeypatch.setattr(PropertyRunner, "check_random_examples", lambda *arguments: None)
    monkeypatch.setattr(PropertyRunner, "check_edge_cases", lambda *arguments: None)
    function = partial(OPERATORS[name].function, backend=kernels)
    axis_sizes = get_empty_sizes(name) | {axis_name: sizes}
    with use_gpu_block_sizes():
        check_operator(name, function, atol=0, sizes=axis_sizes, device=device, **options)
