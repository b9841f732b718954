"""Symmetric Toeplitz matrices: stationary covariances on a regular line."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core import general, rules
from ..._core.diagonal import Diagonal
from ..._core.factor import Columns, Need, Scalar, Vector, regularise
from ..._core.inputs import VectorLike, as_array
from ..._core.operator import Operator
from ..._core.refusal import NOT_SEMIDEFINITE, Guard, require
from ..._core.rows import Rows
from ..._numerics import effort, roundoff
from ..._numerics.batching import proven_or, rarely
from ..._numerics.regularise import exceeds
from ..._numerics.white import white_noise
from ..grid import Grid, GridFactor
from ..grid.factors import NOT_SOLVED
from . import schur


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

    def matmul(self, x: Columns) -> Columns:
        return schur.matmul(self.column, x)

    def transpose(self) -> Operator:
        return self

    def diagonal(self) -> Vector:
        return jnp.full_like(self.column, self.column[0])

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self.column[jnp.abs(rows.indices()[:, None] - columns.indices())]

    def scaled(self, scalar: Scalar) -> Operator:
        return Toeplitz(scalar * self.column)

    def _embeds(self) -> Array:
        """Whether the circulant that extends it is semidefinite, which proves it so."""
        spectrum = schur.circulant_spectrum(lax.stop_gradient(self.column))
        floor = 16 * roundoff.arithmetic_epsilon(self.dtype) * jnp.max(spectrum)
        floor = jnp.maximum(floor, 16 * roundoff.epsilon(self.dtype) * self.column[0])
        return jnp.min(spectrum) >= -floor

    def verify(self, need: Need, rows: Rows) -> Guard:
        def semidefinite() -> Array:
            if general.are_few(rows):
                return general.block_is_semidefinite(self, rows)
            return proven_or(self._embeds(), lambda: general.has_factor(self))

        return general.verdict(need, jnp.all(jnp.isfinite(self.column)), semidefinite)

    def whole_factor(self, need: Need) -> "ToeplitzFactor":
        column, dtype = lax.stop_gradient(self.column), self.dtype
        unit = roundoff.positive_or_one(column[0])
        # The arithmetic rounds in proportion to the norm, and not to the diagonal.
        norm = schur.norm_bound(column) / unit
        norm *= roundoff.arithmetic_epsilon(dtype) / roundoff.epsilon(dtype)
        least = jnp.maximum(
            roundoff.least_eigenvalue(dtype, len(column)),
            2 * roundoff.epsilon(dtype) * norm,
        )
        if effort.is_provisional(dtype):
            least = jnp.maximum(least, 256 * roundoff.epsilon(dtype) * norm)

        def attempt(level: Scalar) -> tuple[schur.Elimination, Array]:
            elimination = schur.eliminate(column.at[0].add(level * unit))
            solve = functools.partial(schur.apply_inverse, elimination.first_column)
            scaled = (column[0] > 0) | jnp.all(column == 0)
            definite = exceeds(solve, jnp.full_like(column, unit), least)
            return elimination, scaled & definite

        elimination, level, valid = regularise(
            need, attempt, dtype, jnp.maximum(2 * norm, 1)
        )
        jitter = jnp.full_like(column, level * unit)
        return ToeplitzFactor(
            jitter, valid, self.column.at[0].add(level * unit), elimination
        )

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        n, spectrum = self.shape[0], schur.circulant_spectrum(self.column)
        white = white_noise(key, (max(2 * n - 2, 1), count), self.dtype)
        embeds = self._embeds()

        def quick() -> Columns:
            return schur.circulant_root_matmul(spectrum, white)

        def careful() -> Columns:
            factor = general.factor_of(self, Need.SEMIDEFINITE)
            assert isinstance(factor, ToeplitzFactor)
            slow = factor.valid * schur.cholesky_matmul(factor.column, white[:n])
            return jnp.where(embeds, quick(), slow)

        draws = rarely(~embeds, careful, quick)
        return require(jnp.isfinite(draws), NOT_SEMIDEFINITE) * draws

    def plan(self) -> str:
        return "Schur's algorithm in blocks, by FFT, O(n log² n) time, O(n) memory"


class ToeplitzFactor(GridFactor):
    column: Vector
    """With the jitter added."""
    elimination: schur.Elimination

    def solve(self, rhs: Columns) -> Columns:
        solution = schur.solve(self.column, self.elimination, rhs)
        require(~jnp.isnan(solution), NOT_SOLVED)
        return self.valid * solution

    def logdet(self) -> Scalar:
        return self.valid * schur.logdet(self.column, self.elimination)

    def inverse_diagonal(self) -> Vector:
        return self.valid * schur.inverse_diagonal(self.column, self.elimination)


@rules.sums.register(Toeplitz, Toeplitz | Diagonal)
def _add(a: Toeplitz, b: Toeplitz | Diagonal) -> Operator | None:
    if isinstance(b, Toeplitz):
        return Toeplitz(a.column + b.column)
    return Toeplitz(a.column.at[0].add(b.values)) if b.uniform else None


@rules.solve_traces.register(Toeplitz, Toeplitz)
def _solve_trace(a: Toeplitz, b: Toeplitz) -> Scalar:
    factor = general.factor_of(a, Need.DEFINITE)
    assert isinstance(factor, ToeplitzFactor)
    traces = schur.inverse_traces(factor.column, factor.elimination)
    return factor.valid * jnp.sum(traces * b.column)
