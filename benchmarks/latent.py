"""A BYM model on a grid of 200 × 200 areas: an intrinsic field, an independent effect
for each area, and a flat intercept and two flat slopes. Each area has one reading, with
a noise of its own. It is written as a `BlockDiag` of covariances, and by hand as one
`Sparse` precision for the same calls.

By hand, a spring on one area stands in for the constraint, and a precision of 1e-10 for
the flat prior. So the intercept and the field are not separated, and the two are
compared on what that leaves alike: the independent effects, the slopes and the
evidence. The `BlockDiag` pays for its exact constraint and flat prior with a few more
solves.

The last rows give the wait for the same model with Poisson counts, through `laplace`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax.scipy.stats import poisson

import schurx as sx
from tests import graphs

from .harness import Row, compiled, isolated, race

SIDE, EFFECTS, VAGUE = 200, 3, 1e-10


def bym(side):
    """The two ways to write the prior, and the data."""
    (n, edges), rng = graphs.grid(side, side), np.random.default_rng(0)
    X = np.c_[np.ones(n), rng.normal(size=(n, EFFECTS - 1))]
    areas = scipy.sparse.eye_array(n)
    H = sx.Sparse(scipy.sparse.hstack([areas, areas, X]))
    data = H, rng.normal(size=n), rng.uniform(0.5, 2, n)

    field = sx.intrinsic(sx.graph_precision(edges))
    first = np.eye(1, 2 * n + EFFECTS)[0]
    springs = sx.graph_precision(edges, n=len(first), ground=first)

    def in_blocks(variances):
        own = sx.Diagonal(variances[1], n)
        return sx.BlockDiag(variances[0] * field, own, sx.flat(np.eye(EFFECTS))), 0.0

    def by_hand(variances):
        own = jnp.zeros(n), jnp.full(n, 1 / variances[1]), jnp.full(EFFECTS, VAGUE)
        Q = springs / variances[0] + sx.Diagonal(jnp.concatenate(own))
        return sx.inv(Q), EFFECTS / 2 * np.log(2 * np.pi / VAGUE)

    return in_blocks, by_hand, data


def moments(model, variances, H, y, noise):
    mean, cov = sx.observe(0, model(variances)[0], H, y, noise)
    both = jnp.stack([mean, sx.variance(cov)])
    return both[:, len(y) : -EFFECTS], both[:, 1 - EFFECTS :]


def evidence_and_gradient(model, variances, H, y, noise):
    def evidence(variances):
        prior, constant = model(variances)
        return sx.log_evidence(0, prior, H, y, noise) + constant

    return jax.value_and_grad(evidence)(variances)


JOBS = {
    "means and variances": moments,
    "evidence and gradient": evidence_and_gradient,
}


def wait_for_counts(side):
    model, _, (H, y, _) = bym(side)
    counts, H = np.round(np.exp(1 + y / 2)), jax.device_put(H)

    def evidence(variances, H):
        prior = model(variances)[0]
        return sx.laplace(0, prior, H, lambda f: poisson.logpmf(counts, jnp.exp(f)))[2]

    return compiled(jax.value_and_grad(evidence), np.array([0.7, 0.2]), H)[1]


def run(side=SIDE, sides=(10, 100)):
    *models, data = bym(side)
    args = jax.device_put((np.array([0.7, 0.2]), *data))
    for name, job in JOBS.items():
        built = [compiled(functools.partial(job, model), *args) for model in models]
        calls = (functools.partial(executable, *args) for executable, _ in built)
        ours, theirs = race(dict(enumerate(calls)), rtol=1e-6).values()
        work = f"BYM with fixed effects, {side**2:,} areas: {name}"
        yield Row(
            work, ours, "flattened by hand", theirs, "within", 1.3, "s", built[0][1]
        )
    for side in sides:
        work = f"BYM counts, {side**2:,} areas: evidence and gradient, compilation"
        yield Row(work, isolated(wait_for_counts, side)[0], kind="under", target=3)
