"""Run a script with `import nerfacc` and `import tinycudann` resolving to evidence_transport's replacements."""

import argparse
import os
import runpy
import sys
from pathlib import Path

from . import install_aliases

ALIAS_DIRECTORY = str(Path(__file__).resolve().parent / "_aliases")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m evidence_transport.compat", description=__doc__)
    parser.add_argument("script", metavar="SCRIPT", help="a Python file")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, default=[], help="passed to the script")
    script = parser.parse_args(sys.argv[1:2]).script
    if not Path(script).is_file():
        parser.error(f"SCRIPT {script!r} is not a file")
    install_aliases()
    del sys.argv[0]
    if not sys.flags.safe_path:  # as `python SCRIPT` does, instead of the working directory that `-m` adds
        sys.path[0] = str(Path(script).resolve().parent)
    # Children of `multiprocessing` inherit `sys.path`, and those of `subprocess` inherit PYTHONPATH.
    sys.path.insert(0 if sys.flags.safe_path else 1, ALIAS_DIRECTORY)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [ALIAS_DIRECTORY, os.environ.get("PYTHONPATH")]))
    runpy.run_path(script, run_name="__main__")


if __name__ == "__main__":
    main()
