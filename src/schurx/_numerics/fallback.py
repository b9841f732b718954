"""A second computation that runs only where the first has failed, under any transform.

`lax.cond` will not do. Its derivative would mix the first computation's NaN into the
second's gradient.
"""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .arguments import Arrays, Function, at, moving, put
from .batching import in_turn
from .deferred import Batch, Manner, deferred
from .promotion import custom_jvp


@dataclasses.dataclass(frozen=True)
class InFloat64(Manner):
    """JAX would transform a traced branch outside the `enable_x64` that it needs."""

    factors: tuple[int, ...] = ()
    """Results that depend on the matrices alone, and suit either computation."""
    one_by_one: bool = False
    """Whether to redo only the members that failed, with code that is not batched."""
    x64: bool = dataclasses.field(default=True, kw_only=True)

    def for_slopes(self) -> Manner:
        return dataclasses.replace(self, factors=())

    def run(
        self, needed: Array, compute: Function, arrays: Arrays, like: Arrays
    ) -> Arrays:
        return lax.cond(needed, lambda: compute(arrays), lambda: like)

    def batch(self, batch: Batch) -> tuple[Arrays, Sequence[int]]:
        operands, batched, count, shared, alone, together = batch
        size, flags = len(operands[batched.index(True)]), batched[1 + count :]
        # A copy of a shared factor for each member would be solved with in turn.
        common = [i for i in self.factors if size and shared and not flags[i]]

        def each(operands: Arrays) -> Arrays:
            if self.one_by_one and not shared:
                return in_turn(alone, batched, *operands)
            results = together(*operands)
            redone = [x[jnp.argmax(operands[0].ravel())] for x in at(results, common)]
            return put(results, common, redone)

        like = [
            x if flags[i] or i in common else jnp.broadcast_to(x, (size, *jnp.shape(x)))
            for i, x in enumerate(operands[1 + count :])
        ]
        needed = jnp.any(operands[0])
        return deferred(each, InFloat64(()), needed, operands, like), common


def or_else(
    first: Callable[[Arrays], tuple[Arrays, Bool[Array, ""]]],
    second: Function,
    manner: InFloat64,
    arrays: Arrays,
) -> Arrays:
    """The results of `first`, or those of `second` if `first` says that it failed.

    Each member of a batch gets its own. `second` must not close over traced values.
    """

    def run(*arrays: Array) -> Arrays:
        results, failed = first(arrays)
        return deferred(second, manner, failed, arrays, results)

    def run_jvp(arrays: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
        places = moving(tangents)
        # A higher derivative also reaches the arrays through this one's residuals.
        shielded = shield(*arrays)
        results, slope, failed = jax.linearize(
            lambda *some: first(put(shielded, places, some)),
            *at(shielded, places),
            has_aux=True,
        )
        slopes = slope(*_unless(failed, at(tangents, places)))
        return jax.jvp(
            lambda some, results: deferred(
                second, manner, failed, put(arrays, places, some), results
            ),
            (at(arrays, places), list(results)),
            (at(tangents, places), list(slopes)),
        )

    def shield_jvp(arrays: Arrays, tangents: Arrays) -> tuple:
        failed, places = first(lax.stop_gradient(arrays))[1], moving(tangents)
        stopped = _unless(failed, at(tangents, places))
        return shield(*arrays), put(tangents, places, stopped)

    function, shield = custom_jvp(run), custom_jvp(lambda *arrays: [*arrays])
    function.defjvp(run_jvp, symbolic_zeros=True)
    shield.defjvp(shield_jvp, symbolic_zeros=True)
    return function(*arrays)


def _unless(failed: Array, tangents: Arrays) -> Arrays:
    # Transposed, this stops a NaN cotangent, which a product with zero would not.
    return [jnp.where(failed, 0, tangent) for tangent in tangents]
