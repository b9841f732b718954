"""Prediction from blocks, leave-one-out, batches of data sets and added readings."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from support import (
    assert_close,
    assert_eager_and_jit,
    dense_observe,
    equations,
    factorisations,
    largest_array,
    moments,
    normal,
    rbf,
    spd,
)
from tiers import slow

import schurx as sx
from schurx._core import checked


def kernel(x, z):
    return jnp.exp(-0.5 * (x - z) ** 2)


def at(new, x, fit, y, **options):
    blocks = sx.KernelOperator(kernel, new), sx.KernelOperator(kernel, new, x)
    return sx.predict(*blocks, fit, y, **options)


@pytest.mark.parametrize(
    ("n", "dtype"), [(603, np.float64), slow(90, np.float64), slow(1000, np.float32)]
)
def test_prediction_matches_scikit_learn(n, dtype):
    x, new = np.random.default_rng(0).uniform(0, 10, (2, n)).astype(dtype)
    y, noise = np.sin(x), 1e-3
    peer = GaussianProcessRegressor(kernels.RBF(1, "fixed"), alpha=noise)
    peer.fit(x[:, None].astype(float), y)
    mean, deviation = peer.predict(new[:, None].astype(float), return_std=True)
    fit = sx.factorize(sx.add_noise(sx.KernelOperator(kernel, x), noise))
    found = moments(*at(new, x, fit, y))
    assert_close(found, (mean, deviation**2), 1e-8 if dtype == np.float64 else 0.02)


def test_a_stored_fit_is_not_factorised_again():
    x = np.linspace(0, 10, 100)
    K = sx.add_noise(rbf(x), 0.1)

    def predicted(fit):
        return moments(*at(x[:5], x, fit, x, trend=(np.ones(5), np.ones(100))))

    assert set(factorisations(predicted, K)) == {100}
    assert not factorisations(predicted, sx.factorize(K))


@pytest.mark.parametrize(
    ("a", "b", "wrap"), [(10**6, 2000, sx.factorize), (100, 10**5, sx.Iterative)]
)
def test_memory_is_bounded(a, b, wrap):
    def predicted(new, x):
        fit = wrap(sx.add_noise(sx.KernelOperator(kernel, x), 0.1))
        return moments(*at(new, x, fit, x))

    assert largest_array(predicted, np.zeros(a), np.zeros(b)) < 2**26


@pytest.mark.exhaustive
def test_kriging_with_a_reading_that_only_the_trend_explains():
    t, y = np.array([0.0, 2, 3, 5]), normal(4)
    cross, trend = np.minimum(1.0, t)[None], ([[1, 1]], np.vander(t, 2))
    found = sx.predict([[1]], cross, np.minimum(t[:, None], t), y, trend=trend)
    assert_close(moments(*found), ([y[:2].mean()], [0.5]), 1e-7)


def test_leave_one_out():
    def left_out(cov):
        return sx.leave_one_out(0, cov, [1, 3])

    assert_eager_and_jit(left_out, [1.0 + np.eye(2)], ([1.5, 0.5], [1.5, 1.5]))
    K, y = spd(523), normal(2, 523)
    precision = np.linalg.inv(K)
    own = np.diag(precision)
    assert_close(sx.leave_one_out(0, K, y), (y - y @ precision / own, 1 / own))


def test_a_batch_of_data_sets_shares_one_factor_and_one_covariance():
    K, y = spd(80), normal(2, 3, 70)

    def fit(K, y):
        return moments(*sx.conditional(1, K, slice(70), y))

    weights = np.linalg.solve(K[:70, :70], K[:70, 70:])
    expected = 1 + (y - 1) @ weights, np.diag(K[70:, 70:] - K[70:, :70] @ weights)
    assert_close(fit(K, y), expected)
    program = jax.make_jaxpr(fit)(K, y).jaxpr
    shapes = [v.aval.shape for step in equations(program) for v in step.outvars]
    assert max(map(np.prod, shapes)) == K.size


def test_one_bad_data_set_leaves_the_others_right():
    K, y = spd(3), np.array([[1, 2.0], [np.nan, 0], [3, 4]])
    mean, variance = jax.jit(lambda y: moments(*sx.observe(0, K, [0, 2], y, 0.1)))(y)
    for i in (0, 2):
        expected = dense_observe(np.zeros(3), K, np.eye(3)[::2], y[i], np.eye(2) / 10)
        assert_close((mean[i], variance), (expected[0], np.diag(expected[1])))
    assert np.isnan(mean[1]).all()


def test_a_batch_of_means_is_the_next_prior():
    K, y = spd(3), pd.DataFrame(normal(4, 2))
    first = sx.observe(0, K, [0], y[[0]], 0.1)
    assert_close(
        sx.observe(*first, [1], y[[1]], 0.1)[0], sx.observe(0, K, [0, 1], y, 0.1)[0]
    )
    with pytest.raises(ValueError, match=r"batch of shape \(4,\)"):
        sx.observe(*first, [1], np.zeros((3, 1)), 0.1)


def test_one_more_reading_extends_the_factor():
    x, y = np.linspace(0, 10, 200), normal(102)
    K, seen = rbf(x), np.r_[:100, 150, 7]
    state = jax.jit(lambda K: sx.observe(0, K, seen[:100], y[:100], 0.1))(K)

    def more(state, i):
        return sx.observe(*state, seen[i : i + 1], y[i : i + 1], 0.1)

    assert not factorisations(lambda state: more(state, 100), state)
    for i in (100, 101):  # The second repeats an old reading.
        state, H = more(state, i), np.eye(200)[seen[: i + 1]]
        mean, cov, _ = dense_observe(0 * x, K, H, y[: i + 1], 0.1 * np.eye(i + 1))
        assert_close(moments(*state), (mean, np.diag(cov)))


def test_a_greedy_design_compiles_only_a_few_programs():
    K, (mean, cov) = spd(150), (0, spd(150))
    before = checked._program.cache_info().misses
    for _ in range(40):
        pick = np.argmax(sx.variance(cov))
        assert pick == np.argmax(np.diag(K))
        mean, cov = sx.observe(mean, cov, [pick], [0], 0.1)
        K = K - np.outer(K[pick], K[pick]) / (K[pick, pick] + 0.1)
    assert checked._program.cache_info().misses - before <= 6


def test_a_few_draws_cost_what_those_few_need():
    def draws(x):
        state = sx.observe(0, sx.KernelOperator(kernel, x), slice(2000), x[:2000], 0.1)
        return sx.sample(jax.random.key(0), *sx.marginal(*state, slice(-100, None)), 5)

    assert largest_array(draws, np.zeros(12_000)) <= 2000**2


def test_a_reading_of_a_prediction_takes_no_product_with_its_prior(monkeypatch):
    x, new = np.linspace(0, 10, 70), np.linspace(0, 11, 1000)
    state, product = at(new, x, sx.add_noise(rbf(x), 0.1), x), sx.KernelOperator.matmul
    shapes = []

    def watched(K, columns):
        shapes.append(K.shape)
        return product(K, columns)

    monkeypatch.setattr(sx.KernelOperator, "matmul", watched)
    jax.eval_shape(lambda state: moments(*sx.observe(*state, [7], [1], 0.1)), state)
    assert shapes and (1000, 1000) not in shapes
