"""Kronecker products and sums, with noise."""

from . import combine
from .operator import Kronecker
from .sums import KroneckerSum

__all__ = ["Kronecker", "KroneckerSum", "combine"]
