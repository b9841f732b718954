"""`laplace` against Newton's method in dense NumPy, with closed-form derivatives."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.special
import scipy.stats
from jax.scipy import stats
from structures import STRUCTURES
from support import assert_close, dense_observe, largest_array, normal, rbf, spd
from tiers import sampled, slow
from ways import WAYS

import schurx as sx

exhaustive = pytest.mark.exhaustive


class Data(NamedTuple):
    """A log-likelihood in JAX, and in NumPy with its slope and negated curvature."""

    ours: Callable
    theirs: Callable


def poisson(y, exposure=1.0):
    def theirs(f):
        rate = exposure * np.exp(f)
        return scipy.stats.poisson.logpmf(y, rate), y - rate, rate

    return Data(lambda f: stats.poisson.logpmf(y, exposure * jnp.exp(f)), theirs)


def binomial(y, trials):
    def theirs(f):
        p, q = scipy.special.expit(f), scipy.special.expit(-f)
        return y * f - trials * np.logaddexp(0, f), y - trials * p, trials * p * q

    return Data(lambda f: y * f - trials * jnp.logaddexp(0, f), theirs)


def student(y, scale=0.5, df=3.0):
    def theirs(f):
        miss, width = y - f, df * scale**2
        bend = (df + 1) * (width - miss**2) / (width + miss**2) ** 2
        value = scipy.stats.t.logpdf(y, df, f, scale)
        return value, (df + 1) * miss / (width + miss**2), bend

    return Data(lambda f: stats.t.logpdf(y, df, f, scale), theirs)


def counts(m, exposure=1.0):
    return poisson(np.random.default_rng(0).poisson(2, m), exposure)


def successes(m):
    return binomial(np.random.default_rng(0).integers(0, 5, m), 4)


def outliers(m, scale=0.5):
    return student(0.3 * normal(m) + 9.0 * (np.arange(m) % 5 == 1), scale)


KINDS = {"Poisson": counts, "binomial": successes, "Student": outliers}


def dense_laplace(loc, K, H, data, flat=None, start=None):
    """With `x = loc + R u + F β`, where u is white and β is flat."""
    values, vectors = np.linalg.eigh(K)
    kept = values > 1e-12 * values.max()
    flat = np.zeros((len(K), 0)) if flat is None else flat
    basis = np.hstack([vectors[:, kept] * np.sqrt(values[kept]), flat])
    proper, A = np.arange(basis.shape[1]) < kept.sum(), H @ basis

    def expanded(u):
        value, slope, weight = data.theirs(H @ (loc + basis @ u))
        hessian = np.diag(1.0 * proper) + A.T * weight @ A
        return proper @ u**2 / 2 - value.sum(), proper * u - A.T @ slope, hessian

    first = np.zeros(len(K)) if start is None else start - loc
    u = scipy.optimize.minimize(
        lambda u: expanded(u)[:2],
        np.linalg.lstsq(basis, first)[0],
        jac=True,
        hess=lambda u: expanded(u)[2],
        method="trust-exact",
    ).x
    for _ in range(4):
        energy, gradient, hessian = expanded(u)
        u = u - np.linalg.solve(hessian, gradient)
    volume = 2 * np.log(np.linalg.cholesky(hessian).diagonal()).sum()
    evidence = -energy - volume / 2 + flat.shape[1] / 2 * np.log(2 * np.pi)
    return loc + basis @ u, basis @ np.linalg.solve(hessian, basis.T), evidence


def written_out(loc, cov, H, log_likelihood, start=None):
    mode, cov, evidence = sx.laplace(loc, cov, H, log_likelihood, start=start)
    return mode, cov.as_matrix(), evidence


def differences(function, at, step):
    """Central differences of fourth order, in each entry of a vector."""

    def along(unit):
        far, near = (function(at + k * unit) - function(at - k * unit) for k in (2, 1))
        return (8 * near - far) / (12 * step)

    return np.stack(list(map(along, step * np.eye(len(at)))), axis=-1)


N = 12
K, EYE = spd(N), np.eye(N)
# They share the programs that are compiled for them.
PLAIN = functools.partial(written_out, np.zeros(N), K, None)
TREND = np.vander(np.linspace(-1, 1, N), 2)


@pytest.mark.parametrize("way", [slow("eager"), "jit"])
def test_one_count_of_three(way):
    def fit(y):
        return written_out(0, [[1]], None, poisson(y).ours)

    found = [x.item() for x in WAYS[way](fit)(np.array([3]))]
    np.testing.assert_allclose(found, [0.792060, 0.311727, -2.520014], atol=1e-6)


# Every structure


@exhaustive
@pytest.mark.parametrize("name", [name for name in STRUCTURES if name != "Iterative"])
def test_every_structure(name):
    structure = STRUCTURES[name]
    matrix = structure.matrix(1.0)
    data, loc = outliers(len(matrix)), 0.1 * normal(len(matrix), seed=3)
    found = written_out(loc, structure.build(jnp.array(1.0)), None, data.ours)
    expected = dense_laplace(loc, matrix, np.eye(len(loc)), data, start=found[0])
    assert_close(found, expected, 1e-7)


def laplacian(t):
    return t * graphs.laplacian(*graphs.grid(3, 4)).toarray()


def icar(t):
    return sx.intrinsic(sx.graph_precision(graphs.grid(3, 4)[1], t))


def flat_walk(t):
    return sx.StateSpace([[1.0]], t * jnp.ones((1, 1)), sx.flat([1.0]), steps=N)


LEVEL_AND_SLOPE = np.array([[1.0, 1.0], [0.0, 1.0]])


def smooth_trend(t):
    return sx.StateSpace(LEVEL_AND_SLOPE, t * np.diag([0, 0.1]), np.eye(2), steps=N)


def dense_smooth_trend(t):
    power = functools.partial(np.linalg.matrix_power, LEVEL_AND_SLOPE)
    paths = np.block([[(i >= j) * power(i - j) for j in STEPS] for i in STEPS])
    return paths * np.r_[1, 1, np.tile([0, 0.1 * t], N - 1)] @ paths.T


def disease_map(t):
    independent = sx.Diagonal(0.3 * jnp.ones(5))
    return sx.BlockDiag(t * icar(1.0), independent, sx.flat(np.eye(2)))


def dense_disease_map(t):
    field = t * np.linalg.pinv(laplacian(1), 1e-10)
    return scipy.linalg.block_diag(field, 0.3 * np.eye(5), np.zeros((2, 2)))


STEPS, READ = np.arange(N), np.array([7, 0, 3, 3, 11, 5, 3, 8, 0])
LOW = normal(N, 3)
AREAS = np.hstack([EYE, EYE[:, :5], TREND])
BETWEEN = (EYE + np.roll(EYE, 1, 1))[np.r_[STEPS, :4]] / 2


class Case(NamedTuple):
    build: Callable
    matrix: Callable
    H: object = None
    flat: np.ndarray | None = None

    def design(self):
        eye = np.eye(len(self.matrix(1.0)))
        if scipy.sparse.issparse(self.H):
            return self.H.toarray()
        return eye if self.H is None else self.H if self.H.ndim == 2 else eye[self.H]


GRAPH = STRUCTURES["graph precision"]
MODELS = {
    "dense": Case(lambda t: t * K, lambda t: t * K, normal(9, N) / 3),
    "repeats": Case(lambda t: t * K, lambda t: t * K, READ),
    "smooth": Case(*[lambda t: t * rbf(STEPS / 9)] * 2),
    "low rank": Case(*[lambda t: t * LOW @ LOW.T] * 2),
    "graph": Case(GRAPH.build, GRAPH.matrix),
    "graph with repeats": Case(GRAPH.build, GRAPH.matrix, READ),
    "graph and rows": Case(GRAPH.build, GRAPH.matrix, normal(5, 18) / 3),
    "between nodes": Case(
        lambda t: sx.inv(sx.graph_precision(graphs.grid(3, 4)[1], t, ground=1.0)),
        lambda t: np.linalg.inv(laplacian(t) + EYE),
        scipy.sparse.csr_array(BETWEEN),
    ),
    "intrinsic": Case(icar, lambda t: np.linalg.pinv(laplacian(t), 1e-10)),
    "trend": Case(lambda t: t * K + sx.flat(TREND), lambda t: t * K, None, TREND),
    "regression": Case(
        lambda t: t * sx.flat(np.eye(3)),
        lambda t: np.zeros((3, 3)),
        np.c_[np.ones(100), normal(100, 2, seed=1)],
        np.eye(3),
    ),
    "flat start": Case(
        flat_walk, lambda t: t * np.minimum.outer(STEPS, STEPS), None, np.ones((N, 1))
    ),
    "smooth trend": Case(smooth_trend, dense_smooth_trend, 2 * np.r_[STEPS, 1, 1, 4]),
    "disease map": Case(
        disease_map,
        dense_disease_map,
        scipy.sparse.csr_array(AREAS),
        np.eye(N + 7)[:, -2:],
    ),
}
CASES = [(name, kind) for name in MODELS for kind in KINDS]


@pytest.mark.parametrize(
    ("name", "kind"), sampled(CASES, 1, lambda *case: case == ("smooth", "Student"))
)
def test_models(name, kind, sparse_solver):
    case = MODELS[name]
    data = KINDS[kind](len(case.design()))
    found = written_out(0.1, case.build(jnp.array(1.0)), case.H, data.ours)
    loc = np.full(len(found[0]), 0.1)
    expected = dense_laplace(loc, case.matrix(1.0), case.design(), data, case.flat)
    assert_close(found, expected, 1e-7)
    if kind == "Student":
        assert (data.theirs(case.design() @ found[0])[2] < 0).any()


@exhaustive
@pytest.mark.parametrize("kind", [counts, outliers])
def test_a_disease_map_that_is_factorised_as_one_sparse_precision(kind):
    n, edges = graphs.grid(17, 17)
    eye, X = scipy.sparse.eye_array(n), np.c_[np.ones(n), normal(n, seed=1)]
    field, H = (
        sx.intrinsic(sx.graph_precision(edges)),
        scipy.sparse.hstack([eye, eye, X]),
    )
    prior = sx.BlockDiag(0.3 * field, sx.Diagonal(0.1, n), sx.flat(np.eye(2)))
    mode, cov, evidence = sx.laplace(0, prior, H, kind(n).ours)
    inverse = np.linalg.pinv(graphs.laplacian(n, edges).toarray(), 1e-10)
    matrix = scipy.linalg.block_diag(0.3 * inverse, 0.1 * np.eye(n), np.zeros((2, 2)))
    flat = np.eye(len(matrix))[:, -2:]
    mean, matrix, total = dense_laplace(
        np.zeros(2 * n + 2), matrix, H.toarray(), kind(n), flat, mode
    )
    assert_close((mode, sx.variance(cov), evidence), (mean, matrix.diagonal(), total))
    assert_close(sx.variance(sx.cov_transform(H, cov)), (H @ matrix @ H.T).diagonal())


@exhaustive
@pytest.mark.parametrize("groups", [300, 0])
def test_outliers_in_a_mixed_model(groups):
    X, members = np.c_[np.ones(700), normal(700, seed=1)], np.arange(700) % 300
    H, variances = np.c_[np.eye(300)[members, :groups], X], np.full(groups, 0.2)
    blocks = [sx.Diagonal(variances)] * (groups > 0) + [sx.flat([1])] * 2
    data, sparse = outliers(700), scipy.sparse.csr_array(H)
    found = written_out(0, sx.BlockDiag(*blocks), sparse, data.ours)
    model = np.zeros(groups + 2), np.diag(np.r_[variances, 0, 0]), H
    flat = np.eye(groups + 2)[:, -2:]
    assert_close(found, dense_laplace(*model, data, flat, found[0]), 1e-7)


def summary(mode, variances, evidence):
    waves = np.sin(1.0 + np.arange(len(mode)))
    return evidence + waves @ mode + waves**2 @ variances


def objectives(case, kind, read=summary):
    """Functions of parameters of the prior, of its mean and of the likelihood."""
    m, n = case.design().shape

    def ours(p):
        data = KINDS[kind](m, p[2])
        mode, cov, evidence = sx.laplace(p[1], case.build(p[0]), case.H, data.ours)
        return read(mode, sx.variance(cov), evidence)

    def theirs(p):
        model = np.full(n, p[1]), case.matrix(p[0]), case.design()
        mode, cov, evidence = dense_laplace(*model, KINDS[kind](m, p[2]), case.flat)
        return read(mode, cov.diagonal(), evidence)

    return ours, theirs


POINT = np.array([0.9, 0.1, 0.6])


@exhaustive
@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, ("Poisson", "Student")[i % 2]) for i, name in enumerate(MODELS)],
)
def test_gradients(name, kind, sparse_solver):
    ours, theirs = objectives(MODELS[name], kind)
    expected = theirs(POINT), differences(theirs, POINT, 1e-3)
    assert_close(jax.jit(jax.value_and_grad(ours))(POINT), expected, 1e-6)


@pytest.mark.parametrize("order", [1, slow(2)])
def test_derivatives_of_the_evidence_in_reverse(order):
    Q = np.linalg.inv(K)
    case = Case(lambda t: sx.inv(t * Q), lambda t: K / t)
    ours, theirs = objectives(case, "Student", lambda mode, _, evidence: evidence)
    for _ in range(order):
        ours, theirs = (
            jax.jacrev(ours),
            functools.partial(differences, theirs, step=2e-3),
        )
    assert_close(jax.jit(ours)(POINT), theirs(POINT), 1e-6)


@exhaustive
@pytest.mark.parametrize(
    ("name", "kind"), [("repeats", "Student"), ("graph", "Poisson")]
)
def test_second_derivatives(name, kind, sparse_solver):
    ours, theirs = objectives(MODELS[name], kind)
    expected = differences(lambda p: differences(theirs, p, 3e-3), POINT, 3e-3)
    assert_close(jax.jit(jax.hessian(ours))(POINT), expected, 1e-5)


@exhaustive
def test_a_parameter_of_the_prior_the_design_and_the_likelihood():
    H, turn = normal(5, 4) / 2, normal(5, 4, seed=1) / 4

    def ours(t):
        model = 0.2 * t, t * spd(4), H + t * turn
        return sx.laplace(*model, outliers(5, t).ours)[2]

    def theirs(t):
        model = np.full(4, 0.2 * t), t * spd(4), H + t * turn
        return dense_laplace(*model, outliers(5, t))[2]

    expected = differences(lambda p: theirs(p[0]), np.array([0.7]), 2e-3)
    assert_close(jax.grad(ours)(0.7), expected.item(), 1e-6)


def test_gaussian_data_reproduce_observe():
    y, noise = 3 * normal(N), np.linspace(0.01, 2, N)
    found = PLAIN(lambda f: stats.norm.logpdf(y, f, noise**0.5))
    mean, cov = sx.observe(0, K, None, y, noise)
    assert_close(found, (mean, cov.as_matrix(), sx.log_evidence(0, K, None, y, noise)))
    assert_close(found, dense_observe(np.zeros(N), K, EYE, y, np.diag(noise)))


# Hard data

HUGE = np.round(10.0 ** np.linspace(-1, 9, N))
HARD = {
    "zeros": poisson(np.zeros(N)),
    "huge": poisson(HUGE),
    "rare": poisson(1.0 * (STEPS < 3), np.full(N, 1e-9)),
    "far above the data": poisson(1.0 * STEPS, np.full(N, 1e15)),
}


@pytest.mark.parametrize("name", HARD)
def test_hard_counts(name):
    y = HARD[name].theirs(np.full(N, -1e3))[1]
    exposure = HARD[name].theirs(np.zeros(N))[2]
    found = PLAIN(poisson(y, exposure).ours)
    expected = dense_laplace(np.zeros(N), K, EYE, HARD[name], start=found[0])
    assert_close(found, expected, 1e-7)


@exhaustive
@pytest.mark.parametrize("name", ["repeats", "smooth", "graph", "trend"])
def test_poor_starts(name):
    case = MODELS[name]
    (m, n), cov = case.design().shape, case.build(jnp.array(1.0))
    for data in (counts(m), successes(m), poisson(HUGE[np.arange(m) % 6])):
        model = np.zeros(n), case.matrix(1.0), case.design()
        expected = dense_laplace(*model, data, case.flat)
        for start in (expected[0], -60, 60, 1e4, 8 * normal(n), 2):
            assert_close(written_out(0, cov, case.H, data.ours, start), expected, 1e-7)


@exhaustive
def test_a_start_where_the_prior_mean_is_impossible():
    def rate_itself(f):
        return 3 * jnp.log(f) - f

    found = written_out(0, [[1]], None, rate_itself, [40])
    mode = (13**0.5 - 1) / 2
    assert_close(found[:2], ([mode], [[1 / (1 + 3 / mode**2)]]))
    with pytest.raises(ValueError, match="give a `start`"):
        sx.laplace(0, [[1]], None, rate_itself)


@exhaustive
def test_a_start_chooses_among_modes_and_a_saddle_is_refused():
    data, H = student(np.array([-5.0, 5.0])), np.ones((2, 1))
    for start in ([4.0], [-4.0]):
        expected = dense_laplace(np.zeros(1), 9 * np.eye(1), H, data, None, start)
        assert_close(written_out(0, [[9]], [0, 0], data.ours, start), expected, 1e-8)
    for prior in ([[9]], sx.inv([[1 / 9]]), sx.flat([1])):
        with pytest.raises(ValueError, match="not at a maximum"):
            sx.laplace(0, prior, [0, 0], data.ours)
        found = jax.jit(lambda prior=prior: written_out(0, prior, [0, 0], data.ours))()
        assert all(np.isnan(x).all() for x in found)


@exhaustive
@pytest.mark.parametrize("name", ["repeats", "graph", "trend", "flat start"])
def test_entries_with_no_curvature(name):
    """Masked, saturated on either side, and linear."""
    case = MODELS[name]
    (m, n), cov = case.design().shape, case.build(jnp.array(1.0))
    role, y = np.arange(m) % 6, np.arange(m) % 3
    offset = np.select([role == 1, role == 2], [800.0, -50.0], 0)
    inner = binomial(np.where(role == 1, 2, y), 2)

    def ours(f):
        seen = jnp.where(role == 0, 0, inner.ours(f + offset))
        return jnp.where(role == 3, f / 2, seen)

    def theirs(f):
        parts = (role != 0) * np.array(inner.theirs(f + offset))
        return np.where(role == 3, [f / 2, 0 * f + 0.5, 0 * f], parts)

    extra = np.r_[case.design(), np.tile(case.design(), (3, 1))]
    plain, H = counts(3 * m), np.argmax(extra, axis=1)
    data = Data(
        lambda f: jnp.r_[ours(f[:m]), plain.ours(f[m:])],
        lambda f: np.c_[theirs(f[:m]), np.array(plain.theirs(f[m:]))],
    )
    expected = dense_laplace(np.zeros(n), case.matrix(1.0), extra, data, case.flat)
    assert_close(written_out(0, cov, H, data.ours), expected, 1e-7)


@exhaustive
@pytest.mark.parametrize("prior", [K, sx.inv(np.linalg.inv(K))], ids=["K", "Q"])
def test_the_derivative_in_a_weight_of_zero(prior):
    inner = counts(N)

    def weights(t):
        return 1 + (STEPS < 4) * (t - 1)

    def ours(t):
        return sx.laplace(0, prior, None, lambda f: weights(t) * inner.ours(f))[2]

    def theirs(p):
        data = Data(None, lambda f: weights(p[0]) * np.array(inner.theirs(f)))
        return dense_laplace(np.zeros(N), K, EYE, data)[2]

    slope = functools.partial(differences, theirs, step=1e-3)
    assert_close(jax.grad(ours)(0.0), slope(np.zeros(1)).item(), 1e-6)
    second = differences(slope, np.zeros(1), 1e-3).item()
    assert_close(jax.hessian(ours)(0.0), second, 1e-5)


@exhaustive
def test_huber_data():
    y = 20 * normal(N)

    def theirs(f):
        slope = np.clip(y - f, -1, 1)
        return slope**2 / 2 - slope * (y - f), slope, 1.0 * (np.abs(y - f) < 1)

    def ours(f):
        miss = jnp.abs(y - f)
        return jnp.where(miss < 1, -(miss**2) / 2, 0.5 - miss)

    found = written_out(0, 9 * K, None, ours)
    expected = dense_laplace(
        np.zeros(N), 9 * K, EYE, Data(ours, theirs), None, found[0]
    )
    assert_close(found, expected, 1e-8)


# Refusals

SEPARATED = np.array([0, 1, 1, 0, 1, 0, 1, 1, 1, 1, 1, 1])
GROUPS = np.c_[np.ones(N), STEPS >= 6]


@exhaustive
@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize(
    "data",
    [poisson(np.zeros(N)), poisson(STEPS * (STEPS < 6)), binomial(SEPARATED, 1)],
    ids=["no counts", "a group with none", "separation"],
)
def test_a_mode_at_infinity_is_refused(data, x64):
    def fit():
        mode, _, evidence = sx.laplace(0, sx.flat(np.eye(2)), GROUPS, data.ours)
        return mode, evidence

    with jax.enable_x64(x64):
        with pytest.raises(ValueError, match="did not converge"):
            fit()
        assert all(np.isnan(x).all() for x in jax.jit(fit)())


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda f: -jnp.sum(f**2), r"shape \(\), but it needs \(12,\)"),
        (lambda f: -(f[:, None] ** 2), r"shape \(12, 1\)"),
        slow(lambda f: STEPS * jax.nn.log_softmax(f), "couples"),
        slow(lambda f: -((f - jnp.roll(f, 1)) ** 2), "couples"),
        slow(lambda f: (-((f - 1) ** 2)).at[2].add(f[2] * f[9] / 9), "couples"),
        slow(lambda f: -9 * jnp.abs(f - 0.1), "did not converge"),
        slow(lambda f: (f - 1) ** 2 * 9, "did not converge"),
        slow(poisson(np.r_[np.nan, np.ones(N - 1)]).ours, "NaN or infinite"),
    ],
)
def test_bad_likelihoods(function, message):
    with pytest.raises(ValueError, match=message):
        PLAIN(function)


@exhaustive
def test_bad_models():
    data, gap = counts(N).ours, np.r_[np.nan, np.zeros(N - 1)]
    with pytest.raises(ValueError, match="not positive semidefinite"):
        sx.laplace(0, K - 0.6 * EYE, None, data)
    with pytest.raises(ValueError, match="`loc` holds NaN"):
        sx.laplace(gap, K, None, data)
    with pytest.raises(ValueError, match="`start` holds NaN"):
        sx.laplace(0, K, None, data, start=gap)
    with pytest.raises(ValueError, match="`start` has shape"):
        sx.laplace(0, K, None, data, start=np.zeros(N + 1))
    with pytest.raises(ValueError, match="use `jax.vmap`"):
        sx.laplace(np.zeros((2, N)), K, None, data)
    with pytest.raises(TypeError, match="needs to be a function"):
        sx.laplace(0, K, None, np.ones(N))


# Transformations


@pytest.fixture
def compilations(caplog):
    with jax.log_compiles():
        yield lambda: sum("Compiling" in line for line in caplog.messages)


def test_a_fresh_function_compiles_nothing(compilations):
    def fit(y, exposure):
        return PLAIN(lambda f: y * f - exposure * jnp.exp(f))[0]

    fit(np.ones(N), 1.5)
    before = compilations()
    expected = dense_laplace(np.zeros(N), K, EYE, poisson(STEPS, 2.5))[0]
    assert_close(fit(1.0 * STEPS, 2.5), expected, 1e-8)
    assert compilations() == before > 0


@exhaustive
def test_data_inside_a_compiled_function_are_not_mistaken():
    for y in (jnp.ones(N), jnp.arange(N, dtype=float)):
        data = poisson(y)
        expected = dense_laplace(np.zeros(N), K, EYE, poisson(np.asarray(y)))
        assert_close(PLAIN(jax.jit(data.ours)), expected, 1e-8)


@exhaustive
def test_input_as_users_hold_it():
    y, index = pd.Series([4, 0, 1], index=[7, 8, 9]), pd.Series([1, 0, 1])
    found = written_out([0, 1], [[2, 1], [1, 2]], index, poisson(y.to_numpy()).ours)
    model = np.array([0, 1]), np.array([[2, 1], [1, 2]]), np.eye(2)[index]
    assert_close(found, dense_laplace(*model, poisson(y.to_numpy())), 1e-8)
    assert_close(written_out(0, K, [], lambda f: f), (np.zeros(N), K, 0.0))


@exhaustive
@pytest.mark.parametrize("name", ["repeats", "graph", "flat start"])
def test_each_member_of_a_batch_is_on_its_own(name):
    case = MODELS[name]
    m, n = case.design().shape
    ys = np.stack([0.1 * normal(m), 6.0 * (np.arange(m) == 2), np.full(m, np.nan)])

    def ours(t, y):
        return sx.laplace(0, case.build(t), case.H, student(y).ours)[2]

    def theirs(t, y):
        model = np.zeros(n), case.matrix(t[0]), case.design()
        return dense_laplace(*model, student(y), case.flat)[2]

    ts = np.array([0.7, 0.4, 1.0])
    values, slopes = jax.jit(jax.vmap(jax.value_and_grad(ours)))(ts, ys)
    assert np.isnan([values[2], slopes[2]]).all()
    for i in range(2):
        own = functools.partial(theirs, y=ys[i])
        expected = own(ts[[i]]), differences(own, ts[[i]], 1e-3).item()
        assert_close((values[i], slopes[i]), expected, 1e-6)


@exhaustive
def test_a_filter_in_a_scan():
    ys = np.random.default_rng(0).poisson(3, (4, 2))

    def ours(t):
        def step(belief, y):
            mode, cov, evidence = sx.laplace(*belief, [0, 2], poisson(y).ours)
            return (0.9 * mode, sx.add_noise(cov, t).as_matrix()), evidence

        return jax.lax.scan(step, (jnp.zeros(3), spd(3)), ys)[1].sum()

    def theirs(p):
        mode, cov, total = np.zeros(3), spd(3), 0
        for y in ys:
            mode, cov, evidence = dense_laplace(mode, cov, np.eye(3)[::2], poisson(y))
            mode, cov, total = 0.9 * mode, cov + p * np.eye(3), total + evidence
        return total

    at = np.array([0.3])
    expected = theirs(at), differences(theirs, at, 1e-3).item()
    assert_close(jax.value_and_grad(ours)(0.3), expected, 1e-7)


@exhaustive
@pytest.mark.parametrize(
    ("name", "kind"),
    [("smooth", "Student"), ("graph", "Poisson"), ("intrinsic", "Poisson")],
)
def test_float32(name, kind):
    ours, theirs = objectives(MODELS[name], kind)
    with jax.enable_x64(False):
        found = jax.jit(jax.value_and_grad(ours))(POINT)
    assert found[0].dtype == np.float32
    assert_close(found, (theirs(POINT), differences(theirs, POINT, 1e-3)), 2e-3)


@exhaustive
@pytest.mark.parametrize("level", [1, 100])
def test_float32_on_a_smooth_process(level):
    x = np.linspace(0, 10, 300)
    data = poisson(np.random.default_rng(0).poisson(level * np.exp(np.sin(x))))
    with jax.enable_x64(False):
        mode, cov, evidence = sx.laplace(0, 9 * rbf(x), None, data.ours)
        found = sx.variance(cov)
    expected = dense_laplace(0 * x, 9 * rbf(x), np.eye(300), data, None, np.array(mode))
    variances = expected[1].diagonal()
    np.testing.assert_allclose(found, variances, 0.1)
    assert (np.abs(mode - expected[0]) < 0.1 * variances**0.5).all()
    assert abs(evidence - expected[2]) < 0.1 + 1e-4 * abs(expected[2])


NARROW = np.float32(1e4 + 0.1 * normal(N) + 5 * (STEPS % 7 == 0))
MILLIONS = poisson(np.round(1e6 * np.exp(np.sin(STEPS))))
CANCELLING = {
    "saturated": (0, binomial(1e5 * (STEPS > 5), 1e5)),
    "huge counts": (0, MILLIONS),
    "checkpoint": (0, MILLIONS._replace(ours=jax.checkpoint(MILLIONS.ours))),
    "as narrow as a rounding": (1e4, student(NARROW.astype(float), 1e-3)),
}


@pytest.mark.parametrize("name", ["saturated", *map(slow, [*CANCELLING][1:])])
def test_float32_where_the_likelihood_cancels(name):
    loc, data = CANCELLING[name]
    with jax.enable_x64(False):
        mode, cov, evidence = written_out(loc, 9 * K, None, data.ours)
    start = np.float64(mode)
    expected = dense_laplace(np.full(N, loc), 9 * K, EYE, data, None, start)
    np.testing.assert_allclose(cov.diagonal(), expected[1].diagonal(), 1e-3)
    np.testing.assert_allclose(start, expected[0], 1e-5, 1e-5)
    assert abs(evidence - expected[2]) < 0.01


def test_a_gradient_in_float32():
    def evidence(rate):
        return sx.laplace(0, [[1]], None, poisson(3, rate).ours)[2]

    def theirs(p):
        return dense_laplace(np.zeros(1), np.eye(1), np.eye(1), poisson(3, p))[2]

    with jax.enable_x64(False):
        found = jax.jit(jax.grad(evidence))(0.5)
    assert_close(found, differences(theirs, np.array([0.5]), 1e-3).item(), 1e-4)


@exhaustive
def test_float32_takes_loops_and_rules_in_a_likelihood():
    y = np.arange(N) % 3

    def terms(t, f):
        rate = jax.lax.fori_loop(
            0, 2, lambda _, x: x * jnp.exp(f / 2), jnp.ones_like(f)
        )
        return y * f - t * rate - jax.nn.softplus(t * f)

    def evidence(t):
        return sx.laplace(0, K, None, functools.partial(terms, t))[2]

    both = jax.jit(jax.vmap(jax.value_and_grad(evidence)))
    expected = both(np.array([0.5, 2]))
    with jax.enable_x64(False):
        assert_close(both(np.array([0.5, 2])), expected, 1e-4)


# The result


@exhaustive
@pytest.mark.parametrize("name", ["dense", "graph", "intrinsic", "flat start"])
def test_a_result_with_negative_weights_is_a_good_input(name):
    case = MODELS[name]
    m, n = case.design().shape
    mode, cov, _ = sx.laplace(0, case.build(jnp.array(1.0)), case.H, outliers(m).ours)
    model = np.zeros(n), case.matrix(1.0), case.design()
    mean, matrix, _ = dense_laplace(*model, outliers(m), case.flat)

    y, eye = normal(3), np.eye(n)
    after, posterior = sx.observe(mode, cov, [0, 1, 6], y, 0.5)
    found = after, posterior.as_matrix(), sx.log_evidence(mode, cov, [0, 1, 6], y, 0.5)
    expected = dense_observe(mean, matrix, eye[[0, 1, 6]], y, 0.5 * np.eye(3))
    assert_close(found, expected, 1e-7)
    expected = dense_laplace(mean, matrix, eye, counts(n))
    assert_close(written_out(mode, cov, None, counts(n).ours), expected, 1e-7)

    point = mean + matrix @ normal(n)
    density = scipy.stats.multivariate_normal(mean, matrix, allow_singular=True)
    assert_close(sx.log_prob(mode, cov, point), density.logpdf(point), 1e-7)
    assert_close(sx.entries(cov, [1, 6], [2, 6]), matrix[[1, 6], [2, 6]], 1e-7)
    root = sx.root(cov).as_matrix()
    assert_close(root @ root.T, matrix, 1e-7)


@exhaustive
@pytest.mark.parametrize("name", ["graph", "chain"])
def test_a_large_model_holds_no_dense_array(name):
    n, edges = graphs.grid(150, 150)

    def evidence(t):
        chain = sx.StateSpace([[0.9]], t * jnp.ones((1, 1)), [[1.0]], steps=n)
        field = sx.inv(sx.graph_precision(edges, t, ground=1.0))
        cov = chain if name == "chain" else field
        _, cov, evidence = sx.laplace(0, cov, None, counts(n).ours)
        return evidence + sx.variance(cov).sum()

    assert largest_array(jax.grad(evidence), 1.0) < n**2 / 10


@pytest.mark.parametrize(
    ("shift", "seed"), [(3000, 3), *(slow(1e4, k) for k in range(5))]
)
def test_an_offset_does_not_pass_for_convergence(shift, seed):
    t = np.arange(40)
    K = np.exp(-np.abs(t[:, None] - t) / 6)
    y = np.float32(
        shift + np.sin(t / 5) + 0.1 * normal(40, seed=seed) + 5 * (t % 7 == 0)
    )
    with jax.enable_x64(False):
        mode = sx.laplace(shift, K, None, lambda f: stats.t.logpdf(y, 3, f, 0.1))[0]
    x, z = np.float64(mode) - shift, np.float64(y) - shift
    polished = x
    for _ in range(500):
        weights = 4 / (0.03 + (z - polished) ** 2)
        polished = np.linalg.solve(np.linalg.inv(K) + np.diag(weights), weights * z)
    assert np.abs(x - polished).max() < 0.01


@exhaustive
@pytest.mark.parametrize("name", ["chain", "flat chain", "blocks"])
def test_any_number_of_negative_weights(name):
    """Against the same prior as one precision, which takes them in its entries."""
    T, is_flat = 8000, name == "flat chain"
    data, path = outliers(T, 0.3), np.c_[np.arange(T - 1), np.arange(1, T)]
    ground = (1e-9 if is_flat else 1) * np.eye(1, T)[0]
    field = sx.inv(sx.graph_precision(path, 10.0, ground=ground))
    model = sx.StateSpace([[1]], [[0.1]], sx.flat([1]) if is_flat else [[1]], steps=T)
    H = scipy.sparse.eye_array(T, T + 2) if name == "blocks" else None
    model = model if H is None else sx.BlockDiag(field, np.eye(2))

    def fit(prior, H):
        mode, cov, evidence = sx.laplace(0, prior, H, data.ours)
        return mode[:T], sx.variance(cov)[:T], evidence

    *expected, evidence = fit(field, None)
    assert np.sum(data.theirs(expected[0])[2] < 0) > 1024
    evidence += is_flat * np.log(2e9 * np.pi) / 2
    assert_close(jax.jit(lambda: fit(model, H))(), (*expected, evidence), 1e-6)


@exhaustive
def test_exact_readings_stay_exact_beside_negative_weights():
    T, steps = 300, np.where(np.arange(299) < 150, 1e-4, 1)
    data, read = outliers(T), np.arange(0, T, 10)
    with jax.enable_x64(False):
        chain = sx.StateSpace([[1]], steps[:, None, None], [[1]], steps=T)
        mode, cov, _ = sx.laplace(0, chain, None, data.ours)
        found = sx.variance(sx.observe(mode, cov, read, np.zeros(30))[1])
    spread = np.cumsum(np.r_[1, steps])
    model = np.zeros(T), np.minimum.outer(spread, spread), np.eye(T)
    precision = np.linalg.inv(dense_laplace(*model, data, None, np.float64(mode))[1])
    rest = np.setdiff1d(np.arange(T), read)
    expected = np.linalg.inv(precision[np.ix_(rest, rest)]).diagonal()
    np.testing.assert_allclose(found[rest], expected, 1e-2)
    assert not found[read].any()
