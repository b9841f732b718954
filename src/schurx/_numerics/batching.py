"""Control over how work is grouped: chunks and rare branches."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Bool, Int

T = TypeVar("T")

CHUNK_ENTRIES = 2**24
_CACHED_MEMBERS = 4096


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


def specialized(
    plain: Callable[..., T],
    *,
    single: Callable[..., T] | None = None,
    member: Callable[..., T] | None = None,
) -> Callable[..., T]:
    """`plain`, with equal but faster forms for one problem and for one of a batch.

    Derivatives are always those of `plain`.
    """
    chosen = custom_vmap(lambda *args: (single or plain)(*args))

    @chosen.def_vmap
    def batched(size: int, is_batched: list, *args: Any) -> tuple:
        axes = jax.tree.map(lambda flag: 0 if flag else None, tuple(is_batched))
        # Slicing a batch would gather it if it were sharded.
        if member and size > _CACHED_MEMBERS and jax.device_count() == 1:
            result = _in_slices(jax.vmap(member, axes), tuple(is_batched), args, size)
        else:
            result = jax.vmap(member or plain, axes, axis_size=size)(*args)
        return result, jax.tree.map(lambda _: True, result)

    function = jax.custom_jvp(lambda *args: chosen(*args))
    function.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return function


def _in_slices(function: Callable[..., T], flags: tuple, args: tuple, size: int) -> T:
    """Run a batched function on slices that stay in cache between its passes."""

    def step(number: Array, results: T) -> T:
        # A slice past the end slides back, so the last one redoes a few members.
        start = number * _CACHED_MEMBERS

        def read(flag: bool, x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, _CACHED_MEMBERS) if flag else x

        def write(whole: Array, part: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, part, start, 0)

        return jax.tree.map(write, results, function(*jax.tree.map(read, flags, args)))

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *args))
    return lax.fori_loop(0, -(-size // _CACHED_MEMBERS), step, empty)
