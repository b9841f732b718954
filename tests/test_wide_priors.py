"""A result that is wide in some directions and narrow in others is a good input."""

import jax
import mpmath
import numpy as np
import pytest
import scipy.linalg
from oracle import DIGITS, convert, invert
from support import diagonal, normal, rbf
from tiers import slow

import schurx as sx

WIDTHS = [(np.float32, 1e6), slow(np.float64, 1e20)]


@pytest.fixture(autouse=True)
def many_digits():
    with mpmath.workdps(DIGITS):
        yield


def exact(array):
    return convert(array, "mpmath")


def after(belief, H, y, noise):
    (mean, K), H = belief, exact(H)
    gain = K @ H.T @ invert(H @ K @ H.T + exact(noise * np.eye(len(H))))
    return mean + gain @ (exact(y) - H @ mean), K - gain @ H @ K


def assert_matches(got, belief):
    mean, variance = (np.array(x, float) for x in (belief[0], np.diag(belief[1])))
    np.testing.assert_allclose(sx.variance(got[1]), variance, 0.01)
    np.testing.assert_array_less(np.abs(got[0] - mean), 0.01 * np.sqrt(variance))


@pytest.mark.parametrize("design", ["smooth", slow("groups")])
@pytest.mark.parametrize(("dtype", "width"), WIDTHS)
def test_fewer_readings_than_the_rank(dtype, width, design):
    n, small = 24, dtype(0.01)
    U = normal(n, 4) if design == "smooth" else np.eye(4)[np.arange(n) // 6] + 0.0
    U = U.astype(dtype)
    belief = (
        exact(np.zeros(n)),
        width * exact(U) @ exact(U).T + exact(small * np.eye(n)),
    )
    with jax.enable_x64(dtype == np.float64):
        got = 0 * U[:, 0], sx.LowRankUpdate(diagonal(np.full(n, small)), U, width)
        for rows in ([2, 3], [3, 17]):
            y = normal(2, seed=rows[1]).astype(dtype)
            got = sx.observe(*got, rows, y, small)
            belief = after(belief, np.eye(n)[rows], y, small)
            assert isinstance(got[1], sx.LowRankUpdate)
            assert_matches(got, belief)


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize(("dtype", "width"), WIDTHS)
def test_a_filter_that_passes_its_posterior_on(dtype, width, mapped):
    F = np.array([[1, mapped], [0, 1]], dtype)
    H = np.array([[1, 0] if mapped else [1, 0.7]], dtype)
    drift, noise = dtype(1e-3), dtype(0.01)
    belief = exact([0, 0]), exact(width * np.eye(2))
    with jax.enable_x64(dtype == np.float64):
        mean, cov = np.zeros(2, dtype), width * np.eye(2, dtype=dtype)
        for y in np.array([[1], [2], [3.5], [4]], dtype):
            cov = sx.add_noise(sx.cov_transform(F, cov) if mapped else cov, drift)
            mean, cov = sx.observe(F @ mean, cov, H, y, noise)
            ahead = exact(F) @ belief[1] @ exact(F).T + exact(drift * np.eye(2))
            belief = after((exact(F) @ belief[0], ahead), H, y, noise)
            assert_matches((mean, cov), belief)
        read = np.array(exact(H) @ belief[1] @ exact(H).T, float)[0]
        np.testing.assert_allclose(sx.variance(sx.cov_transform(H, cov)), read, 0.01)


@pytest.mark.parametrize(("dtype", "width"), WIDTHS)
def test_a_wide_map_of_a_wide_variable(dtype, width):
    J, variances = (
        normal(3, 8).astype(dtype),
        np.r_[width, np.full(7, 0.02)].astype(dtype),
    )
    belief = exact(np.zeros(3)), exact(J) * exact(variances) @ exact(J).T
    with jax.enable_x64(dtype == np.float64):
        cov = sx.cov_transform(J, np.diag(variances))
        got = sx.observe(0 * J[:, 0], cov, [0], np.ones(1, dtype), 0.01)
        assert_matches(got, after(belief, np.eye(3)[:1], [1], 0.01))


@pytest.mark.parametrize("n", [100, slow(400)])
def test_a_smooth_posterior_with_noise_added(n):
    column, rows = (
        rbf(np.linspace(0, 10, n), 3)[0].astype("f4"),
        np.arange(0, n, n // 25),
    )
    y, K = np.sin(rows / n).astype("f4"), scipy.linalg.toeplitz(column).astype(float)
    H, eye = np.eye(n)[rows], np.eye(len(rows))
    with jax.enable_x64(False):
        got, belief = (0 * column, sx.Toeplitz(column)), (np.zeros(n), K)
        for _ in range(2):
            got = sx.observe(got[0], sx.add_noise(got[1], 1e-4), rows, y, 1e-4)
            mean, K = belief[0], belief[1] + 1e-4 * np.eye(n)
            gain = np.linalg.solve(H @ K @ H.T + 1e-4 * eye, H @ K).T
            belief = mean + gain @ (y - H @ mean), K - gain @ H @ K
        assert_matches(got, belief)
