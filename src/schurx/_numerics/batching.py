"""Control over how work is grouped: chunks, slices of a batch and rare branches."""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import equinox.internal as eqxi
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Bool, Int

from .arguments import arrays_of
from .promotion import custom_vmap
from .sharding import on_each_device

T = TypeVar("T")
S = TypeVar("S")

CHUNK_ENTRIES = 2**24
# XLA makes one kernel of a loop only if the arrays that it walks through are small.
KERNEL_BYTES = 2**17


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


def _mapped(function: Callable, batched: Sequence[bool], *arrays: Array) -> Any:
    """`lax.map` over the first axis of the `batched` arrays."""

    def one(members: list[Array]) -> Any:
        rest, pairs = iter(members), zip(arrays, batched, strict=True)
        return function(*(next(rest) if flag else x for x, flag in pairs))

    stacks = list(itertools.compress(arrays, batched))
    if len(stacks[0]) == 1:
        return jax.tree.map(lambda x: x[None], one([x[0] for x in stacks]))
    return lax.map(one, stacks)


def in_slices(
    function: Callable, batched: Sequence[bool], most: int, *arrays: Array
) -> Any:
    """A function of a batch, given at most so many of its members at a time."""

    def loop(*arrays: Array) -> Any:
        size = len(next(itertools.compress(arrays, batched)))
        if size <= max(most, 1):
            return function(*arrays)
        # A divisor saves a copy.
        widths = range(most, most // 4, -1)
        width = next((k for k in widths if size % k == 0), max(most, 1))
        count = -(-size // width)

        def sliced(x: Array) -> Array:
            whole = jnp.concatenate([x, x[: count * width - size]])
            return whole.reshape(count, width, *x.shape[1:])

        pairs = zip(arrays, batched, strict=True)
        xs = [sliced(x) if flag else x for x, flag in pairs]
        results = _mapped(function, batched, *xs)
        return jax.tree.map(lambda x: lax.collapse(x, 0, 2)[:size], results)

    return on_each_device(loop, batched, *arrays)


def members_within(
    budget: int, batched: Sequence[bool], arrays: Sequence[Array]
) -> int:
    stacks = itertools.compress(arrays, batched)
    largest = max(math.prod(x.shape[1:]) * x.dtype.itemsize for x in stacks)
    return budget // max(largest, 1)


def in_turn(function: Callable, batched: Sequence[bool], *arrays: Array) -> Any:
    """`vmap` over the first axis of the `batched` arrays, as a loop."""
    most = members_within(KERNEL_BYTES, batched, arrays)
    loop = functools.partial(_mapped, function, batched)
    return in_slices(loop, batched, most if most > 8 else sys.maxsize, *arrays)


def each_and_first(function: Callable[..., tuple[T, S]], *stacks: Any) -> tuple[T, S]:
    """`vmap` of a function that gives a pair: all first parts, and one second part.

    That is the first member's. Its arrays are not copied if all members share them.
    """
    batched: list[bool] = []
    rebuilders: list[Callable] = []

    # Only a batching rule is told which arrays differ between members.
    @custom_vmap
    def inspect(*arrays: Array) -> tuple:
        return ()

    @inspect.def_vmap
    def _(size: int, flags: list[bool], *arrays: Array) -> tuple:
        batched[:] = flags[1:]
        return (), ()

    def member(*arguments: Any) -> tuple[T, list[Array], list[Array]]:
        own, common = function(*arguments)
        leaves, rebuilt = arrays_of(common)
        rebuilders.append(rebuilt)
        inspect(*lax.stop_gradient([jax.tree.leaves(arguments)[0], *leaves]))
        pairs = list(zip(leaves, batched, strict=True))
        return own, [x for x, flag in pairs if flag], [x for x, f in pairs if not f]

    own, stacked, shared = jax.vmap(member, out_axes=(0, 0, None))(*stacks)
    leaves = [stacked.pop(0)[0] if flag else shared.pop(0) for flag in batched]
    return own, rebuilders[-1](leaves)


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
