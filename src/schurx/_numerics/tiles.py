"""Triangular solves with a large factor, a tile at a time.

LAPACK would first take a copy of the whole factor, and its products run at half the
speed of XLA's. These loops also compile in the same time at any size. They are frozen.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import lapack
from .lapack import Square
from .roundoff import precise_matmul

Rows = Float[Array, "k n"]


def _partition(n: int) -> tuple[int, int]:
    """The count and the width of the tiles. They leave fewer rows over than tiles."""
    count = max(-(-n // 512), min(n // 128, 8), 2)
    return count, n // count


def _sweep(upper: Square, rows: Rows, transpose: bool, first: Array | int) -> Rows:
    count, width = _partition(len(upper))

    def start(step: Array) -> Array:
        return width * (count - 1 - step if transpose else step)

    def tile(i: Array, j: Array) -> Square:
        return lax.dynamic_slice(upper, (i, j), (width, width))

    def part(rows: Rows, j: Array) -> Array:
        return lax.dynamic_slice_in_dim(rows, j, width, axis=1)

    def solve(step: Array, rows: Rows) -> Rows:
        def reduce(earlier: Array, rest: Array) -> Array:
            i, j = start(earlier), start(step)
            return rest - precise_matmul(
                part(rows, i), tile(j, i).T if transpose else tile(i, j)
            )

        j = start(step)
        rest = lax.fori_loop(
            jnp.asarray(first, step.dtype), step, reduce, part(rows, j)
        )
        solved = lapack.solve_rows(tile(j, j).T, rest, transpose)
        return lax.dynamic_update_slice_in_dim(rows, solved, j, axis=1)

    return lax.fori_loop(jnp.int32(first), jnp.int32(count), solve, rows)


def solve_rows(
    lower: Square, rows: Rows, transpose: bool, first: Array | int = 0
) -> Rows:
    """`L⁻¹ row`, or `L⁻ᵀ row`, for each row. They are zero before the `first` tile."""
    upper, (count, width) = lower.T, _partition(len(lower))
    end = count * width
    if end == len(lower):
        return _sweep(upper, rows, transpose, first)
    side, corner = upper[:, end:], lower[end:, end:]
    tiled = jnp.arange(len(lower)) < end
    if transpose:
        last = lapack.solve_rows(corner, rows[:, end:], True)
        rows = _sweep(upper, rows - precise_matmul(last, side.T), True, first)
    else:
        rows = _sweep(upper, rows, False, first)
        rest = rows[:, end:] - precise_matmul(rows, tiled[:, None] * side)
        last = lapack.solve_rows(corner, rest, False)
    return rows.at[:, end:].set(last)


def inverse_diagonal(lower: Square) -> Float[Array, " n"]:
    """`diag((L Lᵀ)⁻¹)` in n³/3 operations, with no second n × n array."""
    n = len(lower)
    _, width = _partition(n)

    def of_tile(tile: Array) -> Array:
        units = tile * width + jnp.arange(width)[:, None] == jnp.arange(n)
        return jnp.sum(
            solve_rows(lower, units.astype(lower.dtype), False, tile) ** 2, 1
        )

    steps = jnp.arange(-(-n // width), dtype=jnp.int32)
    return lax.map(of_tile, steps).ravel()[:n]
