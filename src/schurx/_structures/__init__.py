"""One package for each public structure. None imports another: see `pairs`."""

from . import flattening, pairs

__all__ = ["flattening", "pairs"]
