"""Solves and determinants of a general matrix, from a frozen LU factorisation."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from . import dense, lapack
from .lapack import Square
from .promotion import custom_jvp


class Factors(NamedTuple):
    """`matrix[order] = lower upper`."""

    lower: Square
    upper: Square
    order: Int[Array, " n"]


def factorise(matrix: Square) -> Factors:
    packed, order = lapack.lu(matrix)
    return Factors(dense.add_diagonal(jnp.tril(packed, -1), 1), jnp.triu(packed), order)


def substitute(frozen: Factors, rhs: Array, transpose: bool = False) -> Array:
    """`matrix⁻¹ rhs` or `matrix⁻ᵀ rhs`, with no derivative in the matrix."""
    lower, upper, order = frozen
    if transpose:
        solved = dense.solve_lower(lower, dense.solve_lower(upper.T, rhs), True)
        return jnp.zeros_like(solved).at[order].set(solved, unique_indices=True)
    return dense.solve_lower(upper.T, dense.solve_lower(lower, rhs[order]), True)


def solve(matrix: Square, frozen: Factors, rhs: Array) -> Array:
    return lax.custom_linear_solve(
        lambda x: dense.matmul(matrix, x),
        rhs,
        lambda _, b: substitute(frozen, b),
        lambda _, b: substitute(frozen, b, True),
    )


def inverse(matrix: Square, frozen: Factors) -> Square:
    return solve(matrix, frozen, jnp.eye(len(matrix), dtype=matrix.dtype))


@custom_jvp
def logdet(matrix: Square, frozen: Factors) -> Float[Array, ""]:
    """`log |det matrix|`."""
    return jnp.sum(jnp.log(jnp.abs(dense.diagonal(frozen.upper))))


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple:
    return logdet(*primals), jnp.sum(inverse(*primals).T * tangents[0])
