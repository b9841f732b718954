import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import scipy.stats
from numpyro.infer import MCMC, NUTS, SVI, Predictive, TraceMeanField_ELBO
from support import assert_close, diagonal, normal, spd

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
