"""Small dense algebra as plain loops, for a program that is to be a single kernel.

XLA launches each operation on its own, and for small matrices the launches cost more
than the arithmetic. A small loop is the exception: it becomes one piece of machine
code, provided that it calls no library. So these stand in for LAPACK and for products.
"""

import functools
import operator
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Square = Float[Array, "n n"]

# It is part of JAX's cache key, since it changes what a function traces to.
in_one_kernel = jax.make_user_context(False)

# XLA hands a sum of this many terms to a library.
_MOST_TERMS = 4096
PANEL = 8

at = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)
_put = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)


def beat_lapack(n: int) -> bool:
    """Whether they are the quicker way to a Cholesky factor of this size."""
    return n <= 56


def total(arrays: Iterable[Array]) -> Array:
    return functools.reduce(operator.add, arrays)


def matmul(a: Float[Array, "m n"], b: Float[Array, "n k"]) -> Float[Array, "m k"]:
    if len(a) * b.size < _MOST_TERMS:
        return jnp.sum(a[:, :, None] * b[None], axis=1)
    return lax.map(lambda row: jnp.sum(row[:, None] * b, axis=0), a)


def _in_panels(rows: Float[Array, "n k"], upper: Square | None) -> Float[Array, "n k"]:
    """`U⁻ᵀ rows`. With no `upper`, U is the result itself: the factor of the rows."""
    n, done = len(rows), rows[:0]
    # Panels skip the zeros, which one column does not repay. Each adds to the code.
    whole = n <= 2 * PANEL or rows.shape[1] == 1
    width = n if whole else PANEL * -(-n // (4 * PANEL))
    for start in range(0, n, width):
        own, first = slice(start, start + width), start if upper is None else 0
        panel = rows[own, first:]
        if start:
            weights = (done if upper is None else upper)[:start, own]
            panel -= matmul(weights.T, done[:, first:])
        panel = _row_by_row(panel, None if upper is None else upper[own, own])
        done = jnp.concatenate([done, jnp.pad(panel, ((0, 0), (first, 0)))])
    return done


def _row_by_row(rows: Float[Array, "n k"], upper: Square | None) -> Float[Array, "n k"]:
    def add_row(j: Array, done: Array) -> Array:
        weights = at(done if upper is None else upper, j, 1)
        row = at(rows, j, 0) - jnp.sum(weights * done, axis=0, keepdims=True)
        if upper is not None:
            return _put(done, row / at(weights, j, 0), j, 0)
        row *= lax.rsqrt(at(row, j, 1))
        return _put(done, jnp.where(jnp.arange(row.size) >= j, row, 0), j, 0)

    return lax.fori_loop(0, len(rows), add_row, jnp.zeros_like(rows))


def cholesky(a: Square) -> Square:
    """The lower factor, which holds NaN unless `a` is definite."""
    return _in_panels(a, None).T


def solve_rows(
    lower: Square, rows: Float[Array, "k n"], transpose: bool
) -> Float[Array, "k n"]:
    """`L⁻¹ row`, or `L⁻ᵀ row`, for each row."""
    if transpose:
        return _in_panels(rows.T[::-1], lower[::-1, ::-1])[::-1].T
    return _in_panels(rows.T, lower.T).T
