"""Matrices by step. A sum of chains keeps the blocks of its `F` and `Q` apart.

An array whose first axis has length 1 is the same at every step.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..._numerics.dense import matmul

Blocks = Float[Array, "T d d"]
Parts = tuple[Float[Array, "*T b b"], ...]
"""The blocks on the diagonal of a matrix: at one step, or at each."""


def placed(parts: Parts) -> Iterator[tuple[Array, slice]]:
    """Each part, with the states that it acts on."""
    ends = itertools.accumulate(part.shape[-1] for part in parts)
    for part, end in zip(parts, ends, strict=True):
        yield part, slice(end - part.shape[-1], end)


def moved(parts: Parts, x: Array, product: Callable = matmul) -> Array:
    """Their matrix times x."""
    rows = [product(part, x[..., own, :]) for part, own in placed(parts)]
    return jnp.concatenate(rows, axis=-2)


def pulled(parts: Parts, x: Array) -> Array:
    """Its transpose times x."""
    return moved(tuple(part.T for part in parts), x)


def joined(parts: Parts) -> Float[Array, "d d"]:
    """Their matrix, at one step."""
    d = sum(map(len, parts))
    return jnp.concatenate(
        [jnp.pad(x, ((0, 0), (own.start, d - own.stop))) for x, own in placed(parts)]
    )


def beside(arrays: Sequence[Array], axis: int) -> Array:
    """Concatenate, where some arrays may be the same at every step."""
    length = max(map(len, arrays))
    whole = [jnp.broadcast_to(x, (length, *x.shape[1:])) for x in arrays]
    return jnp.concatenate(whole, axis)
