"""The release of nerfacc that this package replaces."""

__version__ = "0.5.3"
