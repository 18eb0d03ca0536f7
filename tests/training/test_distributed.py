import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from evidence_transport.training import read_record, train
from tests.training.helpers import QUICK_CONFIG, QUICK_OPTIONS, make_child_environment, read_losses, read_tensors

TORCHRUN = "torch.distributed.run --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"


def test_two_processes_match_doubled_batch(tmp_path, skip_plots):
    distributed_run, single_run = tmp_path / "two", tmp_path / "one"
    launcher = [sys.executable, "-m", *TORCHRUN.split(), "--local-addr", "127.0.0.1"]
    arguments = [
        "-m",
        "evidence_transport",
        "train",
        "room:0-4",
        "--out",
        distributed_run,
        "--set",
        "batch=2",
        *QUICK_OPTIONS,
    ]
    result = subprocess.run(
        [*launcher, *arguments], env=make_child_environment(), capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Untrained") == 1 and read_record(distributed_run).processes == 2

    train("room:0-4", single_run, config=replace(QUICK_CONFIG, batch=4))
    assert len(read_losses(distributed_run)) == QUICK_CONFIG.steps
    for actual, expected in zip(read_losses(distributed_run), read_losses(single_run), strict=True):
        assert actual == pytest.approx(expected, rel=1e-4)
    torch.testing.assert_close(read_tensors(distributed_run), read_tensors(single_run), rtol=0, atol=1e-5)
    assert train("room:0-4", distributed_run, config=replace(QUICK_CONFIG, batch=4, steps=7), resume=True).step == 7
