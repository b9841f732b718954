"""Roots that keep structure, and the ensemble filter that they give."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from structures import STRUCTURES
from support import assert_close, diagonal, largest_array, normal, rbf, spd
from tiers import sampled, slow

import schurx as sx


def squared(R):
    return R.as_matrix() @ R.as_matrix().T


@pytest.mark.parametrize("name", sampled([(name,) for name in STRUCTURES], 3))
def test_a_lazy_root_and_its_transpose(name, monkeypatch):
    build, matrix, _ = STRUCTURES[name]
    monkeypatch.setattr(sx._gaussian.roots, "_is_best_dense", lambda cov: False)
    R, x = sx.root(build(jnp.ones(()))), normal(len(matrix(1.0)))
    assert_close(R @ (R.T @ x), matrix(1.0) @ x, 1e-4 if name == "Iterative" else 1e-8)


def test_structure_is_kept():
    A, B = spd(3), rbf(np.linspace(0, 1, 40))  # The second is singular.
    for kind, matrix in (
        (sx.Kronecker, np.kron),
        (sx.BlockDiag, scipy.linalg.block_diag),
    ):
        R = sx.root(kind(A, B))
        assert isinstance(R, kind)
        assert_close(squared(R), matrix(A, B))
    n = 10**5

    def whitened(column):
        R = sx.root(sx.Toeplitz(column))
        return R @ jnp.ones(R.shape[1])

    assert largest_array(whitened, np.zeros(n)) < 1000 * n


def transform_filter(U, H, noise):
    information = np.eye(U.shape[1]) + (H @ U).T @ (H @ U) / noise
    return U @ scipy.linalg.fractional_matrix_power(information, -0.5)


@pytest.mark.parametrize(
    ("n", "by_index", "prior"),
    [
        (40, True, lambda U: sx.LowRankUpdate(0, U)),
        (40, False, lambda U: sx.cov_transform(U, np.eye(6))),
        slow(40, True, lambda U: sx.LowRankUpdate(diagonal(np.zeros(len(U))), U)),
        slow(10, True, lambda U: sx.cov_transform(U, np.eye(6))),
    ],
)
def test_the_root_of_an_updated_ensemble_is_the_analysis(n, by_index, prior):
    U = normal(n, 6) - normal(n, 6).mean(axis=1, keepdims=True)
    H = np.eye(n)[:3] if by_index else normal(3, n, seed=1)
    cov = sx.observe(0, prior(U), slice(3) if by_index else H, np.ones(3), 0.5)[1]
    assert_close(sx.root(cov).as_matrix(), transform_filter(U, H, 0.5))


@pytest.mark.exhaustive
def test_the_analysis_has_two_derivatives_at_repeated_eigenvalues():
    U, H = normal(40, 6), np.eye(40)[:2]

    def total(noise):
        cov = sx.observe(0, sx.LowRankUpdate(0, U), [0, 1], [1, 1], noise)[1]
        return jnp.sum(sx.root(cov).as_matrix() * U[::-1])

    h = 1e-3
    low, middle, high = (
        np.sum(transform_filter(U, H, 0.5 + k * h) * U[::-1]) for k in (-1, 0, 1)
    )
    found = jax.jit(jax.grad(total))(0.5), jax.jit(jax.hessian(total))(0.5)
    assert_close(
        found, ((high - low) / (2 * h), (high - 2 * middle + low) / h**2), 1e-4
    )
