"""A Matérn 3/2 kernel at random points in a square. Every peer predicts from its stored
fit, and evaluates the kernel inside the timed call. Leave-one-out is raced against
LAPACK's `potrf` on the same matrix. The sensors go where the variance is largest, one
eager call after another, against rank-one updates by `numpy.outer` and by `dger`. The
ensemble has 10,000 readings, and both filters return the analysis members.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg

import schurx as sx

from .harness import Row, assert_same, compiled, isolated, race, timed, versus

LENGTH, NOISE = 0.2, 0.1


def matern(x, z):
    distance = jnp.sqrt(3 * jnp.sum((x - z) ** 2)) / LENGTH
    return (1 + distance) * jnp.exp(-distance)


def readings(n, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.uniform(size=(n, 2))
    return X, np.sin(6 * X[:, 0]) + rng.normal(0, NOISE**0.5, n)


def fit(X):
    return sx.factorize(sx.add_noise(sx.KernelOperator(matern, X), NOISE))


def with_schurx(fitted, X, y, new):
    blocks = sx.KernelOperator(matern, new), sx.KernelOperator(matern, new, X)
    mean, cov = sx.predict(*blocks, fitted, y)
    return mean, sx.variance(cov)


def prediction(n, counts):
    import tinygp
    from sklearn.gaussian_process import GaussianProcessRegressor, kernels

    X, y = readings(n)
    fixed = kernels.Matern(LENGTH, "fixed")
    regressor = GaussianProcessRegressor(fixed, alpha=NOISE).fit(X, y)
    kernel = tinygp.kernels.Matern32(LENGTH, tinygp.kernels.L2Distance())
    process = tinygp.GaussianProcess(kernel, jnp.asarray(X), diag=NOISE)

    def with_sklearn(new):
        mean, deviation = regressor.predict(new, return_std=True)
        return mean, deviation**2

    def with_tinygp(process, y, new):
        return process.predict(y, new, return_var=True)

    stored = fit(X), jnp.asarray(X), jnp.asarray(y)
    for count in counts:
        new = jnp.asarray(readings(count, 1)[0])
        ours, seconds = compiled(with_schurx, *stored, new)
        theirs, _ = compiled(with_tinygp, process, stored[2], new)
        calls = {
            "schurx": functools.partial(ours, *stored, new),
            "eager": functools.partial(with_schurx, *stored, new),
            "scikit-learn": functools.partial(with_sklearn, np.asarray(new)),
            "tinygp": functools.partial(theirs, process, stored[2], new),
        }
        times = race(calls, rtol=1e-6)  # tinygp adds jitter to its variances.
        work = f"Mean and variances at {count:,} points, from a fit of {n}"
        mine, peer = times["schurx"], "scikit-learn"
        yield Row(work, mine, peer, times[peer], target=2, compile_seconds=seconds)
        yield Row(work, mine, "tinygp", times["tinygp"], target=1)
        yield Row(f"{work}, eagerly", times["eager"], peer, times[peer])


def a_million_points(n):
    X, y = readings(n)
    return timed(lambda: with_schurx(fit(X), X, y, readings(10**6, 1)[0]))[1]


def validation(n):
    X, y = readings(n)
    K = sx.add_noise(sx.KernelOperator(matern, X), NOISE).as_matrix()
    ours, seconds = compiled(sx.leave_one_out, 0.0, K, y)
    host = np.asfortranarray(K)
    assert_same(ours(0.0, K, y)[1], 1 / np.diag(np.linalg.inv(host)))
    calls = {
        "schurx": lambda: ours(0.0, K, y),
        "LAPACK": lambda: scipy.linalg.lapack.dpotrf(host, lower=True, clean=False),
    }
    times = race(calls, partial=["LAPACK"])
    work, peer = f"Leave-one-out, n = {n}", "One factorisation"
    yield Row(work, times["schurx"], peer, times["LAPACK"], "within", 3, "s", seconds)


def one_more_reading(m):
    X, y = readings(m + 500)
    K, old = sx.KernelOperator(matern, X), np.arange(m)
    state = sx.observe(0, K, old[:-1], y[: m - 1], NOISE)
    state = sx.observe(*state, old[-1:], y[old[-1:]], NOISE)
    calls = {
        "schurx": lambda: sx.observe(*state, [m], y[[m]], NOISE)[0],
        "refit": lambda: sx.observe(0, K, slice(m + 1), y[: m + 1], NOISE)[0],
    }
    times = race(calls)
    work = f"One more reading on {m}, eagerly"
    yield Row(work, times["schurx"], "Our own refit", times["refit"])


def sensors(n, count):
    K = sx.KernelOperator(matern, readings(n)[0]).as_matrix()
    # Unequal variances leave no tie for the first pick.
    K = jnp.asarray(K + np.diag(np.linspace(0, 0.01, n)))

    def with_schurx():
        mean, cov, picks = 0, K, []
        for _ in range(count):
            picks.append(np.argmax(np.asarray(sx.variance(cov))))
            mean, cov = sx.observe(mean, cov, picks[-1:], [0], NOISE)
        return np.array(picks)

    def with_updates(update):
        cov, picks = np.array(K, order="F"), []
        for _ in range(count):
            picks.append(np.argmax(cov.diagonal()))
            column = cov[:, picks[-1]].copy()
            update(cov, column / np.sqrt(column[picks[-1]] + NOISE))
        return np.array(picks)

    def by_numpy(cov, gain):
        cov -= np.outer(gain, gain).T

    def by_blas(cov, gain):
        scipy.linalg.blas.dger(-1, gain, gain, a=cov, overwrite_a=True)

    first = timed(with_schurx)[1]
    calls = {
        "schurx": with_schurx,
        "NumPy": functools.partial(with_updates, by_numpy),
        "BLAS": functools.partial(with_updates, by_blas),
    }
    times = race(calls, repeats=3)
    work, mine = f"Greedy choice of {count} sensors among {n}", times["schurx"]
    yield Row(work, mine, "NumPy", times["NumPy"], "within", 3)
    yield Row(work, mine, "BLAS in place", times["BLAS"], "within", 3)
    yield Row(f"{work}: compilation", first - mine, kind="under", target=10)


def ensemble(n, k, m=10_000):
    rng = np.random.default_rng(2)
    seen = rng.choice(n, m, replace=False)

    def anomalies(members):
        mean = members.mean(axis=1)
        return mean, (members - mean[:, None]) / (k - 1) ** 0.5

    def with_schurx(members, y):
        mean, U = anomalies(members)
        mean, cov = sx.observe(mean, sx.LowRankUpdate(0, U), seen, y, NOISE)
        return mean[:, None] + (k - 1) ** 0.5 * sx.root(cov).as_matrix()

    def with_plain_jax(members, y):
        mean, U = anomalies(members)
        read = U[seen]
        values, axes = jnp.linalg.eigh(jnp.eye(k) + read.T @ read / NOISE)
        weights = axes @ ((y - mean[seen]) @ read @ axes / values) / NOISE
        turn = axes * ((k - 1) / values) ** 0.5 @ axes.T
        return mean[:, None] + U @ (weights[:, None] + turn)

    programs = {"schurx": with_schurx, "plain JAX": with_plain_jax}
    args = map(jnp.asarray, (rng.normal(size=(n, k)), rng.normal(size=m)))
    work = f"Ensemble update, {n:,} variables, {k} members"
    yield from versus(work, programs, args, 1)


def run():
    yield from prediction(2000, (100, 10_000))
    yield from prediction(500, (3000,))
    yield from prediction(5000, (1000,))
    seconds, peak = isolated(a_million_points, 2000)
    yield Row("Mean and variances at 1,000,000 points, from a fit of 2000", seconds)
    yield Row("The same: peak memory", peak, unit="GB")
    for n in (600, 2000, 5000):
        yield from validation(n)
    for m in (2000, 6000):
        yield from one_more_reading(m)
    yield from sensors(1500, 100)
    jax.clear_caches()
    yield from sensors(2500, 150)
    yield from ensemble(10**6, 50)
    yield from ensemble(10**5, 100)
