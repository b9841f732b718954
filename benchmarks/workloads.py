"""Everyday calls, each beside the short versions that a user would write instead.

A workload is a function of the number of variables. It returns the kinds of its arrays,
and the rival programs, which take those arrays and give the same results.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import numpyro.distributions as dist
from jax.scipy.linalg import cho_factor, cho_solve, solve_triangular

import schurx as sx

KEY = 0
LOG_2PI = float(np.log(2 * np.pi))


class Workload(NamedTuple):
    arrays: dict[str, tuple]
    """The kind and the shape of each argument, in order."""
    programs: dict[str, Callable]
    check: Callable | None = None
    """Makes the results fit to be compared."""


def draw(workload, rng, batch=()):
    """Healthy arrays, on which float32 Cholesky is accurate too."""

    def one(kind, *shape):
        values = rng.normal(size=(*batch, *shape))
        if kind == "cov":
            return values @ values.mT / shape[0] + 0.5 * np.eye(shape[0])
        if kind == "variances":
            return rng.uniform(0.5, 1.5, values.shape)
        return values / np.sqrt(shape[-1]) if kind == "map" else values

    return [one(*spec) for spec in workload.arrays.values()]


def _half(n):
    order = np.random.default_rng(n).permutation(n)
    return order[: n // 2], np.sort(order[n // 2 :])


def _whiten(lower, rhs):
    return solve_triangular(lower, rhs, lower=True)


def _density(lower, residual):
    white = _whiten(lower, residual)
    volume = 2 * jnp.sum(jnp.log(jnp.diagonal(lower)))
    return -0.5 * (white @ white + volume + len(white) * LOG_2PI)


def _moments(mean, cov):
    return mean, sx.variance(cov)


def _update(loc, variances, S, cross, residual):
    lower = jnp.linalg.cholesky(S)
    gains = _whiten(lower, cross)
    return loc + _whiten(lower, residual) @ gains, variances - jnp.sum(gains**2, axis=0)


def _normal(loc, cov):
    return dist.MultivariateNormal(loc, cov, validate_args=False)


def _dense(n, **others):
    return {"loc": ("vector", n), "cov": ("cov", n, n), **others}


def conditional(n):
    seen, free = _half(n)

    def plain(loc, cov, y):
        rows = cov[seen]
        variances = jnp.diagonal(cov)[free]
        return _update(
            loc[free], variances, rows[:, seen], rows[:, free], y - loc[seen]
        )

    def ours(loc, cov, y):
        return _moments(*sx.conditional(loc, cov, seen, y))

    arrays = _dense(n, y=("vector", n // 2))
    return Workload(arrays, {"schurx": ours, "plain JAX": plain})


def _readings(n):
    m = n // 2
    return _dense(n, H=("map", m, n), y=("vector", m), noise=("variances", m))


def observe(n):
    def plain(loc, cov, H, y, noise):
        cross = H @ cov
        S = cross @ H.T + jnp.diag(noise)
        return _update(loc, jnp.diagonal(cov), S, cross, y - H @ loc)

    programs = {
        "schurx": lambda *model: _moments(*sx.observe(*model)),
        "plain JAX": plain,
    }
    return Workload(_readings(n), programs)


def log_evidence(n):
    def plain(loc, cov, H, y, noise):
        S = H @ cov @ H.T + jnp.diag(noise)
        return _density(jnp.linalg.cholesky(S), y - H @ loc)

    return Workload(_readings(n), {"schurx": sx.log_evidence, "plain JAX": plain})


def impute(n):
    def seen(y):  # Each member of a batch has its own gaps.
        return y > -0.5

    def plain(loc, cov, y):
        keep = seen(y)
        cross = keep[:, None] * cov
        S = cross * keep + jnp.diag(~keep)
        return _update(loc, jnp.diagonal(cov), S, cross, keep * (y - loc))

    def ours(loc, cov, y):
        return _moments(*sx.impute(loc, cov, y, seen(y)))

    def beside_the_prior(result):  # Every variance may be zero.
        return result[0], 1 + result[1]

    programs = {"schurx": ours, "plain JAX": plain}
    return Workload(_dense(n, y=("vector", n)), programs, beside_the_prior)


def schur_complement(n):
    def blocks(cov):
        return cov[: n // 2, : n // 2], cov[: n // 2, n // 2 :], cov[n // 2 :, n // 2 :]

    def plain(cov):
        top, cross, bottom = blocks(cov)
        gains = _whiten(jnp.linalg.cholesky(bottom), cross.T)
        return top - gains.T @ gains

    def ours(cov):
        return sx.schur_complement(*blocks(cov)).as_matrix()

    return Workload({"cov": ("cov", n, n)}, {"schurx": ours, "plain JAX": plain})


def conditional_variance(n):
    k = -(-n // 4)
    arrays = {"base": ("variances", n), "A": ("map", n, k), "S": ("cov", k, k)}

    def plain(base, A, S):
        return base + jnp.sum(A @ S * A, axis=1)

    return Workload(arrays, {"schurx": sx.conditional_variance, "plain JAX": plain})


def cov_transform(n):
    programs = {
        "schurx": lambda J, cov: sx.cov_transform(J, cov).as_matrix(),
        "plain JAX": lambda J, cov: J @ cov @ J.T,
    }
    return Workload({"J": ("map", -(-2 * n // 3), n), "cov": ("cov", n, n)}, programs)


def dist_kl_divergence(n):
    programs = {
        "schurx": sx.dist_kl_divergence,
        "NumPyro": lambda a, P, b, Q: dist.kl_divergence(_normal(a, P), _normal(b, Q)),
    }
    return Workload(_dense(n, other=("vector", n), Q=("cov", n, n)), programs)


def log_prob(n):
    programs = {
        "schurx": sx.log_prob,
        "plain JAX": lambda loc, cov, x: _density(jnp.linalg.cholesky(cov), x - loc),
        "NumPyro": lambda loc, cov, x: _normal(loc, cov).log_prob(x),
    }
    return Workload(_dense(n, x=("vector", n)), programs)


def _white(shape, like):
    return jax.random.normal(jax.random.key(KEY), shape, like.dtype)


def sample(n):
    programs = {
        "schurx": lambda loc, cov: sx.sample(jax.random.key(KEY), loc, cov),
        "plain JAX": lambda loc, cov: loc + jnp.linalg.cholesky(cov) @ _white(n, loc),
    }
    return Workload(_dense(n), programs)


def _tagged(cov):
    return lx.MatrixLinearOperator(cov, lx.positive_semidefinite_tag)


def solve(n):
    programs = {
        "schurx": lambda b, cov: sx.solve(_tagged(cov), b),
        "plain JAX": lambda b, cov: cho_solve(cho_factor(cov, lower=True), b),
    }
    return Workload(_dense(n), programs)


def logdet(n):
    programs = {
        "schurx": lambda cov: sx.logdet(_tagged(cov)),
        "plain JAX": lambda cov: (
            2 * jnp.log(jnp.diagonal(jnp.linalg.cholesky(cov))).sum()
        ),
    }
    return Workload({"cov": ("cov", n, n)}, programs)


def _rank(n):
    return max(round(n**0.5) // 2, 1)


def _parts(n, **others):
    return {
        "loc": ("vector", n),
        "d": ("variances", n),
        "U": ("map", n, _rank(n)),
        **others,
    }


def _low_rank(d, U):
    return sx.LowRankUpdate(sx.Diagonal(d), U)


def _low_rank_normal(loc, d, U):
    return dist.LowRankMultivariateNormal(loc, U, d, validate_args=False)


def _capacitance(d, U):
    return jnp.linalg.cholesky(
        jnp.eye(U.shape[1], dtype=U.dtype) + U.T @ (U / d[:, None])
    )


def low_rank_conditional(n):
    seen, free = _half(n)

    def plain(loc, d, U, y):
        lower = _capacitance(d[seen], U[seen])
        pull = _whiten(lower, (y - loc[seen]) / d[seen] @ U[seen])
        rows = _whiten(lower, U[free].T)
        return loc[free] + pull @ rows, d[free] + jnp.sum(rows**2, axis=0)

    def ours(loc, d, U, y):
        return _moments(*sx.conditional(loc, _low_rank(d, U), seen, y))

    return Workload(
        _parts(n, y=("vector", n // 2)), {"schurx": ours, "plain JAX": plain}
    )


def low_rank_log_prob(n):
    programs = {
        "schurx": lambda loc, d, U, x: sx.log_prob(loc, _low_rank(d, U), x),
        "NumPyro": lambda loc, d, U, x: _low_rank_normal(loc, d, U).log_prob(x),
    }
    return Workload(_parts(n, x=("vector", n)), programs)


def low_rank_solve(n):
    def plain(b, d, U):
        return (b - U @ cho_solve((_capacitance(d, U), True), b / d @ U)) / d

    programs = {
        "schurx": lambda b, d, U: sx.solve(_low_rank(d, U), b),
        "plain JAX": plain,
    }
    return Workload(_parts(n), programs)


def low_rank_logdet(n):
    def plain(_, d, U):
        return jnp.log(d).sum() + 2 * jnp.log(jnp.diagonal(_capacitance(d, U))).sum()

    programs = {
        "schurx": lambda _, d, U: sx.logdet(_low_rank(d, U)),
        "plain JAX": plain,
    }
    return Workload(_parts(n), programs)


WORKLOADS = {
    function.__name__: function
    for function in (
        conditional,
        observe,
        log_evidence,
        impute,
        schur_complement,
        conditional_variance,
        cov_transform,
        dist_kl_divergence,
        log_prob,
        sample,
        solve,
        logdet,
        low_rank_conditional,
        low_rank_log_prob,
        low_rank_solve,
        low_rank_logdet,
    )
}


def kalman_filter(n, steps):
    """The log likelihood and the filtered means, reading about half of the states."""
    m = -(-n // 2)

    def run(step):
        def program(F, Q, H, noise, ys):
            def one(state, y):
                mean, cov, evidence = step(*state, 0.5 * F, Q, H, y, noise)
                return (0.5 * F @ mean, cov), (mean, evidence)

            means, evidence = jax.lax.scan(one, (0 * F[0], Q), ys)[1]
            return means, evidence.sum()

        return program

    def ours(mean, cov, F, Q, H, y, noise):
        evidence = sx.log_evidence(mean, cov, H, y, noise)
        mean, cov = sx.observe(mean, cov, H, y, noise)
        return mean, sx.add_noise(sx.cov_transform(F, cov), Q).as_matrix(), evidence

    def plain(mean, cov, F, Q, H, y, noise):
        cross, residual = H @ cov, y - H @ mean
        lower = jnp.linalg.cholesky(cross @ H.T + jnp.diag(noise))
        gains = _whiten(lower, cross)
        mean += _whiten(lower, residual) @ gains
        return mean, F @ (cov - gains.T @ gains) @ F.T + Q, _density(lower, residual)

    arrays = {
        "F": ("map", n, n),
        "Q": ("cov", n, n),
        "H": ("map", m, n),
        "noise": ("variances", m),
        "ys": ("vector", steps, m),
    }
    return Workload(arrays, {"schurx": run(ours), "plain JAX": run(plain)})
