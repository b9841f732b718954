"""Linear algebra, lineax's operators, and our standing among them."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from support import (
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    diagonal,
    factorisations,
    normal,
    spd,
)

import schurx as sx

A, B, d = jnp.asarray(spd(10)), jnp.asarray(normal(10, 10)), 1 + jnp.arange(10.0)
VECTOR = jax.ShapeDtypeStruct((10,), jnp.float64)
LOW_RANK = sx.LowRankUpdate(diagonal(d), B[:, :2])


def test_solve_takes_columns():
    arguments = diagonal([1.0, 2]), np.array([[1, 2], [3, 4]])
    assert_eager_and_jit(sx.solve, arguments, [[1, 2], [1.5, 2]])


@pytest.mark.parametrize(
    "operator",
    [
        lx.MatrixLinearOperator(B),
        -lx.MatrixLinearOperator(A, lx.positive_semidefinite_tag) / 3,
        lx.MatrixLinearOperator(B) @ diagonal(d)
        - 2 * lx.IdentityLinearOperator(VECTOR),
        lx.TaggedLinearOperator(
            lx.FunctionLinearOperator(lambda v: d * v, VECTOR), lx.diagonal_tag
        ),
        lx.JacobianLinearOperator(lambda v, _: jnp.tanh(A @ v), d / 100),
        lx.TridiagonalLinearOperator(d, d[1:] / 3, d[1:] / 4),
        sx.inv(B).T,
    ],
    ids=lambda operator: type(operator).__name__,
)
def test_lineax_operators_need_not_be_definite(operator):
    def answers():
        return sx.solve(operator, d), sx.logdet(operator), sx.trace(operator)

    M = np.asarray(operator.as_matrix())
    expected = np.linalg.solve(M, d), np.linalg.slogdet(M)[1], np.trace(M)
    assert_close(jax.jit(answers)(), expected)


def test_singular_matrices_are_refused_in_any_units():
    units = 10.0 ** np.arange(-10, 10, 2)
    assert_close(
        units * sx.solve(A * np.outer(units, units), units),
        np.linalg.solve(A, np.ones(10)),
    )
    assert_refused(sx.solve, B[:, :9] @ B[:9], d, match="singular")


def test_pytree_and_complex_operators_are_refused():
    with pytest.raises(TypeError, match="pytrees"):
        sx.logdet(lx.DiagonalLinearOperator({"a": d}))
    with pytest.raises(TypeError, match="real"):
        sx.logdet(diagonal(d + 1j))


def test_a_huge_dense_fallback_is_refused_while_tracing():
    vector = jax.ShapeDtypeStruct((40_000,), jnp.float64)
    huge = lx.FunctionLinearOperator(jnp.flip, vector)
    assert "dense fallback" in sx.explain(huge)
    with pytest.raises(ValueError, match=r"8 GiB.*Iterative"):
        jax.eval_shape(lambda: sx.logdet(huge))


@pytest.mark.parametrize(
    "solver", [sx.StructuredSolver(), lx.LU(), lx.GMRES(1e-12, 1e-12)]
)
def test_lineax_solves_our_operators_with_gradients(solver):
    def ours(U):
        operator = sx.LowRankUpdate(diagonal(d), U) + lx.MatrixLinearOperator(B / 9)
        return lx.linear_solve(operator, d, solver).value[0]

    def dense(U):
        return jnp.linalg.solve(jnp.diag(d) + U @ U.T + B / 9, d)[0]

    assert_close(*(jax.jit(jax.grad(f))(B[:, :2]) for f in (ours, dense)))


def test_operators_mix_with_arrays():
    M = np.diag(d) + B[:, :2] @ B[:, :2].T
    assert_close(lx.diagonal(np.float64(2) * LOW_RANK), 2 * np.diag(M))
    assert_close((np.asarray(A) + LOW_RANK).as_matrix(), M + A)
    assert_close((LOW_RANK @ B, LOW_RANK @ d), (M @ B, M @ d))
    with pytest.raises(TypeError, match="as_matrix"):
        np.asarray(LOW_RANK)


def test_a_stored_factor_is_not_computed_again():
    def answers(K):
        return (
            sx.log_prob(d, K, 0 * d),
            sx.solve(K, d),
            sx.sample(jax.random.key(0), d, K),
        )

    assert not factorisations(answers, sx.factorize(A), kinds=("cholesky", "lu"))
    assert_refused(sx.logdet, sx.factorize(np.ones((2, 2))), match="singular")


@pytest.mark.parametrize("rows", [3, 40])
def test_cov_transform_through_a_jacobian(rows):
    J = normal(rows, 10)
    jacobian = lx.JacobianLinearOperator(lambda v, _: jnp.sin(J @ v), 0 * d)
    for cov in (lx.MatrixLinearOperator(A), LOW_RANK):
        result = sx.cov_transform(jacobian, cov)
        assert_close(result.as_matrix(), J @ cov.as_matrix() @ J.T)
        assert isinstance(result, sx.LowRankUpdate) == (rows > 10 or cov is LOW_RANK)


@pytest.mark.parametrize(
    "function",
    [
        lambda K: sx.cov_transform([[1, -1]], K),
        lambda K: sx.add_noise(-K, 3),
        lambda K: sx.add_noise(np.eye(2), -K[0] / 9),
    ],
)
def test_negative_variances_are_not_hidden(function):
    bad = np.array([[1.0, 2], [2, 1]])
    assert_refused(lambda K: sx.variance(function(K)), bad, match="negative|indefinite")


def test_arithmetic_gives_our_operators():
    T, v = sx.Toeplitz([2.0, 1, 0]), normal(3)
    K = np.asarray(T.as_matrix())
    assert isinstance(2 * T - T / 4 + -T, sx.Toeplitz)
    assert_close(((2 * T) @ v, v @ T, K @ (T @ T)), (2 * K @ v, v @ K, K @ K @ K))
    assert_close((np.eye(3) - T).as_matrix(), np.eye(3) - K)
