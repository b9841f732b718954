"""The derivative rules of `A = D + U Uᵀ`, for a positive diagonal D.

`lower` is the frozen Cholesky factor of the capacitance `I + Uᵀ D⁻¹ U`.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import cholesky, dense
from .lapack import Square
from .promotion import custom_jvp

Vector = Float[Array, " n"]
Columns = Float[Array, "n k"]


def whitened(d: Vector, U: Columns) -> Columns:
    return U * lax.rsqrt(d)[:, None]


def matrix(d: Vector, U: Columns) -> Square:
    V = whitened(d, U)
    return dense.add_diagonal(dense.matmul(V.T, V), 1)


def split(d: Vector, U: Columns, lower: Square, rhs: Columns) -> tuple[Columns, Array]:
    """The x and c of `rhs = D x + U c` with `c = Uᵀ x`, so that x is `A⁻¹ rhs`."""
    pull = dense.matmul((rhs / d[:, None]).T, U).T
    c = cholesky.solve(matrix(d, U), lower, pull)
    return (rhs - dense.matmul(U, c)) / d[:, None], c


@custom_jvp
def inv_quad(d: Vector, U: Columns, lower: Square, rhs: Columns) -> Float[Array, " k"]:
    """`diag(rhsᵀ A⁻¹ rhs)`, as a sum of squares that is stationary in c."""
    x, c = split(d, U, lower, rhs)
    return jnp.sum((jnp.sqrt(d)[:, None] * x) ** 2, axis=0) + jnp.sum(c**2, axis=0)


@inv_quad.defjvp
def _inv_quad_jvp(primals: tuple, tangents: tuple) -> tuple:
    (x, c), (d_d, d_U, _, d_rhs) = split(*primals), tangents
    change = 2 * (d_rhs - dense.matmul(d_U, c)) - d_d[:, None] * x
    return inv_quad(*primals), jnp.sum(x * change, axis=0)


@custom_jvp
def logdet(d: Vector, U: Columns, lower: Square) -> Float[Array, ""]:
    """That of the capacitance."""
    return 2 * jnp.sum(jnp.log(dense.diagonal(lower)))


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple:
    (d, U, lower), (d_d, d_U, _) = primals, tangents
    solved = dense.matmul(U, cholesky.inverse(matrix(d, U), lower)) / d[:, None]
    by_d = jnp.sum(jnp.sum(solved * U, axis=1) * d_d / d)
    return logdet(*primals), jnp.sum(2 * solved * d_U) - by_d
