"""Complete grids with cells missing, or with noise that varies by cell."""

from . import precision
from .factors import GridFactor, SchurFactor
from .operator import Grid
from .posterior import GridPosterior, grid_update

__all__ = [
    "Grid",
    "GridFactor",
    "GridPosterior",
    "SchurFactor",
    "grid_update",
    "precision",
]
