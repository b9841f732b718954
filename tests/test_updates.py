"""Noisy, exact and missing observations."""

import jax
import jax.numpy as jnp
import lineax as lx
import mpmath
import numpy as np
import pytest
from support import (
    PAIR,
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    dense_observe,
    diagonal,
    equations,
    largest_array,
    normal,
    spd,
)
from tiers import slow

import schurx as sx


def posterior(loc, cov, H, y, noise=None, mask=None):
    mean, cov = sx.observe(loc, cov, H, y, noise, mask=mask)
    return mean, cov.as_matrix()


def prior(kind, n):
    d, U = 1 + np.arange(n) / n, normal(n, 2)
    return {
        "dense": lambda: (spd(n), spd(n)),
        "precision": lambda: (sx.inv(spd(n)), np.linalg.inv(spd(n))),
        "diagonal": lambda: (diagonal(d), np.diag(d)),
        "low rank": lambda: (sx.LowRankUpdate(diagonal(d), U), np.diag(d) + U @ U.T),
    }[kind]()


@pytest.mark.parametrize(
    ("kind", "n", "m", "design", "noise"),
    [
        ("dense", 4, 3, "matrix", "correlated"),
        ("dense", 20, 12, "matrix", "none"),
        ("dense", 300, 12, "indices", "correlated"),
        ("dense", 4, 90, "matrix", "correlated"),
        ("dense", 4, 90, "matrix", "some exact"),
        ("dense", 4, 90, "indices", "vector"),
        ("precision", 10, 12, "matrix", "correlated"),
        ("precision", 10, 4, "matrix", "none"),
        ("precision", 10, 12, "matrix", "some exact"),
        ("precision", 10, 12, "indices", "some exact"),
        ("diagonal", 20, 30, "indices", "some exact"),
        ("diagonal", 20, 5, "matrix", "vector"),
        ("low rank", 20, 30, "indices", "vector"),
    ],
)
def test_every_route_matches_the_textbook_with_a_mask(kind, n, m, design, noise):
    (cov, matrix), loc, y = prior(kind, n), normal(n), normal(m, seed=1)
    index = np.random.default_rng(0).integers(n, size=m)
    H = normal(m, n, seed=2) if design == "matrix" else np.eye(n)[index]
    variances = np.r_[0 if noise == "some exact" else 0.2, np.linspace(0.1, 1, m - 1)]
    R = {"correlated": spd(m, 3), "none": np.zeros((m, m))}.get(
        noise, np.diag(variances)
    )
    seen = np.arange(m) % 3 != 1
    expected = dense_observe(loc, matrix, H[seen], y[seen], R[np.ix_(seen, seen)])
    y[1] = H[1] = R[1] = R[:, 1] = variances[1] = np.nan
    given = {"correlated": R, "none": None}.get(noise, variances)

    def answers(y, mask):
        model = loc, cov, H if design == "matrix" else index, y, given
        return *posterior(*model, mask), sx.log_evidence(*model, mask=mask)

    assert_close(jax.jit(answers)(y, seen), expected)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_vague_prior_keeps_the_noise(dtype):
    arguments = dtype([0]), dtype([[1e20]]), dtype([[1]]), dtype([1120]), dtype(15099)
    tolerance = 100 * np.finfo(dtype).eps
    assert_eager_and_jit(posterior, arguments, ([1120], [[15099]]), tolerance)


@pytest.mark.parametrize(
    ("widths", "H", "noise"),
    [
        ([1e20, 1], [[1, 0], [1, 1]], 1.0),
        ([1e20, 1e20], [[1, 0], [1, 0]], 1.0),
        ([1e20, 1], [[1, 1], [0, 0]], [0, 1.0]),
        ([1e16] * 3, normal(20, 3), 0.5),
        ([1e20] * 3, normal(70, 3), 0.5),
    ],
)
def test_vague_priors_against_high_precision(widths, H, noise):
    H, y = np.array(H, float), normal(len(H))
    with mpmath.workdps(60):
        K, J = mpmath.diag(widths), mpmath.matrix(H)
        S = J * K * J.T + mpmath.diag(np.broadcast_to(noise, len(H)))
        weights = S**-1
        gain = K * J.T * weights
        mean, cov = gain * mpmath.matrix(y), K - gain * J * K
        distance = (mpmath.matrix(y).T * weights * mpmath.matrix(y))[0]
        evidence = -float(distance + mpmath.log(mpmath.det(2 * mpmath.pi * S))) / 2
    model = np.zeros(len(widths)), np.diag(widths), H, y, noise
    ours = posterior(*model)
    assert_close(ours[0], np.array(mean.tolist(), float)[:, 0], 1e-6)
    np.testing.assert_allclose(
        np.diag(ours[1]), np.diag(np.array(cov.tolist(), float)), 1e-6
    )
    assert_close(sx.log_evidence(*model), evidence, 1e-6)


def test_gradients_under_a_vague_prior():
    def variance(noise):
        return posterior([0], [[1e20]], [0, 0], [1, 2], noise)[1][0, 0]

    assert_close(jax.jit(jax.grad(variance))(3.0), 0.5, 1e-5)


def test_a_structured_vague_prior_keeps_the_noise():
    def moments(widths):
        mean, cov = sx.observe(
            np.zeros(40), diagonal(widths), np.eye(40)[:2], [1, 2], 1
        )
        return mean[:2], sx.variance(cov)[:2]

    assert_eager_and_jit(moments, (np.full(40, 1e20),), ([1, 2], [1, 1]))


def test_tiny_noise_is_as_good_as_none():
    H, y, zero = normal(3, 20), normal(3), np.zeros(20)
    expected = dense_observe(zero, np.eye(20), H, y, 0)[:2]
    assert_close(posterior(zero, diagonal(np.ones(20)), H, y, 1e-18), expected)
    expected = dense_observe(zero, np.linalg.inv(spd(20)), H, y, 0)[:2]
    assert_close(posterior(zero, sx.inv(spd(20)), H, y, 1e-12), expected)


@pytest.mark.exhaustive
def test_a_flat_prior_gives_least_squares():
    H, y, flat = normal(30, 3), normal(30, seed=1), sx.inv(np.zeros((3, 3)))
    expected = np.linalg.lstsq(H, y)[0], 0.5 * np.linalg.inv(H.T @ H)
    assert_eager_and_jit(posterior, (np.zeros(3), flat, H, y, 0.5), expected)
    with pytest.raises(ValueError, match="infinite"):
        posterior(np.zeros(3), flat, H[:2], y[:2], 0.5)
    assert_close(
        posterior(np.zeros(3), flat, H[:3], y[:3])[0], np.linalg.solve(H[:3], y[:3])
    )


@pytest.mark.parametrize("copies", [2, slow(50)])
def test_repeated_constraints_must_agree(copies):
    H, cov = np.tile(normal(2, 4), (copies, 1)), spd(4)
    y = H @ normal(4, seed=1)
    expected = dense_observe(np.zeros(4), cov, H[:2], y[:2], 0)[:2]
    assert_close(posterior(np.zeros(4), cov, H, y), expected, 1e-7)
    y[-1] += 0.1
    assert_refused(posterior, np.zeros(4), cov, H, y, match="contradict")


@pytest.mark.parametrize("kind", ["dense", "precision", "diagonal", "low rank"])
def test_a_million_rows_cost_rows_times_weights(kind):
    def answers(H, y):
        model = np.zeros(50), prior(kind, 50)[0], H, y, 0.1
        return posterior(*model), sx.log_evidence(*model)

    H, y = (jax.ShapeDtypeStruct(s, float) for s in [(10**6, 50), (10**6,)])
    assert largest_array(answers, H, y) <= 50 * 10**6


def test_gaps_marked_by_nan():
    values = np.array([1, np.nan])

    def answers(cov, values):
        mean, filled = sx.impute([0, 0], cov, values)
        return (
            mean,
            sx.variance(filled),
            sx.log_prob([0, 0], cov, values, mask=values == values),
        )

    density = -0.25 - 0.5 * np.log(4 * np.pi)
    assert_eager_and_jit(answers, (PAIR, values), ([1, 0.5], [0, 1.5], density))
    assert answers(PAIR, values)[1][0] == 0
    gradients = jax.jit(jax.grad(lambda *a: sum(map(jnp.sum, answers(*a))), (0, 1)))(
        PAIR, values
    )
    assert_close(gradients, ([[-0.125, -0.25], [-0.25, 1]], [1, 0]))
    assert_refused(sx.log_prob, np.zeros(2), PAIR, values, match="mask")


def test_each_row_of_a_batch_has_its_own_gaps():
    cov, rows = spd(5), normal(3, 5)
    rows[0, :2] = rows[1] = np.nan
    means = jax.jit(jax.vmap(lambda row: sx.impute(np.zeros(5), cov, row)[0]))(rows)
    first = dense_observe(np.zeros(5), cov, np.eye(5)[2:], rows[0, 2:], 0)[0]
    assert_close(means, [first, np.zeros(5), rows[2]])


def test_a_grid_with_one_cell_missing():
    def last(cov, y):
        mean, cov = posterior(np.zeros(4), cov, None, y, 1, y == y)
        return mean[3], cov[3, 3]

    arguments = np.kron(PAIR, PAIR), np.array([1, 1, 1, np.nan])
    assert_eager_and_jit(last, arguments, (7 / 11, 29 / 11))


def test_the_derivative_at_repeated_eigenvalues():
    def density(r):
        return sx.log_prob([0, 0], sx.add_noise([[1, r], [r, 1]], 1), [1, 1])

    assert_eager_and_jit(jax.grad(density), (0.0,), 0.25)


def kalman_filter(F, Q, H, R, ys):
    def step(state, y):
        model = F @ state[0], sx.add_noise(sx.cov_transform(F, state[1]), Q), H, y, R
        return posterior(*model, y == y), sx.log_evidence(*model, mask=y == y)

    (mean, cov), terms = jax.lax.scan(step, (jnp.zeros(4), jnp.eye(4)), ys)
    return mean, cov, terms.sum()


def test_a_kalman_filter_calls_no_lapack():
    F, Q, H, R, ys = normal(4, 4) / 3, spd(4), normal(2, 4), spd(2), normal(20, 2)
    ys[3, 0] = ys[7] = np.nan
    mean, cov, total = np.zeros(4), np.eye(4), 0
    for y, seen in zip(ys, ys == ys, strict=True):
        noise = R[np.ix_(seen, seen)]
        mean, cov, term = dense_observe(
            F @ mean, F @ cov @ F.T + Q, H[seen], y[seen], noise
        )
        total += term
    assert_close(jax.jit(kalman_filter)(F, Q, H, R, ys), (mean, cov, total))
    program = jax.make_jaxpr(kalman_filter)(F, Q, H, R, ys).jaxpr
    names = {equation.primitive.name for equation in equations(program)}
    assert not names & {"cholesky", "triangular_solve", "lu"}


def test_results_are_tagged_as_covariances():
    for kind in ("dense", "precision", "diagonal"):
        cov = jax.eval_shape(
            lambda K: sx.observe(np.zeros(4), K, [0], [1], 1), prior(kind, 4)[0]
        )[1]
        assert lx.is_positive_semidefinite(cov)
