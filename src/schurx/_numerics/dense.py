"""Products, Cholesky factors and triangular solves of single dense matrices.

A LAPACK call costs more than all the arithmetic in a small block, and `vmap` makes one
call for each member. Up to `SMALL` rows these functions can unroll into array code.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import effort, lapack, loops, tiles
from .lapack import Square
from .loops import total
from .promotion import custom_jvp
from .roundoff import precise_matmul

SMALL = 8
# Past this many rows, a pass over memory costs more than the code to avoid it.
LARGE = 256

# Unrolled code is slow to compile, and pays only in a structure's loops and stacks.
unrolling = jax.make_user_context(False)


def _products_beat_lapack(n: int, least: int) -> bool:
    """On a CPU, large LAPACK calls run at about half the speed of XLA's products."""
    attempt = effort.current()
    if attempt and attempt.plain and effort.is_careful():
        least *= 4  # It seldom runs, and is always compiled.
    return n > least and jax.default_backend() == "cpu"


def _is_unrolled(n: int) -> bool:
    if loops.in_one_kernel.value:  # That holds a limited number of operations.
        return n <= SMALL // 2
    return n <= (SMALL if unrolling.value else 1)


def column_sums(x: Array) -> Array:
    """In a batch, XLA hands a reduction to a library that is slow on short columns."""
    return total(x) if 0 < len(x) <= SMALL else jnp.sum(x, axis=0)


def matmul(a: Float[Array, "m n"], b: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """`a @ b` at full precision, by the kernel that suits its size."""
    side = max(*a.shape, *b.shape)
    if (loops.in_one_kernel.value or _is_unrolled(side)) and a.shape[1] > 0:
        return loops.matmul(a, b)
    if side <= SMALL // 2:  # Past this, XLA fuses a chain of them into far more work.
        return stacked_matmul(a, b)
    return precise_matmul(a, b)


def stacked_matmul(a: Array, b: Array) -> Array:
    """`a @ b` on the last two axes."""
    if not 0 < a.shape[-1] <= SMALL:
        return precise_matmul(a, b)
    # Written out, this fuses into one loop, where a reduction would store its terms.
    return total(a[..., j, None] * b[..., None, j, :] for j in range(a.shape[-1]))


def symmetrize(a: Square) -> Square:
    return 0.5 * a + 0.5 * a.T


def diagonal(a: Square) -> Float[Array, " n"]:
    """A strided slice, which compiles to less than the gather of `jnp.diagonal`."""
    return lax.slice(a.reshape(-1), (0,), (a.size,), (a.shape[1] + 1,))


def add_diagonal(a: Square, d: Float[Array, "#n"] | float) -> Square:
    return jnp.where(jnp.eye(len(a), dtype=bool), a + d, a)


def cholesky(a: Square) -> Square:
    """The lower factor of a symmetric matrix. It holds NaN unless `a` is definite."""
    n = len(a)
    if not _is_unrolled(n):
        return _cholesky_by_lapack(a)
    columns = []
    for j in range(n):
        column = jnp.where(jnp.arange(n)[:, None] >= j, a[:, j : j + 1], 0)
        # XLA folds a chain of divisions into products that can overflow.
        columns.append(column * lax.rsqrt(a[j, j]))
        if j < n - 1:
            a = a - columns[-1] * columns[-1].T
    return jnp.concatenate(columns, axis=1) if n else a


@custom_jvp
def _cholesky_by_lapack(a: Square) -> Square:
    n = len(a)
    if loops.in_one_kernel.value:
        return loops.cholesky(a)
    if not _products_beat_lapack(n, 2 * LARGE):
        return lapack.cholesky(a)
    # Left-looking elimination, which writes each panel once, in LAPACK's layout.
    # Without the barrier, XLA would turn the first write into a slow padding.
    upper = lax.optimization_barrier(jnp.zeros(a.shape, a.dtype))
    width = _panel_width(n)
    for j in range(0, n, width):
        done = upper[:j, j:]
        panel = a[j : j + width, j:] - matmul(done[:, :width].T, done)
        pivot = lapack.cholesky(panel[:, :width])
        rest = _solve_rows(pivot, panel[:, width:].T, False).T
        upper = lax.dynamic_update_slice(upper, jnp.hstack([pivot.T, rest]), (j, j))
    return upper.T


def _panel_width(n: int) -> int:
    """At most eight panels, since each adds to the time to compile."""
    return max(LARGE // 2, -(-n // 8))


@_cholesky_by_lapack.defjvp
def _cholesky_jvp(primals: tuple, tangents: tuple) -> tuple[Square, Square]:
    lower = _cholesky_by_lapack(*primals)
    return lower, cholesky_tangent(lower, *tangents)


def cholesky_tangent(lower: Square, change: Square) -> Square:
    return matmul(lower, relative_tangent(lower, change))


def relative_tangent(lower: Square, change: Square) -> Square:
    """`L⁻¹ dL = Φ(L⁻¹ dA L⁻ᵀ)`, where Φ keeps the lower half of a symmetric matrix."""
    whitened = solve_lower(lower, solve_lower(lower, symmetrize(change)).T)
    half = add_diagonal(jnp.tri(len(lower), dtype=lower.dtype), -0.5)
    return half * whitened


def solve_lower(
    lower: Square, rhs: Float[Array, "n k"], transpose: bool = False
) -> Float[Array, "n k"]:
    """`L⁻¹ rhs`, or `L⁻ᵀ rhs`."""
    n = len(lower)
    if not _is_unrolled(n):
        return _solve_by_lapack(lower, rhs, transpose)
    triangle = lower.T if transpose else lower
    order = range(n)[::-1] if transpose else range(n)
    rows = {}
    for j in order:
        rows[j] = rhs[j : j + 1] / triangle[j, j]
        if j != order[-1]:
            rhs = rhs - triangle[:, j : j + 1] * rows[j]
    return jnp.concatenate([rows[j] for j in range(n)]) if n else rhs


@functools.partial(jax.jit, static_argnums=2)
def _solve_by_lapack(lower: Square, rhs: Array, transpose: bool) -> Array:
    return lax.custom_linear_solve(
        lambda x: matmul(jnp.triu(lower.T) if transpose else jnp.tril(lower), x),
        rhs,
        lambda _, b: _solve_rows(lower, b.T, transpose).T,
        lambda _, b: _solve_rows(lower, b.T, not transpose).T,
    )


def _solve_rows(
    lower: Square, rows: Float[Array, "k n"], transpose: bool
) -> Float[Array, "k n"]:
    """The transposed system."""
    if loops.in_one_kernel.value:
        return loops.solve_rows(lower, rows, transpose)
    least = 2 * LARGE if len(rows) <= LARGE // 2 else LARGE
    kernels = tiles if _products_beat_lapack(len(lower), least) else lapack
    return kernels.solve_rows(lower, rows, transpose)


def solve_cholesky(lower: Square, rhs: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`(L Lᵀ)⁻¹ rhs`."""
    return solve_lower(lower, solve_lower(lower, rhs), transpose=True)


def invert_cholesky(lower: Square) -> Square:
    """`(L Lᵀ)⁻¹` by blocks, in a third of the work of solving against the identity."""
    n = len(lower)
    if n <= LARGE:
        inverse = solve_lower(lower, jnp.eye(n, dtype=lower.dtype))
        return matmul(inverse.T, inverse)
    h = n // 2
    bottom = invert_cholesky(lower[h:, h:])
    coupling = solve_lower(lower[:h, :h], lower[h:, :h].T, transpose=True)
    side = matmul(coupling, bottom)
    top = invert_cholesky(lower[:h, :h]) + matmul(side, coupling.T)
    return jnp.block([[top, -side], [-side.T, bottom]])


def inverse_diagonal(lower: Square) -> Float[Array, " n"]:
    """`diag((L Lᵀ)⁻¹)`."""
    if _products_beat_lapack(len(lower), LARGE):
        return tiles.inverse_diagonal(lower)
    return column_sums(solve_lower(lower, jnp.eye(len(lower), dtype=lower.dtype)) ** 2)


def triangular_solve_norm(lower: Square, rhs: Square) -> Float[Array, ""]:
    """`‖L⁻¹ rhs‖²` for a lower triangular `rhs`, skipping its zeros."""
    n = len(lower)
    width = max(LARGE, -(-n // 6))
    norm = jnp.zeros((), lower.dtype)
    for j in range(0, n, width):
        norm += jnp.sum(solve_lower(lower[j:, j:], rhs[j:, j : j + width]) ** 2)
    return norm
