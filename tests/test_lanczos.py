"""Matrix functions and the preconditioner, against NumPy's eigendecomposition."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from schurx._numerics.lanczos import log_quadratic_forms, root_product
from schurx._structures.iterative.preconditioner import build_whitener

N = 80
RNG = np.random.default_rng(0)
BASIS = np.linalg.qr(RNG.normal(size=(N, N)))[0]
Z = RNG.normal(size=(N, 3)) * [1, 0, 1e-3]
SPREAD = np.logspace(-2, 2, N)


def with_spectrum(values):
    return BASIS * values @ BASIS.T


@jax.jit
def functions(matrix, max_steps=1000):
    product = functools.partial(jnp.matmul, matrix)
    options = dict(tolerance=1e-10, max_steps=max_steps)
    return (
        log_quadratic_forms(product, Z, round_off=1e-12, **options),
        root_product(product, Z, **options),
    )


@pytest.mark.parametrize("values", [np.full(N, 2.0), SPREAD])
def test_logarithm_and_root(values):
    (forms, log_converged), (roots, root_converged) = functions(with_spectrum(values))
    assert log_converged.all() and root_converged.all()
    expected = np.sum(Z * (with_spectrum(np.log(values)) @ Z), axis=0)
    np.testing.assert_allclose(forms, expected, rtol=1e-8)
    np.testing.assert_allclose(roots, with_spectrum(np.sqrt(values)) @ Z, rtol=1e-5)


def test_a_singular_matrix_has_a_root_but_no_logarithm():
    values = np.where(np.arange(N) < 5, 0, np.linspace(1, 2, N))
    (_, log_converged), (roots, root_converged) = functions(with_spectrum(values))
    assert not log_converged[0] and root_converged.all()
    np.testing.assert_allclose(roots, with_spectrum(np.sqrt(values)) @ Z, atol=1e-5)


@pytest.mark.parametrize(("values", "steps"), [(SPREAD - 0.02, 1000), (SPREAD, 5)])
def test_indefinite_or_unfinished_is_reported(values, steps):
    for _, converged in functions(with_spectrum(values), steps):
        assert converged.tolist() == [False, True, False]


@jax.jit
def whitened(K, noise):
    C = build_whitener(lambda index: K[:, index], jnp.diag(K), noise, rank=24)
    C = C.refined()
    identity = jnp.eye(N)
    return C.whiten(identity), C.colour(identity), C.precondition(identity), C.logdet()


@pytest.mark.parametrize("units", [np.ones(N), np.logspace(-8, 8, N)])
def test_whitener_captures_a_smooth_kernel_in_any_units(units):
    x = np.linspace(0, 2, N)
    K = np.exp(-((x[:, None] - x) ** 2)) * np.outer(units, units)
    A = K + np.diag(1e-3 * units**2)
    C, inverse, preconditioner, logdet = whitened(K, 1e-3 * units**2)
    np.testing.assert_allclose(C @ A @ C.T, np.eye(N), atol=1e-4)
    np.testing.assert_allclose(C @ inverse, np.eye(N), atol=1e-8)
    np.testing.assert_allclose(preconditioner, C.T @ C, rtol=1e-6)
    np.testing.assert_allclose(logdet, np.linalg.slogdet(A)[1], rtol=1e-6)
