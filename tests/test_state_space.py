"""Chains in covariance form, against statsmodels, tinygp and dense algebra."""

import jax
import jax.numpy as jnp
import lineax as lx
import mpmath
import numpy as np
import pytest
import scipy.linalg
import statsmodels.api as sm
import tinygp
from structures import state_space
from support import (
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    dense_observe,
    equations,
    largest_array,
    normal,
    spd,
)
from tiers import slow

import schurx as sx

exhaustive = pytest.mark.exhaustive
TREND = np.array([[1.0, 1], [0, 1]])


def moments(mean, cov):
    return mean, sx.variance(cov)


def at_each_step(H, steps):
    identity = lx.IdentityLinearOperator(jax.ShapeDtypeStruct((steps,), H.dtype))
    return sx.Kronecker(identity, H)


def matern(t, rate=1.0):
    """`(1 + d) exp(−d)` and its slope, with Q as a difference."""
    dt = rate * jnp.diff(t)[:, None, None]
    eye = jnp.eye(2, dtype=t.dtype)
    F = jnp.exp(-dt) * (eye + dt * jnp.array([[1, 1], [-1, -1]]))
    return sx.StateSpace(F, eye - F @ F.mT, eye)


@pytest.mark.parametrize(
    ("gap", "dtype"), [(1e-5, np.float64), (0, np.float64), slow(1e-5, np.float32)]
)
def test_nearly_equal_times(gap, dtype):
    def means(t):
        y = np.array([0, 1, 0.6, -1], dtype)
        return sx.observe(0, matern(t), slice(0, None, 2), y, 0.1)[0][::2]

    expected = [0.15129, 0.60541, 0.60541, -0.70462]
    assert_eager_and_jit(means, [np.array([0, 1, 1 + gap, 2], dtype)], expected, 5e-5)


@pytest.mark.parametrize(
    ("start", "dtype"),
    [(None, np.float32), slow(1e6, np.float32), slow(1e20, np.float64)],
)
def test_a_vague_start_keeps_its_variances(start, dtype):
    eye, y = np.eye(2, dtype=dtype), np.array([1, 2, 3.5, 4], dtype)
    with jax.enable_x64(dtype == np.float64):
        P0 = sx.flat(eye) if start is None else start * eye
        chain = sx.StateSpace(TREND.astype(dtype), 1e-3 * eye, P0, steps=4)
        model = 0, chain, [0, 2, 4, 6], y, 0.01
        mean, variance = moments(*sx.observe(*model))
        means, covs = sx.kalman_filter(*model)
    for last in ((mean[-1], variance[-1]), (means[-1, 1], covs[-1, 1, 1])):
        assert_close(last, (1.0343, 0.003896), 2e-4)
    assert_close(covs[0, 0, 0], 0.01, 1e-4)
    assert covs[0, 1, 1] == np.inf if start is None else covs[0, 1, 1] > 0.99 * start


def structural(y, variances, **options):
    """statsmodels' exact diffuse smoother of a trend and season, and our model."""
    model = sm.tsa.UnobservedComponents(
        y, "lltrend", seasonal=4, use_exact_diffuse=True, **options
    )
    peer = model.smooth(variances)
    select, d = model["selection"], model.k_states
    Q = select @ model["state_cov"] @ select.T
    chain = sx.StateSpace(model["transition"], Q, sx.flat(np.eye(d)), steps=len(y))
    return peer, chain, model["design"]


def test_the_exact_diffuse_smoother_of_statsmodels():
    y = np.cumsum(normal(60)) + np.tile([3, 0, -1, -2], 15)
    y[[1, 20, 21, 22, 59]] = np.nan
    peer, chain, H = structural(y, [0.5, 0.2, 0.01, 0.03])
    model, mask = (0, chain, at_each_step(H, 60), y, 0.5), ~np.isnan(y)
    mean, cov = sx.observe(*model, mask=mask)
    index = np.arange(300).reshape(60, 5, 1)
    own = sx.entries(cov, index, index.mT)
    assert_close(mean.reshape(60, 5), peer.smoothed_state.T)
    assert_close(own, np.moveaxis(peer.smoothed_state_cov, 2, 0), 1e-8)
    # statsmodels keeps the 2π of each flat direction.
    evidence = sx.log_evidence(*model, mask=mask)
    assert_close(evidence - 2.5 * np.log(2 * np.pi), peer.llf)
    means, covs = sx.kalman_filter(*model, mask=mask)
    assert_close(means, peer.filtered_state.T, 1e-8)
    assert_close(covs[8:], np.moveaxis(peer.filtered_state_cov, 2, 0)[8:], 1e-8)


@exhaustive
def test_regression_effects_join_as_flat_directions():
    X, y = normal(40, 2, seed=1), np.cumsum(normal(40))
    peer, _, _ = structural(y, [0.5, 0.2, 0.01, 0.03], exog=X, mle_regression=False)
    _, chain, H = structural(y, [0.5, 0.2, 0.01, 0.03])
    readings = sx.add_noise(sx.cov_transform(at_each_step(H, 40), chain), 0.5)
    density = sx.log_prob(0, readings + sx.flat(X), y)
    assert_close(density - 3.5 * np.log(2 * np.pi), peer.llf)


@pytest.mark.parametrize("ma", [0.4, slow(1.0), slow(2.5)])
def test_the_likelihood_of_an_arma_process(ma):
    y, parameters = normal(300), [0.5, -0.3, ma, 0.8]
    model = sm.tsa.SARIMAX(y, order=(2, 0, 1), enforce_invertibility=False)
    model.ssm.tolerance = 0
    expected = model.loglike(parameters)
    F, Q = model["transition"], 0.8 * model["selection"] @ model["selection"].T
    P0 = scipy.linalg.solve_discrete_lyapunov(F, Q)
    model = 0, sx.StateSpace(F, Q, P0, steps=300), slice(0, None, 2), y
    assert_close(sx.log_evidence(*model), expected)
    mean, variance = moments(*sx.observe(*model))
    assert (mean[::2] == y).all() and not variance[::2].any()


def test_likelihood_and_gradient_match_tinygp():
    t = np.sort(np.random.default_rng(0).uniform(0, 500, 5003))
    y, H = np.sin(t) + 0.3 * normal(5003), at_each_step(np.eye(1, 2), 5003)

    def ours(p):
        return sx.log_evidence(0, p[0] ** 2 * matern(t, 3**0.5 / p[1]), H, y, p[2])

    def theirs(p):
        kernel = tinygp.kernels.quasisep.Matern32(p[1], p[0])
        return tinygp.GaussianProcess(kernel, t, diag=p[2]).log_probability(y)

    found = (
        jax.jit(jax.value_and_grad(f))(np.array([1.2, 2, 0.1])) for f in (ours, theirs)
    )
    assert_close(*found)


@pytest.mark.parametrize("design", ["blocks", slow("indices")])
def test_correlated_noise_masks_and_neighbours(design):
    T, structure = 130, state_space(130, 3)
    H, R = normal(T, 2, 3), np.stack([spd(2, t) for t in range(T)])
    R[3], seen, y = 1, np.arange(2 * T) % 5 != 1, normal(2 * T, seed=1)
    index = np.flatnonzero(np.arange(3 * T) % 3 != 1)
    whole = scipy.linalg.block_diag(*H) if design == "blocks" else np.eye(3 * T)[index]
    noise = scipy.linalg.block_diag(*R)[np.ix_(seen, seen)]
    K = structure.matrix(0.7)
    mean, cov, evidence = dense_observe(0 * K[0], K, whole[seen], y[seen], noise)
    given = sx.BlockDiag(H) if design == "blocks" else index
    model = 0, structure.build(jnp.array(0.7)), given, y, sx.BlockDiag(R)
    found = sx.observe(*model, mask=seen)
    rows, columns = np.array([[4, 5, 3, 389, 0], [3, 8, 1, 386, 12]])
    pairs = sx.entries(found[1], rows, columns)
    assert_close((found[0], pairs), (mean, cov[rows, columns]))
    assert_close(sx.log_evidence(*model, mask=seen), evidence)
    means, covs = sx.kalman_filter(*model, mask=seen)
    assert_close((means[-1], covs[-1]), (mean[-3:], cov[-3:, -3:]))


@pytest.mark.parametrize("d", [2, slow(4), slow(5)])
def test_an_indefinite_step_is_refused(d):
    def evidence(Q):
        chain = sx.StateSpace(np.eye(d), Q, np.eye(d), steps=3)
        return sx.log_evidence(0, chain, [0], [1], 9)

    singular = d * np.eye(d) - 1
    assert_close(evidence(singular), -0.5 * (0.1 + np.log(20 * np.pi)))
    assert_refused(evidence, singular - 1e-5, match="`Q` is not positive")
    with pytest.raises(ValueError, match="`Q` is not symmetric"):
        evidence(np.eye(d) + 0.01 * np.eye(d, k=d - 1))
    with pytest.raises(ValueError, match="one number of steps"):
        sx.StateSpace(np.ones((3, 1, 1)), [[1]], [[1]], steps=3)


@exhaustive
def test_exact_readings_at_one_time_must_agree():
    def means(y):
        return sx.observe(0, matern(np.array([0.0, 1, 1, 2])), [0, 2, 4], y)[0][6]

    k = (1 + np.arange(3)) * np.exp(-np.arange(3))
    expected = k[:0:-1] @ np.linalg.solve(scipy.linalg.toeplitz(k[:2]), [1, 2])
    assert_eager_and_jit(means, [np.array([1.0, 2, 2])], expected, 1e-7)
    assert_refused(means, np.array([1, 2, 2.1]), match="contradict")


@exhaustive
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_a_line_through_a_million_steps(dtype):
    """With no process noise and a flat start, the smoother is least squares."""
    T, eye = 10**6, np.eye(2, dtype=dtype)
    y = (1e-4 * np.arange(T) + normal(T)).astype(dtype)
    line, unscaled = np.polyfit(np.arange(T), y.astype(float), 1, cov="unscaled")
    with jax.enable_x64(dtype == np.float64):
        chain = sx.StateSpace(TREND.astype(dtype), 0 * eye, sx.flat(eye), steps=T)
        mean, variance = moments(*sx.observe(0, chain, slice(0, None, 2), y, 1))
    assert_close(
        (*mean[:2], *variance[:2]), (*line[::-1], *np.diag(unscaled)[::-1]), 1e-4
    )


@exhaustive
def test_a_long_gap_between_unit_roots():
    T, seen, q = 100_000, [0, 1, 2, 99_997, 99_998, 99_999], 1e-4
    chain = sx.StateSpace(TREND, np.diag([0, q]), np.eye(2), steps=T)
    variance = sx.variance(
        sx.observe(0, chain, 2 * np.array(seen), np.ones(6), 0.01)[1]
    )

    def k(s, t):
        a, b = mpmath.mpf(min(s, t)), mpmath.mpf(max(s, t))
        return 1 + a * b + q * a * (a - 1) * (3 * b - a - 1) / 6

    with mpmath.workdps(60):
        S = mpmath.matrix([[k(s, t) for s in seen] for t in seen]) + 0.01 * mpmath.eye(
            6
        )
        for t in (1, 50_000, 99_990, 99_998):
            cross = mpmath.matrix([k(s, t) for s in seen])
            exact = float(k(t, t) - (cross.T * S**-1 * cross)[0])
            assert_close(variance[2 * t], exact, 0.01)


def test_cost_is_linear_and_the_program_does_not_grow():
    def everything(t):
        chain, H = matern(t), at_each_step(np.eye(1, 2), len(t))
        mean, cov = sx.observe(0, chain, H, t, 0.1)
        readings = sx.add_noise(sx.cov_transform(H, chain), 0.1)
        parts = sx.variance(cov), sx.sample(jax.random.key(0), mean, cov)
        parts += sx.log_prob(0, readings, t), *sx.leave_one_out(0, readings, t)
        return sum(part.sum() for part in parts)

    short, long = (np.zeros(steps) for steps in (10**5, 10**6))
    assert largest_array(jax.grad(everything), long) < 10**7
    sizes = [
        len([*equations(jax.make_jaxpr(everything)(t).jaxpr)]) for t in (short, long)
    ]
    assert sizes[1] < 1.05 * sizes[0]


@exhaustive
@pytest.mark.parametrize("as_a_chain", [True, False])
def test_derivatives_in_a_small_noise_after_a_flat_start(as_a_chain):
    """The two steps of a walk have the covariance `[[1 + 2r, −r], [−r, 1 + 2r]]`."""
    walk = np.minimum.outer(np.arange(3.0), np.arange(3)) + sx.flat([1, 1, 1])
    walk = sx.StateSpace([[1]], [[1]], sx.flat([1]), steps=3) if as_a_chain else walk

    def evidence(noise):
        return sx.log_evidence(0, walk, None, [0, 1, 3], noise)

    both = jax.jit(
        lambda noise: (jax.grad(evidence)(noise), jax.hessian(evidence)(noise))
    )
    for noise in (1e-6, 3e-8, 1e-12):
        assert_close(both(noise), (1, -4), 1e-4)


@exhaustive
def test_a_mode_that_dies_before_the_first_reading_is_not_lost():
    F, Q, y = np.array([[1, 1], [0, 0.5]]), np.diag([0.1, 0.01]), normal(10)

    def evidence(gap):
        chain = sx.StateSpace(F, Q, sx.flat(np.eye(2)), steps=gap + 10)
        return sx.log_evidence(0, chain, slice(2 * gap, None, 2), y, 0.1)

    assert_close(evidence(25), evidence(0) + 25 * np.log(2), 1e-7)
    with pytest.raises(ValueError, match="died away"):
        evidence(50)


@exhaustive
def test_a_jump_leaves_the_steps_around_it_as_they_were():
    def last(Q, y):
        chain = sx.StateSpace(TREND, Q, sx.flat(np.eye(2)))
        means, covs = sx.kalman_filter(0, chain, slice(0, None, 2), y, 0.1)
        return means[-1], covs[-1], covs[0, 0, 0]

    Q, y = np.tile(np.diag([0.1, 0.01]), (39, 1, 1)), normal(40)
    Q[30] = 1e11 * np.eye(2)
    assert_close(last(Q, y), last(Q[31:], y[31:]), 1e-3)
    Q[30] *= 1e5
    with pytest.raises(ValueError, match="so much wider"):
        last(Q, y)


@exhaustive
def test_a_state_that_the_data_determine_early_has_a_finite_variance():
    F = scipy.linalg.block_diag(TREND, [[-1, -1, -1], [1, 0, 0], [0, 1, 0]])
    chain = sx.StateSpace(F, np.diag([0.1, 0, 0.01, 0, 0]), sx.flat(np.eye(5)), steps=5)
    H, seen = np.kron(np.eye(5), [1, 0, 1, 0, 0]), np.arange(5) % 4 == 0
    covs = sx.kalman_filter(0, chain, H, np.ones(5), 0.1, mask=seen)[1]
    assert_close(covs[4, 1, 1], (0.4 + 0.02 + 0.2) / 16)
    assert covs[4, 0, 0] == np.inf


@exhaustive
def test_exact_readings_of_a_line():
    line = sx.StateSpace(TREND, np.zeros((2, 2)), sx.flat(np.eye(2)), steps=4)
    assert_close(sx.observe(0, line, [0, 2, 6], [1, 3, 7])[0][4:6], [5, 2], 1e-7)
    with pytest.raises(ValueError, match="contradict"):
        sx.observe(0, line, [0, 2, 6], [1, 3, 8])


@pytest.mark.parametrize("read", ["state", slow("multiple"), slow("output")])
def test_noise_below_round_off_leaves_its_own_variance(read):
    t = np.linspace(0, 30, 90)
    cov, H, gain = matern(t), slice(0, None, 2), 1.0
    if read == "multiple":
        H, gain = at_each_step(np.array([[3.0, 0]]), len(t)), 3.0
    if read == "output":
        cov, H = sx.cov_transform(at_each_step(np.array([[1, 0.3]]), len(t)), cov), None
    noise = np.geomspace(1e-9, 1e-40, len(t))
    found = sx.variance(sx.observe(0, cov, H, np.sin(t), noise)[1])
    np.testing.assert_allclose(found[:: len(found) // len(t)], noise / gain**2, 1e-4)


@exhaustive
def test_a_stored_filter_serves_many_calls():
    structure, y = state_space(70, 2), normal(140)
    fit = jax.jit(lambda t: sx.factorize(structure.build(t)))(0.7)
    assert_eager_and_jit(sx.solve, (fit, y), np.linalg.solve(structure.matrix(0.7), y))


@pytest.mark.parametrize("posterior", [False, slow(True)])
def test_derivatives_of_draws_at_nearly_equal_times(posterior):
    t = np.array([0, 1, 1 + 1e-7, 1 + 2e-5, 2, 2, 3])

    def of_draws(rate):
        cov = matern(t, rate)
        if posterior:
            cov = sx.observe(0, cov, slice(0, None, 2), t, 0.1)[1]
        x = sx.sample(jax.random.key(0), 0, cov, (40_000,))[:, ::2]
        return x.T @ x / len(x)

    def exact(rate):
        gap = rate * jnp.abs(t[:, None] - t)
        K = (1 + gap) * jnp.exp(-gap)
        return K - posterior * K @ jnp.linalg.solve(K + 0.1 * np.eye(7), K)

    found, expected = (jax.jvp(f, (0.7,), (1.0,)) for f in (of_draws, exact))
    for a, b in zip(found, expected, strict=True):
        assert np.max(np.abs(a - b)) < 0.05 * np.max(np.abs(b))


@exhaustive
def test_the_divergence_of_a_long_posterior_from_its_prior():
    def divergence(rate, t):
        prior = matern(t, rate)
        cov = sx.observe(0, prior, slice(0, None, 2), t, 0.1)[1]
        return sx.dist_kl_divergence(0, cov, 0, prior)

    def exact(rate, t):
        gap = rate * jnp.abs(t[:, None] - t)
        ratio = np.eye(len(t)) + 10 * (1 + gap) * jnp.exp(-gap)
        trace = jnp.trace(jnp.linalg.inv(ratio))
        return 0.5 * (trace - len(t) + jnp.linalg.slogdet(ratio)[1])

    t = np.cumsum(np.random.default_rng(0).uniform(0.1, 1, 600))
    assert_close(*(jax.value_and_grad(f)(0.7, t) for f in (divergence, exact)), 1e-7)
    assert largest_array(divergence, 0.7, np.arange(1e5)) < 10**7


@exhaustive
def test_second_derivatives_of_a_long_sum_of_chains():
    t = np.sort(np.random.default_rng(0).uniform(0, 100, 1009))
    y, H = np.sin(t) + 0.3 * normal(1009), at_each_step(np.eye(1, 2), 1009)

    def ours(p):
        return sx.log_evidence(0, matern(t, p[0]) + matern(t, p[1]), H, y, 0.1)

    def theirs(p):
        a, b = (tinygp.kernels.quasisep.Matern32(3**0.5 / rate) for rate in p)
        return tinygp.GaussianProcess(a + b, t, diag=0.1).log_probability(y)

    p = np.array([0.5, 2])
    assert_close(*(jax.jit(jax.hessian(f))(p) for f in (ours, theirs)), 1e-8)


@exhaustive
def test_a_long_chain_is_transposed_and_batched():
    t, x = np.arange(4099) / 3, normal(2 * 4099)

    def products(rate):
        chain = matern(t, rate)
        root, back = sx.root(chain), jax.linear_transpose(chain.mv, x)
        return [v[::2] for v in (root.mv(root.T.mv(forces)), *back(forces))]

    forces = x * (np.arange(len(x)) % 2 == 0)
    for rate, *found in zip(
        [1, 2], *jax.vmap(products)(np.array([1.0, 2])), strict=True
    ):
        expected = scipy.linalg.matmul_toeplitz(
            (1 + rate * t) * np.exp(-rate * t), x[::2]
        )
        assert_close(found, [expected, expected])
