"""The workflows behind the `reconstruct`, `render`, `export` and `demo` commands."""

from ...extras import require_cli_extra

with require_cli_extra():
    from .exporting import export_result
    from .pipeline import reconstruct_capture, run_demo
    from .render import render_state

__all__ = ["export_result", "reconstruct_capture", "render_state", "run_demo"]
