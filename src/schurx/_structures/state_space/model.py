"""The arrays of a chain and of its readings, and the checks on them."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.algebra import Picker
from ..._core.diagonal import Diagonal
from ..._core.operator import Operator
from ..._core.refusal import Guard, require
from ..._numerics import cholesky, dense, effort, roundoff
from ..._numerics.long_scan import long_scan
from .sweeps import Blocks, Rows

INDEFINITE = (
    "`Q` is not positive semidefinite. If it is a difference `P − F P Fᵀ`, put that P "
    "in `P0` too, which shows how large its round-off may be."
)


class Readings(NamedTuple):
    """p independent readings at each step."""

    H: Rows
    noise: Float[Array, "T p"]
    seen: Bool[Array, "T p"]

    def then(self, others: "Readings") -> "Readings":
        """These, and after them the others, at each step."""
        return Readings(*(beside(pair, 1) for pair in zip(self, others, strict=True)))

    def known(self) -> Bool[Array, "T d"]:
        """The states that one exact reading fixes."""
        reads = self.H != 0
        alone = self.seen & (self.noise == 0) & (jnp.sum(reads, axis=2) == 1)
        return jnp.any(alone[..., None] & reads, axis=1)


def beside(arrays: tuple[Array, ...] | list[Array], axis: int) -> Array:
    """Concatenate, where some arrays may be the same at every step."""
    length = max(map(len, arrays))
    whole = [jnp.broadcast_to(x, (length, *x.shape[1:])) for x in arrays]
    return jnp.concatenate(whole, axis)


def apart(a: Blocks, b: Blocks) -> Blocks:
    """The block diagonal of two matrices at each step."""
    top = jnp.pad(a, ((0, 0), (0, 0), (0, b.shape[2])))
    return beside([top, jnp.pad(b, ((0, 0), (0, 0), (a.shape[2], 0)))], 1)


@functools.singledispatch
def by_step(operator: Operator, steps: int) -> Float[Array, "T r c"] | None:
    """The blocks of an operator that keeps to the steps, or None."""
    return None


@by_step.register
def _(operator: Diagonal, steps: int) -> Array | None:
    if operator.size % steps:
        return None
    return jax.vmap(jnp.diag)(diagonal_by_step(operator, steps))


@by_step.register
def _(operator: Picker, steps: int) -> Array | None:
    size, whole = operator.rows.size, operator.rows.index is None
    return jnp.eye(size // steps, dtype=operator.dtype)[None] if whole else None


def diagonal_by_step(operator: Diagonal, steps: int) -> Float[Array, "T p"]:
    if operator.uniform:
        return jnp.full((1, operator.size // steps), operator.values)
    return operator.values.reshape(steps, -1)


def own_scale(Q: Blocks) -> Float[Array, " d"]:
    """The most variance that one step adds to each state."""
    return jnp.max(jnp.abs(jnp.diagonal(lax.stop_gradient(Q), 0, 1, 2)), axis=0)


def typical_spread(F: Blocks, Q: Blocks) -> Float[Array, " d"]:
    """The variance that a larger step adds to each state, but not a rare jump."""
    some = np.random.default_rng(0).permutation(len(Q))[:255]
    added = jnp.abs(jnp.diagonal(lax.stop_gradient(Q)[some], 0, 1, 2))
    spread = jnp.sort(added, axis=0)[3 * (len(some) - 1) // 4]
    spread = jnp.where(spread > 0, spread, own_scale(Q))
    reach = jnp.max(lax.stop_gradient(F) ** 2, axis=0)
    for _ in range(min(len(spread), 4)):  # A state may have its noise from others.
        spread = jnp.where(spread > 0, spread, jnp.sum(reach * spread, axis=1))
    return spread


def rounding_of(Q: Blocks, P0: Array) -> Float[Array, " d"]:
    """`P − F P Fᵀ` holds the round-off of P. The widest variance stands for it."""
    scale = jnp.abs(dense.diagonal(lax.stop_gradient(P0)))
    if not effort.is_provisional(Q.dtype, refinable=True):
        scale = jnp.maximum(own_scale(Q), scale)
    least = jnp.finfo(Q.dtype).tiny ** 0.5
    return 64 * len(P0) * roundoff.epsilon(Q.dtype) * scale + least


def verify_steps(
    F: Blocks, Q: Blocks, P0: Array, steps: int, semidefinite: bool
) -> Guard:
    (F, Q), floor = lax.stop_gradient((F, Q)), rounding_of(Q, P0)

    def check(_: None, now: tuple) -> tuple:
        step, block = now
        own = jnp.abs(dense.diagonal(block))
        unit = roundoff.asymmetry_leeway(Q.dtype) * own + floor
        symmetric = jnp.all(2 * jnp.abs(block - block.T) <= unit[:, None] + unit)
        slack = roundoff.leeway(Q.dtype) * own + floor
        return _, (
            jnp.all(jnp.isfinite(step)),
            symmetric,
            cholesky.is_above(block, slack),
        )

    # With as many steps as the filter takes, the two share their copies of F and Q.
    length = 1 if len(F) == len(Q) == 1 else steps
    finite, symmetric, positive = long_scan(check, None, (F, Q), length)
    valid = require(finite, "`F` holds NaN or infinity.")
    valid *= require(symmetric, "`Q` is not symmetric, or it holds NaN or infinity.")
    if not semidefinite:
        return valid
    return valid * require(positive, INDEFINITE)


def roots_of(Q: Blocks, P0: Array) -> Blocks:
    """The Cholesky factor of each process noise, less any negative round-off.

    Pivots near round-off go last, or their errors would swing the whole factor.
    """
    floor, d = rounding_of(Q, P0), len(P0)

    def root(_: None, block: Array) -> tuple:
        given = jnp.abs(dense.diagonal(lax.stop_gradient(block)))
        least = 4 * d * roundoff.epsilon(Q.dtype) * given
        slack = roundoff.leeway(Q.dtype) * given + floor

        def eliminate(_: int, state: tuple) -> tuple:
            rest, found = state
            pivots = dense.diagonal(lax.stop_gradient(rest))
            pivots = jnp.where(pivots > least, pivots, 0)
            j = jnp.argmax(jnp.minimum(pivots / floor, 1024))
            column, chosen = rest[j], jnp.arange(d) == j
            live = jnp.all(jnp.abs(column) < 2 * pivots[j] ** 0.5 * (pivots + slack) ** 0.5)
            column = live * column * lax.rsqrt(jnp.where(live, column[j], 1))
            rest = jnp.where(chosen | chosen[:, None], 0, rest - column[:, None] * column)
            return rest, found + column[:, None] * chosen

        start = dense.symmetrize(block), jnp.zeros_like(block)
        return None, lax.fori_loop(0, d, eliminate, start)[1]

    return long_scan(root, None, Q, len(Q))
