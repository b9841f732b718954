"""Python's arithmetic on an operator, with lineax's operators or with arrays."""

import numbers
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import lineax as lx
import numpy as np
from jaxtyping import Array

from . import rules
from .arrays import float_array
from .module import Module

if TYPE_CHECKING:
    from .operator import Operator


def _shape_of(operator: lx.AbstractLinearOperator) -> tuple[int, int]:
    return operator.out_size(), operator.in_size()


class Arithmetic(Module, lx.AbstractLinearOperator):
    """lineax checks the operands, and its lazy result then becomes one of ours."""

    # NumPy then leaves `number * operator` and `array + operator` to us.
    __array_ufunc__ = None

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("An operator is lazy. Call `.as_matrix()` for its entries.")

    def _operand(self, other: Any) -> Array:
        return float_array(other, "other", self.out_structure().dtype)

    def _scalar(self, scalar: Any) -> Any:
        """lineax judges the rest, and would wrap a large integer."""
        whole = isinstance(scalar, numbers.Integral) or (
            isinstance(scalar, np.ndarray) and scalar.dtype.kind in "iu"
        )
        return self._operand(scalar) if whole else scalar

    def __add__(self, other: Any) -> "Operator":
        lazy, shape = isinstance(other, lx.AbstractLinearOperator), _shape_of(self)
        if (theirs := _shape_of(other) if lazy else np.shape(other)) != shape:
            advice = " For a variance on the diagonal, use `add_noise`."
            raise ValueError(
                f"Cannot add shape {theirs} to an operator of shape {shape}."
                + advice * (len(theirs) < 2)
            )
        if lazy:
            return rules.conversions(super().__add__(other), None)
        return rules.sums(self, self._operand(other))

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Operator":
        lazy = isinstance(other, lx.AbstractLinearOperator)
        return self + -(other if lazy else self._operand(other))

    def __rsub__(self, other: Any) -> "Operator":
        return -self + other

    def __neg__(self) -> "Operator":
        return self * -1

    def __mul__(self, scalar: Any) -> "Operator":
        return rules.conversions(super().__mul__(self._scalar(scalar)), None)

    def __truediv__(self, scalar: Any) -> "Operator":
        return rules.conversions(super().__truediv__(self._scalar(scalar)), None)

    def __matmul__(self, other: Any) -> Any:
        if isinstance(other, lx.AbstractLinearOperator):
            return rules.conversions(super().__matmul__(other), None)
        columns = self._operand(other)
        return (
            jax.vmap(self.mv, 1, 1)(columns) if columns.ndim == 2 else self.mv(columns)
        )

    def __rmatmul__(self, other: Any) -> Array:
        return (self.T @ self._operand(other).T).T
