"""Property tests for custom implementations of the operators. Requires Hypothesis.

>>> et.testing.check_operator("localization_mass", et.localization_mass, examples=5)
"""

from ..extras import require_extra

with require_extra("testing"):
    from . import cases, strategies
    from .runner import PropertyError, check_operator, get_default_sizes, property_names

__all__ = ["PropertyError", "cases", "check_operator", "get_default_sizes", "property_names", "strategies"]
