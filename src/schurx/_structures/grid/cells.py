"""A list of a grid's cells, and loops over it that hold one field at a time.

The list is `Rows` of a fixed length g, with its padding switched off. `E` is the n × g
matrix of its columns of the identity.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core.dense_factor import CholeskyFactor
from ..._core.rows import Rows, on_both_sides
from ..._numerics import dense, sizes

# Cells are worked on together while their fields stay within a core's cache or so.
_BATCH_ENTRIES = 2**19


def gaps_in(mask: Rows) -> Rows:
    """The cells that a mask leaves out, or none if a traced one has too many."""
    # XLA would spend many seconds searching a large constant mask while compiling.
    missing = ~lax.optimization_barrier(mask.flags())
    room = sizes.MOST_GAPS if mask.most_gaps is None else max(mask.most_gaps, 1)
    count = jnp.sum(missing)
    used = (jnp.arange(room) < count) & (count <= room)
    return Rows(mask.size, jnp.flatnonzero(missing, size=room), used)


def padded(cells: Rows, block: Float[Array, "g g"]) -> Float[Array, "g g"]:
    """The block with the identity in the rows and columns of the padding."""
    used = cells.switches()
    return dense.add_diagonal(on_both_sides(used, block), ~used.flags())


def _in_batches(cells: Rows, work: Callable, items: Array) -> tuple[Callable, tuple]:
    """`work` that is skipped on the padding, and the batches to give it."""
    width = min(max(_BATCH_ENTRIES // cells.size, 1), len(items))
    padding = [(0, -len(items) % width)] + [(0, 0)] * (items.ndim - 1)
    batches = jnp.pad(items, padding).reshape(-1, width, *items.shape[1:])
    work, count = jax.jit(work), jnp.sum(cells.flags())
    blank = work.eval_shape(batches[0])

    @jax.checkpoint
    def run(inputs: tuple) -> Array:
        start, batch = inputs
        return lax.cond(
            start < count, work, lambda _: jnp.zeros(blank.shape, blank.dtype), batch
        )

    return run, (width * jnp.arange(len(batches)), batches)


def block_of(cells: Rows, column: Callable[[Array], Array]) -> Float[Array, "g g"]:
    """The symmetric matrix with this column for each cell."""
    rows = lax.map(*_in_batches(cells, jax.vmap(column), cells.indices()))
    return dense.symmetrize(rows.reshape(-1, len(cells))[: len(cells)])


def sandwich(
    cells: Rows, mixture: Callable[[Array], Array], middle: CholeskyFactor
) -> Array:
    """`diag(A middle⁻¹ Aᵀ)`, given the product with `A`, which has g columns."""
    weights = middle.whiten(jnp.diag(cells.flags().astype(middle.jitter.dtype)))
    run, batches = _in_batches(
        cells, lambda batch: jnp.sum(jax.vmap(mixture)(batch) ** 2, axis=0), weights
    )
    zero = jnp.zeros_like(jax.eval_shape(mixture, weights[0]))
    return lax.scan(lambda total, x: (total + run(x), None), zero, batches)[0]
