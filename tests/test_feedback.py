"""A posterior is as good a prior as the first one: k updates cost k times one."""

import jax
import numpy as np
import pytest
import structures
from support import assert_close, dense_observe, equations_of, normal
from tiers import slow

import schurx as sx

PRIORS = {
    "dense": structures.dense(300),
    "Toeplitz": structures.toeplitz(300),
    "Kronecker": structures.kronecker(structures.dense(15), structures.dense(20, 2)),
    "low rank": structures.low_rank(structures.independent(300)),
    "graph": structures.inverse(structures.graph(15, 20)),
}


def step(mean, cov, H, y):
    mean, cov = sx.observe(mean, cov, H, y, 0.1)
    return mean, cov, sx.variance(cov)


def program_size(*args):
    return len(equations_of(step, *args))


@pytest.mark.parametrize(
    ("name", "design", "steps"),
    [
        *((name, "index", 6) for name in ("dense", "Toeplitz")),
        *(slow(name, "index", 30) for name in ("dense", "Toeplitz", "Kronecker")),
        *(slow(name, "matrix", 6) for name in ("dense", "low rank", "graph")),
    ],
)
def test_one_reading_at_a_time_gives_the_joint_update(name, design, steps):
    prior, loc, ys = PRIORS[name], normal(300), normal(steps, 1, seed=1)
    rows = 7 * np.arange(steps)
    H = np.eye(300)[rows] if design == "index" else normal(steps, 300, seed=2) / 17
    readings = list(zip((rows if design == "index" else H)[:, None], ys, strict=True))
    joint = dense_observe(loc, prior.matrix(1.0), H, ys[:, 0], 0.1 * np.eye(steps))
    expected, one = (joint[0], np.diag(joint[1])), jax.numpy.ones(())

    mean, cov, sizes = loc, prior.build(one), []
    for reading in readings:
        sizes.append(program_size(mean, cov, *reading))
        # Checked at every step, since a program that doubles would never finish.
        assert len(sizes) < 3 or sizes[-1] <= 2.2 * sizes[1], sizes
        mean, cov = sx.observe(mean, cov, *reading, 0.1)
    assert_close((mean, sx.variance(cov)), expected)

    @jax.jit
    def all_steps(t):
        mean, cov = loc, prior.build(t)
        for reading in readings:
            mean, cov = sx.observe(mean, cov, *reading, 0.1)
        return mean, sx.variance(cov)

    assert_close(all_steps(one), expected)


@pytest.mark.parametrize(("n", "m"), [(100, 70), slow(300, 200), slow(300, 20)])
def test_adding_noise_between_updates_keeps_the_program_bounded(n, m):
    prior, rng = structures.toeplitz(n), np.random.default_rng(0)
    mean, cov = np.zeros(n), prior.build(jax.numpy.ones(()))
    exact, sizes = (mean, prior.matrix(1.0)), []
    for _ in range(5):
        rows, y = rng.permutation(n)[:m], rng.normal(size=m)
        cov = sx.add_noise(cov, 0.05)
        sizes.append(program_size(mean, cov, rows, y))
        assert len(sizes) < 3 or sizes[-1] <= 2.2 * sizes[1], sizes
        mean, cov = sx.observe(mean, cov, rows, y, 0.1)
        ahead = exact[0], exact[1] + 0.05 * np.eye(n)
        exact = dense_observe(*ahead, np.eye(n)[rows], y, 0.1 * np.eye(m))[:2]
    assert_close((mean, sx.variance(cov)), (exact[0], np.diag(exact[1])))
