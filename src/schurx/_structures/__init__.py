"""One package for each public structure. None imports another: see `pairs`."""

from . import pairs

__all__ = ["pairs"]
