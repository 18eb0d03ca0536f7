"""Compare held-out PSNR with given and estimated poses: python -m bench.poses CAPTURE --width 160

CAPTURE has poses, and its photos are in CAPTURE/images.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from evidence_transport.jobs import Job
from evidence_transport.workflows.reconstruction import reconstruct_capture
from evidence_transport.workflows.reconstruction.poses import resolve_poses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("capture", type=Path)
    parser.add_argument("--width", type=int)
    parser.add_argument("--refine-steps", type=int)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        start = time.process_time()
        estimated = resolve_poses(arguments.capture / "images", Path(directory, "estimated"), Job())[0]
        print(f"pose estimation: {time.process_time() - start:.1f} CPU seconds", flush=True)
        targets = None
        for name, capture in (("estimated", estimated), ("given", arguments.capture)):
            torch.manual_seed(0)
            options = {"targets": targets, "width": arguments.width, "refine_steps": arguments.refine_steps}
            summary = reconstruct_capture(capture, Path(directory, name), **options)
            targets = [view["name"] for view in summary["views"] if view["role"] == "target"]
            print(f"{name}: {summary['metrics']['psnr']:.2f} dB, {len(summary['views'])} views", flush=True)


if __name__ == "__main__":
    main()
