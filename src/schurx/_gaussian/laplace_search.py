"""Newton's method for the mode, in terms of `H x` alone.

A Newton step is an update by the readings `H x + slope / weight`. The prior may be
singular or flat, so its energy is never evaluated. Each point carries the prior's pull
`a` instead, with `x − loc = K Hᵀ a` (Rasmussen and Williams 2006, section 3.4.3).

A factorisation serves further steps for as long as the weights stay near its own. Those
are conjugate under the true Hessian, which makes up for weights that were negative.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool

from .._core.diagonal import Diagonal
from .._core.factor import Scalar
from .._core.general import times
from .._core.operator import Operator
from .._core.refusal import Guard, guard_of, require
from .._core.rows import Rows
from .._numerics import roundoff
from .evidence import Evidence, Readings
from .laplace_likelihood import Expansion, Likelihood
from .update import update

MOST_FACTORISATIONS = 400
MOST_REUSES = 30
MOST_HALVINGS = 200

NOT_FINITE = (
    "`log_likelihood` or its derivatives are NaN or infinite where the search begins. "
    "Fill gaps in the data with a valid number before masking them, or give a `start`."
)
NO_MODE = (
    "Newton's method did not converge to a mode. There is none if the data push a flat "
    "direction to infinity, as counts that are all zero do, and it is not found if "
    "`log_likelihood` has a kink there."
)

Flag = Bool[Array, ""]


class _Step(NamedTuple):
    """A change in `H x`, and the change in the pull that goes with it."""

    move: Readings
    pull: Readings

    def bend(self, other: "_Step", weight: Readings) -> Scalar:
        """Their product under minus the Hessian of the log posterior."""
        return jnp.sum(self.move * (other.pull + weight * other.move))


class _State(NamedTuple):
    here: Expansion
    pull: Readings
    known: Flag
    """Whether the pull is right. After a `start` that takes one whole step."""
    decrement: Scalar
    """The squared length of the last Newton step, in posterior deviations."""
    converged: Flag
    steps: Array


def find_mode(
    prior: Operator,
    design: Operator,
    likelihood: Likelihood,
    origin: Readings,
    start: Readings | None,
) -> tuple[Expansion, Guard]:
    """The likelihood at the mode. `origin` is `H loc`."""
    here, known = likelihood(origin), jnp.array(True)
    if start is not None:
        # Where the likelihood is lower than at the prior's mode, so is the posterior.
        there = likelihood(start)
        worse = here.is_finite() & (here.value.sum() > there.value.sum())
        known = worse | ~there.is_finite()
        here = _either(known, here, there)
    valid = require(here.is_finite(), NOT_FINITE)

    def unfinished(state: _State) -> Flag:
        sound = ~jnp.isnan(state.decrement) & state.here.is_finite()
        return sound & ~state.converged & (state.steps < MOST_FACTORISATIONS)

    def factorise_and_step(state: _State) -> _State:
        here, weights = state.here, _positive_weights(state.here)
        seen = weights > here.negligible()
        noise = 1 / jnp.where(seen, weights, 1)
        data = seen * (here.at - origin + here.slope * noise)
        mask, size = Rows(len(seen), None, seen), jnp.abs(data)
        evidence = Evidence(
            design, data, size, Diagonal(noise, None, True), mask, loose=True
        )

        def fit(data: Readings) -> Readings:
            found = update(prior, evidence.replace(residual=data))
            return times(design, found.posterior()[0])

        # The fit is linear in the data, so its derivative reuses the factorisation.
        fitted, refit = jax.linearize(fit, data)

        def respond(force: Readings) -> _Step:
            move = refit(seen * force * noise)
            return _Step(move, seen * (force - weights * move))

        move = fitted - (here.at - origin)
        step = _Step(move, seen * (here.slope - weights * move) - state.pull)
        moved = _newton_step(likelihood, state, step)
        moved = _reusing(respond, weights, here, likelihood, moved, step)
        return moved._replace(steps=state.steps + 1)

    zeros, infinite = jnp.zeros_like(origin), jnp.array(jnp.inf, origin.dtype)
    first = _State(here, zeros, known, infinite, jnp.array(False), jnp.array(0))
    last = lax.while_loop(unfinished, factorise_and_step, first)
    valid *= likelihood.verify_separate(last.here.at) * guard_of(last.decrement)
    valid *= last.here.verify_resolved()
    return last.here, valid * require(last.converged, NO_MODE)


def _either(flag: Flag, first: Expansion, second: Expansion) -> Expansion:
    return jax.tree.map(lambda x, y: jnp.where(flag, x, y), first, second)


def _positive_weights(here: Expansion) -> Readings:
    """They set the steps, and have no say in where those end.

    A quarter of the squared slope is about the weight that takes an entry from a heavy
    tail to its peak, and no further. Only a likelihood that curves upward gets it.
    """
    tail = jnp.minimum(here.slope**2 / 4, 4 * jnp.max(-here.weight, initial=0))
    least = jnp.maximum(jnp.maximum(tail, -1e-3 * here.weight), here.floor())
    return jnp.maximum(here.weight, least)


def _newton_step(likelihood: Likelihood, state: _State, step: _Step) -> _State:
    """The step to a new fit, whose own pull is right whether or not the state's was."""
    # An unknown stiffness counts as 1, so the step may lose half a nat at most.
    stiffness = jnp.maximum(jnp.sum(step.move * step.pull), 0)
    stiffness = jnp.where(state.known, stiffness, 1)
    climb = jnp.sum(step.move * (state.pull + step.pull)) - stiffness
    length, there = _backtrack(likelihood, state.here, step.move, climb, stiffness)
    return state._replace(
        here=there,
        pull=state.pull + length * step.pull,
        known=state.known | (length == 1),
        decrement=jnp.where(jnp.isnan(climb), climb, jnp.inf),
    )


def _reusing(
    respond: Callable[[Readings], _Step],
    weights: Readings,
    factorised: Expansion,
    likelihood: Likelihood,
    state: _State,
    last: _Step,
) -> _State:
    """Conjugate steps, until they converge or the factorisation is out of date."""
    eps = roundoff.epsilon(weights.dtype)

    def unfinished(carry: tuple[_State, _Step]) -> Flag:
        state, here = carry[0], carry[0].here
        # No factorisation could be nearer than the most negative weight is to zero.
        allowed = weights / 2 + jnp.max(-here.weight, initial=0)
        current = jnp.abs(_positive_weights(here) - weights) <= allowed
        current |= factorised.is_near(here) | (here.weight == factorised.weight)
        sound = state.known & ~jnp.isnan(state.decrement)
        return jnp.all(current) & sound & ~state.converged & (state.steps < MOST_REUSES)

    def advance(carry: tuple[_State, _Step]) -> tuple[_State, _Step]:
        (here, pull, known, before, _, count), last = carry
        force = here.slope - pull
        newton = respond(force)
        decrement = jnp.sum(force * newton.move)
        ahead = likelihood(here.at + newton.move)
        rounding = (decrement <= eps**0.5 * len(force)) | jnp.all(here.is_near(ahead))
        # A move that `H x` is too coarse to make would be tried for ever.
        spacing = roundoff.arithmetic_epsilon(weights.dtype) * here.at
        least = eps + jnp.sum(weights * spacing**2)
        converged = (decrement <= least) | (rounding & (decrement >= before))
        converged &= here.predicts(ahead, eps**0.5)

        step = _conjugate(newton, last, force, here.weight)
        climb, stiffness = jnp.sum(step.move * pull), jnp.sum(step.move * step.pull)
        length, there = _backtrack(likelihood, here, step.move, climb, stiffness)
        there, pull = _either(converged, ahead, there), pull + length * step.pull
        return _State(there, pull, known, decrement, converged, count + 1), step

    first = state._replace(steps=jnp.zeros_like(state.steps))
    return lax.while_loop(unfinished, advance, (first, last))[0]


def _conjugate(newton: _Step, last: _Step, force: Readings, weight: Readings) -> _Step:
    """The step, conjugate to the last if it then still rises, at its best length."""
    own = last.bend(last, weight)
    share = -newton.bend(last, weight) / roundoff.positive_or_one(own)
    mixed = _Step(*(x + share * y for x, y in zip(newton, last, strict=True)))
    useful = (own > 0) & (
        2 * jnp.sum(force * mixed.move) > jnp.sum(force * newton.move)
    )
    step = jax.tree.map(lambda x, y: jnp.where(useful, x, y), mixed, newton)
    rise = jnp.maximum(jnp.sum(force * step.move), 0)
    bend = jnp.maximum(step.bend(step, weight), rise / 1024)
    return jax.tree.map(lambda x: rise / roundoff.positive_or_one(bend) * x, step)


def _backtrack(
    likelihood: Likelihood,
    here: Expansion,
    move: Readings,
    climb: Scalar,
    stiffness: Scalar,
) -> tuple[Scalar, Expansion]:
    """Halve a move until it gains and does not overshoot far.

    At length t the prior's energy has grown by `climb t + stiffness t² / 2`.
    """
    eps = roundoff.epsilon(move.dtype)
    # The terms of a log-likelihood cancel, so the gain of a short move shows only in
    # its slope.
    terms = jnp.sum(jnp.abs(here.weight) * (1 + here.at**2))
    rise = jnp.abs(jnp.sum(here.slope * move) - climb)

    def too_long(carry: tuple[Scalar, Expansion]) -> Flag:
        length, there = carry
        gain = jnp.sum(there.value - here.value)
        gain -= length * (climb + stiffness * length / 2)
        slope = jnp.sum(there.slope * move) - climb - stiffness * length
        doubt = jnp.sum(jnp.abs(here.value)) + here.predicts(there, 0.5) * terms
        good = (gain >= -64 * eps * doubt) & (slope >= -rise / 2)
        good |= jnp.all(here.is_near(there))
        least = max(0.5**MOST_HALVINGS, 4 * jnp.finfo(move.dtype).tiny)
        retry = ~(good & there.is_finite()) & (length > least) & jnp.isfinite(climb)
        return retry | (length > 1)

    def halve(carry: tuple[Scalar, Expansion]) -> tuple[Scalar, Expansion]:
        return carry[0] / 2, likelihood(here.at + carry[0] / 2 * move)

    return lax.while_loop(too_long, halve, (jnp.full((), 2, move.dtype), here))
