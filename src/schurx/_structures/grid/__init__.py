"""What complete grids share: missing cells, and noise that varies by cell."""

from . import updates
from .factors import GridFactor, SchurFactor
from .operator import Grid

__all__ = ["Grid", "GridFactor", "SchurFactor", "updates"]
