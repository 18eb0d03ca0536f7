"""Imported as the top-level module `tinycudann`, this replaces itself with `evidence_transport.compat.tinycudann`."""

import sys

from evidence_transport.compat import install_aliases

if __name__ == "tinycudann":
    del sys.modules[__name__]  # `install_aliases` would take this module for the original library
    install_aliases()
