"""What a preconditioner can learn of an operator without forming it."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core.diagonal import Diagonal
from ..._core.factor import Vector, frozen
from ..._core.operator import Operator
from ..._core.rows import Rows
from ..._numerics import sizes
from .preconditioner import Sample, Whitener, build_whitener

_SAMPLED_ROWS = 32


def has_cheap_diagonal(operator: Operator) -> bool:
    """Whether its diagonal costs no more than a preconditioner does."""
    return sizes.is_small_grid(max(operator.shape)) or operator._has_cheap_diagonal()


def sampled_rows(n: int, count: int) -> Rows:
    return Rows(n, jnp.asarray(np.random.default_rng(0).permutation(n)[:count]))


def _signal(operator: Operator, noise: Vector) -> tuple[Vector, Sample | None]:
    """The diagonal less the noise, or else a sample of it and that sample's mean."""
    n = operator.shape[0]
    if has_cheap_diagonal(operator):
        return operator.diagonal() - noise, None
    rows = sampled_rows(n, _SAMPLED_ROWS)
    entries = jnp.diagonal(operator.block(rows, rows)) - rows.take(noise)
    return jnp.full(n, jnp.mean(entries)), (rows.indices(), entries)


def rough_diagonal(operator: Operator) -> Vector:
    """The diagonal if it is cheap, and otherwise the noise plus a typical entry."""
    noise = operator._noise()
    return noise + _signal(operator, noise)[0]


def whitener_of(operator: Operator, rank: int, jitter: Array | float = 0.0) -> Whitener:
    """A whitener for `operator + diag(jitter)`. It carries no derivative."""
    operator = frozen(operator)
    n, noise = operator.shape[0], jnp.maximum(operator._noise(), 0)

    def columns(index: Array) -> Array:
        some = Rows(n), Rows(n, index)
        return operator.block(*some) - Diagonal(noise).block(*some)

    diagonal, sample = _signal(operator, noise)
    return build_whitener(columns, diagonal, noise + jitter, rank, sample)
