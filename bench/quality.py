"""Held-out view metrics and run times of the sweep, of its refinement, and of refinement from an empty grid.

python -m bench.quality CAPTURE [CAPTURE ...] [--width W] [--targets 3-:6] [--steps N] [--no-empty] [--json FILE]

The views and the sizes are those of `evidence-transport reconstruct`. Times exclude loading and scoring, and that of
the refined state includes its sweep. The capture "courtyard" is procedural.
On a GPU a short warm-up fit runs first, so that times exclude compilation too.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

import evidence_transport as et
from bench.sweep_rooms import make_courtyard
from evidence_transport.cli.options import parse_views
from evidence_transport.diagnostics.benchmark import describe_machine, time_once
from evidence_transport.jobs import Job
from evidence_transport.workflows.reconstruction.pipeline import build_initial_state
from evidence_transport.workflows.reconstruction.results import score_state
from evidence_transport.workflows.reconstruction.views import ViewRequest, ViewSelection, select_views

COLUMN_FORMATS = {
    "psnr": "{:.2f}",
    "ssim": "{:.3f}",
    "abs_rel": "{:.4f}",
    "seconds": "{:.1f}",
    "cpu_seconds": "{:.1f}",
    "megabytes": "{:.1f}",
}


def time_call(build_state: Callable[[], et.SceneState], device: torch.device) -> tuple[et.SceneState, float, float]:
    """Return the state, the wall seconds and the CPU seconds."""
    start = time.process_time()
    state, ms = time_once(build_state, device)
    return state, ms / 1e3, time.process_time() - start


def measure_file_size(state: et.SceneState) -> int:
    with tempfile.TemporaryDirectory() as directory:
        state.save(path := Path(directory, "state.safetensors"))
        return path.stat().st_size


def run_fits(selection: ViewSelection, device: torch.device, steps: int | None, include_empty: bool) -> Iterator[dict]:
    context = selection.context.to(device)
    refine = partial(
        et.refine, images=context.images, cameras=context.cameras, masks=context.masks, alphas=context.alphas
    )

    def run_sweep() -> et.SceneState:
        return build_initial_state(context, "sweep", None, None, refined=True)[0]

    def measure_fit(name: str, fit: Callable[[], et.SceneState], sweep_times: tuple[float, float] = (0, 0)) -> dict:
        state, *times = time_call(fit, device)
        seconds, cpu_seconds = map(sum, zip(times, sweep_times, strict=True))
        record = {"state": name, "seconds": seconds, "cpu_seconds": cpu_seconds, "grid": state.grid.shape}
        return score_state(state, selection) | record | {"megabytes": measure_file_size(state) / 1e6}

    if device.type == "cuda":
        refine(run_sweep(), steps=4)
    initial_state, seconds, cpu_seconds = time_call(run_sweep, device)
    yield measure_fit("sweep", partial(refine, initial_state, steps=0), (seconds, cpu_seconds))
    yield measure_fit("refined", partial(refine, initial_state, steps=steps), (seconds, cpu_seconds))
    if include_empty:
        logits = torch.full_like(initial_state.density_logits, -torch.inf)
        color = torch.full_like(initial_state.color, 0.5)
        empty_state = et.SceneState(initial_state.grid, logits, color, None, initial_state.density_scale)
        yield measure_fit("from an empty grid", partial(refine, empty_state, steps=steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("captures", nargs="+", type=Path)
    parser.add_argument("--context", type=parse_views)
    parser.add_argument("--targets", type=parse_views)
    parser.add_argument("--width", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--no-empty", action="store_true", help="skip the fit from an empty grid")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--json", type=Path, help="also write the results to this file")
    options = parser.parse_args()
    job, results = Job(device=options.device), []
    print("| capture | state | PSNR | SSIM | depth AbsRel | seconds | CPU seconds | file, MB |\n" + "|---" * 8 + "|")
    for capture in options.captures:
        source = make_courtyard() if capture == Path("courtyard") else capture
        selection = select_views(source, ViewRequest(options.context, options.targets, options.width), job)
        for record in run_fits(selection, job.device, options.steps, not options.no_empty):
            metrics = [
                "" if record[name] is None else template.format(record[name])
                for name, template in COLUMN_FORMATS.items()
            ]
            print("|", " | ".join([selection.source, record["state"], *metrics]), "|", flush=True)
            results.append({"capture": selection.source, "size": selection.ground_truth.cameras.image_size, **record})
            if options.json:
                options.json.write_text(
                    json.dumps({"machine": describe_machine(job.device), "results": results}, indent=1)
                )


if __name__ == "__main__":
    main()
