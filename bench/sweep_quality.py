"""Benchmark the accuracy and CPU time of sweep evidence on captures with ground-truth depth.

    python -m bench.sweep_quality SCENES [--lego LEGO] [--parts PART ...] [--out FILE]

SCENES contains the five captures named in `STANDARD_WINDOWS`, in metres, and LEGO is that scene of NeRF-synthetic.
docs/measurements.md describes them and each metric.
"""

import argparse
import json
import platform
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

import evidence_transport as et
from bench.sweep_opencv import estimate_opencv_depth
from bench.sweep_rooms import ROOM_KINDS, make_difficult_room, perturb_poses
from evidence_transport.data.room import procedural_room
from evidence_transport.evaluation import SurfaceAudit, audit_support, audit_verdict, mean_audit
from evidence_transport.scene import Rendering

STANDARD_WINDOWS = {  # context, then two targets
    "livingroom": [8, 0, 11, 19, 4, 15],
    "office_hall": [6, 0, 9, 15, 3, 12],
    "office_sofa": [5, 0, 7, 12, 2, 10],
    "cabinet": [5, 0, 8, 13, 3, 10],
    "rooftop": [4, 0, 5, 9, 2, 7],
}
HELD_OUT_WINDOWS = {  # not used for tuning
    "livingroom": [12, 7, 15, 18, 10, 16],
    "office_hall": [4, 1, 5, 8, 2, 6],
    "office_sofa": [8, 4, 9, 11, 6, 10],
    "cabinet": [10, 6, 11, 13, 8, 12],
    "rooftop": [3, 1, 6, 8, 4, 7],
}
ROOM_SEEDS = {"rooms": range(4), "held_out_rooms": range(100, 103)}
LEGO_VIEWS = (30, 70, 100)  # held-out anchors; each forms a window with its five nearest views
FULL_GRID = et.Grid(torch.tensor([[[-6, -4, 0.05], [6, 4, 12.05]]]), (48, 32, 48))
MAX_DEPTH = 12.0
SAMPLE_COUNT = 128
MAX_RISK = 0.5
OUTLIER_THRESHOLD = 0.1  # relative depth error

Metrics = dict[str, float]


def load_window(path: Path, views: list[int], width: int = 160) -> et.Capture:
    capture = et.load_capture(path, width=width, views=views)
    return replace(capture, cameras=capture.cameras.relative_to(0).to(torch.float32))


def split_window(window: et.Capture) -> tuple[et.Capture, et.Capture]:
    return window.select(range(len(window) - 2)), window.select([-2, -1])


def measure_cpu_time(function: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def compute_relative_errors(depth: Tensor, true_depth: Tensor, units_per_meter: float = 1.0) -> tuple[Tensor, Tensor]:
    """Return the relative errors at the pixels with `true_depth` in (0, `MAX_DEPTH`) metres, and their mask."""
    valid = (true_depth > 0) & (true_depth < MAX_DEPTH * units_per_meter)
    return (depth / true_depth - 1).abs()[valid], valid


def compute_trusted_mask(rendering: Rendering) -> Tensor:
    return (rendering.visibility > 0.5) & (rendering.risk <= MAX_RISK)


def compute_fraction(mask: Tensor) -> float:
    return float(mask.float().mean())


def render_targets(window: et.Capture) -> tuple[Rendering, float]:
    """Return the rendered targets and the CPU seconds of `reconstruct`, using its automatic grid."""
    context, targets = split_window(window)
    state, seconds = measure_cpu_time(et.reconstruct, context.images, context.cameras)
    return et.render(state, targets.cameras, samples=SAMPLE_COUNT, outputs=("depth", "visibility", "risk")), seconds


def measure_reconstruction(
    window: et.Capture, units_per_meter: float = 1.0, empty: bool = False
) -> tuple[Metrics, Rendering]:
    """Return the metrics and the rendering of the target views. Rays with no hit are scored at their rendered depth.

    Args:
        window: the context views, then two target views.
        units_per_meter: the world scale of `window`.
        empty: if True, a ground-truth depth of 0 denotes empty space instead of unknown depth.
    """
    (rendering, seconds), true_depth = render_targets(window), split_window(window)[1].depth
    error, valid = compute_relative_errors(rendering.depth, true_depth, units_per_meter)
    trusted = compute_trusted_mask(rendering)[valid]
    metrics = {
        "abs_rel": float(error.mean()),
        "trusted_share": compute_fraction(trusted),
        "trusted_wrong": compute_fraction(error[trusted] > OUTLIER_THRESHOLD),
        "trusted_abs_rel": float(error[trusted].mean()),
        "opaque_share": compute_fraction(rendering.visibility[valid] > 0.5),
        "cpu_seconds": seconds,
    }
    return metrics | (compute_background_metrics(rendering, true_depth == 0) if empty else {}), rendering


def compute_background_metrics(rendering: Rendering, background: Tensor) -> Metrics:
    return {
        "background_trusted": compute_fraction(compute_trusted_mask(rendering)[background]),
        "background_opaque": compute_fraction(rendering.visibility[background] > 0.5),
    }


def average_metrics(window_metrics: list[Metrics]) -> Metrics:
    return {key: fmean(entry[key] for entry in window_metrics) for key in window_metrics[0]}


def measure_difficult_rooms(seeds: range) -> dict[str, Metrics]:
    """Return the mean metrics for each room kind, and the maximum outlier fraction over `seeds`."""
    results = {}
    for kind in ROOM_KINDS:
        window_metrics = [
            measure_reconstruction(make_difficult_room(kind, seed), empty=kind in ("empty", "sky"))[0] for seed in seeds
        ]
        results[kind] = average_metrics(window_metrics) | {
            "worst_trusted_wrong": max(entry["trusted_wrong"] for entry in window_metrics)
        }
        print(kind, round_floats(results[kind]), flush=True)
    return results


def measure_lego(capture: et.Capture, anchor: int) -> Metrics:
    """Score an object on a white background. Its masks identify background target pixels; the sweep gets none."""
    centers = capture.cameras.centers[0]
    window = capture.select((centers - centers[anchor]).norm(dim=-1).argsort()[[0, 3, 4, 5, 1, 2]].tolist())
    rendering, foreground = render_targets(window)[0], split_window(window)[1].masks[:, :, None]
    trusted_fraction = compute_fraction(compute_trusted_mask(rendering)[foreground])
    return {"trusted_share": trusted_fraction} | compute_background_metrics(rendering, ~foreground)


def compare_with_opencv(context: et.Capture, depth: Tensor) -> Metrics:
    """Compare `depth` of the `context` views with OpenCV's, over the pixels that OpenCV matches and over all."""
    opencv_depth, seconds = measure_cpu_time(estimate_opencv_depth, context)
    sweep_error, valid = compute_relative_errors(depth, context.depth)
    opencv_error, _ = compute_relative_errors(opencv_depth, context.depth)
    matched = opencv_depth[valid] > 0
    return {
        "opencv_matched": float(matched.float().mean()),
        "opencv_abs_rel_matched": float(opencv_error[matched].mean()),
        "sweep_abs_rel_matched": float(sweep_error[matched].mean()),
        "opencv_median_matched": float(opencv_error[matched].median()),
        "sweep_median_matched": float(sweep_error[matched].median()),
        "opencv_within_5_percent": float((opencv_error < 0.05).float().mean()),
        "sweep_within_5_percent": float((sweep_error < 0.05).float().mean()),
        "opencv_cpu_seconds": seconds,
    }


def get_audit_metrics(audit: SurfaceAudit) -> Metrics:
    return {name: getattr(audit, name) for name in (*audit._fields[:6], "spearman")}


def audit_windows(scenes: Path, windows: dict[str, list[int]]) -> dict[str, Any]:
    """Run the surface audit in `FULL_GRID`. Depth and risk come from `reconstruct` with its automatic grid."""
    window_metrics, audits, baselines = {}, [], []
    for name, views in windows.items():
        window = load_window(scenes / name, views)
        context, targets = split_window(window)
        metrics, rendering = measure_reconstruction(window)
        evidence = et.sweep_evidence(context.images, context.cameras, FULL_GRID)
        audits.append(audit_support(evidence.support, FULL_GRID, targets, rendering))
        appearance = et.appearance_evidence(context.images, context.cameras, FULL_GRID)
        baselines.append(audit_support(appearance.confidence, FULL_GRID, targets))
        window_metrics[name] = get_audit_metrics(audits[-1]) | metrics | compare_with_opencv(context, evidence.depth)
        print(name, round_floats(window_metrics[name]), flush=True)
    audit, baseline = mean_audit(audits), mean_audit(baselines)
    mean = average_metrics(list(window_metrics.values())) | get_audit_metrics(audit)
    verdict = audit_verdict(audit, baseline)
    print("mean", round_floats(mean), f"the audit {verdict}", sep="\n", flush=True)
    summary = {"verdict": str(verdict), "checks": [check._asdict() for check in verdict.checks]}
    return {"views": windows, "scenes": window_metrics, "mean": mean, "error_by_risk": audit.error_by_risk, **summary}


def generate_variations(scenes: Path) -> Iterator[tuple[str, et.Capture, float]]:
    """Yield (name, window, world units per metre)."""
    path, views = scenes / "livingroom", STANDARD_WINDOWS["livingroom"]
    context = [8, 11, 2, 17, 6, 13, 0, 19, 3, 5, 7, 9, 10, 12, 14, 16]
    for view_count in (2, 3, 8, 16):
        yield f"livingroom, {view_count} views", load_window(path, [*context[:view_count], *views[-2:]]), 1
    for width in (80, 320):
        yield f"livingroom, {width} wide", load_window(path, views, width), 1
    window = load_window(path, views)
    poses = window.cameras.cam_to_world.clone()
    poses[..., :3, 3] *= 1000
    cameras = et.Cameras(window.cameras.intrinsics, poses, window.cameras.image_size)
    yield "livingroom, in millimetres", replace(window, cameras=cameras, depth=1000 * window.depth), 1000
    for degrees in (0.25, 0.5):
        cameras = perturb_poses(window.cameras[:, :4], np.random.default_rng(0), degrees)
        poses = torch.cat([cameras.cam_to_world, window.cameras.cam_to_world[:, 4:]], 1)
        cameras = et.Cameras(window.cameras.intrinsics, poses, cameras.image_size)
        yield f"livingroom, poses turned by {degrees} degrees", replace(window, cameras=cameras), 1
    yield "procedural room", procedural_room(7), 1
    yield "procedural room, 640 wide", procedural_room(7, size=(480, 640)), 1


def round_floats(value: Any) -> Any:
    return json.loads(json.dumps(value), parse_float=lambda text: round(float(text), 4))


def main() -> None:
    parts = ("standard", "held_out", *ROOM_SEEDS, "variations")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--lego", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()

    versions = {"python": platform.python_version(), "torch": torch.__version__, "opencv": cv2.__version__}
    results: dict[str, Any] = {"versions": versions, "machine": platform.machine(), "threads": torch.get_num_threads()}
    for part, windows in (("standard", STANDARD_WINDOWS), ("held_out", HELD_OUT_WINDOWS)):
        if part in arguments.parts:
            results[part] = audit_windows(arguments.scenes, windows)
    for part, seeds in ROOM_SEEDS.items():
        if part in arguments.parts:
            results[part] = measure_difficult_rooms(seeds)
    if arguments.lego:
        lego = et.load_capture(arguments.lego, width=160)
        results["lego"] = average_metrics([measure_lego(lego, anchor) for anchor in LEGO_VIEWS])
        print("lego", round_floats(results["lego"]), flush=True)
    if "variations" in arguments.parts:
        results["variations"] = {}
        for name, window, units_per_meter in generate_variations(arguments.scenes):
            results["variations"][name] = metrics = measure_reconstruction(window, units_per_meter)[0]
            print(name, round_floats(metrics), flush=True)
    if arguments.out:
        arguments.out.write_text(json.dumps(round_floats(results), indent=1) + "\n")


if __name__ == "__main__":
    main()
