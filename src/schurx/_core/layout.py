"""How a result is taken apart into arrays, which every attempt gives alike."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._numerics import effort
from .._numerics.arguments import Arrays
from . import provenance


class _Computed(NamedTuple):
    path: str
    shape: tuple[int, ...]
    dtype: np.dtype


class _Given(NamedTuple):
    """An argument that a lazy result holds as it is, and that is never copied."""

    position: int


class Layout(NamedTuple):
    """The form of the quick attempt's result, which every later one must take."""

    structure: Any
    leaves: tuple[Hashable, ...]
    factors: tuple[tuple[int, int, int], ...]
    """For each new stored factor: its operator's span of leaves, and its checksums."""

    @classmethod
    def of(cls, result: Any, arrays: Arrays) -> "Layout":
        given = {id(array): _Given(i) for i, array in enumerate(arrays)}

        def describe(path: Any, leaf: Any) -> Hashable:
            if not eqx.is_array(leaf):
                return leaf
            computed = _Computed(jax.tree_util.keystr(path), leaf.shape, leaf.dtype)
            return given.get(id(leaf), computed)

        leaves, structure = jax.tree.flatten_with_path(result)
        factors = []
        for place, (path, leaf) in enumerate(leaves):
            if effort.is_trusted(leaf) and id(leaf) not in given:
                owner = path[:-2]
                span = [
                    i for i, (to, _) in enumerate(leaves) if to[: len(owner)] == owner
                ]
                factors.append((span[0], span[-1] + 1, place))
        return cls(structure, tuple(describe(*pair) for pair in leaves), tuple(factors))

    def _wanted(self) -> list[_Computed]:
        return [leaf for leaf in self.leaves if isinstance(leaf, _Computed)]

    def stored(self) -> list[list[int]]:
        """For each new stored factor, the places of its arrays among those computed."""
        checksums = (self.leaves[place] for *_, place in self.factors)
        prefixes = [x.path.removesuffix("checksums") for x in checksums]  # type: ignore[attr-defined]
        paths = list(enumerate(leaf.path for leaf in self._wanted()))
        return [[i for i, path in paths if path.startswith(at)] for at in prefixes]

    def computed(self, result: Any) -> Arrays:
        """Zeros stand for a stored factor that this attempt could not keep whole."""
        leaves, wanted = jax.tree.leaves_with_path(result), self._wanted()
        found = {jax.tree_util.keystr(path): leaf for path, leaf in leaves}
        lost = {
            i
            for i, (path, shape, _) in enumerate(wanted)
            if path not in found or np.shape(found[path]) != shape
        }
        lost.update(*(places for places in self.stored() if lost.intersection(places)))
        return [
            jnp.zeros(shape, dtype) if i in lost else jnp.asarray(found[path], dtype)
            for i, (path, shape, dtype) in enumerate(wanted)
        ]

    def result(self, computed: Arrays, arrays: Arrays) -> Any:
        rest = iter(computed)

        def value(leaf: Hashable) -> Any:
            if isinstance(leaf, _Computed):
                return next(rest)
            return arrays[leaf.position] if isinstance(leaf, _Given) else leaf

        leaves = list(map(value, self.leaves))
        for start, stop, place in self.factors:
            provenance.remember(leaves[start:stop], place - start)
        return jax.tree.unflatten(self.structure, leaves)
