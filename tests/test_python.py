"""Operators as Python objects, and input as other libraries hold it."""

import copy
import pickle

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.sparse.linalg
import tinygp
from structures import STRUCTURES
from support import assert_close, dense_observe, normal, rbf, spd
from tiers import sampled

import schurx as sx
from schurx._core.inputs import as_square

LENGTH = np.array([2.0])


def squared_exponential(x, z):
    return jnp.exp(-0.5 * jnp.sum(((x - z) / LENGTH) ** 2))


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("clone", [pickled, copy.copy, copy.deepcopy])
@pytest.mark.parametrize(
    "kernel", [squared_exponential, tinygp.kernels.ExpSquared(np.array(2.0))]
)
def test_a_kernel_operator_can_be_cloned(kernel, clone):
    x = normal(5)
    assert_close(clone(sx.KernelOperator(kernel, x)).as_matrix(), rbf(x, 2))


def test_a_pickled_kernel_that_has_changed_is_refused(monkeypatch):
    stored = pickle.dumps(sx.KernelOperator(squared_exponential, normal(5)))
    monkeypatch.setitem(globals(), "LENGTH", np.ones(3))
    with pytest.raises(ValueError, match="has changed"):
        pickle.loads(stored)


@pytest.mark.parametrize("name", sampled([(name,) for name in STRUCTURES], 2))
def test_every_structure_can_be_pickled_or_copied(name):
    build, matrix, _ = STRUCTURES[name]
    operator = as_square(build(jnp.ones(())), "A")
    # A lambda cannot be pickled, nor can the trace in a lineax function be copied.
    clone = copy.deepcopy if name in ("KernelOperator", "Iterative") else pickled
    clone = copy.copy if name == "lineax algebra" else clone
    assert_close(clone(operator).as_matrix(), matrix(1.0), 1e-8)


@pytest.mark.parametrize(
    "operator",
    [
        lx.DiagonalLinearOperator(jnp.array(4.0)),
        lx.FunctionLinearOperator(lambda x: 4 * x, jax.ShapeDtypeStruct((), float)),
        4 * lx.IdentityLinearOperator(jax.ShapeDtypeStruct((), float)),
        lx.PyTreeLinearOperator(jnp.array(4.0), jax.ShapeDtypeStruct((), float)),
    ],
)
def test_the_solver_takes_a_scalar_problem(operator):
    def solved(b):
        return lx.linear_solve(operator, b, sx.StructuredSolver()).value

    assert_close(jax.value_and_grad(solved)(jnp.array(2.0)), (0.5, 0.25))


def nullable(x):
    return (pd.DataFrame if x.ndim == 2 else pd.Series)(x).convert_dtypes()


def big_endian(x):
    return x.astype(x.dtype.newbyteorder(">"))


@pytest.mark.parametrize("held", [nullable, big_endian])
def test_other_kinds_of_array_give_the_same_answer(held):
    K, H, y, index = (
        spd(3),
        np.array([[1, 0.5, 0], [2, 1, 1]]),
        normal(2),
        np.array([2, 0]),
    )
    mean, _, evidence = dense_observe(np.zeros(3), K, H, y, np.eye(2))
    model = held(np.zeros(3)), held(K), held(H), held(y), held(np.ones(2))
    assert_close((sx.observe(*model)[0], sx.log_evidence(*model)), (mean, evidence))

    mean = dense_observe(np.zeros(3), K, np.eye(3)[index], y, 0)[0]
    assert_close(sx.conditional(0, held(K), held(index), held(y))[0], mean[1:2])
    assert_close(sx.impute(0, K, held(np.array([y[1], np.nan, y[0]])))[0], mean)
    Q = sx.graph_precision(held(np.array([[0, 1]])), held(np.array([2.0])))
    assert_close(Q @ held(y), 2 * (y - y[::-1]))


def test_a_frame_may_mix_numbers_and_booleans_but_not_text():
    frame = pd.DataFrame({"a": [2.0, 1], "b": [True, False]})
    assert_close(sx.solve(frame, [3, 1]), [1, 1])
    with pytest.raises(TypeError, match="real numbers"):
        sx.solve(frame.assign(b=["1", "0"]), [3, 1])


def test_a_long_tridiagonal_matrix_need_only_be_invertible():
    n = 6000
    below, on, above = normal(3, n)
    matrix = scipy.sparse.diags_array([below[1:], on, above[1:]], offsets=[-1, 0, 1])
    exact, b = scipy.sparse.linalg.splu(matrix.tocsc()), normal(n, seed=1)
    operator = lx.TridiagonalLinearOperator(on, below[1:], above[1:])
    assert_close(sx.solve(operator, b), exact.solve(b), 1e-7)
    assert_close(sx.logdet(operator), np.log(np.abs(exact.U.diagonal())).sum())


@pytest.mark.exhaustive
def test_slopes_and_refusals_of_a_long_tridiagonal_matrix():
    n = 100_003
    below, on, above = normal(3, n) + [[0], [6], [0]]
    matrix = scipy.sparse.diags_array([below[1:], on, above[1:]], offsets=[-1, 0, 1])
    exact, b = scipy.sparse.linalg.splu(matrix.tocsc()), normal(n, seed=1)

    def band(on):
        return lx.TridiagonalLinearOperator(on, below[1:], above[1:])

    slope = jax.grad(lambda on: b @ sx.solve(band(on), b))(on)
    assert_close(slope, -exact.solve(b) * exact.solve(b, "T"))
    corner = np.diag(exact.solve(np.eye(n, 3)))
    assert_close(jax.grad(lambda on: sx.logdet(band(on)))(on)[:3], corner)
    assert_close(sx.diag(sx.inv(band(on)))[:3], corner)
    ones = np.ones(n - 1)
    singular = lx.TridiagonalLinearOperator(np.r_[2, 3 * ones[1:], 1], -ones, -2 * ones)
    with pytest.raises(ValueError, match="singular"):
        sx.solve(singular, b)


DAYS = np.arange(3).astype("M8[D]")
GAP = np.array([1, np.nan])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sx.Diagonal(DAYS), "Subtract the first date"),
        (lambda: sx.Diagonal(DAYS - DAYS[0]), "Divide it by a unit of time"),
        (lambda: sx.Diagonal([1, None]), "not None"),
        (lambda: sx.graph_precision([["a", "b"]]), r"real numbers\.$"),
        (lambda: sx.graph_precision(scipy.sparse.eye_array(2)), "one edge a row"),
        (lambda: sx.Diagonal(1.0, 2) + sx.Diagonal(1.0, 3), r"shape \(3, 3\) to"),
        (lambda: sx.observe(0, np.eye(2), None, GAP, 1), "out with `mask`"),
        (lambda: sx.log_prob(0, np.eye(2), GAP, mask=[False, True]), "`x` holds NaN"),
        (lambda: sx.impute(0, np.eye(2), [GAP, GAP[::-1]]), "shares its gaps"),
    ],
)
def test_a_first_mistake_is_named_before_a_call_compiles(call, message, caplog):
    with jax.log_compiles(), pytest.raises((TypeError, ValueError), match=message):
        call()
    assert not any("attempt" in line for line in caplog.messages)


def test_a_chain_of_one_state_takes_scalars():
    found = jax.jit(lambda q: sx.variance(sx.StateSpace(1, q, 3.0, steps=3)))(2.0)
    np.testing.assert_allclose(found, [3, 5, 7])
