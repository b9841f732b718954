"""Priors made of sparse parts, read through a sparse design: latent Gaussian models."""

import functools
from unittest import mock

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
import scipy.spatial
from support import assert_close, dense_observe, diagonal, largest_array, normal, spd

import schurx as sx
from schurx._numerics import sizes
from schurx._structures.sparse import factor, latent

AREAS, EDGES = graphs.side_by_side(graphs.grid(9, 10), graphs.islands(2), graphs.hub(0))
LAPLACIAN = graphs.laplacian(AREAS, EDGES).toarray()
GROUNDED = LAPLACIAN + 0.3 * np.eye(AREAS)
CHAIN = graphs.laplacian(*graphs.grid(3)).toarray()
SLOPES = np.stack([spd(2, seed) for seed in range(80)])
BEND = np.diff(np.eye(150), 2, axis=0)


def springs(s, ground=0.3):
    return s * sx.graph_precision(EDGES, n=AREAS, ground=ground)


def chain(ground):
    return sx.Sparse(CHAIN + ground * np.eye(3))


def pinv(matrix):
    return np.linalg.pinv(matrix, 1e-11, hermitian=True)


blocks, eye = scipy.linalg.block_diag, np.eye

# Each prior as a function of one parameter, with its dense form.
PRIORS = {
    "precisions": (
        lambda s: sx.inv(sx.BlockDiag(springs(s), spd(3), springs(2.0))),
        lambda s: pinv(blocks(s * GROUNDED, spd(3), 2 * GROUNDED)),
    ),
    "covariances": (
        lambda s: sx.BlockDiag(sx.inv(springs(s)), s * SLOPES, diagonal([2.0, 0, s])),
        lambda s: blocks(pinv(s * GROUNDED), *(s * SLOPES), np.diag([2, 0, s])),
    ),
    "icar": (
        lambda s: sx.BlockDiag(*(x * sx.intrinsic(springs(1, 0)) for x in (s, 1, 2))),
        lambda s: np.kron(np.diag([s, 1, 2]), pinv(LAPLACIAN)),
    ),
    "kronecker": (
        lambda s: sx.Kronecker(sx.inv(chain(0.5)), sx.inv(springs(s))),
        lambda s: pinv(np.kron(CHAIN + 0.5 * eye(3), s * GROUNDED)),
    ),
    "kronecker of a dense covariance": (
        lambda s: sx.Kronecker(s * spd(3), sx.intrinsic(springs(1, 0))),
        lambda s: np.kron(s * spd(3), pinv(LAPLACIAN)),
    ),
    "interaction": (
        lambda s: sx.Kronecker(sx.intrinsic(chain(0)), sx.intrinsic(springs(s, 0))),
        lambda s: np.kron(pinv(CHAIN), pinv(s * LAPLACIAN)),
    ),
    "interaction, with space first": (
        lambda s: sx.Kronecker(sx.intrinsic(springs(s, 0)), sx.intrinsic(chain(0))),
        lambda s: np.kron(pinv(s * LAPLACIAN), pinv(CHAIN)),
    ),
    "kronecker sum": (
        lambda s: sx.inv(sx.KroneckerSum(chain(0), springs(s))),
        lambda s: pinv(np.kron(CHAIN, eye(AREAS)) + np.kron(eye(3), s * GROUNDED)),
    ),
    "null space": (
        lambda s: sx.BlockDiag(
            s
            * sx.intrinsic(
                sx.Sparse(BEND.T @ BEND), null_space=np.vander(range(150), 2)
            ),
            sx.inv(springs(1)),
        ),
        lambda s: blocks(
            s * np.linalg.pinv(BEND) @ np.linalg.pinv(BEND).T, pinv(GROUNDED)
        ),
    ),
    "independent": (
        lambda s: diagonal(s * jnp.arange(300.0)),
        lambda s: np.diag(s * np.arange(300.0)),
    ),
}


def design(m, n, seed=0):
    """Each row reads three variables, and all of them read the last."""
    rng = np.random.default_rng(seed)
    cols = np.c_[rng.integers(n, size=(m, 1)) + np.arange(2), np.full(m, n - 1)] % n
    rows = np.repeat(np.arange(m), 3)
    return scipy.sparse.csr_array(
        (rng.normal(size=3 * m), (rows, cols.ravel())), (m, n)
    )


@pytest.fixture
def no_fallback(monkeypatch):
    """As in a large model, no dense attempt is compiled or can hide a failure."""
    monkeypatch.setattr(latent, "_has_a_fallback", lambda evidence: False)


def slope(function, s, step=1e-5):
    return (function(s + step) - function(s - step)) / (2 * step)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", PRIORS)
def test_an_update_matches_dense_algebra(name):
    prior, dense = PRIORS[name]
    n, m = len(dense(1.0)), 500
    H, loc, y = design(m, n), normal(n), normal(m, seed=1)
    noise, seen = np.exp(normal(m, seed=2)), np.arange(m) % 7 > 0

    def expected(s):
        data = H.toarray()[seen], y[seen], np.diag(noise[seen])
        return dense_observe(loc, dense(s), *data)

    def evidence(s):
        return sx.log_evidence(loc, prior(s), H, y, noise, mask=seen)

    mean, cov = sx.observe(loc, prior(1.3), H, y, noise, mask=seen)
    assert "one sparse precision" in sx.explain(cov)
    assert_close((mean, cov.as_matrix(), evidence(1.3)), expected(1.3), 1e-7)
    assert_close(sx.variance(cov), expected(1.3)[1].diagonal(), 1e-7)
    assert_close(jax.grad(evidence)(1.3), slope(lambda s: expected(s)[2], 1.3), 1e-4)


def bym(n, edges, s, v, k):
    icar = sx.intrinsic(sx.graph_precision(edges, n=n))
    return sx.BlockDiag(s * icar, diagonal(v * jnp.ones(n)), sx.flat(np.eye(k)))


def bym_design(X):
    areas = scipy.sparse.eye_array(len(X))
    return scipy.sparse.hstack([areas, areas, X])


def dense_bym(n, edges, s, v, X, y, noise):
    """By generalised least squares, with the evidence as the REML criterion."""
    K = blocks(s * pinv(graphs.laplacian(n, edges).toarray()), v * eye(n))
    Z = np.hstack([eye(n)] * 2)
    S = Z @ K @ Z.T + np.diag(noise)
    information = X.T @ np.linalg.solve(S, X)
    beta = np.linalg.solve(information, X.T @ np.linalg.solve(S, y))
    mean, cov, evidence = dense_observe(
        np.zeros(2 * n), K, Z, y - X @ beta, np.diag(noise)
    )
    moved = np.vstack([-K @ Z.T @ np.linalg.solve(S, X), eye(len(beta))])
    cov = blocks(cov, 0 * information) + moved @ np.linalg.solve(information, moved.T)
    evidence -= 0.5 * np.linalg.slogdet(information / (2 * np.pi))[1]
    return np.r_[mean, beta], cov, evidence


def test_the_evidence_of_bym():
    n, edges = graphs.side_by_side(graphs.grid(17, 17), graphs.grid(3), graphs.hub(0))
    X, y, noise = np.c_[np.ones(n), normal(n)], normal(n, seed=1), np.exp(normal(n))
    found = sx.log_evidence(0, bym(n, edges, 0.7, 0.2, 2), bym_design(X), y, noise)
    assert_close(found, dense_bym(n, edges, 0.7, 0.2, X, y, noise)[2])


@pytest.mark.exhaustive
def test_slopes_of_a_batch_and_at_a_variance_of_zero(no_fallback):
    n, edges = graphs.grid(17, 17)
    H, y = bym_design(normal(n, 2)), normal(n, seed=1)
    K = pinv(graphs.laplacian(n, edges).toarray())

    def evidence(v):
        icar = sx.intrinsic(sx.graph_precision(edges))
        prior = sx.BlockDiag(icar, sx.Diagonal(v, n), v * jnp.eye(2))
        return sx.log_evidence(0, prior, H, y, 0.5)

    def expected(v):
        prior = blocks(K, v * eye(n + 2))
        return dense_observe(0 * prior[0], prior, H.toarray(), y, 0.5 * eye(n))[2]

    def both(v):
        return jax.jvp(jax.grad(evidence), (v,), (1.0,))

    first, second = jax.jit(jax.vmap(both))(jnp.array([0, 0.3]))
    assert_close(first, np.array([slope(expected, v, 1e-7) for v in (0, 0.3)]), 1e-2)
    assert_close(second[1], slope(lambda v: slope(expected, v, 1e-4), 0.3, 1e-4), 1e-4)


@pytest.mark.exhaustive
def test_draws_of_a_posterior_keep_its_constraints():
    prior, dense = (form(1.3) for form in PRIORS["icar"])
    H, y = design(400, len(dense)), normal(400)
    wanted = dense_observe(0 * dense[0], dense, H.toarray(), y, eye(400))[1]
    draws = sx.sample(jax.random.key(0), 0, sx.observe(0, prior, H, y, 1.0)[1], 20_000)
    assert_close(np.cov(np.transpose(draws)), wanted, 0.05)
    assert np.abs(draws[:, :90].sum(axis=1)).max() < 1e-10


@pytest.mark.exhaustive
@pytest.mark.parametrize(("s", "v"), [(0.7, 0.2), (0.0, 0.2), (0.7, 0.0)])
def test_bym_with_fixed_effects_on_a_map_with_islands(s, v):
    n, edges = graphs.side_by_side(
        graphs.grid(24, 25), graphs.islands(3), graphs.hub(0)
    )
    X, y, noise = np.c_[np.ones(n), normal(n)], normal(n, seed=1), np.exp(normal(n))

    def fit(s, v):
        arguments = 0, bym(n, edges, s, v, 2), bym_design(X), y, noise
        return *sx.observe(*arguments), sx.log_evidence(*arguments)

    mean, cov, evidence = fit(s, v)
    wanted = dense_bym(n, edges, s, v, X, y, noise)
    assert_close(
        (mean, sx.variance(cov), evidence), (wanted[0], wanted[1].diagonal(), wanted[2])
    )


@pytest.mark.exhaustive
def test_float32_keeps_the_accuracy_rule():
    n, edges = graphs.grid(25, 25)
    X, y, noise = (
        np.c_[np.ones(n), 100 + normal(n)],
        normal(n, seed=1),
        np.full(n, 1e-3),
    )
    with jax.enable_x64(False):
        arguments = 0, bym(n, edges, 0.7, 0.2, 2), bym_design(X), y, noise
        mean, cov = sx.observe(*arguments)
        variances, evidence = sx.variance(cov), sx.log_evidence(*arguments)
    wanted = dense_bym(n, edges, 0.7, 0.2, X, y, noise)
    assert mean.dtype == np.float32
    assert np.max(np.abs(mean - wanted[0]) / np.sqrt(wanted[1].diagonal())) < 0.02
    np.testing.assert_allclose(variances, wanted[1].diagonal(), 0.02)
    np.testing.assert_allclose(evidence, wanted[2], 1e-4)


def cut(weights):
    """Its weights are traced, so nothing shows that some are zero."""
    return sx.intrinsic(sx.graph_precision(graphs.grid(300)[1], weights))


CUTS = 1.0 * (np.arange(299) % 100 != 50)
PATHS = pinv(graphs.laplacian(*graphs.grid(300), CUTS).toarray())
SINGULAR = np.ones((2, 2))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("prior", "dense", "least"),
    [
        (cut, PATHS, 1),
        (
            lambda w: sx.BlockDiag(cut(CUTS), w[0] * SINGULAR),
            blocks(PATHS, SINGULAR),
            1,
        ),
        (lambda w: sx.BlockDiag(cut(CUTS), w[0] * eye(2)), blocks(PATHS, eye(2)), 0),
        (lambda w: cut(CUTS), PATHS, 1e-18),
    ],
    ids=["a traced cut", "a singular block", "an exact reading", "a very tight one"],
)
def test_what_has_no_precision_takes_the_covariance_form(prior, dense, least):
    H, y, noise = design(300, len(dense)), normal(300), np.r_[least, np.ones(299)]

    @jax.jit
    def fit(weights, noise):
        mean, cov = sx.observe(0, prior(weights), H, y, noise)
        return mean, cov, sx.log_evidence(0, prior(weights), H, y, noise)

    mean, cov, evidence = fit(CUTS, noise)
    wanted = dense_observe(0 * dense[0], dense, H.toarray(), y, np.diag(noise))
    assert_close((mean, cov.as_matrix(), evidence), wanted, 1e-8)


@pytest.mark.exhaustive
def test_zeros_in_a_block_of_a_precision_are_flat():
    n, edges = graphs.grid(20, 20)
    X, y, Q = normal(n, 2), normal(n, seed=1), graphs.laplacian(n, edges, 1.0, 0.5)
    H = scipy.sparse.hstack([scipy.sparse.eye_array(n), X])
    found = sx.log_evidence(0, sx.inv(sx.BlockDiag(Q, np.zeros((2, 2)))), H, y, 0.3)
    K = blocks(pinv(Q.toarray()), 1e7 * eye(2))
    wide = dense_observe(np.zeros(n + 2), K, H.toarray(), y, 0.3 * eye(n))[2]
    assert_close(found, wide + np.log(2 * np.pi * 1e7), 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("second", ["many rows", "a few rows", "pins"])
def test_a_posterior_is_a_prior(second):
    prior, dense = (form(1.3) for form in PRIORS["icar"])
    n, y = len(dense), normal(400)
    wanted = dense_observe(np.zeros(n), dense, design(400, n).toarray(), y, eye(400))
    first = sx.observe(0, prior, design(400, n), y, 1.0)
    if second == "pins":
        nodes = np.flatnonzero((np.arange(n) % 4 > 0) & (dense.diagonal() > 0))
        H, rows, noise = nodes, eye(n)[nodes], 0.0
    else:
        H = design(400 if second == "many rows" else 5, n, seed=1)
        rows, noise = H.toarray(), 0.5
    arguments = *first, H, y[: len(rows)], noise
    mean, cov = sx.observe(*arguments)
    wanted = dense_observe(*wanted[:2], rows, y[: len(rows)], noise * eye(len(rows)))
    found = mean, sx.variance(cov), sx.log_evidence(*arguments)
    assert_close(found, (wanted[0], wanted[1].diagonal(), wanted[2]), 1e-8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("ground", [0.3, 0])
def test_a_sparse_design_after_a_conditional(ground):
    (n, edges), pins, values = graphs.grid(20, 20), np.array([399, 7, 30]), normal(3)
    Q, kept = graphs.laplacian(n, edges, 1.0, ground), np.delete(np.arange(n), pins)
    first = sx.conditional(0, (sx.inv if ground else sx.intrinsic)(Q), pins, values)
    H, y = design(500, n - 3), normal(500)
    mean, cov = sx.observe(*first, H, y, 0.5)
    loc, K, _ = dense_observe(np.zeros(n), pinv(Q.toarray()), eye(n)[pins], values, 0)
    wanted = dense_observe(loc[kept], K[kept][:, kept], H.toarray(), y, 0.5 * eye(500))
    found = mean, sx.variance(cov), sx.log_evidence(*first, H, y, 0.5)
    assert_close(found, (wanted[0], wanted[1].diagonal(), wanted[2]), 1e-8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["kronecker", "kronecker sum"])
def test_a_grid_of_graphs_with_uneven_noise(name, monkeypatch):
    monkeypatch.setattr(sizes, "is_small_grid", lambda cells: False)
    prior, dense = (form(1.3) for form in PRIORS[name])
    n = len(dense)
    y, noise, seen = normal(n), np.exp(normal(n)), np.arange(n) % 5 > 0
    mean, cov = sx.observe(0, prior, None, y, noise, mask=seen)
    assert "sparse Cholesky" in sx.explain(cov)
    found = mean, sx.variance(cov), sx.log_evidence(0, prior, None, y, noise, mask=seen)
    wanted = dense_observe(0 * y, dense, eye(n)[seen], y[seen], np.diag(noise[seen]))
    assert_close(found, (wanted[0], wanted[1].diagonal(), wanted[2]))


class SpaceTime:
    """A separable field on a mesh, read at places and times between its nodes."""

    def __init__(self, steps, nodes, count):
        rng = np.random.default_rng(0)
        mesh = scipy.spatial.Delaunay(rng.random((nodes, 2)))
        corners = mesh.simplices[rng.integers(mesh.nsimplex, size=count)]
        step, late = np.divmod(rng.uniform(0, steps - 1, (count, 1)), 1)
        shares, cols = (
            rng.dirichlet([1, 1, 1], count),
            step.astype(int) * nodes + corners,
        )
        where = np.repeat(np.arange(count), 6), np.c_[cols, cols + nodes].ravel()
        values = np.c_[(1 - late) * shares, late * shares].ravel()
        self.H = scipy.sparse.csr_array((values, where), (count, steps * nodes))
        self.time, self.space = graphs.grid(steps), graphs.delaunay(nodes)

    def prior(self, logs):
        memory, stiffness = jnp.exp(logs[:2])
        time = sx.graph_precision(self.time[1], memory, ground=1.0)
        space = sx.graph_precision(self.space[1], stiffness, ground=0.1 * stiffness)
        return sx.Kronecker(sx.inv(time), sx.inv(space))

    def factors(self, logs):
        memory, stiffness = np.exp(logs[:2])
        time = graphs.laplacian(*self.time, memory, 1.0).toarray()
        return time, stiffness * graphs.laplacian(*self.space, 1.0, 0.1).toarray()

    def data(self, logs):
        time, space = (np.linalg.cholesky(Q).T for Q in self.factors(logs))
        white = normal(len(time), len(space), seed=1)
        field = np.linalg.solve(time, scipy.linalg.solve_triangular(space, white.T).T)
        return self.H @ field.ravel() + np.exp(logs[2] / 2) * normal(self.H.shape[0])

    def loss(self, logs, y):
        return -sx.log_evidence(0, self.prior(logs), self.H, y, jnp.exp(logs[2]))


TRUTH = np.log([3.0, 0.5, 0.02])


def test_the_gradient_of_a_small_space_time_field(no_fallback):
    model = SpaceTime(5, 60, 400)
    y = model.data(TRUTH)

    def loss(logs):
        K = np.kron(*map(np.linalg.inv, model.factors(logs)))
        noise = np.exp(logs[2]) * eye(400)
        return -dense_observe(np.zeros(300), K, model.H.toarray(), y, noise)[2]

    slopes = np.array([slope(lambda s, e=e: loss(TRUTH + s * e), 0) for e in eye(3)])
    value, gradient = jax.value_and_grad(model.loss)(TRUTH, y)
    assert_close((value, gradient), (loss(TRUTH), slopes), 1e-5)


@pytest.mark.exhaustive
def test_a_space_time_field_of_36000_nodes_is_fitted_with_no_dense_array():
    model = SpaceTime(12, 3000, 30_000)
    y, step = model.data(TRUTH), jax.jit(jax.value_and_grad(model.loss))
    assert largest_array(step, TRUTH, y) < 36_000**2 / 25
    fit = scipy.optimize.minimize(
        lambda logs: tuple(np.asarray(x) / 1000 for x in step(logs, y)),
        TRUTH + np.array([-1, 1, 1]),
        jac=True,
        method="L-BFGS-B",
        options={"gtol": 1e-2},
    )
    assert fit.success
    np.testing.assert_allclose(fit.x, TRUTH, atol=0.15)


@pytest.mark.exhaustive
def test_flat_columns_stay_out_of_the_sparse_factor():
    n, edges = graphs.grid(20, 20)
    areas, y = scipy.sparse.eye_array(n), normal(n)

    def largest(k):
        H = scipy.sparse.hstack([areas, areas, normal(n, k)])
        with mock.patch.object(factor, "plan_of", wraps=factor.plan_of) as plan_of:
            evidence = functools.partial(sx.log_evidence, 0, bym(n, edges, 1, 1, k), H)
            jax.eval_shape(functools.partial(evidence, y), 1.0)
        return max(len(call.args[0]) for call in plan_of.call_args_list)

    assert largest(3) == largest(1) + 2


@pytest.mark.exhaustive
def test_a_large_map_is_never_dense():
    n, edges = graphs.side_by_side(graphs.grid(100, 100), graphs.islands(3))
    H = bym_design(normal(n, 3))

    def fit(s, noise):
        arguments = 0, bym(n, edges, s, 0.2, 3), H, np.zeros(n), noise
        mean, cov = sx.observe(*sx.observe(*arguments), *arguments[2:])
        risks = sx.cov_transform(H, cov)
        return mean, sx.variance(risks), sx.log_evidence(*arguments)

    assert largest_array(fit, 1.0, np.ones(n)) < n * n / 20


@pytest.mark.exhaustive
@pytest.mark.parametrize("by_index", [False, True])
def test_a_sum_of_fields_stays_sparse(by_index):
    n, edges = graphs.grid(65, 65)
    y, identity = normal(n), scipy.sparse.eye_array(n)
    H = identity if by_index else (identity + scipy.sparse.eye_array(n, k=1)) / 2

    def results(s):
        a, b = (sx.inv(sx.graph_precision(edges, s, ground=g)) for g in (0.1, 2))
        model = 0, sx.add_noise(a + b, 0.2), None if by_index else H, y, 0.1
        mean, cov = sx.observe(*model)
        return mean, sx.variance(cov), sx.log_evidence(*model)

    assert largest_array(results, 1.0) < n * n / 10
    parts = (graphs.laplacian(n, edges, ground=g).toarray() for g in (0.1, 2))
    K = sum(map(np.linalg.inv, parts)) + 0.2 * eye(n)
    mean, cov, evidence = dense_observe(0 * y, K, H.toarray(), y, 0.1 * eye(n))
    assert_close(results(1.0), (mean, np.diag(cov), evidence), 1e-8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("least", [0, 1e-7])
def test_float32_resolves_tight_readings(least):
    prior, dense = (form(1.3) for form in PRIORS["icar"])
    H, y = design(300, len(dense)), normal(300)
    noise = np.where(np.arange(300) % 50 == 0, least, 1)

    @jax.jit
    def fit(noise):
        mean, cov = sx.observe(0, prior, H, y, noise)
        return mean, sx.variance(cov), sx.variance(sx.cov_transform(H, cov))

    with jax.enable_x64(False):
        prior = prior.astype(np.float32)
        found = fit(noise)
    mean, cov, _ = dense_observe(0 * dense[0], dense, H.toarray(), y, np.diag(noise))
    assert_close(found[:2], (mean, cov.diagonal()), 1e-4)
    np.testing.assert_allclose(found[2], (H @ cov @ H.T).diagonal(), 0.1, 3e-8)


@pytest.mark.exhaustive
@pytest.mark.parametrize("large", [False, True])
def test_exact_rows_beside_a_covariate_in_raw_units(large, monkeypatch):
    if large:
        monkeypatch.setattr(latent, "_has_a_fallback", lambda evidence: False)
    n, edges = graphs.grid(15, 22 + large)
    Q, y = graphs.laplacian(n, edges, 1.0, 1.0), normal(n)
    X, noise = np.c_[np.ones(n), 5e4 + 1e4 * normal(n, seed=1)], np.arange(n) % 16 / 99
    H = scipy.sparse.hstack([scipy.sparse.eye_array(n), X])

    def fitted(effects, noise):
        return sx.observe(0, sx.BlockDiag(sx.inv(Q), effects), H, y, noise)[0]

    K = pinv(Q.toarray())
    system = np.block([[K + np.diag(noise), X], [X.T, np.zeros((2, 2))]])
    weights = np.linalg.solve(system, np.r_[y, 0, 0])
    found = jax.jit(fitted)(sx.flat(np.eye(2)), noise)
    assert_close(found, np.r_[K @ weights[:n], weights[n:]], 1e-5)
    if large:
        assert_close(fitted(sx.Diagonal(1e8, 2), noise), found, 1e-5)
        assert np.isnan(jax.jit(fitted)(sx.Diagonal(1e8, 2), 0 * noise)).all()
