"""Seeded matrices, dense NumPy answers and assertions that the tests share."""

import jax
import jax.extend
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest

from schurx._numerics import one_kernel


def spd(n, seed=0):
    root = np.random.default_rng(seed).normal(size=(n, n))
    return root @ root.T / n + 0.5 * np.eye(n)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def rbf(x, length=1.0):
    return np.exp(-0.5 * ((x[:, None] - x) / length) ** 2)


def diagonal(values):
    return lx.DiagonalLinearOperator(jnp.asarray(values))


def dense_observe(loc, cov, H, y, noise):
    """The textbook posterior mean, posterior covariance and log evidence."""
    innovation, residual = H @ cov @ H.T + noise, y - H @ loc
    gain = np.linalg.solve(innovation, H @ cov).T
    distance = residual @ np.linalg.solve(innovation, residual)
    evidence = -0.5 * (distance + np.linalg.slogdet(2 * np.pi * innovation)[1])
    return loc + gain @ residual, cov - gain @ H @ cov, evidence


def assert_close(actual, expected, tolerance=1e-9):
    """Matching arrays, or tuples of them, agree relative to their largest entry."""
    if not isinstance(actual, tuple):
        actual, expected = (actual,), (expected,)
    for got, wanted in zip(actual, expected, strict=True):
        scale = np.max(np.abs(wanted), initial=0) or 1
        assert np.shape(got) == np.shape(wanted)
        np.testing.assert_allclose(got, wanted, 0, tolerance * scale, equal_nan=False)


def assert_eager_and_jit(function, args, expected, tolerance=1e-9):
    assert_close(function(*args), expected, tolerance)
    assert_close(jax.jit(function)(*args), expected, tolerance)


def assert_refused(function, *args, match):
    """An error that names the cause when concrete, and all NaN when traced."""
    with pytest.raises(ValueError, match=match):
        function(*args)
    for result in jax.tree.leaves(jax.jit(function)(*args)):
        assert np.isnan(result).all()


def equations(jaxpr):
    """Every equation of a traced program, those of nested programs included."""
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)
        if isinstance(equation.params.get("manner"), one_kernel._InALoop):
            arrays = [x.aval for x in equation.invars[1 : 1 + equation.params["count"]]]
            with equation.params["manner"].context():
                inner = jax.make_jaxpr(equation.params["function"])(arrays)
            yield from equations(inner)


def largest_array(function, *args):
    """The most entries of any array that the traced program makes."""
    program = jax.make_jaxpr(function)(*args).jaxpr
    made = (v.aval for equation in equations(program) for v in equation.outvars)
    return max(int(np.prod(aval.shape)) for aval in made if hasattr(aval, "shape"))
