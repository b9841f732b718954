"""A call on small matrices, where launching operations costs more than running them.

XLA compiles a small loop as one piece of machine code, so the call is put in a loop
that runs once. So are its derivatives. A batch is not small, and is taken in slices.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from . import lanes, loops, sizes
from .batching import in_slices, members_within
from .deferred import Arrays, Batch, Function, Manner, at, deferred, put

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
    manner = _InALoop(matrices, jax.enable_x64.value, sizes.suits_one_kernel(side))
    return deferred(function, manner, jnp.array(True), arrays, blank)


@dataclasses.dataclass(frozen=True)
class _InALoop(Manner):
    x64: bool
    fused: bool
    """False for matrices that are small only as the members of a batch."""

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with jax.enable_x64(self.x64), loops.in_one_kernel(self.fused):
            yield

    def run(
        self, needed: Array, compute: Function, arrays: Arrays, like: Arrays
    ) -> Arrays:
        if not self.fused:
            return compute(arrays)
        floats = [
            i for i, x in enumerate(arrays) if jnp.issubdtype(x.dtype, jnp.floating)
        ]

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
