"""The core structures against the dense oracle, and the oracle against faults."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from support import diagonal, normal, spd

import schurx as sx
from schurx.testing import OPERATIONS, check_operator

N = 34
A, B, U, d = spd(N), spd(N, 1), normal(N, 2), 1 + np.arange(N) / N


def like(t, array):
    return jnp.asarray(array, t.dtype)


def dense(t, n=N):
    return like(t, A[:n, :n]) + t**2 * like(t, B[:n, :n])


def low_rank(t):
    inner = sx.LowRankUpdate(diagonal(like(t, d) ** t), like(t, U[:, :1]) + t)
    return sx.LowRankUpdate(inner, like(t, U[:, 1:]), -0.01 * t)


def low_rank_matrix(t):
    return (
        np.diag(d**t)
        + np.outer(U[:, 0] + t, U[:, 0] + t)
        - 0.01 * t * np.outer(U[:, 1], U[:, 1])
    )


def function(t):
    return lx.FunctionLinearOperator(lambda v: dense(t) @ v, like(t, d))


FEW = ("matrix", "log_prob", "conditional", "sample")
STRUCTURES = {
    "small": (lambda t: dense(t, 4), lambda t: (A + t**2 * B)[:4, :4], OPERATIONS),
    "dense": (dense, lambda t: A + t**2 * B, OPERATIONS),
    "diagonal": (
        lambda t: diagonal(like(t, d) ** t),
        lambda t: np.diag(d**t),
        OPERATIONS,
    ),
    "low rank": (low_rank, low_rank_matrix, OPERATIONS),
    "precision": (
        lambda t: sx.inv(dense(t)),
        lambda t: np.linalg.inv(A + t**2 * B),
        OPERATIONS,
    ),
    "noisy precision": (
        lambda t: sx.add_noise(sx.inv(low_rank(t)), t),
        lambda t: np.linalg.inv(low_rank_matrix(t)) + t * np.eye(N),
        ("masked_log_prob", "inverse_variance"),
    ),
    "factorized": (lambda t: sx.factorize(dense(t)), lambda t: A + t**2 * B, FEW),
    "lineax algebra": (
        lambda t: function(t) @ function(t) / 2 + diagonal(like(t, d)),
        lambda t: np.linalg.matrix_power(A + t**2 * B, 2) / 2 + np.diag(d),
        FEW,
    ),
    "posterior": (
        lambda t: sx.conditional([0] * N, dense(t), [0, 1], [0, 0])[1],
        lambda t: np.linalg.inv(np.linalg.inv(A + t**2 * B)[2:, 2:]),
        FEW,
    ),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_values(name):
    build, matrix, operations = STRUCTURES[name]
    check_operator(
        build,
        matrix,
        operations=operations,
        transformations=["jit"],
        dtypes=[np.float64],
    )


@pytest.mark.parametrize(
    "name", ["small", "dense", "diagonal", "low rank", "precision"]
)
def test_transformations_and_float32(name):
    check_operator(
        *STRUCTURES[name][:2],
        operations=["log_prob", "conditional"],
        transformations=["vmap", "hessian"],
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", STRUCTURES)
def test_every_combination(name):
    check_operator(*STRUCTURES[name][:2])


def test_the_oracle_catches_wrong_values_and_derivatives():
    with pytest.raises(AssertionError, match="logdet under jit"):
        check_operator(np.eye(2), 1.001 * np.eye(2), operations=["logdet"])
    with pytest.raises(AssertionError, match="logdet under grad"):
        check_operator(
            lambda t: jax.lax.stop_gradient(t) * jnp.eye(2),
            operations=["logdet"],
            transformations=["grad"],
        )
    with pytest.raises(AssertionError, match="wrong covariance"):
        check_operator(np.eye(2), 1.3 * np.eye(2), operations=["sample"])
