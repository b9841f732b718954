"""Sums, scalings, products and congruences: by a rule if one applies, else lazily."""

from collections.abc import Callable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PRNGKeyArray

from .._numerics import dense, effort, roundoff, sizes, white
from .._numerics.batching import map_chunks, proven_or
from . import general, rules
from .factor import Columns, Factor, Need, Scalar, ScaledFactor, Vector
from .general import factor_of, holds, root_of, verdict
from .operator import Operator, Wrapper
from .refusal import NOT_SEMIDEFINITE, SINGULAR, Guard, refuse_large_dense, require
from .restriction import submatrix
from .rows import Rows


def add(a: Operator, b: Operator) -> Operator:
    return rules.sums(a, b) or Sum(a, b)


def multiply(a: Operator, b: Operator) -> Operator:
    return rules.products(a, b) or Product(a, b)


def scale(operator: Operator, scalar: Scalar | float) -> Operator:
    scalar = jnp.asarray(scalar, operator.dtype)
    return operator.scaled(scalar) or Scaled(operator, scalar)


def congruence(transform: Operator, cov: Operator) -> Operator:
    """`J cov Jᵀ`."""
    return rules.congruences(transform, cov) or Congruence(transform, cov)


def guarded(cov: Operator, valid: Guard) -> Operator:
    """The covariance, spoiled if `valid` is NaN."""
    if isinstance(valid, float):
        return cov
    return cov._guarded(valid) or scale(cov, valid).promised()


class Sum(Operator):
    """`left + right`, when no rule merges them."""

    left: Operator
    right: Operator
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    @property
    def symmetric(self) -> bool:
        return self.left.symmetric and self.right.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.left.semidefinite and self.right.semidefinite

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.left.matmul(x) + self.right.matmul(x)

    def transpose(self) -> Operator:
        return add(self.left.transpose(), self.right.transpose())

    def diagonal(self) -> Vector:
        return self.left.diagonal() + self.right.diagonal()

    def magnitude(self) -> Vector:
        return self.left.magnitude() + self.right.magnitude()

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self.left.block(rows, columns) + self.right.block(rows, columns)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        return add(*(submatrix(part, rows, columns) for part in self.children()))

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return self.left._pairs(rows, columns) + self.right._pairs(rows, columns)

    def scaled(self, scalar: Scalar) -> Operator:
        return add(scale(self.left, scalar), scale(self.right, scalar))

    def verify(self, need: Need, rows: Rows) -> Guard:
        def by_terms(need: Need) -> Array:
            return holds(self.left, need, rows) & holds(self.right, need, rows)

        def as_a_whole() -> Array:
            if type(self).factor is Operator.factor or general.are_few(rows):
                return general.block_is_semidefinite(self, rows)
            return general.seems_semidefinite(self, rows)

        def semidefinite() -> Array:
            if general.are_few(rows):
                return as_a_whole()
            return proven_or(by_terms(Need.SEMIDEFINITE), as_a_whole)

        symmetric = proven_or(
            by_terms(Need.SYMMETRIC), lambda: general.seems_symmetric(self)
        )
        return verdict(need, symmetric, semidefinite)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        # The terms of a valid sum may be indefinite, which only a joint root survives.
        if not self.semidefinite and (
            sizes.is_tiny(self.shape[0]) or general.turns_dense(self)
        ):
            return general.dense_root(self).draw(key, count)
        left_key, right_key = white.split(key)
        return self.left.draw(left_key, count) + self.right.draw(right_key, count)

    def _draws_densely(self) -> bool:
        return self.left._draws_densely() or self.right._draws_densely()

    def _subtracts(self) -> bool:
        return self.left._subtracts() or self.right._subtracts()

    def _keeps_digits(self) -> bool:
        return self.left._keeps_digits() or self.right._keeps_digits()

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        return self.left._magnitude_along(basis) + self.right._magnitude_along(basis)

    def _noise(self) -> Vector:
        return self.left._noise() + self.right._noise()


@rules.sums.register(Sum, Operator, priority=-10)
def _merge_with_a_term(total: Sum, other: Operator) -> Operator | None:
    for term, rest in ((total.right, total.left), (total.left, total.right)):
        merged = rules.sums(term, other)
        if merged is not None and not isinstance(merged, Sum):
            return add(rest, merged)
    return None


class Scaled(Wrapper):
    """`scalar * parent`, for a structure that does not absorb scalars."""

    scalar: Scalar
    declared: bool = eqx.field(static=True, default=False)

    @property
    def semidefinite(self) -> bool:
        return self.declared

    def promised(self) -> Operator:
        return self.replace(declared=True) if self.parent.semidefinite else self

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.scalar * self.parent.matmul(x)

    def transpose(self) -> Operator:
        return self.replace(parent=self.parent.transpose())

    def diagonal(self) -> Vector:
        return self.scalar * self.parent.diagonal()

    def magnitude(self) -> Vector:
        return jnp.abs(self.scalar) * self.parent.magnitude()

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        return self.scalar * self.parent.block(rows, columns)

    def submatrix(self, rows: Rows, columns: Rows) -> Operator:
        return scale(submatrix(self.parent, rows, columns), self.scalar)

    def _pairs(self, rows: Array, columns: Array) -> Vector:
        return self.scalar * self.parent._pairs(rows, columns)

    def scaled(self, scalar: Scalar) -> Operator:
        return Scaled(self.parent, scalar * self.scalar)

    def verify(self, need: Need, rows: Rows) -> Guard:
        sign = verdict(need, True, lambda: self.scalar >= 0)
        return sign * self.parent.verify(need, rows)

    def factor(self, need: Need) -> Factor:
        if need.allows_jitter:  # The scalar may be zero.
            return (
                super().factor(need)
                if general.turns_dense(self)
                else self._factor(need)
            )
        return self._factor(need)

    def _factor(self, need: Need) -> Factor:
        sound = self.scalar != 0 if need is Need.INVERTIBLE else self.scalar > 0
        scalar = self.scalar * require(sound, SINGULAR)
        return ScaledFactor(factor_of(self.parent, need), scalar)

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        valid = require(self.scalar >= 0, NOT_SEMIDEFINITE)
        return valid * roundoff.safe_sqrt(self.scalar) * self.parent.draw(key, count)

    def root(self) -> Operator | None:
        valid = require(self.scalar >= 0, NOT_SEMIDEFINITE)
        return scale(root_of(self.parent), valid * roundoff.safe_sqrt(self.scalar))

    def plan(self) -> str:
        return self.parent.plan()

    def _draws_densely(self) -> bool:
        return self.parent._draws_densely()

    def _subtracts(self) -> bool:
        return self.parent._subtracts()

    def _keeps_digits(self) -> bool:
        return self.parent._keeps_digits()

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        return jnp.abs(self.scalar) * self.parent._magnitude_along(basis)

    def _noise(self) -> Vector:
        return self.scalar * self.parent._noise()


class Product(Operator):
    """`left right`, when no rule merges them."""

    left: Operator
    right: Operator
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.left.shape[0], self.right.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.left.matmul(self.right.matmul(x))

    def transpose(self) -> Operator:
        return multiply(self.right.transpose(), self.left.transpose())

    def diagonal(self) -> Vector:
        inner = Rows(self.left.shape[1])

        def entries(rows: Array, some: Rows) -> Vector:
            columns = self.right.block(inner, Rows(self.shape[1], some.index))
            return jnp.sum(rows * columns.T, axis=1)

        return _for_each_row(self.left, entries, min(self.shape))

    def submatrix(self, rows: Rows, columns: Rows) -> Operator:
        inner = Rows(self.left.shape[1])
        left = submatrix(self.left, rows, inner)
        return multiply(left, submatrix(self.right, inner, columns))

    def scaled(self, scalar: Scalar) -> Operator:
        return multiply(scale(self.left, scalar), self.right)

    def _has_cheap_diagonal(self) -> bool:
        return False


class Congruence(Operator):
    """`transform cov transformᵀ`, with the parts kept."""

    transform: Operator
    cov: Operator
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        return self.transform.shape[0], self.transform.shape[0]

    @property
    def dtype(self) -> np.dtype:
        return self.cov.dtype

    @property
    def symmetric(self) -> bool:
        return self.cov.symmetric

    @property
    def semidefinite(self) -> bool:
        return self.cov.semidefinite

    def promised(self) -> Operator:
        return self if self.semidefinite else self.replace(cov=self.cov.promised())

    def matmul(self, x: Columns) -> Columns:
        pulled = self.transform.transpose().matmul(x)
        return self.transform.matmul(self.cov.matmul(pulled))

    def transpose(self) -> Operator:
        return self.replace(cov=self.cov.transpose())

    def diagonal(self) -> Vector:
        return _for_each_row(
            self.transform,
            lambda rows, _: jnp.sum(rows * self.cov.matmul(rows.T).T, axis=1),
            self.shape[0],
        )

    def magnitude(self) -> Vector:
        weights, squares = self.cov.magnitude(), self.transform._entrywise(jnp.square)
        if squares is not None:
            return squares.matmul(weights[:, None])[:, 0]
        return _for_each_row(
            self.transform, lambda rows, _: jnp.sum(rows**2 * weights, 1), self.shape[0]
        )

    def cross(self) -> Float[Array, "n m"]:
        """`cov transformᵀ`, made once in a call, and so differentiated once."""
        parts = self.cov, self.transform
        return effort.once(
            parts, lambda: self.cov.matmul(general.densified(self.transform).T)
        )

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        inner = Rows(self.cov.shape[0])

        def chunk(index: Array) -> Array:
            some = columns if len(index) == len(columns) else Rows(columns.size, index)
            if some.index is None:
                return rows.take(self.transform.matmul(self.cross())).T
            pushed = self.cov.matmul(self.transform.block(some, inner).T)
            return rows.take(self.transform.matmul(pushed)).T

        block = map_chunks(chunk, columns.indices(), general.extent(self)).T
        return dense.symmetrize(block) if rows is columns and self.symmetric else block

    def submatrix(self, rows: Rows, columns: Rows) -> Operator | None:
        if rows is not columns:
            return None
        inner = Rows(self.cov.shape[0])
        return Congruence(submatrix(self.transform, rows, inner), self.cov)

    def scaled(self, scalar: Scalar) -> Operator:
        return self.replace(cov=scale(self.cov, scalar))

    def verify(self, need: Need, rows: Rows) -> Guard:
        def semidefinite() -> Array:
            # The smaller of the two is the cheaper test, and either will do.
            if self.cov.shape[0] < len(rows) or self._is_cheaper_whole():
                return proven_or(holds(self.cov, need), seems_so)
            return general.block_is_semidefinite(self, rows)

        def seems_so() -> Array:
            return general.seems_semidefinite(self, rows)

        symmetric = general.verified(self.cov, Need.SYMMETRIC)
        return symmetric * verdict(need, True, semidefinite)

    def _is_cheaper_whole(self) -> bool:
        """Whether `cov` is quicker to check than many of these rows are."""
        return False

    def draw(self, key: PRNGKeyArray, count: int) -> Columns:
        return self.transform.matmul(self.cov.draw(key, count))

    def root(self) -> Operator | None:
        return multiply(self.transform, root_of(self.cov))

    def _has_cheap_diagonal(self) -> bool:
        return False

    def _subtracts(self) -> bool:
        return self.cov._subtracts()

    def _keeps_digits(self) -> bool:
        return True

    def _magnitude_along(self, basis: Float[Array, "k n"]) -> Float[Array, " k"]:
        rows = self.transform.transpose().matmul(basis.T).T
        terms = dense.matmul(jnp.abs(basis), jnp.abs(general.densified(self.transform)))
        return self.cov._magnitude_along(rows) * junk_penalty(rows, terms)


def junk_penalty(rows: Float[Array, "k n"], terms: Float[Array, "k n"]) -> Vector:
    """1, or 1 / ε for a row that has cancelled to round-off and so has no digits."""
    eps = roundoff.epsilon(rows.dtype)
    return jnp.where(jnp.all(jnp.abs(rows) <= 4 * eps * terms, axis=1), 1 / eps, 1)


def _for_each_row(
    operator: Operator, function: Callable[[Array, Rows], Vector], count: int
) -> Vector:
    """`function` of the first `count` rows, a chunk of them at a time."""
    height, width = operator.shape
    refuse_large_dense((count, width), operator.dtype, "The diagonal of this product")

    def chunk(index: Array) -> Array:
        some = Rows(height, None if len(index) == height else index)
        return function(operator.block(some, Rows(width)), some)

    return map_chunks(chunk, jnp.arange(count), max(operator.shape))


class Picker(Operator):
    """The rows of the identity that `rows` picks by index, or their transpose."""

    rows: Rows
    element_type: np.dtype = eqx.field(static=True)
    transposed: bool = eqx.field(static=True, default=False)
    _plain = True

    @property
    def shape(self) -> tuple[int, int]:
        picked, size = len(self.rows), self.rows.size
        return (size, picked) if self.transposed else (picked, size)

    @property
    def dtype(self) -> np.dtype:
        return self.element_type

    def matmul(self, x: Columns) -> Float[Array, "m k"]:
        return self.rows.spread(x) if self.transposed else self.rows.take(x)

    def transpose(self) -> Operator:
        return self.replace(transposed=not self.transposed)

    def block(self, rows: Rows, columns: Rows) -> Float[Array, "r c"]:
        if self.transposed:
            return self.transpose().block(columns, rows).T
        picked = rows.take(self.rows.indices())
        return (picked[:, None] == columns.indices()).astype(self.dtype)

    def astype(self, dtype: DTypeLike) -> Operator:
        return self.replace(element_type=jnp.dtype(dtype))


@rules.congruences.register(Picker, priority=20)
def _pick(picker: Picker, cov: Operator) -> Operator | None:
    if not picker.transposed or picker.rows.index is None:
        return submatrix(cov, picker.rows, picker.rows)
    return None
