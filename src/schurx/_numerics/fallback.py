"""A second computation that runs only where the first has failed, under any transform.

`lax.cond` will not do. Its derivative would mix the first computation's NaN into the
second's gradient.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .batching import in_turn
from .deferred import Arrays, Batch, Function, Manner, at, deferred, moving, put


class _InFloat64(Manner):
    """JAX would transform a traced branch outside the `enable_x64` that it needs."""

    def context(self) -> AbstractContextManager:
        return jax.enable_x64(True)

    def run(
        self, needed: Array, compute: Function, arrays: Arrays, like: Arrays
    ) -> Arrays:
        return lax.cond(needed, lambda: compute(arrays), lambda: like)

    def batch(self, batch: Batch) -> Arrays:
        def each(operands: Arrays) -> Arrays:
            if shared:
                return together(*operands)
            return in_turn(alone, batched, *operands)

        operands, batched, like, shared, alone, together = batch
        return deferred(each, _InFloat64(()), jnp.any(operands[0]), operands, like)


def or_else(
    first: Callable[[Arrays], tuple[Arrays, Bool[Array, ""]]],
    second: Function,
    arrays: Arrays,
    matrices: tuple[int, ...],
) -> Arrays:
    """The results of `first`, or those of `second` if `first` says that it failed.

    Each member of a batch gets its own. `second` must not close over traced values.
    """
    manner = _InFloat64(matrices)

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

    function, shield = jax.custom_jvp(run), jax.custom_jvp(lambda *arrays: [*arrays])
    function.defjvp(run_jvp, symbolic_zeros=True)
    shield.defjvp(shield_jvp, symbolic_zeros=True)
    return function(*arrays)


def _unless(failed: Array, tangents: Arrays) -> Arrays:
    # Transposed, this stops a NaN cotangent, which a product with zero would not.
    return [jnp.where(failed, 0, tangent) for tangent in tangents]
