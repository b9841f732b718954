"""Sparse matrices and fields on graphs."""

from . import combine, flatten, latent, readout, selected, widening
from .graph import graph_precision
from .operator import Sparse
from .zero_sum import intrinsic

__all__ = [
    "Sparse",
    "combine",
    "flatten",
    "graph_precision",
    "intrinsic",
    "latent",
    "readout",
    "selected",
    "widening",
]
