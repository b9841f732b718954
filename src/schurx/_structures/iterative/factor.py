"""A preconditioner in the place of a factorisation."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Key, PRNGKeyArray

from ..._core.algebra import Sum
from ..._core.factor import (
    CONTRADICTION,
    NOT_DEFINITE,
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
)
from ..._core.operator import Operator
from ..._core.refusal import DENSE_LIMIT_BYTES, require
from ..._numerics import roundoff
from ..._numerics.preconditioner import Whitener
from ..diagonal import Diagonal
from . import methods
from .entries import frozen, has_cheap_diagonal, noise_in, rough_diagonal, whitener_of
from .methods import Stopping

NOT_CONVERGED = (
    "The iteration did not converge. The matrix may be indefinite, or too near "
    "singular for its dtype, or contradicted by exact data: add noise or use float64. "
    "If it is sound, give `Iterative` a higher `rank`, `max_steps` or `rtol`."
)


def converged(result: Array) -> Array:
    """Name the cause of a concrete NaN. A traced one spoils only its own column."""
    require(~jnp.isnan(result), NOT_CONVERGED)
    return result


def probe_keys(keys: Key[Array, " probes"] | None, what: str) -> Key[Array, " probes"]:
    if keys is None:
        raise ValueError(
            f"{what} can only be estimated, which needs a random key: use "
            "`Iterative(A, key=...)`."
        )
    return keys


def is_worth_estimating(
    keys: Key[Array, " probes"] | None, probes: int, like: jax.ShapeDtypeStruct, n: int
) -> bool:
    """Whether to estimate variances `like` these, which each take a solve of size n."""
    if like.size <= probes:
        return False
    if like.size * n * like.dtype.itemsize > DENSE_LIMIT_BYTES:
        probe_keys(keys, f"{like.size} variances at this size")
    return keys is not None


def mean_square(sample: Array) -> Vector:
    return jnp.mean(converged(sample) ** 2, axis=0)


def jitter_for(matrix: Operator, rank: int, least: float) -> tuple[Vector, Whitener]:
    """Variance to add to the rows without noise, and a whitener for the sum.

    It is `least` times the diagonal, unless `rank` columns already show the matrix to
    be all but singular. Then it has to outweigh the round-off in a product.
    """
    matrix = frozen(matrix)
    diagonal = jnp.abs(rough_diagonal(matrix))
    diagonal = jnp.where(diagonal > 0, diagonal, jnp.max(diagonal) * least)
    bare = jnp.where(noise_in(matrix) > 0, 0, diagonal)
    # Whitening by less variance would blow a product's round-off up into the draws.
    whitener = whitener_of(matrix, rank, 1e-7 * bare if least else 0.0)
    level = max(32 * roundoff.epsilon(matrix.dtype) * len(bare) ** 0.5, 1e-12, least)
    singular = whitener.unexplained < max(level, 1e-7)
    return jnp.where(singular, level, least) * bare, whitener


class IterativeFactor(Factor):
    matrix: Operator
    whitener: Whitener
    jitter: Vector | None
    keys: Key[Array, " probes"] | None
    valid: Scalar
    probes: int = eqx.field(static=True)
    stop: Stopping = eqx.field(static=True)

    @classmethod
    def of(
        cls,
        matrix: Operator,
        need: Need,
        rank: int,
        keys: Key[Array, " probes"] | None,
        probes: int,
        stop: Stopping,
    ) -> "IterativeFactor":
        valid = jnp.asarray(matrix.verify_symmetric(), matrix.dtype)
        if need is not Need.SEMIDEFINITE:
            return cls(
                matrix, whitener_of(matrix, rank), None, keys, valid, probes, stop
            )
        jitter, whitener = jitter_for(matrix, rank, 0.0)
        total = Sum(matrix, Diagonal(jitter))
        return cls(total, whitener, jitter, keys, valid, probes, stop)

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.matrix.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        def some(b: Columns) -> Columns:
            return methods.solve(self.matrix, self.whitener, b, self.stop)

        return self.valid * converged(methods.by_columns(some, rhs, 2))

    def logdet(self) -> Scalar:
        keys = probe_keys(self.keys, "The log-determinant of an `Iterative` operator")
        shape, dtype = self.diagonal_like.shape, self.diagonal_like.dtype
        signs = jax.vmap(lambda key: jax.random.rademacher(key, shape, dtype))(keys).T
        samples = methods.logdet_samples(
            self.matrix, self.whitener.refined(), signs, stop=self.stop
        )
        return self.valid * jnp.mean(converged(samples))

    def _white(self, key: PRNGKeyArray, count: int) -> Columns:
        like = self.diagonal_like
        return jax.random.normal(key, (like.size, count), like.dtype)

    def coloured(self, white: Columns) -> Columns:
        """Turn standard normal columns into draws from N(0, A)."""
        draws = methods.coloured(
            self.matrix, self.whitener.refined(), white, stop=self.stop
        )
        return self.valid * converged(draws)

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.solve(self.coloured(self._white(key, count)))

    def inverse_diagonal(self) -> Vector:
        like = self.diagonal_like
        if not is_worth_estimating(self.keys, self.probes, like, like.size):
            return super().inverse_diagonal()
        forces = self.coloured(
            jax.vmap(lambda key: self._white(key, 1)[:, 0])(self.keys).T
        )
        if not has_cheap_diagonal(self.matrix):
            return mean_square(self.solve(forces).T)
        # Given all the others a variable has variance 1 / A_ii, so only the spread of
        # its conditional mean is left to estimate.
        own = 1 / self.matrix.diagonal()
        return own + mean_square(self.solve(forces).T - own * forces.T)

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar | float:
        if self.jitter is None:
            return 1.0
        magnitude = roundoff.positive_or_one(rough_diagonal(self.matrix))
        level = jnp.max(self.jitter / magnitude, initial=0)
        fits = roundoff.is_consistent(
            self.jitter * solution, rhs, size, magnitude, level
        )
        return require(fits, CONTRADICTION)

    def definite(self) -> Factor:
        if self.jitter is None:
            return self
        valid = self.valid * require(self.jitter == 0, NOT_DEFINITE)
        return eqx.tree_at(lambda factor: factor.valid, self, valid)
