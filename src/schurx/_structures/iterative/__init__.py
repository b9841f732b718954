"""Matrix-free methods for any operator, asked for by wrapping it."""

from . import combine
from .operator import Iterative

__all__ = ["Iterative", "combine"]
