"""Block Cholesky factorisation of a symmetric chain, in time linear in its length.

Each sweep is a scan over blocks. Cyclic reduction has a shallower dependency chain,
but does more than twice the arithmetic and compiles one level for each halving.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import einx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from . import dense
from .batching import as_one_kernel

Blocks = Float[Array, "T d d"]
Series = Float[Array, "T d k"]


class Chain(NamedTuple):
    """Blocks on the diagonal, and the block below each. The last of those is zero."""

    diagonal: Blocks
    below: Blocks


def _sweep(step: Callable, start: Array, inputs: Any, *, reverse: bool = False) -> Any:
    def run(start: Array, inputs: Any) -> Any:
        return lax.scan(step, start, inputs, reverse=reverse)[1]

    small = max(start.shape) <= dense.SMALL
    return (as_one_kernel(run) if small else run)(start, inputs)


def _each(blocks: Blocks, x: Series) -> Series:
    return jax.vmap(dense.matmul)(blocks, x)


def later(x: Array) -> Array:
    """Each entry moved one step on, after a zero."""
    return jnp.concatenate([jnp.zeros_like(x[:1]), x[:-1]])


def earlier(x: Array) -> Array:
    """Each entry moved one step back, before a zero."""
    return jnp.concatenate([x[1:], jnp.zeros_like(x[:1])])


def lower_matmul(chain: Chain, x: Series) -> Series:
    """The product with the diagonal blocks and those below them."""
    return _each(chain.diagonal, x) + later(_each(chain.below, x))


def matmul(chain: Chain, x: Series) -> Series:
    return lower_matmul(chain, x) + _each(chain.below.mT, earlier(x))


def cholesky(chain: Chain) -> Chain:
    """The block bidiagonal `L` with `L Lᵀ = chain`. NaN unless that is definite."""

    def step(coupling: Array, blocks: Chain) -> tuple[Array, Chain]:
        schur = blocks.diagonal - dense.matmul(coupling, coupling.T)
        pivot = dense.cholesky(dense.symmetrize(schur))
        coupling = dense.solve_lower(pivot, blocks.below.T).T
        return coupling, Chain(pivot, coupling)

    return _sweep(step, jnp.zeros_like(chain.diagonal[0]), chain)


def solve_lower(lower: Chain, rhs: Series, transpose: bool = False) -> Series:
    """`L⁻¹ rhs`, or `L⁻ᵀ rhs`."""

    def forward(carried: Array, inputs: tuple) -> tuple[Array, Array]:
        (pivot, coupling), b = inputs
        x = dense.solve_lower(pivot, b - carried)
        return dense.matmul(coupling, x), x

    def backward(following: Array, inputs: tuple) -> tuple[Array, Array]:
        (pivot, coupling), b = inputs
        x = dense.solve_lower(pivot, b - dense.matmul(coupling.T, following), True)
        return x, x

    step = backward if transpose else forward
    return _sweep(step, jnp.zeros_like(rhs[0]), (lower, rhs), reverse=transpose)


def solve_cholesky(lower: Chain, rhs: Series) -> Series:
    """`(L Lᵀ)⁻¹ rhs`."""
    return solve_lower(lower, solve_lower(lower, rhs), transpose=True)


def selected_inverse(lower: Chain) -> Chain:
    """The blocks of `(L Lᵀ)⁻¹` where the chain has blocks, by Takahashi's recursion."""

    def step(following: Array, blocks: Chain) -> tuple[Array, Chain]:
        identity = jnp.eye(len(following), dtype=following.dtype)
        whitener = dense.solve_lower(blocks.diagonal, identity)
        gain = dense.matmul(blocks.below, whitener)
        cross = -dense.matmul(following, gain)
        own = dense.matmul(whitener.T, whitener) - dense.matmul(gain.T, cross)
        return own, Chain(own, cross)

    return _sweep(step, jnp.zeros_like(lower.diagonal[0]), lower, reverse=True)


def inverse_trace(lower: Chain, other: Chain) -> Float[Array, ""]:
    """`tr((L Lᵀ)⁻¹ other)`."""
    inverse = selected_inverse(lower)
    return jnp.sum(inverse.diagonal * other.diagonal + 2 * inverse.below * other.below)


def diagonal(chain: Chain) -> Float[Array, " n"]:
    return einx.id("t d d -> (t d)", chain.diagonal)


@jax.custom_jvp
def live_factor(chain: Chain, lower: Chain) -> Chain:
    """The frozen factor `lower` as a function of `chain`."""
    return lower


@live_factor.defjvp
def _live_factor_jvp(primals: tuple, tangents: tuple) -> tuple[Chain, Chain]:
    chain, lower = primals
    # The frozen factor may hold a jitter, which its own product includes.
    below = _each(lower.below, lower.diagonal.mT)
    squares = (_each(blocks, blocks.mT) for blocks in lower)
    factored = Chain(next(squares) + later(next(squares)), below)
    moving = jax.tree.map(lambda a, b: a + (b - lax.stop_gradient(b)), factored, chain)
    return live_factor(*primals), jax.jvp(cholesky, (moving,), tangents[:1])[1]


@jax.custom_jvp
def logdet(chain: Chain, lower: Chain) -> Float[Array, ""]:
    return 2 * jnp.sum(jnp.log(diagonal(lower)))


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return logdet(*primals), inverse_trace(live_factor(*primals), tangents[0])
