"""Flags and stored factors never vouch for values that they did not see."""

import equinox as eqx
import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from support import assert_close, diagonal, factorisations, normal, spd
from tiers import slow
from ways import answer_or_none, both_ways

import schurx as sx

EDGES = graphs.grid(3, 4)[1]
Y, ZERO = normal(12), np.zeros(12)
OPERATORS = {
    "factorized": lambda: sx.factorize(spd(12)),
    "graph": lambda: sx.graph_precision(EDGES, ground=1.0),
    "factorized graph": lambda: sx.factorize(sx.graph_precision(EDGES, ground=1.0)),
    "factorized grid": lambda: sx.factorize(sx.Kronecker(spd(3), spd(4))),
    "low rank": lambda: sx.LowRankUpdate(diagonal(ZERO + 1), normal(12, 2)),
    "posterior": lambda: sx.observe(ZERO, spd(12), [0, 5], Y[:2], 0.5)[1],
}
NAMES = [name if i < 2 else slow(name) for i, name in enumerate(OPERATORS)]


def density(A):
    return sx.log_prob(ZERO, A, Y)


def solution(A):
    return sx.solve(A, Y)


def assert_agrees_with_its_matrix_or_refuses(A, way):
    matrix = answer_or_none("eager", lambda: np.asarray(A.as_matrix()))
    log_prob, solved = (answer_or_none(way, call, A) for call in (density, solution))
    if matrix is None:
        assert log_prob is None
        assert solved is None
        return
    if solved is not None:
        assert_close(matrix @ solved, Y, 1e-8)
    if log_prob is not None:
        assert_close(matrix, matrix.T, 1e-6)
        assert_close(log_prob, scipy.stats.multivariate_normal(ZERO, matrix).logpdf(Y))


@both_ways
@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_step_on_the_leaves(name, way):
    A = OPERATORS[name]()
    # The slope of a solve is not symmetric, and that of a density is.
    for loss in (density, lambda A: solution(A) @ normal(12, seed=1)):
        slope = eqx.filter_jit(eqx.filter_grad(loss))(A)
        moved = eqx.apply_updates(A, jax.tree.map(lambda g: 0.05 * g, slope))
        assert_agrees_with_its_matrix_or_refuses(moved, way)


@both_ways
@pytest.mark.parametrize("name", NAMES)
def test_a_change_to_any_one_leaf(name, way):
    A = OPERATORS[name]()
    assert answer_or_none(way, density, A) is not None
    leaves, tree = jax.tree.flatten(A)
    for i, leaf in enumerate(leaves):
        if eqx.is_inexact_array(leaf):
            for scale in (1.25, -1):
                changed = [*leaves[:i], scale * leaf, *leaves[i + 1 :]]
                assert_agrees_with_its_matrix_or_refuses(tree.unflatten(changed), way)


@both_ways
@pytest.mark.parametrize("n", [4, slow(300)])
def test_a_false_claim_of_positive_weights(n, way):
    def draws(weight):
        base, ones = diagonal(np.ones(n)), np.ones((n, 1))
        cov = sx.LowRankUpdate(base, ones, weight, positive=True)
        return sx.sample(jax.random.key(0), np.zeros(n), cov, (20_000,))

    x = answer_or_none(way, draws, jnp.asarray(-0.8 / n))
    if x is not None:
        np.testing.assert_allclose(np.var(x, axis=0), 1 - 0.8 / n, 0.06)
        np.testing.assert_allclose(np.var(np.sum(x, axis=1)) / n, 0.2, 0.06)


STORED = {
    "kl": lambda zero, P, Q: sx.dist_kl_divergence(zero, P, zero + 1, Q),
    "log_evidence": lambda zero, P, Q: sx.log_evidence(zero, P, None, zero + 1),
    "log_prob": lambda zero, P, Q: sx.log_prob(zero, P, zero + 1),
}


@pytest.mark.parametrize("n", [40, slow(300)])
@pytest.mark.parametrize("name", STORED)
def test_a_stored_factor_is_used(name, n):
    call, zero, P, Q = STORED[name], np.zeros(n), spd(n), spd(n, 1)
    stored = sx.factorize(P), sx.factorize(Q)
    assert factorisations(call, zero, P, Q), "the count would miss a factorisation"
    kinds = "cholesky", "lu", "eigh", "geqrf", "qr"
    assert not factorisations(call, zero, *stored, kinds=kinds)

    ratio = np.linalg.solve(Q, P)
    gap = np.linalg.inv(Q).sum() + np.trace(ratio) - n - np.linalg.slogdet(ratio)[1]
    log_prob = scipy.stats.multivariate_normal(zero, P).logpdf(zero + 1)
    for run in (call, eqx.filter_jit(call)):
        assert_close(run(zero, *stored), gap / 2 if name == "kl" else log_prob)


@pytest.mark.parametrize("place", [(1, 1), (1, 2)])
def test_a_large_entry_hides_no_change_to_a_small_one(place):
    with jax.enable_x64(False):
        stored = sx.factorize(np.diag(np.float32([1e8, 1, 1])))
        entries = stored.entries.at[place].set(0.5).at[place[::-1]].set(0.5)
        with pytest.raises(ValueError, match="changed after"):
            sx.solve(eqx.tree_at(lambda A: A.entries, stored, entries), [1, 1, 1])


class Uniform(sx.Operator):
    """A structure whose parameter is a plain number."""

    value: float
    shape = (12, 12)
    dtype = np.dtype(float)

    def matmul(self, x):
        return self.value * x

    def transpose(self):
        return self


@pytest.mark.parametrize("number", [float, np.float64])
def test_a_plain_number_is_watched_too(number):
    stored = sx.factorize(Uniform(number(2)))
    assert_close(jax.jit(solution)(stored), Y / 2)
    with pytest.raises(ValueError, match="changed after"):
        solution(eqx.tree_at(lambda A: A.value, stored, number(4)))


def test_a_product_is_a_pytree_too():
    slopes = jax.grad(lambda mv: mv(Y).sum())(sx.Diagonal(jnp.ones(12)).mv)
    assert_close(*jax.tree.leaves(slopes), Y)


def test_a_result_keeps_its_own_copy_of_a_numpy_array():
    # JAX shares the memory of an array only if it is aligned to 64 bytes.
    memory = np.zeros(12 * 12 + 8)
    K = memory[-memory.ctypes.data % 64 // 8 :][: 12 * 12].reshape(12, 12)
    K[:] = spd(12)
    cov = sx.add_noise(K, 1.0)
    K *= 2
    assert_close(cov.as_matrix(), spd(12) + np.eye(12))
