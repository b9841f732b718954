"""Cholesky factors and triangular solves for a batch of small matrices on a CPU.

The batch goes on the last axis, so each instruction serves many members. One member
alone would spend most of its time waiting for the previous row.
"""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .loops import PANEL, at, total

Squares = Float[Array, "b n n"]

# Enough to fill the vectors, and no power of two, whose strides collide in a cache.
WIDTH = 250


def beat_lapack(n: int, columns: int = 0) -> bool:
    """Whether they are quicker for a factor, or for a solve of so many columns."""
    return 0 < n <= 20 and n * columns <= 64


def _eliminated(rows: Float[Array, "b n k"], upper: Squares | None) -> Array:
    """`U⁻ᵀ rows`. With no `upper`, U is the result itself: the factor of the rows."""
    rows = jnp.moveaxis(rows, 0, -1)
    upper = None if upper is None else jnp.moveaxis(upper, 0, -1)
    n, done = len(rows), jnp.zeros_like(rows)

    def add_row(stop: int, first: int, j: Array, done: Array) -> Array:
        weights = at(done if upper is None else upper, j, 1)
        # Written out, the sum is one loop. XLA would store its terms for a library.
        terms = (weights[k, None] * done[k, None, first:] for k in range(stop))
        row = at(rows, j, 0)[:, first:] - total(terms)
        if upper is None:
            row *= lax.rsqrt(at(row, j - first, 1))
            row = jnp.where(jnp.arange(first, n)[:, None] >= j, row, 0)
        else:
            row /= at(weights, j, 0)
        corner = j, first, 0
        return lax.dynamic_update_slice(done, row, corner, allow_negative_indices=False)

    width = n if n < 2 * PANEL else PANEL
    for start in range(0, n, width):
        stop, first = min(start + width, n), start if upper is None else 0
        done = lax.fori_loop(start, stop, functools.partial(add_row, stop, first), done)
    return jnp.moveaxis(done, -1, 0)


def cholesky(a: Squares) -> Squares:
    """The lower factors, which hold NaN where a matrix is not definite."""
    return _eliminated(a, None).mT


def solve_rows(transpose: bool, lower: Squares, rows: Float[Array, "b k n"]) -> Array:
    """`L⁻¹ row`, or `L⁻ᵀ row`, for each row."""
    if transpose:
        return _eliminated(rows.mT[:, ::-1], lower[:, ::-1, ::-1])[:, ::-1].mT
    return _eliminated(rows.mT, lower.mT).mT
