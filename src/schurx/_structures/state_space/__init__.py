"""Linear Gaussian state-space models, in covariance form."""

from . import combine
from .filtering import kalman_filter
from .operator import StateSpace

__all__ = ["StateSpace", "combine", "kalman_filter"]
