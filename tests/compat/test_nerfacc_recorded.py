"""`compat.nerfacc` against outputs recorded from nerfacc 0.5.3's CUDA extension on an H100."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

from evidence_transport.compat import nerfacc

assert_close = partial(torch.testing.assert_close, rtol=1e-5, atol=2e-6)


@pytest.fixture
def load_recording(each_backend):
    """Yield a function that returns a recorded case's arguments and expected results, by name."""

    def load_case(name):
        arrays = {key.split("/")[1]: file[key] for key in file if key.startswith(f"{name}/")}
        values = {key: torch.tensor(array) if array.ndim else array.item() for key, array in arrays.items()}
        results = {key.removeprefix("out_"): values.pop(key) for key in arrays if key.startswith("out")}
        return values, results

    with np.load(Path(__file__).with_name("nerfacc-0.5.3-cuda.npz")) as file:
        yield load_case


@pytest.mark.parametrize("case_index", range(2))
def test_ray_aabb_intersect(case_index, load_recording):
    arguments, results = load_recording(f"ray_aabb_intersect_{case_index}")
    assert_close(nerfacc.ray_aabb_intersect(**arguments), [results[name] for name in ("t_mins", "t_maxs", "hits")])


@pytest.mark.parametrize("case_index", range(6))
def test_traverse_grids(case_index, load_recording):
    arguments, results = load_recording(f"traverse_grids_{case_index}")
    intervals, samples, stops = nerfacc.traverse_grids(**arguments)
    written = {"intervals": results["intervals_is_left"] | results["intervals_is_right"]}
    written["samples"] = results["samples_is_valid"]
    for kind, actual in ("intervals", intervals), ("samples", samples):
        for name, value in vars(actual).items():
            selection = written[kind] if name in ("vals", "ray_indices") else ...
            assert_close(value[selection], results[f"{kind}_{name}"][selection])
    # nerfacc leaves a stop unwritten for a masked ray and, unless it over-allocates, for one with no samples.
    has_termination = arguments.get("rays_mask", samples.packed_info[:, 1] > 0)
    assert_close(stops[has_termination], results["termination"][has_termination])


@pytest.mark.parametrize("case_index", range(2))
def test_occupancy_grid_sampling(case_index, load_recording):
    def sigma_fn(t_starts, t_ends, ray_indices):
        points = arguments["rays_o"][ray_indices] + arguments["rays_d"][ray_indices] * (t_starts + t_ends)[:, None] / 2
        return 12 * torch.exp(-points.square().sum(-1))

    arguments, results = load_recording(f"occ_grid_sampling_{case_index}")
    grid = nerfacc.OccGridEstimator(*map(arguments.pop, ("roi_aabb", "resolution", "levels")))
    grid.occs, grid.binaries = arguments.pop("occs"), arguments.pop("binaries")
    expected = [results[name] for name in ("ray_indices", "t_starts", "t_ends")]
    assert_close(grid.sampling(**arguments, sigma_fn=sigma_fn), expected)


@pytest.mark.parametrize("case_index", range(3))
def test_importance_sampling(case_index, load_recording):
    arguments, results = load_recording(f"importance_sampling_{case_index}")
    intervals, samples = nerfacc.importance_sampling(nerfacc.RayIntervals(arguments.pop("intervals")), **arguments)
    assert_close({"intervals": intervals.vals, "samples": samples.vals}, results)


@pytest.mark.parametrize("case_index", range(3))
def test_searchsorted(case_index, load_recording):
    arguments, results = load_recording(f"searchsorted_{case_index}")
    left, right = nerfacc.searchsorted(**{name: nerfacc.RayIntervals(vals) for name, vals in arguments.items()})
    assert_close({"left": left, "right": right}, results)


@pytest.mark.parametrize("name", ["inclusive_sum", "exclusive_sum", "inclusive_prod", "exclusive_prod"])
def test_scans(name, load_recording):
    arguments, results = load_recording(name)
    inputs = arguments["inputs"].requires_grad_()
    out = getattr(nerfacc, name)(inputs, arguments["packed_info"])
    assert_close({"out": out, "grad": torch.autograd.grad(out, inputs, arguments["grad_output"])[0]}, results)


def test_rendering(load_recording):
    arguments, results = load_recording("rendering")
    field = [arguments.pop(name).requires_grad_() for name in ("rgbs", "sigmas")]
    output_gradients = [arguments.pop(f"grad_{name}") for name in ("colors", "opacities", "depths")]
    *outputs, extras = nerfacc.rendering(**arguments, rgb_sigma_fn=lambda *intervals: field)
    actual = [*outputs, extras["weights"], *torch.autograd.grad(outputs, field, output_gradients)]
    names = "colors", "opacities", "depths", "weights", "grad_rgbs", "grad_sigmas"
    assert_close(dict(zip(names, actual, strict=True)), results)
