"""The precision of a network of springs."""

import operator

import jax.numpy as jnp
import numpy as np
import scipy.sparse

from ..._core.inputs import VectorLike, as_array, common_dtype, expect_shape, real_array
from ..._core.refusal import is_traced
from .indexing import Indices
from .operator import TRACED_PATTERN, Entries, Sparse
from .pattern import gather


def graph_precision(
    edges: VectorLike,
    weights: VectorLike | float = 1.0,
    *,
    n: int | None = None,
    ground: VectorLike | float = 0.0,
) -> Sparse:
    """The weighted Laplacian of a graph plus `diag(ground)`, in O(m log m).

    It is the Q of the energy `xᵀQx = Σ w_ij (x_i − x_j)² + Σ ground_i x_i²`, and is
    differentiable in `weights` and `ground`. With no ground it is singular: pin or
    observe a node in each component, or use `intrinsic`.

    Args:
        edges: `(m, 2)` concrete node numbers from 0, one spring a row. An edge listed
            twice, in either direction, is two springs. A loop does nothing.
        weights: The stiffness of every spring, or of each, `(m,)`.
        n: The number of nodes. The default is one more than the largest in `edges`.
        ground: The stiffness of a spring from every node to zero, or from each, `(n,)`.

    Examples:
        >>> import schurx as sx
        >>> Q = sx.graph_precision([[0, 1], [1, 2]], [1, 3])
        >>> mean, cov = sx.conditional([0, 0, 0], sx.inv(Q), [0, 2], [0, 1])
        >>> print(mean, sx.variance(cov))
        [0.75] [0.25]
    """
    pairs, n = _as_edges(edges, n)
    dtype = common_dtype(weights, ground)
    springs = _one_each(weights, "weights", len(pairs), dtype)
    anchors = _one_each(ground, "ground", n, dtype)
    i, j = pairs.T
    springs = jnp.where(i == j, 0, springs)
    pattern, place = gather((n, n), np.r_[i, j, i, j], np.r_[j, i, i, j])
    terms = jnp.concatenate([-springs, -springs, springs, springs])
    laplacian = Sparse(Entries.summed(pattern, place, terms), mirrored=True)
    return laplacian.plus_diagonal(anchors)


def _one_each(value: VectorLike, name: str, count: int, dtype: np.dtype) -> jnp.ndarray:
    array = as_array(value, name, dtype)
    if array.ndim:
        expect_shape(array.shape, (count,), name)
    return jnp.broadcast_to(array, (count,))


def _as_edges(edges: VectorLike, n: int | None) -> tuple[Indices, int]:
    if is_traced(edges):
        raise TypeError(TRACED_PATTERN.format("edges"))
    if scipy.sparse.issparse(edges):
        raise TypeError(
            "`edges` is a sparse matrix, but it needs (m, 2): one edge a row. With "
            "`A = scipy.sparse.triu(edges)`, pass `np.c_[A.row, A.col]` and `A.data`."
        )
    pairs = np.asarray(real_array(edges, "edges"))
    pairs = pairs.reshape(0, 2) if pairs.shape == (0,) else pairs
    if pairs.ndim != 2 or pairs.shape[1] != 2:
        raise ValueError(
            f"`edges` has shape {pairs.shape}, but it needs (m, 2): one edge a row."
        )
    # Floats are welcome if they are whole, as `numpy.loadtxt` gives them.
    if pairs.dtype == bool or not (np.isfinite(pairs) & (pairs == pairs.round())).all():
        raise TypeError(f"`edges` has dtype {pairs.dtype}, but it needs whole numbers.")
    lowest, highest = (int(pairs.min()), int(pairs.max())) if pairs.size else (0, -1)
    n = highest + 1 if n is None else operator.index(n)
    if n < 0:
        raise ValueError(f"`n` is {n}, but a number of nodes cannot be negative.")
    if lowest < 0 or highest >= n:
        missing = lowest if lowest < 0 else highest
        raise ValueError(
            f"`edges` has an edge to node {missing}, which is missing: the {n} nodes "
            "are numbered from 0."
        )
    return pairs.astype(np.int64), n
