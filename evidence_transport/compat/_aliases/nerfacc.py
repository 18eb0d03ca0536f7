"""Imported as the top-level module `nerfacc`, this replaces itself with `evidence_transport.compat.nerfacc`."""

import sys

from evidence_transport.compat import install_aliases

if __name__ == "nerfacc":
    del sys.modules[__name__]  # `install_aliases` would take this module for the original library
    install_aliases()
