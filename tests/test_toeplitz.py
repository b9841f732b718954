"""Toeplitz matrices against dense NumPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.linalg
from support import assert_close, assert_refused, largest_array, normal

import schurx as sx
from schurx.testing import check_operator

COLUMN = 0.6 ** np.arange(40)


def test_it_conforms_to_second_order():
    check_operator(
        lambda t: sx.Toeplitz(COLUMN.astype(t.dtype) ** t),
        lambda t: scipy.linalg.toeplitz(COLUMN**t),
        operations=["matrix", "log_prob"],
        transformations=["hessian"],
    )


def test_a_long_autoregression_matches_its_closed_form():
    """Three levels of blocks, and a length that fills none of them."""
    n, rho = 5001, 0.999
    x, column = normal(n), rho ** np.arange(n)
    ends = np.r_[1, np.full(n - 2, 1 + rho**2), 1]
    solved = ends * x - rho * (np.r_[0, x[:-1]] + np.r_[x[1:], 0])

    @jax.jit
    def results(cov):
        cov = sx.factorize(cov)
        return sx.solve(cov, x), sx.variance(sx.inv(cov)), sx.logdet(cov)

    innovation = 1 - rho**2
    expected = solved / innovation, ends / innovation, (n - 1) * np.log(innovation)
    assert_close(results(sx.Toeplitz(column)), expected, 1e-8)


def test_draws_with_and_without_a_circulant_extension():
    lags = np.arange(40)
    decayed, smooth, indefinite = COLUMN, np.exp(-((lags / 30) ** 2)), 1.0 * (lags < 2)

    @jax.jit
    def second_moments(column):
        draws = sx.sample(jax.random.key(0), 0.0 * lags, sx.Toeplitz(column), 10_000)
        return draws.T @ draws / len(draws)

    for column in (decayed, smooth):
        assert_close(second_moments(column), scipy.linalg.toeplitz(column), 0.05)
    assert np.isnan(second_moments(indefinite)).all()


def test_the_gradient_of_a_draw_holds_no_square_array():
    n = 50_000

    def energy(column):
        return jnp.sum(
            sx.sample(jax.random.key(0), 0 * column, sx.Toeplitz(column)) ** 2
        )

    assert largest_array(jax.grad(energy), np.ones(n)) <= 64 * n


def test_a_singular_matrix_has_no_determinant():
    def logdet(column):
        return sx.logdet(sx.Toeplitz(column))

    assert_refused(logdet, np.cos(np.arange(3.0)), match="singular")
