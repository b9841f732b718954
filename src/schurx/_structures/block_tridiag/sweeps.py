"""Block Cholesky factorisation of a symmetric chain, in time linear in its length.

Each sweep is a scan over blocks. Cyclic reduction has a shallower dependency chain,
but does more than twice the arithmetic and compiles one level for each halving.
"""

from typing import NamedTuple

import einx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._numerics import dense
from ..._numerics.dense import stacked_matmul as times
from ..._numerics.long_scan import long_scan
from ..._numerics.promotion import custom_jvp

Blocks = Float[Array, "T d d"]
Series = Float[Array, "T d k"]


class Chain(NamedTuple):
    """Blocks on the diagonal, and the block below each. The last of those is zero."""

    diagonal: Blocks
    below: Blocks


def later(x: Array) -> Array:
    """Each entry moved one step on, after a zero."""
    return jnp.concatenate([jnp.zeros_like(x[:1]), x[:-1]])


def earlier(x: Array) -> Array:
    """Each entry moved one step back, before a zero."""
    return jnp.concatenate([x[1:], jnp.zeros_like(x[:1])])


def matmul(chain: Chain, x: Series) -> Series:
    beside = later(times(chain.below, x)) + times(chain.below.mT, earlier(x))
    return times(chain.diagonal, x) + beside


def diagonal(blocks: Blocks) -> Float[Array, " n"]:
    return einx.id("t d d -> (t d)", blocks)


def factorise(chain: Chain) -> Blocks:
    """The inverses `W` of the blocks on the diagonal of the Cholesky factor `L`.

    The blocks below them are `below Wᵀ`, which need no storing. `W` holds NaN unless
    the chain is definite.
    """

    def step(coupling: Array, now: tuple) -> tuple[Array, Array]:
        blocks, real = now
        schur = dense.symmetrize(blocks.diagonal - times(coupling, coupling.T))
        pivot = dense.cholesky(dense.add_diagonal(schur, ~real))
        whitener = dense.solve_lower(pivot, jnp.eye(len(pivot), dtype=pivot.dtype))
        return dense.solve_lower(pivot, blocks.below.T).T, whitener

    start, length = jnp.zeros_like(chain.diagonal[0]), len(chain.diagonal)
    with dense.unrolling(True):
        return long_scan(step, start, (chain, jnp.ones(length, bool)), length)


def root_matmul(chain: Chain, whiteners: Blocks, x: Series) -> Series:
    """`L x`."""
    with dense.unrolling(True):
        own = lax.map(lambda pair: dense.solve_lower(*pair), (whiteners, x))
    return own + later(times(chain.below, times(whiteners.mT, x)))


def solve_lower(chain: Chain, whiteners: Blocks, rhs: Series) -> Series:
    """`L⁻¹ rhs`."""

    def step(carried: Array, inputs: tuple) -> tuple[Array, Array]:
        below, W, b = inputs
        x = times(W, b - carried)
        return times(below, times(W.T, x)), x

    inputs = chain.below, whiteners, rhs
    return long_scan(step, jnp.zeros_like(rhs[0]), inputs, len(rhs))


def solve_upper(chain: Chain, whiteners: Blocks, rhs: Series) -> Series:
    """`L⁻ᵀ rhs`."""

    def step(following: Array, inputs: tuple) -> tuple[Array, Array]:
        below, W, b = inputs
        x = times(W.T, b - times(W, times(below.T, following)))
        return x, x

    inputs = chain.below, whiteners, rhs
    return long_scan(step, jnp.zeros_like(rhs[0]), inputs, len(rhs), reverse=True)


def solve(chain: Chain, whiteners: Blocks, rhs: Series) -> Series:
    return solve_upper(chain, whiteners, solve_lower(chain, whiteners, rhs))


def selected_inverse(chain: Chain, whiteners: Blocks) -> Chain:
    """The inverse's blocks where the chain has blocks, by Takahashi's recursion."""

    def step(following: Array, inputs: tuple) -> tuple[Array, Chain]:
        below, W = inputs
        gain = times(times(below, W.T), W)
        cross = -times(following, gain)
        own = times(W.T, W) - times(gain.T, cross)
        return own, Chain(own, cross)

    start, inputs = jnp.zeros_like(whiteners[0]), (chain.below, whiteners)
    return long_scan(step, start, inputs, len(whiteners), reverse=True)


def sandwich(
    chain: Chain, whiteners: Blocks, other: Chain, scale: Float[Array, "T d 1"]
) -> Float[Array, "T d"]:
    """`diag(Bᵀ chain⁻¹ B)`, where `B` is `other` with its rows times `scale`.

    A column of `B` spans three blocks, so this needs the inverse two blocks out.
    """
    own, next_ = selected_inverse(chain, whiteners)
    gains = times(times(chain.below, whiteners.mT), whiteners)
    second = -times(earlier(next_), gains)
    before = later(scale * other.below.mT)
    here, after = scale * other.diagonal, earlier(scale) * other.below
    terms = (
        before * times(later(own), before)
        + here * (times(own, here) + 2 * times(later(next_), before))
        + after * (times(earlier(own), after) + 2 * times(next_, here))
        + after * 2 * times(later(second), before)
    )
    return jnp.sum(terms, axis=1)


@custom_jvp
def live_factor(chain: Chain, whiteners: Blocks) -> Blocks:
    """The frozen `whiteners` as a function of `chain`."""
    return whiteners


@live_factor.defjvp
def _live_factor_jvp(primals: tuple, tangents: tuple) -> tuple[Blocks, Blocks]:
    return jax.jvp(factorise, primals[:1], tangents[:1])


def inverse_trace(chain: Chain, whiteners: Blocks, other: Chain) -> Float[Array, ""]:
    """`tr(chain⁻¹ other)`."""
    inverse = selected_inverse(chain, live_factor(chain, whiteners))
    return jnp.sum(inverse.diagonal * other.diagonal + 2 * inverse.below * other.below)


@custom_jvp
def logdet(chain: Chain, whiteners: Blocks) -> Float[Array, ""]:
    return -2 * jnp.sum(jnp.log(diagonal(whiteners)))


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    chain, whiteners = primals
    return logdet(chain, whiteners), inverse_trace(chain, whiteners, tangents[0])
