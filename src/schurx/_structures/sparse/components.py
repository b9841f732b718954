"""Connected components of a graph whose weights may be traced."""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax
from jaxtyping import Array, Bool, Float, Int
from scipy.sparse import csgraph

from ..._core.refusal import is_traced
from .indexing import add_at, take
from .operator import Sparse


class Groups(NamedTuple):
    """The components of two nodes or more."""

    number: int
    exact: bool
    """False if the weights were traced, so that each counted as an edge."""


def count_groups(matrix: Sparse) -> Groups:
    pattern, traced = matrix.pattern, is_traced(matrix.values)
    joins = np.ones(len(pattern), bool) if traced else np.asarray(matrix.values) != 0
    where = pattern.rows[joins], pattern.cols[joins]
    graph = scipy.sparse.csr_array((joins[joins], where), pattern.shape)
    label = csgraph.connected_components(graph, directed=False)[1]
    return Groups(int(np.sum(np.bincount(label) > 1)), not traced)


class Components(eqx.Module):
    """Each node's component, named by its lowest node."""

    label: Int[Array, " n"]

    @classmethod
    def of(cls, matrix: Sparse) -> "Components":
        """Hook and shortcut, in O(log² n) passes. A stored zero joins nothing."""
        rows, cols = matrix.indices
        cols = jnp.where(matrix.values == 0, rows, cols)

        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            label = state[0]
            hooked = label.at[take(label, rows)].min(take(label, cols))
            shortened = take(hooked, hooked)
            return shortened, jnp.any(shortened != label)

        start = jnp.arange(matrix.shape[0], dtype=jnp.int32), jnp.array(True)
        return cls(lax.while_loop(lambda state: state[1], step, start)[0])

    @property
    def first(self) -> Bool[Array, " n"]:
        """True at one node of each component."""
        return self.label == jnp.arange(self.label.shape[-1])

    def total(self, x: Float[Array, " n *k"]) -> Float[Array, " n *k"]:
        """For each node, the sum of `x` over its component."""
        return take(add_at(jnp.zeros_like(x), self.label, x), self.label)

    def mean(self, x: Float[Array, " n *k"]) -> Float[Array, " n *k"]:
        return self.total(x) / self.total(jnp.ones_like(x))

    def any(self, flags: Bool[Array, " n"]) -> Bool[Array, " n"]:
        return self.total(flags.astype(jnp.int32)) > 0
