"""The variances of any covariance: their checks, and their floors under round-off."""

import jax.numpy as jnp
from jax import lax

from .._numerics import roundoff
from .factor import Vector, frozen
from .operator import Operator
from .refusal import (
    NEGATIVE_VARIANCE,
    NOT_FINITE,
    Guard,
    is_diagnosing,
    require,
    unless_cancelled,
)


def variances_of(operator: Operator) -> Vector:
    """The diagonal of a covariance, with round-off below zero removed."""
    diagonal, magnitude = operator.diagonal(), lax.stop_gradient(operator.magnitude())
    if is_diagnosing():
        require(jnp.isfinite(diagonal), NOT_FINITE)
    return unless_cancelled(diagonal, magnitude) * clip_variance(diagonal, magnitude)


def verified_variances(operator: Operator) -> Guard:
    """Refuse a negative variance, if reading them costs next to nothing."""
    if not operator._has_cheap_diagonal():
        return 1.0
    fixed = frozen(operator)
    finite = require(jnp.isfinite(fixed.diagonal()), NOT_FINITE)
    return finite * _verify_signs(fixed.diagonal(), fixed.magnitude())


def _verify_signs(variances: Vector, magnitude: Vector) -> Guard:
    floor = -roundoff.leeway(variances.dtype) * magnitude
    return require(variances >= floor, NEGATIVE_VARIANCE)


def clip_variance(variances: Vector, magnitude: Vector) -> Vector:
    """Raise round-off below zero to zero, and refuse anything lower."""
    return _verify_signs(variances, magnitude) * roundoff.raised_to(variances, 0)


def floored_variance(variances: Vector, magnitude: Vector) -> Vector:
    """A variance below round-off is unknown, but it is zero only if its terms are."""
    least = roundoff.arithmetic_epsilon(variances.dtype) / 2 * magnitude
    return roundoff.raised_to(clip_variance(variances, magnitude), least)
