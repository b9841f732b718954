"""Block-diagonal matrices."""

from . import combine
from .combine import blocks_of
from .operator import BlockDiag

__all__ = ["BlockDiag", "blocks_of", "combine"]
