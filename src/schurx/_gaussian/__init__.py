"""Gaussian operations on any operator. Importing them registers the general rules."""

from . import closed_forms, divergences, feedback, unnesting

__all__ = ["closed_forms", "divergences", "feedback", "unnesting"]
