"""The dense kernel: eliminate the pivots of a stack of fronts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

Pair = tuple[Float[Array, "count w w"], Float[Array, "count w reach"]]


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def mirror(upper: Float[Array, "count w w"]) -> Float[Array, "count w w"]:
    """The symmetric matrices with these upper triangles."""
    step = jnp.arange(upper.shape[-1])
    return jnp.where(step[:, None] <= step, upper, upper.mT)


def _reduce(pair: Pair) -> Pair:
    pivots, coupling = pair
    # Transposed, the blocks are already in LAPACK's layout. The bare primitive leaves
    # out a pass to clear the triangle that nothing reads, which is slow to compile.
    lower = lax.linalg.cholesky_p.bind(pivots.mT)

    def solve(rhs: Array) -> Array:
        return lax.linalg.triangular_solve(
            lower, rhs.mT, lower=True, transpose_a=True
        ).mT

    width = pivots.shape[-1]
    identity = (np if width <= 256 else jnp).eye(width, dtype=pivots.dtype)
    return solve(jnp.broadcast_to(identity, pivots.shape)), solve(coupling)


def _reduce_in_turn(pair: Pair) -> Pair:
    # On a CPU, a batched LAPACK call holds one of XLA's threads while it waits for the
    # others, so a few at once deadlock. Single matrices run on the calling thread.
    def step(i: Array, pair: Pair) -> Pair:
        at = {"axis": 0, "allow_negative_indices": False}
        one = jax.tree.map(
            lambda x: lax.dynamic_index_in_dim(x, i, keepdims=False, **at), pair
        )
        return jax.tree.map(
            lambda x, new: lax.dynamic_update_index_in_dim(x, new, i, **at),
            pair,
            _reduce(one),
        )

    count = len(pair[0])
    return _reduce(pair) if count == 1 else lax.fori_loop(0, count, step, pair)


@custom_vmap
def _reduce_stack(pair: Pair) -> Pair:
    return lax.platform_dependent(pair, cpu=_reduce_in_turn, default=_reduce)


@_reduce_stack.def_vmap
def _reduce_stacks(size: int, batched: list, pair: Pair) -> tuple[Pair, tuple]:
    shapes = [(size, *x.shape[-3:]) for x in pair]
    stacks = (lax.collapse(x, 0, 2) for x in map(jnp.broadcast_to, pair, shapes))
    inverse, coupling = map(jnp.reshape, _reduce_stack(tuple(stacks)), shapes)
    return (inverse, coupling), (True, True)


@jax.custom_jvp
def reduce_fronts(pair: Pair) -> Pair:
    """`(F₁₁, F₁₂)` to `(L⁻¹, L⁻¹F₁₂)`, where `F₁₁ = L Lᵀ`; NaN if there is no such L.

    Only the upper triangle of F₁₁ is read. With L⁻¹ at hand, every later pass and
    every derivative is made of matrix products alone.
    """
    return _reduce_stack(pair)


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
