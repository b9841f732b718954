"""A covariance that was computed as a difference, made fit to stand on its own.

Its round-off has the size of the terms that were subtracted, which a bare array does
not remember. Judged by its own variances, such an array could look indefinite.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from . import cholesky, dense, effort, lanczos, lapack, roundoff, sizes
from .batching import proven_or, rarely
from .lapack import Square


def repaired(
    matrix: Square, magnitude: Float[Array, " n"]
) -> tuple[Square, Bool[Array, ""]]:
    """The matrix less any negative round-off, and whether it had only that much."""
    raw, magnitude = lax.stop_gradient((matrix, magnitude))
    variances = dense.diagonal(raw)
    stands = _stands_alone(raw, magnitude)
    doubtful = effort.is_provisional(matrix.dtype)
    if doubtful:
        stands &= jnp.all(variances >= roundoff.margin(matrix.dtype) * magnitude)
    if effort.assumes(stands):
        return matrix, jnp.array(True)
    if doubtful:
        return jnp.where(stands, 1.0, jnp.nan) * matrix, stands

    def repair() -> tuple[Square, Array]:
        sound = stands | cholesky.is_semidefinite(raw, magnitude)
        nearest = _nearest(raw, magnitude)
        return jnp.where(sound & ~stands, nearest - raw, 0), sound

    change, sound = rarely(~stands, repair, lambda: (jnp.zeros_like(raw), stands))
    return matrix + change, sound


def _stands_alone(matrix: Square, magnitude: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether it is semidefinite to half the leeway of its own variances."""
    n, dtype, variances = len(matrix), matrix.dtype, dense.diagonal(matrix)
    slack = roundoff.leeway(dtype) / 2 * variances

    def factorises() -> Array:
        return cholesky.is_above(matrix, jnp.where(magnitude > 0, slack, 1))

    if sizes.is_quick_to_check(n):
        return factorises()
    unit = jnp.sqrt(roundoff.positive_or_one(variances))[:, None]
    seems_so = lanczos.seems_definite(
        lambda x: dense.matmul(matrix, x / unit) / unit + roundoff.leeway(dtype) * x,
        roundoff.probe(n, dtype),
    )
    far_above_round_off = slack >= n**0.5 * roundoff.epsilon(dtype) * magnitude
    return proven_or(seems_so & jnp.all(far_above_round_off), factorises)


def _nearest(matrix: Square, magnitude: Float[Array, " n"]) -> Square:
    """Drop the negative eigenvalues, then scale back to the same variances."""
    unit = jnp.sqrt(roundoff.positive_or_one(magnitude))
    values, vectors = lapack.eigh(matrix / unit[:, None] / unit)
    root = vectors * jnp.sqrt(jnp.maximum(values, 0))
    root /= roundoff.positive_or_one(jnp.linalg.norm(root, axis=1, keepdims=True))
    least = roundoff.arithmetic_epsilon(matrix.dtype) * magnitude
    variances = jnp.maximum(dense.diagonal(matrix), least)
    root *= jnp.sqrt(variances)[:, None]
    nearest = dense.symmetrize(dense.matmul(root, root.T))
    return dense.add_diagonal(nearest, variances - dense.diagonal(nearest))
