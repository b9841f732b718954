"""A chain whose first state is flat, as a proper chain plus flat directions."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Int

from ..._core.checked import checked
from ..._core.dense import Dense
from ..._core.directions import Directions
from ..._core.factor import Scalar
from ..._core.flat import Flat, convert_with_flat_outside, moved_out
from ..._core.general import densified
from ..._core.inputs import convert
from ..._core.operator import Operator
from ..._core.refusal import require
from ..._numerics import dense, lapack, roundoff
from ..._numerics.dense import stacked_matmul as times
from ..._numerics.roundoff import positive_or_one
from . import sweeps
from .model import typical_spread
from .operator import StateSpace
from .parts import Parts, moved
from .sweeps import States

OVERFLOW = "`F` holds NaN, or it grows a flat direction of the start past any number."


@moved_out.register
def _(chain: StateSpace) -> Flat | None:
    start = moved_out(chain.P0)
    if start is None:
        return None
    _, P0, paths, horizon = _opened(chain.F, chain.Q, start, chain.steps)
    return Flat(chain.replace(P0=P0, horizon=horizon), paths)


convert.register(StateSpace, convert_with_flat_outside)


@checked
def _opened(
    F: Parts, Q: Parts, start: Flat, steps: int
) -> tuple[Scalar, Operator, Directions, Array]:
    """The finite start, and where the chain carries each flat direction."""
    first = start.directions.values
    paths = sweeps.propagated(F, first, None, steps)
    valid, dtype = require(jnp.isfinite(paths), OVERFLOW), paths.dtype
    size = jnp.abs(lax.stop_gradient(paths))
    reach = tuple(jnp.abs(part)[: steps - 1] for part in F)
    terms = jnp.concatenate([0 * size[:1], moved(reach, size[:-1], times)])
    age = jnp.sqrt(jnp.arange(steps, dtype=dtype))[:, None, None]
    error = lax.stop_gradient(roundoff.arithmetic_epsilon(dtype) * age * terms)
    found = Directions(
        lax.collapse(valid * paths, 0, 2), None, lax.collapse(error, 0, 2)
    )
    # Any variance along a flat direction changes nothing. One step's worth keeps a
    # tight first reading from outweighing the rest, which would spoil derivatives.
    spread = jnp.sqrt(typical_spread(F, Q))[:, None]
    longest = jnp.max((spread > 0) * size[0] / positive_or_one(spread), axis=0)
    lift = first / positive_or_one(jnp.where(longest > 0, longest, size[0].max(axis=0)))
    P0 = Dense(densified(start.finite) + dense.matmul(lift, lift.T), True)
    return jnp.asarray(valid, dtype), P0, found.unrounded(), _horizon(paths)


def _horizon(paths: States) -> Int[Array, " 2"]:
    """Up to which step rounding keeps the paths apart, and how many merge after it.

    They merge where one mode of `F` dies away beside another.
    """
    paths, (T, d, k) = lax.stop_gradient(paths), paths.shape
    some = np.unique(np.geomspace(min(d, T), T, 48).round().astype(int)) - 1
    unit = positive_or_one(jnp.max(jnp.abs(paths[: d + 1]), axis=(0, 2)))[:, None]

    def rank(block: Array) -> Array:
        block = block / unit / positive_or_one(jnp.max(jnp.abs(block / unit), axis=0))
        triangle = lapack.pivoted_qr(jnp.pad(block, ((0, k), (0, 0))))[1]
        least = roundoff.arithmetic_epsilon(block.dtype) ** 0.7
        return jnp.sum(jnp.abs(dense.diagonal(triangle)) > least)

    ranks = jax.vmap(rank)(paths[some])
    last = jnp.max(jnp.where(jnp.cumsum(ranks < ranks[0]) == 0, some, 0))
    return jnp.stack([last, ranks[0] - jnp.min(ranks)]).astype(jnp.int32)
