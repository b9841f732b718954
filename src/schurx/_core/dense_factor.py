"""Factors of dense matrices, which every operator can fall back on."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import lu_factor, lu_solve
from jaxtyping import Array, Float, Int, PRNGKeyArray

from .._numerics import cholesky, dense, roundoff
from .._numerics.cholesky import Square
from .factor import (
    CONTRADICTION,
    NOT_DEFINITE,
    NOT_SEMIDEFINITE,
    NOT_SYMMETRIC,
    Columns,
    Factor,
    Need,
    Scalar,
    Vector,
)
from .refusal import require
from .selection import Selection

SINGULAR = "The matrix is singular, or it holds NaN or infinity."


class CholeskyFactor(Factor):
    """`matrix + diag(jitter) = L Lᵀ`. Only a singular matrix gets any jitter."""

    matrix: Square
    frozen: Square
    jitter: Vector
    magnitude: Vector
    valid: Scalar

    @classmethod
    def of(
        cls,
        matrix: Square,
        magnitude: Vector,
        need: Need,
        rebuild: Callable[[], Square] | None = None,
    ) -> "CholeskyFactor":
        """Factor one triangle. The caller answers for symmetry.

        `rebuild` computes `matrix` again, which is cheaper than keeping a large one.
        """
        fixed, magnitude = lax.stop_gradient((matrix, magnitude))
        if need is Need.SEMIDEFINITE:
            lower, jitter, found = cholesky.jittered(
                rebuild or (lambda: fixed), magnitude
            )
            # The jitter has no scale to go by when the whole diagonal is zero.
            least = jnp.all(jitter <= 8 * roundoff.epsilon(matrix.dtype))
            found &= jnp.any(magnitude > 0) | least
            valid = require(found, NOT_SEMIDEFINITE)
        else:
            lower, jitter = dense.cholesky(fixed), jnp.zeros_like(magnitude)
            valid = require(cholesky.is_definite(lower, magnitude), NOT_DEFINITE)
        return cls(matrix, lower, jitter, magnitude, valid.astype(matrix.dtype))

    def guarded(self, valid: Scalar) -> "CholeskyFactor":
        return CholeskyFactor(
            self.matrix, self.frozen, self.jitter, self.magnitude, self.valid * valid
        )

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.jitter.shape, self.matrix.dtype)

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
        return self.valid * dense.diagonal(cholesky.inverse(self.matrix, self.frozen))

    def color(self, white: Columns) -> Columns:
        """`R white` for a root with `R Rᵀ = matrix`.

        R is `matrix L⁻ᵀ`, whose columns stay in the range of a singular matrix.
        """
        spill = dense.solve_lower(self.lower, white, transpose=True)
        colored = dense.matmul(self.lower, white) - self.jitter[:, None] * spill
        return self.valid * (dense.diagonal(self.matrix) > 0)[:, None] * colored

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.color(self._white(key, count))

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        white = self._white(key, count)
        return self.valid * dense.solve_lower(self.lower, white, transpose=True)

    def _white(self, key: PRNGKeyArray, count: int) -> Columns:
        return jax.random.normal(key, (len(self.matrix), count), self.matrix.dtype)

    def verify_fit(self, rhs: Vector, solution: Vector, size: Vector) -> Scalar:
        level = jnp.max(
            self.jitter / roundoff.positive_or_one(self.magnitude), initial=0
        )
        fits = roundoff.is_consistent(
            self.jitter * solution, rhs, size, self.magnitude, level
        )
        return require(fits, CONTRADICTION)

    def definite(self) -> "CholeskyFactor":
        return self.guarded(require(self.jitter == 0, NOT_DEFINITE))


class LUFactor(Factor):
    """Pivoted LU of a general matrix, with its rows and columns equilibrated."""

    matrix: Square
    packed: Square
    pivots: Int[Array, " n"]
    row_scale: Float[Array, "n 1"]
    column_scale: Float[Array, "n 1"]
    valid: Scalar

    @classmethod
    def of(cls, matrix: Square) -> "LUFactor":
        size = jnp.abs(lax.stop_gradient(matrix))
        # Roots first, so that a symmetric matrix in mixed units stays balanced.
        rows = _power_of_two(jnp.max(size, axis=1, keepdims=True, initial=0) ** -0.5)
        columns = _power_of_two(1 / jnp.max(size * rows, axis=0, initial=0))[:, None]
        rows = _power_of_two(1 / jnp.max(size * columns.T, axis=1, initial=0))[:, None]
        packed, pivots = lu_factor(matrix * rows * columns.T)
        start = roundoff.probe(len(matrix), matrix.dtype)
        frozen = (lax.stop_gradient(packed), pivots)
        once = lu_solve(frozen, start, trans=1)
        limit = jnp.linalg.norm(once) / (2 * roundoff.epsilon(matrix.dtype))
        twice = jnp.linalg.norm(lu_solve(frozen, once))
        valid = require((twice <= limit) & jnp.isfinite(twice), SINGULAR)
        return cls(matrix, packed, pivots, rows, columns, valid.astype(matrix.dtype))

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.pivots.shape, self.matrix.dtype)

    def solve(self, rhs: Columns) -> Columns:
        frozen = (lax.stop_gradient(self.packed), self.pivots)
        rows, columns = self.row_scale, self.column_scale
        return self.valid * lax.custom_linear_solve(
            lambda x: dense.matmul(self.matrix, x),
            rhs,
            lambda _, b: columns * lu_solve(frozen, rows * b),
            lambda _, b: rows * lu_solve(frozen, columns * b, trans=1),
        )

    def logdet(self) -> Scalar:
        scaling = jnp.log(self.row_scale).sum() + jnp.log(self.column_scale).sum()
        pivots = jnp.abs(dense.diagonal(self.packed))
        return self.valid * (jnp.sum(jnp.log(pivots)) - scaling)


def _power_of_two(x: Array) -> Array:
    """Scaling by a power of two rounds nothing."""
    return jnp.ldexp(jnp.ones_like(x), jnp.frexp(x)[1])


def verify_symmetric(matrix: Square, scale: Vector, rows: Selection) -> Scalar:
    """Refuse unless the rows mirror their columns, in time linear in their size."""
    matrix, scale = lax.stop_gradient((matrix, scale))
    if len(matrix) > dense.LARGE and 16 * len(rows) > len(matrix):
        marked = rows.spread(jnp.ones(len(rows), matrix.dtype))
        return require(roundoff.seems_symmetric(matrix, scale, marked), NOT_SYMMETRIC)
    mirror = rows.take(matrix, axis=1).T
    symmetric = roundoff.is_symmetric(
        rows.take(matrix), mirror, rows.take(scale), scale
    )
    return require(symmetric, NOT_SYMMETRIC)


def symmetric_factor(matrix: Square, magnitude: Vector, need: Need) -> CholeskyFactor:
    """The Cholesky factor of a matrix whose symmetry has yet to be checked."""
    scale = magnitude
    if need is Need.SEMIDEFINITE:
        # Variances that cancelled to noise say nothing about the size of their row.
        scale = magnitude + roundoff.noise_floor(magnitude)
    valid = verify_symmetric(matrix, scale, Selection(None, len(matrix)))
    return CholeskyFactor.of(matrix, magnitude, need).guarded(valid)
