"""Time and memory at the full size and at ten times its voxels, rays and points."""

import torch

from evidence_transport.diagnostics import OPERATORS, benchmark
from evidence_transport.diagnostics.inputs import SIZES


def scale_size_tenfold(spec) -> dict:
    size = spec.preset(SIZES["full"])
    image, grid = (tuple(round(n * 10 ** (1 / len(sizes))) for n in sizes) for sizes in (size.image, size.grid))
    return {"image": image, "grid": grid, "rays": 10 * size.rays, "points": 10 * size.points}


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    print("| operator | time | peak memory |\n|---|---|---|")
    for name, spec in OPERATORS.items():
        implementations = dict([benchmark.get_backend_implementations(spec, device).popitem()])
        case_lists = (
            list(benchmark.prepare_benchmarks(spec, implementations, "full", torch.float32, device, **s))
            for s in ({}, scale_size_tenfold(spec))
        )
        baseline, scaled = (next(cases[-1].run()) for cases in case_lists)
        time_ratio, memory_ratio = scaled.median_ms / baseline.median_ms, scaled.peak_bytes / baseline.peak_bytes
        print(f"| `{name}` | {time_ratio:.1f}x | {memory_ratio:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
