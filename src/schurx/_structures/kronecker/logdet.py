"""The log-determinant of a sum of Kronecker products, on a frozen eigenbasis."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics.loops import total
from ..._numerics.promotion import custom_jvp
from .eigenbasis import (
    Eigenbasis,
    Terms,
    hadamard,
    matmul,
    outer,
    product,
    rotated,
)


@custom_jvp
def logdet(terms: Terms, basis: Eigenbasis) -> Float[Array, ""]:
    """`log det M`, with first and second derivatives. A third raises."""
    return jnp.sum(jnp.log(basis.spectrum)) + basis.log_volume


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    slopes = jax.tree.map(
        lambda G, dF: jnp.sum(G * dF), _logdet_gradient(*primals), tangents[0]
    )
    return logdet(*primals), total(jax.tree.leaves(slopes))


@custom_jvp
def _logdet_gradient(terms: Terms, basis: Eigenbasis) -> Terms:
    def from_values(values: Terms) -> Array:
        return jnp.sum(jnp.log(basis._replace(values=values).spectrum))

    def rotate_back(F: Array, V: Array, slope: Array) -> Array:
        return product(V * slope, V.T) if F.ndim else jnp.sum(slope)

    slopes = jax.grad(from_values)(basis.values)
    return tuple(
        tuple(map(rotate_back, term, basis.vectors, slope))
        for term, slope in zip(terms, slopes, strict=True)
    )


def _logdet_expansion(change: Terms, basis: Eigenbasis) -> Float[Array, ""]:
    """`log det` to second order in a change of the terms, up to a constant.

    With `D` the spectrum and `X = D⁻¹ Vᵀ M V`, which is `I` at no change,
    `log det X ≈ 2 tr X − ½ tr X² − 3n/2`.
    """

    def moved(values: Array, dF: Array) -> Array:
        return jnp.diag(values) + dF if dF.ndim else values[0] + dF

    def diagonal(F: Array, values: Array) -> Array:
        return jnp.diagonal(F) if F.ndim else jnp.full_like(values, F)

    terms = [
        tuple(map(moved, values, rotated(term, basis)))
        for values, term in zip(basis.values, change, strict=True)
    ]
    weights = 1 / basis.spectrum[..., None]
    linear = total(outer(map(diagonal, term, basis.values[0])) for term in terms)
    squares = tuple(tuple(map(hadamard, s, t)) for s in terms for t in terms)
    return jnp.sum(weights * (2 * linear[..., None] - matmul(squares, weights) / 2))


@custom_jvp
def _last_order(terms: Terms) -> Terms:
    return terms


@_last_order.defjvp
def _last_order_jvp(primals: tuple, tangents: tuple) -> tuple:
    raise NotImplementedError(
        "The log-determinant of a sum of Kronecker products has first and second "
        "derivatives only. For higher orders, pass the operator's `.as_matrix()`."
    )


@_logdet_gradient.defjvp
def _logdet_gradient_jvp(primals: tuple, tangents: tuple) -> tuple[Terms, Terms]:
    terms, basis = primals
    no_change = jax.tree.map(lambda F: F - lax.stop_gradient(F), _last_order(terms))
    gradient = jax.grad(functools.partial(_logdet_expansion, basis=basis))
    _, curvature = jax.jvp(gradient, (no_change,), (tangents[0],))
    return _logdet_gradient(terms, basis), curvature
