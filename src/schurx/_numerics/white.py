"""Where a draw gets its standard normal numbers: a random key, or the caller.

Every draw is linear in them, so a draw from numbers that are given is a product with
a root of the covariance.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from . import effort


class Supply:
    """Stands in for a key, and hands out the rows of `numbers` in turn.

    Past their end it gives zeros, so that an empty one counts what a draw takes.
    """

    def __init__(self, numbers: Float[Array, "p count"]):
        self.numbers, self.used = numbers, 0

    def take(self, rows: int) -> Float[Array, "rows count"]:
        some = self.numbers[self.used : self.used + rows]
        self.used += rows
        return jnp.pad(some, ((0, rows - len(some)), (0, 0)))


def white_noise(key: PRNGKeyArray, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Standard normal numbers, which are the same in every attempt of a call."""
    if isinstance(key, Supply):
        return key.take(math.prod(shape) // key.numbers.shape[1]).reshape(shape)
    return jax.random.normal(key, shape, effort.input_dtype(dtype)).astype(dtype)


def split(key: PRNGKeyArray, count: int = 2) -> Sequence[PRNGKeyArray]:
    """Keys for independent draws."""
    return [key] * count if isinstance(key, Supply) else [*jax.random.split(key, count)]
