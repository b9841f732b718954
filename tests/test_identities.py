"""Identities that hold for every Gaussian, on seeded random ones."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, normal, spd

import schurx as sx

N = 10


def identity(sides):
    """A test that the two results of `sides(loc, cov, x, order)` agree."""
    compiled = jax.jit(sides)

    @settings(max_examples=25, deadline=None, derandomize=True, database=None)
    @given(seed=st.integers(0, 2**31), order=st.permutations(range(N)))
    def test(seed, order):
        loc, x = normal(2, N, seed=seed)
        assert_close(*compiled(loc, spd(N, seed), x, np.array(order)))

    return test


def dense(mean, cov):
    return mean, cov.as_matrix()


@identity
def test_two_steps_equal_one(loc, cov, x, order):
    first, second, both = order[:2], order[2:5], order[:5]
    halfway = sx.conditional(loc, cov, first, x[first])
    renumbered = second - jnp.sum(second[:, None] > first, axis=1)
    stepwise = sx.conditional(*halfway, renumbered, x[second])
    return dense(*stepwise), dense(*sx.conditional(loc, cov, both, x[both]))


@identity
def test_covariance_and_precision_forms_agree(loc, cov, x, order):
    def answers(K):
        seen = order[:4]
        pinned = sx.impute(loc, K, x, order < 3)
        return (
            *dense(*sx.conditional(loc, K, seen, x[seen])),
            *dense(*sx.marginal(loc, K, seen)),
            *dense(*sx.observe(*pinned, cov[:2], x[:2], 0.3)),
            sx.log_prob(loc, K, x, mask=order < 3),
        )

    return answers(cov), answers(sx.inv(jnp.linalg.inv(cov)))


@identity
def test_natural_parameters_add(loc, cov, x, order):
    H = cov[order[:6]]
    eta, precision = sx.to_natural(loc, cov)
    for rows in (slice(0, 2), slice(2, 6)):
        eta, precision = (
            eta + H[rows].T @ x[rows] / 0.5,
            precision + H[rows].T @ H[rows] / 0.5,
        )
    joint = jnp.block([[cov, cov @ H.T], [H @ cov, H @ cov @ H.T + 0.5 * jnp.eye(6)]])
    once = sx.conditional(jnp.r_[loc, H @ loc], joint, N + np.arange(6), x[:6])
    return dense(*sx.to_expectation(eta, precision)), dense(*once)


@identity
def test_the_chain_rule(loc, cov, x, order):
    seen, free = order[:4], jnp.sort(order[4:])
    first = sx.log_prob(*sx.marginal(loc, cov, seen), x[seen])
    rest = sx.log_prob(*sx.conditional(loc, cov, seen, x[seen]), x[free])
    return first + rest, sx.log_prob(loc, cov, x)


@identity
def test_order_does_not_matter(loc, cov, x, order):
    mask = np.arange(N) % 2 == 0
    mean, filled = dense(*sx.impute(loc, cov, x, mask))
    shuffled = sx.impute(loc[order], cov[order][:, order], x[order], order % 2 == 0)
    return dense(*shuffled), (mean[order], filled[order][:, order])


@identity
def test_units_do_not_matter(loc, cov, x, order):
    def standardized(units):
        seen, scale = order[:4], jnp.outer(units, units)
        model = seen, (units * x)[seen], units[seen] ** 2
        mean, updated = dense(*sx.observe(units * loc, scale * cov, *model))
        return mean / units, updated / scale

    return standardized(10.0 ** (3 * order - 15)), standardized(jnp.ones(N))
