"""The list of a grid's gaps, and loops over it that hold one field at a time."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from ..._core.dense_factor import CholeskyFactor
from ..._core.selection import Mask, Selection
from ..._numerics import dense
from ..dense import Dense

MOST_GAPS = 4096
# Gaps are worked on together while their fields stay within a core's cache or so.
_BATCH_ENTRIES = 2**19


class Gaps(eqx.Module):
    """The cells that a mask leaves out, padded to a fixed number g.

    `E` is the n × g matrix of their columns of the identity, with zeros as padding.
    A traced mask may have more gaps than that. Then the list is empty.
    """

    cells: Selection
    count: Int[Array, ""]
    overflows: Bool[Array, ""]

    @classmethod
    def of(cls, mask: Mask) -> "Gaps":
        # XLA would spend many seconds searching a large constant mask while compiling.
        missing = ~lax.optimization_barrier(mask.keep)
        room = MOST_GAPS if mask.most_gaps is None else max(mask.most_gaps, 1)
        cells = Selection(jnp.flatnonzero(missing, size=room), len(missing), False)
        count = jnp.sum(missing)
        return cls(cells, jnp.where(count > room, 0, count), count > room)

    @property
    def used(self) -> Bool[Array, " g"]:
        return jnp.arange(len(self.cells)) < self.count

    def take(self, x: Float[Array, "n k"]) -> Float[Array, "g k"]:
        """`Eᵀ x`."""
        return self.used[:, None] * self.cells.take(x)

    def spread(self, x: Float[Array, "g *k"]) -> Float[Array, "n *k"]:
        """`E x`."""
        return self.cells.spread((self.used * x.T).T)

    def padded(self, block: Float[Array, "g g"]) -> Float[Array, "g g"]:
        """The block with the identity in the rows and columns of the padding."""
        return Dense(block).masked(Mask(self.used)).as_matrix()

    def _in_batches(self, work: Callable, items: Array) -> tuple[Callable, tuple]:
        """`work` that is skipped on the padding, and the batches to give it."""
        width = min(max(_BATCH_ENTRIES // self.cells.size, 1), len(items))
        padding = [(0, -len(items) % width)] + [(0, 0)] * (items.ndim - 1)
        batches = jnp.pad(items, padding).reshape(-1, width, *items.shape[1:])
        work = jax.jit(work)
        blank = work.eval_shape(batches[0])

        @jax.checkpoint
        def run(inputs: tuple) -> Array:
            start, batch = inputs
            return lax.cond(
                start < self.count,
                work,
                lambda _: jnp.zeros(blank.shape, blank.dtype),
                batch,
            )

        return run, (width * jnp.arange(len(batches)), batches)

    def block(self, column: Callable[[Array], Array]) -> Float[Array, "g g"]:
        """The symmetric matrix with this column for each cell."""
        room = len(self.cells)
        rows = lax.map(*self._in_batches(jax.vmap(column), self.cells.indices()))
        return dense.symmetrize(rows.reshape(-1, room)[:room])

    def sandwich(
        self, mixture: Callable[[Array], Array], middle: CholeskyFactor
    ) -> Array:
        """`diag(A middle⁻¹ Aᵀ)`, given the product with `A`, which has g columns."""
        weights = middle.whiten(jnp.diag(self.used.astype(middle.diagonal_like.dtype)))
        run, batches = self._in_batches(
            lambda batch: jnp.sum(jax.vmap(mixture)(batch) ** 2, axis=0), weights
        )
        zero = jnp.zeros_like(jax.eval_shape(mixture, weights[0]))
        return lax.scan(lambda total, x: (total + run(x), None), zero, batches)[0]
