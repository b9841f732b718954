"""`KernelOperator` against kernel matrices built by NumPy."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tinygp
from scipy.spatial.distance import cdist
from support import assert_close, assert_refused, largest_array, normal

import schurx as sx
from schurx.testing import check_operator

POINTS = normal(7, 3)


def gaussian(length):
    return lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / length)


def test_conforms():
    check_operator(
        lambda t: sx.KernelOperator(gaussian(t), POINTS.astype(t.dtype)),
        lambda t: np.exp(-cdist(POINTS, POINTS, "sqeuclidean") / t),
        operations=["matrix", "lineax", "conditional"],
        transformations=["vmap"],
    )


@pytest.mark.parametrize("columns", [None, 601])
def test_tiled_product_and_its_gradients(columns):
    X = normal(1103, 2)
    Z = X if columns is None else normal(columns, 2, seed=1)
    u, v = normal(len(X), seed=2), normal(len(Z), seed=3)

    def form(length, X, v):
        K = sx.KernelOperator(gaussian(length), X, None if columns is None else Z)
        product = K.mv(v)
        return u @ product, product

    gradients, product = jax.jit(jax.grad(form, (0, 1, 2), has_aux=True))(2.0, X, v)
    squares = cdist(X, Z, "sqeuclidean")
    K = np.exp(-squares / 2)
    weights = np.outer(u, v) * K
    weights_on_X = weights + weights.T if columns is None else weights
    pull = weights_on_X @ Z - weights_on_X.sum(axis=1)[:, None] * X
    assert_close(product, K @ v)
    assert_close(gradients, (np.sum(weights * squares) / 4, pull, u @ K))


@pytest.mark.parametrize("square", [True, False])
def test_memory_is_linear_in_the_backward_pass_too(square):
    def form(length, X, v):
        return v @ sx.KernelOperator(gaussian(length), X, None if square else X).mv(v)

    n = 1_000_000
    X, v = jax.ShapeDtypeStruct((n, 3), float), jax.ShapeDtypeStruct((n,), float)
    assert largest_array(jax.grad(form, (0, 1, 2)), 1.0, X, v) < 10 * n


class Warped(eqx.Module):
    weights: jax.Array
    activation: object

    def __call__(self, x, z):
        gap = self.activation(self.weights @ x) - self.activation(self.weights @ z)
        return (
            jnp.prod(jnp.cos(x - z)) / (1 + jnp.linalg.norm(gap)) + x @ z + x[0] * z[0]
        )


MATERN = tinygp.kernels.Matern52(0.7, distance=tinygp.kernels.distance.L2Distance())


@pytest.mark.parametrize(
    ("kernel", "X"),
    [
        (Warped(jnp.asarray(normal(2, 3)), jax.nn.softplus), POINTS),
        (2.0 * MATERN, POINTS),
        (gaussian(50.0), normal(7, 5, 8)),
        (jnp.minimum, [3, 1, 2]),
    ],
)
def test_any_function_or_module_of_two_points(kernel, X):
    pair = jax.jit(lambda x, z: getattr(kernel, "evaluate", kernel)(x, z))
    expected = np.array([[pair(x, z) for z in X] for x in X], float)
    assert_close(sx.KernelOperator(kernel, X).as_matrix(), expected)


def test_gradient_in_the_parameters_of_a_tinygp_kernel():
    v = normal(7, seed=1)

    def kernel(length):
        return tinygp.kernels.ExpSquared(length)

    ours = jax.jit(jax.grad(lambda t: v @ sx.KernelOperator(kernel(t), POINTS).mv(v)))
    theirs = jax.jit(jax.grad(lambda t: v @ kernel(t)(POINTS, POINTS) @ v))
    assert_close(ours(1.5), theirs(1.5))


def test_a_changed_closure_is_not_served_from_the_cache():
    settings = {}

    def kernel(x, z):
        return settings["height"] * x * z

    for height in (1.0, 1.0 + 1e-12, 3.0):
        settings["height"] = height
        assert sx.KernelOperator(kernel, [1.0]).mv([1.0])[0] == height


def test_an_asymmetric_kernel_needs_both_sets_of_points():
    def kernel(x, z):
        return x - 2 * z

    x, v = np.arange(3.0), normal(3)
    assert_close(sx.KernelOperator(kernel, x, x).T.mv(v), v @ (x[:, None] - 2 * x))
    assert_refused(
        lambda x: sx.KernelOperator(kernel, x).mv(v), x, match="not symmetric"
    )
    assert_refused(
        lambda z: sx.diag(sx.KernelOperator(kernel, x, z)), x * np.nan, match="`Z`"
    )


def test_bad_shapes_and_types_are_named():
    with pytest.raises(ValueError, match="`Z` has shape"):
        sx.KernelOperator(gaussian(1), POINTS, POINTS[:, :2])
    with pytest.raises(ValueError, match="one real number"):
        sx.KernelOperator(jnp.minimum, POINTS)
    with pytest.raises(TypeError, match="`kernel`"):
        sx.KernelOperator(POINTS, gaussian(1))
