"""Singular and badly scaled structures, at sizes that no dense fallback covers."""

import graphs
import jax
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
from support import assert_close, dense_kronecker_sum, dense_observe, normal, spd

import schurx as sx

pytestmark = pytest.mark.exhaustive


def test_a_singular_sparse_covariance():
    pairs = 2100
    cov = scipy.sparse.kron(scipy.sparse.eye_array(pairs), np.ones((2, 2)), "csr")
    zero, values = np.zeros(2 * pairs), np.repeat(normal(pairs), 2)
    seen = np.arange(2 * pairs) != 7
    assert_close(sx.impute(zero, cov, values, seen)[0], values, 1e-6)
    with pytest.raises(ValueError, match="contradict"):
        sx.impute(zero, cov, normal(2 * pairs), seen)
    draws = sx.sample(jax.random.key(0), zero, cov)
    assert_close(draws[::2], draws[1::2], 1e-6)
    assert abs(np.var(draws) - 1) < 0.1


@pytest.mark.parametrize("structure", ["Sparse", "KroneckerSum"])
def test_dense_rows_anchor_a_large_laplacian(structure):
    n, edges = graphs.grid(65, 65)
    path, Q = graphs.laplacian(*graphs.grid(65)).toarray(), graphs.laplacian(n, edges)
    precision = Q if structure == "Sparse" else sx.KroneckerSum(path, path)
    H, y = 1 + normal(2, n), np.array([1.0, 2])
    mean, cov = sx.observe(np.zeros(n), sx.inv(precision), H, y, 0.5)
    bordered = scipy.sparse.block_array([[Q, H.T], [H, -0.5 * np.eye(2)]], format="csc")
    solved = scipy.sparse.linalg.splu(bordered).solve(
        np.c_[np.r_[0 * H[0], y], np.eye(n + 2, 1)]
    )
    assert_close((mean, sx.variance(cov)[0]), (solved[:n, 0], solved[0, 1]), 1e-5)


def test_pins_anchor_a_grid_with_several_flat_directions():
    second = np.diff(np.eye(33), 2, axis=0)
    side, pins = second.T @ second, np.array([0, 32, 500, 1056, 1088])
    y, free = normal(5), np.setdiff1d(np.arange(33 * 33), pins)
    prior = sx.inv(sx.KroneckerSum(side, side))
    mean, cov = sx.conditional(np.zeros(33 * 33), prior, pins, y)
    Q = dense_kronecker_sum(side, side)
    expected = np.linalg.inv(Q[np.ix_(free, free)])
    assert_close(mean, -expected @ Q[np.ix_(free, pins)] @ y, 1e-6)
    assert_close(sx.variance(cov), np.diag(expected), 1e-3)
    with pytest.raises(ValueError, match="singular"):
        sx.conditional(np.zeros(33 * 33), prior, pins[:3], y[:3])


def test_conditionals_of_a_graph_take_other_pins_and_a_matrix():
    n, edges = graphs.grid(46, 46)
    prior, zero = sx.inv(sx.graph_precision(edges, ground=1.0)), np.zeros(n)
    p, q = (sx.conditional(zero, prior, [pin], [0.0]) for pin in (0, 900))
    Q = graphs.laplacian(n, edges, ground=1.0).toarray()
    first, second = (np.delete(np.delete(Q, pin, 0), pin, 1) for pin in (0, 900))
    ratio = np.linalg.solve(first, second)
    expected = (np.trace(ratio) - (n - 1) - np.linalg.slogdet(ratio)[1]) / 2
    assert_close(sx.dist_kl_divergence(*p, *q), expected)

    H, y = scipy.sparse.random_array((5, n - 1), density=0.01, rng=0), normal(5)
    mean, cov = sx.observe(*p, H, y, 0.1)
    assert "dense fallback" not in sx.explain(cov).split("solves")[-1]
    wanted = dense_observe(
        zero[1:], np.linalg.inv(first), H.toarray(), y, 0.1 * np.eye(5)
    )
    assert_close((mean, sx.variance(cov)), (wanted[0], np.diag(wanted[1])))


def test_a_noisy_grid_in_mixed_units_on_both_axes():
    rng = np.random.default_rng(0)
    units = [rng.permutation(np.logspace(-6, 6, side)) for side in (30, 40)]
    sides = [spd(len(each)) * np.outer(each, each) for each in units]
    K = np.kron(*sides) + 0.1 * np.eye(1200)
    lower = np.linalg.cholesky(K)  # Which does not mind units.
    white = normal(1200)
    expected = -0.5 * white @ white - np.log(np.sqrt(2 * np.pi) * np.diag(lower)).sum()
    cov = sx.add_noise(sx.Kronecker(*sides), 0.1)
    assert_close(sx.log_prob(0 * white, cov, lower @ white), expected, 1e-6)
