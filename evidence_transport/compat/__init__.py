"""Drop-in replacements for parts of other libraries."""

import pkgutil
import sys
import warnings
from importlib import import_module

__all__ = ["install_aliases"]

LIBRARIES = ("nerfacc", "tinycudann")


def install_aliases() -> None:
    """Make `import nerfacc` and `import tinycudann`, and their submodules, resolve to the packages in `compat`.

    Call it before importing the code that uses them. It takes precedence over the real libraries, and warns if one has
    been imported already, since existing references to that library are not replaced.

    Examples:
        >>> et.compat.install_aliases()  # doctest: +SKIP
        >>> import tinycudann as tcnn  # doctest: +SKIP
    """
    for library in LIBRARIES:
        package = import_module(f"{__name__}.{library}")
        if sys.modules.get(library) not in (None, package):
            message = f"{library} was imported before install_aliases(); modules that imported it keep the original"
            warnings.warn(message, stacklevel=2)
            for name in [name for name in sys.modules if name.startswith(f"{library}.")]:
                del sys.modules[name]
        sys.modules[library] = package
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            sys.modules[module.name.removeprefix(f"{__name__}.")] = import_module(module.name)


def __getattr__(name: str) -> object:
    if name not in LIBRARIES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(f"{__name__}.{name}")
