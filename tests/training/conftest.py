import sys

import pytest

from evidence_transport import cli
from evidence_transport.training import train
from tests.support.sweep_cache import use_sweep_cache
from tests.training.helpers import QUICK_CONFIG


@pytest.fixture(scope="module", autouse=True)
def cache_sweeps():
    with use_sweep_cache():
        yield


@pytest.fixture(scope="session")
def trained_run(tmp_path_factory):
    """Return the directory of a finished run on room:0. Copy it before modifying it."""
    run_directory = tmp_path_factory.mktemp("trained")
    train("room:0", run_directory, config=QUICK_CONFIG)
    return run_directory


@pytest.fixture
def skip_plots(monkeypatch):
    """Replace a run's two plots with empty files; plotting takes longer than training in these tests."""
    for name in ("write_curves", "write_fit"):
        monkeypatch.setattr(f"evidence_transport.training.plots.{name}", lambda path, *_: path.write_bytes(b""))


@pytest.fixture
def run_command(monkeypatch, capsys):
    """Return a function that runs the CLI and returns its exit status, stdout and stderr."""

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["evidence-transport", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        return exit_info.value.code, *capsys.readouterr()

    return run_cli
