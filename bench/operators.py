"""Time every operator beside its baselines and `torch.compile`, saving after each case.

Compiling takes longer than timing, so each case has its own process. The cases of a group compile concurrently, and
when all are ready they are timed one at a time. Groups run in order of importance, so a run that reaches its deadline
still has the primary results.
"""

import argparse
import fcntl
import itertools
import json
import math
import multiprocessing
import os
import re
import subprocess
import time
from collections.abc import Iterator
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from evidence_transport.diagnostics import OPERATORS, benchmark

from .baselines import get_baselines
from .timing import add_timing_options, use_timing_options

RESULTS_DIRECTORY = Path(__file__).parent / "results"
TRAINING_STEP = "training_step"
PRIMARY_OPERATORS = ("transport_evidence", "render", "render_rays", "splat", "sample_grid", "encode_hash_grid")
PRIMARY_OPERATORS += ("apply_mlp", "composite", "localization_mass", "render_samples")
# At the large size their plain PyTorch baselines need gigabytes for each tensor.
MEMORY_INTENSIVE = ("profile_scores", "center_evidence", "transport_evidence", "render", "render_rays", "cost_volume")
SIZES, DTYPES = ("full", "large", "small", "awkward"), ("float32", "bfloat16")
TIMING_SECONDS_PER_CASE = 6  # reserved before the deadline, when a group stops waiting for compilation


class Case(NamedTuple):
    operator: str
    size: str
    dtype: str

    @property
    def is_memory_intensive(self) -> bool:
        return self.size == "large" and self.operator in MEMORY_INTENSIVE

    @property
    def is_defined(self) -> bool:
        return self.operator != TRAINING_STEP or (self.size in ("small", "full") and self.dtype == "float32")

    def get_sort_key(self) -> tuple:
        """Every operator at the full size comes first, then the primary operators at the large size."""
        is_secondary = self.operator not in PRIMARY_OPERATORS
        is_early = self.dtype == "float32" and (self.size == "full" or (self.size == "large" and not is_secondary))
        rank = SIZES.index(self.size) if is_early else len(SIZES)
        return self.is_memory_intensive, rank, DTYPES.index(self.dtype), SIZES.index(self.size), is_secondary


def prepare_case(case: Case, options: argparse.Namespace, failures: list[str]) -> list[benchmark.BenchmarkCase]:
    """Run each contender of `case` once. One that fails is appended to `failures`, and the others are still timed."""
    device = options.device
    if case.operator == TRAINING_STEP:
        return [benchmark.prepare_training_benchmark(case.size, device)]
    spec = OPERATORS[case.operator]
    implementations = benchmark.get_backend_implementations(spec, device)
    if not (case.is_memory_intensive and device.type == "cpu"):
        implementations |= get_baselines(case.operator, device)
        if device.type == "cpu" and case[:2] == ("render_rays", "full"):
            del implementations["plain"]  # it takes over 10 s per call, and "packed" is the faster baseline
        # The loop of `semi_global` over an image's rows would unroll into thousands of kernels.
        if not options.no_compile and case.operator != "semi_global":
            plain = implementations.get("plain", partial(spec, backend="reference"))
            implementations["compiled"] = torch.compile(plain, dynamic=False)

    def record_failure(contender: str, error: Exception) -> None:
        failures.append(f"{contender}: {error}")

    return list(
        benchmark.prepare_benchmarks(
            spec, implementations, case.size, getattr(torch, case.dtype), device, record_failure
        )
    )


def run_worker(case: Case, options: argparse.Namespace, parent: Connection) -> None:
    failures: list[str] = []
    with use_timing_options(options):
        benchmarks = prepare_case(case, options, failures)
        if options.device.type == "cuda":
            torch.cuda.empty_cache()
        parent.send(failures)
        parent.recv()
        parent.send([vars(result) for prepared in benchmarks for result in prepared.run()])


def run_group(
    cases: list[Case], options: argparse.Namespace, deadline: float
) -> Iterator[tuple[Case, list[dict], list[str]]]:
    """Yield each case with its results and its failures."""
    context = multiprocessing.get_context("forkserver" if options.device.type == "cpu" else "spawn")
    context.set_forkserver_preload(["bench.baselines", "torch._dynamo"])  # imported once, not for each case
    workers, ready = [], []
    for case in cases:
        connection, child_connection = context.Pipe()
        process = context.Process(target=run_worker, args=(case, options, child_connection))
        process.start()
        child_connection.close()
        workers.append((case, process, connection))
    try:
        for case, process, connection in workers:
            failures = receive_message(connection, deadline - TIMING_SECONDS_PER_CASE * len(cases))
            if failures is None:
                process.kill()
                yield case, [], ["the worker crashed, or did not finish compiling before the deadline"]
            else:
                ready.append((case, process, connection, failures))
        if options.lock_file:
            with options.lock_file.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
        for case, process, connection, failures in ready:
            connection.send("start")
            results = receive_message(connection, deadline)
            process.kill()
            process.join()  # releasing its GPU context would disturb the next case
            yield case, results or [], failures + ["the worker crashed, or reached the deadline"] * (results is None)
    finally:
        for _, process, _ in workers:
            process.kill()
            process.join()


def receive_message(connection: Connection, deadline: float) -> list | None:
    timeout = max(deadline - time.monotonic(), 0) if math.isfinite(deadline) else None
    try:
        return connection.recv() if connection.poll(timeout) else None
    except EOFError:
        return None


def group_cases(cases: list[Case], jobs: int) -> Iterator[list[Case]]:
    """Split sorted `cases` into groups of at most `jobs`. A memory-intensive case is a group of its own."""
    for (is_memory_intensive, _), similar in itertools.groupby(cases, lambda case: case.get_sort_key()[:2]):
        yield from map(list, itertools.batched(similar, 1 if is_memory_intensive else jobs))


def save_results(path: Path, machine: dict, results: list[dict]) -> None:
    rows = ({key: float(f"{v:.4g}") if isinstance(v, float) else v for key, v in r.items()} for r in results)
    lines = ",\n".join(map(json.dumps, rows))
    path.write_text(f'{{"machine": {json.dumps(machine)}, "results": [\n{lines}\n]}}\n')


def get_case(result: dict) -> Case:
    dtype = "float32" if result["operator"] == TRAINING_STEP else result["dtype"]
    return Case(result["operator"], result["size"], dtype)


def get_current_commit() -> str:
    return subprocess.getoutput(f"git -C '{Path(__file__).parent}' describe --always --dirty 2> /dev/null") or "unknown"


def describe_machine(options: argparse.Namespace) -> dict:
    with use_timing_options(options):
        return benchmark.describe_machine(options.device) | {"commit": options.commit}


def parse_options() -> argparse.Namespace:
    names = [*OPERATORS, TRAINING_STEP]
    parser = argparse.ArgumentParser(description=__doc__)
    add_timing_options(parser)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this long")
    parser.add_argument("--jobs", type=int, default=2 * os.cpu_count(), help="how many cases compile concurrently")
    parser.add_argument("--operators", nargs="+", default=names, choices=names)
    parser.add_argument("--sizes", nargs="+", default=SIZES, choices=SIZES)
    parser.add_argument("--dtypes", nargs="+", default=DTYPES, choices=DTYPES)
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile, which takes minutes")
    parser.add_argument("--resume", action="store_true", help="run only the cases that the results file lacks")
    parser.add_argument("--lock-file", type=Path, help="time nothing while another process holds a lock on this file")
    parser.add_argument("--commit", default=get_current_commit(), help="the commit that is timed")
    parser.add_argument("--out", type=Path, default=RESULTS_DIRECTORY, help="the directory of the results file")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    start_time = time.monotonic()
    deadline = start_time + 60 * options.minutes
    machine = describe_machine(options)
    path = options.out / f"operators-{re.sub(r'[^a-z0-9]+', '-', machine['device'].lower())}.json"
    options.out.mkdir(parents=True, exist_ok=True)
    saved = json.loads(path.read_text()) if path.exists() else {"machine": machine, "results": []}
    results = saved["results"] if saved["machine"].get("commit") == options.commit else []  # one commit in a file

    finished = set(map(get_case, results)) if options.resume else set()
    cases = itertools.starmap(Case, itertools.product(options.operators, options.sizes, options.dtypes))
    cases = sorted((case for case in cases if case.is_defined and case not in finished), key=Case.get_sort_key)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # the cases already run in parallel
    has_failed = False
    for group in group_cases(cases, options.jobs):
        if time.monotonic() > deadline - TIMING_SECONDS_PER_CASE * (len(group) + 3):
            print("The deadline is near; --resume continues from", *group[0])
            break
        for case, case_results, failures in run_group(group, options, deadline):
            for failure in failures:
                print("FAILED", *case, failure, flush=True)
            has_failed |= bool(failures)
            if case_results:
                print(f"{time.monotonic() - start_time:.0f} s:", *case, flush=True)
                for result in case_results:
                    direction = "forward and backward" if result["backward"] else "forward"
                    print(f"    {result['contender']}, {direction}: {result['median_ms']:.3f} ms", flush=True)
                results = [result for result in results if get_case(result) != case] + case_results
                if options.lock_file:  # the first measurement shared the device with the lock's holder
                    machine, options.lock_file = describe_machine(options), None
                save_results(path, machine, results)
    raise SystemExit(has_failed)


if __name__ == "__main__":
    main()
