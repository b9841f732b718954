"""Seeded graphs as `(n, edges)`, and their Laplacians by SciPy."""

import numpy as np
import scipy.sparse
import scipy.spatial


def _simple(n, edges):
    edges = np.sort(edges, axis=1).astype(np.int64)
    keys = np.unique((edges[:, 0] * n + edges[:, 1])[edges[:, 0] != edges[:, 1]])
    return n, np.column_stack(np.divmod(keys, n))


def grid(*shape):
    nodes = np.arange(np.prod(shape)).reshape(shape)
    lines = [np.moveaxis(nodes, axis, 0) for axis in range(len(shape))]
    pairs = [np.c_[line[:-1].ravel(), line[1:].ravel()] for line in lines]
    return nodes.size, np.concatenate(pairs)


def delaunay(n):
    corners = scipy.spatial.Delaunay(np.random.default_rng(0).random((n, 2))).simplices
    return _simple(n, np.r_[corners[:, :2], corners[:, 1:], corners[:, ::2]])


def neighbours(n, k=8):
    points = np.random.default_rng(0).random((n, 2))
    nearest = scipy.spatial.KDTree(points).query(points, k + 1)[1]
    return _simple(n, np.c_[np.repeat(np.arange(n), k + 1), nearest.ravel()])


def tree(n):
    child = np.arange(1, n)
    return n, np.c_[child, np.random.default_rng(0).integers(child)]


def hub(spokes):
    return spokes + 1, np.c_[np.zeros(spokes, int), np.arange(1, spokes + 1)]


def islands(count):
    """Components of 1 to 29 nodes."""
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 30, count)
    node = np.tile(np.arange(sizes.sum()), 2)
    first = np.repeat(np.cumsum(sizes) - sizes, sizes)[node]
    earlier = rng.integers(first, np.maximum(node, first + 1))
    return _simple(sizes.sum(), np.c_[node, earlier])


def expander(n, degree=3):
    ends = np.random.default_rng(0).integers(n, size=(degree * n, 2))
    return _simple(n, ends)


def side_by_side(*graphs):
    starts = np.cumsum([0, *(n for n, _ in graphs)])
    moved = [edges + start for (_, edges), start in zip(graphs, starts, strict=False)]
    return starts[-1], np.concatenate(moved)


def laplacian(n, edges, weights=1.0, ground=0.0):
    weights = np.broadcast_to(weights, len(edges))
    half = scipy.sparse.csr_array((weights, tuple(np.transpose(edges))), (n, n))
    both = half + half.T
    return (scipy.sparse.diags_array(both.sum(axis=1) + ground) - both).tocsr()
