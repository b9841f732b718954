"""A structured matrix plus a low-rank term."""

from . import combine
from .operator import LowRankUpdate

__all__ = ["LowRankUpdate", "combine"]
