"""Block-diagonal matrices."""

from . import combine, flat
from .operator import BlockDiag

__all__ = ["BlockDiag", "combine", "flat"]
