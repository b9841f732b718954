"""The dense kernel: eliminate the pivots of a stack of fronts."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap
from jaxtyping import Array, Float

Stack = Float[Array, "count width size"]


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def mirror(upper: Float[Array, "count w w"]) -> Float[Array, "count w w"]:
    """The symmetric matrices with these upper triangles."""
    step = jnp.arange(upper.shape[-1])
    return jnp.where(step[:, None] <= step, upper, upper.mT)


def _reduce(panel: Array) -> Array:
    width, size = panel.shape[-2:]
    # Transposed, a panel is already in LAPACK's column-major layout.
    lower = lax.linalg.cholesky(panel[..., :width].mT, symmetrize_input=False)
    identity = jnp.eye(width, size, dtype=panel.dtype)
    rhs = jnp.where(jnp.arange(size) < width, identity, panel)
    return lax.linalg.triangular_solve(lower, rhs.mT, lower=True, transpose_a=True).mT


def _reduce_in_turn(panels: Stack) -> Stack:
    # On a CPU, a batched LAPACK call holds one of XLA's threads while it waits for the
    # others, so a few at once deadlock. Single matrices run on the calling thread.
    return _reduce(panels) if len(panels) == 1 else lax.map(_reduce, panels)


@custom_vmap
def _reduce_stack(panels: Stack) -> Stack:
    return lax.platform_dependent(panels, cpu=_reduce_in_turn, default=_reduce)


@_reduce_stack.def_vmap
def _reduce_stacks(size: int, batched: list, panels: Array) -> tuple[Array, bool]:
    return _reduce_stack(lax.collapse(panels, 0, 2)).reshape(panels.shape), True


@jax.custom_jvp
def reduce_panels(panels: Stack) -> Stack:
    """`[F₁₁ F₁₂]` to `L⁻¹ [I F₁₂]`, where `F₁₁ = L Lᵀ`; NaN if there is no such L.

    Only the upper triangle of F₁₁ is read. With L⁻¹ at hand, every later pass and
    every derivative is made of matrix products alone.
    """
    return _reduce_stack(panels)


@reduce_panels.defjvp
def _reduce_panels_jvp(primals: tuple, tangents: tuple) -> tuple[Stack, Stack]:
    reduced, (change,) = reduce_panels(*primals), tangents
    width, size = reduced.shape[-2:]
    inverse = reduced[..., :width]
    # L⁻¹ dL is the lower triangle of L⁻¹ dF₁₁ L⁻ᵀ, with its diagonal halved.
    half = jnp.tri(width, dtype=reduced.dtype) - jnp.eye(width, dtype=reduced.dtype) / 2
    turn = half * matmul(inverse, matmul(mirror(change[..., :width]), inverse.mT))
    direct = matmul(inverse, jnp.where(jnp.arange(size) < width, 0, change))
    return reduced, direct - matmul(turn, reduced)
