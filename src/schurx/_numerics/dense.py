"""Products, Cholesky factors and triangular solves of single dense matrices.

A LAPACK call costs more than all the arithmetic in a small block, and `vmap` makes one
call for each member. Up to `SMALL` rows these functions unroll into plain array code.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

SMALL = 8
# Past this many rows, a pass over memory costs more than the code to avoid it.
LARGE = 256


def _products_beat_lapack() -> bool:
    """From JAX 0.12, large LAPACK calls on a CPU run at half the speed of products."""
    return jax.__version_info__ >= (0, 12) and jax.default_backend() == "cpu"


def matmul(a: Float[Array, "m n"], b: Float[Array, "n k"]) -> Float[Array, "m k"]:
    """`a @ b` at full precision, which is not the default on a GPU."""
    if a.shape[1] > 0 and max(*a.shape, *b.shape) <= SMALL:
        return jnp.sum(a[:, :, None] * b[None], axis=1)
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def symmetrize(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    return 0.5 * a + 0.5 * a.T


def diagonal(a: Float[Array, "n n"]) -> Float[Array, " n"]:
    """A strided slice, which compiles to less than the gather of `jnp.diagonal`."""
    return lax.slice(a.reshape(-1), (0,), (a.size,), (a.shape[1] + 1,))


def add_diagonal(a: Float[Array, "n n"], d: Float[Array, "#n"]) -> Float[Array, "n n"]:
    return jnp.where(jnp.eye(len(a), dtype=bool), a + d, a)


def blank(shape: tuple[int, ...], zero: Float[Array, ""]) -> Array:
    """An array to write into. XLA would turn the first write into a slow padding."""
    return lax.optimization_barrier(jnp.full(shape, zero))


def cholesky(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of a symmetric matrix. It holds NaN unless `a` is definite."""
    n = len(a)
    if n > 2 * LARGE and _products_beat_lapack():
        return _cholesky_by_panels(a)
    if n > SMALL:
        # The transpose of a row-major matrix is already in LAPACK's layout.
        return lax.linalg.cholesky(a.T, symmetrize_input=False)
    columns = []
    for j in range(n):
        column = jnp.where(np.arange(n)[:, None] >= j, a[:, j : j + 1], 0)
        # XLA folds a chain of divisions into products that can overflow.
        columns.append(column * lax.rsqrt(a[j, j]))
        if j < n - 1:
            a = a - columns[-1] * columns[-1].T
    return jnp.concatenate(columns, axis=1) if n else a


def _cholesky_by_panels(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """Left-looking elimination, which writes each panel of columns once."""
    n, lower = len(a), blank(a.shape, jnp.zeros((), a.dtype))
    width = max(LARGE, -(-n // 8))
    for j in range(0, n, width):
        done = lower[j:, :j]
        panel = a[j:, j : j + width] - matmul(done, done[:width].T)
        pivot = cholesky(panel[:width])
        panel = jnp.concatenate([pivot, _solve_rows(pivot, panel[width:], False)])
        lower = lax.dynamic_update_slice(lower, panel, (j, j))
    return lower


def solve_lower(
    lower: Float[Array, "n n"], rhs: Float[Array, "n k"], transpose: bool = False
) -> Float[Array, "n k"]:
    """`L⁻¹ rhs`, or `L⁻ᵀ rhs`."""
    n = len(lower)
    if min(rhs.shape) > LARGE:
        return _solve_rows(lower, rhs.T, transpose).T
    if n > SMALL:
        return lax.linalg.triangular_solve(
            lower, rhs, left_side=True, lower=True, transpose_a=transpose
        )
    triangle = lower.T if transpose else lower
    order = range(n)[::-1] if transpose else range(n)
    rows = {}
    for j in order:
        rows[j] = rhs[j : j + 1] / triangle[j, j]
        if j != order[-1]:
            rhs = rhs - triangle[:, j : j + 1] * rows[j]
    return jnp.concatenate([rows[j] for j in range(n)]) if n else rhs


def _solve_rows(
    lower: Float[Array, "n n"], rows: Float[Array, "k n"], transpose: bool
) -> Float[Array, "k n"]:
    """The transposed system, which is the faster way round for many columns."""
    n = len(lower)
    if n <= LARGE or not _products_beat_lapack():
        return lax.linalg.triangular_solve(
            lower, rows, left_side=False, lower=True, transpose_a=not transpose
        )
    h = n // 2
    top, corner, bottom = lower[:h, :h], lower[h:, :h], lower[h:, h:]
    if transpose:
        right = _solve_rows(bottom, rows[:, h:], transpose)
        left = _solve_rows(top, rows[:, :h] - matmul(right, corner), transpose)
    else:
        left = _solve_rows(top, rows[:, :h], transpose)
        right = _solve_rows(bottom, rows[:, h:] - matmul(left, corner.T), transpose)
    return jnp.concatenate([left, right], axis=1)


def solve_cholesky(
    lower: Float[Array, "n n"], rhs: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`(L Lᵀ)⁻¹ rhs`."""
    return solve_lower(lower, solve_lower(lower, rhs), transpose=True)


def invert_cholesky(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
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


def orthonormalize(
    a: Float[Array, "m n"],
) -> tuple[Float[Array, "m n"], Float[Array, "n n"]]:
    """The thin QR factors of a matrix with independent columns."""
    if a.shape[1] > SMALL:
        q, r = jnp.linalg.qr(a)
        return q, r
    q = a[:, :0]
    for j in range(a.shape[1]):
        column = a[:, j : j + 1]
        # One pass of Gram-Schmidt loses orthogonality; a second restores it.
        for _ in range(2 if j else 0):
            column -= jnp.sum(q * jnp.sum(q * column, axis=0), axis=1, keepdims=True)
        q = jnp.concatenate([q, column / jnp.linalg.norm(column)], axis=1)
    return q, jnp.triu(matmul(q.T, a))


def triangular_solve_norm(
    lower: Float[Array, "n n"], rhs: Float[Array, "n n"]
) -> Float[Array, ""]:
    """`‖L⁻¹ rhs‖²` for a lower triangular `rhs`, skipping its zeros."""
    n = len(lower)
    width = max(LARGE, -(-n // 6))
    total = jnp.zeros((), lower.dtype)
    for j in range(0, n, width):
        total += jnp.sum(solve_lower(lower[j:, j:], rhs[j:, j : j + width]) ** 2)
    return total
