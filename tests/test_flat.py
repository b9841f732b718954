"""Flat priors: least squares, kriging, REML, and directions that stay flat."""

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import statsmodels.api as sm
from support import (
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    dense_observe,
    diagonal,
    largest_array,
    normal,
    spd,
)
from tiers import slow

import schurx as sx

exhaustive = pytest.mark.exhaustive
FLATS = {
    "flat": lambda zeros: sx.flat(np.eye(len(zeros))),
    "inv": sx.inv,
}
either_spelling = pytest.mark.parametrize("spelling", ["flat", slow("inv")])


def moments(mean, cov):
    return mean, sx.variance(cov)


def very_wide(K, F, H, y, noise):
    """The limit that defines a flat prior, taken in 300 digits."""
    with mpmath.workdps(300):
        exact = np.frompyfunc(mpmath.mpf, 1, 1)
        K, F, H, y = (exact(np.asarray(x, float)) for x in (K, F, H, y))
        wide = mpmath.mpf(10) ** 40
        prior = K + F @ F.T * wide
        S = mpmath.matrix((H @ prior @ H.T + noise * np.eye(len(y))).tolist())
        inverse = np.array((S**-1).tolist())
        gain = prior @ H.T @ inverse
        rank = np.linalg.matrix_rank(
            (H @ F).astype(float) / (1 + abs(H @ F).max(0)).astype(float), 1e-14
        )
        volume = mpmath.log(
            mpmath.det(2 * mpmath.pi * S) / (2 * mpmath.pi * wide) ** int(rank)
        )
        found = (
            gain @ y,
            np.diag(prior - gain @ H @ prior),
            -(y @ inverse @ y + volume) / 2,
        )
        return tuple(np.asarray(x, float) for x in found)


@pytest.mark.parametrize(
    "prior",
    [
        slow(lambda zero: sx.inv(sx.BlockDiag(zero, np.eye(32))), id="one precision"),
        slow(lambda zero: sx.BlockDiag(sx.inv(zero), np.eye(32)), id="a precision"),
        pytest.param(lambda _: sx.BlockDiag(sx.flat([1]), np.eye(32)), id="flat"),
    ],
)
def test_an_unknown_mean_beside_many_variables(prior):
    H, mean = np.c_[np.ones(2), np.eye(2, 32)], np.pad([2, -0.5, 0.5], (0, 30))

    def fit(zero):
        model = 0, prior(zero), H, [1, 3], 1
        return sx.observe(*model)[0], sx.log_evidence(*model)

    evidence = -0.5 * (1 + np.log(8 * np.pi))
    assert_eager_and_jit(fit, [np.zeros((1, 1))], (mean, evidence))


@pytest.mark.parametrize("spelling", FLATS)
def test_the_evidence_of_a_flat_scalar(spelling):
    def evidence(zero):
        return sx.log_evidence(0, FLATS[spelling](zero), [0, 0], [1, 3], 1)

    assert_eager_and_jit(evidence, [np.zeros((1, 1))], -2.265512, 1e-6)


@either_spelling
def test_a_posterior_that_is_still_flat_is_a_prior(spelling):
    def in_turn(zeros):
        first = sx.observe(0, FLATS[spelling](zeros), [[1, 0]] * 4, [1, 2, 3, 2], 1)
        return moments(*sx.observe(*first, np.ones((2, 2)), [5, 7], 1))

    assert_eager_and_jit(in_turn, [np.zeros((2, 2))], ([2, 4], [0.25, 0.75]))


@either_spelling
def test_raw_powers(spelling):
    x = np.linspace(-9, -3, 82)

    def constant(zeros):
        powers = np.vander(x, 11, increasing=True)
        return sx.observe(0, FLATS[spelling](zeros), powers, np.sin(x), 1)[0][0]

    assert_close(constant(np.zeros((11, 11))), 2.44607, 1e-5)
    if spelling == "inv":
        assert_close(jax.jit(constant)(np.zeros((11, 11))), 2.44607, 1e-5)


def test_reml_matches_statsmodels():
    groups = np.repeat(np.arange(30), 4)
    X = np.c_[np.ones(120), 1990 + 10 * normal(120), normal(120, seed=1)]
    y = X @ [3, 0.1, -1] + normal(30, seed=2)[groups] + 0.5 * normal(120, seed=3)
    fit = sm.MixedLM(y, X, groups).fit(reml=True, gtol=1e-9)

    def criterion(variances):
        blocks = sx.BlockDiag(variances[0] * jnp.ones((30, 4, 4)))
        return sx.log_evidence(0, blocks + sx.flat(X), None, y, variances[1])

    best = np.array([fit.cov_re[0, 0], fit.scale])
    value, slope = jax.jit(jax.value_and_grad(criterion))(best)
    assert_close(value, fit.llf)
    assert np.abs(slope).max() < 1e-3


def test_a_quadratic_in_raw_map_coordinates_in_float32():
    points = [5e5, 4.3e6] + 300 * normal(20, 2)
    (u, v), y = points.T, normal(16, seed=1) + 100
    F = np.c_[np.ones(20), u, v, u * u, u * v, v * v]
    K = np.exp(-np.linalg.norm(points[:, None] - points, axis=2) / 300)
    with jax.enable_x64(False):
        model = 0, K + sx.flat(F), slice(16), y, 0.1
        found = *moments(*sx.observe(*model)), sx.log_evidence(*model)
    assert all(x.dtype == np.float32 for x in found)
    mean, variance, _ = very_wide(K, F, np.eye(16, 20), y, 0.1)
    local = (points - [5e5, 4.3e6]).T  # A shear of the coefficients keeps the volume.
    shifted = np.c_[np.ones(20), *local, local[0] ** 2, local.prod(0), local[1] ** 2]
    evidence = very_wide(K, shifted, np.eye(16, 20), y, 0.1)[2]
    assert_close(found, (mean, variance, evidence), 1e-4)


class TestATrendThatTheDataDoNotDetermine:
    """The last two points lie off the line through the others."""

    K, H, y = spd(7), np.eye(5, 7), normal(5)
    x = np.arange(7.0)
    F = np.c_[np.ones(7), x, 1 + 3 * x + (x > 4)]
    model = 0, K + sx.flat(F), slice(5), y, 0.3

    def test_only_an_infinite_variance_is_refused(self):
        mean, cov = sx.observe(*self.model)
        with pytest.raises(ValueError, match="no data determine"):
            sx.variance(cov)
        wide = very_wide(self.K, self.F, self.H, self.y, 0.3)
        known = sx.variance(sx.marginal(mean, cov, slice(5))[1])
        assert_close((mean, known), (wide[0], wide[1][:5]))
        assert_close(sx.log_evidence(*self.model), wide[2])

    @exhaustive
    def test_a_contrast_that_cancels_it_has_a_variance(self):
        J = np.r_[np.eye(7), [[0, 0, 0, 0, 0, 0.5, -0.5]]]
        wide = very_wide(J @ self.K @ J.T, J @ self.F, np.eye(5, 8), self.y, 0.3)
        contrast = sx.cov_transform(J[-1:], sx.observe(*self.model)[1])
        assert_close(sx.variance(contrast), wide[1][-1:])

    @exhaustive
    def test_evidence_obeys_the_chain_rule(self):
        later = sx.log_evidence(*sx.observe(*self.model), [5, 6], [1, 2], 0.3)
        joint = very_wide(self.K, self.F, np.eye(7), np.r_[self.y, 1, 2], 0.3)[2]
        assert_close(sx.log_evidence(*self.model) + later, joint)

    @exhaustive
    def test_derivatives_follow_the_direction_that_is_left(self):
        def basis(t):
            return jnp.stack([jnp.ones(7), self.x**t, t + t**2 * self.x**t], axis=1)

        def evidence(t):
            return sx.log_evidence(0, self.K + sx.flat(basis(t)), *self.model[2:])

        step, compiled = 1e-4, jax.jit(evidence)
        slope = (compiled(1.5 + step) - compiled(1.5 - step)) / (2 * step)
        assert_close(jax.jit(jax.grad(evidence))(1.5), slope, 1e-6)


@pytest.mark.parametrize("n", [6, slow(300)])
def test_exact_data_where_the_rest_of_the_prior_is_singular(n):
    """A Brownian motion from an unknown level joins its readings by straight lines."""
    t = np.arange(n + 0.0)
    prior, y = np.minimum(t[:, None], t) + sx.flat(np.ones(n)), normal(n)
    seen = np.delete(np.arange(n), [1, 2])
    found = moments(*sx.conditional(0, prior, seen, y[seen]))
    assert_close(found, (np.interp([1, 2], t[seen], y[seen]), [2 / 3, 2 / 3]))
    steps = -0.5 * np.sum(np.diff(y) ** 2 + np.log(2 * np.pi))
    assert_close(sx.log_prob(0, prior, y), steps)


@exhaustive
def test_exact_data_must_lie_on_a_trend_that_is_all_there_is():
    def rest(y):
        return sx.conditional(0, sx.flat(np.vander(np.arange(4), 2)), [0, 1, 3], y)[0]

    assert_eager_and_jit(rest, [np.array([1.0, 3, 7])], [5])
    assert_refused(rest, np.array([1.0, 3, 8]), match="contradict")


@exhaustive
def test_a_filter_from_a_flat_start_in_float32():
    F, state = np.float32([[1, 1], [0, 1]]), (0, sx.flat(np.eye(2, dtype="f")))
    with jax.enable_x64(False):
        for y in (1, 2, 3.5, 4):
            ahead = sx.add_noise(sx.cov_transform(F, state[1]), 1e-3)
            state = sx.observe(F @ (state[0] + np.zeros(2)), ahead, [0], [y], 0.01)
        mean, variance = moments(*state)
    assert_close((mean[1], variance[1]), (1.0343, 0.003896), 2e-4)


def test_what_has_no_finite_answer_is_refused():
    prior = np.eye(3) + sx.flat([1, 1, 1])
    for call in (sx.variance, lambda cov: sx.sample(jax.random.key(0), 0, cov)):
        with pytest.raises(ValueError, match="variance is infinite"):
            call(prior)
    with pytest.raises(ValueError, match="determinant is infinite"):
        sx.entropy(prior)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        sx.log_prob(0, sx.Diagonal(np.ones(3)) - sx.flat([1, 1, 1]), [1, 2, 3])
    with pytest.raises(ValueError, match="alone determines"):
        sx.leave_one_out(0, np.eye(3) + sx.flat([1, 0, 0]), [1, 2, 3])


@pytest.mark.parametrize("name", ["diagonal", "grid", slow("graph"), slow("blocks")])
def test_a_trend_keeps_the_structure_of_the_rest(name):
    n = 128**2
    path = scipy.sparse.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(n, n))
    build = {
        "diagonal": lambda t: diagonal(t * np.ones(n)),
        "grid": lambda t: sx.Kronecker(t * np.eye(128), np.eye(128)),
        "graph": lambda t: sx.inv(t * sx.Sparse(path)),
        "blocks": lambda t: sx.BlockDiag(t * np.ones((n // 4, 4, 4))),
    }[name]

    def fit(t, y):
        model = 0, build(t) + sx.flat(np.vander(np.arange(n), 2)), None, y, 0.1
        return *moments(*sx.observe(*model)), sx.log_evidence(*model)

    assert largest_array(fit, 1.0, np.zeros(n)) < 300 * n


class TestAWalkOfSecondOrder:
    @staticmethod
    def parts(n):
        D = scipy.sparse.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=(n - 2, n))
        return D, np.vander(np.arange(n), 2)

    def test_variances(self):
        D, lines = self.parts(5)

        def variances(Q):
            return sx.variance(sx.intrinsic(Q, null_space=lines))

        Q = (D.T @ D).toarray()
        assert_eager_and_jit(variances, [Q], [0.36, 0.17, 0.44, 0.17, 0.36])

    def test_densities(self):
        (D, lines), x = self.parts(9), normal(9)
        cov = sx.intrinsic(D.T @ D, null_space=lines)
        volume = np.linalg.slogdet((D @ D.T).toarray())[1] - 7 * np.log(2 * np.pi)
        density = 0.5 * (volume - np.sum((D @ x) ** 2))
        assert_close(sx.log_prob(0, cov, x), density)
        improper = density - 0.5 * np.linalg.slogdet(lines.T @ lines)[1]
        assert_close(sx.log_prob(0, cov + sx.flat(lines), x), improper)

    @exhaustive
    def test_the_improper_prior_is_the_precision(self):
        (D, lines), y = self.parts(2000), normal(2000)
        Q = 50 * (D.T @ D)
        prior = sx.intrinsic(Q, null_space=lines) + sx.flat(lines)
        updated = scipy.sparse.csc_array(Q + 2 * scipy.sparse.eye_array(2000))
        expected = np.linalg.inv(updated.toarray())
        found = moments(*sx.observe(0, prior, None, y, 0.5))
        assert_close(found, (2 * expected @ y, np.diag(expected)), 1e-7)
        own = Q.diagonal()
        assert_close(sx.leave_one_out(0, prior, y), (y - Q @ y / own, 1 / own), 1e-7)

    @exhaustive
    def test_one_gap_is_filled_by_a_cubic(self):
        D, lines = self.parts(9)
        prior = sx.intrinsic(D.T @ D, null_space=lines) + sx.flat(lines)
        cubes = np.arange(9.0) ** 3
        mean, cov = sx.impute(0, prior, np.where(cubes == 64, np.nan, cubes))
        assert_close(moments(mean, cov), (cubes, np.eye(9)[4] / 6), 1e-7)

    @exhaustive
    def test_a_posterior_keeps_the_constraint(self):
        (D, lines), H, y = self.parts(9), normal(3, 9), normal(3)
        K = np.linalg.pinv((D.T @ D).toarray(), 1e-10)
        model = 0, sx.intrinsic(D.T @ D, null_space=lines), H, y, 0.2
        mean, cov = sx.observe(*model)
        expected = dense_observe(np.zeros(9), K, H, y, 0.2 * np.eye(3))
        assert_close((mean, cov.as_matrix(), sx.log_evidence(*model)), expected)

    @pytest.mark.parametrize(
        ("columns", "cause"),
        [
            ([0, 2], "not its null space"),
            slow([1], "whole of its null"),
            slow([0, 1, 1], "independent"),
        ],
    )
    def test_a_wrong_null_space_is_refused(self, columns, cause):
        D, _ = self.parts(6)
        given = np.vander(np.arange(6), 3, increasing=True)[:, columns]
        with pytest.raises(ValueError, match=cause):
            sx.variance(sx.intrinsic((D.T @ D).toarray(), null_space=given))


@pytest.mark.parametrize(
    "spelling", ["regressors", slow("a sum"), slow("a block"), slow("a map")]
)
def test_raw_powers_keep_their_digits_in_float32(spelling):
    t, noise = np.arange(2000.0, 2024), 0.01 * np.eye(24)
    V, y = np.vander(t, 4), 0.01 * (t - 2012) ** 3
    with jax.enable_x64(False):
        weights = sx.flat(np.eye(4))
        density = {
            "regressors": lambda: sx.log_evidence(0, weights, V, y, 0.01),
            "a sum": lambda: sx.log_prob(
                0, noise + sx.flat(V[:, :2]) + sx.flat(V[:, 2:]), y
            ),
            "a block": lambda: sx.log_prob(0, sx.BlockDiag(noise + 2 * sx.flat(V)), y),
            "a map": lambda: sx.log_prob(0, sx.cov_transform(V, weights) + noise, y),
        }[spelling]()
    centred = np.vander(t - 2012, 4)
    assert_close(density, very_wide(0 * noise, centred, np.eye(24), y, 0.01)[2], 1e-4)


@pytest.mark.parametrize(
    ("x64", "span"), [(False, 1e4), slow(False, 3e9), slow(True, 1e12)]
)
def test_a_column_that_spans_decades(x64, span):
    K, F, y = np.array([[2.0, 1], [1, 2]]), np.array([[span], [1]]), np.array([1.0, 2])
    S, contrast = K + np.eye(2), np.array([1, -span]) / np.hypot(1, span)
    spread, value = contrast @ S @ contrast, contrast @ y
    evidence = -0.5 * (value**2 / spread + np.log(2 * np.pi * spread * (1 + span**2)))
    with jax.enable_x64(x64):
        model = 0, K + sx.flat(F), None, y, 1.0
        found = sx.observe(*model)[0], sx.log_evidence(*model)
    assert_close(found, (y - contrast * value / spread, evidence), 1e-4)


def test_a_posterior_can_be_subtracted_once_no_direction_is_flat():
    K, prior = spd(4), sx.flat(np.ones((4, 1)))
    cov = sx.observe(0, prior + K, [0], [1.0], 0.5)[1]
    kriged = K - K[:, :1] - K[:1] + K[0, 0] + 0.5
    assert_close((K - cov).as_matrix(), K - kriged)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        K - prior
