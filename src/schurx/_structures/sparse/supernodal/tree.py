"""Ordering, the elimination tree and its supernodes, from a pattern alone."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse import csgraph
from scipy.sparse.linalg import spilu

from ..indexing import Indices

# Up to this size minimum degree fills less than nested dissection does.
MOST_BY_DEGREE = 5000
NO_METIS = (
    f"Factorising a graph of more than {MOST_BY_DEGREE:,} nodes needs METIS. Install "
    "`pymetis`, from conda-forge or with a C++ compiler, or wrap the matrix in "
    "`Iterative`."
)


class Fronts(NamedTuple):
    """A tree of dense blocks. Children are numbered before their parents.

    A front eliminates its `width` pivots together and leaves a Schur complement on
    `reach` later nodes, its boundary.
    """

    of_node: Indices
    parent: Indices  # -1 at a root
    width: Indices
    reach: Indices


def find_fronts(n: int, rows: Indices, cols: Indices) -> Fronts:
    """The fronts of a graph, given each edge once."""
    half = sp.csc_array((np.ones(len(rows), bool), (rows, cols)), shape=(n, n))
    order = _minimum_degree if n <= MOST_BY_DEGREE else _nested_dissection
    rank = np.asarray(order(half + half.T), int)
    parent = _elimination_tree(n, *_low_high(rank[rows], rank[cols]))
    relabel, parent = _postorder(parent)
    rank = relabel[rank]
    reach = _column_counts(parent, *_low_high(rank[rows], rank[cols]))
    fronts = _supernodes(parent, reach)
    return fronts._replace(of_node=fronts.of_node[rank])


def _low_high(a: Indices, b: Indices) -> tuple[Indices, Indices]:
    return np.minimum(a, b), np.maximum(a, b)


def _minimum_degree(graph: sp.csc_array) -> Indices:
    """Each node's place in SuperLU's ordering, from a factor that drops every entry."""
    n = graph.shape[0]
    dominant, options = (
        sp.csc_array(graph + n * sp.eye_array(n)),
        {"SymmetricMode": True},
    )
    return spilu(dominant, 1, 1, permc_spec="MMD_AT_PLUS_A", options=options).perm_c


def _nested_dissection(graph: sp.csc_array) -> Indices:
    """Each node's place in METIS's ordering."""
    try:
        import pymetis  # noqa: PLC0415
    except ImportError as error:
        raise ImportError(NO_METIS) from error
    adjacency = pymetis.CSRAdjacency(graph.indptr, graph.indices)
    return np.asarray(pymetis.nested_dissection(adjacency)[1])


def _elimination_tree(n: int, low: Indices, high: Indices) -> Indices:
    """Each node's parent, or n at a root, by Liu's algorithm (1986)."""
    # Only edges that join two subtrees matter, and those are a minimum spanning
    # forest under the weight `high`. That leaves fewer than n turns of the loop.
    forest = csgraph.minimum_spanning_tree(sp.csr_array((high, (high, low)), (n, n)))
    low, high = _low_high(*forest.nonzero())
    order = np.argsort(high, kind="stable")
    parent, ancestor = [n] * n, [n] * n
    for node, top in zip(low[order].tolist(), high[order].tolist(), strict=True):
        while (above := ancestor[node]) != n:
            ancestor[node], node = top, above
        parent[node] = ancestor[node] = top
    return np.array(parent)


def _postorder(parent: Indices) -> tuple[Indices, Indices]:
    """New labels that make every subtree a range, and the parents under them."""
    n = len(parent)
    size = [1] * (n + 1)
    offset = [0] * n
    for node, above in enumerate(parent.tolist()):
        offset[node] = size[above] - 1
        size[above] += size[node]
    label = sum_to_root(parent, np.array(offset)) + np.array(size[:n]) - 1
    relabelled = np.empty(n, int)
    relabelled[label] = np.append(label, n)[parent]
    return label, relabelled


def sum_to_root(parent: Indices, terms: Indices) -> Indices:
    """Each node's term plus its ancestors', by pointer doubling. Roots point to n."""
    n = len(parent)
    above, total = np.append(parent, n), np.append(terms, 0)
    while (above < n).any():
        total, above = total + total[above], above[above]
    return total[:n]


def _range_max(values: Indices, start: Indices, stop: Indices) -> Indices:
    """The largest of each non-empty `values[start:stop]`."""
    level = np.frexp(stop - start)[1] - 1
    result = np.empty(len(start), int)
    for power in range(level.max(initial=-1) + 1):
        span = 1 << power
        chosen = np.flatnonzero(level == power)
        result[chosen] = np.maximum(values[start[chosen]], values[stop[chosen] - span])
        values = np.maximum(values[:-span], values[span:])
    return result


def _column_counts(parent: Indices, low: Indices, high: Indices) -> Indices:
    """Entries below the diagonal in each column of the Cholesky factor.

    Row i fills the tree paths from its entries up to i. Marking +1 at each entry and
    -1 where successive paths meet turns the counts into sums over subtrees (Gilbert,
    Ng and Peyton, 1994), so the cost does not depend on the fill.
    """
    n = len(parent)
    high, low = np.divmod(np.sort(high * n + low), n)
    follows = high[1:] == high[:-1]
    # In postorder, a < b meet at the largest parent of a, ..., b - 1.
    meetings = _range_max(parent, low[:-1][follows], low[1:][follows])
    marks = np.bincount(low, minlength=n) - np.bincount(meetings, minlength=n)
    marks -= np.bincount(high, minlength=n) > 0
    counts = [*marks.tolist(), 0]
    for node, above in enumerate(parent.tolist()):
        counts[above] += counts[node]
    return np.array(counts[:n])


def _supernodes(parent: Indices, reach: Indices) -> Fronts:
    """Join each run of columns that share one structure."""
    n = len(parent)
    joins_next = (parent[:-1] == np.arange(1, n)) & (reach[:-1] == reach[1:] + 1)
    tops = np.flatnonzero(np.append(~joins_next, True))
    of_node = np.append(0, np.cumsum(~joins_next))
    above = np.append(of_node, -1)[parent[tops]]
    return Fronts(of_node, above, np.bincount(of_node), reach[tops])
