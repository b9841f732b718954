"""The arrays of a chain and of its readings, and the checks on them."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._core.diagonal import Diagonal
from ..._core.operator import Operator
from ..._core.picker import Picker
from ..._core.refusal import Guard, require
from ..._numerics import cholesky, dense, effort, roundoff
from ..._numerics.batching import all_hold
from ..._numerics.long_scan import long_scan
from .parts import Blocks, Parts, beside, placed
from .sweeps import Rows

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


def _largest_step(Q: Blocks) -> Float[Array, " d"]:
    """The most variance that one step adds to each state."""
    return jnp.max(jnp.abs(jnp.diagonal(Q, 0, 1, 2)), axis=0)


def typical_spread(F: Parts, Q: Parts) -> Float[Array, " d"]:
    """The variance that a larger step adds to each state, but not a rare jump."""

    def of_a_part(F: Blocks, Q: Blocks) -> Array:
        some = np.random.default_rng(0).permutation(len(Q))[:255]
        added = jnp.abs(jnp.diagonal(Q[some], 0, 1, 2))
        spread = jnp.sort(added, axis=0)[3 * (len(some) - 1) // 4]
        spread = jnp.where(spread > 0, spread, _largest_step(Q))
        reach = jnp.max(F**2, axis=0)
        for _ in range(min(len(spread), 4)):  # A state may have its noise from others.
            spread = jnp.where(spread > 0, spread, jnp.sum(reach * spread, axis=1))
        return spread

    return jnp.concatenate([*map(of_a_part, *lax.stop_gradient((F, Q)))])


def roundings(Q: Parts, P0: Array) -> list[Float[Array, " b"]]:
    """`P − F P Fᵀ` holds the round-off of P. The widest variance stands for it."""
    Q, P0 = lax.stop_gradient((Q, P0))
    scale, least = jnp.abs(dense.diagonal(P0)), jnp.finfo(P0.dtype).tiny ** 0.5
    if not effort.is_provisional(P0.dtype, refinable=True):
        scale = jnp.maximum(jnp.concatenate([*map(_largest_step, Q)]), scale)
    floor = 64 * len(P0) * roundoff.epsilon(P0.dtype) * scale + least
    return [floor[own] for _, own in placed(Q)]


def verify_steps(F: Parts, Q: Parts, P0: Array, semidefinite: bool) -> Guard:
    F, Q = lax.stop_gradient((F, Q))
    symmetric, positive = zip(*map(_inspected, Q, roundings(Q, P0)), strict=True)
    valid = require(all_hold(map(jnp.isfinite, F)), "`F` holds NaN or infinity.")
    valid *= require(
        all_hold(symmetric), "`Q` is not symmetric, or it holds NaN or infinity."
    )
    return valid * require(all_hold(positive), INDEFINITE) if semidefinite else valid


def _inspected(Q: Blocks, floor: Array) -> tuple[Bool[Array, " T"], Bool[Array, " T"]]:
    """Whether each block is symmetric, and whether it is semidefinite."""

    def allowed(block: Array, leeway: Callable) -> Array:
        return leeway(Q.dtype) * jnp.abs(dense.diagonal(block)) + floor

    def check(_: None, block: Array) -> tuple:
        unit = allowed(block, roundoff.asymmetry_leeway)
        symmetric = jnp.all(2 * jnp.abs(block - block.T) <= unit[:, None] + unit)
        return _, (symmetric, cholesky.is_above(block, allowed(block, roundoff.leeway)))

    d = len(floor)
    if d > dense.SMALL // 2:
        return long_scan(check, None, Q, len(Q))
    # An entry at a time, all steps make one loop of vector instructions.
    rest = {(i, j): Q[:, i, j] for i in range(d) for j in range(i + 1)}
    own = [jnp.abs(rest[i, i]) for i in range(d)]
    unit = [roundoff.asymmetry_leeway(Q.dtype) * own[i] + floor[i] for i in range(d)]
    symmetric = positive = jnp.array(True)
    for (i, j), entry in rest.items():
        symmetric &= 2 * jnp.abs(entry - Q[:, j, i]) <= unit[i] + unit[j]
    for k in range(d):
        pivot = rest[k, k] + roundoff.leeway(Q.dtype) * own[k] + floor[k]
        positive &= pivot > 0
        for j, i in itertools.combinations_with_replacement(range(k + 1, d), 2):
            rest[i, j] -= rest[i, k] / pivot * rest[j, k]
    return symmetric, positive


def roots_of(Q: Blocks, floor: Float[Array, " d"]) -> Blocks:
    """The Cholesky factor of each process noise, less any negative round-off.

    Pivots within round-off go last, or their errors would swing the whole factor.
    """
    d = len(floor)

    def root(_: None, block: Array) -> tuple:
        given = jnp.abs(dense.diagonal(lax.stop_gradient(block)))
        least = 4 * d * roundoff.epsilon(Q.dtype) * given
        slack = roundoff.leeway(Q.dtype) * given + floor

        def eliminate(_: int, state: tuple) -> tuple:
            rest, found = state
            pivots = dense.diagonal(lax.stop_gradient(rest))
            pivots = jnp.where(pivots > least, pivots, 0)
            j = jnp.argmax(jnp.minimum(pivots / floor, 1))
            column, chosen = rest[j], jnp.arange(d) == j
            live = jnp.all(
                jnp.abs(column) < 2 * pivots[j] ** 0.5 * (pivots + slack) ** 0.5
            )
            column = live * column * lax.rsqrt(jnp.where(live, column[j], 1))
            rest = jnp.where(
                chosen | chosen[:, None], 0, rest - column[:, None] * column
            )
            return rest, found + column[:, None] * chosen

        start = dense.symmetrize(block), jnp.zeros_like(block)
        return None, lax.fori_loop(0, d, eliminate, start)[1]

    return long_scan(root, None, Q, len(Q))
