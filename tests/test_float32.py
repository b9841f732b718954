"""Ordinary work near round-off is answered, and right. x64 is off unless stated."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse
from oracle import DIGITS, convert, dense_problem
from support import assert_close, dense_observe, diagonal, rbf
from tiers import slow
from ways import WAYS, answer_or_none, both_ways

import schurx as sx

CAST = "float32|float64|x64"


def precision_of(dtype):
    return jax.enable_x64(dtype == np.float64)


def results(problem, way):
    def call(K, y, noise):
        model = problem.loc, K, problem.H, y, noise
        mean, cov = sx.observe(*model)
        return mean, sx.variance(cov)

    with precision_of(problem.y.dtype):
        return jax.device_get(WAYS[way](call)(*problem.prior, problem.y, problem.noise))


def assert_answered(problem, *answers):
    faults = problem.faults(*answers, may_refuse=False)
    assert not faults, "\n".join(faults)


def smooth_process(n, noise=1e-4, dtype=np.float32):
    x = np.r_[np.linspace(0, 10, 30), np.linspace(0, 10, n - 30)]
    model = rbf(x, 3), np.arange(30), np.sin(x[:30] / 3), noise
    return dense_problem(f"{n} variables, noise {noise}", *model, dtype, "float64")


@both_ways
@pytest.mark.parametrize("n", [256, slow(257), slow(40), slow(1000)])
def test_a_smooth_process_with_little_noise(n, way):
    problem = smooth_process(n)
    mean, variance = results(problem, way)
    with jax.enable_x64(False):
        evidence = WAYS[way](
            lambda K: sx.log_evidence(problem.loc, K, problem.H, problem.y, 1e-4)
        )(*problem.prior)
    assert_answered(problem, mean, variance, evidence)
    np.testing.assert_allclose(variance, problem.exact["variance"], 0.02)
    assert abs(evidence - 79.64) < 0.11


@both_ways
@pytest.mark.parametrize("n", [256, slow(257), slow(40)])
def test_the_gradient_of_its_evidence_matches_float64(n, way):
    x = np.r_[np.linspace(0, 10, 30), np.linspace(0, 10, n - 30)]
    squares, y = (x[:, None] - x) ** 2, np.sin(x[:30] / 3)
    K, eye = rbf(x[:30], 3), np.eye(30)
    inverse = np.linalg.inv(K + 1e-4 * eye)
    weights = (np.outer(inverse @ y, inverse @ y) - inverse) / 2
    slopes = [np.sum(weights * d) for d in (K, K * squares[:30, :30] / 9, 1e-4 * eye)]

    def evidence(logs):
        size, length, noise = jnp.exp(logs) * np.float32([1, 3, 1e-4])
        K = size * jnp.exp(-0.5 * squares.astype("f4") / length**2)
        return sx.log_evidence(
            np.zeros(n, "f4"), K, np.arange(30), y.astype("f4"), noise
        )

    with jax.enable_x64(False):
        got = WAYS[way](jax.grad(evidence))(np.zeros(3, "f4"))
    # In logs of the parameters, so that the limit on a log density carries over.
    np.testing.assert_allclose(got, slopes, 0.01, 0.1)


@both_ways
@pytest.mark.parametrize(("m", "noise"), [(2000, 1e-4), slow(1000, 1e-5)])
def test_thousands_of_readings_leave_the_right_variances(m, noise, way):
    x = np.r_[np.random.default_rng(0).uniform(0, 10, m), np.linspace(0, 10, 100)]
    model = rbf(x), np.arange(m), np.sin(x[:m]), noise
    problem = dense_problem(f"{m} readings", *model, np.float32, "float64")
    mean, variance = results(problem, way)
    assert variance.min() > 0
    if noise == 1e-4:
        np.testing.assert_allclose(variance[m:], problem.exact["variance"][m:], 0.1)
    assert_answered(problem, mean, variance)


@both_ways
@pytest.mark.parametrize("n", [256, slow(257), slow(40)])
def test_a_bad_neighbour_in_a_batch_changes_nothing(n, way):
    problems = [smooth_process(n, noise) for noise in (1e-3, 5e-4)]
    first = problems[0]

    def call(noise):
        model = first.loc, *first.prior, first.H, first.y, noise
        mean, cov = sx.observe(*model)
        return mean, sx.variance(cov), sx.log_evidence(*model)

    with jax.enable_x64(False):
        batch = jax.device_get(WAYS[way](jax.vmap(call))(np.float32([1e-3, 5e-4, -1])))
    for i, problem in enumerate(problems):
        assert_answered(problem, *(part[i] for part in batch))
    assert all(np.isnan(part[2]).all() for part in batch)


@both_ways
@pytest.mark.parametrize("swap", [False, slow(True)])
@pytest.mark.parametrize(
    ("dtype", "unit", "density"),
    [(np.float32, 1e3, -22.8053), (np.float64, 1e8, -45.8312)],
)
def test_a_noisy_grid_in_mixed_units(dtype, unit, density, swap, way):
    w = np.array([1, 1, unit], dtype)
    A = np.array([[2, 1], [1, 2]], dtype)
    B = np.array([[2, 1, 0], [1, 2, 1], [0, 1, 2]], dtype) * np.outer(w, w)
    # Swapping the axes only reorders the variables.
    sides, x = ((B, A), np.repeat(w, 2)) if swap else ((A, B), np.tile(w, 2))

    def call(*sides):
        return sx.log_prob(0 * x, sx.add_noise(sx.Kronecker(*sides), 0.1), x)

    with precision_of(dtype):
        assert abs(WAYS[way](call)(*sides) - density) < 1e-3


@both_ways
@pytest.mark.parametrize("function", ["conditional", "observe", "impute"])
def test_a_residual_that_the_cast_would_erase(function, way):
    cov, loc, x = np.array([[2.0, 1], [1, 2]]), np.array([1e6, 0]), 1e6 + 0.03

    def last_mean():
        data = ([0], np.array([x])) if function != "impute" else [np.array([x, np.nan])]
        return getattr(sx, function)(loc, cov, *data)[0][-1]

    with jax.enable_x64(False):
        mean = answer_or_none(way, last_mean, match=CAST)
    assert mean is None or abs(mean - 0.015) < 1e-5


@both_ways
@pytest.mark.parametrize("shape", [(5,), slow((5, 1))])
def test_float_times_that_the_cast_would_merge(shape, way):
    times = (1.7e9 + 60 * np.arange(5.0)).reshape(shape)

    def kernel(a, b):
        return jnp.exp(-jnp.sum(jnp.abs(a - b)) / 60)

    with jax.enable_x64(False):
        K = answer_or_none(
            way, lambda: sx.KernelOperator(kernel, times).as_matrix(), match=CAST
        )
    if K is not None:
        assert_close(K, scipy.linalg.toeplitz(np.exp(-np.arange(5))), 1e-5)


@both_ways
@pytest.mark.parametrize(
    ("dtype", "prior"),
    [(np.float32, 1e6), (np.float64, 1e20), slow(np.float32, 1e10)],
)
def test_a_filter_from_a_vague_start_is_right_or_refused(dtype, prior, way):
    F, H = np.array([[1, 1], [0, 1]], dtype), np.array([[1, 0]], dtype)
    ys = np.array([[1], [2], [3.5], [4]], dtype)

    def step(state, y):
        ahead = sx.add_noise(sx.cov_transform(F, state[1]), 1e-3)
        mean, cov = sx.observe(F @ state[0], ahead, H, y, 0.01)
        return (mean, cov.as_matrix()), None

    def slope(*state):
        if way == "jit":
            state, _ = jax.lax.scan(step, state, ys)
        else:
            for y in ys:
                state, _ = step(state, y)
        return state[0][1], state[1][1, 1]

    with precision_of(dtype):
        start = np.zeros(2, dtype), prior * np.eye(2, dtype=dtype)
        result = answer_or_none(way, slope, *start)
    if result is not None:
        assert abs(result[0] - 1.0343) < 0.1 * 0.003896**0.5
        assert abs(result[1] / 0.003896 - 1) < 0.1


def test_the_filter_figures_are_those_of_mpmath():
    with mpmath.workdps(DIGITS):
        F, eye = convert([[1, 1], [0, 1]], "mpmath"), convert(np.eye(2), "mpmath")
        mean, cov = 0 * eye[0], 1e20 * eye
        for y in (1, 2, 3.5, 4):
            mean, cov = F @ mean, F @ cov @ F.T + 1e-3 * eye
            gain = cov[0] / (cov[0, 0] + 0.01)
            mean, cov = mean + gain * (y - mean[0]), cov - np.outer(gain, cov[0])
    assert (round(float(mean[1]), 4), round(float(cov[1, 1]), 6)) == (1.0343, 0.003896)


@both_ways
@pytest.mark.parametrize("n", [2, slow(9), slow(300)])
@pytest.mark.parametrize(("dtype", "noise"), [(np.float32, 1e-4), (np.float64, 1e-10)])
def test_noisy_readings_that_disagree_are_no_contradiction(dtype, noise, n, way):
    problem = dense_problem("", np.ones((n, n)), [0, 1], [0, 1], noise, dtype)
    mean, variance = results(problem, way)
    np.testing.assert_allclose(mean, 1 / (2 + noise), 0, 0.1 * (noise / 2) ** 0.5)
    np.testing.assert_allclose(variance, noise / (2 + noise), 0.1)


@both_ways
@pytest.mark.parametrize(
    ("m", "hold"),
    [
        (21, jnp.diag),
        slow(21, diagonal),
        slow(200, jnp.diag),
        slow(200, lambda v: sx.BlockDiag(v[:, None, None])),
    ],
    ids=["dense", "diagonal", "tall", "tall blocks"],
)
def test_a_cubic_under_a_vague_prior_in_float64(m, hold, way):
    H = np.vander(np.linspace(0, 20, m), 4, increasing=True)

    def call(prior):
        mean, cov = sx.observe(np.zeros(4), hold(prior), H, H.sum(axis=1), 1.0)
        return mean, sx.variance(cov)

    mean, variance = WAYS[way](call)(np.full(4, 1e20))
    assert_close(mean, np.ones(4), 1e-6)
    np.testing.assert_allclose(variance, np.sum(np.linalg.pinv(H) ** 2, axis=1), 1e-6)


def first_example(seen, noise, dtype=np.float32):
    x = np.linspace(0, 10, 500, dtype=dtype)
    label = f"{len(seen)} readings, noise {noise}"
    return dense_problem(label, rbf(x), seen, np.sin(x[seen]), noise, dtype, "float64")


FIVE = np.array([50, 125, 150, 300, 425])


@both_ways
@pytest.mark.parametrize(
    ("seen", "noise"),
    [(FIVE, 1e-6), (FIVE, 1e-8), (np.arange(0, 500, 10), 1e-6)],
    ids=["5 at 1e-6", "5 at 1e-8", "50 at 1e-6"],
)
def test_a_tiny_noise_may_stand_for_exact(seen, noise, way):
    problem = first_example(seen, noise)
    assert_answered(problem, *results(problem, way))


@both_ways
@pytest.mark.parametrize(
    ("dtype", "step"), [(np.float32, 5), slow(np.float32, 2), slow(np.float64, 5)]
)
def test_a_posterior_matrix_can_be_sampled(dtype, step, way):
    seen = np.arange(0, 500, step)
    problem = first_example(seen, 0.01, dtype)
    [K], H = problem.prior, np.eye(500)[seen]
    mean, cov, _ = dense_observe(problem.loc, K, H, problem.y, 0.01 * np.eye(len(H)))

    def draws(K):
        mean, cov = sx.observe(problem.loc, K, seen, problem.y, 0.01)
        return sx.sample(jax.random.key(0), mean, cov.as_matrix(), (8000,))

    with precision_of(dtype):
        centred = np.asarray(WAYS[way](draws)(K)) - mean
    sd = np.sqrt(np.diag(cov))
    assert np.abs((centred.T @ centred / 8000 - cov) / np.outer(sd, sd)).max() < 0.1


def walk(steps, stiffness=1):
    ends = np.r_[np.full(steps - 1, 2), 1]
    springs = scipy.sparse.diags(
        [-1, ends, -1], [-1, 0, 1], (steps, steps), dtype=float
    )
    return (stiffness * springs).astype("f4")


@pytest.mark.parametrize(
    "hold",
    [
        sx.Sparse,
        slow(lambda Q: Q.toarray()),
        slow(
            lambda Q: sx.BlockTriDiag(*(Q.diagonal(k)[:, None, None] for k in (0, -1)))
        ),
    ],
)
def test_one_far_anchor_holds_a_field_and_round_off_does_not(hold):
    with jax.enable_x64(False):
        variance = sx.variance(sx.inv(hold(walk(3000, 0.3))))
        np.testing.assert_allclose(variance, np.arange(1, 3001) / 0.3, 1e-4)
        for seed in range(4):
            weights = np.random.default_rng(seed).uniform(0.1, 1, 2999).astype("f4")
            degree = np.r_[weights, 0].astype("f4") + np.r_[0, weights].astype("f4")
            loose = scipy.sparse.diags([-weights, degree, -weights], [-1, 0, 1])
            with pytest.raises(ValueError, match="not anchored"):
                sx.variance(sx.inv(hold(loose)))
