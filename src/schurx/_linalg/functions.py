"""Solves, determinants, inverses and diagonals of any matrix."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core.factor import Need, Scalar, Vector
from .._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_covariance,
    as_operator,
    as_square,
    common_dtype,
    expect_shape,
)
from .._core.operator import Operator
from .._core.refusal import checked, require_finite
from .._structures.factorized import Factorized, unwrapped
from .._structures.inverse import Inverse, invert


def solve(A: MatrixLike, b: VectorLike) -> Float[Array, "n *k"]:
    """`A⁻¹ b`, for a vector `(n,)` or columns `(n, k)`, at the cost `explain` gives.

    An untagged dense matrix is solved by LU and need only be invertible.

    Examples:
        >>> import schurx as sx
        >>> sx.solve([[2, 0], [1, 4]], [2, 9]).tolist()
        [1.0, 2.0]
    """
    dtype = common_dtype(A, b)
    operator, rhs = as_square(A, "A", dtype), as_array(b, "b", dtype)
    n = operator.shape[0]
    expect_shape(rhs.shape, (n, None) if rhs.ndim > 1 else (n,), "b")
    return _solve(operator, rhs)


@checked
def _solve(operator: Operator, rhs: Array) -> Array:
    valid = require_finite(rhs, "b")
    columns = rhs if rhs.ndim == 2 else rhs[:, None]
    return valid * operator.factor(Need.INVERTIBLE).solve(columns).reshape(rhs.shape)


def logdet(A: MatrixLike) -> Scalar:
    """`log det A` of a positive definite matrix. No jitter is added.

    An untagged dense matrix need only be invertible, and gives `log |det A|`.

    Examples:
        >>> import schurx as sx
        >>> round(float(sx.logdet([[2, 1], [1, 2]])), 4)
        1.0986
    """
    return _logdet(as_square(A, "A"))


@checked
def _logdet(operator: Operator) -> Scalar:
    return operator.logdet()


def inv(A: MatrixLike) -> Operator:
    """`A⁻¹` as a lazy operator. As a covariance, `inv(Q)` is precision form.

    Nothing is computed, so `Q` may be singular if what you then ask has an answer.

    Examples:
        >>> import schurx as sx
        >>> sx.variance(sx.inv([[4, 0], [0, 16]])).tolist()
        [0.25, 0.0625]
    """
    return invert(as_square(A, "A"))


def diag(A: MatrixLike) -> Vector:
    """The diagonal of `A`. For a covariance, `variance` also checks its sign.

    Examples:
        >>> import schurx as sx
        >>> sx.diag([[1, 2], [3, 4]]).tolist()
        [1.0, 4.0]
    """
    return _diag(as_operator(A, "A"))


@checked
def _diag(operator: Operator) -> Vector:
    return operator.diagonal()


def trace(A: MatrixLike) -> Scalar:
    """The sum of the diagonal of a square matrix.

    Examples:
        >>> import schurx as sx
        >>> float(sx.trace([[1, 2], [3, 4]]))
        5.0
    """
    return jnp.sum(_diag(as_square(A, "A")))


def factorize(A: MatrixLike) -> Operator:
    """The same covariance or precision with its factor stored, for use in many calls.

    `A` must be positive definite, or semidefinite if it is dense.

    Examples:
        >>> import schurx as sx
        >>> cov = sx.factorize([[4, 0], [0, 1]])
        >>> sx.solve(cov, [4, 1]).tolist(), round(float(sx.logdet(cov)), 4)
        ([1.0, 1.0], 1.3863)
    """
    return _factorize(as_covariance(A, "A"))


@checked
def _factorize(operator: Operator) -> Operator:
    if isinstance(operator, Inverse):
        return Inverse(_factorize(operator.precision), operator.free, True)
    return Factorized(unwrapped(operator), operator.stored_factor())


def explain(A: MatrixLike) -> str:
    """The structure found in `A`, how it is factorised, and what that costs.

    Examples:
        >>> import lineax as lx, numpy as np, schurx as sx
        >>> noise = lx.DiagonalLinearOperator(np.ones(1000))
        >>> print(sx.explain(2 * sx.LowRankUpdate(noise, np.ones((1000, 3))) + noise))
        LowRankUpdate 1000×1000 float64
          Diagonal 1000×1000 float64
        Method: Woodbury of rank k = 3, k base solves + O(nk²)
    """
    operator = as_operator(A, "A")
    square = operator.shape[0] == operator.shape[1]
    return f"{operator!r}\nMethod: {operator.plan() if square else 'products only'}"
