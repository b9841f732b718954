"""Every structure under JAX's stricter settings and on meshes, against dense NumPy."""

import gc
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import lineax as lx
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from structures import STRUCTURES
from support import assert_close, dense_observe, normal, spd
from tiers import sampled

import schurx as sx
from schurx._core.inputs import as_square

pytestmark = pytest.mark.usefixtures("sparse_solver")
SCALES = np.array([1.0, 1.1])


def strictly(function, *args):
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        return jax.jit(jax.vmap(function))(*args)


def without_leaks(function, *args):
    gc.freeze()  # The check collects garbage after each trace, in the whole heap.
    try:
        with jax.checking_leaks():
            return jax.jit(jax.vmap(function))(*args)
    finally:
        gc.unfreeze()


def in_shard_map(function, *args):
    mesh = Mesh(jax.devices()[:1], ["batch"])
    specs = {"in_specs": P("batch"), "out_specs": P("batch")}
    return jax.jit(jax.shard_map(jax.vmap(function), mesh=mesh, **specs))(*args)


def with_explicit_axes(function, *args):
    mesh = jax.make_mesh((1,), ("batch",))
    with jax.set_mesh(mesh):
        placed = jax.device_put(args, NamedSharding(mesh, P("batch")))
        return jax.jit(jax.vmap(function))(*placed)


MODES = {
    f.__name__: f for f in (strictly, without_leaks, in_shard_map, with_explicit_axes)
}
NAMES = [name for name, each in STRUCTURES.items() if "solve" in each.operations]
# A function whose closure lineax has converted fails these in lineax itself.
UNCONVERTED = ["without_leaks", "in_shard_map", "with_explicit_axes"]
CASES = [
    (name, mode)
    for name, mode in itertools.product(STRUCTURES, MODES)
    if name != "lineax algebra" or mode not in UNCONVERTED
]


def is_quick(name, mode):
    return name == "diagonal"


@pytest.mark.parametrize(("name", "mode"), sampled(CASES, 4, is_quick))
def test_an_update_and_its_gradient(name, mode):
    build, matrix, operations = STRUCTURES[name]
    n, scored = len(matrix(1.0)), any("log_evidence" in x for x in operations)
    seen = np.arange(0, n, 2)
    ys = normal(2, len(seen))

    def ours(t, y):
        mean, cov = sx.observe(0, build(t), seen, y, 0.5)
        evidence = sx.log_evidence(0, build(t), seen, y, 0.5) if scored else 0
        return mean.sum() + sx.variance(cov).sum() + evidence

    def dense(t, y):
        model = np.zeros(n), matrix(t), np.eye(n)[seen], y, 0.5 * np.eye(len(seen))
        mean, cov, evidence = dense_observe(*model)
        return mean.sum() + np.trace(cov) + scored * evidence

    values, slopes = MODES[mode](jax.value_and_grad(ours), SCALES, ys)
    at = [
        [dense(t + h, y) for t, y in zip(SCALES, ys, strict=True)]
        for h in (-1e-5, 0, 1e-5)
    ]
    assert_close((values, slopes), (at[1], np.subtract(at[2], at[0]) / 2e-5), 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", UNCONVERTED)
def test_a_jacobian_that_keeps_its_closure(mode):
    K, A, ys = spd(4), normal(3, 4), normal(2, 3)

    def ours(t, y):
        H = lx.JacobianLinearOperator(
            lambda x, t: jnp.sin(t * A @ x), jnp.zeros(4), t, closure_convert=False
        )
        return sx.log_evidence(0, K, H, y, 0.5)

    def dense(t, y):
        cov = t**2 * A @ K @ A.T + 0.5 * np.eye(3)
        return jax.scipy.stats.multivariate_normal.logpdf(y, np.zeros(3), cov)

    expected = jax.vmap(jax.value_and_grad(dense))(SCALES, ys)
    assert_close(MODES[mode](jax.value_and_grad(ours), SCALES, ys), expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", UNCONVERTED)
def test_a_function_that_keeps_its_closure_is_solved(mode):
    K, ys = spd(4), normal(2, 4)

    def ours(t, y):
        product = eqx.Partial(jnp.matmul, t * K)
        A = lx.FunctionLinearOperator(product, y, closure_convert=False)
        return sx.solve(sx.Iterative(A), y)

    expected = np.linalg.solve(K, ys.T).T / SCALES[:, None]
    assert_close(MODES[mode](ours, SCALES, ys), expected, 1e-6)


@pytest.mark.parametrize("name", sampled([(name,) for name in NAMES], 1))
def test_solves_and_products_can_be_transposed(name):
    build, matrix, _ = STRUCTURES[name]
    A, K = as_square(build(jnp.ones(())), "A"), matrix(1.0)
    y = normal(len(K))
    for function, expected in [
        (lambda b: sx.solve(A, b), np.linalg.solve(K, y)),
        (A.mv, K @ y),
    ]:
        assert_close(jax.linear_transpose(function, y)(y)[0], expected, 1e-8)


def test_a_batch_of_unsymmetric_solves_is_transposed_and_differentiated():
    matrices, b = normal(2, 3, 3), normal(3)

    def pulled(matrices):
        def solves(b):
            return jax.vmap(sx.solve, (0, None))(matrices, b)

        return jax.linear_transpose(solves, b)(jnp.ones((2, 3)))[0]

    def dense(matrices):
        return jnp.linalg.inv(matrices).sum((0, 1))

    assert_close(pulled(matrices), dense(matrices))
    assert_close(jax.jacfwd(pulled)(matrices), jax.jacfwd(dense)(matrices))


def test_a_lazy_root_can_be_transposed():
    n = 80
    Q = sx.graph_precision(np.c_[: n - 1, 1:n], ground=1.0)
    R, y = sx.root(sx.inv(Q)), normal(n)
    assert_close(
        R @ jax.linear_transpose(R.mv, y)(y)[0], np.linalg.solve(Q.as_matrix(), y)
    )


def test_concrete_rows_on_an_explicit_axis_stay_there():
    rows = NamedSharding(jax.make_mesh((1,), ("rows",)), P("rows"))
    K, y = spd(4), normal(4)
    x = sx.solve(K, jax.device_put(y, rows))
    assert_close(x, np.linalg.solve(K, y))
    assert x.sharding == rows
    with pytest.raises(ValueError, match="singular"):
        sx.solve(0 * K, jax.device_put(y, rows))


@pytest.mark.exhaustive
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("x64", [True, False])
def test_a_likelihood_with_derivative_rules_of_its_own(mode, x64):
    def evidence(t, y):
        def counts(f):
            return jax.scipy.stats.poisson.logpmf(y, t * jnp.exp(f))

        return sx.laplace(0, [[1.0]], None, counts)[2]

    def by_hand(t, y):
        x = y - scipy.special.lambertw(t * np.exp(y)).real
        rate = t * np.exp(x)
        return scipy.stats.poisson.logpmf(y, rate) - x**2 / 2 - np.log1p(rate) / 2

    ys = np.array([3.0, 0])
    with jax.enable_x64(x64):
        found = MODES[mode](jax.value_and_grad(evidence), SCALES, ys[:, None])
    change = (by_hand(SCALES + 1e-5, ys) - by_hand(SCALES - 1e-5, ys)) / 2e-5
    assert_close(found, (by_hand(SCALES, ys), change), 1e-6 if x64 else 1e-4)
