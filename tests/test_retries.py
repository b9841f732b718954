"""A call that is done again with more care is still an ordinary JAX function."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import assert_close, normal, rbf, spd
from tiers import slow

import schurx as sx
from benchmarks import workloads
from schurx._core import checked
from schurx._numerics.effort import Effort

pytestmark = pytest.mark.usefixtures("without_x64")

X = np.linspace(0, 10, 40)
K = rbf(X, 3).astype(np.float32)
SEEN, Y = np.arange(30), np.sin(X[:30] / 3).astype(np.float32)
# float32 Cholesky is enough for the first noise, and fails on the second.
LOG_NOISES = np.log(np.float32([0.1, 2e-6]))


def evidence(log_noise):
    return sx.log_evidence(0 * K[0], K, SEEN, Y, jnp.exp(log_noise))


def exact_derivatives(log_noise):
    """The value and two derivatives, from the eigenvalues in float64."""
    values, vectors = np.linalg.eigh(K[:30, :30].astype(float))
    noise = np.exp(np.float64(log_noise))
    total, z = values + noise, (vectors.T @ Y) ** 2
    value = -0.5 * np.sum(z / total + np.log(2 * np.pi * total))
    slope = 0.5 * noise * np.sum(z / total**2 - 1 / total)
    return value, slope, slope + noise**2 * np.sum(0.5 / total**2 - z / total**3)


def in_a_scan(function):
    return lambda t: jax.lax.scan(
        lambda total, _: (total + function(t), 0), 0.0, length=1
    )[0]


@pytest.mark.parametrize(
    ("function", "order"),
    [
        (jax.grad(in_a_scan(evidence)), 1),
        (jax.grad(jax.grad(evidence)), 2),
        slow(jax.jacfwd(evidence), 1),
        slow(jax.hessian(evidence), 2),
        slow(jax.grad(jax.checkpoint(evidence)), 1),
    ],
)
def test_each_member_of_a_batch_gets_its_own_derivative(function, order):
    got = jax.jit(jax.vmap(function))(LOG_NOISES)
    assert got.dtype == np.float32
    wanted = [exact_derivatives(each)[order] for each in LOG_NOISES]
    np.testing.assert_allclose(got, wanted, 2e-3)


def test_a_gradient_through_a_batch():
    got = jax.grad(lambda each: jax.vmap(evidence)(each).sum())(LOG_NOISES)
    np.testing.assert_allclose(got, [exact_derivatives(t)[1] for t in LOG_NOISES], 2e-3)


def test_a_doubt_is_not_reported_as_a_nan():
    with jax.debug_nans(True):
        assert_close(evidence(LOG_NOISES[1]), exact_derivatives(LOG_NOISES[1])[0], 1e-5)


def test_a_product_can_be_transposed():
    H, x = np.float32(normal(2, 5)), np.float32(normal(5))
    cov = sx.observe(0 * x, np.float32(spd(5)), H, x[:2], 1e-6)[1]
    (got,) = jax.linear_transpose(cov.mv, x)(jnp.asarray(x))
    assert_close(
        got,
        np.linalg.solve(np.linalg.inv(spd(5)) + np.float64(H).T @ H / 1e-6, x),
        1e-4,
    )


@pytest.mark.parametrize(
    "name", ["observe", "impute", "low_rank_conditional", "sample"]
)
def test_healthy_input_needs_no_second_attempt(name, monkeypatch):
    efforts, attempt = [], checked._program

    def watched(plan, shapes):
        efforts.append(plan.effort)
        return attempt(plan, shapes)

    monkeypatch.setattr(checked, "_program", watched)
    workload = workloads.WORKLOADS[name](140)
    arrays = [np.float32(x) for x in workloads.draw(workload, np.random.default_rng(0))]
    ours, plain = (program(*arrays) for program in workload.programs.values())
    assert_close(ours, plain, 1e-4)
    assert set(efforts) == {Effort.QUICK}


def test_a_zero_variance_excuses_no_covariance():
    with pytest.raises(ValueError, match="indefinite"):
        sx.log_evidence([0, 0], [[0, 0.5], [0.5, 1]], None, [1, 2], 1.0)


def test_a_low_rank_that_rests_on_one_row():
    U, d = np.float32([[30, 35], [0.1, 0.3], [0.2, -0.1]]), np.float32([2000, 1, 1])
    p, q = (
        sx.LowRankUpdate(sx.Diagonal(d), U / 10),
        sx.LowRankUpdate(sx.Diagonal(d / d), U),
    )
    outer = np.float64(U) @ U.T
    ratio = np.linalg.solve(np.eye(3) + outer, np.diag(d) + outer / 100)
    wanted = (np.trace(ratio) - 3 - np.linalg.slogdet(ratio)[1]) / 2
    assert_close(sx.dist_kl_divergence(0 * d, p, 0 * d, q), wanted, 1e-3)


def test_the_curvature_in_a_tiny_weight():
    U, base = np.float32(normal(6, 2)), sx.Diagonal(np.ones(6, "f4"))

    def volume(weight):
        weights = jnp.array([weight, 1])
        return sx.logdet(sx.LowRankUpdate(base, U, weights, positive=True))

    solved = np.linalg.solve(np.eye(6) + np.outer(U[:, 1], U[:, 1]), U[:, 0])
    assert_close(jax.hessian(volume)(1e-10), -((U[:, 0] @ solved) ** 2), 1e-4)


def test_a_gradient_with_jit_disabled():
    with jax.disable_jit():
        assert_close(jax.grad(sx.entropy)(np.float32([[2]])), [[0.25]], 1e-6)
