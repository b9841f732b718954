"""Lineax operators that we know only by their products."""

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from .._numerics import roundoff, sizes
from . import rules
from .dense import Dense
from .factor import Columns
from .general import densified
from .operator import Operator
from .products import congruence


class Foreign(Operator):
    """A function, a Jacobian or another lineax operator, perhaps transposed."""

    operator: lx.AbstractLinearOperator
    dimensions: tuple[int, int] = eqx.field(static=True)
    element_type: np.dtype = eqx.field(static=True)
    transposed: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.dimensions[::-1] if self.transposed else self.dimensions

    @property
    def dtype(self) -> np.dtype:
        return self.element_type

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        operator = _transposed(self.operator) if self.transposed else self.operator
        wanted = operator.in_structure()

        def product(column: Array) -> Array:
            result = operator.mv(column.reshape(wanted.shape).astype(wanted.dtype))
            return result.reshape(-1).astype(self.dtype)

        return jax.vmap(product, 1, 1)(x)

    def transpose(self) -> Operator:
        return self.replace(transposed=not self.transposed)

    def astype(self, dtype: DTypeLike) -> Operator:
        return self.replace(element_type=jnp.dtype(dtype))


def _transposed(operator: lx.AbstractLinearOperator) -> lx.AbstractLinearOperator:
    """lineax converts the closure of a transposed function, which a mesh breaks."""
    functions = lx.FunctionLinearOperator | lx.JacobianLinearOperator
    if not isinstance(operator, functions) or lx.is_symmetric(operator):
        return operator.transpose()
    if isinstance(operator, lx.JacobianLinearOperator):
        pull = jax.vjp(lambda x: operator.fn(x, operator.args), operator.x)[1]
    else:
        given = operator.in_structure()
        pull = jax.linear_transpose(operator.mv, jnp.zeros(given.shape, given.dtype))
    return lx.FunctionLinearOperator(
        lambda y: pull(y)[0], operator.out_structure(), closure_convert=False
    )


def product_epsilon(operator: Operator) -> float:
    """One rounding of a product. A function keeps its own type in a wider attempt."""
    own = (
        operator.operator.in_structure() if isinstance(operator, Foreign) else operator
    )
    parts = map(product_epsilon, operator.children())
    return max([roundoff.arithmetic_epsilon(jnp.result_type(own.dtype, 0.0)), *parts])


def formed_if_short(transform: Operator, cov: Operator) -> Operator:
    """A short side makes a map cheaper to form than to apply again and again."""
    short = sizes.is_small(min(transform.shape)) or isinstance(cov, Dense)
    formed = isinstance(transform, Foreign) and short
    return Dense(densified(transform)) if formed else transform


@rules.congruences.register(Foreign, priority=10)
def _transform(transform: Foreign, cov: Operator) -> Operator | None:
    formed = formed_if_short(transform, cov)
    return None if formed is transform else congruence(formed, cov)
