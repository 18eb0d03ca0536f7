"""Installation instructions for missing optional dependencies."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

EXTRA_MODULES = {
    "testing": {"hypothesis"},
    "cli": {
        "av",
        "cv2",
        "filelock",
        "h5py",
        "hypothesis",
        "jinja2",
        "matplotlib",
        "PIL",
        "pillow_heif",
        "plotly",
        "pycolmap",
        "rich",
        "safetensors",
        "scipy",
        "skimage",
        "tifffile",
        "trimesh",
        "typer",
    },
}
CLI_MAX_PYTHON = (3, 14)  # pycolmap and h5py have no build for a later version


@contextmanager
def require_extra(name: str) -> Iterator[None]:
    """Add installation instructions to a failed import of a module of the extra `name`. Also a decorator."""
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "").partition(".")[0]
        if module not in EXTRA_MODULES[name]:
            raise
        instructions = f"in the checkout, run pip install '.[{name}]'"
        if name == "cli" and sys.version_info[:2] > CLI_MAX_PYTHON:
            latest, current = ("{}.{}".format(*version) for version in (CLI_MAX_PYTHON, sys.version_info))
            instructions = (
                f"it needs Python 3.12 to {latest}, and this is {current}. "
                f"Activate an environment with Python {latest} and, {instructions}"
            )
        raise ModuleNotFoundError(
            f"{module} is not installed. It comes with the {name} extra: {instructions}", name=module
        ) from None


require_cli_extra = partial(require_extra, "cli")
