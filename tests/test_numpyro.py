import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
import scipy.stats
from numpyro import handlers
from numpyro.contrib.control_flow import scan
from numpyro.distributions.transforms import AffineTransform
from numpyro.infer import (
    MCMC,
    NUTS,
    SVI,
    Predictive,
    TraceGraph_ELBO,
    TraceMeanField_ELBO,
)
from numpyro.infer.reparam import TransformReparam
from numpyro.infer.util import log_density
from support import assert_close, diagonal, normal, spd
from tiers import slow

import schurx as sx
from schurx.numpyro import MultivariateNormal

KEY = jax.random.key(0)


def test_a_batch_of_covariances_matches_numpyro():
    covs, loc, x = np.stack([spd(3), spd(3, 1)]), normal(3), normal(4, 2, 3)
    ours, theirs = MultivariateNormal(loc, covs), dist.MultivariateNormal(loc, covs)
    assert_close(ours.log_prob(x), theirs.log_prob(x))
    assert_close((ours.variance, ours.entropy()), (theirs.variance, theirs.entropy()))
    assert_close(np.cov(ours.sample(KEY, (20000,))[:, 1].T), covs[1], 0.05)


def test_a_bad_covariance_never_raises():
    assert np.isnan(MultivariateNormal(0, [[1, 2], [2, 1]]).log_prob(np.ones(2)))


def test_nuts_goes_on_past_invalid_proposals():
    data = normal(8, 2) @ np.linalg.cholesky([[1, 0.7], [0.7, 1]]).T

    def model():
        r = numpyro.sample("r", dist.Normal(0, 2))
        with numpyro.plate("rows", len(data)):
            numpyro.sample("x", MultivariateNormal(0, [[1, r], [r, 1]]), obs=data)

    sampler = MCMC(NUTS(model), num_warmup=300, num_samples=3000, progress_bar=False)
    sampler.run(KEY, extra_fields=["diverging"])
    grid = np.linspace(-0.995, 0.995, 200)
    weights = [
        scipy.stats.norm(0, 2).pdf(r)
        * scipy.stats.multivariate_normal(cov=[[1, r], [r, 1]]).pdf(data).prod()
        for r in grid
    ]
    assert sampler.get_extra_fields()["diverging"].any()
    assert (
        abs(sampler.get_samples()["r"].mean() - np.average(grid, weights=weights))
        < 0.05
    )


def test_svi_and_predictive():
    y = np.array([2.0, -1])

    def model(y=None):
        x = numpyro.sample("x", MultivariateNormal(0, sx.inv(diagonal([1.0, 3]))))
        numpyro.sample("y", dist.Normal(x).to_event(1), obs=y)

    def guide(y=None):
        variances = jnp.exp(numpyro.param("logs", jnp.zeros(2)))
        loc = numpyro.param("loc", jnp.zeros(2))
        numpyro.sample("x", MultivariateNormal(loc, diagonal(variances)))

    svi = SVI(model, guide, numpyro.optim.Adam(0.01), TraceMeanField_ELBO(64))
    fitted = svi.run(KEY, 1000, y, progress_bar=False).params
    assert_close(
        (fitted["loc"], jnp.exp(fitted["logs"])), ([1, -0.25], [0.5, 0.25]), 0.08
    )
    assert_close(Predictive(model, num_samples=5000)(KEY)["y"].var(0), [2, 4 / 3], 0.08)


def test_kl_against_numpyros_own_normal():
    loc, first, second = np.arange(3.0), spd(3), spd(3, 1)
    p, q = dist.MultivariateNormal(loc, first), dist.MultivariateNormal(0, second)
    answer = dist.kl_divergence(p, q)
    assert_close(dist.kl_divergence(MultivariateNormal(loc, first), q), answer)
    assert_close(dist.kl_divergence(p, MultivariateNormal(0, second)), answer)


K, SCALES = spd(3), np.array([1.0, 2, 3])
COVARIANCES = {
    "array": lambda v: v * K,
    "operator": lambda v: v * sx.inv(np.linalg.inv(K)),
    "sparse": lambda v: sx.inv(sx.Sparse(np.linalg.inv(K)) / v),
}


def walk(normal_of, y=None):
    def step(mean, now):
        with numpyro.plate("rows", 3):
            x = numpyro.sample("x", normal_of(0.0, now[0]))
            numpyro.sample("y", normal_of(mean + x, now[0]), obs=now[1])
        return x, None

    scan(step, jnp.zeros((3, 3)), (SCALES, y))


def theirs(loc, v):
    return dist.MultivariateNormal(loc, v * K)


@pytest.mark.parametrize("kind", ["array", "operator", slow("sparse")])
def test_scan_and_a_plate_give_numpyros_density(kind):
    def ours(loc, v):
        return MultivariateNormal(loc, COVARIANCES[kind](v))

    x, y = jnp.asarray(normal(2, 3, 3, 3))
    (found, sites), (expected, their_sites) = (
        log_density(walk, (each, y), {}, {"x": x}) for each in (ours, theirs)
    )
    assert_close(found, expected)
    for name in "xy":
        a, b = sites[name]["fn"], their_sites[name]["fn"]
        assert a.batch_shape == b.batch_shape
        assert_close((a.mean, a.variance), (b.mean, b.variance))
    assert_close(a.sample(KEY, (4000,)).var(0), b.variance, 0.1)


HANDLERS = {
    "mask": lambda model: handlers.mask(model, np.array([True, False, True])),
    "scale": lambda model: handlers.scale(model, 2.5),
    "condition": lambda model: handlers.condition(model, {"x": normal(3, 3, seed=2)}),
    "do": lambda model: handlers.do(model, {"x": normal(3, 3, seed=2)}),
    "scope": lambda model: handlers.scope(model, "outer", hide_types=["sample"]),
    "block": lambda model: handlers.seed(handlers.block(model, hide=["y"]), 0),
    "reparam": lambda model: handlers.reparam(model, {"z": TransformReparam()}),
}


@pytest.mark.parametrize("handler", HANDLERS)
def test_each_handler_gives_numpyros_density(handler):
    def model(normal_of):
        with numpyro.plate("rows", 3):
            x = numpyro.sample("x", normal_of(0.0, 2.0))
            moved = dist.TransformedDistribution(
                normal_of(x, 1.0), AffineTransform(1, 2)
            )
            numpyro.sample("z", moved)
            numpyro.sample("y", normal_of(x, 3.0), obs=normal(3, 3))

    def ours(loc, v):
        return MultivariateNormal(loc, COVARIANCES["operator"](v))

    values = dict.fromkeys(["x", "z", "z_base"], normal(3, 3, seed=1))
    handled = HANDLERS[handler](model)
    assert_close(*(log_density(handled, (f,), {}, values)[0] for f in (ours, theirs)))


def test_a_batch_out_of_vmap_keeps_its_members_apart():
    means, x = normal(3, 3), normal(3, 3, 3, seed=1)
    ours = jax.vmap(lambda v: MultivariateNormal(means, COVARIANCES["operator"](v)))(
        SCALES
    )
    expected = dist.MultivariateNormal(means, SCALES[:, None, None, None] * K)
    assert_close(ours.log_prob(x), expected.log_prob(x))
    other = dist.MultivariateNormal(0, spd(3, 1))
    assert_close(dist.kl_divergence(ours, other), dist.kl_divergence(expected, other))


def test_an_intrinsic_field_in_a_scan():
    Q = sx.graph_precision([[0, 1], [1, 2]])

    def model():
        def step(_, v):
            return None, numpyro.sample("x", MultivariateNormal(0, v * sx.intrinsic(Q)))

        scan(step, None, SCALES)

    x = normal(3, 3)
    x -= x.mean(axis=1, keepdims=True)
    covs = SCALES[:, None, None] * np.linalg.pinv(Q.as_matrix())
    laws = [scipy.stats.multivariate_normal(cov=c, allow_singular=True) for c in covs]
    expected = sum(law.logpdf(row) for law, row in zip(laws, x, strict=True))
    assert_close(log_density(model, (), {}, {"x": jnp.asarray(x)})[0], expected)


def test_draws_carry_their_gradient_into_a_graph_elbo():
    def model():
        numpyro.sample("x", dist.Normal(jnp.ones(3)).to_event(1))

    def gradient(normal_of):
        def loss(loc):
            def guide():
                numpyro.sample("x", normal_of(loc, 1e-12))

            return TraceGraph_ELBO().loss(KEY, {}, model, guide)

        return jax.grad(loss)(jnp.zeros(3))

    assert MultivariateNormal(0, K).has_rsample
    assert_close(
        gradient(lambda loc, v: MultivariateNormal(loc, v * K)), -np.ones(3), 1e-4
    )


def test_validation_and_shapes():
    bad = np.array([[1.0, 2], [2, 1]])
    for cov in (bad, np.stack([np.eye(2), bad]), sx.inv(bad)):
        with pytest.raises(ValueError, match="invalid cov"):
            MultivariateNormal(0, cov, validate_args=True)
    with pytest.raises(ValueError, match="invalid loc"):
        MultivariateNormal([0, np.nan], np.eye(2), validate_args=True)
    MultivariateNormal(0, np.ones((2, 2)), validate_args=True).validate_args()
    for loc, cov in [((), (3, 3)), ((4, 1, 3), (2, 3, 3))]:
        made = MultivariateNormal(np.zeros(loc), np.ones(cov))
        assert MultivariateNormal.infer_shapes(loc, cov) == (made.batch_shape, (3,))
