"""Time a training batch at decreasing occupancy, and compare nearest-mode `splat` with `index_add_`."""

import argparse
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import interpolate

import evidence_transport as et
from evidence_transport.diagnostics import OPERATORS
from evidence_transport.diagnostics.inputs import SIZES

from .functions import make_forward_backward, measure_milliseconds


def render_rgb(inputs: dict, occupancy: Tensor | None, logits: Tensor, color: Tensor) -> Tensor:
    overrides = {"density_logits": logits, "color": color, "occupancy": occupancy}
    return OPERATORS["render_rays"](inputs | overrides, "auto")[0]


def pool_with_index_add(points: Tensor, grid: et.Grid, values: Tensor) -> Tensor:
    """Pool `values` into the nearest cells, as Lift-Splat-Shoot does."""
    (depth, height, width), cells = grid.shape, (grid.to_grid(points)[0] + 0.5).floor().long()
    x, y, z = cells.unbind(-1)
    inside = (cells >= 0).all(-1) & (x < width) & (y < height) & (z < depth)
    pooled = values.new_zeros(depth * height * width, values.shape[-1])
    return pooled.index_add_(0, ((z * height + y) * width + x)[inside], values[0, inside])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device
    torch.manual_seed(0)
    inputs = OPERATORS["render_rays"].make_inputs(SIZES["full"], device=device, grid=(64, 64, 64), rays=8192)
    volumes = inputs["density_logits"], inputs["color"]
    field = interpolate(torch.randn(1, 1, 6, 6, 6), (64, 64, 64), mode="trilinear").to(device)
    print("| occupied cells | forward, ms | with backward, ms |\n|---|---|---|")
    for fraction in (1, 0.5, 0.1, 0.02):
        call = partial(render_rgb, inputs, None if fraction == 1 else field < field.quantile(fraction))
        times = (
            measure_milliseconds(partial(call, *volumes), device),
            measure_milliseconds(make_forward_backward(call, *volumes), device),
        )
        print(f"| {fraction:.0%} |", " | ".join(times), "|")

    print("\n| channels | `splat`, ms | `index_add_`, ms | both with backward, ms |\n|---|---|---|---|")
    for channels in (3, 64):
        inputs = OPERATORS["splat"].make_inputs(SIZES["awkward"], device=device, channels=channels)
        points, values, grid = inputs["points"], inputs["values"], inputs["grid"]
        calls = partial(et.splat, points, grid=grid, mode="nearest"), partial(pool_with_index_add, points, grid)
        times = [measure_milliseconds(partial(call, values), device) for call in calls]
        backward_times = " and ".join(
            measure_milliseconds(make_forward_backward(call, values), device) for call in calls
        )
        print(f"| {channels} |", " | ".join(times), f"| {backward_times} |")


if __name__ == "__main__":
    main()
