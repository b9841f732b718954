"""Conjugate gradients against NumPy's direct solve."""

import functools

import jax
import numpy as np
import pytest
from support import normal, rbf

from schurx._numerics.cg import conjugate_gradients

N = 60
SMOOTH = rbf(np.linspace(0, 5, N)) + 1e-2 * np.eye(N)
RHS = normal(N, 3) * [1, 0, 1e-3]


@functools.partial(jax.jit, static_argnames=["rtol", "stalled_rtol"])
def solve(matrix, rhs, inverse=None, max_steps=500, rtol=1e-10, stalled_rtol=0.0):
    return conjugate_gradients(
        lambda x: matrix @ x,
        rhs,
        precondition=None if inverse is None else lambda r: inverse @ r,
        rtol=rtol,
        max_steps=max_steps,
        stalled_rtol=stalled_rtol,
    )


@pytest.mark.parametrize("matrix", [2 * np.eye(N), SMOOTH])
@pytest.mark.parametrize("units", [(1, 1), (1e-250, 1e-200), (1e250, 1e200)])
def test_matches_direct_solve_in_any_units(matrix, units):
    solution, converged = solve(units[0] * matrix, units[1] * RHS)
    assert converged.all()
    expected = np.linalg.solve(matrix, RHS) * (units[1] / units[0])
    np.testing.assert_allclose(solution, expected, rtol=1e-6)


@pytest.mark.parametrize("unit", [1, 1e-25, 1e25])
def test_float32_stops_at_round_off_only_when_allowed(unit):
    matrix, rhs = np.float32(unit * SMOOTH), np.float32(unit * RHS)
    _, converged = solve(matrix, rhs, rtol=1e-7)
    assert converged.tolist() == [False, True, False]
    solution, converged = solve(matrix, rhs, rtol=1e-7, stalled_rtol=1e-3)
    assert converged.all() and solution.dtype == np.float32
    expected = np.linalg.solve(SMOOTH, RHS[:, 0])
    np.testing.assert_allclose(solution[:, 0], expected, atol=1e-3 * expected.max())


def test_an_exact_preconditioner_needs_one_step():
    assert solve(SMOOTH, RHS, np.linalg.inv(SMOOTH), max_steps=1)[1].all()
    assert solve(SMOOTH, RHS, max_steps=1)[1].tolist() == [False, True, False]


@pytest.mark.parametrize(
    "matrix", [-SMOOTH, SMOOTH - np.eye(N), np.ones((N, N)), np.nan * SMOOTH]
)
def test_refuses_what_is_not_positive_definite(matrix):
    assert solve(matrix, RHS)[1].tolist() == [False, True, False]


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_bad_column_leaves_the_others_right(bad):
    rhs = RHS.copy()
    rhs[3, 2] = bad
    solution, converged = solve(SMOOTH, rhs)
    assert converged.tolist() == [True, True, False]
    expected = np.linalg.solve(SMOOTH, RHS[:, 0])
    np.testing.assert_allclose(solution[:, 0], expected, rtol=1e-6)


def test_a_right_hand_side_that_is_a_compile_time_constant():
    solution, converged = jax.jit(lambda matrix: solve(matrix, RHS * 1e-200))(SMOOTH)
    assert converged.all()
    expected = np.linalg.solve(SMOOTH, RHS) * 1e-200
    np.testing.assert_allclose(solution, expected, rtol=1e-6)
