"""The sparse Cholesky engine: its analysis, its arithmetic and its singularity test."""

import graphs
import jax
import numpy as np
import pytest
import scipy.sparse
from scipy.sparse.linalg import splu
from support import assert_close, normal

from schurx._structures.sparse.supernodal import batching, cholesky, plan, sweeps, tree

pytestmark = pytest.mark.usefixtures("sparse_solver")


def analysed(matrix):
    listed = matrix.tocoo()
    return plan.analyse(matrix.shape[0], listed.row, listed.col), listed


@jax.jit
def passes(analysis, values, diagonal):
    frozen = sweeps.eliminate(analysis, values)
    return cholesky.is_definite(analysis, diagonal, frozen)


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
def test_padding_and_program_length_are_bounded(build, size):
    n, edges = build(*size)
    matrix = graphs.laplacian(n, edges, ground=1.0).tocsc()
    analysis, _ = analysed(matrix)
    order = np.argsort(analysis.slot)
    exact = splu(matrix[order][:, order], "NATURAL", diag_pivot_thresh=0).L.nnz
    assert analysis.entries <= 5 * exact + 64 * n
    assert len(analysis.batches) <= 20


def test_a_forest_of_unlike_graphs_matches_dense_algebra(monkeypatch):
    # With compile time priced low, a small graph gets a deep tree and ragged batches.
    monkeypatch.setattr(tree, "LEVEL_COST", 0)
    monkeypatch.setattr(batching, "BATCH_COST", 2e5)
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
    assert len(analysis.batches) >= 5

    @jax.jit
    def everything(analysis, values, identity):
        frozen = sweeps.eliminate(analysis, values)
        root = sweeps.substitute_back(analysis, frozen, identity)
        return (
            sweeps.substitute(analysis, frozen, identity),
            root @ root.T,
            *sweeps.invert_selected(analysis, frozen),
            cholesky.logdet(analysis, values, frozen),
        )

    cov = np.linalg.inv(matrix.toarray())
    selected = cov.diagonal(), cov[listed.row, listed.col]
    expected = cov, cov, *selected, -np.linalg.slogdet(cov)[1]
    assert_close(everything(analysis, listed.data, np.eye(n)), expected, 1e-11)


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
