"""Grids with missing cells or uneven noise, at sizes past every dense shortcut."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg
from support import assert_close, dense_kronecker_sum, normal, rbf

import schurx as sx

ROWS, COLUMNS = rbf(np.arange(36.0), 5), rbf(np.arange(30.0), 4)
K = np.kron(ROWS, COLUMNS)
N = len(K)
ZERO, Y = np.zeros(N), np.sin(np.arange(N) / 200) + 0.1 * normal(N)


def seen_except(count, n=N):
    return np.random.default_rng(0).permutation(n) >= count


def dense_posterior(K, seen, noise, y=Y):
    factor = scipy.linalg.cho_factor((K + np.diag(noise + 0 * y))[seen][:, seen])
    gain = scipy.linalg.cho_solve(factor, K[seen]).T
    distance = y[seen] @ scipy.linalg.cho_solve(factor, y[seen])
    volume = 2 * np.log(np.sqrt(2 * np.pi) * np.diag(factor[0])).sum()
    variances = np.diag(K) - np.sum(gain * K[:, seen], axis=1)
    return gain @ y[seen], variances, -0.5 * (distance + volume)


def test_a_patch_is_filled_exactly_with_right_gradients():
    seen = np.ones((36, 30), bool)
    seen[10:16, 5:13] = False
    seen = seen.ravel()

    def results(t):
        prior = sx.Kronecker(jnp.asarray(ROWS) ** t, COLUMNS)
        model = ZERO, prior, None, np.where(seen, Y, np.nan), 0.01 * t
        mean, cov = sx.observe(*model, mask=seen)
        return mean, sx.variance(cov), sx.log_evidence(*model, mask=seen)

    def expected(t):
        return dense_posterior(np.kron(ROWS**t, COLUMNS), seen, 0.01 * t)

    values, slopes = jax.jit(lambda t: jax.jvp(results, (t,), (1.0,)))(1.0)
    assert_close(values, expected(1.0))
    change = zip(expected(1 + 1e-4), expected(1 - 1e-4), strict=True)
    assert_close(slopes, tuple((a - b) / 2e-4 for a, b in change), 1e-6)


def test_units_do_not_matter_in_float32():
    seen, y = seen_except(20), Y.astype(np.float32)

    @jax.jit
    def results(unit):
        prior = sx.Kronecker(unit**2 * ROWS.astype(y.dtype), COLUMNS.astype(y.dtype))
        mean, cov = sx.observe(0 * y, prior, None, unit * y, 0.1 * unit**2, mask=seen)
        return mean / unit, sx.variance(cov) / unit**2

    for unit in np.float32([1e-12, 1e12]):
        assert_close(results(unit), dense_posterior(K, seen, 0.1)[:2], 1e-3)


def test_a_singular_grid_takes_data_that_agree_and_refuses_others():
    seen, truth = seen_except(20), K @ normal(N)

    @jax.jit
    def fill(values):
        return sx.impute(ZERO, sx.Kronecker(ROWS, COLUMNS), values, seen)[0]

    assert_close(fill(truth), truth, 1e-6)
    assert np.isnan(fill(Y)).all()


def test_a_toeplitz_series_with_gaps():
    column, seen = 0.95 ** np.arange(N), seen_except(20)

    @jax.jit
    def results(column):
        mean, cov = sx.observe(
            ZERO, sx.Toeplitz(column), np.flatnonzero(seen), Y[seen], 0.1
        )
        assert "Schur complement" in sx.explain(cov)
        return mean, sx.variance(cov)

    expected = dense_posterior(scipy.linalg.toeplitz(column), seen, 0.1)
    assert_close(results(column), expected[:2])


def test_noise_that_varies_by_cell():
    seen, noise = seen_except(300), 10 ** np.random.default_rng(1).uniform(-3, 1, N)
    mean, cov = sx.observe(ZERO, sx.Kronecker(ROWS, COLUMNS), None, Y, noise, mask=seen)
    assert "conjugate gradients" in sx.explain(cov)
    assert_close((mean, sx.variance(cov)), dense_posterior(K, seen, noise)[:2])


def test_many_gaps_give_an_exact_mean_and_refuse_the_rest():
    side, n = rbf(np.arange(200.0), 10), 40_000
    seen, y = seen_except(20_000, n), normal(n)
    model = np.zeros(n), sx.Kronecker(side, side), None, y, 0.01
    mean, cov = sx.observe(*model, mask=seen)
    # The mean is the one field that equals K times its own weighted misfit.
    weights = (seen * (y - mean) / 0.01).reshape(200, 200)
    assert_close(mean, (side @ weights @ side).ravel(), 1e-6)
    for refused in (
        lambda: sx.variance(cov),
        lambda: sx.log_evidence(*model, mask=seen),
    ):
        with pytest.raises(ValueError, match="Estimate variances from `sample`"):
            refused()


def _lattice(*sides):
    paths = [np.diff(np.eye(side), axis=0) for side in sides]
    return [path.T @ path for path in paths]


def test_pins_anchor_a_lattice_laplacian():
    first, second = _lattice(36, 30)
    pins, values = np.array([3, 500, 1000]), np.array([0.0, 1, -1])

    @jax.jit
    def results(values):
        prior = sx.inv(sx.KroneckerSum(first, second))
        mean, cov = sx.conditional(ZERO, prior, pins, values)
        assert "Schur complement" in sx.explain(cov)
        return mean, sx.variance(cov), sx.logdet(cov)

    Q, free = dense_kronecker_sum(first, second), np.setdiff1d(range(N), pins)
    cov = np.linalg.inv(Q[free][:, free])
    mean = -cov @ Q[free][:, pins] @ values
    assert_close(results(values), (mean, np.diag(cov), np.linalg.slogdet(cov)[1]))


def test_scattered_readings_of_a_lattice_precision():
    first, second = _lattice(36, 30)
    seen, prior = (
        np.flatnonzero(seen_except(1000)),
        sx.inv(sx.KroneckerSum(first, second)),
    )
    mean, _ = sx.observe(ZERO, prior, seen, Y[seen], 0.1)
    seen = np.isin(np.arange(N), seen)
    Q = dense_kronecker_sum(first, second)
    assert_close(mean, np.linalg.solve(Q + np.diag(seen / 0.1), seen * Y / 0.1))


@pytest.mark.parametrize("noise", [None, 0.1])
def test_a_lattice_precision_with_a_few_gaps_stays_exact(noise):
    first, second = _lattice(36, 30)
    first, seen = first + 0.1 * np.eye(36), seen_except(20)

    @jax.jit
    def results(first):
        model = ZERO, sx.inv(sx.KroneckerSum(first, second)), None, Y, noise
        mean, cov = sx.observe(*model, mask=seen)
        assert "g ≤ 32" in sx.explain(cov)
        return mean, sx.variance(cov), sx.log_evidence(*model, mask=seen)

    cov = np.linalg.inv(dense_kronecker_sum(first, second))
    assert_close(results(first), dense_posterior(cov, seen, noise or 0))
