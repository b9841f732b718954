"""A matrix that is known to be zero before any value is seen."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from . import rules
from .diagonal import Diagonal
from .factor import Columns, Scalar, Vector
from .operator import Operator
from .rows import Rows


class Zero(Operator):
    """The base of a covariance of low rank, whose root then has few columns."""

    size: int = eqx.field(static=True)
    element_type: np.dtype = eqx.field(static=True)
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.size, self.size

    @property
    def dtype(self) -> np.dtype:
        return self.element_type

    @property
    def semidefinite(self) -> bool:
        return True

    def matmul(self, x: Columns) -> Columns:
        return jnp.zeros_like(x)

    def transpose(self) -> Operator:
        return self

    def diagonal(self) -> Vector:
        return jnp.zeros(self.size, self.dtype)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return jnp.zeros((len(rows), len(columns)), self.dtype)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return jnp.zeros(len(rows), self.dtype)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        return Zero(len(rows), self.dtype) if rows is columns else None

    def masked(self, mask: Rows) -> Operator | None:
        return with_values(self).masked(mask)

    def scaled(self, scalar: Scalar) -> Operator:
        return self

    def astype(self, dtype: DTypeLike) -> Operator:
        return Zero(self.size, jnp.dtype(dtype))


def with_values(operator: Operator) -> Operator:
    """Any operator as it is, but `Zero` as a diagonal, whose methods then apply."""
    if not isinstance(operator, Zero):
        return operator
    return Diagonal(jnp.zeros((), operator.dtype), operator.size, True)


@rules.sums.register(Zero, Operator, priority=300)
def _add(zero: Zero, other: Operator) -> Operator:
    return other


@rules.congruences.register(Operator, Zero, priority=300)
def _transform(transform: Operator, zero: Zero) -> Operator:
    return Zero(transform.shape[0], zero.dtype)
