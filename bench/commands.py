"""Measure each command's CPU seconds, on a capture of typical size and on one with ten times as many pixels.

With --whole, time the stages of `reconstruct` on captures with many views and with large views.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np
from PIL import Image

from evidence_transport.data import procedural_room
from evidence_transport.workflows.reconstruction import reconstruct_capture

IMAGE_SIZES = (97, 131), (307, 414)
FRAME_COUNT = 12
SHORT_RUN_FLAGS = "--steps 20 --set image_size={height},{width}"
POSES_ONLY_FLAGS = "--width 32 --resolution 16 --refine-steps 0"
PHOTO_SCALE = 2  # the images without poses are this much larger, since pose estimation needs more features
SIZED_COMMANDS = {
    "reconstruct": "reconstruct capture --width {width} --out result",
    "render": "render result --out orbit",
    "export": "export result --out export",
    "reconstruct PHOTOS": f"reconstruct photos {POSES_ONLY_FLAGS} --out from-photos",
    "reconstruct VIDEO": f"reconstruct video.mp4 {POSES_ONLY_FLAGS} --out from-video",
    "telemetry": "telemetry capture --set image_size={height},{width}",
    "audit": "audit capture --windows 1 --set image_size={height},{width} --out audit",
    "train": f"train capture {SHORT_RUN_FLAGS} --out run",
    "gate": f"gate capture {SHORT_RUN_FLAGS} --seeds 1 --out gate",
    "experiment": f"experiment capture {SHORT_RUN_FLAGS} --seeds 1 --audit-on room:12 --always-audit --out both",
}
FIXED_COMMANDS = ["--help", "demo", "check", "bench --size small"]
FULL_CAPTURES = [(50, (320, 180), 1), (400, (120, 160), 1), (10, (300, 400), 5)]  # views, size, upscaling
STAGE_LABELS = "Building the state", "Refining"


def write_capture(directory: Path, size: tuple[int, int], views: int = FRAME_COUNT, scale: int = 1) -> None:
    """Write a room that was not used for tuning as `transforms.json` with 16-bit depth. `scale` upsamples images."""
    room, frames = procedural_room(seed=11, views=views, size=size), []
    directory.mkdir(parents=True)
    depths = room.cameras.z_depth(room.depth)[0, :, 0]
    for view, (image, depth) in enumerate(zip(room.images[0], depths, strict=True)):
        pil_image = Image.fromarray((255 * image.movedim(0, -1)).round().byte().numpy())
        pil_image.resize((scale * size[1], scale * size[0])).save(directory / f"{view}.png")
        Image.fromarray((1000 * depth).round().numpy().astype(np.uint16)).save(directory / f"depth{view}.png")
        (fx, _, cx), (_, fy, cy), _ = room.cameras.intrinsics[0, view].tolist()
        pose = room.cameras.cam_to_world[0, view].numpy() * (1, -1, -1, 1)
        intrinsics = {"fl_x": fx, "fl_y": fy, "cx": cx + 0.5, "cy": cy + 0.5, "h": size[0], "w": size[1]}
        files = {"file_path": f"{view}.png", "depth_file_path": f"depth{view}.png"}
        frames.append(files | intrinsics | {"transform_matrix": pose.tolist()})
    (directory / "transforms.json").write_text(json.dumps({"frames": frames}))


def write_unposed_inputs(directory: Path, size: tuple[int, int]) -> None:
    """Write the room of `write_capture` as photos/ and as video.mp4, with one frame a second."""
    room = procedural_room(seed=11, views=FRAME_COUNT, size=(PHOTO_SCALE * size[0], PHOTO_SCALE * size[1]))
    (directory / "photos").mkdir()
    with av.open(directory / "video.mp4", "w") as video:
        stream = video.add_stream("libx264", rate=1, options={"crf": "18"})
        stream.codec_context.height, stream.codec_context.width = room.cameras.image_size
        for view, pixels in enumerate((255 * room.images[0].movedim(1, -1)).round().byte().contiguous().numpy()):
            Image.fromarray(pixels).save(directory / f"photos/{view}.jpg", quality=95)
            video.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        video.mux(stream.encode())


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure_seconds(arguments: str, directory: Path) -> str:
    start, command = get_child_cpu_seconds(), [sys.executable, "-m", "evidence_transport", *arguments.split()]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    if result.returncode not in (0, 1) or "Traceback" in result.stderr:  # 1 reports a failed check
        raise RuntimeError(f"{arguments}: {result.stderr}")
    return f"{get_child_cpu_seconds() - start:.1f}"


def profile_reconstruction(directory: Path, width: int, steps: int | None) -> str:
    """Return table cells: grid shape, CPU seconds per stage, this process's peak GiB, and the report's MB."""
    stage_seconds, current_stage = dict.fromkeys((*STAGE_LABELS, "rest"), 0.0), ["rest", time.process_time()]

    def record_progress(label: str, completed: int = 0, total: int = 0) -> None:
        stage_seconds[current_stage[0]] += time.process_time() - current_stage[1]
        current_stage[:] = (
            next((stage for stage in STAGE_LABELS if label.startswith(stage)), "rest"),
            time.process_time(),
        )

    summary = reconstruct_capture(
        directory, directory / "result", width=width, refine_steps=steps, progress=record_progress
    )
    record_progress("")
    peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    report_mb = (directory / "result/report.html").stat().st_size / 1e6
    cells = "x".join(map(str, summary["grid"]["shape"][::-1]))
    return " | ".join(
        [cells, *(f"{value:.0f}" for value in stage_seconds.values()), f"{peak_gib:.1f}", f"{report_mb:.0f}"]
    )


def time_full_captures(steps: int | None) -> None:
    print("| photos | cells | sweep, s | refinement, s | all else, s | peak, GiB | report, MB |" + "\n|" + "---|" * 7)
    for views, size, scale in FULL_CAPTURES:
        with tempfile.TemporaryDirectory() as root, get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            pool.apply(write_capture, (Path(root, "capture"), size, views, scale))
            row = pool.apply(profile_reconstruction, (Path(root, "capture"), scale * size[1], steps))
        print(f"| {views} of {scale * size[1]}x{scale * size[0]} | {row} |", flush=True)


def time_each_command() -> None:
    print("| command | base size, s | 10x size, s |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as root:
        directories = {size: Path(root, str(size[1])) for size in IMAGE_SIZES}
        for size, directory in directories.items():
            write_capture(directory / "capture", size)
            write_unposed_inputs(directory, size)
        for name, arguments in SIZED_COMMANDS.items():
            times = [
                measure_seconds(arguments.format(height=h, width=w), directory)
                for (h, w), directory in directories.items()
            ]
            print(f"| `{name}` |", " | ".join(times), "|", flush=True)
        for arguments in FIXED_COMMANDS:
            print(f"| `{arguments}` | {measure_seconds(arguments, Path(root))} | |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--whole", action="store_true")
    parser.add_argument("--refine-steps", type=int, help="with --whole; the default is that of `reconstruct`")
    options = parser.parse_args()
    time_full_captures(options.refine_steps) if options.whole else time_each_command()
