"""The commands as Python functions. Requires the `cli` extra."""

from ..extras import require_cli_extra

with require_cli_extra():  # report a missing extra once for all workflows
    import matplotlib  # noqa: F401
    import PIL  # noqa: F401
