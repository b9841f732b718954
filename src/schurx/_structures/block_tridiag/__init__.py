"""Block-tridiagonal matrices: the precisions of Markov chains."""

from .operator import BlockTriDiag

__all__ = ["BlockTriDiag"]
