"""Our factorisations, offered to `lineax.linear_solve`."""

from typing import Any

import equinox as eqx
import jax
import lineax as lx

from .._core.factor import Factor, Need, Vector
from .._core.inputs import as_square


class _State(eqx.Module):
    factor: Factor
    transposed: bool = eqx.field(static=True)


class StructuredSolver(lx.AbstractLinearSolver):
    """A lineax solver that uses structure, where lineax's default would densify.

    `lineax.linear_solve` raises on a singular matrix even in compiled code. Use
    `schurx.solve` to get NaN there.

    Examples:
        >>> import jax.numpy as jnp, lineax as lx, schurx as sx
        >>> A = sx.LowRankUpdate(lx.DiagonalLinearOperator(jnp.ones(3)), jnp.ones(3))
        >>> solution = lx.linear_solve(A, jnp.full(3, 4.0), sx.StructuredSolver())
        >>> solution.value.round(6).tolist()
        [1.0, 1.0, 1.0]
    """

    def init(self, operator: lx.AbstractLinearOperator, options: dict) -> _State:
        return _State(as_square(operator, "operator").factor(Need.INVERTIBLE), False)

    def compute(
        self, state: _State, vector: Vector, options: dict
    ) -> tuple[Vector, lx.RESULTS, dict[str, Any]]:
        def solve(rhs: Vector) -> Vector:
            return state.factor.solve(rhs[:, None])[:, 0]

        value, pullback = jax.vjp(solve, vector)
        solution = pullback(vector)[0] if state.transposed else value
        return solution, lx.RESULTS.successful, {}

    def transpose(self, state: _State, options: dict) -> tuple[_State, dict]:
        return _State(state.factor, not state.transposed), options

    def conj(self, state: _State, options: dict) -> tuple[_State, dict]:
        return state, options

    def assume_full_rank(self) -> bool:
        return True
