"""Products, Cholesky factors and triangular solves of single dense matrices.

A LAPACK call costs more than all the arithmetic in a small block, and `vmap` makes one
call for each member. Up to `SMALL` rows these functions unroll into plain array code.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

SMALL = 8
# Triangular recursions stop here, where LAPACK is as quick as splitting again.
_LEAF = 256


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


def cholesky(a: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """The lower factor of the lower triangle. It holds NaN unless `a` is definite."""
    n = len(a)
    if n > SMALL:
        return lax.linalg.cholesky(a, symmetrize_input=False)
    columns = []
    for j in range(n):
        column = jnp.where(np.arange(n)[:, None] >= j, a[:, j : j + 1], 0)
        columns.append(column / jnp.sqrt(a[j, j]))
        if j < n - 1:
            a = a - columns[-1] * columns[-1].T
    return jnp.concatenate(columns, axis=1) if n else a


def solve_lower(
    lower: Float[Array, "n n"], rhs: Float[Array, "n k"], transpose: bool = False
) -> Float[Array, "n k"]:
    """`L⁻¹ rhs`, or `L⁻ᵀ rhs`."""
    n = len(lower)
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


def solve_cholesky(
    lower: Float[Array, "n n"], rhs: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`(L Lᵀ)⁻¹ rhs`."""
    return solve_lower(lower, solve_lower(lower, rhs), transpose=True)


def invert_lower(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`L⁻¹` by halves, which skips most products with zero."""
    n = len(lower)
    if n <= _LEAF:
        return solve_lower(lower, jnp.eye(n, dtype=lower.dtype))
    h = n // 2
    top, bottom = invert_lower(lower[:h, :h]), invert_lower(lower[h:, h:])
    corner = -matmul(bottom, matmul(lower[h:, :h], top))
    return jnp.block([[top, jnp.zeros_like(corner.T)], [corner, bottom]])


def invert_cholesky(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    """`(L Lᵀ)⁻¹`."""
    return _lower_gram(invert_lower(lower))


def _lower_gram(lower: Float[Array, "n n"]) -> Float[Array, "n n"]:
    n = len(lower)
    if n <= _LEAF:
        return matmul(lower.T, lower)
    h = n // 2
    corner, bottom = lower[h:, :h], lower[h:, h:]
    top = _lower_gram(lower[:h, :h]) + matmul(corner.T, corner)
    side = matmul(bottom.T, corner)
    return jnp.block([[top, side.T], [side, _lower_gram(bottom)]])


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
    width = max(_LEAF, -(-n // 6))
    total = jnp.zeros((), lower.dtype)
    for j in range(0, n, width):
        total += jnp.sum(solve_lower(lower[j:, j:], rhs[j:, j : j + width]) ** 2)
    return total
