"""The Cholesky factor of a sparse matrix."""

import functools
from typing import TYPE_CHECKING

import jax.numpy as jnp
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
from ..._numerics.batching import proven_or
from .indexing import opaque, take
from .pattern import Pattern
from .supernodal.cholesky import Frozen, is_definite, rounding_of
from .supernodal.plan import Plan, analyse
from .supernodal.sweeps import Store

if TYPE_CHECKING:
    from .operator import Sparse


@functools.lru_cache(maxsize=8)
def plan_of(pattern: Pattern) -> Plan:
    return analyse(pattern.shape[0], pattern.rows, pattern.cols)


def _plan(matrix: "Sparse") -> Plan:
    return opaque(plan_of(matrix.pattern))


def described(pattern: Pattern) -> str:
    plan = plan_of(pattern)
    sides = " and ".join(str(tiling.side) for tiling in plan.tilings)
    return (
        f"sparse Cholesky of {len(pattern):,} entries, which fill to "
        f"{plan.entries:,}, in dense tiles of side {sides}"
    )


def _dominates(matrix: "Sparse", margin: Vector) -> Array:
    """Whether the diagonal outweighs the rest of each row, by this share of itself."""
    return jnp.all(matrix.absolute_row_sums() < (2 - margin) * matrix.diagonal())


class SparseFactor(RegularisedFactor):
    """The Cholesky factor of a sparse matrix, which carries the derivatives."""

    matrix: "Sparse"
    store: Store

    @classmethod
    def of(cls, matrix: "Sparse", need: Need) -> "SparseFactor":
        plan, fixed = _plan(matrix), lax.stop_gradient(matrix.replace())
        magnitude = roundoff.units_of(roundoff.magnitude_of(fixed.diagonal()))
        least = roundoff.least_eigenvalue(matrix.dtype, 1)
        rounding = rounding_of(plan, matrix.dtype, least)
        rounding *= general.share_rounded(matrix, magnitude)

        def attempt(level: Scalar) -> tuple[Store, Array]:
            shifted = (
                fixed.plus_diagonal(level * magnitude) if need.allows_jitter else fixed
            )
            frozen = Frozen.of(plan, shifted.values)
            return frozen.store, proven_or(
                _dominates(shifted, 4 * rounding),
                lambda: is_definite(frozen, magnitude, rounding),
            )

        symmetric = general.verified(matrix, Need.SYMMETRIC)
        store, level, valid = regularise(need, attempt, matrix.dtype)
        return cls(level * magnitude, symmetric * valid, matrix.replace(), store)

    def _shifted(self) -> "Sparse":
        return self.matrix.plus_diagonal(self.jitter)

    def _frozen(self) -> Frozen:
        return Frozen(_plan(self.matrix), lax.stop_gradient(self.store))

    def solve(self, rhs: Columns) -> Columns:
        return self.valid * implicit_solve(
            self._shifted().matmul, self._frozen().solve, rhs
        )

    def logdet(self) -> Scalar:
        return self.valid * self._frozen().logdet(self._shifted().values)

    def inverse_entries(self) -> Float[Array, " nnz"]:
        """The inverse on the matrix's pattern."""
        return self.valid * self._frozen().inverse(self._shifted().values)

    def inverse_diagonal(self) -> Vector:
        return take(self.inverse_entries(), opaque(self.matrix.pattern.diagonal))

    def draw_inverse(self, key: PRNGKeyArray, count: int) -> Columns:
        white = self.white(key, count)
        return self.valid * self._frozen().colour(self._shifted().values, white)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.matrix.matmul(self.draw_inverse(key, count))
