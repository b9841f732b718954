"""Structures as one sparse matrix, and what the selected inverse gives of them."""

import graphs
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats
from support import assert_close, dense_observe, diagonal, largest_array, normal, spd

import schurx as sx

N, EDGES = graphs.side_by_side(graphs.grid(17, 17), graphs.grid(10), graphs.hub(0))
SPRINGS = graphs.laplacian(N, EDGES, 1.0, 0.3)
LAPLACIAN = graphs.laplacian(N, EDGES)
SMALL, WIDE = graphs.laplacian(*graphs.grid(2, 3), 1.0, 0.5), normal(2, 3)
Q, S, I6 = SPRINGS.toarray(), SMALL.toarray(), np.eye(6)
BANDS = normal(6), normal(5, seed=1), normal(5, seed=2)
STEPS, LINKS = np.stack([spd(2, k) for k in range(3)]), normal(2, 2, 2)
blocks = scipy.linalg.block_diag
BELOW = np.pad(blocks(*LINKS), ((2, 0), (0, 2)))
CHAIN = blocks(*STEPS) + BELOW + BELOW.T
TRIDIAGONAL = np.diag(BANDS[0]) + np.diag(BANDS[1], -1) + np.diag(BANDS[2], 1)


def test_an_operator_becomes_sparse_on_request():
    @jax.jit
    def matrices(s):
        A, chain = s * sx.Sparse(SMALL), sx.BlockTriDiag(STEPS, s * LINKS / 2)
        banded = lx.TridiagonalLinearOperator(*(s * band / 2 for band in BANDS))
        operators = (
            sx.BlockDiag(WIDE, A, STEPS, WIDE, diagonal([1.0, 2])),
            sx.Kronecker(WIDE, A, banded),
            sx.KroneckerSum(A, chain),
            (chain + A) @ banded + sx.Kronecker(STEPS[0], np.eye(3)),
            sx.cov_transform(sx.Kronecker(WIDE, np.eye(2)), chain @ chain),
        )
        return tuple(sx.Sparse(operator).as_matrix() for operator in operators)

    J = np.kron(WIDE, np.eye(2))
    expected = (
        blocks(WIDE, 2 * S, *STEPS, WIDE, np.diag([1, 2])),
        np.kron(np.kron(WIDE, 2 * S), TRIDIAGONAL),
        np.kron(2 * S, I6) + np.kron(I6, CHAIN),
        (CHAIN + 2 * S) @ TRIDIAGONAL + np.kron(STEPS[0], np.eye(3)),
        J @ CHAIN @ CHAIN @ J.T,
    )
    assert_close(matrices(2.0), expected)


def test_what_is_not_sparse_is_named():
    with pytest.raises(
        ValueError, match=r"Toeplitz of shape \(300, 300\) has no sparse"
    ):
        sx.Sparse(sx.BlockDiag(SMALL, sx.Toeplitz(np.ones(300))))


def large_sums(s):
    side = sx.graph_precision(graphs.grid(100)[1], s, ground=1.0)
    grid, ones = sx.Kronecker(side, side), jnp.ones(10_000)
    banded = lx.TridiagonalLinearOperator(3 * ones, -s * ones[1:], -s * ones[1:])
    long = sx.graph_precision(graphs.grid(5000)[1], s, ground=1.0)
    return (
        grid + sx.KroneckerSum(side, side) + sx.BlockDiag(long, long),
        grid @ banded @ grid,
        sx.KroneckerSum(spd(2), long),
        sx.add_noise(grid, ones),
        banded,
    )


@pytest.mark.parametrize("number", range(5))
def test_a_large_sum_of_sparse_parts_has_no_dense_factor(number):
    def variances(s):
        return sx.variance(sx.inv(large_sums(s)[number]))

    assert largest_array(variances, 1.0) < 10_000**2 / 10


@pytest.mark.exhaustive
def test_a_sum_of_sparse_parts_is_solved_and_pinned():
    total = sx.Kronecker(spd(2), SPRINGS) + sx.BlockDiag(SPRINGS, 2 * SPRINGS)
    dense, b = np.kron(spd(2), Q) + blocks(Q, 2 * Q), normal(2 * N)
    assert "sparse Cholesky" in sx.explain(total)
    mean, cov = sx.conditional(0, sx.inv(total), [0, 1], b[:2])
    kept = np.linalg.inv(dense[2:, 2:])
    assert_close(
        (sx.solve(total, b), mean, sx.variance(cov)),
        (np.linalg.solve(dense, b), -kept @ dense[2:, :2] @ b[:2], kept.diagonal()),
    )


def between(n, seed=0):
    """Rows on two variables that lie side by side, a far pair, and one on them all."""
    rows = scipy.sparse.diags_array(
        list(normal(2, n - 1, seed=seed)), offsets=[0, 1], shape=(n - 1, n)
    )
    more = np.ones((2, n))
    more[0, 1:-1] = 0
    return scipy.sparse.vstack([rows, more]).tocsr()


def given(cov, dense, H):
    rows = H.toarray() if scipy.sparse.issparse(H) else H
    zeros = np.zeros(len(rows))
    posterior = dense_observe(0 * dense[0], dense, rows, zeros, np.eye(len(rows)))[1]
    return sx.observe(0, cov, H, zeros, 1.0)[1], posterior


K, ICAR = np.linalg.inv(Q), np.linalg.pinv(LAPLACIAN.toarray(), 1e-11)


def with_a_trend():
    H, prior = between(N + 1)[:-1], sx.BlockDiag(sx.intrinsic(LAPLACIAN), sx.flat([1]))
    information = (H.T @ H).toarray() + blocks(LAPLACIAN.toarray(), 0)
    basis = scipy.linalg.orth(blocks(ICAR, 1), 1e-9)
    dense = basis @ np.linalg.solve(basis.T @ information @ basis, basis.T)
    return sx.observe(0, prior, H, np.zeros(N + 1), 1.0)[1], dense


FIELDS = {
    "precision": lambda: (2 * sx.inv(SPRINGS), 2 * K),
    "stored": lambda: (sx.factorize(sx.inv(SPRINGS)), K),
    "conditional": lambda: (
        sx.conditional(0, sx.inv(SPRINGS), [0, 1], [0, 0])[1],
        np.linalg.inv(Q[2:, 2:]),
    ),
    "pinned": lambda: (
        sx.observe(0, sx.inv(SPRINGS), [0, 1], [0, 0])[1],
        blocks(np.zeros((2, 2)), np.linalg.inv(Q[2:, 2:])),
    ),
    "intrinsic": lambda: (sx.intrinsic(LAPLACIAN), ICAR),
    "blocks": lambda: (
        sx.BlockDiag(STEPS, sx.inv(SPRINGS), diagonal([2.0]), sx.inv(2 * SPRINGS)),
        blocks(*STEPS, K, 2, K / 2),
    ),
    "blocks of a precision": lambda: (
        sx.inv(sx.BlockDiag(STEPS, SPRINGS)),
        np.linalg.inv(blocks(*STEPS, Q)),
    ),
    "kronecker": lambda: (
        sx.inv(sx.Kronecker(STEPS[0], SPRINGS)),
        np.linalg.inv(np.kron(STEPS[0], Q)),
    ),
    "a few readings": lambda: given(sx.inv(SPRINGS), K, normal(3, N)),
    "many readings": lambda: given(sx.intrinsic(LAPLACIAN), ICAR, between(N, 1)[:-1]),
    "a long reading": lambda: given(sx.inv(SPRINGS), K, between(N, 1)),
    "a trend": with_a_trend,
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FIELDS)
def test_entries_and_mapped_variances(name):
    cov, dense = FIELDS[name]()
    n = len(dense)
    A, rows = between(n), np.arange(n)
    cols = np.where(rows % 50 == 0, rows[::-1], np.maximum(rows - rows % 3, 0))
    assert_close(sx.entries(cov, rows, cols), dense[rows, cols])
    np.testing.assert_allclose(
        sx.variance(sx.cov_transform(A, cov)), (A @ dense @ A.T).diagonal(), 1e-8, 1e-11
    )


def test_entries_of_neighbours_and_of_far_pairs():
    rows, cols = np.r_[EDGES, [[0, 40], [5, 295], [7, 7]]].T
    assert_close(sx.entries(sx.inv(SPRINGS), rows, cols), K[rows, cols])


@pytest.mark.exhaustive
def test_the_gradient_of_entries():
    rows, cols = np.array([0, 1, 0, 5]), np.array([0, 0, 40, 295])

    def total(ground):
        precision = sx.graph_precision(EDGES, n=N, ground=ground)
        return sx.entries(sx.inv(precision), rows, cols).sum()

    assert_close(jax.grad(total)(0.3), -(K @ K)[rows, cols].sum())


def test_variances_between_the_nodes_of_a_long_path():
    n, edges = graphs.grid(40_000)
    A = scipy.sparse.diags_array([0.5, 0.5], offsets=[0, 1], shape=(n - 1, n))
    cov = sx.cov_transform(A, sx.inv(sx.graph_precision(edges, ground=1.0)))
    assert_close(sx.variance(cov)[100:-100], np.full(n - 201, (5**0.5 - 1) / 4))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["precision", "intrinsic", "blocks"])
@pytest.mark.parametrize("noise", [0.3, 1e-9])
def test_leaving_out_readings_between_the_nodes(name, noise):
    cov, dense = FIELDS[name]()
    A = between(len(dense))[:-4]
    y, seen = normal(A.shape[0]), np.arange(A.shape[0]) % 9 > 0
    noises = np.r_[noise, np.full(len(y) - 1, 0.3)]
    data = sx.add_noise(sx.cov_transform(A, cov), noises)
    whole = A @ dense @ A.T + np.diag(noises)
    P = np.linalg.inv(whole)
    law = scipy.stats.multivariate_normal(cov=whole[seen][:, seen])
    assert_close(
        (*sx.leave_one_out(0, data, y), sx.log_prob(0, data, y, mask=seen)),
        (y - P @ y / P.diagonal(), 1 / P.diagonal(), law.logpdf(y[seen])),
        1e-7,
    )


@pytest.mark.exhaustive
def test_leaving_out_many_readings_is_never_dense():
    n, edges = graphs.grid(100, 100)
    A = between(n + 1)[:-2]

    def left_out(s, y):
        field = sx.intrinsic(sx.graph_precision(edges, s))
        cov = sx.cov_transform(A, sx.BlockDiag(field, sx.flat([1])))
        return sx.leave_one_out(0, sx.add_noise(cov, 0.1), y)

    assert largest_array(left_out, 1.0, np.zeros(n)) < n * n / 10
