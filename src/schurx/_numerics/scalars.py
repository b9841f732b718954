"""Gaussian elimination on the separate entries of a small block.

Under `vmap` each entry is a vector along the batch, so the whole elimination fuses into
a few passes over memory. Arrays with a tiny last axis run four times slower.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from .roundoff import asymmetry_leeway, epsilon


def condition(
    loc: Float[Array, " n"],
    cov: Float[Array, "n n"],
    order: Int[Array, " n"],
    values: Float[Array, " b"],
) -> tuple[
    Float[Array, " a"], Float[Array, "a a"], Float[Array, " a"], Bool[Array, ""]
]:
    """Condition on the first b variables of `order`.

    Returns the mean, the covariance, the prior variances, and whether the block was so
    plainly valid and well conditioned that they can be used.
    """
    n, b = len(order), len(values)

    def at(array: Array, *places: int) -> Array:
        start = [order[place] for place in places]
        return lax.dynamic_slice(
            array, start, (1,) * len(places), allow_negative_indices=False
        ).reshape(())

    entry = {(i, j): at(cov, i, j) for i in range(n) for j in range(i + 1)}
    prior = [entry[i, i] for i in range(n)]
    miss = [(values[i] if i < b else 0) - at(loc, i) for i in range(n)]
    healthy = jnp.bool_(True)
    volume = bound = jnp.ones((), cov.dtype)
    tolerance = asymmetry_leeway(cov.dtype) ** 2
    for (i, j), value in entry.items():
        if j < min(i, b):
            gap = value - at(cov, j, i)
            healthy &= gap * gap < tolerance * prior[i] * prior[j]
    for k in range(b):
        healthy &= entry[k, k] > 0
        volume, bound = volume * entry[k, k], bound * prior[k]
        reciprocal = 1 / entry[k, k]
        for i in range(k + 1, n):
            gain = entry[i, k] * reciprocal
            miss[i] -= gain * miss[k]
            for j in range(k + 1, i + 1):
                entry[i, j] -= gain * entry[j, k]
    # A correlation matrix's least eigenvalue is above its determinant over e.
    healthy &= (volume > 64 * epsilon(cov.dtype) * bound) & jnp.isfinite(
        sum(miss[b:]) + sum(prior) ** 2
    )
    free = range(b, n)
    block = jnp.stack([entry[max(i, j), min(i, j)] for i in free for j in free])
    return (
        -jnp.stack(miss[b:]),
        block.reshape(n - b, n - b),
        jnp.stack(prior[b:]),
        healthy,
    )
