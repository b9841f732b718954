"""A diagonal plus rank 50, at a million variables and at a tenth of that. The two sizes
take turns in a process of their own, whose peak resident memory includes both inputs.
Answers are checked against the Woodbury formulas in NumPy.
"""

import functools

import jax.numpy as jnp
import lineax as lx
import numpy as np

import schurx as sx

from .harness import Row, assert_same, compiled, isolated, race

RANK = 50


def cov(d, U):
    return sx.LowRankUpdate(lx.DiagonalLinearOperator(d), U)


def conditioning(d, U, y, seen):
    mean, posterior = sx.conditional(jnp.zeros_like(y), cov(d, U), seen, y[seen])
    return mean, sx.variance(posterior)


def density(d, U, y):
    return sx.log_prob(jnp.zeros_like(y), cov(d, U), y)


def divergence(d, U, y, e, V):
    return sx.dist_kl_divergence(y, cov(e, V), jnp.zeros_like(y), cov(d, U))


def inputs(job, n):
    rng = np.random.default_rng(0)
    for copy in range(1 + (job is divergence)):
        yield rng.uniform(0.5, 2, n)
        yield rng.normal(size=(n, RANK))
        if copy == 0:
            yield rng.normal(size=n)
    if job is conditioning:
        yield rng.permutation(n)[: n // 2]


def woodbury(d, U, y):
    """The inverse capacitance, the weights' mean, yᵀ K⁻¹ y and log det K."""
    capacitance = np.eye(RANK) + U.T @ (U / d[:, None])
    inverse, pulled = np.linalg.inv(capacitance), U.T @ (y / d)
    distance = y @ (y / d) - pulled @ inverse @ pulled
    logdet = np.log(d).sum() + np.linalg.slogdet(capacitance)[1]
    return inverse, inverse @ pulled, distance, logdet


def expected(job, n):
    d, U, y, *rest = inputs(job, n)
    if job is conditioning:
        seen, free = rest[0], np.setdiff1d(np.arange(n), rest[0])
        inverse, weights, *_ = woodbury(d[seen], U[seen], y[seen])
        return U[free] @ weights, d[free] + np.sum(U[free] @ inverse * U[free], axis=1)
    inverse, _, distance, logdet = woodbury(d, U, y)
    if job is density:
        return -0.5 * (distance + logdet + n * np.log(2 * np.pi))
    (e, V), W = rest, U / d[:, None]
    mixed = W.T @ (W * e[:, None]) + (W.T @ V) @ (V.T @ W)
    trace = np.sum((e + np.sum(V**2, axis=1)) / d) - np.sum(inverse * mixed)
    return 0.5 * (trace - n + distance + logdet - woodbury(e, V, y)[3])


def measure(job, n):
    calls = {}
    for size in (n // 10, n):
        args = [jnp.asarray(array) for array in inputs(job, size)]
        program, seconds = compiled(job, *args)
        calls[size] = functools.partial(program, *args)
    times = race(calls, repeats=7, partial=[n // 10])
    return np.asarray(calls[n]()), *times.values(), seconds


def run(n=1_000_000):
    jobs = {
        "conditioning on half": conditioning,
        "`log_prob`": density,
        "KL": divergence,
    }
    for name, job in jobs.items():
        (result, smaller, larger, seconds), peak = isolated(measure, job, n)
        assert_same(result, np.asarray(expected(job, n)))
        work = f"Diagonal plus rank {RANK}, n = {n:,}: {name}"
        yield Row(work, larger, "a tenth the size", smaller, "within", 12, "s", seconds)
        yield Row(work, peak, kind="under", target=4, unit="GB")
