"""`Iterative` against dense NumPy algebra."""

import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
from support import (
    assert_close,
    assert_refused,
    dense_observe,
    diagonal,
    largest_array,
    normal,
    rbf,
    spd,
)

import schurx as sx
from schurx.testing import check_operator

KEY = jax.random.key(0)
N = 120
X = np.sort(np.random.default_rng(0).uniform(0, 10, N))
Y = np.sin(X) + 0.3 * normal(N)
GAPS = np.abs(X[:, None] - X)


def rough(length=1.0, x=X, **options):
    kernel = sx.KernelOperator(lambda a, b: jnp.exp(-jnp.abs(a - b) / length), x)
    return sx.Iterative(kernel, **{"rank": 16, **options})


def smooth(x, **options):
    kernel = sx.KernelOperator(lambda a, b: jnp.exp(-0.5 * (a - b) ** 2), x)
    return sx.Iterative(kernel, **options)


def assert_within_errors(estimate, error, exact):
    """Over many entries, the errors are of the size that was reported."""
    scores = (estimate - exact) / error
    assert np.abs(scores).max() < 6
    assert 0.5 < np.sqrt(np.mean(scores**2)) < 1.6


@pytest.mark.parametrize(
    ("operations", "transformations"),
    [(["solve", "conditional", "observe"], ["jit"]), (["solve"], ["hessian"])],
)
def test_conforms(operations, transformations):
    x = X[::6]
    check_operator(
        lambda t: sx.add_noise(rough(t, x, rank=4), 0.1),
        lambda t: np.exp(-np.abs(x[:, None] - x) / t) + 0.1 * np.eye(len(x)),
        operations=operations,
        transformations=transformations,
        dtypes=[np.float64],
    )


def test_a_multiple_of_the_identity_a_zero_right_hand_side_and_mixed_units():
    @jax.jit
    def results(A, b):
        A = sx.Iterative(A, key=KEY, rank=8)
        return sx.solve(A, b), sx.logdet(A)

    b = np.stack([Y, 0 * Y], axis=1)
    assert_close(results(2 * np.eye(N), b), (b / 2, N * np.log(2)))
    units = np.logspace(-8, 8, N)[:, None]
    solution, _ = results(units * spd(N) * units.T, units * b)
    assert_close(units * solution, np.linalg.solve(spd(N), b))


def test_a_smooth_kernel_in_float32():
    x = np.linspace(0, 10, 2000)
    y = np.sin(x) + 0.1 * normal(2000)

    @jax.jit
    def results(x, y):
        cov = smooth(x, key=KEY, rank=32, probes=8)
        noise = jnp.float32(1e-2)
        return sx.observe(0 * y, cov, None, y, noise)[0], sx.logdet(
            sx.add_noise(cov, noise)
        )

    mean, logdet = results(np.float32(x), np.float32(y))
    noisy = rbf(x) + 1e-2 * np.eye(2000)
    assert mean.dtype == logdet.dtype == np.float32
    assert_close(mean, rbf(x) @ np.linalg.solve(noisy, y), 1e-3)
    assert_close(logdet, np.linalg.slogdet(noisy)[1], 1e-3)


def test_no_convergence_is_refused():
    def solve(A):
        return sx.solve(sx.Iterative(A, rank=0, max_steps=8), Y[:20])

    assert_refused(solve, spd(20), match="did not converge")
    few_eigenvalues = np.eye(20) + 1
    skewed = few_eigenvalues + 1e-3 * np.tri(20)
    batch = np.stack([few_eigenvalues, few_eigenvalues - 2 * np.eye(20), skewed])
    solutions = jax.jit(jax.vmap(solve))(batch)
    assert_close(solutions[0], np.linalg.solve(few_eigenvalues, Y[:20]))
    assert np.isnan(solutions[1:]).all()


def test_exact_data_on_a_singular_covariance():
    @jax.jit
    def condition(values):
        cov = sx.Iterative([[1, 1, 0.5], [1, 1, 0.5], [0.5, 0.5, 1]])
        mean, cov = sx.conditional(np.zeros(3), cov, [0, 1], values)
        return jnp.append(mean, sx.variance(cov))

    assert_close(condition(np.array([1.0, 1.0])), np.array([0.5, 0.75]))
    assert np.isnan(condition(np.array([1.0, 2.0]))).all()


def test_exact_data_on_a_smooth_kernel():
    x = np.random.default_rng(0).uniform(0, 6, (400, 2))

    def mean(x):
        K = sx.KernelOperator(lambda a, b: jnp.exp(-0.5 * jnp.sum((a - b) ** 2)), x)
        seen, values = np.arange(5, 400), jnp.sin(x[5:, 0])
        return sx.conditional(np.zeros(400), sx.Iterative(K), seen, values)[0]

    assert_close(jax.jit(mean)(x), np.sin(x[:5, 0]), 1e-4)


def test_an_estimate_needs_a_key():
    def traced(function):
        return jax.eval_shape(lambda: function(sx.Iterative(diagonal(np.ones(10**5)))))

    for estimate in (
        sx.logdet,
        lambda A: sx.variance(sx.inv(A)),
        lambda A: A.standard_error(sx.logdet),
    ):
        with pytest.raises(ValueError, match="needs a random key"):
            traced(estimate)
    update = traced(
        lambda A: sx.solve(sx.LowRankUpdate(A, np.ones(10**5)), np.ones(10**5))
    )
    assert update.shape == (10**5,)


@pytest.mark.parametrize("option", [{"rtol": 0}, {"rank": -1}, {"probes": 1.5}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        sx.Iterative(np.eye(2), **option)


def test_logdet_and_its_derivatives_with_their_standard_errors():
    def derivatives(template):
        def logdet(length):
            return sx.logdet(template.around(sx.add_noise(rough(length), 0.1)))

        (value, slope), (_, curve) = jax.jvp(jax.value_and_grad(logdet), (1.0,), (1.0,))
        return jnp.stack([value, slope, curve])

    template = rough(key=KEY, probes=200)
    estimate, error = jax.jit(
        lambda A: (derivatives(A), A.standard_error(derivatives))
    )(template)
    below, at, above = (
        np.linalg.slogdet(np.exp(-GAPS / t) + 0.1 * np.eye(N))[1]
        for t in (0.999, 1, 1.001)
    )
    exact = np.array([at, (above - below) / 2e-3, (above - 2 * at + below) / 1e-6])
    assert np.all(np.abs(estimate - exact) < 3.5 * error)
    assert np.all(error < 0.03 * np.abs(exact))


def test_posterior_variances_with_their_standard_errors():
    seen = np.arange(N) % 3 > 0

    def variance(prior):
        return sx.variance(sx.observe(0 * Y, prior, None, Y, 0.1, mask=seen)[1])

    estimate, error = jax.jit(lambda A: (variance(A), A.standard_error(variance)))(
        rough(key=KEY)
    )
    H, noise = np.eye(N)[seen], 0.1 * np.eye(seen.sum())
    exact = dense_observe(0 * Y, np.exp(-GAPS), H, Y[seen], noise)[1]
    assert_within_errors(estimate, error, np.diag(exact))


def test_variances_of_a_precision_with_their_standard_errors():
    def variance(precision):
        return sx.variance(sx.inv(precision))

    Q = sx.Iterative(spd(N), key=KEY, rank=8)
    estimate, error = jax.jit(lambda A: (variance(A), A.standard_error(variance)))(Q)
    assert_within_errors(estimate, error, np.diag(np.linalg.inv(spd(N))))


@pytest.mark.parametrize(("dtype", "tolerance"), [(float, 1e-5), (np.float32, 1e-3)])
def test_draws_from_a_singular_kernel_have_its_covariance(dtype, tolerance):
    # The draws are R z for a matrix R, which as many draws as variables reveal.
    draws = jax.jit(lambda x: sx.sample(KEY, 0 * x, smooth(x, rank=24), 2 * N))(
        X.astype(dtype)
    )
    white = jax.random.normal(KEY, (N, 2 * N), dtype)
    root = np.linalg.lstsq(np.float64(white.T), np.float64(draws))[0].T
    assert_close(root @ root.T, rbf(X), tolerance)


def test_the_derivative_of_draws_is_that_of_their_covariance():
    x = X[::4]

    def draws(length):
        return sx.sample(KEY, 0 * x, rough(length, x, rank=4, rtol=1e-8), 60)

    white = jax.random.normal(KEY, (len(x), 60))
    root, slope = (
        np.linalg.lstsq(white.T, part)[0].T
        for part in jax.jit(lambda t: jax.jvp(draws, (t,), (1.0,)))(1.0)
    )
    gaps = np.abs(x[:, None] - x)
    assert_close(root @ root.T, np.exp(-gaps), 1e-6)
    assert_close(slope @ root.T + root @ slope.T, gaps * np.exp(-gaps), 1e-5)
    reverse = jax.jit(jax.grad(lambda t: draws(t).sum()))(1.0)
    assert_close(reverse, np.sum(slope @ white), 1e-5)


def test_a_design_known_only_by_its_products():
    x = np.linspace(0, 10, 1200)
    H = lx.FunctionLinearOperator(lambda f: f[1:] + f[:-1], jnp.zeros(1200))
    y = normal(1199)
    mean = jax.jit(lambda x: sx.observe(0 * x, smooth(x, rank=32), H, y, 0.1)[0])(x)
    dense = (np.eye(1200) + np.eye(1200, k=1))[:-1]
    assert_close(
        mean, dense_observe(0 * x, rbf(x), dense, y, 0.1 * np.eye(1199))[0], 1e-7
    )


def test_nothing_forms_the_matrix():
    n = 200_000

    def everything(length, x, mask):
        prior, index = rough(length, x, key=KEY), np.arange(0, n, 2)
        H = lx.FunctionLinearOperator(jnp.diff, x)
        mean, posterior = sx.conditional(0 * x, prior, index, x[index])
        parts = (
            mean,
            sx.variance(posterior),
            sx.observe(0 * x, prior, H, x[1:], 0.1)[0],
            sx.log_prob(0 * x, 2 * prior + diagonal(x), x, mask=mask),
            sx.solve(H @ prior @ H.T, x[1:]),
        )
        return sum(part.sum() for part in parts)

    x, mask = jax.ShapeDtypeStruct((n,), float), jax.ShapeDtypeStruct((n,), bool)
    assert largest_array(everything, 1.0, x, mask) < 1000 * n
