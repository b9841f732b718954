"""Solves and determinants of a tridiagonal matrix that need only be invertible."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core.dense_factor import is_clear_of_singular, power_of_two
from ..._core.factor import Columns, Factor, Scalar, Vector
from ..._core.refusal import SINGULAR, require
from ..._numerics import lapack
from ..._numerics.long_scan import long_scan

Bands = Float[Array, "3 n"]
"""Each row's entries before, on and after the diagonal."""


def _neighbours(x: Array) -> Array:
    return jnp.stack([jnp.roll(x, 1, 0), x, jnp.roll(x, -1, 0)])


def _transposed(bands: Bands) -> Bands:
    return jnp.stack([jnp.roll(bands[2], 1), bands[1], jnp.roll(bands[0], -1)])


def _logdet(bands: Bands) -> Scalar:
    """By Givens rotations, which need no pivoting."""

    def rotate(row: Array, below: Array) -> tuple[Array, Array]:
        empty = (row[0] == 0) & (below[0] == 0)  # As it is after the last step.
        length = jnp.hypot(row[0] + empty, below[0])
        cos, sin = row[0] / length, below[0] / length
        return jnp.stack(
            [cos * below[1] - sin * row[1], cos * below[2]]
        ), ~empty * length

    # The corner of the bands is zero, so the first row can stand below the last.
    rows = jnp.roll(bands, -1, 1).T
    first = bands[1:, 0]
    return jnp.sum(jnp.log(long_scan(rotate, first, rows, len(rows))))


class TridiagonalFactor(Factor):
    """Pivoted elimination, with the rows and columns equilibrated."""

    balanced: Bands
    row_scale: Vector
    column_scale: Vector
    valid: Scalar

    @classmethod
    def of(cls, bands: Bands) -> "TridiagonalFactor":
        size = jnp.abs(lax.stop_gradient(bands))
        rows = power_of_two(size.max(0) ** -0.5)
        columns = power_of_two(1 / _transposed(size * rows).max(0))
        rows = power_of_two(1 / (size * _neighbours(columns)).max(0))
        balanced = bands * rows * _neighbours(columns)
        fixed = lax.stop_gradient(balanced)

        def substitute(rhs: Columns, transpose: bool) -> Columns:
            return lapack.solve_bands(_transposed(fixed) if transpose else fixed, rhs)

        clear = is_clear_of_singular(substitute, len(rows), bands.dtype, 3)
        valid = require(clear & jnp.isfinite(_logdet(fixed)), SINGULAR)
        return cls(balanced, rows, columns, valid.astype(bands.dtype))

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.row_scale.shape, self.row_scale.dtype)

    def solve(self, rhs: Columns) -> Columns:
        solved = lax.custom_linear_solve(
            lambda x: jnp.sum(self.balanced[..., None] * _neighbours(x), axis=0),
            self.row_scale[:, None] * rhs,
            lambda _, b: lapack.solve_bands(self.balanced, b),
            lambda _, b: lapack.solve_bands(_transposed(self.balanced), b),
        )
        return self.valid * self.column_scale[:, None] * solved

    def logdet(self) -> Scalar:
        scaling = jnp.log(self.row_scale).sum() + jnp.log(self.column_scale).sum()
        return self.valid * (_logdet(self.balanced) - scaling)

    def inverse_diagonal(self) -> Vector:
        own = jax.grad(_logdet)(self.balanced)[1]
        return self.valid * self.row_scale * self.column_scale * own
