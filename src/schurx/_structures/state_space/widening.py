"""A posterior whose readings have weights of either sign, as a chain with none.

A filter would pass through improper laws. But from the last step back, each state given
the one before is proper if the whole is. With N the information that the readings from
then on hold on it, a step's F and Q become `(I + Q N)⁻¹ F` and `(I + Q N)⁻¹ Q`.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from ..._core.algebra import guarded
from ..._core.dense import Dense
from ..._core.diagonal import Diagonal
from ..._core.factor import Scalar
from ..._core.general import densified
from ..._core.refusal import require
from ..._core.rows import Rows
from ..._gaussian.evidence import Evidence
from ..._gaussian.laplace_excess import NOT_A_MAXIMUM, Absorbed, Excess, absorptions
from ..._numerics import dense, lu
from ..._numerics.dense import matmul, symmetrize
from ..._numerics.lapack import Square
from . import sweeps
from .combine import by_steps
from .model import roots_of, roundings
from .operator import StateSpace
from .parts import beside, joined
from .sweeps import Rows as Designs


def _informed(F: Square, Q: Square, root: Square, N: Square) -> tuple[Array, ...]:
    """A step's new F and Q, and `log det(I + Q N)`. NaN if it has no maximum."""
    system = dense.add_diagonal(matmul(Q, N), 1)
    frozen = lu.factorise(lax.stop_gradient(system))
    F, Q = jnp.split(lu.solve(system, frozen, jnp.hstack([F, Q])), 2, axis=1)
    # By its root the value stays semidefinite, but a singular root has no derivative.
    inner = symmetrize(matmul(root.T, matmul(lax.stop_gradient(N), root)))
    half = dense.solve_lower(dense.cholesky(dense.add_diagonal(inner, 1)), root.T)
    Q = symmetrize(Q - lax.stop_gradient(Q) + matmul(half.T, half))
    return F, Q, lu.logdet(system, frozen)


def _given(
    chain: StateSpace, H: Designs, weights: Float[Array, "T p"]
) -> tuple[StateSpace, Scalar]:
    """The chain given such readings, and how much its log-determinant has fallen."""

    def step(later: Square, now: tuple) -> tuple:
        (F, Q, root), (H, weights) = map(joined, now[:3]), now[3:]
        found = _informed(F, Q, root, later)
        own = matmul(H.T * weights, H) + matmul(F.T, matmul(later, found[0]))
        return symmetrize(own), (*found, own)

    T, P0 = chain.steps, densified(chain.P0)
    Q, floors = lax.stop_gradient(chain.Q), roundings(chain.Q, P0)
    roots = tuple(map(roots_of, Q, floors))
    inputs = chain.F, chain.Q, roots, H, jnp.broadcast_to(weights, (T, H.shape[1]))
    F, Q, volumes, N = sweeps.sweep(step, jnp.zeros_like(P0), inputs, T, True)
    first = roots_of(lax.stop_gradient(P0)[None], jnp.concatenate(floors))[0]
    _, P0, volume = _informed(P0, P0, first, symmetrize(N[0]))
    steps = slice(max(T - 1, 1))
    found = chain.replace(F=(F[steps],), Q=(Q[steps],), P0=Dense(P0, True), given=None)
    return found, volume + jnp.sum(volumes)


@absorptions.register(StateSpace)
def _absorb(cov: StateSpace, excess: Excess) -> Absorbed | None:
    amounts, m = excess.amounts, len(excess.amounts)
    unit = Diagonal(jnp.ones((), amounts.dtype), m, True)
    # As data, the amounts are sorted by step and summed over repeats.
    parts = by_steps(cov, Evidence(excess.design, amounts, amounts, unit, Rows(m)))
    if parts is None or parts[0].given is None:
        return None
    chain, readings, data, _ = parts
    H, noise, seen = chain.given  # type: ignore[misc]
    if H.shape[1] > readings.H.shape[1]:  # Other readings may be exact.
        return None
    weights = seen / jnp.where(seen, noise, 1)
    both = beside([weights, -data.residual.reshape(chain.steps, -1)], 1)
    wider, volume = _given(chain, beside([H, readings.H], 1), both)
    growth = _given(chain, H, weights)[1] - volume
    # Where the posterior itself is NaN, so is the growth, and for its own cause.
    spread = jnp.sum(wider.Q[0]) + jnp.sum(densified(wider.P0))
    valid = require(jnp.isnan(growth) | ~jnp.isnan(spread), NOT_A_MAXIMUM)
    return Absorbed(guarded(wider, valid), valid * growth)
