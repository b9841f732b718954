"""Numeric passes over a plan: elimination, substitution and selected inversion.

In the order of elimination the matrix is UᵀU. The factor holds W = U₁₁⁻ᵀ in the pivot
tile of each panel, so that all later work is products, and B = −U₁₂ in the others.
These passes have forward derivatives only.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ...._numerics.roundoff import precise_matmul as matmul
from ..indexing import add_at, take
from .chunks import ENTRIES, Chunk, boundary_tiles, pivot_tiles, slots_of, sweep
from .plan import Plan, Tiling

Store = Float[Array, " entries"]
Values = Float[Array, " nnz"]
Tiles = Float[Array, "c side side"]
Slots = Float[Array, "slots k"]

# Inlined late, a pass is optimised once however often a program takes it.
_one_copy = functools.partial(
    jax.jit, inline=jax.Inline.XLA_LATE if hasattr(jax, "Inline") else False
)


def _inverse_roots(tiles: Tiles) -> Tiles:
    """W from the upper triangle of each tile, or NaN.

    Elimination leaves room below the diagonal, where the inverse grows. Unlike LAPACK,
    this loop has no cost for each tile but its arithmetic.
    """
    step = lax.iota(jnp.int32, tiles.shape[1])
    i, k = step[:, None], step

    def eliminate(j: Array, rows: Tiles) -> Tiles:
        row = lax.dynamic_index_in_dim(rows, j, 1, allow_negative_indices=False)
        pivot = lax.dynamic_index_in_dim(row, j, 2, allow_negative_indices=False)
        share, row = lax.optimization_barrier((row / pivot, row))
        return jnp.where(
            i > j, jnp.where(k == j, -share.mT, rows - share.mT * row), rows
        )

    rows = lax.fori_loop(jnp.int32(0), jnp.int32(len(step) - 1), eliminate, tiles)
    pivots = lax.slice_in_dim(lax.collapse(rows, 1), 0, None, len(step) + 1, 1)
    return lax.rsqrt(pivots)[..., None] * jnp.where(k < i, rows, k == i)


def _complement(tiling: Tiling, chunk: Chunk) -> tuple[Array, Array, Array]:
    """Two tiles, and where their product belongs. What is not wanted is scrap."""
    earlier, later = chunk.of(tiling.earlier), chunk.of(tiling.later)
    rows = (
        take(tiling.row_start, earlier),
        take(tiling.run_start, earlier) + later[:, None],
    )
    first, run = lax.optimization_barrier([(chunk.due[:, 0] * x).ravel() for x in rows])
    places = lax.optimization_barrier(first[:, None] + take(tiling.runs, run))
    return earlier, later, places.ravel()


def _through_front(
    tiling: Tiling, chunk: Chunk, pair: list[Array], step: Callable, state: Array
) -> Array:
    """`step(pair, present, state)` for the like tiles of each earlier panel."""
    if (previous := tiling.previous) is None:
        return state

    def before(tiles: Array, present: Array) -> Array:
        return jnp.where(present, take(previous, jnp.maximum(tiles, 0)), -1)

    def one(now: tuple) -> tuple:
        tiles, present = now[0], now[0][0] >= 0
        state = step(jnp.maximum(tiles, 0), present[:, None, None], now[1])
        return before(tiles, present), state

    first = before(jnp.stack(pair), chunk.due.ravel()), state
    return lax.while_loop(lambda now: jnp.any(now[0] >= 0), one, first)[1]


@_one_copy
def eliminate(plan: Plan, values: Values) -> Store:
    """The Cholesky factor of the symmetric part of the matrix; NaN if there is none.

    Each panel subtracts its Schur complement straight from its ancestors' tiles, so no
    update waits in memory.
    """

    def pivots(tiling: Tiling, chunk: Chunk, store: Store) -> Store:
        return chunk.change(store, pivot_tiles(tiling), lambda A: _inverse_roots(-A))

    def tiles(tiling: Tiling, chunk: Chunk, store: Store) -> Store:
        W = pivot_tiles(tiling).gather(store, chunk.of(tiling.panel))
        return chunk.change(store, boundary_tiles(tiling), lambda B: matmul(W, B))

    def pairs(tiling: Tiling, chunk: Chunk, store: Store) -> Store:
        *pair, places = _complement(tiling, chunk)

        def product(pair: Any) -> Tiles:
            a, b = (boundary_tiles(tiling).gather(store, each) for each in pair)
            return matmul(a.mT, b)

        def more(pair: Array, present: Array, total: Tiles) -> Tiles:
            return total + jnp.where(present, product(pair), 0)

        total = _through_front(tiling, chunk, pair, more, product(pair))
        return ENTRIES.add(store, places, total)

    # The matrix is negated, so that products go in as they are.
    halves = -jnp.where(plan.on_diagonal, values, values / 2)
    store = add_at(jnp.zeros(plan.entries, values.dtype), plan.position, halves)
    store = add_at(store, plan.spare, jnp.full(plan.spare.shape, -1, values.dtype))
    return sweep(plan, store, pivots=pivots, tiles=tiles, pairs=pairs)


@_one_copy
def forward(plan: Plan, factor: Store, b: Slots) -> Slots:
    """U⁻ᵀ b."""

    def pivots(tiling: Tiling, chunk: Chunk, x: Slots) -> Slots:
        W = chunk.read(factor, pivot_tiles(tiling))
        return chunk.change(x, slots_of(tiling, x), lambda y: matmul(W, y))

    def tiles(tiling: Tiling, chunk: Chunk, x: Slots) -> Slots:
        y = slots_of(tiling, x).gather(x, chunk.of(tiling.panel))
        terms = matmul(y.mT, chunk.read(factor, boundary_tiles(tiling))).mT
        return add_at(x, chunk.of(tiling.boundary), jnp.where(chunk.due, terms, 0))

    return sweep(plan, b, pivots=pivots, tiles=tiles)


@_one_copy
def backward(plan: Plan, factor: Store, z: Slots) -> Slots:
    """U⁻¹ z."""

    def tiles(tiling: Tiling, chunk: Chunk, x: Slots) -> Slots:
        known = take(x, chunk.of(tiling.boundary))
        terms = matmul(chunk.read(factor, boundary_tiles(tiling)), known)
        own = slots_of(tiling, x)
        return own.add(x, chunk.of(tiling.panel), jnp.where(chunk.due, terms, 0))

    def pivots(tiling: Tiling, chunk: Chunk, x: Slots) -> Slots:
        W = chunk.read(factor, pivot_tiles(tiling))
        return chunk.change(x, slots_of(tiling, x), lambda y: matmul(y.mT, W).mT)

    return sweep(plan, z, downward=True, tiles=tiles, pivots=pivots)


class Draw(NamedTuple):
    """`x = U⁻¹ z` and `u = U⁻ᵀ c`, which the gradient of `cᵀ U⁻¹ z` needs."""

    z: Slots
    x: Slots
    u: Slots


@_one_copy
def pull_back(plan: Plan, factor: Store, draw: Draw | None) -> Values:
    """The gradient Z of a draw's form, or else of logdet: the selected inverse.

    This is the elimination in reverse, from the roots down. A panel's ancestors hold
    all of Z₂₂, and with T = B Z₂₂ it has `[Z₁₁ Z₁₂] = Wᵀ [(S + T Bᵀ) W, T]`. For logdet
    S = I, which is Takahashi's recurrence. A draw adds `−u xᵀ / 2` to T, and has
    `S = −(z + B x) uᵀ / 2`. Only the lower triangle of the bracket counts.
    """

    def pairs(tiling: Tiling, chunk: Chunk, Z: Store) -> Store:
        earlier, later, places = _complement(tiling, chunk)
        B, step = boundary_tiles(tiling), jnp.arange(tiling.side, dtype=Z.dtype)
        # Fused with the gather, the rest would not be vectorised.
        above = lax.optimization_barrier(take(Z, places).reshape(chunk.size, *B.shape))
        upper_half = (1 + jnp.sign(step - step[:, None])) / 2
        above *= jnp.where((earlier == later)[:, None, None], upper_half, 1)

        def spread(pair: Any, present: Array, Z: Store) -> Store:
            a, b = (jnp.where(present, B.gather(factor, each), 0) for each in pair)
            Z = B.add(Z, pair[1], matmul(a, above))
            return B.add(Z, pair[0], matmul(b, above.mT))

        pair = [earlier, later]
        return _through_front(tiling, chunk, pair, spread, spread(pair, chunk.due, Z))

    def tiles(tiling: Tiling, chunk: Chunk, Z: Store) -> Store:
        panel, own = chunk.of(tiling.panel), boundary_tiles(tiling)
        W = pivot_tiles(tiling).gather(factor, panel)
        T, B = chunk.read(Z, own), chunk.read(factor, own)
        if draw is None:
            S = matmul(T, B.mT)
        else:
            u = slots_of(tiling, draw.u).gather(draw.u, panel)
            seed = matmul(-u / 2, take(draw.x, chunk.of(tiling.boundary)).mT)
            T += seed
            S = matmul(T, B.mT) + matmul(B, seed.mT)
        Z = pivot_tiles(tiling).add(Z, panel, jnp.where(chunk.due, S, 0))
        return chunk.change(Z, own, lambda _: matmul(W.mT, T))

    def pivots(tiling: Tiling, chunk: Chunk, Z: Store) -> Store:
        W, step = chunk.read(factor, pivot_tiles(tiling)), jnp.arange(tiling.side)
        if draw is None:
            seed = jnp.eye(tiling.side, dtype=Z.dtype)
        else:
            z, _, u = (chunk.read(each, slots_of(tiling, each)) for each in draw)
            seed = matmul(-z / 2, u.mT)

        def finish(S: Tiles) -> Tiles:
            S += seed
            return matmul(W.mT, matmul(jnp.where(step[:, None] >= step, S, S.mT), W))

        return chunk.change(Z, pivot_tiles(tiling), finish)

    steps = {"pairs": pairs, "tiles": tiles, "pivots": pivots}
    return take(
        sweep(plan, jnp.zeros_like(factor), downward=True, **steps), plan.position
    )
