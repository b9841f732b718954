"""The lazy inverse, and its marginals."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, PRNGKeyArray

from ..._core.algebra import guarded, scale
from ..._core.factor import NOT_DEFINITE, Columns, Factor, Need, Scalar, Vector
from ..._core.operator import Operator
from ..._core.refusal import require
from ..._core.restriction import Masked, masked
from ..._core.selection import Mask, Selection

PINNED = "The covariance is singular, because some variables are known exactly."


def invert(operator: Operator) -> Operator:
    return operator.inverse() or Inverse(operator)


class Inverse(Operator):
    """`precision⁻¹`.

    Variables outside `free` are pinned. They have no variance, and the precision holds
    the identity in their rows and columns.
    """

    precision: Operator
    free: Bool[Array, " n"] | None = None
    declared: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.precision.shape

    @property
    def dtype(self) -> np.dtype:
        return self.precision.dtype

    @property
    def symmetric(self) -> bool:
        return self.declared or self.precision.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.declared or self.precision.semidefinite

    def _precision_factor(self) -> Factor:
        return self.precision.factor(
            Need.DEFINITE if self.declared else Need.INVERTIBLE
        )

    def unpinned(self, x: Array) -> Array:
        """`x` with zeros in the pinned rows."""
        return x if self.free is None else (x.T * self.free).T

    def verify_no_pins(self) -> Scalar | float:
        return 1.0 if self.free is None else require(self.free, PINNED)

    def matmul(self, x: Columns) -> Columns:
        return self.unpinned(self._precision_factor().solve(x))

    def transpose(self) -> Operator:
        return self if self.symmetric else Inverse(self.precision.transpose())

    def diagonal(self) -> Vector:
        factor = self._precision_factor()
        return self.unpinned(factor.inverse_diagonal())

    def variance(self) -> Vector:
        return self.promised().diagonal()

    def inverse(self) -> Operator:
        return guarded(self.precision, self.verify_no_pins())

    def scaled(self, scalar: Scalar) -> Operator | None:
        if self.free is None:
            return Inverse(scale(self.precision, 1 / scalar), None, self.declared)
        if isinstance(self.precision, Masked):  # Its masked rows are the pins.
            inner = scale(self.precision.parent, 1 / scalar)
            return Inverse(
                dataclasses.replace(self.precision, parent=inner), self.free, True
            )
        precision = masked(scale(self.precision, 1 / scalar), Mask(self.free))
        return Inverse(precision, self.free, True)

    def promised(self) -> Operator:
        return Inverse(self.precision.promised(), self.free, True)

    def masked(self, mask: Mask) -> Operator:
        return Marginal(self, mask, 1.0)

    def verify_symmetric(self, rows: Selection | None = None) -> Scalar | float:
        return self.precision.verify_symmetric()

    def factor(self, need: Need) -> Factor:
        return InverseFactor(
            self.inverse(), need is Need.INVERTIBLE and not self.declared
        )

    def logdet(self) -> Scalar:
        return -self.inverse().logdet()

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        factor = self.precision.factor(Need.DEFINITE)
        draws = factor.draw_inverse(key, count)
        if draws is None:
            draws = factor.solve(self.precision.draw(key, count))
        return self.unpinned(draws)

    def plan(self) -> str:
        return f"precision form, never inverted; {self.precision.plan()}"


class InverseFactor(Factor):
    """Solving is a product with the precision, which only `logdet` factorises."""

    precision: Operator
    general: bool = eqx.field(static=True)

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.precision.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        return self.precision.matmul(rhs)

    def logdet(self) -> Scalar:
        need = Need.INVERTIBLE if self.general else Need.DEFINITE
        return -self.precision.factor(need).logdet()

    def inverse_diagonal(self) -> Vector:
        return self.precision.diagonal()


class Marginal(Masked):
    """The kept block of an inverse, whose own inverse is a Schur complement."""

    def factor(self, need: Need) -> Factor:
        assert isinstance(self.parent, Inverse)
        keep, precision = self.mask.keep, self.parent.precision
        hidden = masked(precision, Mask(~keep)).factor(Need.DEFINITE)
        valid: Scalar | float = 1.0
        if self.parent.free is not None:
            valid = require(self.parent.free | ~keep, NOT_DEFINITE)
        return MarginalFactor(precision, hidden, valid * keep.astype(self.dtype))

    def plan(self) -> str:
        return f"Schur complement of the precision; {self.parent.plan()}"


class MarginalFactor(Factor):
    precision: Operator
    hidden: Factor
    keep: Vector

    @property
    def diagonal_like(self) -> jax.ShapeDtypeStruct:
        return self.precision.in_structure()

    def solve(self, rhs: Columns) -> Columns:
        keep = self.keep[:, None]
        pull = (1 - keep) * self.precision.matmul(keep * rhs)
        field = keep * rhs - self.hidden.solve(pull)
        return keep * self.precision.matmul(field) + (1 - keep) * rhs

    def logdet(self) -> Scalar:
        whole = self.precision.factor(Need.DEFINITE).logdet()
        return self.hidden.logdet() - whole + 0 * jnp.sum(self.keep)
