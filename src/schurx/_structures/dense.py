"""Dense matrices."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import rules
from .._core.algebra import add
from .._core.dense_factor import symmetric_factor, verify_symmetric
from .._core.factor import Columns, Factor, Need, Scalar, Vector
from .._core.inputs import as_array, convert
from .._core.operator import Operator
from .._core.refusal import refuse_large_dense
from .._core.selection import Mask, Selection
from .._numerics import dense, roundoff
from .._numerics.cholesky import with_symmetric_tangent
from .diagonal import Diagonal


class Dense(Operator):
    """A stored matrix.

    `terms` is the magnitude of the diagonal when we computed it and so know it.
    """

    matrix: Float[Array, "m n"]
    terms: Vector | None = None
    declared: bool = eqx.field(static=True, default=False)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[-2], self.matrix.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.matrix.dtype

    @property
    def semidefinite(self) -> bool:
        return self.declared

    def is_batched(self) -> bool:
        return self.matrix.ndim > 2

    def _entries(self) -> Float[Array, "m n"]:
        return with_symmetric_tangent(self.matrix) if self.declared else self.matrix

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return dense.matmul(self._entries(), x)

    def transpose(self) -> Operator:
        return Dense(self.matrix.T, self.terms, self.declared)

    def as_matrix(self) -> Float[Array, "m n"]:
        return self.matrix

    densified = as_matrix

    def diagonal(self) -> Vector:
        size = min(self.shape)
        return dense.diagonal(self.matrix[:size, :size])

    def magnitude(self) -> Vector:
        if self.terms is not None:
            return self.terms
        return roundoff.magnitude_of(self.diagonal())

    def block(self, rows: Selection, columns: Selection) -> Float[Array, "r c"]:
        return columns.take(rows.take(self._entries()), axis=1)

    def submatrix(self, rows: Selection, columns: Selection) -> Operator:
        if rows is not columns:
            return Dense(self.block(rows, columns))
        return Dense(self.block(rows, rows), rows.take(self.magnitude()), self.declared)

    def masked(self, mask: Mask) -> Operator:
        keep, identity = mask.keep, jnp.eye(len(mask.keep), dtype=self.dtype)
        matrix = jnp.where(keep[:, None] & keep, self.matrix, identity)
        terms = None if self.terms is None else jnp.where(keep, self.terms, 1)
        return Dense(matrix, terms, self.declared)

    def scaled(self, scalar: Scalar) -> Operator:
        terms = None if self.terms is None else jnp.abs(scalar) * self.terms
        return Dense(scalar * self.matrix, terms)

    def promised(self) -> Operator:
        return self if self.declared else Dense(self.matrix, self.terms, True)

    def verify_symmetric(self, rows: Selection | None = None) -> Scalar:
        scale = self.magnitude()
        if rows is None:
            rows = Selection(None, self.shape[0])
            scale += roundoff.noise_floor(scale)
        return verify_symmetric(self.matrix, scale, rows)

    def stored_factor(self) -> Factor:
        return self.factor(Need.SEMIDEFINITE)

    def logdet(self) -> Scalar:
        return self.factor(Need.INVERTIBLE).logdet()

    def plan(self) -> str:
        method = "Cholesky" if self.declared else "Cholesky as a covariance, else LU"
        return f"{method}, O(n³)"


@convert.register(object)
def _convert(value: Any, name: str, dtype: np.dtype) -> Operator:
    return Dense(as_array(value, name, dtype, (None, None)))


@rules.sums.register(Dense, Operator, priority=-5)
def _add(a: Dense, b: Operator) -> Operator:
    if isinstance(b, Diagonal):
        matrix = dense.add_diagonal(a.matrix, b.values)
    else:
        matrix = a.matrix + b.as_matrix()
    square = a.shape[0] == a.shape[1]
    terms = a.magnitude() + b.magnitude() if square else None
    return Dense(matrix, terms, a.semidefinite and b.semidefinite)


@rules.sums.register(Operator, jax.Array, priority=100)
def _add_array(a: Operator, b: Array) -> Operator:
    return add(a, Dense(b))


@rules.products.register(Diagonal | Dense, Dense)
def _multiply_left(a: Operator, b: Dense) -> Operator | None:
    # A product through a narrow middle is smaller as it stands.
    return (
        Dense(a.matmul(b.matrix)) if a.shape[1] >= min(a.shape[0], b.shape[1]) else None
    )


@rules.products.register(Dense, Diagonal)
def _multiply_right(a: Dense, b: Diagonal) -> Operator:
    return Dense(a.matrix * b.values)


@rules.congruences.register(Diagonal, Dense)
def _rescale(transform: Diagonal, cov: Dense) -> Operator:
    by = transform.diagonal()
    return Dense(by[:, None] * by * cov.matrix, by**2 * cov.magnitude(), cov.declared)


@rules.congruences.register(Dense, Operator)
def _transform(transform: Dense, cov: Operator) -> Operator | None:
    rows, columns = transform.shape
    if rows > max(columns, 2 * dense.SMALL):
        return None
    jacobian = transform.matrix
    matrix = dense.symmetrize(dense.matmul(jacobian, cov.matmul(jacobian.T)))
    terms = jnp.sum(jacobian**2 * cov.magnitude(), axis=1)
    return Dense(matrix, jax.lax.stop_gradient(terms), cov.semidefinite)


@rules.divergences.register(Dense, Operator, priority=-5)
@rules.divergences.register(Operator, Dense, priority=-5)
def dense_divergence(p: Operator, q: Operator) -> Scalar:
    """With E = Lq⁻¹(Lp − Lq), this is ½‖E‖² + Σ(e − log(1 + e)) over E's diagonal.

    Every term is small when p is near q, so nothing cancels.
    """
    refuse_large_dense(p.shape, p.dtype, "This KL divergence")
    first, second = (
        symmetric_factor(each.densified(), each.magnitude(), Need.DEFINITE)
        for each in (p, q)
    )
    lp, lq = first.lower, second.lower
    top, bottom = dense.diagonal(lp), dense.diagonal(lq)
    gaps = roundoff.log_gap((top - bottom) / bottom, top / bottom)
    spread = dense.triangular_solve_norm(lq, lp - lq)
    return first.valid * second.valid * (0.5 * spread + jnp.sum(gaps))
