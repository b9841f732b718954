"""Cholesky factorisation that knows a singular matrix, and its derivative rules.

The factor is computed once, frozen. Each rule below takes the live matrix beside it,
and is written in terms of the others, so derivatives of every order are right.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from . import dense
from .batching import rarely
from .roundoff import epsilon, leeway, noise_floor, positive_or_one, probe

Square = Float[Array, "n n"]
Jittered = tuple[Square, Float[Array, " n"], Bool[Array, ""]]


def is_definite(lower: Square, magnitude: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether the least eigenvalue of the equilibrated matrix clears round-off.

    Rounding can leave a singular matrix with pivots far above epsilon, so one step of
    inverse iteration estimates the eigenvalue as well.
    """
    threshold = 4 * epsilon(lower.dtype)
    unit = jnp.sqrt(magnitude)[:, None]
    start = probe(len(lower), lower.dtype)
    iterate = unit * dense.solve_cholesky(lower, unit * start)
    pivots_clear = jnp.all(dense.diagonal(lower) ** 2 > threshold * magnitude)
    return pivots_clear & (jnp.sum(iterate * (start - threshold * iterate)) >= 0)


def is_semidefinite(matrix: Square, magnitude: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether the last rung of `jittered` would succeed."""
    jitter = leeway(matrix.dtype) * (magnitude + noise_floor(magnitude))
    shifted = lax.stop_gradient(dense.add_diagonal(matrix, jitter))
    return jnp.all(dense.diagonal(dense.cholesky(shifted)) > 0) | jnp.all(matrix == 0)


def jittered(build: Callable[[], Square], magnitude: Float[Array, " n"]) -> Jittered:
    """Factor `build() + diag(jitter)` with the least jitter that makes it definite.

    The first try adds nothing, so healthy input, batched or not, pays for one
    factorisation. Returns the factor, the jitter and whether any rung was enough.
    """
    # A matrix of zeros has no scale of its own, and any will do.
    magnitude = positive_or_one(lax.stop_gradient(magnitude))

    def climb() -> Jittered:
        return _climb(lax.stop_gradient(build()), magnitude)

    if len(magnitude) <= dense.LARGE:
        return climb()
    # Building a large matrix again if need be lets the first try overwrite it.
    lower = dense.cholesky(lax.stop_gradient(build()))
    healthy = is_definite(lower, magnitude)
    return rarely(~healthy, climb, lambda: (lower, jnp.zeros_like(magnitude), healthy))


@jax.jit
def _climb(matrix: Square, magnitude: Float[Array, " n"]) -> Jittered:
    first, limit = 8 * epsilon(matrix.dtype), leeway(matrix.dtype)
    rungs = int(np.ceil(np.log(limit / first) / np.log(8))) + 2
    levels = np.minimum(first * 8.0 ** np.arange(-1, rungs), limit).astype(matrix.dtype)
    levels[0] = 0

    def attempt(state: tuple) -> tuple:
        rung = state[0]
        # The last rung is for variances that cancelled to noise before we saw them.
        floor = jnp.where(rung == rungs, noise_floor(magnitude), 0)
        jitter = lax.dynamic_index_in_dim(levels, rung) * (magnitude + floor)
        lower = dense.cholesky(dense.add_diagonal(matrix, jitter))
        return rung + 1, lower, jitter, is_definite(lower, magnitude)

    start = jnp.uint32(0), matrix, magnitude, jnp.bool_(False)
    return lax.while_loop(lambda s: ~s[3] & (s[0] <= rungs), attempt, start)[1:]


@jax.custom_jvp
def factor(matrix: Square, lower: Square) -> Square:
    """The frozen factor `lower` as a function of `matrix`."""
    return lower


@factor.defjvp
def _factor_jvp(primals: tuple, tangents: tuple) -> tuple:
    lower = factor(*primals)
    half = dense.solve_lower(lower, dense.symmetrize(tangents[0]))
    whitened = dense.solve_lower(lower, half.T)
    weights = jnp.tri(len(lower), dtype=lower.dtype)
    weights = dense.add_diagonal(weights, jnp.asarray(-0.5, lower.dtype))
    return lower, dense.matmul(lower, weights * whitened)


def solve(
    matrix: Square, lower: Square, rhs: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`matrix⁻¹ rhs`, with a derivative that costs two more solves."""
    return lax.custom_linear_solve(
        lambda x: dense.matmul(with_symmetric_tangent(matrix), x),
        rhs,
        lambda _, b: dense.solve_cholesky(lower, b),
        symmetric=True,
    )


@jax.custom_jvp
def inverse(matrix: Square, lower: Square) -> Square:
    return dense.invert_cholesky(lower)


@inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple:
    value = inverse(*primals)
    return value, -dense.matmul(value, dense.matmul(tangents[0], value))


@jax.custom_jvp
def logdet(matrix: Square, lower: Square) -> Float[Array, ""]:
    return 2 * jnp.sum(jnp.log(dense.diagonal(lower)))


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple:
    return logdet(*primals), jnp.sum(inverse(*primals) * tangents[0])


@jax.custom_jvp
def inv_quad(
    matrix: Square, lower: Square, rhs: Float[Array, "n k"]
) -> Float[Array, " k"]:
    """`diag(rhsᵀ matrix⁻¹ rhs)`."""
    return jnp.sum(dense.solve_lower(lower, rhs) ** 2, axis=0)


@inv_quad.defjvp
def _inv_quad_jvp(primals: tuple, tangents: tuple) -> tuple:
    d_matrix, _, d_rhs = tangents
    weights = solve(*primals)
    change = weights * (2 * d_rhs - dense.matmul(d_matrix, weights))
    return inv_quad(*primals), jnp.sum(change, axis=0)


@jax.custom_jvp
def with_symmetric_tangent(matrix: Square) -> Square:
    """The same matrix. Its gradient is symmetric, whichever triangle was read."""
    return matrix


@with_symmetric_tangent.defjvp
def _symmetric_jvp(primals: tuple, tangents: tuple) -> tuple:
    return with_symmetric_tangent(*primals), dense.symmetrize(tangents[0])
