"""Lineax's own operators, rewritten as ours so that the rule tables can see them."""

from typing import Any

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np

from . import rules
from .algebra import add, scale
from .dense import Dense
from .diagonal import Diagonal
from .foreign import Foreign
from .inputs import as_array, as_operator, convert
from .operator import Operator
from .products import multiply


@convert.register(lx.AbstractLinearOperator)
def _by_products(
    value: lx.AbstractLinearOperator, name: str, dtype: np.dtype
) -> Operator:
    for side in (value.in_structure(), value.out_structure()):
        if not isinstance(side, jax.ShapeDtypeStruct) or side.ndim > 1:
            raise TypeError(
                f"`{name}` acts on {side}, but it must act on flat vectors, not on "
                "pytrees. See `jax.flatten_util.ravel_pytree`."
            )
        if jnp.issubdtype(side.dtype, jnp.complexfloating):
            raise TypeError(f"`{name}` has dtype {side.dtype}, but it must be real.")
    return Foreign(value, (value.out_size(), value.in_size()), dtype)


@convert.register(lx.MatrixLinearOperator)
def _matrix(value: lx.MatrixLinearOperator, name: str, dtype: np.dtype) -> Operator:
    entries = as_array(value.matrix, name, dtype, (None, None))
    declared = lx.positive_semidefinite_tag in value.tags
    if lx.diagonal_tag in value.tags:
        return Diagonal(jnp.diagonal(entries), None, declared)
    return Dense(entries, declared)


@convert.register(lx.PyTreeLinearOperator)
@convert.register(lx.FunctionLinearOperator)
@convert.register(lx.JacobianLinearOperator)
@convert.register(lx.TaggedLinearOperator)
def _with_tags(value: Any, name: str, dtype: np.dtype) -> Operator:
    operator = _by_products(value, name, dtype)
    if lx.diagonal_tag in value.tags:
        operator = Diagonal(as_array(lx.diagonal(value).ravel(), name, dtype))
    elif isinstance(value, lx.TaggedLinearOperator):
        operator = convert(value.operator, name, dtype)
    elif isinstance(value, lx.PyTreeLinearOperator):
        operator = Dense(as_array(value.as_matrix(), name, dtype))
    return (
        operator.promised() if lx.positive_semidefinite_tag in value.tags else operator
    )


@convert.register(lx.DiagonalLinearOperator)
def _diagonal(value: lx.DiagonalLinearOperator, name: str, dtype: np.dtype) -> Operator:
    if not isinstance(value.diagonal, jax.Array):
        _by_products(value, name, dtype)
    return Diagonal(as_array(jnp.atleast_1d(value.diagonal), name, dtype, (None,)))


@convert.register(lx.IdentityLinearOperator)
def _identity(value: lx.IdentityLinearOperator, name: str, dtype: np.dtype) -> Operator:
    operator = _by_products(value, name, dtype)
    rows, columns = operator.shape
    return Diagonal(jnp.ones((), dtype), rows, True) if rows == columns else operator


@convert.register(lx.AddLinearOperator)
@convert.register(lx.ComposedLinearOperator)
def _pair(value: Any, name: str, dtype: np.dtype) -> Operator:
    combine = add if isinstance(value, lx.AddLinearOperator) else multiply
    return combine(
        *(convert(x, name, dtype) for x in (value.operator1, value.operator2))
    )


@convert.register(lx.MulLinearOperator)
@convert.register(lx.DivLinearOperator)
def _scaling(value: Any, name: str, dtype: np.dtype) -> Operator:
    scalar = as_array(value.scalar, name, dtype, ())
    scalar = scalar if isinstance(value, lx.MulLinearOperator) else 1 / scalar
    return scale(convert(value.operator, name, dtype), scalar)


@convert.register(lx.NegLinearOperator)
def _negation(value: lx.NegLinearOperator, name: str, dtype: np.dtype) -> Operator:
    return scale(convert(value.operator, name, dtype), -1.0)


@rules.conversions.register(lx.AbstractLinearOperator)
def _result_of_arithmetic(value: lx.AbstractLinearOperator, _: None) -> Operator:
    return as_operator(value, "operator")
