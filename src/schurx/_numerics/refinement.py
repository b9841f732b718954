"""What structured factorisations share: refinement, a test of definiteness, jitter."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from .cg import Matmul
from .roundoff import epsilon, leeway, probe

T = TypeVar("T")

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
    eps, norm = epsilon(B.dtype), lax.stop_gradient(norm)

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


def clears_round_off(solve: Matmul, magnitude: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether the matrix exceeds four roundings of `diag(magnitude)`.

    One step of inverse iteration estimates the least eigenvalue.
    """
    unit, start = jnp.sqrt(magnitude)[:, None], probe(len(magnitude), magnitude.dtype)
    iterate = unit * solve(unit * start)
    return jnp.sum(iterate * (start - 4 * epsilon(magnitude.dtype) * iterate)) >= 0


def least_jitter(
    attempt: Callable[[Array], tuple[T, Bool[Array, ""]]], first: Float[Array, ""]
) -> tuple[T, Float[Array, ""], Bool[Array, ""]]:
    """Try a factorisation with no jitter, then relative levels from `first` upward.

    Returns the last attempt, its level, and whether it succeeded.
    """
    limit = leeway(first.dtype)

    def again(state: tuple) -> tuple:
        level = state[1]
        level = jnp.where(
            level < 0, 0, jnp.minimum(jnp.maximum(8 * level, first), limit)
        )
        result, found = attempt(level)
        return result, level, found

    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(attempt, first)[0])
    start = blank, jnp.full_like(first, -1), jnp.array(False)
    return lax.while_loop(lambda state: ~state[2] & (state[1] < limit), again, start)
