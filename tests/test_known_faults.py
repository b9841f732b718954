"""Inputs that a structure, a size or a traced value must not treat unlike any other."""

import subprocess
import sys

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats
from support import (
    PAIR,
    assert_close,
    assert_refused,
    dense_kronecker_sum,
    dense_observe,
    diagonal,
    normal,
    spd,
)
from tiers import slow
from ways import WAYS, answer_or_none, both_ways

import schurx as sx

INDEFINITE = np.array([[1.0, 2], [2, 1]])
PATH = graphs.laplacian(*graphs.grid(4), ground=0.5).toarray()


def sparse(matrix):
    return sx.Sparse(scipy.sparse.csr_array(matrix))


def chain(matrix):
    return sx.BlockTriDiag(*(np.diag(matrix, k)[:, None, None] for k in (0, -1)))


HOLD = {
    "dense": jnp.asarray,
    "Sparse": sparse,
    "BlockTriDiag": chain,
    "BlockDiag": sx.BlockDiag,
    "Toeplitz": lambda matrix: sx.Toeplitz(matrix[0]),
    "Kronecker": lambda matrix: sx.Kronecker(matrix, np.eye(1)),
}


def moments(*model):
    mean, cov = sx.observe(*model)
    return mean, sx.variance(cov)


def log_density(cov, x):
    return scipy.stats.multivariate_normal(cov=cov).logpdf(x)


def assert_refuses(way, function, *args):
    assert answer_or_none(way, function, *args) is None


@both_ways
@pytest.mark.parametrize(
    ("name", "form", "H"),
    [
        ("dense", "precision", [0]),
        ("Sparse", "precision", [0]),
        slow("dense", "precision", [[1.0, 0]]),
        slow("BlockTriDiag", "precision", [0]),
        slow("Toeplitz", "precision", [0]),
        slow("dense", "covariance", [0]),
    ],
)
def test_derivatives_in_the_noise_at_zero(name, form, H, way):
    precision = form == "precision"
    cov = sx.inv(HOLD[name](np.linalg.inv(PAIR))) if precision else HOLD[name](PAIR)

    def results(noise):
        model = np.zeros(2), cov, np.array(H), np.array([3.0]), noise
        return jnp.r_[*moments(*model), sx.log_evidence(*model)]

    # With s = 2 + noise: the mean is 3 K₀ / s, and the variances 2 − K₀² / s.
    slopes = WAYS[way](jax.jacrev(results))(jnp.zeros(()))
    np.testing.assert_allclose(slopes, [-1.5, -0.75, 1, 0.25, 0.875], 0, 1e-6)


@both_ways
@pytest.mark.parametrize("noise", ["Toeplitz", "dense"])
@pytest.mark.parametrize("prior", [slow(256), 257, "Kronecker"])
def test_invalid_noise_is_refused(prior, noise, way):
    if prior == "Kronecker":
        n, cov = 272, sx.Kronecker(spd(16), spd(17))
    else:
        n, cov = prior, spd(prior)
    if noise == "Toeplitz":
        values, hold = np.array([-0.1, 0, 0]), sx.Toeplitz
    else:
        values, hold = np.array([[0.1, 0.3], [0.3, 0.1]]), jnp.asarray
    m = len(values)
    model = np.zeros(n), cov, np.arange(m), np.ones(m)
    # The mean alone, since reading a negative variance would refuse in any case.
    assert_refuses(way, lambda R: sx.observe(*model, hold(R))[0], values)
    assert_refuses(way, lambda R: sx.log_evidence(*model, hold(R)), values)


@pytest.mark.parametrize(
    "name",
    [
        "dense",
        "Sparse",
        "BlockDiag",
        "Toeplitz",
        slow("BlockTriDiag"),
        slow("Kronecker"),
    ],
)
def test_an_indefinite_precision_is_refused_though_data_would_mend_it(name):
    def call(Q):
        return moments(np.zeros(2), sx.inv(Q), None, np.ones(2), 0.1)

    assert_refused(call, HOLD[name](INDEFINITE), match="semidefinite")


@both_ways
@pytest.mark.parametrize("H", [None, slow(np.array([0, 5]))], ids=["all", "two"])
def test_a_negative_multiple_of_a_grid_is_refused(H, way):
    def call(scale):
        cov, y = scale * sx.Kronecker(spd(3), spd(4)), np.ones(12 if H is None else 2)
        return sx.observe(np.zeros(12), cov, H, y, 1.0)[0]

    assert_refuses(way, call, jnp.asarray(-0.1))


@both_ways
@pytest.mark.parametrize("n", [3, slow(300)])
@pytest.mark.parametrize("function", ["conditional", slow("observe")])
def test_the_matrix_of_an_impossible_posterior_is_refused(function, n, way):
    # Every pair is valid, and so is every posterior variance.
    cov = np.eye(n)
    cov[:3, :3] = [[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]]

    def call(cov):
        return getattr(sx, function)(np.zeros(n), cov, [0], [1.0])[1].as_matrix()

    assert_refuses(way, call, cov)


@both_ways
@pytest.mark.parametrize("container", [list, tuple])
def test_a_sequence_of_masked_rows_is_not_read_through_its_masks(container, way):
    rows = container([np.ma.masked_equal(row, -999) for row in ([1.0, -999], [1.0, 2])])
    got = answer_or_none(way, lambda: sx.log_prob([0, 0], PAIR, rows), match="mask")
    assert (got is None) == (way == "eager")
    if got is not None:  # When traced, each point answers for itself.
        assert np.isnan(got[0])
        assert_close(got[1], log_density(PAIR, [1, 2]))


MANY_BLOCKS = """
import sys
import jax, numpy as np
import schurx as sx

jax.config.update("jax_enable_x64", True)
roots = np.random.default_rng(0).normal(size=(2, 200, 64, 64))
P, Q = roots @ roots.mT / 64 + np.eye(64)
ratio, zero = np.linalg.solve(Q, P), np.zeros(200 * 64)
trace = np.trace(ratio, axis1=1, axis2=2).sum()

def divergence(scale, P, Q):
    return sx.dist_kl_divergence(zero, sx.BlockDiag(scale * P), zero, sx.BlockDiag(Q))

if sys.argv[1] == "value":
    call, scale, repeats = divergence, 1.0, 100
    expected = (trace - len(zero) - np.linalg.slogdet(ratio)[1].sum()) / 2
else:
    call = jax.vmap(jax.grad(divergence), (0, None, None))
    scale, repeats = np.array([1.0, 2]), 20
    expected = (trace - len(zero) / scale) / 2
call = jax.jit(call) if sys.argv[2] == "jit" else call
for _ in range(repeats):
    np.testing.assert_allclose(call(scale, P, Q), expected, 1e-9)
"""


@pytest.mark.parametrize(
    ("what", "way"),
    [
        ("value", "jit"),
        slow("value", "eager"),
        slow("slope", "jit"),
        slow("slope", "eager"),
    ],
)
def test_batched_factorisations_do_not_deadlock(what, way):
    # A deadlock cannot be interrupted from inside its process.
    command = [sys.executable, "-c", MANY_BLOCKS, what, way]
    done = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert done.returncode == 0, done.stderr


@both_ways
@pytest.mark.parametrize("name", ["Sparse", slow("BlockTriDiag"), slow("dense")])
def test_a_precision_with_zero_noise_in_some_or_all_rows(name, way):
    cov, x = sx.inv(HOLD[name](PATH)), normal(4)
    call = WAYS[way](lambda v: sx.log_prob(np.zeros(4), sx.add_noise(cov, v), x))
    for noise in (np.zeros(()), np.array([0, 0.1, 0.1, 0.1])):
        expected = log_density(np.linalg.inv(PATH) + noise * np.eye(4), x)
        assert_close(call(noise), expected)


@both_ways
@pytest.mark.parametrize("name", ["Sparse", slow("BlockTriDiag"), slow("dense")])
def test_algebra_on_covariances_in_precision_form(name, way):
    def call(Q, zero):
        prior = sx.inv(Q)
        _, posterior = sx.observe(np.zeros(4), prior, [1], [1.0], 0.5)
        return sx.variance(sx.add_noise(zero * prior, 1.0)), sx.diag(prior - posterior)

    K = np.linalg.inv(PATH)
    got = WAYS[way](call)(HOLD[name](PATH), jnp.zeros(()))
    assert_close(got, (np.ones(4), K[1] ** 2 / (K[1, 1] + 0.5)))


@both_ways
@pytest.mark.parametrize("n", [129, slow(128), slow(300)])
def test_draws_from_a_definite_difference(n, way):
    column, less = 0.5 ** np.arange(n), np.linspace(0.1, 0.3, n)

    def draws(column):
        cov = sx.Toeplitz(column) - diagonal(less)
        return sx.sample(jax.random.key(0), np.zeros(n), cov, (10_000,))

    x = np.asarray(WAYS[way](draws)(column))
    assert_close(x.T @ x / len(x), scipy.linalg.toeplitz(column) - np.diag(less), 0.07)


def invertible(side):
    """Each matrix as a structure and in NumPy, with the arrays that it takes."""
    A, B, C, D = (spd(n, seed) for seed, n in enumerate([side, 3, side, 3]))
    M, N = normal(side, side) + np.eye(side), normal(3, 3, seed=1)
    return {
        "difference of grids": (
            lambda A, B: sx.Kronecker(A, B) - 0.01 * sx.Kronecker(C, D),
            (A, B),
            np.kron(A, B) - 0.01 * np.kron(C, D),
        ),
        "sum over a grid": (
            lambda A, B: sx.KroneckerSum(sx.Kronecker(A, B), D),
            (A, B),
            dense_kronecker_sum(np.kron(A, B), D),
        ),
        "unsymmetric grid": (sx.Kronecker, (M, N), np.kron(M, N)),
        "unsymmetric blocks": (sx.BlockDiag, (M, N), scipy.linalg.block_diag(M, N)),
        "negative diagonal": (diagonal, (-np.diag(A),), -np.diag(np.diag(A))),
    }


@both_ways
@pytest.mark.parametrize("side", [2, slow(90)])
@pytest.mark.parametrize("name", invertible(2))
def test_logdet_and_solve_take_what_they_take_when_dense(name, side, way):
    build, arrays, matrix = invertible(side)[name]
    b = normal(len(matrix))

    def call(*arrays):
        return sx.logdet(build(*arrays)), sx.solve(build(*arrays), b)

    expected = np.linalg.slogdet(matrix)[1], np.linalg.solve(matrix, b)
    assert_close(WAYS[way](call)(*arrays), expected, 1e-8)


@both_ways
@pytest.mark.parametrize(
    ("name", "form", "m", "design"),
    [
        ("dense", "covariance", 65, "matrix"),
        ("dense", "precision", 3, "matrix"),
        ("Sparse", "precision", 3, "index"),
        slow("dense", "covariance", 300, "matrix"),
        slow("dense", "covariance", 65, "index"),
        slow("Sparse", "precision", 65, "matrix"),
        slow("BlockTriDiag", "precision", 3, "matrix"),
        slow("Kronecker", "precision", 3, "matrix"),
    ],
)
def test_a_noise_vector_with_one_zero(name, form, m, design, way):
    precision = form == "precision"
    cov = sx.inv(HOLD[name](PAIR)) if precision else HOLD[name](PAIR)
    rows, y, noise = np.arange(m) % 2, normal(m, seed=1), np.r_[0, np.full(m - 1, 0.5)]
    H = normal(m, 2) if design == "matrix" else np.eye(2)[rows]

    def call(noise):
        model = np.zeros(2), cov, H if design == "matrix" else rows, y, noise
        return *moments(*model), sx.log_evidence(*model)

    K = np.linalg.inv(PAIR) if precision else PAIR
    mean, posterior, evidence = dense_observe(np.zeros(2), K, H, y, np.diag(noise))
    assert_close(WAYS[way](call)(noise), (mean, np.diag(posterior), evidence), 1e-8)


@both_ways
@pytest.mark.parametrize("n", [260, slow(40)])
def test_a_batch_of_schur_complements_on_a_scaled_toeplitz(n, way):
    K_aa, K_ab = 4 * spd(3), normal(3, n) / n
    scales = 1 + np.random.default_rng(0).random((2, n))
    columns = np.array([[0.5], [0.7]]) ** np.arange(n)

    def call(scale, column):
        K_bb = sx.cov_transform(diagonal(scale), sx.Toeplitz(column))
        return sx.schur_complement(K_aa, K_ab, K_bb).as_matrix()

    K_bb = np.stack([scipy.linalg.toeplitz(column) for column in columns])
    K_bb *= scales[:, None] * scales[..., None]
    expected = K_aa - K_ab @ np.linalg.solve(K_bb, K_ab.T)
    assert_close(WAYS[way](jax.vmap(call))(scales, columns), expected)


@pytest.mark.parametrize("case", [slow("sparse precision"), slow("tall design")])
def test_singular_noise_that_must_be_inverted(case):
    n, m = (300, 300) if case == "sparse precision" else (5, 300)
    blocks = np.tile(np.eye(2), (m // 2, 1, 1))
    blocks[0] = 1
    Q = graphs.laplacian(*graphs.grid(n), ground=0.5).toarray()
    H, y = None if n == m else normal(m, n), normal(m, seed=1)
    model = np.zeros(n), sx.inv(sparse(Q)), H, y, sx.BlockDiag(blocks)
    H, R = np.eye(n) if H is None else H, scipy.linalg.block_diag(*blocks)
    mean, cov, evidence = dense_observe(np.zeros(n), np.linalg.inv(Q), H, y, R)
    assert_close(moments(*model), (mean, np.diag(cov)), 1e-5)
    assert_close(sx.log_evidence(*model), evidence, 1e-6)
