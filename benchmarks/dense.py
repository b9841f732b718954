"""An exponential kernel plus noise, held as a dense matrix. LAPACK is handed its blocks
already gathered and in its own layout, and is timed on `potrf` and `trsm` alone; all
others start from the joint matrix, and only schurx checks its input. The `log_prob`
rows build an RBF kernel from its three parameters inside the timed program.
"""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from jax.scipy.linalg import solve_triangular

import schurx as sx

from .harness import Row, assert_same, compiled, race, versus


def kernel_matrix(n, seed):
    x = np.random.default_rng(seed).uniform(0, 10, n)
    return np.exp(-np.abs(x[:, None] - x)) + 0.1 * np.eye(n)


def with_schurx(loc, cov, seen, free, values):
    mean, posterior = sx.conditional(loc, cov, seen, values)
    return mean, sx.variance(posterior)


def with_plain_jax(loc, cov, seen, free, values):
    rows = cov[seen]
    lower = jnp.linalg.cholesky(rows[:, seen])
    cross = solve_triangular(lower, rows[:, free], lower=True)
    white = solve_triangular(lower, values - loc[seen], lower=True)
    return loc[free] + white @ cross, jnp.diag(cov)[free] - jnp.sum(cross**2, axis=0)


def with_scipy(loc, cov, seen, free, values):
    # Transposed gathers are in Fortran order, so LAPACK works on them in place.
    fast = {"lower": True, "check_finite": False}
    lower = scipy.linalg.cholesky(cov[np.ix_(seen, seen)].T, overwrite_a=True, **fast)
    cross = cov[np.ix_(free, seen)].T
    cross = scipy.linalg.solve_triangular(lower, cross, overwrite_b=True, **fast)
    white = scipy.linalg.solve_triangular(lower, values - loc[seen], **fast)
    explained = np.einsum("ij,ij->j", cross, cross)
    return loc[free] + white @ cross, cov.diagonal()[free] - explained


def conditioning(n):
    rng = np.random.default_rng(1)
    order = rng.permutation(n)
    seen, free = order[: n // 2], np.sort(order[n // 2 :])
    host = np.zeros(n), kernel_matrix(n, 0), seen, free, rng.normal(size=n // 2)
    device = tuple(map(jnp.asarray, host))
    ours, seconds = compiled(with_schurx, *device)
    plain, _ = compiled(with_plain_jax, *device)
    block, cross = (np.asfortranarray(host[1][np.ix_(seen, i)]) for i in (seen, free))

    def lapack():
        lower, _ = scipy.linalg.lapack.dpotrf(block, lower=True, clean=False)
        return scipy.linalg.blas.dtrsm(1.0, lower, cross, lower=True)

    assert_same(ours(*device)[1], host[1].diagonal()[free] - (lapack() ** 2).sum(0))
    calls = {
        "schurx": lambda: ours(*device),
        "plain JAX": lambda: plain(*device),
        "SciPy": lambda: with_scipy(*host),
        "LAPACK": lapack,
    }
    times = race(calls, repeats=15, partial=["LAPACK"])
    work, mine = f"Conditional mean and variances, n = {n}", times["schurx"]
    yield Row(work, mine, "LAPACK", times["LAPACK"], "within", 1.3, "s", seconds)
    for peer in ("plain JAX", "SciPy"):
        yield Row(work, mine, peer, times[peer], target=1)


def learning(n):
    import numpyro.distributions as dist
    import tinygp

    rng = np.random.default_rng(2)
    x, y = jnp.asarray(rng.uniform(0, 10, n)), jnp.asarray(rng.normal(size=n))

    def cov(theta, x):
        amplitude, length, noise = jnp.exp(theta)
        kernel = amplitude * jnp.exp(-0.5 * ((x[:, None] - x) / length) ** 2)
        return kernel + noise * jnp.eye(n)

    def with_tinygp(theta, x, y):
        amplitude, length, noise = jnp.exp(theta)
        kernel = amplitude * tinygp.kernels.ExpSquared(length)
        return tinygp.GaussianProcess(kernel, x, diag=noise).log_probability(y)

    densities = {
        "schurx": lambda theta, x, y: sx.log_prob(jnp.zeros(n), cov(theta, x), y),
        "NumPyro": lambda theta, x, y: dist.MultivariateNormal(
            jnp.zeros(n), cov(theta, x), validate_args=False
        ).log_prob(y),
        "tinygp": with_tinygp,
    }
    programs = {name: jax.value_and_grad(f) for name, f in densities.items()}
    args = jnp.log(jnp.array([1.0, 0.5, 0.1])), x, y
    yield from versus(f"`log_prob` and gradient, n = {n}", programs, args, 4)


def divergence(n):
    import numpyro.distributions as dist

    def with_numpyro(p_loc, p_cov, q_loc, q_cov):
        p = dist.MultivariateNormal(p_loc, p_cov, validate_args=False)
        q = dist.MultivariateNormal(q_loc, q_cov, validate_args=False)
        return dist.kl_divergence(p, q)

    args = np.zeros(n), kernel_matrix(n, 3), np.ones(n), kernel_matrix(n, 4)
    programs = {"schurx": sx.dist_kl_divergence, "NumPyro": with_numpyro}
    yield from versus(f"Dense KL, n = {n}", programs, map(jnp.asarray, args), 1.5)


def run(n=2000):
    yield from conditioning(2 * n)
    yield from learning(n)
    yield from divergence(n)
