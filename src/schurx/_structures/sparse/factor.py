"""The Cholesky factor of a sparse matrix."""

import functools
from typing import TYPE_CHECKING

from jax import lax
from jaxtyping import Array, Float, PRNGKeyArray

from ..._core import general
from ..._core.factor import (
    Columns,
    Need,
    RegularisedFactor,
    Scalar,
    Vector,
    implicit_solve,
    regularise,
)
from ..._numerics import roundoff
from .indexing import opaque
from .pattern import Pattern
from .supernodal import cholesky, sweeps
from .supernodal.plan import Plan, analyse
from .supernodal.sweeps import Panels

if TYPE_CHECKING:
    from .operator import Sparse


@functools.lru_cache(maxsize=8)
def plan_of(pattern: Pattern) -> Plan:
    return analyse(pattern.shape[0], pattern.rows, pattern.cols)


def _plan(matrix: "Sparse") -> Plan:
    return opaque(plan_of(matrix.pattern))


def described(pattern: Pattern) -> str:
    plan = plan_of(pattern)
    return (
        f"sparse Cholesky of {len(pattern):,} entries, which fill to "
        f"{plan.entries:,}, in {len(plan.batches)} batches of dense blocks"
    )


class SparseFactor(RegularisedFactor):
    """The Cholesky factor of a sparse matrix, which carries the derivatives."""

    matrix: "Sparse"
    frozen: Panels

    @classmethod
    def of(cls, matrix: "Sparse", need: Need) -> "SparseFactor":
        plan, fixed = _plan(matrix), lax.stop_gradient(matrix.replace())
        magnitude = roundoff.units_of(roundoff.magnitude_of(fixed.diagonal()))
        least = roundoff.least_eigenvalue(matrix.dtype, 1)
        share = general.share_rounded(matrix, magnitude)

        def attempt(level: Scalar) -> tuple[Panels, Array]:
            shifted = (
                fixed.plus_diagonal(level * magnitude) if need.allows_jitter else fixed
            )
            panels = sweeps.eliminate(plan, shifted.values)
            return panels, cholesky.is_definite(plan, magnitude, panels, least, share)

        symmetric = general.verified(matrix, Need.SYMMETRIC)
        panels, level, valid = regularise(need, attempt, matrix.dtype)
        return cls(level * magnitude, symmetric * valid, matrix.replace(), panels)

    def _shifted(self) -> "Sparse":
        return self.matrix.plus_diagonal(self.jitter)

    def _live(self) -> tuple[Plan, Panels]:
        plan = _plan(self.matrix)
        return plan, cholesky.live(plan, self._shifted().values, self.frozen)

    def solve(self, rhs: Columns) -> Columns:
        plan = _plan(self.matrix)
        return self.valid * implicit_solve(
            self._shifted().matmul,
            lambda b: sweeps.substitute(plan, self.frozen, b),
            rhs,
        )

    def logdet(self) -> Scalar:
        plan = _plan(self.matrix)
        return self.valid * cholesky.logdet(plan, self._shifted().values, self.frozen)

    def inverse_entries(self) -> Float[Array, " nnz"]:
        """The inverse on the matrix's pattern."""
        return self.valid * sweeps.invert_selected(*self._live())[1]

    def inverse_diagonal(self) -> Vector:
        return self.valid * sweeps.invert_selected(*self._live())[0]

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.valid * sweeps.substitute_back(
            *self._live(), self.white(key, count)
        )

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.matrix.matmul(self.draw_inverse(key, count))
