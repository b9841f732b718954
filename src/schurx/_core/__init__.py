"""Operators and factors, and the few structures that every other one builds on."""

from . import lineax_input, square_root_factor

__all__ = ["lineax_input", "square_root_factor"]
