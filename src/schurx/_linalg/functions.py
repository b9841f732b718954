"""Solves, determinants, inverses and diagonals of any matrix."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core.checked import checked
from .._core.factor import Need, Scalar, Vector
from .._core.flat import Flat, flat
from .._core.general import factor_of, flattened
from .._core.indices import as_rows
from .._core.inputs import (
    MatrixLike,
    VectorLike,
    as_array,
    as_covariance,
    as_operator,
    as_square,
    common_dtype,
    expect_shape,
    is_operator,
    real_array,
)
from .._core.inverse import Inverse, invert
from .._core.linear_map import as_linear_map
from .._core.operator import Operator, diagonal_of
from .._core.refusal import PRECISION, Guard, about, guard_of, is_traced, require_finite
from .._core.restriction import masked
from .._core.rows import Rows
from .._core.stored import Stored


def solve(A: MatrixLike, b: VectorLike) -> Float[Array, " n *k"]:
    """`A⁻¹ b`, for a vector `(n,)` or columns `(n, k)`, at the cost `explain` gives.

    Unless it is tagged positive semidefinite, `A` need only be invertible.

    Examples:
        >>> import schurx as sx
        >>> sx.solve([[2, 0], [1, 4]], [2, 9]).tolist()
        [1.0, 2.0]
    """
    dtype = common_dtype(A, b)
    operator, rhs = as_square(A, "A", dtype), as_array(b, "b", dtype)
    n = operator.shape[0]
    expect_shape(rhs.shape, (n, None) if rhs.ndim > 1 else (n,), "b")
    return as_linear_map(_solve, operator, rhs)


@checked
def _solve(operator: Operator, rhs: Array) -> Array:
    valid = require_finite(rhs, "b")
    columns = rhs if rhs.ndim == 2 else rhs[:, None]
    solved = factor_of(operator, Need.INVERTIBLE).solve(columns)
    return valid * solved.reshape(rhs.shape)


def logdet(A: MatrixLike) -> Scalar:
    """`log |det A|`. No jitter is added.

    A matrix that is tagged positive semidefinite must be definite. Any other need only
    be invertible.

    Examples:
        >>> import schurx as sx
        >>> round(float(sx.logdet([[2, 1], [1, 2]])), 4)
        1.0986
    """
    return _logdet(as_square(A, "A"))


@checked
def _logdet(operator: Operator) -> Scalar:
    return factor_of(operator, Need.INVERTIBLE, subspace=True).logdet()


def inv(A: MatrixLike) -> Operator:
    """`A⁻¹` as a lazy operator. As a covariance, `inv(Q)` is precision form.

    Nothing is computed, so `Q` may be singular if what you then ask has an answer.
    `inv(zeros((k, k)))` is `flat(eye(k))`.

    Examples:
        >>> import schurx as sx
        >>> sx.variance(sx.inv([[4, 0], [0, 16]])).tolist()
        [0.25, 0.0625]
    """
    operator = as_square(A, "A")
    if not (is_operator(A) or is_traced(A)) and _is_all_zero(np.asarray(A)):
        return flat(np.eye(operator.shape[0], dtype=operator.dtype))
    return invert(operator)


def _is_all_zero(array: np.ndarray) -> bool:
    return array.size > 0 and not array[0, 0] and not array.any()


def diag(A: MatrixLike) -> Vector:
    """The diagonal of `A`. For a covariance, `variance` also checks its sign.

    Examples:
        >>> import schurx as sx
        >>> sx.diag([[1, 2], [3, 4]]).tolist()
        [1.0, 4.0]
    """
    return diagonal_of(as_operator(A, "A"))


def entries(A: MatrixLike, rows: VectorLike, cols: VectorLike) -> Array:
    """The entries `A[rows[i], cols[i]]`, for integer arrays that broadcast together.

    Those between neighbours in the graph of a sparse precision, or of a posterior of
    one, cost one selected inversion in all. Those within a step of a `StateSpace`, or
    between neighbouring steps, cost one pass of the smoother. Any other entry of a lazy
    matrix may cost a product.

    Examples:
        >>> import schurx as sx
        >>> sx.entries(sx.inv([[2, 0], [0, 4]]), [0, 1, 1], [0, 0, 1]).tolist()
        [0.5, 0.0, 0.25]
    """
    operator = as_operator(A, "A")
    pair = real_array(rows, "rows"), real_array(cols, "cols")
    shape = np.broadcast_shapes(*(x.shape for x in pair))
    xp: Any = jnp if is_traced(pair) else np
    (down, first), (across, second) = (
        as_rows(xp.broadcast_to(x, shape).ravel(), name, size, repeats=True)
        for x, name, size in zip(pair, ("rows", "cols"), operator.shape, strict=True)
    )
    return _entries(operator, down, across, first * second).reshape(shape)


@checked
def _entries(operator: Operator, rows: Rows, columns: Rows, valid: Guard) -> Vector:
    return valid * operator._pairs(rows.indices(), columns.indices())


def trace(A: MatrixLike) -> Scalar:
    """The sum of the diagonal of a square matrix.

    Examples:
        >>> import schurx as sx
        >>> float(sx.trace([[1, 2], [3, 4]]))
        5.0
    """
    return jnp.sum(diagonal_of(as_square(A, "A")))


def factorize(A: MatrixLike) -> Operator:
    """The same covariance or precision with its factor stored, for use in many calls.

    `A` must be positive semidefinite. Calls refuse the result if its arrays are changed
    afterwards, as by an optimiser, until it is factorised again.

    Examples:
        >>> import schurx as sx
        >>> cov = sx.factorize([[4, 0], [0, 1]])
        >>> sx.solve(cov, [4, 1]).tolist(), round(float(sx.logdet(cov)), 4)
        ([1.0, 1.0], 1.3863)
    """
    return _factorize(as_covariance(A, "A").replace())[1]


# What it keeps must suit hard problems too.
@functools.partial(checked, shortcuts=False)
def _factorize(operator: Operator) -> tuple[Scalar, Operator]:
    if isinstance(operator, Inverse):
        with about(PRECISION):
            valid, precision = _factorize(
                masked(operator.precision.replace(), operator.free)
            )
        return valid, operator.replace(precision=precision)
    if isinstance(operator, Flat):
        valid, base = _factorize(operator.finite.replace())
        return valid, Flat(base, operator.directions)
    operator = operator.promised()
    factor = factor_of(operator, Need.SEMIDEFINITE)
    valid = guard_of(factor.solve(jnp.zeros((operator.shape[0], 1), operator.dtype)))
    stored = Stored.of(factor, operator, not operator._keeps_digits())
    return valid, operator.replace(_stored=stored)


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
    method = flattened(operator).plan() if square else "products only"
    holder = (
        operator.children()[0] if isinstance(operator, Inverse | Flat) else operator
    )
    if holder._stored:
        method = f"reuses a stored factor ({method})"
    return f"{operator!r}\nMethod: {method}"
