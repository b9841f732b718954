"""Block-diagonal matrices."""

from . import combine
from .operator import BlockDiag

__all__ = ["BlockDiag", "combine"]
