"""The command-line options that select a benchmark's device and clock."""

import argparse
from contextlib import AbstractContextManager, nullcontext

import torch

from evidence_transport.diagnostics import benchmark


def add_timing_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument(
        "--process-time", action="store_true", help="for a shared CPU: time one thread by process time, not wall time"
    )


def use_timing_options(options: argparse.Namespace) -> AbstractContextManager[None]:
    if options.process_time and options.device.type != "cpu":
        raise SystemExit(f"--process-time requires --device cpu, not {options.device}")
    return benchmark.use_process_time() if options.process_time else nullcontext()
