"""Kronecker products and sums, with noise, against dense NumPy."""

import functools

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from support import (
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    dense_observe,
    normal,
    rbf,
    spd,
)

import schurx as sx
from schurx.testing import check_operator

A, B, C = spd(5), spd(4, 1), spd(4, 2)


def kron(*factors):
    return functools.reduce(np.kron, factors)


def identity(n, dtype=float):
    return lx.IdentityLinearOperator(jax.ShapeDtypeStruct((n,), dtype))


def moved(matrix, t):
    return (matrix + (t - 1) * np.eye(len(matrix))).astype(t.dtype)


def test_a_product_conforms():
    check_operator(
        lambda t: sx.Kronecker(moved(A, t), moved(B, t)),
        lambda t: kron(A + (t - 1) * np.eye(5), B + (t - 1) * np.eye(4)),
        operations=["matrix", "lineax", "log_prob", "observe", "marginal", "sample"],
        transformations=["vmap"],
        dtypes=[np.float64],
    )


def test_a_sum_conforms_as_a_precision_in_float32():
    check_operator(
        lambda t: sx.inv(
            sx.KroneckerSum(t * A.astype(t.dtype), -0.25 * np.eye(4, dtype=t.dtype))
        ),
        lambda t: np.linalg.inv(kron(t * A, np.eye(4)) - 0.25 * np.eye(20)),
        operations=["matrix", "log_prob", "conditional", "sample"],
        transformations=["jit"],
        dtypes=[np.float32],
    )


def test_a_missing_cell_of_a_two_by_two_grid():
    side, seen = [[2, 1], [1, 2]], [True, True, True, False]

    def last(y):
        prior = sx.Kronecker(side, side)
        mean, cov = sx.observe([0] * 4, prior, None, y, 1, mask=seen)
        assert "Schur complement" in sx.explain(cov)
        return mean[3], sx.variance(cov)[3]

    assert_eager_and_jit(last, (np.array([1, 1, 1, np.nan]),), (7 / 11, 29 / 11))


def test_the_slope_at_a_repeated_eigenvalue():
    def density(r):
        cov = sx.Kronecker(jnp.eye(2) + r * (1 - jnp.eye(2)), [[1]]) + identity(2)
        assert "eigenbasis" in sx.explain(cov)
        return sx.log_prob([0, 0], cov, [1, 1])

    assert_eager_and_jit(jax.grad(density), (0.0,), 0.25)


def _smooth_sides(t):
    """One side is singular to round-off, and one has all its eigenvalues equal."""
    first = jnp.asarray(rbf(np.linspace(0, 1, 12))) ** t
    return first, jnp.eye(4) + (t - 1) * B


@pytest.mark.exhaustive
def test_two_derivatives_with_smooth_sides_and_kronecker_noise():
    y, weights = normal(48), normal(48, seed=1)

    def ours(t):
        prior, noise = (
            sx.Kronecker(*_smooth_sides(t)),
            sx.Kronecker(identity(12), t * C),
        )
        _, cov = sx.observe(0 * y, prior, None, y, noise)
        return jnp.stack(
            [sx.log_prob(0 * y, prior + noise, y), weights @ sx.variance(cov)]
        )

    def theirs(t):
        prior, noise = jnp.kron(*_smooth_sides(t)), jnp.kron(jnp.eye(12), t * C)
        density = jax.scipy.stats.multivariate_normal.logpdf(y, 0 * y, prior + noise)
        cov = prior @ jnp.linalg.solve(prior + noise, noise)
        return jnp.stack([density, weights @ jnp.diag(cov)])

    def derivatives(f):
        return jax.jit(lambda t: (f(t), jax.jacrev(f)(t), jax.hessian(f)(t)))(1.0)

    assert_close(derivatives(ours), derivatives(theirs))


def test_a_third_derivative_of_the_determinant_raises():
    def logdet(t):
        return sx.logdet(sx.add_noise(sx.Kronecker(A, B), t))

    with pytest.raises(NotImplementedError, match="first and second"):
        jax.eval_shape(jax.grad(jax.hessian(logdet)), 1.0)


def test_three_nested_sides_and_lineax_algebra():
    sides = [[2, 1], [1, 2]], sx.Toeplitz([3, 1, 0]), sx.Kronecker(B)
    cov = 2 * sx.Kronecker(*sides) + 0.5 * identity(24) + identity(24) / 4
    dense = 2 * kron(sides[0], [[3, 1, 0], [1, 3, 1], [0, 1, 3]], B) + 0.75 * np.eye(24)
    U, y = normal(24, 2), normal(24)
    assert "eigenbasis on sides m = 2 × 3 × 4" in sx.explain(cov)
    assert_close(sx.variance(sx.inv(cov)), np.diag(np.linalg.inv(dense)))
    assert_close(sx.solve(cov, y), np.linalg.solve(dense, y))
    assert_close(sx.LowRankUpdate(cov, U).mv(y), (dense + U @ U.T) @ y)


def test_prediction_on_another_grid_keeps_the_structure():
    H, y = (normal(3, 5), normal(6, 4)), normal(18)
    prior, design = sx.Kronecker(A, B), sx.Kronecker(*H)

    @jax.jit
    def results(prior):
        image = sx.cov_transform(design, prior)
        assert isinstance(image, sx.Kronecker)
        mean, cov = sx.observe(np.zeros(20), prior, design, y, 0.3)
        return image.as_matrix(), mean, sx.variance(cov)

    K, J = kron(A, B), kron(*H)
    mean, cov, _ = dense_observe(np.zeros(20), K, J, y, 0.3 * np.eye(18))
    assert_close(results(prior), (J @ K @ J.T, mean, np.diag(cov)))


def _dense_kl(P, Q):
    ratio = jnp.linalg.solve(Q, P)
    return 0.5 * (jnp.trace(ratio) - len(P) - jnp.linalg.slogdet(ratio)[1])


def test_divergence_with_noise_and_its_slope():
    side, zero = spd(9), np.zeros(36)

    def ours(t):
        p, q = (
            sx.Kronecker(t * side, B),
            sx.Kronecker(jnp.asarray(side) ** 2 + t * np.eye(9), C),
        )
        return sx.dist_kl_divergence(zero, p, zero, sx.add_noise(q, t))

    def theirs(t):
        q = jnp.kron(side**2 + t * np.eye(9), C)
        return _dense_kl(jnp.kron(t * side, B), q + t * np.eye(36))

    assert_close(*(jax.jit(jax.value_and_grad(f))(0.7) for f in (ours, theirs)))


def test_divergence_of_products_does_not_cancel():
    zero, p = np.zeros(20), sx.Kronecker(A, B)
    far = sx.dist_kl_divergence(zero, p, zero, sx.Kronecker(spd(5, 3), C))
    assert_close(far, _dense_kl(kron(A, B), kron(spd(5, 3), C)))
    near = sx.dist_kl_divergence(
        zero, p, zero, sx.Kronecker(A * (1 + 1e-8), B * (1 + 1e-8))
    )
    assert_close(near, 20 / 4 * 2e-8**2, 1e-4)


def test_bad_sides_are_refused():
    indefinite = A - 2 * np.eye(5)
    skewed = A + np.triu(np.ones((5, 5)), 1)

    def logdet(side):
        return sx.logdet(sx.add_noise(sx.Kronecker(side, B), 0.1))

    assert_refused(logdet, indefinite, match="negative")
    batch = jax.vmap(jax.jit(logdet))(np.stack([A, skewed]))
    assert_close(batch[0], np.linalg.slogdet(kron(A, B) + 0.1 * np.eye(20))[1])
    assert np.isnan(batch[1])
    with pytest.raises(ValueError, match="must be square"):
        sx.KroneckerSum(A, normal(2, 3))
    with pytest.raises(ValueError, match=r"factors\[1\]"):
        sx.Kronecker(A, [1, 2])
