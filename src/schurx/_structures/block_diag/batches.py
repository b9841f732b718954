"""Like blocks as one batch: how they are stacked, and how work runs over them."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._core.dense import Dense
from ..._core.factor import Columns
from ..._core.inputs import (
    MatrixLike,
    as_array,
    as_operator,
    is_operator,
    real_array,
)
from ..._core.operator import Operator
from ..._core.refusal import is_traced
from ..._core.rows import Rows
from ..._numerics import dense
from ..._numerics.white import Supply
from .layout import Layout


def each(function: Callable, *batches: Sequence[Any]) -> tuple[Any, ...]:
    """`function` of every block: one `vmap` for each batch."""
    with dense.unrolling(True):
        return tuple(map(eqx.filter_vmap(function), *batches))


def summed(batches: Sequence[Array]) -> Array:
    """The sum over every block."""
    return jnp.concatenate(list(batches)).sum(axis=0)


def likeness(operator: Operator, count: int | None) -> Hashable:
    """Equal for blocks that can be stacked."""
    leaves, structure = jax.tree.flatten(operator)
    skip = count is not None
    return structure, *(
        (leaf.shape[skip:], leaf.dtype) if eqx.is_array(leaf) else leaf
        for leaf in leaves
    )


def stacked(members: Sequence[tuple[Operator, int | None]]) -> Operator:
    def stack(*leaves: Any) -> Any:
        if not eqx.is_array(leaves[0]):
            return leaves[0]
        # On the host, joining thousands of blocks compiles nothing.
        xp: Any = jnp if is_traced(leaves) else np
        parts = (
            xp.asarray(leaf)[None] if count is None else xp.asarray(leaf)
            for leaf, (_, count) in zip(leaves, members, strict=True)
        )
        return jnp.asarray(xp.concatenate(list(parts)))

    return jax.tree.map(stack, *(operator for operator, _ in members))


def split_mask(mask: Rows, layout: Layout) -> list[Rows]:
    """The mask of each block, in batches."""
    if mask.keep is None:
        return list(map(Rows, layout.sizes))

    def part(keep: Array, size: int) -> Rows:
        gaps, kept = (x and min(x, size) for x in (mask.most_gaps, mask.most_kept))
        return Rows(size, None, keep, most_gaps=gaps, most_kept=kept)

    return list(map(part, layout.split(mask.keep), layout.sizes))


def drawn(
    draw: Callable, batches: Sequence, key: PRNGKeyArray, layout: Layout
) -> Columns | None:
    """`draw(block, key)` for every block, joined. None if any of them is."""

    def of_batch(number: int, batch: Any, count: int) -> Array | None:
        if not isinstance(key, Supply):
            keys = jax.random.split(jax.random.fold_in(key, number), count)
            return eqx.filter_vmap(draw)(batch, keys)
        empty = Supply(key.numbers[:0])
        eqx.filter_eval_shape(eqx.filter_vmap(lambda B: draw(B, empty)), batch)
        numbers = key.take(count * empty.used).reshape(count, empty.used, -1)
        return eqx.filter_vmap(lambda B, own: draw(B, Supply(own)))(batch, numbers)

    with dense.unrolling(True):
        parts = list(map(of_batch, itertools.count(), batches, layout.counts))
    return None if any(part is None for part in parts) else layout.join(parts)  # type: ignore[arg-type]


def as_batch(
    block: MatrixLike, name: str, dtype: np.dtype
) -> tuple[Operator, int | None]:
    """One block, or a stack of them with its length."""
    if isinstance(block, list | tuple) and (
        any(map(is_operator, block)) or len({np.shape(part) for part in block}) > 1
    ):
        raise TypeError(
            f"`{name}` is a list of unlike parts. Unpack a list of blocks with `*`."
        )
    if not is_operator(block) and real_array(block, name).ndim == 3:
        stack = as_array(block, name, dtype)
        return jax.vmap(Dense)(stack), len(stack)
    return as_operator(block, name, dtype), None
