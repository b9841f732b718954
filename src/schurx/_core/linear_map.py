"""Public products and solves, which `jax.linear_transpose` must see as linear."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import jax.numpy as jnp
from jaxtyping import Array

from .._numerics import effort
from .._numerics.linear import linear
from .checked import checked
from .factor import Vector
from .general import times
from .refusal import Guard, guard_of, is_traced

if TYPE_CHECKING:
    from .operator import Operator


@functools.partial(checked, shortcuts=False)
def _guarded_product(operator: "Operator", vector: Vector) -> tuple[list[Array], Guard]:
    """NaN calls for a better method if there is one, unless it came from the vector.

    The product is in a list, so that only the guard decides whether the call failed.
    """
    product = times(operator, vector)
    if not effort.requested():
        return [product], jnp.ones(())
    return [product], jnp.where(jnp.all(jnp.isfinite(vector)), guard_of(product), 1)


def checked_product(operator: "Operator", vector: Vector) -> Vector:
    return _guarded_product(operator, vector)[0][0]


def as_linear_map(function: Callable, operator: "Operator", x: Array) -> Array:
    """`function(operator, x)`, whose transpose is the same of the transpose."""
    if effort.current() is not None or not is_traced(x):
        return function(operator, x)

    def transposed(operator: "Operator", x: Array) -> Array:
        other = operator if operator._stored else operator.transpose()
        return as_linear_map(function, other, x)

    return linear(function, transposed, operator, x)
