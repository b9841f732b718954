"""Blocks that are flat, as flat directions of the whole."""

import functools

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core import rules
from ..._core.directions import Directions
from ..._core.flat import Flat, moved_out, without_zero_rows
from ..._core.inputs import convert
from ..._core.operator import Operator
from ..._core.refusal import refuse_large_dense
from ..._core.zero import Zero
from ..._gaussian.evidence import Evidence, Update
from ..._gaussian.update import update
from ..._numerics import sizes
from .batches import each
from .operator import BlockDiag


def _count(operator: BlockDiag) -> int:
    """The number of flat directions in all of its blocks."""
    return sum(
        count * batch.directions.columns.shape[-1]
        for count, batch in zip(operator.rows.counts, operator.batches, strict=True)
        if isinstance(batch, Flat)
    )


@moved_out.register
def _(operator: BlockDiag) -> Flat | None:
    if not any(isinstance(batch, Flat) for batch in operator.batches):
        return None
    layout = operator.rows
    refuse_large_dense(
        (layout.size, _count(operator)), operator.dtype, "A sum of so many flat blocks"
    )

    parts = [
        batch.directions.map(functools.partial(layout.spread, number))
        for number, batch in enumerate(operator.batches)
        if isinstance(batch, Flat)
    ]
    base = operator.mapped(lambda B: B.finite if isinstance(B, Flat) else B)
    bare = tuple(
        range(start, start + batch.shape[0])
        for batch, starts in zip(operator.batches, layout.starts(), strict=True)
        if isinstance(batch, Flat) and isinstance(batch.base, Zero)
        for start in starts.tolist()
    )
    return Flat(base, Directions.joined(parts), False, bare)


@convert.register(BlockDiag)
def _convert(value: BlockDiag, name: str, dtype: np.dtype) -> Operator:
    """Many flat blocks stay in their places, while the work keeps to blocks."""
    operator = convert.dispatch(Operator)(value, name, dtype)
    few = isinstance(operator, BlockDiag) and sizes.is_small(_count(operator))
    return (few and moved_out(operator)) or operator


@rules.updates.register(BlockDiag, priority=9)
def _update_across_blocks(prior: BlockDiag, evidence: Evidence) -> Update | None:
    outer = moved_out(prior)
    return outer and update(outer, evidence)


@without_zero_rows.register
def _(operator: BlockDiag) -> tuple[Operator, Array] | None:
    found = each(without_zero_rows, operator.batches) if operator.square_blocks else ()
    if not any(found):
        return None
    shapes = zip(operator.rows.counts, operator.rows.sizes, strict=True)
    pairs = [
        pair or (batch, jnp.zeros(shape, bool))
        for pair, batch, shape in zip(found, operator.batches, shapes, strict=True)
    ]
    batches, absent = zip(*pairs, strict=True)
    return operator.holding(batches), operator.rows.join(absent)
