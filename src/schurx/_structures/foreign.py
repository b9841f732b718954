"""Lineax operators that we know only by their products."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._core import rules
from .._core.algebra import congruence
from .._core.factor import Columns, Need, Scalar
from .._core.operator import Operator
from .dense import Dense

# A side this short makes the matrix cheaper to form than to apply again and again.
_SHORT = 256


class Foreign(Operator):
    """A function, a Jacobian or another lineax operator, perhaps transposed."""

    operator: lx.AbstractLinearOperator
    sizes: tuple[int, int] = eqx.field(static=True)
    element_type: np.dtype = eqx.field(static=True)
    transposed: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return (self.sizes[1], self.sizes[0]) if self.transposed else self.sizes

    @property
    def dtype(self) -> np.dtype:
        return self.element_type

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        operator = self.operator.transpose() if self.transposed else self.operator
        wanted = operator.in_structure()

        def product(column: Array) -> Array:
            result = operator.mv(column.reshape(wanted.shape).astype(wanted.dtype))
            return result.reshape(-1).astype(self.dtype)

        return jax.vmap(product, 1, 1)(x)

    def transpose(self) -> Operator:
        return Foreign(self.operator, self.sizes, self.dtype, not self.transposed)

    def astype(self, dtype: DTypeLike) -> Operator:
        return Foreign(self.operator, self.sizes, jnp.dtype(dtype), self.transposed)

    def logdet(self) -> Scalar:
        return self.factor(Need.INVERTIBLE).logdet()


@rules.congruences.register(Foreign, priority=10)
def _transform(transform: Foreign, cov: Operator) -> Operator | None:
    if min(transform.shape) > _SHORT and not isinstance(cov, Dense):
        return None
    return congruence(Dense(transform.densified()), cov)
