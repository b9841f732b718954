"""Symmetric Toeplitz matrices: stationary covariances on a regular line."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import rules
from .._core.factor import NOT_DEFINITE, NOT_SEMIDEFINITE, Columns, Need, Scalar, Vector
from .._core.inputs import VectorLike, as_array
from .._core.operator import Operator
from .._core.refusal import require
from .._core.selection import Selection
from .._numerics import toeplitz
from .._numerics.batching import rarely
from .._numerics.refinement import clears_round_off, least_jitter
from .._numerics.roundoff import epsilon, positive_or_one
from .diagonal import Diagonal
from .gaps import Grid, GridFactor
from .gaps.factors import NOT_SOLVED, WHOLE_SINGULAR, headroom


class Toeplitz(Grid):
    """The symmetric matrix `T[i, j] = column[|i − j|]`, held in O(n) memory.

    Products cost O(n log n). Solves, the log-determinant and the diagonal of the
    inverse cost O(n log² n) and need `T` positive definite. A draw costs O(n log n)
    if the circulant that extends `T` is semidefinite, as it is once the column has
    decayed, and otherwise O(n²).

    Args:
        column: The first column, `(n,)`: the covariance at each lag.

    Examples:
        >>> import schurx as sx
        >>> sx.solve(sx.Toeplitz([2, 1, 0]), [3, 4, 3]).round(6).tolist()
        [1.0, 1.0, 1.0]
    """

    column: Vector

    def __init__(self, column: VectorLike):
        self.column = as_array(column, "column", None, (None,))
        if not len(self.column):
            raise ValueError("`column` is empty, but it needs at least one entry.")

    @property
    def shape(self) -> tuple[int, int]:
        return self.column.shape[-1], self.column.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.column.dtype

    @property
    def symmetric(self) -> bool:
        return True

    def is_batched(self) -> bool:
        return self.column.ndim > 1

    def matmul(self, x: Columns) -> Columns:
        return toeplitz.matmul(self.column, x)

    def transpose(self) -> Operator:
        return self

    def diagonal(self) -> Vector:
        return jnp.full_like(self.column, self.column[0])

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        return self.column[jnp.abs(rows.indices()[:, None] - columns.indices())]

    def scaled(self, scalar: Scalar) -> Operator:
        return Toeplitz(scalar * self.column)

    def whole_factor(self, need: Need, for_gaps: bool = False) -> "ToeplitzFactor":
        column = lax.stop_gradient(self.column)
        unit = positive_or_one(column[0])
        norm = jnp.maximum(toeplitz.norm_bound(column), unit)

        def attempt(level: Scalar) -> tuple[toeplitz.Elimination, Array]:
            elimination = toeplitz.eliminate(column.at[0].add(level * unit))
            solve = functools.partial(toeplitz.apply_inverse, elimination.first_column)
            return elimination, clears_round_off(solve, jnp.full_like(column, norm / 2))

        if need is Need.SEMIDEFINITE:
            first = headroom(for_gaps) * epsilon(self.dtype) * norm / unit
            elimination, level, found = least_jitter(attempt, first)
            found &= (column[0] > 0) | jnp.all(column == 0)
            valid = require(found, NOT_SEMIDEFINITE)
        else:
            level = jnp.zeros_like(unit)
            elimination, found = attempt(level)
            valid = require(found, WHOLE_SINGULAR if for_gaps else NOT_DEFINITE)
        jitter = jnp.full_like(column, level * unit)
        return ToeplitzFactor(
            jitter, self.column.at[0].add(level * unit), elimination, valid
        )

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        n, spectrum = self.shape[0], toeplitz.circulant_spectrum(self.column)
        white = jax.random.normal(key, (max(2 * n - 2, 1), count), self.dtype)
        floor = -headroom(False) * epsilon(self.dtype) * jnp.max(spectrum)
        embeds = jnp.min(spectrum) >= floor

        def quick() -> Columns:
            return toeplitz.circulant_root_matmul(spectrum, white)

        def careful() -> Columns:
            factor = self.whole_factor(Need.SEMIDEFINITE)
            slow = factor.valid * toeplitz.cholesky_matmul(factor.column, white[:n])
            return jnp.where(embeds, quick(), slow)

        draws = rarely(~embeds, careful, quick)
        return require(jnp.isfinite(draws), NOT_SEMIDEFINITE) * draws

    def plan(self) -> str:
        return "Schur's algorithm in blocks, by FFT, O(n log² n) time, O(n) memory"


class ToeplitzFactor(GridFactor):
    column: Vector
    """With the jitter added."""
    elimination: toeplitz.Elimination
    valid: Scalar

    @property
    def magnitude(self) -> Vector:
        return jnp.full_like(self.column, self.column[0])

    def solve(self, rhs: Columns) -> Columns:
        solution = toeplitz.solve(self.column, self.elimination, rhs)
        require(~jnp.isnan(solution), NOT_SOLVED)
        return self.valid * solution

    def logdet(self) -> Scalar:
        return self.valid * toeplitz.logdet(self.column, self.elimination)

    def inverse_diagonal(self) -> Vector:
        return self.valid * toeplitz.inverse_diagonal(self.column, self.elimination)


@rules.sums.register(Toeplitz, Toeplitz | Diagonal)
def _add(a: Toeplitz, b: Toeplitz | Diagonal) -> Operator | None:
    if isinstance(b, Toeplitz):
        return Toeplitz(a.column + b.column)
    return Toeplitz(a.column.at[0].add(b.values)) if b.uniform else None


@rules.solve_traces.register(Toeplitz, Toeplitz)
def _solve_trace(a: Toeplitz, b: Toeplitz) -> Scalar:
    factor = a.whole_factor(Need.DEFINITE)
    traces = toeplitz.inverse_traces(factor.column, factor.elimination)
    return factor.valid * jnp.sum(traces * b.column)
