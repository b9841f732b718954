"""Laplacians with random weights and a weak ground, on a square grid and on a Delaunay
mesh of random points. Each library analyses the pattern beforehand, and gets new values
for each run, because sparsax caches CHOLMOD's factor by value. SuperLU is handed the
METIS ordering and told not to pivot. It runs once, and so does sparsax's selected
inversion. The gradient is in every edge weight. sparsax's gradient is that same
selected inversion, so its one time stands for both rows. Only schurx checks its input.
Memory is the peak of a process that analyses, compiles and runs one of the two.

Unlike CHOLMOD, schurx pads fronts to a few shapes, forms whole Schur complements and
not one triangle, and spends an extra solve on testing that the matrix is definite.
"""

import itertools
import statistics

import jax
import jax.numpy as jnp
import numpy as np
import pymetis
from scipy.sparse.linalg import splu

import schurx as sx
from tests import graphs

from .harness import Row, assert_same, compiled, isolated, timed

GROUND = 0.01


def weights_of(edges, seed):
    return np.random.default_rng(seed).uniform(0.5, 1.5, len(edges))


def field_of(n):
    return np.random.default_rng(0).normal(size=n)


def matrix_of(n, edges, seed):
    return graphs.laplacian(n, edges, weights_of(edges, seed), GROUND)


def precision_of(n, edges, weights):
    return sx.graph_precision(edges, weights, n=n, ground=GROUND)


def upper_triangle(n, edges, seed):
    listed = matrix_of(n, edges, seed).tocoo()
    upper = listed.row <= listed.col
    indices = (jnp.asarray(index[upper], jnp.int32) for index in listed.coords)
    return *indices, jnp.asarray(listed.data[upper])


def analysis_and_solves(name, n, edges, repeats=5):
    import sparsax

    links = graphs.laplacian(n, edges)
    links.setdiag(0)
    links.eliminate_zeros()
    adjacency = pymetis.CSRAdjacency(links.indptr, links.indices)
    (order, _), ordering = timed(lambda: pymetis.nested_dissection(adjacency))
    _, analysis = timed(lambda: sx.explain(precision_of(n, edges, 1.0)))

    b = jnp.asarray(field_of(n))
    ours, compiling = compiled(sx.solve, precision_of(n, edges, 1.0), b)
    theirs = jax.jit(sparsax.solve)
    runs = []
    for seed in range(repeats + 1):
        Q, upper = jax.block_until_ready(
            (
                precision_of(n, edges, weights_of(edges, seed)),
                upper_triangle(n, edges, seed),
            )
        )
        x, our_time = timed(lambda Q=Q: ours(Q, b))
        reference, their_time = timed(lambda upper=upper: theirs(*upper, b))
        assert_same(x, reference)
        runs.append((our_time, their_time))
    our_time, their_time = map(statistics.median, zip(*runs[1:], strict=True))

    order = np.asarray(order)
    ordered = matrix_of(n, edges, repeats)[order][:, order].tocsc()
    options = {"diag_pivot_thresh": 0, "options": {"SymmetricMode": True}}
    reference, superlu = timed(
        lambda: splu(ordered, "NATURAL", **options).solve(np.asarray(b)[order])
    )
    assert_same(x[order], reference)
    work = f"{name}: factorise and solve"
    return [
        Row(f"{name}: analysis", analysis, "METIS alone", ordering, "within", 4),
        Row(work, our_time, "CHOLMOD", their_time, "within", 1.3, "s", compiling),
        Row(work, our_time, "SciPy splu", superlu),
    ]


def variances(n, edges, weights):
    return sx.variance(sx.inv(precision_of(n, edges, weights)))


def density_and_gradient(n, edges, weights):
    def density(weights):
        cov = sx.inv(precision_of(n, edges, weights))
        return sx.log_prob(jnp.zeros(n), cov, field_of(n))

    return jax.value_and_grad(density)(weights)


def measure(work, n, edges, repeats=3):
    """The result for seed 0, the median seconds, and the seconds to compile."""
    sx.explain(precision_of(n, edges, 1.0))
    program, compiling = compiled(lambda w: work(n, edges, w), weights_of(edges, 0))
    seconds = []
    for seed in reversed(range(repeats + 1)):
        weights = jnp.asarray(weights_of(edges, seed))
        result, elapsed = timed(lambda weights=weights: program(weights))
        seconds.append(elapsed)
    return jax.device_get(result), statistics.median(seconds[1:]), compiling


def with_sparsax(n, edges):
    """Both results, from one timed factorisation and selected inversion."""
    import sparsax

    rows, cols, values = upper_triangle(n, edges, 0)
    sparsax.logdet(rows, cols, 2 * values, n).block_until_ready()
    program, _ = compiled(lambda x: sparsax.selinv(rows, cols, x, n), values)
    inverse, seconds = timed(lambda: np.asarray(program(values)))
    logdet = float(sparsax.logdet(rows, cols, values, n))

    rows, cols, x = np.asarray(rows), np.asarray(cols), field_of(n)
    diagonal, (i, j) = inverse[rows == cols], edges.T
    keys = rows.astype(np.int64) * n + cols
    between = inverse[np.searchsorted(keys, i * n + j)]
    gradient = 0.5 * (diagonal[i] + diagonal[j] - 2 * between - (x[i] - x[j]) ** 2)
    energy = x @ (matrix_of(n, edges, 0) @ x)
    density = 0.5 * (logdet - energy - n * np.log(2 * np.pi))
    return (diagonal, (density, gradient)), seconds


def inversions(name, n, edges, target):
    (expected, theirs), _ = isolated(with_sparsax, n, edges)
    works = {"all variances": variances, "log_prob and gradient": density_and_gradient}
    for (label, work), reference in zip(works.items(), expected, strict=True):
        (result, ours, compiling), peak = isolated(measure, work, n, edges)
        assert_same(result, reference)
        label = f"{name}: {label}"
        yield Row(label, ours, "sparsax", theirs, "faster", target, "s", compiling)
        if target > 3:
            yield Row(f"{label}, memory", peak, kind="under", target=6, unit="GB")
            yield Row(f"{label}, compilation", compiling, kind="under", target=60)


def run(large=1000, small=245):
    for side, kind in itertools.product((large, small), ("Grid", "Mesh")):
        graph = graphs.grid(side, side) if kind == "Grid" else graphs.delaunay(side**2)
        name = f"{kind} of {graph[0]:,}"
        if side == large:
            yield from isolated(analysis_and_solves, name, *graph)[0]
        yield from inversions(name, *graph, 15 if side == large else 3)
