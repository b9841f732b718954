"""Numeric passes over a plan: elimination, substitution and selected inversion.

With its nodes in slot order the matrix is UᵀU. Every pass can
be batched and differentiated to any order.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from ...._numerics.dense import blank
from ..indexing import add_at, take
from .front import Pair, matmul, mirror, reduce_fronts
from .plan import Batch, Plan

# For each batch, U₁₁⁻ᵀ and U₁₂ of its fronts.
Panels = tuple[Pair, ...]


def _block(array: Array, start: int, shape: tuple[int, ...]) -> Array:
    rows = lax.slice_in_dim(array, start, start + math.prod(shape))
    return rows.reshape(shape + array.shape[1:])


def _complement_positions(
    plan: Plan, batch: Batch, store: Array
) -> Int[Array, "count reach reach"]:
    """Where a batch's Schur complements lie in the store.

    Entries below the diagonal, and padding, go to a row of scrap at its end.
    """
    step = jnp.arange(batch.boundary.shape[1], dtype=jnp.int32)
    # A false dependence on the store, or XLA works out every batch's positions at the
    # start and keeps them all. It changes them only once the result is NaN anyway.
    start = jnp.where(jnp.isnan(store[0]), 0, batch.run_start)
    columns = take(jnp.asarray(plan.columns), start[..., None] + step)
    real = (step[:, None] <= step) & (batch.boundary[:, None] < plan.slots - 1)
    scrap = plan.entries - 1 - step
    return jnp.where(real, batch.row_start[..., None] + columns, scrap)


@jax.jit
def eliminate(plan: Plan, values: Float[Array, " nnz"]) -> Panels:
    """The Cholesky factor of the symmetric part of the matrix; NaN if there is none.

    Each front factorises its pivots and subtracts their Schur complement straight
    from its ancestors' panels, so no update waits in memory for its parent.
    """
    # The store holds the negated matrix, so that products go in as they are.
    halves = -jnp.where(plan.rows == plan.cols, values, values / 2)
    store = add_at(jnp.zeros(plan.entries, values.dtype), plan.position, halves)
    store = add_at(store, plan.spare, jnp.full(plan.spare.shape, -1, values.dtype))
    panels = []
    for batch in plan.batches:
        panel = _block(store, batch.first_entry, batch.shape)
        blocks = -panel[..., : batch.width], -panel[..., batch.width :]
        inverse, coupling = reduce_fronts(blocks)
        if batch.boundary.size:
            update = matmul(coupling.mT, coupling)
            store = add_at(store, _complement_positions(plan, batch, store), update)
        panels.append((inverse, coupling))
    return tuple(panels)


def _to_slots(plan: Plan, b: Float[Array, "n k"]) -> Float[Array, "slots k"]:
    return add_at(jnp.zeros((plan.slots, b.shape[1]), b.dtype), plan.slot, b)


def _backward(plan: Plan, panels: Panels, pieces: list[Array]) -> Float[Array, "n k"]:
    k = pieces[0].shape[-1]
    x = jnp.zeros((plan.slots, k), pieces[0].dtype)
    steps = list(zip(plan.batches, panels, pieces, strict=True))
    for batch, (inverse, coupling), y in reversed(steps):
        if batch.boundary.size:
            y = y - matmul(coupling, take(x, batch.boundary))
        y = matmul(y.mT, inverse).mT
        x = lax.dynamic_update_slice_in_dim(
            x, lax.collapse(y, 0, 2), batch.first_slot, 0
        )
    return take(x, plan.slot)


@jax.jit
def substitute(
    plan: Plan, panels: Panels, b: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """(UᵀU)⁻¹ b."""
    if b.shape[1] == 1:
        # XLA compiles a kernel for each product with a vector, but none for a matrix.
        return substitute(plan, panels, jnp.tile(b, 2))[:, :1]
    x = _to_slots(plan, b)
    pieces = []
    for batch, (inverse, coupling) in zip(plan.batches, panels, strict=True):
        y = _block(x, batch.first_slot, batch.shape[:2])
        y = matmul(inverse, y)
        if batch.boundary.size:
            x = add_at(x, batch.boundary, -matmul(y.mT, coupling).mT)
        pieces.append(y)
    return _backward(plan, panels, pieces)


@jax.jit
def substitute_back(
    plan: Plan, panels: Panels, z: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """U⁻¹ z, which turns white noise into draws with covariance (UᵀU)⁻¹."""
    if z.shape[1] == 1:
        return substitute_back(plan, panels, jnp.tile(z, 2))[:, :1]
    z = _to_slots(plan, z)
    pieces = [_block(z, batch.first_slot, batch.shape[:2]) for batch in plan.batches]
    return _backward(plan, panels, pieces)


def _diagonals(blocks: Float[Array, "count w w"]) -> Float[Array, "count w"]:
    flat = lax.collapse(blocks, 1)
    return lax.slice_in_dim(flat, 0, None, stride=blocks.shape[-1] + 1, axis=1)


@jax.jit
def pivots(plan: Plan, panels: Panels) -> Float[Array, " n"]:
    """The diagonal of U, by node."""
    diagonals = [_diagonals(inverse).ravel() for inverse, _ in panels]
    return 1 / take(jnp.concatenate(diagonals), plan.slot)


@jax.jit
def invert_selected(
    plan: Plan, panels: Panels
) -> tuple[Float[Array, " n"], Float[Array, " nnz"]]:
    """The diagonal of Σ = (UᵀU)⁻¹, and its entries on the matrix's pattern.

    Takahashi's recurrence, from the roots down. With W = U₁₁⁻ᵀ and T = U₁₂Σ₂₂, a front
    has [Σ₁₁ Σ₁₂] = Wᵀ [W + T U₁₂ᵀ W, −T], and its ancestors hold all of Σ₂₂.
    """
    # Waiting for the last pivot lets this reuse the memory of the elimination's store.
    zero = 0 * lax.stop_gradient(panels[-1][0][0, 0, 0])
    store = blank((plan.entries,), zero)
    for batch, (inverse, coupling) in zip(
        plan.batches[::-1], panels[::-1], strict=True
    ):
        panel = inverse
        if batch.boundary.size:
            above = mirror(take(store, _complement_positions(plan, batch, store)))
            cross = matmul(coupling, above)
            own = inverse + matmul(matmul(cross, coupling.mT), inverse)
            panel = jnp.concatenate([own, -cross], axis=-1)
        panel = matmul(inverse.mT, panel)
        store = lax.dynamic_update_slice_in_dim(
            store, panel.ravel(), batch.first_entry, 0
        )
    return take(store, plan.diagonal), take(store, plan.position)
