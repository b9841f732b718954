"""The dense kernel: eliminate the pivots of a stack of fronts."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from ...._numerics import lapack
from ...._numerics.roundoff import full_precision

Pair = tuple[Float[Array, "count w w"], Float[Array, "count w reach"]]


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=full_precision())


def mirror(upper: Float[Array, "count w w"]) -> Float[Array, "count w w"]:
    """The symmetric matrices with these upper triangles."""
    step = jnp.arange(upper.shape[-1])
    return jnp.where(step[:, None] <= step, upper, upper.mT)


@jax.custom_jvp
def reduce_fronts(pair: Pair) -> Pair:
    """`(F₁₁, F₁₂)` to `(L⁻¹, L⁻¹F₁₂)`, where `F₁₁ = L Lᵀ`; NaN if there is no such L.

    Only the upper triangle of F₁₁ is read. With L⁻¹ at hand, every later pass and
    every derivative is made of matrix products alone.
    """
    return jax.vmap(lapack.reduce_front)(*pair)


@reduce_fronts.defjvp
def _reduce_fronts_jvp(primals: tuple, tangents: tuple) -> tuple[Pair, Pair]:
    inverse, coupling = reduce_fronts(*primals)
    ((pivots_change, coupling_change),) = tangents
    # L⁻¹ dL is the lower triangle of L⁻¹ dF₁₁ L⁻ᵀ, with its diagonal halved.
    step = jnp.arange(inverse.shape[-1], dtype=inverse.dtype)
    half = (1 + jnp.sign(step[:, None] - step)) / 2
    turn = half * matmul(inverse, matmul(mirror(pivots_change), inverse.mT))
    return (inverse, coupling), (
        -matmul(turn, inverse),
        matmul(inverse, coupling_change) - matmul(turn, coupling),
    )
