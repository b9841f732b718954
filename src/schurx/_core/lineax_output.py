"""The answers to what lineax asks of an operator before it solves with it."""

import jax.numpy as jnp
import lineax as lx
from jaxtyping import Array

from .general import densified
from .operator import Operator, diagonal_of


def _tridiagonal(operator: Operator) -> tuple[Array, Array, Array]:
    matrix = densified(operator)
    return jnp.diagonal(matrix), jnp.diagonal(matrix, -1), jnp.diagonal(matrix, 1)


for _unchanged in (lx.linearise, lx.materialise, lx.conj):
    _unchanged.register(Operator, lambda operator: operator)
for _unclaimed in (
    lx.is_diagonal,
    lx.is_tridiagonal,
    lx.is_lower_triangular,
    lx.is_upper_triangular,
    lx.has_unit_diagonal,
    lx.is_negative_semidefinite,
):
    _unclaimed.register(Operator, lambda operator: False)
lx.is_symmetric.register(Operator, lambda operator: operator.symmetric)
lx.is_positive_semidefinite.register(
    Operator, lambda operator: operator.semidefinite or operator._stored is not None
)
lx.diagonal.register(Operator, diagonal_of)
lx.tridiagonal.register(Operator, _tridiagonal)
