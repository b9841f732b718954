"""Operators and factors, and the few structures that every other one builds on."""

from . import lineax_input, lineax_output, square_root_factor

__all__ = ["lineax_input", "lineax_output", "square_root_factor"]
