"""Flat lists of arrays, which are what JAX's derivative and batching rules work on."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad
from jaxtyping import Array

T = TypeVar("T")
Arrays = Sequence[Array]
Function = Callable[[Arrays], Arrays]


def arrays_of(tree: T) -> tuple[list[Array], Callable[[Arrays], T]]:
    """Its arrays, and a function that makes the same tree of others."""
    arrays, rest = eqx.partition(tree, eqx.is_array)
    leaves, structure = jax.tree.flatten(arrays)
    return leaves, lambda new: eqx.combine(jax.tree.unflatten(structure, new), rest)


def at(items: Sequence[Any], places: Sequence[int]) -> list[Any]:
    return [items[i] for i in places]


def put(items: Sequence[Any], places: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(places, new, strict=True))
    return [changes.get(i, item) for i, item in enumerate(items)]


def floating(arrays: Sequence[Any]) -> list[int]:
    """The places of those that can have a derivative."""
    return [i for i, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.floating)]


def moving(tangents: Sequence[Any]) -> list[int]:
    """The places of those that are not known to be zero."""
    return [
        i
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero | ad.Zero)
        and tangent.dtype != jax.dtypes.float0
    ]


def jvp_at(
    function: Callable[[Arrays], T], arrays: Arrays, places: list[int], steps: Arrays
) -> tuple[T, T]:
    """`jax.jvp` of `function(arrays)`, where only the arrays at `places` move."""
    return jax.jvp(
        lambda *some: function(put(arrays, places, some)), at(arrays, places), [*steps]
    )


def batch_first(arrays: Arrays, axes: Sequence) -> tuple[list[Array], list[bool]]:
    """The arguments of a batching rule with the batch in front, and which have one."""
    pairs = zip(arrays, axes, strict=True)
    stacks = [x if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    return stacks, [axis is not None for axis in axes]


def in_axes(batched: Sequence[bool]) -> tuple[int | None, ...]:
    return tuple(0 if flag else None for flag in batched)
