"""Laplacian fields that sum to zero on each component."""

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import pytest
import scipy.linalg
import scipy.sparse
import scipy.stats
from numpyro.distributions import Normal
from numpyro.infer import MCMC, NUTS
from support import (
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    dense_observe,
    largest_array,
    normal,
)

import schurx as sx
from schurx._structures.sparse.components import Components
from schurx.numpyro import MultivariateNormal

pytestmark = pytest.mark.usefixtures("sparse_solver")

# The components are {0, 2, 4, 6}, {1, 3, 7} and {5}: the last spring has no stiffness.
EDGES = np.array([[0, 2], [2, 4], [4, 6], [6, 2], [7, 3], [3, 1], [1, 0]])
WEIGHTS = np.array([1, 2, 0.5, 3, 0.7, 1.5, 0])
COV = np.linalg.pinv(graphs.laplacian(8, EDGES, WEIGHTS).toarray(), 1e-12)
LOC = normal(8)


def field(weights=WEIGHTS):
    return sx.intrinsic(sx.graph_precision(EDGES, weights))


def test_a_path_of_three():
    def moments(Q):
        return 9 * sx.variance(sx.intrinsic(Q)), jnp.exp(-sx.logdet(sx.intrinsic(Q)))

    Q = np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]])
    assert_eager_and_jit(moments, [Q], ([5, 2, 5], 3))


def test_components_match_scipy():
    n, edges = graphs.side_by_side(
        graphs.grid(3000), graphs.islands(50), graphs.hub(99)
    )
    Q = graphs.laplacian(n, np.random.default_rng(0).permutation(n)[edges])
    _, label = scipy.sparse.csgraph.connected_components(Q)
    lowest = np.unique(label, return_index=True)[1][label]
    np.testing.assert_array_equal(jax.jit(Components.of)(sx.Sparse(Q)).label, lowest)


def test_the_law_on_the_subspace():
    x = LOC + COV @ normal(8, seed=1)
    stiffer = WEIGHTS * np.arange(1, 8)

    @jax.jit
    def results(weights):
        cov = field(weights)
        return (
            cov.as_matrix(),
            *jax.value_and_grad(lambda t: sx.log_prob(LOC, cov / t, x))(1.0),
            sx.entropy(cov),
            sx.dist_kl_divergence(LOC, cov, x, field(stiffer)),
            sx.sample(jax.random.key(0), LOC, cov, 50_000) - LOC,
        )

    *found, draws = results(WEIGHTS)
    law = scipy.stats.multivariate_normal(LOC, COV, allow_singular=True)
    slope = 0.5 * (5 - (x - LOC) @ np.linalg.pinv(COV, 1e-12) @ (x - LOC))
    other = graphs.laplacian(8, EDGES, stiffer).toarray()
    ratios = np.sort(np.linalg.eigvals(other @ COV).real)[3:]
    kl = 0.5 * (np.sum(ratios - 1 - np.log(ratios)) + (x - LOC) @ other @ (x - LOC))
    assert_close(tuple(found), (COV, law.logpdf(x), slope, law.entropy(), kl))
    assert_close(np.cov(np.transpose(draws)), COV, 0.03)
    assert np.abs(np.asarray(draws)[:, [1, 3, 7]].sum(axis=1)).max() < 1e-12


@jax.jit
def update(index, y, noise):
    mean, cov = sx.observe(LOC, field(), index, y, noise)
    return mean, sx.variance(cov), sx.log_evidence(LOC, field(), index, y, noise)


@pytest.mark.parametrize(
    ("index", "noise"),
    [
        ([0, 0, 4], [0.1, 0.2, 0.3]),
        ([0, 1, 5], [0.1, 0.2, 0.3]),
        ([0, 2, 3], [0, 0.2, 0]),
        ([1, 7, 4], [0, 0, 0.0]),
    ],
)
def test_readings_match_dense_algebra(index, noise):
    y = normal(3, seed=2)
    mean, cov, evidence = dense_observe(LOC, COV, np.eye(8)[index], y, np.diag(noise))
    found = update(np.array(index), y, np.array(noise))
    assert_close(found, (mean, cov.diagonal(), evidence))


def test_a_wholly_pinned_component_must_sum_to_zero():
    index, exact = np.array([1, 3, 7]), np.zeros(3)
    y = LOC[index] + [1, 2, -3]
    mean, _, evidence = update(index, y, exact)
    assert_close(mean[index], y)
    assert np.isnan(evidence)
    assert np.isnan(update(index, y + 0.01, exact)[0]).all()


def test_what_is_not_a_laplacian_is_refused():
    Q = sx.graph_precision(EDGES, WEIGHTS, ground=1e-9)
    assert_refused(lambda Q: sx.variance(sx.intrinsic(Q)), Q, match="sum to zero")
    with pytest.raises(ValueError, match="has no inverse"):
        sx.solve(field(), LOC)


def test_a_large_field_is_never_dense():
    n, edges = graphs.hub(20_000)

    def evidence(weight, y):
        cov = sx.intrinsic(sx.graph_precision(edges, weight))
        return sx.log_evidence(0 * y, cov, None, y, 0.1) + sx.log_prob(0 * y, cov, y)

    assert largest_array(jax.grad(evidence), 1.0, np.zeros(n)) < 50 * n


def test_nuts_keeps_to_the_subspace_and_finds_the_posterior():
    cov, y = field(), normal(8, seed=3)

    def model():
        x = numpyro.sample("x", MultivariateNormal(LOC, cov))
        numpyro.sample("y", Normal(x[:4], 0.5), obs=y[:4])

    mcmc = MCMC(NUTS(model), num_warmup=200, num_samples=3000, progress_bar=False)
    mcmc.run(jax.random.key(0))
    x = np.asarray(mcmc.get_samples()["x"])
    mean, posterior, _ = dense_observe(LOC, COV, np.eye(8)[:4], y[:4], np.eye(4) / 4)
    assert np.abs((x - LOC)[:, [1, 3, 7]].sum(axis=1)).max() < 1e-12
    np.testing.assert_allclose(x.mean(axis=0), mean, atol=0.05)
    assert_close(np.cov(x.T), posterior, 0.15)


def test_numpyro_keeps_to_a_null_space_that_was_given():
    D, lines, x = np.diff(np.eye(8), 2, axis=0), np.vander(np.arange(8), 2), normal(8)
    law = MultivariateNormal(0, sx.intrinsic(D.T @ D, null_space=lines))
    centre = numpyro.distributions.biject_to(law.support)
    level = lines @ np.linalg.lstsq(lines, x)[0]
    assert_close(centre(x), x - level)
    density = -0.5 * level @ level - np.log(2 * np.pi)
    assert_close(centre.log_abs_det_jacobian(x, centre(x)), density)
    assert law.support(centre(x)) and not law.support(x)


def test_blocks_have_their_density_on_their_subspaces():
    n, edges = graphs.grid(4)
    field = sx.intrinsic(sx.graph_precision(edges))
    inverse = np.linalg.pinv(graphs.laplacian(n, edges).toarray())
    cov = sx.BlockDiag(field, [[2.0]], 3 * field)
    matrix = scipy.linalg.block_diag(inverse, 2, 3 * inverse)
    x = matrix @ normal(2 * n + 1)
    expected = scipy.stats.multivariate_normal(0 * x, matrix, allow_singular=True)
    assert_close(sx.log_prob(0, cov, x), expected.logpdf(x))
    with pytest.raises(ValueError, match="no inverse"):
        sx.solve(cov, x)
