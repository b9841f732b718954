"""A preconditioner in the place of a factorisation."""

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Key, PRNGKeyArray

from ..._core.algebra import Sum
from ..._core.diagonal import Diagonal
from ..._core.factor import Columns, Need, RegularisedFactor, Scalar, Vector, frozen
from ..._core.general import verified
from ..._core.operator import Operator
from ..._core.refusal import is_within_limit, require
from ..._numerics import roundoff
from ..._numerics.white import white_noise
from . import methods
from .entries import has_cheap_diagonal, rough_diagonal, whitener_of
from .methods import Stopping
from .preconditioner import Whitener

NOT_CONVERGED = (
    "The iteration did not converge within `max_steps`, or it met a direction in which "
    "the matrix is not positive. If the matrix is sound, add noise, or give "
    "`Iterative` a higher `rank`, `max_steps` or `rtol`."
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
    if not is_within_limit((like.size, n), like.dtype):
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
    bare = jnp.where(matrix._noise() > 0, 0, diagonal)
    # Whitening by less variance would blow a product's round-off up into the draws.
    whitener = whitener_of(matrix, rank, 1e-7 * bare if least else 0.0)
    products = 32 * roundoff.arithmetic_epsilon(matrix.dtype) * len(bare) ** 0.5
    entries = roundoff.epsilon(matrix.dtype) * max(8, len(bare) ** 0.5)
    level = max(products, entries, 1e-12, least)
    singular = whitener.unexplained < max(level, 1e-7)
    return jnp.where(singular, level, least) * bare, whitener


class IterativeFactor(RegularisedFactor):
    matrix: Operator
    """With the jitter added."""
    whitener: Whitener
    keys: Key[Array, " probes"] | None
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
        valid = jnp.asarray(verified(matrix, Need.SYMMETRIC), matrix.dtype)
        if need is not Need.SEMIDEFINITE:
            jitter = jnp.zeros(matrix.shape[0], matrix.dtype)
            return cls(
                jitter, valid, matrix, whitener_of(matrix, rank), keys, probes, stop
            )
        jitter, whitener = jitter_for(matrix, rank, 0.0)
        total = Sum(matrix, Diagonal(jitter))
        return cls(jitter, valid, total, whitener, keys, probes, stop)

    def solve(self, rhs: Columns) -> Columns:
        def some(b: Columns) -> Columns:
            return methods.solve(self.matrix, self.whitener, b, self.stop)

        return self.valid * converged(methods.by_columns(some, rhs, 2))

    def logdet(self) -> Scalar:
        keys = probe_keys(self.keys, "The log-determinant of an `Iterative` operator")
        shape, dtype = self.diagonal_like.shape, self.diagonal_like.dtype
        signs = jax.vmap(lambda key: jnp.sign(white_noise(key, shape, dtype)))(keys).T
        samples = methods.logdet_samples(
            self.matrix, self.whitener.refined(), signs, stop=self.stop
        )
        return self.valid * jnp.mean(converged(samples))

    def coloured(self, white: Columns) -> Columns:
        """Turn standard normal columns into draws from N(0, A)."""
        draws = methods.coloured(
            self.matrix, self.whitener.refined(), white, stop=self.stop
        )
        return self.valid * converged(draws)

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.solve(self.coloured(self.white(key, count)))

    def inverse_diagonal(self) -> Vector:
        like = self.diagonal_like
        if not is_worth_estimating(self.keys, self.probes, like, like.size):
            return super().inverse_diagonal()
        forces = self.coloured(
            jax.vmap(lambda key: self.white(key, 1)[:, 0])(self.keys).T
        )
        if not has_cheap_diagonal(self.matrix):
            return mean_square(self.solve(forces).T)
        # Given all the others a variable has variance 1 / A_ii, so only the spread of
        # its conditional mean is left to estimate.
        own = 1 / self.matrix.diagonal()
        return own + mean_square(self.solve(forces).T - own * forces.T)
