"""Our factorisations, offered to `lineax.linear_solve`."""

from typing import Any

import lineax as lx

from .._core.factor import Vector
from .._core.inputs import as_square
from .._core.operator import Operator
from .functions import solve


class StructuredSolver(lx.AbstractLinearSolver):
    """A lineax solver that uses structure, where lineax's default would densify.

    `lineax.linear_solve` raises on a singular matrix even in compiled code. Use
    `schurx.solve` to get NaN there. To share a factor between solves, use `factorize`.

    Examples:
        >>> import jax.numpy as jnp, lineax as lx, schurx as sx
        >>> A = sx.LowRankUpdate(lx.DiagonalLinearOperator(jnp.ones(3)), jnp.ones(3))
        >>> solution = lx.linear_solve(A, jnp.full(3, 4.0), sx.StructuredSolver())
        >>> solution.value.round(6).tolist()
        [1.0, 1.0, 1.0]
    """

    def init(self, operator: lx.AbstractLinearOperator, options: dict) -> Operator:
        return as_square(operator, "operator")

    def compute(
        self, state: Operator, vector: Vector, options: dict
    ) -> tuple[Vector, lx.RESULTS, dict[str, Any]]:
        return (
            solve(state, vector.ravel()).reshape(vector.shape),
            lx.RESULTS.successful,
            {},
        )

    def transpose(self, state: Operator, options: dict) -> tuple[Operator, dict]:
        return state if state._stored else state.transpose(), options

    def conj(self, state: Operator, options: dict) -> tuple[Operator, dict]:
        return state, options

    def assume_full_rank(self) -> bool:
        return True
