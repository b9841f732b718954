"""A call on small matrices, where launching operations costs more than running them.

XLA compiles a small loop as one piece of machine code, so the call is put in a loop
that runs once. So are its derivatives. A batch is not small, and is taken in slices.
"""

import dataclasses
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from . import lanes, loops, sizes
from .arguments import Arrays, Function, at, floating, put
from .batching import in_slices, members_within
from .deferred import Batch, Manner, deferred

# Past a few of these, XLA's temporary arrays are mapped afresh in every call.
_SLICE_BYTES = 2**21


def as_one_kernel(
    function: Function,
    arrays: Arrays,
    types: Sequence[Any],
    matrices: tuple[int, ...],
    side: float,
) -> Arrays:
    """`function(arrays)`, of these types. It must not close over traced values."""
    blank = [jnp.zeros(x.shape, x.dtype) for x in types]
    manner = _InALoop(matrices, sizes.suits_one_kernel(side))
    return deferred(function, manner, jnp.array(True), arrays, blank)


@dataclasses.dataclass(frozen=True)
class _InALoop(Manner):
    fused: bool
    """False for matrices that are small only as the members of a batch."""

    def context(self) -> AbstractContextManager:
        return loops.in_one_kernel(self.fused)

    def run(
        self, needed: Array, compute: Function, arrays: Arrays, like: Arrays
    ) -> Arrays:
        if not self.fused:
            return compute(arrays)
        floats = floating(arrays)

        # The barriers keep XLA from seeing that the loop runs once, and emptying it.
        def once(state: tuple) -> tuple:
            pending, same = lax.optimization_barrier((state[0], at(arrays, floats)))
            return ~pending, compute(put(arrays, floats, same))

        start = lax.optimization_barrier(needed), like
        return lax.while_loop(lambda state: state[0], once, start)[1]

    def batch(self, batch: Batch) -> tuple[Arrays, Sequence[int]]:
        operands, batched = batch.operands, batch.batched
        if batch.shared:
            return batch.together(*operands), ()
        most = min(members_within(_SLICE_BYTES, batched, operands), lanes.WIDTH)
        return in_slices(batch.together, batched, most, *operands), ()
