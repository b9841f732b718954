"""Priors made of sparse parts, read through a sparse design: latent Gaussian models."""

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from support import assert_close, dense_observe, diagonal, normal, spd
from tiers import slow

import schurx as sx

AREAS, EDGES = graphs.side_by_side(graphs.grid(9, 10), graphs.islands(2), graphs.hub(0))
LAPLACIAN = graphs.laplacian(AREAS, EDGES).toarray()
GROUNDED = LAPLACIAN + 0.3 * np.eye(AREAS)
CHAIN = graphs.laplacian(*graphs.grid(3)).toarray()
SLOPES = np.stack([spd(2, seed) for seed in range(80)])
BEND = np.diff(np.eye(150), 2, axis=0)


def springs(s, ground=0.3):
    return s * sx.graph_precision(EDGES, n=AREAS, ground=ground)


def chain(ground):
    return sx.Sparse(CHAIN + ground * np.eye(3))


def pinv(matrix):
    return np.linalg.pinv(matrix, 1e-11, hermitian=True)


blocks, eye = scipy.linalg.block_diag, np.eye

# Each prior as a function of one parameter, with its dense form.
PRIORS = {
    "precisions": (
        lambda s: sx.inv(sx.BlockDiag(springs(s), spd(3), springs(2.0))),
        lambda s: pinv(blocks(s * GROUNDED, spd(3), 2 * GROUNDED)),
    ),
    "covariances": (
        lambda s: sx.BlockDiag(sx.inv(springs(s)), s * SLOPES, diagonal([2.0, 0, s])),
        lambda s: blocks(pinv(s * GROUNDED), *(s * SLOPES), np.diag([2, 0, s])),
    ),
    "icar": (
        lambda s: sx.BlockDiag(*(x * sx.intrinsic(springs(1, 0)) for x in (s, 1, 2))),
        lambda s: np.kron(np.diag([s, 1, 2]), pinv(LAPLACIAN)),
    ),
    "kronecker": (
        lambda s: sx.Kronecker(sx.inv(chain(0.5)), sx.inv(springs(s))),
        lambda s: pinv(np.kron(CHAIN + 0.5 * eye(3), s * GROUNDED)),
    ),
    "kronecker of a dense covariance": (
        lambda s: sx.Kronecker(s * spd(3), sx.intrinsic(springs(1, 0))),
        lambda s: np.kron(s * spd(3), pinv(LAPLACIAN)),
    ),
    "interaction": (
        lambda s: sx.Kronecker(sx.intrinsic(chain(0)), sx.intrinsic(springs(s, 0))),
        lambda s: np.kron(pinv(CHAIN), pinv(s * LAPLACIAN)),
    ),
    "kronecker sum": (
        lambda s: sx.inv(sx.KroneckerSum(chain(0), springs(s))),
        lambda s: pinv(np.kron(CHAIN, eye(AREAS)) + np.kron(eye(3), s * GROUNDED)),
    ),
    "null space": (
        lambda s: sx.BlockDiag(
            s
            * sx.intrinsic(
                sx.Sparse(BEND.T @ BEND), null_space=np.vander(range(150), 2)
            ),
            sx.inv(springs(1)),
        ),
        lambda s: blocks(
            s * np.linalg.pinv(BEND) @ np.linalg.pinv(BEND).T, pinv(GROUNDED)
        ),
    ),
    "independent": (
        lambda s: diagonal(s * jnp.arange(300.0)),
        lambda s: np.diag(s * np.arange(300.0)),
    ),
}


def design(m, n, seed=0):
    """Each row reads three variables, and all of them read the last."""
    rng = np.random.default_rng(seed)
    cols = np.c_[rng.integers(n, size=(m, 1)) + np.arange(2), np.full(m, n - 1)] % n
    rows = np.repeat(np.arange(m), 3)
    return scipy.sparse.csr_array(
        (rng.normal(size=3 * m), (rows, cols.ravel())), (m, n)
    )


def slope(function, s, step=1e-5):
    return (function(s + step) - function(s - step)) / (2 * step)


@pytest.mark.parametrize(
    "name", [name if name == "covariances" else slow(name) for name in PRIORS]
)
def test_an_update_matches_dense_algebra(name):
    prior, dense = PRIORS[name]
    n, m = len(dense(1.0)), 500
    H, loc, y = design(m, n), normal(n), normal(m, seed=1)
    noise, seen = np.exp(normal(m, seed=2)), np.arange(m) % 7 > 0

    def expected(s):
        data = H.toarray()[seen], y[seen], np.diag(noise[seen])
        return dense_observe(loc, dense(s), *data)

    def evidence(s):
        return sx.log_evidence(loc, prior(s), H, y, noise, mask=seen)

    mean, cov = sx.observe(loc, prior(1.3), H, y, noise, mask=seen)
    assert "one sparse precision" in sx.explain(cov)
    assert_close((mean, cov.as_matrix(), evidence(1.3)), expected(1.3), 1e-7)
    assert_close(sx.variance(cov), expected(1.3)[1].diagonal(), 1e-7)
    assert_close(jax.grad(evidence)(1.3), slope(lambda s: expected(s)[2], 1.3), 1e-4)


def bym(n, edges, s, v, k):
    icar = sx.intrinsic(sx.graph_precision(edges, n=n))
    return sx.BlockDiag(s * icar, diagonal(v * jnp.ones(n)), sx.flat(np.eye(k)))


def bym_design(X):
    areas = scipy.sparse.eye_array(len(X))
    return scipy.sparse.hstack([areas, areas, X])


def dense_bym(n, edges, s, v, X, y, noise):
    """By generalised least squares, with the evidence as the REML criterion."""
    K = blocks(s * pinv(graphs.laplacian(n, edges).toarray()), v * eye(n))
    Z = np.hstack([eye(n)] * 2)
    S = Z @ K @ Z.T + np.diag(noise)
    information = X.T @ np.linalg.solve(S, X)
    beta = np.linalg.solve(information, X.T @ np.linalg.solve(S, y))
    mean, cov, evidence = dense_observe(
        np.zeros(2 * n), K, Z, y - X @ beta, np.diag(noise)
    )
    moved = np.vstack([-K @ Z.T @ np.linalg.solve(S, X), eye(len(beta))])
    cov = blocks(cov, 0 * information) + moved @ np.linalg.solve(information, moved.T)
    evidence -= 0.5 * np.linalg.slogdet(information / (2 * np.pi))[1]
    return np.r_[mean, beta], cov, evidence


@pytest.mark.parametrize(("s", "v"), [(0.7, 0.2), slow(0.0, 0.2), slow(0.7, 0.0)])
def test_bym_with_fixed_effects_on_a_map_with_islands(s, v):
    n, edges = graphs.side_by_side(
        graphs.grid(24, 25), graphs.islands(3), graphs.hub(0)
    )
    X, y, noise = np.c_[np.ones(n), normal(n)], normal(n, seed=1), np.exp(normal(n))

    def fit(s, v):
        arguments = 0, bym(n, edges, s, v, 2), bym_design(X), y, noise
        return *sx.observe(*arguments), sx.log_evidence(*arguments)

    mean, cov, evidence = fit(s, v)
    wanted = dense_bym(n, edges, s, v, X, y, noise)
    assert_close(
        (mean, sx.variance(cov), evidence), (wanted[0], wanted[1].diagonal(), wanted[2])
    )
