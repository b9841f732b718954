"""Preconditioned conjugate gradients on many right-hand sides at once."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

Matmul = Callable[[Float[Array, "n k"]], Float[Array, "n k"]]


class _State(NamedTuple):
    step: Int[Array, ""]
    solution: Float[Array, "n k"]
    residual: Float[Array, "n k"]
    direction: Float[Array, "n k"]
    verified: Float[Array, " k"]  # the last norm of b - Ax that a product confirmed
    verifying: Bool[Array, " k"]
    finished: Bool[Array, " k"]
    converged: Bool[Array, " k"]


def column_dot(a: Float[Array, "n k"], b: Float[Array, "n k"]) -> Float[Array, " k"]:
    """The inner product of each column of `a` with the same column of `b`."""
    return jnp.sum(a * b, axis=0)


def column_scale(a: Float[Array, "n k"]) -> Float[Array, " k"]:
    """Each column's largest magnitude, kept safe to divide by."""
    tiny = jnp.finfo(a.dtype).tiny
    return jnp.clip(jnp.max(jnp.abs(a), axis=0, initial=0), tiny, 1 / tiny)


def conjugate_gradients(
    matmul: Matmul,
    rhs: Float[Array, "n k"],
    *,
    precondition: Matmul | None = None,
    rtol: float,
    max_steps: int,
    stalled_rtol: float = 0.0,
) -> tuple[Float[Array, "n k"], Bool[Array, " k"]]:
    """Solve `A X = rhs` for positive definite `A`; say which columns converged.

    A column has converged when `|b - A x| <= rtol |b|`, with `A x` from a product of
    its own and not from the recurrence. If round-off stops that residual from
    falling, `stalled_rtol` is the most that is still accepted. A column that meets
    a direction of curvature <= 0, or a NaN, has not converged.

    Each step is one call of `matmul` and one of `precondition` (about `A⁻¹`).
    Differentiate through `lax.custom_linear_solve`, not through this loop.
    """
    scale = column_scale(rhs)
    # Given a constant `rhs`, XLA would square the scale on its own, and overflow.
    b = lax.optimization_barrier(rhs / scale)
    b_norm = jnp.sqrt(column_dot(b, b))

    def descent(residual: Array) -> Array:
        # Directions of size 1 keep the inner products in range whatever A's units.
        z = residual if precondition is None else precondition(residual)
        return z / column_scale(z)

    def advance(state: _State) -> _State:
        step, x, r, p, verified, verifying, finished, converged = state
        # Stepping and verifying share one product, so `matmul` is compiled once.
        product = matmul(jnp.where(verifying, x, p))
        curvature = column_dot(p, product)
        stepping = ~finished & ~verifying & (curvature > 0)
        curvature = jnp.where(stepping, curvature, 1)
        length = column_dot(p, r) / curvature
        x = jnp.where(stepping, x + length * p, x)
        r = jnp.where(stepping, r - length * product, r)
        r = jnp.where(verifying, b - product, r)
        norm = jnp.sqrt(column_dot(r, r))

        # A failed check restarts from the true residual for as long as that helps.
        stalled = ~(norm < verified / 2)
        allowed = jnp.where(stalled, max(rtol, stalled_rtol), rtol)
        converged |= verifying & (norm <= allowed * b_norm)
        finished |= converged | jnp.where(verifying, stalled, ~stepping)
        z = descent(r)
        p = jnp.where(stepping, z - column_dot(z, product) / curvature * p, z)
        return _State(
            step=step + 1,
            solution=x,
            residual=r,
            direction=p,
            verified=jnp.where(verifying, norm, verified),
            verifying=stepping & (norm <= rtol * b_norm),
            finished=finished,
            converged=converged,
        )

    def unfinished(state: _State) -> Array:
        # The check of the last step's answer is not counted as a step.
        return jnp.any(~state.finished) & (state.step <= max_steps)

    is_zero = b_norm == 0
    start = _State(
        step=jnp.array(0),
        solution=jnp.zeros_like(b),
        residual=b,
        direction=descent(b),
        verified=b_norm,
        verifying=jnp.zeros_like(is_zero),
        finished=is_zero,
        converged=is_zero,
    )
    end = lax.while_loop(unfinished, advance, start)
    solution = end.solution * scale
    return solution, end.converged & jnp.all(jnp.isfinite(solution), axis=0)
