"""What counts as round-off. Every tolerance is relative, so units do not matter."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float

from . import effort
from .promotion import custom_jvp


def epsilon(dtype: DTypeLike) -> float:
    """One rounding of the input, which may be narrower than the working `dtype`."""
    return arithmetic_epsilon(effort.input_dtype(dtype))


def full_precision() -> str | None:
    """For products. A CPU has no other, and asking there turns off its fast kernels."""
    return None if jax.default_backend() == "cpu" else "highest"


def precise_matmul(a: Array, b: Array) -> Array:
    """`a @ b` by XLA, whose default on a GPU drops digits."""
    return jnp.matmul(a, b, precision=full_precision())


def arithmetic_epsilon(dtype: DTypeLike) -> float:
    """One rounding of an operation."""
    return float(jnp.finfo(dtype).eps)


def agreement(size: Float[Array, " m"]) -> Float[Array, " m"]:
    """How far apart two exact readings of this size may be, and still be the same."""
    return 64 * epsilon(size.dtype) * size


def clearance(dtype: DTypeLike, terms: int = 1) -> float:
    """The share of its terms that a difference needs to be right to a percent.

    Errors grow as the root of the number of terms, up to a cap that float32 reaches.
    """
    return min(512 * arithmetic_epsilon(dtype) * terms**0.5, 0.02)


def margin(dtype: DTypeLike, terms: int = 1) -> float:
    """The share that it needs for half its digits to be right, too."""
    return max(arithmetic_epsilon(dtype) ** 0.5, clearance(dtype, terms))


def least_eigenvalue(dtype: DTypeLike, n: int, refinable: bool = False) -> float:
    """What the least eigenvalue of a correlation matrix must exceed to be used.

    Below four roundings the matrix is singular. A provisional attempt asks for more.
    """
    if effort.is_provisional(dtype, refinable):
        return margin(dtype, n)
    return 4 * epsilon(dtype)


def share_rounded(
    row_sums: Callable[[], Float[Array, " n"]], magnitude: Float[Array, " n"]
) -> Float[Array, " n"] | float:
    """How much of `least_eigenvalue` the rounding of each row can account for.

    A row of springs is meant to sum to zero, so a wider type shows what it has lost.
    That lets one far anchor hold a float32 field, where round-off alone may not.
    """
    eps, least = epsilon(magnitude.dtype), arithmetic_epsilon(magnitude.dtype)
    if eps == least:
        return 1.0
    lost = jnp.abs(jax.lax.stop_gradient(row_sums())) / positive_or_one(magnitude)
    return jnp.clip(lost / (2 * eps), 1024 * least / eps, 1)


def leeway(dtype: DTypeLike) -> float:
    """How far below zero a variance may lie, as a share of its magnitude."""
    return 4 * epsilon(dtype) ** 0.5


def asymmetry_leeway(dtype: DTypeLike) -> float:
    """Leaves room for a float64 matrix that was first computed in float32."""
    return max(leeway(dtype), 1e-6)


def noise_floor(variances: Float[Array, " n"]) -> Float[Array, ""]:
    """The magnitude whose leeway is 256 roundings of the largest variance."""
    if effort.assumes():
        return jnp.zeros((), variances.dtype)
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
) -> Bool[Array, " m"]:
    """Whether each row equals the matching column. NaN and infinity do not."""
    tolerance = asymmetry_leeway(rows.dtype) * jnp.sqrt(row_magnitude)
    bound = tolerance[:, None] * jnp.sqrt(column_magnitude)
    return jnp.all(jnp.abs(rows - mirror) <= bound, axis=1)


def seems_symmetric(
    matrix: Float[Array, "n n"], magnitude: Float[Array, " n"], rows: Array | float
) -> Bool[Array, ""]:
    """`is_symmetric` for the rows marked 1, from two products and no n × n array."""
    n, unit = len(matrix), jnp.sqrt(positive_or_one(magnitude))
    wave = probe(n, matrix.dtype)[:, 0]
    vector = rows * (wave + jnp.sign(wave)) / unit
    gap = precise_matmul(matrix, vector)
    gap -= precise_matmul(vector, matrix)
    rounding = max(1e-6 * n**0.5, 4 * n * epsilon(matrix.dtype))
    return jnp.all(jnp.abs(gap) <= max(leeway(matrix.dtype), rounding) * unit)


def raised_to(values: Array, floor: Array | float) -> Array:
    """At least `floor`, with the derivative of the value that rounding took lower."""
    return values + jax.lax.stop_gradient(jnp.maximum(floor - values, 0))


def nudge(values: Array) -> Float[Array, ""]:
    """How far to move `values` off zero, as a share of their natural scale.

    A formula in `1 / value` reaches zero only as a special case, whose derivative is
    missing. So this is 0 unless `values` are being differentiated, and then it balances
    the bias of moving them against the cancellation in a derivative of that order.
    """
    order = _order_of_derivative(values)
    return jnp.where(
        order > 0, arithmetic_epsilon(values.dtype) ** (1 / (1 + order)), 0
    )


@custom_jvp
def _order_of_derivative(values: Array) -> Float[Array, ""]:
    return jnp.zeros((), values.dtype)


@_order_of_derivative.defjvp
def _one_order_more(primals: tuple, _: tuple) -> tuple[Array, Array]:
    order = _order_of_derivative(*primals) + 1
    return order, jnp.zeros_like(order)


def is_differentiated(tree: object) -> Bool[Array, ""]:
    """Whether a derivative passes through any of these arrays. It is a constant."""
    return sum(map(_order_of_derivative, jax.tree.leaves(tree)), jnp.zeros(())) > 0


def magnitude_of(variances: Float[Array, " n"]) -> Float[Array, " n"]:
    """The magnitude of variances of unknown history.

    Each is its own, but a negative one can only be round-off from the largest.
    """
    if effort.assumes(variances >= 0):
        return variances
    round_off = jnp.where(jnp.any(variances > 0), noise_floor(variances), 0)
    return jnp.where(variances < 0, round_off, variances)


def units_of(magnitude: Float[Array, " n"]) -> Float[Array, " n"]:
    """Magnitudes that can be divided by. A zero borrows the least of the others."""
    if effort.assumes():
        return jnp.where(
            magnitude > 0, magnitude, jnp.finfo(magnitude.dtype).tiny ** 0.5
        )
    least = jnp.min(jnp.where(magnitude > 0, magnitude, jnp.inf), initial=jnp.inf)
    return jnp.where(magnitude > 0, magnitude, jnp.where(least < jnp.inf, least, 1))
