"""The sparse Cholesky engine: its analysis, its arithmetic and its singularity test."""

import sys

import graphs
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import splu
from support import assert_close, normal
from tiers import slow

from schurx._structures.sparse.supernodal import cholesky, panels, plan, tree

pytestmark = pytest.mark.usefixtures("sparse_solver")


def analysed(matrix):
    listed = matrix.tocoo()
    return plan.analyse(matrix.shape[0], listed.row, listed.col), listed


@jax.jit
def passes(analysis, values, diagonal):
    rounding = cholesky.rounding_of(analysis, values.dtype)
    return cholesky.is_definite(
        cholesky.Frozen.of(analysis, values), diagonal, rounding
    )


@pytest.mark.parametrize(
    "graph", [graphs.delaunay(200), graphs.islands(20), graphs.expander(150)]
)
def test_tree_and_counts_match_a_dense_cholesky(graph):
    n, edges = graph
    label, parent = tree._postorder(tree._elimination_tree(n, *edges.T))
    edges = np.sort(label[edges], axis=1)
    # No entry of a Laplacian's factor cancels, so its nonzeros are the structure.
    lower = np.linalg.cholesky(graphs.laplacian(n, edges, ground=1.0).toarray())
    below = np.r_[np.tril(lower, -1) != 0, np.ones((1, n), bool)]
    np.testing.assert_array_equal(parent, below.argmax(axis=0))
    counts = tree._column_counts(parent, *edges.T)
    np.testing.assert_array_equal(counts, below.sum(axis=0) - 1)


@pytest.mark.parametrize(
    ("build", "size"),
    [
        (graphs.delaunay, [20_000]),
        (graphs.neighbours, [20_000]),
        (graphs.grid, [20, 20, 20]),
        (graphs.grid, [50_000]),
        (graphs.tree, [50_000]),
        (graphs.hub, [50_000]),
        (graphs.islands, [3000]),
    ],
)
def test_padding_and_rounds_are_bounded(build, size):
    n, edges = build(*size)
    matrix = graphs.laplacian(n, edges, ground=1.0).tocsc()
    analysis, _ = analysed(matrix)
    exact = splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0).L.nnz
    assert analysis.entries <= 5 * exact + 64 * n
    assert analysis.rounds <= 100


def test_the_program_does_not_grow_with_the_graph():
    def length(side):
        analysis, listed = analysed(graphs.laplacian(*graphs.grid(side, side, side)))
        assert len(analysis.tilings) == 2
        program = passes.lower(analysis, listed.data, listed.diagonal())
        return program.as_text().count("stablehlo.")

    assert length(24) <= 1.05 * length(12)


@pytest.fixture
def small_tiles(monkeypatch):
    """A small graph gets two sides of tile, many rounds and ragged chunks."""
    monkeypatch.setattr(panels, "SIDES", (3, 8))
    monkeypatch.setattr(panels, "WORTH_A_SIDE", 0)
    monkeypatch.setattr(
        panels, "costs_of", lambda side: panels.Costs(*[side**2 + 10] * 4)
    )
    monkeypatch.setattr(plan, "ROUND_ENTRIES", 500)
    monkeypatch.setattr(plan, "STEP_ENTRIES", 128)


def test_a_forest_of_unlike_graphs_matches_dense_algebra(small_tiles):
    n, edges = graphs.side_by_side(
        graphs.delaunay(300),
        graphs.neighbours(150),
        graphs.grid(5, 5, 5),
        graphs.grid(100),
        graphs.tree(100),
        graphs.hub(80),
        graphs.islands(10),
    )
    shuffle = np.random.default_rng(0).permutation(n)
    matrix = graphs.laplacian(n, shuffle[edges], np.exp(normal(len(edges))), 0.1)
    analysis, listed = analysed(matrix)
    assert len(analysis.tilings) == 2

    @jax.jit
    def everything(analysis, values, identity):
        frozen = cholesky.Frozen.of(analysis, values)
        root = frozen.colour(values, identity)
        return (
            frozen.solve(identity),
            root @ root.T,
            frozen.inverse(values),
            frozen.logdet(values),
        )

    cov = np.linalg.inv(matrix.toarray())
    expected = cov, cov, cov[listed.row, listed.col], -np.linalg.slogdet(cov)[1]
    assert_close(everything(analysis, listed.data, np.eye(n)), expected, 1e-11)


WAYS = {
    "reverse": jax.grad,
    "forward": jax.jacfwd,
    "forward over reverse": jax.hessian,
    "reverse over reverse": lambda f: jax.jacrev(jax.grad(f)),
    "reverse over forward": lambda f: jax.jacrev(jax.jacfwd(f)),
    "gradient of a batch": lambda f: jax.grad(
        lambda x: jax.vmap(f)(jnp.stack([x, 2 * x])).prod()
    ),
}


@pytest.mark.parametrize("way", ["reverse", *map(slow, list(WAYS)[1:])])
def test_derivatives_match_those_of_a_dense_factor(small_tiles, way):
    n, edges = graphs.grid(4, 4, 3)
    analysis, listed = analysed(graphs.laplacian(n, edges, ground=1.0))
    changes, z = 0.05 * normal(3, listed.nnz), normal(3, n, 2, seed=1)
    # The order of elimination is that in which a draw's matrix is triangular.
    root = cholesky.Frozen.of(analysis, listed.data).colour(listed.data, np.eye(n))
    order = np.argsort(np.sum(np.linalg.matrix_power(1.0 * (root != 0), n) > 0, axis=0))

    def score(draws, inverse, logdet):
        return jnp.sum(jnp.sin(draws)) + jnp.sum(inverse**2 * changes[0]) + logdet

    def ours(theta):
        values = listed.data + theta @ changes
        frozen = cholesky.Frozen.of(analysis, values)
        draws = frozen.colour(values, jnp.tensordot(theta, z, 1))
        return score(draws, frozen.inverse(values), frozen.logdet(values))

    def dense(theta):
        matrix = jnp.zeros((n, n)).at[listed.coords].set(listed.data + theta @ changes)
        matrix = (matrix + matrix.T) / 2
        upper = jnp.linalg.cholesky(matrix[order][:, order]).T
        draws = jnp.linalg.solve(upper, jnp.tensordot(theta, z, 1)[order])
        inverse = jnp.linalg.inv(matrix)[listed.coords]
        return score(draws, inverse, jnp.linalg.slogdet(matrix)[1])

    theta = np.array([0.5, -0.3, 0.2])
    assert_close(*(jax.jit(WAYS[way](f))(theta) for f in (ours, dense)))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_one_floating_component_never_passes_for_definite(dtype):
    parts = [graphs.grid(2), graphs.grid(4), graphs.grid(15, 15), graphs.hub(3000)]
    n, edges = graphs.side_by_side(*parts)
    component = np.repeat(np.arange(4), [size for size, _ in parts])
    analysis, _ = analysed(graphs.laplacian(n, edges, ground=1.0))
    rng = np.random.default_rng(0)

    def verdict(weights, ground, units):
        # Summed in the working precision, so that the rows miss zero by its round-off.
        matrix = graphs.laplacian(n, edges, weights.astype(dtype), ground.astype(dtype))
        listed = matrix.tocoo()
        values = (listed.data * units[listed.row] * units[listed.col]).astype(dtype)
        return passes(analysis, values, values[listed.row == listed.col])

    for trial in range(60):
        weights = 0.1 * np.exp(trial % 5 * rng.normal(size=len(edges)))
        units = np.exp(trial % 2 * 5 * rng.normal(size=n))
        for floating in range(4):
            assert not verdict(weights, 1.0 * (component != floating), units)
        if trial % 5 < 2:
            assert verdict(weights, np.full(n, 0.01), units)


def test_null_vectors_of_mixed_sign_are_found():
    n = 300
    bend = scipy.sparse.diags_array([1.0, -2, 1], offsets=[0, 1, 2], shape=(n - 2, n))
    rng = np.random.default_rng(0)
    analysis, _ = analysed(bend.T @ bend)
    for _ in range(50):
        design = bend * rng.uniform(0.5, 2, (n - 2, 1)) * rng.choice([-1, 1], n)
        for ground, definite in [(0, False), (1e-9, True)]:
            matrix = (design.T @ design + ground * scipy.sparse.eye_array(n)).tocsc()
            matrix.sort_indices()
            assert passes(analysis, matrix.data, matrix.diagonal()) == definite


def test_fill_past_the_memory_limit_is_refused_with_an_estimate(monkeypatch):
    matrix = graphs.laplacian(*graphs.expander(3000), ground=1.0)
    monkeypatch.setattr(plan, "MEMORY_LIMIT", 2**23)
    with pytest.raises(ValueError, match=r"3,000 nodes would need about 0\.0\d+ GiB"):
        analysed(matrix)


def test_only_a_large_graph_asks_for_metis(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    assert len(analysed(graphs.laplacian(*graphs.grid(50, 100)))[0].slot) == 5000
    with pytest.raises(ImportError, match="Install `pymetis`"):
        analysed(graphs.laplacian(*graphs.grid(51, 100)))
