"""The loops of a sweep. Their lengths are data, so no pattern adds to the program."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int

from ..indexing import take
from .plan import Plan, Stage, Tiling


class Blocks(NamedTuple):
    """Blocks of one shape that lie end to end in an array, from row `first` on."""

    first: int
    rows: int
    shape: tuple[int, ...]

    def gather(self, array: Array, index: Int[Array, " c"]) -> Array:
        axes = tuple(range(1, array.ndim + 1))
        found = lax.gather(
            array,
            self._start(index)[:, None],
            lax.GatherDimensionNumbers(axes, (), (0,)),
            (self.rows, *array.shape[1:]),
            mode="promise_in_bounds",
        )
        return found.reshape(len(index), *self.shape)

    def add(self, array: Array, index: Int[Array, " c"], terms: Array) -> Array:
        axes = tuple(range(1, array.ndim + 1))
        return lax.scatter_add(
            array,
            self._start(index)[:, None],
            terms.reshape(len(index), self.rows, *array.shape[1:]),
            lax.ScatterDimensionNumbers(axes, (), (0,)),
            mode="promise_in_bounds",
        )

    def _start(self, index: Array) -> Array:
        return self.first + self.rows * index


ENTRIES = Blocks(0, 1, ())


def pivot_tiles(tiling: Tiling) -> Blocks:
    return Blocks(tiling.first_pivot, tiling.side**2, (tiling.side, tiling.side))


def boundary_tiles(tiling: Tiling) -> Blocks:
    return pivot_tiles(tiling)._replace(first=tiling.first_tile)


def slots_of(tiling: Tiling, like: Array) -> Blocks:
    return Blocks(tiling.first_slot, tiling.side, (tiling.side, like.shape[1]))


class Chunk(NamedTuple):
    """Consecutive tasks. Those from `stop` on are of a later round, and must wait."""

    start: Int[Array, ""]
    stop: Int[Array, ""]
    size: int

    @property
    def due(self) -> Bool[Array, "c 1 1"]:
        return (self.start + lax.iota(jnp.int32, self.size) < self.stop)[:, None, None]

    def of(self, table: Array) -> Array:
        return _slice(table, self.start, self.size)

    def read(self, array: Array, blocks: Blocks) -> Array:
        rows = _slice(array, blocks._start(self.start), self.size * blocks.rows)
        return rows.reshape(self.size, *blocks.shape)

    def change(self, array: Array, blocks: Blocks, how: Callable) -> Array:
        old = self.read(array, blocks)
        new = jnp.where(self.due, how(old), old)
        rows = new.reshape(self.size * blocks.rows, *array.shape[1:])
        # Or XLA would copy the whole array, to read it while it writes.
        rows = lax.optimization_barrier(rows)
        return lax.dynamic_update_slice_in_dim(
            array, rows, blocks._start(self.start), 0, allow_negative_indices=False
        )


_slice = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)

Step = Callable[[Tiling, Chunk, Array], Array]


def sweep(plan: Plan, state: Array, *, downward: bool = False, **steps: Step) -> Array:
    """Round by round, take each step for all tasks of the stage that it is named by."""

    def run(
        turn: Array, state: Array, tiling: Tiling, stage: Stage, step: Step
    ) -> Array:
        stop = take(stage.bounds, turn + 1)

        def one(now: tuple[Array, Array]) -> tuple[Array, Array]:
            chunk = Chunk(now[0], stop, stage.chunk)
            return now[0] + stage.chunk, step(tiling, chunk, now[1])

        first = take(stage.bounds, turn), state
        return lax.while_loop(lambda now: now[0] < stop, one, first)[1]

    def each_round(count: Array, state: Array) -> Array:
        turn = plan.rounds - 1 - count if downward else count
        for tiling in plan.tilings:
            for name, step in steps.items():
                state = run(turn, state, tiling, getattr(tiling, name), step)
        return state

    return lax.fori_loop(jnp.int32(0), jnp.int32(plan.rounds), each_round, state)
