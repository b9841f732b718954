"""Iterative refinement: an approximate inverse made exact, or refused."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .cg import Matmul

_MAX_STEPS = 30


def refined_solve(
    matmul: Matmul,
    approximate_solve: Matmul,
    norm: Float[Array, ""],
    B: Float[Array, "n k"],
) -> Float[Array, "n k"]:
    """`A⁻¹ B` for symmetric `A` of about that `norm`, with implicit derivatives.

    A column is NaN unless its backward error `|b − Ax| / (|A| |x| + |b|)` comes near
    round-off, which is what a Cholesky solve would give.
    """
    eps, norm = jnp.finfo(B.dtype).eps, lax.stop_gradient(norm)

    def largest(X: Array) -> Array:
        return jnp.max(jnp.abs(X), 0)

    def refine(matmul: Matmul, B: Array) -> Array:
        def step(state: tuple) -> tuple:
            count, X, residual, error, _ = state
            X = X + approximate_solve(residual)
            residual = B - matmul(X)
            scale = norm * largest(X) + largest(B)
            new = largest(residual) / jnp.where(scale == 0, 1, scale)
            return count + 1, X, residual, new, jnp.any((new > 4 * eps) & (new < error))

        def improving(state: tuple) -> Array:
            return (state[0] < _MAX_STEPS) & state[-1]

        start = 0, jnp.zeros_like(B), B, jnp.full(B.shape[1], jnp.inf, B.dtype), True
        _, X, _, error, _ = lax.while_loop(improving, step, start)
        return jnp.where(error <= 64 * eps, X, jnp.nan)

    return lax.custom_linear_solve(matmul, B, refine, symmetric=True)
