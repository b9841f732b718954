"""Iterative refinement, which makes an approximate inverse as good as a factor."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from .cg import Matmul
from .roundoff import arithmetic_epsilon, probe

_MAX_STEPS = 30
# In roundings: the backward error that ends refinement, and the most that is accepted.
_GOAL, _ACCEPTED = 2, 64
# However large the solution, the residual may not pass this share of the right side.
_LARGEST_RESIDUAL = 1e-2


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
    eps, norm = arithmetic_epsilon(B.dtype), lax.stop_gradient(norm)

    def largest(X: Array) -> Array:
        return jnp.max(jnp.abs(X), 0, initial=0)

    def refine(matmul: Matmul, B: Array) -> Array:
        size = largest(B)
        ceiling = _LARGEST_RESIDUAL / (_ACCEPTED * eps) * size

        def step(state: tuple) -> tuple:
            count, X, residual, before, _ = state
            X = X + approximate_solve(residual)
            residual = B - matmul(X)
            scale = jnp.minimum(norm * largest(X) + size, ceiling)
            error = largest(residual) / jnp.where(scale == 0, 1, scale)
            improving = (error > _GOAL * eps) & (error < 0.8 * before)
            return count + 1, X, residual, error, jnp.any(improving)

        _, X, _, error, _ = lax.while_loop(
            lambda state: (state[0] < _MAX_STEPS) & state[-1],
            step,
            (0, jnp.zeros_like(B), B, jnp.full_like(size, jnp.inf), True),
        )
        return jnp.where(error <= _ACCEPTED * eps, X, jnp.nan)

    return lax.custom_linear_solve(matmul, B, refine, symmetric=True)


def norm_estimate(matmul: Matmul, n: int, dtype: jnp.dtype) -> Float[Array, ""]:
    """The largest eigenvalue to within a small factor, by power iteration."""

    def step(x: Array, _: None) -> tuple[Array, Array]:
        product = lax.stop_gradient(matmul(x))
        growth = jnp.max(jnp.abs(product))
        return product / jnp.where(growth == 0, 1, growth), growth

    return lax.scan(step, probe(n, dtype), length=3)[1][-1]
