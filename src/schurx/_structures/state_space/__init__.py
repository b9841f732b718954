"""Linear Gaussian state-space models, in covariance form."""

from . import combine, flat_start, widening
from .filtering import kalman_filter
from .operator import StateSpace

__all__ = ["StateSpace", "combine", "flat_start", "kalman_filter", "widening"]
