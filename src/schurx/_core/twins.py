"""Two public functions that a traced program calls on the very same arguments.

XLA does not merge their work inside a loop. So the first call computes both results,
and leaves the other one here. XLA drops it if nothing claims it.
"""

import weakref
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import get_opaque_trace_state


class _Left(NamedTuple):
    result: Any
    trace: object
    arguments: Any
    """Kept alive, so that their identities stay their own."""
    owner: weakref.ref


_left: dict[Hashable, _Left] = {}


def _key(name: Hashable, arguments: Any) -> Hashable:
    def identity(leaf: Any) -> Hashable:
        if isinstance(leaf, jax.Array):
            return id(leaf)
        if isinstance(leaf, slice):
            return repr(leaf)
        array = np.asarray(leaf)  # It could be changed in place.
        hidden = np.ma.getmask(leaf).tobytes()
        return type(leaf).__name__, array.dtype, array.shape, array.tobytes(), hidden

    leaves, structure = jax.tree.flatten(arguments)
    return name, structure, *map(identity, leaves)


def leave(name: Hashable, arguments: Any, result: Any, owner: jax.Array) -> None:
    """Keep a result no longer than `owner` lives, so that no tracer leaks."""
    key = _key(name, arguments)
    reference = weakref.ref(owner, lambda _: _left.pop(key, None))
    _left[key] = _Left(result, get_opaque_trace_state(), arguments, reference)


def claim(name: Hashable, arguments: Any) -> Any:
    """What was left for this call, or None."""
    found = _left.pop(_key(name, arguments), None)
    return found.result if found and found.trace == get_opaque_trace_state() else None
