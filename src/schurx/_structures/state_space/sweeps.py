"""The Kalman filter and its adjoint, which invert no matrix.

Readings are taken one number at a time, and the smoother is the one of Bryson and
Frazier, in the notation of Durbin and Koopman (2012), chapters 4 and 6.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

from ..._numerics import dense, effort
from ..._numerics.dense import matmul, symmetrize
from ..._numerics.long_scan import long_scan
from ..._numerics.roundoff import arithmetic_epsilon
from .parts import Blocks, Parts, joined, moved, pulled

States = Float[Array, "T d c"]
Rows = Float[Array, "T p d"]
Data = Float[Array, "T p c"]


class Gains(NamedTuple):
    """The part of the filter that no data change."""

    F: Parts
    H: Rows
    gains: Rows
    weights: Float[Array, "T p"]
    """1 over the variance of each innovation, and 0 where nothing was seen."""
    filtered: Blocks
    predicted: Float[Array, "T d"]
    """The variances before each step's readings."""
    narrowed: Float[Array, "T d"]
    """Those after them."""


def sweep(
    step: Callable, start: Any, inputs: Any, length: int, reverse: bool = False
) -> Any:
    """Rounding adds up along a chain, so float32 is left to an attempt in float64."""
    if not effort.is_provisional(jax.tree.leaves(start)[0].dtype):
        return long_scan(step, start, inputs, length, reverse)
    types = jax.eval_shape(lambda: long_scan(step, start, inputs, length, reverse))
    return jax.tree.map(lambda x: jnp.full(x.shape, jnp.nan, x.dtype), types)


def _each_row(read: Callable, state: Any, rows: tuple, reverse: bool = False) -> tuple:
    if len(rows[0]) != 1:
        return lax.scan(read, state, rows, reverse=reverse)
    state, outputs = read(state, tuple(x[0] for x in rows))
    return state, jax.tree.map(lambda x: x[None], outputs)


def _times(a: Array, vector: Array) -> Array:
    return matmul(a, vector[:, None])[:, 0]


def _inner(a: Array, b: Array) -> Array:
    return matmul(a[None], b[:, None])[0, 0]


def _innovate(mean: Array, h: Array, gain: Array, y: Array) -> tuple[Array, Array]:
    innovation = y - matmul(h[None], mean)[0]
    return mean + gain[:, None] * innovation, innovation


def _ahead(F: Parts, Q: Parts, P: Array) -> Array:
    return symmetrize(moved(F, moved(F, P).T) + joined(Q))


def covariances(
    F: Parts, Q: Parts, P0: Array, H: Rows, noise: Array, data: Data, length: int
) -> tuple[Gains, Float[Array, "T p"], Data]:
    """The gains, the size of each innovation's terms, and the innovations of `data`.

    An infinite noise marks a reading that was not seen. Data that come along cost next
    to nothing, since each step has to wait for a division.
    """
    joseph = effort.is_careful()

    def read(state: tuple, row: tuple) -> tuple:
        (P, mean), (h, variance, y) = state, row
        cross, size = _times(P, h), _inner(h * h, dense.diagonal(P))
        total = _inner(h, cross) + variance
        weight = jnp.where(total == 0, jnp.inf, total) ** -1
        gain = weight * cross
        P -= gain[:, None] * cross
        if joseph:  # It keeps the digits of a variance that is nearly all explained.
            own = jnp.where(weight == 0, 0, variance)
            P -= (_times(P, h) - own * gain)[:, None] * gain
        mean, innovation = _innovate(mean, h, gain, y)
        return (P, mean), (cross, gain, weight, lax.stop_gradient(size), innovation)

    def step(state: tuple, now: tuple) -> tuple:
        (F, Q, *rows), before = now, state[0]
        (P, mean), (cross, gains, weights, *rest) = _each_row(read, state, tuple(rows))
        if joseph or len(weights) != 1:
            ahead = _ahead(F, Q, P)
        else:  # In this order the products do not wait for the division.
            cross = moved(F, cross.T)
            ahead = _ahead(F, Q, before) - weights * cross * cross.T
        variances = map(dense.diagonal, (before, P))
        return (ahead, moved(F, mean)), (gains, weights, P, *variances, *rest)

    start = P0, jnp.zeros((len(P0), data.shape[2]), P0.dtype)
    *parts, sizes, innovations = sweep(step, start, (F, Q, H, noise, data), length)
    return Gains(F, H, *parts), sizes, innovations


def forward(
    model: Gains, start: Array, data: Data, forces: States | None = None
) -> tuple[States, Data]:
    """The filtered means and innovations. A force f tilts the law by `exp(fᵀ x)`."""

    def step(mean: Array, now: tuple) -> tuple:
        F, rows, pull = now
        mean, innovations = _each_row(lambda x, row: _innovate(x, *row), mean, rows)
        mean = mean if pull is None else mean + matmul(*pull)
        return moved(F, mean), (mean, innovations)

    pull = None if forces is None else (model.filtered, forces)
    inputs = model.F, (model.H, model.gains, data), pull
    return sweep(step, start, inputs, len(model.weights))


def backward(
    model: Gains, innovations: Data, forces: States | None = None
) -> tuple[States, Data]:
    """What later data add to each filtered mean, and the weights `S⁻¹ data`."""

    def read(adjoint: Array, row: tuple) -> tuple:
        h, gain, weight, innovation = row
        own = weight * innovation - matmul(gain[None], adjoint)[0]
        return adjoint + h[:, None] * own, own

    def step(adjoint: Array, now: tuple) -> tuple:
        F, P, rows, force = now
        adjoint = pulled(F, adjoint)
        forced = adjoint if force is None else adjoint + force
        earlier, weights = _each_row(read, forced, rows, True)
        return earlier, (matmul(P, adjoint), weights)

    (T, d, _), count = model.filtered.shape, innovations.shape[-1]
    rows = model.H, model.gains, model.weights, innovations
    start = jnp.zeros((d, count), innovations.dtype)
    return sweep(step, start, (model.F, model.filtered, rows, forces), T, True)


class Smoothed(NamedTuple):
    covariances: Blocks
    variances: Float[Array, "T d"]
    """Their diagonals, which cost less on their own."""
    terms: Float[Array, "T d"]
    """The size of what was subtracted to give their diagonals."""
    information: Float[Array, "T d"]
    """The diagonal of N, by which later readings narrow the filtered covariance."""
    lagged: Blocks
    """`cov(x[t+1], x[t])`."""
    inverse_diagonal: Float[Array, "T p"]
    """That of the covariance of the readings."""


def smoothed(model: Gains, Q: Parts) -> Smoothed:
    """What a caller does not use is not computed."""

    def read(N: Array, row: tuple) -> tuple:
        h, gain, weight = row
        pull = _times(N, gain)
        own = weight + _inner(gain, pull)
        half = h[:, None] * (pull - 0.5 * own * h)
        return N - half - half.T, own

    def step(later: Array, now: tuple) -> tuple:
        F, Q, P, predicted, rows = now
        half = pulled(F, later).T
        N = symmetrize(pulled(F, half))
        share = matmul(N, P)
        own = symmetrize(P - matmul(P, share))
        variances = dense.diagonal(P) - jnp.sum(P * share, axis=0)
        information = jnp.abs(dense.diagonal(N))
        terms = jnp.abs(predicted) + _times(P * P, information)
        lagged = moved(F, own) - moved(Q, matmul(half, P))
        N, diagonal = _each_row(read, N, rows, True)
        return N, Smoothed(own, variances, terms, information, lagged, diagonal)

    P, rows = model.filtered, (model.H, model.gains, model.weights)
    inputs = model.F, Q, P, model.predicted, rows
    return sweep(step, jnp.zeros_like(P[0]), inputs, len(P), True)


def across_gaps(
    model: Gains, Q: Parts, found: Smoothed, wide: Bool[Array, " T"]
) -> Smoothed:
    """Redo the `wide` steps from the next, as Rauch, Tung and Striebel do.

    Their form subtracts nothing, but a step that is not wide may magnify its errors.
    """
    d, eps = model.filtered.shape[-1], arithmetic_epsilon(model.filtered.dtype)

    def step(later: Array, now: tuple) -> tuple:
        (F, Q), (P, redo, usual) = map(joined, now[:2]), now[2:]
        cross = matmul(F, P)
        ahead = symmetrize(matmul(cross, F.T) + Q)
        ridge = lax.stop_gradient(4 * d * eps * jnp.diagonal(ahead))
        ahead = dense.add_diagonal(
            redo * ahead, jnp.where(redo & (ridge > 0), ridge, 1)
        )
        gain = dense.solve_cholesky(dense.cholesky(ahead), cross).T
        left = dense.add_diagonal(-matmul(gain, F), 1)
        own = matmul(matmul(left, P), left.T) + matmul(matmul(gain, Q + later), gain.T)
        again = symmetrize(own), matmul(later, gain.T)
        pair = [jnp.where(redo, x, y) for x, y in zip(again, usual, strict=True)]
        return pair[0], pair

    P, usual = model.filtered, (found.covariances, found.lagged)
    inputs = model.F, Q, P, wide.at[-1].set(False), usual
    own, lagged = sweep(step, jnp.zeros_like(P[0]), inputs, len(P), True)
    terms = jnp.where(wide[:, None], jnp.abs(model.predicted), found.terms)
    variances = jnp.diagonal(own, 0, 1, 2)
    return found._replace(
        covariances=own, variances=variances, terms=terms, lagged=lagged
    )


def propagated(F: Parts, start: Array, shocks: States | None, length: int) -> States:
    """The states of `x[t+1] = F[t] x[t] + shocks[t]`."""

    def step(state: Array, now: tuple) -> tuple:
        ahead = moved(now[0], state)
        return ahead if now[1] is None else ahead + now[1], state

    if shocks is not None:
        shocks = jnp.pad(shocks, ((0, length - len(shocks)), (0, 0), (0, 0)))
    return sweep(step, start, (F, shocks), length)
