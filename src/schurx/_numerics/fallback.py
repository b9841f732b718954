"""A second computation that runs only where the first has failed, under any transform.

`lax.cond` will not do. Its derivative would mix the first computation's NaN into the
second's gradient.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .deferred import Arrays, Function, at, deferred, moving, put


def or_else(
    first: Callable[[Arrays], tuple[Arrays, Bool[Array, ""]]],
    second: Function,
    arrays: Arrays,
) -> Arrays:
    """The results of `first`, or those of `second` if `first` says that it failed.

    Each member of a batch gets its own. `second` must not close over traced values.
    """

    def run(*arrays: Array) -> Arrays:
        results, failed = first(arrays)
        return deferred(second, failed, arrays, results)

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
                second, failed, put(arrays, places, some), results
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
