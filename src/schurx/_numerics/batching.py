"""Control over how work is grouped: chunks and rare branches."""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

T = TypeVar("T")

CHUNK_ENTRIES = 2**24


def map_chunks(
    function: Callable[[Int[Array, " c"]], Array], index: Int[Array, " k"], height: int
) -> Array:
    """`function(index)` a chunk at a time, when each index needs `height` numbers.

    The first axis of the result follows the index.
    """
    count = len(index)
    chunks = -(-count * height // CHUNK_ENTRIES)
    if chunks <= 1 or count == 1:
        return function(index)
    width = -(-count // chunks)
    padded = jnp.pad(index, (0, -count % width), mode="edge").reshape(-1, width)
    result = lax.map(jax.checkpoint(function), padded)
    return result.reshape(-1, *result.shape[2:])[:count]


def rarely(
    needed: Bool[Array, ""], careful: Callable[[], T], quick: Callable[[], T]
) -> T:
    """Run `careful` if any member of a batch needs it, and `quick` otherwise.

    A plain `cond` would run both under `vmap`.
    """
    return lax.cond(eqxi.unvmap_any(needed), careful, quick)


def proven_or(proof: Bool[Array, ""], test: Callable[[], Array]) -> Bool[Array, ""]:
    """Whether a cheap proof holds, or else a costly test."""
    return proof | rarely(~proof, test, lambda: proof)


def all_hold(conditions: Iterable[ArrayLike]) -> Bool[Array, ""]:
    """Whether all entries of all are true, in one reduction for each shape."""
    by_shape: dict[tuple, Array] = {}
    for condition in conditions:
        flags = jnp.squeeze(jnp.asarray(condition))
        by_shape[flags.shape] = by_shape.get(flags.shape, True) & flags
    return functools.reduce(
        operator.and_, map(jnp.all, by_shape.values()), jnp.array(True)
    )
