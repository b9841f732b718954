"""JAX's default mode, in which every float is float32."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from support import PAIR, assert_close, assert_refused, dense_observe, normal, rbf, spd

import schurx as sx

pytestmark = [
    pytest.mark.filterwarnings("error"),
    pytest.mark.usefixtures("without_x64"),
]
COV = np.kron(spd(2), spd(2, 1))


@pytest.mark.parametrize(
    "build",
    [
        lambda: COV,
        lambda: pd.DataFrame(COV),
        lambda: scipy.sparse.csr_array(COV),
        lambda: sx.inv(scipy.sparse.csr_array(np.linalg.inv(COV))),
        lambda: sx.Kronecker(spd(2), spd(2, 1)),
        lambda: sx.LowRankUpdate(COV - 0.01, np.full((4, 1), 0.1)),
    ],
)
def test_float64_input_gives_float32_without_warnings(build):
    loc, y = np.zeros(4), normal(4)
    mean, cov = sx.observe(loc, build(), None, y, np.float64(0.1))
    answer = dense_observe(loc, COV, np.eye(4), y, 0.1 * np.eye(4))
    assert mean.dtype == np.float32
    assert_close((mean, sx.variance(cov)), (answer[0], np.diag(answer[1])), 1e-5)


def test_timestamps_are_not_rounded_together():
    def first_row(times):
        K = sx.KernelOperator(lambda x, z: jnp.exp(-jnp.abs(x - z) / 60), times)
        return K.mv([1, 0, 0])

    minutes = 60 * np.arange(3)
    assert_close(first_row(minutes), np.exp(-np.arange(3)), 1e-6)
    assert_refused(first_row, 1_700_000_000 + minutes, match="origin")


def test_an_offset_does_not_hide_noise_in_exact_data():
    x, index = np.linspace(0, 10, 300), np.arange(0, 300, 3)
    smooth = 20 + np.sin(x)

    def mean(values):
        return sx.conditional(0 * x, rbf(x), index, values)[0]

    assert_close(mean(smooth[index]), np.delete(smooth, index), 2e-3)
    noisy = smooth[index] + 0.1 * normal(100)
    for offset in (0, 400, 10_000):
        assert_refused(mean, noisy + offset, match="contradict")


def test_integers_do_not_wrap_around_in_arithmetic():
    T, K, large = sx.Toeplitz([2.0, 1]), PAIR, np.array([3_000_000_000, 1])
    assert_close((T.mv(large), T @ large, large.tolist() @ T), (K @ large,) * 3, 1e-6)
    for found, wanted in [
        (T - np.eye(2, dtype=np.uint8), K - np.eye(2)),
        (T - np.eye(2, dtype=bool), K - np.eye(2)),
        (T + np.diag(large), K + np.diag(large)),
        (large[0] * T, 3e9 * K),
        (T / 3_000_000_000, K / 3e9),
        (sx.Diagonal(large), np.diag(large)),
    ]:
        assert_close(found.as_matrix(), wanted, 1e-6)
