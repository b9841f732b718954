"""The rotation that makes a square matrix symmetric and semidefinite."""

import jax.numpy as jnp
from jax import lax

from . import lapack
from .dense import matmul
from .lapack import Square
from .promotion import custom_jvp
from .roundoff import arithmetic_epsilon


def symmetric_root(root: Square) -> Square:
    """The symmetric root of `root rootᵀ`. Forming that would lose its small values."""
    return matmul(root, _rotation(root, lapack.svd(root)).T)


@custom_jvp
def _rotation(matrix: Square, frozen: tuple) -> Square:
    """The orthogonal Q of the polar decomposition `matrix = S Q`."""
    left, _, right = frozen
    return matmul(left, right)


@_rotation.defjvp
def _rotation_jvp(primals: tuple, tangents: tuple) -> tuple[Square, Square]:
    """`dQ = Ω Q`, where `S Ω + Ω S = dA Qᵀ − Q dAᵀ`. Repeated values do no harm."""
    (matrix, (axes, values, _)), rotation = primals, _rotation(*primals)
    stretch, change = matmul(matrix, rotation.T), matmul(tangents[0], rotation.T)
    sums = values[:, None] + values
    least = arithmetic_epsilon(sums.dtype) * jnp.max(values, initial=0)
    weights = 1 / jnp.where(sums > least, sums, jnp.inf)

    def solve(_: object, rhs: Square) -> Square:
        inner = weights * matmul(axes.T, matmul(rhs, axes))
        return matmul(axes, matmul(inner, axes.T))

    turn = lax.custom_linear_solve(
        lambda x: matmul(stretch, x) + matmul(x, stretch),
        change - change.T,
        solve,
        symmetric=True,
    )
    return rotation, matmul(turn, rotation)
