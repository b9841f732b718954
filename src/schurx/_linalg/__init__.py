"""Linear algebra on any structure. Importing it registers the general rules."""

from . import lineax_input, traces

__all__ = ["lineax_input", "traces"]
