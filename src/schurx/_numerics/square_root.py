"""Factorisation by orthogonalising, for a matrix whose entries have lost digits.

Forming `H K Hᵀ + R` rounds R away when K is far wider, though products with the parts
keep it. Cholesky QR needs only those: factor the Gram matrix, change basis by the
result, and form the Gram matrix afresh. With a small shift of the diagonal in each
round, it is about as accurate as Householder QR of a root, and needs no root.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from . import dense
from .lapack import Square
from .roundoff import arithmetic_epsilon, positive_or_one

# A round gains about twelve orders of magnitude, and the last one confirms.
_ROUNDS = 6


def gram(rows: Float[Array, "m n"], images: Float[Array, "n m"]) -> Square:
    """`rows images`, which is symmetric, from the more accurate of each pair."""
    product = dense.matmul(rows, images)
    error = lax.stop_gradient(dense.matmul(jnp.abs(rows), jnp.abs(images)))
    better = jnp.where(error < error.T, product, product.T)
    return jnp.where(error == error.T, dense.symmetrize(product), better)


def whitening_basis(
    gram_in: Callable[[Square], Square], magnitude: Float[Array, " n"]
) -> tuple[Square, Bool[Array, ""]]:
    """A lower triangular T with `T A Tᵀ` near the identity, and whether one was found.

    `gram_in(T)` is that product, and must be frozen.
    """
    n, dtype = len(magnitude), magnitude.dtype
    shift = 64 * n * arithmetic_epsilon(dtype)

    def improve(state: tuple) -> tuple:
        count, basis, _ = state
        matrix = gram_in(basis)
        gap = jnp.sum(jnp.abs(dense.add_diagonal(matrix, -1)), axis=1)
        size = jnp.maximum(jnp.abs(dense.diagonal(matrix)), 1)
        lower = dense.cholesky(dense.add_diagonal(matrix, shift * size))
        return count + 1, dense.solve_lower(lower, basis), jnp.max(gap, initial=0)

    start = jnp.diag(lax.rsqrt(positive_or_one(magnitude)))
    _, basis, gap = lax.while_loop(
        lambda state: (state[0] < _ROUNDS) & (state[2] > 0.5),
        improve,
        (0, start, jnp.ones((), dtype)),
    )
    return basis, gap <= 0.5
