"""Small dense algebra as plain loops, for a program that is to be a single kernel.

XLA launches each operation on its own, and for small matrices the launches cost more
than the arithmetic. A small loop is the exception: it becomes one piece of machine
code, provided that it calls no library. So these stand in for LAPACK and for products.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

Square = Float[Array, "n n"]

# It is part of JAX's cache key, since it changes what a function traces to.
in_one_kernel = jax.make_user_context(False)

# XLA hands a sum of this many terms to a library.
_MOST_TERMS = 4096

_at = functools.partial(lax.dynamic_index_in_dim, allow_negative_indices=False)
_put = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)


def beat_lapack(n: int, columns: int = 1) -> bool:
    """Whether they are the quicker way through a batch of this size of matrix."""
    return max(n, columns) <= 32


def matmul(a: Float[Array, "m n"], b: Float[Array, "n k"]) -> Float[Array, "m k"]:
    if len(a) * b.size < _MOST_TERMS:
        return jnp.sum(a[:, :, None] * b[None], axis=1)
    return lax.map(lambda row: jnp.sum(row[:, None] * b, axis=0), a)


def cholesky(a: Square) -> Square:
    """The lower factor, which holds NaN unless `a` is definite."""

    def add_row(j: Array, upper: Square) -> Square:
        row = _at(a, j, 0) - jnp.sum(_at(upper, j, 1) * upper, axis=0, keepdims=True)
        row = jnp.where(jnp.arange(len(a)) >= j, row * lax.rsqrt(_at(row, j, 1)), 0)
        return _put(upper, row, j, 0)

    return lax.fori_loop(0, len(a), add_row, jnp.zeros_like(a)).T


def solve_rows(
    lower: Square, rows: Float[Array, "k n"], transpose: bool
) -> Float[Array, "k n"]:
    """`L⁻¹ row`, or `L⁻ᵀ row`, for each row."""
    n = len(lower)

    def add_row(count: Array, solved: Array) -> Array:
        j = n - 1 - count if transpose else count
        weights = _at(lower, j, 1) if transpose else _at(lower, j, 0).T
        row = _at(rows, j, 1).T - jnp.sum(weights * solved, axis=0, keepdims=True)
        return _put(solved, row / _at(weights, j, 0), j, 0)

    return lax.fori_loop(0, n, add_row, jnp.zeros_like(rows.T)).T
