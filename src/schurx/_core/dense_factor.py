"""Factors of dense matrices, which every operator can fall back on."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import cholesky, dense, effort, lu, roundoff, sizes
from .._numerics.batching import rarely
from .._numerics.lapack import Square
from .factor import Columns, Factor, Need, RegularisedFactor, Scalar, Vector, regularise
from .refusal import NOT_SYMMETRIC, SINGULAR, require
from .rows import Rows


class CholeskyFactor(RegularisedFactor):
    """`matrix + diag(jitter) = L Lᵀ`."""

    matrix: Square
    frozen: Square

    @classmethod
    def of(
        cls, matrix: Square, magnitude: Vector, need: Need, refinable: bool = False
    ) -> "CholeskyFactor":
        """Factor one triangle. The caller answers for symmetry."""
        fixed, given = lax.stop_gradient((matrix, magnitude))
        n, dtype, size = len(matrix), matrix.dtype, roundoff.units_of(given)
        least = roundoff.least_eigenvalue(dtype, n, refinable)
        rounded = size * roundoff.share_rounded(lambda: fixed.sum(axis=1), size)

        def jitter(level: Scalar) -> Vector:
            # The last rung is for variances that cancelled to noise before we saw them.
            last = level >= roundoff.leeway(dtype)
            return level * (size + jnp.where(last, roundoff.noise_floor(given), 0))

        def attempt(level: Scalar) -> tuple[Square, Array]:
            laddered = isinstance(level, jax.Array)
            shifted = dense.add_diagonal(fixed, jitter(level)) if laddered else fixed
            lower = dense.cholesky(shifted)
            # Jitter has no scale to go by when the whole diagonal is zero.
            scaled = jnp.any(given > 0) | (level <= 8 * roundoff.epsilon(dtype))
            return lower, scaled & cholesky.is_definite(lower, rounded, least)

        # If a better method follows a failure, jitter would only hide the need for it.
        lower, level, valid = regularise(
            Need.DEFINITE if refinable else need, attempt, dtype
        )
        return cls(jitter(level), valid, matrix, lower)

    @property
    def lower(self) -> Square:
        return cholesky.factor(self.matrix, self.frozen)

    def solve(self, rhs: Columns) -> Columns:
        return self.valid * cholesky.solve(self.matrix, self.frozen, rhs)

    def logdet(self) -> Scalar:
        return self.valid * cholesky.logdet(self.matrix, self.frozen)

    def whiten(self, rhs: Columns) -> Columns:
        """`L⁻¹ rhs`."""
        return self.valid * dense.solve_lower(self.lower, rhs)

    def inv_quad(self, rhs: Columns) -> Float[Array, " k"]:
        return self.valid * cholesky.inv_quad(self.matrix, self.frozen, rhs)

    def gram(self, rhs: Columns) -> Float[Array, "k k"]:
        whitened = self.whiten(rhs)
        return dense.symmetrize(dense.matmul(whitened.T, whitened))

    def inverse_diagonal(self) -> Vector:
        return self.valid * cholesky.inverse_diagonal(self.matrix, self.frozen)

    def color(self, white: Columns) -> Columns:
        """`R white` for a root with `R Rᵀ = matrix`.

        R is `matrix L⁻ᵀ`, whose columns stay in the range of a singular matrix.
        """
        colored = cholesky.colored(self.matrix, self.frozen, white)
        if not effort.assumes(self.jitter == 0):
            spill = dense.solve_lower(self.lower, white, transpose=True)
            colored -= self.jitter[:, None] * spill
        return self.valid * (dense.diagonal(self.matrix) > 0)[:, None] * colored

    def root(self) -> Square:
        """The R of `color`."""
        unit = jnp.eye(len(self.jitter), dtype=self.jitter.dtype)
        if effort.assumes(self.jitter == 0):
            return self.valid * self.lower
        return rarely(
            jnp.any(self.jitter != 0),
            lambda: self.color(unit),
            lambda: self.valid * self.lower,
        )

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.color(self.white(key, count))

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        white = self.white(key, count)
        return self.valid * dense.solve_lower(self.lower, white, transpose=True)


class LUFactor(Factor):
    """Pivoted LU of a general matrix, with its rows and columns equilibrated."""

    balanced: Square
    frozen: lu.Factors
    row_scale: Float[Array, "n 1"]
    column_scale: Float[Array, "n 1"]
    valid: Scalar

    @classmethod
    def of(cls, matrix: Square) -> "LUFactor":
        n, dtype, size = len(matrix), matrix.dtype, jnp.abs(lax.stop_gradient(matrix))
        # Roots first, so that a symmetric matrix in mixed units stays balanced.
        rows = power_of_two(jnp.max(size, axis=1, keepdims=True, initial=0) ** -0.5)
        columns = power_of_two(1 / jnp.max(size * rows, axis=0, initial=0))[:, None]
        rows = power_of_two(1 / jnp.max(size * columns.T, axis=1, initial=0))[:, None]
        balanced = matrix * rows * columns.T
        frozen = lu.factorise(balanced)
        substitute = functools.partial(lu.substitute, frozen)
        valid = require(is_clear_of_singular(substitute, n, dtype, n), SINGULAR)
        return cls(balanced, frozen, rows, columns, valid.astype(dtype))

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.balanced.shape[:1], self.balanced.dtype)

    def solve(self, rhs: Columns) -> Columns:
        solved = lu.solve(self.balanced, self.frozen, self.row_scale * rhs)
        return self.valid * self.column_scale * solved

    def logdet(self) -> Scalar:
        scaling = jnp.log(self.row_scale).sum() + jnp.log(self.column_scale).sum()
        return self.valid * (lu.logdet(self.balanced, self.frozen) - scaling)


def is_clear_of_singular(
    substitute: Callable[[Columns, bool], Columns], n: int, dtype: jnp.dtype, terms: int
) -> Array:
    """One step of inverse iteration estimates the least singular value."""
    once = substitute(roundoff.probe(n, dtype), True)
    twice = jnp.linalg.norm(substitute(once, False))
    clear = twice * roundoff.least_eigenvalue(dtype, terms) / 2 <= jnp.linalg.norm(once)
    return clear & jnp.isfinite(twice)


def power_of_two(x: Array) -> Array:
    """Scaling by a power of two rounds nothing."""
    return jnp.ldexp(jnp.ones_like(x), jnp.frexp(x)[1])


def verify_symmetric(
    matrix: Square, magnitude: Vector, rows: Rows, lenient: bool
) -> Scalar:
    """Refuse unless the rows mirror their columns, in time linear in their size."""
    matrix, scale = lax.stop_gradient((matrix, roundoff.units_of(magnitude)))
    if lenient:  # A variance that cancelled to noise says nothing of its row's size.
        scale += roundoff.noise_floor(scale)
    if sizes.is_sliver(len(rows), len(matrix)):
        own, mirror = rows.take(matrix), rows.take(matrix, axis=1).T
        symmetric = roundoff.is_symmetric(own, mirror, rows.take(scale), scale)
    elif sizes.is_small(len(matrix)):
        symmetric = roundoff.is_symmetric(matrix, matrix.T, scale, scale)
        symmetric |= ~rows.mask().flags()
    else:
        marked = rows.mask().flags().astype(matrix.dtype)
        symmetric = roundoff.seems_symmetric(matrix, scale, marked)
    return require(symmetric, NOT_SYMMETRIC)
