"""The `evidence-transport` command.

Each command imports torch and the rest of the package inside its function, so that `--help` starts quickly.
"""

import sys
import traceback
from typing import TYPE_CHECKING

from ..extras import require_cli_extra

if TYPE_CHECKING:
    import typer

ERROR_STATUS = 2  # 1 is a failed check or verdict


def build_app() -> "typer.Typer":
    import typer

    from .operators import bench, check
    from .reconstruction import demo, export, reconstruct, render
    from .training import audit, experiment, gate, telemetry, train

    app = typer.Typer(
        help="Surface evidence from calibrated photos, on a voxel grid.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    for command in (audit, bench, check, demo, experiment, export, gate, reconstruct, render, telemetry, train):
        app.command()(command)
    return app


def main() -> None:
    """Run a command. Invalid input prints a one-line error and exits with `ERROR_STATUS`."""
    try:
        with require_cli_extra():
            build_app()()
    except (ValueError, OSError, FloatingPointError, MemoryError, ModuleNotFoundError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(ERROR_STATUS)
    except Exception:  # Python's default exit status, 1, would indicate a failed verdict
        traceback.print_exc()
        sys.exit(ERROR_STATUS)
