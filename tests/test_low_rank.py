"""Low-rank updates where Woodbury's identity is at its weakest."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from support import (
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    diagonal,
    largest_array,
    normal,
)

import schurx as sx


def solve(base, U, b):
    return sx.solve(sx.LowRankUpdate(diagonal(base), U), b)


def test_a_singular_base():
    assert_eager_and_jit(
        solve, (np.array([0.0, 1]), np.ones((2, 1)), np.ones(2)), [1, 0]
    )


def test_a_tiny_float32_base():
    arguments = np.float32([1e-8, 1e-8]), np.ones((2, 1), "f"), np.ones(2, "f")
    assert_eager_and_jit(solve, arguments, [0.5, 0.5], 1e-5)


@pytest.mark.parametrize("tiny", [1, 3, 12])
def test_tiny_base_entries_lose_no_digits(tiny):
    base, U, b = np.ones(12), normal(12, 2), normal(12, seed=1)
    base[:tiny] = 1e-13
    with mpmath.workdps(60):
        exact = mpmath.diag(base) + mpmath.matrix(U) * mpmath.matrix(U).T
        logdet = float(mpmath.log(mpmath.det(exact)))
        solution = np.array(mpmath.lu_solve(exact, b).tolist(), float)[:, 0]
    assert_close(solve(base, U, b), solution, 1e-11)
    # With one tiny entry more than the rank, a dense Cholesky keeps only four digits.
    assert_close(
        sx.logdet(sx.LowRankUpdate(diagonal(base), U)),
        logdet,
        1e-7 if tiny == 3 else 1e-12,
    )


def test_a_zero_weight_has_the_dense_gradient():
    base, U, b = 1 + np.arange(9.0), normal(9, 3), normal(9)

    def lazy(d, U):
        A = sx.LowRankUpdate(diagonal(base), U, d)
        return sx.logdet(A) + sx.solve(A, b).sum()

    def dense(d, U):
        A = jnp.diag(base) + U * d @ U.T
        return jnp.linalg.slogdet(A)[1] + jnp.linalg.solve(A, b).sum()

    d = np.array([1.0, 0, -0.05])
    ours, theirs = (jax.jit(jax.value_and_grad(f, (0, 1)))(d, U) for f in (lazy, dense))
    assert_close((ours[0], *ours[1]), (theirs[0], *theirs[1]))


def test_two_negative_eigenvalues_do_not_cancel():
    A = sx.LowRankUpdate(diagonal(np.ones(6)), np.eye(6)[:, :2], -2)
    assert_refused(sx.entropy, A, match="indefinite")
    assert_refused(
        lambda K: sx.log_prob(np.zeros(6), K, np.ones(6)), A, match="indefinite"
    )
    assert_close(sx.solve(A, np.ones(6)), [-1, -1, 1, 1, 1, 1])


def test_a_downdate_to_singular_is_refused():
    unit = np.ones(7) / np.sqrt(7)
    A = sx.LowRankUpdate(diagonal(np.ones(7)), unit, -1)
    assert_refused(sx.logdet, A, match="singular")
    assert_refused(sx.solve, A, np.ones(7), match="singular")
    assert np.abs(sx.sample(jax.random.key(0), np.zeros(7), A, 5) @ unit).max() < 1e-5


def test_conditioning_a_pure_low_rank_covariance():
    U, seen = normal(40, 3), np.arange(10)
    x = U @ normal(3, seed=1)

    def moments(values):
        cov = sx.LowRankUpdate(diagonal(np.zeros(40)), U)
        mean, cov = sx.conditional(np.zeros(40), cov, seen, values)
        return mean, 1 + sx.variance(cov)

    assert_eager_and_jit(moments, (x[:10],), (x[10:], np.ones(30)))
    assert_refused(moments, normal(10), match="contradict")


def test_no_function_forms_n_by_n():
    n, key = 500, jax.random.key(0)

    def everything(d, U, y, index):
        inner = sx.LowRankUpdate(diagonal(d), U)
        cov = sx.add_noise(2 * sx.LowRankUpdate(inner, U + 1, [1, -0.1]) + inner, 0.1)
        posteriors = [
            sx.conditional(y, cov, index, y[index]),
            sx.conditional(y, sx.inv(cov), index, y[index]),
            sx.marginal(y, cov, index),
            sx.impute(y, cov, y),
            sx.observe(y, cov, None, y, d),
            sx.observe(y, cov, U.T, y[:2], 0.1),
            sx.to_expectation(*sx.to_natural(y, sx.factorize(cov))),
            (y, sx.cov_transform(diagonal(d), cov)),
        ]
        parts = [
            (sx.variance(K), sx.log_prob(m, K, m), sx.sample(key, m, K))
            for m, K in posteriors
        ]
        divergences = [
            sx.dist_kl_divergence(y, cov, y, q) for q in (inner, cov, diagonal(d))
        ]
        return (
            parts,
            divergences,
            sx.trace(sx.inv(cov)),
            sx.log_evidence(y, cov, index, y[index]),
        )

    arguments = np.ones(n), normal(n, 2), normal(n), np.arange(n // 2)
    assert largest_array(everything, *arguments) <= 20 * n
