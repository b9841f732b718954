"""The only calls to LAPACK. None has a derivative: the modules above give those.

On a CPU, a batched LAPACK call holds one of XLA's threads while it waits for the
others, so two at once can deadlock. A single matrix runs on the calling thread. Under
`vmap`, these kernels therefore take their members in turn, or a few at a time.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from . import lanes, loops
from .arguments import in_axes
from .batching import in_slices, in_turn
from .promotion import custom_vmap

Square = Float[Array, "n n"]

# jaxlib keeps a batch of less work than this on the calling thread.
_UNTHREADED_FLOPS = 190_000


def safe_in_batches(kernel: Callable, on_a_cpu: Callable | None = None) -> Callable:
    """A kernel of arrays that `vmap` runs one member at a time. It is frozen.

    `on_a_cpu` may give a quicker way through a stack, or None.
    """
    safe = custom_vmap(kernel)

    @safe.def_vmap
    def rule(size: int, batched: list[bool], *args: Array) -> tuple:
        quicker = on_a_cpu and on_a_cpu(*args)
        result = lax.platform_dependent(
            *args,
            cpu=quicker or functools.partial(in_turn, safe, batched),
            default=jax.vmap(kernel, in_axes(batched)),
        )
        return result, jax.tree.map(lambda _: True, result)

    return lambda *args: safe(*lax.stop_gradient(args))


def _without_lapack(stack: Float[Array, "b n n"]) -> Callable | None:
    if lanes.beat_lapack(stack.shape[-1]):
        return functools.partial(in_slices, lanes.cholesky, [True], lanes.WIDTH)
    if loops.beat_lapack(stack.shape[-1]):
        return functools.partial(in_turn, loops.cholesky, [True])
    return None


@functools.partial(safe_in_batches, on_a_cpu=_without_lapack)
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
def svd(a: Square) -> tuple[Square, Float[Array, " n"], Square]:
    """`a = U diag(s) Vᵀ`, as U, s and Vᵀ."""
    return tuple(jnp.linalg.svd(a))  # type: ignore[return-value]


@safe_in_batches
def pivoted_qr(
    a: Float[Array, "m n"],
) -> tuple[Float[Array, "m n"], Square, Int[Array, " n"]]:
    """`a[:, order] = Q R`, where each step takes the longest column that is left."""
    return lax.linalg.qr(a, pivoting=True, full_matrices=False)


@safe_in_batches
def solve_bands(bands: Float[Array, "3 n"], rhs: Float[Array, "n k"]) -> Array:
    """For a tridiagonal matrix, by rows, with pivoting."""
    return lax.linalg.tridiagonal_solve(bands[0], bands[1], bands[2], rhs)


def _rows_kernel(transpose: bool, lower: Array, rows: Array) -> Array:
    solve = functools.partial(lax.linalg.triangular_solve, lower, lower=True)
    if rows.shape[-2] == 1:  # LAPACK takes a column faster than a row.
        return solve(rows.mT, left_side=True, transpose_a=transpose).mT
    return solve(rows, left_side=False, transpose_a=not transpose)


@functools.cache
def _rows_solver(transpose: bool) -> Callable:
    """For a stack of factors, each with its own rows."""
    kernel = functools.partial(_rows_kernel, transpose)

    @custom_vmap
    def safe(lower: Array, rows: Array) -> Array:
        if len(lower) == 1:
            return kernel(lower[0], rows[0])[None]
        _, k, n = rows.shape
        if lanes.beat_lapack(n, k):
            solver, most = functools.partial(lanes.solve_rows, transpose), lanes.WIDTH
        else:
            solver, most = kernel, _UNTHREADED_FLOPS // max(k * n * n, 1)
        on_a_cpu = functools.partial(in_slices, solver, (True, True), most)
        return lax.platform_dependent(lower, rows, cpu=on_a_cpu, default=kernel)

    @safe.def_vmap
    def rule(size: int, batched: list[bool], lower: Array, rows: Array) -> tuple:
        rows = rows if batched[1] else jnp.broadcast_to(rows, (size, *rows.shape))
        if batched[0]:
            solved = safe(lax.collapse(lower, 0, 2), lax.collapse(rows, 0, 2))
            return solved.reshape(rows.shape), True
        rows = rows.swapaxes(0, 1)
        solved = safe(lower, lax.collapse(rows, 1, 3))
        return solved.reshape(rows.shape).swapaxes(0, 1), True

    return safe


def solve_rows(
    lower: Square, rows: Float[Array, "k n"], transpose: bool
) -> Float[Array, "k n"]:
    """`L⁻¹ row`, or `L⁻ᵀ row`, for each row."""
    return _rows_solver(transpose)(lower[None], rows[None])[0]
