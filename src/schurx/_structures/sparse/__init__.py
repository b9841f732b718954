"""Sparse matrices and fields on graphs."""

from . import combine
from .graph import graph_precision
from .operator import Sparse
from .zero_sum import intrinsic

__all__ = ["Sparse", "combine", "graph_precision", "intrinsic"]
