"""Grids have a Matérn-3/2 kernel on each side, plus noise; the gradient is taken
in two length scales and the noise. linear_operator uses its own exact Kronecker path
with PyTorch's autograd. CoLA has no exact rule for a Kronecker product plus noise, so
it composes its eigendecomposition of each side with its Kronecker operators, under
`jit`. The 1000 gaps are scattered at random; that row is one run, checked against the
posterior's defining equation and against single solves. LAPACK's `pbsv` is given its
banded layout ready made. Our times include factorising and all input checks."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import schurx as sx

from .harness import Row, assert_same, compiled, in_pytorch, isolated, race, timed

PARAMETERS = np.array([10.0, 15.0, 0.1])


def _matern(lags, length):
    scaled = 3**0.5 * lags / length
    return (1 + scaled) * jnp.exp(-scaled)


def _grid(side):
    lags = np.abs(np.arange(side)[:, None] - np.arange(side)).astype(float)
    return lags, np.random.default_rng(0).normal(size=side * side)


def _prior(parameters, lags):
    return sx.Kronecker(_matern(lags, parameters[0]), _matern(lags, parameters[1]))


def _density(parameters, lags, y):
    cov = sx.add_noise(_prior(parameters, lags), parameters[2])
    return sx.log_prob(jnp.zeros_like(y), cov, y)


def _density_by_cola(parameters, lags, y):
    import cola

    sides = (cola.PSD(cola.lazify(_matern(lags, length))) for length in parameters[:2])
    values, vectors = zip(
        *(cola.eig(side, len(lags), alg=cola.linalg.Eigh()) for side in sides),
        strict=True,
    )
    spectrum = jnp.outer(*values).ravel() + parameters[2]
    rotated = cola.ops.Kronecker(*(V.T for V in vectors)) @ y
    return -0.5 * jnp.sum(rotated**2 / spectrum + jnp.log(2 * jnp.pi * spectrum))


def _density_once(side):
    jax.block_until_ready(
        jax.jit(jax.value_and_grad(_density))(PARAMETERS, *_grid(side))
    )


def grid_density(side):
    lags, y = _grid(side)
    args = jax.device_put((PARAMETERS, lags, y))
    ours, seconds = compiled(jax.value_and_grad(_density), *args)
    cola, _ = compiled(jax.value_and_grad(_density_by_cola), *args)
    times = race({"ours": lambda: ours(*args), "CoLA": lambda: cola(*args)}, repeats=3)
    theirs, times["linear_operator"] = in_pytorch("grid_density", PARAMETERS, lags, y)
    assert_same(ours(*args), theirs)
    sides = [np.asarray(_matern(lags, length)) for length in PARAMETERS[:2]]
    eigh = race({"eigh": lambda: [np.linalg.eigh(side) for side in sides]}, repeats=3)
    work = f"{side}×{side} grid plus noise: `log_prob` and gradient"
    yield Row(
        work,
        times["ours"],
        "two `eigh` calls",
        eigh["eigh"],
        "within",
        4,
        compile_seconds=seconds,
    )
    for peer in ("linear_operator", "CoLA"):
        yield Row(work, times["ours"], peer, times[peer], target=1)
    _, peak = isolated(_density_once, side)
    yield Row(f"{work}, peak memory", peak, kind="under", target=1, unit="GB")


def _fill_once(side, gaps):
    lags, y = _grid(side)
    seen = np.random.default_rng(1).permutation(len(y)) >= gaps
    prior, noise = _prior(PARAMETERS, lags), PARAMETERS[2]

    def fill(prior, y):
        mean, cov = sx.observe(jnp.zeros_like(y), prior, None, y, noise, mask=seen)
        return mean, sx.variance(cov), cov

    executable, compile_seconds = compiled(fill, prior, y)
    (mean, variances, cov), seconds = timed(lambda: executable(prior, y))
    first, second = (np.asarray(_matern(lags, length)) for length in PARAMETERS[:2])
    weights = (seen * (y - mean) / noise).reshape(side, side)
    assert_same(mean, (first @ weights @ second).ravel())
    for cell in (np.argmin(seen), np.argmax(seen)):
        assert_same(variances[cell], cov.mv(np.arange(len(y)) == cell)[cell])
    return seconds, compile_seconds


def grid_with_gaps(side, gaps):
    (seconds, compile_seconds), peak = isolated(_fill_once, side, gaps)
    work = f"{side}×{side} grid with {gaps} gaps: mean and all variances"
    yield Row(work, seconds, compile_seconds=compile_seconds)
    yield Row(f"{work}, peak memory", peak, kind="under", target=4, unit="GB")


def _chain_times(length, size):
    rng = np.random.default_rng(0)
    roots = rng.uniform(-1, 1, (length, size, size))
    diagonal = roots + roots.mT + (4 * size + 1) * np.eye(size)
    below = rng.uniform(-1, 1, (length - 1, size, size))
    rhs = rng.normal(size=length * size)
    panels = np.zeros((length, 3 * size, size))
    panels[:, :size], panels[:-1, size : 2 * size] = diagonal, below
    bands = np.stack([panels[:, j : j + 2 * size, j] for j in range(size)], axis=1)
    bands = bands.reshape(-1, 2 * size).T
    args = sx.BlockTriDiag(diagonal, below), jnp.asarray(rhs)
    ours, seconds = compiled(sx.solve, *args)
    calls = {
        "ours": lambda: ours(*args),
        "pbsv": lambda: scipy.linalg.lapack.dpbsv(bands, rhs, lower=1)[1],
    }
    return race(calls, repeats=9), seconds


def chain(length, size=4):
    times, seconds = _chain_times(length, size)
    longer, _ = _chain_times(10 * length, size)
    work = f"`BlockTriDiag` solve, T = {length:,}, d = {size}"
    yield Row(
        work,
        times["ours"],
        "LAPACK `pbsv`",
        times["pbsv"],
        "within",
        2,
        compile_seconds=seconds,
    )
    work = f"`BlockTriDiag` solve, T = {10 * length:,}, d = {size}"
    yield Row(
        work, longer["ours"], f"itself at T = {length:,}", times["ours"], "within", 12
    )


def stationary(n):
    column = np.array(_matern(np.arange(n), 100))
    column[0] += 0.1
    rhs = np.random.default_rng(0).normal(size=n)
    args = sx.Toeplitz(column), jnp.asarray(rhs)
    ours, seconds = compiled(sx.solve, *args)
    calls = {
        "ours": lambda: ours(*args),
        "SciPy": lambda: scipy.linalg.solve_toeplitz(column, rhs, check_finite=False),
    }
    times = race(calls, repeats=3)
    yield Row(
        f"`Toeplitz` solve, n = {n:,}",
        times["ours"],
        "SciPy `solve_toeplitz`",
        times["SciPy"],
        target=5,
        compile_seconds=seconds,
    )


def run(side=1000, gaps=1000, length=100_000, n=50_000):
    yield from grid_density(side)
    yield from grid_with_gaps(side, gaps)
    yield from chain(length)
    yield from stationary(n)
