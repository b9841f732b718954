"""Symmetric Toeplitz matrices `T[i, j] = column[|i − j|]`, in memory linear in n.

Schur's algorithm eliminates one variable a step by a hyperbolic rotation of two
vectors. It yields the first column of `T⁻¹`, from which the Gohberg-Semencul formula
applies all of `T⁻¹` by FFT.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jaxtyping import Array, Float
from scipy.fft import next_fast_len

from ..._numerics.promotion import custom_jvp
from ..._numerics.refinement import refined_solve
from ..._numerics.roundoff import safe_sqrt

# Steps taken one by one, and how many groups of steps make the next larger group.
_LEAF, _FAN_OUT = 256, 16


class Elimination(NamedTuple):
    """`T⁻¹ e₀` and `log det T`, both frozen; NaN unless `T` is positive definite."""

    first_column: Float[Array, " n"]
    logdet: Float[Array, ""]


def _by_rows(x: Array) -> Array:
    """XLA may hand a transposed layout to its CPU transform, which then fails."""
    return with_layout_constraint(x, Layout(tuple(range(x.ndim))))


def _rfft(x: Array, n: int | None = None) -> Array:
    padding = [(0, 0)] * (x.ndim - 1) + [(0, 0 if n is None else n - x.shape[-1])]
    return _by_rows(jnp.fft.rfft(_by_rows(jnp.pad(x, padding))))


def _irfft(spectrum: Array, n: int) -> Array:
    return _by_rows(jnp.fft.irfft(_by_rows(spectrum), n))


def _spectra(n: int) -> tuple[Callable, Callable]:
    """Transforms of the last axis, long enough that products do not wrap around."""
    length = next_fast_len(2 * n, real=True)
    return (
        functools.partial(_rfft, n=length),
        lambda spectrum: _irfft(spectrum, length)[..., :n],
    )


def matmul(column: Float[Array, " n"], X: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`T X` in `n log n` a column."""
    forward, back = _spectra(len(column))
    return back((2 * forward(column).real - column[0]) * forward(X.T)).T


def norm_bound(column: Float[Array, " n"]) -> Float[Array, ""]:
    """An upper bound on the largest eigenvalue, from a circulant that holds `T`."""
    forward, _ = _spectra(len(column))
    return jnp.max(jnp.abs(2 * forward(column).real - column[0]))


def _delayed(x: Array) -> Array:
    """The last axis moved one place later."""
    return jnp.concatenate([jnp.zeros_like(x[..., :1]), x[..., :-1]], axis=-1)


def _steps(u: Array, v: Array, live: Array) -> tuple[Array, Array]:
    """Schur steps on the series `u` and `v`, one for each true entry of `live`.

    A step maps `(u, v)` to `(u − γv, (v − γu) / z)`, with the reflection coefficient
    `γ = v₀ / u₀`. Returns every `γ`, and the 2×2 matrix of polynomials that takes
    `(u, v)` to `zᵐ` times their values after all `m` steps.
    """
    m = len(live)
    identity = (
        jnp.zeros((2, 2, m + 1), u.dtype).at[:, :, 0].set(jnp.eye(2, dtype=u.dtype))
    )

    def step(state: tuple, alive: Array) -> tuple[tuple, Array]:
        u, v, top, bottom = state
        gamma = jnp.where(alive, v[0] / u[0], 0)
        u, v = u - gamma * v, jnp.roll(v - gamma * u, -1)
        return (u, v, _delayed(top - gamma * bottom), bottom - gamma * top), gamma

    if m <= _LEAF:
        (_, _, *rows), gammas = lax.scan(step, (u, v, *identity), live)
        return gammas, jnp.stack(rows)

    # A group's coefficients depend only on its own leading entries, and its effect on
    # the rest is a product of polynomials, which the FFT does at once.
    size = _group_size(m, _LEAF)
    groups = live.reshape(-1, size)
    length = next_fast_len(m + 1, real=True)
    forward = functools.partial(_rfft, n=length)

    def group(state: tuple, alive: Array) -> tuple[tuple, Array]:
        series, so_far = state
        gammas, transfer = _steps(series[0, :size], series[1, :size], alive)
        transfer = forward(transfer)
        series = _irfft(jnp.sum(transfer * forward(series), 1), length)
        series = jnp.roll(series[:, :m], -size, axis=1)
        return (series, jnp.sum(transfer[:, :, None] * so_far, 1)), gammas

    (_, transfer), gammas = lax.scan(
        group, (jnp.stack([u, v]), forward(identity)), groups
    )
    return gammas.ravel(), _irfft(transfer, length)[..., : m + 1]


def _group_size(steps: int, smallest: int) -> int:
    """The size, `smallest` times a power of the fan-out, of the largest groups."""
    size = smallest
    while size * _FAN_OUT < steps:
        size *= _FAN_OUT
    return size


def eliminate(column: Float[Array, " n"]) -> Elimination:
    """Schur's algorithm by divide and conquer, in `n log² n`."""
    n, column = len(column), lax.stop_gradient(column)
    m = n if n <= _LEAF else n + -n % _group_size(n, _LEAF)
    padded = jnp.pad(column / column[0], (0, m + 1 - n))
    gammas, transfer = _steps(padded[:-1], padded[1:], jnp.arange(m) < n - 1)
    # Pivots are the errors of predicting each entry from those before it.
    shrinkage = jnp.log1p(-gammas[: n - 1]) + jnp.log1p(gammas[: n - 1])
    remaining = jnp.arange(n - 1, 0, -1, dtype=column.dtype)
    logdet = n * jnp.log(column[0]) + jnp.sum(remaining * shrinkage)
    predictor = (transfer[1, 1] + _delayed(transfer[1, 0]))[:n]
    first_column = predictor / (column[0] * jnp.exp(jnp.sum(shrinkage)))
    definite = jnp.isfinite(logdet)
    return Elimination(
        *(jnp.where(definite, x, jnp.nan) for x in (first_column, logdet))
    )


def _generators(first_column: Array) -> Float[Array, "2 n"]:
    """First columns of lower triangular Toeplitz `A`, `B` with `T⁻¹ = AAᵀ − BBᵀ`."""
    a = first_column * lax.rsqrt(first_column[0])
    return jnp.stack([a, _delayed(a[::-1])])


def apply_inverse(first_column: Array, B: Float[Array, "n k"]) -> Float[Array, "n k"]:
    """`T⁻¹ B` by the Gohberg-Semencul formula, unrefined."""
    forward, back = _spectra(len(B))
    generators = forward(_generators(first_column))[:, None]
    parts = generators * forward(back(generators.conj() * forward(B.T)))
    return back(parts[0] - parts[1]).T


def solve(
    column: Float[Array, " n"], elimination: Elimination, B: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`T⁻¹ B` to a backward error near round-off, or NaN. Implicit derivatives."""
    # The formula for the inverse subtracts large terms, so its answer is refined.
    return refined_solve(
        functools.partial(matmul, column),
        functools.partial(apply_inverse, elimination.first_column),
        norm_bound(column),
        B,
    )


def _live_generators(column: Array, elimination: Elimination) -> Float[Array, "2 n"]:
    unit = jnp.zeros_like(column).at[0].set(1)
    return _generators(solve(column, elimination, unit[:, None])[:, 0])


def inverse_diagonal(
    column: Float[Array, " n"], elimination: Elimination
) -> Float[Array, " n"]:
    """`diag(T⁻¹)` in `n log n`."""
    a, b = _live_generators(column, elimination)
    diagonal = jnp.cumsum((a - b) * (a + b))
    # The diagonal reads the same backwards, and its first half has less cancellation.
    return jnp.where(2 * jnp.arange(len(a)) < len(a), diagonal, diagonal[::-1])


def inverse_traces(
    column: Float[Array, " n"], elimination: Elimination
) -> Float[Array, " n"]:
    """The vector `s` with `tr(T⁻¹ S) = s · c` for any Toeplitz `S` of column `c`."""
    n = len(column)
    forward, back = _spectra(n)
    generators = _live_generators(column, elimination)
    counts = jnp.arange(n, 0, -1, dtype=column.dtype)
    sums = back(forward(counts * generators) * forward(generators).conj())
    return (2 * (sums[0] - sums[1])).at[0].multiply(0.5)


@custom_jvp
def logdet(column: Float[Array, " n"], elimination: Elimination) -> Float[Array, ""]:
    """`log det T`, with derivatives of any order in `n log n`."""
    return elimination.logdet


@logdet.defjvp
def _logdet_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    return logdet(*primals), jnp.sum(inverse_traces(*primals) * tangents[0])


def _checkpointed_loop(step: Callable, state: tuple, inputs: tuple) -> tuple:
    """A loop whose backward pass holds a logarithmic number of states."""
    length = len(inputs[0])
    if length <= _FAN_OUT:
        return lax.scan(lambda s, x: (step(s, x), None), state, inputs)[0]
    groups = tuple(x.reshape(-1, _FAN_OUT, *x.shape[1:]) for x in inputs)
    group = jax.checkpoint(
        functools.partial(_checkpointed_loop, step), prevent_cse=False
    )
    return _checkpointed_loop(group, state, groups)


def cholesky_matmul(
    column: Float[Array, " n"], Z: Float[Array, "n k"]
) -> Float[Array, "n k"]:
    """`L Z` for the Cholesky factor `L`, whose columns are made and dropped in turn.

    Costs `n²` a column of `Z`. NaN unless `T` is positive definite.
    """
    n = len(column)
    padding = -n % _group_size(n, 1)
    rows = jnp.arange(n)

    def step(state: tuple, inputs: tuple) -> tuple:
        (u, v, X), (k, z) = state, inputs
        X, u = X + z[:, None] * u, _delayed(u)
        gamma = jnp.where(k + 1 < n, v[k + 1], 0) / jnp.where(k + 1 < n, u[k + 1], 1)
        cosine = jnp.sqrt((1 - gamma) * (1 + gamma))
        # Using the new `u` for `v` is the stable form of the rotation.
        u = jnp.where(rows > k, (u - gamma * v) / cosine, 0)
        return u, cosine * v - gamma * u, X

    u = column * lax.rsqrt(column[0])
    inputs = jnp.arange(n + padding), jnp.pad(Z, ((0, padding), (0, 0)))
    *_, X = _checkpointed_loop(step, (u, u.at[0].set(0), jnp.zeros_like(Z.T)), inputs)
    return jnp.where(jnp.all(jnp.isfinite(X[:, -1])), X.T, jnp.nan)


def circulant_spectrum(column: Float[Array, " n"]) -> Float[Array, " n"]:
    """The distinct eigenvalues of the smallest circulant with `T` in its corner."""
    return _rfft(jnp.concatenate([column, column[-2:0:-1]])).real


def circulant_root_matmul(
    spectrum: Float[Array, " n"], Z: Float[Array, "m k"]
) -> Float[Array, "n k"]:
    """The first n rows of that circulant's symmetric root, times `Z`."""
    colored = safe_sqrt(spectrum) * _rfft(Z.T)
    return _irfft(colored, len(Z))[:, : len(spectrum)].T
