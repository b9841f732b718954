"""What the factors of singular structured matrices share."""

import abc

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from .._core.factor import CONTRADICTION, NOT_DEFINITE, Columns, Factor, Scalar, Vector
from .._core.refusal import require
from .._numerics import roundoff


class JitteredFactor(Factor):
    """The factor of `A + diag(jitter)`. The jitter is zero unless A is singular."""

    jitter: Vector

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.jitter.shape, self.jitter.dtype)

    @property
    @abc.abstractmethod
    def magnitude(self) -> Vector:
        """The size of each variance."""

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar:
        level = jnp.max(self.jitter / roundoff.positive_or_one(self.magnitude))
        misfit = self.jitter * solution
        fits = roundoff.is_consistent(misfit, rhs, size, self.magnitude, level)
        return require(fits & jnp.all(jnp.isfinite(solution)), CONTRADICTION)

    def definite(self) -> Factor:
        return GuardedFactor(self, require(self.jitter == 0, NOT_DEFINITE))


class GuardedFactor(Factor):
    """A factor whose results are spoiled if `valid` is NaN."""

    parent: Factor
    valid: Scalar

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.parent.diagonal_like

    def solve(self, rhs: Columns) -> Columns:
        return self.valid * self.parent.solve(rhs)

    def logdet(self) -> Scalar:
        return self.valid * self.parent.logdet()

    def inverse_diagonal(self) -> Vector:
        return self.valid * self.parent.inverse_diagonal()

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns | None:
        draws = self.parent.draw_inverse(key, count)
        return None if draws is None else self.valid * draws
