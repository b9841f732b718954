"""The derivative rules of a Cholesky factorisation, and its tests of a matrix.

The factor is computed once, frozen. Each rule below takes the live matrix beside it,
and is written in terms of the others, so derivatives of every order are right.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from . import dense
from .lapack import Square
from .promotion import custom_jvp
from .regularise import exceeds
from .roundoff import leeway, noise_floor, units_of


def is_definite(
    lower: Square, magnitude: Float[Array, " n"], level: float
) -> Bool[Array, ""]:
    """Whether the factorised matrix exceeds `level · diag(magnitude)`.

    Rounding can leave a singular matrix with large pivots, so those do not suffice.
    """
    pivots_clear = jnp.all(dense.diagonal(lower) ** 2 > level * magnitude)
    return pivots_clear & exceeds(
        lambda b: dense.solve_cholesky(lower, b), magnitude, level
    )


def is_semidefinite(matrix: Square, magnitude: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether the most jitter that we ever add would make it definite."""
    slack = leeway(matrix.dtype) * (magnitude + noise_floor(magnitude))
    return is_above(matrix, units_of(slack)) & (
        jnp.any(magnitude > 0) | jnp.all(matrix == 0)
    )


def is_above(matrix: Square, slack: Float[Array, " n"]) -> Bool[Array, ""]:
    """Whether `matrix + diag(slack)` has a Cholesky factor."""
    shifted = lax.stop_gradient(dense.add_diagonal(matrix, slack))
    return jnp.all(dense.diagonal(dense.cholesky(shifted)) > 0)


@custom_jvp
def factor(matrix: Square, lower: Square) -> Square:
    """The frozen factor `lower` as a function of `matrix`."""
    return lower


@factor.defjvp
def _factor_jvp(primals: tuple, tangents: tuple) -> tuple:
    lower = factor(*primals)
    return lower, dense.cholesky_tangent(lower, tangents[0])


@custom_jvp
def colored(
    matrix: Square, lower: Square, white: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`L white`."""
    return _times_lower(lower, white)


def _times_lower(lower: Square, x: Float[Array, "n k"]) -> Float[Array, "n k"]:
    if x.shape[1] == 1:  # XLA's product with a vector would walk L against its layout.
        return dense.column_sums(lower.T * x)[:, None]
    return dense.matmul(lower, x)


@colored.defjvp
def _colored_jvp(primals: tuple, tangents: tuple) -> tuple:
    (matrix, lower, white), (d_matrix, _, d_white) = primals, tangents
    live = factor(matrix, lower)
    moved = dense.matmul(dense.relative_tangent(live, d_matrix), white) + d_white
    return colored(*primals), _times_lower(live, moved)


def solve(
    matrix: Square, lower: Square, rhs: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`matrix⁻¹ rhs`, with a derivative that costs two more solves."""
    return lax.custom_linear_solve(
        lambda x: dense.matmul(with_symmetric_tangent(matrix), x),
        rhs,
        lambda _, b: dense.solve_cholesky(lower, b),
        symmetric=True,
    )


@custom_jvp
def inverse(matrix: Square, lower: Square) -> Square:
    return dense.invert_cholesky(lower)


@inverse.defjvp
def _inverse_jvp(primals: tuple, tangents: tuple) -> tuple:
    value = inverse(*primals)
    change = dense.symmetrize(tangents[0])
    return value, -dense.matmul(value, dense.matmul(change, value))


@custom_jvp
def inverse_diagonal(matrix: Square, lower: Square) -> Float[Array, " n"]:
    return dense.inverse_diagonal(lower)


@inverse_diagonal.defjvp
def _inverse_diagonal_jvp(primals: tuple, tangents: tuple) -> tuple:
    whole, change = inverse(*primals), dense.symmetrize(tangents[0])
    slope = -dense.column_sums(whole * dense.matmul(change, whole))
    return dense.diagonal(whole), slope


@custom_jvp
def logdet(matrix: Square, lower: Square) -> Float[Array, ""]:
    return 2 * dense.column_sums(jnp.log(dense.diagonal(lower)))


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple:
    return logdet(*primals), jnp.sum(inverse(*primals) * tangents[0])


@custom_jvp
def inv_quad(
    matrix: Square, lower: Square, rhs: Float[Array, "n k"]
) -> Float[Array, " k"]:
    """`diag(rhsᵀ matrix⁻¹ rhs)`."""
    return dense.column_sums(dense.solve_lower(lower, rhs) ** 2)


@inv_quad.defjvp
def _inv_quad_jvp(primals: tuple, tangents: tuple) -> tuple:
    d_matrix, _, d_rhs = tangents
    weights = solve(*primals)
    change = weights * (2 * d_rhs - dense.matmul(d_matrix, weights))
    return inv_quad(*primals), dense.column_sums(change)


@custom_jvp
def with_symmetric_tangent(matrix: Square) -> Square:
    """The same matrix. Its gradient is symmetric, whichever triangle was read."""
    return matrix


@with_symmetric_tangent.defjvp
def _symmetric_jvp(primals: tuple, tangents: tuple) -> tuple:
    return with_symmetric_tangent(*primals), dense.symmetrize(tangents[0])
