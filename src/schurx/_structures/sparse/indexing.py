"""Reads and writes at indices that the host worked out."""

from typing import TypeVar

import numpy as np
from jax import lax
from jaxtyping import Array, ArrayLike, Int

T = TypeVar("T")
Indices = Int[np.ndarray, "_"]


def opaque(indices: T) -> T:
    """Host arrays that XLA will not try to fold, slowly, into larger constants."""
    return lax.optimization_barrier(indices)


def take(array: Array, index: Int[ArrayLike, "..."]) -> Array:
    """`array[index]` for indices known to be in bounds."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(array: Array, index: Int[ArrayLike, "..."], terms: Array) -> Array:
    """`array.at[index].add(terms)` for indices known to be in bounds."""
    return array.at[index].add(
        terms, mode="promise_in_bounds", wrap_negative_indices=False
    )
