"""`Sparse`, `graph_precision` and precision form on graphs."""

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from jax.experimental.sparse import BCOO, BCSR
from support import (
    assert_close,
    assert_eager_and_jit,
    assert_refused,
    dense_observe,
    diagonal,
    equations,
    largest_array,
    normal,
)

import schurx as sx
from schurx._structures.sparse.supernodal import tree

pytestmark = pytest.mark.usefixtures("sparse_solver")

BEADS = np.array([[0, 1], [1, 2], [2, 3], [3, 4], [4, 5], [1, 4]])
SPRINGS = graphs.laplacian(6, BEADS).toarray()
ZERO = np.zeros(6)


@pytest.fixture
def small_tree():
    return graphs.grid(12, 12)


def test_pinned_beads():
    def moments(weights):
        cov = sx.inv(sx.graph_precision(BEADS, weights))
        mean, cov = sx.conditional(ZERO, cov, [0, 5], [0, 1])
        return 11 * mean, 11 * sx.variance(cov)

    assert_eager_and_jit(moments, [np.ones(6)], ([4, 5, 6, 7], [7, 13, 13, 7]))


@pytest.mark.exhaustive
def test_exact_sparse_constraints_can_anchor_a_field():
    H = scipy.sparse.csr_array([[1, 0, 0, 0, 0, 1], [-1, 0, 0, 0, 0, 1]])
    mean, cov = sx.observe(ZERO, sx.inv(sx.graph_precision(BEADS)), H, [1, 1])
    expected = [0, 4, 5, 6, 7, 11], [0, 7, 13, 13, 7, 0]
    assert_close((11 * mean, 11 * sx.variance(cov)), expected)


def test_the_ends_of_the_beads_are_joined_by_one_spring():
    def spring(Q):
        return 11 * sx.inv(sx.marginal(ZERO, sx.inv(Q), [0, 5])[1]).as_matrix()

    assert_eager_and_jit(spring, [sx.graph_precision(BEADS)], [[4, -4], [-4, 4]])


def test_an_unanchored_component_is_refused():
    Q = sx.graph_precision(BEADS, 0.1)
    assert_refused(lambda Q: sx.variance(sx.inv(Q)), Q, match="not anchored")
    split = sx.graph_precision(BEADS, [1, 0, 1, 0, 1, 1])
    assert_refused(
        lambda Q: sx.conditional(ZERO, sx.inv(Q), [0, 5], [0, 1])[0],
        split,
        match="not anchored",
    )


def test_one_triangle_is_refused():
    upper = sx.Sparse(scipy.sparse.coo_array(np.triu(SPRINGS + np.eye(6))))
    assert_refused(sx.entropy, upper, match="one triangle")


def test_a_nan_weight_is_refused():
    assert_refused(sx.logdet, sx.graph_precision(BEADS, np.nan), match="holds NaN")


@pytest.mark.parametrize("layout", ["coo", "csr", "csc", "bsr", "dia", "dok", "lil"])
@pytest.mark.parametrize("kind", ["array", "matrix"])
def test_every_scipy_format_with_integer_entries(layout, kind):
    dense = (SPRINGS + np.eye(6)).astype(np.int8)
    matrix = getattr(scipy.sparse, f"{layout}_{kind}")(dense)
    assert_close(sx.solve(matrix, np.arange(6)), np.linalg.solve(dense, np.arange(6)))


def test_unsorted_repeated_and_zero_entries():
    rows, cols = np.array([[1, 0, 0, 2, 1, 0, 1, 0], [1, 1, 0, 2, 0, 0, 1, 2]])
    # The repeats overflow their own type, and the zero has no mirror image.
    data = np.array([100, -1, 100, 3, -1, 100, 100, 0], np.int8)
    dense = np.array([[200, -1, 0], [-1, 200, 0], [0, 0, 3.0]])
    padded = BCOO(
        (jnp.r_[data, 9], jnp.c_[np.r_[rows, 3], np.r_[cols, 3]]), shape=(3, 3)
    )
    listed = scipy.sparse.coo_array((data, (rows, cols)))
    for matrix in (listed, padded, BCSR.fromdense(dense, nse=7), dense.tolist()):
        assert_close(sx.Sparse(matrix).as_matrix(), dense)
    assert_close(sx.logdet(listed), np.linalg.slogdet(dense)[1])


def test_values_may_be_traced_but_not_the_pattern():
    matrix = BCOO.fromdense(SPRINGS + np.eye(6))
    indices = matrix.indices
    slope = jax.jit(jax.grad(lambda x: sx.logdet(BCOO((x, indices), shape=(6, 6)))))
    cov = np.linalg.inv(SPRINGS + np.eye(6))
    assert_close(slope(matrix.data), cov[tuple(indices.T)])
    for build, value in [
        (sx.Sparse, matrix),
        (sx.Sparse, SPRINGS),
        (sx.graph_precision, BEADS),
    ]:
        with pytest.raises(TypeError, match="pattern must be known before tracing"):
            jax.jit(build)(value)


def test_edges_of_any_whole_type():
    edges = BEADS * 25
    expected = graphs.laplacian(126, edges).toarray()
    typed = [edges.astype(kind) for kind in (np.int8, np.uint8, np.uint64, float)]
    for held in (*typed, edges.tolist(), pd.DataFrame(edges), jnp.asarray(edges)):
        assert_close(sx.graph_precision(held, 1).as_matrix(), expected)


def test_loops_repeats_and_isolated_nodes():
    Q = sx.graph_precision(
        [[0, 1], [1, 0], [1, 1]], [1, 2, 1e30], n=3, ground=[0, 0, 4]
    )
    assert_close(Q.as_matrix(), [[3, -3, 0], [-3, 3, 0], [0, 0, 4]])
    assert_close(sx.graph_precision([], n=3, ground=2).as_matrix(), 2 * np.eye(3))


@pytest.mark.parametrize(
    ("edges", "options", "error", "message"),
    [
        ([[0, 3]], {"n": 3}, ValueError, "node 3, which is missing"),
        ([[0, -1]], {}, ValueError, "node -1, which is missing"),
        ([[0, 1.5]], {}, TypeError, "whole numbers"),
        ([[0, 1, 2], [1, 2, 3]], {}, ValueError, "one edge a row"),
        ([[0, 1]], {"weights": [1, 2]}, ValueError, "`weights` has shape"),
        ([[0, 1]], {"ground": [1, 2, 3]}, ValueError, "`ground` has shape"),
    ],
)
def test_bad_graphs_name_the_cause(edges, options, error, message):
    with pytest.raises(error, match=message):
        sx.graph_precision(edges, **options)


def test_algebra_stays_sparse():
    H = scipy.sparse.random_array((4, 6), density=0.4, rng=0)
    G, d = H.toarray(), np.arange(1.0, 7)

    @jax.jit
    def results(Q, H):
        operators = [
            sx.add_noise(2 * Q + H.T @ H, d),
            sx.cov_transform(H, Q),
            sx.cov_transform(H, diagonal(d)),
            sx.cov_transform(diagonal(d), Q),
        ]
        assert all(isinstance(each, sx.Sparse) for each in operators)
        return *(each.as_matrix() for each in operators), sx.diag(H)

    expected = (
        2 * SPRINGS + G.T @ G + np.diag(d),
        G @ SPRINGS @ G.T,
        G * d @ G.T,
        d[:, None] * SPRINGS * d,
        G.diagonal(),
    )
    assert_close(results(sx.graph_precision(BEADS), sx.Sparse(H)), expected)


def test_gaussian_functions_match_dense_algebra():
    n, edges = graphs.delaunay(30)
    weights, loc, y = np.exp(normal(len(edges))), normal(n, seed=1), normal(5, seed=2)
    other_edges = graphs.tree(n)[1]
    H = scipy.sparse.random_array((5, n), density=0.2, rng=0)
    pins, free, again = np.arange(5), np.arange(5, n), [3, 3, 7, 1, 0]

    @jax.jit
    def results(Q, other, pins):
        mean, cov = sx.observe(loc, sx.inv(Q), H, y, 0.3)
        pinned = sx.conditional(loc, sx.inv(Q), pins, y)
        twice, narrower = sx.observe(*pinned, again, y, 0.3)
        return (
            (mean, sx.variance(cov), sx.log_evidence(loc, sx.inv(Q), H, y, 0.3)),
            (twice, sx.variance(narrower)),
            sx.dist_kl_divergence(loc, sx.inv(Q), loc, sx.inv(other)),
        )

    Q = sx.graph_precision(edges, weights, ground=0.2)
    found = results(Q, sx.graph_precision(other_edges, ground=1), pins)
    K = np.linalg.inv(graphs.laplacian(n, edges, weights, 0.2).toarray())
    mean, cov, evidence = dense_observe(loc, K, H.toarray(), y, 0.3 * np.eye(5))
    assert_close(found[0], (mean, cov.diagonal(), evidence))
    mean, cov, _ = dense_observe(loc, K, np.eye(n)[pins], y, 0)
    pinned = mean[free], cov[np.ix_(free, free)]
    mean, cov, _ = dense_observe(*pinned, np.eye(n - 5)[again], y, 0.3 * np.eye(5))
    assert_close(found[1], (mean, cov.diagonal()))
    ratio = graphs.laplacian(n, other_edges, ground=1.0) @ K
    assert_close(found[2], 0.5 * (ratio.trace() - n - np.linalg.slogdet(ratio)[1]))


def test_each_member_of_a_batch_has_its_own_gaps_and_verdict(small_tree):
    n, edges = small_tree
    values = np.where(normal(3, n) > 1, normal(3, n, seed=1), np.nan)

    def fill(stiffness, values):
        cov = sx.inv(sx.graph_precision(edges, stiffness))
        return sx.impute(np.zeros(n), cov, values)[0]

    means = jax.jit(jax.vmap(fill))(np.array([1, -1, 2.0]), values)
    assert np.isnan(means[1]).all()
    Q = graphs.laplacian(n, edges).toarray()
    for mean, row in zip(means[::2], values[::2], strict=True):
        gap, expected = np.isnan(row), row.copy()
        expected[gap] = -np.linalg.solve(Q[gap][:, gap], Q[gap][:, ~gap] @ row[~gap])
        assert_close(mean, expected)


@pytest.mark.exhaustive
def test_derivatives_through_a_tree_of_fronts(small_tree):
    n, edges = small_tree
    x, spread = normal(n), np.exp(normal(len(edges), seed=1))
    basis = np.stack([graphs.laplacian(n, edges, spread).toarray(), np.eye(n)])

    def precision(theta):
        return sx.graph_precision(edges, theta[0] * spread, ground=theta[1])

    def ours(theta):
        cov = sx.inv(precision(theta))
        return sx.logdet(cov) + x @ sx.variance(cov) + x @ cov.mv(x)

    def dense(theta):
        cov = jnp.linalg.inv(jnp.tensordot(theta, basis, 1))
        return jnp.linalg.slogdet(cov)[1] + x @ cov.diagonal() + x @ cov @ x

    def both_orders(function):
        def slope_twice(theta):
            return (jax.grad(function)(theta),) * 2

        return jax.jit(jax.jacfwd(slope_twice, has_aux=True))(np.array([1.0, 0.3]))

    assert_close(both_orders(ours), both_orders(dense))


def test_draws_have_the_covariance_and_its_derivative():
    def draws(ground):
        cov = sx.inv(sx.graph_precision(BEADS, ground=ground))
        return sx.sample(jax.random.key(0), ZERO, cov, 100_000)

    x, dx = map(np.asarray, jax.jit(lambda g: jax.jvp(draws, (g,), (1.0,)))(0.5))
    cov = np.linalg.inv(SPRINGS + 0.5 * np.eye(6))
    assert_close(x.T @ x / len(x), cov, 0.02)
    assert_close((dx.T @ x + x.T @ dx) / len(x), -cov @ cov, 0.03)


def test_a_large_graph_is_analysed_once_and_never_dense(monkeypatch):
    orderings, order = [], tree._nested_dissection
    monkeypatch.setattr(
        tree, "_nested_dissection", lambda *a: orderings.append(a) or order(*a)
    )
    n, edges = graphs.hub(50_000)
    loc, y = np.zeros(n), np.ones(3)
    # The last row reads every node, so its term of the precision would be dense.
    H = scipy.sparse.vstack([scipy.sparse.eye_array(2, n), np.ones((1, n))])

    def everything(weight, pins, values):
        cov, other = (
            sx.inv(sx.graph_precision(edges, w, ground=1)) for w in (weight, 1)
        )
        pinned = sx.conditional(loc, cov, pins, y)
        return (
            sx.variance(sx.observe(*pinned, pins, y, 0.1)[1]),
            sx.variance(sx.observe(loc, cov, H, y, 0.1)[1]),
            sx.sample(jax.random.key(0), *sx.impute(loc, cov, values)),
            sx.variance(sx.marginal(loc, cov, pins)[1]),
            sx.log_evidence(loc, cov, pins, y, 0.1),
            sx.log_prob(loc, cov, values, mask=values > 0),
            sx.dist_kl_divergence(*pinned, *sx.conditional(loc, other, pins, y)),
        )

    assert largest_array(everything, 2.0, np.arange(3), loc) < 50 * n
    assert len(orderings) == 1


def test_a_density_and_its_gradient_factorise_once():
    def density(ground):
        return sx.log_prob(ZERO, sx.inv(sx.graph_precision(BEADS, ground=ground)), ZERO)

    program = jax.make_jaxpr(jax.value_and_grad(density))(1.0).jaxpr
    names = [equation.params.get("name") for equation in equations(program)]
    assert names.count("eliminate") == 1


def test_a_stored_factor_holds_little_else_and_still_shows_a_change():
    matrix = graphs.laplacian(*graphs.grid(45, 45), 1.0, 0.5)
    leaves, tree = jax.tree.flatten(sx.factorize(matrix))
    *others, store = np.argsort([leaf.size for leaf in leaves])
    assert sum(leaves[i].size for i in others) < leaves[store].size
    b, solve = normal(45**2), jax.jit(sx.solve)
    assert_close(matrix @ solve(tree.unflatten(leaves), b), b)
    leaves[store] = leaves[store].at[leaves[store].size // 2].add(1e-6)
    assert np.isnan(solve(tree.unflatten(leaves), b)).all()
