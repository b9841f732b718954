"""Dense matrices."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._numerics import cholesky, dense, roundoff, sizes
from . import rules
from .algebra import Sum, add
from .dense_factor import verify_symmetric
from .diagonal import Diagonal
from .factor import Columns, Factor, Need, Scalar, Vector
from .general import dense_root, densified, passes_cholesky, verdict
from .inputs import as_array, as_operator, common_dtype, convert
from .operator import Operator, for_each_member
from .products import Congruence
from .refusal import Guard
from .rows import Rows, on_both_sides


class Dense(Operator):
    """A stored matrix, plus `diag(shift)`.

    The shift is kept apart so that added noise copies nothing, and is not rounded away.
    """

    entries: Float[Array, "m n"]
    declared: bool = eqx.field(static=True, default=False)
    shift: Vector | None = None
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.entries.shape[-2], self.entries.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.entries.dtype

    @property
    def semidefinite(self) -> bool:
        return self.declared

    def promised(self) -> Operator:
        return self if self.declared else self.replace(declared=True)

    @property
    def matrix(self) -> Float[Array, "m n"]:
        return self.block(*map(Rows, self.shape))

    def _live(self) -> Float[Array, "m n"]:
        if self.declared:
            return cholesky.with_symmetric_tangent(self.entries)
        return self.entries

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        product = dense.matmul(self._live(), x)
        return product if self.shift is None else product + self.shift[:, None] * x

    def transpose(self) -> Operator:
        return self.replace(entries=self.entries.T)

    @for_each_member
    def as_matrix(self) -> Float[Array, "m n"]:
        if self.shift is None:
            return self.entries
        return dense.add_diagonal(self.entries, self.shift)

    def _own_diagonal(self) -> Vector:
        size = min(self.shape)
        return dense.diagonal(self.entries[:size, :size])

    def diagonal(self) -> Vector:
        own = self._own_diagonal()
        return own if self.shift is None else own + self.shift

    def magnitude(self) -> Vector:
        own = roundoff.magnitude_of(self._own_diagonal())
        return own if self.shift is None else own + jnp.abs(self.shift)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        block = _entries(self._live(), rows, columns)
        if self.shift is None:
            return block
        return block + Diagonal(self.shift).block(rows, columns)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        own = self._live()[rows, columns]
        return own if self.shift is None else own + (rows == columns) * self.shift[rows]

    def submatrix(self, rows: Rows, columns: Rows) -> Operator:
        if rows is not columns or not rows.unique:
            return Dense(self.block(rows, columns), self.declared and rows is columns)
        shift = None if self.shift is None else rows.take(self.shift)
        return Dense(_entries(self._live(), rows, rows), self.declared, shift)

    def masked(self, mask: Rows) -> Operator:
        keep = mask.flags()
        entries = on_both_sides(mask, self.entries)
        shift = jnp.where(keep, 0 if self.shift is None else self.shift, 1)
        return Dense(entries, self.declared, shift.astype(self.dtype))

    def scaled(self, scalar: Scalar) -> Operator:
        shift = None if self.shift is None else scalar * self.shift
        return Dense(scalar * self.entries, False, shift)

    def verify(self, need: Need, rows: Rows) -> Guard:
        symmetric = verify_symmetric(
            self.entries, self.magnitude(), rows, rows.index is None
        )
        return symmetric * verdict(need, True, lambda: passes_cholesky(self, rows))

    def factor(self, need: Need) -> Factor:
        if need is Need.INVERTIBLE and not self.declared:
            return super().factor(need)
        # A Cholesky factor's gradients are symmetric as they come.
        return dense_root(self.replace(declared=False), need)

    def plan(self) -> str:
        method = "Cholesky" if self.declared else "Cholesky as a covariance, else LU"
        return f"{method}, O(n³)"

    def _draws_densely(self) -> bool:
        return True

    def _noise(self) -> Vector:
        return super()._noise() if self.shift is None else self.shift


def _entries(matrix: Array, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
    """In one pass, where picking rows first would copy each of them whole."""
    if rows.index is None or columns.index is None or matrix.size >= 2**31:
        return columns.take(rows.take(matrix), axis=1)
    places = rows.index.astype(jnp.int32)[:, None] * matrix.shape[1] + columns.index
    block = Rows(matrix.size, places.ravel()).take(matrix.ravel()).reshape(places.shape)
    return columns.switches().take(rows.switches().take(block), axis=1)


class Difference(Dense):
    """A stored difference, which remembers the size of the terms of its diagonal."""

    terms: Vector = eqx.field(kw_only=True)

    def magnitude(self) -> Vector:
        return jnp.maximum(self.terms, super().magnitude())

    def scaled(self, scalar: Scalar) -> Operator:
        terms = jnp.abs(scalar) * self.terms
        return self.replace(entries=scalar * self.entries, declared=False, terms=terms)


def is_dense(operator: Operator) -> bool:
    """Whether it holds an array as large as itself, so that forming it costs little."""
    if isinstance(operator, Congruence):
        height, width = operator.transform.shape
        return isinstance(operator.transform, Dense) and width >= height
    if isinstance(operator, Sum):
        return any(map(is_dense, operator.children()))
    return isinstance(operator, Dense) or sizes.is_tiny(max(operator.shape))


@convert.register(object)
def _convert(value: Any, name: str, dtype: np.dtype) -> Operator:
    return Dense(as_array(value, name, dtype, (None, None)))


@rules.sums.register(Dense, Operator, priority=-5)
def _add(a: Dense, b: Operator) -> Operator | None:
    declared = a.semidefinite and b.semidefinite
    if isinstance(b, Diagonal):
        return Dense(a.entries, declared, a._noise() + b.diagonal())
    # A difference or a product knows the size of its round-off, and its entries do not.
    if b._keeps_digits() or not b._has_cheap_diagonal():
        return None
    return Dense(a.entries + densified(b), declared, a.shift)


@rules.sums.register(Operator, jax.Array, priority=1000)
def _add_array(a: Operator, b: Array) -> Operator:
    dtype = common_dtype(a, b)
    return add(as_operator(a, "operator", dtype), as_operator(b, "array", dtype))


@rules.products.register(Diagonal | Dense, Dense)
def _multiply_left(a: Operator, b: Dense) -> Operator | None:
    # A product through a narrow middle is smaller as it stands.
    wide = a.shape[1] >= min(a.shape[0], b.shape[1])
    return Dense(a.matmul(b.matrix)) if wide else None


@rules.products.register(Dense, Diagonal)
def _multiply_right(a: Dense, b: Diagonal) -> Operator:
    return Dense(a.matrix * b.values)


@rules.congruences.register(Diagonal, Dense)
def _rescale(transform: Diagonal, cov: Dense) -> Operator:
    by = transform.diagonal()
    shift = None if cov.shift is None else by**2 * cov.shift
    return Dense(by[:, None] * by * cov.entries, cov.declared, shift)


@rules.congruences.register(Dense, Operator)
def _transform(transform: Dense, cov: Operator) -> Operator | None:
    if sizes.is_tall_map(*transform.shape):
        return None
    matrix = densified(Congruence(transform, cov))
    return Dense(dense.symmetrize(matrix), cov.semidefinite)
