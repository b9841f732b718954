"""What counts as round-off. Every tolerance is relative, so units do not matter."""

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float


def epsilon(dtype: DTypeLike) -> float:
    return float(jnp.finfo(dtype).eps)


def leeway(dtype: DTypeLike) -> float:
    """How far below zero a variance may lie, as a share of its magnitude."""
    return 4 * epsilon(dtype) ** 0.5


def asymmetry_leeway(dtype: DTypeLike) -> float:
    """Leaves room for a float64 matrix that was first computed in float32."""
    return max(leeway(dtype), 1e-6)


def noise_floor(variances: Float[Array, " n"]) -> Float[Array, ""]:
    """The magnitude whose leeway is 256 roundings of the largest variance."""
    largest = jnp.max(jnp.abs(variances), initial=0)
    return 64 * epsilon(variances.dtype) ** 0.5 * largest


def positive_or_one(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A safe divisor, with a finite derivative where it is not used."""
    return jnp.where(x > 0, x, 1)


def safe_sqrt(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """The root of `max(x, 0)`, with a zero derivative at zero. NaN stays NaN."""
    return jnp.where(x > 0, jnp.sqrt(positive_or_one(x)), 0 * x)


def probe(n: int, dtype: DTypeLike) -> Float[Array, "n 1"]:
    """A fixed column with no pattern for a real matrix to be orthogonal to."""
    if n <= 4096:
        return jnp.asarray(np.sin(np.arange(1, n + 1.0) ** 2)[:, None], dtype)
    # An integer hash, because the sine of a huge number is slow.
    bits = jnp.arange(1, n + 1, dtype=jnp.uint32)
    for _ in range(3):
        bits = (bits ^ (bits >> 15)) * np.uint32(2654435761)
    return ((bits >> 8).astype(dtype) / 2**23 - 1)[:, None]


def is_symmetric(
    rows: Float[Array, "m n"],
    mirror: Float[Array, "m n"],
    row_magnitude: Float[Array, " m"],
    column_magnitude: Float[Array, " n"],
) -> Bool[Array, ""]:
    """Whether some rows equal the matching columns. NaN and infinity do not."""
    tolerance = asymmetry_leeway(rows.dtype) * jnp.sqrt(row_magnitude)
    bound = tolerance[:, None] * jnp.sqrt(column_magnitude)
    return jnp.all(jnp.abs(rows - mirror) <= bound)


def seems_symmetric(
    matrix: Float[Array, "n n"], magnitude: Float[Array, " n"], rows: Array | float
) -> Bool[Array, ""]:
    """`is_symmetric` for the rows marked 1, from two products and no n × n array."""
    n, unit = len(matrix), jnp.sqrt(positive_or_one(magnitude))
    wave = probe(n, matrix.dtype)[:, 0]
    vector = rows * (wave + jnp.sign(wave)) / unit
    gap = jnp.matmul(matrix, vector, precision="highest")
    gap -= jnp.matmul(vector, matrix, precision="highest")
    rounding = max(1e-6 * n**0.5, 4 * n * epsilon(matrix.dtype))
    return jnp.all(jnp.abs(gap) <= max(leeway(matrix.dtype), rounding) * unit)


def is_consistent(
    misfit: Float[Array, " m"],
    residual: Float[Array, " m"],
    size: Float[Array, " m"],
    magnitude: Float[Array, " m"],
    jitter: Float[Array, ""] | float,
) -> Bool[Array, ""]:
    """Whether the part of the data that a singular covariance cannot fit is round-off.

    Data from the distribution leave about the root of the relative jitter. `size` is
    the size of the numbers that were subtracted to give the residual.
    """
    unit = jnp.sqrt(positive_or_one(magnitude))
    root = jnp.sqrt(jitter)
    # float64 can afford a wide margin. In float32 it would let real noise through.
    share = jnp.minimum(jnp.clip(0.003, 3 * root, 100 * root), 0.03)
    # An offset in the data must not excuse a misfit that is large beside the prior.
    ceiling = 0.03 * unit + 1e-5 * jnp.abs(residual)
    allowed = jnp.minimum(share * jnp.abs(residual), ceiling)
    allowed += 64 * epsilon(residual.dtype) * size
    worst = jnp.max(jnp.abs(misfit) / unit, initial=0)
    return worst <= jnp.max(allowed / unit, initial=0)


def log_gap(excess: Array, ratio: Array) -> Array:
    """`excess − log(ratio)` for `ratio = 1 + excess`, accurate at every size."""
    near = jnp.abs(excess) < epsilon(excess.dtype) ** 0.2
    x = jnp.where(near, excess, 0)
    series = x**2 * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x * (1 / 5 - x / 6))))
    return jnp.where(near, series, excess - jnp.log(ratio))


def magnitude_of(variances: Float[Array, " n"]) -> Float[Array, " n"]:
    """The magnitude of variances of unknown history: each is its own, if positive.

    A zero borrows the least of the others. A negative one can only be round-off from
    the largest.
    """
    least = jnp.min(jnp.where(variances > 0, variances, jnp.inf), initial=jnp.inf)
    borrowed = jnp.where(variances == 0, least, noise_floor(variances))
    return jnp.where(variances > 0, variances, jnp.where(least < jnp.inf, borrowed, 0))
