"""Densities, divergences and draws."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.stats
from support import (
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    diagonal,
    equations,
    normal,
    rbf,
    spd,
)

import schurx as sx

KEY = jax.random.key(0)


def test_log_prob_shares_a_factor_across_a_batch():
    loc, cov, x = normal(12), spd(12), normal(2, 3, 12, seed=1)
    reference = scipy.stats.multivariate_normal(loc, cov)
    assert_eager_and_jit(sx.log_prob, (loc, cov, x), reference.logpdf(x))
    assert_close(sx.entropy(cov), reference.entropy())
    x[0, 0, 3] = np.nan
    spoiled = np.isnan(jax.jit(sx.log_prob)(loc, cov, x))
    assert spoiled[0, 0] and spoiled.sum() == 1


def test_a_large_determinant_does_not_overflow():
    zero = np.zeros(1001)
    assert_eager_and_jit(sx.log_prob, (zero, np.eye(1001), zero), -919.857, 1e-6)


@pytest.mark.parametrize(
    ("cov", "cause"),
    [
        (np.diag([1.0, -1]), "indefinite"),
        (diagonal([1.0, -1]), "indefinite"),
        (np.array([[2.0, 1], [0, 2]]), "not symmetric"),
        (np.outer([0.1, 0.7], [0.1, 0.7]), "singular"),
    ],
)
def test_log_prob_adds_no_jitter(cov, cause):
    assert_refused(lambda K: sx.log_prob([0, 0], K, [1, 1]), cov, match=cause)


def test_rank_deficiency_is_found_whatever_the_pivots():
    roots = normal(200, 30, 29) * 10 ** normal(200, 30, 1, seed=1)
    assert np.isnan(jax.jit(jax.vmap(sx.entropy))(roots @ roots.swapaxes(1, 2))).all()


def test_the_gradient_of_a_large_log_prob_and_its_one_factorisation():
    cov, x = spd(600), normal(600)
    gradient = jax.grad(lambda K: sx.log_prob(0 * x, K, x))
    weights = np.linalg.solve(cov, x)
    answer = 0.5 * (np.outer(weights, weights) - np.linalg.inv(cov))
    assert_close(jax.jit(gradient)(cov), answer)
    for function in (gradient, lambda K: sx.log_prob(0 * x, K, x)):
        program = jax.make_jaxpr(function)(cov).jaxpr
        steps = [(step.primitive.name, step.invars) for step in equations(program)]
        pivots = sum(
            args[0].aval.shape[0] for name, args in steps if name == "cholesky"
        )
        loops = [step for step in equations(program) if step.primitive.name == "while"]
        looped = equations(program.replace(eqns=loops))
        assert pivots == 600 and all(e.primitive.name != "cholesky" for e in looped)


def exact_divergence(p, q):
    with mpmath.workdps(50):
        ratio = mpmath.matrix(q) ** -1 * mpmath.matrix(p)
        trace = sum(ratio[i, i] for i in range(len(p)))
        return float(trace - len(p) - mpmath.log(mpmath.det(ratio))) / 2


@pytest.mark.parametrize("kind", ["dense", "diagonal", "low rank"])
def test_kl_of_nearly_equal_gaussians(kind):
    def parts(step):
        return 1 + np.arange(12) + step * normal(12), normal(12, 2) + step * normal(
            12, 2, seed=1
        )

    def build(d, U):
        if kind == "dense":
            return np.diag(d) + U @ U.T
        return diagonal(d) if kind == "diagonal" else sx.LowRankUpdate(diagonal(d), U)

    def matrix(d, U):
        return np.diag(d) + (kind != "diagonal") * U @ U.T

    for step in (1e-8, 1e-5, 0.1):
        p, q = parts(step), parts(0)
        arguments = np.zeros(12), build(*p), np.zeros(12), build(*q)
        answer = exact_divergence(matrix(*p), matrix(*q))
        assert_close(sx.dist_kl_divergence(*arguments), answer, 1e-4)
    assert_close(jax.jit(sx.dist_kl_divergence)(*arguments), answer)


def test_a_large_dense_kl():
    p, q, gap = spd(600), spd(600, 1), normal(600)
    ratio = np.linalg.solve(q, p)
    answer = (
        np.trace(ratio)
        - 600
        - np.linalg.slogdet(ratio)[1]
        + gap @ np.linalg.solve(q, gap)
    )
    assert_close(sx.dist_kl_divergence(gap, p, 0 * gap, q), answer / 2)


def test_draws_from_a_singular_posterior():
    def draws(cov):
        return sx.sample(KEY, *sx.conditional(np.zeros(3), cov, [0], [1]), (4000,))

    for function in (draws, jax.jit(draws)):
        z = function(scipy.linalg.block_diag(1, np.ones((2, 2))))
        assert_close(z[:, 0], z[:, 1], 1e-7)
        assert scipy.stats.kstest(z[:, 0], "norm").pvalue > 0.01


def test_draws_from_a_smooth_float32_kernel():
    cov = rbf(np.linspace(0, 1, 10)).astype(np.float32)
    for function in (sx.sample, jax.jit(sx.sample, static_argnums=3)):
        draws = function(KEY, [0] * 10, cov, (20000,))
        assert draws.dtype == np.float32
        assert_close(np.cov(draws.T), cov, 0.04)


def test_draws_from_a_posterior_that_numpy_rounded():
    cov = rbf(np.linspace(0, 8, 30))
    posterior = cov - cov[:, ::6] @ np.linalg.solve(cov[::6, ::6], cov[::6])
    draws = sx.sample(KEY, np.zeros(30), posterior, 20000)
    assert_close(np.cov(draws.T), posterior, 0.05)
    assert np.abs(draws[:, ::6]).max() < 1e-6


def test_draws_of_a_singular_covariance_are_differentiable():
    def draws(scale):
        return sx.sample(KEY, np.zeros(3), scale**2 * jnp.ones((3, 3)), (2,))

    values, slopes = jax.jit(lambda s: jax.jvp(draws, (s,), (1.0,)))(2.0)
    assert_close(slopes, values / 2, 1e-6)


def test_draws_refuse_an_indefinite_covariance():
    bad = np.array([[1.0, 2], [2, 1]])
    assert_refused(lambda K: sx.sample(KEY, [0, 0], K), bad, match="semidefinite")
