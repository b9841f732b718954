"""Work and programs that calls share: between functions, sizes and members."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support import (
    assert_close,
    dense_observe,
    factorisations,
    largest_array,
    normal,
    rbf,
    spd,
)
from tiers import slow

import schurx as sx
from schurx._core import checked, twins


def by_numpy(loc, K, H, y, noise):
    mean, cov, evidence = dense_observe(loc, K, H, y, np.diag(noise))
    return mean, np.diag(cov), evidence


def problem(n, m):
    return normal(n), spd(n), normal(m, n), normal(m), np.linspace(0.1, 1, m)


def evidence_first(*model):
    evidence, (mean, cov) = sx.log_evidence(*model), sx.observe(*model)
    return mean, sx.variance(cov), evidence


def posterior_first(*model):
    (mean, cov), evidence = sx.observe(*model), sx.log_evidence(*model)
    return mean, sx.variance(cov), evidence


@pytest.mark.parametrize("both", [evidence_first, posterior_first])
def test_the_posterior_and_the_evidence_share_a_factor(both):
    model = problem(40, 9)
    assert factorisations(both, *model) == factorisations(sx.observe, *model) != []
    assert_close(jax.jit(both)(*model), by_numpy(*model))


@pytest.mark.exhaustive
@pytest.mark.parametrize("call", [sx.observe, sx.log_evidence])
def test_a_result_that_nothing_claims_leaks_no_tracer(call):
    with jax.checking_leaks():
        jax.make_jaxpr(call)(*problem(3, 2))
        jax.make_jaxpr(jax.vmap(call))(*(x[None] for x in problem(3, 2)))
    assert not twins._left


def test_an_array_changed_between_the_calls_is_read_again():
    loc, K, H, y, noise = problem(6, 3)

    def both(K):
        data = y.copy()
        mean, _ = sx.observe(loc, K, H, data, noise)
        data += 1
        return mean, sx.log_evidence(loc, K, H, data, noise)

    assert_close(jax.jit(both)(K)[1], by_numpy(loc, K, H, y + 1, noise)[2])


def test_a_refused_evidence_leaves_the_posterior_and_its_gradient():
    def mean(scale):
        model = np.zeros(2), scale * np.ones((2, 2)), None, np.array([2.0, 2.0])
        evidence = sx.log_evidence(*model)
        return sx.observe(*model)[0].sum(), evidence

    (value, evidence), slope = jax.jit(jax.value_and_grad(mean, has_aux=True))(3.0)
    assert np.isnan(evidence)
    np.testing.assert_allclose([value, slope], [4, 0], atol=1e-6)


@pytest.mark.parametrize("design", ["indices", "repeats", "matrix"])
def test_nearby_numbers_of_readings_share_a_program(design):
    n, programs = 70, []
    loc, K, H, y, noise = problem(n, 30)
    order = np.random.default_rng(0).choice(n, 30, replace=design == "repeats")
    order[1] = order[0] if design == "repeats" else order[1]
    H = H if design == "matrix" else np.eye(n)[order]
    for m in (17, 18, 30):
        given = H[:m] if design == "matrix" else order[:m]
        got = posterior_first(loc, K, given, y[:m], noise[:m])
        assert_close(got, by_numpy(loc, K, H[:m], y[:m], noise[:m]))
        programs.append(checked._program.cache_info().misses)
    assert len(set(programs)) == 1


def test_padding_changes_no_draw():
    def draws(*model):
        return sx.sample(jax.random.key(0), *sx.observe(*model), 2)

    assert_close(draws(*problem(20, 3)), jax.jit(draws)(*problem(20, 3)))


# One size for each kernel of a batch, with counts that no slice divides.
@pytest.mark.parametrize(
    ("n", "count"), [(5, 257), (18, 7), slow(30, 257), slow(45, 67), slow(70, 5)]
)
def test_each_member_of_a_batch_is_solved_and_judged_alone(n, count):
    scales = np.linspace(1, 2, count)
    covs = scales[:, None, None] * spd(n) + np.eye(n)
    covs[3, 0, 0] = -1
    x, seen = normal(n), np.arange(n - 2)

    def call(K):
        mean, cov = sx.conditional(0 * x, K, seen, x[seen])
        return mean, sx.variance(cov), jax.grad(sx.log_prob, 2)(0 * x, K, x)

    got = jax.jit(jax.vmap(call))(covs)
    assert all(np.isnan(part[3]).all() for part in got)
    for i in (0, 2, 4, count - 1):
        mean, variances, _ = by_numpy(
            0 * x, covs[i], np.eye(n)[seen], x[seen], 0 * seen
        )
        wanted = mean[-2:], variances[-2:], np.linalg.solve(covs[i], -x)
        assert_close(tuple(part[i] for part in got), wanted)


@pytest.mark.parametrize("n", [6, slow(24)])
def test_a_batch_of_batches(n):
    covs, points = np.stack([spd(n, seed) for seed in range(3)]), normal(4, n)
    by_point = jax.vmap(jax.vmap(sx.log_prob, (None, 0, None)), (None, None, 0))
    by_cov = jax.vmap(jax.vmap(sx.log_prob, (None, None, 0)), (None, 0, None))
    wanted = [scipy.stats.multivariate_normal(cov=K).logpdf(points) for K in covs]
    assert_close(jax.jit(by_cov)(jnp.zeros(n), covs, points), np.array(wanted))
    assert_close(jax.jit(by_point)(jnp.zeros(n), covs, points).T, np.array(wanted))


@pytest.mark.parametrize("noise", [0.1, slow(1e-5)])
def test_data_sets_in_a_batch_share_one_factor(noise):
    n, m, count = 90, 70, 40
    K, ys = np.float32(rbf(np.linspace(0, 9, n))), np.float32(np.ones((count, m)))
    ys[1, 0] = np.nan

    @jax.vmap
    def fit(y):
        mean, cov = sx.observe(0 * K[0], K, np.arange(m), y, noise)
        return mean, sx.variance(cov)

    with jax.enable_x64(False):
        assert largest_array(fit, ys) < count * m * m
        means, variances = jax.jit(fit)(ys)
    wanted = by_numpy(np.zeros(n), K, np.eye(m, n), np.ones(m), np.full(m, noise))
    assert np.isnan(means[1]).all() and np.isnan(variances[1]).all()
    np.testing.assert_allclose(means[0], wanted[0], atol=1e-3)
    np.testing.assert_allclose(variances[2], wanted[1], 0.05)


def test_an_empty_batch():
    loc, K, H, _, noise = problem(3, 2)
    means = jax.vmap(lambda y: sx.observe(loc, K, H, y, noise)[0])(jnp.zeros((0, 2)))
    assert means.shape == (0, 3)


def test_a_masked_array_is_another_argument():
    def both(K):
        whole, holed = (np.ma.array([1.0, 2], mask=[0, gap]) for gap in (0, 1))
        mean, _ = sx.observe(np.zeros(2), K, None, whole, 0.1)
        return mean, sx.log_evidence(np.zeros(2), K, None, holed, 0.1)

    assert np.isnan(jax.jit(both)(jnp.eye(2))[1])


def test_padding_reads_no_other_entry():
    K = np.eye(40)
    K[0, 1] = K[1, 0] = np.nan
    assert_close(sx.observe(np.zeros(40), K, [3], [1.0], 1.0)[0], np.eye(40)[3] / 2)
