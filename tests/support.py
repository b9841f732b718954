"""Seeded matrices, dense NumPy answers and assertions that the tests share."""

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.linalg

import schurx as sx
from schurx._numerics import one_kernel

PAIR = np.array([[2.0, 1], [1, 2]])


def spd(n, seed=0):
    root = np.random.default_rng(seed).normal(size=(n, n))
    return root @ root.T / n + 0.5 * np.eye(n)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def rbf(x, length=1.0):
    return np.exp(-0.5 * ((x[:, None] - x) / length) ** 2)


def diagonal(values):
    return lx.DiagonalLinearOperator(jnp.asarray(values))


def moments(mean, cov):
    return mean, sx.variance(cov)


def dense_chain(blocks, below):
    size = blocks.shape[1]
    lower = np.pad(scipy.linalg.block_diag(*below), ((size, 0), (0, size)))
    return scipy.linalg.block_diag(*blocks) + lower + lower.T


def dense_kronecker_sum(A, B):
    first, second = (np.eye(len(side), dtype=side.dtype) for side in (A, B))
    return np.kron(A, second) + np.kron(first, B)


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


def equations_of(function, *args):
    return list(equations(eqx.filter_make_jaxpr(function)(*args)[0].jaxpr))


def factorisations(function, *args, kinds=("cholesky",)):
    """The rows of each matrix that the traced program hands to these kernels."""
    steps = [x for x in equations_of(function, *args) if x.primitive.name in kinds]
    return [step.invars[0].aval.shape[-1] for step in steps]


def largest_array(function, *args):
    """The most entries of any array that the traced program makes."""
    program = jax.make_jaxpr(function)(*args).jaxpr
    made = (v.aval for equation in equations(program) for v in equation.outvars)
    return max(int(np.prod(aval.shape)) for aval in made if hasattr(aval, "shape"))
