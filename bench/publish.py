"""Write the tables and plots of docs/benchmarks.md from the results files."""

import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure

from .formatting import format_number

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "benchmarks.md"
START_MARKER, END_MARKER = "<!-- results -->\n", "<!-- end of results -->\n"
CONTENDER_LABELS = {"compiled": "`torch.compile`", "plain": "plain PyTorch", "packed": "packed PyTorch"}
GPU_METRICS = {"replay_ms": "graph replay", "loop_ms": "steady loop"}

type Case = dict[str, dict]  # each contender's result


class DeviceResults:
    """One results file. `backend` is the one that `auto` selects on its device."""

    def __init__(self, path: Path) -> None:
        saved = json.loads(path.read_text())
        self.path, self.machine = path, saved["machine"]
        self.backend = "triton" if self.machine["kernels_timed"] else "reference"
        self.cases: dict[tuple[str, str], dict[str, Case]] = defaultdict(lambda: defaultdict(dict))
        for result in saved["results"]:
            is_training_step = result["operator"] == "training_step"
            label = f"`{result['operator']}`" + " + backward" * (result["backward"] and not is_training_step)
            dtype = "float32" if is_training_step else result["dtype"]
            self.cases[result["size"], dtype][label][result["contender"]] = result
        self.full_cases = self.get_cases("full")
        contenders = dict.fromkeys(name for case in self.full_cases.values() for name in case)
        self.baselines = [name for name in contenders if name != self.backend]

    def get_cases(self, size: str, dtype: str = "float32") -> dict[str, Case]:
        return {label: case for label, case in self.cases[size, dtype].items() if self.backend in case}

    def find_best_baseline(self, case: Case, metric: str) -> tuple[str, float] | None:
        """Return the fastest other contender by `metric`, and its time over the backend's."""
        times = {name: result[metric] for name, result in case.items() if result.get(metric)}
        backend_time = times.pop(self.backend, None)
        if not (times and backend_time):
            return None
        name = min(times, key=times.__getitem__)
        return name, times[name] / backend_time

    def format_gpu_table(self, size: str) -> str:
        rows = [[f"ms, {size} size, FP32"]]
        rows[0] += [text for name in GPU_METRICS.values() for text in (name, "best alternative", "speedup")]
        for label, case in self.get_cases(size).items():
            rows.append([label])
            for metric in GPU_METRICS:
                backend_time, best = case[self.backend].get(metric), self.find_best_baseline(case, metric)
                rows[-1].append(format_number(backend_time) if backend_time else "")
                if best is None:
                    rows[-1] += ["", ""]
                else:
                    name, speedup = best
                    rows[-1] += [f"{format_number(case[name][metric])}, {get_label(name)}", f"**{speedup:.1f}x**"]
        return format_table(rows)

    def format_full_table(self) -> str:
        header = ["ms, full size, FP32", f"**{self.backend}** (10% to 90%)", *map(get_label, self.baselines)]
        rows = [[*header, "first call", "peak MB", "time / copy time"]]
        for label, case in self.full_cases.items():
            result = case[self.backend]
            median, low, high = (format_number(result[key]) for key in ("median_ms", "low_ms", "high_ms"))
            floor_ms = 1e3 * result["least_bytes"] / self.machine["copy_bytes_per_second"]
            rows.append([label, f"**{median}** ({low} to {high})"])
            rows[-1] += [format_number(case[name]["median_ms"]) if name in case else "" for name in self.baselines]
            rows[-1] += [format_number(result["first_ms"]), format_number(result["peak_bytes"] / 1e6)]
            rows[-1].append(f"{result['median_ms'] / floor_ms:,.0f}x" if floor_ms else "")
        return format_table(rows)

    def format_size_table(self) -> str:
        columns = [*map(self.get_cases, ("small", "awkward", "large")), self.get_cases("full", "bfloat16")]
        rows = [["ms (speed against the fastest other)", "small", "awkward", "large", "full, BF16", "large, peak MB"]]
        for label in self.full_cases:
            cells = [self._format_time(cases[label]) if label in cases else "" for cases in columns]
            large_case = columns[2].get(label)
            memory = format_number(large_case[self.backend]["peak_bytes"] / 1e6) if large_case else ""
            if any(cells):
                rows.append([label, *cells, memory])
        return format_table(rows)

    def _format_time(self, case: Case) -> str:
        best = self.find_best_baseline(case, "median_ms")
        return format_number(case[self.backend]["median_ms"]) + (f" ({best[1]:.1f}x)" if best else "")

    def save_plot(self) -> str:
        """Plot each baseline's time over the backend's, and return the image's path from the page."""
        cases = {label: case for label, case in self.full_cases.items() if len(case) > 1}
        figure = Figure(figsize=(7.5, 1.5 + 0.17 * len(cases)), layout="constrained")
        axes = figure.subplots()
        for name, marker in zip(self.baselines, "osD^vPX*<>", strict=False):
            points = [
                (case[name]["median_ms"] / case[self.backend]["median_ms"], row)
                for row, case in enumerate(cases.values())
                if name in case
            ]
            axes.scatter(*zip(*points, strict=True), marker=marker, label=get_label(name).strip("`"), zorder=3)
        axes.set_yticks(range(len(cases)), [label.replace("`", "") for label in cases])
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}x")
        axes.axvline(1, color="black", linewidth=1)
        axes.set_title(f"{self.machine['device']}, full size, FP32")
        axes.set_xlabel(f"time over the {self.backend} backend's (right: ours is faster)")
        axes.invert_yaxis()
        axes.grid(alpha=0.3)
        axes.legend()
        image_path = f"images/{self.path.stem}.png"
        figure.savefig(PAGE.parent / image_path, dpi=100)
        return image_path

    def format_section(self) -> str:
        machine = self.machine
        timing = "process time on one thread" if machine.get("process_time") else f"{machine['threads']} threads"
        introduction = (
            f"### {machine['device']}\n\nCommit {machine['commit']}, {timing}, "
            f"Python {machine['python']}, torch {machine['torch']}, Triton {machine['triton']}. "
            f"A copy moves {machine['copy_bytes_per_second'] / 1e9:.0f} GB/s. "
            f"Every measurement is in [{self.path.name}](../bench/results/{self.path.name}).\n"
        )
        tables = [*map(self.format_gpu_table, ("full", "large")), self.format_full_table(), self.format_size_table()]
        plot = f"![Each alternative's time over ours]({self.save_plot()})\n"
        return "\n".join([introduction, plot, *filter(None, tables)])


def get_label(contender: str) -> str:
    return CONTENDER_LABELS.get(contender, contender)


def format_table(rows: list[list[str]]) -> str:
    """Return a Markdown table without its empty columns, or "" if only the first column has entries."""
    columns = [column for column in zip(*rows, strict=True) if any(column[1:])]
    if len(columns) < 2:
        return ""
    header, *body = zip(*columns, strict=True)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *body])


def main() -> None:
    before, rest = PAGE.read_text().split(START_MARKER)
    sections = [DeviceResults(path).format_section() for path in sorted(ROOT.glob("bench/results/operators-*.json"))]
    PAGE.write_text(before + START_MARKER + "\n".join(sections) + END_MARKER + rest.split(END_MARKER)[1])


if __name__ == "__main__":
    main()
