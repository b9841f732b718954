"""Laplacians with random weights and a weak ground, on square grids, Delaunay meshes of
random points and cubic grids. The peer is sparsax, which wraps CHOLMOD. Only schurx
checks its input.

For "factorise and solve" each library has analysed the pattern beforehand, and gets new
values for each run, because sparsax caches its factor by value. "First result" is the
first call of a new process, from a SciPy matrix to all variances, with analysis and
compilation. The gradient is in every edge weight. sparsax's gradient is its selected
inversion, so that one time stands for both rows. Memory is the peak of the process.
"""

import statistics

import jax
import jax.numpy as jnp
import numpy as np

import schurx as sx
from tests import graphs

from .harness import Row, assert_same, compiled, isolated, timed

GROUND = 0.01
GRAPHS = {
    "Grid": lambda n: graphs.grid(*[round(n**0.5)] * 2),
    "Mesh": graphs.delaunay,
    "3-D grid": lambda n: graphs.grid(*[round(n ** (1 / 3))] * 3),
}


def weights_of(edges, seed):
    return np.random.default_rng(seed).uniform(0.5, 1.5, len(edges))


def field_of(n):
    return np.random.default_rng(0).normal(size=n)


def matrix_of(n, edges, seed):
    return graphs.laplacian(n, edges, weights_of(edges, seed), GROUND)


def precision_of(n, edges, weights):
    return sx.graph_precision(edges, weights, n=n, ground=GROUND)


def upper_triangle(matrix):
    listed = matrix.tocoo()
    upper = listed.row <= listed.col
    indices = (jnp.asarray(index[upper], jnp.int32) for index in listed.coords)
    return *indices, jnp.asarray(listed.data[upper])


def solves(name, n, edges):
    import sparsax

    matrix, b = matrix_of(n, edges, 0), jnp.asarray(field_of(n))
    Q, (rows, cols, values) = sx.Sparse(matrix), upper_triangle(matrix)
    sx.explain(Q)
    ours, compiling = compiled(sx.solve, Q, b)
    theirs, runs = jax.jit(sparsax.solve), []
    for scale in range(1, 7 if n > 50_000 else 50):
        mine, upper = jax.block_until_ready((scale * Q, (rows, cols, scale * values)))
        # Each runs twice, since the other's threads spin for a while after a call.
        ours(mine, b).block_until_ready()
        x, our_time = timed(lambda mine=mine: ours(mine, b))
        theirs(rows, cols, values / (scale + 1), b).block_until_ready()
        reference, their_time = timed(lambda upper=upper: theirs(*upper, b))
        assert_same(x, reference)
        runs.append((our_time, their_time))
    our_time, their_time = map(statistics.median, zip(*runs[1:], strict=True))
    work, target = f"{name}: factorise and solve", 1.5 if n > 50_000 else 3
    return Row(work, our_time, "CHOLMOD", their_time, "within", target, "s", compiling)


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


def first_result(matrix):
    return timed(lambda: np.asarray(sx.variance(sx.inv(matrix))))


def with_sparsax(n, edges):
    """Both results, the seconds for the first selected inversion, and for the next."""
    import sparsax

    matrix = matrix_of(n, edges, 0)
    rows, cols, values = upper_triangle(matrix)
    program = jax.jit(lambda x: sparsax.selinv(rows, cols, x, n))
    _, first = timed(lambda: program(2 * values))
    inverse, seconds = timed(lambda: np.asarray(program(values)))
    logdet = float(sparsax.logdet(rows, cols, values, n))

    rows, cols, x = np.asarray(rows), np.asarray(cols), field_of(n)
    diagonal, (i, j) = inverse[rows == cols], edges.T
    keys = rows.astype(np.int64) * n + cols
    between = inverse[np.searchsorted(keys, i * n + j)]
    gradient = 0.5 * (diagonal[i] + diagonal[j] - 2 * between - (x[i] - x[j]) ** 2)
    density = 0.5 * (logdet - x @ (matrix @ x) - n * np.log(2 * np.pi))
    return (diagonal, (density, gradient)), first, seconds


def inversions(name, n, edges):
    (expected, first, theirs), _ = isolated(with_sparsax, n, edges)
    (result, ours), _ = isolated(first_result, matrix_of(n, edges, 0))
    assert_same(result, expected[0])
    large = n > 500_000
    kind = "faster" if large else "within"
    yield Row(f"{name}: first result", ours, "sparsax", first, kind, 3)
    works = {"all variances": variances, "log_prob and gradient": density_and_gradient}
    for (label, work), reference in zip(works.items(), expected, strict=True):
        (result, ours, compiling), peak = isolated(measure, work, n, edges)
        assert_same(result, reference)
        label, target = f"{name}: {label}", 18 if large else 3
        yield Row(label, ours, "sparsax", theirs, "faster", target, "s", compiling)
        if work is variances:
            yield Row(f"{label}, compilation", compiling, kind="under", target=3)
        if work is variances and large:
            yield Row(f"{label}, memory", peak, kind="under", target=4, unit="GB")


def run(sizes=(10**3, 10**4, 10**5, 10**6)):
    for size in sizes:
        for kind, build in GRAPHS.items():
            planar = kind != "3-D grid"
            if not planar and size > 10**5:
                continue
            graph = build(size)
            name = f"{kind} of {graph[0]:,}"
            yield isolated(solves, name, *graph)[0]
            if planar and size >= 10**5:
                yield from inversions(name, *graph)
