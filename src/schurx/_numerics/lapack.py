"""The only calls to LAPACK. None has a derivative: the modules above give those.

On a CPU, a batched LAPACK call holds one of XLA's threads while it waits for the
others, so two at once can deadlock. A single matrix runs on the calling thread. Under
`vmap`, these kernels therefore take their members in turn.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float, Int

from . import loops
from .sharding import on_each_device

Square = Float[Array, "n n"]


def _in_turn(
    kernel: Callable, single: Callable, size: int, batched: list[bool], *args: Array
) -> tuple[Any, Any]:
    """A batching rule for `kernel`. On a CPU, `single` takes each member."""

    def loop(*args: Array) -> Any:
        def one(members: list[Array]) -> Any:
            rest = iter(members)
            pairs = zip(args, batched, strict=True)
            return single(*(next(rest) if flag else arg for arg, flag in pairs))

        stacks = [arg for arg, flag in zip(args, batched, strict=True) if flag]
        if size == 1:
            return jax.tree.map(lambda x: x[None], one([x[0] for x in stacks]))
        return lax.map(one, stacks)

    result = lax.platform_dependent(
        *args,
        cpu=lambda *args: on_each_device(loop, batched, *args),
        default=jax.vmap(kernel, tuple(0 if flag else None for flag in batched)),
    )
    return result, jax.tree.map(lambda _: True, result)


def safe_in_batches(kernel: Callable, as_loops: Callable | None = None) -> Callable:
    """A kernel of arrays that `vmap` runs one member at a time. It is frozen."""
    safe = custom_vmap(kernel)

    @safe.def_vmap
    def rule(size: int, batched: list[bool], *args: Array) -> tuple:
        small = as_loops is not None and loops.beat_lapack(args[0].shape[-1])
        return _in_turn(kernel, as_loops if small else safe, size, batched, *args)  # type: ignore[arg-type]

    return lambda *args: safe(*lax.stop_gradient(args))


@functools.partial(safe_in_batches, as_loops=loops.cholesky)
def cholesky(a: Square) -> Square:
    """The lower factor of a symmetric matrix, or NaN."""
    # The transpose of a row-major matrix is already in LAPACK's layout.
    return lax.linalg.cholesky(a.T, symmetrize_input=False)


@safe_in_batches
def eigh(a: Square) -> tuple[Float[Array, " n"], Square]:
    """The rising eigenvalues and the eigenvectors of a symmetric matrix."""
    return tuple(jnp.linalg.eigh(a.T, symmetrize_input=False))  # type: ignore[return-value]


@safe_in_batches
def lu(a: Float[Array, "m n"]) -> tuple[Float[Array, "m n"], Int[Array, " m"]]:
    """`L` and `U` in one array, and the order of rows with `a[order] = L U`."""
    packed, _, order = lax.linalg.lu(a)
    return packed, order


@safe_in_batches
def pivoted_qr(a: Square) -> tuple[Square, Square, Int[Array, " n"]]:
    """`a[:, order] = Q R`, where each step takes the longest column that is left."""
    return lax.linalg.qr(a, pivoting=True)


@safe_in_batches
def reduce_front(
    pivots: Square, coupling: Float[Array, "n k"]
) -> tuple[Square, Float[Array, "n k"]]:
    """`L⁻¹` and `L⁻¹ coupling`, for `L Lᵀ` given by the upper triangle of `pivots`."""
    # The bare primitive leaves out a pass to clear the triangle that nothing reads,
    # which is slow to compile.
    lower = lax.linalg.cholesky_p.bind(pivots.T)
    identity = jnp.eye(len(pivots), dtype=pivots.dtype)
    return _rows_kernel(False, lower, identity).T, _rows_kernel(
        False, lower, coupling.T
    ).T


def _rows_kernel(transpose: bool, lower: Square, rows: Array) -> Array:
    return lax.linalg.triangular_solve(
        lower, rows, left_side=False, lower=True, transpose_a=not transpose
    )


@functools.cache
def _rows_solver(transpose: bool) -> Callable:
    kernel = functools.partial(_rows_kernel, transpose)
    safe = custom_vmap(kernel)

    @safe.def_vmap
    def rule(size: int, batched: list[bool], lower: Array, rows: Array) -> tuple:
        if batched[0]:
            small = loops.beat_lapack(*rows.shape[:-3:-1])
            single = functools.partial(loops.solve_rows, transpose=transpose)
            return _in_turn(
                kernel, single if small else safe, size, batched, lower, rows
            )
        return safe(lower, lax.collapse(rows, 0, 2)).reshape(rows.shape), True

    return safe


def solve_rows(
    lower: Square, rows: Float[Array, "k n"], transpose: bool
) -> Float[Array, "k n"]:
    """`L⁻¹ row`, or `L⁻ᵀ row`, for each row."""
    return _rows_solver(transpose)(lower, rows)
