"""Benchmark sweep accuracy on windows with the defects of hand-held captures.

    python -m bench.sweep_perturbed SCENES [--split development|validation] [--out FILE]

Each scene of `bench.sweep_quality` gives one window for each perturbation. The splits differ in views and random seed.
"""

import argparse
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor

import evidence_transport as et
from bench.sweep_quality import STANDARD_WINDOWS, average_metrics, load_window, measure_reconstruction, round_floats
from bench.sweep_rooms import perturb_poses

SPLIT_SEEDS = {"development": 1, "validation": 2}
# The fraction of a scene's frames that a window spans.
WINDOW_SPANS = {"wide": 1.0, "narrow": 0.4, "pose noise": 0.65, "blur and exposure": 0.65}
ROTATION_NOISE, POSITION_NOISE = 0.4, 0.01  # standard deviations for each axis, in degrees and metres


def sample_views(frame_count: int, span: float, rng: np.random.Generator) -> list[int]:
    """Return four context views that include both ends of `span`, then two target views inside it."""
    length = max(round(span * frame_count), 6)
    first = int(rng.integers(frame_count - length + 1))
    inner = sorted(first + 1 + rng.choice(length - 2, 4, replace=False))
    return [int(view) for view in (inner[1], first, inner[3], first + length - 1, inner[0], inner[2])]


def degrade_image(image: Tensor, rng: np.random.Generator) -> Tensor:
    """Apply anisotropic blur, gain, white balance and sensor noise to an image [3,h,w]."""
    blurred = gaussian_filter(image.numpy(), (0, *rng.uniform(0, 1.2, 2)))
    gain = np.exp(rng.normal(0, 0.15) + rng.normal(0, 0.03, (3, 1, 1)))
    return torch.from_numpy(gain * blurred + rng.normal(0, 0.005, blurred.shape)).float().clamp(0, 1)


def generate_windows(scenes: Path, split: str) -> Iterator[tuple[str, str, et.Capture]]:
    """Yield (perturbation, scene name, window). Target views are not perturbed."""
    rng = np.random.default_rng(SPLIT_SEEDS[split])
    for perturbation, span in WINDOW_SPANS.items():
        for name in STANDARD_WINDOWS:
            window = load_window(scenes / name, sample_views(len(et.data.open_capture(scenes / name)), span, rng))
            images, poses = window.images.clone(), window.cameras.cam_to_world.clone()
            if perturbation == "pose noise":
                poses[:, :4] = perturb_poses(window.cameras[:, :4], rng, ROTATION_NOISE, POSITION_NOISE).cam_to_world
            if perturbation == "blur and exposure":
                images[0, :4] = torch.stack([degrade_image(image, rng) for image in images[0, :4]])
            cameras = et.Cameras(window.cameras.intrinsics, poses, window.cameras.image_size)
            yield perturbation, name, replace(window, images=images, cameras=cameras)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scenes", type=Path)
    parser.add_argument("--split", choices=list(SPLIT_SEEDS), default="validation")
    parser.add_argument("--out", type=Path, help="a JSON file for the results")
    arguments = parser.parse_args()

    window_metrics, rejected = {}, {}
    for perturbation, name, window in generate_windows(arguments.scenes, arguments.split):
        label = f"{perturbation}, {name}"
        try:
            window_metrics[label] = measure_reconstruction(window)[0]
        except ValueError as error:
            rejected[label] = str(error)
        print(label, rejected.get(label) or round_floats(window_metrics[label]), flush=True)
    means = {
        kind: average_metrics([metrics for label, metrics in window_metrics.items() if label.startswith(kind)])
        for kind in WINDOW_SPANS
    }
    means["all"] = average_metrics(list(window_metrics.values()))
    print(*(f"{kind} {round_floats(metrics)}" for kind, metrics in means.items()), sep="\n")
    if arguments.out:
        results = {"split": arguments.split, "windows": window_metrics, "refused": rejected, "means": means}
        arguments.out.write_text(json.dumps(round_floats(results), indent=1) + "\n")


if __name__ == "__main__":
    main()
