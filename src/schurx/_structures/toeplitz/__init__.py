"""Toeplitz matrices: stationary covariances on a regular line."""

from .operator import Toeplitz

__all__ = ["Toeplitz"]
