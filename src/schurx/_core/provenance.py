"""Which stored factors still sit beside the very arrays that they were made with.

Those need no checksums. An operator that has been through `jit` or an optimiser holds
other arrays, and is checked.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

# For each array of checksums: its place among its operator's arrays, and those arrays.
_made_with: dict[int, tuple[int, list[weakref.ref]]] = {}


def _is_fixed(leaf: Any) -> bool:
    """JAX's arrays are immutable, and NumPy's indices are our own copies."""
    indices = isinstance(leaf, np.ndarray) and leaf.dtype.kind == "i"
    return indices or isinstance(leaf, jax.Array) or not eqx.is_array_like(leaf)


def remember(leaves: Sequence[Any], place: int) -> None:
    """Note an operator's leaves, of which the one at `place` holds its checksums."""
    if not all(map(_is_fixed, leaves)):
        return
    arrays = list(filter(eqx.is_array, leaves))
    place = sum(map(eqx.is_array, leaves[:place]))
    key = id(arrays[place])
    references = [weakref.ref(array) for array in arrays]
    references[place] = weakref.ref(arrays[place], lambda _: _made_with.pop(key, None))
    _made_with[key] = place, references


def untouched(arrays: Sequence[Any]) -> tuple[int, ...]:
    """The places of the checksums whose operators still hold the same arrays."""

    def is_untouched(i: int, place: int, references: list[weakref.ref]) -> bool:
        beside = arrays[max(i - place, 0) : i - place + len(references)]
        return [*map(id, beside)] == [id(reference()) for reference in references]

    found = ((i, _made_with.get(id(array))) for i, array in enumerate(arrays))
    return tuple(i for i, record in found if record and is_untouched(i, *record))
