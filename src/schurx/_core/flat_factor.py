"""The factor of `S + v G Gᵀ` as v grows without bound: a correction of that of S."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .._numerics import roundoff
from .._numerics.dense import matmul
from .directions import Directions
from .factor import Columns, Factor, Scalar, Vector
from .refusal import require, unless_cancelled
from .trend import Trend

INFINITE_VOLUME = (
    "The covariance is flat in some direction, so its determinant is infinite. "
    "`log_prob` and `log_evidence` take it as it is."
)


class FlatFactor(Factor):
    """Its inverse is `Tᵀ S⁻¹ T`, where `T = I − trend dualᵀ` takes the trend out."""

    parent: Factor
    trend: Columns
    dual: Columns
    growth: Scalar
    """What the trend adds to `log_volume`."""
    missing: Scalar | None
    """The nullity that is left, if S has any."""

    @classmethod
    def of(cls, parent: Factor, trend: Trend) -> "FlatFactor":
        solved = parent.solve(trend.read)
        fit = trend.fitted(solved)
        parts = fit.known(trend.read), fit.known(solved), fit.log_volume()
        return cls(parent, *parts, parent.nullity())

    @classmethod
    def off_a_subspace(cls, parent: Factor, directions: Directions) -> "FlatFactor":
        """The part of x outside the subspace of S fixes some coefficients exactly."""
        values, missing = directions.values, parent.nullity()
        size = jnp.max(directions.rounding(), axis=0, keepdims=True)
        error = jnp.broadcast_to(size, values.shape)
        trend = Trend.of(Directions.computed(parent.null_part(values), error))
        fit, graded = trend.fitted(trend.read), trend.graded(values)
        assert missing is not None
        # These add no width to the density, and take a dimension back.
        count = jnp.sum(trend.live, dtype=values.dtype)
        parts = fit.known(graded), fit.known(trend.read), fit.log_volume()
        inner = cls(parent, *parts, missing - count)
        return cls.of(inner, Trend.of(fit.left_flat(directions, graded)))

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.parent.diagonal_like

    def _detrended(self, x: Columns) -> Columns:
        return x - matmul(self.trend, matmul(self.dual.T, x))

    def solve(self, rhs: Columns) -> Columns:
        solved = self.parent.solve(self._detrended(rhs))
        return solved - matmul(self.dual, matmul(self.trend.T, solved))

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        rest = self._detrended(rhs)
        before, after = (jnp.max(jnp.abs(x), axis=0, initial=0) for x in (rhs, rest))
        return unless_cancelled(after, before) * self.parent.inv_quad(rest)

    def log_volume(self) -> Scalar:
        return self.parent.log_volume() + self.growth

    def logdet(self) -> Scalar:
        return require(~(jnp.abs(self.trend) > 0), INFINITE_VOLUME) * self.log_volume()

    def inverse_diagonal(self) -> Vector:
        own, solved = self.parent.inverse_diagonal(), self.parent.solve(self.trend)
        back = jnp.sum(matmul(self.dual, matmul(self.trend.T, solved)) * self.dual, 1)
        diagonal = own + back - 2 * jnp.sum(self.dual * solved, axis=1)
        terms = lax.stop_gradient(own + back)
        least = 16 * math.sqrt(len(own)) * roundoff.arithmetic_epsilon(own.dtype)
        valid = unless_cancelled(diagonal, terms, refinable=True)
        return valid * jnp.where(diagonal <= least * terms, 0, diagonal)

    def added_jitter(self) -> Vector | None:
        return self.parent.added_jitter()

    def nullity(self) -> Scalar | None:
        return self.missing
