"""Benchmark opening a long capture, selecting views and loading them: python bench/captures.py"""

import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap
from PIL import Image

from evidence_transport.data import choose_views, open_capture

FRAME_COUNT, WIDTH, HEIGHT = 5000, 1920, 1080


def write_captures(root: Path) -> dict[str, Path]:
    """Write one distorted orbit in three formats. Every frame is a hard link to one JPEG."""
    options = pycolmap.SyntheticDatasetOptions(num_rigs=1, num_frames_per_rig=FRAME_COUNT, num_points3D=100)
    options.camera_width, options.camera_height = WIDTH, HEIGHT
    options.camera_params = [1500, WIDTH / 2, HEIGHT / 2, 0.05]
    model = pycolmap.synthesize_dataset(options)
    for directory in ("images", "binary", "text"):
        (root / directory).mkdir()
    noise = np.random.default_rng(0).integers(0, 255, (HEIGHT // 8, WIDTH // 8, 3), np.uint8)
    Image.fromarray(noise).resize((WIDTH, HEIGHT)).save(root / "frame.jpg", quality=90)
    frames = []
    for image_id, image in model.images.items():
        image.name = f"{image_id:05d}.jpg"
        os.link(root / "frame.jpg", root / "images" / image.name)
        pose = image.cam_from_world().inverse().matrix() * (1, -1, -1, 1)
        frames.append({"file_path": f"images/{image.name}", "transform_matrix": pose.tolist()})
    model.write_binary(root / "binary")
    model.write_text(root / "text")
    document = {"w": WIDTH, "h": HEIGHT, "fl_x": 1500, "k1": 0.05, "frames": frames}
    (root / "transforms.json").write_text(json.dumps(document))
    return {"transforms.json": root / "transforms.json", "COLMAP binary": root / "binary", "COLMAP text": root / "text"}


def measure_milliseconds(operation: Callable[[], object]) -> str:
    """Return the median CPU time of five calls of `operation`, formatted in milliseconds."""
    times = []
    for _ in range(5):
        start = time.process_time()
        operation()
        times.append(time.process_time() - start)
    return f"{statistics.median(times) * 1000:.0f} ms"


def main() -> None:
    print("| format | open | choose 4 + 2 | load 6 at width 160 | load 6 at full size |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for name, path in write_captures(Path(directory)).items():
            index = open_capture(path)
            load = partial(index.load, range(6))
            operations = (
                partial(open_capture, path),
                partial(choose_views, index.cameras),
                partial(load, width=160),
                load,
            )
            print("|", " | ".join([name, *map(measure_milliseconds, operations)]), "|")


if __name__ == "__main__":
    main()
