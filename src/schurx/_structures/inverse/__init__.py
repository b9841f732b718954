"""Lazy inverses, which are how a precision stands in for a covariance."""

from . import combine
from .operator import Inverse, invert

__all__ = ["Inverse", "combine", "invert"]
